"""Inference of a table's column roles and cell formats."""

import re
from dataclasses import dataclass
from datetime import tzinfo
from itertools import chain

import numpy as np
import pyarrow as pa

from ....stream.times import DAY
from ..formats.cells import is_numeric_column, is_text, map_distinct, parse_numbers
from ..formats.table import RawTable
from ..formats.timestamps import NO_TIME, find_zone, find_zone_in_header, infer_date_order
from ..options import TapeOptions
from .headers import (
    ColumnHeaders,
    find_column_index,
    format_columns,
    infer_headers,
    is_symbol_header,
    parse_bar_label,
    parse_price_header,
)
from .price_columns import ColumnSamples, PriceColumns, infer_price_columns, validate_price_headers
from .time_columns import TimeColumns, infer_time_columns, is_lean_file

# Databento's prices are integers in units of 1e-9, unless requested as decimals, which are far below the minimum.
_LEAN_PRICE_DIVISOR, _DATABENTO_PRICE_DIVISOR, _MIN_DATABENTO_PRICE = 10_000, 10**9, 2e6
_ZONE_IN_TITLE = re.compile(r"time ?zone\W*?([\w/+:-]+(?:[+-][\d:]+)?)\W*$", re.IGNORECASE)

_MIN_DAILY_SPACING = 0.8 * DAY


@dataclass(frozen=True)
class ColumnRoles:
    """The column roles common to tapes and daily files. `numeric_samples` is sorted by symbol and time."""

    headers: ColumnHeaders
    time_columns: TimeColumns
    symbol_index: int | None
    selected_price_index: int | None
    numeric_samples: dict[int, pa.Array]
    has_epoch_times: bool

    def parse_samples(self, decimal: str | None) -> ColumnSamples:
        return {index: parse_numbers(cells, decimal or ".") for index, cells in self.numeric_samples.items()}


@dataclass(frozen=True)
class TapeLayout:
    """Everything needed to parse a tape's rows.

    `bar_label` and `zone` are None unless the header states them. Raw prices are divided by `price_divisor`.
    """

    column_names: list[str]
    time_columns: TimeColumns
    symbol_index: int | None
    price_columns: list[PriceColumns]
    decimal_mark: str
    bar_label: str | None
    zone: tzinfo | None
    price_divisor: int
    has_epoch_times: bool

    @property
    def column_indices(self) -> list[int]:
        groups = (columns.column_indices for columns in (self.time_columns, *self.price_columns))
        return sorted(index for index in {self.symbol_index, *chain(*groups)} if index is not None)

    @property
    def has_bars(self) -> bool:
        """Whether there is an open or high column, which rules out ticks."""
        prices = self.price_columns[0]
        return bool(prices.open or prices.high)

    @property
    def has_quotes(self) -> bool:
        return len(self.price_columns[0].close) > 1

    @property
    def has_close_header(self) -> bool:
        name = parse_price_header(self.column_names[self.price_columns[0].close[0]])
        return name is not None and name.role == "close"

    def describe_prices(self) -> str:
        close_indices = list(self.price_columns[0].close)
        if len(self.price_columns) > 1 and self.column_names[close_indices[0]] == self.price_columns[0].symbol:
            return "each symbol's column"
        return ("the mean of " if len(close_indices) > 1 else "") + format_columns(self.column_names, close_indices)


def infer_column_roles(table: RawTable, options: TapeOptions, file_name: str = "") -> ColumnRoles:
    """Find the time, symbol and numeric columns of `table`."""
    headers = infer_headers(table.header_rows, table.column_names)
    names = headers.names
    time_columns = infer_time_columns(names, table.sample, options.time_column, file_name)
    time_columns = time_columns.replace_format(
        options.date_order or _infer_column_date_order(table, time_columns.timestamp_index), bool(options.timezone)
    )
    timestamps = time_columns.parse_timestamps(table.sample)
    other_columns = {
        index: cells for index, cells in enumerate(table.sample) if index not in time_columns.column_indices
    }
    symbol_index = _find_symbol_column(names, other_columns)
    row_order = np.argsort(timestamps.micros, kind="stable")
    if symbol_index is not None:
        symbols = map_distinct(table.sample[symbol_index], str, object)[row_order]
        row_order = row_order[np.argsort(symbols, kind="stable")]
    numeric_samples = {
        index: cells.take(row_order)
        for index, cells in other_columns.items()
        if index != symbol_index and is_numeric_column(cells)
    }
    selected_price_index = (
        find_column_index(names, options.price_column, "--price-column") if options.price_column else None
    )
    has_epoch_times = is_numeric_column(table.sample[time_columns.timestamp_index]) and bool(timestamps.has_zone.any())
    return ColumnRoles(headers, time_columns, symbol_index, selected_price_index, numeric_samples, has_epoch_times)


