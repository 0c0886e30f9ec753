"""Decorators that compile and cache kernels with numba, and small kernels that every package uses."""

import hashlib
import logging
import os
from collections.abc import Callable
from math import isnan
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..runtime.files import get_cache_directory
from .numba_internals import (
    ENTRY_POINT_OPTIONS,
    KERNEL_OPTIONS,
    NOINLINE_KERNEL_OPTIONS,
    compile_with_unique_names,
    disable_literal_specialization,
    load_without_compiler,
    use_cache_directory,
)
from .record import Record
from .source_hash import compute_source_hash

# fastmath stays off, because it makes results depend on the batch size.
_ERROR_MODEL = "numpy"


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only other kernels call. LLVM inlines it if it is small or has one call site."""
    return _create_inner_kernel(function, KERNEL_OPTIONS)


def noinline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large kernel that runs only on some bars. Inlining it would slow down its caller's hot path."""
    return _create_inner_kernel(function, NOINLINE_KERNEL_OPTIONS)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that is always inlined, so that its loop bounds become compile-time constants."""
    return cast(Function, numba.njit(inline="always", error_model=_ERROR_MODEL, **ENTRY_POINT_OPTIONS)(function))


def entry_point[Function: Callable[..., Any]](function: Function, compile_message: str = "") -> Function:
    """Compile a function that Python calls, and cache it on disk. Log `compile_message` on a cache miss."""
    with use_cache_directory(_get_kernel_directory(Path(function.__code__.co_filename))):
        compiled = numba.njit(cache=True, nogil=True, error_model=_ERROR_MODEL, **ENTRY_POINT_OPTIONS)(function)
    load_without_compiler(compiled)
    compile_with_unique_names(
        compiled, lambda: logging.getLogger("volstream").warning(compile_message) if compile_message else None
    )
    return cast(Function, compiled)


def _get_kernel_directory(module_path: Path) -> str:
    """Return the cache directory for the entry points of the module at `module_path`."""
    key = os.environ.get("NUMBA_BOUNDSCHECK", "").encode() + compute_source_hash(module_path)
    return str(get_cache_directory() / f"kernels-{hashlib.sha256(key).hexdigest()[:16]}")


def _create_inner_kernel(function: Any, options: dict[str, Any]) -> Any:
    return disable_literal_specialization(numba.njit(error_model=_ERROR_MODEL, **options)(function))


def _copy_record(_: Any, target: Any, source: Any) -> Any:
    """Copy `source` to `target` with memcpy. For a record assignment, numba would emit code for each byte."""

    def generate_code(_: Any, builder: Any, __: Any, records: Any) -> None:
        cgutils.raw_memcpy(builder, records[0], records[1], cgutils.intp_t(target.size), 1)

    return (types.none(target, source), generate_code) if target == source else None


copy_record: Callable[[Record, Record], None] = cast(Any, intrinsic(_copy_record))


@kernel
def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@kernel
def replace_nan(value: float, fallback: float) -> float:
    return fallback if isnan(value) else value


@kernel
def update_ewma(mean: float, value: float, sample_count: float, window: float) -> float:
    """Return the exponentially weighted moving average `mean` updated with `value`, the sample number `sample_count`.

    The weight of `value` is 1 / min(`sample_count`, `window`), so the warm-up is a simple mean of the first samples.
    """
    # The reciprocal does not depend on `value`, so the division is off the critical path.
    return mean + (value - mean) * (1 / min(sample_count, window))
