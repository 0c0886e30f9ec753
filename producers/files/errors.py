"""The error type of the file readers, and conversion of low-level errors to it."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager

import pyarrow as pa
from python_calamine import CalamineError

from ...stream.errors import EventError, VolstreamError

_DECODING_ERRORS = (EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, csv.Error)


class TapeError(VolstreamError, ValueError):
    """A file is unreadable, invalid or ambiguous."""


@contextmanager
def prefix_errors(source_name: object) -> Iterator[None]:
    """Re-raise any read or validation error as a `TapeError` whose message starts with `source_name`."""
    try:
        yield
    except (TapeError, EventError) as error:
        raise TapeError(f"{source_name}: {error}") from None
    except (OSError, pa.ArrowException, CalamineError, *_DECODING_ERRORS) as error:
        raise TapeError(f"{source_name}: cannot be read: {error}") from None
