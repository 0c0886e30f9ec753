"""The job of `volstream books`: computes portfolio risk from forecasts and positions.

Books are sharded by the partitions of the positions topic, and each shard reads all positions and all forecasts, since
a book's children may belong to other shards. Positions come only from that topic, to which the books file is published.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ...engine import Engine
from ...portfolio import Books, parse_state_book, parse_state_symbol
from ...stream.errors import EventError, StateError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.dead_letters import DeadLetter
from ...stream.kafka.topics import NamespaceTopics, compute_partition
from ...stream.kafka.validation import find_key_error
from ...stream.runtime.metrics import ServiceMetrics
from ...stream.schema.book import Position, decode_positions
from ...stream.schema.book_batch import BookBatch
from ...stream.schema.events import DECODE_ERRORS
from ...stream.schema.forecast import Forecast, decode_forecast
from ...stream.times import SECOND, get_current_micros
from ..books_file import WatchedBooksFile
from ..metrics.portfolio import PortfolioMetrics
from ..sinks.redis.encoding import MAX_RECORDS_PER_WRITE, EncodedBatch, encode_book_batches
from ..sinks.redis.schema import NamespaceKeys
from .file_log import FilePart, FilePublisher, LoggedFile, decode_file_part
from .protocol import ProcessResult, StateField, Subscription

if TYPE_CHECKING:
    from ..sinks.archive.writer import ArchiveWriter

# Forecasts that were already stale when appended indicate that workers are consuming a backlog. Until none has arrived
# for this long, a constituent with no current record is assumed to be in that backlog, not overdue.
BACKLOG_TIMEOUT_SECONDS = 10
# Books and constituents must be saved together, so the worker tracks them under one state name.
_COMBINED_STATE_NAMES = ("all",)

logger = logging.getLogger("volstream.worker")


class PortfolioJob:
    """Computes book records, and publishes the books file at `path` to the positions topic whenever it changes.

    `create_books` takes the keyword `owns`. `sessions` are the custom sessions of its calendars, which clients need.
    `to_kafka`, unless None, turns the namespace's books topic on or off.
    """

    def __init__(
        self,
        path: Path,
        read_positions: Callable[[Path], list[Position]],
        create_books: Callable[..., Books] = Books,
        sessions: Mapping[str, Mapping[str, str]] = {},
        to_kafka: bool | None = None,
    ) -> None:
        self.metrics = ServiceMetrics(dependencies=("kafka", "redis"))
        self.portfolio_metrics = PortfolioMetrics(self.metrics)
        self.file = WatchedBooksFile(path, read_positions, self.metrics.set_ready)
        self.file_publisher = FilePublisher(self.file)
        self.create_books = create_books
        self._sessions, self._sessions_key, self._to_kafka = sessions, "", to_kafka
        self._decode_cache: tuple[int, dict[int, Forecast | EventError]] = -1, {}

    def open_archive(self, directory: Path, namespace: str) -> ArchiveWriter[BookBatch]:
        from ..sinks.archive.portfolio_codec import PORTFOLIO_CODEC  # Arrow is slow to import
        from ..sinks.archive.writer import ArchiveWriter

        return ArchiveWriter(directory, namespace, PORTFOLIO_CODEC)

    def create_subscription(self, topics: NamespaceTopics, keys: NamespaceKeys) -> Subscription:
        compile_portfolio_job()
        group, read_topics = f"{keys.namespace}.books", [topics.positions, topics.forecasts]
        self._sessions_key = keys.book_sessions
        write_topics = [topics.positions, topics.dead_letters, *([topics.books] if self._to_kafka else [])]
        identities = topics.ensure_topics(read_topics=read_topics, write_topics=write_topics, group=group)
        read_identities = {topic: identities[topic] for topic in read_topics}
        return Subscription(group, keys.books, read_identities, topics.books, self._to_kafka, is_topic_shared=True)

    def create_processor(self, partition_id: int, subscription: Subscription) -> _PortfolioProcessor:
        return _PortfolioProcessor(self, partition_id, subscription)

    def build_sessions_field(self) -> StateField:
        return StateField(None, msgspec.json.encode(self._sessions), self._sessions_key)

    def record_published(self, outputs: Sequence[BookBatch]) -> None:
        self.portfolio_metrics.record_published(outputs)

    def decode_forecasts(self, records: list[ConsumerRecord]) -> list[Forecast | EventError]:
        """Decode `records`, caching the last call's results because every shard requests the same records in turn."""
        partition, cached = self._decode_cache
        cached = cached if partition == records[0].partition else {}
        decoded = {record.offset: cached.get(record.offset) or _decode_forecast_record(record) for record in records}
        self._decode_cache = records[0].partition, decoded
        return list(decoded.values())


