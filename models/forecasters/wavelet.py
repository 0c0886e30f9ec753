"""A regression on causal Haar à trous transforms of log bar variance and of standardised returns.

    smooth_j(t) = (smooth_j-1(t) + smooth_j-1(t - 2^(j-1))) / 2;    relative forecast = exp(w·smooths)

Smooths of variance are relative to the baseline rate, so every input is dimensionless.

Quilty and Adamowski (2018), Journal of Hydrology 563, 336.
"""

from enum import IntEnum

import numpy as np

from ...stream.jit.compiled import clamp, kernel
from ...stream.jit.record import Record, bind
from ..features.rolling import LOG_MEAN_BIAS, MAX_INPUT, MEAN_ABS_NORMAL, RollingFeatures
from ..numerics.simd import SimdVector
from ..seasonality.variance_time import ForwardSchedule
from ..wavelets import WaveletTransform, compute_transform_sizes, configure_transform, is_past_boundary, push_value
from . import Member, ModelContext
from .fitted_priors import WAVELET_WEIGHTS
from .learner import Learner, initialize_learner, predict_relative, store_learner_inputs, update_learner

_PRIOR_VARIANCES = (0.01, 0.004, 0.001, 0.001, 0.002, 0.001)
_LEVEL_COUNT = 9
_RETURN_LEVELS = np.array([3, 6, 8])


class WaveletInput(IntEnum):
    """`BARS_n` is the smooth of log variance over n bars: the value less its finer details."""

    CONSTANT = 0
    BARS_2 = 1
    BARS_4 = 2
    BARS_8 = 3
    BARS_16 = 4
    BARS_32 = 5
    BARS_64 = 6
    BARS_128 = 7
    BARS_256 = 8
    BARS_512 = 9
    RETURN_16 = 10
    RETURN_128 = 11
    RETURN_512 = 12
    ABS_RETURN_512 = 13
    LOG_MEAN_150_DAYS = 14
    OVERNIGHT_WEIGHT = 15


_TRANSFORM_SIZES = compute_transform_sizes("haar", _LEVEL_COUNT, np.float32)


class WaveletModel(Record):
    """The transforms of the log variance rate and of standardised returns, and the regressions on them."""

    variances: WaveletTransform = bind(WaveletTransform, **_TRANSFORM_SIZES)
    returns: WaveletTransform = bind(WaveletTransform, **_TRANSFORM_SIZES)
    learner: Learner = bind(Learner, inputs=WaveletInput)


def initialize_state(model: WaveletModel) -> None:
    configure_transform(model.variances, "haar", "atrous")
    configure_transform(model.returns, "haar", "atrous")
    initialize_learner(model.learner, WaveletInput, WAVELET_WEIGHTS, _PRIOR_VARIANCES)


@kernel
def observe_bar(model: WaveletModel, context: ModelContext) -> None:
    push_value(model.variances, context.features.log_rate)
    push_value(model.returns, context.features.standardized_return)


@kernel
def prepare_inputs(model: WaveletModel, context: ModelContext) -> None:
    if context.features.baseline_rate > 0:
        _write_inputs(model, context.features, context.forward_schedule, model.learner.inputs)


@kernel
def forecast_relative(model: WaveletModel, context: ModelContext) -> SimdVector:
    return predict_relative(model.learner)


@kernel
def store_inputs(model: WaveletModel, context: ModelContext) -> None:
    store_learner_inputs(model.learner, context.sample)


@kernel
def learn_sample(model: WaveletModel, context: ModelContext) -> None:
    update_learner(model.learner, context.sample)


@kernel
def _write_inputs(
    model: WaveletModel, features: RollingFeatures, forward_schedule: ForwardSchedule, inputs: np.ndarray
) -> None:
    """Write every `WaveletInput`. One whose filter still extends before the first value is 0."""
    inputs[WaveletInput.CONSTANT] = 1.0
    for level in range(_LEVEL_COUNT):
        log_ratio = model.variances.smooths[level] - features.log_baseline_rate + LOG_MEAN_BIAS
        is_valid = is_past_boundary(model.variances, level)
        inputs[WaveletInput.BARS_2 + level] = clamp(log_ratio, -MAX_INPUT, MAX_INPUT) if is_valid else 0.0
    trend = 0.0
    for index in range(len(_RETURN_LEVELS)):
        level = _RETURN_LEVELS[index]
        trend = model.returns.smooths[level] * np.sqrt(2 << level) if is_past_boundary(model.returns, level) else 0.0
        inputs[WaveletInput.RETURN_16 + index] = clamp(trend, -MAX_INPUT, MAX_INPUT)
    inputs[WaveletInput.ABS_RETURN_512] = min(abs(trend), MAX_INPUT) - MEAN_ABS_NORMAL if trend else 0.0
    inputs[WaveletInput.LOG_MEAN_150_DAYS] = clamp(
        features.log_150_days - features.log_baseline_rate, -MAX_INPUT, MAX_INPUT
    )
    inputs[WaveletInput.OVERNIGHT_WEIGHT] = forward_schedule.last_overnight_weight - 1.0


_ENSEMBLE_WEIGHTS = (0.1, 0.1, 0.22, 0.25, 0.3, 0.3)
MEMBER = Member(
    WaveletModel,
    initialize_state,
    _ENSEMBLE_WEIGHTS,
    forecast_relative,
    observe_bar,
    store_inputs=store_inputs,
    learn_sample=learn_sample,
    prepare_inputs=prepare_inputs,
)
