"""Significance tests of loss differences between models."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from arch.bootstrap import MCS
from scipy import stats
from statsmodels.stats.sandwich_covariance import S_hac_simple

MCS_SIGNIFICANCE_LEVEL = 0.1


class DieboldMarianoResult(NamedTuple):
    """A test result. A positive `statistic` means that the first model has the higher loss."""

    statistic: float
    p_value: float


def run_diebold_mariano_test(
    first_losses: np.ndarray, second_losses: np.ndarray, horizon: int = 1
) -> DieboldMarianoResult:
    """Run a two-sided test of equal mean loss, with the correction of Harvey, Leybourne and Newbold (1997)."""
    differences, sample_count = first_losses - second_losses, len(first_losses)
    if not differences.std():
        return DieboldMarianoResult(np.nan, np.nan)
    lag_count = compute_hac_lag_count(sample_count, horizon)
    variance = S_hac_simple(differences - differences.mean(), lag_count).item() / sample_count**2
    correction = (sample_count + 1 - 2 * horizon + horizon * (horizon - 1) / sample_count) / sample_count
    statistic = float(differences.mean() * np.sqrt(correction / variance))
    return DieboldMarianoResult(statistic, float(2 * stats.t.sf(abs(statistic), sample_count - 1)))


def compute_hac_lag_count(sample_count: int, horizon: int) -> int:
    """Return the Newey-West rule-of-thumb lag count, plus twice the overlap in days between adjacent targets."""
    return int(4 * (sample_count / 100) ** (2 / 9)) + 2 * (horizon - 1)


def run_pairwise_tests(losses: pd.DataFrame, horizon: int) -> pd.DataFrame:
    """Run the Diebold-Mariano test on every ordered pair of columns in `losses`."""
    columns = {name: losses[name].to_numpy() for name in losses}
    rows = [
        {
            "model": name,
            "against": other_name,
            **run_diebold_mariano_test(columns[name], columns[other_name], horizon)._asdict(),
        }
        for name in columns
        for other_name in columns
        if other_name != name
    ]
    return pd.DataFrame(rows, columns=["model", "against", *DieboldMarianoResult._fields])


def compute_mcs_p_values(losses: pd.DataFrame, horizon: int, seed: int) -> pd.Series:
    """Compute each model's p-value for the model confidence set of Hansen, Lunde and Nason (2011)."""
    # arch divides by the standard deviation of each loss difference, so identical models must be deduplicated.
    unique_losses, unique_indices = np.unique(losses.to_numpy(), axis=1, return_inverse=True)
    if unique_losses.shape[1] == 1:
        return pd.Series(1.0, losses.columns)
    block_size = max(int(np.sqrt(len(losses))), 2 * horizon)
    confidence_set = MCS(unique_losses, MCS_SIGNIFICANCE_LEVEL, block_size=block_size, seed=seed)
    confidence_set.compute()
    return pd.Series(confidence_set.pvalues.loc[unique_indices, "Pvalue"].to_numpy(), losses.columns)
