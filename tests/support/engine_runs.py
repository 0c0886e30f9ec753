"""Helpers that build simulated events and run the engine on them."""

import numpy as np
import pandas as pd

from volstream import Engine, Tick
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.event_batch import CLOCK, TICK, EventBatch
from volstream.stream.schema.rows import concatenate_records
from volstream.stream.schema.tables import build_forecast_table
from volstream.stream.times import DAY

BARS_PER_DAY = 78
PRICE_FIELDS = ("price", "open", "high", "low")


def make_bars(days, seed=0, **options):
    """Return a writable array of simulated events, with one tick per bar."""
    return simulate_market(days, seed, implied=False, **options).batch.rows.copy()


def run_engine(rows, calendar=None):
    return Engine(calendar=calendar).run(EventBatch("SIM", rows)).rows


def run_to_frame(rows, calendar=None, symbol="SIM", engine=None):
    return build_forecast_table([(engine or Engine(calendar=calendar)).run(EventBatch(symbol, rows))]).to_pandas()


def merge_events(rows, *events):
    """Merge `events` into `rows` in time order. An event precedes a row with the same timestamp."""
    merged = concatenate_records([EventBatch.from_events("SIM", events).rows, rows])
    return merged[np.argsort(merged["time"], kind="stable")]


def scale_prices(rows, selection, factor):
    rows = rows.copy()
    for name in PRICE_FIELDS:
        rows[name][selection] *= factor
    return rows


def make_timestamp(time_of_day, day="2024-01-02", zone="America/New_York"):
    return pd.Timestamp(f"{day} {time_of_day}", tz=zone).tz_convert("UTC").to_pydatetime()


def make_bar(time_of_day, price, day="2024-01-02", **fields):
    return Tick("SPX", make_timestamp(time_of_day, day), price, **({"open": price} | fields))


def make_session_bars(day, first, last, symbol="SPX", zone="America/New_York"):
    times = pd.date_range(
        make_timestamp(first, day, zone), make_timestamp(last, day, zone), freq="5min"
    ).to_pydatetime()
    return [Tick(symbol, time, 100 + index % 3 / 10, open=100.05) for index, time in enumerate(times)]


def make_noisy_events(seed, days=40):
    """Return simulated events with snapshots, missing data, duplicates, bad prices, wrong timestamps and clocks."""
    rng = np.random.default_rng(seed)
    rows = simulate_market(
        days, seed, fresh_implied=seed % 2 == 0, indexes=seed % 3 == 0, earnings=True, start="2019-11-01"
    ).batch.rows.copy()

    def sample_ticks(fraction):
        return (rng.random(len(rows)) < fraction) & (rows["kind"] == TICK)

    rows = scale_prices(rows, sample_ticks(0.003), 100)
    rows["open"][sample_ticks(0.1)] = np.nan
    rows["price"][sample_ticks(0.002)] = np.nan
    rows["time"][sample_ticks(0.05)] -= 61_000_000
    rows["time"][sample_ticks(0.001)] += 900 * DAY
    rows["kind"][sample_ticks(0.02)] = CLOCK
    repeat_counts = rng.choice([0, 1, 2], len(rows), p=[0.03, 0.94, 0.03])
    outage_start = rng.integers(len(rows))
    repeat_counts[outage_start : outage_start + 3 * BARS_PER_DAY] = 0
    return np.repeat(rows, repeat_counts)
