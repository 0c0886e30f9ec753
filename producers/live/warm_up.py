"""Prepends a user's tape to a vendor's history, rescaled to the vendor's price level."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.schema.event_batch import DAILY, TICK, EventBatch, EventRow
from ...stream.settings import EngineSettings
from ...stream.times import from_micros
from ..files.options import TapeOptions
from ..files.reader import read_symbol_tapes
from .normalization import PRICE_FIELDS

log = logging.getLogger("volstream.live")

_CHUNK_ROWS = 50_000
_MAX_BARS_COMPARED = 9


class WarmUpTape:
    """One symbol's warm-up tape, spooled to disk because its scale is unknown until the vendor responds."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def append_batch(self, batch: EventBatch) -> None:
        batch.rows.tofile(self._file)

    def splice_history(self, history: EventBatch, calendar: Calendar) -> Iterator[EventBatch]:
        """Yield the rescaled tape and then `history`, with no spurious return at the splice point."""
        with self._file:
            tape = np.memmap(self._file, EventRow.dtype, "r").view(np.ndarray)
        splice_time, scale = _find_splice_point(tape, history.rows[history.rows["kind"] == TICK], calendar)
        prefix = tape[: np.searchsorted(tape["time"], splice_time, side="right")]
        log.info(
            "%s: warming up on %d events until %s UTC, with prices multiplied by %.6g",
            *(history.symbol, len(prefix), f"{from_micros(splice_time):%Y-%m-%d %H:%M}", scale),
        )
        daily_batch = history[history.rows["kind"] == DAILY]
        if len(daily_batch := daily_batch[daily_batch.rows["time"] < prefix["time"].min(initial=splice_time)]):
            yield daily_batch
        for start_index in range(0, len(prefix), _CHUNK_ROWS):
            rows = prefix[start_index : start_index + _CHUNK_ROWS].copy()
            for name in PRICE_FIELDS:
                rows[name] *= scale
            yield EventBatch(history.symbol, rows)
        yield history[(history.rows["time"] > splice_time) & (history.rows["kind"] != DAILY)]


def _find_splice_point(tape: np.ndarray, bars: np.ndarray, calendar: Calendar) -> tuple[int, float]:
    """Return the time at which `bars` replace `tape`, and the factor that makes their prices equal at that time."""
    overlap = tape[np.searchsorted(tape["time"], bars["time"][0]) :]
    overlap = overlap[overlap["kind"] == TICK]
    bar_ends = calendar.get_bar_ends(overlap["time"])
    # Exclude the tape's last bar, which may be incomplete.
    is_bar_close = np.diff(bar_ends, append=bar_ends[-1:]) != 0
    times, tape_indices, bar_indices = np.intersect1d(bar_ends[is_bar_close], bars["time"], return_indices=True)
    if len(times):
        ratios = (bars["price"][bar_indices] / overlap["price"][is_bar_close][tape_indices])[:_MAX_BARS_COMPARED]
        # The median ratio is robust to a bad price.
        median_index = np.argsort(ratios)[len(ratios) // 2]
        return int(times[median_index]), float(ratios[median_index])
    # Without overlap, the return between the two is unknown. Omit a whole session, so that the engine does not treat
    # the gap as an overnight return.
    first_session = np.searchsorted(calendar.sessions["close"], bars["time"][0])
    splice_time = int(calendar.sessions["open"][first_session - 1]) - 1
    prefix = tape[: np.searchsorted(tape["time"], splice_time, side="right")][-_CHUNK_ROWS:]
    prices = prefix["price"][prefix["kind"] == TICK]
    first_price = bars["open"][0] if bars["open"][0] > 0 else bars["price"][0]
    return splice_time, float(first_price / prices[-1]) if len(prices) else 1.0


def read_warm_up_tapes(
    tape_arguments: Sequence[str], symbols: Sequence[str], options: TapeOptions, settings: EngineSettings
) -> dict[str, WarmUpTape]:
    tapes_by_symbol: dict[str, WarmUpTape] = defaultdict(WarmUpTape)
    for batch in read_symbol_tapes(symbols, tape_arguments, options, settings):
        tapes_by_symbol[batch.symbol].append_batch(batch)
    return dict(tapes_by_symbol)
