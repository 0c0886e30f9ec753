"""The columns of a books file: which header gives which field, in which unit, and which must not be ignored."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import tee

import numpy as np
import pyarrow as pa

from ...aliases import ALIASES
from ...errors import TapeError, prefix_errors
from ...formats.cells import is_number
from ...formats.named_table import NamedTable
from ...formats.table import TableSource
from .units import Unit, find_title_unit, parse_unit

_SIZE_NAMES, _MONEY_NAMES = ("value", "notional", "quantity"), ("value", "notional", "limit")
_NAME_BY_KEY = {
    NamedTable.normalize_header(alias): name
    for name in (*_SIZE_NAMES, "limit")
    for alias in (name, *ALIASES["positions"][name])
}
_MAX_TITLE_LENGTH = 150
PLACEHOLDER = re.compile(r"-*|#?n/a|null", re.IGNORECASE)
# Matched against the normalized header of a column that is not used.
_SIZE_MODIFIER = re.compile(
    r"(is)?short(flag|ind|indicator|sale|qty|quantity|shares|position|value)?|sign|unit|scal(e|ing)(factor)?"
    r"|.*multiplier.*|(price|contract|conversion)?factor|leverage|(contract|trading)units?|.*(var|risk)limit.*"
)


class PositionTable(NamedTable):
    """A books file. `units` has each amount column's unit, and `other_rows` the titles, headers and notes by line."""

    def __init__(self, source: TableSource, date_order: str | None) -> None:
        self._alternatives: dict[str, list[tuple[str, list[str]]]] = {}
        super().__init__(source, ALIASES["positions"], ["symbol"], date_order=date_order, has_amounts=True)
        self.line_numbers, data_lines = self._line_numbers, set(self._line_numbers)
        self.other_rows = {line: row for line, row in self._all_rows if any(row) and line not in data_lines}
        self.used_headers: dict[str, str] = {}
        for header, cells in self.columns:
            if header in self.extra_headers and (name := _split_header(header)[0]) and name not in self:
                self._bind_column(name, [(header, cells)])
        if not any(name in self for name in _SIZE_NAMES):
            raise TapeError(f"{self.source_name} needs a column named value or quantity")
        self._title_unit = self._find_title_unit()
        self.units = {name: self._parse_unit(name) for name in (*_MONEY_NAMES, "quantity")}

    def _open_rows(
        self, source: TableSource, is_header: Callable[[list[str]], bool]
    ) -> tuple[str, Iterator[tuple[int, list[str]]]]:
        delimiter, rows = super()._open_rows(source, is_header)
        rows, self._all_rows = tee(rows)
        return delimiter, rows

    def _is_title(self, row: list[str]) -> bool:
        """A fund's own ticker may be above the table, as in `Ticker,SPY`."""
        return sum(map(bool, row)) < 3 and not any(_split_header(cell)[0] for cell in row)

    def _bind_column(self, name: str, columns: list[tuple[str, list[str]]]) -> None:
        if name == "quantity":
            # `Position` may also hold a side or a label.
            columns = [
                (header, cells)
                for header, cells in columns
                if not self.normalize_header(header).startswith("pos") or any(map(is_number, cells))
            ]
        if name in (*_SIZE_NAMES, "price", "weight", "description", "fx_rate"):
            # The same amount may be given in two currencies, or also in percent.
            columns = sorted(columns, key=lambda column: "%" in column[0])
            self._alternatives[name] = [column for column in columns[1:] if "%" not in column[0]]
            columns = columns[:1]
        else:
            self._alternatives[name] = columns
        super()._bind_column(name, columns)

    def _infer_decimal_mark(self, name: str, cells: pa.Array) -> str:
        """Let the other amounts decide a column that is ambiguous by itself, such as one with only `1.200`."""
        try:
            return super()._infer_decimal_mark(name, cells)
        except TapeError:
            texts = [text for other in (name, *_SIZE_NAMES, "price") for text in self.get_texts(other)]
            return super()._infer_decimal_mark(name, pa.array(texts, pa.string()))

    def _find_title_unit(self) -> Unit:
        headers = [header for header, _ in self.columns]
        units = set()
        for line, row in self.other_rows.items():
            # A row with a number describes that number, as in `Net assets (millions),120`.
            if list(filter(None, row)) != headers and not any(map(is_number, row[1:])):
                with prefix_errors(f"{self.source_name}, line {line}"):
                    title = " ".join(filter(None, row))
                    units.add(find_title_unit(title) if len(title) <= _MAX_TITLE_LENGTH else Unit())
        scales, currencies = {unit.scale for unit in units} - {1}, {unit.currency for unit in units} - {""}
        if len(scales) > 1 or len(currencies - {"$"}) > 1:
            raise TapeError(f"{self.source_name}: its titles state several units; give the unit in each header")
        return Unit(max(scales, default=1.0), max(currencies, default=""))

    def _parse_unit(self, name: str) -> Unit:
        header, title_unit = self.get_header(name) or "", self._title_unit
        with prefix_errors(f"{self.source_name}, column {header!r}"):
            unit = parse_unit(_split_header(header)[1])
            if name in _MONEY_NAMES:
                if 1 != unit.scale != title_unit.scale != 1:
                    return unit
                return Unit(max(unit.scale, title_unit.scale), max(unit.currency, title_unit.currency, key=len))
            is_title_ambiguous = title_unit.scale != 1 and not title_unit.currency and "price" not in self
            if header and unit.scale == 1 and is_title_ambiguous:
                raise TapeError(f"the title's unit {title_unit} may apply to it; give the unit in each header instead")
        return Unit(unit.scale)

    def parse_amounts(self, name: str, skipped_rows: set[int]) -> np.ndarray:
        """Parse column `name`, multiplied by the scale of its unit."""
        return self.parse_numbers(name, skipped_rows) * self.units[name].scale

    def get_texts(self, name: str) -> list[str]:
        return self._cells.get(name) or self._empty_column

    @cached_property
    def _empty_column(self) -> list[str]:
        return [""] * len(self)

    def clear_cells(self, name: str, rows: set[int]) -> None:
        if name in self:
            self._cells[name] = ["" if row in rows else text for row, text in enumerate(self._cells[name])]

    def list_unused_columns(self) -> list[tuple[str, list[str]]]:
        # A date and a time of day are bound together, under both headers.
        time_headers = [header for header, _ in self._alternatives["time"] if header in self._headers["time"]]
        used_headers = {*self._headers.values(), *self.used_headers, *time_headers}
        return [column for column in self.columns if column[0] not in used_headers]

    def validate_unused_columns(self, row: int) -> None:
        """Reject a cell of `row` that is not applied but could change the size of its position."""
        for name in ("quantity", "multiplier", "limit"):
            for header, cells in self._alternatives[name]:
                if not PLACEHOLDER.fullmatch(cells[row]) and cells[row] not in ("0", self.get_texts(name)[row]):
                    self.reject_row(row, f"columns {self.get_header(name)!r} and {header!r} differ; remove one")
        for header, cells in self._modifier_columns:
            is_flag = "short" in header.casefold()
            if not re.fullmatch(
                r"[-0.]*|n/a|no?|false" + ("" if is_flag else r"|\+?1(\.0*)?|shares?"), cells[row], re.IGNORECASE
            ):
                self.reject_row(
                    row,
                    f"{cells[row][:60]!r} in column {header!r} could change the position; "
                    "give it as side, multiplier or limit, or remove the column",
                )

    @cached_property
    def _modifier_columns(self) -> list[tuple[str, list[str]]]:
        return [
            (header, cells)
            for header, cells in self.list_unused_columns()
            if header in self.extra_headers and _SIZE_MODIFIER.fullmatch(self.normalize_header(header))
        ]

    def describe_columns(self) -> str:
        """Return how each column was understood, as in `'Qty' as quantity`."""
        names = {header: f"{name} {self.units.get(name, '')}".strip() for name, header in self._headers.items()}
        clauses = [
            name if header == name else f"{header!r} as {name}" for header, name in (self.used_headers | names).items()
        ]
        unused_headers = [repr(header) for header, _ in self.list_unused_columns()]
        return ", ".join(clauses) + (f"; not used: {', '.join(unused_headers)}" if unused_headers else "")


def _split_header(header: str) -> tuple[str | None, str]:
    """Return the amount that `header` names and its note, which needs no brackets if it is a unit: `Value USDm`."""
    if name := _NAME_BY_KEY.get(NamedTable.normalize_header(header)):
        return name, " ".join(re.findall(r"[(\[].*|[$€£¥₹%]", header))
    for separator in re.finditer(r"[ _,]+|(?<=[a-z])(?=[A-Z])", header):
        if name := _NAME_BY_KEY.get(NamedTable.normalize_header(header[: separator.start()])):
            note = header[separator.end() :].replace("_", " ")
            with suppress(TapeError):
                if parse_unit(note) != Unit():
                    return name, note
    return None, ""
