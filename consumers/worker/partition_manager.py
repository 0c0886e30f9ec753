"""The partitions that a worker owns: their offsets and pending outputs, and every Redis write for them."""

import logging
import math
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, takewhile
from operator import attrgetter, ge
from typing import TYPE_CHECKING, NamedTuple

from kafka.structs import TopicPartition

from ...stream.errors import StateError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetter
from ..jobs.protocol import PartitionProcessor, ProcessResult, Subscription, WorkerJob
from ..metrics.worker import WorkerMetrics
from ..sinks.kafka import KafkaSink
from ..sinks.redis.encoding import EncodedBatch
from ..sinks.redis.store import RedisStore, RedisWrite, WriteStatus
from .async_writer import AsyncRedisWriter
from .checkpoints import CheckpointStore, OffsetRanges, Offsets, PartitionCheckpoint, add_state_field, format_offsets
from .retry import RetryPolicy

if TYPE_CHECKING:
    from ..sinks.archive.writer import ArchiveWriter

MAX_PUBLISH_DELAY_SECONDS = 2.0
"""The maximum delay of outputs during a backlog, when most would be trimmed from the history immediately."""
# Bounds the events that the next owner must reprocess, whatever the save interval.
MAX_UNSAVED_EVENTS, MAX_UNSAVED_EVENTS_PER_NAME = 200_000, 500
MAX_STATE_BYTES_PER_WRITE = 2 << 20
MAX_FIELDS_PER_WRITE = 1000  # Lua's `unpack` limits the argument count

logger = logging.getLogger("volstream.worker")
_get_offset = attrgetter("offset")


class _UnsavedChange(NamedTuple):
    """The offsets, time and cumulative event count at which a state first differed from its saved copy."""

    offsets: Offsets
    monotonic_time: float
    event_count: int


class PendingOutputs[Output](NamedTuple):
    """Outputs whose writes are in flight. An earlier owner already published the `duplicates`.

    `oldest_append_time` is the Unix time at which Kafka appended the oldest input record behind them.
    """

    duplicates: list[Output]
    outputs: list[Output]
    oldest_append_time: float


