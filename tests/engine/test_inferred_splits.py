"""An inferred split is degraded until an adjustment confirms or denies it, and a denial restores the move."""

import numpy as np
import pandas as pd
import pytest
from support.book_runs import replay_books_to_frame
from support.engine_runs import BARS_PER_DAY, PRICE_FIELDS, make_bars, merge_events, run_to_frame, scale_prices

from volstream import Adjustment, Announcement, Engine, Reset, Tick, replay
from volstream.stream.schema.book import Position
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.outcomes import RealizedOutcomes
from volstream.stream.times import BAR, from_micros

ROWS = make_bars(36, seed=3, jumps=False)
GAP_INDEX = 30 * BARS_PER_DAY
CLOSE_INDEX, NEXT_CLOSE_INDEX = GAP_INDEX + BARS_PER_DAY - 1, GAP_INDEX + 2 * BARS_PER_DAY - 1
# On the day of the gap, in the night after it, and on the next day.
DENIAL_INDICES = [GAP_INDEX + 20, CLOSE_INDEX + 1, CLOSE_INDEX + 30]


def get_time(index):
    return from_micros(int(ROWS["time"][index]))


def build_gap(factor, start_index=GAP_INDEX):
    return scale_prices(ROWS, slice(start_index, None), factor)


def build_adjustment(factor, sent_index=GAP_INDEX, gap_index=GAP_INDEX):
    """The adjustment arrives just before the bar at `sent_index`."""
    return Adjustment("SIM", get_time(sent_index), get_time(gap_index - 1), factor)


def run_engine(rows, *events):
    return Engine().run(EventBatch("SIM", merge_events(rows, *events)))


def build_takeover():
    rows = build_gap(2)
    for name in PRICE_FIELDS:
        bid = rows["open"][GAP_INDEX]
        rows[name][GAP_INDEX:] = bid * (rows[name][GAP_INDEX:] / bid) ** 0.5
    return rows


SCENARIOS = {
    "takeover": build_takeover(),
    "rise": build_gap(2),
    "fall": build_gap(0.5),
    "halt": np.delete(build_gap(0.5), slice(GAP_INDEX - 5 * BARS_PER_DAY, GAP_INDEX)),
}


def select_from(records, index):
    return records[records["time"] >= get_time(index)].drop(columns="outlook_revision")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_unconfirmed_split_degrades_the_symbol_and_its_book_until_the_next_close(scenario):
    records = select_from(run_to_frame(SCENARIOS[scenario]), GAP_INDEX)
    positions = [Position("value", "SIM", 100), Position("shares", "SIM", quantity=100)]
    books = replay_books_to_frame(positions, {"SIM": run_engine(SCENARIOS[scenario])})
    book, shares = (books[books["book"] == name] for name in ("value", "shares"))
    expected_statuses = ["degraded"] * (2 * BARS_PER_DAY - 1) + ["ok"]
    assert records["status"][: 2 * BARS_PER_DAY].tolist() == expected_statuses
    assert set(records["detail"].iloc[6 : 2 * BARS_PER_DAY - 1]) == {"split_inferred"}
    assert records["reason"].iloc[6] == ("missing_days" if scenario == "halt" else "level_shift")
    assert book["status"][book["time"] >= get_time(GAP_INDEX)][: 2 * BARS_PER_DAY].tolist() == expected_statuses
    assert shares["faults"].iloc[-1] == "SIM: split_assumed"


@pytest.mark.parametrize("denial_index", DENIAL_INDICES)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_late_denial_gives_the_same_records_as_a_timely_denial(scenario, denial_index):
    rows, denial, engine = SCENARIOS[scenario], build_adjustment(1, denial_index), Engine()
    expected = run_to_frame(merge_events(rows, build_adjustment(1)))
    actual = run_to_frame(merge_events(rows, denial, denial), engine=engine)
    assert (expected["price_factor"] == 1).all()
    assert select_from(actual, denial_index)["detail"].iloc[0] == "split_denied"
    pd.testing.assert_frame_equal(
        select_from(actual, denial_index + 1), select_from(expected, denial_index + 1), check_exact=True
    )
    assert (engine.counts["late"], engine.counts["duplicate"]) == (0, 1)


