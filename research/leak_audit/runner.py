"""Runs the leak audit on a user function, a regressor or a built-in model, and loads its input data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...engine import Engine
from ...producers.files.errors import TapeError, prefix_errors
from ...producers.files.formats.table import open_table, parse_utc_times, read_frame
from ...producers.files.inference.headers import find_column_index, is_time_header
from ...producers.files.inference.time_columns import infer_time_columns
from ...producers.files.options import ProgressCallback, TapeOptions
from ...producers.simulator import simulate_market
from ...stream.schema.event_batch import TICK, EventBatch
from ...stream.schema.events import SNAPSHOT_FIELDS, Signal
from ...stream.settings import EngineSettings
from ...stream.times import BARS_PER_HOUR, from_micros
from ..backtesting.config import BacktestConfig
from ..backtesting.runner import run_model
from ..backtesting.walk_forward import WalkForward
from ..errors import ResearchError
from ..forecasters.catalog import (
    ENGINE_FAMILY,
    MODEL_CATALOG,
    BacktestModel,
    find_built_in_model,
    is_regressor,
    load_user_object,
    wrap_regressor,
)
from ..forecasters.features import VarianceScaler, build_features
from ..forecasters.wavelet_components import COMPONENT_NAMES, compute_causal_components, compute_two_sided_components
from ..sources.intraday import build_intraday_history
from .detector import DEFAULT_CUT_COUNT, AuditData, AuditResult, audit_function

LEAKING_EXAMPLE_NAME = "two-sided-wavelets"

_SIMULATED_CLOSE_COUNT = 600
_MODEL_AUDIT_DAYS = 240
_ENGINE_AUDIT_DAYS = 30
# With a horizon of 2, the previous day's target has not ended at a refit, so training on it is detected as a leak.
_AUDIT_CONFIG = BacktestConfig(horizon=2, warm_up_days=170, refit_days=80)
# Cut points in days after the fit. The first detects a target used early; the others detect look-ahead in an input.
_MODEL_CUT_OFFSETS, _SLOW_MODEL_CUT_OFFSETS = (0, 1, 2, 17, 33, 60), (0, 17)
_ENGINE_CUT_COUNT = 40


def audit(
    subject: Any,
    data: AuditData | None = None,
    *,
    cuts: int | Sequence[int] = DEFAULT_CUT_COUNT,
    progress: ProgressCallback | None = None,
) -> AuditResult:
    """Perturb the future of a series, and report whether and how far `subject` looks ahead.

    Parameters
    ----------
    subject
        A function that returns one row of features or forecasts per row of data; a river or scikit-learn
        regressor; the name of a built-in model or function; or `package.module.name` or `file.py:name`.
    data
        For a function only: a Series, DataFrame or array, oldest row first. By default, simulated daily closes.
    cuts
        For a function only: the number of cut points, or their row indices. The function is called once per cut
        point, with all later rows perturbed.
    progress
        For a function only: called with the completed and the total number of cut points.

    Returns
    -------
    AuditResult
        Truthy if no look-ahead was detected.

    Examples
    --------
    >>> audit(lambda close: close.rolling(5).mean()).leaks
    False
    >>> audit(lambda close: close.rolling(5, center=True).mean()).reach
    2
    """
    name = subject if isinstance(subject, str) else getattr(subject, "__name__", type(subject).__name__)
    if isinstance(subject, str):
        subject = _resolve_subject(subject)
    if is_regressor(subject):
        subject = wrap_regressor(name, subject)
    if isinstance(subject, BacktestModel):
        if data is not None:
            raise ResearchError(f"{name} is audited on a simulated market; only a function takes data")
        return _audit_engine(name) if subject.family == ENGINE_FAMILY else _audit_model(subject)
    if not callable(subject):
        raise ResearchError(f"{name} is neither a function nor a river or scikit-learn regressor")
    if data is None:
        data = _simulate_daily_history() if subject is _build_feature_table else _simulate_closes()
    return audit_function(name, subject, data, cuts, progress)


def list_built_in_names() -> list[str]:
    """List the built-in audit subjects. "engine" covers every record field, so its base models are not listed."""
    models = [name for name, model in MODEL_CATALOG.items() if model.family != ENGINE_FAMILY or name == ENGINE_FAMILY]
    return [*models, *_BUILT_IN_FUNCTIONS]


def _build_feature_table(days: pd.DataFrame) -> pd.DataFrame:
    return build_features(VarianceScaler(WalkForward(days, _AUDIT_CONFIG)))


def _wrap_decomposition(decomposition: Callable[[np.ndarray], np.ndarray]) -> Callable[[Any], pd.DataFrame]:
    """Wrap `decomposition` so that it returns a DataFrame with one named column per component."""
    return lambda series: pd.DataFrame(decomposition(np.asarray(series, float)), columns=list(COMPONENT_NAMES))


_BUILT_IN_FUNCTIONS = {
    "features": _build_feature_table,
    "causal-wavelets": _wrap_decomposition(compute_causal_components),
    LEAKING_EXAMPLE_NAME: _wrap_decomposition(compute_two_sided_components),
}


def _resolve_subject(name: str) -> Any:
    if model := find_built_in_model(name):
        return model
    if name not in _BUILT_IN_FUNCTIONS and "." not in name and ":" not in name:
        raise ResearchError(
            f"there is no built-in model or function {name!r}. Choose from {', '.join(list_built_in_names())}, "
            "or name your own, as in features.py:make_features"
        )
    return _BUILT_IN_FUNCTIONS.get(name) or load_user_object(name)


@cache
def _simulate_daily_history() -> pd.DataFrame:
    return build_intraday_history([simulate_market(_MODEL_AUDIT_DAYS).batch], EngineSettings()).days


def _simulate_closes() -> pd.Series:
    bars = simulate_market(_SIMULATED_CLOSE_COUNT, ranges=False, implied=False).tape()
    dates = pd.DatetimeIndex(bars["time"].dt.date, name="date")
    return pd.Series(bars["close"].to_numpy(), dates, name="close").loc[~dates.duplicated(keep="last")]


def _simulate_events() -> EventBatch:
    """Simulate a market's events, with a user-defined signal every hour."""
    batch = simulate_market(_ENGINE_AUDIT_DAYS, indexes=True, earnings=True).batch
    hourly_indices = np.flatnonzero(batch.rows["kind"] == TICK)[::BARS_PER_HOUR]
    rng = np.random.default_rng(0)
    times = batch.rows["time"][hourly_indices].tolist()
    signals = [Signal(batch.symbol, from_micros(time), "mine", rng.normal()) for time in times]
    rows = np.insert(batch.rows, hourly_indices + 1, EventBatch.from_events(batch.symbol, signals).rows)
    return EventBatch(batch.symbol, rows)


