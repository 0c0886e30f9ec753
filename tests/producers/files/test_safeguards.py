"""Safeguards against files that would produce wrong prices or exhaust memory."""

import resource
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support.sample_tapes import (
    PRICE_COLUMNS,
    assert_parsed_bars_equal,
    label_by_start,
    make_bar_frame,
    read_bar_frame,
    read_tape_events,
    to_local_times,
    write_csv,
)

from volstream.producers.files.errors import TapeError
from volstream.producers.files.row_parser import PRICE_ROW
from volstream.producers.files.validation.price_conflicts import validate_single_instrument
from volstream.stream.times import BAR

DAYS = pd.bdate_range("2024-03-04", "2024-03-15").strftime("%F")
BARS = make_bar_frame(DAYS)
BARS_WITHOUT_SYMBOL = BARS.drop(columns="symbol")


def scale_prices(frame, factor):
    return frame.assign(**frame[PRICE_COLUMNS].mul(factor, axis=0))


def make_currency_week(zone="UTC"):
    """Return Wednesday-to-Tuesday FX bars twice: end-labelled in UTC, and start-labelled in local `zone` time."""
    bars = make_bar_frame(
        pd.date_range("2024-06-12", "2024-06-18").strftime("%F"), hours=("00:00", "23:59"), symbol="EURUSD"
    )
    is_weekend = bars["time"].between("2024-06-14 21:01Z", "2024-06-16 21:00Z")
    return bars[~is_weekend], to_local_times(label_by_start(bars[~is_weekend]), zone)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("factor", [0.995, 0.999, 0.25])
@pytest.mark.parametrize("overlap_bars", [1, 40, 400])
def test_downloads_across_corporate_action_are_spliced_without_false_return(step, factor, overlap_bars):
    downloads = [BARS[: 300 + overlap_bars], scale_prices(BARS[300:], factor)][::step]
    np.testing.assert_allclose(read_bar_frame(downloads)[PRICE_COLUMNS], BARS[PRICE_COLUMNS] * factor)
    assert f"scaled by {factor}" in read_tape_events(downloads)[0].format_summary()


def test_chained_downloads_are_spliced_with_dividend_inside_overlap():
    adjusted = scale_prices(BARS, np.where(BARS.index < 312, 0.995, 1))
    downloads = [BARS[:400], adjusted[234:600], scale_prices(adjusted, 0.99)[500:]]
    np.testing.assert_allclose(read_bar_frame(downloads)[PRICE_COLUMNS], adjusted[PRICE_COLUMNS] * 0.99)


def test_overlapping_tick_files_are_spliced():
    ticks = BARS.assign(time=BARS["time"] - pd.Timedelta(seconds=7))[["symbol", "time", "close"]]
    actual = read_bar_frame([ticks[:400], ticks[300:].assign(close=ticks["close"] * 0.995)])
    np.testing.assert_allclose(actual["close"], ticks["close"] * 0.995)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([BARS, scale_prices(BARS[100:200], 0.995)], r"lies within .* -0\.50%"),
        (pd.concat([BARS[:400], scale_prices(BARS[390:], 0.995)]), "two prices for one time"),
    ],
)
def test_overlaps_that_cannot_be_spliced_are_rejected(sources, message):
    with pytest.raises(TapeError, match=message):
        read_tape_events(sources)


@pytest.mark.parametrize("correction", [slice(None), slice(78, 156), slice(100, 101)])
def test_correction_replaces_bad_print_and_conflict_is_reported(tmp_path, correction):
    corrupted = BARS.copy()
    corrupted.loc[100, ["low", "close"]] = 4000.0
    bad_path, good_path = write_csv(corrupted, tmp_path / "bad.csv"), write_csv(BARS[correction], tmp_path / "good.csv")
    for sources in ([bad_path, good_path], [good_path, bad_path], pd.concat([corrupted, BARS[correction]])):
        assert_parsed_bars_equal(sources, BARS)
    summary = read_tape_events([bad_path, good_path])[0].format_summary()
    assert "2024-03-05 16:25 UTC" in summary and f"of {good_path} is used, not 4000 of {bad_path}" in summary


def test_later_file_takes_precedence_by_default():
    bars_with_low_outlier = BARS.assign(low=BARS["low"].mask(BARS.index == 100, 4000))
    assert_parsed_bars_equal([bars_with_low_outlier, BARS], BARS)
    assert_parsed_bars_equal([BARS, bars_with_low_outlier], bars_with_low_outlier)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("level_difference", "switch_probability"), [(0.003, 1), (0.003, 0.5), (0.012, 0.1), (0.05, 0.3)]
)
def test_price_oscillating_between_two_feeds_is_rejected(seed, level_difference, switch_probability):
    bars = make_bar_frame(DAYS, seed=seed, volatility=6e-4)
    is_second_feed = (
        (np.random.default_rng(seed).random(len(bars)) < switch_probability).cumsum() % 2 * (bars.index > 300)
    )
    with pytest.raises(TapeError, match="oscillates between two levels"):
        read_tape_events(scale_prices(bars, 1 + level_difference * is_second_feed))


