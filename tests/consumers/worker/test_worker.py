"""Tests the worker on real servers: publishing, dead-lettering and recovery."""

import json
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.admin import ConfigResource
from services import wait_until
from support.pipeline import compute_expected_forecasts, create_pipeline, get_partition, simulate_events  # noqa: F401

from volstream import EngineSettings, Reset, replay
from volstream.consumers.worker.lag_monitor import LagMonitor
from volstream.producers.kafka.publisher import Publisher
from volstream.stream.errors import SettingsError, StateError
from volstream.stream.kafka.topics import DEFAULT_PARTITION_COUNT, NamespaceTopics
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import encode_events
from volstream.stream.schema.forecast import decode_forecast
from volstream.stream.schema.outlook import encode_outlook


def recreate_topic(pipeline):
    with pipeline.open_admin() as admin, NamespaceTopics(pipeline.kafka, pipeline.namespace) as topics:
        admin.delete_topics([pipeline.topic])
        wait_until(lambda: topics.get_topic_identity(topics.events) is None, "the topic's deletion")
        topics.ensure_topic(topics.events)


def delete_records(pipeline, symbol, before_offset):
    with pipeline.open_admin() as admin:
        admin.delete_records({TopicPartition(pipeline.topic, get_partition(symbol)): before_offset})


def test_sp500_tape_in_redis_equals_replay(pipeline, data_directory, tmp_path):
    tape, orats = data_directory / "tapes/sp500.parquet", data_directory / "orats/spx_hist_cores.csv"
    pipeline.start_command(tmp_path / "producer", "produce", "tape", tape, "--orats", orats).wait_for_exit()
    pipeline.start_worker(tmp_path / "worker", "--history=all", "--exit-at-end", "--session-seconds=30").wait_for_exit()

    expected, key = replay(tape, orats=orats), f"{pipeline.namespace}:history:SPX"
    assert pipeline.redis.xlen(key) == len(expected) > 150_000
    assert expected["iv_30d"].notna().mean() > 0.9
    last_id = b"0"
    for start in range(0, len(expected), 20_000):
        entries = pipeline.redis.xrange(key, b"(" + last_id, count=20_000)
        last_id, last_record = entries[-1][0], entries[-1][1][b"json"]
        actual = pd.DataFrame([json.loads(fields[b"json"]) for _, fields in entries]).astype(expected.dtypes)
        expected_chunk = expected[start : start + 20_000].reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, expected_chunk, check_exact=True, check_like=True)
    assert pipeline.redis.get(f"{pipeline.namespace}:forecast:SPX") == last_record
    pipeline.delete_redis_keys()


def test_results_are_independent_of_symbol_text_and_record_size(pipeline):
    batches = [
        simulate_events(symbol, seed=seed) for seed, symbol in enumerate(["A", "I:X {y}*", "日経 225", "state:A"])
    ]
    for size, batch in zip([1, 7, 100, 2000], batches, strict=True):
        pipeline.send_batches(batch, events_per_record=size)
    worker = pipeline.consume_to_end(history=100)

    for batch in batches:
        assert pipeline.get_history(batch.symbol) == compute_expected_forecasts(batch)[-100:]
        assert pipeline.get_latest(batch.symbol) == compute_expected_forecasts(batch)[-1]
    assert worker.get_metric("events_used_total") == worker.get_metric("forecasts_total") == 4 * 3 * 78
    with pipeline.open_admin() as admin:
        committed = admin.list_group_offsets(pipeline.namespace)[pipeline.namespace]
    assert sum(commit.offset for commit in committed.values()) == 234 + 34 + 3 + 1


def test_restart_reads_only_new_records_and_ignores_duplicates(pipeline):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:100], events_per_record=10)
    pipeline.consume_to_end()
    pipeline.send_batches(batch[90:], events_per_record=10)
    counts = pipeline.consume_to_end().engine.counts

    assert pipeline.get_history("A") == compute_expected_forecasts(batch)
    assert counts["used"] == len(batch) - 100
    assert counts["duplicate"] + counts["late"] == 10


