"""A wrong timestamp loses only one tick, a calendar mismatch is detected, and a session closes without a clock."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from support.engine_runs import make_bar, make_bars, make_session_bars, make_timestamp, run_to_frame

from volstream import Clock, Engine, Tick
from volstream.stream.schema.rows import concatenate_records

VALID_BARS = make_session_bars("2024-01-02", "09:35", "11:00")
WEEKDAYS = pd.bdate_range("2024-01-22", periods=5).strftime("%Y-%m-%d")


@pytest.mark.parametrize("day", ["2024-01-03", "2024-02-01", "2031-01-02"])
@pytest.mark.parametrize("is_clock", [False, True])
def test_far_ahead_timestamp_is_discarded(day, is_clock):
    far_ahead_event, engine = (
        Clock("SPX", make_timestamp("10:00", day)) if is_clock else make_bar("10:00", 100, day),
        Engine(),
    )
    assert engine.update_many([*VALID_BARS[:5], far_ahead_event, *VALID_BARS[5:]]) == Engine().update_many(VALID_BARS)
    assert (engine.counts["far_ahead"], engine.counts["late"]) == (1, 0)


def test_far_ahead_first_tick_starts_a_new_generation():
    _, *records = Engine().update_many([make_bar("10:00", 100, "2061-01-04"), *VALID_BARS])
    expected = Engine().update_many(VALID_BARS)
    assert [(record.time, record.variance_1d) for record in records] == [
        (record.time, record.variance_1d) for record in expected
    ]
    assert {record.generation for record in records} == {1}


def test_real_outage_loses_no_bar_and_has_no_overnight_return():
    ticks, engine = [make_bar("16:00", 100), *make_session_bars("2026-06-01", "09:35", "09:45")], Engine()
    records = engine.update_many(ticks)
    assert [record.time for record in records] == [tick.time for tick in ticks]
    assert (records[1].overnight_return, records[1].reason) == (None, "missing_days")
    assert (engine.counts["used"], engine.counts["far_ahead"]) == (4, 0)


def test_clock_releases_the_first_bar_after_an_outage():
    engine = Engine()
    engine.update_many([*VALID_BARS, make_bar("09:35", 100, "2024-01-09")])
    assert [record.time for record in engine.update(Clock("SPX", make_timestamp("09:35", "2024-01-09")))] == [
        make_timestamp("09:35", "2024-01-09")
    ]


def make_trades(days, first, last, zone="America/New_York", symbol="ABC"):
    return [
        Tick(symbol, tick.time - timedelta(seconds=1), tick.price)
        for day in days
        for tick in make_session_bars(day, first, last, symbol, zone)
    ]


@pytest.mark.parametrize(
    "ticks",
    [
        make_trades(WEEKDAYS[:3], "09:20", "15:30", "Asia/Kolkata"),
        make_trades(WEEKDAYS, "08:05", "16:30", "Europe/London"),
        make_trades(WEEKDAYS[:2], "00:00", "23:55", "UTC"),
        make_trades(WEEKDAYS[:2], "09:05", "15:30", "Asia/Tokyo"),
    ],
    ids=["Mumbai", "London", "24/7", "Tokyo"],
)
def test_calendar_mismatch_is_flagged_and_logged_once(ticks, caplog):
    engine = Engine()
    last = engine.update_many(ticks)[-1]
    assert (last.status, last.detail, last.calendar) == ("degraded", "wrong_calendar", "XNYS")
    assert engine.counts["wrong_calendar"] > 50
    assert caplog.text.count("do not match the trading hours of XNYS") == 1


@pytest.mark.parametrize(("calendar", "first", "last"), [(None, "04:05", "20:00"), ("XNYS", "00:00", "23:55")])
def test_extended_hours_trading_is_not_a_calendar_mismatch(calendar, first, last):
    records = Engine(calendar=calendar).update_many(make_trades(WEEKDAYS, first, last))
    assert len(records) == 5 * 78
    assert {record.detail for record in records} == {None}


# These days include two holidays, a half day and the start of daylight saving time.
REGULAR_BARS = make_bars(85, start="2023-11-20")


def add_out_of_hours_bars(rows, is_trading, fraction=1.0):
    """Add `fraction` of the bars outside the sessions for which `is_trading(start time in New York)` is true."""
    ends = np.setdiff1d(np.arange(REGULAR_BARS["time"][0], rows["time"][-1], 300_000_000), REGULAR_BARS["time"])
    starts = pd.to_datetime(ends - 300_000_000, unit="us", utc=True).tz_convert("America/New_York").tz_localize(None)
    ends = ends[is_trading(starts) & (np.random.default_rng(0).random(len(ends)) < fraction)]
    extra = rows[np.maximum(np.searchsorted(rows["time"], ends) - 1, 0)]
    extra["time"] = ends
    merged = concatenate_records([rows, extra])
    return merged[np.argsort(merged["time"])]


@pytest.mark.parametrize(("pause_hours", "fraction"), [([20], 1.0), ([], 1.0), ([20], 0.4)])
def test_overnight_trading_does_not_change_ok_records(pause_hours, fraction):
    trading_dates = pd.to_datetime(REGULAR_BARS["time"], unit="us").normalize()
    rows = REGULAR_BARS[np.random.default_rng(1).random(len(REGULAR_BARS)) < fraction]

    def is_trading(starts):
        return (starts + pd.Timedelta(hours=4)).normalize().isin(trading_dates) & ~starts.hour.isin(pause_hours)

    expected, actual = (
        run_to_frame(events).query("status == 'ok'").drop(columns="outlook_revision").reset_index(drop=True)
        for events in (rows, add_out_of_hours_bars(rows, is_trading, fraction))
    )
    assert len(expected) > 500
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    "is_trading",
    [
        lambda starts: starts.hour >= 0,
        lambda starts: (starts + pd.Timedelta(hours=7)).day_of_week < 5,
        lambda starts: ((starts + pd.Timedelta(hours=7)).day_of_week < 5) & (starts.hour != 17),
    ],
    ids=["crypto", "FX", "futures"],
)
def test_round_the_clock_market_on_the_default_calendar_stays_flagged(is_trading):
    records = run_to_frame(add_out_of_hours_bars(REGULAR_BARS, is_trading))
    assert (records["status"][78:] == "degraded").all() and records["detail"].iloc[-1] == "wrong_calendar"


@pytest.mark.parametrize(("last", "reason"), [("16:00", "short_history"), ("15:50", "no_trades")])
def test_trade_after_the_close_completes_the_session(last, reason):
    engine = Engine()
    engine.update_many(make_trades(WEEKDAYS[:1], "09:35", last))
    closing_record = engine.update(Tick("ABC", make_timestamp("16:00:02", WEEKDAYS[0]), 500))[-1]
    assert (closing_record.time, closing_record.at_close, closing_record.reason) == (
        make_timestamp("16:00", WEEKDAYS[0]),
        True,
        reason,
    )
    assert (closing_record.last_trade, closing_record.valid_until) == (
        make_timestamp(last, WEEKDAYS[0]),
        make_timestamp("09:37", WEEKDAYS[1]),
    )
    assert closing_record.price < 101 and engine.counts["outside_hours"] == 1


def test_far_ahead_weekend_timestamp_completes_no_bar():
    far_ahead_event = make_bar("12:00", 100, "2024-02-03")
    assert Engine().update_many([*VALID_BARS[:5], far_ahead_event, *VALID_BARS[5:]]) == Engine().update_many(VALID_BARS)
