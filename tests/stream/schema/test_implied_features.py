"""The daily options features agree with pandas."""

import numpy as np
import pandas as pd

from volstream.stream.schema.event_batch import EventRow
from volstream.stream.schema.events import SNAPSHOT_FIELDS
from volstream.stream.schema.implied_features import compute_daily_features
from volstream.stream.times import DAY


def make_snapshots():
    rows, rng = np.zeros(60, EventRow.dtype), np.random.default_rng(0)
    rows["time"] = (19_000 + np.arange(60)) * DAY
    for name in SNAPSHOT_FIELDS:
        rows[name] = rng.uniform(0.1, 0.4, 60) * (rng.random(60) > 0.05)
    return rows


def test_the_features_match_pandas_with_zeros_as_missing():
    rows = make_snapshots()
    frame = pd.DataFrame(rows).replace(0.0, np.nan)
    returns = np.log(frame["stock_price"]).diff()
    expected = {
        "hv_ratio_10_60": frame["hv_10d"] / frame["hv_60d"],
        "iv_ratio_30_60": frame["iv_30d"] / frame["iv_60d"],
        "hv_iv_spread_30": frame["hv_60d"] - frame["iv_30d"],
        "hv_rolling_mean_10": frame["hv_10d"].rolling(5).mean(),
        "iv_rolling_mean_30": frame["iv_30d"].rolling(5).mean(),
        "log_return": returns,
        "iv_term_structure": frame["iv_90d"] - frame["iv_30d"],
        "price_volatility": returns.rolling(5).std(),
    }
    pd.testing.assert_frame_equal(pd.DataFrame(compute_daily_features(rows)), pd.DataFrame(expected))


def test_a_later_snapshot_of_the_same_day_replaces_the_earlier():
    rows = make_snapshots()
    duplicated_rows = np.repeat(rows, 2)
    duplicated_rows["stock_price"][::2] = duplicated_rows["iv_30d"][::2] = 0.9
    for name, values in compute_daily_features(rows).items():
        np.testing.assert_array_equal(compute_daily_features(duplicated_rows)[name][1::2], values)
