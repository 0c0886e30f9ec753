"""The engine's recursive GARCH and RBF network, on daily data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...models import RbfNetwork, RecursiveGarch
from ..backtesting.walk_forward import WalkForward
from .features import NETWORK_LAG_COUNT, VarianceScaler

# The network's defaults suit a small correction to another model. As a standalone model on ten inputs, it needs
# wider units and a larger prior variance in its Kalman filter.
_RBF_SETTINGS = {"overlap": 2.0, "prior_variance": 1.0}


def forecast_recursive_garch(walk_forward: WalkForward) -> np.ndarray:
    model, forecasts = RecursiveGarch(), walk_forward.make_nan_array()
    for row, log_return in enumerate(walk_forward.get_column("return").tolist()):
        model.learn_one(log_return)
        forecasts[row] = sum(model.forecast(walk_forward.horizon))
        omega, alpha, beta = model.parameters
        walk_forward.record_details(row, omega=omega, alpha=alpha, beta=beta)
    return forecasts


def forecast_rbf(walk_forward: WalkForward, settings: Mapping[str, Any] = _RBF_SETTINGS) -> np.ndarray:
    """Forecast with an online RBF network on the target's lags. The network normalises its inputs as it learns."""
    scaler, network = VarianceScaler(walk_forward), RbfNetwork(**settings)
    inputs = scaler.build_target_lags(NETWORK_LAG_COUNT)

    def learn_row(row: int) -> None:
        network.learn_one(dict(enumerate(inputs[row])), scaler.targets[row])
        walk_forward.record_details(row + walk_forward.horizon, units=network.units)

    return scaler.inverse_transform(
        walk_forward.run_online(inputs, learn_row, lambda row: network.predict_one(dict(enumerate(inputs[row]))))
    )
