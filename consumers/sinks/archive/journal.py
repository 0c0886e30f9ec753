"""The archive's write-ahead journal, which makes records durable cheaply until they are merged into Parquet.

A journal is a format line followed by frames, each a length, a CRC32C checksum and a MessagePack body. The first frame
is the header, and each later frame holds the records of one publish time.
"""

import logging
import os
import re
import struct
import time
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
from crc32c import crc32c
from filelock import FileLock, Timeout

from ....stream.errors import VolstreamError
from ....stream.runtime.files import sync_directory
from ....stream.schema.forecast_batch import load_legacy_row_layout

JOURNAL_DIRECTORY = ".journals"
FIRST_VERSION = "0.1.0"
"""The version assumed for journals and Parquet files that record none."""

_FORMAT_LINE = b"volstream journal 2\n"
_FIRST_FORMAT_LINE = re.compile(rb"volstream journal 1, rows [0-9a-f]{8}\n")
# Release 0.1.0 opens every `*.journal`, and would stop merging at one that it cannot read.
_SUFFIX = ".journal2"
_FRAME_HEADER = struct.Struct("<QI")

logger = logging.getLogger("volstream.archive")


class ArchiveError(VolstreamError):
    """The archive cannot be written or read."""


class JournalHeader(NamedTuple):
    """The version of the release that wrote a journal, and its record layout."""

    version: str
    layout: bytes


class JournalEntry(NamedTuple):
    """Packed records and their publish time in Unix microseconds.

    `is_duplicate` is set if an earlier owner of the partition already published them.
    """

    publish_time: int
    records: msgspec.Raw
    is_duplicate: bool = False


class Journal:
    """A new journal file in `directory`, locked while open so that other processes do not merge it."""

    def __init__(self, directory: Path, layout: bytes) -> None:
        path = directory / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}{_SUFFIX}"
        self._lock = _create_lock(path)
        self._lock.acquire()
        self._file = path.open("xb")
        self.size_bytes = self._file.write(_FORMAT_LINE)
        self._write_frame(JournalHeader(version("volstream"), layout))
        self._synced_bytes = 0
        sync_directory(directory)

    def append(self, publish_time: int, records: object, is_duplicate: bool = False) -> None:
        self._write_frame((publish_time, records, is_duplicate))

    def sync(self) -> None:
        if self._synced_bytes < self.size_bytes:
            os.fsync(self._file.fileno())
            self._synced_bytes = self.size_bytes

    def close(self) -> None:
        try:
            with self._file:
                self.sync()
        finally:
            self._lock.release()

    def _write_frame(self, contents: object) -> None:
        body = msgspec.msgpack.encode(contents)
        self.size_bytes += self._file.write(_FRAME_HEADER.pack(len(body), crc32c(body))) + self._file.write(body)
        self._file.flush()


def list_journals(directory: Path) -> list[Path]:
    """Return the journals in `directory`, oldest first."""
    return sorted([*directory.glob("*.journal"), *directory.glob(f"*{_SUFFIX}")])


def is_journal_closed(path: Path) -> bool:
    """Return whether the journal's writer has closed it or died."""
    try:
        with _create_lock(path).acquire(blocking=False):
            return True
    except Timeout:
        return False


def remove_journal(path: Path) -> None:
    path.unlink(missing_ok=True)
    Path(_create_lock(path).lock_file).unlink(missing_ok=True)


def read_journal(path: Path) -> tuple[JournalHeader, list[JournalEntry]]:
    """Read all complete frames. A frame truncated by a crash was never synced, so its records will be reproduced."""
    contents = memoryview(path.read_bytes())
    header = JournalHeader(FIRST_VERSION, load_legacy_row_layout())
    if legacy_match := _FIRST_FORMAT_LINE.match(contents):
        frames = _iterate_frames(path, contents[legacy_match.end() :])
    elif _FORMAT_LINE.startswith(contents[: len(_FORMAT_LINE)]):
        frames = _iterate_frames(path, contents[len(_FORMAT_LINE) :])
        try:
            if header_frame := next(frames, None):
                header = msgspec.msgpack.decode(header_frame, type=JournalHeader)
        except msgspec.DecodeError:
            raise ArchiveError(f"the header of {path} is damaged; move the file away") from None
    else:
        raise ArchiveError(f"{path} has another format; run the volstream release that wrote it to merge it")
    return header, list(map(msgspec.msgpack.Decoder(JournalEntry).decode, frames))


def _iterate_frames(path: Path, remaining: memoryview) -> Iterator[memoryview]:
    while len(remaining) >= _FRAME_HEADER.size:
        length, checksum = _FRAME_HEADER.unpack_from(remaining)
        body, remaining = remaining[_FRAME_HEADER.size :][:length], remaining[_FRAME_HEADER.size + length :]
        if not length or len(body) < length:
            return
        if crc32c(body) == checksum:
            yield body
        else:
            logger.error("%s has a damaged frame of %d bytes, which is skipped", path, length)


def _create_lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), thread_local=False)
