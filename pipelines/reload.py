"""Sends tapes to Kafka: appends one, or replaces the days that it covers in a symbol's history."""

import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..consumers.jobs.record_decoder import EventRecordDecoder
from ..producers.files.errors import TapeError
from ..producers.files.options import MIN_TIMESTAMP, ProgressCallback
from ..producers.files.reader import Tape
from ..producers.files.side_files.inputs import drop_expired_events, interleave_side_events
from ..producers.files.spool import sort_by_time
from ..producers.kafka.publisher import MAX_EVENTS_PER_RECORD, DeliveryError, Publisher
from ..producers.kafka.replay_throttle import throttle_replay
from ..producers.kafka.topic_reader import TopicReader
from ..stream.calendar.calendars import Calendar
from ..stream.errors import VolstreamError
from ..stream.kafka.topics import OffsetRange
from ..stream.kafka.validation import (
    MAX_RELOAD_EVENTS,
    MAX_RELOAD_SECONDS,
    MAX_SECONDS_AHEAD,
    RELOAD_END_HEADER,
    RELOAD_HEADER,
)
from ..stream.runtime.metrics import MetricsServer, ProducerMetrics
from ..stream.runtime.progress import ProgressBarFactory
from ..stream.schema.event_batch import (
    ANNOUNCEMENT,
    CLOCK,
    DAILY,
    RESET,
    TICK,
    EventBatch,
    EventRow,
    slice_after_last_reset,
)
from ..stream.schema.events import Reset
from ..stream.times import BAR, DAY, SECOND, from_micros


class _PartitionEventReader:
    """Reads the events of `symbols` from `offset` on, skipping invalid records and unfinished reloads."""

    def __init__(self, reader: TopicReader, partition: int, symbols: Iterable[str], offset: int) -> None:
        self._reader, self._partition, self._offset = reader, partition, offset
        self._keys = set(map(str.encode, symbols))
        self._decoder = EventRecordDecoder(partition, len(reader.offset_ranges))

    def read_until(self, end: int, progress: ProgressCallback) -> Iterator[EventBatch]:
        offset_range, self._offset = OffsetRange(self._offset, end), end
        for records in self._reader.read_range(self._partition, offset_range):
            if symbol_records := [record for record in records if record.key in self._keys]:
                yield from self._decoder.decode_records(symbol_records).batches
            progress(records[-1].offset - offset_range.start, end - offset_range.start)


class LateBarsError(VolstreamError):
    """The tape has new or changed bars that are older than the symbol's watermark on the topic."""


@dataclass
class _PublishedTicks:
    """A symbol's watermark on the topic, and the hashes of its in-order ticks from `start_time` on."""

    start_time: int
    watermark: int = MIN_TIMESTAMP
    tick_hashes: list[np.ndarray] = field(default_factory=list)

    def add_rows(self, rows: np.ndarray) -> None:
        if RESET in rows["kind"]:
            self.watermark, self.tick_hashes, rows = MIN_TIMESTAMP, [], slice_after_last_reset(rows)
        rows = rows[np.isin(rows["kind"], (TICK, CLOCK))]
        watermarks = np.maximum.accumulate(np.append(self.watermark, rows["time"]))
        self.watermark = int(watermarks[-1])
        self.tick_hashes.append(_hash_ticks(rows[rows["time"] >= watermarks[1:].clip(self.start_time)]))


def publish_tape(
    tape: Tape,
    kafka: str,
    namespace: str,
    speed: float | None,
    serve_metrics: MetricsServer,
    show_progress: ProgressBarFactory,
) -> Publisher:
    """Append `tape` to the events topic at `speed` times real time, and return the closed publisher."""
    with TopicReader(kafka, namespace) as reader, show_progress("Checking the topic") as progress:
        _validate_backfill(tape, reader, progress)
    metrics = ProducerMetrics("tape")
    sent_count = 0
    with (
        serve_metrics(metrics),
        show_progress("Sending") as progress,
        Publisher(kafka, namespace, metrics=metrics) as publisher,
    ):
        for batch in throttle_replay(tape, speed, tape.start_time):
            publisher.send_batch(batch)
            sent_count += len(batch)
            progress(sent_count, tape.row_count)
    return publisher


