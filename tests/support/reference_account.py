"""A slow reference implementation of a book's account. It reads the true history, and imports nothing from volstream.

Times are microseconds since 1970, and dates are days since 1970. The conventions are:

- A change counts from the last confirmed price at its time, which is the bar's own if it is dated at the bar's end.
- A change before its symbol's session counts from the previous close, and from the exchange rate of the book's close.
  A position that was not held at that close takes the rate at which it was opened.
- A value is constant: it is rebalanced at each close. Only a split changes a quantity.
- A quantity dated from 00:00 UTC on the ex-date is in the new shares.
- A future has currency risk only on its P&L.
- Each session counts in the book's day of the same date.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

DAY = 86_400_000_000


class Bar(NamedTuple):
    time: int
    date: int
    open: float
    close: float


class CorporateAction(NamedTuple):
    ex_date: int
    kind: str
    factor: float


@dataclass
class PriceHistory:
    """A symbol's true, unadjusted bars. `bad_print_times` are the ends of the bars whose close the feed misstated."""

    currency: str
    session_dates: list[int]
    bars: list[Bar]
    actions: list[CorporateAction] = field(default_factory=list)
    bad_print_times: set[int] = field(default_factory=set)

    def find_bar(self, time, date, is_confirmed=False):
        """Return the last bar up to `time` and `date`, or None."""
        for index in reversed(range(bisect_right(self.bars, time, key=lambda bar: bar.time))):
            bar = self.bars[index]
            if bar.date <= date and not (is_confirmed and bar.time in self.bad_print_times):
                return bar
        return None

    def compute_factor(self, after_date, until_date, kinds=("split", "dividend", "roll")):
        """Return the product of the factors of `kinds` that go ex after `after_date`, up to `until_date`."""
        return prod(
            action.factor
            for action in self.actions
            if after_date < action.ex_date <= until_date and action.kind in kinds
        )


class Instrument(NamedTuple):
    """`kind` is share, future or cash. `unit` is quantity, value (in the base currency) or local_value."""

    symbol: str
    kind: str
    unit: str
    currency: str
    multiplier: float = 1.0


class Trade(NamedTuple):
    """The whole `size` that `book` holds in `instrument` from `time` on."""

    time: int
    book: str
    instrument: Instrument
    size: float


class ValuationTime(NamedTuple):
    """A time, and the date of the book's day that contains it."""

    time: int
    date: int


class Mark(NamedTuple):
    price: float
    date: int
    rate: float


