"""`volstream produce kafka` on a real broker, compared with bars aggregated by pandas."""

import json
import signal
import time
from contextlib import closing

import pandas as pd
import pytest
from services import wait_until
from support.pipeline import create_pipeline  # noqa: F401
from support.source_topic import (
    FIELD_ARGUMENTS,
    SESSION_OPEN,
    SourceTopic,
    compute_expected_bars,
    make_trades,
    read_published_bars,
    read_published_events,
    read_topic_records,
)

from volstream import replay
from volstream.stream.schema.events import Clock, Tick

INVALID_RECORDS = [{"value": b"junk", "partition": 0}, {"value": b'{"ric": "AAA", "ts": 5, "px": 1}', "partition": 1}]


@pytest.fixture
def source_topic(pipeline):
    with closing(SourceTopic(pipeline.kafka, f"{pipeline.namespace}-trades")) as topic:
        yield topic


@pytest.fixture
def start_bridge(pipeline, source_topic, tmp_path):
    def start_command(*args, fields=FIELD_ARGUMENTS, **options):
        log_path = tmp_path / f"bridge-{len(list(tmp_path.glob('*.log')))}.log"
        common_args = ["--from-topic", source_topic.name, *fields, "--metrics-port", 0, "--session-seconds", 2]
        return pipeline.start_command(log_path, "produce", "kafka", *common_args, *args, **options)

    return start_command


def read_bars(pipeline):
    return read_published_bars(pipeline.kafka, pipeline.namespace)


def read_dead_letter_causes(pipeline):
    return sorted(headers["cause"] for headers, _ in pipeline.read_dead_letters())


@pytest.mark.parametrize("keyed", [True, False], ids=["keyed", "not keyed"])
def test_out_of_order_trades_produce_expected_bars_and_forecasts(pipeline, source_topic, start_bridge, keyed):
    trades = make_trades(jitter_ms=1900, minutes=20, trades_per_symbol=600)
    source_topic.write_trades(trades, keyed)
    source_topic.write_records(*INVALID_RECORDS)
    source_topic.write_trades(trades[:1].assign(px=999.0), keyed)
    assert "1,800 used, 1 late, 2 dead letter" in start_bridge("--exit-at-end").wait_for_exit()
    assert read_bars(pipeline) == compute_expected_bars(trades)
    assert read_dead_letter_causes(pipeline) == ["invalid", "malformed"]
    assert len(read_topic_records(pipeline.kafka, source_topic.name)) == 1803

    pipeline.consume_to_end()
    tape = pd.DataFrame(compute_expected_bars(trades)["AAA"], columns=["time", "open", "high", "low", "close"])
    expected = replay(tape.assign(symbol="AAA", time=pd.to_datetime(tape["time"], unit="us", utc=True)), label="end")
    assert [record.rv_today for record in pipeline.get_history("AAA")] == list(expected["rv_today"])

    later_trades = make_trades(minutes=10, start=SESSION_OPEN + pd.Timedelta("20min"))
    source_topic.write_trades(later_trades, keyed)
    assert "900 used, 0 late." in start_bridge("--exit-at-end").wait_for_exit()
    assert read_bars(pipeline) == compute_expected_bars(pd.concat([trades, later_trades]))


@pytest.mark.parametrize(
    "crash_at",
    [
        ("stream.kafka.dead_letters.DeadLetterProducer.send", "before", 1),
        ("stream.kafka.dead_letters.DeadLetterProducer.send", "after", 1),
        ("producers.kafka.publisher.Publisher.send_events", "after", 2),
        ("producers.kafka.publisher.Publisher.flush", "after", 1),
        ("producers.bridge.consumer_group.SourceConsumer.commit_checkpoints", "after", 3),
    ],
    ids=lambda crash_at: f"{crash_at[1]} {crash_at[0].rpartition('.')[2]}",
)
def test_crash_at_any_step_causes_no_loss_or_duplicates(pipeline, source_topic, start_bridge, crash_at):
    trades = make_trades(trades_per_symbol=100)
    source_topic.write_records(*INVALID_RECORDS)
    source_topic.write_trades(trades[:170])
    start_bridge(crash_at=crash_at).wait_for_exit(-signal.SIGKILL)
    source_topic.write_trades(trades[170:])
    assert " 0 late" in start_bridge("--exit-at-end").wait_for_exit()
    assert read_bars(pipeline) == compute_expected_bars(trades)
    assert read_dead_letter_causes(pipeline) == ["invalid", "malformed"]


