"""Tests of `backtest`: scoring, model selection, errors and saved files."""

import pkgutil

import numpy as np
import pandas as pd
import pytest
from river import linear_model, optim
from sklearn.linear_model import Ridge
from support.daily_data import make_daily_table, make_orats_table

from volstream import replay, research
from volstream.producers.simulator import simulate_market
from volstream.research import MissingExtraError, ResearchError, backtest
from volstream.research.forecasters import catalog

DAILY_TABLE = make_daily_table(400)


@pytest.fixture
def missing_extras(monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None)


def test_subpackages_do_not_shadow_public_functions():
    submodules = {module.name for module in pkgutil.iter_modules(research.__path__)}
    assert "backtesting" in submodules
    assert submodules.isdisjoint(research.__all__)


def test_backtest_scores_all_models_on_same_days_and_outcomes():
    progress_fractions = []
    result = backtest(
        DAILY_TABLE,
        models="har,garch,ewma",
        horizon=5,
        progress=lambda completed, total: progress_fractions.append(completed / total),
    )
    expected = DAILY_TABLE.set_index("date")["rv"].rolling(5).sum().shift(-5)[133:-5]
    pd.testing.assert_series_equal(result.forecasts["outcome"], expected, check_names=False, atol=0)
    ratios = result.forecasts.drop(columns="outcome").rdiv(expected, axis=0)
    np.testing.assert_allclose(result.scores["qlike"], (ratios - np.log(ratios) - 1).mean())
    assert result.scores["qlike"].is_monotonic_increasing
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1


def test_engine_forecasts_equal_records_published_at_close():
    tape = simulate_market(260, implied=False).tape()
    result = backtest(tape, models=["engine", "har"], horizon=5)
    closes = replay(tape).query("variance_to_close == 0")
    published = closes.set_index(closes["time"].dt.tz_localize(None).dt.normalize())["variance_5d"]
    np.testing.assert_array_equal(result.forecasts["engine"], published[result.forecasts.index])


def test_tape_daily_variance_sums_squared_returns_from_close_to_close():
    tape = simulate_market(140, implied=False).tape()
    days = backtest(tape, models="har").history.days
    dates = tape["time"].dt.tz_localize(None).dt.normalize()
    squared_returns = np.log(tape["close"] / tape["open"]) ** 2 + np.log(tape["open"] / tape["close"].shift()) ** 2
    np.testing.assert_allclose(days["variance"], squared_returns.groupby(dates).sum()[1:])
    np.testing.assert_allclose(days["return"], np.log(tape["close"].groupby(dates).last()).diff()[1:])


def test_forecasts_do_not_depend_on_later_prices_or_orats_rows():
    tape = simulate_market(170, symbol="SPX", implied=False).tape()
    dates = tape["time"].dt.tz_localize(None).dt.normalize()
    closes = tape.groupby(dates)["close"].last()
    cutoff_date = closes.index[141]
    orats = make_orats_table(closes.index, closes)
    perturbed_tape, perturbed_orats = tape.copy(), orats.copy()
    perturbed_tape.loc[dates > cutoff_date, ["open", "high", "low", "close"]] *= 1.03
    perturbed_orats.loc[closes.index >= cutoff_date, ["iv10d", "iv30d", "orFcst20d", "pxAtmIv"]] *= 2
    original, perturbed = (
        backtest(prices, orats=rows, models=["engine", "implied", "orats", "harq", "gjr", "svr"]).forecasts
        for prices, rows in ((tape, orats), (perturbed_tape, perturbed_orats))
    )
    is_changed = original.ne(perturbed[original.columns]).drop(columns="outcome")
    assert not is_changed[:cutoff_date].any(axis=None)
    assert is_changed.iloc[len(is_changed[:cutoff_date])].all()


