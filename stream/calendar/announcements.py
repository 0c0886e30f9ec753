"""The built-in schedule of announcements, which applies to every symbol."""

import logging
from functools import cache
from pathlib import Path

import numpy as np

from ..schema.labels import LABEL_DTYPE
from ..times import DAY, from_micros

SCHEDULE_DTYPE = np.dtype([("time", "i8"), ("kind", LABEL_DTYPE)])
# Slightly more than the longest horizon, 63 trading days.
_WARNING_LEAD_TIME = 100 * DAY
# These move every market, and their dates are published a year or more ahead.
_MAJOR_KINDS = (b"fomc", b"cpi", b"payrolls")


@cache
def load_built_in_schedule() -> np.ndarray:
    """Return the `SCHEDULE_DTYPE` rows sorted by `time` (microseconds). The array is shared, so it is read-only."""
    lines = Path(__file__).with_name("announcements.csv").read_text("ascii").splitlines()
    _, *rows = (line.split(",") for line in lines if line and not line.startswith("#"))
    schedule = np.zeros(len(rows), SCHEDULE_DTYPE)
    schedule["time"] = np.array([time.removesuffix("Z") for time, _ in rows], "datetime64[us]").view("i8")
    schedule["kind"] = [kind for _, kind in rows]
    schedule = schedule[np.argsort(schedule["time"], kind="stable")]
    schedule.flags.writeable = False
    return schedule


def get_schedule_ends() -> dict[bytes, int]:
    """Return the time, in microseconds, up to which the built-in schedule is complete for each kind.

    That is its last date or, for a rare kind such as an election, most of the usual interval after that date.
    """
    schedule, end_times = load_built_in_schedule(), {}
    for kind in np.unique(schedule["kind"]).tolist():
        times = schedule["time"][schedule["kind"] == kind]
        interval = int(np.median(np.diff(times)))
        end_times[kind] = int(times[-1]) + (interval * 9 // 10 if interval > _WARNING_LEAD_TIME else 0)
    return end_times


def get_schedule_end() -> int:
    """Return the time, in microseconds, up to which the built-in schedule has every major kind of announcement."""
    return min(map(get_schedule_ends().__getitem__, _MAJOR_KINDS))


def build_schedule_warning(now: int, until: int = 0) -> str | None:
    """Return a warning that names each kind that ends before `until` or the longest horizon from `now`; else None."""
    expiring_kinds = [
        f"{from_micros(end_time):%Y-%m-%d} for {kind.decode()}"
        for kind, end_time in get_schedule_ends().items()
        if end_time <= max(now + _WARNING_LEAD_TIME, until)
    ]
    if not expiring_kinds:
        return None
    return (
        f"the built-in announcements are complete only until {', '.join(expiring_kinds)}; "
        "upgrade volstream, or add later dates with --announcements"
    )


class ScheduleExpiryMonitor:
    """Logs `build_schedule_warning` once a day, for a service that uses the built-in schedule."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled, self._next_check_time = is_enabled, 0

    def check_expiry(self, now: int) -> None:
        if self._is_enabled and now >= self._next_check_time:
            self._next_check_time = now + DAY
            if warning := build_schedule_warning(now):
                logging.getLogger("volstream").warning(warning)
