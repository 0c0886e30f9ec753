"""A Redis server with forecasts of simulated symbols, for the benchmarks of its readers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import services

from volstream import Engine
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.forecast_batch import ForecastBatch

DISTINCT_MARKET_COUNT = 50


@contextmanager
def start_redis_server() -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as directory,
        services.Redis(Path(directory), settings={"appendonly": "no"}) as server,
    ):
        yield server.url


@cache
def _simulate_forecasts(seed: int) -> ForecastBatch:
    return Engine().run(simulate_market(30, seed).batch)


def publish_bars(url: str, symbol_count: int, bars: slice) -> None:
    """Publish the records selected by `bars` for `symbol_count` symbols, named S0000, S0001 and so on."""
    batches = (_simulate_forecasts(index % DISTINCT_MARKET_COUNT) for index in range(symbol_count))
    with RedisStore(url) as store:
        store.publish_forecasts(
            ForecastBatch(f"S{index:04}", batch.settings, batch.rows[bars]) for index, batch in enumerate(batches)
        )
