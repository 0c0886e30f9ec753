"""Inference of each series' bar specification, and validation of its zone and calendar.

Each error names the cause and the flag that resolves it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container
from datetime import UTC
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import numpy as np

from ....stream.settings import EngineSettings
from ....stream.times import BAR, DAY
from ..errors import TapeError
from ..inference.bar_spec import (
    MIN_INFERENCE_ROWS,
    BarSpec,
    LabelEvidence,
    SpacingCounts,
    count_label_evidence,
    format_bar_length,
    infer_bar_label,
    infer_bar_spec,
    measure_spacing,
)
from ..inference.trading_hours import (
    MIN_CALENDAR_SCORE,
    find_matching_calendars,
    format_hours_comparison,
    has_extended_hours,
    has_night_rows,
    has_overnight_break,
    has_overnight_hours,
    has_shifted_sessions,
    has_shifted_weekends,
    score_calendar,
)
from ..options import TapeOptions
from ..spool import Spool, SymbolSeries, batch_chunks, count_rows, sort_by_time

_MAX_SAMPLE_ROWS, _MIN_SAMPLE_ROWS, _TOTAL_SAMPLE_ROWS = 20_000, 1000, 1_000_000
_SAMPLED_SERIES_PER_TABLE = 100
_SPARSE_ROW_FRACTION = 0.2
# The margin is how much better than the default another calendar must score. A single day may be truncated.
_GOOD_CALENDAR_SCORE, _MIN_SCORE_MARGIN, _MIN_SINGLE_DAY_SCORE_MARGIN = 0.95, 0.05, 0.2


def describe_zone(series: SymbolSeries, options: TapeOptions) -> str:
    if not series.table.has_local_times:
        return "zoned in the file"
    return f"in {options.timezone or series.table.layout.zone or series.calendar.timezone}"


def _set_bar_spec(series: SymbolSeries, spacing: list[SpacingCounts]) -> None:
    series.bar_spec = infer_bar_spec(spacing, series.table.layout.has_bars)


def _select_longest_series(all_series: list[SymbolSeries]) -> set[SymbolSeries]:
    """Return the longest series of each table, which represent it as well as thousands of series would."""
    tables = groupby(sorted(all_series, key=lambda series: (id(series.table), -series.row_count)), attrgetter("table"))
    return {series for _, table in tables for series in islice(table, _SAMPLED_SERIES_PER_TABLE)}


class SeriesInspector:
    """Inspects loaded series. An invalid sparse symbol is removed from `series_by_symbol` and named in `notes`."""

    def __init__(
        self,
        series_by_symbol: dict[str, list[SymbolSeries]],
        spool: Spool,
        options: TapeOptions,
        settings: EngineSettings,
        default_label: str | None,
    ) -> None:
        self.notes: list[str] = []
        self.skipped_row_count = 0
        self._series_by_symbol = series_by_symbol
        self._spool = spool
        self._options = options
        self._settings = settings
        self._sample_rows = min(max(_TOTAL_SAMPLE_ROWS // len(series_by_symbol), _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        self._symbol_by_series = {series: symbol for symbol, group in series_by_symbol.items() for series in group}
        self._default_label, self._sampled_series = default_label, _select_longest_series(self._list_series())

    def infer_bar_specs(self) -> None:
        """Set the `bar_spec` of each series, and validate its timestamps against its calendar."""
        spacing = self._pool_counts(self._list_series(), lambda series: measure_spacing(self._read_sample(series)))
        self._apply_to_series(spacing, lambda series: _set_bar_spec(series, spacing[series]))
        if not any(series.table.has_local_times for series in spacing):
            self._apply_to_series(self._sampled_series, self._validate_epochs)
        if not self._options.extended_hours:
            self._apply_to_series(spacing, self._validate_hours)
        unlabelled_series = [
            series for series in self._list_series() if series.bar_spec.length and not series.bar_spec.end_offset
        ]
        sampled_series = set() if self._options.label else _select_longest_series(unlabelled_series)
        evidence = self._pool_counts(
            unlabelled_series,
            lambda series: self._count_label_evidence(series) if series in sampled_series else LabelEvidence(),
        )
        self._apply_to_series(evidence, lambda series: self._resolve_bar_label(series, evidence[series]))

    def _list_series(self) -> list[SymbolSeries]:
        return [series for group in self._series_by_symbol.values() for series in group]

    def _apply_to_series(
        self, selected_series: Container[SymbolSeries], operation: Callable[[SymbolSeries], None]
    ) -> None:
        """Call `operation` on `selected_series`. A `TapeError` drops a sparse symbol and propagates for others."""
        row_counts = {symbol: count_rows(group) for symbol, group in self._series_by_symbol.items()}
        sparse_threshold = _SPARSE_ROW_FRACTION * max(row_counts.values())
        for symbol, row_count in row_counts.items():
            for series in filter(selected_series.__contains__, self._series_by_symbol[symbol]):
                try:
                    operation(series)
                except TapeError as error:
                    message = f"{symbol} in " * (len(row_counts) > 1) + f"{series.table.name}: {error}"
                    if row_count >= sparse_threshold:
                        raise TapeError(message) from None
                    del self._series_by_symbol[symbol]
                    self.skipped_row_count += row_count
                    self.notes.append(f"Left out {message}")
                    break

    def _read_sample(self, series: SymbolSeries) -> np.ndarray:
        """Return a contiguous sample of the earliest rows of `series`."""
        chunks = sorted(series.chunks)
        first_slice, next_chunk_time = next(batch_chunks(chunks, self._sample_rows))
        rows = sort_by_time(self._spool.read_chunks(chunks[first_slice]))
        return rows[: max(np.searchsorted(rows["time"], next_chunk_time), _MIN_SAMPLE_ROWS)]

    def _read_bar_times(self, series: SymbolSeries) -> np.ndarray:
        """Return a time in every bar of `series`: a zone may be wrong, or nights traded, in only a part of it."""
        batches = (series.chunks[chunk_slice] for chunk_slice, _ in batch_chunks(series.chunks, _MAX_SAMPLE_ROWS))
        parts = (np.sort(self._spool.read_chunks(chunks)["time"]) for chunks in batches)
        return np.sort(np.concatenate([times[np.diff(times // BAR, append=0) != 0] for times in parts]))

    def _pool_counts(
        self, all_series: list[SymbolSeries], count_series: Callable[[SymbolSeries], Counter[Any]]
    ) -> dict[SymbolSeries, list[Counter[Any]]]:
        """Return, for each series, its own counts, its table's, and those of all tables with the same columns."""
        series_counts = {series: count_series(series) for series in all_series}
        table_counts, layout_counts = defaultdict(Counter), defaultdict(Counter)
        for series, counts in series_counts.items():
            table_counts[series.table].update(counts)
        for table, counts in table_counts.items():
            layout_counts[tuple(table.layout.column_names)].update(counts)
        return {
            series: [counts, table_counts[series.table], layout_counts[tuple(series.table.layout.column_names)]]
            for series, counts in series_counts.items()
        }

    def _count_label_evidence(self, series: SymbolSeries) -> LabelEvidence:
        return count_label_evidence(self._read_sample(series), series.bar_spec.length, series.calendar)

    def _resolve_bar_label(self, series: SymbolSeries, evidence: list[LabelEvidence]) -> None:
        """Set the label from `--label`, the header or `evidence`. Without one, a plain price column holds ticks."""
        layout, length = series.table.layout, series.bar_spec.length
        may_be_ticks = not layout.has_bars and not layout.has_close_header
        label = self._options.label or layout.bar_label
        if not label and not (may_be_ticks and layout.has_quotes):
            label = infer_bar_label(*evidence) or self._default_label
        if not label and not may_be_ticks:
            raise TapeError(
                f"cannot tell whether a time is the start or the end of its {format_bar_length(length)} bar: "
                f"{self._describe_hours(series)}. Pass --label start or --label end, and --calendar or --timezone "
                "if those hours are wrong"
            )
        series.bar_spec = BarSpec(length, length if label == "start" else 0) if label else BarSpec()

    def _validate_epochs(self, series: SymbolSeries) -> None:
        """Reject `--timezone` with epoch times, where it has no effect, unless the trading hours confirm UTC epochs."""
        if not series.table.layout.has_epoch_times or self._options.resolve_zone("UTC") == UTC:
            return
        times, calendar = self._read_sample(series)["time"], series.calendar
        is_confirmed = score_calendar(times, calendar) >= MIN_CALENDAR_SCORE or has_extended_hours(times, calendar)
        if not (is_confirmed and has_overnight_break(calendar)):
            raise TapeError(
                f"its times are epochs, which are UTC. If they are wall-clock time in {self._options.timezone}, "
                "as on some broker servers, add --local-epochs; if not, omit --timezone"
            )

    def _validate_hours(self, series: SymbolSeries) -> None:
        """Raise `TapeError` if the timestamps of `series` indicate a wrong time zone or calendar."""
        symbol, is_sampled = self._symbol_by_series[series], series in self._sampled_series
        if not (series.outside_hours_count or is_sampled):
            return
        group, calendar = self._series_by_symbol[symbol], series.calendar
        known_calendar_name = self._settings.find_calendar_name(symbol)
        times = self._read_bar_times(series)
        if series.outside_hours_count and has_overnight_hours(times, calendar):
            return
        is_mostly_outside = 2 * series.outside_hours_count > series.row_count
        if is_mostly_outside and not has_extended_hours(times, calendar):
            row_count, outside_count = count_rows(group), sum(member.outside_hours_count for member in group)
            if 2 * outside_count > row_count and (len(self._series_by_symbol) == 1 or row_count >= MIN_INFERENCE_ROWS):
                self._raise_hours_error(
                    series, f"{outside_count:,} of {symbol}'s {row_count:,} rows are outside trading hours"
                )
        is_zone_known = self._options.timezone or not series.table.has_local_times
        is_unverified = series.outside_hours_count > 0 and not (known_calendar_name and is_zone_known)
        is_shifted = is_unverified and has_shifted_sessions(times, calendar)
        is_shifted |= not is_zone_known and has_night_rows(times, calendar)
        if is_shifted or (is_sampled and not known_calendar_name and self._has_better_calendar(series)):
            self._raise_hours_error(series, f"{symbol}'s days are not aligned with the trading hours")
        if is_sampled and not has_overnight_break(calendar):
            self._validate_weekends(symbol, series)

    def _validate_weekends(self, symbol: str, series: SymbolSeries) -> None:
        times, table, calendar = self._read_sample(series)["time"], series.table, series.calendar
        is_zone_assumed = not self._options.timezone and (table.has_local_times or table.layout.has_epoch_times)
        if calendar.name.startswith("24/"):
            if np.diff(times).max(initial=0) > DAY and "FX" in self._find_matching_calendars(series):
                self.notes.append(f"{symbol} has weekend gaps like a currency pair; consider --calendar FX")
        elif is_zone_assumed and has_shifted_weekends(times, calendar):
            raise TapeError(
                f"with times {describe_zone(series, self._options)}, {symbol}'s weekends are not those of "
                f"{calendar.name}. Pass {'--local-epochs and ' * table.layout.has_epoch_times}--timezone "
                "with the zone of its times, which for many brokers is EET"
            )

    def _has_better_calendar(self, series: SymbolSeries) -> bool:
        times = self._read_sample(series)["time"]
        current_score = score_calendar(times, series.calendar)
        if current_score >= _GOOD_CALENDAR_SCORE:
            return False
        margin = _MIN_SCORE_MARGIN if times[-1] - times[0] > DAY else _MIN_SINGLE_DAY_SCORE_MARGIN
        best_score = max(self._find_matching_calendars(series).values(), default=0)
        return best_score >= max(_GOOD_CALENDAR_SCORE, current_score + margin)

    def _find_matching_calendars(self, series: SymbolSeries) -> dict[str, float]:
        table = series.table
        is_zone_assumed = table.has_local_times and not (self._options.timezone or table.layout.zone)
        return find_matching_calendars(
            self._read_sample(series)["time"], series.calendar.timezone if is_zone_assumed else None
        )

    def _raise_hours_error(self, series: SymbolSeries, message: str) -> None:
        zone_hint = "--timezone if the times are in another zone, " if series.table.has_local_times else ""
        matching_names = ", ".join(
            name for name in self._find_matching_calendars(series) if name != series.calendar.name
        )
        examples = f"its hours fit {matching_names}" if matching_names else "FX, CMES or 24/7 for 24-hour markets"
        raise TapeError(
            f"{message}: {self._describe_hours(series)}. Pass {zone_hint}--calendar for another exchange ({examples}), "
            "or --extended-hours to skip such rows"
        )

    def _describe_hours(self, series: SymbolSeries) -> str:
        hours = format_hours_comparison(self._read_sample(series)["time"], series.calendar)
        return f"with times {describe_zone(series, self._options)}, {hours}"
