"""Writes the forecast record of a bar, including its status, reason and detail codes."""

from enum import IntEnum
from math import nan
from typing import Any

import numpy as np

from ..models.forecast import write_forecasts
from ..stream.calendar.grid import get_later_bar_end
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import kernel
from ..stream.schema.forecast import FORECAST_SCHEMA_VERSION, REASON_BY_DETAIL, STATUSES
from ..stream.schema.forecast_batch import DETAIL_CODES, REASON_CODES, ForecastRow
from ..stream.times import SECOND
from .corporate_actions import SplitPhase
from .outlier_filter import BarClassification
from .realized_measures import PricePath, PriceQuality, write_realized_measures
from .session_context import SessionContext, get_session
from .state import EngineState

# After this many days, the 1d loss of a cold start was within 10% of a warm engine's on every measured data set.
WARM_UP_DAYS = 10


def _build_code_enum(name: str, values: tuple[str | None, ...]) -> Any:
    return IntEnum(name, [str(value).upper() for value in values], start=0)


_Status, _Reason, _Detail = (
    _build_code_enum("Status", STATUSES),
    _build_code_enum("Reason", REASON_CODES),
    _build_code_enum("Detail", DETAIL_CODES),
)
_REASON_CODE_BY_DETAIL = np.array([REASON_CODES.index(REASON_BY_DETAIL.get(detail or "")) for detail in DETAIL_CODES])


@kernel
def write_record(
    state: EngineState, context: SessionContext, classification: BarClassification, record: ForecastRow
) -> None:
    session, bar_return, path = get_session(context), state.bar_return, state.price_path
    record.time, record.at_close = bar_return.time, bar_return.time == session.close
    record.jump = state.bar_result.is_jump
    record.price, record.last_trade, record.price_factor = path.price, path.time, path.adjustment_factor
    record.previous_close = path.previous_close or nan
    record.split_time, record.split_factor = path.split_time, path.split_factor
    record.assumed_split_factor = path.assumed_split_factor
    record.schema, record.generation, record.delay = (
        FORECAST_SCHEMA_VERSION,
        state.generation,
        state.feed_delay_seconds,
    )
    next_bar_end = get_later_bar_end(context.sessions, context.session_index, bar_return.bar_index, 1)
    record.valid_until = next_bar_end + int(state.feed_delay_seconds * SECOND) + state.settings.grace_micros
    record.log_return = nan if state.bar_result.price_quality == PriceQuality.MISSING else bar_return.log_return
    record.missing_bars_today = bar_return.bar_index + 1 - state.realized.price_count
    write_realized_measures(state.realized, record)
    write_forecasts(state.forecaster, session, bar_return.bar_index, record)
    record.detail = _select_detail(state, classification)
    record.reason = _REASON_CODE_BY_DETAIL[record.detail] or _select_reason(state, session).value
    if record.detail == _Detail.SPLIT_INFERRED:
        # This detail lasts two sessions, so it must not hide a halt or missing data.
        reason = _select_reason(state, session)
        if reason != _Reason.NONE and reason != _Reason.SHORT_HISTORY:
            record.reason = reason.value
    is_ok, is_warming = record.reason == _Reason.NONE, record.reason == _Reason.SHORT_HISTORY
    record.status = _Status.OK if is_ok else _Status.WARMING if is_warming else _Status.DEGRADED


@kernel
def write_confirmed_price(
    confirmed_path: PricePath, shown_path: PricePath, is_revised: bool, record: ForecastRow
) -> None:
    """Write the last price that the outlier filter has accepted, adjusted to the terms of `shown_path`."""
    record.confirmed_price = confirmed_path.price * (shown_path.adjustment_factor / confirmed_path.adjustment_factor)
    record.price_revised = is_revised


@kernel
def _select_detail(state: EngineState, classification: BarClassification) -> Any:
    """Return the highest-priority `_Detail` that applies."""
    split_phase = state.adjustments.inferred_split.phase
    if split_phase == SplitPhase.DENIED:
        return _Detail.SPLIT_DENIED
    if split_phase == SplitPhase.CORRECTED:
        return _Detail.SPLIT_CORRECTED
    if classification == BarClassification.UNCONFIRMED_MOVE:
        return _Detail.MOVE_IN_DOUBT
    if classification == BarClassification.SUSPECTED_SPLIT:
        return _Detail.SPLIT_IN_DOUBT
    if state.price_sign.is_non_positive or state.bar_return.time <= state.price_sign.degraded_until:
        return _Detail.NON_POSITIVE_PRICE
    if split_phase == SplitPhase.UNCONFIRMED:
        return _Detail.SPLIT_INFERRED
    if state.calendar_check.is_mismatched:
        return _Detail.WRONG_CALENDAR
    return _Detail.UNSTEADY_PRICES if state.oscillation.is_oscillating else _Detail.NONE


@kernel
def _select_reason(state: EngineState, session: SessionRow) -> Any:
    """Return the most severe `_Reason` that applies, apart from those that a detail implies."""
    bar_result, bar_return = state.bar_result, state.bar_return
    if bar_result.price_quality == PriceQuality.MISSING:
        return _Reason.NO_TRADES
    if bar_result.price_quality == PriceQuality.STALE:
        return _Reason.STUCK_PRICE
    if bar_result.was_reset:
        return _Reason.MODEL_RESET
    if state.realized.follows_missing_sessions:
        return _Reason.MISSING_DAYS
    if bar_return.first_bar_index < bar_return.bar_index or (
        bar_return.is_first_of_session and bar_return.is_contiguous and bar_return.bar_index > 0
    ):
        return _Reason.MISSING_BARS
    if session.assumed:
        return _Reason.CALENDAR_ASSUMED
    return _Reason.SHORT_HISTORY if state.forecaster.seasonality.day_count < WARM_UP_DAYS else _Reason.NONE
