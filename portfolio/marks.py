"""A constituent's marks: the prices, session returns and splits that its market updates have stated."""

from math import isnan, log, nan

from ..stream.calendar.grid import find_session_index
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import copy_record, kernel, replace_nan
from ..stream.jit.record import Array, Record, array
from ..stream.schema.forecast_batch import DETAIL_CODES
from ..stream.schema.market_update import MarketUpdate
from ..stream.times import DAY

MAX_SPLITS = 8
_ROUNDING_ERROR = 1e-9
_NON_POSITIVE_PRICE = DETAIL_CODES.index("non_positive_price")
# Records of releases before 0.3 state no splits. In those, a larger adjustment in logs stands for one.
_MIN_UNSTATED_SPLIT = log(1.2)


class Split(Record):
    """A split after the bar that ends at `time`. It multiplies prices by `factor`.

    Quantities dated before `start_time` are divided by `factor`. `assumed_factor` is the part of it that no
    `adjustment` has declared as a split.
    """

    time: int
    start_time: int
    factor: float
    assumed_factor: float


class LogReturns(Record):
    """The log return since the previous close, and its overnight part if known; then this update's changes in them."""

    total: float
    overnight: float
    bar_overnight: float
    bar_intraday: float


class Marks(Record):
    """The prices of the session of `date`, the last one with a trade, as of `time`.

    `previous_close` is adjusted for corporate actions since, so P&L is the quantity times `price` less it.
    `session_return` is their simple return, or NaN if sessions are missing between them or if `date` is
    `non_positive_date`, the last to hold or follow a price of zero or less. `previous_return` is that
    of `previous_date` as now known, and `earlier_level` the unadjusted close from which it is measured.
    `trade_price` is the confirmed price before this update, `trade_date` its session, and `prior_price` the price
    that was shown then. `basis` is the product of the adjustments so far, so a price divided by it
    remains comparable. `was_unconfirmed` is set if the two prices before this update differed.
    """

    price: float
    previous_close: float
    date: int
    time: int
    last_split_start: int
    is_price_revised: int
    shown: LogReturns
    confirmed: LogReturns
    confirmed_price: float
    trade_price: float
    trade_date: int
    prior_price: float
    was_unconfirmed: int
    price_factor: float
    basis: float
    session_return: float
    non_positive_date: int
    is_non_positive: int
    previous_date: int
    previous_return: float
    earlier_level: float
    split_time: int
    split_factor: float
    assumed_split_factor: float
    split_count: int
    splits: Array[Split] = array(Split, MAX_SPLITS)


@kernel
def start_generation(marks: Marks, update: MarketUpdate, is_reload: bool) -> None:
    """Prepare for a symbol's first update, or its first after a reset. A reload restates its splits from there."""
    marks.price_factor, marks.earlier_level = _get_price_factor(update), nan
    marks.split_time, marks.split_factor, marks.assumed_split_factor = 0, 1.0, 1.0
    marks.basis = marks.basis or 1.0
    if is_reload:
        marks.price, marks.date, marks.non_positive_date, marks.is_non_positive = 0.0, 0, 0, False
        _drop_splits_after(marks, update.time - 1)


@kernel
def update_marks(
    marks: Marks, update: MarketUpdate, is_confirmed: bool, sessions: Array[SessionRow], index_hint: int
) -> bool:
    """Apply the next `update`. Return whether it revises the previous session's return."""
    session_index = find_session_index(sessions, update.last_trade or update.time, index_hint)
    session, price_factor = sessions[session_index], _get_price_factor(update)
    adjustment = price_factor / marks.price_factor
    _update_splits(marks, update, adjustment, sessions)
    marks.prior_price, marks.was_unconfirmed = marks.price, marks.price != marks.confirmed_price
    if session.date != marks.date:
        _start_session(marks, update, session.date, sessions[session_index - 1].date)
        marks.basis *= adjustment
    else:
        marks.trade_date = marks.date
        # An adjustment that leaves the price where it was restates an earlier gap, and changes no unit.
        if adjustment != 1 and abs(log(update.price / marks.confirmed_price)) < abs(log(adjustment)) / 2:
            marks.confirmed_price /= adjustment
        else:
            marks.basis *= adjustment
    marks.trade_price = marks.confirmed_price * adjustment
    marks.time = update.last_trade or update.time
    marks.price, marks.price_factor, marks.is_price_revised = update.price, price_factor, update.price_revised > 0
    marks.previous_close = update.previous_close if update.previous_close > 0 else marks.previous_close * adjustment
    unconfirmed_price = update.confirmed_price if update.confirmed_price > 0 else marks.trade_price
    marks.confirmed_price = update.price if is_confirmed else unconfirmed_price
    overnight = marks.shown.overnight
    if update.time <= session.close:
        overnight = replace_nan(update.overnight_return, 0.0)
        marks.session_return = nan if isnan(update.overnight_return) else marks.price / marks.previous_close - 1
    is_flagged = update.detail == _NON_POSITIVE_PRICE
    if (is_flagged or marks.is_non_positive) and update.time <= session.close:
        marks.non_positive_date = marks.date
    marks.is_non_positive = is_flagged and marks.time < update.time
    if marks.non_positive_date == marks.date:
        marks.session_return = nan
    _update_log_returns(marks.shown, log(marks.price / marks.previous_close), overnight)
    if is_confirmed:
        _update_log_returns(marks.confirmed, marks.shown.total, overnight)
    else:
        _update_log_returns(marks.confirmed, marks.confirmed.total, marks.confirmed.overnight)
    previous_return = marks.previous_close / price_factor / marks.earlier_level - 1
    is_revised = abs(previous_return - marks.previous_return) > _ROUNDING_ERROR
    if is_revised:
        marks.previous_return = previous_return
    return is_revised


