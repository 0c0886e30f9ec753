"""The variance time between a bar and any later time: trading, overnight periods and announcements.

An average bar of trading has variance time 1. A variance is a rate times a variance time.
"""

from typing import NamedTuple

import numpy as np

from ...stream.calendar.grid import get_bar_end, get_later_bar_end
from ...stream.calendar.sessions import SessionRow
from ...stream.jit.compiled import inline_kernel, kernel
from ...stream.jit.record import Array, Record, array
from ...stream.schema.forecast import HORIZONS
from ...stream.schema.outlook import interpolate_linear, match_elapsed_bars
from ...stream.times import BARS_PER_HOUR
from ..horizons import HORIZON_COUNT, HORIZON_DAYS, HORIZON_NAMES, MAX_HORIZON_DAYS, Horizon, HorizonForecasts
from .announcements import AnnouncementState, sum_intraday_events, sum_overnight_events
from .intraday import Seasonality, compute_overnight_weight, sum_seasonal_weights
from .weekly import get_weekday_weight

# A session with less than this share of the regular bars is a half day, whose bars are less volatile too.
_HALF_DAY_BAR_SHARE, _HALF_DAY_FACTOR = 0.75, 0.7

interpolate_variance, _match_elapsed_bars = kernel(interpolate_linear), kernel(match_elapsed_bars)


class VarianceTime(Record):
    """`event` is what announcements add to `ex_event`, and `earnings` is the part of it due to earnings."""

    ex_event: float
    event: float
    earnings: float


class HorizonVarianceTime(VarianceTime):
    """The variance time of a horizon of `bar_count` bars that ends at `end_time`."""

    bar_count: int
    end_time: int


class SessionVarianceTime(VarianceTime):
    """The variance time of the sessions between today's close and a later session's open.

    `overnight_weight`, `overnight_event` and `overnight_earnings` sum the overnight periods up to that open, in
    regular overnight periods. `session_factor` multiplies the weights of the later session's bars.
    """

    overnight_weight: float
    overnight_event: float
    overnight_earnings: float
    session_factor: float


class ForwardSchedule(Record):
    """The variance time of today, of each horizon and of each coming session.

    `event_rate_ratios` are the event rates over the ex-event rates at the first forecast of a `revision`, and 0
    before it.
    """

    revision: int
    event_rate_ratios: np.ndarray = array(float, HORIZONS)
    last_overnight_weight: float
    undamped_day: float
    today: VarianceTime
    to_close: VarianceTime
    horizons: Array[HorizonVarianceTime] = array(HorizonVarianceTime, HORIZON_NAMES)
    days: Array[SessionVarianceTime] = array(SessionVarianceTime, MAX_HORIZON_DAYS + 1)


class TimeComponents(NamedTuple):
    """A `VarianceTime` that is not stored."""

    ex_event: float
    event: float
    earnings: float


# Inline a kernel that takes both a record type and its subclass: otherwise numba warns of subtyping.
type Period = VarianceTime | TimeComponents


class VarianceClock(NamedTuple):
    """The state that maps bars and overnight periods to variance time."""

    schedule: ForwardSchedule
    seasonality: Seasonality
    announcements: AnnouncementState
    bars_per_day: int


class BarCursor(NamedTuple):
    """The bar that ends at `time`: number `bar_index` of `sessions[session_index]`."""

    sessions: Array[SessionRow]
    session_index: int
    bar_index: int
    time: int


@kernel
def get_session(cursor: BarCursor, day_offset: int) -> SessionRow:
    return cursor.sessions[cursor.session_index + day_offset]


@inline_kernel
def compute_variance(forecasts: HorizonForecasts, horizon: int, period: Period) -> float:
    """Return the variance of `period` at the rates of `horizon`, before the correction."""
    return forecasts.rate[horizon] * period.ex_event + forecasts.event_rate[horizon] * period.event


@kernel
def plan_sessions(clock: VarianceClock, sessions: Array[SessionRow], session_index: int) -> None:
    """Rebuild the forward schedule. Call it once a day, and when the announcements change."""
    schedule, today = clock.schedule, sessions[session_index]
    schedule.revision += 1
    schedule.event_rate_ratios[Horizon.BAR] = 0.0
    closed_duration = today.open - sessions[session_index - 1].close
    schedule.last_overnight_weight = weight = compute_overnight_weight(closed_duration)
    schedule.days[0].session_factor = _get_session_factor(clock, today)
    _store_components(schedule.today, measure_bars(clock, 0, 0, today.bars))
    trading = overnights = TimeComponents(0.0, 0.0, 0.0)
    for day in range(1, MAX_HORIZON_DAYS + 1):
        entry, session = schedule.days[day], sessions[session_index + day]
        if session.open - sessions[session_index + day - 1].close != closed_duration:
            closed_duration = session.open - sessions[session_index + day - 1].close
            weight = compute_overnight_weight(closed_duration)
        event, earnings = sum_overnight_events(clock.announcements, day)
        overnights = _add_periods(overnights, TimeComponents(weight, event, earnings))
        _store_components(entry, trading)
        entry.overnight_weight, entry.overnight_event, entry.overnight_earnings = overnights
        entry.session_factor = _get_session_factor(clock, session)
        trading = _add_periods(trading, measure_bars(clock, day, 0, session.bars))
    schedule.horizons[Horizon.BAR].bar_count = 1
    schedule.horizons[Horizon.HOUR].bar_count = BARS_PER_HOUR
    for horizon in range(Horizon.DAY.value, HORIZON_COUNT):
        days = int(HORIZON_DAYS[horizon])
        schedule.horizons[horizon].bar_count = days * sessions[session_index + days].usual_bars