def test_negative_autocorrelation_is_not_detected_as_oscillation():
    shocks = np.random.default_rng(0).normal(0, 1e-3, 1_000_001)
    rows = np.zeros(len(shocks) - 1, PRICE_ROW)
    rows["time"], rows["close"] = (np.arange(len(rows)) * BAR, np.exp((shocks[1:] - 0.4 * shocks[:-1]).cumsum()))
    validate_single_instrument(rows)
    rows["close"][500_000:500_100:2] *= 1.01
    with pytest.raises(TapeError, match="oscillates"):
        validate_single_instrument(rows)


def test_one_tick_bounce_of_low_price_is_accepted():
    bounce = np.random.default_rng(0).integers(2, size=len(BARS))
    penny_stock = BARS[["symbol", "time"]].assign(close=(BARS["close"] / 4000).round(2) + 0.01 * bounce)
    assert_parsed_bars_equal(penny_stock, penny_stock)


@pytest.mark.parametrize(
    ("calendar", "zone", "sessions"),
    [
        ("XSHG", "Asia/Shanghai", [("09:30", "11:30"), ("13:00", "15:00")]),
        ("XHKG", "Asia/Hong_Kong", [("09:30", "12:00"), ("13:00", "16:00")]),
        ("XBOM", "Asia/Kolkata", [("09:15", "15:30")]),
        ("XLON", "Europe/London", [("08:00", "16:30")]),
    ],
)
def test_calendar_mismatch_error_suggests_matching_exchange(calendar, zone, sessions):
    session_frames = (make_bar_frame(DAYS[:4], hours=hours, zone=zone, symbol="ACME") for hours in sessions)
    tape = pd.concat(session_frames).sort_values("time")
    for source in (tape, to_local_times(tape, zone)):
        with pytest.raises(TapeError, match=f"--calendar .*hours fit[^)]* {calendar}"):
            read_tape_events(source)
        assert_parsed_bars_equal(source, tape, calendar=calendar)


def test_partial_new_york_sessions_are_accepted():
    mornings = make_bar_frame(DAYS, hours=("09:30", "12:00"), symbol="ACME")
    assert_parsed_bars_equal(to_local_times(mornings), mornings)


def test_fx_calendar_is_suggested_for_currency_hours():
    week, _ = make_currency_week()
    assert_parsed_bars_equal(week, week)
    assert "--calendar FX" in read_tape_events(week, calendar="24/5", label="end")[0].format_summary()
    with pytest.raises(TapeError, match="fit FX"):
        read_tape_events(week.assign(symbol="CABLE"))


@pytest.mark.parametrize("zone", ["EET", "UTC"])
def test_wrong_broker_zone_is_detected_from_weekend_gap(zone):
    week, local_bars = make_currency_week(zone)
    with pytest.raises(TapeError, match=r"weekends .* --timezone"):
        read_tape_events(local_bars, label="start")
    assert_parsed_bars_equal(local_bars, week, timezone=zone)


def test_broker_local_epochs_require_flag():
    week, local_bars = make_currency_week("EET")
    epochs = local_bars.assign(time=local_bars["time"].dt.as_unit("s").astype("int64"))
    for flags in ({}, {"timezone": "EET"}):
        with pytest.raises(TapeError, match="--local-epochs"):
            read_tape_events(epochs, label="start", **flags)
    assert_parsed_bars_equal(epochs, week, timezone="EET", local_epochs=True)


def test_invalid_sparse_symbol_is_skipped_and_reported():
    closes = make_bar_frame(pd.bdate_range("2024-01-02", periods=60).strftime("%F"), symbol="THIN")[77::78]
    assert_parsed_bars_equal(pd.concat([BARS, closes]), BARS)
    tape, _ = read_tape_events(pd.concat([BARS, closes]))
    assert "Left out THIN in the DataFrame: it is daily" in tape.format_summary()
    assert +tape.skipped_row_counts == {"of symbols too thin to read": 60}


@pytest.mark.parametrize("columns", [{"close": 5.0}, {"rv": 1e-4, "bpv": 2e-4}, {"iv30d": 12.0, "iv60d": 13.0}])
def test_daily_data_error_suggests_backtest(columns):
    with pytest.raises(TapeError, match=r"it is daily.*`volstream backtest"):
        read_tape_events(pd.DataFrame({"tradeDate": DAYS, **columns}))


