"""Tests that `Client` values books in their base currency, and with the service's custom sessions."""

import numpy as np
import pytest
from support.pipeline import simulate_events

from volstream import Client, Engine, EngineSettings
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.pipelines.book_options import BookOptions
from volstream.portfolio import parse_state_symbol
from volstream.stream.schema.book import Position

SETTINGS = EngineSettings(calendar="XNYS", sessions={"XNYS": {"2010-01-11": "09:30-12:00"}})
POSITIONS = [Position("x", "A", 1e6), Position("y", "A", 1e6), Position("y", "B", -4e5)]


@pytest.fixture
def client(redis_url, namespace):
    """The last bar is in the shortened session."""
    symbols = ["A", "B", "EURUSD=X"]
    batches = [
        Engine(SETTINGS).run(simulate_events(symbol, 6, seed))[: 5 * 78 + 9] for seed, symbol in enumerate(symbols)
    ]
    books = BookOptions("EUR").create_books(SETTINGS)
    books.define(POSITIONS)
    books.add(batches)
    records = [record for batch in books.finish() for record in batch.take_last(1).records()]
    states = {symbol: books.save(name) for name in books.take_changed() if (symbol := parse_state_symbol(name))}
    with RedisStore(redis_url, namespace) as store, Client(redis_url, namespace) as client:
        store.publish_forecasts(batches)
        store.publish_books(records, instrument_states=states, sessions=SETTINGS.sessions)
        yield client


def test_what_if_equals_book_that_holds_the_trade(client):
    actual, expected = client.what_if("x", {"B": -4e5}, allow_stale=True), client.book("y", allow_stale=True)
    assert expected.exposures["EURUSD=X"] == pytest.approx(-6e5)
    for name in ("currency", "values", "exposures", "variance_to_close", "variance_1d", "variance_10d"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name)), name


def test_covariance_in_base_currency_gives_book_variance(client):
    values, covariance = np.array([1e6, -4e5]), client.covariance(["A", "B"], allow_stale=True, currency="EUR")
    assert values @ covariance @ values == pytest.approx(client.book("y", allow_stale=True).variance_1d)
