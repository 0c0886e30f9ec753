"""End-to-end tests of the vendor commands, on the real clock and against loopback servers."""

import os
import re
import signal
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from support.command_process import TIMEOUT_SECONDS, CommandProcess
from support.fake_orats import FakeOrats
from support.fake_vendors import TOKEN, FakeMarket, FakeTimer, FakeTradier, FakeYahoo, parse_ny_time

import volstream
from volstream.producers.vendors.poller import Timer

CUSTOM_SOURCE_CODE = """
import os
import yfinance
from support.fake_vendors import create_loopback_session
from volstream.producers.vendors.yahoo import Yahoo

class LoopbackYahoo(Yahoo):
    def __init__(self, url):
        yfinance.set_tz_cache_location(os.getcwd())
        super().__init__(create_loopback_session(url))
"""


@pytest.fixture
def start_command(tmp_path):
    processes = []

    def start_process(*arguments, **env):
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        env |= {"PYTHONPATH": paths, "VOLSTREAM_STATE": "state"}
        processes.append(stack.enter_context(CommandProcess(tmp_path, "volstream", *arguments, **env)))
        return processes[-1]

    with ExitStack() as stack:
        yield start_process
    for command in processes:
        assert "s3cret" not in command.read_output() and "Traceback" not in command.read_output()


@pytest.fixture(scope="module")
def market():
    return FakeMarket(f"{datetime.now(UTC) - timedelta(days=20):%Y-%m-%d}", days=20)


def test_live_serves_forecasts_survives_kill_and_rejects_second_instance(start_command, market, tmp_path):
    (tmp_path / "my_source.py").write_text(CUSTOM_SOURCE_CODE)
    with FakeYahoo(Timer(), {"^GSPC": market}) as yahoo:
        arguments = "live", "^gspc", "--source", "my_source:LoopbackYahoo", "--source-url", yahoo.url, "--port", "0"
        first = start_command(*arguments)
        first.wait_until(lambda: "\nSPX " in first.read_output(), "the first forecast table")
        address = re.search(r"Monitor at (\S+)", first.read_output())[1]
        metrics = httpx.get(f"{address}metrics", trust_env=False, timeout=TIMEOUT_SECONDS).text
        assert 'volstream_producer_polls_total{outcome="ok",source="loopbackyahoo"}' in metrics
        assert httpx.get(address, trust_env=False, timeout=TIMEOUT_SECONDS).is_success
        assert "another `volstream live`" in start_command(*arguments).wait_for_exit(code=1)
        first.process.kill()
        first.process.wait()
        yahoo.markets = {}
        second = start_command(*arguments)
        second.wait_until(lambda: "\nSPX " in second.read_output(), "the second forecast table")
        second.process.send_signal(signal.SIGTERM)
        assert "\nSPX " in second.wait_for_exit()


def test_live_prints_non_ascii_book_name_in_ascii_locale(start_command, market, tmp_path):
    (tmp_path / "books.csv").write_text("book,symbol,value\nGénéral,SPX,1000000\n", "utf-8")
    with FakeTradier(Timer(), {"SPX": market}) as vendor:
        arguments = "live", "--books", "books.csv", "--once", "--source", "tradier"
        locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        output = start_command(*arguments, "--source-url", vendor.url, TRADIER_TOKEN=TOKEN, **locale).wait_for_exit()
    assert re.search(r"^SPX .*^G\S+ral .*1,000,000", output, re.DOTALL | re.MULTILINE), output


def test_produce_live_and_produce_orats_feed_a_worker(start_command, market, kafka_address, redis_url, namespace):
    first_day = f"{datetime.now(UTC) - timedelta(days=40):%Y-%m-%d}"
    with FakeTradier(Timer(), {"SPX": market}) as vendor, FakeOrats(Timer(), first_day=first_day) as orats:
        common_arguments = "SPX", "--once", "--kafka", kafka_address, "--namespace", namespace, "--orats-url", orats.url
        env = {"TRADIER_TOKEN": TOKEN, "ORATS_TOKEN": TOKEN, "VOLSTREAM_METRICS_PORT": "0"}
        start_command(
            "produce", "live", *common_arguments, "--source", "tradier", "--source-url", vendor.url, **env
        ).wait_for_exit()
        start_command("produce", "orats", *common_arguments, **env).wait_for_exit()
    service_options = "--kafka", kafka_address, "--redis", redis_url, "--namespace", namespace
    start_command("consume", *service_options, "--exit-at-end", "--metrics-port", "0").wait_for_exit()
    with volstream.Client(redis_url, namespace) as client:
        assert 0.13 <= client.get("SPX").iv_30d <= 0.19


@pytest.mark.parametrize("name", ["orats.csv", "orats.parquet"])
def test_saved_orats_history_has_the_features_and_replays(start_command, tmp_path, name):
    with FakeOrats(FakeTimer(parse_ny_time("2024-12-03 09:00"))) as orats:
        arguments = "save-orats", "spx", "NDX", "--orats-url", orats.url, "--out", name
        assert "Saved 88 rows" in start_command(*arguments, ORATS_TOKEN=TOKEN).wait_for_exit()
    saved = (pd.read_csv if name.endswith("csv") else pd.read_parquet)(tmp_path / name)
    spx = saved[saved["ticker"] == "SPX"]
    log_return = np.log(spx["pxAtmIv"]).diff()
    expected = {
        "hv_ratio_10_60": spx["orHv10d"] / spx["orHv60d"],
        "iv_ratio_30_60": spx["iv30d"] / spx["iv60d"],
        "hv_iv_spread_30": (spx["orHv60d"] - spx["iv30d"]) / 100,
        "hv_rolling_mean_10": spx["orHv10d"].rolling(5).mean() / 100,
        "iv_rolling_mean_30": spx["iv30d"].rolling(5).mean() / 100,
        "log_return": log_return,
        "iv_term_structure": (spx["iv90d"] - spx["iv30d"]) / 100,
        "price_volatility": log_return.rolling(5).std(),
    }
    pd.testing.assert_frame_equal(spx[list(expected)], pd.DataFrame(expected))
    bars = FakeMarket(days=2).ticks
    tape = pd.DataFrame({"time": pd.to_datetime(bars["time"], unit="us", utc=True), "close": bars["price"]})
    forecasts = volstream.replay(tape, symbol="SPX", orats=tmp_path / name)
    assert forecasts["iv_30d"].iloc[-1] == pytest.approx(orats.compute_iv(parse_ny_time("2024-11-04 15:46")) / 100)


def test_save_orats_reports_errors_and_keeps_existing_file(start_command, tmp_path):
    (tmp_path / "old.csv").write_text("kept")
    with FakeOrats(FakeTimer(parse_ny_time("2024-12-03 09:00"))) as orats:
        arguments = "save-orats", "--orats-url", orats.url, "--out", "old.csv", "SPX"
        assert "ORATS_TOKEN" in start_command(*arguments).wait_for_exit(code=1)
        assert "Invalid token ***" in start_command(*arguments, ORATS_TOKEN="s3cret-but-old").wait_for_exit(code=1)
        assert "was shut" in start_command(*arguments, "--day", "2024-11-28", ORATS_TOKEN=TOKEN).wait_for_exit()
    assert (tmp_path / "old.csv").read_text() == "kept"
