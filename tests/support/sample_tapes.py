"""Small synthetic tapes, and helpers that read tapes into DataFrames for comparison."""

import numpy as np
import pandas as pd

from volstream import EngineSettings
from volstream.producers.files.options import TapeOptions
from volstream.producers.files.reader import read_tapes
from volstream.stream.schema.event_batch import TICK

NEW_YORK = "America/New_York"
PRICE_COLUMNS = ["open", "high", "low", "close"]
# These dates span the start of daylight saving time.
SAMPLE_DATES = ("2024-03-08", "2024-03-11", "2024-03-13")


def make_bar_frame(
    days=SAMPLE_DATES,
    minutes=5,
    hours=("09:30", "16:00"),
    zone=NEW_YORK,
    symbol="SPX",
    initial_price=4700,
    seed=0,
    volatility=1e-3,
):
    """Return random-walk OHLC bars that cover `hours` on each of `days`, timestamped at their ends in UTC."""
    daily_bar_ends = [
        pd.date_range(f"{day} {hours[0]}", f"{day} {hours[1]}", freq=f"{minutes}min", tz=zone)[1:] for day in days
    ]
    bar_ends = daily_bar_ends[0].append(daily_bar_ends[1:]).tz_convert("UTC").as_unit("us")
    prices = (
        initial_price * np.exp(np.random.default_rng(seed).normal(0, volatility, len(bar_ends) + 1).cumsum())
    ).round(2)
    opens, closes = prices[:-1], prices[1:]
    highs, lows = (np.maximum(opens, closes) + 0.25).round(2), (np.minimum(opens, closes) - 0.25).round(2)
    return pd.DataFrame(
        {"symbol": symbol, "time": bar_ends, "open": opens, "high": highs, "low": lows, "close": closes}
    )


def label_by_start(frame, minutes=5):
    return frame.assign(time=frame["time"] - pd.Timedelta(minutes=minutes))


def to_local_times(frame, zone=NEW_YORK):
    return frame.assign(time=frame["time"].dt.tz_convert(zone).dt.tz_localize(None))


def write_csv(frame, path, **csv_options):
    frame.to_csv(path, index=False, **csv_options)
    return path


def read_tape_events(sources, calendar=None, orats=None, inputs=None, **options):
    """Read `sources` completely, and return the `Tape` and a DataFrame of its events sorted by symbol."""
    tape = read_tapes(sources, TapeOptions(**options), EngineSettings(calendar), orats=orats, inputs=inputs)
    events = pd.concat(pd.DataFrame(batch.rows).assign(symbol=batch.symbol) for batch in tape)
    events["time"] = pd.to_datetime(events["time"], unit="us", utc=True)
    return tape, events.sort_values("symbol", kind="stable", ignore_index=True)


def read_bar_frame(sources, **options):
    """Return the ticks of `sources` in the format of `make_bar_frame`."""
    events = read_tape_events(sources, **options)[1].rename(columns={"price": "close"})
    return events[events["kind"] == TICK][["symbol", "time", *PRICE_COLUMNS]].reset_index(drop=True)


def assert_parsed_bars_equal(sources, expected, **options):
    actual = read_bar_frame(sources, **options)[expected.columns]
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True), check_exact=True)
