"""The public interface of the portfolio stage."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import log, nan
from operator import attrgetter

import msgspec
import numpy as np

from ..stream.calendar.calendars import Calendar, get_calendar
from ..stream.errors import EventError, SettingsError, VolstreamError
from ..stream.schema.book import Book, Position, PositionMode, validate_currency, validate_positions
from ..stream.schema.book_batch import BOOK_HORIZONS, BookBatch, BookRiskSummary
from ..stream.schema.forecast import Forecast
from ..stream.schema.forecast_batch import ForecastBatch
from ..stream.schema.market_update import build_market_updates, extract_market_updates
from ..stream.schema.rows import concatenate_records
from ..stream.symbols import canonicalize_symbol
from ..stream.times import BAR, to_micros
from .book_run import BookRun
from .book_store import BookStore
from .constituent import NEVER
from .constituent_store import ConstituentStore
from .covariance_matrix import build_covariance_matrix
from .positions import PositionChange, PositionSchedule, add_lots, build_position_change, build_timelines
from .scheduler import assign_snapshot_indices, find_ready_books, write_consumed_times
from .serialization import StateSerializer

_BOOK_PREFIX, _CONSTITUENT_PREFIX = "book:", "member:"
_MILLISECOND = 1000
# A value of `BookState.needs_record`: the record is due at the time of the change, in a replay too.
_NEEDS_RECORD_AT_CHANGE = 2
# What a what-if record takes from the book's own, because a trade now does not change it.
_HISTORY_FIELDS = (
    *("profit_today", "static_profit_today", "static_profit_previous_day", "rv_today_total", "currency"),
    "positions_changed",
    *("exceptions_99_1d", "exception_days", "exception_dates", "skipped_days", "skipped_dates", "skip_cause"),
)


def parse_state_symbol(name: str) -> str | None:
    """Return the symbol that a name from `Books.take_changed` stands for, or None if it is a book's."""
    return name.removeprefix(_CONSTITUENT_PREFIX) if name.startswith(_CONSTITUENT_PREFIX) else None


def parse_state_book(name: str) -> str:
    """Return the book that any other name from `Books.take_changed` stands for."""
    return name.removeprefix(_BOOK_PREFIX)


