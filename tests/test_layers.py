"""Each top-level package imports only the packages that the architecture allows."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CORE = {"stream", "models", "engine", "portfolio", "producers", "consumers"}
ALLOWED = {
    "stream": set(),
    "models": {"stream"},
    "engine": {"stream", "models"},
    "portfolio": {"stream", "models"},
    "producers": {"stream"},
    "consumers": {"stream", "models", "engine", "portfolio"},
    "pipelines": CORE,
    "research": CORE | {"pipelines"},
    "monitor": {"stream", "consumers"},
    "cli": CORE | {"pipelines", "research", "monitor"},
}


def find_imported_layers(path):
    package = ".".join(["volstream", *path.parent.relative_to(ROOT).parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name = f"{resolve_name(base, package)}.{alias.name}" if base else alias.name
                if name.startswith("volstream."):
                    yield name.split(".")[1]


@pytest.mark.parametrize("layer", ALLOWED)
def test_imports_follow_the_layers(layer):
    imports = {
        (path.name, imported_layer)
        for path in (ROOT / layer).rglob("*.py")
        for imported_layer in find_imported_layers(path)
    }
    assert imports
    assert {
        (name, imported_layer) for name, imported_layer in imports if imported_layer not in ALLOWED[layer] | {layer}
    } == set()


def parse_modules():
    paths = [path for layer in ALLOWED for path in (ROOT / layer).rglob("*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text()) for path in paths}


def test_public_class_names_are_unique():
    names = Counter(
        node.name for tree in parse_modules().values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_modules_have_no_import_cycles():
    """Includes imports inside functions."""
    imports = {
        name: {
            resolve_name("." * node.level + (node.module or node.names[0].name), f"volstream.{name}".rpartition(".")[0])
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
        }
        for name, tree in parse_modules().items()
    }
    graph = {f"volstream.{name}".removesuffix(".__init__"): imported for name, imported in imports.items()}
    assert len(list(TopologicalSorter(graph).static_order())) > len(graph)
