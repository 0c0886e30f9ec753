"""The simulator's variance model: mean-reverting log factors, seasonality, events and a market factor.

The factors are Gaussian, so the expected variance of any later step has a closed form.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...stream.calendar.announcements import load_built_in_schedule
from ...stream.calendar.calendars import Calendar
from ...stream.errors import SettingsError
from ...stream.schema.event_batch import ANNOUNCEMENT, EventRow
from ...stream.schema.labels import hash_label
from ...stream.times import BAR, BARS_PER_HOUR, DAY

# One entry per factor: intraday bursts, clusters of a few days, and regimes of months.
_HALF_LIFE_DAYS = np.array([0.08, 3.0, 50.0])
_LOG_VARIANCE_STD = np.array([0.42, 0.55, 0.62])
_CORRELATION_WITH_RETURNS = np.array([-0.25, -0.65, -0.55])

_OVERNIGHT_DAYS, _OVERNIGHT_VARIANCE = 17.5 / 24, 0.25
_LAG_GROWTH = 1.08
# A schedule extends this many sessions past the last bar, to cover the longest forecast horizon.
MAX_HORIZON_DAYS = 90


# In units of one baseline day's intraday variance. Other announcement kinds add no variance.
_ANNOUNCEMENT_VARIANCE_DAYS = {b"fomc": 0.6, b"fomc_minutes": 0.06, b"cpi": 0.3, b"payrolls": 0.25, b"us_election": 1.0}
EARNINGS_VARIANCE_DAYS = 6.0
_EVENT_DECAY_WEIGHTS = np.concatenate([[3.0], 0.8 ** np.arange(BARS_PER_HOUR - 1)])
_DAYS_BETWEEN_EARNINGS, _EARNINGS_NOTICE_DAYS = 63, 25


type Correlation = float | Callable[[np.ndarray], np.ndarray] | None

_MEAN_CORRELATION, _CORRELATION_AMPLITUDE, _CORRELATION_HALF_LIFE_DAYS = 0.55, 0.35, 60


@dataclass(frozen=True)
class StepSchedule:
    """Sessions as a sequence of steps: each session's overnight gap, then its bars.

    `step_weights` is each step's baseline variance, scaled so that a full session's bars sum to 1. `gap_steps` and
    `bar_steps` index the steps of each type. `bar_end_times`, `session_indices` and `bar_indices` have one entry per
    bar. Step n lasts from `step_boundaries[n]` to `step_boundaries[n + 1]`.
    """

    sessions: np.ndarray
    step_weights: np.ndarray
    gap_steps: np.ndarray
    bar_steps: np.ndarray
    bar_end_times: np.ndarray
    session_indices: np.ndarray
    bar_indices: np.ndarray
    step_boundaries: np.ndarray

    @property
    def bars_per_day(self) -> int:
        return int(self.sessions["usual_bars"][0])

    @property
    def days_per_year(self) -> int:
        return int(self.sessions["days_a_year"][0])

    def find_horizon_steps(self, bars: np.ndarray, days: int | np.ndarray) -> np.ndarray:
        """Return the step at the same time of day as each of `bars`, `days` sessions later. A close maps to a close."""
        session_indices, bar_indices, session_lengths = (
            self.session_indices[bars],
            self.bar_indices[bars],
            self.sessions["bars"],
        )
        target_lengths = session_lengths[session_indices + days]
        bar_counts = np.where(
            bar_indices + 1 == session_lengths[session_indices],
            target_lengths,
            np.minimum(bar_indices + 1, target_lengths),
        )
        return self.gap_steps[session_indices + days] + bar_counts


@lru_cache(maxsize=4)
def build_step_schedule(calendar: Calendar, start: str, days: int) -> StepSchedule:
    first_session = max(int(np.searchsorted(calendar.sessions["date"], np.datetime64(start, "D").astype(int))), 1)
    session_slice = slice(first_session, first_session + days)
    sessions = calendar.sessions[session_slice]
    if len(sessions) < days:
        raise SettingsError(f"{calendar.name} has too few sessions after {start} for so long a simulation")

    session_indices = np.repeat(np.arange(days), sessions["bars"])
    first_bars = np.cumsum(sessions["bars"]) - sessions["bars"]
    bar_indices = np.arange(len(session_indices)) - first_bars[session_indices]
    gap_steps, bar_steps = first_bars + np.arange(days), np.arange(len(session_indices)) + session_indices + 1

    step_weights = np.empty(len(session_indices) + days)
    bars_per_day = sessions["usual_bars"][0]
    step_weights[bar_steps] = (
        _compute_seasonality((bar_indices + 0.5) / bars_per_day)
        / _compute_seasonality((np.arange(bars_per_day) + 0.5) / bars_per_day).sum()
    )
    closed_days = (sessions["open"] - calendar.sessions["close"][first_session - 1 : first_session + days - 1]) / DAY
    # Variance grows with the fourth root of the closed time, so a weekend has only a little more than a night.
    step_weights[gap_steps] = _OVERNIGHT_VARIANCE * (np.maximum(closed_days, 0) / _OVERNIGHT_DAYS) ** 0.25
    bar_end_times = calendar.build_bar_grid(session_slice)
    step_boundaries = np.sort(
        np.concatenate([calendar.sessions["close"][first_session - 1 : first_session], sessions["open"], bar_end_times])
    )
    return StepSchedule(
        sessions, step_weights, gap_steps, bar_steps, bar_end_times, session_indices, bar_indices, step_boundaries
    )


def _compute_seasonality(session_fraction: np.ndarray) -> np.ndarray:
    """Return the U-shaped intraday variance weight: highest at the open, lowest after midday."""
    return 1 + 3.2 * np.exp(-session_fraction / 0.13) + 1.1 * np.exp(-np.abs(1 - session_fraction) / 0.1)


def apply_ar1_filter(shocks: np.ndarray, persistence: float | np.ndarray) -> np.ndarray:
    """Compute x[t] = persistence * x[t - 1] + shocks[t] along the last axis, in log2(n) array passes."""
    values, lag = shocks.copy(), 1
    while lag < values.shape[-1]:
        values[..., lag:] += persistence**lag * values[..., :-lag]
        lag *= 2
    return values


class VariancePath:
    """One path of the log-variance factors.

    `variance_multipliers[t]` scales the baseline variance of step t. It has mean 1, and is known before the step.
    """

    def __init__(self, return_shocks: np.ndarray, steps_per_day: int, rng: np.random.Generator) -> None:
        self._persistence = 0.5 ** (1 / (_HALF_LIFE_DAYS * steps_per_day))
        shock_std = _LOG_VARIANCE_STD * np.sqrt(1 - self._persistence**2)
        return_loadings = shock_std * _CORRELATION_WITH_RETURNS
        idiosyncratic_std = np.sqrt(shock_std**2 - return_loadings**2)
        self._joint_persistence = np.outer(self._persistence, self._persistence)
        shock_covariance = np.outer(return_loadings, return_loadings) + np.diag(idiosyncratic_std**2)
        self._covariance = shock_covariance / (1 - self._joint_persistence)

        noise = rng.standard_normal((len(return_shocks) + 1, len(shock_std))).T
        shocks = np.empty(noise.shape)
        shocks[:, 0] = np.linalg.cholesky(self._covariance) @ noise[:, 0]
        shocks[:, 1:] = idiosyncratic_std[:, None] * noise[:, 1:] + return_loadings[:, None] * return_shocks
        self._factors = apply_ar1_filter(shocks, self._persistence[:, None])
        self.variance_multipliers = np.exp(self._factors[:, :-1].sum(axis=0) - self._covariance.sum() / 2)

    def compute_expected_sum(
        self, step_weights: np.ndarray, start_steps: np.ndarray, end_steps: np.ndarray
    ) -> np.ndarray:
        """Return the expected sum of `step_weights * variance_multipliers` over steps in (start_steps, end_steps].

        The expectation is conditional on the factors after `start_steps`. Distant steps are grouped into geometrically
        growing blocks, within which the expected multiplier is nearly constant.
        """
        first_steps, factors = start_steps + 1, self._factors[:, start_steps + 1]
        cumulative_weights = np.concatenate([[0], np.cumsum(step_weights)])
        total, lag, max_lag = np.zeros(end_steps.shape), 0, (end_steps - start_steps).max(initial=0)
        block_start_weight = cumulative_weights[first_steps]
        while lag < max_lag:
            end_lag = max(lag + 1, int(lag * _LAG_GROWTH))
            middle_lag = (lag + end_lag - 1) / 2
            known_variance = (self._covariance * self._joint_persistence**middle_lag).sum()
            multiplier = np.exp(self._persistence**middle_lag @ factors - known_variance / 2)
            block_end_weight = cumulative_weights[np.minimum(first_steps + end_lag, end_steps + 1)]
            total += multiplier * (block_end_weight - block_start_weight)
            lag, block_start_weight = end_lag, block_end_weight
        return total


class VarianceOracle:
    """Computes the true expected sum of future squared returns from the latent factors.

    `step_weights` is each step's baseline variance, including scheduled events and jumps.
    """

    def __init__(self, schedule: StepSchedule, path: VariancePath, step_weights: np.ndarray, volatility: float) -> None:
        self.schedule, self._path, self._step_weights = schedule, path, step_weights
        # Calibrate on the sessions that every run has, so that the scale is independent of the run's length.
        mean_daily_weight = step_weights[: schedule.gap_steps[MAX_HORIZON_DAYS]].sum() / MAX_HORIZON_DAYS
        self.variance_scale = volatility**2 / schedule.days_per_year / mean_daily_weight

    def forecast_bars(self, bars: np.ndarray, bar_count: int) -> np.ndarray:
        step_weights, steps = self._step_weights.copy(), self.schedule.bar_steps
        step_weights[self.schedule.gap_steps] = 0
        return self.variance_scale * self._path.compute_expected_sum(step_weights, steps[bars], steps[bars + bar_count])

    def forecast_days(self, bars: np.ndarray, day_count: int | np.ndarray) -> np.ndarray:
        end_steps = self.schedule.find_horizon_steps(bars, day_count)
        return self.variance_scale * self._path.compute_expected_sum(
            self._step_weights, self.schedule.bar_steps[bars], end_steps
        )


def compute_built_in_event_weights(schedule: StepSchedule) -> np.ndarray:
    rows = load_built_in_schedule()
    return compute_event_weights(
        schedule,
        rows["time"],
        sum((rows["kind"] == kind) * _ANNOUNCEMENT_VARIANCE_DAYS[kind] for kind in _ANNOUNCEMENT_VARIANCE_DAYS),
    )


def simulate_earnings_events(schedule: StepSchedule, rng: np.random.Generator) -> np.ndarray:
    """Return quarterly earnings announcement rows, each just after a close and known five weeks ahead."""
    sessions = schedule.sessions
    days = np.arange(rng.integers(_DAYS_BETWEEN_EARNINGS), len(sessions), _DAYS_BETWEEN_EARNINGS)
    rows = np.zeros(len(days), EventRow.dtype)
    rows["kind"], rows["label"], rows["at"] = ANNOUNCEMENT, b"earnings", sessions["close"][days] + BAR
    rows["key"] = hash_label(b"earnings")
    rows["time"] = sessions["open"][np.maximum(days - _EARNINGS_NOTICE_DAYS, 0)] + 1
    return rows


def compute_event_weights(schedule: StepSchedule, times: np.ndarray, sizes: np.ndarray | float) -> np.ndarray:
    """Return the variance weight that events at `times`, of `sizes` days of variance, add to each step."""
    steps = np.searchsorted(schedule.step_boundaries, times, side="right") - 1
    is_in_range = (steps >= 0) & (steps < len(schedule.step_weights))
    steps, sizes = steps[is_in_range], np.broadcast_to(sizes, len(times))[is_in_range]
    gap_steps = np.append(schedule.gap_steps, len(schedule.step_weights))
    # An overnight event falls entirely in its gap. A session's last bar takes the remainder of an intraday event.
    last_steps = np.maximum(gap_steps[np.searchsorted(gap_steps, steps)] - 1, steps)
    affected_steps = np.minimum(steps[:, None] + np.arange(len(_EVENT_DECAY_WEIGHTS)), last_steps[:, None])
    step_weights = np.zeros(len(schedule.step_weights))
    np.add.at(step_weights, affected_steps, np.outer(sizes, _EVENT_DECAY_WEIGHTS / _EVENT_DECAY_WEIGHTS.sum()))
    return step_weights


@dataclass(frozen=True)
class MarketFactor:
    """A common factor: a Brownian motion in calendar time from `origin`, and its share of each symbol's variance."""

    seed: int
    origin: int
    correlation: Correlation

    def simulate_shocks(self, step_boundaries: np.ndarray) -> np.ndarray:
        """Return the standardised increment between consecutive `step_boundaries`; 0 for a step of zero length."""
        grid_indices = (step_boundaries - self.origin) // BAR
        path = np.cumsum(np.random.default_rng([self.seed, 0, 1]).standard_normal(grid_indices[-1] + 1))
        return np.diff(path[grid_indices]) / np.sqrt(np.maximum(np.diff(grid_indices), 1))

    def compute_variance_share(self, times: np.ndarray) -> np.ndarray:
        if self.correlation is not None:
            correlation = self.correlation(times) if callable(self.correlation) else self.correlation
            return np.broadcast_to(correlation, len(times))
        days, persistence = (times - self.origin) // DAY, 0.5 ** (1 / _CORRELATION_HALF_LIFE_DAYS)
        draws = np.random.default_rng([self.seed, 0, 2]).standard_normal(days[-1] + 1)
        ar1_path = apply_ar1_filter(draws * np.sqrt(1 - persistence**2), persistence)
        return _MEAN_CORRELATION + _CORRELATION_AMPLITUDE * np.tanh(ar1_path[days])