def infer_layout(table: RawTable, options: TapeOptions, file_name: str) -> TapeLayout:
    """Infer the layout of `table`, or raise `TapeError` naming the flag that resolves an ambiguity."""
    roles = infer_column_roles(table, options, file_name)
    names, time_columns = roles.headers.names, roles.time_columns
    price_columns = infer_price_columns(roles.headers, roles.parse_samples(options.decimal), roles.selected_price_index)
    decimal = options.decimal or table.infer_decimal_mark(
        [index for columns in price_columns for index in columns.column_indices]
    )
    samples = roles.parse_samples(decimal)
    for columns in price_columns:
        validate_price_headers(names, columns, samples)
    time_header = " ".join(names[index] for index in time_columns.column_indices)
    zone = find_zone_in_header(time_header) or _find_zone_in_title(table.header_rows)
    label = parse_bar_label(names[time_columns.timestamp_index])
    closes, divisor = samples[price_columns[0].close[0]], 1
    if is_lean_file(file_name, names) and not np.nansum(closes % 1):
        divisor = _LEAN_PRICE_DIVISOR
    elif {"ts_event", "ts_recv"} & set(names) and not np.nansum(closes % 1):
        divisor = _DATABENTO_PRICE_DIVISOR if np.nanmedian(np.abs(closes)) > _MIN_DATABENTO_PRICE else 1
    return TapeLayout(
        names, time_columns, roles.symbol_index, price_columns, decimal, label, zone, divisor, roles.has_epoch_times
    )


def _infer_column_date_order(table: RawTable, index: int) -> str:
    all_blocks = (parse_block().columns[index] for parse_block in table.iter_blocks([index]))
    return infer_date_order(chain([table.sample[index]], all_blocks))


def _find_symbol_column(names: list[str], columns: dict[int, pa.Array]) -> int | None:
    """Return the index of the column with a symbol header, or else of an unnamed text column among the first three."""
    nonempty_indices = [index for index, cells in columns.items() if cells.null_count < len(cells)]
    text_indices = [
        index for index in nonempty_indices if is_text(columns[index]) and not is_numeric_column(columns[index])
    ]
    named_indices = [index for index in nonempty_indices if is_symbol_header(names[index])]
    named_indices += [index for index in text_indices if is_symbol_header(names[index], ambiguous=True)]
    unnamed_indices = [index for index in text_indices if not names[index] and index < 3]
    return next(iter(named_indices + unnamed_indices), None)


def _find_zone_in_title(header_rows: list[list[str]]) -> tzinfo | None:
    matches = (_ZONE_IN_TITLE.search(" ".join(row)) for row in header_rows)
    return next((zone for match in matches if match and (zone := find_zone(match[1]))), None)


def is_daily_table(table: RawTable, options: TapeOptions, file_name: str) -> bool:
    """Return whether the sampled rows have only dates, or are typically about a day or more apart."""
    names = infer_headers(table.header_rows, table.column_names).names
    time_columns = infer_time_columns(names, table.sample, options.time_column, file_name)
    time_columns = time_columns.replace_format(options.date_order or "mdy", allows_unknown_zone=True)
    timestamps = np.unique(time_columns.parse_timestamps(table.sample).micros)
    timestamps = timestamps[timestamps != NO_TIME]
    return bool(
        not (timestamps % DAY).any() or (len(timestamps) > 1 and np.median(np.diff(timestamps)) > _MIN_DAILY_SPACING)
    )
