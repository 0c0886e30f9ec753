"""Compilation and caching of entry points."""

from numba.core import bytecode, config

from volstream.stream.jit.compiled import entry_point, kernel


@kernel
def double_number(number):
    return 2 * number


def sum_doubles():
    return double_number(1) + double_number(2)


def test_entry_point_compiles_once_and_restores_numba_globals(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("volstream.stream.jit.compiled.get_cache_directory", lambda: tmp_path)
    original_globals = config.CACHE_DIR, bytecode.FunctionIdentity._unique_ids
    compiled = entry_point(sum_doubles, "Compiling")
    assert compiled() == entry_point(sum_doubles, "Compiling")() == 6
    assert caplog.text.count("Compiling") == 1 and list(tmp_path.rglob("*.nbc"))
    assert len(double_number.signatures) == 1
    assert original_globals == (config.CACHE_DIR, bytecode.FunctionIdentity._unique_ids)
    assert double_number.overloads[double_number.signatures[0]].fndesc.uid > 2**24
