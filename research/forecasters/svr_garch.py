"""GARCH(1,1) estimated by support vector regression: h[t+1] = f(r[t]², h[t]), with a proxy for h."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpstrf  # pyright: ignore[reportAttributeAccessIssue]
from scipy.spatial.distance import cdist

from ..backtesting.walk_forward import WalkForward
from ..sources.history import TRADING_DAYS_PER_YEAR, has_realized_variance
from .features import DAYS_PER_WEEK, compute_rolling_mean

_MIN_EXCESS_ERROR = 1e-6
_MIN_STEP_SIZE = 2.0**-20
_MAX_ITERATIONS = 1000
_KERNEL_TOLERANCE = 1e-6


@dataclass
class IrwlsSvr:
    """Support vector regression, solved by iteratively reweighted least squares (IRWLS).

    It minimises ½‖w‖² + cost·Σ max(0, |error| − epsilon). With `kernel_width`, the kernel is
    exp(−‖x − y‖² / (2·kernel_width²)). Without it, the kernel is linear, and `weights` and `intercept` apply to
    the inputs directly. Iteration stops when the objective's relative improvement is below `tolerance`.
    See Pérez-Cruz, Afonso-Rodríguez and Giner (2003).
    """

    cost: float = 1.0
    epsilon: float = 0.1
    kernel_width: float | None = None
    tolerance: float = 1e-7

    def fit(self, inputs: np.ndarray, targets: np.ndarray) -> Self:
        if self.kernel_width:
            self._factor_kernel(inputs)
        design = np.column_stack([self._compute_features(inputs), np.ones(len(inputs))])
        solution = self._minimise_objective(design, targets)
        self.weights, self.intercept = solution[:-1], float(solution[-1])
        return self

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self._compute_features(inputs) @ self.weights + self.intercept

    def _factor_kernel(self, inputs: np.ndarray) -> None:
        """Factor the kernel matrix by pivoted Cholesky. With few inputs, a rank of some dozens reproduces it."""
        factor, pivot_order, rank, _ = dpstrf(self._compute_kernel(inputs, inputs).T, tol=_KERNEL_TOLERANCE, lower=1)
        self._pivots, self._factor = inputs[pivot_order[:rank] - 1], factor[:rank, :rank].copy()

    def _compute_kernel(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        assert self.kernel_width
        return np.exp(cdist(rows, columns, "sqeuclidean") / (-2 * self.kernel_width**2))

    def _compute_features(self, inputs: np.ndarray) -> np.ndarray:
        if not self.kernel_width:
            return inputs
        return solve_triangular(self._factor, self._compute_kernel(self._pivots, inputs), lower=True).T

    def _minimise_objective(self, design: np.ndarray, targets: np.ndarray) -> np.ndarray:
        # The intercept is unpenalised, apart from a tiny term that keeps the system solvable with no support vectors.
        penalty = np.append(np.ones(design.shape[1] - 1), 1e-12)

        def compute_objective(solution: np.ndarray) -> float:
            excess_errors = np.maximum(np.abs(targets - design @ solution) - self.epsilon, 0)
            return penalty @ solution**2 / 2 + self.cost * excess_errors.sum()

        solution = np.zeros(design.shape[1])
        best_objective = compute_objective(solution)
        for _ in range(_MAX_ITERATIONS):
            direction = self._solve_reweighted(design, targets, solution, penalty) - solution
            step_size = 1.0
            while (trial_objective := compute_objective(solution + step_size * direction)) >= best_objective:
                step_size /= 2
                if step_size < _MIN_STEP_SIZE:
                    return solution
            solution = solution + step_size * direction
            improvement = best_objective - trial_objective
            best_objective = trial_objective
            if step_size == 1 and improvement < self.tolerance * best_objective:
                break
        return solution

    def _solve_reweighted(
        self, design: np.ndarray, targets: np.ndarray, solution: np.ndarray, penalty: np.ndarray
    ) -> np.ndarray:
        """Solve the weighted least-squares problem whose gradient at `solution` equals that of the objective."""
        errors = targets - design @ solution
        excess_errors = np.abs(errors) - self.epsilon
        is_support = excess_errors > 0
        sqrt_weights = np.sqrt(self.cost / np.maximum(excess_errors[is_support], _MIN_EXCESS_ERROR))
        weighted_design = design[is_support] * sqrt_weights[:, None]
        weighted_targets = (targets - self.epsilon * np.sign(errors))[is_support] * sqrt_weights
        return np.linalg.solve(
            weighted_design.T @ weighted_design + np.diag(penalty), weighted_design.T @ weighted_targets
        )


# Epsilon and kernel width are in units of the training window's mean variance.
LINEAR_CANDIDATES = tuple(IrwlsSvr(epsilon=epsilon) for epsilon in (0.01, 0.1, 0.3))
RBF_CANDIDATES = tuple(
    replace(linear, kernel_width=width) for linear, width in product(LINEAR_CANDIDATES, (2.0, 6.0, 18.0))
)
_FOLD_BOUNDARY_FRACTIONS = (0.4, 0.6, 0.8, 1.0)
_MIN_SCALED_FORECAST = 0.05


@dataclass(frozen=True)
class SvrGarch:
    """A fitted SVR, and the variance by which its inputs and targets are scaled."""

    svr: IrwlsSvr
    variance_scale: float

    @classmethod
    def fit(cls, settings: IrwlsSvr, inputs: np.ndarray, targets: np.ndarray) -> SvrGarch:
        variance_scale = float(targets.mean()) or 1.0
        return cls(replace(settings).fit(inputs / variance_scale, targets / variance_scale), variance_scale)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return np.maximum(self.svr.predict(inputs / self.variance_scale), _MIN_SCALED_FORECAST) * self.variance_scale

    def get_parameters(self) -> dict[str, float]:
        """Return the parameters to report. Only a linear kernel has omega, alpha and beta."""
        if self.svr.kernel_width:
            return {"epsilon": self.svr.epsilon, "width": self.svr.kernel_width}
        alpha, beta = self.svr.weights
        omega = self.svr.intercept * self.variance_scale
        return {"omega": omega, "alpha": alpha, "beta": beta, "epsilon": self.svr.epsilon}


def build_garch_inputs(returns: np.ndarray, realized: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the input columns (r², proxy) and the variance proxy: `realized`, or else the five-day mean of r²."""
    proxy = compute_rolling_mean(returns**2, DAYS_PER_WEEK) if realized is None else realized
    return np.column_stack([returns**2, proxy]), proxy


