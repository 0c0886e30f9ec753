"""Polls Redis for the latest forecasts and their feed states, across connection losses."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from time import monotonic, sleep
from typing import NamedTuple

from ...stream.schema.forecast import Forecast
from ..diagnostics import FeedState, LastSeenRecord, update_last_seen
from ..sinks.redis.connection import RedisUnavailableError
from . import Client

_POLL_INTERVAL_SECONDS = 0.5


class ForecastPoll(NamedTuple):
    """The result of one poll. `problem` describes a lost connection or unavailable records, and is otherwise empty."""

    now: datetime
    rows: list[tuple[Forecast, FeedState]]
    problem: str


def poll_forecasts(client: Client, symbols: Sequence[str]) -> Iterator[ForecastPoll]:
    """Poll the forecasts of `symbols`, or of all symbols if it is empty, every `_POLL_INTERVAL_SECONDS`."""
    latest: dict[str, Forecast] = {}
    last_seen: dict[str, LastSeenRecord] = {}
    unreadable: dict[str, str] = {}
    cursor, has_writer = 0, False
    while True:
        try:
            has_writer = bool(client.list_workers())
            if symbols:
                unreadable.clear()
                latest = client.get_many(
                    symbols, allow_stale=True, skip_unknown=True, on_unreadable=unreadable.__setitem__
                )
            else:
                changed, cursor = client.changes(cursor, on_unreadable=unreadable.__setitem__)
                for forecast in changed:
                    latest[forecast.symbol] = forecast
                    unreadable.pop(forecast.symbol, None)
                latest = {name: latest[name] for name in client.symbols() if name in latest and name not in unreadable}
            missing = [symbol for symbol in symbols if symbol not in latest and symbol not in unreadable]
            symbols_by_problem = {"no forecast for": missing, "cannot read the record of": unreadable}
            problem = "; ".join(
                f"{description} {', '.join(names)}" for description, names in symbols_by_problem.items() if names
            )
        except RedisUnavailableError as error:
            cursor, problem = 0, f"CONNECTION LOST, the numbers are frozen: {error}"
        now, monotonic_seconds = datetime.now(UTC), monotonic()
        last_seen = {
            symbol: update_last_seen(forecast, last_seen.get(symbol), now, monotonic_seconds)
            for symbol, forecast in latest.items()
        }
        yield ForecastPoll(
            now,
            [
                (latest[name], entry.get_feed_state(now, monotonic_seconds, has_writer))
                for name, entry in last_seen.items()
            ],
            problem,
        )
        sleep(_POLL_INTERVAL_SECONDS)
