"""The public Python interface to the compiled event loop."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from threading import get_ident
from typing import Any

import numpy as np

from ..models.seasonality.schedule import encode_built_in_schedule
from ..models.state import Forecaster
from ..stream.calendar.announcements import load_built_in_schedule
from ..stream.errors import EventError, UnknownSymbolError
from ..stream.schema.dispositions import EventDisposition
from ..stream.schema.event_batch import EventBatch, EventRow, pack_event
from ..stream.schema.events import Event, validate_event, validate_symbol
from ..stream.schema.forecast import Forecast
from ..stream.schema.forecast_batch import ForecastBatch, ForecastRow, allocate_rows, build_forecast, unpack_rows
from ..stream.schema.outlook import Outlook
from ..stream.settings import EngineSettings
from .event_loop import MAX_EXTRA_RECORDS, StopReason, run_events
from .field_sampler import INPUT_FIELD_PATHS, FieldSampler, build_field_dtype
from .outlooks import build_outlook
from .serialization import deserialize_state, serialize_state
from .split_fork import advance_fork, create_fork, switch_to_fork
from .state import SymbolState, build_initial_state, create_state_array, create_symbol_state

_DISPOSITION_NAMES = [disposition.name.lower() for disposition in EventDisposition]

log = logging.getLogger("volstream.engine")


class _ScratchBuffers:
    """One thread's scratch states and single-event arrays. Allocating them costs more than processing an event."""

    def __init__(self) -> None:
        self.states = create_state_array(build_initial_state() * 2)
        self.event = np.zeros(1, EventRow.dtype)
        self.records = np.zeros(1 + MAX_EXTRA_RECORDS, ForecastRow.dtype)
        self.event_bytes, self.record_bytes = self.event.view(np.uint8).data, self.records.view(np.uint8).data


