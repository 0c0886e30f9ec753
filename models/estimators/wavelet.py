"""Causal wavelet features feeding an online regression, as a river forecaster."""

from math import log

import numpy as np

from ...stream.jit.compiled import clamp, entry_point
from ...stream.jit.record import Array
from ..features.rolling import LOG_FLOOR_SHARE, MAX_INPUT
from ..wavelets import (
    Transform,
    Wavelet,
    WaveletTransform,
    compute_transform_sizes,
    configure_transform,
    is_past_boundary,
    push_value,
)
from .variance_regressor import RegressionSample, VarianceRegressor


@entry_point
def _write_inputs(
    transforms: Array[WaveletTransform], square: float, baseline_rate: float, samples: Array[RegressionSample]
) -> None:
    """Write one detail coefficient per level, then the last smooth and a constant."""
    transform, inputs = transforms[0], samples[0].inputs
    push_value(transform, log(square + LOG_FLOOR_SHARE * baseline_rate))
    levels = len(transform.details)
    for level in range(levels):
        inputs[level] = (
            clamp(transform.details[level], -MAX_INPUT, MAX_INPUT) if is_past_boundary(transform, level) else 0.0
        )
    smooth = clamp(transform.smooths[levels - 1] - log(baseline_rate), -MAX_INPUT, MAX_INPUT)
    inputs[levels], inputs[levels + 1] = smooth if is_past_boundary(transform, levels - 1) else 0.0, 1.0


class WaveletRegressor(VarianceRegressor):
    """A variance forecaster: an online gamma regression on a causal wavelet transform of log squared returns.

    Parameters
    ----------
    steps
        The number of future returns that the forecast covers.
    wavelet
        `haar`, or `la8`, which is smoother and lags more.
    levels
        The number of levels. The coarsest spans `2**levels` returns.
    kind
        `atrous` details, which sum to the series, or `modwt` coefficients.

    Examples
    --------
    >>> model = WaveletRegressor(wavelet="la8", levels=3, kind="modwt")
    >>> for log_return in [0.01, -0.01] * 500:
    ...     model.learn_one(log_return)
    >>> round(model.forecast(1)[0], 5)
    0.0001

    References
    ----------
    Quilty and Adamowski (2018), Journal of Hydrology 563, 336.
    """

    def __init__(self, steps: int = 1, wavelet: Wavelet = "haar", levels: int = 6, kind: Transform = "atrous") -> None:
        self._transforms, transform_state = WaveletTransform.allocate(**compute_transform_sizes(wavelet, levels))
        configure_transform(transform_state, wavelet, kind)
        super().__init__(steps, np.zeros(levels + 2))
        self.wavelet, self.levels, self.kind = wavelet, levels, kind
        self._baseline_rate, self._return_count = 0.0, 0

    def _observe_return(self, log_return: float, samples: np.ndarray) -> float:
        if log_return == 0 and self._baseline_rate == 0:
            return 0.0
        self._return_count += 1
        self._baseline_rate += (log_return**2 - self._baseline_rate) / min(self._return_count, 2**self.levels)
        _write_inputs(self._transforms, log_return**2, self._baseline_rate, samples)
        return self._baseline_rate