def _validate_backfill(tape: Tape, reader: TopicReader, progress: ProgressCallback) -> None:
    """Raise `LateBarsError` if `tape` has late bars. Duplicates pass, so that an interrupted send can be rerun."""
    first_rows = {symbol: next(tape.iter_price_events(symbol, 1), None) for symbol in tape.symbols}
    # A recording that begins with a reset clears the symbol's history, so it cannot be late.
    start_times = {
        symbol: int(rows["time"][0])
        for symbol, rows in first_rows.items()
        if rows is not None and rows["kind"][0] != RESET
    }
    for partition, symbols in reader.group_by_partition(start_times).items():
        published_by_symbol = {symbol: _PublishedTicks(start_times[symbol]) for symbol in symbols}
        # An event's timestamp leads its append time by at most this margin, so earlier offsets are irrelevant.
        min_append_time = min(map(start_times.__getitem__, symbols)) - (MAX_SECONDS_AHEAD + MAX_RELOAD_SECONDS) * SECOND
        log_reader = _PartitionEventReader(
            reader, partition, symbols, reader.find_offset_at_time(partition, min_append_time // 1000)
        )
        for batch in log_reader.read_until(reader.offset_ranges[partition].end, progress):
            published_by_symbol[batch.symbol].add_rows(batch.rows)
        for symbol, published in published_by_symbol.items():
            if published.watermark >= published.start_time:
                _reject_late_ticks(tape, symbol, published)


def _reject_late_ticks(tape: Tape, symbol: str, published: _PublishedTicks) -> None:
    """Raise `LateBarsError` if `tape` has ticks behind the watermark that are not among the `published` ones."""
    known_hashes = np.sort(np.concatenate([[0], *published.tick_hashes]))
    late_count, first_late_time = 0, None
    for rows in tape.iter_price_events(symbol):
        # An unfinished tick exactly at the watermark is not late: trades can share a timestamp.
        old_ticks = rows[(rows["kind"] == TICK) & (rows["time"] < published.watermark + rows["finished"])]
        hashes = _hash_ticks(old_ticks)
        late_times = old_ticks["time"][known_hashes.take(np.searchsorted(known_hashes, hashes), mode="clip") != hashes]
        late_count += len(late_times)
        first_late_time = first_late_time or next(iter(late_times.tolist()), None)
    if first_late_time:
        raise LateBarsError(
            f"{symbol} has events up to {from_micros(published.watermark):%Y-%m-%d %H:%M} UTC, so {late_count:,} "
            f"new or changed rows of this tape, from {from_micros(first_late_time):%Y-%m-%d %H:%M} on, would be late. "
            "To put them into its history, use `volstream reload`. To replay them separately, give both produce "
            "and consume another --namespace"
        )


def _hash_ticks(rows: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each tick's time and prices."""
    hashes = rows["time"].copy()
    for name in ("price", "open", "high", "low"):
        hashes = hashes * 1_000_003 + np.nan_to_num(rows[name]).view(np.int64)
    return hashes


_PRICE_KINDS = (TICK, CLOCK, DAILY)


class ReloadError(VolstreamError):
    """The reload would discard history that Kafka no longer holds."""


class ReloadResult(NamedTuple):
    """The number of reloaded events that came from the tape and from the Kafka log."""

    symbol: str
    tape_event_count: int
    log_event_count: int


class _HistoryMerger:
    """Merges a tape's events with the logged events since the last reset that the tape does not replace."""

    def __init__(self, tape: Tape, forget_earlier: bool) -> None:
        if len(tape.symbols) > 1:
            raise TapeError(f"the tape has {len(tape.symbols):,} symbols; select one to reload with --symbol")
        _validate_event_count(tape.row_count)
        [self.symbol], empty = tape.symbols, np.empty(0, EventRow.dtype)
        self._calendar = tape.prices.calendars[self.symbol]
        rows = slice_after_last_reset(np.concatenate([empty, *tape.iter_price_events(self.symbol)]))
        is_price = np.isin(rows["kind"], _PRICE_KINDS)
        if TICK not in rows["kind"]:
            raise TapeError(f"no row is left to use. {tape.format_summary()}")
        self._prices = rows[is_price]
        self._side_events = np.concatenate([rows[~is_price], tape.get_side_events(self.symbol, MIN_TIMESTAMP)])
        self._replaced_ranges = _compute_session_ranges(
            self._prices["time"][self._prices["kind"] == TICK], self._calendar
        )
        self.start = int(self._replaced_ranges[0])
        self._discard_until = self.start if forget_earlier else MIN_TIMESTAMP
        self._log_chunks, self._log_row_count, self.has_reset = [empty], 0, False

    def add_log_rows(self, rows: np.ndarray) -> None:
        if RESET in rows["kind"]:
            self._log_chunks, self._log_row_count = self._log_chunks[:1], 0
            self.has_reset = True
            rows = slice_after_last_reset(rows)
        times = rows["time"]
        is_replaced = (np.searchsorted(self._replaced_ranges, times) % 2 == 1) | (times <= self._discard_until)
        self._log_chunks.append(rows[~(is_replaced & np.isin(rows["kind"], _PRICE_KINDS))])
        self._log_row_count += len(self._log_chunks[-1])
        _validate_event_count(self._log_row_count + len(self._prices))

    def merge_events(self) -> tuple[np.ndarray, int]:
        """Return the merged events in the order that the engine requires, and the number that came from the log."""
        log_rows = np.concatenate(self._log_chunks)
        is_price = np.isin(log_rows["kind"], _PRICE_KINDS)
        prices = sort_by_time(np.concatenate([self._prices, log_rows[is_price]]))
        first_tick_time = int(prices["time"][np.argmax(prices["kind"] == TICK)])
        tape_side_events = drop_expired_events(self._side_events, first_tick_time)
        log_side_events = drop_expired_events(self._drop_replaced_side_events(log_rows[~is_price]), first_tick_time)
        tape_side_events = tape_side_events[tape_side_events["time"] <= prices["time"][-1]]
        side_events = sort_by_time(np.concatenate([log_side_events, tape_side_events]))
        _, unique_indices = np.unique(side_events.view(f"V{EventRow.dtype.itemsize}"), return_index=True)
        side_events = side_events[np.sort(unique_indices)]
        (rows,) = interleave_side_events([prices], side_events, self._calendar)
        rows = np.concatenate([rows, side_events[len(rows) - len(prices) :]])
        _validate_event_count(len(rows))
        return rows, max(len(rows) - len(self._prices) - len(tape_side_events), 0)

    def _drop_replaced_side_events(self, logged: np.ndarray) -> np.ndarray:
        """Drop the `logged` events that lie within the time range of a side-file series of the same kind and key."""
        side_events = self._side_events[self._side_events["kind"] != ANNOUNCEMENT]
        for kind, key in np.unique(side_events[["kind", "key"]]).tolist():
            times = side_events["time"][(side_events["kind"] == kind) & (side_events["key"] == key)]
            is_within = (logged["time"] >= times.min()) & (logged["time"] <= times.max())
            logged = logged[~(is_within & (logged["kind"] == kind) & (logged["key"] == key))]
        return logged


def _compute_session_ranges(times: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Return the flattened (exclusive start, inclusive end) range that `times` covers in each session."""
    ends = np.unique(calendar.get_bar_ends(times))
    ends = ends[ends > 0]
    session_indices = np.searchsorted(calendar.sessions["close"], ends)
    is_first, is_last = np.diff(session_indices, prepend=-1) != 0, np.diff(session_indices, append=-1) != 0
    starts, sessions = ends[is_first] - BAR, calendar.sessions[session_indices[is_first]]
    # A trade exactly at the open belongs to the first bar, unless the previous session closes at that time.
    starts -= (starts == sessions["open"]) & (starts > calendar.sessions["close"][session_indices[is_first] - 1])
    return np.column_stack([starts, ends[is_last]]).ravel()


def reload_symbol(
    tape: Tape,
    kafka: str,
    namespace: str,
    *,
    tape_only: bool = False,
    forget_earlier: bool = False,
    progress: ProgressCallback = lambda done, total: None,
) -> ReloadResult:
    """Replace the days that `tape` covers in its symbol's history on Kafka.

    Workers apply a reload only when its last record arrives, so an interrupted reload changes nothing.
    """
    history, headers = _HistoryMerger(tape, forget_earlier), [(RELOAD_HEADER, secrets.token_hex(8).encode())]
    symbol = history.symbol
    with Publisher(kafka, namespace) as publisher, TopicReader(kafka, namespace) as reader:
        [partition] = reader.group_by_partition([symbol])
        log_reader = _PartitionEventReader(reader, partition, [symbol], reader.offset_ranges[partition].start)

        def read_log_until(end: int) -> None:
            for batch in () if tape_only else log_reader.read_until(end, progress):
                history.add_log_rows(batch.rows)

        read_log_until(reader.offset_ranges[partition].end)
        if reader.offset_ranges[partition].start and not (history.has_reset or tape_only or forget_earlier):
            raise ReloadError(
                f"Kafka no longer holds the start of its log, so what {symbol} learned before the tape "
                "cannot be learned again. Give a tape of all the history you need, and pass --forget-earlier"
            )
        deadline = time.monotonic() + MAX_RELOAD_SECONDS
        # Randomize the time: the engine treats a reset with the same time as the previous one as a duplicate.
        publisher.send_event(Reset(symbol, from_micros(history.start - secrets.randbelow(DAY))), headers)
        publisher.flush()
        # Workers buffer the live events that follow the reset, so the log is read only up to it.
        read_log_until(publisher.last_offset)
        rows, log_event_count = history.merge_events()
        batch = EventBatch(symbol, rows)
        for start in range(0, len(batch) - 1, MAX_EVENTS_PER_RECORD):
            publisher.send_batch(batch[start : min(start + MAX_EVENTS_PER_RECORD, len(batch) - 1)], headers)
            progress(start, len(batch))
        # Send the end marker only after the rest is acknowledged, or a lost record would leave a gap.
        publisher.flush()
        publisher.send_batch(batch[-1:], [*headers, (RELOAD_END_HEADER, b"")])
    if time.monotonic() > deadline:
        raise DeliveryError(f"the reload took over {MAX_RELOAD_SECONDS} s, so workers may drop it; run it again")
    return ReloadResult(symbol, len(rows) - log_event_count, log_event_count)


def _validate_event_count(event_count: int) -> None:
    if event_count >= MAX_RELOAD_EVENTS:
        raise TapeError(
            f"a reload takes under {MAX_RELOAD_EVENTS:,} events, and the tape with what Kafka holds has "
            f"{event_count:,} or more; use 5-minute bars, or --forget-earlier"
        )
