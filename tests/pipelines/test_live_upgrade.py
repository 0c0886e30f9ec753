"""`live` resumes from the state and recording that release 0.1.0 wrote. Never regenerate these fixtures."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
from support.fake_vendors import FakeMarket, parse_ny_time
from support.live_harness import harness as harness
from support.live_harness import parse_new_york_time

import volstream
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import Tick

FORECAST_COLUMNS = ["vol_5m", "vol_1h", "vol_1d", "vol_5d", "vol_22d", "value_at_risk_99_1d"]
LAST_SAVED_TIME = "2024-10-28 12:05"


def test_live_resumes_from_state_and_recording_of_0_1_0(harness):
    (harness.directory / "state").mkdir()
    for name in ("state/live.sqlite", "tape.jsonl"):
        sample = Path(__file__).with_name("saved") / f"0.1.0-{Path(name).name}.gz"
        (harness.directory / name).write_bytes(gzip.decompress(sample.read_bytes()))
    saved_ticks = EventBatch.from_events(
        "SPX", [event for event in harness.read_recorded_events() if isinstance(event, Tick)]
    ).rows
    market = harness.vendor.markets["I:SPX"] = FakeMarket("2024-10-28", days=3)
    market.scale_prices(
        saved_ticks["price"][-1] / market.get_bars_between(0, parse_ny_time(LAST_SAVED_TIME))["price"][-1]
    )

    first_run = harness.run_live("2024-10-29 10:01", record="tape.jsonl")
    actual = pd.concat([first_run, harness.run_live("2024-10-30 17:00", record="tape.jsonl")]).drop_duplicates("time")
    expected = volstream.replay(harness.directory / "tape.jsonl")

    assert len(expected) == len(saved_ticks) + 47 + 2 * 78
    assert actual["time"].tolist() == expected["time"].iloc[len(saved_ticks) - 600 :].tolist()
    assert actual["price"].iloc[:600].tolist() == saved_ticks["price"][-600:].tolist()
    assert actual[FORECAST_COLUMNS].notna().all(axis=None) and actual["variance_63d"].iloc[:600].isna().all()
    new_forecasts = actual[actual["time"] > parse_new_york_time(LAST_SAVED_TIME)]
    assert set(new_forecasts["status"]) == {"ok"}
    np.testing.assert_allclose(
        new_forecasts[FORECAST_COLUMNS], expected[FORECAST_COLUMNS].tail(len(new_forecasts)), rtol=0.1
    )
