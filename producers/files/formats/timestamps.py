"""Parsing of time zones, dates, times of day and timestamps.

Arrow parses ISO 8601 and native types. Other text is split into a date and a time of day, each of which has
few distinct values. A number is an epoch, a spreadsheet serial or a date's digits, by its magnitude.
"""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache, partial
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa

from ....stream.times import DAY, HOUR, SECOND
from ..errors import TapeError
from .cells import compute, encode_dictionary, get_nonempty_texts, is_text, map_distinct, parse_numbers

NO_TIME = np.iinfo(np.int64).min

_UTC_OFFSET = re.compile(r"(?:utc|gmt)? ?([+-])([01]?\d):?([0-5]\d)?(?: ?[(\[].*| [a-z]+)?")
# CST, IST and BST are omitted because each abbreviates several zones.
_UTC_OFFSET_HOURS = {"est": -5, "edt": -4, "cdt": -5, "mdt": -6, "pst": -8, "pdt": -7, "cest": 2, "jst": 9, "hkt": 8}
_ZONE_ALIASES = {"et": "America/New_York", "ct": "America/Chicago", "pt": "America/Los_Angeles"}

DATE_ORDERS = ("mdy", "dmy", "ymd")
_DATE = (
    r"(?:19|20)\d{6}"  # 20240131
    r"|\d{1,4}[-/.年] ?\d{1,2}[-/.月] ?\d{1,4}日?"  # 2024/1/31, 31.01.24
    r"|\d{1,4}[- /]?[A-Za-z]{3,9}[-., /]*\d{2,4}"  # 31-Jan-24
    r"|[A-Za-z]{3,9}[-. ]+\d{1,2}[-, ]+\d{2,4}"  # January 31, 2024
)
_DATE_TOKEN = re.compile(r"\d+|(?<![a-z])[a-z]{3}", re.IGNORECASE)
_EPOCH = date(1970, 1, 1)
# Consecutive dates parsed in the wrong order span months or years: at least this multiple of the true range.
_MIN_DATE_RANGE_RATIO = 10
_MIN_DATES_FOR_RANGE_TEST = 3

_TIME_OF_DAY_DIGITS = r"\d\d?:\d\d?(?::\d\d?)?"
_TIME_OF_DAY_SUFFIX = r"(?:[.,: ]?(?P<fraction>\d+))? *(?P<meridiem>[AaPp]\.?[Mm]\b\.?)? *(?P<zone>[A-Za-z+-].*?)?"
_TIME_OF_DAY = rf"^\s*(?:0 days )?(?P<time>{_TIME_OF_DAY_DIGITS}){_TIME_OF_DAY_SUFFIX}\s*$"
is_time_of_day = re.compile(_TIME_OF_DAY).match

_HALF_DAY = np.timedelta64(12 * HOUR, "us")

_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +"
# After a date, 9.30 and 0930 are unambiguously times of day.
_TIME_AFTER_DATE = rf"{_TIME_OF_DAY_DIGITS}|\d\d?\.\d\d(?:\.\d\d)?|\d{{6}}|\d{{4}}"
_TIMESTAMP = (
    rf"^\s*(?:{_WEEKDAY})?(?P<date>{_DATE})(?:[Tt ,:_-]+(?P<time>{_TIME_AFTER_DATE}){_TIME_OF_DAY_SUFFIX})?\s*$"
)
is_date = re.compile(_TIMESTAMP).match

_SERIAL_EPOCH = np.datetime64("1899-12-30", "us")
# The years 1980 to 2099 in each numeric encoding. The ranges are disjoint, so the magnitude identifies the encoding.
_SERIAL_RANGE = (29_221, 73_051)
_EPOCH_SECONDS_RANGE = (315_532_800, 4_102_444_800)
_DIGIT_DATE_RANGE = (19_800_101, 21_000_101)


@lru_cache(maxsize=1024)
def find_zone(name: str) -> tzinfo | None:
    """Return the zone for a case-insensitive `name` such as `Europe/London`, `EST` or `GMT+0300`, or None."""
    name = name.strip().lower()
    if name in ("z", "utc", "gmt"):
        return UTC
    if name in _UTC_OFFSET_HOURS:
        return timezone(timedelta(hours=_UTC_OFFSET_HOURS[name]), name.upper())
    if offset := _UTC_OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups("0")
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    key = _ZONE_ALIASES.get(name) or _load_zone_keys().get(name)
    return ZoneInfo(key) if key else None


