"""Risk records of many books as structured arrays, the form that the portfolio kernels write."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, NamedTuple, get_args

import numpy as np

from ..jit.record import Int16, Int32, Record, array
from ..times import from_micros
from .book import MAX_RECENT_EXCEPTIONS, Book, BookReason
from .forecast import REASON_BY_DETAIL, REASONS, Status

# Rows and entries store indices into these tuples. Reasons are in descending order of severity.
CONSTITUENT_STATUS_CODES = (
    *(None, "unknown", "stale", *REASONS, *REASON_BY_DETAIL),
    *("no_rate", "mixed_currencies", "split_assumed", "expired"),
)
BOOK_DETAILS = (None, "positions_refused")
BOOK_REASONS = (*get_args(BookReason), None)
_STATUS_BY_REASON: dict[str | None, Status] = {None: "ok", "warming_member": "warming"}
STATUS_BY_REASON_CODE: tuple[Status, ...] = tuple(_STATUS_BY_REASON.get(reason, "degraded") for reason in BOOK_REASONS)

BOOK_HORIZONS = ("to_close", "1d", "10d")
RISK_MEASURES = ("value_at_risk_99", "value_at_risk_975", "shortfall_99", "shortfall_975")
BOOK_FLOAT_FIELDS = (
    *("gross", "net", "tail_scale", "limit", "limit_used"),
    *("profit_today", "static_profit_today", "static_profit_previous_day", "rv_today_total"),
)
BOOK_COUNT_FIELDS = ("exceptions_99_1d", "exception_days", "skipped_days")


class BookRow(Record):
    """One `Book` record. Its positions are the `entry_count` entries from index `first` of `BookBatch.entries`.

    The `child_count` entries after them are its child books. An unknown value is NaN, and an unused date is 0.
    """

    book: int
    time: int
    valid_until: int
    reason: int
    at_close: int
    first: int
    entry_count: int
    child_count: int
    has_exposures: int
    interim: int
    positions_changed: int
    is_file_refused: int
    skip_cause: int
    skipped_days: int
    exceptions_99_1d: int
    exception_days: int
    gross: float
    net: float
    tail_scale: float
    limit: float
    limit_used: float
    profit_today: float
    static_profit_today: float
    static_profit_previous_day: float
    rv_today_total: float
    variances: np.ndarray = array(float, BOOK_HORIZONS)
    losses: np.ndarray = array(float, BOOK_HORIZONS, RISK_MEASURES)
    exception_dates: np.ndarray = array(np.int32, MAX_RECENT_EXCEPTIONS)
    skipped_dates: np.ndarray = array(np.int32, MAX_RECENT_EXCEPTIONS)
    skip_causes: np.ndarray = array(np.int32, MAX_RECENT_EXCEPTIONS)


class PositionRow(Record):
    """One symbol of a `BookRow`, or one child book. `fault` is an index into `CONSTITUENT_STATUS_CODES`.

    `exposure` is the amount that moves with the symbol's price. An exchange rate that only converts other positions
    has no `is_position`.
    """

    value: float
    exposure: float
    contribution: float
    symbol: Int32
    fault: Int16
    is_position: Int16


_EPOCH_DATE = date(1970, 1, 1)


class _RowMetadata(NamedTuple):
    """The fields of a `BookRow` that need decoding."""

    book: int
    time: int
    valid_until: int
    reason: int
    at_close: int
    interim: int
    positions_changed: int
    is_file_refused: int
    skip_cause: int
    first: int
    entry_count: int
    child_count: int
    has_exposures: int
    exception_dates: list[int]
    skipped_dates: list[int]
    skip_causes: list[int]


class BookRiskSummary(NamedTuple):
    """The main figures of a book's latest row. `value_at_risk` is the one-day 99% VaR."""

    reason: int
    valid_until: int
    value_at_risk: float
    limit: float


