"""`reload`, and the rejection of late bars by `produce tape`, on real Kafka and Redis servers."""

from datetime import UTC, datetime
from unittest.mock import ANY

import msgspec
import numpy as np
import pytest
from kafka import KafkaAdminClient, TopicPartition
from support.pipeline import compute_expected_forecasts, create_pipeline  # noqa: F401

from volstream import Reset, Signal
from volstream.producers.kafka.publisher import Publisher
from volstream.producers.kafka.topic_reader import TopicReader
from volstream.producers.simulator import simulate_market
from volstream.stream.kafka.validation import RELOAD_END_HEADER, RELOAD_HEADER
from volstream.stream.schema.event_batch import IMPLIED, TICK, EventBatch

MARKET = simulate_market(4, symbol="A")
BARS = MARKET.batch[MARKET.batch.rows["kind"] == TICK]
RESET = Reset("A", datetime(2020, 1, 1, tzinfo=UTC))
RELOAD_HEADERS = [(RELOAD_HEADER, b"1")]


@pytest.fixture
def run_with_tape(pipeline, tmp_path):
    def run_with_tape(*arguments, bars, code=0):
        name = f"{len(list(tmp_path.iterdir()))}"
        MARKET.tape()[bars].to_parquet(tmp_path / f"{name}.parquet")
        return pipeline.start_command(tmp_path / f"{name}.log", *arguments, f"{name}.parquet").wait_for_exit(code)

    return run_with_tape


def compute_generation_forecasts(generation, batch):
    """Return the expected forecasts of `batch` in `generation`. Ignore `outlook_revision`, which survives a reset."""
    return [
        msgspec.structs.replace(record, generation=generation, outlook_revision=ANY)
        for record in compute_expected_forecasts(batch)
    ]


def test_reload_corrects_bad_price_and_keeps_later_bars_and_options_data(pipeline, run_with_tape):
    corrupted = EventBatch("A", MARKET.batch.rows.copy())
    corrupted.rows["price"][np.flatnonzero(corrupted.rows["kind"] == TICK)[100]] *= 1.001
    assert (corrupted.rows["kind"] == IMPLIED).sum() >= 3
    pipeline.send_batches(corrupted, events_per_record=10)
    pipeline.consume_to_end()
    assert pipeline.get_latest("A").vol_1d != compute_expected_forecasts(MARKET.batch)[-1].vol_1d

    for generation in (1, 2):
        run_with_tape("reload", bars=slice(200))
        pipeline.consume_to_end()
        assert pipeline.get_history("A") == compute_generation_forecasts(generation, MARKET.batch)
        assert pipeline.get_latest("A") == pipeline.get_history("A")[-1]

    run_with_tape("reload", "--tape-only", bars=slice(200))
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_generation_forecasts(3, BARS[:200])
    assert pipeline.get_latest("A").generation == 2


def test_live_ticks_and_restart_during_reload_lose_nothing(pipeline):
    with Publisher(pipeline.kafka, pipeline.namespace) as publisher:
        publisher.send_batch(BARS[200:210])
        publisher.send_event(RESET, RELOAD_HEADERS)
        publisher.send_batch(BARS[:100], RELOAD_HEADERS)
        publisher.send_batch(BARS[210:220])
    pipeline.consume_to_end(save_seconds=0)
    assert pipeline.get_history("A") == compute_expected_forecasts(BARS[200:220])

    with Publisher(pipeline.kafka, pipeline.namespace) as publisher:
        publisher.send_batch(BARS[100:210], [*RELOAD_HEADERS, (RELOAD_END_HEADER, b"")])
        publisher.send_batch(BARS[220:])
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_generation_forecasts(1, BARS)


def test_interrupted_reload_changes_nothing(pipeline, monkeypatch):
    monkeypatch.setattr("volstream.consumers.jobs.record_decoder.MAX_RELOAD_SECONDS", 0)
    with Publisher(pipeline.kafka, pipeline.namespace) as publisher:
        publisher.send_event(RESET, RELOAD_HEADERS)
    pipeline.send_batches(BARS[200:])
    worker = pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_expected_forecasts(BARS[200:])
    assert worker.get_metric("events_dropped_total", cause="reload_dropped") == 1
    assert pipeline.consume_to_end().engine.counts["used"] == 0


