"""Validated price series, merged for each symbol in time order and bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ...stream.calendar.sessions import NO_BAR
from ...stream.schema.rows import concatenate_records
from ...stream.settings import EngineSettings
from ...stream.times import from_micros, get_current_micros
from .errors import prefix_errors
from .formats.table import TableSource
from .inference.price_columns import OHLC_FIELDS
from .loader import TapeLoader
from .options import MAX_TIMESTAMP, ProgressCallback, TapeOptions
from .row_parser import PRICE_ROW, UNREADABLE
from .spool import Spool, SpoolChunk, SymbolSeries, batch_chunks, count_rows, sort_by_time
from .validation.price_conflicts import (
    MIN_BAR_RANK,
    BarConflict,
    deduplicate_rows,
    splice_overlaps,
    validate_single_instrument,
)
from .validation.series_inspector import SeriesInspector, describe_zone

_CHUNK_ROWS, _MAX_NOTES = 32_768, 5


@dataclass
class SeriesMerger:
    """Merges the series of one symbol, skipping rows after `now` or `last_bar_end`.

    `skipped_row_counts` and `largest_conflict` are updated during iteration.
    """

    spool: Spool
    now: int
    last_bar_end: int
    skipped_row_counts: Counter[str] = field(default_factory=Counter)
    largest_conflict: BarConflict = field(default_factory=BarConflict)

    def iter_chunks(self, series_group: list[SymbolSeries], chunk_rows: int) -> Iterator[np.ndarray]:
        """Yield non-empty, deduplicated chunks in time order. `series_group` must be in the user's source order."""
        indexed_chunks = sorted(
            (chunk, series_index) for series_index, series in enumerate(series_group) for chunk in series.chunks
        )
        pending_rows = np.empty(0, PRICE_ROW)
        for chunk_slice, next_chunk_time in batch_chunks([chunk for chunk, _ in indexed_chunks], chunk_rows):
            chunks_by_series: dict[int, list[SpoolChunk]] = defaultdict(list)
            for chunk, series_index in indexed_chunks[chunk_slice]:
                chunks_by_series[series_index].append(chunk)
            series_rows = [
                self._align_rows(self.spool.read_chunks(series_chunks), series_group[series_index], series_index)
                for series_index, series_chunks in chunks_by_series.items()
            ]
            rows = sort_by_time(concatenate_records([pending_rows, *series_rows]))
            # Defer rows from `next_chunk_time` on, since later chunks may have the same timestamps. Also defer the last
            # complete timestamp, since duplicate bars are resolved against the following bar.
            complete_count = ready_count = len(rows)
            if next_chunk_time != MAX_TIMESTAMP:
                complete_count = int(np.searchsorted(rows["time"], next_chunk_time))
                ready_count = complete_count and int(np.searchsorted(rows["time"], rows["time"][complete_count - 1]))
                pending_rows = rows[ready_count:].copy()
            if ready_count:
                unique_rows, conflict = deduplicate_rows(rows[:complete_count], ready_count, self.skipped_row_counts)
                self.largest_conflict = max(self.largest_conflict, conflict)
                yield unique_rows

    def _align_rows(self, rows: np.ndarray, series: SymbolSeries, series_index: int) -> np.ndarray:
        """Timestamp each bar at its end, apply the price scale, and drop and count the rows that cannot be used."""
        length, times = series.bar_spec.length, rows["time"] + series.bar_spec.end_offset
        # A bar belongs to the session of its first instant, so one that ends at the open is outside hours.
        bar_ends = series.calendar.get_bar_ends(times - length + 1 if length else times)
        skip_masks = {"outside trading hours": bar_ends == NO_BAR}
        if length:
            # In NumPy, integer division by a scalar is several times faster than the remainder.
            skip_masks["off the grid of the other bars"] = times // length * length != times
            times = np.minimum(times, bar_ends)
            rows["time"], rows["rank"] = times, MIN_BAR_RANK + series_index
        skip_masks["in the future"], skip_masks["after --to"] = times > self.now, bar_ends > self.last_bar_end
        skip_masks["that another file holds at another price level"] = times >= series.superseded_at
        for name in OHLC_FIELDS if series.price_scale != 1 else ():
            rows[name] *= series.price_scale
        if not any(map(np.count_nonzero, skip_masks.values())):
            return rows
        is_kept = np.ones(len(rows), bool)
        for cause, is_skipped in skip_masks.items():
            self.skipped_row_counts[cause] += int(np.count_nonzero(is_skipped & is_kept))
            is_kept &= ~is_skipped
        return rows.compress(is_kept)


