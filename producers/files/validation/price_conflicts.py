"""Detection and resolution of mixed instruments, duplicate timestamps and overlapping tables."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ....stream.times import BAR, from_micros
from ..errors import TapeError
from ..inference.price_columns import OHLC_FIELDS
from ..spool import SymbolSeries

_MIN_RUN_BARS = 6
"""This many consecutive conflicting bars indicate a different price series rather than bad prints."""

_MAX_LOG_STEP, _MAX_SAME_TIME_LOG_STEP = np.log(3), 0.02
_MIN_REVERSALS, _MAX_REVERSAL_RESIDUAL = 20, 0.5
# The score is the number of consecutive reversals times the log of the factor by which they inflate the variance.
# Chance gives up to about 45 in millions of bars; a future that alternates between expiries gives 500 in one day.
_MIN_OSCILLATION_SCORE = 75
_MIN_REVERSAL_SIZE, _THRESHOLD_GROWTH = 5e-4, 1.5
_MAX_BARS_PER_REVERSAL, _MIN_VARIANCE_RATIO = 80, 4
_ZERO_RETURN_TOLERANCE, _MAX_GAP_FRACTION = 1e-6, 0.1

# A bar's `rank` is this plus its table index, so it sorts after ticks with the same timestamp.
MIN_BAR_RANK = 1 << 62

_LOG_LEVEL_TOLERANCE, _OTHER_INSTRUMENT_LOG_RATIO = 2e-4, 0.005


def _build_two_prices_error(first: float, second: float) -> TapeError:
    return TapeError(
        f"it repeatedly has two prices for one time, such as {first:g} and {second:g}. If these are several "
        "instruments, distinguish them in a column named symbol; if two downloads, keep them in two files"
    )


def _find_runs(flags: np.ndarray, min_length: int) -> list[tuple[int, int]]:
    """Return the start and stop index of each run of at least `min_length` true `flags`."""
    return [run.span() for run in re.finditer(b"\1" * min_length + b"+", flags.tobytes())]


def _select_positive_rows(rows: np.ndarray) -> np.ndarray:
    """Return the rows whose open and close have logarithms."""
    is_non_positive = (rows["close"] <= 0) | (rows["open"] < 0)
    return rows.compress(~is_non_positive) if is_non_positive.any() else rows


def validate_single_instrument(rows: np.ndarray) -> None:
    """Raise `TapeError` if one symbol's time-ordered `rows` appear to mix several instruments or feeds."""
    if not len(rows := _select_positive_rows(rows)):
        return
    times, prices = rows["time"].copy(), rows["close"].copy()
    log_steps = np.abs(np.log(prices[1:] / prices[:-1]))
    is_conflict = (log_steps > _MAX_LOG_STEP) | ((log_steps > _MAX_SAME_TIME_LOG_STEP) & (times[1:] == times[:-1]))
    if np.count_nonzero(is_conflict) > max(len(rows) / 10, 2):
        raise _build_two_prices_error(*prices[is_conflict.argmax() :][:2])
    bar_indices = (times - 1) // BAR
    close_indices = np.append(bar_indices[1:] != bar_indices[:-1], True).nonzero()[0]
    if oscillation_index := _find_oscillation_start(bar_indices[close_indices], prices[close_indices]):
        first, second = rows[close_indices[oscillation_index - 1 : oscillation_index + 1]]
        raise TapeError(
            f"its price oscillates between two levels, such as {first['close']:g} and {second['close']:g}, from "
            f"{from_micros(int(second['time'])):%Y-%m-%d %H:%M} UTC on. It mixes two feeds or expiries: "
            "distinguish them in a column named symbol, or remove those days"
        )


def _find_oscillation_start(bar_indices: np.ndarray, closes: np.ndarray) -> int | None:
    """Return the index where jumps of similar size start to reverse each other and dominate the variance, or None."""
    log_returns = np.log(closes[1:] / closes[:-1])
    threshold, jump_indices = _MIN_REVERSAL_SIZE, np.arange(len(log_returns))
    while len(jump_indices := jump_indices.compress(np.abs(log_returns[jump_indices]) > threshold)) > _MIN_REVERSALS:
        jumps = log_returns[jump_indices]
        jump_sizes = np.abs(jumps)
        is_reversal = np.abs(jumps[1:] + jumps[:-1]) < _MAX_REVERSAL_RESIDUAL * np.fmax(jump_sizes[1:], jump_sizes[:-1])
        for start, stop in _find_runs(is_reversal & (np.diff(jump_indices) <= _MAX_BARS_PER_REVERSAL), _MIN_REVERSALS):
            run = jump_indices[start : stop + 1]
            if _is_mixed_series(bar_indices[run[0] : run[-1] + 2], closes[run[0] : run[-1] + 2], run - run[0]):
                return int(run[0]) + 1
        threshold *= _THRESHOLD_GROWTH
    return None


