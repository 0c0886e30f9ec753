"""The variance that each kind of announcement adds: its prior, and what one symbol learns online.

An announcement belongs to one session and adds to it in phases: the overnight period, if it falls outside
trading hours, and then ranges of bars. A phase's multiplier is its extra variance time relative to the
regular one. Before an announcement in trading hours, variance time is divided by 1 plus the multiplier.

A multiplier is its prior times exp(persistent + transient + the phase's own term). A Kalman filter with a
diagonal covariance learns the three terms after each session. The transient term decays within a few
announcements, because what markets react to changes.
"""

from enum import IntEnum
from math import exp, log1p
from typing import NamedTuple

import numpy as np

from ...stream.calendar.sessions import MAX_BARS_PER_DAY
from ...stream.jit.compiled import clamp, kernel
from ...stream.jit.record import Array, Float32, Int16, Record, array

# The prior variance of each term; then, per announcement, the process noise and the decay of the transient term.
_PERSISTENT_VARIANCE, _TRANSIENT_VARIANCE, _PHASE_VARIANCE = 0.3, 0.4, 0.3
_PERSISTENT_DRIFT, _PHASE_DRIFT, _TRANSIENT_DECAY = 0.02, 0.003, 0.8
# The variance of observed over expected: that of the day's rate, plus that of one overnight return or one bar.
_DAY_NOISE, _OVERNIGHT_NOISE, _BAR_NOISE = 0.7, 2.0, 1.5
_MAX_REALIZED_RATIO, _MAX_DECREASE, _MAX_INCREASE, _MAX_LOG_FACTOR = 12.0, 0.6, 2.0, 6.0


class Phase(IntEnum):
    """The parts of a session relative to an announcement, each with its own multiplier."""

    PRE_EVENT = 0
    OVERNIGHT = 1
    FIRST_BAR = 2
    QUARTER_HOUR = 3
    HALF_HOUR = 4
    HOUR = 5
    TWO_HOURS = 6
    REMAINDER = 7


PHASE_COUNT, FIRST_TRADING_PHASE = len(Phase), int(Phase.FIRST_BAR)
# The bars from the announcement to the start and the end of each phase.
PHASE_STARTS = np.array([-MAX_BARS_PER_DAY, 0, 0, 1, 3, 6, 12, 24])
PHASE_STOPS = np.array([0, 0, 1, 3, 6, 12, 24, MAX_BARS_PER_DAY])


class KindPrior(NamedTuple):
    """The prior scales of a kind in time zones that start with one of `domestic_timezones`.

    In other time zones they are multiplied by `foreign_share`.
    """

    domestic_timezones: tuple[str, ...]
    overnight_scale: float
    intraday_scale: float
    foreign_share: float = 0.1


_AMERICA, _EUROPE, _INDIA, _ANYWHERE = ("America/",), ("Europe/",), ("Asia/Calcutta", "Asia/Kolkata"), ("",)
MAX_CUSTOM_KINDS = 6
KIND_PRIORS = {
    "fomc": KindPrior(_AMERICA, 0.1, 1.0, foreign_share=0.5),
    "fomc_minutes": KindPrior(_AMERICA, 0.02, 0.2, foreign_share=0.5),
    "cpi": KindPrior(_AMERICA, 0.06, 0.5, foreign_share=0.4),
    "payrolls": KindPrior(_AMERICA, 0.06, 0.8, foreign_share=0.5),
    "us_election": KindPrior(_AMERICA, 0.6, 1.0, foreign_share=0.7),
    "ecb": KindPrior(_EUROPE, 0.1, 0.8, foreign_share=0.15),
    "boe": KindPrior(("Europe/London",), 0.1, 0.5),
    "boj": KindPrior(("Asia/Tokyo",), 0.1, 1.0),
    "rbi": KindPrior(_INDIA, 0.1, 0.8, foreign_share=0.02),
    "india_budget": KindPrior(_INDIA, 0.6, 2.0, foreign_share=0.02),
    "india_election_result": KindPrior(_INDIA, 0.6, 3.0, foreign_share=0.02),
    "earnings": KindPrior(_ANYWHERE, 1.2, 2.0),
    **{f"custom {index + 1}": KindPrior(_ANYWHERE, 0.15, 0.5) for index in range(MAX_CUSTOM_KINDS)},
}
KIND_NAMES = tuple(KIND_PRIORS)
EARNINGS_KIND, FIRST_CUSTOM_KIND = KIND_NAMES.index("earnings"), len(KIND_PRIORS) - MAX_CUSTOM_KINDS

