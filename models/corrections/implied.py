"""The implied-volatility correction: a gamma regression of realized over forecast variance.

Each implied volatility is compared with the engine's forecast for the same tenor at the same time:

    log ratio = log(implied variance / forecast variance) - the expected premium of that source

The forecast includes overnight periods and announcements, so a priced announcement does not count twice.
"""

from enum import IntEnum
from math import exp, isnan, log, nan, sqrt
from typing import NamedTuple

import numpy as np

from ...stream.jit.compiled import clamp, kernel, noinline_kernel, replace_nan
from ...stream.jit.record import Array, Record, array, bind
from ...stream.schema.forecast_batch import ForecastRow
from ...stream.times import SECOND
from ..forecasters import ModelContext
from ..forecasters.fitted_priors import OPTIONS_WEIGHTS
from ..forecasters.learner import Learner, PriorWeights, initialize_learner
from ..horizons import MAX_HORIZON_DAYS, Horizon, HorizonForecasts
from ..numerics.simd import load_vector, store_vector
from ..observations import ImpliedSnapshot, Observation
from ..seasonality.variance_time import (
    BarCursor,
    VarianceClock,
    compute_variance,
    get_session,
    interpolate_variance,
    measure_until,
)


class Tenor(IntEnum):
    """The tenors at which implied and forecast variance are compared."""

    DAY = 0
    WEEK = 1
    MONTH = 2
    QUARTER = 3


class ImpliedSource(IntEnum):
    """The at-the-money volatility of each `Tenor`, then the volatility index of each."""

    ATM_1D = 0
    ATM_10D = 1
    ATM_30D = 2
    ATM_90D = 3
    INDEX_1D = 4
    INDEX_9D = 5
    INDEX_30D = 6
    INDEX_3M = 7


_TENOR_COUNT, _SOURCE_COUNT = len(Tenor), len(ImpliedSource)
_MAX_LOG_RATIO = 3.0
_WEEK_DAYS, _MONTH_DAYS, _YEAR_DAYS = 9, 30, 365
# The prior log variance risk premium of each `ImpliedSource`. An index's is higher, because it prices the tails too.
_PRIOR_LOG_PREMIUMS = (0.2, 0.15, 0.15, 0.2, 0.45, 0.45, 0.5, 0.55)
_PREMIUM_PRIOR_DAYS, _PREMIUM_DAYS = 60.0, 500.0
# By `Tenor`, in trading days: the staleness weight is 1 for `_FRESH_DAYS`, then decays exponentially.
_FRESH_DAYS, _DECAY_DAYS, _MIN_STALENESS_WEIGHT = (0.3, 1.2, 1.2, 1.2), (0.7, 3.0, 3.0, 3.0), 0.02


class EnsembleForecast(NamedTuple):
    """The current bar's forecast, with which implied volatilities are compared."""

    forecasts: HorizonForecasts
    context: ModelContext
    clock: VarianceClock
    cumulative_return: float


class ForecastSnapshot(Record):
    """The forecast at `time`. `annual_variances` is the annualised variance by tenor, before the correction."""

    time: int
    cumulative_return: float
    log_baseline_rate: float
    month_correction: float
    annual_variances: np.ndarray = array(float, Tenor)


class ImpliedObservation(Record):
    """The latest implied volatility of one source; `volatility` is 0 if there is none.

    `premium` is the learned part of the log premium. `cumulative_return` and `log_baseline_rate` are the symbol's own
    at the comparison, since the vendor's price may be of another instrument. `interval_days` is the trading days
    since the previous observation, at most 1.
    """

    volatility: float
    as_of: int
    is_compared: int
    age_days: float
    staleness_weight: float
    log_ratio: float
    premium: float
    premium_days: float
    days_since_compared: float
    interval_days: float
    cumulative_return: float
    log_baseline_rate: float