class _PortfolioProcessor:
    """Processes the books that hash to one partition of the positions topic."""

    def __init__(self, job: PortfolioJob, partition_id: int, subscription: Subscription) -> None:
        self._job = job
        self._partition_id = partition_id
        self._subscription = subscription
        self._books = job.create_books(owns=self._owns_book)
        self._books.set_caught_up(False)
        self._logged_file = LoggedFile()
        self._is_file_refused: bool | None = None
        self._last_backlog_time = 0.0
        self._seen_symbols: set[str] = set()
        self._needs_prompt_save = self._has_restored_metrics = self._has_compared_file = False
        self._interim_step_ms = 1

    def __len__(self) -> int:
        return len(self._books.names)

    def restore_state(self, data: bytes, offset: int) -> None:
        if not data.startswith(b"{"):
            self._books.restore(data)
            return
        try:
            self._logged_file = msgspec.json.decode(data, type=LoggedFile)
        except DECODE_ERRORS as error:
            raise StateError(f"the saved state of the books file is damaged ({error})") from None
        # The last owner may have published an interim record without saving, and Redis rejects a repeated time.
        self._interim_step_ms = 2

    def process_records(self, topic: str, records: list[ConsumerRecord]) -> ProcessResult[BookBatch]:
        if topic == self._subscription.topic:
            dead_letters = [dead_letter for record in records if (dead_letter := self._apply_position_record(record))]
            self._needs_prompt_save = True
            dead_letters = dead_letters if records[0].partition == self._partition_id else []
        else:
            dead_letters = self._add_forecasts(records)
        return ProcessResult(list(self._books.publish()), _COMBINED_STATE_NAMES, dead_letters, len(records))

    def build_log_records(self) -> Sequence[tuple[bytes, bytes]]:
        restored_books = () if self._has_compared_file else self._books.file_names
        self._has_compared_file = True
        return self._job.file_publisher.build_records(self._logged_file, restored_books, self._owns_book)

    def run_periodic_tasks(self, read_until: float | None) -> ProcessResult[BookBatch] | None:
        if not self._has_restored_metrics:
            self._has_restored_metrics = True
            self._job.portfolio_metrics.record_restored(self._books.get_risk_summaries())
        if read_until is None:
            self._books.set_caught_up(False)
            return None
        is_backlog_over = read_until >= self._last_backlog_time + BACKLOG_TIMEOUT_SECONDS
        outputs = self._publish_caught_up(int(read_until * SECOND) if is_backlog_over else None)
        # Clients compute covariances from a constituent's saved state, plus only a short history after it.
        if self._needs_prompt_save or any(batch.rows["interim"].any() for batch in outputs):
            self._needs_prompt_save = False
            return ProcessResult(outputs, _COMBINED_STATE_NAMES, save_within_seconds=0)
        return ProcessResult(outputs, _COMBINED_STATE_NAMES) if outputs else None

    def flush_outputs(self) -> ProcessResult[BookBatch]:
        return ProcessResult(self._publish_caught_up(get_current_micros()), _COMBINED_STATE_NAMES)

    def encode_outputs(self, outputs: Sequence[BookBatch], max_records: int | None) -> Iterator[list[EncodedBatch]]:
        trimmed_batches = (batch.take_last(max_records) if max_records else batch for batch in outputs)
        chunks = (
            trimmed_batch[start : start + MAX_RECORDS_PER_WRITE]
            for trimmed_batch in trimmed_batches
            for start in range(0, len(trimmed_batch), MAX_RECORDS_PER_WRITE)
        )
        return encode_book_batches(record for chunk in chunks for record in chunk.records())

    def get_auxiliary_value(self, name: str) -> None:
        """Return None: book records have no auxiliary value."""

    def can_save(self, name: str) -> bool:
        return True

    def serialize_state(self, name: str) -> Iterable[StateField]:
        key_schema = self._subscription.key_schema
        for state_name in self._books.take_changed():
            data, key = self._books.save(state_name), None
            if symbol := parse_state_symbol(state_name):
                key = key_schema.auxiliary + symbol
            elif not data and self._owns_book(book := parse_state_book(state_name)):
                key = key_schema.latest + book  # a book removed from the file also loses its latest record
            yield StateField(state_name, data, key)
        yield self._job.build_sessions_field()
        yield StateField("file", msgspec.json.encode(self._logged_file))

    def close(self) -> None:
        self._job.portfolio_metrics.remove_books(self._books.names)

    def _owns_book(self, book: str) -> bool:
        return compute_partition(book.encode(), self._subscription.partition_count) == self._partition_id

    def _publish_caught_up(self, now: int | None) -> list[BookBatch]:
        """Return the books' records once both topics have been read to their ends."""
        self._books.set_caught_up(True)
        is_refused = self._job.file.is_refused or bool(self._logged_file.rejected)
        if is_refused != self._is_file_refused:
            self._is_file_refused = self._job.portfolio_metrics.is_file_refused = is_refused
            self._books.set_file_refused(is_refused)
        outputs = list(self._books.publish(now, self._interim_step_ms))
        self._interim_step_ms = 1 if now else self._interim_step_ms
        return outputs

    def _add_forecasts(self, records: list[ConsumerRecord]) -> list[DeadLetter]:
        """Add the forecasts of tracked constituents to the books, and return dead letters for undecodable records."""
        is_tracking = self._books.is_tracking
        records = [record for record in records if is_tracking((record.key or b"").decode(errors="replace"))]
        if not records:
            return []
        decoded = self._job.decode_forecasts(records)
        forecasts = [item for item in decoded if not isinstance(item, EventError)]
        self._books.add_records(forecasts)
        append_time, previous_symbol_count = records[-1].timestamp / 1000, len(self._seen_symbols)
        self._seen_symbols.update(forecast.symbol for forecast in forecasts)
        if forecasts and forecasts[-1].valid_until.timestamp() < append_time:
            self._last_backlog_time, self._needs_prompt_save = max(self._last_backlog_time, append_time), True
        self._needs_prompt_save |= len(self._seen_symbols) > previous_symbol_count
        if len(forecasts) == len(records) or self._partition_id:  # only partition 0 reports dead letters
            return []
        results = zip(records, decoded, strict=True)
        return [DeadLetter(item, item.value, error, 1) for item, error in results if isinstance(error, EventError)]

    def _apply_position_record(self, record: ConsumerRecord) -> DeadLetter | None:
        """Apply the position events or the part of a file in `record`, or return a dead letter if it is invalid."""
        partition_count, log_time = self._subscription.partition_count, record.timestamp * (SECOND // 1000)
        try:
            part = decode_file_part(record.value)
            positions = [] if part else decode_positions(record.value)
            for item in [part] if part else positions:
                if key_error := find_key_error(record.key, "book", item.book, record.partition, partition_count):
                    raise key_error
            if not part:
                self._books.change(positions, log_time)
            elif (rows := self._logged_file.add_part(part)) is not None:
                self._define_book(part, rows, log_time)
        except EventError as error:
            return DeadLetter(record, record.value, error, 1)
        return None

    def _define_book(self, part: FilePart, rows: list[Position], log_time: int) -> None:
        """Apply a book's version of the file, and any rejected ones that it makes valid.

        An edit that reverses a parent and its child is a cycle until the records of both books have been read.
        """
        rejected, self._is_file_refused = self._logged_file.rejected, None
        rejected[part.book] = rows
        for names in ([part.book], rejected):
            rows_by_book = {name: rejected[name] for name in names}
            try:
                removed_books = self._books.define_books(rows_by_book, log_time, part.is_baseline)
            except EventError as error:
                logger.warning("the books file's rows of %s are not applied: %s", ", ".join(rows_by_book), error)
                continue
            self._job.portfolio_metrics.remove_books(removed_books)
            for name in rows_by_book:
                del rejected[name]
            if not rejected:
                return


def _decode_forecast_record(record: ConsumerRecord) -> Forecast | EventError:
    try:
        return decode_forecast(record.value or b"")
    except DECODE_ERRORS as error:
        return EventError("invalid", f"not a forecast record: {error}")


def compile_portfolio_job() -> None:
    """Compile the job's kernels, or load them from the disk cache."""
    tick = {"type": "tick", "symbol": "SPX", "time": "2024-01-02T14:35:00Z", "open": 1, "price": 1}
    books = Books([Position("warm-up", "SPX", value=1)])
    books.add_records(Engine().update(tick))
    list(books.publish())
