"""Reading of volatility indexes from intraday tapes or daily closes."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....stream.calendar.calendars import Calendar
from ....stream.schema.event_batch import INDEX
from ....stream.schema.events import MAX_VOLATILITY
from ....stream.settings import EngineSettings
from ....stream.times import DAY
from ..errors import TapeError, prefix_errors
from ..formats.table import TableSource, get_source_name, open_table
from ..formats.timestamps import NO_TIME, to_local
from ..options import TapeOptions
from ..price_tape import PriceTape
from ..sources import resolve_sources
from .daily_bars import is_daily_source, read_daily_bars
from .events import build_labelled_rows

INDEX_POINTS_PER_UNIT = 100
_MEDIAN_POINTS_RANGE = (2, 300)
_TENOR = re.compile(r"(\d+) ?(d|w|m)(?:ays?|eeks?|o|onths?)?")
_DAYS_PER_UNIT = {"d": 1, "w": 7, "m": 30}
_TENOR_DAYS = {"1d": range(3), "9d": range(5, 15), "30d": range(20, 36), "3m": range(60, 100)}
_CBOE_INDEX_NAME = re.compile(r"\W?(v?vix|vxv|vxn|vxd|rvx|ovx|gvz)", re.IGNORECASE)
# These flags apply to the price tape, so they are no remedy for an index file.
_COLUMN_FLAG = re.compile(r"; [^;]*--(price|time)-column.*")

log = logging.getLogger("volstream.tapes")


def read_index_events(
    sources: Mapping[str, TableSource], symbols: Sequence[str], settings: EngineSettings, options: TapeOptions
) -> Iterator[tuple[Sequence[str], np.ndarray]]:
    """Yield `symbols` with the index events of each of `sources`, which maps a tenor to a file in index points."""
    tenors = {_parse_tenor(str(tenor_text)): source for tenor_text, source in sources.items()}
    if len(tenors) < len(sources):
        raise TapeError(f"--implied takes one file for each tenor, but {', '.join(sources)} include a duplicate")
    if tenors and len(symbols) > 1:
        raise TapeError(f"--implied is for one symbol, and there are {len(symbols):,}; pick it with --symbol")
    # The remaining options describe the price tape's columns, and do not apply to the index.
    index_options = TapeOptions(timezone=options.timezone, date_order=options.date_order, decimal=options.decimal)
    for tenor, source in tenors.items():
        files, calendar = resolve_sources(source), settings.get_symbol_calendar(symbols[0])
        with prefix_errors(get_source_name(source)):
            names = [Path(get_source_name(source)).name, *open_table(files[0]).column_names]
        is_cboe = any(map(_CBOE_INDEX_NAME.match, names))
        index_calendar = settings.get_calendar_by_name("XNYS") if is_cboe else calendar
        try:
            if is_daily_source(files[0], index_options):
                times, points = _read_daily_index(files, index_options, {calendar, index_calendar})
            else:
                index_settings = replace(settings, calendar=index_calendar.name)
                times, points = _read_intraday_index(files, index_options, index_settings, options)
        except TapeError as error:
            raise TapeError(_COLUMN_FLAG.sub("; keep one column named time and one named close", str(error))) from None
        median_points = np.median(points) if len(points) else 0
        if not _MEDIAN_POINTS_RANGE[0] <= median_points <= _MEDIAN_POINTS_RANGE[1]:
            raise TapeError(
                f"{get_source_name(source)}: the median value is {median_points:.4g}, "
                "but an index is in points, such as 16.5"
            )
        rows = build_labelled_rows(INDEX, times, [tenor], points / INDEX_POINTS_PER_UNIT)
        yield symbols, rows[(points > 0) & (points <= INDEX_POINTS_PER_UNIT * MAX_VOLATILITY)]


def _parse_tenor(tenor_text: str) -> str:
    parts = _TENOR.fullmatch(tenor_text.strip().lower())
    days = int(parts[1]) * _DAYS_PER_UNIT[parts[2]] if parts else -1
    for tenor, day_range in _TENOR_DAYS.items():
        if days in day_range:
            return tenor
    raise TapeError(f"--implied takes the tenors {', '.join(_TENOR_DAYS)}, not {tenor_text!r}")


def _read_daily_index(
    files: list[TableSource], options: TapeOptions, calendars: set[Calendar]
) -> tuple[np.ndarray, np.ndarray]:
    """Return times and index points. A close is known once that day's session has ended in all `calendars`."""
    times, points = [], []
    for file in files:
        rows = read_daily_bars(file, options, {})
        is_usable = rows["date"].notna() & rows["close"].between(0, np.inf, "neither")
        if skipped_count := len(rows) - is_usable.sum() + rows.attrs["malformed_rows"]:
            log.warning("%s: skipped %d rows with no date or no close", get_source_name(file), skipped_count)
        rows = rows.loc[is_usable].sort_values("date", kind="stable")
        if "symbol" in rows and rows["symbol"].nunique() > 1:
            raise TapeError(f"{get_source_name(file)}: it holds several symbols; give --implied a file of one index")
        known_times = timestamps = rows["timestamp"].to_numpy()
        for calendar in calendars:
            # Midnight east of Greenwich is the evening before in UTC.
            local_dates = np.where(timestamps == NO_TIME, 0, to_local(timestamps, calendar.timezone) // DAY)
            dates = np.maximum(rows["date"].to_numpy("M8[D]").astype(np.int64), local_dates)
            sessions = calendar.sessions
            row_sessions = sessions[np.searchsorted(sessions["date"], dates).clip(max=len(sessions) - 1)]
            known_times = np.maximum(
                known_times, np.where(row_sessions["date"] == dates, row_sessions["close"], row_sessions["open"])
            )
        times.append(known_times)
        points.append(rows["close"].to_numpy())
    return _select_last_per_group(np.concatenate(times), np.concatenate(times), np.concatenate(points))


def _read_intraday_index(
    files: list[TableSource], options: TapeOptions, settings: EngineSettings, tape_options: TapeOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the time and index points of the last value in each 5-minute bar."""
    options = replace(options, extended_hours=tape_options.extended_hours)
    tape = PriceTape(files, options, settings, default_label=tape_options.label)
    symbol, *other_symbols = tape.symbols
    if other_symbols or not (chunks := list(tape.iter_price_rows(symbol))):
        raise TapeError(f"--implied takes the values of one index. {tape.format_summary()}")
    times, points = (np.concatenate([rows[name] for rows in chunks]) for name in ("time", "close"))
    return _select_last_per_group(settings.get_symbol_calendar(symbol).get_bar_ends(times), times, points)


def _select_last_per_group(groups: np.ndarray, times: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, reversed_indices = np.unique(groups[::-1], return_index=True)
    return times[::-1][reversed_indices], points[::-1][reversed_indices]
