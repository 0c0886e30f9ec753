"""Tests of loading daily files, ORATS history and intraday tapes as a `DailyHistory`."""

import numpy as np
import pandas as pd
import pytest
from support.daily_data import make_daily_table, make_orats_table

from volstream import EngineSettings, Reset, VolstreamError
from volstream.producers.files.options import TapeOptions
from volstream.producers.simulator import simulate_market
from volstream.research.sources.intraday import build_intraday_history
from volstream.research.sources.loader import load_history
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.times import from_micros

DAILY_TABLE = make_daily_table(60)
MARKET = simulate_market(30, symbol="SPX", implied=False)
TAPE = MARKET.tape()
TAPE_DATES = TAPE["time"].dt.tz_localize(None).dt.normalize()
CLOSES = TAPE.groupby(TAPE_DATES.rename("date"))["close"].last()


def load_data(data, orats=None, units=None, calendar=None, **tape_options):
    return load_history(data, TapeOptions(**tape_options), EngineSettings(calendar), orats, units)


def test_closes_only_use_squared_returns_as_variance():
    days = load_data(DAILY_TABLE.set_index("date")["close"]).days
    np.testing.assert_allclose(days["variance"], np.diff(np.log(DAILY_TABLE["close"])) ** 2)
    assert list(days.index) == list(DAILY_TABLE["date"][1:])


@pytest.mark.parametrize(
    "save",
    [
        lambda table, path: table[::-1].to_csv(path, index=False),
        lambda table, path: pd.concat([table, table]).to_csv(path, index=False),
        lambda table, path: table.to_csv(path, index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
        lambda table, path: table.assign(date=table["date"].dt.tz_localize("Asia/Tokyo")).to_csv(path),
        lambda table, path: table.assign(date=table["date"] + pd.Timedelta("16h")).to_csv(path),
        lambda table, path: table.assign(rv=table["rv"] * 1e4, rq=table["rq"] * 1e8).to_csv(path),
        lambda table, path: table.rename(columns={"close": "Adj Close"}).assign(Close=7.0).to_csv(path),
    ],
    ids=["newest first", "repeated", "German", "time zone", "at the close", "percent", "adjusted"],
)
def test_csv_format_variants_load_identically(save, tmp_path):
    save(DAILY_TABLE, tmp_path / "daily.csv")
    pd.testing.assert_frame_equal(
        load_data(tmp_path / "daily.csv").days, load_data(DAILY_TABLE).days, check_freq=False, atol=0
    )


def test_yfinance_daily_format_loads(tmp_path):
    table = pd.concat({"^GSPC": pd.DataFrame({"Close": CLOSES, "Open": 1.0})}, axis=1).swaplevel(axis=1)
    table.rename_axis(index="Date", columns=["Price", "Ticker"]).to_csv(tmp_path / "history.csv")
    for data in (table, tmp_path / "history.csv"):
        np.testing.assert_allclose(load_data(data).days["close"], CLOSES[1:])


def test_symbol_option_selects_from_long_format_table():
    two_symbol_table = pd.concat([DAILY_TABLE.assign(ticker="AAA"), make_daily_table(60, seed=1).assign(ticker="BBB")])
    with pytest.raises(VolstreamError, match="several symbols, such as 'AAA', 'BBB'; choose one with --symbol"):
        load_data(two_symbol_table)
    np.testing.assert_array_equal(load_data(two_symbol_table, symbol="AAA").days["close"], DAILY_TABLE["close"][1:])


def test_return_spanning_missing_day_is_dropped():
    days = load_data(CLOSES.drop(CLOSES.index[10]), symbol="SPX").days
    assert list(days.index) == [*CLOSES.index[1:10], *CLOSES.index[12:]]
    assert list(days.index[days["after_missing_days"]]) == [CLOSES.index[1], CLOSES.index[12]]


def test_splits_and_bad_prices_are_excluded_from_returns():
    closes = DAILY_TABLE.set_index("date")["close"].copy()
    closes.iloc[20:] /= 2
    closes.iloc[40] *= 100
    history = load_data(closes)
    expected = load_data(DAILY_TABLE[["date", "close"]]).days.drop(closes.index[[20, 40, 41]])
    np.testing.assert_allclose(history.days["return"], expected["return"])
    assert "1.8: 3, the first on 2015-02-02" in " ".join(history.notes)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.concat([DAILY_TABLE, DAILY_TABLE.tail(1).assign(close=1.0)]), "different rows for 2015-03-27"),
        (
            DAILY_TABLE[["date", "close"]].assign(adj_close=DAILY_TABLE["close"] - DAILY_TABLE["close"].median()),
            "30 closes in 'adj_close' are negative",
        ),
        (DAILY_TABLE[::5], "a median of 7 days apart"),
        (DAILY_TABLE.assign(rv=DAILY_TABLE["rv"] * 30), "neither annualised nor a volatility"),
        (DAILY_TABLE[["date"]].assign(rv=0.01), "pass --units percent or --units decimal"),
        (DAILY_TABLE[["date"]].assign(close=5.0), "zero variance on every day"),
        (DAILY_TABLE[["date"]].assign(mine=DAILY_TABLE["rv"]), "pass --price-column"),
        (DAILY_TABLE[["close", "rv"]], "found no dates"),
    ],
)
def test_invalid_daily_file_is_rejected(table, message):
    with pytest.raises(VolstreamError, match=message):
        load_data(table)


