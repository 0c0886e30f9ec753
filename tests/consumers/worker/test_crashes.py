"""Tests worker processes that are killed at each write step, suspended past their session timeout, or stopped."""

import signal

import pandas as pd
from services import wait_until
from support.pipeline import compute_expected_forecasts, create_pipeline, get_partition, simulate_events  # noqa: F401

from volstream.stream.schema.forecast import decode_forecast

CRASH_POINTS = [
    ("stream.kafka.dead_letters.DeadLetterProducer.send", "before", 1),
    ("stream.kafka.dead_letters.DeadLetterProducer.send", "after", 1),
    ("consumers.sinks.kafka.KafkaSink.send_batches", "after", 2),
    ("consumers.sinks.redis.store.RedisStore.apply_writes", "after", 3),
    ("consumers.sinks.archive.writer.ArchiveWriter.append", "before", 1),
    ("consumers.sinks.archive.writer.ArchiveWriter.sync", "before", 1),
    ("consumers.sinks.archive.writer.ArchiveWriter.sync", "after", 1),
    ("consumers.worker.partition_manager.PartitionManager.save_offsets", "after", 2),
    ("consumers.metrics.worker.WorkerMetrics.record_saves", "before", 1),
    ("consumers.worker.checkpoints.CheckpointStore.acquire_partition", "after", 5),
]


def test_kill_at_each_step_around_close_preserves_all_outputs(pipeline, tmp_path):
    """Each worker processes a session close in two partitions and is killed at its crash point, except the last."""
    days = len(CRASH_POINTS) + 1
    batches = [simulate_events(symbol, days + 1, seed) for seed, symbol in enumerate(["A", "B", "C"])]
    expected = {batch.symbol: compute_expected_forecasts(batch) for batch in batches}
    flags = ["--history=all", "--save-seconds=0", "--archive", tmp_path / "archive", "--session-seconds=1"]
    flags.append("--to-kafka")
    for day, crash_point in enumerate(CRASH_POINTS):
        pipeline.send_batches(*(batch[max(78 * day - 5, 0) + 10 * bool(day) : 78 * day + 83] for batch in batches))
        pipeline.send_raw_records({"key": b"A", "value": b"bad %d" % day})
        pipeline.start_worker(tmp_path / "log", *flags, crash_at=crash_point).wait_for_exit(-signal.SIGKILL)
        for symbol, records in expected.items():
            history = pipeline.get_history(symbol)
            assert history == records[: len(history)]
    pipeline.send_batches(*(batch[78 * len(CRASH_POINTS) + 5 :] for batch in batches))
    pipeline.start_worker(tmp_path / "log", *flags, "--exit-at-end").wait_for_exit()

    archived = pd.read_parquet(tmp_path / "archive" / pipeline.namespace).sort_values("time")
    for symbol, records in expected.items():
        assert pipeline.get_history(symbol) == records
        assert pipeline.get_latest(symbol) == records[-1]
        archived_rows = archived[archived["symbol"] == symbol]
        assert list(zip(archived_rows["time"], archived_rows["vol_1d"], strict=True)) == [
            (forecast.time, forecast.vol_1d) for forecast in records
        ]
    # First occurrences are in order, and duplicates are identical to them.
    forwarded = [decode_forecast(record.value) for record in pipeline.read_topic("forecasts")]
    for symbol, records in expected.items():
        assert list(dict.fromkeys(forecast for forecast in forwarded if forecast.symbol == symbol)) == records
    assert {value for _, value in pipeline.read_dead_letters()} == {b"bad %d" % day for day in range(len(CRASH_POINTS))}


def test_resumed_worker_cannot_overwrite_new_owner(pipeline, tmp_path):
    batch, key = simulate_events("A"), pipeline.get_partition_key("A")
    expected = compute_expected_forecasts(batch)
    suspended = pipeline.start_worker(tmp_path / "suspended", "--history=all", "--save-seconds=3")
    pipeline.send_batches(batch[:100])
    wait_until(lambda: pipeline.get_latest("A"), "the first forecasts")
    suspended.send_signal(signal.SIGSTOP)

    pipeline.send_batches(batch[100:])
    pipeline.start_worker(tmp_path / "successor", "--history=all", "--exit-at-end").wait_for_exit()
    saved_fields = pipeline.redis.hmget(key, "state:A", "resume", "published")
    suspended.send_signal(signal.SIGCONT)

    def has_reacquired_partition():
        assert pipeline.get_latest("A") == expected[-1]
        assert pipeline.redis.hmget(key, "state:A", "resume", "published") == saved_fields
        return f"took partition {get_partition('A')} at offset 2 " in suspended.log_path.read_text()

    wait_until(has_reacquired_partition, "the resumed worker to load its successor's state")
    suspended.stop()
    assert pipeline.get_history("A") == expected


def get_partition_counts(pipeline):
    return sorted(len(heartbeat.partitions) for heartbeat in pipeline.client.list_workers())


def test_no_partition_is_orphaned_when_expelled_and_new_workers_join_together(pipeline, tmp_path):
    expelled = pipeline.start_worker(tmp_path / "expelled")
    wait_until(lambda: get_partition_counts(pipeline) == [12], "the first worker")
    expelled.send_signal(signal.SIGSTOP)
    replacement = pipeline.start_worker(tmp_path / "replacement", "--session-seconds=6")
    wait_until(lambda: replacement.log_path.read_text().count("took partition") == 12, "the takeover")
    # The group waits for its dead member, so the other two join in the same rebalance.
    replacement.kill()
    pipeline.start_worker(tmp_path / "new")
    expelled.send_signal(signal.SIGCONT)
    wait_until(lambda: get_partition_counts(pipeline).count(6) == 2, "an even assignment", timeout_seconds=40)


def test_stopped_worker_saves_and_hands_over_partitions(pipeline, tmp_path):
    batches = [simulate_events(f"S{seed}", seed=seed) for seed in range(24)]

    def has_history_length(count):
        return all(len(pipeline.get_history(batch.symbol)) == count for batch in batches)

    # With a session timeout this long, only a graceful group exit hands the partitions over in time.
    flags = ["--history=all", "--session-seconds=120", "--save-seconds=3600"]
    first, second = (pipeline.start_worker(tmp_path / name, *flags) for name in ("first", "second"))
    wait_until(lambda: get_partition_counts(pipeline) == [6, 6], "an even assignment")
    pipeline.send_batches(*(batch[:100] for batch in batches))
    wait_until(lambda: has_history_length(100), "the first half")
    first.stop()
    pipeline.send_batches(*(batch[100:] for batch in batches))
    wait_until(
        lambda: get_partition_counts(pipeline) == [12] and has_history_length(234), "the handover", timeout_seconds=100
    )
    second.stop()

    assert pipeline.consume_to_end().engine.counts["used"] == 0
    assert all(pipeline.get_history(batch.symbol) == compute_expected_forecasts(batch) for batch in batches)
