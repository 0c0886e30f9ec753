"""Unpacks Kafka record batches (message format 2) in bounded memory, whatever their compression ratio."""

import gzip
import io
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lz4.frame
import zstandard
from kafka.codec import snappy_decode

from ..schema.events import MAX_RECORD_BYTES

# Longer records are truncated to this size. The value still exceeds `MAX_RECORD_BYTES`, so it is `oversized`.
MAX_RETAINED_BYTES = 2 * MAX_RECORD_BYTES

_HEADER = struct.Struct(">qiibIhiqqqhii")
_CODEC_BITS, _APPEND_TIME_BIT = 0b111, 0b1000
_CHUNK_BYTES = 256 << 10
_MAX_VARINT_BYTES = 5  # of a 32-bit length
_MEMORY_BYTES_PER_HEADER = 120
_ZIGZAG_TABLE = [~(encoded >> 1) if encoded & 1 else encoded >> 1 for encoded in range(1 << 14)]
_OPEN_BY_CODEC: dict[int, Callable[[io.BytesIO], Any]] = {
    0: lambda compressed: compressed,
    1: lambda compressed: gzip.GzipFile(fileobj=compressed),
    2: lambda compressed: io.BytesIO(snappy_decode(compressed.read())),  # Snappy expands by at most 22 times
    3: lz4.frame.LZ4FrameFile,
    4: lambda compressed: zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True),
}


class ConsumerRecord(NamedTuple):
    """A Kafka record, with `timestamp` in Unix milliseconds.

    `serialized_value_size` is the size in bytes before any truncation, or -1 for a null value.
    """

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: tuple[tuple[str, bytes | None], ...]
    serialized_value_size: int


class RecordChunk(NamedTuple):
    """Consecutive records of a batch, with their approximate memory use in `size_bytes`."""

    records: list[ConsumerRecord]
    size_bytes: int


def unpack_batch(batch: bytes | bytearray, topic: str, partition: int) -> Iterator[RecordChunk]:
    """Decompress and parse `batch` incrementally, yielding one chunk per `_CHUNK_BYTES` of decompressed data."""
    first_offset, _, _, _, _, attributes, _, first_time, last_time, *_, remaining_count = _HEADER.unpack_from(batch)
    stream = _OPEN_BY_CODEC[attributes & _CODEC_BITS](io.BytesIO(batch[_HEADER.size :]))
    uses_append_time, unparsed, new_tuple = attributes & _APPEND_TIME_BIT, b"", tuple.__new__
    while remaining_count:
        data = unparsed + stream.read(_CHUNK_BYTES)
        records: list[ConsumerRecord] = []
        end, extra_bytes, last_start = 0, 0, len(data) - _MAX_VARINT_BYTES
        while end < last_start or not records:
            length, position = _read_varint(data, end)
            if (end := position + length) > len(data):
                data, position, extra_bytes = (
                    _read_truncated_record(stream, data[position:], length),
                    0,
                    extra_bytes + position,
                )
                end, last_start = len(data), 0
            time_delta, position = _read_varint(data, position + 1)
            offset_delta, position = _read_varint(data, position)
            size, position = _read_varint(data, position)
            key = data[position : (position := position + size)] if size >= 0 else None
            headers = ()
            if length > MAX_RETAINED_BYTES:
                size, position = _read_varint(data, position) if position + _MAX_VARINT_BYTES < end else (0, 0)
                value, size = (data[position:], size) if size > MAX_RECORD_BYTES else (data, length)
            else:
                size, position = _read_varint(data, position)
                value = data[position : (position := position + size)] if size >= 0 else None
                if data[position]:
                    headers = _parse_headers(data, position)
                    extra_bytes += _MEMORY_BYTES_PER_HEADER * len(headers)
            timestamp = last_time if uses_append_time else first_time + time_delta
            fields = topic, partition, first_offset + offset_delta, timestamp, key, value, headers, size
            records.append(new_tuple(ConsumerRecord, fields))
        remaining_count, unparsed = remaining_count - len(records), data[end:]
        yield RecordChunk(records, end + extra_bytes)


def _read_truncated_record(stream: Any, prefix: bytes, length: int) -> bytes:
    """Read the rest of a `length`-byte record that starts with `prefix`, and return its first `MAX_RETAINED_BYTES`."""
    retained, missing_bytes = bytearray(prefix), length - len(prefix)
    while missing_bytes:
        if not (chunk := stream.read(min(missing_bytes, _CHUNK_BYTES))):
            raise EOFError("the batch ends inside a record")
        retained += chunk[: MAX_RETAINED_BYTES - len(retained)]
        missing_bytes -= len(chunk)
    return bytes(retained)


def _parse_headers(data: bytes, position: int) -> tuple[tuple[str, bytes | None], ...]:
    count, position = _read_varint(data, position)
    headers = []
    for _ in range(count):
        size, position = _read_varint(data, position)
        name = data[position : (position := position + size)].decode(errors="replace")
        size, position = _read_varint(data, position)
        headers.append((name, data[position : (position := position + size)] if size >= 0 else None))
    return tuple(headers)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Decode the zigzag varint at `position`, and return it with the position of the next byte."""
    if (encoded := data[position]) < 0x80:
        return _ZIGZAG_TABLE[encoded], position + 1
    if (byte := data[position + 1]) < 0x80:
        return _ZIGZAG_TABLE[encoded + 0x80 * (byte - 1)], position + 2
    encoded, shift = encoded - 0x80, 7
    while (byte := data[position := position + 1]) > 0x7F:
        encoded, shift = encoded | (byte - 0x80) << shift, shift + 7
    encoded |= byte << shift
    return ~(encoded >> 1) if encoded & 1 else encoded >> 1, position + 1
