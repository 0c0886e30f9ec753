"""Prometheus metrics of an engine, including the count of symbols whose recent ticks were mostly dropped."""

import logging
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...stream.calendar.announcements import get_schedule_end
from ...stream.runtime.metrics import ServiceMetrics
from ...stream.schema.forecast_batch import ForecastBatch, ForecastRow
from ...stream.times import SECOND
from .drift import DriftMetrics
from .symbols import SymbolMetrics

if TYPE_CHECKING:
    from ...engine import Engine

logger = logging.getLogger("volstream.models")

# Struct formats of the fields read from a batch's last row, in row order. Unpacking them is several times faster than
# indexing by name.
_MONITORED_FIELD_FORMATS = {
    "time": "q",
    "valid_until": "q",
    "status": "q",
    "variance_to_close": "d",
    "model_resets": "q",
    "detail": "q",
}
_unpack_monitored_fields = struct.Struct(
    "".join(
        _MONITORED_FIELD_FORMATS.get(name, f"{ForecastRow.dtype[name].itemsize}x")
        for name in ForecastRow.dtype.names or ()
    )
).unpack


class EngineMetrics(ServiceMetrics, Collector):
    """An engine's event and forecast metrics.

    `gauge_symbols` is the comma-separated value of `--gauge-symbols`. `dependencies` names the servers that must be
    ready for the service to be ready.
    """

    def __init__(self, engine: Engine, gauge_symbols: str | None = None, dependencies: Iterable[str] = ()) -> None:
        super().__init__(dependencies)
        self._engine = engine
        self._symbol_metrics = SymbolMetrics(engine.settings, gauge_symbols)
        self._dropped_counts: Counter[str] = Counter()
        self._resets_by_symbol: dict[str, int] = {}
        self._last_bar_time: int | None = None
        self._forecast_counter = self.create_counter("forecasts_total", "Records published")
        self._reset_counter = self.create_counter("model_resets_total", "Models that diverged and were reset")
        self._drift_metrics = DriftMetrics()
        if engine.settings.announcements:
            schedule_end_gauge = self.create_gauge(
                "announcements_end_timestamp_seconds", "When the built-in schedule runs out"
            )
            schedule_end_gauge.set(get_schedule_end() / SECOND)
        self.registry.register(self._drift_metrics)
        self.registry.register(DropRateMetrics(engine))
        self.registry.register(self._symbol_metrics)
        self.registry.register(self)

    def record_published(self, batches: Iterable[ForecastBatch]) -> None:
        """Record every batch that the engine produced. One call per poll is cheaper than one per symbol."""
        count, last_bar_time = 0, self._last_bar_time or 0
        for batch in batches:
            if not (row_count := len(batch.rows)):
                continue
            time, valid_until, status, variance_to_close, resets, detail = _unpack_monitored_fields(
                batch.rows[-1:].tobytes()
            )
            count += row_count
            last_bar_time = max(last_bar_time, time)
            self._symbol_metrics.record_published(batch, valid_until, status, detail)
            if resets != self._resets_by_symbol.get(batch.symbol, 0):
                self._count_resets(batch.symbol, resets)
            if row_count > 1 or variance_to_close == 0:
                self._drift_metrics.record_published(batch)
        if count:
            self._forecast_counter.inc(count)
            self._last_bar_time = last_bar_time

    def record_restored(self, symbol: str) -> None:
        """Track `symbol` after `engine.restore`, so that it is reported as stale even if its feed sends nothing."""
        if forecast := self._engine.latest(symbol):
            self._symbol_metrics.record_restored(forecast)
            self._resets_by_symbol[symbol] = forecast.model_resets

    def remove_symbol(self, symbol: str) -> None:
        """Remove the metrics of `symbol`. Call this together with `engine.forget`."""
        self._symbol_metrics.remove_symbol(symbol)
        self._drift_metrics.remove_symbol(symbol)
        self._resets_by_symbol.pop(symbol, None)

    def record_dropped(self, cause: str, count: int = 1) -> None:
        """Count events dropped before the engine, which counts its own. `cause` is a label from a fixed set."""
        self._dropped_counts[cause] += count

    def _count_resets(self, symbol: str, total: int) -> None:
        if (new_reset_count := total - self._resets_by_symbol.get(symbol, 0)) > 0:
            self._reset_counter.inc(new_reset_count)
            logger.warning("%s: a model diverged and was started again", symbol)
        self._resets_by_symbol[symbol] = total

    def collect(self) -> Iterator[Metric]:
        counts = Counter(self._engine.counts)
        counts.update(dict(self._dropped_counts))
        yield CounterMetricFamily("volstream_events_used", "Events used", counts.pop("used"))
        dropped = CounterMetricFamily("volstream_events_dropped", "Events dropped", labels=["cause"])
        for cause, count in counts.items():
            dropped.add_metric([cause], count)
        yield dropped
        if self._last_bar_time is not None:
            help_text = "End of the newest bar published"
            yield GaugeMetricFamily("volstream_last_event_timestamp_seconds", help_text, self._last_bar_time / SECOND)


MIN_EVENTS_PER_WINDOW = 10
# After this long, a feed that has stopped counts as stale and no longer as dropping.
DROP_STATE_TTL_SECONDS = 3600
_MAX_LOGGED_SYMBOLS = 10
# Healthy feeds also send duplicates, and trades outside the session.
_BENIGN_DROP_CAUSES = ("duplicate", "outside_hours", "evicted")

event_logger = logging.getLogger("volstream.events")


class _DropState(NamedTuple):
    """A symbol's event counts at the end of its last window, and the Unix time `until` which it counts as dropping."""

    used: int = 0
    dropped: int = 0
    until: float = 0


class DropRateMetrics(Collector):
    """Counts the symbols with more events dropped than used in their last window of `MIN_EVENTS_PER_WINDOW` or more."""

    def __init__(self, engine: Engine, clock: Callable[[], float] = time.time) -> None:
        self._engine = engine
        self._clock = clock
        self._states: dict[str, _DropState] = {}
        self._lock = Lock()

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            now, previous_states, self._states = self._clock(), self._states, {}
            for symbol in self._engine.symbols:
                with suppress(KeyError):  # the symbol was removed by another thread
                    self._states[symbol] = self._update_drop_state(
                        symbol, previous_states.get(symbol, _DropState()), now
                    )
            dropping = [symbol for symbol, state in self._states.items() if state.until > now]
        if newly_dropping := [symbol for symbol in dropping if previous_states.get(symbol, _DropState()).until <= now]:
            event_logger.warning(
                "most recent ticks of %d symbols are dropped, among them %s; volstream_events_dropped_total "
                "has the causes",
                len(newly_dropping),
                ", ".join(newly_dropping[:_MAX_LOGGED_SYMBOLS]),
            )
        help_text = "Symbols most of whose recent ticks were dropped"
        yield GaugeMetricFamily("volstream_symbols_dropping", help_text, len(dropping))

    def _update_drop_state(self, symbol: str, previous: _DropState, now: float) -> _DropState:
        counts = self._engine.counts_of(symbol)
        used = counts.pop("used")
        dropped = sum(counts.values()) - sum(map(counts.__getitem__, _BENIGN_DROP_CAUSES))
        used_increase, dropped_increase = used - previous.used, dropped - previous.dropped
        if min(used_increase, dropped_increase) < 0:  # the counts restarted: it moved to another worker and back
            return _DropState(used, dropped)
        if used_increase + dropped_increase < MIN_EVENTS_PER_WINDOW:
            return previous
        return _DropState(used, dropped, now + DROP_STATE_TTL_SECONDS if dropped_increase > used_increase else 0)