_INTRADAY_SHAPE = np.array([0.4, 0.0, 15.0, 5.0, 3.0, 3.0, 1.4, 0.3])
_OVERNIGHT_SHAPE = np.array([0.0, 10.0, 2.2, 2.2, 1.4, 1.3, 1.2, 1.0])
_MAX_PRE_EVENT_MULTIPLIER = 0.5


def _compute_prior_multipliers(kind: KindPrior, share: float) -> np.ndarray:
    multipliers = share * np.array([kind.intraday_scale * _INTRADAY_SHAPE, kind.overnight_scale * _OVERNIGHT_SHAPE])
    multipliers[:, Phase.PRE_EVENT] = multipliers[:, Phase.PRE_EVENT].clip(max=_MAX_PRE_EVENT_MULTIPLIER)
    return multipliers


# Indexed by kind, `is_domestic`, `is_overnight` and phase.
PRIOR_MULTIPLIERS = np.array(
    [
        [_compute_prior_multipliers(kind, kind.foreign_share), _compute_prior_multipliers(kind, 1.0)]
        for kind in KIND_PRIORS.values()
    ]
)


def get_domestic_flags(timezone: str) -> list[bool]:
    return [timezone.startswith(kind.domestic_timezones) for kind in KIND_PRIORS.values()]


class PlacedAnnouncement(Record):
    """An announcement in the session `day` days from today. `bar_index` is the first bar that it affects."""

    time: int
    kind: Int16
    day: Int16
    bar_index: Int16
    is_overnight: Int16


class PeriodObservation(NamedTuple):
    """The realized `variance` of one bar or overnight period, and that period's variance times.

    `regular` is that of a day without announcements; `ex_event` and `event` are today's.
    """

    variance: float
    regular: float
    ex_event: float
    event: float


class GaussianEstimate(Record):
    """The mean and the variance of one term of a log multiplier."""

    mean: Float32
    variance: Float32


class PhaseStatistics(Record):
    """Today's `observed` and `expected` variance in one phase, and this kind's `contribution` to `expected`."""

    observed: Float32
    expected: Float32
    contribution: Float32
    bar_count: Float32


class EventMultipliers(Record):
    """The learned terms of one kind. `rate` and `event_rate` are today's reference rates; `rate` is 0 if unset."""

    is_domestic: int
    rate: float
    event_rate: float
    persistent: GaussianEstimate
    transient: GaussianEstimate
    phases: Array[GaussianEstimate] = array(GaussianEstimate, Phase)
    factors: np.ndarray = array(np.float32, Phase)
    statistics: Array[PhaseStatistics] = array(PhaseStatistics, Phase)


def initialize_multipliers(multipliers: EventMultipliers) -> None:
    multipliers.persistent.variance, multipliers.transient.variance = _PERSISTENT_VARIANCE, _TRANSIENT_VARIANCE
    multipliers.factors[:] = 1.0
    for phase in multipliers.phases:
        phase.variance = _PHASE_VARIANCE


@kernel
def get_multiplier(multipliers: EventMultipliers, placed: PlacedAnnouncement, phase: int) -> float:
    prior = PRIOR_MULTIPLIERS[placed.kind, multipliers.is_domestic, placed.is_overnight, phase]
    return prior * multipliers.factors[phase]


