"""Walk-forward scheduling: selects the training and test rows of each fit without look-ahead."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from .config import BacktestConfig

MIN_TRAINING_SAMPLES = 30

# Takes the training and test row indices, and returns one forecast per test row.
type FitPredict = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass
class WalkForward:
    """One model's pass over a daily history. Row t of every array corresponds to the close of day t.

    `details` holds per-row diagnostics that the model records, such as its fitted parameters.
    `failed_fit_count` is the number of its fits that did not converge.
    """

    days: pd.DataFrame
    config: BacktestConfig
    on_progress: Callable[[float], None] = lambda fraction: None
    details: dict[str, np.ndarray] = field(default_factory=dict)
    failed_fit_count: int = 0

    @property
    def horizon(self) -> int:
        return self.config.horizon

    @property
    def is_variance_target(self) -> bool:
        return self.config.target == "variance"

    def get_column(self, name: str) -> np.ndarray:
        return self.days[name].to_numpy(float)

    def make_nan_array(self) -> np.ndarray:
        return np.full(len(self.days), np.nan)

    def record_details(self, row_indices: np.ndarray | int, **values: float) -> None:
        for name, value in values.items():
            if name not in self.details:
                self.details[name] = self.make_nan_array()
            self.details[name][row_indices] = value

    def sum_over_horizon(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over the horizon after each row. The sum is NaN if it spans missing days or the end of data."""
        masked = np.where(self.days["after_missing_days"], np.nan, values)
        padded = np.append(masked[1:], np.full(self.horizon, np.nan))
        return np.lib.stride_tricks.sliding_window_view(padded, self.horizon).sum(axis=1)

    @cached_property
    def outcomes(self) -> np.ndarray:
        """The realized variance or log return over the horizon. The close target is forecast as a log return."""
        return self.sum_over_horizon(self.get_column("variance" if self.is_variance_target else "return"))

    def run_batch(self, inputs: np.ndarray, fit_predict: FitPredict, refit_days: int | None = None) -> np.ndarray:
        """Forecast in blocks of `refit_days` rows, training on the rows whose targets end by the block's first row."""
        forecasts, refit_days = self.make_nan_array(), refit_days or self.config.refit_days
        input_rows, sample_rows = self._find_usable_rows(inputs)
        first_index = self.config.get_first_forecast_index(len(forecasts))
        for start in range(first_index, len(forecasts), refit_days):
            sample_count = np.searchsorted(sample_rows, start - self.horizon, side="right")
            train = sample_rows[max(sample_count - self.config.train_days, 0) : sample_count]
            test = input_rows[slice(*np.searchsorted(input_rows, (start, start + refit_days)))]
            if len(train) >= MIN_TRAINING_SAMPLES and len(test):
                forecasts[test] = fit_predict(train, test)
            self.on_progress((start - first_index) / (len(forecasts) - first_index))
        return forecasts

    def run_online(
        self, inputs: np.ndarray, learn: Callable[[int], None], predict: Callable[[int], float]
    ) -> np.ndarray:
        """For each row, call `learn` on the row whose target has just ended, then `predict` on the current row."""
        forecasts = self.make_nan_array()
        input_rows, sample_rows = (set(rows.tolist()) for rows in self._find_usable_rows(inputs))
        first_index = self.config.get_first_forecast_index(len(forecasts))
        for row in range(len(forecasts)):
            if row - self.horizon in sample_rows:
                learn(row - self.horizon)
            if row >= first_index and row in input_rows:
                forecasts[row] = predict(row)
            self.on_progress(row / len(forecasts))
        return forecasts

    def _find_usable_rows(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows with finite `inputs`, and of the subset that also has an outcome."""
        has_inputs = np.isfinite(inputs.reshape(len(inputs), -1)).all(axis=1)
        return np.flatnonzero(has_inputs), np.flatnonzero(has_inputs & np.isfinite(self.outcomes))
