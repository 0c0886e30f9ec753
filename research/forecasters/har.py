"""HAR regressions on the last day's, week's and month's variance, refitted daily by least squares."""

import numpy as np

from ..backtesting.walk_forward import WalkForward
from .features import DAYS_PER_MONTH, DAYS_PER_WEEK, VarianceScaler, compute_rolling_mean, standardise_split


def forecast_har(walk_forward: WalkForward) -> np.ndarray:
    """Forecast with the HAR model of Corsi (2009)."""
    return _forecast_in_levels(walk_forward, _compute_trailing_variances(walk_forward))


def forecast_harq(walk_forward: WalkForward) -> np.ndarray:
    """Forecast with HARQ (Bollerslev, Patton and Quaedvlieg, 2016), which downweights a noisily measured last day."""
    quarticity_term = np.sqrt(walk_forward.get_column("quarticity")) * walk_forward.get_column("variance")
    return _forecast_in_levels(
        walk_forward, np.column_stack([_compute_trailing_variances(walk_forward), quarticity_term])
    )


def forecast_log_har(walk_forward: WalkForward) -> np.ndarray:
    scaler = VarianceScaler(walk_forward)
    inputs = (
        scaler.compute_log_ratio(_compute_trailing_variances(walk_forward)) + np.log(scaler.baseline_variance)[:, None]
    )
    return scaler.inverse_transform(
        walk_forward.run_batch(
            inputs, lambda train, test: fit_predict_ols(inputs, scaler.targets, train, test), refit_days=1
        )
    )


def fit_predict_ols(inputs: np.ndarray, targets: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Fit least squares with an intercept on the `train` rows, and predict the `test` rows."""
    train_inputs, test_inputs = standardise_split(inputs, train, test)
    target_mean = targets[train].mean()
    return target_mean + test_inputs @ np.linalg.lstsq(train_inputs, targets[train] - target_mean)[0]


def _compute_trailing_variances(walk_forward: WalkForward) -> np.ndarray:
    return np.column_stack(
        [compute_rolling_mean(walk_forward.get_column("variance"), days) for days in (1, DAYS_PER_WEEK, DAYS_PER_MONTH)]
    )


def _forecast_in_levels(walk_forward: WalkForward, inputs: np.ndarray) -> np.ndarray:
    """Regress the untransformed outcome on `inputs`, refitting daily."""

    def fit_predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        forecasts = fit_predict_ols(inputs, walk_forward.outcomes, train, test)
        train_outcomes = walk_forward.outcomes[train]
        # The "insanity filter" of the HARQ paper; it also keeps forecasts positive.
        return np.where(
            (train_outcomes.min() < forecasts) & (forecasts <= train_outcomes.max()), forecasts, train_outcomes.mean()
        )

    return walk_forward.run_batch(inputs, fit_predict, refit_days=1)
