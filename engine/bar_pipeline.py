"""Finalizes a bar: outlier filter, bar return, realized measures, model update and record.

An unconfirmed bar is applied only to a speculative copy of the state. Its record therefore shows the risk
if the move is real, and correcting the bar later leaves the primary state unaffected.
"""

from ..models.corrections.implied import apply_index, apply_snapshot
from ..models.corrections.signals import apply_signal
from ..models.horizons import Horizon
from ..models.observations import MIN_STALE_PRICE_BARS, BarReturn
from ..models.seasonality.intraday import sum_seasonal_weights
from ..models.seasonality.schedule import has_earnings_between
from ..models.seasonality.variance_time import BarCursor
from ..models.seasonality.weekly import get_weekday_weight
from ..models.state import Forecaster
from ..models.update import end_incomplete_day, observe_bar_return, plan_forward_schedule, start_day, update_forecasts
from ..stream.calendar.grid import get_bar_index
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import copy_record, kernel, noinline_kernel
from ..stream.schema.forecast_batch import ForecastRow
from .as_of_buffer import (
    CHANNEL_COUNT,
    INDEX_CHANNEL_COUNT,
    InputBuffers,
    get_oldest_entry,
    has_due_entry,
    remove_oldest_entry,
)
from .bar_aggregation import BarState, close_bar
from .corporate_actions import AllowedInference, SplitPhase, apply_adjustments, record_split
from .feed_checks import filter_oscillation, update_price_sign_check
from .outlier_filter import BarClassification, PendingBar, classify_bar
from .realized_measures import PriceQuality, compute_bar_return, reset_realized_measures, update_realized_measures
from .record_writer import write_confirmed_price, write_record
from .session_context import SessionContext, count_sessions_since, get_previous_close, get_session, seek_session
from .state import EngineState
from .tick_size import (
    compute_filter_weight,
    compute_stale_bar_count,
    filter_rounding,
    get_tick_size,
    smooth_variance,
    update_activity,
)

# Until there are _MIN_HISTORY_BARS, only a move of about 30% is an outlier.
_MIN_HISTORY_BARS, _COLD_START_VARIANCE = 40, 0.075**2
# The minimum expected overnight variance, as a fraction of the one-day forecast.
_MIN_OVERNIGHT_FRACTION = 0.15


@kernel
def finalize_bar(
    state: EngineState, speculative_state: EngineState, context: SessionContext, time: int, record: ForecastRow
) -> int:
    """Close the open bar, or renew the last forecast if none is open, and write the record for `time`.

    Return the number of pending bars that the outlier filter corrected.
    """
    outliers, has_price = state.outlier_filter, state.aggregator.bar.end_time != 0
    if has_price and (state.aggregator.bar.has_non_positive_price or state.price_sign.is_non_positive):
        has_price = state.aggregator.bar.close > 0
        update_price_sign_check(state.price_sign, state.aggregator.bar, get_session(context).close)
        # No VaR is tested across this bar.
        state.forecaster.discontinuity_count += 1
    if has_price:
        copy_record(outliers.pending_bars[outliers.pending_count].bar, state.aggregator.bar)
        outliers.pending_count += 1
    close_bar(state.aggregator, time)
    split = state.adjustments.inferred_split
    if split.phase == SplitPhase.UNCONFIRMED and time >= split.expiry_time:
        split.phase = SplitPhase.NONE.value
    active_state, classification = state, BarClassification.ACCEPTED
    confirmed_count = corrected_count = 0
    for index in range(outliers.pending_count):
        bar = outliers.pending_bars[index].bar
        if active_state.adjustments.pending_count:
            apply_adjustments(active_state.adjustments, bar, active_state.price_path)
        if confirmed_count == index:
            classification = _classify_pending_bar(state, context, index)
            corrected_count += classification == BarClassification.CORRECTED
            if classification == BarClassification.ACCEPTED or classification == BarClassification.CORRECTED:
                confirmed_count += 1
            else:
                copy_record(speculative_state, state)
                active_state = speculative_state
        _apply_bar(active_state, seek_session(context, bar.end_time), bar)
    if not has_price:
        _begin_bar(active_state, get_session(context), time)
        if time == get_session(context).close:
            end_incomplete_day(active_state.forecaster)
    write_record(active_state, context, classification, record)
    write_confirmed_price(state.price_path, active_state.price_path, corrected_count > 0, record)
    record.outlook_revision = state.forecaster.context.forward_schedule.revision
    if split.phase != SplitPhase.UNCONFIRMED:
        split.phase = SplitPhase.NONE.value
    outliers.pending_count -= confirmed_count
    for index in range(outliers.pending_count if confirmed_count else 0):
        copy_record(outliers.pending_bars[index], outliers.pending_bars[index + confirmed_count])
    return corrected_count


