"""Runs polls concurrently when they are due, so that a slow or failing poll blocks no other."""

import logging
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from heapq import heappop, heappush
from itertools import count
from multiprocessing.pool import ThreadPool
from queue import Empty, SimpleQueue
from threading import Lock
from typing import NamedTuple

from ...stream.schema.event_batch import EventBatch
from ...stream.times import MINUTE, SECOND, get_current_micros
from .errors import EmptyResponseError, RateLimitedError, RefusedError, VendorError
from .rate_limiter import RateLimiter, compute_backoff, sent_request_count

log = logging.getLogger("volstream.poller")

MAX_CONCURRENT_POLLS = 8
NEVER = 2**62
# Callers have periodic tasks to run, and `time.sleep` does not count time during system suspend.
MAX_SLEEP = 5 * SECOND


class Timer:
    """The wall clock and its waits, which tests replace. Times are microseconds since the Unix epoch."""

    def get_time(self) -> int:
        return get_current_micros()

    def sleep_until(self, deadline: int) -> None:
        time.sleep(self._compute_seconds_until(deadline))

    def wait_for_item[Item](self, queue: SimpleQueue[Item], deadline: int) -> Item | None:
        """Return the next item of `queue`, or None if none arrives by `deadline`."""
        try:
            return queue.get(timeout=self._compute_seconds_until(deadline))
        except Empty:
            return None

    def _compute_seconds_until(self, deadline: int) -> float:
        return max(deadline - self.get_time(), 0) / SECOND


class Poll(ABC):
    """A recurring vendor request. Polls with the same `lock_key` never run concurrently.

    The poller retries every failure with backoff. For `retry_timeout` microseconds after the first one, `is_retrying`
    is true, and the bars that must follow this poll's events are held back.
    """

    retry_timeout = 2 * MINUTE

    def __init__(self, name: str, rate_limiter: RateLimiter, lock_key: str | None = None) -> None:
        self.name = name
        self.lock_key = lock_key
        self.rate_limiter = rate_limiter
        self.due_time = 0
        self.failure_count = 0
        self.error: VendorError | None = None
        self.has_succeeded = False
        self.first_failure_time = 0

    @abstractmethod
    def fetch_events(self, now: int) -> list[EventBatch]:
        """Query the vendor, set `due_time`, and return the new events."""

    def estimate_request_count(self) -> int:
        """Return the expected number of requests in the next `fetch_events` call."""
        return 1

    @property
    def is_retrying(self) -> bool:
        retry_time = max(self.due_time, self.rate_limiter.get_next_request_time(0))
        return is_transient(self.error) and retry_time <= self.first_failure_time + self.retry_timeout

    @property
    def has_failed_permanently(self) -> bool:
        return not self.has_succeeded and isinstance(self.error, RefusedError)


def is_transient(error: Exception | None) -> bool:
    return error is not None and not isinstance(error, RefusedError | EmptyResponseError)


class PollResult(NamedTuple):
    """The events or the error of one execution of `poll`, and how many requests it sent beyond its estimate."""

    poll: Poll
    batches: list[EventBatch]
    error: VendorError | None = None
    extra_request_count: int = 0


class PollQueue:
    """A priority queue of polls by due time. Each rate limiter has its own concurrency limit."""

    def __init__(self, polls: Sequence[Poll]) -> None:
        self._heaps: dict[RateLimiter, list[tuple[int, int, Poll]]] = defaultdict(list)
        self._sequence_numbers = count()
        self.running_counts: Counter[RateLimiter] = Counter()
        for poll in polls:
            self.push(poll)

    def push(self, poll: Poll) -> None:
        heappush(self._heaps[poll.rate_limiter], (poll.due_time, next(self._sequence_numbers), poll))

    def __bool__(self) -> bool:
        return any(self._heaps.values()) or self.running_counts.total() > 0

    @property
    def next_start_time(self) -> int:
        return min(map(self._get_start_time, self._heaps), default=NEVER)

    def pop(self) -> Poll:
        *_, poll = heappop(self._heaps[min(self._heaps, key=self._get_start_time)])
        self.running_counts[poll.rate_limiter] += 1
        return poll

    def _get_start_time(self, rate_limiter: RateLimiter) -> int:
        if not self._heaps[rate_limiter] or self.running_counts[rate_limiter] == MAX_CONCURRENT_POLLS:
            return NEVER
        due_time, _, poll = self._heaps[rate_limiter][0]
        return max(due_time, rate_limiter.get_next_request_time(poll.estimate_request_count()))


