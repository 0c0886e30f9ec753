"""The compiled loop over one symbol's events: the same code for one tick and for millions.

A tick or clock that skips a whole trading day is quarantined until a later event confirms its timestamp,
so that one wrong timestamp does not make every later tick late.
"""

from enum import IntEnum
from math import isnan, nan, sqrt

import numpy as np

from ..models.horizons import HORIZON_DAYS, MAX_HORIZON_DAYS, Horizon
from ..models.seasonality.schedule import BuiltInAnnouncement, apply_announcement
from ..models.state import Forecaster
from ..models.update import observe_daily_bar
from ..stream.calendar.grid import count_completed_bars, find_session_index, get_bar_end, get_bar_index
from ..stream.calendar.sessions import NO_BAR, SessionRow
from ..stream.jit.compiled import copy_record, entry_point, kernel
from ..stream.jit.record import Array
from ..stream.schema.dispositions import EventDisposition
from ..stream.schema.event_batch import (
    ADJUSTMENT,
    ANNOUNCEMENT,
    CLOCK,
    DAILY,
    IMPLIED,
    INDEX,
    RESET,
    SIGNAL,
    TICK,
    EventRow,
)
from ..stream.schema.events import MAX_PRICE
from ..stream.schema.forecast_batch import ForecastRow
from ..stream.times import DAY, HOUR
from .as_of_buffer import BufferBounds, enqueue_observation, enqueue_snapshot
from .bar_aggregation import (
    BarState,
    TickAggregator,
    aggregate_tick,
    classify_tick_order,
    is_complete_bar,
    is_valid_price,
)
from .bar_pipeline import finalize_bar
from .corporate_actions import enqueue_adjustment, is_split_denial
from .feed_checks import update_calendar_check
from .outlier_filter import CONFIRMATION_WINDOW_BARS
from .session_context import SessionContext, get_previous_close, get_session, seek_session
from .state import EngineState

NO_TIME = 0
# An event can also complete the bar that was open before it, and release a quarantined tick.
MAX_EXTRA_RECORDS = 2
# How far ahead a tick outside trading hours can advance the watermark, normally and on a mismatched calendar.
_MAX_AFTER_HOURS_LEAD, _MAX_MISMATCHED_LEAD = 6 * HOUR, 20 * DAY
# An event further than this after the quarantined one does not confirm it.
_MAX_CONFIRMATION_LEAD = 180 * DAY
_MIN_DAYS_FOR_PLAUSIBILITY_CHECK = 3


class StopReason(IntEnum):
    """Why the loop returned. Except for `DONE`, the caller must handle it and then resume the loop."""

    DONE = 0
    RESET = 1
    INVALID_FIRST_TICK = 2
    WRONG_CALENDAR = 3
    SPLIT_INFERRED = 4
    SPLIT_DENIED = 5


def _run_events(
    states: Array[EngineState],
    scratch_states: Array[EngineState],
    sessions: Array[SessionRow],
    built_in_announcements: Array[BuiltInAnnouncement],
    events: Array[EventRow],
    records: Array[ForecastRow],
    disposition_counts: np.ndarray,
) -> tuple[int, int, int]:
    """Return the number of events processed, the number of records written, and a `StopReason` value.

    Each iteration consumes an event, finalizes a bar, or both. An event that finds an earlier bar still
    open finalizes that bar and is examined again. An iteration that infers a split is rolled back once,
    so that the caller can fork the state before it.

    The arguments are plain arrays because numba dispatches on those without calling Python code.
    """
    state, speculative_state, rollback_state = states[0], scratch_states[0], scratch_states[1]
    processed_count = record_count = session_index = 0
    while processed_count < len(events) and record_count < len(records):
        is_released = _confirms_quarantined_event(events[processed_count], state.quarantined_event)
        event = state.quarantined_event if is_released else events[processed_count]
        session_index = find_session_index(sessions, event.time, session_index)
        context = SessionContext(sessions, built_in_announcements, session_index)
        if event.kind not in (TICK, CLOCK):
            if event.kind == RESET:
                return processed_count, record_count, StopReason.RESET.value
            if event.kind == ADJUSTMENT and is_split_denial(state.adjustments.inferred_split, event):
                return processed_count, record_count, StopReason.SPLIT_DENIED.value
            disposition_counts[_dispatch_input(state, context, event)] += 1
            processed_count += 1
            continue
        can_infer_split = state.outlier_filter.pending_count >= CONFIRMATION_WINDOW_BARS
        if can_infer_split:
            copy_record(rollback_state, state)
        aggregator, was_mismatched = state.aggregator, state.calendar_check.is_mismatched
        disposition = _classify_event(state, context, event, is_released)
        if disposition == EventDisposition.LATE and _is_first_tick_invalid(aggregator, context, event):
            return processed_count, record_count, StopReason.INVALID_FIRST_TICK.value
        if state.calendar_check.is_mismatched > was_mismatched:
            return processed_count, record_count, StopReason.WRONG_CALENDAR.value
        advances_time = _advances_time(aggregator, context, event, disposition)
        bar_end = _get_elapsed_bar_end(aggregator.bar, event) if advances_time else NO_TIME
        is_consumed = bar_end == NO_TIME
        if is_consumed and advances_time:
            state.feed_delay_seconds = event.delay
            bar_end = _consume_event(aggregator, context, event, disposition)
        if bar_end != NO_TIME:
            bar_context = seek_session(context, bar_end)
            corrected_count = finalize_bar(state, speculative_state, bar_context, bar_end, records[record_count])
            gap_end = state.adjustments.inferred_split.gap_end
            if can_infer_split and gap_end > state.adjustments.forked_gap_end:
                copy_record(state, rollback_state)
                state.adjustments.forked_gap_end = gap_end
                return processed_count, record_count, StopReason.SPLIT_INFERRED.value
            disposition_counts[EventDisposition.PRICE_REFUSED] += corrected_count
            record_count += 1
        if is_consumed:
            _record_disposition(state.quarantined_event, event, disposition, is_released, disposition_counts)
            processed_count += not is_released
    return processed_count, record_count, StopReason.DONE.value


