"""The monitor's HTTP routes, update stream and record sources."""

import json
import mimetypes
from contextlib import contextmanager

import httpx
import pytest
import services
from prometheus_client import CollectorRegistry, Counter
from support.command_process import CommandProcess
from support.recent_records import make_recent_records, make_records_per_feed_state

from volstream import Client
from volstream.consumers.sinks.redis.schema import Heartbeat
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.monitor import MemoryRecordSource, RedisRecordSource, serve_in_background
from volstream.monitor.sources import MAX_HISTORY_BARS
from volstream.stream.errors import SettingsError

MAX_MESSAGES = 120


@pytest.fixture
def source():
    return MemoryRecordSource()


@pytest.fixture
def base_url(source):
    with serve_in_background(source, allowed_hosts=["desk.example"]) as base_url:
        yield base_url


@contextmanager
def open_update_stream(base_url):
    """Open the update stream, and yield a function that returns the next message matching a predicate."""
    with httpx.stream("GET", f"{base_url}api/updates", timeout=60) as response:
        messages = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
        yield lambda predicate: next(
            message for _, message in zip(range(MAX_MESSAGES), messages, strict=False) if predicate(message)
        )


def get_feed_states(message):
    return {row["name"]: row["condition"] for row in message["symbols"]["rows"]}


def test_stream_sends_snapshot_then_changes(source, base_url):
    with open_update_stream(base_url) as wait_for_message:
        for batch in make_records_per_feed_state():
            source.publish(batch)
        wait_for_message(lambda message: "DEAD" in get_feed_states(message))
    with open_update_stream(base_url) as wait_for_message:
        first = wait_for_message(lambda message: True)
        assert first["symbols"]["complete"]
        expected = {"LIVE": "live", "LATE": "live", "HALT": "halted", "SHUT": "closed", "DEAD": "stale"}
        assert get_feed_states(first) == expected
        source.publish(make_recent_records("DEAD", 1, age_seconds=0))
        change = wait_for_message(get_feed_states)
        assert (get_feed_states(change), change["symbols"]["complete"]) == ({"DEAD": "live"}, False)


def test_empty_table_snapshot_is_sent_once(base_url):
    """A snapshot makes the page sort all its rows again."""
    with open_update_stream(base_url) as wait_for_message:
        assert [wait_for_message(bool)["books"]["complete"] for _ in range(2)] == [True, False]


def test_row_becomes_stale_without_new_record(source, base_url):
    source.publish(make_recent_records("SPX", age_seconds=0, valid_for_seconds=2))
    with open_update_stream(base_url) as wait_for_message:
        assert wait_for_message(lambda message: get_feed_states(message) == {"SPX": "stale"})


def test_memory_history_is_bounded_and_resets_on_new_generation(source):
    records = make_recent_records("SPX", 3 * MAX_HISTORY_BARS)
    for start in range(0, len(records), 250):
        source.publish(records[start : start + 250])
    assert source.get_history("SPX", 10**6) == records[-MAX_HISTORY_BARS:].to_forecasts()
    source.publish(make_recent_records("SPX", 1, generation=1))
    assert [record.generation for record in source.get_history("SPX", 10)] == [1]


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:1", 200), ("desk.example", 200), ("other.example", 400), ("localhost.example", 400)],
)
def test_server_accepts_only_allowed_hosts(base_url, host, status):
    assert httpx.get(base_url, headers={"Host": host}).status_code == status
    assert httpx.get(f"{base_url}api/sparklines", headers={"Host": host}).status_code == status


def test_server_is_loopback_and_read_only(base_url):
    assert base_url.startswith("http://127.0.0.1:")
    assert "default-src 'self'" in httpx.get(base_url).headers["Content-Security-Policy"]
    for path in ("", "api/updates", "api/symbol", "api/sparklines"):
        assert httpx.post(base_url + path).status_code == 405


def test_script_media_type_overrides_system_mapping(source):
    mimetypes.add_type("text/plain", ".js")
    with serve_in_background(source) as base_url:
        assert httpx.get(f"{base_url}main.js").headers["Content-Type"].startswith("text/javascript")


def test_invalid_record_is_unreadable_without_affecting_others(source, base_url):
    source.publish(make_recent_records("BAD", 1, rv_today_total=-1, rv_today_total_expected=1))
    source.publish(make_recent_records("SPX", 1))
    with open_update_stream(base_url) as wait_for_message:
        wait_for_message(lambda message: get_feed_states(message).get("SPX") == "live")
    with open_update_stream(base_url) as wait_for_message:
        assert get_feed_states(wait_for_message(get_feed_states)) == {"BAD": "unreadable", "SPX": "live"}


def test_bad_requests_return_reason(base_url):
    assert httpx.get(f"{base_url}api/symbol", params={"symbol": "NONE"}).text == "no such symbol"
    assert "at most 100" in httpx.get(f"{base_url}api/sparklines", params={"symbol": ["A"] * 101}).text


def test_metrics_route_serves_registry(source):
    registry = CollectorRegistry()
    Counter("bars", "Bars", registry=registry).inc(3)
    with serve_in_background(source, registry=registry) as base_url:
        assert "bars_total 3.0" in httpx.get(f"{base_url}metrics").text


def test_port_in_use_raises_settings_error(base_url):
    with pytest.raises(SettingsError, match="another --port"):
        serve_in_background(MemoryRecordSource(), port=httpx.URL(base_url).port).__enter__()


@pytest.mark.services
def test_redis_source_recovers_after_empty_restart(tmp_path):
    with (
        services.Redis(tmp_path, settings={"appendonly": "no"}) as redis,
        RedisStore(redis.url) as store,
        Client(redis.url) as client,
        serve_in_background(RedisRecordSource(client, "Redis")) as base_url,
        open_update_stream(base_url) as wait_for_message,
    ):
        store.publish_forecasts([make_recent_records("OLD")])
        assert "No worker" in wait_for_message(get_feed_states)["warnings"][0]
        assert len(httpx.get(f"{base_url}api/symbol?symbol=OLD").json()["bars"]) == 100

        redis.kill()
        wait_for_message(lambda message: redis.address in (message["failure"] or ""))
        assert httpx.get(f"{base_url}readyz").status_code == 503
        assert httpx.get(f"{base_url}api/symbol?symbol=OLD").status_code == 503

        redis.start()
        store.publish_forecasts([make_recent_records("NEW")])
        store.send_heartbeat(Heartbeat("worker", client.get("NEW").time))
        assert "OLD" not in get_feed_states(wait_for_message(lambda message: message["symbols"]["complete"]))
        wait_for_message(lambda message: not message["failure"] and not message["warnings"])
        assert httpx.get(f"{base_url}readyz").status_code == 200

        with store.connection.borrow_client() as connection:
            connection.flushall()
        wait_for_message(lambda message: message["symbols"] == {"complete": True, "rows": []})


def test_monitor_command_serves_on_loopback_and_exits_cleanly(tmp_path, redis_url, namespace):
    with RedisStore(redis_url, namespace) as store:
        store.publish_forecasts([make_recent_records("SPX")])
    redis_args = "--redis", redis_url, "--namespace", namespace
    with CommandProcess(tmp_path, "volstream", "monitor", "--port", "0", *redis_args) as monitor:
        monitor.wait_until(lambda: monitor.http_get("/api/symbol?symbol=SPX").is_success, "a forecast")
        assert "<title>volstream" in monitor.http_get("/").text
        assert [host for host, _ in monitor.list_listeners()] == ["127.0.0.1"]
        monitor.process.terminate()
        monitor.wait_for_exit()
