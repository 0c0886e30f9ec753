"""Value at risk, expected shortfall and the prediction interval of realized variance, calibrated online."""

from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np

from ...stream.calendar.sessions import SessionRow
from ...stream.jit.compiled import clamp, kernel
from ...stream.jit.record import Record, array
from ...stream.schema.forecast import EXCEPTION_DAYS
from ...stream.schema.forecast_batch import ForecastRow
from ...stream.times import BARS_PER_HOUR
from ..ensemble.samples import (
    MAX_PENDING_SAMPLES,
    NO_INDEX,
    PendingQueue,
    SamplePeriod,
    compute_sample_spacing,
    dequeue_sample,
    enqueue_sample,
    has_matured_sample,
)
from ..numerics.histogram import (
    LOWER_TAIL,
    UPPER_TAIL,
    Histogram,
    add_value,
    compute_bin_centers,
    compute_tail,
    decay_histogram,
    initialize_histogram,
)
from ..numerics.simd import pack_vector, unpack_vector, vector_exp
from ..seasonality.variance_time import HorizonVarianceTime

_MAX_Z_SCORE, _MAX_LOG_RATIO = 12.0, 4.8
_ONE_DAY_WINDOW, _TEN_DAY_WINDOW, _INTERVAL_WINDOW = 1500.0, 4000.0, 250.0
# The tails to the close move slowly, and recomputing them daily would add measurably to the mean time of a bar.
_TO_CLOSE_WINDOW, _TO_CLOSE_REFRESH_DAYS = 750.0, 10
# Between these numbers of remaining bars, the VaR to the close moves linearly from `session` to `last_hour`.
_BLEND_START_BARS, _BLEND_STOP_BARS = 24, 6
_INTERVAL_TAIL_PROBABILITY = 0.1
# A steady trend could move a quantile past zero. This floor keeps the VaR a loss.
_MIN_TAIL_SCORE = 1.0
_MIN_RATIO = 1e-6


class PathPoint(NamedTuple):
    """A point on the cumulative return path. A return is known only between equal `discontinuity_count`s."""

    time: int
    cumulative_return: float
    discontinuity_count: int


class TailQuantiles(Record):
    """The magnitudes of the quantiles and the expected shortfall in one tail of standardised log returns."""

    quantile_99: float
    quantile_975: float
    shortfall_975: float


class ReturnDistribution(Record):
    """The distribution of standardised returns over one horizon, and the samples that await their return."""

    scores: Histogram
    lower_tail: TailQuantiles
    upper_tail: TailQuantiles
    standard_deviation: float
    pending: PendingQueue
    start_returns: np.ndarray = array(float, MAX_PENDING_SAMPLES)
    standard_deviations: np.ndarray = array(float, MAX_PENDING_SAMPLES)
    discontinuity_counts: np.ndarray = array(int, MAX_PENDING_SAMPLES)


class PredictionInterval(Record):
    """The distribution of log(realized / forecast) one-day variance, and the ratio's 10% and 90% quantiles."""

    log_ratios: Histogram
    low: float
    high: float


class ExceptionCounter(Record):
    """The 99% VaR exceptions of the last `EXCEPTION_DAYS` days. `sides` is a ring buffer of the tail exceeded."""

    day_count: int
    long_count: int
    short_count: int
    cumulative_return: float
    discontinuity_count: int
    lower_threshold: float
    upper_threshold: float
    sides: np.ndarray = array(np.int8, EXCEPTION_DAYS + 6)


class RiskState(Record):
    """The state of one symbol's risk measures.

    `last_hour` holds the returns to the close from a session's last hour, and `session` those from its earlier bars.
    """

    one_day: ReturnDistribution
    ten_days: ReturnDistribution
    session: ReturnDistribution
    last_hour: ReturnDistribution
    days_until_refresh: int
    interval: PredictionInterval
    exceptions: ExceptionCounter


def _compute_skewed_t(
    values: np.ndarray, mode: float, left: float, right: float, degrees_of_freedom: float
) -> np.ndarray:
    """Return an unnormalised Student t density with the scales `left` and `right` on either side of `mode`."""
    scores = (values - mode) / np.where(values < mode, left, right)
    return (1 + scores**2 / degrees_of_freedom) ** (-(degrees_of_freedom + 1) / 2)


