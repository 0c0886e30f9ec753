"""Detects three faults of a feed: a mismatched calendar, a price that is not positive, and an oscillating price.

Trading outside the session is normal: US shares trade from Sunday evening to Friday evening. The calendar is mismatched
if a long part of each session is empty instead, or if it was guessed and there are ticks while US shares do not trade.

A price oscillates between two levels when two feeds share a symbol, or by a wide bid-ask bounce. Large returns
then alternate in sign and match in size, which a cumulative sum of log odds detects.
"""

from math import copysign, isnan, nan

from ..models.observations import BarReturn
from ..stream.calendar.sessions import NO_BAR
from ..stream.jit.compiled import clamp, kernel, update_ewma
from ..stream.jit.record import Record
from ..stream.times import BAR, BARS_PER_HOUR, DAY, HOUR, MINUTE
from .bar_aggregation import BarState
from .session_context import SessionContext, get_previous_close, get_session

# Offsets from New York's 09:30 open. Post-market trading ends at 20:00. Overnight trading starts at 21:00 on the eve
# of a session, and at 20:00 on some venues.
_POST_MARKET_END = 10 * HOUR + 30 * MINUTE
_OVERNIGHT_LEAD, _EARLIEST_OVERNIGHT_LEAD = 12 * HOUR + 30 * MINUTE, 13 * HOUR + 30 * MINUTE
_MIN_WEEKEND_DURATION = 2 * DAY + 12 * HOUR
# Fewer intervals with a tick while the market is closed can be late trade reports.
_MIN_CLOSED_INTERVALS = 10
# A mismatch needs this many consecutive sessions in which a run of empty bars exceeds this fraction of the session.
_MAX_EMPTY_FRACTION, _MIN_MISMATCHED_SESSIONS = 0.4, 2
_WEEKENDS_TO_CLEAR = 2


class CalendarCheck(Record):
    """Counts of the five-minute intervals that had a tick, from the previous close to `session_close`.

    `overnight_count` counts those in which US shares do not trade. `weekend_score` is negative after a weekend with
    such ticks, and rises by 1 with each weekend without. `is_weekend` is 1 if the counts cover a whole weekend.
    """

    is_mismatched: int
    mismatched_session_count: int
    session_close: int
    session_bar_count: int
    last_interval_index: int
    in_session_count: int
    out_of_session_count: int
    overnight_count: int
    next_bar_index: int
    longest_empty_run: int
    is_weekend: int
    weekend_score: int


@kernel
def update_calendar_check(
    check: CalendarCheck, context: SessionContext, time: int, bar_index: int, is_calendar_guessed: bool
) -> None:
    """Count the interval of the tick at `time`, whose `bar_index` may be `NO_BAR`, and update `check.is_mismatched`."""
    interval_index = (time - 1) // BAR
    if interval_index == check.last_interval_index:
        return
    session, previous_open = get_session(context), context.sessions[context.session_index - 1].open
    is_weekend = session.open - previous_open > _MIN_WEEKEND_DURATION
    if session.close != check.session_close:
        _evaluate_session(check, is_calendar_guessed)
        check.is_weekend = is_weekend and check.session_close == get_previous_close(context)
        check.session_close, check.session_bar_count = session.close, session.bars
    check.last_interval_index = interval_index
    if bar_index != NO_BAR:
        check.in_session_count += 1
        check.longest_empty_run = max(check.longest_empty_run, bar_index - check.next_bar_index)
        check.next_bar_index = bar_index + 1
        return
    check.out_of_session_count += 1
    # The daily pause is weaker evidence than a weekend, so it counts only until one has been observed.
    if is_calendar_guessed and (is_weekend or check.weekend_score == 0):
        lead = _EARLIEST_OVERNIGHT_LEAD if is_weekend else _OVERNIGHT_LEAD
        check.overnight_count += previous_open + _POST_MARKET_END < time <= session.open - lead
        check.is_mismatched |= check.overnight_count >= _MIN_CLOSED_INTERVALS


@kernel
def _evaluate_session(check: CalendarCheck, is_calendar_guessed: bool) -> None:
    """Set `check.is_mismatched` from the counts of the session that has ended, and clear them."""
    empty_run = max(check.longest_empty_run, check.session_bar_count - check.next_bar_index)
    is_session_mismatched = (
        check.out_of_session_count >= max(check.in_session_count, BARS_PER_HOUR)
        and empty_run > _MAX_EMPTY_FRACTION * check.session_bar_count
    )
    check.mismatched_session_count = check.mismatched_session_count + 1 if is_session_mismatched else 0
    has_closed_trading = check.overnight_count >= _MIN_CLOSED_INTERVALS
    if check.is_weekend:
        check.weekend_score = -_WEEKENDS_TO_CLEAR if has_closed_trading else min(check.weekend_score + 1, 1)
    check.is_mismatched = check.mismatched_session_count >= _MIN_MISMATCHED_SESSIONS or (
        is_calendar_guessed and (has_closed_trading or check.weekend_score < 0)
    )
    check.in_session_count = check.out_of_session_count = check.overnight_count = 0
    check.next_bar_index = check.longest_empty_run = 0


