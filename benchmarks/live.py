"""Measures the overhead of `live` with a zero-latency source: first start, restart and each bar."""

import tempfile
from contextlib import closing
from datetime import datetime
from pathlib import Path
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np

from volstream.pipelines.live.session import LiveSession
from volstream.pipelines.live.state_store import LiveStateStore
from volstream.producers.live import Bar, BarSource
from volstream.producers.live.feed import LiveFeed
from volstream.producers.simulator import simulate_market
from volstream.producers.vendors.poller import Timer
from volstream.stream.settings import EngineSettings
from volstream.stream.times import BAR, SECOND, from_micros, to_micros

from .support.measurement import print_measurement

_HISTORY_BAR_COUNT, _TIMED_BAR_COUNT = 40 * 78 + 10, 10


class _SkippingTimer(Timer):
    """A fake clock that advances to each deadline without sleeping."""

    def __init__(self, time: int) -> None:
        self.time = time

    def get_time(self) -> int:
        return self.time

    def sleep_until(self, deadline: int) -> None:
        self.time = deadline

    def wait_for_item(self, queue: SimpleQueue[Any], deadline: int) -> Any:
        return queue.get()


class _SimulatedSource(BarSource):
    """A source that serves the same simulated bars for every symbol, from memory."""

    requests_a_minute = 1_000_000

    def __init__(self) -> None:
        rows = simulate_market(42, implied=False).batch.rows
        self.starts = rows["time"] - BAR
        prices = rows[["open", "high", "low", "price"]].tolist()
        self._bars = [Bar(from_micros(start), *bar) for start, bar in zip(self.starts.tolist(), prices, strict=True)]

    def bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        return self._bars[slice(*np.searchsorted(self.starts, [to_micros(start), to_micros(end)]))]


def _measure_batch_times(
    state_directory: Path, symbol_count: int, batch_count: int, first_bar_index: int
) -> list[float]:
    """Return, for each n up to `batch_count`, the seconds from opening the state until n batches per symbol."""
    source = _SimulatedSource()
    timer = _SkippingTimer(int(source.starts[first_bar_index]) + 20 * SECOND)
    feed = LiveFeed([f"S{index}" for index in range(symbol_count)], EngineSettings(), source, timer=timer)
    start, times = perf_counter(), []
    with closing(LiveStateStore(state_directory)) as state, closing(LiveSession(feed, state).run()) as run:
        for _ in filter(None, run):
            times.append(perf_counter() - start)
            if len(times) == symbol_count * batch_count:
                break
    return times[symbol_count - 1 :: symbol_count]


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        _measure_batch_times(Path(temporary_directory, "compile"), 1, 1, _HISTORY_BAR_COUNT)
        for symbol_count in (20, 200):
            state_directory = Path(temporary_directory, str(symbol_count))
            load_seconds, *_, total_seconds = _measure_batch_times(
                state_directory, symbol_count, 1 + _TIMED_BAR_COUNT, _HISTORY_BAR_COUNT
            )
            (restart_seconds,) = _measure_batch_times(
                state_directory, symbol_count, 1, _HISTORY_BAR_COUNT + _TIMED_BAR_COUNT
            )
            label = f"live, {symbol_count} symbols"
            print_measurement(f"{label}, loading 40 days", 1000 * load_seconds / symbol_count, "ms per symbol")
            print_measurement(
                f"{label}, one bar, saved",
                1000 * (total_seconds - load_seconds) / _TIMED_BAR_COUNT / symbol_count,
                "ms per symbol",
            )
            print_measurement(f"{label}, restart", 1000 * restart_seconds / symbol_count, "ms per symbol")


if __name__ == "__main__":
    main()