@kernel
def _get_session_factor(clock: VarianceClock, session: SessionRow) -> float:
    is_half_day = session.bars < _HALF_DAY_BAR_SHARE * session.usual_bars
    return get_weekday_weight(clock.seasonality.weekly, session.date) * (_HALF_DAY_FACTOR if is_half_day else 1.0)


@kernel
def measure_horizons(clock: VarianceClock, cursor: BarCursor) -> None:
    """Write the variance time and the end time of each horizon that starts at `cursor`."""
    sessions, session_index, bar_index, _ = cursor
    schedule, bar_count, elapsed = clock.schedule, sessions[session_index].bars, bar_index + 1
    _store_components(schedule.to_close, measure_bars(clock, 0, elapsed, bar_count))
    for horizon in range(HORIZON_COUNT):
        period, days = schedule.horizons[horizon], HORIZON_DAYS[horizon]
        if days == 0:
            stop_bar = elapsed + period.bar_count
            components = measure_bars(clock, 0, elapsed, min(stop_bar, bar_count))
            if stop_bar > bar_count:
                components = _add_periods(components, measure_bars(clock, 1, 0, stop_bar - bar_count))
            period.end_time = get_later_bar_end(sessions, session_index, bar_index, period.bar_count)
        else:
            stop_bar = _match_elapsed_bars(elapsed, bar_count, sessions[session_index + days].bars)
            components = measure_until(clock, days, stop_bar)
            period.end_time = get_bar_end(sessions[session_index + days], stop_bar - 1)
        _store_components(period, components)
    stop_bar = _match_elapsed_bars(elapsed, bar_count, sessions[session_index + 1].bars)
    trading = _measure_undamped(clock, 0, elapsed, bar_count) + _measure_undamped(clock, 1, 0, stop_bar)
    schedule.undamped_day = trading + measure_overnights(clock, 1).ex_event


@kernel
def _measure_undamped(clock: VarianceClock, day: int, first_bar: int, stop_bar: int) -> float:
    weight = sum_seasonal_weights(clock.seasonality, first_bar, stop_bar)
    return clock.schedule.days[day].session_factor * weight


@inline_kernel
def measure_bars(clock: VarianceClock, day: int, first_bar: int, stop_bar: int) -> TimeComponents:
    """Measure the bars from `first_bar` to `stop_bar` of the session `day` days from today."""
    announcements, undamped = clock.announcements, _measure_undamped(clock, day, first_bar, stop_bar)
    if announcements.day_offsets[day] == announcements.day_offsets[day + 1]:
        return TimeComponents(undamped, 0.0, 0.0)
    damping, event, earnings = sum_intraday_events(announcements, clock.seasonality, day, first_bar, stop_bar)
    return TimeComponents(undamped - clock.schedule.days[day].session_factor * damping, event, earnings)


@kernel
def measure_overnights(clock: VarianceClock, days: int) -> TimeComponents:
    """Measure the overnight periods up to the open `days` days from today."""
    entry, regular = clock.schedule.days[days], get_regular_overnight(clock)
    return TimeComponents(
        regular * entry.overnight_weight, regular * entry.overnight_event, regular * entry.overnight_earnings
    )


@kernel
def get_regular_overnight(clock: VarianceClock) -> float:
    """Return the variance time of an overnight period of weight 1."""
    return clock.seasonality.overnight_ratio * clock.bars_per_day


@inline_kernel
def measure_until(clock: VarianceClock, days: int, stop_bar: int) -> TimeComponents:
    """Measure from the last bar to `stop_bar` of the session `days` days from today."""
    trading = _add_periods(clock.schedule.to_close, clock.schedule.days[days])
    trading = _add_periods(trading, measure_bars(clock, days, 0, stop_bar))
    return _add_periods(trading, measure_overnights(clock, days))


@inline_kernel
def _store_components(target: VarianceTime, components: TimeComponents) -> None:
    target.ex_event, target.event, target.earnings = components


@inline_kernel
def _add_periods(left: Period, right: Period) -> TimeComponents:
    return TimeComponents(left.ex_event + right.ex_event, left.event + right.event, left.earnings + right.earnings)


@inline_kernel
def subtract_periods(left: Period, right: Period) -> TimeComponents:
    return TimeComponents(left.ex_event - right.ex_event, left.event - right.event, left.earnings - right.earnings)
