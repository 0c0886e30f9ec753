"""Formatted text tables, shared by the terminal output and the HTML report."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

SIGNIFICANCE_LEVEL = 0.05
FAILURE_LABEL = "fails"
QLIKE_DESCRIPTION = (
    "QLIKE is the mean of y/f − ln(y/f) − 1, for an outcome y and its forecast f: 0 is perfect, and a "
    "forecast that is too low costs more than one that is too high."
)


class TextTable(NamedTuple):
    """A table of formatted cells. The first column (the row labels) and `text_columns` are text; the rest numeric."""

    title: str
    caption: str
    cells: pd.DataFrame
    text_columns: Collection[str] = ()
    highlighted_rows: Collection[str] = ()

    def is_text_column(self, column: str) -> bool:
        return column == self.cells.columns[0] or column in self.text_columns


def format_values(values: Any, formatter: str | Callable[[Any], str]) -> list[str]:
    """Format each value with a format string or function. A null becomes "-"."""
    format_value = formatter.format if isinstance(formatter, str) else formatter
    return ["-" if pd.isna(value) else format_value(value) for value in values]


def format_significant_digits(value: float) -> str:
    """Format `value` to at least three significant digits, without an exponent."""
    decimals = 2 - int(np.floor(np.log10(abs(value)))) if value and np.isfinite(value) else 0
    return f"{value:,.{max(decimals, 0)}f}"


def format_p_values(p_values: Any) -> list[str]:
    """Format `p_values`, appending `FAILURE_LABEL` to those below `SIGNIFICANCE_LEVEL`."""
    return format_values(p_values, lambda p: f"{p:.3f} {FAILURE_LABEL}" if p < SIGNIFICANCE_LEVEL else f"{p:.3f}")


def format_exception_counts(coverage_results: pd.DataFrame) -> list[str]:
    pairs = zip(coverage_results["exceptions"], coverage_results["periods"], strict=True)
    return ["-" if pd.isna(count) else f"{count:,.0f} of {periods:,.0f}" for count, periods in pairs]
