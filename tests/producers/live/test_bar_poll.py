"""Each vendor's adapter with `BarPoll` and the poller, over HTTP, on a simulated clock."""

import threading
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import pairwise

import numpy as np
import pytest
import yfinance
from support.fake_vendors import (
    DROP_CONNECTION,
    MINUTE,
    TOKEN,
    FakeMarket,
    FakeMassive,
    FakeResponse,
    FakeTimer,
    FakeTimerExpired,
    FakeTradier,
    FakeYahoo,
    parse_ny_time,
)

from volstream.producers.live import Bar, BarSource
from volstream.producers.live.bar_poll import BarPoll
from volstream.producers.live.progress import FeedProgress
from volstream.producers.vendors.massive import Massive
from volstream.producers.vendors.poller import Poller
from volstream.producers.vendors.rate_limiter import RateLimiter
from volstream.producers.vendors.tradier import Tradier
from volstream.producers.vendors.yahoo import Yahoo, clear_yfinance_cache
from volstream.stream.calendar.calendars import get_calendar
from volstream.stream.schema.event_batch import CLOCK, TICK
from volstream.stream.times import BAR, DAY, SECOND, from_micros

VENDORS = ("yahoo", "massive", "tradier")
GRACE_PERIOD = 120 * SECOND


class PollingRun:
    """Polls a fake `vendor` from `start` to `end`, and records the events emitted and their send times."""

    def __init__(self, stack, vendor, start, end, delay=0, market=None):
        self.timer, self.market = FakeTimer(parse_ny_time(start), parse_ny_time(end)), market or FakeMarket()
        server_type, ticker = {
            "yahoo": (FakeYahoo, "^GSPC"),
            "massive": (FakeMassive, "I:SPX"),
            "tradier": (FakeTradier, "SPX"),
        }[vendor]
        self.server = stack.enter_context(server_type(self.timer, {ticker: self.market}, delay))
        if vendor == "yahoo":
            self.source = Yahoo(self.server.create_session())
        else:
            self.source = {"massive": Massive, "tradier": Tradier}[vendor](self.server.url)
        stack.callback(self.source.close)
        self.skipped_row_counts = Counter()

    def run_polls(self, symbols=("SPX",), calendar="XNYS", on_result=None):
        rate_limiter = RateLimiter(self.source.requests_a_minute)

        def count_skipped_rows(cause, row_count):
            self.skipped_row_counts[cause] += row_count

        self.polls = [
            BarPoll(symbol, get_calendar(calendar), self.source, rate_limiter, FeedProgress(), count_skipped_rows)
            for symbol in symbols
        ]
        sent_batches = []
        with suppress(FakeTimerExpired):
            for result in filter(None, Poller(self.timer).run_polls(self.polls)):
                sent_batches += [
                    (self.timer.get_time(), batch.rows) for batch in result.batches if batch.symbol == "SPX"
                ]
                if on_result:
                    on_result(result)
        if sent_batches:
            rows = np.concatenate([rows for _, rows in sent_batches])
            send_times = np.concatenate([[now] * len(rows) for now, rows in sent_batches])
            self.rows, self.send_times = rows, send_times
            self.ticks, self.tick_send_times = rows[rows["kind"] == TICK], send_times[rows["kind"] == TICK]
            self.clocks = rows[rows["kind"] == CLOCK]
        return self

    def assert_sent_all_until(self, last_time):
        """Assert that every bar up to `last_time` was sent once, in order, with final prices and before its clock."""
        expected = self.market.get_bars_between(0, parse_ny_time(last_time))
        for field in ("time", "open", "price"):
            np.testing.assert_array_equal(self.ticks[field], expected[field])
        previous_times = np.maximum.accumulate(self.rows["time"])[:-1]
        assert (self.rows["time"][1:] > previous_times)[self.rows["kind"][1:] == TICK].all()

    def assert_never_stale_from(self, first_time):
        """Assert that from `first_time` on, each event was sent before the previous bar's record expired."""
        times, rows = np.unique(self.rows["time"], return_index=True)
        for (time, row), (_, next_row) in pairwise(zip(times, rows, strict=True)):
            if time >= parse_ny_time(first_time):
                due_time = get_calendar("XNYS").get_next_bar_end(time) + self.rows["delay"][row] * SECOND
                assert self.send_times[next_row] <= due_time + GRACE_PERIOD, from_micros(int(time))


