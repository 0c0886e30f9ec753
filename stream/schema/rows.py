"""Operations on structured arrays that copy raw bytes, because NumPy would copy one field at a time."""

from collections.abc import Sequence

import numpy as np


def to_byte_array(rows: np.ndarray) -> np.ndarray:
    """Return the bytes of `rows`: a view if they are contiguous, and otherwise a copy."""
    return np.ascontiguousarray(rows).view(np.uint8)


def to_word_matrix(rows: np.ndarray) -> np.ndarray:
    """Return the records as a matrix of 64-bit words, one row per record."""
    return to_byte_array(rows).view(np.int64).reshape(-1, rows.itemsize // 8)


def get_word_offsets(dtype: np.dtype) -> dict[str, int]:
    """Return the column at which each field of `dtype` starts in the result of `to_word_matrix`."""
    return {name: field[1] // 8 for name, field in (dtype.fields or {}).items()}


def concatenate_records(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `parts`. If only one is non-empty, it is returned without a copy."""
    non_empty_parts = [part for part in parts if len(part)] or parts[:1]
    if len(non_empty_parts) == 1:
        return non_empty_parts[0]
    return np.frombuffer(np.concatenate([to_byte_array(part) for part in non_empty_parts]), parts[0].dtype)


def take_records(rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `rows[indices]`, where `indices` is an integer array or a boolean mask."""
    return np.frombuffer(to_byte_array(rows).reshape(-1, rows.itemsize)[indices], rows.dtype)


def ensure_capacity(array: np.ndarray, capacity: int) -> np.ndarray:
    """Return `array` if it has at least `capacity` elements, or else a zero-padded copy at least twice as long."""
    if capacity <= len(array):
        return array
    return concatenate_records([array, np.zeros(max(capacity, 2 * len(array)) - len(array), array.dtype)])
