"""What `live` sends besides bars: indexes, daily history, earnings, adjustments and auctions."""

import threading

import numpy as np
import pytest
import yfinance
from support.fake_vendors import MINUTE, TOKEN, FakeMarket, FakeResponse, FakeTradier, FakeYahoo, parse_ny_time
from support.live_harness import SATURDAY, assert_same_forecasts, parse_new_york_time
from support.live_harness import harness as harness

import volstream
from volstream.producers.files.side_files.inputs import SideInputs
from volstream.producers.live import feed
from volstream.producers.vendors.errors import VendorError
from volstream.producers.vendors.tradier import Tradier
from volstream.producers.vendors.yahoo import Yahoo
from volstream.stream.schema.events import Adjustment, Announcement, Implied, Signal, Tick
from volstream.stream.times import BAR, SECOND, to_micros

RECORD_OPTIONS = {"record": "tape.jsonl"}
VENDOR_TICKERS = {"massive": ("I:SPX", "I:VIX"), "yahoo": ("^GSPC", "^VIX"), "tradier": ("SPX", "VIX")}


@pytest.fixture
def use_vendor(harness, tmp_path, monkeypatch):
    def switch_vendor(vendor):
        if vendor == "yahoo":
            yfinance.set_tz_cache_location(str(tmp_path))
            harness.vendor = harness.stack.enter_context(FakeYahoo(harness.timer, {}))
            harness.create_source = lambda: Yahoo(harness.vendor.create_session())
        elif vendor == "tradier":
            monkeypatch.setenv("TRADIER_TOKEN", TOKEN)
            harness.vendor = harness.stack.enter_context(FakeTradier(harness.timer, {}))
            harness.create_source = lambda: Tradier(harness.vendor.url)
        vix = FakeMarket("2024-10-21", days=30, seed=7).scale_prices(0.02)
        harness.vendor.markets = dict(
            zip(VENDOR_TICKERS[vendor], (harness.market, vix), strict=True), ACME=harness.market
        )
        return vix

    return switch_vendor


def get_recorded_events(harness, event_type):
    return [event for event in harness.read_recorded_events() if isinstance(event, event_type)]


@pytest.mark.parametrize("vendor", VENDOR_TICKERS)
def test_volatility_index_precedes_each_bar_and_recording_replays(harness, use_vendor, vendor):
    vix = use_vendor(vendor)
    harness.run_live("2024-11-22 15:42", "2024-11-22 16:10", indexes=True, history_days=2, **RECORD_OPTIONS)
    forecasts = harness.run_live("2024-11-25 09:47", "2024-11-25 09:56", indexes=True, history_days=4, **RECORD_OPTIONS)
    events = harness.read_recorded_events()
    bar_indices = [index for index, event in enumerate(events) if isinstance(event, Tick) and not event.daily]
    levels = vix.get_bars_between(to_micros(events[bar_indices[0]].time), parse_ny_time("2024-11-25 09:55"))
    assert [(events[index - 1].time, events[index - 1].tenor) for index in bar_indices] == [
        (events[index].time, "30d") for index in bar_indices
    ]
    assert [event.index for event in get_recorded_events(harness, Implied)] == (levels["price"] / 100).tolist()
    assert forecasts["index_30d"].iloc[-1] == levels["price"][-1] / 100
    assert_same_forecasts(volstream.replay(harness.directory / "tape.jsonl"), forecasts)


@pytest.mark.parametrize(
    "response", [FakeResponse(429, "", [("Retry-After", 3600)]), FakeResponse(403), FakeResponse(500)]
)
def test_failing_volatility_index_delays_no_later_bar(harness, response):
    harness.vendor.fault_injector = lambda request: "VIX" in request.path and response
    forecasts = harness.run_live("2024-11-22 10:00:30", "2024-11-22 10:21", indexes=True, history_days=1)
    assert forecasts["time"].iloc[-1] == parse_new_york_time("2024-11-22 10:20")
    request_times = [request.time for request in harness.vendor.requests if "SPX/range/5" in request.path]
    assert request_times[1:] == [parse_ny_time("2024-11-22 10:05") + bar * BAR + 15 * SECOND for bar in range(4)]
    assert len(harness.vendor.requests) <= 6 + 4 * 8


