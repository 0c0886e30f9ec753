"""Simulates a market's bars together with their true variance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np

from ...stream.calendar.calendars import get_calendar
from ...stream.errors import SettingsError
from ...stream.schema.event_batch import TICK, EventBatch, EventRow
from ...stream.times import DAY
from .options import simulate_index_levels, simulate_snapshots
from .variance import (
    EARNINGS_VARIANCE_DAYS,
    MAX_HORIZON_DAYS,
    Correlation,
    MarketFactor,
    VarianceOracle,
    VariancePath,
    build_step_schedule,
    compute_built_in_event_weights,
    compute_event_weights,
    simulate_earnings_events,
)

if TYPE_CHECKING:
    import pandas as pd

_HORIZON_BARS = {"5m": 1, "1h": 12}
_HORIZON_DAYS = {"1d": 1, "5d": 5, "22d": 22, "63d": 63}
_DEFAULT_START, _MAX_MARKET_CLOSURE = "2010-01-04", 60 * DAY

_JUMPS_PER_DAY = 0.12
# Jump size is a minimum plus an exponential excess, in standard deviations of one day's intraday return.
_MIN_JUMP_SIZE, _MEAN_JUMP_EXCESS = 0.4, 0.3
_MEAN_SQUARED_JUMP = (_MIN_JUMP_SIZE + _MEAN_JUMP_EXCESS) ** 2 + _MEAN_JUMP_EXCESS**2
_DOWN_JUMP_PROBABILITY = 0.55
_SUBSTEPS_PER_BAR = 4


@dataclass(frozen=True, eq=False)
class SimulatedMarket:
    """One simulated symbol's events and ground truth. Every array has one entry per bar.

    Attributes
    ----------
    batch
        Bars, options data and earnings dates, in the order in which they became known.
    time
        Each bar's end, in microseconds.
    variance
        The true variance of each bar's log return, including announcements but not jumps or the overnight return.
    jump
        Whether the bar contains a jump.
    loading
        The factor loading. Excluding jumps, the correlation of two symbols' returns is the product of their loadings.
    """

    batch: EventBatch
    calendar: str
    time: np.ndarray
    variance: np.ndarray
    jump: np.ndarray
    loading: np.ndarray
    _oracle: VarianceOracle = field(repr=False)

    def expected_variance(self, horizon: str) -> np.ndarray:
        """Return the true conditional expectation of `variance_<horizon>` at each bar's end, for "5m" to "63d"."""
        bars = np.arange(len(self.time))
        if horizon in _HORIZON_BARS:
            return self._oracle.forecast_bars(bars, _HORIZON_BARS[horizon])
        return self._oracle.forecast_days(bars, _HORIZON_DAYS[horizon])

    def expected_vol(self, horizon: str) -> np.ndarray:
        """Return `expected_variance(horizon)` as an annualised volatility, comparable to `vol_<horizon>`."""
        schedule = self._oracle.schedule
        days = _HORIZON_DAYS.get(horizon) or _HORIZON_BARS[horizon] / schedule.bars_per_day
        return np.sqrt(self.expected_variance(horizon) * schedule.days_per_year / days)

    def tape(self) -> pd.DataFrame:
        """Return the bars, labelled by end time, with the columns symbol, time, open, high, low and close."""
        import pandas as pd

        bars = self.batch.rows[self.batch.rows["kind"] == TICK]
        return pd.DataFrame(
            {
                "symbol": self.batch.symbol,
                "time": pd.to_datetime(bars["time"], unit="us", utc=True),
                **{name: bars[name] for name in ("open", "high", "low")},
                "close": bars["price"],
            }
        )


