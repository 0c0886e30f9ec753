"""Corrects a book's variance for asynchronous prices: different trading hours, and stale prints (the Epps effect).

Both bias the correlation of 5-minute returns towards zero, and leave that of daily returns intact. The result is a
convex combination of three non-negative variances, and is continuous in the exposures. docs/books.md has the equations.
"""

from math import sqrt

import numpy as np

from ..stream.jit.compiled import kernel
from ..stream.jit.record import Array, Record, array
from .constituent import DAILY_BUCKETS, Constituent, ConstituentSnapshot
from .regions import REGION_COUNT

# Daily correlations replace intraday ones entirely once the risk-weighted mean staleness is 1 / STALENESS_GAIN.
STALENESS_GAIN = 5.0
# Below 1, so that a covariance of daily returns has full rank.
MAX_DAILY_WEIGHT = 0.9999


class PositionTerms(Record):
    """One position at one horizon, without earnings.

    `covariance` is that of its symbol's return with the book's P&L, and `regional_covariance` that with the P&L of the
    positions in its own region.
    """

    constituent_index: int
    region: int
    exposure: float
    deviation: float
    earnings_deviation: float
    covariance: float
    regional_covariance: float


class RegionTerms(Record):
    """The positions of one region: the `variance` of their P&L, and the count sketch of their daily P&L.

    The derivative of the book's variance has the coefficient `beta` on `PositionTerms.regional_covariance`, and
    `gradient` on a constituent's daily sketch.
    """

    is_used: int
    variance: float
    norm: float
    beta: float
    sketch: np.ndarray = array(float, DAILY_BUCKETS)
    gradient: np.ndarray = array(float, DAILY_BUCKETS)


@kernel
def adjust_for_asynchrony(
    terms: Array[PositionTerms],
    regions: Array[RegionTerms],
    constituents: Array[Constituent],
    snapshots: Array[ConstituentSnapshot],
) -> None:
    """Set each `covariance` to half the derivative of the corrected variance, at constant mixing weights."""
    total_risk = learned = staleness = 0.0
    for region in range(REGION_COUNT):
        regions[region].is_used, regions[region].variance = False, 0.0
    for index in range(len(terms)):
        term = terms[index]
        snapshot, daily = snapshots[term.constituent_index], constituents[term.constituent_index].daily
        risk, region_terms = term.exposure * term.deviation, regions[term.region]
        total_risk += abs(risk)
        learned, staleness = learned + abs(risk) * daily.learned, staleness + abs(risk) * snapshot.staleness
        if not region_terms.is_used:
            region_terms.is_used = True
            _set_to_zero(region_terms.sketch)
        region_terms.variance += term.exposure * term.regional_covariance
        _add_scaled(region_terms.sketch, risk * snapshot.daily_scale, daily.sums)
    if total_risk == 0:
        return
    weight = MAX_DAILY_WEIGHT * learned / total_risk
    daily_weight = weight * min(STALENESS_GAIN * staleness / total_risk, 1.0)
    _write_region_gradients(regions, weight - daily_weight, daily_weight)
    for index in range(len(terms)):
        term = terms[index]
        scale, region_terms = snapshots[term.constituent_index].daily_scale, regions[term.region]
        if scale > 0:
            daily_term = scale * _compute_dot(constituents[term.constituent_index].daily.sums, region_terms.gradient)
        else:
            daily_term = daily_weight * term.exposure * term.deviation
        term.covariance = (
            (1 - weight) * term.covariance + region_terms.beta * term.regional_covariance + term.deviation * daily_term
        )


@kernel
def _write_region_gradients(regions: Array[RegionTerms], regional_weight: float, daily_weight: float) -> None:
    for index in range(REGION_COUNT):
        region = regions[index]
        region.norm = sqrt(_compute_dot(region.sketch, region.sketch)) if region.is_used else 0.0
    for index in range(REGION_COUNT):
        region = regions[index]
        region.beta = regional_weight
        if not region.is_used:
            continue
        _set_to_zero(region.gradient)
        for other_index in range(REGION_COUNT):
            other = regions[other_index]
            if other.is_used:
                _add_scaled(region.gradient, daily_weight, other.sketch)
            if other_index != index and min(region.norm, other.norm, region.variance, other.variance) > 0:
                scale = regional_weight * sqrt(region.variance * other.variance) / (region.norm * other.norm)
                covariance = scale * _compute_dot(region.sketch, other.sketch)
                region.beta += covariance / region.variance
                _add_scaled(region.gradient, scale, other.sketch)
                _add_scaled(region.gradient, -covariance / region.norm**2, region.sketch)


@kernel
def _set_to_zero(vector: np.ndarray) -> None:
    for index in range(DAILY_BUCKETS):
        vector[index] = 0.0


@kernel
def _add_scaled(target: np.ndarray, scale: float, source: np.ndarray) -> None:
    for index in range(DAILY_BUCKETS):
        target[index] += scale * source[index]


@kernel
def _compute_dot(left: np.ndarray, right: np.ndarray) -> float:
    """Use four accumulators, because LLVM may not reorder a sum without fastmath."""
    first = second = third = fourth = 0.0
    for index in range(0, DAILY_BUCKETS, 4):
        first += left[index] * right[index]
        second += left[index + 1] * right[index + 1]
        third += left[index + 2] * right[index + 2]
        fourth += left[index + 3] * right[index + 3]
    return first + second + third + fourth