def test_hanging_volatility_index_times_out_at_startup(harness, monkeypatch):
    released = threading.Event()
    harness.vendor.fault_injector = lambda request: "VIX" in request.path and not released.wait(100)
    monkeypatch.setattr(feed, "_INPUT_TIMEOUT_AT_START", 0)
    try:
        forecasts = harness.run_live(SATURDAY, symbols=("SPX", "NDX"), indexes=True, history_days=2, once=True)
        assert set(forecasts["symbol"]) == {"SPX", "NDX"}
    finally:
        released.set()


def test_delayed_volatility_index_keeps_its_timestamp_and_final_value(harness, use_vendor):
    vix = use_vendor("massive")
    iter_undelayed_rows = vix.iter_rows
    vix.iter_rows = lambda first, last, now: iter_undelayed_rows(first, last, now - 15 * MINUTE)
    forecasts = harness.run_live("2024-11-22 10:02", "2024-11-22 10:31", indexes=True, history_days=1, **RECORD_OPTIONS)
    assert forecasts["time"].iloc[-1] == parse_new_york_time("2024-11-22 10:30")
    actual = [(to_micros(event.time), event.index) for event in get_recorded_events(harness, Implied)][-7:]
    expected = vix.get_bars_between(parse_ny_time("2024-11-22 09:45"), parse_ny_time("2024-11-22 10:15"))
    assert actual == [(time, price / 100) for time, price in expected[["time", "price"]].tolist()]


@pytest.mark.parametrize("vendor", VENDOR_TICKERS)
def test_daily_history_is_sent_once_before_first_bar(harness, use_vendor, vendor):
    use_vendor(vendor)
    harness.run_live("2024-11-22 12:00", history_days=3, **RECORD_OPTIONS)
    harness.run_live(SATURDAY, history_days=3, **RECORD_OPTIONS)
    ticks = get_recorded_events(harness, Tick)
    days = [tick for tick in ticks if tick.daily]
    assert days == ticks[:21] and ticks[21].time == parse_new_york_time("2024-11-19 12:10")
    last = harness.market.get_bars_between(parse_ny_time("2024-11-18 09:35"), parse_ny_time("2024-11-18 16:00"))
    prices = last["price"][-1], last["open"][0], last["high"].max(), last["low"].min()
    assert days[-1] == Tick("SPX", parse_new_york_time("2024-11-18 16:00"), *prices, finished=True, daily=True)


def test_bars_are_sent_when_daily_history_and_dividends_fail(harness, use_vendor, caplog):
    use_vendor("massive")
    harness.vendor.fault_injector = lambda request: "/5/minute" not in request.path and FakeResponse(403)
    assert len(harness.run_live(SATURDAY, symbols=("ACME",), history_days=3)) == 3 * 78 - 19
    assert "without daily bars" in caplog.text and "without corporate actions" in caplog.text


@pytest.mark.parametrize("vendor", ["massive", "yahoo"])
@pytest.mark.parametrize("restated", [False, True])
@pytest.mark.parametrize("previous_run_time", [None, "2024-11-20 12:01", "2024-11-21 20:00"])
def test_split_and_dividend_do_not_change_returns(harness, use_vendor, vendor, restated, previous_run_time):
    """This holds whether or not the vendor restates its history, and wherever a previous run stopped."""
    use_vendor(vendor)
    original_ticks, options = harness.market.ticks.copy(), {"symbols": ("ACME",), "history_days": 5, **RECORD_OPTIONS}
    if previous_run_time:
        harness.run_live(previous_run_time, **options)
    close = harness.market.get_bars_between(0, parse_ny_time("2024-11-22 16:00"))["price"][-1] / 4
    harness.market.splits, harness.market.dividends = {"2024-11-22": 4}, {"2024-11-25": close * 0.02}
    harness.market.scale_prices(1 / 4, 0 if restated else parse_ny_time("2024-11-22 00:00")).scale_prices(
        0.98, parse_ny_time("2024-11-25 00:00")
    )
    forecasts = harness.run_live("2024-11-25 09:31", "2024-11-25 09:41", **options)
    factor, prices = 1, {}
    for event in reversed(harness.read_recorded_events()):
        if isinstance(event, Adjustment):
            factor *= event.factor
            assert event.at < min(prices)
        elif isinstance(event, Tick) and not event.daily:
            prices[event.time] = event.price * factor
    expected = original_ticks["price"][np.isin(original_ticks["time"], list(map(to_micros, prices)))]
    np.testing.assert_allclose(list(prices.values())[::-1], expected * 0.98 / 4)
    assert forecasts["log_return"].abs().max() < 0.02 and "degraded" not in forecasts["status"].tolist()
    assert forecasts["overnight_return"].abs().max() < 0.015


