"""The complete state of one symbol, and its initialization."""

import hashlib
from dataclasses import dataclass, field
from functools import cache, lru_cache

import msgspec
import numpy as np

from ..models.observations import BarReturn
from ..models.state import Forecaster, configure_forecaster, initialize_forecaster
from ..stream.calendar.calendars import Calendar
from ..stream.calendar.session_changes import SessionChange
from ..stream.jit.record import REGISTER_BYTES, Record
from ..stream.schema.dispositions import EventDisposition
from ..stream.schema.event_batch import EventRow
from ..stream.settings import EngineSettings
from ..stream.symbols import find_market_index
from ..stream.times import SECOND
from .as_of_buffer import InputBuffers, initialize_input_buffers
from .bar_aggregation import TickAggregator
from .corporate_actions import AdjustmentQueue
from .feed_checks import CalendarCheck, OscillationDetector, PriceSignCheck
from .outlier_filter import OutlierFilter
from .realized_measures import PricePath, RealizedMeasures
from .tick_size import TickSizeEstimator

# Increment this when the same events produce different forecasts, for example after refitting the priors.
MODEL_VERSION = 3


class SymbolSettings(Record):
    """The settings that kernels read. `can_split` is 0 for a well-known market index."""

    grace_micros: int
    can_split: int
    is_calendar_guessed: int


class BarResult(Record):
    """The result of applying the last bar. `price_quality` is a `PriceQuality`."""

    price_quality: int
    is_jump: int
    was_reset: int


class EngineState(Record):
    """The persisted state that the event loop updates. `settings` is overwritten after a restore.

    `quarantined_event` has a timestamp far ahead that awaits confirmation; its `time` is 0 if there is none.
    """

    generation: int
    reset_time: int
    feed_delay_seconds: float
    settings: SymbolSettings
    bar_result: BarResult
    aggregator: TickAggregator
    calendar_check: CalendarCheck
    outlier_filter: OutlierFilter
    price_path: PricePath
    bar_return: BarReturn
    oscillation: OscillationDetector
    tick_size: TickSizeEstimator
    price_sign: PriceSignCheck
    realized: RealizedMeasures
    quarantined_event: EventRow
    adjustments: AdjustmentQueue
    input_buffers: InputBuffers
    forecaster: Forecaster


@dataclass(slots=True)
class SymbolState:
    """A symbol's runtime state.

    `array` holds one `EngineState`, and `latest_record` the bytes of the last record, if any.
    While an inferred split is unconfirmed, `array` has a second element, in which the move is real.
    """

    calendar: Calendar
    fingerprint: str
    array: np.ndarray
    latest_record: bytes = b""
    disposition_counts: np.ndarray = field(default_factory=lambda: np.zeros(len(EventDisposition), np.int64))

    @property
    def primary(self) -> EngineState:
        """A typed view of the first element of `array`."""
        return EngineState(self.array[0])


def create_symbol_state(
    symbol: str, settings: EngineSettings, calendar: Calendar, array: np.ndarray | None = None
) -> SymbolState:
    """Create the state of a new symbol, or apply `settings` to a restored `array`."""
    models = tuple(settings.models)
    if array is None:
        array = create_state_array(_build_configured_state(models, calendar.timezone))
    else:
        for element in array:
            configure_forecaster(element["forecaster"], models, calendar.timezone)
    is_calendar_guessed = (
        settings.find_calendar_name(symbol) is None or settings.get_symbol_calendar(symbol) is not calendar
    )
    for element in array:
        stored_settings = EngineState(element).settings
        stored_settings.grace_micros = round(settings.grace_seconds * SECOND)
        stored_settings.can_split = find_market_index(symbol) is None
        stored_settings.is_calendar_guessed = is_calendar_guessed
    session_changes = settings.get_session_changes(calendar.name)
    fingerprint = _compute_fingerprint(models, settings.announcements, calendar.name, session_changes)
    return SymbolState(calendar, fingerprint, array)


@cache
def build_initial_state() -> bytes:
    """Return the bytes of a new `EngineState`, before any settings are applied."""
    array, state = EngineState.allocate()
    path = state.price_path
    path.adjustment_factor = path.split_factor = path.assumed_split_factor = 1.0
    initialize_input_buffers(state.input_buffers)
    initialize_forecaster(state.forecaster)
    return array.tobytes()


@lru_cache(maxsize=64)
def _build_configured_state(models: tuple[str, ...], timezone: str) -> bytes:
    array = create_state_array(build_initial_state())
    configure_forecaster(array[0]["forecaster"], models, timezone)
    return array.tobytes()


@lru_cache(maxsize=64)
def _compute_fingerprint(
    models: tuple[str, ...], announcements: bool, calendar: str, session_changes: tuple[SessionChange, ...]
) -> str:
    """Return a short hash of `MODEL_VERSION` and the settings that affect forecasts."""
    identity = msgspec.json.encode([MODEL_VERSION, sorted(models), announcements, calendar, *session_changes])
    return hashlib.sha256(identity).hexdigest()[:12]


def create_state_array(data: bytes | memoryview) -> np.ndarray:
    """Copy `data` into a writable `EngineState` array that is aligned for SIMD registers."""
    buffer = np.empty(len(data) + REGISTER_BYTES, np.uint8)
    start = -buffer.ctypes.data % REGISTER_BYTES
    buffer.data[start : start + len(data)] = data
    return np.ndarray(len(data) // EngineState.dtype.itemsize, EngineState.dtype, buffer, start)
