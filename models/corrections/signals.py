"""The signal correction: a gamma regression on user signals, standardised online, with shrunken weights."""

from enum import IntEnum
from math import sqrt
from typing import Any

from ...stream.jit.compiled import clamp, kernel, noinline_kernel, update_ewma
from ...stream.jit.record import Array, Record, array, bind
from ...stream.schema.dispositions import MAX_SIGNALS
from ..forecasters.learner import Learner, initialize_learner
from ..horizons import FORECAST_HORIZON_COUNT
from ..numerics.simd import SimdVector, load_vector

SignalInput: Any = IntEnum("SignalInput", [f"NUMBER_{index + 1}" for index in range(MAX_SIGNALS)], start=0)

_PRIOR_VARIANCES = (0.02, 0.02, 0.02, 0.01, 0.004, 0.002)
_SCALING_DAYS, _MAX_Z_SCORE = 250, 4.0
# A weight is shrunk to 0 until its square is this many times its variance.
_MIN_SQUARED_T_STATISTIC = 6.0


class SignalStatistics(Record):
    """One signal's last value and running moments. `bar_count` counts bars since its first value, or is 0."""

    bar_count: int
    value: float
    mean: float
    variance: float


class SignalCorrection(Record):
    """The state of the correction. `is_active` is 1 from the first signal value on."""

    is_active: int
    statistics: Array[SignalStatistics] = array(SignalStatistics, SignalInput)
    learner: Learner = bind(Learner, inputs=SignalInput)


def initialize_signal_correction(signals: SignalCorrection) -> None:
    initialize_learner(signals.learner, SignalInput, {}, _PRIOR_VARIANCES)


@kernel
def apply_signal(signals: SignalCorrection, index: int, value: float) -> None:
    signal = signals.statistics[index]
    if signal.bar_count == 0:
        signal.bar_count, signal.mean = 1, value
    signal.value, signals.is_active = value, 1


@noinline_kernel
def predict_signal_correction(signals: SignalCorrection, bars_per_day: int) -> SimdVector:
    """Update the z-scores and return the log correction of each horizon. Call it once per bar."""
    learner = signals.learner
    for index in range(MAX_SIGNALS):
        learner.inputs[index] = _update_z_score(signals.statistics[index], _SCALING_DAYS * bars_per_day)
    for horizon in range(FORECAST_HORIZON_COUNT):
        regression, learner.log_forecasts[horizon] = learner.horizons[horizon], 0.0
        for index in range(MAX_SIGNALS):
            weight, threshold = (
                regression.weights[index],
                _MIN_SQUARED_T_STATISTIC * regression.covariance[index, index],
            )
            if weight**2 > threshold:
                learner.log_forecasts[horizon] += learner.inputs[index] * (weight - threshold / weight)
    return load_vector(learner.log_forecasts)


@kernel
def _update_z_score(signal: SignalStatistics, window_bars: int) -> float:
    """Update the running moments of `signal`, and return the clamped z-score of its value."""
    if signal.bar_count == 0:
        return 0.0
    signal.bar_count += 1
    deviation = signal.value - signal.mean
    signal.mean = update_ewma(signal.mean, signal.value, signal.bar_count, window_bars)
    signal.variance = update_ewma(
        signal.variance, deviation * (signal.value - signal.mean), signal.bar_count, window_bars
    )
    return clamp(deviation / sqrt(signal.variance), -_MAX_Z_SCORE, _MAX_Z_SCORE) if signal.variance > 0 else 0.0