class PriceTape:
    """The loaded and validated prices of all sources.

    `row_count` is the number of rows to process, and `skipped_row_counts` counts those that yield no price, by cause.
    `time_ranges` holds each symbol's earliest and latest bar end to forecast, in microseconds.
    """

    def __init__(
        self,
        sources: list[TableSource],
        options: TapeOptions,
        settings: EngineSettings,
        progress: ProgressCallback | None = None,
        default_label: str | None = None,
    ) -> None:
        self._options, self._loader = options, TapeLoader(options, settings)
        self._loader.load_sources(sources, progress)
        self._series = self._loader.group_by_symbol()
        self.skipped_row_counts = self._loader.skipped_row_counts
        self.recordings, self.now = self._loader.recordings, get_current_micros()
        inspector = SeriesInspector(self._series, self._loader.spool, options, settings, default_label)
        inspector.infer_bar_specs()
        self._notes = inspector.notes
        self.skipped_row_counts["of symbols too thin to read"] = inspector.skipped_row_count
        self.symbols = list(self._series)
        self.calendars = {symbol: settings.get_symbol_calendar(symbol) for symbol in self.symbols}
        calendar_ranges = {
            calendar: options.compute_time_range(calendar.timezone) for calendar in set(self.calendars.values())
        }
        self.time_ranges = {symbol: calendar_ranges[calendar] for symbol, calendar in self.calendars.items()}
        self.row_count = sum(map(count_rows, self._series.values()))
        self.row_count += sum(map(self.recordings.count_events, self.symbols))
        conflict, symbol = max((self._validate_symbol_rows(symbol), symbol) for symbol in self.symbols)
        if conflict.log_difference:
            used_name, rejected_name = (self._series[symbol][table].table.name for table in conflict.table_indices)
            self._notes.append(
                f"The bars of {symbol} differ most at {from_micros(conflict.time):%Y-%m-%d %H:%M} UTC, by "
                f"{np.expm1(conflict.log_difference):.2%}: the close {conflict.closes[0]:g} of {used_name} is used, "
                f"not {conflict.closes[1]:g} of {rejected_name}"
            )

    @property
    def has_local_times(self) -> bool:
        return any(table.has_local_times for table in self._loader.tables)

    def iter_price_rows(self, symbol: str, chunk_rows: int = _CHUNK_ROWS) -> Iterator[np.ndarray]:
        return self._create_merger(symbol).iter_chunks(self._series[symbol], chunk_rows)

    def _create_merger(self, symbol: str) -> SeriesMerger:
        return SeriesMerger(self._loader.spool, self.now, self.time_ranges[symbol][1])

    def _validate_symbol_rows(self, symbol: str) -> BarConflict:
        """Scan all rows of `symbol` so that any error precedes the first event, and return the largest conflict."""
        group, merger = self._series[symbol], self._create_merger(symbol)
        with prefix_errors(f"{symbol} in {group[0].table.name}" if group else symbol):
            if len(group) > 1:
                self._notes += splice_overlaps(
                    group, lambda series: self._create_merger(symbol).iter_chunks([series], _CHUNK_ROWS)
                )
            for rows in merger.iter_chunks(group, _CHUNK_ROWS):
                validate_single_instrument(rows)
        self.skipped_row_counts.update(merger.skipped_row_counts)
        return merger.largest_conflict

    def format_summary(self, extra_clauses: Iterable[str] = ()) -> str:
        """Return one line that describes how the tapes were interpreted and which rows were skipped."""
        all_series = [series for group in self._series.values() for series in group]
        names = [*{series.table.name: None for series in all_series}, *self.recordings.file_names]
        calendars_by_format: dict[tuple[object, str, str], set[str]] = defaultdict(set)
        for series in all_series:
            zone, prices = describe_zone(series, self._options), series.table.layout.describe_prices()
            calendars_by_format[series.bar_spec, zone, prices].add(series.calendar.name)
        descriptions = [
            f"{bar_spec} on {', '.join(sorted(calendar_names))}, times {zone}, prices from {prices}"
            for (bar_spec, zone, prices), calendar_names in calendars_by_format.items()
        ]
        descriptions += ["recorded events"] if self.recordings.file_names else []
        source_text = names[0] if len(names) == 1 else f"{len(names):,} tapes"
        symbol_text = self.symbols[0] if len(self.symbols) == 1 else f"{len(self.symbols):,} symbols"
        omitted_note_count = len(self._notes) - _MAX_NOTES
        notes = [*self._notes[:_MAX_NOTES], *[f"{omitted_note_count:,} more such notes"] * (omitted_note_count > 0)]
        overview = f"Read {source_text} as {symbol_text}: {'; '.join([*descriptions, *extra_clauses])}"
        return ". ".join([overview, self._format_skipped_rows(), *notes]) + "."

    def _format_skipped_rows(self) -> str:
        example = next(filter(None, (table.unreadable_example for table in self._loader.tables)), "")
        notes = {UNREADABLE: f" (such as {example[:60]!r})" if example else ""}
        causes = [
            f"{count:,} {cause}{notes.get(cause, '')}" for cause, count in (+self.skipped_row_counts).most_common()
        ]
        partial_bar_count = sum(table.partial_bar_count for table in self._loader.tables)
        partial_bar_text = f". Kept without an open, high or low: {partial_bar_count:,}" if partial_bar_count else ""
        return f"Rows left out: {', '.join(causes) or 'none'}{partial_bar_text}"
