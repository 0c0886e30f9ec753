"""`volstream replay`: its summary, output files and errors."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from support.sample_tapes import label_by_start, make_bar_frame, to_local_times, write_csv
from typer.testing import CliRunner

from volstream import Engine, VolstreamError, replay
from volstream.cli.app import build_app

BARS = make_bar_frame()


def run_replay(*arguments):
    return CliRunner().invoke(build_app(), ["replay", *map(str, arguments)], catch_exceptions=False).output


@pytest.fixture
def tape(tmp_path):
    return write_csv(to_local_times(label_by_start(make_bar_frame(hours=("09:30", "16:05")))), tmp_path / "tape.csv")


def test_summary_reports_parsing_counts_and_latest_forecast(tape):
    parsing_line, event_line, forecast_line, *_, latest_line = run_replay(tape).splitlines()
    assert parsing_line == (
        f"Read {tape} as SPX: 5-minute bars labelled by their start on XNYS, times in America/New_York, "
        "prices from 'close'. Rows left out: 3 outside trading hours."
    )
    assert "used" in event_line
    assert forecast_line.startswith("Made 234 forecasts")
    assert latest_line.split()[:3] == ["SPX", "2024-03-13", "20:00"]
    assert f"{replay(tape)['vol_1d'].iloc[-1]:.1%}" in latest_line


@pytest.mark.parametrize("name", ["out.parquet", "out.CSV", "new/out.csv.gz"])
def test_output_file_equals_python_replay(tape, name):
    out, expected = tape.parent / name, replay(tape, start="2024-03-11")
    run_replay(tape, "--from", "2024-03-11", "--out", out)
    if name.endswith(".parquet"):
        actual = pd.read_parquet(out)
    else:
        text = pd.read_csv(out, dtype=str)
        flags = {name: text[name] == "true" for name in expected.select_dtypes(bool)}
        actual = text.assign(**flags).astype(expected.dtypes)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_symbols_are_escaped_for_spreadsheets_and_terminals(tmp_path):
    symbols = ["=1+1", "@SUM(A1)", '[red]a,"b":smile:']
    write_csv(pd.concat(BARS[:3].assign(symbol=symbol) for symbol in symbols), tmp_path / "tape.csv")
    summary = run_replay(tmp_path / "tape.csv", "--out", tmp_path / "out.csv")
    assert all(symbol in summary for symbol in symbols)
    assert list(pd.read_csv(tmp_path / "out.csv")["symbol"].unique()) == ["'=1+1", "'@SUM(A1)", symbols[2]]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_failure_keeps_existing_output_and_removes_temporary_file(tape, monkeypatch, name):
    def raise_error(*_):
        raise VolstreamError("midway")

    (tape.parent / name).write_text("earlier")
    monkeypatch.setattr(Engine, "latest", raise_error)
    with pytest.raises(VolstreamError, match="midway"):
        run_replay(tape, "--out", tape.parent / name)
    assert {path.name for path in tape.parent.iterdir()} == {"tape.csv", name}
    assert (tape.parent / name).read_text() == "earlier"


@pytest.mark.parametrize(
    ("out", "cause"),
    [("tape.csv", "also an input"), ("out.xlsx", r"ends in \.parquet"), ("tape.csv/out.csv", "cannot write")],
)
def test_invalid_output_path_is_rejected(tape, out, cause):
    original_bytes = tape.read_bytes()
    with pytest.raises(VolstreamError, match=cause):
        run_replay(tape.parent, "--out", tape.parent / out)
    assert tape.read_bytes() == original_bytes


def test_error_is_one_line_without_traceback(tmp_path):
    path = write_csv(make_bar_frame(minutes=30), tmp_path / "tape.csv")
    process = subprocess.run(
        [Path(sys.executable).with_name("volstream"), "replay", path], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert "30-minute bars are too coarse" in process.stderr


def test_outcomes_are_added_to_the_file_and_null_where_unknown(tape):
    run_replay(tape, "--outcomes", "--out", tape.parent / "out.parquet")
    actual = pd.read_parquet(tape.parent / "out.parquet")
    pd.testing.assert_frame_equal(actual, replay(tape, outcomes=True), check_exact=True)
    assert actual["outcome_1d"][77] == pytest.approx(actual["rv_today_total"][155])
    assert pq.read_table(tape.parent / "out.parquet")["outcome_1d"].null_count == actual["outcome_1d"].isna().sum()
