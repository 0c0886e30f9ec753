"""Temporary storage of parsed rows, in runs sorted by symbol and time, with an index for each series."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from tempfile import SpooledTemporaryFile, gettempdir
from threading import Lock
from typing import NamedTuple
from weakref import finalize

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.schema.rows import to_byte_array
from .errors import TapeError
from .inference.bar_spec import BarSpec
from .inference.layout import TapeLayout
from .options import MAX_TIMESTAMP
from .row_parser import PRICE_ROW, SymbolRows

_IN_MEMORY_BYTES = 64 << 20
_ROWS_PER_CHUNK = 1024

# Large enough that each of thousands of symbols in a time-ordered tape gets a useful share of a run.
_RUN_ROWS = 1 << 19
_MIN_SORTED_RATIO = 10


class SpoolChunk(NamedTuple):
    """A range of spooled rows in time order. `offset` is in rows."""

    first_time: int
    offset: int
    row_count: int


class Spool:
    """Append-only row storage that moves from memory to a temporary file as it grows."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES, prefix="volstream-")  # noqa: SIM115
        self.row_count = 0
        self._lock = Lock()
        finalize(self, self._file.close)

    def write_groups(self, rows: np.ndarray, group_sizes: list[int]) -> list[list[SpoolChunk]]:
        """Append `rows` as consecutive groups of `group_sizes`, and return each group's chunks.

        All writes must precede the first read.
        """
        try:
            self._file.write(to_byte_array(rows).data)
        except OSError as error:
            raise TapeError(f"cannot keep its rows in {gettempdir()}: {error.strerror}; set TMPDIR") from None
        base_offset, get_time = self.row_count, rows["time"].item
        self.row_count += len(rows)
        return [
            [
                SpoolChunk(get_time(index), base_offset + index, min(_ROWS_PER_CHUNK, stop - index))
                for index in range(start, stop, _ROWS_PER_CHUNK)
            ]
            for start, stop in pairwise(accumulate(group_sizes, initial=0))
        ]

    def read_chunks(self, chunks: list[SpoolChunk]) -> np.ndarray:
        row_bytes = self._dtype.itemsize
        data = np.empty(sum(chunk.row_count for chunk in chunks) * row_bytes, np.uint8)
        unfilled_view = data.data
        with self._lock:
            for chunk in chunks:
                self._file.seek(chunk.offset * row_bytes)
                unfilled_view = unfilled_view[self._file.readinto(unfilled_view[: chunk.row_count * row_bytes]) :]
        return np.frombuffer(data, self._dtype)


def batch_chunks(chunks: list[SpoolChunk], batch_rows: int) -> Iterator[tuple[slice, int]]:
    """Yield slices of `chunks` with about `batch_rows` rows, each with the first time of the following chunk."""
    start = row_count = 0
    for stop, chunk in enumerate(chunks):
        if row_count >= batch_rows:
            yield slice(start, stop), chunk.first_time
            start, row_count = stop, 0
        row_count += chunk.row_count
    yield slice(start, None), MAX_TIMESTAMP


def sort_by_time(rows: np.ndarray) -> np.ndarray:
    times = rows["time"]
    return rows.take(np.argsort(times, kind="stable")) if (times[1:] < times[:-1]).any() else rows


@dataclass(eq=False)
class LoadedTable:
    """A table's layout and parsing statistics. `suggested_symbol` is derived from the sheet or file name."""

    name: str
    file_stem: str
    suggested_symbol: str | None
    layout: TapeLayout
    has_local_times: bool = False
    skipped_row_counts: Counter[str] = field(default_factory=Counter)
    unreadable_example: str = ""
    partial_bar_count: int = 0


@dataclass(eq=False)
class SymbolSeries:
    """One symbol's rows in one table. `symbol` is empty if the table specifies none.

    Another table replaces this one from `superseded_at`, and `price_scale` converts these prices to its level.
    """

    table: LoadedTable
    symbol: str
    calendar: Calendar
    chunks: list[SpoolChunk] = field(default_factory=list)
    row_count: int = 0
    outside_hours_count: int = 0
    bar_spec: BarSpec = field(default_factory=BarSpec)
    superseded_at: int = MAX_TIMESTAMP
    price_scale: float = 1


def count_rows(series_group: list[SymbolSeries]) -> int:
    return sum(series.row_count for series in series_group)


