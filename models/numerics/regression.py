"""Online gamma regression with a log link: each step is a Newton step on the QLIKE loss.

With forecast f = exp(w·x) and target y, the gradient is (y/f - 1)·x and the expected curvature x·x'.
The inverse of the summed curvature is updated like the covariance of a Kalman filter.
"""

from typing import NamedTuple

import numpy as np

from ...stream.jit.compiled import kernel, noinline_kernel
from ...stream.jit.record import Record, array
from .kalman import KalmanWorkspace, apply_kalman_step, multiply_covariance
from .simd import (
    CHUNK_WIDTH,
    SimdVector,
    load_vector,
    multiply_add,
    pack_vector,
    reduce_sum,
    store_vector,
    unpack_vector,
    vector_exp,
)

# The cap on target over forecast, which bounds the influence of one sample.
MAX_REALIZED_RATIO = 9.0


class LearningSettings(NamedTuple):
    """`noise` is the variance of target over forecast, and `batch_size` the number of samples per Newton step.

    A sample has the weight min(1, `max_mean_square` / the mean square of its inputs).
    """

    noise: float
    batch_size: int = 1
    max_mean_square: float = np.inf


class GammaRegression(Record):
    """The state of one regression. `score` sums the gradients of the `batched_count` samples of this batch.

    Single precision halves the covariance, which is most of a symbol's state.
    """

    batched_count: int
    score: np.ndarray = array(float, "inputs")
    weights: np.ndarray = array(float, "inputs")
    covariance: np.ndarray = array(np.float32, "inputs", "inputs")


def set_prior(regression: GammaRegression, weights: np.ndarray, variance: float) -> None:
    if len(weights) > CHUNK_WIDTH:
        raise ValueError(f"a regression takes at most {CHUNK_WIDTH} inputs, not {len(weights)}")
    regression.weights, regression.covariance = weights, np.eye(len(weights)) * variance


@kernel
def predict_log(regression: GammaRegression, inputs: SimdVector) -> float:
    return reduce_sum(load_vector(regression.weights) * inputs)


@kernel
def update_regression(
    regression: GammaRegression,
    workspace: KalmanWorkspace,
    inputs: SimdVector,
    target: float,
    settings: LearningSettings,
) -> None:
    """Add one sample to the batch, and take a Newton step if the batch is complete.

    Every sample's gradient is used. The curvature, which has quadratic cost and changes slowly, comes from the last
    sample of each batch.
    """
    (realized_ratio,) = unpack_vector(target * vector_exp(pack_vector(-predict_log(regression, inputs))))
    sample_weight = min(settings.max_mean_square * len(regression.weights) / reduce_sum(inputs * inputs), 1.0)
    error = sample_weight * (min(realized_ratio, MAX_REALIZED_RATIO) - 1.0)
    store_vector(multiply_add(inputs, error, load_vector(regression.score)), regression.score)
    regression.batched_count += 1
    if regression.batched_count >= settings.batch_size:
        store_vector(inputs, workspace.gradient)
        _apply_newton_step(regression, workspace, error, settings.noise)


@noinline_kernel
def _apply_newton_step(regression: GammaRegression, workspace: KalmanWorkspace, error: float, noise: float) -> None:
    """Update the covariance and the weights. For a batch of one, the Kalman step does both in one pass."""
    size, is_single_sample = len(regression.weights), regression.batched_count == 1
    apply_kalman_step(regression, workspace, size, error if is_single_sample else 0.0, noise / regression.batched_count)
    if not is_single_sample:
        step = multiply_covariance(regression, regression.score, size, 0)
        store_vector(multiply_add(step, 1 / noise, load_vector(regression.weights)), regression.weights)
    regression.batched_count = 0
    for index in range(size):
        regression.score[index] = 0.0
