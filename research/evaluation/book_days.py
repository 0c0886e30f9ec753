"""Divides a book's records into trading days, each with its final hypothetical P&L or the cause of its omission."""

import numpy as np
import pandas as pd

from ...stream.schema.forecast import PROVISIONAL_DETAILS
from ...stream.times import DAY, HOUR

# The longest time from a day's first bar to its close. It exceeds 24 hours for a book that spans the date line.
_MAX_DAY_DURATION = DAY + 2 * HOUR
_UNCONFIRMED_PRICE_PATTERN = f": (?:{'|'.join(('unknown', 'stale', 'no_rate', *PROVISIONAL_DETAILS))})"


def get_timestamps(records: pd.DataFrame, column: str = "time") -> np.ndarray:
    """Return `column` in microseconds since the epoch. A null becomes a negative value."""
    return records[column].to_numpy("M8[us]").view(np.int64)


def build_book_days(records: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each day that has ended in `records`, which hold one record for each bar.

    `start` and `end` are the indices of the last record of the previous day and of this one. `has_var` says that
    `start` is the previous close and has a VaR. A day has either its final `pnl`, or the `cause` of its omission.
    The first day has no previous close, and is included only if it has a `skip_cause` or lacks its own close.
    """
    time, valid_until = get_timestamps(records), get_timestamps(records, "valid_until")
    at_close = records["at_close"].to_numpy(bool, na_value=False)
    # A book whose constituents are all stale has no next bar, and its record expires at once.
    next_bar_time = np.where(valid_until > time, valid_until, np.append(time[1:], time[-1]))
    reasons = records["reason"].to_numpy(object, na_value="")
    has_unknown_symbol = reasons == "unknown_member"
    end = _find_day_ends(time, at_close)
    if not len(end) and has_unknown_symbol[-1]:
        # A book with only unknown symbols has no calendar, so it publishes once and never closes.
        end = np.array([len(time) - 1])
    start = np.append(0, end)[:-1]
    follows_close = at_close[start] & (start < end) & (time[end] <= next_bar_time[start] + _MAX_DAY_DURATION)
    has_var = follows_close & (records["variance_1d"].to_numpy(float)[start] > 0)

    # The records of the following day, up to and including its close, state the P&L as revised. The last one counts.
    day_indices = np.searchsorted(end, np.arange(len(time)))
    has_gap = pd.Series(np.append(False, time[1:] > next_bar_time[:-1])).groupby(day_indices).cummax().to_numpy()
    is_following_day = ~has_gap | np.append(follows_close & at_close[end], False)[day_indices]
    revisions = records["static_profit_previous_day"].where(is_following_day).groupby(day_indices - 1).last()
    revised_pnl = revisions.reindex(range(len(end))).to_numpy(float)
    pnl = np.where(np.isnan(revised_pnl), records["static_profit_today"].to_numpy(float)[end], revised_pnl)

    stated_causes = records["skip_cause"].to_numpy(object, na_value="")[end]
    # Release 0.2.0, which has no `interim`, gave a P&L that left out an unknown symbol or a feed that was down all day.
    priced_counts = np.cumsum(reasons != "stale_member")
    is_stale = (priced_counts[start] == priced_counts[end]) & (start < end)
    is_incomplete = records["interim"].isna().to_numpy()[end] & (has_unknown_symbol[end] | is_stale)
    is_tested = has_var & at_close[end] & np.isfinite(pnl) & ~is_incomplete
    cases = [
        (is_tested, None),
        (stated_causes != "", stated_causes),
        (has_unknown_symbol[end], "unknown"),
        (is_incomplete, "stale"),
        (~at_close[end], "no_close"),
        (~follows_close, "no_previous_close"),
        (~has_var, "no_var"),
    ]
    causes = np.select([applies for applies, _ in cases], [cause for _, cause in cases], "no_pnl")
    days = pd.DataFrame(
        {
            "start": start,
            "end": end,
            "date": ((time[end] - 1) // DAY).astype("M8[D]").astype("M8[us]"),
            "has_var": has_var,
            "pnl": np.where(is_tested, pnl, np.nan),
            "cause": causes,
        }
    )
    return days.loc[(days.index > 0) | (stated_causes != "") | ~at_close[end]]


def compute_daily_variances(records: pd.DataFrame, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the realized variance of each day from the close `start` to `end`, scaled to the positions at `start`."""
    scales = _compute_position_scales(records.fillna({"positions_changed": False}))
    variances = records["rv_today_total"].to_numpy(float)
    bar_scales = np.maximum(scales[1:], scales[:-1])
    return np.array(
        [
            np.diff(variances[first + 1 : last + 1], prepend=0) @ (scales[first] / bar_scales[first:last]) ** 2
            for first, last in zip(start, end, strict=True)
        ]
    )


def compute_multi_day_pnl(
    records: pd.DataFrame, days: pd.DataFrame, day_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start index, end index and P&L of every run of `day_count` consecutive tested `days`.

    The P&L is the sum of the days' hypothetical P&L, each scaled to the risk of the positions at the run's start.
    """
    start, end, scales = days["start"].to_numpy(), days["end"].to_numpy(), _compute_position_scales(records)
    sums = np.asarray((days["pnl"] / scales[start]).rolling(day_count).sum())
    last = np.flatnonzero(np.isfinite(sums))
    run_start = start[last - day_count + 1]
    return run_start, end[last], sums[last] * scales[run_start]


def compute_pnl_to_close(records: pd.DataFrame, days: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start index, end index and P&L from each record with confirmed prices to the close of its day.

    Each bar's P&L is scaled to the risk of the positions at the start. The last bar includes the close's revision.
    """
    scales = _compute_position_scales(records)
    is_confirmed = ~records["faults"].str.contains(_UNCONFIRMED_PRICE_PATTERN).to_numpy(bool, na_value=False)
    day_start, day_end = days["start"].to_numpy(), days["end"].to_numpy()
    revisions = (days["pnl"].to_numpy() - records["static_profit_today"].to_numpy(float)[day_end]) / scales[day_start]
    # A day without a VaR at the previous close still has a VaR to its own close.
    revisions[days["cause"].isin(["no_var", "no_previous_close"]) & is_confirmed[day_end]] = 0
    # A change may precede or follow its bar's return. The larger scale never overstates that bar's P&L.
    bar_pnl = np.diff(records["profit_today"].to_numpy(float)) / np.maximum(scales[1:], scales[:-1])
    cumulative_pnl = np.append(0, np.nancumsum(bar_pnl))
    start = np.flatnonzero(is_confirmed & (records["variance_to_close"].to_numpy(float) > 0))
    start = start[(start > day_start.min(initial=len(records))) & (start < day_end.max(initial=0))]
    day_indices = np.searchsorted(day_end, start)
    end = day_end[day_indices]
    pnl = (cumulative_pnl[end] - cumulative_pnl[start] + revisions[day_indices]) * scales[start]
    is_known = (start < end) & np.isfinite(pnl)
    return start[is_known], end[is_known], pnl[is_known]


def _compute_position_scales(records: pd.DataFrame) -> np.ndarray:
    """Return the cumulative factor by which position changes have multiplied the book's risk, at each record.

    A change's factor is the ratio of the 10-day standard deviation at its bar to the last positive one before it.
    Release 0.2.0 did not flag changes, so each of its records may be one.
    """
    variances = records["variance_10d"]
    log_ratios = pd.Series(np.log(variances.where(variances > 0))).ffill().diff().fillna(0).to_numpy() / 2
    return np.exp(np.cumsum(log_ratios * records["positions_changed"].to_numpy(bool, na_value=True)))


def _find_day_ends(time: np.ndarray, at_close: np.ndarray) -> np.ndarray:
    """Return the index of each day's last record. A day without a close ends 24 hours after its first record."""
    close_indices, end_indices, first = np.append(np.flatnonzero(at_close), len(time)), [], 0
    while first < len(time):
        last = close_indices[np.searchsorted(close_indices, first)]
        if time[min(last, len(time) - 1)] - time[first] > _MAX_DAY_DURATION:
            last = np.searchsorted(time, time[first] + DAY) - 1
        if last < len(time):
            end_indices.append(last)
        first = last + 1
    return np.array(end_indices, int)
