"""Polls and validates one symbol's bars: its history first, then each bar once it is final."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.events import MAX_DELAY_SECONDS, Adjustment, Clock
from ...stream.schema.rows import concatenate_records
from ...stream.symbols import find_market_index
from ...stream.times import BAR, BARS_PER_HOUR, DAY, MINUTE, SECOND, from_micros
from ..files.inference.trading_hours import (
    find_matching_calendars,
    format_hours_comparison,
    has_extended_hours,
    has_shifted_sessions,
)
from ..vendors.errors import NotFoundError, RateLimitedError, RefusedError, VendorError
from ..vendors.poller import Poll, is_transient
from ..vendors.rate_limiter import MAX_PAUSE, RateLimiter
from ..vendors.source import BarSource
from .adjustments import CorporateActionTracker, build_roll
from .normalization import (
    DAILY_HISTORY_DURATION,
    BarResponse,
    build_daily_ticks,
    find_closing_auction,
    normalize_bars,
)
from .progress import FeedProgress
from .watermark import BAR_FINALIZATION_DELAY, WatermarkEstimator

log = logging.getLogger("volstream.live")


_MIN_REPOLL_INTERVAL = 30 * SECOND
# The repoll interval is the time overdue divided by this: a bar that is ten minutes overdue is polled once a minute.
_OVERDUE_TO_REPOLL_RATIO = 10

_MIN_GAPS_FOR_DURATION_CHECK = 30


# At startup, a future's last bar sent may be from any contract. A smaller log difference is a revision of that bar.
_MIN_UNSCHEDULED_ROLL_SPREAD = 0.001
_ROLL_LOOKBACK = DAY


@dataclass
class _PendingResponse:
    """A bar response received at `time`, and the results of its completed side requests by method name."""

    response: BarResponse
    time: int
    side_results: dict[str, list[Any] | None] = field(default_factory=dict)


class BarPoll(Poll):
    """Polls `source` for the bars of `symbol` that follow `progress`.

    `on_skipped_rows(cause, row_count)` reports vendor rows that produced no tick. `use_vendor_adjustments` is false
    when the user's adjustments replace the vendor's.

    The engine accepts daily history and dividends only before the bars that follow them. A failed request for either
    therefore fails the poll, and the retry resumes from that request.
    """

    retry_timeout = 10 * MINUTE

    def __init__(
        self,
        symbol: str,
        calendar: Calendar,
        source: BarSource,
        rate_limiter: RateLimiter,
        progress: FeedProgress,
        on_skipped_rows: Callable[[str, int], None],
        is_calendar_inferred: bool = False,
        use_vendor_adjustments: bool = True,
    ) -> None:
        super().__init__(symbol, rate_limiter, lock_key=symbol)
        self._calendar, self._source, self._progress, self._on_skipped_rows = (
            calendar,
            source,
            progress,
            on_skipped_rows,
        )
        self._is_calendar_inferred = is_calendar_inferred
        self._estimator = WatermarkEstimator(calendar, source.delay, progress.delay_seconds)
        self._auction = find_closing_auction(symbol, calendar, source.has_closing_bar)
        has_actions = use_vendor_adjustments and source.has_override("corporate_actions")
        self._action_tracker = (
            CorporateActionTracker(symbol, calendar, source.is_split_adjusted, progress)
            if has_actions and not find_market_index(symbol)
            else None
        )
        self._follows_contracts, self._initial_tick_time = use_vendor_adjustments, progress.tick_time
        self._pending: _PendingResponse | None = None
        self._side_failure_times: dict[str, int] = {}

    @property
    def is_retrying(self) -> bool:
        return self._pending is not None

    def fetch_events(self, now: int) -> list[EventBatch]:
        if not self._pending:
            response = self._fetch_bars(now)
            self._estimator.observe_response(response, now)
            self._pending = _PendingResponse(response, now)
        pending, self._pending = self._pending, None
        rows = self._build_rows(pending, now)
        self._progress = self._progress.advance_by_rows(rows)
        self.due_time = self._compute_due_time(pending.time, pending.response.auction_end_time)
        return [EventBatch(self.name, rows)] if len(rows) else []

    def _build_rows(self, pending: _PendingResponse, now: int) -> np.ndarray:
        response = pending.response
        delay_seconds = min(self._estimator.delay / SECOND, MAX_DELAY_SECONDS)
        bars = response.ticks[response.ticks["time"] <= self._estimator.final_bar_watermark]
        ticks = bars[bars["time"] > self._progress.tick_time]
        ticks["delay"] = np.minimum(
            delay_seconds + self._compute_auction_delay_seconds(ticks["time"]), MAX_DELAY_SECONDS
        )
        last_tick_time = int(ticks["time"].max(initial=self._progress.tick_time))
        clock_time = (
            max(last_tick_time, self._calendar.get_last_bar_end(self._estimator.completeness_watermark))
            if last_tick_time
            else 0
        )
        clocks = (
            [Clock(self.name, from_micros(clock_time), delay_seconds)] if clock_time > self._progress.clock_time else []
        )
        rows = concatenate_records([ticks, EventBatch.from_events(self.name, clocks).rows])
        if len(ticks):
            daily_ticks = self._fetch_daily_ticks(pending, bars, now)
            adjustments = EventBatch.from_events(self.name, self._fetch_adjustments(pending, bars, now)).rows
            rows = np.insert(rows, rows["time"].searchsorted(adjustments["time"]), adjustments)
            rows = concatenate_records([daily_ticks, rows])
        self._count_skipped_rows(response, last_tick_time)
        return rows

    def estimate_request_count(self) -> int:
        tracker, progress = self._action_tracker, self._progress
        is_action_request_due = tracker is not None and (
            not progress.tick_time or tracker.is_request_due(progress, self.due_time - BAR_FINALIZATION_DELAY)
        )
        action_request_count = is_action_request_due * self._source.corporate_action_request_count
        return 1 + action_request_count + self._needs_daily_history()

    def _needs_daily_history(self) -> bool:
        return not self._progress.tick_time and self._source.has_override("daily_bars")

    def _compute_auction_delay_seconds(self, bar_ends: np.ndarray) -> np.ndarray | int:
        """Return each bar's extra delay, so that the bar before the close stays valid until the auction ends."""
        return self._auction.compute_delays(bar_ends + BAR, self._calendar) / SECOND if self._auction else 0

    def _find_contract(self, time: int) -> str:
        return self._source.find_contract(self.name, from_micros(time)) if self._follows_contracts else self.name

    def _get_min_roll_spread(self, now: int) -> float | None:
        """Return the log spread above which the last bar sent is from another contract, or None if it cannot be."""
        tick_time, contract = self._progress.tick_time, self._find_contract(now)
        if contract == self.name or not tick_time:
            return None
        if contract != self._find_contract(tick_time):
            return 0.0
        return _MIN_UNSCHEDULED_ROLL_SPREAD if tick_time == self._initial_tick_time else None

    def _fetch_adjustments(self, pending: _PendingResponse, bars: np.ndarray, now: int) -> list[Adjustment]:
        if self._find_contract(pending.time) != self.name:
            min_spread = self._get_min_roll_spread(pending.time)
            return [] if min_spread is None else build_roll(self.name, bars, self._progress, min_spread)
        tracker = self._action_tracker
        if not tracker or not tracker.needs_actions(bars, self._progress):
            return []
        # A recheck looks only for a late split, so the bars need not wait for it.
        can_retry = tracker.has_new_session_or_restatement(bars, self._progress)
        start = tracker.get_request_start(bars)
        actions = self._fetch_side_rows(pending, "corporate_actions", (start, now), now, can_retry)
        return tracker.build_adjustments(actions, bars, self._progress)

    def _fetch_daily_ticks(self, pending: _PendingResponse, bars: np.ndarray, now: int) -> np.ndarray:
        # A continuous future's daily bars contain rolls, and a dated contract's are illiquid.
        if not self._needs_daily_history() or self._find_contract(pending.time) != self.name:
            return bars[:0]
        first_bar_end = int(bars["time"][0])
        period = first_bar_end - DAILY_HISTORY_DURATION, min(first_bar_end + DAY, now)
        return build_daily_ticks(self._fetch_side_rows(pending, "daily_bars", period, now) or (), bars, self._calendar)

    def _fetch_side_rows(
        self, pending: _PendingResponse, method_name: str, period: tuple[int, int], now: int, can_retry: bool = True
    ) -> list[Any] | None:
        """Call the source's `method_name` for `period`, once for each `pending` response.

        Raise for the poller to retry. Return no rows after a permanent error, and None after `retry_timeout`.
        """
        if method_name not in pending.side_results:
            method: Callable[[str, datetime, datetime], Iterable[Any]] = getattr(self._source, method_name)
            try:
                pending.side_results[method_name] = list(method(self.name, *map(from_micros, period)))
                self._side_failure_times.pop(method_name, None)
            except Exception as error:  # A user's source may raise anything.
                is_retryable = can_retry and is_transient(error)
                if isinstance(error, RateLimitedError) or (
                    is_retryable and now < self._side_failure_times.setdefault(method_name, now) + self.retry_timeout
                ):
                    self._pending = pending
                    raise
                log.warning("%s: continuing without %s: %s", self.name, method_name.replace("_", " "), error)
                pending.side_results[method_name] = None if is_transient(error) else []
        return pending.side_results[method_name]

    def _fetch_bars(self, now: int) -> BarResponse:
        """Fetch bars from the last sent bar onward. A response without that bar is an outage, and raises."""
        # A roll needs the new contract's price at the last sent bar, which may be from an earlier trade.
        lookback = 0 if self._get_min_roll_spread(now) is None else _ROLL_LOOKBACK
        start = self._source.get_request_start(self._progress.tick_time - lookback, now)
        bars = self._source.bars(self._find_contract(now), start, from_micros(now))
        response = normalize_bars(bars, self._calendar, now, self._auction)
        if not self._progress.tick_time:
            _validate_calendar(response, self._calendar, self._is_calendar_inferred)
            _validate_bar_duration(response)
        if not len(response.ticks) or response.ticks["time"][-1] < self._progress.tick_time:
            error_type = VendorError if self._progress.tick_time else NotFoundError
            raise error_type(f"the source has no bars since {start:%Y-%m-%d %H:%M} UTC")
        return response

    def _count_skipped_rows(self, response: BarResponse, last_tick_time: int) -> None:
        """Report the skipped rows before `last_tick_time` that are new, since consecutive responses overlap."""
        for cause, starts in (
            ("outside_hours", response.out_of_session_starts),
            ("no_price", response.unpriced_starts),
        ):
            skipped_starts = starts[(starts >= self._progress.tick_time) & (starts < last_tick_time)]
            self._on_skipped_rows(cause, len(skipped_starts))
            if starts is response.out_of_session_starts and len(skipped_starts):
                _warn_of_missing_session(self.name, skipped_starts, self._calendar)

    def _compute_due_time(self, now: int, auction_end_time: int) -> int:
        """Return the next poll time: just after the next bar's end, or earlier while a bar is overdue."""
        after_next_bar = self._calendar.get_next_bar_end(now - BAR_FINALIZATION_DELAY) + BAR_FINALIZATION_DELAY
        delay = self._estimator.delay if self._source.delay is not None else self._estimator.delay // BAR * BAR
        due_time = (
            max(self._calendar.get_next_bar_end(self._progress.watermark or now), auction_end_time)
            + delay
            + BAR_FINALIZATION_DELAY
        )
        if due_time <= now:
            interval = max((now - due_time) // _OVERDUE_TO_REPOLL_RATIO, _MIN_REPOLL_INTERVAL)
            due_time = now + min(interval, MAX_PAUSE)
        return min(due_time, after_next_bar)


def _validate_calendar(response: BarResponse, calendar: Calendar, is_calendar_inferred: bool) -> None:
    """Raise `RefusedError` if the history in `response` does not match the trading hours of `calendar`.

    Extended hours are accepted, since the regular hours are still filled. A 24-hour market fills them too, so it is
    rejected only if `is_calendar_inferred`.
    """
    starts = np.sort(np.concatenate([response.out_of_session_starts, response.ticks["time"] - BAR]))
    if not len(starts):
        return
    session_range = np.searchsorted(calendar.sessions["close"], [starts.min(), starts.max()])
    expected_bar_count = calendar.sessions["bars"][slice(*session_range)].sum()
    is_mostly_outside = len(response.out_of_session_starts) > response.in_session_count
    is_other_market = (is_mostly_outside or has_shifted_sessions(starts, calendar)) and is_calendar_inferred
    is_sparse = len(response.ticks) < min(len(response.out_of_session_starts), expected_bar_count / 2)
    if is_sparse or (is_other_market and not has_extended_hours(starts, calendar)):
        matching_names = ", ".join(find_matching_calendars(starts))
        raise RefusedError(
            f"{format_hours_comparison(starts, calendar)}; name its calendar with --calendar, "
            f"or under [calendars] in volstream.toml{matching_names and f'. These fit: {matching_names}'}"
        )


def _validate_bar_duration(response: BarResponse) -> None:
    """Raise `RefusedError` for bars longer than five minutes, whose closes would be used before they were known."""
    gaps = np.diff(response.ticks["time"])
    if len(gaps) >= _MIN_GAPS_FOR_DURATION_CHECK and gaps.min() > BAR and np.median(gaps) == gaps.min():
        raise RefusedError(f"the source's bars are {gaps.min() // MINUTE} minutes apart; it must give 5 or less")


def _warn_of_missing_session(symbol: str, out_of_session_starts: np.ndarray, calendar: Calendar) -> None:
    """Warn of bars at regular hours on a day for which `calendar` has no session. Extended hours are ignored."""
    next_sessions = calendar.sessions[calendar.sessions["close"].searchsorted(out_of_session_starts)]
    regular_hours_starts = out_of_session_starts[
        (out_of_session_starts - next_sessions["open"]) % DAY < next_sessions["break_start"] - next_sessions["open"]
    ]
    if len(regular_hours_starts) >= BARS_PER_HOUR:
        log.warning(
            "%s traded at %s UTC, when %s has no session; add the day under [sessions.%s] in volstream.toml",
            *(symbol, f"{from_micros(int(regular_hours_starts[-1])):%Y-%m-%d %H:%M}", calendar.name, calendar.name),
        )
