import subprocess
import sys

import numpy as np
import pytest
from support.book_runs import BARS_PER_DAY, flatten_records, replay_books, simulate_three_stocks

from volstream import Client
from volstream.consumers import client as client_module
from volstream.consumers.client import RecordFormatError, StaleBookError, UnknownBookError, UnknownSymbolError
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.portfolio import Books
from volstream.stream.schema.book import Position

PAIR = [Position("x", "A", 1e6, limit=5e4), Position("x", "B", -5e5)]
END = 29 * BARS_PER_DAY + 20


@pytest.fixture
def store(redis_url, namespace):
    """Members were saved three bars before the last record."""
    books = Books(PAIR)
    with RedisStore(redis_url, namespace) as store:
        for bars in (slice(END - 3), slice(END - 3, END)):
            batches = [batch[bars] for batch in simulate_three_stocks().values()]
            store.publish_forecasts(batches)
            books.add(batches)
            records = flatten_records(books.publish())[-10:]
            store.publish_books(
                records, instrument_states={} if bars.start else {s: books.save(f"member:{s}") for s in "ABC"}
            )
        yield store


@pytest.fixture
def client(store, redis_url, namespace):
    with Client(redis_url, namespace) as client:
        yield client


def test_books_and_their_history(client):
    expected = replay_books(PAIR, simulate_three_stocks())[END - 5 : END]
    assert client.books() == ["x"]
    assert client.book_history("x", 5) == expected
    changed, cursor = client.book_changes()
    assert changed == [client.book("x", allow_stale=True)] == expected[-1:]
    assert client.book_changes(cursor) == ([], cursor)
    with pytest.raises(StaleBookError, match="the book x is stale"):
        client.book("x")
    with pytest.raises(UnknownBookError):
        client.book("y")


def test_what_if_gives_the_record_that_the_trade_would(client):
    assert client.what_if("x", {}, allow_stale=True) == client.book("x", allow_stale=True)
    supposed = client.what_if("x", {"A": -2e5, "C": 3e5}, allow_stale=True)
    time = supposed.time
    traded = replay_books(
        [*PAIR, Position("x", "A", 8e5, time=time), Position("x", "C", 3e5, time=time)],
        simulate_three_stocks(),
    )
    for name in (
        "values",
        "contributions",
        "shortfall_975_10d",
        "limit_used",
        "profit_today",
        "exception_days",
    ):
        assert getattr(supposed, name) == pytest.approx(getattr(traded[END - 1], name), rel=1e-12)
    assert client.what_if("x", {"A": -1e6, "B": 5e5}, allow_stale=True).value_at_risk_99_1d == 0
    with pytest.raises(UnknownSymbolError, match="TYPO"):
        client.what_if("x", {"TYPO": 1}, allow_stale=True)


def test_the_covariance_gives_the_books_variance(client):
    covariance, values = client.covariance(["B", "C", "A"], allow_stale=True), np.array([-5e5, 0, 1e6])
    assert values @ covariance @ values == pytest.approx(client.book("x", allow_stale=True).variance_1d)
    assert covariance.loc["C", "C"] == pytest.approx(client.get("C", allow_stale=True).variance_1d)


def test_client_raises_if_correlations_were_never_saved(client, store, monkeypatch):
    monkeypatch.setattr(client_module, "_STATE_SAVE_TIMEOUT_SECONDS", 0.0)
    with store.connection.borrow_client() as redis:
        redis.delete(store.keys.books.auxiliary + "C")
    with pytest.raises(UnknownSymbolError, match="correlations of C"):
        client.covariance(["A", "C"], allow_stale=True)


def test_a_record_that_cannot_be_read_is_named_and_a_deleted_one_is_gone(client, store, namespace):
    with store.connection.borrow_client() as redis:
        redis.set(store.keys.forecasts.latest + "A", "{")
        redis.delete(store.keys.forecasts.latest + "B")
        assert client.symbols() == ["A", "C"]
        redis.lpush(store.keys.forecasts.latest + "B", "list")
    with pytest.raises(RecordFormatError, match="record of B"):
        client.get("B")
    skipped = {}
    assert [record.symbol for record in client.changes(on_unreadable=skipped.__setitem__).forecasts] == ["C"]
    assert set(skipped) == {"A", "B"}
    assert namespace in client.list_namespaces()


def test_reading_a_book_needs_no_numpy(store, redis_url, namespace):
    code = f"import sys, volstream; volstream.Client({redis_url!r}, {namespace!r}).book('x', True)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'numpy' not in sys.modules"], check=True)
