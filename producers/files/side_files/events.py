"""Reading of announcement, adjustment and signal files."""

import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import cache, lru_cache, partial
from itertools import filterfalse, product
from pathlib import Path
from typing import Any

import numpy as np

from ....stream.calendar.calendars import Calendar
from ....stream.schema.dispositions import MAX_SIGNALS
from ....stream.schema.event_batch import ANNOUNCEMENT, SIGNAL, EventBatch, EventRow
from ....stream.schema.events import MAX_PRICE, Adjustment
from ....stream.schema.labels import LABEL_DTYPE, MAX_LABEL_LENGTH, canonicalize_announcement_kind, hash_label
from ....stream.symbols import canonicalize_symbol
from ....stream.times import BAR, DAY, HOUR, from_micros
from ..aliases import ALIASES
from ..errors import TapeError
from ..formats.named_table import NamedTable
from ..formats.table import TableSource
from ..formats.timestamps import NO_TIME, find_zone, is_time_of_day
from ..inference.headers import is_ticker
from ..options import TapeOptions
from .corporate_actions import merge_duplicate_actions, parse_actions

# The engine looks 63 trading days ahead, and stores a limited number of announcements for each symbol.
_NOTICE_PERIOD, _MAX_UPCOMING_ANNOUNCEMENTS = 120 * DAY, 100
_EARNINGS_HINT = re.compile(r"earning|(?<![a-z])eps|eps$|report(ed)?.?date|fiscal|[ _]market$", re.IGNORECASE)
_COMPANY_SUFFIX = re.compile(r"\w_(inc|corp(oration)?|co|company|ltd|limited|plc|holdings?|group|ag|nv)$")
_TIMING = re.compile(
    r"\W*(time.)?((?P<before>bmo|bto|before\D*|pre\D*|(?<= )am$)|(?P<after>amc|after\D*|post\D*|(?<= )pm$))\W*$",
    re.IGNORECASE,
)
# Vendors write a date with an unknown time as midnight.
_ZONED_MIDNIGHT = re.compile(r"[T ]00:00(:00(\.0+)?)? ?(Z|[+-][\d:]+)?(?= |$)")
_US_EXCHANGE_AFFIX = re.compile(r"^(NYSE|NASDAQ|AMEX):|[. :]US( EQUITY)?$")
_NEEDS_TIME_OF_DAY = "needs its time of day, as in 2024-01-31 16:05 ET"
_TRUE_VALUES = ("true", "yes", "y", "1", "1.0", "x", "cancelled", "canceled")
_FALSE_VALUES = ("", "false", "no", "n", "0", "0.0", "scheduled", "confirmed", "tentative", "moved")

type _RowsBySymbols = Iterator[tuple[list[str], np.ndarray]]