@pytest.fixture
def create_run(monkeypatch, tmp_path):
    monkeypatch.setenv("MASSIVE_API_KEY", TOKEN)
    monkeypatch.setenv("TRADIER_TOKEN", TOKEN)
    yfinance.set_tz_cache_location(str(tmp_path))
    with ExitStack() as stack:
        yield lambda *arguments, **options: PollingRun(stack, *arguments, **options)


@pytest.mark.parametrize("vendor", VENDORS)
def test_weekend_start_loads_history_then_sleeps_until_open(create_run, vendor):
    run = create_run(vendor, "2024-11-23 11:00", "2024-11-25 09:35").run_polls()
    run.assert_sent_all_until("2024-11-22 16:00")
    assert {request.time for request in run.server.requests} == {parse_ny_time("2024-11-23 11:00")}
    assert run.clocks["time"].tolist() == [parse_ny_time("2024-11-22 16:00")]


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("delay", [0, 15])
def test_bar_is_sent_once_with_final_prices_and_measured_delay(create_run, vendor, delay):
    run = create_run(vendor, "2024-11-21 15:02:40", "2024-11-22 10:31", delay * MINUTE).run_polls()
    run.assert_sent_all_until(f"2024-11-22 10:{30 - delay}")
    auction_delay = (vendor == "massive") * (run.ticks["time"] % DAY == parse_ny_time("2024-11-21 15:55") % DAY) * 300
    assert set(run.ticks["delay"] - auction_delay) == {delay * 60}
    run.assert_never_stale_from("2024-11-21 15:00")


@pytest.mark.parametrize("seconds", [40, 130, 430, 1210, 1800])
@pytest.mark.parametrize("start", ["2024-11-20 22:00", "2024-11-21 09:33", "2024-11-21 16:08"])
def test_unfinished_bar_is_never_sent_at_any_feed_delay(create_run, start, seconds):
    run = create_run("tradier", start, "2024-11-21 20:00", seconds * SECOND).run_polls()
    run.assert_sent_all_until("2024-11-21 16:00")
    if not start.endswith("16:08"):
        run.assert_never_stale_from("2024-11-21 09:50")


def test_stated_delay_needs_one_request_per_bar(create_run):
    run = create_run("tradier", "2024-11-21 09:00", "2024-11-21 20:00", 15 * MINUTE)
    run.source.delay = 900
    run.run_polls().assert_sent_all_until("2024-11-21 16:00")
    assert set((run.tick_send_times - run.ticks["time"])[-78:]) == {915 * SECOND}
    assert len(run.server.requests) <= 2 + 78 + 3


def test_measured_delay_returns_to_zero_when_feed_catches_up(create_run):
    run = create_run("tradier", "2024-11-21 10:00", "2024-11-21 12:01", 15 * MINUTE)
    run.run_polls(
        on_result=lambda _: (
            run.timer.get_time() > parse_ny_time("2024-11-21 11:00") and vars(run.server).update(delay=0)
        )
    )
    run.assert_sent_all_until("2024-11-21 12:00")
    assert run.ticks["delay"][-1] == 0


def test_end_of_day_delivery_loses_no_bars(create_run):
    run = create_run("massive", "2024-11-19 11:00", "2024-11-22 03:00")
    evenings = [parse_ny_time(f"2024-11-{day} {hour}:00") for day, hour in ((18, 20), (19, 20), (20, 23), (21, 19))]
    run.server.get_feed_time = lambda: max(time for time in evenings if time <= run.timer.get_time())
    run.run_polls().assert_sent_all_until("2024-11-21 16:00")
    assert run.ticks["delay"][-1] > 9 * 3600


