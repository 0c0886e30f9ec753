"""Exponentially weighted means of a symbol's variance rate, returns and overnight variance at many time scales.

A rate is a variance per unit of variance time. `baseline_rate` is the two-day EWMA of the rate.
"""

from math import isnan, log, sqrt

import numpy as np

from ...stream.jit.compiled import clamp, kernel, update_ewma
from ...stream.jit.record import Record
from ..numerics.simd import SimdVector, load_vector, pack_vector, store_vector, unpack_vector, vector_log
from ..observations import PARKINSON_FACTOR

MAX_INPUT = 5.0
# E|z| of a standard normal, and the typical log of the mean rate minus the mean of the log rate.
MEAN_ABS_NORMAL, LOG_MEAN_BIAS = 0.8, 0.3
_RANGE_WEIGHT, _MAX_RANGE_RATIO = 0.95, 10.0
_RANGE_PRIOR_BARS, _RANGE_DAYS = 100.0, 20.0
LOG_FLOOR_SHARE, _RATIO_FLOOR = 0.05, 0.02
_MAX_Z_SCORE = 30.0
# A squared return is noisier than a range, so its geometric mean is lower by this factor.
_SQUARED_RETURN_BIAS = 1.9
_DAILY_MEAN_PRIOR_BARS = 3.0
_SPARSE_DAYS, _MAX_SPARSE_BARS, _MAX_SPARSE_RATIO = 60.0, 36, 100.0
_MEDIUM_RUN_DAYS, _LONG_RUN_DAYS = 150.0, 750.0
_SHOCK_VARIANCE_RATIO, _SHOCK_SHARE = 25.0, 0.05


class SparseTrading(Record):
    """Exponentially decaying sums of returns, the bars that they span, and their rates by return and by bar."""

    return_count: float
    bar_count: float
    rate_sum_by_return: float
    rate_sum_by_bar: float


class RollingFeatures(Record):
    """The running statistics that the base models share.

    `trend_` fields are decaying sums of standardised returns. `warm_up_bar_count` is the daily history in bars.
    """

    bar_count: int
    warm_up_bar_count: int
    baseline_rate: float
    log_baseline_rate: float
    log_rate: float
    standardized_return: float
    range_bar_count: int
    mean_scaled_square: float
    mean_scaled_range: float
    sparse: SparseTrading
    mean_2_bars: float
    mean_5_bars: float
    mean_16_bars: float
    mean_half_day: float
    mean_30_days: float
    squares_5_bars: float
    today_sum: float
    today_bar_count: float
    log_6_bars: float
    log_day: float
    log_4_days: float
    log_150_days: float
    log_750_day_offset: float
    overnight_count: int
    overnight_2_days: float
    overnight_15_days: float
    trend_6_bars: float
    trend_2_days: float
    trend_10_days: float
    trend_50_days: float
    drawdown_day: float
    squares_2_days: float
    signed_squares_2_days: float
    mean_day_with_overnight: float


@kernel
def update_sparse_scale(features: RollingFeatures, square: float, bar_count: int, bars_per_day: int) -> float:
    """Add a return of rate `square` over `bar_count` bars, and return the factor that removes the sampling bias.

    The factor is 1 unless bars are missing. The means then count each return once, so they would overweight short
    returns, which bid-ask bounce dominates, and exceed realized variance.
    """
    sparse, weight = features.sparse, min(bar_count, _MAX_SPARSE_BARS)
    if features.baseline_rate == 0 or (bar_count == 1 and sparse.bar_count == sparse.return_count):
        relative_rate, weight = 1.0, 1
    else:
        relative_rate = min(square / features.baseline_rate, _MAX_SPARSE_RATIO)
    decay = 1 - 1 / (_SPARSE_DAYS * bars_per_day)
    sparse.return_count, sparse.bar_count = decay * sparse.return_count + 1, decay * sparse.bar_count + weight
    sparse.rate_sum_by_return = decay * sparse.rate_sum_by_return + relative_rate
    sparse.rate_sum_by_bar = decay * sparse.rate_sum_by_bar + relative_rate * weight
    if sparse.bar_count == sparse.return_count:
        return 1.0
    prior_count = _MAX_SPARSE_BARS
    by_bar = (sparse.rate_sum_by_bar + prior_count) / (sparse.bar_count + prior_count)
    by_return = (sparse.rate_sum_by_return + prior_count) / (sparse.return_count + prior_count)
    return min(by_bar / by_return, 1.0)


