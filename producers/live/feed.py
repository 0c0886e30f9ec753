"""The live feed: merges each symbol's history, bars, clock events and side inputs in time order."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...stream.calendar.calendars import Calendar
from ...stream.runtime.metrics import ProducerMetrics, ServiceMetrics
from ...stream.schema.event_batch import ADJUSTMENT, DAILY, EventBatch
from ...stream.settings import EngineSettings
from ...stream.symbols import find_market_index
from ...stream.times import SECOND
from ..vendors.earnings import DatePriority, EarningsPoll, EarningsSchedule
from ..vendors.errors import NotFoundError, RefusedError, VendorError
from ..vendors.orats.client import find_orats_ticker
from ..vendors.orats.feed import ORATS_CALENDAR, OratsFeed, SnapshotPoll
from ..vendors.poller import Poll, Poller, Timer, raise_poll_errors
from ..vendors.rate_limiter import RateLimiter
from ..vendors.source import BarSource
from .bar_poll import BarPoll
from .input_buffer import InputBuffer
from .input_polls import InputFilePoll, create_index_polls
from .progress import FeedProgress
from .warm_up import WarmUpTape

log = logging.getLogger("volstream.live")

# One symbol's batches, which must be saved atomically. An empty update means that there are no new events.
type SymbolUpdate = Iterable[EventBatch]
# How long a symbol's history waits for the history of its side inputs. Later bars never wait.
_INPUT_TIMEOUT_AT_START = 10 * SECOND


class FeedMetrics(ProducerMetrics):
    """Producer metrics, with counters of skipped vendor rows and of side-input polls."""

    def __init__(self, source: str, parent: ServiceMetrics | None = None) -> None:
        super().__init__(source, parent)
        registry = parent or self
        self._skipped_rows = registry.create_counter(
            "producer_rows_left_out_total", "Vendor rows that made no bar", "cause"
        )
        self._orats_polls = registry.create_counter("orats_polls_total", "Polls of ORATS beside live bars", "outcome")
        self._input_polls = registry.create_counter(
            "input_polls_total", "Polls of indexes, earnings and files", "outcome"
        )

    def record_skipped_rows(self, cause: str, row_count: int) -> None:
        self._skipped_rows.labels(cause).inc(row_count)

    def record_input_poll(self, poll: Poll) -> None:
        counter = self._orats_polls if isinstance(poll, SnapshotPoll) else self._input_polls
        counter.labels("failed" if poll.error else "ok").inc()


class _StartupBuffer:
    """Holds a symbol's bars until its `pending_polls` have completed, or have hung for `_INPUT_TIMEOUT_AT_START`."""

    def __init__(self, pending_polls: Mapping[Poll, Sequence[str]]) -> None:
        self.pending_polls = dict(pending_polls)
        self.batches: list[tuple[int, EventBatch]] = []

    def add_batches(self, batches: list[EventBatch], now: int) -> None:
        self.batches += [(now + _INPUT_TIMEOUT_AT_START, batch) for batch in batches]

    def pop_ready_batches(self, now: int) -> list[EventBatch]:
        deadlines = {batch.symbol: deadline for deadline, batch in reversed(self.batches)}
        self.pending_polls = {
            poll: symbols
            for poll, symbols in self.pending_polls.items()
            if not any(_has_timed_out(poll, deadlines[symbol], now) for symbol in symbols if symbol in deadlines)
        }
        blocked_symbols = {symbol for symbols in self.pending_polls.values() for symbol in symbols}
        ready_batches = [batch for _, batch in self.batches if batch.symbol not in blocked_symbols]
        self.batches = [(deadline, batch) for deadline, batch in self.batches if batch.symbol in blocked_symbols]
        return ready_batches


def _has_timed_out(poll: Poll, deadline: int, now: int) -> bool:
    """Return whether `deadline` has passed. Retries and rate limiting extend it by at most `poll.retry_timeout`."""
    is_rate_limited = now < poll.rate_limiter.get_next_request_time() + _INPUT_TIMEOUT_AT_START
    return now >= deadline + (poll.retry_timeout if poll.is_retrying or is_rate_limited else 0)


