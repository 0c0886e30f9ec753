"""Values a book at one time: its exposures, P&L, realized variance, status and close."""

from math import isnan, log, nan

from ..stream.jit.compiled import inline_kernel, kernel
from ..stream.jit.record import Array, Record
from ..stream.schema.book_batch import BOOK_REASONS, BookRow, PositionRow
from ..stream.times import DAY
from .backtest import BacktestSummary
from .constituent import NEVER, ConstituentSnapshot, ConstituentStatus
from .instruments import MAX_RATE_LEGS, InstrumentKind
from .marks import has_assumed_split
from .pnl import (
    Holding,
    HoldingStatus,
    Market,
    Quote,
    compute_pnl,
    compute_units,
    compute_value,
    confirm_trade_price,
    execute_trade,
    get_close_rate,
    get_quote,
    has_splits,
    is_funded,
    start_holding_day,
)

_UNKNOWN, _STALE, _DEGRADED, _WARMING, _OK = map(
    BOOK_REASONS.index, ("unknown_member", "stale_member", "degraded_member", "warming_member", None)
)


class LastRiskSummary(Record):
    """What metrics show of a book's last record, so that they continue after a restart."""

    reason: int
    valid_until: int
    value_at_risk: float


class RealizedVariance(Record):
    """Today's sum of squared bar P&L, as `shown` and at `confirmed` prices only."""

    shown: float
    confirmed: float
    has_revision: int


class BookState(Record):
    """A book between two records.

    `time` is the last record's, and `next_bar` the end of the next bar of any constituent. `day` is the date of the
    book's current day, which ends at `close_time`. `value_at_risk_99` and `value_at_risk_975` are those of the last
    close, or 0. `needs_record` marks a change that no record shows yet. `has_late_close` is set if a constituent
    was stale at the last close, so that its price may still arrive. `has_position_change` stays set from a change
    of size until the next record that is not interim.
    """

    time: int
    next_bar: int
    day: int
    close_time: int
    limit: float
    value_at_risk_99: float
    value_at_risk_975: float
    log_tail_scale: float
    needs_record: int
    has_late_close: int
    has_position_change: int
    is_file_refused: int
    child_count: int
    realized_variance: RealizedVariance
    last: LastRiskSummary
    backtest: BacktestSummary


class BookStep(Record):
    """The intermediate results for one book and record.

    `next_day` is the book's day after this record. `pnl` is the hypothetical P&L of the day that it closes, if any,
    and `needs_revision` says that a constituent has revised earlier returns. `dense_row_index` is the book's row
    among those that BLAS multiplies.
    """

    closed_day: int
    next_day: int
    pnl: float
    needs_revision: int
    dense_row_index: int


