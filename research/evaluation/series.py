"""Aligns the published forecasts and VaR of a symbol or book with their realized outcomes.

The series are NumPy structured arrays, because building small DataFrames would dominate the run time for thousands of
symbols.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...stream.calendar.announcements import load_built_in_schedule
from ...stream.calendar.calendars import Calendar
from ...stream.schema.outcomes import (
    CODED_OUTCOME_INPUTS,
    HORIZON_BARS,
    NO_INDEX,
    OUTCOME_HORIZONS,
    OUTCOME_INPUTS,
    RealizedOutcomes,
    RealizedPeriods,
    encode_field_values,
)
from ...stream.schema.outlook import TRADING_DAYS_BY_HORIZON
from ...stream.settings import EngineSettings
from ...stream.times import BAR, DAY
from ..errors import ResearchError
from ..sources.history import get_session_dates
from ..statistics.risk_tests import VAR_TAIL_PROBABILITIES
from .baselines import BASELINE_NAMES, forecast_daily_baselines, forecast_intraday_baselines
from .result import AT_CLOSE_HORIZON

_VAR_FIELD_PATTERN = re.compile(r"value_at_risk_(?P<level>99|975)_(?P<horizon>\d+d|to_close)(?P<short>_short)?")
_LATE_LABEL, _LATE_DURATION = "close - 15m", 3 * BAR


class VarSeries(NamedTuple):
    """One VaR field's test periods.

    `periods` has the time fields of `ForecastSeries`, and `status`, `limit` (the VaR), `shortfall` and `loss`.
    """

    tail_probability: float
    horizon_days: int
    periods: np.ndarray


class ForecastSeries(NamedTuple):
    """The forecasts and VaR of one symbol or book, with their outcomes.

    Each array in `horizons` has the time fields `time` and `end` (microseconds) and `date` and `end_date`. It also has
    `forecast`, the interval bounds `low` and `high`, `outcome`, and one field per baseline. `announcements` has `time`
    and `kind`. `var_series_by_time` holds the VaR to the close, by field and time of day.
    """

    horizons: dict[str, np.ndarray]
    var_series: dict[str, VarSeries]
    announcements: np.ndarray
    timezone: str
    untested_day_count: int
    failed_fit_count: int
    var_series_by_time: dict[tuple[str, str], VarSeries]


class _PublishedRecords:
    """Builds series from the first published record of each bar."""

    def __init__(self, records: pd.DataFrame, dates: np.ndarray) -> None:
        self._records = records
        self._times = _get_timestamps(records)
        self._dates = dates.astype("M8[D]")

    def get_column(self, name: str) -> np.ndarray:
        """Return the column `name`, or all NaN if the records do not have it."""
        return self._records[name].to_numpy() if name in self._records else np.full(len(self._times), np.nan)

    def build_periods(self, start: np.ndarray, end: np.ndarray, **columns: np.ndarray) -> np.ndarray:
        """Build one row for each pair of `start` and `end` record indices, with its times, dates and `columns`."""
        times = {"time": self._times[start], "end": self._times[end]}
        return _build_structured_array(**times, date=self._dates[start], end_date=self._dates[end], **columns)

    def build_horizon_rows(
        self, horizon: str, start: np.ndarray, end: np.ndarray, outcome: np.ndarray, baselines: dict[str, np.ndarray]
    ) -> np.ndarray:
        fields = {
            "forecast": f"variance_{horizon}",
            "low": f"variance_{horizon}_low",
            "high": f"variance_{horizon}_high",
        }
        columns = {column: self.get_column(field) for column, field in fields.items()}
        columns |= {baseline: baselines.get(baseline, self.get_column(baseline)) for baseline in BASELINE_NAMES}
        return self.build_periods(
            start, end, outcome=outcome, **{column: values[start] for column, values in columns.items()}
        )

    def build_var_series(self, horizon: str, periods: RealizedPeriods, gains: np.ndarray) -> dict[str, VarSeries]:
        """Build the series of each VaR field at `horizon`. `gains` is each period's simple return or P&L."""
        var_series, horizon_days = {}, TRADING_DAYS_BY_HORIZON.get(horizon, 1)
        status = self.get_column("status")[periods.start]
        for match in filter(None, map(_VAR_FIELD_PATTERN.fullmatch, self._records.columns)):
            if match["horizon"] == horizon:
                var_thresholds = self.get_column(match[0])[periods.start]
                shortfall = self.get_column(match[0].replace("value_at_risk", "shortfall"))[periods.start]
                loss = gains if match["short"] else -gains
                rows = self.build_periods(
                    periods.start, periods.end, status=status, limit=var_thresholds, shortfall=shortfall, loss=loss
                )
                var_series[match[0]] = VarSeries(
                    VAR_TAIL_PROBABILITIES[match["level"]], horizon_days, rows[np.isfinite(var_thresholds)]
                )
        return var_series

    def build_var_series_by_time(
        self, periods: RealizedPeriods, gains: np.ndarray, timezone: str
    ) -> dict[tuple[str, str], VarSeries]:
        """Build the series of each VaR to the close, at each full hour in `timezone` and 15 minutes before the close.

        `periods` run from a record to its day's close. A series has one period a day, so its periods do not overlap.
        """
        series_by_time = {}
        for field, var_series in self.build_var_series("to_close", periods, gains).items():
            rows = var_series.periods
            times = pd.to_datetime(rows["time"], unit="us", utc=True).tz_convert(timezone)
            hours = np.where(times.minute == 0, times.hour, -1)
            masks = {f"{hour:02}:00": hours == hour for hour in np.unique(hours[hours >= 0])}
            masks[_LATE_LABEL] = rows["end"] - rows["time"] == _LATE_DURATION
            series_by_time |= {(field, label): var_series._replace(periods=rows[mask]) for label, mask in masks.items()}
        return series_by_time

    def collect_announcements(self) -> np.ndarray:
        """Return the built-in announcements, and those still scheduled in the last record before their time."""
        announcement_times = _get_timestamps(self._records, "next_announcement_time")
        schedule = load_built_in_schedule()
        schedule = schedule[slice(*np.searchsorted(schedule["time"], self._times[[0, -1]]))]
        due_indices = np.flatnonzero((announcement_times[:-1] > 0) & (announcement_times[:-1] <= self._times[1:]))
        kinds = np.append(schedule["kind"].astype(str), self.get_column("next_announcement")[due_indices].astype(str))
        return np.unique(
            _build_structured_array(time=np.append(schedule["time"], announcement_times[due_indices]), kind=kinds)
        )


