"""Applies declared price adjustments (splits, dividends, futures rolls), and infers undeclared splits from prices."""

from enum import IntEnum
from math import exp, inf, log, sqrt

import numpy as np

from ..stream.jit.compiled import kernel
from ..stream.jit.record import Array, Record, array
from ..stream.schema.dispositions import EventDisposition
from ..stream.schema.event_batch import CASH_DIVIDEND, EventRow
from ..stream.schema.labels import hash_label
from .bar_aggregation import BarState
from .realized_measures import PricePath, RealizedMeasures

MAX_PENDING_ADJUSTMENTS = 8
# Above this absolute log factor, the observed return shows whether a declared factor is inverted or already applied.
_MIN_DETECTABLE_LOG_FACTOR = 0.1

# New shares per old share. Only integer ratios are also reverse splits: a fractional rise suggests a takeover bid.
# No ratio is under 2: real gaps of that size are far more frequent than such splits.
_INTEGER_RATIOS = (*range(2, 11), 12, 15, 20, 25, 30, 35, 40, 50, 60, 70, 75, 80, 100, 150, 200)
_SPLIT_LOG_FACTORS = np.log([*_INTEGER_RATIOS, *(1 / ratio for ratio in (*_INTEGER_RATIOS, 5 / 2))])
# The overnight return adds to a split's log factor. The tolerance for it is the larger of this many standard
# deviations and this fraction of (|log factor| - log 1.5), since a very large gap has no other likely cause.
_SPLIT_TOLERANCE_SIGMAS, _SPLIT_TOLERANCE_FRACTION = 2.5, 0.12
# A log return within this tolerance of a multiple of log 10 can be a change of price unit.
_LOG_10, _UNIT_CHANGE_TOLERANCE = log(10), 0.05
# A declared factor within this log distance of the inferred one is the same ratio, rounded.
_FACTOR_TOLERANCE = 1e-3
# Two factors for one time whose logs differ by less than this fraction, in either direction, are one action.
_DUPLICATE_TOLERANCE = 0.01
# With no kind, a factor within this log distance of 1 is no split, and one near a usual ratio is. Others are unclear.
_MAX_DIVIDEND_LOG_FACTOR = 0.05
_USUAL_SPLIT_LOG_RATIOS = np.log([*_INTEGER_RATIOS, 3 / 2, 5 / 2])
_SPLIT, _DIVIDEND, _ROLL, _CASH_DIVIDEND = map(hash_label, (b"split", b"dividend", b"roll", CASH_DIVIDEND.encode()))


class AllowedInference(IntEnum):
    """Which explanations other than a real move are allowed. Each value includes the lower ones."""

    NONE = 0
    LARGE_UNIT_CHANGE = 1  # A factor of 100 or more.
    UNIT_CHANGE = 2
    SPLIT = 3


class PendingAdjustment(Record):
    """A declared adjustment. An entry with `is_applied` set is retained only to detect duplicates.

    `kind` is the event's `key`. For a cash dividend, `factor` holds the amount.
    """

    effective_time: int
    factor: float
    is_applied: int
    kind: int


class InferredSplit(Record):
    """The last inferred split, which lies between the bars that end at `gap_start` and `gap_end`.

    An adjustment can confirm or deny it until `expiry_time`. `phase` is a `SplitPhase`.
    """

    phase: int
    gap_start: int
    gap_end: int
    expiry_time: int
    factor: float


class AdjustmentQueue(Record):
    """The declared adjustments and the last inferred split of a symbol.

    `real_move_end` is the end time of the last bar whose move was declared real, by a factor of 1.
    `forked_gap_end` is the `gap_end` for which the engine last forked the state.
    """

    pending_count: int
    entries: Array[PendingAdjustment] = array(PendingAdjustment, MAX_PENDING_ADJUSTMENTS)
    inferred_split: InferredSplit
    real_move_end: int
    forked_gap_end: int


class SplitPhase(IntEnum):
    """The status of an inferred split. The values are persisted.

    `DENIED` and `CORRECTED` last until one record has reported them.
    """

    NONE = 0
    UNCONFIRMED = 1
    DENIED = 2
    CORRECTED = 3


