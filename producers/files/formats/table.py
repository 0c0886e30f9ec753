"""A common representation of every supported format: header rows and blocks of columns."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC
from functools import cached_property, partial
from itertools import starmap, zip_longest
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ..errors import TapeError, prefix_errors
from .cells import infer_decimal_mark, is_numeric_column, is_text, normalize_array, parse_numbers, series_to_array
from .delimited import infer_csv_layout
from .json_lines import convert_array_to_lines, infer_json_layout, is_json, is_json_array
from .text import TextBlock, read_text_blocks
from .timestamps import TimeFormat, infer_date_order, parse_timestamps
from .workbooks import WORKBOOK_SUFFIXES, read_sheets_as_csv

type TableSource = str | PathLike[str] | pd.DataFrame | pd.Series
type TextReader = Callable[[], Iterable[TextBlock]]

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_BLOCK_ROWS = 1 << 16
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 500, 1 << 18
_NO_ROWS_MESSAGE = "found no rows of data, such as a time and a price"


class ColumnBlock(NamedTuple):
    """The cells of consecutive rows by column index, and the malformed lines among those rows."""

    columns: dict[int, pa.Array]
    malformed_rows: list[str]
    fraction_read: float


@dataclass(frozen=True, eq=False)
class RawTable:
    """A table's header rows, a sample of each column, and a block reader.

    `iter_blocks(column_indices)` reads from the first row. It yields a function that parses each block, so that blocks
    can be parsed in parallel threads.
    """

    header_rows: list[list[str]]
    sample: list[pa.Array]
    iter_blocks: Callable[[list[int]], Iterator[Callable[[], ColumnBlock]]]
    sheet_name: str = ""
    delimiter: str = ""

    @cached_property
    def column_names(self) -> list[str]:
        """The header row with the most distinct names, which excludes titles and rows of units."""
        return max(self.header_rows, key=lambda row: len(set(row) - {""}), default=[""] * len(self.sample))

    def infer_decimal_mark(self, column_indices: list[int]) -> str:
        # Spreadsheets delimit with semicolons in the locales where a period groups thousands.
        return infer_decimal_mark(
            (self.sample[index] for index in column_indices), period_may_group_thousands=self.delimiter == ";"
        )

    def read_columns(self) -> tuple[dict[int, pa.Array], list[str]]:
        """Read every column into memory, and return the columns and the malformed lines."""
        column_indices = list(range(len(self.sample)))
        blocks = [parse_block() for parse_block in self.iter_blocks(column_indices)]
        arrays_by_index = {index: [block.columns[index] for block in blocks] for index in column_indices}
        # A JSON field may have a different type in each block.
        columns = {
            index: pa.concat_arrays(
                arrays if len({array.type for array in arrays}) == 1 else [array.cast(pa.string()) for array in arrays]
            )
            for index, arrays in arrays_by_index.items()
        }
        return columns, [line for block in blocks for line in block.malformed_rows]


def get_source_name(source: TableSource) -> str:
    return str(source) if isinstance(source, str | PathLike) else "the DataFrame"


def open_table(source: TableSource) -> RawTable:
    return open_tables(source)[0]


def open_tables(source: TableSource) -> list[RawTable]:
    """Open the table in a DataFrame or file, or one for each non-empty sheet of a workbook."""
    if not isinstance(source, str | PathLike):
        return [_open_frame(source)]
    path = Path(source)
    is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
    tables = [_open_parquet(path)] if is_parquet else starmap(_open_text_table, open_text_readers(path).items())
    if not (nonempty_tables := [table for table in tables if table and table.sample and len(table.sample[0])]):
        raise TapeError(_NO_ROWS_MESSAGE)
    return nonempty_tables


def open_text_readers(path: Path) -> dict[str, TextReader]:
    """Return a reader for each sheet of a workbook by name, or one reader with an empty name for a text file."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return {sheet: _make_memory_reader(text) for sheet, text in read_sheets_as_csv(path)}
    return {"": partial(read_text_blocks, path)}


def read_first_block(read_blocks: TextReader) -> str:
    return next((block.text for block in read_blocks()), "")


def _make_memory_reader(text: str) -> TextReader:
    return lambda: [TextBlock(text, 1)]


