"""What each book has been told to hold: changes in log order, snapshots, file versions and the tree of books."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from ..stream.errors import EventError
from ..stream.schema.book import Position
from ..stream.symbols import canonicalize_symbol
from ..stream.times import to_micros
from .instruments import HoldingKey, InstrumentKind, classify_instrument

_get_due_time = attrgetter("due_time")


class PositionChange(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The whole new size of one position, or with no `symbol` only a new `limit`. An unstated time or limit is 0.

    `size` is a value, or a quantity times its multiplier and delta. `identity` tells positions in one symbol apart.
    `source_book` names the descendant that holds the position, and is empty for a book's own. `log_time` is when
    the change was logged, and dates a quantity that has no `time` or `as_of_date`.
    The change takes effect at `due_time`, unless
    one that follows it by `order_time` and `time` already has.
    """

    time: int
    symbol: str
    size: float
    is_quantity: bool
    limit: float = 0.0
    from_file: bool = False
    identity: str = ""
    kind: int = InstrumentKind.SHARE.value
    currency: str = ""
    source_book: str = ""
    log_time: int = 0
    order_time: int = 0
    due_time: int = 0
    as_of_date: int = 0
    expiry_date: int = 0

    @property
    def key(self) -> str:
        """Changes with the same key replace each other."""
        own_key = self.identity or self.symbol
        return f"{own_key}\n{self.source_book}" if self.source_book else own_key

    @property
    def holding_key(self) -> HoldingKey:
        return HoldingKey(self.symbol, self.key, self.kind, self.currency, self.is_quantity)


def build_position_change(position: Position, from_file: bool = False) -> PositionChange:
    time = max(to_micros(position.time), 1) if position.time else 0
    limit = 0.0 if from_file else position.limit or 0.0
    if position.symbol is None:
        return PositionChange(time, "", 0.0, False, limit, from_file)
    symbol, kind = canonicalize_symbol(position.symbol), classify_instrument(position)
    size = position.value or (position.quantity or 0.0) * position.multiplier
    size *= (-1 if position.side == "short" and size > 0 else 1) * (1 if position.delta is None else position.delta)
    terms = [position.expiry, position.right, position.strike, kind == InstrumentKind.OPTION and "option"]
    if kind == InstrumentKind.CASH:
        terms = ["cash", position.currency]
    identity = " ".join(map(str, [symbol, *filter(None, terms)])) if any(terms) else ""
    return PositionChange(
        time,
        symbol,
        size,
        position.value is None,
        limit,
        from_file,
        f"id {position.position_id}" if position.position_id else identity,
        kind.value,
        position.currency or "",
        as_of_date=_count_days(position.as_of),
        expiry_date=_count_days(position.expiry),
    )


def _count_days(day: date | None) -> int:
    """Return the days since 1970, or 0 for None."""
    return (day - date(1970, 1, 1)).days if day else 0


def build_closing_change(change: PositionChange, time: int, from_file: bool) -> PositionChange:
    return replace(change, time=time, size=0.0, limit=0.0, from_file=from_file, log_time=0, order_time=0, due_time=0)


def add_lots(book: str, changes: Iterable[PositionChange]) -> list[PositionChange]:
    """Sum the changes of one key and time. Raise `EventError` if they describe different instruments."""
    totals: dict[tuple[str, int], PositionChange] = {}
    for change in changes:
        if other := totals.get((change.key, change.time)):
            if other.is_quantity != change.is_quantity:
                raise EventError("invalid", f"the book {book} holds {change.symbol} both by value and by quantity")
            if other.holding_key != change.holding_key:
                raise EventError("invalid", f"the lots of {change.key} in the book {book} differ in their instrument")
            change = replace(change, size=change.size + other.size, limit=change.limit or other.limit)
        totals[change.key, change.time] = change
    return list(totals.values())


def build_timelines(book: str, positions: Sequence[Position], is_snapshot: bool) -> dict[str, list[PositionChange]]:
    """Return the changes of each key in a book's file, in time order. A snapshot closes what it omits."""
    changes_by_time: dict[int, dict[str, PositionChange]] = defaultdict(dict)
    for change in add_lots(book, (build_position_change(position, True) for position in positions if position.symbol)):
        changes_by_time[change.time][change.key] = change
    timelines: dict[str, list[PositionChange]] = defaultdict(list)
    previous: dict[str, PositionChange] = {}
    for time, changes in sorted(changes_by_time.items()):
        for key, change in (previous | changes).items():
            timelines[key].append(change if key in changes else build_closing_change(change, time, True))
        previous = changes if is_snapshot else {}
    return dict(timelines)


