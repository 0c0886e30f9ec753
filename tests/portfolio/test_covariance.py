"""The covariance model on simulated markets with a known covariance: many symbols, stale prints, regions, earnings."""

from functools import cache

import numpy as np
import pytest
from support.book_runs import BARS_PER_DAY, copy_with_fields, flatten_records, simulate_three_stocks, to_correlation

from volstream import Engine, EngineSettings
from volstream.portfolio import Books
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.book import Position
from volstream.stream.schema.event_batch import EventBatch

DAY_COUNT, GAP_SHARE = 60, 0.2


@cache
def simulate_ticks(calendar):
    days = DAY_COUNT + 5 * (calendar == "FX")
    return simulate_market(days, calendar=calendar, implied=False, announcements=False, jumps=False).batch.rows


def run_engine(symbol, ticks, log_opens, log_prices, calendar="XNYS"):
    rows = ticks.copy()
    rows["open"], rows["price"] = 100 * np.exp(log_opens), 100 * np.exp(log_prices)
    rows["high"] = rows["low"] = np.nan
    return Engine(EngineSettings(calendars={symbol: calendar})).run(EventBatch(symbol, rows))


def simulate_forecasts(loadings, residual_deviations, stale_probabilities=0.0, day_count=DAY_COUNT):
    """Return the forecasts of a factor market by symbol, and its true daily covariance."""
    random = np.random.default_rng(0)
    scales = np.tile(np.sqrt(np.r_[GAP_SHARE, np.full(BARS_PER_DAY, (1 - GAP_SHARE) / BARS_PER_DAY)]), day_count)
    factors, forecasts = random.normal(size=(loadings.shape[1], len(scales))), {}
    ticks = simulate_ticks("XNYS")[: day_count * BARS_PER_DAY]
    for index, probability in enumerate(np.broadcast_to(stale_probabilities, len(loadings))):
        returns = loadings[index] @ factors + residual_deviations[index] * random.normal(size=len(scales))
        last_trades = np.maximum.accumulate(np.arange(len(scales)) * (random.random(len(scales)) >= probability))
        path = np.cumsum(returns * scales)[last_trades].reshape(day_count, -1)
        forecasts[f"S{index:03}"] = run_engine(f"S{index:03}", ticks, path[:, :-1].ravel(), path[:, 1:].ravel())
    return forecasts, loadings @ loadings.T + np.diag(residual_deviations**2)


def load_books(forecasts):
    books = Books()
    books.add(forecasts.values())
    assert not list(books.publish())
    return books


def compute_last_records(forecasts, **values_by_book):
    books = load_books(forecasts)
    books.define(
        Position(book, symbol, float(value)) for book, values in values_by_book.items() for symbol, value in values
    )
    return {record.book: record for record in flatten_records(books.finish())}


@cache
def simulate_five_factor_market():
    """Return 500 symbols, of which the first two are a close hedge."""
    random = np.random.default_rng(1)
    loadings = 0.01 * np.c_[random.normal(1, 0.3, 500), random.normal(0, 0.35, (500, 4)), np.zeros(500)]
    residual_deviations = random.uniform(0.008, 0.02, 500)
    loadings[0, -1], residual_deviations[:2] = 0.012, 0.001
    loadings[1] = loadings[0]
    forecasts, truth = simulate_forecasts(loadings, residual_deviations, day_count=25)
    return load_books(forecasts), list(forecasts), truth


@pytest.mark.parametrize("symbol_count", [40, 150, 500])
def test_minimum_variance_weights_have_their_predicted_risk(symbol_count):
    books, symbols, truth = simulate_five_factor_market()
    covariance = books.covariance(symbols[:symbol_count])
    weights = np.linalg.solve(covariance, np.ones(symbol_count))
    ratio = np.sqrt(weights @ truth[:symbol_count, :symbol_count] @ weights / (weights @ covariance @ weights))
    assert 0.8 < ratio < 1.2
    assert np.linalg.eigvalsh(covariance)[0] > 0


def test_shrinkage_keeps_variances_and_a_close_hedge():
    books, symbols, _ = simulate_five_factor_market()
    shrunk, sample = books.covariance(symbols), books.covariance(symbols, shrink=False)
    np.testing.assert_allclose(np.diag(shrunk), np.diag(sample))
    assert 1 - to_correlation(shrunk)[0, 1] == pytest.approx(1 - to_correlation(sample)[0, 1], rel=0.05)
    assert shrunk.sum() == pytest.approx(sample.sum(), rel=0.05)


@cache
def simulate_stale_market():
    """Return 35 symbols whose prints are 70% stale, followed by 35 liquid ones."""
    return simulate_forecasts(np.full((70, 1), 0.01), np.full(70, 0.012), np.repeat([0.7, 0.0], 35))


