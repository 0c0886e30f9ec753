"""Reads offset ranges of a topic without joining a consumer group."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Self

from kafka.structs import TopicPartition

from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.connection import CONNECT_TIMEOUT_SECONDS, open_consumer, translate_kafka_errors
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.topics import KafkaAdmin, NamespaceTopics, OffsetRange, compute_partition

_INITIAL_RANGE_LENGTH = 32


class TopicReader:
    """Reads the events topic, or any topic via `from_cluster`. `offset_ranges` is a snapshot taken on opening."""

    def __init__(self, kafka: str, namespace: str) -> None:
        with NamespaceTopics(kafka, namespace) as topics:
            topics.ensure_topics(read_topics=[topics.events])
            self._open_topic(topics, topics.events)

    @classmethod
    def from_cluster(cls, cluster: KafkaAdmin, topic: str) -> Self:
        reader = cls.__new__(cls)
        reader._open_topic(cluster, topic)
        return reader

    def _open_topic(self, cluster: KafkaAdmin, topic: str) -> None:
        if not (identity := cluster.get_topic_identity(topic)):
            raise KafkaUnavailableError(f"the topic {topic} no longer exists")
        self.topic, self.offset_ranges = topic, cluster.get_offset_ranges(topic, identity.partition_count)
        self._consumer = open_consumer(
            cluster.servers, cluster.environment, max_poll_records=20_000, fetch_max_wait_ms=10
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    def read_range(self, partition: int, offset_range: OffsetRange) -> Iterator[list[ConsumerRecord]]:
        """Yield the records of `partition` in `offset_range`, one list per poll."""
        topic_partition = TopicPartition(self.topic, partition)
        with translate_kafka_errors(f"reading {self.topic}"):
            self._consumer.assign([topic_partition])
            self._consumer.seek(topic_partition, offset_range.start)
            next_offset, last_progress_time = offset_range.start, time.monotonic()
            while next_offset < offset_range.end:
                records = self._consumer.poll(timeout_ms=100).get(topic_partition, ())
                if records_in_range := [record for record in records if record.offset < offset_range.end]:
                    yield records_in_range
                if (position := self._consumer.position(topic_partition) or 0) > next_offset:
                    next_offset, last_progress_time = position, time.monotonic()
                elif time.monotonic() > last_progress_time + 3 * CONNECT_TIMEOUT_SECONDS:
                    raise KafkaUnavailableError(f"timed out reading partition {partition} of {self.topic}")

    def group_by_partition(self, symbols: Iterable[str]) -> dict[int, list[str]]:
        groups = defaultdict(list)
        for symbol in symbols:
            groups[compute_partition(symbol.encode(), len(self.offset_ranges))].append(symbol)
        return groups

    def iter_ranges_backward(self, partition: int, max_records: int) -> Iterator[OffsetRange]:
        """Yield ranges of doubling length, newest first, that cover the last `max_records` offsets of `partition`."""
        start, end = self.offset_ranges[partition]
        start, length = max(start, end - max_records), _INITIAL_RANGE_LENGTH
        while end > start:
            yield OffsetRange(max(start, end - length), end)
            end, length = end - length, 2 * length

    def find_offset_at_time(self, partition: int, append_time_ms: int) -> int:
        """Return the first offset appended at or after `append_time_ms`, or the end offset if there is none."""
        topic_partition = TopicPartition(self.topic, partition)
        with translate_kafka_errors(f"searching {self.topic}"):
            match = self._consumer.offsets_for_times({topic_partition: max(append_time_ms, 0)})[topic_partition]
        end_offset = self.offset_ranges[partition].end
        return min(match.offset, end_offset) if match else end_offset