def test_invalid_records_are_dead_lettered_once_and_valid_events_are_kept(pipeline):
    batch = simulate_events("A", days=1)
    valid_values = [encode_events(event) for event in batch.to_events()]
    tick = json.loads(valid_values[40])
    next_year = (datetime.now(UTC) + timedelta(days=365)).isoformat()

    def encode_tick_with(**fields):
        return json.dumps(tick | fields).encode()

    invalid_records = [
        ("malformed", {"value": b"{not json"}),
        ("malformed", {"value": None}),
        ("malformed", {"value": valid_values[40].replace(b"A", b"\xff")}),
        ("malformed", {"value": encode_tick_with(price=float("nan"))}),
        ("invalid", {"value": encode_tick_with(price=-1e16)}),
        ("invalid", {"value": encode_tick_with(price=None)}),
        ("invalid", {"value": encode_tick_with(time="2010-01-04T18:00:00")}),
        ("invalid", {"value": encode_tick_with(symbol="A" * 65), "key": b"A" * 65}),
        ("oversized", {"value": encode_tick_with(note="x" * 2_000_000)}),
        ("future", {"value": encode_tick_with(time=next_year)}),
        ("wrong_key", {"value": valid_values[40], "key": None}),
        ("wrong_key", {"value": valid_values[40], "key": b"B"}),
        ("wrong_key", {"value": encode_tick_with(symbol="B")}),
        (
            "wrong_partition",
            {"value": valid_values[40], "partition": (get_partition("A") + 1) % DEFAULT_PARTITION_COUNT},
        ),
    ]
    invalid_element = encode_tick_with(price=1e16)
    pipeline.send_raw_records(
        *({"key": b"A", "value": value} for value in valid_values[:20]),
        *({"key": b"A", **record} for _, record in invalid_records),
        {"key": b"A", "value": b"[%b]" % b",".join([*valid_values[20:30], invalid_element, *valid_values[30:]])},
    )
    worker = pipeline.consume_to_end()

    assert pipeline.client.symbols() == worker.engine.symbols == ["A"]
    assert pipeline.get_history("A") == compute_expected_forecasts(batch)
    expected = [(cause, (record["value"] or b"")[:900_000]) for cause, record in invalid_records] + [
        ("invalid", b"[%b]" % invalid_element)
    ]
    assert sorted((headers["cause"], value) for headers, value in pipeline.read_dead_letters()) == sorted(expected)
    assert any("murmur2_random" in headers["detail"] for headers, _ in pipeline.read_dead_letters())
    assert worker.get_metric("events_dropped_total", cause="wrong_key") == 3
    assert worker.get_metric("dead_letters_total") == len(expected)

    # Simulate a crash between publishing and saving.
    pipeline.redis.hdel(pipeline.get_partition_key("A"), "state:A", "resume")
    assert pipeline.consume_to_end().engine.counts["used"] == len(batch)
    assert len(pipeline.read_dead_letters()) == len(expected)
    assert pipeline.get_history("A") == compute_expected_forecasts(batch)


@pytest.mark.parametrize("codec", ["gzip", "snappy", "zstd"])
def test_worker_reads_every_compression_codec(pipeline, codec):
    batch = simulate_events("A")
    pipeline.send_raw_records({"key": b"A", "value": encode_events(batch.to_events())}, codec=codec)
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_expected_forecasts(batch)


def test_symbols_over_limit_are_dead_lettered(pipeline):
    pipeline.send_batches(*(simulate_events(symbol, days=1) for symbol in "ABC"), events_per_record=40)
    worker = pipeline.consume_to_end(engine=EngineSettings(max_symbols=2))
    assert len(pipeline.client.symbols()) == 2
    assert worker.get_metric("events_dropped_total", cause="too_many_symbols") == 78


def test_aborted_transactions_are_skipped_and_markers_do_not_block_exit(pipeline):
    batch = simulate_events("A", days=1)
    pipeline.send_batches(batch[:10])
    producer = KafkaProducer(bootstrap_servers=pipeline.kafka, transactional_id=pipeline.namespace)
    producer.init_transactions()
    for chunk, end_transaction in ((batch[50:], producer.abort_transaction), (batch[10:], producer.commit_transaction)):
        producer.begin_transaction()
        producer.send(pipeline.topic, encode_events(chunk.to_events()), b"A").get()
        end_transaction()
    producer.close()
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_expected_forecasts(batch)


def test_reset_restarts_history_and_keeps_latest_until_caught_up(pipeline):
    old, new = simulate_events("A"), simulate_events("A", seed=1)
    reset = EventBatch.from_events("A", [Reset("A", datetime(2020, 1, 1, tzinfo=UTC))])
    pipeline.send_batches(old, reset, new[:50])
    pipeline.consume_to_end()
    assert pipeline.get_latest("A") == compute_expected_forecasts(old)[-1]
    assert [(record.generation, record.price) for record in pipeline.get_history("A")] == [
        (1, price) for price in new.rows["price"][:50]
    ]
    pipeline.send_batches(new[50:])
    pipeline.consume_to_end()
    assert (pipeline.get_latest("A").generation, pipeline.get_latest("A").vol_1d) == (
        1,
        compute_expected_forecasts(new)[-1].vol_1d,
    )


