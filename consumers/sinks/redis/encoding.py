"""Encodes records as JSON for `write.lua`, in batches of one name, grouped into writes of bounded size."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import msgspec
import numpy as np

from ....stream.schema.book import Book, encode_book
from ....stream.schema.forecast_batch import ForecastBatch, ForecastRow
from ....stream.schema.forecast_json import encode_forecast_rows
from ....stream.schema.outlook import Outlook, encode_outlook
from ....stream.schema.rows import concatenate_records
from ....stream.times import to_micros

# Redis blocks all readers while a script runs, so each call is limited to a few milliseconds.
MAX_RECORDS_PER_WRITE = 500
MAX_BOOK_BYTES_PER_WRITE = 2 << 20


class EncodedBatch(msgspec.Struct, gc=False):
    """JSON records of one name and generation, with their bar end times in Unix milliseconds.

    Only the batch that ends with a name's newest record has a `revision`, and may carry its `auxiliary_value`.
    """

    name: str
    generation: int
    times_ms: list[int]
    records: list[bytes | memoryview]
    auxiliary_value: bytes | None = None
    revision: int | None = None


def encode_forecast_batches(batches: Iterable[ForecastBatch], max_records: int | None) -> Iterator[list[EncodedBatch]]:
    """Encode the last `max_records` (all if None) of each symbol and generation, yielding one list per write.

    A write contains at most one batch per symbol.
    """
    by_symbol: dict[str, list[ForecastBatch]] = {}
    for batch in batches:
        if len(batch.rows):
            by_symbol.setdefault(batch.symbol, []).append(batch)
    chunks: list[ForecastBatch] = []
    newest_indices: set[int] = set()
    record_count = 0
    for symbol_batches in by_symbol.values():
        for chunk in (
            symbol_batches
            if len(symbol_batches) == 1 == len(symbol_batches[0].rows)
            else _split_into_chunks(symbol_batches, max_records)
        ):
            if record_count + len(chunk.rows) > MAX_RECORDS_PER_WRITE or (chunks and chunks[-1].symbol == chunk.symbol):
                yield _encode_chunks(chunks, newest_indices)
                chunks, newest_indices, record_count = [], set(), 0
            chunks.append(chunk)
            record_count += len(chunk.rows)
        newest_indices.add(len(chunks) - 1)
    if chunks:
        yield _encode_chunks(chunks, newest_indices)


def encode_optional_outlook(outlook: Outlook | None) -> bytes | None:
    return encode_outlook(outlook) if outlook else None


def encode_book_batches(records: Iterable[Book]) -> Iterator[list[EncodedBatch]]:
    """Encode book records, yielding one list per write, with one batch per book."""
    encoded_batches: dict[str, EncodedBatch] = {}
    record_count = size_bytes = 0
    for record in records:
        if record_count >= MAX_RECORDS_PER_WRITE or size_bytes >= MAX_BOOK_BYTES_PER_WRITE:
            yield list(encoded_batches.values())
            encoded_batches, record_count, size_bytes = {}, 0, 0
        batch = encoded_batches.setdefault(record.book, EncodedBatch(record.book, 0, [], []))
        batch.times_ms.append(to_micros(record.time) // 1000)
        batch.records.append(encode_book(record))
        record_count, size_bytes = record_count + 1, size_bytes + len(batch.records[-1])
    if encoded_batches:
        yield list(encoded_batches.values())


def _encode_chunks(chunks: list[ForecastBatch], newest_indices: set[int]) -> list[EncodedBatch]:
    """Encode `chunks` in one pass. Those at `newest_indices` end with their symbol's newest record."""
    rows = np.frombuffer(b"".join([chunk.rows.tobytes() for chunk in chunks]), ForecastRow.dtype)
    json_records, times_ms = encode_forecast_rows(chunks, rows), (rows["time"] // 1000).tolist()
    generations, revisions = rows["generation"].tolist(), rows["outlook_revision"].tolist()
    encoded_batches, end = [], 0
    for index, chunk in enumerate(chunks):
        start, end = end, end + len(chunk.rows)
        revision = revisions[end - 1] if index in newest_indices else None
        encoded_batches.append(
            EncodedBatch(chunk.symbol, generations[start], times_ms[start:end], json_records[start:end], None, revision)
        )
    return encoded_batches


def _split_into_chunks(batches: list[ForecastBatch], max_records: int | None) -> Iterator[ForecastBatch]:
    """Split one symbol's records into chunks that have one generation and fit in one write."""
    first, segments = batches[0], chain.from_iterable(_split_by_generation(batch.rows) for batch in batches)
    for _, generation_segments in groupby(segments, lambda rows: rows["generation"][0]):
        rows = _take_last_rows(list(generation_segments), max_records)
        for start in range(0, len(rows), MAX_RECORDS_PER_WRITE):
            yield ForecastBatch(
                first.symbol, first.settings, rows[start : start + MAX_RECORDS_PER_WRITE], first.calendar
            )


def _split_by_generation(rows: np.ndarray) -> list[np.ndarray]:
    generations = rows["generation"]
    if generations[0] == generations[-1]:
        return [rows]
    return np.split(rows, np.flatnonzero(np.diff(generations)) + 1)


def _take_last_rows(chunks: list[np.ndarray], count: int | None) -> np.ndarray:
    """Return the last `count` rows of `chunks`, or all if None. Consumes `chunks`."""
    remaining_count, tails = count or sum(map(len, chunks)), []
    while chunks and remaining_count > 0:
        tails.append(chunks.pop()[-remaining_count:])
        remaining_count -= len(tails[-1])
    return concatenate_records(tails[::-1])
