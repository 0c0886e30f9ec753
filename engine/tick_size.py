"""Detects a tick size (the minimum price increment) that is coarse relative to a bar's return, and filters its noise.

Rounding adds up to tick^2 / 6 to the variance of each return, makes the price alternate between two ticks, and leaves
it unchanged for many bars. After a change, the unrounded price is on average still near the boundary that it crossed:

    efficient price = price - offset * tick * sign(last change),    0 <= offset <= 1/2

The offset is estimated so that the next change of the efficient price is uncorrelated with that sign. Its squared
changes then sum to the variance. The same filter removes a bid-ask bounce of one tick.

Robert and Rosenbaum (2011), Journal of Financial Econometrics 9(2), 344, for continuously observed prices.
"""

from math import copysign, exp, isnan, sqrt

from ..models.observations import MIN_STALE_PRICE_BARS, PARKINSON_FACTOR, BarReturn
from ..stream.jit.compiled import clamp, kernel, update_ewma
from ..stream.jit.record import Record

# A change within this fraction of the candidate size is one tick. Adjusted prices are not exactly on a grid.
_SIZE_TOLERANCE = 0.05
# A one-tick change adds 1 to the score, and others subtract these. It rises if over a third of changes are one tick.
_LARGER_CHANGE_PENALTY, _SMALLER_CHANGE_PENALTY = 0.5, 2.0
# It adds only this if the price is not a multiple of the size, because the distance between two feeds looks the same.
_OFF_GRID_SCORE = 0.4
_MIN_SCORE, _MAX_SCORE = 6.0, 60.0
# An unchanged close adds this to the activity, and a change subtracts 1. It rises if over a fifth are unchanged.
_UNCHANGED_ACTIVITY, _MIN_ACTIVITY, _MAX_ACTIVITY = 4, 16, 200
_WINDOW_CHANGES, _MAX_CHANGE_TICKS = 400.0, 3.0
# The filter is phased in between these fractions of unchanged closes, where rounding adds about 23% and 37% to the
# variance. Below that, the forecast is of realized variance as it is measured.
_MIN_UNCHANGED_FRACTION, _FULL_UNCHANGED_FRACTION = 0.42, 0.5
_WARM_UP_BARS = 400
# Rounding does not explain a larger offset at those fractions. The excess is bid-ask bounce, and adds to the fraction.
_MAX_ROUNDING_OFFSET = 0.25


class TickSizeEstimator(Record):
    """The candidate tick `size` in price units, its `score`, and moving averages over the nonzero price changes.

    The other fields are updated only while `activity` shows that closes are often unchanged.
    `direction` is the sign of the last change, and `unchanged_count` the number of bars since. `mean_reversal` is the
    mean change against `direction`, in ticks, and `mean_turn` the mean of 1 - `direction` * sign(change).
    `variance_rate` is a moving average of the squared filtered return per unit of variance time.
    """

    activity: int
    size: float
    score: float
    direction: float
    unchanged_count: int
    change_count: int
    mean_unchanged_count: float
    mean_reversal: float
    mean_turn: float
    variance_rate: float


@kernel
def update_activity(estimator: TickSizeEstimator, is_unchanged: bool) -> bool:
    """Count a bar, and return whether enough closes are unchanged that the tick size may matter."""
    step = _UNCHANGED_ACTIVITY if is_unchanged else -1
    estimator.activity = min(max(estimator.activity + step, 0), _MAX_ACTIVITY)
    return estimator.activity >= _MIN_ACTIVITY


@kernel
def get_tick_size(estimator: TickSizeEstimator) -> float:
    """Return the tick size in price units, or 0 unless changes of one tick are frequent."""
    is_known = estimator.score >= _MIN_SCORE and estimator.activity >= _MIN_ACTIVITY
    return estimator.size if is_known else 0.0


@kernel
def compute_stale_bar_count(estimator: TickSizeEstimator) -> float:
    """Return the number of bars with a constant price that the tick size cannot explain.

    The time that a random walk stays within one tick has a tail that grows with the square of the mean time.
    """
    mean = estimator.mean_unchanged_count if get_tick_size(estimator) else 0.0
    return MIN_STALE_PRICE_BARS + mean * (25 + 2 * mean)


@kernel
def compute_filter_weight(estimator: TickSizeEstimator) -> float:
    """Return the fraction of the rounding noise to remove, which is 0 unless the tick is coarse."""
    if not get_tick_size(estimator):
        return 0.0
    fraction = estimator.mean_unchanged_count / (1 + estimator.mean_unchanged_count)
    fraction += max(_compute_offset(estimator) - _MAX_ROUNDING_OFFSET, 0.0)
    weight = (fraction - _MIN_UNCHANGED_FRACTION) / (_FULL_UNCHANGED_FRACTION - _MIN_UNCHANGED_FRACTION)
    bar_count = estimator.change_count * (1 + estimator.mean_unchanged_count)
    return clamp(weight, 0.0, 1.0) * min(bar_count / _WARM_UP_BARS, 1.0)


