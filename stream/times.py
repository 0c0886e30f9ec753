"""Time units and conversions. In the engine, a timestamp is an integer of microseconds since the Unix epoch."""

from datetime import UTC, datetime, timedelta
from time import time_ns

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
BAR = 5 * MINUTE
BARS_PER_HOUR = HOUR // BAR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def get_current_micros() -> int:
    return time_ns() // 1000


def to_micros(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def from_micros(micros: int) -> datetime:
    return _EPOCH + _MICROSECOND * micros
