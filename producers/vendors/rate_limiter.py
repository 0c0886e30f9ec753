"""Client-side rate limiting and exponential backoff for vendor requests."""

from collections import deque
from contextvars import ContextVar

from ...stream.times import MINUTE, SECOND
from .errors import RateLimitedError

INITIAL_BACKOFF = 15 * SECOND
MAX_BACKOFF = 5 * MINUTE
MAX_PAUSE = 15 * MINUTE
MAX_RETRY_AFTER = 24 * 60 * MINUTE
# Shorter than the default grace period, so that a rate-limited side input makes no record stale.
_MAX_PARENT_PAUSE = MINUTE

sent_request_count: ContextVar[int] = ContextVar("sent_request_count", default=0)


def count_request() -> None:
    """Count one request in the current thread. The poller charges it to the running poll's rate limiter."""
    sent_request_count.set(sent_request_count.get() + 1)


def compute_backoff(failure_count: int, max_backoff: int = MAX_BACKOFF) -> int:
    """Return the backoff in microseconds after `failure_count` consecutive failures. It doubles with each one."""
    return min(INITIAL_BACKOFF << (failure_count - 1), max_backoff)


class RateLimiter:
    """A sliding-window limit of `requests_per_minute`, shared by all the symbols of one vendor."""

    def __init__(self, requests_per_minute: int) -> None:
        self._request_times: deque[int] = deque(maxlen=requests_per_minute)
        self._paused_until = 0
        self._pause_count = 0
        self._parent: RateLimiter | None = None

    def share_quota(self) -> RateLimiter:
        """Return a limiter that shares this one's window and pauses, and pauses it for at most `_MAX_PARENT_PAUSE`."""
        limiter = RateLimiter(0)
        limiter._request_times, limiter._parent = self._request_times, self
        return limiter

    def get_next_request_time(self, request_count: int = 1) -> int:
        """Return the earliest time at which `request_count` more requests are allowed."""
        excess_count = min(
            len(self._request_times) + request_count - (self._request_times.maxlen or 0), len(self._request_times)
        )
        window_time = self._request_times[excess_count - 1] + MINUTE + SECOND if excess_count > 0 else 0
        return max(self._paused_until, self._parent._paused_until if self._parent else 0, window_time)

    def record_requests(self, now: int, request_count: int = 1) -> None:
        self._request_times.extend([now] * request_count)

    def record_success(self) -> None:
        self._pause_count = 0

    def record_rate_limit(self, now: int, error: RateLimitedError) -> None:
        # Concurrent requests are rejected together, so they count as one pause.
        if now >= self._paused_until:
            self._pause_count += 1
        retry_after = int(min(error.retry_after * SECOND, MAX_RETRY_AFTER))
        pause = max(compute_backoff(max(self._pause_count, 1), MAX_PAUSE), retry_after)
        self._paused_until = max(self._paused_until, now + pause)
        if parent := self._parent:
            parent._paused_until = max(parent._paused_until, now + min(pause, _MAX_PARENT_PAUSE))
