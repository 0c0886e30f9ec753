"""The state of every tracked symbol, its queue of unapplied market updates, and its timeout."""

from collections.abc import Callable, Sequence

import numpy as np

from ..stream.calendar.calendars import Calendar
from ..stream.calendar.grid import find_session_index
from ..stream.calendar.sessions import SessionRow
from ..stream.currencies import infer_currency, parse_currency_pair
from ..stream.errors import VolstreamError
from ..stream.jit.compiled import entry_point, inline_kernel, kernel
from ..stream.jit.record import Array, Record
from ..stream.schema.market_update import MarketUpdate
from ..stream.schema.rows import concatenate_records, ensure_capacity, to_byte_array
from ..stream.symbols import DEFAULT_CALENDAR, canonicalize_symbol
from ..stream.times import SECOND
from .constituent import Constituent, compute_next_bar_end, update_constituent
from .regions import classify_region

END_OF_QUEUE = -1
# For a symbol that has sent nothing, or only records that had expired when they came.
OVERDUE_TIMEOUT = 10 * SECOND


class FeedCursor(Record):
    """`time` is that of the last update and `newest` the latest ever; they differ while a history is reloaded.

    `due`, the end of the next bar, and `valid_until` follow `newest`.
    """

    generation: int
    time: int
    newest: int
    due: int
    valid_until: int


class FeedQueue(Record):
    """A symbol's queued updates, as a list linked through the store's log, and its calendar's slice of the sessions.

    A feed `is_live` if its last update was seen before it expired.
    """

    progress: FeedCursor
    head: int
    tail: int
    queue_length: int
    first_session: int
    session_count: int
    region: int
    has_unknown_calendar: int
    is_live: int
    awaited_since: int
    is_overdue: int
    is_changed: int


@inline_kernel
def get_feed_sessions(feed: FeedQueue, sessions: np.ndarray) -> np.ndarray:
    return sessions[feed.first_session : feed.first_session + feed.session_count]


@entry_point
def enqueue_new_updates(
    feeds: Array[FeedQueue],
    constituent_ids: np.ndarray,
    log: Array[MarketUpdate],
    links: np.ndarray,
    first: int,
    sessions: np.ndarray,
) -> tuple[int, int]:
    """Queue the updates in `log` from index `first`, except repeats. Return their earliest and latest times."""
    earliest = latest = session_index = 0
    for index in range(len(constituent_ids)):
        feed, update = feeds[constituent_ids[index]], log[first + index]
        progress, feed_sessions = feed.progress, get_feed_sessions(feed, sessions)
        last_time = progress.time if update.generation == progress.generation else progress.newest
        session_index = find_session_index(feed_sessions, update.time, session_index)
        is_new = update.time > last_time or update.generation > progress.generation
        if not (is_new and update.time > 0 and 0 < update.price < np.inf and session_index < len(feed_sessions) - 2):
            continue
        update.generation = progress.generation = max(update.generation, progress.generation)
        progress.time = update.time
        if update.time > progress.newest:
            progress.newest, progress.valid_until = update.time, update.valid_until
            progress.due = compute_next_bar_end(feed_sessions, session_index, update.time)
        feed.is_live = feed.awaited_since = feed.is_overdue = 0
        enqueue_update(feed, links, first + index)
        earliest, latest = min(earliest, update.time) if earliest else update.time, max(latest, update.time)
    return earliest, latest


@kernel
def enqueue_update(feed: FeedQueue, links: np.ndarray, log_index: int) -> None:
    if feed.queue_length:
        links[feed.tail] = log_index
    else:
        feed.head = log_index
    feed.tail, links[log_index] = log_index, END_OF_QUEUE
    feed.queue_length, feed.is_changed = feed.queue_length + 1, True


