"""Statistical properties and event timing of the market simulator."""

import numpy as np
import pandas as pd
import pytest

from volstream.producers.simulator import simulate_market, simulate_markets
from volstream.stream.calendar.announcements import load_built_in_schedule
from volstream.stream.calendar.calendars import get_calendar
from volstream.stream.errors import SettingsError
from volstream.stream.schema.event_batch import ANNOUNCEMENT, IMPLIED, INDEX, TICK, EventBatch
from volstream.stream.schema.events import validate_event


@pytest.fixture(scope="module")
def market():
    return simulate_market(4000, seed=1)


def compute_daily_realized_variance(market):
    tape = market.tape()
    squares = np.log(tape.close / tape.open) ** 2 + (np.log(tape.open / tape.close.shift()) ** 2).fillna(0)
    return squares.groupby(tape.time.dt.date).sum()


def select_rows(market, kind):
    return market.batch.rows[market.batch.rows["kind"] == kind]


@pytest.mark.parametrize("calendar", ["XNYS", "XSHG", "24/7", "FX"])
def test_events_are_valid_ordered_and_on_bar_grid(calendar):
    market = simulate_market(12, calendar=calendar, start="2023-11-20", fresh_implied=True, indexes=True, earnings=True)
    sessions = get_calendar(calendar).sessions
    first_session = np.searchsorted(sessions["date"], np.datetime64("2023-11-20").astype(int))
    assert np.array_equal(market.time, get_calendar(calendar).build_bar_grid(slice(first_session, first_session + 12)))
    assert (np.diff(market.batch.rows["time"]) >= 0).all()
    assert [validate_event(event) for event in market.batch.to_events()] == market.batch.to_events()
    keys = EventBatch.from_events("SIM", market.batch.to_events()).rows["key"]
    assert np.array_equal(keys, market.batch.rows["key"])
    tape = market.tape()
    assert (tape.high >= tape[["open", "close"]].max(axis=1)).all()
    assert (tape.low <= tape[["open", "close"]].min(axis=1)).all()


def test_prices_are_independent_of_run_length_and_side_inputs():
    prices = simulate_market(30, 5).tape()
    for options in ({"ranges": False}, {"implied": False}, {"fresh_implied": True}, {"indexes": True}):
        assert simulate_market(30, 5, **options).tape().close.equals(prices.close)
    pd.testing.assert_frame_equal(simulate_market(200, 5).tape().head(len(prices)), prices)
    assert not simulate_market(30, 6).tape().close.equals(prices.close)


def test_jumps_ranges_and_implied_can_be_disabled():
    market = simulate_market(100, jumps=False, ranges=False, implied=False)
    assert not market.jump.any()
    assert (market.batch.rows["kind"] == TICK).all()
    assert market.tape().high.isna().all()


def test_returns_and_ranges_match_true_variance(market):
    jump_free_bars, variance = market.tape()[~market.jump], market.variance[~market.jump]
    assert np.mean(np.log(jump_free_bars.close / jump_free_bars.open) ** 2 / variance) == pytest.approx(1, abs=0.01)
    parkinson = np.log(jump_free_bars.high / jump_free_bars.low) ** 2 / (4 * np.log(2))
    assert np.mean(parkinson / variance) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("horizon", "bars"), [("5m", 1), ("1h", 12)])
def test_intraday_expected_variance_is_unbiased(market, horizon, bars):
    tape = market.tape()
    realized = (np.log(tape.close / tape.open) ** 2).rolling(bars).sum().shift(-bars)
    assert (realized / market.expected_variance(horizon)).mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("horizon", "days", "tolerance"), [("1d", 1, 0.03), ("5d", 5, 0.04), ("22d", 22, 0.08)])
def test_multiday_expected_variance_is_unbiased_in_high_and_low_regimes(market, horizon, days, tolerance):
    realized = compute_daily_realized_variance(market).rolling(days).sum().shift(-days)
    expected = pd.Series(market.expected_variance(horizon)).groupby(market.tape().time.dt.date).last()
    by_level = (realized / expected).groupby(expected > expected.median()).mean()
    assert by_level.to_numpy() == pytest.approx(1, abs=tolerance)


def test_returns_show_stylized_facts_of_equity_index(market):
    tape, daily = market.tape(), compute_daily_realized_variance(market)
    returns = np.log(tape.close.groupby(tape.time.dt.date).last()).diff()
    assert np.sqrt(daily.mean() * 252) == pytest.approx(0.16, rel=0.2)
    assert returns.kurt() > 2
    assert returns.corr(np.log(daily).diff(2).shift(-1)) < -0.1
    assert np.log(daily).autocorr(22) > 0.2
    by_time = pd.Series(market.variance).groupby(tape.time.dt.tz_convert("America/New_York").dt.hour).mean()
    assert by_time[9] > by_time[15] > by_time[12]


