"""Classifies an outlier price as a real move, a bad print or a split, using the bars that follow it.

One bar cannot distinguish a bad print from a crash, or a split from a profit warning. The next bars can: a bad print
reverts at once with normal variance around it, a split leaves the price near a simple ratio with unchanged variance,
and a real move is followed by high variance. Bars stay pending until one of these patterns appears.

Returns are log returns, and sigma is their forecast standard deviation. The gap of a session's first bar runs from
the last close to its open. The body runs from that open, or on other bars from the last close, to the close. A wick
is the distance from the body to the high or low. Observed variance is Parkinson's estimate, or the squared return of
a bar with no range.

Outlier thresholds:
    body    8 sigma, or 4 sigma if it exceeds 2.5%
    gap     6 sigma, or 4 sigma if it exceeds 15%
    wick    8 sigma and twice the body

An outlier gap or body is a level shift. The first rule that applies decides it:
    1. The price reverts. The spike is corrected if the reverting bar already opens near the original price, or the
       move is large (over 25 sigma, or over both 2.5% and 6 sigma), or the bar's own range contradicts its close.
       Otherwise it is accepted. If the reverting bar opens near the spike, the correction waits for one more bar,
       and follow-on volatility there accepts the spike instead.
    2. The move is at most 25 sigma and matches no split or unit-change factor: accepted after one bar.
    3. The n later bars show over 4 times their expected variance (24 / n times if a factor matches): accepted.
    4. Six later bars have arrived: a split is inferred if a factor matches and they show over 5% of their expected
       variance. Otherwise the move is accepted.

An outlier wick, or an open that its own bar reverts, is corrected unless the next bar shows follow-on volatility:
a variance over 4 times the expected one, and over 2% of the squared move.
"""

from enum import IntEnum
from math import exp, log, sqrt

from ..models.observations import PARKINSON_FACTOR
from ..stream.jit.compiled import kernel
from ..stream.jit.record import Array, Record, array
from .bar_aggregation import BarState
from .corporate_actions import AllowedInference, infer_split_factor, rescale_price_path
from .realized_measures import PricePath

# Outlier thresholds, in forecast standard deviations.
_BODY_SIGMAS, _GAP_SIGMAS, _WICK_SIGMAS = 8.0, 6.0, 8.0
# A body or gap above these absolute log returns has a lower threshold.
_LARGE_MOVE, _LARGE_GAP, _LARGE_MOVE_SIGMAS = 0.025, 0.15, 4.0
# Real spikes of up to about 2% have reverted within one bar, so a small spike is corrected only on direct evidence.
# Above this many standard deviations, a spike of any size counts as large.
_EXTREME_SIGMAS = 25.0
# The price has reverted if its residual is within this fraction of the move and within this many standard deviations.
_REVERSION_FRACTION, _REVERSION_SIGMAS = 0.35, 5.0
# Ratios of observed to expected variance: above the first a move is real, and below the second the price is stale.
_HIGH_VARIANCE_RATIO, _STALE_VARIANCE_RATIO = 4.0, 0.05
# After a real reversal, a bar's variance is at least this fraction of the squared move.
_FOLLOW_ON_VARIANCE_FRACTION = 0.02
# The length of the wick that replaces an erroneous high or low.
_TYPICAL_WICK_SIGMAS = 0.3
CONFIRMATION_WINDOW_BARS = 6


class BarClassification(IntEnum):
    """The filter's decision. A bar stays pending while it is `UNCONFIRMED_MOVE` or `SUSPECTED_SPLIT`."""

    ACCEPTED = 0
    CORRECTED = 1
    UNCONFIRMED_MOVE = 2
    SUSPECTED_SPLIT = 3
    INFERRED_SPLIT = 4


class PendingBar(Record):
    """A bar that awaits classification, with the forecast variances of its body and of its gap (0 if it has none)."""

    bar: BarState
    expected_variance: float
    expected_gap_variance: float


class OutlierFilter(Record):
    """The queue of pending bars, oldest first."""

    pending_count: int
    pending_bars: Array[PendingBar] = array(PendingBar, CONFIRMATION_WINDOW_BARS + 2)


