"""Detects and counts persistent increases in each model's daily loss, with river's Page-Hinkley detector.

Session closes are queued until the next scrape, so publishing neither runs nor imports river.
"""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import sqrt
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from ...models.losses import compute_qlike
from ...stream.schema.forecast import MODELS
from ...stream.schema.forecast_batch import ForecastBatch
from ...stream.times import from_micros

if TYPE_CHECKING:
    from river.drift import PageHinkley

# Bounds memory use if the metrics are never scraped.
MAX_QUEUED_CLOSES = 50_000
# The detector receives the square root of the capped daily loss, so that a single shock is not reported as drift.
_MAX_LOSS = 4.0
_DRIFT_TOLERANCE, _DRIFT_THRESHOLD, _MIN_DAYS = 0.1, 5.0, 30

logger = logging.getLogger("volstream.models")


def _create_detectors() -> dict[str, PageHinkley]:
    from river.drift import PageHinkley

    return {model: PageHinkley(_MIN_DAYS, _DRIFT_TOLERANCE, _DRIFT_THRESHOLD, mode="up") for model in MODELS}


@dataclass
class _SymbolDriftState:
    """One symbol's drift detectors, and the variance forecasts of its previous close, both by model."""

    generation: int
    forecasts: dict[str, float] = field(default_factory=dict)
    detectors: dict[str, PageHinkley] = field(default_factory=_create_detectors)


class DriftDetector:
    """Scores the 1d forecast made at each close against the next day's realized variance, by QLIKE loss.

    It is used only for alerts. It affects no forecast and is not saved, so it resets on a restart.
    """

    def __init__(self) -> None:
        self._states: dict[str, _SymbolDriftState] = {}

    def detect_drifts(self, batch: ForecastBatch) -> list[str]:
        """Return the models whose loss drifted upwards within `batch`, with one entry per detection."""
        closes = batch.rows[batch.rows["variance_to_close"] == 0]
        return [model for close in closes for model in self._observe_close(batch.symbol, close)]

    def remove_symbol(self, symbol: str) -> None:
        self._states.pop(symbol, None)

    def _observe_close(self, symbol: str, close: np.void) -> list[str]:
        state = self._states.get(symbol)
        if state is None or state.generation != close["generation"]:
            state = self._states[symbol] = _SymbolDriftState(close["generation"])
        realized_variance, drifted_models = float(close["rv_today_total"]), []
        if realized_variance > 0 and close["missing_bars_today"] == 0:
            for model, forecast in state.forecasts.items():
                state.detectors[model].update(
                    sqrt(min(max(compute_qlike(realized_variance, forecast), 0.0), _MAX_LOSS))
                )
                if state.detectors[model].drift_detected:
                    drifted_models.append(model)
        state.forecasts = {model: float(close[f"{model}_variance_1d"]) for model in MODELS}
        return drifted_models


class DriftMetrics(Collector):
    """Counts drift detections by model, processing the queued session closes at each scrape."""

    def __init__(self) -> None:
        self._queue: deque[tuple[str, ForecastBatch | None]] = deque()  # None removes the symbol
        self._detector = DriftDetector()
        self._queued_count = 0
        self._drift_counts: dict[str, int] = dict.fromkeys(MODELS, 0)
        self._lock = Lock()

    def record_published(self, batch: ForecastBatch) -> None:
        at_close = batch.rows["variance_to_close"] == 0
        if at_close.any():
            closes = batch[at_close]
            self._enqueue(batch.symbol, closes, len(closes))

    def remove_symbol(self, symbol: str) -> None:
        self._enqueue(symbol, None, 1)

    def collect(self) -> Iterator[Metric]:
        self._drain_queue()
        drifts = CounterMetricFamily("volstream_model_drifts", "Persistent increases in loss", labels=["model"])
        for model, count in self._drift_counts.items():
            drifts.add_metric([model], count)
        yield drifts

    def _enqueue(self, symbol: str, closes: ForecastBatch | None, count: int) -> None:
        self._queue.append((symbol, closes))
        self._queued_count += count
        if self._queued_count > MAX_QUEUED_CLOSES:
            self._drain_queue()

    def _drain_queue(self) -> None:
        with self._lock:
            self._queued_count = 0
            while self._queue:
                symbol, closes = self._queue.popleft()
                if closes is None:
                    self._detector.remove_symbol(symbol)
                    continue
                for model in self._detector.detect_drifts(closes):
                    self._drift_counts[model] += 1
                    detected_by = from_micros(int(closes.rows["time"][-1])).date()
                    logger.info("%s: the loss of %s drifted upwards, by %s", symbol, model, detected_by)
