"""Calendars, custom sessions, and the built-in announcement schedule."""

import numpy as np
import pandas as pd
import pytest

from volstream.stream.calendar.announcements import (
    ScheduleExpiryMonitor,
    build_schedule_warning,
    get_schedule_ends,
    load_built_in_schedule,
)
from volstream.stream.errors import SettingsError
from volstream.stream.settings import EngineSettings
from volstream.stream.times import DAY


def get_session_hours(calendar, day):
    """Return the local open, local close and bar count of the session on `day`, or None if there is none."""
    for session in calendar.sessions[calendar.sessions["date"] == np.datetime64(day).astype(int)]:
        ends = pd.to_datetime([session["open"], session["close"]], unit="us", utc=True)
        return *ends.tz_convert(calendar.timezone).strftime("%a %H:%M"), session["bars"]
    return None


@pytest.mark.parametrize(
    ("name", "symbols"),
    [
        ("FX", "EURUSD gbp/usd C:USDJPY JPY=X"),
        ("METALS", "XAUUSD XAG/USD GC=F"),
        ("CMES", "ES=F ESH27.CME"),
        ("CMES_RATES", "ZN=F"),
        ("CMES_FX", "6E=F 6JH27.CME"),
        ("24/7", "BTC-USD ETHUSDT"),
        ("XLON", "VOD.L BT.A.L"),
        ("XSHG", "600519.SS 000001.SZ"),
        (None, "BRK.B L GOOGL EUR .L"),
    ],
)
def test_calendar_is_inferred_from_the_symbol(name, symbols):
    assert {EngineSettings().find_calendar_name(symbol) for symbol in symbols.split()} == {name}


@pytest.mark.parametrize(
    ("symbol", "day", "expected"),
    [
        ("EURUSD", "2024-03-11", ("Sun 17:00", "Mon 17:00", 288)),
        ("EURUSD", "2024-07-05", ("Thu 17:00", "Fri 17:00", 288)),
        ("EURUSD", "2024-12-25", None),
        ("XAUUSD", "2018-12-05", ("Tue 17:00", "Wed 16:00", 276)),
        ("XAUUSD", "2023-01-16", ("Sun 17:00", "Mon 13:30", 246)),
        ("ES=F", "2026-11-27", ("Thu 17:00", "Fri 12:15", 231)),
        ("ES=F", "2025-07-03", ("Wed 17:00", "Thu 12:15", 231)),
        ("ES=F", "2026-07-03", ("Thu 17:00", "Fri 12:00", 228)),
        ("ES=F", "2026-04-03", ("Thu 17:00", "Fri 08:15", 183)),
        ("ES=F", "2027-03-26", None),
        ("ES=F", "2027-12-24", None),
        ("ZN=F", "2026-04-03", ("Thu 17:00", "Fri 10:15", 207)),
        ("6E=F", "2021-01-18", ("Sun 17:00", "Mon 12:00", 228)),
        ("6E=F", "2026-01-19", ("Sun 17:00", "Mon 16:00", 276)),
        ("6E=F", "2025-01-09", ("Wed 17:00", "Thu 16:00", 276)),
        ("IBOV", "2024-03-08", ("Fri 10:00", "Fri 18:00", 96)),
        ("IBOV", "2024-03-11", ("Mon 10:00", "Mon 17:00", 84)),
        ("^KS11", "2024-03-11", ("Mon 09:00", "Mon 15:00", 72)),
    ],
)
def test_session_hours_match_the_market(symbol, day, expected):
    assert get_session_hours(EngineSettings().get_symbol_calendar(symbol), day) == expected


@pytest.mark.data
@pytest.mark.parametrize("name", ["gbpusd", "gold"])
def test_fx_and_metals_calendars_match_real_tapes(name, data_directory):
    tape = pd.read_parquet(data_directory / f"tapes/{name}.parquet")
    calendar = EngineSettings().get_symbol_calendar(tape["symbol"][0])
    times = tape["time"].to_numpy("M8[us]").view("i8")
    grid = calendar.build_bar_grid(slice(*calendar.sessions["close"].searchsorted(times[[0, -1]])))
    assert len(np.setxor1d(times, grid)) < 0.005 * len(times)


