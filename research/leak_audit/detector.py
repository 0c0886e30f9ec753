"""Detects look-ahead by perturbing the future rows of an input and checking whether past outputs change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from ...producers.files.options import ProgressCallback
from ..errors import ResearchError

type AuditData = pd.Series | pd.DataFrame | np.ndarray

DEFAULT_CUT_COUNT = 200
_MIN_ROWS = 3
# Relative to the output's magnitude. Smaller differences are rounding error, as in a causal filter applied by FFT.
_RELATIVE_TOLERANCE = 1e-12
_MIN_SCALE_FACTOR, _MAX_SCALE_FACTOR = 2, 10


@dataclass(frozen=True)
class AuditResult:
    """The result of a leak audit. It is truthy if no look-ahead was detected.

    Attributes
    ----------
    reach
        The look-ahead distance: the maximum number of rows by which a changed output preceded the first perturbed
        input. It is 0 if no output changed.
    unbounded
        Whether the first output changed when only the last rows were perturbed, as with a full-sample mean.
    columns
        The look-ahead distance of each output column that leaks.
    cuts
        The number of cut points tested. A cut point is the last row that is not perturbed.
    """

    name: str
    reach: int
    unbounded: bool
    columns: dict[Any, int]
    cuts: int

    @property
    def leaks(self) -> bool:
        return self.reach > 0

    def __bool__(self) -> bool:
        return not self.leaks

    def __str__(self) -> str:
        if not self.leaks:
            return f"{self.name}: no look-ahead at {self.cuts} cuts"
        steps = f"{self.reach} step{'s' * (self.reach > 1)} ahead"
        distance = f"to the end of the data, {steps} here" if self.unbounded else steps
        column_text = ", ".join(f"{name} ({reach})" for name, reach in self.columns.items() if isinstance(name, str))
        return f"{self.name}: LEAKS, reads {distance}" + (f", in {column_text}" if column_text else "")


def audit_function(
    name: str,
    function: Callable[[Any], Any],
    data: AuditData,
    cuts: int | Sequence[int] = DEFAULT_CUT_COUNT,
    progress: ProgressCallback | None = None,
) -> AuditResult:
    """Call `function` once per cut point, with every later row of `data` perturbed, and measure its look-ahead.

    `cuts` is the number of cut points, or their row indices.
    """
    table = _validate_table(data)
    cut_indices = _choose_cuts(table, cuts)

    def compute_outputs(inputs: pd.DataFrame) -> pd.DataFrame:
        return _align_output(name, _call_function(name, function, _copy_as_input_type(data, inputs)), table.index)

    baseline = compute_outputs(table)
    non_null_rows = np.flatnonzero(baseline.notna().to_numpy().any(axis=1))
    if not len(non_null_rows) or non_null_rows[0] > max(cut_indices):
        raise ResearchError(f"{name} returned no values to check on {len(table)} rows; pass more data")
    if _find_changed_cells(baseline, compute_outputs(table)).any():
        raise ResearchError(f"{name} is not deterministic on the same data; fix its seed and keep no state")

    distances = np.zeros(baseline.shape[1], int)
    rng = np.random.default_rng(0)
    for completed_count, cut in enumerate(cut_indices, 1):
        is_changed = _find_changed_cells(baseline, compute_outputs(_perturb_future(table, cut, rng)))[: cut + 1]
        distances = np.maximum(distances, np.where(is_changed.any(axis=0), cut + 1 - is_changed.argmax(axis=0), 0))
        if progress:
            progress(completed_count, len(cut_indices))
    reach = int(distances.max())
    columns = {column: int(distance) for column, distance in zip(baseline.columns, distances, strict=True) if distance}
    return AuditResult(name, reach, bool(reach > max(cut_indices) - non_null_rows[0]), columns, len(cut_indices))


def _validate_table(data: AuditData) -> pd.DataFrame:
    table = pd.DataFrame(data)
    if len(table) < _MIN_ROWS or table.select_dtypes("number").empty:
        raise ResearchError(f"an audit needs at least {_MIN_ROWS} rows and a numeric column")
    if isinstance(table.index, pd.DatetimeIndex) and not table.index.is_monotonic_increasing:
        raise ResearchError("an audit needs the data in time order, oldest first")
    return table


def _choose_cuts(table: pd.DataFrame, cuts: int | Sequence[int]) -> list[int]:
    max_cut = len(table) - 2
    if not isinstance(cuts, int):
        if not len(cuts) or min(cuts) < 0 or max(cuts) > max_cut:
            raise ResearchError(f"cuts must be row indices from 0 to {max_cut}, not {cuts}")
        return list(cuts)
    if cuts < 1:
        raise ResearchError(f"cuts must be at least 1, not {cuts}")
    # Consecutive cuts detect a leak at a periodic refit, and a cut at the end of a gap detects a backward fill.
    consecutive_cuts = max_cut - np.arange(min((cuts + 1) // 2, max_cut + 1))
    is_missing = table.isna().to_numpy()
    gap_ends = np.flatnonzero((is_missing[:-1] & ~is_missing[1:]).any(axis=1))[::-1][: cuts // 4]
    random_cuts = np.random.default_rng(0).permutation(max_cut + 1)[:cuts]
    return pd.unique(np.concatenate([consecutive_cuts, gap_ends, random_cuts]))[:cuts].tolist()


def _perturb_future(table: pd.DataFrame, cut: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a copy of `table` with the rows after `cut` perturbed, except in datetime columns."""
    perturbed = table.copy()
    for column_index, (_, column) in enumerate(table.items()):
        if not is_datetime64_any_dtype(column):
            new_column = column.copy()
            new_column.iloc[cut + 1 :] = _perturb_values(column, cut + 1, rng)
            perturbed.isetitem(column_index, new_column.array)
    return perturbed