def test_idle_worker_rebuilds_flushed_redis_from_log(pipeline):
    batch = simulate_events("A")
    pipeline.send_batches(batch)
    expected = compute_expected_forecasts(batch)
    with pipeline.run_worker_thread(save_seconds=0) as worker:
        worker.wait_until(lambda: worker.get_metric("saves_total"), "a save")
        pipeline.delete_redis_keys()
        worker.wait_until(lambda: pipeline.get_history("A") == expected, "the rebuild")
        worker.wait_until(
            lambda: [len(heartbeat.partitions) for heartbeat in pipeline.client.list_workers()] == [12], "a heartbeat"
        )
    assert pipeline.client.list_workers() == []


def test_deleted_offsets_stop_worker_until_gap_is_accepted(pipeline):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:78], events_per_record=78)
    pipeline.consume_to_end()
    delete_records(pipeline, "A", before_offset=1)
    pipeline.consume_to_end()  # the saved state covers the deleted offsets

    pipeline.send_batches(batch[78:], events_per_record=78)
    delete_records(pipeline, "A", before_offset=2)
    with pytest.raises(StateError, match=r"offsets 1 to 1 .* are gone.*--accept-gap"):
        pipeline.consume_to_end()
    pipeline.consume_to_end(accept_gap=True)
    assert pipeline.get_history("A") == compute_expected_forecasts(batch[[*range(78), *range(156, 234)]])

    pipeline.delete_redis_keys()
    with pytest.raises(StateError, match="offsets 0 to 1"):
        pipeline.consume_to_end(rebuild=True)


@pytest.mark.parametrize("remedy", ["accept_gap", "rebuild"])
def test_recreated_topic_stops_worker_until_recovery_flag_is_set(pipeline, remedy):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:78], events_per_record=10)
    pipeline.consume_to_end()
    recreate_topic(pipeline)
    pipeline.send_batches(batch[78:], events_per_record=10)
    with pytest.raises(StateError, match=r"was recreated.*--accept-gap.*--rebuild"):
        pipeline.consume_to_end()
    pipeline.consume_to_end(**{remedy: True})
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_expected_forecasts(batch if remedy == "accept_gap" else batch[78:])


def test_running_worker_detects_deleted_topic(pipeline):
    pipeline.send_batches(simulate_events("A"))
    with pytest.raises(StateError, match="recreated"), pipeline.run_worker_thread() as worker:
        worker.wait_until(lambda: pipeline.get_latest("A"), "a forecast")
        with pipeline.open_admin() as admin:
            admin.delete_topics([pipeline.topic])
        worker.wait()


def test_added_partitions_stop_running_and_new_workers(pipeline):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:78])
    with pytest.raises(StateError, match="had 12 partitions and now has 17"), pipeline.run_worker_thread() as worker:
        worker.wait_until(lambda: pipeline.get_latest("A"), "a forecast")
        with pipeline.open_admin() as admin, NamespaceTopics(pipeline.kafka, pipeline.namespace) as topics:
            admin.create_partitions({pipeline.topic: 17})
            wait_until(lambda: topics.get_topic_identity(topics.events).partition_count == 17, "the new partitions")
        pipeline.send_batches(batch[78:])
        worker.wait()
    with pytest.raises(StateError, match="had 12 partitions and now has 17"):
        pipeline.consume_to_end(rebuild=True, accept_gap=True)
    assert pipeline.get_history("A") == compute_expected_forecasts(batch[:78])


@pytest.mark.parametrize(
    ("settings", "field", "message"),
    [
        (EngineSettings(models=("har",)), {}, "saved with models"),
        (None, {"format": 4}, "newer format"),
        (None, {"state:A": b"0" * 100}, "damaged"),
    ],
)
def test_unusable_state_stops_worker_until_rebuild(pipeline, settings, field, message):
    batch = simulate_events("A")
    pipeline.send_batches(batch)
    pipeline.consume_to_end()
    for name, value in field.items():
        pipeline.redis.hset(pipeline.get_partition_key("A"), name, value)
    with pytest.raises(StateError, match=rf"{message}.*--rebuild"):
        pipeline.consume_to_end(engine=settings)
    assert pipeline.get_history("A") == compute_expected_forecasts(batch)
    assert pipeline.consume_to_end(engine=settings, rebuild=True).engine.counts["used"] == len(batch)
    assert pipeline.get_history("A") == compute_expected_forecasts(batch, settings)
    assert pipeline.get_latest("A") == compute_expected_forecasts(batch, settings)[-1]