@pytest.mark.parametrize("prices", [TAPE, CLOSES], ids=["tape", "closes"])
def test_orats_rows_are_joined_with_one_day_lag(prices):
    orats = make_orats_table(CLOSES.index, CLOSES)
    days = load_data(prices, orats, symbol="SPX").days
    np.testing.assert_allclose(days["iv_30d"], orats["iv30d"][:-1] / 100)
    np.testing.assert_allclose(days["orats_iv_term_structure"], (orats["iv90d"] - orats["iv30d"])[:-1] / 100)
    assert len(days.filter(like="orats_").columns) == 8


def test_orats_history_alone_loads_as_daily_data(tmp_path):
    orats = make_orats_table(CLOSES.index, CLOSES)
    orats.loc[20, "iv90d"] = 0
    orats.to_csv(tmp_path / "cores.csv", index=False)
    history = load_data(tmp_path / "cores.csv")
    assert history.symbol == "SPX"
    np.testing.assert_allclose(history.days["iv_30d"], orats["iv30d"][1:] / 100)
    np.testing.assert_allclose(history.days["return"], np.diff(np.log(CLOSES)))
    assert history.days["orats_iv_term_structure"].notna().all()


def test_orats_history_outside_price_dates_is_rejected():
    with pytest.raises(VolstreamError, match="no row within the dates of the prices"):
        load_data(CLOSES, make_orats_table(CLOSES.index - pd.Timedelta(weeks=52), CLOSES), symbol="SPX")


def test_tape_loads_daily_returns_realized_variance_and_seasonality():
    history = load_data(TAPE)
    squared_returns = np.log(TAPE["close"] / TAPE["open"]) ** 2 + np.log(TAPE["open"] / TAPE["close"].shift()) ** 2
    np.testing.assert_allclose(history.days["variance"], squared_returns.groupby(TAPE_DATES).sum()[1:])
    np.testing.assert_allclose(history.days["return"], np.diff(np.log(CLOSES)))
    assert (history.intraday_seasonality.index[0], history.intraday_seasonality.index[-1]) == ("09:35", "16:00")
    assert history.intraday_seasonality.sum() == pytest.approx(1)


@pytest.mark.parametrize("remaining_bar_count", [0, 10])
def test_tape_day_missing_most_bars_is_dropped(remaining_bar_count):
    dropped_rows = TAPE.index[TAPE_DATES.eq(CLOSES.index[10])][remaining_bar_count:]
    assert list(load_data(TAPE.drop(dropped_rows)).days.index) == [*CLOSES.index[1:10], *CLOSES.index[12:]]


def test_reset_discards_earlier_days():
    reset = EventBatch.from_events("SPX", [Reset("SPX", from_micros(int(MARKET.time[-1])))])
    expected, actual = (
        build_intraday_history(batches, EngineSettings()).days
        for batches in ([MARKET.batch], [MARKET.batch, reset, MARKET.batch])
    )
    pd.testing.assert_frame_equal(expected, actual)


@pytest.mark.parametrize("method", ["to_csv", "to_parquet"])
def test_symbol_option_selects_from_wide_format_table(tmp_path, method):
    closes = DAILY_TABLE.set_index("date")["close"]
    wide_table = pd.DataFrame({"QQQ": closes**2, "SPY": closes})
    for frame in (wide_table, pd.concat({"Close": wide_table, "Open": wide_table.shift()}, axis=1)):
        getattr(frame, method)(path := tmp_path / f"daily.{method[3:]}")
        for data in (frame, path):
            pd.testing.assert_frame_equal(load_data(data, symbol="SPY").days, load_data(closes).days)
            with pytest.raises(VolstreamError, match="'QQQ', 'SPY'"):
                load_data(data)


def test_forward_filled_weekend_rows_are_dropped():
    closes = DAILY_TABLE.set_index("date")["close"]
    filled = load_data(closes.resample("D").ffill(), calendar="XNYS")
    pd.testing.assert_frame_equal(filled.days, load_data(closes, calendar="XNYS").days, check_freq=False)


def test_orats_history_accepts_column_name_aliases(tmp_path):
    history = make_orats_table(CLOSES.index, CLOSES)
    aliased = history.rename(columns={"tradeDate": "Trade Date", "pxAtmIv": "px_atm_iv"})
    aliased.to_csv(tmp_path / "orats.csv", index=False)
    for data in (aliased, tmp_path / "orats.csv"):
        pd.testing.assert_frame_equal(load_data(data).days, load_data(history).days)
