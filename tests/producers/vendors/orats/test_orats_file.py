"""Reading ORATS history files, and converting their rows to events."""

import numpy as np
import pandas as pd
import pytest
from support.sample_tapes import make_bar_frame, read_tape_events, write_csv

from volstream.producers.files.errors import TapeError
from volstream.producers.vendors.orats.rows import build_implied_events, read_orats_history
from volstream.stream.schema.event_batch import IMPLIED

# A Friday, the day before Thanksgiving, and the half day after it.
HISTORY = pd.DataFrame(
    {
        "ticker": "SPX",
        "tradeDate": pd.to_datetime(["2024-03-08", "2024-11-27", "2024-11-29"]),
        "updatedAt": ["2024-03-08T20:46:01Z", "2025-06-01T03:00:00Z", None],
        "pxAtmIv": [5123.5, 5998.25, 6032.0],
        "iv30d": [12.5, 11.0, 10.5],
        "iv90d": [14.0, 0, 13.0],
        "orHv10d": [9.75, 8.0, 7.5],
    }
)


def build_events(frame, **options):
    return build_implied_events(frame, "SPX", "XNYS", **options).to_events()


def test_row_is_known_from_next_open_and_measured_on_trade_date():
    times = [(f"{event.time:%F %R}", f"{event.as_of:%F %T}") for event in build_events(HISTORY)]
    assert times == [
        ("2024-03-11 13:30", "2024-03-08 20:46:01"),
        ("2024-11-29 14:30", "2024-11-27 20:46:00"),
        ("2024-12-02 14:30", "2024-11-29 17:46:00"),
    ]


def test_units_follow_columns_and_zero_means_missing():
    first, second, _ = build_events(HISTORY)
    assert (first.iv_30d, first.hv_10d, first.hv_30d, first.stock_price) == (0.125, 0.0975, None, 5123.5)
    assert second.iv_90d is None
    summaries = HISTORY[["tradeDate"]].assign(stockPrice=5000.0, iv30d=1.25)
    assert build_events(summaries)[0].iv_30d == 1.25
    assert build_events(summaries, percent=True)[0].iv_30d == 0.0125


def test_polled_row_is_known_from_received_time():
    received_time = pd.Timestamp("2024-03-08 21:01Z")
    [event] = build_events(HISTORY[:1], received_time=received_time.value // 1000)
    assert (event.time, event.as_of) == (received_time, pd.Timestamp("2024-03-08T20:46:01Z"))


def test_latest_duplicate_row_is_kept_in_either_order():
    duplicated_rows = pd.concat([HISTORY, HISTORY[:1].assign(updatedAt="2024-03-08T18:00:00Z", iv30d=20)])
    assert build_events(duplicated_rows) == build_events(duplicated_rows[::-1]) == build_events(HISTORY)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda path: write_csv(HISTORY, path)),
        ("a.csv", lambda path: write_csv(HISTORY[::-1], path, sep=";", decimal=",", date_format="%d.%m.%Y")),
        ("a.csv", lambda path: write_csv(HISTORY.rename(columns=str.upper), path, date_format="%Y%m%d")),
        ("a.csv", lambda path: write_csv(HISTORY.rename(columns={"tradeDate": "Trade Date"}), path)),
        ("a.csv", lambda path: path.write_text(f"ORATS\n\n{HISTORY.to_csv(index=False)}Mean,,,1,2,3,4\n")),
        ("a.parquet", lambda path: HISTORY.to_parquet(path)),
        ("a.xlsx", lambda path: HISTORY.to_excel(path, index=False)),
    ],
)
def test_history_is_read_from_each_file_format(tmp_path, name, write):
    write(tmp_path / name)
    assert build_events(read_orats_history(tmp_path / name)) == build_events(HISTORY)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (HISTORY.drop(columns="tradeDate"), "needs tradeDate"),
        (HISTORY[["tradeDate", "pxAtmIv"]], "volatility such as iv30d"),
        (HISTORY[["tradeDate"]].assign(iv30d=0.125), "decimals in summaries"),
        (HISTORY[["tradeDate"]].assign(iv30d=12.5, stockPrice=5000), "decimals in summaries"),
        (HISTORY.assign(tradeDate="soon"), "no tradeDate"),
        (HISTORY[:1].assign(tradeDate="03/08/2024"), "--date-order"),
        (HISTORY.assign(ticker="NDX"), "for NDX and the tape for SPX"),
    ],
)
def test_invalid_history_is_rejected_with_cause(tmp_path, frame, cause):
    for orats in (frame, write_csv(frame, tmp_path / "a.csv")):
        with pytest.raises(TapeError, match=cause):
            read_tape_events(make_bar_frame(), orats=orats)


def test_history_precedes_first_tick_of_its_bar_for_matching_symbol_only():
    _, merged = read_tape_events(
        pd.concat([make_bar_frame(minutes=1), make_bar_frame(symbol="Z")]), orats=HISTORY.assign(ticker="^GSPC")
    )
    [snapshot_index] = np.flatnonzero(merged["kind"] == IMPLIED)
    assert list(merged["time"][snapshot_index - 1 : snapshot_index + 2].dt.strftime("%d %R")) == [
        "08 21:00",
        "11 13:30",
        "11 13:31",
    ]


def test_empty_ticker_column_is_ignored():
    _, expected = read_tape_events(make_bar_frame(), orats=HISTORY)
    pd.testing.assert_frame_equal(read_tape_events(make_bar_frame(), orats=HISTORY.assign(ticker=np.nan))[1], expected)
    assert (expected["kind"] == IMPLIED).any()


def test_real_history_files_yield_same_events(data_directory):
    recent_events, all_events = (
        build_events(read_orats_history(data_directory / "orats" / name))
        for name in ("spx_hist_cores_all_fields.csv", "spx_hist_cores.csv")
    )
    assert len(all_events) == len(pd.read_csv(data_directory / "orats" / "spx_hist_cores.csv"))
    assert recent_events == all_events[-5:]
    assert all(event.as_of < event.time for event in all_events)


def test_row_dated_on_holiday_is_skipped():
    holiday = HISTORY[1:2].assign(tradeDate=pd.Timestamp("2024-11-28"), iv30d=50)
    assert build_events(pd.concat([HISTORY, holiday])) == build_events(HISTORY)


@pytest.mark.parametrize(
    ("trade_date", "expiry_date", "calendar_days"),
    [("2024-03-07", "2024-03-08", 1), ("2024-03-15", "2024-03-18", 3), ("2024-05-24", "2024-05-28", 4)],
)
def test_shortest_expiry_is_annualised_by_trading_days(tmp_path, trade_date, expiry_date, calendar_days):
    """The same variance for one session gives the same `iv_1d` overnight, over a weekend and over a holiday."""
    update_time = pd.Timestamp(f"{trade_date} 16:00", tz="America/New_York").tz_convert("UTC").isoformat()
    expiries = {
        "expirDate": [trade_date, expiry_date, expiry_date, "2024-06-21"],
        "expiryTod": ["pm", "pm", "am", "pm"],
        "atmiv": [0.9, 0.16 * np.sqrt(365 / 252 / calendar_days), 0.9, 0.9],
    }
    pd.DataFrame({"tradeDate": trade_date, "updatedAt": update_time, **expiries}).to_csv(tmp_path / "monies.csv")
    rows = build_implied_events(read_orats_history(tmp_path / "monies.csv"), "SPX", "XNYS").rows
    assert rows["iv_1d"] == pytest.approx([0.16])
