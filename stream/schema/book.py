"""The risk record of a book (portfolio) and the position message, identical in Redis, in files and in Python."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ..errors import EventError, SettingsError
from .events import DECODE_ERRORS, MAX_PRICE, Symbol, Time, decode_message_list, to_builtin_value
from .forecast import Status

BOOK_SCHEMA_VERSION = 1
MAX_RECENT_EXCEPTIONS = 16

BookReason = Literal["unknown_member", "stale_member", "degraded_member", "warming_member"]
PositionMode = Literal["changes", "snapshot"]
InstrumentType = Literal["share", "index", "future", "currency", "option", "cash"]
_CURRENCY_CODE = r"^[A-Z]{3}\Z"
Currency = Annotated[str, Meta(pattern=_CURRENCY_CODE)]
Amount = Annotated[float, Meta(ge=-MAX_PRICE, le=MAX_PRICE)]
Size = Annotated[float, Meta(gt=0, le=MAX_PRICE)]

BookVariance = Annotated[float, Meta(description="Expected sum of squared P&L, in currency squared")]
BookLoss = Annotated[float, Meta(description="Loss as a positive amount of currency")]


class Book(msgspec.Struct, frozen=True, gc=False):
    """The risk of one book at the end of one bar. Amounts are in the book's currency."""

    book: Annotated[str, Meta(description="The book's name")]
    time: Annotated[datetime, Meta(description="The bar's end, UTC")]
    valid_until: Annotated[datetime, Meta(description="When the next record is overdue")]
    status: Annotated[Status, Meta(description="The worst status among its constituents")]
    reason: Annotated[BookReason | None, Meta(description="Why `status` is not ok")] = None
    faults: Annotated[
        dict[str, str], Meta(description="Each constituent that is not ok: `unknown`, `stale`, or its reason or detail")
    ] = {}
    schema: Annotated[int, Meta(description="Version of this format")] = BOOK_SCHEMA_VERSION
    at_close: Annotated[bool, Meta(description="This is the day's last bar on all of its exchanges")] = False
    gross: Annotated[float, Meta(description="Sum of the positions' absolute values")] = 0.0
    net: Annotated[float, Meta(description="Sum of the positions' signed values")] = 0.0

    variance_to_close: BookVariance = 0.0
    variance_1d: BookVariance = 0.0
    variance_10d: BookVariance = 0.0
    value_at_risk_99_to_close: BookLoss = 0.0
    value_at_risk_975_to_close: BookLoss = 0.0
    shortfall_99_to_close: BookLoss = 0.0
    shortfall_975_to_close: BookLoss = 0.0
    value_at_risk_99_1d: BookLoss = 0.0
    value_at_risk_975_1d: BookLoss = 0.0
    shortfall_99_1d: BookLoss = 0.0
    shortfall_975_1d: BookLoss = 0.0
    value_at_risk_99_10d: BookLoss = 0.0
    value_at_risk_975_10d: BookLoss = 0.0
    shortfall_99_10d: BookLoss = 0.0
    shortfall_975_10d: BookLoss = 0.0
    tail_scale: Annotated[float, Meta(description="Loss multiplier learned from VaR exceptions; initially 1")] = 1.0
    limit: Annotated[float | None, Meta(description="The user's limit on `value_at_risk_99_1d`")] = None
    limit_used: Annotated[float | None, Meta(description="`value_at_risk_99_1d` divided by `limit`")] = None

    profit_today: Annotated[float, Meta(description="P&L since the last close, including position changes")] = 0.0
    static_profit_today: Annotated[
        float | None, Meta(description="Hypothetical P&L of the last close's positions, for VaR backtesting")
    ] = None
    rv_today_total: Annotated[
        float, Meta(description="Sum of squared 5-minute P&L since the last close, gaps included")
    ] = 0.0
    exceptions_99_1d: Annotated[
        int, Meta(description="Days within `exception_days` whose hypothetical loss exceeded the 99% VaR")
    ] = 0
    exception_days: Annotated[int, Meta(description="Days that the count covers, at most 250")] = 0
    exception_dates: Annotated[tuple[date, ...], Meta(description="The last 16 exceptions, oldest first")] = ()

    values: Annotated[dict[str, float], Meta(description="Each position's signed value")] = {}
    contributions: Annotated[
        dict[str, float], Meta(description="Each position's additive contribution to `value_at_risk_99_1d`")
    ] = {}

    currency: Annotated[str | None, Meta(description="The base currency, if one is set")] = None
    detail: Annotated[str | None, Meta(description="`positions_refused` while the books file cannot be read")] = None
    interim: Annotated[bool, Meta(description="This shows a change between bars, at the last bar's prices")] = False
    positions_changed: Annotated[bool, Meta(description="A position has changed size since the previous bar")] = False
    static_profit_previous_day: Annotated[
        float | None, Meta(description="`static_profit_today` of the day before, as revised since its close")
    ] = None
    skip_cause: Annotated[str | None, Meta(description="Why today cannot be backtested")] = None
    skipped_days: Annotated[int, Meta(description="Days among those of the backtest that could not be tested")] = 0
    skipped_dates: Annotated[dict[date, str], Meta(description="The last 16 of them, with their causes")] = {}
    exposures: Annotated[
        dict[str, float], Meta(description="The amount at risk where it is not the value: exchange rates and cash")
    ] = {}
    child_values: Annotated[dict[str, float], Meta(description="The net value of each child book")] = {}
    child_contributions: Annotated[
        dict[str, float], Meta(description="Each child book's additive contribution to `value_at_risk_99_1d`")
    ] = {}


