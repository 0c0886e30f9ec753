"""Processes a bridge's partitions between two rebalances: restore, aggregate, publish and commit."""

import logging
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter

from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetterProducer
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.topics import KafkaAdmin, NamespaceTopics, OffsetRange, TopicIdentity
from ...stream.runtime.metrics import ProducerMetrics
from ...stream.settings import EngineSettings
from ...stream.times import SECOND, get_current_micros
from ..kafka.publisher import Publisher
from ..kafka.topic_reader import TopicReader
from .aggregation import BarAggregator, BarFinalizer, ReadWatermark, SymbolBars, get_bar_boundaries
from .consumer_group import OffsetCheckpoint, SourceConsumer
from .mapping import RecordMapper
from .recovery import SentEventIndex, build_bridge_header, read_dead_letter_offsets

RECORD_OUTCOMES = ("used", "late", "already_sent", "passed_over", "dead_letter", "expired")
LATE_WARNING_INTERVAL_SECONDS = 60
COMMIT_INTERVAL_SECONDS = 1

logger = logging.getLogger("volstream.bridge")


class BridgeMetrics(ProducerMetrics):
    """The bridge's consumer lag, and its record counts by outcome."""

    def __init__(self) -> None:
        super().__init__("kafka")
        self.set_ready("kafka", False)
        self.lag = self.create_gauge("bridge_lag_records", "Records of this bridge's partitions that it has not read")
        records = self.create_counter("bridge_records_total", "Trades, quotes or bars read", "outcome")
        self._counters = {outcome: records.labels(outcome) for outcome in RECORD_OUTCOMES}
        self.outcome_totals: Counter[str] = Counter()
        self._next_warning_time = 0.0

    def record_outcomes(self, outcomes: Mapping[str, int], dead_letter_count: int = 0) -> None:
        for outcome, record_count in (*outcomes.items(), ("dead_letter", dead_letter_count)):
            self._counters[outcome].inc(max(record_count, 0))
            self.outcome_totals[outcome] += record_count
        if outcomes.get("late") and time.monotonic() >= self._next_warning_time:
            self._next_warning_time = time.monotonic() + LATE_WARNING_INTERVAL_SECONDS
            logger.warning(
                "%d records so far arrived after their bar was finalized. Raise --wait if the feed is out of "
                "order, or set --delay if it is delayed",
                self.outcome_totals["late"],
            )

    def format_summary(self) -> str:
        outcomes = [
            outcome for outcome in RECORD_OUTCOMES if self.outcome_totals[outcome] or outcome in ("used", "late")
        ]
        return ", ".join(f"{self.outcome_totals[outcome]:,} {outcome.replace('_', ' ')}" for outcome in outcomes)


@dataclass(frozen=True)
class BridgeSettings:
    """Settings of a bridge.

    A bar stays open for `wait_seconds` past its end to admit out-of-order trades. `delay_seconds` is how far the feed
    runs behind the market.
    """

    topic: str
    group: str
    kafka: str
    namespace: str
    from_kafka: str | None = None
    wait_seconds: float = 2
    delay_seconds: float = 0
    exit_at_end: bool = False
    session_seconds: float = 10
    engine: EngineSettings = field(default_factory=EngineSettings)


@dataclass(frozen=True)
class BridgeClients:
    """The bridge's Kafka clients, which are reused across rebalances."""

    source_cluster: KafkaAdmin
    source_identity: TopicIdentity
    topics: NamespaceTopics
    consumer: SourceConsumer
    publisher: Publisher
    dead_letters: DeadLetterProducer


