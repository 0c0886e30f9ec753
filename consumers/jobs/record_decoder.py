"""Decodes one partition's Kafka records into a batch of events for each symbol, applying reloads atomically.

A reload's records are buffered until its last record arrives. Live events meanwhile update the old state,
and are buffered for replay after the reload. Otherwise one live tick would make the rest of the reload late.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...stream.errors import EventError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetter
from ...stream.kafka.validation import (
    MAX_RELOAD_EVENTS,
    MAX_RELOAD_SECONDS,
    RELOAD_END_HEADER,
    RELOAD_HEADER,
    compute_max_event_time,
    validate_record,
)
from ...stream.schema.event_batch import EventBatch, EventRow, pack_event, pack_event_at
from ...stream.schema.events import DECODE_ERRORS, MAX_RECORD_BYTES, Event, Reset, decode_event_without_symbol_check
from ...stream.times import to_micros

logger = logging.getLogger("volstream.worker")


@dataclass
class _PendingReload:
    """The buffered rows of one symbol's reload, and of the live events that arrived during it."""

    id: bytes
    deadline_ms: int
    event_count: int = 0
    reload_rows: list[bytes] = field(default_factory=list)
    live_rows: list[bytes] = field(default_factory=list)


class ReloadBuffer:
    """Buffers reloads until they complete.

    The symbols in `in_progress` must not be saved, because their states do not include the buffered events.
    """

    def __init__(self) -> None:
        self.in_progress: dict[str, _PendingReload] = {}
        self._dropped_event_count = 0

    def add_record(self, record: ConsumerRecord, events: list[Event]) -> list[bytes]:
        """Buffer the `events` of `record` if needed, and return the packed rows that the engine should run now."""
        symbol, packed_rows = events[0].symbol, b"".join(map(pack_event, events))
        headers = dict(record.headers)
        reload_id = headers.get(RELOAD_HEADER)
        reload = self.in_progress.get(symbol)
        if reload_id and isinstance(events[0], Reset) and not (reload and reload.id == reload_id):
            self._drop_reload(symbol)
            reload = self.in_progress[symbol] = _PendingReload(reload_id, record.timestamp + MAX_RELOAD_SECONDS * 1000)
        if not reload_id:
            if reload:
                reload.live_rows.append(packed_rows)
            return [packed_rows]
        if not reload or reload.id != reload_id or record.timestamp > reload.deadline_ms:
            raise EventError("reload_dropped", "its reload took too long, or a later one replaced it")
        if reload.event_count + len(events) > MAX_RELOAD_EVENTS:
            self._drop_reload(symbol)
            raise EventError("reload_dropped", f"a reload holds at most {MAX_RELOAD_EVENTS:,} events")
        reload.event_count += len(events)
        reload.reload_rows.append(packed_rows)
        if RELOAD_END_HEADER not in headers:
            return []
        del self.in_progress[symbol]
        return reload.reload_rows + reload.live_rows

    def drop_expired(self, append_time_ms: int) -> int:
        """Drop the reloads whose deadline has passed, and return the number of events dropped since the last call."""
        for symbol in [symbol for symbol, reload in self.in_progress.items() if append_time_ms > reload.deadline_ms]:
            self._drop_reload(symbol)
        dropped_count, self._dropped_event_count = self._dropped_event_count, 0
        return dropped_count

    def _drop_reload(self, symbol: str) -> None:
        if reload := self.in_progress.pop(symbol, None):
            logger.warning("a reload of %r never finished, and is dropped", symbol)
            self._dropped_event_count += reload.event_count


class DecodedRecords(NamedTuple):
    """The valid events of some records, in one batch per symbol, and dead letters for the rest."""

    batches: list[EventBatch]
    dead_letters: list[DeadLetter]


class EventRecordDecoder:
    """Validates and decodes the records of one partition of the events topic."""

    def __init__(self, partition: int, partition_count: int) -> None:
        self.reloads = ReloadBuffer()
        self._partition_and_count = partition, partition_count
        self._saved_offsets: dict[bytes, int] = {}
        self._max_saved_offset = 0
        self._symbols_by_key: dict[bytes | None, str] = {}

    def skip_to_offset(self, symbol: str, offset: int) -> None:
        """Skip the records of `symbol` below `offset`, which its restored state already reflects."""
        self._saved_offsets[symbol.encode()] = offset
        self._max_saved_offset = max(self._max_saved_offset, offset)

    def decode_records(self, records: list[ConsumerRecord]) -> DecodedRecords:
        rows: dict[str, list[bytes]] = defaultdict(list)
        dead_letters: list[DeadLetter] = []
        symbols_by_key, reloading = self._symbols_by_key, self.reloads.in_progress
        append_time_ms, max_event_time, event_time, event_micros = None, compute_max_event_time(0), None, 0
        for record in self._filter_unprocessed(records):
            # Inlined fast path: a single valid event of a symbol already known to belong to this partition.
            _, _, _, timestamp, key, value, headers, size = record
            symbol = symbols_by_key.get(key)
            if symbol and value and size <= MAX_RECORD_BYTES and not headers and symbol not in reloading:
                try:
                    event = decode_event_without_symbol_check(value)
                except DECODE_ERRORS:
                    pass
                else:
                    if timestamp != append_time_ms:
                        append_time_ms, max_event_time = timestamp, compute_max_event_time(timestamp)
                    if event.time != event_time:
                        event_time, event_micros = event.time, to_micros(event.time)
                    if event.symbol == symbol and event.time <= max_event_time:
                        rows[symbol].append(pack_event_at(event, event_micros))
                        continue
            self._decode_with_full_validation(record, rows, dead_letters)
        batches = [
            EventBatch(symbol, np.frombuffer(bytearray().join(packed_rows), EventRow.dtype))
            for symbol, packed_rows in rows.items()
        ]
        return DecodedRecords(batches, dead_letters)

    def build_dead_letters(self, records: list[ConsumerRecord], errors: Mapping[bytes, EventError]) -> list[DeadLetter]:
        """Build dead letters for the valid events of symbols that the engine rejected. `errors` is by record key."""
        dead_letters = []
        for record in records:
            if error := errors.get(record.key or b""):
                self._symbols_by_key.pop(record.key, None)
                if events := validate_record(record.key, record.value, record.timestamp, *self._partition_and_count)[0]:
                    dead_letters.append(DeadLetter(record, record.value, error, len(events)))
        return dead_letters

    def _filter_unprocessed(self, records: list[ConsumerRecord]) -> Iterable[ConsumerRecord]:
        if records[0].offset >= self._max_saved_offset:
            return records
        return [record for record in records if record.offset >= self._saved_offsets.get(record.key or b"", 0)]

    def _decode_with_full_validation(
        self, record: ConsumerRecord, rows: dict[str, list[bytes]], dead_letters: list[DeadLetter]
    ) -> None:
        """Validate `record` on the slow path, and append the results to `rows` and `dead_letters`."""
        events, rejections = validate_record(record.key, record.value, record.timestamp, *self._partition_and_count)
        dead_letters += [DeadLetter(record, *rejection) for rejection in rejections]
        if not events:
            return
        symbol = self._symbols_by_key[record.key] = events[0].symbol
        try:
            if packed_rows := self.reloads.add_record(record, events):
                rows[symbol] += packed_rows
        except EventError as error:
            dead_letters.append(DeadLetter(record, record.value, error, len(events)))
