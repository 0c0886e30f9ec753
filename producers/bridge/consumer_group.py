"""The bridge's consumer group membership. Its checkpoints are stored in the metadata of the committed offsets."""

# pyright's bundled stubs describe kafka-python 2.
# pyright: reportIncompatibleMethodOverride=false, reportCallIssue=false, reportAttributeAccessIssue=false

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from kafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from kafka import errors as kafka_errors
from kafka.coordinator.assignors.range import RangePartitionAssignor

from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.connection import CONNECT_TIMEOUT_SECONDS, open_consumer, translate_kafka_errors
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.topics import KafkaAdmin

POLL_TIMEOUT_MS = 100
MAX_RECORDS_PER_POLL = 20_000
_MEMBERSHIP_LOST_ERRORS = (
    kafka_errors.CommitFailedError,
    kafka_errors.RebalanceInProgressError,
    kafka_errors.IllegalGenerationError,
    kafka_errors.UnknownMemberIdError,
)


class OffsetCheckpoint(msgspec.Struct, frozen=True):
    """One partition's checkpoint.

    `resume_offset` is the first offset of the oldest open bar, and `read_offset` is the next offset not yet read.
    `dead_letter_offset` is an offset in the dead-letter topic that precedes every dead letter for a record at or after
    `read_offset`. `is_caught_up` means that no open bar is overdue.
    """

    resume_offset: int = msgspec.field(default=0, name="resume")
    read_offset: int = msgspec.field(default=0, name="seen")
    topic_id: str = ""
    dead_letter_offset: int | None = msgspec.field(default=None, name="letters")
    is_caught_up: bool = msgspec.field(default=False, name="settled")


class _BridgeAssignor(RangePartitionAssignor):
    """Assigns every partition to one bridge unless the topic is keyed by symbol, since a bar needs all its trades."""

    name = "volstream-bridge"
    is_keyed_by_symbol = False

    def assign(self, cluster: Any, members: list[Any]) -> Any:
        if not self.is_keyed_by_symbol:
            for member in sorted(members, key=lambda member: member.member_id)[1:]:
                member.metadata.topics = []
        return super().assign(cluster, members)


class SourceConsumer(ConsumerRebalanceListener):
    """The source topic's group consumer. Newly assigned partitions start paused.

    `assigned_partitions` is None during a rebalance, and a new list object after each one.
    """

    def __init__(
        self, source: KafkaAdmin, topic: str, group: str, session_seconds: float, is_keyed_by_symbol: bool
    ) -> None:
        self._topic = topic
        self.assignor = _BridgeAssignor()
        self.assignor.is_keyed_by_symbol = is_keyed_by_symbol
        self.assigned_partitions: list[int] | None = None
        self._consumer = open_consumer(
            source.servers,
            source.environment,
            group_id=group,
            partition_assignment_strategy=(self.assignor,),
            session_timeout_ms=int(session_seconds * 1000),
            heartbeat_interval_ms=int(min(session_seconds / 4, 1) * 1000),
            max_poll_records=MAX_RECORDS_PER_POLL,
            fetch_max_bytes=16 << 20,
            fetch_max_wait_ms=POLL_TIMEOUT_MS,
            metadata_max_age_ms=10_000,  # to notice new partitions
        )
        self._consumer.subscribe([topic], listener=self)
        with translate_kafka_errors(f"describing {topic}"):
            self._consumer.partitions_for_topic(topic)  # Without metadata, the first rebalance assigns nothing.

    def poll_records(self) -> dict[int, list[ConsumerRecord]]:
        with translate_kafka_errors(f"reading {self._topic}"):
            try:
                records_by_partition = self._consumer.poll(timeout_ms=POLL_TIMEOUT_MS)
            except kafka_errors.OffsetOutOfRangeError, kafka_errors.LogTruncationError:
                raise KafkaUnavailableError(f"{self._topic} no longer holds the records to be read") from None
        return {topic_partition.partition: records for topic_partition, records in records_by_partition.items()}

    def resume_at_offset(self, partition: int, offset: int) -> None:
        self._consumer.seek(self._make_topic_partition(partition), offset)
        self._consumer.resume(self._make_topic_partition(partition))

    def get_position(self, partition: int) -> int:
        """Return the next offset to read. It advances past transaction markers, which no poll returns."""
        with translate_kafka_errors(f"reading {self._topic}"):
            return self._consumer.position(self._make_topic_partition(partition), timeout_ms=0) or 0

    def fetch_checkpoint(self, partition: int) -> OffsetCheckpoint | None:
        with translate_kafka_errors("reading the group's offsets"):
            committed = self._consumer.committed(
                self._make_topic_partition(partition), metadata=True, timeout_ms=CONNECT_TIMEOUT_SECONDS * 1000
            )
        if not committed:
            return None
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(committed.metadata or "", type=OffsetCheckpoint)
        return OffsetCheckpoint(committed.offset, committed.offset)  # An administrator has reset the offsets.

    def commit_checkpoints(self, checkpoints: Mapping[int, OffsetCheckpoint]) -> bool:
        """Commit `checkpoints`. Return False if the group has rebalanced without this member."""
        offsets = {
            self._make_topic_partition(partition): OffsetAndMetadata(
                checkpoint.resume_offset, msgspec.json.encode(checkpoint).decode(), -1
            )
            for partition, checkpoint in checkpoints.items()
        }
        with translate_kafka_errors("committing offsets"):
            try:
                self._consumer.commit(offsets, timeout_ms=3 * CONNECT_TIMEOUT_SECONDS * 1000)
            except _MEMBERSHIP_LOST_ERRORS:
                return False
        return True

    def close(self) -> None:
        with suppress(kafka_errors.KafkaError):
            self._consumer.close(autocommit=False, timeout_ms=3000)

    # The rebalance callbacks run on kafka-python's network thread, so they must not block.
    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        for topic_partition in assigned:
            self._consumer.seek(topic_partition, 0)
            self._consumer.pause(topic_partition)
        self.assigned_partitions = sorted(topic_partition.partition for topic_partition in assigned)

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self.assigned_partitions = None

    def _make_topic_partition(self, partition: int) -> TopicPartition:
        return TopicPartition(self._topic, partition)
