"""Books of one symbol on real tapes, against the symbol's own backtest and its raw closes."""

import numpy as np
import pandas as pd
import pytest

from volstream import Engine
from volstream.portfolio import Books
from volstream.stream.schema.book import Position
from volstream.stream.schema.event_batch import TICK, EventBatch, EventRow
from volstream.stream.schema.rows import concatenate_records

SYMBOLS_BY_TAPE = {
    "banknifty": "BANKNIFTY",
    "funds_2023_2025": "SPXL",
    "gbpusd": "GBPUSD",
    "gold": "XAUUSD",
    "large_gaps": "LULU",
    "nifty": "NIFTY",
    "shanghai": "SSEC",
    "sp500": "SPX",
    "sp500_2019_2024": "SPX",
    "sp500_2019_2025": "SPX",
    "stocks": "HAL",
    "stocks_2024_2025": "NVDA",
}
MAX_BAR_COUNT = 15_000


def run_one_symbol(symbol, bars):
    """Return the symbol's forecast rows, and the rows of a book that holds a value of 1,000,000 in it."""
    events = np.zeros(len(bars), EventRow.dtype)
    events["kind"], events["finished"], events["time"] = TICK, True, bars["time"].dt.as_unit("us").astype("int64")
    for name, column in {"price": "close", "open": "open", "high": "high", "low": "low"}.items():
        events[name] = bars[column]
    forecasts, books = Engine().run(EventBatch(symbol, events)), Books([Position("desk", symbol, value=1e6)])
    books.add([forecasts])
    return forecasts.rows, concatenate_records([batch.rows for batch in books.finish()])


@pytest.mark.parametrize(("tape_name", "symbol"), SYMBOLS_BY_TAPE.items())
def test_book_of_one_symbol_has_its_exceptions_and_the_pnl_of_its_closes(data_directory, tape_name, symbol):
    bars = pd.read_parquet(data_directory / "tapes" / f"{tape_name}.parquet", filters=[("symbol", "=", symbol)])
    bars = bars.sort_values("time").tail(len(bars) if symbol in ("HAL", "SSEC") else MAX_BAR_COUNT)
    forecasts, rows = run_one_symbol(symbol, bars)
    closes = rows[rows["at_close"] > 0]
    dates = pd.to_datetime(closes["time"], unit="us").strftime("%F")
    pnl = pd.Series(closes["static_profit_today"], dates)

    last_rows = forecasts[np.searchsorted(forecasts["time"], closes["time"], side="right") - 1]
    raw_closes = bars.set_index("time")["close"].asof(pd.to_datetime(last_rows["time"], unit="us", utc=True))
    expected = 1e6 * pd.Series(raw_closes.to_numpy() / last_rows["price_factor"], dates).pct_change()
    assert pnl.count() > 0.95 * len(pnl)
    np.testing.assert_allclose(pnl.dropna(), expected[pnl.notna()], atol=0.01)

    # A symbol counts a session with no closing bar at its next open, so the counts are compared at closing bars.
    has_closing_bar = last_rows["time"] == closes["time"]
    for field in ("exceptions_99_1d", "exception_days"):
        np.testing.assert_array_equal(closes[field][has_closing_bar], last_rows[field][has_closing_bar])
    if symbol == "HAL":
        assert round(pnl["2020-03-18"]) == -237_785
    if symbol == "SSEC":
        exception_dates = set(closes["exception_dates"].flat) - {0}
        assert len(exception_dates) == 18
