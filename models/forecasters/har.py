"""A HAR-type model: recent variance at many time scales, leverage, overnight returns and the calendar.

    relative forecast = exp(w·inputs)

Each horizon learns its own w by gamma regression. Inputs are relative to the baseline rate, so dimensionless.
To add one, name it in `HarInput` and write it below; it starts at weight 0, in saved state too.

Corsi (2009), Journal of Financial Econometrics 7(2), 174.
"""

from enum import IntEnum
from math import sqrt

import numpy as np

from ...stream.jit.compiled import clamp, kernel
from ...stream.times import BARS_PER_HOUR
from ..features.rolling import (
    LOG_MEAN_BIAS,
    MEAN_ABS_NORMAL,
    RollingFeatures,
    clamp_inputs,
    compute_log_ratios,
    compute_two_day_trend,
)
from ..horizons import Horizon
from ..numerics.simd import SimdVector, pack_vector, unpack_vector, vector_log
from ..seasonality.variance_time import ForwardSchedule
from . import Member, ModelContext
from .fitted_priors import HAR_WEIGHTS
from .learner import Learner, initialize_learner, predict_relative, store_learner_inputs, update_learner

_MAX_REGIME = 2.0
# Small, because one symbol has few independent high-volatility episodes, and each would otherwise dominate the fit.
_PRIOR_VARIANCES = (0.004, 0.0008, 0.0004, 0.0003, 0.0003, 0.0002)


class HarInput(IntEnum):
    """The regression inputs. docs/models.md defines each."""

    CONSTANT = 0
    MEAN_2_BARS = 1
    MEAN_5_BARS = 2
    MEAN_16_BARS = 3
    MEAN_30_DAYS = 4
    MEAN_TODAY = 5
    MEAN_DAY_WITH_OVERNIGHT = 6
    RETURN_TO_RANGE_RATIO = 7
    LOG_MEAN_6_BARS = 8
    LOG_MEAN_DAY = 9
    LOG_MEAN_4_DAYS = 10
    LOG_MEAN_150_DAYS = 11
    LOG_MEAN_750_DAYS = 12
    OVERNIGHT_2_DAYS = 13
    OVERNIGHT_15_DAYS = 14
    TREND_6_BARS = 15
    TREND_2_DAYS = 16
    TREND_10_DAYS = 17
    TREND_50_DAYS = 18
    ABS_TREND_6_BARS = 19
    ABS_TREND_2_DAYS = 20
    ABS_TREND_10_DAYS = 21
    ABS_TREND_50_DAYS = 22
    SIGNED_SQUARES = 23
    DRAWDOWN_DAY = 24
    DOWNTREND_BY_REGIME = 25
    OVERNIGHT_WEIGHT = 26
    SEASONALITY_BY_REGIME = 27


class HarModel(Learner, inputs=HarInput):
    """The regressions of the HAR model, one for each horizon."""


def initialize_state(model: HarModel) -> None:
    initialize_learner(model, HarInput, HAR_WEIGHTS, _PRIOR_VARIANCES)


@kernel
def prepare_inputs(model: HarModel, context: ModelContext) -> None:
    if context.features.baseline_rate > 0:
        write_har_inputs(context, model.inputs)


@kernel
def forecast_relative(model: HarModel, context: ModelContext) -> SimdVector:
    clamp_inputs(model.inputs)
    return predict_relative(model)


@kernel
def store_inputs(model: HarModel, context: ModelContext) -> None:
    store_learner_inputs(model, context.sample)


@kernel
def learn_sample(model: HarModel, context: ModelContext) -> None:
    update_learner(model, context.sample)


@kernel
def write_har_inputs(context: ModelContext, inputs: np.ndarray) -> None:
    """Write every `HarInput` to `inputs`, unclamped: call `clamp_inputs` before using them."""
    features = context.features
    forward_schedule = context.forward_schedule
    overnight_ratio = context.overnight_ratio
    bars_per_day = context.bars_per_day
    _write_means(features, overnight_ratio, inputs)
    _write_trends(features, sqrt(features.baseline_rate * (1 + overnight_ratio)), bars_per_day, inputs)
    _write_overnight_and_seasonality(features, forward_schedule, features.baseline_rate * overnight_ratio, inputs)
    inputs[HarInput.CONSTANT] = 1.0
    inputs[HarInput.OVERNIGHT_WEIGHT] = forward_schedule.last_overnight_weight - 1.0


