"""`volstream get`: tables, JSON, exit codes, --at, --watch and --until."""

import json
import math
import os
import pty
import re
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from pathlib import Path

import pytest
import services
from support.command_process import CommandProcess
from support.recent_records import make_recent_book, make_recent_records, make_records_per_feed_state
from typer.testing import CliRunner

from volstream import Client, Engine
from volstream.cli.app import build_app
from volstream.cli.options.until import parse_until_option
from volstream.consumers.sinks.archive.writer import ArchiveWriter
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.producers.simulator import simulate_market
from volstream.stream.errors import SettingsError, VolstreamError
from volstream.stream.schema.book import decode_book, encode_book
from volstream.stream.schema.forecast import decode_forecast
from volstream.stream.schema.forecast_batch import DETAIL_CODES, REASON_CODES
from volstream.stream.schema.outlook import encode_outlook

COMMAND = Path(sys.executable).with_name("volstream")


@pytest.fixture
def store(redis_url, namespace):
    with RedisStore(redis_url, namespace) as store:
        yield store


@pytest.fixture
def run_get(redis_url, namespace):
    connection_options = ["--redis", redis_url, "--namespace", namespace]
    return lambda *arguments: CliRunner().invoke(build_app(), ["get", *arguments, *connection_options])


def test_json_output_equals_redis_record(store, run_get):
    batches = [make_recent_records("SPX"), make_recent_records("[red]A")]
    store.publish_forecasts(batches)
    result = run_get("^GSPC", "[red]A", "--json")
    assert (result.exit_code, result.stderr) == (0, "")
    assert list(map(decode_forecast, result.stdout.splitlines())) == [batch.to_forecasts()[-1] for batch in batches]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "line_count", "message"),
    [
        (["HALT", "SHUT", "LATE"], 0, 3, ""),
        (["LIVE", "DEAD"], 3, 2, "stale, past valid_until: DEAD"),
        (["DEAD", "--allow-stale"], 0, 1, ""),
        (["DEAD", "NONE", "--allow-stale"], 4, 1, "no forecast for NONE"),
        ([], 3, 5, "DEAD"),
    ],
)
def test_exit_code_reports_stale_and_missing_records(store, run_get, arguments, exit_code, line_count, message):
    store.publish_forecasts(make_records_per_feed_state())
    result = run_get(*arguments, "--json")
    assert (result.exit_code, len(result.stdout.splitlines())) == (exit_code, line_count)
    assert message in result.stderr


def test_empty_namespace_exits_as_missing(run_get):
    assert run_get().exit_code == 4


def test_table_shows_each_feed_state(store, run_get):
    store.publish_forecasts([*make_records_per_feed_state(), make_recent_records("{0}", price=4742.8, vol_1d=0.987)])
    lines = {line.split()[0]: line.split() for line in run_get().stdout.splitlines()[1:]}
    feed_states = [lines[symbol][1] for symbol in ("LIVE", "LATE", "HALT", "SHUT", "DEAD")]
    assert feed_states == ["live", "delayed", "halted", "closed", "STALE"]
    assert {"4,742.80", "98.7%"} < set(lines["{0}"])
    assert lines["HALT"][-2:] == ["degraded:", "no_trades"]


def test_at_option_reads_from_archive(tmp_path, namespace, run_get):
    records = make_recent_records("SPX", 10)
    with ArchiveWriter(tmp_path, namespace) as archive:
        archive.append([records])
    forecasts = records.to_forecasts()

    def run_get_at(timestamp, symbol="SPX"):
        return run_get(symbol, "--json", "--archive", str(tmp_path), "--at", timestamp.isoformat())

    now = run_get_at(datetime.now(UTC), "^GSPC")
    assert (now.exit_code, decode_forecast(now.stdout)) == (0, forecasts[-1])
    assert "not yet available" not in now.stderr
    earlier = run_get_at(forecasts[3].time + timedelta(seconds=299))
    assert decode_forecast(earlier.stdout) == forecasts[3]
    assert "not yet available" in earlier.stderr
    assert run_get_at(forecasts[-1].time + timedelta(hours=1)).exit_code == 3
    assert run_get_at(forecasts[0].time - timedelta(seconds=1)).exit_code == 4


