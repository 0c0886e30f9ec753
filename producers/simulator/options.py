"""Simulates options data as the true expected volatility with a risk premium and noise."""

from collections.abc import Sequence

import numpy as np

from ...stream.schema.event_batch import IMPLIED, INDEX, EventRow
from ...stream.schema.labels import hash_label
from ...stream.times import SECOND
from .variance import MAX_HORIZON_DAYS, StepSchedule, VarianceOracle, apply_ar1_filter

_TENOR_DAYS = (10, 30, 60, 90)
_INDEX_TENOR_DAYS = {b"1d": 1, b"9d": 9, b"30d": 30, b"3m": 93}
_INDEX_PREMIUM = 1.3
_IMPLIED_PREMIUM = 1.15
_IMPLIED_NOISE, _IMPLIED_NOISE_HALF_LIFE_DAYS = 0.06, 2
_SNAPSHOT_BARS_BEFORE_CLOSE = 3
_INTRADAY_INTERVAL_BARS, _INTRADAY_LAG = 3, 30 * SECOND


def simulate_snapshots(
    oracle: VarianceOracle, closes: np.ndarray, returns: np.ndarray, include_intraday: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return snapshot rows of implied, historical and forecast volatility: daily, and optionally intraday."""
    schedule, bar_count = oracle.schedule, len(closes)
    bars, known_times = _schedule_snapshots(schedule, bar_count, include_intraday)
    rows = np.zeros(len(bars), EventRow.dtype)
    rows["kind"], rows["time"], rows["as_of"] = IMPLIED, known_times, schedule.bar_end_times[bars]
    rows["stock_price"] = closes[bars]

    level_error, short_error, vendor_error = _simulate_log_errors(schedule, bar_count, 3, rng)[:, bars]
    fair_vols = _compute_fair_vols(oracle, bars, _TENOR_DAYS)
    cumulative_squared_returns, steps = np.cumsum(returns**2), schedule.bar_steps[bars]
    for tenor, vol in zip(_TENOR_DAYS, fair_vols, strict=True):
        rows[f"iv_{tenor}d"] = vol * _IMPLIED_PREMIUM * np.exp(level_error + short_error * 5 / tenor)
        window_starts = steps - tenor * (schedule.bars_per_day + 1)
        trailing_variance = (
            (cumulative_squared_returns[steps] - cumulative_squared_returns[np.maximum(window_starts, 0)])
            * schedule.days_per_year
            / tenor
        )
        rows[f"hv_{tenor}d"] = np.where(window_starts >= 0, np.sqrt(trailing_variance), 0)
    rows["forecast_20d"] = fair_vols[_TENOR_DAYS.index(30)] * np.exp(2 * vendor_error)
    return rows


def simulate_index_levels(oracle: VarianceOracle, bar_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a volatility index row for each tenor at the end of every bar."""
    errors = _simulate_log_errors(oracle.schedule, bar_count, 1 + len(_INDEX_TENOR_DAYS), rng)
    fair_vols = _compute_fair_vols(oracle, np.arange(bar_count), list(_INDEX_TENOR_DAYS.values()))
    rows = np.zeros((bar_count, len(_INDEX_TENOR_DAYS)), EventRow.dtype)
    rows["kind"], rows["label"] = INDEX, list(_INDEX_TENOR_DAYS)
    rows["time"] = oracle.schedule.bar_end_times[:bar_count, None]
    rows["key"] = list(map(hash_label, _INDEX_TENOR_DAYS))
    rows["value"] = (fair_vols * _INDEX_PREMIUM * np.exp(errors[0] + errors[1:] / 2)).T
    return rows.ravel()


def _compute_fair_vols(oracle: VarianceOracle, bars: np.ndarray, calendar_days: Sequence[int]) -> np.ndarray:
    """Return the true expected annualised volatility, with one row per tenor in `calendar_days`."""
    days_per_year = oracle.schedule.days_per_year
    session_counts = (
        np.round(np.array(calendar_days) * days_per_year / 365).astype(int).clip(1, MAX_HORIZON_DAYS)[:, None]
    )
    return np.sqrt(oracle.forecast_days(bars, session_counts) * days_per_year / session_counts)


def _simulate_log_errors(
    schedule: StepSchedule, bar_count: int, series_count: int, rng: np.random.Generator
) -> np.ndarray:
    persistence = 0.5 ** (1 / (_IMPLIED_NOISE_HALF_LIFE_DAYS * schedule.bars_per_day))
    draws = rng.standard_normal((bar_count, series_count)).T * _IMPLIED_NOISE * np.sqrt(1 - persistence**2)
    return apply_ar1_filter(draws, persistence)


def _schedule_snapshots(
    schedule: StepSchedule, bar_count: int, include_intraday: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bars at whose ends snapshots are measured, and when each is known. None follows the last bar."""
    session_indices, bar_indices = schedule.session_indices[:bar_count], schedule.bar_indices[:bar_count]
    snapshot_bar_indices = schedule.sessions["bars"][session_indices] - 1 - _SNAPSHOT_BARS_BEFORE_CLOSE
    daily_bars = np.flatnonzero((bar_indices == snapshot_bar_indices) & (session_indices < session_indices[-1]))
    intraday_bars = np.flatnonzero(
        include_intraday & (bar_indices <= snapshot_bar_indices) & ((bar_indices + 1) % _INTRADAY_INTERVAL_BARS == 0)
    )
    # In a continuous market the next open equals the close, so the snapshot is known one microsecond later.
    opens = np.maximum(
        schedule.sessions["open"][session_indices[daily_bars] + 1],
        schedule.sessions["close"][session_indices[daily_bars]] + 1,
    )
    known_times = np.concatenate([opens, schedule.bar_end_times[intraday_bars] + _INTRADAY_LAG])
    order = np.argsort(known_times, kind="stable")
    return np.concatenate([daily_bars, intraday_bars])[order], known_times[order]
