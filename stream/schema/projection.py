"""Variance and value at risk up to any time, from a forecast record and its symbol's outlook.

The record's own horizons are reproduced exactly. Between two of them, variance is interpolated linearly in variance
time, which gives overnight periods, holidays and announcements their expected weight.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import accumulate, pairwise
from math import ceil, expm1, log, log1p, sqrt
from typing import NamedTuple

import msgspec

from ..errors import VolstreamError
from ..times import BAR, BARS_PER_HOUR, DAY, SECOND, from_micros, to_micros
from .forecast import Forecast
from .outlook import (
    TRADING_DAYS_BY_HORIZON,
    Outlook,
    OutlookSession,
    ScheduledEvent,
    interpolate_linear,
    limit_damping_share,
    match_elapsed_bars,
)

_MAX_HORIZON_DAYS = max(TRADING_DAYS_BY_HORIZON.values())
_LOSS_MEASURES = ("value_at_risk_99", "value_at_risk_975", "shortfall_975")
# Each group quotes about the same tenor: (field, age field, days), at the money first.
_QUOTE_GROUPS = (
    (("iv_1d", "iv_1d_age", 1), ("index_1d", "index_1d_age", 1)),
    (("iv_10d", "iv_age", 10), ("index_9d", "index_9d_age", 9)),
    (("iv_30d", "iv_age", 30), ("index_30d", "index_30d_age", 30)),
    (("iv_60d", "iv_age", 60),),
    (("iv_90d", "iv_age", 90), ("index_3m", "index_3m_age", 93)),
)
# An index prices the tails too, so it replaces the at-the-money quote of its group only if it is this much newer.
_INDEX_AGE_PENALTY_SECONDS = 3600
# The longest quote is extrapolated up to this multiple of its remaining variance time.
_MAX_EXTRAPOLATION = 1.5
_YEAR = 365 * DAY
_EPOCH_DATE = date(1970, 1, 1)


class HorizonError(VolstreamError, ValueError):
    """The requested time is invalid, or outside the range that the forecast covers."""


class UpcomingEvent(msgspec.Struct, frozen=True):
    """An announcement, and the variance that it is expected to add."""

    time: datetime
    kind: str
    variance: float


class Projection(msgspec.Struct, frozen=True):
    """A forecast from the record's `time` to `until`. Losses are positive fractions of the position's value.

    `vol` is annualised by trading time, like the record's volatilities. `calendar_vol` is annualised by calendar time,
    like `implied_vol`, which is for the same horizon and comes from at-the-money options and volatility indexes.
    `implied_age` is the age in seconds, at `time`, of the oldest quote used. Both are None if no tenor is long enough.
    """

    symbol: str
    time: datetime
    until: datetime
    variance: float
    vol: float
    calendar_vol: float
    implied_vol: float | None
    value_at_risk_99: float
    value_at_risk_975: float
    shortfall_975: float
    value_at_risk_99_short: float
    value_at_risk_975_short: float
    shortfall_975_short: float
    announcements: list[UpcomingEvent]
    implied_age: float | None = None


class _SessionOffset(NamedTuple):
    """The point in `Outlook.sessions[session_index]` after its overnight period and `elapsed_bars` bars."""

    session_index: int
    elapsed_bars: float


class _ImpliedKnot(NamedTuple):
    """The `variance_time` and implied `variance` from the forecast to a quote's expiry, and its `age` in seconds."""

    variance_time: float
    variance: float
    age: float


def project(forecast: Forecast, outlook: Outlook, until: datetime | date) -> Projection:
    """Project `forecast` to the time `until`, using the symbol's `outlook`.

    `until` is a timezone-aware datetime, or a date, which means the last close on or before it. Raises `HorizonError`
    if the symbol does not trade before `until`, or if `until` is more than 63 trading days ahead.

    >>> from datetime import timedelta
    >>> from volstream import Engine
    >>> from volstream.producers.simulator import simulate_market
    >>> engine = Engine()
    >>> forecast = engine.run(simulate_market(2).batch).to_forecasts()[-1]
    >>> project(forecast, engine.outlook("SIM"), forecast.time + timedelta(days=14)).variance > forecast.variance_5d
    True
    """
    curve, end = _get_curve(forecast, outlook), _resolve_end_time(outlook, until)
    offset = curve.locate_time(end)
    if end <= curve.start or offset <= curve.now:
        raise HorizonError(f"{forecast.symbol} does not trade between {forecast.time:%F %R} UTC and {until}")
    if end > curve.end:
        raise HorizonError(
            f"{until} is past the forecast's longest horizon, which ends at {from_micros(curve.end):%F %R} UTC"
        )
    variance, days = curve.compute_variance(offset), curve.count_trading_days(offset)
    implied = curve.interpolate_implied(offset)
    days_to_close = curve.count_trading_days(curve.close)
    return Projection(
        forecast.symbol,
        forecast.time,
        from_micros(end),
        variance,
        sqrt(variance * outlook.days_a_year / days),
        sqrt(variance * _YEAR / (end - curve.start)),
        sqrt(implied.variance * _YEAR / (end - curve.start)) if implied else None,
        *(
            _interpolate_loss(forecast, name, side, variance, days, days_to_close)
            for side in ("", "_short")
            for name in _LOSS_MEASURES
        ),
        announcements=[event for event in curve.upcoming_events if to_micros(event.time) < end],
        implied_age=implied.age if implied else None,
    )


