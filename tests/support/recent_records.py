"""Records of the real engine, shifted in time to the age that a test needs."""

import time
from datetime import UTC, date, datetime, timedelta
from functools import cache

from volstream import Engine
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.book import Book
from volstream.stream.schema.forecast import STATUSES
from volstream.stream.schema.forecast_batch import REASON_CODES, ForecastBatch
from volstream.stream.times import SECOND

BARS_PER_DAY = 78
HALT_FIELDS = {"status": STATUSES.index("degraded"), "reason": REASON_CODES.index("no_trades")}


@cache
def compute_engine_records():
    """Return 120 simulated days of forecasts, ending in the middle of a session."""
    return Engine().run(simulate_market(120, seed=2, start="2021-01-04").batch)[:-30]


def make_recent_records(symbol, bar_count=100, *, age_seconds=10, valid_for_seconds=420, **last_fields):
    """Return `bar_count` records whose last bar ended `age_seconds` ago.

    The last record is valid for `valid_for_seconds` after its bar end, and has the values in `last_fields`.
    """
    records = compute_engine_records()
    rows = records.rows[-bar_count:].copy()
    shift_micros = int(time.time() - age_seconds) * SECOND - rows["time"][-1]
    for name in ("time", "valid_until", "last_trade", "next_announcement_time"):
        rows[name][rows[name] != 0] += shift_micros
    rows["valid_until"][-1] = rows["time"][-1] + valid_for_seconds * SECOND
    for name, value in last_fields.items():
        rows[name][-1] = value
    return ForecastBatch(symbol, records.settings, rows)


def make_recent_book(name, risk=80_000.0, limit=100_000.0, *, age_seconds=10, **fields):
    bar_end = datetime.now(UTC) - timedelta(seconds=age_seconds)
    defaults = {
        "status": "ok",
        "value_at_risk_99_1d": risk,
        "limit": limit,
        "limit_used": limit and risk / limit,
        "values": {"SPX": 3e6, "NDX": -1e6},
        "contributions": {"SPX": 1.25 * risk, "NDX": -0.25 * risk},
        "exceptions_99_1d": 1,
        "exception_days": 250,
        "exception_dates": (date(2020, 3, 16),),
    }
    return Book(name, bar_end, bar_end + timedelta(minutes=7), **defaults | fields)


def make_records_per_feed_state():
    return [
        make_recent_records("LIVE"),
        make_recent_records("LATE", age_seconds=1000, valid_for_seconds=1320, delay=900),
        make_recent_records("HALT", **HALT_FIELDS),
        make_recent_records("SHUT", age_seconds=7200, valid_for_seconds=64_000, variance_to_close=0, at_close=True),
        make_recent_records("DEAD", age_seconds=900),
    ]
