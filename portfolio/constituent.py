"""The state of one constituent (price, variance components, return sketches) and its per-bar snapshot."""

from enum import IntEnum
from math import isnan, log, sqrt

import numpy as np

from ..stream.calendar.grid import count_completed_bars, find_session_index, get_later_bar_end
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import clamp, copy_record, kernel, update_ewma
from ..stream.jit.record import Array, Int8, Record, array, bind
from ..stream.schema.book_batch import CONSTITUENT_STATUS_CODES
from ..stream.schema.forecast import PROVISIONAL_DETAILS
from ..stream.schema.forecast_batch import DETAIL_CODES, REASON_CODES
from ..stream.schema.market_update import MarketUpdate
from ..stream.times import BAR, MINUTE
from .count_sketch import CountSketch, add_return, compute_squared_norm, reset_sketch
from .marks import Marks, start_generation, update_marks
from .variance_components import TAIL_MEASURE_COUNT, ConstituentForecasts, update_variance_components

# The fraction of a sketch's variance that remains after one day.
_SHORT_TERM_DECAY, _LONG_TERM_DECAY, _OVERNIGHT_DECAY, _DAILY_DECAY = 0.35, 0.9, 0.98, 0.99
_SHORT_TERM_WEIGHT = 0.85
# The announcement sketch decays per return: a gap that contains an announcement, or a bar in the window after one.
_ANNOUNCEMENT_DECAY = 0.99
_ANNOUNCEMENT_WINDOW = 30 * MINUTE
# Staleness rises from 0 to 1 over this range of the fraction of bars with no price change.
_MIN_STALE_FRACTION, _MAX_STALE_FRACTION, _STALE_WINDOW_BARS = 0.1, 0.7, 800
# The fraction starts as if this many bars had all changed, so that a few unchanged ones do not decide it.
_LIQUID_PRIOR_BARS = 100
# Session returns are kept by date modulo this, which covers a backtest of 250 trading days.
RETURN_HISTORY_DAYS = 384

SHORT_TERM_BUCKETS, LONG_TERM_BUCKETS, OVERNIGHT_BUCKETS, ANNOUNCEMENT_BUCKETS, DAILY_BUCKETS = (384, 512, 128, 64, 256)


class ConstituentStatus(IntEnum):
    NONE = CONSTITUENT_STATUS_CODES.index(None)
    UNKNOWN = CONSTITUENT_STATUS_CODES.index("unknown")
    STALE = CONSTITUENT_STATUS_CODES.index("stale")
    SHORT_HISTORY = CONSTITUENT_STATUS_CODES.index("short_history")
    MISSING_DAYS = CONSTITUENT_STATUS_CODES.index("missing_days")
    CALENDAR_ASSUMED = CONSTITUENT_STATUS_CODES.index("calendar_assumed")
    NON_POSITIVE_PRICE = CONSTITUENT_STATUS_CODES.index("non_positive_price")
    EXPIRED = CONSTITUENT_STATUS_CODES.index("expired")
    NO_RATE = CONSTITUENT_STATUS_CODES.index("no_rate")
    MIXED_CURRENCIES = CONSTITUENT_STATUS_CODES.index("mixed_currencies")
    SPLIT_ASSUMED = CONSTITUENT_STATUS_CODES.index("split_assumed")


_FAULT_OF_REASON, _FAULT_OF_DETAIL = (
    np.array([CONSTITUENT_STATUS_CODES.index(name) for name in names]) for names in (REASON_CODES, DETAIL_CODES)
)
_IS_PROVISIONAL = np.array([name in PROVISIONAL_DETAILS for name in DETAIL_CODES])


class ConstituentHistory(Record):
    """The last confirmed update of the series that the sketches follow, which lags during a reload.

    `bar`, `night` and `day` are its variance forecasts. `stale_fraction` is the moving average, over `bar_count` bars,
    of the indicator that a bar has no price change or follows a missing bar.
    """

    time: int
    date: int
    days: int
    level: float
    bar: float
    night: float
    day: float
    common_share: float
    news_share: float
    news_time: int
    news_until: int
    news_weight: float
    day_return: float
    day_variance: float
    bar_count: int
    stale_fraction: float


class Constituent(Record):
    """All that books know of one symbol, as of `time`. `due` is the end of the next bar.

    `marks` are those that books use. `latest_marks` follow every update, and so lag while a history is reloaded.
    `revision_time` is that of the last update at which `session_returns` of earlier days had changed.
    """

    time: int
    due: int
    valid_until: int
    fault: int
    provisional: int
    row: int
    generation: int
    factor: float
    is_reloading: int
    revision_time: int
    marks: Marks
    latest_marks: Marks
    forecasts: ConstituentForecasts
    past: ConstituentHistory
    short_term: CountSketch = bind(CountSketch, buckets=SHORT_TERM_BUCKETS)
    long_term: CountSketch = bind(CountSketch, buckets=LONG_TERM_BUCKETS)
    overnight: CountSketch = bind(CountSketch, buckets=OVERNIGHT_BUCKETS)
    announcements: CountSketch = bind(CountSketch, buckets=ANNOUNCEMENT_BUCKETS)
    daily: CountSketch = bind(CountSketch, buckets=DAILY_BUCKETS)
    return_dates: np.ndarray = array(np.int16, RETURN_HISTORY_DAYS)
    session_returns: np.ndarray = array(np.float32, RETURN_HISTORY_DAYS)