@pytest.mark.parametrize(("keyed", "expected_log_text"), [(True, "assigned partitions 2, 3 "), (False, "standing by")])
def test_surviving_bridge_takes_over_partitions_of_killed_bridge(
    pipeline, source_topic, start_bridge, keyed, expected_log_text
):
    trades = make_trades(symbols=list("ABCDEFGH"), trades_per_symbol=40)
    source_topic.write_trades(trades[:150], keyed)
    bridges = [start_bridge(), start_bridge()]
    wait_until(
        lambda: any(expected_log_text in bridge.log_path.read_text() for bridge in bridges) and read_bars(pipeline),
        "both to join",
    )
    source_topic.write_trades(trades[150:], keyed)
    bridges[0].kill()
    wait_until(lambda: len(read_bars(pipeline)) == 8, "every symbol")
    bridges[1].stop()
    start_bridge("--exit-at-end").wait_for_exit()
    assert read_bars(pipeline) == compute_expected_bars(trades)


def test_idle_feed_finalizes_by_wall_time_and_halted_symbol_gets_clock_event(pipeline, source_topic, start_bridge):
    end = pd.Timestamp.now("UTC").floor("5min") - pd.Timedelta("5min")
    source_topic.write_trades(
        make_trades(["HALTED"], minutes=4, trades_per_symbol=5, start=end - pd.Timedelta("10min"))
    )
    start_bridge("--exit-at-end", "--calendar", "24/7").wait_for_exit()
    source_topic.write_trades(make_trades(["BUSY"], trades_per_symbol=1).assign(ts=end.value // 10**6 - 1000))
    # With this delay, the feed's bar ends about now.
    start_bridge("--calendar", "24/7", "--delay", round(time.time() - end.timestamp()))

    def read_events_at_bar_end():
        return {
            (event.symbol, type(event))
            for event in read_published_events(pipeline.kafka, pipeline.namespace)
            if event.time == end
        }

    wait_until(lambda: read_events_at_bar_end() == {("BUSY", Tick), ("HALTED", Clock)}, "the bar and the clock")


def test_mapping_that_matches_no_record_exits_and_lists_fields(pipeline, source_topic, start_bridge):
    assert "is empty" in start_bridge("--exit-at-end").wait_for_exit()
    bridge = start_bridge()
    source_topic.write_records(
        {"key": b"US1", "value": json.dumps({"ric": "A", "ts": 1709649062, "last": {"px": "5"}}).encode()}
    )
    output = bridge.wait_for_exit(1)
    for expected_text in "no field `px` for the price", "@key = 'US1'", "last.px = '5'":
        assert expected_text in output
    assert "there is no topic" in start_bridge("--from-topic", "missing").wait_for_exit(1)
    assert read_dead_letter_causes(pipeline) == [] == read_published_events(pipeline.kafka, pipeline.namespace)


def test_bridge_reads_bars_using_config_file_and_from_kafka(pipeline, source_topic, start_bridge, tmp_path):
    (tmp_path / "volstream.toml").write_text(
        'label = "start"\nbar_seconds = 60\n'
        'fields = {symbol = "@key", time = "t", open = "o", high = "h", low = "l", close = "c"}\n'
        '[symbol_map]\n"EUR=" = "SPX"\n'
    )
    minute_bars = [
        {"t": SESSION_OPEN.timestamp() + 60 * index, "o": index + 2, "h": index + 4, "l": index + 1, "c": index + 3}
        for index in range(10)
    ]
    source_topic.write_records(*({"key": b"EUR=", "value": json.dumps(bar).encode()} for bar in minute_bars))
    start_bridge("--exit-at-end", "--from-kafka", pipeline.kafka, fields=[]).wait_for_exit()
    assert [bar[1:] for bar in read_bars(pipeline)["SPX"]] == [(2, 8, 1, 7), (7, 13, 6, 12)]
