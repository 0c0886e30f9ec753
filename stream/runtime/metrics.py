"""Prometheus metrics and health endpoints shared by producers and workers, and the producers' own metrics."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from socketserver import ThreadingMixIn
from threading import Thread
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    make_wsgi_app,
)

from ..errors import SettingsError
from ..times import SECOND

DEFAULT_PORTS = range(9464, 9528)

logger = logging.getLogger("volstream.metrics")


class ServiceMetrics:
    """The metrics registry and health of one process, which is ready when all of its `dependencies` are."""

    def __init__(self, dependencies: Iterable[str] = ()) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.liveness_error: str | None = None
        """Describes a failure that retrying is unlikely to fix. While it is set, /healthz fails."""
        self._ready = dict.fromkeys(dependencies, False)
        ready = self.create_gauge("ready", "1 while all dependencies of the process are available")
        ready.set_function(lambda: not self.get_unready_dependencies())

    def set_ready(self, dependency: str, is_ready: bool) -> None:
        """Record whether `dependency`, such as "redis", is currently available."""
        self._ready[dependency] = is_ready

    def get_unready_dependencies(self) -> list[str]:
        return [dependency for dependency, is_ready in self._ready.copy().items() if not is_ready]

    def create_counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(name, help_text, labels, namespace="volstream", registry=self.registry)

    def create_gauge(self, name: str, help_text: str, *labels: str) -> Gauge:
        return Gauge(name, help_text, labels, namespace="volstream", registry=self.registry)


class ProducerMetrics(ServiceMetrics):
    """Counts the polls and events of one `source`, such as "tape" or a vendor's name.

    A producer that shares a process with an engine passes the engine's metrics as `parent_metrics`.
    """

    def __init__(self, source: str, parent_metrics: ServiceMetrics | None = None) -> None:
        super().__init__()
        owner = parent_metrics or self
        events = owner.create_counter(
            "producer_events_total", "Events produced, by delivery outcome", "source", "outcome"
        )
        polls = owner.create_counter("producer_polls_total", "Polls of a vendor", "source", "outcome")
        self._sent, self._undelivered = events.labels(source, "sent"), events.labels(source, "undelivered")
        self._successful_polls, self._failed_polls = polls.labels(source, "ok"), polls.labels(source, "failed")
        self._source = source
        self._last_event = owner.create_gauge(
            "producer_last_event_timestamp_seconds", "Time of the last event sent", "source"
        )

    def record_sent(self, count: int, last_time: int) -> None:
        """Count `count` sent events, the last of which has the timestamp `last_time` in microseconds."""
        self._sent.inc(count)
        self._last_event.labels(self._source).set(last_time / SECOND)

    def record_undelivered(self, count: int) -> None:
        self._undelivered.inc(count)

    def record_poll(self, succeeded: bool) -> None:
        (self._successful_polls if succeeded else self._failed_polls).inc()


class _Server(ThreadingMixIn, WSGIServer):
    """A WSGI server that handles each request in a daemon thread."""

    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        """Discard the access log, which would have a line for every scrape."""


@contextmanager
def serve_metrics(metrics: ServiceMetrics, host: str = "127.0.0.1", port: int | None = None) -> Iterator[int]:
    """Serve /metrics, /healthz and /readyz in a background thread, and yield the port.

    If `port` is None, the first free port of `DEFAULT_PORTS` is used, so that several processes can share a host.
    """
    with _bind_server(host, DEFAULT_PORTS if port is None else [port]) as server:
        server.set_app(_create_wsgi_app(metrics))
        Thread(target=server.serve_forever, args=[0.1], name="metrics", daemon=True).start()
        logger.info("metrics at http://%s:%d/metrics", host, server.server_port)
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _bind_server(host: str, ports: Iterable[int]) -> _Server:
    """Bind the first free port of `ports`, or raise `SettingsError`."""
    last_error = ""
    for port in ports:
        try:
            return _Server((host, port), _QuietHandler)
        except OSError as error:
            last_error = f"{host}:{port}: {error.strerror}"
    raise SettingsError(f"cannot serve metrics on {last_error}; change --metrics-port or --metrics-host")


def _create_wsgi_app(metrics: ServiceMetrics) -> Any:
    metrics_app = make_wsgi_app(metrics.registry)

    def handle_request(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return metrics_app(environ, start_response)
        status, text = _get_probe_response(metrics, environ["PATH_INFO"])
        start_response(f"{status.value} {status.phrase}", [("Content-Type", "text/plain")])
        return [f"{text}\n".encode()]

    return handle_request


def _get_probe_response(metrics: ServiceMetrics, path: str) -> tuple[HTTPStatus, str]:
    """Return the HTTP status and body for a request to `path`."""
    if path not in ("/healthz", "/readyz"):
        return HTTPStatus.NOT_FOUND, "try /metrics, /healthz or /readyz"
    if liveness_error := metrics.liveness_error:
        return HTTPStatus.SERVICE_UNAVAILABLE, liveness_error
    if path == "/readyz" and (unready_dependencies := metrics.get_unready_dependencies()):
        return HTTPStatus.SERVICE_UNAVAILABLE, f"waiting for {', '.join(unready_dependencies)}"
    return HTTPStatus.OK, "ok"


# `serve_metrics` with its host and port bound.
type MetricsServer = Callable[[ServiceMetrics], AbstractContextManager[int]]