@kernel
def _compute_offset(estimator: TickSizeEstimator) -> float:
    return clamp(estimator.mean_reversal / estimator.mean_turn, 0.0, 0.5) if estimator.mean_turn > 0 else 0.0


@kernel
def smooth_variance(estimator: TickSizeEstimator, bar_return: BarReturn, variance_time: float, price: float) -> None:
    """Shrink the squared return and the range toward their recent mean: a move of 0 is only less than one tick.

    The mean covers about as many bars as the efficient price takes to move by a tick. The part of a squared return
    above `_MAX_CHANGE_TICKS` is not smoothed, so that a shock raises the forecasts at once.
    """
    full_square, bars_per_change = bar_return.filtered_return**2, 1 + estimator.mean_unchanged_count
    square = min(full_square, (_MAX_CHANGE_TICKS * estimator.size / price) ** 2)
    estimator.variance_rate += (square / variance_time - estimator.variance_rate) / bars_per_change**2
    expected = estimator.variance_rate * variance_time
    weight = compute_filter_weight(estimator) * (1 - 1 / bars_per_change)
    bar_return.variance_adjustment = weight * (expected - square)
    observed = full_square if isnan(bar_return.log_range) else bar_return.log_range**2 / PARKINSON_FACTOR
    bar_return.log_range = sqrt(PARKINSON_FACTOR * (observed + weight * (expected + full_square - square - observed)))


@kernel
def filter_rounding(
    estimator: TickSizeEstimator, bar_return: BarReturn, previous_price: float, price: float, is_oscillating: bool
) -> None:
    """Update `estimator` with a bar that closes at `price`, and remove the noise from the filtered returns."""
    weight = compute_filter_weight(estimator)
    offset = weight * _compute_offset(estimator) * estimator.size / price if weight else 0.0
    if bar_return.is_first_of_session:
        start_price = price * exp(-bar_return.log_return)
        if abs(bar_return.overnight_return) > 0:
            # A longer gap says little about the position within the tick.
            is_one_tick = abs(start_price - previous_price) < 1.5 * estimator.size
            direction = copysign(1.0, bar_return.overnight_return) * is_one_tick
            bar_return.filtered_overnight_return -= offset * (direction - estimator.direction)
            estimator.direction = direction
        previous_price = start_price
    if bar_return.log_return == 0:
        estimator.unchanged_count += 1
        return
    direction = copysign(1.0, bar_return.log_return)
    bar_return.filtered_return -= offset * (direction - estimator.direction)
    _learn_change(estimator, price - previous_price, price, is_oscillating)
    estimator.direction, estimator.unchanged_count = direction, 0


@kernel
def _learn_change(estimator: TickSizeEstimator, change: float, price: float, is_oscillating: bool) -> None:
    """Score the candidate size against the nonzero price `change`, which replaces it once the score is negative."""
    excess, tolerance = abs(change) - estimator.size, _SIZE_TOLERANCE * estimator.size
    if excess > tolerance:
        step = 0.0 if is_oscillating and estimator.size else -_LARGER_CHANGE_PENALTY
    elif excess < -tolerance:
        step = -_SMALLER_CHANGE_PENALTY
    elif abs(price - round(price / estimator.size) * estimator.size) < tolerance:
        step = 1.0
    else:
        step = 0.0 if is_oscillating else _OFF_GRID_SCORE
    estimator.score = min(estimator.score + step, _MAX_SCORE)
    if estimator.score < 0:
        estimator.size, estimator.score, estimator.change_count = abs(change), 0.0, 0
        return
    estimator.change_count += 1
    count, direction = estimator.change_count, estimator.direction
    # The cap stops a stale feed from raising the mean.
    unchanged_count = min(estimator.unchanged_count, MIN_STALE_PRICE_BARS + 10 * estimator.mean_unchanged_count)
    reversal = -direction * clamp(change / estimator.size, -_MAX_CHANGE_TICKS, _MAX_CHANGE_TICKS)
    turn = direction * (direction - copysign(1.0, change))
    estimator.mean_unchanged_count = update_ewma(
        estimator.mean_unchanged_count, unchanged_count, count, _WINDOW_CHANGES
    )
    estimator.mean_reversal = update_ewma(estimator.mean_reversal, reversal, count, _WINDOW_CHANGES)
    estimator.mean_turn = update_ewma(estimator.mean_turn, turn, count, _WINDOW_CHANGES)