def _perturb_values(column: pd.Series, start: int, rng: np.random.Generator) -> Any:
    """Return replacements for the values of `column` from row `start`.

    Numbers shift by a large amount, all in the same direction, and a positive column stays positive. Other values are
    resampled from the column.
    """
    row_count = len(column) - start
    if is_bool_dtype(column) or not is_numeric_dtype(column) or column.isna().to_numpy().all():
        return column.array.take(rng.integers(len(column), size=row_count))
    values = column.to_numpy(float, na_value=np.nan)
    shifts = rng.choice((-1, 1)) * rng.uniform(1, 2, row_count)
    low, high = np.nanmin(values), np.nanmax(values)
    if low >= 0:
        factor = np.clip(high / low if low else np.inf, _MIN_SCALE_FACTOR, _MAX_SCALE_FACTOR)
        perturbed = np.where(values[start:] == 0, high, values[start:]) * factor**shifts
    else:
        perturbed = values[start:] + (high - low or 1) * shifts
    if column.dtype.kind in "iu":
        dtype_limits = np.iinfo(getattr(column.dtype, "numpy_dtype", column.dtype))
        perturbed = np.clip(np.ceil(perturbed), dtype_limits.min / 2, dtype_limits.max // 2).round()
    return pd.Series(perturbed).astype(column.dtype).array


def _copy_as_input_type(data: AuditData, table: pd.DataFrame) -> AuditData:
    """Copy `table` to the type and shape of `data`, so that the audited function may mutate it."""
    if isinstance(data, pd.DataFrame):
        return table.copy()
    if isinstance(data, pd.Series):
        return table.iloc[:, 0].rename(data.name).copy()
    return table.to_numpy(copy=True).reshape(np.shape(data))


def _call_function(name: str, function: Callable[[Any], Any], data: AuditData) -> Any:
    try:
        return function(data)
    except Exception as error:
        raise ResearchError(f"{name} failed on a {type(data).__name__}: {error!r}") from error


def _align_output(name: str, output: Any, index: pd.Index) -> pd.DataFrame:
    """Convert `output` to a numeric DataFrame with one row for each entry of `index`."""
    is_labelled = isinstance(output, pd.Series | pd.DataFrame | dict)
    table = pd.DataFrame(output if is_labelled else _reshape_to_2d(np.asarray(output)))
    if is_labelled and index.is_unique and table.index.is_unique and table.index.isin(index).all():
        table = table.reindex(index)
    if len(table) != len(index):
        raise ResearchError(
            f"{name} returned {len(table)} rows for {len(index)}; it must return one for each, "
            "or a pandas object whose index is part of the input's"
        )
    numeric_columns = [_to_numeric(column) for _, column in table.items()]
    return pd.DataFrame(np.array(numeric_columns).reshape(-1, len(index)).T, columns=table.columns)


def _reshape_to_2d(output: np.ndarray) -> np.ndarray:
    return output.reshape(len(output), -1) if output.ndim and output.size else np.empty((0, 1))


def _to_numeric(column: pd.Series) -> np.ndarray:
    """Convert `column` to floats. Non-numeric values are hashed, so that changes in them are detected too."""
    column = column.infer_objects()
    if is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan)
    return np.where(column.isna(), np.nan, [hash(str(value)) for value in column])


def _find_changed_cells(baseline: pd.DataFrame, output: pd.DataFrame) -> np.ndarray:
    if not output.columns.equals(baseline.columns):
        output = output.reindex(columns=baseline.columns)
    baseline_values = baseline.to_numpy()
    magnitude = np.max(np.abs(baseline_values), axis=0, where=np.isfinite(baseline_values), initial=0)
    return ~np.isclose(output.to_numpy(), baseline_values, rtol=0, atol=_RELATIVE_TOLERANCE * magnitude, equal_nan=True)
