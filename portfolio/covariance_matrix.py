"""The covariance matrix that users request, which must hold for weights that are optimized on it.

A book needs one quadratic form, in which sampling noise averages out. An optimizer selects that noise, so this matrix
is shrunk to a factor model. docs/books.md has the equations.
"""

import numpy as np

from .asynchrony import MAX_DAILY_WEIGHT, STALENESS_GAIN
from .book_run import CovarianceParts
from .regions import REGION_COUNT

# The weight of the factor model rises from 0 to 1 over this range of the symbol count.
_SHRINKAGE_SYMBOL_COUNTS = (20, 50)
_MAX_FACTOR_COUNT = 20
# An eigenvalue is a factor if it exceeds the Marchenko-Pastur upper edge times this.
_EDGE_MARGIN = 1.2
# The relative standard error of a symbol's forecast standard deviation, which scales all its loadings.
_DEVIATION_ERROR = 0.1
# A residual correlation is kept if its Fisher transform exceeds this many standard errors.
_MIN_RESIDUAL_Z_SCORE = 5.5
_CLOSE_HEDGE_CORRELATION = 0.9
_NORMAL_MEDIAN_ABSOLUTE = 0.6745
_RIDGE = 1e-4


def build_covariance_matrix(parts: CovarianceParts, shrink: bool) -> np.ndarray:
    """Return a positive definite covariance whose diagonal is the constituents' variance forecasts."""
    deviations = np.sqrt(np.maximum(np.diag(parts.common), np.finfo(float).tiny))
    scales = np.outer(deviations, deviations)
    correlation = _set_unit_diagonal(parts.common / scales)
    if parts.staleness.any() or len(set(parts.regions)) > 1:
        correlation = _correct_asynchrony(correlation, deviations, parts, shrink)
    elif shrink:
        correlation = shrink_correlation(correlation, deviations)
    return correlation * scales + _clip_eigenvalues(parts.earnings)


def _correct_asynchrony(
    intraday: np.ndarray, deviations: np.ndarray, parts: CovarianceParts, shrink: bool
) -> np.ndarray:
    """Take correlations between groups from daily returns. A group is a region's liquid symbols, or its stale ones.

    The daily matrix is transformed so that each group's block equals its target, which keeps it positive definite.
    The transform is triangular, and so changes least the symbols that come first: the closest hedges between groups.
    """
    daily_shares = np.minimum(STALENESS_GAIN * parts.staleness, 1.0)
    groups = parts.regions + REGION_COUNT * (daily_shares > 0.5)
    weight = MAX_DAILY_WEIGHT * parts.daily_weights.mean()
    daily = weight * _set_unit_diagonal(parts.daily_vectors @ parts.daily_vectors.T) + (1 - weight) * intraday
    daily = _set_unit_diagonal((1 - _RIDGE) * daily)
    closeness = np.abs(daily * (groups[:, None] != groups)).max(axis=1)
    result = shrink_correlation(daily, deviations) if shrink else daily.copy()
    for group in np.unique(groups):
        indices = np.flatnonzero(groups == group)
        indices = indices[np.argsort(-closeness[indices], kind="stable")]
        block, share = np.ix_(indices, indices), daily_shares[indices].mean()
        target = shrink_correlation(intraday[block], deviations[indices]) if shrink else intraday[block]
        target = (1 - share) * target + share * result[block]
        transform = np.linalg.cholesky(target) @ np.linalg.inv(np.linalg.cholesky(result[block]))
        result[indices] = transform @ result[indices]
        result[:, indices] = result[:, indices] @ transform.T
    return _set_unit_diagonal((result + result.T) / 2)


