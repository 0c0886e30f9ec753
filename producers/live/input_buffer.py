"""Buffers a symbol's side-input events until its prices reach their timestamps."""

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.schema.dispositions import AS_OF_BUFFER_CAPACITY
from ...stream.schema.event_batch import IMPLIED, EventBatch, EventRow
from ...stream.schema.rows import concatenate_records
from ..files.side_files.inputs import interleave_side_events


class InputBuffer:
    """Merges side inputs into prices, so that a delay or outage of either does not block the other.

    `watermark` is the time that the prices reached in an earlier run.
    """

    def __init__(self, calendar: Calendar, watermark: int = 0) -> None:
        self._calendar, self._initial_watermark, self._watermark = calendar, watermark, watermark
        self.pending_rows = np.zeros(0, EventRow.dtype)

    def add_rows(self, rows: np.ndarray) -> None:
        """Buffer the `rows` after the initial watermark, and all upcoming events, which an earlier run may lack."""
        rows = concatenate_records(
            [
                self.pending_rows,
                rows[
                    (rows["time"] > self._initial_watermark)
                    | (_get_scheduled_times(rows) >= max(self._initial_watermark, 1))
                ],
            ]
        )
        self.pending_rows = rows[np.argsort(rows["time"], kind="stable")]

    def merge_with_prices(self, prices: EventBatch) -> EventBatch:
        """Return `prices` interleaved with the buffered rows that are due, and remove those from the buffer."""
        if not len(prices):
            return prices
        previous_watermark, self._watermark = self._watermark or prices.rows["time"][0], prices.rows["time"][-1]
        if not len(self.pending_rows):
            return prices
        late_count = np.searchsorted(self.pending_rows["time"], previous_watermark, side="right")
        side_rows = concatenate_records(
            [_drop_obsolete_rows(self.pending_rows[:late_count], previous_watermark), self.pending_rows[late_count:]]
        )
        (merged,) = interleave_side_events([prices.rows], side_rows, self._calendar)
        self.pending_rows = side_rows[len(merged) - len(prices) :].copy()
        return EventBatch(prices.symbol, merged)


def _get_scheduled_times(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows["at"], rows["moved_from"])


def _drop_obsolete_rows(rows: np.ndarray, now: int) -> np.ndarray:
    """Keep upcoming events, as many snapshots as the engine buffers, and the newest row of each index and signal."""
    keep_mask = _get_scheduled_times(rows) >= now
    keep_mask[np.flatnonzero(rows["kind"] == IMPLIED)[-AS_OF_BUFFER_CAPACITY:]] = True
    _, reversed_indices = np.unique(rows[["kind", "label"]][::-1], return_index=True)
    newest_indices = len(rows) - 1 - reversed_indices
    keep_mask[newest_indices[rows["at"][newest_indices] == 0]] = True
    return rows[keep_mask]
