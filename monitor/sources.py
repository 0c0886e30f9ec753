"""Record sources of the monitor: an engine in this process, or Redis."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..consumers.client import Client, UnknownBookError, UnknownSymbolError
from ..consumers.diagnostics import PublishedRecord
from ..consumers.sinks.redis.schema import Heartbeat
from ..stream.schema.book import Book
from ..stream.schema.book_batch import BookBatch
from ..stream.schema.forecast import Forecast
from ..stream.schema.forecast_batch import ForecastBatch
from ..stream.schema.outlook import Outlook
from ..stream.settings import EngineSettings

MAX_HISTORY_BARS = 600
MAX_BOOK_HISTORY_BARS = 100


class RecordUpdates(NamedTuple):
    """The changed `records` of one kind, and the error for each `unreadable` name.

    `names` holds every existing name, or None if this poll did not list them.
    """

    records: Sequence[PublishedRecord]
    unreadable: Mapping[str, str] = {}
    names: Collection[str] | None = None


class SourceChanges(NamedTuple):
    """The result of one poll. `setup_hints` are shown while there are no records, with commands in backticks."""

    symbols: RecordUpdates
    books: RecordUpdates
    warning: str | None = None
    has_writer: bool = True
    setup_hints: Sequence[str] = ("Each symbol appears with its first bar.",)


class RecordSource(Protocol):
    """The records that one server shows. Methods raise `VolstreamError` if the backend is unreachable."""

    description: str
    is_simulated: bool
    settings: EngineSettings | None
    """Provides the user-defined calendars."""

    def get_time(self) -> datetime:
        """Return the current time, against which staleness is evaluated."""
        ...

    def poll_changes(self) -> SourceChanges:
        """Return the changes since the previous call."""
        ...

    def get_history(self, symbol: str, count: int) -> list[Forecast]:
        """Return up to `count` of the latest records of `symbol`, oldest first."""
        ...

    def get_book_history(self, book: str) -> list[Book]: ...

    def get_outlooks(self, symbols: Sequence[str]) -> Mapping[str, Outlook]:
        """Return the outlooks of `symbols`, omitting symbols that have none."""
        ...


class MemoryRecordSource:
    """A thread-safe record source that an engine in this process publishes to.

    `get_outlook` is the engine's `outlook` method, and is called only from `publish`. With `simulated_clock`, the page
    is labelled as simulated and staleness is evaluated against that clock.
    """

    def __init__(
        self,
        description: str = "This process",
        *,
        settings: EngineSettings | None = None,
        get_outlook: Callable[[str], Outlook | None] = lambda symbol: None,
        simulated_clock: Callable[[], datetime] | None = None,
    ) -> None:
        self.description, self.settings = description, settings
        self.is_simulated = simulated_clock is not None
        self._get_outlook, self._clock = get_outlook, simulated_clock
        self._histories: dict[str, ForecastBatch] = {}
        self._outlooks: dict[str, Outlook | None] = {}
        self._books: dict[str, deque[Book]] = defaultdict(lambda: deque(maxlen=MAX_BOOK_HISTORY_BARS))
        self._changed_forecasts: dict[str, ForecastBatch] = {}
        self._changed_books: dict[str, Book] = {}
        self._lock = threading.Lock()

    def publish(self, batch: ForecastBatch) -> None:
        """Append `batch` to its symbol's history, keeping at most `MAX_HISTORY_BARS` of the latest generation."""
        if not len(batch):
            return
        with self._lock:
            previous = self._histories.get(batch.symbol, batch[:0])
            rows = np.concatenate([previous.rows, batch.rows[-MAX_HISTORY_BARS:]], dtype=batch.rows.dtype)
            start_index = max(np.searchsorted(rows["generation"], rows["generation"][-1]), len(rows) - MAX_HISTORY_BARS)
            history = ForecastBatch(batch.symbol, batch.settings, rows[start_index:], batch.calendar)
            self._histories[batch.symbol] = self._changed_forecasts[batch.symbol] = history
            self._outlooks[batch.symbol] = self._get_outlook(batch.symbol)

    def publish_batches(self, forecasts: Iterable[ForecastBatch], books: Iterable[BookBatch]) -> None:
        for batch in forecasts:
            self.publish(batch)
        self.publish_books(book for batch in books for book in batch.records())

    def publish_books(self, records: Iterable[Book], removed: Iterable[str] = ()) -> None:
        with self._lock:
            for record in records:
                self._books[record.book].append(record)
                self._changed_books[record.book] = record
            for name in removed:
                self._books.pop(name, None)
                self._changed_books.pop(name, None)

    def get_time(self) -> datetime:
        return self._clock() if self._clock else datetime.now(UTC)

    def poll_changes(self) -> SourceChanges:
        with self._lock:
            changed, self._changed_forecasts = self._changed_forecasts, {}
            books = RecordUpdates(list(self._changed_books.values()), names=set(self._books))
            self._changed_books.clear()
        return SourceChanges(RecordUpdates([batch[-1:].to_forecasts()[0] for batch in changed.values()]), books)

    def get_history(self, symbol: str, count: int) -> list[Forecast]:
        batch = self._histories.get(symbol)
        return batch[-count:].to_forecasts() if batch else []

    def get_book_history(self, book: str) -> list[Book]:
        with self._lock:
            return list(self._books.get(book, ()))

    def get_outlooks(self, symbols: Sequence[str]) -> dict[str, Outlook]:
        return {symbol: outlook for symbol in symbols if (outlook := self._outlooks.get(symbol))}


