"""Applies Redis writes in order, on a background thread while the worker has more records to process."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ..sinks.redis.connection import RedisUnavailableError
from ..sinks.redis.encoding import MAX_RECORDS_PER_WRITE
from ..sinks.redis.schema import KeySchema
from ..sinks.redis.store import RedisStore, RedisWrite, WriteStatus
from .retry import RetryPolicy

MAX_PENDING_WRITES = 16


class _PendingWrite(NamedTuple):
    """Submitted writes and their callbacks. `attempt` is None if they are to run on the caller's thread."""

    writes: Sequence[RedisWrite]
    on_success: Callable[[list[WriteStatus]], None]
    on_failure: Callable[[], None] | None
    attempt: Future[list[WriteStatus]] | None


class AsyncRedisWriter:
    """Makes one attempt per write on a background thread. Retries and callbacks run on the caller's thread."""

    def __init__(self, store: RedisStore, key_schema: KeySchema, retry: RetryPolicy) -> None:
        self._apply_writes = partial(store.apply_writes, key_schema)
        self._retry = retry
        self._executor = ThreadPoolExecutor(1, "redis")
        self._pending: deque[_PendingWrite] = deque()

    @property
    def has_pending_writes(self) -> bool:
        return bool(self._pending)

    @property
    def target_record_count(self) -> int:
        """The preferred records per submission: few while Redis is idle, then enough to overlap packing with I/O."""
        return 4 * MAX_RECORDS_PER_WRITE if self._pending else MAX_RECORDS_PER_WRITE // 2

    def submit_writes(
        self,
        writes: Sequence[RedisWrite],
        on_success: Callable[[list[WriteStatus]], None],
        *,
        wait: bool,
        on_failure: Callable[[], None] | None = None,
    ) -> None:
        """Queue `writes`. `on_success` receives their statuses during this call if `wait`, or else a later one."""
        previous_attempt = self._pending[-1].attempt if self._pending else None
        attempt = (
            self._executor.submit(self._attempt_writes, previous_attempt, writes)
            if previous_attempt or not wait
            else None
        )
        self._pending.append(_PendingWrite(writes, on_success, on_failure, attempt))
        self.drain_writes(max_pending=0 if wait else MAX_PENDING_WRITES)

    def drain_writes(self, max_pending: int = 0) -> None:
        """Run the callbacks of completed submissions, and block until at most `max_pending` remain."""
        pending = self._pending
        while pending and (len(pending) > max_pending or not pending[0].attempt or pending[0].attempt.done()):
            pending_write = pending.popleft()
            pending_write.on_success(self._wait_for_statuses(pending_write))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _attempt_writes(
        self, previous_attempt: Future[list[WriteStatus]] | None, writes: Sequence[RedisWrite]
    ) -> list[WriteStatus]:
        if previous_attempt:
            previous_attempt.result()  # raises if it failed, so that no later write overtakes it
        return self._apply_writes(writes) if writes else []

    def _wait_for_statuses(self, pending_write: _PendingWrite) -> list[WriteStatus]:
        if pending_write.attempt:
            with suppress(RedisUnavailableError):
                return pending_write.attempt.result()
        return self._retry(
            partial(self._attempt_writes, None, pending_write.writes), on_failure=pending_write.on_failure
        )
