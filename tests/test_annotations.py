"""Annotations are evaluated lazily in the class namespace, where an attribute can shadow a type."""

import ast
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCE_DIRECTORIES = (
    "benchmarks",
    "cli",
    "consumers",
    "engine",
    "deploy",
    "models",
    "monitor",
    "pipelines",
    "portfolio",
    "producers",
    "research",
    "stream",
)


def walk_class_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the descendants of `node`, without entering functions or nested classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield from walk_class_scope(child)


def find_shadowed_names(class_node: ast.ClassDef) -> set[str]:
    """Return the field and method names that the class's own annotations refer to."""
    attribute_names: set[str] = set()
    annotations: list[ast.expr | None] = []
    for node in walk_class_scope(class_node):
        match node:
            case ast.Name(ctx=ast.Store()):
                attribute_names.add(node.id)
            case ast.AnnAssign():
                annotations.append(node.annotation)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                attribute_names.add(node.name)
                annotations.append(node.returns)
                annotations += [arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg)]
    return attribute_names & {
        node.id
        for annotation in filter(None, annotations)
        for node in ast.walk(annotation)
        if isinstance(node, ast.Name)
    }


@pytest.mark.parametrize(
    ("class_body", "expected"),
    [
        ("date: date", {"date"}),
        ("start: time | None; time: int = 0", {"time"}),
        ("def list(self) -> list[str]: ...", {"list"}),
        ("def date(self, *, start: date): ...", {"date"}),
        ("date: datetime.date", set()),
        ("def parse(self, text: str): str = text", set()),
    ],
)
def test_shadowed_names_are_detected(class_body, expected):
    (class_node,) = ast.parse(f"class Example:\n    {class_body}").body
    assert find_shadowed_names(class_node) == expected


def test_no_class_attribute_shadows_a_name_in_an_annotation():
    paths = [path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")]
    assert paths
    violations = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.name}.{name}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
        for name in find_shadowed_names(node)
    ]
    assert violations == []