@kernel
def estimate_bar_rate(features: RollingFeatures, square: float, squared_range: float, bars_per_day: int) -> float:
    """Return a bar's variance rate: mostly Parkinson's estimate, rescaled to the mean of squared returns."""
    if isnan(squared_range):
        return square
    parkinson = squared_range * (1 / PARKINSON_FACTOR)
    if features.baseline_rate == 0:
        return parkinson
    # A range far above both the bar's return and the recent rate is a bad print.
    parkinson = min(parkinson, 4 * square + _MAX_RANGE_RATIO * features.mean_half_day)
    if features.range_bar_count == 0:
        features.mean_scaled_square = features.mean_scaled_range = 1.0
    features.range_bar_count += 1
    count = features.range_bar_count + _RANGE_PRIOR_BARS
    scale = 1 / (features.baseline_rate + 0.04 * parkinson)
    features.mean_scaled_square = update_ewma(
        features.mean_scaled_square, square * scale, count, _RANGE_DAYS * bars_per_day
    )
    features.mean_scaled_range = update_ewma(
        features.mean_scaled_range, parkinson * scale, count, _RANGE_DAYS * bars_per_day
    )
    range_term = _RANGE_WEIGHT * parkinson * features.mean_scaled_square / features.mean_scaled_range
    return (1 - _RANGE_WEIGHT) * square + range_term


@kernel
def add_rate(features: RollingFeatures, rate: float, square: float, has_range: bool, bars_per_day: int) -> None:
    """Add one bar's estimated `rate` and its squared-return rate `square` to the running means."""
    features.bar_count += 1
    count, total_count = features.bar_count, features.bar_count + features.warm_up_bar_count
    floored_rate = (rate + LOG_FLOOR_SHARE * features.baseline_rate) * (1.0 if has_range else _SQUARED_RETURN_BIAS)
    features.baseline_rate = update_ewma(features.baseline_rate, rate, count, 2 * bars_per_day)
    features.log_rate, features.log_baseline_rate = unpack_vector(
        vector_log(pack_vector(floored_rate, features.baseline_rate))
    )
    features.mean_2_bars = update_ewma(features.mean_2_bars, rate, count, 2)
    features.mean_5_bars = update_ewma(features.mean_5_bars, rate, count, 5.5)
    features.mean_16_bars = update_ewma(features.mean_16_bars, rate, count, 16)
    features.mean_half_day = update_ewma(features.mean_half_day, rate, count, 0.6 * bars_per_day)
    features.mean_30_days = update_ewma(features.mean_30_days, rate, total_count, 30 * bars_per_day)
    features.squares_5_bars = update_ewma(features.squares_5_bars, square, count, 5.5)
    features.log_6_bars = update_ewma(features.log_6_bars, features.log_rate, count, 6.5)
    features.log_day = update_ewma(features.log_day, features.log_rate, count, bars_per_day)
    features.log_4_days = update_ewma(features.log_4_days, features.log_rate, count, 4 * bars_per_day)
    _add_to_long_run(features, features.log_baseline_rate, total_count / bars_per_day, 1 / bars_per_day)
    features.today_sum += rate
    features.today_bar_count += 1


@kernel
def _add_to_long_run(features: RollingFeatures, log_baseline_rate: float, total_days: float, day_share: float) -> None:
    """Update the 150- and 750-day means with a value that covers `day_share` of a day, of `total_days` so far."""
    log_750_days = features.log_150_days + features.log_750_day_offset
    features.log_150_days += (log_baseline_rate - features.log_150_days) * day_share / min(total_days, _MEDIUM_RUN_DAYS)
    features.log_750_day_offset = (
        log_750_days
        + (log_baseline_rate - log_750_days) * day_share / min(total_days, _LONG_RUN_DAYS)
        - features.log_150_days
    )


