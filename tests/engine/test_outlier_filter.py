"""An outlier raises the published risk immediately, and is then accepted or corrected."""

import numpy as np
import pandas as pd
import pytest
from support.engine_runs import BARS_PER_DAY, PRICE_FIELDS, make_bars, run_to_frame, scale_prices

import volstream
from volstream import Engine
from volstream.stream.schema.event_batch import CLOCK, EventBatch

ROWS = make_bars(60, seed=3, volatility=0.12, jumps=False, announcements=False)
BASELINE = run_to_frame(ROWS)
NOON_INDEX, OPEN_INDEX, CLOSE_INDEX = 40 * BARS_PER_DAY + 30, 40 * BARS_PER_DAY, 41 * BARS_PER_DAY - 1
VAR_COLUMN = "value_at_risk_99_1d"
FORECAST_COLUMNS = ["vol_5m", "vol_1h", "variance_1d", "variance_5d", "variance_22d", VAR_COLUMN]


def assert_matches_baseline(records, start_index, tolerance=0.05):
    np.testing.assert_allclose(
        records[FORECAST_COLUMNS][start_index:], BASELINE[FORECAST_COLUMNS][start_index:], rtol=tolerance
    )


def get_degraded_indices(records):
    return np.flatnonzero(records["status"] == "degraded").tolist()


def make_bad_print_rows(bar_index, fields, factor, widens_range=True):
    rows = ROWS.copy()
    for name in fields:
        rows[name][bar_index] *= factor
    if widens_range:
        rows["high"], rows["low"] = (reducer([rows[name] for name in PRICE_FIELDS], 0) for reducer in (np.max, np.min))
    return rows


@pytest.mark.parametrize("factor", [0.97, 1.1, 0.75, 100, 0.01])
@pytest.mark.parametrize("bar_index", [NOON_INDEX, OPEN_INDEX, CLOSE_INDEX])
@pytest.mark.parametrize(("fields", "widens_range"), [(["price"], True), (["price"], False), (PRICE_FIELDS, True)])
def test_bad_print_is_unconfirmed_for_one_bar_then_corrected(bar_index, fields, widens_range, factor):
    engine = Engine()
    records = run_to_frame(make_bad_print_rows(bar_index, fields, factor, widens_range), engine=engine)
    assert (get_degraded_indices(records), engine.counts["price_refused"]) == ([bar_index], 1)
    assert (records["reason"][bar_index], records["detail"][bar_index][-9:]) == ("level_shift", "_in_doubt")
    assert records[VAR_COLUMN][bar_index] > 1.3 * BASELINE[VAR_COLUMN][bar_index]
    assert records["rv_today"][bar_index + 2] == pytest.approx(BASELINE["rv_today"][bar_index + 2], rel=0.25)
    assert (records["exceptions_99_1d"][bar_index + 1 :] == BASELINE["exceptions_99_1d"][bar_index + 1 :]).all()
    assert_matches_baseline(records, bar_index + 2)


def test_bad_print_in_close_only_bars_is_corrected():
    close_only = ROWS.copy()
    close_only["open"], close_only["high"], close_only["low"], close_only["finished"] = np.nan, np.nan, np.nan, 1
    records, expected = run_to_frame(scale_prices(close_only, NOON_INDEX, 0.97)), run_to_frame(close_only)
    assert get_degraded_indices(records) == [NOON_INDEX]
    np.testing.assert_allclose(records[VAR_COLUMN][NOON_INDEX + 2 :], expected[VAR_COLUMN][NOON_INDEX + 2 :], rtol=0.05)


def test_bad_print_repeated_in_the_next_open_is_corrected_one_bar_later():
    rows = make_bad_print_rows(NOON_INDEX, ["price"], 0.95)
    rows["open"][NOON_INDEX + 1] = rows["low"][NOON_INDEX + 1] = rows["price"][NOON_INDEX]
    records = run_to_frame(rows)
    assert get_degraded_indices(records) == [NOON_INDEX, NOON_INDEX + 1]
    assert_matches_baseline(records, NOON_INDEX + 3, tolerance=0.1)


@pytest.mark.parametrize(
    ("field", "bar_index"), [("open", OPEN_INDEX), ("high", NOON_INDEX), ("low", NOON_INDEX), ("low", OPEN_INDEX)]
)
@pytest.mark.parametrize("size", [1.1, 10])
def test_bad_open_or_wick_is_corrected(field, bar_index, size):
    records = run_to_frame(make_bad_print_rows(bar_index, [field], 1 / size if field == "low" else size))
    assert get_degraded_indices(records) == [bar_index]
    assert_matches_baseline(records, bar_index + 2, tolerance=0.1)