@kernel
def value_book(
    state: BookState,
    holdings: Array[Holding],
    market: Market,
    row: BookRow,
    entries: Array[PositionRow],
    step: BookStep,
) -> None:
    """Fill in `row`, whose time is set, and one entry for each symbol with an open position."""
    time, day = row.time, state.day or _find_first_day(holdings, market)
    count = young_count = 0
    gross = net = pnl = hypothetical_pnl = 0.0
    overnight = intraday = confirmed_overnight = confirmed_intraday = 0.0
    has_rates = has_exposures = has_revised_price = is_unconfirmed = needs_revision = False
    reason, skip_cause = _DEGRADED if state.is_file_refused else _OK, ConstituentStatus.NONE.value
    valid_until, due, next_bar, next_day, close_time = time, NEVER, NEVER, NEVER, 0
    for index in range(len(holdings)):
        holding = holdings[index]
        if holding.status == HoldingStatus.INACTIVE:
            continue
        snapshot = market.snapshots[market.indices[holding.constituent_id]]
        if holding.keeps_time:
            next_bar = min(next_bar, snapshot.next_bar)
            if snapshot.next_date <= next_day:
                close_time = max(snapshot.next_close, close_time if snapshot.next_date == next_day else 0)
                next_day = snapshot.next_date
            if time < snapshot.due <= due:
                valid_until = max(snapshot.valid_until, valid_until if snapshot.due == due else 0)
                due = snapshot.due
        is_cash = holding.kind == InstrumentKind.CASH
        fault = holding.fault if is_cash else holding.fault or snapshot.fault
        value = 0.0
        has_exposures |= is_cash
        if holding.kind == InstrumentKind.RATE:
            has_rates = has_exposures = True
        else:
            quote = get_quote(holding, snapshot, market, day)
            if isnan(quote.rate):
                fault = ConstituentStatus.NO_RATE.value
                quote = Quote(quote.price, quote.previous_close, 1.0 if holding.is_value_in_base else nan, 1.0)
            if isnan(quote.rate) or not (is_cash or snapshot.is_known):
                value = _estimate_unpriced_value(holding, quote)
                skip_cause = skip_cause or (fault if _get_latest_size(holding) and state.value_at_risk_99 else 0)
            else:
                value = bar_value = compute_value(holding, snapshot, quote.rate)
                if holding.pending_count:
                    previous_size = holding.current.size
                    bar_value = _execute_pending_trades(holding, snapshot, market, quote, day, time)
                    state.has_position_change |= holding.current.size != previous_size
                    value = compute_value(holding, snapshot, quote.rate)
                if holding.is_traded and holding.unconfirmed_trade_price:
                    confirm_trade_price(holding, snapshot, quote)
                holding_pnl, holding_hypothetical_pnl = compute_pnl(holding, snapshot, quote)
                pnl, hypothetical_pnl = pnl + holding_pnl, hypothetical_pnl + holding_hypothetical_pnl
                if holding.is_foreign:
                    currency_pnl = _expose_to_rates(holding, market, quote, value) * bar_value
                    intraday, confirmed_intraday = intraday + currency_pnl, confirmed_intraday + currency_pnl
                if not is_cash:
                    marks = snapshot.marks
                    overnight += bar_value * marks.shown.bar_overnight
                    intraday += bar_value * marks.shown.bar_intraday
                    confirmed_overnight += bar_value * marks.confirmed.bar_overnight
                    confirmed_intraday += bar_value * marks.confirmed.bar_intraday
                    has_revised_price |= marks.is_price_revised > 0
                    is_unconfirmed |= snapshot.is_unconfirmed > 0
                    needs_revision |= snapshot.revision_time > state.time
                    if snapshot.is_discontinuous and holding.at_close.size and marks.date == day:
                        skip_cause = skip_cause or _get_discontinuity_cause(snapshot, day)
                    if marks.non_positive_date == day:
                        fault = fault or ConstituentStatus.NON_POSITIVE_PRICE.value
                    if holding.kind != InstrumentKind.SHARE and 0 < holding.expiry_date < day:
                        fault = ConstituentStatus.EXPIRED.value
                    if holding.current.time < marks.last_split_start and _depends_on_assumed_split(holding, snapshot):
                        fault = fault or ConstituentStatus.SPLIT_ASSUMED.value
            if state.child_count:
                holding.value = value
        if holding.status == HoldingStatus.OPEN:
            # Holdings are sorted by symbol, so those of one symbol share the last entry.
            if count == 0 or entries[count - 1].symbol != holding.constituent_id:
                entry = entries[count]
                entry.symbol, entry.fault, entry.is_position = holding.constituent_id, 0, False
                entry.value = entry.exposure = 0.0
                count, young_count = count + 1, young_count + snapshot.is_young
            entry = entries[count - 1]
            gross, net = gross + abs(entry.value + value) - abs(entry.value), net + value
            entry.value, entry.exposure = entry.value + value, entry.exposure + (0.0 if is_cash else value)
            entry.is_position |= holding.kind != InstrumentKind.RATE
            if fault:
                entry.fault, reason = entry.fault or fault, min(reason, _get_reason(fault))
    if has_rates:
        _add_rate_exposures(entries[:count], holdings, market)
    if young_count and count > 1:
        reason = min(reason, _WARMING)
        _flag_short_histories(entries[:count], market)
    bar_variances = overnight**2 + intraday**2, confirmed_overnight**2 + confirmed_intraday**2
    _add_realized_variance(state.realized_variance, bar_variances, has_revised_price, is_unconfirmed)
    row.at_close = 0 < day < next_day < NEVER
    step.closed_day, step.pnl = day, hypothetical_pnl
    step.next_day = next_day if row.at_close else day
    step.needs_revision = needs_revision or (row.at_close and state.has_late_close)
    row.has_exposures = has_exposures
    row.entry_count, row.reason, row.gross, row.net, row.valid_until = count, reason, gross, net, valid_until
    row.profit_today, row.rv_today_total = pnl, state.realized_variance.shown
    if row.at_close:
        skip_cause = _close_day(state, holdings, market, day, time) or skip_cause
    row.skip_cause = skip_cause if state.value_at_risk_99 > 0 else 0
    row.static_profit_today = hypothetical_pnl if state.value_at_risk_99 > 0 and not skip_cause else nan
    row.is_file_refused = state.is_file_refused
    state.time, state.next_bar, state.day, state.close_time = time, next_bar, step.next_day, close_time
    state.needs_record = False


