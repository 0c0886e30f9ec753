"""A book's daily backtest: hypothetical P&L against the VaR of the close before, revised when prices are."""

from math import nan

import msgspec
import numpy as np

from ..stream.jit.record import Float32, Int32, Record, array
from ..stream.schema.book import MAX_RECENT_EXCEPTIONS
from ..stream.schema.forecast import EXCEPTION_DAYS
from ..stream.schema.rows import concatenate_records
from .constituent import RETURN_HISTORY_DAYS, ConstituentStatus

# A loss beyond both VaR levels widens them by twice this step, and quiet days undo that in about a year.
_TAIL_STEP = 0.02
_MAX_LOG_TAIL_SCALE = 0.7
# The position-days that can be revised: a whole backtest for up to 32 positions, and at least two days.
MAX_REVISABLE_ENTRIES = 8192


class BacktestDay(msgspec.Struct, array_like=True, gc=False):
    """One closed day. `skip_cause` is the status code of what kept it from being tested, or 0."""

    date: int
    value_at_risk_99: float
    value_at_risk_975: float
    pnl: float
    skip_cause: int = 0

    @property
    def excess_exceptions(self) -> float:
        """The exceptions at both levels, less their expected number: the gradient of the pinball loss."""
        exceptions = (-self.pnl > self.value_at_risk_99) + (-self.pnl > self.value_at_risk_975)
        return 0.0 if self.skip_cause else exceptions - 0.01 - 0.025


class BacktestEntry(Record):
    """One position's part in a day's P&L: `exposure` times `session_return`, which is NaN if it was unknown."""

    date: Int32
    constituent_id: Int32
    exposure: Float32
    session_return: Float32


class BacktestSummary(Record):
    """What records show of a backtest. Dates count days since 1970, and unused ones are 0.

    `recent_dates` are the last closed day and the one before it. `recent_pnl` is their hypothetical P&L, if tested.
    """

    exception_count: int
    tested_day_count: int
    skipped_day_count: int
    recent_dates: np.ndarray = array(np.int32, 2)
    recent_pnl: np.ndarray = array(float, 2)
    exception_dates: np.ndarray = array(np.int32, MAX_RECENT_EXCEPTIONS)
    skipped_dates: np.ndarray = array(np.int32, MAX_RECENT_EXCEPTIONS)
    skip_causes: np.ndarray = array(np.int32, MAX_RECENT_EXCEPTIONS)


class Backtest:
    """The last `EXCEPTION_DAYS` tested days, and the days that were skipped among them."""

    def __init__(self, days: list[BacktestDay] | None = None, entries: np.ndarray | None = None) -> None:
        self.days = days or []
        self.entries = np.zeros(0, BacktestEntry.dtype) if entries is None else entries

    def add_day(self, day: BacktestDay, holdings: np.ndarray) -> float:
        """Add a day with the `closed_exposure` and `closed_return` of `holdings`. Return its excess exceptions."""
        self.days.append(day)
        is_exposed = holdings["closed_exposure"] != 0
        entries = np.empty(np.count_nonzero(is_exposed), BacktestEntry.dtype)
        entries["date"], entries["constituent_id"] = day.date, holdings["constituent_id"][is_exposed]
        entries["exposure"] = holdings["closed_exposure"][is_exposed]
        entries["session_return"] = holdings["closed_return"][is_exposed]
        retained_count = max(MAX_REVISABLE_ENTRIES - len(entries), 2 * len(entries))
        if len(self.entries) > retained_count:
            dates = self.entries["date"]
            self.entries = self.entries[np.searchsorted(dates, dates[-retained_count - 1], side="right") :]
        self.entries = concatenate_records([self.entries, entries])
        return day.excess_exceptions

    def revise_days(self, constituents: np.ndarray, indices: np.ndarray) -> float:
        """Take each return anew from `constituents`, which `indices` numbers by id.

        Exposures and VaR stay as they were published. Return the change in excess exceptions.
        """
        entries = self.entries
        rows, slots = indices[entries["constituent_id"]], entries["date"] % RETURN_HISTORY_DAYS
        returns, old_returns = constituents["session_returns"][rows, slots], entries["session_return"].copy()
        is_revised = (rows >= 0) & (constituents["return_dates"][rows, slots] == entries["date"])
        is_revised &= np.isfinite(returns) & (returns != old_returns)
        entries["session_return"][is_revised] = returns[is_revised]
        revised_dates, change = set(entries["date"][is_revised].tolist()), 0.0
        for day in (day for day in self.days if day.date in revised_dates):
            is_of_day = entries["date"] == day.date
            selected = is_of_day & is_revised
            change -= day.excess_exceptions
            differences = returns[selected].astype(float) - np.nan_to_num(old_returns[selected])
            day.pnl += float(entries["exposure"][selected] @ differences)
            if day.skip_cause == ConstituentStatus.STALE and np.isfinite(entries["session_return"][is_of_day]).all():
                day.skip_cause = 0
            change += day.excess_exceptions
        return change

    def write_summary(self, summary: BacktestSummary) -> None:
        """Discard the days that have left the window, and summarize the rest."""
        tested = [day for day in self.days if not day.skip_cause]
        if len(tested) > EXCEPTION_DAYS:
            tested = tested[-EXCEPTION_DAYS:]
            del self.days[: next(index for index, day in enumerate(self.days) if day is tested[0])]
        skipped = [day for day in self.days if day.skip_cause]
        if len(skipped) > EXCEPTION_DAYS:
            self.days.remove(skipped.pop(0))
        exception_dates = [day.date for day in tested if -day.pnl > day.value_at_risk_99]
        summary.exception_count, summary.tested_day_count = len(exception_dates), len(tested)
        summary.skipped_day_count = len(skipped)
        pnl_by_date = {day.date: day.pnl for day in tested[-2:]}
        summary.recent_pnl[:] = [pnl_by_date.get(date, nan) for date in summary.recent_dates.tolist()]
        summary.exception_dates[:] = _pad_recent(exception_dates)
        summary.skipped_dates[:] = _pad_recent([day.date for day in skipped])
        summary.skip_causes[:] = _pad_recent([day.skip_cause for day in skipped])


def update_log_tail_scale(log_tail_scale: float, excess_exceptions: float) -> float:
    """Take one gradient step on the pinball loss of both VaR levels."""
    return min(max(log_tail_scale + _TAIL_STEP * excess_exceptions, -_MAX_LOG_TAIL_SCALE), _MAX_LOG_TAIL_SCALE)


def _pad_recent(values: list[int]) -> list[int]:
    return ([0] * MAX_RECENT_EXCEPTIONS + values)[-MAX_RECENT_EXCEPTIONS:]
