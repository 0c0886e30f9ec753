"""Validates the key, partition, timestamps and events of a Kafka record, and defines the reload headers."""

from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ..errors import EventError
from ..schema.events import DECODE_ERRORS, Event, decode_events
from ..times import SECOND, from_micros
from .topics import compute_partition

MAX_SECONDS_AHEAD = 300
MAX_RELOAD_SECONDS = 900
MAX_RELOAD_EVENTS = 5_000_000

RELOAD_HEADER = "volstream-reload"
"""Holds the reload ID on each record of a reload. The first record is a reset; the last adds `RELOAD_END_HEADER`."""
RELOAD_END_HEADER = "volstream-last"

_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class RejectedPayload(NamedTuple):
    """A record's whole value or, if it is an array, the events that failed with the same cause."""

    payload: bytes | None
    error: EventError
    event_count: int


@lru_cache(maxsize=64)
def compute_max_event_time(append_time_ms: int) -> datetime:
    """Return the latest valid event time for a record appended at `append_time_ms`.

    The bound depends on the log and not on the wall clock, so a rebuild rejects the same events.
    """
    return from_micros(min(append_time_ms, 2**47) * 1000 + MAX_SECONDS_AHEAD * SECOND)


def validate_record(
    key: bytes | None, value: bytes | None, append_time_ms: int, partition: int, partition_count: int
) -> tuple[list[Event], list[RejectedPayload]]:
    """Return a record's valid events, and one rejection per cause. An invalid event does not reject its whole array."""
    try:
        results: Iterable[Event | EventError] = decode_events(value)
    except EventError as error:
        if error.cause != "invalid" or not (elements := _split_elements(value)):
            return [], [RejectedPayload(value, error, 1)]
        results = map(_decode_element, elements)
    events: list[Event] = []
    failures_by_cause: dict[str, tuple[EventError, list[int]]] = {}
    for index, result in enumerate(results):
        if not isinstance(result, EventError):
            key_error = find_key_error(key, "symbol", result.symbol, partition, partition_count)
            result = key_error or _find_time_error(result, append_time_ms) or result
        if isinstance(result, EventError):
            failures_by_cause.setdefault(result.cause, (result, []))[1].append(index)
        else:
            events.append(result)
    return events, [
        RejectedPayload(_select_elements(value, indices), error, len(indices))
        for error, indices in failures_by_cause.values()
    ]


def _decode_element(element: bytes) -> Event | EventError:
    try:
        return decode_events(b"[%b]" % element)[0]
    except EventError as error:
        return error


def _select_elements(value: bytes | None, indices: list[int]) -> bytes | None:
    """Return the JSON array of the elements at `indices`, or `value` itself if it is not an array."""
    elements = _split_elements(value)
    return b"[%b]" % b",".join(elements[index] for index in indices) if elements else value


def _split_elements(value: bytes | None) -> list[bytes]:
    """Return the raw elements of the JSON array `value`, or an empty list if it is not an array."""
    try:
        return [bytes(element) for element in _split_array(value or b"")]
    except DECODE_ERRORS:
        return []


def find_key_error(key: bytes | None, field: str, name: str, partition: int, partition_count: int) -> EventError | None:
    """Return an error unless `key` is `name`, the value of the event's `field`, and hashes to `partition`."""
    if key != name.encode():
        return EventError("wrong_key", f"the record's key must be its {field}, {name!r}")
    if (expected := compute_partition(key, partition_count)) != partition:
        return EventError(
            "wrong_partition",
            f"{name!r} belongs in partition {expected}, not {partition}; "
            "with librdkafka or confluent-kafka, set partitioner=murmur2_random",
        )
    return None


def _find_time_error(event: Event, append_time_ms: int) -> EventError | None:
    if event.time > compute_max_event_time(append_time_ms):
        return EventError(
            "future", f"{event.time.isoformat()} is over {MAX_SECONDS_AHEAD} s after Kafka took the record"
        )
    return None
