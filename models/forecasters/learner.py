"""One gamma regression per horizon on shared inputs: log relative forecast = w·inputs."""

from enum import IntEnum

import numpy as np

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Array, Record, array
from ...stream.schema.forecast import HORIZONS
from ..ensemble.samples import MAX_PENDING_SAMPLES
from ..horizons import FORECAST_HORIZON_COUNT, HorizonValues
from ..numerics.regression import GammaRegression, LearningSettings, predict_log, set_prior, update_regression
from ..numerics.simd import SimdVector, insert_element, load_vector, store_vector, vector_exp
from . import TrainingSample

# Prior weights by input name. An input that is not listed starts at 0.
PriorWeights = dict[str, HorizonValues]

# By horizon. The noise variance is higher where samples overlap. From 1d up, samples with extreme inputs are
# downweighted, because a symbol's few high-volatility episodes would otherwise dominate the fit.
_LEARNING_SETTINGS = (
    LearningSettings(2.0, 8),
    LearningSettings(1.5, 4),
    LearningSettings(2.7, 2, 0.3),
    *[LearningSettings(3.3, 1, 0.3)] * 3,
)


class HorizonRegression(GammaRegression):
    """`stored_inputs` holds the inputs of the pending samples, in single precision to halve its size."""

    stored_inputs: np.ndarray = array(np.float32, MAX_PENDING_SAMPLES, "inputs")


class Learner(Record):
    """One regression for each horizon on shared `inputs`, which the owner writes."""

    inputs: np.ndarray = array(np.float32, "inputs")
    log_forecasts: np.ndarray = array(float, HORIZONS)
    gradient: np.ndarray = array(float, "inputs")
    gain: np.ndarray = array(float, "inputs")
    horizons: Array[HorizonRegression] = array(HorizonRegression, HORIZONS)


def get_prior_weights(priors: PriorWeights, inputs: type[IntEnum], horizon: int) -> np.ndarray:
    if unknown := priors.keys() - inputs.__members__.keys():
        raise ValueError(f"priors has keys that are not members of {inputs.__name__}: {sorted(unknown)}")
    return np.array([priors[name][horizon] if name in priors else 0.0 for name in inputs.__members__])


def initialize_learner(learner: Learner, inputs: type[IntEnum], priors: PriorWeights, variances: HorizonValues) -> None:
    for horizon, variance in enumerate(variances):
        set_prior(learner.horizons[horizon], get_prior_weights(priors, inputs, horizon), variance)


@kernel
def predict_log_relative(learner: Learner) -> SimdVector:
    inputs, log_forecasts = load_vector(learner.inputs), load_vector(learner.log_forecasts)
    for horizon in range(FORECAST_HORIZON_COUNT):
        log_forecasts = insert_element(log_forecasts, horizon, predict_log(learner.horizons[horizon], inputs))
    store_vector(log_forecasts, learner.log_forecasts)
    return log_forecasts


@kernel
def predict_relative(learner: Learner) -> SimdVector:
    return vector_exp(predict_log_relative(learner))


@kernel
def store_learner_inputs(learner: Learner, sample: TrainingSample) -> None:
    store_vector(load_vector(learner.inputs), learner.horizons[sample.horizon].stored_inputs, sample.index)


@kernel
def update_learner(learner: Learner, sample: TrainingSample) -> None:
    regression, horizon = learner.horizons[sample.horizon], sample.horizon
    inputs = load_vector(regression.stored_inputs, sample.index)
    update_regression(regression, learner, inputs, sample.target, _LEARNING_SETTINGS[horizon])
