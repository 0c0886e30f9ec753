"""A client of the ORATS Data API. Rows keep ORATS's column names and units."""

import io
import logging
from collections.abc import Sequence
from datetime import date
from typing import Any

import msgspec
import pandas as pd

from ....stream.errors import SettingsError
from ....stream.symbols import find_market_index
from ..errors import NotFoundError, RateLimitedError, RefusedError, VendorError
from ..http import VendorHttpClient
from ..poller import Timer
from ..rate_limiter import RateLimiter, compute_backoff
from .rows import EXPIRY_COLUMNS, VOLATILITY_COLUMNS

log = logging.getLogger("volstream.orats")

TOKEN_VARIABLE = "ORATS_TOKEN"
MAX_TICKERS_PER_REQUEST = 10
MAX_REQUESTS_PER_MINUTE = 1000
_MAX_ATTEMPTS = 4
UNKNOWN_TIME_OF_DAY = pd.Timedelta(hours=23, minutes=59)

_KEY_COLUMNS = ["ticker", "tradeDate"]
_HV_30D_COLUMN = "orHv30d"
_CORES_COLUMNS = [
    *_KEY_COLUMNS,
    "updatedAt",
    "pxAtmIv",
    *(name for name in VOLATILITY_COLUMNS if name != _HV_30D_COLUMN),
]
_SUMMARIES_COLUMNS = [
    *_KEY_COLUMNS,
    "updatedAt",
    "stockPrice",
    *(name for name in VOLATILITY_COLUMNS if name.startswith("iv")),
]
SNAPSHOT_FIELDS = {"cores": _CORES_COLUMNS, "summaries": _SUMMARIES_COLUMNS, "live/summaries": _SUMMARIES_COLUMNS}


class _JsonResponse(msgspec.Struct):
    """The body of a JSON response."""

    data: list[dict[str, Any]]


def find_orats_ticker(symbol: str) -> str | None:
    """Return the ORATS ticker of `symbol`, or None for an index it lacks (its DAX is a fund, its CAC a bank)."""
    index = find_market_index(symbol)
    return index.orats if index else symbol.upper()


def require_orats_ticker(symbol: str) -> str:
    if ticker := find_orats_ticker(symbol):
        return ticker
    raise SettingsError(f"ORATS has no options data under the index {symbol}")


def batch_tickers(tickers: Sequence[str], batch_size: int = MAX_TICKERS_PER_REQUEST) -> list[Sequence[str]]:
    return [tickers[start_index : start_index + batch_size] for start_index in range(0, len(tickers), batch_size)]


