"""The base of the HAR and wavelet estimators: a gamma regression that is updated when each horizon ends."""

from abc import abstractmethod
from collections import deque
from math import exp

import numpy as np
from river.time_series.base import Forecaster

from ...stream.jit.compiled import clamp, entry_point
from ...stream.jit.record import Array, Record, array
from ..forecasters.registry import MAX_RELATIVE_FORECAST
from ..numerics.regression import GammaRegression, LearningSettings, predict_log, set_prior, update_regression
from ..numerics.simd import load_vector
from ..observations import MIN_STALE_PRICE_BARS
from .validation import validate_finite, validate_positive

# The variance of the ratio of a squared return to its forecast, allowing for fat tails.
_NOISE_VARIANCE = 3.0
_PRIOR_VARIANCE = 0.01


class StandaloneRegression(GammaRegression):
    """A regression with its own Kalman workspace."""

    gradient: np.ndarray = array(float, "inputs")
    gain: np.ndarray = array(float, "inputs")


class RegressionSample(Record):
    """The inputs of one forecast, and the variance `baseline_rate` that it is relative to."""

    inputs: np.ndarray = array(float, "inputs")
    baseline_rate: float


@entry_point
def _update_weights(
    regressions: Array[StandaloneRegression], samples: Array[RegressionSample], target: float, noise: float
) -> None:
    settings = LearningSettings(noise, 1, np.inf)
    update_regression(regressions[0], regressions[0], load_vector(samples[0].inputs), target, settings)


@entry_point
def _predict_variance(regressions: Array[StandaloneRegression], samples: Array[RegressionSample]) -> float:
    relative_forecast = exp(predict_log(regressions[0], load_vector(samples[0].inputs)))
    return samples[0].baseline_rate * clamp(relative_forecast, 1 / MAX_RELATIVE_FORECAST, MAX_RELATIVE_FORECAST)


class VarianceRegressor(Forecaster):
    """A forecaster of the mean squared return over the next `steps` returns, as baseline rate · exp(w·inputs).

    As in the engine, a run of zero returns is treated as a stale price and skipped.
    """

    def __init__(self, steps: int, prior: np.ndarray) -> None:
        validate_positive(steps=steps)
        self.steps, self._zero_return_count = steps, 0
        self._regressions, regression = StandaloneRegression.allocate(inputs=len(prior))
        set_prior(regression, prior, _PRIOR_VARIANCE)
        self._sample_dtype = RegressionSample.build_dtype(inputs=len(prior))
        self._samples: deque[np.ndarray] = deque(maxlen=steps)
        self._squares: deque[float] = deque(maxlen=steps)

    @abstractmethod
    def _observe_return(self, log_return: float, samples: np.ndarray) -> float:
        """Add `log_return`, write the inputs to `samples`, and return the baseline rate (0 if all returns were 0)."""

    def learn_one(self, y: float, x: dict | None = None) -> None:
        self._zero_return_count = 0 if validate_finite("y", y) else self._zero_return_count + 1
        if self._zero_return_count >= MIN_STALE_PRICE_BARS:
            return
        self._squares.append(y**2)
        if len(self._samples) == self.steps:
            target = sum(self._squares) / self.steps / self._samples[0]["baseline_rate"].item()
            _update_weights(self._regressions, self._samples[0], target, _NOISE_VARIANCE * self.steps**0.5)
        samples = np.zeros(1, self._sample_dtype)
        if baseline_rate := self._observe_return(float(y), samples):
            samples["baseline_rate"] = baseline_rate
            self._samples.append(samples)

    def forecast(self, horizon: int, xs: object = None) -> list[float]:
        """Return `horizon` copies of the mean variance of the next `steps` returns; 0 before a nonzero return."""
        return [_predict_variance(self._regressions, self._samples[-1]) if self._samples else 0.0] * horizon
