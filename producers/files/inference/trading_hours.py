"""Comparison of timestamps with trading calendars, to detect a wrong time zone or exchange."""

from datetime import time, tzinfo
from functools import cache
from typing import Any

import numpy as np

from ....stream.calendar.calendars import Calendar
from ....stream.symbols import MARKET_INDEXES
from ....stream.times import BAR, DAY, HOUR, MINUTE, from_micros
from ..formats.timestamps import to_local

# US markets trade from 04:00 to 20:00, and many vendors export all of it.
_US_ZONE, _US_PREMARKET_DURATION, _US_EXTENDED_DURATION = "America/New_York", 330 * MINUTE, 960 * MINUTE
_MIN_SESSION_SHIFT, _MAX_DAYTIME_SESSION = 25 * MINUTE, 20 * HOUR

MIN_CALENDAR_SCORE = 0.9
_BARS_PER_DAY = DAY // BAR
_MIN_ACTIVE_FREQUENCY, _MAX_INACTIVE_FREQUENCY, _MIN_24_HOUR_COVERAGE, _MAX_SUGGESTIONS = 0.5, 0.1, 0.85, 6
_BOUNDARY_FIELDS = ("open", "break_start", "break_end", "close")
_MAX_WEEKEND_FRACTION = 0.001
_SATURDAY = 2  # 1970 began on a Thursday.


@cache
def _compute_overnight_midpoints(calendar: Calendar) -> np.ndarray:
    """Return the times halfway between each session's close and the next session's open."""
    return (calendar.sessions["close"][:-1] + calendar.sessions["open"][1:]) // 2


def find_nearest_sessions(calendar: Calendar, times: np.ndarray) -> np.ndarray:
    """Return the session that contains, or is nearest to, each of `times`."""
    return calendar.sessions.take(np.searchsorted(_compute_overnight_midpoints(calendar), times))