def test_late_bars_are_rejected_until_symbol_is_reset(pipeline, run_with_tape):
    pipeline.send_batches(BARS[200:])
    pipeline.send_raw_records(*[{"key": b"A", "value": b"noise"}] * 100)
    output = run_with_tape("produce", "tape", bars=slice(200), code=1)
    assert "200 new or changed rows" in output and "--namespace" in output and "volstream reload" in output

    pipeline.send_batches(EventBatch.from_events("A", [RESET]))
    run_with_tape("produce", "tape", bars=slice(200))
    assert pipeline.consume_to_end().engine.counts["late"] == 0
    assert pipeline.get_history("A") == compute_generation_forecasts(1, BARS[:200])


def test_produce_tape_accepts_duplicates_and_later_bars_but_rejects_earlier_bars(pipeline, run_with_tape):
    for bars in (slice(78, 156), slice(78, 200), slice(200, None)):
        run_with_tape("produce", "tape", bars=bars)
    assert "78 new or changed" in run_with_tape("produce", "tape", bars=slice(78), code=1)
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_expected_forecasts(BARS[78:])


def test_gap_fill_or_correction_is_rejected_by_produce_and_applied_by_reload(pipeline, run_with_tape):
    corrupted = EventBatch("A", BARS.rows.copy())
    corrupted.rows["high"][250] *= 1.001
    pipeline.send_batches(corrupted[:78])
    pipeline.send_batches(corrupted[156:])
    pipeline.send_batches(corrupted[78:156])
    assert "78 new or changed" in run_with_tape("produce", "tape", bars=slice(156), code=1)
    assert " 1 new or changed" in run_with_tape("produce", "tape", bars=slice(234, None), code=1)

    # The day between these two is not on the tape, so its logged bars are kept.
    days = MARKET.tape().index // 78
    run_with_tape("reload", bars=(days == 1) | (days == 3))
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_generation_forecasts(1, BARS)


def test_partial_day_reload_keeps_other_bars_and_replaces_signal(pipeline, run_with_tape, tmp_path):
    signal_time = MARKET.tape()["time"][20]
    (tmp_path / "signals.csv").write_text(f"time,flow\n{signal_time},2\n")
    old_signal, new_signal = (
        EventBatch.from_events("A", [Signal("A", signal_time, "flow", value)]).rows for value in (1, 2)
    )
    pipeline.send_batches(EventBatch("A", np.insert(BARS.rows, 20, old_signal)))
    output = run_with_tape("reload", "--signals", "signals.csv", "--label", "end", bars=slice(100, 110))
    assert f"12 events from the tape, and {len(BARS) - 10} kept" in output
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_generation_forecasts(
        1, EventBatch("A", np.insert(BARS.rows, 20, new_signal))
    )


def test_reload_of_truncated_log_requires_forget_earlier(pipeline, run_with_tape):
    pipeline.send_batches(BARS, events_per_record=10)
    pipeline.consume_to_end()
    with TopicReader(pipeline.kafka, pipeline.namespace) as reader:
        [partition] = reader.group_by_partition(["A"])
    admin = KafkaAdminClient(bootstrap_servers=pipeline.kafka)
    admin.delete_records({TopicPartition(reader.topic, partition): 2})
    admin.close()
    assert "--forget-earlier" in run_with_tape("reload", bars=slice(78, 156), code=1)
    run_with_tape("reload", "--forget-earlier", bars=slice(78, 156))
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_generation_forecasts(1, BARS[78:])


def test_completed_reload_is_reread_until_checkpointed(pipeline):
    def get_published_offset():
        return int(pipeline.redis.hget(pipeline.get_partition_key("A"), "published") or 0)

    with (
        pipeline.run_worker_thread(save_seconds=3600) as worker,
        Publisher(pipeline.kafka, pipeline.namespace) as publisher,
    ):
        publisher.send_event(RESET, RELOAD_HEADERS)
        worker.wait_until(lambda: get_published_offset() == 1, "the reset")
        publisher.send_batch(BARS[:100], [*RELOAD_HEADERS, (RELOAD_END_HEADER, b"")])
        worker.wait_until(lambda: pipeline.get_latest("A"), "the reload")
        now = datetime.now(UTC)
        worker.wait_until(
            lambda: any(heartbeat.time > now for heartbeat in pipeline.client.list_workers()), "new offsets"
        )
        # Without its fencing token the worker cannot checkpoint, as if it had crashed.
        pipeline.redis.hdel(pipeline.get_partition_key("A"), "owner")
    pipeline.send_batches(BARS[100:])
    pipeline.consume_to_end()
    assert pipeline.get_history("A") == compute_generation_forecasts(1, BARS)