run_events = entry_point(_run_events, "Compiling the engine. This happens once and takes about half a minute.")


@kernel
def _classify_event(
    state: EngineState, context: SessionContext, event: EventRow, is_released: bool
) -> EventDisposition:
    """Classify a tick or clock, and add a tick to the calendar check."""
    if event.kind == TICK and not is_valid_price(event.price):
        # Before the first positive bar there is no forecast for a degraded record to repeat.
        has_history = state.price_path.bar_count + state.outlier_filter.pending_count > 0
        if not (has_history and -MAX_PRICE <= event.price <= 0):
            return EventDisposition.INVALID
    if event.time <= 0 or not 0 < context.session_index < len(context.sessions) - MAX_HORIZON_DAYS - 1:
        return EventDisposition.OUTSIDE_HOURS
    check, is_guessed = state.calendar_check, state.settings.is_calendar_guessed != 0
    session = get_session(context)
    # A bar that ends at the open is the last of the pre-market.
    is_pre_market = event.time == session.open and not isnan(event.open)
    bar_index = NO_BAR if is_pre_market else get_bar_index(session, event.time)
    if event.kind == TICK and bar_index == NO_BAR:
        if _is_near_latest_time(state.aggregator, event):
            update_calendar_check(check, context, event.time, NO_BAR, is_guessed)
        return EventDisposition.WRONG_CALENDAR if check.is_mismatched else EventDisposition.OUTSIDE_HOURS
    if not is_released and _exceeds_max_gap(context, _get_latest_time(state.aggregator), event.time):
        return EventDisposition.FAR_AHEAD
    if event.kind == CLOCK:
        return EventDisposition.USED
    disposition = classify_tick_order(state.aggregator, event)
    if disposition == EventDisposition.USED:
        update_calendar_check(check, context, event.time, bar_index, is_guessed)
    return disposition


@kernel
def _advances_time(
    aggregator: TickAggregator, context: SessionContext, event: EventRow, disposition: EventDisposition
) -> bool:
    """Return whether `event` can complete a bar.

    A tick outside trading hours acts as a clock, so that records can report a mismatched calendar.
    """
    if disposition == EventDisposition.USED:
        return True
    if disposition == EventDisposition.WRONG_CALENDAR:
        return _is_near_latest_time(aggregator, event)
    sessions, index = context.sessions, context.session_index
    if disposition != EventDisposition.OUTSIDE_HOURS or event.kind != TICK or index == 0:
        return False
    session = sessions[index] if event.time > sessions[index].open else sessions[index - 1]
    deadline = _get_last_bar_end(context, event.time) + _MAX_AFTER_HOURS_LEAD
    return aggregator.last_tick_time >= session.open and event.time < deadline


@kernel
def _consume_event(
    aggregator: TickAggregator, context: SessionContext, event: EventRow, disposition: EventDisposition
) -> int:
    """Apply a tick or clock. Return the end time of the bar to finalize immediately, or `NO_TIME`."""
    if event.kind == TICK and disposition == EventDisposition.USED:
        session = get_session(context)
        bar_end = get_bar_end(session, get_bar_index(session, event.time))
        aggregate_tick(aggregator, event, bar_end)
        return bar_end if event.time == bar_end and is_complete_bar(event) else NO_TIME
    bar_end = _get_last_bar_end(context, event.time)
    if disposition == EventDisposition.WRONG_CALENDAR and aggregator.tick_count == 0:
        # With no price in trading hours there would be no record to carry the warning.
        aggregate_tick(aggregator, event, bar_end)
        return bar_end
    is_idle = aggregator.bar.end_time == 0 and aggregator.tick_count > 0
    return bar_end if is_idle and bar_end > aggregator.watermark else NO_TIME


@kernel
def _get_last_bar_end(context: SessionContext, time: int) -> int:
    """Return the end time of the last bar that has ended at `time`."""
    ended_count = count_completed_bars(get_session(context), time)
    return get_bar_end(get_session(context), ended_count - 1) if ended_count else get_previous_close(context)