def test_existing_topic_gets_unlimited_retention_and_compacted_topic_is_rejected(pipeline):
    compacted = f"{pipeline.namespace}-compacted"
    with pipeline.open_admin() as admin:
        admin.create_topics(
            {pipeline.topic: {"num_partitions": 1}, f"{compacted}.events": {"configs": {"cleanup.policy": "compact"}}},
            wait_for_metadata=True,
        )
        pipeline.send_batches(simulate_events("A"))

        def get_retention():
            settings = admin.describe_configs([ConfigResource("topic", pipeline.topic)])["topic"][pipeline.topic]
            return settings.get("retention.ms", {}).get("value")

        wait_until(lambda: get_retention() == "-1", "the new setting")
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_expected_forecasts(simulate_events("A"))
    with pytest.raises(SettingsError, match="compacted"):
        Publisher(pipeline.kafka, compacted)


def read_forecasts_topic(pipeline):
    records = {}
    for record in pipeline.read_topic("forecasts"):
        assert record.partition == get_partition(record.key.decode())
        records.setdefault(record.key.decode(), []).append(decode_forecast(record.value))
    return records


def test_forecasts_topic_gets_whole_backlog_without_duplicates_after_crash(pipeline):
    batches = [simulate_events(symbol, days=9, seed=seed) for seed, symbol in enumerate(["A", "日経"])]
    pipeline.send_batches(*(batch[:600] for batch in batches), events_per_record=100)
    pipeline.consume_to_end(history=10, to_kafka=True)
    pipeline.redis.hdel(pipeline.get_partition_key("A"), "state:A", "resume")  # simulate a crash before the save
    pipeline.send_batches(*(batch[600:] for batch in batches))
    pipeline.consume_to_end(history=10, to_kafka=True)

    assert read_forecasts_topic(pipeline) == {batch.symbol: compute_expected_forecasts(batch) for batch in batches}
    assert pipeline.get_history("A") == compute_expected_forecasts(batches[0])[-10:]


@pytest.mark.parametrize("has_stored_setting", [True, False])
def test_worker_without_to_kafka_follows_namespace_until_disabled(pipeline, has_stored_setting):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:50])
    pipeline.consume_to_end(to_kafka=True)
    if not has_stored_setting:  # as after an upgrade from 0.2.0
        pipeline.redis.delete(f"{pipeline.namespace}:to-kafka")
    for start, to_kafka in [(50, None), (100, False), (150, None)]:
        pipeline.send_batches(batch[start : start + 50])
        pipeline.consume_to_end(to_kafka=to_kafka)
    assert read_forecasts_topic(pipeline) == {"A": compute_expected_forecasts(batch[:100])}


def test_running_worker_follows_to_kafka_and_restores_it_after_flush(pipeline):
    batch, key = simulate_events("A"), f"{pipeline.namespace}:to-kafka"
    with pipeline.run_worker_thread() as worker:
        worker.wait_until(pipeline.client.list_workers, "the first heartbeat")
        pipeline.consume_to_end(to_kafka=True)
        worker.wait_until(lambda: len(pipeline.client.list_workers()[0].partitions) == 12, "the rebalance")
        # A worker reads the setting before each heartbeat, so the second one from now follows a read of `on`.
        for _ in range(2):
            start_time = datetime.now(UTC)
            worker.wait_until(lambda t=start_time: pipeline.client.list_workers()[0].time > t, "the next heartbeat")
        pipeline.send_batches(batch)
        worker.wait_until(lambda: len(pipeline.get_history("A")) == len(batch), "the records")
        pipeline.redis.delete(key)
        worker.wait_until(lambda: pipeline.redis.zrange(key, -1, -1) == [b"on"], "the restored setting")
    assert read_forecasts_topic(pipeline) == {"A": compute_expected_forecasts(batch)}


def test_unexpected_error_in_lag_monitor_stops_worker(pipeline, monkeypatch):
    monkeypatch.setattr(LagMonitor, "_update_lag", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), pipeline.run_worker_thread() as worker:
        worker.wait()


def test_outlook_matches_latest_record_through_reload(pipeline):
    batch, reloaded = simulate_events("A", days=4), simulate_events("A", days=4, seed=1)
    reset = EventBatch.from_events("A", [Reset("A", datetime(2020, 1, 1, tzinfo=UTC))])
    with pipeline.run_worker_thread() as worker:

        def send_and_read_outlook(events):
            count = worker.get_metric("forecasts_total") + len(events)
            pipeline.send_batches(events)
            worker.wait_until(lambda: worker.get_metric("forecasts_total") == count, "the records")
            return encode_outlook(pipeline.client.outlook("A"))

        first, second = send_and_read_outlook(batch[:100]), send_and_read_outlook(batch[100:250])
        assert first != second == encode_outlook(worker.engine.outlook("A"))
        pipeline.send_batches(reset)
        assert send_and_read_outlook(reloaded[:245]) == second, "the latest record is still the old one"
        assert send_and_read_outlook(reloaded[245:255]) == encode_outlook(worker.engine.outlook("A")) != second