@pytest.mark.parametrize(("written_factor", "detail"), [(0.05, None), (20, None), (0.04, "split_corrected")])
def test_late_adjustment_confirms_the_split_with_its_own_factor(written_factor, detail):
    rows, index = build_gap(0.05), GAP_INDEX + 20
    actual, expected = (
        run_to_frame(merge_events(rows, build_adjustment(written_factor, sent_index)))
        for sent_index in (index, GAP_INDEX)
    )
    assert actual["detail"][index:].dropna().tolist() == [detail] * bool(detail)
    columns = ["price_factor", "overnight_return"]
    np.testing.assert_allclose(actual[columns][index:], expected[columns][index:])


@pytest.mark.parametrize(
    "adjustment",
    [
        build_adjustment(1, NEXT_CLOSE_INDEX + 1),
        build_adjustment(1, GAP_INDEX + 20, GAP_INDEX - BARS_PER_DAY),
        build_adjustment(0.99, GAP_INDEX + 20),
    ],
    ids=["expired", "another night", "dividend"],
)
def test_any_other_past_adjustment_is_late(adjustment):
    engine, rows = Engine(), SCENARIOS["fall"]
    pd.testing.assert_frame_equal(run_to_frame(merge_events(rows, adjustment), engine=engine), run_to_frame(rows))
    assert engine.counts["late"] == 1


@pytest.mark.parametrize(("factor", "expected_factor"), [(0.5, 1), (2, 1), (0.1, 1), (100, 100)])
def test_no_split_is_inferred_on_an_earnings_night(factor, expected_factor):
    earnings = Announcement("SIM", get_time(0), at=get_time(GAP_INDEX - 1), kind="earnings")
    assert run_engine(build_gap(factor), earnings).rows["price_factor"][-1] == expected_factor


@pytest.mark.parametrize("factor", [1, 0.5, 0.48])
def test_restoring_after_every_event_equals_one_batch(factor):
    events = merge_events(SCENARIOS["fall"], build_adjustment(factor, CLOSE_INDEX + 30))[: NEXT_CLOSE_INDEX + 10]
    batch_engine, engine = Engine(), Engine()
    expected = batch_engine.run(EventBatch("SIM", events)).to_forecasts()
    actual = engine.run(EventBatch("SIM", events[:GAP_INDEX])).to_forecasts()
    for index in range(GAP_INDEX, len(events)):
        engine.restore(engine.save("SIM"))
        actual += engine.run(EventBatch("SIM", events[index : index + 1])).to_forecasts()
    assert actual == expected
    assert engine.counts == batch_engine.counts
    assert engine.save("SIM") == batch_engine.save("SIM")


def test_denial_is_exact_for_ticks_that_do_not_complete_their_bar():
    rows = SCENARIOS["fall"].copy()
    rows["open"], rows["finished"] = np.nan, 0
    rows["time"] -= BAR // 2
    actual, expected = (
        run_to_frame(merge_events(rows, build_adjustment(1, index))) for index in (GAP_INDEX + 20, GAP_INDEX)
    )
    assert "split_denied" in actual["detail"].tolist()
    pd.testing.assert_frame_equal(select_from(actual, GAP_INDEX + 22), select_from(expected, GAP_INDEX + 22))


def test_reset_discards_an_unconfirmed_split():
    records = run_to_frame(merge_events(SCENARIOS["fall"], Reset("SIM", get_time(GAP_INDEX + 20))))
    assert records["detail"][GAP_INDEX + 20 :].isna().all()


@pytest.mark.parametrize(("factor", "gap_index"), [(0.5, GAP_INDEX), (0.1, GAP_INDEX + 5)])
@pytest.mark.parametrize("denial_index", DENIAL_INDICES)
def test_outcomes_count_a_denied_split_at_its_gap(denial_index, factor, gap_index):
    actual, expected = (
        RealizedOutcomes.from_records(
            run_engine(build_gap(factor, gap_index), build_adjustment(1, index, gap_index)).to_forecasts()
        )
        for index in (denial_index, gap_index)
    )
    assert expected.compute_variance("1d")[GAP_INDEX - 1] > 0.4
    for horizon in ("5m", "1d", "5d"):
        np.testing.assert_allclose(actual.compute_variance(horizon), expected.compute_variance(horizon), atol=1e-12)
    np.testing.assert_allclose(
        actual.get_close_to_close_periods(1).log_return, expected.get_close_to_close_periods(1).log_return
    )


