"""Workers, bridges and books must produce the same records under random faults as in a fault-free run.

VOLSTREAM_FAULTS sets the number of faults, and VOLSTREAM_FAULTS_SEED the random seed. An even seed starts on release
0.1.0 and upgrades. It never flushes Redis, since a rebuild would run the new engine from the start.
"""

import os
import random
import signal
from collections import defaultdict
from contextlib import suppress

import msgspec
import pandas as pd
import pytest
from chaos.faults import SESSION_SECONDS
from chaos.feed import ChaosFeed
from chaos.harness import NAMESPACE, ChaosRun
from support.old_release import OldRelease
from support.pipeline import compute_expected_forecasts
from support.source_topic import read_published_events

from volstream import Engine, EngineSettings
from volstream.consumers.sinks.redis.connection import RedisUnavailableError
from volstream.portfolio import Books
from volstream.producers.files.side_files.positions import read_books
from volstream.stream.schema.events import encode_events
from volstream.stream.schema.forecast import decode_forecast

FAULT_COUNT = int(os.environ.get("VOLSTREAM_FAULTS", "25"))
SEED = int(os.environ.get("VOLSTREAM_FAULTS_SEED", "1"))
IS_UPGRADE_RUN = SEED % 2 == 0
SYMBOL_COUNT, DAY_COUNT = (12, 40) if FAULT_COUNT > 50 else (8, 10)
HISTORY_LENGTH = 100

pytestmark = pytest.mark.services


def test_redis_topic_and_archive_match_fault_free_run(tmp_path):
    # The upgrade point is located by counting records, so in an upgrade run every event must be a bar.
    feed = ChaosFeed(random.Random(SEED), SYMBOL_COUNT, DAY_COUNT, keyed=SEED % 4 < 2, implied=not IS_UPGRADE_RUN)
    settings = EngineSettings(calendars=dict.fromkeys(feed.bridged_bars, "24/7"))
    expected = {symbol: compute_expected_forecasts(batch, settings) for symbol, batch in feed.batches.items()}
    write_settings(tmp_path, list(feed.bridged_bars))
    expected_books = compute_expected_books(tmp_path, expected, feed.bridged_bars)
    old_release = OldRelease(tmp_path / "old") if IS_UPGRADE_RUN else None

    with ChaosRun(tmp_path, feed, SEED, FAULT_COUNT) as chaos:
        chaos.start_servers(allow_flush=not IS_UPGRADE_RUN)
        pipeline = chaos.pipeline
        with chaos.check_monotonic_reads():
            workers = (
                upgrade_during_faults(chaos, old_release)
                if old_release
                else chaos.spawn_processes("worker", chaos.start_worker, 3)
            )
            bridges = chaos.spawn_processes("bridge", chaos.start_bridge, 2)
            # A constituent with no record yet is `unknown` to a live book but never to a replay, so wait for all of
            # them.
            chaos.wait_until(lambda: get_latest_times(chaos).keys() >= feed.bridged_bars.keys(), "the bridged symbols")
            book_workers = chaos.spawn_processes("books", chaos.start_books, 2)
            chaos.inject_faults(
                [workers, bridges, book_workers, chaos.kafka_faults, chaos.redis_faults], until_count=FAULT_COUNT
            )
            chaos.finish_feed()
            chaos.wait_until(chaos.redis.can_fail_over, "the Sentinels")
            expected_times = {name: records[-1].time for name, records in (expected | expected_books).items()}
            chaos.wait_until(lambda: get_latest_times(chaos) == expected_times, "the last records")
            for pool in bridges, workers, book_workers:
                pool.stop_all()
        # These take over from any process that left during a rebalance, and merge the journals of dead ones.
        chaos.start_worker(tmp_path / "last-worker.log", "--exit-at-end").wait_for_exit()
        chaos.start_books(tmp_path / "last-books.log", "--exit-at-end").wait_for_exit()

        archive = pd.read_parquet(tmp_path / "archive" / NAMESPACE).sort_values(["symbol", "time"])
        if old_release:
            archive = check_upgrade(old_release, feed.direct_batches, archive, expected)
        assert_table_matches(archive, [record for symbol in sorted(expected) for record in expected[symbol]])
        duplicate_counts = check_forecasts_topic(pipeline, expected), check_bridge(pipeline, feed)
        for symbol, records in expected.items():
            assert pipeline.get_history(symbol) == records[-HISTORY_LENGTH:]
            assert pipeline.get_latest(symbol) == records[-1]
        for name, records in expected_books.items():
            assert pipeline.client.book_history(name) == records[-HISTORY_LENGTH:]
            assert pipeline.client.book(name, allow_stale=True) == records[-1]
        book_archive = pd.read_parquet(tmp_path / "archive" / f"{NAMESPACE}.books").sort_values(["book", "time"])
        assert_table_matches(
            book_archive[["book", "time", "gross", "value_at_risk_99_1d"]],
            [record for book_records in expected_books.values() for record in book_records],
        )
    print(f"Seed {SEED}: {chaos.fault_counts.total()} faults, {dict(sorted(chaos.fault_counts.items()))}")
    print(f"{sum(map(len, expected.values()))} records; repeated forecasts and bars: {duplicate_counts}")
    assert [log for log in tmp_path.glob("*.log") if "Traceback" in log.read_text()] == []


def write_settings(directory, bridged_symbols):
    (directory / "volstream.toml").write_text(
        "[calendars]\n" + "".join(f'{name} = "24/7"\n' for name in bridged_symbols)
    )
    rows = [
        f"book{book_index},{symbol},{(-1) ** index * 1000 * (book_index + 1)}\n"
        for book_index in range(len(bridged_symbols))
        for index, symbol in enumerate(bridged_symbols[: book_index + 1])
    ]
    (directory / "books.csv").write_text("book,symbol,value\n" + "".join(rows))


