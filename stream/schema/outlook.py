"""A symbol's outlook (forward variance schedule): its upcoming sessions and announcements, and their weights.

Weights are in variance time, in which an average trading bar counts 1. Times are microseconds since the Unix epoch.
"""

import msgspec

TRADING_DAYS_BY_HORIZON = {"1d": 1, "5d": 5, "10d": 10, "22d": 22, "63d": 63}
_MAX_DAMPING_SHARE = 0.7


class OutlookSession(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One upcoming session.

    `date` is in days since the Unix epoch. `night` is the variance time of the overnight period before the open, and
    `pace` multiplies the variance time of the session's bars.
    """

    open: int
    break_start: int
    break_end: int
    close: int
    date: int
    night: float
    pace: float


class ScheduledEvent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An announcement that affects `Outlook.sessions[day]` from the bar index `slot` on.

    It adds `night` to the overnight variance time, and damps the bars before it by the fraction `lull`. Each phase
    after it gains the corresponding multiple in `sizes` of its baseline variance time.
    """

    time: int
    kind: str
    day: int
    slot: int
    night: float
    lull: float
    sizes: list[float]


class Outlook(msgspec.Struct, frozen=True, dict=True, weakref=True, eq=False):
    """The schedule from which `project` interpolates a symbol's forecasts to any horizon.

    `profile` is the cumulative intraday seasonality: `profile[n]` is the variance time of a session's first n bars.
    `phases` holds the first bar of each post-announcement phase, relative to the announcement. `cone` is the volatility
    cone: by horizon, the minimum, the 10%, 25%, 50%, 75% and 90% quantiles and the maximum of the volatilities forecast
    at the last 250 closes. It is empty until there are 20 closes. `previous_close` precedes the first session, and is 0
    in an outlook from release 0.2.0.
    """

    symbol: str
    revision: int
    timezone: str
    days_a_year: int
    usual_bars: int
    profile: list[float]
    phases: list[int]
    sessions: list[OutlookSession]
    announcements: list[ScheduledEvent]
    cone: dict[str, list[float]]
    previous_close: int = 0


encode_outlook = msgspec.json.Encoder().encode
decode_outlook = msgspec.json.Decoder(Outlook).decode


# The engine compiles the functions below, and `project` calls them as plain Python, without numba.


def interpolate_linear(start: float, stop: float, offset: float, length: float) -> float:
    """Return the value at `offset` on the line from (0, `start`) to (`length`, `stop`)."""
    return start + (stop - start) * offset / length


def limit_damping_share(share: float, later_share: float) -> float:
    """Limit an announcement's pre-event damping `share`, given the `later_share` of the session's later ones.

    Together they remove at most `_MAX_DAMPING_SHARE` of any bar's variance time.
    """
    return min(share, _MAX_DAMPING_SHARE - later_share)


def match_elapsed_bars[N: (int, float)](elapsed: N, bar_count: N, later_bar_count: N) -> N:
    """Return the bars elapsed at the same time of day in a later session. A close matches its close."""
    return later_bar_count if elapsed == bar_count else min(elapsed, later_bar_count)
