"""The engine learns a symbol's weekly seasonality, and the tails of its returns to the close."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from volstream import Engine, EngineSettings, project, replay

BARS_PER_DAY = 288
QUIET_WEEKEND = np.array([0.03] * 5 + [0.01] * 2)


def make_tape(times, returns):
    closes = 100 * np.exp(returns.cumsum())
    return pd.DataFrame({"symbol": "SIM", "time": times, "open": closes / np.exp(returns), "close": closes})


def run_continuous_market(volatility_by_weekday, day_count):
    """Return the engine and the closing records of `day_count` days, of which the first is a Monday."""
    times = pd.date_range("2023-01-02 00:05", periods=day_count * BARS_PER_DAY, freq="5min", tz="UTC")
    volatilities = np.resize(volatility_by_weekday, day_count).repeat(BARS_PER_DAY) / np.sqrt(BARS_PER_DAY)
    tape = make_tape(times, np.random.default_rng(0).normal(0, volatilities))
    engine = Engine(EngineSettings(calendar="24/7", announcements=False))
    records = replay(tape, engine=engine, label="end")
    return engine, records[records["at_close"]].reset_index(drop=True)


def assert_proportional(actual, expected, tolerance):
    """The common ratio may exceed 1, because the models' priors expect volatility to vary and here it does not."""
    ratios = actual / expected
    assert ratios / ratios.mean() == pytest.approx(1, abs=tolerance)
    assert 0.9 < ratios.mean() < 1.3


@pytest.mark.parametrize(
    ("volatility_by_weekday", "week_count"),
    [(QUIET_WEEKEND, 8), (np.full(7, 0.03), 8), (np.array([0.03] * 4 + [0.015] * 2 + [0.03]), 40)],
    ids=["quiet weekend", "no pattern", "quiet Friday and Saturday"],
)
def test_forecasts_follow_the_weekly_pattern(volatility_by_weekday, week_count):
    _, closes = run_continuous_market(volatility_by_weekday, 7 * week_count)
    coming_variances = np.resize(volatility_by_weekday**2, 7 + 63 + 1)
    for horizon, days in (("5m", 1 / BARS_PER_DAY), ("1h", 1 / 24), ("1d", 1), ("5d", 5), ("22d", 22)):
        actual = closes[f"variance_{horizon}"].to_numpy()[-28:].reshape(4, 7).mean(axis=0)
        expected = [coming_variances[day + 1 :][: max(int(days), 1)].mean() * days for day in range(7)]
        assert_proportional(np.sqrt(actual), np.sqrt(expected), 0.2 if days < 1 else 0.12)


def test_projection_from_friday_follows_the_weekly_pattern():
    engine, _ = run_continuous_market(QUIET_WEEKEND, 7 * 8 + 5)
    record, outlook = engine.latest("SIM"), engine.outlook("SIM")
    variances = [project(record, outlook, record.time + timedelta(days=days)).variance for days in range(1, 8)]
    assert_proportional(np.sqrt(np.diff(variances, prepend=0)), np.roll(QUIET_WEEKEND, 2), 0.08)


def test_var_to_close_learns_that_intraday_returns_are_persistent():
    """A drift that lasts a day makes the return to the close larger than the bars' variances imply."""
    rng, days = np.random.default_rng(0), pd.bdate_range("2015-01-05", periods=1200)
    opens = (days + pd.Timedelta(hours=9, minutes=30)).tz_localize("America/New_York")
    times = opens.repeat(78) + pd.to_timedelta(np.tile(np.arange(5, 395, 5), len(days)), "min")
    returns = rng.normal(0, 1e-3, (len(days), 78)) + rng.normal(0, 1.5e-4, (len(days), 1))
    tape = make_tape(times, returns.ravel())
    # Overnight returns cancel each day's return, so the close-to-close distribution does not reveal the drift.
    tape[["open", "close"]] *= np.exp(-returns.sum(axis=1).cumsum()).repeat(78)[:, None]
    records = replay(tape, label="end", extended_hours=True).set_index("time").tz_convert("America/New_York")
    gains = records["price"].groupby(records.index.date).transform("last") / records["price"] - 1
    is_breached = (-gains > records["value_at_risk_99_to_close"]) | (gains > records["value_at_risk_99_to_close_short"])
    assert 0.005 < is_breached["2016":].between_time("10:00", "11:00").mean() < 0.035