class SortedRunWriter:
    """Buffers rows, and writes them to the spool in runs sorted by series and time."""

    def __init__(self, spool: Spool, create_series: Callable[[str], SymbolSeries]) -> None:
        self.series: list[SymbolSeries] = []
        self._spool, self._create_series = spool, create_series
        self._index_by_symbol: dict[str, int] = {}
        # The buffers are reused for every run, since allocating memory costs more than copying into it.
        self._rows, self._sort_buffer = np.empty((2, _RUN_ROWS), PRICE_ROW)
        self._series_indices, self._is_outside_hours = np.empty(_RUN_ROWS, np.int32), np.empty(_RUN_ROWS, bool)
        self._buffered_count = 0

    def write_rows(self, symbol_rows: SymbolRows) -> None:
        series_indices, start = self._resolve_series_indices(symbol_rows).take(symbol_rows.symbol_indices), 0
        while count := min(len(series_indices) - start, _RUN_ROWS - self._buffered_count):
            source_slice = slice(start, start + count)
            buffer_slice = slice(self._buffered_count, self._buffered_count + count)
            to_byte_array(self._rows[buffer_slice])[:] = to_byte_array(symbol_rows.rows[source_slice])
            self._series_indices[buffer_slice] = series_indices[source_slice]
            self._is_outside_hours[buffer_slice] = symbol_rows.is_outside_hours[source_slice]
            start, self._buffered_count = source_slice.stop, buffer_slice.stop
            if self._buffered_count == _RUN_ROWS:
                self.flush()

    def flush(self) -> None:
        row_count, self._buffered_count = self._buffered_count, 0
        if not row_count:
            return
        series_indices = self._series_indices[:row_count]
        outside_hours_counts = np.bincount(
            series_indices[self._is_outside_hours[:row_count]], minlength=len(self.series)
        ).tolist()
        group_sizes = np.bincount(series_indices)
        present_indices = np.flatnonzero(group_sizes).tolist()
        chunk_groups = self._spool.write_groups(
            self._sort_buffered_rows(row_count), group_sizes[present_indices].tolist()
        )
        for series_index, chunks in zip(present_indices, chunk_groups, strict=True):
            series = self.series[series_index]
            series.chunks += chunks
            series.row_count += int(group_sizes[series_index])
            series.outside_hours_count += outside_hours_counts[series_index]

    def _resolve_series_indices(self, symbol_rows: SymbolRows) -> np.ndarray:
        """Return the series index of each symbol in `symbol_rows`, creating a series for each new symbol."""
        series_indices = np.zeros(len(symbol_rows.symbols), np.int32)
        for symbol_index in np.flatnonzero(np.bincount(symbol_rows.symbol_indices)).tolist():
            symbol = symbol_rows.symbols[symbol_index]
            if symbol not in self._index_by_symbol:
                self._index_by_symbol[symbol] = len(self.series)
                self.series.append(self._create_series(symbol))
            series_indices[symbol_index] = self._index_by_symbol[symbol]
        return series_indices

    def _sort_buffered_rows(self, row_count: int) -> np.ndarray:
        """Return the buffered rows sorted by series and time, with `rank` set from the file's sort direction."""
        # NumPy radix-sorts small integer types in linear time.
        rows = self._rows[:row_count]
        series_indices = self._series_indices[:row_count].astype(np.min_scalar_type(len(self.series)))
        if (series_indices[1:] < series_indices[:-1]).any():
            order = np.argsort(series_indices, kind="stable")
            # `take` buffers its output unless `mode` is "clip" or "wrap".
            rows = rows.take(order, out=self._sort_buffer[:row_count], mode="clip")
            series_indices = series_indices[order]
        is_same_symbol, steps = series_indices[1:] == series_indices[:-1], np.diff(rows["time"])
        ascending_count = np.count_nonzero(is_same_symbol & (steps > 0))
        descending_count = np.count_nonzero(is_same_symbol & (steps < 0))
        is_ascending = _MIN_SORTED_RATIO * descending_count <= ascending_count
        direction = 1 if is_ascending else -1 if _MIN_SORTED_RATIO * ascending_count <= descending_count else 0
        rows["rank"] = direction * np.arange(self._spool.row_count + 1, self._spool.row_count + 1 + row_count)
        return rows.take(np.lexsort((rows["time"], series_indices))) if descending_count else rows
