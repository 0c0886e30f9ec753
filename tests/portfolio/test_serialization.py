"""The format number of the books' saved state."""

import msgspec
import pytest

from volstream import Books, Position
from volstream.portfolio.serialization import STATE_FORMAT
from volstream.stream.errors import StateError


def save_envelope():
    return msgspec.msgpack.decode(Books([Position("desk", "A", value=1.0)]).save("book:desk"))


def test_format_exceeds_that_of_release_0_2_0_which_cannot_read_inferred_splits():
    assert save_envelope()["format"] > 1


def test_newer_format_is_rejected():
    with pytest.raises(StateError, match="upgrade volstream"):
        Books().restore(msgspec.msgpack.encode(save_envelope() | {"format": STATE_FORMAT + 1}))
