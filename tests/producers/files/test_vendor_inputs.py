"""Vendors' layouts of earnings, corporate actions, volatility indexes, quotes and JSON, and overnight tapes."""

import json

import numpy as np
import pandas as pd
import pytest
from support.sample_tapes import (
    NEW_YORK,
    PRICE_COLUMNS,
    assert_parsed_bars_equal,
    label_by_start,
    make_bar_frame,
    read_bar_frame,
    to_local_times,
    write_csv,
)

from volstream import Announcement, EngineSettings
from volstream.producers.files.errors import TapeError
from volstream.producers.files.side_files.inputs import SideInputs, read_side_inputs
from volstream.stream.schema.event_batch import EventBatch

BARS = make_bar_frame(symbol="AAA", initial_price=100)
SPLIT, DIVIDEND = [("split", 0.25, None)], [("dividend", None, 0.75)]


@pytest.fixture
def read_side_file(tmp_path):
    def read(keyword, text, symbols=("AAA",)):
        (path := tmp_path / "input.txt").write_text(text)
        inputs = SideInputs(**{keyword: {"30d": path} if keyword == "implied" else path})
        batches = read_side_inputs(inputs, symbols, EngineSettings())
        return [event for batch in batches.values() for event in batch.to_events()]

    return read


@pytest.mark.parametrize(
    ("text", "expected_time"),
    [
        ("Earnings Date,EPS Estimate\n2024-03-11 16:00:00-04:00,1.1\n", "2024-03-11 16:05"),
        ("symbol,name,reportDate,timeOfTheDay\nAAA,ALPHA,2024-03-11,pre-market\nB,B,2024-03-12,\n", "2024-03-11 09:25"),
        ("symbol,kind,date,time\nAAA,Earnings Release,2024-11-29,amc\n", "2024-11-29 13:05"),
        ("symbol,kind,date\nAAA,Q4 2023 Earnings,2024-03-11 After Market Close\n", "2024-03-11 16:05"),
        ("symbol,kind,date,time\nAAA,Alpha Inc Q4 2023 Financial Results,2024-03-09,AMC\n", "2024-03-11 09:25"),
        ("symbol,date,time\nB,2024-03-12,08:00 ET\nAAA,2024-03-11,time-after-hours\n", "2024-03-11 16:05"),
        ("symbol,date,time\nB,2024-03-12,bmo\nAAA,2024-03-11,4:30 PM ET\n", "2024-03-11 16:30"),
        ("symbol,name,date,time,eps\nAAA,Alpha Inc,2024-03-11,16:05 ET,1\n", "2024-03-11 16:05"),
        ("company,kind,time\nAAA,earnings,2024-03-11 07:00 ET\nBBB,earnings,2024-04-11 07:00 ET\n", "2024-03-11 07:00"),
        ('{"earningsCalendar":[{"date":"2024-03-11","hour":"bmo","symbol":"AAA"}]}', "2024-03-11 09:25"),
        ("code,report_date,date,before_after_market\nAAA.US,2024-03-11,2023-12-31,AfterMarket\n", "2024-03-11 16:05"),
    ],
)
def test_earnings_layouts_give_expected_time(read_side_file, text, expected_time):
    [event] = read_side_file("announcements", text)
    assert (event.kind, event.at) == ("earnings", pd.Timestamp(expected_time, tz=NEW_YORK))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("symbol,name,time\nAAA,Alpha,2024-03-11 16:05 ET\n", "may be a company"),
        ("kind,time\nAlpha Inc,2024-03-11 16:05 ET\n", "may be a company"),
        ("company,kind,time\nBeta Corp,earnings,2024-03-11 16:05 ET\n", "not a ticker"),
        ("symbol,date,time,eps\nAAA,2024-03-11,time-not-supplied,1\n", "bmo or amc"),
        ("Symbol,Earnings Date\nAAA,2024-03-11 00:00:00-04:00\n", "bmo or amc"),
        ("kind,time\nearnings,2024-03-11 16:05 ET\n", "need a symbol"),
    ],
)
def test_ambiguous_earnings_are_rejected(read_side_file, text, message):
    with pytest.raises(TapeError, match=message):
        read_side_file("announcements", text, ["AAA", "BBB"])


def test_announcement_event_kinds_are_canonicalized():
    earnings = ["earnings_release", "q4_2025_earnings", "fy25_results", "quarterly_results"]
    others = ["average_hourly_earnings", "election_results", "next_steps"]
    events = [Announcement("AAA", BARS["time"][0], BARS["time"][1], kind) for kind in earnings + others]
    assert [event.kind for event in EventBatch.from_events("AAA", events).to_events()] == ["earnings"] * 4 + others