@kernel
def _classify_pending_bar(state: EngineState, context: SessionContext, index: int) -> BarClassification:
    """Classify the pending bar at `index`. An inferred split is recorded, and its bar is accepted."""
    outliers, path = state.outlier_filter, state.price_path
    if state.price_sign.is_non_positive and state.price_sign.is_confirmed:
        # No later bar can classify the fall that preceded it.
        return BarClassification.ACCEPTED
    previous_time, previous_factor = path.time, path.adjustment_factor
    for later_index in range(index, outliers.pending_count):
        pending = outliers.pending_bars[later_index]
        bar_context = seek_session(context, pending.bar.end_time)
        _set_expected_variances(pending, state.forecaster, bar_context, previous_time)
        previous_time = pending.bar.end_time
    pending = outliers.pending_bars[index]
    classification = classify_bar(outliers, index, path, _get_allowed_inference(state, pending))
    if classification != BarClassification.INFERRED_SPLIT:
        return classification
    split = state.adjustments.inferred_split
    split.phase = SplitPhase.UNCONFIRMED.value
    split.gap_start, split.gap_end = path.time, pending.bar.end_time
    split.expiry_time = context.sessions[context.session_index + 1].close
    split.factor = path.adjustment_factor / previous_factor
    record_split(path, split.factor, split.factor)
    return BarClassification.ACCEPTED


@kernel
def _get_allowed_inference(state: EngineState, pending: PendingBar) -> int:
    """Return the `AllowedInference` value for the move into the `pending` bar."""
    schedule, end_time = state.forecaster.announcements.schedule, pending.bar.end_time
    if end_time in (state.adjustments.real_move_end, state.price_sign.recovery_time):
        return AllowedInference.NONE.value
    if pending.expected_gap_variance > 0 and has_earnings_between(schedule, state.price_path.time, end_time):
        return AllowedInference.LARGE_UNIT_CHANGE.value
    return AllowedInference.SPLIT.value if state.settings.can_split else AllowedInference.UNIT_CHANGE.value


@kernel
def _set_expected_variances(
    pending: PendingBar, forecaster: Forecaster, context: SessionContext, start_time: int
) -> None:
    """Set the variances from `start_time` to the end of `pending`, using the last confirmed forecast."""
    session, previous_close = get_session(context), get_previous_close(context)
    missing_session_count = count_sessions_since(context, start_time)
    is_new_session = start_time <= previous_close
    has_gap = is_new_session and (session.open != previous_close or missing_session_count > 0 or start_time == 0)
    if forecaster.context.features.bar_count < _MIN_HISTORY_BARS:
        pending.expected_variance = _COLD_START_VARIANCE
        pending.expected_gap_variance = _COLD_START_VARIANCE * has_gap
        return
    variances, horizons = forecaster.forecasts.variance, forecaster.context.forward_schedule.horizons
    rate = max(variances[Horizon.BAR] / horizons[Horizon.BAR].ex_event, forecaster.forecasts.rate[Horizon.DAY])
    rate *= get_weekday_weight(forecaster.seasonality.weekly, session.date)
    index = get_bar_index(session, pending.bar.end_time)
    first_index = index if has_gap else 0 if is_new_session else get_bar_index(session, start_time) + 1
    pending.expected_variance = rate * sum_seasonal_weights(forecaster.seasonality, min(first_index, index), index + 1)
    overnight_variance = max(forecaster.forecasts.overnight, _MIN_OVERNIGHT_FRACTION * variances[Horizon.DAY])
    unobserved_variance = (
        rate * sum_seasonal_weights(forecaster.seasonality, 0, index) + missing_session_count * variances[Horizon.DAY]
    )
    rounding_variance = forecaster.rounding_variance
    pending.expected_variance += rounding_variance
    pending.expected_gap_variance = overnight_variance + unobserved_variance + rounding_variance if has_gap else 0.0


@kernel
def _begin_bar(state: EngineState, session: SessionRow, time: int) -> None:
    """Clear the last bar's result for the bar that ends at `time`. A new `session` resets the realized measures."""
    state.bar_result.price_quality = PriceQuality.MISSING
    state.bar_result.is_jump = state.bar_result.was_reset = 0
    state.bar_return.time, state.bar_return.bar_index = time, get_bar_index(session, time)
    if state.realized.session_open != session.open:
        reset_realized_measures(state.realized, session)


