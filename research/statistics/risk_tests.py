"""VaR coverage tests, the expected shortfall test and residual diagnostics."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import xlogy
from statsmodels.stats.diagnostic import acorr_ljungbox

VAR_TAIL_PROBABILITIES = {"99": 0.01, "975": 0.025}
_DEGREES_OF_FREEDOM = 5
# The cumulative binomial probability of the exception count at which each Basel zone begins.
_BASEL_ZONE_THRESHOLDS = {"red": 0.9999, "amber": 0.95}
# E[(loss / expected shortfall)² | loss > VaR] for Student's t with 5 degrees of freedom: 1.1 at both levels.
_TAIL_MEAN_SQUARE = 1.1
LJUNG_BOX_LAGS = 10


class CoverageTestResult(NamedTuple):
    """The period and exception counts, the exception rate (`breached`) and the p-values of the coverage tests."""

    periods: int
    exceptions: int
    breached: float
    kupiec_p: float
    christoffersen_p: float


class ShortfallTestResult(NamedTuple):
    """The Acerbi-Szekely statistic and its one-sided p-value."""

    shortfall_z: float
    shortfall_p: float


def compute_value_at_risk(variances: np.ndarray, tail_probability: float) -> np.ndarray:
    """Compute a long position's VaR as a fraction, for Student's t log returns with five degrees of freedom."""
    quantile = stats.t.ppf(tail_probability, _DEGREES_OF_FREEDOM) / stats.t.std(_DEGREES_OF_FREEDOM)
    return -np.expm1(quantile * np.sqrt(variances))


def run_coverage_tests(breaches: np.ndarray, tail_probability: float) -> CoverageTestResult:
    """Run Kupiec's test of the breach rate, and Christoffersen's joint test of the rate and independence."""
    previous, current = breaches[:-1], breaches[1:]
    coverage_statistic = 2 * (_compute_log_likelihood(breaches) - _compute_log_likelihood(breaches, tail_probability))
    independence_statistic = 2 * (
        _compute_log_likelihood(current[previous])
        + _compute_log_likelihood(current[~previous])
        - _compute_log_likelihood(current)
    )
    p_values = stats.chi2.sf([coverage_statistic, coverage_statistic + independence_statistic], [1, 2]).tolist()
    return CoverageTestResult(len(breaches), int(breaches.sum()), float(breaches.mean()), *p_values)


def classify_basel_zone(exception_count: int, period_count: int, tail_probability: float) -> str:
    """Return the Basel zone. For 250 days at 99%, it is green up to 4 exceptions, amber up to 9 and red from 10."""
    cumulative_probability = (
        stats.binom.cdf(exception_count, period_count, tail_probability) if exception_count else 0.0
    )
    return next(
        (zone for zone, threshold in _BASEL_ZONE_THRESHOLDS.items() if cumulative_probability >= threshold), "green"
    )


def run_shortfall_test(
    losses: np.ndarray, var_thresholds: np.ndarray, shortfalls: np.ndarray, tail_probability: float
) -> ShortfallTestResult:
    """Run the second test of Acerbi and Szekely (2014). The statistic is negative if `shortfalls` were too small.

    Its expected value is 0. The one-sided p-value comes from a gamma distribution that matches the mean and variance of
    the sum of loss-to-shortfall ratios under the null hypothesis.
    """
    is_breached = losses > var_thresholds
    expected_count = len(losses) * tail_probability
    ratio_sum = float((losses[is_breached] / shortfalls[is_breached]).sum())
    scale = _TAIL_MEAN_SQUARE - tail_probability
    return ShortfallTestResult(
        1 - ratio_sum / expected_count, float(stats.gamma.sf(ratio_sum, expected_count / scale, scale=scale))
    )


def _compute_log_likelihood(breaches: np.ndarray, probability: float | None = None) -> float:
    """Compute the Bernoulli log-likelihood of `breaches` at `probability`, by default their observed rate."""
    period_count, breach_count = len(breaches), int(breaches.sum())
    probability = probability or breach_count / max(period_count, 1)
    return float(xlogy(breach_count, probability) + xlogy(period_count - breach_count, 1 - probability))


def compute_residual_diagnostics(returns: np.ndarray, variances: np.ndarray) -> dict[str, float]:
    """Compute the variance, kurtosis (3 if normal) and Ljung-Box p-values of `returns` / sqrt(`variances`)."""
    residuals = returns / np.sqrt(variances)

    def compute_ljung_box_p(values: np.ndarray) -> float:
        return acorr_ljungbox(values, [min(LJUNG_BOX_LAGS, len(values) - 1)])["lb_pvalue"].item()

    return {
        "residual_variance": float(residuals.var()),
        "kurtosis": float(stats.kurtosis(residuals, fisher=False)),
        "ljung_box_p": compute_ljung_box_p(residuals),
        "ljung_box_squares_p": compute_ljung_box_p(residuals**2),
    }
