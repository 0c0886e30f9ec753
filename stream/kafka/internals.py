"""Every use of kafka-python's private API. Each override affects only volstream's own client instances."""

# pyright's bundled stubs describe kafka-python 2.
# pyright: reportAttributeAccessIssue=false, reportMissingImports=false, reportIncompatibleMethodOverride=false

from collections.abc import Collection, Iterator
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka import errors as kafka_errors
from kafka.consumer.fetcher import Fetcher
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.net.compat import KafkaNetClient
from kafka.net.sasl.oauth import AbstractTokenProvider as AbstractTokenProvider
from kafka.util import Timer

from .batches import ConsumerRecord, RecordChunk, unpack_batch

MAX_BYTES_PER_POLL = 32 << 20


class KafkaNetworkClient(KafkaNetClient):
    """Delivers a response that arrives together with the socket close, such as an authentication failure."""

    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        # The cluster object waits this long between metadata requests, but does not inherit the client's setting.
        self._manager.cluster.config["retry_backoff_ms"] = config["retry_backoff_ms"]
        original_build_transport = self._manager._build_transport

        async def build_transport(*args: Any, **kwargs: Any) -> Any:
            transport = await original_build_transport(*args, **kwargs)
            original_receive = transport._sock_recv

            def receive_before_closing() -> tuple[bytes, Exception | None]:
                data, error = original_receive()
                return data, None if data else error

            transport._sock_recv = receive_before_closing
            return transport

        self._manager._build_transport = build_transport


class OwnedPartitionsAssignor(CooperativeStickyAssignor):
    """Reports as owned only the partitions in `assigned`, a set that the group member keeps current.

    kafka-python keeps reporting partitions that the member lost when the group expelled it. The leader then withholds
    any that should move until the member revokes them, which it never does, so they are never consumed.
    """

    def __init__(self, assigned: set[int]) -> None:
        super().__init__()
        self._assigned = assigned

    def metadata(self, topics: Collection[str]) -> Any:
        self.member_assignment = [
            TopicPartition(topic, partition_id) for topic in topics for partition_id in self._assigned
        ]
        return super().metadata(topics)


def close_producer(producer: KafkaProducer) -> None:
    """Close within a second. kafka-python's own `close` first flushes, and stays open if that times out."""
    producer.flush = lambda timeout=None: None
    producer.close(timeout=1)


def poll_once(consumer: KafkaConsumer, timeout_ms: int) -> Any:
    """Poll like `KafkaConsumer.poll`, but also return as soon as the group is joined, even with no records."""
    return consumer._poll_once(Timer(timeout_ms), consumer.config["max_poll_records"])


def limit_fetch_memory(consumer: KafkaConsumer) -> KafkaConsumer:
    """Limit each poll of `consumer` to about `MAX_BYTES_PER_POLL` of decompressed records.

    kafka-python decompresses a whole batch at once, and limits a poll only by its record count.
    """
    consumer._fetcher.__class__ = _BoundedFetcher
    return consumer


class _BoundedFetcher(Fetcher):
    """A fetcher that ends a poll when its byte budget is exhausted."""

    _remaining_bytes = 0

    def fetched_records(self, *args: Any, **kwargs: Any) -> Any:
        self._remaining_bytes = MAX_BYTES_PER_POLL
        return super().fetched_records(*args, **kwargs)

    def _append(self, drained: Any, partition_records: Any, max_records: int, update_offsets: bool) -> int:
        partition_records.remaining_bytes = self._remaining_bytes
        record_count = super()._append(drained, partition_records, max_records, update_offsets)
        self._remaining_bytes = partition_records.remaining_bytes
        return record_count if self._remaining_bytes > 0 else max_records

    class PartitionRecords(Fetcher.PartitionRecords):
        """One partition's fetched batches, decompressed lazily."""

        remaining_bytes = 0

        def __init__(self, offset: int, topic_partition: TopicPartition, batches: Any, **settings: Any) -> None:
            super().__init__(offset, topic_partition, batches, **settings)
            self.record_iterator = self._iterate_chunks(topic_partition, batches)

        def take(self, max_records: int) -> list[ConsumerRecord]:
            """Return the next records in whole chunks, so the count may slightly exceed `max_records`."""
            self._maybe_raise_next_inline_exception()
            polled_records: list[ConsumerRecord] = []
            try:
                for records, size in self.record_iterator:
                    if records[0].offset < self.fetch_offset:
                        records = [record for record in records if record.offset >= self.fetch_offset]
                    if records:
                        polled_records += records
                        self.remaining_bytes, self.next_fetch_offset = (
                            self.remaining_bytes - size,
                            records[-1].offset + 1,
                        )
                    if self.remaining_bytes <= 0 or len(polled_records) >= max_records:
                        break
            except kafka_errors.KafkaError as error:
                if not polled_records:
                    raise
                self._next_inline_exception = error
            return polled_records

        def _iterate_chunks(self, topic_partition: TopicPartition, batches: Any) -> Iterator[RecordChunk]:
            while batch := batches.next_batch():
                if batch.magic < 2 or not batch.validate_crc():
                    raise kafka_errors.CorruptRecordError(
                        f"{topic_partition} is damaged, or older than Kafka 0.11, at offset {self.next_fetch_offset}"
                    )
                self.leader_epoch = batch.leader_epoch
                if not self._should_skip(batch):
                    yield from unpack_batch(batch._buffer, *topic_partition)
                self.next_fetch_offset = batch.next_offset
                self.bytes_read += batch.size_in_bytes
            self.drain()

        def _should_skip(self, batch: Any) -> bool:
            """Return whether `batch` is a transaction marker or belongs to an aborted transaction."""
            if batch.is_transactional:
                self._consume_aborted_transactions_up_to(batch.last_offset)
                if self._contains_abort_marker(batch):
                    self.aborted_producer_ids.discard(batch.producer_id)
            return batch.is_control_batch or self._is_batch_aborted(batch)
