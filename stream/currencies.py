"""Currencies: the one that a symbol is quoted in, and the exchange-rate symbols that convert between two."""

import re

from .symbols import CURRENCY_PATTERN, DEFAULT_CALENDAR, find_market_index, infer_calendar_name

# Quotation units that are a hundredth of a currency, such as London's pence.
MINOR_UNITS = {"GBX": "GBP", "ZAC": "ZAR", "ILA": "ILS"}
# The market quotes these in US dollars, and all others per US dollar.
_QUOTED_IN_DOLLARS = ("EUR", "GBP", "AUD", "NZD")
_PAIR = re.compile(f"(?:C:)?{CURRENCY_PATTERN}[-/_.]?{CURRENCY_PATTERN}(?:=X)?|()([A-Z]{{3}})=X")
_QUOTE_SUFFIX = re.compile(f".{{2,}}?[-/_.]?{CURRENCY_PATTERN}[TC]?(?:=X)?")
_CALENDARS_BY_CURRENCY = {
    "AUD": "XASX", "BRL": "BVMF", "CAD": "XTSE", "CHF": "XSWX", "CNY": "XSHG", "CZK": "XPRA", "DKK": "XCSE",
    "EUR": "XAMS XBRU XDUB XETR XEUR XFRA XHEL XLIS XMAD XMIL XPAR XWBO ASEX", "GBX": "XLON", "HKD": "XHKG",
    "HUF": "XBUD", "IDR": "XIDX", "ILA": "XTAE", "INR": "XBOM XNSE", "JPY": "XTKS", "KRW": "XKRX XKRX_1500",
    "MXN": "XMEX", "MYR": "XKLS", "NOK": "XOSL", "NZD": "XNZE", "PHP": "XPHS", "PLN": "XWAR", "RUB": "XMOS",
    "SAR": "XSAU", "SEK": "XSTO", "SGD": "XSES", "THB": "XBKK", "TRY": "XIST", "TWD": "XTAI", "ZAC": "XJSE",
    "USD": "XNYS XNAS CMES CMES_FX CMES_RATES XCBF METALS",
}  # fmt: skip
_CURRENCY_BY_CALENDAR = {name: code for code, names in _CALENDARS_BY_CURRENCY.items() for name in names.split()}


def parse_currency_pair(symbol: str) -> tuple[str, str] | None:
    """Return the base and quote currencies of an exchange rate, or None for any other symbol.

    >>> parse_currency_pair("EUR/USD"), parse_currency_pair("JPY=X"), parse_currency_pair("AAPL")
    (('EUR', 'USD'), ('USD', 'JPY'), None)
    """
    match = _PAIR.fullmatch(symbol.upper())
    return (match[1] or "USD", match[2] or match[4]) if match else None


def infer_currency(symbol: str, calendar: str | None = None) -> str | None:
    """Infer the currency of the prices of `symbol` from its name, or else from its `calendar`.

    >>> infer_currency("RY.TO"), infer_currency("VOD.L"), infer_currency("FTSE"), infer_currency("INFY", "XBOM")
    ('CAD', 'GBX', 'GBP', 'INR')
    """
    if pair := parse_currency_pair(symbol):
        return pair[1]
    named_calendar = infer_calendar_name(symbol)
    if named_calendar in ("24/7", "METALS") and (match := _QUOTE_SUFFIX.fullmatch(symbol.upper())):
        return match[1]
    currency = _CURRENCY_BY_CALENDAR.get(named_calendar or calendar or DEFAULT_CALENDAR)
    return MINOR_UNITS.get(currency or "", currency) if find_market_index(symbol) else currency


def list_dollar_rates(currency: str, base_currency: str) -> list[str]:
    """Return the conventional symbols of the rates that convert `currency` to `base_currency` through US dollars.

    >>> list_dollar_rates("JPY", "EUR")
    ['USDJPY', 'EURUSD']
    """
    codes = dict.fromkeys(MINOR_UNITS.get(code, code) for code in (currency, base_currency))
    foreign_codes = [code for code in codes if code != "USD"] if len(codes) > 1 else []
    return [f"{code}USD" if code in _QUOTED_IN_DOLLARS else f"USD{code}" for code in foreign_codes]
