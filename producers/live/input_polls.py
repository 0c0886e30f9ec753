"""Polls of a live feed's side inputs: volatility indexes, and the user's input files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...stream.calendar.announcements import load_built_in_schedule
from ...stream.calendar.calendars import Calendar
from ...stream.errors import VolstreamError
from ...stream.runtime.files import WatchedFile
from ...stream.schema.event_batch import ANNOUNCEMENT, INDEX, EventBatch
from ...stream.schema.events import Tenor
from ...stream.schema.rows import concatenate_records
from ...stream.settings import EngineSettings
from ...stream.times import BAR, DAY, SECOND, from_micros
from ..files.options import TapeOptions
from ..files.side_files.events import build_labelled_rows
from ..files.side_files.indexes import INDEX_POINTS_PER_UNIT
from ..files.side_files.inputs import SideInputs, read_side_inputs
from ..vendors.errors import EmptyResponseError, NotFoundError, RefusedError, VendorError
from ..vendors.poller import Poll
from ..vendors.rate_limiter import RateLimiter
from ..vendors.source import BarSource
from .normalization import normalize_bars
from .watermark import MAX_TYPICAL_FEED_DELAY

SYMBOLS_BY_VOLATILITY_INDEX: dict[tuple[str, Tenor], tuple[str, ...]] = {
    **dict.fromkeys(
        [("VIX1D", "1d"), ("VIX9D", "9d"), ("VIX", "30d"), ("VIX3M", "3m")], ("SPX", "SPY", "VOO", "IVV", "SPYM")
    ),
    ("VXN", "30d"): ("NDX", "IXIC", "QQQ", "QQQM"),
    ("VXD", "30d"): ("DJI", "DIA"),
    ("RVX", "30d"): ("RUT", "IWM"),
    ("GVZ", "30d"): ("GLD", "IAU"),
    ("OVX", "30d"): ("USO",),
    ("INDIAVIX", "30d"): ("NIFTY", "NIFTYBEES.NS"),
    ("VHSI", "30d"): ("HSI",),
    ("AXVI", "30d"): ("AXJO",),
}
# Earlier than `BAR_FINALIZATION_DELAY`, so that an index level arrives before the bars of the symbols that use it.
_INDEX_POLL_DELAY = 5 * SECOND
_MIN_INDEX_POINTS, _MAX_INDEX_POINTS = 1, 300
_FILE_POLL_INTERVAL = 15 * SECOND


class VolatilityIndexPoll(Poll):
    """Polls one volatility `index`, a (name, tenor) pair, and emits its levels for each of `symbols`."""

    def __init__(
        self,
        index: tuple[str, Tenor],
        symbols: Sequence[str],
        calendar: Calendar,
        source: BarSource,
        rate_limiter: RateLimiter,
        last_sent_time: int,
    ) -> None:
        self._symbol, self._tenor = index
        super().__init__(f"{self._symbol} for {', '.join(symbols)}", rate_limiter, lock_key=self._symbol)
        self.symbols, self._calendar, self._source, self._last_sent_time = symbols, calendar, source, last_sent_time

    def fetch_events(self, now: int) -> list[EventBatch]:
        pending_bar_end = self._calendar.get_next_bar_end(now - MAX_TYPICAL_FEED_DELAY)
        next_poll_time = max(pending_bar_end, now // BAR * BAR + BAR) + _INDEX_POLL_DELAY
        # Only the history is retried early. After a later failure, the next poll returns the missed levels.
        self.due_time = next_poll_time if self.has_succeeded else now
        try:
            bars = self._fetch_final_bars(now)
        except RefusedError, EmptyResponseError:
            self.due_time = next_poll_time if self.has_succeeded else now + DAY
            raise
        self.due_time = next_poll_time
        rows = build_labelled_rows(INDEX, bars["time"], [self._tenor], bars["price"] / INDEX_POINTS_PER_UNIT)
        self._last_sent_time = int(bars["time"].max(initial=self._last_sent_time))
        if self._last_sent_time == self._calendar.get_last_bar_end(now):
            self.due_time = self._calendar.get_next_bar_end(now) + _INDEX_POLL_DELAY
        return [EventBatch(symbol, rows) for symbol in self.symbols if len(rows)]

    def _fetch_final_bars(self, now: int) -> np.ndarray:
        bars = self._source.bars(
            self._symbol, self._source.get_request_start(self._last_sent_time, now), from_micros(now)
        )
        response = normalize_bars(bars, self._calendar, now)
        ends, points = response.ticks["time"], response.ticks["price"]
        is_valid_level = (points >= _MIN_INDEX_POINTS) & (points <= _MAX_INDEX_POINTS)
        if not self._last_sent_time and not is_valid_level.any():
            raise NotFoundError("the source has no such volatility index; continuing without it")
        # On a delayed feed, the newest bar may still change after its end time.
        is_final = (ends <= response.latest_start_time) | (now - ends < BAR) | (now - ends > MAX_TYPICAL_FEED_DELAY)
        return response.ticks[is_valid_level & is_final & (ends > self._last_sent_time) & (ends <= now)]


def create_index_polls(
    calendars: Mapping[str, Calendar], watermarks: Mapping[str, int], source: BarSource, rate_limiter: RateLimiter
) -> list[VolatilityIndexPoll]:
    """Create one poll per volatility index and calendar, shared by all the symbols that use that index."""
    groups = defaultdict(list)
    for index, symbols in SYMBOLS_BY_VOLATILITY_INDEX.items():
        for symbol in filter(calendars.__contains__, symbols):
            groups[index, calendars[symbol]].append(symbol)
    return [
        VolatilityIndexPoll(index, symbols, calendar, source, rate_limiter, min(map(watermarks.__getitem__, symbols)))
        for (index, calendar), symbols in groups.items()
        if index[0] not in source.missing_indexes
    ]


class InputFilePoll(Poll):
    """Rereads the user's side-input files when they change, and emits the differences.

    The constructor reads them into `events_by_symbol`, and raises if they are invalid. A later invalid version only
    fails that poll.
    """

    retry_timeout = 0

    def __init__(
        self, inputs: SideInputs, symbols: Sequence[str], settings: EngineSettings, options: TapeOptions
    ) -> None:
        super().__init__("the input files", RateLimiter(60))
        self._read_inputs = lambda: read_side_inputs(inputs, symbols, settings, options)
        paths = [Path(source) for source in inputs.list_sources() if isinstance(source, str | Path)]
        self._watched_files = [WatchedFile(path, lambda _: object(), lambda *_: None) for path in paths]
        self._versions = [file.get_contents() for file in self._watched_files]
        self.events_by_symbol = self._read_inputs()

    def fetch_events(self, now: int) -> list[EventBatch]:
        self.due_time = now + _FILE_POLL_INTERVAL
        previous_versions, self._versions = self._versions, [file.get_contents() for file in self._watched_files]
        if previous_versions == self._versions:
            return []
        try:
            before, self.events_by_symbol = self.events_by_symbol, self._read_inputs()
        except VolstreamError as error:
            raise VendorError(f"{error}; continuing with their previous contents") from None
        empty_batch = EventBatch.from_events("", [])
        return [
            EventBatch(
                name,
                _compute_changes(before.get(name, empty_batch).rows, self.events_by_symbol.get(name, empty_batch).rows),
            )
            for name in before | self.events_by_symbol
        ]


def _compute_changes(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return a cancellation for each user-defined announcement that `after` no longer has, then the new rows."""
    removed, built_in = _subtract_rows(before, after), set(load_built_in_schedule().tolist())
    removed = removed[(removed["kind"] == ANNOUNCEMENT) & (removed["value"] == 0)]
    still_scheduled = built_in | set(after[["at", "label"]].tolist())
    removed = removed[np.array([key not in still_scheduled for key in removed[["at", "label"]].tolist()], bool)]
    removed["value"], removed["moved_from"] = True, 0
    return concatenate_records([removed, _subtract_rows(after, before)])


def _subtract_rows(rows: np.ndarray, excluded_rows: np.ndarray) -> np.ndarray:
    fields = ["kind", "time", "at", "moved_from", "value", "key"]
    excluded_keys = set(excluded_rows[fields].tolist())
    return rows[np.array([row not in excluded_keys for row in rows[fields].tolist()], bool)]
