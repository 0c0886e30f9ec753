"""Servers, simulated ticks, command lines and a tick producer for the Kafka benchmarks."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from threading import Thread

import redis
import services
from confluent_kafka import Producer
from msgspec.structs import replace

from volstream import Engine
from volstream.consumers.worker.consumer_group import FETCH_SETTINGS
from volstream.producers.simulator import simulate_market
from volstream.stream.kafka.topics import DEFAULT_PARTITION_COUNT, NamespaceTopics, compute_partition
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import encode_events
from volstream.stream.schema.forecast import encode_forecast

from .measurement import VOLSTREAM_EXECUTABLE

BARS_PER_DAY = 78
DISTINCT_MARKET_COUNT = 50


@dataclass
class KafkaEnvironment:
    """The addresses of a benchmark's Kafka and Redis servers, and its temporary directory."""

    kafka_address: str
    redis_url: str
    directory: Path

    def __post_init__(self) -> None:
        self.redis = redis.Redis.from_url(self.redis_url)
        self.record_file = self.directory / "record.json"
        self.write_sample_record(simulate_market(30).batch)

    def write_sample_record(self, events: EventBatch) -> None:
        """Store a real record of average size for the baselines to write, so that they send Redis as many bytes."""
        records = list(map(encode_forecast, Engine().run(events).to_forecasts()))
        mean_size = fmean(map(len, records))
        self.record_file.write_bytes(min(records, key=lambda record: abs(len(record) - mean_size)))

    def get_history_lengths(self, namespace: str, symbol_count: int) -> set[int]:
        pipeline = self.redis.pipeline(transaction=False)
        for name in make_symbol_names(symbol_count):
            pipeline.xlen(f"{namespace}:history:{name}")
        return set(pipeline.execute())

    def create_topic(self, namespace: str) -> str:
        with NamespaceTopics(self.kafka_address, namespace) as topics:
            topics.ensure_topic(topics.events)
        return topics.events

    def create_producer(self, **settings: object) -> Producer:
        """Create a librdkafka producer (installed with Quix Streams), so that generating load uses little CPU."""
        return Producer({"bootstrap.servers": self.kafka_address, "partitioner": "murmur2_random", **settings})

    def build_cli_command(self, namespace: str, *arguments: str) -> list[str]:
        return [VOLSTREAM_EXECUTABLE, *arguments, "--kafka", self.kafka_address, "--namespace", namespace]

    def build_worker_command(self, namespace: str, *arguments: str) -> list[str]:
        return self.build_cli_command(namespace, "consume", "--redis", self.redis_url, *arguments)

    def build_baseline_command(self, name: str, *arguments: object) -> list[str]:
        return [
            sys.executable,
            "-m",
            "benchmarks.support.kafka_baselines",
            name,
            self.kafka_address,
            *map(str, arguments),
        ]

    def build_relay_command(self, namespace: str, count: float) -> list[str]:
        return self.build_baseline_command(
            "relay", self.redis_url, namespace, self.record_file, count, json.dumps(FETCH_SETTINGS)
        )


@contextmanager
def start_kafka_environment() -> Iterator[KafkaEnvironment]:
    with (
        tempfile.TemporaryDirectory() as directory,
        services.Kafka(Path(directory, "kafka")) as kafka,
        services.Redis(Path(directory, "redis"), settings={"appendonly": "no"}) as redis_server,
    ):
        yield KafkaEnvironment(kafka.address, redis_server.url, Path(directory))


def run_command(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, timeout=services.TIMEOUT_SECONDS)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")


def make_symbol_names(symbol_count: int) -> list[str]:
    return [f"S{index:04}" for index in range(symbol_count)]


def simulate_symbol_events(symbol_index: int, bar_count: int) -> EventBatch:
    """Return the first `bar_count` simulated events of the symbol at `symbol_index`."""
    market = simulate_market(-(-bar_count // BARS_PER_DAY), symbol_index % DISTINCT_MARKET_COUNT, implied=False)
    return EventBatch(f"S{symbol_index:04}", market.batch.rows[:bar_count])


def generate_bar_messages(symbol_count: int, bar_count: int) -> Iterator[list[tuple[bytes, bytes]]]:
    """Yield, for each bar, every symbol's (key, value) message: a tick with the bar's open, high and low."""
    markets = [simulate_symbol_events(index, bar_count).to_events() for index in range(DISTINCT_MARKET_COUNT)]
    names = make_symbol_names(symbol_count)
    for ticks in zip(*markets, strict=True):
        yield [(name.encode(), encode_events(replace(tick, symbol=name))) for name, tick in zip(names, cycle(ticks))]


type KafkaMessages = list[tuple[bytes, bytes]]


class BenchmarkFeed:
    """Produces ticks to a namespace's events topic, and holds the processes that consume them."""

    def __init__(self, environment: KafkaEnvironment, namespace: str) -> None:
        self.consumer_processes: list[subprocess.Popen[bytes]] = []
        self._environment = environment
        self._namespace = namespace
        self._topic = environment.create_topic(namespace)
        self._producer = environment.create_producer(**{"linger.ms": 0})

    def send(self, key: bytes, value: bytes) -> None:
        self._producer.produce(self._topic, value, key)
        self._producer.poll(0)

    def flush(self) -> None:
        self._producer.flush()

    def measure_burst(self, records: KafkaMessages, expected_history_length: int) -> float:
        """Send `records`, and return the seconds until each symbol's history has `expected_history_length` entries."""
        # Each partition is in order, so its last symbol is the last to be readable.
        last_keys = {compute_partition(key, DEFAULT_PARTITION_COUNT): key for key, _ in records}.values()
        histories = [f"{self._namespace}:history:{key.decode()}" for key in last_keys]
        start = time.perf_counter()
        for key, value in records:
            self.send(key, value)
        for history in histories:
            while self._environment.redis.xlen(history) < expected_history_length:
                if time.perf_counter() > start + services.TIMEOUT_SECONDS:
                    raise TimeoutError(f"{history} did not reach {expected_history_length} entries")
                time.sleep(0.002)
        seconds = time.perf_counter() - start
        self.flush()
        return seconds


@contextmanager
def run_consumers(environment: KafkaEnvironment, namespace: str, *commands: list[str]) -> Iterator[BenchmarkFeed]:
    """Run each of `commands` as a process and yield a feed for them. On exit, kill them and flush Redis."""
    feed = BenchmarkFeed(environment, namespace)
    feed.consumer_processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
    try:
        yield feed
    finally:
        for process in feed.consumer_processes:
            process.kill()
            process.wait()
    environment.redis.flushall()


@contextmanager
def capture_stream_appends(environment: KafkaEnvironment, count: int) -> Iterator[list[tuple[bytes, float]]]:
    """Collect the key and time of the next `count` XADD commands from keyspace notifications. Wait for all on exit."""
    appends: list[tuple[bytes, float]] = []
    with environment.redis.pubsub(ignore_subscribe_messages=True) as events:
        environment.redis.config_set("notify-keyspace-events", "Et")
        events.subscribe("__keyevent@0__:xadd")

        def collect_appends() -> None:
            for event in islice(events.listen(), count):
                appends.append((event["data"], time.perf_counter()))

        listener = Thread(target=collect_appends, daemon=True)
        listener.start()
        time.sleep(0.2)
        yield appends
        listener.join(services.TIMEOUT_SECONDS)
        environment.redis.config_set("notify-keyspace-events", "")
    assert len(appends) == count
