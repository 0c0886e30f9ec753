"""Adapters that turn a scikit-learn or river regressor into a forecaster, and the built-in regressors."""

from typing import Any

import numpy as np

from ..backtesting.walk_forward import WalkForward
from .features import VarianceScaler, build_features, standardise_expanding, standardise_split


def forecast_with_batch_regressor(walk_forward: WalkForward, regressor: Any) -> np.ndarray:
    """Fit a clone of the scikit-learn `regressor` on each training window, seeding any unset `random_state`."""
    from sklearn.base import clone

    scaler = VarianceScaler(walk_forward)
    inputs = build_features(scaler).to_numpy()
    parameters = regressor.get_params()
    seeds = {
        name: walk_forward.config.seed
        for name in parameters
        if name.endswith("random_state") and parameters[name] is None
    }

    def fit_predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        train_inputs, test_inputs = standardise_split(inputs, train, test)
        model: Any = clone(regressor)
        model.set_params(**seeds).fit(train_inputs, scaler.targets[train])
        return np.ravel(model.predict(test_inputs))

    return scaler.inverse_transform(walk_forward.run_batch(inputs, fit_predict))


def forecast_with_online_regressor(walk_forward: WalkForward, regressor: Any) -> np.ndarray:
    """Train one clone of the river `regressor` online, on each target as soon as it ends."""
    scaler = VarianceScaler(walk_forward)
    model = regressor.clone()
    features = build_features(scaler)
    inputs = standardise_expanding(features.to_numpy())
    feature_names = list(features.columns)

    def get_features(row: int) -> dict[str, float]:
        return dict(zip(feature_names, inputs[row].tolist(), strict=True))

    forecasts = walk_forward.run_online(
        inputs,
        learn=lambda row: model.learn_one(get_features(row), float(scaler.targets[row])),
        predict=lambda row: model.predict_one(get_features(row)),
    )
    return scaler.inverse_transform(forecasts)


def forecast_random_forest(walk_forward: WalkForward) -> np.ndarray:
    from sklearn.ensemble import RandomForestRegressor

    regressor = RandomForestRegressor(100, min_samples_leaf=5, max_features=1 / 3, max_samples=0.5)
    return forecast_with_batch_regressor(walk_forward, regressor)


def forecast_xgboost(walk_forward: WalkForward) -> np.ndarray:
    from xgboost import XGBRegressor

    regressor = XGBRegressor(
        n_estimators=120, learning_rate=0.04, max_depth=3, min_child_weight=10, subsample=0.7, max_bin=64, n_jobs=1
    )
    return forecast_with_batch_regressor(walk_forward, regressor)


def forecast_svr(walk_forward: WalkForward) -> np.ndarray:
    from sklearn.svm import SVR

    return forecast_with_batch_regressor(walk_forward, SVR(C=1.0, epsilon=0.2, gamma=0.02))  # pyright: ignore[reportArgumentType]
