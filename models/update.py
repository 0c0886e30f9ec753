"""The update of a forecaster by one bar, and by the start and the end of a day.

`observe_bar_return` adds the return to the running state. `update_forecasts` then learns from each horizon
that ends at the bar, forecasts anew, and stores some of the forecasts as training samples.
"""

from math import exp, isnan, nan, sqrt

from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import clamp, copy_record, kernel, noinline_kernel
from ..stream.jit.record import Array
from ..stream.schema.event_batch import EventRow
from ..stream.times import DAY
from .corrections.implied import age_implied_observations, capture_forecast
from .ensemble.attribution import update_attribution
from .ensemble.samples import (
    NO_INDEX,
    CumulativeVariance,
    PendingSample,
    compute_sample_spacing,
    compute_targets,
    dequeue_sample,
    enqueue_sample,
    has_matured_sample,
)
from .ensemble.weights import MODEL_COUNT, learn_weights, update_losses
from .features.daily_warm_up import add_daily_bar
from .features.rolling import (
    add_ex_event_variance,
    add_overnight_variance,
    add_rate,
    add_return,
    estimate_bar_rate,
    reset_daily_mean,
    update_sparse_scale,
)
from .forecast import forecast_horizons
from .forecasters.learner import store_learner_inputs, update_learner
from .forecasters.registry import (
    dispatch_learn_sample,
    dispatch_observe_bar,
    dispatch_observe_day,
    dispatch_store_inputs,
)
from .horizons import FORECAST_HORIZON_COUNT, Horizon, HorizonForecasts
from .numerics.simd import load_vector, store_vector
from .observations import BarReturn
from .risk.jumps import compute_jump_threshold
from .risk.tails import count_exception, learn_interval, recalibrate_risk, set_exception_thresholds
from .risk.volatility_cone import add_closing_forecast
from .seasonality.announcements import (
    accumulate_bar,
    accumulate_overnight,
    learn_multipliers,
    place_announcements,
    store_reference_rates,
    sum_overnight_events,
)
from .seasonality.intraday import (
    PRIOR_OVERNIGHT_RATIO,
    initialize_seasonality,
    learn_bar_weight,
    learn_overnight_ratio,
    refresh_seasonality,
    sum_seasonal_weights,
)
from .seasonality.multipliers import PeriodObservation
from .seasonality.schedule import BuiltInAnnouncement
from .seasonality.variance_time import (
    BarCursor,
    get_regular_overnight,
    get_session,
    measure_bars,
    measure_horizons,
    plan_sessions,
)
from .seasonality.weekly import get_weekday_weight, learn_weekday_weight, sum_weekday_weights, trades_every_day
from .state import Forecaster, TradingDay, get_ensemble_forecast, get_variance_clock

# Seasonality describes squared returns, whose intraday pattern differs slightly from that of ranges.
_SEASONALITY_RANGE_WEIGHT = 0.6
# A later first price includes too much trading to be a sample of overnight variance.
_MAX_OPENING_BAR_INDEX = 2
_MIN_DAY_SHARE = 0.4
_MIN_OVERNIGHT_DURATION = DAY // 6
_JUMP_WARM_UP_BARS = 40
# Log returns are clamped to this, since a larger value would not improve any forecast.
_MAX_LOG_RETURN = 1.0
# The features of a symbol's first bars are too noisy to train on.
_SAMPLE_WARM_UP_BARS = 40


@kernel
def observe_daily_bar(forecaster: Forecaster, bar: EventRow, session: SessionRow, previous_close: int) -> None:
    """Learn from a daily bar that precedes the symbol's first intraday bar."""
    context, daily = forecaster.context, forecaster.daily_warm_up
    rate = add_daily_bar(daily, context.features, forecaster.seasonality, bar, session, previous_close)
    if rate != 0:
        context.day_rate = rate
        dispatch_observe_day(forecaster.members, context)


