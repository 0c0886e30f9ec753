"""The bar source for Massive, formerly Polygon."""

from collections.abc import Iterator
from datetime import date, datetime
from urllib.parse import quote

import msgspec

from ...stream.times import from_micros, to_micros
from .errors import VendorError
from .http import VendorHttpClient, require_token
from .source import Bar, BarSource, CorporateAction, get_vendor_ticker

# `limit` counts the underlying one-minute bars, not the aggregates returned.
_MAX_PAGE_QUERY = "sort=asc&limit=50000"
_MILLISECOND = 1000


class _Aggregate(msgspec.Struct, rename={"start": "t", "open": "o", "high": "h", "low": "l", "close": "c"}):
    """One bar of the aggregates endpoint. `start` is in epoch milliseconds."""

    start: int
    open: float | None = None
    high: float | None = None
    low: float | None = None
    close: float | None = None

    def to_bar(self) -> Bar:
        return Bar(from_micros(self.start * _MILLISECOND), self.open, self.high, self.low, self.close)


class _Split(msgspec.Struct):
    """One row of the splits endpoint."""

    execution_date: date
    split_from: float
    split_to: float


class _Dividend(msgspec.Struct):
    """One row of the dividends endpoint."""

    ex_dividend_date: date
    cash_amount: float = 0
    split_adjusted_cash_amount: float | None = None


class _Page[Row](msgspec.Struct):
    """One page of a paginated response."""

    results: list[Row] | None = None
    next_url: str | None = None
    error: str | None = None


class Massive(BarSource):
    """Fetches bars and corporate actions from Massive, with the key in `MASSIVE_API_KEY`."""

    history_days = 2 * 365
    requests_a_minute = 3000
    has_closing_bar = True
    is_split_adjusted = True
    corporate_action_request_count = 2

    def __init__(self, url: str = "https://api.massive.com") -> None:
        self._http = VendorHttpClient("Massive", url, require_token("MASSIVE_API_KEY"))
        self._partial_loads: dict[str, tuple[datetime, list[Bar]]] = {}

    def bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        # History can need more pages than the per-minute rate limit allows, so an interrupted load is resumed.
        load_start, loaded_bars = self._partial_loads.get(symbol, (start, []))
        if load_start > start:
            load_start, loaded_bars = start, []
        self._partial_loads[symbol] = load_start, loaded_bars
        rows = self._iter_aggregates(symbol, "5/minute", loaded_bars.pop().start if loaded_bars else start, end)
        loaded_bars += (row.to_bar() for row in rows)
        del self._partial_loads[symbol]
        return loaded_bars

    def daily_bars(self, symbol: str, start: datetime, end: datetime) -> list[Bar]:
        return [row.to_bar() for row in self._iter_aggregates(symbol, "1/day", start, end)]

    def corporate_actions(self, symbol: str, start: datetime, end: datetime) -> list[CorporateAction]:
        ticker = get_vendor_ticker("massive", symbol)
        if ":" in ticker:
            return []
        query = f"ticker={quote(ticker, safe='')}&limit=1000"
        splits = self._iter_paged_rows(_Split, f"stocks/v1/splits?{query}&execution_date.gte={start:%Y-%m-%d}")
        dividends = self._iter_paged_rows(
            _Dividend, f"stocks/v1/dividends?{query}&ex_dividend_date.gte={start:%Y-%m-%d}"
        )
        return [CorporateAction(row.execution_date, row.split_to / row.split_from) for row in splits] + [
            CorporateAction(row.ex_dividend_date, dividend=row.split_adjusted_cash_amount or row.cash_amount)
            for row in dividends
        ]

    def close(self) -> None:
        self._http.close()

    def _iter_aggregates(self, symbol: str, interval: str, start: datetime, end: datetime) -> Iterator[_Aggregate]:
        ticker = quote(get_vendor_ticker("massive", symbol), safe=":")
        start_ms, end_ms = (to_micros(time) // _MILLISECOND for time in (start, end))
        return self._iter_paged_rows(
            _Aggregate, f"v2/aggs/ticker/{ticker}/range/{interval}/{start_ms}/{end_ms}?{_MAX_PAGE_QUERY}"
        )

    def _iter_paged_rows[Row](self, row_type: type[Row], url: str | None) -> Iterator[Row]:
        visited_urls = set()
        while url:
            if url in visited_urls:
                raise VendorError("Massive's pagination links form a cycle")
            visited_urls.add(url)
            page = self._http.get_json(_Page[row_type], url)
            if page.error:
                raise VendorError(f"Massive answered: {self._http.sanitize_text(page.error)}")
            yield from page.results or ()
            url = page.next_url
