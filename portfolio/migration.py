"""Converts the books that release 0.2.0 saved, in format 1, to today's account.

Format 1 kept P&L in units of a continuous price level, `price / carry`, and a quantity with the cumulative `splits`
of its day. Converting a holding therefore needs its constituent's state, which may be restored before or after it.
"""

from collections import defaultdict
from math import exp, log, nan
from typing import Any

import numpy as np
from msgspec.structs import replace

from ..stream.jit.layout import get_fields, get_record_size
from ..stream.schema.book import Position
from ..stream.schema.forecast import EXCEPTION_DAYS
from .backtest import Backtest, BacktestDay
from .book_store import BookStore
from .constituent import Constituent
from .constituent_store import ConstituentStore
from .instruments import classify_instrument
from .pnl import Holding, HoldingStatus
from .positions import PositionChange
from .valuation import BookState

# One stored record, by field path.
type StoredRecord = dict[str, Any]


class FormatOneMigration:
    """Completes what the rename maps restore of format 1."""

    def __init__(self, constituents: ConstituentStore, books: BookStore) -> None:
        self._constituents, self._books = constituents, books
        self._stored_constituents: dict[int, StoredRecord] = {}
        self._unconverted_holdings: dict[int, list[tuple[int, int, StoredRecord]]] = defaultdict(list)

    def convert_constituent(self, constituent_id: int, layout: bytes, data: bytes) -> None:
        [stored] = _read_records(layout, data)
        self._stored_constituents[constituent_id] = stored
        constituent = Constituent(self._constituents.states[constituent_id])
        feed, marks = self._constituents.feeds[constituent_id], constituent.marks
        sessions = self._constituents.sessions[feed["first_session"] :][: feed["session_count"]]
        marks.time, marks.price, marks.price_factor = constituent.time, stored["quote.price"], constituent.factor
        marks.date = sessions["date"][np.searchsorted(sessions["close"], constituent.time)] if marks.price else 0
        marks.confirmed_price = stored["quote.settled"] * stored["quote.carry"]
        marks.shown.overnight = marks.confirmed.overnight = nan
        marks.previous_close = marks.confirmed_price * exp(-stored["past.day_return"])
        marks.basis = marks.split_factor = marks.assumed_split_factor = 1.0
        marks.earlier_level = nan
        self._finish_constituent(constituent_id)

    def convert_book(
        self, book_id: int, symbols: list[str], state: tuple[bytes, bytes], holdings: tuple[bytes, bytes]
    ) -> None:
        """`state` and `holdings` are each a layout and its data."""
        store, schedule = self._books, self._books.schedules[book_id]
        [stored_state], stored_holdings = _read_records(*state), _read_records(*holdings)
        schedule.pending = [_classify(replace(one, order_time=one.time, due_time=one.time)) for one in schedule.pending]
        schedule.file_timelines = {key: list(map(_classify, rows)) for key, rows in schedule.file_timelines.items()}
        schedule.is_in_file, schedule.has_events = bool(schedule.file_timelines), not schedule.file_timelines
        for symbol, stored in zip(symbols, stored_holdings, strict=True):
            time = schedule.format_1_times.get(symbol, 0)
            change = PositionChange(time, symbol, stored["amount"], bool(stored["by_quantity"]), order_time=time)
            schedule.current[symbol] = _classify(replace(change, log_time=stored["since"]))
        schedule.format_1_times = {}
        keys = [schedule.current[symbol].holding_key for symbol in symbols]
        store.set_holdings(book_id, keys, np.zeros(len(keys), Holding.dtype))
        store.update_change_time(book_id)
        store.backtests[book_id] = _convert_backtest(stored_state)
        store.backtests[book_id].write_summary(BookState(store.states[book_id]).backtest)
        realized_pnl = stored_state["banked"]
        for index, (symbol, stored) in enumerate(zip(symbols, stored_holdings, strict=True)):
            holding = Holding(store.get_holdings(book_id)[index])
            holding.status = stored["held"]
            if stored["changed"]:
                holding.pending_count, holding.pending_time = 1, stored["since"]
                holding.pending[0].size, holding.pending[0].time = stored["amount"], stored["since"]
            if stored["reference"] and stored["held"] != HoldingStatus.INACTIVE:
                holding.realized, realized_pnl = realized_pnl, 0.0
                constituent_id = self._constituents.get_or_create_id(symbol)
                self._unconverted_holdings[constituent_id].append((book_id, index, stored))
                if constituent_id in self._stored_constituents:
                    self._finish_constituent(constituent_id)

    def _finish_constituent(self, constituent_id: int) -> None:
        """Convert the holdings that waited for this constituent."""
        quote, states = self._stored_constituents[constituent_id], self._constituents.states
        marks = Constituent(states[constituent_id]).marks
        for book_id, index, stored in self._unconverted_holdings.pop(constituent_id, ()):
            holding, carry = Holding(self._books.get_holdings(book_id)[index]), quote["quote.carry"]
            unit_size = 1 / carry if stored["by_quantity"] else stored["reference"]
            split_ratio = stored["splits"] / quote["quote.splits"] if stored["by_quantity"] else 1.0
            holding.at_close.size, holding.opening.size = stored["close_units"] * unit_size, stored["units"] * unit_size
            holding.current.size = holding.opening.size if stored["changed"] else stored["amount"] * split_ratio
            holding.at_close.time = holding.opening.time = holding.current.time = marks.time
            holding.is_traded = True
            if not stored["changed"]:
                current, symbol = self._books.schedules[book_id].current, self._constituents.symbols[constituent_id]
                current[symbol] = replace(current[symbol], size=float(holding.current.size))
            if self._books.states["day"][book_id] == marks.date and stored["close_units"]:
                marks.previous_close = stored["reference"] * carry
            elif self._books.states["day"][book_id] == marks.date:
                # A position that was opened today has its P&L from its own first price.
                holding.first_trade.price = holding.last_trade.price = stored["reference"] * carry
                holding.first_trade.rate = holding.last_trade.rate = 1.0
                holding.opening.size = 0.0
        if marks.price:
            marks.session_return = marks.price / marks.previous_close - 1
            marks.shown.total = log(marks.price / marks.previous_close)
            marks.confirmed.total = log(marks.confirmed_price / marks.previous_close)
        states["latest_marks"][constituent_id] = states["marks"][constituent_id]
        self._constituents.feeds["is_changed"][constituent_id] = True


def _read_records(layout: bytes, data: bytes) -> list[StoredRecord]:
    """Return the stored scalars and one-dimensional arrays of each record."""
    fields = {path: field for path, field in get_fields(layout).items() if len(field.axes) < 2}
    formats = [(field.type, tuple(axis for axis in field.axes if isinstance(axis, int))) for field in fields.values()]
    offsets, itemsize = [field.offset for field in fields.values()], get_record_size(layout)
    dtype: Any = {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": itemsize}
    rows: list[Any] = np.frombuffer(data, dtype).tolist()
    return [dict(zip(fields, row, strict=True)) for row in rows]


def _classify(change: PositionChange) -> PositionChange:
    return replace(change, kind=classify_instrument(Position("book", change.symbol, value=0.0)).value)


def _convert_backtest(state: StoredRecord) -> Backtest:
    """Format 1 stored only the date of each exception, so the days get a nominal VaR and P&L."""
    indices = range(max(state["days"] - EXCEPTION_DAYS, 0), state["days"])
    dates = [int(state["verdicts"][index % EXCEPTION_DAYS]) for index in indices]
    return Backtest([BacktestDay(date, 0.0, 0.0, -np.inf if date else np.inf) for date in dates])
