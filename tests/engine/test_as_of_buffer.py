"""Each bar uses the latest input known at its end, also when inputs arrive ahead of the prices."""

import numpy as np
import pandas as pd
import pytest
from support.engine_runs import make_bars, merge_events, run_to_frame

from volstream import Engine, Implied, Signal
from volstream.stream.schema.event_batch import TICK
from volstream.stream.times import MINUTE, from_micros

BARS = make_bars(5, seed=2)
TIMES = np.arange(BARS["time"][0], BARS["time"][-1] + 1, MINUTE)
VALUES = 0.16 + 0.01 * np.sin(np.arange(len(TIMES)))
EVENT_FACTORIES = {
    "index": lambda time, value: Implied("SIM", time, tenor="30d", index=value),
    "snapshot": lambda time, value: Implied("SIM", time, iv_30d=value),
    "signal": lambda time, value: Signal("SIM", time, "flow", value),
}


def run_with_delay(kind, delay_minutes):
    """Return the records and the counts, with an input every minute and bars that arrive `delay_minutes` late."""
    events = map(EVENT_FACTORIES[kind], map(from_micros, TIMES.tolist()), VALUES.tolist(), strict=True)
    rows = merge_events(BARS, *events)
    arrival_times = rows["time"] + (rows["kind"] == TICK) * delay_minutes * MINUTE
    engine = Engine()
    return run_to_frame(rows[np.argsort(arrival_times, kind="stable")], engine=engine), engine.counts


@pytest.mark.parametrize("delay_minutes", [15, 150])
@pytest.mark.parametrize("kind", EVENT_FACTORIES)
def test_delayed_bars_give_the_same_records(kind, delay_minutes):
    records, counts = run_with_delay(kind, delay_minutes)
    pd.testing.assert_frame_equal(records, run_with_delay(kind, 0)[0])
    assert counts["used"] == len(BARS) + len(TIMES)


@pytest.mark.parametrize(("kind", "column"), [("index", "index_30d"), ("snapshot", "iv_30d")])
def test_each_bar_has_the_value_at_its_end(kind, column):
    np.testing.assert_array_equal(run_with_delay(kind, 15)[0][column], VALUES[np.searchsorted(TIMES, BARS["time"])])


def test_inputs_beyond_the_capacity_are_evicted_and_counted():
    records, counts = run_with_delay("index", 240)
    assert counts["evicted"] > 0 and counts["used"] + counts["evicted"] == len(BARS) + len(TIMES)
    used_times = TIMES[pd.Index(VALUES).get_indexer(records["index_30d"])]
    assert (used_times <= BARS["time"]).all() and (used_times >= BARS["time"] - 240 * MINUTE).all()


def test_snapshot_does_not_replace_one_with_other_tenors():
    end_time = int(BARS["time"][0])
    rows = merge_events(
        BARS[:1],
        Implied("SIM", from_micros(end_time - MINUTE), iv_30d=0.2),
        Implied("SIM", from_micros(end_time), iv_1d=0.3),
    )
    assert run_to_frame(rows)["iv_30d"].tolist() == [0.2]
