"""`produce live` and `produce orats` on a real broker."""

from contextlib import closing, suppress

import numpy as np
import pytest
from kafka import TopicPartition
from services import wait_until
from support.fake_orats import FakeOrats
from support.fake_vendors import TOKEN, FakeMarket, FakeTimer, FakeTimerExpired, FakeTradier, parse_ny_time

from volstream.producers.kafka.publisher import Publisher
from volstream.producers.live.feed import FeedMetrics, LiveFeed
from volstream.producers.live.kafka_producer import publish_live_feed, publish_orats_feed, read_feed_progress
from volstream.producers.live.progress import FeedProgress
from volstream.producers.live.recorder import TapeRecorder
from volstream.producers.vendors.orats.client import OratsClient
from volstream.producers.vendors.orats.feed import OratsFeed
from volstream.producers.vendors.tradier import Tradier
from volstream.stream.kafka.connection import open_consumer
from volstream.stream.kafka.topics import DEFAULT_PARTITION_COUNT, compute_partition
from volstream.stream.runtime.metrics import ProducerMetrics
from volstream.stream.schema.event_batch import ANNOUNCEMENT, IMPLIED, RESET, TICK, EventBatch
from volstream.stream.schema.events import Clock, Reset, Tick, decode_events, encode_events
from volstream.stream.settings import EngineSettings
from volstream.stream.times import from_micros


@pytest.fixture
def timer():
    return FakeTimer(0)


@pytest.fixture
def market():
    return FakeMarket()


@pytest.fixture
def read_topic_rows(kafka_address, namespace):
    def read_rows(symbol="SPX"):
        topic_partition = TopicPartition(
            f"{namespace}.events", compute_partition(symbol.encode(), DEFAULT_PARTITION_COUNT)
        )
        records = []
        with closing(open_consumer(kafka_address)) as consumer:
            consumer.assign([topic_partition])
            consumer.seek(topic_partition, 0)
            end = consumer.end_offsets([topic_partition])[topic_partition]
            wait_until(
                lambda: records.extend(consumer.poll(500).get(topic_partition, ())) or len(records) == end,
                "the records",
                120,
            )
        events = [event for record in records if record.key == symbol.encode() for event in decode_events(record.value)]
        return EventBatch.from_events("SPX", events).rows

    return read_rows


@pytest.fixture
def produce_live(kafka_address, namespace, timer, market, monkeypatch):
    monkeypatch.setenv("TRADIER_TOKEN", TOKEN)
    with FakeTradier(timer, {"SPX": market}) as vendor, closing(Tradier(vendor.url)) as source:

        def run_producer(start, end, **options):
            timer.time, timer.end = parse_ny_time(start), parse_ny_time(end)
            feed = LiveFeed(["SPX"], EngineSettings(), source, timer=timer)
            with suppress(FakeTimerExpired):
                publish_live_feed(feed, kafka_address, namespace, FeedMetrics(feed.source_name), **options)

        yield run_producer


@pytest.fixture
def produce_orats(kafka_address, namespace, timer):
    with FakeOrats(timer, ("SPX", "ACME")) as server, closing(OratsClient(TOKEN, server.url, timer)) as client:

        def run_producer(start, end, symbol="SPX", **options):
            timer.time, timer.end = parse_ny_time(start), parse_ny_time(end)
            feed = OratsFeed(client, "cores", 20_000)
            with suppress(FakeTimerExpired):
                publish_orats_feed(feed, [symbol], kafka_address, namespace, ProducerMetrics("orats"), **options)

        yield run_producer


def test_restart_causes_no_gap_or_duplicates(produce_live, read_topic_rows, market, kafka_address, namespace, tmp_path):
    with closing(TapeRecorder(tmp_path / "tape.jsonl")) as recorder:
        produce_live("2024-11-20 15:32", "2024-11-20 15:47", recorder=recorder)
        colocated_symbol = next(
            name
            for name in (f"N{index}" for index in range(999))
            if compute_partition(name.encode(), DEFAULT_PARTITION_COUNT)
            == compute_partition(b"SPX", DEFAULT_PARTITION_COUNT)
        )
        with Publisher(kafka_address, namespace) as publisher:
            for _ in range(300):
                publisher.send_event(Tick(colocated_symbol, from_micros(parse_ny_time("2024-11-22 10:00")), 1.0))
        produce_live("2024-11-22 10:02", "2024-11-22 10:21", recorder=recorder)
    rows = read_topic_rows()
    fields = ["time", "price"]
    np.testing.assert_array_equal(
        rows[rows["kind"] == TICK][fields], market.get_bars_between(0, parse_ny_time("2024-11-22 10:20"))[fields]
    )
    lines = (tmp_path / "tape.jsonl").read_bytes().splitlines()
    assert lines == [encode_events(event) for event in EventBatch("SPX", rows).to_events()]


