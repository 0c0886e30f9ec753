"""Sends every published record to a Kafka topic, keyed by symbol or book, in order and without gaps."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from ...stream.kafka.connection import CONNECT_TIMEOUT_SECONDS, open_producer, translate_kafka_errors
from ...stream.kafka.errors import KafkaPermanentError
from ...stream.kafka.internals import close_producer
from ..worker.retry import RetryPolicy
from .redis.encoding import EncodedBatch

MAX_UNACKED_RECORDS = 5000
# Later batches would overtake one that expired, so delivery never times out and the worker blocks instead.
_MAX_DELIVERY_TIMEOUT_MS = 2**31 - 1
_ACK_TIMEOUT_SECONDS = 2


class KafkaSink:
    """Produces to `topic`, with at most `MAX_UNACKED_RECORDS` unacknowledged between calls."""

    def __init__(self, servers: str, topic: str, retry: RetryPolicy) -> None:
        self._topic = topic
        self._retry = retry
        self._producer = open_producer(
            servers,
            delivery_timeout_ms=_MAX_DELIVERY_TIMEOUT_MS,
            request_timeout_ms=CONNECT_TIMEOUT_SECONDS * 1000,
            max_block_ms=CONNECT_TIMEOUT_SECONDS * 1000,
            linger_ms=0,
        )
        self._pending_acks: deque[Any] = deque()

    def send_batches(self, batches: Iterable[EncodedBatch]) -> None:
        for batch in batches:
            key = batch.name.encode()
            for record in batch.records:
                self._pending_acks.append(self._retry(partial(self._send_record, key, record)))
        self.wait_for_acks(max_pending=MAX_UNACKED_RECORDS)

    def wait_for_acks(self, max_pending: int = 0) -> None:
        """Block until Kafka has acknowledged all but the last `max_pending` records."""
        while self._pending_acks and (len(self._pending_acks) > max_pending or self._pending_acks[0].is_done):
            future = self._pending_acks.popleft()
            if not future.is_done:
                self._retry(partial(self._wait_for_ack, future))
            if future.failed():
                raise KafkaPermanentError(f"Kafka did not take a record for {self._topic}: {future.exception}")

    def close(self) -> None:
        close_producer(self._producer)

    def _send_record(self, key: bytes, value: bytes | memoryview) -> Any:
        with translate_kafka_errors(f"writing to {self._topic}"):
            return self._producer.send(self._topic, value, key)

    def _wait_for_ack(self, future: Any) -> None:
        if not future.is_done:
            with translate_kafka_errors(f"writing to {self._topic}"):
                future.get(_ACK_TIMEOUT_SECONDS)
