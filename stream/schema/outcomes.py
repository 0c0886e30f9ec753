"""The realized values (outcomes) that correspond to each forecast, computed from one symbol's records alone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..calendar.calendars import Calendar
from ..settings import EngineSettings
from ..times import BARS_PER_HOUR, to_micros
from .forecast import PROVISIONAL_DETAILS, SPLIT_REVISION_DETAILS, Forecast
from .forecast_batch import CODES_BY_FIELD, DETAIL_CODES, REASON_CODES

HORIZON_BARS = {"5m": 1, "1h": BARS_PER_HOUR}
HORIZON_DAYS = {"1d": 1, "5d": 5, "22d": 22, "63d": 63}
OUTCOME_HORIZONS = (*HORIZON_BARS, *HORIZON_DAYS)
_NUMERIC_INPUTS = ("price", "price_factor", "log_return", "overnight_return", "rv_today", "variance_to_close")
CODED_OUTCOME_INPUTS = ("reason", "detail")
OUTCOME_INPUTS = ("time", *CODED_OUTCOME_INPUTS, *_NUMERIC_INPUTS)

type ForecastColumnMap = Mapping[str, np.ndarray] | np.ndarray
"""Columns by field name, encoded as in `ForecastRow`: times in microseconds, codes for strings, NaN for null."""

NO_INDEX = -1
_LOG_PRICE_TOLERANCE = 1e-9


class RealizedPeriods(NamedTuple):
    """Periods between the record indices `start` and `end`, including overnight returns, net of corporate actions."""

    start: np.ndarray
    end: np.ndarray
    variance: np.ndarray
    log_return: np.ndarray


class RealizedOutcomes:
    """Realized variances and returns from the records of one symbol and generation, in time order.

    An outcome is NaN if the bar at either end of its horizon has no confirmed price, or if the horizon contains a
    discontinuity: a missing day, a non-positive price, or a level shift that was excluded from the returns. Missing
    bars inside the horizon do not matter, because the next return covers them.

    Attributes
    ----------
    session_index, bar_index, at_close
        For each record: its session, counted from the first record's; its zero-based bar in that session; and whether
        that bar is the session's last.
    session_bar_counts
        The number of bars in each session.
    matches_calendar
        False if the records were produced with another calendar, in which case every outcome is NaN.

    Examples
    --------
    >>> from volstream import Engine
    >>> from volstream.producers.simulator import simulate_market
    >>> records = Engine().run(simulate_market(2).batch).to_forecasts()
    >>> one_day = RealizedOutcomes.from_records(records).compute_variance("1d")
    >>> bool(np.isclose(one_day[77], records[-1].rv_today_total)), bool(np.isnan(one_day[78]))
    (True, True)
    """

    def __init__(self, records: ForecastColumnMap, calendar: Calendar) -> None:
        time = np.asarray(records["time"])
        calendar_indices = np.searchsorted(calendar.sessions["close"], time)
        session_range = slice(calendar_indices[0], calendar_indices[-1] + 1) if len(calendar_indices) else slice(0, 1)
        grid, self.session_bar_counts = calendar.build_bar_grid(session_range), calendar.sessions["bars"][session_range]
        self._session_start_bars = np.cumsum(self.session_bar_counts) - self.session_bar_counts
        self._grid_indices, self.session_index = np.searchsorted(grid, time), calendar_indices - session_range.start
        self.bar_index = self._grid_indices - self._session_start_bars[self.session_index]

        self.at_close: np.ndarray = time == calendar.sessions["close"][calendar_indices]
        self.matches_calendar = np.array_equal(grid[self._grid_indices], time) and np.array_equal(
            self.at_close, records["variance_to_close"] == 0
        )

        records = _restate_revised_splits(records, self.session_index)
        self._rv_today = np.asarray(records["rv_today"])
        self._log_price, is_confirmed = _resolve_provisional_prices(records, self.session_index)
        self._has_price = is_confirmed & ~np.isnan(records["log_return"]) & self.matches_calendar
        self._record_by_bar = np.full(len(grid) + 1, NO_INDEX)
        self._record_by_bar[self._grid_indices[self._has_price]] = np.flatnonzero(self._has_price)
        self._accumulate_sessions(records)

    @classmethod
    def from_records(cls, records: Sequence[Forecast], settings: EngineSettings | None = None) -> RealizedOutcomes:
        """Build from non-empty `records`. `settings` gives custom sessions, and the calendar if the records lack it."""
        columns = {name: np.array([getattr(record, name) for record in records], float) for name in _NUMERIC_INPUTS}
        columns |= {
            name: encode_field_values(name, (getattr(record, name) for record in records))
            for name in CODED_OUTCOME_INPUTS
        }
        columns["time"] = np.array([to_micros(record.time) for record in records])
        last_record, settings = records[-1], settings or EngineSettings()
        return cls(
            columns,
            settings.get_calendar_by_name(last_record.calendar or settings.get_calendar_name(last_record.symbol)),
        )

    def compute_variance(self, horizon: str) -> np.ndarray:
        """Return each record's realized variance over `horizon`, one of `OUTCOME_HORIZONS`, or NaN if unknown."""
        end = self.find_end_indices(horizon)
        start = np.arange(len(end))
        overnight_variance = self._sum_overnight_variance(start, end) if horizon in HORIZON_DAYS else 0.0
        return np.where(end == NO_INDEX, np.nan, self._sum_intraday_variance(start, end) + overnight_variance)

    def find_end_indices(self, horizon: str) -> np.ndarray:
        """Return the index of the record at which each record's `horizon` ends, or `NO_INDEX` if it has no outcome."""
        if horizon in HORIZON_BARS:
            return self._find_end_records(self._grid_indices + HORIZON_BARS[horizon], self._intraday_discontinuities)
        target_session = self.session_index + HORIZON_DAYS[horizon]
        end_session = np.minimum(target_session, len(self.session_bar_counts) - 1)
        last_bar = self.session_bar_counts[end_session] - 1
        end_bar = self._session_start_bars[end_session] + np.where(
            self.at_close, last_bar, np.minimum(self.bar_index, last_bar)
        )
        return np.where(end_session == target_session, self._find_end_records(end_bar, self._discontinuities), NO_INDEX)

    def get_close_to_close_periods(self, days: int) -> RealizedPeriods:
        """Return the known periods of `days` sessions. A session cut short by a halt closes at its last price."""
        start, end = self._close_by_session[:-days], self._close_by_session[days:]
        is_known = (
            (start != NO_INDEX) & (end != NO_INDEX) & (self._discontinuities[start] == self._discontinuities[end])
        )
        return self._build_periods(start[is_known], end[is_known])

    def get_periods_to_close(self) -> RealizedPeriods:
        """Return the known periods from each confirmed price to the close of its session."""
        start = np.flatnonzero(self._has_price)
        end = self._close_by_session[self.session_index[start]]
        is_known = (end > start) & (self._discontinuities[start] == self._discontinuities[end])
        return self._build_periods(start[is_known], end[is_known])

    def get_bar_to_bar_periods(self) -> RealizedPeriods:
        """Return the periods between consecutive confirmed prices that have no discontinuity between them."""
        priced_indices = np.flatnonzero(self._has_price)
        is_known = np.diff(self._discontinuities[priced_indices]) == 0
        return self._build_periods(priced_indices[:-1][is_known], priced_indices[1:][is_known])

    def _build_periods(self, start: np.ndarray, end: np.ndarray) -> RealizedPeriods:
        variance = self._sum_intraday_variance(start, end) + self._sum_overnight_variance(start, end)
        return RealizedPeriods(start, end, variance, self._log_price[end] - self._log_price[start])

    def _sum_intraday_variance(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        start_session, end_session = self.session_index[start], self.session_index[end]
        # Summed in parts, because a difference of two multi-year cumulative sums would lose a small return's precision.
        full_sessions = self._cumulative_rv[end_session - 1] - self._cumulative_rv[start_session]
        multi_session = (
            (self._rv_by_session[start_session] - self._rv_today[start]) + full_sessions + self._rv_today[end]
        )
        return np.where(start_session == end_session, self._rv_today[end] - self._rv_today[start], multi_session)

    def _sum_overnight_variance(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return (
            self._cumulative_overnight_variance[self.session_index[end]]
            - self._cumulative_overnight_variance[self.session_index[start]]
        )

    def _find_end_records(self, grid_indices: np.ndarray, discontinuity_counts: np.ndarray) -> np.ndarray:
        """Return the record index at each of `grid_indices`, or `NO_INDEX` if a discontinuity lies in between."""
        end = self._record_by_bar[np.minimum(grid_indices, len(self._record_by_bar) - 1)]
        return np.where(self._has_price & (discontinuity_counts[end] == discontinuity_counts), end, NO_INDEX)

    def _accumulate_sessions(self, records: ForecastColumnMap) -> None:
        """Compute each session's totals from its last priced record, and the cumulative counts of discontinuities."""
        priced_indices = np.flatnonzero(self._has_price)
        earlier, later = priced_indices[:-1], priced_indices[1:]
        self._rv_by_session, overnight_returns = np.zeros((2, len(self.session_bar_counts)))
        self._rv_by_session[self.session_index[priced_indices]] = self._rv_today[priced_indices]
        overnight_returns[self.session_index[priced_indices]] = records["overnight_return"][priced_indices]
        self._cumulative_rv, self._cumulative_overnight_variance = (
            np.cumsum(self._rv_by_session),
            np.cumsum(np.nan_to_num(overnight_returns) ** 2),
        )

        session_steps = self.session_index[later] - self.session_index[earlier]
        # Without a closing record, only price continuity distinguishes lost records from bars that never traded.
        has_close = self.at_close[earlier] | _is_price_continuous(
            records, self._log_price, self.session_index, earlier, later
        )
        is_overnight_missing = (session_steps > 1) | np.isnan(overnight_returns[self.session_index[later]]) | ~has_close
        is_discontinuous = np.zeros(len(self.session_index), bool)
        is_discontinuous[later] = (session_steps > 0) & is_overnight_missing
        # A non-positive price has no return. The last price before it is not its session's close either.
        is_non_positive = records["detail"] == DETAIL_CODES.index("non_positive_price")
        is_discontinuous |= is_non_positive
        next_priced = np.append(later, len(is_non_positive) - 1)[: len(priced_indices)]
        non_positive_counts = np.cumsum(is_non_positive & ~self._has_price)
        precedes_non_positive = non_positive_counts[next_priced] > non_positive_counts[priced_indices]
        is_discontinuous[priced_indices] |= precedes_non_positive & ~self.at_close[priced_indices]
        self._discontinuities = np.cumsum(is_discontinuous | _is_unexplained_shift(records))
        is_last_session_closed = np.isin(self.session_index[priced_indices[-1:]], self.session_index[self.at_close])
        close_indices = np.append(earlier[(session_steps > 0) & has_close], priced_indices[-1:][is_last_session_closed])
        self._close_by_session = np.full(len(self.session_bar_counts), NO_INDEX)
        self._close_by_session[self.session_index[close_indices]] = close_indices

        # The overnight return includes any trading between one session's last price and the next session's first.
        open_indices = later[session_steps > 0]
        has_open_prices = records["log_return"][open_indices].any()
        is_discontinuous[open_indices] |= (
            np.diff(self._grid_indices[priced_indices])[session_steps > 0] > 1
        ) | ~has_open_prices
        self._intraday_discontinuities = np.cumsum(is_discontinuous | _is_unexplained_shift(records))


def encode_field_values(field: str, values: Iterable[str | None]) -> np.ndarray:
    """Encode the `values` of `field` as in `ForecastColumnMap`. Values from a later release share one extra code."""
    codes = {text: code for code, text in enumerate(CODES_BY_FIELD[field])}
    return np.array([codes.get(text, len(codes)) for text in values])


def _restate_revised_splits(records: ForecastColumnMap, session_index: np.ndarray) -> ForecastColumnMap:
    """Return the records as they would be if each denied or corrected split had been declared in time."""
    detail = np.asarray(records["detail"])
    revisions = np.flatnonzero(np.isin(detail, [DETAIL_CODES.index(name) for name in SPLIT_REVISION_DETAILS]))
    if not len(revisions):
        return records
    restated = {name: np.array(records[name]) for name in OUTCOME_INPUTS}
    factor, log_return = np.asarray(records["price_factor"]), restated["log_return"]
    is_suspect = detail == DETAIL_CODES.index("split_in_doubt")
    inferences = np.flatnonzero(is_suspect[:-1] & (factor[1:] != factor[:-1])) + 1
    suspect_starts = np.flatnonzero(np.diff(is_suspect.astype(int), prepend=0) > 0)
    for end in revisions[revisions > inferences.min(initial=len(detail))]:
        start = inferences[inferences < end][-1]
        gap_index = suspect_starts[suspect_starts < start][-1]
        is_denied = detail[end] == DETAIL_CODES.index("split_denied")
        ratio = factor[start] / factor[start - 1] if is_denied else factor[end - 1] / factor[end]
        restated["price_factor"][start:end] = factor[start:end] / ratio
        if is_denied:
            # `_resolve_provisional_prices` compares factors for equality, so remove any rounding error.
            restated["price_factor"][start:end][factor[start:end] == factor[start]] = factor[start - 1]
        same_session = start + np.flatnonzero(session_index[start:end] == session_index[gap_index])
        if np.isnan(log_return[:gap_index][session_index[:gap_index] == session_index[gap_index]]).all():
            restated["overnight_return"][same_session] += np.log(ratio)
        elif is_denied:
            suspect_return = log_return[gap_index]
            restated["rv_today"][same_session] += suspect_return**2 - (suspect_return - np.log(ratio)) ** 2
    return restated


def _resolve_provisional_prices(records: ForecastColumnMap, session_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each record's adjusted log price, and whether its price and daily sums were confirmed, not reverted."""
    factor = np.nan_to_num(records["price_factor"], nan=1.0)
    is_provisional = np.isin(records["detail"], [DETAIL_CODES.index(name) for name in PROVISIONAL_DETAILS])
    provisional, final = np.flatnonzero(is_provisional), np.flatnonzero(~is_provisional)
    provisional = provisional[provisional < final.max(initial=NO_INDEX)]
    next_final = final[np.searchsorted(final, provisional)]

    log_price = np.log(records["price"] / factor)
    log_price[provisional] = np.log(records["price"][provisional] / factor[next_final])
    are_sums_confirmed = np.where(
        session_index[provisional] == session_index[next_final],
        records["rv_today"][provisional] <= records["rv_today"][next_final],
        factor[provisional] == factor[next_final],
    )
    is_confirmed = ~is_provisional
    is_confirmed[provisional] = are_sums_confirmed & _is_price_continuous(
        records, log_price, session_index, next_final - 1, next_final
    )
    return log_price, is_confirmed


def _is_price_continuous(
    records: ForecastColumnMap, log_price: np.ndarray, session_index: np.ndarray, earlier: np.ndarray, later: np.ndarray
) -> np.ndarray:
    """Return whether the returns of each record in `later` start from the price of the record in `earlier`."""
    overnight_return = np.where(session_index[later] > session_index[earlier], records["overnight_return"][later], 0.0)
    total_return = overnight_return + np.nan_to_num(records["log_return"][later])
    return np.abs(log_price[later] - log_price[earlier] - total_return) < _LOG_PRICE_TOLERANCE


def _is_unexplained_shift(records: ForecastColumnMap) -> np.ndarray:
    """Flag the records that accept a new price level with neither a return nor an adjustment to explain it."""
    factor = np.nan_to_num(records["price_factor"], nan=1.0)
    is_shifted = (records["reason"] == REASON_CODES.index("level_shift")) & np.isnan(records["log_return"])
    return is_shifted & (records["detail"] == DETAIL_CODES.index(None)) & (factor == np.roll(factor, 1))
