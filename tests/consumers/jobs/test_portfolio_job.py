"""Tests `volstream books` as real processes, downstream of a worker that publishes to Kafka."""

import json
import re
import signal

import httpx
import pandas as pd
import pytest
from services import wait_until
from support.pipeline import compute_expected_forecasts, create_pipeline, simulate_events  # noqa: F401

from volstream.consumers.jobs.portfolio_job import PortfolioJob
from volstream.consumers.worker.checkpoints import OFFSET_FIELDS
from volstream.portfolio import Books
from volstream.producers.files.side_files.positions import read_books
from volstream.stream.errors import SettingsError
from volstream.stream.kafka.topics import NamespaceTopics, compute_partition
from volstream.stream.schema.book import Position, decode_book, encode_position

SYMBOLS = ["A", "B", "C"]
BOOK_NAMES = [f"desk {index}" for index in range(8)]
CSV_ROWS = "".join(
    f"{name},{symbol},{(index + 1) * (1000 - 700 * symbol_index)},500\n"
    for index, name in enumerate(BOOK_NAMES)
    for symbol_index, symbol in enumerate(SYMBOLS[: 2 + index % 2])
)


@pytest.fixture
def books_path(tmp_path):
    (tmp_path / "books.csv").write_text(f"book,symbol,value,limit\n{CSV_ROWS}")
    return tmp_path / "books.csv"


@pytest.fixture(scope="module")
def batches():
    return [simulate_events(symbol, days=6, seed=seed) for seed, symbol in enumerate(SYMBOLS)]


def compute_expected_books(books_path, batches):
    books, records = Books(read_books(books_path)), {}
    for batch in batches:
        books.add_records(compute_expected_forecasts(batch))
    for record in (record for batch in books.finish() for record in batch.records()):
        records.setdefault(record.book, []).append(record)
    return records


def start_books(pipeline, books_path, *flags, log="books.log", **options):
    return pipeline.start_worker(
        books_path.with_name(log), books_path, "--history=all", *flags, command="books", **options
    )


def get_latest_book(pipeline, name):
    return pipeline.client.get_books([name], allow_stale=True, skip_unknown=True).get(name)


def test_kill_at_each_step_leaves_redis_and_archive_equal_to_replay(pipeline, books_path, batches):
    crash_points = [
        ("consumers.sinks.archive.writer.ArchiveWriter.sync", "before", 5),
        ("consumers.sinks.redis.store.RedisStore.apply_writes", "after", 8),
        ("consumers.metrics.portfolio.PortfolioMetrics.record_published", "before", 1),
        ("consumers.metrics.worker.WorkerMetrics.record_saves", "before", 3),
    ]
    flags = ["--save-seconds=0", "--session-seconds=1", "--archive", books_path.with_name("archive")]
    expected = compute_expected_books(books_path, batches)
    for index, crash_point in enumerate([*crash_points, None]):
        pipeline.send_batches(*(batch[90 * index : 90 * index + (90 if crash_point else 200)] for batch in batches))
        pipeline.consume_to_end(to_kafka=True)
        start_books(pipeline, books_path, *flags, "--exit-at-end", crash_at=crash_point).wait_for_exit(
            -signal.SIGKILL if crash_point else 0
        )

    archived = pd.read_parquet(books_path.with_name("archive") / f"{pipeline.namespace}.books").sort_values("time")
    assert pipeline.client.books() == BOOK_NAMES == sorted(expected)
    for name, records in expected.items():
        assert len(records) == 6 * 78
        assert pipeline.client.book_history(name) == records
        archived_rows = archived[archived["book"] == name]
        assert list(archived_rows["value_at_risk_99_1d"]) == [record.value_at_risk_99_1d for record in records]
    restored_books = Books()
    restored_books.restore(pipeline.redis.get(f"{pipeline.namespace}:member:C"))
    assert restored_books.get_latest_time("C") == batches[2].rows["time"][-1]


