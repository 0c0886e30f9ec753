"""Inference of bar labels, bar lengths and time zones."""

import numpy as np
import pandas as pd
import pytest
from support.sample_tapes import (
    SAMPLE_DATES,
    assert_parsed_bars_equal,
    label_by_start,
    make_bar_frame,
    read_bar_frame,
    read_tape_events,
    to_local_times,
)

from volstream.producers.files.errors import TapeError
from volstream.producers.files.options import TapeOptions

BARS = make_bar_frame()
EXTENDED_BARS = make_bar_frame(hours=("04:00", "20:00"))
REGULAR_BARS = EXTENDED_BARS[EXTENDED_BARS["time"].isin(BARS["time"])]


def make_flat_row(frame, time):
    return frame[:1].assign(time=pd.Timestamp(time).tz_convert("UTC"), open=99.0, high=99.0, low=99.0, close=99.0)


@pytest.mark.parametrize("minutes", [1, 5])
@pytest.mark.parametrize("rows", [slice(None), slice(20), slice(-20, None)])
@pytest.mark.parametrize("columns", [BARS.columns, ["symbol", "time", "close"]])
def test_either_label_gives_finished_bars_timestamped_at_end(minutes, rows, columns):
    expected = make_bar_frame(minutes=minutes)[rows][columns]
    for tape in (expected, label_by_start(expected, minutes)):
        assert_parsed_bars_equal(to_local_times(tape), expected)
        assert read_tape_events(tape)[1]["finished"][:-1].all()


def test_midday_fragment_requires_label():
    midday_bars = BARS[12:30]
    with pytest.raises(TapeError, match=r"from 10:35 to 12:00 .* --label start or --label end"):
        read_tape_events(midday_bars)
    assert_parsed_bars_equal(midday_bars, midday_bars, label="end")
    assert_parsed_bars_equal(label_by_start(midday_bars), midday_bars, label="start")
    assert_parsed_bars_equal(label_by_start(midday_bars).rename(columns={"time": "open_time"}), midday_bars)


def test_days_without_boundary_bars_require_label():
    for hours in (("09:30", "15:55"), ("09:30", "15:50")):
        with pytest.raises(TapeError, match="--label"):
            read_tape_events(make_bar_frame(hours=hours))


def test_partial_file_inherits_label_of_files_with_same_columns():
    parts = [label_by_start(BARS[:78]), label_by_start(BARS[90:100])]
    assert_parsed_bars_equal(parts, pd.concat([BARS[:78], BARS[90:100]]))


def test_files_may_differ_in_label_and_length():
    one_minute_bars = make_bar_frame(SAMPLE_DATES[2:], minutes=1)
    assert_parsed_bars_equal([BARS[:156], label_by_start(one_minute_bars, 1)], pd.concat([BARS[:156], one_minute_bars]))


def test_symbols_in_one_table_may_differ_in_length():
    one_minute_bars = make_bar_frame(symbol="A", minutes=1)
    assert_parsed_bars_equal(
        pd.concat([label_by_start(one_minute_bars, 1), label_by_start(BARS)]), pd.concat([one_minute_bars, BARS])
    )


def test_bar_starting_at_close_or_ending_at_open_is_outside_hours():
    half_day = make_bar_frame(["2024-11-29"], hours=("09:30", "13:05"))
    assert_parsed_bars_equal(label_by_start(half_day), half_day[:42])
    assert +read_tape_events(label_by_start(half_day))[0].skipped_row_counts == {"outside trading hours": 1}
    with_auction = pd.concat([make_flat_row(BARS, "2024-03-08 09:30-05:00"), BARS[:78]])
    assert_parsed_bars_equal(with_auction, BARS[:78])


def test_label_is_inferred_for_session_with_lunch_break():
    half_sessions = [
        make_bar_frame(hours=hours, zone="Asia/Shanghai", symbol="SSEC")
        for hours in (("09:30", "11:30"), ("13:00", "15:00"))
    ]
    expected = pd.concat(half_sessions).sort_values("time")
    for tape in (expected, label_by_start(expected)):
        assert_parsed_bars_equal(to_local_times(tape, "Asia/Shanghai"), expected)


def test_24_7_market_requires_calendar_and_label_if_ambiguous():
    bar_ends = pd.date_range("2024-03-09 00:05", "2024-03-11", freq="5min", tz="UTC", unit="us")
    bars = pd.DataFrame({"symbol": "BTC", "time": bar_ends, "close": np.arange(len(bar_ends)) + 60_000.5})
    assert_parsed_bars_equal(bars, bars, calendar="24/7")
    assert_parsed_bars_equal(label_by_start(bars), bars, calendar="24/7", label="start")
    # End-labelled bars truncated at midnight have these timestamps too.
    for tape in (label_by_start(bars), label_by_start(bars)[100:], bars[100:], bars[100:-1]):
        with pytest.raises(TapeError, match="--label"):
            read_tape_events(tape, calendar="24/7")
    with pytest.raises(TapeError, match=r"576 rows are outside trading hours.* --calendar.*fit 24/7"):
        read_tape_events(bars)


@pytest.mark.parametrize("end_offset", ["1s", "1ms"])
def test_last_instant_timestamps_are_moved_to_bar_end(end_offset):
    assert_parsed_bars_equal(BARS.assign(time=BARS["time"] - pd.Timedelta(end_offset)), BARS)


