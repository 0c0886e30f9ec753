"""The Kafka worker's loop: poll, process, publish, and only then save state."""

import gc
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from threading import Event
from typing import TYPE_CHECKING

from kafka.structs import TopicPartition

from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetter, DeadLetterProducer
from ...stream.kafka.errors import KafkaPermanentError
from ...stream.kafka.topics import NamespaceTopics
from ..jobs.protocol import WorkerJob
from ..metrics.worker import WorkerMetrics
from ..sinks.kafka import KafkaSink
from ..sinks.redis.schema import HEARTBEAT_INTERVAL_SECONDS, Heartbeat
from ..sinks.redis.store import RedisStore
from .async_writer import MAX_PENDING_WRITES, AsyncRedisWriter
from .checkpoints import CheckpointStore, OffsetRanges, RecoveryOptions
from .consumer_group import GroupConsumer
from .lag_monitor import LagMonitor
from .output_setting import OutputTopicSetting
from .partition_manager import OwnedPartition, PartitionManager
from .retry import RetryCancelledError, RetryPolicy
from .shared_log import SharedLog

if TYPE_CHECKING:
    from ..sinks.archive.writer import ArchiveWriter

MAX_BYTES_PER_SLICE = 4 << 20
MAX_PENDING_EVENTS = 200_000
MIN_BACKLOG_RECORDS = 2000
# An iteration saves one state, plus one per this many records polled, so that saving keeps up under load.
RECORDS_PER_SAVE = 50
# A large poll is published in chunks, so that Redis writes one while the next is computed.
RECORDS_PER_PUBLISH = 250
REACQUIRE_DELAY_SECONDS = 1.5
BATCH_CONNECT_TIMEOUT_SECONDS = 10

logger = logging.getLogger("volstream.worker")


@dataclass(frozen=True)
class WorkerSettings:
    """A worker's settings. `kafka` lists the bootstrap servers.

    A changed state is saved after `save_seconds`. The group replaces a worker that is unresponsive for
    `session_seconds`.
    """

    kafka: str
    exit_at_end: bool = False
    save_seconds: float = 1800
    session_seconds: float = 10
    recovery: RecoveryOptions = field(default_factory=RecoveryOptions)


def run_worker[Output](
    settings: WorkerSettings,
    job: WorkerJob[Output],
    store: RedisStore,
    stop: Event,
    archive: ArchiveWriter[Output] | None = None,
    on_progress: Callable[[float, float], None] | None = None,
) -> None:
    """Run `job` until `stop` is set or, with `exit_at_end`, the log ends. Then save and leave the group."""
    try:
        with ExitStack() as stack:
            worker = _Worker(stack, settings, job, store, RetryPolicy(job.metrics, stop), archive)
            end_ranges = worker.retry(worker.lag_monitor.fetch_offset_ranges)
            while not stop.is_set():
                worker.run_iteration()
                if settings.exit_at_end and worker.has_reached_end(end_ranges, on_progress):
                    for partition in worker.manager.partitions.values():
                        partition.flush_outputs()
                    break
            worker.shut_down()
    except RetryCancelledError as error:
        logger.warning("stopped without saving, which loses nothing: %s", error)


