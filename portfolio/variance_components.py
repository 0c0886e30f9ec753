"""A symbol's forecast variance, split by how each part moves with other symbols, and its tails."""

from enum import IntEnum
from math import sqrt

import numpy as np

from ..stream.jit.compiled import clamp, kernel
from ..stream.jit.record import Record, array
from ..stream.schema.book_batch import BOOK_HORIZONS
from ..stream.schema.market_update import MarketUpdate

TO_CLOSE, ONE_DAY, TEN_DAYS = range(len(BOOK_HORIZONS))
_DEFAULT_NIGHT_SHARE = 0.3
_MIN_VARIANCE = 1e-16


class VarianceSource(IntEnum):
    """`ANNOUNCEMENT` covers macroeconomic releases, which move all symbols. `EARNINGS` move one issuer."""

    TRADING = 0
    GAP = 1
    ANNOUNCEMENT = 2
    EARNINGS = 3


class TailMeasure(IntEnum):
    """A loss over its standard deviation, in the order of `MarketUpdate.losses`."""

    DAY_99 = 0
    DAY_975 = 1
    DAY_SHORTFALL = 2
    TEN_DAYS_99 = 3
    TEN_DAYS_975 = 4
    TEN_DAYS_SHORTFALL = 5
    TO_CLOSE_99 = 6


TAIL_MEASURE_COUNT = len(TailMeasure)


class ConstituentForecasts(Record):
    bar: float
    night: float
    day: float
    night_share: float
    earnings_share: float
    news_share: float
    deviations: np.ndarray = array(float, BOOK_HORIZONS, VarianceSource)
    tails: np.ndarray = array(float, ("long", "short"), TailMeasure)


@kernel
def update_variance_components(forecasts: ConstituentForecasts, update: MarketUpdate, close: int) -> None:
    """Split the variance forecasts of `update` by source. At a close, `TO_CLOSE` runs to the next close."""
    day, earnings = _replace_invalid(update.variance_1d, _MIN_VARIANCE), _clamp_share(update.earnings_share_1d)
    announcement = max(_clamp_share(update.announcement_share_1d) - earnings, 0.0)
    ten_days = _replace_invalid(update.variance_10d, 10 * day)
    forecasts.bar, forecasts.day = _replace_invalid(update.variance_5m, _MIN_VARIANCE), day
    forecasts.night = _replace_invalid(update.variance_overnight, _DEFAULT_NIGHT_SHARE * day)
    forecasts.earnings_share, forecasts.news_share = earnings, announcement
    # The record does not say how much of an announcement falls in the night, so this waits for a day without.
    if earnings + announcement < 0.02 or forecasts.night_share == 0:
        forecasts.night_share = min(forecasts.night / day, 1.0)
    _write_deviations(forecasts, ONE_DAY, day, forecasts.night_share, announcement, earnings)
    _write_deviations(
        forecasts, TEN_DAYS, ten_days, forecasts.night_share, 0.0, _clamp_share(update.earnings_share_10d)
    )
    to_close = _replace_invalid(update.variance_to_close, _MIN_VARIANCE)
    if update.time == close:
        to_close = day
        _write_deviations(forecasts, TO_CLOSE, day, forecasts.night_share, announcement, earnings)
    else:
        announcement_today = (
            min(announcement * day / to_close, 0.9) if 0 < update.next_announcement_time < close else 0.0
        )
        _write_deviations(forecasts, TO_CLOSE, to_close, 0.0, announcement_today, 0.0)
    for side in range(2):
        losses, tails = update.losses[side], forecasts.tails[side]
        for tail in range(TailMeasure.TO_CLOSE_99):
            tails[tail] = _replace_invalid(losses[tail], 0.0) / sqrt(
                day if tail < TailMeasure.TEN_DAYS_99 else ten_days
            )
        tails[TailMeasure.TO_CLOSE_99] = _replace_invalid(
            losses[TailMeasure.TO_CLOSE_99] / sqrt(to_close), tails[TailMeasure.DAY_99]
        )


@kernel
def _write_deviations(
    forecasts: ConstituentForecasts, horizon: int, variance: float, night: float, announcement: float, earnings: float
) -> None:
    deviations, ordinary = forecasts.deviations[horizon], variance * max(1 - announcement - earnings, 0.0)
    deviations[VarianceSource.TRADING], deviations[VarianceSource.GAP] = (
        sqrt(ordinary * (1 - night)),
        sqrt(ordinary * night),
    )
    deviations[VarianceSource.ANNOUNCEMENT], deviations[VarianceSource.EARNINGS] = (
        sqrt(variance * announcement),
        sqrt(variance * earnings),
    )


@kernel
def _replace_invalid(value: float, fallback: float) -> float:
    return value if 0 < value < 1e6 else fallback


@kernel
def _clamp_share(value: float) -> float:
    return clamp(_replace_invalid(value, 0.0), 0.0, 1.0)
