"""A book's variance, its losses and each position's part in them.

A loss is the book's standard deviation times a multiple: the mean of its constituents' own, each on the side
that is held and weighted by its contribution. So a book of one symbol has that symbol's numbers. As far as
the book is diversified, the multiple is then scaled by a factor that is calibrated on its exceptions.
"""

from math import exp, nan, sqrt
from typing import NamedTuple

import numpy as np

from ..stream.jit.compiled import kernel
from ..stream.jit.record import Array
from ..stream.schema.book_batch import BOOK_HORIZONS, BookRow, PositionRow
from .asynchrony import PositionTerms, RegionTerms, adjust_for_asynchrony
from .constituent import Constituent, ConstituentSnapshot
from .covariance import (
    COMMON_SOURCE_COUNT,
    compute_earnings_correlation,
    gather_correlations,
    write_common_covariance,
    write_standard_deviations,
)
from .regions import REGION_COUNT
from .valuation import BookState, BookStep
from .variance_components import ONE_DAY, TEN_DAYS, TO_CLOSE, TailMeasure, VarianceSource

BOOK_HORIZON_COUNT = len(BOOK_HORIZONS)
NO_DENSE_ROW = -1


class CovarianceScratch(NamedTuple):
    """Preallocated arrays for one book."""

    indices: np.ndarray
    correlations: np.ndarray
    deviations: np.ndarray
    matrix: np.ndarray
    terms: Array[PositionTerms]
    regions: Array[RegionTerms]


def allocate_scratch(count: int) -> CovarianceScratch:
    return CovarianceScratch(
        np.empty(count, np.int64),
        np.empty((COMMON_SOURCE_COUNT, count, count), np.float32),
        np.empty((len(VarianceSource), count)),
        np.empty((count, count)),
        np.empty(count, PositionTerms.dtype),
        np.empty(REGION_COUNT, RegionTerms.dtype),
    )


@kernel
def get_region_bit(snapshot: ConstituentSnapshot) -> int:
    return int(snapshot.is_known) << snapshot.region


@kernel
def has_multiple_bits(bits: int) -> bool:
    return bits & (bits - 1) != 0


@kernel
def write_variances(
    row: BookRow,
    entries: Array[PositionRow],
    snapshot_indices: np.ndarray,
    constituents: Array[Constituent],
    snapshots: Array[ConstituentSnapshot],
    step: BookStep,
    correlations: np.ndarray,
    products: np.ndarray,
    scratch: CovarianceScratch,
) -> None:
    """Write the variances of `row`, and each entry's one-day covariance with the book as its `contribution`.

    For a dense book, `products` holds its exposures times the shared covariance matrices, which include earnings.
    """
    count, is_dense, region_bits, has_stale_prices = len(entries), step.dense_row_index != NO_DENSE_ROW, 0, False
    terms, indices = scratch.terms[:count], scratch.indices[:count]
    for i in range(count):
        indices[i] = snapshot_indices[entries[i].symbol]
        region_bits |= get_region_bit(snapshots[indices[i]])
        has_stale_prices |= snapshots[indices[i]].staleness > 0
    is_multi_region = has_multiple_bits(region_bits)
    if is_dense and not has_stale_prices:
        _write_dense_variances(row, entries, indices, snapshots, step, products)
        return
    if not is_dense:
        gather_correlations(correlations, indices, scratch.correlations)
    for horizon in range(BOOK_HORIZON_COUNT):
        for i in range(count):
            write_standard_deviations(constituents[indices[i]], horizon, scratch.deviations, i)
            term, snapshot, variance = terms[i], snapshots[indices[i]], 0.0
            for source in range(COMMON_SOURCE_COUNT):
                variance += scratch.deviations[source, i] ** 2
            term.constituent_index, term.region = indices[i], snapshot.region
            term.exposure = get_exposure(entries[i], snapshot, horizon, step.next_day)
            term.deviation, term.earnings_deviation = sqrt(variance), scratch.deviations[VarianceSource.EARNINGS, i]
        if is_dense:
            for i in range(count):
                terms[i].covariance = products[horizon, step.dense_row_index, indices[i]]
            _add_earnings_terms(terms, correlations, -1.0)
        else:
            _write_sparse_covariances(terms, scratch)
        if is_multi_region or has_stale_prices:
            _write_regional_covariances(terms, scratch.matrix, is_multi_region)
            adjust_for_asynchrony(terms, scratch.regions, constituents, snapshots)
        _add_earnings_terms(terms, correlations, 1.0)
        variance = 0.0
        for i in range(count):
            variance += terms[i].exposure * terms[i].covariance
            if horizon == ONE_DAY:
                entries[i].contribution = terms[i].covariance
        row.variances[horizon] = variance


@kernel
def _write_dense_variances(
    row: BookRow,
    entries: Array[PositionRow],
    indices: np.ndarray,
    snapshots: Array[ConstituentSnapshot],
    step: BookStep,
    products: np.ndarray,
) -> None:
    dense_row = step.dense_row_index
    to_close = day = ten_days = 0.0
    for i in range(len(entries)):
        entry, index = entries[i], indices[i]
        entry.contribution = products[ONE_DAY, dense_row, index]
        to_close += (
            get_exposure(entry, snapshots[index], TO_CLOSE, step.next_day) * products[TO_CLOSE, dense_row, index]
        )
        day += entry.exposure * entry.contribution
        ten_days += entry.exposure * products[TEN_DAYS, dense_row, index]
    row.variances[TO_CLOSE], row.variances[ONE_DAY], row.variances[TEN_DAYS] = to_close, day, ten_days


