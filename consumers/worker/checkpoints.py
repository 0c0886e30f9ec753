"""Partition checkpoints in Redis: acquires ownership, validates offsets against the log, and loads states.

A partition's hash holds `owner` and `step` (the fencing token and sequence number), `published` (records below this
offset are in Redis and the output topic), `resume` (records below it are reflected in every saved state), the identity
of the topics, and `state:NAME` for each saved state. With several input partitions, offsets are comma-separated.
"""

import logging
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import batched, chain, repeat
from typing import Any, NamedTuple, cast

import msgspec
from kafka.structs import TopicPartition
from msgspec.structs import replace
from redis.client import Pipeline

from ...stream.errors import StateError
from ...stream.kafka.topics import OffsetRange
from ..jobs.protocol import StateField, Subscription
from ..sinks.redis.connection import RedisConnection, RedisUnavailableError
from ..sinks.redis.store import RedisWrite

# Increment this when workers of the previous release must not take over: a worker exits at a format above its own.
CHECKPOINT_FORMAT = 3
MAX_STATES_PER_READ = 50

STATE_FIELD_PREFIX = "state:"
_STATE_HEADER = struct.Struct("<IQ")  # the checkpoint's epoch, and the first offset not in the state
OFFSET_FIELDS = ("resume", "published")

type Offsets = tuple[int, ...]
type OffsetRanges = Mapping[TopicPartition, OffsetRange]

logger = logging.getLogger("volstream.worker")


class RecoveryOptions(NamedTuple):
    """The recovery actions that the user allows when saved state is inconsistent with the log."""

    rebuild: bool = False
    accept_gap: bool = False


class PartitionCheckpoint(msgspec.Struct, frozen=True):
    """A partition's checkpoint.

    `run_id` identifies one run of the models over the log. `epoch` increments when saved offsets become invalid.
    """

    format: int
    topic_id: str
    partitions: int
    run_id: str = msgspec.field(name="lineage")
    fencing_token: str = msgspec.field(default="", name="owner")
    epoch: int = 0
    checkpoint_offsets: Offsets = msgspec.field(default=(0,), name="resume")
    published_offsets: Offsets = msgspec.field(default=(0,), name="published")


def format_offsets(offsets: Iterable[int]) -> str:
    return ",".join(map(str, offsets))


def add_state_field(write: RedisWrite, field: StateField, epoch: int, offset: int) -> None:
    """Add `field` to `write`, prefixed with the checkpoint's `epoch` and the first `offset` not in the state."""
    if field.name and field.data is None:
        write.deleted_fields.append(STATE_FIELD_PREFIX + field.name)
    elif field.name and field.data is not None:
        write.fields[STATE_FIELD_PREFIX + field.name] = _STATE_HEADER.pack(epoch, offset) + field.data
    if field.public_key:
        write.key_values[field.public_key] = field.data or b""


def build_repartition_error(topic: str, previous_count: int, current_count: int) -> StateError:
    return StateError(
        f"{topic} had {previous_count} partitions and now has {current_count}, "
        "which moves keys away from their state. "
        f"Recreate the topic with {previous_count} and run with --accept-gap to keep the models, "
        "or load the history into a new topic and run with --rebuild"
    )


