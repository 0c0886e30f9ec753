"""The forecast of every horizon at one bar, and the record fields that report it."""

from collections.abc import Callable
from math import exp, nan, sqrt

import numpy as np

from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import clamp, inline_kernel, kernel
from ..stream.schema.forecast import MODELS
from ..stream.schema.forecast_batch import ForecastRow
from ..stream.schema.labels import LABEL_DTYPE
from ..stream.times import BARS_PER_HOUR
from .corrections.implied import age_implied_observations, write_implied, write_implied_inputs
from .corrections.signals import predict_signal_correction
from .ensemble.attribution import write_attribution
from .ensemble.weights import MODEL_COUNT, exclude_model
from .forecasters.learner import predict_log_relative
from .forecasters.registry import chain_kernels, dispatch_forecast_relative, dispatch_prepare_inputs
from .horizons import FORECAST_HORIZON_COUNT, HORIZON_DAYS, MAX_HORIZON_DAYS, Horizon, HorizonForecasts
from .numerics.simd import (
    insert_element,
    load_vector,
    multiply_add,
    pack_vector,
    store_vector,
    unpack_vector,
    vector_exp,
)
from .risk.tails import PathPoint, track_returns, track_returns_to_close, write_risk
from .risk.volatility_cone import compute_percentile_rank
from .seasonality.intraday import sum_seasonal_weights
from .seasonality.variance_time import (
    BarCursor,
    Period,
    compute_variance,
    get_session,
    interpolate_variance,
    measure_overnights,
    subtract_periods,
)
from .seasonality.weekly import get_weekday_weight
from .state import Forecaster, get_ensemble_forecast, get_variance_clock

# The annualised volatility of a typical index, which is forecast until the first nonzero return.
_DEFAULT_VOLATILITY = 0.16
_MAX_LOG_CORRECTION = 3.0
# The typical log of the mean baseline rate minus the mean of its log, over 150 days.
_LONG_RUN_LOG_BIAS = 0.2
# The one-day forecast is at least this share of the smaller of today's and yesterday's realized variance. The floor
# matters for a price locked at its limit, where only the overnight returns are nonzero.
_MIN_DAILY_PERSISTENCE = 0.25
_NO_LABEL = np.zeros(1, LABEL_DTYPE)
_DAILY_HORIZON_DAYS = tuple(HORIZON_DAYS[Horizon.DAY : Horizon.QUARTER + 1].tolist())


@kernel
def forecast_horizons(forecaster: Forecaster, cursor: BarCursor) -> None:
    """Forecast every horizon at `cursor`, and update the risk measures."""
    session = get_session(cursor, 0)
    _prepare_context(forecaster, session, cursor.bar_index)
    dispatch_prepare_inputs(forecaster.members, forecaster.context)
    dispatch_forecast_relative(forecaster.members, forecaster.context)
    _combine_base_models(forecaster)
    _compute_corrections(forecaster, cursor)
    _set_variances(forecaster)
    _forecast_close_and_overnight(forecaster, session, cursor.bar_index)
    _track_risk(forecaster, session, cursor)


@kernel
def _prepare_context(forecaster: Forecaster, session: SessionRow, bar_index: int) -> None:
    context, month = forecaster.context, forecaster.context.forward_schedule.horizons[Horizon.MONTH]
    annual_variance_time = month.ex_event / month.bar_count * session.usual_bars * session.days_a_year
    context.baseline_rate = context.features.baseline_rate or _DEFAULT_VOLATILITY**2 / annual_variance_time
    context.overnight_ratio, context.bars_per_day = forecaster.seasonality.overnight_ratio, session.usual_bars
    context.time_of_day, forecaster.members.diverged_mask = bar_index / session.bars, 0


@kernel
def _combine_base_models(forecaster: Forecaster) -> None:
    """Set the ensemble's rates. The event rate is the geometric mean of the forecast rate and the long-run rate."""
    context, forecasts, features = forecaster.context, forecaster.forecasts, forecaster.context.features
    for model_index in range(MODEL_COUNT if forecaster.members.diverged_mask else 0):
        if forecaster.members.diverged_mask >> model_index & 1:
            forecaster.reset_count += 1
            for horizon in range(FORECAST_HORIZON_COUNT):
                exclude_model(forecaster.horizons[horizon].ensemble, model_index)
    combined = load_vector(context.relative_forecasts, 0) * 0.0
    for model_index in range(MODEL_COUNT):
        weights = combined
        for horizon in range(FORECAST_HORIZON_COUNT):
            weights = insert_element(weights, horizon, forecaster.horizons[horizon].ensemble.weights[model_index])
        combined = multiply_add(weights, load_vector(context.relative_forecasts, model_index), combined)
    store_vector(combined, forecasts.combined)
    rates = combined * context.baseline_rate
    store_vector(rates, forecasts.rate)
    long_run_rate = exp(features.log_150_days + _LONG_RUN_LOG_BIAS) if features.baseline_rate else context.baseline_rate
    store_vector(sqrt(rates * long_run_rate), forecasts.event_rate)
    if context.forward_schedule.event_rate_ratios[Horizon.BAR] == 0:
        store_vector(load_vector(forecasts.event_rate) / rates, context.forward_schedule.event_rate_ratios)