class _Worker[Output]:
    """The clients and timers of one running worker."""

    def __init__(
        self,
        stack: ExitStack,
        settings: WorkerSettings,
        job: WorkerJob[Output],
        store: RedisStore,
        retry: RetryPolicy,
        archive: ArchiveWriter[Output] | None,
    ) -> None:
        """Connect to Redis and Kafka, and register each client with `stack` for closing."""
        self.settings, self.retry = settings, retry
        self.name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"
        self.reacquire_times: dict[int, float] = {}
        self.next_heartbeat_time = self.next_save_time = 0.0
        # A service waits indefinitely for its servers. A batch run that cannot connect probably has a wrong address.
        connect_timeout_seconds = BATCH_CONNECT_TIMEOUT_SECONDS if settings.exit_at_end else math.inf
        retry(store.ping, timeout_seconds=connect_timeout_seconds)
        namespace = store.keys.namespace
        topics = stack.enter_context(
            retry(lambda: NamespaceTopics(settings.kafka, namespace), timeout_seconds=connect_timeout_seconds)
        )
        subscription = retry(lambda: job.create_subscription(topics, store.keys))
        # A full garbage collection would traverse all of numba's objects, delaying a tick by about 100 ms.
        gc.freeze()
        checkpoints = CheckpointStore(store.connection, subscription, settings.recovery)
        retry(checkpoints.validate_partition_count)
        self.metrics = metrics = WorkerMetrics(job.metrics, subscription.partition_count)
        writer = stack.enter_context(closing(AsyncRedisWriter(store, subscription.key_schema, retry)))
        self.manager = PartitionManager(job, subscription, store, writer, checkpoints, metrics, retry, archive)
        self.topics, self.output_setting = topics, None
        stack.callback(lambda: self.manager.kafka_sink and self.manager.kafka_sink.close())
        if topic := subscription.output_topic:
            self.output_setting = retry(lambda: OutputTopicSetting(store, topics, topic, subscription.enable_output))
            self._apply_output_setting()
        self.group = retry(lambda: GroupConsumer(settings.kafka, subscription, settings.session_seconds))
        stack.callback(self.group.close)
        self.lag_monitor = stack.enter_context(
            closing(LagMonitor(topics, subscription, metrics, self.manager.get_next_offsets))
        )
        self.dead_letters = stack.enter_context(closing(DeadLetterProducer(topics)))
        self.shared_log = SharedLog(settings.kafka, subscription, retry) if subscription.is_topic_shared else None

    def run_iteration(self) -> None:
        writer = self.manager.writer
        polled = self.group.poll_records(wait=self.next_save_time > 0 and not writer.has_pending_writes)
        writer.drain_writes(max_pending=MAX_PENDING_WRITES if polled else 0)
        if self.lag_monitor.failure:
            raise self.lag_monitor.failure
        unpublished_count = 0
        for topic_partition, records in polled.items():
            self._process_records(topic_partition, records)
            if (unpublished_count := unpublished_count + len(records)) >= RECORDS_PER_PUBLISH:
                self._publish_ready_partitions(is_idle=False)
                unpublished_count = 0
        self._publish_ready_partitions(is_idle=not polled)
        self._sync_assignment()
        if self.shared_log:
            self.shared_log.append_records(self.manager.partitions.values())
            self.group.set_other_topics_paused(self._is_behind_shared_log())
        now = time.monotonic()
        if now >= self.next_save_time:
            self._save_due_states(now, 1 + sum(map(len, polled.values())) // RECORDS_PER_SAVE)
        if now >= self.next_heartbeat_time:
            self._run_periodic_tasks()

    def has_reached_end(self, end_ranges: OffsetRanges, on_progress: Callable[[float, float], None] | None) -> bool:
        """Return whether the whole group has reached `end_ranges`, so that no partition is missed during a handover."""
        owned = self.manager.partitions
        if on_progress:
            input_partitions = [
                topic_partition for partition in owned.values() for topic_partition in partition.input_partitions
            ]
            on_progress(
                sum(sum(partition.next_offsets) for partition in owned.values()),
                sum(end_ranges[topic_partition].end for topic_partition in input_partitions),
            )
        if (
            not self.group.is_stable
            or self.group.paused
            or self._is_behind_shared_log()
            or not all(partition.has_reached_end(end_ranges) for partition in owned.values())
        ):
            return False
        unowned_ids = set(range(self.manager.subscription.partition_count)) - owned.keys()
        return self.retry(
            lambda: all(
                self.manager.checkpoints.has_published(partition_id, end_ranges) for partition_id in unowned_ids
            )
        )

    def shut_down(self) -> None:
        for partition in self.manager.partitions.values():
            self.manager.flush_partition(partition)
        self._commit_offsets(wait=True)
        self.retry(lambda: self.manager.store.deregister_worker(self.name, self.manager.subscription.key_schema))
        logger.info("saved %d states; leaving the group", self.manager.count_names())

    def _is_behind_shared_log(self) -> bool:
        return bool(self.shared_log and not self.shared_log.is_consumed_by(self.manager.partitions.values()))

    def _process_records(self, topic_partition: TopicPartition, records: list[ConsumerRecord]) -> None:
        subscribers = [
            partition for partition in self.manager.partitions.values() if topic_partition in partition.input_partitions
        ]
        for record_slice in _split_by_size(records):
            for partition in subscribers:
                if not partition.is_fenced and (
                    dead_letters := partition.process_records(topic_partition, record_slice)
                ):
                    self._send_dead_letters(dead_letters)
                if not partition.is_fenced and partition.pending_event_count > MAX_PENDING_EVENTS:
                    self.manager.publish_outputs([partition])

    def _send_dead_letters(self, dead_letters: Sequence[DeadLetter]) -> None:
        if any(dead_letter.error.cause == "wrong_partition" for dead_letter in dead_letters):
            self.retry(self.lag_monitor.fetch_offset_ranges)  # raises if the topic was repartitioned
        self.retry(lambda: self.dead_letters.send(dead_letters))
        self.metrics.record_dead_letters(len(dead_letters))

    def _publish_ready_partitions(self, is_idle: bool) -> None:
        """Publish every partition's outputs, except those in a backlog whose publish deadline has not passed."""
        pending = [
            partition
            for partition in self.manager.partitions.values()
            if partition.pending_since is not None and not partition.is_fenced
        ]
        backlogged = [
            partition for partition in pending if not is_idle and self._compute_lag(partition) > MIN_BACKLOG_RECORDS
        ]
        has_capacity = sum(partition.pending_event_count for partition in backlogged) < MAX_PENDING_EVENTS
        now = time.monotonic()
        if ready := [
            partition
            for partition in pending
            if not (partition in backlogged and has_capacity and now < partition.publish_deadline)
        ]:
            self.manager.publish_outputs(ready)

    def _compute_lag(self, partition: OwnedPartition[Output]) -> int:
        return sum(map(self.group.get_end_offset, partition.input_partitions)) - sum(partition.next_offsets)

    def _sync_assignment(self) -> None:
        """Release and acquire partitions until the owned set matches the group's assignment."""
        group, owned = self.group, self.manager.partitions
        for partition_id, partition in list(owned.items()):
            if partition.is_fenced:
                logger.warning("partition %d has another owner, or Redis lost writes; releasing it", partition_id)
                # Allow time for a rebalance to show whether the partition is still assigned here.
                self.reacquire_times[partition_id] = time.monotonic() + REACQUIRE_DELAY_SECONDS
            if partition.is_fenced or partition_id not in group.assigned or partition_id in group.out_of_range:
                group.pause_partition(partition_id)
                self.manager.release_partition(partition_id)
        group.out_of_range.clear()
        for partition_id in sorted(group.paused):
            if partition_id not in owned and time.monotonic() >= self.reacquire_times.get(partition_id, 0):
                self.manager.acquire_partition(partition_id, self.lag_monitor.fetch_offset_ranges)
                self._apply_output_setting()  # the previous owner may have enabled the topic
                self.next_heartbeat_time = 0
                if self.shared_log:
                    self.shared_log.require_end_offsets(self.retry(self.lag_monitor.fetch_offset_ranges))
            if partition_id in owned:
                # Broadcast partitions rewind to the earliest offset needed. Processors skip records already seen.
                group.resume_partition(partition_id, self.manager.compute_earliest_offsets())

    def _apply_output_setting(self) -> None:
        """Open or close the Kafka sink, so that it matches the namespace's setting."""
        setting, sink = self.output_setting, self.manager.kafka_sink
        if not setting or self.retry(setting.synchronize) == bool(sink):
            return
        if sink:
            logger.warning("--no-to-kafka was given to a worker, so records no longer go to %s", setting.topic)
            sink.wait_for_acks()
            sink.close()
            self.manager.kafka_sink = None
            return
        try:
            self.retry(lambda: self.topics.ensure_topics(write_topics=[setting.topic]))
        except KafkaPermanentError as error:
            raise KafkaPermanentError(
                f"this namespace uses --to-kafka, until a worker is started with --no-to-kafka: {error}"
            ) from None
        logger.info("records also go to %s, until a worker is started with --no-to-kafka", setting.topic)
        self.manager.kafka_sink = self.retry(lambda: KafkaSink(self.settings.kafka, setting.topic, self.retry))

    def _save_due_states(self, now: float, max_count: int) -> None:
        """Save at most `max_count` states, to bound latency. `next_save_time` stays 0 while more are due."""
        for partition in sorted(self.manager.partitions.values(), key=OwnedPartition.get_oldest_change_time):
            max_count -= self.manager.save_states(partition, now - self.settings.save_seconds, max_count)
            if not max_count:
                self.next_save_time = 0
                return
        self.next_save_time = now + min(self.settings.save_seconds, 0.1)

    def _run_periodic_tasks(self) -> None:
        """Run the processors' periodic tasks, save and commit the offsets, and send a heartbeat."""
        self._apply_output_setting()
        owned, snapshot = self.manager.partitions, self.lag_monitor.last_snapshot
        for partition in owned.values():
            consumer_offsets = map(self.group.get_next_offset, partition.input_partitions)
            partition.next_offsets = list(map(max, partition.next_offsets, consumer_offsets, strict=True))
            read_until = snapshot.time if snapshot and partition.has_reached_end(snapshot.offset_ranges) else None
            partition.run_periodic_tasks(read_until)
        self._publish_ready_partitions(is_idle=False)
        self.manager.save_offsets(owned.values())
        self._commit_offsets(wait=False)
        is_ready = self.lag_monitor.is_reachable and self.group.is_stable
        name_count, lag = self.manager.count_names(), self.lag_monitor.lag
        heartbeat = Heartbeat(self.name, datetime.now(UTC), is_ready, tuple(sorted(owned)), name_count, lag)
        self.retry(lambda: self.manager.store.send_heartbeat(heartbeat, self.manager.subscription.key_schema))
        self.metrics.set_ready("redis", True)
        self.metrics.set_ready("kafka", is_ready)
        self.next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_SECONDS / (1 if is_ready else 4)

    def _commit_offsets(self, wait: bool) -> None:
        self.group.commit_offsets(
            {partition_id: partition.next_offsets[0] for partition_id, partition in self.manager.partitions.items()},
            wait=wait,
        )


def _split_by_size(records: list[ConsumerRecord]) -> Iterator[list[ConsumerRecord]]:
    """Split `records` into slices of about `MAX_BYTES_PER_SLICE`, since a poll can hold millions of events."""
    start = size_bytes = 0
    for end, record in enumerate(records, 1):
        size_bytes += record.serialized_value_size
        if size_bytes >= MAX_BYTES_PER_SLICE or end == len(records):
            yield records[start:end]
            start, size_bytes = end, 0
