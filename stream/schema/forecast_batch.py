"""One symbol's forecast records as a structured array, the form that the engine's kernels write."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

import numpy as np

from ..jit.layout import copy_fields_by_name, describe_dtype, get_record_size, load_legacy_description
from ..jit.record import Record
from ..jit.renames import load_rename_map
from ..times import from_micros
from .forecast import REASON_BY_DETAIL, REASONS, STATUSES, Forecast, ForecastFields
from .labels import LABEL_DTYPE, MAX_LABEL_LENGTH, decode_label
from .rows import take_records

_TYPE_HINTS = get_type_hints(Forecast)
NULLABLE_FIELDS = {name for name, hint in _TYPE_HINTS.items() if type(None) in get_args(hint)}
FIELD_TYPES = {name: get_args(hint)[0] if name in NULLABLE_FIELDS else hint for name, hint in _TYPE_HINTS.items()}
NULLABLE_FLOAT_FIELDS = {name for name in NULLABLE_FIELDS if FIELD_TYPES[name] is float}

# In a row, times are microseconds and coded fields are indices into these tuples, which are append-only.
# An unknown value is stored as NaN, a time of 0, a flag of -1 or an empty label.
REASON_CODES = (None, *REASONS)
DETAIL_CODES = (None, *REASON_BY_DETAIL)
CODES_BY_FIELD = {"status": STATUSES, "reason": REASON_CODES, "detail": DETAIL_CODES}
FLAG_CODES = (False, True, None)
BATCH_FIELDS = ("symbol", "settings", "calendar")
ROW_FIELDS = [name for name in _TYPE_HINTS if name not in BATCH_FIELDS]
LABEL_FIELDS = [name for name in ROW_FIELDS if FIELD_TYPES[name] is str and name not in CODES_BY_FIELD]


def _get_field_format(name: str) -> tuple[Any, str]:
    """Return the row type and `struct` format of the field `name`. `BATCH_FIELDS` occupy no bytes in a row."""
    if name in BATCH_FIELDS:
        return None, "0s"
    if name in LABEL_FIELDS:
        return LABEL_DTYPE, f"{MAX_LABEL_LENGTH}s"
    return (float, "d") if FIELD_TYPES[name] is float else (int, "q")


@lru_cache(maxsize=1024)
def _from_optional_micros(micros: int) -> datetime | None:
    return from_micros(micros) if micros else None


def _get_converter(name: str) -> Callable[[Any], Any] | None:
    """Return the function that decodes the stored value of the field `name`, or None if it needs no decoding."""
    if name in CODES_BY_FIELD:
        return CODES_BY_FIELD[name].__getitem__
    return {datetime: _from_optional_micros, bool: FLAG_CODES.__getitem__, str: decode_label}.get(FIELD_TYPES[name])


# pyright: reportIncompatibleVariableOverride=false, reportGeneralTypeIssues=false
if TYPE_CHECKING:

    class ForecastRow(ForecastFields, Record):
        """The fields of `Forecast` as kernels write them: times, codes and labels are stored as numbers."""

        time: int
        valid_until: int
        status: int
        reason: int
        detail: int
        jump: int
        last_trade: int
        split_time: int
        price_revised: int
        next_announcement: bytes
        next_announcement_time: int

        def __setitem__(self, name: str, value: float) -> None: ...

else:

    class ForecastRow(Record, extra_fields={name: _get_field_format(name)[0] for name in ROW_FIELDS}):
        """The fields of `Forecast` as kernels write them."""


ROW_RENAMES = load_rename_map(Path(__file__).with_name("forecast_renames.toml"))
ROW_LAYOUT = describe_dtype(ForecastRow.dtype, ROW_RENAMES.revision)
"""The description to store with rows, and to pass to `decode_stored_rows`."""

# Several times faster than NumPy's own conversion of a wide row.
unpack_rows = struct.Struct("=" + "".join(_get_field_format(name)[1] for name in _TYPE_HINTS)).iter_unpack
_FIELD_INDICES = {name: index for index, name in enumerate(_TYPE_HINTS)}
_SYMBOL_INDEX, _SETTINGS_INDEX, _CALENDAR_INDEX = map(_FIELD_INDICES.__getitem__, BATCH_FIELDS)
_CONVERTERS = [(_FIELD_INDICES[name], convert) for name in ROW_FIELDS if (convert := _get_converter(name))]
_NULLABLE_INDICES = sorted(map(_FIELD_INDICES.__getitem__, NULLABLE_FLOAT_FIELDS))


def build_forecast(symbol: str, settings: str, calendar: str | None, row: tuple[Any, ...]) -> Forecast:
    """Build a `Forecast` from the batch's fields and one tuple from `unpack_rows`."""
    values = list(row)
    values[_SYMBOL_INDEX], values[_SETTINGS_INDEX], values[_CALENDAR_INDEX] = symbol, settings, calendar
    for index, convert in _CONVERTERS:
        values[index] = convert(values[index])
    for index in _NULLABLE_INDICES:
        if values[index] != values[index]:
            values[index] = None
    return Forecast(*values)


def allocate_rows(count: int) -> np.ndarray:
    """Return `count` uninitialized rows. `np.empty` would spend microseconds inspecting each field of the dtype."""
    return np.ndarray(count, ForecastRow.dtype, np.empty(count * ForecastRow.dtype.itemsize, np.uint8))


def load_legacy_row_layout() -> bytes:
    """Return the layout of rows that release 0.1.0 stored without a description."""
    return load_legacy_description(Path(__file__).with_name("format_1.json"))


def decode_stored_rows(data: bytes | memoryview, layout: bytes) -> np.ndarray:
    """Convert rows stored with `layout` to the current `ForecastRow`. Fields that they lack are set to unknown."""
    if layout == ROW_LAYOUT:
        return np.frombuffer(data, ForecastRow.dtype)
    rows = np.zeros(len(data) // get_record_size(layout), ForecastRow.dtype)
    for name in NULLABLE_FIELDS.intersection(ROW_FIELDS):
        rows[name] = {float: np.nan, bool: -1}.get(FIELD_TYPES[name], rows[name])
    if len(rows):
        copy_fields_by_name(data, ROW_RENAMES.translate_description(layout), rows, ROW_LAYOUT)
    return rows


@dataclass(slots=True)  # a frozen dataclass takes four times as long to construct
class ForecastBatch:
    """Records of one symbol, strictly increasing in (`generation`, `time`)."""

    symbol: str
    settings: str
    rows: np.ndarray
    calendar: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> ForecastBatch:
        selected_rows = self.rows[rows] if isinstance(rows, slice) else take_records(self.rows, rows)
        return ForecastBatch(self.symbol, self.settings, selected_rows, self.calendar)

    def to_forecasts(self) -> list[Forecast]:
        rows = unpack_rows(self.rows.tobytes())
        return [build_forecast(self.symbol, self.settings, self.calendar, row) for row in rows]
