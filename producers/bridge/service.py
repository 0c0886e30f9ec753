"""The bridge's main loop, and the validation of its field mapping on a sample of the source topic.

After an outage it reconnects and resumes from the committed checkpoints, as it does after a crash.
"""

import gc
import logging
import reprlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from threading import Event
from typing import Any

from ...stream.errors import EventError, SettingsError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetterProducer
from ...stream.kafka.environment import KAFKA_ENVIRONMENT, ServerEnvironment
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.topics import KafkaAdmin, NamespaceTopics, OffsetRange, TopicIdentity
from ...stream.runtime.metrics import MetricsServer
from ...stream.times import get_current_micros
from ..kafka.publisher import DeliveryError, Publisher
from ..kafka.topic_reader import TopicReader
from .assignment import BridgeClients, BridgeMetrics, BridgeSettings, PartitionAssignment
from .consumer_group import OffsetCheckpoint, SourceConsumer
from .mapping import KEY_PATH, FeedFormat, RecordMapper

SOURCE_KAFKA_VARIABLES = ServerEnvironment("VOLSTREAM_FROM_KAFKA")
PUBLISH_INTERVAL_SECONDS = 0.25
RETRY_DELAY_SECONDS = 1
DELIVERY_TIMEOUT_SECONDS = 30
SAMPLE_RECORDS_PER_END = 200
MAX_FIELDS_SHOWN = 40
MAX_DEPTH_SHOWN = 20

logger = logging.getLogger("volstream.bridge")


class Bridge:
    """Consumes the source topic and publishes bars, reconnecting after Kafka errors."""

    def __init__(self, settings: BridgeSettings, mapper: RecordMapper, metrics: BridgeMetrics, stop: Event) -> None:
        self._settings, self._mapper, self._metrics, self._stop = settings, mapper, metrics, stop
        self._is_keyed_by_symbol: bool | None = None
        self._initial_end_offsets: dict[int, int] | None = None

    def run(self) -> None:
        """Run until `stop` is set or, with `exit_at_end`, until the end of the source topic."""
        while not self._stop.is_set():
            try:
                with ExitStack() as stack:
                    if clients := self._connect(stack):
                        self._consume_records(clients, stack)
                return
            except (KafkaUnavailableError, DeliveryError) as error:
                # A service retries indefinitely. A batch run that never connected probably has a wrong address.
                if self._settings.exit_at_end and self._is_keyed_by_symbol is None:
                    raise
                self._metrics.set_ready("kafka", False)
                logger.warning("%s; starting again from the last checkpoint", error)
                self._stop.wait(RETRY_DELAY_SECONDS)

    def _connect(self, stack: ExitStack) -> BridgeClients | None:
        """Open the clients on `stack`, and validate the mapping once. Return None if the topic stayed empty."""
        settings, enter = self._settings, stack.enter_context
        topics = enter(NamespaceTopics(settings.kafka, settings.namespace))
        if not settings.from_kafka and settings.topic in topics.specs:
            raise SettingsError(f"--from-topic must name a source topic, but {settings.topic} belongs to volstream")
        environment = SOURCE_KAFKA_VARIABLES if settings.from_kafka else KAFKA_ENVIRONMENT
        source = enter(KafkaAdmin(settings.from_kafka or settings.kafka, environment))
        source.raise_for_missing_acls(
            source.find_missing_topic_acls(settings.topic, ["Read"]) + source.find_missing_group_acls(settings.group)
        )
        if not (identity := source.get_topic_identity(settings.topic)):
            raise SettingsError(f"there is no topic {settings.topic} at {source.servers}")
        output_topics = [topics.events, topics.dead_letters]
        topics.ensure_topics(read_topics=output_topics, write_topics=output_topics)
        if self._is_keyed_by_symbol is None:
            if not self._wait_for_records(source, identity):
                return None
            with TopicReader.from_cluster(source, settings.topic) as reader:
                self._is_keyed_by_symbol = _validate_mapping(reader, self._mapper)
                self._initial_end_offsets = {
                    partition: end for partition, (start, end) in enumerate(reader.offset_ranges) if end > start
                }
        consumer = SourceConsumer(
            source, settings.topic, settings.group, settings.session_seconds, self._is_keyed_by_symbol
        )
        enter(closing(consumer))
        publisher = Publisher(
            settings.kafka, settings.namespace, metrics=self._metrics, timeout_seconds=DELIVERY_TIMEOUT_SECONDS
        )
        return BridgeClients(
            source, identity, topics, consumer, enter(publisher), enter(closing(DeadLetterProducer(topics)))
        )

    def _wait_for_records(self, source: KafkaAdmin, identity: TopicIdentity) -> bool:
        """Wait until the source topic has records to validate the mapping on. Return False if stopped first.

        After the first record it waits a little longer, since one record is too small a sample.
        """

        def is_empty() -> bool:
            return all(
                start == end for start, end in source.get_offset_ranges(self._settings.topic, identity.partition_count)
            )

        if not is_empty():
            return True
        logger.info("%s is empty", self._settings.topic)
        self._metrics.set_ready("kafka", True)
        while not self._settings.exit_at_end and not self._stop.wait(PUBLISH_INTERVAL_SECONDS):
            if not is_empty():
                return not self._stop.wait(RETRY_DELAY_SECONDS)
        return False

    def _consume_records(self, clients: BridgeClients, stack: ExitStack) -> None:
        consumer, assignment, next_publish_time = clients.consumer, None, 0.0
        stack.callback(lambda: assignment and assignment.close())
        partitions: list[int] | None = None
        while not self._stop.is_set():
            records_by_partition = consumer.poll_records()
            if consumer.assigned_partitions is not partitions:
                if assignment:
                    assignment.close()
                assignment, partitions = None, consumer.assigned_partitions
                if partitions:
                    assignment = PartitionAssignment(partitions, clients, self._settings, self._mapper, self._metrics)
                    assignment.restore_state()
                elif partitions is not None:
                    logger.info("standing by: other bridges hold every partition")
                self._metrics.lag.set(0)
                self._metrics.set_ready("kafka", True)
            elif assignment:
                assignment.process_records(records_by_partition)
            if partitions is not None and time.monotonic() >= next_publish_time:
                if assignment:
                    assignment.publish_and_commit()
                if self._settings.exit_at_end and self._has_group_finished(clients):
                    return
                next_publish_time = time.monotonic() + PUBLISH_INTERVAL_SECONDS

    def _has_group_finished(self, clients: BridgeClients) -> bool:
        """Return whether the whole group has reached the initial end offsets, including partitions being reassigned."""

        def is_partition_finished(checkpoint: OffsetCheckpoint | None, end: int) -> bool:
            return bool(checkpoint and checkpoint.is_caught_up and checkpoint.read_offset >= end)

        end_offsets = (self._initial_end_offsets or {}).items()
        return all(
            is_partition_finished(clients.consumer.fetch_checkpoint(partition), end) for partition, end in end_offsets
        )


