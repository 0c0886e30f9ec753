"""Detection of the table in delimited text, between any titles and footers. Arrow does the parsing."""

import csv
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from unicodedata import normalize

import pyarrow as pa
import pyarrow.csv

from .cells import is_number, normalize_array
from .timestamps import is_date, is_time_of_day

DELIMITERS = ",;\t| "
# The small sample suffices for most files. The large one reaches past a long title or empty overnight rows.
_SAMPLE_LINE_COUNTS = (30, 2000)
_MAX_LINE_LENGTH = 100_000
# If a text block has more lines than this, they are too short to hold a timestamp and a price.
_MAX_MALFORMED_ROWS = 200_000


@dataclass(frozen=True)
class CsvLayout:
    """The header rows, delimiter and width of a table. Cells past `filled_column_count` are usually empty."""

    header: list[list[str]]
    delimiter: str
    column_count: int
    filled_column_count: int

    def parse_block(
        self, text: str, column_indices: list[int], is_first_block: bool
    ) -> tuple[dict[int, pa.Array], list[str]]:
        """Return the columns at `column_indices` as strings, and the lines that have the wrong number of cells."""
        text = normalize("NFKC", text.split("\n", len(self.header))[-1] if is_first_block else text)
        table, malformed_rows = self._read_csv(text, column_indices)
        # An unclosed quote consumes all later lines, so parse again without the unbalanced quotes.
        if '"' in text and len(table) + len(malformed_rows) < text.count("\n") + (text[-1] != "\n"):
            lines = (line.replace('"', "") if line.count('"') % 2 else line for line in text.split("\n"))
            table, malformed_rows = self._read_csv("\n".join(lines), column_indices)
        trailing_characters = self.delimiter + " "
        if malformed_rows := [
            line.rstrip(trailing_characters) for line in malformed_rows if line.strip(trailing_characters)
        ]:
            padding = self.delimiter * (self.column_count - self.filled_column_count)
            padded_table, malformed_rows = self._read_csv(
                "".join(f"{line}{padding}\n" for line in malformed_rows), column_indices
            )
            table = pa.concat_tables([table, padded_table])
        return {index: normalize_array(table[str(index)]) for index in column_indices}, malformed_rows

    def _read_csv(self, text: str, column_indices: list[int]) -> tuple[pa.Table, list[str]]:
        malformed_rows: list[str] = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            malformed_rows.append(row.text)
            return "skip" if len(malformed_rows) < _MAX_MALFORMED_ROWS else "error"

        names, data = [str(index) for index in range(self.column_count)], text.encode() or b"\n"
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if '"' in text else False,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[index] for index in column_indices],
                strings_can_be_null=True,
                null_values=[""],
                check_utf8=False,
            ),
        )
        return table, malformed_rows


def infer_csv_layout(text: str) -> CsvLayout | None:
    """Infer the layout at the start of `text`. Return None if no row has two values, such as a time and a price."""
    for line_count in _SAMPLE_LINE_COUNTS:
        lines = [normalize("NFKC", line[:_MAX_LINE_LENGTH]) for line in text.split("\n", line_count)[:line_count]]
        delimiters = filter("".join(lines).__contains__, DELIMITERS)
        rows_by_delimiter = {candidate: [_split_line(line, candidate) for line in lines] for candidate in delimiters}
        data_rows_by_delimiter = {
            candidate: [row for row in rows if _count_values(row) > 1] for candidate, rows in rows_by_delimiter.items()
        }
        # Text delimited by ", " splits equally well on either character, so the space gets half the score.
        scores = {
            candidate: sum(map(_count_values, data_rows)) / (2 if candidate == " " else 1)
            for candidate, data_rows in data_rows_by_delimiter.items()
        }
        delimiter = max(scores, key=scores.__getitem__, default="")
        data_rows = data_rows_by_delimiter.get(delimiter, [])
        if data_rows and (2 * len(data_rows) > line_count or line_count == _SAMPLE_LINE_COUNTS[-1]):
            return _build_layout(rows_by_delimiter[delimiter], data_rows, delimiter)
    return None


def _build_layout(rows: list[list[str]], data_rows: list[list[str]], delimiter: str) -> CsvLayout:
    """Build the layout from the most common row width. All rows before the first data row are headers."""
    [(width, _)] = Counter(map(len, data_rows)).most_common(1)
    data_rows = [row for row in data_rows if len(row) == width]
    filled_column_count = max(index + 1 for row in data_rows for index, cell in enumerate(row) if cell)
    key_index = max(
        range(width),
        key=lambda index: sum(is_number_or_time(row[index]) + bool(is_date(row[index])) for row in data_rows),
    )
    first_data_index = next(
        index
        for index, row in enumerate(rows)
        if len(row) >= filled_column_count and _count_values(row) > 1 and is_number_or_time(row[key_index])
    )
    # Leading rows that have a date but no prices are data, not headers.
    for row in rows[:first_data_index][::-1] if key_index == 0 else ():
        if len(row) != width or not is_date(row[0]):
            break
        first_data_index -= 1
    return CsvLayout(
        [(row + [""] * width)[:width] for row in rows[:first_data_index]], delimiter, width, filled_column_count
    )


def _count_values(row: list[str]) -> int:
    return sum(map(is_number_or_time, row))


def _split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


@lru_cache(maxsize=4096)
def is_number_or_time(cell: str) -> bool:
    return is_number(cell) or bool(is_date(cell) or is_time_of_day(cell))
