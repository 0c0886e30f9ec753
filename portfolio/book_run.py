"""Computes the records of the ready books, bar by bar, on a copy of their constituents' state."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..stream.jit.compiled import entry_point, kernel
from ..stream.jit.record import Array
from ..stream.schema.book_batch import BookBatch, BookRow, PositionRow
from ..stream.schema.market_update import MarketUpdate
from .backtest import BacktestDay, BacktestSummary, update_log_tail_scale
from .book_store import BookStore
from .constituent import NEVER, Constituent, ConstituentSnapshot, ConstituentStatus, write_snapshot
from .constituent_store import ConstituentStore, FeedQueue, apply_feed_until, get_feed_sessions
from .covariance import (
    CorrelationEstimator,
    add_earnings_covariance,
    write_common_covariance,
    write_standard_deviations,
)
from .pnl import Holding, HoldingStatus, Market
from .scheduler import PublishPlan, find_forced_time
from .valuation import BookState, BookStep, value_book, write_child_contributions
from .value_at_risk import (
    BOOK_HORIZON_COUNT,
    NO_DENSE_ROW,
    CovarianceScratch,
    allocate_scratch,
    get_exposure,
    get_region_bit,
    has_multiple_bits,
    write_losses,
    write_variances,
)
from .variance_components import ONE_DAY, TO_CLOSE, VarianceSource

# Books of more positions than this, in one region, are multiplied together by BLAS.
MAX_SPARSE_POSITIONS = 64


@entry_point
def advance_constituents(
    after: int,
    ready: np.ndarray,
    plans: Array[PublishPlan],
    book_states: Array[BookState],
    feeds: Array[FeedQueue],
    constituents: Array[Constituent],
    snapshots: Array[ConstituentSnapshot],
    log: Array[MarketUpdate],
    links: np.ndarray,
    sessions: np.ndarray,
) -> int:
    """Advance the constituents to the first time `after` at which a book may have a record, and return it."""
    time, frontier = NEVER, 0
    for book in ready:
        frontier = max(frontier, plans[book].frontier)
        time = min(time, find_forced_time(plans[book], book_states[book], after))
    for index in range(len(constituents)):
        feed, constituent = feeds[index], constituents[index]
        apply_feed_until(after, feed, constituent, log, links, sessions)
        time = min(
            time, constituent.time if constituent.time > after else log[feed.head].time if feed.queue_length else NEVER
        )
    if time >= frontier:
        return NEVER
    for index in range(len(constituents)):
        apply_feed_until(time, feeds[index], constituents[index], log, links, sessions)
        snapshots[index].region = feeds[index].region
        write_snapshot(snapshots[index], constituents[index], get_feed_sessions(feeds[index], sessions), time)
        if feeds[index].has_unknown_calendar and snapshots[index].is_known:
            snapshots[index].fault = ConstituentStatus.CALENDAR_ASSUMED
    return time


@entry_point
def value_books(
    time: int,
    ready: np.ndarray,
    plans: Array[PublishPlan],
    book_states: Array[BookState],
    holdings: Array[Holding],
    snapshot_indices: np.ndarray,
    snapshots: Array[ConstituentSnapshot],
    rows: Array[BookRow],
    steps: Array[BookStep],
    entries: Array[PositionRow],
    used: int,
    weights: np.ndarray,
) -> tuple[int, int, int, int]:
    """Begin a row for each book that has a record at `time`.

    Return the counts of rows, of used entries, of dense books, and of books whose backtest needs an update.
    """
    market = Market(snapshots, snapshot_indices)
    row_count = dense_count = backtest_count = 0
    for book_id in ready:
        plan, state = plans[book_id], book_states[book_id]
        book_holdings = holdings[plan.first : plan.first + plan.count]
        if not state.time < time < plan.frontier:
            continue
        has_bar = _has_bar(book_holdings, snapshot_indices, snapshots)
        if has_bar or time == find_forced_time(plan, state, state.time):
            row, step = rows[row_count], steps[row_count]
            row.book, row.time, row.first, plan.is_changed = book_id, time, used, True
            value_book(state, book_holdings, market, row, entries[used:], step)
            row.child_count, row.interim = (
                state.child_count,
                time == plan.interim_time and not (has_bar or row.at_close),
            )
            row.positions_changed = state.has_position_change
            state.has_position_change &= row.interim
            is_dense = row.entry_count > MAX_SPARSE_POSITIONS and _write_weights(
                entries[used : used + row.entry_count], snapshot_indices, snapshots, step.next_day, weights, dense_count
            )
            step.dense_row_index = dense_count if is_dense else NO_DENSE_ROW
            row_count, used = row_count + 1, used + row.entry_count + row.child_count
            dense_count += is_dense
            backtest_count += row.at_close or step.needs_revision
    return row_count, used, dense_count, backtest_count


@kernel
def _has_bar(holdings: Array[Holding], snapshot_indices: np.ndarray, snapshots: Array[ConstituentSnapshot]) -> bool:
    for index in range(len(holdings)):
        if (
            holdings[index].status != HoldingStatus.INACTIVE
            and holdings[index].keeps_time
            and snapshots[snapshot_indices[holdings[index].constituent_id]].has_bar
        ):
            return True
    return False


@kernel
def _write_weights(
    entries: Array[PositionRow],
    snapshot_indices: np.ndarray,
    snapshots: Array[ConstituentSnapshot],
    day: int,
    weights: np.ndarray,
    dense_row: int,
) -> bool:
    """Write the exposures to row `dense_row` of `weights`. Return whether all constituents are in one region."""
    to_close, one_day, regions = weights[TO_CLOSE, dense_row], weights[ONE_DAY, dense_row], 0
    for index in range(len(one_day)):
        to_close[index] = one_day[index] = 0
    for index in range(len(entries)):
        column = snapshot_indices[entries[index].symbol]
        to_close[column] = get_exposure(entries[index], snapshots[column], TO_CLOSE, day)
        one_day[column] = entries[index].exposure
        regions |= get_region_bit(snapshots[column])
    return not has_multiple_bits(regions)


@entry_point
def write_shared_covariances(
    constituents: Array[Constituent], correlations: np.ndarray, deviations: np.ndarray, matrices: np.ndarray
) -> None:
    """Write the covariance of all `constituents` for each horizon.

    Horizons other than one day need only the quadratic form, so their upper triangle is folded into the lower.
    """
    for horizon in range(BOOK_HORIZON_COUNT):
        _write_intraday_covariance(constituents, correlations, horizon, deviations, matrices[horizon])
        add_earnings_covariance(correlations, deviations, matrices[horizon])
        for i in range(len(constituents) if horizon != ONE_DAY else 0):
            row = matrices[horizon, i]
            for j in range(len(row)):
                row[j] *= np.float32(2 if j < i else j == i)


@entry_point
def write_covariance_parts(
    constituents: Array[Constituent],
    correlations: np.ndarray,
    horizon: int,
    deviations: np.ndarray,
    matrices: np.ndarray,
) -> None:
    """Write the covariance without earnings to `matrices[0]`, and add that of earnings to `matrices[1]`."""
    _write_intraday_covariance(constituents, correlations, horizon, deviations, matrices[0])
    add_earnings_covariance(correlations, deviations, matrices[1])


@kernel
def _write_intraday_covariance(
    constituents: Array[Constituent], correlations: np.ndarray, horizon: int, deviations: np.ndarray, matrix: np.ndarray
) -> None:
    for index in range(len(constituents)):
        write_standard_deviations(constituents[index], horizon, deviations, index)
    write_common_covariance(correlations, deviations, len(constituents), matrix)


@entry_point
def compute_book_risk(
    plans: Array[PublishPlan],
    book_states: Array[BookState],
    holdings: Array[Holding],
    snapshot_indices: np.ndarray,
    snapshots: Array[ConstituentSnapshot],
    constituents: Array[Constituent],
    rows: Array[BookRow],
    steps: Array[BookStep],
    entries: Array[PositionRow],
    correlations: np.ndarray,
    products: np.ndarray,
    *scratch_arrays: Any,
) -> None:
    """Complete the rows. `products` holds each dense book's weights times the shared matrices."""
    scratch = CovarianceScratch(*scratch_arrays)
    for index in range(len(rows)):
        row, step = rows[index], steps[index]
        plan, state, book_entries = (
            plans[row.book],
            book_states[row.book],
            entries[row.first : row.first + row.entry_count],
        )
        write_variances(
            row, book_entries, snapshot_indices, constituents, snapshots, step, correlations, products, scratch
        )
        write_losses(state, row, book_entries, snapshot_indices, snapshots)
        state.last.reason, state.last.valid_until = row.reason, row.valid_until
        state.last.value_at_risk = row.losses[ONE_DAY, 0]
        _write_backtest(state.backtest, row)
        if row.at_close:
            state.value_at_risk_99, state.value_at_risk_975 = row.losses[ONE_DAY, 0], row.losses[ONE_DAY, 1]
        if row.child_count:
            book_holdings, children = (
                holdings[plan.first : plan.first + plan.count],
                entries[row.first + row.entry_count :],
            )
            write_child_contributions(state, book_holdings, Market(snapshots, snapshot_indices), children)