@kernel
def _find_first_day(holdings: Array[Holding], market: Market) -> int:
    """Return the first date that one of the book's exchanges has not finished, or 0 if none is known."""
    day = NEVER
    for index in range(len(holdings)):
        if holdings[index].status != HoldingStatus.INACTIVE and holdings[index].keeps_time:
            day = min(day, market.snapshots[market.indices[holdings[index].constituent_id]].date)
    return day if day < NEVER else 0


@kernel
def _get_latest_size(holding: Holding) -> float:
    return holding.pending[holding.pending_count - 1].size if holding.pending_count else holding.current.size


@kernel
def _estimate_unpriced_value(holding: Holding, quote: Quote) -> float:
    """Return the value of a holding that lacks a price or a rate: as the user stated it, or else 0."""
    if holding.is_quantity or isnan(quote.rate):
        return 0.0
    return _get_latest_size(holding) * (1.0 if holding.is_value_in_base else quote.rate)


@kernel
def _execute_pending_trades(
    holding: Holding, snapshot: ConstituentSnapshot, market: Market, quote: Quote, day: int, time: int
) -> float:
    """Return the value that was held during the bar, which excludes a change dated at the bar's end."""
    bar_value = compute_value(holding, snapshot, quote.rate)
    for index in range(holding.pending_count):
        amount = holding.pending[index]
        is_before_bar = index < holding.pending_count - 1 or holding.pending_time < time
        amount.time = amount.time or time
        execute_trade(holding, amount, snapshot, market, day, is_before_bar)
        if is_before_bar:
            bar_value = compute_value(holding, snapshot, quote.rate)
    holding.pending_count = 0
    return bar_value


@inline_kernel
def _depends_on_assumed_split(holding: Holding, snapshot: ConstituentSnapshot) -> bool:
    return holding.is_quantity > 0 and has_splits(holding) and has_assumed_split(snapshot.marks, holding.current.time)


@kernel
def _expose_to_rates(holding: Holding, market: Market, quote: Quote, value: float) -> float:
    """Add a foreign `value` to its rates' exposures. Return the rate's log change since the book's last record."""
    if not is_funded(holding):
        return 0.0
    is_known = True
    for index in range(MAX_RATE_LEGS):
        leg = holding.rate_legs[index]
        if leg.exponent:
            snapshot = market.snapshots[market.indices[leg.constituent_id]]
            snapshot.rate_exposure += leg.exponent * value
            is_known &= snapshot.is_known > 0
    previous_rate, holding.last_rate = holding.last_rate, quote.rate / quote.rate_basis if is_known else 0.0
    return log(holding.last_rate / previous_rate) if previous_rate > 0 and is_known else 0.0


@kernel
def _add_rate_exposures(entries: Array[PositionRow], holdings: Array[Holding], market: Market) -> None:
    for index in range(len(entries)):
        entries[index].exposure += market.snapshots[market.indices[entries[index].symbol]].rate_exposure
    for index in range(len(holdings)):
        if holdings[index].kind == InstrumentKind.RATE and holdings[index].status != HoldingStatus.INACTIVE:
            market.snapshots[market.indices[holdings[index].constituent_id]].rate_exposure = 0.0


@kernel
def _get_reason(fault: int) -> int:
    if fault == ConstituentStatus.SHORT_HISTORY:
        return _WARMING
    if fault == ConstituentStatus.UNKNOWN:
        return _UNKNOWN
    return _STALE if fault == ConstituentStatus.STALE else _DEGRADED


@kernel
def _flag_short_histories(entries: Array[PositionRow], market: Market) -> None:
    """Flag the constituents whose correlations have too few days, even if their own forecasts are `ok`."""
    for index in range(len(entries)):
        if not entries[index].fault and market.snapshots[market.indices[entries[index].symbol]].is_young:
            entries[index].fault = ConstituentStatus.SHORT_HISTORY


@kernel
def _add_realized_variance(
    variance: RealizedVariance, bar_variances: tuple[float, float], has_revised_price: bool, is_unconfirmed: bool
) -> None:
    """Add a bar. Once all prices are confirmed, the bars stand as they were shown, unless one was revised."""
    variance.shown += bar_variances[0]
    variance.confirmed += bar_variances[1]
    variance.has_revision |= has_revised_price
    if not is_unconfirmed:
        variance.shown = variance.confirmed = variance.confirmed if variance.has_revision else variance.shown
        variance.has_revision = False