_STATUS_INTERVAL_SECONDS = 2.0
# Listing namespaces scans every Redis key, so it runs rarely.
_NAMESPACE_SCAN_INTERVAL_SECONDS = 30.0
# Exceeds one bar of a large symbol universe, which is a normal burst for the workers.
_LAG_WARNING_THRESHOLD = 200_000
_STARTUP_HINTS = (
    "`volstream consume` starts a worker, and `volstream produce live SPX` sends it bars.",
    "`volstream live SPX` and `volstream demo --watch` need no servers, and serve this page themselves.",
)


class _ChangeReader:
    """Reads the changes to symbols or books from a cursor. Cursor 0 reads every record."""

    def __init__(self, get_changes: Callable[..., Any], list_names: Callable[[], list[str]]) -> None:
        self._get_changes, self._list_names = get_changes, list_names
        self.cursor = 0

    def read_updates(self, include_names: bool) -> RecordUpdates:
        unreadable: dict[str, str] = {}
        include_names = include_names or not self.cursor
        records, self.cursor = self._get_changes(self.cursor, on_unreadable=unreadable.__setitem__)
        return RecordUpdates(records, unreadable, self._list_names() if include_names else None)


class RedisRecordSource:
    """A record source that polls what workers publish to Redis through `client`."""

    is_simulated = False

    def __init__(self, client: Client, description: str, settings: EngineSettings | None = None) -> None:
        self.description, self.settings = description, settings
        self._client = client
        self._readers = (
            _ChangeReader(client.changes, client.symbols),
            _ChangeReader(client.book_changes, client.books),
        )
        self._workers: list[Heartbeat] = []
        self._other_namespaces: list[str] = []
        self._next_status_time = self._next_scan_time = 0.0

    def get_time(self) -> datetime:
        return datetime.now(UTC)

    def poll_changes(self) -> SourceChanges:
        try:
            return self._read_changes()
        except Exception:
            # Redis may restart with older data, so the next poll rereads every record.
            for reader in self._readers:
                reader.cursor = 0
            raise

    def get_history(self, symbol: str, count: int) -> list[Forecast]:
        try:
            return self._client.history(symbol, count)
        except UnknownSymbolError:
            return []

    def get_book_history(self, book: str) -> list[Book]:
        try:
            return self._client.book_history(book, MAX_BOOK_HISTORY_BARS)
        except UnknownBookError:
            return []

    def get_outlooks(self, symbols: Sequence[str]) -> dict[str, Outlook]:
        return self._client.get_outlooks(symbols)

    def _read_changes(self) -> SourceChanges:
        if is_due := monotonic() > self._next_status_time:
            self._workers = self._client.list_workers()
            self._next_status_time = monotonic() + _STATUS_INTERVAL_SECONDS
        symbols, books = (reader.read_updates(is_due) for reader in self._readers)
        if symbols.names == [] and monotonic() > self._next_scan_time:
            self._other_namespaces = self._client.list_namespaces()[:5]
            self._next_scan_time = monotonic() + _NAMESPACE_SCAN_INTERVAL_SECONDS
        return SourceChanges(
            symbols, books, _get_worker_warning(self._workers), bool(self._workers), self._build_setup_hints()
        )

    def _build_setup_hints(self) -> list[str]:
        namespace_hints = [
            f"Another namespace has forecasts: `volstream monitor --namespace {name}` shows them."
            for name in self._other_namespaces
        ]
        producer_hint = "A worker is running, and waits for bars: `volstream produce live SPX` or `produce tape FILE`."
        return [*namespace_hints, *([producer_hint] if self._workers else _STARTUP_HINTS)]


def _get_worker_warning(workers: list[Heartbeat]) -> str | None:
    if not workers:
        return "No worker has a heartbeat in Redis."
    if unready_count := sum(not worker.ready for worker in workers):
        return f"Workers not ready: {unready_count} of {len(workers)}."
    lag = sum(worker.lag for worker in workers)
    return f"The workers are {lag:,} records behind." if lag > _LAG_WARNING_THRESHOLD else None
