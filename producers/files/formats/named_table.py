"""Small tables whose columns are looked up by header. An invalid row raises an error with its line number."""

import csv
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from datetime import tzinfo
from functools import partial
from itertools import chain, compress, islice
from os import PathLike
from pathlib import Path
from typing import NoReturn
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from ....stream.times import DAY
from ..aliases import ALIASES
from ..errors import TapeError, prefix_errors
from .cells import compute, infer_decimal_mark, is_blank, map_distinct, parse_numbers
from .delimited import DELIMITERS, is_number_or_time
from .json_lines import is_json
from .table import (
    PARQUET_SUFFIXES,
    TableSource,
    TextReader,
    get_source_name,
    open_table,
    open_text_readers,
    read_first_block,
)
from .timestamps import (
    NO_TIME,
    TimeFormat,
    find_zone,
    find_zone_in_header,
    infer_date_order,
    is_time_of_day,
    parse_timestamps,
    to_utc,
)

_MAX_ROWS = 2_000_000
_HEADER_SEARCH_LINES = 200
_MIDNIGHT = re.compile(r" 00:00:00(?:\.0+)? (?=\d\d?:)")
_HEADER_SUFFIX = r"[(\[].*"
type _NumberedRows = Iterator[tuple[int, list[str]]]


class NamedTable:
    """A table whose columns are accessed by canonical name.

    `aliases` maps each name to its other accepted headers, in order of preference. The header row must contain the
    `required` names; any other missing column reads as empty. With `has_amounts`, `50,000` is fifty thousand, and
    errors do not suggest `--decimal`, which does not apply to such tables.

    `extra_headers` lists the unrecognized columns, which are accessed by their own headers. `columns` holds the header
    and cells of every column, in file order.
    """

    def __init__(
        self,
        source: TableSource,
        aliases: Mapping[str, Sequence[str]],
        required: Sequence[str],
        decimal: str | None = None,
        date_order: str | None = None,
        *,
        has_amounts: bool = False,
    ) -> None:
        self._has_amounts = has_amounts
        self.source_name, self._decimal, self._date_order = get_source_name(source), decimal, date_order
        keys_by_name = {
            name: dict.fromkeys(map(_normalize_header, alternatives if name in alternatives else [name, *alternatives]))
            for name, alternatives in {**aliases, **ALIASES["common"]}.items()
        }

        def is_header(row: list[str]) -> bool:
            keys = set(map(_normalize_header, row))
            return all(keys.intersection(keys_by_name[name]) for name in required) and not self._is_title(row)

        with prefix_errors(self.source_name):
            self._delimiter, rows = self._open_rows(source, is_header)
            if not (header := next((row for _, row in rows if is_header(row)), None)):
                raise TapeError(f"it needs a header row with {' and '.join(required)}")
            self._line_numbers, cells = _read_data_rows(rows, header)
            self._cells: dict[str, list[str]] = {}
            self._headers: dict[str, str] = {}
            self.columns = [column for column in zip(header, cells, strict=True) if column[0]]
            for name, name_keys in keys_by_name.items():
                matches = [
                    column for key in name_keys for column in self.columns if _normalize_header(column[0]) == key
                ]
                self._bind_column(name, matches)
        known_keys = set(chain(*keys_by_name.values()))
        extra_columns = {text: cells for text, cells in self.columns if _normalize_header(text) not in known_keys}
        self.extra_headers, self._cells = list(extra_columns), self._cells | extra_columns

    def _bind_column(self, name: str, columns: list[tuple[str, list[str]]]) -> None:
        """Store the preferred one of the matching `columns` under `name`."""
        if len({_normalize_header(header_text) for header_text, _ in columns}) < len(columns):
            raise TapeError(f"there is more than one column for {name}")
        # Beside a date, a column named `time` may be empty or hold a phrase such as `amc`.
        columns.sort(key=lambda column: column[0].lower() in ("time", "when") and not _has_times(column[1]))
        time_columns = [column for column in columns if is_time_of_day(next(filter(None, column[1]), ""))]
        # Join separate date and time-of-day columns into one timestamp.
        if parts := [column for column in columns if column not in time_columns][:1] + time_columns[:1]:
            self._headers[name] = " ".join(header_text for header_text, _ in parts)
            cells_by_row = zip(*(cells for _, cells in parts), strict=True)
            self._cells[name] = [_MIDNIGHT.sub(" ", " ".join(cells)).strip() for cells in cells_by_row]

    def _is_title(self, row: list[str]) -> bool:
        """Return whether `row` is a title although it has the required headers."""
        return False

    def _open_rows(self, source: TableSource, is_header: Callable[[list[str]], bool]) -> tuple[str, _NumberedRows]:
        return _open_rows(source, is_header)

    def __len__(self) -> int:
        return len(self._line_numbers)

    def __contains__(self, name: str) -> bool:
        return name in self._cells

    def get_texts(self, name: str) -> list[str]:
        return self._cells.get(name) or [""] * len(self)

    def set_texts(self, name: str, texts: list[str]) -> None:
        self._cells[name] = texts

    def select_rows(self, is_selected: Sequence[bool]) -> None:
        """Keep only the rows where `is_selected` is true, so that the others are not validated."""
        self._line_numbers = list(compress(self._line_numbers, is_selected))
        self._cells = {name: list(compress(cells, is_selected)) for name, cells in self._cells.items()}

    def get_header(self, name: str) -> str | None:
        """Return the header of the column bound to `name`, or None if there is none."""
        return self._headers.get(name)

    @staticmethod
    def normalize_header(header: str) -> str:
        """Return `header` in lower case, without punctuation, whitespace or a bracketed suffix."""
        return _normalize_header(header)

    def get_header_suffix(self, name: str) -> str:
        """Return the bracketed suffix of the header of column `name`, such as `($m)`."""
        return "".join(re.findall(_HEADER_SUFFIX, self._headers.get(name, "")))

    def parse_numbers(self, name: str, skipped_rows: Container[int] = ()) -> np.ndarray:
        """Parse column `name`, with NaN for empty cells and `skipped_rows`. `(500)` is -500, and `5%` is 0.05."""
        texts = ["" if row in skipped_rows else text for row, text in enumerate(self.get_texts(name))]
        cells = original_cells = pa.array(texts, pa.string())
        for pattern, replacement in (("[$€£¥₹]", ""), ("\u2212", "-"), (r"^\s*\((.*)\)\s*$|^(.+)-$", r"-\1\2")):
            cells = compute.replace_substring_regex(cells, pattern, replacement)
        with prefix_errors(self.source_name):
            mark = self._decimal or self._infer_decimal_mark(name, cells)
        numbers = parse_numbers(cells, mark) / np.where(compute.ends_with(cells, "%"), 100, 1)
        self.validate_rows(np.isfinite(numbers) | is_blank(original_cells), name, "is not a number")
        return numbers

    def _infer_decimal_mark(self, name: str, cells: pa.Array) -> str:
        try:
            return infer_decimal_mark([cells], period_may_group_thousands=self._delimiter == ";")
        except TapeError:
            if not self._has_amounts:
                raise
        if self._delimiter == ";":
            raise TapeError(f"a mark in {name} may be for decimals or thousands; write 1250 or 1.250,00")
        return "."

    def parse_times(self, name: str, zone: tzinfo | None) -> tuple[np.ndarray, np.ndarray]:
        """Return column `name` in microseconds (`NO_TIME` if empty), and a mask of the dates without a time of day.

        Times are converted to UTC, and a date becomes its UTC midnight. `zone` applies where the cell, the header and
        the `timezone` column specify none; if it is None, such times are rejected.
        """
        cells = pa.array(self.get_texts(name), pa.string())
        with prefix_errors(self.source_name):
            timestamps, has_zone = parse_timestamps(
                cells, TimeFormat(self._date_order or self._infer_date_order(cells))
            )
        self.validate_rows(
            (timestamps != NO_TIME) | is_blank(cells), name, "is not a time such as 2024-01-31 14:30-05:00"
        )
        is_local = ~has_zone & (timestamps != NO_TIME)
        is_date = is_local & (timestamps % DAY == 0)
        # If midnights are rare, the column covers 24 hours and an explicit 00:00 is a real time.
        if np.count_nonzero(is_date) < np.count_nonzero(is_local) / 10:
            is_date &= map_distinct(cells, lambda text: ":" not in text, bool)
        timestamps, zone_names = timestamps.copy(), np.array(self.get_texts("timezone"), object)
        for zone_name in set(zone_names[is_local & ~is_date]):
            rows = is_local & ~is_date & (zone_names == zone_name)
            row_zone = find_zone(zone_name) if zone_name else find_zone_in_header(self._headers[name]) or zone
            self.validate_rows(~rows | bool(row_zone), name, "needs a zone, as in 14:30 ET, or a timezone column")
            timestamps[rows] = to_utc(timestamps[rows], row_zone)
            self.validate_rows(
                ~rows | (timestamps != NO_TIME), name, "is in an hour that a clock change skips or repeats"
            )
        return timestamps, is_date

    def _infer_date_order(self, cells: pa.Array) -> str:
        try:
            return infer_date_order([cells], is_consecutive=False)
        except TapeError:
            if not self._has_amounts:
                raise
        raise TapeError("its dates can be read in more than one order; pass --date-order, or write them as 2024-01-31")

    def validate_rows(self, is_valid: np.ndarray | Sequence[bool], name: str, reason: str) -> None:
        """Raise `TapeError` for the first row where `is_valid` is false, quoting its cell in column `name`."""
        for row in np.flatnonzero(np.logical_not(is_valid))[:1]:
            self.reject_row(int(row), f"{name} {self.get_texts(name)[row][:60]!r} {reason}")

    def reject_row(self, row: int, reason: str) -> NoReturn:
        raise TapeError(f"{self.source_name}, line {self._line_numbers[row]}: {reason}")


