"""Measures a tape from file to Redis: `produce tape` and `consume`, against plain kafka-python at both ends."""

import os
import uuid
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from volstream.producers.simulator import simulate_market

from .support.kafka_environment import KafkaEnvironment, run_command, start_kafka_environment
from .support.measurement import measure_medians, measure_seconds, print_measurement, print_ratio

SIMULATED_DAYS = 2000


def get_tape_path(environment: KafkaEnvironment) -> Path:
    """Return the S&P 500 tape if `VOLSTREAM_DATA` is set. Otherwise write a simulated tape and return its path."""
    if data_directory := os.environ.get("VOLSTREAM_DATA"):
        return Path(data_directory, "tapes/sp500.parquet")
    simulate_market(SIMULATED_DAYS).tape().to_parquet(environment.directory / "simulated.parquet")
    return environment.directory / "simulated.parquet"


def main() -> None:
    with start_kafka_environment() as environment:
        tape = get_tape_path(environment)
        tick_count = pq.read_metadata(tape).num_rows

        def measure_pipeline(use_volstream_producer: bool, use_volstream_consumer: bool) -> float:
            namespace = uuid.uuid4().hex
            environment.create_topic(namespace)
            producer = (
                environment.build_cli_command(namespace, "produce", "tape", str(tape))
                if use_volstream_producer
                else environment.build_baseline_command("send", namespace, tape)
            )
            consumer = (
                environment.build_worker_command(namespace, "--exit-at-end")
                if use_volstream_consumer
                else environment.build_relay_command(namespace, tick_count)
            )
            total = sum(measure_seconds(partial(run_command, command)) for command in (producer, consumer))
            assert environment.redis.keys(f"{namespace}:forecast:*")
            return total

        times = measure_medians(
            {
                "volstream": partial(measure_pipeline, True, True),
                "baseline": partial(measure_pipeline, False, False),
                "baseline producer": partial(measure_pipeline, False, True),
            }
        )
    label, rates = f"{tape.name} to Redis", {name: tick_count / seconds for name, seconds in times.items()}
    print_ratio(f"{label}, against a bare producer and relay", rates["volstream"], rates["baseline"], "ticks/s")
    print_ratio(
        f"{label}, against a bare producer and `consume`", rates["volstream"], rates["baseline producer"], "ticks/s"
    )
    print_measurement(f"{label}, both processes", times["volstream"], "s")


if __name__ == "__main__":
    main()
