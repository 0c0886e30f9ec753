"""The key of the kernel cache: a hash of a module's source and of every project module that it imports.

numba invalidates its cache only when the file of the entry point changes, so it would run stale machine code
after an edit to a kernel or constant in another file. Imports are found with a regular expression, because
parsing every module would slow start-up. A false match only causes an unnecessary recompilation.
"""

# This runs at every start-up, where pathlib takes twice as long as os.path.
# ruff: noqa: PTH112, PTH113, PTH118, PTH120

import hashlib
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

PACKAGE_NAME = __name__.partition(".")[0]
PACKAGE_DIRECTORY = Path(__file__).parents[__name__.count(".") - 1]

_IMPORT_STATEMENT = re.compile(rb"\n[ \t]*(?:from +([\w.]+) +import\b|import +([\w., ]+))")
_DYNAMIC_IMPORT = re.compile(rb"import_module\(")


@cache
def compute_source_hash(module_path: Path) -> bytes:
    """Return the SHA-256 digest of the module at `module_path` and of its transitive dependencies."""
    digests = (_scan_path(path)[0] for path in sorted(find_dependencies(module_path), key=str))
    return hashlib.sha256(b"".join(digests)).digest()


def find_dependencies(module_path: Path) -> set[Path]:
    """Return `module_path` and the modules and package directories that it imports, directly or not."""
    visited, pending = set(), {module_path}
    while pending:
        visited |= pending
        pending = {dependency for path in pending for dependency in _scan_path(path)[1]} - visited
    return visited


@cache
def _scan_path(path: Path) -> tuple[bytes, list[Path]]:
    """Return the digest and the direct dependencies of a module or package directory.

    A package depends on its modules and subpackages. A module with a dynamic import depends on its package.
    """
    if path.is_dir():
        return b"", [*path.glob("*.py"), *(init_path.parent for init_path in path.glob("*/__init__.py"))]
    source = path.read_bytes()
    directory = os.path.dirname(path)
    dependencies = [
        dependency_path
        for name in _find_imported_names(source)
        if (dependency_path := _resolve_import(name, directory))
    ]
    if _DYNAMIC_IMPORT.search(source):
        dependencies.append(path.parent)
    return hashlib.sha256(source).digest(), dependencies


def _find_imported_names(source: bytes) -> Iterator[str]:
    """Yield the module name of each import in `source`, with the leading dots of a relative import."""
    for from_name, import_list in _IMPORT_STATEMENT.findall(b"\n" + source):
        for clause in (from_name or import_list).decode().split(","):
            yield clause.strip().partition(" ")[0]


def _resolve_import(name: str, directory: str) -> Path | None:
    """Return the path of the module `name` as imported from `directory`, or None if it is external."""
    parts = name.lstrip(".").split(".")
    if level := len(name) - len(name.lstrip(".")):
        return _find_module(os.path.normpath(os.path.join(directory, *[".."] * (level - 1), *parts)))
    return _find_module(os.path.join(PACKAGE_DIRECTORY, *parts[1:])) if parts[0] == PACKAGE_NAME else None


@cache
def _find_module(stem: str) -> Path | None:
    # A directory without __init__.py, such as one left with only bytecode, does not shadow a module.
    if os.path.isfile(f"{stem}.py") and not os.path.isfile(f"{stem}/__init__.py"):
        return Path(f"{stem}.py")
    return Path(stem) if os.path.isdir(stem) else None