def _has_times(cells: list[str]) -> bool:
    return is_number_or_time(next(filter(None, cells), ""))


def _normalize_header(header_text: str) -> str:
    return re.sub(rf"{_HEADER_SUFFIX}|utc$|gmt$|[\W_]", "", header_text.casefold())


def _open_rows(source: TableSource, is_header: Callable[[list[str]], bool]) -> tuple[str, _NumberedRows]:
    """Return the delimiter and the numbered rows of the sheet or file that has a row satisfying `is_header`."""
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    readers = open_text_readers(path).values() if path and path.suffix.lower() not in PARQUET_SUFFIXES else []
    if not readers or any(is_json(read_first_block(read_blocks)) for read_blocks in readers):
        return "", _iter_typed_rows(path or source)

    def has_header(read_blocks: TextReader, delimiter: str) -> bool:
        return any(is_header(row) for _, row in islice(_iter_text_rows(read_blocks, delimiter), _HEADER_SEARCH_LINES))

    matches = [
        (delimiter, _iter_text_rows(read_blocks, delimiter))
        for read_blocks in readers
        if (delimiter := next(filter(partial(has_header, read_blocks), DELIMITERS), ""))
    ]
    if len(matches) > 1:
        raise TapeError("several sheets have these headers; put their rows in one")
    return matches[0] if matches else ("", iter(()))