def test_processes_share_books_and_apply_file_edits_and_position_events(pipeline, books_path, batches):
    def send_bars(start_index, end_index):
        pipeline.send_batches(*(batch[start_index:end_index] for batch in batches))
        time = compute_expected_forecasts(batches[0])[end_index - 1].time
        wait_until(
            lambda: all((book := get_latest_book(pipeline, name)) and book.time == time for name in names), "books"
        )

    def get_partition_counts():
        return sorted(len(heartbeat.partitions) for heartbeat in pipeline.client.list_book_workers())

    def send_position(key, value):
        pipeline.send_raw_records({"key": key, "value": value}, topic="positions")

    names = BOOK_NAMES
    first, second = (start_books(pipeline, books_path, log=log) for log in ("first", "second"))
    with pipeline.run_worker_thread(to_kafka=True):
        wait_until(lambda: get_partition_counts() == [2, 2], "an even assignment")
        send_bars(0, 100)
        first.stop()
        send_bars(100, 200)
        expected = compute_expected_books(books_path, [batch[:200] for batch in batches])
        assert {name: pipeline.client.book_history(name) for name in BOOK_NAMES} == expected

        send_position(b"desk 1", encode_position(Position("desk 1", "A", value=5)))
        send_position(b"new", encode_position(Position("new", "C", value=7)))
        send_position(b"desk 2", encode_position(Position("desk 1", "A", value=9)))
        send_position(b"desk 1", b'{"book": "desk 1", "symbol": "A"}')
        pipeline.send_raw_records({"key": b"A", "value": b"junk"}, topic="forecasts")
        books_path.write_text(books_path.read_text().replace("desk 0,A,1000", "desk 0,A,3").replace("desk 7", "desk 8"))
        names = [*BOOK_NAMES[:7], "desk 8", "new"]
        wait_until(lambda: not get_latest_book(pipeline, "desk 7"), "the new file")
        wait_until(lambda: len(pipeline.read_dead_letters()) == 3, "the events")
        books_path.write_text("book,symbol,value\ndesk 0,A,much\n")
        address = re.search(r"metrics at (\S+)/metrics", second.log_path.read_text())[1]
        wait_until(lambda: "books.csv" in httpx.get(f"{address}/readyz").text, "the bad file to show")
        send_bars(200, 201)
        wait_until(lambda: get_latest_book(pipeline, "desk 0").detail == "positions_refused", "the refusal")
        assert "volstream_books_file_refused 1.0" in httpx.get(f"{address}/metrics", timeout=60).text

    assert [get_latest_book(pipeline, name).values["A"] for name in ("desk 0", "desk 1")] == [3, 5]
    assert get_latest_book(pipeline, "new").values == {"C": 7}
    assert sorted(headers["cause"] for headers, _ in pipeline.read_dead_letters()) == [
        "invalid",
        "invalid",
        "wrong_key",
    ]
    value_at_risk = get_latest_book(pipeline, "desk 2").value_at_risk_99_1d
    wait_until(
        lambda: f'value_at_risk{{book="desk 2"}} {value_at_risk}' in httpx.get(f"{address}/metrics", timeout=60).text,
        "the risk gauge",
    )
    assert 'volstream_book_limit{book="desk 2"} 500.0' in httpx.get(f"{address}/metrics", timeout=60).text


def test_position_event_with_unknown_field_is_dead_lettered(pipeline, books_path, batches):
    event = {"book": "desk 1", "symbol": "A", "value": 9}
    unknown_fields = {"gamma": -0.4, "direction": "short", "ccy": "EUR"}
    events = [
        event | {"value": 5, "time": "2010-01-04T15:00:00Z", "limit": 700},
        *(event | {name: value} for name, value in unknown_fields.items()),
        [event, event | {"trader": "x"}],
    ]
    pipeline.consume_to_end(to_kafka=True)
    start_books(pipeline, books_path, "--exit-at-end").wait_for_exit(0)
    records = ({"key": b"desk 1", "value": json.dumps(value).encode()} for value in events)
    pipeline.send_raw_records(*records, topic="positions")
    start_books(pipeline, books_path, "--exit-at-end").wait_for_exit(0)
    pipeline.send_batches(*(batch[:20] for batch in batches))
    pipeline.consume_to_end(to_kafka=True)
    start_books(pipeline, books_path, "--exit-at-end").wait_for_exit(0)

    for name, (headers, _) in zip([*unknown_fields, "trader"], pipeline.read_dead_letters(), strict=True):
        assert headers["cause"] == "invalid"
        assert f"`{name}`" in headers["detail"]
    book = get_latest_book(pipeline, "desk 1")
    assert (book.values["A"], book.limit) == (5, 700)


def test_book_gauges_survive_restart_without_new_records(pipeline, books_path, batches):
    pipeline.send_batches(*(batch[:100] for batch in batches))
    pipeline.consume_to_end(to_kafka=True)
    start_books(pipeline, books_path, "--exit-at-end").wait_for_exit(0)
    job, book = PortfolioJob(books_path, read_books), get_latest_book(pipeline, "desk 3")
    metrics = job.metrics

    def read_gauges():
        names = ("value_at_risk", "limit", "valid_until_timestamp_seconds")
        return [metrics.registry.get_sample_value(f"volstream_book_{name}", {"book": "desk 3"}) for name in names]

    with pipeline.run_worker_thread(job=job):
        wait_until(lambda: all(read_gauges()), "the gauges")
        assert read_gauges() == [book.value_at_risk_99_1d, 500, book.valid_until.timestamp()]
    assert metrics.registry.get_sample_value("volstream_book_records_total") == 0