@kernel
def _write_means(features: RollingFeatures, overnight_ratio: float, inputs: np.ndarray) -> None:
    means = pack_vector(
        features.mean_2_bars,
        features.mean_5_bars,
        features.mean_16_bars,
        features.mean_day_with_overnight / (1 + overnight_ratio) or features.baseline_rate,
        features.mean_30_days,
        features.today_sum / features.today_bar_count,
        features.squares_5_bars / features.mean_5_bars * features.baseline_rate,
    )
    (
        inputs[HarInput.MEAN_2_BARS],
        inputs[HarInput.MEAN_5_BARS],
        inputs[HarInput.MEAN_16_BARS],
        inputs[HarInput.MEAN_DAY_WITH_OVERNIGHT],
        inputs[HarInput.MEAN_30_DAYS],
        inputs[HarInput.MEAN_TODAY],
        inputs[HarInput.RETURN_TO_RANGE_RATIO],
    ) = unpack_vector(compute_log_ratios(features, means))
    log_reference = features.log_baseline_rate - LOG_MEAN_BIAS
    inputs[HarInput.LOG_MEAN_6_BARS] = features.log_6_bars - log_reference
    inputs[HarInput.LOG_MEAN_DAY] = features.log_day - log_reference
    inputs[HarInput.LOG_MEAN_4_DAYS] = features.log_4_days - log_reference
    inputs[HarInput.LOG_MEAN_150_DAYS] = features.log_150_days - features.log_baseline_rate
    inputs[HarInput.LOG_MEAN_750_DAYS] = (
        features.log_150_days + features.log_750_day_offset - features.log_baseline_rate
    )


@kernel
def _write_overnight_and_seasonality(
    features: RollingFeatures, forward_schedule: ForwardSchedule, expected_overnight: float, inputs: np.ndarray
) -> None:
    ratios = pack_vector(
        0.3 + 0.7 * features.overnight_2_days / expected_overnight if features.overnight_count else 1.0,
        0.2 + 0.8 * features.overnight_15_days / expected_overnight if features.overnight_count else 1.0,
        forward_schedule.horizons[Horizon.HOUR].ex_event / BARS_PER_HOUR,
    )
    inputs[HarInput.OVERNIGHT_2_DAYS], inputs[HarInput.OVERNIGHT_15_DAYS], log_hour_weight = unpack_vector(
        vector_log(ratios)
    )
    # Intraday seasonality is more pronounced in low-volatility regimes.
    inputs[HarInput.SEASONALITY_BY_REGIME] = log_hour_weight * (features.log_150_days - features.log_baseline_rate)


@kernel
def _write_trends(features: RollingFeatures, bar_volatility: float, bars_per_day: int, inputs: np.ndarray) -> None:
    """Write the return inputs. Each trend is scaled to about unit variance under a random walk."""
    sqrt_bars_per_day = sqrt(bars_per_day)
    six_bars, two_days = features.trend_6_bars / sqrt(3), compute_two_day_trend(features, bars_per_day)
    inputs[HarInput.TREND_6_BARS], inputs[HarInput.ABS_TREND_6_BARS] = six_bars, abs(six_bars) - MEAN_ABS_NORMAL
    inputs[HarInput.TREND_2_DAYS] = two_days
    inputs[HarInput.ABS_TREND_2_DAYS] = abs(two_days) - MEAN_ABS_NORMAL
    ten_days, fifty_days = (
        features.trend_10_days / (sqrt(5) * sqrt_bars_per_day),
        features.trend_50_days / (5 * sqrt_bars_per_day),
    )
    inputs[HarInput.TREND_10_DAYS], inputs[HarInput.ABS_TREND_10_DAYS] = ten_days, abs(ten_days) - MEAN_ABS_NORMAL
    inputs[HarInput.TREND_50_DAYS], inputs[HarInput.ABS_TREND_50_DAYS] = fifty_days, abs(fifty_days) - MEAN_ABS_NORMAL
    inputs[HarInput.SIGNED_SQUARES] = 3 * features.signed_squares_2_days / (features.squares_2_days + 1.0)
    daily_volatility = bar_volatility * sqrt_bars_per_day
    inputs[HarInput.DRAWDOWN_DAY] = sqrt(features.drawdown_day / (daily_volatility * sqrt(0.7))) - 0.6
    # The leverage effect depends on the volatility regime.
    regime = clamp(features.log_150_days - features.log_baseline_rate, -_MAX_REGIME, _MAX_REGIME)
    inputs[HarInput.DOWNTREND_BY_REGIME] = max(-two_days, 0.0) * regime


_ENSEMBLE_WEIGHTS = (0.68, 0.6, 0.35, 0.35, 0.3, 0.3)
MEMBER = Member(
    HarModel,
    initialize_state,
    _ENSEMBLE_WEIGHTS,
    forecast_relative,
    store_inputs=store_inputs,
    learn_sample=learn_sample,
    prepare_inputs=prepare_inputs,
)
