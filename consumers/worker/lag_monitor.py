"""Monitors a worker's topics from a separate thread, so that lag is reported even while the worker is blocked."""

import logging
import time
from collections.abc import Callable, Mapping
from threading import Event, Thread
from typing import NamedTuple

from kafka.structs import TopicPartition

from ...stream.errors import StateError
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.topics import NamespaceTopics, TopicIdentity
from ..jobs.protocol import Subscription
from ..metrics.worker import WorkerMetrics
from .checkpoints import OffsetRanges, build_repartition_error

POLL_INTERVAL_SECONDS = 2
# The time allowed for a new topic's metadata to reach every broker.
METADATA_PROPAGATION_SECONDS = 3

logger = logging.getLogger("volstream.worker")


class OffsetSnapshot(NamedTuple):
    """Offset ranges that include at least every record appended before the Unix time `time`."""

    time: float
    offset_ranges: OffsetRanges


class LagMonitor:
    """Periodically measures the lag behind `get_next_offsets`, which returns each owned partition's positions.

    Any error other than an outage is stored in `failure` for the worker to raise.
    """

    def __init__(
        self,
        topics: NamespaceTopics,
        subscription: Subscription,
        metrics: WorkerMetrics,
        get_next_offsets: Callable[[], Mapping[int, Mapping[TopicPartition, int]]],
    ) -> None:
        self.failure: Exception | None = None
        self.is_reachable = True
        self.lag = 0
        self.last_snapshot: OffsetSnapshot | None = None
        self._topics = topics
        self._subscription = subscription
        self._metrics = metrics
        self._get_next_offsets = get_next_offsets
        self._last_validation_time = time.monotonic()
        self._closed = Event()
        Thread(target=self._run_monitor_loop, name="lag-monitor", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def fetch_offset_ranges(self) -> OffsetRanges:
        """Fetch every input partition's offset range. Raise `StateError` if a topic was recreated or repartitioned."""
        for topic, identity in self._subscription.topic_identities.items():
            self._validate_topic(topic, identity)
        self._last_validation_time = time.monotonic()
        return {
            TopicPartition(topic, partition_id): offset_range
            for topic, identity in self._subscription.topic_identities.items()
            for partition_id, offset_range in enumerate(self._topics.get_offset_ranges(topic, identity.partition_count))
        }

    def _validate_topic(self, topic: str, expected: TopicIdentity) -> None:
        actual = self._topics.get_topic_identity(topic)
        if not actual and time.monotonic() < self._last_validation_time + METADATA_PROPAGATION_SECONDS:
            raise KafkaUnavailableError(f"a broker does not know the topic {topic}")
        if actual is None or actual.topic_id != expected.topic_id:
            raise StateError(
                f"{topic} was deleted or recreated, so the saved offsets are invalid. Run with --accept-gap "
                "to keep the models and go on with the new log, or with --rebuild to start again from it"
            )
        if actual.partition_count != expected.partition_count:
            raise build_repartition_error(topic, expected.partition_count, actual.partition_count)

    def _run_monitor_loop(self) -> None:
        while not self._closed.wait(POLL_INTERVAL_SECONDS):
            try:
                self._update_lag()
            except KafkaUnavailableError as error:
                if self.is_reachable and not self._closed.is_set():
                    logger.warning("%s; waiting", error)
                self.is_reachable = False
                self._metrics.set_ready("kafka", False)
            except Exception as error:
                self.failure = error

    def _update_lag(self) -> None:
        snapshot = self.last_snapshot = OffsetSnapshot(time.time(), self.fetch_offset_ranges())
        lags = {
            partition_id: sum(
                max(snapshot.offset_ranges[topic_partition].end - offset, 0)
                for topic_partition, offset in offsets.items()
            )
            for partition_id, offsets in self._get_next_offsets().items()
        }
        self._metrics.set_lags(lags)
        self.lag = sum(lags.values())
        if not self.is_reachable:
            logger.info("Kafka is available again")
        self.is_reachable = True
