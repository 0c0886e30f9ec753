"""`volstream backtest`, `evaluate` and `audit`."""

import sys

import pandas as pd
import pytest
from support.daily_data import make_daily_table
from typer.testing import CliRunner

from volstream import VolstreamError
from volstream.cli.app import build_app
from volstream.producers.simulator import simulate_market
from volstream.research.leak_audit import runner as audit_runner

USER_CODE = """
from sklearn.linear_model import Ridge
from sibling_module import WINDOW

ridge = Ridge(alpha=5)

def trailing(close):
    return close.rolling(WINDOW).mean()

def centred(table):
    return table[["close", "rv"]].assign(rv=table["rv"].rolling(7, center=True).mean())
"""


def run_command(*arguments):
    return CliRunner().invoke(build_app(), arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "sibling_module.py").write_text("WINDOW = 5")
    (tmp_path / "user_code.py").write_text(USER_CODE)
    make_daily_table(250)[::-1].to_csv("daily.csv", index=False)


def test_backtest_prints_the_table_that_it_saves():
    arguments = ("--model", "har,ewma", "--model", "user_code.py:ridge", "--symbol", "[bold]X", "--out", "results")
    headline, _, _, best, *rest, last = run_command("backtest", "daily.csv", *arguments).stdout.splitlines()
    scores = pd.read_parquet("results/scores.parquet")
    assert set(scores["model"]) == {"har", "ewma", "ridge"}
    assert headline.startswith("[bold]X: 1-day variance, 149 days")
    assert {scores["model"][0], f"{scores['qlike'][0]:.3f}"} <= set(best.split())
    assert last == "Report: results/report.html"
    latest_forecast = pd.read_parquet("results/coming.parquet").iloc[-1]
    assert rest[-1].split()[:2] == [latest_forecast["model"], f"{100 * (252 * latest_forecast['forecast']) ** 0.5:.2f}"]


def test_evaluate_reads_replay_output():
    simulate_market(40, symbol="=X").tape().to_parquet("tape.parquet")
    run_command("replay", "tape.parquet", "--out", "forecasts.csv.gz")
    headline, *lines, last = run_command("evaluate", "forecasts.csv.gz", "--symbol", "=X").stdout.splitlines()
    exceptions = pd.read_parquet("evaluation/risk.parquet")["exceptions"][0]
    assert headline.startswith("=X: forecasts published from 2010-01-04")
    assert ["99%", "1d", str(exceptions), "of", "39"] in [line.split()[:5] for line in lines]
    assert last == "Report: evaluation/report.html"
    with pytest.raises(VolstreamError, match="would be lost"):
        run_command("backtest", "daily.csv", "--out", "evaluation")


def test_replay_of_a_daily_file_points_to_the_backtest():
    with pytest.raises(VolstreamError, match=r"daily.*volstream backtest"):
        run_command("replay", "daily.csv")


def test_backtest_rejects_invalid_output_directory_before_reading_input():
    with pytest.raises(VolstreamError, match=r"cannot write to the directory daily\.csv"):
        run_command("backtest", "absent.csv", "--out", "daily.csv")


def test_audit_passes_a_trailing_mean_on_a_file_that_is_newest_first():
    result = run_command("audit", "user_code.py:trailing", "--table", "daily.csv", "--column", "close", "--cuts", "9")
    assert (result.exit_code, result.stdout) == (0, "user_code.py:trailing: no look-ahead at 9 cuts\n")


def test_audit_fails_a_centred_mean():
    result = run_command("audit", "user_code.py:centred", "--table", "daily.csv", "--cuts", "9")
    assert (result.exit_code, result.stdout) == (1, "user_code.py:centred: LEAKS, reads 3 steps ahead, in rv (3)\n")


def test_audit_of_built_ins_expects_only_the_example_to_leak(monkeypatch):
    monkeypatch.setattr(audit_runner, "list_built_in_names", lambda: ["har", audit_runner.LEAKING_EXAMPLE_NAME])
    result = run_command("audit", "--cuts", "9")
    assert result.exit_code == 0
    assert "two-sided-wavelets: LEAKS, reads 49 steps ahead" in result.stdout
    assert run_command("audit", audit_runner.LEAKING_EXAMPLE_NAME, "--cuts", "9").exit_code == 1