def test_snapshots_are_measured_before_close_and_known_at_next_open():
    events = simulate_market(3, start="2024-01-04").batch.to_events()
    times = [(f"{event.as_of:%a %H:%M}", f"{event.time:%a %H:%M}") for event in events if hasattr(event, "as_of")]
    assert times == [("Thu 20:45", "Fri 14:30"), ("Fri 20:45", "Mon 14:30")]


def test_intraday_snapshots_add_to_daily_snapshots():
    daily = select_rows(simulate_market(20, 3), IMPLIED)
    all_snapshots = select_rows(simulate_market(20, 3, fresh_implied=True), IMPLIED)
    assert len(all_snapshots) == len(daily) + 20 * 25
    assert all_snapshots[np.isin(all_snapshots["time"], daily["time"])]["iv_30d"] == pytest.approx(daily["iv_30d"])


def test_implied_volatility_is_true_volatility_with_premium_and_noise(market):
    snapshots = select_rows(market, IMPLIED)
    true_vol = market.expected_vol("22d")[np.searchsorted(market.time, snapshots["as_of"])]
    error = np.log(snapshots["iv_30d"] / true_vol)
    assert 0.1 < error.mean() < 0.2
    assert 0.03 < error.std() < 0.1


@pytest.mark.parametrize("arguments", [{"days": 0}, {"days": 10, "start": "2099-12-01"}])
def test_invalid_date_range_is_rejected(arguments):
    with pytest.raises(SettingsError):
        simulate_market(**arguments)


def test_fomc_raises_realized_and_expected_hourly_variance(market):
    schedule, tape = load_built_in_schedule(), market.tape()
    times = schedule["time"][schedule["kind"] == b"fomc"]
    event_indices = np.flatnonzero(np.isin(market.time, times))
    hourly_variance = (np.log(tape.close / tape.open) ** 2).rolling(12).sum().to_numpy()
    assert (
        len(event_indices) > 100 and np.median(hourly_variance[event_indices + 12] / hourly_variance[event_indices]) > 4
    )
    assert np.mean(
        hourly_variance[event_indices + 12] / market.expected_variance("1h")[event_indices]
    ) == pytest.approx(1, abs=0.15)
    no_event_variance = simulate_market(300, announcements=False, implied=False).variance
    covered_indices = event_indices[event_indices < len(no_event_variance)]
    assert np.median(no_event_variance[covered_indices + 1] / no_event_variance[covered_indices]) == pytest.approx(
        1, abs=0.2
    )


def test_earnings_are_announced_ahead_and_raise_overnight_variance():
    share = simulate_market(2000, earnings=True, implied=False, ranges=False)
    earnings_rows, tape = select_rows(share, ANNOUNCEMENT), share.tape()
    assert (earnings_rows["time"] < earnings_rows["at"]).all() and len(earnings_rows) in (32, 33)
    next_open_indices = np.searchsorted(share.time, earnings_rows["at"][:-1])
    gaps, expected = (np.log(tape.open / tape.close.shift()) ** 2).to_numpy(), share.expected_variance("1d")
    assert np.median(gaps[next_open_indices] / gaps[next_open_indices - 78]) > 5
    assert np.median(expected[next_open_indices - 1] / expected[next_open_indices - 79]) > 4


def test_volatility_indexes_track_true_volatility_of_their_tenor():
    market = simulate_market(150, indexes=True)
    levels = select_rows(market, INDEX)
    for tenor, horizon in ((b"1d", "1d"), (b"30d", "22d"), (b"3m", "63d")):
        error = np.log(levels["value"][levels["label"] == tenor] / market.expected_vol(horizon))
        assert 0.15 < error.mean() < 0.35 and error.std() < 0.1


def test_realized_correlation_matches_loadings_across_calendars():
    change_time = pd.Timestamp("2010-03-15", tz="UTC").value // 1000
    options = {"A": {}, "B": {"loading": -0.5}, "C": {"calendar": "XLON"}}
    markets = simulate_markets(
        100, 3, {name: {"jumps": False, **overrides} for name, overrides in options.items()},
        correlation=lambda times: np.where(times < change_time, 0.2, 0.8),
    )  # fmt: skip
    shocks = pd.DataFrame(
        {
            name: pd.Series(
                np.log(market.tape().close / market.tape().open).to_numpy() / market.variance**0.5, market.time
            )
            for name, market in markets.items()
        }
    )
    correlations = shocks.groupby(shocks.index >= change_time).corr()["A"].to_numpy()
    assert correlations == pytest.approx([1, -0.1, 0.2, 1, -0.4, 0.8], abs=0.07)
    assert (markets["A"].loading * markets["B"].loading)[[0, -1]] == pytest.approx([-0.1, -0.4])
    default_correlation = simulate_markets(500, 0, {"A": {"implied": False}})["A"].loading ** 2
    assert 0.2 < default_correlation.min() < default_correlation.max() - 0.2 < 0.7
