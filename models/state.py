"""The state of one symbol's models, and its initialization."""

from functools import lru_cache

import numpy as np

from ..stream.jit.compiled import inline_kernel
from ..stream.jit.record import Array, Record, array
from ..stream.schema.forecast import HORIZONS
from .corrections.implied import EnsembleForecast, ImpliedCorrection, initialize_implied_correction
from .corrections.signals import SignalCorrection, initialize_signal_correction
from .ensemble.attribution import Attribution
from .ensemble.samples import CumulativeVariance, HorizonState
from .ensemble.weights import RunningLosses
from .features.daily_warm_up import DailyWarmUp
from .forecasters import ModelContext
from .forecasters.registry import MEMBERS, BaseModels
from .horizons import HorizonForecasts
from .risk.tails import RiskState, initialize_risk
from .risk.volatility_cone import VolatilityCone
from .seasonality.announcements import AnnouncementState, initialize_announcements
from .seasonality.intraday import Seasonality, initialize_overnight_ratio
from .seasonality.multipliers import get_domestic_flags
from .seasonality.variance_time import VarianceClock
from .seasonality.weekly import initialize_weekly_seasonality

# Indexed by horizon and base model.
_PRIOR_WEIGHTS = np.column_stack([member.prior_weights for member in MEMBERS.values()])


class TradingDay(Record):
    """The state of the current session.

    `ex_event_variance` excludes announcements. `total_variance` and `previous_total_variance` are today's and
    yesterday's realized variance, including them. The rates at the open are 0 on a symbol's first day.
    """

    open_time: int
    date: int
    learns_weekday: int
    weekday_weight: float
    bars_per_day: int
    has_ended: int
    last_bar_index: int
    rate_at_open: float
    event_rate_at_open: float
    expected_overnight_variance: float
    jump_threshold: float
    ex_event_variance: float
    variance_time: float
    total_variance: float
    previous_total_variance: float


class Forecaster(Record):
    """All model state of one symbol.

    `cumulative_return` is the sum of the observed log returns, and `discontinuity_count` counts the unknown ones.
    `rounding_variance` bounds the variance that a coarse tick adds to a return. It is 0 for a fine tick.
    """

    day: TradingDay
    cumulative_return: float
    discontinuity_count: int
    reset_count: int
    rounding_variance: float
    intraday_variance: CumulativeVariance
    total_variance: CumulativeVariance
    forecasts: HorizonForecasts
    context: ModelContext
    losses: RunningLosses
    attribution: Attribution
    daily_warm_up: DailyWarmUp
    members: BaseModels
    horizons: Array[HorizonState] = array(HorizonState, HORIZONS)
    seasonality: Seasonality
    announcements: AnnouncementState
    options: ImpliedCorrection
    signals: SignalCorrection
    risk: RiskState
    cone: VolatilityCone


def initialize_forecaster(forecaster: Forecaster) -> None:
    """Write the priors into zeroed state."""
    for name, member in MEMBERS.items():
        member.initialize_state(forecaster.members[name])
    for state, weights in zip(forecaster.horizons, _PRIOR_WEIGHTS, strict=True):
        state.ensemble.weights[:] = weights
        for sample in state.samples:
            sample.relative_forecasts[:] = 1.0
    forecaster.context.relative_forecasts[:] = 1.0
    initialize_overnight_ratio(forecaster.seasonality)
    initialize_weekly_seasonality(forecaster.seasonality.weekly)
    forecaster.day.weekday_weight = 1.0
    initialize_announcements(forecaster.announcements)
    initialize_implied_correction(forecaster.options)
    initialize_signal_correction(forecaster.signals)
    initialize_risk(forecaster.risk)


def configure_forecaster(forecaster: np.void, models: tuple[str, ...], timezone: str) -> None:
    """Apply the settings `models` and `timezone` to a new or restored `Forecaster`. Only `models` get weight.

    Every restore calls this, so it assigns whole columns of the NumPy record.
    """
    is_enabled, priors, is_domestic = _compute_configuration(models, timezone)
    ensembles = forecaster["horizons"]["ensemble"]
    ensembles["prior"] = priors
    ensembles["weights"] = _normalize_weights(ensembles["weights"] * is_enabled)
    forecaster["announcements"]["multipliers"]["is_domestic"] = is_domestic


@lru_cache(maxsize=64)
def _compute_configuration(models: tuple[str, ...], timezone: str) -> tuple[np.ndarray, ...]:
    is_enabled = np.array([name in models for name in MEMBERS])
    return is_enabled, _normalize_weights(_PRIOR_WEIGHTS * is_enabled), np.array(get_domestic_flags(timezone))


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Scale each row of `weights` to sum to 1. A row that already does is unchanged, to the last bit."""
    sums = weights.sum(axis=1, keepdims=True)
    return weights / np.where(abs(sums - 1) < 1e-9, 1.0, sums)


# Both are inlined because numba cannot return a tuple that contains records.
@inline_kernel
def get_variance_clock(forecaster: Forecaster) -> VarianceClock:
    schedule, bars_per_day = forecaster.context.forward_schedule, forecaster.day.bars_per_day
    return VarianceClock(schedule, forecaster.seasonality, forecaster.announcements, bars_per_day)


@inline_kernel
def get_ensemble_forecast(forecaster: Forecaster) -> EnsembleForecast:
    clock = get_variance_clock(forecaster)
    return EnsembleForecast(forecaster.forecasts, forecaster.context, clock, forecaster.cumulative_return)
