"""What a position holds, and the exchange rates that convert it to the base currency."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from ..stream.currencies import MINOR_UNITS, list_dollar_rates, parse_currency_pair
from ..stream.schema.book import Position

MAX_RATE_LEGS = 2


class InstrumentKind(IntEnum):
    """How a holding is accounted for. The values are persisted.

    An index is held like a `SHARE`, and a currency pair like a `FUTURE`. An `OPTION` counts by its delta. `RATE` is
    an exchange rate that the book needs for conversion.
    """

    SHARE = 0
    FUTURE = 1
    OPTION = 2
    CASH = 3
    RATE = 4


class HoldingKey(NamedTuple):
    """Identifies a holding within a book, and sorts by symbol.

    `position_key` is a `PositionChange.key`. `currency` is the one that the user stated, or empty.
    """

    symbol: str
    position_key: str
    kind: int
    currency: str
    is_quantity: bool


class Conversion(NamedTuple):
    """An exchange rate: `scale` times the price of each symbol in `legs`, to the power of its exponent."""

    scale: float
    legs: tuple[tuple[str, int], ...]


_KIND_BY_TYPE = {
    "share": InstrumentKind.SHARE,
    "index": InstrumentKind.SHARE,
    "future": InstrumentKind.FUTURE,
    "currency": InstrumentKind.FUTURE,
    "option": InstrumentKind.OPTION,
    "cash": InstrumentKind.CASH,
}


def classify_instrument(position: Position) -> InstrumentKind:
    """Return the kind that `position.instrument` names, or else the one that its terms or symbol imply."""
    if position.instrument:
        return _KIND_BY_TYPE[position.instrument]
    if position.delta is not None:
        return InstrumentKind.OPTION
    symbol = position.symbol or ""
    is_future = position.expiry or symbol.endswith("=F") or parse_currency_pair(symbol)
    return InstrumentKind.FUTURE if is_future else InstrumentKind.SHARE


def find_conversion(currency: str, base_currency: str, symbols_by_pair: Mapping[tuple[str, str], str]) -> Conversion:
    """Return the conversion of `currency` by a direct rate in `symbols_by_pair`, or else through US dollars.

    A rate that is not there is named by its conventional symbol.

    >>> find_conversion("GBX", "EUR", {("EUR", "USD"): "EURUSD=X"})
    Conversion(scale=0.01, legs=(('GBPUSD', 1), ('EURUSD=X', -1)))
    """
    scale = 0.01 ** ((currency in MINOR_UNITS) - (base_currency in MINOR_UNITS))
    source, target = (MINOR_UNITS.get(code, code) for code in (currency, base_currency))

    def find_leg(sold: str, bought: str) -> tuple[str, int] | None:
        for pair, exponent in (((sold, bought), 1), ((bought, sold), -1)):
            if pair in symbols_by_pair:
                return symbols_by_pair[pair], exponent
        return None

    def name_leg(sold: str, bought: str) -> tuple[str, int]:
        [symbol] = list_dollar_rates(sold, bought)
        return symbol, 1 if symbol.startswith(sold) else -1

    if source == target:
        return Conversion(scale, ())
    if direct_leg := find_leg(source, target):
        return Conversion(scale, (direct_leg,))
    steps = [step for step in ((source, "USD"), ("USD", target)) if step[0] != step[1]]
    return Conversion(scale, tuple(find_leg(*step) or name_leg(*step) for step in steps))