@kernel
def compute_next_bar_end(sessions: Array[SessionRow], row: int, time: int) -> int:
    return get_later_bar_end(sessions, row, count_completed_bars(sessions[row], time) - 1, 1)


@kernel
def update_constituent(constituent: Constituent, update: MarketUpdate, sessions: Array[SessionRow]) -> None:
    """Apply the symbol's next update. A reloaded history is learned from, and shown once it has caught up."""
    session_index = constituent.row = find_session_index(sessions, update.time, constituent.row)
    factor, is_confirmed = update.price_factor if update.price_factor > 0 else 1.0, not _IS_PROVISIONAL[update.detail]
    if update.generation > constituent.generation or constituent.factor == 0:
        constituent.is_reloading = update.time <= constituent.time
        start_generation(constituent.latest_marks, update, constituent.is_reloading > 0)
        _reset_history(constituent, update.generation, factor)
    _update_prices(constituent, update, is_confirmed, sessions)
    if update.time >= constituent.time:
        constituent.time, constituent.valid_until = update.time, update.valid_until
        constituent.due = compute_next_bar_end(sessions, session_index, update.time)
        constituent.fault = _FAULT_OF_DETAIL[update.detail] if update.detail else _FAULT_OF_REASON[update.reason]
        constituent.provisional = not is_confirmed
    constituent.factor = factor
    update_variance_components(constituent.forecasts, update, sessions[session_index].close)
    if is_confirmed:
        if constituent.past.time:
            _update_sketches(constituent, update, sessions[session_index])
        _store_forecasts(constituent.past, constituent.forecasts, update, factor)


@kernel
def _update_prices(
    constituent: Constituent, update: MarketUpdate, is_confirmed: bool, sessions: Array[SessionRow]
) -> None:
    marks = constituent.latest_marks
    is_revised = update_marks(marks, update, is_confirmed, sessions, constituent.row)
    _store_return(constituent, marks.date, marks.session_return)
    if is_revised:
        _store_return(constituent, marks.previous_date, marks.previous_return)
    if update.time > constituent.time and (is_revised or constituent.is_reloading):
        constituent.revision_time, constituent.is_reloading = update.time, False
    if update.time == constituent.time:
        # Today's trades were priced on the history that this one replaces.
        marks.basis = constituent.marks.basis * marks.price / constituent.marks.price
    elif update.time < constituent.time:
        marks.basis = constituent.marks.basis
    if update.time >= constituent.time:
        copy_record(constituent.marks, marks)


@kernel
def _store_return(constituent: Constituent, date: int, session_return: float) -> None:
    constituent.return_dates[date % RETURN_HISTORY_DAYS] = date
    constituent.session_returns[date % RETURN_HISTORY_DAYS] = session_return


@kernel
def _reset_history(constituent: Constituent, generation: int, factor: float) -> None:
    past, constituent.generation, constituent.factor = constituent.past, generation, factor
    past.time = past.date = past.days = past.news_until = past.bar_count = 0
    past.day_return = past.day_variance = past.stale_fraction = 0.0
    reset_sketch(constituent.short_term)
    reset_sketch(constituent.long_term)
    reset_sketch(constituent.overnight)
    reset_sketch(constituent.announcements)
    reset_sketch(constituent.daily)


@kernel
def _store_forecasts(
    past: ConstituentHistory, forecasts: ConstituentForecasts, update: MarketUpdate, factor: float
) -> None:
    past.time, past.level, past.news_time = (update.time, update.price / factor, update.next_announcement_time)
    past.bar, past.night, past.day = forecasts.bar, forecasts.night, forecasts.day
    # Earnings are noise to a correlation, so their days get less weight.
    past.common_share, past.news_share = max(1 - forecasts.earnings_share, 1e-3), forecasts.news_share


