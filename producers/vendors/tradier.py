"""The bar source for Tradier's time and sales API."""

from datetime import date, datetime, time
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from .http import VendorHttpClient, require_token
from .source import Bar, BarSource, get_vendor_ticker

_NEW_YORK = ZoneInfo("America/New_York")


class _Prices(msgspec.Struct, kw_only=True):
    """The price fields common to intraday and daily bars."""

    open: float | None = None
    high: float | None = None
    low: float | None = None
    close: float | None = None

    def to_bar(self, start: datetime) -> Bar:
        return Bar(start.replace(tzinfo=start.tzinfo or _NEW_YORK), self.open, self.high, self.low, self.close)


class _IntradayBar(_Prices):
    """One row of the time and sales endpoint. A naive `time` is in New York time."""

    time: datetime


class _DailyBar(_Prices):
    """One row of the history endpoint."""

    # A field named `date` would shadow the type in its own annotation.
    session_date: date = msgspec.field(name="date")


class _DailySeries(msgspec.Struct):
    """The rows of a history response."""

    day: list[_DailyBar] | _DailyBar | None = None


class _HistoryResponse(msgspec.Struct):
    """The body of a history response."""

    history: _DailySeries | None


class _IntradaySeries(msgspec.Struct):
    """The rows of a time and sales response."""

    data: list[_IntradayBar] | _IntradayBar | None = None


class _TimeSalesResponse(msgspec.Struct):
    """The body of a time and sales response."""

    series: _IntradaySeries | None


class Tradier(BarSource):
    """Fetches intraday and daily bars from Tradier, with the token in `TRADIER_TOKEN`."""

    history_days = 39.5

    def __init__(self, url: str = "https://api.tradier.com") -> None:
        self._http = VendorHttpClient("Tradier", url, require_token("TRADIER_TOKEN"))
        self.requests_a_minute = 60 if "sandbox" in url else 120

    def bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        query = {
            "symbol": get_vendor_ticker("tradier", symbol),
            "interval": "5min",
            "start": f"{start.astimezone(_NEW_YORK):%Y-%m-%d %H:%M}",
            "end": f"{end.astimezone(_NEW_YORK):%Y-%m-%d %H:%M}",
            "session_filter": "open",
        }
        series = self._http.get_json(_TimeSalesResponse, "v1/markets/timesales", query).series
        return [row.to_bar(row.time) for row in _to_list(series and series.data)]

    def daily_bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        query = {"symbol": get_vendor_ticker("tradier", symbol), "interval": "daily"}
        query |= {"start": f"{start:%Y-%m-%d}", "end": f"{end:%Y-%m-%d}"}
        series = self._http.get_json(_HistoryResponse, "v1/markets/history", query).history
        return [row.to_bar(datetime.combine(row.session_date, time())) for row in _to_list(series and series.day)]

    def close(self) -> None:
        self._http.close()


def _to_list(rows: Any) -> list[Any]:
    """Return `rows` as a list. Tradier sends a single row as an object, and no rows as null."""
    return rows if isinstance(rows, list) else [rows] if rows else []