@pytest.mark.parametrize(
    "text",
    [
        "observation_date,VIXCLS\n2024-03-13,14\n2024-03-14,.\n2024-03-15,19\n",
        "DATE,OPEN,HIGH,LOW,CLOSE\n03/13/2024,15,16,13,14\n03/15/2024,15,20,14,19\n",
        '{"observations":[{"realtime_start":"2025-01-02","date":"2024-03-13","value":"14"},'
        '{"realtime_start":"2025-01-02","date":"2024-03-15","value":"19"}]}',
    ],
)
def test_daily_index_layouts_give_closes(read_side_file, text):
    assert [(event.time.day, event.index) for event in read_side_file("implied", text)] == [(13, 0.14), (15, 0.19)]


def test_ambiguous_index_error_does_not_name_tape_flag(read_side_file):
    with pytest.raises(TapeError, match=r"keep one column named time and one named close$"):
        read_side_file("implied", "date,VIXCLS,VXVCLS\n2024-03-13,14,15\n2024-03-15,19,21\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Date,Dividends,Stock Splits\n2024-03-11 00:00:00-04:00,0.0,4.0\n2024-03-12 00:00:00-04:00,0,0\n", SPLIT),
        ("execution_date,split_from,split_to,ticker\n2024-03-11,1,4,AAA\n2024-03-11,,,B\n", SPLIT),
        ('[{"symbol":"AAA","date":"2024-03-11","fromFactor":1,"toFactor":4}]', SPLIT),
        ('{"symbol":"AAA","historical":[{"date":"2024-03-11","numerator":4,"denominator":1}]}', SPLIT),
        ("Date,Stock Splits\n2024-03-11,4.000000/1.000000\n", SPLIT),
        ("effective_date,split_factor\n2024-03-11,4.0000\n", SPLIT),
        ("date,action,ticker,value\n2024-03-11,split,AAA,4\n", SPLIT),
        ("symbol,ratio,executionDate\nAAA,25%,2024-03-11\n", [("split", 0.8, None)]),
        ("date,split\n2024-03-11,0.0667\n2024-03-11,1:15\n", [("split", 15, None)]),
        ("date,kind,factor\n2024-03-11,Roll,1.01\n", [("roll", 1.01, None)]),
        ("date,kind,factor,amount\n2024-03-11,dividend,0.75,25\n", [("dividend", 0.75, None)]),
        ("Ex/EFF Date,Type,Cash Amount,Record Date\n2024-03-11,Cash,$0.75,2024-03-12\n", DIVIDEND),
        ("ex_dividend_date,payment_date,amount\n2024-03-11,None,0.5\n2024-03-11,None,0.25\n", DIVIDEND),
        ('[{"date":"2024-03-11","value":0.1875,"unadjustedValue":0.75}]', DIVIDEND),
        ("Date,Dividends,Stock Splits,Capital Gains\n2024-03-11,0.5,4,0.25\n", SPLIT + DIVIDEND),
    ],
)
def test_corporate_action_layouts_give_expected_events(read_side_file, text, expected):
    events = read_side_file("adjustments", text)
    assert [(event.kind, event.factor, event.amount) for event in events] == expected
    assert all(BARS["time"][77] <= event.at < pd.Timestamp("2024-03-11 13:30Z") for event in events)


def test_split_in_two_files_is_applied_once_or_rejected_if_it_conflicts():
    def read_splits(*ratios):
        files = [pd.DataFrame({"date": ["2024-03-11"], "split": [ratio]}) for ratio in ratios]
        return read_side_inputs(SideInputs(adjustments=files), ["AAA"], EngineSettings())["AAA"].to_events()

    assert [event.factor for event in read_splits("0.333", "1:3")] == [3]
    with pytest.raises(TapeError, match="keep one"):
        read_splits("3:1", "1:3")


@pytest.mark.parametrize("columns", [PRICE_COLUMNS, ["close"]])
def test_non_positive_prices_are_kept_and_placeholders_skipped(columns):
    bars = BARS.copy()
    bars.loc[100:103, PRICE_COLUMNS] = [[2, 2, 0, 0], [0, 0.5, -8, -7], [-7, -5, -40, -37.5], [-37.5, 3, -38, 2]]
    for row, placeholder in enumerate((0, -1, -999.25, -9999), 20):
        bars.loc[row, PRICE_COLUMNS] = placeholder
    # Without a range, a close of 0 cannot be distinguished from a placeholder.
    expected = bars.drop([20, 21, 22, 23] + [100] * (len(columns) == 1))[["symbol", "time", *columns]]
    tape = bars[["symbol", "time", *columns]]
    assert_parsed_bars_equal([tape, tape[50:]], expected)


