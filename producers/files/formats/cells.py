"""Conversion of Arrow columns to strings and numbers, with either decimal mark and digit grouping."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute

from ..errors import TapeError

# Arrow generates its compute functions at import time, so type checkers cannot see them.
compute: Any = pyarrow.compute

# Keyed by decimal mark. A number with an exponent has no digit grouping.
_NUMBER_PATTERNS = {
    ".": r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?)",
    ",": r"[+-]?(?:\d+(?:,\d+)?(?:[eE][+-]?\d+)?|[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?)",
}
_DECIMAL_SAMPLE_CELLS, _NUMERIC_SAMPLE_CELLS = 20, 30
_GROUPING_MARKS = {".": ",", ",": "."}
_FORMATTING_PATTERN = "^\\s*[$€£¥₹]|[%€]\\s*$|[\\s'’\u00a0\u202f]"
_replace_formatting = re.compile(_FORMATTING_PATTERN).sub
_NUMBER_MATCHERS = {mark: re.compile(pattern, re.ASCII).fullmatch for mark, pattern in _NUMBER_PATTERNS.items()}


def normalize_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, with dictionaries decoded and all text types cast to `pa.string()`."""
    cells: Any = column
    if isinstance(cells, pa.ChunkedArray):
        # Combining would copy even a single chunk.
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_binary(cells.type):
        return pa.array([cell.decode(errors="replace") if cell else None for cell in cells.to_pylist()], pa.string())
    if cells.type in (pa.large_string(), pa.string_view(), pa.null()):
        return cells.cast(pa.string())
    return cells


def series_to_array(column: pd.Series) -> pa.Array:
    """Convert `column` to Arrow. Complex, timedelta and object columns become strings; objects may mix types."""
    return normalize_array(pa.array(column.astype("str") if column.dtype.kind in "Ocm" else column, from_pandas=True))


def is_text(cells: pa.Array) -> bool:
    return pa.types.is_string(cells.type)


def get_nonempty_texts(cells: pa.Array) -> list[str]:
    """Return the non-empty `cells` as stripped strings."""
    return [text for cell in cells.drop_null().to_pylist() if (text := str(cell).strip())]


def encode_dictionary(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values of `cells`, and each row's index into them."""
    encoded = compute.dictionary_encode(cells, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def map_distinct(cells: pa.Array, function: Callable[[str], Any], dtype: Any = np.int64) -> np.ndarray:
    """Map `function` over the stripped text of `cells`, calling it once for each distinct value."""
    values, codes = encode_dictionary(cells)
    results = [function("" if cell is None else str(cell).strip()) for cell in values.to_pylist()]
    return np.array(results, dtype)[codes]


def is_number(text: str) -> bool:
    text = _replace_formatting("", text)
    return bool(_NUMBER_MATCHERS["."](text) or _NUMBER_MATCHERS[","](text))


def is_numeric_column(cells: pa.Array) -> bool:
    """Return whether `cells` has a finite number or, for text, over a third of the sampled cells are numbers."""
    if not is_text(cells):
        return not pa.types.is_temporal(cells.type) and bool(np.isfinite(parse_numbers(cells)).any())
    texts = get_nonempty_texts(cells.drop_null()[:_NUMERIC_SAMPLE_CELLS])
    return 3 * sum(map(is_number, texts)) > len(texts)


def is_blank(cells: pa.Array) -> np.ndarray:
    """Return a mask of the cells that are null, empty or a missing-value placeholder such as `N/A`."""
    placeholder_pattern = r"^\s*(|-+|#?n/?a|na[nt]|null|none)\s*$"
    blank = compute.match_substring_regex(cells.cast(pa.string()), placeholder_pattern, ignore_case=True)
    return blank.fill_null(True).to_numpy(zero_copy_only=False)


def infer_decimal_mark(columns: Iterable[pa.Array], period_may_group_thousands: bool) -> str:
    """Return the decimal mark that is valid for more cells of `columns`, or raise `TapeError` if it is ambiguous.

    The result affects only cells such as `1,234`, which are valid with either mark.
    """
    columns = [column for column in columns if is_text(column)]
    period_numbers = comma_numbers = set()
    for row_limit in (_DECIMAL_SAMPLE_CELLS, None):
        cells = {_replace_formatting("", cell) for column in columns for cell in get_nonempty_texts(column[:row_limit])}
        period_numbers, comma_numbers = ({cell for cell in cells if _NUMBER_MATCHERS[mark](cell)} for mark in ".,")
        if len(comma_numbers - period_numbers) != len(period_numbers - comma_numbers):
            return "," if len(comma_numbers - period_numbers) > len(period_numbers - comma_numbers) else "."
    grouping_marks = {",", "."} if period_may_group_thousands else {","}
    if ambiguous := sorted(cell for cell in period_numbers & comma_numbers if grouping_marks & set(cell)):
        raise TapeError(f"the mark in {ambiguous[0]} may be for decimals or thousands; pass --decimal , or --decimal .")
    return "."


def parse_numbers(cells: pa.Array, decimal_mark: str = ".") -> np.ndarray:
    """Parse `cells` as floats, trying `decimal_mark` and then the other mark. A cell that is not a number gives NaN."""
    try:
        if decimal_mark == "." or not is_text(cells):
            return _cast_to_floats(cells)
        if not compute.any(compute.match_substring(cells, ".")).as_py():
            return _cast_to_floats(compute.replace_substring(cells, decimal_mark, "."))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        if not is_text(cells):
            return np.full(len(cells), np.nan)
    cells = compute.replace_substring_regex(cells, _FORMATTING_PATTERN, "")
    numbers = _parse_with_mark(cells, decimal_mark)
    if not np.isnan(numbers).any():
        return numbers
    return np.where(np.isnan(numbers), _parse_with_mark(cells, _GROUPING_MARKS[decimal_mark]), numbers)


def _parse_with_mark(cells: pa.Array, mark: str) -> np.ndarray:
    matching_cells = compute.if_else(compute.match_substring_regex(cells, f"^{_NUMBER_PATTERNS[mark]}$"), cells, None)
    ungrouped = compute.replace_substring(matching_cells, _GROUPING_MARKS[mark], "")
    return _cast_to_floats(compute.replace_substring(ungrouped, mark, "."))


def _cast_to_floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
