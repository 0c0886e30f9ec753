"""Input events and their JSON wire format."""

from collections.abc import Callable
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, get_args

import msgspec

from ..errors import EventError

MAX_SYMBOL_LENGTH = 64
MAX_LABEL_LENGTH = 24
MAX_RECORD_BYTES = 1_000_000
MAX_PRICE = 1e15
MAX_VOLATILITY = 20.0
MAX_DELAY_SECONDS = 7 * 86_400
MAX_FACTOR = 1e4

# Control characters and leading or trailing spaces are invalid, because they make different symbols look alike.
Symbol = Annotated[str, msgspec.Meta(max_length=MAX_SYMBOL_LENGTH, pattern=r"^(?!\s)[^\x00-\x1f\x7f-\x9f]+(?<!\s)\Z")]
Time = Annotated[datetime, msgspec.Meta(tz=True)]
Price = Annotated[float, msgspec.Meta(ge=-MAX_PRICE, le=MAX_PRICE)]
Volatility = Annotated[float, msgspec.Meta(ge=0, le=MAX_VOLATILITY)]
Delay = Annotated[float, msgspec.Meta(ge=0, le=MAX_DELAY_SECONDS)]
Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_LENGTH, pattern=r"^[a-z0-9][a-z0-9_]*\Z")]
Tenor = Literal["1d", "9d", "30d", "3m"]
TENORS: tuple[Tenor, ...] = get_args(Tenor)


class _Event(msgspec.Struct, tag_field="type", omit_defaults=True, frozen=True, gc=False):
    """The fields that every event has."""

    symbol: Symbol
    time: Time


class Tick(_Event, tag="tick", frozen=True):
    """A price at `time`, or a bar of at most five minutes that ended at `time`.

    `finished` declares that no more ticks will have this timestamp, and is implied by `open`. `delay` is the feed's
    delay in seconds. A `daily` tick is a whole session, timestamped at its close: it supplies history from before the
    first bar, which trains the models and produces no record. A `price` of zero or less has no log return, so its
    record is `degraded` with the detail `non_positive_price`.
    """

    price: Price
    open: Price | None = None
    high: Price | None = None
    low: Price | None = None
    finished: bool = False
    delay: Delay = 0
    daily: bool = False


class Implied(_Event, tag="implied", frozen=True):
    """An options snapshot, or a volatility index, that became known at `time` and was measured at `as_of`.

    Volatilities are annualised decimals; zero means missing. `iv_*` is at-the-money implied volatility, and `iv_1d` is
    for an expiry within two trading days. `hv_*` is historical volatility, and `forecast_20d` is the vendor's forecast.
    An index such as VIX needs a separate event, with only `tenor` and `index`.
    """

    iv_10d: Volatility | None = None
    iv_30d: Volatility | None = None
    iv_60d: Volatility | None = None
    iv_90d: Volatility | None = None
    hv_10d: Volatility | None = None
    hv_30d: Volatility | None = None
    hv_60d: Volatility | None = None
    hv_90d: Volatility | None = None
    forecast_20d: Volatility | None = None
    stock_price: Annotated[float, msgspec.Meta(ge=0, le=MAX_PRICE)] | None = None
    as_of: Time | None = None
    iv_1d: Volatility | None = None
    tenor: Tenor | None = None
    index: Volatility | None = None

    def __post_init__(self) -> None:
        has_snapshot = any(getattr(self, name) is not None for name in SNAPSHOT_FIELDS)
        if not (self.tenor is None) == (self.index is None) == has_snapshot:
            raise EventError(
                "invalid", f"an implied event holds either `tenor` and `index`, or some of {', '.join(SNAPSHOT_FIELDS)}"
            )


class Announcement(_Event, tag="announcement", frozen=True):
    """An announcement of type `kind`, scheduled for `at`, that became known at `time`.

    `cancelled` removes the announcement of this kind at `at`, and `moved_from` removes the one at that time. Both also
    apply to the built-in schedule.
    """

    at: Time
    kind: Label
    cancelled: bool = False
    moved_from: Time | None = None


AdjustmentKind = Literal["split", "dividend", "roll"]


class Adjustment(_Event, tag="adjustment", frozen=True):
    """A split, dividend or futures roll: prices up to `at`, multiplied by `factor`, are comparable with later ones.

    `factor` is 0.25 for a 4-for-1 split, and 0.99 for a dividend of 1% of the price. A factor of 1 declares that the
    move after `at` is real, which prevents or reverses an inferred split. A cash dividend may give its `amount` per
    share instead, and then takes its factor from the last close. Only the `kind` "split" changes quantities.
    """

    at: Time
    factor: Annotated[float, msgspec.Meta(ge=1 / MAX_FACTOR, le=MAX_FACTOR)] | None = None
    kind: AdjustmentKind | None = None
    amount: Annotated[float, msgspec.Meta(gt=0, le=MAX_PRICE)] | None = None

    def __post_init__(self) -> None:
        if (self.factor is None) == (self.amount is None):
            raise EventError("invalid", "an adjustment has either a factor or an amount")
        if self.amount is not None and self.kind not in (None, "dividend"):
            raise EventError("invalid", f"an adjustment of kind {self.kind} needs a factor, not an amount")


