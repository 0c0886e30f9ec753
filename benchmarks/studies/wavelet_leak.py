"""Study 2: MODWT-MARS on two-sided components, which leak future data, and on causal components."""

import numpy as np

from volstream.research import audit
from volstream.research.forecasters.features import build_lag_matrix
from volstream.research.forecasters.modwt_mars import COMPONENT_LAG_COUNT, fit_predict_boosted_mars
from volstream.research.forecasters.wavelet_components import compute_causal_components, compute_two_sided_components
from volstream.research.statistics.metrics import compute_directional_accuracy, compute_rmse

from ..support.datasets import load_sp500_returns
from ..support.measurement import print_table

TRAINING_FRACTION = 0.7
# Skips the boundary region of the causal filters, and the lags that reach into it.
FIRST_ROW = 60


def sum_component_forecasts(components: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    component_forecasts = [
        fit_predict_boosted_mars(
            build_lag_matrix(component, COMPONENT_LAG_COUNT), np.append(component[1:], np.nan), train, test, seed=0
        )
        for component in components.T
    ]
    return np.sum(component_forecasts, axis=0)


def format_score_cells(returns: np.ndarray, test: np.ndarray, forecasts: np.ndarray) -> list[str]:
    targets = returns[test + 1]
    change, sign = (
        compute_directional_accuracy(targets, forecasts, start) for start in (returns[test], np.zeros(len(test)))
    )
    hit_rates = ["-" if np.isnan(hit_rate) else f"{hit_rate:.1%}" for hit_rate in (*change, *sign)]
    return [f"{compute_rmse(targets, forecasts):.5f}", *hit_rates]


def main() -> None:
    returns = load_sp500_returns()
    split_index = int(TRAINING_FRACTION * len(returns))
    train, test = np.arange(FIRST_ROW, split_index), np.arange(split_index, len(returns) - 1)
    rows = [
        [
            name,
            audit(decompose, returns, cuts=10).reach,
            *format_score_cells(returns, test, sum_component_forecasts(decompose(returns), train, test)),
        ]
        for name, decompose in (("Two-sided", compute_two_sided_components), ("Causal", compute_causal_components))
    ]
    rows.append(["Always zero", 0, *format_score_cells(returns, test, np.zeros(len(test)))])
    print(f"{len(train):,} days to fit, {len(test):,} to score:\n")
    print_table(["Forecast", "Look-ahead", "RMSE", "Change", "By chance", "Sign", "By chance"], rows)


if __name__ == "__main__":
    main()
