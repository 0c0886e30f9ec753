"""The market update: what a forecast record states for books, compact enough to queue months of it."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter

import numpy as np

from ..jit.record import Record, array
from ..times import to_micros
from .forecast import Forecast
from .forecast_batch import DETAIL_CODES, REASON_CODES, ForecastRow
from .rows import get_word_offsets, to_word_matrix

_INTEGER_FIELDS = (
    *("time", "valid_until", "next_announcement_time", "reason", "detail", "generation"),
    *("last_trade", "split_time", "price_revised"),
)
_LONG_LOSS_FIELDS = (
    *(
        f"{name}_{horizon}"
        for horizon in ("1d", "10d")
        for name in ("value_at_risk_99", "value_at_risk_975", "shortfall_975")
    ),
    "value_at_risk_99_to_close",
)
_FLOAT_FIELDS = (
    *("price", "price_factor", "log_return", "overnight_return"),
    *("previous_close", "confirmed_price", "split_factor", "assumed_split_factor"),
    *("variance_5m", "variance_to_close", "variance_overnight", "variance_1d", "variance_10d"),
    *("announcement_share_1d", "earnings_share_1d", "earnings_share_10d"),
)
_LOSS_FIELDS = (*_LONG_LOSS_FIELDS, *(f"{name}_short" for name in _LONG_LOSS_FIELDS))


class MarketUpdate(Record):
    """The fields of a `ForecastRow` that books use. `losses` is indexed by side (long, short) and then by measure."""

    time: int
    valid_until: int
    next_announcement_time: int
    reason: int
    detail: int
    generation: int
    last_trade: int
    split_time: int
    price_revised: int
    price: float
    price_factor: float
    previous_close: float
    confirmed_price: float
    split_factor: float
    assumed_split_factor: float
    log_return: float
    overnight_return: float
    variance_5m: float
    variance_to_close: float
    variance_overnight: float
    variance_1d: float
    variance_10d: float
    announcement_share_1d: float
    earnings_share_1d: float
    earnings_share_10d: float
    losses: np.ndarray = array(float, ("long", "short"), _LONG_LOSS_FIELDS)


_SUMMARY_OFFSETS, _ROW_OFFSETS = map(get_word_offsets, (MarketUpdate.dtype, ForecastRow.dtype))
_TARGET_OFFSETS = np.array(
    [_SUMMARY_OFFSETS[name] for name in (*_INTEGER_FIELDS, *_FLOAT_FIELDS)]
    + [_SUMMARY_OFFSETS["losses"] + index for index in range(len(_LOSS_FIELDS))]
)
_SOURCE_OFFSETS = np.zeros(MarketUpdate.dtype.itemsize // 8, int)
_SOURCE_OFFSETS[_TARGET_OFFSETS] = [_ROW_OFFSETS[name] for name in (*_INTEGER_FIELDS, *_FLOAT_FIELDS, *_LOSS_FIELDS)]
_get_float_values = attrgetter(*_FLOAT_FIELDS, *_LOSS_FIELDS)


def extract_market_updates(rows: np.ndarray) -> np.ndarray:
    """Convert an array of `ForecastRow` to an array of `MarketUpdate`."""
    return to_word_matrix(rows).take(_SOURCE_OFFSETS, axis=1).reshape(-1).view(MarketUpdate.dtype)


def build_market_updates(records: Sequence[Forecast]) -> np.ndarray:
    """Convert `Forecast` structs to an array of `MarketUpdate`."""
    words = np.zeros((len(records), len(_SOURCE_OFFSETS)), np.int64)
    words[:, : len(_INTEGER_FIELDS)] = list(map(_get_integer_values, records))
    words.view(float)[:, _TARGET_OFFSETS[len(_INTEGER_FIELDS) :]] = list(map(_get_float_values, records))
    return words.reshape(-1).view(MarketUpdate.dtype)


def _get_integer_values(record: Forecast) -> tuple[int, ...]:
    return (
        to_micros(record.time),
        to_micros(record.valid_until),
        _to_optional_micros(record.next_announcement_time),
        REASON_CODES.index(record.reason),
        DETAIL_CODES.index(record.detail) if record.detail in DETAIL_CODES else 0,
        record.generation,
        _to_optional_micros(record.last_trade),
        _to_optional_micros(record.split_time),
        bool(record.price_revised),
    )


def _to_optional_micros(time: datetime | None) -> int:
    return to_micros(time) if time else 0