def test_timestamps_without_zero_padding_are_parsed(tmp_path):
    local_times = to_local_times(BARS)["time"]
    unpadded = local_times.map("{0.year}-{0.month}-{0.day} {0.hour}:{0.minute}:{0.second}".format)
    assert_parsed_bars_equal(write_csv(BARS.assign(time=unpadded), tmp_path / "a.csv"), BARS)


@pytest.mark.parametrize("placeholder", [-1, 0, -9999])
def test_closed_market_placeholder_quotes_are_skipped(tmp_path, placeholder):
    quotes = BARS[["symbol", "time"]].assign(bid=BARS["low"], ask=BARS["high"])
    closed = quotes.assign(time=quotes["time"] + pd.Timedelta(hours=7), bid=placeholder, ask=placeholder)
    tape, _ = read_tape_events(write_csv(pd.concat([quotes, closed]).sort_values("time"), tmp_path / "a.csv"))
    assert +tape.skipped_row_counts == {"with no price": len(closed)}


def test_single_day_file_takes_date_from_file_name(tmp_path):
    day = to_local_times(label_by_start(BARS[:78])).drop(columns="symbol")
    time_of_day_bars = day.assign(time=day["time"].dt.time)
    assert_parsed_bars_equal(write_csv(time_of_day_bars, tmp_path / "SPX_2024-03-04.csv"), BARS[:78])
    millis = (day["time"] - day["time"].dt.normalize()) // pd.Timedelta(milliseconds=1)
    lean = scale_prices(day, 10_000).assign(time=millis, volume=100).round().astype(int)
    assert_parsed_bars_equal(
        write_csv(lean, tmp_path / "20240304_trade.csv.zip", header=False), BARS[:78], symbol="SPX"
    )


@pytest.mark.parametrize("name", ["open_interest", "OI", "temperature", "implied"])
def test_non_price_header_requires_price_column_flag(name):
    tape = BARS[["time"]].assign(**{name: BARS["close"]})
    with pytest.raises(TapeError, match="--price-column"):
        read_tape_events(tape)
    assert_parsed_bars_equal(tape, BARS[["time", "close"]], price_column=name)
    assert_parsed_bars_equal(tape.set_index("time")[name], BARS[["time", "close"]])


@pytest.mark.parametrize(
    ("name", "symbol"),
    [("prices_FINAL", "prices_FINAL"), ("IBM_COPY_V2", "IBM"), ("6EH4.XCME_1min", "6EH4.XCME"), ("BRK.B_5m", "BRK.B")],
)
def test_descriptive_words_in_file_name_are_not_tickers(tmp_path, name, symbol):
    assert read_tape_events(write_csv(BARS_WITHOUT_SYMBOL, tmp_path / f"{name}.csv"))[0].symbols == [symbol]


@pytest.mark.parametrize("compression", ["zst", "gz", "bz2", "xz", "zip"])
def test_truncated_compressed_file_is_rejected(tmp_path, compression):
    path = write_csv(make_bar_frame(DAYS, minutes=1), tmp_path / f"a.csv.{compression}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(TapeError, match="cannot be read"):
        read_tape_events(path)


def test_invalid_zstd_frame_raises_tape_error(tmp_path):
    path = tmp_path / "a.csv.zst"
    path.write_text(BARS.to_csv(index=False))
    with pytest.raises(TapeError, match="cannot be read"):
        read_tape_events(path)


def test_decompression_bombs_are_handled_in_bounded_memory(tmp_path):
    text = BARS.to_csv(index=False).encode()
    for name, padding in (("huge", b"\n" * 60_000_000), ("blank", b"\n" * 9_000_000), ("junk", b"x\n" * 5_000_000)):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", text + padding)
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "time", 1
    workbook.save(tmp_path / "stray.xlsx")
    program = (
        "import sys\nfrom volstream.producers.files.errors import TapeError\n"
        "from volstream.producers.files.reader import read_tapes\nfor path in sys.argv[1:]:\n"
        " try: print(read_tapes(path).row_count)\n except TapeError as error: print(error)"
    )
    files = ["huge.zip", "blank.zip", "junk.zip", "stray.xlsx"]
    output = subprocess.check_output(
        [sys.executable, "-c", program, *files],
        cwd=tmp_path,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )
    huge_output, blank_output, junk_output, stray_output = output.splitlines()
    assert "decompresses to over" in huge_output and "cannot be read" in junk_output and "row 1,048,576" in stray_output
    assert int(blank_output) == len(BARS)