def test_live_quote_after_last_bar_is_skipped():
    tape = pd.concat([label_by_start(BARS[:30]), make_flat_row(BARS, "2024-03-08 11:57:23-05:00")])
    assert_parsed_bars_equal(tape, BARS[:30])


@pytest.mark.parametrize("seed", range(8))
def test_sparse_extended_hours_never_give_wrong_label(seed):
    is_traded = (np.random.default_rng(seed).random(len(EXTENDED_BARS)) < 0.5) | EXTENDED_BARS.index.isin(
        REGULAR_BARS.index
    )
    for tape in (EXTENDED_BARS[is_traded], label_by_start(EXTENDED_BARS[is_traded])):
        try:
            assert_parsed_bars_equal(tape, REGULAR_BARS)
        except TapeError as error:
            assert "--label" in str(error)


def test_us_extended_hours_need_no_flag():
    for tape in (EXTENDED_BARS, label_by_start(EXTENDED_BARS)):
        assert_parsed_bars_equal(to_local_times(tape), REGULAR_BARS)


def test_nonstandard_extended_hours_require_flag():
    long_sessions = make_bar_frame(hours=("01:00", "23:00"))
    with pytest.raises(TapeError, match="--extended-hours"):
        read_tape_events(long_sessions)
    assert_parsed_bars_equal(
        label_by_start(long_sessions), long_sessions[long_sessions["time"].isin(BARS["time"])], extended_hours=True
    )


@pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "America/Los_Angeles", "Asia/Tokyo"])
@pytest.mark.parametrize("rows", [slice(None), slice(78)])
def test_times_in_another_zone_require_timezone(zone, rows):
    tape = to_local_times(BARS[rows], zone)
    with pytest.raises(TapeError, match="--timezone"):
        read_tape_events(tape, label="end")
    assert_parsed_bars_equal(tape, BARS[rows], timezone=zone.lower())


def test_zone_wrong_only_during_daylight_saving_is_rejected():
    days = pd.bdate_range("2024-01-08", "2024-06-28").strftime("%F")
    london = make_bar_frame(days, 1, ("08:00", "16:30"), "Europe/London", "FTSE")
    with pytest.raises(TapeError, match="--timezone"):
        read_tape_events(to_local_times(london, "UTC"))


def test_zone_in_header_or_title_is_applied(tmp_path):
    utc = to_local_times(BARS, "UTC")
    assert_parsed_bars_equal(utc.rename(columns={"time": "Gmt time"}), BARS)
    (tmp_path / "a.csv").write_text("Time zone: UTC\n" + utc.to_csv(index=False))
    assert_parsed_bars_equal(tmp_path / "a.csv", BARS)


def test_local_times_use_each_symbols_exchange_zone():
    nifty = make_bar_frame(SAMPLE_DATES[1:], hours=("09:15", "15:30"), zone="Asia/Kolkata", symbol="NIFTY")
    assert_parsed_bars_equal(
        pd.concat([to_local_times(BARS), to_local_times(nifty, "Asia/Kolkata")]), pd.concat([nifty, BARS])
    )


def test_ambiguous_dst_hour_is_skipped_and_counted():
    times = pd.date_range("2023-11-05 04:00", "2023-11-05 08:00", freq="5min", tz="UTC")
    frame = to_local_times(pd.DataFrame({"time": times, "close": 100.0}))
    tape, _ = read_tape_events(frame, calendar="24/7", timezone="America/New_York", label="end")
    assert +tape.skipped_row_counts == {"in an hour that a clock change skips or repeats": 24}


@pytest.mark.parametrize(
    ("minutes", "message"),
    [
        (2, "2-minute bars cannot be aggregated"),
        (10, "10-minute bars are too coarse"),
        (65, "65-minute"),
        (390, "daily"),
    ],
)
def test_unsupported_bar_lengths_are_rejected(minutes, message):
    with pytest.raises(TapeError, match=message):
        read_tape_events(make_bar_frame(minutes=minutes), label="end")


def test_misaligned_five_minute_bars_are_rejected():
    with pytest.raises(TapeError, match="multiples of five minutes"):
        read_tape_events(make_bar_frame(hours=("09:32", "15:57")), label="end")


def test_sparse_bars_are_not_rejected_as_too_coarse():
    sparse_bars = BARS.iloc[np.cumsum([0, 2, 2, 4, 1, 2, 3, 2, 6, 2, 1, 2])]
    assert_parsed_bars_equal(label_by_start(sparse_bars), sparse_bars)


def test_snapshots_with_daily_range_are_read_as_ticks():
    times = BARS["time"][:70] + pd.Timedelta(seconds=7)
    snapshots = pd.DataFrame({"time": times, "last": BARS["close"][:70], "open": 4700, "high": 4800, "low": 4600})
    assert read_bar_frame(snapshots)[["open", "high", "low"]].isna().all(axis=None)


@pytest.mark.parametrize(
    "options",
    [{"label": "middle"}, {"timezone": "Mars"}, {"start": "01/02/2024"}, {"start": "2024-02-02", "end": "2024-02-01"}],
)
def test_invalid_tape_options_are_rejected(options):
    with pytest.raises(TapeError, match=r"--label|time zone|--from"):
        TapeOptions(**options)