@noinline_kernel
def start_day(forecaster: Forecaster, sessions: Array[SessionRow], session_index: int) -> None:
    """Reset the daily state for `sessions[session_index]`, and store the forecasts at its open."""
    session, day, forecasts = sessions[session_index], forecaster.day, forecaster.forecasts
    if day.open_time == 0:
        closes_overnight = sessions[session_index + 1].open - session.close > _MIN_OVERNIGHT_DURATION
        initialize_seasonality(forecaster.seasonality, session.usual_bars, closes_overnight)
        recalibrate_risk(forecaster.risk)
    day.open_time, day.bars_per_day = session.open, session.usual_bars
    day.date, day.learns_weekday = session.date, trades_every_day(session)
    day.weekday_weight = get_weekday_weight(forecaster.seasonality.weekly, session.date)
    day.has_ended, day.last_bar_index = 0, -1
    day.previous_total_variance = day.total_variance
    day.total_variance = day.ex_event_variance = day.variance_time = 0.0
    correction, features = forecasts.correction[Horizon.DAY] or 1.0, forecaster.context.features
    day.rate_at_open = correction * forecasts.combined[Horizon.DAY] * features.baseline_rate
    day.event_rate_at_open = correction * forecasts.event_rate[Horizon.DAY]
    day.expected_overnight_variance = forecasts.overnight
    day.jump_threshold = compute_jump_threshold(session.usual_bars)
    reset_daily_mean(features)
    copy_record(forecaster.attribution.at_close, forecaster.attribution.current)
    forecaster.attribution.overnight_change, forecaster.announcements.schedule.is_planned = 0.0, 0


@noinline_kernel
def plan_forward_schedule(
    forecaster: Forecaster, built_in: Array[BuiltInAnnouncement], sessions: Array[SessionRow], session_index: int
) -> None:
    place_announcements(forecaster.announcements, built_in, sessions, session_index)
    plan_sessions(get_variance_clock(forecaster), sessions, session_index)


@noinline_kernel
def _end_day(forecaster: Forecaster) -> None:
    day = forecaster.day
    day.has_ended = 1
    forecaster.context.forward_schedule.revision += 1
    if day.variance_time >= _MIN_DAY_SHARE * day.bars_per_day * day.weekday_weight and day.ex_event_variance > 0:
        forecaster.context.day_rate = day.ex_event_variance / day.variance_time
        dispatch_observe_day(forecaster.members, forecaster.context)
        forecaster.seasonality.day_count += 1
        if day.learns_weekday:
            rate = forecaster.context.day_rate * day.weekday_weight
            learn_weekday_weight(forecaster.seasonality.weekly, day.date, rate)
    learn_multipliers(forecaster.announcements)
    refresh_seasonality(forecaster.seasonality, day.bars_per_day)
    count_exception(forecaster.risk.exceptions, forecaster.cumulative_return, forecaster.discontinuity_count)
    recalibrate_risk(forecaster.risk)


@noinline_kernel
def _store_closing_forecast(forecaster: Forecaster) -> None:
    """Store the VaR thresholds and the volatility cone sample of the session that just ended."""
    set_exception_thresholds(forecaster.risk, forecaster.cumulative_return, forecaster.discontinuity_count)
    add_closing_forecast(forecaster.cone, forecaster.forecasts)


@kernel
def end_incomplete_day(forecaster: Forecaster) -> None:
    """End the current day if its last bar never arrived."""
    if forecaster.day.open_time != 0 and not forecaster.day.has_ended:
        _end_day(forecaster)
        _store_closing_forecast(forecaster)


