"""Conversion of forecast and book batches to Arrow tables and DataFrames."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from .book import BOOK_SCHEMA_VERSION, Book
from .book_batch import (
    BOOK_COUNT_FIELDS,
    BOOK_DETAILS,
    BOOK_REASONS,
    CONSTITUENT_STATUS_CODES,
    STATUS_BY_REASON_CODE,
    BookBatch,
    get_numeric_columns,
)
from .forecast_batch import (
    BATCH_FIELDS,
    CODES_BY_FIELD,
    FIELD_TYPES,
    LABEL_FIELDS,
    NULLABLE_FIELDS,
    ForecastBatch,
    ForecastRow,
)
from .labels import MAX_LABEL_LENGTH, decode_label
from .rows import get_word_offsets, to_word_matrix

if TYPE_CHECKING:
    import pandas as pd

_ARROW_TYPES = {float: pa.float64(), int: pa.int64(), bool: pa.bool_(), datetime: pa.timestamp("us", "UTC")}
FORECAST_TABLE_SCHEMA = pa.schema(
    (name, _ARROW_TYPES.get(field_type, pa.string())) for name, field_type in FIELD_TYPES.items()
)
_ARROW_TYPE_BY_FIELD = dict(zip(FORECAST_TABLE_SCHEMA.names, FORECAST_TABLE_SCHEMA.types, strict=True))
_NUMERIC_TYPE_BY_FIELD = {name: field_type for name, field_type in FIELD_TYPES.items() if field_type in (float, int)}
_WORDS_PER_ROW = ForecastRow.dtype.itemsize // 8
_WORD_OFFSETS = get_word_offsets(ForecastRow.dtype)
# Rows are transposed in blocks that fit in the CPU cache.
_BLOCK_ROWS = 256
_MIN_FILL_RATIO = 0.9


def decode_string_codes(
    names: Sequence[str | None], codes: np.ndarray, arrow_type: pa.DataType | None = None
) -> pa.Array:
    """Return the Arrow array of `names[code]` for each of `codes`."""
    return pa.array(names, arrow_type or pa.string()).take(codes)


class _BatchRange(NamedTuple):
    """The fields that a batch's records share, and the batch's row range in the table."""

    symbol: str
    settings: str
    calendar: str | None
    start: int
    stop: int


class ForecastTableBuilder:
    """Accumulates batches as columns, so that their rows can be freed. `expected_rows` is only the initial capacity."""

    def __init__(self, expected_rows: int) -> None:
        # The rows' 64-bit words, transposed, so that each field is contiguous.
        self._words = np.empty((_WORDS_PER_ROW, expected_rows), np.int64)
        self._batch_ranges: list[_BatchRange] = []
        self._row_count = 0

    def add_batch(self, batch: ForecastBatch) -> None:
        start, stop = self._row_count, self._row_count + len(batch)
        if stop > self._words.shape[1]:
            self._resize_buffer(start + stop)
        row_words, column_words = to_word_matrix(batch.rows), self._words[:, start:stop]
        for offset in range(0, len(row_words), _BLOCK_ROWS):
            column_words[:, offset : offset + _BLOCK_ROWS] = row_words[offset : offset + _BLOCK_ROWS].T
        self._batch_ranges.append(_BatchRange(batch.symbol, batch.settings, batch.calendar, start, stop))
        self._row_count = stop

    def to_table(self, schema: pa.Schema) -> pa.Table:
        return pa.Table.from_arrays(
            _build_columns(self._batch_ranges, self._trim_buffer(), schema.names, pa.string()), schema=schema
        )

    def to_frame(self) -> pd.DataFrame:
        """Return the records sorted by symbol, without copying numeric columns. This invalidates the builder."""
        import pandas as pd

        words, ranges, parts = self._trim_buffer(), sorted(self._batch_ranges, key=attrgetter("symbol")), []
        if ranges != self._batch_ranges:
            order = np.concatenate([np.arange(batch_range.start, batch_range.stop) for batch_range in ranges])
            for word in words:
                word[:] = word[order]
        for numeric_type, fields in groupby(FIELD_TYPES, _NUMERIC_TYPE_BY_FIELD.get):
            names = list(fields)
            if numeric_type:
                values = words[_WORD_OFFSETS[names[0]] :][: len(names)].view(numeric_type)
                parts.append(pd.DataFrame(values.T, columns=names, copy=False))
            else:
                arrays = _build_columns(ranges, words, names, pa.large_string())  # pandas' own string type
                parts.append(pa.table(arrays, names).to_pandas(use_threads=False))
        return pd.concat(parts, axis=1)

    def _trim_buffer(self) -> np.ndarray:
        """Return the filled part of the buffer. It keeps the whole buffer alive, so excess capacity is freed first."""
        if self._row_count < _MIN_FILL_RATIO * self._words.shape[1]:
            self._resize_buffer(self._row_count)
        return self._words[:, : self._row_count]

    def _resize_buffer(self, capacity: int) -> None:
        filled_words, self._words = self._words[:, : self._row_count], np.empty((_WORDS_PER_ROW, capacity), np.int64)
        self._words[:, : self._row_count] = filled_words


def build_forecast_table(batches: Sequence[ForecastBatch], schema: pa.Schema = FORECAST_TABLE_SCHEMA) -> pa.Table:
    """Build one table from all `batches`, paying the fixed cost once. `schema` may mark columns as non-nullable."""
    builder = ForecastTableBuilder(sum(map(len, batches)))
    for batch in batches:
        builder.add_batch(batch)
    return builder.to_table(schema)


def _build_columns(
    ranges: Sequence[_BatchRange], words: np.ndarray, names: Sequence[str], string_type: pa.DataType
) -> list[pa.Array]:
    batch_indices = np.repeat(
        np.arange(len(ranges)), np.array([batch_range.stop - batch_range.start for batch_range in ranges], int)
    )
    return [
        decode_string_codes([getattr(batch_range, name) for batch_range in ranges], batch_indices, string_type)
        if name in BATCH_FIELDS
        else _build_column(name, words[_WORD_OFFSETS[name] :], string_type)
        for name in names
    ]


def _build_column(name: str, words: np.ndarray, string_type: pa.DataType) -> pa.Array:
    values = words[0]
    if name in CODES_BY_FIELD:
        return decode_string_codes(CODES_BY_FIELD[name], values, string_type)
    if name in LABEL_FIELDS:
        return _build_label_column(words[: MAX_LABEL_LENGTH // 8], string_type)
    if FIELD_TYPES[name] is bool:
        return pa.array(values > 0, mask=values < 0)
    # Zero-copy, and several times faster than `pa.array` at converting NaN to null.
    validity_bitmap: Any = None
    if name in NULLABLE_FIELDS:
        is_null = np.isnan(values.view(float)) if FIELD_TYPES[name] is float else values == 0
        validity_bitmap = pa.py_buffer(np.packbits(~is_null, bitorder="little")) if is_null.any() else None
    return pa.Array.from_buffers(_ARROW_TYPE_BY_FIELD[name], len(values), [validity_bitmap, pa.py_buffer(values)])


def _build_label_column(words: np.ndarray, string_type: pa.DataType) -> pa.Array:
    """Decode a label column. A label repeats over many rows, so each run of equal values is decoded once."""
    is_run_start = np.ones(words.shape[1], bool)
    is_run_start[1:] = (words[:, 1:] != words[:, :-1]).any(axis=0)
    return decode_string_codes(
        [decode_label(label.tobytes()) for label in words[:, is_run_start].T], np.cumsum(is_run_start) - 1, string_type
    )


_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
_BOOK_COLUMN_TYPES = {
    **dict.fromkeys(("book", "status", "reason", "faults", "symbol", "currency", "detail", "skip_cause"), pa.string()),
    "other_symbol": pa.string(),
    **dict.fromkeys(("time", "valid_until"), _TIMESTAMP_TYPE),
    **dict.fromkeys(("schema", *BOOK_COUNT_FIELDS), pa.int64()),
    **dict.fromkeys(("at_close", "interim", "positions_changed"), pa.bool_()),
}
_NULLABLE_BOOK_FIELDS = (
    *("reason", "faults", "limit", "limit_used", "static_profit_today"),
    *("currency", "detail", "skip_cause", "static_profit_previous_day"),
)
_NESTED_BOOK_FIELDS = (
    *("exception_dates", "values", "contributions"),
    *("skipped_dates", "exposures", "child_values", "child_contributions"),
)


def _build_book_schema(names: Sequence[str]) -> pa.Schema:
    return pa.schema(
        pa.field(name, _BOOK_COLUMN_TYPES.get(name, pa.float64()), name in _NULLABLE_BOOK_FIELDS) for name in names
    )


BOOK_TABLE_SCHEMA = _build_book_schema([name for name in Book.__struct_fields__ if name not in _NESTED_BOOK_FIELDS])
POSITION_TABLE_SCHEMA = _build_book_schema(["book", "time", "symbol", "value", "contribution", "exposure"])
COVARIANCE_TABLE_SCHEMA = _build_book_schema(
    ["symbol", "other_symbol", "time", "covariance_1d", "covariance_10d", "correlation_1d"]
)


def build_covariance_table(symbols: Sequence[str], time: int, one_day: np.ndarray, ten_days: np.ndarray) -> pa.Table:
    """Return a row for each ordered pair of `symbols`, from their covariance matrices at `time`."""
    row_indices, column_indices = np.indices(one_day.shape).reshape(2, -1)
    deviations = np.sqrt(np.diag(one_day))
    columns = [
        decode_string_codes(symbols, row_indices),
        decode_string_codes(symbols, column_indices),
        pa.array(np.full(one_day.size, time), _TIMESTAMP_TYPE),
        *(matrix.ravel() for matrix in (one_day, ten_days, one_day / np.outer(deviations, deviations))),
    ]
    return pa.table(columns, schema=COVARIANCE_TABLE_SCHEMA)


def build_book_table(batch: BookBatch) -> pa.Table:
    """Return a row for each book and bar. `faults` is a string such as `AAPL: stale; XYZ: unknown`."""
    rows = batch.rows
    columns: dict[str, Any] = {
        name: pa.array(column, from_pandas=name in _NULLABLE_BOOK_FIELDS)
        for name, column in get_numeric_columns(rows).items()
    }
    columns |= {
        "book": decode_string_codes(batch.books, rows["book"]),
        "status": decode_string_codes(STATUS_BY_REASON_CODE, rows["reason"]),
        "reason": decode_string_codes(BOOK_REASONS, rows["reason"]),
        "faults": _build_faults_column(batch),
        "schema": np.full(len(rows), BOOK_SCHEMA_VERSION),
        "currency": pa.repeat(pa.scalar(batch.currency, pa.string()), len(rows)),
        "detail": decode_string_codes(BOOK_DETAILS, rows["is_file_refused"]),
        "skip_cause": decode_string_codes(CONSTITUENT_STATUS_CODES, rows["skip_cause"]),
        **{name: rows[name] > 0 for name in ("at_close", "interim", "positions_changed")},
        **{name: pa.array(rows[name], _TIMESTAMP_TYPE) for name in ("time", "valid_until")},
    }
    return pa.Table.from_pydict(columns, BOOK_TABLE_SCHEMA)


def build_position_table(batch: BookBatch) -> pa.Table:
    """Return a row for each book, bar and position."""
    row_indices, entry_indices = _get_entry_indices(batch.rows)
    columns = {
        "book": decode_string_codes(batch.books, batch.rows["book"][row_indices]),
        "time": pa.array(batch.rows["time"][row_indices], _TIMESTAMP_TYPE),
        "symbol": decode_string_codes(batch.symbols, batch.entries["symbol"][entry_indices]),
        **{name: batch.entries[name][entry_indices] for name in ("value", "contribution", "exposure")},
    }
    return pa.Table.from_pydict(columns, POSITION_TABLE_SCHEMA)


def _get_entry_indices(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each position of `rows`, the index of its row and its index in `BookBatch.entries`."""
    counts = rows["entry_count"]
    row_indices = np.repeat(np.arange(len(rows)), counts)
    return row_indices, np.arange(len(row_indices)) + (rows["first"] - counts.cumsum() + counts)[row_indices]


def _build_faults_column(batch: BookBatch) -> pa.Array:
    import pyarrow.compute

    compute: Any = pyarrow.compute
    is_ok = batch.rows["reason"] == BOOK_REASONS.index(None)
    row_indices, entry_indices = _get_entry_indices(batch.rows[~is_ok])
    has_fault = batch.entries["fault"][entry_indices] > 0
    entries, row_indices = batch.entries[entry_indices[has_fault]], np.flatnonzero(~is_ok)[row_indices[has_fault]]
    parts = compute.binary_join_element_wise(
        decode_string_codes(batch.symbols, entries["symbol"]),
        decode_string_codes(CONSTITUENT_STATUS_CODES, entries["fault"]),
        ": ",
    )
    offsets = pa.array(np.searchsorted(row_indices, np.arange(len(batch) + 1)), pa.int32())
    return compute.binary_join(pa.ListArray.from_arrays(offsets, parts, mask=pa.array(is_ok)), "; ")
