"""The worker's consumer group membership. An assigned partition stays paused until its state is loaded."""

# pyright's bundled stubs describe kafka-python 2.
# pyright: reportAttributeAccessIssue=false

import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka import errors as kafka_errors
from kafka.structs import MemberState

from ...stream.errors import StateError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.connection import open_consumer, translate_kafka_errors
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.internals import OwnedPartitionsAssignor, poll_once
from ..jobs.protocol import Subscription

MAX_RECORDS_PER_POLL = 20_000
MAX_FETCH_BYTES = 16 << 20
MAX_PARTITION_FETCH_BYTES = 8 << 20
POLL_TIMEOUT_SECONDS = 0.2
# Joining a group takes two such backoffs even when nothing fails.
_RETRY_BACKOFF_MS = 25
FETCH_SETTINGS: dict[str, Any] = {
    "max_poll_records": MAX_RECORDS_PER_POLL,
    "fetch_max_bytes": MAX_FETCH_BYTES,
    "max_partition_fetch_bytes": MAX_PARTITION_FETCH_BYTES,
    # A resumed partition is only included in the next fetch, so fetches must be short.
    "fetch_max_wait_ms": int(POLL_TIMEOUT_SECONDS * 1000),
}

type RecordsByPartition = dict[TopicPartition, list[ConsumerRecord]]

logger = logging.getLogger("volstream.worker")


