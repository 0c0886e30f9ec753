"""The weight of each day of the week, learned online for a symbol that trades on all seven.

    log(a day's variance rate) = level + the effect of its weekday + noise

The level is a random walk, so a change of volatility is not attributed to a weekday. A Kalman filter estimates the
level and the seven effects jointly. In the prior, Saturday and Sunday share a term of large variance, so one weekend
gives most of that term, while a difference between two other days takes months of evidence.
"""

from math import exp, log, sqrt

import numpy as np

from ...stream.calendar.sessions import SessionRow
from ...stream.jit.compiled import clamp, kernel, noinline_kernel
from ...stream.jit.record import Record, array

_WEEK_DAYS = 7
# The state holds the effects, indexed by the days since the Unix epoch (a Thursday) modulo 7, and then the level.
_WEEKEND, _LEVEL, _STATE_SIZE = slice(2, 4), _WEEK_DAYS, _WEEK_DAYS + 1
_MIN_DAYS_PER_YEAR = 360
_LEVEL_VARIANCE, _WEEKEND_VARIANCE, _WEEKDAY_VARIANCE = 1e4, 1.0, 0.03
# Variances per day: the process noise of the level, and the observation noise.
_LEVEL_DRIFT, _OBSERVATION_VARIANCE = 0.06, 0.12
# The process noise of the effects per day, as a share of their prior covariance.
_EFFECT_DRIFT_SHARE = 5e-4
_MAX_Z_SCORE = 3.0

_PRIOR_COVARIANCE = np.diag([_WEEKDAY_VARIANCE] * _WEEK_DAYS + [_LEVEL_VARIANCE])
_PRIOR_COVARIANCE[_WEEKEND, _WEEKEND] += _WEEKEND_VARIANCE
_PROCESS_COVARIANCE = _EFFECT_DRIFT_SHARE * _PRIOR_COVARIANCE
_PROCESS_COVARIANCE[_LEVEL, _LEVEL] = _LEVEL_DRIFT


class WeeklySeasonality(Record):
    """The filter's state, and the `weights` derived from it, whose mean is 1. `last_date` is the last day learned."""

    last_date: int
    weights: np.ndarray = array(float, _WEEK_DAYS)
    means: np.ndarray = array(float, _STATE_SIZE)
    covariance: np.ndarray = array(float, _STATE_SIZE, _STATE_SIZE)
    cross_covariance: np.ndarray = array(float, _STATE_SIZE)


def initialize_weekly_seasonality(weekly: WeeklySeasonality) -> None:
    weekly.weights[:] = 1.0
    weekly.covariance[:] = _PRIOR_COVARIANCE


@kernel
def trades_every_day(session: SessionRow) -> bool:
    return session.days_a_year >= _MIN_DAYS_PER_YEAR


@kernel
def get_weekday_weight(weekly: WeeklySeasonality, date: int) -> float:
    """Return the weight of `date`, in days since the Unix epoch. It is 1 until `learn_weekday_weight` is called."""
    return weekly.weights[date % _WEEK_DAYS]


@kernel
def sum_weekday_weights(weekly: WeeklySeasonality, first_date: int, stop_date: int) -> float:
    total = 0.0
    for date in range(first_date, stop_date):
        total += get_weekday_weight(weekly, date)
    return total


@noinline_kernel
def learn_weekday_weight(weekly: WeeklySeasonality, date: int, rate: float) -> None:
    """Take one Kalman step with the variance `rate` of `date`, which is not divided by its weekday weight."""
    means, covariance, cross_covariance = weekly.means, weekly.covariance, weekly.cross_covariance
    weekday, elapsed_days = date % _WEEK_DAYS, max(date - weekly.last_date, 0) if weekly.last_date else 0
    weekly.last_date = date
    for row in range(_STATE_SIZE):
        for column in range(_STATE_SIZE):
            covariance[row, column] += elapsed_days * _PROCESS_COVARIANCE[row, column]
        cross_covariance[row] = covariance[row, weekday] + covariance[row, _LEVEL]
    variance = cross_covariance[weekday] + cross_covariance[_LEVEL] + _OBSERVATION_VARIANCE
    error, max_error = log(rate) - means[weekday] - means[_LEVEL], _MAX_Z_SCORE * sqrt(variance)
    step = clamp(error, -max_error, max_error) / variance
    for row in range(_STATE_SIZE):
        means[row] += cross_covariance[row] * step
        for column in range(_STATE_SIZE):
            covariance[row, column] -= cross_covariance[row] * cross_covariance[column] / variance
    total = 0.0
    for weekday in range(_WEEK_DAYS):
        weekly.weights[weekday] = exp(means[weekday])
        total += weekly.weights[weekday]
    for weekday in range(_WEEK_DAYS):
        weekly.weights[weekday] *= _WEEK_DAYS / total
