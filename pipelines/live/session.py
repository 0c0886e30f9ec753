"""Runs a live feed through the engine, saves its state, and optionally writes to Redis."""

import logging
import os
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
from platformdirs import user_state_path

from ...consumers.metrics.engine import EngineMetrics
from ...consumers.metrics.portfolio import PortfolioMetrics
from ...consumers.sinks.redis.connection import RedisPermanentError, RedisUnavailableError
from ...consumers.sinks.redis.schema import HEARTBEAT_INTERVAL_SECONDS, Heartbeat
from ...consumers.sinks.redis.store import RedisStore, parse_history_length
from ...engine import Engine
from ...producers.live.feed import FeedMetrics, LiveFeed, SymbolUpdate
from ...producers.live.progress import FeedProgress
from ...producers.live.recorder import TapeRecorder
from ...producers.live.settings import LiveFeedSettings
from ...producers.symbols import parse_symbols
from ...stream.calendar.announcements import ScheduleExpiryMonitor
from ...stream.errors import StateError
from ...stream.namespace import validate_namespace
from ...stream.runtime.metrics import ServiceMetrics
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.forecast_batch import ForecastBatch, ForecastRow
from ...stream.schema.rows import concatenate_records
from ...stream.times import SECOND, from_micros
from ..book_options import BookOptions
from .portfolio import LivePortfolios, PortfolioUpdate, watch_positions_file
from .state_store import MAX_SAVED_FORECASTS, LiveStateStore, SymbolCheckpoint

log = logging.getLogger("volstream.live")

_REDIS_RETRY_INTERVAL = 30 * SECOND


class LiveRedisSink:
    """Writes to Redis, which must be reachable at startup. After a later outage, the saved state is rewritten."""

    def __init__(self, store: RedisStore, metrics: ServiceMetrics, has_books: bool) -> None:
        self._store, self._metrics = store, metrics
        self._key_schemas = [store.keys.forecasts, store.keys.books] if has_books else [store.keys.forecasts]
        self._worker_name = f"live-{socket.gethostname()}-{os.getpid()}"
        self._has_connected = self._is_in_sync = False
        self._next_heartbeat_time = 0

    def write(self, operation: Callable[[RedisStore], None], now: int) -> None:
        if self._is_in_sync:
            with self._tolerate_outage(now):
                operation(self._store)

    def send_heartbeat(self, now: int, symbol_count: int, write_saved: Callable[[RedisStore], None]) -> None:
        """Send a heartbeat if one is due. If Redis is out of sync, first call `write_saved` to rewrite the state."""
        if now < self._next_heartbeat_time:
            return
        self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_SECONDS * SECOND
        with self._tolerate_outage(now):
            # If the last heartbeat is missing, Redis may have restarted empty.
            if not (self._is_in_sync and self._has_heartbeat()):
                write_saved(self._store)
            for key_schema in self._key_schemas:
                self._store.send_heartbeat(
                    Heartbeat(self._worker_name, from_micros(now), symbols=symbol_count), key_schema
                )
            if self._has_connected and not self._is_in_sync:
                log.info("Redis is back, and up to date")
            self._has_connected = self._is_in_sync = True

    def raise_if_behind(self) -> None:
        if not self._is_in_sync:
            raise RedisUnavailableError("Redis became unavailable, and lacks the latest forecasts until the next run")

    def close(self) -> None:
        with suppress(RedisUnavailableError, RedisPermanentError):
            for key_schema in self._key_schemas:
                self._store.deregister_worker(self._worker_name, key_schema)

    def _has_heartbeat(self) -> bool:
        with self._store.connection.borrow_client() as redis:
            return bool(redis.exists(self._store.keys.forecasts.heartbeat + self._worker_name))

    @contextmanager
    def _tolerate_outage(self, now: int) -> Iterator[None]:
        """Mark Redis as out of sync on an error and schedule a retry. Re-raise if Redis has never been reached."""
        try:
            yield
        except (RedisUnavailableError, RedisPermanentError) as error:
            if not self._has_connected:
                raise
            if self._is_in_sync:
                log.warning("%s; continuing, and Redis will be resynchronized", error)
            self._is_in_sync, self._next_heartbeat_time = False, now + _REDIS_RETRY_INTERVAL
        self._metrics.set_ready("redis", self._is_in_sync)


