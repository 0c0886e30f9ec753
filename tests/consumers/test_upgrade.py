"""Tests that workers read and continue from the Redis keys, Kafka log and archive that release 0.1.0 wrote.

That release wrote the fixtures from a simulated market, and they must never be regenerated. Its worker had a history
length of 40, saved after `SAVED_BARS`, and was killed after `PUBLISHED_BARS` with one journal unmerged.
"""

import gzip
import json
import shutil
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
import pandas as pd
import pytest
from support.pipeline import create_pipeline  # noqa: F401

from volstream import Engine
from volstream.consumers.sinks.archive.reader import read_forecasts_as_of
from volstream.consumers.sinks.archive.writer import ArchiveWriter
from volstream.stream.kafka.topics import NamespaceTopics
from volstream.stream.schema.events import decode_events
from volstream.stream.schema.forecast import Forecast, decode_forecast

FIXTURE_DIRECTORY = Path(__file__).with_name("release_0_1_0")
FIRST_ARCHIVED_BAR, SAVED_BARS, PUBLISHED_BARS = 2250, 2270, 2280
REDIS_KEYS = msgspec.msgpack.decode(gzip.decompress((FIXTURE_DIRECTORY / "redis.msgpack.gz").read_bytes()))
STORED_HISTORY = [fields[b"json"] for _, fields in REDIS_KEYS["history:SIM"][1]]


def read_fixture_records(name):
    return gzip.decompress((FIXTURE_DIRECTORY / f"{name}.jsonl.gz").read_bytes()).splitlines()


def restore_servers(pipeline):
    pipeline.send_raw_records(*({"key": b"SIM", "value": value} for value in read_fixture_records("log")))
    with NamespaceTopics(pipeline.kafka, pipeline.namespace) as topics:
        current_topic_id = {b"topic_id": topics.get_topic_identity(topics.events).topic_id}
    for name, (key_type, value) in REDIS_KEYS.items():
        key = f"{pipeline.namespace}:{name}"
        if key_type == "string":
            pipeline.redis.set(key, value)
        elif key_type == "hash":
            pipeline.redis.hset(key, mapping=value | current_topic_id if b"topic_id" in value else value)
        elif key_type == "zset":
            pipeline.redis.zadd(key, value)
        else:
            for entry_id, fields in value:
                pipeline.redis.xadd(key, fields, entry_id)


@pytest.fixture
def archive_directory(tmp_path, namespace):
    return shutil.copytree(FIXTURE_DIRECTORY / "archive", tmp_path / namespace)


def test_worker_resumes_from_old_redis_log_and_archive(pipeline, archive_directory):
    restore_servers(pipeline)
    old_history = pipeline.get_history("SIM")
    follower = pipeline.client.follow("SIM")
    pipeline.send_raw_records(*({"key": b"SIM", "value": value} for value in read_fixture_records("later")))
    with ArchiveWriter(archive_directory.parent, pipeline.namespace) as archive:
        worker = pipeline.consume_to_end(archive=archive)

    events = [
        event for value in read_fixture_records("log") + read_fixture_records("later") for event in decode_events(value)
    ]
    expected_records, history = Engine().update_many(events), pipeline.get_history("SIM")
    assert history[:40] == old_history == list(map(decode_forecast, STORED_HISTORY))
    assert [record.time for record in history] == [record.time for record in expected_records[PUBLISHED_BARS - 40 :]]
    assert next(follower) == history[40]
    assert worker.get_metric("forecasts_total") == len(expected_records) - SAVED_BARS
    for record, expected in zip(history[40:], expected_records[PUBLISHED_BARS:], strict=True):
        assert record.status == expected.status == "ok"
        assert record.rv_today == pytest.approx(expected.rv_today)
        for name in ("vol_1d", "vol_5d", "vol_22d", "value_at_risk_99_1d"):
            assert getattr(record, name) == pytest.approx(getattr(expected, name), rel=0.1)
    assert pipeline.redis.hget(pipeline.get_partition_key("SIM"), "format") == b"3", (
        "release 0.2.0 exits at this format"
    )

    archived = pd.read_parquet(archive_directory).sort_values("time")
    assert list(archived["vol_1d"]) == [record.vol_1d for record in history[FIRST_ARCHIVED_BAR - PUBLISHED_BARS + 40 :]]
    old_row_count = PUBLISHED_BARS - FIRST_ARCHIVED_BAR
    assert list(archived["version"]) == ["0.1.0"] * old_row_count + [version("volstream")] * (
        len(archived) - old_row_count
    )
    assert list(archived["calendar"].isna()) == [True] * old_row_count + [False] * (len(archived) - old_row_count)


@pytest.mark.parametrize("merged", [False, True])
def test_archived_records_match_old_redis_history(archive_directory, namespace, merged):
    if merged:
        ArchiveWriter(archive_directory.parent, namespace).close()
        assert {*Forecast.__struct_fields__, "version"} < set(pd.read_parquet(archive_directory))
    for text in STORED_HISTORY[FIRST_ARCHIVED_BAR - PUBLISHED_BARS :: 3]:
        as_of = datetime.fromisoformat(json.loads(text)["time"]).astimezone(UTC)
        assert read_forecasts_as_of(archive_directory.parent, namespace, ["SIM"], as_of)[
            "SIM"
        ].forecast == decode_forecast(text)
