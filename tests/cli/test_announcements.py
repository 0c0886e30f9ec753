"""`volstream announcements`."""

from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from volstream import Engine
from volstream.cli.app import build_app
from volstream.cli.commands import announcements
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.producers.simulator import simulate_market

NOW = datetime(2024, 12, 9, 22, tzinfo=UTC)


@pytest.fixture
def list_announcements(monkeypatch):
    """Return a function that runs the command at a fixed time and returns its whitespace-normalized lines."""

    def run_command(*arguments, now=NOW):
        monkeypatch.setattr(announcements, "datetime", type("Clock", (datetime,), {"now": lambda _: now}))
        result = CliRunner().invoke(build_app(), ["announcements", *map(str, arguments)], catch_exceptions=False)
        return [" ".join(line.split()) for line in result.output.splitlines()]

    return run_command


def test_announcements_lists_schedule_with_user_overrides(list_announcements, tmp_path):
    assert list_announcements("--days", 3) == [
        "America/New_York UTC Kind",
        "Wed 2024-12-11 08:30 2024-12-11 13:30 cpi",
        "Thu 2024-12-12 08:15 2024-12-12 13:15 ecb",
    ]
    (tmp_path / "overrides.csv").write_text(
        "time,kind,cancelled,moved_from,symbol\n2024-12-12T13:15Z,ecb,yes,,\n"
        "2024-12-10T13:30Z,cpi,,2024-12-11T13:30Z,\n2024-12-11T21:05Z,earnings,,,ACME\n"
    )
    assert list_announcements("--days", 3, "--announcements", tmp_path / "overrides.csv")[1:] == [
        "Tue 2024-12-10 08:30 2024-12-10 13:30 cpi"
    ]
    assert list_announcements("--no-announcements") == ["Nothing is scheduled in the next 30 days."]


def test_moved_earnings_and_duplicates_are_listed_once(list_announcements, tmp_path):
    (tmp_path / "mine.csv").write_text(
        "time,kind,known\n2024-12-20T21:05Z,earnings,2024-11-01T12:00Z\n2024-12-12T21:05Z,earnings,2024-12-01T12:00Z\n"
        "2024-12-11T13:31Z,cpi,\n2025-03-12T20:05Z,earnings,\n"
    )
    rows = [line.split()[-3:] for line in list_announcements("--days", 100, "--announcements", tmp_path / "mine.csv")]
    assert [day for day, _, kind in rows if kind == "earnings"] == ["2024-12-12", "2025-03-12"]
    assert [row for row in rows if row[0] == "2024-12-11"] == [["2024-12-11", "13:30", "cpi"]]


def test_running_engine_schedule_replaces_the_built_in_one(list_announcements, monkeypatch):
    moved = {(datetime(2024, 12, 12, 13, 30, tzinfo=UTC), "cpi"): 0.01}
    monkeypatch.setattr(announcements, "_fetch_expected_moves", lambda *_: moved)
    assert list_announcements("ACME", "--days", 3)[1:] == ["Thu 2024-12-12 08:30 2024-12-12 13:30 cpi 1.00%"]


def test_announcements_warns_when_range_exceeds_schedule(list_announcements):
    assert "complete only until" in list_announcements("--days", 30_000)[-1]
    assert "complete only until" in list_announcements(now=NOW + timedelta(30_000))[-1]


@pytest.mark.services
def test_announcements_adds_earnings_and_expected_moves_from_redis(list_announcements, redis_url, namespace):
    options = "--redis", redis_url, "--namespace", namespace, "--days", 3
    assert "no expected moves" in list_announcements("ACME", *options)[0]
    engine, market = Engine(), simulate_market(70, symbol="ACME", start="2024-08-30", implied=False)
    engine.run(market.batch[:-1])
    engine.update(
        {
            "type": "announcement",
            "symbol": "ACME",
            "time": "2024-12-09T20:56:00Z",
            "at": "2024-12-10T21:05:00Z",
            "kind": "earnings",
        }
    )
    with RedisStore(redis_url, namespace) as store:
        store.publish_forecasts([engine.run(market.batch[-1:])], get_outlook=engine.outlook)
    moves = {kind: float(move[:-1]) for *_, kind, move in map(str.split, list_announcements("ACME", *options)[1:])}
    assert list(moves) == ["earnings", "cpi", "ecb"] and moves["earnings"] > moves["cpi"] > 0
