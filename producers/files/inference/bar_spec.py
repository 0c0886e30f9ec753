"""Inference of the bar length from timestamp spacing, and of the bar label from trading hours."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ....stream.calendar.calendars import Calendar
from ....stream.calendar.sessions import NO_BAR
from ....stream.times import BAR, DAY, HOUR, MINUTE, SECOND
from ..errors import TapeError
from .trading_hours import find_nearest_sessions, get_extended_hours, has_overnight_break, has_overnight_hours

DAILY_DATA_MESSAGE = (
    "it is daily, with one row a day or dates without times, and forecasts need ticks, 1-minute or "
    "5-minute bars. For daily data use `volstream backtest FILE`"
)

# Additive over series. A key is a statistic's name, ("gap", microseconds) or a `BarSpec`.
SpacingCounts = Counter[Any]

MIN_INFERENCE_ROWS = 30
_MIN_MATCH_FRACTION = 0.9
_MAX_INTRADAY_GAP = 12 * HOUR
_REMEDY = "forecasts need ticks, 1-minute or 5-minute bars"

# Vote counts, keyed by the kind of evidence and the label that it supports.
LabelEvidence = Counter[tuple[str, str]]

_MIN_VOTE_RATIO = 3
_MIN_SERIES_VOTES = 10
# Ordered from the strongest kind of evidence to the weakest.
_MIN_VOTES_BY_KIND = {"at boundary": 1, "next to boundary": 1, "pause on the hour": _MIN_VOTE_RATIO}
_MAX_AUCTION_DURATION = 15 * MINUTE
_MIN_PAUSE_DURATION = 30 * MINUTE
_MAX_MISSING_BAR_FRACTION = 0.02


class BarSpec(NamedTuple):
    """Bars of `length` microseconds that end `end_offset` after their timestamp. Both are 0 for ticks."""

    length: int = 0
    end_offset: int = 0

    def __str__(self) -> str:
        if not self.length:
            return "ticks"
        label = "start" if self.end_offset == self.length else "end"
        return f"{format_bar_length(self.length)} bars labelled by their {label}"


def format_bar_length(micros: int) -> str:
    seconds = micros / SECOND
    return f"{seconds:g}-second" if seconds % 60 else f"{seconds / 60:g}-minute"


# Some vendors timestamp a bar at its last second or millisecond, such as 09:34:59.
_CANDIDATE_SPECS = [
    BarSpec(length * SECOND, end_offset)
    for length in (300, 60, 30, 15, 10, 5, 1)
    for end_offset in (0, SECOND, 1000, 1)
    if end_offset < length * SECOND
]
_CANDIDATE_LENGTHS, _CANDIDATE_OFFSETS = np.array(_CANDIDATE_SPECS).T[:, :, None]


def measure_spacing(rows: np.ndarray) -> SpacingCounts:
    """Count the timestamps aligned with each candidate `BarSpec`, and the gaps of each whole number of minutes."""
    times, closes = rows["time"].copy(), rows["close"]
    gaps = times[1:] - times[:-1]
    intraday_gaps = gaps[(gaps > 0) & (gaps <= _MAX_INTRADAY_GAP)]
    gap_histogram = np.bincount(intraday_gaps[intraday_gaps % MINUTE == 0] // MINUTE)
    phases, counts = np.unique(times % BAR, return_counts=True)
    aligned_counts = ((phases + _CANDIDATE_OFFSETS) % _CANDIDATE_LENGTHS == 0) @ counts
    return SpacingCounts(
        {
            "rows": len(rows),
            "gaps": len(intraday_gaps),
            "overnight gaps": int(np.count_nonzero(gaps > _MAX_INTRADAY_GAP)),
            "new price, same time": int(np.count_nonzero((gaps == 0) & (closes[1:] != closes[:-1]))),
            **{("gap", minutes * MINUTE): count for minutes, count in enumerate(gap_histogram.tolist()) if count},
            **{spec: count for spec, count in zip(_CANDIDATE_SPECS, aligned_counts.tolist(), strict=True) if count},
        }
    )


def infer_bar_spec(pooled_counts: list[SpacingCounts], has_bars: bool) -> BarSpec:
    """Infer the bar length. `end_offset` is nonzero only if timestamps fall just before the bar ends.

    The first of `pooled_counts` with enough rows is used. `has_bars` means that the columns rule out ticks, even
    regularly spaced ones.
    """
    spacing = next((counts for counts in pooled_counts if counts["rows"] >= MIN_INFERENCE_ROWS), pooled_counts[-1])
    modal_gap = _find_modal_gap(spacing)
    _validate_spacing(spacing, modal_gap, has_bars)
    bar_spec = next(
        (spec for spec in _CANDIDATE_SPECS if spacing[spec] >= _MIN_MATCH_FRACTION * spacing["rows"]), BarSpec()
    )
    if not has_bars:
        has_duplicate_times = spacing["new price, same time"] > (1 - _MIN_MATCH_FRACTION) * spacing["rows"]
        return bar_spec if bar_spec.length >= MINUTE and not has_duplicate_times else BarSpec()
    if bar_spec.length != BAR and modal_gap == BAR:
        raise TapeError("its 5-minute bars are not aligned to multiples of five minutes")
    return bar_spec


def _find_modal_gap(spacing: SpacingCounts) -> int:
    """Return the gap of most rows, in microseconds, if nearly all other gaps are multiples of it; otherwise 0."""
    gap_counts = {key[1]: count for key, count in spacing.items() if key[0] == "gap"}
    modal_gap = max(gap_counts, key=gap_counts.__getitem__, default=0)
    # Accept any gap over an hour: a lunch break need not be a multiple, and is a third of the gaps of hourly bars.
    multiple_count = sum(count for gap, count in gap_counts.items() if gap % modal_gap == 0 or gap > HOUR)
    is_regular = modal_gap and 2 * gap_counts[modal_gap] >= spacing["gaps"] > 1
    return modal_gap if is_regular and multiple_count >= _MIN_MATCH_FRACTION * spacing["gaps"] else 0


def _validate_spacing(spacing: SpacingCounts, modal_gap: int, has_bars: bool) -> None:
    """Raise `TapeError` for daily data, and for bars that cannot be aggregated to five minutes."""
    if spacing["overnight gaps"] and spacing["gaps"] <= (1 - _MIN_MATCH_FRACTION) * spacing["overnight gaps"]:
        raise TapeError(DAILY_DATA_MESSAGE)
    if modal_gap > BAR:
        raise TapeError(f"its {format_bar_length(modal_gap)} bars are too coarse; {_REMEDY}")
    if has_bars and modal_gap and BAR % modal_gap:
        raise TapeError(f"its {format_bar_length(modal_gap)} bars cannot be aggregated to 5-minute bars; {_REMEDY}")


def count_label_evidence(rows: np.ndarray, bar_length: int, calendar: Calendar) -> LabelEvidence:
    """Count votes for the `start` and `end` labels by comparing runs of bars with the session boundaries."""
    rows = _drop_auction_prints(rows, calendar)
    times = rows["time"]
    gaps = np.diff(times, prepend=times[:1] - DAY, append=times[-1:] + DAY)
    # With sparse trading, a short gap next to a session boundary is coincidental.
    missing_bar_count = np.count_nonzero((gaps > bar_length) & (gaps <= _MIN_PAUSE_DURATION))
    max_gap_in_run = (
        bar_length if missing_bar_count <= max(_MAX_MISSING_BAR_FRACTION * len(times), 1) else _MIN_PAUSE_DURATION
    )
    is_run_start, is_run_end = gaps[:-1] > max_gap_in_run, gaps[1:] > max_gap_in_run
    if not has_overnight_break(calendar):
        # With back-to-back sessions, a tape truncated at midnight is consistent with either label.
        is_truncated = (gaps < HOUR) | (np.arange(len(gaps)) % len(times) == 0)
        is_at_close = _is_at_close(times, calendar) | _is_at_close(times + bar_length, calendar)
        is_run_start &= ~(is_truncated[:-1] & _is_at_open(times, calendar) & _is_at_close(times, calendar))
        is_run_end &= ~(is_truncated[1:] & is_at_close & (calendar.get_bar_ends(times + 2 * bar_length) != NO_BAR))
    elif has_overnight_hours(times, calendar):
        # The pre-market continues the night, so a gap before its first bars is coincidental.
        premarket_times = times - get_extended_hours(calendar, find_nearest_sessions(calendar, times))[0]
        is_run_start &= (premarket_times < 0) | (premarket_times > bar_length)
    run_starts, run_ends = times[is_run_start], times[is_run_end]
    votes = LabelEvidence()

    # The other label would put these bars outside trading hours. Many vendors add a row at the close, but almost none
    # adds a single bar with a range just before the open, so such a bar has more weight.
    weights = np.where(rows["high"] > rows["low"], _MIN_VOTE_RATIO, 1)
    votes["at boundary", "start"] = int(weights[is_run_start][_is_at_open(run_starts, calendar)].sum())
    votes["at boundary", "end"] = int(_is_at_close(run_ends, calendar).sum())

    # Weaker evidence: the other label implies only a missing bar. A session that both starts late and ends early, as
    # with opening and closing auctions, supports neither label.
    late_start_count = int(_is_at_open(run_starts - bar_length, calendar).sum())
    time_to_close = find_nearest_sessions(calendar, run_ends)["close"] - run_ends
    early_end_count = int(np.count_nonzero((time_to_close > 0) & (time_to_close <= _MAX_AUCTION_DURATION)))
    votes["next to boundary", "end"] = late_start_count
    votes["next to boundary", "start"] = max(
        int(_is_at_close(run_ends + bar_length, calendar).sum()), min(early_end_count, late_start_count)
    )

    # A market that trades outside the calendar's hours still pauses and resumes on the hour.
    pause_indices = np.flatnonzero(gaps[1:-1] > _MIN_PAUSE_DURATION)
    pause_starts, pause_ends = times[pause_indices], times[pause_indices + 1]
    for label, offset in (("start", 0), ("end", bar_length)):
        is_on_the_hour = np.append(pause_ends - offset, pause_starts + bar_length - offset) % HOUR == 0
        votes["pause on the hour", label] = int(is_on_the_hour.sum())
    return votes


def infer_bar_label(
    series_evidence: LabelEvidence, table_evidence: LabelEvidence, layout_evidence: LabelEvidence
) -> str | None:
    """Return `start`, `end` or None, from the votes of a series, its table, and all tables with the same columns."""
    if label := _find_majority_label(series_evidence, "at boundary", _MIN_SERIES_VOTES):
        return label
    for kind, min_votes in _MIN_VOTES_BY_KIND.items():
        for evidence in (table_evidence, layout_evidence):
            if label := _find_majority_label(evidence, kind, min_votes):
                return label
        if layout_evidence[kind, "start"] or layout_evidence[kind, "end"]:
            return None
    return None


def _find_majority_label(votes: LabelEvidence, kind: str, min_votes: int) -> str | None:
    for label, other_label in (("start", "end"), ("end", "start")):
        if votes[kind, label] >= max(_MIN_VOTE_RATIO * votes[kind, other_label], min_votes):
            return label
    return None


def _drop_auction_prints(rows: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Drop zero-range rows at an open or close if most rows have a range: they are auction prints, not bars."""
    is_flat = rows["high"] == rows["low"]
    if 2 * is_flat.sum() > len(rows) or not is_flat.any():
        return rows
    times = rows["time"][is_flat]
    is_flat[is_flat] = _is_at_open(times, calendar) | _is_at_close(times, calendar)
    return rows.compress(~is_flat)


def _is_at_open(times: np.ndarray, calendar: Calendar) -> np.ndarray:
    # With back-to-back sessions, the boundary belongs to the earlier one, so look up the next microsecond.
    sessions = find_nearest_sessions(calendar, times + 1)
    is_break_end = (times == sessions["break_end"]) & (sessions["break_end"] < sessions["close"])
    return (times == sessions["open"]) | is_break_end | (times == get_extended_hours(calendar, sessions)[0])


def _is_at_close(times: np.ndarray, calendar: Calendar) -> np.ndarray:
    sessions = find_nearest_sessions(calendar, times)
    ends = (sessions["close"], sessions["break_start"], get_extended_hours(calendar, sessions)[1])
    return np.any([times == end for end in ends], axis=0)