@noinline_kernel
def capture_forecast(snapshot: ForecastSnapshot, ensemble: EnsembleForecast, cursor: BarCursor) -> None:
    """Store in `snapshot` the annualised variance that `ensemble` forecasts for each tenor."""
    forecasts, clock, session = ensemble.forecasts, ensemble.clock, get_session(cursor, 0)
    snapshot.time, snapshot.cumulative_return = cursor.time, ensemble.cumulative_return
    snapshot.log_baseline_rate = ensemble.context.features.log_baseline_rate
    snapshot.month_correction = forecasts.correction[Horizon.MONTH] or 1.0
    # A one-day index blends the rest of today with as much of the next day as has passed of this one.
    day, variances = Horizon.DAY.value, snapshot.annual_variances
    today = compute_variance(forecasts, day, clock.schedule.to_close)
    through_next_close = compute_variance(forecasts, day, measure_until(clock, 1, get_session(cursor, 1).bars))
    one_day_variance = interpolate_variance(today, through_next_close, cursor.bar_index + 1, session.bars)
    variances[Tenor.DAY] = one_day_variance * session.days_a_year
    variances[Tenor.WEEK] = _compute_calendar_variance(ensemble, Horizon.WEEK, cursor, _WEEK_DAYS)
    variances[Tenor.MONTH] = _compute_calendar_variance(ensemble, Horizon.MONTH, cursor, _MONTH_DAYS)
    quarter = compute_variance(forecasts, Horizon.QUARTER.value, clock.schedule.horizons[Horizon.QUARTER])
    variances[Tenor.QUARTER] = quarter * session.days_a_year / MAX_HORIZON_DAYS


@kernel
def _compute_calendar_variance(
    ensemble: EnsembleForecast, horizon: Horizon, cursor: BarCursor, calendar_days: int
) -> float:
    """Return the variance of the next `calendar_days`, annualised by the calendar as options are."""
    days, last_date = 1, get_session(cursor, 0).date + calendar_days
    while get_session(cursor, days + 1).date <= last_date:
        days += 1
    last_session = get_session(cursor, days)
    stop_bar = min(cursor.bar_index + 1, last_session.bars) if last_session.date == last_date else last_session.bars
    period = measure_until(ensemble.clock, days, stop_bar)
    return compute_variance(ensemble.forecasts, horizon.value, period) * _YEAR_DAYS / calendar_days


@kernel
def _set_observation(observation: ImpliedObservation, volatility: float, as_of: int, age_days: float) -> None:
    if volatility > 0:
        observation.volatility, observation.as_of = volatility, as_of
        observation.age_days, observation.is_compared = age_days, 0