class PriceSignCheck(Record):
    """`is_non_positive` is 1 while the last close is zero or negative.

    That close `is_confirmed` unless it is a single zero, which is a common bad print. `recovery_time` is the end of the
    first positive bar after a confirmed one. Records are degraded up to `degraded_until`.
    """

    is_non_positive: int
    is_confirmed: int
    recovery_time: int
    degraded_until: int


@kernel
def update_price_sign_check(check: PriceSignCheck, bar: BarState, session_close: int) -> None:
    """Update `check` with a `bar` that has a non-positive price, or that follows a non-positive close."""
    if bar.close > 0 and check.is_confirmed:
        check.recovery_time = bar.end_time
    check.is_confirmed = bar.close < 0 or (bar.close == 0 and check.is_non_positive != 0)
    check.is_non_positive = bar.close <= 0
    if bar.has_non_positive_price:
        # The realized measures of a session with a confirmed non-positive price are undefined.
        check.degraded_until = session_close if check.is_confirmed else max(check.degraded_until, bar.end_time)


_EWMA_WINDOW_BARS = 30.0
# A reversal is a large return that cancels the previous one to within this fraction of the larger of the two.
_REVERSAL_TOLERANCE = 0.35
# Log odds added for any reversal, and in addition for a large one and for a large one that occurs between two bars.
_REVERSAL_LOG_ODDS, _LARGE_REVERSAL_LOG_ODDS, _INTERBAR_REVERSAL_LOG_ODDS = 1.0, 0.7, 1.3
_LARGE_REVERSAL_SIGMAS, _MIN_INTERBAR_FRACTION = 3.0, 0.8
# Log odds subtracted for a large return that is not a reversal, and for every bar.
_NON_REVERSAL_PENALTY, _DECAY_PER_BAR = 2.5, 0.05
# Hysteresis: oscillation is flagged from the first threshold until the log odds fall below the second.
_ON_THRESHOLD, _OFF_THRESHOLD, _MAX_LOG_ODDS = 10.5, 4.0, 12.0


class OscillationDetector(Record):
    """The state of the cumulative sum test. `amplitude` is the estimated log distance between the two price levels."""

    is_oscillating: int
    log_odds: float
    last_large_return: float
    amplitude: float
    mean_squared_return: float
    bar_count: int


@kernel
def filter_oscillation(
    detector: OscillationDetector, bar_return: BarReturn, expected_variance: float, exceeds_tick: bool
) -> None:
    """Update `detector`. While the price oscillates, remove the level switches from `bar_return.filtered_return`."""
    log_return, previous_return = bar_return.log_return, detector.last_large_return
    detector.bar_count += 1
    detector.mean_squared_return = update_ewma(
        detector.mean_squared_return, log_return**2, detector.bar_count, _EWMA_WINDOW_BARS
    )
    detector.log_odds, is_reversal = max(detector.log_odds - _DECAY_PER_BAR, 0.0), False
    if log_return**2 > max(
        0.7 * detector.mean_squared_return, 0.25 * previous_return**2 if detector.log_odds > _REVERSAL_LOG_ODDS else 0.0
    ):
        detector.last_large_return = log_return
        is_reversal = abs(log_return + previous_return) < _REVERSAL_TOLERANCE * max(
            abs(log_return), abs(previous_return)
        )
        penalty = _NON_REVERSAL_PENALTY / 2 if detector.is_oscillating else _NON_REVERSAL_PENALTY
        detector.log_odds = clamp(
            detector.log_odds
            + (_compute_reversal_log_odds(bar_return, expected_variance) * exceeds_tick if is_reversal else -penalty),
            0.0,
            _MAX_LOG_ODDS,
        )
    detector.is_oscillating = detector.log_odds >= (_OFF_THRESHOLD if detector.is_oscillating else _ON_THRESHOLD)
    if is_reversal:
        detector.amplitude = update_ewma(
            detector.amplitude, abs(log_return), max(detector.log_odds, 1.0), _MAX_LOG_ODDS
        )
    if detector.is_oscillating:
        has_switched_level = abs(log_return) > detector.amplitude / 2
        bar_return.filtered_return = (
            log_return - copysign(detector.amplitude, log_return) if has_switched_level else log_return
        )
        bar_return.log_range = nan


@kernel
def _compute_reversal_log_odds(bar_return: BarReturn, expected_variance: float) -> float:
    """Return the evidence for oscillation that the reversal `bar_return` provides, in log odds."""
    if not bar_return.log_return**2 > _LARGE_REVERSAL_SIGMAS**2 * expected_variance > 0:
        return _REVERSAL_LOG_ODDS
    is_interbar = (
        not isnan(bar_return.interbar_return)
        and bar_return.interbar_return / bar_return.log_return > _MIN_INTERBAR_FRACTION
    )
    return _REVERSAL_LOG_ODDS + _LARGE_REVERSAL_LOG_ODDS + _INTERBAR_REVERSAL_LOG_ODDS * is_interbar