def initialize_risk(risk: RiskState) -> None:
    """Set priors typical of an equity index: fat tails and negative skew."""
    scores, log_ratios = compute_bin_centers(_MAX_Z_SCORE), compute_bin_centers(_MAX_LOG_RATIO)
    one_day = _compute_skewed_t(scores, mode=0.15, left=0.93, right=0.77, degrees_of_freedom=7)
    ten_days = _compute_skewed_t(scores, mode=0.42, left=1.17, right=0.62, degrees_of_freedom=7)
    session = _compute_skewed_t(scores, mode=0.1, left=0.96, right=0.76, degrees_of_freedom=7)
    last_hour = _compute_skewed_t(scores, mode=0.0, left=0.88, right=0.85, degrees_of_freedom=7)
    ratio_density = _compute_skewed_t(log_ratios, mode=-0.3, left=0.42, right=0.52, degrees_of_freedom=7)
    initialize_histogram(risk.one_day.scores, _MAX_Z_SCORE, one_day, 250)
    initialize_histogram(risk.ten_days.scores, _MAX_Z_SCORE, ten_days, 1000)
    initialize_histogram(risk.session.scores, _MAX_Z_SCORE, session, 100)
    initialize_histogram(risk.last_hour.scores, _MAX_Z_SCORE, last_hour, 100)
    initialize_histogram(risk.interval.log_ratios, _MAX_LOG_RATIO, ratio_density, 30)


@kernel
def _learn_returns(distribution: ReturnDistribution, bar_count: int, point: PathPoint, bars_per_day: int) -> None:
    """Learn from the returns that end at `point`. The samples of `bars_per_day` bars have a total mass of 1."""
    while has_matured_sample(distribution.pending, point.time):
        index = dequeue_sample(distribution.pending)
        if distribution.discontinuity_counts[index] == point.discontinuity_count:
            log_return = point.cumulative_return - distribution.start_returns[index]
            score = log_return / distribution.standard_deviations[index]
            add_value(distribution.scores, score, compute_sample_spacing(bar_count) / bars_per_day)


@kernel
def track_returns(
    distribution: ReturnDistribution,
    period: HorizonVarianceTime | SamplePeriod,
    variance: float,
    point: PathPoint,
    bars_per_day: int,
) -> None:
    """Learn from the returns that end at `point`, and store the `variance` forecast that starts there."""
    _learn_returns(distribution, period.bar_count, point, bars_per_day)
    distribution.standard_deviation = sqrt(variance)
    index = enqueue_sample(distribution.pending, period)
    if index != NO_INDEX:
        distribution.start_returns[index] = point.cumulative_return
        distribution.standard_deviations[index] = distribution.standard_deviation
        distribution.discontinuity_counts[index] = point.discontinuity_count


@kernel
def track_returns_to_close(
    risk: RiskState, session: SessionRow, remaining_bars: int, variance: float, point: PathPoint
) -> None:
    """Store the forecast `variance` of the `remaining_bars` of `session`, or at its close learn from those stored."""
    if remaining_bars == 0:
        _learn_returns(risk.session, session.usual_bars, point, session.usual_bars)
        _learn_returns(risk.last_hour, BARS_PER_HOUR, point, BARS_PER_HOUR)
    elif remaining_bars > BARS_PER_HOUR:
        track_returns(
            risk.session, SamplePeriod(session.usual_bars, session.close), variance, point, session.usual_bars
        )
    else:
        track_returns(risk.last_hour, SamplePeriod(BARS_PER_HOUR, session.close), variance, point, BARS_PER_HOUR)


@kernel
def learn_interval(interval: PredictionInterval, realized_ratio: float, days: float) -> None:
    add_value(interval.log_ratios, log(max(realized_ratio, _MIN_RATIO)), days)


@kernel
def recalibrate_risk(risk: RiskState) -> None:
    """Decay the histograms by one day, and recompute their quantiles."""
    _recalibrate_tails(risk.one_day, _ONE_DAY_WINDOW)
    _recalibrate_tails(risk.ten_days, _TEN_DAY_WINDOW)
    risk.days_until_refresh -= 1
    if risk.days_until_refresh <= 0:
        risk.days_until_refresh = _TO_CLOSE_REFRESH_DAYS
        _recalibrate_tails(risk.session, _TO_CLOSE_WINDOW / _TO_CLOSE_REFRESH_DAYS)
        _recalibrate_tails(risk.last_hour, _TO_CLOSE_WINDOW / _TO_CLOSE_REFRESH_DAYS)
    interval = risk.interval
    decay_histogram(interval.log_ratios, _INTERVAL_WINDOW)
    interval.low = exp(compute_tail(interval.log_ratios, LOWER_TAIL, _INTERVAL_TAIL_PROBABILITY)[0])
    interval.high = exp(compute_tail(interval.log_ratios, UPPER_TAIL, _INTERVAL_TAIL_PROBABILITY)[0])


@kernel
def _recalibrate_tails(distribution: ReturnDistribution, memory_days: float) -> None:
    decay_histogram(distribution.scores, memory_days)
    for sign in (LOWER_TAIL, UPPER_TAIL):
        tail = distribution.lower_tail if sign == LOWER_TAIL else distribution.upper_tail
        quantile, mean = compute_tail(distribution.scores, sign, 0.025)
        tail.quantile_975 = max(sign * quantile, _MIN_TAIL_SCORE)
        tail.shortfall_975 = max(sign * mean, tail.quantile_975)
        tail.quantile_99 = max(sign * compute_tail(distribution.scores, sign, 0.01)[0], tail.quantile_975)


