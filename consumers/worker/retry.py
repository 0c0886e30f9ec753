"""Retries operations on an unavailable server with exponential backoff, reporting not ready in the meantime."""

import logging
import math
import time
from collections.abc import Callable
from threading import Event

from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.runtime.metrics import ServiceMetrics
from ..sinks.redis.connection import RedisReadOnlyError, RedisUnavailableError

MIN_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 2.0
LOG_INTERVAL_SECONDS = 30
# Longer than a failover takes. If Redis is still read-only after this, the address is wrong or was not updated.
READ_ONLY_TIMEOUT_SECONDS = 60

logger = logging.getLogger("volstream.worker")


class RetryCancelledError(Exception):
    """The process was asked to stop while it was waiting for an unavailable server."""


class RetryPolicy:
    """Retries transient Kafka and Redis errors until `stop` is set, and updates the readiness in `metrics`."""

    def __init__(self, metrics: ServiceMetrics, stop: Event) -> None:
        self._metrics = metrics
        self._stop = stop

    def __call__[Result](
        self,
        operation: Callable[[], Result],
        *,
        timeout_seconds: float = math.inf,
        on_failure: Callable[[], None] | None = None,
    ) -> Result:
        """Call `operation` until it succeeds, re-raising after `timeout_seconds`. `on_failure` runs on each failure.

        This blocks the calling thread, so a worker consumes nothing in the meantime.
        """
        backoff_seconds, next_log_time, start_time = MIN_BACKOFF_SECONDS, 0.0, time.monotonic()
        failed_servers: set[str] = set()
        while True:
            try:
                result = operation()
                break
            except (KafkaUnavailableError, RedisUnavailableError) as error:
                server = "redis" if isinstance(error, RedisUnavailableError) else "kafka"
                failed_servers.add(server)
                self._metrics.set_ready(server, False)
                if on_failure:
                    on_failure()
                if (now := time.monotonic()) >= start_time + timeout_seconds:
                    raise
                is_stuck_on_replica = (
                    isinstance(error, RedisReadOnlyError) and now >= start_time + READ_ONLY_TIMEOUT_SECONDS
                )
                self._metrics.liveness_error = str(error) if is_stuck_on_replica else None
                if now >= next_log_time:
                    logger.warning("%s; waiting", error)
                    next_log_time = now + LOG_INTERVAL_SECONDS
                if self._stop.wait(backoff_seconds):
                    raise RetryCancelledError(str(error)) from None
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
        for server in failed_servers:
            logger.info("%s is available again", server.capitalize())
            self._metrics.set_ready(server, True)
            self._metrics.liveness_error = None
        return result
