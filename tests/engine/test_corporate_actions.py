"""Splits, dividends and rolls change the price level, but not the returns or the forecasts."""

import numpy as np
import pytest
from support.engine_runs import BARS_PER_DAY, make_bars, merge_events, run_to_frame, scale_prices

from volstream import Adjustment, Engine
from volstream.stream.times import from_micros

ROWS = make_bars(60, seed=3, jumps=False)
BASELINE = run_to_frame(ROWS)
OPEN_INDEX, CLOSE_INDEX = 40 * BARS_PER_DAY, 41 * BARS_PER_DAY - 1
LAST_CLOSE = from_micros(int(ROWS["time"][OPEN_INDEX - 1]))
COMPARED_COLUMNS = [
    "variance_5m",
    "variance_1d",
    "variance_22d",
    "value_at_risk_99_1d",
    "rv_today_total",
    "exceptions_99_1d",
]


def make_split_rows(factor):
    return scale_prices(ROWS, slice(OPEN_INDEX, None), factor)


def make_adjustment(factor):
    return Adjustment("SIM", from_micros(int(ROWS["time"][OPEN_INDEX - 100])), LAST_CLOSE, factor)


@pytest.mark.parametrize("factor", [1 / 2, 2 / 5, 1 / 20, 3, 10])
def test_undeclared_split_is_suspected_for_six_bars_then_flagged_until_the_next_close(factor):
    records, inferred_index = run_to_frame(make_split_rows(factor)), OPEN_INDEX + 6
    expected_details = dict.fromkeys(range(OPEN_INDEX, inferred_index), "split_in_doubt")
    expected_details |= dict.fromkeys(range(inferred_index, CLOSE_INDEX + BARS_PER_DAY), "split_inferred")
    assert records["detail"].dropna().to_dict() == expected_details
    assert records["value_at_risk_99_1d"][OPEN_INDEX] > 2 * BASELINE["value_at_risk_99_1d"][OPEN_INDEX]
    np.testing.assert_allclose(
        records[COMPARED_COLUMNS][inferred_index:], BASELINE[COMPARED_COLUMNS][inferred_index:], rtol=1e-4
    )
    np.testing.assert_allclose(
        (records["price"] / records["price_factor"])[inferred_index:], BASELINE["price"][inferred_index:]
    )


@pytest.mark.parametrize(
    ("symbol", "factor"), [("SPX", 1 / 2), *(("SIM", factor) for factor in (4 / 5, 0.73, 2 / 3, 0.58, 1.5))]
)
def test_no_split_is_inferred_in_an_index_or_far_from_a_split_ratio(symbol, factor):
    records = run_to_frame(make_split_rows(factor), symbol=symbol)
    assert (records["price_factor"] == 1).all()
    assert records["rv_today_total"][CLOSE_INDEX] > 0.9 * np.log(factor) ** 2


def test_intraday_unit_change_does_not_affect_forecasts():
    records = run_to_frame(scale_prices(ROWS, slice(OPEN_INDEX + 30, None), 100), symbol="SPX")
    np.testing.assert_allclose(
        records[COMPARED_COLUMNS][CLOSE_INDEX:], BASELINE[COMPARED_COLUMNS][CLOSE_INDEX:], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("factor", "declared_factor"), [(0.25, 0.25), (0.25, 4), (0.99, 0.99), (1.013, 1.013), (7, 7), (1, 0.25)]
)
def test_declared_adjustment_does_not_affect_forecasts_even_if_inverted_or_already_applied(factor, declared_factor):
    records = run_to_frame(merge_events(make_split_rows(factor), make_adjustment(declared_factor)))
    assert (records["status"] == BASELINE["status"]).all()
    np.testing.assert_allclose(records[COMPARED_COLUMNS], BASELINE[COMPARED_COLUMNS], rtol=1e-4)
    assert records["price_factor"][OPEN_INDEX - 1 : OPEN_INDEX + 1].tolist() == pytest.approx([1, factor])