@kernel
def _get_elapsed_bar_end(bar: BarState, event: EventRow) -> int:
    """Return the end time of the open `bar` if `event` shows that it has ended, otherwise `NO_TIME`."""
    has_ended = event.time > bar.end_time or (event.kind == CLOCK and event.time == bar.end_time)
    return bar.end_time if has_ended else NO_TIME


@kernel
def _get_latest_time(aggregator: TickAggregator) -> int:
    return max(aggregator.last_tick_time, aggregator.watermark)


@kernel
def _is_near_latest_time(aggregator: TickAggregator, tick: EventRow) -> bool:
    latest_time = _get_latest_time(aggregator)
    return latest_time == NO_TIME or latest_time <= tick.time < latest_time + _MAX_MISMATCHED_LEAD


@kernel
def _exceeds_max_gap(context: SessionContext, start_time: int, end_time: int) -> bool:
    """Return whether a session's worth of bars lies between the times. `context` is at `end_time`."""
    if start_time == NO_TIME or start_time > get_previous_close(context):
        return False
    start_index = find_session_index(context.sessions, start_time, context.session_index - 1)
    start_session, end_session = context.sessions[start_index], get_session(context)
    skipped_count = (
        start_session.bars
        - count_completed_bars(start_session, start_time)
        + count_completed_bars(end_session, end_time - 1)
    )
    return context.session_index - start_index > 1 or skipped_count >= end_session.bars


@kernel
def _is_first_tick_invalid(aggregator: TickAggregator, context: SessionContext, tick: EventRow) -> bool:
    """Return whether the second `tick` shows that the first, which had no predecessor to check, was far ahead."""
    first_time = aggregator.last_tick_time
    if aggregator.tick_count != 1 or tick.time >= first_time:
        return False
    return _exceeds_max_gap(seek_session(context, first_time), tick.time, first_time)


@kernel
def _confirms_quarantined_event(event: EventRow, quarantined: EventRow) -> bool:
    if quarantined.time == NO_TIME or event.kind not in (TICK, CLOCK):
        return False
    is_later = event.time > quarantined.time or (
        event.time == quarantined.time and quarantined.kind == TICK and event.kind == CLOCK
    )
    return is_later and event.time < quarantined.time + _MAX_CONFIRMATION_LEAD


@kernel
def _record_disposition(
    quarantined: EventRow, event: EventRow, disposition: EventDisposition, is_released: bool, counts: np.ndarray
) -> None:
    """Count `event`, or quarantine it. A quarantined event is counted when it is released or discarded."""
    is_occupied = quarantined.time != NO_TIME
    if disposition == EventDisposition.FAR_AHEAD:
        is_repeat = event.time == quarantined.time and event.kind == quarantined.kind
        counts[EventDisposition.DUPLICATE if is_repeat else EventDisposition.FAR_AHEAD] += is_occupied
        copy_record(quarantined, event)
        return
    counts[disposition] += 1
    if is_occupied and (is_released or (disposition == EventDisposition.USED and event.kind == TICK)):
        counts[EventDisposition.FAR_AHEAD] += not is_released
        quarantined.time = NO_TIME


@kernel
def _dispatch_input(state: EngineState, context: SessionContext, event: EventRow) -> EventDisposition:
    """Route an event that is not a tick, clock or reset to the part of `state` that stores it."""
    forecaster, buffers, session = state.forecaster, state.input_buffers, get_session(context)
    if event.kind in (IMPLIED, INDEX, SIGNAL):
        volatility = _compute_month_volatility(forecaster, session)
        bounds = BufferBounds(state.aggregator.watermark, _get_last_bar_end(context, event.time - 1))
        if event.kind == IMPLIED:
            return enqueue_snapshot(buffers.snapshots, event, bounds, volatility)
        return enqueue_observation(buffers, event, bounds, volatility)
    if event.kind == ANNOUNCEMENT:
        schedule = forecaster.announcements.schedule
        return apply_announcement(schedule, context.built_in_announcements, event, state.price_path.time)
    if event.kind == ADJUSTMENT:
        return enqueue_adjustment(state.adjustments, event, state.price_path, state.realized)
    if event.kind != DAILY or not is_valid_price(event.price):
        return EventDisposition.INVALID
    if not (context.session_index > 0 and session.open < event.time <= session.close):
        return EventDisposition.OUTSIDE_HOURS
    if session.close == forecaster.daily_warm_up.close_time:
        return EventDisposition.DUPLICATE
    if state.aggregator.tick_count > 0 or session.close < forecaster.daily_warm_up.close_time:
        return EventDisposition.LATE
    observe_daily_bar(forecaster, event, session, get_previous_close(context))
    return EventDisposition.USED


@kernel
def _compute_month_volatility(forecaster: Forecaster, session: SessionRow) -> float:
    """Return the annualized one-month forecast before corrections, or NaN if the history is too short."""
    if forecaster.seasonality.day_count < _MIN_DAYS_FOR_PLAUSIBILITY_CHECK:
        return nan
    forecasts = forecaster.forecasts
    variance = forecasts.variance[Horizon.MONTH] / (forecasts.correction[Horizon.MONTH] or 1.0)
    return sqrt(variance * session.days_a_year / HORIZON_DAYS[Horizon.MONTH])
