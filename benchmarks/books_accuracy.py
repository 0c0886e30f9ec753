"""Scores random books of real stocks, and one book of three indexes, against baselines at each close.

It also backtests a dollar book of three indexes in three currencies, against P&L computed from the raw tapes.

The correlation model was selected on data before the stocks' last half-year, so that holdout is also scored alone.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from volstream import Engine, EngineSettings
from volstream.models.losses import compute_qlike
from volstream.pipelines.replay.portfolio import PortfolioReplay
from volstream.portfolio import Books
from volstream.producers.files.options import TapeOptions
from volstream.producers.files.reader import read_tapes
from volstream.producers.files.side_files.inputs import SideInputs
from volstream.stream.schema.book import Position
from volstream.stream.schema.tables import build_book_table
from volstream.stream.times import to_micros

from .support.datasets import INDEX_TAPES, get_data_path
from .support.measurement import print_table

BOOKS_PER_KIND, WARM_UP_DAYS = 50, 60
EPOCH, HOLDOUT_START = datetime(1970, 1, 1, tzinfo=UTC), datetime(2020, 7, 1, tzinfo=UTC)
_HAR_DAYS = (1, 5, 66)
# Each symbol's tape and calendar, and each index's currency and constant value in that currency.
_DOLLAR_BOOK_TAPES = {
    "SPX": ("spx_24h", "XNYS"),
    "FTSE": ("ftse", "XLON"),
    "CAC": ("cac", "XPAR"),
    "GBPUSD": ("gbpusd_24h", "FX"),
    "EURUSD": ("eurusd_24h", "FX"),
}
_DOLLAR_BOOK_START = datetime(2008, 1, 1, tzinfo=UTC)
_DOLLAR_BOOK_POSITIONS = {"SPX": ("USD", 1e6), "FTSE": ("GBP", 6e5), "CAC": ("EUR", 8e5)}


def make_random_books(symbols: list[str]) -> list[Position]:
    """Return the positions of `BOOKS_PER_KIND` random long-only books and as many with zero net value."""
    random = np.random.default_rng(0)
    long = random.dirichlet(np.ones(len(symbols)), BOOKS_PER_KIND)
    hedged = random.normal(size=long.shape)
    kinds = {"Long only": long, "Hedged": hedged - hedged.mean(axis=1, keepdims=True)}
    return [
        Position(f"{kind}/{index}", symbol, round(1e6 * weight))
        for kind, books in kinds.items()
        for index, weights in enumerate(books.tolist())
        for symbol, weight in zip(symbols, weights, strict=True)
    ]


def make_index_books(symbols: list[str]) -> list[Position]:
    return [Position("Three indexes/0", symbol, 1e6) for symbol in symbols]


def compute_book_closes(
    tapes: Iterable[Path],
    make_positions: Callable[[list[str]], list[Position]],
    inputs: SideInputs,
    options: TapeOptions,
) -> pd.DataFrame:
    """Replay `tapes`, and return the books' closing records with one column per field and book."""
    engine = Engine()
    tape = read_tapes(list(tapes), options, engine.settings, inputs=inputs)
    with PortfolioReplay(make_positions(tape.symbols), tape.symbols) as books:
        books.add_forecasts(map(engine.run, tape))
        tables = [
            build_book_table(batch[batch.rows["at_close"] > 0]) for batch in books.run(engine.settings, tape.start_time)
        ]
    fields = ["variance_1d", "value_at_risk_99_1d", "static_profit_today", "rv_today_total"]
    return pa.concat_tables(tables).to_pandas().pivot(index="time", columns="book", values=fields)


def forecast_log_har(realized: Any) -> Any:
    """Forecast each book's next realized variance with a log-HAR model, refitted daily on all books pooled."""
    monthly_mean = realized.rolling(22, min_periods=1).mean()
    lags = (np.log(realized.rolling(days, min_periods=1).mean() / monthly_mean) for days in _HAR_DAYS)
    inputs, ratios = np.dstack([np.ones(monthly_mean.shape), *lags]), (realized.shift(-1) / monthly_mean).to_numpy()
    multipliers = np.full(monthly_mean.shape, np.nan)
    for day in range(WARM_UP_DAYS, len(monthly_mean)):
        training_inputs, targets = inputs[22:day].reshape(-1, inputs.shape[2]), ratios[22:day].ravel()
        weights = np.linalg.lstsq(training_inputs, np.log(targets))[0]
        multipliers[day] = np.exp(inputs[day] @ weights) * np.mean(targets * np.exp(-training_inputs @ weights))
    return monthly_mean * multipliers


