"""Realized outcomes agree with a pandas reference that is computed from the tape."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from volstream import Engine
from volstream.producers.simulator import simulate_market
from volstream.stream.calendar.calendars import get_calendar
from volstream.stream.schema.event_batch import CLOCK, EventBatch
from volstream.stream.schema.forecast_batch import DETAIL_CODES, REASON_CODES
from volstream.stream.schema.outcomes import RealizedOutcomes

HORIZONS = ("5m", "1h", "1d", "5d")


def compute_reference_outcomes(market, missing=()):
    """Compute each bar's realized variances and one-day return in pandas, without the bars at `missing`."""
    tape = market.tape()
    session_index = pd.Series(np.searchsorted(get_calendar(market.calendar).sessions["close"], market.time))
    remaining = tape.drop(index=list(missing))
    previous_price = remaining.close.groupby(session_index).shift().fillna(remaining.open)
    squared_returns = (np.log(remaining.close / previous_price) ** 2).reindex(tape.index, fill_value=0)
    cumulative_variance = (
        squared_returns + (np.log(previous_price / remaining.close.shift()) ** 2).reindex(tape.index).fillna(0)
    ).cumsum()
    rows_by_session = session_index.groupby(session_index).indices

    def iterate_changes(values, days):
        for row, today in enumerate(session_index):
            later_rows, bar_index = rows_by_session.get(today + days), row - rows_by_session[today][0]
            if later_rows is None:
                yield np.nan
            else:
                is_last = row == rows_by_session[today][-1] or bar_index >= len(later_rows)
                yield values[later_rows[-1 if is_last else bar_index]] - values[row]

    return pd.DataFrame(
        {
            "5m": squared_returns.shift(-1),
            "1h": squared_returns.rolling(12).sum().shift(-12),
            "1d": list(iterate_changes(cumulative_variance, 1)),
            "5d": list(iterate_changes(cumulative_variance, 5)),
            "return": list(iterate_changes(np.log(tape.close), 1)),
        }
    )


def tabulate_outcomes(outcomes):
    variances = pd.DataFrame({name: outcomes.compute_variance(name) for name in HORIZONS})
    periods, end = outcomes.get_bar_to_bar_periods(), outcomes.find_end_indices("1d")
    log_price = np.bincount(periods.end, periods.log_return, len(end)).cumsum()
    return variances.assign(**{"return": np.where(end >= 0, log_price[end] - log_price, np.nan)})


def assert_outcomes_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), rtol=1e-8, atol=1e-16)


def assert_known_outcomes_equal(actual, expected):
    assert_outcomes_equal(actual, expected.reset_index(drop=True).where(actual.notna()))


@pytest.fixture(scope="module")
def sample():
    """The engine's rows for eight simulated sessions, and their reference outcomes."""
    market = simulate_market(8, start="2024-01-22", implied=False)
    return Engine().run(market.batch).rows, compute_reference_outcomes(market)


def compute_outcomes(rows):
    return tabulate_outcomes(RealizedOutcomes(rows, get_calendar("XNYS")))


@pytest.mark.parametrize(
    ("calendar", "start"),
    [("XNYS", "2024-03-07"), ("XNYS", "2023-11-16"), ("XSHG", "2024-03-07"), ("24/7", "2024-03-07")],
)
def test_outcomes_match_reference_across_weekends_dst_half_days_and_lunch_breaks(calendar, start):
    market = simulate_market(9, calendar=calendar, start=start)
    records = Engine(calendar=calendar).run(market.batch).to_forecasts()
    assert_outcomes_equal(
        tabulate_outcomes(RealizedOutcomes.from_records(records[17:])), compute_reference_outcomes(market)[17:]
    )


@pytest.mark.parametrize("with_clocks", [False, True])
@pytest.mark.parametrize("missing", [[100], range(78, 81), range(100, 112), range(144, 156), range(78, 156)])
def test_outcomes_are_correct_or_nan_around_missing_bars(missing, with_clocks):
    market = simulate_market(9, start="2023-11-16", implied=False)
    events = market.batch.rows.copy()
    events["kind"][list(missing)] = CLOCK
    rows = Engine().run(EventBatch("SIM", events[with_clocks | (events["kind"] != CLOCK)])).rows
    actual = compute_outcomes(rows)
    assert_known_outcomes_equal(
        actual, compute_reference_outcomes(market, missing).loc[np.searchsorted(market.time, rows["time"])]
    )
    assert actual.count().min() >= 2 * 78 - 36
    assert np.isnan(actual["5d"][77]) == (len(missing) == 78)
    assert np.isnan(actual["1h"][77]) == (78 in missing)


@pytest.mark.parametrize(("missing", "has_outcome"), [(range(100, 120), True), (range(150, 160), False)])
def test_missing_records_invalidate_outcomes_only_if_they_include_a_close(sample, missing, has_outcome):
    rows, expected = sample
    actual = compute_outcomes(np.delete(rows, missing))
    assert_known_outcomes_equal(actual, expected.drop(index=list(missing)))
    assert np.isfinite(actual["5d"][90]) == has_outcome


