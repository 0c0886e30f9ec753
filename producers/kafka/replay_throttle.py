"""Throttles a replay to a multiple of real time."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count

import numpy as np

from ...stream.schema.event_batch import CLOCK, TICK, EventBatch
from ...stream.times import BAR, SECOND
from ..files.errors import TapeError
from ..files.options import MAX_TIMESTAMP, MIN_TIMESTAMP


def throttle_replay(
    batches: Iterable[EventBatch],
    speed: float | None,
    start: int | None = None,
    *,
    sleep: Callable[[float], object] = time.sleep,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[EventBatch]:
    """Yield the events of all symbols in time order at `speed` times real time, or unthrottled without a `speed`.

    `batches` must be ordered by their first timestamps, as from `read_tapes`. Events before `start`, in microseconds,
    are not delayed. A gap longer than one bar, such as a night, is shortened to one bar.
    """
    if not speed:
        yield from batches
        return
    if not speed > 0:
        raise TapeError(f"--speed must be above zero, not {speed}")
    deadline, previous_timestamp = 0.0, None
    start_timestamp = MIN_TIMESTAMP if start is None else start
    for timestamp, batch in _split_by_timestamp(batches, start_timestamp):
        if timestamp >= start_timestamp:
            deadline = (
                clock()
                if previous_timestamp is None
                else deadline + min(max(timestamp - previous_timestamp, 0), BAR) / SECOND / speed
            )
            previous_timestamp = timestamp if previous_timestamp is None else max(timestamp, previous_timestamp)
            if (wait_seconds := deadline - clock()) > 0:
                sleep(wait_seconds)
        yield batch


def _compute_release_times(rows: np.ndarray) -> np.ndarray:
    """Return each row's release time: that of the next tick or clock event, or of the last row.

    Side inputs are not throttled on their own times, since years of index levels may precede the first bar.
    """
    paced_indices = np.append(np.flatnonzero(np.isin(rows["kind"], (TICK, CLOCK))), len(rows) - 1)
    return rows["time"][paced_indices[np.searchsorted(paced_indices, np.arange(len(rows)))]]


def _split_by_timestamp(batches: Iterable[EventBatch], start: int) -> Iterator[tuple[int, EventBatch]]:
    """Yield (timestamp, batch): the events before `start` in bulk, then one timestamp of one symbol at a time."""
    heap: list[tuple[int, int, EventBatch, np.ndarray]] = []
    last_time_by_symbol: dict[str, int] = {}
    sequence_numbers = count()

    def pop_until(until: int) -> Iterator[tuple[int, EventBatch]]:
        while heap and heap[0][0] <= until:
            timestamp, sequence_number, batch, times = heapq.heappop(heap)
            row_count = np.searchsorted(times, max(timestamp, start - 1), side="right")
            if row_count < len(batch):
                heapq.heappush(heap, (int(times[row_count]), sequence_number, batch[row_count:], times[row_count:]))
            yield timestamp, batch[:row_count]

    for batch in batches:
        # Preserve the order of a symbol's events even if their timestamps are not monotonic.
        times = np.maximum.accumulate(_compute_release_times(batch.rows)).clip(
            min=last_time_by_symbol.get(batch.symbol, MIN_TIMESTAMP)
        )
        last_time_by_symbol[batch.symbol] = int(times[-1])
        yield from pop_until(int(batch.rows["time"][0]))
        heapq.heappush(heap, (int(times[0]), next(sequence_numbers), batch, times))
    yield from pop_until(MAX_TIMESTAMP)
