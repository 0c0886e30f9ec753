"""Conversion of tapes and side files to a stream of event batches."""

import heapq
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from ...stream.errors import SettingsError
from ...stream.runtime.progress import ProgressBarFactory
from ...stream.schema.event_batch import CLOCK, TICK, EventBatch, EventRow
from ...stream.settings import EngineSettings
from ..symbols import normalize_user_symbol
from .errors import TapeError
from .formats.table import TableSource
from .options import ProgressCallback, TapeOptions
from .price_tape import PriceTape
from .side_files.inputs import (
    EVENT_KIND_LABELS,
    SideInputs,
    drop_expired_events,
    interleave_side_events,
    read_orats_events,
    read_side_input_rows,
)
from .sources import resolve_sources
from .spool import sort_by_time
from .validation.price_conflicts import MIN_BAR_RANK

# Chunks fit in the CPU cache, and shrink further when many symbols each buffer one.
_MAX_CHUNK_ROWS, _MIN_CHUNK_ROWS, _MAX_BUFFERED_ROWS = 4096, 128, 500_000

log = logging.getLogger("volstream.tapes")


class Tape(Iterator[EventBatch]):
    """An iterator of event batches, ordered by first timestamp, with each symbol's events in processing order.

    `row_count` is the number of rows to process. `skipped_row_counts` counts those that yield no event, by cause, and
    is complete once the last batch has been read.
    """

    def __init__(self, prices: PriceTape, side_events: dict[str, list[np.ndarray]], has_side_inputs: bool) -> None:
        self.prices, self._side_events, self._has_side_inputs = prices, side_events, has_side_inputs
        self.symbols = prices.symbols
        self.row_count = prices.row_count
        self.skipped_row_counts = prices.skipped_row_counts
        self._batches = self.iter_symbol_groups(len(self.symbols))

    def __next__(self) -> EventBatch:
        return next(self._batches)

    @property
    def start_time(self) -> int:
        """The earliest `get_start_time` of any symbol."""
        return min(map(self.get_start_time, self.symbols))

    def get_start_time(self, symbol: str) -> int:
        """Return `options.start` in microseconds, resolved for the exchange of `symbol`."""
        return self.prices.time_ranges[symbol][0]

    def iter_symbol_groups(self, group_size: int) -> Iterator[EventBatch]:
        """Yield all batches of `group_size` symbols at a time. This allows larger batches than iterating the tape."""
        chunk_rows = min(max(_MAX_BUFFERED_ROWS // group_size, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
        batch = None
        for symbols in batched(self.symbols, group_size, strict=False):
            streams = [self._iter_symbol_batches(symbol, chunk_rows) for symbol in symbols]
            for batch in heapq.merge(*streams, key=lambda batch: batch.rows["time"][0]):
                yield batch
        if batch is None:
            raise TapeError(f"no row is left to use. {self.format_summary()}")

    def format_summary(self) -> str:
        """Return one line that describes how the tapes were interpreted and which rows were skipped."""
        counts: Counter[int] = Counter()
        for rows in chain(*self._side_events.values()):
            counts.update(dict(enumerate(np.bincount(rows["kind"]).tolist())))
        clauses = [
            f"{counts[kind]:,} {name}{'s' * (counts[kind] != 1)}"
            for kind, name in EVENT_KIND_LABELS.items()
            if counts[kind]
        ]
        return self.prices.format_summary(clauses or ["no matching rows in the side inputs"] * self._has_side_inputs)

    def iter_price_events(self, symbol: str, chunk_rows: int = _MAX_CHUNK_ROWS) -> Iterator[np.ndarray]:
        """Yield the ticks of `symbol`, a `clock` event that completes their last bar, and then its recorded events."""
        prices, last_time = self.prices, None
        for rows in prices.iter_price_rows(symbol, chunk_rows):
            last_time = rows["time"][-1:]
            for start in range(0, len(rows), chunk_rows):
                yield _build_tick_events(rows[start : start + chunk_rows])
        if last_time is not None and (bar_end := prices.calendars[symbol].get_bar_ends(last_time)[0]) <= prices.now:
            clock = np.zeros(1, EventRow.dtype)
            clock["kind"], clock["time"] = CLOCK, bar_end
            yield clock
        yield from prices.recordings.iter_events(symbol, chunk_rows, prices.now, prices.time_ranges[symbol][1])

    def get_side_events(self, symbol: str, first_price_time: int) -> np.ndarray:
        """Return the unexpired ORATS and `SideInputs` events of `symbol`, in time order."""
        parts = [np.empty(0, EventRow.dtype), *self._side_events.get(symbol, ())]
        return drop_expired_events(sort_by_time(np.concatenate(parts)), first_price_time)

    def _iter_symbol_batches(self, symbol: str, chunk_rows: int) -> Iterator[EventBatch]:
        chunks = self.iter_price_events(symbol, chunk_rows)
        if symbol in self._side_events and (first_chunk := next(chunks, None)) is not None:
            side_events = self.get_side_events(symbol, first_chunk["time"][0])
            chunks = interleave_side_events(chain([first_chunk], chunks), side_events, self.prices.calendars[symbol])
        return map(partial(EventBatch, symbol), chunks)


def _build_tick_events(rows: np.ndarray) -> np.ndarray:
    events = np.zeros(len(rows), EventRow.dtype)
    events["kind"], events["finished"], events["price"] = TICK, rows["rank"] >= MIN_BAR_RANK, rows["close"]
    for name in ("time", "open", "high", "low"):
        events[name] = rows[name]
    return events


def read_tapes(
    sources: TableSource | Iterable[TableSource],
    options: TapeOptions | None = None,
    settings: EngineSettings | None = None,
    *,
    orats: TableSource | None = None,
    inputs: SideInputs | None = None,
    progress: ProgressCallback | None = None,
) -> Tape:
    """Read files, directories, glob patterns or DataFrames, and merge in `orats` history and the side `inputs`.

    Every source is parsed and validated before this returns, so a `TapeError` precedes any event. Rows are spooled to a
    temporary file, so a tape may be unsorted and larger than memory. `progress` is called with the estimated bytes read
    and the total.
    """
    options, settings, inputs = options or TapeOptions(), settings or EngineSettings(), inputs or SideInputs()
    prices = PriceTape(resolve_sources(sources), options, settings, progress)
    histories = {} if orats is None else read_orats_events(orats, prices.calendars, options)
    side_events = read_side_input_rows(inputs, prices.calendars, settings, options, prices.has_local_times)
    for symbol, rows in histories.items():
        side_events.setdefault(symbol, []).append(rows)
    return Tape(prices, side_events, bool(inputs.list_sources()))


def read_symbol_tapes(
    symbols: Sequence[str], requests: Sequence[str], options: TapeOptions, settings: EngineSettings
) -> Iterator[EventBatch]:
    """Read the batches of `symbols` from `requests`.

    A request is `SYMBOL=TAPE`, or only a tape if there is one symbol or the tape specifies its own.
    """
    sources: dict[str | None, list[str]] = {}
    for request in requests:
        symbol, source = _parse_tape_request(request, symbols)
        sources.setdefault(symbol, []).append(source)
    streams = []
    for symbol, paths in sources.items():
        if symbol:
            calendar = settings.get_calendar_name(symbol)
            tape = read_tapes(paths, replace(options, symbol=symbol), replace(settings, calendar=calendar))
        else:
            tape = read_tapes(paths, options, settings)
        selected_symbols = {symbol} if symbol else set(symbols) - sources.keys()
        if selected_symbols.isdisjoint(map(normalize_user_symbol, tape.symbols)):
            raise SettingsError(f"say which symbol {paths[0]} is for, as in {symbols[0]}={paths[0]}")
        streams.append(_select_symbol_batches(tape, selected_symbols))
    return chain.from_iterable(streams)


def _select_symbol_batches(tape: Tape, selected_symbols: set[str]) -> Iterator[EventBatch]:
    for batch in tape:
        if (symbol := normalize_user_symbol(batch.symbol)) in selected_symbols:
            yield EventBatch(symbol, batch.rows)
    log.info("%s", tape.format_summary())


def _parse_tape_request(request: str, symbols: Sequence[str]) -> tuple[str | None, str]:
    """Split `request` into a symbol and a source. Both symbols (`ES=F`) and file names may contain an equals sign."""
    for index, character in enumerate(request):
        if character == "=" and (symbol := normalize_user_symbol(request[:index])) in symbols:
            return symbol, request[index + 1 :]
    return symbols[0] if len(symbols) == 1 else None, request


class TapeRequest(NamedTuple):
    """The arguments of `read_tapes`, for a pipeline that defers the read."""

    sources: Sequence[TableSource]
    options: TapeOptions
    settings: EngineSettings
    orats: TableSource | None
    inputs: SideInputs

    def read(self, show_progress: ProgressBarFactory) -> Tape:
        with show_progress("Reading") as progress:
            return read_tapes(
                self.sources, self.options, self.settings, orats=self.orats, inputs=self.inputs, progress=progress
            )
