"""A daily GARCH(1,1) on realized variance, times an intraday GARCH(1,1) on deseasonalised returns.

    rate over n bars = daily(n) · (1 + (h - 1) · (1 - p^n) / (n · (1 - p)))

`daily(n)` is the daily model's mean variance rate over the horizon, h the intraday model's variance,
whose long-run mean is 1, and p its persistence.

Engle and Sokalska (2012), Journal of Financial Econometrics 10(1), 54.
"""

import numpy as np

from ...stream.jit.compiled import kernel
from ...stream.jit.record import Record, array
from ...stream.schema.forecast import HORIZONS
from ..horizons import FORECAST_HORIZON_COUNT, HORIZON_DAYS, Horizon
from ..numerics.garch import (
    GarchState,
    compute_mean_decay,
    create_garch_settings,
    forecast_mean_variances,
    initialize_garch,
    update_garch,
)
from ..numerics.simd import SimdVector, load_vector, pack_vector, store_vector
from . import Member, ModelContext


class ComponentGarch(Record):
    """The two GARCH components. `daily_rates` is the daily one's forecast by horizon, or 0 before the first close."""

    daily: GarchState
    intraday: GarchState
    daily_rates: np.ndarray = array(float, HORIZONS)


_DAILY = create_garch_settings(half_life=1400, warm_up=20)
_INTRADAY = create_garch_settings(half_life=20_000, warm_up=0)
_DAYS_AHEAD = tuple(HORIZON_DAYS[:FORECAST_HORIZON_COUNT].clip(1).tolist())


def initialize_state(model: ComponentGarch) -> None:
    initialize_garch(model.daily, _DAILY, alpha=0.3, beta=0.67)
    initialize_garch(model.intraday, _INTRADAY, alpha=0.05, beta=0.93)


@kernel
def observe_bar(model: ComponentGarch, context: ModelContext) -> None:
    daily_rate = model.daily_rates[Horizon.DAY] or context.features.baseline_rate
    update_garch(model.intraday, _INTRADAY, context.squared_return / daily_rate)


@kernel
def observe_day(model: ComponentGarch, context: ModelContext) -> None:
    previous_rate = model.daily_rates[Horizon.DAY]
    update_garch(model.daily, _DAILY, context.day_rate)
    _set_daily_rates(model)
    if previous_rate > 0 and model.intraday.count > 0:
        # The daily component now includes today's shock, which must not count twice.
        model.intraday.variance *= previous_rate / model.daily_rates[Horizon.DAY]


@kernel
def forecast_relative(model: ComponentGarch, context: ModelContext) -> SimdVector:
    horizons = context.forward_schedule.horizons
    bar_counts = pack_vector(
        horizons[Horizon.BAR].bar_count,
        horizons[Horizon.HOUR].bar_count,
        horizons[Horizon.DAY].bar_count,
        horizons[Horizon.WEEK].bar_count,
        horizons[Horizon.MONTH].bar_count,
        horizons[Horizon.QUARTER].bar_count,
    )
    relative_forecasts = 1.0 + (model.intraday.variance - 1.0) * compute_mean_decay(model.intraday, bar_counts)
    if model.daily.count == 0:
        return relative_forecasts
    if model.daily_rates[FORECAST_HORIZON_COUNT - 1] == 0:
        # Restored state has no rate for a horizon that was added since.
        _set_daily_rates(model)
    return relative_forecasts * (load_vector(model.daily_rates) / context.baseline_rate)


@kernel
def _set_daily_rates(model: ComponentGarch) -> None:
    store_vector(forecast_mean_variances(model.daily, pack_vector(*_DAYS_AHEAD)), model.daily_rates)


MEMBER = Member(
    ComponentGarch, initialize_state, (0.02, 0.03, 0.1, 0.1, 0.15, 0.15), forecast_relative, observe_bar, observe_day
)
