"""The interface of a bar vendor, the loader of its adapters, and each vendor's ticker aliases."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import date, datetime
from typing import Literal, NamedTuple

from ...stream.errors import SettingsError
from ...stream.runtime.plugin_loader import import_object
from ...stream.symbols import MarketIndex, find_market_index, infer_calendar_name
from ...stream.times import BAR, DAY, from_micros
from .errors import NotFoundError

_BUILT_IN_SOURCES = {"yahoo": "Yahoo", "massive": "Massive", "tradier": "Tradier"}


_CURRENCY_PAIR_FORMATS = {"yahoo": "{}=X", "massive": "C:{}"}
# These are not in the table of well-known indexes, so that a user's symbol ^VXN keeps that name.
_CBOE_INDEXES = ("VIX1D", "VIX9D", "VIX3M", "VXN", "VXD", "RVX", "GVZ", "OVX")
_VOLATILITY_INDEXES = {
    name: MarketIndex(name, "XNYS", f"^{name}", f"I:{name}", tradier=name) for name in _CBOE_INDEXES
} | {
    "INDIAVIX": MarketIndex("INDIAVIX", "XBOM", "^INDIAVIX"),
    "VHSI": MarketIndex("VHSI", "XHKG", "^HSIL"),
    "AXVI": MarketIndex("AXVI", "XASX", "^AXVI"),
}


class Bar(NamedTuple):
    """A bar of at most five minutes. `start` must be timezone-aware, and a missing price is None."""

    start: datetime
    open: float | None
    high: float | None
    low: float | None
    close: float | None


class CorporateAction(NamedTuple):
    """A split or dividend. `split` is new shares per old share; `dividend` is on the basis of the source's prices."""

    ex_date: date
    split: float = 1.0
    dividend: float = 0.0


class BarSource(ABC):
    """The base class of bar vendors. The poller handles calendars, unfinished bars, retries and duplicates.

    Attributes
    ----------
    history_days
        The number of calendar days of 5-minute history that the vendor has.
    requests_a_minute
        The maximum number of requests per minute. A call to any of the methods counts as at least one.
    delay
        Seconds that the feed runs behind the market. With None, the poller measures it.
    has_closing_bar
        Whether the official New York close is reported in a bar that starts at the close.
    is_split_adjusted
        Whether the vendor restates its 5-minute bars for splits and stock dividends.
    corporate_action_request_count
        The number of requests in one call to `corporate_actions`.
    missing_indexes
        The volatility indexes that the vendor lacks, which are not requested.
    """

    history_days: float = 60
    requests_a_minute: int = 60
    delay: float | None = None
    has_closing_bar = False
    is_split_adjusted = False
    corporate_action_request_count = 1
    missing_indexes: tuple[str, ...] = ()

    @abstractmethod
    def bars(self, symbol: str, start: datetime, end: datetime) -> Iterable[Bar]:
        """Return the bars of `symbol` that start from `start` to `end`, in any order, including any unfinished bar.

        Several threads call this concurrently, each for a different symbol. Raise `RateLimitedError` to pause every
        symbol; any other exception backs off only this symbol.
        """

    def daily_bars(self, symbol: str, start: datetime, end: datetime) -> Iterable[Bar]:
        """Return split-adjusted daily bars, each with its session's date in `start`. Optional."""
        return ()

    def corporate_actions(self, symbol: str, start: datetime, end: datetime) -> Iterable[CorporateAction]:
        """Return the splits and dividends from `start` to `end`; later ones may be included. Optional."""
        return ()

    def earnings(self, symbol: str) -> Iterable[datetime]:
        """Return the timezone-aware times of past and upcoming earnings reports. Optional."""
        return ()

    def find_contract(self, symbol: str, time: datetime) -> str:
        """Return the dated contract to request at `time` for a continuous future, or else `symbol`. Optional."""
        return symbol

    def has_override(self, method_name: str) -> bool:
        return getattr(type(self), method_name) is not getattr(BarSource, method_name)

    def get_request_start(self, last_sent_time: int, now: int) -> datetime:
        """Return the start of the last bar sent, or the start of the vendor's history if that is later."""
        return from_micros(max(last_sent_time - BAR, (now - int(self.history_days * DAY)) // BAR * BAR + BAR))

    def close(self) -> None:  # noqa: B027
        """Release connections."""


def open_source(name: str, url: str | None = None) -> BarSource:
    """Create the built-in source `name`, or a user's given as `module:Class`. `url` overrides the vendor's URL."""
    vendor = name.lower()
    if vendor in _BUILT_IN_SOURCES:
        name = f"{__package__}.{vendor}:{_BUILT_IN_SOURCES[vendor]}"
    elif ":" not in name:
        raise SettingsError(f"--source must be {', '.join(_BUILT_IN_SOURCES)} or module:Class, not {name!r}")
    if url and vendor == "yahoo":
        raise SettingsError("--source-url does not apply to Yahoo, whose addresses yfinance chooses")
    source_factory = import_object(name)
    try:
        source = source_factory(url=url) if url else source_factory()
    except SettingsError:
        raise
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise SettingsError(f"cannot load the source {name}: {error}") from None
    if not isinstance(source, BarSource):
        raise SettingsError(f"the source {name} is not a subclass of volstream.producers.live.BarSource")
    return source


def get_vendor_ticker(vendor: Literal["yahoo", "massive", "tradier"], symbol: str) -> str:
    """Return the ticker of `symbol` at `vendor`.

    Raise `NotFoundError` for an index that the vendor lacks, since its name may be another instrument's ticker: in the
    US, DAX is a fund and CAC is a bank.
    """
    if index := find_market_index(symbol) or _VOLATILITY_INDEXES.get(symbol):
        if ticker := getattr(index, vendor):
            return ticker
        raise NotFoundError(f"{vendor.title()} does not have the index {index.symbol}; --source yahoo does")
    is_pair = symbol.isalpha() and infer_calendar_name(symbol) in ("FX", "METALS")
    return _CURRENCY_PAIR_FORMATS.get(vendor, "{}").format(symbol) if is_pair else symbol
