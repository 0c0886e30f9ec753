"""The dead-letter queue: a topic of unusable events, with their original bytes and the cause in headers."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from kafka import KafkaProducer
from kafka.errors import KafkaError

from ..errors import EventError
from .batches import ConsumerRecord
from .connection import CONNECT_TIMEOUT_SECONDS, open_producer, translate_kafka_errors
from .internals import close_producer
from .topics import NamespaceTopics

MAX_VALUE_BYTES = 900_000
MAX_KEY_BYTES = 1000
MAX_DETAIL_CHARACTERS = 300
LOG_INTERVAL_SECONDS = 60

logger = logging.getLogger("volstream.kafka")


class DeadLetter(NamedTuple):
    """A rejected record. `payload` is its whole value, or only the invalid events if the value is an array."""

    record: ConsumerRecord
    payload: bytes | None
    error: EventError
    event_count: int


class DeadLetterProducer:
    """Writes to the namespace's dead-letter topic, connecting on first use."""

    def __init__(self, topics: NamespaceTopics) -> None:
        self._topics = topics
        self._producer: KafkaProducer | None = None
        self._next_log_time_by_cause: dict[str, float] = {}

    def send(self, dead_letters: Sequence[DeadLetter]) -> int:
        """Send `dead_letters`, wait for all acknowledgements, and return the offset after the last one."""
        if not self._producer:
            self._topics.ensure_topic(self._topics.dead_letters)
            timeout_ms = CONNECT_TIMEOUT_SECONDS * 1000
            self._producer = open_producer(
                self._topics.servers,
                delivery_timeout_ms=2 * timeout_ms,
                request_timeout_ms=timeout_ms,
                max_block_ms=timeout_ms,
            )
        with translate_kafka_errors(f"writing to {self._topics.dead_letters}"):
            try:
                futures = [self._send_record(self._producer, dead_letter) for dead_letter in dead_letters]
                end_offset = max((future.get(3 * CONNECT_TIMEOUT_SECONDS).offset + 1 for future in futures), default=0)
            except KafkaError:
                self.close()
                raise
        for dead_letter in dead_letters:
            self._log_dead_letter(dead_letter)
        return end_offset

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            close_producer(producer)

    def _send_record(self, producer: KafkaProducer, dead_letter: DeadLetter) -> Any:
        record = dead_letter.record
        is_whole_record = dead_letter.payload is record.value
        headers = {
            "cause": dead_letter.error.cause,
            "detail": str(dead_letter.error)[:MAX_DETAIL_CHARACTERS],
            "topic": record.topic,
            "partition": record.partition,
            "offset": record.offset,
            "bytes": max(record.serialized_value_size, 0) if is_whole_record else len(dead_letter.payload or b""),
        }
        return producer.send(
            self._topics.dead_letters,
            (dead_letter.payload or b"")[:MAX_VALUE_BYTES],
            record.key and record.key[:MAX_KEY_BYTES],
            [(name, str(value).encode(errors="replace")) for name, value in headers.items()],
            partition=0,
        )

    def _log_dead_letter(self, dead_letter: DeadLetter) -> None:
        cause, now = dead_letter.error.cause, time.monotonic()
        if now >= self._next_log_time_by_cause.get(cause, 0):
            self._next_log_time_by_cause[cause] = now + LOG_INTERVAL_SECONDS
            logger.warning(
                "offset %d of partition %d of %s went to %s as %s: %r (each cause is logged once a minute)",
                dead_letter.record.offset,
                dead_letter.record.partition,
                dead_letter.record.topic,
                self._topics.dead_letters,
                cause,
                str(dead_letter.error)[:MAX_DETAIL_CHARACTERS],
            )
