"""A test harness that runs `live` through simulated days."""

from contextlib import ExitStack, closing, suppress

import pandas as pd
import pytest
from support.fake_orats import FakeOrats
from support.fake_vendors import TOKEN, FakeMarket, FakeMassive, FakeTimer, FakeTimerExpired, parse_ny_time

from volstream.pipelines.book_options import BookOptions
from volstream.pipelines.live.portfolio import LivePortfolios, watch_positions_file
from volstream.pipelines.live.session import LiveSession
from volstream.pipelines.live.state_store import LiveStateStore
from volstream.producers.files.options import TapeOptions
from volstream.producers.live.feed import LiveFeed
from volstream.producers.live.input_polls import InputFilePoll
from volstream.producers.live.recorder import TapeRecorder
from volstream.producers.live.warm_up import read_warm_up_tapes
from volstream.producers.vendors.massive import Massive
from volstream.producers.vendors.orats.client import OratsClient
from volstream.producers.vendors.orats.feed import OratsFeed
from volstream.stream.schema.events import decode_events
from volstream.stream.schema.tables import build_forecast_table
from volstream.stream.settings import EngineSettings
from volstream.stream.times import from_micros

SATURDAY = "2024-11-23 11:00"


class LiveSessionHarness:
    """Runs `LiveSession` on a fake timer, against fake vendor and ORATS servers."""

    def __init__(self, stack, directory):
        self.stack, self.directory, self.timer = stack, directory, FakeTimer(0)
        self.market = FakeMarket("2024-10-21", days=30)
        markets = {"I:SPX": self.market, "I:NDX": FakeMarket("2024-10-21", days=30, seed=2)}
        self.vendor = stack.enter_context(FakeMassive(self.timer, markets))
        self.create_source = lambda: Massive(self.vendor.url)
        self.book_options = BookOptions()
        self.orats = stack.enter_context(FakeOrats(self.timer))

    def run_live(self, start, end=None, symbols=("SPX",), *, on_batch=None, record=None, state="state", **options):
        """Run a session from `start` to `end` (New York time), and return its forecasts, the saved ones first."""
        self.timer.time, self.timer.end = parse_ny_time(start), parse_ny_time(end or start)
        with ExitStack() as stack, suppress(FakeTimerExpired):
            feed = self._create_feed(stack, symbols, options)
            state_store = stack.enter_context(closing(LiveStateStore(self.directory / state)))
            recorder = record and stack.enter_context(closing(TapeRecorder(self.directory / record)))
            if path := options.get("books"):
                self.portfolio_updates = []
                start_over = options.get("start_over", False)
                options["books"] = LivePortfolios(
                    watch_positions_file(path, self.book_options),
                    self.book_options,
                    feed.settings,
                    state_store,
                    start_over,
                    self.portfolio_updates.append,
                )
            self.session = LiveSession(feed, state_store, recorder=recorder, **options)
            batches = []
            for batch in stack.enter_context(closing(self.session.run())):
                batches += [batch] if batch else []
                if on_batch:
                    on_batch()
        return build_forecast_table(batches).to_pandas()

    def _create_feed(self, stack, symbols, options):
        source = stack.enter_context(closing(self.create_source()))
        source.history_days = options.pop("history_days", 8)
        orats = None
        if token := options.pop("orats", None):
            client = stack.enter_context(closing(OratsClient(token, self.orats.url, self.timer)))
            orats = OratsFeed(client, "cores", 20_000)
        settings = options.pop("settings", EngineSettings())
        warm_ups = read_warm_up_tapes(options.pop("warm_up", ()), symbols, TapeOptions(), settings)
        feed = LiveFeed(symbols, settings, source, orats, warm_ups, options.pop("once", False), self.timer)
        feed.polls_volatility_indexes = options.pop("indexes", False)
        if inputs := options.pop("inputs", None):
            feed.input_file_poll = InputFilePoll(inputs, symbols, settings, TapeOptions())
        return feed

    def read_recorded_events(self, name="tape.jsonl"):
        return [event for line in (self.directory / name).read_bytes().splitlines() for event in decode_events(line)]

    def write_fund_tape(self, until, scale=0.1):
        """Write the index's bars up to `until`, multiplied by `scale`, as a tape of SPY. Return its path."""
        bars = self.market.get_bars_between(0, parse_ny_time(until))
        prices = {name: bars[name] * scale for name in ("open", "high", "low", "price")}
        path = self.directory / "fund.parquet"
        times = pd.to_datetime(bars["time"], unit="us", utc=True)
        pd.DataFrame({"symbol": "SPY", "time": times, **prices}).to_parquet(path)
        return str(path)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setenv("MASSIVE_API_KEY", TOKEN)
    monkeypatch.setattr("volstream.stream.runtime.files.DEBOUNCE_SECONDS", 0)
    with ExitStack() as stack:
        yield LiveSessionHarness(stack, tmp_path)


def assert_same_forecasts(actual, expected):
    actual, expected = (
        frame.drop_duplicates().sort_values(["symbol", "time"], ignore_index=True) for frame in (actual, expected)
    )
    pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_dtype=False)


def parse_new_york_time(text):
    return from_micros(parse_ny_time(text))
