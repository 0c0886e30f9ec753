"""Warm-up of the long-run statistics from daily bars that precede a symbol's first 5-minute bar."""

from math import isnan, log

from ...stream.calendar.sessions import SessionRow
from ...stream.jit.compiled import kernel, update_ewma
from ...stream.jit.record import Record
from ...stream.schema.event_batch import EventRow
from ..seasonality.intraday import Seasonality, compute_overnight_weight, learn_overnight_ratio
from ..seasonality.weekly import get_weekday_weight, learn_weekday_weight, trades_every_day
from .rolling import RollingFeatures, add_warm_up_day

# A day above this multiple of the baseline is skipped as a split or a bad price, unless its close confirms the move.
_MAX_VARIANCE_RATIO = 50.0
# The smallest close-to-close log return that can be a split: 2 for 1, less a day's move.
_MIN_SPLIT_RETURN = log(1.8)
# The close confirms a move if the squared close-to-close return is this share of the day's variance.
_MIN_CONFIRMING_SHARE = 0.25
_BASELINE_DAYS = 3.0


class DailyWarmUp(Record):
    """The last daily close, and an EWMA of the daily bars' variance rate."""

    day_count: int
    close_time: int
    close: float
    baseline_rate: float


@kernel
def add_daily_bar(
    daily: DailyWarmUp,
    features: RollingFeatures,
    seasonality: Seasonality,
    bar: EventRow,
    session: SessionRow,
    previous_close: int,
) -> float:
    """Learn from `bar`. Return its variance rate with the overnight return, or 0 if it is skipped."""
    bars_per_day = session.usual_bars
    is_consecutive = daily.close_time == previous_close and daily.close > 0
    open_price = bar.open if not isnan(bar.open) else daily.close if is_consecutive else bar.price
    weekday_weight = get_weekday_weight(seasonality.weekly, session.date)
    rate = _compute_garman_klass(bar, open_price) / (bars_per_day * weekday_weight)
    overnight_rate = log(open_price / daily.close) ** 2 / bars_per_day if is_consecutive else 0.0
    close_return = abs(log(bar.price / daily.close)) if is_consecutive else 0.0
    max_rate = max(rate, overnight_rate)
    is_confirmed = (
        close_return < _MIN_SPLIT_RETURN and close_return**2 / bars_per_day > _MIN_CONFIRMING_SHARE * max_rate
    )
    is_extreme = max_rate > _MAX_VARIANCE_RATIO * daily.baseline_rate * (1 + seasonality.overnight_ratio)
    daily.close_time, daily.close = session.close, bar.price
    if not rate > 0 or (daily.day_count and is_extreme and not is_confirmed):
        return 0.0
    if trades_every_day(session):
        learn_weekday_weight(seasonality.weekly, session.date, rate * weekday_weight)
    weight = compute_overnight_weight(session.open - previous_close)
    if is_consecutive and daily.day_count and weight > 0 and not isnan(bar.open):
        learn_overnight_ratio(seasonality, overnight_rate / (weight * daily.baseline_rate))
    daily.day_count += 1
    daily.baseline_rate = update_ewma(daily.baseline_rate, rate, daily.day_count, _BASELINE_DAYS)
    add_warm_up_day(features, rate, daily.baseline_rate, bars_per_day)
    return (rate + overnight_rate) / (1 + weight * seasonality.overnight_ratio)


@kernel
def _compute_garman_klass(bar: EventRow, open_price: float) -> float:
    """Return the variance of a daily `bar`. Garman and Klass (1980), Journal of Business 53(1), 67."""
    squared_body = log(bar.price / open_price) ** 2
    if not bar.high > bar.low:
        return squared_body
    log_range = log(max(bar.high, open_price, bar.price) / min(bar.low, open_price, bar.price))
    return log_range**2 / 2 - (2 * log(2) - 1) * squared_body