def get_numeric_columns(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the numeric columns of `rows`, keyed by their field names in `Book`."""
    columns = {name: rows[name] for name in (*BOOK_FLOAT_FIELDS, *BOOK_COUNT_FIELDS)}
    for horizon_index, horizon in enumerate(BOOK_HORIZONS):
        columns[f"variance_{horizon}"] = rows["variances"][:, horizon_index]
        columns |= {
            f"{name}_{horizon}": rows["losses"][:, horizon_index, measure_index]
            for measure_index, name in enumerate(RISK_MEASURES)
        }
    return columns


@dataclass(frozen=True, slots=True)
class BookBatch:
    """Book records, in time order for each book. `rows` and `entries` hold indices into `books` and `symbols`."""

    books: Sequence[str]
    symbols: Sequence[str]
    rows: np.ndarray
    entries: np.ndarray
    currency: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> BookBatch:
        return BookBatch(self.books, self.symbols, self.rows[rows], self.entries, self.currency)

    def take_last(self, count: int) -> BookBatch:
        """Return the last `count` records of each book."""
        if len(self.rows) <= count:
            return self
        order = np.argsort(self.rows["book"], kind="stable")
        books = self.rows["book"][order]
        rank_from_end = np.searchsorted(books, books, side="right") - np.arange(len(books))
        return self[np.sort(order[rank_from_end <= count])]

    def records(self) -> list[Book]:
        """Convert the batch to `Book` structs."""
        columns = get_numeric_columns(self.rows)
        numeric_rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        metadata_rows = zip(*(self.rows[name].tolist() for name in _RowMetadata._fields), strict=True)
        return [
            self._build_book(
                {name: None if value != value else value for name, value in zip(columns, row, strict=True)},
                _RowMetadata._make(metadata),
            )
            for row, metadata in zip(numeric_rows, metadata_rows, strict=True)
        ]

    def _build_book(self, numeric_fields: dict[str, Any], row: _RowMetadata) -> Book:
        entries = self.entries[row.first : row.first + row.entry_count]
        symbols = list(map(self.symbols.__getitem__, entries["symbol"].tolist()))
        faults = entries["fault"].tolist() if BOOK_REASONS[row.reason] else ()
        values, exposures = dict(zip(symbols, entries["value"].tolist(), strict=True)), {}
        if row.has_exposures:
            for symbol, (value, exposure, *_, is_position) in zip(symbols, entries.tolist(), strict=True):
                if exposure != value or not is_position:
                    exposures[symbol] = exposure
                if not is_position:
                    del values[symbol]
        children: Any = (
            self.entries[row.first + row.entry_count :][: row.child_count].tolist() if row.child_count else ()
        )
        skipped_days = zip(row.skipped_dates, row.skip_causes, strict=True) if row.skipped_dates[-1] else ()
        return Book(
            self.books[row.book],
            from_micros(row.time),
            from_micros(row.valid_until),
            STATUS_BY_REASON_CODE[row.reason],
            BOOK_REASONS[row.reason],
            {
                symbol: cause
                for symbol, code in zip(symbols, faults, strict=False)
                if (cause := CONSTITUENT_STATUS_CODES[code])
            },
            at_close=bool(row.at_close),
            exception_dates=tuple(_EPOCH_DATE + timedelta(day) for day in row.exception_dates if day),
            values=values,
            contributions=dict(zip(symbols, entries["contribution"].tolist(), strict=True)),
            currency=self.currency,
            detail=BOOK_DETAILS[row.is_file_refused],
            interim=bool(row.interim),
            positions_changed=bool(row.positions_changed),
            skip_cause=CONSTITUENT_STATUS_CODES[row.skip_cause],
            skipped_dates={
                _EPOCH_DATE + timedelta(day): CONSTITUENT_STATUS_CODES[code] or "" for day, code in skipped_days if day
            },
            exposures=exposures,
            child_values={self.books[int(book_id)]: value for value, _, _, book_id, *_ in children},
            child_contributions={self.books[int(book_id)]: amount for _, _, amount, book_id, *_ in children},
            **numeric_fields,
        )
