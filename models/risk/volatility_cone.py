"""The percentile rank of a forecast among the symbol's closing forecasts of the last year."""

from math import nan

import numpy as np

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Record, array
from ...stream.schema.forecast import HORIZONS
from ..horizons import FORECAST_HORIZON_COUNT, Horizon, HorizonForecasts

CONE_DAYS, MIN_CONE_DAYS, FIRST_CONE_HORIZON = 250, 20, int(Horizon.DAY)
CONE_HORIZONS = HORIZONS[FIRST_CONE_HORIZON:]


class VolatilityCone(Record):
    """Ring buffers of closing variance forecasts, padded to whole registers with zeros that are never counted."""

    day_count: int
    variances: np.ndarray = array(np.float32, CONE_HORIZONS, 256)


@kernel
def add_closing_forecast(cone: VolatilityCone, forecasts: HorizonForecasts) -> None:
    for horizon in range(FIRST_CONE_HORIZON, FORECAST_HORIZON_COUNT):
        cone.variances[horizon - FIRST_CONE_HORIZON, cone.day_count % CONE_DAYS] = forecasts.variance[horizon]
    cone.day_count += 1


@kernel
def compute_percentile_rank(cone: VolatilityCone, forecasts: HorizonForecasts, horizon: Horizon) -> float:
    """Return the share of closing forecasts below the current one, or NaN with under `MIN_CONE_DAYS` closes."""
    row = horizon.value - FIRST_CONE_HORIZON
    variance = np.float32(forecasts.variance[horizon])
    close_count = min(cone.day_count, CONE_DAYS)
    higher_count = np.int32(0)
    for index in range(cone.variances.shape[1]):
        higher_count = np.int32(higher_count + np.int32(cone.variances[row, index] >= variance))
    return 1.0 - higher_count / close_count if close_count >= MIN_CONE_DAYS else nan