def test_records_without_price_factor_give_the_same_outcomes(sample):
    rows, expected = sample[0].copy(), sample[1]
    rows["price_factor"] = np.nan
    assert_outcomes_equal(compute_outcomes(rows), expected)
    rows["price"][200:] /= 2
    rows["reason"][200], rows["log_return"][200] = REASON_CODES.index("level_shift"), np.nan
    actual = compute_outcomes(rows)
    assert actual["return"][122:201].isna().all()
    assert_outcomes_equal(actual[201:].reset_index(drop=True), expected[201:])


def flag_as_suspect(rows, indices, detail="move_in_doubt"):
    """Return a copy of `rows` in which those at `indices` are flagged as suspected outliers."""
    rows = rows.copy()
    rows["reason"][indices], rows["detail"][indices] = (REASON_CODES.index("level_shift"), DETAIL_CODES.index(detail))
    return rows


@pytest.mark.parametrize("indices", [[100, 101], [155], [156, 157]])
def test_confirmed_outlier_keeps_its_outcomes(sample, indices):
    assert_outcomes_equal(compute_outcomes(flag_as_suspect(sample[0], indices)), sample[1])


def test_suspected_split_is_excluded_from_returns(sample):
    rows = flag_as_suspect(sample[0], [156, 157], "split_in_doubt")
    rows["price"][156:] /= 2
    rows["overnight_return"][156:158] -= np.log(2)
    rows["price_factor"][158:] = 0.5
    assert_outcomes_equal(compute_outcomes(rows), sample[1])


@pytest.mark.parametrize("index", [100, 155])
def test_reverted_price_counts_as_a_missing_bar(index):
    market = simulate_market(8, start="2024-01-22", implied=False)
    events = market.batch.rows.copy()
    events["kind"][index] = CLOCK
    rows = Engine().run(EventBatch("SIM", events)).rows
    bad_tick_rows = flag_as_suspect(rows, [index])
    bad_tick_rows["price"][index] *= 1.1
    bad_tick_rows["log_return"][index] = np.log(1.1)
    bad_tick_rows["rv_today"][index] += np.log(1.1) ** 2
    assert_outcomes_equal(compute_outcomes(bad_tick_rows), compute_outcomes(rows))


@pytest.mark.parametrize(("change", "index"), [("split", 1638), *product(["bad_tick", "crash"], [1600, 1637, 1638])])
def test_outcomes_follow_the_outlier_filter_classification(change, index):
    market = simulate_market(30, start="2024-01-22", implied=False)
    events, is_after = market.batch.rows, np.arange(len(market.time)) >= index
    if change == "crash":
        crash_factor = np.where(is_after, 0.8 * (events["price"] / events["price"][index]) ** 7, 1)
        events["price"] *= crash_factor
        events["open"] *= np.append(1, crash_factor[:-1])
        events["high"], events["low"] = (
            extremum(events["open"], events["price"]) for extremum in (np.maximum, np.minimum)
        )
    # The next bar's open corrects a bad close, unless an overnight period lies between them.
    expected, changed = (
        compute_reference_outcomes(market, [index] if (change, index) == ("bad_tick", 1637) else []),
        events.copy(),
    )
    if change == "bad_tick":
        changed["price"][index] = changed["high"][index] = 1.06 * changed["price"][index]
    if change == "split":
        for name in ("open", "high", "low", "price"):
            changed[name][index:] /= 4
    rows = Engine().run(EventBatch("SIM", changed)).rows
    assert rows["detail"].any()
    actual = compute_outcomes(rows)
    assert_known_outcomes_equal(actual, expected)
    assert (expected.count() - actual.count()).max() <= (13 if change == "bad_tick" else 0)


def test_first_bar_outcome_is_nan_without_open_prices():
    events = simulate_market(3, implied=False).batch.rows.copy()
    events["open"], events["finished"] = np.nan, 1
    actual = compute_outcomes(Engine().run(EventBatch("SIM", events)).rows)
    assert actual.loc[77].notna().tolist() == [False, False, True, False, True]


def test_halted_session_closes_at_its_last_price_and_unfinished_session_is_excluded():
    market = simulate_market(5, start="2024-01-22", implied=False)
    rows = Engine().run(market.batch[np.r_[:190, 234:380]]).rows
    days = RealizedOutcomes(rows, get_calendar("XNYS")).get_close_to_close_periods(1)
    assert rows["time"][days.end].tolist() == market.time[[155, 189, 311]].tolist()
    closes = market.tape()["close"].to_numpy()[[77, 155, 189, 311]]
    np.testing.assert_allclose(days.log_return, np.diff(np.log(closes)))


def test_records_of_another_calendar_have_no_outcomes(sample):
    outcomes = RealizedOutcomes(sample[0], get_calendar("24/7"))
    assert not outcomes.matches_calendar
    assert tabulate_outcomes(outcomes).isna().all(axis=None)