def _is_mixed_series(bar_indices: np.ndarray, closes: np.ndarray, jump_indices: np.ndarray) -> bool:
    """Return whether the jumps at `jump_indices` are switches between two price series.

    Bid-ask bounce in sparse trading, and a low price that alternates between two ticks, are valid data.
    """
    returns = np.diff(closes) / closes[0]
    residuals = returns.copy()
    residuals[jump_indices] -= np.median(np.abs(returns[jump_indices])) * np.sign(returns[jump_indices])
    if np.mean(np.diff(bar_indices) > 1) > _MAX_GAP_FRACTION or np.median(np.abs(residuals)) <= _ZERO_RETURN_TOLERANCE:
        return False
    variance_ratio = (returns @ returns) / (residuals @ residuals)
    return bool(
        variance_ratio > _MIN_VARIANCE_RATIO and len(jump_indices) * np.log(variance_ratio) > _MIN_OSCILLATION_SCORE
    )


class BarConflict(NamedTuple):
    """Two different bars with one timestamp. `closes` and `table_indices` list the used bar, then the rejected one."""

    log_difference: float = 0
    time: int = 0
    closes: tuple[float, ...] = ()
    table_indices: tuple[int, ...] = ()


def deduplicate_rows(
    rows: np.ndarray, ready_count: int, skipped_row_counts: Counter[str]
) -> tuple[np.ndarray, BarConflict]:
    """Deduplicate the first `ready_count` rows, and return them with their largest conflict.

    One bar is kept for each timestamp, and consecutive identical ticks are dropped. The later table's bar is preferred,
    and within a table the one with the widest range, so the result does not depend on row order.
    """
    is_same_time = rows["time"][1:] == rows["time"][:-1]
    if not is_same_time.any():
        return rows[:ready_count], BarConflict()
    bar_ranges = np.nan_to_num(rows["high"] - rows["low"])
    rows = rows.take(np.lexsort((*_get_price_arrays(rows), bar_ranges, rows["rank"], rows["time"])))
    is_bar = rows["rank"] >= MIN_BAR_RANK
    if is_bar.any():
        rows = rows.take(
            np.lexsort((_is_better_duplicate(rows, _find_last_duplicates(is_same_time)) & is_bar, rows["time"]))
        )
    rows, is_same_time, is_bar = rows[:ready_count], is_same_time[: ready_count - 1], is_bar[: ready_count - 1]
    prices = np.array(_get_price_arrays(rows))
    is_copy = (prices == prices[:, _find_last_duplicates(is_same_time)]).all(axis=0)[:-1] & is_bar
    is_repeated = is_same_time & (is_copy | (np.diff(prices) == 0).all(axis=0))
    rejected_indices = np.flatnonzero(is_same_time & ~is_repeated & is_bar)
    skipped_row_counts["repeated"] += int(is_repeated.sum())
    skipped_row_counts["at odds with another bar of the same time"] += len(rejected_indices)
    unique_rows = rows.compress(np.append(~(is_repeated | (is_same_time & is_bar)), True))
    conflict = _find_largest_conflict(rows[rejected_indices], unique_rows) if len(rejected_indices) else BarConflict()
    return unique_rows, conflict


def _get_price_arrays(rows: np.ndarray) -> list[np.ndarray]:
    return [np.nan_to_num(rows[name]) for name in ("low", "high", "open", "close")]


