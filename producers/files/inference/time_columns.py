"""Inference of the column, or pair of columns, that holds a table's timestamps."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ....stream.times import DAY
from ..errors import TapeError
from ..formats.cells import get_nonempty_texts, is_text, parse_numbers
from ..formats.timestamps import (
    DATE_ORDERS,
    NO_TIME,
    TimeFormat,
    Timestamps,
    is_date,
    is_time_of_day,
    parse_split_timestamps,
    parse_times_of_day,
    parse_timestamps,
)
from .headers import (
    find_column_index,
    format_columns,
    is_time_header,
    normalize_column_name,
    parse_bar_label,
    parse_price_header,
)

_MAX_UNPARSED_FRACTION = 0.05
_MIN_MILLISECOND_EPOCH = 1e12
_DATE_IN_FILE_NAME = re.compile(r"(?<!\d)(?:19|20)\d\d-?[01]\d-?[0-3]\d(?!\d)")
_ROUNDED_EPOCH = re.compile(r"\d[.,]\d{4,5}E\+\d\d")


class TimeColumns(NamedTuple):
    """The location and format of a table's timestamps.

    The column at `timestamp_index` holds only dates if `time_of_day_index` is set, and only times of day if `file_date`
    is set.
    """

    timestamp_index: int
    time_of_day_index: int | None = None
    time_format: TimeFormat = TimeFormat()
    file_date: str = ""

    @property
    def column_indices(self) -> list[int]:
        return [index for index in (self.timestamp_index, self.time_of_day_index) if index is not None]

    def replace_format(self, date_order: str, allows_unknown_zone: bool) -> TimeColumns:
        return self._replace(time_format=TimeFormat(date_order, self.time_format.time_digit_count, allows_unknown_zone))

    def parse_timestamps(self, columns: dict[int, pa.Array] | list[pa.Array]) -> Timestamps:
        cells = columns[self.timestamp_index]
        if self.file_date:
            return parse_split_timestamps(pa.repeat(self.file_date, len(cells)), cells, self.time_format)
        if self.time_of_day_index is not None:
            return parse_split_timestamps(cells, columns[self.time_of_day_index], self.time_format)
        return parse_timestamps(cells, self.time_format)


def is_lean_file(file_name: str, names: list[str]) -> bool:
    """Return whether this is a QuantConnect Lean file, which covers one day and has no header."""
    return not any(names) and bool(re.fullmatch(r"\d{8}_(\w+_)?(trade|quote)", file_name))


def infer_time_columns(
    names: list[str], sample: list[pa.Array], requested_column: str | None, file_name: str = ""
) -> TimeColumns:
    """Find the time columns in `sample`, or raise `TapeError`. `requested_column` is `--time-column`."""
    selected_index = find_column_index(names, requested_column, "--time-column") if requested_column else None
    normalized_names = [normalize_column_name(name) for name in names]
    # ORATS history has a second timestamp, the time at which each row was computed.
    is_orats = "tradedate" in normalized_names and not {"ivd", "orhvd", "orfcstd"}.isdisjoint(normalized_names)
    if selected_index is None and is_orats:
        selected_index = normalized_names.index("tradedate")
    file_date = file_dates[0] if len(file_dates := _DATE_IN_FILE_NAME.findall(file_name)) == 1 else ""
    if is_lean_file(file_name, names) and np.nanmax(parse_numbers(sample[0]), initial=0) <= DAY / 1000:
        return TimeColumns(0, time_format=TimeFormat(time_digit_count=0), file_date=file_date)
    if candidates := find_time_candidates(names, sample, selected_index):
        return _select_time_columns(candidates, names, sample, selected_index)
    time_of_day_indices = [
        index for index, cells in enumerate(sample) if any(map(is_time_of_day, get_nonempty_texts(cells[:5])))
    ]
    if file_date and time_of_day_indices:
        return TimeColumns(time_of_day_indices[0] if selected_index is None else selected_index, file_date=file_date)
    raise TapeError(_format_no_dates_message(names, sample, selected_index))


def find_time_candidates(names: list[str], sample: list[pa.Array], selected_index: int | None) -> dict[int, Timestamps]:
    """Return the parsed timestamps of each column that may hold the row times, by column index."""
    return {
        index: timestamps
        for index, cells in enumerate(sample)
        if (index == selected_index or _is_time_candidate(names, index, cells))
        and (timestamps := _try_parse_timestamps(cells))
    }


def _select_time_columns(
    candidates: dict[int, Timestamps], names: list[str], sample: list[pa.Array], selected_index: int | None
) -> TimeColumns:
    if selected_index in candidates:
        candidates = {selected_index: candidates[selected_index]}
    elif not any(names) and (epoch_indices := [index for index in candidates if _is_subsecond_epoch(sample[index])]):
        candidates = {epoch_indices[0]: candidates[epoch_indices[0]]}
    _reject_rounded_epochs(names, sample, list(candidates))
    intraday_candidates = {index: times for index, times in candidates.items() if (times.micros % DAY).any()}
    date_indices = sorted(candidates.keys() - intraday_candidates, key=lambda index: (names[index] != "date", index))
    # Exclude columns such as `downloaded_at`, which have few distinct timestamps.
    distinct_counts = {index: len(np.unique(timestamps.micros)) for index, timestamps in intraday_candidates.items()}
    min_count = max(distinct_counts.values(), default=0) / 2
    if date_indices:
        date_index = max(date_indices, key=lambda index: (is_time_header(names[index]), -index))
        time_of_day_index, digit_count = next(
            _iter_time_of_day_columns(date_index, names, sample, date_indices, selected_index), (None, 0)
        )
        if time_of_day_index is not None and len(sample[time_of_day_index].unique()) > min_count:
            return TimeColumns(date_index, time_of_day_index, TimeFormat(time_digit_count=digit_count))
    varying_candidates = {index: candidates[index] for index, count in distinct_counts.items() if count > min_count}
    return TimeColumns(_select_best_candidate(names, varying_candidates) if varying_candidates else date_indices[0])


def _reject_rounded_epochs(names: list[str], sample: list[pa.Array], candidates: list[int]) -> None:
    """Raise `TapeError` if a spreadsheet saved the epochs as displayed, with only six significant digits."""
    cells = [cell for index in candidates for cell in get_nonempty_texts(sample[index][:1])]
    if cells and all(map(_ROUNDED_EPOCH.fullmatch, cells)):
        raise TapeError(
            f"a spreadsheet has rounded the times in {format_columns(names, candidates)}, "
            f"such as {cells[0]}; use the original file"
        )


def _format_no_dates_message(names: list[str], sample: list[pa.Array], selected_index: int | None) -> str:
    for index in [selected_index] if selected_index is not None else range(len(names)):
        cells = get_nonempty_texts(sample[index][:5])
        if cells and (selected_index is not None or is_time_header(names[index])):
            column = format_columns(names, [index])
            return f"{cells[0][:40]!r} in {column} is not a date; write times such as 2024-01-31 14:30"
    return f"found no dates in {format_columns(names)}; name their column with --time-column"


def _is_time_candidate(names: list[str], index: int, cells: pa.Array) -> bool:
    """Return whether a column may hold times. Numbers need a supporting header or position: volumes can be as large."""
    if is_time_header(names[index]) or pa.types.is_temporal(cells.type):
        return True
    if is_text(cells) and any(is_date(text) and not text.isdigit() for text in get_nonempty_texts(cells[:5])):
        return True
    if not any(names) and _is_subsecond_epoch(cells):
        return True
    has_time_names = any(map(is_time_header, names))
    return index < 3 and not has_time_names and (not parse_price_header(names[index]) or index == 0)


def _is_subsecond_epoch(cells: pa.Array) -> bool:
    """Return whether `cells` are sorted epochs in milliseconds or finer. Trade IDs can resemble epochs in seconds."""
    numbers = parse_numbers(cells)
    return bool((numbers > _MIN_MILLISECOND_EPOCH).all() and (np.diff(numbers) >= 0).all())


def _try_parse_timestamps(cells: pa.Array) -> Timestamps | None:
    """Return the valid timestamps under the first date order that parses most `cells`, or None."""
    for order in DATE_ORDERS if is_text(cells) else DATE_ORDERS[:1]:
        micros, has_zone = parse_timestamps(cells, TimeFormat(order, allows_unknown_zone=True))
        is_parsed = micros != NO_TIME
        if 2 * is_parsed.sum() > len(cells) - cells.null_count:
            return Timestamps(micros[is_parsed], has_zone[is_parsed])
    return None


def _iter_time_of_day_columns(
    date_index: int, names: list[str], sample: list[pa.Array], date_indices: list[int], selected_index: int | None
) -> Iterator[tuple[int, int]]:
    """Yield the index and digit count of each time-of-day column, nearest to `date_index` first."""
    other_indices = [index for index in range(len(sample)) if index not in date_indices]
    has_repeated_dates = len(sample[date_index].unique()) < len(sample[date_index])
    for index in sorted(other_indices, key=lambda index: (index != selected_index, abs(index - date_index))):
        cells = get_nonempty_texts(sample[index][:100])
        is_named = index == selected_index or is_time_header(names[index])
        is_after_date = index == date_index + 1 and has_repeated_dates and not parse_price_header(names[index])
        if 2 * sum(bool(is_time_of_day(cell)) for cell in cells) > len(cells):
            yield index, TimeFormat().time_digit_count
        elif (is_named or is_after_date) and (digit_count := _infer_time_digit_count(sample[index])):
            is_unparsed = np.isnat(parse_times_of_day(sample[index], digit_count).since_midnight)
            if is_named or is_unparsed.mean() < _MAX_UNPARSED_FRACTION:
                yield index, digit_count


def _infer_time_digit_count(cells: pa.Array) -> int | None:
    """Return 4 for times such as 930, 6 for 93000 and 9 for 93000000, or None if `cells` are not such times."""
    numbers = parse_numbers(cells)
    numbers = numbers[np.isfinite(numbers)]
    if not len(numbers) or (numbers[numbers >= 1] % 1).any():
        return None
    texts = get_nonempty_texts(cells) if is_text(cells) else []
    text_length = max(map(len, texts), default=0) if all(map(str.isdigit, texts)) else 0
    digit_counts = [count for count in (4, 6, 9) if text_length <= count and numbers.max() <= 24 * 10 ** (count - 2)]
    return min(digit_counts, default=None)


def _select_best_candidate(names: list[str], candidates: dict[int, Timestamps]) -> int:
    """Return the most informative of `candidates` if they encode the same times, and otherwise raise `TapeError`."""
    ranks = {
        index: (not parse_bar_label(names[index]), not times.has_zone.all(), "event" not in names[index], index)
        for index, times in candidates.items()
    }
    ranked_indices = sorted(ranks, key=ranks.__getitem__)
    best, is_decided = candidates[ranked_indices[0]], parse_bar_label(names[ranked_indices[0]]) or not any(names)
    for index in ranked_indices[1:]:
        if is_decided or len(candidates[index].micros) != len(best.micros):
            continue
        difference_seconds = (candidates[index].micros - best.micros) / 1e6
        if candidates[index].has_zone.all() != best.has_zone.all():
            difference_seconds = (difference_seconds + 450) % 900 - 450  # UTC offsets are multiples of 15 minutes.
        if np.median(np.abs(difference_seconds)) > 1:
            raise TapeError(
                f"the time may be any of {format_columns(names, ranked_indices)}; choose one with --time-column"
            )
    return ranked_indices[0]
