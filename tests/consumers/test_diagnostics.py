"""Tests feed states, and the ratios and messages derived from a record."""

import math
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from volstream import Clock, Engine
from volstream.consumers.diagnostics import (
    attribute_volatility_change,
    compute_gap_to_expected,
    compute_realized_to_expected,
    describe_status,
    get_feed_state,
    get_last_trade_time,
    update_last_seen,
)
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.forecast import REASON_BY_DETAIL, REASONS


def simulate_day(calendar):
    """Return the records of Friday 2024-03-01, keyed by UTC time of day."""
    engine = Engine(calendar=calendar)
    records = engine.run(simulate_market(1, calendar=calendar, start="2024-03-01").batch).to_forecasts()
    return {f"{record.time:%H:%M}": record for record in records}


@pytest.mark.parametrize(
    ("calendar", "bar_time", "minutes_later", "expected"),
    [
        ("XNYS", "16:00", 0, "live"),
        ("XNYS", "16:00", 6, "live"),
        ("XNYS", "16:00", 8, "stale"),
        ("XNYS", "21:00", 0, "closed"),
        ("XNYS", "21:00", 48 * 60, "closed"),
        ("XNYS", "21:00", 66 * 60, "stale"),
        ("XSHG", "03:30", 1, "live"),
        ("XSHG", "03:30", 45, "closed"),
        ("XSHG", "03:30", 100, "stale"),
        ("24/7", "00:00", 1, "live"),
    ],
)
def test_feed_state_follows_calendar(calendar, bar_time, minutes_later, expected):
    record = simulate_day(calendar)[bar_time]
    assert get_feed_state(record, record.time + timedelta(minutes=minutes_later)) == expected


def test_halt_is_distinguished_from_stale_feed():
    engine = Engine()
    last = engine.run(simulate_market(1, start="2024-03-01").batch[:20]).to_forecasts()[-1]
    now = last.time + timedelta(minutes=15)
    renewed = engine.update(Clock("SIM", now))[-1]
    assert (get_feed_state(last, now), get_feed_state(renewed, now)) == ("stale", "halted")


def test_replay_state_lasts_only_while_old_bars_arrive():
    day, now = simulate_day("XNYS"), datetime(2025, 1, 1, tzinfo=UTC)
    first = update_last_seen(day["16:00"], None, now, 0)
    assert first.get_feed_state(now, 0) == "stale"
    assert update_last_seen(day["16:00"], first, now, 1).get_feed_state(now, 1) == "stale"
    fast, slow = (update_last_seen(day["16:05"], first, now, seconds) for seconds in (1, 300))
    assert [fast.get_feed_state(now, seconds) for seconds in (2, 30)] == ["replay", "stale"]
    assert [slow.get_feed_state(now, seconds) for seconds in (601, 700)] == ["replay", "stale"]


def test_late_feed_is_stale_not_replay():
    day = simulate_day("XNYS")
    now = day["16:20"].time
    first = update_last_seen(day["16:00"], None, now, 0)
    assert update_last_seen(day["16:05"], first, now, 300).get_feed_state(now, 300) == "stale"


def test_replay_ends_without_writer_and_burst_uses_minimum_timeout():
    day, now = simulate_day("XNYS"), datetime(2025, 1, 1, tzinfo=UTC)
    first = update_last_seen(day["16:00"], None, now, 0)
    assert update_last_seen(day["16:05"], first, now, 300).get_feed_state(now, 301, has_writer=False) == "stale"
    for bar_time, seconds in (("19:00", 200), ("16:05", 4000)):
        burst = update_last_seen(day[bar_time], first, now, seconds)
        assert [burst.get_feed_state(now, seconds + elapsed) for elapsed in (1, 6)] == ["replay", "stale"]


def test_long_grace_period_is_live_and_legacy_record_is_closed():
    day = simulate_day("XNYS")
    long_grace_record = replace(day["16:00"], valid_until=day["17:30"].time)
    assert get_feed_state(long_grace_record, day["16:30"].time) == "live"
    legacy_record = replace(day["21:00"], calendar=None, at_close=None, last_trade=None)
    assert (get_feed_state(legacy_record, legacy_record.time), get_last_trade_time(legacy_record)) == (
        "closed",
        legacy_record.time,
    )
    assert get_last_trade_time(replace(legacy_record, reason="no_trades")) is None


def test_overnight_return_is_compared_with_expected_gap():
    variances = {"rv_today": 1e-4, "rv_today_expected": 1e-4, "rv_today_total": 37e-4, "overnight_return": -0.06}
    record = replace(simulate_day("XNYS")["16:00"], **variances, rv_today_total_expected=5e-4)
    assert (compute_realized_to_expected(record), compute_gap_to_expected(record)) == pytest.approx(
        ((37 / 5) ** 0.5, 3)
    )
    legacy_record = replace(record, rv_today_total_expected=None)
    assert (compute_realized_to_expected(legacy_record), compute_gap_to_expected(legacy_record)) == (1, None)
    assert compute_realized_to_expected(replace(legacy_record, reason="no_trades")) is None


def test_attribution_sums_to_volatility_change():
    zero_changes = dict.fromkeys(("change_implied", "change_announcements", "change_calendar"), 0.0)
    record = replace(
        simulate_day("XNYS")["16:00"], vol_1d=0.3, change_gap=math.log(8), change_trading=math.log(0.5), **zero_changes
    )
    changes = attribute_volatility_change(record)
    assert sum(changes.values()) == pytest.approx(0.15)
    assert changes["The opening gap"] == pytest.approx(-3 * changes["Today's trading"])


def test_every_reason_and_detail_has_distinct_description():
    record = simulate_day("XNYS")["16:00"]
    descriptions = {
        describe_status(replace(record, reason=REASON_BY_DETAIL.get(cause, cause), detail=cause))
        for cause in (*REASONS, *REASON_BY_DETAIL)
    }
    assert len(descriptions - {None}) == len(REASONS) + len(REASON_BY_DETAIL)
