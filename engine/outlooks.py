"""Builds a symbol's `Outlook`: its upcoming sessions and announcements, seasonality and volatility cone."""

from bisect import bisect_right
from functools import lru_cache

import numpy as np

from ..models.horizons import HORIZON_DAYS, MAX_HORIZON_DAYS, Horizon
from ..models.risk.volatility_cone import CONE_DAYS, CONE_HORIZONS, FIRST_CONE_HORIZON, MIN_CONE_DAYS
from ..models.seasonality.multipliers import (
    FIRST_TRADING_PHASE,
    PHASE_STARTS,
    PRIOR_MULTIPLIERS,
    Phase,
    compute_damping_share,
)
from ..stream.calendar.calendars import Calendar
from ..stream.schema.outlook import Outlook, OutlookSession, ScheduledEvent
from .state import SymbolState

_DECIMALS = 5
_CONE_QUANTILES = np.array([0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0])
_CONE_DAYS = HORIZON_DAYS[FIRST_CONE_HORIZON : Horizon.QUARTER + 1]
_TRADING_PHASE_STARTS = PHASE_STARTS[FIRST_TRADING_PHASE:].tolist()


def build_outlook(symbol: str, state: SymbolState) -> Outlook | None:
    """Return the outlook of `symbol`, or None if its forward schedule has not been computed yet.

    This runs for every symbol at each open and close, so it reads the NumPy record without typed wrappers.
    """
    record = state.array[0]["forecaster"]
    schedule, seasonality, day = record["context"]["forward_schedule"], record["seasonality"], record["day"]
    if not schedule["event_rate_ratios"].all():
        return None
    times, previous_close, max_bar_count, days_per_year = _get_upcoming_sessions(state.calendar, int(day["open_time"]))
    days = schedule["days"]
    regular_overnight = seasonality["overnight_ratio"] * day["bars_per_day"]
    overnight_weights = days["overnight_weight"] * regular_overnight
    overnight_weights[1:] -= overnight_weights[:-1].copy()
    overnight_weights[0] = schedule["last_overnight_weight"] * regular_overnight
    columns = *times, overnight_weights.round(_DECIMALS).tolist(), days["session_factor"].tolist()
    return Outlook(
        symbol,
        int(schedule["revision"]),
        state.calendar.timezone,
        days_per_year,
        int(day["bars_per_day"]),
        seasonality["cumulative_weights"][: max_bar_count + 1].round(_DECIMALS).tolist(),
        _TRADING_PHASE_STARTS,
        list(map(OutlookSession, *columns, strict=True)),
        _build_scheduled_events(record["announcements"], schedule["event_rate_ratios"], regular_overnight),
        _build_cone(record["cone"], days_per_year),
        previous_close,
    )


@lru_cache(maxsize=64)
def _get_upcoming_sessions(calendar: Calendar, open_time: int) -> tuple[list[list[int]], int, int, int]:
    """Return the times of the sessions from `open_time`, the previous close, the most bars and the days per year."""
    first_index = bisect_right(calendar.sessions["close"], open_time)
    sessions = calendar.sessions[first_index:][: MAX_HORIZON_DAYS + 1]
    previous_close = int(calendar.sessions["close"][first_index - 1])
    times = [sessions[name].tolist() for name in ("open", "break_start", "break_end", "close", "date")]
    return times, previous_close, int(sessions["bars"].max()), int(sessions["days_a_year"][0])


def _build_scheduled_events(
    announcements: np.void, rate_ratios: np.ndarray, regular_overnight: float
) -> list[ScheduledEvent]:
    """Compute all announcements at once, from the columns of an `AnnouncementState`."""
    upcoming, estimates = (announcements["placed"][: announcements["day_offsets"][-1]], announcements["multipliers"])
    kinds, days = upcoming["kind"], upcoming["day"]
    priors = PRIOR_MULTIPLIERS[kinds, estimates["is_domestic"][kinds], upcoming["is_overnight"]]
    multipliers = priors * estimates["factors"][kinds]
    damping_shares = compute_damping_share(multipliers[:, Phase.PRE_EVENT])
    multipliers *= rate_ratios[FIRST_CONE_HORIZON + _CONE_DAYS.searchsorted(days), None]
    overnight_weights = multipliers[:, Phase.OVERNIGHT] * regular_overnight
    labels = map(bytes.decode, announcements["schedule"]["kinds"]["label"][kinds].tolist())
    columns = upcoming["time"].tolist(), labels, days.tolist(), upcoming["bar_index"].tolist()
    float_columns = overnight_weights, damping_shares, multipliers[:, FIRST_TRADING_PHASE:]
    return list(
        map(ScheduledEvent, *columns, *(column.round(_DECIMALS).tolist() for column in float_columns), strict=True)
    )


def _build_cone(cone: np.void, days_per_year: int) -> dict[str, list[float]]:
    """Return the annualized volatility at `_CONE_QUANTILES` by horizon, or {} with fewer than `MIN_CONE_DAYS`."""
    if cone["day_count"] < MIN_CONE_DAYS:
        return {}
    day_count = min(cone["day_count"], CONE_DAYS)
    quantiles = np.sort(cone["variances"][:, :day_count])[:, (_CONE_QUANTILES * (day_count - 1)).round().astype(int)]
    volatilities = np.sqrt(quantiles * (days_per_year / _CONE_DAYS[:, None]))
    return dict(zip(CONE_HORIZONS, volatilities.round(_DECIMALS).tolist(), strict=True))
