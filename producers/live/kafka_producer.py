"""Publishes the live bar feed or the ORATS feed to Kafka, resuming from the events already on the topic."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import chain

import numpy as np

from ...stream.errors import EventError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.runtime.metrics import MetricsServer, ProducerMetrics
from ...stream.schema.event_batch import RESET, EventBatch, EventRow, slice_after_last_reset
from ...stream.schema.events import Reset, decode_events
from ...stream.settings import EngineSettings
from ...stream.symbols import find_market_index
from ...stream.times import BAR, from_micros
from ..files.options import TapeOptions
from ..files.reader import read_symbol_tapes
from ..kafka.publisher import Publisher
from ..kafka.topic_reader import TopicReader
from ..symbols import parse_symbols
from ..vendors.earnings import EarningsSchedule
from ..vendors.http import require_token
from ..vendors.orats.client import TOKEN_VARIABLE
from ..vendors.orats.feed import OratsFeed
from ..vendors.poller import Poller, raise_poll_errors
from .feed import FeedMetrics, LiveFeed
from .input_buffer import InputBuffer
from .progress import FeedProgress
from .recorder import TapeRecorder
from .settings import LiveFeedSettings, OratsSettings

log = logging.getLogger("volstream.live")
orats_log = logging.getLogger("volstream.orats")

# If a symbol's last event is further back, its history is republished, which has no effect on the forecasts.
_MAX_LOOKBACK_RECORDS = 200_000
_MILLISECOND = 1000


def publish_live_feed(
    feed: LiveFeed,
    kafka: str,
    namespace: str,
    metrics: FeedMetrics,
    *,
    recorder: TapeRecorder | None = None,
    start_over: bool = False,
) -> None:
    """Publish `feed` from each symbol's last bar on the topic or, with `start_over`, reset and reload each symbol."""
    with Publisher(kafka, namespace, metrics=metrics) as publisher:
        if start_over:
            progress_by_symbol = dict.fromkeys(feed.symbols, FeedProgress())
        else:
            progress_by_symbol = read_feed_progress(kafka, namespace, feed.symbols, "tick_time")
        if recorder:
            recorder.validate_start(progress_by_symbol, start_over)
        # Defer each reset until the replacement history has arrived.
        symbols_to_reset = set(feed.symbols if start_over else ())
        for update in feed.iter_updates(progress_by_symbol, metrics):
            for batch in update:
                if batch.symbol in symbols_to_reset:
                    symbols_to_reset.remove(batch.symbol)
                    publisher.send_event(Reset(batch.symbol, from_micros(feed.timer.get_time())))
                # Record before publishing: after a crash, the tape may repeat an event but never miss one.
                if recorder:
                    recorder.append_batch(batch)
                publisher.send_batch(batch)
            publisher.flush()
    log.info("sent %d events to %s", publisher.delivered_count, publisher.topic)


def publish_orats_feed(
    feed: OratsFeed,
    symbols: Sequence[str],
    kafka: str,
    namespace: str,
    metrics: ProducerMetrics,
    *,
    prices: Iterable[EventBatch] | None = None,
    once: bool = False,
) -> None:
    """Publish ORATS history, merged with `prices` or resumed from the topic's last snapshot, then poll snapshots."""
    with Publisher(kafka, namespace, metrics=metrics) as publisher:
        progress = read_feed_progress(kafka, namespace, symbols, "snapshot_time") if prices is None else {}
        input_buffers = {
            name: InputBuffer(feed.calendar, progress[name].snapshot_time if progress else 0) for name in symbols
        }
        for symbol in symbols:
            history = feed.fetch_history_events(symbol).rows
            input_buffers[symbol].add_rows(history[history["time"] <= feed.timer.get_time()])
        earnings_polls = [
            feed.create_earnings_poll(EarningsSchedule(symbol, feed.calendar))
            for symbol in symbols
            if not find_market_index(symbol)
        ]
        for result in filter(None, Poller(feed.timer).run_polls(earnings_polls, once=True)):
            for batch in result.batches:
                input_buffers[batch.symbol].add_rows(batch.rows)
        for batch in prices or ():
            publisher.send_batch(input_buffers[batch.symbol].merge_with_prices(batch))
        for symbol in symbols:
            remaining_rows = input_buffers[symbol].pending_rows
            publisher.send_batch(
                EventBatch(
                    symbol, remaining_rows[(remaining_rows["at"] == 0) | (remaining_rows["at"] > feed.timer.get_time())]
                )
            )
        publisher.flush()
        orats_log.info("sent %d events of history to %s", publisher.delivered_count, publisher.topic)
        if prices is None:
            orats_log.info("models train on ORATS history only if merged with prices: see --tape, or `produce live`")
        polls = feed.create_snapshot_polls(symbols)
        all_polls = polls if once else polls + earnings_polls
        for result in filter(None, Poller(feed.timer).run_polls(all_polls, once=once)):
            metrics.record_poll(succeeded=result.error is None)
            for batch in result.batches:
                publisher.send_batch(batch)
            publisher.flush()
            if all(poll.has_failed_permanently for poll in polls):
                break
        raise_poll_errors(polls)


