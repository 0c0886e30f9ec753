"""Reads the latest records from Redis or the archive, and reports those that are stale, missing or unreadable."""

from collections.abc import Callable, Mapping
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..stream.errors import VolstreamError
from ..stream.schema.forecast import Forecast
from ..stream.symbols import canonicalize_symbol

if TYPE_CHECKING:
    from ..stream.schema.outlook import Outlook
    from ..stream.schema.projection import Projection
    from .client import Client


class QueryResult(NamedTuple):
    """The requested `names`, the `records` found, and the decoding `errors`, both by name."""

    record_kind: str
    names: list[str]
    records: Mapping[str, Any]
    errors: dict[str, str]

    def list_stale(self, now: datetime) -> list[str]:
        return [name for name, record in self.records.items() if record.valid_until < now]

    def list_missing(self) -> list[str]:
        return [name for name in self.names if name not in self.records and name not in self.errors]


def query_forecasts(client: Client, symbols: list[str]) -> QueryResult:
    """Read the latest forecasts of `symbols`, or of all symbols if it is empty."""
    symbols = symbols or client.symbols()
    errors: dict[str, str] = {}
    records = client.get_many(symbols, allow_stale=True, skip_unknown=True, on_unreadable=errors.__setitem__)
    return QueryResult("forecast", symbols, records, errors)


def query_books(client: Client, names: list[str]) -> QueryResult:
    """Read the latest records of the books in `names`, or of all books if it holds "*"."""
    names = client.books() if "*" in names else names
    errors: dict[str, str] = {}
    records = client.get_books(names, allow_stale=True, skip_unknown=True, on_unreadable=errors.__setitem__)
    return QueryResult("book record", names, records, errors)


def query_archive(
    directory: Path, namespace: str, symbols: list[str], as_of: datetime
) -> tuple[QueryResult, dict[str, datetime]]:
    """Read the forecasts that were current at `as_of`, and the publish time of each."""
    from .sinks.archive.reader import read_forecasts_as_of

    archived = read_forecasts_as_of(directory, namespace, symbols, as_of)
    if aliases := {canonicalize_symbol(symbol) for symbol in symbols if symbol not in archived} - set(symbols):
        archived |= read_forecasts_as_of(directory, namespace, aliases, as_of)
    forecasts, publish_times = {}, {}
    for symbol in symbols:
        if record := archived.get(symbol) or archived.get(canonicalize_symbol(symbol)):
            forecasts[symbol] = record.forecast
            publish_times[symbol] = record.publish_time
    return QueryResult("forecast", symbols, forecasts, {}), publish_times


def project_forecasts(
    client: Client, forecasts: list[Forecast], get_end: Callable[[Outlook, datetime], datetime | date], now: datetime
) -> list[tuple[Forecast, Projection]]:
    """Project each forecast to the end that `get_end` computes from its outlook and the current time."""
    from ..stream.schema.projection import project

    outlooks = client.get_outlooks([forecast.symbol for forecast in forecasts])
    projections = []
    for forecast in forecasts:
        if not (outlook := outlooks.get(forecast.symbol)):
            raise VolstreamError(f"{forecast.symbol} has no outlook yet; a worker of 0.2 writes one with its next bar")
        # For a stale record, "tomorrow" is relative to the record's date, not to `now`.
        end = get_end(outlook, min(now, forecast.valid_until))
        projections.append((forecast, project(forecast, outlook, end)))
    return projections
