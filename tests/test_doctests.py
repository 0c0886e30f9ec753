"""Every `>>>` example in the package's docstrings runs and prints the documented output."""

import doctest
import inspect
from importlib import import_module

import pytest
from test_layers import ALLOWED, ROOT

SOURCE_PATHS = [ROOT / "__init__.py", *(path for layer in ALLOWED for path in (ROOT / layer).rglob("*.py"))]
MODULE_NAMES = sorted(
    ".".join(["volstream", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")
    for path in SOURCE_PATHS
    if any(line.lstrip().startswith(b">>> ") for line in path.read_bytes().splitlines())
)


def test_docstring_examples_are_found():
    assert MODULE_NAMES


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = import_module(module_name)
    # Counting the prompts catches examples that doctest does not collect, such as those of a nested function.
    prompt_count = sum(line.lstrip().startswith(">>> ") for line in inspect.getsource(module).splitlines())
    results = doctest.testmod(module, verbose=False)
    assert (results.failed, results.attempted) == (0, prompt_count)