def shrink_correlation(correlation: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Shrink `correlation` to its significant factors and residual correlations, the more the larger it is."""
    weight = np.interp(len(correlation), _SHRINKAGE_SYMBOL_COUNTS, (0.0, 1.0))
    if weight == 0:
        return correlation
    loadings, sample_size = _extract_factors(correlation)
    residual = correlation - loadings @ loadings.T
    threshold = np.tanh(_MIN_RESIDUAL_Z_SCORE / np.sqrt(sample_size))
    is_close = np.abs(correlation) > _CLOSE_HEDGE_CORRELATION
    labels = _label_components(is_close | (np.abs(_normalize(residual)) > threshold))
    shrunk = _shrink_loadings(loadings, deviations, np.diag(residual) / sample_size)
    loadings = np.where(is_close.sum(axis=1, keepdims=True) > 1, loadings, shrunk)
    model = loadings @ loadings.T + residual * (labels[:, None] == labels)
    # Variance that the loadings lost becomes idiosyncratic, and variance that they gained is normalized away.
    model += np.diag(np.maximum(1 - np.diag(model), 0) + _RIDGE)
    return weight * _normalize(model) + (1 - weight) * correlation


def _extract_factors(correlation: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the loadings of the significant principal components, and the effective sample size.

    The sample size follows from the median residual correlation, so it includes sketch noise and heavy tails.
    """
    count = len(correlation)
    eigenvalues, eigenvectors = (part[..., ::-1] for part in np.linalg.eigh(correlation))
    factor_count, off_diagonal = 1, np.triu_indices(count, 1)
    while True:
        loadings = eigenvectors[:, :factor_count] * np.sqrt(eigenvalues[:factor_count])
        residuals = _normalize(correlation - loadings @ loadings.T)[off_diagonal]
        noise = max(np.median(np.abs(residuals - np.median(residuals))) / _NORMAL_MEDIAN_ABSOLUTE, _RIDGE)
        edge = _EDGE_MARGIN * eigenvalues[factor_count:].mean() * (1 + noise * np.sqrt(count)) ** 2
        significant_count = min(np.count_nonzero(eigenvalues > edge), _MAX_FACTOR_COUNT, count // 4)
        if significant_count <= factor_count:
            return loadings, noise**-2
        factor_count = significant_count


def _shrink_loadings(loadings: np.ndarray, deviations: np.ndarray, sampling_variances: np.ndarray) -> np.ndarray:
    """Return the empirical Bayes means of `loadings`, with a prior on the betas of returns that all symbols share."""
    betas = loadings * deviations[:, None]
    sampling_errors = (np.maximum(sampling_variances, _RIDGE**2) * deviations**2)[:, None, None]
    errors = sampling_errors * np.eye(betas.shape[1]) + _DEVIATION_ERROR**2 * betas[:, :, None] * betas[:, None, :]
    centered = betas - betas.mean(axis=0)
    prior = _clip_eigenvalues(centered.T @ centered / len(betas) - errors.mean(axis=0))
    corrections = errors @ np.linalg.solve(prior + errors, centered[:, :, None])
    shrunk = (betas - corrections[:, :, 0]) / deviations[:, None]
    # Larger betas are shrunk more, so restore the first factor's mean loading: the risk of a long-only book.
    shrunk[:, 0] *= np.abs(loadings[:, 0]).sum() / np.abs(shrunk[:, 0]).sum()
    return shrunk


def _label_components(adjacency: np.ndarray) -> np.ndarray:
    """Return the lowest index in each node's connected component. `adjacency` has a true diagonal."""
    labels = np.arange(len(adjacency))
    while ((updated := np.where(adjacency, labels, len(labels)).min(axis=1)) != labels).any():
        labels = updated[updated]
    return labels


def _clip_eigenvalues(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` with its negative eigenvalues set to zero."""
    if np.count_nonzero(matrix) == np.count_nonzero(np.diag(matrix)):
        return np.maximum(matrix, 0)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return matrix - (eigenvectors * np.minimum(eigenvalues, 0)) @ eigenvectors.T


def _normalize(covariance: np.ndarray) -> np.ndarray:
    deviations = np.sqrt(np.maximum(np.diag(covariance), _RIDGE**3))
    return _set_unit_diagonal(covariance / np.outer(deviations, deviations))


def _set_unit_diagonal(matrix: np.ndarray) -> np.ndarray:
    np.fill_diagonal(matrix, 1.0)
    return matrix
