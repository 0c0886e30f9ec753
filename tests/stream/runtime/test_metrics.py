"""The metrics server, its health endpoints and the producers' metrics."""

import httpx
import pytest

from volstream.stream.errors import SettingsError
from volstream.stream.runtime.metrics import DEFAULT_PORTS, ProducerMetrics, ServiceMetrics, serve_metrics


def test_readyz_lists_unready_dependencies_and_healthz_fails_only_on_liveness_error():
    metrics = ServiceMetrics(dependencies=["kafka", "redis"])
    with serve_metrics(metrics, port=0) as port, httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:
        metrics.set_ready("kafka", True)
        assert (http.get("/readyz").status_code, http.get("/readyz").text) == (503, "waiting for redis\n")
        assert http.get("/healthz").status_code == 200
        assert "volstream_ready 0.0" in http.get("/metrics").text
        metrics.set_ready("redis", True)
        assert http.get("/readyz").status_code == 200
        assert "volstream_ready 1.0" in http.get("/metrics").text
        metrics.liveness_error = "read-only"
        assert (http.get("/healthz").status_code, http.get("/healthz").text) == (503, "read-only\n")
        assert http.get("/other").status_code == 404


def test_second_server_takes_the_next_port_unless_one_is_specified():
    with serve_metrics(ServiceMetrics()) as first, serve_metrics(ServiceMetrics()) as second:
        assert first != second
        assert {first, second} <= set(DEFAULT_PORTS)
        with pytest.raises(SettingsError, match=f"127.0.0.1:{first}.*--metrics-port"):
            serve_metrics(ServiceMetrics(), port=first).__enter__()


def test_producer_metrics_are_labelled_by_source():
    metrics = ProducerMetrics("tape")

    def get_sample(name, **labels):
        return metrics.registry.get_sample_value(f"volstream_producer_{name}", {"source": "tape", **labels})

    assert get_sample("last_event_timestamp_seconds") is None
    metrics.record_sent(5, 7_000_000)
    metrics.record_undelivered(2)
    metrics.record_poll(succeeded=False)
    assert [get_sample("events_total", outcome=outcome) for outcome in ("sent", "undelivered")] == [5, 2]
    assert [get_sample("polls_total", outcome=outcome) for outcome in ("ok", "failed")] == [0, 1]
    assert get_sample("last_event_timestamp_seconds") == 7