@pytest.mark.parametrize(
    ("stale_values", "liquid_values"), [([1] * 30, []), ([1] * 35, [1] * 35), ([1] * 15, [-1] * 15)]
)
def test_stale_prints_do_not_bias_book_variance(stale_values, liquid_values):
    forecasts, truth = simulate_stale_market()
    values = np.zeros(70)
    values[: len(stale_values)], values[35 : 35 + len(liquid_values)] = stale_values, liquid_values
    record = compute_last_records(forecasts, x=[item for item in zip(forecasts, values, strict=True) if item[1]])["x"]
    risks = values * np.sqrt([batch.rows["variance_1d"][-1] for batch in forecasts.values()])
    expected = np.sqrt(risks @ to_correlation(truth) @ risks)
    assert np.sqrt(record.variance_1d) == pytest.approx(expected, rel=0.15)
    covariance = load_books(forecasts).covariance(list(forecasts))
    assert np.sqrt(values @ covariance @ values) == pytest.approx(expected, rel=0.15)


def test_dense_and_sparse_books_agree_with_stale_prints_and_earnings():
    shares = {"earnings_share_1d": 0.5, "announcement_share_1d": 0.5, "earnings_share_10d": 0.2}
    forecasts = dict(simulate_stale_market()[0])
    forecasts["S001"] = copy_with_fields(forecasts["S001"], -1, **shares)
    positions = list(zip(forecasts, np.r_[np.linspace(-1e6, 1e6, 64), np.ones(6)], strict=True))
    records = compute_last_records(forecasts, sparse=positions[:64], dense=positions)
    for name in ("variance_to_close", "variance_1d", "variance_10d", "value_at_risk_99_1d"):
        assert getattr(records["dense"], name) == pytest.approx(getattr(records["sparse"], name), rel=1e-4)


@cache
def simulate_two_region_market():
    """Return EURUSD, a fund that tracks it in New York's hours, and ten unrelated shares."""
    currency_ticks, share_ticks = simulate_ticks("FX"), simulate_ticks("XNYS")
    currency_ticks = currency_ticks[currency_ticks["time"] <= share_ticks["time"][-1]]
    path = np.cumsum(np.random.default_rng(2).normal(0, 3e-4, len(currency_ticks) + 1))
    indices = np.searchsorted(currency_ticks["time"], share_ticks["time"])
    return {
        "EURUSD": run_engine("EURUSD", currency_ticks, path[:-1], path[1:], "FX"),
        "FUND": run_engine("FUND", share_ticks, path[indices], path[indices + 1]),
    } | simulate_forecasts(np.full((10, 1), 0.01), np.full(10, 0.012))[0]


def test_negligible_positions_do_not_change_a_hedge_between_regions():
    forecasts, hedge = simulate_two_region_market(), [("EURUSD", 1e6), ("FUND", -1e6)]
    padding = [(symbol, 1) for symbol in list(forecasts)[2:]]
    records = compute_last_records(forecasts, leg=hedge[:1], hedge=hedge, padded=hedge + padding)
    assert records["padded"].value_at_risk_99_1d == pytest.approx(records["hedge"].value_at_risk_99_1d, rel=1e-3)
    assert records["hedge"].variance_1d < 0.2 * records["leg"].variance_1d
    covariance = load_books(forecasts).covariance(list(forecasts))[:2, :2]
    assert 1e12 * (np.trace(covariance) - 2 * covariance[0, 1]) == pytest.approx(records["hedge"].variance_1d, rel=0.05)


def test_contributions_between_regions_are_derivatives_of_the_variance():
    values = {"EURUSD": 1e6, "FUND": -4e5, "S000": 3e5, "S001": -1e5}
    bumped = {symbol: (values | {symbol: value * 1.0001}).items() for symbol, value in values.items()}
    records = compute_last_records(simulate_two_region_market(), base=values.items(), **bumped)
    base = records["base"]
    for symbol in values:
        expected = (records[symbol].variance_1d / base.variance_1d - 1) / 2e-4
        assert base.contributions[symbol] / base.value_at_risk_99_1d == pytest.approx(expected, abs=2e-3)


def test_only_share_classes_have_correlated_earnings():
    stocks, shares = simulate_three_stocks(), {"announcement_share_1d": 0.8, "earnings_share_1d": 0.8}
    forecasts = {
        symbol: copy_with_fields(stocks[source], -1, symbol=symbol, variance_1d=1e-3, **shares)
        for symbol, source in (("A", "A"), ("A.B", "A"), ("B", "B"))
    }
    records = compute_last_records(forecasts, classes=[("A", 1), ("A.B", 1)], unrelated=[("A", 1), ("B", 1)])
    assert records["classes"].variance_1d == pytest.approx(4e-3, rel=0.01)
    assert records["unrelated"].variance_1d < 2.4e-3
    covariance = load_books(forecasts).covariance(["A", "A.B"])
    assert covariance.sum() == pytest.approx(records["classes"].variance_1d)
