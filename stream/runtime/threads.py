"""Runs jobs that release the GIL on a thread pool."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# With more threads, the Python code between kernels is the bottleneck, and each thread still uses memory.
_MAX_THREADS = 8


def get_thread_count() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, _MAX_THREADS)


def run_jobs_in_order[Result](jobs: Iterable[Callable[[], Result]], thread_count: int) -> Iterator[Result]:
    """Yield the result of each of `jobs` in order, running at most 2 * `thread_count` jobs ahead of the caller.

    Jobs start in order, so a job may wait for an earlier one without deadlock.
    """
    if thread_count == 1:  # running ahead would only evict each result from the CPU cache
        yield from (job() for job in jobs)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[Result]] = deque()
        for job in jobs:
            futures.append(pool.submit(job))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
