"""The ensemble's base models, one per module, and the protocol that they implement.

To add one, define `MEMBER` in a new module here, and add its name to `MODELS` (stream/schema/forecast.py).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Record, array
from ...stream.schema.forecast import HORIZONS, MODELS
from ..features.rolling import RollingFeatures
from ..horizons import HorizonValues
from ..numerics.simd import SimdVector
from ..seasonality.variance_time import ForwardSchedule


class TrainingSample(Record):
    """A forecast of `horizon` that is stored at `index` until its horizon ends.

    `target` is then the realized rate, and `relative_forecasts` are the base models' forecasts of it, all as
    multiples of the baseline rate at the time of the forecast.
    """

    horizon: int
    index: int
    target: float
    relative_forecasts: np.ndarray = array(float, MODELS)


class ModelContext(Record):
    """All the state that a base model may read.

    Rates are ex-event variances per unit of variance time: `squared_return` is the last bar's, and `day_rate` the
    last complete day's. `relative_forecasts` holds this bar's forecasts of the models that come earlier in `MODELS`.
    """

    features: RollingFeatures
    forward_schedule: ForwardSchedule
    baseline_rate: float
    squared_return: float
    day_rate: float
    overnight_ratio: float
    bars_per_day: int
    time_of_day: float
    sample: TrainingSample
    relative_forecasts: np.ndarray = array(float, MODELS, HORIZONS)


type MemberStep[State: Record] = Callable[[State, ModelContext], None]


@kernel
def _skip_step(state: Record, context: ModelContext) -> None:
    pass


class Member[State: Record](NamedTuple):
    """A base model. Each step is a kernel that takes the model's own state and the `ModelContext`.

    Attributes
    ----------
    state
        A `Record` subclass. Increment its `schema_version` to reset saved copies of it.
    initialize_state
        Plain Python that writes the priors into zeroed state. A model that diverges is reset to this state.
    prior_weights
        Its starting weight in the ensemble at each horizon, relative to the others'.
    forecast_relative
        Returns the variance rate of each horizon, as a multiple of `context.baseline_rate`.
    observe_bar, observe_day
        Called after each bar of trading, and after each close.
    store_inputs, learn_sample
        Called when the forecast `context.sample` is queued, and when its target is known.
    prepare_inputs
        Writes the model's inputs. It runs for all models before any forecast, so that the CPU can overlap them.
    """

    state: type[State]
    initialize_state: Callable[[State], None]
    prior_weights: HorizonValues
    forecast_relative: Callable[[State, ModelContext], SimdVector]
    observe_bar: MemberStep[State] = _skip_step
    observe_day: MemberStep[State] = _skip_step
    store_inputs: MemberStep[State] = _skip_step
    learn_sample: MemberStep[State] = _skip_step
    prepare_inputs: MemberStep[State] = _skip_step
