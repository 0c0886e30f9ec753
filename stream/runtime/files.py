"""File utilities: atomic and durable writes, the cache directory, and reloading of edited files."""

import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from ..errors import VolstreamError

# A file that is still being written can parse as a valid but truncated one.
DEBOUNCE_SECONDS = 1.0

logger = logging.getLogger("volstream")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block raises no exception."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}-{threading.get_ident()}.part")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows flushes only files that are open for writing
        os.fsync(file.fileno())


def sync_directory(path: Path) -> None:
    """Flush the entries of the directory `path` to disk. Windows cannot open a directory, and relies on its journal."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@cache
def get_cache_directory() -> Path:
    """Return `VOLSTREAM_CACHE` or the user's cache directory, or a temporary directory if that is not writable."""
    from platformdirs import user_cache_path

    directory = Path(os.environ.get("VOLSTREAM_CACHE") or user_cache_path("volstream"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="volstream-"))
    return directory


class WatchedFile[Contents]:
    """A file that is parsed with `read` again whenever it changes.

    The first read must succeed. A later failure keeps the last valid contents and is reported to `set_ready`.
    """

    def __init__(self, path: Path, read: Callable[[Path], Contents], set_ready: Callable[[str, bool], None]) -> None:
        self._path = path
        self._read = read
        self._set_ready = set_ready
        self._loaded_signature = self._last_signature = self._get_file_signature()
        self._last_change_time = 0.0
        self._contents = read(path)

    def get_contents(self) -> Contents:
        """Return the parsed contents: the same object until a change has been stable for `DEBOUNCE_SECONDS`."""
        signature, now = self._get_file_signature(), time.monotonic()
        if signature != self._last_signature:
            self._last_signature, self._last_change_time = signature, now
        elif signature != self._loaded_signature and now >= self._last_change_time + DEBOUNCE_SECONDS:
            self._loaded_signature = signature
            self._set_ready(self._path.name, self._reload_contents())
        return self._contents

    def _reload_contents(self) -> bool:
        """Read the file again, and return whether that succeeded."""
        try:
            self._contents = self._read(self._path)
        except VolstreamError as error:
            logger.error("%s; keeping the last valid version of %s", error, self._path)
            return False
        logger.info("reloaded %s", self._path)
        return True

    def _get_file_signature(self) -> tuple[int, ...]:
        with suppress(OSError):
            stat_result = self._path.stat()
            return stat_result.st_ino, stat_result.st_mtime_ns, stat_result.st_size
        return ()