def _validate_mapping(reader: TopicReader, mapper: RecordMapper) -> bool:
    """Try `mapper` on a sample, and return whether every symbol is its records' key and stays in one partition.

    Raise `SettingsError` if the sample has invalid records and no usable one.
    """
    partition_by_symbol: dict[str, int] = {}
    is_keyed, now = True, get_current_micros()
    rejected = filtered_record = None
    for record in _iter_sample_records(reader):
        rows, error = mapper.map_record(record, now)
        for symbol, *_ in rows:
            is_same_partition = partition_by_symbol.setdefault(symbol, record.partition) == record.partition
            is_keyed = is_keyed and is_same_partition and mapper.is_keyed_by_symbol(record, symbol)
        if not error:
            filtered_record = record
        elif not rejected or error.cause != "malformed":
            rejected = record, error
    if rejected and not partition_by_symbol:
        record, error = rejected
        raise SettingsError(
            f"no record at either end of {reader.topic} can be used: {error}.\n{_describe_record(record, mapper)}\n"
            "Name the fields with --fields, as in symbol=ric,time=ts,price=trade.px"
        )
    if filtered_record and not partition_by_symbol:
        logger.warning(
            "--where or --only-mapped filters out every sampled record. %s", _describe_record(filtered_record, mapper)
        )
    return is_keyed and bool(partition_by_symbol)


def _iter_sample_records(reader: TopicReader) -> Iterator[ConsumerRecord]:
    """Yield the first and last `SAMPLE_RECORDS_PER_END` records of each partition."""
    for partition, (start, end) in enumerate(reader.offset_ranges):
        head_end = min(start + SAMPLE_RECORDS_PER_END, end)
        for offset_range in OffsetRange(start, head_end), OffsetRange(max(head_end, end - SAMPLE_RECORDS_PER_END), end):
            yield from chain.from_iterable(reader.read_range(partition, offset_range))


def _describe_record(record: ConsumerRecord, mapper: RecordMapper) -> str:
    location = f"Offset {record.offset} of partition {record.partition}"
    try:
        fields = chain(
            _format_leaf_fields(mapper.decoder.decode_key(record), KEY_PATH),
            _format_leaf_fields(mapper.decoder.decode_value(record), ""),
        )
    except EventError:
        return f"{location} starts {(record.value or b'')[:80]!r}"
    return f"{location} has the fields:" + "".join(f"\n  {line}" for line in islice(fields, MAX_FIELDS_SHOWN))


def _format_leaf_fields(data: Any, path: str, max_depth: int = MAX_DEPTH_SHOWN) -> Iterator[str]:
    if max_depth and isinstance(data, list) and data:
        yield from _format_leaf_fields(data[0], path and f"{path}.0", max_depth - 1)
    elif max_depth and isinstance(data, dict):
        for name, value in data.items():
            yield from _format_leaf_fields(value, f"{path}.{name}" if path else name, max_depth - 1)
    else:
        yield f"{repr(path)[1:-1][:80]} = {reprlib.repr(data)}"


def run_bridge(
    settings: BridgeSettings, feed_format: FeedFormat, serve_metrics: MetricsServer, stop: Event
) -> BridgeMetrics:
    """Run a bridge as this process's only job until it ends or `stop` is set, and return its metrics."""
    mapper = RecordMapper(feed_format)
    metrics = BridgeMetrics()
    # A poll allocates many objects and no reference cycles, so frequent garbage collection is wasted.
    gc.freeze()
    gc.set_threshold(100_000)
    with serve_metrics(metrics):
        Bridge(settings, mapper, metrics, stop).run()
    return metrics