class OwnedPartition[Output]:
    """One owned partition. `next_offsets` and `published_offsets` have an entry for each of `input_partitions`."""

    def __init__(
        self,
        input_partitions: list[TopicPartition],
        checkpoint: PartitionCheckpoint,
        processor: PartitionProcessor[Output],
    ) -> None:
        self.partition_id = input_partitions[0].partition
        self.input_partitions = input_partitions
        self.processor = processor
        self.next_offsets = list(checkpoint.checkpoint_offsets)
        self.published_offsets = checkpoint.published_offsets
        self.is_fenced = False
        self.pending_event_count = 0
        self.pending_since: float | None = None
        """The Unix time at which Kafka appended the oldest record whose outputs are not yet in Redis."""
        self.publish_deadline = 0.0
        self._checkpoint = checkpoint
        self._outputs: list[Output] = []
        self._duplicate_count = 0  # leading outputs that an earlier owner already published
        self._revisions: dict[str, tuple[int, int]] = {}
        self._sequence_number = self._total_event_count = 0
        self._forced_save_time, self._forced_save_cutoff = math.inf, -math.inf
        # Not a dict, which gets slow to iterate from the front as its oldest keys are deleted.
        self._unsaved_changes: OrderedDict[str, _UnsavedChange] = OrderedDict()

    def process_records(self, topic_partition: TopicPartition, records: list[ConsumerRecord]) -> Sequence[DeadLetter]:
        """Process the `records` that are not yet processed, and return the dead letters that no owner has sent."""
        input_index = self.input_partitions.index(topic_partition)
        if records[0].offset < self.next_offsets[input_index]:
            records = records[bisect_left(records, self.next_offsets[input_index], key=_get_offset) :]
        # Duplicates are detected only with one input. With several, the record that completes an output depends on the
        # read order.
        if len(self.input_partitions) == 1 and (
            published_count := bisect_left(records, self.published_offsets[0], key=_get_offset)
        ):
            self._run_processor(input_index, records[:published_count])
            records, self._duplicate_count = records[published_count:], len(self._outputs)
        dead_letters = self._run_processor(input_index, records).dead_letters if records else ()
        return [
            dead_letter
            for dead_letter in dead_letters
            if dead_letter.record.offset >= self.published_offsets[input_index]
        ]

    def has_reached_end(self, offset_ranges: OffsetRanges) -> bool:
        end_offsets = (offset_ranges[topic_partition].end for topic_partition in self.input_partitions)
        return not self.is_fenced and all(map(ge, self.next_offsets, end_offsets, strict=True))

    def run_periodic_tasks(self, read_until: float | None) -> None:
        if result := self.processor.run_periodic_tasks(read_until):
            self._record_result(result, time.time())

    def flush_outputs(self) -> None:
        if result := self.processor.flush_outputs():
            self._record_result(result, time.time())

    def build_output_writes(self, max_records: int | None) -> Iterator[RedisWrite]:
        """Yield the writes that publish the pending outputs, or at least the last `max_records` of each name."""
        for batches in self.processor.encode_outputs(self._outputs[self._duplicate_count :], max_records):
            for batch in batches:
                self._attach_auxiliary_value(batch)
            yield self._sequence_write(RedisWrite(batches=batches, run_id=self._checkpoint.run_id))

    def invalidate_auxiliary_values(self, batches: Iterable[EncodedBatch]) -> None:
        """Mark the auxiliary values of `batches` as not written, so that they are sent again with the next record."""
        for batch in batches:
            self._revisions.pop(batch.name, None)

    def take_outputs(self) -> PendingOutputs[Output]:
        """Remove and return the pending outputs. Call this after building their writes."""
        outputs, duplicate_count = self._outputs, self._duplicate_count
        pending = PendingOutputs(
            outputs[:duplicate_count], outputs[duplicate_count:], self.pending_since or time.time()
        )
        self._outputs, self._duplicate_count, self.pending_event_count, self.pending_since = [], 0, 0, None
        self._advance_published_offsets()
        return pending

    def get_oldest_change_time(self) -> float:
        return next(iter(self._unsaved_changes.values())).monotonic_time if self._unsaved_changes else math.inf

    def list_names_to_save(self, changed_before: float, max_count: int | None) -> list[str]:
        """Return up to `max_count` names that are due for saving, oldest change first.

        None are due while outputs are pending, so that saved state never runs ahead of published records.
        """
        if self.is_fenced or self.pending_since is not None or not self._unsaved_changes:
            return []
        if (now := time.monotonic()) >= self._forced_save_time:
            self._forced_save_time, self._forced_save_cutoff = math.inf, now
        cutoff_time = max(changed_before, self._forced_save_cutoff)
        cutoff_event_count = self._total_event_count - max(
            MAX_UNSAVED_EVENTS, MAX_UNSAVED_EVENTS_PER_NAME * len(self.processor)
        )
        due_changes = takewhile(
            lambda item: item[1].monotonic_time <= cutoff_time or item[1].event_count < cutoff_event_count,
            self._unsaved_changes.items(),
        )
        return list(islice((name for name, _ in due_changes if self.processor.can_save(name)), max_count))

    def build_state_writes(self, names: Iterable[str]) -> Iterator[RedisWrite]:
        """Yield the writes that save `names`. The last one updates the offsets, so the fence is always checked."""
        write, size_bytes = RedisWrite(), 0
        for name in names:
            for state in self.processor.serialize_state(name):
                if size_bytes >= MAX_STATE_BYTES_PER_WRITE:
                    yield self._sequence_write(write)
                    write, size_bytes = RedisWrite(), 0
                add_state_field(write, state, self._checkpoint.epoch, self.next_offsets[0])
                size_bytes += max(len(state.data or b""), MAX_STATE_BYTES_PER_WRITE // MAX_FIELDS_PER_WRITE)
            del self._unsaved_changes[name]
        if self.pending_since is None:
            self._advance_published_offsets()
            resume_offsets = (
                next(iter(self._unsaved_changes.values())).offsets if self._unsaved_changes else self.next_offsets
            )
            write.fields["resume"] = format_offsets(resume_offsets)
        write.fields["published"] = format_offsets(self.published_offsets)
        yield self._sequence_write(write)

    def _run_processor(self, input_index: int, records: list[ConsumerRecord]) -> ProcessResult[Output]:
        result = self.processor.process_records(self.input_partitions[input_index].topic, records)
        self._record_result(result, records[0].timestamp / 1000)
        self.next_offsets[input_index] = records[-1].offset + 1
        return result

    def _record_result(self, result: ProcessResult[Output], append_time: float) -> None:
        """Record the outputs and changed names of `result`, whose oldest input has the Unix time `append_time`."""
        now = time.monotonic()
        change = _UnsavedChange(tuple(self.next_offsets), now, self._total_event_count)
        for name in result.changed_names:
            self._unsaved_changes.setdefault(name, change)
        self._outputs += result.outputs
        self._total_event_count += result.event_count
        self.pending_event_count += result.event_count
        self._forced_save_time = min(self._forced_save_time, now + result.save_within_seconds)
        if self.pending_since is None:
            self.pending_since, self.publish_deadline = append_time, now + MAX_PUBLISH_DELAY_SECONDS

    def _attach_auxiliary_value(self, batch: EncodedBatch) -> None:
        if batch.revision is not None and self._revisions.get(batch.name) != (batch.generation, batch.revision):
            self._revisions[batch.name] = batch.generation, batch.revision
            batch.auxiliary_value = self.processor.get_auxiliary_value(batch.name)

    def _advance_published_offsets(self) -> None:
        self.published_offsets = tuple(map(max, self.published_offsets, self.next_offsets, strict=True))

    def _sequence_write(self, write: RedisWrite) -> RedisWrite:
        """Set the partition, fencing token and next sequence number of `write`, and return it."""
        self._sequence_number += 1
        write.partition = self.partition_id
        write.fencing_token = self._checkpoint.fencing_token
        write.sequence_number = self._sequence_number
        return write


@dataclass
class PartitionManager[Output]:
    """Acquires and releases a worker's partitions, and publishes and saves them in crash-safe order."""

    job: WorkerJob[Output]
    subscription: Subscription
    store: RedisStore
    writer: AsyncRedisWriter
    checkpoints: CheckpointStore
    metrics: WorkerMetrics
    retry: RetryPolicy
    archive: ArchiveWriter[Output] | None
    kafka_sink: KafkaSink | None = None
    partitions: dict[int, OwnedPartition[Output]] = field(default_factory=dict)

    def get_next_offsets(self) -> dict[int, dict[TopicPartition, int]]:
        """Return the next input offsets of each owned partition. This is thread-safe."""
        owned = self.partitions.copy().items()
        return {
            partition_id: dict(zip(partition.input_partitions, partition.next_offsets, strict=True))
            for partition_id, partition in owned
        }

    def compute_earliest_offsets(self) -> dict[TopicPartition, int]:
        """Return the lowest next offset of each input partition among the owned partitions."""
        earliest_offsets: dict[TopicPartition, int] = {}
        for offsets in self.get_next_offsets().values():
            earliest_offsets |= {key: min(offset, earliest_offsets.get(key, offset)) for key, offset in offsets.items()}
        return earliest_offsets

    def count_names(self) -> int:
        return sum(len(partition.processor) for partition in self.partitions.values())

    def acquire_partition(self, partition_id: int, fetch_offset_ranges: Callable[[], OffsetRanges]) -> None:
        """Take ownership of a partition and restore its states. With `--rebuild`, discard any that are unusable."""
        acquire = partial(self.checkpoints.acquire_partition, partition_id, fetch_offset_ranges)
        checkpoint = self.retry(acquire)
        try:
            processor = self.retry(lambda: self._restore_processor(partition_id, checkpoint))
        except StateError as error:
            if not self.checkpoints.recovery.rebuild:
                raise StateError(f"partition {partition_id}: {error}. --rebuild builds it again from the log") from None
            logger.warning("partition %d: %s; rebuilding its state from the log", partition_id, error)
            checkpoint = self.retry(lambda: acquire(discard_state=True))
            processor = self.job.create_processor(partition_id, self.subscription)
        offset = checkpoint.checkpoint_offsets[0]
        logger.info("took partition %d at offset %d with %d saved", partition_id, offset, len(processor))
        self.partitions[partition_id] = OwnedPartition(
            self.subscription.list_input_partitions(partition_id), checkpoint, processor
        )

    def release_partition(self, partition_id: int) -> None:
        """Publish and save what is possible, so that the next owner reprocesses little, and then drop the partition."""
        self.flush_partition(self.partitions[partition_id])
        self.partitions.pop(partition_id).processor.close()

    def publish_outputs(self, partitions: Sequence[OwnedPartition[Output]]) -> None:
        """Write the pending outputs of `partitions`. Small loads are synchronous, since a thread would add latency."""
        writes: list[RedisWrite] = []
        record_count = 0
        max_records = None if self.kafka_sink else self.store.max_records_per_name
        for partition in partitions:
            for write in partition.build_output_writes(max_records):
                if self.kafka_sink:
                    self.kafka_sink.send_batches(write.batches)
                writes.append(write)
                if (record_count := record_count + write.record_count) >= self.writer.target_record_count:
                    self.writer.submit_writes(writes, partial(self._handle_statuses, writes), wait=False)
                    writes, record_count = [], 0
                if partition.is_fenced:
                    break
        pending_by_partition = [(partition, partition.take_outputs()) for partition in partitions]
        self.writer.submit_writes(
            writes, partial(self._on_published, writes, pending_by_partition), wait=not self.writer.has_pending_writes
        )

    def save_states(self, partition: OwnedPartition[Output], changed_before: float, max_count: int | None) -> int:
        """Save up to `max_count` states changed before the monotonic time `changed_before`, and return the count."""
        if not (names := partition.list_names_to_save(changed_before, max_count)):
            return 0
        self._wait_for_sinks()
        if self.archive:
            self.archive.sync()
        for write in () if partition.is_fenced else partition.build_state_writes(names):
            is_last_write = "published" in write.fields
            self.writer.submit_writes(
                [write],
                partial(self._handle_statuses, [write]),
                wait=is_last_write,
                on_failure=self.metrics.record_failed_save,
            )
        if partition.is_fenced:
            return 0
        self.metrics.record_saves(len(names))
        return len(names)

    def flush_partition(self, partition: OwnedPartition[Output]) -> None:
        if not partition.is_fenced and partition.pending_since is not None:
            self.publish_outputs([partition])
        self.save_states(partition, math.inf, None)
        self.save_offsets([partition])

    def save_offsets(self, partitions: Iterable[OwnedPartition[Output]]) -> None:
        """Write only the offsets. The fence check is how an idle worker detects that Redis was flushed."""
        self._wait_for_sinks()
        writes = [
            write for partition in partitions if not partition.is_fenced for write in partition.build_state_writes([])
        ]
        self.writer.submit_writes(writes, partial(self._handle_statuses, writes), wait=True)

    def _wait_for_sinks(self) -> None:
        """Wait for Redis and Kafka before offsets advance, since no owner republishes a record below `published`."""
        self.writer.drain_writes()
        if self.kafka_sink:
            self.kafka_sink.wait_for_acks()

    def _on_published(
        self,
        writes: list[RedisWrite],
        pending_by_partition: list[tuple[OwnedPartition[Output], PendingOutputs[Output]]],
        statuses: list[WriteStatus],
    ) -> None:
        self._handle_statuses(writes, statuses)
        if not (published := [pending for partition, pending in pending_by_partition if not partition.is_fenced]):
            return
        self.metrics.observe_latency(time.time() - min(pending.oldest_append_time for pending in published))
        duplicates = [output for pending in published for output in pending.duplicates]
        outputs = [output for pending in published for output in pending.outputs]
        if self.archive:
            self.archive.append(duplicates, is_duplicate=True)
            self.archive.append(outputs)
        self.job.record_published(duplicates + outputs)

    def _handle_statuses(self, writes: list[RedisWrite], statuses: list[WriteStatus]) -> None:
        for write, status in zip(writes, statuses, strict=True):
            if status == WriteStatus.FENCED:
                self.partitions[write.partition].is_fenced = True
            elif status == WriteStatus.AUXILIARY_SKIPPED:
                self.partitions[write.partition].invalidate_auxiliary_values(write.batches)

    def _restore_processor(self, partition_id: int, checkpoint: PartitionCheckpoint) -> PartitionProcessor[Output]:
        processor = self.job.create_processor(partition_id, self.subscription)
        try:
            for data, offset in self.checkpoints.read_states(partition_id, checkpoint):
                processor.restore_state(data, offset)
        except BaseException:
            processor.close()
            raise
        return processor