@pytest.mark.parametrize("vendor", VENDORS)
def test_prolonged_rate_limit_backs_off_then_backfills_in_order(create_run, vendor):
    run = create_run(vendor, "2024-11-21 09:52", "2024-11-21 14:31")
    rate_limited_times = range(parse_ny_time("2024-11-21 10:02"), parse_ny_time("2024-11-21 14:00"))
    run.server.fault_injector = lambda request: (
        request.time in rate_limited_times and FakeResponse(429, "Too Many Requests")
    )
    run.run_polls().assert_sent_all_until("2024-11-21 14:30")
    attempt_times = sorted({request.time for request in run.server.requests if request.time in rate_limited_times})
    retry_intervals = np.diff(attempt_times)
    assert len(attempt_times) < 25 and (np.diff(retry_intervals) >= 0).all() and retry_intervals[-1] == 15 * MINUTE
    assert not any(time in rate_limited_times for time in run.send_times.tolist()), "a dead feed must go stale"


def test_retry_after_header_sets_next_request_time(create_run):
    run = create_run("massive", "2024-11-21 10:02", "2024-11-21 12:00")
    run.server.fault_injector = lambda _: (
        len(run.server.requests) == 1 and FakeResponse(429, "", [("Retry-After", 3600)])
    )
    assert run.run_polls().server.requests[1].time == parse_ny_time("2024-11-21 11:02")


FAULTS = [
    FakeResponse(500, "oops"),
    FakeResponse(200, "<html>Will be right back</html>"),
    FakeResponse(200, '{"results": [{"t": 17'),
    FakeResponse(200, {"series": None, "status": "OK"}),
    FakeResponse(401, "expired"),
    DROP_CONNECTION,
]


