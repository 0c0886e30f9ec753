"""Decides which books can be published, and up to what time."""

import numpy as np

from ..stream.jit.compiled import entry_point, inline_kernel, kernel
from ..stream.jit.record import Array, Record
from ..stream.times import BAR, HOUR
from .constituent import NEVER
from .constituent_store import FeedQueue, update_overdue_flag
from .instruments import InstrumentKind
from .pnl import Holding, HoldingStatus
from .valuation import BookState

# A symbol that no book holds keeps its updates for this long, for a book that buys it while a little behind.
_UNHELD_RETENTION = HOUR
# Books that run together share one matrix, whose cost grows with the square of their constituents.
_MAX_CONSTITUENTS_PER_RUN = 1000


class PublishPlan(Record):
    """A book's holdings are the `count` from index `first`, and its next change is due at `change_time`.

    Its bars before `complete_before` have all arrived, and are published up to `frontier`. `newest_time` is that of
    the latest update of its constituents. It has a record at `forced_time` even if none of them has one.
    """

    first: int
    count: int
    change_time: int
    complete_before: int
    frontier: int
    newest_time: int
    forced_time: int
    interim_time: int
    is_changed: int


@kernel
def find_forced_time(plan: PublishPlan, state: BookState, after: int) -> int:
    """Return the first time beyond `after` at which the book has a record even without a bar, or NEVER.

    Its day closes once a constituent has passed the close, so a session that is cut short still ends.
    """
    close_time = state.close_time if after < state.close_time <= plan.newest_time else NEVER
    return min(close_time, plan.forced_time if plan.forced_time > after else NEVER)


@entry_point
def find_ready_books(
    plans: Array[PublishPlan],
    states: Array[BookState],
    holdings: Array[Holding],
    feeds: Array[FeedQueue],
    now: int,
    complete_until: int,
    time_range: tuple[int, int],
    ready_ids: np.ndarray,
) -> int:
    """Write the ids of the books that have a record to publish into `ready_ids`, and return their count.

    `now` is 0 unless constituents may become overdue. Nothing more will come up to `complete_until`. `time_range`
    holds the times of the earliest and the latest update of any symbol.
    """
    first_due = NEVER
    for index in range(len(feeds)):
        feeds[index].is_live |= 0 < now <= feeds[index].progress.valid_until
        first_due = min(first_due, feeds[index].progress.due)
    count = 0
    for book_id in range(len(plans)):
        plan = plans[book_id]
        book_holdings = holdings[plan.first : plan.first + plan.count]
        if _plan_book(plan, states[book_id], book_holdings, feeds, now, complete_until, time_range, first_due):
            ready_ids[count], count = book_id, count + 1
    return count


@inline_kernel
def _is_awaited(holding: Holding) -> bool:
    return holding.status != HoldingStatus.INACTIVE and holding.kind != InstrumentKind.CASH


