"""Reads forecasts and books from Redis. Only `what_if` and `covariance` import numpy or numba."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from time import monotonic, sleep
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import msgspec

from ...stream.currencies import MINOR_UNITS, infer_currency, parse_currency_pair
from ...stream.errors import SettingsError, UnknownSymbolError
from ...stream.namespace import DEFAULT_NAMESPACE, DEFAULT_REDIS_URL
from ...stream.schema.book import BOOK_SCHEMA_VERSION, Book, decode_book, validate_currency
from ...stream.schema.forecast import FORECAST_SCHEMA_VERSION, Forecast, decode_forecast
from ...stream.schema.outlook import Outlook, decode_outlook
from ...stream.schema.projection import Projection, UpcomingEvent, get_upcoming_announcements, project
from ...stream.symbols import canonicalize_symbol
from ...stream.times import to_micros
from ..sinks.redis.connection import RedisConnection
from ..sinks.redis.schema import Heartbeat, NamespaceKeys
from .errors import HistoryGapError as HistoryGapError
from .errors import RecordFormatError as RecordFormatError
from .errors import StaleBookError, StaleForecastError, UnknownBookError
from .reader import RedisRecordReader, UnreadableHandler

if TYPE_CHECKING:
    import pandas as pd

    from ...portfolio import Books

# After a history is loaded, the constituent states are saved shortly after the book records are published.
_STATE_SAVE_TIMEOUT_SECONDS = 3.0


class ForecastChanges(NamedTuple):
    """The result of `Client.changes`: the changed records, and the `cursor` for the next call."""

    forecasts: list[Forecast]
    cursor: int


class BookChanges(NamedTuple):
    """The result of `Client.book_changes`: the changed records, and the `cursor` for the next call."""

    books: list[Book]
    cursor: int


class Client:
    """Reads the forecasts and books that workers publish to the Redis at `url`, under `namespace`.

    A client is thread-safe, and is a context manager that closes its connections. Well-known indices are also found
    under their vendor aliases, such as `^GSPC` for `SPX`.
    """

    def __init__(self, url: str = DEFAULT_REDIS_URL, namespace: str = DEFAULT_NAMESPACE) -> None:
        self._keys = NamespaceKeys(namespace)
        self._connection = RedisConnection(url)
        self._forecasts = RedisRecordReader(
            self._connection, self._keys.forecasts, decode_forecast, FORECAST_SCHEMA_VERSION
        )
        self._books = RedisRecordReader(self._connection, self._keys.books, decode_book, BOOK_SCHEMA_VERSION)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def get(self, symbol: str, allow_stale: bool = False) -> Forecast:
        """Return the latest forecast of `symbol`.

        Raises `UnknownSymbolError` if there is none, and `StaleForecastError` if its `valid_until` has passed, unless
        `allow_stale` is set.
        """
        return self.get_many([symbol], allow_stale)[symbol]

    def get_many(
        self,
        symbols: Iterable[str],
        allow_stale: bool = False,
        *,
        skip_unknown: bool = False,
        on_unreadable: UnreadableHandler = None,
    ) -> dict[str, Forecast]:
        """Return the latest forecasts of `symbols`, keyed as requested. Raises like `get` for any one of them.

        `skip_unknown` omits symbols that have no forecast. If given, `on_unreadable(symbol, cause)` is called for each
        record that cannot be decoded, instead of raising `RecordFormatError`.
        """
        symbols = _to_list(symbols)
        records = self._forecasts.read_latest(symbols, on_unreadable)
        canonical_symbols = {symbol: canonicalize_symbol(symbol) for symbol in symbols if symbol not in records}
        canonical_records = self._forecasts.read_latest(
            [canonical for symbol, canonical in canonical_symbols.items() if canonical != symbol], on_unreadable
        )
        records |= {
            symbol: canonical_records[canonical]
            for symbol, canonical in canonical_symbols.items()
            if canonical in canonical_records
        }
        if not skip_unknown and (unknown := [symbol for symbol in symbols if symbol not in records]):
            raise UnknownSymbolError(self._format_missing_message("forecast for", unknown))
        if not allow_stale and (stale := _find_first_stale(records.values())):
            raise StaleForecastError(stale)
        return {symbol: records[symbol] for symbol in symbols if symbol in records}

    def symbols(self) -> list[str]:
        """Return the sorted symbols that have a forecast."""
        return self._forecasts.list_names()

    def history(self, symbol: str, count: int | None = None) -> list[Forecast]:
        """Return the last `count` forecasts of `symbol`, or all that Redis retains, oldest first."""
        return self._forecasts.read_history(self.get(symbol, allow_stale=True).symbol, count)

    def follow(self, symbols: str | Iterable[str], after: datetime | None = None) -> Iterator[Forecast]:
        """Yield every forecast of `symbols` whose bar ends after `after`, blocking indefinitely for new ones.

        `after` must be timezone-aware, and defaults to each symbol's latest record. Each symbol's records are in time
        order. To resume after an error or a restart, pass the last `time` received. Raises `HistoryGapError` if the
        history no longer holds that record, since bars may have been lost.
        """
        if after is not None and after.tzinfo is None:
            raise SettingsError("after needs a time zone")
        symbols = _to_list(symbols)
        latest = self.get_many(symbols, allow_stale=True, skip_unknown=True)
        after_times_ms = {}
        for symbol in symbols:
            forecast = latest.get(symbol)
            start = after or (forecast.time if forecast else None)
            for alias in [forecast.symbol] if forecast else [symbol, canonicalize_symbol(symbol)]:
                after_times_ms[alias] = max(to_micros(start), 0) // 1000 if start else 0
        return self._forecasts.follow_histories(after_times_ms)

    def changes(self, cursor: int = 0, *, on_unreadable: UnreadableHandler = None) -> ForecastChanges:
        """Return the latest forecasts that changed since the call that returned `cursor`, or by default all."""
        return ForecastChanges(*self._forecasts.read_changes(cursor, on_unreadable))

    def until(self, symbol: str, time: datetime | date, allow_stale: bool = False) -> Projection:
        """Project variance, volatility and VaR from the latest bar to `time`, at most 63 days ahead.

        A `date` means that day's close. Raises like `get`.
        """
        return project(*self._read_forecast_and_outlook(symbol, allow_stale), time)

    def announcements(self, symbol: str) -> list[UpcomingEvent]:
        """Return the announcements after the latest forecast of `symbol`, each with its expected added variance."""
        return get_upcoming_announcements(*self._read_forecast_and_outlook(symbol, allow_stale=True))

    def outlook(self, symbol: str) -> Outlook:
        """Return the upcoming sessions and announcements of `symbol`, and its volatility cone of the last year."""
        return self._read_forecast_and_outlook(symbol, allow_stale=True)[1]

    def get_outlooks(self, symbols: Iterable[str]) -> dict[str, Outlook]:
        """Return the outlooks of `symbols`, omitting missing and undecodable ones. Aliases are not resolved."""
        outlooks = {}
        for symbol, value in self._forecasts.read_auxiliary_values(_to_list(symbols)).items():
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                outlooks[symbol] = decode_outlook(value)
        return outlooks

    def book(self, name: str, allow_stale: bool = False) -> Book:
        """Return the latest record of the book `name`.

        Raises `UnknownBookError` if there is none, and `StaleBookError` if its `valid_until` has passed, unless
        `allow_stale` is set.
        """
        return self.get_books([name], allow_stale)[name]

    def get_books(
        self,
        names: Iterable[str],
        allow_stale: bool = False,
        *,
        skip_unknown: bool = False,
        on_unreadable: UnreadableHandler = None,
    ) -> dict[str, Book]:
        """Return the latest records of the books in `names`. The options are those of `get_many`."""
        names = _to_list(names)
        records = self._books.read_latest(names, on_unreadable)
        if not skip_unknown and (unknown := [name for name in names if name not in records]):
            raise UnknownBookError(self._format_missing_message("book", unknown))
        if not allow_stale and (stale := _find_first_stale(records.values())):
            raise StaleBookError(stale)
        return records

    def books(self) -> list[str]:
        """Return the sorted names of the books that have a record."""
        return self._books.list_names()

    def book_history(self, name: str, count: int | None = None) -> list[Book]:
        """Return the last `count` records of the book `name`, or all that Redis retains, oldest first."""
        return self._books.read_history(self.book(name, allow_stale=True).book, count)

    def book_changes(self, cursor: int = 0, *, on_unreadable: UnreadableHandler = None) -> BookChanges:
        """Return the latest book records that changed since the call that returned `cursor`, or by default all."""
        return BookChanges(*self._books.read_changes(cursor, on_unreadable))

    def what_if(self, name: str, trades: Mapping[str, float], allow_stale: bool = False) -> Book:
        """Return the record that the book `name` would have after `trades`, without modifying the book.

        `trades` maps each symbol to a signed value in the book's currency: `{"SPX": -2_000_000}` is a sale.
        """
        book = self.book(name, allow_stale)
        held_symbols = [symbol for symbol, exposure in (book.values | book.exposures).items() if exposure]
        symbols = [*held_symbols, *trades]
        rate_symbols = self._list_rate_symbols(symbols, book.currency) if book.currency else []
        books = self._load_constituents(
            [*book.values, *symbols, *rate_symbols], list(trades), allow_stale, book.currency
        )
        return books.evaluate_what_if(book, trades)

    def covariance(
        self,
        symbols: Iterable[str],
        horizon: str = "1d",
        allow_stale: bool = False,
        *,
        shrink: bool = True,
        currency: str | None = None,
    ) -> pd.DataFrame:
        """Return the covariance of the log returns of `symbols` over `horizon` ("1d" or "10d"), as `Books` does.

        With `currency`, such as a book's, the returns are in that currency, and so include the exchange rates' returns.
        """
        import pandas as pd

        symbols, exponents = _to_list(symbols), []
        if currency:
            exponents = self._find_rate_exponents(symbols, validate_currency(currency), allow_stale)
        factors = list(dict.fromkeys([*symbols, *(rate for row in exponents for rate in row)]))
        matrix = self._load_constituents(factors, factors, allow_stale).covariance(factors, horizon, shrink=shrink)
        factor_covariance = pd.DataFrame(matrix, pd.Index(factors), pd.Index(factors))
        if not currency:
            return factor_covariance.loc[symbols, symbols]
        rows = [row | {symbol: row.get(symbol, 0) + 1} for symbol, row in zip(symbols, exponents, strict=True)]
        loadings = pd.DataFrame(rows, pd.Index(symbols), pd.Index(factors), dtype=float).fillna(0.0)
        return pd.DataFrame(loadings @ factor_covariance @ loadings.T)

    def list_workers(self) -> list[Heartbeat]:
        """Return the heartbeats that forecast workers sent in the last 15 seconds, one per worker."""
        return list(self._forecasts.read_heartbeats())

    def list_book_workers(self) -> list[Heartbeat]:
        """Return the heartbeats that `volstream books` processes sent in the last 15 seconds, one per process."""
        return list(self._books.read_heartbeats())

    def list_namespaces(self) -> list[str]:
        """Return the namespaces in this Redis that hold forecasts."""
        suffix = self._keys.forecasts.changes.removeprefix(self._keys.namespace)
        with self._connection.borrow_client() as redis:
            keys = set(redis.scan_iter(f"*{suffix}", count=10_000, _type="zset"))
        return sorted(key.decode(errors="replace").removesuffix(suffix) for key in keys)

    def _read_forecast_and_outlook(self, symbol: str, allow_stale: bool) -> tuple[Forecast, Outlook]:
        forecast = self.get(symbol, allow_stale)
        if not (outlook := self.get_outlooks(forecast.symbol).get(forecast.symbol)):
            raise UnknownSymbolError(
                f"{self._format_missing_message('outlook for', [symbol])}; it comes with the next bar"
            )
        # Both are written atomically, so a newer outlook implies a newer forecast.
        is_current = outlook.revision == forecast.outlook_revision
        return forecast if is_current else self.get(symbol, allow_stale), outlook

    def _list_rate_symbols(self, symbols: list[str], base_currency: str) -> list[str]:
        """Return the exchange rates in the namespace that may convert `symbols` to `base_currency`."""
        records = self.get_many(symbols, True, skip_unknown=True).values()
        codes = [base_currency, "USD", *(infer_currency(record.symbol, record.calendar) or "" for record in records)]
        currencies = {MINOR_UNITS.get(code, code) for code in codes}
        return [name for name in self.symbols() if (pair := parse_currency_pair(name)) and currencies.issuperset(pair)]

    def _find_rate_exponents(self, symbols: list[str], currency: str, allow_stale: bool) -> list[dict[str, int]]:
        """Return, for each symbol, the exponent of each exchange rate that converts its prices to `currency`."""
        from ...portfolio.instruments import find_conversion

        rate_symbols = sorted(self._list_rate_symbols(symbols, currency), reverse=True)
        symbols_by_pair = {pair: name for name in rate_symbols if (pair := parse_currency_pair(name))}
        records = self.get_many(symbols, allow_stale)
        codes = (infer_currency(records[name].symbol, records[name].calendar) or currency for name in symbols)
        return [dict(find_conversion(code, currency, symbols_by_pair).legs) for code in codes]

    def _load_constituents(
        self, symbols: list[str], required_symbols: list[str], allow_stale: bool, base_currency: str | None = None
    ) -> Books:
        """Restore the saved constituent states of `symbols`, and update them from the forecast histories.

        Raises like `get` for `required_symbols`. Waits up to `_STATE_SAVE_TIMEOUT_SECONDS` for states that the history
        does not connect to.
        """
        from ...portfolio import Books
        from ...stream.settings import EngineSettings

        self.get_many(required_symbols, allow_stale)
        with self._connection.borrow_client() as redis:
            settings = EngineSettings(
                sessions=msgspec.json.decode(cast(bytes, redis.get(self._keys.book_sessions)) or b"{}")
            )
        symbols = list(dict.fromkeys(symbols))
        stored_symbols = [record.symbol for record in self.get_many(symbols, True, skip_unknown=True).values()]
        deadline = monotonic() + _STATE_SAVE_TIMEOUT_SECONDS
        while True:
            books = Books(base_currency=base_currency, calendars=settings.get_calendar_by_name)
            for state in self._books.read_auxiliary_values(list(map(canonicalize_symbol, symbols))).values():
                books.restore(state)
            records = self._forecasts.read_histories_since(
                {symbol: books.get_latest_time(symbol) // 1000 for symbol in stored_symbols}
            )
            contiguous = {
                record.symbol for record in records if to_micros(record.time) == books.get_latest_time(record.symbol)
            }
            if not (outdated := sorted({record.symbol for record in records} - contiguous)):
                books.add_records(records)
                return books
            if monotonic() > deadline:
                message = self._format_missing_message("recent correlations of", outdated)
                raise UnknownSymbolError(f"{message}; `volstream books` and `live --books` write them")
            sleep(_STATE_SAVE_TIMEOUT_SECONDS / 20)

    def _format_missing_message(self, description: str, names: list[str]) -> str:
        return f"no {description} {', '.join(names[:10])} in the namespace {self._keys.namespace}"


def _to_list(symbols: str | Iterable[str]) -> list[str]:
    return [symbols] if isinstance(symbols, str) else list(symbols)


def _find_first_stale[RecordT: (Forecast, Book)](records: Iterable[RecordT]) -> RecordT | None:
    now = datetime.now(UTC)
    return next((record for record in records if record.valid_until < now), None)