@entry_point
def write_queue_indices(feeds: Array[FeedQueue], links: np.ndarray, log_indices: np.ndarray) -> None:
    """Write the log indices of the queued updates of `feeds`, one queue after another."""
    count = 0
    for constituent_id in range(len(feeds)):
        log_index = feeds[constituent_id].head
        for _ in range(feeds[constituent_id].queue_length):
            log_indices[count], log_index, count = log_index, links[log_index], count + 1


@entry_point
def apply_queued_updates(
    feeds: Array[FeedQueue],
    constituents: Array[Constituent],
    until: np.ndarray,
    log: Array[MarketUpdate],
    links: np.ndarray,
    sessions: np.ndarray,
) -> None:
    """Apply each constituent's updates up to its time in `until`, which every book has passed."""
    for constituent_id in range(len(feeds)):
        apply_feed_until(
            until[constituent_id], feeds[constituent_id], constituents[constituent_id], log, links, sessions
        )


@kernel
def apply_feed_until(
    time: int,
    feed: FeedQueue,
    constituent: Constituent,
    log: Array[MarketUpdate],
    links: np.ndarray,
    sessions: np.ndarray,
) -> None:
    while feed.queue_length and log[feed.head].time <= time:
        update_constituent(constituent, log[feed.head], get_feed_sessions(feed, sessions))
        feed.head, feed.queue_length = links[feed.head], feed.queue_length - 1


@kernel
def update_overdue_flag(feed: FeedQueue, now: int) -> None:
    """Mark an awaited feed overdue: a live one when it expires, and any other after `OVERDUE_TIMEOUT`."""
    if now > feed.progress.valid_until and not feed.is_overdue:
        feed.awaited_since = feed.awaited_since or now
        feed.is_overdue = feed.is_live or now >= feed.awaited_since + OVERDUE_TIMEOUT


MAX_SYMBOLS = 5000


