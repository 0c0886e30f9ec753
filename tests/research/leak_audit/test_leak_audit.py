"""Tests of look-ahead detection on functions, regressors and the built-in models."""

import numpy as np
import pandas as pd
import pytest
import pywt
from scipy.signal import fftconvolve
from sklearn.linear_model import Ridge
from support.daily_data import make_daily_history, make_daily_table

from volstream.research import ResearchError, audit
from volstream.research.forecasters.catalog import ALL_TARGETS, BacktestModel
from volstream.research.forecasters.har import fit_predict_ols
from volstream.research.forecasters.wavelet_components import compute_two_sided_components
from volstream.research.leak_audit.runner import LEAKING_EXAMPLE_NAME, list_built_in_names

CLOSES = make_daily_history(150).days["close"]


@pytest.mark.parametrize(
    "function",
    [
        lambda close: close.rolling(5).std().dropna(),
        lambda close: close.expanding().rank(),
        lambda close: (close > close.shift()).map({True: "up", False: "down"}),
        lambda close: fftconvolve(close, np.ones(9))[: len(close)],
        lambda close: {"level": close.ewm(span=9).mean(), "weekday": close.index.day_of_week},
    ],
)
def test_audit_passes_causal_function(function):
    assert audit(function, CLOSES, cuts=20)


@pytest.mark.parametrize(
    ("function", "reach"),
    [
        (lambda close: close.shift(-3), 3),
        (lambda close: close.rolling(11, center=True).max(), 5),
        (lambda close: close.shift(-1) > close, 1),
        (lambda close: (close.shift(-1) < close).map({True: "down", False: "up"}), 1),
        (lambda close: close + 1e-7 * close.shift(-7), 7),
        (lambda close: np.gradient(close.to_numpy()).tolist(), 1),
        (lambda close: close.groupby(close.index.to_period("W")).transform("mean"), 4),
    ],
)
def test_audit_measures_look_ahead_distance(function, reach):
    result = audit(function, CLOSES, cuts=20)
    assert (result.leaks, result.reach, result.unbounded) == (True, reach, False)


@pytest.mark.parametrize("function", [lambda x: (x - x.mean()) / x.std(), lambda x: x / x.max(), lambda x: x.rank()])
def test_audit_reports_full_sample_statistic_as_unbounded(function):
    assert "to the end of the data" in str(audit(function, CLOSES, cuts=20))


def test_audit_detects_backward_fill_at_single_gap():
    closes_with_gap = CLOSES.copy()
    closes_with_gap.iloc[40:43] = np.nan
    assert audit(lambda close: close.bfill(), closes_with_gap, cuts=8).reach == 3


def test_audit_names_leaking_columns():
    table = make_daily_table(100).assign(volume=np.arange(100), side=["buy", "sell"] * 50)

    def build_features(rows):
        rows["next_volume"], rows["later_side"] = rows["volume"].shift(-1), rows["side"].shift(-2)
        return rows

    assert audit(build_features, table, cuts=20).columns == {"next_volume": 1, "later_side": 2}
    assert "next_volume" not in table


def test_audit_detects_training_on_incomplete_targets():
    def forecast(close, purge):
        target = close.shift(-5) - close
        fits = {start: target.iloc[: start + 1 - purge].mean() for start in range(30, len(close), 21)}
        return pd.Series(fits).reindex(range(len(close))).ffill().to_numpy()

    assert audit(lambda close: forecast(close, purge=5), CLOSES, cuts=60)
    assert audit(lambda close: forecast(close, purge=4), CLOSES, cuts=60).reach == 1


def test_model_audit_detects_missing_purge():
    def forecast_without_purge(walk_forward):
        inputs = walk_forward.get_column("variance")[:, None]
        return walk_forward.run_batch(
            inputs, lambda train, test: np.abs(fit_predict_ols(inputs, walk_forward.outcomes, train + 1, test))
        )

    assert audit(BacktestModel("unpurged", "test", forecast_without_purge, targets=ALL_TARGETS)).reach == 1


def test_audit_detects_regressor_using_whole_test_block():
    class RecentringRidge(Ridge):
        def predict(self, inputs):
            return super().predict(inputs - inputs.mean(axis=0))

    assert audit(Ridge())
    assert audit(RecentringRidge()).leaks


@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (lambda close: close * np.random.default_rng().random(), CLOSES, "is not deterministic on the same data"),
        (lambda close: close.to_numpy()[1:], CLOSES, "returned 149 rows for 150"),
        (lambda close: close.mean(), CLOSES, "returned 0 rows for 150"),
        (lambda close: close.rolling(500).mean(), CLOSES, "returned no values to check"),
        (lambda close: close["open"], CLOSES, "failed on a Series: KeyError"),
        (lambda close: close, CLOSES[::-1], "oldest first"),
        ("garhc", None, "there is no built-in model or function 'garhc'"),
    ],
)
def test_audit_rejects_invalid_subject_or_data(function, data, message):
    with pytest.raises(ResearchError, match=message):
        audit(function, data)


@pytest.mark.parametrize("name", [name for name in list_built_in_names() if name != LEAKING_EXAMPLE_NAME])
def test_audit_passes_every_built_in_subject(name):
    assert audit(name, cuts=12)


def test_two_sided_wavelets_read_49_steps_ahead():
    assert audit(LEAKING_EXAMPLE_NAME, cuts=12).reach == 49


def test_two_sided_wavelets_match_pywavelets():
    series = np.random.default_rng(0).standard_normal(256)
    reflected = np.concatenate([series, series[::-1]])
    expected = np.column_stack(pywt.mra(reflected, "sym4", level=3)[::-1])[:256]
    np.testing.assert_allclose(compute_two_sided_components(series), expected, atol=1e-10)
