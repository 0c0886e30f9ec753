"""The archive's Parquet files: `2024-01-02_000.parquet` holds records whose `time` is on that UTC day."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ....stream.runtime.files import sync_directory, sync_file
from ....stream.times import DAY
from .journal import FIRST_VERSION, ArchiveError

# A day's file is rewritten as it grows. Once it has this many rows, the day continues in a new file.
MAX_ROWS_PER_FILE = 250_000


def list_files_by_day(directory: Path) -> dict[date, list[Path]]:
    paths_by_day = defaultdict(list)
    for path in sorted(directory.glob("????-??-??_[0-9][0-9][0-9].parquet")):
        paths_by_day[date.fromisoformat(path.name.partition("_")[0])].append(path)
    return paths_by_day


def read_parquet_file(path: Path, columns: list[str] | None = None) -> pa.Table:
    with _open_parquet_file(path) as file:
        return file.read(columns, use_threads=False)


def merge_records(directory: Path, records: pa.Table, key_columns: list[str]) -> None:
    """Add the `records` that the files do not yet contain. Repeating all or part of the call changes nothing."""
    records = records.sort_by([("time", "ascending"), ("published", "ascending")])
    _, starts, counts = np.unique(
        records["time"].cast(pa.int64()).to_numpy() // DAY, return_index=True, return_counts=True
    )
    files = list_files_by_day(directory)
    for start, count in zip(starts, counts, strict=True):
        day = records["time"][start].as_py().date()
        _append_to_day(directory, day, files[day], records.slice(start, count), key_columns)
    sync_directory(directory)


def add_missing_columns(path: Path, schema: pa.Schema, key_columns: list[str]) -> None:
    """Add the missing columns of `schema` to an older file, since readers take a directory's schema from its first."""
    with _open_parquet_file(path) as file:
        missing_columns = set(schema.names) - set(file.schema_arrow.names)
    if missing_columns:
        _write_atomically(path, _concatenate_tables(read_parquet_file(path), schema.empty_table()), key_columns)


@contextmanager
def _open_parquet_file(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowInvalid) as error:
        raise ArchiveError(f"cannot read {path}: {error}") from None


def _concatenate_tables(stored: pa.Table, new: pa.Table) -> pa.Table:
    """Concatenate the tables with the union of their columns, in the order of `new`. Missing values are null."""
    combined = pa.concat_tables([new[:0], stored, new], promote_options="default")
    versions = combined["version"].fill_null(FIRST_VERSION)
    return combined.set_column(combined.column_names.index("version"), "version", versions)


def _append_to_day(directory: Path, day: date, files: list[Path], records: pa.Table, key_columns: list[str]) -> None:
    stored_keys = [read_parquet_file(path, key_columns) for path in files]
    records = _select_new_records(records, stored_keys, key_columns)
    if not len(records):
        return
    if files and len(stored_keys[-1]) < MAX_ROWS_PER_FILE:
        _write_atomically(files[-1], _concatenate_tables(read_parquet_file(files[-1]), records), key_columns)
    else:
        file_index = int(files[-1].stem.partition("_")[2]) + 1 if files else 0
        _write_atomically(directory / f"{day}_{file_index:03}.parquet", records, key_columns)


def _select_new_records(records: pa.Table, stored_keys: list[pa.Table], key_columns: list[str]) -> pa.Table:
    """Return the first occurrence of each of the time-ordered `records` whose key is not in `stored_keys`.

    Duplicates are matched without `settings`: a newer release changes it, but readers only saw the original record.
    """
    recent = [table.filter(pc.field("time") >= records["time"][0]) for table in stored_keys]
    keys = pa.concat_tables([*recent, records.select(key_columns)])
    is_new, is_duplicate = _mark_first_occurrences(keys, key_columns)[-len(records) :], records["repeat"].to_numpy()
    if is_duplicate.any():
        is_new &= (
            ~is_duplicate
            | _mark_first_occurrences(keys, [name for name in key_columns if name != "settings"])[-len(records) :]
        )
    return (records if is_new.all() else records.filter(is_new)).drop_columns("repeat")


def _mark_first_occurrences(keys: pa.Table, columns: list[str]) -> np.ndarray:
    """Return a mask of the rows that are the first with their values in `columns`."""
    groups = keys.append_column("position", pa.array(np.arange(len(keys)))).group_by(columns, use_threads=False)
    is_first = np.zeros(len(keys), bool)
    is_first[groups.aggregate([("position", "min")])["position_min"].to_numpy()] = True
    return is_first


def _write_atomically(path: Path, records: pa.Table, key_columns: list[str]) -> None:
    # Parquet readers ignore files whose names start with a dot.
    temporary_path = path.with_name(".draft")
    string_columns = [field.name for field in records.schema if field.type == pa.string()]
    pq.write_table(
        records,
        temporary_path,
        use_dictionary=string_columns,  # pyright: ignore[reportArgumentType]
        write_statistics=[key_columns[0], "time", "published"],  # pyright: ignore[reportArgumentType]
        write_page_checksum=True,
    )
    sync_file(temporary_path)
    temporary_path.replace(path)
