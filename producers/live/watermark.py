"""Estimates a feed's watermark, which determines the bars that are final.

Vendors return the bar in progress like any other, and few report their delay.
"""

from collections import deque
from statistics import median_high

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.times import BAR, MINUTE, SECOND
from .normalization import BarResponse

# The wait after a bar's end, which allows for the last trades to reach the vendor and for clock skew.
BAR_FINALIZATION_DELAY = 15 * SECOND
# A bar still missing after this long had no trades. Its clock event then arrives within the default grace period.
NO_TRADE_TIMEOUT = 70 * SECOND
# Exchanges delay free data by 10 to 30 minutes.
MAX_TYPICAL_FEED_DELAY = 35 * MINUTE
_LAG_WINDOW_SIZE = 3


class WatermarkEstimator:
    """Tracks a feed's delay and watermarks.

    Bars are final up to `final_bar_watermark`, and no further bar will arrive up to `completeness_watermark`.
    `stated_delay_seconds` is the delay given by the user or the source. If it is None, the delay is measured, starting
    from an earlier run's `previous_delay_seconds`.
    """

    def __init__(
        self, calendar: Calendar, stated_delay_seconds: float | None, previous_delay_seconds: float = 0
    ) -> None:
        self._calendar = calendar
        self._stated_delay = None if stated_delay_seconds is None else round(stated_delay_seconds * SECOND)
        self._lags = deque(
            [round(previous_delay_seconds * SECOND)] if previous_delay_seconds else [], maxlen=_LAG_WINDOW_SIZE
        )
        self._previous_poll: tuple[int, np.ndarray] | None = None
        self.final_bar_watermark = 0
        self.completeness_watermark = 0

    @property
    def delay(self) -> int:
        if self._stated_delay is not None:
            return self._stated_delay
        return median_high(self._lags) if self._lags else 0

    def observe_response(self, response: BarResponse, now: int) -> None:
        """Update the delay and both watermarks from `response`, requested at `now`."""
        newest_tick = response.ticks[-1:]
        is_unchanged = self._previous_poll is not None and self._previous_poll[1].tobytes() == newest_tick.tobytes()
        self._measure_lag(response.ticks["time"], now)
        self._previous_poll = now, newest_tick.copy()
        if self._stated_delay is None:
            self._infer_watermarks(response, now, is_unchanged)
        else:
            self.final_bar_watermark = now - self._stated_delay - BAR_FINALIZATION_DELAY
            self.completeness_watermark = now - self._stated_delay - NO_TRADE_TIMEOUT
        if self.final_bar_watermark < response.auction_end_time:
            before_close = int(newest_tick["time"][0]) - 1
            self.final_bar_watermark = min(self.final_bar_watermark, before_close)
            self.completeness_watermark = min(self.completeness_watermark, before_close)

    def _infer_watermarks(self, response: BarResponse, now: int, is_unchanged: bool) -> None:
        """Treat a bar as final once the next bar has started, or once the feed has been idle well past its end."""
        timeout_watermark = now - max(self.delay, MAX_TYPICAL_FEED_DELAY) - NO_TRADE_TIMEOUT
        if is_unchanged and self._lags:
            timeout_watermark = now - self.delay - NO_TRADE_TIMEOUT
        self.final_bar_watermark = max(timeout_watermark, min(response.latest_start_time, now - BAR_FINALIZATION_DELAY))
        # A session without any bar is not complete: some plans deliver the whole day in the evening.
        closes = self._calendar.sessions["close"]
        last_close = int(closes[np.searchsorted(closes, response.ticks["time"][-1])])
        self.completeness_watermark = min(self.final_bar_watermark, last_close)

    def _measure_lag(self, bar_ends: np.ndarray, now: int) -> None:
        """Estimate the feed's lag from the time at which new bars first appear."""
        estimates = []
        if self._previous_poll:
            previous_poll_time, previous_tick = self._previous_poll
            new_bar_ends = bar_ends[bar_ends > previous_tick["time"][0]]
            if not len(new_bar_ends):
                return
            # The first new bar had started by the previous poll, which did not return it: a lower bound on the lag.
            if (min_lag := previous_poll_time - (int(new_bar_ends[0]) - BAR)) > 0:
                estimates.append(-(-min_lag // MINUTE) * MINUTE)
        newest_bar_end = int(bar_ends[-1])
        newest_bar_lag = (now - (newest_bar_end - BAR)) // BAR * BAR
        # The last bar before a break or the close remains the newest at any lag, so it gives no estimate.
        if (
            self._calendar.get_next_bar_end(newest_bar_end) - newest_bar_end <= BAR
            and newest_bar_lag <= MAX_TYPICAL_FEED_DELAY
        ):
            estimates.append(newest_bar_lag)
        if estimates:
            self._lags.append(max(estimates))
