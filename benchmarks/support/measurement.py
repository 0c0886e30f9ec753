"""Runs interleaved trials, and prints their medians and ratios."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter

VOLSTREAM_EXECUTABLE = str(Path(sys.executable).with_name("volstream"))


def measure_seconds(operation: Callable[[], object]) -> float:
    start = perf_counter()
    operation()
    return perf_counter() - start


def measure_medians(trials: Mapping[str, Callable[[], float]], round_count: int = 3) -> dict[str, float]:
    """Return each trial's median result over `round_count` rounds, interleaved so that noise affects all equally."""
    results = [{name: trial() for name, trial in trials.items()} for _ in range(round_count)]
    return {name: median(result[name] for result in results) for name in trials}


def print_measurement(label: str, value: float, unit: str) -> None:
    print(f"{label}: {_format_number(value)} {unit}", flush=True)


def print_ratio(label: str, value: float, baseline_value: float, unit: str) -> None:
    """Print `value`, `baseline_value` and their ratio."""
    comparison = f"{_format_number(value)} against {_format_number(baseline_value)} {unit}"
    print(f"{label}: {comparison}, ratio {value / baseline_value:.2f}", flush=True)


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    print("", *lines, "", sep="\n", flush=True)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
