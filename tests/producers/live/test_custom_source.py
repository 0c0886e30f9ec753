"""Validation of a custom source's history before any event is emitted."""

import pandas as pd
import pytest
from support.fake_vendors import FakeTimer, parse_ny_time

from volstream import EngineSettings, VolstreamError
from volstream.producers.live import Bar, BarSource
from volstream.producers.live.feed import FeedMetrics, LiveFeed
from volstream.producers.live.progress import FeedProgress
from volstream.stream.schema.event_batch import TICK

ALL_DAY_STARTS = pd.date_range("2024-11-04", "2024-11-09", freq="5min", tz="America/New_York", inclusive="left")


def select_starts_between(first_time, last_time):
    return ALL_DAY_STARTS[ALL_DAY_STARTS.indexer_between_time(first_time, last_time)]


def count_emitted_ticks(starts, calendar=None, make_row=Bar._make):
    class Source(BarSource):
        def bars(self, symbol, start, end):
            return [make_row((time, 10, 11, 9, 10)) for time in starts]

    feed = LiveFeed(
        ["X"], EngineSettings(calendar), Source(), once=True, timer=FakeTimer(parse_ny_time("2024-11-10 12:00"))
    )
    updates = feed.iter_updates({"X": FeedProgress()}, FeedMetrics("own"))
    return sum((batch.rows["kind"] == TICK).sum() for batches in updates for batch in batches)


def test_24_hour_history_requires_explicit_calendar():
    with pytest.raises(VolstreamError, match="These fit: FX"):
        count_emitted_ticks(ALL_DAY_STARTS)
    assert (
        count_emitted_ticks(ALL_DAY_STARTS, "XNYS")
        == count_emitted_ticks(select_starts_between("04:00", "19:55"))
        == 5 * 78
    )


def test_us_share_with_overnight_trading_is_accepted():
    starts = pd.date_range("2024-11-03 21:00", "2024-11-08 19:55", freq="5min", tz="America/New_York")
    assert count_emitted_ticks(starts[starts.hour != 20]) == 5 * 78


def test_overlapping_hours_of_another_exchange_are_rejected():
    with pytest.raises(VolstreamError, match=r"from 08:00 to 14:55.*--calendar"):
        count_emitted_ticks(select_starts_between("08:00", "14:55"))


def test_bars_longer_than_five_minutes_are_rejected():
    with pytest.raises(VolstreamError, match="15 minutes apart"):
        count_emitted_ticks(select_starts_between("09:30", "15:55")[::3])


def test_rows_that_are_not_bar_instances_are_rejected():
    with pytest.raises(VolstreamError, match=r"live\.Bar"):
        count_emitted_ticks(select_starts_between("09:30", "15:55"), make_row=tuple)
