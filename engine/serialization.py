"""Serializes a symbol's state. The bytes include their own layout, so fields are restored by name."""

import zlib
from pathlib import Path

import lz4.block
import msgspec
import numpy as np

from ..stream.errors import StateError
from ..stream.jit.layout import (
    copy_fields_by_name,
    describe_dtype,
    get_axis_labels,
    get_record_size,
    load_legacy_description,
)
from ..stream.jit.renames import load_rename_map
from ..stream.schema.forecast import MODELS
from ..stream.schema.forecast_batch import ROW_LAYOUT, decode_stored_rows, load_legacy_row_layout
from ..stream.settings import EngineSettings
from .state import EngineState, SymbolState, build_initial_state, create_state_array, create_symbol_state

# The version of the envelope. Changing the state's fields does not require a new version.
STATE_FORMAT = 3
STATE_RENAMES = load_rename_map(Path(__file__).with_name("symbol_state_renames.toml"))
STATE_LAYOUT = describe_dtype(EngineState.dtype, STATE_RENAMES.revision)

# Twice as fast as LZ4's default, with output less than 5% larger.
_LZ4_ACCELERATION = 8
_ENSEMBLE_WEIGHTS_PATH = "forecaster.horizons.ensemble.weights"
_SETTINGS_REMEDY = "start with the settings that saved it, or reset the symbol and load its history again"


class _FormatHeader(msgspec.Struct):
    """The only field that every envelope version has."""

    format: int


class _Envelope(msgspec.Struct):
    """The stored form of a symbol's state. Format 1 has no layouts, and its `array` is not compressed."""

    format: int
    symbol: str
    calendar: str
    models: tuple[str, ...]
    checksum: int
    latest: memoryview
    array: memoryview
    row_layout: bytes = b""
    layout: bytes = b""


def serialize_state(symbol: str, state: SymbolState, settings: EngineSettings) -> bytes:
    compressed = lz4.block.compress(state.array.view(np.uint8).data, "fast", _LZ4_ACCELERATION)
    array, latest = memoryview(compressed), memoryview(state.latest_record)
    models = tuple(sorted(settings.models))
    envelope = _Envelope(STATE_FORMAT, symbol, state.calendar.name, models, 0, latest, array, ROW_LAYOUT, STATE_LAYOUT)
    envelope.checksum = _compute_checksum(envelope)
    return msgspec.msgpack.encode(envelope)


def deserialize_state(data: bytes, settings: EngineSettings) -> tuple[str, SymbolState]:
    """Return the symbol and state in `data`. Raise `StateError` if it is corrupt or conflicts with `settings`."""
    envelope = _decode_envelope(data)
    layout = envelope.layout or load_legacy_description(Path(__file__).with_name("format_1.json"))
    layout = STATE_RENAMES.translate_description(layout)
    state_bytes = lz4.block.decompress(envelope.array) if envelope.format > 1 else envelope.array
    state_count, remainder = divmod(len(state_bytes), get_record_size(layout))
    if remainder or state_count not in (1, 2):
        raise StateError(f"the saved state of {envelope.symbol!r} is damaged: load its history again")
    calendar = settings.get_symbol_calendar(envelope.symbol, saved_calendar_name=envelope.calendar)
    if envelope.calendar != calendar.name:
        raise StateError(
            f"{envelope.symbol!r} was saved on calendar {envelope.calendar}, not {calendar.name}: {_SETTINGS_REMEDY}"
        )
    # A model that exists in only one of the two releases is not a settings mismatch.
    if (
        (set(envelope.models) ^ set(settings.models))
        & set(get_axis_labels(layout, _ENSEMBLE_WEIGHTS_PATH))
        & set(MODELS)
    ):
        models = f"{', '.join(envelope.models)}, not {', '.join(settings.models)}"
        raise StateError(f"{envelope.symbol!r} was saved with models {models}: {_SETTINGS_REMEDY}")
    array = create_state_array(state_bytes if layout == STATE_LAYOUT else build_initial_state() * state_count)
    if layout != STATE_LAYOUT:
        copy_fields_by_name(state_bytes, layout, array, STATE_LAYOUT)
    state = create_symbol_state(envelope.symbol, settings, calendar, array)
    state.latest_record = decode_stored_rows(envelope.latest, envelope.row_layout or load_legacy_row_layout()).tobytes()
    return envelope.symbol, state


def _decode_envelope(data: bytes) -> _Envelope:
    """Decode `data`, and verify its format version and checksum."""
    try:
        version = msgspec.msgpack.decode(data, type=_FormatHeader).format
        if version > STATE_FORMAT:
            raise StateError(
                f"the saved state has format {version}, and this volstream reads up to {STATE_FORMAT}: "
                "upgrade volstream"
            )
        envelope = msgspec.msgpack.decode(data, type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StateError(f"the saved state is damaged ({error}): load the symbol's history again") from None
    if envelope.checksum != _compute_checksum(envelope):
        raise StateError(f"the saved state of {envelope.symbol!r} is damaged: load its history again")
    return envelope


def _compute_checksum(envelope: _Envelope) -> int:
    """Return the CRC-32 of every other field of `envelope`. Before format 3, it covered only the binary fields."""
    header = msgspec.msgpack.encode((envelope.format, envelope.symbol, envelope.calendar, envelope.models))
    checksum = zlib.crc32(header) if envelope.format >= 3 else 0
    for part in (envelope.row_layout, envelope.layout, envelope.latest, envelope.array):
        checksum = zlib.crc32(part, checksum)
    return checksum
