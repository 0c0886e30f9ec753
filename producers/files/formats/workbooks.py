"""Conversion of workbook sheets to CSV text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from python_calamine import CalamineWorkbook

from ..errors import TapeError
from .text import validate_compression_ratio

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MAX_EMPTY_CELLS = 2_000_000
_XLSX_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')
_ODS_TOKEN = re.compile(rb'(rows|columns)-repeated="(\d+)"|(value-type=|</table:table-row>|</table:table>)')


def read_sheets_as_csv(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and CSV text of each sheet."""
    if zipfile.is_zipfile(path):
        _validate_workbook_size(path)
    with CalamineWorkbook.from_path(path) as workbook:
        for sheet in workbook.sheet_names:
            text = io.StringIO()
            rows = workbook.get_sheet_by_name(sheet, load_merged_cells=False).iter_rows()
            csv.writer(text, lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
            yield sheet, text.getvalue()


def _format_cell(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else " ".join(str(cell).split())


def _validate_workbook_size(path: Path) -> None:
    """Reject huge sparse sheets, since Calamine allocates the whole bounding rectangle of a sheet's cells."""
    with zipfile.ZipFile(path) as archive:
        validate_compression_ratio(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        for name in (name for name in archive.namelist() if name.endswith(".xml")):
            with archive.open(name) as member:
                chunks = iter(partial(member.read, 1 << 20), b"")
                row_count, column_count, cell_count = (
                    _measure_ods_sheets if name == "content.xml" else _measure_xlsx_sheet
                )(chunks)
            if row_count * column_count > _MAX_EMPTY_CELLS + 10 * cell_count:
                raise TapeError(
                    f"a sheet is nearly empty but reaches row {row_count:,} and column {column_count:,}; "
                    "delete the stray cells, or save the table as CSV"
                )


def _measure_xlsx_sheet(chunks: Iterator[bytes]) -> tuple[int, int, int]:
    """Return the last used row number, the last used column number and the cell count."""
    row_count = column_count = cell_count = 0
    for references in filter(None, map(_XLSX_CELL.findall, chunks)):
        column_labels, row_numbers = map(set, zip(*references, strict=True))
        column_numbers = (
            sum((code - 64) * 26**exponent for exponent, code in enumerate(label[::-1])) for label in column_labels
        )
        row_count = max(row_count, *map(int, row_numbers))
        column_count = max(column_count, *column_numbers)
        cell_count = cell_count + len(references)
    return row_count, column_count, cell_count


def _measure_ods_sheets(chunks: Iterator[bytes]) -> tuple[int, int, int]:
    """Return the same as `_measure_xlsx_sheet`. Run-length encoded empty cells count only if a value follows."""
    row_count = column_count = cell_count = row = column = 0
    for axis, repeats, tag in (token for chunk in chunks for token in _ODS_TOKEN.findall(chunk)):
        if axis:
            row, column = (row + int(repeats), column) if axis == b"rows" else (row, column + int(repeats))
        elif tag == b"value-type=":
            row_count, column_count, cell_count = max(row_count, row + 1), max(column_count, column + 1), cell_count + 1
        else:
            row, column = row + 1 if tag.endswith(b"row>") else 0, 0
    return row_count, column_count, cell_count
