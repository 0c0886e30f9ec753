"""Simulated symbols' records, and books run over them."""

from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa

from volstream import Engine, EngineSettings
from volstream.portfolio import Books
from volstream.producers.simulator import simulate_markets
from volstream.stream.schema.forecast_batch import ForecastBatch
from volstream.stream.schema.tables import build_book_table

BARS_PER_DAY = 78


def compute_forecasts(markets):
    engine = Engine(EngineSettings(calendars={symbol: market.calendar for symbol, market in markets.items()}))
    return {symbol: engine.run(market.batch) for symbol, market in markets.items()}


@cache
def simulate_three_stocks():
    """Thirty days of A, B and C, whose bars have a correlation of 0.6."""
    options = {"implied": False, "announcements": False}
    markets = {symbol: options | {"volatility": vol} for symbol, vol in zip("ABC", (0.16, 0.3, 0.2), strict=True)}
    return compute_forecasts(simulate_markets(30, 1, markets, correlation=0.6))


def copy_with_fields(batch, rows=slice(None), symbol=None, **fields):
    copy = batch.rows.copy()
    for name, value in fields.items():
        copy[name][rows] = value
    return ForecastBatch(symbol or batch.symbol, batch.settings, copy, batch.calendar)


def flatten_records(batches):
    return [record for batch in batches for record in batch.records()]


def replay_books(positions, forecasts):
    books = Books(positions)
    books.add(forecasts.values())
    return flatten_records(books.finish())


def replay_books_to_frame(positions, forecasts):
    books = Books(positions)
    books.add(forecasts.values())
    return pa.concat_tables(map(build_book_table, books.finish())).to_pandas()


def sort_by_book(book_records):
    return sorted(book_records, key=lambda record: record.book)


def get_price_series(batch):
    return pd.Series(batch.rows["price"], pd.to_datetime(batch.rows["time"], unit="us", utc=True))


def to_correlation(covariance):
    deviations = np.sqrt(np.diag(covariance))
    return covariance / np.outer(deviations, deviations)
