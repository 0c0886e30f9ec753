"""Alert rule validation, alert deduplication and webhook delivery."""

import asyncio
import json
import logging
import subprocess
import threading
import tomllib
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pandas as pd
import pytest
from msgspec.structs import replace
from services import wait_until
from support.recent_records import make_recent_book, make_recent_records

from volstream import Engine
from volstream.monitor import MemoryRecordSource, serve_in_background
from volstream.monitor.alerts import parse_alert_settings, webhook
from volstream.monitor.alerts.tracker import AlertTracker
from volstream.monitor.record_kinds import BOOK_RECORDS, SYMBOL_RECORDS
from volstream.producers.files.reader import read_tapes
from volstream.stream.errors import SettingsError

HIGH_VOLATILITY_CONFIG = 'defaults = false\nrules.high = {field = "vol_1d", above = 0.4}'


def parse_settings(text, state_directory=None):
    return parse_alert_settings(tomllib.loads(text), state_directory)


class AlertHarness:
    """Evaluates records at minute offsets from a start time, and records the minute at which each alert is sent."""

    def __init__(self, text):
        self.tracker = AlertTracker(parse_settings(text).rules)
        (self.base_record,) = make_recent_records("SPX", 1, age_seconds=0).to_forecasts()
        self.sent_minutes = []

    def evaluate_record(self, minute, condition="live", bar_age=0, **fields):
        now = self.base_record.time + timedelta(minutes=minute)
        bar = now - timedelta(minutes=bar_age)
        record = replace(self.base_record, time=bar, valid_until=now if condition == "closed" else bar, **fields)
        self.tracker.evaluate_rules(SYMBOL_RECORDS, record.symbol, record, condition, now)
        self.tracker.advance_time(now)
        due = [alert for alert in self.tracker.alerts if alert.stage == "due"]
        self.tracker.set_stage(due, "sent")
        self.sent_minutes += [minute] * len(due)


def test_alert_is_sent_once_while_value_oscillates_around_threshold():
    harness = AlertHarness(HIGH_VOLATILITY_CONFIG)
    for minute, vol in {0: 0.3, 5: 0.5, 10: 0.6, 15: 0.39, 20: 0.41, 25: 0.3, 80: 0.3, 90: 0.5, 1500: 0.5}.items():
        harness.evaluate_record(minute, vol_1d=vol)
    assert harness.sent_minutes == [5, 90]
    assert harness.tracker.build_summary()["active"][0].message == "vol_1d is 50.0%, above 40.0%"


def test_session_field_raises_new_alert_in_next_session():
    harness = AlertHarness("defaults = false\nrules.large_move = {}")
    for minute in (0, 5, 120, 120 + 17 * 60):
        harness.evaluate_record(minute, rv_today_total=1e-2, rv_today_total_expected=1e-4)
    assert harness.sent_minutes == [0, 120 + 17 * 60]


def test_alert_on_old_bar_is_not_sent():
    harness = AlertHarness('rules.high = {field = "vol_1d", above = 0.4}\nrules.extreme_volatility.enabled = false')
    for minute, condition in enumerate(["stale", "replay", "stale", "stale", "stale"]):
        harness.evaluate_record(minute, condition, bar_age=10**6, vol_1d=0.9)
    assert not harness.tracker.alerts
    harness.evaluate_record(10, "closed", bar_age=300, vol_1d=0.9)
    assert (harness.tracker.build_summary()["count"], harness.sent_minutes) == (1, [])
    harness.evaluate_record(700, vol_1d=0.9)
    assert harness.sent_minutes == [700]


def test_stale_feed_alerts_only_after_for_minutes():
    harness = AlertHarness("defaults = false\nrules.no_forecast = {}")
    for minute, condition in {0: "live", 7: "stale", 8: "live", 15: "stale", 17: "stale", 99: "stale"}.items():
        harness.evaluate_record(minute, condition)
    assert harness.sent_minutes == [17]
    started_late = AlertHarness("defaults = false\nrules.no_forecast = {}")
    for minute in (0, 2):
        started_late.evaluate_record(minute, "stale", bar_age=30)
    assert started_late.sent_minutes == [2]


@pytest.mark.parametrize(
    ("rule", "expected_match"),
    [
        ('field = "price", below = 100, above = 200', True),
        ('field = "price", above = 99', False),
        ('field = "iv_10d", below = 1', False),
        ('field = "jump", equals = true', True),
        ('field = "status", equals = ["ok", "warming"], symbols = ["^GSPC"]', True),
        ('field = "status", equals = "ok", symbols = "NDX"', False),
        ('field = "calendar", equals = "XNYS"', True),
        ('field = "gross", above = -1, books = "*"', False),
    ],
)
def test_rule_matches_numeric_string_and_boolean_fields(rule, expected_match):
    harness = AlertHarness(f"defaults = false\nrules.mine = {{{rule}}}")
    harness.evaluate_record(0, price=99.0, iv_10d=None, jump=True, status="ok", calendar="XNYS")
    assert bool(harness.sent_minutes) == expected_match