def get_upcoming_announcements(forecast: Forecast, outlook: Outlook) -> list[UpcomingEvent]:
    """Return the announcements of the next 63 trading days, with the variance that each is expected to add."""
    return list(_get_curve(forecast, outlook).upcoming_events)


class _VarianceCurve:
    """Cumulative variance as a piecewise linear function of cumulative variance time."""

    def __init__(self, forecast: Forecast, outlook: Outlook) -> None:
        self._outlook, self.start = outlook, to_micros(forecast.time)
        self._opens = [session.open for session in outlook.sessions]
        self._events_by_session: dict[int, list[ScheduledEvent]] = {}
        for event in outlook.announcements:
            self._events_by_session.setdefault(event.day, []).append(event)
        session_totals = (
            self._compute_session_variance_time(_SessionOffset(index, _count_bars(session)))
            for index, session in enumerate(outlook.sessions)
        )
        self._prior_variance_time = list(accumulate(session_totals, initial=0.0))
        self.now = self.locate_time(self.start)
        self.close = _SessionOffset(self.now.session_index, _count_bars(outlook.sessions[self.now.session_index]))
        self._knots = [(self._compute_variance_time(self.now), 0.0)]
        for offset, variance in self._list_horizons(forecast):
            variance_time, (last_variance_time, last_variance) = self._compute_variance_time(offset), self._knots[-1]
            if variance is not None and variance_time > last_variance_time:
                self._knots.append((variance_time, max(variance, last_variance)))
        if len(self._knots) == 1:
            raise HorizonError(f"the outlook of {forecast.symbol} is older than its forecast")
        self.end = outlook.sessions[min(self.now.session_index + _MAX_HORIZON_DAYS, len(outlook.sessions) - 1)].close
        upcoming = (event for event in outlook.announcements if event.time >= self.start)
        self.upcoming_events = [
            UpcomingEvent(from_micros(event.time), event.kind, self._compute_event_variance(event))
            for event in upcoming
        ]
        self._implied_knots = self._build_implied_knots(forecast)

    def locate_time(self, time: int) -> _SessionOffset:
        session_index = max(bisect_left(self._opens, time) - 1, 0)
        return _SessionOffset(session_index, _count_elapsed_bars(self._outlook.sessions[session_index], time))

    def compute_variance(self, offset: _SessionOffset) -> float:
        return _interpolate_knots(self._knots, self._compute_variance_time(offset))

    def count_trading_days(self, offset: _SessionOffset) -> float:
        """Return the trading days, possibly fractional, from the forecast to `offset`."""
        sessions = self._outlook.sessions
        if offset.session_index == self.now.session_index:
            return (offset.elapsed_bars - self.now.elapsed_bars) / self._outlook.usual_bars
        start_fraction = self.now.elapsed_bars / _count_bars(sessions[self.now.session_index])
        end_fraction = offset.elapsed_bars / _count_bars(sessions[offset.session_index])
        return offset.session_index - self.now.session_index + end_fraction - start_fraction

    def interpolate_implied(self, offset: _SessionOffset) -> _ImpliedKnot | None:
        """Return the implied variance up to `offset`, linear in variance time, or None if no quote is long enough."""
        knots, variance_time = self._implied_knots, self._compute_variance_time(offset) - self._knots[0][0]
        if not 0 < variance_time <= _MAX_EXTRAPOLATION * knots[-1].variance_time:
            return None
        index = bisect_left(knots, (variance_time,))
        left, right = (knots[index - 1], knots[index]) if index < len(knots) else (knots[0], knots[-1])
        length = right.variance_time - left.variance_time
        variance = interpolate_linear(left.variance, right.variance, variance_time - left.variance_time, length)
        age = right.age if variance_time == right.variance_time else max(left.age, right.age)
        return _ImpliedKnot(variance_time, variance, age)

    def _build_implied_knots(self, forecast: Forecast) -> list[_ImpliedKnot]:
        """Return the origin and one quote per tenor, sorted. A quote that contradicts a newer one is left out."""
        knots = [_ImpliedKnot(0.0, 0.0, 0.0)]
        for knot in sorted(self._select_quotes(forecast), key=lambda knot: knot.age):
            # Total variance must increase with the expiry.
            if all(
                (knot.variance_time - other.variance_time) * (knot.variance - other.variance) > 0 for other in knots
            ):
                knots.append(knot)
        return sorted(knots)

    def _select_quotes(self, forecast: Forecast) -> Iterator[_ImpliedKnot]:
        """Yield the newest unexpired quote of each of `_QUOTE_GROUPS`."""
        for group in _QUOTE_GROUPS:
            candidates = []
            for rank, (field, age_field, days) in enumerate(group):
                volatility, age = getattr(forecast, field), getattr(forecast, age_field)
                if volatility and age is not None and (knot := self._convert_quote(volatility, age, days)):
                    candidates.append((age + rank * _INDEX_AGE_PENALTY_SECONDS, knot))
            if candidates:
                yield min(candidates)[1]

    def _convert_quote(self, volatility: float, age: float, days: int) -> _ImpliedKnot | None:
        """Return the part of a quote's variance that remains, in proportion to variance time, or None if it expired.

        A tenor is `days` calendar days, except that 1 is a trading day, annualised by trading days as VIX1D is.
        """
        as_of = self.start - round(age * SECOND)
        start = self._extrapolate_variance_time(as_of)
        if days > 1:
            expiry, years = self._extrapolate_variance_time(as_of + days * DAY), days * DAY / _YEAR
        else:
            expiry, years = self._compute_one_day_expiry(as_of), 1 / self._outlook.days_a_year
        if (remaining := expiry - self._knots[0][0]) <= 0:
            return None
        return _ImpliedKnot(remaining, volatility**2 * years * remaining / (expiry - start), age)

    def _compute_one_day_expiry(self, as_of: int) -> float:
        """Return the variance time at which a one-day quote expires. It rolls from its day's close to the next."""
        if as_of <= self._opens[0]:
            return self._prior_variance_time[1] + self._extrapolate_variance_time(as_of)
        index, elapsed_bars = self.locate_time(as_of)
        close, next_close = (self._prior_variance_time[min(index + day, len(self._opens))] for day in (1, 2))
        return interpolate_linear(close, next_close, elapsed_bars, _count_bars(self._outlook.sessions[index]))

    def _extrapolate_variance_time(self, time: int) -> float:
        """Return the variance time from the start of the outlook to `time`. Outside it, use its mean rate."""
        first_open, last_close = self._opens[0], self._outlook.sessions[-1].close
        mean_rate = self._prior_variance_time[-1] / (last_close - first_open)
        if time <= first_open:
            return mean_rate * min(time - self._outlook.previous_close, 0)
        return self._compute_variance_time(self.locate_time(time)) + mean_rate * max(time - last_close, 0)

    def _list_horizons(self, forecast: Forecast) -> list[tuple[_SessionOffset, float | None]]:
        """Return the end point and the forecast variance of each of the record's horizons."""
        (today, bars), sessions = self.now, self._outlook.sessions
        bar_count = _count_bars(sessions[today])
        intraday = ((1, forecast.variance_5m), (BARS_PER_HOUR, forecast.variance_1h))
        horizons: list[tuple[_SessionOffset, float | None]]
        horizons = [
            (_SessionOffset(today, bars + horizon_bars), variance)
            for horizon_bars, variance in intraday
            if bars + horizon_bars < bar_count
        ]
        horizons.append((_SessionOffset(today, bar_count), forecast.variance_to_close))
        for name, days in TRADING_DAYS_BY_HORIZON.items():
            if today + days < len(sessions):
                later_bar_count = _count_bars(sessions[today + days])
                offset = _SessionOffset(today + days, match_elapsed_bars(bars, bar_count, later_bar_count))
                horizons.append((offset, getattr(forecast, f"variance_{name}")))
        return horizons

    def _compute_variance_time(self, offset: _SessionOffset) -> float:
        """Return the variance time from the start of the outlook to `offset`."""
        return self._prior_variance_time[offset.session_index] + self._compute_session_variance_time(offset)

    def _compute_session_variance_time(self, offset: _SessionOffset) -> float:
        """Return the variance time of one session up to `offset`, including its overnight period and announcements."""
        session, events = (
            self._outlook.sessions[offset.session_index],
            self._events_by_session.get(offset.session_index, ()),
        )
        damping = later_share = 0.0
        for event in reversed(events):
            share = limit_damping_share(event.lull, later_share)
            damping += share * self._compute_baseline_variance_time(min(event.slot, offset.elapsed_bars))
            later_share += share
        intraday = session.pace * (self._compute_baseline_variance_time(offset.elapsed_bars) - damping)
        return (
            session.night
            + intraday
            + sum(self._compute_event_variance_time(event, offset.elapsed_bars) for event in events)
        )

    def _compute_event_variance_time(self, event: ScheduledEvent, bars: float) -> float:
        """Return the variance time that `event` adds to its session's overnight period and first `bars` bars."""
        edges = [
            self._compute_baseline_variance_time(min(event.slot + start, bars))
            for start in (*self._outlook.phases, bars)
        ]
        phases = zip(event.sizes, pairwise(edges), strict=True)
        return event.night + sum(multiplier * (stop - start) for multiplier, (start, stop) in phases)

    def _compute_baseline_variance_time(self, bars: float) -> float:
        """Return the baseline variance time of a session's first `bars` bars, which may be fractional."""
        profile = self._outlook.profile
        full_bars = min(int(bars), len(profile) - 2)
        return profile[full_bars] + (bars - full_bars) * (profile[full_bars + 1] - profile[full_bars])

    def _compute_event_variance(self, event: ScheduledEvent) -> float:
        """Return the variance that `event` is expected to add."""
        bars = _count_bars(self._outlook.sessions[event.day])
        end = self._prior_variance_time[event.day + 1]
        start = max(self._prior_variance_time[event.day], self._compute_variance_time(self.now))
        variance = _interpolate_knots(self._knots, end) - _interpolate_knots(self._knots, start)
        return self._compute_event_variance_time(event, bars) * variance / (end - start)


