"""A zero-centred histogram with a prior and exponential decay, which gives quantiles and tail means."""

import numpy as np

from ...stream.jit.compiled import clamp, kernel
from ...stream.jit.record import Record, array

BIN_COUNT = 192
LOWER_TAIL, UPPER_TAIL = -1, 1


class Histogram(Record):
    """The mass in equal bins. The outermost bins include all values beyond them."""

    bin_width: float
    total_mass: float
    mass: np.ndarray = array(np.float32, BIN_COUNT)


def compute_bin_centers(half_range: float) -> np.ndarray:
    return (np.arange(BIN_COUNT) + 0.5 - BIN_COUNT / 2) * (2 * half_range / BIN_COUNT)


def initialize_histogram(histogram: Histogram, half_range: float, density: np.ndarray, prior_days: float) -> None:
    """Set the prior `density` on ±`half_range`, with mass `prior_days`. One day of data has mass 1."""
    histogram.bin_width = 2 * half_range / BIN_COUNT
    histogram.mass, histogram.total_mass = density / density.sum() * prior_days, prior_days


@kernel
def add_value(histogram: Histogram, value: float, mass: float) -> None:
    histogram.mass[int(clamp(value / histogram.bin_width + BIN_COUNT / 2, 0, BIN_COUNT - 1))] += mass
    histogram.total_mass += mass


@kernel
def decay_histogram(histogram: Histogram, memory_days: float) -> None:
    decay = 1 - 1 / memory_days
    histogram.total_mass *= decay
    for index in range(BIN_COUNT):
        histogram.mass[index] *= decay


@kernel
def compute_tail(histogram: Histogram, side: int, probability: float) -> tuple[float, float]:
    """Return the quantile with `probability` of the mass beyond it on `side`, and the mean of that mass."""
    tail_mass = probability * histogram.total_mass
    remaining_mass, first_moment, edge = tail_mass, 0.0, histogram.bin_width * BIN_COUNT / 2
    for offset in range(BIN_COUNT):
        mass = histogram.mass[offset if side == LOWER_TAIL else BIN_COUNT - 1 - offset]
        included_mass = min(mass, remaining_mass)
        width = histogram.bin_width * (included_mass / mass if mass > remaining_mass else 1.0)
        first_moment += included_mass * (edge - width / 2)
        edge, remaining_mass = edge - width, remaining_mass - included_mass
        if remaining_mass <= 0:
            break
    return side * edge, side * first_moment / tail_mass