class GroupConsumer(ConsumerRebalanceListener):
    """Consumes the partitions assigned by the group and, with a second consumer, the broadcast partitions."""

    def __init__(self, servers: str, subscription: Subscription, session_seconds: float) -> None:
        self._topic, self._is_topic_shared = subscription.topic, subscription.is_topic_shared
        self._are_other_topics_paused = False
        self.assigned: set[int] = set()
        self.paused: set[int] = set()
        self.out_of_range: set[int] = set()
        self._committed_offsets: Mapping[int, int] = {}
        self._broadcast_partitions = subscription.list_broadcast_partitions()
        self._broadcast_consumer: KafkaConsumer | None = None
        self._next_group_poll_time = 0.0
        self._consumer = open_consumer(
            servers,
            group_id=subscription.group_id,
            partition_assignment_strategy=(OwnedPartitionsAssignor(self.assigned),),
            session_timeout_ms=int(session_seconds * 1000),
            heartbeat_interval_ms=int(min(session_seconds / 4, 1) * 1000),
            retry_backoff_ms=_RETRY_BACKOFF_MS,
            **FETCH_SETTINGS,
        )
        try:
            self._consumer.subscribe([self._topic], listener=self)
            with translate_kafka_errors(f"describing {self._topic}"):
                self._consumer.partitions_for_topic(self._topic)  # or the first rebalance assigns nothing
            if self._broadcast_partitions:
                broadcast_consumer = self._broadcast_consumer = open_consumer(servers, **FETCH_SETTINGS)
                broadcast_consumer.assign(self._broadcast_partitions)
        except BaseException:
            self.close()
            raise

    @property
    def is_stable(self) -> bool:
        return self._consumer.group_metadata().state == MemberState.STABLE

    def poll_records(self, *, wait: bool) -> RecordsByPartition:
        timeout_seconds = POLL_TIMEOUT_SECONDS if wait else 0
        # kafka-python discards a join that completes between two polls, so a joining member always blocks.
        if not self.is_stable:
            return self._poll_consumer(self._consumer, POLL_TIMEOUT_SECONDS, poll_once)
        if not (self._broadcast_consumer and self.assigned - self.paused):
            return self._poll_consumer(self._consumer, timeout_seconds)
        # The broadcast partitions carry nearly all records, so only their poll blocks.
        if (now := time.monotonic()) >= self._next_group_poll_time:
            self._next_group_poll_time = now + POLL_TIMEOUT_SECONDS / 2
            return self._poll_consumer(self._consumer, 0)
        return self._poll_consumer(self._broadcast_consumer, timeout_seconds)

    def resume_partition(self, partition_id: int, offsets: Mapping[TopicPartition, int]) -> None:
        """Read `partition_id` and all broadcast partitions from `offsets`."""
        if self._broadcast_consumer:
            for topic_partition in self._broadcast_partitions:
                self._broadcast_consumer.seek(topic_partition, offsets[topic_partition])
        if not self._is_topic_shared:
            assigned_partition = self._to_topic_partition(partition_id)
            self._consumer.seek(assigned_partition, offsets[assigned_partition])
            self._consumer.resume(assigned_partition)
        self.paused.discard(partition_id)

    def set_other_topics_paused(self, is_paused: bool) -> None:
        """Pause or resume every topic but the first."""
        if self._broadcast_consumer and is_paused != self._are_other_topics_paused:
            self._are_other_topics_paused = is_paused
            set_state = self._broadcast_consumer.pause if is_paused else self._broadcast_consumer.resume
            set_state(*(partition for partition in self._broadcast_partitions if partition.topic != self._topic))

    def pause_partition(self, partition_id: int) -> None:
        if partition_id in self.assigned:
            self._consumer.pause(self._to_topic_partition(partition_id))
            self.paused.add(partition_id)

    def get_next_offset(self, topic_partition: TopicPartition) -> int:
        """Return the consumer's position, which also advances past transaction markers that no poll returns."""
        return self._get_consumer(topic_partition).position(topic_partition, timeout_ms=0) or 0

    def get_end_offset(self, topic_partition: TopicPartition) -> int:
        """Return the partition's high-water mark as of the last fetch, or 0 if it is unknown."""
        consumer = self._get_consumer(topic_partition)
        is_consumed = consumer is self._broadcast_consumer or topic_partition.partition in self.assigned
        return (is_consumed and consumer.highwater(topic_partition)) or 0

    def commit_offsets(self, offsets: Mapping[int, int], *, wait: bool = False) -> None:
        """Commit `offsets` so that Kafka's tools show the lag. Recovery uses the checkpoints in Redis instead."""
        if offsets and (wait or offsets != self._committed_offsets) and self.is_stable:
            self._committed_offsets = offsets
            commits = {
                self._to_topic_partition(partition_id): OffsetAndMetadata(offset, "", -1)
                for partition_id, offset in offsets.items()
            }
            with suppress(kafka_errors.KafkaError):
                if wait:
                    self._consumer.commit(commits, timeout_ms=1000)
                else:
                    self._consumer.commit_async(commits, self._on_commit)

    def close(self) -> None:
        for consumer in filter(None, (self._consumer, self._broadcast_consumer)):
            with suppress(kafka_errors.KafkaError):
                consumer.close(autocommit=False, timeout_ms=3000)

    # Both callbacks run on kafka-python's network thread during a poll, and must not block.
    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        for topic_partition in assigned:
            self.assigned.add(topic_partition.partition)
            self._consumer.seek(topic_partition, 0)
            self.pause_partition(topic_partition.partition)

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        for topic_partition in revoked:
            self.assigned.discard(topic_partition.partition)
            self.paused.discard(topic_partition.partition)

    def _poll_consumer(
        self, consumer: KafkaConsumer, timeout_seconds: float, poll: Callable[..., Any] = KafkaConsumer.poll
    ) -> RecordsByPartition:
        topic = self._topic if consumer is self._consumer else self._broadcast_partitions[0].topic
        try:
            with translate_kafka_errors(f"reading {topic}"):
                try:
                    return poll(consumer, int(timeout_seconds * 1000))
                except kafka_errors.OffsetOutOfRangeError as error:
                    partition_ids = {topic_partition.partition for topic_partition in error.args[0]}
                    self.out_of_range |= partition_ids if topic == self._topic else self.assigned
                except kafka_errors.LogTruncationError as error:
                    raise StateError(
                        f"{topic} was recreated or lost records that were already used ({error}). "
                        "Run with --accept-gap to keep the models, or --rebuild to start again from the log"
                    ) from None
        except KafkaUnavailableError as error:
            logger.warning("%s", error)
            time.sleep(POLL_TIMEOUT_SECONDS)
        return {}

    def _get_consumer(self, topic_partition: TopicPartition) -> KafkaConsumer:
        return (
            self._broadcast_consumer
            if self._broadcast_consumer and (self._is_topic_shared or topic_partition.topic != self._topic)
            else self._consumer
        )

    def _on_commit(self, _offsets: object, result: object) -> None:
        if isinstance(result, Exception):
            self._committed_offsets = {}

    def _to_topic_partition(self, partition_id: int) -> TopicPartition:
        return TopicPartition(self._topic, partition_id)