class Position(
    msgspec.Struct,
    tag_field="type",
    tag="position",
    omit_defaults=True,
    forbid_unknown_fields=True,
    frozen=True,
    gc=False,
):
    """The position of `book` in `symbol` from `time` on, or from the book's next record if `time` is None.

    Give either `value`, a constant amount of currency, or `quantity`, which is multiplied by `multiplier` and marked to
    the symbol's price. Zero closes the position. `limit` sets the book's limit on its one-day 99% VaR, and `parent`
    the book that it rolls up into; with those alone, `symbol` may be None.

    A position replaces the last one with the same `position_id`, or without one, the same symbol and terms. `currency`
    is that of the symbol's prices and of `value`. An option needs its `delta`, and counts as that much of `symbol`.
    `as_of` is the date of the share count of a quantity that has no `time`.
    """

    book: Symbol
    symbol: Symbol | None = None
    value: Amount | None = None
    quantity: Amount | None = None
    multiplier: Size = 1.0
    time: Time | None = None
    limit: Size | None = None
    position_id: Symbol | None = None
    parent: Symbol | None = None
    instrument: InstrumentType | None = None
    currency: Currency | None = None
    side: Literal["long", "short"] | None = None
    delta: Annotated[float, Meta(ge=-1, le=1)] | None = None
    strike: Size | None = None
    expiry: date | None = None
    right: Literal["C", "P"] | None = None
    as_of: date | None = None

    def __post_init__(self) -> None:
        if message := self._find_error():
            raise EventError("invalid", message)

    def _find_error(self) -> str | None:
        size = self.quantity if self.value is None else self.value
        if self.symbol is None:
            return None if size is None and (self.limit or self.parent) else "a position needs a symbol"
        if size is None or None not in (self.value, self.quantity):
            return "a position has either a value or a quantity"
        if self.side == "long" and size < 0:
            return f"the side is long, but the amount is {size}"
        if self.delta is None:
            is_option = self.strike or self.right or self.instrument == "option"
            return "an option needs a delta" if is_option and size else None
        if self.quantity is None:
            return "a delta needs a quantity, not a value"
        if self.right and self.delta * (1 if self.right == "C" else -1) < 0:
            return f"the delta {self.delta} has the wrong sign for the right {self.right}"
        return None


def validate_currency(code: str) -> str:
    """Return `code` in capitals. Raise `SettingsError` unless it has three letters."""
    if not re.match(_CURRENCY_CODE, code.upper()):
        raise SettingsError(f"the base currency must be a three-letter code such as USD, not {code!r}")
    return code.upper()


encode_book = encode_position = msgspec.json.Encoder().encode
decode_book = msgspec.json.Decoder(Book).decode
_decode_positions = msgspec.json.Decoder(Position | list[Position]).decode


def decode_positions(payload: bytes | None) -> list[Position]:
    """Decode the position, or array of positions, in one Kafka record. Raise `EventError` if it is invalid."""
    return decode_message_list(_decode_positions, payload or b"", _build_field_hint)


def validate_positions(positions: Iterable[Position]) -> list[Position]:
    """Validate positions built in Python against the wire format's constraints, and return them."""
    positions = list(positions)
    # Checked before encoding, because the value of an unknown field may not be serializable.
    if description := _describe_unknown_fields(positions):
        raise EventError("invalid", description)
    return decode_positions(msgspec.json.encode(positions, enc_hook=to_builtin_value))


def _build_field_hint(payload: bytes) -> str:
    """Return an error suffix that lists every unknown field, because msgspec reports only the first error."""
    try:
        decoded = msgspec.json.decode(payload)
    except DECODE_ERRORS:
        return ""
    description = _describe_unknown_fields(decoded if isinstance(decoded, list) else [decoded])
    return description and f"; {description}"


def _describe_unknown_fields(events: Iterable[object]) -> str:
    """Return an error message that names the unknown fields of `events`, or "" if there are none."""
    fields = Position.__struct_fields__
    names = dict.fromkeys(name for event in events if isinstance(event, Mapping) for name in event)
    unknown = ", ".join(f"`{name}`" for name in names if name not in ("type", *fields))
    return unknown and f"unknown position fields: {unknown} (allowed: {', '.join(fields)})"
