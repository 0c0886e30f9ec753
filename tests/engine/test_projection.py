"""`project` computes variance and value at risk up to an arbitrary time."""

from datetime import date, timedelta

import numpy as np
import pytest
from msgspec.structs import replace
from support.engine_runs import make_bars, make_timestamp

from volstream import Announcement, Engine, Implied, project
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.outlook import decode_outlook, encode_outlook
from volstream.stream.schema.projection import HorizonError, get_upcoming_announcements
from volstream.stream.times import from_micros, to_micros

ROWS = make_bars(60, seed=1, start="2023-11-15")


def run_until(time, *events):
    engine = Engine()
    engine.update_many(events)
    engine.run(EventBatch("SIM", ROWS[ROWS["time"] <= to_micros(time)]))
    return engine.latest("SIM"), decode_outlook(encode_outlook(engine.outlook("SIM")))


NOON = make_timestamp("12:00", "2024-01-12")
RECORD, OUTLOOK = run_until(NOON)


@pytest.mark.parametrize(
    ("until", "field"),
    [
        (make_timestamp("12:05", "2024-01-12"), "5m"),
        (make_timestamp("13:00", "2024-01-12"), "1h"),
        (date(2024, 1, 12), "to_close"),
        (date(2024, 1, 15), "to_close"),
        (make_timestamp("12:00", "2024-01-16"), "1d"),
        (make_timestamp("12:00", "2024-01-22"), "5d"),
        (make_timestamp("12:00", "2024-01-29"), "10d"),
        (make_timestamp("12:00", "2024-02-14"), "22d"),
        (make_timestamp("12:00", "2024-04-15"), "63d"),
    ],
)
def test_projection_matches_the_record_at_its_horizons(until, field):
    projection = project(RECORD, OUTLOOK, until)
    assert projection.variance == pytest.approx(getattr(RECORD, f"variance_{field}"), rel=1e-9)
    if field not in ("to_close", "10d"):
        assert projection.vol == pytest.approx(getattr(RECORD, f"vol_{field}"), rel=1e-9)
    if field in ("1d", "10d", "to_close"):
        for side in ("", "_short"):
            expected = getattr(RECORD, f"value_at_risk_99_{field}{side}")
            assert getattr(projection, f"value_at_risk_99{side}") == pytest.approx(expected, rel=1e-9)


def test_projected_variance_increases_and_includes_announcements():
    closes = [from_micros(session.close) for session in OUTLOOK.sessions]
    daily_variances = dict(
        zip(closes[1:], np.diff([project(RECORD, OUTLOOK, close).variance for close in closes]), strict=True)
    )
    assert min(daily_variances.values()) > 0
    assert (
        daily_variances[make_timestamp("16:00", "2024-01-31")]
        > 1.25 * daily_variances[make_timestamp("16:00", "2024-01-30")]
    )
    assert [announcement.kind for announcement in project(RECORD, OUTLOOK, date(2024, 1, 31)).announcements][
        -1
    ] == "fomc"


def test_announcement_variance_matches_its_share_of_the_day():
    close = make_timestamp("16:00", "2024-01-16")
    record, outlook = run_until(close, Announcement("SIM", NOON, close + timedelta(minutes=5), "earnings"))
    upcoming = get_upcoming_announcements(record, outlook)[0]
    assert upcoming.kind == "earnings"
    assert upcoming.variance == pytest.approx(record.earnings_share_1d * record.variance_1d, rel=0.05)


def compute_implied_variance(record, outlook, until):
    projection = project(record, outlook, until)
    return projection.implied_vol**2 * ((projection.until - record.time) / timedelta(days=365))


def test_implied_volatility_matches_quotes_and_is_null_far_beyond_them():
    record, outlook = run_until(NOON, Implied("SIM", NOON, iv_10d=0.1, iv_30d=0.2))
    projections = [project(record, outlook, NOON + timedelta(days=days)) for days in (10, 30, 60)]
    assert [(projection.implied_vol, projection.implied_age) for projection in projections] == [
        (pytest.approx(0.1), 0),
        (pytest.approx(0.2), 0),
        (None, None),
    ]


