"""Measures the latency from sending a tick until its record is readable in Redis, at a constant tick rate.

python -m benchmarks.kafka_latency [ROUNDS]
"""

import math
import sys
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np

from .support.kafka_environment import (
    KafkaEnvironment,
    capture_stream_appends,
    generate_bar_messages,
    run_consumers,
    simulate_symbol_events,
    start_kafka_environment,
)
from .support.measurement import measure_medians, print_ratio

TICKS_PER_SECOND, SYMBOL_COUNT, DURATION_SECONDS = 1000, 500, 6
BAR_COUNT = 1 + DURATION_SECONDS * TICKS_PER_SECOND // SYMBOL_COUNT
# Much shorter than the default, so that every symbol is saved once within a run.
SAVE_INTERVAL_FLAG = "--save-seconds=4"


def measure_p99_latency(environment: KafkaEnvironment, build_command: Callable[[str], list[str]]) -> float:
    """Return the p99 latency in milliseconds, pairing each symbol's nth record with its nth tick."""
    namespace, (warm_up_bar, *bars) = uuid.uuid4().hex, generate_bar_messages(SYMBOL_COUNT, BAR_COUNT)
    ticks = list(chain.from_iterable(bars))
    send_times: dict[bytes, deque[float]] = defaultdict(deque)
    with run_consumers(environment, namespace, build_command(namespace)) as feed:
        feed.measure_burst(warm_up_bar, 1)
        with capture_stream_appends(environment, len(ticks)) as appends:
            start = time.perf_counter()
            for index, (key, value) in enumerate(ticks):
                time.sleep(max(start + index / TICKS_PER_SECOND - time.perf_counter(), 0))
                send_times[key].append(time.perf_counter())
                feed.send(key, value)
            feed.flush()
        assert environment.get_history_lengths(namespace, SYMBOL_COUNT) == {BAR_COUNT}
    return 1000 * float(
        np.percentile([append_time - send_times[key.rpartition(b":")[2]].popleft() for key, append_time in appends], 99)
    )


def main(round_count: int = 5) -> None:
    with start_kafka_environment() as environment:
        environment.write_sample_record(simulate_symbol_events(0, BAR_COUNT))
        commands = {
            "volstream": lambda name: environment.build_worker_command(name, SAVE_INTERVAL_FLAG),
            "relay": partial(environment.build_relay_command, count=math.inf),
        }
        times = measure_medians(
            {
                name: partial(measure_p99_latency, environment, build_command)
                for name, build_command in commands.items()
            },
            round_count,
        )
    label = f"Tick sent to record readable, p99 at {TICKS_PER_SECOND:,} per second, against a bare relay"
    print_ratio(label, times["volstream"], times["relay"], "ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
