"""Merges the earnings dates of one or more vendors, and converts them to announcement events."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from enum import IntEnum

from ...stream.calendar.calendars import Calendar
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.events import Announcement
from ...stream.times import BAR, DAY, HOUR, from_micros, to_micros
from .poller import Poll
from .rate_limiter import RateLimiter

# Companies report quarterly, so a historical date is treated as known this long in advance.
_ASSUMED_NOTICE_PERIOD = 90 * DAY
# Two dates within this interval are versions of one report.
_SAME_REPORT_INTERVAL = 45 * DAY
_MAX_FAST_RETRIES = 3


class DatePriority(IntEnum):
    """Where two dates are versions of one report, the lower value takes precedence."""

    ORATS = 0
    BAR_SOURCE = 1
    ESTIMATE = 2


type DatesByPriority = Mapping[DatePriority, Iterable[datetime]]


class EarningsSchedule:
    """The merged earnings dates of `symbol`. With `has_bar_source`, estimates are unused until that source responds."""

    def __init__(self, symbol: str, calendar: Calendar, has_bar_source: bool = False) -> None:
        self.symbol, self.calendar, self._has_bar_source = symbol, calendar, has_bar_source
        self._times_by_priority: dict[DatePriority, set[int]] = {}
        self._known_time_by_report: dict[int, int] = {}

    def update_dates(self, dates: DatesByPriority, now: int) -> list[Announcement]:
        """Replace the dates of each priority in `dates`, and return the changes to the merged schedule."""
        is_initial = self._times_by_priority.keys().isdisjoint(dates)
        for priority, report_dates in dates.items():
            times = {self._normalize_report_time(to_micros(date)) for date in report_dates}
            # A response that omits the upcoming report is a vendor fault, so it cancels nothing.
            omitted_after = max(now, max(times, default=0) + _SAME_REPORT_INTERVAL)
            times |= {time for time in self._times_by_priority.get(priority, ()) if time > omitted_after}
            self._times_by_priority[priority] = times
        previous, report_times = self._known_time_by_report, self._merge_report_times()
        # Each change is (known time, is new, report time), so that a cancellation precedes its replacement.
        removed = {time: previous.pop(time) if is_initial else now for time in previous.keys() - report_times}
        changes = [(known_time, False, time) for time, known_time in removed.items() if time > known_time]
        self._known_time_by_report = {time: previous[time] for time in report_times & previous.keys()}
        for time in report_times - previous.keys():
            replaced = [known for other, known in removed.items() if abs(other - time) <= _SAME_REPORT_INTERVAL]
            known_time = max(replaced, default=min(time - _ASSUMED_NOTICE_PERIOD, now) if is_initial else now)
            self._known_time_by_report[time] = known_time
            changes.append((known_time, True, time))
        return [
            Announcement(self.symbol, from_micros(known_time), from_micros(time), "earnings", not is_new)
            for known_time, is_new, time in sorted(changes)
        ]

    def _merge_report_times(self) -> set[int]:
        merged: set[int] = set()
        for priority, times in sorted(self._times_by_priority.items()):
            is_source_pending = self._has_bar_source and DatePriority.BAR_SOURCE not in self._times_by_priority
            if not (priority == DatePriority.ESTIMATE and is_source_pending):
                merged |= {time for time in times if all(abs(time - other) > _SAME_REPORT_INTERVAL for other in merged)}
        return merged

    def _normalize_report_time(self, time: int) -> int:
        """Move a `time` in the last hour of a session to one bar after the close.

        Vendors round "after the close" to the close, or to an hour earlier across a daylight saving change.
        """
        closes = self.calendar.sessions["close"]
        close = int(closes[closes.searchsorted(time)])
        return close + BAR if close - time <= HOUR else time


class EarningsPoll(Poll):
    """Fetches one vendor's dates for `schedule` an hour before each open, and emits the changes."""

    def __init__(
        self, schedule: EarningsSchedule, fetch_dates: Callable[[str], DatesByPriority], rate_limiter: RateLimiter
    ) -> None:
        name = f"earnings of {schedule.symbol}"
        # The lock serializes the polls that share `schedule`.
        super().__init__(name, rate_limiter, lock_key=name)
        self._schedule, self._fetch_dates = schedule, fetch_dates

    def fetch_events(self, now: int) -> list[EventBatch]:
        opens, symbol = self._schedule.calendar.sessions["open"], self._schedule.symbol
        before_open = int(opens[opens.searchsorted(now + HOUR, side="right")]) - HOUR
        if self.failure_count >= _MAX_FAST_RETRIES:
            # Set the retry time before the request. It backs off by hours, since each retry uses quota.
            self.due_time = min(before_open, now + (HOUR << self.failure_count - _MAX_FAST_RETRIES))
        events = self._schedule.update_dates(self._fetch_dates(symbol), now)
        self.due_time = before_open
        return [EventBatch.from_events(symbol, events)] if events else []