class Poller:
    """Runs polls on a thread pool, with exponential backoff after failures."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._results: SimpleQueue[PollResult] = SimpleQueue()
        self._locks: dict[str, Lock] = defaultdict(Lock)

    def run_polls(self, polls: Sequence[Poll], *, once: bool = False) -> Iterator[PollResult | None]:
        """Yield each poll's result, and None at least every `MAX_SLEEP` while idle.

        With `once`, a poll is repeated only while it `is_retrying`.
        """
        queue = PollQueue(polls)
        # `ThreadPool` uses daemon threads, so a hung request cannot block process exit.
        with ThreadPool(MAX_CONCURRENT_POLLS * len({poll.rate_limiter for poll in polls}) or 1) as pool:
            while queue:
                self._start_due_polls(queue, pool)
                if result := self._wait_for_result(queue):
                    queue.running_counts[result.poll.rate_limiter] -= 1
                    self._record_result(result)
                    if not once or result.poll.is_retrying:
                        queue.push(result.poll)
                yield result

    def _start_due_polls(self, queue: PollQueue, pool: ThreadPool) -> None:
        while queue.next_start_time <= (now := self._timer.get_time()):
            poll = queue.pop()
            request_count = poll.estimate_request_count()
            poll.rate_limiter.record_requests(now, request_count)
            lock = self._locks[poll.lock_key] if poll.lock_key else None
            pool.apply_async(_execute_poll, (poll, now, lock, request_count), callback=self._results.put)

    def _wait_for_result(self, queue: PollQueue) -> PollResult | None:
        deadline = min(self._timer.get_time() + MAX_SLEEP, queue.next_start_time)
        if queue.running_counts.total():
            return self._timer.wait_for_item(self._results, deadline)
        return self._timer.sleep_until(deadline)

    def _record_result(self, result: PollResult) -> None:
        poll, error, now = result.poll, result.error, self._timer.get_time()
        poll.error = error
        poll.rate_limiter.record_requests(now, result.extra_request_count)
        if error is None:
            if poll.failure_count:
                log.info("%s: recovered after %d failed polls", poll.name, poll.failure_count)
            poll.failure_count, poll.has_succeeded = 0, True
            poll.rate_limiter.record_success()
            return
        if isinstance(error, RateLimitedError):
            poll.rate_limiter.record_rate_limit(now, error)
        if not poll.failure_count:
            poll.first_failure_time = now
        poll.failure_count += 1
        poll.due_time = max(poll.due_time, now + compute_backoff(poll.failure_count))
        # Log only when the failure count is a power of two, so that a long outage produces few lines.
        if poll.failure_count.bit_count() == 1:
            log.warning("%s: poll %d in a row failed: %s", poll.name, poll.failure_count, error)


def raise_poll_errors(polls: Sequence[Poll]) -> None:
    """Raise `VendorError` if the latest attempt of any of `polls` failed."""
    if failures := [f"{poll.name}: {poll.error}" for poll in polls if poll.error]:
        raise VendorError("\n".join(failures))


def _execute_poll(poll: Poll, now: int, lock: Lock | None, estimated_request_count: int) -> PollResult:
    sent_request_count.set(0)
    try:
        with lock or nullcontext():
            result = PollResult(poll, poll.fetch_events(now))
    except VendorError as error:
        result = PollResult(poll, [], error)
    except Exception as error:  # A user's source may raise anything, and must not stop the other symbols.
        result = PollResult(poll, [], VendorError(f"{type(error).__name__}: {error}"))
    return result._replace(extra_request_count=max(sent_request_count.get() - estimated_request_count, 0))
