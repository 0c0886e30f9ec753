"""The P&L of one holding, in its book's currency.

A day's P&L is the sum over the intervals between the previous close, each trade and now. With u units, prices p
and exchange rates r at the two ends of an interval, that is

    u (p1 - p0) r1 + u p0 (r1 - r0)

The second term is only for instruments that are paid for: a future has no currency risk on its notional. The first
and last intervals are computed anew at every bar, so that a revised close or split corrects them.
"""

from enum import IntEnum
from math import nan
from typing import NamedTuple

import numpy as np

from ..stream.jit.compiled import copy_record, inline_kernel, kernel
from ..stream.jit.record import Array, Int8, Int32, Record, array
from .constituent import ConstituentSnapshot
from .instruments import MAX_RATE_LEGS, InstrumentKind
from .marks import compute_split_factor


class HoldingStatus(IntEnum):
    """A `CLOSED` holding has no size, but counts in P&L that can still be revised. An `INACTIVE` one is ignored."""

    INACTIVE = 0
    OPEN = 1
    CLOSED = 2


class Amount(Record):
    """A value, or a quantity times its multiplier and delta. A quantity is in the shares of `time`."""

    size: float
    time: int


class TradePrice(Record):
    """A price and an exchange rate, each divided by its `Marks.basis`. The price is 0 if there was no trade."""

    price: float
    rate: float


class RateLeg(Record):
    """An exchange rate that converts a holding's currency: to the power `exponent`, which is 1, -1 or 0 if unused."""

    constituent_id: Int32
    exponent: Int32


class Holding(Record):
    """One position of a book, or an exchange rate that its positions need.

    `current` is the amount now, `at_close` that of the last close, and `opening` that after any changes since which
    preceded the session. The `pending_count` amounts in `pending` are traded at the next record; the last is dated
    `pending_time`. `realized` is the P&L between the day's `first_trade` and `last_trade`.
    `unconfirmed_trade_price` is the price that the last trade takes if the engine confirms it, or 0. `close_rate` and
    `last_rate` are the exchange rates of the last close and record. `fault` is a status code that applies whatever
    the prices. `child_index` numbers the child book `child_id` that the position comes from, or is -1.
    """

    constituent_id: Int32
    status: Int8
    kind: Int8
    is_quantity: Int8
    is_foreign: Int8
    is_value_in_base: Int8
    keeps_time: Int8
    is_traded: Int8
    pending_count: Int8
    fault: Int32
    current: Amount
    at_close: Amount
    opening: Amount
    pending: Array[Amount] = array(Amount, 2)
    pending_time: int
    expiry_date: int
    first_trade: TradePrice
    last_trade: TradePrice
    realized: float
    before_last_trade: Amount
    is_first_trade_last: Int8
    unconfirmed_trade_price: float
    rate_legs: Array[RateLeg] = array(RateLeg, MAX_RATE_LEGS)
    rate_scale: float
    close_rate: float
    last_rate: float
    child_index: Int32
    child_id: Int32
    value: float
    closed_exposure: float
    closed_return: float


class Market(NamedTuple):
    """The constituents at one time. `indices` maps a constituent's id to its snapshot."""

    snapshots: Array[ConstituentSnapshot]
    indices: np.ndarray


class Quote(NamedTuple):
    """A holding's prices for its book's day. `rate` converts to the book's currency, and is NaN if unknown."""

    price: float
    previous_close: float
    rate: float
    rate_basis: float


@inline_kernel
def get_quote(holding: Holding, snapshot: ConstituentSnapshot, market: Market, day: int) -> Quote:
    """Each session counts in the book's day of the same date, whenever the book's other exchanges trade."""
    marks = snapshot.marks
    price, previous_close = marks.price, marks.previous_close
    if holding.kind == InstrumentKind.CASH:
        price = previous_close = 1.0
    elif marks.date < day:
        previous_close = price
    elif marks.date > day:
        price = previous_close
        if marks.previous_date == day and marks.previous_return > -1:
            previous_close = price / (1 + marks.previous_return)
    rate, rate_basis = compute_rate(holding, market, False) if holding.is_foreign else (1.0, 1.0)
    return Quote(price, previous_close, rate, rate_basis)


