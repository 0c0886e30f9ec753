"""Portfolio risk in `replay`."""

import pandas as pd
import pytest
from typer.testing import CliRunner

from volstream import VolstreamError, replay
from volstream.cli.app import build_app
from volstream.pipelines.replay import portfolio
from volstream.producers.simulator import simulate_markets

BOOKS = """Book,Ticker,Value,Limit
long,^GSPC,"1,250,000",40000
long,AAPL,500,
=pair,SPX,(500),
=pair,AAPL,500,
"""


@pytest.fixture(scope="module")
def tape():
    return pd.concat(market.tape() for market in simulate_markets(12, 0, {"SPX": {}, "AAPL": {}, "V": {}}).values())


@pytest.fixture
def run_replay(tape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tape.to_parquet("tape.parquet")
    (tmp_path / "books.csv").write_text(BOOKS)

    def run_replay(arguments):
        command = ["replay", "tape.parquet", *arguments.split()]
        return CliRunner().invoke(build_app(), command, catch_exceptions=False).output

    return run_replay


def test_command_output_equals_python_replay_for_any_buffer_size(run_replay, tape, monkeypatch):
    expected, positions = (replay(tape, books="books.csv", by_position=by_position) for by_position in (False, True))
    monkeypatch.setattr(portfolio, "_MAX_BUFFERED_SUMMARIES", 100)
    *_, summary_line, _, _, long_book_line = run_replay(
        "--books books.csv --books-out b.parquet --positions-out p.csv"
    ).splitlines()
    actual = pd.read_parquet("b.parquet").sort_values(["book", "time"], ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected)
    assert summary_line == f"Wrote {2 * 12 * 78:,} book records to b.parquet."
    assert f"{expected.value_at_risk_99_1d.iloc[-1]:,.0f}  " in long_book_line
    assert long_book_line.split()[3] == "1,250,500"
    summed = positions.groupby(["book", "time"]).contribution.sum()
    assert summed.to_numpy() == pytest.approx(expected.value_at_risk_99_1d.to_numpy())
    assert set(pd.read_csv("p.csv").book) == {"long", "'=pair"}


def test_covariance_table_gives_each_books_last_variance(run_replay, tape):
    run_replay("--books books.csv --covariance-out c.parquet")
    table = pd.read_parquet("c.parquet")
    pd.testing.assert_frame_equal(table, replay(tape, books="books.csv", covariance=True))
    last = replay(tape, books="books.csv").iloc[-1]
    values = pd.Series({"AAPL": 500, "SPX": 1_250_000})
    assert set(table.time) == {last.time}
    for horizon in ("1d", "10d"):
        matrix = table.pivot(index="symbol", columns="other_symbol", values=f"covariance_{horizon}")
        assert values @ matrix @ values == pytest.approx(last[f"variance_{horizon}"])


def test_days_before_start_only_warm_up_books(run_replay, tape):
    full_run, late_start_run = replay(tape, books="books.csv"), replay(tape, books="books.csv", start="2010-01-15")
    pd.testing.assert_frame_equal(late_start_run, full_run[full_run.time > "2010-01-15"].reset_index(drop=True))


def test_constituent_missing_from_tape_degrades_every_record(tape, caplog):
    books = pd.DataFrame({"book": "x", "symbol": ["SPX", "APPL"], "value": 1.0})
    records = replay(tape, books=books)
    assert "no prices of APPL" in caplog.text
    assert (set(records.status), records.faults.iloc[-1], len(records)) == ({"degraded"}, "APPL: unknown", 12 * 78)
    with pytest.raises(VolstreamError, match="none of the books' symbols: APPL"):
        replay(tape, books=books[1:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--books-out b.csv", "need the positions"),
        ("--covariance-out c.csv", "need the positions"),
        ("--books books.csv --books-out books.csv", "is also an input"),
        ("--books books.csv --books-out b.csv --out b.csv", "a file of their own"),
        ("--books books.csv --books-out b.txt", "--books-out takes a file"),
    ],
)
def test_invalid_portfolio_flags_are_rejected(run_replay, arguments, cause):
    with pytest.raises(VolstreamError, match=cause):
        run_replay(arguments)


@pytest.mark.parametrize("rate_symbol", ["EURUSD", "EURUSD=X", "EUR/USD"])
def test_base_currency_uses_rate_from_tape_that_no_book_holds(tape, rate_symbol):
    rate_tape = tape[tape.symbol == "V"].assign(symbol=rate_symbol)
    books = pd.DataFrame({"book": "x", "symbol": ["AAPL"], "quantity": 10.0})
    last_prices = tape.groupby("symbol").close.last()
    records = replay(pd.concat([tape, rate_tape]), books=books, base_currency="eur", calendar="XNYS")
    assert records.currency.iloc[-1] == "EUR"
    assert records.net.iloc[-1] == pytest.approx(10 * last_prices["AAPL"] / last_prices["V"])


def test_missing_rate_is_logged_and_degrades_book(run_replay, caplog):
    output = run_replay("--books books.csv --base-currency JPY")
    assert "no exchange rate USDJPY" in caplog.text + output
    assert "no_rate" in output


def test_snapshot_mode_closes_omitted_position(run_replay, tmp_path):
    rows = "x,SPX,100,2010-01-04\nx,AAPL,20,2010-01-04\nx,SPX,300,2010-01-12\n"
    (tmp_path / "books.csv").write_text(f"book,symbol,value,time\n{rows}")
    for mode, expected_gross in {"changes": 320, "snapshot": 300}.items():
        run_replay(f"--books books.csv --position-mode {mode} --timezone UTC --books-out {mode}.parquet")
        assert pd.read_parquet(f"{mode}.parquet").gross.iloc[-1] == expected_gross