def compute_expected_books(directory, forecasts, constituents):
    books, records = Books(read_books(directory / "books.csv")), defaultdict(list)
    books.add_records(record for symbol in constituents for record in forecasts[symbol])
    for record in (record for batch in books.finish() for record in batch.records()):
        records[record.book].append(record)
    return dict(sorted(records.items()))


def get_latest_times(chaos):
    client = chaos.pipeline.client
    with suppress(RedisUnavailableError):
        records = client.get_many(chaos.feed.batches, allow_stale=True, skip_unknown=True)
        records |= client.get_books(client.books(), allow_stale=True, skip_unknown=True)
        return {name: record.time for name, record in records.items()}
    return {}


def upgrade_during_faults(chaos, old_release):
    """Replace 0.1.0 workers one at a time. That release lacks Sentinel support, so Redis has no faults meanwhile."""
    # Compile the old release's engine before its workers start.
    old_release.run_engine("S00", encode_events(chaos.feed.direct_batches["S00"][:1].to_events()))

    def start_old_worker(log_path):
        flags = ["--redis", chaos.redis.get_primary().url, "--session-seconds", SESSION_SECONDS]
        return old_release.start_command(
            log_path, "consume", *flags, *chaos.pipeline.flags, *chaos.build_worker_flags()
        )

    old_workers = chaos.spawn_processes("old worker", start_old_worker, 3)
    chaos.wait_until(
        lambda: get_latest_times(chaos).keys() >= chaos.feed.direct_batches.keys(), "release 0.1.0 to start"
    )
    chaos.inject_faults([old_workers, chaos.kafka_faults], until_count=FAULT_COUNT // 20 + 2)
    chaos.pools.remove(old_workers)
    new_workers = chaos.spawn_processes("worker", chaos.start_worker, 0)
    for process, stop_signal in zip(
        old_workers.processes, (signal.SIGKILL, signal.SIGTERM, signal.SIGTERM), strict=True
    ):
        process.send_signal(stop_signal)
        new_workers.processes.append(new_workers.start_process())
        chaos.fault_counts["worker: upgrade"] += 1
        chaos.wait_until(lambda process=process: process.exit_code is not None, "an old worker to end")
        chaos.inject_faults([chaos.kafka_faults], until_count=chaos.fault_counts.total() + 1)
    return new_workers


def check_upgrade(old_release, batches, archive, expected):
    """Check the rows that 0.1.0 archived, update `expected` to the remaining records, and return the remaining rows.

    Each symbol must continue exactly from the last state that 0.1.0 saved, which after a kill precedes its last record.
    """
    is_new = archive["settings"] == archive["symbol"].map(lambda symbol: expected[symbol][0].settings)
    bar_counts = []
    for symbol, batch in batches.items():
        is_symbol = archive["symbol"] == symbol
        old_rows, new_rows = archive[is_symbol & ~is_new], archive[is_symbol & is_new]
        records, states = old_release.run_engine(symbol, encode_events(batch[: len(old_rows)].to_events()))
        if records:
            assert_table_matches(
                old_rows[["time", "status", "rv_today", "variance_1d"]], list(map(decode_forecast, records))
            )
        for saved_count in range(len(old_rows), -1, -1):
            engine = Engine()
            if saved_count:
                engine.restore(states[saved_count - 1])
            remaining = engine.run(batch[saved_count:])[len(old_rows) - saved_count :]
            if [record.variance_1d for record in remaining[-1:].to_forecasts()] == list(new_rows["variance_1d"][-1:]):
                break
        expected[symbol] = remaining.to_forecasts()
        bar_counts.append((saved_count, len(old_rows)))
    print(f"Each symbol's bars in the saved state, and published, at the upgrade: {bar_counts}")
    assert any(saved_count for saved_count, _ in bar_counts)
    return archive[is_new]


def assert_table_matches(table, records):
    expected = pd.DataFrame(map(msgspec.structs.asdict, records))
    table = table[[name for name in table if name in expected]].reset_index(drop=True)
    pd.testing.assert_frame_equal(table, expected[list(table)].astype(table.dtypes), check_exact=True)


def check_forecasts_topic(pipeline, expected):
    """Check that the deduplicated topic is ordered and complete, and duplicates identical. Return their count."""
    records_by_symbol, duplicate_count = {symbol: {} for symbol in expected}, 0
    for message in pipeline.read_topic("forecasts"):
        record, records_by_time = decode_forecast(message.value), records_by_symbol[message.key.decode()]
        if records_by_time and record.time <= next(reversed(records_by_time)):
            assert record == records_by_time[record.time]
            duplicate_count += 1
        else:
            records_by_time[record.time] = record
    for symbol, records in expected.items():
        assert list(records_by_symbol[symbol].values()) == records
    return duplicate_count


def check_bridge(pipeline, feed):
    """Check the bridge's output, and return its duplicate count. A bridge suspended during a send may repeat it."""
    bars = [event for event in read_published_events(pipeline.kafka, NAMESPACE) if event.symbol in feed.bridged_bars]
    for symbol, expected in feed.bridged_bars.items():
        assert list(dict.fromkeys(bar for bar in bars if bar.symbol == symbol)) == expected
    dead_letter_ids = [msgspec.json.decode(value)["px"] for _, value in pipeline.read_dead_letters()]
    assert sorted(set(dead_letter_ids)) == feed.invalid_trade_ids
    return len(bars) - len(set(bars)) + len(dead_letter_ids) - len(feed.invalid_trade_ids)
