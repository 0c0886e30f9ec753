"""Level-3 la8 wavelet decompositions of a series: a causal one, and the two-sided one that has look-ahead."""

import numpy as np
from scipy.ndimage import convolve1d

from ...models.wavelets import decompose

COMPONENT_NAMES = ("Detail 1", "Detail 2", "Detail 3", "Smooth")
_LEVEL_COUNT = 3
# The length of the equivalent level-3 filter of the 8-tap la8 wavelet.
_FILTER_LENGTH = (2**_LEVEL_COUNT - 1) * (8 - 1) + 1


def compute_causal_components(series: np.ndarray) -> np.ndarray:
    """Return one column per component, summing to `series`. Rows whose filters reach a NaN or the start are NaN."""
    return decompose(series, "la8", _LEVEL_COUNT, "atrous")


def compute_two_sided_components(series: np.ndarray) -> np.ndarray:
    """Compute the standard MODWT multiresolution analysis, with reflected boundaries. It reads 49 steps ahead.

    It exists as an example of look-ahead for the leak audit, and no backtest can use it.
    """
    impulse = np.zeros(2 * _FILTER_LENGTH)
    impulse[_FILTER_LENGTH] = 1
    filters = decompose(impulse, "la8", _LEVEL_COUNT, "modwt")[_FILTER_LENGTH:].T
    # Filtering forwards and then backwards equals one convolution with the filter's autocorrelation.
    zero_phase_filters = [np.correlate(taps, taps, "full") for taps in filters]
    return np.column_stack([convolve1d(np.asarray(series, float), taps, mode="reflect") for taps in zero_phase_filters])