def format_score_rows(closes: pd.DataFrame, periods: dict[str, datetime]) -> list[list[str]]:
    """Return a table row of loss ratios and the VaR exception rate for each period and kind of book."""
    realized, pnl = closes["rv_today_total"], closes["static_profit_today"]
    target, loss = realized.shift(-1), -pnl.shift(-1)
    variances = {
        "volstream": closes["variance_1d"],
        "riskmetrics": (pnl**2).ewm(alpha=0.06).mean(),
        "covariance": sum(
            weight * realized.ewm(alpha=rate).mean() for weight, rate in ((0.3, 0.7), (0.4, 0.2), (0.3, 0.04))
        ),
        "har": forecast_log_har(realized),
    }
    var_forecasts = {
        "VaR": closes["value_at_risk_99_1d"],
        "history": (-pnl).rolling(250, min_periods=WARM_UP_DAYS - 10).quantile(0.99),
    }
    scores = {name: compute_qlike(target, variance) for name, variance in variances.items()}
    scores |= {name: (loss - threshold) * ((loss > threshold) - 0.01) for name, threshold in var_forecasts.items()}
    scores["exception"] = (loss > var_forecasts["VaR"]).where(loss.notna())
    table = (
        pd.DataFrame({name: frame.iloc[WARM_UP_DAYS:].stack() for name, frame in scores.items()}).dropna().astype(float)
    )
    times, kinds = table.index.get_level_values(0), table.index.get_level_values(1).str.split("/").str[0]
    rows = []
    for period, start in periods.items():
        for kind in kinds.unique():
            mask = (kinds == kind) & (times >= start)
            mean = table[mask].mean()
            best_baseline_loss = mean[["riskmetrics", "covariance", "har"]].min()
            ratios = (
                mean["volstream"] / mean["riskmetrics"],
                mean["volstream"] / best_baseline_loss,
                mean["VaR"] / mean["history"],
            )
            days = f"{times[mask].nunique():,}"
            rows.append([kind, period, days, *(f"{ratio:.3f}" for ratio in ratios), f"{mean['exception']:.2%}"])
    return rows


def compute_dollar_book_var(settings: EngineSettings) -> pd.Series:
    """Return the dollar book's one-day 99% VaR at each of its closes."""
    positions = [
        Position("dollar", symbol, value, currency=currency)
        for symbol, (currency, value) in _DOLLAR_BOOK_POSITIONS.items()
    ]
    engine, books = Engine(settings), Books(positions, base_currency="USD")
    for name, _ in _DOLLAR_BOOK_TAPES.values():
        for events in read_tapes(get_data_path(f"long/{name}.parquet"), TapeOptions(extended_hours=True), settings):
            batch = engine.run(events)
            books.add([batch[batch.rows["time"] >= to_micros(_DOLLAR_BOOK_START)]])
    closes = pa.concat_tables(build_book_table(batch[batch.rows["at_close"] > 0]) for batch in books.finish())
    return closes.to_pandas().set_index("time")["value_at_risk_99_1d"]


def compute_dollar_book_pnl(settings: EngineSettings, times: Any) -> pd.Series:
    """Return the dollar book's P&L from each of `times` to the next, from the raw tapes' prices in trading hours."""
    prices: dict[str, Any] = {"USDUSD": pd.Series(1.0, times)}
    for symbol, (name, calendar) in _DOLLAR_BOOK_TAPES.items():
        closes: Any = pd.read_parquet(get_data_path(f"long/{name}.parquet")).set_index("time")["close"]
        sessions, micros = settings.get_calendar_by_name(calendar).sessions, closes.index.as_unit("us").asi8
        is_in_session = sessions["open"][np.searchsorted(sessions["close"], micros)] < micros
        prices[symbol] = closes[is_in_session].reindex(times, method="ffill")
    pnl = pd.Series(0.0, times)
    for symbol, (currency, value) in _DOLLAR_BOOK_POSITIONS.items():
        price, rate = prices[symbol], prices[f"{currency}USD"]
        pnl += value * (price.shift(-1) / price * rate.shift(-1) - rate)
    return pnl


def format_dollar_book_row() -> list[str]:
    settings = EngineSettings(calendars={symbol: calendar for symbol, (_, calendar) in _DOLLAR_BOOK_TAPES.items()})
    value_at_risk = compute_dollar_book_var(settings)
    loss = -compute_dollar_book_pnl(settings, value_at_risk.index)
    history = loss.shift().rolling(250, min_periods=WARM_UP_DAYS - 10).quantile(0.99)
    days = pd.DataFrame({"loss": loss, "VaR": value_at_risk, "history": history}).iloc[WARM_UP_DAYS:].dropna()
    excess = days[["VaR", "history"]].rsub(days["loss"], axis=0)
    pinball = (excess * ((excess > 0) - 0.01)).mean()
    scores = f"{pinball['VaR'] / pinball['history']:.3f}", f"{(excess['VaR'] > 0).mean():.2%}"
    return ["Three currencies", "2008 to 2020", f"{len(days):,}", "", "", *scores]


def main() -> None:
    earnings = SideInputs(announcements=get_data_path("earnings.csv"))
    stock_closes = compute_book_closes(
        [get_data_path("tapes/stocks.parquet")], make_random_books, earnings, TapeOptions()
    )
    common_period = TapeOptions(start="2015-01-05", end="2019-02-28")
    index_closes = compute_book_closes(
        (get_data_path(f"tapes/{name}.parquet") for name in INDEX_TAPES), make_index_books, SideInputs(), common_period
    )
    ratios = ["QLIKE over RiskMetrics", "Over the best baseline", "Pinball over historical simulation"]
    rows = format_score_rows(stock_closes, {"2019 and 2020": EPOCH, "From July 2020": HOLDOUT_START})
    # Squared bar returns omit the covariance of markets with different hours, so this book has no QLIKE target.
    rows += [[*row[:3], "", "", *row[5:]] for row in format_score_rows(index_closes, {"2015 to 2019": EPOCH})]
    rows.append(format_dollar_book_row())
    print_table(["Books", "Period", "Days", *ratios, "99% VaR exception rate"], rows)


if __name__ == "__main__":
    main()
