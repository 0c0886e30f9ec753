"""Multivariate adaptive regression splines (Friedman 1991)."""

from math import ceil, inf, log1p, log2
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

# A column is linearly dependent if at most this fraction of its squared norm is orthogonal to the basis.
_DEPENDENCE_TOLERANCE = 1e-9
# Friedman's alpha: the accepted probability that a run of same-sign errors attracts a knot.
_SPAN_ALPHA = 0.05


class Hinge(NamedTuple):
    """The function max(0, sign * (inputs[:, feature] - knot))."""

    feature: int
    knot: float
    sign: int


# A product of hinges. The empty product is the intercept.
type Term = tuple[Hinge, ...]


class MarsRegressor(RegressorMixin, BaseEstimator):
    """Least squares on products of at most `max_degree` hinges.

    The forward pass stops at `max_terms` terms, including the intercept, or when a step would raise R² by
    at most `min_r2_gain`. The backward pass selects the subset with the lowest generalised cross-validation
    (GCV) error, at `penalty` degrees of freedom per knot. The knots in `terms_` are in normalised units,
    where each feature's training range is [0, 1]. `predict` clamps its inputs to that range.
    """

    def __init__(
        self, max_terms: int = 21, max_degree: int = 1, penalty: float = 3.0, min_r2_gain: float = 1e-3
    ) -> None:
        self.max_terms = max_terms
        self.max_degree = max_degree
        self.penalty = penalty
        self.min_r2_gain = min_r2_gain

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        for name, minimum in (("max_terms", 1), ("max_degree", 1), ("penalty", 0), ("min_r2_gain", 0)):
            if not (value := getattr(self, name)) >= minimum:
                raise ValueError(f"{name} must be at least {minimum}, got {value}")
        validated = validate_data(self, X, y, y_numeric=True)  # pyright: ignore[reportArgumentType]
        inputs, targets = (np.asarray(array, dtype=float) for array in validated)
        self.input_min_, self.input_max_ = inputs.min(axis=0), inputs.max(axis=0)
        inputs = _normalise_values(inputs, self.input_min_, self.input_max_)
        target_min, target_max = targets.min(), targets.max()
        targets = _normalise_values(targets, target_min, target_max)

        terms = run_forward_pass(inputs, targets, self.max_terms, self.max_degree, self.min_r2_gain)
        indices, coefficients = run_backward_pass(evaluate_terms(terms, inputs), targets, self.penalty)
        self.terms_ = [terms[index] for index in indices]
        self.coefficients_ = coefficients * (target_max - target_min)
        self.coefficients_[0] += target_min
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        validated = validate_data(self, X, reset=False)  # pyright: ignore[reportArgumentType]
        inputs = _normalise_values(np.asarray(validated, dtype=float), self.input_min_, self.input_max_)
        return evaluate_terms(self.terms_, inputs) @ self.coefficients_


def evaluate_terms(terms: list[Term], inputs: np.ndarray) -> np.ndarray:
    """Return the design matrix, with one column per term."""
    columns = np.ones((len(terms), len(inputs)))
    for column, term in zip(columns, terms, strict=True):
        for feature, knot, sign in term:
            column *= np.maximum(sign * (inputs[:, feature] - knot), 0)
    return columns.T


def compute_spans(row_count: int, feature_count: int) -> tuple[int, int]:
    """Return the minimum row counts between two knots, and between a knot and either end of the data."""
    min_span = -log2(-log1p(-_SPAN_ALPHA) / (feature_count * row_count)) / 2.5
    return int(min_span), ceil(3 - log2(_SPAN_ALPHA / feature_count))


def run_forward_pass(
    inputs: np.ndarray, targets: np.ndarray, max_terms: int, max_degree: int, min_r2_gain: float
) -> list[Term]:
    """Repeatedly add the mirrored pair of hinges that most reduces the residual sum of squares (RSS)."""
    terms: list[Term] = [()]
    orthonormal_basis = np.full((1, len(targets)), len(targets) ** -0.5)
    residuals = targets - targets.mean()
    min_reduction = max(min_r2_gain, np.finfo(float).eps) * (residuals @ residuals)
    searches = [_KnotSearch((), inputs)]
    while len(terms) < max_terms:
        is_pair_allowed = len(terms) + 2 <= max_terms
        reduction, candidates = max(
            (search.find_best_terms(orthonormal_basis, residuals, is_pair_allowed) for search in searches),
            key=lambda result: result[0],
        )
        if reduction <= min_reduction:
            break
        previous_count = len(terms)
        for term, column in zip(candidates, evaluate_terms(candidates, inputs).T, strict=True):
            vector = column
            # A second Gram-Schmidt iteration removes the rounding error of the first.
            for _ in range(2):
                vector = vector - (orthonormal_basis @ vector) @ orthonormal_basis
            if len(terms) >= max_terms or vector @ vector <= _DEPENDENCE_TOLERANCE * (column @ column):
                continue
            vector /= np.linalg.norm(vector)
            orthonormal_basis = np.vstack([orthonormal_basis, vector])
            residuals -= (residuals @ vector) * vector
            terms.append(term)
            if len(term) < min(max_degree, inputs.shape[1]):
                searches.append(_KnotSearch(term, inputs))
        if len(terms) == previous_count:
            break
    return terms


