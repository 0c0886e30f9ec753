"""Resolution of paths, directories and glob patterns to tape files."""

import glob
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ...stream.errors import EventError
from ...stream.schema.events import decode_events
from .errors import TapeError
from .formats.table import PARQUET_SUFFIXES, TableSource
from .formats.text import DECOMPRESSORS, TEXT_SUFFIXES, read_text_blocks
from .formats.workbooks import WORKBOOK_SUFFIXES

_TAPE_SUFFIXES = (*TEXT_SUFFIXES, *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *DECOMPRESSORS)


def resolve_sources(sources: TableSource | Iterable[TableSource]) -> list[TableSource]:
    """Expand `sources` to distinct files and DataFrames, preserving their order."""
    requested_sources = [sources] if isinstance(sources, str | PathLike | pd.DataFrame | pd.Series) else list(sources)
    if not requested_sources:
        raise TapeError("no tape was given")
    unique_sources: dict[object, Any] = {}
    for source in requested_sources:
        if isinstance(source, pd.DataFrame | pd.Series):
            unique_sources[id(source)] = source
        else:
            unique_sources |= {path.resolve(): path for path in find_files(source)}
    return list(unique_sources.values())


def find_files(source: str | PathLike[str]) -> list[Path]:
    """Return the file `source`, the tapes under a directory, or the matches of a glob pattern, sorted by path."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if _is_tape(file.relative_to(path)) and file.is_file()]
        if not files:
            raise TapeError(f"the directory {source} holds no CSV, Parquet, JSON Lines or xlsx file")
        return files
    if path.exists():
        raise TapeError(f"{source} is not a regular file or directory; save its output to a file first")
    matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not (files := [file for match in matches if match.exists() for file in find_files(match)]):
        raise TapeError(f"there is no file {source}")
    return files


def _is_tape(path: Path) -> bool:
    is_hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    is_documentation = path.stem.lower() in ("readme", "license")
    return not is_hidden and not is_documentation and path.suffix.lower() in _TAPE_SUFFIXES


def get_file_stem(source: TableSource) -> str:
    """Return the file name without its format and compression suffixes, or an empty string for a DataFrame."""
    if not isinstance(source, Path):
        return ""
    return Path(source.stem).stem if source.suffix.lower() in DECOMPRESSORS else source.stem


def is_recording(source: TableSource) -> bool:
    """Return whether the first line of `source` decodes as wire events."""
    if not isinstance(source, Path) or source.suffix.lower() in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES):
        return False
    lines = (line for block in read_text_blocks(source) for line in block.text.lstrip().split("\n", 1))
    try:
        return bool(decode_events(next(lines, "").encode()))
    except EventError:
        return False
