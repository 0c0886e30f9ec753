"""The progress of a symbol's events, from which a producer resumes after a restart."""

from typing import NamedTuple

import numpy as np

from ...stream.schema.event_batch import CLOCK, IMPLIED, TICK


class FeedProgress(NamedTuple):
    """The times of the last tick, clock event and options snapshot, the feed's delay, and the last price."""

    tick_time: int = 0
    clock_time: int = 0
    snapshot_time: int = 0
    delay_seconds: float = 0
    last_price: float = 0

    @property
    def watermark(self) -> int:
        return max(self.tick_time, self.clock_time)

    def advance_by_rows(self, rows: np.ndarray) -> FeedProgress:
        tick_time, clock_time, snapshot_time = (
            int(rows["time"][rows["kind"] == kind].max(initial=0)) for kind in (TICK, CLOCK, IMPLIED)
        )
        delays = rows["delay"][(rows["kind"] == TICK) | (rows["kind"] == CLOCK)]
        prices = rows["price"][rows["kind"] == TICK]
        delay, price = (float(values[-1]) if len(values) else 0 for values in (delays, prices))
        return self.merge_later(FeedProgress(tick_time, clock_time, snapshot_time, delay, price))

    def merge_later(self, later: FeedProgress) -> FeedProgress:
        """Return the combined progress of this range of events followed by the `later` range."""
        times = (
            max(self.tick_time, later.tick_time),
            max(self.clock_time, later.clock_time),
            max(self.snapshot_time, later.snapshot_time),
        )
        return FeedProgress(
            *times, later.delay_seconds if later.watermark else self.delay_seconds, later.last_price or self.last_price
        )
