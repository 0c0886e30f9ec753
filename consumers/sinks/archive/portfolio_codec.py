"""The archive codec for book records. The journal stores them as self-describing Arrow IPC streams."""

from collections.abc import Sequence

import msgspec
import pyarrow as pa

from ....stream.schema.book_batch import BookBatch
from ....stream.schema.tables import BOOK_TABLE_SCHEMA, build_book_table
from .codec import ArchiveCodec

_NULLABLE_SCHEMA = pa.schema(field.with_nullable(True) for field in BOOK_TABLE_SCHEMA)


def _pack_books(batches: Sequence[BookBatch]) -> object:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, BOOK_TABLE_SCHEMA) as stream:
        for batch in batches:
            stream.write_table(build_book_table(batch))
    return sink.getvalue().to_pybytes()


def _unpack_books(layout: bytes, payloads: list[msgspec.Raw]) -> tuple[pa.Table, list[int]]:
    tables = [pa.ipc.open_stream(msgspec.msgpack.decode(payload)).read_all() for payload in payloads]
    table = pa.concat_tables([_NULLABLE_SCHEMA.empty_table(), *tables], promote_options="default")
    return table.select(_NULLABLE_SCHEMA.names), list(map(len, tables))


PORTFOLIO_CODEC = ArchiveCodec(".books", ["book", "time"], b"", _pack_books, _unpack_books)
