"""Appends events to a tape: JSON Lines in the wire format."""

import logging
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from ...stream.errors import SettingsError, VolstreamError
from ...stream.schema.event_batch import EventBatch
from ...stream.schema.events import encode_events
from .progress import FeedProgress

log = logging.getLogger("volstream.live")

_SUFFIXES = (".jsonl", ".ndjson")
_LINE_PREFIX = b'{"type":'


class TapeRecorder:
    """Appends events to the JSON Lines file at `path`, holding an exclusive lock on it."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _SUFFIXES:
            raise SettingsError(f"--record writes JSON Lines, so name a file that ends in .jsonl, not {path}")
        self.path = path.resolve()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(self.path.with_name(f".{path.name}.lock"), timeout=0)
            self._lock.acquire()
            self._file = self.path.open("a+b")
        except Timeout:
            raise SettingsError(f"another process is recording to {path}") from None
        except OSError as error:
            raise SettingsError(f"cannot record to {path}: {error.strerror}") from None
        try:
            self._repair_last_line()
        except SettingsError:
            self.close()
            raise

    @property
    def size_bytes(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def validate_start(self, progress_by_symbol: Mapping[str, FeedProgress], start_over: bool) -> None:
        """Check that the tape starts with the models' first event, which a replay needs to reproduce the forecasts."""
        if start_over and self.size_bytes:
            raise SettingsError(f"{self.path} holds an earlier run; with --start-over, record to a new file")
        if not self.size_bytes and any(progress.tick_time for progress in progress_by_symbol.values()):
            log.warning(
                "%s will lack the bars of earlier runs, and so replay to other forecasts; "
                "--start-over records from the beginning",
                self.path,
            )

    def append_batch(self, batch: EventBatch) -> None:
        """Append the events of `batch`, and sync them to disk before returning."""
        try:
            self._file.write(b"".join(encode_events(event) + b"\n" for event in batch.to_events()))
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise VolstreamError(f"cannot record to {self.path}: {error.strerror}") from None

    def truncate(self, size_bytes: int) -> None:
        self._file.truncate(min(size_bytes, self.size_bytes))

    def close(self) -> None:
        self._file.close()
        self._lock.release()

    def _repair_last_line(self) -> None:
        """Terminate or truncate a last line left partial by a crash, so that the next line is not appended to it."""
        if not self.size_bytes:
            return
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not _LINE_PREFIX.startswith(content[: len(_LINE_PREFIX)]):
                raise SettingsError(f"{self.path} is not a recorded tape; name a new file for --record")
            complete_lines_size, is_last_line_complete = content.rfind(b"\n") + 1, content[-1:] == b"}"
        if is_last_line_complete:
            self._file.write(b"\n")
        else:
            self.truncate(complete_lines_size)
