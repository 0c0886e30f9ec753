"""`volstream demo`: the accuracy report and the simulated session."""

import re
from collections import defaultdict
from itertools import islice

import pytest
from support.command_process import CommandProcess
from typer.testing import CliRunner

from volstream.cli.app import build_app
from volstream.consumers.diagnostics import compute_realized_to_expected, get_feed_state
from volstream.pipelines.demo.accuracy import run_forecast_demo
from volstream.pipelines.demo.session import DemoSession


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_demo_forecasts_beat_trailing_baseline(seed):
    for comparison in run_forecast_demo(seed).by_horizon.values():
        assert comparison.compute_median_relative_error(comparison.forecast) < comparison.compute_median_relative_error(
            comparison.trailing
        )


@pytest.mark.parametrize("charset", ["utf-8", "cp1252"])
def test_demo_prints_simulation_notice_forecasts_and_true_volatility(charset):
    result = CliRunner(charset=charset).invoke(build_app(), ["demo"])
    assert result.exit_code == 0
    assert result.stdout.startswith("SIMULATED MARKET")
    daily = run_forecast_demo(0).by_horizon["1d"]
    assert re.search(rf"1 day\W+{daily.forecast[-1]:.1%}\W+{daily.truth[-1]:.1%}", result.stdout)
    assert re.search(
        r"Announcements ahead.*UTC +\w+ +\d\.\d\d%.*A book of three.*TECH\W+10,000,000", result.stdout, re.S
    )


def test_demo_session_reaches_expected_feed_states():
    session, latest, books, names_by_state = DemoSession(0), {}, {}, defaultdict(set)

    def record_latest(forecasts, records):
        latest.update({batch.symbol: batch[-1:].to_forecasts()[0] for batch in forecasts if len(batch)})
        books.update({book.book: book for batch in records for book in batch.records()})

    for bar_index, now in enumerate(islice(session.run(record_latest), 80)):
        if bar_index == 0:
            assert [name for name, book in books.items() if book.limit_used > 1] == ["Tech against market"]
            assert compute_realized_to_expected(latest["SIM-GAP"]) > 3
            assert latest["SIM-LARGE"].next_announcement == "fomc"
        for name, record in (latest | books).items():
            assert record.time <= now
            names_by_state[get_feed_state(record, now)].add(name)
    assert (names_by_state["halted"], names_by_state["stale"]) == ({"SIM-HALTS"}, {"SIM-OUTAGE"})
    assert names_by_state["live"] == names_by_state["closed"] == {*latest, *books}


def test_watch_serves_forecasts_and_metrics_and_stops_cleanly(tmp_path):
    with CommandProcess(tmp_path, "volstream", "demo", "--watch", "--port", "0") as demo:
        demo.wait_until(lambda: demo.http_get("/api/symbol?symbol=SIM-LARGE").is_success, "a forecast")
        assert "volstream_forecasts_total" in demo.http_get("/metrics").text
        demo.wait_until(lambda: "Simulated market at http://127.0.0.1:" in demo.read_output(), "the address")
        demo.process.terminate()
        demo.wait_for_exit()
