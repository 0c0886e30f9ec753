"""Property tests of event decoding: any payload gives valid events or rejections with a cause."""

import json
import math
from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from volstream import Adjustment, Announcement, Clock, Implied, Reset, Signal, Tick
from volstream.stream.errors import EventError
from volstream.stream.kafka.topics import compute_partition
from volstream.stream.kafka.validation import validate_record
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import MAX_RECORD_BYTES, TENORS, decode_events, encode_events

NOW = datetime(2026, 1, 5, 15, tzinfo=UTC)
CAUSES = {"malformed", "invalid", "oversized", "wrong_key", "future"}

deterministic = settings(derandomize=True, deadline=None, max_examples=200, database=None)
zones = st.integers(-720, 840).map(lambda minutes: timezone(timedelta(minutes=minutes)))
times = st.datetimes(datetime(1971, 1, 1), datetime(2026, 1, 1), timezones=zones)
prices = st.floats(1e-300, 1e15)
volatilities = st.none() | st.floats(1e-9, 20)
symbol = st.just("SPX")
labels = st.sampled_from(["fomc", "a", "x" * 24])
events = st.one_of(
    st.builds(Tick, symbol, times, prices, *[st.none() | prices] * 3, st.booleans(), st.floats(0, 900)),
    st.builds(Implied, symbol, times, volatilities, st.floats(1e-9, 20), as_of=st.none() | times),
    st.builds(Implied, symbol, times, tenor=st.sampled_from(TENORS), index=st.floats(1e-9, 20)),
    st.builds(Announcement, symbol, times, times, labels, st.booleans(), st.none() | times),
    st.builds(Adjustment, symbol, times, times, st.floats(1e-4, 1e4)),
    st.builds(Signal, symbol, times, labels, st.floats(-1e15, 1e15)),
    st.builds(Clock, symbol, times, st.floats(0, 900)),
    st.builds(Reset, symbol, times),
)
arbitrary_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("0001-01-01T00:00:00+14:00"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def validate_payload(value, key=b"SPX"):
    return validate_record(key, value, int(NOW.timestamp() * 1000), 0, 1)


def validate_and_check(value):
    """Validate the payload `value`, assert the invariants of the result, and return it."""
    accepted, rejections = validate_payload(value)
    assert {rejection.error.cause for rejection in rejections} <= CAUSES
    for event in accepted:
        assert event.symbol == "SPX" and event.time <= NOW + timedelta(minutes=5)
        assert not isinstance(event, Tick) or 0 < event.price < math.inf
    assert len(EventBatch.from_events("SPX", accepted)) == len(accepted)
    return accepted, rejections


@deterministic
@given(st.lists(events, min_size=1, max_size=4))
def test_events_round_trip_through_json_and_event_batch(sent):
    assert validate_payload(encode_events(sent)) == (sent, [])
    assert decode_events(encode_events(sent[0])) == sent[:1]
    assert EventBatch.from_events("SPX", sent).to_events() == sent


@deterministic
@given(st.binary(max_size=200) | arbitrary_values.map(lambda value: json.dumps(value).encode()))
def test_random_payload_is_never_accepted(value):
    accepted, rejections = validate_and_check(value)
    assert not accepted
    assert rejections or value.strip() == b"[]"


@deterministic
@given(events, st.data())
def test_corrupted_payload_is_accepted_or_rejected_with_a_cause(event, data):
    value = bytearray(encode_events(event))
    start = data.draw(st.integers(0, len(value)))
    value[start : start + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    accepted, rejections = validate_and_check(bytes(value))
    assert len(accepted) + len(rejections) == 1


@deterministic
@given(events, events, arbitrary_values, st.data())
def test_invalid_field_rejects_only_its_own_event(neighbour, event, arbitrary_value, data):
    fields = msgspec.to_builtins(event)
    fields[data.draw(st.sampled_from(sorted(fields)))] = arbitrary_value
    accepted, rejections = validate_and_check(msgspec.json.encode([neighbour, fields, neighbour]))
    assert len(accepted) + len(rejections) == 3
    assert accepted[0] == accepted[-1] == neighbour


@pytest.mark.parametrize(("seconds", "causes"), [(300, []), (301, ["future"])])
def test_event_time_may_exceed_append_time_by_five_minutes(seconds, causes):
    _, rejections = validate_payload(encode_events(Clock("SPX", NOW + timedelta(seconds=seconds))))
    assert [rejection.error.cause for rejection in rejections] == causes


@pytest.mark.parametrize(
    ("value", "cause"),
    [(b'{"x":' + b"[" * 100_000, "malformed"), (b" " * (MAX_RECORD_BYTES + 1), "oversized")],
    ids=["deep", "long"],
)
def test_oversized_and_deeply_nested_records_are_rejected(value, cause):
    with pytest.raises(EventError) as error_info:
        decode_events(value)
    assert error_info.value.cause == cause
    assert validate_and_check(value)[1]


def test_array_of_invalid_events_is_one_rejection():
    value = b"[%b]" % b",".join([b"0"] * 10_000)
    assert [(rejection.payload, rejection.event_count) for rejection in validate_payload(value)[1]] == [(value, 10_000)]


def test_compute_partition_matches_the_java_partitioner():
    assert compute_partition(b"SPX", 6) == 4
