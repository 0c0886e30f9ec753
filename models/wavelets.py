"""Causal wavelet transforms, one value at a time: the MODWT and the à trous decomposition."""

from math import ceil, log2, nan, sqrt
from typing import Any, Literal

import numpy as np

from ..stream.errors import SettingsError
from ..stream.jit.compiled import entry_point, kernel
from ..stream.jit.record import Array, Record, array

Wavelet = Literal["haar", "la8"]
Transform = Literal["atrous", "modwt"]
MAX_LEVELS = 12

# Scaling filters that sum to 1. la8 is Daubechies' least asymmetric filter of eight taps.
_LA8 = (
    -0.07576571478935668,
    -0.02963552764596039,
    0.49761866763256290,
    0.80373875180538600,
    0.29785779560560505,
    -0.09921954357695636,
    -0.01260396726226383,
    0.03222310060407815,
)
SCALING_FILTERS = {"haar": np.array([0.5, 0.5]), "la8": np.array(_LA8) / sqrt(2)}


class WaveletTransform(Record):
    """The state of a transform. `smooths[j]` and `details[j]` belong to level j + 1.

    `ring_buffers` concatenates one ring buffer per level. Each length is a power of two, so a bit mask wraps an
    index.
    """

    is_modwt: int
    count: int
    scaling: np.ndarray = array(float, "taps")
    smooths: np.ndarray = array(float, "levels")
    details: np.ndarray = array(float, "levels")
    ring_buffers: np.ndarray = array("precision", "past")


def compute_transform_sizes(wavelet: Wavelet, levels: int, precision: type = float) -> dict[str, Any]:
    """Return the parameters of a `WaveletTransform` record."""
    if wavelet not in SCALING_FILTERS:
        raise SettingsError(f"wavelet must be haar or la8, not {wavelet!r}")
    if not 1 <= levels <= MAX_LEVELS:
        raise SettingsError(f"levels must be from 1 to {MAX_LEVELS}, not {levels}")
    taps = len(SCALING_FILTERS[wavelet])
    return {"taps": taps, "levels": levels, "precision": precision, "past": 2 ** ceil(log2(taps - 1)) << levels}


def configure_transform(transform: WaveletTransform, wavelet: Wavelet, kind: Transform) -> None:
    if kind not in ("atrous", "modwt"):
        raise SettingsError(f"kind must be atrous or modwt, not {kind!r}")
    transform.scaling, transform.is_modwt = SCALING_FILTERS[wavelet], kind == "modwt"


@kernel
def push_value(transform: WaveletTransform, value: float) -> None:
    """Append `value` to the series, and update the smooth and the detail of every level."""
    scaling, taps = transform.scaling, len(transform.scaling)
    count, start = transform.count, 0
    transform.count += 1
    for level in range(len(transform.smooths)):
        stride = 1 << level
        buffer_length = (len(transform.ring_buffers) >> len(transform.smooths)) * stride
        smooth, wavelet = scaling[0] * value, scaling[taps - 1] * value
        for tap in range(1, taps):
            lagged = transform.ring_buffers[start + ((count - tap * stride) & (buffer_length - 1))]
            smooth += scaling[tap] * lagged
            wavelet += (-1.0 if tap % 2 else 1.0) * scaling[taps - 1 - tap] * lagged
        transform.ring_buffers[start + (count & (buffer_length - 1))] = value
        transform.smooths[level] = smooth
        transform.details[level] = wavelet if transform.is_modwt else value - smooth
        value, start = smooth, start + buffer_length


@kernel
def is_past_boundary(transform: WaveletTransform, level: int) -> bool:
    """Return whether `smooths[level]` and `details[level]` no longer depend on the initial zero padding."""
    return transform.count > (len(transform.scaling) - 1) * ((2 << level) - 1)


@entry_point
def _decompose(transforms: Array[WaveletTransform], series: np.ndarray, components: np.ndarray) -> None:
    transform = transforms[0]
    levels = len(transform.details)
    for row in range(len(series)):
        push_value(transform, series[row])
        is_valid = is_past_boundary(transform, levels - 1)
        for level in range(levels):
            components[row, level] = transform.details[level] if is_valid else nan
        components[row, levels] = transform.smooths[levels - 1] if is_valid else nan


def decompose(series: np.ndarray, wavelet: Wavelet = "haar", levels: int = 3, kind: Transform = "atrous") -> np.ndarray:
    """Return one column for the detail of each of `levels`, then the last smooth. Rows at the boundary are NaN.

    Row t depends only on `series` up to t. The à trous columns sum to the series; the MODWT's do not.

    >>> decompose([1.0, 3.0, 5.0], levels=1).tolist()
    [[nan, nan], [1.0, 2.0], [1.0, 4.0]]
    """
    transforms, transform = WaveletTransform.allocate(**compute_transform_sizes(wavelet, levels))
    configure_transform(transform, wavelet, kind)
    values = np.array(series, float)
    components = np.empty((len(values), levels + 1))
    _decompose(transforms, values, components)
    return components