@pytest.mark.parametrize("scale", [1, 10**7])
def test_databento_prices_are_scaled_only_if_fixed_point(scale):
    expected = BARS.assign(**{name: (BARS[name] * 100).round() for name in PRICE_COLUMNS})
    tape = expected.assign(**{name: expected[name].astype(int) * scale for name in PRICE_COLUMNS})
    assert_parsed_bars_equal(tape.rename(columns={"time": "ts_event"}), BARS if scale > 1 else expected)


@pytest.mark.parametrize(("bid", "ask"), [("BID", "OFR"), ("Best_Bid_Price", "Best_Offer_Price"), ("NBB", "NBO")])
def test_taq_quotes_give_mid_price(bid, ask):
    quotes = pd.DataFrame({"DT": BARS["time"], bid: BARS["close"] - 0.5, "OFRSIZ": 3, ask: BARS["close"] + 0.5})
    np.testing.assert_allclose(read_bar_frame(quotes)["close"], BARS["close"])


@pytest.mark.parametrize("vendor", ["ccxt", "kraken", "coinbase", "oanda"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_candles_are_read_without_flags(tmp_path, vendor, indent):
    bars = make_bar_frame(["2024-03-12"], hours=("01:10", "07:20"), zone="UTC")
    rows = [(int(time.timestamp()), *prices) for _, time, *prices in label_by_start(bars).itertuples(index=False)]
    candles = [{"complete": True, "time": row[0], "mid": dict(zip("ohlc", row[1:], strict=True))} for row in rows]
    document, symbol = {
        "ccxt": ([[time * 1000, *prices, 5.5] for time, *prices in rows], "BTC-USD"),
        "coinbase": ([[row[index] for index in (0, 3, 2, 1, 4)] + [5.5] for row in rows[::-1]], "BTC-USD"),
        "kraken": ({"error": [], "result": {"XXBTZUSD": [[*row, row[1], "5.5", 9] for row in rows]}}, "XXBTZUSD"),
        "oanda": ({"instrument": "GBP_USD", "candles": candles}, "GBP_USD"),
    }[vendor]
    (path := tmp_path / "BTC-USD.json").write_text(json.dumps(document, indent=indent))
    assert_parsed_bars_equal(path, bars.assign(symbol=symbol))


def make_overnight_bars(night_start_hour, night_fraction=1.0):
    """Return three weeks of bars from Sunday evening to Friday 20:00, and those among them in regular hours."""
    ends = pd.date_range("2024-03-03 20:05", "2024-03-22 20:00", freq="5min", tz=NEW_YORK, unit="us")
    starts = (ends - pd.Timedelta(minutes=5)).tz_localize(None)
    minutes = starts.hour * 60 + starts.minute
    is_open = ((starts + pd.Timedelta(hours=4)).day_of_week < 5) & ~(
        (starts.hour >= 20) & (starts.hour < night_start_hour)
    )
    is_regular = is_open & (minutes >= 570) & (minutes < 960)
    generator = np.random.default_rng(0)
    prices = (100 * np.exp(generator.normal(0, 1e-3, len(ends) + 1).cumsum())).round(2)
    bars = pd.DataFrame({"symbol": "AAA", "time": ends.tz_convert("UTC"), "open": prices[:-1], "close": prices[1:]})
    return bars[is_regular | (is_open & (generator.random(len(ends)) < night_fraction))], bars[is_regular]


@pytest.mark.parametrize("calendar", [None, "XNYS"])
@pytest.mark.parametrize(("night_start_hour", "night_fraction"), [(21, 1), (21, 0.3), (20, 1)])
def test_overnight_tape_gives_its_regular_hours(tmp_path, calendar, night_start_hour, night_fraction):
    bars, expected = make_overnight_bars(night_start_hour, night_fraction)
    for tape in (bars, label_by_start(bars), to_local_times(label_by_start(bars))):
        assert_parsed_bars_equal(write_csv(tape, tmp_path / "a.csv"), expected, calendar=calendar)


@pytest.mark.parametrize("calendar", [None, "XNYS"])
@pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "America/Halifax", "Asia/Tokyo", "Etc/GMT+5"])
@pytest.mark.parametrize(("night_start_hour", "night_fraction"), [(21, 1), (21, 0.3), (20, 1)])
def test_overnight_tape_in_wrong_zone_is_rejected(calendar, zone, night_start_hour, night_fraction):
    bars, _ = make_overnight_bars(night_start_hour, night_fraction)
    with pytest.raises(TapeError, match="--timezone"):
        read_bar_frame(to_local_times(bars, zone), calendar=calendar, label="end")
