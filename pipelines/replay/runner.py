"""Runs a tape through an engine on all cores, adds outcome columns, and builds the output tables."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ...engine import Engine
from ...producers.files.errors import TapeError
from ...producers.files.reader import Tape
from ...stream.runtime.threads import get_thread_count, run_jobs_in_order
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.forecast import Forecast
from ...stream.schema.forecast_batch import ForecastBatch
from ...stream.schema.outcomes import HORIZON_DAYS, OUTCOME_HORIZONS, OUTCOME_INPUTS, RealizedOutcomes
from ...stream.schema.tables import ForecastTableBuilder, build_forecast_table
from ...stream.settings import EngineSettings
from .table_writer import FILE_SCHEMA

OUTCOME_FIELDS = {f"outcome_{horizon}": horizon for horizon in OUTCOME_HORIZONS}
# A tape of ticks has far more rows than bars, and the OS may reject an allocation for all of them.
_MAX_PREALLOCATED_ROWS = 2_000_000


class ForecastChunk(NamedTuple):
    """A forecast batch with additional float columns by name."""

    batch: ForecastBatch
    extra_columns: dict[str, np.ndarray]

    def select_rows(self, rows: slice | np.ndarray) -> ForecastChunk:
        return ForecastChunk(self.batch[rows], {name: values[rows] for name, values in self.extra_columns.items()})


def _concatenate_column(parts: list[dict[str, np.ndarray]], name: str) -> np.ndarray:
    return np.concatenate([np.empty(0), *(part[name] for part in parts)])


def build_file_schema(outcomes: bool) -> pa.Schema:
    return pa.schema([*FILE_SCHEMA, *((name, pa.float64()) for name in OUTCOME_FIELDS if outcomes)])


def build_file_table(chunks: list[ForecastChunk], schema: pa.Schema) -> pa.Table:
    table = build_forecast_table([chunk.batch for chunk in chunks], FILE_SCHEMA)
    for name in schema.names[len(FILE_SCHEMA) :]:
        values = _concatenate_column([chunk.extra_columns for chunk in chunks], name)
        table = table.append_column(name, pa.array(values, from_pandas=True))
    return table


def build_forecast_frame(chunks: Iterable[ForecastChunk], expected_rows: int) -> pd.DataFrame:
    """Concatenate `chunks` into a DataFrame sorted by symbol, preserving each symbol's order."""
    builder, extras_by_symbol = ForecastTableBuilder(min(expected_rows, _MAX_PREALLOCATED_ROWS)), defaultdict(list)
    for batch, extra_columns in chunks:
        builder.add_batch(batch)
        extras_by_symbol[batch.symbol].append(extra_columns)
    frame, parts = (
        builder.to_frame(),
        [extra_columns for symbol in sorted(extras_by_symbol) for extra_columns in extras_by_symbol[symbol]],
    )
    if names := list(parts[0]):
        frame = pd.concat([frame, pd.DataFrame({name: _concatenate_column(parts, name) for name in names})], axis=1)
    return frame


# The longest horizon, plus the days needed to confirm a suspect price at its end.
_BUFFER_DAYS = max(HORIZON_DAYS.values()) + 3


