"""One symbol's events as a structured array, the form that the engine's kernels read."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from math import isnan, nan
from typing import Any, cast

import numpy as np

from ..jit.record import Record
from ..times import from_micros, to_micros
from .events import (
    SNAPSHOT_FIELDS,
    Adjustment,
    AdjustmentKind,
    Announcement,
    Clock,
    Event,
    Implied,
    Reset,
    Signal,
    Tick,
)
from .labels import Label, canonicalize_announcement_kind, decode_label, hash_label

# An `Implied` event is a row of kind INDEX if it holds a volatility index, and otherwise IMPLIED.
# A daily `Tick` is a row of kind DAILY.
TICK, IMPLIED, CLOCK, RESET, INDEX, ANNOUNCEMENT, ADJUSTMENT, SIGNAL, DAILY = range(9)
CASH_DIVIDEND = "cash_dividend"


class EventRow(Record):
    """One event. Times are in microseconds. A tick's missing open, high or low is NaN; other missing values are 0.

    `label` and `value` hold a volatility index's tenor and level, a signal's name and value, or an announcement's kind
    and cancellation flag. An adjustment has its kind and factor there, or `CASH_DIVIDEND` and the amount. `key` is
    the hash of `label`.
    """

    kind: int
    time: int
    delay: float
    finished: int
    price: float
    open: float
    high: float
    low: float
    as_of: int
    iv_10d: float
    iv_30d: float
    iv_60d: float
    iv_90d: float
    hv_10d: float
    hv_30d: float
    hv_60d: float
    hv_90d: float
    forecast_20d: float
    stock_price: float
    iv_1d: float
    at: int
    moved_from: int
    value: float
    key: int
    label: Label


def _build_row_struct(*names: str) -> Any:
    """Return a `Struct` that packs `kind`, `time` and the fields `names`, in row order, and zeroes all others."""
    format_codes = []
    for name in EventRow.dtype.names or ():
        field_dtype = EventRow.dtype[name]
        code = {"i": "q", "f": "d", "S": f"{field_dtype.itemsize}s"}[field_dtype.kind]
        format_codes.append(code if name in ("kind", "time", *names) else f"{field_dtype.itemsize}x")
    return struct.Struct("=" + "".join(format_codes))


_pack_tick = _build_row_struct("delay", "finished", "price", "open", "high", "low").pack
_pack_clock = _build_row_struct("delay").pack
_pack_snapshot = _build_row_struct("as_of", *SNAPSHOT_FIELDS).pack
_pack_keyed = _build_row_struct("as_of", "at", "moved_from", "value", "key", "label").pack
_unpack_rows = _build_row_struct(*EventRow.dtype.names or ()).iter_unpack


def _pack_labelled(kind: int, time: int, as_of: int, at: int, moved_from: int, value: Any, label: bytes) -> bytes:
    return _pack_keyed(kind, time, as_of, at, moved_from, value, hash_label(label), label)


def pack_event(event: Event) -> bytes:
    """Return `event` as the bytes of one `EventRow`. This is several times faster than assigning array fields."""
    return pack_event_at(event, to_micros(event.time))


def pack_event_at(event: Event, time: int) -> bytes:
    """Pack `event` as `pack_event` does, given its timestamp `time` in microseconds."""
    if isinstance(event, Tick):  # `match` would double the cost of this hot path
        open_price, high, low = nan if event.open is None else event.open, event.high or nan, event.low or nan
        kind = DAILY if event.daily else TICK
        return _pack_tick(kind, time, event.delay, event.finished, event.price, open_price, high, low)
    match event:
        case Clock():
            return _pack_clock(CLOCK, time, event.delay)
        case Implied(tenor=str(tenor)):
            return _pack_labelled(INDEX, time, _to_optional_micros(event.as_of), 0, 0, event.index, tenor.encode())
        case Implied():
            values = (getattr(event, name) or 0.0 for name in SNAPSHOT_FIELDS)
            return _pack_snapshot(IMPLIED, time, _to_optional_micros(event.as_of), *values)
        case Announcement():
            at, moved_from = to_micros(event.at), _to_optional_micros(event.moved_from)
            label = canonicalize_announcement_kind(event.kind).encode()
            return _pack_labelled(ANNOUNCEMENT, time, 0, at, moved_from, event.cancelled, label)
        case Adjustment():
            label = CASH_DIVIDEND if event.amount else event.kind or ""
            value = event.amount or event.factor
            return _pack_labelled(ADJUSTMENT, time, 0, to_micros(event.at), 0, value, label.encode())
        case Signal():
            return _pack_labelled(SIGNAL, time, 0, 0, 0, event.value, event.name.encode())
        case Reset():
            return _pack_clock(RESET, time, 0.0)


def slice_after_last_reset(rows: np.ndarray) -> np.ndarray:
    return rows[np.flatnonzero(rows["kind"] == RESET).max(initial=-1) + 1 :]


@dataclass(slots=True)
class EventBatch:
    """Events of one symbol, in processing order."""

    symbol: str
    rows: np.ndarray

    @classmethod
    def from_events(cls, symbol: str, events: Iterable[Event]) -> EventBatch:
        return cls(symbol, np.frombuffer(bytearray().join(map(pack_event, events)), EventRow.dtype))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | np.ndarray) -> EventBatch:
        return EventBatch(self.symbol, self.rows[rows])

    def to_events(self) -> list[Event]:
        return [self._build_event(*row) for row in _unpack_rows(self.rows.tobytes())]

    def _build_event(
        self,
        kind: int,
        micros: int,
        delay: float,
        finished: int,
        price: float,
        open_price: float,
        high: float,
        low: float,
        *other_fields: Any,
    ) -> Event:
        time = from_micros(micros)
        if kind in (TICK, DAILY):
            prices = price, _nan_to_none(open_price), _nan_to_none(high), _nan_to_none(low)
            return Tick(self.symbol, time, *prices, finished > 0, delay or 0, kind == DAILY)
        if kind in (CLOCK, RESET):
            return Clock(self.symbol, time, delay or 0) if kind == CLOCK else Reset(self.symbol, time)
        as_of, *snapshot, at, moved_from, value, _, label = other_fields
        name: Any = decode_label(label)
        if kind == IMPLIED:
            values = {name: value for name, value in zip(SNAPSHOT_FIELDS, snapshot, strict=True) if value > 0}
            return Implied(self.symbol, time, as_of=_from_optional_micros(as_of), **values or {"iv_30d": 0.0})
        if kind == INDEX:
            return Implied(self.symbol, time, as_of=_from_optional_micros(as_of), tenor=name, index=value)
        if kind == ANNOUNCEMENT:
            return Announcement(self.symbol, time, from_micros(at), name, value > 0, _from_optional_micros(moved_from))
        if kind == ADJUSTMENT:
            if name == CASH_DIVIDEND:
                return Adjustment(self.symbol, time, from_micros(at), kind="dividend", amount=value)
            return Adjustment(self.symbol, time, from_micros(at), value, cast(AdjustmentKind | None, name or None))
        return Signal(self.symbol, time, name, value)


def _nan_to_none(price: float) -> float | None:
    return None if isnan(price) else price


def _to_optional_micros(time: datetime | None) -> int:
    return to_micros(time) if time else 0


def _from_optional_micros(micros: int) -> datetime | None:
    return from_micros(micros) if micros else None
