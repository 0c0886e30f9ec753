"""Portfolio risk inside `live`, from a books file that may change while it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from msgspec.structs import replace

from ...consumers.books_file import WatchedBooksFile
from ...consumers.metrics.portfolio import PortfolioMetrics
from ...portfolio import parse_state_symbol
from ...producers.symbols import normalize_user_symbol
from ...stream.schema.book import Book, Position
from ...stream.schema.forecast_batch import ForecastBatch
from ...stream.settings import EngineSettings
from ..book_options import BookOptions
from .state_store import MAX_SAVED_BOOK_RECORDS, LiveStateStore


class PortfolioUpdate(NamedTuple):
    """Book records in time order, the names of removed books, and the constituents' new states by symbol."""

    records: Sequence[Book]
    removed_books: Sequence[str]
    constituent_states: dict[str, bytes]


def watch_positions_file(path: Path, options: BookOptions) -> WatchedBooksFile:
    """Watch the positions file at `path`, normalizing its symbols as `live` does."""

    def read_positions(path: Path) -> list[Position]:
        return [
            replace(position, symbol=position.symbol and normalize_user_symbol(position.symbol))
            for position in options.read_positions(path)
        ]

    return WatchedBooksFile(path, read_positions)


class LivePortfolios:
    """The books of a live session. `listener` receives each update after it has been saved."""

    def __init__(
        self,
        file: WatchedBooksFile,
        options: BookOptions,
        settings: EngineSettings,
        state: LiveStateStore,
        start_over: bool,
        listener: Callable[[PortfolioUpdate], object],
    ) -> None:
        self._positions_file, self._state_store, self._listener = file, state, listener
        self._books = options.create_books(settings)
        self._options, self._settings = options, settings
        self._positions: list[Position] = []
        self._removed_books: set[str] = set()
        self._is_file_refused: bool | None = None
        self.required_symbols: list[str] = []
        saved_run_id = state.load_portfolio_run_id()
        self.run_id = saved_run_id if saved_run_id and not start_over else uuid4().hex
        for data in state.load_book_states(self.run_id).values():
            self._books.restore(data)

    def publish_saved_state(self) -> None:
        self._listener(self.load_saved_update())

    def load_saved_update(self) -> PortfolioUpdate:
        """Return the saved state as one update, for a listener that may have missed earlier ones."""
        states = self._state_store.load_book_states(self.run_id)
        return PortfolioUpdate(
            self._state_store.load_book_records(self.run_id),
            sorted(self._removed_books),
            _select_constituent_states(states),
        )

    def add_forecasts(self, batches: Iterable[ForecastBatch]) -> None:
        self._books.add(batches)

    def publish(
        self, now: int, is_idle: bool, feed_symbols: Sequence[str], metrics: PortfolioMetrics
    ) -> PortfolioUpdate | None:
        """Apply changes of the positions file, then save and publish any new book records.

        A constituent can time out only when `is_idle`, that is, when no bars are pending.
        """
        removed, by_book = [], defaultdict(list)
        if (positions := self._positions_file.get_contents()) is not self._positions:
            metrics.record_restored(self._books.get_risk_summaries())
            self._positions, self._is_file_refused = positions, None
            self.required_symbols = self._options.list_required_symbols(positions, self._settings, feed_symbols)
            removed = self._books.define(positions, now)
            self._removed_books = self._removed_books.union(removed) - {position.book for position in positions}
            metrics.remove_books(removed)
        if self._is_file_refused != self._positions_file.is_refused:
            self._is_file_refused = metrics.is_file_refused = self._positions_file.is_refused
            self._books.set_file_refused(self._is_file_refused)
        for batch in self._books.publish(now if is_idle else None):
            metrics.record_published([batch])
            for record in batch.take_last(MAX_SAVED_BOOK_RECORDS).records():
                by_book[record.book].append(record)
        records = [record for book_records in by_book.values() for record in book_records[-MAX_SAVED_BOOK_RECORDS:]]
        if not (records or removed):
            return None
        states = {name: self._books.save(name) for name in self._books.take_changed()}
        self._state_store.save_books(self.run_id, states, records, removed)
        self._listener(update := PortfolioUpdate(records, removed, _select_constituent_states(states)))
        return update


def _select_constituent_states(states: Mapping[str, bytes | None]) -> dict[str, bytes]:
    return {symbol: data for name, data in states.items() if data and (symbol := parse_state_symbol(name))}