@kernel
def enqueue_adjustment(
    adjustments: AdjustmentQueue, event: EventRow, path: PricePath, realized: RealizedMeasures
) -> EventDisposition:
    """Queue the adjustment `event`. A past-dated one is late unless it resolves the inferred split."""
    free_index = -1
    for index in range(MAX_PENDING_ADJUSTMENTS):
        entry = adjustments.entries[index]
        if entry.effective_time == event.at and _is_same_action(entry, event):
            entry.kind = event.key if event.key in (_SPLIT, _DIVIDEND, _ROLL) else entry.kind
            return EventDisposition.DUPLICATE
        if (entry.is_applied or entry.effective_time == 0) and (
            free_index < 0 or entry.effective_time < adjustments.entries[free_index].effective_time
        ):
            free_index = index
    is_past = event.at < path.time
    if is_past and not _resolve_inferred_split(adjustments.inferred_split, event, path, realized):
        return EventDisposition.LATE
    if free_index < 0:
        return EventDisposition.USED if is_past else EventDisposition.OVER_LIMIT
    adjustment = adjustments.entries[free_index]
    adjustment.effective_time, adjustment.factor, adjustment.is_applied = event.at, event.value, is_past
    adjustment.kind = event.key
    adjustments.pending_count += not is_past
    return EventDisposition.USED


@kernel
def _is_same_action(entry: PendingAdjustment, event: EventRow) -> bool:
    if _CASH_DIVIDEND in (entry.kind, event.key):
        return entry.kind == event.key and entry.factor == event.value
    size = abs(log(entry.factor))
    return abs(abs(log(event.value)) - size) <= _DUPLICATE_TOLERANCE * size


@kernel
def is_split_denial(inferred_split: InferredSplit, event: EventRow) -> bool:
    """Return whether the adjustment `event` declares the move of an unconfirmed split real."""
    is_in_gap = inferred_split.gap_start <= event.at < inferred_split.gap_end
    return inferred_split.phase == SplitPhase.UNCONFIRMED and is_in_gap and _declares_real_move(event)


@kernel
def _declares_real_move(event: EventRow) -> bool:
    return event.value == 1 and event.key != _CASH_DIVIDEND


@kernel
def _resolve_inferred_split(
    inferred_split: InferredSplit, event: EventRow, path: PricePath, realized: RealizedMeasures
) -> bool:
    """Return whether the past-dated adjustment `event` confirms or denies the inferred split."""
    if not inferred_split.gap_start <= event.at < inferred_split.gap_end or event.key == _CASH_DIVIDEND:
        return False
    if _declares_real_move(event):
        # The engine has already switched to the state in which the move is real.
        return inferred_split.phase == SplitPhase.DENIED
    if inferred_split.phase != SplitPhase.UNCONFIRMED:
        return False
    inferred_log = log(inferred_split.factor)
    correction = log(_resolve_declared_factor(event.value, inferred_log)) - inferred_log
    if abs(correction) > abs(inferred_log) / 3:
        return False
    inferred_split.phase = SplitPhase.NONE.value
    is_corrected = abs(correction) > _FACTOR_TOLERANCE
    path.assumed_split_factor /= inferred_split.factor
    if event.key in (_DIVIDEND, _ROLL):
        path.split_factor /= inferred_split.factor
    elif is_corrected:
        path.split_factor *= exp(correction)
    if is_corrected:
        inferred_split.phase = SplitPhase.CORRECTED.value
        path.adjustment_factor = path.adjustment_factor * exp(correction)
        if realized.session_open < inferred_split.gap_end:
            path.previous_close *= exp(correction)
        if inferred_split.gap_start <= realized.session_open < inferred_split.gap_end:
            realized.overnight_return -= correction
    return True


