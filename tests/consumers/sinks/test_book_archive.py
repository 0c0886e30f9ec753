"""Tests the archive of book records."""

import numpy as np
import pandas as pd
import pyarrow as pa

from volstream.consumers.sinks.archive.journal import JOURNAL_DIRECTORY, Journal
from volstream.consumers.sinks.archive.parquet import merge_records
from volstream.consumers.sinks.archive.portfolio_codec import PORTFOLIO_CODEC
from volstream.consumers.sinks.archive.writer import ArchiveWriter
from volstream.stream.schema.book_batch import BookBatch, BookRow, PositionRow
from volstream.stream.schema.tables import BOOK_TABLE_SCHEMA, build_book_table
from volstream.stream.times import DAY

OLD_COLUMNS = BOOK_TABLE_SCHEMA.names[: BOOK_TABLE_SCHEMA.names.index("currency")]


def create_batch(time, interim=False):
    rows = np.zeros(1, BookRow.dtype)
    rows["time"], rows["interim"] = time, interim
    return BookBatch(["x"], [], rows, np.zeros(0, PositionRow.dtype), "USD")


def write_old_journal(directory, time):
    table, sink = build_book_table(create_batch(time)).select(OLD_COLUMNS), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    journal = Journal(directory / JOURNAL_DIRECTORY, b"")
    journal.append(time, sink.getvalue().to_pybytes(), False)
    journal.close()


def test_files_and_journal_of_release_0_2_0_gain_new_columns(tmp_path):
    directory = tmp_path / "test.books"
    (directory / JOURNAL_DIRECTORY).mkdir(parents=True)
    table = build_book_table(create_batch(DAY)).select(OLD_COLUMNS)
    for name, value in {
        "published": pa.scalar(DAY, pa.timestamp("us", "UTC")),
        "version": "0.2.0",
        "repeat": False,
    }.items():
        table = table.append_column(name, pa.repeat(value, 1))
    merge_records(directory, table, PORTFOLIO_CODEC.key_columns)
    write_old_journal(directory, 2 * DAY)
    with ArchiveWriter(tmp_path, "test", PORTFOLIO_CODEC) as writer:
        writer.append([create_batch(3 * DAY), create_batch(3 * DAY + 1000, interim=True)])
    archived = pd.read_parquet(directory).sort_values("time")
    assert list(archived.interim) == [None, None, False, True]
    assert list(archived.currency.fillna("")) == ["", "", "USD", "USD"]
