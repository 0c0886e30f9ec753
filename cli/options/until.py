"""Parses the time expression of `get --until`."""

import re
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from ...stream.errors import SettingsError
from ...stream.schema.outlook import Outlook
from ...stream.times import DAY, from_micros

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_UNTIL_PATTERN = re.compile(
    rf"(?:(?P<day>\d{{4}}-\d\d-\d\d|\d{{8}}|today|tomorrow|{'|'.join(_WEEKDAYS)})(?:['’]?s)?[ t_-]?)?"
    r"(?:(?:next )?close|(?P<time>\d\d?:\d\d[\d:.]*) ?(?P<zone>z|utc|[+-][\d:]+|\w+/[\w/+-]+)?)?",
    re.IGNORECASE,
)
_ACCEPTED_FORMATS = (
    "a date (its close), close, tomorrow, a weekday, or a time such as 14:30, 'tomorrow 10:00' or "
    "2027-03-19T14:30Z; a time with no zone is the exchange's own"
)


def parse_until_option(text: str, outlook: Outlook, now: datetime) -> datetime | date:
    """Parse `text` relative to `now`. A date means that day's close, and "tomorrow" is the next trading day."""
    match = _UNTIL_PATTERN.fullmatch(" ".join(text.split()))
    try:
        if match and match[0]:
            return _resolve_time(match, outlook, now.astimezone(ZoneInfo(outlook.timezone)))
    except ValueError, LookupError, OSError:
        pass
    raise SettingsError(f"--until takes {_ACCEPTED_FORMATS}; not {text!r}")


def _resolve_time(match: re.Match[str], outlook: Outlook, now: datetime) -> datetime | date:
    sessions = [session for session in outlook.sessions if from_micros(session.close) > now]
    day_text, today = (match["day"] or "").lower(), now.date()
    if not day_text and not match["time"]:
        return from_micros(sessions[0].close)
    if day_text == "tomorrow":
        day = min(day for session in sessions if (day := from_micros(session.date * DAY).date()) > today)
    elif day_text in _WEEKDAYS:
        day = today + timedelta((_WEEKDAYS.index(day_text) - today.weekday()) % 7)
    else:
        day = today if day_text in ("", "today") else date.fromisoformat(day_text)
    if not match["time"]:
        return day
    time_text, zone = match["time"], match["zone"] or ""
    time_text = time_text if time_text[2] == ":" else f"0{time_text}"
    if "/" in zone or not zone:
        return datetime.combine(day, time.fromisoformat(time_text), ZoneInfo(zone) if zone else now.tzinfo)
    return datetime.combine(day, time.fromisoformat(time_text + zone.upper().replace("UTC", "Z")))
