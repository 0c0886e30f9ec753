"""GARCH(1,1) whose parameters are estimated recursively, by the prediction error method.

    h' = ω + α·x + β·h

x is a squared return, in any unit. After each one, a Kalman step on the error x - h moves ω, α and β.

Hendrych and Cipra (2018), Kybernetika 54(6), 1138.
"""

from enum import IntEnum
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Record, array
from .kalman import apply_kalman_step, multiply_covariance
from .simd import SimdVector, load_vector, reduce_sum, store_vector, vector_exp


class GarchParameter(IntEnum):
    """The indices of ω, α and β in `GarchState.weights`."""

    OMEGA = 0
    ALPHA = 1
    BETA = 2


_PARAMETER_COUNT = len(GarchParameter)
_MIN_OMEGA, _MAX_PERSISTENCE = 1e-6, 0.9999
_INITIAL_FORGETTING, _PRIOR_VARIANCE = 0.99, 0.01
# A lower cap biases the variance downward when shocks have fat tails.
_MAX_STANDARDIZED_ERROR = 25.0
# Constant prices carry no information, so forgetting would inflate the covariance without bound.
_MAX_TRACE = 1.0


class GarchState(Record):
    """`weights` holds ω, α and β, and `gradient` the derivatives of `variance` with respect to them.

    Variances are in units of `scale`, the mean of the first `warm_up` squared returns.
    """

    weights: np.ndarray = array(float, _PARAMETER_COUNT)
    gain: np.ndarray = array(float, _PARAMETER_COUNT)
    covariance: np.ndarray = array(float, _PARAMETER_COUNT, _PARAMETER_COUNT)
    gradient: np.ndarray = array(float, _PARAMETER_COUNT)
    variance: float
    scale: float
    count: int
    forgetting_factor: float


class GarchSettings(NamedTuple):
    """The limit of the forgetting factor, and the number of observations before estimation begins."""

    final_forgetting: float
    warm_up: int


def create_garch_settings(half_life: float, warm_up: int) -> GarchSettings:
    return GarchSettings(0.5 ** (1 / half_life), warm_up)


def initialize_garch(garch: GarchState, settings: GarchSettings, alpha: float, beta: float) -> None:
    garch.weights[:] = (1 - alpha - beta, alpha, beta)
    garch.covariance = np.eye(_PARAMETER_COUNT) * _PRIOR_VARIANCE
    garch.variance, garch.forgetting_factor = 1.0, _INITIAL_FORGETTING
    garch.scale = 0.0 if settings.warm_up else 1.0


@kernel
def update_garch(garch: GarchState, settings: GarchSettings, square: float) -> None:
    """Update the parameters with the squared return `square`, then advance the variance by one step."""
    if garch.count < settings.warm_up:
        if square == 0 and garch.count == 0:
            return
        garch.scale += (square - garch.scale) / (garch.count + 1)
    scaled_square = square / garch.scale
    if garch.count >= settings.warm_up:
        _update_parameters(garch, settings, scaled_square)
    garch.count += 1
    parameters, gradient, variance = garch.weights, garch.gradient, garch.variance
    beta = parameters[GarchParameter.BETA]
    gradient[GarchParameter.OMEGA] = 1.0 + beta * gradient[GarchParameter.OMEGA]
    gradient[GarchParameter.ALPHA] = scaled_square + beta * gradient[GarchParameter.ALPHA]
    gradient[GarchParameter.BETA] = variance + beta * gradient[GarchParameter.BETA]
    garch.variance = (
        parameters[GarchParameter.OMEGA] + parameters[GarchParameter.ALPHA] * scaled_square + beta * variance
    )


@kernel
def _update_parameters(garch: GarchState, settings: GarchSettings, scaled_square: float) -> None:
    """Take one Kalman step with forgetting. Keep the previous parameters if the new ones are inadmissible."""
    garch.forgetting_factor += 0.01 * (settings.final_forgetting - garch.forgetting_factor)
    noise = garch.forgetting_factor * garch.variance**2
    innovation_variance = noise + reduce_sum(
        multiply_covariance(garch, garch.gradient, _PARAMETER_COUNT, 0) * load_vector(garch.gradient)
    )
    error = min(
        scaled_square - garch.variance, _MAX_STANDARDIZED_ERROR * sqrt(innovation_variance / garch.forgetting_factor)
    )
    previous_weights, trace = load_vector(garch.weights), 0.0
    for row in range(_PARAMETER_COUNT):
        trace += garch.covariance[row, row]
    apply_kalman_step(garch, garch, _PARAMETER_COUNT, error, noise)
    if not _is_admissible(garch.weights):
        store_vector(previous_weights, garch.weights)
    inflation = 1.0 / garch.forgetting_factor if trace < _MAX_TRACE else 1.0
    for row in range(_PARAMETER_COUNT):
        store_vector(load_vector(garch.covariance, row) * inflation, garch.covariance, row)


@kernel
def _is_admissible(parameters: np.ndarray) -> bool:
    alpha, beta = parameters[GarchParameter.ALPHA], parameters[GarchParameter.BETA]
    return (
        parameters[GarchParameter.OMEGA] > _MIN_OMEGA and alpha >= 0 and beta >= 0 and alpha + beta <= _MAX_PERSISTENCE
    )


@kernel
def get_persistence(garch: GarchState) -> float:
    return garch.weights[GarchParameter.ALPHA] + garch.weights[GarchParameter.BETA]


@kernel
def compute_mean_decay(garch: GarchState, steps: SimdVector) -> SimdVector:
    """Return (1 - p^n) / (n·(1 - p)), the mean decay of a variance shock over n = `steps` at persistence p."""
    persistence = get_persistence(garch)
    return (1.0 - vector_exp(steps * log(persistence))) / (steps * (1.0 - persistence))


@kernel
def forecast_mean_variances(garch: GarchState, steps: SimdVector) -> SimdVector:
    """Return the mean variance per step over each of `steps`, in the units of the squared returns."""
    long_run_variance = garch.weights[GarchParameter.OMEGA] / (1.0 - get_persistence(garch))
    return garch.scale * (long_run_variance + (garch.variance - long_run_variance) * compute_mean_decay(garch, steps))
