"""Options of the long-running commands: metrics, logs, Kafka workers and the monitor."""

import gc
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..output.progress import show_progress
from ..signals import install_stop_handlers
from .common import DEFAULT_KAFKA, DEFAULT_NAMESPACE, DEFAULT_REDIS_URL, Kafka, Namespace, Redis
from .settings import get_config_table

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from ...consumers.jobs.protocol import WorkerJob
    from ...monitor.alerts import AlertSettings
    from ...monitor.sources import RecordSource
    from ...stream.runtime.metrics import ServiceMetrics

MetricsPort = Annotated[
    int | None,
    typer.Option(
        "--metrics-port",
        ge=0,
        le=65535,
        description="Port of /metrics, /healthz and /readyz. Default: the first free one from 9464.",
    ),
]
MetricsHost = Annotated[str, typer.Option("--metrics-host", description="Address that the metrics port binds.")]
JsonLogs = Annotated[bool, typer.Option("--json-logs", description="Log one JSON object per line.")]
GaugeSymbols = Annotated[
    str | None,
    typer.Option(
        "--gauge-symbols",
        metavar="A,B",
        description="Symbols that get volatility gauges, at most 100. Default: the first 20 seen.",
    ),
]
HistoryLength = Annotated[
    str, typer.Option("--history", metavar="N|all", description="Records per symbol to keep in Redis.")
]
ArchiveDirectory = Annotated[
    Path | None,
    typer.Option("--archive", file_okay=False, description="Directory of daily Parquet files that hold every record."),
]


@dataclass(frozen=True)
class ServiceFlags:
    """Metrics and logging options."""

    metrics_port: MetricsPort = None
    metrics_host: MetricsHost = "127.0.0.1"
    json_logs: JsonLogs = False

    def start_logging(self) -> None:
        from ...stream.runtime.logs import configure_logging

        configure_logging(self.json_logs)

    def serve_metrics(self, metrics: ServiceMetrics) -> AbstractContextManager[int]:
        from ...stream.runtime.metrics import serve_metrics

        return serve_metrics(metrics, self.metrics_host, self.metrics_port)


ExitAtEnd = Annotated[
    bool, typer.Option("--exit-at-end", description="Exit after processing the records that Kafka held at startup.")
]
Rebuild = Annotated[bool, typer.Option("--rebuild", description="If saved state is unusable, rebuild it from the log.")]
AcceptGap = Annotated[
    bool, typer.Option("--accept-gap", description="If the log has lost records, continue with the saved models.")
]
SaveSeconds = Annotated[
    float, typer.Option("--save-seconds", ge=0, le=3600, description="How long a changed state may stay unsaved.")
]
SessionSeconds = Annotated[
    float,
    typer.Option("--session-seconds", ge=1, le=120, description="Session timeout after which Kafka replaces a worker."),
]


@dataclass(frozen=True, kw_only=True)
class WorkerFlags:
    """Options shared by `consume` and `books`."""

    kafka: Kafka = DEFAULT_KAFKA
    redis: Redis = DEFAULT_REDIS_URL
    namespace: Namespace = DEFAULT_NAMESPACE
    history: HistoryLength = "100"
    exit_at_end: ExitAtEnd = False
    archive: ArchiveDirectory = None
    rebuild: Rebuild = False
    accept_gap: AcceptGap = False
    save_seconds: SaveSeconds = 1800
    session_seconds: SessionSeconds = 10
    service: ServiceFlags

    def run(self, create_job: Callable[[], WorkerJob[Any]]) -> None:
        """Run a worker. Slow imports belong in `create_job`, which runs after the stop handlers are installed."""
        stop_event = install_stop_handlers()
        # Collect rarely: imports create long-lived objects, and polls create short-lived tuples without cycles.
        gc.set_threshold(200_000)
        from ...consumers.worker.checkpoints import RecoveryOptions
        from ...consumers.worker.poll_loop import WorkerSettings
        from ...consumers.worker.service import run_worker_service

        self.service.start_logging()
        recovery = RecoveryOptions(self.rebuild, self.accept_gap)
        run_worker_service(
            create_job,
            WorkerSettings(self.kafka, self.exit_at_end, self.save_seconds, self.session_seconds, recovery),
            stop_event,
            redis_url=self.redis,
            namespace=self.namespace,
            history_length=self.history,
            archive_directory=self.archive,
            serve_metrics=self.service.serve_metrics,
            show_progress=show_progress,
        )


Host = Annotated[str, typer.Option("--host", description="Address that the monitor listens on. It has no login.")]
Port = Annotated[int, typer.Option("--port", ge=0, le=65535, description="The monitor's port; 0 takes a free one.")]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option("--allow-host", metavar="NAME", description="Another name that browsers may use for the monitor."),
]


@dataclass(frozen=True)
class MonitorFlags:
    """Options of the monitor's HTTP server."""

    port: Port = 8050
    host: Host = "127.0.0.1"
    allowed_hosts: AllowedHosts = None

    def serve(
        self, source: RecordSource, alerts: AlertSettings, registry: CollectorRegistry | None = None
    ) -> AbstractContextManager[str]:
        from ...monitor import serve_in_background

        return serve_in_background(
            source, self.host, self.port, registry, allowed_hosts=self.allowed_hosts or (), alerts=alerts
        )


def load_alert_settings() -> AlertSettings:
    """Load `[alerts]` and `VOLSTREAM_WEBHOOK`. The webhook has no flag: other users can see a command line."""
    from platformdirs import user_state_path

    from ...monitor.alerts import parse_alert_settings

    webhook = os.environ.get("VOLSTREAM_WEBHOOK")
    table = get_config_table("alerts") | ({"webhook": webhook} if webhook else {})
    return parse_alert_settings(table, user_state_path("volstream") / ".alerts")