@kernel
def classify_bar(
    outlier_filter: OutlierFilter, first_index: int, path: PricePath, allowed_inference: int
) -> BarClassification:
    """Classify the pending bar at `first_index`. All earlier bars must already have been applied to `path`.

    Bad prices are corrected in place, and an inferred split rescales `path`. `allowed_inference` is an
    `AllowedInference` value.
    """
    pending = outlier_filter.pending_bars[first_index]
    bar = pending.bar
    previous_price = path.price or bar.close
    # Fast path: the relative range bounds every log return in the bar, and is below the lowest threshold.
    relative_range = (
        max(bar.high, bar.open, bar.close, previous_price) / min(bar.low, bar.open, bar.close, previous_price) - 1
    )
    if relative_range**2 < _LARGE_MOVE_SIGMAS**2 * pending.expected_variance:
        return BarClassification.ACCEPTED
    has_gap = pending.expected_gap_variance > 0
    start_price = bar.close if has_gap and not bar.has_open else bar.open if has_gap else previous_price
    gap, body = log(start_price / previous_price), log(bar.close / start_price)
    gap_score = _compute_outlier_score(gap, pending.expected_gap_variance, _GAP_SIGMAS, _LARGE_GAP) if has_gap else 0.0
    body_score = _compute_outlier_score(body, pending.expected_variance, _BODY_SIGMAS, _LARGE_MOVE)
    if max(gap_score, body_score) < 1:
        return _classify_wick(outlier_filter, first_index, start_price, body)
    if has_gap and body_score >= 1 and abs(gap + body) < _REVERSION_FRACTION * abs(body):
        return _classify_open(outlier_filter, first_index, body)
    factor = infer_split_factor(gap, pending.expected_gap_variance, path, allowed_inference) if gap_score >= 1 else 0.0
    if gap_score > body_score or factor:
        return _classify_level_shift(
            outlier_filter, first_index, previous_price, pending.expected_gap_variance, path, factor
        )
    # Splits occur only overnight, but a change of unit can occur during a session.
    intraday_inference = min(allowed_inference, AllowedInference.UNIT_CHANGE.value)
    factor = 0.0 if has_gap else infer_split_factor(body, pending.expected_variance, path, intraday_inference)
    return _classify_level_shift(outlier_filter, first_index, start_price, pending.expected_variance, path, factor)


@kernel
def _compute_outlier_score(move: float, variance: float, sigmas: float, large_move: float) -> float:
    """Return the log return `move` as a multiple of its threshold. A score of 1 or more is an outlier."""
    return abs(move) / (sqrt(variance) * (_LARGE_MOVE_SIGMAS if abs(move) > large_move else sigmas))


@kernel
def _classify_level_shift(
    outlier_filter: OutlierFilter, first_index: int, start_price: float, variance: float, path: PricePath, factor: float
) -> BarClassification:
    """Classify a bar whose close is an outlier relative to `start_price`, by rules 1 to 4 of the module docstring.

    `variance` is the expected variance of the move. `factor` is the split or unit change that matches it, or 0.
    """
    bar = outlier_filter.pending_bars[first_index].bar
    move, cumulative_variance = log(bar.close / start_price), variance
    is_extreme = move**2 > _EXTREME_SIGMAS**2 * variance
    is_large = is_extreme or (abs(move) > _LARGE_MOVE and move**2 > _GAP_SIGMAS**2 * variance)
    for later_index in range(first_index + 1, outlier_filter.pending_count):
        pending = outlier_filter.pending_bars[later_index]
        cumulative_variance += pending.expected_variance + pending.expected_gap_variance
        if later_index == first_index + 1 and _is_close_contradicted(bar, pending.bar, start_price):
            return _classify_spike(outlier_filter, first_index, later_index, start_price, True)
        if _has_reverted(outlier_filter, later_index, start_price, move, cumulative_variance):
            return _classify_spike(outlier_filter, first_index, later_index, start_price, is_large)
    later_bar_count = outlier_filter.pending_count - first_index - 1
    if later_bar_count > 0:
        observed_variance, expected_variance = _sum_variances(outlier_filter, first_index + 1)
        # The threshold is higher for a suspected split, so that one volatile bar does not rule it out.
        threshold_scale = CONFIRMATION_WINDOW_BARS / later_bar_count if factor else 1
        if not (factor or is_extreme) or observed_variance > _HIGH_VARIANCE_RATIO * expected_variance * threshold_scale:
            return BarClassification.ACCEPTED
        if later_bar_count >= CONFIRMATION_WINDOW_BARS:
            if factor and observed_variance > _STALE_VARIANCE_RATIO * expected_variance * (path.bar_count > 1):
                rescale_price_path(path, factor)
                return BarClassification.INFERRED_SPLIT if path.bar_count > 1 else BarClassification.ACCEPTED
            return BarClassification.ACCEPTED
    return BarClassification.SUSPECTED_SPLIT if factor else BarClassification.UNCONFIRMED_MOVE