def read_feed_progress(
    kafka: str, namespace: str, symbols: Sequence[str], required_field: str
) -> dict[str, FeedProgress]:
    """Read each symbol's `FeedProgress` from the events topic, scanning backward until `required_field` is set."""
    with TopicReader(kafka, namespace) as reader:
        groups = reader.group_by_partition(symbols).items()
        partition_results = (
            _scan_partition_progress(reader, partition, partition_symbols, required_field)
            for partition, partition_symbols in groups
        )
        return {
            symbol: progress
            for progress_by_symbol in partition_results
            for symbol, progress in progress_by_symbol.items()
        }


def _scan_partition_progress(
    reader: TopicReader, partition: int, symbols: list[str], required_field: str
) -> dict[str, FeedProgress]:
    progress_by_symbol, unresolved_symbols = dict.fromkeys(symbols, FeedProgress()), set(symbols)
    for offset_range in reader.iter_ranges_backward(partition, _MAX_LOOKBACK_RECORDS):
        range_progress, reset_symbols = dict.fromkeys(unresolved_symbols, FeedProgress()), set()
        for record in chain.from_iterable(reader.read_range(partition, offset_range)):
            if (symbol := (record.key or b"").decode(errors="replace")) in unresolved_symbols:
                rows = _decode_event_rows(symbol, record)
                if RESET in rows["kind"]:
                    range_progress[symbol] = FeedProgress()
                    reset_symbols.add(symbol)
                range_progress[symbol] = range_progress[symbol].advance_by_rows(slice_after_last_reset(rows))
        progress_by_symbol |= {
            symbol: range_progress[symbol].merge_later(progress_by_symbol[symbol]) for symbol in unresolved_symbols
        }
        unresolved_symbols = {
            symbol
            for symbol in unresolved_symbols - reset_symbols
            if not getattr(progress_by_symbol[symbol], required_field)
        }
        if not unresolved_symbols:
            break
    return progress_by_symbol


def _decode_event_rows(symbol: str, record: ConsumerRecord) -> np.ndarray:
    try:
        rows = EventBatch.from_events(symbol, decode_events(record.value)).rows
    except EventError:
        return np.empty(0, EventRow.dtype)
    # Workers reject future-dated events, and resuming after one would suppress the symbol's bars until then.
    return rows[rows["time"] <= record.timestamp * _MILLISECOND + BAR]


def run_live_producer(
    symbols: list[str], settings: LiveFeedSettings, kafka: str, namespace: str, serve_metrics: MetricsServer
) -> None:
    """Open the vendor feed that `settings` describes, and publish it to the events topic."""
    with ExitStack() as stack:
        feed = settings.open_feed(stack, symbols)
        recorder = settings.open_recorder(stack)
        metrics = FeedMetrics(feed.source_name)
        stack.enter_context(serve_metrics(metrics))
        publish_live_feed(feed, kafka, namespace, metrics, recorder=recorder, start_over=settings.start_over)


def run_orats_producer(
    symbols: list[str],
    settings: OratsSettings,
    kafka: str,
    namespace: str,
    serve_metrics: MetricsServer,
    *,
    engine: EngineSettings,
    tapes: list[str] | None,
    tape_options: TapeOptions,
    once: bool,
) -> None:
    """Open the ORATS feed, and publish it to the events topic, merged with the prices of `tapes`."""
    symbols = parse_symbols(symbols)
    with ExitStack() as stack:
        feed = settings.open_feed(stack, require_token(TOKEN_VARIABLE), engine)
        prices = read_symbol_tapes(symbols, tapes, tape_options, engine) if tapes else None
        metrics = ProducerMetrics("orats")
        stack.enter_context(serve_metrics(metrics))
        publish_orats_feed(feed, symbols, kafka, namespace, metrics, prices=prices, once=once)
