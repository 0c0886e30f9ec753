"""Computes book records from tapes and a positions file, in one process."""

import logging
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import replace

from ...portfolio import Books
from ...portfolio.instruments import InstrumentKind, classify_instrument
from ...producers.files.errors import TapeError
from ...stream.currencies import parse_currency_pair
from ...stream.schema.book import Book, Position
from ...stream.schema.book_batch import BookBatch
from ...stream.schema.forecast_batch import ForecastBatch
from ...stream.schema.market_update import MarketUpdate, extract_market_updates
from ...stream.schema.tables import (
    BOOK_TABLE_SCHEMA,
    COVARIANCE_TABLE_SCHEMA,
    POSITION_TABLE_SCHEMA,
    build_book_table,
    build_covariance_table,
    build_position_table,
)
from ...stream.settings import EngineSettings
from ...stream.symbols import canonicalize_symbol
from ...stream.times import BAR
from ..book_options import BookOptions, list_priced_symbols
from .table_writer import open_table_writer

_MAX_BUFFERED_SUMMARIES = 400_000

log = logging.getLogger("volstream.replay")


class PortfolioReplay:
    """Collects the forecasts of a tape's `symbols` in any order; `run` then computes the book records.

    Forecast summaries are spooled to a temporary file, so memory does not grow with the tape. `total_count` counts
    them, and `processed_count` counts those that `run` has consumed.
    """

    def __init__(
        self, positions: Sequence[Position], symbols: Iterable[str], options: BookOptions | None = None
    ) -> None:
        self.latest_records: dict[str, Book] = {}
        self.record_count = self.processed_count = self.total_count = 0
        self._positions, self._options = positions, options or BookOptions()
        self._books = Books()
        self._constituents, symbols = set(map(canonicalize_symbol, list_priced_symbols(positions))), list(symbols)
        _check_missing_symbols(self._constituents, symbols)
        if self._options.base_currency:
            self._constituents.update(filter(parse_currency_pair, symbols))
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._slices: dict[tuple[str, str | None], list[slice]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add_forecasts(self, batches: Iterable[ForecastBatch]) -> None:
        for batch in batches:
            if len(batch) and canonicalize_symbol(batch.symbol) in self._constituents:
                self._file.write(extract_market_updates(batch.rows).tobytes())
                self._slices[batch.symbol, batch.calendar].append(
                    slice(self.total_count, self.total_count + len(batch))
                )
                self.total_count += len(batch)

    def run(self, settings: EngineSettings, start: int = 0) -> Iterator[BookBatch]:
        """Yield the book records from time `start` on. Afterwards `latest_records` holds the last of each book."""
        latest_batches, self._books = [], self._options.create_books(settings)
        self._books.define(map(self._restate_at_first_bar, self._positions))
        for full_batch in self._iter_book_batches(self._books):
            if len(
                batch := full_batch
                if full_batch.rows["time"].min() >= start
                else full_batch[full_batch.rows["time"] >= start]
            ):
                self.record_count += len(batch)
                latest_batches = _drop_superseded_rows([*latest_batches, batch.take_last(1)])
                yield batch
        self.latest_records = {book.book: book for batch in latest_batches for book in batch.records()}
        if missing_rates := ", ".join(sorted(set(self._books.symbols) - self._constituents)):
            log.warning("The tapes have no exchange rate %s, so the books that need it are degraded.", missing_rates)

    def run_to_frame(self, settings: EngineSettings, start: int, by_position: bool) -> pd.DataFrame:
        """Run the replay and return one table, sorted by book and then by time."""
        schema, build_table = (
            (POSITION_TABLE_SCHEMA, build_position_table) if by_position else (BOOK_TABLE_SCHEMA, build_book_table)
        )
        table = pa.concat_tables([schema.empty_table(), *map(build_table, self.run(settings, start))])
        return table.sort_by("book").to_pandas()

    def build_covariance_table(self) -> pa.Table:
        """After `run`, return the covariance of the symbols and exchange rates in the books' last records."""
        held = {symbol for book in self.latest_records.values() for symbol in (*book.values, *book.exposures)}
        symbols = sorted(filter(self._books.get_latest_time, held))
        if not symbols:
            return COVARIANCE_TABLE_SCHEMA.empty_table()
        time = max(map(self._books.get_latest_time, symbols))
        return build_covariance_table(symbols, time, *(self._books.covariance(symbols, name) for name in ("1d", "10d")))

    def _restate_at_first_bar(self, position: Position) -> Position:
        """Convert a quantity from the shares of its `as_of` date to those of the tape's first bar."""
        if position.time or not (position.as_of and position.symbol and position.quantity):
            return position
        end, symbol = (
            np.datetime64(position.as_of + timedelta(1), "us").astype(int),
            canonicalize_symbol(position.symbol),
        )
        stored = self._map_updates()
        slices = [
            part for (name, _), parts in self._slices.items() if canonicalize_symbol(name) == symbol for part in parts
        ]
        factors = np.concatenate([[], *(stored[part]["split_factor"][stored[part]["time"] <= end] for part in slices)])
        if not len(factors) or classify_instrument(position) == InstrumentKind.FUTURE:
            return position
        return replace(position, quantity=position.quantity * float(factors[-1] / factors[0]), as_of=None)

    def _map_updates(self) -> np.ndarray:
        self._file.flush()
        if not self.total_count:
            return np.zeros(0, MarketUpdate.dtype)
        return np.asarray(np.memmap(self._file, MarketUpdate.dtype, "r"))

    def _iter_book_batches(self, books: Books) -> Iterator[BookBatch]:
        """Feed the spooled summaries to `books` in time windows of bounded size, and yield the resulting records."""
        stored = self._map_updates()
        queues = {key: deque(stored[row_slice] for row_slice in row_slices) for key, row_slices in self._slices.items()}
        while queues := {key: queue for key, queue in queues.items() if queue}:
            window_start = min(int(queue[0]["time"][0]) for queue in queues.values())
            until = window_start + _MAX_BUFFERED_SUMMARIES // len(queues) * BAR
            for (symbol, calendar), queue in queues.items():
                for summaries in _pop_until(queue, until):
                    books.add_market_updates(symbol, calendar, summaries)
                    self.processed_count += len(summaries)
            yield from books.finish(until)
        yield from books.finish()


@contextmanager
def open_portfolio_writer(
    books_path: Path | None, positions_path: Path | None
) -> Iterator[Callable[[BookBatch], None]]:
    """Yield a function that writes a batch to the files of `--books-out` and `--positions-out`."""
    output_specs = [
        (books_path, BOOK_TABLE_SCHEMA, "--books-out", build_book_table),
        (positions_path, POSITION_TABLE_SCHEMA, "--positions-out", build_position_table),
    ]
    with ExitStack() as files:
        outputs = [
            (files.enter_context(open_table_writer(path, schema, flag)), build_table)
            for path, schema, flag, build_table in output_specs
            if path
        ]

        def write_batch(batch: BookBatch) -> None:
            for output, build_table in outputs:
                output.write(output.encode(build_table(batch)))

        yield write_batch


def _check_missing_symbols(constituents: set[str], symbols: Iterable[str]) -> None:
    """Warn about `constituents` that are not in `symbols`, or raise `TapeError` if all are missing."""
    missing = sorted(constituents - set(map(canonicalize_symbol, symbols)))
    names = ", ".join(missing[:10]) + (f" and {len(missing) - 10:,} more" if len(missing) > 10 else "")
    if missing and len(missing) == len(constituents):
        raise TapeError(f"the tapes have none of the books' symbols: {names}")
    if missing:
        log.warning("The tapes have no prices of %s, so the books that hold them are degraded.", names)


def _pop_until(queue: deque[np.ndarray], until: int) -> Iterator[np.ndarray]:
    while queue and queue[0]["time"][0] <= until:
        summaries = queue.popleft()
        # Times decrease at a reset, so binary search does not apply.
        if (is_later := summaries["time"] > until).any():
            queue.appendleft(summaries[is_later.argmax() :])
            summaries = summaries[: is_later.argmax()]
        yield summaries


def _drop_superseded_rows(batches: list[BookBatch]) -> list[BookBatch]:
    """Drop the rows of earlier batches whose book also appears in the last batch."""
    updated_books = batches[-1].rows["book"]
    older = (batch[~np.isin(batch.rows["book"], updated_books)] for batch in batches[:-1])
    return [*filter(len, older), batches[-1]]