@pytest.mark.parametrize("time", ["2024-01-02 15:00", "2024-01-02", "yesterday", "0001-01-01T00:00+05:00"])
def test_at_option_requires_time_zone(tmp_path, run_get, time):
    error = run_get("SPX", "--archive", str(tmp_path), "--at", time).exception
    assert isinstance(error, SettingsError)
    assert "zone" in str(error)


def test_get_imports_no_heavy_library(store, redis_url, namespace):
    store.publish_forecasts([make_recent_records("SPX")])
    command = [
        sys.executable,
        "-X",
        "importtime",
        COMMAND,
        "get",
        "SPX",
        "--redis",
        redis_url,
        "--namespace",
        namespace,
    ]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "redis" in imported_modules
    assert not imported_modules & {"numpy", "pandas", "numba", "pyarrow", "rich", "starlette", "kafka"}


@pytest.mark.services
def test_watch_prints_each_change_and_survives_redis_restart(tmp_path):
    records = make_recent_records("SPX", 2)
    with (
        services.Redis(tmp_path) as redis,
        RedisStore(redis.url) as store,
        CommandProcess(tmp_path, "volstream", "get", "SPX", "--watch", "--json", "--redis", redis.url) as watch,
    ):

        def wait_for_output(text, count=1):
            watch.wait_until(lambda: watch.read_output().count(text) >= count, text)

        wait_for_output("no forecast for SPX")
        store.publish_forecasts([records[:1]])
        wait_for_output('"symbol"')
        redis.stop()
        wait_for_output("CONNECTION LOST")
        redis.start()
        store.publish_forecasts([records])
        wait_for_output('"symbol"', 2)
        watch.process.terminate()
        lines = watch.wait_for_exit().splitlines()
    assert [json.loads(line)["price"] for line in lines if line.startswith("{")] == records.rows["price"].tolist()


def test_watch_redraws_a_terminal(store, redis_url, namespace):
    master_fd, slave_fd = pty.openpty()
    store.publish_forecasts([make_recent_records("[bold]A", price=1111)])
    command = [COMMAND, "get", "--watch", "--redis", redis_url, "--namespace", namespace]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "150"}
    with subprocess.Popen(command, stdout=slave_fd, env=environment) as process, os.fdopen(master_fd) as output:
        os.close(slave_fd)
        lines = islice(output, 500)
        try:
            assert "[bold]A" in next(line for line in lines if "1,111.00" in line)
            store.publish_forecasts([make_recent_records("[bold]A", 1, age_seconds=0, price=2222)])
            assert any("2,222.00" in line for line in lines)
        finally:
            process.kill()


def test_report_explains_status_and_volatility_change(store, run_get):
    suspect_fields = {
        "status": 2,
        "reason": REASON_CODES.index("level_shift"),
        "detail": DETAIL_CODES.index("move_in_doubt"),
    }
    changes = dict.fromkeys(("change_trading", "change_implied", "change_announcements", "change_calendar"), 0)
    store.publish_forecasts(
        [
            make_recent_records(
                "SPX", vol_1d=0.4, change_gap=math.log(4), next_announcement=b"fomc", **suspect_fields, **changes
            )
        ]
    )
    output = run_get("SPX").stdout
    for expected_text in (
        "degraded: level_shift (move_in_doubt)",
        "may be a bad price",
        "Vol 1d was 20.0% at the last close. In points since: the opening gap +20.0.",
        "Next announcement: fomc at",
    ):
        assert expected_text in output


def test_unreadable_record_is_reported_and_others_are_printed(store, run_get, namespace):
    store.publish_forecasts([make_recent_records("BAD"), make_recent_records("SPX")])
    with store.connection.borrow_client() as redis:
        redis.set(f"{namespace}:forecast:BAD", "{")
    result = run_get("--json")
    assert (result.exit_code, decode_forecast(result.stdout).symbol) == (1, "SPX")
    assert "cannot read BAD" in result.stderr


