"""Converts a vendor's splits, dividends and contract rolls to adjustment events."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from math import log
from typing import Literal

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.schema.events import MAX_FACTOR, Adjustment
from ...stream.times import BAR, DAY, HOUR, SECOND, from_micros
from ..vendors.source import CorporateAction
from .progress import FeedProgress

# An absolute log return above this is rarely a market move.
_LARGE_LOG_RETURN = 0.15
# A bar that differs from its sent price by more than this, in logs, was restated rather than revised.
_MIN_RESTATEMENT = 0.005


def compute_restatement_ratio(bars: np.ndarray, progress: FeedProgress) -> float:
    """Return the price in `bars` at the time of the last bar sent, over the price sent; 1 if either is unknown."""
    prices = bars["price"][bars["time"] <= progress.tick_time]
    return float(prices[-1] / progress.last_price) if len(prices) and progress.last_price else 1.0


def build_roll(symbol: str, bars: np.ndarray, progress: FeedProgress, min_log_spread: float) -> list[Adjustment]:
    """Return the roll from the contract of the last bar sent to that of `bars`, if their prices differ enough."""
    ratio = compute_restatement_ratio(bars, progress)
    if abs(log(ratio)) <= min_log_spread:
        return []
    first_new_index = int(bars["time"].searchsorted(progress.tick_time, side="right"))
    return [_build_adjustment(symbol, bars, first_new_index, progress, ratio, "roll")]


class CorporateActionTracker:
    """Decides when to request the corporate actions of `symbol`, and converts each to an adjustment once.

    `is_split_adjusted` is `BarSource.is_split_adjusted`. In each method, `bars` are the final bars of one response, at
    least one of which follows `progress`.
    """

    def __init__(self, symbol: str, calendar: Calendar, is_split_adjusted: bool, progress: FeedProgress) -> None:
        self._symbol, self._sessions, self._is_split_adjusted = symbol, calendar.sessions, is_split_adjusted
        self._seen_split_dates: set[date] = set()
        # An earlier run may have sent the gap of a split that the vendor had not yet published.
        self._recheck_end_time = self._get_next_session_close(progress.tick_time) if progress.tick_time else 0
        self._recheck_interval, self._next_recheck_time = HOUR, 0

    def is_request_due(self, progress: FeedProgress, bar_end: int) -> bool:
        """Return whether the bar that ends at `bar_end` starts a session, or a split may still be published."""
        is_recheck_due = self._next_recheck_time <= bar_end and progress.tick_time < self._recheck_end_time
        return is_recheck_due or self._find_session(progress.tick_time) != self._find_session(bar_end)

    def needs_actions(self, bars: np.ndarray, progress: FeedProgress) -> bool:
        return self.has_new_session_or_restatement(bars, progress) or self.is_request_due(
            progress, int(bars["time"][-1])
        )

    def has_new_session_or_restatement(self, bars: np.ndarray, progress: FeedProgress) -> bool:
        is_restated = abs(log(compute_restatement_ratio(bars, progress))) > _MIN_RESTATEMENT
        return is_restated or self._find_session(progress.tick_time) != self._find_session(int(bars["time"][-1]))

    def get_request_start(self, bars: np.ndarray) -> int:
        """Return a time before the previous session, whose split the engine can still confirm."""
        return int(self._sessions["open"][self._find_session(int(bars["time"][0])) - 1]) - DAY

    def build_adjustments(
        self, actions: Iterable[CorporateAction] | None, bars: np.ndarray, progress: FeedProgress
    ) -> list[Adjustment]:
        """Return the adjustments for the bars after `progress`. `actions` is None if the request failed."""
        first_new_index = int(bars["time"].searchsorted(progress.tick_time, side="right"))
        session_dates = self._sessions["date"][self._sessions["close"].searchsorted(bars["time"])].astype("M8[D]")
        prices, restatement_ratio = bars["price"], compute_restatement_ratio(bars, progress)
        factors: dict[tuple[int, Literal["split", "dividend"]], float] = defaultdict(lambda: 1.0)
        adjustments = []
        for action in sorted(actions or ()):
            index = int(session_dates.searchsorted(np.datetime64(action.ex_date)))
            is_in_new_bars = max(first_new_index, 1) <= index < len(bars)
            if is_in_new_bars and 0 < action.dividend < prices[index - 1] / 2:
                factors[index, "dividend"] -= action.dividend / prices[index - 1]
            if action.split == 1 or not 1 / MAX_FACTOR < action.split < MAX_FACTOR:
                continue
            if index < first_new_index:
                adjustments += self._build_late_split(action, bars, first_new_index)
            elif _matches_split(restatement_ratio, action.split):
                factors[first_new_index, "split"] /= action.split
                restatement_ratio *= action.split
            elif is_in_new_bars and self._is_split_jump(prices[index] / prices[index - 1], action.split):
                factors[index, "split"] /= action.split
            if index < len(bars):
                self._seen_split_dates.add(action.ex_date)
        # These are the returns that the engine will see: the first is measured from the price sent.
        log_returns = np.diff(np.log(prices), prepend=log(prices[0]))
        log_returns[first_new_index] += log(compute_restatement_ratio(bars, progress))
        for (index, _), factor in factors.items():
            log_returns[index] -= log(factor)
        self._schedule_recheck(bars, log_returns, has_failed=actions is None, has_late_split=bool(adjustments))
        return adjustments + [
            _build_adjustment(self._symbol, bars, index, progress, float(factor), kind)
            for (index, kind), factor in sorted(factors.items())
        ]

    def _is_split_jump(self, price_ratio: float, split: float) -> bool:
        """In split-adjusted bars, a jump is a split only if it is too large to be a market move."""
        if self._is_split_adjusted:
            return abs(log(split)) > _LARGE_LOG_RETURN and abs(log(price_ratio * split)) < abs(log(split)) / 3
        return _matches_split(price_ratio, split)

    def _build_late_split(self, action: CorporateAction, bars: np.ndarray, first_new_index: int) -> list[Adjustment]:
        """Return a split whose first bar was already sent. The engine applies it only to a gap that it matches."""
        if action.ex_date in self._seen_split_dates:
            return []
        session = self._sessions[self._sessions["date"].searchsorted(np.datetime64(action.ex_date).astype(int))]
        time, effective_time = int(bars["time"][first_new_index]), int(session["open"]) - SECOND
        return [
            Adjustment(self._symbol, from_micros(time), from_micros(effective_time), 1 / action.split, kind="split")
        ]

    def _schedule_recheck(
        self, bars: np.ndarray, log_returns: np.ndarray, has_failed: bool, has_late_split: bool
    ) -> None:
        """Request the actions with every bar after a failure or an unexplained jump, until the next session closes."""
        unexplained_times = bars["time"][np.abs(log_returns) > _LARGE_LOG_RETURN]
        if has_late_split:
            self._recheck_end_time = 0
        if len(unexplained_times):
            self._recheck_end_time = max(
                self._recheck_end_time, self._get_next_session_close(int(unexplained_times[-1]))
            )
            self._recheck_interval = BAR
        last_bar_end = int(bars["time"][-1])
        if has_failed:
            self._recheck_end_time = max(self._recheck_end_time, last_bar_end + BAR)
        self._next_recheck_time = last_bar_end + (BAR if has_failed else self._recheck_interval)

    def _find_session(self, time: int) -> int:
        return int(self._sessions["close"].searchsorted(time))

    def _get_next_session_close(self, time: int) -> int:
        return int(self._sessions["close"][self._find_session(time) + 1])


def _build_adjustment(
    symbol: str,
    bars: np.ndarray,
    index: int,
    progress: FeedProgress,
    factor: float,
    kind: Literal["split", "dividend", "roll"],
) -> Adjustment:
    """Return an adjustment that takes effect just before `bars[index]`, and is timestamped with that bar."""
    previous_end, bar_end = bars["time"][index - 1 : index + 1].tolist()
    effective_time = max(previous_end, progress.tick_time, bar_end - BAR - SECOND)
    return Adjustment(symbol, from_micros(bar_end), from_micros(effective_time), factor, kind=kind)


def _matches_split(ratio: float, split: float) -> bool:
    """Return whether the price `ratio` is closer, in logs, to `1 / split` than to 1."""
    return abs(log(ratio * split)) < abs(log(ratio))