@kernel
def _compare_observation(observation: ImpliedObservation, source: int, snapshot: ForecastSnapshot) -> None:
    """Set the log ratio of `observation` to the forecast in `snapshot`, and update its learned premium."""
    premium = (
        log(observation.volatility**2 / snapshot.annual_variances[source % _TENOR_COUNT]) - _PRIOR_LOG_PREMIUMS[source]
    )
    observation.log_ratio = clamp(premium - observation.premium, -_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    days = observation.interval_days = min(observation.days_since_compared, 1.0)
    observation.premium_days += days
    observation.premium += (
        observation.log_ratio * days / min(observation.premium_days + _PREMIUM_PRIOR_DAYS, _PREMIUM_DAYS)
    )
    observation.cumulative_return = snapshot.cumulative_return
    observation.log_baseline_rate = snapshot.log_baseline_rate
    observation.is_compared, observation.days_since_compared = 1, 0.0


@kernel
def _age_observation(observation: ImpliedObservation, source: int, days: float) -> None:
    """Add `days` trading days to the age of `observation`, and expire it below `_MIN_STALENESS_WEIGHT`."""
    observation.age_days += days
    observation.days_since_compared += days
    stale_days = observation.age_days - _FRESH_DAYS[source % _TENOR_COUNT]
    observation.staleness_weight = exp(-stale_days / _DECAY_DAYS[source % _TENOR_COUNT]) if stale_days > 0 else 1.0
    if observation.staleness_weight < _MIN_STALENESS_WEIGHT:
        observation.volatility = observation.staleness_weight = 0.0


class OptionsInput(IntEnum):
    """The tenor inputs are log ratios of implied to forecast variance. The vendor's inputs come last."""

    CONSTANT = 0
    SHORT_TENOR = 1
    LONG_TENOR = 2
    RETURN_SINCE_QUOTE = 3
    BASELINE_SINCE_QUOTE = 4
    FORECAST_SLOPE = 5
    INDEX_CHANGE = 6
    ONE_DAY = 7
    ONE_DAY_BY_EVENT_SHARE = 8
    SHORT_TENOR_WITH_ONE_DAY = 9
    TIME_WITH_ONE_DAY = 10
    VENDOR_FORECAST = 11
    HV_RATIO_10_60 = 12
    IV_RATIO_30_60 = 13
    HV_IV_SPREAD_30 = 14
    HV_ROLLING_MEAN_10 = 15
    IV_ROLLING_MEAN_30 = 16
    LOG_RETURN = 17
    IV_TERM_STRUCTURE = 18
    PRICE_VOLATILITY = 19


# Unfitted priors, for the inputs that need an intraday or a one-day index: the fitting data has neither.
UNFITTED_WEIGHTS: PriorWeights = {
    "INDEX_CHANGE": (-0.05, -0.05, 0.1, 0.05, 0.05, 0.0),
    "ONE_DAY": (0.3, 0.45, 0.5, 0.2, 0.1, 0.0),
    "ONE_DAY_BY_EVENT_SHARE": (-0.05, 0.0, 0.15, 0.0, 0.0, 0.0),
    "SHORT_TENOR_WITH_ONE_DAY": (-0.05, 0.0, -0.1, -0.15, -0.05, 0.0),
    "TIME_WITH_ONE_DAY": (0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
}
_PRIOR_VARIANCES = (0.002, 0.0015, 0.0015, 0.001, 0.001, 0.0005)
# The weight of each `Tenor` in the `SHORT_TENOR` and `LONG_TENOR` inputs.
_SHORT_TENOR_WEIGHTS, _LONG_TENOR_WEIGHTS = (0.0, 4.0, 1.0, 0.3), (0.0, 0.3, 2.0, 2.0)
_VENDOR_PREMIUM = 0.2
# `INDEX_CHANGE` is 0 unless the index is observed at least this often.
_MAX_INTRADAY_INTERVAL_DAYS = 0.2


class AppliedSnapshot(Record):
    """The last implied snapshot, valid while `as_of` is not 0. `premium` is its variance risk premium."""

    as_of: int
    iv_10d: float
    iv_30d: float
    iv_60d: float
    iv_90d: float
    premium: float
    inputs: np.ndarray = array(np.float32, OptionsInput)


class IndexMean(Record):
    """The one-day EWMA of the log variance of the index `source`, from which `INDEX_CHANGE` is measured."""

    source: int
    log_variance: float


class ImpliedCorrection(Record):
    """The state of the correction. `is_active` is 0 once every observation has expired."""

    is_active: int
    snapshot: AppliedSnapshot
    observations: Array[ImpliedObservation] = array(ImpliedObservation, ImpliedSource)
    index_mean: IndexMean
    at_close: ForecastSnapshot
    current: ForecastSnapshot
    learner: Learner = bind(Learner, inputs=OptionsInput)


def initialize_implied_correction(options: ImpliedCorrection) -> None:
    initialize_learner(options.learner, OptionsInput, OPTIONS_WEIGHTS | UNFITTED_WEIGHTS, _PRIOR_VARIANCES)


@kernel
def apply_index(options: ImpliedCorrection, tenor: int, index: Observation, age_days: float) -> None:
    """Store the volatility `index` of `tenor`, which is `age_days` trading days old."""
    _set_observation(options.observations[_TENOR_COUNT + tenor], index.value, index.as_of, age_days)
    options.is_active = 1


@kernel
def apply_snapshot(options: ImpliedCorrection, snapshot: ImpliedSnapshot, age_days: float) -> None:
    """Store the volatilities and vendor inputs of `snapshot`. Another tenor substitutes for a missing `iv_30d`."""
    observations, applied, as_of = options.observations, options.snapshot, snapshot.as_of
    _set_observation(observations[ImpliedSource.ATM_1D], snapshot.iv_1d, as_of, age_days)
    options.is_active = 1
    month_volatility = replace_nan(
        snapshot.iv_30d, replace_nan(snapshot.iv_10d, replace_nan(snapshot.iv_60d, snapshot.iv_90d))
    )
    if isnan(month_volatility):
        return
    _set_observation(observations[ImpliedSource.ATM_10D], snapshot.iv_10d, as_of, age_days)
    _set_observation(observations[ImpliedSource.ATM_30D], month_volatility, as_of, age_days)
    _set_observation(observations[ImpliedSource.ATM_90D], snapshot.iv_90d, as_of, age_days)
    applied.as_of, applied.iv_10d, applied.iv_30d = as_of, snapshot.iv_10d, snapshot.iv_30d
    applied.iv_60d, applied.iv_90d = snapshot.iv_60d, snapshot.iv_90d
    _write_vendor_inputs(snapshot, month_volatility, applied.inputs)


@kernel
def _write_vendor_inputs(snapshot: ImpliedSnapshot, month_volatility: float, inputs: np.ndarray) -> None:
    """Write the vendor's forecast and daily features as dimensionless inputs. A missing one is 0."""
    features, daily_volatility = snapshot.features, month_volatility / sqrt(252)
    inputs[OptionsInput.VENDOR_FORECAST] = 2 * log(snapshot.forecast_20d / month_volatility) + _VENDOR_PREMIUM
    inputs[OptionsInput.HV_RATIO_10_60] = log(features.hv_ratio_10_60)
    inputs[OptionsInput.IV_RATIO_30_60] = log(features.iv_ratio_30_60)
    inputs[OptionsInput.HV_IV_SPREAD_30] = features.hv_iv_spread_30 / month_volatility
    inputs[OptionsInput.HV_ROLLING_MEAN_10] = log(features.hv_rolling_mean_10 / month_volatility)
    inputs[OptionsInput.IV_ROLLING_MEAN_30] = log(features.iv_rolling_mean_30 / month_volatility)
    inputs[OptionsInput.LOG_RETURN] = features.log_return / daily_volatility / 3
    inputs[OptionsInput.IV_TERM_STRUCTURE] = features.iv_term_structure / month_volatility
    inputs[OptionsInput.PRICE_VOLATILITY] = features.price_volatility / daily_volatility - 0.8
    for index in range(len(inputs)):
        inputs[index] = replace_nan(inputs[index], 0.0)


@kernel
def age_implied_observations(options: ImpliedCorrection, days: float) -> None:
    """Age every observation by `days` trading days, and deactivate the correction if all have expired."""
    options.is_active = 0
    for source in range(_SOURCE_COUNT):
        if options.observations[source].volatility > 0:
            _age_observation(options.observations[source], source, days)
            options.is_active |= options.observations[source].staleness_weight > 0
    if options.observations[ImpliedSource.ATM_30D].volatility == 0:
        options.snapshot.as_of = 0
    if not options.is_active:
        store_vector(load_vector(options.learner.inputs) * 0.0, options.learner.inputs)


@noinline_kernel
def write_implied_inputs(options: ImpliedCorrection, ensemble: EnsembleForecast, cursor: BarCursor) -> None:
    """Write the regression inputs, scaled by staleness weight. Call it once per bar while `options.is_active`."""
    inputs, month_observation = options.learner.inputs, options.observations[ImpliedSource.ATM_30D]
    _compare_new_observations(options, ensemble, cursor)
    store_vector(load_vector(options.snapshot.inputs) * month_observation.staleness_weight, inputs)
    _write_tenor_inputs(options, ensemble, get_session(cursor, 0).days_a_year, inputs)
    _write_index_change(options, ensemble.clock.bars_per_day, inputs)
    _write_one_day_inputs(options, ensemble.context, inputs)
    store_vector(clamp(load_vector(inputs), -_MAX_LOG_RATIO, _MAX_LOG_RATIO), inputs)


@kernel
def _compare_new_observations(options: ImpliedCorrection, ensemble: EnsembleForecast, cursor: BarCursor) -> None:
    """Compare each new observation with the current forecast, or the last close's if it precedes the open."""
    has_close = options.at_close.time == get_session(cursor, -1).close
    for source in range(_SOURCE_COUNT):
        observation = options.observations[source]
        if observation.volatility == 0 or observation.is_compared:
            continue
        is_before_open = has_close and observation.as_of <= get_session(cursor, 0).open
        if not is_before_open and options.current.time != cursor.time:
            capture_forecast(options.current, ensemble, cursor)
        forecast = options.at_close if is_before_open else options.current
        _compare_observation(observation, source, forecast)
        if source == ImpliedSource.ATM_30D:
            variance = forecast.annual_variances[Tenor.MONTH] * forecast.month_correction
            options.snapshot.premium = options.snapshot.iv_30d**2 - variance


@kernel
def _write_tenor_inputs(
    options: ImpliedCorrection, ensemble: EnsembleForecast, days_per_year: int, inputs: np.ndarray
) -> None:
    """Write weighted means over the observations, scaled by the largest staleness weight."""
    scale = short_sum = long_sum = short_total = long_total = return_sum = baseline_sum = volatility_sum = 0.0
    for source in range(_SOURCE_COUNT):
        observation = options.observations[source]
        short_weight = _SHORT_TENOR_WEIGHTS[source % _TENOR_COUNT] * observation.staleness_weight
        long_weight = _LONG_TENOR_WEIGHTS[source % _TENOR_COUNT] * observation.staleness_weight
        if short_weight > 0:
            scale = max(scale, observation.staleness_weight)
            short_total += short_weight
            long_total += long_weight
            short_sum += short_weight * observation.log_ratio
            long_sum += long_weight * observation.log_ratio
            return_sum += short_weight * observation.cumulative_return
            baseline_sum += short_weight * observation.log_baseline_rate
            volatility_sum += short_weight * observation.volatility
    if scale == 0:
        return
    rates, features, share = ensemble.forecasts.rate, ensemble.context.features, scale / short_total
    inputs[OptionsInput.CONSTANT] = scale
    inputs[OptionsInput.SHORT_TENOR] = short_sum * share
    inputs[OptionsInput.LONG_TENOR] = long_sum * scale / long_total
    log_return = ensemble.cumulative_return * short_total - return_sum
    inputs[OptionsInput.RETURN_SINCE_QUOTE] = scale * log_return * sqrt(days_per_year) / volatility_sum
    inputs[OptionsInput.BASELINE_SINCE_QUOTE] = scale * features.log_baseline_rate - baseline_sum * share
    inputs[OptionsInput.FORECAST_SLOPE] = scale * log(rates[Horizon.WEEK] / rates[Horizon.DAY])


@kernel
def _write_index_change(options: ImpliedCorrection, bars_per_day: int, inputs: np.ndarray) -> None:
    """Write the deviation of an intraday index's log variance from its one-day EWMA."""
    observations, index_mean = options.observations, options.index_mean
    has_30_days = observations[ImpliedSource.INDEX_30D].staleness_weight > 0
    source = ImpliedSource.INDEX_30D if has_30_days else ImpliedSource.INDEX_9D
    observation = observations[source]
    if observation.staleness_weight == 0 or observation.interval_days > _MAX_INTRADAY_INTERVAL_DAYS:
        index_mean.source = 0
        return
    log_variance = 2 * log(observation.volatility)
    if index_mean.source != source:
        index_mean.source, index_mean.log_variance = source, log_variance
    inputs[OptionsInput.INDEX_CHANGE] = 4 * observation.staleness_weight * (log_variance - index_mean.log_variance)
    index_mean.log_variance += (log_variance - index_mean.log_variance) / bars_per_day


@kernel
def _write_one_day_inputs(options: ImpliedCorrection, context: ModelContext, inputs: np.ndarray) -> None:
    """Write the one-day inputs. This tenor rolls from today to tomorrow, and may price an announcement."""
    observations = options.observations
    index, at_the_money = observations[ImpliedSource.INDEX_1D], observations[ImpliedSource.ATM_1D]
    observation = index if index.staleness_weight >= at_the_money.staleness_weight else at_the_money
    weight, day = observation.staleness_weight, context.forward_schedule.horizons[Horizon.DAY]
    if weight == 0:
        return
    log_ratio = weight * observation.log_ratio
    inputs[OptionsInput.ONE_DAY] = log_ratio
    inputs[OptionsInput.ONE_DAY_BY_EVENT_SHARE] = 2 * log_ratio * day.event / (day.event + day.ex_event)
    inputs[OptionsInput.SHORT_TENOR_WITH_ONE_DAY] = weight * inputs[OptionsInput.SHORT_TENOR]
    inputs[OptionsInput.TIME_WITH_ONE_DAY] = weight * (2 * context.time_of_day - 1)


@kernel
def write_implied(options: ImpliedCorrection, record: ForecastRow) -> None:
    """Write the implied volatilities and indexes to `record`, with NaN for those that are missing."""
    applied, observations = options.snapshot, options.observations
    if applied.as_of == 0:
        record.iv_10d = record.iv_30d = record.iv_60d = record.iv_90d = record.iv_age = nan
        record.variance_risk_premium = nan
    else:
        record.iv_10d, record.iv_30d = applied.iv_10d, applied.iv_30d
        record.iv_60d, record.iv_90d = applied.iv_60d, applied.iv_90d
        record.iv_age, record.variance_risk_premium = (record.time - applied.as_of) / SECOND, applied.premium
    record.iv_1d, record.iv_1d_age = _get_quote(observations[ImpliedSource.ATM_1D], record.time)
    record.index_1d, record.index_1d_age = _get_quote(observations[ImpliedSource.INDEX_1D], record.time)
    record.index_9d, record.index_9d_age = _get_quote(observations[ImpliedSource.INDEX_9D], record.time)
    record.index_30d, record.index_30d_age = _get_quote(observations[ImpliedSource.INDEX_30D], record.time)
    record.index_3m, record.index_3m_age = _get_quote(observations[ImpliedSource.INDEX_3M], record.time)


@kernel
def _get_quote(observation: ImpliedObservation, time: int) -> tuple[float, float]:
    """Return the volatility of `observation` and its age in seconds at `time`, or NaN for both if there is none."""
    return (observation.volatility, (time - observation.as_of) / SECOND) if observation.volatility else (nan, nan)