class LiveSession:
    """Resumes each symbol from its saved state, or with `start_over` replaces that state once new bars arrive."""

    def __init__(
        self,
        feed: LiveFeed,
        state: LiveStateStore,
        *,
        store: RedisStore | None = None,
        recorder: TapeRecorder | None = None,
        books: LivePortfolios | None = None,
        start_over: bool = False,
        gauge_symbols: str | None = None,
    ) -> None:
        self.feed, self._state_store, self._recorder, self._books = feed, state, recorder, books
        self._schedule_monitor = ScheduleExpiryMonitor(feed.settings.announcements)
        self.engine = Engine(feed.settings)
        self.metrics = EngineMetrics(self.engine, gauge_symbols)
        self._book_metrics = PortfolioMetrics(self.metrics)
        self._feed_metrics = FeedMetrics(feed.source_name, parent=self.metrics)
        self._redis = LiveRedisSink(store, self.metrics, bool(books)) if store else None
        self._start_over = start_over
        self._feed_progress: dict[str, FeedProgress] = {}
        self._run_ids: dict[str, str] = {}
        for symbol in feed.symbols:
            self._restore_symbol(symbol)
        if recorder:
            if (size := state.load_committed_tape_size(recorder.path)) is not None:
                recorder.truncate(size)
            recorder.validate_start(self._feed_progress, start_over)
        self._send_heartbeat()

    def run(self) -> Generator[ForecastBatch | None]:
        """Yield the saved forecasts of earlier runs, then each new batch once it is saved, or None when idle."""
        try:
            if self._books:
                self._books.publish_saved_state()
                self._publish_books(is_idle=False)
            yield from self._consume_feed(self.feed.symbols)
            while new_symbols := self._list_new_constituents():
                self.feed.symbols = [*self.feed.symbols, *new_symbols]
                for symbol in new_symbols:
                    self._restore_symbol(symbol)
                yield from self._consume_feed(new_symbols)
            if self._redis:
                self._redis.raise_if_behind()
        finally:
            if self._redis:
                self._redis.close()

    def _consume_feed(self, restored_symbols: Sequence[str]) -> Iterator[ForecastBatch | None]:
        """Yield forecasts until the feed ends or the books gain a symbol that the feed does not poll."""
        for forecasts in self._iter_saved_forecasts(restored_symbols):
            if self._books:
                # A crash may have come between saving a symbol and saving the books.
                self._books.add_forecasts([forecasts])
            yield forecasts
        for update in self.feed.iter_updates(self._feed_progress, self._feed_metrics):
            forecasts = self._process_update(update)
            self._publish_books(is_idle=forecasts is None)
            self._send_heartbeat()
            self._schedule_monitor.check_expiry(self.feed.timer.get_time())
            yield forecasts or None
            if forecasts is None and self._list_new_constituents():
                return
        self._publish_books(is_idle=True)

    def _list_new_constituents(self) -> list[str]:
        return [name for name in self._books.required_symbols if name not in self._feed_progress] if self._books else []

    def _restore_symbol(self, symbol: str) -> None:
        self._feed_progress[symbol], self._run_ids[symbol] = FeedProgress(), uuid4().hex
        if self._start_over or not (saved := self._state_store.load_symbol(symbol)):
            return
        try:
            self.engine.restore(saved.engine_state)
        except StateError as error:
            raise StateError(
                f"cannot resume from {self._state_store.path}: {error}. "
                "With `live`, --start-over loads the history again, and --state names another directory"
            ) from None
        self._feed_progress[symbol], self._run_ids[symbol] = saved.feed_progress, saved.run_id
        if latest := self.engine.latest(symbol):
            self._feed_progress[symbol] = saved.feed_progress._replace(last_price=latest.price)
            self.feed.saved_calendar_names[symbol] = latest.calendar
        self.metrics.record_restored(symbol)

    def _process_update(self, update: SymbolUpdate) -> ForecastBatch | None:
        """Run `update` through the engine, save the state, and return the latest forecasts, if any."""
        rows, forecasts = np.zeros(0, ForecastRow.dtype), None
        for batch_index, batch in enumerate(filter(len, update)):
            if self._recorder:
                if batch_index == 0:
                    self._state_store.begin_recording(self._recorder.path, self._recorder.size_bytes)
                self._recorder.append_batch(batch)
            forecasts = self._run_engine(batch)
            rows = concatenate_records([rows, forecasts.rows[-MAX_SAVED_FORECASTS:]])[-MAX_SAVED_FORECASTS:]
        if forecasts is None:
            return None
        symbol = forecasts.symbol
        saved = SymbolCheckpoint(self._run_ids[symbol], self.engine.save(symbol), self._feed_progress[symbol])
        self._state_store.save_symbol(symbol, saved, rows)
        return ForecastBatch(symbol, forecasts.settings, rows, forecasts.calendar)

    def _run_engine(self, batch: EventBatch) -> ForecastBatch:
        forecasts = self.engine.run(batch)
        self._feed_progress[batch.symbol] = self._feed_progress[batch.symbol].advance_by_rows(batch.rows)
        self._feed_metrics.record_sent(len(batch), int(batch.rows["time"][-1]))
        self.metrics.record_published([forecasts])
        if self._books:
            self._books.add_forecasts([forecasts])
        if self._redis and len(forecasts):
            self._redis.write(lambda store: self._write_forecasts(store, forecasts), self.feed.timer.get_time())
        return forecasts

    def _publish_books(self, is_idle: bool) -> None:
        now = self.feed.timer.get_time()
        is_idle = is_idle and self.feed.has_started
        update = self._books and self._books.publish(now, is_idle, self.feed.symbols, self._book_metrics)
        if self._redis and update:
            self._redis.write(lambda store: self._write_books(store, update), now)

    def _write_forecasts(self, store: RedisStore, batch: ForecastBatch) -> None:
        store.publish_forecasts([batch], self._run_ids[batch.symbol], self.engine.outlook)

    def _write_books(self, store: RedisStore, update: PortfolioUpdate) -> None:
        if self._books:
            store.publish_books(
                update.records,
                self._books.run_id,
                update.constituent_states,
                update.removed_books,
                self.feed.settings.sessions,
            )

    def _write_saved_state(self, store: RedisStore) -> None:
        for batch in self._iter_saved_forecasts(self.engine.symbols):
            self._write_forecasts(store, batch)
        if self._books:
            self._write_books(store, self._books.load_saved_update())

    def _iter_saved_forecasts(self, symbols: Sequence[str]) -> Iterator[ForecastBatch]:
        for symbol in symbols:
            if (latest := self.engine.latest(symbol)) and len(rows := self._state_store.load_forecasts(symbol)):
                yield ForecastBatch(symbol, latest.settings, rows, latest.calendar)

    def _send_heartbeat(self) -> None:
        if self._redis:
            self._redis.send_heartbeat(self.feed.timer.get_time(), len(self._feed_progress), self._write_saved_state)