def compute_damping_share[N: (float, np.ndarray)](multiplier: N) -> N:
    """Return the share of variance time that a pre-event `multiplier` removes."""
    return multiplier / (1.0 + multiplier)


_compute_damping_share = kernel(compute_damping_share)


@kernel
def get_damping_share(multipliers: EventMultipliers, placed: PlacedAnnouncement) -> float:
    return _compute_damping_share(get_multiplier(multipliers, placed, Phase.PRE_EVENT.value))


@kernel
def _compute_phase_effect(
    multipliers: EventMultipliers, placed: PlacedAnnouncement, phase: int, regular: float
) -> float:
    """Return the variance time that `phase` adds to `regular`, or that the pre-event phase removes."""
    multiplier = get_multiplier(multipliers, placed, phase)
    return regular * (_compute_damping_share(multiplier) if phase == Phase.PRE_EVENT else multiplier)


@kernel
def accumulate_phase(
    multipliers: EventMultipliers, placed: PlacedAnnouncement, phase: int, period: PeriodObservation
) -> None:
    """Add `period` to the statistics from which `update_multipliers` learns."""
    if multipliers.rate > 0:
        statistics, rate_ratio = multipliers.statistics[phase], multipliers.event_rate / multipliers.rate
        statistics.observed += period.variance / multipliers.rate
        statistics.expected += period.ex_event + rate_ratio * period.event
        effect = _compute_phase_effect(multipliers, placed, phase, period.regular)
        statistics.contribution += effect * (-1.0 if phase == Phase.PRE_EVENT else rate_ratio)
        statistics.bar_count += 1


@kernel
def update_multipliers(multipliers: EventMultipliers) -> None:
    """Take one Kalman step for each phase observed today, then apply the process noise and the decay."""
    persistent, transient = multipliers.persistent, multipliers.transient
    initial_mean = persistent.mean + transient.mean
    for phase in range(PHASE_COUNT):
        statistics, term = multipliers.statistics[phase], multipliers.phases[phase]
        if statistics.bar_count > 0:
            # Pre-event damping says little about the variance after the announcement.
            loading = 0.0 if phase == Phase.PRE_EVENT else 1.0
            contribution = statistics.contribution * exp(loading * (persistent.mean + transient.mean - initial_mean))
            expected = statistics.expected + contribution - statistics.contribution
            gradient, error = contribution / expected, min(statistics.observed / expected, _MAX_REALIZED_RATIO) - 1.0
            noise = _DAY_NOISE + (_OVERNIGHT_NOISE if phase == Phase.OVERNIGHT else _BAR_NOISE / statistics.bar_count)
            state_variance = term.variance + loading * (persistent.variance + transient.variance)
            gain = gradient / (noise + gradient**2 * state_variance)
            # The step is linear in the multiplier, but the state is its logarithm.
            step = log1p(clamp(gain * error * state_variance, -_MAX_DECREASE, _MAX_INCREASE)) / state_variance
            _update_estimate(term, step, gain * gradient)
            _update_estimate(persistent, loading * step, loading * gain * gradient)
            _update_estimate(transient, loading * step, loading * gain * gradient)
        statistics.observed = statistics.expected = statistics.contribution = statistics.bar_count = 0.0
    persistent.variance += _PERSISTENT_DRIFT
    transient.mean *= _TRANSIENT_DECAY
    transient.variance = _TRANSIENT_DECAY**2 * transient.variance + (1 - _TRANSIENT_DECAY**2) * _TRANSIENT_VARIANCE
    for phase in range(PHASE_COUNT):
        term = multipliers.phases[phase]
        term.variance += _PHASE_DRIFT
        log_factor = term.mean + (0.0 if phase == Phase.PRE_EVENT else persistent.mean + transient.mean)
        multipliers.factors[phase] = exp(clamp(log_factor, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR))


@kernel
def _update_estimate(term: GaussianEstimate, step: float, shrinkage: float) -> None:
    term.mean += term.variance * step
    term.variance -= term.variance**2 * shrinkage
