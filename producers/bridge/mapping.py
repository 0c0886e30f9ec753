"""Decodes source records (JSON, or the schema registry's framing) and maps their fields to price rows."""

import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import msgspec

from ...stream.errors import EventError, SettingsError
from ...stream.kafka.batches import ConsumerRecord
from ...stream.kafka.validation import MAX_SECONDS_AHEAD
from ...stream.schema.events import DECODE_ERRORS, MAX_PRICE, MAX_RECORD_BYTES, validate_symbol
from ...stream.times import BAR, SECOND, from_micros, to_micros

KEY_PATH, TIMESTAMP_PATH = "@key", "@timestamp"
MAX_FIELD_LENGTH = 4096
_VALID_PRICE_FIELD_SETS = ({"price"}, {"bid", "ask"}, {"price", "open", "high", "low"})
_MAX_TIME_AHEAD = MAX_SECONDS_AHEAD * SECOND
_FIELD_ERRORS = (LookupError, TypeError, ValueError, OverflowError, RecursionError)

type PriceRow = tuple[str, int, float, float, float, float]
"""Symbol, time, open, high, low and close. For a trade or a quote, the four prices are equal."""


_PREFIX_BYTES_BY_VERSION = {0: 5, 1: 17}  # The version byte, then a 4-byte schema ID or a 16-byte GUID.
_decode_json = msgspec.json.Decoder().decode


# The years 1980 and 2100 in epoch seconds. Their ratio is below 1000, so a timestamp's magnitude determines its unit.
_MIN_SECONDS, _MAX_SECONDS = 315_532_800, 4_102_444_800
_MIN_MS, _MIN_US, _MIN_NS = (_MIN_SECONDS * 10**digits for digits in (3, 6, 9))
_MAX_MS, _MAX_US, _MAX_NS = (_MAX_SECONDS * 10**digits for digits in (3, 6, 9))


@dataclass(frozen=True)
class FeedFormat:
    """The settings of `volstream produce kafka` that describe the format of a source record."""

    fields: Mapping[str, str] = field(default_factory=dict)
    symbol_map: Mapping[str, str] = field(default_factory=dict)
    only_mapped: bool = False
    where: Mapping[str, str] = field(default_factory=dict)
    each: str | None = None
    timezone: tzinfo | None = None
    label: str | None = None
    bar_seconds: float | None = None
    price_scale: float = 1
    schema_registry: str | None = None


