import json
from datetime import UTC, datetime

import pytest

from volstream import Books, Position, VolstreamError
from volstream.stream.schema.book import decode_positions, encode_position

EVENT = {"book": "desk", "symbol": "XYZ", "quantity": 10}


@pytest.mark.parametrize(
    ("name", "value"),
    [("gamma", -0.4), ("direction", "short"), ("ccy", "EUR"), ("Limit", None), ("tag", object())],
)
def test_books_rejects_dict_with_unknown_field(name, value):
    event, books = EVENT | {name: value}, Books()
    with pytest.raises(VolstreamError, match=f"`{name}`"):
        Books([event])
    with pytest.raises(VolstreamError, match=f"`{name}`"):
        books.change(event)
    assert books.names == []


def test_error_names_every_unknown_field():
    payload = json.dumps([EVENT | {"gamma": 0.5, "direction": "short"}, EVENT | {"ccy": "EUR"}])
    with pytest.raises(VolstreamError, match="`gamma`, `direction`, `ccy`"):
        decode_positions(payload.encode())


def test_documented_fields_are_accepted():
    event = EVENT | {"multiplier": 50, "time": "2024-03-13T18:00:00Z", "limit": 9}
    expected = Position("desk", "XYZ", None, 10, 50, datetime(2024, 3, 13, 18, tzinfo=UTC), 9)
    assert decode_positions(json.dumps([event, event | {"type": "position"}]).encode()) == [expected] * 2
    assert decode_positions(encode_position(expected)) == [expected]
    assert Books([event, event | {"type": "position"}]).names == ["desk"]
