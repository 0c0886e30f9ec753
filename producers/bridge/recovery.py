"""Reads back from Kafka what earlier bridges published, so that a bridge that takes over sends no duplicates."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

import msgspec

from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.topics import OffsetRange, compute_partition
from ...stream.kafka.validation import validate_record
from ...stream.schema.events import DECODE_ERRORS, Clock, Reset, Tick
from ...stream.times import BAR, to_micros
from ..kafka.topic_reader import TopicReader

BRIDGE_HEADER = "volstream-bridge"
"""The header of a bridge's records: its group, the symbol's source partition, and the end of its last bar."""

# If a symbol's last event is further back, its old bars may be republished. The engine counts and ignores them.
MAX_LOOKBACK_RECORDS = 200_000
MAX_LOOKBACK_BYTES = 100 << 20


class LastSentEvent(NamedTuple):
    """The time of a symbol's last tick or clock event. The other fields are set only if a bridge published it."""

    time: int = 0
    group: str = ""
    partition: int = 0
    last_bar_end: int = 0


def build_bridge_header(group: str, partition: int, last_bar_end: int) -> tuple[str, bytes]:
    return BRIDGE_HEADER, msgspec.json.encode([group, partition, last_bar_end])


class SentEventIndex:
    """Finds each symbol's last published event by scanning the events topic backward, only as far as needed."""

    def __init__(self, reader: TopicReader) -> None:
        self._reader = reader
        self._last_event_by_key: dict[bytes, LastSentEvent] = {}
        self._scans = [self._scan_partition(partition) for partition in range(len(reader.offset_ranges))]

    def find_last_event(self, symbol: str) -> LastSentEvent:
        key = symbol.encode()
        scan = self._scans[compute_partition(key, len(self._scans))]
        while key not in self._last_event_by_key and next(scan, None) is not None:
            pass
        return self._last_event_by_key.get(key, LastSentEvent())

    def find_recent_symbols(self, group: str, partitions: Collection[int]) -> list[str]:
        """Return the symbols that `group` published from the source `partitions` during the last two bars or so."""
        for scan in self._scans:
            newest_timestamp = next(scan, 0)
            while next(scan, 0) > max(newest_timestamp - 2 * BAR // 1000, 0):
                pass
        last_events = self._last_event_by_key.items()
        return [
            key.decode()
            for key, last_event in last_events
            if last_event.group == group and last_event.partition in partitions
        ]

    def _scan_partition(self, partition: int) -> Iterator[int]:
        """Index one more offset range per iteration, and yield the append time in ms of its oldest record."""
        scanned_bytes = 0
        for offset_range in self._reader.iter_ranges_backward(partition, MAX_LOOKBACK_RECORDS):
            records = list(chain.from_iterable(self._reader.read_range(partition, offset_range)))
            for record in reversed(records):
                scanned_bytes += record.serialized_value_size
                if (
                    record.key
                    and record.key not in self._last_event_by_key
                    and (last_event := self._parse_last_event(record))
                ):
                    self._last_event_by_key[record.key] = last_event
            if records:
                yield records[0].timestamp
            if scanned_bytes > MAX_LOOKBACK_BYTES:
                return

    def _parse_last_event(self, record: ConsumerRecord) -> LastSentEvent | None:
        events, _ = validate_record(record.key, record.value, record.timestamp, record.partition, len(self._scans))
        last_event = next((event for event in reversed(events) if isinstance(event, Tick | Clock | Reset)), None)
        if not isinstance(last_event, Tick | Clock):
            return LastSentEvent() if last_event else None
        try:
            header = msgspec.json.decode(dict(record.headers).get(BRIDGE_HEADER) or b"", type=tuple[str, int, int])
        except DECODE_ERRORS:
            return LastSentEvent(to_micros(last_event.time))
        return LastSentEvent(to_micros(last_event.time), *header)


def read_dead_letter_offsets(reader: TopicReader, start_offset: int, topic: str) -> set[tuple[int, int]]:
    """Return the source (partition, offset) of each dead letter from `topic`, reading from `start_offset`."""
    offset_range = OffsetRange(max(start_offset, reader.offset_ranges[0].start), reader.offset_ranges[0].end)
    all_headers = (dict(record.headers) for record in chain.from_iterable(reader.read_range(0, offset_range)))
    return {
        (int(headers["partition"] or 0), int(headers["offset"] or 0))
        for headers in all_headers
        if headers.get("topic") == topic.encode()
    }
