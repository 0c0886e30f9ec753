"""The first pass over the sources: parses tables and recordings into spools and assigns symbols."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import accumulate
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from ...stream.calendar.calendars import Calendar
from ...stream.errors import EventError
from ...stream.runtime.threads import get_thread_count, run_jobs_in_order
from ...stream.schema.event_batch import EventBatch, EventRow
from ...stream.schema.events import MAX_SYMBOL_LENGTH, Event, decode_events, validate_symbol
from ...stream.settings import EngineSettings
from ...stream.symbols import canonicalize_symbol
from .errors import TapeError, prefix_errors
from .formats.table import RawTable, TableSource, get_source_name, open_tables
from .formats.text import read_text_blocks
from .inference.bar_spec import DAILY_DATA_MESSAGE
from .inference.headers import find_symbol_in_path, find_ticker, is_ticker, parse_price_header
from .inference.layout import TapeLayout, infer_layout, is_daily_table
from .inference.time_columns import find_time_candidates
from .options import ProgressCallback, TapeOptions
from .row_parser import PRICE_ROW, UNREADABLE, RowParser
from .sources import get_file_stem, is_recording
from .spool import LoadedTable, SortedRunWriter, Spool, SpoolChunk, SymbolSeries, batch_chunks, count_rows

_DEFAULT_SYMBOL = "TAPE"
_MAX_NOTE_SHEET_ROWS = 100
# Titles, totals and a truncated last line are few. Exceeding both limits indicates a corrupt or misparsed file.
_MAX_UNREADABLE_ROWS, _MAX_UNREADABLE_FRACTION = 5, 0.05


class RecordingStore:
    """The spooled events of the loaded recordings, by symbol."""

    def __init__(self, skipped_row_counts: Counter[str]) -> None:
        self.chunks: dict[str, list[SpoolChunk]] = defaultdict(list)
        self.file_names: list[str] = []
        self._spool, self._skipped_row_counts = Spool(EventRow.dtype), skipped_row_counts

    def load_file(self, path: Path, progress: Callable[[float], None]) -> None:
        self.file_names.append(str(path))
        for block in read_text_blocks(path):
            events_by_symbol: dict[str, list[Event]] = defaultdict(list)
            for line in filter(str.strip, block.text.split("\n")):
                try:
                    for event in decode_events(line.encode()):
                        events_by_symbol[event.symbol].append(event)
                except EventError:
                    self._skipped_row_counts[UNREADABLE] += 1
            for symbol, events in events_by_symbol.items():
                [chunks] = self._spool.write_groups(EventBatch.from_events(symbol, events).rows, [len(events)])
                self.chunks[symbol] += chunks
            progress(block.fraction_read)

    def count_events(self, symbol: str) -> int:
        return sum(chunk.row_count for chunk in self.chunks.get(symbol, ()))

    def iter_events(self, symbol: str, chunk_rows: int, now: int, last_bar_end: int) -> Iterator[np.ndarray]:
        """Yield the events of `symbol` in recorded order, skipping and counting those after `now` or `last_bar_end`."""
        chunks = self.chunks.get(symbol, [])
        for chunk_slice, _ in batch_chunks(chunks, chunk_rows):
            rows = self._spool.read_chunks(chunks[chunk_slice])
            for cause, limit in (("in the future", now), ("after --to", last_bar_end)):
                is_kept = rows["time"] <= limit
                self._skipped_row_counts[cause] += int(np.count_nonzero(~is_kept))
                rows = rows.compress(is_kept)
            if len(rows):
                yield rows


class TapeLoader:
    """Parses sources into a spool, with one `SymbolSeries` for each symbol of each table."""

    def __init__(self, options: TapeOptions, settings: EngineSettings) -> None:
        self.spool = Spool(PRICE_ROW)
        self.skipped_row_counts: Counter[str] = Counter()
        self.recordings = RecordingStore(self.skipped_row_counts)
        self.tables: list[LoadedTable] = []
        self.series: list[SymbolSeries] = []
        self._options, self._settings = options, settings
        self._requested_symbol = canonicalize_symbol(options.symbol) if options.symbol else None

    def load_sources(self, sources: list[TableSource], progress: ProgressCallback | None) -> None:
        """Parse each source, and call `progress` with the estimated bytes read and the total."""
        sizes = [
            Path(source).stat().st_size if isinstance(source, str | PathLike) else 8 * int(source.size)
            for source in sources
        ]
        total_size = sum(sizes)

        def report_progress(offset: int, size: int, fraction_read: float) -> None:
            if progress:
                progress(offset + fraction_read * size, total_size)

        for source, offset, size in zip(sources, accumulate(sizes, initial=0), sizes, strict=False):
            self._load_source(source, partial(report_progress, offset, size))

    def _load_source(self, source: TableSource, progress: Callable[[float], None]) -> None:
        if isinstance(source, pd.Series) and not (is_ticker(name := str(source.name)) or parse_price_header(name)):
            source = source.rename("price")
        with prefix_errors(get_source_name(source)):
            if isinstance(source, Path) and is_recording(source):
                self.recordings.load_file(source, progress)
                return
            tables = open_tables(source)
        note_sheets = [table for table in tables if _is_note_sheet(table)] if len(tables) > 1 else []
        for table in tables:
            if table in note_sheets and len(note_sheets) < len(tables):
                self.skipped_row_counts["in sheets with no dates"] += len(table.sample[0])
                continue
            name = f"{source}, sheet {table.sheet_name}" if len(tables) > 1 else get_source_name(source)
            symbol = find_ticker(table.sheet_name) or find_symbol_in_path(source)
            with prefix_errors(name):
                self._add_table(table, name, get_file_stem(source) or _DEFAULT_SYMBOL, symbol, progress)

    def _add_table(
        self, table: RawTable, name: str, file_stem: str, symbol: str | None, progress: Callable[[float], None]
    ) -> None:
        """Parse `table` into the spool. `symbol` is the one suggested by the sheet or file name, if any."""
        loaded_table = LoadedTable(name, file_stem, symbol, self._infer_layout(table, file_stem))
        get_calendar = cache(lambda row_symbol: self._get_calendar(row_symbol or symbol or file_stem))

        def create_series(row_symbol: str) -> SymbolSeries:
            if len(writer.series) >= self._settings.max_symbols:
                raise TapeError(f"it holds more than {self._settings.max_symbols:,} symbols (max_symbols)")
            return SymbolSeries(
                loaded_table, row_symbol and validate_symbol(canonicalize_symbol(row_symbol)), get_calendar(row_symbol)
            )

        writer = SortedRunWriter(self.spool, create_series)
        parser = RowParser(loaded_table.layout, self._options, get_calendar)
        jobs = (partial(parser.parse_block, read) for read in table.iter_blocks(loaded_table.layout.column_indices))
        for block in run_jobs_in_order(jobs, get_thread_count()):
            loaded_table.skipped_row_counts += block.skipped_row_counts
            loaded_table.unreadable_example = loaded_table.unreadable_example or block.unreadable_example
            loaded_table.has_local_times |= block.has_local_times
            loaded_table.partial_bar_count += block.partial_bar_count
            for symbol_rows in block.symbol_rows:
                writer.write_rows(symbol_rows)
            progress(block.fraction_read)
        writer.flush()
        _validate_row_counts(loaded_table, count_rows(writer.series))
        self.skipped_row_counts.update(loaded_table.skipped_row_counts)
        self.tables.append(loaded_table)
        self.series += writer.series

    def _get_calendar(self, symbol: str) -> Calendar:
        return self._settings.get_symbol_calendar(self._requested_symbol or canonicalize_symbol(symbol))

    def _infer_layout(self, table: RawTable, file_stem: str) -> TapeLayout:
        """Infer the layout. If that fails on daily data, report the daily data as the cause."""
        try:
            return infer_layout(table, self._options, file_stem)
        except TapeError:
            if is_daily_table(table, self._options, file_stem):
                raise TapeError(DAILY_DATA_MESSAGE) from None
            raise

    def group_by_symbol(self) -> dict[str, list[SymbolSeries]]:
        """Group the series by final symbol. `--symbol` selects one of several symbols, or renames the only one."""
        groups: dict[str, list[SymbolSeries]] = defaultdict(list)
        explicit_symbols = {series.symbol for series in self.series if series.symbol} | set(self.recordings.chunks)
        suggested_symbols = {
            series.symbol or canonicalize_symbol(series.table.suggested_symbol or "") for series in self.series
        }
        is_selection = self._requested_symbol in explicit_symbols | suggested_symbols
        if self._requested_symbol and not is_selection and (len(explicit_symbols) > 1 or self.recordings.chunks):
            raise TapeError(
                f"--symbol {self._requested_symbol} is not among the tape's symbols: {_format_names(explicit_symbols)}"
            )
        fallback = self._requested_symbol or self._infer_fallback_symbol()
        for series in self.series:
            series_symbol = series.symbol or canonicalize_symbol(series.table.suggested_symbol or fallback)
            groups[series_symbol if is_selection else self._requested_symbol or series_symbol].append(series)
        for symbol in self.recordings.chunks:
            groups.setdefault(symbol, [])
        for symbol in [symbol for symbol in groups if self._requested_symbol not in (None, symbol)]:
            row_count = count_rows(groups.pop(symbol))
            self.skipped_row_counts["of other symbols"] += row_count + self.recordings.count_events(symbol)
        return dict(sorted(groups.items()))

    def _infer_fallback_symbol(self) -> str:
        """Return the symbol for tables that specify none: their file name, without any digits that number the files."""
        file_stems = {
            series.table.file_stem for series in self.series if not series.symbol and not series.table.suggested_symbol
        }
        base_names = {re.sub(r"[\W\d_]+", " ", file_stem).strip() for file_stem in file_stems}
        if len(base_names) > 1:
            raise TapeError(
                f"the files {_format_names(file_stems)} name no symbol. If they hold the same one, pass --symbol; "
                "if not, name each file after its symbol in upper case, such as AAPL.csv"
            )
        name = (file_stems.pop() if len(file_stems) == 1 else next(iter(base_names), "")).strip()
        return name if name.isprintable() and 0 < len(name) <= MAX_SYMBOL_LENGTH else _DEFAULT_SYMBOL


def _is_note_sheet(sheet: RawTable) -> bool:
    is_short = len(sheet.sample[0]) < _MAX_NOTE_SHEET_ROWS
    return is_short and not find_time_candidates(sheet.column_names, sheet.sample, None)


def _validate_row_counts(table: LoadedTable, row_count: int) -> None:
    """Raise `TapeError` if `table` has no usable rows, or too many unreadable ones."""
    unreadable_count = table.skipped_row_counts[UNREADABLE]
    if unreadable_count > (max(_MAX_UNREADABLE_ROWS, _MAX_UNREADABLE_FRACTION * row_count) if row_count else 0):
        example = table.unreadable_example[:100]
        raise TapeError(f"{unreadable_count:,} rows have no time or price that can be read, such as {example!r}")
    if not row_count:
        raise TapeError(f"no row has both a time and a price in {table.layout.describe_prices()}")


def _format_names(names: set[str]) -> str:
    return ", ".join(sorted(names)[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")