@pytest.mark.parametrize("target", ["return", "close"])
def test_price_targets_include_no_change_baseline(target):
    result = backtest(DAILY_TABLE, models=["rbf"], target=target)
    closes = DAILY_TABLE.set_index("date")["close"]
    current_closes, next_closes = closes[result.forecasts.index], closes.shift(-1)[result.forecasts.index]
    expected_outcome, expected_baseline = (
        (next_closes, current_closes) if target == "close" else (np.log(next_closes / current_closes), 0)
    )
    np.testing.assert_allclose(result.forecasts["outcome"], expected_outcome)
    np.testing.assert_allclose(result.forecasts["no-change"], expected_baseline)
    assert result.scores.loc["rbf", "direction"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("target", ["variance", "close"])
def test_latest_forecast_equals_scored_forecast_of_longer_history(target):
    options = {"models": "har,garch,rbf" if target == "variance" else "rbf", "horizon": 5, "warm_up_days": 150}
    latest = backtest(DAILY_TABLE[:380], target=target, **options).coming
    assert set(latest["date"]) == {DAILY_TABLE["date"][379]}
    expected = backtest(DAILY_TABLE, target=target, **options).forecasts.loc[DAILY_TABLE["date"][379]]
    np.testing.assert_allclose(latest["forecast"], expected[latest.index])


def test_backtest_accepts_regressor_instances_and_import_paths():
    regressor = Ridge(alpha=3)
    models = [
        regressor,
        "sklearn.linear_model.Ridge(alpha=3, tol=0.1)",
        "river.linear_model.LinearRegression",
        "historical",
    ]
    result = backtest(DAILY_TABLE, models=models)
    np.testing.assert_allclose(result.forecasts["Ridge"], result.forecasts["Ridge(alpha=3, tol=0.1)"])
    assert result.scores.index[-1] == "historical"
    assert not hasattr(regressor, "coef_")


def test_diverging_model_ranks_last_without_dropping_days():
    result = backtest(DAILY_TABLE, models={"diverging": linear_model.LinearRegression(optim.SGD(50)), "stable": "har"})
    assert list(result.scores.index) == ["stable", "diverging"]
    assert len(result.forecasts) == 266


def test_garch_is_rescaled_when_realized_variance_omits_overnight_return():
    full, partial = (backtest(DAILY_TABLE.assign(rv=DAILY_TABLE["rv"] * ratio), models="garch") for ratio in (1, 0.5))
    assert partial.scores["qlike"].item() == pytest.approx(full.scores["qlike"].item())
    pd.testing.assert_frame_equal(partial.risk, full.risk)


def test_late_orats_history_reports_excluded_days_or_skips_model():
    def run_backtest(first_row):
        rows = DAILY_TABLE[first_row:]
        return backtest(
            DAILY_TABLE,
            orats=make_orats_table(rows["date"], rows["close"]).drop(columns="ticker"),
            models="har,implied",
        )

    assert "days are excluded for all models: no forecast from implied on" in run_backtest(200).notes[-1]
    assert "a later --from" in run_backtest(350).skipped["implied"]


def test_start_and_end_bound_scored_days():
    dates = backtest(DAILY_TABLE, models="har", start="2015-09-01", end="2016-03-31").forecasts.index
    assert (str(dates[0].date()), str(dates[-1].date())) == ("2015-09-01", "2016-03-30")


def test_default_set_skips_models_with_missing_extras(missing_extras):
    result = backtest(DAILY_TABLE, refit_days=200)
    assert {"har", "garch", "svr-garch", "rbf"} <= set(result.scores.index)
    assert 'pip install ".[ml]"' in result.skipped["xgboost"]
    assert result.skipped["engine"] == "needs an intraday tape"


@pytest.mark.parametrize(
    ("models", "extra"), [("forest", "ml"), ("lstm", "neural"), ("modwt-mars", "ml"), ("full", "research")]
)
def test_missing_extra_error_names_the_extra(missing_extras, models, extra):
    with pytest.raises(MissingExtraError, match=rf'pip install "\.\[{extra}\]"'):
        backtest(DAILY_TABLE, models=models)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "garhc"}, "there is no model 'garhc'"),
        ({"models": "implied"}, "implied needs ORATS history"),
        ({"models": "garch", "target": "close"}, "garch does not forecast the close"),
        ({"models": "sklearn.linear_model.Rigde"}, "cannot find sklearn.linear_model.Rigde"),
        ({"models": "sklearn.linear_model.Ridge(alhpa=1)"}, "cannot build"),
        ({"models": "sklearn.linear_model.Ridge(alpha=len([]))"}, "cannot build"),
        ({"models": "math.sqrt"}, "not an instance of a river or scikit-learn regressor"),
        ({"models": [Ridge(alpha=-1)]}, "Ridge failed: InvalidParameterError"),
        ({"models": [Ridge(1), Ridge(2)]}, "the name Ridge is already in use"),
        ({"signals": "signals.csv"}, "need an intraday tape"),
        ({"start": "2015-02-02"}, "leaves 19 days to train on"),
    ],
)
def test_invalid_backtest_options_raise_research_error(options, message):
    with pytest.raises(ResearchError, match=message):
        backtest(DAILY_TABLE, **options)


def test_save_overwrites_only_backtest_files(tmp_path):
    result = backtest(DAILY_TABLE, models="har")
    for _ in range(2):
        result.save(tmp_path)
    saved = pd.read_parquet(tmp_path / "forecasts.parquet")
    pd.testing.assert_frame_equal(saved.set_index("date"), result.forecasts, check_freq=False)
    assert saved.attrs["volstream-backtest"]["format"] == 1

    DAILY_TABLE.to_parquet(tmp_path / "forecasts.parquet")
    with pytest.raises(ResearchError, match="would be lost"):
        result.save(tmp_path)
    assert "rq" in pd.read_parquet(tmp_path / "forecasts.parquet")


def test_save_overwrites_files_from_first_release(tmp_path):
    (tmp_path / "report.html").write_text('<head>\n  <meta name="volstream-backtest" content="1">')
    legacy_table = pd.DataFrame({"model": ["har"], "level": [0.99], "breached": [0.01]})
    legacy_table.attrs = {"volstream-backtest": {"format": 1, "symbol": "SPX"}}
    legacy_table.to_parquet(tmp_path / "risk.parquet")
    backtest(DAILY_TABLE, models="har").save(tmp_path)
    assert {*legacy_table.columns, "exceptions"} < set(pd.read_parquet(tmp_path / "risk.parquet").columns)