@kernel
def _plan_book(
    plan: PublishPlan,
    state: BookState,
    holdings: Array[Holding],
    feeds: Array[FeedQueue],
    now: int,
    complete_until: int,
    time_range: tuple[int, int],
    first_due: int,
) -> bool:
    (earliest, latest), due, newest, is_active = time_range, NEVER, 0, False
    for index in range(len(holdings)):
        is_active |= holdings[index].status != HoldingStatus.INACTIVE
        if _is_awaited(holdings[index]):
            progress = feeds[holdings[index].constituent_id].progress
            due, newest = min(due, progress.due), max(newest, progress.newest * holdings[index].keeps_time)
            if due == first_due and newest == latest:
                break  # No other constituent can change either.
    plan.newest_time, plan.forced_time = newest, plan.interim_time if is_active and plan.interim_time else NEVER
    required_time = max(newest, plan.change_time if plan.change_time <= latest else 0)
    if due <= max(required_time, now):
        due = _skip_overdue_feeds(plan, state, holdings, feeds, now, required_time)
    plan.complete_before = max(due, complete_until + 1)
    plan.frontier = min(plan.complete_before, plan.change_time)
    # A book with no known constituent says so once, at a time that holds up none of their history.
    if is_active and newest == 0 and state.next_bar == 0 and earliest and plan.complete_before >= NEVER:
        plan.forced_time = max(earliest - BAR, (state.time // BAR + 1) * BAR)
    has_new_bars = newest > state.time and plan.frontier > max(state.next_bar, state.time + 1)
    return has_new_bars or state.time < plan.forced_time < plan.frontier


@kernel
def _skip_overdue_feeds(
    plan: PublishPlan, state: BookState, holdings: Array[Holding], feeds: Array[FeedQueue], now: int, required_time: int
) -> int:
    """Return the earliest due time of the feeds that are not overdue.

    A live feed that becomes overdue forces one record, and then one at each of the book's closes.
    """
    earliest_due = NEVER
    for index in range(len(holdings)):
        if not _is_awaited(holdings[index]):
            continue
        feed = feeds[holdings[index].constituent_id]
        due = feed.progress.due
        if feed.is_live or due <= required_time:
            update_overdue_flag(feed, now)
        if not feed.is_overdue:
            earliest_due = min(earliest_due, due)
        elif feed.is_live and holdings[index].keeps_time:
            if due > state.time:
                plan.forced_time = min(plan.forced_time, due)
            elif state.time < state.close_time < now - (feed.progress.valid_until - due):
                plan.forced_time = min(plan.forced_time, state.close_time)
    return earliest_due


@entry_point
def assign_snapshot_indices(
    plans: Array[PublishPlan], holdings: Array[Holding], ready_ids: np.ndarray, indices: np.ndarray
) -> int:
    """Number the constituents of the first few ready books in `indices`, by id. Return how many books those are."""
    for constituent_id in range(len(indices)):
        indices[constituent_id] = -1
    book_count = constituent_count = 0
    while book_count < len(ready_ids) and constituent_count < len(indices):
        plan, is_full = plans[ready_ids[book_count]], constituent_count > _MAX_CONSTITUENTS_PER_RUN
        new_count = _mark_constituents(holdings[plan.first : plan.first + plan.count], indices, not is_full)
        if new_count and is_full:
            break
        book_count, constituent_count = book_count + 1, constituent_count + new_count
    book_count, constituent_count = len(ready_ids) if constituent_count == len(indices) else book_count, 0
    for constituent_id in range(len(indices)):
        if indices[constituent_id] == 0:
            indices[constituent_id], constituent_count = constituent_count, constituent_count + 1
    return book_count


@kernel
def _mark_constituents(holdings: Array[Holding], indices: np.ndarray, should_mark: bool) -> int:
    """Count the holdings whose constituent is unmarked, and set its index to 0 if `should_mark`."""
    new_count = 0
    for index in range(len(holdings)):
        if indices[holdings[index].constituent_id] < 0 and holdings[index].status != HoldingStatus.INACTIVE:
            indices[holdings[index].constituent_id], new_count = 0 if should_mark else -1, new_count + 1
    return new_count


@entry_point
def write_consumed_times(
    plans: Array[PublishPlan],
    states: Array[BookState],
    holdings: Array[Holding],
    feeds: Array[FeedQueue],
    consumed_times: np.ndarray,
) -> None:
    """Write, for each constituent, the time that every book which holds it, or will, has passed."""
    for constituent_id in range(len(feeds)):
        consumed_times[constituent_id] = NEVER
    earliest_time, earliest_count = NEVER, 0
    for book_id in range(len(plans)):
        earliest_time = min(earliest_time, states[book_id].time if plans[book_id].count else NEVER)
    for book_id in range(len(plans)):
        if earliest_count == len(feeds):
            break  # No other book can lower any of the times.
        plan, time = plans[book_id], states[book_id].time
        for index in range(plan.first, plan.first + plan.count):
            holding = holdings[index]
            passed_time = time if holding.status != HoldingStatus.INACTIVE else max(time, plan.change_time - 1)
            if passed_time < consumed_times[holding.constituent_id]:
                consumed_times[holding.constituent_id] = passed_time
                earliest_count += passed_time == earliest_time
    for constituent_id in range(len(feeds)):
        if consumed_times[constituent_id] >= NEVER - 1:
            consumed_times[constituent_id] = feeds[constituent_id].progress.newest - _UNHELD_RETENTION
