"""Helpers for bridge tests: a source topic of trades, reference bars from pandas, and topic readers."""

import json
from contextlib import closing
from itertools import chain

import numpy as np
import pandas as pd
from kafka import KafkaAdminClient, KafkaProducer
from services import TIMEOUT_SECONDS

from volstream.producers.kafka.topic_reader import TopicReader
from volstream.stream.kafka.topics import KafkaAdmin
from volstream.stream.schema.events import decode_events
from volstream.stream.times import to_micros

SESSION_OPEN = pd.Timestamp("2024-03-05 14:30Z")
FIELD_ARGUMENTS = ["--fields", "symbol=ric,time=ts,price=px"]


def make_trades(
    symbols=("AAA", "BBB", "CCC"), minutes=30, trades_per_symbol=300, jitter_ms=50, start=SESSION_OPEN, seed=0
):
    """Return random trades in arrival order. `ts` is in epoch milliseconds, and is unique."""
    rng, trade_count = np.random.default_rng(seed), trades_per_symbol * len(symbols)
    times = start.value // 10**6 + 1 + rng.choice(minutes * 60_000 - 1, trade_count, replace=False)
    frame = pd.DataFrame({"ric": rng.choice(symbols, trade_count), "ts": np.sort(times)})
    frame["px"] = (100 * np.exp(pd.Series(rng.normal(0, 2e-4, trade_count)).groupby(frame["ric"]).cumsum())).round(4)
    return frame.iloc[np.argsort(frame["ts"] + rng.uniform(0, jitter_ms, trade_count))].reset_index(drop=True)


def compute_expected_bars(frame):
    """Return each symbol's bars as (end in microseconds, open, high, low, close)."""
    frame = frame.sort_values("ts").assign(end=lambda frame: -(-frame["ts"] // 300_000) * 300_000_000)
    bars = frame.groupby(["ric", "end"])["px"].ohlc()
    return {
        symbol: list(symbol_bars.droplevel(0).itertuples(name=None)) for symbol, symbol_bars in bars.groupby(level=0)
    }


def read_topic_records(kafka, topic):
    with KafkaAdmin(kafka) as cluster:
        if not cluster.get_topic_identity(topic):
            return []
        with TopicReader.from_cluster(cluster, topic) as reader:
            return [
                record
                for partition_range in enumerate(reader.offset_ranges)
                for record in chain.from_iterable(reader.read_range(*partition_range))
            ]


def read_published_events(kafka, namespace):
    return [
        event for record in read_topic_records(kafka, f"{namespace}.events") for event in decode_events(record.value)
    ]


def read_published_bars(kafka, namespace):
    bars = {}
    for tick in read_published_events(kafka, namespace):
        bars.setdefault(tick.symbol, []).append((to_micros(tick.time), tick.open, tick.high, tick.low, tick.price))
    return bars


class SourceTopic:
    """Creates the Kafka topic `name`, and writes test records to it."""

    def __init__(self, kafka, name, partitions=4):
        self.name, self.partitions = name, partitions
        with closing(KafkaAdminClient(bootstrap_servers=kafka)) as admin:
            admin.create_topics({name: {"num_partitions": partitions}}, wait_for_metadata=True)
        self._producer = KafkaProducer(bootstrap_servers=kafka, linger_ms=5)

    def close(self):
        self._producer.close()

    def write_records(self, *records):
        """Send `records`, each a dict of keyword arguments for `KafkaProducer.send`, and wait for acknowledgement."""
        for future in [self._producer.send(self.name, **record) for record in records]:
            future.get(TIMEOUT_SECONDS)

    def write_trades(self, frame, keyed=True):
        self.write_records(
            *(
                {"value": json.dumps(trade).encode()}
                | ({"key": trade["ric"].encode()} if keyed else {"partition": index % self.partitions})
                for index, trade in enumerate(frame.to_dict("records"))
            )
        )