class RecordMapper:
    """Maps source records to price rows, as `feed_format` specifies."""

    def __init__(self, feed_format: FeedFormat) -> None:
        self.feed_format = feed_format
        self.field_paths = _resolve_field_paths(feed_format.fields)
        self.decoder = _PayloadDecoder(feed_format.schema_registry)
        self._field_getters = {name: _make_field_getter(path) for name, path in self.field_paths.items()}
        self._conditions = [
            (_make_field_getter(path), allowed_values) for path, allowed_values in feed_format.where.items()
        ]
        self._items_getter = _make_field_getter(feed_format.each) if feed_format.each else None
        paths = *self.field_paths.values(), *feed_format.where
        self._getters_by_path = {path: _make_field_getter(path) for path in paths}
        root_fields = {path.partition(".")[0] for path in paths}
        self._inheritable_names = root_fields.union(paths)
        self._metadata_paths = root_fields & {KEY_PATH, TIMESTAMP_PATH}
        self._can_map_directly = not (self._items_getter or self._metadata_paths)
        self._time_offset = _compute_time_offset(feed_format, "open" in self.field_paths)
        self._map_symbol_cached = lru_cache(maxsize=1 << 18, typed=True)(self._map_symbol)
        for symbol in feed_format.symbol_map.values():
            validate_symbol(symbol)

    def map_record(self, record: ConsumerRecord, now: int) -> tuple[list[PriceRow], EventError | None]:
        """Return the price rows of `record` and its last error, if any. A filtered-out record has neither."""
        try:
            data = self.decoder.decode_value(record)
            if self._can_map_directly and type(data) is dict:
                row = self._map_message(data, record.timestamp, now)
                return [row] if row else [], None
            messages = self._extract_messages(data, record)
        except EventError as error:
            return [], error
        rows, last_error = [], None
        for message in messages:
            try:
                if row := self._map_message(message, record.timestamp, now):
                    rows.append(row)
            except EventError as error:
                last_error = error
        return rows, last_error

    def is_keyed_by_symbol(self, record: ConsumerRecord, symbol: str) -> bool:
        """Return whether the key of `record` identifies `symbol`."""
        try:
            return (
                self.field_paths["symbol"].startswith(KEY_PATH)
                or self._map_symbol(self.decoder.decode_key(record)) == symbol
            )
        except SettingsError:
            raise
        except _FIELD_ERRORS:
            return False

    def _extract_messages(self, data: Any, record: ConsumerRecord) -> list[Any]:
        """Split `data` into messages, and add the key and timestamp of `record` as fields if a path uses them."""
        messages = data if type(data) is list else [data]
        if self._items_getter:
            messages = [item for message in messages for item in self._expand_items(self._items_getter, message)]
        if self._metadata_paths:
            key = self.decoder.decode_key(record) if KEY_PATH in self._metadata_paths else None
            metadata = {KEY_PATH: key, TIMESTAMP_PATH: record.timestamp}
            messages = [metadata | message if type(message) is dict else message for message in messages]
        return messages

    def _expand_items(self, get_items: Callable[[Any], Any], message: Any) -> list[Any]:
        """Return the items of `message`, each with the fields that it inherits. The cost is linear in the size."""
        try:
            items = get_items(message)
            inherited = {name: message[name] for name in self._inheritable_names if name in message}
            for path, get_field in self._getters_by_path.items():
                with suppress(LookupError, TypeError, ValueError):
                    if len(str(get_field(inherited))) > MAX_FIELD_LENGTH:  # every item would parse it again
                        del inherited[path if path in inherited else path.partition(".")[0]]
            return [inherited | item for item in items]
        except _FIELD_ERRORS:
            return [message]  # Either --where filters it out, or it is rejected for its missing fields.

    def _map_message(self, message: Any, record_timestamp_ms: int, now: int) -> PriceRow | None:
        """Return the price row of `message`, or None if it is filtered out. Raise `EventError` if it is invalid."""
        if self._conditions and not self._matches_conditions(message):
            return None
        getters, scale, field_name = self._field_getters, self.feed_format.price_scale, "symbol"
        try:
            if not (symbol := self._map_symbol_cached(getters[field_name](message))):
                return None
            time = _parse_timestamp(getters[field_name := "time"](message), self.feed_format.timezone)
            if "bid" in getters:
                bid = _parse_price(getters[field_name := "bid"](message), scale)
                ask = _parse_price(getters[field_name := "ask"](message), scale)
                if bid * ask < 0:
                    raise ValueError("its sign differs from the bid's")
                price = (bid + ask) / 2
            else:
                price = _parse_price(getters[field_name := "price"](message), scale)
            open_price = high = low = price
            if "open" in getters:
                open_price = _parse_price(getters[field_name := "open"](message), scale)
                high = max(open_price, price, _parse_price(getters[field_name := "high"](message), scale))
                low = min(open_price, price, _parse_price(getters[field_name := "low"](message), scale))
        except _FIELD_ERRORS as error:
            raise EventError("invalid", self._format_field_error(field_name, message, error)) from None
        if time - _MAX_TIME_AHEAD > now or time - _MAX_TIME_AHEAD > record_timestamp_ms * 1000 > 0:
            detail = f"{from_micros(time).isoformat()} is over {MAX_SECONDS_AHEAD} s after the record was written"
            raise EventError("future", detail)
        return symbol, time + self._time_offset, open_price, high, low, price

    def _matches_conditions(self, message: Any) -> bool:
        try:
            return all(
                _format_value(get_field(message)) in allowed_values.split("|")
                for get_field, allowed_values in self._conditions
            )
        except _FIELD_ERRORS:
            return False

    def _map_symbol(self, source_symbol: Any) -> str | None:
        """Return the volstream symbol for `source_symbol`, or None if `only_mapped` excludes it."""
        if type(source_symbol) not in (str, int):
            raise TypeError("not a string or an integer")
        if len(source_symbol := str(source_symbol)) > MAX_FIELD_LENGTH:  # it would stay in the cache
            raise ValueError(f"longer than {MAX_FIELD_LENGTH} characters")
        source_symbol = source_symbol.strip()
        return self.feed_format.symbol_map.get(source_symbol) or (
            None if self.feed_format.only_mapped else validate_symbol(source_symbol)
        )

    def _format_field_error(self, field_name: str, message: Any, error: Exception) -> str:
        try:
            value = reprlib.repr(self._field_getters[field_name](message))
            return f"the {field_name}, `{self.field_paths[field_name]}`, is {value}: {error}"
        except _FIELD_ERRORS:
            return f"there is no field `{self.field_paths[field_name]}` for the {field_name}"


def _resolve_field_paths(fields: Mapping[str, str]) -> dict[str, str]:
    """Return the path of each field, with defaults filled in. Raise `SettingsError` for an invalid combination."""
    paths = {"price" if name == "close" else name: path for name, path in fields.items()}
    paths = {"symbol": "symbol", "time": "time"} | ({} if "bid" in paths else {"price": "price"}) | paths
    if paths.keys() - {"symbol", "time"} not in _VALID_PRICE_FIELD_SETS:
        raise SettingsError(
            "--fields takes symbol and time, with price (trades), bid and ask (quotes), or open, high, "
            f"low and close (bars); not {', '.join(fields)}"
        )
    return paths


