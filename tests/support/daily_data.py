"""Simulated daily tables for the research tests."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from volstream.research.sources.history import DailyHistory


def make_daily_table(day_count=400, seed=0):
    """Simulate daily closes and realized measures, with persistent and therefore predictable volatility."""
    rng = np.random.default_rng(seed)
    variance = 1e-4 * np.exp(lfilter([0.25], [1, -0.97], rng.standard_normal(day_count)))
    bar_returns = rng.standard_normal((day_count, 26)) * np.sqrt(variance / 26)[:, None]
    return pd.DataFrame(
        {
            "date": pd.bdate_range("2015-01-05", periods=day_count),
            "close": 100 * np.exp(np.cumsum(bar_returns.sum(axis=1))),
            "rv": (bar_returns**2).sum(axis=1),
            "rq": (bar_returns**4).sum(axis=1) * 26 / 3,
        }
    )


def make_daily_history(day_count=400, seed=0):
    table = (
        make_daily_table(day_count + 1, seed).set_index("date").rename(columns={"rv": "variance", "rq": "quarticity"})
    )
    table["return"] = np.log(table["close"]).diff()
    return DailyHistory("TEST", table.iloc[1:].assign(after_missing_days=False, realized=True))


def make_orats_table(dates, closes, seed=0):
    """Build rows in the format of the ORATS hist/cores endpoint, with volatilities in percent."""
    rng = np.random.default_rng(seed)
    fields = ("iv10d", "iv30d", "iv60d", "iv90d", "orHv10d", "orHv60d", "orHv90d", "orFcst20d")
    volatilities = {field: rng.uniform(10, 30, len(dates)).round(2) for field in fields}
    trade_dates = pd.DatetimeIndex(dates).strftime("%Y-%m-%d")
    return pd.DataFrame({"ticker": "SPX", "tradeDate": trade_dates, "pxAtmIv": np.asarray(closes), **volatilities})