def test_future_tick_does_not_suppress_bars_and_start_over_resets_symbol(
    produce_live, read_topic_rows, kafka_address, namespace
):
    with Publisher(kafka_address, namespace) as publisher:
        publisher.send_event(Tick("SPX", from_micros(parse_ny_time("2090-01-03 10:00")), 1.0))
    produce_live("2024-11-05 20:00", "2024-11-05 20:00")
    produce_live("2024-11-05 20:00", "2024-11-05 20:00", start_over=True)
    rows = read_topic_rows()[1:]
    (reset_index,) = np.flatnonzero(rows["kind"] == RESET)
    assert reset_index > 2 * 78 and rows[:reset_index].tobytes() == rows[reset_index + 1 :].tobytes()


@pytest.mark.parametrize("reset", [False, True])
def test_read_feed_progress_scans_back_until_reset(kafka_address, namespace, reset):
    tick_time, clock_time = parse_ny_time("2024-11-22 10:00"), parse_ny_time("2024-11-22 10:05")
    with Publisher(kafka_address, namespace) as publisher:
        publisher.send_event(Tick("SPX", from_micros(tick_time), 1.0, delay=60))
        if reset:
            publisher.send_event(Reset("SPX", from_micros(tick_time)))
        for _ in range(200):
            publisher.send_event(Clock("SPX", from_micros(clock_time), 900))
    progress = read_feed_progress(kafka_address, namespace, ["SPX", "OTHER"], "tick_time")
    assert progress == {
        "SPX": FeedProgress(0 if reset else tick_time, clock_time, 0, 900, 0 if reset else 1),
        "OTHER": FeedProgress(),
    }


def test_orats_history_is_sent_once_and_never_future_dated(produce_orats, read_topic_rows):
    produce_orats("2024-11-23 11:00", "2024-11-23 12:00")
    saturday_rows = read_topic_rows()
    assert saturday_rows[["time", "as_of"]][-2:].tolist() == [
        (parse_ny_time("2024-11-22 09:30"), parse_ny_time("2024-11-21 15:46")),
        (parse_ny_time("2024-11-23 11:00"), parse_ny_time("2024-11-22 15:46")),
    ]
    produce_orats("2024-11-26 10:02", "2024-11-26 10:11")
    times = read_topic_rows()["time"][len(saturday_rows) :]
    expected = ["25 09:30", "26 09:30", "26 10:02", "26 10:04:30", "26 10:09:30"]
    assert times.tolist() == [parse_ny_time(f"2024-11-{time}") for time in expected]


def test_orats_history_is_merged_with_tape_in_time_order(produce_orats, read_topic_rows, market):
    prices = EventBatch("SPX", market.get_bars_between(0, parse_ny_time("2024-11-15 16:00")))
    produce_orats("2024-11-23 11:00", "2024-11-23 12:00", prices=[prices[:100], prices[100:]], once=True)
    rows = read_topic_rows()
    assert (np.diff(rows["time"]) >= 0).all() and (rows["kind"] == TICK).sum() == len(prices)
    is_within_tape = (rows["time"] >= parse_ny_time("2024-11-04 09:30")) & (
        rows["time"] <= parse_ny_time("2024-11-15 16:00")
    )
    assert (rows["kind"][is_within_tape] == IMPLIED).sum() == 10


def test_upcoming_earnings_are_published_with_options_data(produce_orats, read_topic_rows):
    produce_orats("2024-11-23 11:00", "2024-11-25 09:00", "ACME")
    rows = read_topic_rows("ACME")
    assert rows[rows["kind"] == ANNOUNCEMENT][["at", "label"]].tolist() == [
        (parse_ny_time("2024-11-26 09:00"), b"earnings")
    ]
