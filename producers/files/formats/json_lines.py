"""Conversion of JSON Lines and JSON arrays of objects to columns."""

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.json

from ..aliases import ALIASES
from ..errors import TapeError
from .cells import normalize_array

_SAMPLE_LINES, _CANDLE_LENGTH = 100, 6
_decode_record = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True)
class JsonLayout:
    """The fields of a JSON Lines file, with the same interface as `CsvLayout`."""

    header: list[list[str]]
    column_count: int
    string_fields: set[str]
    delimiter = ""

    def parse_block(
        self, text: str, column_indices: list[int], is_first_block: bool
    ) -> tuple[dict[int, pa.Array], list[str]]:
        """Return the columns at `column_indices`, and the lines that are not JSON objects."""
        names = {index: self.header[0][index] for index in column_indices}
        # Without a schema, Arrow parses strings as timestamps and drops their time zone.
        options = pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(self.string_fields, pa.string())))
        try:
            table = pyarrow.json.read_json(pa.BufferReader(text.encode()), parse_options=options)
        except pa.ArrowInvalid:  # Arrow fails on a single truncated line, or on "n/a" among numbers.
            records, malformed_rows = _decode_lines(text.split("\n"))
            cells = {index: [_format_cell(record.get(name)) for record in records] for index, name in names.items()}
            return {index: pa.array(cells[index], pa.string()) for index in column_indices}, malformed_rows
        columns = dict(zip(table.column_names, table.columns, strict=True))
        return {index: normalize_array(columns.get(name, pa.nulls(len(table)))) for index, name in names.items()}, []


def is_json(head: str) -> bool:
    return bool(re.search(r'^\s*((\[\s*)?\{\s*"|\[\s*\[)', head[:1000], re.MULTILINE))


def is_json_array(head: str) -> bool:
    """Return whether `head` starts one JSON document, such as an array or an API response, rather than JSON Lines."""
    return bool(re.match(r"\s*(\[|\{\s*\n|\{[^\n]*?:\s*\[[^\n]*\s*\Z)", head))


def infer_json_layout(head: str) -> JsonLayout | None:
    records, _ = _decode_lines(head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES])
    names = list({name: None for record in records for name in record})
    text_names = {name for record in records for name, value in record.items() if isinstance(value, str)}
    return JsonLayout([names], len(names), text_names) if names else None


def convert_array_to_lines(text: str) -> str:
    """Convert the arrays of rows at any depth of a JSON document to JSON Lines."""
    try:
        tables = list(_iter_tables(msgspec.json.decode(text), {}))
        if len({(*table[0],) for table in tables}) == 1:
            return msgspec.json.Encoder().encode_lines(chain(*tables)).decode()
    except (msgspec.DecodeError, RecursionError) as error:
        raise TapeError(f"it is not a JSON array of objects: {error}") from None
    raise TapeError("it is not a JSON array of objects or of arrays, nor a response with one kind of rows")


def _iter_tables(node: Any, symbol: dict[str, str]) -> Iterator[list[dict[str, Any]]]:
    """Yield each array of rows under `node`. An enclosing symbol field or upper-case key becomes the rows' `symbol`."""
    if isinstance(node, dict):
        names = [node[key] for key in ("symbol", "ticker", "instrument") if isinstance(node.get(key), str)]
        for key, child in node.items():
            yield from _iter_tables(child, next(({"symbol": name} for name in names + [key] * key.isupper()), symbol))
    elif isinstance(node, list) and node and all(isinstance(row, dict | list) for row in node):
        yield [symbol | _flatten_row(row) for row in node]


def _flatten_row(row: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """Name the cells of `row`. Exchanges' candle arrays and Oanda's candles are timestamped at their start."""
    if isinstance(row, list):
        first_name = "open_time" if len(row) >= _CANDLE_LENGTH else "time"
        return {str(index + 1) if index else first_name: cell for index, cell in enumerate(row)}
    cells = {}
    for key, value in row.items():
        if isinstance(value, dict):
            cells |= {f"{key} {name}" if key in ALIASES["quote_sides"] else name: cell for name, cell in value.items()}
        else:
            cells["open_time" if key == "time" and "complete" in row else key] = value
    return cells


def _decode_lines(lines: list[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the decoded objects and the malformed lines."""
    records, malformed_rows = [], []
    for line in filter(str.strip, lines):
        try:
            records.append(_decode_record(line.rstrip(", ")))
        except msgspec.DecodeError, RecursionError:
            malformed_rows.append(line)
    return records, malformed_rows


def _format_cell(cell: object) -> str | None:
    if isinstance(cell, list | dict):
        return reprlib.repr(cell)  # `str` overflows the stack on deep nesting
    return None if cell is None else str(cell)