class Signal(_Event, tag="signal", frozen=True):
    """A user-defined model input, in any unit. Its weight is learned, and `value` holds until `name` is sent again."""

    name: Label
    value: Annotated[float, msgspec.Meta(ge=-MAX_PRICE, le=MAX_PRICE)]


class Clock(_Event, tag="clock", frozen=True):
    """A watermark: the feed is alive and has sent every tick up to `time`."""

    delay: Delay = 0


class Reset(_Event, tag="reset", frozen=True):
    """Clears the symbol's state, so that its history can be reloaded."""


Event = Tick | Implied | Clock | Reset | Announcement | Adjustment | Signal

SNAPSHOT_FIELDS = tuple(
    name for name in Implied.__struct_fields__ if name not in ("symbol", "time", "as_of", "tenor", "index")
)
_WIRE_FIELD_NAMES = {"type", *(name for event_type in get_args(Event) for name in event_type.__struct_fields__)}


class _EventWrapper(msgspec.Struct, array_like=True):
    """Wraps the `Event` union: msgspec caches type information for a struct, but not for a bare union."""

    event: Event


_decode_payload = msgspec.json.Decoder(Event | list[Event]).decode
# Validating the symbol takes twice as long as decoding the rest of the event.
_UNCHECKED_EVENT_TYPES = [
    msgspec.defstruct(event_type.__name__, [("symbol", str)], bases=(event_type,), tag=event_type.__struct_config__.tag)
    for event_type in get_args(Event)
]
decode_event_without_symbol_check: Callable[[bytes], Any] = msgspec.json.Decoder(
    reduce(or_, _UNCHECKED_EVENT_TYPES)
).decode
"""Decode one event, for a caller that compares its symbol with a validated one. Raises one of `DECODE_ERRORS`."""
encode_events = msgspec.json.Encoder().encode


def decode_events(payload: bytes | None) -> list[Event]:
    """Decode the event, or array of events, in one Kafka record. Raise `EventError` if it is invalid."""
    if not payload:
        raise EventError("malformed", "the record is empty")
    if len(payload) > MAX_RECORD_BYTES:
        raise EventError("oversized", f"the record has over {MAX_RECORD_BYTES} bytes")
    return decode_message_list(_decode_payload, payload, _build_field_hint)


def _build_field_hint(payload: bytes) -> str:
    """Return an error suffix that lists unknown fields. They are allowed, but a typo is a likely cause of errors."""
    raw_event_type = dict[str, msgspec.Raw]
    try:
        decoded = msgspec.json.decode(payload, type=raw_event_type | list[raw_event_type])
    except DECODE_ERRORS:
        return ""
    names = {name for event in (decoded if isinstance(decoded, list) else [decoded]) for name in event}
    unknown_names = sorted(names - _WIRE_FIELD_NAMES)[:5]
    return f"; unknown fields: {', '.join(repr(name[:40]) for name in unknown_names)}" if unknown_names else ""


def validate_event(event: Event | dict[str, Any]) -> Event:
    """Validate an event built in Python, or a dict, against the wire format. Raise `EventError` if it is invalid."""
    if isinstance(event, _Event):
        fields = {"type": event.__struct_config__.tag, **msgspec.structs.asdict(event)}
    else:
        fields = event
    try:
        return msgspec.convert((fields,), _EventWrapper).event
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert({name: to_builtin_value(value) for name, value in fields.items()}, Event)
    except (msgspec.ValidationError, AttributeError) as error:
        raise EventError("invalid", f"{error} in {event!r}") from None


def validate_symbol(symbol: str) -> str:
    try:
        return msgspec.convert(symbol, Symbol)
    except msgspec.ValidationError:
        raise EventError(
            "invalid",
            f"a symbol is 1 to {MAX_SYMBOL_LENGTH} printable characters with no space at either end, "
            f"not {str(symbol)[:80]!r}",
        ) from None


DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_message_list[Message](
    decode: Callable[[bytes], Message | list[Message]],
    payload: bytes,
    build_hint: Callable[[bytes], str] = lambda _: "",
) -> list[Message]:
    """Decode one message or an array of them. `build_hint` appends a likely cause to a validation error."""
    try:
        decoded = decode(payload)
    except msgspec.ValidationError as error:
        raise EventError("invalid", f"{error}{build_hint(payload)}") from None
    except DECODE_ERRORS as error:
        raise EventError("malformed", str(error)) from None
    return decoded if isinstance(decoded, list) else [decoded]


def to_builtin_value(value: Any) -> Any:
    """Convert a NumPy scalar or a pandas timestamp, which msgspec rejects, to a built-in type."""
    if isinstance(value, datetime):
        return value.isoformat()
    return value.item() if hasattr(value, "item") else value