class CheckpointStore:
    """Reads and acquires the checkpoints of one subscription's partitions."""

    def __init__(self, connection: RedisConnection, subscription: Subscription, recovery: RecoveryOptions) -> None:
        self.recovery = recovery
        self._connection = connection
        self._subscription = subscription
        assigned_topic, *broadcast_topics = subscription.topic_identities.values()
        self._topic_id = " ".join(
            [
                assigned_topic.topic_id,
                *(f"{identity.topic_id}/{identity.partition_count}" for identity in broadcast_topics),
            ]
        )

    def validate_partition_count(self) -> None:
        """Raise `StateError` if the topic was repartitioned. Read all checkpoints, since a new partition has none."""
        for saved in filter(None, map(self._read_checkpoint, range(self._subscription.partition_count))):
            is_same_topic = saved.topic_id == self._topic_id
            if saved.partitions != self._subscription.partition_count and (is_same_topic or not self.recovery.rebuild):
                raise build_repartition_error(
                    self._subscription.topic, saved.partitions, self._subscription.partition_count
                )

    def acquire_partition(
        self, partition_id: int, fetch_offset_ranges: Callable[[], OffsetRanges], *, discard_state: bool = False
    ) -> PartitionCheckpoint:
        """Fence out all earlier owners, and return the checkpoint to resume from. `discard_state` deletes states."""
        key = self._format_key(partition_id)

        def write_ownership(transaction: Pipeline) -> Any:
            saved = None if discard_state else self._read_checkpoint(partition_id)
            checkpoint = replace(
                self._reconcile_checkpoint(partition_id, saved, fetch_offset_ranges()),
                format=CHECKPOINT_FORMAT,
                fencing_token=secrets.token_hex(8),
            )
            transaction.multi()
            if not saved or saved.run_id != checkpoint.run_id:
                transaction.unlink(key)
            fields = msgspec.to_builtins(checkpoint)
            offsets = {name: format_offsets(fields[name]) for name in OFFSET_FIELDS}
            transaction.hset(key, mapping={**fields, **offsets, "step": 0})
            return checkpoint

        with self._connection.borrow_client() as redis:
            # Fence the current owner first, or its writes would keep aborting the WATCH transaction.
            redis.hdel(key, "owner")
            return cast(PartitionCheckpoint, redis.transaction(write_ownership, key, value_from_callable=True))

    def read_states(self, partition_id: int, checkpoint: PartitionCheckpoint) -> Iterator[tuple[bytes, int]]:
        """Yield the data of each saved state, and the first offset of the partition that it does not reflect."""
        key = self._format_key(partition_id)
        with self._connection.borrow_client() as redis:
            # Not HSCAN, whose cursor can miss fields if Redis restarts in between.
            names = [name.decode() for name in cast(list[bytes], redis.hkeys(key))]
            names = [name for name in names if name.startswith(STATE_FIELD_PREFIX)]
            for name_batch in batched(names, MAX_STATES_PER_READ, strict=False):
                for name, value in zip(
                    name_batch, cast(list[bytes | None], redis.hmget(key, list(name_batch))), strict=True
                ):
                    if value is None:
                        raise RedisUnavailableError(f"{key} vanished from Redis while it was being read")
                    if len(value) < _STATE_HEADER.size:
                        raise StateError(f"the field {name!r} of {key} is damaged")
                    epoch, offset = _STATE_HEADER.unpack_from(value)
                    yield value[_STATE_HEADER.size :], offset if epoch == checkpoint.epoch else 0

    def has_published(self, partition_id: int, offset_ranges: OffsetRanges) -> bool:
        """Return whether any worker has published the partition up to the ends of `offset_ranges`."""
        saved, input_partitions = (
            self._read_checkpoint(partition_id),
            self._subscription.list_input_partitions(partition_id),
        )
        saved_offsets = saved.published_offsets if saved and saved.topic_id == self._topic_id else ()
        return all(
            offset >= offset_ranges[topic_partition].end
            for topic_partition, offset in zip(input_partitions, chain(saved_offsets, repeat(0)), strict=False)
        )

    def _format_key(self, partition_id: int) -> str:
        return f"{self._subscription.key_schema.partition}{partition_id}"

    def _read_checkpoint(self, partition_id: int) -> PartitionCheckpoint | None:
        key, names = self._format_key(partition_id), PartitionCheckpoint.__struct_encode_fields__
        with self._connection.borrow_client() as redis:
            values = cast(list[bytes | None], redis.hmget(key, names))
        fields = {name: value.decode() for name, value in zip(names, values, strict=True) if value}
        if not fields:
            return None
        offsets = {name: fields[name].split(",") for name in OFFSET_FIELDS if name in fields}
        with suppress(msgspec.ValidationError):
            saved = msgspec.convert(fields | offsets, PartitionCheckpoint, strict=False)
            if saved.format <= CHECKPOINT_FORMAT:
                return saved
        if self.recovery.rebuild:
            return None
        raise StateError(
            f"{key} is damaged or in a newer format "
            f"({fields.get('format')}; this version reads {CHECKPOINT_FORMAT}). "
            "Upgrade volstream, or run with --rebuild to build it again from the log"
        )

    def _reconcile_checkpoint(
        self, partition_id: int, saved: PartitionCheckpoint | None, offset_ranges: OffsetRanges
    ) -> PartitionCheckpoint:
        """Return `saved`, or a new checkpoint, with offsets that exist in the log. Raise if recovery is not allowed."""
        input_partitions = self._subscription.list_input_partitions(partition_id)
        start_offsets = tuple(offset_ranges[topic_partition].start for topic_partition in input_partitions)
        if saved:  # release 0.2.0 read only its own partition of a shared topic
            added_offsets = start_offsets[len(saved.checkpoint_offsets) :]
            saved = replace(
                saved,
                checkpoint_offsets=saved.checkpoint_offsets + added_offsets,
                published_offsets=saved.published_offsets + added_offsets,
            )
        if saved and (cause := self._find_invalidation_cause(saved, input_partitions, offset_ranges)):
            saved = self._recover_invalid_checkpoint(cause, saved, start_offsets)
        # Only the first topic must be complete. The others hold derived records, which may expire.
        initial_offsets = tuple(
            0 if topic_partition.topic == self._subscription.topic else start_offset
            for topic_partition, start_offset in zip(input_partitions, start_offsets, strict=True)
        )
        checkpoint = saved or PartitionCheckpoint(
            CHECKPOINT_FORMAT,
            self._topic_id,
            self._subscription.partition_count,
            secrets.token_hex(4),
            checkpoint_offsets=initial_offsets,
            published_offsets=initial_offsets,
        )
        for topic_partition, resume_offset, start_offset in zip(
            input_partitions, checkpoint.checkpoint_offsets, start_offsets, strict=True
        ):
            if resume_offset < start_offset:
                gap = f"offsets {resume_offset} to {start_offset - 1} of {_describe_partition(topic_partition)}"
                self._handle_offset_gap(f"{gap} are gone from the log")
        return replace(
            checkpoint,
            checkpoint_offsets=tuple(map(max, checkpoint.checkpoint_offsets, start_offsets, strict=True)),
            published_offsets=tuple(map(max, checkpoint.published_offsets, start_offsets, strict=True)),
        )

    def _find_invalidation_cause(
        self, saved: PartitionCheckpoint, input_partitions: list[TopicPartition], offset_ranges: OffsetRanges
    ) -> str | None:
        """Return why the offsets of `saved` are invalid for the current topics, or None if they are valid."""
        if saved.topic_id != self._topic_id:
            return f"{' or '.join(self._subscription.topic_identities)} was recreated"
        for topic_partition, published_offset in zip(input_partitions, saved.published_offsets, strict=True):
            if published_offset > offset_ranges[topic_partition].end:
                return f"{_describe_partition(topic_partition)} lost records that were already used"
        return None

    def _handle_offset_gap(self, description: str) -> None:
        if not self.recovery.accept_gap:
            raise StateError(
                f"{description}, and no saved state holds them. Restore Redis from a backup, or run "
                "with --accept-gap to go on without them and then `volstream reload` the symbols"
            )
        logger.warning("%s; going on without them", description)

    def _recover_invalid_checkpoint(
        self, cause: str, saved: PartitionCheckpoint, start_offsets: Offsets
    ) -> PartitionCheckpoint | None:
        """Return None to rebuild, or `saved` at `start_offsets` to keep the models. Raise if neither is allowed."""
        if self.recovery.rebuild:
            logger.warning("%s; rebuilding its state from the log", cause)
            return None
        if not self.recovery.accept_gap:
            raise StateError(
                f"{cause}, so the saved offsets are invalid. Run with --accept-gap to keep the models and "
                "go on with this log, or with --rebuild to start again from it"
            )
        logger.warning("%s; keeping the models and reading it from the start", cause)
        return replace(
            saved,
            topic_id=self._topic_id,
            epoch=saved.epoch + 1,
            checkpoint_offsets=start_offsets,
            published_offsets=start_offsets,
        )


def _describe_partition(topic_partition: TopicPartition) -> str:
    return f"partition {topic_partition.partition} of {topic_partition.topic}"