class Books:
    """Turns forecast records and positions into one record for each book and bar.

    A book's records depend only on its own positions and its constituents' records, however symbols are
    interleaved. It has no clock and does no I/O; use it from one thread. Times are microseconds since 1970.

    With `base_currency`, all amounts are converted to it. `position_mode` says whether the positions of one time
    are `changes` or a `snapshot` of the whole book. Only the books that `owns` accepts are published.

    >>> from volstream import Engine
    >>> books = Books([Position("desk", "SPX", value=1_000_000)])
    >>> tick = {"type": "tick", "symbol": "SPX", "time": "2024-01-02T14:35:00Z", "open": 4745.2}
    >>> books.add_records(Engine().update(tick | {"price": 4742.8}))
    >>> [(book.gross, book.faults) for batch in books.publish() for book in batch.records()]
    [(1000000.0, {'SPX': 'short_history'})]
    """

    def __init__(
        self,
        positions: Iterable[Position] = (),
        *,
        base_currency: str | None = None,
        position_mode: PositionMode = "changes",
        owns: Callable[[str], bool] = lambda _: True,
        calendars: Callable[[str], Calendar] = get_calendar,
    ) -> None:
        if position_mode not in ("changes", "snapshot"):
            raise SettingsError(f"position_mode must be changes or snapshot, not {position_mode!r}")
        self._constituents = ConstituentStore(calendars)
        self._store = BookStore(self._constituents, base_currency and validate_currency(base_currency), owns)
        self._is_snapshot_mode, self._is_caught_up = position_mode == "snapshot", True
        self._serializer = StateSerializer(self._constituents, self._store)
        self._removed_names: set[str] = set()
        self.define(positions)

    @property
    def names(self) -> list[str]:
        """The books that this object publishes."""
        return list(filter(self._store.is_owned, self._store.ids_by_name))

    @property
    def file_names(self) -> list[str]:
        """The books in the last version of the file, whether or not they are owned."""
        return [name for name, book_id in self._store.ids_by_name.items() if self._store.schedules[book_id].is_in_file]

    @property
    def symbols(self) -> list[str]:
        """The symbols whose records the books need, with the exchange rates."""
        self._store.prepare_books()
        return self._store.list_symbols()

    def is_tracking(self, symbol: str) -> bool:
        """Up to a limit, a symbol that no book holds is tracked too, so that buying it needs no warm-up."""
        return self._constituents.is_tracking(symbol)

    def define(self, positions: Iterable[Position], now: int = 0) -> list[str]:
        """Apply a whole books file, as far as it differs from the last. Return the books that this removes."""
        positions_by_book: dict[str, list[Position]] = defaultdict(list, {name: [] for name in self.file_names})
        for position in validate_positions(positions):
            positions_by_book[position.book].append(position)
        return self.define_books(positions_by_book, now)

    def define_books(
        self, positions_by_book: Mapping[str, Sequence[Position]], now: int = 0, is_baseline: bool = False
    ) -> list[str]:
        """Apply the file's validated rows of some books, as logged at `now`. No rows means that a book has left it.

        With `is_baseline`, the first rows of a book rank below the events that it has already had.
        Return the books that this removes. Raise `EventError`, with no position changed, if the rows are invalid.
        """
        store = self._store
        timelines = {
            name: build_timelines(name, rows, self._is_snapshot_mode) for name, rows in positions_by_book.items()
        }
        parents = {name: _get_stated_parent(name, rows) for name, rows in positions_by_book.items()}
        store.validate_parents(
            {name: parent for name, parent in parents.items() if parent != store.get_file_parent(name)}
        )
        for name, book_timelines in timelines.items():
            store.validate_symbol_count(name, [timeline[0] for timeline in book_timelines.values()])
        for name, rows in positions_by_book.items():
            book_id = store.get_or_create_id(name)
            schedule = store.schedules[book_id]
            limit = next((position.limit for position in rows if position.limit), 0.0)
            if is_outranked := is_baseline and schedule.has_events and not schedule.is_in_file:
                schedule.file_limit = limit if store.states["limit"][book_id] else 0.0
                schedule.file_parent = parents[name] if schedule.parent else ""
            if limit != schedule.file_limit:
                store.states["limit"][book_id] = schedule.file_limit = limit
                store.states["needs_record"][book_id] = True
            if parents[name] != schedule.file_parent:
                store.set_parent(book_id, "")
            schedule.is_in_file, schedule.has_events = bool(rows), schedule.has_events and bool(rows)
            edits = schedule.compute_file_edits(timelines[name])
            if is_outranked:
                store.schedule_changes(book_id, _rank_below_events(edits, schedule, now, self._is_snapshot_mode))
                continue
            store.cancel_file_changes(book_id, edits, now)
            self._schedule_changes(book_id, edits, now)
        for name, parent in parents.items():
            if parent != store.get_file_parent(name):
                store.schedules[store.ids_by_name[name]].file_parent = parent
                store.set_parent(store.ids_by_name[name], parent)
        removed_names = store.remove_unused_books()
        self._removed_names.update(removed_names)
        return list(filter(store.is_owned, removed_names))

    def change(self, positions: Position | Sequence[Position], now: int = 0) -> None:
        """Apply one event, or the array of events in one message, as logged at `now`. An event may start a book.

        Raise `EventError` if one is invalid.
        """
        store = self._store
        validated = validate_positions(positions if isinstance(positions, Sequence) else [positions])
        store.validate_parents({position.book: position.parent for position in validated if position.parent})
        messages = []
        for name, group in groupby(sorted(validated, key=attrgetter("book")), attrgetter("book")):
            book_positions = list(group)
            changes = list(map(build_position_change, book_positions))
            changes = add_lots(name, changes) if self._is_snapshot_mode else changes
            store.validate_symbol_count(name, changes)
            messages.append((name, changes, _get_stated_parent(name, book_positions)))
        for name, changes, parent in messages:
            book_id = store.get_or_create_id(name)
            schedule = store.schedules[book_id]
            schedule.has_events = True
            store.set_parent(book_id, parent or schedule.parent)
            if not self._is_snapshot_mode:
                self._schedule_changes(book_id, changes, now)
                continue
            for time, group in groupby(sorted(changes, key=attrgetter("time")), attrgetter("time")):
                self._schedule_changes(book_id, schedule.complete_snapshot(list(group), time), now)

    def set_caught_up(self, is_caught_up: bool) -> None:
        """Say whether the logs have been read to their ends, which is the default.

        Until they have, a change with no time takes effect when it was logged, and from then on at the next record.
        """
        if is_caught_up and not self._is_caught_up:
            for book_id in self._store.ids_by_name.values():
                self._store.schedules[book_id].release_undated_changes()
                self._store.update_change_time(book_id)
        self._is_caught_up = is_caught_up

    def set_file_refused(self, is_refused: bool) -> None:
        """Mark the file's books and their ancestors as `degraded` while its latest version cannot be read."""
        store = self._store
        file_ids = [store.ids_by_name[name] for name in self.file_names] if is_refused else []
        flags = np.zeros(len(store.states), np.int64)
        flags[[target_id for book_id in file_ids for target_id in (book_id, *store.iter_ancestor_ids(book_id))]] = 1
        store.states["needs_record"] |= flags != store.states["is_file_refused"]
        store.states["is_file_refused"] = flags

    def add(self, batches: Iterable[ForecastBatch]) -> None:
        """Add each symbol's records, in order. Repeats are ignored."""
        tracked = [(self._register(batch), batch.rows) for batch in batches if self.is_tracking(batch.symbol)]
        if tracked:
            constituent_ids, parts = zip(*tracked, strict=True)
            updates = extract_market_updates(concatenate_records(parts))
            self._constituents.add_market_updates(np.repeat(constituent_ids, list(map(len, parts))), updates)

    def add_records(self, records: Iterable[Forecast]) -> None:
        """Add forecast records, each symbol's in order. Repeats are ignored."""
        pairs = [(self._register(record), record) for record in records if self.is_tracking(record.symbol)]
        if pairs:
            constituent_ids, tracked = zip(*pairs, strict=True)
            self._constituents.add_market_updates(np.array(constituent_ids), build_market_updates(tracked))

    def add_market_updates(self, symbol: str, calendar: str | None, updates: np.ndarray) -> None:
        constituent_id = self._constituents.register_symbol(symbol, calendar)
        self._constituents.add_market_updates(np.full(len(updates), constituent_id), updates)

    def publish(self, now: int | None = None, interim_step_ms: int = 1) -> Iterator[BookBatch]:
        """Yield the records whose constituents have all arrived.

        With `now`, also yield those that wait only for overdue constituents, and an interim record for each book
        that has changed since its last bar, `interim_step_ms` after its last record. Give `now` about once a second,
        when no records are waiting to be added.
        """
        yield from self._publish(now or 0, 0)
        states = self._store.states[: len(self._store.plans)]
        if now and (is_changed := (states["needs_record"] > 0) & (states["day"] > 0)).any():
            # Redis orders a book's history by millisecond.
            interim_times = (states["time"] // _MILLISECOND + interim_step_ms) * _MILLISECOND
            self._store.plans["interim_time"] = np.where(is_changed, interim_times, 0)
            yield from self._publish(now, 0)
            self._store.plans["interim_time"] = 0

    def finish(self, until: int = NEVER) -> Iterator[BookBatch]:
        """Yield the records up to `until`, or all of them, given that nothing more will come for those times."""
        return self._publish(0, until)

    def evaluate_what_if(self, book: Book, trades: Mapping[str, float]) -> Book:
        """Return the record that `book` would have after `trades`, which are signed values in its currency.

        Call it on an object that has constituents but no books, and whose base currency is that of `book`.
        """
        exposures, values = book.values | book.exposures, dict(book.values)
        positions = [
            Position(book.book, symbol, exposure, currency=book.currency, position_id=symbol)
            for symbol, exposure in exposures.items()
            if exposure or symbol not in book.exposures
        ]
        for symbol, value in trades.items():
            positions.append(Position(book.book, symbol, value))
            values[canonicalize_symbol(symbol)] = values.get(canonicalize_symbol(symbol), 0.0) + value
        self.define([*positions, Position(book.book, limit=book.limit)] if book.limit else positions)
        time = min(to_micros(book.time), max(map(self.get_latest_time, self.symbols), default=0))
        state = self._store.states[self._store.get_or_create_id(book.book)]
        state["time"], state["log_tail_scale"] = max(state["time"], time - 1), log(book.tail_scale)
        [record] = next(self.finish()).records()
        exposures = record.values | record.exposures
        return msgspec.structs.replace(
            record,
            values=values,
            exposures={symbol: exposures.get(symbol, 0.0) for symbol in {**book.exposures, **record.exposures}},
            gross=sum(map(abs, values.values())),
            net=sum(values.values()),
            **{name: getattr(book, name) for name in _HISTORY_FIELDS},
        )

    def covariance(
        self, symbols: Sequence[str], horizon: str = "1d", time: int | None = None, *, shrink: bool = True
    ) -> np.ndarray:
        """Return the covariance of the log returns of `symbols` at `time`, or after their last records.

        With `shrink`, a matrix of over 20 symbols is shrunk so that it holds for weights that are optimized on it.
        """
        if horizon not in BOOK_HORIZONS[1:]:
            raise SettingsError(f"the horizon must be {' or '.join(BOOK_HORIZONS[1:])}, not {horizon!r}")
        if unknown := [symbol for symbol in symbols if not self.get_latest_time(symbol)]:
            raise VolstreamError(f"no record of {', '.join(unknown[:10])} has come")
        constituent_ids = list(map(self._constituents.get_or_create_id, symbols))
        sorted_ids = sorted(set(constituent_ids), key=self._constituents.symbols.__getitem__)
        run = BookRun(self._constituents, np.array(sorted_ids, np.int64))
        time = time or max(map(self.get_latest_time, symbols), default=1)
        index_by_id = {constituent_id: index for index, constituent_id in enumerate(sorted_ids)}
        indices = np.array([index_by_id[constituent_id] for constituent_id in constituent_ids], int)
        parts = run.compute_covariance_parts(time, BOOK_HORIZONS.index(horizon))
        return build_covariance_matrix(parts, shrink)[np.ix_(indices, indices)]

    def get_latest_time(self, symbol: str) -> int:
        """Return the time of the symbol's latest record, or 0."""
        constituent_id = self._constituents.find_id(symbol)
        return 0 if constituent_id is None else int(self._constituents.feeds["progress"]["newest"][constituent_id])

    def get_risk_summaries(self) -> dict[str, BookRiskSummary]:
        """Return the main figures of each book that has had a record."""
        last_records, limits = self._store.states["last"].tolist(), self._store.states["limit"].tolist()
        summaries = {
            name: BookRiskSummary._make((*last_records[book_id], limits[book_id] or nan))
            for name, book_id in self._store.ids_by_name.items()
        }
        return {name: summary for name, summary in summaries.items() if summary.valid_until}

    def take_changed(self) -> list[str]:
        """Return the names whose state has changed since the last call. Save them in this order, or all at once."""
        plans, feeds = self._store.plans, self._constituents.feeds
        names = {*self._removed_names, *(self._store.names[book_id] for book_id in np.flatnonzero(plans["is_changed"]))}
        symbols = [self._constituents.symbols[constituent_id] for constituent_id in np.flatnonzero(feeds["is_changed"])]
        plans["is_changed"], feeds["is_changed"], self._removed_names = False, False, set()
        return [*(_BOOK_PREFIX + name for name in sorted(names)), *(_CONSTITUENT_PREFIX + symbol for symbol in symbols)]

    def save(self, name: str) -> bytes | None:
        """Return the state of a name from `take_changed`, or None for a book that has been removed."""
        if symbol := parse_state_symbol(name):
            return self._serializer.serialize_constituent(self._constituents.get_or_create_id(symbol))
        book_id = self._store.ids_by_name.get(parse_state_book(name))
        return None if book_id is None else self._serializer.serialize_book(book_id)

    def restore(self, data: bytes) -> None:
        """Continue from what `save` returned. Raise `StateError` if it is damaged or of a newer format."""
        self._serializer.restore_state(data)

    def _register(self, source: Forecast | ForecastBatch) -> int:
        return self._constituents.register_symbol(source.symbol, source.calendar)

    def _schedule_changes(self, book_id: int, changes: Sequence[PositionChange], log_time: int) -> None:
        book_time = int(self._store.states["time"][book_id])
        timed_changes = self._store.schedules[book_id].assign_times(changes, log_time, book_time, self._is_caught_up)
        self._store.schedule_changes(book_id, timed_changes)
        if log_time and not book_time and not any(change.time for change in changes):
            self._start_at_latest_bar(book_id, changes, log_time)

    def _start_at_latest_bar(self, book_id: int, changes: Sequence[PositionChange], log_time: int) -> None:
        """Keep a new book, and any new ancestor, from earning the P&L of retained bars before `log_time`."""
        constituents, times = self._constituents, self._store.states["time"]
        ids = [constituents.get_or_create_id(change.symbol) for change in changes if change.symbol]
        if constituents.states["time"][ids].any():
            start_time = min(int(constituents.feeds["progress"]["newest"][ids].max()), log_time) - 1
            for target_id in (book_id, *self._store.iter_ancestor_ids(book_id)):
                times[target_id] = times[target_id] or start_time

    def _apply_changes(self, book_id: int, time: int) -> None:
        """Rates move while a book's exchanges are closed, so a foreign trade then needs an interim record at `time`."""
        state = self._store.states[book_id]
        is_bar_imminent = time <= state["next_bar"] <= time + BAR
        self._store.apply_changes(book_id, time)
        if self._store.base_currency and state["day"] and not is_bar_imminent:
            holdings = self._store.get_holdings(book_id)
            if holdings["pending_count"][holdings["is_foreign"] > 0].any():
                state["needs_record"] = _NEEDS_RECORD_AT_CHANGE

    def _publish(self, now: int, complete_until: int) -> Iterator[BookBatch]:
        """Publish in rounds: each book runs up to its next change, which is then applied."""
        constituents, store = self._constituents, self._store
        store.prepare_books()
        due_ids = [-1]
        while due_ids:
            plans, feeds = store.plans, constituents.feeds
            arrays = plans, store.states, store.holdings, feeds
            ready_ids, indices = np.empty(len(plans), np.int64), np.empty(len(feeds), np.int64)
            time_range = constituents.earliest_time, constituents.latest_time
            states = store.states[: len(plans)]
            is_due = states["needs_record"] >= _NEEDS_RECORD_AT_CHANGE
            plans["interim_time"][is_due] = (states["time"][is_due] // _MILLISECOND + 1) * _MILLISECOND
            ready_ids = ready_ids[: find_ready_books(*arrays, now, complete_until, time_range, ready_ids)]
            while len(ready_ids):
                count = assign_snapshot_indices(plans, store.holdings, ready_ids, indices)
                run = BookRun(constituents, np.flatnonzero(indices >= 0))
                yield from run.iter_batches(store, ready_ids[:count], indices)
                ready_ids = ready_ids[count:]
            # A change is due once the market has passed its time, or the clock has while no bar can precede it.
            is_waiting = plans["complete_before"] < NEVER
            known_time = np.maximum(constituents.latest_time, now * is_waiting)
            due_ids = np.flatnonzero(plans["change_time"] <= np.minimum(plans["complete_before"], known_time)).tolist()
            for book_id in due_ids:
                self._apply_changes(book_id, int(plans["change_time"][book_id]))
            write_consumed_times(*arrays, indices)
            constituents.advance_until(indices)


def _rank_below_events(
    changes: Sequence[PositionChange], schedule: PositionSchedule, log_time: int, is_snapshot_mode: bool
) -> list[PositionChange]:
    """Return a file's `changes` as if they had been logged before the events in `schedule`, less those replaced."""
    events_by_key: dict[str, list[PositionChange]] = defaultdict(list)
    for event in schedule.list_changes():
        events_by_key["" if is_snapshot_mode else event.key].append(event)

    def is_replaced(change: PositionChange, event: PositionChange) -> bool:
        if event.time and not is_snapshot_mode:
            return change.time == event.time
        return change.time <= (event.time or event.log_time)

    return [
        msgspec.structs.replace(change, log_time=log_time, order_time=change.time, due_time=change.time)
        for change in changes
        if not any(is_replaced(change, event) for event in events_by_key["" if is_snapshot_mode else change.key])
    ]


def _get_stated_parent(book: str, positions: Sequence[Position]) -> str:
    parents = sorted({position.parent for position in positions if position.parent})
    if len(parents) > 1:
        raise EventError("invalid", f"the book {book} has two parents, {parents[0]} and {parents[1]}")
    return parents[0] if parents else ""