def compute_published_outcomes(
    symbol: str, records: pd.DataFrame, settings: EngineSettings
) -> tuple[pd.DataFrame, RealizedOutcomes, Calendar]:
    """Return each bar's first published record, the outcomes from the latest corrected prices, and the calendar."""
    calendar_names = records["calendar"].dropna()
    calendar = settings.get_calendar_by_name(
        calendar_names.iloc[-1] if len(calendar_names) else settings.get_calendar_name(symbol)
    )
    corrected_records = _select_latest_generation(records, calendar)
    outcomes = RealizedOutcomes(
        {name: _encode_outcome_input(corrected_records, name) for name in OUTCOME_INPUTS}, calendar
    )
    if not outcomes.matches_calendar:
        advice = (
            "pass the [sessions] settings that produced them"
            if len(calendar_names)
            else "specify their calendar with --calendar"
        )
        raise ResearchError(f"the records of {symbol} do not match the calendar {calendar.name}; {advice}")
    first_records = records.drop_duplicates("time")
    row_indices = np.searchsorted(_get_timestamps(first_records), _get_timestamps(corrected_records))
    return first_records.iloc[row_indices], outcomes, calendar


def build_symbol_series(
    symbol: str, records: pd.DataFrame, settings: EngineSettings, with_baselines: bool
) -> ForecastSeries:
    first_records, outcomes, calendar = compute_published_outcomes(symbol, records, settings)
    published = _PublishedRecords(first_records, get_session_dates(calendar, _get_timestamps(first_records)).to_numpy())
    baselines, failed_fit_count = forecast_intraday_baselines(outcomes, first_records) if with_baselines else ({}, 0)
    horizons, var_series = {}, {}
    for label, horizon in {**{name: name for name in OUTCOME_HORIZONS}, AT_CLOSE_HORIZON: "1d"}.items():
        end = outcomes.find_end_indices(horizon)
        is_scored = (end != NO_INDEX) & (outcomes.at_close | (label != AT_CLOSE_HORIZON))
        if horizon in HORIZON_BARS:
            # The baselines cannot extend an intraday forecast across the overnight period.
            is_scored &= outcomes.session_index[end] == outcomes.session_index
        start = np.flatnonzero(is_scored)
        outcome = outcomes.compute_variance(horizon)[is_scored]
        horizons[label] = published.build_horizon_rows(
            horizon, start, end[is_scored], outcome, baselines.get(horizon, {})
        )
    for horizon_days in (1, 10):
        periods = outcomes.get_close_to_close_periods(horizon_days)
        var_series |= published.build_var_series(f"{horizon_days}d", periods, np.expm1(periods.log_return))
    last_closed_session = np.max(outcomes.session_index, where=outcomes.at_close, initial=0)
    untested_day_count = last_closed_session - len(outcomes.get_close_to_close_periods(1).end)
    to_close = outcomes.get_periods_to_close()
    by_time = published.build_var_series_by_time(to_close, np.expm1(to_close.log_return), calendar.timezone)
    return ForecastSeries(
        horizons,
        var_series,
        published.collect_announcements(),
        calendar.timezone,
        max(int(untested_day_count), 0),
        failed_fit_count,
        by_time,
    )


