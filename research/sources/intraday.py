"""Runs the engine on an intraday tape and aggregates its records to one row per day."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.recfunctions import repack_fields

from ...engine import Engine
from ...stream.calendar.calendars import Calendar
from ...stream.schema.event_batch import IMPLIED, RESET, EventBatch, slice_after_last_reset
from ...stream.schema.forecast import MODELS
from ...stream.schema.outcomes import OUTCOME_INPUTS, RealizedOutcomes
from ...stream.settings import EngineSettings
from ..errors import ResearchError
from ..statistics.risk_tests import VAR_TAIL_PROBABILITIES
from .history import ENGINE_HORIZON_DAYS, DailyHistory, drop_incomplete_days, get_session_dates, join_lagged_snapshots

_COLUMNS_BY_CLOSE_FIELD = {
    "price": "close",
    "bipower_today": "bipower",
    "semivariance_up_today": "semivariance_up",
    "semivariance_down_today": "semivariance_down",
    "quarticity_today": "quarticity",
}
_FORECAST_FIELDS = (
    "rbf_units",
    *(f"variance_{days}d" for days in ENGINE_HORIZON_DAYS),
    *(f"{model}_variance_1d" for model in MODELS),
    *(f"value_at_risk_{level}_{days}d" for level in VAR_TAIL_PROBABILITIES for days in (1, 10)),
)
_MAX_MISSING_BAR_FRACTION = 0.5
_TOO_SHORT_MESSAGE = "the tape has no two consecutive trading days with most of their 5-minute bars"


class _EngineOutput(NamedTuple):
    """The closing records, every bar's outcome inputs, the options snapshots, and the run time in seconds."""

    closes: np.ndarray
    bars: np.ndarray
    snapshots: np.ndarray
    seconds: float


def build_intraday_history(batches: Iterable[EventBatch], settings: EngineSettings) -> DailyHistory:
    """Build the daily history from `batches`, which must all belong to one symbol."""
    engine = Engine(settings)
    closes, bars, snapshots, seconds = _run_engine(engine, batches)
    [symbol] = engine.symbols
    calendar = settings.get_symbol_calendar(symbol)
    days = _build_daily_table(closes, bars, calendar)
    if days.empty:
        raise ResearchError(_TOO_SHORT_MESSAGE)
    notes = []
    # The first day has no overnight return, so it is always dropped and is not reported.
    if excluded_count := len(closes) - len(days) - 1:
        notes.append(f"{excluded_count} days that follow missing days or lack most of their bars are excluded.")
    if len(snapshots):
        days = join_lagged_snapshots(days, snapshots, calendar)
    seasonality = _label_seasonality(engine.intraday_profile(symbol), calendar, int(closes["time"].max()))
    return DailyHistory(symbol, days, tuple(notes), seasonality, seconds)


def _run_engine(engine: Engine, batches: Iterable[EventBatch]) -> _EngineOutput:
    closes, bars, snapshot_chunks, seconds = [], [], [], 0.0
    for batch in batches:
        start_time = time.perf_counter()
        records = engine.run(batch).rows
        seconds += time.perf_counter() - start_time
        closes.append(records[records["at_close"] == 1])
        bars.append(repack_fields(records[["generation", *OUTCOME_INPUTS]]))
        snapshot_chunks.append(batch.rows[np.isin(batch.rows["kind"], (IMPLIED, RESET))])
    if not sum(map(len, closes)):
        raise ResearchError(_TOO_SHORT_MESSAGE)
    # A recording may contain resets. Only the events after the last one are valid history.
    snapshots = slice_after_last_reset(np.concatenate(snapshot_chunks))
    sorted_snapshots = snapshots[np.argsort(snapshots["time"], kind="stable")]
    return _EngineOutput(_select_last_generation(closes), _select_last_generation(bars), sorted_snapshots, seconds)


def _select_last_generation(chunks: list[np.ndarray]) -> np.ndarray:
    records = np.concatenate(chunks)
    return records[records["generation"] == records["generation"].max()]


def _build_daily_table(closes: np.ndarray, bars: np.ndarray, calendar: Calendar) -> pd.DataFrame:
    sessions = calendar.sessions
    session_indices = np.searchsorted(sessions["close"], closes["time"])
    has_enough_bars = closes["missing_bars_today"] <= _MAX_MISSING_BAR_FRACTION * sessions["bars"][session_indices]
    closes, session_indices = closes[has_enough_bars], session_indices[has_enough_bars]
    columns = {
        _COLUMNS_BY_CLOSE_FIELD.get(name, name): closes[name] for name in (*_COLUMNS_BY_CLOSE_FIELD, *_FORECAST_FIELDS)
    }
    days = pd.DataFrame(columns, get_session_dates(calendar, closes["time"]))

    periods = RealizedOutcomes(bars, calendar).get_close_to_close_periods(1)
    dates = get_session_dates(calendar, bars["time"][periods.end])
    days = days.join(pd.DataFrame({"variance": periods.variance, "return": periods.log_return}, dates))
    after_missing_days = np.diff(session_indices, prepend=-1) != 1
    days.loc[after_missing_days, "return"] = np.nan
    return drop_incomplete_days(days.assign(after_missing_days=after_missing_days, realized=True))


def _label_seasonality(shares: np.ndarray, calendar: Calendar, last_close: int) -> pd.Series:
    """Index `shares` by each bar's local end time, in the last full-length session up to `last_close`."""
    past_sessions = calendar.sessions[calendar.sessions["close"] <= last_close]
    session_index = np.flatnonzero(past_sessions["bars"] == past_sessions["usual_bars"]).max()
    bar_end_times = pd.to_datetime(
        calendar.build_bar_grid(slice(session_index, session_index + 1)), unit="us", utc=True
    ).tz_convert(calendar.timezone)
    return pd.Series(dict(zip(bar_end_times.strftime("%H:%M"), shares, strict=False)))