def test_split_already_applied_by_vendor_is_not_reapplied(harness, use_vendor):
    use_vendor("massive")
    harness.market.scale_prices(1 / 4).splits = {"2024-11-22": 4}
    harness.run_live("2024-11-22 08:00", "2024-11-22 09:41", symbols=("ACME",), history_days=3, **RECORD_OPTIONS)
    assert not get_recorded_events(harness, Adjustment)


def test_yahoo_earnings_are_announced_and_cancelled_when_rescheduled(harness, use_vendor):
    use_vendor("yahoo")
    harness.market.earnings = ["2024-08-01 16:00", "2024-11-21 16:00", "2025-02-03 07:00"]

    def reschedule_earnings():
        harness.market.earnings[-1] = "2025-02-05 07:00"

    harness.run_live(
        SATURDAY, "2024-11-25 09:41", symbols=("ACME",), history_days=4, on_batch=reschedule_earnings, **RECORD_OPTIONS
    )
    assert [(event.at, event.cancelled) for event in get_recorded_events(harness, Announcement)] == [
        (parse_new_york_time("2024-11-21 16:05"), False),
        (parse_new_york_time("2025-02-03 07:00"), False),
        (parse_new_york_time("2025-02-03 07:00"), True),
        (parse_new_york_time("2025-02-05 07:00"), False),
    ]
    first_bar = next(event for event in harness.read_recorded_events() if isinstance(event, Tick) and not event.daily)
    assert harness.read_recorded_events().index(
        get_recorded_events(harness, Announcement)[0]
    ) < harness.read_recorded_events().index(first_bar)


@pytest.mark.parametrize(
    ("vendor", "has_earnings_dates", "expected_time"),
    [
        ("massive", True, "2024-12-04 09:00"),
        ("massive", False, "2024-12-05 09:00"),
        ("yahoo", False, "2024-12-04 07:00"),
    ],
)
def test_upcoming_earnings_come_from_best_source(harness, use_vendor, vendor, has_earnings_dates, expected_time):
    use_vendor(vendor)
    harness.market.earnings = ["2024-09-05 16:00", "2024-12-04 07:00"]
    harness.orats.tickers, harness.orats.has_earnings_dates = ("ACME",), has_earnings_dates
    harness.orats.earnings = {"2024-09-05": 1630, "2024-12-04": 900}
    harness.run_live("2024-11-22 10:02", "2024-11-22 10:11", ("ACME",), history_days=3, orats=TOKEN, **RECORD_OPTIONS)
    scheduled_times = set()
    for event in get_recorded_events(harness, Announcement):
        (scheduled_times.discard if event.cancelled else scheduled_times.add)(event.at)
    assert scheduled_times == {parse_new_york_time(expected_time)}


@pytest.mark.parametrize(
    ("symbol", "ticker", "calendar", "auction_delay_minutes", "field"),
    [("SPX", "I:SPX", "XNYS", 5, "price"), ("A", "A", "XNYS", 5, "open"), ("B.AX", "B.AX", "XASX", 15, "price")],
)
def test_close_uses_auction_price_and_arrives_before_record_is_stale(
    harness, symbol, ticker, calendar, auction_delay_minutes, field
):
    market = harness.vendor.markets[ticker] = FakeMarket("2024-11-20", days=2, calendar=calendar)
    auction = market.ticks[-1:].copy()
    close, auction["open"], auction["price"] = int(auction["time"][0]), 1001, 1002
    auction["time"] += auction_delay_minutes * MINUTE
    market.ticks = np.concatenate([market.ticks, auction])
    arrivals = {}

    def record_arrival():
        arrivals.setdefault(harness.session.engine.latest(symbol).time, harness.timer.get_time())

    start = "2024-11-21 15:42" if calendar == "XNYS" else "2024-11-20 23:42"
    forecasts = harness.run_live(start, "2024-11-21 16:30", (symbol,), on_batch=record_arrival)
    last, previous = forecasts.iloc[-1], forecasts.iloc[-2]
    assert (to_micros(last["time"]), last["price"]) == (close, auction[field][0])
    assert arrivals[last["time"]] <= to_micros(previous["valid_until"])


@pytest.mark.parametrize("vendor", ["massive", "tradier"])
def test_foreign_index_is_not_confused_with_us_fund_of_same_name(harness, use_vendor, vendor):
    use_vendor(vendor)
    with pytest.raises(VendorError, match="does not have the index DAX"):
        harness.run_live(SATURDAY, symbols=("DAX",))
    assert not harness.vendor.requests