def _find_last_duplicates(is_same_time: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the last row with the same timestamp."""
    group_ends = np.flatnonzero(np.append(~is_same_time, True))
    return group_ends.repeat(np.diff(group_ends, prepend=-1))


def _is_better_duplicate(rows: np.ndarray, last_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the bars that have the preferred duplicate's open but close much nearer to the next open.

    The preferred bar was then saved while incomplete, or closes on a bad print. A bar with a range also replaces a
    preferred bar that has none.
    """
    preferred, next_opens = rows[last_indices], np.append(rows["open"][last_indices], np.nan)[last_indices + 1]
    close_error, preferred_error = np.abs(rows["close"] - next_opens), np.abs(preferred["close"] - next_opens)
    is_preferred_incomplete = (preferred["high"] == preferred["low"]) & (rows["high"] > rows["low"])
    return (rows["open"] == preferred["open"]) & ((2 * close_error < preferred_error) | is_preferred_incomplete)


def _find_largest_conflict(rejected_rows: np.ndarray, unique_rows: np.ndarray) -> BarConflict:
    """Return the largest difference between a rejected and a used bar. Raise `TapeError` if a table has two series."""
    used_indices = np.searchsorted(unique_rows["time"], rejected_rows["time"], side="right") - 1
    used_rows = unique_rows[used_indices]
    # Two futures expiries have similar prices but different opens, whereas a bar saved twice has one open.
    has_different_open = (rejected_rows["rank"] == used_rows["rank"]) & (
        np.abs(rejected_rows["open"] - used_rows["open"]) > 0
    )
    has_second_series = np.zeros(len(unique_rows), bool)
    has_second_series[used_indices[has_different_open]] = True
    with np.errstate(all="ignore"):  # A price of zero or less has no logarithm.
        log_ratios = [np.log(rejected_rows[name] / used_rows[name]) for name in OHLC_FIELDS]
    log_differences = np.nan_to_num(np.abs(log_ratios), posinf=0).max(axis=0)
    pair = np.array([used_rows[log_differences.argmax()], rejected_rows[log_differences.argmax()]])
    if _find_runs(has_second_series, _MIN_RUN_BARS):
        raise _build_two_prices_error(*pair["close"])
    return BarConflict(
        log_differences.max(), int(pair["time"][0]), tuple(pair["close"]), tuple(pair["rank"] - MIN_BAR_RANK)
    )


class _BarCloses(NamedTuple):
    """The last row of a series in each 5-minute bar, and the time of its first row."""

    series: SymbolSeries
    first_time: int
    rows: np.ndarray

    @property
    def last_time(self) -> int:
        return int(self.rows["time"][-1])


def splice_overlaps(
    series_group: list[SymbolSeries], read_chunks: Callable[[SymbolSeries], Iterator[np.ndarray]]
) -> list[str]:
    """Join the overlapping series that differ in price level, and return a note for each join.

    The series that continues later supplies the whole overlap, and all earlier prices are scaled to its level.
    """
    notes, earlier_series, latest = [], [], None
    for series in sorted(series_group, key=_get_splice_order):
        if not (current := _read_bar_closes(series, read_chunks(series))):
            continue
        if latest and current.first_time <= latest.last_time and (factor := _compute_splice_factor(latest, current)):
            for previous in earlier_series:
                previous.price_scale = previous.price_scale * factor
                previous.superseded_at = min(previous.superseded_at, current.first_time)
            notes.append(
                f"{series.table.name} is used from {from_micros(current.first_time):%Y-%m-%d %H:%M} UTC, "
                f"and earlier prices are scaled by {factor:.6g} to match it"
            )
        earlier_series.append(series)
        latest = current if not latest or current.last_time >= latest.last_time else latest
    return notes


def _get_splice_order(series: SymbolSeries) -> tuple[int, int]:
    """Return a sort key of start time and row count, so that the longer of two series with one start continues."""
    return min(series.chunks).first_time + series.bar_spec.end_offset - series.bar_spec.length, series.row_count


def _read_bar_closes(series: SymbolSeries, chunks: Iterator[np.ndarray]) -> _BarCloses | None:
    parts = [(rows["time"][0], rows[np.diff((rows["time"] - 1) // BAR, append=0) != 0]) for rows in chunks]
    closes = _select_positive_rows(np.concatenate([rows for _, rows in parts])) if parts else []
    return _BarCloses(series, int(parts[0][0]), np.asarray(closes)) if len(closes) else None


def _compute_splice_factor(old: _BarCloses, new: _BarCloses) -> float | None:
    """Return the factor that scales `old` prices to `new` at their first common bars, or None if the levels agree."""
    old_bars, new_bars = ((values.rows["time"] - 1) // BAR for values in (old, new))
    _, old_indices, new_indices = np.intersect1d(old_bars, new_bars, return_indices=True)
    old_rows, new_rows = old.rows[old_indices], new.rows[new_indices]
    # Compare opens where possible: a download's last bar may be incomplete, but its open is final.
    uses_open = (old_rows["time"] == new_rows["time"]) & (old.series.bar_spec.length == new.series.bar_spec.length)
    uses_open &= ~np.isnan(old_rows["open"] + new_rows["open"])
    log_ratios = np.log(np.where(uses_open, new_rows["open"] / old_rows["open"], new_rows["close"] / old_rows["close"]))
    if len(log_ratios) < _MIN_RUN_BARS:
        log_ratios = log_ratios[(uses_open | (old_indices < len(old.rows) - 1)) & (new.last_time > old.last_time)]
    start_shift = _estimate_level_shift(log_ratios[:_MIN_RUN_BARS])
    end_shift = _estimate_level_shift(log_ratios[-_MIN_RUN_BARS:])
    if not start_shift and not end_shift:
        return None
    if len(log_ratios) >= _MIN_RUN_BARS and np.median(np.abs(log_ratios)) > _OTHER_INSTRUMENT_LOG_RATIO:
        median_move = np.median(np.abs(np.diff(np.log(old_rows["close"]))))
        if np.median(np.abs(np.diff(log_ratios))) > median_move / 2:
            raise _build_two_prices_error(old_rows["close"][-1], new_rows["close"][-1])
    if new.last_time < old.last_time:
        raise TapeError(
            f"{new.series.table.name} lies within {old.series.table.name}, but its prices are "
            f"{np.expm1(start_shift or end_shift):+.2%} from that file's, so they cannot be joined; give only one"
        )
    return float(np.exp(start_shift))


def _estimate_level_shift(log_ratios: np.ndarray) -> float:
    """Return the median of `log_ratios` if nearly all exceed the tolerance in its direction; otherwise 0."""
    median_ratio = float(np.median(log_ratios)) if len(log_ratios) else 0
    agreeing_count = np.count_nonzero(log_ratios * np.sign(median_ratio) > _LOG_LEVEL_TOLERANCE)
    min_count = max(len(log_ratios) - (len(log_ratios) == _MIN_RUN_BARS), 1)
    return median_ratio if agreeing_count >= min_count else 0
