"""Every use of numba's undocumented API. pyproject.toml bounds numba's version because of this module."""

import gc
import itertools
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from numba.core import bytecode, codegen, compiler, config, event, types
from numba.core.compiler_lock import global_compiler_lock
from numba.cpython.unsafe import numbers


class _LinkOnlyLibrary(codegen.JITCodeLibrary):
    """A library that is only linked into its callers. By default numba optimises and assembles at every call level."""

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _NoinlineLibrary(_LinkOnlyLibrary):
    """A link-only library whose functions are never inlined."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "external" and not function.is_declaration:
                function.add_function_attribute("noinline")


class _EntryPointLibrary(codegen.JITCodeLibrary):
    """A library that gives linked kernels internal linkage, so LLVM may inline them and change their signatures."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"
        super()._optimize_final_module()


def _create_compiler_class(library_class: Any) -> type:
    """Return a numba compiler pipeline that emits code into an instance of `library_class`."""

    class Compiler(compiler.Compiler):
        def __init__(self, typing_context: Any, target_context: Any, _: Any, *args: Any) -> None:
            library = library_class(target_context.codegen(), "volstream")
            library.enable_object_caching()
            super().__init__(typing_context, target_context, library, *args)

    return Compiler


# Disable reference counting (and so allocation), and omit the wrappers that nothing calls.
ENTRY_POINT_OPTIONS: dict[str, Any] = {
    "no_cfunc_wrapper": True,
    "_nrt": False,
    "pipeline_class": _create_compiler_class(_EntryPointLibrary),
}
KERNEL_OPTIONS: dict[str, Any] = ENTRY_POINT_OPTIONS | {
    "no_cpython_wrapper": True,
    "pipeline_class": _create_compiler_class(_LinkOnlyLibrary),
}
NOINLINE_KERNEL_OPTIONS: dict[str, Any] = KERNEL_OPTIONS | {"pipeline_class": _create_compiler_class(_NoinlineLibrary)}

count_trailing_zeros: Any = numbers.trailing_zeros

_config: Any = config
_function_identity: Any = bytecode.FunctionIdentity


@contextmanager
def use_cache_directory(directory: str) -> Iterator[None]:
    """Make the functions that are decorated within this context cache their machine code in `directory`."""
    previous_directory, _config.CACHE_DIR = _config.CACHE_DIR, directory
    try:
        yield
    finally:
        _config.CACHE_DIR = previous_directory


def load_without_compiler(dispatcher: Any) -> None:
    """Make `dispatcher` load cached code without importing numba's compiler, which takes 0.2 s."""
    cache = dispatcher._cache

    def load_overload(signature: Any, context: Any) -> Any:
        with cache._guard_against_spurious_io_errors():
            return cache._load_overload(signature, context)

    cache.load_overload = load_overload


def disable_literal_specialization(dispatcher: Any) -> Any:
    """Stop numba from compiling `dispatcher` again for each constant argument, and return it."""
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: get_call_template(tuple(map(types.unliteral, args)), kws)
    return dispatcher


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """Raise the garbage collector's threshold: compilation creates millions of long-lived objects to rescan."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def compile_with_unique_names(dispatcher: Any, on_compile: Callable[[], None]) -> None:
    """Make `dispatcher` compile with globally unique symbol names, and call `on_compile` on a cache miss.

    numba numbers its symbols with a counter that starts at 1 in every process. Code that two processes cached for
    different record types could share a name, and a third process would then run the wrong code. The counter is
    therefore replaced by a randomly seeded one for the duration of each compilation.
    """

    class CompileListener(event.Listener):
        def on_start(self, event: Any) -> None:
            if event.data["dispatcher"] is dispatcher:
                on_compile()

        def on_end(self, event: Any) -> None:
            pass

    original_compile = dispatcher.compile

    def compile_with_random_ids(signature: Any) -> Any:
        with (
            global_compiler_lock,
            event.install_listener("numba:compile", CompileListener()),
            _reduce_garbage_collection(),
        ):
            counter, _function_identity._unique_ids = (
                _function_identity._unique_ids,
                itertools.count(secrets.randbits(48)),
            )
            try:
                return original_compile(signature)
            finally:
                _function_identity._unique_ids = counter

    dispatcher.compile = compile_with_random_ids