@kernel
def _apply_bar(state: EngineState, context: SessionContext, bar: BarState) -> None:
    """Update the realized measures and the models with `bar`, and set `state.bar_result`."""
    result, bar_return, forecaster = state.bar_result, state.bar_return, state.forecaster
    _begin_bar(state, get_session(context), bar.end_time)
    previous_price = state.price_path.price
    compute_bar_return(state.price_path, bar, context, bar_return)
    update_realized_measures(state.realized, bar_return)
    variance_time = forecaster.context.forward_schedule.horizons[Horizon.BAR].ex_event
    is_stale, exceeds_tick = state.price_path.flat_bar_count >= MIN_STALE_PRICE_BARS, True
    forecaster.rounding_variance = 0.0
    if update_activity(state.tick_size, bar_return.log_return == 0):
        is_stale, exceeds_tick = _apply_tick_size(state, previous_price, variance_time)
    result.price_quality = PriceQuality.STALE if is_stale else PriceQuality.VALID
    if not bar_return.is_first_of_session and bar_return.log_return != 0:
        filter_oscillation(state.oscillation, bar_return, forecaster.day.rate_at_open * variance_time, exceeds_tick)
    if result.price_quality == PriceQuality.VALID:
        previous_reset_count = forecaster.reset_count
        result.is_jump = _observe_return(forecaster, context, bar_return) and exceeds_tick
        _release_inputs(state.input_buffers, forecaster, context, bar_return.time)
        cursor = BarCursor(context.sessions, context.session_index, bar_return.bar_index, bar_return.time)
        update_forecasts(forecaster, cursor)
        result.was_reset = forecaster.reset_count > previous_reset_count
        state.realized.jump_count += result.is_jump
    elif bar.end_time == get_session(context).close:
        end_incomplete_day(forecaster)


@noinline_kernel
def _apply_tick_size(state: EngineState, previous_price: float, variance_time: float) -> tuple[bool, bool]:
    """Filter the rounding noise of the last bar. Return whether it is stale, and whether it moved by over a tick.

    A change of one tick is evidence of neither oscillation nor a jump.
    """
    estimator, bar_return, price = state.tick_size, state.bar_return, state.price_path.price
    is_stale = state.price_path.flat_bar_count >= compute_stale_bar_count(estimator)
    filter_rounding(estimator, bar_return, previous_price, price, state.oscillation.is_oscillating != 0)
    relative_tick = get_tick_size(estimator) / price
    state.forecaster.rounding_variance = compute_filter_weight(estimator) * relative_tick**2 / 4
    if state.forecaster.rounding_variance > 0 and variance_time > 0 and not is_stale:
        bar_count = max(bar_return.bar_index + 1 - bar_return.first_bar_index, 1)
        smooth_variance(estimator, bar_return, variance_time * bar_count, price)
    return is_stale, abs(bar_return.log_return) > 1.5 * relative_tick


@kernel
def _observe_return(forecaster: Forecaster, context: SessionContext, bar_return: BarReturn) -> bool:
    """Pass `bar_return` to the models, starting a new day if necessary. Return whether it is a jump."""
    sessions, built_in_announcements, session_index = context
    skipped_count = 0
    if forecaster.day.open_time != sessions[session_index].open:
        # Add 1 because in a market that never closes, the open is also the previous session's close.
        skipped_count = count_sessions_since(context, forecaster.day.open_time + 1) if forecaster.day.open_time else 0
        end_incomplete_day(forecaster)
        start_day(forecaster, sessions, session_index)
    if not forecaster.announcements.schedule.is_planned:
        plan_forward_schedule(forecaster, built_in_announcements, sessions, session_index)
    return observe_bar_return(forecaster, bar_return, skipped_count)


@kernel
def _release_inputs(buffers: InputBuffers, forecaster: Forecaster, context: SessionContext, time: int) -> None:
    """Pass the models every snapshot, index level and signal that was known at `time`, in time order."""
    while has_due_entry(buffers.snapshots, time):
        snapshot = get_oldest_entry(buffers.snapshots)
        apply_snapshot(forecaster.options, snapshot, count_sessions_since(context, snapshot.as_of))
        remove_oldest_entry(buffers.snapshots)
    for index in range(CHANNEL_COUNT if buffers.has_observations else 0):
        channel = buffers.channels[index]
        while has_due_entry(channel, time):
            entry = get_oldest_entry(channel)
            if index < INDEX_CHANNEL_COUNT:
                apply_index(forecaster.options, index, entry, count_sessions_since(context, entry.as_of))
            else:
                apply_signal(forecaster.signals, index - INDEX_CHANNEL_COUNT, entry.value)
            remove_oldest_entry(channel)