class OutcomeQueue:
    """Buffers forecasts until their realized values are known, in order per symbol and in bounded memory."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._buffers: dict[str, list[ForecastChunk]] = defaultdict(list)

    def add(self, chunks: list[ForecastChunk], finished_symbols: Container[str]) -> list[ForecastChunk]:
        """Buffer `chunks`, and return those whose outcomes are final, including all of `finished_symbols`."""
        for chunk in chunks:
            self._buffers[chunk.batch.symbol].append(chunk)
        ready = [
            chunk
            for symbol in {chunk.batch.symbol: None for chunk in chunks}
            for chunk in self._pop_ready_chunks(symbol)
        ]
        return ready + self.flush(finished_symbols)

    def flush(self, symbols: Container[str] | None = None) -> list[ForecastChunk]:
        """Remove and return the buffered chunks of `symbols` (default: all), with their outcome columns."""
        names = [symbol for symbol in self._buffers if symbols is None or symbol in symbols]
        return [chunk for symbol in names for chunk in self._add_outcome_columns(self._buffers.pop(symbol))]

    def _pop_ready_chunks(self, symbol: str) -> list[ForecastChunk]:
        buffered = self._buffers[symbol]
        closes = self._settings.get_calendar_by_name(str(buffered[0].batch.calendar)).sessions["close"]
        last_days = np.searchsorted(closes, [chunk.batch.rows["time"][-1] for chunk in buffered])
        # Computing outcomes scans the whole buffer, so wait until half of it can be released.
        if last_days[-1] - last_days[0] < 2 * _BUFFER_DAYS:
            return []
        count = int(np.argmax(last_days > last_days[-1] - _BUFFER_DAYS))
        self._buffers[symbol] = buffered[count:]
        return self._add_outcome_columns(buffered)[:count]

    def _add_outcome_columns(self, chunks: list[ForecastChunk]) -> list[ForecastChunk]:
        calendar = self._settings.get_calendar_by_name(str(chunks[0].batch.calendar))
        columns = {
            name: np.concatenate([chunk.batch.rows[name] for chunk in chunks])
            for name in ("generation", *OUTCOME_INPUTS)
        }
        variances = np.empty((len(OUTCOME_FIELDS), len(columns["time"])))
        for generation in np.unique(columns["generation"]):
            is_generation = columns["generation"] == generation
            outcomes = RealizedOutcomes({name: values[is_generation] for name, values in columns.items()}, calendar)
            variances[:, is_generation] = [outcomes.compute_variance(horizon) for horizon in OUTCOME_FIELDS.values()]
        parts = np.split(variances, np.cumsum([len(chunk.batch) for chunk in chunks[:-1]], dtype=int), axis=1)
        return [
            ForecastChunk(chunk.batch, dict(zip(OUTCOME_FIELDS, part, strict=True)) | chunk.extra_columns)
            for chunk, part in zip(chunks, parts, strict=True)
        ]


type ChunkConverter[Converted] = Callable[[list[ForecastChunk]], Converted]

# Small batches share a job, since a job and its conversion to columns have a fixed cost.
_EVENTS_PER_JOB = 8000
_MAX_CONCURRENT_SYMBOLS = 16


class _JobResult(NamedTuple):
    """The result of one job. `batches` includes the warm-up forecasts; `forecast_count` and `output` do not."""

    event_count: int
    batches: list[ForecastBatch]
    forecast_count: int
    output: Any


class ReplayRunner:
    """Runs one tape on all cores. `latest_forecasts` holds the last record of each finished symbol.

    With `evict_finished`, a finished symbol is removed from the engine, so that memory does not grow with the number of
    symbols. `on_forecasts` receives every record, including those before the tape's start time.
    """

    def __init__(
        self,
        tape: Tape,
        engine: Engine,
        *,
        evict_finished: bool = True,
        outcomes: bool = False,
        inputs: bool = False,
        on_forecasts: Callable[[list[ForecastBatch]], object] | None = None,
    ) -> None:
        self.tape, self.engine = tape, engine
        self.event_count = self.forecast_count = 0
        self.latest_forecasts: dict[str, Forecast] = {}
        self._evict_finished, self._on_forecasts = evict_finished, on_forecasts
        self._include_outcomes, self._include_inputs = outcomes, inputs
        self._initial_counts = engine.counts

    @property
    def counts(self) -> dict[str, int]:
        """The engine's event counts for this run only."""
        return {cause: count - self._initial_counts[cause] for cause, count in self.engine.counts.items()}

    def describe_counts(self) -> str:
        return f"Events: {', '.join(f'{count:,} {cause}' for cause, count in self.counts.items() if count)}."

    def run[Converted](self, convert: ChunkConverter[Converted]) -> Iterator[Converted]:
        """Yield `convert` of each list of chunks, in an order that does not depend on the number of cores."""
        if self._include_outcomes:
            queue = OutcomeQueue(self.engine.settings)
            ready = (queue.add(chunks, self.latest_forecasts) for chunks in self._run_jobs(list))
            yield from map(convert, filter(None, ready))
            yield convert(queue.flush())
        else:
            yield from self._run_jobs(convert)

    def _run_jobs[Converted](self, convert: ChunkConverter[Converted]) -> Iterator[Converted]:
        active_symbols: set[str] = set()
        for result in run_jobs_in_order(self._iter_jobs(convert), get_thread_count()):
            self.event_count += result.event_count
            self.forecast_count += result.forecast_count
            if self._on_forecasts:
                self._on_forecasts(result.batches)
            active_symbols |= {batch.symbol for batch in result.batches}
            # Symbols run in sorted groups, so all but the last few to have begun are done.
            for symbol in sorted(active_symbols)[:-_MAX_CONCURRENT_SYMBOLS]:
                self._finish_symbol(symbol, active_symbols)
            yield result.output
        for symbol in sorted(active_symbols):
            self._finish_symbol(symbol, active_symbols)
        if not self.forecast_count:
            raise TapeError(
                f"there is no forecast to give: {self._explain_empty_result()}. {self.tape.format_summary()}"
            )

    def _explain_empty_result(self) -> str:
        if not self.latest_forecasts:
            return "no bar is complete"
        if self.counts["late"] or self.counts["duplicate"]:
            return "the tape ends before --from, or before the last bar that the engine had seen"
        return "the tape ends before --from"

    def _finish_symbol(self, symbol: str, active_symbols: set[str]) -> None:
        if record := self.engine.latest(symbol):
            self.latest_forecasts[symbol] = record
        if self._evict_finished:
            self.engine.forget(symbol)
        active_symbols.remove(symbol)

    def _iter_jobs(self, convert: ChunkConverter[Any]) -> Iterator[Callable[[], _JobResult]]:
        last_completion: dict[str, threading.Event] = {}
        for batches in _group_batches(self.tape.iter_symbol_groups(_MAX_CONCURRENT_SYMBOLS)):
            symbols, completion = {batch.symbol for batch in batches}, threading.Event()
            dependencies = [last_completion[symbol] for symbol in symbols if symbol in last_completion]
            last_completion |= dict.fromkeys(symbols, completion)
            yield partial(self._run_job, batches, dependencies, completion, convert)

    def _run_job(
        self,
        batches: list[EventBatch],
        dependencies: list[threading.Event],
        completion: threading.Event,
        convert: ChunkConverter[Any],
    ) -> _JobResult:
        """Run `batches` after `dependencies`, the previous jobs of the same symbols, and then set `completion`."""
        try:
            for dependency in dependencies:
                dependency.wait()
            chunks = [self._run_engine(batch) for batch in batches]
        finally:
            completion.set()
        selected = [chunk for chunk in map(self._drop_warm_up_rows, chunks) if len(chunk.batch)]
        forecast_count = sum(len(chunk.batch) for chunk in selected)
        return _JobResult(sum(map(len, batches)), [chunk.batch for chunk in chunks], forecast_count, convert(selected))

    def _run_engine(self, events: EventBatch) -> ForecastChunk:
        if not self._include_inputs:
            return ForecastChunk(self.engine.run(events), {})
        batch, inputs = self.engine.run_with_inputs(events)
        return ForecastChunk(batch, {f"input_{name}": inputs[name] for name in inputs.dtype.names or ()})

    def _drop_warm_up_rows(self, chunk: ForecastChunk) -> ForecastChunk:
        is_selected = chunk.batch.rows["time"] >= self.tape.get_start_time(chunk.batch.symbol)
        return chunk if is_selected.all() else chunk.select_rows(is_selected)


def _group_batches(batches: Iterable[EventBatch]) -> Iterator[list[EventBatch]]:
    group, event_count = [], 0
    for batch in batches:
        group.append(batch)
        event_count += len(batch)
        if event_count >= _EVENTS_PER_JOB:
            yield group
            group, event_count = [], 0
    if group:
        yield group
