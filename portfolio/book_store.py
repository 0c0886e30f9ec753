"""Every book's state and holdings as arrays, kept in step with its scheduled positions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from ..stream.currencies import infer_currency
from ..stream.errors import EventError
from ..stream.schema.rows import concatenate_records, ensure_capacity, take_records
from ..stream.times import DAY
from .backtest import Backtest
from .constituent import NEVER, ConstituentStatus
from .constituent_store import MAX_SYMBOLS, ConstituentStore
from .instruments import Conversion, HoldingKey, InstrumentKind, find_conversion
from .pnl import Holding, HoldingStatus
from .positions import PositionChange, PositionSchedule
from .scheduler import PublishPlan
from .valuation import BookState

_NO_CONVERSION = Conversion(1.0, ())


class BookStore:
    """Books have ids in the order of their creation. All their holdings lie in one array, each book's by symbol.

    A book that `is_owned` rejects has a schedule but no holdings, since only its ancestors are published here.
    """

    def __init__(
        self, constituents: ConstituentStore, base_currency: str | None, is_owned: Callable[[str], bool]
    ) -> None:
        self.base_currency, self.is_owned = base_currency, is_owned
        self.names: list[str] = []
        self.ids_by_name: dict[str, int] = {}
        self.schedules: list[PositionSchedule] = []
        self.backtests: list[Backtest] = []
        self.holding_indices: list[dict[HoldingKey, int]] = []
        self.states, self._plans = np.zeros(0, BookState.dtype), np.zeros(0, PublishPlan.dtype)
        self.plans, self.holdings = self._plans, np.zeros(0, Holding.dtype)
        self.outdated_ids: set[int] = set()
        self._constituents, self._holding_count = constituents, 0
        self._multi_currency_ids: set[int] = set()
        self._validated_symbols: set[str] = set()
        self._currency_revision = constituents.currency_revision

    def get_or_create_id(self, name: str) -> int:
        if name not in self.ids_by_name:
            self.ids_by_name[name] = len(self.names)
            self.names.append(name)
            self.schedules.append(PositionSchedule())
            self.backtests.append(Backtest())
            self.holding_indices.append({})
            self.states = ensure_capacity(self.states, len(self.names))
            self._plans = ensure_capacity(self._plans, len(self.names))
            self.plans = self._plans[: len(self.names)]
            self.plans["change_time"][-1] = NEVER
            self.backtests[-1].write_summary(BookState(self.states[len(self.names) - 1]).backtest)
        return self.ids_by_name[name]

    def _remove_book(self, name: str) -> None:
        book_id = self.ids_by_name.pop(name)
        self.schedules[book_id], self.backtests[book_id], self.holding_indices[book_id] = (
            PositionSchedule(),
            Backtest(),
            {},
        )
        self.plans["count"][book_id], self.plans["change_time"][book_id] = 0, NEVER
        self.outdated_ids.discard(book_id)
        self._multi_currency_ids.discard(book_id)

    def iter_ancestor_ids(self, book_id: int) -> Iterator[int]:
        while parent := self.schedules[book_id].parent:
            book_id = self.get_or_create_id(parent)
            yield book_id

    def remove_unused_books(self) -> list[str]:
        """Remove and return the books that have no rows in the file, no events and no descendant with either."""
        used_ids = set()
        for book_id in list(self.ids_by_name.values()):
            if self.schedules[book_id].is_in_file or self.schedules[book_id].has_events:
                used_ids |= {book_id, *self.iter_ancestor_ids(book_id)}
        unused_ids = {name: book_id for name, book_id in self.ids_by_name.items() if book_id not in used_ids}
        for book_id in unused_ids.values():
            self.set_parent(book_id, "")
        for name in unused_ids:
            self._remove_book(name)
        return list(unused_ids)

    def get_file_parent(self, name: str) -> str:
        return self.schedules[self.ids_by_name[name]].file_parent if name in self.ids_by_name else ""

    def validate_parents(self, new_parents: Mapping[str, str]) -> None:
        """Raise `EventError` if `new_parents` would make a book its own ancestor."""
        for name in new_parents:
            path = [name]
            while path[-1] and path[-1] not in path[:-1]:
                book_id = self.ids_by_name.get(path[-1])
                path.append(new_parents.get(path[-1], "" if book_id is None else self.schedules[book_id].parent))
            if path[-1]:
                raise EventError("invalid", f"the parents of books form a cycle: {' > '.join(path)}")

    def list_symbols(self) -> list[str]:
        return list(
            {key.symbol: None for keys in self.holding_indices for key in keys if key.kind != InstrumentKind.CASH}
        )

    def get_holdings(self, book_id: int) -> np.ndarray:
        first = self.plans["first"][book_id]
        return self.holdings[first : first + self.plans["count"][book_id]]

    def set_holdings(self, book_id: int, keys: Sequence[HoldingKey], holdings: np.ndarray) -> None:
        """Store `holdings` after all the others. A full array is replaced by one of those that are still in use."""
        self.plans["count"][book_id] = 0
        if self._holding_count + len(holdings) > len(self.holdings):
            retained = concatenate_records([self.get_holdings(other_id) for other_id in range(len(self.plans))])
            counts = self.plans["count"]
            self.plans["first"], self._holding_count = counts.cumsum() - counts, len(retained)
            self.holdings = ensure_capacity(retained, 2 * (len(retained) + len(holdings)))
        self.plans["first"][book_id], self.plans["count"][book_id] = self._holding_count, len(holdings)
        self._holding_count += len(holdings)
        self.get_holdings(book_id).view(np.uint8)[:] = holdings.view(np.uint8)
        self.holding_indices[book_id] = {key: index for index, key in enumerate(keys)}

    def validate_symbol_count(self, name: str, changes: Sequence[PositionChange]) -> None:
        """Raise `EventError` if `changes` would take the book, or one of its ancestors, past `MAX_SYMBOLS`."""
        # An upper bound for any book, which saves a scan of its schedule for each event.
        self._validated_symbols.update(change.symbol for change in changes)
        if len(self._validated_symbols) + len(self._constituents.symbols) <= MAX_SYMBOLS:
            return
        book_id = self.ids_by_name.get(name)
        if book_id is None:
            schedules = [PositionSchedule()]
        else:
            schedules = [self.schedules[target_id] for target_id in (book_id, *self.iter_ancestor_ids(book_id))]
            changes = [change for change in changes if change.holding_key not in self.holding_indices[book_id]]
        for schedule in schedules if changes else ():
            if len(schedule.current) + len(schedule.pending) + len(changes) > MAX_SYMBOLS:
                symbols = {change.symbol for change in (*schedule.list_changes(), *changes) if change.size}
                if len(symbols) > MAX_SYMBOLS:
                    raise EventError("too_many_symbols", f"the book {name} would have over {MAX_SYMBOLS:,} symbols")

    def cancel_file_changes(self, book_id: int, edits: Sequence[PositionChange], after: int) -> None:
        """Withdraw what the file's earlier rows scheduled beyond the time `after`, for the positions in `edits`."""
        self.schedules[book_id].cancel_file_changes({change.key for change in edits}, after)
        for ancestor_id in self.iter_ancestor_ids(book_id):
            keys = {change.key for change in _attribute_changes(edits, self.names[book_id])}
            self.schedules[ancestor_id].cancel_file_changes(keys, after)

    def schedule_changes(self, book_id: int, changes: Sequence[PositionChange]) -> None:
        """Schedule a book's own `changes` in it and in its ancestors."""
        self._insert_changes(book_id, changes)
        if self.schedules[book_id].parent:
            inherited = _attribute_changes(changes, self.names[book_id])
            for ancestor_id in self.iter_ancestor_ids(book_id):
                self._insert_changes(ancestor_id, inherited)

    def set_parent(self, book_id: int, parent: str) -> None:
        """Move a book's positions, with those of its descendants, from its old ancestors to those of `parent`."""
        name, schedule = self.names[book_id], self.schedules[book_id]
        if parent == schedule.parent:
            return
        old_ids = set(self.iter_ancestor_ids(book_id))
        schedule.parent, self.plans["is_changed"][book_id] = parent, True
        new_ids = set(self.iter_ancestor_ids(book_id))
        changes = _attribute_changes(schedule.list_changes(), name)
        keys = {change.key for change in changes}
        for ancestor_id in old_ids - new_ids:
            ancestor = self.schedules[ancestor_id]
            ancestor.pending = [change for change in ancestor.pending if change.key not in keys]
            removed = [ancestor.current.pop(key) for key in keys & ancestor.current.keys()]
            self._queue_trades(ancestor_id, {change.holding_key: replace(change, size=0.0) for change in removed}, 0)
            self._insert_changes(ancestor_id, [])
        for ancestor_id in new_ids - old_ids:
            self._insert_changes(ancestor_id, changes)
        self.outdated_ids |= old_ids | new_ids

    def update_change_time(self, book_id: int) -> None:
        """Call after changing a book's schedule."""
        pending = self.schedules[book_id].pending
        self.plans["change_time"][book_id] = pending[0].due_time if pending else NEVER
        self.plans["is_changed"][book_id] = True

    def _insert_changes(self, book_id: int, changes: Sequence[PositionChange]) -> None:
        self.schedules[book_id].insert_changes(changes)
        self.update_change_time(book_id)
        if any(change.holding_key not in self.holding_indices[book_id] for change in changes if change.symbol):
            self.outdated_ids.add(book_id)

    def prepare_books(self) -> None:
        """Give each scheduled position a holding, and apply the changes that are due before the next record."""
        if self._currency_revision != self._constituents.currency_revision:
            self._currency_revision = self._constituents.currency_revision
            self.outdated_ids.update(self.ids_by_name.values())
        for book_id in sorted(self.outdated_ids):
            if self.is_owned(self.names[book_id]):
                self._arrange_holdings(book_id)
        self.outdated_ids.clear()
        book_times = self.states["time"][: len(self.plans)]
        for book_id in np.flatnonzero(self.plans["change_time"] <= book_times + 1).tolist():
            self.apply_changes(book_id, int(book_times[book_id]) + 1)

    def apply_changes(self, book_id: int, until: int) -> None:
        """Apply the changes that are due by `until`. Every bar before then has been published."""
        changes, limit = self.schedules[book_id].pop_due_changes(until)
        self.update_change_time(book_id)
        state = BookState(self.states[book_id])
        if limit:
            state.limit, state.needs_record = limit, True
        if changes and self.is_owned(self.names[book_id]):
            state.time = max(state.time, until - 1)
            self._queue_trades(book_id, changes, until)

    def _queue_trades(self, book_id: int, changes: dict[HoldingKey, PositionChange], time: int) -> None:
        indices_by_key, holdings = self.holding_indices[book_id], self.get_holdings(book_id)
        changes = {key: change for key, change in changes.items() if key in indices_by_key}
        indices = np.array([indices_by_key[key] for key in changes], np.int64)
        sizes = np.array([change.size for change in changes.values()])
        times = np.array(
            [change.time or change.as_of_date * DAY or change.log_time for change in changes.values()], np.int64
        )
        holdings["expiry_date"][indices] = [change.expiry_date for change in changes.values()]
        pending, counts = holdings["pending"], holdings["pending_count"][indices]
        latest_sizes = np.where(counts, pending["size"][indices, counts - 1], holdings["current"]["size"][indices])
        # A quantity that is sent again after a split means the new shares, so only a value can be a repeat.
        is_trade = (sizes != latest_sizes) | ((holdings["is_quantity"][indices] > 0) & (sizes != 0))
        indices, sizes, times, counts = indices[is_trade], sizes[is_trade], times[is_trade], counts[is_trade]
        if not len(indices):
            return
        # A position that was not held at the last close has no rate of that close, only one of an earlier day.
        is_new = (holdings["at_close"]["size"][indices] == 0) & (holdings["is_traded"][indices] == 0)
        holdings["close_rate"][indices[is_new]] = holdings["last_rate"][indices[is_new]] = 0.0
        # Only the last change before a bar counts, besides one that is dated exactly at the bar's end.
        has_earlier = (counts > 0) & (holdings["pending_time"][indices] < time)
        pending[indices[has_earlier], 0] = pending[indices[has_earlier], counts[has_earlier] - 1]
        slots = np.where(has_earlier, 1, np.maximum(counts - 1, 0))
        pending["size"][indices, slots], pending["time"][indices, slots] = sizes, times
        holdings["pending_count"][indices], holdings["pending_time"][indices] = slots + 1, time
        holdings["status"][indices] = np.where(sizes != 0, HoldingStatus.OPEN, HoldingStatus.CLOSED)
        self.states["needs_record"][book_id], self.states["next_bar"][book_id] = True, 0
        self.update_currency_holdings(book_id)

    def update_currency_holdings(self, book_id: int) -> None:
        """Activate the exchange rates that a book's positions need, or flag currencies that cannot be added."""
        if book_id not in self._multi_currency_ids:
            return
        holdings = self.get_holdings(book_id)
        statuses, is_rate = holdings["status"], holdings["kind"] == InstrumentKind.RATE
        if not self.base_currency:
            currencies = np.array([self._get_currency(key) or "" for key in self.holding_indices[book_id]])
            is_counted = (statuses == HoldingStatus.OPEN) & (currencies != "")
            is_mixed = len(set(currencies[is_counted])) > 1
            holdings["fault"] = np.where(is_counted & is_mixed, ConstituentStatus.MIXED_CURRENCIES, 0)
            return
        statuses[is_rate] = HoldingStatus.INACTIVE
        for status in (HoldingStatus.CLOSED, HoldingStatus.OPEN):
            legs = holdings["rate_legs"][~is_rate & (statuses == status)]
            statuses[is_rate & np.isin(holdings["constituent_id"], legs["constituent_id"][legs["exponent"] != 0])] = (
                status
            )
        is_priced = ~is_rate & (holdings["kind"] != InstrumentKind.CASH) & (statuses != HoldingStatus.INACTIVE)
        holdings["keeps_time"][is_rate] = not is_priced.any()

    def _get_currency(self, key: HoldingKey) -> str | None:
        """Return the currency of a holding's prices, or None for an amount that is simply in the book's currency."""
        if key.currency or key.kind in (InstrumentKind.CASH, InstrumentKind.RATE):
            return key.currency or None
        if not (key.is_quantity or self.base_currency):
            return None
        return infer_currency(key.symbol, self._constituents.find_calendar_name(key.symbol))

    def _find_conversion(self, currency: str | None) -> Conversion:
        if not (currency and self.base_currency):
            return _NO_CONVERSION
        return find_conversion(currency, self.base_currency, self._constituents.symbols_by_pair)

    def _arrange_holdings(self, book_id: int) -> None:
        """Rebuild a book's holdings. They are sorted, so that sums do not depend on what else is in the process."""
        old_indices, old_holdings = self.holding_indices[book_id], self.get_holdings(book_id)
        is_active = (old_holdings["status"] != HoldingStatus.INACTIVE).tolist()
        position_keys = {
            key for key, index in old_indices.items() if is_active[index] and key.kind != InstrumentKind.RATE
        }
        position_keys |= {change.holding_key for change in self.schedules[book_id].pending if change.symbol}
        currencies = {key: self._get_currency(key) for key in position_keys}
        conversions = {currency: self._find_conversion(currency) for currency in {None, *currencies.values()}}
        rate_symbols = {symbol for conversion in conversions.values() for symbol, _ in conversion.legs}
        keys = sorted(
            [*position_keys, *(HoldingKey(symbol, "", InstrumentKind.RATE, "", False) for symbol in rate_symbols)]
        )
        padded_holdings = concatenate_records([old_holdings, np.zeros(1, Holding.dtype)])
        holdings = take_records(padded_holdings, np.array([old_indices.get(key, -1) for key in keys], np.int64))
        holdings["constituent_id"] = [self._constituents.get_or_create_id(key.symbol) for key in keys]
        holdings["kind"], holdings["is_quantity"] = [key.kind for key in keys], [key.is_quantity for key in keys]
        holdings["is_value_in_base"] = [not (key.currency or key.is_quantity) for key in keys]
        holdings["keeps_time"] = holdings["kind"] != InstrumentKind.CASH
        holdings["fault"] = 0
        for currency, conversion in conversions.items():
            self._write_conversion(
                holdings, np.flatnonzero([currencies.get(key) == currency for key in keys]), conversion
            )
        self._write_children(book_id, keys, holdings)
        self.set_holdings(book_id, keys, holdings)
        self._multi_currency_ids.discard(book_id)
        if rate_symbols or len(conversions) > 2:
            self._multi_currency_ids.add(book_id)
            self.update_currency_holdings(book_id)
        if len(keys) and not self.states["time"][book_id]:
            # A book that is created later than its constituents begins where they stand.
            self.states["time"][book_id] = max(
                self._constituents.states["time"][holdings["constituent_id"]].max() - 1, 0
            )

    def _write_conversion(self, holdings: np.ndarray, indices: np.ndarray, conversion: Conversion) -> None:
        holdings["is_foreign"][indices], holdings["rate_scale"][indices] = (
            conversion != _NO_CONVERSION,
            conversion.scale,
        )
        holdings["rate_legs"][indices] = 0
        for leg_index, (symbol, exponent) in enumerate(conversion.legs):
            holdings["rate_legs"][indices, leg_index] = self._constituents.get_or_create_id(symbol), exponent

    def _write_children(self, book_id: int, keys: Sequence[HoldingKey], holdings: np.ndarray) -> None:
        """Attribute each inherited holding to the direct child that it comes through."""
        sources = [key.position_key.partition("\n")[2] for key in keys]
        child_ids = {}
        for source in self.ids_by_name.keys() & sources:
            path = [self.ids_by_name[source], *self.iter_ancestor_ids(self.ids_by_name[source])]
            if book_id in path[1:]:
                child_ids[source] = path[path.index(book_id) - 1]
        children = sorted(set(child_ids.values()), key=self.names.__getitem__)
        child_indices = {child_id: index for index, child_id in enumerate(children)}
        holdings["child_id"] = [child_ids.get(source, -1) for source in sources]
        holdings["child_index"] = [child_indices.get(child_id, -1) for child_id in holdings["child_id"].tolist()]
        self.states["child_count"][book_id] = len(children)


def _attribute_changes(changes: Iterable[PositionChange], book: str) -> list[PositionChange]:
    """Return the changes of `book` as its ancestors hold them. Limits are not inherited."""
    return [replace(change, source_book=change.source_book or book, limit=0.0) for change in changes if change.symbol]
