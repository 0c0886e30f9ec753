"""Point-in-time queries: reconstructs from the archive what readers of Redis saw at a past time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ....stream.schema.forecast import Forecast
from .codec import FORECAST_CODEC
from .journal import JOURNAL_DIRECTORY, ArchiveError, list_journals
from .parquet import list_files_by_day, read_parquet_file

MAX_OUTAGE_DURATION = timedelta(days=31)


class ArchivedForecast(NamedTuple):
    """An archived forecast, and when it was written to Redis."""

    forecast: Forecast
    publish_time: datetime


def read_forecasts_as_of(
    directory: Path, namespace: str, symbols: Iterable[str], as_of: datetime
) -> dict[str, ArchivedForecast]:
    """Return each symbol's forecast that Redis held at `as_of`, which must be timezone-aware.

    For history loaded later, the result is the last bar that ended by `as_of`, as first published, and its
    `publish_time` is after `as_of`. Symbols with no bar by then are omitted.
    """
    if not (directory / namespace).is_dir():
        raise ArchiveError(f"{directory} holds no archive of the namespace {namespace}")
    as_of, pending_symbols = as_of.astimezone(UTC), set(symbols)
    best: dict[str, ArchivedForecast] = {}

    def update_best(records: pa.Table) -> None:
        for candidate in _find_candidates(records, pending_symbols, as_of):
            symbol = candidate.forecast.symbol
            best[symbol] = max(
                best.get(symbol, candidate), candidate, key=lambda archived: _compute_sort_key(archived, as_of)
            )

    # Read journals first: a merge writes Parquet before it removes them, so a concurrent merge hides no record.
    for path in list_journals(directory / namespace / JOURNAL_DIRECTORY):
        with suppress(FileNotFoundError):
            update_best(FORECAST_CODEC.read_journal_table(path))
    for day, paths in sorted(list_files_by_day(directory / namespace).items(), reverse=True):
        pending_symbols -= {
            symbol
            for symbol, (forecast, publish_time) in best.items()
            if day < forecast.time.date() and (publish_time <= as_of or day < as_of.date() - MAX_OUTAGE_DURATION)
        }
        for path in paths if pending_symbols and day <= as_of.date() else ():
            if pending_symbols.intersection(read_parquet_file(path, ["symbol"])["symbol"].unique().to_pylist()):
                update_best(read_parquet_file(path))
    return best


def _find_candidates(records: pa.Table, symbols: set[str], as_of: datetime) -> Iterator[ArchivedForecast]:
    """Yield the records of each symbol's last bar that ended by `as_of`, and of its last bar published by then."""
    ended = records.filter(pc.field("symbol").isin(symbols) & (pc.field("time") <= as_of))
    for table in (ended, ended.filter(pc.field("published") <= as_of)):
        last_times = table.group_by("symbol").aggregate([("time", "max")])
        for row in table.join(last_times, ["symbol", "time"], ["symbol", "time_max"], "left semi").to_pylist():
            # A column that a later release added is null in older rows, and takes the field's default.
            fields = {name: value for name, value in row.items() if value is not None}
            yield ArchivedForecast(msgspec.convert({"reason": None} | fields, Forecast), row["published"])


def _compute_sort_key(candidate: ArchivedForecast, as_of: datetime) -> tuple[bool, datetime, int, float]:
    """Rank by publication before `as_of`, then bar time, then generation if so published, then earliest publication."""
    was_published = candidate.publish_time <= as_of
    return (
        was_published,
        candidate.forecast.time,
        candidate.forecast.generation * was_published,
        -candidate.publish_time.timestamp(),
    )