@kernel
def compute_rate(holding: Holding, market: Market, is_before_bar: bool) -> tuple[float, float]:
    """Return the confirmed exchange rate of a foreign holding, or NaN, and its basis."""
    rate, basis = holding.rate_scale, 1.0
    for index in range(MAX_RATE_LEGS):
        leg = holding.rate_legs[index]
        if leg.exponent:
            marks = market.snapshots[market.indices[leg.constituent_id]].marks
            price = (marks.trade_price if is_before_bar else marks.confirmed_price) or nan
            rate, basis = (
                (rate * price, basis * marks.basis) if leg.exponent > 0 else (rate / price, basis / marks.basis)
            )
    return rate, basis


@inline_kernel
def is_funded(holding: Holding) -> bool:
    """Return whether the holding's whole value is exposed to its currency."""
    return holding.kind == InstrumentKind.SHARE or holding.kind == InstrumentKind.CASH


@inline_kernel
def compute_units(holding: Holding, amount: Amount, snapshot: ConstituentSnapshot, price: float, rate: float) -> float:
    """Return today's number of units in `amount`. A value is converted at `price` and `rate`."""
    if not holding.is_quantity:
        return amount.size / (price * rate if holding.is_value_in_base else price)
    if amount.time < snapshot.marks.last_split_start and has_splits(holding):
        return amount.size / compute_split_factor(snapshot.marks, amount.time)
    return amount.size


@inline_kernel
def has_splits(holding: Holding) -> bool:
    return holding.kind == InstrumentKind.SHARE or holding.kind == InstrumentKind.OPTION


@inline_kernel
def compute_value(holding: Holding, snapshot: ConstituentSnapshot, rate: float) -> float:
    """Return the current market value or notional, in the book's currency."""
    if not holding.is_quantity:
        return holding.current.size if holding.is_value_in_base else holding.current.size * rate
    price = 1.0 if holding.kind == InstrumentKind.CASH else snapshot.marks.price
    return compute_units(holding, holding.current, snapshot, price, rate) * price * rate


@inline_kernel
def get_close_rate(holding: Holding, quote: Quote) -> float:
    return holding.close_rate * quote.rate_basis if holding.is_foreign and holding.close_rate > 0 else quote.rate


@inline_kernel
def _compute_interval_pnl(
    holding: Holding,
    amount: Amount,
    snapshot: ConstituentSnapshot,
    start: tuple[float, float],
    end: tuple[float, float],
) -> float:
    """`start` and `end` are a price and an exchange rate each."""
    (start_price, start_rate), (end_price, end_rate) = start, end
    currency_pnl = start_price * (end_rate - start_rate) if is_funded(holding) else 0.0
    units = compute_units(holding, amount, snapshot, start_price, start_rate)
    return units * ((end_price - start_price) * end_rate + currency_pnl)


@inline_kernel
def compute_pnl(holding: Holding, snapshot: ConstituentSnapshot, quote: Quote) -> tuple[float, float]:
    """Return the day's P&L, and the hypothetical P&L of the amount that was held at the last close."""
    start, end = (quote.previous_close, get_close_rate(holding, quote)), (quote.price, quote.rate)
    hypothetical = _compute_interval_pnl(holding, holding.at_close, snapshot, start, end)
    if not holding.is_traded:
        return hypothetical, hypothetical
    if holding.first_trade.price == 0:
        return _compute_interval_pnl(holding, holding.opening, snapshot, start, end) + holding.realized, hypothetical
    first_trade = _restore_basis(holding, holding.first_trade, snapshot, quote)
    last_trade = _restore_basis(holding, holding.last_trade, snapshot, quote)
    opening_pnl = _compute_interval_pnl(holding, holding.opening, snapshot, start, first_trade)
    current_pnl = _compute_interval_pnl(holding, holding.current, snapshot, last_trade, end)
    return opening_pnl + holding.realized + current_pnl, hypothetical


