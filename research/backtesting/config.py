"""Backtest settings: the forecast target, the horizon and the walk-forward schedule."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from ..errors import ResearchError
from ..sources.history import TRADING_DAYS_PER_YEAR

ForecastTarget = Literal["variance", "return", "close"]

MIN_TRAIN_DAYS = 100
# Forty years. The size of an SVR kernel matrix is quadratic in this value.
MAX_TRAIN_DAYS = 10_000
MIN_SCORED_DAYS = 30
MAX_HORIZON_DAYS = 66


@dataclass(frozen=True)
class BacktestConfig:
    """Settings shared by all models in a backtest. All durations are in trading days.

    Parameters
    ----------
    target
        The variance or log return over the horizon, or the close at its end.
    horizon
        Days from the close at which a forecast is made to the close at which its target ends.
    train_days
        Length of the rolling training window.
    refit_days
        Days between fits of the batch models. HAR regressions and online models update daily.
    warm_up_days
        Days before the first forecast. By default a third of the data, from 100 to `train_days`.
    seed
        Random seed for the stochastic models and the bootstrap.
    """

    target: ForecastTarget = "variance"
    horizon: int = 1
    train_days: int = 1000
    refit_days: int = 21
    warm_up_days: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.target not in get_args(ForecastTarget):
            raise ResearchError(f"target must be one of {', '.join(get_args(ForecastTarget))}, not {self.target!r}")
        if not 1 <= self.horizon <= MAX_HORIZON_DAYS:
            raise ResearchError(f"horizon must be from 1 to {MAX_HORIZON_DAYS} days, not {self.horizon}")
        if self.train_days > MAX_TRAIN_DAYS:
            raise ResearchError(f"train_days must be at most {MAX_TRAIN_DAYS}, not {self.train_days}")
        minimums = {"train_days": MIN_TRAIN_DAYS, "warm_up_days": MIN_TRAIN_DAYS, "refit_days": 1, "seed": 0}
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise ResearchError(f"{name} must be at least {minimum}, not {value}")

    def get_first_forecast_index(self, day_count: int) -> int:
        """Return the row index of the first forecast. Raise `ResearchError` if `day_count` is too small to score."""
        warm_up_days = self.warm_up_days or min(max(day_count // 3, MIN_TRAIN_DAYS), self.train_days)
        required_days = warm_up_days + MIN_SCORED_DAYS * self.horizon
        if day_count < required_days:
            raise ResearchError(
                f"the data has {day_count} usable trading days, and this backtest needs {required_days}: "
                f"{warm_up_days} to train on and {MIN_SCORED_DAYS} non-overlapping {self.horizon}-day targets to score"
            )
        return warm_up_days - 1


def to_display_units(values: Any, config: BacktestConfig) -> tuple[Any, str]:
    """Convert forecasts or outcomes to display units, and return them with the unit's label."""
    if config.target == "variance":
        return (values * TRADING_DAYS_PER_YEAR / config.horizon) ** 0.5 * 100, "Annualised volatility, %"
    return (values * 100, "Log return, %") if config.target == "return" else (values, "Close")