@pytest.mark.parametrize("vendor", VENDORS)
def test_outage_is_not_treated_as_absence_of_trades(create_run, vendor):
    run = create_run(vendor, "2024-11-21 09:52", "2024-11-21 11:31")
    outage_start = parse_ny_time("2024-11-21 10:02")
    faults = dict(enumerate(FAULTS))
    run.server.fault_injector = lambda request: faults.get((request.time - outage_start) // (12 * MINUTE))
    run.run_polls().assert_sent_all_until("2024-11-21 11:30")


@pytest.mark.parametrize("vendor", VENDORS)
def test_vendor_outage_at_startup_is_retried(create_run, vendor):
    run = create_run(vendor, "2024-11-23 11:00", "2024-11-23 12:00")
    run.server.fault_injector = lambda request: (
        request.time < parse_ny_time("2024-11-23 11:02") and FakeResponse(503, "<html>")
    )
    run.run_polls(on_result=lambda result: result.poll.has_failed_permanently and pytest.fail("permanent failure"))
    run.assert_sent_all_until("2024-11-22 16:00")


def test_halt_emits_timely_clock_events_through_session_close(create_run):
    market = FakeMarket()
    market.remove_bars(parse_ny_time("2024-11-22 12:05"), parse_ny_time("2024-11-22 12:30"))
    market.remove_bars(parse_ny_time("2024-11-22 16:00"), parse_ny_time("2024-11-22 16:00"))
    run = create_run("tradier", "2024-11-22 11:02", "2024-11-23 12:00", market=market).run_polls()
    run.assert_sent_all_until("2024-11-22 16:00")
    run.assert_never_stale_from("2024-11-22 11:00")
    assert run.clocks["time"].tolist() == list(
        range(parse_ny_time("2024-11-22 11:00"), parse_ny_time("2024-11-22 16:01"), BAR)
    )
    assert run.server.requests[-1].time < parse_ny_time("2024-11-22 16:03")


@pytest.mark.parametrize("vendor", VENDORS)
def test_half_day_has_42_bars_despite_extra_row_at_close(create_run, vendor):
    market = FakeMarket("2024-11-26", days=3)
    extra_bar = market.ticks[-1:].copy()
    extra_bar["time"] += BAR
    market.ticks = np.concatenate([market.ticks, extra_bar])
    run = create_run(vendor, "2024-11-29 12:40", "2024-11-30 12:00", market=market).run_polls()
    run.assert_sent_all_until("2024-11-29 13:00")
    assert (run.ticks["time"] > parse_ny_time("2024-11-29 00:00")).sum() == 42


def test_rows_without_price_are_skipped_and_counted(create_run):
    market = FakeMarket(days=1)
    market.ticks["price"][[5, 9]] = 0, -1
    run = create_run("tradier", "2024-11-04 09:41", "2024-11-04 18:00", market=market).run_polls()
    assert len(run.ticks) == 76 and run.skipped_row_counts["no_price"] == 2


@pytest.mark.parametrize("vendor", VENDORS)
def test_unknown_symbol_does_not_block_other_symbols(create_run, vendor):
    run = create_run(vendor, "2024-11-21 10:02", "2024-11-21 10:31").run_polls(["NOPE", "SPX"])
    run.assert_sent_all_until("2024-11-21 10:30")
    run.assert_never_stale_from("2024-11-21 10:00")
    assert [poll.has_failed_permanently for poll in run.polls] == [True, False]


def test_hung_request_does_not_block_other_symbols(create_run):
    run = create_run("tradier", "2024-11-23 10:00", "2024-11-23 10:00")
    has_responded, completion_order = threading.Event(), []
    run.server.fault_injector = lambda request: request.query["symbol"] == "SLOW" and not has_responded.wait(60)
    run.run_polls(
        ["SLOW", "SPX"], on_result=lambda result: (completion_order.append(result.poll.name), has_responded.set())
    )
    assert completion_order == ["SPX", "SLOW"]


def test_requests_stay_within_vendor_rate_limit(create_run):
    run = create_run("tradier", "2024-11-05 20:00", "2024-11-05 21:00")
    symbols = [f"S{index}" for index in range(70)]
    run.server.markets = dict.fromkeys(symbols, run.market)
    run.run_polls(symbols)
    times = np.sort([request.time for request in run.server.requests])
    assert len(times) == 2 * 70 and (times[120:] - times[:-120] >= MINUTE).all()


def test_massive_history_resumes_at_rate_limited_page(create_run):
    run = create_run("massive", "2024-11-23 11:00", "2024-11-23 12:00")
    run.server.max_page_size = 500
    requests = run.server.requests
    run.server.fault_injector = lambda request: (
        sum(previous.time > request.time - MINUTE for previous in requests) > 5 and FakeResponse(429)
    )
    run.run_polls().assert_sent_all_until("2024-11-22 16:00")


def test_bars_of_another_exchange_are_rejected_with_calendar_hint(create_run):
    run = create_run("massive", "2024-11-23 11:00", "2024-11-23 11:00", market=FakeMarket(calendar="XLON")).run_polls()
    assert run.polls[0].has_failed_permanently and "--calendar" in str(run.polls[0].error)


def test_custom_source_short_unordered_bars_are_aggregated_across_lunch_break(create_run):
    market = FakeMarket("2024-11-20", days=2, calendar="XHKG")
    run = create_run("tradier", "2024-11-20 22:02", "2024-11-21 09:00", market=market)

    class HalfBarSource(BarSource):
        def bars(self, symbol, start, end):
            for bar_start, open_price, high, low, close in list(market.iter_rows(0, 1 << 62, run.timer.get_time()))[
                ::-1
            ]:
                yield Bar(from_micros(bar_start + BAR // 2), None, None, low, close)
                yield Bar(from_micros(bar_start), open_price, high, None, open_price)

    run.source = HalfBarSource()
    run.run_polls(calendar="XHKG").assert_sent_all_until("2024-11-21 09:00")
    np.testing.assert_array_equal(run.ticks[["high", "low"]], market.ticks[["high", "low"]])


def test_yfinance_reuses_response_until_cache_is_cleared(create_run):
    server = create_run("yahoo", "2024-11-23 11:00", "2024-11-23 11:00").server
    session, request_counts = server.create_session(), []
    for prepare_cache in (clear_yfinance_cache, lambda: None, clear_yfinance_cache):
        prepare_cache()
        yfinance.Ticker("^GSPC", session).history(interval="5m", start="2024-11-21", end="2024-11-22")
        request_counts.append(sum("period1" in request.query for request in server.requests))
    assert request_counts == [1, 1, 2]
