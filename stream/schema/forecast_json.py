"""Encodes forecast rows directly as JSON, several times faster than encoding `Forecast` objects.

orjson formats all the numbers in bulk, and a kernel interleaves them with their keys. The non-numeric fields (times,
codes and labels) are mostly equal across symbols at one bar, so their JSON is cached.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from operator import add, attrgetter
from typing import Any

import msgspec
import numpy as np
import orjson

from ..jit.compiled import entry_point, kernel
from ..jit.numba_internals import count_trailing_zeros
from .forecast_batch import BATCH_FIELDS, FIELD_TYPES, ROW_FIELDS, ForecastBatch, ForecastRow
from .rows import take_records, to_word_matrix

_WORD_BYTES, _BITS_PER_BYTE = 8, 8
_NUMBER_WORDS = 3  # the longest float has 24 characters
_CLOSING_BRACE = np.frombuffer(b"}".ljust(_WORD_BYTES), np.uint64)[0]
_ONES, _COMMAS, _TOP_BITS = (np.frombuffer(byte * _WORD_BYTES, np.uint64)[0] for byte in (b"\x01", b",", b"\x80"))
_MAX_CACHE_ENTRIES = 4096

_FLOAT_FIELDS, _INTEGER_FIELDS = (
    [name for name in ROW_FIELDS if FIELD_TYPES[name] is field_type] for field_type in (float, int)
)
_NON_NUMERIC_FIELDS = [name for name in ROW_FIELDS if name not in _FLOAT_FIELDS + _INTEGER_FIELDS]


def _get_word_indices(names: list[str]) -> np.ndarray:
    """Return the indices of the 64-bit words that the fields `names` occupy in a row."""
    fields: Any = ForecastRow.dtype.fields
    layouts = [fields[name][:2] for name in names]
    return np.concatenate(
        [np.arange(start, start + dtype.itemsize, _WORD_BYTES) // _WORD_BYTES for dtype, start in layouts]
    )


_FLOAT_INDICES, _INTEGER_INDICES, _NON_NUMERIC_INDICES = map(
    _get_word_indices, (_FLOAT_FIELDS, _INTEGER_FIELDS, _NON_NUMERIC_FIELDS)
)
_FLOAT_COUNT, _NUMBER_COUNT = len(_FLOAT_FIELDS), len(_FLOAT_FIELDS + _INTEGER_FIELDS)
_KEYS = [f',"{name}":'.encode() for name in _FLOAT_FIELDS + _INTEGER_FIELDS]
_KEY_LENGTHS = np.array(list(map(len, _KEYS)))
_KEY_WORDS = -(-max(map(len, _KEYS)) // _WORD_BYTES)
_PADDED_KEYS = np.array(_KEYS, f"S{_KEY_WORDS * _WORD_BYTES}").view(np.uint64).reshape(len(_KEYS), _KEY_WORDS)
_PADDING_BYTES = (_KEY_WORDS + _NUMBER_WORDS) * _WORD_BYTES
_ALL_KEYS_LENGTH = int(_KEY_LENGTHS.sum())

_get_non_numeric_values = attrgetter(*_NON_NUMERIC_FIELDS)
_non_numeric_cache: dict[bytes, bytes] = {}


def encode_forecast_rows(batches: Sequence[ForecastBatch], rows: np.ndarray) -> list[bytes | memoryview]:
    """Return the JSON of each record in `batches`. `rows` is the concatenation of their rows."""
    words = to_word_matrix(rows)
    openings = []
    for batch in batches:
        openings += [_encode_batch_fields(batch.symbol, batch.settings, batch.calendar)] * len(batch.rows)
    prefixes = list(map(add, openings, _encode_non_numeric_fields(rows, words), strict=True))
    floats = _encode_numbers(words.take(_FLOAT_INDICES, axis=1).view(float))
    integers = _encode_numbers(words.take(_INTEGER_INDICES, axis=1))
    joined_prefixes, prefix_lengths = b"".join(prefixes), np.fromiter(map(len, prefixes), np.int64, len(prefixes))
    source = b",".join((joined_prefixes, floats, integers, bytes(_PADDING_BYTES)))
    starts = len(joined_prefixes) + 1, len(joined_prefixes) + len(floats) + 2
    output = np.empty(len(source) + len(rows) * _ALL_KEYS_LENGTH + _PADDING_BYTES, np.uint8)
    ends, view = np.empty(len(rows), np.int64), output.data
    _write_records(_view_unaligned_words(source), prefix_lengths, *starts, _view_unaligned_words(output), ends)
    return [view[start:end] for start, end in pairwise([0, *ends.tolist()])]


@lru_cache(maxsize=1 << 18)
def _encode_batch_fields(*batch_fields: str | None) -> bytes:
    """Return the opening brace of a record and its `BATCH_FIELDS`, with a trailing comma."""
    return msgspec.json.encode(dict(zip(BATCH_FIELDS, batch_fields, strict=True)))[:-1] + b","


def _encode_non_numeric_fields(rows: np.ndarray, words: np.ndarray) -> list[bytes]:
    """Return the JSON members for the non-numeric fields of each row."""
    keys = words.take(_NON_NUMERIC_INDICES, axis=1).view(f"V{len(_NON_NUMERIC_INDICES) * _WORD_BYTES}").ravel().tolist()
    texts = list(map(_non_numeric_cache.get, keys))
    if cache_misses := [index for index, text in enumerate(texts) if text is None]:
        if len(_non_numeric_cache) > _MAX_CACHE_ENTRIES:
            _non_numeric_cache.clear()
        records = ForecastBatch("", "", take_records(rows, np.array(cache_misses))).to_forecasts()
        for index, record in zip(cache_misses, records, strict=True):
            fields = dict(zip(_NON_NUMERIC_FIELDS, _get_non_numeric_values(record), strict=True))
            texts[index] = _non_numeric_cache[keys[index]] = msgspec.json.encode(fields)[1:-1]
    return texts  # pyright: ignore[reportReturnType]


def _encode_numbers(numbers: np.ndarray) -> memoryview:
    """Return `numbers` as comma-separated JSON, without brackets."""
    return memoryview(orjson.dumps(numbers.ravel(), option=orjson.OPT_SERIALIZE_NUMPY))[1:-1]


def _view_unaligned_words(text: Any) -> np.ndarray:
    """Return a view of the unaligned word at each byte offset of `text`, to copy eight bytes at a time."""
    return np.ndarray(len(text) - _WORD_BYTES, np.uint64, text, strides=(1,))


@entry_point
def _write_records(
    source: np.ndarray,
    prefix_lengths: np.ndarray,
    float_offset: int,
    integer_offset: int,
    output: np.ndarray,
    ends: np.ndarray,
) -> None:
    """Write the JSON records to `output`, and the end offset of each to `ends`.

    `source` holds the record prefixes, the floats from `float_offset` and the integers from `integer_offset`. Each copy
    is of whole words and may overrun; the next copy overwrites the excess.
    """
    prefix_offset = end = 0
    for row in range(len(ends)):
        _copy_words(source, prefix_offset, output, end, prefix_lengths[row] // _WORD_BYTES + 1)
        prefix_offset, end = prefix_offset + prefix_lengths[row], end + prefix_lengths[row]
        float_offset, end = _write_numbers(source, float_offset, output, end, 0, _FLOAT_COUNT)
        integer_offset, end = _write_numbers(source, integer_offset, output, end, _FLOAT_COUNT, _NUMBER_COUNT)
        output[end] = _CLOSING_BRACE
        ends[row] = end = end + 1


@kernel
def _write_numbers(
    source: np.ndarray, start: int, output: np.ndarray, end: int, first_field: int, stop_field: int
) -> tuple[int, int]:
    """Write the keys and values of the fields from `first_field` to `stop_field`; return the new `start` and `end`."""
    for field in range(first_field, stop_field):
        for word in range(_KEY_WORDS):
            output[np.uint64(end + word * _WORD_BYTES)] = _PADDED_KEYS[field, word]
        end += _KEY_LENGTHS[field]
        _copy_words(source, start, output, end, _NUMBER_WORDS)
        length = _find_comma(source, start)
        start, end = start + length + 1, end + length
    return start, end


@kernel
def _copy_words(source: np.ndarray, start: int, output: np.ndarray, end: int, count: int) -> None:
    """Copy `count` words from offset `start` to offset `end`. Unsigned indices skip numba's wraparound check."""
    for word in range(count):
        output[np.uint64(end + word * _WORD_BYTES)] = source[np.uint64(start + word * _WORD_BYTES)]


@kernel
def _find_comma(source: np.ndarray, start: int) -> Any:
    """Return the length in bytes of the number at `start`, by searching for a comma one word at a time."""
    for word in range(_NUMBER_WORDS):
        difference = source[np.uint64(start + word * _WORD_BYTES)] ^ _COMMAS
        # The lowest set bit of `zero_bytes` is in the first zero byte, which is the first comma.
        zero_bytes = np.uint64((difference - _ONES) & ~difference & _TOP_BITS)
        if zero_bytes:
            return word * _WORD_BYTES + np.int64(count_trailing_zeros(zero_bytes)) // _BITS_PER_BYTE
    return _NUMBER_WORDS * _WORD_BYTES
