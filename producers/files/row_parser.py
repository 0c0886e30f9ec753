"""Parsing of blocks of cells into UTC price rows, with counts of the skipped rows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...stream.calendar.calendars import Calendar
from ...stream.calendar.sessions import NO_BAR
from ...stream.schema.events import MAX_PRICE
from .formats.cells import compute, encode_dictionary, get_nonempty_texts, is_blank, parse_numbers
from .formats.table import ColumnBlock
from .formats.timestamps import NO_TIME, Timestamps, to_utc
from .inference.layout import TapeLayout
from .inference.price_columns import OHLC_FIELDS, PriceColumns
from .options import TapeOptions

# `rank` preserves the file order of ticks with equal timestamps. It is 0 if the file is unsorted.
PRICE_ROW = np.dtype([("time", "i8"), ("rank", "i8"), *((name, "f8") for name in OHLC_FIELDS)])
UNREADABLE = "unreadable"


class SymbolRows(NamedTuple):
    """Price rows with each row's index into `symbols`. An empty symbol means that the table specifies none."""

    rows: np.ndarray
    symbol_indices: np.ndarray
    symbols: list[str]
    is_outside_hours: np.ndarray


@dataclass
class ParsedBlock:
    """The valid rows of one block, and statistics on the skipped and incomplete ones."""

    fraction_read: float
    symbol_rows: list[SymbolRows] = field(default_factory=list)
    skipped_row_counts: Counter[str] = field(default_factory=Counter)
    unreadable_example: str = ""
    has_local_times: bool = False
    partial_bar_count: int = 0


