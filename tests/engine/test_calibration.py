"""Forecasts are calibrated on a simulated market whose true variance is known."""

import numpy as np
import pandas as pd
import pytest
from support.engine_runs import BARS_PER_DAY, make_bars, run_engine, run_to_frame

from volstream import Engine
from volstream.consumers.metrics.drift import DriftDetector
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.forecast import HORIZONS, MODELS

MARKET = simulate_market(2500, seed=21)
WARM_UP_BARS = 100 * BARS_PER_DAY


@pytest.fixture(scope="module")
def records():
    return run_to_frame(MARKET.batch.rows)


@pytest.fixture(scope="module")
def closes(records):
    return records[records["variance_to_close"] == 0].reset_index(drop=True)


def compute_squared_returns(records):
    return records["rv_today_total"].diff().where(records["variance_to_close"].shift() > 0, records["rv_today_total"])


def compute_next_day_variance(records):
    return compute_squared_returns(records).rolling(BARS_PER_DAY).sum().shift(-BARS_PER_DAY)


def compute_mean_qlike(realized, forecasts):
    return np.mean(realized / forecasts - np.log(realized / forecasts) - 1)


@pytest.mark.parametrize("horizon", HORIZONS)
def test_forecasts_are_close_to_the_true_expected_variance(records, horizon):
    errors = np.log(records[f"variance_{horizon}"] / MARKET.expected_variance(horizon))[WARM_UP_BARS:]
    # The priors expect a quarter to include rarer and larger volatility spikes than this market has.
    assert abs(errors.mean()) < (0.3 if horizon == "63d" else 0.2)
    assert errors.std() < 0.35


@pytest.mark.parametrize("model", MODELS)
def test_every_model_beats_a_trailing_month_and_reports_its_loss(records, model):
    squared_returns, realized = compute_squared_returns(records), compute_next_day_variance(records)[WARM_UP_BARS:]
    loss = compute_mean_qlike(realized, records[f"{model}_variance_1d"][WARM_UP_BARS:])
    assert loss < compute_mean_qlike(realized, squared_returns.rolling(22 * BARS_PER_DAY).sum()[WARM_UP_BARS:] / 22)
    assert records[f"{model}_qlike_1d"][WARM_UP_BARS:].mean() == pytest.approx(loss, rel=0.1)


@pytest.mark.parametrize(("side", "sign"), [("", -1), ("_short", 1)])
def test_var_exception_rate_matches_its_level_and_exceptions_are_counted(closes, side, sign):
    losses = sign * (closes["price"].shift(-1) / closes["price"] - 1)
    breaches_99 = losses > closes[f"value_at_risk_99_1d{side}"]
    breaches_975 = losses > closes[f"value_at_risk_975_1d{side}"]
    assert 0.005 < breaches_99.mean() < 0.015
    assert 0.017 < breaches_975.mean() < 0.033
    assert (losses / closes[f"shortfall_975_1d{side}"])[breaches_975].mean() == pytest.approx(1, abs=0.1)
    expected_counts = breaches_99.shift(fill_value=False).rolling(250, min_periods=1).sum()
    assert (closes[f"exceptions_99_1d{side}"] == expected_counts).all()


def test_variance_interval_has_80_percent_coverage(records):
    is_covered = compute_next_day_variance(records).between(records["variance_1d_low"], records["variance_1d_high"])
    assert is_covered[WARM_UP_BARS:-BARS_PER_DAY].mean() == pytest.approx(0.8, abs=0.02)


def test_remaining_and_elapsed_variance_forecasts_are_unbiased(records):
    day = (records["variance_to_close"] == 0).shift(fill_value=False).cumsum()
    remaining_variance = records.groupby(day)["rv_today"].transform("last") - records["rv_today"]
    assert (remaining_variance / records["variance_to_close"])[WARM_UP_BARS:].mean() == pytest.approx(1, abs=0.1)
    assert (records["rv_today"] / records["rv_today_expected"])[WARM_UP_BARS:].mean() == pytest.approx(1, abs=0.1)


def test_jumps_are_detected_with_few_false_positives(records):
    assert records["jump"][MARKET.jump].mean() > 0.5
    without_jumps = run_engine(make_bars(1000, seed=22, jumps=False))
    assert (without_jumps["jumps_today"][without_jumps["variance_to_close"] == 0] > 0).mean() < 0.02


def test_the_intraday_profile_is_learned():
    market, engine = (
        simulate_market(400, seed=23, calendar="XLON", jumps=False, announcements=False),
        Engine(calendar="XLON"),
    )
    forecast_rows = engine.run(market.batch).rows
    session_indices = pd.Series(forecast_rows["variance_to_close"] == 0).shift(fill_value=False).cumsum()
    true_variance = pd.Series(market.variance).groupby(session_indices.groupby(session_indices).cumcount()).mean()
    np.testing.assert_allclose(engine.intraday_profile("SIM"), true_variance / true_variance.sum(), rtol=0.3)


def test_status_leaves_warming_after_ten_days(records):
    assert records["status"].tolist().index("ok") == 10 * BARS_PER_DAY - 1


def test_close_only_bars_give_nearly_the_same_forecasts():
    rows = make_bars(200, seed=24)
    close_only = rows.copy()
    close_only["open"] = close_only["high"] = close_only["low"] = np.nan
    close_only["finished"] = 1
    assert np.median(run_engine(close_only)["variance_1d"] / run_engine(rows)["variance_1d"]) == pytest.approx(
        1, abs=0.1
    )


def test_switch_to_fresher_snapshots_does_not_increase_qlike(records):
    switch_time, fresh = MARKET.time[5 * WARM_UP_BARS], simulate_market(2500, seed=21, fresh_implied=True).batch.rows
    daily = MARKET.batch.rows
    mixed = run_engine(np.concatenate([daily[daily["time"] <= switch_time], fresh[fresh["time"] > switch_time]]))
    after_switch = slice(5 * WARM_UP_BARS, 7 * WARM_UP_BARS)
    for horizon in ("1h", "1d", "22d"):
        true_variance, name = MARKET.expected_variance(horizon)[after_switch], f"variance_{horizon}"
        assert compute_mean_qlike(true_variance, mixed[name][after_switch]) <= compute_mean_qlike(
            true_variance, records[name][after_switch]
        )


def test_drift_is_detected_for_the_model_whose_loss_rises():
    batch = Engine().run(EventBatch("SIM", make_bars(400, seed=25)))
    assert DriftDetector().detect_drifts(batch) == []
    batch.rows["garch_variance_1d"][300 * BARS_PER_DAY :] /= 4
    assert set(DriftDetector().detect_drifts(batch)) == {"garch"}
