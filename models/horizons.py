"""The forecast horizons, and the forecasts of one bar.

    variance = correction · (rate · ex-event variance time + event rate · event variance time)

The rate is the baseline rate times the base models' combined relative forecast.
"""

from enum import IntEnum

import numpy as np

from ..stream.jit.record import Record, array
from ..stream.schema.forecast import HORIZONS
from ..stream.schema.outlook import TRADING_DAYS_BY_HORIZON


class Horizon(IntEnum):
    """The forecast horizons, then the one that only risk measures use."""

    BAR = 0
    HOUR = 1
    DAY = 2
    WEEK = 3
    MONTH = 4
    QUARTER = 5
    TEN_DAYS = 6


HORIZON_NAMES = (*HORIZONS, "10d")
HORIZON_COUNT, FORECAST_HORIZON_COUNT = len(HORIZON_NAMES), len(HORIZONS)
HORIZON_DAYS = np.array([TRADING_DAYS_BY_HORIZON.get(name, 0) for name in HORIZON_NAMES])
MAX_HORIZON_DAYS = max(TRADING_DAYS_BY_HORIZON.values())

# One number for each forecast horizon, from 5m to 63d.
HorizonValues = tuple[float, ...]


class HorizonForecasts(Record):
    """The forecasts by horizon. `rate` and `event_rate` are before the correction, and `variance` after it."""

    combined: np.ndarray = array(float, HORIZONS)
    rate: np.ndarray = array(float, HORIZONS)
    event_rate: np.ndarray = array(float, HORIZONS)
    implied_log_correction: np.ndarray = array(float, HORIZONS)
    signal_log_correction: np.ndarray = array(float, HORIZONS)
    correction: np.ndarray = array(float, HORIZONS)
    variance: np.ndarray = array(float, HORIZONS)
    to_close: float
    overnight: float