def find_zone_in_header(header: str) -> tzinfo | None:
    """Return the zone named in a `header` such as `Gmt time` or `Time (America/Chicago)`, or None."""
    words = re.findall(r"[(\[](.*?)[)\]]", header) + re.findall(r"[A-Za-z]+(?:[+-][\d:]+)?", header)
    return next((zone for word in words if re.search(r"^\w{2,4}\b|/", word) and (zone := find_zone(word))), None)


@cache
def _load_zone_keys() -> dict[str, str]:
    return {key.lower(): key for key in available_timezones()}


def to_utc(local: np.ndarray, zone: tzinfo | None) -> np.ndarray:
    """Convert `local` microseconds in `zone` to UTC. A time that a DST change skips or repeats becomes `NO_TIME`."""
    times = pd.DatetimeIndex(local.view("M8[us]")).tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    return times.to_numpy("M8[us]").view(np.int64)


def to_local(utc: np.ndarray, zone: tzinfo | str | None) -> np.ndarray:
    """Convert `utc` microseconds to wall-clock microseconds in `zone`."""
    times = pd.DatetimeIndex(utc.view("M8[us]"), tz=UTC).tz_convert(zone).tz_localize(None)
    return times.to_numpy("M8[us]").view(np.int64)


@lru_cache(maxsize=1 << 16)
def _parse_date(text: str, order: str) -> int:
    """Return the date's midnight in microseconds, or `NO_TIME`. `order` applies only if `text` is ambiguous."""
    tokens = [text[:4], text[4:6], text[6:]] if text.isdigit() else _DATE_TOKEN.findall(text)
    if text[:4].isdigit():
        order = "ymd"
    elif any(map(str.isalpha, tokens)):
        order = "mdy" if tokens[0].isalpha() else "dmy"
    try:
        parts = dict(zip(order, tokens, strict=True))
        date_format = f"{'%Y' if len(parts['y']) > 2 else '%y'} {'%b' if parts['m'].isalpha() else '%m'} %d"
        return (datetime.strptime("{y} {m} {d}".format(**parts), date_format).date() - _EPOCH).days * DAY
    except ValueError:
        return NO_TIME


def _choose_date_order(blocks: Iterable[set[str]], is_consecutive: bool) -> str:
    """Return the one order that fits the dates, consuming `blocks` only while it is ambiguous.

    The order with the narrowest date range is chosen only if `is_consecutive`, because the first days of three months
    also look consecutive in the wrong order. Raise `TapeError` if the order remains ambiguous.
    """
    dates: set[str] = set()
    days_by_order: dict[str, list[int]] = {}
    for block in blocks:
        dates |= block
        days_by_order = _parse_in_best_orders(sorted(dates))
        # 2024-03-04 parses the same in every order. So does 03/03/2024, but later dates in its format will not.
        if len(days_by_order) == 1 or all(
            days_by_order.get(order) == days_by_order.get("ymd") for order in DATE_ORDERS
        ):
            return next(iter(days_by_order))
    if len({tuple(days) for days in days_by_order.values()}) == 1:
        return next(iter(days_by_order))
    date_ranges = {order: max(days) - min(days) for order, days in days_by_order.items()}
    narrowest, runner_up, *_ = sorted(date_ranges, key=date_ranges.__getitem__)
    has_enough_dates = len(set(days_by_order[narrowest])) >= _MIN_DATES_FOR_RANGE_TEST
    if is_consecutive and has_enough_dates and date_ranges[narrowest] * _MIN_DATE_RANGE_RATIO < date_ranges[runner_up]:
        return narrowest
    if "dmy" in days_by_order and all("." in text for text in dates):
        return "dmy"  # No locale uses dots with the month first.
    flags = " or ".join(f"--date-order {order}" for order in days_by_order)
    raise TapeError(f"the date {min(dates)} can be read in more than one order; pass {flags}")


def _parse_in_best_orders(dates: list[str]) -> dict[str, list[int]]:
    """Return the parsed `dates` for each of the orders under which the most dates are valid."""
    days_by_order = {
        order: [day for text in dates if (day := _parse_date(text, order)) != NO_TIME] for order in DATE_ORDERS
    }
    tomorrow = ((date.today() - _EPOCH).days + 1) * DAY
    if days_by_order["ymd"] != days_by_order["mdy"] and max(days_by_order["ymd"], default=0) > tomorrow:
        del days_by_order["ymd"]
    max_valid_count = max(map(len, days_by_order.values()))
    return {order: days for order, days in days_by_order.items() if len(days) == max_valid_count}


class TimesOfDay(NamedTuple):
    """Durations since midnight (NaT if unreadable), and the zone text that follows each time."""

    since_midnight: np.ndarray
    zones: pa.Array


