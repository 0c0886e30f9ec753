"""The monitor's two record kinds, symbols and books, and the fields that rows and alert rules read from each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ..consumers.diagnostics import (
    FeedState,
    compute_gap_to_expected,
    compute_realized_to_expected,
    get_last_trade_time,
)
from ..stream.schema.book import Book
from ..stream.schema.forecast import Forecast
from ..stream.symbols import get_symbol_aliases


@dataclass(frozen=True)
class RecordKind:
    """Field access for one record type. `key_field` holds a record's name; `ratio_getters` compute derived fields."""

    key_field: str
    record_type: type
    ratio_getters: dict[str, Callable[[Any], float | None]]
    percent_field_pattern: str
    row_fields: tuple[str, ...]
    get_extra_fields: Callable[[Any], dict[str, Any]]

    @cached_property
    def field_types(self) -> dict[str, Any]:
        """The fields that a rule can test, each mapped to `float`, `str` or a tuple of its allowed values."""
        hints = get_type_hints(self.record_type) | dict.fromkeys(self.ratio_getters, float)
        hints["condition"] = Literal[FeedState, "unreadable"]
        return {name: field_type for name, hint in hints.items() if (field_type := _get_field_type(hint))}

    def get_value(self, record: Any, field: str) -> Any:
        return self.ratio_getters[field](record) if field in self.ratio_getters else getattr(record, field)

    def build_row(self, record: Any) -> dict[str, Any]:
        values = {name: self.get_value(record, name) for name in (*self.row_fields, *self.ratio_getters)}
        return values | self.get_extra_fields(record)

    def is_percent_field(self, field: str) -> bool:
        return bool(re.search(self.percent_field_pattern, field))

    def format_value(self, field: str, value: Any) -> str:
        if isinstance(value, bool | str):
            return str(value).lower()
        if field in self.ratio_getters:
            return f"{value:.2f}×"
        if self.is_percent_field(field):
            return f"{value:.2%}" if abs(value) < 0.1 else f"{value:.1%}"
        return f"{value:,.0f}" if abs(value) >= 100_000 else f"{value:,.6g}"


def _get_field_type(hint: Any) -> Any:
    if get_origin(hint) is Literal:
        return get_args(hint)
    if type(None) in get_args(hint):
        return _get_field_type(get_args(hint)[0])
    return {float: float, int: float, str: str, bool: (True, False)}.get(hint)


def _get_symbol_extra_fields(forecast: Forecast) -> dict[str, Any]:
    return {"last_trade": get_last_trade_time(forecast), "spellings": get_symbol_aliases(forecast.symbol)}


def _get_book_extra_fields(book: Book) -> dict[str, Any]:
    largest = max(book.contributions.items(), key=lambda item: item[1], default=None)
    return {"contributor": largest, "last_exception": max(book.exception_dates, default=None)}


SYMBOL_RECORDS = RecordKind(
    "symbol",
    Forecast,
    {"vs_expected": compute_realized_to_expected, "gap_vs_expected": compute_gap_to_expected},
    r"^(vol|index|value_at_risk|shortfall)_|^iv_\d|_(share|weight)_|_return$",
    (
        *("status", "reason", "detail", "delay", "price", "jump", "jumps_today", "overnight_return"),
        *("rv_today_total", "rv_today_total_expected", "vol_1h", "vol_1d", "vol_5d", "vol_22d", "iv_30d"),
        *("vol_1d_percentile", "value_at_risk_99_1d", "earnings_share_10d"),
    ),
    _get_symbol_extra_fields,
)
BOOK_RECORDS = RecordKind(
    "book",
    Book,
    {},
    "^limit_used$",
    (
        *("time", "status", "reason", "gross", "net", "profit_today", "value_at_risk_99_1d", "limit"),
        *("limit_used", "exceptions_99_1d", "exception_days"),
    ),
    _get_book_extra_fields,
)