@kernel
def _write_backtest(summary: BacktestSummary, row: BookRow) -> None:
    row.exceptions_99_1d, row.exception_days = summary.exception_count, summary.tested_day_count
    row.skipped_days, row.static_profit_previous_day = summary.skipped_day_count, summary.recent_pnl[row.at_close]
    for index in range(len(row.exception_dates)):
        row.exception_dates[index] = summary.exception_dates[index]
        row.skipped_dates[index], row.skip_causes[index] = summary.skipped_dates[index], summary.skip_causes[index]


_MAX_BATCH_ROWS, _MAX_BATCH_ENTRIES = 1 << 14, 1 << 20
_TRIANGLE_BLOCK_COLUMNS = 128
_BACKTEST_STEP_FIELDS = ("needs_revision", "closed_day", "pnl")


class CovarianceParts(NamedTuple):
    """The `common` and `earnings` covariance matrices of some constituents, and their inputs to `asynchrony`."""

    common: np.ndarray
    earnings: np.ndarray
    daily_vectors: np.ndarray
    daily_weights: np.ndarray
    regions: np.ndarray
    staleness: np.ndarray


class BookRun:
    """Books lag by different amounts, so the constituents themselves stay where the slowest needs them."""

    def __init__(self, constituents: ConstituentStore, constituent_ids: np.ndarray) -> None:
        self._store = constituents
        self._feeds, self._constituents = (
            constituents.feeds.take(constituent_ids),
            constituents.states.take(constituent_ids),
        )
        self._snapshots = np.empty(len(constituent_ids), ConstituentSnapshot.dtype)
        self._correlations = CorrelationEstimator(len(constituent_ids))

    def iter_batches(
        self, book_states: BookStore, ready: np.ndarray, snapshot_indices: np.ndarray
    ) -> Iterator[BookBatch]:
        constituents, snapshots, plans = self._constituents, self._snapshots, book_states.plans
        books = plans, book_states.states, book_states.holdings, snapshot_indices, snapshots
        sizes, states = plans["count"][ready], book_states.states
        positions, time = int(sizes.sum() + states["child_count"][ready].sum()), int(states["time"][ready].min())
        dense = _DenseBooks(int(np.count_nonzero(sizes > MAX_SPARSE_POSITIONS)), len(constituents))
        scratch, steps = (
            allocate_scratch(min(int(sizes.max()), len(constituents))),
            np.empty(len(ready), BookStep.dtype),
        )
        max_bars = max(min(_MAX_BATCH_ROWS // len(ready), _MAX_BATCH_ENTRIES // positions), 1)
        bars, time = 1, self._advance(time, ready, plans, states)
        while time < NEVER:
            rows, entries = (np.empty(bars * len(ready), BookRow.dtype), np.empty(bars * positions, PositionRow.dtype))
            filled = used = 0
            while time < NEVER and filled + len(ready) <= len(rows) and used + positions <= len(entries):
                free = rows[filled:]
                count, used, dense_count, backtest_count = value_books(
                    time, ready, *books, free, steps, entries, used, dense.weights
                )
                if backtest_count:
                    self._update_backtests(book_states, free[:count], steps, snapshot_indices)
                if count:
                    self._correlations.update_matrices(constituents)
                    correlations = self._correlations.matrices
                    if dense_count:
                        dense.multiply(dense_count, constituents, correlations)
                    compute_book_risk(
                        *books, constituents, free[:count], steps, entries, correlations, dense.products, *scratch
                    )
                filled, time = filled + count, self._advance(time, ready, plans, states)
            if filled:
                yield BookBatch(
                    book_states.names, self._store.symbols, rows[:filled], entries[:used], book_states.base_currency
                )
            bars = min(8 * bars, max_bars)

    def _update_backtests(self, store: BookStore, rows: np.ndarray, steps: np.ndarray, indices: np.ndarray) -> None:
        """Revise the earlier days and add the closed one, for each of `rows` that needs it."""
        columns = rows["book"], rows["at_close"], rows["skip_cause"], *(steps[name] for name in _BACKTEST_STEP_FIELDS)
        for book_id, at_close, skip_cause, needs_revision, date, pnl in zip(
            *map(np.ndarray.tolist, columns), strict=False
        ):
            if not (at_close or needs_revision):
                continue
            backtest, state = store.backtests[book_id], BookState(store.states[int(book_id)])
            excess_exceptions = backtest.revise_days(self._constituents, indices) if needs_revision else 0.0
            if at_close:
                state.backtest.recent_dates[:] = date, state.backtest.recent_dates[0]
                thresholds = float(state.value_at_risk_99), float(state.value_at_risk_975)
                if thresholds[0] > 0:
                    day = BacktestDay(date, *thresholds, pnl, skip_cause)
                    excess_exceptions += backtest.add_day(day, store.get_holdings(book_id))
                store.update_currency_holdings(book_id)
            state.log_tail_scale = update_log_tail_scale(state.log_tail_scale, excess_exceptions)
            backtest.write_summary(state.backtest)

    def compute_covariance_parts(self, time: int, horizon: int) -> CovarianceParts:
        plans, count = np.zeros(1, PublishPlan.dtype), len(self._constituents)
        plans["forced_time"], plans["frontier"] = time, NEVER
        self._advance(time - 1, np.zeros(1, np.int64), plans, np.zeros(1, BookState.dtype))
        self._correlations.update_matrices(self._constituents)
        deviations, matrices = np.empty((len(VarianceSource), count)), np.zeros((2, count, count))
        write_covariance_parts(self._constituents, self._correlations.matrices, horizon, deviations, matrices)
        daily, snapshots = self._constituents["daily"], self._snapshots
        daily_vectors = daily["sums"] * snapshots["daily_scale"][:, None]
        first_part, second_part = matrices
        return CovarianceParts(
            first_part, second_part, daily_vectors, daily["learned"], snapshots["region"], snapshots["staleness"]
        )

    def _advance(self, after: int, ready: np.ndarray, plans: np.ndarray, states: np.ndarray) -> int:
        queues = self._store.log, self._store.links, self._store.sessions
        return advance_constituents(
            after, ready, plans, states, self._feeds, self._constituents, self._snapshots, *queues
        )


class _DenseBooks:
    """Multiplies dense books by the shared matrices in single precision: twice as fast, and accurate to six digits."""

    def __init__(self, books: int, constituents: int) -> None:
        self.weights = np.empty((ONE_DAY + 1, books, constituents), np.float32)
        self.products = np.empty((BOOK_HORIZON_COUNT, books, constituents), np.float32)

    def multiply(self, dense_count: int, constituents: np.ndarray, correlations: np.ndarray) -> None:
        matrices = np.empty((BOOK_HORIZON_COUNT, len(constituents), len(constituents)), np.float32)
        write_shared_covariances(
            constituents, correlations, np.empty((len(VarianceSource), len(constituents)), np.float32), matrices
        )
        for horizon, matrix in enumerate(matrices):
            weights, products = self.weights[min(horizon, ONE_DAY), :dense_count], self.products[horizon, :dense_count]
            step = len(constituents) if horizon == ONE_DAY else _TRIANGLE_BLOCK_COLUMNS
            for first in range(0, len(constituents), step):
                columns = slice(first, first + step)
                np.matmul(weights[:, first:], matrix[first:, columns], out=products[:, columns])