class OratsClient:
    """`fetch_history` and `fetch_day` retry transient errors. The other methods leave retries to the poller."""

    def __init__(self, token: str, url: str | None = None, timer: Timer | None = None) -> None:
        self._http = VendorHttpClient("ORATS", url or "https://api.orats.io/datav2", token, token_parameter="token")
        self.timer = timer or Timer()
        self.rate_limiter = RateLimiter(MAX_REQUESTS_PER_MINUTE)

    def close(self) -> None:
        self._http.close()

    def fetch_history(self, ticker: str) -> pd.DataFrame:
        """Return the full daily history of `ticker`, oldest first. Raise `NotFoundError` if there is none."""
        rows = self._fetch_history_rows({"ticker": ticker})
        if rows.empty:
            raise NotFoundError(f"ORATS has no history of {ticker}; check the spelling")
        return rows

    def fetch_day(self, tickers: Sequence[str], day: date) -> pd.DataFrame:
        """Return the rows of `tickers` for `day`, empty on a holiday. Raise `NotFoundError` for an unknown ticker."""
        queries = [
            {"ticker": ",".join(ticker_batch), "tradeDate": day.isoformat()} for ticker_batch in batch_tickers(tickers)
        ]
        rows = pd.concat(map(self._fetch_history_rows, queries), ignore_index=True)
        if unknown_tickers := self.find_unknown_tickers(tickers, rows):
            raise NotFoundError(f"ORATS does not know {', '.join(unknown_tickers)}; check the spelling")
        return rows

    def fetch_snapshots(self, endpoint: str, tickers: Sequence[str]) -> pd.DataFrame:
        return self._fetch_columns(endpoint, {"ticker": ",".join(tickers)}, SNAPSHOT_FIELDS[endpoint])

    def fetch_expiries(self, is_live: bool, tickers: Sequence[str]) -> pd.DataFrame:
        """Return the at-the-money implied volatility of each expiry, as a decimal."""
        fields = ["ticker", *EXPIRY_COLUMNS]
        query = {"ticker": ",".join(tickers), "fields": ",".join(fields)}
        return self._fetch_table("live/monies/implied" if is_live else "monies/implied", query).reindex(columns=fields)

    def fetch_past_earnings(self, ticker: str) -> pd.DataFrame:
        return self._fetch_earnings("hist/earnings", ticker, {"earnDate": "date", "anncTod": "time"})

    def fetch_next_earnings(self, ticker: str) -> pd.DataFrame:
        """Return the next report. Most plans omit its `date`, and give only the whole `weeks` until it."""
        return self._fetch_earnings("cores", ticker, {"nextErn": "date", "nextErnTod": "time", "wksNextErn": "weeks"})

    def _fetch_earnings(self, path: str, ticker: str, names: dict[str, str]) -> pd.DataFrame:
        """Return the columns `names`, renamed. `date` is NaT for 0000-00-00, and `time` is a New York time of day."""
        rows = self._fetch_table(path, {"ticker": ticker, "fields": ",".join(["ticker", *names])})
        table: Any = rows.reindex(columns=list(names)).rename(columns=names)
        hhmm: Any = pd.to_numeric(table["time"], errors="coerce")
        minutes = (hhmm // 100 * 60 + hhmm % 100).fillna(UNKNOWN_TIME_OF_DAY.seconds // 60)
        return table.assign(
            date=pd.to_datetime(table["date"], format="%Y-%m-%d", errors="coerce"),
            time=pd.to_timedelta(minutes, unit="min"),
        )

    def find_unknown_tickers(self, tickers: Sequence[str], rows: pd.DataFrame) -> list[str]:
        """Return the `tickers` missing from `rows` that ORATS does not list. A 404 alone may also mean a holiday."""
        missing = sorted(set(tickers) - set(rows["ticker"]))
        return [ticker for ticker in missing if self._fetch_table("tickers", {"ticker": ticker}).empty]

    def _fetch_history_rows(self, query: dict[str, str]) -> pd.DataFrame:
        rows = self._fetch_with_retries("hist/cores.csv", query, _CORES_COLUMNS)
        if not rows.empty:
            rows = rows.merge(self._fetch_hv_30d(query), on=_KEY_COLUMNS, how="left")
        return rows.sort_values(_KEY_COLUMNS, ignore_index=True)

    def _fetch_hv_30d(self, query: dict[str, str]) -> pd.DataFrame:
        """Fetch the 30-day historical volatility, which `hist/cores` lacks. On failure, return an empty frame."""
        fields = [*_KEY_COLUMNS, _HV_30D_COLUMN]
        try:
            return self._fetch_with_retries("hist/hvs.csv", query, fields)
        except VendorError as error:
            log.warning("%s: continuing without %s: %s", query["ticker"], _HV_30D_COLUMN, error)
            return pd.DataFrame(columns=fields)

    def _fetch_with_retries(self, path: str, query: dict[str, str], fields: list[str]) -> pd.DataFrame:
        failure_count = 0
        while True:
            self.timer.sleep_until(self.rate_limiter.get_next_request_time())
            self.rate_limiter.record_requests(self.timer.get_time())
            try:
                rows = self._fetch_columns(path, query, fields)
            except VendorError as error:
                failure_count += 1
                if isinstance(error, RefusedError) or failure_count == _MAX_ATTEMPTS:
                    raise
                log.warning("%s: %s; trying again", query["ticker"], error)
                if isinstance(error, RateLimitedError):
                    self.rate_limiter.record_rate_limit(self.timer.get_time(), error)
                self.timer.sleep_until(self.timer.get_time() + compute_backoff(failure_count))
            else:
                self.rate_limiter.record_success()
                return rows

    def _fetch_columns(self, path: str, query: dict[str, str], fields: list[str]) -> pd.DataFrame:
        rows = self._fetch_table(path, {**query, "fields": ",".join(fields)})
        if len(rows.columns) and not set(_KEY_COLUMNS) <= set(rows.columns):
            raise self._http.make_decode_error("it has no ticker and tradeDate")
        return rows.reindex(columns=fields).drop_duplicates(_KEY_COLUMNS, keep="last")

    def _fetch_table(self, path: str, query: dict[str, str]) -> pd.DataFrame:
        try:
            return _parse_table(self._http.get_bytes(path, query))
        except NotFoundError, pd.errors.EmptyDataError:
            return pd.DataFrame()
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            detail = str(error)
        raise self._http.make_decode_error(detail)


def _parse_table(body: bytes) -> pd.DataFrame:
    if body.startswith(b"{"):
        return pd.DataFrame(msgspec.json.decode(body, type=_JsonResponse).data)
    # "NA" is a valid ticker, so the default NA values are disabled.
    return pd.read_csv(io.BytesIO(body), keep_default_na=False, na_values=["", "null", "NaN"])