_get_curve = lru_cache(maxsize=8)(_VarianceCurve)


def _count_bars(session: OutlookSession) -> float:
    return ceil((session.break_start - session.open) / BAR) + ceil((session.close - session.break_end) / BAR)


def _count_elapsed_bars(session: OutlookSession, time: int) -> float:
    if time >= session.close:
        return _count_bars(session)
    morning = (min(max(time, session.open), session.break_start) - session.open) / BAR
    return morning + max(time - session.break_end, 0) / BAR


def _interpolate_knots(knots: list[tuple[float, float]], x: float) -> float:
    """Interpolate linearly between `knots` at `x`, extrapolating the last segment beyond the last knot."""
    index = min(max(bisect_left(knots, (x,)), 1), len(knots) - 1)
    (x0, y0), (x1, y1) = knots[index - 1], knots[index]
    return interpolate_linear(y0, y1, x - x0, x1 - x0)


def _resolve_end_time(outlook: Outlook, until: datetime | date) -> int:
    """Convert `until` to microseconds. A date is its last close, or a time after the outlook if it is beyond it."""
    if isinstance(until, datetime):
        if until.tzinfo is None:
            raise HorizonError(f"{until} needs a time zone")
        return to_micros(until)
    day_number, last_session = (until - _EPOCH_DATE) // timedelta(days=1), outlook.sessions[-1]
    if day_number > last_session.date:
        return last_session.close + DAY
    return max((session.close for session in outlook.sessions if session.date <= day_number), default=0)


