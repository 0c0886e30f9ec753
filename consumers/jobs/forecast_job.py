"""The job of `volstream consume`: runs events through the engine to produce forecasts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...engine import Engine
from ...stream.calendar.announcements import ScheduleExpiryMonitor
from ...stream.errors import EventError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.topics import NamespaceTopics
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.forecast_batch import ForecastBatch, ForecastRow
from ...stream.settings import EngineSettings
from ...stream.times import get_current_micros
from ..metrics.engine import EngineMetrics
from ..sinks.redis.encoding import EncodedBatch, encode_forecast_batches, encode_optional_outlook
from ..sinks.redis.schema import NamespaceKeys
from .protocol import ProcessResult, StateField, Subscription
from .record_decoder import EventRecordDecoder

if TYPE_CHECKING:
    from ..sinks.archive.writer import ArchiveWriter

# Until a new symbol's state is saved, nothing records the settings that it runs with.
MAX_FIRST_SAVE_DELAY_SECONDS = 30


class ForecastJob:
    """Runs `engine` on the events topic. `to_kafka`, unless None, turns the namespace's forecasts topic on or off."""

    def __init__(self, engine: Engine, gauge_symbols: str | None = None, to_kafka: bool | None = None) -> None:
        self.engine = engine
        self.metrics = EngineMetrics(engine, gauge_symbols, dependencies=("kafka", "redis"))
        self._to_kafka = to_kafka
        self.schedule_monitor = ScheduleExpiryMonitor(engine.settings.announcements)

    def open_archive(self, directory: Path, namespace: str) -> ArchiveWriter[ForecastBatch]:
        from ..sinks.archive.writer import ArchiveWriter  # Arrow is slow to import

        return ArchiveWriter(directory, namespace)

    def create_subscription(self, topics: NamespaceTopics, keys: NamespaceKeys) -> Subscription:
        compile_forecast_job(self.engine.settings)
        write_topics = [topics.dead_letters, topics.forecasts] if self._to_kafka else [topics.dead_letters]
        identities = topics.ensure_topics(read_topics=[topics.events], write_topics=write_topics, group=keys.namespace)
        input_identities = {topics.events: identities[topics.events]}
        return Subscription(keys.namespace, keys.forecasts, input_identities, topics.forecasts, self._to_kafka)

    def create_processor(self, partition_id: int, subscription: Subscription) -> _ForecastProcessor:
        return _ForecastProcessor(self, EventRecordDecoder(partition_id, subscription.partition_count))

    def record_published(self, outputs: Sequence[ForecastBatch]) -> None:
        self.metrics.record_published(outputs)


class _ForecastProcessor:
    """Processes one partition's symbols on the job's shared engine."""

    def __init__(self, job: ForecastJob, decoder: EventRecordDecoder) -> None:
        self._engine = job.engine
        self._metrics = job.metrics
        self._schedule_monitor = job.schedule_monitor
        self._decoder = decoder
        self._symbols: set[str] = set()

    def __len__(self) -> int:
        return len(self._symbols)

    def restore_state(self, data: bytes, offset: int) -> None:
        symbol = self._engine.restore(data)
        self._symbols.add(symbol)
        self._decoder.skip_to_offset(symbol, offset)
        self._metrics.record_restored(symbol)

    def process_records(self, topic: str, records: list[ConsumerRecord]) -> ProcessResult[ForecastBatch]:
        batches, dead_letters = self._decoder.decode_records(records)
        outputs, changed_symbols, event_count = [], [], 0
        errors_by_key: dict[bytes, EventError] = {}
        for batch in batches:
            try:
                forecasts = self._engine.run(batch)
            except EventError as error:
                errors_by_key[batch.symbol.encode()] = error
                continue
            if len(forecasts.rows):
                outputs.append(forecasts)
            changed_symbols.append(batch.symbol)
            event_count += len(batch.rows)
        if errors_by_key:
            dead_letters += self._decoder.build_dead_letters(records, errors_by_key)
        for dead_letter in dead_letters:
            self._metrics.record_dropped(dead_letter.error.cause, dead_letter.event_count)
        if expired_count := self._decoder.reloads.drop_expired(records[-1].timestamp):
            self._metrics.record_dropped("reload_dropped", expired_count)
        save_within_seconds = math.inf if self._symbols.issuperset(changed_symbols) else MAX_FIRST_SAVE_DELAY_SECONDS
        self._symbols.update(changed_symbols)
        # A reload in progress counts as a change, so that the next owner resumes from its first record.
        return ProcessResult(
            outputs,
            [*changed_symbols, *self._decoder.reloads.in_progress],
            dead_letters,
            event_count,
            save_within_seconds,
        )

    def run_periodic_tasks(self, read_until: float | None) -> None:
        self._schedule_monitor.check_expiry(get_current_micros())

    def build_log_records(self) -> Sequence[tuple[bytes, bytes]]:
        return ()

    def flush_outputs(self) -> None:
        """Do nothing: an open bar stays open for the next run."""

    def encode_outputs(self, outputs: Sequence[ForecastBatch], max_records: int | None) -> Iterator[list[EncodedBatch]]:
        return encode_forecast_batches(outputs, max_records)

    def get_auxiliary_value(self, name: str) -> bytes | None:
        return encode_optional_outlook(self._engine.outlook(name))

    def can_save(self, name: str) -> bool:
        return name not in self._decoder.reloads.in_progress

    def serialize_state(self, name: str) -> Iterable[StateField]:
        return [StateField(name, self._engine.save(name))] if name in self._symbols else []

    def close(self) -> None:
        for symbol in self._symbols:
            self._engine.forget(symbol)
            self._metrics.remove_symbol(symbol)


def compile_forecast_job(settings: EngineSettings | None = None) -> None:
    """Compile the job's kernels, or load them from the disk cache."""
    Engine(settings).run(EventBatch.from_events("warm-up", ()))
    list(encode_forecast_batches([ForecastBatch("warm-up", "", np.zeros(1, ForecastRow.dtype))], None))