@pytest.mark.parametrize("denial_index", DENIAL_INDICES)
@pytest.mark.parametrize("unit", ["quantity", "value"])
@pytest.mark.parametrize(
    "amounts",
    [
        {0: 100},
        {0: 100, GAP_INDEX + 10: 0},
        {0: 100, GAP_INDEX + 2: 40},
        {0: 100, GAP_INDEX + 10: 300},
        {0: 100, CLOSE_INDEX + 10: 300},
        {0: 0, GAP_INDEX + 10: 100},
    ],
    ids=["held", "sold", "reduced while suspected", "increased", "increased next day", "opened"],
)
def test_book_pnl_and_quantity_match_a_timely_denial(amounts, unit, denial_index):
    positions = [Position("x", "SIM", time=get_time(index), **{unit: amounts[index]}) for index in amounts]
    actual, expected = (
        replay_books_to_frame(positions, {"SIM": run_engine(SCENARIOS["fall"], build_adjustment(1, index))})
        for index in (denial_index, GAP_INDEX)
    )
    actual, expected = (frame.set_index("time") for frame in (actual, expected))
    for name in ("net", "profit_today", "static_profit_today", "static_profit_previous_day", "tail_scale"):
        later = slice(get_time(denial_index), None)
        np.testing.assert_allclose(actual[name][later], expected[name][later], rtol=1e-6, atol=1e-6)
    assert actual["exceptions_99_1d"][later].equals(expected["exceptions_99_1d"][later])
    if amounts[0]:
        assert actual["exceptions_99_1d"].iloc[NEXT_CLOSE_INDEX] > actual["exceptions_99_1d"].iloc[GAP_INDEX]


@pytest.mark.parametrize("known_index", [None, GAP_INDEX + 20])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_replay_reads_a_factor_of_1_from_a_file(tmp_path, scenario, known_index):
    rows, path = SCENARIOS[scenario], tmp_path / "adjustments.csv"
    tape = pd.DataFrame({name: rows[name] for name in PRICE_FIELDS}).rename(columns={"price": "close"})
    tape["time"] = pd.to_datetime(rows["time"], unit="us", utc=True)
    known = get_time(known_index).isoformat() if known_index else ""
    path.write_text(f"date,factor,known\n{get_time(GAP_INDEX).date()},1,{known}\n")
    actual = replay(tape, symbol="SIM", label="end", adjustments=path)
    expected = run_to_frame(merge_events(rows, build_adjustment(1)))
    assert ("split_denied" in actual["detail"].tolist()) == bool(known_index)
    for name in ("price_factor", "variance_1d", "exceptions_99_1d"):
        np.testing.assert_allclose(actual[name][-4 * BARS_PER_DAY :], expected[name][-4 * BARS_PER_DAY :])


@pytest.mark.parametrize(("factor", "is_learned"), [(0.8, True), (0.5, False)])
def test_daily_history_skips_a_split_but_learns_a_smaller_gap(factor, is_learned):
    days, engine = build_gap(factor).reshape(-1, BARS_PER_DAY), Engine()
    for day in days:
        prices = {"open": day["open"][0], "high": day["high"].max(), "low": day["low"].min()}
        fields = {name: float(price) for name, price in prices.items()}
        engine.update(Tick("SIM", from_micros(int(day["time"][-1])), float(day["price"][-1]), daily=True, **fields))
    assert engine.model_state("SIM")["daily_warm_up"]["day_count"] == len(days) - (not is_learned)


def test_real_falls_of_a_fifth_are_var_exceptions(data_directory):
    records = replay(data_directory / "tapes/large_gaps.parquet")
    assert (records["price_factor"] == 1).all()
    closes = records[records["at_close"]]
    is_fall = closes["overnight_return"] < -0.15
    new_exceptions = closes.groupby("symbol", observed=True)["exceptions_99_1d"].diff()[is_fall]
    by_date = dict(zip(closes["time"][is_fall].dt.strftime("%Y-%m-%d"), new_exceptions, strict=True))
    assert [by_date[date] for date in ("2025-06-06", "2025-09-05", "2025-10-21")] == [1, 1, 1]
