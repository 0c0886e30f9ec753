"""Features and targets of the learned models, scaled by recent variance to avoid extrapolation."""

import numpy as np
import pandas as pd

from ..backtesting.walk_forward import WalkForward
from ..sources.history import ORATS_COLUMN_PREFIX, TRADING_DAYS_PER_YEAR, has_realized_variance

DAYS_PER_WEEK, DAYS_PER_MONTH = 5, 22
NETWORK_LAG_COUNT = 10

# The fraction of recent variance added before taking a logarithm, since a squared return is often near zero.
_LOG_OFFSET_REALIZED, _LOG_OFFSET_SQUARED_RETURN = 0.001, 0.2
_BIAS_PRIOR_DAYS = 50
_MAX_LOG_RATIO = 5.0
_MAX_Z_SCORE = 4.0


class VarianceScaler:
    """Scales outcomes to targets of order 1 by the trailing month's variance, and converts forecasts back."""

    def __init__(self, walk_forward: WalkForward) -> None:
        self.walk_forward = walk_forward
        monthly_mean = compute_rolling_mean(walk_forward.get_column("variance"), DAYS_PER_MONTH)
        self.baseline_variance = np.where(monthly_mean > 0, monthly_mean, np.nan)
        self._log_offset = (
            _LOG_OFFSET_REALIZED if has_realized_variance(walk_forward.days) else _LOG_OFFSET_SQUARED_RETURN
        )
        self._horizon_variance = self.baseline_variance * walk_forward.horizon
        if walk_forward.is_variance_target:
            self.targets = self.compute_log_ratio(walk_forward.outcomes / walk_forward.horizon)
        else:
            self.targets = walk_forward.outcomes / np.sqrt(self._horizon_variance)

    def compute_log_ratio(self, daily_variance: np.ndarray) -> np.ndarray:
        """Compute the log ratio of each column of `daily_variance` to the trailing month's mean variance."""
        return np.log(daily_variance.T / self.baseline_variance + self._log_offset).T

    def compute_log_variance(self) -> np.ndarray:
        return self.compute_log_ratio(self.walk_forward.get_column("variance")) + np.log(self.baseline_variance)

    def build_target_lags(self, lag_count: int) -> np.ndarray:
        """Return the last `lag_count` scaled values of the target series at each row, newest first."""
        if self.walk_forward.is_variance_target:
            return self.compute_log_ratio(build_lag_matrix(self.walk_forward.get_column("variance"), lag_count))
        return (
            build_lag_matrix(self.walk_forward.get_column("return"), lag_count)
            / np.sqrt(self.baseline_variance)[:, None]
        )

    def inverse_transform(self, forecasts: np.ndarray) -> np.ndarray:
        """Convert scaled `forecasts` to the variance or log return over the horizon."""
        if self.walk_forward.is_variance_target:
            # A model that diverges must get a high loss, rather than overflow and be excluded from scoring.
            clipped = np.clip(forecasts, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
            return self.correct_bias(np.exp(clipped) * self._horizon_variance)
        return forecasts * np.sqrt(self._horizon_variance)

    def correct_bias(self, forecasts: np.ndarray) -> np.ndarray:
        """Scale `forecasts` of the geometric mean variance to forecasts of the arithmetic mean.

        The factor is the expanding mean of the out-of-sample ratio of outcome to forecast. In-sample errors would
        understate it for flexible models. Its prior is the factor that a constant forecast would have needed.
        """
        horizon, outcomes = self.walk_forward.horizon, self.walk_forward.outcomes
        ratios = pd.Series(outcomes / forecasts).shift(horizon)
        past_targets = pd.DataFrame({"ratio": outcomes / self._horizon_variance, "log": self.targets}).shift(horizon)
        mean_ratio, mean_log = past_targets.expanding().mean().to_numpy().T
        prior = mean_ratio / np.exp(mean_log)
        ratio_sum, ratio_count = ratios.fillna(0).cumsum().to_numpy(), ratios.notna().cumsum().to_numpy()
        return forecasts * (ratio_sum + _BIAS_PRIOR_DAYS * prior) / (ratio_count + _BIAS_PRIOR_DAYS)


def compute_rolling_mean(values: np.ndarray, window: int, min_periods: int | None = None) -> np.ndarray:
    return np.asarray(pd.Series(values).rolling(window, min_periods=min_periods).mean())


def build_lag_matrix(values: np.ndarray, lag_count: int) -> np.ndarray:
    """Return a matrix whose column k is `values` lagged by k rows, padded with NaN."""
    padded = np.append(np.full(lag_count - 1, np.nan), values)
    return np.lib.stride_tricks.sliding_window_view(padded, lag_count)[:, ::-1]


def standardise_split(inputs: np.ndarray, train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `train` and `test` rows, standardised by the mean and standard deviation of the `train` rows."""
    mean, std = inputs[train].mean(axis=0), inputs[train].std(axis=0)
    std = np.where(std > 0, std, 1)
    return (inputs[train] - mean) / std, (inputs[test] - mean) / std


def standardise_expanding(inputs: np.ndarray) -> np.ndarray:
    """Standardise each row by the rows up to it, and clip the z-scores to keep gradient steps stable."""
    window = pd.DataFrame(inputs).expanding(min_periods=DAYS_PER_MONTH)
    std = window.std().to_numpy()
    z_scores = (inputs - window.mean().to_numpy()) / np.where(std == 0, 1, std)
    return np.clip(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE)


_REALIZED_MEASURES = ("bipower", "semivariance_down", "semivariance_up")


def build_features(scaler: VarianceScaler) -> pd.DataFrame:
    """Build the scaled features from the realized measures, returns and ORATS columns that the history has."""
    walk_forward, days = scaler.walk_forward, scaler.walk_forward.days
    variance = walk_forward.get_column("variance")
    today, yesterday = scaler.compute_log_ratio(build_lag_matrix(variance, 2)).T
    columns = {
        "variance_today": today,
        "variance_yesterday": yesterday,
        "variance_week": scaler.compute_log_ratio(compute_rolling_mean(variance, DAYS_PER_WEEK)),
        "variance_year": scaler.compute_log_ratio(
            compute_rolling_mean(variance, TRADING_DAYS_PER_YEAR, min_periods=DAYS_PER_MONTH)
        ),
    }
    columns |= {
        name: scaler.compute_log_ratio(walk_forward.get_column(name)) for name in _REALIZED_MEASURES if name in days
    }
    if "quarticity" in days:
        columns["quarticity"] = scaler.compute_log_ratio(np.sqrt(walk_forward.get_column("quarticity")))
    if "return" in days:
        returns, std = walk_forward.get_column("return"), np.sqrt(scaler.baseline_variance)
        columns["return_today"] = returns / std
        columns["return_week"] = compute_rolling_mean(returns, DAYS_PER_WEEK) / std
    for name in ("iv_10d", "iv_30d"):
        if name in days:
            columns[name] = scaler.compute_log_ratio(walk_forward.get_column(name) ** 2 / TRADING_DAYS_PER_YEAR)
    columns |= {name: walk_forward.get_column(name) for name in days.columns if name.startswith(ORATS_COLUMN_PREFIX)}
    return pd.DataFrame(columns, index=days.index)
