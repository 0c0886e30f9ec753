"""Runs the engine on a simulated market, and compares its forecasts with the true volatility."""

from dataclasses import dataclass

import numpy as np

from ...engine import Engine
from ...portfolio import Books
from ...producers.simulator import simulate_market, simulate_markets
from ...stream.schema.book import Book, Position
from ...stream.schema.forecast import HORIZONS, Forecast
from ...stream.schema.projection import UpcomingEvent, get_upcoming_announcements
from ...stream.times import HOUR

_SIMULATED_DAYS = 756
_WARM_UP_DAYS = 252
TRAILING_DAYS = 22
_BOOK_DAYS = 270
_BOOK_MARKETS = {"LARGE": {}, "TECH": {"volatility": 0.23}, "SMALL": {"volatility": 0.22, "loading": 0.8}}
_BOOK_VALUES = {"LARGE": -8e6, "TECH": 10e6, "SMALL": 3e6}


@dataclass(frozen=True)
class HorizonVolatilities:
    """Annualised volatilities for one horizon, at every bar after the engine's first year."""

    forecast: np.ndarray
    truth: np.ndarray
    trailing: np.ndarray

    def compute_median_relative_error(self, estimate: np.ndarray) -> float:
        """Return the median of `|estimate / truth - 1|`."""
        return float(np.median(np.abs(estimate / self.truth - 1)))


@dataclass(frozen=True)
class ForecastDemo:
    """Results of the forecast demo. The boolean masks select from the bars after the warm-up."""

    bar_count: int
    latest_forecast: Forecast
    by_horizon: dict[str, HorizonVolatilities]
    is_close: np.ndarray
    is_before_fomc: np.ndarray
    announcements: list[UpcomingEvent]


@dataclass(frozen=True)
class PortfolioDemo:
    """The last book record, and the sum of its positions' standalone values at risk."""

    record: Book
    undiversified_value_at_risk: float


def run_forecast_demo(seed: int) -> ForecastDemo:
    market = simulate_market(_SIMULATED_DAYS, seed, start="2022-01-03")
    engine = Engine(calendar=market.calendar)
    records = engine.run(market.batch)
    is_close = records.rows["at_close"] == 1
    first_scored_index = np.flatnonzero(is_close)[_WARM_UP_DAYS - 1] + 1
    latest = records[-1:].to_forecasts()[0]
    days_per_year = latest.vol_1d**2 / latest.variance_1d

    def compare_horizon(horizon: str) -> HorizonVolatilities:
        # Intraday horizons exclude the overnight return, so their trailing baseline must too.
        column = "rv_today_total" if horizon.endswith("d") else "rv_today"
        means = np.convolve(records.rows[column][is_close], np.ones(TRAILING_DAYS) / TRAILING_DAYS)
        trailing = np.sqrt(means[np.cumsum(is_close)[first_scored_index:] - 1] * days_per_year)
        return HorizonVolatilities(
            records.rows[f"vol_{horizon}"][first_scored_index:],
            market.expected_vol(horizon)[first_scored_index:],
            trailing,
        )

    scored, outlook = records.rows[first_scored_index:], engine.outlook(latest.symbol)
    is_within_hour = scored["next_announcement_time"] - scored["time"] < HOUR
    return ForecastDemo(
        len(records),
        latest,
        {horizon: compare_horizon(horizon) for horizon in HORIZONS},
        is_close[first_scored_index:],
        is_within_hour & (scored["next_announcement"] == b"fomc"),
        get_upcoming_announcements(latest, outlook) if outlook else [],
    )


def run_portfolio_demo(seed: int) -> PortfolioDemo:
    markets = simulate_markets(_BOOK_DAYS, seed, _BOOK_MARKETS, start="2023-12-01")
    engine, books = Engine(), Books(Position("demo", *item) for item in _BOOK_VALUES.items())
    forecasts = [engine.run(market.batch) for market in markets.values()]
    books.add(forecasts)
    *_, last_batch = books.finish()
    standalone_risks = (
        abs(value) * batch.rows["value_at_risk_99_1d" if value > 0 else "value_at_risk_99_1d_short"][-1]
        for value, batch in zip(_BOOK_VALUES.values(), forecasts, strict=True)
    )
    return PortfolioDemo(last_batch.take_last(1).records()[0], float(sum(standalone_risks)))