@kernel
def _compute_corrections(forecaster: Forecaster, cursor: BarCursor) -> None:
    bars_per_day = get_session(cursor, 0).usual_bars
    forecasts, options, signals = forecaster.forecasts, forecaster.options, forecaster.signals
    implied_log = signal_log = load_vector(forecasts.combined) * 0.0
    if options.is_active:
        age_implied_observations(options, 1 / bars_per_day)
    if options.is_active:
        write_implied_inputs(options, get_ensemble_forecast(forecaster), cursor)
        implied_log = clamp(predict_log_relative(options.learner), -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
    if signals.is_active:
        signal_log = predict_signal_correction(signals, bars_per_day)
        signal_log = clamp(signal_log, -_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION)
    store_vector(implied_log, forecasts.implied_log_correction)
    store_vector(signal_log, forecasts.signal_log_correction)
    is_corrected = options.is_active or signals.is_active
    store_vector(vector_exp(implied_log + signal_log) if is_corrected else implied_log + 1.0, forecasts.correction)


@kernel
def _set_variances(forecaster: Forecaster) -> None:
    """Set the variance of each horizon, floored so that it never decreases with the horizon."""
    forecasts, day, floor = forecaster.forecasts, forecaster.day, 0.0
    for horizon in range(FORECAST_HORIZON_COUNT):
        period = forecaster.context.forward_schedule.horizons[horizon]
        if horizon == Horizon.DAY:
            next_weight = get_weekday_weight(forecaster.seasonality.weekly, day.date + 1)
            persistence = _MIN_DAILY_PERSISTENCE * min(next_weight / day.weekday_weight, 1.0)
            floor = max(floor, persistence * min(day.total_variance, day.previous_total_variance))
        forecasts.variance[horizon] = floor = max(_compute_corrected_variance(forecasts, horizon, period), floor)


@inline_kernel
def _compute_corrected_variance(forecasts: HorizonForecasts, horizon: int, period: Period) -> float:
    return forecasts.correction[horizon] * compute_variance(forecasts, horizon, period)


@kernel
def _forecast_close_and_overnight(forecaster: Forecaster, session: SessionRow, bar_index: int) -> None:
    """Set the variance to the close and overnight. Beyond the next hour, average the 1h and 1d rates."""
    forecasts, clock = forecaster.forecasts, get_variance_clock(forecaster)
    hour, day, remaining_bars = Horizon.HOUR.value, Horizon.DAY.value, session.bars - bar_index - 1
    if remaining_bars == 1:
        to_close = forecasts.variance[Horizon.BAR]
    elif remaining_bars <= BARS_PER_HOUR:
        to_close = _compute_corrected_variance(forecasts, hour, clock.schedule.to_close)
    else:
        remainder = subtract_periods(clock.schedule.to_close, clock.schedule.horizons[hour])
        variance_sum = _compute_corrected_variance(forecasts, hour, remainder) + _compute_corrected_variance(
            forecasts, day, remainder
        )
        to_close = _compute_corrected_variance(forecasts, hour, clock.schedule.horizons[hour]) + variance_sum / 2
    forecasts.to_close = min(to_close, forecasts.variance[day])
    forecasts.overnight = _compute_corrected_variance(forecasts, day, measure_overnights(clock, 1))


@kernel
def _track_risk(forecaster: Forecaster, session: SessionRow, cursor: BarCursor) -> None:
    """Update the return distributions, interpolating the 10-day variance between 5d and 22d."""
    forecasts, periods = forecaster.forecasts, forecaster.context.forward_schedule.horizons
    day, week, month = Horizon.DAY.value, Horizon.WEEK.value, Horizon.MONTH.value
    offset = compute_variance(forecasts, month, subtract_periods(periods[Horizon.TEN_DAYS], periods[week]))
    length = compute_variance(forecasts, month, subtract_periods(periods[month], periods[week]))
    ten_days = interpolate_variance(forecasts.variance[week], forecasts.variance[month], offset, length)
    point = PathPoint(cursor.time, forecaster.cumulative_return, forecaster.discontinuity_count)
    one_day = forecasts.variance[day] + forecaster.rounding_variance
    track_returns(forecaster.risk.one_day, periods[day], one_day, point, session.usual_bars)
    track_returns(forecaster.risk.ten_days, periods[Horizon.TEN_DAYS], ten_days, point, session.usual_bars)
    track_returns_to_close(forecaster.risk, session, session.bars - cursor.bar_index - 1, forecasts.to_close, point)


@kernel
def write_forecasts(forecaster: Forecaster, session: SessionRow, bar_index: int, record: ForecastRow) -> None:
    """Write the forecast fields of `record`. For a bar that the models skipped, repeat their last forecasts."""
    forecasts = forecaster.forecasts
    _write_horizons(forecasts, session, record)
    _write_today(forecaster, session, bar_index, record)
    _write_announcements(forecaster, record)
    _write_base_models(forecaster, record)
    write_risk(forecaster.risk, session.bars - bar_index - 1, record)
    write_implied(forecaster.options, record)
    write_attribution(forecaster.attribution, record)
    record.vol_1d_percentile = compute_percentile_rank(forecaster.cone, forecasts, Horizon.DAY)
    record.vol_22d_percentile = compute_percentile_rank(forecaster.cone, forecasts, Horizon.MONTH)
    record.variance_overnight = forecasts.overnight
    losses = forecaster.losses
    record.qlike_1d = losses.combined if losses.sample_count else nan
    record.outcome_ratio_1d = losses.realized_ratio or nan
    record.rbf_units = forecaster.members.rbf.daily.network.unit_count
    record.model_resets = forecaster.reset_count


@kernel
def _write_horizons(forecasts: HorizonForecasts, session: SessionRow, record: ForecastRow) -> None:
    variances, days_per_bar = load_vector(forecasts.variance), 1 / session.usual_bars
    (
        record.variance_5m,
        record.variance_1h,
        record.variance_1d,
        record.variance_5d,
        record.variance_22d,
        record.variance_63d,
    ) = unpack_vector(variances)
    volatilities = sqrt(
        variances * session.days_a_year / pack_vector(days_per_bar, BARS_PER_HOUR * days_per_bar, *_DAILY_HORIZON_DAYS)
    )
    record.vol_5m, record.vol_1h, record.vol_1d, record.vol_5d, record.vol_22d, record.vol_63d = unpack_vector(
        volatilities
    )
    if record.variance_63d == 0:
        # Restored state that has not forecast this horizon yet.
        record.variance_63d = record.vol_63d = nan


@kernel
def _write_today(forecaster: Forecaster, session: SessionRow, bar_index: int, record: ForecastRow) -> None:
    day, forecasts, context = forecaster.day, forecaster.forecasts, forecaster.context
    is_today = day.open_time == session.open
    record.variance_to_close = forecasts.to_close
    if not (is_today and day.last_bar_index == bar_index):
        rate = forecasts.combined[Horizon.DAY] * (context.features.baseline_rate or context.baseline_rate)
        remaining_time = sum_seasonal_weights(forecaster.seasonality, bar_index + 1, session.bars)
        remaining_time *= get_weekday_weight(forecaster.seasonality.weekly, session.date)
        record.variance_to_close = min(
            remaining_time * rate * (forecasts.correction[Horizon.DAY] or 1.0), record.variance_1d
        )
    elapsed = subtract_periods(context.forward_schedule.today, context.forward_schedule.to_close)
    expected = day.rate_at_open * elapsed.ex_event + day.event_rate_at_open * elapsed.event
    record.rv_today_expected = expected if is_today and expected > 0 else nan
    record.rv_today_total_expected = record.rv_today_expected + day.expected_overnight_variance


@kernel
def _write_announcements(forecaster: Forecaster, record: ForecastRow) -> None:
    announcements = forecaster.announcements
    forecasts = forecaster.forecasts
    horizons = forecaster.context.forward_schedule.horizons
    count = announcements.day_offsets[MAX_HORIZON_DAYS + 1]
    while announcements.next_index < count and announcements.placed[announcements.next_index].time < record.time:
        announcements.next_index += 1
    record.next_announcement, record.next_announcement_time = _NO_LABEL[0], 0
    if announcements.next_index < count:
        placed = announcements.placed[announcements.next_index]
        record.next_announcement = announcements.schedule.kinds[placed.kind].label
        record.next_announcement_time = placed.time
    day, ten_days = horizons[Horizon.DAY], horizons[Horizon.TEN_DAYS]
    record.announcement_share_1d = _compute_event_share(forecasts, Horizon.DAY, day, day.event)
    record.earnings_share_1d = _compute_event_share(forecasts, Horizon.DAY, day, day.earnings)
    record.earnings_share_10d = _compute_event_share(forecasts, Horizon.WEEK, ten_days, ten_days.earnings)


@kernel
def _compute_event_share(forecasts: HorizonForecasts, horizon: Horizon, period: Period, event: float) -> float:
    """Return the share of the variance of `period` that the event variance time `event` accounts for."""
    if event == 0:
        return 0.0
    return forecasts.event_rate[horizon] * event / compute_variance(forecasts, horizon.value, period)


def _create_column_writer(name: str) -> Callable[[Forecaster, ForecastRow], None]:
    """Return a kernel that writes the variance, weight and QLIKE columns of the base model `name`."""
    index = MODELS.index(name)
    variance, weight, qlike = (f"{name}_{column}_1d" for column in ("variance", "weight", "qlike"))

    @kernel
    def write_columns(forecaster: Forecaster, record: ForecastRow) -> None:
        scale = record.variance_1d / forecaster.forecasts.combined[Horizon.DAY]
        record[variance] = forecaster.context.relative_forecasts[index, Horizon.DAY.value] * scale
        record[weight] = forecaster.horizons[Horizon.DAY].ensemble.weights[index]
        record[qlike] = forecaster.losses.models[index] or nan

    return write_columns


_write_base_models = chain_kernels(_create_column_writer)