@kernel
def _get_price_factor(update: MarketUpdate) -> float:
    return update.price_factor if update.price_factor > 0 else 1.0


@kernel
def _start_session(marks: Marks, update: MarketUpdate, date: int, preceding_date: int) -> None:
    marks.earlier_level = marks.previous_close / marks.price_factor if marks.date == preceding_date else nan
    marks.previous_date, marks.previous_return = marks.date, marks.session_return
    marks.trade_date, marks.date, marks.session_return = marks.date, date, nan
    marks.previous_close = marks.price
    if marks.price == 0:
        marks.previous_close = marks.confirmed_price = update.price
        marks.trade_date = date
    marks.shown.total = marks.shown.overnight = marks.confirmed.total = marks.confirmed.overnight = 0.0


@kernel
def _update_log_returns(returns: LogReturns, total: float, overnight: float) -> None:
    returns.bar_overnight = replace_nan(overnight - returns.overnight, 0.0)
    returns.bar_intraday = total - returns.total - returns.bar_overnight
    returns.total, returns.overnight = total, overnight


@kernel
def _update_splits(marks: Marks, update: MarketUpdate, adjustment: float, sessions: Array[SessionRow]) -> None:
    """Follow the cumulative split factors, which survive lost updates: add, restate or withdraw a split."""
    if not update.split_factor > 0:
        if abs(log(adjustment)) > _MIN_UNSTATED_SPLIT:
            _append_split(marks, marks.time, adjustment, 1.0, update, sessions)
        return
    factor = update.split_factor / marks.split_factor
    assumed_factor = update.assumed_split_factor / marks.assumed_split_factor
    if update.split_time > marks.split_time:
        # Splits before the first known update have no separate dates, so they are all assumed.
        assumed_factor = factor if marks.price == 0 else assumed_factor
        _append_split(marks, update.split_time, factor, assumed_factor, update, sessions)
    elif update.split_time < marks.split_time:
        _drop_splits_after(marks, marks.split_time - 1)
    elif marks.split_count:
        marks.splits[marks.split_count - 1].factor *= factor
        marks.splits[marks.split_count - 1].assumed_factor *= assumed_factor
    marks.split_time, marks.split_factor = update.split_time, update.split_factor
    marks.assumed_split_factor = update.assumed_split_factor


@kernel
def _append_split(
    marks: Marks, time: int, factor: float, assumed_factor: float, update: MarketUpdate, sessions: Array[SessionRow]
) -> None:
    """An overnight split starts with its date, so that a position dated with the ex-date is in the new shares."""
    splits, session_index = marks.splits, find_session_index(sessions, time, 0)
    if marks.split_count == MAX_SPLITS:
        splits[1].factor = splits[1].assumed_factor = splits[0].factor * splits[1].factor
        marks.split_count -= 1
        for index in range(marks.split_count):
            copy_record(splits[index], splits[index + 1])
    split = splits[marks.split_count]
    split.time, split.factor, split.assumed_factor = time, factor, assumed_factor
    if time <= sessions[session_index].open:
        session_index -= 1
        time = sessions[session_index].close
    next_session, is_overnight = sessions[session_index + 1], update.time > sessions[session_index].close
    split.start_time = max(min(next_session.open, next_session.date * DAY) if is_overnight else 0, time + 1)
    marks.split_count, marks.last_split_start = marks.split_count + 1, split.start_time


@kernel
def _drop_splits_after(marks: Marks, time: int) -> None:
    while marks.split_count and marks.splits[marks.split_count - 1].time > time:
        marks.split_count -= 1
    marks.last_split_start = marks.splits[marks.split_count - 1].start_time if marks.split_count else 0


@kernel
def compute_split_factor(marks: Marks, since: int) -> float:
    """Return the product of the factors of the splits that apply to a quantity dated `since`."""
    factor = 1.0
    for index in range(marks.split_count):
        if marks.splits[index].start_time > since:
            factor *= marks.splits[index].factor
    return factor


@kernel
def has_assumed_split(marks: Marks, since: int) -> bool:
    """Return whether a quantity dated `since` depends on a split that no `adjustment` has declared."""
    for index in range(marks.split_count):
        if marks.splits[index].start_time > since and abs(marks.splits[index].assumed_factor - 1) > _ROUNDING_ERROR:
            return True
    return False