def run_backward_pass(design: np.ndarray, targets: np.ndarray, penalty: float) -> tuple[list[int], np.ndarray]:
    """Return the column indices and coefficients of the lowest-GCV subset. Column 0 is never removed."""
    orthonormal, triangular = np.linalg.qr(design)
    projected_targets = targets @ orthonormal
    # The floor stops rounding error from deciding between subsets that all fit exactly.
    full_rss = max(np.sum((targets - orthonormal @ projected_targets) ** 2), np.finfo(float).eps * (targets @ targets))
    indices = list(range(design.shape[1]))
    best_gcv, best_subset = inf, ([0], np.array([targets.mean()]))
    while True:
        inverse = np.linalg.pinv(triangular[:, indices])
        coefficients = inverse @ projected_targets
        rss = full_rss + np.sum((projected_targets - triangular[:, indices] @ coefficients) ** 2)
        degrees_of_freedom = len(targets) - len(indices) - penalty * (len(indices) - 1) / 2
        if degrees_of_freedom > 0 and (gcv := rss / degrees_of_freedom**2) <= best_gcv:
            best_gcv, best_subset = gcv, (indices.copy(), coefficients)
        if len(indices) == 1:
            return best_subset
        rss_increases = coefficients**2 / np.sum(inverse**2, axis=1)
        del indices[1 + int(np.argmin(rss_increases[1:]))]


class _KnotSearch:
    """Scores every knot of every feature for one parent term, in time linear in the row count.

    Arrays have one row per feature and one column per knot, in descending order. The last knot is the
    minimum, so its hinge is the linear term. Given the parent, a mirrored pair of hinges spans the same
    space as one hinge and the linear term.
    """

    def __init__(self, parent: Term, inputs: np.ndarray) -> None:
        self._parent = parent
        self._features = np.setdiff1d(np.arange(inputs.shape[1]), [hinge.feature for hinge in parent])
        parent_column = evaluate_terms([parent], inputs)[:, 0]
        support = np.flatnonzero(parent_column)
        self._row_indices = support[np.argsort(-inputs[support].T[self._features], axis=1, kind="stable")]
        self._sorted_inputs = inputs[self._row_indices, self._features[:, None]]
        self._gaps = -np.diff(self._sorted_inputs, axis=1)
        self._parent_values = parent_column[self._row_indices]

        min_span, end_span = compute_spans(len(support), inputs.shape[1])
        self._knot_indices = np.append(np.arange(end_span, len(support) - end_span, min_span), -1)
        self._knots = self._sorted_inputs[:, self._knot_indices]
        # With ties, fewer rows may be strictly above a knot than its index implies.
        self._is_eligible = self._knots < self._sorted_inputs[:, [min(end_span, len(support)) - 1]]
        self._is_eligible[:, -1] = True

        linear = self._parent_values * (self._sorted_inputs - self._sorted_inputs[:, -1:])
        moments = self._compute_hinge_products(self._parent_values)
        squared_norms = self._integrate_gaps(moments[:, :-1] + moments[:, 1:])[:, self._knot_indices]
        self._tolerances = _DEPENDENCE_TOLERANCE * squared_norms
        # Inner products of the components orthogonal to the first `_basis_size` basis vectors.
        self._squared_norms = squared_norms
        self._linear_products = self._compute_hinge_products(linear)[:, self._knot_indices]
        self._basis_size = 0

    def find_best_terms(
        self, orthonormal_basis: np.ndarray, residuals: np.ndarray, is_pair_allowed: bool
    ) -> tuple[float, list[Term]]:
        """Return the largest RSS reduction and its terms. `orthonormal_basis` may only grow between calls."""
        for vector in orthonormal_basis[self._basis_size :]:
            products = self._compute_hinge_products(vector[self._row_indices])[:, self._knot_indices]
            self._squared_norms -= products**2
            self._linear_products -= products * products[:, -1:]
        self._basis_size = len(orthonormal_basis)

        products = self._compute_hinge_products(residuals[self._row_indices])[:, self._knot_indices]
        squared_norms = self._mask_dependent(self._squared_norms)
        reductions = products**2 / squared_norms
        if is_pair_allowed:
            slopes = self._linear_products / squared_norms[:, -1:]
            remaining_norms = self._mask_dependent(self._squared_norms - slopes * self._linear_products)
            reductions = reductions[:, -1:] + (products - slopes * products[:, -1:]) ** 2 / remaining_norms
        reductions[~self._is_eligible] = 0

        row, column = np.unravel_index(np.argmax(reductions), reductions.shape)
        feature, knot = int(self._features[row]), float(self._knots[row, column])
        return reductions[row, column], [(*self._parent, Hinge(feature, knot, sign)) for sign in (1, -1)]

    def _mask_dependent(self, squared_norms: np.ndarray) -> np.ndarray:
        """Replace the norms of dependent columns with infinity, so that they reduce the RSS by zero."""
        return np.where(squared_norms > self._tolerances, squared_norms, inf)

    def _compute_hinge_products(self, sorted_values: np.ndarray) -> np.ndarray:
        """Friedman's fast update: the sum of values * parent * max(0, x - knot), with each x as the knot."""
        return self._integrate_gaps(np.cumsum(sorted_values * self._parent_values, axis=1)[:, :-1])

    def _integrate_gaps(self, slopes: np.ndarray) -> np.ndarray:
        integrals = np.zeros(self._sorted_inputs.shape)
        np.cumsum(slopes * self._gaps, axis=1, out=integrals[:, 1:])
        return integrals


def _normalise_values(values: np.ndarray, minimum: np.ndarray, maximum: np.ndarray) -> np.ndarray:
    """Clamp `values` to [minimum, maximum] and map that range to [0, 1]. A zero-width range maps to 0."""
    return (np.clip(values, minimum, maximum) - minimum) / np.where(maximum > minimum, maximum - minimum, 1)
