"""A growing RBF network that predicts the HAR model's relative error, and corrects it.

    relative forecast = har · (1 + loading · (b + Σ a·exp(-‖x - μ‖² / σ²)))

One network learns from the hour and serves the intraday horizons; another learns from the day and serves
the rest. Inputs are dimensionless, and are standardised online.

Lu, Sundararajan and Saratchandran (1997), Neural Computation 9(2), 461.
"""

from enum import IntEnum
from math import nan

import numpy as np

from ...stream.jit.compiled import clamp, kernel
from ...stream.jit.record import Record, array, bind
from ...stream.schema.forecast import MODELS
from ..ensemble.samples import MAX_PENDING_SAMPLES
from ..features.rolling import clamp_inputs, compute_log_ratios, compute_two_day_trend
from ..horizons import Horizon
from ..numerics.rbf_network import (
    RbfSettings,
    RbfState,
    compute_rbf_sizes,
    evaluate_network,
    initialize_network,
    train_network,
)
from ..numerics.regression import MAX_REALIZED_RATIO
from ..numerics.simd import SimdVector, load_vector, pack_vector, store_vector, unpack_vector
from . import Member, ModelContext


class NetworkInput(IntEnum):
    """The inputs of both networks."""

    RECENT_VARIANCE = 0
    LONG_RUN_VARIANCE = 1
    TREND = 2
    TIME_OF_DAY = 3


_HAR_INDEX = MODELS.index("har")
_MIN_CORRECTION, _MAX_CORRECTION, _DIVERGED_CORRECTION = -0.5, 1.0, 15.0
_INTRADAY_LOADINGS, _DAILY_LOADINGS = (1.0, 1.0, 0.0, 0.0, 0.0, 0.0), (0.0, 0.0, 1.0, 0.5, 0.25, 0.1)
# `birth_share` is 0, because a new unit whose output weight equals the error would memorise noise.
_INTRADAY = RbfSettings(
    max_distance=3.0,
    min_distance=1.5,
    distance_decay=0.999,
    min_error=0.7,
    min_rms_error=0.5,
    overlap=0.87,
    birth_share=0.0,
    prior_variance=0.01,
    noise=2.5,
    drift=1e-6,
    idle_share=0.01,
    idle_steps=1000,
    normalise=True,
)
_DAILY = _INTRADAY._replace(noise=4.7, idle_steps=330)


class ResidualNetwork(Record):
    """One network, and the inputs of its pending samples."""

    network: RbfState = bind(
        RbfState, **compute_rbf_sizes(len(NetworkInput), max_units=3, error_window=25, precision=np.float32)
    )
    stored_inputs: np.ndarray = array(np.float32, MAX_PENDING_SAMPLES, NetworkInput)


class RbfModel(Record):
    """Both networks, with the current `inputs` and a buffer for those of a training sample."""

    inputs: np.ndarray = array(np.float32, NetworkInput)
    sample_inputs: np.ndarray = array(np.float32, NetworkInput)
    intraday: ResidualNetwork
    daily: ResidualNetwork


def initialize_state(model: RbfModel) -> None:
    initialize_network(model.intraday.network, _INTRADAY)
    initialize_network(model.daily.network, _DAILY)


@kernel
def prepare_inputs(model: RbfModel, context: ModelContext) -> None:
    features, inputs = context.features, model.inputs
    if features.baseline_rate > 0:
        (inputs[NetworkInput.RECENT_VARIANCE],) = unpack_vector(
            compute_log_ratios(features, pack_vector(features.mean_16_bars))
        )
        inputs[NetworkInput.LONG_RUN_VARIANCE] = features.log_150_days - features.log_baseline_rate
        inputs[NetworkInput.TREND] = compute_two_day_trend(features, context.bars_per_day)
        inputs[NetworkInput.TIME_OF_DAY] = context.time_of_day


@kernel
def forecast_relative(model: RbfModel, context: ModelContext) -> SimdVector:
    inputs = model.inputs
    clamp_inputs(inputs)
    intraday = _clamp_correction(evaluate_network(model.intraday.network, _INTRADAY, inputs))
    daily = _clamp_correction(evaluate_network(model.daily.network, _DAILY, inputs))
    return load_vector(context.relative_forecasts, _HAR_INDEX) * (
        1.0 + intraday * pack_vector(*_INTRADAY_LOADINGS) + daily * pack_vector(*_DAILY_LOADINGS)
    )


@kernel
def _clamp_correction(output: float) -> float:
    """Clamp the network's `output`. Return NaN if it has diverged, which resets the model."""
    return clamp(output, _MIN_CORRECTION, _MAX_CORRECTION) if abs(output) < _DIVERGED_CORRECTION else nan


@kernel
def store_inputs(model: RbfModel, context: ModelContext) -> None:
    horizon = context.sample.horizon
    if horizon == Horizon.HOUR or horizon == Horizon.DAY:
        corrector = model.intraday if horizon == Horizon.HOUR else model.daily
        store_vector(load_vector(model.inputs), corrector.stored_inputs, context.sample.index)


@kernel
def learn_sample(model: RbfModel, context: ModelContext) -> None:
    sample = context.sample
    if sample.horizon == Horizon.HOUR or sample.horizon == Horizon.DAY:
        corrector, settings = (model.intraday, _INTRADAY) if sample.horizon == Horizon.HOUR else (model.daily, _DAILY)
        store_vector(load_vector(corrector.stored_inputs, sample.index), model.sample_inputs)
        residual = min(sample.target / sample.relative_forecasts[_HAR_INDEX], MAX_REALIZED_RATIO) - 1.0
        train_network(corrector.network, settings, model.sample_inputs, residual)


MEMBER = Member(
    RbfModel,
    initialize_state,
    (0.2, 0.27, 0.33, 0.3, 0.25, 0.25),
    forecast_relative,
    store_inputs=store_inputs,
    learn_sample=learn_sample,
    prepare_inputs=prepare_inputs,
)
