"""Decoding and field mapping of source records."""

import io
import json
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest.mock import Mock
from uuid import UUID
from zoneinfo import ZoneInfo

import fastavro
import pytest
from support.scripted_server import serve_responses

from volstream.producers.bridge import schema_registry
from volstream.producers.bridge.mapping import FeedFormat, RecordMapper
from volstream.producers.bridge.service import _describe_record
from volstream.stream.errors import SettingsError
from volstream.stream.kafka.batches import ConsumerRecord
from volstream.stream.kafka.errors import KafkaUnavailableError

TRADE_TIME = datetime(2024, 3, 5, 14, 31, 2, 250_000, UTC)
TRADE_MICROS = 1_709_649_062_250_000
TRADE = {"symbol": "SPX", "time": TRADE_MICROS, "price": 5.25}
EXPECTED_ROW = ("SPX", TRADE_MICROS, 5.25, 5.25, 5.25, 5.25)


def map_value(value, key=None, headers=(), mapper=None, **format_options):
    value = value if isinstance(value, bytes | None) else json.dumps(value).encode()
    record = ConsumerRecord("firm", 0, 0, TRADE_MICROS // 1000, key, value, headers, 0)
    return (mapper or RecordMapper(FeedFormat(**format_options))).map_record(record, 2 * TRADE_MICROS)


@pytest.mark.parametrize(
    "time",
    [
        *(TRADE_MICROS / 1e6, TRADE_MICROS // 1000, TRADE_MICROS / 1000, TRADE_MICROS, TRADE_MICROS * 1000 + 999),
        *(str(TRADE_MICROS * 1000), "1709649062.25", "2024-03-05T14:31:02.25Z", "2024-03-05T14:31:02.250000001Z"),
        *("2024-03-05 15:31:02.250+01:00", "2024-03-05T09:31:02.250", "20240305-09:31:02.250"),
    ],
)
def test_timestamp_is_parsed_in_any_unit_or_format(time):
    assert map_value(TRADE | {"time": time}, timezone=ZoneInfo("America/New_York")) == ([EXPECTED_ROW], None)


@pytest.mark.parametrize(
    ("value", "key", "format_options"),
    [
        (TRADE | {"price": "5.25", "symbol": "SPX  "}, None, {}),
        (TRADE | {"price": 21}, None, {"price_scale": 0.25}),
        ({"price": 5.25}, b"US78378X1072", {"fields": {"symbol": "@key", "time": "@timestamp"}}),
        (TRADE | {"symbol": "X"}, b'{"id": 7}', {"fields": {"symbol": "@key.id"}}),
        (TRADE | {"last": {"px": [1, "5.25"]}}, None, {"fields": {"price": "last.px.1"}}),
        (TRADE | {"last.px": 5.25}, None, {"fields": {"price": "last.px"}}),
        (TRADE | {"b": "5", "a": 5.5}, None, {"fields": {"bid": "b", "ask": "a"}}),
        ({"symbol": "SPX", "data": [{"time": TRADE_MICROS, "price": 5.25}]}, None, {"each": "data"}),
        ([TRADE | {"k": "T"}, {"k": "Q"}, {"beat": 1}], None, {"where": {"k": "T|X"}}),
        ([TRADE | {"symbol": 7}, TRADE | {"symbol": "B", "price": None}], None, {"only_mapped": True}),
    ],
)
def test_supported_record_layouts_map_to_same_row(value, key, format_options):
    assert map_value(value, key, symbol_map={"US78378X1072": "SPX", "7": "SPX"}, **format_options) == (
        [EXPECTED_ROW],
        None,
    )


def test_negative_price_is_mapped_unless_the_sides_of_a_quote_differ_in_sign():
    assert map_value(TRADE | {"price": -37.5}) == ([("SPX", TRADE_MICROS, *[-37.5] * 4)], None)
    rows, error = map_value(TRADE | {"b": -1, "a": 5.5}, fields={"bid": "b", "ask": "a"})
    assert not rows and "the ask" in str(error)


def test_bar_maps_to_its_last_microsecond_and_requires_label():
    bar, fields = TRADE | {"o": 5, "h": 6, "l": 4}, {"open": "o", "high": "h", "low": "l", "close": "price"}
    assert map_value(bar, fields=fields, label="end")[0] == [("SPX", TRADE_MICROS - 1, 5, 6, 4, 5.25)]
    assert map_value(bar, fields=fields, label="start", bar_seconds=60)[0][0][1] == TRADE_MICROS + 59_999_999
    for ambiguous_options in ({}, {"label": "start"}, {"label": "start", "bar_seconds": 120}):
        with pytest.raises(SettingsError, match="--label"):
            map_value(bar, fields=fields, **ambiguous_options)
    with pytest.raises(SettingsError, match="--fields takes"):
        map_value(bar, fields={"bid": "b"})


@pytest.mark.parametrize(
    ("value", "cause", "detail"),
    [
        (None, "malformed", "empty"),
        (b"{", "malformed", "truncated"),
        (b"[" * 100_000, "malformed", ""),
        (b" " * 1_000_001, "oversized", "over"),
        (b"\0\0\0\0\1abc", "unknown_schema", "--schema-registry"),
        (7, "invalid", "no field `symbol`"),
        ({"symbol": "SPX", "time": TRADE_MICROS}, "invalid", "no field `price`"),
        *(
            (TRADE | {"price": invalid_value}, "invalid", "the price")
            for invalid_value in (0, -1e16, "NaN", "inf", "1,5", None, True, [])
        ),
        *(
            (TRADE | {"time": invalid_value}, "invalid", "the time")
            for invalid_value in (0, 20240305143102, "2024-03-05", True, "²")
        ),
        *(
            (TRADE | {"symbol": invalid_value}, "invalid", "the symbol")
            for invalid_value in ("", None, "a\nb", "x" * 65, [], 1.5)
        ),
        (TRADE | {"time": "2024-03-05T14:31:02"}, "invalid", "--timezone"),
        (TRADE | {"time": TRADE_MICROS + 301_000_000}, "future", "after the record was written"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_record_reports_cause_and_detail(value, cause, detail):
    rows, error = map_value(value)
    assert (rows, error.cause) == ([], cause)
    assert detail in str(error)


PRICE_SCHEMA = {
    "type": "record",
    "name": "firm.Price",
    "fields": [{"name": "last", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 4}}],
}
TRADE_SCHEMA = {
    "type": "record",
    "name": "firm.Trade",
    "fields": [
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "px", "type": ["null", "firm.Price"]},
    ],
}
REGISTRY_RESPONSES = {
    "/schemas/ids/1": {
        "schema": json.dumps(TRADE_SCHEMA),
        "references": [{"name": "firm.Price", "subject": "a/price", "version": 3}],
    },
    "/subjects/a%2Fprice/versions/3": {"schema": json.dumps(PRICE_SCHEMA)},
    "/schemas/ids/2": {"schema": '"string"'},
    "/schemas/ids/3": {"schema": "{}", "schemaType": "JSON"},
    "/schemas/ids/4": {"schema": "", "schemaType": "PROTOBUF"},
}


@pytest.fixture(scope="module")
def registry_url():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 200 if self.path in REGISTRY_RESPONSES else 503 if self.path.endswith("/5") else 404
            self.send_response(status if self.headers["Authorization"] == "Basic bWU6cHc=" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(REGISTRY_RESPONSES.get(self.path, {})).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def encode_avro_record(schema_id, schema, datum):
    fastavro.parse_schema(PRICE_SCHEMA, named_schemas := {})
    fastavro.schemaless_writer(body := io.BytesIO(), fastavro.parse_schema(schema, named_schemas), datum)
    return schema_id.to_bytes(5) + body.getvalue()


def test_schema_registry_decodes_avro_and_json(registry_url, monkeypatch):
    trade = encode_avro_record(1, TRADE_SCHEMA, {"time": TRADE_TIME, "px": {"last": Decimal("5.25")}})
    format_options = {"schema_registry": registry_url, "fields": {"symbol": "@key", "price": "px.last"}}
    key = encode_avro_record(2, "string", "SPX")
    with pytest.raises(SettingsError, match="401"):
        map_value(trade, key, **format_options)
    monkeypatch.setenv("VOLSTREAM_SCHEMA_REGISTRY_USERNAME", "me")
    monkeypatch.setenv("VOLSTREAM_SCHEMA_REGISTRY_PASSWORD", "pw")
    assert map_value(trade, key, **format_options) == ([EXPECTED_ROW], None)
    assert map_value((3).to_bytes(5) + json.dumps(TRADE).encode(), schema_registry=registry_url) == (
        [EXPECTED_ROW],
        None,
    )
    assert map_value(trade[:9], key, **format_options)[1].cause == "malformed"
    assert "PROTOBUF" in str(map_value((4).to_bytes(5), **format_options)[1])
    assert map_value((9).to_bytes(5), **format_options)[1].cause == "unknown_schema"
    with pytest.raises(KafkaUnavailableError):  # A registry outage must not dead-letter the record.
        map_value((5).to_bytes(5), **format_options)


JSON_SCHEMA_RESPONSE = 200, {"schema": "{}", "schemaType": "JSON"}
FRAMED_TRADE = (3).to_bytes(5) + json.dumps(TRADE).encode()


@pytest.mark.parametrize(
    "response", [(200, "<html>"), (404, "<html>"), (200, {"status": "up"}), (200, []), (429, {}), (408, {})]
)
def test_reply_that_is_not_from_the_registry_is_retried(response):
    with serve_responses(response, JSON_SCHEMA_RESPONSE) as server:
        mapper = RecordMapper(FeedFormat(schema_registry=server.url))
        with pytest.raises(KafkaUnavailableError):
            map_value(FRAMED_TRADE, mapper=mapper)
        assert map_value(FRAMED_TRADE, mapper=mapper) == ([EXPECTED_ROW], None)


@pytest.mark.parametrize(
    "response",
    [(404, {"error_code": 40403}), (422, ""), (400, {}), (200, {"schema": "[" * 500_000}), (200, {"schema": None})],
)
def test_unusable_schema_is_dead_lettered_and_fetched_again(response, monkeypatch):
    monkeypatch.setattr(schema_registry, "time", clock := Mock(monotonic=Mock(return_value=0)))
    with serve_responses(response, JSON_SCHEMA_RESPONSE) as server:
        mapper = RecordMapper(FeedFormat(schema_registry=server.url))
        assert [map_value(FRAMED_TRADE, mapper=mapper)[1].cause for _ in range(2)] == ["unknown_schema"] * 2
        for clock.monotonic.return_value in (2, 1000):
            assert map_value(FRAMED_TRADE, mapper=mapper) == ([EXPECTED_ROW], None)
    assert len(server.requests) == 2


@pytest.mark.parametrize(("unit", "units_per_second"), [("millis", 10**3), ("micros", 10**6), ("nanos", 10**9)])
@pytest.mark.parametrize(("prefix", "utc_offset_hours"), [("", 0), ("local-", -5)])
def test_only_local_avro_timestamps_use_timezone(unit, units_per_second, prefix, utc_offset_hours):
    time_field = {"name": "time", "type": {"type": "long", "logicalType": f"{prefix}timestamp-{unit}"}}
    schema = {"type": "record", "name": "Trade", "fields": [time_field, {"name": "price", "type": "double"}]}
    time = (TRADE_MICROS + utc_offset_hours * 3_600_000_000) * units_per_second // 10**6
    value = encode_avro_record(1, schema, {"time": time, "price": 5.25})
    with serve_responses((200, {"schema": json.dumps(schema)})) as server:
        options = {"schema_registry": server.url, "fields": {"symbol": "@key"}}
        assert map_value(value, b"SPX", timezone=ZoneInfo("America/New_York"), **options) == ([EXPECTED_ROW], None)


def test_schema_guid_is_read_from_headers_or_prefix():
    value_guid, key_guid, value = UUID(int=1), UUID(int=2), json.dumps(TRADE).encode()
    headers = ("__value_schema_id", b"\1" + value_guid.bytes), ("__key_schema_id", b"\1" + key_guid.bytes)
    with serve_responses(JSON_SCHEMA_RESPONSE, (200, {"schema": '"string"'})) as server:
        mapper = RecordMapper(FeedFormat({"symbol": "@key"}, schema_registry=server.url))
        assert map_value(value, b"\6SPX", headers, mapper) == ([EXPECTED_ROW], None)
        assert map_value(b"\1" + value_guid.bytes + value, b"SPX", (), mapper) == ([EXPECTED_ROW], None)
        assert map_value(value, b"SPX", [("__value_schema_id", b"\1x")], mapper)[1].cause == "malformed"
    assert [path for path, _ in server.requests] == [f"/schemas/guids/{guid}" for guid in (value_guid, key_guid)]
    assert map_value(value, None, headers) == ([EXPECTED_ROW], None), "JSON needs no registry"
    assert "--schema-registry" in str(map_value(b"\6SPX", None, headers)[1])


def test_registry_request_has_bearer_token_and_confluent_headers(monkeypatch):
    with serve_responses((200, {"access_token": "abc", "expires_in": 3600}), JSON_SCHEMA_RESPONSE) as server:
        settings = {"TOKEN_URL": server.url, "USERNAME": "me", "PASSWORD": "pw"}
        for name, value in (settings | {"TOKEN_EXTENSIONS": "logicalCluster=lsrc-1,identityPoolId=pool-1"}).items():
            monkeypatch.setenv(f"VOLSTREAM_SCHEMA_REGISTRY_{name}", value)
        assert map_value(FRAMED_TRADE, schema_registry=server.url) == ([EXPECTED_ROW], None)
    names = "Authorization", "target-sr-cluster", "Confluent-Identity-Pool-Id"
    assert [server.requests[1][1][name] for name in names] == ["Bearer abc", "lsrc-1", "pool-1"]


def test_each_uses_memory_linear_in_record_size():
    value = json.dumps(TRADE | dict.fromkeys(map(str, range(2000)), 0) | {"data": [{}] * 2000}).encode()
    tracemalloc.start()
    result, peak_bytes = map_value(value, each="data"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result == ([EXPECTED_ROW] * 2000, None)
    assert peak_bytes < 100 * len(value)


def test_items_do_not_inherit_oversized_field():
    rows, error = map_value(TRADE | {"price": "0" * 5000 + "1", "data": [{}, {"price": 5.25}]}, each="data")
    assert (rows, error.cause) == ([EXPECTED_ROW], "invalid")


def test_deeply_nested_record_is_described():
    record = ConsumerRecord("firm", 0, 0, 0, None, b'{"a":' * 2000 + b"1" + b"}" * 2000, (), 0)
    assert "a.a.a" in _describe_record(record, RecordMapper(FeedFormat()))