def test_consecutive_bad_bars_and_a_bad_first_price_do_not_affect_forecasts():
    records = run_to_frame(scale_prices(ROWS, slice(NOON_INDEX, NOON_INDEX + 4), 1.08))
    assert get_degraded_indices(records) == list(range(NOON_INDEX, NOON_INDEX + 4))
    assert_matches_baseline(records, NOON_INDEX + 5)
    assert_matches_baseline(run_to_frame(scale_prices(ROWS, 0, 3)), 10 * BARS_PER_DAY)


def test_outlier_stays_unconfirmed_during_a_halt():
    rows = scale_prices(ROWS, NOON_INDEX, 0.9)
    rows["kind"][NOON_INDEX + 1 : NOON_INDEX + 4] = CLOCK
    records = run_to_frame(rows)
    assert set(records["detail"][NOON_INDEX : NOON_INDEX + 4]) == {"move_in_doubt"}
    assert (records[VAR_COLUMN][NOON_INDEX + 1 : NOON_INDEX + 4] == records[VAR_COLUMN][NOON_INDEX]).all()
    assert_matches_baseline(records, NOON_INDEX + BARS_PER_DAY)


def make_crash_rows(bar_index, fall):
    """Return bars that drop by the fraction `fall` at `bar_index`, then have six times the volatility for a day."""
    rows, volatile_bars = ROWS.copy(), slice(bar_index, bar_index + BARS_PER_DAY)
    reference_price = ROWS["open"][bar_index]
    for name in PRICE_FIELDS:
        rows[name][volatile_bars] = reference_price * (ROWS[name][volatile_bars] / reference_price) ** 6
        rows[name][volatile_bars.stop :] *= (ROWS["price"][volatile_bars.stop - 1] / reference_price) ** 5
    return scale_prices(rows, slice(bar_index, None), 1 - fall)


@pytest.mark.parametrize("bar_index", [NOON_INDEX, OPEN_INDEX])
@pytest.mark.parametrize("fall", [0.2, 1 / 3, 0.42, 0.5])
def test_real_crash_is_accepted_even_at_a_split_ratio(bar_index, fall):
    records = run_to_frame(make_crash_rows(bar_index, fall))
    assert get_degraded_indices(records) in ([bar_index], [bar_index, bar_index + 1])
    assert records["rv_today_total"][CLOSE_INDEX] > 0.9 * np.log(1 - fall) ** 2
    assert records["exceptions_99_1d"][CLOSE_INDEX] == BASELINE["exceptions_99_1d"][OPEN_INDEX - 1] + 1
    assert (
        records[VAR_COLUMN][bar_index : CLOSE_INDEX + 1] > 3 * BASELINE[VAR_COLUMN][bar_index : CLOSE_INDEX + 1]
    ).all()
    assert records["price_factor"].iloc[-1] == 1


@pytest.mark.parametrize("bar_index", [NOON_INDEX, OPEN_INDEX])
def test_index_var_is_monotonic_in_the_size_of_a_fall(bar_index):
    falls = (0.03, 0.1, 0.2, 0.25, 0.27, 1 / 3, 0.5, 0.75)
    runs = [
        run_to_frame(scale_prices(ROWS, slice(bar_index, None), 1 - fall), symbol="SPX")[VAR_COLUMN] for fall in falls
    ]
    assert (np.diff([run[[bar_index, bar_index + 10, CLOSE_INDEX]] for run in runs], axis=0) >= 0).all()


def test_limit_down_days_raise_var_above_the_limit():
    rows = ROWS[: OPEN_INDEX + 4 * BARS_PER_DAY].copy()
    for name in PRICE_FIELDS:
        rows[name][OPEN_INDEX:] = ROWS["price"][OPEN_INDEX - 1] * 0.9 ** (
            1 + np.arange(4 * BARS_PER_DAY) // BARS_PER_DAY
        )
    assert (run_to_frame(rows)[VAR_COLUMN][CLOSE_INDEX + BARS_PER_DAY :: BARS_PER_DAY] > 0.1).all()


