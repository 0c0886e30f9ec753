"""Intraday seasonality and the overnight share of variance, learned online.

All models measure time as variance time: an average bar of trading has 1, an opening bar more, and an overnight
period as much as its returns imply. A variance is a rate times a variance time.
"""

from math import exp

import numpy as np

from ...stream.calendar.sessions import MAX_BARS_PER_DAY
from ...stream.jit.compiled import kernel, update_ewma
from ...stream.jit.record import Record, array
from ...stream.times import DAY
from .weekly import WeeklySeasonality

_PRIOR_DAYS, _SLOW_DAYS, _FAST_DAYS, _OVERNIGHT_DAYS = 10.0, 300.0, 30.0, 250.0
_SLOW_CAP, _FAST_CAP, _OVERNIGHT_CAP = 12.0, 6.0, 5.0
# The fast factor of a single bar is noisy, so it is smoothed over adjacent bars and shrunk toward 1.
_SMOOTHING, _FAST_WEIGHT = 0.78, 0.7
# The prior overnight variance over intraday variance: for a market that closes overnight, and one that only pauses.
PRIOR_OVERNIGHT_RATIO, _PRIOR_PAUSE_RATIO, _PRIOR_OVERNIGHT_COUNT = 0.3, 0.05, 50.0
_REGULAR_OVERNIGHT_DURATION, _DURATION_EXPONENT = 0.75 * DAY, 0.33
_MIN_WEIGHT = 0.01


class Seasonality(Record):
    """The weight of each bar of the day and of each weekday, and the ratio of overnight to intraday variance."""

    day_count: int
    overnight_count: int
    overnight_ratio: float
    slow_weights: np.ndarray = array(np.float32, MAX_BARS_PER_DAY)
    fast_factors: np.ndarray = array(np.float32, MAX_BARS_PER_DAY)
    cumulative_weights: np.ndarray = array(float, MAX_BARS_PER_DAY + 1)
    weekly: WeeklySeasonality


def initialize_overnight_ratio(seasonality: Seasonality) -> None:
    seasonality.overnight_ratio = PRIOR_OVERNIGHT_RATIO


@kernel
def initialize_seasonality(seasonality: Seasonality, bars_per_day: int, closes_overnight: bool) -> None:
    """Set the prior weights: high at the open and raised at the close if `closes_overnight`, otherwise flat."""
    if not closes_overnight and seasonality.overnight_count == 0:
        seasonality.overnight_ratio = _PRIOR_PAUSE_RATIO
    for bar_index in range(MAX_BARS_PER_DAY):
        opening = 3.0 * exp(-bar_index) + 1.5 * exp(-bar_index / 10)
        closing = 0.4 * exp(-abs(bars_per_day - 1 - bar_index) / 6)
        seasonality.slow_weights[bar_index] = 1.0 + (opening + closing if closes_overnight else 0.0)
        seasonality.fast_factors[bar_index] = 1.0
    refresh_seasonality(seasonality, bars_per_day)


@kernel
def sum_seasonal_weights(seasonality: Seasonality, first_bar: int, stop_bar: int) -> float:
    return seasonality.cumulative_weights[stop_bar] - seasonality.cumulative_weights[first_bar]


@kernel
def compute_overnight_weight(closed_duration: int) -> float:
    """Return (`closed_duration` / 18 hours)^0.33, so that a weekend weighs far less than its duration."""
    return (closed_duration / _REGULAR_OVERNIGHT_DURATION) ** _DURATION_EXPONENT


@kernel
def learn_bar_weight(seasonality: Seasonality, bar_index: int, relative_variance: float) -> None:
    """Update the slow weight and the fast factor of `bar_index` with its variance relative to an average bar's."""
    ratio = relative_variance / seasonality.slow_weights[bar_index]
    seasonality.fast_factors[bar_index] += (min(ratio, _FAST_CAP) - seasonality.fast_factors[bar_index]) / _FAST_DAYS
    factor = update_ewma(1.0, min(ratio, _SLOW_CAP), seasonality.day_count + _PRIOR_DAYS, _SLOW_DAYS)
    seasonality.slow_weights[bar_index] = max(seasonality.slow_weights[bar_index] * factor, _MIN_WEIGHT)


@kernel
def learn_overnight_ratio(seasonality: Seasonality, ratio: float) -> None:
    """Update the EWMA with `ratio`: the squared overnight return at weight 1, over a day's intraday variance."""
    seasonality.overnight_count += 1
    mean = update_ewma(
        seasonality.overnight_ratio,
        min(ratio, _OVERNIGHT_CAP),
        seasonality.overnight_count + _PRIOR_OVERNIGHT_COUNT,
        _OVERNIGHT_DAYS,
    )
    seasonality.overnight_ratio = max(mean, _MIN_WEIGHT**2)


@kernel
def refresh_seasonality(seasonality: Seasonality, bars_per_day: int) -> None:
    """Compute the next day's cumulative weights, normalised so that `bars_per_day` bars sum to `bars_per_day`."""
    mean = 0.0
    for bar_index in range(bars_per_day):
        mean += seasonality.slow_weights[bar_index] / bars_per_day
    cumulative_weights = seasonality.cumulative_weights
    smoothed = seasonality.fast_factors[bars_per_day - 1]
    for bar_index in range(bars_per_day - 1, -1, -1):
        smoothed = _SMOOTHING * smoothed + (1 - _SMOOTHING) * seasonality.fast_factors[bar_index]
        cumulative_weights[bar_index + 1] = smoothed
    smoothed = cumulative_weights[1]
    for bar_index in range(bars_per_day):
        smoothed = _SMOOTHING * smoothed + (1 - _SMOOTHING) * cumulative_weights[bar_index + 1]
        seasonality.slow_weights[bar_index] /= mean
        weight = seasonality.slow_weights[bar_index] * (1 + _FAST_WEIGHT * (smoothed - 1))
        cumulative_weights[bar_index + 1] = cumulative_weights[bar_index] + weight
    scale = bars_per_day / cumulative_weights[bars_per_day]
    for bar_index in range(1, MAX_BARS_PER_DAY + 1):
        cumulative_weights[bar_index] = (
            cumulative_weights[bar_index] * scale
            if bar_index <= bars_per_day
            else cumulative_weights[bar_index - 1] + 1.0
        )
