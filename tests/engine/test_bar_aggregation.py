"""Ticks are aggregated into bars on the exchange's grid, and bars into realized measures."""

from datetime import timedelta
from math import log

import numpy as np
import pandas as pd
import pytest
from support.engine_runs import BARS_PER_DAY, make_bar, make_bars, make_session_bars, make_timestamp, run_to_frame

from volstream import Clock, Engine, Implied, Reset, Tick
from volstream.stream.errors import EventError, SettingsError
from volstream.stream.schema.event_batch import EventRow
from volstream.stream.settings import EngineSettings


@pytest.mark.parametrize("seed", range(5))
def test_tick_aggregation_matches_pandas_resampling(seed):
    rng = np.random.default_rng(seed)
    seconds = np.unique(np.r_[0, rng.integers(0, 6.5 * 3600 + 1, 150 * 4**seed // 4 + 100)])
    prices = pd.Series(
        100 * np.exp(rng.normal(0, 1e-4, len(seconds)).cumsum()),
        make_timestamp("09:30") + pd.to_timedelta(seconds, unit="s"),
    )
    ticks = [Tick("SPX", time, price) for time, price in prices.items()]
    records = Engine().update_many([*ticks, Clock("SPX", make_timestamp("16:00"))])
    records = [record for record in records if record.reason != "no_trades"]
    ends = prices.index.ceil("5min").where(prices.index > make_timestamp("09:30"), make_timestamp("09:35"))
    closes = prices.groupby(ends).last()
    assert [(record.time, record.price) for record in records] == list(closes.items())
    returns = np.diff(np.log(np.r_[prices.iloc[0], closes]))
    assert records[-1].rv_today == pytest.approx((returns**2).sum(), rel=1e-9)


def test_realized_measures_match_their_formulas():
    rows = make_bars(3)
    last = run_to_frame(rows).iloc[-1]
    returns = np.diff(np.log(np.r_[rows["open"][-BARS_PER_DAY], rows["price"][-BARS_PER_DAY:]]))
    gap = log(rows["open"][-BARS_PER_DAY] / rows["price"][-BARS_PER_DAY - 1])
    expected = {
        "overnight_return": gap,
        "rv_today": (returns**2).sum(),
        "rv_today_total": (returns**2).sum() + gap**2,
        "semivariance_up_today": (returns[returns > 0] ** 2).sum(),
        "semivariance_down_today": (returns[returns < 0] ** 2).sum(),
        "quarticity_today": BARS_PER_DAY / 3 * (returns**4).sum(),
        "bipower_today": np.pi / 2 * BARS_PER_DAY / (BARS_PER_DAY - 1) * np.abs(returns[1:] * returns[:-1]).sum(),
    }
    assert last[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9)
    assert last["variance_to_close"] == 0
    assert last["vol_5d"] == pytest.approx((last["variance_5d"] * 252 / 5) ** 0.5)
    assert last["vol_1h"] == pytest.approx((last["variance_1h"] * 252 * BARS_PER_DAY / 12) ** 0.5)


def test_only_a_finished_tick_at_the_bar_end_completes_the_bar():
    engine = Engine()
    assert engine.update(Tick("SPX", make_timestamp("09:35"), 100.0)) == []
    first, second = engine.update(Tick("SPX", make_timestamp("09:40"), 101.0, finished=True))
    assert (first.time, first.log_return, first.overnight_return) == (make_timestamp("09:35"), 0, None)
    assert second.log_return == pytest.approx(log(1.01))


def test_two_missing_bars_give_one_long_return():
    *_, before, after = Engine().update_many(
        [make_bar("09:35", 100), make_bar("09:40", 100.1), make_bar("09:55", 100.3)]
    )
    assert (after.missing_bars_today, after.status, after.reason) == (2, "degraded", "missing_bars")
    assert after.rv_today - before.rv_today == pytest.approx(log(100.3 / 100.1) ** 2)


def test_missing_bars_do_not_bias_forecasts_downward():
    rows = make_bars(150, jumps=False)
    bar_index, day = np.arange(len(rows)) % BARS_PER_DAY, np.arange(len(rows)) // BARS_PER_DAY
    complete = run_to_frame(rows).set_index("time")
    incomplete = run_to_frame(rows[((bar_index < 20) | (bar_index > 50) | (day % 2 == 0)) & (day % 7 != 3)]).set_index(
        "time"
    )
    ratios = (incomplete.filter(regex=r"^variance_\d+d$") / complete).dropna(axis=1, how="all").dropna().tail(2000)
    assert ratios.shape[1] == 5
    assert ratios.median().between(0.85, 1.15).all()


@pytest.mark.parametrize(
    ("symbol", "zone", "day", "first", "last", "expected_count"),
    [
        ("SPX", "America/New_York", "2024-11-29", "09:35", "13:05", 42),
        ("SPX", "America/New_York", "2024-03-11", "09:35", "16:30", 78),
        ("SPX", "America/New_York", "2005-06-01", "09:00", "16:00", 78),
        ("SPX", "America/New_York", "2024-07-04", "09:35", "16:00", 0),
        ("N225", "Asia/Tokyo", "2024-11-05", "09:05", "15:30", 66),
        ("N225", "Asia/Tokyo", "2024-11-01", "09:05", "15:30", 60),
    ],
)
def test_bar_count_follows_the_calendar(symbol, zone, day, first, last, expected_count):
    records = Engine().update_many(make_session_bars(day, first, last, symbol, zone))
    assert len(records) == expected_count
    assert [record.variance_to_close == 0 for record in records] == [
        index == expected_count - 1 for index in range(expected_count)
    ]


def test_half_day_has_about_half_the_forecast_variance():
    records = run_to_frame(
        make_bars(40, start="2024-10-15", announcements=False), engine=Engine(EngineSettings(announcements=False))
    )
    closes = records[records["at_close"]].set_index("time")
    variance_ratios = closes["variance_1d"] / (closes["variance_22d"] / 22)
    assert (
        0.25
        < variance_ratios[make_timestamp("16:00", "2024-11-27")]
        / variance_ratios[make_timestamp("16:00", "2024-11-26")]
        < 0.7
    )


def test_continuous_market_has_zero_overnight_return():
    rows = np.zeros(600, EventRow.dtype)
    rows["time"] = pd.date_range("2024-01-06 00:05", periods=600, freq="5min").as_unit("us").asi8
    rows["price"], rows["finished"] = 100 * np.exp(np.random.default_rng(0).normal(0, 1e-3, 600).cumsum()), 1
    rows["open"] = rows["high"] = rows["low"] = np.nan
    records = run_to_frame(rows, "24/7")
    np.testing.assert_allclose(records["log_return"][1:], np.diff(np.log(rows["price"])), rtol=1e-6)
    assert (records["overnight_return"][288:] == 0).all()
    assert records["vol_1d"].iloc[-1] == pytest.approx(1e-3 * (288 * 365) ** 0.5, rel=0.25)


def test_date_past_the_calendar_is_flagged_calendar_assumed():
    records = Engine().update_many(make_session_bars("2065-06-01", "09:35", "16:00"))
    assert len(records) == BARS_PER_DAY
    assert {(record.status, record.reason) for record in records} == {("degraded", "calendar_assumed")}


def test_valid_until_follows_the_calendar_and_the_delay():
    [record] = Engine().update(make_bar("16:00", 100, "2024-01-12", delay=900))
    assert record.valid_until == make_timestamp("09:35", "2024-01-16") + timedelta(seconds=900 + 120)


def test_clock_renews_the_last_forecast_in_a_halt():
    engine = Engine()
    *_, last = engine.update_many(make_session_bars("2024-01-02", "09:35", "10:00"))
    [renewal] = engine.update(Clock("SPX", make_timestamp("10:11")))
    assert (renewal.time, renewal.reason, renewal.log_return) == (make_timestamp("10:10"), "no_trades", None)
    assert (renewal.variance_1d, renewal.valid_until) == (last.variance_1d, make_timestamp("10:17"))
    assert engine.update(Clock("SPX", make_timestamp("10:12"))) == []


def test_day_without_its_last_bar_closes_identically_with_or_without_a_clock():
    friday, monday = (
        make_session_bars("2024-01-05", "09:35", "15:55"),
        make_session_bars("2024-01-08", "09:35", "16:00"),
    )
    with_clock = Engine().update_many([*friday, Clock("SPX", make_timestamp("16:02", "2024-01-05")), *monday])
    closing_record = with_clock.pop(len(friday))
    assert (closing_record.time, closing_record.variance_to_close) == (make_timestamp("16:00", "2024-01-05"), 0)
    assert with_clock == Engine().update_many(friday + monday)


def test_duplicate_conflicting_and_late_ticks_are_counted_separately():
    engine = Engine()
    engine.update_many([make_bar("09:35", 100), make_bar("09:45", 101)])
    assert (
        engine.update_many(
            [make_bar("09:35", 100), make_bar("09:45", 102), make_bar("09:40", 99), make_bar("08:00", 99)]
        )
        == []
    )
    nonzero_counts = {cause: count for cause, count in engine.counts.items() if count}
    assert nonzero_counts == {"used": 2, "duplicate": 1, "conflict": 1, "late": 1, "outside_hours": 1}


def test_snapshot_applies_from_its_bar_and_decays():
    days = pd.bdate_range("2024-01-22", periods=18).strftime("%Y-%m-%d")
    ticks = [tick for day in days for tick in make_session_bars(day, "09:35", "16:00")]
    snapshot = Implied("SPX", make_timestamp("09:41", days[0]), iv_10d=0.0, iv_30d=0.9)
    baseline, with_snapshot = Engine().update_many(ticks), Engine().update_many([snapshot, *ticks])
    assert with_snapshot[:2] == baseline[:2]
    assert (with_snapshot[2].iv_10d, with_snapshot[2].iv_30d, with_snapshot[2].iv_age) == (None, 0.9, 240)
    assert with_snapshot[2].variance_1d > 2 * baseline[2].variance_1d
    assert with_snapshot[-1].iv_30d is None
    assert with_snapshot[-1].variance_1d == pytest.approx(baseline[-1].variance_1d, rel=0.05)


def test_duplicate_reset_starts_only_one_generation():
    ticks, reset = make_session_bars("2024-01-02", "09:35", "10:00"), Reset("SPX", make_timestamp("12:00"))
    engine = Engine()
    records = engine.update_many([*ticks, reset, *ticks[:3], reset, *ticks[3:]])
    assert [record.generation for record in records] == [0] * 6 + [1] * 6
    assert [record.variance_1d for record in records[6:]] == [record.variance_1d for record in records[:6]]
    engine.update(Reset("SPX", make_timestamp("13:00")))
    assert engine.latest("SPX") is None


@pytest.mark.parametrize(
    "change", [{"price": -1e16}, {"price": float("nan")}, {"time": "2024-01-02T14:35:00"}, {"symbol": "a\nb"}]
)
def test_invalid_event_is_rejected(change):
    with pytest.raises(EventError):
        Engine().update({"type": "tick", "symbol": "SPX", "time": "2024-01-02T14:35:00Z", "price": 1} | change)


def test_numpy_and_pandas_values_are_accepted():
    tick = Tick("SPX", pd.Timestamp(make_timestamp("09:35")), np.float64(100), open=np.float32(100))
    assert Engine().update(tick) == Engine().update(make_bar("09:35", 100))


def test_excess_symbol_and_unknown_calendar_are_rejected():
    engine = Engine(EngineSettings(max_symbols=1))
    engine.update(make_bar("09:35", 100))
    with pytest.raises(EventError, match="limit of 1 symbols"):
        engine.update(Tick("NDX", make_timestamp("09:35"), 100))
    with pytest.raises(SettingsError, match="NOPE"):
        Engine(calendar="NOPE")
