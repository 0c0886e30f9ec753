"""Builds session arrays from exchange-calendars schedules, and defines the calendars that it lacks."""

from collections.abc import Sequence
from datetime import time
from typing import Any
from zoneinfo import ZoneInfo

import exchange_calendars as xcals
import numpy as np
import pandas as pd
from exchange_calendars import us_holidays
from exchange_calendars.errors import InvalidCalendarName
from exchange_calendars.exchange_calendar import ExchangeCalendar, HolidayCalendar
from exchange_calendars.exchange_calendar_cmes import CMESExchangeCalendar
from exchange_calendars.exchange_calendar_xkrx import XKRXExchangeCalendar
from pandas.tseries.holiday import Holiday
from pandas.tseries.offsets import Easter

from ..errors import SettingsError
from ..times import BAR
from .session_changes import SessionChange
from .sessions import SessionRow


class ForeignExchangeCalendar(ExchangeCalendar):
    """Trades from Sunday to Friday. Each session ends, and the next begins, at 17:00 in New York."""

    name: Any = "FX"
    tz: Any = ZoneInfo("America/New_York")
    open_times: Any = ((None, time(17)),)
    close_times: Any = ((None, time(17)),)
    open_offset: Any = -1
    regular_holidays: Any = HolidayCalendar(
        [Holiday("New Year's Day", month=1, day=1), Holiday("Christmas", month=12, day=25)]
    )


def _list_good_fridays(has_payrolls: bool) -> pd.DatetimeIndex:
    """Return the Good Fridays on which CME opens for the US jobs report, on April's first Friday, or all the others."""
    days = pd.DatetimeIndex([pd.Timestamp(year, 1, 1) + Easter() for year in range(1980, 2060)]).shift(-2, "D")
    return days[[(day.year >= 2007 and day.month == 4 and day.day <= 7) == has_payrolls for day in days]]


class IndexFuturesCalendar(CMESExchangeCalendar):
    """CME's hours for equity index futures. exchange-calendars ends half days at noon, and closes every Good Friday."""

    regular_holidays: Any = HolidayCalendar([us_holidays.USNewYearsDay, us_holidays.Christmas])
    half_day_rules: tuple[Any, ...] = (
        us_holidays.USBlackFridayInOrAfter1993,
        us_holidays.ChristmasEveInOrAfter1993,
        Holiday("Independence Eve", month=7, day=3, days_of_week=(0, 1, 2, 3), start_date=pd.Timestamp("2013-01-01")),
    )
    good_friday_close = time(8, 15)
    # The last date on which a US holiday ends trading at noon.
    noon_close_end_date = "2059-12-31"

    @property
    def adhoc_holidays(self) -> Any:
        return [*super().adhoc_holidays, *_list_good_fridays(has_payrolls=False)]

    @property
    def special_closes(self) -> Any:
        return [(time(12, 15), HolidayCalendar(self.half_day_rules))]

    @property
    def special_closes_adhoc(self) -> Any:
        ((noon, holidays),) = super().special_closes
        noon_days = holidays.holidays(FIRST_DAY, self.noon_close_end_date)
        half_days = HolidayCalendar(self.half_day_rules).holidays(FIRST_DAY, LAST_KNOWN_DAY)
        return [
            (noon, noon_days.difference(half_days)),
            (self.good_friday_close, _list_good_fridays(has_payrolls=True)),
        ]


class RateFuturesCalendar(IndexFuturesCalendar):
    """CME's hours for Treasury futures."""

    name: Any = "CMES_RATES"
    half_day_rules = IndexFuturesCalendar.half_day_rules[:2]
    good_friday_close = time(10, 15)


class CurrencyFuturesCalendar(RateFuturesCalendar):
    """CME's hours for currency futures, which trade on days of mourning and, since 2022, all day on US holidays."""

    name: Any = "CMES_FX"
    noon_close_end_date = "2021-12-31"

    @property
    def adhoc_holidays(self) -> Any:
        return list(_list_good_fridays(has_payrolls=False))