@kernel
def _update_sketches(constituent: Constituent, update: MarketUpdate, session: SessionRow) -> None:
    """Add the returns of `update` to the sketches, each divided by its forecast standard deviation."""
    past, bar = constituent.past, (update.time + BAR - 1) // BAR
    has_announcement = past.time <= past.news_time < update.time
    if has_announcement:
        past.news_until = update.time + _ANNOUNCEMENT_WINDOW if past.news_time >= session.open else 0
        past.news_weight = past.news_share**2 * past.common_share
    is_stale = not abs(update.log_return) > 0 or (session.date == past.date and update.time - past.time > BAR)
    past.bar_count += 1
    past.stale_fraction = update_ewma(
        past.stale_fraction, 1.0 if is_stale else 0.0, past.bar_count + _LIQUID_PRIOR_BARS, _STALE_WINDOW_BARS
    )
    if session.date != past.date:
        _end_day(constituent)
        past.date, past.day_variance = session.date, past.day / past.common_share
        if abs(update.overnight_return) > 0:
            gap = update.overnight_return / sqrt(past.night)
            add_return(constituent.overnight, session.date, gap, _OVERNIGHT_DECAY, past.common_share)
            if has_announcement and not past.news_until:
                add_return(constituent.announcements, bar, gap, _ANNOUNCEMENT_DECAY, past.news_weight)
    past.day_return += log(update.price / constituent.factor / past.level)
    if not isnan(update.log_return):
        score, day_fraction = update.log_return / sqrt(past.bar), 1 / session.usual_bars
        # High-variance bars dominate the daily covariance, so they get more weight.
        weight = sqrt(past.bar)
        add_return(constituent.short_term, bar, score, _SHORT_TERM_DECAY**day_fraction, weight * _SHORT_TERM_WEIGHT)
        add_return(constituent.long_term, bar, score, _LONG_TERM_DECAY**day_fraction, weight * (1 - _SHORT_TERM_WEIGHT))
        if update.time < past.news_until:
            add_return(constituent.announcements, bar, score, _ANNOUNCEMENT_DECAY, past.news_weight)
    if update.time == session.close:
        _end_day(constituent)


@kernel
def _end_day(constituent: Constituent) -> None:
    past = constituent.past
    if past.day_variance > 0:
        add_return(constituent.daily, past.date, past.day_return / sqrt(past.day_variance), _DAILY_DECAY, 1.0)
        past.days += 1
    past.day_return = past.day_variance = 0.0


NEVER = 1 << 62
_YOUNG_DAYS = 5


class ConstituentSnapshot(Record):
    """A constituent at one time. Unless it `has_bar` at that very time, its `marks` show no change.

    `date` is that of the session that holds or follows the time, and `preceding_date` that of the one before.
    `next_date` and `next_close` belong to the first session that is not over. `is_discontinuous` is set if the last
    session's return spans missing sessions. `rate_exposure` and `marginal_risk` are scratch values for one book.
    `daily_scale` normalizes the daily sketch, and is 0 if that is empty.
    """

    is_known: Int8
    has_bar: Int8
    is_young: Int8
    is_unconfirmed: Int8
    is_discontinuous: Int8
    fault: Int8
    region: Int8
    date: int
    next_date: int
    next_close: int
    next_bar: int
    due: int
    valid_until: int
    revision_time: int
    marks: Marks
    preceding_date: int
    rate_exposure: float
    marginal_risk: float
    staleness: float
    daily_scale: float
    tails: np.ndarray = array(float, 2, TAIL_MEASURE_COUNT)


@kernel
def write_snapshot(
    snapshot: ConstituentSnapshot, constituent: Constituent, sessions: Array[SessionRow], time: int
) -> None:
    marks = snapshot.marks
    copy_record(marks, constituent.marks)
    snapshot.is_known, snapshot.has_bar = constituent.time > 0, constituent.time == time
    snapshot.is_unconfirmed, snapshot.is_discontinuous = constituent.provisional, isnan(marks.session_return)
    snapshot.due, snapshot.valid_until, snapshot.revision_time = (
        constituent.due,
        constituent.valid_until,
        constituent.revision_time,
    )
    snapshot.rate_exposure = 0.0
    if not snapshot.has_bar:
        marks.trade_price, marks.trade_date, marks.is_price_revised = marks.confirmed_price, marks.date, False
        marks.prior_price, marks.was_unconfirmed = marks.price, marks.price != marks.confirmed_price
        marks.shown.bar_overnight = marks.shown.bar_intraday = 0.0
        marks.confirmed.bar_overnight = marks.confirmed.bar_intraday = 0.0
    for side in range(2):
        for tail in range(TAIL_MEASURE_COUNT):
            snapshot.tails[side, tail] = constituent.forecasts.tails[side, tail]
    excess_fraction, squared_norm = (
        constituent.past.stale_fraction - _MIN_STALE_FRACTION,
        compute_squared_norm(constituent.daily),
    )
    snapshot.staleness = clamp(excess_fraction / (_MAX_STALE_FRACTION - _MIN_STALE_FRACTION), 0.0, 1.0)
    snapshot.daily_scale = 1 / sqrt(squared_norm) if squared_norm > 0 else 0.0
    snapshot.is_young = snapshot.is_known and constituent.past.days < _YOUNG_DAYS
    if snapshot.is_known:
        row = find_session_index(sessions, time, constituent.row)
        snapshot.fault = ConstituentStatus.STALE if constituent.due <= time else constituent.fault
        next_row = row + 1 if time == sessions[row].close else row
        snapshot.date, snapshot.next_date = sessions[row].date, sessions[next_row].date
        snapshot.preceding_date, snapshot.next_close = sessions[row - 1].date, sessions[next_row].close
        snapshot.next_bar = compute_next_bar_end(sessions, row, time)
    else:
        snapshot.fault, snapshot.date, snapshot.next_date, snapshot.next_bar = (
            ConstituentStatus.UNKNOWN,
            NEVER,
            NEVER,
            time + 1,
        )
        snapshot.preceding_date = snapshot.next_close = 0
