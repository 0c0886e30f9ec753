"""Tests `RedisStore` fencing and ordering, and `Client`, on a real Redis without Kafka."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from itertools import islice

import pytest
import redis
import services
from support.pipeline import simulate_events

from volstream import Client, Engine
from volstream.consumers.client import HistoryGapError, RecordFormatError, StaleForecastError, UnknownSymbolError
from volstream.consumers.sinks.redis import store as store_module
from volstream.consumers.sinks.redis.connection import RedisPermanentError, RedisUnavailableError
from volstream.consumers.sinks.redis.encoding import encode_forecast_batches
from volstream.consumers.sinks.redis.schema import Heartbeat
from volstream.consumers.sinks.redis.store import RedisStore, RedisWrite, WriteStatus, parse_history_length
from volstream.stream.errors import SettingsError
from volstream.stream.schema.forecast_batch import ForecastBatch


@pytest.fixture(scope="module")
def forecasts():
    return Engine().run(simulate_events("SPX", days=10))


@pytest.fixture
def store(redis_url, namespace):
    with RedisStore(redis_url, namespace) as store:
        yield store


@pytest.fixture
def client(redis_url, namespace):
    with Client(redis_url, namespace) as client:
        yield client


@pytest.fixture
def redis_client(redis_url):
    with redis.Redis.from_url(redis_url) as redis_client:
        yield redis_client


def copy_with(batch, symbol=None, **fields):
    rows = batch.rows.copy()
    for name, value in fields.items():
        rows[name] = value
    return ForecastBatch(symbol or batch.symbol, batch.settings, rows, batch.calendar)


@pytest.mark.parametrize("history_length", [1, 100, 600, None])
def test_history_holds_last_records_despite_duplicate_writes(redis_url, namespace, client, forecasts, history_length):
    with RedisStore(redis_url, namespace, history_length) as store:
        for chunk in (forecasts[:5], forecasts[:0], forecasts, forecasts[300:400], forecasts):
            store.publish_forecasts([chunk[:3], chunk[3:700], chunk[700:]])
    assert client.history("SPX") == forecasts.to_forecasts()[-(history_length or len(forecasts)) :]
    assert client.history("SPX", 1) == [client.get("SPX", allow_stale=True)] == forecasts[-1:].to_forecasts()


def test_older_generation_is_rejected(store, client, forecasts):
    newer = copy_with(forecasts[:10], generation=1)
    store.publish_forecasts([forecasts[:10], newer, forecasts])
    assert client.history("SPX") == newer.to_forecasts()
    assert client.get("SPX", allow_stale=True).generation == 1


def test_only_next_write_of_current_owner_is_applied(store, redis_client):
    key = f"{store.keys.forecasts.partition}0"
    redis_client.hset(key, mapping={"owner": "new", "step": 0})

    def apply_write(fencing_token, sequence_number, resume_offset):
        [status] = store.apply_writes(
            store.keys.forecasts, [RedisWrite(0, fencing_token, sequence_number, {"resume": resume_offset})]
        )
        return status != WriteStatus.FENCED, redis_client.hget(key, "resume")

    assert apply_write("new", 1, 10) == (True, b"10")
    assert apply_write("old", 2, 99) == (False, b"10")
    assert apply_write("new", 2, 20) == (True, b"20")
    assert apply_write("new", 1, 10) == (True, b"20"), "a delayed duplicate is ignored"
    assert apply_write("new", 4, 40) == (False, b"20"), "Redis lost sequence number 3"
    redis_client.delete(key)
    assert apply_write("new", 3, 30) == (False, None)


@pytest.mark.parametrize(("fencing_token", "sequence_number"), [("old", 2), ("new", 1), ("new", 3)])
def test_rejected_multi_record_write_changes_no_key(
    store, redis_client, namespace, forecasts, fencing_token, sequence_number
):
    def apply_write(fencing_token, sequence_number, *batches):
        [encoded_batches] = encode_forecast_batches(batches, None)
        return store.apply_writes(
            store.keys.forecasts, [RedisWrite(0, fencing_token, sequence_number, batches=encoded_batches, run_id="a")]
        )

    def dump_keys():
        return {key: redis_client.dump(key) for key in redis_client.keys(f"{namespace}:*")}

    redis_client.hset(f"{store.keys.forecasts.partition}0", mapping={"owner": "new", "step": 0})
    assert apply_write("new", 1, forecasts[:10], copy_with(forecasts[:10], "RESET")) == [WriteStatus.DONE]
    redis_client.xgroup_create(store.keys.forecasts.history + "SPX", "a-reader")
    before = dump_keys()
    rejected_batches = (
        forecasts[10:20],
        copy_with(forecasts[:5], "RESET", generation=1),
        copy_with(forecasts[:5], "NEW"),
    )
    assert apply_write(fencing_token, sequence_number, *rejected_batches) != [WriteStatus.DONE]
    assert dump_keys() == before


def test_symbol_with_special_characters_is_stored_verbatim(store, client, forecasts):
    batch = copy_with(forecasts[:30], "100%d $5 日経")
    store.publish_forecasts([batch])
    assert client.history(batch.symbol) == batch.to_forecasts()


def test_wrong_key_type_raises_and_preserves_other_histories(store, client, redis_client, forecasts):
    store.publish_forecasts([copy_with(forecasts[:10], generation=1)])
    redis_client.set(store.keys.forecasts.history + "B", "not a stream")
    redis_client.hset(store.keys.forecasts.high_water_marks, "B", "direct 0 0")
    with pytest.raises(RedisPermanentError, match="WRONGTYPE"):
        store.publish_forecasts([copy_with(forecasts[:10], "B"), forecasts[:20]])
    assert len(client.history("SPX")) == 10


def test_client_raises_for_stale_or_unknown_symbol(store, client, forecasts):
    store.publish_forecasts([forecasts, copy_with(forecasts, "FRESH", valid_until=2**53)])
    assert client.get("FRESH").price == forecasts.rows["price"][-1]
    with pytest.raises(StaleForecastError, match="allow_stale") as caught:
        client.get_many(["FRESH", "SPX"])
    assert caught.value.forecast == client.get("^GSPC", allow_stale=True)
    with pytest.raises(UnknownSymbolError, match="NDX"):
        client.get("NDX")
    assert list(client.get_many(["NDX", "FRESH"], skip_unknown=True)) == ["FRESH"]
    assert client.symbols() == ["FRESH", "SPX"]


def test_follow_yields_every_record(store, client, forecasts):
    records = forecasts.to_forecasts()
    from_start = client.follow("SPX")
    store.publish_forecasts([forecasts[:10]])
    from_now, from_fifth_record = client.follow(["^GSPC", "NDX"]), client.follow("SPX", after=records[4].time)
    store.publish_forecasts([forecasts[10:30]])
    assert list(islice(from_start, 30)) == records[:30]
    assert list(islice(from_now, 20)) == records[10:30]
    assert list(islice(from_fifth_record, 25)) == records[5:30]


def test_follow_from_trimmed_record_raises_gap_error(redis_url, namespace, client, forecasts):
    records = forecasts.to_forecasts()
    with RedisStore(redis_url, namespace, history_length=10) as store:
        store.publish_forecasts([forecasts[:30]])
    assert next(client.follow("SPX", after=records[20].time)) == records[21]
    with pytest.raises(HistoryGapError, match="SPX"):
        next(client.follow("SPX", after=records[5].time))


def test_changes_returns_only_changed_records(store, client, forecasts):
    store.publish_forecasts([forecasts[:1], copy_with(forecasts[:1], "B")])
    initial = client.changes()
    store.publish_forecasts([forecasts[:2], copy_with(forecasts[:1], "B")])
    incremental = client.changes(initial.cursor)
    assert len(initial.forecasts) == 2
    assert incremental.forecasts == forecasts[1:2].to_forecasts()
    assert client.changes(incremental.cursor) == ([], incremental.cursor)


def test_heartbeats_expire_and_dead_workers_are_removed(store, client, redis_client):
    alive, dead = (Heartbeat(name, datetime.now(UTC)) for name in ("alive", "dead"))
    store.send_heartbeat(dead)
    assert 0 < redis_client.ttl(store.keys.forecasts.heartbeat + "dead") <= 15
    redis_client.delete(store.keys.forecasts.heartbeat + "dead")
    for _ in range(60):
        store.send_heartbeat(alive)
    assert client.list_workers() == [alive]
    assert redis_client.smembers(store.keys.forecasts.workers) == {b"alive"}


def test_record_in_newer_format_is_rejected(store, client, redis_client, forecasts):
    store.publish_forecasts([forecasts])
    key = store.keys.forecasts.latest + "SPX"
    redis_client.set(key, json.dumps(json.loads(redis_client.get(key)) | {"schema": 2}))
    with pytest.raises(RecordFormatError, match="upgrade"):
        client.get("SPX", allow_stale=True)


def test_connection_errors_include_address_but_not_password():
    port = services.find_free_port()
    with pytest.raises(RedisUnavailableError, match=f"127.0.0.1:{port}") as caught:
        Client(f"redis://:hunter2@127.0.0.1:{port}").symbols()
    assert "hunter2" not in str(caught.value)
    for url in ("127.0.0.1:1", "redis://:hunter2/x@127.0.0.1:1", "redis://:hunter2@127.0.0.1:1?typo=1"):
        with pytest.raises(SettingsError) as caught:
            Client(url)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("text", ["0", "-1", "many", "", "1e3"])
def test_invalid_history_length_is_rejected(text):
    with pytest.raises(SettingsError, match="--history"):
        parse_history_length(text)


def test_client_import_does_not_load_numpy():
    code = "import sys; from volstream import Client; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


KEY_CHECK_SCRIPT = b"""
local declared = {}
for _, key in ipairs(KEYS) do declared[key] = true end
local function check_keys(call)
  return function(...)
    for _, argument in ipairs({...}) do
      assert(declared[argument] or not string.find(argument, '^test%-%x+:'), 'undeclared key ' .. argument)
    end
    return call(...)
  end
end
local redis = {call = check_keys(redis.call), pcall = check_keys(redis.pcall)}
"""


def test_script_accesses_only_declared_keys(store, client, forecasts, monkeypatch):
    monkeypatch.setattr(store_module, "_SCRIPT", KEY_CHECK_SCRIPT + store_module._SCRIPT)
    newer = copy_with(forecasts[:10], generation=1)
    store.publish_forecasts([newer])
    single, multiple = copy_with(forecasts[:1], "SINGLE"), copy_with(forecasts[:5], "MULTIPLE")
    store.publish_forecasts([single, multiple, forecasts[:20]])  # the last batch is rejected
    for batch in (single, multiple, newer):
        assert client.history(batch.symbol) == batch.to_forecasts()


def test_deeply_nested_record_is_a_format_error(store, client, redis_client):
    redis_client.set(store.keys.forecasts.latest + "SPX", '{"unknown":' + "[" * 500_000)
    with pytest.raises(RecordFormatError):
        client.get("SPX")