def parse_times_of_day(cells: pa.Array, digit_count: int) -> TimesOfDay:
    """Parse `cells` as times of day. `digit_count` applies to bare integers; see `TimeFormat.time_digit_count`."""
    text = cells.cast(pa.string())
    parts = compute.extract_regex(text, _TIME_OF_DAY)
    times_of_day, is_bare_number = _convert_matched_times(parts), parts.is_null().to_numpy(zero_copy_only=False)
    numbers = np.nan_to_num(parse_numbers(text.filter(is_bare_number)), nan=-1, posinf=-1).clip(-1, 1e10)
    is_day_fraction = (numbers > 0) & (numbers < 1)
    times_of_day.since_midnight[is_bare_number] = np.where(
        is_day_fraction, _days_to_duration(numbers), _convert_digit_times(numbers.astype(np.int64), digit_count)
    )
    return times_of_day


def _convert_matched_times(parts: pa.Array) -> TimesOfDay:
    """Convert the named groups of a pattern that ends in `_TIME_OF_DAY_SUFFIX`."""
    time_text, fraction, meridiem, zone = (
        compute.struct_field(parts, name).fill_null("") for name in ("time", "fraction", "meridiem", "zone")
    )
    micros = compute.utf8_slice_codeunits(compute.utf8_rpad(fraction, 6, "0"), 0, 6).cast(pa.int64())
    times = map_distinct(time_text, _parse_time_of_day).view("m8[us]") + micros.to_numpy().view("m8[us]")
    half_day_indices = map_distinct(meridiem, lambda word: "ap".index(word[0].lower()) if word else -1)
    return TimesOfDay(np.where(half_day_indices < 0, times, times % _HALF_DAY + half_day_indices * _HALF_DAY), zone)


