"""Measures `volstream replay` of a large CSV file, and writing forecasts as CSV, against pandas.

python -m benchmarks.tapes [ROWS]
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from .support.measurement import VOLSTREAM_EXECUTABLE, measure_medians, measure_seconds, print_measurement, print_ratio

DEFAULT_ROW_COUNT, SYMBOL_COUNT = 10_000_000, 100
_BARS_PER_DAY = 77  # On average, with half days.
_PANDAS_SCRIPT = "import sys, pandas as pd; pd.to_datetime(pd.read_csv(sys.argv[1])['time'], utc=True)"


def write_csv(path: Path, row_count: int) -> None:
    """Write `row_count` simulated 5-minute bars to `path`, with all symbols interleaved in time order."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    from volstream.producers.simulator import simulate_market

    rows_per_symbol = row_count // SYMBOL_COUNT
    markets = [
        simulate_market(rows_per_symbol // _BARS_PER_DAY + 1, seed, implied=False).tape()[:rows_per_symbol]
        for seed in range(4)
    ]
    times = pa.array(markets[0]["time"].to_numpy("M8[s]"), pa.timestamp("s", "UTC")).cast(pa.string())
    symbols = pa.array([f"SIM{index}" for index in range(SYMBOL_COUNT)])
    prices = {
        name: np.array([markets[index % 4][name] * (1 + index / 100) for index in range(SYMBOL_COUNT)])
        .T.ravel()
        .round(2)
        for name in ("open", "high", "low", "close")
    }
    columns = {
        "symbol": symbols.take(np.tile(range(SYMBOL_COUNT), rows_per_symbol)),
        "time": times.take(np.arange(rows_per_symbol).repeat(SYMBOL_COUNT)),
    }
    pyarrow.csv.write_csv(pa.table(columns | prices), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def measure_engine_seconds(tape: Path) -> float:
    """Return the seconds spent in `Engine.run` on the bars of `tape`, in one thread."""
    from volstream import Engine
    from volstream.producers.files.reader import read_tapes

    engine = Engine()
    return sum(measure_seconds(partial(engine.run, batch)) for batch in read_tapes(tape).iter_symbol_groups(1))


def measure_command(command: list[str | Path], peak_memory_mb: list[float]) -> float:
    """Return the duration of `command` in seconds, and append its peak memory to `peak_memory_mb`."""

    def run_process() -> None:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            raise RuntimeError(f"{command} failed")
        peak_memory_mb.append(usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))

    return measure_seconds(run_process)


def measure_large_csv(directory: Path, row_count: int) -> None:
    tape, warm_up_tape, peak_memory_mb = directory / "tape.csv", directory / "small.csv", []
    # Use a separate process, because a child's peak memory starts at its parent's.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_csv, warm_up_tape, 100 * SYMBOL_COUNT).result()
        pool.submit(write_csv, tape, row_count).result()
        pool.submit(measure_engine_seconds, warm_up_tape).result()
        engine_seconds = pool.submit(measure_engine_seconds, tape).result()
    measure_command([VOLSTREAM_EXECUTABLE, "replay", warm_up_tape], [])
    pandas_seconds = measure_command([sys.executable, "-c", _PANDAS_SCRIPT, tape], [])
    replay_seconds = measure_command([VOLSTREAM_EXECUTABLE, "replay", tape], peak_memory_mb)
    label = f"replay of a CSV of {row_count:,} 5-minute bars of {SYMBOL_COUNT} symbols"
    print_measurement("pandas.read_csv and to_datetime", pandas_seconds, "s")
    print_measurement("the engine alone, in one thread", engine_seconds, "s")
    print_ratio(f"{label}, against their sum", replay_seconds, pandas_seconds + engine_seconds, "s")
    print_measurement(f"{label}, peak memory", max(peak_memory_mb), "MB")


def measure_csv_output(directory: Path) -> None:
    """Compare CSV writers, each timed from data in memory until its file is closed."""
    from volstream import Engine
    from volstream.pipelines.replay.table_writer import FILE_SCHEMA, open_table_writer
    from volstream.producers.simulator import simulate_market
    from volstream.stream.schema.tables import build_forecast_table

    forecasts = Engine().run(simulate_market(260).batch)
    frame = build_forecast_table([forecasts]).to_pandas()

    def write_forecasts() -> None:
        with open_table_writer(directory / "volstream.csv", FILE_SCHEMA) as output:
            output.write(output.encode(build_forecast_table([forecasts], FILE_SCHEMA)))

    write_forecasts()
    writers = {"volstream": write_forecasts, "pandas": partial(frame.to_csv, directory / "pandas.csv", index=False)}
    times = measure_medians({name: partial(measure_seconds, writer) for name, writer in writers.items()})
    volstream_rate, pandas_rate = (len(frame) / times[name] for name in writers)
    print_ratio("writing forecasts as CSV, against pandas", volstream_rate, pandas_rate, "rows/s")


def measure_two_core_scaling() -> None:
    import pandas as pd

    from volstream import replay
    from volstream.producers.simulator import simulate_market

    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        print("replay on two cores: needs Linux and two cores")
        return
    tape = pd.concat(simulate_market(200, seed, f"SIM{seed}", implied=False).tape() for seed in range(32))

    def measure_bar_rate(core_count: int) -> float:
        os.sched_setaffinity(0, cores[:core_count])
        try:
            return len(tape) / measure_seconds(lambda: replay(tape))
        finally:
            os.sched_setaffinity(0, cores)

    replay(tape[:1000])
    rates = measure_medians({"one": partial(measure_bar_rate, 1), "two": partial(measure_bar_rate, 2)})
    print_ratio("replay of 32 symbols, two cores against one", rates["two"], rates["one"], "bars/s")
    day = tape[:_BARS_PER_DAY]
    print_measurement(
        "replay of one day in Python",
        1000 * measure_medians({"day": lambda: measure_seconds(lambda: replay(day, label="end"))})["day"],
        "ms",
    )


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="volstream-") as directory:
        measure_large_csv(Path(directory), int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_ROW_COUNT)
        measure_csv_output(Path(directory))
    measure_two_core_scaling()


if __name__ == "__main__":
    main()
