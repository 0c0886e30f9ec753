"""A symbol's exponentially weighted returns as a short vector, whose inner product with another's is a covariance.

Each return is added, with a sign, to a bucket; both depend only on its time (the count sketch of
Charikar, Chen and Farach-Colton). Each symbol is updated independently, in constant space, and the matrix of any
symbols is a Gram matrix, which is positive semidefinite.
"""

from math import sqrt

import numpy as np

from ..stream.jit.compiled import clamp, kernel
from ..stream.jit.record import Record, array

# Integer vectors with this norm multiply exactly in single precision, in whatever order they are summed.
_NORM = 4000.0
_CLIP = 3.0
_NEGLIGIBLE = 1e-12


class CountSketch(Record):
    """`learned` rises from 0 to 1 as the returns take over from the prior."""

    learned: float
    sums: np.ndarray = array(np.float32, "buckets")


@kernel
def add_return(sketch: CountSketch, time_index: int, score: float, decay: float, weight: float) -> None:
    """Multiply the variance by `decay`, and add the standardized return `score` of the bar or day `time_index`."""
    sums, multiplier = sketch.sums, np.float32(sqrt(decay))
    for bucket in range(len(sums)):
        sums[bucket] = sums[bucket] * multiplier if abs(sums[bucket]) > _NEGLIGIBLE else np.float32(0)
    sums[time_index % len(sums)] += _compute_sign(time_index) * clamp(score, -_CLIP, _CLIP) * sqrt((1 - decay) * weight)
    # The prior's weight decays eight times as fast as that of the data.
    sketch.learned += (1 - sketch.learned) * (1 - decay**8)


@kernel
def reset_sketch(sketch: CountSketch) -> None:
    sketch.learned = 0.0
    for bucket in range(len(sketch.sums)):
        sketch.sums[bucket] = 0


@kernel
def compute_squared_norm(sketch: CountSketch) -> float:
    sums, first, second, third, fourth = sketch.sums, 0.0, 0.0, 0.0, 0.0
    for bucket in range(0, len(sums), 4):
        first += np.float64(sums[bucket]) ** 2
        second += np.float64(sums[bucket + 1]) ** 2
        third += np.float64(sums[bucket + 2]) ** 2
        fourth += np.float64(sums[bucket + 3]) ** 2
    return first + second + third + fourth


@kernel
def write_normalized_vector(sketch: CountSketch, squared_norm: float, vector: np.ndarray) -> None:
    """Write the sketch to `vector`, scaled and rounded to integers so that its Gram matrix is exact."""
    sums, scale = sketch.sums, np.float32(_NORM / sqrt(squared_norm) if squared_norm > 0 else 0.0)
    for bucket in range(len(sums)):
        vector[bucket] = np.rint(sums[bucket] * scale)


@kernel
def _compute_sign(time_index: int) -> float:
    """Return 1 or -1, by the top bit of the SplitMix64 hash of `time_index`."""
    bits = np.uint64(time_index) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return 1.0 if bits >> np.uint64(63) else -1.0
