"""Measures the time from all symbols closing a bar at once until the last record is readable in Redis.

python -m benchmarks.kafka_burst [SYMBOLS [ROUNDS]]
"""

import math
import sys
import time
import uuid
from collections.abc import Callable
from functools import partial
from statistics import median

from .support.kafka_environment import (
    KafkaEnvironment,
    generate_bar_messages,
    run_consumers,
    simulate_symbol_events,
    start_kafka_environment,
)
from .support.measurement import measure_medians, print_ratio

BURST_COUNT = 12
# The first bursts allocate the symbols' states and warm up the broker.
WARM_UP_BURST_COUNT = 3


def measure_burst_ms(
    environment: KafkaEnvironment, symbol_count: int, build_command: Callable[[str], list[str]]
) -> float:
    namespace, seconds = uuid.uuid4().hex, []
    with run_consumers(environment, namespace, build_command(namespace)) as feed:
        for count, records in enumerate(generate_bar_messages(symbol_count, BURST_COUNT), 1):
            seconds.append(feed.measure_burst(records, count))
            time.sleep(0.3)
        assert environment.get_history_lengths(namespace, symbol_count) == {BURST_COUNT}
    return 1000 * median(seconds[WARM_UP_BURST_COUNT:])


def main(symbol_count: int = 5000, round_count: int = 3) -> None:
    with start_kafka_environment() as environment:
        environment.write_sample_record(simulate_symbol_events(0, BURST_COUNT))
        commands = {
            "volstream": environment.build_worker_command,
            "relay": partial(environment.build_relay_command, count=math.inf),
        }
        times = measure_medians(
            {
                name: partial(measure_burst_ms, environment, symbol_count, build_command)
                for name, build_command in commands.items()
            },
            round_count,
        )
    label = f"{symbol_count:,} symbols close a bar, until the last is readable, against a bare relay"
    print_ratio(label, times["volstream"], times["relay"], "ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
