"""The variance time that scheduled announcements add to the coming sessions."""

import numpy as np

from ...stream.calendar.grid import count_completed_bars
from ...stream.calendar.sessions import SessionRow
from ...stream.jit.compiled import kernel, noinline_kernel
from ...stream.jit.record import Array, Record, array
from ...stream.schema.outlook import limit_damping_share
from ..horizons import MAX_HORIZON_DAYS
from .intraday import Seasonality, sum_seasonal_weights
from .multipliers import (
    EARNINGS_KIND,
    FIRST_TRADING_PHASE,
    KIND_NAMES,
    PHASE_COUNT,
    PHASE_STARTS,
    PHASE_STOPS,
    EventMultipliers,
    PeriodObservation,
    Phase,
    PlacedAnnouncement,
    accumulate_phase,
    get_damping_share,
    get_multiplier,
    initialize_multipliers,
    update_multipliers,
)
from .schedule import (
    MAX_SCHEDULE_CHANGES,
    AnnouncementSchedule,
    BuiltInAnnouncement,
    find_first_announcement,
    initialize_schedule,
    is_overridden,
    remove_changes_before,
)

_MAX_PLACED = MAX_SCHEDULE_CHANGES + 48

_limit_damping_share = kernel(limit_damping_share)


class AnnouncementState(Record):
    """The announcements of day d are `placed[day_offsets[d]:day_offsets[d + 1]]`; `next_index` is the next due."""

    schedule: AnnouncementSchedule
    next_index: int
    day_offsets: np.ndarray = array(np.int16, MAX_HORIZON_DAYS + 2)
    placed: Array[PlacedAnnouncement] = array(PlacedAnnouncement, _MAX_PLACED)
    multipliers: Array[EventMultipliers] = array(EventMultipliers, KIND_NAMES)


def initialize_announcements(announcements: AnnouncementState) -> None:
    initialize_schedule(announcements.schedule)
    for multipliers in announcements.multipliers:
        initialize_multipliers(multipliers)


@kernel
def place_announcements(
    announcements: AnnouncementState,
    built_in: Array[BuiltInAnnouncement],
    sessions: Array[SessionRow],
    session_index: int,
) -> None:
    """Merge `built_in` with the symbol's changes, and assign each to a session from `session_index` on."""
    schedule, previous_close = announcements.schedule, sessions[session_index - 1].close
    remove_changes_before(schedule, previous_close)
    built_in_index, change_index, placed_count = find_first_announcement(built_in, previous_close), 0, 0
    for day in range(MAX_HORIZON_DAYS + 1):
        announcements.day_offsets[day], session = placed_count, sessions[session_index + day]
        while True:
            built_in_time = built_in[built_in_index].time if built_in_index < len(built_in) else session.close
            change_time = schedule.changes[change_index].time if change_index < schedule.change_count else session.close
            time = min(built_in_time, change_time)
            if time >= session.close:
                break
            if built_in_time <= change_time:
                kind, is_scheduled = (
                    built_in[built_in_index].kind,
                    not is_overridden(schedule, built_in[built_in_index]),
                )
                built_in_index += 1
            else:
                kind, is_scheduled = (
                    schedule.changes[change_index].kind,
                    not schedule.changes[change_index].is_cancelled,
                )
                change_index += 1
            placed_count += is_scheduled and _place_announcement(announcements, placed_count, session, day, time, kind)
    announcements.day_offsets[MAX_HORIZON_DAYS + 1] = placed_count
    announcements.next_index, schedule.is_planned = 0, 1


@kernel
def _place_announcement(
    announcements: AnnouncementState, placed_count: int, session: SessionRow, day: int, time: int, kind: int
) -> bool:
    """Append an announcement. Return False if `placed` is full or it is a duplicate.

    Two of one `kind` in one overnight period or bar are duplicates, from sources that disagree on the minute.
    """
    bar_index, is_overnight = count_completed_bars(session, time), time < session.open
    for index in range(announcements.day_offsets[day], placed_count):
        other = announcements.placed[index]
        if other.kind == kind and other.bar_index == bar_index and other.is_overnight == is_overnight:
            return False
    if placed_count == _MAX_PLACED:
        return False
    placed = announcements.placed[placed_count]
    placed.time, placed.kind, placed.day = time, kind, day
    placed.bar_index, placed.is_overnight = bar_index, is_overnight
    return True