def _days_to_duration(days: np.ndarray) -> np.ndarray:
    """Convert fractional `days` to durations rounded to the second, since spreadsheets save few decimals."""
    return np.round(days * (DAY // SECOND)).astype("m8[s]")


def _convert_digit_times(numbers: np.ndarray, digit_count: int) -> np.ndarray:
    """Convert integers such as 93000 to durations since midnight; see `TimeFormat.time_digit_count`."""
    if not digit_count:
        return np.where(numbers >= 0, numbers * 1000, NO_TIME).view("m8[us]")
    hours, remainder = np.divmod(numbers * 10 ** (9 - digit_count), 10**7)
    minutes, millis = np.divmod(remainder, 10**5)
    micros = (hours * 60 + minutes) * 60 * SECOND + millis * 1000
    is_valid = (numbers >= 0) & (minutes < 60) & (millis < 60_000) & (micros <= DAY)
    return np.where(is_valid, micros, NO_TIME).view("m8[us]")


@lru_cache(maxsize=1 << 17)
def _parse_time_of_day(text: str) -> int:
    """Return microseconds since midnight, or `NO_TIME`. Unlike `strptime`, accept 24:00, a valid bar end."""
    hours, minutes, seconds, *_ = *map(int, re.findall(r"\d\d?", text)), 0, 0, 0
    micros = ((hours * 60 + minutes) * 60 + seconds) * SECOND
    return micros if minutes < 60 and seconds < 60 and micros <= DAY else NO_TIME


class Timestamps(NamedTuple):
    """Microseconds or `NO_TIME`: UTC where `has_zone` is true, and local wall-clock time elsewhere."""

    micros: np.ndarray
    has_zone: np.ndarray


class TimeFormat(NamedTuple):
    """Parsing settings that cannot be inferred from a single cell.

    `time_digit_count` is 4 for HHMM, 6 for HHMMSS, 9 for HHMMSSmmm, and 0 for milliseconds since midnight. With
    `allows_unknown_zone`, an unrecognized zone after a time is ignored instead of rejected.
    """

    date_order: str = "mdy"
    time_digit_count: int = 6
    allows_unknown_zone: bool = False


def parse_timestamps(cells: pa.Array, time_format: TimeFormat) -> Timestamps:
    """Parse a column of native timestamps, numbers or text."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        zone = getattr(cells.type, "tz", None)
        micros = cells.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).fill_null(NO_TIME)
        return Timestamps(micros.to_numpy(), np.full(len(cells), zone is not None))
    if pa.types.is_integer(cells.type):
        return _parse_numeric_timestamps(cells.fill_null(0).to_numpy().astype(np.int64))
    if not is_text(cells):
        return _parse_numeric_timestamps(parse_numbers(cells))
    for arrow_type in (pa.timestamp("ns", "UTC"), pa.timestamp("ns"), pa.int64()):
        try:
            cells[:1].cast(arrow_type)  # Test one cell first: a failing cast still scans the whole array.
            return parse_timestamps(cells.cast(arrow_type), time_format)
        except pa.ArrowInvalid:
            continue
    distinct_texts, codes = encode_dictionary(cells)  # Many symbols share each timestamp.
    micros, has_zone = _parse_text_timestamps(distinct_texts, time_format)
    return Timestamps(micros[codes], has_zone[codes])


def parse_split_timestamps(dates: pa.Array, times_of_day: pa.Array, time_format: TimeFormat) -> Timestamps:
    """Parse timestamps whose `dates` and `times_of_day` are in separate columns."""
    dates, date_codes = encode_dictionary(dates)
    times_of_day, time_codes = encode_dictionary(times_of_day)
    days = parse_timestamps(dates, time_format).micros.view("M8[us]")
    since_midnight, zones = parse_times_of_day(times_of_day, time_format.time_digit_count)
    row_times = TimesOfDay(since_midnight[time_codes], zones.take(time_codes))
    return _combine_dates_and_times(days[date_codes], row_times, time_format)


def infer_date_order(blocks: Iterable[pa.Array], is_consecutive: bool = True) -> str:
    """Return `mdy`, `dmy` or `ymd` for a column given in `blocks`, or raise `TapeError` if it is ambiguous."""

    def extract_dates(cells: pa.Array) -> set[str]:
        return set(get_nonempty_texts(compute.struct_field(compute.extract_regex(cells, _TIMESTAMP), "date").unique()))

    return _choose_date_order((extract_dates(cells) if is_text(cells) else set() for cells in blocks), is_consecutive)


def _parse_text_timestamps(cells: pa.Array, time_format: TimeFormat) -> Timestamps:
    parts = compute.extract_regex(cells, _TIMESTAMP)
    days = _parse_dates(compute.struct_field(parts, "date"), time_format.date_order)
    timestamps = _combine_dates_and_times(days, _convert_matched_times(parts), time_format)
    if (is_unparsed := np.isnat(days)).any():
        timestamps.micros[is_unparsed], timestamps.has_zone[is_unparsed] = _parse_numeric_timestamps(
            parse_numbers(cells.filter(is_unparsed))
        )
    return timestamps


def _parse_numeric_timestamps(numbers: np.ndarray) -> Timestamps:
    """Parse epochs (seconds to nanoseconds), spreadsheet serials and YYYYMMDD[HHMM[SS[mmm]]] integers."""

    def is_in_range(bounds: tuple[int, int], scale: int = 1) -> np.ndarray:
        return (numbers >= bounds[0] * scale) & (numbers < bounds[1] * scale)

    micros = np.full(len(numbers), NO_TIME)
    for units_per_second in (1, 1000, SECOND):
        rows = is_in_range(_EPOCH_SECONDS_RANGE, units_per_second)
        micros[rows] = np.round(numbers[rows] * (SECOND // units_per_second))
    rows = is_in_range(_EPOCH_SECONDS_RANGE, 1000 * SECOND)
    micros[rows] = numbers[rows] // 1000
    has_zone, datetimes = micros != NO_TIME, micros.view("M8[us]")
    rows = is_in_range(_SERIAL_RANGE)
    datetimes[rows] = _SERIAL_EPOCH + _days_to_duration(numbers[rows])
    for digit_count in (0, 4, 6, 9):
        if (rows := is_in_range(_DIGIT_DATE_RANGE, 10**digit_count)).any():
            dates, times_of_day = np.divmod(numbers[rows].astype(np.int64), 10**digit_count)
            datetimes[rows] = _parse_dates(pa.array(dates), "ymd") + _convert_digit_times(times_of_day, digit_count)
    return Timestamps(micros, has_zone)


def _parse_dates(dates: pa.Array, order: str) -> np.ndarray:
    return map_distinct(dates, partial(_parse_date, order=order)).view("M8[us]")


def _combine_dates_and_times(days: np.ndarray, times_of_day: TimesOfDay, time_format: TimeFormat) -> Timestamps:
    """Add `times_of_day` to `days`, and convert the times that specify a zone to UTC."""
    micros, has_zone = (days + times_of_day.since_midnight).view(np.int64), np.zeros(len(days), bool)
    names, codes = encode_dictionary(times_of_day.zones)
    for code, name in enumerate(names.to_pylist()):
        if zone := find_zone(name):
            rows = (codes == code) & (micros != NO_TIME)
            micros[rows], has_zone[rows] = to_utc(micros[rows], zone), True
        elif name and not time_format.allows_unknown_zone:
            raise TapeError(f"{name[:40]!r} after a time does not name one time zone; pass --timezone")
    return Timestamps(micros, has_zone)