class PositionSchedule(msgspec.Struct):
    """One book's positions, with those of its descendants.

    `current` holds the change in force for each key, and `pending` those to come, by due time. `file_timelines`,
    `file_limit` and `file_parent` are what the file last said, so that only its edits override events.
    `undated_times` holds the log time of each key's last undated change: whatever is logged later follows that.
    """

    pending: list[PositionChange] = []
    file_timelines: dict[str, list[PositionChange]] = msgspec.field(default={}, name="filed")
    file_limit: float = msgspec.field(default=0.0, name="filed_limit")
    current: dict[str, PositionChange] = {}
    undated_times: dict[str, int] = {}
    is_in_file: bool = False
    has_events: bool = False
    file_parent: str = ""
    parent: str = ""
    snapshot_time: int = 0
    format_1_times: dict[str, int] = msgspec.field(default={}, name="dated")

    def list_changes(self) -> list[PositionChange]:
        return [*self.current.values(), *self.pending]

    def compute_file_edits(self, timelines: dict[str, list[PositionChange]]) -> list[PositionChange]:
        """Take a new version of the file, and return the changes of the keys whose rows differ."""
        old_timelines, self.file_timelines = self.file_timelines, timelines
        edited_keys = [key for key in timelines | old_timelines if timelines.get(key) != old_timelines.get(key)]
        changes = []
        for key in edited_keys:
            changes += [build_closing_change(change, 0, True) for change in old_timelines.get(key, [])[:1]]
            changes += timelines.get(key, [])
        return changes

    def cancel_file_changes(self, keys: set[str], after: int) -> None:
        """Withdraw what an earlier version of the file scheduled for `keys` beyond the time `after`."""
        self.pending = [
            change for change in self.pending if not (change.from_file and change.time > after and change.key in keys)
        ]

    def complete_snapshot(self, changes: list[PositionChange], time: int) -> list[PositionChange]:
        """Add a closing change for each position that the snapshot of `time` omits. Ignore an outdated snapshot.

        A dated snapshot may come in several messages.
        """
        if 0 < time < self.snapshot_time:
            return []
        is_continuation = 0 < time == self.snapshot_time
        self.snapshot_time = time or self.snapshot_time
        if is_continuation:
            return changes
        stated_keys = {change.key for change in changes}
        latest = {change.key: change for change in self.list_changes() if change.symbol and not change.source_book}
        omitted = [change for key, change in latest.items() if change.size and key not in stated_keys]
        return [*(build_closing_change(change, time, False) for change in omitted), *changes]

    def assign_times(
        self, changes: Sequence[PositionChange], log_time: int, book_time: int, is_caught_up: bool
    ) -> list[PositionChange]:
        """Order `changes` after all earlier undated ones, so that any reading of the log ends in the same positions.

        An undated change is due at the book's next record if `is_caught_up`, and otherwise at `log_time`. A book's
        first changes hold from its start.
        """
        if self.current or self.pending:
            for key in {change.key for change in changes if not change.time or change.from_file}:
                in_force = self.current[key].order_time if key in self.current else 0
                self.undated_times[key] = max(log_time or book_time, self.undated_times.get(key, 0), in_force) + 1
        timed_changes = []
        for change in changes:
            order_time = max(change.time, self.undated_times.get(change.key, 0))
            due_time = change.time if is_caught_up else order_time
            timed_changes.append(replace(change, log_time=log_time, order_time=order_time, due_time=due_time))
        return timed_changes

    def insert_changes(self, changes: Iterable[PositionChange]) -> None:
        for change in changes:
            insort(self.pending, change, key=_get_due_time)

    def release_undated_changes(self) -> None:
        """Make each pending change due at its own time, so that undated ones apply at once."""
        self.pending = sorted((replace(change, due_time=change.time) for change in self.pending), key=_get_due_time)

    def pop_due_changes(self, until: int) -> tuple[dict[HoldingKey, PositionChange], float]:
        """Put the changes that are due by `until` in force. Return them by holding, and any new limit."""
        count = bisect_right(self.pending, until, key=_get_due_time)
        changes_by_holding, limit = {}, 0.0
        for change in self.pending[:count]:
            previous = self.current.get(change.key)
            if previous and (change.order_time, change.time) < (previous.order_time, previous.time):
                continue
            self.current[change.key], limit = change, change.limit or limit
            if previous and previous.size and previous.holding_key != change.holding_key:
                changes_by_holding[previous.holding_key] = replace(change, size=0.0)
            if change.symbol:
                changes_by_holding[change.holding_key] = change
        del self.pending[:count]
        return changes_by_holding, limit