def _interpolate_loss(
    forecast: Forecast, name: str, side: str, variance: float, days: float, days_to_close: float
) -> float:
    """Return the loss measure `name` for `variance`, over `days` trading days.

    The z-score is that of the VaR to the close up to the close. It then moves linearly to the 1-day score, and in
    log(`days`) to the 10-day score.
    """
    sign = 1 if side else -1

    def compute_score(field: str, horizon_variance: float) -> float:
        return log1p(max(sign * getattr(forecast, field + side), 1e-12 - 1)) / sqrt(horizon_variance)

    score = compute_score(f"{name}_1d", forecast.variance_1d)
    if days > max(days_to_close, 1):
        score_10d = compute_score(f"{name}_10d", forecast.variance_10d or 10 * forecast.variance_1d)
        score += min(log(days) / log(10), 1.0) * (score_10d - score)
    elif forecast.variance_to_close and forecast.value_at_risk_99_to_close:
        # The record has only the 99% VaR to the close, so the other measures are scaled like it.
        ratio = compute_score("value_at_risk_99_to_close", forecast.variance_to_close)
        ratio /= compute_score("value_at_risk_99_1d", forecast.variance_1d)
        score *= ratio if days <= days_to_close else interpolate_linear(1.0, ratio, 1 - days, 1 - days_to_close)
    return sign * expm1(min(score * sqrt(variance), 700.0))
