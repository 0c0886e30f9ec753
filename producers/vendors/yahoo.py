"""The bar source for Yahoo Finance, through yfinance. It needs no key, is unofficial, and is for personal use."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

import yfinance
from yfinance.data import YfData
from yfinance.exceptions import YFRateLimitError, YFTickerMissingError, YFTzMissingError

from ...stream.symbols import infer_calendar_name
from .errors import EmptyResponseError, NotFoundError, RateLimitedError, VendorError
from .futures import find_active_contract
from .rate_limiter import count_request
from .source import Bar, BarSource, CorporateAction, get_vendor_ticker


class Yahoo(BarSource):
    """Fetches data with yfinance. `session` is a curl_cffi or requests session that replaces yfinance's own."""

    # Yahoo rejects a request that exceeds its 60-day window by even a second.
    history_days = 59.5
    is_split_adjusted = True
    missing_indexes = ("RVX",)

    def __init__(self, session: Any = None) -> None:
        self._session = session
        # By default, yfinance returns an empty frame for most failures.
        yfinance.config.debug.hide_exceptions = False
        logging.getLogger("yfinance").setLevel(logging.CRITICAL)

    def bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        return _frame_to_bars(self._fetch_history(symbol, "5m", start, end))

    def daily_bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        return _frame_to_bars(self._fetch_history(symbol, "1d", start, end))

    def corporate_actions(self, symbol: str, start: datetime, end: datetime) -> list[CorporateAction]:
        frame = self._fetch_history(symbol, "1d", start, end, actions=True)
        rows = frame.reindex(columns=["Stock Splits", "Dividends", "Capital Gains"], fill_value=0.0)
        # Yahoo often includes a fund's capital gain in `Dividends`, which is then at least as large.
        return [
            CorporateAction(day.date(), split or 1.0, dividend if dividend >= gain else dividend + gain)
            for day, split, dividend, gain in rows.itertuples(name=None)
            if split or dividend or gain
        ]

    def find_contract(self, symbol: str, time: datetime) -> str:
        return find_active_contract(symbol, time) if symbol.endswith("=F") else symbol

    def earnings(self, symbol: str) -> list[datetime]:
        with self._open_ticker(symbol) as ticker:
            table = ticker.get_earnings_dates()
        return [] if table is None else list(table.index.dropna())

    def _fetch_history(self, symbol: str, interval: str, start: datetime, end: datetime, actions: bool = False) -> Any:
        start_seconds, end_seconds = int(start.timestamp()), int((end + timedelta(minutes=1)).timestamp())
        # yfinance drops the rows after the close unless `prepost` is set, and India's closing auction is among them.
        include_auction = interval == "5m" and infer_calendar_name(symbol) == "XBOM"
        with self._open_ticker(symbol) as ticker:
            return ticker.history(
                interval=interval,
                start=start_seconds,
                end=end_seconds,
                auto_adjust=False,
                actions=actions,
                prepost=include_auction,
            )

    @contextmanager
    def _open_ticker(self, symbol: str) -> Iterator[Any]:
        vendor_ticker = get_vendor_ticker("yahoo", symbol)
        count_request()
        try:
            yield yfinance.Ticker(vendor_ticker, self._session)
        except Exception as error:
            raise _translate_error(vendor_ticker, error) from None
        finally:
            clear_yfinance_cache()


def _frame_to_bars(frame: Any) -> list[Bar]:
    return list(map(Bar._make, frame[["Open", "High", "Low", "Close"]].itertuples(name=None)))


def _translate_error(ticker: str, error: Exception) -> VendorError:
    if isinstance(error, YFRateLimitError):
        return RateLimitedError("Yahoo is limiting requests")
    if isinstance(error, YFTzMissingError):
        return NotFoundError(f"Yahoo does not know {ticker}; spell it as finance.yahoo.com does")
    if isinstance(error, YFTickerMissingError):
        return EmptyResponseError(f"Yahoo sent no bars of {ticker}: {error.rationale}")
    return VendorError(f"Yahoo failed: {type(error).__name__}: {error}")


def clear_yfinance_cache() -> None:
    """Clear yfinance's response cache, which keeps some responses indefinitely, including failed ones.

    This is the only use of its private API: check it before raising the upper version bound.
    """
    vars(YfData)["cache_get"].cache_clear()
