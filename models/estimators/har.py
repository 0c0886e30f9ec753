"""The HAR-type model as a river forecaster."""

from math import sqrt

import numpy as np

from ...stream.errors import SettingsError
from ...stream.jit.compiled import entry_point
from ...stream.jit.record import Array
from ...stream.times import BARS_PER_HOUR
from ..features.rolling import add_ex_event_variance, add_rate, add_return, clamp_inputs, reset_daily_mean
from ..forecasters import ModelContext
from ..forecasters.fitted_priors import HAR_WEIGHTS
from ..forecasters.har import HarInput, write_har_inputs
from ..forecasters.learner import get_prior_weights
from ..horizons import Horizon
from .variance_regressor import RegressionSample, VarianceRegressor


@entry_point
def _observe_return(contexts: Array[ModelContext], log_return: float, samples: Array[RegressionSample]) -> float:
    features, bars_per_day = contexts[0].features, contexts[0].bars_per_day
    if features.baseline_rate > 0:
        add_return(features, log_return, sqrt(features.baseline_rate), bars_per_day)
    elif log_return == 0:
        return 0.0
    if features.bar_count % bars_per_day == 0:
        reset_daily_mean(features)
    add_rate(features, log_return**2, log_return**2, False, bars_per_day)
    add_ex_event_variance(features, log_return**2, bars_per_day)
    write_har_inputs(contexts[0], samples[0].inputs)
    clamp_inputs(samples[0].inputs)
    return features.baseline_rate


class HarRegressor(VarianceRegressor):
    """A variance forecaster: an online gamma regression on mean variance at many time scales and on trends.

    It uses returns only: ranges, overnight returns, the time of day and implied volatility need the `Engine`.

    Parameters
    ----------
    steps
        The number of future returns that the forecast covers.
    steps_a_day
        The number of returns per day, which sets the time scales. At least 12.

    Examples
    --------
    >>> model = HarRegressor()
    >>> for log_return in [0.01, -0.01] * 2000:
    ...     model.learn_one(log_return)
    >>> round(model.forecast(1)[0], 5)
    0.0001

    References
    ----------
    Corsi (2009), Journal of Financial Econometrics 7(2), 174.
    """

    def __init__(self, steps: int = 1, steps_a_day: int = 78) -> None:
        if not steps_a_day > BARS_PER_HOUR - 1:
            raise SettingsError(f"steps_a_day must be at least {BARS_PER_HOUR}, not {steps_a_day}")
        super().__init__(steps, get_prior_weights(HAR_WEIGHTS, HarInput, Horizon.HOUR))
        self.steps_a_day = steps_a_day
        self._contexts, context = ModelContext.allocate()
        context.bars_per_day, context.forward_schedule.last_overnight_weight = steps_a_day, 1.0
        context.forward_schedule.horizons[Horizon.HOUR].ex_event = BARS_PER_HOUR

    def _observe_return(self, log_return: float, samples: np.ndarray) -> float:
        return _observe_return(self._contexts, log_return, samples)