def simulate_market(
    days: int,
    seed: int | Sequence[int] = 0,
    symbol: str = "SIM",
    calendar: str = "XNYS",
    *,
    start: str | date = _DEFAULT_START,
    volatility: float = 0.16,
    price: float = 1000.0,
    jumps: bool = True,
    ranges: bool = True,
    implied: bool = True,
    fresh_implied: bool = False,
    indexes: bool = False,
    announcements: bool = True,
    earnings: bool = False,
    factor: MarketFactor | None = None,
    loading: float = 1.0,
) -> SimulatedMarket:
    """Simulate `days` sessions of 5-minute bars, starting with the first session on or after `start`.

    Volatility has a fast, a medium and a slow factor, a leverage effect and intraday seasonality. A longer run with
    the same `seed` begins with the same prices, and `ranges`, `implied`, `fresh_implied` and `indexes` do not affect
    prices.

    Parameters
    ----------
    volatility
        The long-run annualised volatility, including overnight returns, jumps and announcements.
    jumps
        Whether prices jump, about once in eight days.
    ranges
        Whether bars have a high and a low. They always have an open.
    implied
        Emit one options snapshot per day, timed like ORATS history: measured 15 minutes before the close, and known
        at the next open. It is the true expected volatility with a premium and noise.
    fresh_implied
        Also emit intraday snapshots every 15 minutes, each known 30 seconds after it is measured.
    indexes
        Emit a volatility index level for each tenor with every bar.
    announcements
        Whether the US announcements of the built-in schedule add variance.
    earnings
        Whether one overnight return per quarter has six days of extra variance, announced five weeks ahead.
    factor, loading
        The common market factor, and the loading of this symbol on it, from -1 to 1; see `simulate_markets`.
    """
    if days < 1:
        raise SettingsError(f"a simulation needs at least 1 day, not {days}")
    schedule = build_step_schedule(get_calendar(calendar), str(start), days + MAX_HORIZON_DAYS + 1)
    step_count = schedule.gap_steps[days]
    bar_count = step_count - days
    bar_steps, times = schedule.bar_steps[:bar_count], schedule.bar_end_times[:bar_count].copy()
    rngs = np.random.default_rng(seed).spawn(7)
    return_rng, variance_rng, jump_rng, range_rng, implied_rng, index_rng, earnings_rng = rngs

    shocks, loadings = return_rng.standard_normal(step_count), np.zeros(step_count)
    if factor:
        shocks, loadings = _mix_factor_shocks(shocks, schedule.step_boundaries[: step_count + 1], factor, loading)
    earnings_rows = simulate_earnings_events(schedule, earnings_rng)[: None if earnings else 0]
    step_weights = schedule.step_weights + compute_event_weights(schedule, earnings_rows["at"], EARNINGS_VARIANCE_DAYS)
    if announcements:
        step_weights += compute_built_in_event_weights(schedule)
    jump_probability = _JUMPS_PER_DAY / schedule.bars_per_day if jumps else 0.0
    weights_with_jumps = step_weights.copy()
    weights_with_jumps[schedule.bar_steps] += jump_probability * _MEAN_SQUARED_JUMP
    path = VariancePath(shocks, schedule.bars_per_day + 1, variance_rng)
    oracle = VarianceOracle(schedule, path, weights_with_jumps, volatility)
    day_variance = oracle.variance_scale * path.variance_multipliers
    variance = day_variance * step_weights[:step_count]
    jump_sizes = _simulate_jump_sizes(bar_count, jump_probability, jump_rng) * np.sqrt(day_variance[bar_steps])
    returns = shocks * np.sqrt(variance)
    returns[bar_steps] += jump_sizes
    prices = price * np.exp(np.cumsum(returns))

    rows = np.zeros(bar_count, EventRow.dtype)
    rows["kind"], rows["time"], rows["finished"] = TICK, times, 1
    rows["open"], rows["price"] = prices[bar_steps - 1], prices[bar_steps]
    rows["high"] = rows["low"] = np.nan
    if ranges:
        _simulate_ranges(rows, returns[bar_steps], variance[bar_steps], range_rng)
    inputs = [earnings_rows[earnings_rows["time"] <= times[-1]]]
    if implied:
        inputs.append(simulate_snapshots(oracle, rows["price"], returns, fresh_implied, implied_rng))
    if indexes:
        inputs.append(simulate_index_levels(oracle, bar_count, index_rng))
    for input_rows in filter(len, inputs):
        rows = np.insert(rows, np.searchsorted(rows["time"], input_rows["time"]), input_rows)
    return SimulatedMarket(
        EventBatch(symbol, rows), calendar, times, variance[bar_steps], jump_sizes != 0, loadings[bar_steps], oracle
    )


