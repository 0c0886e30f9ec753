"""The kernel cache key changes with every module that an entry point can reach."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

from volstream import Engine
from volstream.stream.jit import source_hash
from volstream.stream.schema.forecast import MODELS

ENGINE_PATH = Path(sys.modules[Engine.__module__].__file__)


def is_hash_changed_by_edit(root, monkeypatch, source):
    """Return whether the hash of a module that contains `source` depends on models/nested/callee.py."""
    monkeypatch.setattr(source_hash, "PACKAGE_DIRECTORY", root)
    (root / "models/nested").mkdir(parents=True)
    for name in ("__init__", "models/__init__", "models/other", "models/nested/__init__"):
        (root / f"{name}.py").touch()
    (root / "models/indirect.py").write_text("from .nested.callee import VALUE\n")
    (root / "models/entry.py").write_text(source)
    hashes = set()
    for value in (1, 2):
        (root / "models/nested/callee.py").write_text(f"VALUE = {value}\n")
        source_hash.compute_source_hash.cache_clear()
        source_hash._scan_path.cache_clear()
        hashes.add(source_hash.compute_source_hash(root / "models/entry.py"))
    return len(hashes) == 2


@pytest.mark.parametrize(
    "source",
    [
        "from .nested.callee import VALUE",
        "from ..models.nested.callee import (\n    VALUE,\n)",
        "from .nested import callee",
        "from .indirect import VALUE",
        "from . import nested",
        "from .. import models",
        "from volstream.models.nested.callee import VALUE",
        "from volstream import models",
        "import volstream.models.nested.callee as callee",
        "import os as system, volstream.models.nested.callee",
        "def load():\n    from .nested.callee import VALUE",
        "callee = import_module('.nested.callee', __package__)",
    ],
)
def test_hash_changes_with_an_imported_module(tmp_path, monkeypatch, source):
    assert is_hash_changed_by_edit(tmp_path, monkeypatch, source)


@pytest.mark.parametrize("source", ["from .other import x", "import numpy", "from .missing import x"])
def test_hash_ignores_a_module_that_is_not_imported(tmp_path, monkeypatch, source):
    assert not is_hash_changed_by_edit(tmp_path, monkeypatch, source)


def test_engine_depends_on_every_base_model_but_not_on_the_whole_package():
    dependencies = source_hash.find_dependencies(ENGINE_PATH)
    assert set(MODELS) <= {path.stem for path in dependencies if path.parent.name == "forecasters"}
    assert source_hash.PACKAGE_DIRECTORY not in dependencies


def test_engine_dependencies_include_every_import_that_the_parser_finds():
    root = source_hash.PACKAGE_DIRECTORY
    names_by_path = {
        path: ".".join(["volstream", *path.relative_to(root).with_suffix("").parts])
        for path in source_hash.find_dependencies(ENGINE_PATH)
    }
    for path in filter(Path.is_file, names_by_path):
        package = names_by_path[path].rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = resolve_name("." * node.level + (node.module or ""), package)
                assert not name.startswith("volstream") or name in names_by_path.values(), path
