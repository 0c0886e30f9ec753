"""The calendar data that the engine's kernels read, positioned at one trading session."""

from typing import NamedTuple

from ..models.seasonality.schedule import BuiltInAnnouncement
from ..stream.calendar.grid import count_sessions_between, find_session_index
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import kernel
from ..stream.jit.record import Array


class SessionContext(NamedTuple):
    """Only kernels construct one: numba would infer the type of a Python instance on every call."""

    sessions: Array[SessionRow]
    built_in_announcements: Array[BuiltInAnnouncement]
    session_index: int


@kernel
def seek_session(context: SessionContext, time: int) -> SessionContext:
    """Return `context` positioned at the first session that closes at or after `time`."""
    session_index = find_session_index(context.sessions, time, context.session_index)
    return SessionContext(context.sessions, context.built_in_announcements, session_index)


@kernel
def get_session(context: SessionContext) -> SessionRow:
    return context.sessions[context.session_index]


@kernel
def get_previous_close(context: SessionContext) -> int:
    return context.sessions[context.session_index - 1].close


@kernel
def count_sessions_since(context: SessionContext, time: int) -> int:
    """Count the whole sessions between `time` and the current session."""
    return count_sessions_between(context.sessions, time, context.session_index)
