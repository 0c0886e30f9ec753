"""Decoding of Tradier's responses."""

from contextlib import closing
from datetime import date

import pytest
from support.fake_vendors import TOKEN, FakeMarket, FakeTimer, FakeTradier, parse_ny_time

from volstream.producers.vendors.tradier import Tradier
from volstream.stream.times import from_micros


@pytest.mark.parametrize(
    ("start_date", "end_date", "expected_days"),
    [
        ("2024-11-18", "2024-11-23", [18, 19, 20, 21, 22]),
        ("2024-11-22", "2024-11-23", [22]),
        ("2024-11-23", "2024-11-24", []),
    ],
)
def test_daily_history_is_decoded(monkeypatch, start_date, end_date, expected_days):
    monkeypatch.setenv("TRADIER_TOKEN", TOKEN)
    start, end = parse_ny_time(f"{start_date} 00:00"), parse_ny_time(f"{end_date} 00:00")
    markets = {"SPX": FakeMarket("2024-11-11", days=10)}
    with (
        FakeTradier(FakeTimer(parse_ny_time("2024-11-24 12:00")), markets) as server,
        closing(Tradier(server.url)) as source,
    ):
        bars = source.daily_bars("SPX", from_micros(start), from_micros(end))
        expected_prices = [tuple(prices) for _, *prices in server.get_rows("SPX", start, end, True)]
    assert [bar.start.date() for bar in bars] == [date(2024, 11, day) for day in expected_days]
    assert [bar[1:] for bar in bars] == expected_prices
