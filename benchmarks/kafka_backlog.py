"""Measures throughput from Kafka to Redis on a backlog of one tick per message, writing every record.

    python -m benchmarks.kafka_backlog [SYMBOLS [ROUNDS]]

Each measurement covers a whole process, including start-up and saving every symbol's state.
"""

import json
import sys
from functools import partial

from volstream import Client, Engine

from .support.kafka_baselines import HISTORY_LENGTH
from .support.kafka_environment import (
    KafkaEnvironment,
    generate_bar_messages,
    run_command,
    simulate_symbol_events,
    start_kafka_environment,
)
from .support.measurement import measure_medians, measure_seconds, print_ratio

BAR_COUNT = HISTORY_LENGTH
NAMESPACE = "backlog"


def load_backlog(environment: KafkaEnvironment, symbol_count: int) -> None:
    topic, producer = environment.create_topic(NAMESPACE), environment.create_producer()
    for records in generate_bar_messages(symbol_count, BAR_COUNT):
        for key, value in records:
            producer.produce(topic, value, key)
        producer.flush()
    environment.write_sample_record(simulate_symbol_events(0, BAR_COUNT))


def measure_throughput(environment: KafkaEnvironment, symbol_count: int, name: str, command: list[str]) -> float:
    """Run `command` on the backlog, verify its output in Redis, and return ticks per second."""
    environment.redis.flushall()
    seconds = measure_seconds(partial(run_command, command))
    assert environment.get_history_lengths(NAMESPACE, symbol_count) == {BAR_COUNT}
    with Client(environment.redis_url, NAMESPACE) as client:
        for events in (simulate_symbol_events(index, BAR_COUNT) for index in range(0, symbol_count, symbol_count // 7)):
            latest = environment.redis.get(f"{NAMESPACE}:forecast:{events.symbol}")
            if name == "volstream":
                assert client.history(events.symbol) == Engine().run(events).to_forecasts()
            elif name == "quix":
                assert json.loads(latest)["price"] == events.rows["price"][-1]
            else:
                assert latest == environment.record_file.read_bytes()
    return symbol_count * BAR_COUNT / seconds


def main(symbol_count: int = 5000, round_count: int = 3) -> None:
    with start_kafka_environment() as environment:
        load_backlog(environment, symbol_count)
        commands = {
            "volstream": environment.build_worker_command(NAMESPACE, "--exit-at-end"),
            "quix": environment.build_baseline_command(
                "quix", environment.redis_url, NAMESPACE, environment.record_file, symbol_count * BAR_COUNT
            ),
            "relay": environment.build_relay_command(NAMESPACE, symbol_count * BAR_COUNT),
        }
        trials = {
            name: partial(measure_throughput, environment, symbol_count, name, command)
            for name, command in commands.items()
        }
        rates = measure_medians(trials, round_count)
    label = f"Kafka to Redis, {symbol_count:,} symbols x {BAR_COUNT} bars, every record written, against"
    print_ratio(f"{label} Quix Streams", rates["volstream"], rates["quix"], "ticks/s")
    print_ratio(f"{label} a bare relay", rates["volstream"], rates["relay"], "ticks/s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