class ReferenceAccount:
    """The account of `trades`, which are in time order. `histories` includes each rate, named as in `EURUSD`."""

    def __init__(self, histories, trades, base_currency):
        self.histories, self.base_currency = histories, base_currency
        self.trades_by_position = {}
        for trade in trades:
            earlier = self.trades_by_position.setdefault((trade.book, trade.instrument), [])
            if not (earlier and earlier[-1].size == trade.size and trade.instrument.unit != "quantity"):
                earlier.append(trade)

    def compute_values(self, time):
        """Return each symbol's market value or notional at `time`."""
        values = {}
        for trade in self._list_open_positions(time):
            instrument = trade.instrument
            if mark := self._find_mark(instrument, ValuationTime(time, time // DAY)):
                value = self._compute_units(trade, mark.price, mark) * mark.price * mark.rate
            elif instrument.unit == "quantity":
                value = 0.0
            else:
                value = trade.size * (1 if instrument.unit == "value" else self._find_rate(instrument.currency, time))
            values[instrument.symbol] = values.get(instrument.symbol, 0.0) + value
        return values

    def compute_pnl(self, close, now):
        """Return the P&L from the book's last `close` until `now`, with every trade."""
        return sum(self._compute_position_pnl(trades, close, now) for trades in self.trades_by_position.values())

    def compute_hypothetical_pnl(self, close, now):
        """Return the P&L until `now` of the positions that the VaR of the book's last `close` covered."""
        return sum(self._compute_position_pnl([trade], close, now) for trade in self._list_priced_positions(close))

    def is_priced(self, time):
        """Return whether every open position has had a price by `time`."""
        return self._list_priced_positions(ValuationTime(time, time // DAY)) == self._list_open_positions(time)

    def is_testable(self, previous_close, close):
        """Return whether the day's return is known for each position: it needs prices in two consecutive sessions."""
        for trade in self._list_priced_positions(previous_close):
            if trade.instrument.kind != "cash":
                history = self.histories[trade.instrument.symbol]
                required_dates = {*[date for date in history.session_dates if date <= close.date][-2:]}
                if close.date in required_dates and not required_dates <= {bar.date for bar in history.bars}:
                    return False
        return self.is_priced(close.time)

    def _list_priced_positions(self, now):
        return [trade for trade in self._list_open_positions(now.time) if self._find_mark(trade.instrument, now)]

    def _list_open_positions(self, time):
        latest = ([trade for trade in trades if trade.time <= time][-1:] for trades in self.trades_by_position.values())
        return [trade for trades in latest for trade in trades if trade.size]

    def _compute_position_pnl(self, trades, close, now):
        instrument = trades[0].instrument
        end = self._find_mark(instrument, now)
        if end is None:
            return 0.0
        held = [trade for trade in trades if trade.time <= close.time][-1:]
        intervals, opening_rate, has_session_trade = [], None, False
        for trade in held + [trade for trade in trades if close.time < trade.time <= now.time]:
            if not (trade.size or intervals):
                continue
            mark = self._find_mark(instrument, ValuationTime(max(trade.time, close.time), now.date), is_confirmed=True)
            if mark is None:
                bar = self.histories[instrument.symbol].bars[0]
                intervals = [(trade, Mark(bar.close, bar.date, self._find_rate(instrument.currency, bar.time - 1)))]
            elif trade in held or (not has_session_trade and self._precedes_session(trade, mark, close)):
                opening_rate = opening_rate or mark.rate
                price, date, _ = self._find_mark(instrument, close) if trade in held else mark
                intervals = [(trade, Mark(price, date, opening_rate))]
            else:
                intervals.append((trade, mark))
                has_session_trade = True
        return sum(
            self._compute_interval_pnl(trade, first, last)
            for (trade, first), (_, last) in pairwise([*intervals, (None, end)])
        )

    def _precedes_session(self, trade, mark, close):
        """Return whether `trade` lies between the session that the book's last `close` covers and the next."""
        if trade.instrument.kind == "cash" or mark.date > close.date:
            return False
        return self.histories[trade.instrument.symbol].find_bar(inf, close.date).time < trade.time

    def _compute_interval_pnl(self, trade, start, end):
        instrument = trade.instrument
        factor = (
            1 if instrument.kind == "cash" else self.histories[instrument.symbol].compute_factor(start.date, end.date)
        )
        start_price = start.price * factor
        units = self._compute_units(trade, start_price, end._replace(rate=start.rate))
        if instrument.kind == "future":
            return units * (end.price - start_price) * end.rate
        return units * (end.price * end.rate - start_price * start.rate)

    def _compute_units(self, trade, price, mark):
        """Return the size of `trade` in the shares of `mark.date`. A value is converted at `price` and `mark.rate`."""
        instrument = trade.instrument
        if instrument.unit != "quantity":
            return trade.size / price / (mark.rate if instrument.unit == "value" else 1)
        if instrument.kind == "cash":
            return trade.size
        history, trade_date = self.histories[instrument.symbol], trade.time // DAY
        later_factor = history.compute_factor(trade_date, mark.date, ["split"])
        earlier_factor = history.compute_factor(mark.date, trade_date, ["split"])
        return trade.size * instrument.multiplier * earlier_factor / later_factor

    def _find_mark(self, instrument, valuation_time, is_confirmed=False):
        rate = self._find_rate(instrument.currency, valuation_time.time)
        if instrument.kind == "cash":
            return Mark(1.0, valuation_time.date, rate)
        bar = self.histories[instrument.symbol].find_bar(*valuation_time, is_confirmed)
        return bar and Mark(bar.close, bar.date, rate)

    def _find_rate(self, currency, time):
        if currency == self.base_currency:
            return 1.0
        return self._find_dollar_price(currency, time) / self._find_dollar_price(self.base_currency, time)

    def _find_dollar_price(self, currency, time):
        if currency == "USD":
            return 1.0
        if currency == "GBX":
            return self._find_dollar_price("GBP", time) / 100
        symbol, exponent = (f"{currency}USD", 1) if f"{currency}USD" in self.histories else (f"USD{currency}", -1)
        return self.histories[symbol].find_bar(time, inf, is_confirmed=True).close ** exponent
