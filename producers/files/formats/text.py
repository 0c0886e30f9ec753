"""Reading of plain or compressed text files in blocks of complete lines."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import IO, Any, NamedTuple

from ..errors import TapeError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_BLOCK_CHARACTERS = 1 << 21
_MAX_LINE_LENGTH = 1 << 22
# Price data compresses about 10:1, or 50:1 if prices barely move.
_MAX_COMPRESSION_RATIO, _DECOMPRESSION_ALLOWANCE_BYTES = 200, 32 << 20
_MIN_MEAN_LINE_LENGTH = 8
_EMPTY_LINES = re.compile(r"\n[\s,;|]*\n")


class TextBlock(NamedTuple):
    """Complete lines, and the fraction of the file read so far."""

    text: str
    fraction_read: float


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if name.lower().endswith(TEXT_SUFFIXES) and not name.startswith("__")]
    # Some vendors include a text note with the CSV.
    names = [name for name in names if name.lower().endswith(".csv")] or names
    if len(names) != 1:
        raise TapeError(f"the archive holds {len(names)} tapes; extract it and pass the directory")
    return archive.open(names[0])


DECOMPRESSORS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_zip,
}


def validate_compression_ratio(decompressed_size: int, compressed_size: int) -> None:
    """Raise `TapeError` if the sizes, in bytes, indicate a decompression bomb."""
    if decompressed_size > _DECOMPRESSION_ALLOWANCE_BYTES + _MAX_COMPRESSION_RATIO * compressed_size:
        raise TapeError(
            f"it decompresses to over {_MAX_COMPRESSION_RATIO} times its size, which is implausible for prices; "
            "if the file is valid, decompress it first"
        )


def read_text_blocks(path: Path) -> Iterator[TextBlock]:
    """Yield the text of `path` in blocks, decompressing by suffix and detecting the Unicode encoding."""
    file_size, character_count = path.stat().st_size, 0
    with path.open("rb") as file:
        open_compressed = DECOMPRESSORS.get(path.suffix.lower())
        stream: Any = io.BufferedReader(open_compressed(file)) if open_compressed else file
        with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace") as reader:
            while text := reader.read(_BLOCK_CHARACTERS):
                line_remainder = reader.readline(_MAX_LINE_LENGTH)
                if len(line_remainder) == _MAX_LINE_LENGTH:
                    raise TapeError(f"a line is longer than {_MAX_LINE_LENGTH:,} characters")
                text += line_remainder
                validate_compression_ratio(character_count := character_count + len(text), file_size)
                # Drop runs of empty lines, since each would cost as much to parse as a row.
                if text.count("\n") > _BLOCK_CHARACTERS / _MIN_MEAN_LINE_LENGTH:
                    text = _EMPTY_LINES.sub("\n", text)
                yield TextBlock(text, file.tell() / file_size)
