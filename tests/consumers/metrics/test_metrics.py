"""Tests the Prometheus metrics of engines, symbols and workers."""

import subprocess
import sys
from datetime import datetime

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from volstream import Engine, EngineSettings
from volstream.consumers.metrics.engine import DropRateMetrics, EngineMetrics
from volstream.consumers.metrics.symbols import FRESHNESS_LABELS, SymbolMetrics
from volstream.consumers.metrics.worker import WorkerMetrics
from volstream.producers.simulator import simulate_market
from volstream.stream.errors import SettingsError
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.forecast import MODELS
from volstream.stream.schema.forecast_batch import ForecastBatch


def make_bar(symbol, time):
    return {"type": "tick", "symbol": symbol, "time": time, "open": 100, "price": 101}


def get_gauge_symbols(metrics):
    [family] = [family for family in metrics.registry.collect() if family.name == "volstream_volatility"]
    return {sample.labels["symbol"] for sample in family.samples}


def test_metrics_match_records_and_pass_promtool(require_program):
    engine, events = Engine(), simulate_market(30, symbol='A"\\B', implied=False).batch
    metrics = EngineMetrics(engine)
    worker = WorkerMetrics(metrics, partition_count=12)
    get_sample = metrics.registry.get_sample_value
    assert get_sample("volstream_last_event_timestamp_seconds") is None
    batches = [engine.run(events), engine.run(events[-1:]), engine.run(events[:2])]
    metrics.record_published(batches)
    metrics.record_dropped("invalid", 3)
    worker.record_dead_letters(1)
    worker.set_lags({0: 9, 4: 2})
    worker.set_lags({4: 7})

    last_forecast = batches[0].to_forecasts()[-1]
    assert get_sample("volstream_events_used_total") == get_sample("volstream_forecasts_total") == 30 * 78
    dropped = [
        get_sample("volstream_events_dropped_total", {"cause": cause}) for cause in ("duplicate", "late", "invalid")
    ]
    assert dropped == [1, 2, 3]
    assert get_sample("volstream_dead_letters_total") == 1
    assert [get_sample("volstream_lag_records", {"partition": partition}) for partition in "04"] == [None, 7]
    assert get_sample("volstream_last_event_timestamp_seconds") == last_forecast.time.timestamp()
    assert get_sample("volstream_volatility", {"symbol": last_forecast.symbol, "horizon": "1d"}) == last_forecast.vol_1d
    assert get_sample("volstream_implied_volatility", {"symbol": last_forecast.symbol, "horizon": "30d"}) is None
    lint_command = [require_program("promtool"), "check", "metrics"]
    subprocess.run(lint_command, input=generate_latest(metrics.registry), check=True)


def test_symbol_gauges_are_capped_and_follow_partition_moves():
    engine, rows = Engine(), simulate_market(1).batch.rows
    batches = [engine.run(EventBatch(symbol, rows)) for symbol in [*(f"S{index}" for index in range(30)), "SPX"]]
    default_metrics, selected_metrics = EngineMetrics(engine), EngineMetrics(engine, "^GSPC, S25,")
    for metrics in (default_metrics, selected_metrics):
        metrics.record_published(batches)
    assert get_gauge_symbols(default_metrics) == {f"S{index}" for index in range(20)}
    assert get_gauge_symbols(selected_metrics) == {"SPX", "S25"}
    selected_metrics.remove_symbol("SPX")
    assert get_gauge_symbols(selected_metrics) == {"S25"}
    selected_metrics.record_restored("SPX")
    assert get_gauge_symbols(selected_metrics) == {"SPX", "S25"}
    with pytest.raises(SettingsError, match="at most 100 symbols, not 101"):
        EngineMetrics(engine, ",".join(map(str, range(101))))


def test_model_reset_is_counted_and_logged_once(caplog):
    engine = Engine()
    batch = engine.run(simulate_market(1).batch)
    rows = batch.rows.copy()
    rows["model_resets"] = 2
    metrics = EngineMetrics(engine)
    metrics.record_published([batch, *[ForecastBatch("SIM", batch.settings, rows)] * 2])
    assert metrics.registry.get_sample_value("volstream_model_resets_total") == 2
    assert caplog.text.count("SIM") == 1