def _audit_model(model: BacktestModel) -> AuditResult:
    # A close is forecast through its return, so that target adds nothing to check.
    configs = [replace(_AUDIT_CONFIG, target=target) for target in model.targets if target != "close"]

    def compute_forecasts(days: pd.DataFrame) -> dict[str, np.ndarray]:
        return {config.target: run_model(model, WalkForward(days, config)) for config in configs}

    first_index = _AUDIT_CONFIG.get_first_forecast_index(len(_simulate_daily_history()))
    cuts = [first_index + days for days in (_SLOW_MODEL_CUT_OFFSETS if model.is_slow else _MODEL_CUT_OFFSETS)]
    return audit_function(model.name, compute_forecasts, _simulate_daily_history(), cuts)


def _audit_engine(name: str) -> AuditResult:
    """Audit every bar's record and model inputs, perturbing later prices, options data, indexes and signals."""
    batch = _simulate_events()
    tick_indices = np.flatnonzero(batch.rows["kind"] == TICK)

    def run_engine(values: pd.DataFrame) -> pd.DataFrame:
        rows = batch.rows.copy()
        for field, column in values.items():
            rows[str(field)] = column
        forecasts, inputs = Engine().run_with_inputs(EventBatch(batch.symbol, rows))
        outputs = pd.DataFrame(forecasts.rows).join(pd.DataFrame(inputs).add_prefix("input_"))
        return outputs.set_axis(tick_indices[np.searchsorted(rows["time"][tick_indices], forecasts.rows["time"])])

    values = pd.DataFrame(batch.rows[["price", "open", "high", "low", "value", *SNAPSHOT_FIELDS]].copy())
    return audit_function(name, run_engine, values, _ENGINE_CUT_COUNT)


def read_audit_data(path: Path, column: str | None, options: TapeOptions) -> pd.DataFrame | pd.Series:
    """Read the table at `path`, or only its `column`, sorted by time. Without a time column, the order is kept."""
    table = read_frame(path, options.decimal)
    column_names = list(table.columns)
    with prefix_errors(path):
        try:
            time_column_index = infer_time_columns(
                column_names, open_table(table).sample, options.time_column
            ).timestamp_index
        except TapeError:
            if options.time_column or any(map(is_time_header, column_names)):
                raise
        else:
            times = parse_utc_times(table.iloc[:, time_column_index], date_order=options.date_order)
            table = _sort_by_time(table, times)
        return table.iloc[:, find_column_index(column_names, column, "--column")] if column else table


def _sort_by_time(table: pd.DataFrame, times: pd.Series) -> pd.DataFrame:
    valid_times = times.dropna()
    # Rows that share a date, with the time of day in another column, are reversed too if the file is newest first.
    if valid_times.iloc[0] > valid_times.iloc[-1]:
        valid_times = valid_times.iloc[::-1]
    return table.loc[valid_times.sort_values(kind="stable").index].reset_index(drop=True)