class ConstituentStore:
    """Symbols have ids in order of appearance. `earliest_time` and `latest_time` span all updates so far."""

    def __init__(self, calendars: Callable[[str], Calendar]) -> None:
        self.symbols: list[str] = []
        self.calendars: list[str] = []
        self.states, self._feeds = np.zeros(0, Constituent.dtype), np.zeros(0, FeedQueue.dtype)
        self.feeds = self._feeds
        self.log, self.links = np.zeros(0, MarketUpdate.dtype), np.zeros(0, np.int64)
        self.sessions = np.zeros(0, SessionRow.dtype)
        self.earliest_time = self.latest_time = 0
        # `currency_revision` rises when a new symbol changes how positions are converted.
        self.symbols_by_pair: dict[tuple[str, str], str] = {}
        self.currency_revision = 0
        self._get_calendar = calendars
        self._ids_by_symbol: dict[str, int] = {}
        self._calendar_fields: dict[str, tuple[int, int, int]] = {}
        self._unknown_calendars: set[str] = set()
        self._log_length = 0

    def is_tracking(self, symbol: str) -> bool:
        return (
            len(self.symbols) < MAX_SYMBOLS
            or symbol in self._ids_by_symbol
            or canonicalize_symbol(symbol) in self._ids_by_symbol
        )

    def find_id(self, symbol: str) -> int | None:
        return self._ids_by_symbol.get(canonicalize_symbol(symbol))

    def find_calendar_name(self, symbol: str) -> str | None:
        constituent_id = self.find_id(symbol)
        return None if constituent_id is None else self.calendars[constituent_id] or None

    def get_or_create_id(self, symbol: str) -> int:
        """Return the id of `symbol`, which all aliases of a well-known index share."""
        if symbol not in self._ids_by_symbol:
            name = canonicalize_symbol(symbol)
            if name not in self._ids_by_symbol:
                self._ids_by_symbol[name] = len(self.symbols)
                self.symbols.append(name)
                self.calendars.append("")
                self.states = ensure_capacity(self.states, len(self.symbols))
                self._feeds = ensure_capacity(self._feeds, len(self.symbols))
                self.feeds = self._feeds[: len(self.symbols)]
            self._ids_by_symbol[symbol] = self._ids_by_symbol[name]
        return self._ids_by_symbol[symbol]

    def register_symbol(self, symbol: str, calendar: str | None) -> int:
        constituent_id, calendar = self.get_or_create_id(symbol), calendar or DEFAULT_CALENDAR
        if self.calendars[constituent_id] != calendar:
            if calendar not in self._calendar_fields:
                try:
                    sessions = self._get_calendar(calendar).sessions
                except VolstreamError:
                    sessions = self._get_calendar(DEFAULT_CALENDAR).sessions
                    self._unknown_calendars.add(calendar)
                self._calendar_fields[calendar] = len(self.sessions), len(sessions), classify_region(sessions)
                self.sessions = concatenate_records([self.sessions, sessions])
            feed, self.calendars[constituent_id] = self.feeds[constituent_id], calendar
            feed["first_session"], feed["session_count"], feed["region"] = self._calendar_fields[calendar]
            feed["has_unknown_calendar"] = calendar in self._unknown_calendars
            self.states[constituent_id]["row"] = 0
            if pair := parse_currency_pair(symbol):
                self.symbols_by_pair[pair] = min(symbol, self.symbols_by_pair.get(pair, symbol))
            self.currency_revision += bool(pair) or infer_currency(symbol, calendar) != infer_currency(symbol)
        return constituent_id

    def add_market_updates(self, constituent_ids: np.ndarray, updates: np.ndarray) -> None:
        """Queue `updates`, each for the constituent at the same index of `constituent_ids`."""
        first = self._append_to_log(updates)
        self.extend_time_range(
            *enqueue_new_updates(self.feeds, constituent_ids, self.log, self.links, first, self.sessions)
        )

    def extend_time_range(self, earliest: int, latest: int) -> None:
        if earliest:
            self.earliest_time, self.latest_time = (
                min(self.earliest_time or earliest, earliest),
                max(self.latest_time, latest),
            )

    def advance_until(self, until: np.ndarray) -> None:
        apply_queued_updates(self.feeds, self.states, until, self.log, self.links, self.sessions)

    def get_queue(self, constituent_id: int) -> np.ndarray:
        return self._copy_queues(self.feeds[constituent_id : constituent_id + 1])

    def set_queue(self, constituent_id: int, updates: np.ndarray) -> None:
        self._link_queues(self.feeds[constituent_id : constituent_id + 1], self._append_to_log(updates), [len(updates)])

    def _copy_queues(self, feeds: np.ndarray) -> np.ndarray:
        log_indices = np.empty(feeds["queue_length"].sum(), np.int64)
        write_queue_indices(feeds, self.links, log_indices)
        return self.log.take(log_indices)

    def _append_to_log(self, updates: np.ndarray) -> int:
        """Return the index at which `updates` start. A full log is replaced by one of those that are still queued."""
        if self._log_length + len(updates) > len(self.log):
            queued = self._copy_queues(self.feeds)
            self._log_length, size = len(queued), 2 * (len(queued) + len(updates)) + 1024
            self.log, self.links = ensure_capacity(queued, size), np.empty(size, np.int64)
            self._link_queues(self.feeds, 0, self.feeds["queue_length"].copy())
        first, self._log_length = self._log_length, self._log_length + len(updates)
        to_byte_array(self.log[first : self._log_length])[:] = to_byte_array(updates)
        return first

    def _link_queues(self, feeds: np.ndarray, first: int, counts: Sequence[int] | np.ndarray) -> None:
        """Link the queues of `feeds`, which lie one after another in the log from index `first`."""
        stops, total = first + np.cumsum(counts), int(np.sum(counts))
        feeds["head"], feeds["tail"], feeds["queue_length"] = stops - counts, stops - 1, counts
        self.links[first : first + total] = np.arange(first + 1, first + total + 1)
        self.links[feeds["tail"][feeds["queue_length"] > 0]] = END_OF_QUEUE