@kernel
def count_exception(exceptions: ExceptionCounter, cumulative_return: float, discontinuity_count: int) -> None:
    """Compare the close-to-close return with the VaR thresholds of the previous close."""
    if exceptions.lower_threshold == 0 or exceptions.discontinuity_count != discontinuity_count:
        return
    log_return = cumulative_return - exceptions.cumulative_return
    lower, upper = -exceptions.lower_threshold, exceptions.upper_threshold
    side = LOWER_TAIL if log_return < lower else UPPER_TAIL if log_return > upper else 0
    index = exceptions.day_count % EXCEPTION_DAYS
    exceptions.long_count += int(side == LOWER_TAIL) - int(exceptions.sides[index] == LOWER_TAIL)
    exceptions.short_count += int(side == UPPER_TAIL) - int(exceptions.sides[index] == UPPER_TAIL)
    exceptions.sides[index] = side
    exceptions.day_count += 1


@kernel
def set_exception_thresholds(risk: RiskState, cumulative_return: float, discontinuity_count: int) -> None:
    exceptions, distribution = risk.exceptions, risk.one_day
    exceptions.cumulative_return, exceptions.discontinuity_count = cumulative_return, discontinuity_count
    exceptions.lower_threshold = distribution.lower_tail.quantile_99 * distribution.standard_deviation
    exceptions.upper_threshold = distribution.upper_tail.quantile_99 * distribution.standard_deviation


@kernel
def _compute_losses(
    distribution: ReturnDistribution, lower_to_close: float, upper_to_close: float
) -> tuple[float, ...]:
    """Return 99% VaR, 97.5% VaR, 97.5% shortfall and 99% VaR to the close, as fractions: long, then short."""
    lower_tail = distribution.lower_tail
    upper_tail = distribution.upper_tail
    standard_deviation = distribution.standard_deviation
    log_returns = pack_vector(
        lower_tail.quantile_99 * standard_deviation,
        lower_tail.quantile_975 * standard_deviation,
        lower_tail.shortfall_975 * standard_deviation,
        lower_to_close,
        upper_tail.quantile_99 * standard_deviation,
        upper_tail.quantile_975 * standard_deviation,
        upper_tail.shortfall_975 * standard_deviation,
        upper_to_close,
    )
    signs = pack_vector(LOWER_TAIL, LOWER_TAIL, LOWER_TAIL, LOWER_TAIL, UPPER_TAIL, UPPER_TAIL, UPPER_TAIL, UPPER_TAIL)
    return unpack_vector((vector_exp(log_returns * signs) - 1.0) * signs)


@kernel
def _compute_quantiles_to_close(risk: RiskState, remaining_bars: int) -> tuple[float, float]:
    """Return the magnitudes of the 1% and 99% quantiles of the standardised return to the close."""
    early, late = risk.session, risk.last_hour
    # State from release 0.2.0 has no quantiles in `early` and `late` until its next close.
    if remaining_bars == 0 or early.lower_tail.quantile_99 == 0:
        return risk.one_day.lower_tail.quantile_99, risk.one_day.upper_tail.quantile_99
    weight = clamp((_BLEND_START_BARS - remaining_bars) * (1 / (_BLEND_START_BARS - _BLEND_STOP_BARS)), 0.0, 1.0)
    return (
        (1 - weight) * early.lower_tail.quantile_99 + weight * late.lower_tail.quantile_99,
        (1 - weight) * early.upper_tail.quantile_99 + weight * late.upper_tail.quantile_99,
    )


@kernel
def write_risk(risk: RiskState, remaining_bars: int, record: ForecastRow) -> None:
    to_close = sqrt(record.variance_to_close or record.variance_1d)
    lower, upper = _compute_quantiles_to_close(risk, remaining_bars)
    one_day = _compute_losses(risk.one_day, lower * to_close, upper * to_close)
    ten_days = _compute_losses(risk.ten_days, 0.0, 0.0)
    record.variance_10d = risk.ten_days.standard_deviation**2
    (
        record.value_at_risk_99_1d,
        record.value_at_risk_975_1d,
        record.shortfall_975_1d,
        record.value_at_risk_99_to_close,
        record.value_at_risk_99_1d_short,
        record.value_at_risk_975_1d_short,
        record.shortfall_975_1d_short,
        record.value_at_risk_99_to_close_short,
    ) = one_day
    (
        record.value_at_risk_99_10d,
        record.value_at_risk_975_10d,
        record.shortfall_975_10d,
        _,
        record.value_at_risk_99_10d_short,
        record.value_at_risk_975_10d_short,
        record.shortfall_975_10d_short,
        _,
    ) = ten_days
    record.variance_1d_low = record.variance_1d * risk.interval.low
    record.variance_1d_high = record.variance_1d * risk.interval.high
    record.exceptions_99_1d = risk.exceptions.long_count
    record.exceptions_99_1d_short = risk.exceptions.short_count
    record.exception_days = min(risk.exceptions.day_count, EXCEPTION_DAYS)
