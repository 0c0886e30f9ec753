"""Corporate actions, rolls, auctions and retried side requests, from the fake vendors to the feed's events."""

from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest
import yfinance
from support.fake_vendors import (
    MINUTE,
    TOKEN,
    FakeMarket,
    FakeMassive,
    FakeResponse,
    FakeTimer,
    FakeTimerExpired,
    FakeYahoo,
    parse_ny_time,
)

from volstream import EngineSettings, VolstreamError
from volstream.producers.live.feed import FeedMetrics, LiveFeed
from volstream.producers.live.progress import FeedProgress
from volstream.producers.vendors.massive import Massive
from volstream.producers.vendors.yahoo import Yahoo
from volstream.stream.schema.events import Adjustment, Announcement, Implied, Tick
from volstream.stream.times import BAR, to_micros

EX_DATE, EX_DATE_START = "2024-11-22", parse_ny_time("2024-11-22 00:00")


class FeedRunner:
    """Runs a feed of `symbol` on a fake vendor. Each run resumes from the previous one, and appends to `events`."""

    def __init__(self, stack, server_type, symbol="ACME", markets=None):
        self.timer, self.market, self.symbol = FakeTimer(0), FakeMarket(), symbol
        self.server = stack.enter_context(server_type(self.timer, markets or {symbol: self.market}))
        source = Yahoo(self.server.create_session()) if server_type is FakeYahoo else Massive(self.server.url)
        self.source, self.progress, self.events = stack.enter_context(closing(source)), FeedProgress(), []
        self.source.history_days = 3

    def run_feed(self, start, end=None, symbols=None):
        """Run from `start` to `end` or, without `end`, until caught up."""
        self.timer.time = parse_ny_time(start)
        self.timer.end = parse_ny_time(end) if end else self.timer.time + 60 * MINUTE
        symbols = symbols or [self.symbol]
        feed = LiveFeed(symbols, EngineSettings(), self.source, once=not end, timer=self.timer)
        with suppress(FakeTimerExpired):
            for update in feed.iter_updates(dict.fromkeys(symbols, self.progress), FeedMetrics("test")):
                for batch in update:
                    self.events += batch.to_events()
                    self.progress = self.progress.advance_by_rows(batch.rows)

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    def get_adjustments(self):
        return [(event.kind, pytest.approx(event.factor)) for event in self.get_events(Adjustment)]

    def fail_requests(self, text, until, response):
        end_time = parse_ny_time(until)
        self.server.fault_injector = lambda request: text in request.path and request.time < end_time and response


@pytest.fixture
def create_runner(monkeypatch, tmp_path):
    monkeypatch.setenv("MASSIVE_API_KEY", TOKEN)
    yfinance.set_tz_cache_location(str(tmp_path))
    with ExitStack() as stack:
        yield lambda *arguments: FeedRunner(stack, *arguments)


def get_previous_close(market):
    return market.get_bars_between(0, EX_DATE_START)["price"][-1]


@pytest.mark.parametrize("status", [500, 429])
@pytest.mark.parametrize("path", ["splits", "dividends", "/1/day"])
@pytest.mark.parametrize("end", [None, "2024-11-22 10:20"])
def test_failed_side_request_loses_no_event(create_runner, path, status, end):
    runners = create_runner(FakeMassive), create_runner(FakeMassive)
    runners[1].fail_requests(path, "2024-11-22 10:04", FakeResponse(status))
    for runner in runners:
        runner.market.dividends = {EX_DATE: 5}
        runner.run_feed("2024-11-22 10:02", end)
    expected, actual = ([*runner.get_events(Tick), *runner.get_events(Adjustment)] for runner in runners)
    assert actual == expected and actual[0].daily and actual[-1].kind == "dividend"
    requests = runners[1].server.requests
    assert (
        sum("/5/minute" in request.path and request.time < parse_ny_time("2024-11-22 10:03") for request in requests)
        == 1
    )


def test_bars_resume_when_side_request_keeps_failing(create_runner):
    runner = create_runner(FakeMassive)
    runner.fail_requests("dividends", "2025-01-01", FakeResponse(500))
    runner.run_feed("2024-11-21 15:00", "2024-11-22 09:36")
    assert runner.progress.tick_time == parse_ny_time("2024-11-22 09:35")


def test_failed_index_history_is_merged_with_bar_history(create_runner):
    runner = create_runner(FakeMassive, "SPY")
    runner.server.markets["I:VIX"] = FakeMarket(seed=7).scale_prices(0.02)
    runner.fail_requests("I:VIX/", "2024-11-22 10:03", FakeResponse(500))
    runner.run_feed("2024-11-22 10:02")
    assert len(runner.get_events(Implied)) == sum(not tick.daily for tick in runner.get_events(Tick)) > 200


def test_failed_earnings_request_is_merged_with_bar_history(create_runner):
    runner = create_runner(FakeYahoo)
    runner.market.earnings = ["2024-11-21 07:00"]
    runner.fail_requests("earnings", "2024-11-22 10:03", FakeResponse(429))
    runner.run_feed("2024-11-22 10:02")
    assert [to_micros(event.at) for event in runner.get_events(Announcement)] == [parse_ny_time("2024-11-21 07:00")]


def test_rate_limited_index_pauses_bars_for_at_most_a_minute(create_runner):
    runner = create_runner(FakeMassive, "QQQ")
    runner.server.markets["I:VXN"] = FakeMarket(seed=7).scale_prices(0.02)
    limit_time, response = parse_ny_time("2024-11-22 10:05:05"), FakeResponse(429, "", [("Retry-After", 3600)])
    runner.server.fault_injector = lambda request: request.time == limit_time and response
    runner.run_feed("2024-11-22 10:02", "2024-11-22 10:08")
    assert [request.time for request in runner.server.requests if request.time > limit_time] == [limit_time + MINUTE]