def test_missing_constituent_is_reported_after_backlog_timeout(pipeline, books_path, batches, monkeypatch):
    monkeypatch.setattr("volstream.consumers.jobs.portfolio_job.BACKLOG_TIMEOUT_SECONDS", 1)
    pipeline.send_batches(batches[0], batches[1])
    pipeline.consume_to_end(to_kafka=True)
    with pipeline.run_worker_thread(job=PortfolioJob(books_path, read_books)) as worker:
        worker.wait_until(lambda: get_latest_book(pipeline, "desk 1"), "the backlog timeout")
    assert (get_latest_book(pipeline, "desk 1").status, get_latest_book(pipeline, "desk 1").faults["C"]) == (
        "degraded",
        "unknown",
    )
    assert get_latest_book(pipeline, "desk 0") == compute_expected_books(books_path, batches)["desk 0"][-1]


def send_positions(pipeline, *positions):
    records = ({"key": position.book.encode(), "value": encode_position(position)} for position in positions)
    pipeline.send_raw_records(*records, topic="positions")


def test_kill_and_redis_flush_keep_the_order_of_events_and_file_edits(pipeline, books_path, batches):
    def get_values(name):
        return (book := get_latest_book(pipeline, name)) and book.values

    def write_file(value):
        rows = f"desk 0,A,{value},firm\ndesk 0,B,20,firm\ndesk 1,B,300,firm\n"
        books_path.write_text(f"book,symbol,value,parent\n{rows}")

    assert len({compute_partition(name, 4) for name in (b"desk 0", b"desk 1", b"firm")}) > 1
    write_file(1)
    pipeline.send_batches(*(batch[:78] for batch in batches))
    pipeline.consume_to_end(to_kafka=True)
    send_positions(pipeline, Position("desk 1", "B", value=400))
    process = start_books(pipeline, books_path, "--to-kafka")
    wait_until(lambda: get_values("firm") == {"A": 1, "B": 420}, "the file, below the earlier event")
    send_positions(pipeline, Position("desk 0", "A", value=2), Position("desk 0", "B", value=30))
    wait_until(lambda: get_values("desk 0") == {"A": 2, "B": 30}, "the events, with no new bar")
    write_file(5)
    expected = {"desk 0": {"A": 5, "B": 30}, "desk 1": {"B": 400}, "firm": {"A": 5, "B": 430}}
    wait_until(lambda: {name: get_values(name) for name in expected} == expected, "the edit, with no new bar")
    history = pipeline.client.book_history("desk 0")
    assert history[-1].interim
    wait_until(
        lambda: (
            [decode_book(record.value) for record in pipeline.read_topic("books") if record.key == b"desk 0"] == history
        ),
        "the books topic",
    )
    record_count = len(pipeline.read_topic("positions"))

    process.kill()
    pipeline.delete_redis_keys()
    start_books(pipeline, books_path, "--exit-at-end", "--archive", books_path.with_name("archive")).wait_for_exit(0)
    assert {name: get_values(name) for name in expected} == expected
    assert len(pipeline.read_topic("positions")) == record_count
    archived = pd.read_parquet(books_path.with_name("archive") / f"{pipeline.namespace}.books")
    assert list(archived[archived.book == "desk 0"].sort_values("time").gross[-2:]) == [21, 35]


def test_checkpoint_with_offsets_of_one_positions_partition_is_resumed(pipeline, books_path, batches):
    pipeline.send_batches(*(batch[:50] for batch in batches))
    pipeline.consume_to_end(to_kafka=True)
    start_books(pipeline, books_path, "--exit-at-end").wait_for_exit(0)
    for key in pipeline.redis.keys(f"{pipeline.namespace}:book-partition:*"):
        offsets = {name: pipeline.redis.hget(key, name).rsplit(b",", 3)[0] for name in OFFSET_FIELDS}
        pipeline.redis.hset(key, mapping=offsets | {"format": 2})
        pipeline.redis.hdel(key, "state:file")
    pipeline.send_batches(*(batch[50:100] for batch in batches))
    pipeline.consume_to_end(to_kafka=True)
    start_books(pipeline, books_path, "--exit-at-end").wait_for_exit(0)
    expected = compute_expected_books(books_path, [batch[:100] for batch in batches])
    assert {name: pipeline.client.book_history(name) for name in BOOK_NAMES} == expected


def test_positions_topic_that_expires_is_rejected(pipeline):
    with pipeline.open_admin() as admin, NamespaceTopics(pipeline.kafka, pipeline.namespace) as topics:
        admin.create_topics({topics.positions: {"configs": {"retention.ms": "86400000"}}}, wait_for_metadata=True)
        with pytest.raises(SettingsError, match=r"set retention\.ms=-1"):
            topics.ensure_topic(topics.positions)