class MetalsCalendar(CMESExchangeCalendar):
    """CME's hours for metals and energy, which also fit spot gold. These markets trade on national days of mourning."""

    name: Any = "METALS"
    adhoc_holidays: Any = ()

    @property
    def special_closes(self) -> Any:
        ((noon, holidays),) = super().special_closes
        early_close_holidays = [us_holidays.USBlackFridayInOrAfter1993, us_holidays.ChristmasEveInOrAfter1993]
        holidays_since_2022 = [
            Holiday(rule.name, month=rule.month, day=rule.day, offset=rule.offset,
                    observance=rule.observance, start_date=pd.Timestamp("2022-01-01"))
            for rule in holidays.rules
            if rule not in early_close_holidays and rule.end_date is None
        ]  # fmt: skip
        # If several rules match a date, the first applies.
        rules_by_close = {time(12, 45): early_close_holidays, time(13, 30): holidays_since_2022, noon: holidays.rules}
        return [(close, HolidayCalendar(rules)) for close, rules in rules_by_close.items()]


class KoreaEarlyCloseCalendar(XKRXExchangeCalendar):
    """The Korea Exchange with its 15:00 close from before August 2016, which Yahoo's bars still use."""

    name: Any = "XKRX_1500"
    close_times: Any = ((None, time(15)),)


CUSTOM_CALENDARS = {
    calendar.name: calendar
    for calendar in (
        ForeignExchangeCalendar,
        IndexFuturesCalendar,
        RateFuturesCalendar,
        CurrencyFuturesCalendar,
        MetalsCalendar,
        KoreaEarlyCloseCalendar,
    )
}


FIRST_DAY, LAST_KNOWN_DAY, LAST_DAY = "1980-01-01", "2059-12-31", "2099-12-31"
# India's two exchanges have the same trading days and hours.
_CALENDAR_ALIASES = {"XNSE": "XBOM", "NSE": "XBOM"}
_TIME_COLUMNS = ["open", "break_start", "break_end", "close"]
# A fixed range, so that a newer holiday list does not change how past variances are annualised.
_REFERENCE_YEARS = slice("2010", "2025")
_MEDIAN_WINDOW_DAYS = 21


def build_calendar(name: str, changes: Sequence[SessionChange]) -> dict[str, Any]:
    """Return the fields of the `Calendar` called `name`, with `changes` applied."""
    exchange = _load_exchange_calendar(name)
    known_schedule = exchange.schedule[_TIME_COLUMNS]
    schedule = pd.concat([known_schedule, _extrapolate_schedule(exchange)])
    # Vendors align bars to multiples of five minutes, even where trading opens at 09:59.
    schedule["open"] = schedule["open"].dt.round(pd.Timedelta(microseconds=BAR))
    if exchange.name == "BVMF":
        # B3 closes with New York, so at 17:00 in the US summer; exchange-calendars says 18:00 all year.
        new_york_close = _to_utc(schedule.index + pd.Timedelta(hours=16), "America/New_York")
        schedule["close"] = schedule["close"].where(schedule["close"] < new_york_close, new_york_close)
    days_per_year = round(schedule.loc[_REFERENCE_YEARS].resample("YE").size().median())
    for change in changes:
        schedule = _apply_session_change(schedule, change, exchange.tz)
    sessions = _build_session_rows(schedule)
    sessions["assumed"], sessions["days_a_year"] = schedule.index > known_schedule.index[-1], days_per_year
    if changes:
        _validate_sessions(sessions, exchange.name)
    return {"name": exchange.name, "timezone": str(exchange.tz), "sessions": sessions}


def _load_exchange_calendar(name: str) -> Any:
    """Return the `ExchangeCalendar` for the case-insensitive `name`, over all its dates within the supported range."""
    names = {known_name.upper(): known_name for known_name in xcals.get_calendar_names()} | _CALENDAR_ALIASES
    try:
        calendar_class: Any = CUSTOM_CALENDARS.get(name.upper()) or type(
            xcals.get_calendar(names.get(name.upper(), name))
        )
    except InvalidCalendarName:
        raise SettingsError(
            f"no calendar is named {name!r}; use FX, METALS, or an exchange-calendars name "
            "such as XNYS, XLON, CMES or 24/7"
        ) from None
    calendar_class = CUSTOM_CALENDARS.get(calendar_class.name, calendar_class)
    start = max(filter(None, (calendar_class.bound_min(), pd.Timestamp(FIRST_DAY))))
    end = min(filter(None, (calendar_class.bound_max(), pd.Timestamp(LAST_KNOWN_DAY))))
    return calendar_class(start=start, end=end)