@inline_kernel
def _get_price_basis(holding: Holding, snapshot: ConstituentSnapshot) -> float:
    return 1.0 if holding.kind == InstrumentKind.CASH else snapshot.marks.basis


@inline_kernel
def _restore_basis(
    holding: Holding, trade: TradePrice, snapshot: ConstituentSnapshot, quote: Quote
) -> tuple[float, float]:
    return trade.price * _get_price_basis(holding, snapshot), trade.rate * quote.rate_basis


@kernel
def execute_trade(
    holding: Holding, amount: Amount, snapshot: ConstituentSnapshot, market: Market, day: int, is_before_bar: bool
) -> None:
    """Change to `amount` at the last confirmed price: that of the current bar, or the one before it."""
    marks, quote = snapshot.marks, get_quote(holding, snapshot, market, day)
    price, date = (marks.trade_price, marks.trade_date) if is_before_bar else (marks.confirmed_price, marks.date)
    rate = compute_rate(holding, market, is_before_bar)[0] if holding.is_foreign else 1.0
    if not rate > 0:
        rate, quote = 1.0, Quote(quote.price, quote.previous_close, 1.0, 1.0)
    elif holding.close_rate == 0:
        holding.close_rate = rate / quote.rate_basis
    if holding.kind == InstrumentKind.CASH:
        price, date = 1.0, day
    elif date > day:
        price = quote.price
    holding.is_traded = True
    # For a position opened before or in a session whose date the book has already closed, `opening` stays 0.
    if date < day <= snapshot.date and not holding.first_trade.price:
        copy_record(holding.opening, amount)
    else:
        if holding.first_trade.price:
            last_trade = _restore_basis(holding, holding.last_trade, snapshot, quote)
            holding.realized += _compute_interval_pnl(holding, holding.current, snapshot, last_trade, (price, rate))
        holding.last_trade.price = price / _get_price_basis(holding, snapshot)
        holding.last_trade.rate = rate / quote.rate_basis
        holding.is_first_trade_last = not holding.first_trade.price
        if holding.is_first_trade_last:
            copy_record(holding.first_trade, holding.last_trade)
        is_unconfirmed = marks.was_unconfirmed > 0 if is_before_bar else snapshot.is_unconfirmed > 0
        holding.unconfirmed_trade_price = (marks.prior_price if is_before_bar else marks.price) * is_unconfirmed
        copy_record(holding.before_last_trade, holding.current)
    copy_record(holding.current, amount)


@kernel
def confirm_trade_price(holding: Holding, snapshot: ConstituentSnapshot, quote: Quote) -> None:
    """Move a trade that was made during an unconfirmed move to its own price, once that move has proved real."""
    if snapshot.marks.is_price_revised or holding.kind == InstrumentKind.CASH:
        holding.unconfirmed_trade_price = 0.0
    elif not snapshot.is_unconfirmed:
        booked = _restore_basis(holding, holding.last_trade, snapshot, quote)
        confirmed = holding.unconfirmed_trade_price, booked[1]
        holding.last_trade.price, holding.unconfirmed_trade_price = confirmed[0] / snapshot.marks.basis, 0.0
        if holding.is_first_trade_last:
            holding.first_trade.price = holding.last_trade.price
        else:
            holding.realized += _compute_interval_pnl(holding, holding.before_last_trade, snapshot, booked, confirmed)


@kernel
def start_holding_day(holding: Holding, quote: Quote) -> None:
    """Make the current amount and rate those of the last close."""
    copy_record(holding.at_close, holding.current)
    copy_record(holding.opening, holding.current)
    holding.is_traded = False
    holding.first_trade.price = holding.realized = holding.unconfirmed_trade_price = 0.0
    holding.close_rate = quote.rate / quote.rate_basis if quote.rate > 0 else 0.0