@dataclass(frozen=True)
class RowParser:
    """A stateless parser for the blocks of one table, which threads can share."""

    layout: TapeLayout
    options: TapeOptions
    get_calendar: Callable[[str], Calendar]

    def parse_block(self, read_block: Callable[[], ColumnBlock]) -> ParsedBlock:
        block = read_block()
        timestamps = self.layout.time_columns.parse_timestamps(block.columns)
        if self.options.local_epochs and self.layout.has_epoch_times:
            timestamps.has_zone[:] = False
        parsed = ParsedBlock(block.fraction_read, unreadable_example=next(iter(block.malformed_rows), ""))
        parsed.skipped_row_counts[UNREADABLE] = len(block.malformed_rows)
        parsed.has_local_times = bool((~timestamps.has_zone & (timestamps.micros != NO_TIME)).any())
        parsed.symbol_rows = [self._parse_rows(parsed, block, timestamps, group) for group in self.layout.price_columns]
        return parsed

    def _parse_rows(
        self, parsed: ParsedBlock, block: ColumnBlock, timestamps: Timestamps, prices: PriceColumns
    ) -> SymbolRows:
        """Return the usable rows for the columns in `prices`, and add the counts of the others to `parsed`."""
        symbols, symbol_indices = self._parse_symbols(block, prices)
        times, is_outside_hours = self._convert_to_utc(
            timestamps, [self.get_calendar(symbol) for symbol in symbols], symbol_indices
        )
        rows, is_partial = np.empty(len(times), PRICE_ROW), np.zeros(len(times), bool)
        rows["time"] = times
        values_by_role = self._parse_prices(block, prices)
        for role in OHLC_FIELDS:
            rows[role] = values_by_role.get(role, np.nan)
            is_partial |= np.isnan(values_by_role.get(role, 0))
        is_usable = (times != NO_TIME) & ~np.isnan(rows["close"])
        if self.layout.symbol_index is not None and "" in symbols:
            is_usable &= symbol_indices != symbols.index("")
        parsed.partial_bar_count += int(np.count_nonzero(is_partial & is_usable))
        if is_usable.all():
            return SymbolRows(rows, symbol_indices, symbols, is_outside_hours)
        self._count_skipped_rows(parsed, block, prices, timestamps, rows, np.flatnonzero(~is_usable))
        return SymbolRows(rows.compress(is_usable), symbol_indices[is_usable], symbols, is_outside_hours[is_usable])

    def _parse_prices(self, block: ColumnBlock, prices: PriceColumns) -> dict[str, np.ndarray]:
        """Return each OHLC field's column, or the mean of its two. Placeholders and out-of-range prices are NaN."""
        fields = {
            role: np.array([parse_numbers(block.columns[index], self.layout.decimal_mark) for index in indices])
            for role in OHLC_FIELDS
            if (indices := getattr(prices, role))
        }
        low, high, close = (fields.get(role, fields["close"])[0].copy() for role in ("low", "high", "close"))
        for values in fields.values():
            if (values <= 0).any():
                # Vendors write 0, -1 or -999 for a missing price. A bar that trades down to 0 or -1 has a range.
                is_traded = (low < high) & (low <= close) & (close <= 0) & (low > -99)
                is_placeholder = np.isin(values, (0, -1)) | np.isin(np.trunc(values), 1 - 10 ** np.arange(2, 10))
                values[(is_placeholder & ~is_traded) | ((values <= 0) & (low > 0))] = np.nan
            values[np.abs(values) > MAX_PRICE] = np.nan
        return {role: values.mean(axis=0) / self.layout.price_divisor for role, values in fields.items()}

    def _parse_symbols(self, block: ColumnBlock, prices: PriceColumns) -> tuple[list[str], np.ndarray]:
        """Return the distinct symbols, and each row's index into them."""
        if self.layout.symbol_index is None:
            return [prices.symbol], np.zeros(len(block.columns[self.layout.time_columns.timestamp_index]), np.uint8)
        texts, raw_indices = encode_dictionary(block.columns[self.layout.symbol_index].cast(pa.string()).fill_null(""))
        symbols, indices = encode_dictionary(compute.utf8_trim_whitespace(compute.utf8_normalize(texts, "NFKC")))
        return symbols.to_pylist(), indices[raw_indices]

    def _convert_to_utc(
        self, timestamps: Timestamps, calendars: list[Calendar], symbol_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's UTC time, and a mask of the rows outside their calendar's trading hours."""
        times, is_outside_hours = timestamps.micros.copy(), np.zeros(len(symbol_indices), bool)
        distinct_calendars = set(calendars)
        for calendar in distinct_calendars:
            uses_calendar = np.array([symbol_calendar is calendar for symbol_calendar in calendars])
            rows = uses_calendar[symbol_indices] if len(distinct_calendars) > 1 else slice(None)
            if not timestamps.has_zone[rows].all():
                header_zone = None if self.options.timezone else self.layout.zone
                utc = to_utc(times[rows], header_zone or self.options.resolve_zone(calendar.timezone))
                times[rows] = np.where(timestamps.has_zone[rows], times[rows], utc)
            is_outside_hours[rows] = calendar.get_bar_ends(times[rows]) == NO_BAR
        return times, is_outside_hours

    def _count_skipped_rows(
        self,
        parsed: ParsedBlock,
        block: ColumnBlock,
        prices: PriceColumns,
        timestamps: Timestamps,
        rows: np.ndarray,
        row_indices: np.ndarray,
    ) -> None:
        """Count the rows at `row_indices` in `parsed` under their first matching cause. Blank rows are not counted."""
        time_cells, *close_cells = (
            block.columns[column_index].take(row_indices)
            for column_index in (self.layout.time_columns.timestamp_index, *prices.close)
        )
        is_time_invalid = timestamps.micros[row_indices] == NO_TIME
        is_price_invalid = np.isnan(rows["close"][row_indices])
        # Databento's placeholder for a missing price is the largest integer.
        is_price_blank = np.any([is_blank(cells) | (parse_numbers(cells) <= 0) for cells in close_cells], axis=0)
        is_price_blank |= np.any([parse_numbers(cells) == 2.0**63 for cells in close_cells], axis=0)
        causes = {
            "": is_blank(time_cells) & is_price_blank,
            UNREADABLE: is_time_invalid | (is_price_invalid & ~is_price_blank),
            "with no price": is_price_invalid,
            "in an hour that a clock change skips or repeats": rows["time"][row_indices] == NO_TIME,
            "with no symbol": np.ones(len(row_indices), bool),
        }
        row_causes = np.select(list(causes.values()), list(causes), "")
        parsed.skipped_row_counts.update(row_causes[row_causes != ""].tolist())
        for first_index in np.flatnonzero(row_causes == UNREADABLE)[:1]:
            parsed.unreadable_example = parsed.unreadable_example or " ".join(
                get_nonempty_texts(time_cells[first_index:][:1]) + get_nonempty_texts(close_cells[0][first_index:][:1])
            )
