"""GARCH(1,1) and GJR by Gaussian maximum likelihood, from arch."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from arch.univariate import GARCH, ConstantMean, ZeroMean
from scipy.signal import lfilter

from ..backtesting.walk_forward import WalkForward

# SLSQP's line search can fail at the optimum under the tight tolerance, so its default is tried next.
_OPTIMISER_TOLERANCES = (1e-10, 1e-6)


@dataclass(frozen=True)
class GarchFit:
    """Fitted parameters of h[t+1] = omega + (alpha + gamma·[e < 0])·e² + beta·h[t], where e = r[t] − mu."""

    mu: float
    omega: float
    alpha: float
    gamma: float
    beta: float
    initial_variance: float
    log_likelihood: float
    has_converged: bool

    def forecast_variances(self, returns: np.ndarray, horizon: int = 1) -> np.ndarray:
        """Forecast the variance over `horizon` steps after each return. `returns` must start where the fit started."""
        residuals = returns - self.mu
        shocks = self.omega + (self.alpha + self.gamma * (residuals < 0)) * residuals**2
        persistence = self.alpha + self.gamma / 2 + self.beta
        first_variance = self.omega + persistence * self.initial_variance
        daily_variance = np.asarray(lfilter([1], [1, -self.beta], shocks, zi=[self.beta * first_variance])[0])
        total_variance = daily_variance
        for _ in range(horizon - 1):
            daily_variance = self.omega + persistence * daily_variance
            total_variance = total_variance + daily_variance
        return total_variance


class _SampleBackcastGarch(GARCH):
    """Starts the recursion from the mean squared residual at each trial mean.

    That is the convention of the benchmark of Fiorentini, Calzolari and Panattoni (1996).
    """

    def compute_variance(self, parameters: Any, resids: Any, sigma2: Any, backcast: Any, var_bounds: Any) -> Any:
        return super().compute_variance(parameters, resids, sigma2, resids @ resids / len(resids), var_bounds)


def fit_garch(returns: np.ndarray, asymmetric: bool = False, zero_mean: bool = False) -> GarchFit:
    """Fit GARCH(1,1), or GJR if `asymmetric`, to `returns` of any scale, with a constant or zero mean."""
    scale = float(returns.std()) or 1.0
    model = (ZeroMean if zero_mean else ConstantMean)(
        returns / scale, volatility=_SampleBackcastGarch(o=int(asymmetric)), rescale=False
    )
    # The model nests a constant variance. SLSQP sometimes reports success at a far lower likelihood than that.
    constant_variance = np.mean((returns / scale) ** 2) if zero_mean else 1.0
    with np.errstate(all="ignore"):
        min_log_likelihood = -len(returns) / 2 * (np.log(2 * np.pi * constant_variance) + 1) - 1
        fits = (model.fit(disp="off", show_warning=False, tol=tolerance) for tolerance in _OPTIMISER_TOLERANCES)
        fit = next(fits)
        while not (has_converged := bool(fit.convergence_flag == 0 and fit.loglikelihood >= min_log_likelihood)):
            if (next_fit := next(fits, None)) is None:
                break
            fit = next_fit
    parameters = {"mu": 0.0} | fit.params.to_dict()
    return GarchFit(
        mu=parameters["mu"] * scale,
        omega=parameters["omega"] * scale**2,
        alpha=parameters["alpha[1]"],
        gamma=parameters.get("gamma[1]", 0.0),
        beta=parameters["beta[1]"],
        initial_variance=float(np.mean((returns - parameters["mu"] * scale) ** 2)),
        log_likelihood=fit.loglikelihood - len(returns) * float(np.log(scale)),
        has_converged=has_converged,
    )


_MISSING_FIT = GarchFit(*[np.nan] * 7, has_converged=False)


@dataclass
class RollingGarch:
    """Refits GARCH on successive windows. A fit that does not converge is counted, and the previous one is kept."""

    asymmetric: bool = False
    zero_mean: bool = False
    failure_count: int = 0
    last_fit: GarchFit = _MISSING_FIT

    def refit(self, returns: np.ndarray) -> GarchFit:
        """Return the latest fit that converged. Until there is one, the parameters and forecasts are NaN."""
        if (fit := fit_garch(returns, self.asymmetric, self.zero_mean)).has_converged:
            self.last_fit = fit
        else:
            self.failure_count += 1
        return self.last_fit


def forecast_garch(walk_forward: WalkForward, asymmetric: bool = False, zero_mean: bool = False) -> np.ndarray:
    returns = walk_forward.get_column("return")
    model = RollingGarch(asymmetric, zero_mean)

    def fit_predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        # Maximum likelihood needs no future target, so it uses every return up to the first test row.
        start = max(test[0] + 1 - walk_forward.config.train_days, 0)
        fit = model.refit(returns[start : test[0] + 1])
        walk_forward.failed_fit_count = model.failure_count
        walk_forward.record_details(test, omega=fit.omega, alpha=fit.alpha, beta=fit.beta)
        if asymmetric:
            walk_forward.record_details(test, gamma=fit.gamma)
        return fit.forecast_variances(returns[start : test[-1] + 1], walk_forward.horizon)[test - start]

    return walk_forward.run_batch(returns, fit_predict)


def forecast_gjr(walk_forward: WalkForward) -> np.ndarray:
    return forecast_garch(walk_forward, asymmetric=True)