class Engine:
    """Converts events into one forecast record per symbol and completed bar.

    `settings` defaults to `EngineSettings()`. `calendar`, if given, overrides `settings.calendar`.

    The output depends only on a symbol's events in order, the settings, the calendar and the built-in
    announcements. Different symbols may be run from different threads. For a symbol that has had no event, `latest`
    and `outlook` return None, and the other accessors raise `UnknownSymbolError`.

    >>> engine = Engine()
    >>> tick = {"type": "tick", "symbol": "SPX", "time": "2024-01-02T14:35:00Z", "open": 4745.2}
    >>> [forecast] = engine.update(tick | {"price": 4742.8})
    >>> forecast.status, round(forecast.log_return, 6)
    ('warming', -0.000506)
    """

    def __init__(self, settings: EngineSettings | None = None, *, calendar: str | None = None) -> None:
        settings = settings or EngineSettings()
        self.settings = settings = replace(settings, calendar=calendar) if calendar else settings
        for name in filter(None, (settings.calendar, *settings.calendars.values(), *settings.sessions)):
            settings.get_calendar_by_name(name)
        self._built_in_announcements = encode_built_in_schedule(
            load_built_in_schedule()[: None if settings.announcements else 0]
        )
        self._states: dict[str, SymbolState] = {}
        self._removed_symbol_counts = np.zeros(len(EventDisposition), np.int64)
        self._scratch_by_thread: dict[int, _ScratchBuffers] = defaultdict(_ScratchBuffers)

    def update(self, event: Event | dict[str, Any]) -> list[Forecast]:
        """Process one `event`, or a dict in the wire format, and return the records of the bars that it completes.

        Raise `EventError` if the event is invalid or its symbol would exceed `settings.max_symbols`.
        """
        event = validate_event(event)
        symbol, scratch = event.symbol, self._scratch_by_thread[get_ident()]
        state = self._states.get(symbol) or self._add_symbol(symbol)
        scratch.event_bytes[:] = pack_event(event)
        _, record_count = self._process_events(symbol, state, scratch, scratch.event, scratch.records)
        rows = unpack_rows(scratch.record_bytes[: record_count * ForecastRow.dtype.itemsize])
        return [build_forecast(symbol, state.fingerprint, state.calendar.name, row) for row in rows]

    def update_many(self, events: Iterable[Event | dict[str, Any]]) -> list[Forecast]:
        """Process `events` in order and return their records. If one raises `EventError`, none is processed."""
        validated_events = [validate_event(event) for event in events]
        symbols = dict.fromkeys(event.symbol for event in validated_events)
        self._check_symbol_limit([symbol for symbol in symbols if symbol not in self._states])
        groups = groupby(validated_events, attrgetter("symbol"))
        return [
            record
            for symbol, symbol_events in groups
            for record in self.run(EventBatch.from_events(symbol, symbol_events)).to_forecasts()
        ]

    def run(self, batch: EventBatch) -> ForecastBatch:
        """Process one symbol's `batch` of events and return its records as arrays. This is the fastest interface."""
        state = self._states.get(batch.symbol) or self._add_symbol(batch.symbol)
        events = batch.rows if batch.rows.flags.carray else batch.rows.copy()
        records = allocate_rows(len(events) + MAX_EXTRA_RECORDS)
        _, record_count = self._process_events(
            batch.symbol, state, self._scratch_by_thread[get_ident()], events, records
        )
        return ForecastBatch(batch.symbol, state.fingerprint, records[:record_count], state.calendar.name)

    def run_with_inputs(
        self, batch: EventBatch, field_dtype: np.dtype | None = None
    ) -> tuple[ForecastBatch, np.ndarray]:
        """Return the records of `batch`, and a structured array of the model inputs at each record.

        `field_dtype`, from `build_field_dtype`, selects other state fields. This is a few times slower than `run`.
        """
        state, scratch = (
            self._states.get(batch.symbol) or self._add_symbol(batch.symbol),
            self._scratch_by_thread[get_ident()],
        )
        sampler = FieldSampler(field_dtype or build_field_dtype(INPUT_FIELD_PATHS))
        events, total_record_count = np.ascontiguousarray(batch.rows), 0
        records = allocate_rows(len(events) + MAX_EXTRA_RECORDS)
        while len(events):
            next_record = records[total_record_count : total_record_count + 1]
            processed_count, record_count = self._process_events(batch.symbol, state, scratch, events, next_record)
            events, total_record_count = events[processed_count:], total_record_count + record_count
            if record_count:
                is_speculative = state.primary.outlier_filter.pending_count > 0
                sampler.sample_state(scratch.states if is_speculative else state.array)
        forecasts = ForecastBatch(batch.symbol, state.fingerprint, records[:total_record_count], state.calendar.name)
        return forecasts, sampler.get_samples()

    @property
    def symbols(self) -> list[str]:
        return list(self._states)

    def __contains__(self, symbol: str) -> bool:
        return symbol in self._states

    @property
    def counts(self) -> dict[str, int]:
        """Event counts by disposition, over all symbols. `price_refused` counts corrected prices, not events."""
        totals = sum((state.disposition_counts for state in list(self._states.values())), self._removed_symbol_counts)
        return dict(zip(_DISPOSITION_NAMES, totals.tolist(), strict=True))

    def counts_of(self, symbol: str) -> dict[str, int]:
        """Return `counts` for `symbol` alone, since it was added to this engine."""
        return dict(zip(_DISPOSITION_NAMES, self._get_state(symbol).disposition_counts.tolist(), strict=True))

    def latest(self, symbol: str) -> Forecast | None:
        """Return the last record of `symbol`, or None if it has none."""
        state = self._states.get(symbol)
        if state is None or not state.latest_record:
            return None
        return build_forecast(symbol, state.fingerprint, state.calendar.name, next(unpack_rows(state.latest_record)))

    def outlook(self, symbol: str) -> Outlook | None:
        """Return the upcoming sessions and announcements of `symbol` for `project`, or None before its first forecast.

        The result changes only when the records' `outlook_revision` does.
        """
        state = self._states.get(symbol)
        return build_outlook(symbol, state) if state else None

    def intraday_profile(self, symbol: str) -> np.ndarray:
        """Return the estimated intraday seasonality: each bar's fraction of a regular session's variance."""
        forecaster = Forecaster(self.model_state(symbol))
        bar_count = forecaster.day.bars_per_day
        return np.diff(forecaster.seasonality.cumulative_weights[: bar_count + 1]) / bar_count

    def model_state(self, symbol: str) -> np.void:
        """Return a mutable view of the model state of `symbol`, for research. Its layout may change in any release."""
        return self._get_state(symbol).array[0]["forecaster"]

    def save(self, symbol: str) -> bytes:
        """Serialize the state of `symbol` for `restore`."""
        return serialize_state(symbol, self._get_state(symbol), self.settings)

    def restore(self, data: bytes) -> str:
        """Load `data` from `save` of this or an earlier release, and return its symbol.

        Raise `StateError` if `data` is corrupt, has a newer format, or was saved with another calendar or other models.
        """
        symbol, state = deserialize_state(data, self.settings)
        if symbol in self._states:
            state.disposition_counts = self._states[symbol].disposition_counts
        self._states[symbol] = state
        return symbol

    def forget(self, symbol: str) -> None:
        """Remove the state of `symbol`, if any. Its events remain in `counts`."""
        if state := self._states.pop(symbol, None):
            _count_discarded_quarantine(state)
            self._removed_symbol_counts = self._removed_symbol_counts + state.disposition_counts

    def _get_state(self, symbol: str) -> SymbolState:
        if (state := self._states.get(symbol)) is None:
            raise UnknownSymbolError(f"the engine has no symbol {symbol!r}")
        return state

    def _check_symbol_limit(self, new_symbols: list[str]) -> None:
        limit = self.settings.max_symbols
        if rejected := new_symbols[max(limit - len(self._states), 0) :]:
            raise EventError("too_many_symbols", f"{rejected[0]!r} exceeds the limit of {limit} symbols")

    def _add_symbol(self, symbol: str) -> SymbolState:
        calendar = self.settings.get_symbol_calendar(validate_symbol(symbol))
        self._check_symbol_limit([symbol])
        self._states[symbol] = state = create_symbol_state(symbol, self.settings, calendar)
        return state

    def _process_events(
        self, symbol: str, state: SymbolState, scratch: _ScratchBuffers, events: np.ndarray, records: np.ndarray
    ) -> tuple[int, int]:
        """Run until `events` is exhausted or `records` is full. Return the number of elements used of each."""
        event_index = record_count = 0
        remaining_events, free_records = events, records
        while True:
            processed_count, new_record_count, stop_reason = run_events(
                state.array,
                scratch.states,
                state.calendar.sessions,
                self._built_in_announcements,
                remaining_events,
                free_records,
                state.disposition_counts,
            )
            if len(state.array) > 1:
                advance_fork(state, scratch.states, self._built_in_announcements, remaining_events[:processed_count])
            event_index, record_count = event_index + processed_count, record_count + new_record_count
            if new_record_count:
                state.latest_record = records[record_count - 1 : record_count].tobytes()
            if not stop_reason:
                return event_index, record_count
            event_index += self._handle_stop(symbol, state, StopReason(stop_reason), EventRow(events[event_index]))
            remaining_events, free_records = events[event_index:], records[record_count:]

    def _handle_stop(self, symbol: str, state: SymbolState, stop_reason: StopReason, event: EventRow) -> bool:
        """Handle the `stop_reason` that the event loop returned at `event`. Return whether that consumed the event."""
        if stop_reason == StopReason.WRONG_CALENDAR:
            remedy = "most are dropped. Set its calendar under [calendars], and reset or reload it"
            log.warning(
                "The ticks of %r do not match the trading hours of %s, so %s", symbol, state.calendar.name, remedy
            )
        elif stop_reason == StopReason.SPLIT_INFERRED:
            create_fork(state)
        elif stop_reason == StopReason.SPLIT_DENIED:
            switch_to_fork(state)
        elif stop_reason == StopReason.INVALID_FIRST_TICK:
            log.warning("Discarded the first tick of %r: its timestamp is far ahead of the second tick's", symbol)
            schedule = state.array["forecaster"]["announcements"]["schedule"].copy()
            self._reset_state(symbol, state, state.primary.reset_time)
            state.array["forecaster"]["announcements"]["schedule"] = schedule
        elif event.time == state.primary.reset_time:
            # A reset that was delivered twice must not delete the history loaded after it.
            state.disposition_counts[EventDisposition.DUPLICATE] += 1
        else:
            state.disposition_counts[EventDisposition.USED] += 1
            self._reset_state(symbol, state, event.time)
        return stop_reason == StopReason.RESET

    def _reset_state(self, symbol: str, state: SymbolState, reset_time: int) -> None:
        """Reinitialize `state` in place, in the next generation. The outlook revision and the counts are preserved."""
        _count_discarded_quarantine(state)
        initial_state = create_symbol_state(symbol, self.settings, self.settings.get_symbol_calendar(symbol))
        old_primary, new_primary = state.primary, initial_state.primary
        new_primary.generation, new_primary.reset_time = old_primary.generation + 1, reset_time
        new_primary.forecaster.context.forward_schedule.revision = (
            old_primary.forecaster.context.forward_schedule.revision
        )
        state.calendar, state.fingerprint, state.array = (
            initial_state.calendar,
            initial_state.fingerprint,
            initial_state.array,
        )
        state.latest_record = b""


def _count_discarded_quarantine(state: SymbolState) -> None:
    """Count the quarantined event, if any, as `FAR_AHEAD` before `state` is discarded."""
    state.disposition_counts[EventDisposition.FAR_AHEAD] += state.primary.quarantined_event.time != 0