def test_adjustment_is_applied_once_and_a_late_one_is_counted():
    engine = Engine()
    records = run_to_frame(
        merge_events(make_split_rows(0.99), make_adjustment(0.99), make_adjustment(0.99)), engine=engine
    )
    engine.update_many([make_adjustment(0.99), make_adjustment(0.5)])
    assert records["price_factor"].iloc[-1] == 0.99
    assert (engine.counts["duplicate"], engine.counts["late"]) == (2, 1)


def test_adjustment_resolves_a_suspected_split():
    late_adjustment = Adjustment("SIM", from_micros(int(ROWS["time"][OPEN_INDEX + 2])), LAST_CLOSE, 0.6)
    records = run_to_frame(merge_events(make_split_rows(0.6), late_adjustment))
    assert records["detail"].dropna().index.tolist() == [OPEN_INDEX, OPEN_INDEX + 1]
    np.testing.assert_allclose(
        records[COMPARED_COLUMNS][OPEN_INDEX + 2 :], BASELINE[COMPARED_COLUMNS][OPEN_INDEX + 2 :], rtol=1e-4
    )


def run_with_adjustments(price_factor, *fields):
    time = from_micros(int(ROWS["time"][OPEN_INDEX - 100]))
    adjustments = [Adjustment("SIM", time, LAST_CLOSE, **values) for values in fields]
    return run_to_frame(merge_events(make_split_rows(price_factor), *adjustments))


@pytest.mark.parametrize(
    ("factor", "kind", "expected_split_factor", "expected_assumed_factor"),
    [
        (10 / 11, "split", 10 / 11, 1),
        (0.75, "dividend", 1, 1),
        (1.25, "roll", 1, 1),
        (0.25, None, 0.25, 1),
        (0.99, None, 1, 1),
        (0.75, None, 0.75, 0.75),
    ],
)
def test_only_a_split_changes_the_split_factor(factor, kind, expected_split_factor, expected_assumed_factor):
    record = run_with_adjustments(factor, {"factor": factor, "kind": kind}).iloc[CLOSE_INDEX]
    assert record["price_factor"] == pytest.approx(factor)
    assert record["split_factor"] == pytest.approx(expected_split_factor)
    assert record["assumed_split_factor"] == pytest.approx(expected_assumed_factor)
    assert record["previous_close"] == pytest.approx(ROWS["price"][OPEN_INDEX - 1] * factor)
    assert (record["split_time"] == LAST_CLOSE) == (expected_split_factor != 1)


def test_cash_dividend_takes_its_factor_from_the_last_close():
    amount = 0.02 * ROWS["price"][OPEN_INDEX - 1].item()
    records = run_with_adjustments(0.98, {"amount": amount})
    assert records["price_factor"][CLOSE_INDEX] == pytest.approx(0.98)
    assert records["split_factor"][CLOSE_INDEX] == 1
    np.testing.assert_allclose(records[COMPARED_COLUMNS], BASELINE[COMPARED_COLUMNS], rtol=1e-4)


def test_split_that_is_declared_in_two_notations_applies_once():
    records = run_with_adjustments(15, {"factor": 15}, {"factor": 0.0667, "kind": "split"})
    assert records["price_factor"][CLOSE_INDEX] == pytest.approx(15)


def test_confirmed_price_excludes_an_outlier_until_it_is_corrected():
    rows = scale_prices(ROWS, slice(CLOSE_INDEX, CLOSE_INDEX + 1), 0.6)
    records = run_to_frame(rows)
    assert records["confirmed_price"][CLOSE_INDEX] == ROWS["price"][CLOSE_INDEX - 1]
    [revised_index] = np.flatnonzero(records["price_revised"])
    assert revised_index > CLOSE_INDEX
    assert records["previous_close"][revised_index] == pytest.approx(ROWS["price"][CLOSE_INDEX], rel=0.01)