def get_extended_hours(calendar: Calendar, sessions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of extended hours for US `sessions`, and of regular hours for other markets."""
    if calendar.timezone != _US_ZONE:
        return sessions["open"], sessions["close"]
    start = sessions["open"] - _US_PREMARKET_DURATION
    return start, start + _US_EXTENDED_DURATION


def has_overnight_break(calendar: Calendar) -> bool:
    return bool(calendar.sessions["usual_bars"][-1] * BAR < _MAX_DAYTIME_SESSION)


def has_extended_hours(times: np.ndarray, calendar: Calendar) -> bool:
    """Return whether `times` include both pre-market and after-hours rows, and nearly all lie within extended hours."""
    sessions = find_nearest_sessions(calendar, times)
    start, end = get_extended_hours(calendar, sessions)
    has_both_sides = (times < sessions["open"]).any() and (times > sessions["close"]).any()
    is_within_hours = has_both_sides and np.mean((times >= start) & (times <= end)) > 0.99
    return bool(is_within_hours) or has_overnight_hours(times, calendar)


def has_overnight_hours(times: np.ndarray, calendar: Calendar) -> bool:
    """Return whether `times` are a US share's with night trading, whose pauses confirm the zone.

    The exchanges pause daily from 20:00 to 21:00. Other venues pause only from Friday to Sunday at 20:00.
    """
    if calendar.timezone != _US_ZONE or not has_overnight_break(calendar):
        return False
    # A time on the hour is omitted, since its hour depends on the bar label.
    bars = np.unique(to_local(times[times % HOUR != 0], _US_ZONE) // BAR) * BAR
    hourly_counts = np.bincount(bars % DAY // HOUR, minlength=24)
    is_weekend = (bars + 4 * HOUR) // DAY % 7 // 2 == _SATURDAY // 2
    if not (hourly_counts[21:].any() and hourly_counts[9:16].all()) or is_weekend.mean() > _MAX_WEEKEND_FRACTION:
        return False
    if hourly_counts[20] <= _MAX_INACTIVE_FREQUENCY * hourly_counts[21:].mean():
        return True
    # In a wrong zone, even if only during daylight saving time, the daily pause falls in another hour.
    pause_counts = np.bincount(bars[1:][np.diff(bars // HOUR) == 2] % DAY // HOUR, minlength=24)
    has_other_pause = pause_counts[17:21].max() > 2 + np.ptp(bars) / DAY / 50 + 3 * np.median(pause_counts[17:])
    spans_weekend = np.ptp(((bars + 4 * HOUR) // DAY - _SATURDAY) // 7) > 0
    return bool(spans_weekend and hourly_counts[16:20].all() and not has_other_pause)


def has_night_rows(times: np.ndarray, calendar: Calendar) -> bool:
    """Return whether over 2% of `times` are outside the extended hours of a US calendar."""
    start, end = get_extended_hours(calendar, find_nearest_sessions(calendar, times))
    is_us_share = calendar.timezone == _US_ZONE and has_overnight_break(calendar)
    return is_us_share and bool(np.mean((times < start) | (times > end)) > 0.02)


def has_shifted_sessions(times: np.ndarray, calendar: Calendar) -> bool:
    """Return whether, on over a quarter of days, `times` overrun one end of the session and stop short of the other."""
    sessions = find_nearest_sessions(calendar, times)
    first_indices = np.flatnonzero(np.diff(sessions["date"], prepend=0))
    last_indices = np.append(first_indices[1:], len(times)) - 1
    open_delay = times[first_indices] - sessions["open"][first_indices]
    close_delay = times[last_indices] - sessions["close"][last_indices]
    overlaps = (times > sessions["open"])[last_indices] & (times < sessions["close"])[first_indices]
    is_shifted = _is_shifted(open_delay, close_delay) & overlaps
    # The first and last days may be truncated, so they count only if they have a full session's length.
    is_counted = np.abs(open_delay - close_delay) <= 10 * MINUTE
    is_counted[1:-1] = True
    return bool(4 * (is_shifted & is_counted).sum() > is_counted.sum())


def has_shifted_weekends(times: np.ndarray, calendar: Calendar) -> bool:
    """Return whether the weekend gaps are offset from `calendar`, the only sign of a wrong zone in a 24-hour market."""
    closes, opens = calendar.sessions["close"][:-1], calendar.sessions["open"][1:]
    closes, opens = closes[opens - closes > DAY], opens[opens - closes > DAY]
    gap_indices = np.flatnonzero(np.diff(times) > DAY)
    weekend_indices = np.searchsorted(opens, times[gap_indices])
    open_delay = times[gap_indices + 1] - opens[weekend_indices]
    close_delay = times[gap_indices] - closes[weekend_indices]
    has_full_length = np.abs(open_delay - close_delay) <= HOUR + BAR
    return bool(4 * (_is_shifted(open_delay, close_delay) & has_full_length).sum() > has_full_length.sum())


def _is_shifted(open_delay: np.ndarray, close_delay: np.ndarray) -> np.ndarray:
    is_late = np.minimum(open_delay, close_delay) > _MIN_SESSION_SHIFT
    return is_late | (np.maximum(open_delay, close_delay) < -_MIN_SESSION_SHIFT)


def format_hours_comparison(times: np.ndarray, calendar: Calendar) -> str:
    """Describe the hours of the tape's longest day and of `calendar`, for an error message."""
    local_times = to_local(times, calendar.timezone)
    day_starts = np.flatnonzero(np.diff(local_times // DAY, prepend=0))
    longest_day = max(np.split(local_times, day_starts[1:]), key=len)
    session = find_nearest_sessions(calendar, times[len(times) // 2 :][:1])
    hours = to_local(np.append(session["open"], session["close"]), calendar.timezone)
    tape_range, calendar_range = _format_time_range(longest_day), _format_time_range(hours)
    return f"its rows run {tape_range} and {calendar.name} trades {calendar_range}, {calendar.timezone} time"


def _format_time_range(local_times: np.ndarray) -> str:
    first, last = (f"{from_micros(int(time)):%H:%M}" for time in local_times[[0, -1]])
    return f"from {first} to {last}"


def score_calendar(times: np.ndarray, calendar: Calendar) -> float:
    """Return the overlap, from 0 to 1, of the active bars in `times` with a typical session of `calendar`."""
    sessions = find_nearest_sessions(calendar, times[:: len(times) // 9 + 1])
    median_session = sessions[np.argsort(sessions["bars"])[len(sessions) // 2]]
    boundaries = to_local(np.array([median_session[name] for name in _BOUNDARY_FIELDS]), calendar.timezone)
    return _compute_session_overlap(_compute_bar_frequencies(to_local(times, calendar.timezone)), boundaries)


def find_matching_calendars(times: np.ndarray, assumed_zone: tzinfo | str | None = None) -> dict[str, float]:
    """Return the best-matching calendar names and scores. `assumed_zone` was applied to times that had no zone."""
    frequencies = _compute_bar_frequencies(to_local(times, assumed_zone) if assumed_zone else times)
    if np.mean(frequencies >= _MIN_ACTIVE_FREQUENCY) > _MIN_24_HOUR_COVERAGE:
        is_saturday = (times // DAY % 7 == _SATURDAY) & (times % DAY > 6 * HOUR)
        return dict.fromkeys(["24/7"] if is_saturday.any() else ["FX", "METALS", "CMES"], 1.0)
    get_frequencies = cache(
        lambda zone: frequencies if assumed_zone else _compute_bar_frequencies(to_local(times, zone))
    )
    day = from_micros(int(times[len(times) // 2])).replace(tzinfo=None)
    scores = {
        calendar_class.name: _compute_session_overlap(
            get_frequencies(calendar_class.tz), _get_session_boundaries(calendar_class, day)
        )
        for calendar_class in _list_calendar_classes()
    }
    well_known = {index.calendar for index in MARKET_INDEXES}
    ranked = sorted(scores, key=lambda name: (-round(scores[name], 2), name not in well_known, name))
    return {name: scores[name] for name in ranked[:_MAX_SUGGESTIONS] if scores[name] >= MIN_CALENDAR_SCORE}


def _compute_bar_frequencies(local_times: np.ndarray) -> np.ndarray:
    """Return the relative frequency of rows in each bar of the day: one array row for each bar label, start and end."""
    bars = (local_times // BAR, (local_times - 1) // BAR)
    day_counts = [np.bincount(row[np.diff(row, prepend=0) != 0] % _BARS_PER_DAY, None, _BARS_PER_DAY) for row in bars]
    return np.array(day_counts) / np.max(day_counts)


def _compute_session_overlap(frequencies: np.ndarray, boundaries: np.ndarray) -> float:
    """Return the Jaccard similarity of the active bars and the trading bars, under the better of the two labels."""
    is_trading = np.zeros(_BARS_PER_DAY, bool)
    for start, stop in boundaries.reshape(2, 2) // BAR:
        is_trading[np.arange(start, stop) % _BARS_PER_DAY] = True
    intersections = ((frequencies >= _MIN_ACTIVE_FREQUENCY) & is_trading).sum(axis=1)
    return float(np.max(intersections / ((frequencies > _MAX_INACTIVE_FREQUENCY) | is_trading).sum(axis=1)))


@cache
def _list_calendar_classes() -> list[Any]:
    """Return the exchange calendar classes, which declare their hours. Instantiating all of them would take minutes."""
    import exchange_calendars

    classes = [exchange_calendars.ExchangeCalendar]
    for calendar_class in classes:  # The list grows, to reach subclasses at any depth.
        classes += calendar_class.__subclasses__()
    names = set(exchange_calendars.get_calendar_names(include_aliases=False))
    return [calendar_class for calendar_class in classes if calendar_class.name in names]


def _get_session_boundaries(calendar_class: Any, day: Any) -> np.ndarray:
    """Return the open, break start, break end and close in effect on `day`, in microseconds since local midnight."""

    def get_effective_time(name: str) -> int | None:
        changes = getattr(calendar_class, f"{name}_times")
        past_times = [at for start, at in changes if not start or start <= day] if isinstance(changes, tuple) else []
        time_of_day: time | None = past_times[-1] if past_times else None
        return time_of_day and (time_of_day.hour * 60 + time_of_day.minute) * MINUTE

    open_time, break_start, break_end, close_time = map(get_effective_time, _BOUNDARY_FIELDS)
    return np.array([open_time or 0, break_start or close_time or 0, break_end or close_time or 0, close_time or 0])
