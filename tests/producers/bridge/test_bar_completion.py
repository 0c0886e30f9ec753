"""Bar finalization in the bridge, on a simulated wall clock. Times are seconds after the open."""

import json

import numpy as np
import pytest
from support.source_topic import SESSION_OPEN

from volstream import EngineSettings
from volstream.producers.bridge.aggregation import BarAggregator, BarBoundaries, BarFinalizer, ReadWatermark, SymbolBars
from volstream.producers.bridge.mapping import FeedFormat, RecordMapper
from volstream.stream.kafka.batches import ConsumerRecord
from volstream.stream.schema.events import Clock
from volstream.stream.times import BAR, DAY, SECOND, to_micros

NEXT_WEEK = 7 * 86_400


def to_epoch_micros(seconds):
    return SESSION_OPEN.value // 1000 + round(seconds * SECOND)


class FeedHarness:
    """An aggregator and a finalizer with two seconds of allowed lateness."""

    def __init__(self, keyed=True, delay=0):
        boundaries = BarBoundaries(EngineSettings().get_symbol_calendar("A"))
        self.aggregator = BarAggregator(
            RecordMapper(FeedFormat()), 2 * SECOND, lambda name: SymbolBars(name, boundaries, 0, 0)
        )
        self.finalizer = BarFinalizer(self.aggregator, 2 * SECOND, delay * SECOND, keyed)

    def add_trade(self, symbol, time, price=1, received_at=None, partition=0):
        now = to_epoch_micros(time + 0.05 if received_at is None else received_at)
        value = json.dumps({"symbol": symbol, "time": to_epoch_micros(time), "price": price}).encode()
        self.aggregator.aggregate_records(
            partition, [ConsumerRecord("firm", partition, 0, now // 1000, None, value, (), 0)], now
        )
        self.finalizer.record_activity(now, has_topic_grown=True)

    def finalize_events(self, now, watermark_time=None, final=False):
        watermark = ReadWatermark(to_epoch_micros(now if watermark_time is None else watermark_time), 0)
        return [
            (
                event.symbol,
                (to_micros(event.time) - to_epoch_micros(0)) / SECOND,
                "clock" if isinstance(event, Clock) else event.price,
            )
            for _, events in self.finalizer.finalize_bars(to_epoch_micros(now), watermark, final)
            for event in events
        ]


@pytest.mark.parametrize("name", ["XNYS", "XTKS", "XTAE", "24/7", "FX"])
def test_bar_boundaries_match_calendar_bar_ends(name):
    calendar = EngineSettings(calendar=name).get_symbol_calendar("A")
    boundaries, grid = BarBoundaries(calendar), to_epoch_micros(0) + np.arange(0, 8 * DAY, BAR)
    times = np.concatenate([grid - 1, grid, grid + 1, grid + BAR // 2])
    for time, expected in zip(times.tolist(), calendar.get_bar_ends(times).tolist(), strict=True):
        start, end = boundaries.find_bar(time)
        assert start < time <= end <= start + BAR + 1
        assert boundaries.find_bar(start + 1) == (start, end)
        assert end == expected or expected == calendar.get_bar_ends(np.array([end]))[0] == -1
    for time in times[::37].tolist():
        assert boundaries.find_last_bar_end(time) == calendar.get_last_bar_end(time)


def test_bar_accepts_out_of_order_trades_until_wall_time_deadline():
    feed = FeedHarness()
    feed.add_trade("A", 290, 1)
    feed.add_trade("A", 300.5, 9)
    feed.add_trade("A", 299.9, 2, received_at=301)
    assert feed.finalize_events(301.9) == []
    assert feed.finalize_events(302.6, watermark_time=301) == []
    assert feed.finalize_events(302.6) == [("A", 300, 2)]
    feed.add_trade("A", 299.95, 3, received_at=303)
    assert feed.aggregator.outcome_counts == {"used": 3, "late": 1}


def test_halted_symbol_gets_clock_events_but_idle_feed_does_not():
    feed = FeedHarness()
    for symbol, time in ("A", 10), ("B", 20), ("B", 310):
        feed.add_trade(symbol, time)
    assert feed.finalize_events(311) == [("A", 300, 1), ("B", 300, 1)]
    assert feed.finalize_events(603) == [("A", 600, "clock"), ("B", 600, 1)]
    assert feed.finalize_events(903) == feed.finalize_events(2000) == []
    feed.add_trade("B", 2010)
    assert feed.finalize_events(2103) == [("A", 2100, "clock"), ("B", 2100, 1)]


def test_delayed_feed_loses_no_trades():
    for delay in 0, 900:
        feed = FeedHarness(delay=delay)
        feed.add_trade("THIN", 1, received_at=901)
        for time in range(2, 300, 60 if delay else 3):
            feed.add_trade("BUSY", time, received_at=time + 900)
            assert feed.finalize_events(time + (959 if delay else 902)) == []
        feed.add_trade("THIN", 299, 2, received_at=1199)
        assert feed.finalize_events(1210) == [("THIN", 300, 2), ("BUSY", 300, 1)]


def test_backlog_ordered_by_symbol_yields_bars_without_clock_events():
    feed, sent_events = FeedHarness(), []
    for arrival_time, (symbol, time) in enumerate(
        [("B", 10), ("A", 10), ("A", 310), ("A", 610), ("B", 20), ("B", 310)]
    ):
        feed.add_trade(symbol, time, time, received_at=NEXT_WEEK + arrival_time)
        sent_events += feed.finalize_events(NEXT_WEEK + arrival_time)
    assert sent_events == [("A", 300, 10), ("A", 600, 310), ("B", 300, 20)]
    assert feed.finalize_events(NEXT_WEEK + 16) == [("B", 600, 310), ("A", 900, 610)]
    assert feed.finalize_events(NEXT_WEEK + 1000) == []


def test_unkeyed_symbol_waits_for_all_partitions():
    feed = FeedHarness(keyed=False)
    for time in 10, 310, 610:
        feed.add_trade("A", time, received_at=NEXT_WEEK)
    assert feed.finalize_events(NEXT_WEEK + 5, watermark_time=NEXT_WEEK - 1) == []
    feed.add_trade("A", 20, 2, received_at=NEXT_WEEK + 6, partition=1)
    assert feed.finalize_events(NEXT_WEEK + 8) == [("A", 300, 2), ("A", 600, 1)]


def test_single_future_timestamp_does_not_make_later_trades_late():
    history, live = FeedHarness(), FeedHarness()
    for time in 10, 86_400, 20, 310:
        history.add_trade("A", time, time, received_at=NEXT_WEEK)
    assert history.finalize_events(NEXT_WEEK, final=True) == [("A", 300, 20), ("A", 600, 310)]
    assert [letter.error.cause for letter in history.aggregator.dead_letters] == ["future"]
    for time, arrival_time in (100, 100), (350, 101), (102, 102):
        live.add_trade("A", time, time, received_at=arrival_time)
        assert live.finalize_events(arrival_time) == []
    assert live.finalize_events(303) == [("A", 300, 102)]


def test_opening_trade_is_separate_from_premarket_trades():
    feed = FeedHarness()
    feed.add_trade("A", -5, 1)
    feed.add_trade("A", 0, 2)
    assert feed.finalize_events(400) == [("A", -1e-6, 1), ("A", 300, 2)]