@kernel
def _is_close_contradicted(bar: BarState, next_bar: BarState, start_price: float) -> bool:
    """Return whether the high and low of `bar` and the next close are all nearer to `start_price` than to its close."""
    prices = bar.high, bar.low, next_bar.close
    return (
        bar.has_range != 0
        and _is_nearer(max(prices), start_price, bar.close)
        and _is_nearer(min(prices), start_price, bar.close)
    )


@kernel
def _has_reverted(
    outlier_filter: OutlierFilter, later_index: int, start_price: float, move: float, variance: float
) -> bool:
    """Return whether the bar at `later_index` closes near `start_price`, having moved over 65% of `move` by itself.

    `variance` is the expected variance accumulated since `start_price`.
    """
    close = outlier_filter.pending_bars[later_index].bar.close
    residual, last_return = (
        log(close / start_price),
        log(close / outlier_filter.pending_bars[later_index - 1].bar.close),
    )
    is_near = abs(residual) < min(_REVERSION_FRACTION * abs(move), _REVERSION_SIGMAS * sqrt(variance))
    return is_near and abs(last_return) > (1 - _REVERSION_FRACTION) * abs(move)


@kernel
def _classify_spike(
    outlier_filter: OutlierFilter, first_index: int, reversion_index: int, start_price: float, is_large: bool
) -> BarClassification:
    """Classify a spike that starts at `first_index` and reverts to `start_price` at `reversion_index`.

    The replacement price is the reverting bar's open, if that has already reverted. Otherwise it is the geometric
    mean of the adjacent closes for a one-bar intraday spike, `start_price` if the reversion is in a later session,
    and the reverting bar's close in other cases.
    """
    spike_price, reverting_bar = (
        outlier_filter.pending_bars[reversion_index - 1].bar.close,
        outlier_filter.pending_bars[reversion_index].bar,
    )
    is_same_session = outlier_filter.pending_bars[reversion_index].expected_gap_variance == 0
    opens_at_spike = reverting_bar.has_open and _is_nearer(reverting_bar.open, spike_price, start_price)
    opens_reverted = is_same_session and reverting_bar.has_open and not opens_at_spike
    if not (opens_reverted or is_large):
        return BarClassification.ACCEPTED
    if opens_at_spike:
        # Either the market traded at the spike, or the vendor sets each open to the previous close.
        if reversion_index + 1 == outlier_filter.pending_count:
            return BarClassification.UNCONFIRMED_MOVE
        if _has_follow_on_volatility(outlier_filter, reversion_index + 1, log(spike_price / start_price)):
            return BarClassification.ACCEPTED
    can_interpolate = (
        is_same_session
        and reversion_index == first_index + 1
        and outlier_filter.pending_bars[first_index].expected_gap_variance == 0
    )
    estimated_price = (
        sqrt(start_price * reverting_bar.close)
        if can_interpolate
        else reverting_bar.close
        if is_same_session
        else start_price
    )
    for index in range(first_index, reversion_index + 1):
        _correct_bar(
            outlier_filter.pending_bars[index], spike_price, reverting_bar.open if opens_reverted else estimated_price
        )
    return BarClassification.CORRECTED


@kernel
def _classify_open(outlier_filter: OutlierFilter, first_index: int, body: float) -> BarClassification:
    """Classify a session's opening price that is far from both the previous close and its own bar's close."""
    if first_index + 1 == outlier_filter.pending_count:
        return BarClassification.UNCONFIRMED_MOVE
    if _has_follow_on_volatility(outlier_filter, first_index + 1, body):
        return BarClassification.ACCEPTED
    bar = outlier_filter.pending_bars[first_index].bar
    _correct_bar(outlier_filter.pending_bars[first_index], bar.open, bar.close)
    if bar.has_range:
        bar.open = sqrt(bar.high * bar.low)
    return BarClassification.CORRECTED


