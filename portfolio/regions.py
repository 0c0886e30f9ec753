"""Groups exchanges into regions. Within one region, trading hours overlap enough to correlate 5-minute returns."""

import numpy as np

from ..stream.times import DAY, HOUR

# The hours (UTC, in winter) from which South Asia, Europe, the Americas and East Asia open.
_OPENING_HOURS = (2.75, 6.5, 11.0, 21.0)
_CONTINUOUS_REGION = len(_OPENING_HOURS)
_MAX_SESSION_LENGTH = 16 * HOUR
_WINTER_DATE = np.datetime64("2030-01-16").astype(int)
REGION_COUNT = _CONTINUOUS_REGION + 1


def classify_region(sessions: np.ndarray) -> int:
    """Return the region index of a calendar's `sessions`. Markets that trade around the clock form one region."""
    session = sessions[min(int(np.searchsorted(sessions["date"], _WINTER_DATE)), len(sessions) - 1)]
    if session["close"] - session["open"] > _MAX_SESSION_LENGTH:
        return _CONTINUOUS_REGION
    return int(np.searchsorted(_OPENING_HOURS, session["open"] % DAY / HOUR)) % len(_OPENING_HOURS)
