"""Aliases of well-known market indexes, and inference of a calendar from a symbol."""

import re
from typing import NamedTuple

DEFAULT_CALENDAR = "XNYS"


class MarketIndex(NamedTuple):
    """A well-known index: its canonical symbol, calendar name, vendor tickers and other aliases."""

    symbol: str
    calendar: str
    yahoo: str
    massive: str | None = None
    orats: str | None = None
    aliases: tuple[str, ...] = ()
    tradier: str | None = None


MARKET_INDEXES = (
    MarketIndex("SPX", "XNYS", "^GSPC", "I:SPX", "SPX", ("^SPX", "$SPX", ".SPX", "SPX INDEX", "GSPC", "SP500"), "SPX"),
    MarketIndex("NDX", "XNYS", "^NDX", "I:NDX", "NDX", ("$NDX", ".NDX", "NDX INDEX"), "NDX"),
    MarketIndex("DJI", "XNYS", "^DJI", "I:DJI", "DJX", ("DJIA", "$DJI", ".DJI", "INDU INDEX"), "$DJI"),
    MarketIndex("RUT", "XNYS", "^RUT", "I:RUT", "RUT", ("$RUT",), "RUT"),
    MarketIndex("VIX", "XNYS", "^VIX", "I:VIX", "VIX", ("$VIX",), "VIX"),
    MarketIndex("IXIC", "XNYS", "^IXIC", "I:COMP", tradier="COMP:GIDS"),
    MarketIndex("GSPTSE", "XTSE", "^GSPTSE"),
    MarketIndex("IBOV", "BVMF", "^BVSP"),
    MarketIndex("FTSE", "XLON", "^FTSE", aliases=("UKX",)),
    MarketIndex("DAX", "XETR", "^GDAXI"),
    MarketIndex("CAC", "XPAR", "^FCHI"),
    MarketIndex("SX5E", "XETR", "^STOXX50E"),
    MarketIndex("SMI", "XSWX", "^SSMI"),
    MarketIndex("N225", "XTKS", "^N225", aliases=("NKY",)),
    MarketIndex("HSI", "XHKG", "^HSI"),
    MarketIndex("SSEC", "XSHG", "000001.SS", aliases=("SHCOMP",)),
    MarketIndex("KOSPI", "XKRX_1500", "^KS11"),
    MarketIndex("NIFTY", "XBOM", "^NSEI", aliases=("NIFTY50", "NIFTY 50")),
    MarketIndex("BANKNIFTY", "XBOM", "^NSEBANK", aliases=("NIFTY BANK",)),
    MarketIndex("SENSEX", "XBOM", "^BSESN"),
    MarketIndex("AXJO", "XASX", "^AXJO"),
)

_INDEX_BY_ALIAS = {
    alias: index
    for index in MARKET_INDEXES
    for alias in (index.symbol, index.yahoo, index.massive, *index.aliases)
    if alias
}

# Yahoo's exchange suffixes. Reuters uses most of them too.
_CALENDAR_BY_SUFFIX = {
    "AS": "XAMS", "AX": "XASX", "BK": "XBKK", "BO": "XBOM", "BR": "XBRU", "CO": "XCSE", "DE": "XETR",
    "F": "XFRA", "HE": "XHEL", "HK": "XHKG", "IR": "XDUB", "IS": "XIST", "JK": "XIDX", "JO": "XJSE",
    "KL": "XKLS", "KQ": "XKRX", "KS": "XKRX", "L": "XLON", "LS": "XLIS", "MC": "XMAD", "ME": "XMOS",
    "MI": "XMIL", "MX": "XMEX", "NS": "XBOM", "NZ": "XNZE", "OL": "XOSL", "PA": "XPAR", "SA": "BVMF",
    "SH": "XSHG", "SI": "XSES", "SR": "XSAU", "SS": "XSHG", "ST": "XSTO", "SW": "XSWX", "SZ": "XSHG",
    "T": "XTKS", "TA": "XTAE", "TO": "XTSE", "TW": "XTAI", "VI": "XWBO", "WA": "XWAR",
}  # fmt: skip
CURRENCY_PATTERN = (
    "(USD|EUR|JPY|GBP|CHF|AUD|NZD|CAD|SEK|NOK|DKK|PLN|CZK|HUF|TRY|ZAR|MXN|SGD|HKD|CNH|ILS"
    "|CNY|INR|KRW|TWD|BRL|IDR|MYR|THB|PHP|SAR|RUB)"
)
_CRYPTOCURRENCY = "(BTC|XBT|ETH|SOL|XRP|BNB|ADA|DOGE|LTC)"
# Yahoo's suffix for a continuous future, or for a dated contract such as ESH27.CME.
_FUTURE = r"(=F|[FGHJKMNQUVXZ]\d\d\.(CME|CBT|CMX|NYM))"
_PATTERN_BY_CALENDAR = {
    "METALS": re.compile(f"(C:)?X(AU|AG|PT|PD)[-/_.]?{CURRENCY_PATTERN}(=X)?|(M?GC|SI|HG|PL|PA|M?CL|NG){_FUTURE}"),
    "FX": re.compile(f"(C:)?{CURRENCY_PATTERN}[-/_.]?{CURRENCY_PATTERN}|[A-Z]+=X"),
    "CMES": re.compile(f"(M?ES|M?NQ|M?YM|RTY|M2K){_FUTURE}"),
    "CMES_RATES": re.compile(f"(Z[TFNB]|TN|UB){_FUTURE}"),
    "CMES_FX": re.compile(f"6[ABCEJMNS]{_FUTURE}"),
    "24/7": re.compile(f"(X:?)?{_CRYPTOCURRENCY}[-/_.Z]?{CURRENCY_PATTERN}[TC]?|[A-Z0-9]+-USD"),
}


def find_market_index(symbol: str) -> MarketIndex | None:
    """Return the index that `symbol` is an alias of, or None. A match is never a fund or share, so it has no splits."""
    return _INDEX_BY_ALIAS.get(symbol.upper())


def get_symbol_aliases(symbol: str) -> tuple[str, ...]:
    """Return every alias of a well-known index, or an empty tuple for any other symbol."""
    index = find_market_index(symbol)
    return tuple(alias for alias, aliased_index in _INDEX_BY_ALIAS.items() if aliased_index is index)


def canonicalize_symbol(symbol: str) -> str:
    """Return the canonical symbol of an index (`SPX` for `^GSPC` or `I:SPX`), or any other symbol unchanged."""
    index = find_market_index(symbol)
    return index.symbol if index else symbol


def infer_calendar_name(symbol: str) -> str | None:
    """Infer the calendar from a well-known index, a pair such as `EURUSD` or a suffix such as `.L`; else None."""
    if index := find_market_index(symbol):
        return index.calendar
    stem, _, suffix = symbol.upper().rpartition(".")
    if stem and suffix in _CALENDAR_BY_SUFFIX:
        return _CALENDAR_BY_SUFFIX[suffix]
    return next((name for name, pattern in _PATTERN_BY_CALENDAR.items() if pattern.fullmatch(symbol.upper())), None)