@kernel
def add_ex_event_variance(features: RollingFeatures, variance: float, bars_per_day: int) -> None:
    """Add one bar's ex-event `variance`, including any overnight return, to the one-day EWMA."""
    mean = features.mean_day_with_overnight or features.baseline_rate
    features.mean_day_with_overnight = mean + (variance - mean) / bars_per_day


@kernel
def add_return(features: RollingFeatures, log_return: float, bar_standard_deviation: float, bars_per_day: int) -> None:
    """Update the trends and the drawdown with `log_return`, which includes any overnight return."""
    z_score = clamp(log_return / bar_standard_deviation, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    features.standardized_return = z_score
    features.trend_6_bars += z_score - features.trend_6_bars / 6.5
    features.trend_2_days += z_score - features.trend_2_days / (2 * bars_per_day)
    features.trend_10_days += z_score - features.trend_10_days / (10 * bars_per_day)
    features.trend_50_days += z_score - features.trend_50_days / (50 * bars_per_day)
    features.drawdown_day = max(features.drawdown_day * (1 - 1 / (0.7 * bars_per_day)) - log_return, 0.0)
    decay = 1 - 1 / (2 * bars_per_day)
    features.squares_2_days = z_score**2 + (features.squares_2_days or 2.0 * bars_per_day) * decay
    features.signed_squares_2_days += z_score * abs(z_score) - features.signed_squares_2_days / (2 * bars_per_day)


@kernel
def add_overnight_variance(features: RollingFeatures, square: float, expected_square: float) -> None:
    """Add `square`, the squared overnight return divided by the overnight weight and by the bars per day."""
    features.overnight_count += 1
    features.overnight_2_days = update_ewma(features.overnight_2_days, square, features.overnight_count, 2.5)
    features.overnight_15_days = update_ewma(features.overnight_15_days, square, features.overnight_count, 15)
    # The regression inputs are bounded, so without this an overnight crash would not raise the forecast until trading
    # confirmed it.
    shock = _SHOCK_SHARE * max(square - _SHOCK_VARIANCE_RATIO * expected_square, 0.0)
    features.baseline_rate += shock
    features.log_baseline_rate = log(features.baseline_rate)
    features.mean_2_bars += shock
    features.mean_5_bars += shock
    features.mean_16_bars += shock
    features.mean_half_day += shock
    features.squares_5_bars += shock
    features.today_sum += shock * features.today_bar_count


@kernel
def reset_daily_mean(features: RollingFeatures) -> None:
    """Restart today's mean rate, with the baseline rate as its prior."""
    features.today_sum, features.today_bar_count = (
        _DAILY_MEAN_PRIOR_BARS * features.baseline_rate,
        _DAILY_MEAN_PRIOR_BARS,
    )


@kernel
def add_warm_up_day(features: RollingFeatures, rate: float, baseline_rate: float, bars_per_day: int) -> None:
    """Add a daily bar that precedes the first intraday bar. It updates only the means of 30 days and longer."""
    features.warm_up_bar_count += bars_per_day
    days = features.warm_up_bar_count / bars_per_day
    features.mean_30_days = update_ewma(features.mean_30_days, rate, days, 30)
    _add_to_long_run(features, log(baseline_rate), days, 1.0)


@kernel
def clamp_inputs(inputs: np.ndarray) -> None:
    store_vector(clamp(load_vector(inputs), -MAX_INPUT, MAX_INPUT), inputs)


@kernel
def compute_log_ratios(features: RollingFeatures, rates: SimdVector) -> SimdVector:
    """Return log(`rates` / baseline rate + `_RATIO_FLOOR`)."""
    return vector_log(rates / features.baseline_rate + _RATIO_FLOOR)


@kernel
def compute_two_day_trend(features: RollingFeatures, bars_per_day: int) -> float:
    """Return the two-day trend, scaled to about unit variance under a random walk."""
    return features.trend_2_days / sqrt(bars_per_day)
