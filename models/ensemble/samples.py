"""Training samples: evenly spaced forecasts, queued until their horizon ends and their target is known."""

from typing import NamedTuple

import numpy as np

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Array, Float32, Int32, Record, array
from ...stream.schema.forecast import MODELS
from ..seasonality.variance_time import HorizonVarianceTime
from .weights import EnsembleWeights

SAMPLES_PER_HORIZON = 8
MAX_PENDING_SAMPLES = SAMPLES_PER_HORIZON + 1
NO_INDEX = -1
# A target is used only if at least this share of its horizon's variance time was observed.
_MIN_OBSERVED_SHARE = 0.5


class SamplePeriod(NamedTuple):
    """A period that ends at `end_time`, whose samples are spaced like those of a horizon of `bar_count` bars."""

    bar_count: int
    end_time: int


class PendingQueue(Record, schema_version=2):
    """A ring buffer of the end times of pending samples. `countdown` is the bars until the next is enqueued."""

    head: int
    size: int
    countdown: int
    end_times: np.ndarray = array(int, MAX_PENDING_SAMPLES)


@kernel
def compute_sample_spacing(bar_count: int) -> int:
    """Return the number of bars between the samples of a horizon of `bar_count` bars."""
    return (bar_count + SAMPLES_PER_HORIZON - 1) // SAMPLES_PER_HORIZON


@kernel
def enqueue_sample(pending: PendingQueue, period: HorizonVarianceTime | SamplePeriod) -> int:
    """Return the index at which to store this bar's forecast, or `NO_INDEX` if the bar is not sampled."""
    pending.countdown -= 1
    if pending.countdown > 0 or pending.size == MAX_PENDING_SAMPLES:
        return NO_INDEX
    index = (pending.head + pending.size) % MAX_PENDING_SAMPLES
    pending.end_times[index], pending.countdown = period.end_time, compute_sample_spacing(period.bar_count)
    pending.size += 1
    return index


@kernel
def has_matured_sample(pending: PendingQueue, time: int) -> bool:
    """Return whether the oldest sample ends at `time`. Drop those that ended earlier, at a missing bar."""
    while pending.size > 0 and pending.end_times[pending.head] < time:
        dequeue_sample(pending)
    return pending.size > 0 and pending.end_times[pending.head] == time


@kernel
def dequeue_sample(pending: PendingQueue) -> int:
    index = pending.head
    pending.head, pending.size = (index + 1) % MAX_PENDING_SAMPLES, pending.size - 1
    return index


class CumulativeVariance(Record):
    """Running totals of squared returns, of their `ex_event` part, and of the variance time with no data."""

    realized: float
    ex_event: float
    unobserved_time: float


class PendingSample(Record):
    """A forecast that awaits its target.

    `event_ratio` is its announcement variance over its ex-event variance. A log correction is 0 if it was inactive.
    """

    cumulative: CumulativeVariance
    variance_time: float
    baseline_rate: float
    combined: float
    event_ratio: Float32
    implied_log_correction: Float32
    signal_log_correction: Float32
    had_signals: Int32
    relative_forecasts: np.ndarray = array(float, MODELS)


class HorizonState(Record):
    """The ensemble weights and the pending samples of one horizon."""

    ensemble: EnsembleWeights
    pending: PendingQueue
    samples: Array[PendingSample] = array(PendingSample, MAX_PENDING_SAMPLES)


@kernel
def compute_targets(sample: PendingSample, cumulative: CumulativeVariance) -> tuple[float, float]:
    """Return the ex-event and the total realized rate over `sample.baseline_rate`, or NaN if data is lacking.

    Unobserved variance time is excluded, so missing bars do not bias the targets downward.
    """
    observed_time = sample.variance_time - (cumulative.unobserved_time - sample.cumulative.unobserved_time)
    if observed_time < _MIN_OBSERVED_SHARE * sample.variance_time:
        return np.nan, np.nan
    scale = 1.0 / (observed_time * sample.baseline_rate)
    start = sample.cumulative
    return (cumulative.ex_event - start.ex_event) * scale, (cumulative.realized - start.realized) * scale
