"""Baseline forecasters that require no fitting."""

import numpy as np
import pandas as pd

from ..backtesting.walk_forward import WalkForward
from ..sources.history import TRADING_DAYS_PER_YEAR
from .features import DAYS_PER_MONTH

RISKMETRICS_DECAY = 0.94
_MAX_IV_10D_HORIZON_DAYS = 10


def forecast_historical(walk_forward: WalkForward) -> np.ndarray:
    return np.asarray(_compute_squared_returns(walk_forward).rolling(DAYS_PER_MONTH).mean()) * walk_forward.horizon


def forecast_ewma(walk_forward: WalkForward) -> np.ndarray:
    return (
        _compute_squared_returns(walk_forward).ewm(alpha=1 - RISKMETRICS_DECAY).mean().to_numpy() * walk_forward.horizon
    )


def forecast_implied(walk_forward: WalkForward) -> np.ndarray:
    use_10d = walk_forward.horizon <= _MAX_IV_10D_HORIZON_DAYS and "iv_10d" in walk_forward.days
    return _compute_horizon_variance(walk_forward, "iv_10d" if use_10d else "iv_30d")


def forecast_orats(walk_forward: WalkForward) -> np.ndarray:
    return _compute_horizon_variance(walk_forward, "forecast_20d")


def forecast_no_change(walk_forward: WalkForward) -> np.ndarray:
    return np.zeros(len(walk_forward.days))


def _compute_squared_returns(walk_forward: WalkForward) -> pd.Series:
    """Return the squared daily returns, or the realized variance if the history has no returns."""
    return pd.Series(
        walk_forward.get_column("return") ** 2 if "return" in walk_forward.days else walk_forward.get_column("variance")
    )


def _compute_horizon_variance(walk_forward: WalkForward, volatility_column: str) -> np.ndarray:
    """Convert the annualised volatility in `volatility_column` to the variance over the horizon."""
    return walk_forward.get_column(volatility_column) ** 2 * walk_forward.horizon / TRADING_DAYS_PER_YEAR