@kernel
def _write_sparse_covariances(terms: Array[PositionTerms], scratch: CovarianceScratch) -> None:
    write_common_covariance(scratch.correlations, scratch.deviations, len(terms), scratch.matrix)
    # The sums reuse a row of `deviations`, because a contiguous array lets the inner loop vectorize.
    sums = scratch.deviations[0]
    for i in range(len(terms)):
        sums[i] = 0.0
    for i in range(len(terms)):
        covariances, exposure = scratch.matrix[i], terms[i].exposure
        for j in range(len(terms)):
            sums[j] += exposure * covariances[j]
    for i in range(len(terms)):
        terms[i].covariance = sums[i]


@kernel
def _write_regional_covariances(terms: Array[PositionTerms], matrix: np.ndarray, is_multi_region: bool) -> None:
    for i in range(len(terms)):
        total = 0.0
        for j in range(len(terms) if is_multi_region else 0):
            total += matrix[i, j] * terms[j].exposure if terms[j].region == terms[i].region else 0.0
        terms[i].regional_covariance = total if is_multi_region else terms[i].covariance


@kernel
def _add_earnings_terms(terms: Array[PositionTerms], correlations: np.ndarray, sign: float) -> None:
    """Add `sign` times the earnings covariance with the book to each `covariance`."""
    for i in range(len(terms)):
        if terms[i].earnings_deviation > 0:
            trading = correlations[VarianceSource.TRADING, terms[i].constituent_index]
            risk = sign * terms[i].exposure * terms[i].earnings_deviation
            for j in range(len(terms)):
                if terms[j].earnings_deviation > 0:
                    correlation = compute_earnings_correlation(trading[terms[j].constituent_index])
                    terms[j].covariance += risk * correlation * terms[j].earnings_deviation


@kernel
def get_exposure(entry: PositionRow, snapshot: ConstituentSnapshot, horizon: int, day: int) -> float:
    """A market that has closed for the book's day cannot move before the book's close."""
    return 0.0 if horizon == TO_CLOSE and snapshot.next_date > day else entry.exposure


@kernel
def write_losses(
    book_state: BookState,
    row: BookRow,
    entries: Array[PositionRow],
    snapshot_indices: np.ndarray,
    snapshots: Array[ConstituentSnapshot],
) -> None:
    """The row has its variances, and each entry, as its `contribution`, its one-day covariance with the book."""
    day_99 = day_975 = day_shortfall = ten_99 = ten_975 = ten_shortfall = close_99 = total = squares = 0.0
    for index in range(len(entries)):
        entry = entries[index]
        tails = snapshots[snapshot_indices[entry.symbol]].tails[int(entry.exposure < 0)]
        weight = abs(entry.exposure * entry.contribution)
        total, squares = total + weight, squares + weight * weight
        day_99 += weight * tails[TailMeasure.DAY_99]
        day_975 += weight * tails[TailMeasure.DAY_975]
        day_shortfall += weight * tails[TailMeasure.DAY_SHORTFALL]
        ten_99 += weight * tails[TailMeasure.TEN_DAYS_99]
        ten_975 += weight * tails[TailMeasure.TEN_DAYS_975]
        ten_shortfall += weight * tails[TailMeasure.TEN_DAYS_SHORTFALL]
        close_99 += weight * tails[TailMeasure.TO_CLOSE_99]
    scale = exp(book_state.log_tail_scale * (1 - squares / total**2)) / total if total > 0 else 0.0
    _write_horizon_losses(row, ONE_DAY, scale, day_99, day_975, day_shortfall)
    _write_horizon_losses(row, TEN_DAYS, scale, ten_99, ten_975, ten_shortfall)
    _write_horizon_losses(
        row, TO_CLOSE, scale * close_99 / day_99 if day_99 > 0 else 0.0, day_99, day_975, day_shortfall
    )
    loss, variance = row.losses[ONE_DAY, 0], row.variances[ONE_DAY]
    rate = loss / variance if variance > 0 else 0.0
    for index in range(len(entries)):
        snapshots[snapshot_indices[entries[index].symbol]].marginal_risk = entries[index].contribution * rate
        entries[index].contribution *= entries[index].exposure * rate
    if row.at_close:
        row.variances[TO_CLOSE] = 0.0
    row.tail_scale, row.limit = (exp(book_state.log_tail_scale), book_state.limit if book_state.limit > 0 else nan)
    row.limit_used = loss / row.limit


@kernel
def _write_horizon_losses(
    row: BookRow, horizon: int, scale: float, at_99: float, at_975: float, shortfall: float
) -> None:
    """In a power-law tail, shortfall is the same multiple of VaR at every level."""
    row.variances[horizon] = max(row.variances[horizon], 0.0)
    losses, size = row.losses[horizon], scale * sqrt(row.variances[horizon])
    losses[0], losses[1], losses[3] = size * at_99, size * at_975, size * shortfall
    losses[2] = losses[0] * shortfall / at_975 if at_975 > 0 else 0.0
