"""Study 1: GARCH by support vector regression against maximum likelihood, as kurtosis rises."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from arch.univariate import GARCH, Normal, StudentsT, ZeroMean
from scipy import stats

from volstream.research.forecasters.features import DAYS_PER_WEEK
from volstream.research.forecasters.garch import fit_garch
from volstream.research.forecasters.svr_garch import (
    LINEAR_CANDIDATES,
    RBF_CANDIDATES,
    SvrGarch,
    build_garch_inputs,
    cross_validate,
)
from volstream.research.statistics.metrics import compute_qlike_losses, compute_r_squared

from ..support.datasets import load_sp500_returns
from ..support.measurement import print_table

TRUE_PARAMETERS = (0.1, 0.1, 0.8)
DEGREES_OF_FREEDOM = {"normal": None, "t(10)": 10, "t(6)": 6, "t(4.5)": 4.5, "t(3)": 3}
SAMPLE_SIZES, TRIAL_COUNT = (500, 1000), 10
KERNELS = {"SVR, linear": LINEAR_CANDIDATES, "SVR, RBF": RBF_CANDIDATES}
LIKELIHOOD = "Likelihood"


class Estimate(NamedTuple):
    """A fitted model. `forecasts[t]` is the variance of return t, given the returns before it."""

    parameters: dict[str, float]
    forecasts: np.ndarray


def fit_estimators(returns: np.ndarray) -> dict[str, Estimate]:
    """Fit each method on the first half of `returns`, and forecast the whole series."""
    training_size = len(returns) // 2
    fit = fit_garch(returns[:training_size])
    estimates = {LIKELIHOOD: Estimate(vars(fit), np.append(np.nan, fit.forecast_variances(returns[:-1])))}
    inputs, proxy = build_garch_inputs(returns)
    training_data = inputs[DAYS_PER_WEEK - 1 : training_size - 1], proxy[DAYS_PER_WEEK:training_size]
    for name, candidates in KERNELS.items():
        svr = SvrGarch.fit(cross_validate(candidates, *training_data), *training_data)
        forecasts = np.append(np.full(DAYS_PER_WEEK, np.nan), svr.predict(inputs[DAYS_PER_WEEK - 1 : -1]))
        estimates[name] = Estimate(svr.get_parameters(), forecasts)
    return estimates


def score_estimators(returns: np.ndarray, variances: np.ndarray) -> pd.DataFrame:
    """Return each method's parameters, R² on squared returns, and out-of-sample QLIKE against `variances`."""
    in_sample, out_of_sample = slice(DAYS_PER_WEEK, len(returns) // 2), slice(len(returns) // 2, None)
    rows = {
        name: {
            **{key: parameters.get(key, np.nan) for key in ("omega", "alpha", "beta")},
            "r2_in": compute_r_squared(returns[in_sample] ** 2, forecasts[in_sample]),
            "r2_out": compute_r_squared(returns[out_of_sample] ** 2, forecasts[out_of_sample]),
            "qlike": compute_qlike_losses(variances[out_of_sample], forecasts[out_of_sample]).mean(),
            "kurtosis": stats.kurtosis(returns, fisher=False),
        }
        for name, (parameters, forecasts) in fit_estimators(returns).items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def run_trial(size: int, degrees_of_freedom: float | None, seed: int) -> pd.DataFrame:
    """Score the methods on a simulated GARCH path, with normal shocks if `degrees_of_freedom` is None."""
    shocks = StudentsT(seed=seed) if degrees_of_freedom else Normal(seed=seed)
    path = ZeroMean(volatility=GARCH(), distribution=shocks).simulate(
        [*TRUE_PARAMETERS, degrees_of_freedom] if degrees_of_freedom else TRUE_PARAMETERS, size
    )
    return score_estimators(path["data"].to_numpy(), path["volatility"].to_numpy() ** 2)


def _format_cells(row: pd.Series) -> list[str]:
    parameters = ["-" if np.isnan(row[key]) else f"{row[key]:.3f}" for key in ("omega", "alpha", "beta")]
    return [*parameters, *(f"{row[key]:.3f}" for key in ("r2_in", "r2_out", "qlike"))]


def format_simulation_rows(size: int) -> list[list[str]]:
    rows = []
    for shocks, degrees_of_freedom in DEGREES_OF_FREEDOM.items():
        trials = pd.concat({seed: run_trial(size, degrees_of_freedom, seed) for seed in range(TRIAL_COUNT)})
        r2_out = trials["r2_out"].unstack()
        for method, row in trials.groupby(level=1, sort=False).median().iterrows():
            wins = "-" if method == LIKELIHOOD else f"{(r2_out[method] > r2_out[LIKELIHOOD]).sum()}"
            rows.append([shocks, f"{row['kurtosis']:.1f}", method, *_format_cells(row), wins])
    return rows


def main() -> None:
    columns = ["Method", "ω", "α", "β", "R² in", "R² out", "QLIKE"]
    for size in SAMPLE_SIZES:
        print(f"{size:,} points, medians of {TRIAL_COUNT} trials:\n")
        print_table(["Shocks", "Kurtosis", *columns, "Wins"], format_simulation_rows(size))
    returns = 100 * load_sp500_returns()
    print(f"S&P 500, {len(returns):,} daily returns in percent:\n")
    print_table(
        columns, [[method, *_format_cells(row)] for method, row in score_estimators(returns, returns**2).iterrows()]
    )


if __name__ == "__main__":
    main()
