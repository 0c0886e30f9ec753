"""Runs the examples of docs/risk-systems.md as they are written, on other ports."""

import json
import re
import sys
from pathlib import Path

import jsonschema
import pandas as pd
import pytest
import services
from forecast_schema import SCHEMA_FILE
from redis import Redis
from support.command_process import CommandProcess
from support.recent_records import compute_engine_records, make_recent_records

import volstream
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.forecast import REASONS, Forecast, encode_forecast

PAGE_TEXT = (Path(__file__).parents[2] / "docs/risk-systems.md").read_text()


@pytest.fixture
def redis(tmp_path):
    with services.Redis(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def start_example(tmp_path, redis):
    def start_process(marker, **env):
        [(language, code)] = [
            block for block in re.findall(r"```(\w+)\n(.*?)```", PAGE_TEXT, re.DOTALL) if marker in block[1]
        ]
        code = code.replace("redis://127.0.0.1:6379", redis.url)
        code = code.replace("redis-cli", f"redis-cli -p {redis.port}")
        interpreter = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
        return CommandProcess(tmp_path, *interpreter, code, VOLSTREAM_REDIS=redis.url, **env)

    return start_process


def test_page_documents_every_field_and_reason():
    assert [name for name in (*Forecast.__struct_fields__, *REASONS) if f"`{name}`" not in PAGE_TEXT] == []


def test_json_schema_accepts_engine_records_and_rejects_invalid_ones():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA_FILE.read_text()))
    records = [json.loads(encode_forecast(record)) for record in compute_engine_records()[::97].to_forecasts()]
    for record in records:
        validator.validate(record)
    assert not validator.is_valid(records[-1] | {"vol_1d": None})
    assert not validator.is_valid(records[-1] | {"status": "stale"})


@pytest.mark.services
def test_examples_read_the_latest_record_and_detect_staleness(redis, start_example):
    batch = make_recent_records("SPX", age_seconds=900)
    RedisStore(redis.url).publish_forecasts([batch])
    assert "keeping the previous limit" in start_example("POSITION").wait_for_exit(code=1)
    start_example("--json").wait_for_exit(code=3)

    fresh = make_recent_records("SPX", 1)
    RedisStore(redis.url).publish_forecasts([fresh])
    [latest] = fresh.to_forecasts()
    as_json = encode_forecast(latest).decode()
    assert f"VaR: {25e6 * latest.value_at_risk_99_1d:,.0f}\n" in start_example("POSITION").wait_for_exit()
    assert start_example("--json").wait_for_exit() == f"{as_json}\n"
    stored = Redis.from_url(redis.url).get("volstream:forecast:SPX").decode()
    assert json.loads(stored) == json.loads(as_json)
    assert start_example("XREVRANGE").wait_for_exit().count(stored) == 2
    assert f"{latest.time.timestamp():.0f}000-0\njson\n{stored}" in start_example("XREAD").wait_for_exit()


@pytest.mark.services
def test_follow_example_misses_no_bar_after_a_kill(tmp_path, redis, start_example):
    batch, checkpoint = make_recent_records("SPX", 60), tmp_path / "spx.checkpoint"
    records, lines = batch.to_forecasts(), []
    checkpoint.write_text(records[0].time.isoformat())
    for offline_count, online_count in ((10, 20), (50, 60)):
        RedisStore(redis.url).publish_forecasts([batch[:offline_count]])
        with start_example("checkpoint") as follower:
            follower.wait_until(follower.read_output, "the first bar")
            RedisStore(redis.url).publish_forecasts([batch[:online_count]])
            last_time = records[online_count - 1].time.isoformat()
            follower.wait_until(lambda last_time=last_time: checkpoint.read_text() == last_time, "the last bar")
        lines += follower.read_output().splitlines()
    assert lines == [f"{record.time} {record.vol_1d}" for record in records[1:]]


def test_archive_example_matches_replay(tmp_path, start_example, kafka_address):
    tape = simulate_market(3, symbol="SPX", start="2024-01-02").tape()
    tape.to_csv(tmp_path / "tape.csv", index=False)
    CommandProcess(tmp_path, "volstream", "produce", "tape", "tape.csv", VOLSTREAM_KAFKA=kafka_address).wait_for_exit()
    output = start_example("--archive", VOLSTREAM_KAFKA=kafka_address).wait_for_exit()
    assert "2024-01-03 15:00" in output
    assert "not yet available" in output
    assert "2024-01-04 21:00:00" in start_example("read_parquet").wait_for_exit()
    archived = pd.read_parquet(tmp_path / "archive/volstream").drop(columns=["published", "version"])
    pd.testing.assert_frame_equal(archived, volstream.replay(tape), check_exact=True)