def simulate_markets(
    days: int,
    seed: int,
    markets: Mapping[str, Mapping[str, Any]],
    *,
    start: str | date = _DEFAULT_START,
    correlation: Correlation = None,
) -> dict[str, SimulatedMarket]:
    """Simulate correlated symbols, and return them by name. `markets` maps each to its `simulate_market` keywords.

    `correlation` applies to two symbols with a `loading` of 1. It is a number from 0 to 1, or a function of an array
    of times in microseconds. By default it varies randomly between 0.2 and 0.9 over months.

    >>> markets = simulate_markets(5, 0, {"SPX": {}, "AAPL": {"loading": 0.8}}, correlation=0.5)
    >>> round(float(markets["SPX"].loading[0] * markets["AAPL"].loading[0]), 2)
    0.4
    """
    origin = int(np.datetime64(str(start), "D").astype(int)) * DAY - _MAX_MARKET_CLOSURE
    factor = MarketFactor(seed, origin, correlation)
    return {
        symbol: simulate_market(days, [seed, index + 1], symbol, start=start, factor=factor, **options)
        for index, (symbol, options) in enumerate(markets.items())
    }


def _mix_factor_shocks(
    idiosyncratic_shocks: np.ndarray, step_boundaries: np.ndarray, factor: MarketFactor, loading: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's standardised shock, and its correlation with the shock of `factor`."""
    variance_shares = factor.compute_variance_share(step_boundaries[1:])
    if not (abs(loading) <= 1 and ((variance_shares >= 0) & (variance_shares <= 1)).all()):
        raise SettingsError("a loading must be from -1 to 1, and a correlation from 0 to 1")
    loadings = loading * np.sqrt(variance_shares) * (np.diff(step_boundaries) > 0)
    return loadings * factor.simulate_shocks(step_boundaries) + np.sqrt(
        1 - loadings**2
    ) * idiosyncratic_shocks, loadings


def _simulate_jump_sizes(bar_count: int, probability: float, rng: np.random.Generator) -> np.ndarray:
    occurrence_draws, direction_draws, size_draws = rng.random((bar_count, 3)).T
    sign = np.where(direction_draws < _DOWN_JUMP_PROBABILITY, -1, 1)
    return (occurrence_draws < probability) * sign * (_MIN_JUMP_SIZE - _MEAN_JUMP_EXCESS * np.log1p(-size_draws))


def _simulate_ranges(rows: np.ndarray, returns: np.ndarray, variance: np.ndarray, rng: np.random.Generator) -> None:
    """Set the high and low of `rows` by sampling the extremes of one Brownian bridge per substep."""
    increment_rng, extreme_rng = rng.spawn(2)
    substep_variance = variance / _SUBSTEPS_PER_BAR
    increments = increment_rng.standard_normal((len(rows), _SUBSTEPS_PER_BAR)).T * np.sqrt(substep_variance)
    increments += (returns - increments.sum(axis=0)) / _SUBSTEPS_PER_BAR
    midpoints = np.cumsum(increments, axis=0) - increments / 2
    draws = extreme_rng.standard_exponential((len(rows), _SUBSTEPS_PER_BAR, 2)).T
    high_offsets, low_offsets = np.sqrt(increments**2 + 2 * substep_variance * draws) / 2
    opens, closes = rows["open"], rows["price"]
    rows["high"] = np.maximum(opens * np.exp((midpoints + high_offsets).max(axis=0)), np.maximum(opens, closes))
    rows["low"] = np.minimum(opens * np.exp((midpoints - low_offsets).min(axis=0)), np.minimum(opens, closes))