@pytest.mark.parametrize("bars_per_call", [1, 10_000])
def test_drift_is_detected_only_for_degraded_model(bars_per_call):
    engine = Engine()
    batch = engine.run(simulate_market(100).batch)
    for model in MODELS:
        batch.rows[f"{model}_variance_1d"] = 1e-4
    batch.rows["rv_today_total"] = 1e-4
    batch.rows["rbf_variance_1d"][-20 * 78 :] = 1e-5
    metrics = EngineMetrics(engine)
    metrics.record_published(batch[start : start + bars_per_call] for start in range(0, len(batch), bars_per_call))
    get_sample = metrics.registry.get_sample_value
    assert [model for model in MODELS if get_sample("volstream_model_drifts_total", {"model": model})] == ["rbf"]


def test_publishing_does_not_import_river():
    program = """
import sys, volstream
from volstream.consumers.metrics.engine import EngineMetrics
from volstream.producers.simulator import simulate_market
engine = volstream.Engine()
EngineMetrics(engine).record_published([engine.run(simulate_market(2).batch)])
sys.exit("river" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("last_bar", "now", "expected"),
    [
        ("2024-01-05T17:00Z", "2024-01-05T17:06Z", "fresh"),
        ("2024-01-05T17:00Z", "2024-01-05T17:08Z", "stale"),
        ("2024-01-05T17:00Z", "2024-01-05T21:01Z", "stale_market_closed"),
        ("2024-01-05T17:00Z", "2024-01-08T14:29Z", "stale_market_closed"),
        ("2024-01-05T17:00Z", "2024-01-08T14:31Z", "stale"),
        ("2024-01-05T17:00Z", "2024-01-15T17:00Z", "stale_market_closed"),  # a holiday
        ("2024-01-05T17:00Z", "2024-01-22T17:00Z", "dormant"),
        ("2024-01-05T21:00Z", "2024-01-08T14:36Z", "fresh"),
        ("2024-01-05T21:00Z", "2024-01-08T14:38Z", "stale"),
    ],
)
def test_symbol_is_stale_only_during_trading_hours(last_bar, now, expected):
    symbols = SymbolMetrics(EngineSettings(), None, clock=datetime.fromisoformat(now).timestamp)
    record = Engine().update(make_bar("SPX", datetime.fromisoformat(last_bar)))[-1]
    symbols.record_restored(record)
    registry = CollectorRegistry()
    registry.register(symbols)
    counts = {
        freshness: registry.get_sample_value("volstream_symbols", {"status": record.status, "freshness": freshness})
        for freshness in FRESHNESS_LABELS
    }
    assert counts == dict.fromkeys(FRESHNESS_LABELS, 0) | {expected: 1}


def test_symbol_counts_as_dropping_while_most_recent_ticks_are_late(caplog):
    engine, rows, now = Engine(), simulate_market(3, implied=False).batch.rows, [1000.0]
    metrics = DropRateMetrics(engine, clock=lambda: now[0])

    def run_and_count_dropping(**events):
        for symbol, symbol_rows in events.items():
            engine.run(EventBatch(symbol, symbol_rows))
        return next(metrics.collect()).samples[0].value

    assert run_and_count_dropping(GOOD=rows[:100], BAD=rows[:100]) == 0
    assert run_and_count_dropping(GOOD=rows[80:100], BAD=rows[:20]) == 1, "duplicates do not count as dropped"
    assert "BAD" in caplog.text
    assert run_and_count_dropping(BAD=rows[100:103]) == 1
    assert run_and_count_dropping(BAD=rows[103:120]) == 0
    assert run_and_count_dropping(BAD=rows[:20]) == 1
    now[0] += 3601
    assert run_and_count_dropping() == 0


def test_wrong_calendar_symbol_is_counted():
    engine = Engine(calendar="XTKS")
    metrics = EngineMetrics(engine)
    metrics.record_published([engine.run(simulate_market(8, implied=False).batch)])
    assert metrics.registry.get_sample_value("volstream_symbols_wrong_calendar") == 1
