"""Baseline forecasts for an evaluation: walk-forward GARCH and log-HAR, fitted on the published records' bars.

`garch` distributes a daily GARCH(1,1) forecast over the day by the mean intraday seasonality. For horizons up to an
hour it multiplies that by an intraday GARCH (Engle and Sokalska, 2012). `har` regresses the log outcome on the variance
of the last hour, day, week and month, on recent signed returns and on implied volatility (Corsi, 2009; Corsi and Renò,
2012).
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...stream.schema.outcomes import (
    HORIZON_BARS,
    HORIZON_DAYS,
    NO_INDEX,
    OUTCOME_HORIZONS,
    RealizedOutcomes,
    RealizedPeriods,
)
from ...stream.times import BARS_PER_HOUR
from ..backtesting.config import MIN_SCORED_DAYS, MIN_TRAIN_DAYS, BacktestConfig
from ..backtesting.walk_forward import MIN_TRAINING_SAMPLES, WalkForward
from ..forecasters.features import DAYS_PER_MONTH, DAYS_PER_WEEK, compute_rolling_mean
from ..forecasters.garch import RollingGarch, forecast_garch
from ..forecasters.har import fit_predict_ols, forecast_log_har

BASELINE_NAMES = ("garch", "har")
BASELINE_CONFIG = BacktestConfig(warm_up_days=MIN_TRAIN_DAYS)
MIN_BASELINE_DAYS = MIN_TRAIN_DAYS + MIN_SCORED_DAYS
# The square of a 0.1 basis point return. Outcomes are floored at it, since a bar's return can be zero.
MIN_VARIANCE = 1e-10

_INTRADAY_REFIT_DAYS = 63
# Adjacent outcomes overlap, so subsampling loses little. 7 divides no exchange's daily bar count, so all times
# of day are sampled.
_TRAINING_STRIDE = 7


def forecast_daily_baselines(days: RealizedPeriods, record_count: int) -> tuple[dict[str, np.ndarray], int]:
    """Return the backtest's GARCH and log-HAR forecasts by name, and the number of fits that did not converge.

    A forecast is NaN except at the records that end one of `days`.
    """
    if not (walk_forward := _build_daily_walk_forward(days)):
        return {}, 0
    forecasts = {
        name: _scatter_values(days.end, forecaster(walk_forward), record_count)
        for name, forecaster in zip(BASELINE_NAMES, (forecast_garch, forecast_log_har), strict=True)
    }
    return forecasts, walk_forward.failed_fit_count


def forecast_intraday_baselines(
    outcomes: RealizedOutcomes, records: pd.DataFrame
) -> tuple[dict[str, dict[str, np.ndarray]], int]:
    """Return every record's variance forecast by horizon and baseline, and the number of fits that did not converge.

    A forecast is NaN before the first fit.
    """
    days = outcomes.get_close_to_close_periods(1)
    if not (walk_forward := _build_daily_walk_forward(days)):
        return {}, 0
    bars = _IntradayBaselines(outcomes)
    last_close_indices = np.searchsorted(days.end, np.arange(len(records)), side="right") - 1
    rates = {
        horizon: np.append(rate, np.nan)[last_close_indices]
        for horizon, rate in _forecast_garch_rates(walk_forward).items()
    }
    intraday_factors = bars.forecast_garch_factors(rates["1d"])
    inputs = bars.build_har_inputs(records)
    forecasts = {}
    for horizon in OUTCOME_HORIZONS:
        rate = rates["1d"] * intraday_factors[horizon] if horizon in HORIZON_BARS else rates[horizon]
        variance_time = bars.compute_variance_time(horizon)
        forecasts[horizon] = {"garch": rate * variance_time, "har": bars.forecast_har(inputs, horizon, variance_time)}
    return forecasts, walk_forward.failed_fit_count + bars.garch.failure_count


def _build_daily_walk_forward(days: RealizedPeriods) -> WalkForward | None:
    """Return a walk-forward pass over `days`, or None if there are too few days or all have zero variance."""
    if len(days.end) < MIN_BASELINE_DAYS or not days.variance.any():
        return None
    after_missing_days = days.start != np.roll(days.end, 1)
    columns = {
        "variance": days.variance,
        "return": days.log_return,
        "after_missing_days": after_missing_days,
        "realized": True,
    }
    return WalkForward(pd.DataFrame(columns), BASELINE_CONFIG)


def _scatter_values(indices: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
    """Return an array of `length` with `values` at `indices` and NaN elsewhere."""
    scattered = np.full(length, np.nan)
    scattered[indices] = values
    return scattered


def _forecast_garch_rates(walk_forward: WalkForward) -> dict[str, np.ndarray]:
    """Forecast the mean daily variance over each horizon, from each close."""
    daily_variances = [forecast_garch(walk_forward, zero_mean=True)]
    details = walk_forward.details
    for _ in range(max(HORIZON_DAYS.values()) - 1):
        daily_variances.append(details["omega"] + (details["alpha"] + details["beta"]) * daily_variances[-1])
    return {horizon: np.mean(daily_variances[:day_count], axis=0) for horizon, day_count in HORIZON_DAYS.items()}


class _IntradayBaselines:
    """Per-bar returns and intraday seasonality, and the baseline forecasts computed from them.

    The squared return of a session's first bar includes the overnight return. A bar's seasonal weight is its expected
    share of a day's variance, estimated from earlier sessions only.
    """

    def __init__(self, outcomes: RealizedOutcomes) -> None:
        self.outcomes = outcomes
        self.garch = RollingGarch(zero_mean=True)
        self.session_index, self.bar_index = outcomes.session_index, outcomes.bar_index
        self.bars_per_day = int(np.median(outcomes.session_bar_counts))
        bar_periods = outcomes.get_bar_to_bar_periods()
        self.squared_returns, self.returns = np.zeros((2, len(self.session_index)))
        self.squared_returns[bar_periods.end] = bar_periods.variance
        self.returns[bar_periods.end] = bar_periods.log_return
        # Mean variance per bar over the trailing day, week and month.
        self.trailing_variances = [
            self._compute_trailing_mean(self.squared_returns, days * self.bars_per_day)
            for days in (1, DAYS_PER_WEEK, DAYS_PER_MONTH)
        ]

        variance_ratios = np.full((len(outcomes.session_bar_counts), outcomes.session_bar_counts.max()), np.nan)
        variance_ratios[self.session_index, self.bar_index] = self.squared_returns / self.trailing_variances[1]
        mean_ratios = pd.DataFrame(
            pd.DataFrame(variance_ratios).rolling(BASELINE_CONFIG.train_days, min_periods=1).mean()
        )
        weights = mean_ratios.ffill().shift().fillna(1).to_numpy() + MIN_VARIANCE
        weights /= weights[:, : self.bars_per_day].sum(axis=1, keepdims=True)
        self.seasonal_weights = weights[self.session_index, self.bar_index]
        self.cumulative_weights = weights.cumsum(axis=1)

    def compute_variance_time(self, horizon: str) -> np.ndarray:
        """Sum the seasonal weights over `horizon`, as estimated at each record. A typical day sums to 1."""
        end = self.outcomes.find_end_indices(horizon)
        bar_counts = self.outcomes.session_bar_counts
        sessions = np.arange(len(bar_counts))
        full_session_weights = np.zeros(len(sessions))
        for offset in range(HORIZON_DAYS.get(horizon, 0)):
            full_session_weights += self.cumulative_weights[
                sessions, bar_counts[np.minimum(sessions + offset, sessions[-1])] - 1
            ]
        variance_time = (
            full_session_weights[self.session_index]
            + self.cumulative_weights[self.session_index, self.bar_index[end]]
            - self.cumulative_weights[self.session_index, self.bar_index]
        )
        return np.where((end != NO_INDEX) & (variance_time > 0), variance_time, np.nan)

    def forecast_garch_factors(self, daily_variances: np.ndarray) -> dict[str, np.ndarray]:
        """Return the intraday GARCH multiplier of `daily_variances`, for each horizon in `HORIZON_BARS`."""
        prior_variances = np.append(np.nan, daily_variances[:-1])
        monthly_mean = self.trailing_variances[2] * self.bars_per_day
        expected_variances = np.where(np.isnan(prior_variances), monthly_mean, prior_variances) * self.seasonal_weights
        standardised_returns = np.copysign(np.sqrt(self.squared_returns / expected_variances), self.returns)
        factors = {horizon: np.full(len(standardised_returns), np.nan) for horizon in HORIZON_BARS}
        for train_start, start, stop in self._iterate_refit_blocks(_INTRADAY_REFIT_DAYS):
            fit = self.garch.refit(standardised_returns[train_start:start])
            for horizon, bar_count in HORIZON_BARS.items():
                factors[horizon][start:stop] = (
                    fit.forecast_variances(standardised_returns[train_start:stop], bar_count)[start - train_start :]
                    / bar_count
                )
        return factors

    def build_har_inputs(self, records: pd.DataFrame) -> np.ndarray:
        log_monthly_variance = np.log(self.trailing_variances[2])
        hourly_variance = self._compute_trailing_mean(self.squared_returns / self.seasonal_weights, BARS_PER_HOUR)
        columns = [*np.log([hourly_variance, *self.trailing_variances])]
        standardised_returns = pd.Series(self.returns / np.sqrt(self.trailing_variances[2]))
        columns += [standardised_returns.ewm(halflife=days * self.bars_per_day).mean() for days in (1, DAYS_PER_WEEK)]
        for name in ("iv_10d", "iv_30d"):
            implied_volatility = records[name].ffill().to_numpy(float)
            if (is_known := implied_volatility > 0).any():
                columns += [np.nan_to_num(2 * np.log(implied_volatility) - log_monthly_variance), is_known]
        return np.column_stack(columns)

    def forecast_har(self, inputs: np.ndarray, horizon: str, variance_time: np.ndarray) -> np.ndarray:
        """Forecast the variance over `horizon` by regressing the log of variance per unit of `variance_time`."""
        end = self.outcomes.find_end_indices(horizon)
        forecasts = np.full(len(inputs), np.nan)
        targets = np.log(np.maximum(self.outcomes.compute_variance(horizon), MIN_VARIANCE) / variance_time)
        sample_rows = np.flatnonzero(np.isfinite(targets))[:: 1 if horizon == "5m" else _TRAINING_STRIDE]
        for train_start, start, stop in self._iterate_refit_blocks(BASELINE_CONFIG.refit_days):
            train = sample_rows[(sample_rows >= train_start) & (end[sample_rows] < start)]
            if len(train) >= MIN_TRAINING_SAMPLES:
                fitted = fit_predict_ols(inputs, targets, train, np.append(train, np.arange(start, stop)))
                # Smearing correction: the exponential of a mean logarithm underestimates the mean.
                bias_correction = np.exp(targets[train] - fitted[: len(train)]).mean()
                forecasts[start:stop] = np.exp(fitted[len(train) :]) * bias_correction
        return forecasts * variance_time

    def _iterate_refit_blocks(self, refit_days: int) -> Iterator[tuple[int, int, int]]:
        """Yield each fit's record indices: the training start, the forecast start and the exclusive forecast end."""
        session_starts = np.flatnonzero(np.diff(self.session_index, prepend=-1, append=-1))
        session_count = len(session_starts) - 1
        for day in range(MIN_TRAIN_DAYS, session_count, refit_days):
            train_start_day = max(day - BASELINE_CONFIG.train_days, DAYS_PER_MONTH)
            stop_day = min(day + refit_days, session_count)
            yield session_starts[train_start_day], session_starts[day], session_starts[stop_day]

    @staticmethod
    def _compute_trailing_mean(values: np.ndarray, bar_count: int) -> np.ndarray:
        return compute_rolling_mean(values, bar_count, min_periods=1).clip(0) + MIN_VARIANCE