def cross_validate(
    candidates: Sequence[IrwlsSvr], inputs: np.ndarray, targets: np.ndarray, horizon: int = 1
) -> IrwlsSvr:
    """Return the candidate with the lowest squared error on three folds, each forecast from the rows before it."""
    boundaries = [round(fraction * len(inputs)) for fraction in _FOLD_BOUNDARY_FRACTIONS]

    def compute_validation_error(settings: IrwlsSvr) -> float:
        squared_error = 0.0
        for start, stop in pairwise(boundaries):
            train = slice(max(start - horizon + 1, 2))
            fit = SvrGarch.fit(settings, inputs[train], targets[train])
            squared_error += np.sum((fit.predict(inputs[start:stop]) - targets[start:stop]) ** 2)
        return squared_error

    return min(candidates, key=compute_validation_error)


def forecast_svr_garch(walk_forward: WalkForward, candidates: Sequence[IrwlsSvr] = RBF_CANDIDATES) -> np.ndarray:
    """Forecast with SVR-GARCH, selecting from `candidates` by cross-validation once a year."""
    realized = walk_forward.get_column("variance") if has_realized_variance(walk_forward.days) else None
    inputs, proxy = build_garch_inputs(walk_forward.get_column("return"), realized)
    targets = walk_forward.sum_over_horizon(proxy) / walk_forward.horizon
    settings, last_tuning_row = candidates[0], -TRADING_DAYS_PER_YEAR

    def fit_predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        nonlocal settings, last_tuning_row
        if test[0] - last_tuning_row >= TRADING_DAYS_PER_YEAR:
            settings = cross_validate(candidates, inputs[train], targets[train], walk_forward.horizon)
            last_tuning_row = test[0]
        fit = SvrGarch.fit(settings, inputs[train], targets[train])
        walk_forward.record_details(test, **fit.get_parameters())
        # The loss is close to absolute error, so the fit estimates a median. Rescale it to the much higher mean.
        return fit.predict(inputs[test]) * walk_forward.outcomes[train].mean() / fit.predict(inputs[train]).mean()

    return walk_forward.run_batch(inputs, fit_predict)


def forecast_linear_svr_garch(walk_forward: WalkForward) -> np.ndarray:
    return forecast_svr_garch(walk_forward, LINEAR_CANDIDATES)
