"""Eight daily features of options snapshots, computed incrementally.

Three of the conventional names are misleading: `hv_iv_spread_30` uses 60-day historical volatility, and both rolling
means are over five days; their suffix is the tenor of the volatility that is averaged.
"""

from math import log, nan, sqrt

import numpy as np

from ..jit.compiled import entry_point, kernel
from ..jit.record import Record, array
from ..times import DAY
from .event_batch import EventRow

_WINDOW_DAYS = 5


class DailyFeatures(Record):
    """The features after one snapshot."""

    hv_ratio_10_60: float
    iv_ratio_30_60: float
    hv_iv_spread_30: float
    hv_rolling_mean_10: float
    iv_rolling_mean_30: float
    log_return: float
    iv_term_structure: float
    price_volatility: float


class FeatureWindow(Record):
    """Ring buffers of the last five days' values, indexed by `day_count` modulo their length."""

    day_number: int
    day_count: int
    price: float
    previous_price: float
    hv_10d: np.ndarray = array(float, _WINDOW_DAYS)
    iv_30d: np.ndarray = array(float, _WINDOW_DAYS)
    log_returns: np.ndarray = array(float, _WINDOW_DAYS)


@kernel
def mask_missing(value: float) -> float:
    """Return `value`, or NaN unless it is positive and finite. Vendors send 0 for a missing value."""
    return value if 0 < value < np.inf else nan


@kernel
def get_measurement_time(snapshot: EventRow) -> int:
    """Return the snapshot's `as_of`, capped at `time`, or `time` if `as_of` is unset."""
    return min(snapshot.as_of, snapshot.time) if snapshot.as_of else snapshot.time


@kernel
def update_daily_features(window: FeatureWindow, snapshot: EventRow, features: DailyFeatures) -> None:
    """Add `snapshot` to `window`, replacing any of the same day, and write `features` (NaN if an input is missing)."""
    day_number = get_measurement_time(snapshot) // DAY
    if day_number != window.day_number:
        window.day_number, window.previous_price = day_number, mask_missing(window.price)
        window.day_count += 1
    ring_index = window.day_count % _WINDOW_DAYS
    window.price = mask_missing(snapshot.stock_price)
    window.hv_10d[ring_index], window.iv_30d[ring_index] = mask_missing(snapshot.hv_10d), mask_missing(snapshot.iv_30d)
    window.log_returns[ring_index] = log(window.price / window.previous_price)

    is_window_full = window.day_count >= _WINDOW_DAYS
    features.hv_ratio_10_60 = mask_missing(snapshot.hv_10d) / mask_missing(snapshot.hv_60d)
    features.iv_ratio_30_60 = mask_missing(snapshot.iv_30d) / mask_missing(snapshot.iv_60d)
    features.hv_iv_spread_30 = mask_missing(snapshot.hv_60d) - mask_missing(snapshot.iv_30d)
    features.hv_rolling_mean_10 = _compute_mean(window.hv_10d) if is_window_full else nan
    features.iv_rolling_mean_30 = _compute_mean(window.iv_30d) if is_window_full else nan
    features.log_return = window.log_returns[ring_index]
    features.iv_term_structure = mask_missing(snapshot.iv_90d) - mask_missing(snapshot.iv_30d)
    features.price_volatility = _compute_sample_std(window.log_returns) if is_window_full else nan


@kernel
def _compute_mean(values: np.ndarray) -> float:
    total = 0.0
    for index in range(_WINDOW_DAYS):
        total += values[index]
    return total / _WINDOW_DAYS


@kernel
def _compute_sample_std(values: np.ndarray) -> float:
    mean, sum_of_squares = _compute_mean(values), 0.0
    for index in range(_WINDOW_DAYS):
        sum_of_squares += (values[index] - mean) ** 2
    return sqrt(sum_of_squares / (_WINDOW_DAYS - 1))


@entry_point
def _write_daily_features(window: np.ndarray, rows: np.ndarray, features: np.ndarray) -> None:
    for row in range(len(rows)):
        update_daily_features(window[0], rows[row], features[row])


def compute_daily_features(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the features after each snapshot in `rows`, an array of `EventRow` in time order."""
    features = np.zeros(len(rows), DailyFeatures.dtype)
    _write_daily_features(np.zeros(1, FeatureWindow.dtype), np.ascontiguousarray(rows), features)
    return {name: features[name].copy() for name in DailyFeatures.dtype.names or ()}