def build_book_series(records: pd.DataFrame, with_baselines: bool) -> ForecastSeries:
    """Build a book's series. Each closing record has the outcome for the positions held at the previous close."""
    first_records = records.drop_duplicates("time")
    time, valid_until = _get_timestamps(first_records), _get_timestamps(first_records, "valid_until")
    published = _PublishedRecords(first_records, (time - 1) // DAY)
    close_indices = np.flatnonzero(first_records["at_close"].to_numpy(bool, na_value=False))
    start, end = close_indices[:-1], close_indices[1:]
    pnl, variance = published.get_column("static_profit_today")[end], published.get_column("rv_today_total")[end]
    # A day ends within 24 hours of its first bar, so a later close belongs to a different day.
    is_next_day = (valid_until[start] < 0) | (time[end] <= valid_until[start] + DAY)
    is_testable = np.isfinite(pnl) & is_next_day & (published.get_column("variance_1d")[start] > 0)
    days = RealizedPeriods(start[is_testable], end[is_testable], variance[is_testable], pnl[is_testable])
    baselines, failed_fit_count = forecast_daily_baselines(days, len(time)) if with_baselines else ({}, 0)
    horizon_rows = published.build_horizon_rows("1d", days.start, days.end, days.variance, baselines)
    var_series = published.build_var_series("1d", days, days.log_return)
    return ForecastSeries(
        {AT_CLOSE_HORIZON: horizon_rows},
        var_series,
        published.collect_announcements(),
        "UTC",
        len(end) - len(days.end),
        failed_fit_count,
        {},
    )


def _build_structured_array(**columns: np.ndarray) -> np.ndarray:
    fields = [(name, values.dtype) for name, values in columns.items()]
    return np.asarray(np.rec.fromarrays(list(columns.values()), dtype=fields))


def _get_timestamps(records: pd.DataFrame, column: str = "time") -> np.ndarray:
    """Return `column` in microseconds since the epoch. A null becomes a negative value."""
    return records[column].to_numpy("M8[us]").view(np.int64)


def _encode_outcome_input(records: pd.DataFrame, name: str) -> np.ndarray:
    if name in CODED_OUTCOME_INPUTS:
        return encode_field_values(name, records[name].to_numpy(object, na_value=None))
    return _get_timestamps(records) if name == "time" else records[name].to_numpy(float)


def _select_latest_generation(records: pd.DataFrame, calendar: Calendar) -> pd.DataFrame:
    """Select each session's records from the latest generation that has any records in that session."""
    generation = records["generation"].to_numpy(float, na_value=0)
    session_indices = np.searchsorted(calendar.sessions["close"], _get_timestamps(records))
    latest_generation = np.zeros(len(calendar.sessions) + 1)
    np.maximum.at(latest_generation, session_indices, generation)
    return records.loc[generation == latest_generation[session_indices]].drop_duplicates("time")
