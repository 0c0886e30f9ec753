"""A weighted mean of the models' forecasts, with weights learned by exponentiated gradient on QLIKE."""

import numpy as np

from ...stream.jit.compiled import clamp, kernel, update_ewma
from ...stream.jit.record import Record, array
from ...stream.schema.forecast import MODELS
from ..numerics.regression import MAX_REALIZED_RATIO
from ..numerics.simd import SimdVector, load_vector, pack_vector, reduce_sum, store_vector, unpack_vector, vector_log

MODEL_COUNT = len(MODELS)
_LEARNING_RATES = (0.002, 0.004, 0.005, 0.015, 0.06, 0.06)
_MAX_STEP = 0.5
# Weights revert to the prior, so that an excluded model can regain weight.
_PRIOR_REVERSION = 0.005
_LOSS_WINDOW, _RATIO_WINDOW = 480.0, 160.0
_MIN_REALIZED_RATIO = 1e-6


class EnsembleWeights(Record):
    """The current and the prior weight of each base model at one horizon. Each sums to 1."""

    weights: np.ndarray = array(float, MODELS)
    prior: np.ndarray = array(float, MODELS)


class RunningLosses(Record):
    """EWMAs at the one-day horizon: the QLIKE of the ensemble and of each model, and realized over forecast."""

    sample_count: int
    combined: float
    realized_ratio: float
    models: np.ndarray = array(float, MODELS)


@kernel
def learn_weights(ensemble: EnsembleWeights, horizon: int, relative_forecasts: np.ndarray, target: float) -> None:
    """Take one linearised exponentiated-gradient step on the QLIKE of `target`, then revert toward the prior."""
    weights, learning_rate = load_vector(ensemble.weights), _LEARNING_RATES[horizon]
    inverse = 1.0 / reduce_sum(weights * load_vector(relative_forecasts))
    step = learning_rate * (min(target * inverse, MAX_REALIZED_RATIO) - 1.0)
    weights = weights * (1.0 + clamp(step * (load_vector(relative_forecasts) * inverse - 1.0), -_MAX_STEP, _MAX_STEP))
    _set_weights(ensemble, weights + _PRIOR_REVERSION * learning_rate * (load_vector(ensemble.prior) - weights))


@kernel
def exclude_model(ensemble: EnsembleWeights, model_index: int) -> None:
    """Set the weight of `model_index` to 0 and renormalise, unless it is the only model with weight."""
    if ensemble.weights[model_index] < 1.0:
        ensemble.weights[model_index] = 0.0
        _set_weights(ensemble, load_vector(ensemble.weights))


@kernel
def _set_weights(ensemble: EnsembleWeights, weights: SimdVector) -> None:
    store_vector(weights / reduce_sum(weights), ensemble.weights)


@kernel
def update_losses(running: RunningLosses, relative_forecasts: np.ndarray, combined: float, target: float) -> None:
    running.sample_count += 1
    (loss,) = unpack_vector(_compute_qlike(target, pack_vector(combined)))
    losses = _compute_qlike(target, load_vector(relative_forecasts))
    ratio = min(target / combined, MAX_REALIZED_RATIO)
    running.realized_ratio = update_ewma(running.realized_ratio or 1.0, ratio, running.sample_count, _RATIO_WINDOW)
    running.combined = update_ewma(running.combined, loss, running.sample_count, _LOSS_WINDOW)
    store_vector(update_ewma(load_vector(running.models), losses, running.sample_count, _LOSS_WINDOW), running.models)


@kernel
def _compute_qlike(target: float, forecasts: SimdVector) -> SimdVector:
    ratios = max(target / forecasts, _MIN_REALIZED_RATIO)
    return ratios - vector_log(ratios) - 1.0