@pytest.mark.parametrize("switch_probability", [1.0, 0.5])
def test_two_feeds_under_one_symbol_are_flagged_and_filtered(switch_probability):
    mixed_indices = np.arange(NOON_INDEX, NOON_INDEX + 3 * BARS_PER_DAY)
    second_feed = np.cumsum(np.random.default_rng(0).random(len(mixed_indices)) < switch_probability) % 2 == 1
    records = run_to_frame(scale_prices(ROWS, mixed_indices[second_feed], 1.003))
    assert (records["status"][mixed_indices[20:]] == "degraded").all()
    assert records["detail"][mixed_indices[20:]].mode()[0] == "unsteady_prices"
    assert (records["vol_1d"] / BASELINE["vol_1d"])[mixed_indices[-1] :].max() < 1.6
    assert records["status"].iloc[-1] == "ok"


def test_forecast_matches_realized_variance_under_bid_ask_bounce():
    rng, rows = np.random.default_rng(0), make_bars(200, seed=5, ranges=False, jumps=False)
    rows["price"] *= 1 + 0.003 * rng.uniform(-1, 1, len(rows))
    rows["open"], rows["finished"] = np.nan, 1
    records = run_to_frame(rows[rng.random(len(rows)) < 0.25])
    days = records.groupby(records["time"].dt.date).last()[100:]
    assert 0.6 < days["variance_1d"].mean() / days["rv_today_total"].mean() < 1.5


def test_stale_price_is_flagged_and_does_not_bias_forecasts_downward():
    rows, stop_index = ROWS.copy(), NOON_INDEX + 3 * BARS_PER_DAY
    for name in PRICE_FIELDS:
        rows[name][NOON_INDEX:stop_index] = ROWS["price"][NOON_INDEX - 1]
    records = run_to_frame(rows)
    assert set(records["reason"][NOON_INDEX + 3 : stop_index]) == {"stuck_price"}
    assert records["variance_1d"][stop_index - 1] > 0.7 * records["variance_1d"][NOON_INDEX - 1]
    assert_matches_baseline(records, stop_index + 4 * BARS_PER_DAY, tolerance=0.35)


def test_forecasts_recover_after_a_long_constant_price():
    rows = ROWS.copy()
    for name in PRICE_FIELDS:
        rows[name][: 20 * BARS_PER_DAY] = ROWS["price"][20 * BARS_PER_DAY]
    records = run_to_frame(rows)
    assert records["vol_1d"].between(0.01, 1).all()
    np.testing.assert_allclose(
        records[VAR_COLUMN][45 * BARS_PER_DAY :], BASELINE[VAR_COLUMN][45 * BARS_PER_DAY :], rtol=0.3
    )


def test_pending_outlier_survives_a_restore():
    rows, engine, restarted = scale_prices(ROWS, NOON_INDEX, 0.9), Engine(), Engine()
    engine.run(EventBatch("SIM", rows[: NOON_INDEX + 1]))
    restarted.restore(engine.save("SIM"))
    rest = EventBatch("SIM", rows[NOON_INDEX + 1 :])
    assert restarted.run(rest).rows.tobytes() == engine.run(rest).rows.tobytes()


@pytest.mark.parametrize("name", ["sp500", "nifty", "shanghai"])
def test_real_index_shocks_are_accepted_and_few_bars_are_flagged(data_directory, name):
    path = data_directory / f"tapes/{name}.parquet"
    records = volstream.replay(path).merge(pd.read_parquet(path), on="time")
    assert len(records) > 40_000
    assert (records["price"] == records["close"]).all()
    assert records["detail"].notna().mean() < 0.001
    assert records["model_resets"].iloc[-1] == 0
    day = records["time"].dt.date
    squared_returns = np.log(records["close"] / records["close"].groupby(day).shift().fillna(records["open"])) ** 2
    np.testing.assert_allclose(records["rv_today"].groupby(day).last(), squared_returns.groupby(day).sum(), rtol=1e-9)


def test_real_stock_crashes_are_distinguished_from_splits(data_directory):
    records = volstream.replay(data_directory / "tapes/stocks.parquet").set_index(["symbol", "time"])
    factors = records["price_factor"].groupby("symbol").last()
    assert factors[factors != 1].to_dict() == pytest.approx({"AAPL": 1 / 4, "TSLA": 1 / 5})
    for symbol in ("OXY", "HAL"):
        before, after = (records.loc[symbol][:day].iloc[-1] for day in ("2020-03-06", "2020-03-09"))
        assert after["overnight_return"] < -0.25
        assert after[VAR_COLUMN] > 1.5 * before[VAR_COLUMN]
        assert after["exceptions_99_1d"] == before["exceptions_99_1d"] + 1
