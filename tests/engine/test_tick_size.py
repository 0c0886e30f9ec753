"""A coarse tick does not bias the forecasts or degrade the records, and real feed faults are still detected."""

import numpy as np
import pytest
from support.engine_runs import BARS_PER_DAY, PRICE_FIELDS, make_bars, run_to_frame

ROWS = make_bars(250, seed=1, volatility=0.16)
WARM_UP_BARS = 30 * BARS_PER_DAY
SHARE, T_BILL_FUND = (3, 0.25), (100, 0.003)


def rescale_rows(price, volatility):
    rows = ROWS.copy()
    for name in PRICE_FIELDS:
        rows[name] = price * (ROWS[name] / ROWS["open"][0]) ** (volatility / 0.16)
    return rows


def round_to_cents(rows, factor=1.0):
    rows = rows.copy()
    for name in PRICE_FIELDS:
        rows[name] = rows[name].round(2) * factor
    return rows


@pytest.mark.parametrize("factor", [1.0, 0.98317], ids=["unadjusted", "adjusted"])
@pytest.mark.parametrize("market", [SHARE, (8, 0.25), T_BILL_FUND])
def test_forecasts_match_those_of_unrounded_prices(market, factor):
    rows = rescale_rows(*market)
    expected, actual = (run_to_frame(events)[WARM_UP_BARS:] for events in (rows, round_to_cents(rows, factor)))
    assert (actual["status"] == "ok").mean() > 0.995
    for column in ("vol_5m", "vol_1h", "vol_1d", "vol_22d"):
        assert (actual[column] / expected[column]).median() == pytest.approx(1, abs=0.12), column
    assert actual["exception_days"].iloc[-1] > 240


@pytest.mark.parametrize("volatility", [0.001, 0.003])
def test_var_is_calibrated_when_a_day_moves_by_a_few_ticks(volatility):
    closes = run_to_frame(round_to_cents(rescale_rows(100, volatility)))[WARM_UP_BARS:].query("at_close")
    assert (-closes["price"].pct_change() > closes["value_at_risk_99_1d"].shift()).mean() < 0.03


@pytest.mark.parametrize("start_index", [0, WARM_UP_BARS])
@pytest.mark.parametrize("switch_probability", [1.0, 0.5])
@pytest.mark.parametrize(("market", "distance"), [(SHARE, 0.05), (T_BILL_FUND, 0.3)])
def test_two_feeds_with_a_coarse_tick_are_flagged(market, distance, switch_probability, start_index):
    rows = round_to_cents(rescale_rows(*market))[: start_index + 20 * BARS_PER_DAY]
    is_second_feed = np.cumsum(np.random.default_rng(0).random(len(rows) - start_index) < switch_probability) % 2
    for name in PRICE_FIELDS:
        rows[name][start_index:] += distance * is_second_feed
    records = run_to_frame(rows)
    assert np.isfinite(records["value_at_risk_99_1d"]).all()
    statuses = records["status"][start_index:][is_second_feed == 1]
    assert (statuses[BARS_PER_DAY:] == "degraded").mean() > 0.95


def test_stale_price_with_a_coarse_tick_is_flagged():
    rows = round_to_cents(rescale_rows(*SHARE))[: WARM_UP_BARS + 2 * BARS_PER_DAY]
    for name in PRICE_FIELDS:
        rows[name][WARM_UP_BARS:] = rows["price"][WARM_UP_BARS - 1]
    assert run_to_frame(rows)["reason"].iloc[-1] == "stuck_price"