def test_session_missing_from_calendar_is_reported_and_can_be_added(harness, caplog):
    extra_bars = harness.market.get_bars_between(parse_ny_time("2024-11-22 09:35"), parse_ny_time("2024-11-22 12:00"))
    extra_bars["time"] += parse_ny_time("2024-11-23 00:00") - parse_ny_time("2024-11-22 00:00")
    harness.market.ticks = np.sort(np.concatenate([harness.market.ticks, extra_bars]), order="time")
    harness.run_live("2024-11-25 10:01", state="other", history_days=4)
    assert "[sessions.XNYS]" in caplog.text
    harness.run_live("2024-11-22 20:00")
    settings = volstream.EngineSettings(sessions={"XNYS": {"2024-11-23": "09:30-12:00"}})
    forecasts = harness.run_live("2024-11-25 10:01", settings=settings).tail(37)
    assert forecasts["time"].dt.day.tolist() == [22] + [23] * 30 + [25] * 6
    assert forecasts["at_close"].iloc[30] and "degraded" not in forecasts["status"].tolist()


def test_side_files_are_merged_and_reloaded_on_change(harness, use_vendor, caplog):
    use_vendor("massive")
    harness.market.dividends = {"2024-11-22": 5}
    files = {
        "announcements": "time,kind\n2024-12-05T15:00Z,launch\n2020-01-01T15:00Z,launch\n",
        "adjustments": "time,factor\n2024-11-22,0.99\n",
        "signals": "time,name,value\n2024-11-22T15:00Z,mood,1\n",
    }
    edits = [
        ("10:06", "signals", "when it rains\n1\n"),
        ("10:11", "signals", files["signals"] + "2024-11-22T15:11Z,mood,2\n"),
        ("10:16", "announcements", "time,kind\n2024-12-06T15:00Z,launch\n"),
    ]
    paths = {name: harness.directory / f"{name}.csv" for name in files}
    for name, text in files.items():
        paths[name].write_text(text)

    def apply_due_edit():
        if edits and harness.timer.get_time() > parse_ny_time(f"2024-11-22 {edits[0][0]}"):
            _, name, text = edits.pop(0)
            paths[name].write_text(text)

    options = {"history_days": 2, "inputs": SideInputs(**paths), "on_batch": apply_due_edit, **RECORD_OPTIONS}
    forecasts = harness.run_live("2024-11-22 10:02", "2024-11-22 10:21", ("ACME",), **options)
    assert [(event.at.day, event.cancelled) for event in get_recorded_events(harness, Announcement)] == [
        (5, False),
        (5, True),
        (6, False),
    ]
    assert [event.factor for event in get_recorded_events(harness, Adjustment)] == [0.99]
    assert [event.value for event in get_recorded_events(harness, Signal)] == [1, 2]
    assert "their previous contents" in caplog.text
    assert_same_forecasts(volstream.replay(harness.directory / "tape.jsonl"), forecasts)


def test_restored_symbol_is_polled_on_its_saved_calendar(harness):
    harness.vendor.markets["ACME.L"] = harness.market
    harness.run_live("2024-11-22 10:02", symbols=("ACME.L",), settings=volstream.EngineSettings("XNYS"))
    forecasts = harness.run_live(SATURDAY, symbols=("ACME.L",))
    assert (forecasts["calendar"].iloc[-1], forecasts["time"].iloc[-1]) == (
        "XNYS",
        parse_new_york_time("2024-11-22 16:00"),
    )


@pytest.mark.parametrize(("symbol", "calendar", "bar_count"), [("IBOV", "BVMF", 84), ("KOSPI", "XKRX", 72)])
def test_session_ending_before_listed_close_has_ok_closing_bar(harness, use_vendor, symbol, calendar, bar_count):
    use_vendor("yahoo")
    market = FakeMarket("2024-06-10", days=15, calendar=calendar)
    market.ticks = market.ticks.reshape(15, -1)[:, :bar_count].ravel()
    harness.vendor.markets = {"^BVSP": market, "^KS11": market}
    last_day = harness.run_live("2024-06-29 12:00", symbols=(symbol,), history_days=30).tail(bar_count)
    assert to_micros(last_day["time"].iloc[-1]) == market.ticks["time"][-1]
    assert last_day["at_close"].tolist() == [False] * (bar_count - 1) + [True] and set(last_day["status"]) == {"ok"}