def open_live_session(
    stack: ExitStack,
    symbols: Sequence[str],
    settings: LiveFeedSettings,
    *,
    state_directory: Path | None,
    namespace: str,
    positions_path: Path | None,
    book_options: BookOptions,
    on_portfolio_update: Callable[[PortfolioUpdate], object],
    redis_url: str | None,
    history_length: str,
    gauge_symbols: str | None,
) -> LiveSession:
    """Open a session for `symbols` and those of `positions_path`. `stack` closes its resources."""
    directory = (state_directory or user_state_path("volstream")) / validate_namespace(namespace)
    state = stack.enter_context(closing(LiveStateStore(directory)))
    positions = positions_path and watch_positions_file(positions_path, book_options)
    constituents = []
    if positions:
        named_symbols = parse_symbols(symbols) if symbols else []
        constituents = book_options.list_required_symbols(positions.get_contents(), settings.engine, named_symbols)
    feed = settings.open_feed(stack, [*symbols, *constituents])
    store = None
    if redis_url:
        store = stack.enter_context(RedisStore(redis_url, namespace, parse_history_length(history_length)))
    return LiveSession(
        feed,
        state,
        store=store,
        recorder=settings.open_recorder(stack),
        books=positions
        and LivePortfolios(positions, book_options, feed.settings, state, settings.start_over, on_portfolio_update),
        start_over=settings.start_over,
        gauge_symbols=gauge_symbols,
    )
