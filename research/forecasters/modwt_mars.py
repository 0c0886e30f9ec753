"""Causal MODWT-MARS: boosted MARS forecasts each wavelet component, and the forecasts are summed."""

import numpy as np
from sklearn.ensemble import AdaBoostRegressor

from ..backtesting.walk_forward import WalkForward
from .features import VarianceScaler, build_lag_matrix, standardise_split
from .mars import MarsRegressor
from .wavelet_components import compute_causal_components

COMPONENT_LAG_COUNT = 4
BOOSTING_ROUNDS = 50
# Each fit trains 200 MARS models, so this model is refitted less often than the others.
_REFIT_INTERVAL_MULTIPLIER = 3


def fit_predict_boosted_mars(
    inputs: np.ndarray, targets: np.ndarray, train: np.ndarray, test: np.ndarray, seed: int
) -> np.ndarray:
    train_inputs, test_inputs = standardise_split(inputs, train, test)
    mean, std = targets[train].mean(), targets[train].std() or 1.0
    model = AdaBoostRegressor(
        MarsRegressor(), n_estimators=BOOSTING_ROUNDS, learning_rate=0.1, loss="exponential", random_state=seed
    )
    model.fit(train_inputs, (targets[train] - mean) / std)
    return mean + std * model.predict(test_inputs)


def forecast_modwt_mars(walk_forward: WalkForward) -> np.ndarray:
    scaler, is_variance = VarianceScaler(walk_forward), walk_forward.is_variance_target
    components = compute_causal_components(
        scaler.compute_log_variance() if is_variance else walk_forward.get_column("return")
    ).T
    inputs = [build_lag_matrix(component, COMPONENT_LAG_COUNT) for component in components]
    targets = [walk_forward.sum_over_horizon(component) for component in components]

    def fit_predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        train = train[np.isfinite(np.sum(targets, axis=0)[train])]
        component_forecasts = [
            fit_predict_boosted_mars(*inputs_and_targets, train, test, walk_forward.config.seed)
            for inputs_and_targets in zip(inputs, targets, strict=True)
        ]
        return np.sum(component_forecasts, axis=0)

    summed_forecasts = walk_forward.run_batch(
        np.hstack(inputs), fit_predict, refit_days=_REFIT_INTERVAL_MULTIPLIER * walk_forward.config.refit_days
    )
    return (
        scaler.correct_bias(np.exp(summed_forecasts / walk_forward.horizon) * walk_forward.horizon)
        if is_variance
        else summed_forecasts
    )
