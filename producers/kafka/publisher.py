"""Publishes events to Kafka in order, and raises an error if any is not delivered."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from kafka.errors import KafkaError

from ...stream.errors import VolstreamError
from ...stream.kafka.connection import open_producer
from ...stream.kafka.internals import close_producer
from ...stream.kafka.topics import NamespaceTopics, compute_partition
from ...stream.namespace import DEFAULT_NAMESPACE
from ...stream.runtime.metrics import ProducerMetrics
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.events import MAX_RECORD_BYTES, Event, encode_events, validate_event, validate_symbol
from ...stream.times import to_micros

MAX_EVENTS_PER_RECORD = 2000
MAX_PENDING_BYTES = 32 << 20

type Headers = Sequence[tuple[str, bytes]]


class DeliveryError(VolstreamError):
    """Kafka did not acknowledge some events."""


class _PendingRecord(NamedTuple):
    """A record that was sent and is not yet acknowledged."""

    future: Any
    size_bytes: int
    event_count: int
    last_time: int


class Publisher:
    """Publishes events asynchronously. Leaving the `with` block waits until Kafka has acknowledged all of them.

    A broker outage of up to `timeout_seconds` is tolerated. After one delivery failure every call raises
    `DeliveryError`, so that no later event makes the lost ones late. `metrics`, if given, counts delivered and
    undelivered events.
    """

    def __init__(
        self,
        kafka: str,
        namespace: str = DEFAULT_NAMESPACE,
        *,
        metrics: ProducerMetrics | None = None,
        timeout_seconds: float = 120,
    ) -> None:
        with NamespaceTopics(kafka, namespace) as topics:
            self.topic = topics.events
            self.partition_count = topics.ensure_topics(write_topics=[self.topic])[self.topic].partition_count
        timeout_ms = int(timeout_seconds * 1000)
        self._producer = open_producer(
            kafka, delivery_timeout_ms=timeout_ms, request_timeout_ms=timeout_ms // 4, max_block_ms=timeout_ms
        )
        self._timeout_seconds = timeout_seconds
        self._metrics = metrics
        self._pending: deque[_PendingRecord] = deque()
        self._pending_bytes = 0
        self._failure: DeliveryError | None = None
        self.delivered_count = 0
        self.last_offset = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None or (issubclass(error_type, Exception) and not self._failure):
                self.flush()
        finally:
            close_producer(self._producer)

    def send_event(self, event: Event | dict[str, Any], headers: Headers = ()) -> None:
        event = validate_event(event)
        self._send_record(event.symbol, encode_events(event), 1, to_micros(event.time), headers)

    def send_batch(self, batch: EventBatch, headers: Headers = ()) -> None:
        """Send `batch` with up to `MAX_EVENTS_PER_RECORD` events per record, which is much faster than one each."""
        validate_symbol(batch.symbol)
        for start in range(0, len(batch), MAX_EVENTS_PER_RECORD):
            self.send_events(batch[start : start + MAX_EVENTS_PER_RECORD].to_events(), headers)

    def send_events(self, events: Sequence[Event], headers: Headers = ()) -> None:
        """Send one symbol's already validated `events`, split as needed to keep records within `MAX_RECORD_BYTES`."""
        payload = encode_events(events if len(events) > 1 else events[0])
        if len(payload) <= MAX_RECORD_BYTES:
            self._send_record(events[0].symbol, payload, len(events), to_micros(events[-1].time), headers)
        else:
            half = len(events) // 2
            self.send_events(events[:half], headers)
            self.send_events(events[half:], headers)

    def flush(self) -> None:
        self._collect_acknowledgements(max_pending_bytes=0)

    def _send_record(self, symbol: str, payload: bytes, event_count: int, last_time: int, headers: Headers) -> None:
        self._collect_acknowledgements(max_pending_bytes=MAX_PENDING_BYTES)
        key = symbol.encode()
        try:
            future = self._producer.send(
                self.topic, payload, key, list(headers), compute_partition(key, self.partition_count)
            )
        except KafkaError as error:
            raise self._record_failure(error, event_count) from None
        self._pending.append(_PendingRecord(future, len(payload), event_count, last_time))
        self._pending_bytes += len(payload)

    def _collect_acknowledgements(self, max_pending_bytes: int) -> None:
        """Process acknowledgements, blocking until at most `max_pending_bytes` are unacknowledged."""
        if self._failure:
            raise self._failure
        while self._pending and (self._pending[0].future.is_done or self._pending_bytes > max_pending_bytes):
            try:
                self.last_offset = self._pending[0].future.get(2 * self._timeout_seconds).offset
            except KafkaError as error:
                raise self._record_failure(error) from None
            record = self._pending.popleft()
            self._pending_bytes -= record.size_bytes
            self.delivered_count += record.event_count
            if self._metrics:
                self._metrics.record_sent(record.event_count, record.last_time)

    def _record_failure(self, error: KafkaError, unsent_count: int = 0) -> DeliveryError:
        lost_count = unsent_count + sum(record.event_count for record in self._pending if not record.future.succeeded())
        if self._metrics:
            self._metrics.record_undelivered(lost_count)
        self._failure = DeliveryError(
            f"Kafka did not confirm {lost_count:,} events for {self.topic} ({error}). "
            "Send them again: events that did arrive change nothing the second time"
        )
        return self._failure