@kernel
def apply_adjustments(adjustments: AdjustmentQueue, bar: BarState, path: PricePath) -> None:
    """Rescale `path` by the pending adjustments that take effect before the end of `bar`."""
    factor = split_factor = assumed_factor = 1.0
    cash_amount, split_time = 0.0, 0
    for index in range(MAX_PENDING_ADJUSTMENTS):
        adjustment = adjustments.entries[index]
        if not adjustment.effective_time or adjustment.is_applied or adjustment.effective_time >= bar.end_time:
            continue
        adjustment.is_applied = True
        adjustments.pending_count -= 1
        if adjustment.kind == _CASH_DIVIDEND:
            cash_amount += adjustment.factor
            continue
        factor *= adjustment.factor
        if adjustment.factor == 1:
            adjustments.real_move_end = bar.end_time
        if _changes_shares(adjustment):
            split_factor, split_time = split_factor * adjustment.factor, max(split_time, adjustment.effective_time)
            if adjustment.kind != _SPLIT and not _is_usual_ratio(adjustment.factor):
                assumed_factor *= adjustment.factor
    if path.price > 0 and factor != 1:
        resolved_factor = _resolve_declared_factor(factor, log(bar.close / path.price))
        exponent = round(log(resolved_factor) / log(factor))
        rescale_price_path(path, resolved_factor)
        record_split(path, split_factor**exponent, assumed_factor**exponent)
    elif path.price == 0 and split_factor != 1:
        # No price needs rescaling, but a quantity that is dated before the split does.
        record_split(path, split_factor, assumed_factor)
        path.split_time = split_time
    if 0 < cash_amount < path.price:
        rescale_price_path(path, _resolve_declared_factor(1 - cash_amount / path.price, log(bar.close / path.price)))


@kernel
def _changes_shares(adjustment: PendingAdjustment) -> bool:
    if adjustment.kind in (_SPLIT, _DIVIDEND, _ROLL):
        return adjustment.kind == _SPLIT
    return abs(log(adjustment.factor)) > _MAX_DIVIDEND_LOG_FACTOR


@kernel
def _is_usual_ratio(factor: float) -> bool:
    distance = inf
    for log_ratio in _USUAL_SPLIT_LOG_RATIOS:
        distance = min(distance, abs(abs(log(factor)) - log_ratio))
    return distance < _FACTOR_TOLERANCE


@kernel
def record_split(path: PricePath, factor: float, assumed_factor: float) -> None:
    """State that `factor` changed the number of shares, and that `assumed_factor` of it is not certain to have."""
    if factor != 1:
        path.split_time = path.time
        path.split_factor *= factor
        path.assumed_split_factor *= assumed_factor


@kernel
def _resolve_declared_factor(factor: float, observed_return: float) -> float:
    """Return 1 or `1 / factor` if the log `observed_return` matches that instead, otherwise `factor`.

    Vendors quote split ratios in both directions, and some send prices that are already adjusted.
    """
    declared_log = log(factor)
    for alternative in (0.0, -declared_log):
        if (
            abs(declared_log) > _MIN_DETECTABLE_LOG_FACTOR
            and abs(observed_return - alternative) < abs(declared_log) / 3
        ):
            return exp(alternative)
    return factor


@kernel
def rescale_price_path(path: PricePath, factor: float) -> None:
    path.price, path.adjustment_factor = path.price * factor, path.adjustment_factor * factor
    path.previous_close *= factor


@kernel
def infer_split_factor(log_return: float, variance: float, path: PricePath, allowed_inference: int) -> float:
    """Return the split or unit-change factor that could explain the outlier `log_return`, or 0 if there is none.

    `variance` is the expected variance of the return, and `allowed_inference` an `AllowedInference` value. Any feed
    can change its unit by a power of ten. A symbol's first price is unverified, so after it any factor is possible.
    """
    exponent = round(log_return / _LOG_10)
    if allowed_inference == AllowedInference.NONE or (
        allowed_inference == AllowedInference.LARGE_UNIT_CHANGE and abs(exponent) < 2
    ):
        return 0.0
    if path.bar_count <= 1:
        return exp(log_return)
    if exponent and abs(log_return - exponent * _LOG_10) < _UNIT_CHANGE_TOLERANCE:
        return 10.0**exponent
    nearest = _SPLIT_LOG_FACTORS[0]
    for log_factor in _SPLIT_LOG_FACTORS:
        nearest = log_factor if abs(log_return - log_factor) < abs(log_return - nearest) else nearest
    tolerance = max(_SPLIT_TOLERANCE_SIGMAS * sqrt(variance), _SPLIT_TOLERANCE_FRACTION * (abs(nearest) - log(3 / 2)))
    is_near = abs(log_return - nearest) < min(tolerance, abs(nearest) / 3)
    return exp(nearest) if allowed_inference == AllowedInference.SPLIT and is_near else 0.0
