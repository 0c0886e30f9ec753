"""The interface of a worker's job. The worker provides group membership, fencing, write ordering and archiving."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from kafka.structs import TopicPartition

from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetter
from ...stream.kafka.topics import NamespaceTopics, TopicIdentity
from ...stream.runtime.metrics import ServiceMetrics
from ..sinks.redis.encoding import EncodedBatch
from ..sinks.redis.schema import KeySchema, NamespaceKeys

if TYPE_CHECKING:
    from ..sinks.archive.writer import ArchiveWriter


@dataclass(frozen=True)
class Subscription:
    """The topics that a job reads, and where it writes.

    The partitions of the first topic in `topic_identities` are assigned among the group. Any other topics are
    broadcast: every partition's processor reads them in full. With `is_topic_shared`, the first topic is broadcast too
    and is read ahead of the others, and the assignment only shards the work.

    Published records also go to `output_topic` while the namespace has it enabled. `enable_output` enables or
    disables it for the whole namespace; None keeps the setting.
    """

    group_id: str
    key_schema: KeySchema
    topic_identities: dict[str, TopicIdentity]
    output_topic: str | None = None
    enable_output: bool | None = None
    is_topic_shared: bool = False

    @property
    def topic(self) -> str:
        return next(iter(self.topic_identities))

    @property
    def partition_count(self) -> int:
        return self.topic_identities[self.topic].partition_count

    def list_broadcast_partitions(self) -> list[TopicPartition]:
        first_topic, *broadcast_topics = self.topic_identities.items()
        # The first topic comes last, so that the offsets saved before it was shared keep their indices.
        broadcast_topics += [first_topic] * self.is_topic_shared
        return [
            TopicPartition(topic, partition_id)
            for topic, identity in broadcast_topics
            for partition_id in range(identity.partition_count)
        ]

    def list_input_partitions(self, partition_id: int) -> list[TopicPartition]:
        """Return the partitions that the processor of `partition_id` reads, in the order of its stored offsets."""
        return list(dict.fromkeys([TopicPartition(self.topic, partition_id), *self.list_broadcast_partitions()]))


@dataclass(slots=True)
class ProcessResult[Output]:
    """The result of one processing step.

    `changed_names` are the states to save again, at the latest after `save_within_seconds`. `event_count` measures the
    cost of reprocessing this step after a crash.
    """

    outputs: Sequence[Output] = ()
    changed_names: Collection[str] = ()
    dead_letters: Sequence[DeadLetter] = ()
    event_count: int = 0
    save_within_seconds: float = math.inf


@dataclass(frozen=True, slots=True)
class StateField:
    """A field of the partition's Redis hash, copied to `public_key` if set. If `data` is None, both are deleted.

    With no `name`, only `public_key` is written.
    """

    name: str | None
    data: bytes | None
    public_key: str | None = None


class PartitionProcessor[Output](Protocol):
    """Holds the state of one partition, and processes its records."""

    def __len__(self) -> int:
        """Return the number of symbols or books."""
        ...

    def restore_state(self, data: bytes, offset: int) -> None:
        """Restore a saved state field, which already reflects the partition's records below `offset`."""

    def process_records(self, topic: str, records: list[ConsumerRecord]) -> ProcessResult[Output]: ...

    def run_periodic_tasks(self, read_until: float | None) -> ProcessResult[Output] | None:
        """Run every few seconds. All records appended before the Unix time `read_until`, if set, are processed."""

    def build_log_records(self) -> Sequence[tuple[bytes, bytes]]:
        """Return keys and values to append to a shared first topic. All that were returned earlier are processed."""
        ...

    def flush_outputs(self) -> ProcessResult[Output] | None:
        """Return the final outputs when a run with `exit_at_end` reaches the end of the log."""

    def encode_outputs(self, outputs: Sequence[Output], max_records: int | None) -> Iterator[list[EncodedBatch]]:
        """Yield `outputs` as JSON, one list per Redis write. Only each name's last `max_records` are required."""
        ...

    def get_auxiliary_value(self, name: str) -> bytes | None:
        """Return the value to write to Redis with the records of `name` whenever their `revision` changes."""

    def can_save(self, name: str) -> bool: ...

    def serialize_state(self, name: str) -> Iterable[StateField]: ...

    def close(self) -> None: ...


class WorkerJob[Output](Protocol):
    """Creates a worker's subscription, partition processors and archive, and records its output metrics."""

    @property
    def metrics(self) -> ServiceMetrics: ...

    def open_archive(self, directory: Path, namespace: str) -> ArchiveWriter[Output]: ...

    def create_subscription(self, topics: NamespaceTopics, keys: NamespaceKeys) -> Subscription:
        """Prepare the topics and do all slow work, such as compiling, since the group expels a member that stalls."""
        ...

    def create_processor(self, partition_id: int, subscription: Subscription) -> PartitionProcessor[Output]: ...

    def record_published(self, outputs: Sequence[Output]) -> None: ...
