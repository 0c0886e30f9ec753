"""Imports an object from the user's own code by reference."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any

from ..errors import SettingsError


def import_object(reference: str) -> Any:
    """Import `package.module:name`, `package.module.name` or `file.py:name`, which executes that module or file."""
    if reference.endswith(".py"):
        raise SettingsError(f"name what to take from the file, as in {reference}:name")
    file, _, name = reference.rpartition(":")
    if file.endswith(".py"):
        return _load_from_file(Path(file), name)
    _add_to_sys_path(Path.cwd())
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot find {reference} ({error}); write package.module:name or file.py:name") from None


def _load_from_file(file: Path, name: str) -> Any:
    if not file.is_file():
        raise SettingsError(f"there is no file {file}")
    # The file may import sibling modules, as it could if it were run as a script.
    _add_to_sys_path(file.resolve().parent)
    try:
        module_globals = runpy.run_path(str(file))
    except Exception as error:
        raise SettingsError(f"{file} failed: {error!r}") from error
    if name not in module_globals:
        raise SettingsError(f"{file} does not define {name!r}")
    return module_globals[name]


def _add_to_sys_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
