"""Converts completed bars to log returns, and accumulates the realized measures of the session."""

from enum import IntEnum
from math import log, nan, pi

from ..models.observations import BarReturn
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import kernel, replace_nan
from ..stream.jit.record import Record
from ..stream.schema.forecast_batch import ForecastRow
from .bar_aggregation import BarState
from .session_context import SessionContext, count_sessions_since, get_previous_close, get_session


class PriceQuality(IntEnum):
    """Whether a bar's price is usable, has been constant for too many bars, or is absent."""

    VALID = 0
    STALE = 1
    MISSING = 2


class PricePath(Record):
    """The last applied bar. `adjustment_factor` is the product of all adjustments, and `bar_count` counts all bars.

    `previous_close` is the last price before this bar's session, adjusted since, or 0. `split_factor` is the product
    of the adjustments that changed the number of shares, and `assumed_split_factor` of those among them that were
    not declared as splits. `split_time` is the end of the last bar before the latest.
    """

    price: float
    time: int
    bar_index: int
    high: float
    low: float
    flat_bar_count: int
    bar_count: int
    adjustment_factor: float
    previous_close: float
    split_time: int
    split_factor: float
    assumed_split_factor: float


@kernel
def compute_bar_return(path: PricePath, bar: BarState, context: SessionContext, bar_return: BarReturn) -> None:
    """Fill in `bar_return`, whose `time` and `bar_index` are already set, and advance `path` to `bar`."""
    session, previous_close = get_session(context), get_previous_close(context)
    bar_return.missing_session_count = count_sessions_since(context, path.time)
    bar_return.is_first_of_session = path.time <= previous_close
    if bar_return.is_first_of_session:
        path.previous_close = path.price
    bar_return.is_contiguous = path.price > 0 and bar_return.missing_session_count == 0
    bar_return.overnight_return, bar_return.first_bar_index, start_price = nan, path.bar_index + 1, path.price
    if bar_return.is_first_of_session and bar_return.is_contiguous and session.open == previous_close:
        # A market that never closes has no overnight gap.
        bar_return.overnight_return, bar_return.first_bar_index = 0.0, 0
    elif bar_return.is_first_of_session:
        start_price, bar_return.first_bar_index = (
            (bar.open, bar_return.bar_index) if bar.has_open else (bar.close, bar_return.bar_index + 1)
        )
        if bar_return.is_contiguous:
            bar_return.overnight_return = log(start_price / path.price)
    bar_return.variance_adjustment = 0.0
    bar_return.filtered_overnight_return = bar_return.overnight_return
    bar_return.log_return = bar_return.filtered_return = log(bar.close / start_price)
    bar_return.interbar_return = bar.open / start_price - 1 if bar.has_open else nan
    high, low = max(bar.high, start_price, bar.close), min(bar.low, start_price, bar.close)
    bar_return.log_range = log(high / low) if bar.has_range else nan
    _advance_price_path(path, bar, bar_return)


@kernel
def _advance_price_path(path: PricePath, bar: BarState, bar_return: BarReturn) -> None:
    is_range_flat_or_repeated = bar.high == bar.low or (bar.high == path.high and bar.low == path.low)
    path.flat_bar_count = path.flat_bar_count + 1 if bar.close == path.price and is_range_flat_or_repeated else 0
    path.price, path.high, path.low = bar.close, bar.high, bar.low
    path.time, path.bar_index, path.bar_count = bar_return.time, bar_return.bar_index, path.bar_count + 1


class RealizedMeasures(Record):
    """Running sums over the intraday log returns of the session that opens at `session_open`."""

    session_open: int
    price_count: int
    return_count: int
    overnight_return: float
    variance: float
    upside_semivariance: float
    downside_semivariance: float
    fourth_power_sum: float
    bipower_sum: float
    last_absolute_return: float
    jump_count: int
    follows_missing_sessions: int


@kernel
def reset_realized_measures(realized: RealizedMeasures, session: SessionRow) -> None:
    realized.session_open, realized.overnight_return = session.open, nan
    realized.price_count = realized.return_count = realized.jump_count = realized.follows_missing_sessions = 0
    realized.variance = realized.upside_semivariance = realized.downside_semivariance = 0.0
    realized.fourth_power_sum = realized.bipower_sum = realized.last_absolute_return = 0.0


@kernel
def update_realized_measures(realized: RealizedMeasures, bar_return: BarReturn) -> None:
    realized.price_count += 1
    if bar_return.is_first_of_session:
        realized.overnight_return = bar_return.overnight_return
        realized.follows_missing_sessions = bar_return.missing_session_count > 0
    if bar_return.first_bar_index > bar_return.bar_index:
        return
    squared_return, absolute_return = bar_return.log_return**2, abs(bar_return.log_return)
    realized.return_count += 1
    realized.variance += squared_return
    realized.upside_semivariance += squared_return if bar_return.log_return > 0 else 0.0
    realized.downside_semivariance += squared_return if bar_return.log_return < 0 else 0.0
    realized.fourth_power_sum += squared_return**2
    realized.bipower_sum += absolute_return * realized.last_absolute_return
    realized.last_absolute_return = absolute_return


@kernel
def write_realized_measures(realized: RealizedMeasures, record: ForecastRow) -> None:
    """Write the session's realized measures to `record`.

    For n returns r, quarticity = n/3 * sum(r^4) and bipower variation = pi / 2 * n / (n - 1) * sum(|r[i] r[i-1]|).
    """
    record.overnight_return = realized.overnight_return
    record.rv_today = realized.variance
    record.rv_today_total = realized.variance + replace_nan(realized.overnight_return**2, 0.0)
    record.semivariance_up_today = realized.upside_semivariance
    record.semivariance_down_today = realized.downside_semivariance
    record.quarticity_today = realized.return_count / 3 * realized.fourth_power_sum
    # Bipower variation needs two adjacent returns. With fewer, use the realized variance.
    record.bipower_today = (
        pi / 2 * realized.return_count / (realized.return_count - 1) * realized.bipower_sum
        if realized.return_count > 1
        else realized.variance
    )
    record.jumps_today = realized.jump_count
