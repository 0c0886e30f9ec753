"""Forecast accuracy metrics."""

from typing import NamedTuple

import numpy as np

from ...models.losses import compute_qlike

# QLIKE takes the outcome's logarithm, and a squared return can be zero. This floor, a fraction of the mean
# outcome, adds the same constant to every model's loss.
_OUTCOME_FLOOR = 1e-6


class DirectionalAccuracy(NamedTuple):
    """The fraction of correct directions, and the fraction expected from randomly permuted forecasts."""

    hit_rate: float
    chance_rate: float


def compute_qlike_losses(outcomes: np.ndarray, forecasts: np.ndarray) -> np.ndarray:
    """Compute y/f − ln(y/f) − 1 for each outcome y and variance forecast f."""
    return compute_qlike(np.maximum(outcomes, _OUTCOME_FLOOR * outcomes.mean()), forecasts)


def compute_squared_errors(outcomes: np.ndarray, forecasts: np.ndarray) -> np.ndarray:
    return (outcomes - forecasts) ** 2


def compute_rmse(outcomes: np.ndarray, forecasts: np.ndarray) -> float:
    return float(np.sqrt(compute_squared_errors(outcomes, forecasts).mean()))


def compute_mape(outcomes: np.ndarray, forecasts: np.ndarray) -> float:
    """Compute the mean absolute error as a fraction of the outcome, ignoring zero outcomes."""
    nonzero = outcomes != 0
    return float(np.mean(np.abs(forecasts[nonzero] / outcomes[nonzero] - 1)))


def compute_r_squared(outcomes: np.ndarray, forecasts: np.ndarray) -> float:
    """Compute 1 − MSE / variance of `outcomes`. The result can be negative."""
    return float(1 - compute_squared_errors(outcomes, forecasts).mean() / outcomes.var())


def compute_directional_accuracy(
    outcomes: np.ndarray, forecasts: np.ndarray, references: np.ndarray
) -> DirectionalAccuracy:
    """Compute how often a forecast is on the same side of its reference as the outcome.

    `chance_rate` is the expected score of the same forecasts assigned to days at random. It is far above 0.5 when
    `references` is itself noisy. Days whose forecast or outcome equals the reference are ignored.
    """
    has_direction = (forecasts != references) & (outcomes != references) & np.isfinite(references)
    if not has_direction.any():
        return DirectionalAccuracy(np.nan, np.nan)
    is_increase = (outcomes > references)[has_direction]
    forecasts, references = forecasts[has_direction], references[has_direction]
    fraction_below = np.searchsorted(np.sort(forecasts), references) / len(forecasts)
    hit_rate = np.mean((forecasts > references) == is_increase)
    return DirectionalAccuracy(float(hit_rate), float(np.where(is_increase, 1 - fraction_below, fraction_below).mean()))