def flatten_frame(frame: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """Return `frame` with its index moved into the columns, unless the index only numbers the rows."""
    if frame.empty:
        raise TapeError(_NO_ROWS_MESSAGE)
    flat_frame = frame.to_frame(frame.name or "price") if isinstance(frame, pd.Series) else frame
    is_row_number = (
        pd.api.types.is_integer_dtype(flat_frame.index) and not flat_frame.index.name and flat_frame.index[0] < 1e8
    )
    return flat_frame.reset_index(drop=bool(is_row_number), allow_duplicates=True)


def _open_frame(frame: pd.DataFrame | pd.Series) -> RawTable:
    """Wrap a DataFrame, which may have its timestamps in the index and multi-level columns."""
    flat_frame = flatten_frame(frame)
    header = _build_header_rows(
        [name if isinstance(name, tuple) else (name,) for name in flat_frame], flat_frame.columns.names
    )

    def convert_block(rows: slice, column_indices: Iterable[int]) -> ColumnBlock:
        columns = {index: series_to_array(flat_frame.iloc[rows, index]) for index in column_indices}
        return ColumnBlock(columns, [], min(rows.stop / len(flat_frame), 1))

    def iter_blocks(column_indices: list[int]) -> Iterator[Callable[[], ColumnBlock]]:
        for start in range(0, len(flat_frame), _BLOCK_ROWS):
            yield partial(convert_block, slice(start, start + _BLOCK_ROWS), column_indices)

    return RawTable(
        header, _sample_columns(convert_block(slice(0, _BLOCK_ROWS), range(flat_frame.shape[1]))), iter_blocks
    )


def _build_header_rows(columns: list[tuple], level_names: Sequence[object]) -> list[list[str]]:
    """Return a header row for each pandas column level. An empty first cell takes the level's name."""
    rows = [list(map(str, row)) for row in zip_longest(*columns, fillvalue="")]
    return [[row[0] or str(level_name or ""), *row[1:]] for row, level_name in zip(rows, level_names, strict=False)]


def _sample_columns(block: ColumnBlock) -> list[pa.Array]:
    """Return the first rows that are mostly filled, since a resampled tape may start with empty overnight rows."""
    columns = list(block.columns.values())
    value_counts = sum(column.is_valid().to_numpy(zero_copy_only=False).astype(int) for column in columns)
    rows = np.flatnonzero(2 * value_counts > np.max(value_counts, initial=0))[:_SAMPLE_ROWS]
    return [column.take(rows) for column in columns]


def _open_text_table(sheet: str, read_blocks: TextReader) -> RawTable | None:
    head = read_first_block(read_blocks)
    if is_json(head) and is_json_array(head):
        head = convert_array_to_lines("".join(block.text for block in read_blocks()))
        read_blocks = _make_memory_reader(head)
    if not (layout := infer_json_layout(head) if is_json(head) else infer_csv_layout(head)):
        return None

    def parse_block(block: TextBlock, column_indices: list[int], is_first_block: bool) -> ColumnBlock:
        return ColumnBlock(*layout.parse_block(block.text, column_indices, is_first_block), block.fraction_read)

    def iter_blocks(column_indices: list[int]) -> Iterator[Callable[[], ColumnBlock]]:
        return (partial(parse_block, block, column_indices, not index) for index, block in enumerate(read_blocks()))

    sample_end = head.find("\n", _SAMPLE_CHARACTERS)
    sample_text = TextBlock(head[:sample_end] if sample_end > 0 else head, 0)
    sample_block = parse_block(sample_text, list(range(layout.column_count)), is_first_block=True)
    return RawTable(layout.header, _sample_columns(sample_block), iter_blocks, sheet, layout.delimiter)


def _open_parquet(path: Path) -> RawTable | None:
    schema = pyarrow.parquet.read_schema(path)
    level_names = [level["name"] for level in (schema.pandas_metadata or {}).get("column_indexes", ())]
    names, header = schema.names, [schema.names]
    if len(level_names) > 1:
        # pandas stores multi-level column names as stringified tuples, followed by the index columns.
        names = sorted(names, key=lambda name: name.startswith("("))
        header = _build_header_rows(
            [ast.literal_eval(name) if name[:1] == "(" else (name,) for name in names], level_names
        )

    def iter_blocks(column_indices: list[int]) -> Iterator[Callable[[], ColumnBlock]]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows_read = 0
            for batch in file.iter_batches(_BLOCK_ROWS, columns=[names[index] for index in column_indices]):
                rows_read += len(batch)
                columns = {index: normalize_array(batch[names[index]]) for index in column_indices}
                yield partial(ColumnBlock, columns, [], rows_read / file.metadata.num_rows)

    read_first_batch = next(iter_blocks(list(range(len(names)))), None)
    return RawTable(header, _sample_columns(read_first_batch()), iter_blocks) if read_first_batch else None


def read_frame(path: str | PathLike[str], decimal: str | None = None) -> pd.DataFrame:
    """Read a small file of any supported format, without titles or empty rows. Numeric columns become floats.

    `attrs["malformed_rows"]` lists the lines that have the wrong number of cells.
    """
    with prefix_errors(path):
        table = open_table(path)
        columns, malformed_rows = table.read_columns()
        numeric_indices = [
            index for index, cells in enumerate(table.sample) if is_text(cells) and is_numeric_column(cells)
        ]
        mark = decimal or table.infer_decimal_mark(numeric_indices)
        values = {
            index: parse_numbers(cells, mark) if index in numeric_indices else _array_to_series(cells)
            for index, cells in columns.items()
        }
    frame = pd.DataFrame(values).dropna(how="all").set_axis(table.column_names, axis=1).reset_index(drop=True)
    frame.attrs["malformed_rows"] = malformed_rows
    return frame


def _array_to_series(cells: pa.Array) -> pd.Series:
    series = cells.to_pandas()
    return series.str.strip().replace("", None) if is_text(cells) else series


def parse_utc_times(column: Any, date_order: str | None = None) -> pd.Series:
    """Parse `column` as UTC timestamps, with NaT for unreadable cells. Times without a zone are assumed to be UTC."""
    cells = series_to_array(column)
    micros, _ = parse_timestamps(cells, TimeFormat(date_order or infer_date_order([cells])))
    return pd.Series(micros.view("M8[us]"), column.index).dt.tz_localize(UTC)