def _extrapolate_schedule(exchange: Any) -> pd.DataFrame:
    """Extend the schedule to `LAST_DAY` with no holidays, using the weekdays and modal hours of its last sessions."""
    recent_sessions = exchange.schedule.tail(60)
    days = pd.date_range(recent_sessions.index[-1] + pd.Timedelta(days=1), LAST_DAY)
    days = days[days.to_series().dt.day_of_week.isin(recent_sessions.index.day_of_week)]
    schedule = pd.DataFrame(index=days)
    for column in _TIME_COLUMNS:
        local_times = recent_sessions[column].dt.tz_convert(exchange.tz).dt.tz_localize(None)
        schedule[column] = _to_utc(days + (local_times - recent_sessions.index).mode(dropna=False).iloc[0], exchange.tz)
    return schedule


def _apply_session_change(schedule: pd.DataFrame, change: SessionChange, timezone: Any) -> pd.DataFrame:
    dates = schedule.index.to_numpy("datetime64[D]")
    is_in_range = (dates >= np.datetime64(change.first_date)) & (dates <= np.datetime64(change.last_date))
    if not change.hours:
        return schedule.loc[~is_in_range]
    is_one_day = change.first_date == change.last_date
    days = pd.DatetimeIndex([change.first_date]) if is_one_day else schedule.index[is_in_range]
    times = [_to_utc(days + pd.Timedelta(minutes=minutes), timezone) for minutes in change.hours]
    new_sessions = pd.DataFrame(dict(zip(_TIME_COLUMNS, times, strict=True)), index=days)
    if not is_one_day:
        # A half day keeps its early close when the regular hours change.
        early_closes = schedule["close"].where(_is_short_session(schedule)).reindex(days)
        new_sessions["close"] = new_sessions["close"].mask(early_closes < new_sessions["close"], early_closes)
        new_sessions = new_sessions.loc[new_sessions["open"] < new_sessions["close"]]
    return pd.concat([schedule.loc[~is_in_range], new_sessions]).sort_index()


def _is_short_session(schedule: pd.DataFrame) -> pd.Series:
    """Flag the sessions that are shorter than the centered rolling median, such as half days."""
    seconds = (schedule["close"] - schedule["open"]).dt.total_seconds()
    return seconds < seconds.rolling(_MEDIAN_WINDOW_DAYS, min_periods=1, center=True).median()


def _build_session_rows(schedule: pd.DataFrame) -> np.ndarray:
    """Convert `schedule` to an array of `SessionRow`."""
    sessions = np.zeros(len(schedule), SessionRow.dtype)
    for column in _TIME_COLUMNS:
        times = schedule[column].fillna(schedule["close"]).clip(upper=schedule["close"])
        sessions[column] = pd.DatetimeIndex(times).as_unit("us").astype("int64")
    sessions["date"] = schedule.index.to_numpy("datetime64[D]").astype("int64")
    sessions["morning_bars"] = -((sessions["open"] - sessions["break_start"]) // BAR)
    sessions["bars"] = sessions["morning_bars"] - (sessions["break_end"] - sessions["close"]) // BAR
    median_bar_count = pd.Series(sessions["bars"]).rolling(_MEDIAN_WINDOW_DAYS, min_periods=1).quantile(0.5, "higher")
    sessions["usual_bars"] = median_bar_count
    return sessions


def _validate_sessions(sessions: np.ndarray, name: str) -> None:
    """Raise `SettingsError` if session changes close the calendar permanently or make sessions overlap."""
    if not sessions["assumed"].any():
        raise SettingsError(f"sessions of {name}: a closure needs a last day")
    if (overlaps := sessions["open"][1:] < sessions["close"][:-1]).any():
        day = sessions["date"][1:][overlaps][0].astype("datetime64[D]")
        raise SettingsError(f"sessions of {name}: {day} would open before the day before it has closed")


def _to_utc(local_times: Any, timezone: Any) -> pd.DatetimeIndex:
    times = pd.DatetimeIndex(local_times)
    localized_times = times.tz_localize(timezone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")
    return localized_times.tz_convert("UTC")