@dataclass
class LiveFeed:
    """Polls the bars and side inputs of `symbols`. With `once`, it ends when every symbol has caught up.

    `saved_calendar_names` has the calendar of each symbol with saved state. `has_started` becomes true once every
    symbol's first poll has delivered its history or failed.
    """

    symbols: Sequence[str]
    settings: EngineSettings
    source: BarSource
    orats: OratsFeed | None = None
    warm_up_tapes: dict[str, WarmUpTape] = field(default_factory=dict)
    once: bool = False
    timer: Timer = field(default_factory=Timer)
    input_file_poll: InputFilePoll | None = None
    polls_volatility_indexes: bool = True
    saved_calendar_names: dict[str, str | None] = field(default_factory=dict)
    has_started: bool = False

    @property
    def source_name(self) -> str:
        return type(self.source).__name__.lower()

    def iter_updates(self, progress: Mapping[str, FeedProgress], metrics: FeedMetrics) -> Iterator[SymbolUpdate]:
        """Yield the updates that follow `progress`. The caller must exhaust each one before requesting the next."""
        for symbol in [symbol for symbol in self.warm_up_tapes if progress[symbol].tick_time]:
            log.warning("%s has run before, so --warm-up is not used; --start-over would use it", symbol)
            del self.warm_up_tapes[symbol]
        self.has_started = False
        input_buffers = {name: InputBuffer(self._get_calendar(name), progress[name].watermark) for name in self.symbols}
        for symbol, batch in self.input_file_poll.events_by_symbol.items() if self.input_file_poll else ():
            input_buffers[symbol].add_rows(batch.rows)
        rate_limiter = RateLimiter(self.source.requests_a_minute)
        input_polls = self._create_input_polls(progress, input_buffers, rate_limiter.share_quota())
        bar_polls = [self._create_bar_poll(name, progress[name], rate_limiter, metrics) for name in self.symbols]
        startup_buffer, unfinished_polls = _StartupBuffer(input_polls), set(bar_polls)
        for result in Poller(self.timer).run_polls([*input_polls, *bar_polls], once=self.once):
            if result and isinstance(result.poll, BarPoll):
                metrics.record_poll(succeeded=result.error is None)
                if not result.poll.is_retrying:
                    unfinished_polls.discard(result.poll)
                startup_buffer.add_batches(result.batches, self.timer.get_time())
                if all(poll.has_failed_permanently for poll in bar_polls):
                    break
            elif result:
                metrics.record_input_poll(result.poll)
                if not result.poll.is_retrying:
                    startup_buffer.pending_polls.pop(result.poll, None)
                for batch in result.batches:
                    input_buffers[batch.symbol].add_rows(batch.rows)
            for batch in startup_buffer.pop_ready_batches(self.timer.get_time()):
                yield self._iter_update_batches(batch, input_buffers[batch.symbol])
            self.has_started = not (unfinished_polls or startup_buffer.batches)
            if self.once and self.has_started:
                break
            if result is None:
                yield ()
        raise_poll_errors(bar_polls)

    def _get_calendar(self, symbol: str) -> Calendar:
        return self.settings.get_symbol_calendar(symbol, self.saved_calendar_names.get(symbol))

    def _create_bar_poll(
        self, symbol: str, symbol_progress: FeedProgress, rate_limiter: RateLimiter, metrics: FeedMetrics
    ) -> BarPoll:
        user_events = self.input_file_poll and self.input_file_poll.events_by_symbol.get(symbol)
        # A factor of 1 declares no corporate action, so it does not replace the vendor's.
        use_vendor_adjustments = not (
            user_events and ADJUSTMENT in user_events.rows["kind"][user_events.rows["value"] != 1]
        )
        calendar, is_calendar_inferred = self._get_calendar(symbol), not self.settings.find_calendar_name(symbol)
        return BarPoll(
            symbol,
            calendar,
            self.source,
            rate_limiter,
            symbol_progress,
            metrics.record_skipped_rows,
            is_calendar_inferred,
            use_vendor_adjustments,
        )

    def _iter_update_batches(self, batch: EventBatch, input_buffer: InputBuffer) -> Iterator[EventBatch]:
        """Yield `batch`, preceded by the symbol's warm-up tape if unused, and merged with its side inputs."""
        warm_up = self.warm_up_tapes.pop(batch.symbol, None)
        for chunk in warm_up.splice_history(batch, self._get_calendar(batch.symbol)) if warm_up else [batch]:
            daily_count = int((chunk.rows["kind"] == DAILY).sum())
            yield from filter(len, (chunk[:daily_count], input_buffer.merge_with_prices(chunk[daily_count:])))

    def _create_input_polls(
        self, progress: Mapping[str, FeedProgress], input_buffers: Mapping[str, InputBuffer], rate_limiter: RateLimiter
    ) -> dict[Poll, Sequence[str]]:
        """Map each side-input poll to the symbols whose history must wait for its first result."""
        calendars = {symbol: self._get_calendar(symbol) for symbol in self.symbols}
        polls: dict[Poll, Sequence[str]] = {self.input_file_poll: ()} if self.input_file_poll else {}
        if self.polls_volatility_indexes:
            watermarks = {symbol: symbol_progress.watermark for symbol, symbol_progress in progress.items()}
            polls |= {
                poll: poll.symbols for poll in create_index_polls(calendars, watermarks, self.source, rate_limiter)
            }
        orats_symbols = self._load_orats_history(self.orats, progress, input_buffers) if self.orats else []
        for symbol in [symbol for symbol in self.symbols if not find_market_index(symbol)]:
            schedule = EarningsSchedule(symbol, calendars[symbol], self.source.has_override("earnings"))
            if self.orats and symbol in orats_symbols:
                polls[self.orats.create_earnings_poll(schedule)] = [symbol]
            if self.source.has_override("earnings"):
                poll = EarningsPoll(
                    schedule, lambda name: {DatePriority.BAR_SOURCE: self.source.earnings(name)}, rate_limiter
                )
                polls[poll] = [symbol]
        if self.orats and orats_symbols and not self.once:
            polls |= dict.fromkeys(self.orats.create_snapshot_polls(orats_symbols), ())
        return polls

    def _load_orats_history(
        self, orats: OratsFeed, progress: Mapping[str, FeedProgress], input_buffers: Mapping[str, InputBuffer]
    ) -> list[str]:
        """Load ORATS history into `input_buffers`, and return the symbols that ORATS covers."""
        symbols = [
            name for name in self.symbols if find_orats_ticker(name) and self._get_calendar(name).name == ORATS_CALENDAR
        ]
        opens = orats.calendar.sessions["open"]
        last_open = opens[opens.searchsorted(self.timer.get_time(), side="right") - 1]
        for symbol in [name for name in symbols if progress[name].watermark < last_open]:
            try:
                input_buffers[symbol].add_rows(orats.fetch_history_events(symbol).rows)
            except NotFoundError as error:
                log.warning("%s: %s. Continuing with prices alone", symbol, error)
                symbols.remove(symbol)
            except RefusedError as error:
                raise RefusedError(f"{error}; --without-orats runs on prices alone") from None
            except VendorError as error:
                log.warning("%s. Continuing without ORATS history", error)
                break
        return symbols
