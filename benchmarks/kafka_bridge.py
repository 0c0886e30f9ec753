"""Measures aggregation of a trades topic into bars: `produce kafka` against a Quix Streams tumbling window.

python -m benchmarks.kafka_bridge [TRADES]
"""

import sys
import uuid
from itertools import chain

import msgspec
import numpy as np
import pandas as pd
from confluent_kafka.admin import AdminClient, NewTopic

from volstream.producers.kafka.topic_reader import TopicReader
from volstream.stream.kafka.topics import KafkaAdmin

from .support.kafka_baselines import open_quix_app
from .support.kafka_environment import KafkaEnvironment, run_command, start_kafka_environment
from .support.measurement import measure_seconds, print_measurement, print_ratio

DEFAULT_TRADE_COUNT = 1_000_000
SYMBOL_COUNT = 100
PARTITION_COUNT = 4
OPEN_MS = 1_709_649_000_000
BAR_MS = 300_000
BAR_COUNT = 12


def make_trades(count: int) -> pd.DataFrame:
    """Return an hour of trades with 50 ms of jitter and none on a bar boundary, then a closing trade per symbol."""
    rng, names = np.random.default_rng(0), np.array([f"S{index:03}" for index in range(SYMBOL_COUNT)])
    times = np.sort(rng.choice(BAR_COUNT * BAR_MS, count, replace=False)) + OPEN_MS
    times = times[times % BAR_MS > 0]
    times = times[np.argsort(times + rng.uniform(0, 50, len(times)))]
    trades = pd.DataFrame({"ric": rng.choice(names, len(times)), "ts": times})
    closing_trades = pd.DataFrame({"ric": names, "ts": OPEN_MS + BAR_COUNT * BAR_MS + 60_000})
    trades = pd.concat([trades, closing_trades], ignore_index=True)
    return trades.assign(px=rng.uniform(99, 101, len(trades)).round(4), size=100, venue="XNAS")


def load_trades(environment: KafkaEnvironment, topic: str, trades: pd.DataFrame) -> None:
    admin = AdminClient({"bootstrap.servers": environment.kafka_address})
    admin.create_topics([NewTopic(topic, PARTITION_COUNT, 1)])[topic].result()
    producer = environment.create_producer(**{"compression.type": "lz4", "queue.buffering.max.messages": len(trades)})
    for trade in trades.to_dict("records"):
        producer.produce(topic, msgspec.json.encode(trade), trade["ric"])
    producer.flush()


def verify_bars(environment: KafkaEnvironment, topic: str, trades: pd.DataFrame) -> None:
    """Assert that `topic` holds every complete bar exactly once, with the prices that pandas computes."""
    ordered = trades[:-SYMBOL_COUNT].sort_values("ts")
    expected = ordered.groupby(["ric", (ordered["ts"] // BAR_MS + 1) * BAR_MS])["px"].ohlc()
    with KafkaAdmin(environment.kafka_address) as admin, TopicReader.from_cluster(admin, topic) as reader:
        records = chain.from_iterable(
            chain.from_iterable(
                reader.read_range(*partition_range) for partition_range in enumerate(reader.offset_ranges)
            )
        )
        values = [msgspec.json.decode(record.value) for record in records]
    bars = pd.DataFrame(chain.from_iterable(value if isinstance(value, list) else [value] for value in values))
    bars["time"] = pd.to_datetime(bars["time"]).dt.as_unit("ms").astype("int64")
    bars = bars[bars["time"] <= OPEN_MS + BAR_COUNT * BAR_MS].set_index(["symbol", "time"]).sort_index()
    assert list(bars.index) == list(expected.index), topic
    assert (bars[["open", "high", "low", "price"]].to_numpy() == expected.to_numpy()).all(), topic


def measure_bridge(environment: KafkaEnvironment, topic: str, trades: pd.DataFrame) -> float:
    events_topic = environment.create_topic(namespace := uuid.uuid4().hex)
    arguments = ["produce", "kafka", "--from-topic", topic, "--fields", "symbol=ric,time=ts,price=px"]
    seconds = measure_seconds(
        lambda: run_command(environment.build_cli_command(namespace, *arguments, "--exit-at-end"))
    )
    verify_bars(environment, events_topic, trades)
    return seconds


def measure_quix(environment: KafkaEnvironment, topic: str, trades: pd.DataFrame) -> float:
    events_topic = environment.create_topic(uuid.uuid4().hex)
    bars = trades[:-SYMBOL_COUNT].groupby(["ric", trades["ts"] // BAR_MS]).ngroups
    command = [
        sys.executable,
        "-m",
        "benchmarks.kafka_bridge",
        "quix",
        environment.kafka_address,
        topic,
        events_topic,
        str(bars),
    ]
    seconds = measure_seconds(lambda: run_command(command))
    verify_bars(environment, events_topic, trades)
    return seconds


def run_quix_aggregator(kafka: str, topic: str, events_topic: str, bars: str) -> None:
    """Aggregate at least once and without a changelog: the fastest mode, with weaker guarantees than the bridge."""
    from datetime import UTC, datetime

    def open_bar(trade: dict) -> list:
        """Return [first time, open, high, low, last time, close]."""
        return [trade["ts"], trade["px"], trade["px"], trade["px"], trade["ts"], trade["px"]]

    def update_bar(bar: list, trade: dict) -> list:
        time, price = trade["ts"], trade["px"]
        if time < bar[0]:
            bar[0], bar[1] = time, price
        if time >= bar[4]:
            bar[4], bar[5] = time, price
        bar[2], bar[3] = max(bar[2], price), min(bar[3], price)
        return bar

    def build_tick(window: dict, key: bytes, *_: object) -> dict:
        _, start, high, low, _, close = window["value"]
        time = datetime.fromtimestamp(window["end"] / 1000, UTC).isoformat()
        prices = {"price": close, "open": start, "high": high, "low": low}
        return {"type": "tick", "symbol": key.decode(), "time": time, **prices}

    with open_quix_app(kafka, use_changelog_topics=False, commit_interval=30) as app:
        trades = app.dataframe(app.topic(topic, timestamp_extractor=lambda trade, *_: trade["ts"]))
        windows = trades.tumbling_window(BAR_MS, grace_ms=2000).reduce(update_bar, open_bar).final()
        windows.apply(build_tick, metadata=True).to_topic(app.topic(events_topic))
        app.run(count=int(bars), collect=False)


def main(count: int = DEFAULT_TRADE_COUNT) -> None:
    with start_kafka_environment() as environment:
        feeds = {"small": make_trades(SYMBOL_COUNT * BAR_COUNT * 5), "large": make_trades(count)}
        seconds = {}
        for topic, trades in feeds.items():
            load_trades(environment, topic, trades)
            seconds[topic] = np.array(
                [measure_bridge(environment, topic, trades), measure_quix(environment, topic, trades)]
            )
    small_count, large_count = (len(trades) for trades in feeds.values())
    print_ratio(f"{large_count:,} trades, from start to exit", *large_count / seconds["large"], "trades/s")
    marginal_rates = (large_count - small_count) / (seconds["large"] - seconds["small"])
    print_ratio("The same, excluding start-up", *marginal_rates, "trades/s")
    for system, duration in zip(("volstream", "Quix Streams"), seconds["small"], strict=True):
        print_measurement(f"{small_count:,} trades with {system}", duration, "s")


if __name__ == "__main__":
    run_quix_aggregator(*sys.argv[2:]) if sys.argv[1:2] == ["quix"] else main(*map(int, sys.argv[1:]))
