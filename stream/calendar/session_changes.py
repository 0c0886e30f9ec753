"""Parses the custom sessions, closures and trading hours in `volstream.toml`."""

import re
from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

from ..errors import SettingsError
from ..times import BAR, MINUTE

_TIME_PATTERN = r"\s*(\d\d?):([0-5]\d)\s*"
_HOURS_PATTERN = re.compile(f"{_TIME_PATTERN}-{_TIME_PATTERN}(?:,{_TIME_PATTERN}-{_TIME_PATTERN})?")
_MINUTES_PER_DAY = 24 * 60


class SessionChange(NamedTuple):
    """New trading hours from `first_date` to `last_date`, inclusive.

    A single date becomes a session even if the calendar is closed then; a date range changes only existing sessions.
    `hours` is empty for a closure. Otherwise it is (open, break start, break end, close) in minutes after local
    midnight, so an open on the previous evening is negative.
    """

    first_date: date
    last_date: date
    hours: tuple[int, ...]


def parse_session_changes(calendar_name: str, entries: Mapping[str, str]) -> tuple[SessionChange, ...]:
    """Parse `entries` (hours by date or date range). Longer ranges are sorted first, so shorter ones override them."""
    if not isinstance(entries, Mapping):
        raise SettingsError(f'the sessions of {calendar_name} must be a table, such as 2026-02-01 = "09:15-15:30"')
    changes = []
    for date_range, hours in entries.items():
        try:
            changes.append(SessionChange(*_parse_date_range(str(date_range)), _parse_hours(str(hours))))
        except ValueError as error:
            raise SettingsError(f"sessions of {calendar_name}: cannot use {date_range} = {hours!r}: {error}") from None
    return tuple(sorted(changes, key=lambda change: change.first_date - change.last_date))


def _parse_date_range(text: str) -> tuple[date, date]:
    start, is_range, end = (part.strip() for part in text.partition(".."))
    try:
        first = date.min if is_range and not start else date.fromisoformat(start)
        last = date.fromisoformat(end) if end else date.max if is_range else first
    except ValueError:
        raise ValueError('write a day as 2026-02-01, and a date range as "2026-02-01..2026-03-31"') from None
    if last < first:
        raise ValueError("the date range ends before it starts")
    return first, last


def _parse_hours(text: str) -> tuple[int, ...]:
    """Parse `text` into `SessionChange.hours`. Raise `ValueError` if it is invalid."""
    if text.strip().lower() == "closed":
        return ()
    if not (match := _HOURS_PATTERN.fullmatch(text)):
        raise ValueError('write "closed", "09:15-15:30", or with a break "09:00-11:30, 12:30-15:30"')
    numbers = [int(number) for number in match.groups() if number]
    times = [hour * 60 + minute for hour, minute in zip(numbers[::2], numbers[1::2], strict=True)]
    if any(time > _MINUTES_PER_DAY or time * MINUTE % BAR for time in times):
        raise ValueError("times must be multiples of five minutes, up to 24:00")
    for index in reversed(range(len(times) - 1)):
        if times[index] >= times[index + 1]:
            times[index] -= _MINUTES_PER_DAY
    if times != sorted(set(times)) or times[-1] - times[0] > _MINUTES_PER_DAY:
        raise ValueError("the times must be in order, and within 24 hours")
    return (*times, *[times[-1]] * (4 - len(times)))