@kernel
def observe_bar_return(forecaster: Forecaster, bar: BarReturn, skipped_day_count: int) -> bool:
    """Add `bar`, which follows `skipped_day_count` unobserved sessions. Return whether it is a jump."""
    day, features, forecasts = forecaster.day, forecaster.context.features, forecaster.forecasts
    is_first = day.last_bar_index < 0
    # A price that has been stale since an earlier day catches up in one return of unknown duration.
    is_catch_up = (is_first and not bar.is_first_of_session) or (skipped_day_count > 0 and bar.is_contiguous)
    is_contiguous = bar.is_contiguous and not is_catch_up
    first_bar = bar.bar_index + 1 if is_catch_up else bar.first_bar_index
    if is_contiguous and not is_first:
        first_bar = day.last_bar_index + 1
    if skipped_day_count:
        age_implied_observations(forecaster.options, skipped_day_count)
    if features.bar_count > _JUMP_WARM_UP_BARS:
        rate, event_rate = forecasts.rate[Horizon.DAY], forecasts.event_rate[Horizon.DAY]
        store_reference_rates(forecaster.announcements, day.last_bar_index + 1, rate, event_rate)
    _add_unobserved_time(forecaster, first_bar, is_contiguous, skipped_day_count)
    overnight_return = bar.overnight_return if is_contiguous and is_first else 0.0
    log_return = bar.log_return if first_bar <= bar.bar_index else 0.0
    forecaster.cumulative_return += overnight_return + log_return
    overnight_return = bar.filtered_overnight_return if is_contiguous and is_first else 0.0
    log_return = bar.filtered_return if first_bar <= bar.bar_index else 0.0
    overnight_return, log_return = (
        clamp(overnight_return, -_MAX_LOG_RETURN, _MAX_LOG_RETURN),
        clamp(log_return, -_MAX_LOG_RETURN, _MAX_LOG_RETURN),
    )
    weekday_scale = 1 / day.weekday_weight
    if features.baseline_rate > 0:
        standard_deviation = sqrt(features.baseline_rate * (1 + forecaster.seasonality.overnight_ratio))
        adjusted_return = (overnight_return + log_return) * sqrt(weekday_scale)
        add_return(features, adjusted_return, standard_deviation, day.bars_per_day)
    previous_ex_event = forecaster.total_variance.ex_event
    if is_contiguous and is_first:
        _observe_overnight(forecaster, overnight_return**2, first_bar)
        forecaster.attribution.overnight_share = (
            overnight_return**2 / (overnight_return**2 + log_return**2) if overnight_return else 0.0
        )
    day.last_bar_index = bar.bar_index
    # The oscillation filter can shrink a return after its adjustment was computed.
    realized = max(log_return**2 + bar.variance_adjustment, 0.0)
    is_jump = first_bar <= bar.bar_index and _observe_trading(forecaster, bar, realized, first_bar)
    ex_event_variance = forecaster.total_variance.ex_event - previous_ex_event
    add_ex_event_variance(features, ex_event_variance * weekday_scale, day.bars_per_day)
    return is_jump


@kernel
def _add_unobserved_time(forecaster: Forecaster, first_bar: int, is_contiguous: int, skipped_day_count: int) -> None:
    """Add the variance time between the last observed bar and `first_bar` to the unobserved totals."""
    day, clock = forecaster.day, get_variance_clock(forecaster)
    trading = overnight = 0.0
    if first_bar > day.last_bar_index + 1:
        trading = measure_bars(clock, 0, day.last_bar_index + 1, first_bar).ex_event
    if day.last_bar_index < 0:
        skipped_weight = sum_weekday_weights(clock.seasonality.weekly, day.date - skipped_day_count, day.date)
        trading += clock.schedule.to_close.ex_event + skipped_weight * day.bars_per_day
        overnight = (skipped_day_count + clock.schedule.last_overnight_weight) * get_regular_overnight(clock)
    forecaster.intraday_variance.unobserved_time += trading
    if not is_contiguous:
        forecaster.total_variance.unobserved_time += trading + overnight
        forecaster.discontinuity_count += 1


@kernel
def _compute_ex_event_share(forecasts: HorizonForecasts, horizon: Horizon, ex_event: float, event: float) -> float:
    """Return the share of a period's forecast variance that is not due to announcements."""
    if event == 0 or forecasts.rate[horizon] == 0:
        return 1.0
    return ex_event / (ex_event + event * forecasts.event_rate[horizon] / forecasts.rate[horizon])


@kernel
def _add_cumulative(cumulative: CumulativeVariance, realized: float, share: float) -> None:
    cumulative.realized += realized
    cumulative.ex_event += realized * share


@kernel
def _add_to_day(day: TradingDay, realized: float, share: float, variance_time: float) -> None:
    day.total_variance += realized
    day.ex_event_variance += realized * share
    day.variance_time += variance_time


