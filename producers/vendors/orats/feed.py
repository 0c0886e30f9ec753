"""The ORATS feed: each symbol's history, then current snapshots as often as the monthly quota allows."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil
from typing import Any

import pandas as pd

from ....stream.calendar.calendars import Calendar, get_calendar
from ....stream.errors import SettingsError
from ....stream.schema.event_batch import EventBatch
from ....stream.symbols import find_market_index
from ....stream.times import SECOND, from_micros
from ..earnings import DatePriority, DatesByPriority, EarningsPoll, EarningsSchedule
from ..errors import NotFoundError, RateLimitedError, RefusedError, VendorError
from ..poller import NEVER, Poll
from .client import (
    MAX_TICKERS_PER_REQUEST,
    SNAPSHOT_FIELDS,
    UNKNOWN_TIME_OF_DAY,
    OratsClient,
    batch_tickers,
    require_orats_ticker,
)
from .rows import build_implied_events

log = logging.getLogger("volstream.orats")

ORATS_CALENDAR = "XNYS"
# Poll this long before a bar's end, since a snapshot is first used by the bar that ends after its arrival.
_POLL_LEAD_TIME = 30 * SECOND
_MAX_SESSIONS_PER_MONTH = 23
_MAX_BARS_PER_MONTH = _MAX_SESSIONS_PER_MONTH * 78
# `wksNextErn` is also 0 when it is missing, so 0 is used only this many days after the last report.
_REPORT_DUE_DAYS = range(70, 120)
# The rest of the quota is reserved for history, which takes two or three requests per symbol.
_POLLING_QUOTA_FRACTION = 0.8


class OratsFeed:
    """Fetches ORATS history, and creates polls of `endpoint` that stay within `monthly_requests`."""

    def __init__(
        self, client: OratsClient, endpoint: str, monthly_requests: int, calendar: Calendar | None = None
    ) -> None:
        if endpoint not in SNAPSHOT_FIELDS:
            raise SettingsError(f"--orats-endpoint is one of {', '.join(SNAPSHOT_FIELDS)}, not {endpoint!r}")
        self.client, self.timer, self.endpoint = client, client.timer, endpoint
        self.calendar, self.is_live = calendar or get_calendar(ORATS_CALENDAR), endpoint.startswith("live/")
        self._monthly_requests = monthly_requests

    def fetch_history_events(self, symbol: str) -> EventBatch:
        """Return the history of `symbol` as events. The last is timestamped at the next open, which may be ahead."""
        return build_implied_events(
            self.client.fetch_history(require_orats_ticker(symbol)), symbol, self.calendar, percent=True
        )

    def create_earnings_poll(self, schedule: EarningsSchedule) -> Poll:
        fetch_past_earnings, start_time = cache(self.client.fetch_past_earnings), self._get_local_time()

        def fetch_dates(symbol: str) -> DatesByPriority:
            ticker = require_orats_ticker(symbol)
            past: Any = fetch_past_earnings(ticker)
            # The history may contain an outdated estimate of the next date.
            past = past[past["date"] + past["time"] < start_time]
            upcoming = self.client.fetch_next_earnings(ticker)
            reports: Any = pd.concat([past, upcoming], ignore_index=True).dropna(subset="date")
            times = reports["date"] + reports["time"]
            has_time = reports["time"] != UNKNOWN_TIME_OF_DAY
            estimates = _estimate_next_report(upcoming, past["date"].max(), self._get_local_time())
            return {
                priority: [time.tz_localize(self.calendar.timezone) for time in local_times]
                for priority, local_times in (
                    (DatePriority.ORATS, times[has_time]),
                    (DatePriority.ESTIMATE, [*times[~has_time], *estimates]),
                )
            }

        return EarningsPoll(schedule, fetch_dates, self.client.rate_limiter)

    def _get_local_time(self) -> pd.Timestamp:
        now: Any = pd.Timestamp(from_micros(self.timer.get_time()))
        return now.tz_convert(self.calendar.timezone).tz_localize(None)

    def create_snapshot_polls(self, symbols: Sequence[str]) -> list[Poll]:
        """Create the polls of `symbols`. The shortest expiry doubles the requests, so it needs spare quota."""
        symbol_batches = batch_tickers(symbols, 1 if self.is_live else MAX_TICKERS_PER_REQUEST)
        earnings_request_count = _MAX_SESSIONS_PER_MONTH * sum(not find_market_index(symbol) for symbol in symbols)
        quota = max(self._monthly_requests * _POLLING_QUOTA_FRACTION - earnings_request_count, 1)
        quota_ratio = len(symbol_batches) * _MAX_BARS_PER_MONTH / quota
        if quota_ratio > 1:
            log.info("polling ORATS every %d bars, to stay within --orats-monthly-requests", ceil(quota_ratio))
        return [
            SnapshotPoll(
                self,
                {name: require_orats_ticker(name) for name in symbol_batch},
                ceil(quota_ratio),
                2 * quota_ratio <= 1,
            )
            for symbol_batch in symbol_batches
        ]


def _estimate_next_report(upcoming: Any, last_date: Any, now: pd.Timestamp) -> list[pd.Timestamp]:
    """Estimate an undated report as the weekday of `last_date`, within the week that `upcoming` specifies."""
    if upcoming.empty or pd.notna(upcoming["date"].iloc[0]) or pd.isna(last_date):
        return []
    weeks: Any = pd.to_numeric(upcoming["weeks"], errors="coerce")
    week_count = weeks.iloc[0]
    if not (week_count > 0 or (week_count == 0 and (now - last_date).days in _REPORT_DUE_DAYS)):
        return []
    day_count = 7 * int(week_count) + (last_date.weekday() - now.weekday()) % 7
    return [now.normalize() + pd.Timedelta(days=day_count) + upcoming["time"].iloc[0]]


class SnapshotPoll(Poll):
    """Polls the snapshots of `tickers`, a map from symbol to ORATS ticker, every `interval_bars` bars."""

    retry_timeout = 0

    def __init__(self, feed: OratsFeed, tickers: Mapping[str, str], interval_bars: int, include_expiries: bool) -> None:
        super().__init__(f"ORATS {', '.join(tickers)}", feed.client.rate_limiter)
        self._feed, self._tickers, self._interval_bars = feed, dict(tickers), interval_bars
        self._include_expiries = include_expiries
        self._last_as_of_by_symbol: dict[str, int] = {}
        self._has_validated_tickers = False

    def fetch_events(self, now: int) -> list[EventBatch]:
        # Set `due_time` before the request, since an early retry would use quota too.
        self.due_time = self._compute_due_time(now)
        rows = self._fetch_snapshots()
        if len(rows) and (expiries := self._fetch_expiries(now)) is not None and len(expiries):
            rows = rows.merge(expiries, on="ticker", how="left")
        received_time, is_percent = self._feed.timer.get_time(), self._feed.endpoint == "cores"
        batches = []
        for symbol, ticker in self._tickers.items():
            ticker_rows = rows.loc[rows["ticker"] == ticker]
            batch = build_implied_events(
                ticker_rows, symbol, self._feed.calendar, percent=is_percent, received_time=received_time
            )
            batches.append(batch)
        return [batch[-1:] for batch in batches if self._record_if_new(batch)]

    def estimate_request_count(self) -> int:
        return 1 + self._include_expiries

    def _fetch_expiries(self, now: int) -> pd.DataFrame | None:
        """Return the volatility of each expiry, or None on failure: the next poll supersedes it."""
        if not self._include_expiries:
            return None
        try:
            return self._feed.client.fetch_expiries(self._feed.is_live, list(self._tickers.values()))
        except VendorError as error:
            log.warning("%s: continuing without the shortest expiry: %s", self.name, error)
            if isinstance(error, RateLimitedError):
                self.rate_limiter.record_rate_limit(now, error)
            self._include_expiries = not isinstance(error, RefusedError)
            return None

    def _fetch_snapshots(self) -> pd.DataFrame:
        """Fetch the snapshots. The first call drops unknown tickers, since one can fail the whole request."""
        client, tickers = self._feed.client, list(self._tickers.values())
        rows = client.fetch_snapshots(self._feed.endpoint, tickers)
        unknown_tickers = [] if self._has_validated_tickers else client.find_unknown_tickers(tickers, rows)
        if unknown_tickers and set(unknown_tickers) == set(tickers):
            self.due_time = NEVER
            raise NotFoundError(f"ORATS does not know {', '.join(unknown_tickers)}; check the spelling")
        self._has_validated_tickers = True
        if not unknown_tickers:
            return rows
        log.warning("ORATS does not know %s; continuing without it", ", ".join(unknown_tickers))
        self._tickers = {name: ticker for name, ticker in self._tickers.items() if ticker not in unknown_tickers}
        return self._fetch_snapshots()

    def _compute_due_time(self, now: int) -> int:
        bar_end = now + _POLL_LEAD_TIME
        for _ in range(self._interval_bars):
            bar_end = self._feed.calendar.get_next_bar_end(bar_end)
        return bar_end - _POLL_LEAD_TIME

    def _record_if_new(self, batch: EventBatch) -> bool:
        """Return whether `batch` is newer than the symbol's last snapshot and, if so, record its `as_of`."""
        as_of = int(batch.rows["as_of"].max(initial=0))
        if as_of <= self._last_as_of_by_symbol.get(batch.symbol, 0):
            return False
        self._last_as_of_by_symbol[batch.symbol] = as_of
        return True