def test_refused_books_file_raises_critical_alert():
    tracker, book = AlertTracker(parse_settings("").rules), make_recent_book("Macro", 50_000)
    tracker.evaluate_rules(BOOK_RECORDS, "Macro", replace(book, detail="positions_refused"), "live", book.time)
    tracker.advance_time(book.time)
    assert [(alert.rule, alert.severity) for alert in tracker.alerts] == [("positions_refused", "critical")]


def test_over_limit_alert_ends_when_book_is_removed():
    tracker, book = AlertTracker(parse_settings("").rules), make_recent_book("Macro", 120_000)
    tracker.evaluate_rules(BOOK_RECORDS, "Macro", book, "live", book.time)
    tracker.advance_time(book.time)
    assert [(alert.rule, alert.message) for alert in tracker.alerts] == [
        ("over_limit", "limit_used is 120.0%, above 100.0%")
    ]
    tracker.remove_record(BOOK_RECORDS, "Macro", book.time)
    assert tracker.build_summary()["count"] == 0


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('rules.a = {field = "vol1d", above = 1}', "did you mean vol_1d"),
        ('rules.a = {field = "limit_used", above = 1}', "add books"),
        ('rules.a = {field = "vol_1d", above = 40}', "write 0.4 for 40%"),
        ('rules.a = {field = "vol_1d", above = nan}', "is a number"),
        ('rules.a = {field = "vol_1d"}', "`above`, `below`"),
        ('rules.a = {field = "price", above = 1, below = 2}', "must be the greater"),
        ('rules.a = {field = "vol_1d", over = 1}', "unknown field `over`"),
        ('rules.a = {field = "status", equals = "bad"}', "warming"),
        ('rules.a = {field = "status", above = 1}', "give `equals`"),
        ('rules.over_limit = {symbols = "SPX"}', "not both"),
        ("rules.a = 1", "Expected `object`"),
        ('webhook = "hooks.example/SECRET"', "must be a URL"),
        ('webhook = "https://hooks.example:SECRET"', "must be a URL"),
    ],
)
def test_invalid_alert_settings_are_rejected_with_reason(text, expected_message):
    with pytest.raises(SettingsError, match=expected_message) as error:
        parse_settings(text)
    assert "SECRET" not in str(error.value)