@kernel
def _observe_overnight(forecaster: Forecaster, realized: float, first_bar: int) -> None:
    """Add the squared overnight return `realized` to the totals, the features and the overnight ratio."""
    day, features, clock = forecaster.day, forecaster.context.features, get_variance_clock(forecaster)
    weight, regular = clock.schedule.last_overnight_weight, get_regular_overnight(clock)
    ex_event, event = weight * regular, regular * sum_overnight_events(clock.announcements, 0)[0]
    share = _compute_ex_event_share(forecaster.forecasts, Horizon.DAY, ex_event, event)
    _add_cumulative(forecaster.total_variance, realized, share)
    _add_to_day(day, realized, share, ex_event)
    if weight > 0 and features.baseline_rate > 0 and first_bar <= _MAX_OPENING_BAR_INDEX:
        accumulate_overnight(clock.announcements, PeriodObservation(realized, regular, ex_event, event))
        square = realized * share / (weight * day.bars_per_day)
        ratio = square / features.baseline_rate
        expected_ratio = max(clock.seasonality.overnight_ratio, PRIOR_OVERNIGHT_RATIO)
        add_overnight_variance(features, square, expected_ratio * features.baseline_rate)
        learn_overnight_ratio(clock.seasonality, ratio)


@kernel
def _observe_trading(forecaster: Forecaster, bar: BarReturn, realized: float, first_bar: int) -> bool:
    """Add the squared return `realized` from `first_bar` to `bar`, and return whether it is a jump."""
    day, features, forecasts = forecaster.day, forecaster.context.features, forecaster.forecasts
    ex_event, event, _ = measure_bars(get_variance_clock(forecaster), 0, first_bar, bar.bar_index + 1)
    share = _compute_ex_event_share(forecasts, Horizon.BAR, ex_event, event)
    _add_cumulative(forecaster.intraday_variance, realized, share)
    _add_cumulative(forecaster.total_variance, realized, share)
    _add_to_day(day, realized, share, ex_event)

    rate_scale, is_single_bar = share / ex_event, first_bar == bar.bar_index
    square = realized * rate_scale
    correction = forecasts.correction[Horizon.BAR] or 1.0
    expected = correction * forecasts.combined[Horizon.BAR] * features.baseline_rate
    is_jump = features.bar_count >= _JUMP_WARM_UP_BARS and square > day.jump_threshold**2 * expected
    squared_range = min(bar.log_range, _MAX_LOG_RETURN) ** 2 * rate_scale if is_single_bar else nan
    scale = update_sparse_scale(features, square, bar.bar_index + 1 - first_bar, day.bars_per_day)
    square = forecaster.context.squared_return = scale * square
    rate = estimate_bar_rate(features, square, scale * squared_range, day.bars_per_day)
    if features.baseline_rate == 0 and rate == 0:
        return False
    if is_single_bar and features.baseline_rate > 0:
        blended_rate = _SEASONALITY_RANGE_WEIGHT * rate + (1 - _SEASONALITY_RANGE_WEIGHT) * square
        regular = sum_seasonal_weights(forecaster.seasonality, bar.bar_index, bar.bar_index + 1)
        period = PeriodObservation(blended_rate / rate_scale, regular, ex_event, event)
        accumulate_bar(forecaster.announcements, bar.bar_index, period)
        relative_variance = 2 * blended_rate * regular / (features.mean_half_day + features.baseline_rate)
        learn_bar_weight(forecaster.seasonality, bar.bar_index, relative_variance)
    add_rate(features, rate, square, not isnan(squared_range), day.bars_per_day)
    dispatch_observe_bar(forecaster.members, forecaster.context)
    return is_jump


@kernel
def update_forecasts(forecaster: Forecaster, cursor: BarCursor) -> None:
    """Learn and forecast at the end of a bar that `observe_bar_return` has added."""
    _learn_matured_samples(forecaster, cursor.time)
    is_close = cursor.time == get_session(cursor, 0).close
    if is_close:
        _end_day(forecaster)
    measure_horizons(get_variance_clock(forecaster), cursor)
    forecast_horizons(forecaster, cursor)
    _store_samples(forecaster)
    update_attribution(forecaster.attribution, forecaster.forecasts, forecaster.context.forward_schedule)
    if is_close:
        _store_closing_forecast(forecaster)
        capture_forecast(forecaster.options.at_close, get_ensemble_forecast(forecaster), cursor)


