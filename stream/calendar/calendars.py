"""Trading calendars as arrays of sessions, and the 5-minute grid that they define."""

import hashlib
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..runtime.files import get_cache_directory, write_atomically
from ..times import BAR
from .session_changes import SessionChange
from .sessions import SessionRow


@dataclass(frozen=True, eq=False)
class Calendar:
    """An exchange's sessions, as an array of `SessionRow`, from 1980 (or its first known year) to 2099."""

    name: str
    timezone: str
    sessions: np.ndarray

    def get_bar_ends(self, times: np.ndarray) -> np.ndarray:
        """Return the end of the bar that contains each of `times`, or `NO_BAR` outside regular hours."""
        from .grid import write_bar_ends

        ends = np.empty(len(times), np.int64)
        write_bar_ends(self.sessions, np.ascontiguousarray(times, np.int64), ends)
        return ends

    def get_next_bar_end(self, time: int) -> int:
        """Return the first bar end after `time`."""
        ends = self._build_nearby_bar_ends(time)
        return int(ends[ends > time][0])

    def get_last_bar_end(self, time: int) -> int:
        """Return the latest bar end at or before `time`."""
        ends = self._build_nearby_bar_ends(time)
        return int(ends[ends <= time][-1])

    def build_bar_grid(self, sessions: slice) -> np.ndarray:
        """Return every bar end of the slice `sessions` of `self.sessions`."""
        segments = [
            np.minimum(np.arange(session[start] + BAR, session[stop] + BAR, BAR), session[stop])
            for session in self.sessions[sessions]
            for start, stop in (("open", "break_start"), ("break_end", "close"))
        ]
        return np.concatenate(segments)

    def get_next_open(self, dates: np.ndarray) -> np.ndarray:
        """Return the open of the first session after each of `dates`, which are days since the Unix epoch."""
        return self.sessions["open"][np.searchsorted(self.sessions["date"], dates, side="right")]

    def _build_nearby_bar_ends(self, time: int) -> np.ndarray:
        session_index = bisect_left(self.sessions["close"], time)
        return self.build_bar_grid(slice(max(session_index - 1, 0), session_index + 2))


@cache
def get_calendar(name: str, changes: tuple[SessionChange, ...] = ()) -> Calendar:
    """Return the calendar with the name or alias `name`. Building one is slow, so it is cached on disk.

    For a symbol's calendar, including custom sessions, use `EngineSettings.get_symbol_calendar`.
    """
    builder_source = Path(__file__).with_name("builder.py").read_bytes()
    key = f"{name} {changes} {version('exchange-calendars')} {SessionRow.dtype}".encode() + builder_source
    path = get_cache_directory() / f"calendar-{hashlib.sha256(key).hexdigest()[:16]}.npz"
    if not path.exists():
        from .builder import build_calendar

        fields = build_calendar(name, changes)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **fields | {"sessions": fields["sessions"].view(np.int64)})
    with np.load(path) as cached:
        return Calendar(str(cached["name"]), str(cached["timezone"]), cached["sessions"].view(SessionRow.dtype))
