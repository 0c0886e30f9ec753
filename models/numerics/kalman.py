"""The Kalman measurement update that the regressions, the GARCH estimator and the RBF network share.

A model's first `size` weights are in use. The covariance of the others must be zero.
"""

from math import sqrt
from typing import Protocol

import numpy as np

from ...stream.jit.compiled import inline_kernel
from .simd import CHUNK_WIDTH, SimdVector, load_vector, multiply_add, reduce_sum, store_vector


class KalmanState(Protocol):
    """A record with the filter's estimate."""

    weights: np.ndarray
    covariance: np.ndarray


class KalmanWorkspace(Protocol):
    """A record with one observation's `gradient`, and a buffer for the `gain`."""

    gradient: np.ndarray
    gain: np.ndarray


@inline_kernel
def multiply_covariance(model: KalmanState, vector: np.ndarray, size: int, start: int) -> SimdVector:
    """Return the chunk of covariance · `vector` that begins at index `start`.

    The covariance is symmetric, so this sums rows instead of columns, in two independent accumulators.
    """
    covariance = model.covariance
    even = load_vector(covariance, 0, start) * vector[0]
    odd = load_vector(covariance, size - 1, start) * (0.0 if size % 2 else vector[size - 1])
    for row in range(1, size - 1, 2):
        odd = multiply_add(load_vector(covariance, row, start), vector[row], odd)
        even = multiply_add(load_vector(covariance, row + 1, start), vector[row + 1], even)
    return even + odd


@inline_kernel
def apply_kalman_step(model: KalmanState, workspace: KalmanWorkspace, size: int, error: float, noise: float) -> None:
    """Update `model` with an observation that has the innovation `error` and the variance `noise`.

    With g = `workspace.gradient` and s = noise + g'Pg: weights += Pg·error / s, and P -= Pg·g'P / s.
    """
    innovation_variance = noise
    for start in range(0, size, CHUNK_WIDTH):
        gain = multiply_covariance(model, workspace.gradient, size, start)
        store_vector(gain, workspace.gain, start)
        innovation_variance += reduce_sum(gain * load_vector(workspace.gradient, start))
    # Scaling both factors alike keeps the covariance exactly symmetric. The root and the division overlap.
    scale = sqrt(innovation_variance) * (1.0 / innovation_variance)
    for start in range(0, size, CHUNK_WIDTH):
        gain = load_vector(workspace.gain, start) * scale
        store_vector(gain, workspace.gain, start)
        store_vector(multiply_add(gain, scale * error, load_vector(model.weights, start)), model.weights, start)
    for start in range(0, size, CHUNK_WIDTH):
        negative_gain = 0.0 - load_vector(workspace.gain, start)
        for row in range(size):
            updated_row = multiply_add(negative_gain, workspace.gain[row], load_vector(model.covariance, row, start))
            store_vector(updated_row, model.covariance, row, start)