@contextmanager
def run_webhook_server(failure_count=0, get_status=lambda names: 200, retry_after=None):
    """Run a loopback webhook that fails its first `failure_count` requests. Yield its URL and (status, body) list."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = 503 if len(posts) < failure_count else get_status([alert["name"] for alert in body["alerts"]])
            self.send_response(status)
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            posts.append((status, body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/SECRET", posts
        server.shutdown()


def get_delivered_names(posts):
    return [alert["name"] for status, body in posts if status == 200 for alert in body["alerts"]]


def count_sent_alerts(state_directory):
    return sum(state_file.read_text().count('"stage":"sent"') for state_file in state_directory.glob("*.json"))


def test_webhook_retries_and_does_not_resend_after_restart(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "_SEND_INTERVAL_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "volstream")
    with run_webhook_server(failure_count=2) as (url, posts):
        alerts = parse_settings(f'webhook = "{url}"\n{HIGH_VOLATILITY_CONFIG}', tmp_path)
        for names in (["<!here>"], ["<!here>", "NDX"]):
            source = MemoryRecordSource()
            source.publish(make_recent_records("TAPE", 1, age_seconds=10**7, vol_1d=0.5))
            for name in names:
                source.publish(make_recent_records(name, 1, vol_1d=0.5))
            with serve_in_background(source, alerts=alerts):
                wait_until(
                    lambda names=names: count_sent_alerts(tmp_path) == len(get_delivered_names(posts)) == len(names),
                    "the alert",
                )
    assert get_delivered_names(posts) == ["<!here>", "NDX"]
    assert posts[0][1] == posts[2][1]
    assert "WARNING &lt;!here&gt;: high. vol_1d is 50.0%, above 40.0%" in posts[0][1]["text"]
    assert "answered 503" in caplog.text
    (state_file,) = tmp_path.iterdir()
    assert "SECRET" not in caplog.text + repr(alerts) + state_file.name + state_file.read_text()


def test_undelivered_alert_is_sent_after_restart(tmp_path):
    with run_webhook_server(failure_count=1) as (url, posts):
        alerts, source = parse_settings(f'webhook = "{url}"\n{HIGH_VOLATILITY_CONFIG}', tmp_path), MemoryRecordSource()
        source.publish(make_recent_records("SPX", 1, vol_1d=0.5))
        with serve_in_background(source, alerts=alerts):
            wait_until(lambda: posts, "a first try")
        with serve_in_background(MemoryRecordSource(), alerts=alerts):
            wait_until(lambda: get_delivered_names(posts), "the alert")
    assert get_delivered_names(posts) == ["SPX"]


@pytest.mark.parametrize("status", [400, 413])
def test_rejected_alert_blocks_neither_its_batch_nor_newer_alerts(monkeypatch, status):
    monkeypatch.setattr(webhook, "_SEND_INTERVAL_SECONDS", 0.02)
    rejected_names, source = {"BAD"}, MemoryRecordSource()
    for name in ("A", "BAD", "B", "C"):
        source.publish(make_recent_records(name, 1, vol_1d=0.5))
    with (
        run_webhook_server(get_status=lambda names: status if rejected_names & set(names) else 200) as (url, posts),
        serve_in_background(source, alerts=parse_settings(f'webhook = "{url}"\n{HIGH_VOLATILITY_CONFIG}')),
    ):
        wait_until(lambda: len(get_delivered_names(posts)) == 3, "the rest of the batch")
        source.publish(make_recent_records("NEW", 1, vol_1d=0.5))
        wait_until(lambda: "NEW" in get_delivered_names(posts), "the newer alert")
        rejected_names.clear()
        wait_until(lambda: "BAD" in get_delivered_names(posts), "the rejected alert")
    assert sorted(get_delivered_names(posts)) == ["A", "B", "BAD", "C", "NEW"]


@pytest.mark.parametrize(
    ("retry_after", "expected_seconds"),
    [("120", 120), ("Fri, 01 Jan 2100 00:00:00 GMT", 3600), ("Sat, 01 Jan 2000 00:00:00 GMT", 2), ("nan", 2)],
)
def test_webhook_waits_for_retry_after(monkeypatch, retry_after, expected_seconds):
    harness = AlertHarness(HIGH_VOLATILITY_CONFIG)
    record = replace(harness.base_record, vol_1d=0.5)
    harness.tracker.evaluate_rules(SYMBOL_RECORDS, "SPX", record, "live", record.time)
    harness.tracker.advance_time(record.time)
    sleep = AsyncMock(side_effect=InterruptedError)
    monkeypatch.setattr(webhook, "asyncio", Mock(timeout=asyncio.timeout, sleep=sleep))
    with (
        run_webhook_server(get_status=lambda names: 429, retry_after=retry_after) as (url, _),
        pytest.raises(InterruptedError),
    ):
        asyncio.run(webhook.WebhookSender(url, "test", harness.tracker, None).send_forever())
    sleep.assert_awaited_once_with(expected_seconds)


def test_march_2020_gaps_alert_at_first_bar(data_directory, tmp_path, require_program):
    tape = pd.read_parquet(data_directory / "tapes/sp500.parquet").query(
        "'2018-12-01T00:00Z' < time < '2020-03-17T00:00Z'"
    )
    engine = Engine()
    batches = [engine.run(batch) for batch in read_tapes([tape])]
    records = [record for batch in batches for record in batch[-2500:].to_forecasts() if record.time.year == 2020]
    tracker, alert_times = AlertTracker(parse_settings("").rules), set()
    for record in records:
        tracker.evaluate_rules(SYMBOL_RECORDS, "SPX", record, "live", record.time)
        tracker.advance_time(record.time)
        alert_times |= {f"{alert.since:%m-%d %H:%M}" for alert in tracker.alerts}
    assert {"03-09 13:35", "03-16 13:35"} <= alert_times
    assert not [time for time in alert_times if "02-04" < time < "02-20"]

    # The Prometheus rule, from each Friday's close to Monday's first bar, with a sample each 5 minutes.
    by_time, cases = {f"{record.time:%m-%d %H:%M}": record for record in records}, []
    for close, first_bar in (("03-06 21:00", "03-09 13:35"), ("03-13 20:00", "03-16 13:35")):
        start, monday = by_time[close].time, by_time[first_bar]
        idle_sample_count = (monday.time - start) // timedelta(minutes=5) - 1
        gauges = {
            'volstream_volatility_percentile{symbol="SPX",horizon="1d"}': lambda record: record.vol_1d_percentile,
            'volstream_valid_until_timestamp_seconds{symbol="SPX"}': lambda record, start=start: (
                record.valid_until - start
            ).total_seconds(),
        }
        series = [
            {"series": name, "values": f"{get_value(by_time[close])}x{idle_sample_count} {get_value(monday)}"}
            for name, get_value in gauges.items()
        ]
        firing = 'count(ALERTS{alertname="VolstreamVolatilitySpike"})'
        checks = [
            {"expr": firing, "eval_time": "1h", "exp_samples": []},
            {
                "expr": firing,
                "eval_time": f"{5 * idle_sample_count + 5}m",
                "exp_samples": [{"labels": "{}", "value": 1}],
            },
        ]
        cases.append({"interval": "5m", "input_series": series, "promql_expr_test": checks})
    rules = str(Path(__file__).parents[2] / "deploy/prometheus/alerts.yml")
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [rules], "evaluation_interval": "5m", "tests": cases}))
    subprocess.run([require_program("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)