@kernel
def _classify_wick(
    outlier_filter: OutlierFilter, first_index: int, start_price: float, body: float
) -> BarClassification:
    """Classify a bar with a normal gap and body by its wicks. A correction shortens any over half the threshold."""
    bar = outlier_filter.pending_bars[first_index].bar
    sigma = sqrt(outlier_filter.pending_bars[first_index].expected_variance)
    top, bottom = max(start_price, bar.close), min(start_price, bar.close)
    upper_wick = log(bar.high / top)
    lower_wick = log(bottom / bar.low)
    threshold = max(_WICK_SIGMAS * sigma, 2 * abs(body))
    if not bar.has_range or max(upper_wick, lower_wick) < threshold:
        return BarClassification.ACCEPTED
    if first_index + 1 == outlier_filter.pending_count:
        return BarClassification.UNCONFIRMED_MOVE
    if _has_follow_on_volatility(outlier_filter, first_index + 1, max(upper_wick, lower_wick)):
        return BarClassification.ACCEPTED
    wick_factor = exp(_TYPICAL_WICK_SIGMAS * sigma)
    bar.high = top * wick_factor if upper_wick > threshold / 2 else bar.high
    bar.low = bottom / wick_factor if lower_wick > threshold / 2 else bar.low
    return BarClassification.CORRECTED


@kernel
def _has_follow_on_volatility(outlier_filter: OutlierFilter, first_index: int, move: float) -> bool:
    """Return whether the bars from `first_index` are volatile enough to confirm the log return `move` as real."""
    observed_variance, expected_variance = _sum_variances(outlier_filter, first_index)
    return observed_variance > max(
        _HIGH_VARIANCE_RATIO * expected_variance,
        _FOLLOW_ON_VARIANCE_FRACTION * move**2 * (outlier_filter.pending_count - first_index),
    )


@kernel
def _sum_variances(outlier_filter: OutlierFilter, first_index: int) -> tuple[float, float]:
    """Return the observed and expected variance of the pending bars from `first_index`, excluding gaps."""
    observed_variance = expected_variance = 0.0
    for index in range(first_index, outlier_filter.pending_count):
        pending = outlier_filter.pending_bars[index]
        bar = pending.bar
        start_price = (
            bar.open if pending.expected_gap_variance > 0 else outlier_filter.pending_bars[index - 1].bar.close
        )
        observed_variance += (
            log(bar.high / bar.low) ** 2 / PARKINSON_FACTOR if bar.has_range else log(bar.close / start_price) ** 2
        )
        expected_variance += pending.expected_variance
    return observed_variance, expected_variance


@kernel
def _is_nearer(price: float, target: float, alternative: float) -> bool:
    """Return whether `price` is nearer to `target` than to `alternative`, in log distance."""
    return abs(log(price / target)) < abs(log(price / alternative))


@kernel
def _correct_bar(pending: PendingBar, bad_price: float, estimated_price: float) -> None:
    """Rescale by `estimated_price / bad_price` each price of the bar that is nearer to `bad_price`.

    If only one of the high and low was bad, its true value is unknown and is replaced by a typical wick.
    """
    bar, wick_factor = pending.bar, exp(_TYPICAL_WICK_SIGMAS * sqrt(pending.expected_variance))
    is_high_bad, is_low_bad = (
        _is_nearer(bar.high, bad_price, estimated_price),
        _is_nearer(bar.low, bad_price, estimated_price),
    )
    bar.open, bar.close = (
        _correct_price(bar.open, bad_price, estimated_price),
        _correct_price(bar.close, bad_price, estimated_price),
    )
    bar.high, bar.low = (
        _correct_price(bar.high, bad_price, estimated_price),
        _correct_price(bar.low, bad_price, estimated_price),
    )
    if is_high_bad != is_low_bad:
        bar.high = max(bar.open, bar.close) * wick_factor if is_high_bad else bar.high
        bar.low = min(bar.open, bar.close) / wick_factor if is_low_bad else bar.low


@kernel
def _correct_price(price: float, bad_price: float, estimated_price: float) -> float:
    return price / bad_price * estimated_price if _is_nearer(price, bad_price, estimated_price) else price
