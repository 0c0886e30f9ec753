"""Kernels that locate a timestamp on a calendar's 5-minute bar grid."""

import numpy as np

from ..jit.compiled import entry_point, kernel
from ..jit.record import Array
from ..times import BAR
from .sessions import NO_BAR, SessionRow


@kernel
def find_session_index(sessions: Array[SessionRow], time: int, index_hint: int) -> int:
    """Return the first session that closes at or after `time`, or the last. A correct `index_hint` skips the search."""
    if 0 < index_hint < len(sessions) and sessions[index_hint - 1].close < time <= sessions[index_hint].close:
        return index_hint
    low, high = 0, len(sessions) - 1
    while low < high:
        middle = (low + high) // 2
        if sessions[middle].close < time:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def count_sessions_between(sessions: Array[SessionRow], time: int, session_index: int) -> int:
    """Count the complete sessions after `time` and before `session_index`. Return 0 if `time` is 0 (unset)."""
    if time == 0 or time > sessions[session_index - 1].close:
        return 0
    return session_index - find_session_index(sessions, time, session_index - 1) - 1


@kernel
def get_bar_index(session: SessionRow, time: int) -> int:
    """Return the zero-based index of the bar that contains `time`, or `NO_BAR` outside trading hours.

    A bar includes its end time. The first bar after an open or a lunch break also includes its start time.
    """
    if session.open <= time <= session.break_start:
        return max(time - session.open - 1, 0) // BAR
    if session.break_end <= time <= session.close:
        return session.morning_bars + max(time - session.break_end - 1, 0) // BAR
    return NO_BAR


@kernel
def get_bar_end(session: SessionRow, bar_index: int) -> int:
    if bar_index < session.morning_bars:
        return min(session.open + (bar_index + 1) * BAR, session.break_start)
    return min(session.break_end + (bar_index - session.morning_bars + 1) * BAR, session.close)


@kernel
def count_completed_bars(session: SessionRow, time: int) -> int:
    """Count the bars of `session` that have ended by `time`."""
    if time >= session.close:
        return session.bars
    if time >= session.break_start:
        return session.morning_bars + max(time - session.break_end, 0) // BAR
    return max(time - session.open, 0) // BAR


@entry_point
def write_bar_ends(sessions: Array[SessionRow], times: np.ndarray, ends: np.ndarray) -> None:
    """Write to `ends` the end of the bar that contains each of `times`, or `NO_BAR`."""
    session_index = 0
    for index in range(len(times)):
        session_index = find_session_index(sessions, times[index], session_index)
        bar_index = get_bar_index(sessions[session_index], times[index])
        ends[index] = NO_BAR if bar_index == NO_BAR else get_bar_end(sessions[session_index], bar_index)


@kernel
def get_later_bar_end(sessions: Array[SessionRow], session_index: int, bar_index: int, bar_count: int) -> int:
    """Return the end of the bar that is `bar_count` trading bars after `bar_index` of session `session_index`."""
    bar_index += bar_count
    while bar_index >= sessions[session_index].bars:
        bar_index -= sessions[session_index].bars
        session_index += 1
    return get_bar_end(sessions[session_index], bar_index)
