"""Simulated symbols and books that trade on an accelerated clock, for `demo --watch`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from time import sleep
from typing import Any

import msgspec
import numpy as np

from ...consumers.metrics.engine import EngineMetrics
from ...consumers.metrics.portfolio import PortfolioMetrics
from ...engine import Engine
from ...portfolio import Books
from ...producers.simulator import simulate_markets
from ...stream.calendar.calendars import get_calendar
from ...stream.schema.book import Position
from ...stream.schema.book_batch import BookBatch
from ...stream.schema.event_batch import CLOCK, TICK, EventBatch
from ...stream.schema.forecast_batch import ForecastBatch
from ...stream.settings import EngineSettings
from ...stream.times import BAR, DAY, HOUR, SECOND, from_micros, to_micros

_START_DATE, _SIMULATED_DAYS = "2024-01-02", 520
# The session starts after a year of history, shortly before an FOMC decision.
_SESSION_START_TIME = to_micros(datetime(2025, 1, 29, 18, 10, tzinfo=UTC))
# The daily halt and feed outage, as times of day in UTC.
_OUTAGE_START, _OUTAGE_END = 17.5 * HOUR, 19.25 * HOUR
_GAP_PRICE_FACTOR = 0.91
_MAX_BOOK_BARS = 100

_MARKETS: dict[str, dict[str, Any]] = {
    "SIM-LARGE": {"volatility": 0.16, "price": 4800, "indexes": True},
    "SIM-TECH": {"volatility": 0.23, "price": 16500, "indexes": True},
    "SIM-SMALL": {"volatility": 0.22, "price": 2000},
    "SIM-VALUE": {"volatility": 0.14, "price": 1600},
    "SIM-BANKS": {"volatility": 0.27, "price": 95, "earnings": True},
    "SIM-ENERGY": {"volatility": 0.29, "price": 640, "earnings": True, "loading": 0.6},
    "SIM-CHIPS": {"volatility": 0.35, "price": 410, "earnings": True},
    "SIM-HEALTH": {"volatility": 0.2, "price": 155, "earnings": True, "loading": 0.7},
    "SIM-METALS": {"volatility": 0.31, "price": 125, "implied": False, "loading": 0.3},
    "SIM-GAP": {"volatility": 0.18, "price": 880, "implied": False},
    "SIM-HALTS": {"volatility": 0.26, "price": 730},
    "SIM-OUTAGE": {"volatility": 0.2, "price": 1240},
    "SIM-LONDON": {"volatility": 0.14, "price": 7700, "calendar": "XLON"},
}
# Each book's initial limit utilization, and its positions in millions.
_BOOKS = {
    "Long equity": (0.62, {"SIM-LARGE": 20, "SIM-TECH": 8, "SIM-SMALL": 5, "SIM-VALUE": 6, "SIM-HEALTH": 4}),
    "Tech against market": (1.08, {"SIM-TECH": 12, "SIM-CHIPS": 6, "SIM-LARGE": -15}),
    "Cyclicals": (0.8, {"SIM-BANKS": 4, "SIM-ENERGY": 5, "SIM-METALS": 3, "SIM-HALTS": 2, "SIM-VALUE": -4}),
}


@dataclass
class _SimulatedFeed:
    """One symbol's events, with the time in microseconds at which each arrives."""

    events: EventBatch
    arrival_times: np.ndarray
    sent_count: int = 0

    def take_until(self, time: int) -> EventBatch:
        start_index, self.sent_count = self.sent_count, int(np.searchsorted(self.arrival_times, time, side="right"))
        return self.events[start_index : self.sent_count]


class DemoSession:
    """A simulated market in which one symbol gaps down, one halts daily, one loses its feed, and one closes early."""

    def __init__(self, seed: int) -> None:
        markets = simulate_markets(_SIMULATED_DAYS, seed, _MARKETS, start=_START_DATE)
        self.engine = Engine(EngineSettings(calendars={name: market.calendar for name, market in markets.items()}))
        self.metrics = EngineMetrics(self.engine)
        self._book_metrics = PortfolioMetrics(self.metrics)
        self._feeds = [_build_feed(market.batch) for market in markets.values()]
        self._books = Books()
        self._positions = [
            Position(book, symbol, millions * 1e6)
            for book, (_, positions) in _BOOKS.items()
            for symbol, millions in positions.items()
        ]
        self._books.define(self._positions)
        calendar = get_calendar("XNYS")
        first_session = np.searchsorted(calendar.sessions["close"], _SESSION_START_TIME)
        times = calendar.build_bar_grid(slice(first_session, first_session + _SIMULATED_DAYS))
        last_arrival = min(feed.arrival_times[-1] for feed in self._feeds)
        self._time, *self._times = times[
            np.searchsorted(times, _SESSION_START_TIME) - 1 : np.searchsorted(times, last_arrival)
        ].tolist()

    def get_time(self) -> datetime:
        return from_micros(self._time)

    def run(
        self, publish: Callable[[list[ForecastBatch], list[BookBatch]], None], speed: float | None = None
    ) -> Iterator[datetime]:
        """Publish the history, then one bar at a time at `speed` times real time. Yield each bar's end."""

        def publish_and_count(forecasts: list[ForecastBatch], books: list[BookBatch]) -> None:
            publish(forecasts, books)
            self.metrics.record_published(forecasts)
            self._book_metrics.record_published(books)

        forecasts, books = self._run_until(self._time)
        self._set_limits(books)
        publish_and_count(forecasts, books)
        for index, time in enumerate(self._times):
            forecasts, books = self._run_until(time)
            self._time = time
            publish_and_count(forecasts, books)
            yield self.get_time()
            if speed and index:
                sleep(BAR / SECOND / speed)

    def _run_until(self, time: int) -> tuple[list[ForecastBatch], list[BookBatch]]:
        forecasts = [self.engine.run(feed.take_until(time)) for feed in self._feeds]
        self._books.add(forecasts)
        return forecasts, [batch.take_last(_MAX_BOOK_BARS) for batch in self._books.publish()]

    def _set_limits(self, books: list[BookBatch]) -> None:
        """Derive the limits from the initial VaR, so that one book breaches its limit with any seed."""
        risks = {book.book: book.value_at_risk_99_1d for batch in books for book in batch.take_last(1).records()}
        limits = {name: float(f"{risk / _BOOKS[name][0]:.2g}") for name, risk in risks.items()}
        self._books.define(
            [msgspec.structs.replace(position, limit=limits[position.book]) for position in self._positions]
        )


def _build_feed(events: EventBatch) -> _SimulatedFeed:
    """Build a symbol's feed, injecting its halt, price gap or outage into `events`."""
    rows = events.rows
    times, is_tick = rows["time"], rows["kind"] == TICK
    time_of_day = times % DAY
    is_after_warm_up = times - time_of_day >= _SESSION_START_TIME // DAY * DAY
    is_in_outage = is_after_warm_up & is_tick & (time_of_day > _OUTAGE_START) & (time_of_day < _OUTAGE_END)
    if events.symbol == "SIM-HALTS":
        rows["kind"][is_in_outage] = CLOCK
    if events.symbol == "SIM-GAP":
        for name in ("open", "high", "low", "price"):
            rows[name][is_after_warm_up & is_tick] *= _GAP_PRICE_FACTOR
    is_delayed = is_in_outage & (events.symbol == "SIM-OUTAGE")
    return _SimulatedFeed(events, np.where(is_delayed, times - time_of_day + int(_OUTAGE_END), times))
