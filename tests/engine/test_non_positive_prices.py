"""A zero or negative price gives degraded records, and its day is not tested against the VaR."""

import numpy as np
import pytest
from support.engine_runs import BARS_PER_DAY, PRICE_FIELDS, make_bar, make_bars, make_timestamp

from volstream import Clock, Engine, Tick
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.outcomes import RealizedOutcomes

ROWS = make_bars(30, seed=3, jumps=False, announcements=False)
OPEN_INDEX = 20 * BARS_PER_DAY


def run_with_price(start, stop, price):
    rows = ROWS.copy()
    for name in PRICE_FIELDS:
        rows[name][OPEN_INDEX + start : OPEN_INDEX + stop] = price
    return Engine().update_many(EventBatch("SIM", rows).to_events())


BASELINE = run_with_price(0, 0, 0)


@pytest.mark.parametrize(
    ("start", "stop", "price", "degraded_stop", "untested_days"),
    [
        (30, 31, 0, 31, [20]),
        (30, 40, 0, 78, [20]),
        (30, 40, -37.6, 78, [20]),
        (60, 78, -37.6, 78, [20, 21]),
        (60, 90, -37.6, 156, [20, 21]),
    ],
)
def test_records_are_degraded_and_days_untested(start, stop, price, degraded_stop, untested_days):
    records = run_with_price(start, stop, price)
    flagged = [index - OPEN_INDEX for index, record in enumerate(records) if record.detail == "non_positive_price"]
    assert flagged == list(range(start, degraded_stop))
    first, previous = records[OPEN_INDEX + start], records[OPEN_INDEX + start - 1]
    assert (first.status, first.reason, first.log_return) == ("degraded", "price_refused", None)
    assert (first.price, first.last_trade) == (previous.price, previous.time)
    assert records[-1].status == "ok"
    assert records[-1].exception_days == BASELINE[-1].exception_days - len(untested_days)
    tested_days = RealizedOutcomes.from_records(records).get_close_to_close_periods(1).end // BARS_PER_DAY
    assert np.setdiff1d(np.arange(1, 30), tested_days).tolist() == untested_days


def test_crash_through_zero_raises_the_forecast_and_is_no_split():
    rows, index = ROWS.copy(), OPEN_INDEX + 60
    for name in PRICE_FIELDS:
        rows[name][index : index + 18] *= np.r_[0.5, np.full(17, -2.0)]
        rows[name][index + 18 :] *= 0.25
    records = Engine().run(EventBatch("SIM", rows)).to_forecasts()
    assert records[index + 1].detail == "non_positive_price"
    assert records[index + 1].vol_1d > 3 * records[index - 1].vol_1d
    assert records[-1].price_factor == 1


@pytest.mark.parametrize("prices", [(0, 100, 101), (100, -1, 101)])
def test_non_positive_tick_inside_a_bar_does_not_enter_its_return(prices):
    ticks = [Tick("SPX", make_timestamp(f"09:3{6 + index}"), price) for index, price in enumerate(prices)]
    *_, record = Engine().update_many([make_bar("09:35", 100), *ticks, Clock("SPX", make_timestamp("09:40"))])
    assert (record.detail, record.price) == ("non_positive_price", 101)
    assert record.log_return == pytest.approx(np.log(1.01))


def test_non_positive_first_price_is_invalid():
    engine = Engine()
    assert engine.update(make_bar("09:35", -5)) == [] and engine.counts["invalid"] == 1
