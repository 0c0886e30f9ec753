"""A worker process: opens the sinks and the metrics port, and runs the poll loop."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import Any

from ...stream.runtime.metrics import MetricsServer
from ...stream.runtime.progress import ProgressBarFactory
from ..jobs.protocol import WorkerJob
from ..sinks.redis.store import RedisStore, parse_history_length
from .poll_loop import WorkerSettings, run_worker


def run_worker_service(
    create_job: Callable[[], WorkerJob[Any]],
    settings: WorkerSettings,
    stop: Event,
    *,
    redis_url: str,
    namespace: str,
    history_length: str,
    archive_directory: Path | None,
    serve_metrics: MetricsServer,
    show_progress: ProgressBarFactory,
) -> None:
    """Run the job that `create_job` returns as this process's only job, until it ends or `stop` is set."""
    # The Kafka and Redis threads need the GIL briefly and often.
    sys.setswitchinterval(0.0005)
    with ExitStack() as stack:
        store = stack.enter_context(RedisStore(redis_url, namespace, parse_history_length(history_length)))
        job = create_job()
        stack.enter_context(serve_metrics(job.metrics))
        archive = stack.enter_context(job.open_archive(archive_directory, namespace)) if archive_directory else None
        progress = stack.enter_context(show_progress("Consuming")) if settings.exit_at_end else None
        run_worker(settings, job, store, stop, archive, progress)