def build_labelled_rows(
    kind: int, times: np.ndarray, labels: Sequence[str] | np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Build event rows of one `kind`. `labels` has one entry for each time, or a single entry for all."""
    rows = np.zeros(len(times), EventRow.dtype)
    distinct_labels, codes = np.unique(np.asarray(labels, LABEL_DTYPE), return_inverse=True)
    rows["kind"], rows["time"], rows["value"], rows["label"] = kind, times, values, distinct_labels[codes]
    rows["key"] = np.array([hash_label(label) for label in distinct_labels.tolist()], np.int64)[codes]
    return rows


@dataclass(frozen=True)
class EventFileReader:
    """Reads event files for the symbols in `calendars`. Each method yields symbols and the event rows that they share.

    With `uses_exchange_zone`, adjustments and signals without a zone are in the exchange's time zone.
    """

    calendars: dict[str, Calendar]
    options: TapeOptions
    uses_exchange_zone: bool

    def read_announcements(self, sources: list[TableSource]) -> _RowsBySymbols:
        tables = [self._open_table(source, "announcements") for source in sources]
        if tables:
            parsed_rows, phrases = map(np.concatenate, zip(*map(self._parse_announcements, tables), strict=True))
            row_symbols = [text for table in tables for text in table.get_texts("symbol")]
            for symbols, indices in self._group_rows_by_symbol(row_symbols):
                rows = parsed_rows[indices]
                rows["at"] = _resolve_timing(self.calendars[symbols[0]], rows["at"], phrases[indices])
                yield symbols, _schedule_announcements(rows)

    def _parse_announcements(self, table: NamedTable) -> tuple[np.ndarray, np.ndarray]:
        """Return the event rows, and each row's timing phrase for `_resolve_timing`."""
        kinds, texts, phrases = self._parse_kinds(table), [], []
        for text, timing in zip(table.get_texts("time"), table.get_texts("timing"), strict=True):
            if timing not in text and (is_time_of_day(timing) or _TIMING.match(f" {timing}")):
                text = f"{_ZONED_MIDNIGHT.sub('', text)} {timing}"
            text = text if "kind" in table else _ZONED_MIDNIGHT.sub("", text)
            match = None if re.search(r":\d\d ?[ap]m$", text.lower()) else _TIMING.search(text)
            texts.append(text[: match.start()] if match else text)
            phrases.append("before" if match and match["before"] else "after" if match else "")
        table.set_texts("time", texts)
        times, is_date = table.parse_times("time", self._get_option_zone())
        table.validate_rows(times != NO_TIME, "time", "is empty")
        phrases = np.where(is_date, np.array(phrases, str), "" if "kind" in table else "rounded")
        table.validate_rows(~is_date | (phrases != ""), "time", f"{_NEEDS_TIME_OF_DAY}, or bmo or amc")
        statuses = np.array([text.lower() for text in table.get_texts("cancelled")], object)
        table.validate_rows(np.isin(statuses, _TRUE_VALUES + _FALSE_VALUES), "cancelled", "is neither true nor false")
        known_times = _parse_optional_times(table, "known", self._get_option_zone())
        rows = build_labelled_rows(ANNOUNCEMENT, known_times, kinds, np.isin(statuses, _TRUE_VALUES))
        rows["at"], rows["moved_from"] = times, _parse_optional_times(table, "moved_from", self._get_option_zone())
        return rows, phrases

    def _parse_kinds(self, table: NamedTable) -> list[str]:
        """Return each row's kind. A table of earnings may have none, or company names in its place."""
        hints = [Path(table.source_name).name, *(header for header, _ in table.columns)]
        timings = dict(table.columns).get(table.get_header("timing") or "", [])
        is_earnings_table = any(map(_EARNINGS_HINT.search, hints)) or any(map(_TIMING.match, timings))
        column, kinds = "kind" if "kind" in table else "name", []
        if column not in table and not is_earnings_table:
            raise TapeError(f"{table.source_name}: it needs a header row with time and kind")
        for row, (text, symbol) in enumerate(zip(table.get_texts(column), table.get_texts("symbol"), strict=True)):
            kind = _normalize_label(text, canonicalize_announcement_kind)
            names_company = _COMPANY_SUFFIX.search(kind) or (column == "name" and (symbol or is_earnings_table))
            if kind != "earnings" and names_company:
                if not is_earnings_table or (text and not symbol):
                    table.reject_row(row, f"{text[:60]!r} may be a company; add columns named kind and symbol")
                kind = "earnings"
            if kind == "earnings" and not symbol and len(self.calendars) > 1:
                table.reject_row(row, "earnings need a symbol, since the tape has several symbols")
            kinds.append(kind)
        table.validate_rows(list(map(bool, kinds)), column, "needs letters or digits")
        return kinds

    def read_adjustments(self, sources: list[TableSource]) -> _RowsBySymbols:
        """Read all `sources` together, so that an action that is listed twice is applied once."""
        events_by_symbol: dict[str, list[Adjustment]] = defaultdict(list)
        for table in (self._open_table(source, "adjustments") for source in sources):
            if len(self.calendars) > 1:
                has_symbol = list(map(bool, table.get_texts("symbol")))
                table.validate_rows(has_symbol, "symbol", "is empty, but the tape has several symbols")
            if "factor" not in table:
                table.set_texts("time", [_ZONED_MIDNIGHT.sub("", text) for text in table.get_texts("time")])
            actions = parse_actions(table)
            for symbols, row_indices, times, is_date in self._group_timed_rows(table):
                effective_times = _move_before_open(self.calendars[symbols[0]], times, is_date)
                known_times = _parse_optional_times(table, "known", self._get_local_zone(symbols[0]))[row_indices]
                rows: list[Any] = np.c_[row_indices, effective_times, known_times].tolist()
                for symbol, (row, at, known) in product(symbols, rows):
                    event_times = from_micros(max(at, known)), from_micros(at)
                    events_by_symbol[symbol] += [Adjustment(symbol, *event_times, **action) for action in actions[row]]
        for symbol, events in events_by_symbol.items():
            yield [symbol], EventBatch.from_events(symbol, merge_duplicate_actions(events)).rows

    def read_signals(self, source: TableSource) -> _RowsBySymbols:
        """Read signals in long format (`name` and `value` columns) or wide format (one column for each signal)."""
        table = self._open_table(source, "signals")
        if "name" in table and "value" in table:
            columns = [(_parse_labels(table, "name"), table.parse_numbers("value"))]
        else:
            headers = [name for name in (*ALIASES["signals"], *table.extra_headers) if name in table]
            labels = [np.full(len(table), _normalize_label(name), LABEL_DTYPE) for name in headers]
            columns = list(zip(labels, map(table.parse_numbers, headers), strict=True))
        if not columns or any(b"" in labels for labels, _ in columns):
            raise TapeError(
                f"{table.source_name}: it needs columns name and value, or one for each signal, named in letters"
            )
        for _, values in columns:
            table.validate_rows(~(np.abs(values) > MAX_PRICE), "time", f"has a value beyond {MAX_PRICE:g}")
        for symbols, row_indices, times, is_date in self._group_timed_rows(table):
            # A value with only a date may depend on that whole day, so it is known from the next open.
            calendar = self.calendars[symbols[0]]
            known_times = np.where(
                is_date, calendar.get_next_open((times // DAY).clip(max=calendar.sessions["date"][-2])), times
            )
            parts = [(labels[row_indices], values[row_indices]) for labels, values in columns]
            rows = np.concatenate([build_labelled_rows(SIGNAL, known_times, *part) for part in parts])
            rows = rows[np.lexsort((np.tile(times, len(columns)), rows["time"]))]
            rows = rows[~np.isnan(rows["value"])]
            if len(names := np.unique(rows["label"])) > MAX_SIGNALS:
                cause = f"a symbol takes {MAX_SIGNALS} signals, and {symbols[0]} has more"
                raise TapeError(f"{table.source_name}: {cause}: {b', '.join(names[:10]).decode()}")
            yield symbols, rows

    def _open_table(self, source: TableSource, alias_table: str) -> NamedTable:
        """Open `source` without the rows of other symbols, which a whole market's calendar leaves incomplete."""
        aliases = ALIASES["events"] | ALIASES[alias_table]
        table = NamedTable(source, aliases, ["time"], self.options.decimal, self.options.date_order)
        symbols = {"", *map(_normalize_symbol, self.calendars)}
        if "symbol" not in table:
            table.set_texts("symbol", companies := table.get_texts("company"))
            is_symbol = [is_ticker(text) or _normalize_symbol(text) in symbols for text in companies]
            table.validate_rows(is_symbol, "company", "is not a ticker; add a column named symbol")
        table.select_rows([_normalize_symbol(text) in symbols for text in table.get_texts("symbol")])
        return table

    def _get_option_zone(self) -> tzinfo | None:
        return find_zone(self.options.timezone) if self.options.timezone else None

    def _get_local_zone(self, symbol: str) -> tzinfo | None:
        exchange_zone = self.options.resolve_zone(self.calendars[symbol].timezone)
        return exchange_zone if self.uses_exchange_zone else self._get_option_zone()

    def _group_rows_by_symbol(self, row_symbols: list[str]) -> _RowsBySymbols:
        """Yield groups of symbols with the indices of the rows that name them or name no symbol.

        Symbols with the same rows and calendar share one group.
        """
        indices_by_symbol: dict[str, list[int]] = defaultdict(list)
        for row, symbol in enumerate(row_symbols):
            indices_by_symbol[_normalize_symbol(symbol)].append(row)
        groups: dict[tuple[str | None, Calendar], list[str]] = defaultdict(list)
        for symbol, calendar in self.calendars.items():
            groups[name if (name := _normalize_symbol(symbol)) in indices_by_symbol else None, calendar].append(symbol)
        for (name, _), symbols in groups.items():
            if row_indices := sorted(indices_by_symbol[""] + (indices_by_symbol[name] if name else [])):
                yield symbols, np.array(row_indices)

    def _group_timed_rows(self, table: NamedTable) -> Iterator[tuple[list[str], np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each group of symbols with its row indices, their times, and a mask of the date-only rows."""
        parse_times = cache(partial(table.parse_times, "time"))
        for symbols, row_indices in self._group_rows_by_symbol(table.get_texts("symbol")):
            times, is_date = parse_times(self._get_local_zone(symbols[0]))
            table.validate_rows(times != NO_TIME, "time", "is empty")
            yield symbols, row_indices, times[row_indices], is_date[row_indices]


def _parse_optional_times(table: NamedTable, name: str, zone: tzinfo | None) -> np.ndarray:
    times, is_date = table.parse_times(name, zone)
    table.validate_rows(~is_date, name, _NEEDS_TIME_OF_DAY)
    return times.clip(0)


def _resolve_timing(calendar: Calendar, times: np.ndarray, phrases: np.ndarray) -> np.ndarray:
    """Move each date with the phrase `before` or `after` to just before its session's open, or after its close.

    `rounded` marks vendors' times: they write "after the close" as the close, or an hour earlier across a DST change.
    """
    by_date = calendar.sessions.take(calendar.sessions["date"].searchsorted(times // DAY), mode="clip")
    closes = calendar.sessions["close"].take(calendar.sessions["close"].searchsorted(times), mode="clip")
    is_after = (phrases == "after") & (by_date["date"] == times // DAY)
    is_rounded = (phrases == "rounded") & np.isin(closes - times, (0, HOUR))
    conditions = [is_after, np.isin(phrases, ("before", "after")), is_rounded]
    return np.select(conditions, [by_date["close"] + BAR, by_date["open"] - BAR, closes + BAR], times)


def _move_before_open(calendar: Calendar, times: np.ndarray, is_date: np.ndarray) -> np.ndarray:
    """Move dates and session opens to the last instant before the open, since the opening trade has the new price."""
    sessions = calendar.sessions
    indices_by_date, indices_by_time = sessions["date"].searchsorted(times // DAY), sessions["open"].searchsorted(times)
    session_indices = np.where(is_date, indices_by_date, indices_by_time).clip(1, len(sessions) - 1)
    pre_open_times = np.maximum(sessions["open"][session_indices] - 1, sessions["close"][session_indices - 1])
    return np.where(is_date | (times == sessions["open"][session_indices]), pre_open_times, times)


@lru_cache(maxsize=4096)
def _normalize_symbol(symbol: str) -> str:
    """Return a key that is equal for `BRK.B`, `BRK-B.US` and `BRK/B US Equity`."""
    return re.sub("[-/]", ".", canonicalize_symbol(_US_EXCHANGE_AFFIX.sub("", symbol.rstrip(".\0").upper())))


def _normalize_label(text: str, canonicalize: Callable[[str], str] = str) -> str:
    """Convert `FOMC Minutes` to `fomc_minutes`. A label that is too long or not ASCII gets a hash suffix."""
    unaccented = "".join(filterfalse(unicodedata.combining, unicodedata.normalize("NFKD", text.casefold())))
    label = canonicalize("_".join(re.findall(r"[^\W_]+", unaccented)))
    if label.isascii() and len(label) <= MAX_LABEL_LENGTH:
        return label
    prefix = "_".join(re.findall("[a-z0-9]+", label))[: MAX_LABEL_LENGTH - 7]
    return f"{prefix}_{zlib.crc32(label.encode()) >> 8:06x}".lstrip("_")


def _parse_labels(table: NamedTable, name: str) -> np.ndarray:
    label_by_text = {text: _normalize_label(text) for text in set(table.get_texts(name))}
    labels = np.array([label_by_text[text] for text in table.get_texts(name)], LABEL_DTYPE)
    table.validate_rows(labels != b"", name, "needs letters or digits")
    return labels


def _schedule_announcements(rows: np.ndarray) -> np.ndarray:
    """Set the time at which each announcement becomes known, and return the distinct rows in that order.

    An announcement is known `_NOTICE_PERIOD` ahead, or later if the engine's capacity or its `known` time requires. A
    cancellation or move is ordered after the announcement that it changes.
    """
    is_change = (rows["value"] > 0) | (rows["moved_from"] > 0)
    due_times = np.where(rows["moved_from"] > 0, rows["moved_from"], rows["at"])
    distinct_times = np.unique(rows[["at", "key"]])["at"]
    earlier_indices = np.searchsorted(distinct_times, due_times) - _MAX_UPCOMING_ANNOUNCEMENTS
    notice_times = np.maximum(
        due_times - _NOTICE_PERIOD, np.where(earlier_indices >= 0, distinct_times[earlier_indices.clip(0)], 0)
    )
    rows["time"] = np.maximum(rows["time"], np.minimum(notice_times, rows["at"] - DAY))
    rows = rows[np.lexsort((rows["at"], is_change, rows["time"]))]
    _, first_indices = np.unique(rows[["at", "key", "value", "moved_from"]], return_index=True)
    return rows[np.sort(first_indices)]
