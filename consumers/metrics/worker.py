"""Prometheus metrics of a Kafka worker that are independent of its job."""

from collections.abc import Iterator, Mapping

from prometheus_client import Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...stream.runtime.metrics import ServiceMetrics

LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300)


class WorkerMetrics(Collector):
    """Lag, latency, save and dead-letter metrics, registered in the job's `service` registry."""

    def __init__(self, service: ServiceMetrics, partition_count: int) -> None:
        self.set_ready = service.set_ready
        self._lags: Mapping[int, int] = {}
        self._dead_letters = service.create_counter("dead_letters_total", "Records sent to the dead-letter topic")
        self._saves = service.create_counter("saves_total", "States saved")
        self._failed_saves = service.create_counter("failed_saves_total", "Attempts to save state that failed")
        self._latency = Histogram(
            "volstream_latency_seconds",
            "From Kafka appending a poll's oldest record until its results were in Redis",
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=service.registry,
        )
        service.create_gauge("partitions", "Partitions that the workers must hold between them").set(partition_count)
        service.registry.register(self)

    def record_dead_letters(self, count: int) -> None:
        self._dead_letters.inc(count)

    def record_saves(self, count: int) -> None:
        self._saves.inc(count)

    def record_failed_save(self) -> None:
        self._failed_saves.inc()

    def observe_latency(self, seconds: float) -> None:
        self._latency.observe(max(seconds, 0))

    def set_lags(self, lags: Mapping[int, int]) -> None:
        """Set the number of unprocessed records of every partition that this worker currently owns."""
        self._lags = dict(lags)

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily("volstream_lag_records", "Records not yet processed", labels=["partition"])
        for partition, lag in self._lags.items():
            gauge.add_metric([str(partition)], lag)
        yield gauge