def test_one_day_index_prices_the_next_close_and_each_horizon_reports_its_age():
    previous_close, close = make_timestamp("16:00", "2024-01-09"), make_timestamp("16:00", "2024-01-10")
    record, outlook = run_until(
        close,
        Implied("SIM", previous_close, iv_10d=0.118, iv_30d=0.12),
        Implied("SIM", close, tenor="1d", index=0.178),
    )
    assert compute_implied_variance(record, outlook, date(2024, 1, 11)) == pytest.approx(0.178**2 / 252, rel=0.005)
    assert [project(record, outlook, date(2024, 1, day)).implied_age for day in (11, 17)] == [0, 86_400]


def test_implied_variance_is_assigned_to_earnings_and_excludes_them_afterwards():
    close = make_timestamp("16:00", "2024-01-16")
    earnings = Announcement("SIM", NOON, close + timedelta(minutes=5), "earnings")
    quote_time = close - timedelta(hours=1)
    events = earnings, Implied("SIM", quote_time, iv_10d=0.4)
    total, expiry = 0.4**2 * 10 / 365, quote_time + timedelta(days=10)
    record, outlook = run_until(quote_time, *events)
    next_noon = make_timestamp("12:00", "2024-01-17")
    elapsed = compute_implied_variance(record, outlook, next_noon)
    assert elapsed > 0.35 * total
    record, outlook = run_until(next_noon, *events)
    assert compute_implied_variance(record, outlook, expiry) == pytest.approx(total - elapsed, rel=0.1)


def test_older_quote_with_less_total_variance_than_a_shorter_one_is_left_out():
    record = replace(RECORD, index_1d=0.8, index_1d_age=0.0, iv_10d=0.1, iv_age=7200.0)
    assert project(record, OUTLOOK, date(2024, 1, 12)).implied_age == 0
    assert project(record, OUTLOOK, date(2024, 1, 22)).implied_vol is None


def test_damping_of_several_announcements_is_limited_as_in_the_engine():
    now, time = make_timestamp("11:00", "2024-01-10"), make_timestamp("11:30", "2024-01-10")
    kinds = ("fomc", "payrolls", "us_election", "earnings")
    close = make_timestamp("16:00", "2024-01-09")
    events = [Announcement("SIM", close, time, kind) for kind in kinds]
    assert run_until(close, *events)[0].variance_5m / run_until(close)[0].variance_5m == pytest.approx(0.3, rel=0.1)
    record, outlook = run_until(now, *events)
    assert sum(event.lull for event in outlook.announcements if event.day == 0) > 1
    # Remove the 5m knot, so that the next bar's share of the next hour comes from the outlook alone.
    projected = project(replace(record, variance_5m=None), outlook, now + timedelta(minutes=5)).variance
    undamped = replace(outlook, announcements=[replace(event, lull=0.0) for event in outlook.announcements])
    expected = project(replace(record, variance_5m=None), undamped, now + timedelta(minutes=5)).variance
    assert projected / expected == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize("until", [NOON, date(2024, 1, 11), date(2024, 4, 16), NOON.replace(tzinfo=None)])
def test_out_of_range_horizon_is_rejected(until):
    with pytest.raises(HorizonError):
        project(RECORD, OUTLOOK, until)


def test_the_outlook_changes_only_with_its_revision():
    engine, outlooks_by_revision = Engine(), {}
    for bar_index in range(300):
        [record] = engine.run(EventBatch("SIM", ROWS[bar_index : bar_index + 1])).to_forecasts()
        outlook = encode_outlook(engine.outlook("SIM"))
        assert outlooks_by_revision.setdefault(record.outlook_revision, outlook) == outlook
    assert len(outlooks_by_revision) == 7


def test_cone_and_percentiles_use_the_last_250_closes():
    engine = Engine()
    rows = engine.run(EventBatch("SIM", make_bars(300)[:-5])).rows
    last_year_closes = rows[rows["at_close"] == 1][-250:]
    for horizon in ("1d", "22d"):
        quantiles = np.quantile(last_year_closes[f"vol_{horizon}"], [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1], method="nearest")
        np.testing.assert_allclose(engine.outlook("SIM").cone[horizon], quantiles, atol=1e-5)
        is_lower = last_year_closes[f"vol_{horizon}"] < rows[f"vol_{horizon}"][-1]
        assert rows[f"vol_{horizon}_percentile"][-1] == pytest.approx(is_lower.mean())
