"""Additive attribution of the change in the log one-day variance forecast since the last close.

The log forecast is the sum of the base models' rate, the calendar's variance time, the announcement factor with its
pre-event damping, and the implied-volatility correction. The first bar's change of rate is split between the
overnight return and that bar's return in proportion to their squares. Signals count as trading.
"""

from math import nan

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Record
from ...stream.schema.forecast_batch import ForecastRow
from ..horizons import Horizon, HorizonForecasts
from ..numerics.simd import pack_vector, unpack_vector, vector_log
from ..seasonality.variance_time import ForwardSchedule, compute_variance


class LogVarianceComponents(Record):
    """The terms of the log one-day variance. `residual` holds the variance rate and the signal correction."""

    is_known: int
    residual: float
    calendar: float
    announcements: float
    implied: float


class Attribution(Record):
    """The components at the last close and now.

    `overnight_share` is above 0 from the overnight return until the day's first forecast, which uses it to set
    `overnight_change`.
    """

    at_close: LogVarianceComponents
    current: LogVarianceComponents
    overnight_share: float
    overnight_change: float


@kernel
def update_attribution(
    attribution: Attribution, forecasts: HorizonForecasts, forward_schedule: ForwardSchedule
) -> None:
    current, period, day = attribution.current, forward_schedule.horizons[Horizon.DAY], Horizon.DAY.value
    with_events = compute_variance(forecasts, day, period)
    undamped = forward_schedule.undamped_day
    factors = pack_vector(forecasts.variance[day], undamped, with_events / (forecasts.rate[day] * undamped))
    log_variance, current.calendar, current.announcements = unpack_vector(vector_log(factors))
    current.implied, current.is_known = forecasts.implied_log_correction[day], 1
    current.residual = log_variance - current.calendar - current.announcements - current.implied
    attribution.overnight_change += attribution.overnight_share * (current.residual - attribution.at_close.residual)
    attribution.overnight_share = 0.0


@kernel
def write_attribution(attribution: Attribution, record: ForecastRow) -> None:
    """Write the `change_` fields of `record`, which are NaN before the first close."""
    current, at_close = attribution.current, attribution.at_close
    one_or_nan = 1.0 if at_close.is_known else nan
    record.change_gap = one_or_nan * attribution.overnight_change
    record.change_trading = one_or_nan * (current.residual - at_close.residual - attribution.overnight_change)
    record.change_implied = one_or_nan * (current.implied - at_close.implied)
    record.change_announcements = one_or_nan * (current.announcements - at_close.announcements)
    record.change_calendar = one_or_nan * (current.calendar - at_close.calendar)
