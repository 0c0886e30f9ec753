"""The covariance of some symbols: for each source of variance, deviations times correlations, summed."""

from math import sqrt

import numpy as np

from ..stream.jit.compiled import clamp, entry_point, kernel
from ..stream.jit.record import Array
from .constituent import ANNOUNCEMENT_BUCKETS, LONG_TERM_BUCKETS, OVERNIGHT_BUCKETS, SHORT_TERM_BUCKETS, Constituent
from .count_sketch import compute_squared_norm, write_normalized_vector
from .variance_components import VarianceSource

COMMON_SOURCE_COUNT = 3
"""The sources that have a correlation matrix: all but earnings."""
_SKETCH_WIDTHS = (SHORT_TERM_BUCKETS + LONG_TERM_BUCKETS, OVERNIGHT_BUCKETS, ANNOUNCEMENT_BUCKETS)
# Each source's matrix is shrunk towards the previous source's, and the first towards `_PRIOR_CORRELATION`.
# The weight of a source's own data rises from 0 to these values.
_MAX_DATA_WEIGHTS, _PRIOR_CORRELATION = np.array([1.0, 0.8, 0.7]), np.float32(0.3)
# Mixing in the cube of each correlation gives the matrix full rank, and barely changes a correlation near 1.
_CUBE_WEIGHT, _RIDGE = 0.03, 1e-4
# Over this range of trading correlation, two symbols go from independent earnings to those of one issuer.
_MIN_ISSUER_CORRELATION, _FULL_ISSUER_CORRELATION = 0.8, 0.9


class CorrelationEstimator:
    """`matrices` holds the correlations of trading, gaps and announcements, for a fixed set of constituents."""

    def __init__(self, count: int) -> None:
        self.matrices = np.empty((COMMON_SOURCE_COUNT, count, count), np.float32)
        self._vectors = [np.empty((count, width), np.float32) for width in _SKETCH_WIDTHS]
        self._learned, self._scales = np.empty((2, COMMON_SOURCE_COUNT, count))

    def update_matrices(self, constituents: Array[Constituent]) -> None:
        _write_vectors(constituents, self._learned, *self._vectors)
        for vectors, matrix in zip(self._vectors, self.matrices, strict=True):
            np.matmul(vectors, vectors.T, out=matrix)
        _convert_to_correlations(self.matrices, self._learned, self._scales)


@entry_point
def _write_vectors(
    constituents: Array[Constituent],
    learned: np.ndarray,
    trading: np.ndarray,
    gaps: np.ndarray,
    announcements: np.ndarray,
) -> None:
    for index in range(len(constituents)):
        constituent = constituents[index]
        trading_norm = compute_squared_norm(constituent.short_term) + compute_squared_norm(constituent.long_term)
        write_normalized_vector(constituent.short_term, trading_norm, trading[index, :SHORT_TERM_BUCKETS])
        write_normalized_vector(constituent.long_term, trading_norm, trading[index, SHORT_TERM_BUCKETS:])
        write_normalized_vector(constituent.overnight, compute_squared_norm(constituent.overnight), gaps[index])
        write_normalized_vector(
            constituent.announcements, compute_squared_norm(constituent.announcements), announcements[index]
        )
        learned[VarianceSource.TRADING, index] = constituent.long_term.learned
        learned[VarianceSource.GAP, index], learned[VarianceSource.ANNOUNCEMENT, index] = (
            constituent.overnight.learned,
            constituent.announcements.learned,
        )


@entry_point
def _convert_to_correlations(grams: np.ndarray, learned: np.ndarray, scales: np.ndarray) -> None:
    """Convert `grams` to correlations in index. `learned` is overwritten with the square root of each prior weight."""
    count = grams.shape[1]
    for source in range(COMMON_SOURCE_COUNT):
        gram, scale, prior_scale = grams[source], scales[source], learned[source]
        for i in range(count):
            share = _MAX_DATA_WEIGHTS[source] * learned[source, i] if gram[i, i] > 0 else 0.0
            scale[i], prior_scale[i] = sqrt(share / gram[i, i]) if share else 0.0, sqrt(1 - share)
        for i in range(count):
            row, previous_row, row_scale, row_prior_scale = gram[i], grams[source - 1, i], scale[i], prior_scale[i]
            for j in range(count):
                rho, prior = row[j] * (row_scale * scale[j]), previous_row[j] if source else _PRIOR_CORRELATION
                row[j] = (
                    rho * (1 - _CUBE_WEIGHT - _RIDGE + _CUBE_WEIGHT * rho * rho)
                    + row_prior_scale * prior_scale[j] * prior
                )
            row[i] = 1


@kernel
def gather_correlations(correlations: np.ndarray, indices: np.ndarray, gathered: np.ndarray) -> None:
    for source in range(COMMON_SOURCE_COUNT):
        for i in range(len(indices)):
            row, target = correlations[source, indices[i]], gathered[source, i]
            for j in range(len(indices)):
                target[j] = row[indices[j]]


@kernel
def write_standard_deviations(constituent: Constituent, horizon: int, deviations: np.ndarray, index: int) -> None:
    for source in range(len(deviations)):
        deviations[source, index] = constituent.forecasts.deviations[horizon, source]


@kernel
def write_common_covariance(correlations: np.ndarray, deviations: np.ndarray, count: int, matrix: np.ndarray) -> None:
    """Write the covariance of the first `count` symbols to `matrix`, without earnings."""
    trading, gap, announcements = (
        deviations[VarianceSource.TRADING],
        deviations[VarianceSource.GAP],
        deviations[VarianceSource.ANNOUNCEMENT],
    )
    for i in range(count):
        row, by_trading, by_gap, by_announcement = (
            matrix[i],
            correlations[0, i],
            correlations[1, i],
            correlations[2, i],
        )
        row_trading, row_gap, row_announcement = trading[i], gap[i], announcements[i]
        for j in range(count):
            row[j] = (
                row_trading * trading[j] * by_trading[j]
                + row_gap * gap[j] * by_gap[j]
                + row_announcement * announcements[j] * by_announcement[j]
            )


@kernel
def compute_earnings_correlation(trading_correlation: float) -> float:
    """Return the correlation of two symbols' earnings moves. Only one issuer's securities trade almost identically."""
    excess = abs(trading_correlation) - _MIN_ISSUER_CORRELATION
    return trading_correlation * clamp(excess / (_FULL_ISSUER_CORRELATION - _MIN_ISSUER_CORRELATION), 0.0, 1.0)


@kernel
def add_earnings_covariance(correlations: np.ndarray, deviations: np.ndarray, matrix: np.ndarray) -> None:
    earnings = deviations[VarianceSource.EARNINGS]
    for i in range(len(matrix)):
        row, trading, deviation = matrix[i], correlations[VarianceSource.TRADING, i], earnings[i]
        for j in range(len(matrix) if deviation > 0 else 0):
            row[j] += deviation * earnings[j] * compute_earnings_correlation(trading[j])