def test_book_report_shows_limit_utilization(store, run_get, namespace):
    store.publish_forecasts([make_recent_records("SPX")])
    books = [make_recent_book("Macro", 120_000), make_recent_book("Old", age_seconds=900)]
    with store.connection.borrow_client() as redis:
        for book in books:
            redis.set(f"{namespace}:book:{book.book}", encode_book(book))
            redis.zadd(f"{namespace}:books", {book.book: 1})
    default_result, macro_result = run_get(), run_get("--book", "Macro")
    assert (default_result.exit_code, macro_result.exit_code) == (0, 0)
    assert re.search(r"Macro +live.* 120,000 +100,000 +120% .*OVER LIMIT\nOld +STALE", default_result.stdout)
    assert "Largest parts of the VaR: SPX 150,000, NDX -30,000." in macro_result.stdout
    wildcard_result = run_get("--book", "*", "--json")
    assert (wildcard_result.exit_code, list(map(decode_book, wildcard_result.stdout.splitlines()))) == (3, books)
    assert run_get("--book", "None").exit_code == 4


@pytest.fixture(scope="module")
def good_friday_eve():
    """Return the forecasts and outlook as of Thursday 2024-03-28 12:00 in New York."""
    engine = Engine()
    events = simulate_market(20, 1, "SPX", start="2024-03-01", implied=False).batch
    return engine.run(events[:-48]), engine.outlook("SPX")


@pytest.mark.parametrize(
    ("text", "timestamp"),
    [
        ("close", "2024-03-28T20:00Z"),
        ("today", "2024-03-28"),
        ("Tomorrow's close", "2024-04-01"),
        ("tomorrow 9:35", "2024-04-01T13:35Z"),
        ("tuesday", "2024-04-02"),
        ("2024-06-21", "2024-06-21"),
        ("14:30", "2024-03-28T18:30Z"),
        ("2024-04-02 14:30", "2024-04-02T18:30Z"),
        ("2024-04-02T14:30:00Z", "2024-04-02T14:30Z"),
        ("2024-04-02 14:30 UTC", "2024-04-02T14:30Z"),
        ("2024-04-02T14:30-05:00", "2024-04-02T19:30Z"),
        ("2024-04-02 14:30 Europe/London", "2024-04-02T13:30Z"),
    ],
)
def test_until_parses_supported_formats(good_friday_eve, text, timestamp):
    records, outlook = good_friday_eve
    expected = (datetime if "T" in timestamp else date).fromisoformat(timestamp)
    assert parse_until_option(text, outlook, records[-1:].to_forecasts()[0].time) == expected


@pytest.mark.parametrize(
    "text", ["", "t", "soon", "04/05/2024", "2024-02-30", "25:00", "14:30 Mars/Olympus", "14:30 America/Indiana"]
)
def test_until_rejects_ambiguous_or_invalid_time(good_friday_eve, text):
    with pytest.raises(SettingsError, match="--until takes"):
        parse_until_option(text, good_friday_eve[1], datetime(2024, 3, 28, tzinfo=UTC))


def test_until_matches_client_projection(store, run_get, good_friday_eve, redis_url, namespace):
    records, outlook = good_friday_eve
    store.publish_forecasts([records])
    assert "no outlook yet" in str(run_get("SPX", "--until", "close").exception)
    with store.connection.borrow_client() as redis:
        redis.set(f"{namespace}:outlook:SPX", encode_outlook(outlook))
    with Client(redis_url, namespace) as client:
        expected = client.until("SPX", date(2024, 4, 1), allow_stale=True)
    result = run_get("^GSPC", "--until", "tomorrow", "--json")
    assert (result.exit_code, json.loads(result.stdout)["variance"]) == (3, expected.variance)
    assert re.search(
        rf"2024-04-01 20:00 .* {expected.value_at_risk_99:.2%}", run_get("SPX", "--until", "2024-04-01").stdout
    )
    assert isinstance(run_get("SPX", "--until", "2025-01-02").exception, VolstreamError)
