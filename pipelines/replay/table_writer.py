"""Writes tables to Parquet or CSV files atomically."""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from ...producers.files.sources import find_files
from ...stream.errors import VolstreamError
from ...stream.runtime.files import write_atomically
from ...stream.schema.forecast_batch import NULLABLE_FIELDS
from ...stream.schema.tables import FORECAST_TABLE_SCHEMA

# A column that cannot be null is written to Parquet in little over half the time.
FILE_SCHEMA = pa.schema(field.with_nullable(field.name in NULLABLE_FIELDS) for field in FORECAST_TABLE_SCHEMA)
_ROWS_PER_GROUP = 1 << 15


class OutputError(VolstreamError):
    """A file that cannot be written."""


class TableWriter(NamedTuple):
    """`encode` is thread-safe. One thread passes its results to `write`, in order."""

    encode: Callable[[Any], Any]
    write: Callable[[Any], object]


def validate_output_path(path: Path | None, sources: Iterable[object], flag: str = "--out") -> None:
    """Raise `OutputError` if `path` is one of the input files in `sources`."""
    paths = (source for source in sources if isinstance(source, str | PathLike))
    if path and path.exists() and any(path.samefile(file) for source_path in paths for file in find_files(source_path)):
        raise OutputError(f"{flag} {path} is also an input; write it somewhere else")


@contextmanager
def open_table_writer(path: Path, schema: pa.Schema, flag: str = "--out") -> Iterator[TableWriter]:
    """Write tables of `schema` to a temporary file, which replaces `path` only on success."""
    name, target = path.name.lower(), path.resolve()
    if not name.endswith((".parquet", ".csv", ".csv.gz")) or (target.exists() and not target.is_file()):
        raise OutputError(f"{flag} takes a file that ends in .parquet, .csv or .csv.gz, not {path}")
    try:
        with (
            write_atomically(target) as temporary_path,
            pa.output_stream(temporary_path, compression="gzip" if name.endswith(".gz") else None) as file,
            (_open_parquet_writer if name.endswith(".parquet") else _open_csv_writer)(file, schema) as output,
        ):
            yield output
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error}") from None


@contextmanager
def _open_parquet_writer(file: pa.NativeFile, schema: pa.Schema) -> Iterator[TableWriter]:
    # Most columns are floats that never repeat, where dictionaries and compression would only cost time.
    dictionary_columns = [field.name for field in schema if field.type in (pa.string(), pa.int64())]
    options: dict[str, Any] = {"use_dictionary": dictionary_columns, "write_statistics": [schema.names[0], "time"]}
    buffered_tables: list[pa.Table] = []
    pending_writes: list[Future[None]] = []
    # Write row groups in the background, or the engine's threads would run out of jobs during each write.
    with (
        pyarrow.parquet.ParquetWriter(file, schema, compression="none", **options) as writer,
        ThreadPoolExecutor(1) as executor,
    ):

        def write_row_group() -> None:
            if pending_writes:
                pending_writes.pop().result()
            group = pa.concat_tables([schema.empty_table(), *buffered_tables])
            pending_writes.append(executor.submit(writer.write_table, group))
            buffered_tables.clear()

        def write(table: pa.Table) -> None:
            if sum(map(len, buffered_tables)) >= _ROWS_PER_GROUP:
                write_row_group()
            buffered_tables.append(table)

        yield TableWriter(lambda table: table if table.schema == schema else table.cast(schema), write)
        write_row_group()
        pending_writes.pop().result()


@contextmanager
def _open_csv_writer(file: pa.NativeFile, schema: pa.Schema) -> Iterator[TableWriter]:
    import polars as pl  # It prints floats several times quicker than Arrow does.

    # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
    escape_formulas = pl.col(pl.String).str.replace(r"^([=+\-@])", "'$1")

    def encode(table: pa.Table, header: bool = False) -> memoryview:
        buffer, frame = io.BytesIO(), pl.DataFrame(table).with_columns(escape_formulas)
        frame.write_csv(buffer, include_header=header, datetime_format="%Y-%m-%d %H:%M:%S%.fZ")
        return buffer.getbuffer()

    file.write(encode(schema.empty_table(), header=True))
    yield TableWriter(encode, file.write)
