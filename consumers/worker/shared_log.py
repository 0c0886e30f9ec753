"""A first topic that every processor reads in full, ahead of the other topics, and may append to."""

from collections.abc import Collection, Sequence
from typing import Any

from kafka.structs import TopicPartition

from ...stream.kafka.connection import CONNECT_TIMEOUT_SECONDS, open_producer, translate_kafka_errors
from ...stream.kafka.internals import close_producer
from ..jobs.protocol import Subscription
from .checkpoints import OffsetRanges
from .partition_manager import OwnedPartition
from .retry import RetryPolicy


class SharedLog:
    """Tracks the offsets of the shared topic that all processors must reach before any other topic is read."""

    def __init__(self, servers: str, subscription: Subscription, retry: RetryPolicy) -> None:
        self._servers, self._topic, self._retry = servers, subscription.topic, retry
        self._required_offsets: dict[TopicPartition, int] = {}

    def require_end_offsets(self, offset_ranges: OffsetRanges) -> None:
        self._required_offsets |= {key: end for key, (_, end) in offset_ranges.items() if key.topic == self._topic}

    def is_consumed_by(self, partitions: Collection[OwnedPartition[Any]]) -> bool:
        return all(
            offset >= self._required_offsets.get(topic_partition, 0)
            for partition in partitions
            for topic_partition, offset in zip(partition.input_partitions, partition.next_offsets, strict=True)
        )

    def append_records(self, partitions: Collection[OwnedPartition[Any]]) -> None:
        """Append the processors' records, if they have read all earlier ones."""
        if self.is_consumed_by(partitions) and (
            records := [
                record
                for partition in partitions
                if not partition.is_fenced
                for record in partition.processor.build_log_records()
            ]
        ):
            self._required_offsets |= self._retry(lambda: self._send_records(records))

    def _send_records(self, records: Sequence[tuple[bytes, bytes]]) -> dict[TopicPartition, int]:
        """Send `records`, and return the offset after the last in each partition. A retry may repeat them."""
        timeout_ms = CONNECT_TIMEOUT_SECONDS * 1000
        producer = open_producer(
            self._servers, delivery_timeout_ms=2 * timeout_ms, request_timeout_ms=timeout_ms, max_block_ms=timeout_ms
        )
        try:
            with translate_kafka_errors(f"writing to {self._topic}"):
                futures = [producer.send(self._topic, value, key) for key, value in records]
                acks = [future.get(3 * CONNECT_TIMEOUT_SECONDS) for future in futures]
        finally:
            close_producer(producer)
        return {TopicPartition(self._topic, ack.partition): ack.offset + 1 for ack in acks}