def test_saved_default_calendar_is_kept_until_another_is_configured():
    assert EngineSettings().get_symbol_calendar("EURUSD", saved_calendar_name="XNYS").name == "XNYS"
    assert EngineSettings().get_symbol_calendar("EURUSD", saved_calendar_name="24/5").name == "FX"
    assert EngineSettings("FX").get_symbol_calendar("EURUSD", saved_calendar_name="XNYS").name == "FX"


def test_custom_sessions_change_days_and_keep_the_calendar_name():
    custom_sessions = {"2024-03-09": "10:00-11:00, 12:00-13:00", "2024-03-11": "closed", "2024-01-01..": "9:00-15:00"}
    calendar, default_calendar = (
        EngineSettings(sessions={"nyse": custom_sessions}).get_symbol_calendar("SPX"),
        EngineSettings().get_symbol_calendar("A"),
    )
    assert calendar.name == "XNYS" and calendar.sessions["days_a_year"][0] == 252
    assert get_session_hours(calendar, "2023-12-29") == get_session_hours(default_calendar, "2023-12-29")
    assert get_session_hours(calendar, "2024-03-08") == ("Fri 09:00", "Fri 15:00", 72)
    assert get_session_hours(calendar, "2024-03-09") == ("Sat 10:00", "Sat 13:00", 24)
    assert get_session_hours(calendar, "2024-11-29") == ("Fri 09:00", "Fri 13:00", 48)
    assert get_session_hours(calendar, "2024-03-11") is get_session_hours(calendar, "2024-07-04") is None


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"1 Feb": "closed"}, "write a day"),
        ({"2024-03-02..2024-03-01": "closed"}, "ends before"),
        ({"2024-03-01": "9-4"}, "09:15-15:30"),
        ({"2024-03-01": "09:31-16:00"}, "five minutes"),
        ({"2024-03-01": "13:00-14:00, 09:00-13:30"}, "within 24 hours"),
        ({"2024-03-01": "15:00-09:00"}, "2024-03-01 would open before"),
        ({"2024-03-01..": "closed"}, "last day"),
        ("closed", "must be a table"),
    ],
)
def test_invalid_custom_sessions_are_rejected(entries, message):
    with pytest.raises(SettingsError, match=message):
        EngineSettings(sessions={"XNYS": entries}).get_symbol_calendar("SPX")


def test_built_in_schedule_is_sorted_and_has_the_expected_yearly_counts():
    rows = load_built_in_schedule()
    table = pd.DataFrame({"kind": rows["kind"].astype(str), "time": pd.to_datetime(rows["time"], unit="us")})
    assert table["time"].is_monotonic_increasing and not table.duplicated().any()
    yearly_counts = pd.crosstab(table["time"].dt.year, table["kind"]).loc[:2027]
    assert yearly_counts["fomc"].between(7, 8).all() and yearly_counts["fomc_minutes"].between(7, 9).all()
    assert yearly_counts[["cpi", "payrolls"]].isin([11, 12]).all(axis=None)


def test_fomc_minutes_follow_their_meetings_by_three_weeks():
    rows = load_built_in_schedule()
    rows = rows[rows["time"] > pd.Timestamp("2027-01-01").value // 1000]
    meeting_days, minutes_days = (rows["time"][rows["kind"] == kind] // DAY for kind in (b"fomc", b"fomc_minutes"))
    assert (minutes_days - meeting_days == 21).all()
    assert meeting_days[-3:].astype("M8[D]").astype(str).tolist() == ["2027-09-15", "2027-11-17", "2028-01-26"]


def test_every_kind_warns_before_its_first_unlisted_date():
    rows = load_built_in_schedule()
    for kind in np.unique(rows["kind"]):
        times = rows["time"][rows["kind"] == kind]
        next_time = times[-1] + int(np.median(np.diff(times)))
        assert f"for {kind.decode()}" in (build_schedule_warning(next_time - 100 * DAY) or "")
        assert f"for {kind.decode()}" not in (build_schedule_warning(times[-1] - 150 * DAY) or "")


@pytest.mark.parametrize("is_enabled", [True, False])
def test_expiry_monitor_warns_daily_once_the_longest_horizon_passes_the_schedule_end(is_enabled, caplog):
    monitor = ScheduleExpiryMonitor(is_enabled)
    for days in (110, 105, 99, 98.5, 98):
        monitor.check_expiry(min(get_schedule_ends().values()) - int(days * DAY))
    assert caplog.text.count("--announcements") == 2 * is_enabled