@kernel
def _compute_phase_overlap(
    seasonality: Seasonality, placed: PlacedAnnouncement, phase: int, first_bar: int, stop_bar: int
) -> float:
    """Return the seasonal weight of the bars of `phase` from `first_bar` to `stop_bar`."""
    start = max(placed.bar_index + PHASE_STARTS[phase], first_bar)
    stop = min(placed.bar_index + PHASE_STOPS[phase], stop_bar)
    return sum_seasonal_weights(seasonality, start, stop) if start < stop else 0.0


@noinline_kernel
def sum_intraday_events(
    announcements: AnnouncementState, seasonality: Seasonality, day: int, first_bar: int, stop_bar: int
) -> tuple[float, float, float]:
    """Return the variance time that damping removes from the bars, that events add, and that earnings add."""
    damping = later_share = event = earnings = 0.0
    for index in range(announcements.day_offsets[day + 1] - 1, announcements.day_offsets[day] - 1, -1):
        placed, added = announcements.placed[index], 0.0
        multipliers = announcements.multipliers[placed.kind]
        if first_bar < placed.bar_index:
            regular = _compute_phase_overlap(seasonality, placed, Phase.PRE_EVENT.value, first_bar, stop_bar)
            share = _limit_damping_share(get_damping_share(multipliers, placed), later_share)
            damping += regular * share
            later_share += share
        for phase in range(FIRST_TRADING_PHASE, PHASE_COUNT):
            regular = _compute_phase_overlap(seasonality, placed, phase, first_bar, stop_bar)
            added += regular * get_multiplier(multipliers, placed, phase)
        event += added
        earnings += added if placed.kind == EARNINGS_KIND else 0.0
    return damping, event, earnings


@kernel
def sum_overnight_events(announcements: AnnouncementState, day: int) -> tuple[float, float]:
    """Return what all events, and earnings alone, add before session `day`, in regular overnight periods."""
    event = earnings = 0.0
    for index in range(announcements.day_offsets[day], announcements.day_offsets[day + 1]):
        placed = announcements.placed[index]
        added = get_multiplier(announcements.multipliers[placed.kind], placed, Phase.OVERNIGHT.value)
        event += added
        earnings += added if placed.kind == EARNINGS_KIND else 0.0
    return event, earnings


@kernel
def store_reference_rates(announcements: AnnouncementState, stop_bar: int, rate: float, event_rate: float) -> None:
    """Store the rates that phases are measured against: the day's first, then the last before the announcement."""
    for index in range(announcements.day_offsets[1]):
        placed = announcements.placed[index]
        multipliers = announcements.multipliers[placed.kind]
        if multipliers.rate == 0 or stop_bar == placed.bar_index:
            multipliers.rate, multipliers.event_rate = rate, event_rate


@kernel
def accumulate_bar(announcements: AnnouncementState, bar_index: int, period: PeriodObservation) -> None:
    for index in range(announcements.day_offsets[1]):
        placed, phase = announcements.placed[index], 0
        while bar_index >= placed.bar_index + PHASE_STOPS[phase]:
            phase += 1
        accumulate_phase(announcements.multipliers[placed.kind], placed, phase, period)


@kernel
def accumulate_overnight(announcements: AnnouncementState, period: PeriodObservation) -> None:
    for index in range(announcements.day_offsets[1]):
        placed = announcements.placed[index]
        if placed.is_overnight:
            accumulate_phase(announcements.multipliers[placed.kind], placed, Phase.OVERNIGHT.value, period)


@kernel
def learn_multipliers(announcements: AnnouncementState) -> None:
    """Update the multipliers of each kind that occurred today. Call it at the end of the day."""
    for kind in range(len(announcements.multipliers)):
        multipliers = announcements.multipliers[kind]
        if multipliers.rate > 0:
            update_multipliers(multipliers)
            multipliers.rate = 0.0
