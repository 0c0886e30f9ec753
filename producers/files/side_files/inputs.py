"""Side inputs and ORATS history as event rows by symbol, and their interleaving with prices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from ....stream.calendar.calendars import Calendar
from ....stream.schema.event_batch import ADJUSTMENT, ANNOUNCEMENT, IMPLIED, INDEX, SIGNAL, TICK, EventBatch
from ....stream.settings import EngineSettings
from ....stream.symbols import canonicalize_symbol, find_market_index
from ....stream.times import DAY
from ...vendors.orats.rows import build_implied_events, read_orats_history
from ..errors import TapeError
from ..formats.table import TableSource
from ..options import TapeOptions
from ..spool import sort_by_time
from .events import EventFileReader
from .indexes import read_index_events

EVENT_KIND_LABELS = {
    IMPLIED: "ORATS day",
    INDEX: "index value",
    ANNOUNCEMENT: "announcement",
    ADJUSTMENT: "adjustment",
    SIGNAL: "signal value",
}
# An event in the overnight period or holiday before a tape's first bar still affects that bar.
_MAX_MARKET_CLOSURE = 10 * DAY


@dataclass(frozen=True)
class SideInputs:
    """The files or DataFrames that accompany a tape. `implied` maps a tenor, such as `30d`, to a volatility index."""

    announcements: TableSource | Sequence[TableSource] | None = None
    implied: Mapping[str, TableSource] = field(default_factory=dict)
    adjustments: TableSource | Sequence[TableSource] | None = None
    signals: TableSource | Sequence[TableSource] | None = None

    def list_sources(self) -> list[TableSource]:
        groups = self.announcements, list(self.implied.values()), self.adjustments, self.signals
        return list(chain(*map(_to_source_list, groups)))


def _to_source_list(sources: Any) -> list[TableSource]:
    return [] if sources is None else list(sources) if isinstance(sources, list | tuple) else [sources]


def read_side_input_rows(
    inputs: SideInputs,
    calendars: dict[str, Calendar],
    settings: EngineSettings,
    options: TapeOptions,
    uses_exchange_zone: bool,
) -> dict[str, list[np.ndarray]]:
    """Return each symbol's event rows from each file. Symbols may share arrays, so callers must not modify them.

    With `uses_exchange_zone`, signals and adjustments without a zone are in the exchange's, like their tape.
    """
    reader = EventFileReader(calendars, options, uses_exchange_zone)
    rows_by_symbol: dict[str, list[np.ndarray]] = {}
    for symbols, rows in chain(
        reader.read_announcements(_to_source_list(inputs.announcements)),
        reader.read_adjustments(_to_source_list(inputs.adjustments)),
        *map(reader.read_signals, _to_source_list(inputs.signals)),
        read_index_events(inputs.implied, list(calendars), settings, options),
    ):
        for symbol in symbols if len(rows) else ():
            rows_by_symbol.setdefault(symbol, []).append(rows)
    return rows_by_symbol


def read_side_inputs(
    inputs: SideInputs, symbols: Sequence[str], settings: EngineSettings, options: TapeOptions | None = None
) -> dict[str, EventBatch]:
    """Return the events of each symbol that has any, in the order in which they become known."""
    calendars = {symbol: settings.get_symbol_calendar(symbol) for symbol in symbols}
    rows = read_side_input_rows(inputs, calendars, settings, options or TapeOptions(), uses_exchange_zone=False)
    return {symbol: EventBatch(symbol, sort_by_time(np.concatenate(arrays))) for symbol, arrays in rows.items()}


def drop_expired_events(rows: np.ndarray, first_price_time: int) -> np.ndarray:
    """Drop the announcements and adjustments that took effect too long before `first_price_time` to matter."""
    is_dated = np.isin(rows["kind"], (ANNOUNCEMENT, ADJUSTMENT))
    return rows[~is_dated | (np.maximum(rows["at"], rows["moved_from"]) > first_price_time - _MAX_MARKET_CLOSURE)]


def read_orats_events(
    source: TableSource, calendars: dict[str, Calendar], options: TapeOptions
) -> dict[str, np.ndarray]:
    """Return the implied-volatility event rows of each symbol in `calendars` that has ORATS history in `source`."""
    frame = read_orats_history(source, options.date_order)
    has_tickers = "ticker" in frame and bool(frame["ticker"].notna().any())
    if not has_tickers and len(calendars) > 1:
        raise TapeError("the ORATS history has no ticker column, and the tape has several symbols")
    symbol_by_ticker = {index.orats: symbol for symbol in calendars if (index := find_market_index(symbol))}
    symbol_by_ticker |= {symbol.upper(): symbol for symbol in calendars}
    if has_tickers:
        tickers = frame["ticker"].map(lambda name: canonicalize_symbol(str(name).strip()).upper())
        frames_by_symbol = {
            symbol_by_ticker[str(ticker)]: rows for ticker, rows in frame.groupby(tickers) if ticker in symbol_by_ticker
        }
    else:
        frames_by_symbol = dict.fromkeys(calendars, frame)
    if not frames_by_symbol:
        history_tickers = ", ".join(map(str, frame["ticker"].dropna().unique()[:10]))
        raise TapeError(
            f"the ORATS history is for {history_tickers} and the tape for {', '.join(list(calendars)[:10])}; "
            "if they are the same, give the tape ORATS's name with --symbol"
        )
    return {
        symbol: build_implied_events(rows, symbol, calendars[symbol]).rows for symbol, rows in frames_by_symbol.items()
    }


def interleave_side_events(
    price_chunks: Iterable[np.ndarray], side_events: np.ndarray, calendar: Calendar
) -> Iterator[np.ndarray]:
    """Insert each of `side_events` before the first tick of the bar in which it becomes known."""
    for events in price_chunks:
        bar_ends = np.where(events["kind"] == TICK, calendar.get_bar_ends(events["time"]), 0)
        watermarks = np.maximum.accumulate(np.maximum(bar_ends, events["time"]))
        due_count = np.searchsorted(side_events["time"], watermarks[-1], side="right")
        yield np.insert(events, np.searchsorted(watermarks, side_events["time"][:due_count]), side_events[:due_count])
        side_events = side_events[due_count:]