@kernel
def _close_day(state: BookState, holdings: Array[Holding], market: Market, day: int, time: int) -> int:
    """Write each holding's exposure and return for the backtest, and start the next day.

    A return is NaN if it is unknown or spans missing sessions. Return the cause of the first such, or 0.
    """
    skip_cause, keeps_time, state.has_late_close = 0, False, False
    for index in range(len(holdings)):
        keeps_time |= holdings[index].status == HoldingStatus.OPEN and holdings[index].keeps_time > 0
    for index in range(len(holdings)):
        holding = holdings[index]
        holding.closed_exposure = holding.closed_return = 0.0
        if holding.status == HoldingStatus.INACTIVE or holding.kind == InstrumentKind.RATE:
            continue
        snapshot = market.snapshots[market.indices[holding.constituent_id]]
        quote = get_quote(holding, snapshot, market, day)
        if holding.at_close.size and holding.is_foreign and not _has_recent_rates(holding, market, time):
            skip_cause = ConstituentStatus.NO_RATE.value
        elif holding.at_close.size and holding.kind != InstrumentKind.CASH:
            units = compute_units(
                holding, holding.at_close, snapshot, quote.previous_close, get_close_rate(holding, quote)
            )
            holding.closed_exposure = units * quote.previous_close * quote.rate
            holding.closed_return, cause = _get_session_return(snapshot, day)
            skip_cause = skip_cause or cause
            state.has_late_close |= snapshot.fault == ConstituentStatus.STALE
        # A position that was closed today stays for one more day, in which its last prices can be revised.
        is_obsolete = holding.status == HoldingStatus.CLOSED and not (holding.is_traded or holding.at_close.size)
        start_holding_day(holding, quote)
        if is_obsolete and keeps_time:
            holding.status, holding.pending_count = HoldingStatus.INACTIVE, 0
    state.realized_variance.shown = state.realized_variance.confirmed = 0.0
    return skip_cause


@kernel
def _has_recent_rates(holding: Holding, market: Market, time: int) -> bool:
    """Return whether the holding had a rate at the last close, and has one that is under a day overdue."""
    is_recent = holding.close_rate > 0
    for index in range(MAX_RATE_LEGS):
        leg = holding.rate_legs[index]
        if leg.exponent:
            is_recent &= market.snapshots[market.indices[leg.constituent_id]].due + DAY > time
    return is_recent


@kernel
def _get_session_return(snapshot: ConstituentSnapshot, day: int) -> tuple[float, int]:
    """Return the constituent's return on `day`, which is 0 on a holiday, and the cause if it is NaN."""
    marks = snapshot.marks
    if day not in (marks.date, marks.previous_date):
        is_holiday = day not in (snapshot.date, snapshot.preceding_date)
        cause = ConstituentStatus.NON_POSITIVE_PRICE if marks.is_non_positive else ConstituentStatus.STALE
        return (0.0, 0) if is_holiday else (nan, cause.value)
    session_return = marks.session_return if marks.date == day else marks.previous_return
    return session_return, _get_discontinuity_cause(snapshot, day) if isnan(session_return) else 0


@kernel
def _get_discontinuity_cause(snapshot: ConstituentSnapshot, day: int) -> int:
    is_non_positive = snapshot.marks.non_positive_date == day
    return ConstituentStatus.NON_POSITIVE_PRICE.value if is_non_positive else ConstituentStatus.MISSING_DAYS.value


@kernel
def write_child_contributions(
    state: BookState, holdings: Array[Holding], market: Market, children: Array[PositionRow]
) -> None:
    """Write each child book's net value and VaR contribution, from the `marginal_risk` of each snapshot."""
    for index in range(state.child_count):
        children[index].value = children[index].contribution = 0.0
    for index in range(len(holdings)):
        holding = holdings[index]
        if holding.child_index < 0:
            continue
        child = children[holding.child_index]
        child.symbol = holding.child_id
        if holding.status != HoldingStatus.OPEN or holding.value == 0:
            continue
        snapshot = market.snapshots[market.indices[holding.constituent_id]]
        marginal_risk = 0.0 if holding.kind == InstrumentKind.CASH else snapshot.marginal_risk
        is_priced = holding.kind == InstrumentKind.CASH or snapshot.is_known
        for leg_index in range(MAX_RATE_LEGS if is_funded(holding) and is_priced else 0):
            leg = holding.rate_legs[leg_index]
            if leg.exponent:
                marginal_risk += leg.exponent * market.snapshots[market.indices[leg.constituent_id]].marginal_risk
        child.value += holding.value
        child.contribution += holding.value * marginal_risk
