"""Aggregates price rows into 5-minute bars, and finalizes them by watermark.

The bars do not depend on how records are batched. Times are microseconds since the Unix epoch.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.errors import EventError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetter
from ...stream.schema.events import Clock, Event, Tick
from ...stream.times import BAR, DAY, HOUR, MINUTE, SECOND, from_micros
from .mapping import RecordMapper

# A larger forward jump needs confirmation by the next trade, so one bad timestamp cannot make later trades late.
MAX_UNCONFIRMED_TIME_JUMP = HOUR
RANKS_PER_MICROSECOND = 1 << 16


# A trade with a larger lag is treated as backlog: its arrival time does not indicate the feed's current time.
MAX_LIVE_LAG = MINUTE
# A backlog is considered finished after this long without a record.
IDLE_TIMEOUT = 10 * SECOND
# In a backlog, the maximum difference between the Kafka timestamps of one bar's trades in different partitions.
MAX_PARTITION_SKEW = MINUTE
# Clock events would make the rest of a backlog late, so they are sent only while the feed's lag is below this.
MAX_LAG_FOR_CLOCKS = HOUR
MAX_HALT_DURATION = 7 * DAY


class BarBoundaries:
    """Maps a time to its 5-minute bar, inside or outside the trading hours of `calendar`."""

    def __init__(self, calendar: Calendar) -> None:
        sessions = calendar.sessions
        # A trade exactly at the open belongs to the session's first bar, unless the previous session closes then.
        edges = [sessions["open"] - 1, sessions["break_start"], sessions["break_end"] - 1, sessions["close"]]
        self._session_edges: list[int] = [0, *np.maximum.accumulate(np.column_stack(edges).ravel()).tolist(), 2**62]

    def find_bar(self, time: int) -> tuple[int, int]:
        """Return the (start, end) of the bar that contains `time`, with `start < time <= end`."""
        edge_index = bisect_left(self._session_edges, time)
        lower_edge, upper_edge = self._session_edges[edge_index - 1 : edge_index + 1]
        end = -(-max(time, lower_edge + 2) // BAR) * BAR
        return (lower_edge if end - BAR <= lower_edge + 1 else end - BAR), min(end, upper_edge)

    def find_last_bar_end(self, time: int) -> int:
        """Return the end of the last bar in trading hours that ends at or before `time`, or 0 if there is none."""
        start, _ = self.find_bar(time + 1)
        edge_index = bisect_left(self._session_edges, start)
        is_open = edge_index % 2 == 0
        if is_open:
            return start
        return self.find_last_bar_end(self._session_edges[edge_index - 1]) if start > self._session_edges[1] else 0


get_bar_boundaries = cache(BarBoundaries)


@dataclass(slots=True)
class OpenBar:
    """A bar that is still being aggregated.

    A rank orders trades by time, then by partition. `first_offsets` maps each partition to the offset of the bar's
    first record there. `close_deadlines` is the (wall time, Kafka timestamp) at which the wait for other partitions
    ends.
    """

    start: int
    end: int
    first_rank: float = inf
    last_rank: float = -inf
    open: float = 0
    high: float = 0
    low: float = inf
    close: float = 0
    first_offsets: dict[int, int] = field(default_factory=dict)
    close_deadlines: tuple[int, int] | None = None


_NO_BAR = OpenBar(0, 0)


@dataclass(slots=True)
class SymbolBars:
    """One symbol's open bars, keyed by end time, and its cursor in each partition.

    `last_sent_time` is the time of the last bar or clock event published, and `recovered_time` is its value when this
    bridge took over the symbol.
    """

    symbol: str
    boundaries: BarBoundaries
    recovered_time: int
    last_sent_time: int
    last_bar_end: int = 0
    partition: int = 0
    open_bars: dict[int, OpenBar] = field(default_factory=dict)
    cursors: list[PartitionCursor] = field(default_factory=list)


@dataclass(slots=True)
class PartitionCursor:
    """One symbol's read state in one partition.

    `received_time` is the wall time at which `last_record` was read. `unconfirmed_jump` is the (time, record) of a
    trade that is more than `MAX_UNCONFIRMED_TIME_JUMP` ahead of `max_event_time`.
    """

    symbol_bars: SymbolBars
    last_record: ConsumerRecord
    received_time: int = 0
    max_event_time: int = 0
    current_bar: OpenBar = field(default_factory=lambda: _NO_BAR)
    unconfirmed_jump: tuple[int, ConsumerRecord] | None = None


class BarAggregator:
    """Aggregates source records into open bars.

    `outcome_counts`, `dead_letters` and `max_event_time` accumulate until the caller resets them.
    """

    def __init__(
        self, mapper: RecordMapper, allowed_lateness: int, create_symbol_bars: Callable[[str], SymbolBars]
    ) -> None:
        self._mapper = mapper
        self._allowed_lateness = allowed_lateness
        self._create_symbol_bars = create_symbol_bars
        self._cursors_by_partition: dict[int, dict[str, PartitionCursor]] = defaultdict(dict)
        self.bars_by_symbol: dict[str, SymbolBars] = {}
        self.outcome_counts: Counter[str] = Counter()
        self.dead_letters: list[DeadLetter] = []
        self.max_event_time = 0

    def aggregate_records(self, partition: int, records: Iterable[ConsumerRecord], now: int) -> None:
        """Add the price rows of `records`, read from `partition` at wall time `now`, to their open bars."""
        cursors, map_record = self._cursors_by_partition[partition], self._mapper.map_record
        max_event_time, used_count = self.max_event_time, 0
        for record in records:
            rows, error = map_record(record, now)
            if error:
                self.dead_letters.append(DeadLetter(record, record.value, error, 1))
            elif not rows:
                self.outcome_counts["passed_over"] += 1
            for symbol, time, open_price, high, low, price in rows:
                cursor = cursors.get(symbol) or self._create_cursor(symbol, record)
                cursor.last_record, cursor.received_time, bar = record, now, cursor.current_bar
                if time > max_event_time:
                    max_event_time = time
                if not bar.start < time <= bar.end:
                    if not (bar := self._select_bar(cursor, time)):
                        continue
                elif time > cursor.max_event_time:
                    cursor.max_event_time = time
                used_count += 1
                rank = time * RANKS_PER_MICROSECOND + partition
                if rank >= bar.last_rank:
                    bar.last_rank, bar.close = rank, price
                if rank < bar.first_rank:
                    bar.first_rank, bar.open = rank, open_price
                if high > bar.high:
                    bar.high = high
                if low < bar.low:
                    bar.low = low
        self.max_event_time = max_event_time
        self.outcome_counts["used"] += used_count

    def pop_bar(self, symbol_bars: SymbolBars, end: int) -> OpenBar:
        """Remove and return the bar that ends at `end`. From then on, trades at or before `end` are late."""
        symbol_bars.last_sent_time = symbol_bars.last_bar_end = end
        return self._remove_bar(symbol_bars, end)

    def _remove_bar(self, symbol_bars: SymbolBars, end: int) -> OpenBar:
        for cursor in symbol_bars.cursors:
            if cursor.current_bar.end == end:
                cursor.current_bar = _NO_BAR
        return symbol_bars.open_bars.pop(end)

    def _create_cursor(self, symbol: str, record: ConsumerRecord) -> PartitionCursor:
        if symbol not in self.bars_by_symbol:
            self.bars_by_symbol[symbol] = self._create_symbol_bars(symbol)
        cursor = self._cursors_by_partition[record.partition][symbol] = PartitionCursor(
            self.bars_by_symbol[symbol], record
        )
        cursor.symbol_bars.cursors.append(cursor)
        cursor.symbol_bars.partition = record.partition
        return cursor

    def _select_bar(self, cursor: PartitionCursor, time: int) -> OpenBar | None:
        """Return the open bar for a trade at `time` that is outside `cursor.current_bar`, or None if it is late."""
        symbol_bars, record = cursor.symbol_bars, cursor.last_record
        start, end = symbol_bars.boundaries.find_bar(time)
        if (
            cursor.unconfirmed_jump
            and end > symbol_bars.last_sent_time
            and end + self._allowed_lateness >= cursor.max_event_time
        ):
            self._resolve_time_jump(cursor, time, *cursor.unconfirmed_jump)
        if end <= symbol_bars.last_sent_time or end + self._allowed_lateness < cursor.max_event_time:
            self.outcome_counts["already_sent" if end <= symbol_bars.recovered_time else "late"] += 1
            return None
        bar = symbol_bars.open_bars.get(end)
        if time > cursor.max_event_time + MAX_UNCONFIRMED_TIME_JUMP and not bar:
            cursor.unconfirmed_jump, cursor.current_bar = (time, record), _NO_BAR
        bar = bar or symbol_bars.open_bars.setdefault(end, OpenBar(start, end))
        if not cursor.unconfirmed_jump and cursor.max_event_time <= time <= cursor.received_time:
            cursor.max_event_time, cursor.current_bar = time, bar
        bar.first_offsets.setdefault(record.partition, record.offset)
        return bar

    def _resolve_time_jump(self, cursor: PartitionCursor, time: int, jump_time: int, record: ConsumerRecord) -> None:
        """Accept the jump to `jump_time`, or dead-letter its `record` if the next trade, at `time`, contradicts it."""
        cursor.unconfirmed_jump = None
        _, end = cursor.symbol_bars.boundaries.find_bar(jump_time)
        bar = cursor.symbol_bars.open_bars.get(end)
        if time < jump_time - MAX_UNCONFIRMED_TIME_JUMP and bar and bar.first_rank == bar.last_rank:
            self._remove_bar(cursor.symbol_bars, end)
            error = EventError("future", "the record's time is over an hour ahead of the previous and next trades")
            self.dead_letters.append(DeadLetter(record, record.value, error, 1))
            self.outcome_counts["used"] -= 1
        else:
            cursor.max_event_time = max(cursor.max_event_time, jump_time)


class ReadWatermark(NamedTuple):
    """How far the source topic has been consumed.

    Every record that existed at `wall_time`, or whose Kafka timestamp is before `record_timestamp`, has been read.
    """

    wall_time: int
    record_timestamp: int


@dataclass
class BarFinalizer:
    """Decides when open bars are complete, and emits clock events for symbols without trades.

    `feed_delay` is how far the feed runs behind the market. While `is_keyed_by_symbol` is true, each symbol is in one
    partition, so a bar does not wait for the others.
    """

    aggregator: BarAggregator
    allowed_lateness: int
    feed_delay: int
    is_keyed_by_symbol: bool
    _max_event_time: int = 0
    _last_received_time: int = 0
    _last_active_time: int = 0

    def record_activity(self, now: int, has_topic_grown: bool) -> None:
        """Update the feed's lag and last active time from the records aggregated since the previous call."""
        if self.aggregator.max_event_time:
            self._max_event_time, self._last_received_time = min(self.aggregator.max_event_time, now), now
            self.aggregator.max_event_time = 0
        lag = self._last_received_time - self._max_event_time
        if (
            self._last_received_time
            and (has_topic_grown or self._last_received_time == now)
            and lag < self.feed_delay + MAX_LAG_FOR_CLOCKS
        ):
            self._last_active_time = max(self._last_active_time, now - max(lag, self.feed_delay))

    def finalize_bars(
        self, now: int, watermark: ReadWatermark, is_final: bool
    ) -> Iterator[tuple[SymbolBars, list[Event]]]:
        """Yield each symbol's completed bars and clock events. `is_final` means that no more backlog will arrive."""
        delay_seconds = self.feed_delay / SECOND
        for symbol_bars in self.aggregator.bars_by_symbol.values():
            self.is_keyed_by_symbol = self.is_keyed_by_symbol and len(symbol_bars.cursors) <= 1
            events: list[Event] = []
            for end in self._find_complete_bar_ends(symbol_bars, now, watermark, is_final):
                events.append(_build_tick(symbol_bars.symbol, self.aggregator.pop_bar(symbol_bars, end), delay_seconds))
            if end := self._find_clock_time(symbol_bars, watermark):
                symbol_bars.last_sent_time = end
                events.append(Clock(symbol_bars.symbol, from_micros(end), delay_seconds))
            if events:
                yield symbol_bars, events

    def is_overdue(self, bar: OpenBar, wall_time: int) -> bool:
        return bar.end + self.allowed_lateness + self.feed_delay <= wall_time

    def _find_complete_bar_ends(
        self, symbol_bars: SymbolBars, now: int, watermark: ReadWatermark, is_final: bool
    ) -> list[int]:
        if not symbol_bars.open_bars:
            return []
        leading_cursor = max(symbol_bars.cursors, key=lambda cursor: cursor.max_event_time)
        last_active_cursor = max(symbol_bars.cursors, key=lambda cursor: cursor.received_time)
        feed_time = (
            watermark.wall_time - self.feed_delay
            if is_final
            else self._estimate_symbol_time(last_active_cursor, watermark.wall_time)
        )
        complete_until = feed_time - self.allowed_lateness
        for end, bar in symbol_bars.open_bars.items():
            if not bar.close_deadlines and end + self.allowed_lateness < leading_cursor.max_event_time:
                bar.close_deadlines = (
                    now + self.allowed_lateness,
                    leading_cursor.last_record.timestamp * 1000 + MAX_PARTITION_SKEW,
                )
            if bar.close_deadlines and (
                self.is_keyed_by_symbol
                or watermark.wall_time >= bar.close_deadlines[0]
                or watermark.record_timestamp > bar.close_deadlines[1]
            ):
                complete_until = max(complete_until, end)
        return sorted(end for end in symbol_bars.open_bars if end <= complete_until)

    def _estimate_symbol_time(self, cursor: PartitionCursor, wall_time: int) -> int:
        """Estimate the event time that the symbol's feed has reached at `wall_time`; 0 while a backlog is arriving."""
        lag = cursor.received_time - (cursor.unconfirmed_jump[0] if cursor.unconfirmed_jump else cursor.max_event_time)
        if lag <= self.feed_delay + MAX_LIVE_LAG:
            return wall_time - max(lag, self.feed_delay)
        return self._estimate_feed_time(wall_time) if wall_time >= cursor.received_time + IDLE_TIMEOUT else 0

    def _estimate_feed_time(self, wall_time: int) -> int:
        """Estimate the event time that the feed as a whole has reached at `wall_time`."""
        lag = self._last_received_time - self._max_event_time
        has_backlog_ended = (
            lag > self.feed_delay + MAX_LIVE_LAG and wall_time >= self._last_received_time + IDLE_TIMEOUT
        )
        return wall_time - (self.feed_delay if has_backlog_ended else max(lag, self.feed_delay))

    def _find_clock_time(self, symbol_bars: SymbolBars, watermark: ReadWatermark) -> int:
        """Return the end of the last bar in which the feed was active but the symbol had no trade; 0 if none is due."""
        is_trading = symbol_bars.last_sent_time + BAR in symbol_bars.open_bars
        is_delisted = symbol_bars.last_bar_end < self._last_active_time - MAX_HALT_DURATION
        if is_trading or is_delisted or symbol_bars.last_sent_time >= self._last_active_time:
            return 0
        time = min(
            self._estimate_feed_time(watermark.wall_time) - self.allowed_lateness,
            symbol_bars.boundaries.find_bar(self._last_active_time)[1],
        )
        end = symbol_bars.boundaries.find_last_bar_end(max(time, 1))
        is_idle = all(end < open_bar_end for open_bar_end in symbol_bars.open_bars) and all(
            watermark.wall_time >= cursor.received_time + IDLE_TIMEOUT for cursor in symbol_bars.cursors
        )
        return end if end > symbol_bars.last_sent_time and is_idle else 0


def _build_tick(symbol: str, bar: OpenBar, delay_seconds: float) -> Tick:
    """Convert `bar` to a tick. A single price at the bar's end is a close-only feed, so it gets no open or range."""
    if bar.first_rank == bar.last_rank >= (bar.end - 1) * RANKS_PER_MICROSECOND and bar.high == bar.low:
        return Tick(symbol, from_micros(bar.end), bar.close, finished=True, delay=delay_seconds)
    return Tick(symbol, from_micros(bar.end), bar.close, bar.open, bar.high, bar.low, delay=delay_seconds)