def _compute_time_offset(feed_format: FeedFormat, has_bars: bool) -> int:
    """Return the offset in microseconds that moves a source bar's timestamp to its last microsecond.

    A bar that ends exactly at the open therefore stays out of the session. Trades and quotes have an offset of 0.
    """
    if feed_format.label == "start" and feed_format.bar_seconds and BAR % round(feed_format.bar_seconds * SECOND) == 0:
        return round(feed_format.bar_seconds * SECOND) - 1
    if feed_format.label == "end" or not (feed_format.label or has_bars):
        return -1 if feed_format.label else 0
    raise SettingsError(
        "specify what a bar's timestamp marks: --label end, or --label start with --bar-seconds, "
        "which must divide five minutes"
    )


def _make_field_getter(path: str) -> Callable[[Any], Any]:
    return partial(_get_nested_field, path, path.split(".")) if "." in path else itemgetter(path)


def _get_nested_field(path: str, path_segments: list[str], data: Any) -> Any:
    if path in data:
        return data[path]
    for step in path_segments:
        data = data[int(step)] if type(data) is list else data[step]
    return data


def _format_value(value: Any) -> str:
    return str(value).lower() if type(value) is bool else str(value)


class _PayloadDecoder:
    """Decodes record keys and values: plain JSON, or Avro or JSON with a schema ID in a header or a prefix."""

    def __init__(self, registry_url: str | None) -> None:
        self._registry = None
        if registry_url:
            from .schema_registry import SchemaRegistryClient

            self._registry = SchemaRegistryClient(registry_url)

    def decode_value(self, record: ConsumerRecord) -> Any:
        return self._decode_data(
            record.value, dict(record.headers).get("__value_schema_id") if record.headers else None
        )

    def decode_key(self, record: ConsumerRecord) -> Any:
        """Decode the key as plain text, unless it has a schema ID or its first byte indicates JSON."""
        if not (key := record.key):
            return None
        if len(key) > MAX_FIELD_LENGTH:
            raise EventError("oversized", f"the record's key has over {MAX_FIELD_LENGTH} bytes")
        header = dict(record.headers).get("__key_schema_id") if record.headers else None
        return self._decode_data(key, header) if header or key[0] in b'\0\1{"' else key.decode(errors="replace")

    def _decode_data(self, data: bytes | None, schema_header: bytes | None) -> Any:
        if not data:
            raise EventError("malformed", "the record is empty")
        if len(data) > MAX_RECORD_BYTES:
            raise EventError("oversized", f"the record has over {MAX_RECORD_BYTES} bytes")
        if self._registry and (schema_header or data[0] in _PREFIX_BYTES_BY_VERSION):
            prefix = schema_header or data
            size = _PREFIX_BYTES_BY_VERSION.get(prefix[0])
            if not size or len(prefix) < size:
                raise EventError("malformed", f"{prefix[:20]!r} is not a schema ID")
            return self._registry.decode_payload(prefix[1:size], data if schema_header else data[size:])
        try:
            return _decode_json(data)
        except DECODE_ERRORS as error:
            if schema_header or data[0] in _PREFIX_BYTES_BY_VERSION:
                raise EventError("unknown_schema", "the record has a schema ID; set --schema-registry") from None
            raise EventError("malformed", str(error)) from None


def _parse_timestamp(value: Any, timezone: tzinfo | None) -> int:
    """Convert an epoch number, ISO 8601 string or datetime to epoch microseconds. Naive times are in `timezone`."""
    if type(value) is int or type(value) is float:
        if _MIN_MS <= value < _MAX_MS:
            return round(value * 1000)
        if _MIN_NS <= value < _MAX_NS:
            return int(value) // 1000
        if _MIN_US <= value < _MAX_US:
            return round(value)
        if _MIN_SECONDS <= value < _MAX_SECONDS:
            return round(value * SECOND)
        raise ValueError("not an epoch time from 1980 to 2099 in seconds, ms, µs or ns")
    if type(value) is str:
        if value.replace(".", "", 1).isdigit():
            return _parse_timestamp(float(value) if "." in value else int(value), timezone)
        if ":" not in value:
            raise ValueError("neither an epoch time nor an ISO 8601 date and time")
        value = datetime.fromisoformat(value)
    if not isinstance(value, datetime):
        raise TypeError("not a time")
    if not (value.tzinfo or timezone):
        raise ValueError("the timestamp has no time zone; set --timezone")
    micros = to_micros(value if value.tzinfo else value.replace(tzinfo=timezone))
    if not _MIN_US <= micros < _MAX_US:
        raise ValueError("not from 1980 to 2099")
    return micros


def _parse_price(value: Any, scale: float) -> float:
    price = float(value) * scale
    if value is True or not 0 < abs(price) <= MAX_PRICE:  # Feeds send 0 for a missing value.
        raise ValueError("not a nonzero price")
    return price
