"""Measures the engine against river on one core, its compilation time, and how its cost scales."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial

import numpy as np
from river import linear_model, preprocessing

from volstream import Engine, replay
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.event_batch import EventBatch

from .support.measurement import measure_medians, measure_seconds, print_measurement, print_ratio

_RIVER_INPUT_COUNT, _RIVER_EVENT_COUNT = 12, 30_000


def measure_river_seconds_per_event(samples: list[tuple[dict[int, float], float]]) -> float:
    model = preprocessing.StandardScaler() | linear_model.LinearRegression()

    def predict_and_learn() -> None:
        for inputs, target in samples:
            model.predict_one(inputs)
            model.learn_one(inputs, target)

    return measure_seconds(predict_and_learn) / len(samples)


def compare_with_river() -> None:
    rows = np.random.default_rng(0).normal(size=(_RIVER_EVENT_COUNT, _RIVER_INPUT_COUNT)).tolist()
    samples = [(dict(enumerate(row)), sum(row)) for row in rows]
    market = simulate_market(5000, seed=31, start="2000-01-03")
    tape, events = market.tape(), market.batch[:_RIVER_EVENT_COUNT].to_events()

    def update_per_event() -> None:
        engine = Engine()
        for event in events:
            engine.update(event)

    assert len(replay(tape)) == len(tape)
    seconds = measure_medians(
        {
            "river": partial(measure_river_seconds_per_event, samples),
            "replay": lambda: measure_seconds(lambda: replay(tape)) / len(tape),
            "update": lambda: measure_seconds(update_per_event) / len(events),
        },
        round_count=7,
    )
    print_ratio(
        "replay, batched, DataFrame to DataFrame, against river one event at a time",
        1 / seconds["replay"],
        1 / seconds["river"],
        "events/s",
    )
    print_ratio("Engine.update against river", seconds["update"] * 1e6, seconds["river"] * 1e6, "µs")


def measure_first_run() -> None:
    """Print the duration of the demo with an empty kernel cache, and then with a warm one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        demo = [sys.executable, "-c", "from volstream.cli.app import main; main()", "demo"]
        environment = os.environ | {"VOLSTREAM_CACHE": cache_directory}
        run_demo = partial(subprocess.run, demo, env=environment, capture_output=True, check=True)
        print_measurement("the first demo, which compiles", measure_seconds(run_demo), "s")
        print_measurement("a later demo", measure_seconds(run_demo), "s")


def measure_cost_growth() -> None:
    """Print time and memory for two history lengths and two symbol counts."""
    for day_count in (1000, 10_000):
        batch = simulate_market(day_count, seed=32).batch
        seconds = measure_medians({"run": lambda batch=batch: measure_seconds(lambda: Engine().run(batch))})["run"]
        print_measurement(f"{day_count:,} days of one symbol", seconds / len(batch) * 1e6, "µs per bar")
    rows = simulate_market(3, seed=33).batch.rows
    for symbol_count in (1000, 10_000):
        names = [f"S{index}" for index in range(symbol_count)]
        tracemalloc.start()
        engine = Engine()
        for name in names:
            engine.run(EventBatch(name, rows[:-1]))
        print_measurement(
            f"{symbol_count:,} symbols, memory",
            tracemalloc.get_traced_memory()[0] / symbol_count / 1000,
            "KB per symbol",
        )
        tracemalloc.stop()
        first_bars = [EventBatch(name, rows[:1]) for name in names]
        seconds = measure_seconds(partial(list, map(Engine().run, first_bars)))
        print_measurement(f"{symbol_count:,} symbols, first event", seconds / symbol_count * 1e6, "µs per symbol")
        last_bars = [EventBatch(name, rows[-1:]) for name in names]
        seconds = measure_seconds(partial(list, map(engine.run, last_bars)))
        print_measurement(
            f"{symbol_count:,} symbols, a closing bar of each in turn", seconds / symbol_count * 1e6, "µs per bar"
        )


def main() -> None:
    measure_first_run()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    compare_with_river()
    measure_cost_growth()


if __name__ == "__main__":
    main()
