"""Vendor and pandas layouts, synthesized from their format descriptions."""

import json

import pandas as pd
import pytest
from support.sample_tapes import (
    PRICE_COLUMNS,
    assert_parsed_bars_equal,
    label_by_start,
    make_bar_frame,
    read_tape_events,
    to_local_times,
    write_csv,
)

from volstream.producers.files.errors import TapeError

BARS = make_bar_frame(symbol="AAPL", initial_price=180)
MULTI_SYMBOL_BARS = pd.concat(
    [
        BARS,
        make_bar_frame(symbol="C", initial_price=60, seed=1),
        make_bar_frame(symbol="MSFT", initial_price=410, seed=2),
    ]
)
WIDE_FRAME = to_local_times(MULTI_SYMBOL_BARS).pivot(index="time", columns="symbol")
CLOSE_COLUMNS = ["symbol", "time", "close"]
TRADES = BARS.assign(time=BARS["time"] - pd.Timedelta(milliseconds=1877))[CLOSE_COLUMNS]


def to_epoch_millis(times):
    return times.dt.as_unit("ms").astype("int64")


@pytest.mark.parametrize("method", ["to_csv", "to_parquet", "to_excel"])
@pytest.mark.parametrize(
    "frame", [WIDE_FRAME, WIDE_FRAME.swaplevel(axis=1).sort_index(axis=1)], ids=["price", "ticker"]
)
def test_wide_layout_gives_all_symbols(tmp_path, frame, method):
    path = tmp_path / f"prices.{method[3:].replace('excel', 'xlsx')}"
    getattr(frame, method)(path)
    assert_parsed_bars_equal(path, MULTI_SYMBOL_BARS)


@pytest.mark.parametrize("header_template", ["{0}_{1}", "{1}.{0}"])
def test_symbols_are_parsed_from_flattened_headers(header_template):
    assert_parsed_bars_equal(
        WIDE_FRAME.set_axis([header_template.format(*name) for name in WIDE_FRAME], axis=1), MULTI_SYMBOL_BARS
    )


def test_ticker_headers_are_read_as_close_columns():
    assert_parsed_bars_equal(WIDE_FRAME["close"], MULTI_SYMBOL_BARS[CLOSE_COLUMNS])
    assert read_tape_events(WIDE_FRAME["close"], price_column="MSFT")[0].symbols == ["MSFT"]


def test_symbols_are_read_from_multi_index_level():
    assert_parsed_bars_equal(WIDE_FRAME.loc[:, (slice(None), "AAPL")], BARS)
    assert_parsed_bars_equal(
        MULTI_SYMBOL_BARS.set_index(["symbol", "time"]).rename_axis([None, None]), MULTI_SYMBOL_BARS
    )


def test_upper_case_field_headers_are_not_tickers():
    abbreviated = BARS.drop(columns="symbol").rename(columns={name: name[0].upper() for name in PRICE_COLUMNS})
    assert_parsed_bars_equal(abbreviated, BARS.assign(symbol="TAPE"))
    with pytest.raises(TapeError, match="--price-column"):
        read_tape_events(BARS[["symbol", "time"]].assign(VWAP=BARS["close"], TWAP=BARS["open"]))


def test_refinitiv_trades_take_precedence_over_quotes():
    names = {"open": "OPEN_PRC", "high": "HIGH_1", "low": "LOW_1", "close": "TRDPRC_1"}
    assert_parsed_bars_equal(label_by_start(BARS).rename(columns=names).assign(BID=BARS["low"], ASK=BARS["high"]), BARS)


def test_ninjatrader_ticks_use_trade_price(tmp_path):
    price = TRADES["close"]
    timestamps = TRADES["time"].dt.strftime("%Y%m%d %H%M%S %f0")
    rows = pd.concat([timestamps, price, price - 0.01, price + 0.02], axis=1).assign(size=100)
    assert_parsed_bars_equal(write_csv(rows, tmp_path / "AAPL.Last.txt", sep=";", header=False), TRADES, timezone="UTC")


def test_binance_trade_ids_are_not_timestamps(tmp_path):
    size = 0.5 + TRADES.index % 7
    columns = [1_709_908_200 + TRADES.index, TRADES["close"], size, size * 180, to_epoch_millis(TRADES["time"])]
    assert_parsed_bars_equal(
        write_csv(pd.DataFrame(dict(enumerate(columns))), tmp_path / "AAPL.csv", header=False), TRADES
    )


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_extracted_from_api_response(tmp_path, indent):
    results = BARS.assign(time=to_epoch_millis(BARS["time"])).to_dict("records")
    (tmp_path / "a.json").write_text(json.dumps({"status": "OK", "results": results}, indent=indent))
    assert_parsed_bars_equal(tmp_path / "a.json", BARS)


@pytest.mark.parametrize("names", [{"high": "low", "low": "high"}, {"high": "close", "close": "high"}])
def test_headers_contradicted_by_values_are_rejected(names):
    with pytest.raises(TapeError, match="cannot be the high, low and close"):
        read_tape_events(BARS.rename(columns=names))


@pytest.mark.parametrize("step", [1, -1])
def test_swapped_open_and_close_are_rejected_in_either_row_order(step):
    assert_parsed_bars_equal(BARS[::step], BARS)
    with pytest.raises(TapeError, match="seem to be swapped"):
        read_tape_events(BARS[::step].rename(columns={"open": "close", "close": "open"}))


def test_bars_are_accepted_when_exchange_open_is_off_grid():
    tel_aviv = make_bar_frame(
        ("2024-03-11", "2024-03-12"), hours=("10:00", "17:15"), zone="Asia/Jerusalem", symbol="TA35"
    )
    assert_parsed_bars_equal(label_by_start(tel_aviv), tel_aviv, calendar="XTAE")


def test_epochs_rounded_by_spreadsheet_are_rejected(tmp_path):
    rounded = BARS.assign(time=to_epoch_millis(BARS["time"]).map("{:.5E}".format))
    with pytest.raises(TapeError, match="spreadsheet has rounded the times"):
        read_tape_events(write_csv(rounded, tmp_path / "a.csv"))


def test_metastock_date_header_is_recognized(tmp_path):
    times = to_local_times(BARS)["time"].dt
    split_frame = BARS.assign(time=times.strftime("%H%M%S"), dtyyyymmdd=times.strftime("%Y%m%d"))
    assert_parsed_bars_equal(
        write_csv(split_frame.rename(columns=lambda name: f"<{name.upper()}>"), tmp_path / "a.txt"), BARS
    )


def test_indistinguishable_instruments_are_rejected():
    next_expiry = BARS.assign(**(BARS[PRICE_COLUMNS] * 1.01))
    other_class = TRADES.assign(time=TRADES["time"] + pd.Timedelta(seconds=1), close=TRADES["close"] * 1500)
    for mixed in ([BARS, next_expiry], [TRADES, other_class]):
        with pytest.raises(TapeError, match="several instruments"):
            read_tape_events(pd.concat(mixed, ignore_index=True))
    with pytest.raises(TapeError, match="'aapl_close', 'c_close'"):
        read_tape_events(WIDE_FRAME.set_axis([f"{symbol.lower()}_{name}" for name, symbol in WIDE_FRAME], axis=1))