@kernel
def _get_cumulative_realized_variance(forecaster: Forecaster, horizon: int) -> CumulativeVariance:
    return forecaster.intraday_variance if horizon < Horizon.DAY else forecaster.total_variance


@kernel
def _store_samples(forecaster: Forecaster) -> None:
    context, sample = forecaster.context, forecaster.context.sample
    for horizon in range(FORECAST_HORIZON_COUNT if context.features.bar_count > _SAMPLE_WARM_UP_BARS else 0):
        state = forecaster.horizons[horizon]
        sample.horizon = horizon
        sample.index = enqueue_sample(state.pending, context.forward_schedule.horizons[horizon])
        if sample.index != NO_INDEX:
            _write_sample(state.samples[sample.index], forecaster, horizon)
            dispatch_store_inputs(forecaster.members, context)
            if forecaster.options.is_active:
                store_learner_inputs(forecaster.options.learner, sample)
            if forecaster.signals.is_active:
                store_learner_inputs(forecaster.signals.learner, sample)


@kernel
def _write_sample(pending: PendingSample, forecaster: Forecaster, horizon: int) -> None:
    context, forecasts = forecaster.context, forecaster.forecasts
    period = context.forward_schedule.horizons[horizon]
    copy_record(pending.cumulative, _get_cumulative_realized_variance(forecaster, horizon))
    pending.variance_time, pending.baseline_rate = period.ex_event, context.baseline_rate
    pending.combined = forecasts.combined[horizon]
    event_variance = forecasts.event_rate[horizon] * period.event
    pending.event_ratio = event_variance / (forecasts.rate[horizon] * period.ex_event)
    pending.implied_log_correction = forecasts.implied_log_correction[horizon]
    pending.signal_log_correction = forecasts.signal_log_correction[horizon]
    pending.had_signals = forecaster.signals.is_active
    for model_index in range(MODEL_COUNT):
        pending.relative_forecasts[model_index] = context.relative_forecasts[model_index, horizon]


@kernel
def _learn_matured_samples(forecaster: Forecaster, time: int) -> None:
    sample = forecaster.context.sample
    for horizon in range(FORECAST_HORIZON_COUNT):
        state = forecaster.horizons[horizon]
        while has_matured_sample(state.pending, time):
            sample.horizon, sample.index = horizon, dequeue_sample(state.pending)
            pending = state.samples[sample.index]
            sample.target, total_target = compute_targets(
                pending, _get_cumulative_realized_variance(forecaster, horizon)
            )
            if not isnan(total_target):
                store_vector(load_vector(pending.relative_forecasts), sample.relative_forecasts)
                learn_weights(state.ensemble, horizon, pending.relative_forecasts, sample.target)
                dispatch_learn_sample(forecaster.members, forecaster.context)
                _learn_corrections(forecaster, pending, total_target / (1.0 + pending.event_ratio))


@noinline_kernel
def _learn_corrections(forecaster: Forecaster, pending: PendingSample, target: float) -> None:
    """Train the corrections on `target`, which includes announcements: options and signals may predict them."""
    sample = forecaster.context.sample
    if pending.implied_log_correction != 0:
        sample.target = target / pending.combined
        update_learner(forecaster.options.learner, sample)
        target *= exp(-pending.implied_log_correction)
    if pending.had_signals:
        sample.target = target / pending.combined
        update_learner(forecaster.signals.learner, sample)
        target *= exp(-pending.signal_log_correction)
    if sample.horizon == Horizon.DAY:
        bars_per_day = forecaster.day.bars_per_day
        update_losses(forecaster.losses, pending.relative_forecasts, pending.combined, target)
        learn_interval(
            forecaster.risk.interval, target / pending.combined, compute_sample_spacing(bars_per_day) / bars_per_day
        )