class PartitionAssignment(ExitStack):
    """Processes the assigned `partitions`. Only checkpoints persist: open bars are rebuilt from the source topic."""

    def __init__(
        self,
        partitions: list[int],
        clients: BridgeClients,
        settings: BridgeSettings,
        mapper: RecordMapper,
        metrics: BridgeMetrics,
    ) -> None:
        super().__init__()
        self.partitions = partitions
        self._clients, self._settings, self._metrics = clients, settings, metrics
        allowed_lateness, feed_delay = round(settings.wait_seconds * SECOND), round(settings.delay_seconds * SECOND)
        self._aggregator = BarAggregator(mapper, allowed_lateness, self._create_symbol_bars)
        self._finalizer = BarFinalizer(
            self._aggregator, allowed_lateness, feed_delay, clients.consumer.assignor.is_keyed_by_symbol
        )
        self._checkpoints: dict[int, OffsetCheckpoint] = {}
        self._last_record_timestamps = dict.fromkeys(partitions, 0)
        self._dead_lettered_offsets: set[tuple[int, int]] = set()
        self._end_offsets: list[int] = []
        self._pending_watermark: tuple[int, list[int]] | None = None
        self._watermark_time = self._next_commit_time = 0

    def restore_state(self) -> None:
        """Load the checkpoints and the events already published, and resume each partition."""
        clients, settings = self._clients, self._settings
        offset_ranges = self._fetch_offset_ranges()
        self._sent_events = SentEventIndex(
            self.enter_context(TopicReader.from_cluster(clients.topics, clients.topics.events))
        )
        with TopicReader.from_cluster(clients.topics, clients.topics.dead_letters) as dead_letter_reader:
            self._dead_letter_end_offset = dead_letter_reader.offset_ranges[0].end
            checkpoints = {
                partition: self._load_checkpoint(partition, *offset_ranges[partition]) for partition in self.partitions
            }
            start_offsets = [
                checkpoint.dead_letter_offset
                for checkpoint in checkpoints.values()
                if checkpoint.dead_letter_offset is not None
            ]
            self._dead_lettered_offsets = read_dead_letter_offsets(
                dead_letter_reader, min(start_offsets, default=self._dead_letter_end_offset), settings.topic
            )
        for symbol in self._sent_events.find_recent_symbols(settings.group, self.partitions):
            self._aggregator.bars_by_symbol[symbol] = self._create_symbol_bars(symbol)
        for partition, checkpoint in checkpoints.items():
            dead_letter_offset = (
                self._dead_letter_end_offset if checkpoint.dead_letter_offset is None else checkpoint.dead_letter_offset
            )
            self._checkpoints[partition] = OffsetCheckpoint(
                checkpoint.resume_offset, checkpoint.read_offset, clients.source_identity.topic_id, dead_letter_offset
            )
            clients.consumer.resume_at_offset(partition, checkpoint.resume_offset)
        logger.info("assigned partitions %s of %s", ", ".join(map(str, self.partitions)), settings.topic)
        self._commit_checkpoints(self._checkpoints)

    def process_records(self, records_by_partition: dict[int, list[ConsumerRecord]]) -> None:
        aggregator, now = self._aggregator, get_current_micros()
        for partition, records in records_by_partition.items():
            read_offset = self._checkpoints[partition].read_offset
            replayed_count = bisect_left(records, read_offset, key=attrgetter("offset"))
            # Replayed records only rebuild the open bars: they were already counted and, if invalid, dead-lettered.
            outcome_counts, dead_letters = aggregator.outcome_counts, aggregator.dead_letters
            aggregator.outcome_counts, aggregator.dead_letters = Counter(), []
            aggregator.aggregate_records(partition, records[:replayed_count], now)
            aggregator.outcome_counts, aggregator.dead_letters = outcome_counts, dead_letters
            aggregator.aggregate_records(partition, records[replayed_count:], now)
            self._last_record_timestamps[partition] = records[-1].timestamp * 1000

    def publish_and_commit(self) -> None:
        """Publish the new dead letters and the completed bars, then commit the checkpoints."""
        clients, now = self._clients, get_current_micros()
        positions = {partition: clients.consumer.get_position(partition) for partition in self.partitions}
        watermark = self._advance_watermark(positions, now)
        finalized = list(self._finalizer.finalize_bars(now, watermark, is_final=self._settings.exit_at_end))
        clients.consumer.assignor.is_keyed_by_symbol = self._finalizer.is_keyed_by_symbol
        dead_letters = [letter for letter in self._aggregator.dead_letters if not self._is_dead_lettered(letter.record)]
        if finalized or dead_letters:
            # A successful commit proves that this bridge still owns the partitions, even after a long pause.
            self._commit_checkpoints(self._checkpoints)
            if dead_letters:
                self._dead_letter_end_offset = clients.dead_letters.send(dead_letters)
            for symbol_bars, events in finalized:
                header = build_bridge_header(self._settings.group, symbol_bars.partition, symbol_bars.last_bar_end)
                clients.publisher.send_events(events, [header])
            clients.publisher.flush()
        self._metrics.record_outcomes(self._aggregator.outcome_counts, len(dead_letters))
        self._aggregator.outcome_counts.clear()
        self._aggregator.dead_letters.clear()
        checkpoints = self._build_checkpoints(positions, watermark)
        is_due = finalized or dead_letters or self._settings.exit_at_end or now >= self._next_commit_time
        if is_due and checkpoints != self._checkpoints:
            self._commit_checkpoints(checkpoints)

    def _is_dead_lettered(self, record: ConsumerRecord) -> bool:
        return (record.partition, record.offset) in self._dead_lettered_offsets

    def _fetch_offset_ranges(self) -> list[OffsetRange]:
        # The topic may have gained partitions.
        partition_count = max(self._clients.source_identity.partition_count, self.partitions[-1] + 1)
        return self._clients.source_cluster.get_offset_ranges(self._settings.topic, partition_count)

    def _advance_watermark(self, positions: dict[int, int], now: int) -> ReadWatermark:
        """Return the read watermark: the latest wall time whose end offsets `positions` have all reached."""
        try:
            end_offsets = [offset_range.end for offset_range in self._fetch_offset_ranges()]
        except KafkaUnavailableError:
            # Leader election or broker outage. Only finalization by wall time has to wait for the end offsets.
            self._metrics.set_ready("kafka", False)
            return ReadWatermark(self._watermark_time, 0)
        self._metrics.set_ready("kafka", True)
        self._finalizer.record_activity(
            now, has_topic_grown=bool(self._end_offsets) and end_offsets != self._end_offsets
        )
        self._end_offsets = end_offsets
        self._metrics.lag.set(
            sum(max(end_offsets[partition] - position, 0) for partition, position in positions.items())
        )
        lagging_partitions: list[int] = []
        for candidate in filter(None, [self._pending_watermark, (now, end_offsets)]):
            self._pending_watermark = candidate
            if lagging_partitions := [
                partition for partition, position in positions.items() if position < candidate[1][partition]
            ]:
                break
            self._watermark_time, self._pending_watermark = candidate[0], None
        return ReadWatermark(
            self._watermark_time,
            min((self._last_record_timestamps[partition] for partition in lagging_partitions), default=0),
        )

    def _build_checkpoints(self, positions: dict[int, int], watermark: ReadWatermark) -> dict[int, OffsetCheckpoint]:
        resume_offsets, overdue_partitions = dict(positions), set()
        for symbol_bars in self._aggregator.bars_by_symbol.values():
            for bar in symbol_bars.open_bars.values():
                for partition, offset in bar.first_offsets.items():
                    resume_offsets[partition] = min(resume_offsets[partition], offset)
                if self._finalizer.is_overdue(bar, watermark.wall_time):
                    overdue_partitions |= bar.first_offsets.keys()
        # Keep the old dead-letter offset until every record that an earlier bridge dead-lettered has been re-read.
        replaying_partitions = {
            partition
            for partition, offset in self._dead_lettered_offsets
            if offset >= positions.get(partition, offset + 1)
        }
        return {
            partition: OffsetCheckpoint(
                resume_offsets[partition],
                max(previous.read_offset, positions[partition]),
                previous.topic_id,
                previous.dead_letter_offset if partition in replaying_partitions else self._dead_letter_end_offset,
                is_caught_up=watermark.wall_time > 0 and partition not in overdue_partitions,
            )
            for partition, previous in self._checkpoints.items()
        }

    def _commit_checkpoints(self, checkpoints: dict[int, OffsetCheckpoint]) -> None:
        self._checkpoints, self._next_commit_time = checkpoints, get_current_micros() + COMMIT_INTERVAL_SECONDS * SECOND
        consumer = self._clients.consumer
        if not consumer.commit_checkpoints(checkpoints) or consumer.assigned_partitions is not self.partitions:
            raise KafkaUnavailableError("the consumer group has rebalanced without this bridge")

    def _load_checkpoint(self, partition: int, start: int, end: int) -> OffsetCheckpoint:
        """Return the committed checkpoint of `partition`, or one at `start` if it is missing or out of range."""
        checkpoint, topic = self._clients.consumer.fetch_checkpoint(partition), self._settings.topic
        if checkpoint and (
            checkpoint.read_offset > end or checkpoint.topic_id not in ("", self._clients.source_identity.topic_id)
        ):
            logger.warning("partition %d of %s was recreated or truncated; reading it from its start", partition, topic)
        elif checkpoint and checkpoint.resume_offset < start:
            self._metrics.record_outcomes({"expired": start - checkpoint.resume_offset})
            logger.error(
                "%s dropped %d records of partition %d before they were sent",
                topic,
                start - checkpoint.resume_offset,
                partition,
            )
            return OffsetCheckpoint(
                start, max(start, checkpoint.read_offset), dead_letter_offset=checkpoint.dead_letter_offset
            )
        elif checkpoint:
            return checkpoint
        return OffsetCheckpoint(start, start)

    def _create_symbol_bars(self, symbol: str) -> SymbolBars:
        last_event = self._sent_events.find_last_event(symbol)
        boundaries = get_bar_boundaries(self._settings.engine.get_symbol_calendar(symbol))
        return SymbolBars(
            symbol, boundaries, last_event.time, last_event.time, last_event.last_bar_end, last_event.partition
        )