def _iter_text_rows(read_blocks: TextReader, delimiter: str) -> _NumberedRows:
    lines = (normalize("NFKC", line) for block in read_blocks() for line in block.text.splitlines())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


def _iter_typed_rows(source: TableSource) -> _NumberedRows:
    """Return the numbered rows of a DataFrame, Parquet or JSON source as strings, header first."""
    table = open_table(source)
    columns, malformed_rows = table.read_columns()
    if malformed_rows:
        raise TapeError(f"cannot read the line {malformed_rows[0][:80]!r}")
    texts = (cells.cast(pa.string()).fill_null("").to_pylist() for cells in columns.values())
    rows = ([cell.strip() for cell in row] for row in zip(*texts, strict=True))
    return enumerate(chain([table.column_names], rows), 1)


def _read_data_rows(rows: _NumberedRows, header: list[str]) -> tuple[list[int], list[list[str]]]:
    """Return line numbers and columns, skipping empty rows, comments, repeated headers and trailing notes."""
    line_numbers, data_rows, width = ([], [], max(index + 1 for index, header_text in enumerate(header) if header_text))
    for line_number, row in rows:
        if not any(row) or row == header or row[0].startswith("# ") or row[0] == "#":
            continue
        if any(row[width:]):
            raise TapeError(f'line {line_number} has more cells than there are headers; quote 1,000 as "1,000"')
        if len(data_rows) == _MAX_ROWS:
            raise TapeError(f"it has over {_MAX_ROWS:,} rows")
        line_numbers.append(line_number)
        data_rows.append(row + [""] * (len(header) - len(row)))
    while data_rows and not any(data_rows[-1][1:]) and not is_number_or_time(data_rows[-1][0]):
        del line_numbers[-1], data_rows[-1]
    return line_numbers, [[row[index] for row in data_rows] for index in range(len(header))]
