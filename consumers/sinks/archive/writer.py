"""Writes every published record to daily Parquet files exactly once, even across crashes.

A worker must call `ArchiveWriter` in this order:

1. `append(records)` with **all** its outputs, as soon as Redis has accepted them. This includes duplicates that an
   earlier owner wrote to Redis, since that owner may have crashed just before this step.
2. `sync()` before each state save, from any thread. Every record that the saved state has produced must have been
   appended before this call. If either call raises, save nothing and stop.
3. `close()` last, after the final save and after leaving the group, since it can be slow.

A rebalance needs no call. An unsynced record belongs to no saved state, so the partition's next owner reproduces it.
Duplicates are dropped when the journals are merged into Parquet.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Self

import pyarrow as pa
from filelock import FileLock

from ....stream.times import get_current_micros
from .codec import FORECAST_CODEC, ArchiveCodec
from .journal import JOURNAL_DIRECTORY, ArchiveError, Journal, is_journal_closed, list_journals, remove_journal
from .parquet import add_missing_columns, list_files_by_day, merge_records

MERGE_INTERVAL_SECONDS = 600
MAX_JOURNAL_BYTES = 64 << 20

_JOURNALS_PER_MERGE = 4
_MERGE_LOCK_TIMEOUT_SECONDS = 300
# Time limit per merge for upgrading the files of an earlier release. The next merge continues the work.
_MAX_UPGRADE_SECONDS = 15

logger = logging.getLogger("volstream.archive")


class ArchiveWriter[Output]:
    """Archives records under `directory/namespace`, which any number of workers may share."""

    def __init__(self, directory: Path, namespace: str, codec: ArchiveCodec[Output] = FORECAST_CODEC) -> None:
        self._directory = directory / f"{namespace}{codec.directory_suffix}"
        self._codec = codec
        self._upgraded_paths: set[Path] = set()
        self._journal: Journal | None = None
        self._failure: ArchiveError | None = None
        self._lock = Lock()
        self._merge_requested = Event()
        self._is_closing = False
        with self._guard_write():
            (self._directory / JOURNAL_DIRECTORY).mkdir(parents=True, exist_ok=True)
            # Fail at startup if the directory is not writable.
            Journal(self._directory / JOURNAL_DIRECTORY, self._codec.layout).close()
        self._merge_thread = Thread(target=self._run_merge_loop, name="archive", daemon=True)
        self._merge_thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, records: Sequence[Output], is_duplicate: bool = False) -> None:
        if not records:
            return
        with self._guard_write():
            self._journal = self._journal or Journal(self._directory / JOURNAL_DIRECTORY, self._codec.layout)
            self._journal.append(get_current_micros(), self._codec.pack_batches(records), is_duplicate)
            if self._journal.size_bytes >= MAX_JOURNAL_BYTES:
                self._close_journal()
                self._merge_requested.set()

    def sync(self) -> None:
        """Flush all appended records to durable storage."""
        with self._guard_write():
            if self._journal:
                self._journal.sync()

    def merge_journals(self) -> None:
        """Merge this worker's journals, and those left by dead workers, into the Parquet files."""
        with self._guard_write():
            self._close_journal()
        try:
            with FileLock(self._directory / JOURNAL_DIRECTORY / "merge.lock", timeout=_MERGE_LOCK_TIMEOUT_SECONDS):
                self._merge_closed_journals()
                self._upgrade_files()
        except OSError as error:
            raise ArchiveError(f"records stay in the journals of {self._directory} for now: {error}") from None

    def close(self) -> None:
        self._is_closing = True
        self._merge_requested.set()
        self._merge_thread.join()
        self.merge_journals()

    @contextmanager
    def _guard_write(self) -> Iterator[None]:
        """Hold the write lock. After one failure every later call raises, so that no state is saved past the gap."""
        with self._lock:
            if not self._failure:
                try:
                    yield
                except OSError as error:
                    self._failure = ArchiveError(f"cannot write the archive in {self._directory}: {error}")
            if self._failure:
                raise self._failure

    def _close_journal(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            journal.close()

    def _merge_closed_journals(self) -> None:
        closed_paths = list(filter(is_journal_closed, list_journals(self._directory / JOURNAL_DIRECTORY)))
        for paths in batched(closed_paths, _JOURNALS_PER_MERGE, strict=False):
            if records := pa.concat_tables(map(self._codec.read_journal_table, paths)):
                merge_records(self._directory, records, self._codec.key_columns)
            for path in paths:
                remove_journal(path)

    def _upgrade_files(self) -> None:
        schema, deadline = self._codec.build_schema(), time.monotonic() + _MAX_UPGRADE_SECONDS
        for path in chain.from_iterable(list_files_by_day(self._directory).values()):
            if path not in self._upgraded_paths and time.monotonic() < deadline:
                self._upgraded_paths.add(path)
                add_missing_columns(path, schema, self._codec.key_columns)

    def _run_merge_loop(self) -> None:
        while not self._is_closing:
            try:
                self.merge_journals()
            except ArchiveError as error:
                logger.error("%s", error)
            self._merge_requested.wait(MERGE_INTERVAL_SECONDS)
            self._merge_requested.clear()