@pytest.mark.parametrize("page_size", [50_000, 500])
def test_every_request_counts_against_rate_limit(create_runner, page_size):
    runner, symbols = create_runner(FakeMassive), ["A", "B", "C"]
    runner.server.markets, runner.server.max_page_size = dict.fromkeys(symbols, runner.market), page_size
    runner.source.requests_a_minute = 7
    runner.run_feed("2024-11-23 11:00", symbols=symbols)
    times = np.array([request.time for request in runner.server.requests])
    assert len(times) >= 12 and (times[7:] - times[:-7] >= MINUTE).all()


@pytest.mark.parametrize("is_restated", [False, True])
@pytest.mark.parametrize("has_restart", [False, True])
def test_split_published_after_first_bar_is_sent_once(create_runner, is_restated, has_restart):
    runner = create_runner(FakeMassive)
    runner.run_feed("2024-11-21 20:00")
    runner.market.scale_prices(1 / 4, 0 if is_restated else EX_DATE_START)
    runner.server.fault_injector = lambda request: runner.market.splits.update(
        {EX_DATE: 4} if request.time > parse_ny_time("2024-11-22 10:02") else {}
    )
    if has_restart:
        runner.run_feed("2024-11-22 09:41")
    runner.run_feed("2024-11-22 09:42", "2024-11-22 11:00" if has_restart else "2024-11-22 10:06")
    (event,) = runner.get_events(Adjustment)
    assert (event.kind, event.factor) == ("split", 0.25)
    assert parse_ny_time("2024-11-21 16:00") <= to_micros(event.at) < parse_ny_time("2024-11-22 09:35")


@pytest.mark.parametrize("has_previous_run", [False, True])
def test_stock_dividend_in_adjusted_bars_is_not_applied_twice(create_runner, has_previous_run):
    runner = create_runner(FakeMassive)
    first_price = runner.market.get_bars_between(EX_DATE_START, 1 << 62)["price"][0]
    runner.market.scale_prices(0.984 * get_previous_close(runner.market) / first_price, EX_DATE_START)
    if has_previous_run:
        runner.run_feed("2024-11-21 20:00")
    runner.market.scale_prices(1 / 1.03).splits = {EX_DATE: 1.03}
    runner.run_feed("2024-11-22 10:02")
    assert runner.get_adjustments() == [("split", 1 / 1.03)] * has_previous_run


@pytest.mark.parametrize(("dividend", "expected_amount"), [(0, 30), (2, 32), (32, 32)])
def test_yahoo_capital_gain_is_counted_once(create_runner, dividend, expected_amount):
    runner = create_runner(FakeYahoo)
    runner.market.dividends, runner.market.capital_gains = {EX_DATE: dividend}, {EX_DATE: 30}
    runner.run_feed("2024-11-22 10:02")
    assert runner.get_adjustments() == [("dividend", 1 - expected_amount / get_previous_close(runner.market))]


def test_yahoo_is_not_asked_for_rvx(create_runner):
    runner = create_runner(FakeYahoo, "IWM")
    runner.run_feed("2024-11-23 11:00")
    assert runner.progress.tick_time and not any("RVX" in request.path for request in runner.server.requests)


@pytest.mark.parametrize("has_restart", [False, True])
def test_continuous_future_follows_dated_contracts(create_runner, has_restart):
    december, march = (FakeMarket("2024-12-10", days=6, calendar="CMES") for _ in range(2))
    runner = create_runner(FakeYahoo, "ES=F", {"ESZ24.CME": december, "ESH25.CME": march.scale_prices(1.012)})
    if has_restart:
        runner.run_feed("2024-12-13 12:01")
        # Yahoo removes an expired contract.
        del runner.server.markets["ESZ24.CME"]
    runner.run_feed("2024-12-15 18:12" if has_restart else "2024-12-13 16:52", "2024-12-15 18:21")
    assert runner.get_adjustments() == [("roll", 1.012)]
    roll, ticks = runner.get_events(Adjustment)[0], runner.get_events(Tick)
    prices = [tick.price * (roll.factor if tick.time <= roll.at else 1) for tick in ticks]
    expected = march.get_bars_between(to_micros(ticks[0].time), parse_ny_time("2024-12-15 18:20"))
    np.testing.assert_allclose(prices, expected["price"])


def test_continuous_future_with_unknown_contracts_is_rejected(create_runner):
    with pytest.raises(VolstreamError, match="name a dated contract"):
        create_runner(FakeYahoo, "XX=F").run_feed("2024-11-23 11:00")


@pytest.mark.parametrize(
    ("day", "auction_minutes", "missing_bar_count", "has_auction"),
    [("2026-07-30", 0, 0, False), ("2026-08-04", 0, 3, True), ("2026-12-08", 10, 0, True)],
)
def test_indian_close_is_auction_price(create_runner, day, auction_minutes, missing_bar_count, has_auction):
    market = FakeMarket(day, days=1, calendar="XBOM")
    last_bar, auction_bar = market.ticks[-1].copy(), market.ticks[-1:].copy()
    auction_bar["time"] += auction_minutes * MINUTE + BAR
    auction_bar["price"] = 1234
    market.ticks = np.concatenate([market.ticks[: len(market.ticks) - missing_bar_count], auction_bar])
    runner = create_runner(FakeMassive, "ACME.NS", {"ACME.NS": market})
    runner.run_feed(f"{day} 12:00")
    tick = runner.get_events(Tick)[-1]
    assert (to_micros(tick.time), tick.price) == (last_bar["time"], 1234 if has_auction else last_bar["price"])
