"""Serializable descriptions of record layouts, so that stored records can be read by field name after a change."""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from .record import Axis, get_axis_length


class FieldLayout(msgspec.Struct, array_like=True, frozen=True):
    """The memory layout of one scalar or array field. `axes` and `strides` include those of enclosing arrays.

    `schema_change_count` is the total number of `schema_version` increments of the record types on the field's path.
    """

    type: str
    offset: int
    axes: tuple[Axis, ...]
    strides: tuple[int, ...]
    schema_change_count: int


class _Description(msgspec.Struct, frozen=True, omit_defaults=True):
    """A decoded description: the record size in bytes, the fields by path, and the rename map's revision."""

    size: int
    fields: dict[str, FieldLayout]
    revision: int = 0


def describe_dtype(dtype: np.dtype, revision: int = 0) -> bytes:
    """Return the description to store beside records of `dtype`. `revision` is that of its rename map."""
    return encode_description(dtype.itemsize, dict(_iterate_fields(dtype, "", FieldLayout("", 0, (), (), 0))), revision)


def encode_description(record_size: int, fields: dict[str, FieldLayout], revision: int) -> bytes:
    return _compress_description(_Description(record_size, fields, revision))


def get_fields(description: bytes) -> dict[str, FieldLayout]:
    """Return the description's fields by path."""
    return dict(_decode_description(description).fields)


def get_revision(description: bytes) -> int:
    """Return the revision of the rename map that the description's names conform to."""
    return _decode_description(description).revision


@lru_cache(maxsize=16)
def load_legacy_description(path: Path) -> bytes:
    """Load from the JSON file at `path` the description of a format that was stored without one."""
    return _compress_description(msgspec.json.decode(path.read_bytes(), type=_Description))


def _compress_description(layout: _Description) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(layout), 9)


def get_axis_labels(description: bytes, path: str) -> tuple[str, ...]:
    """Return the labels of the last axis of the field at `path`, or an empty tuple if it has none."""
    axis = _decode_description(description).fields[path].axes[-1]
    return axis if isinstance(axis, tuple) else ()


@lru_cache(maxsize=16)
def get_scalar_fields(description: bytes) -> dict[str, tuple[str, int]]:
    """Return the type and offset of each scalar field, and of each element `path[label]` of a labelled vector."""
    scalars = {}
    for path, field in _decode_description(description).fields.items():
        if not field.axes:
            scalars[path] = field.type, field.offset
        elif len(field.axes) == 1:
            for index, label in enumerate(get_axis_labels(description, path)):
                scalars[f"{path}[{label}]"] = field.type, field.offset + index * field.strides[0]
    return scalars


def get_record_size(description: bytes) -> int:
    """Return the size of one record in bytes."""
    return _decode_description(description).size


def copy_fields_by_name(
    data: bytes | memoryview, stored_description: bytes, records: np.ndarray, current_description: bytes
) -> None:
    """Copy from `data` to `records` the fields that both descriptions have. Other fields are left unchanged."""
    stored, current, target = (
        _decode_description(stored_description),
        _decode_description(current_description),
        records.view(np.uint8),
    )
    for source_field, target_field, source_index, target_index in _match_fields(
        stored_description, current_description
    ):
        _view_field(target, current.size, target_field)[target_index] = _view_field(data, stored.size, source_field)[
            source_index
        ]


@lru_cache(maxsize=16)
def _decode_description(description: bytes) -> _Description:
    return msgspec.msgpack.decode(zlib.decompress(description), type=_Description)


@lru_cache(maxsize=16)
def _match_fields(stored: bytes, current: bytes) -> list[tuple[FieldLayout, FieldLayout, Any, Any]]:
    """Return (source field, target field, source index, target index) for each field that can be restored."""
    matches, stored_fields = [], _decode_description(stored).fields
    for path, field in _decode_description(current).fields.items():
        source = stored_fields.get(path)
        if source and source.schema_change_count == field.schema_change_count and len(source.axes) == len(field.axes):
            index_pairs = list(map(_match_axis_indices, source.axes, field.axes, strict=True))
            source_index, target_index = (np.ix_(*(pair[side] for pair in index_pairs)) for side in (0, 1))
            has_same_axes = source.axes == field.axes
            matches.append(
                (source, field, *((..., ...) if has_same_axes else ((..., *source_index), (..., *target_index))))
            )
    return matches


def _match_axis_indices(stored_axis: Axis, current_axis: Axis) -> tuple[Sequence[int], Sequence[int]]:
    """Return the corresponding indices of two axes. Unlabelled axes correspond only if their lengths are equal."""
    if isinstance(stored_axis, int) or isinstance(current_axis, int):
        indices = range(
            get_axis_length(stored_axis) if get_axis_length(stored_axis) == get_axis_length(current_axis) else 0
        )
        return indices, indices
    labels = [label for label in current_axis if label in stored_axis]
    return [stored_axis.index(label) for label in labels], [current_axis.index(label) for label in labels]


def _view_field(data: Any, record_size: int, field: FieldLayout) -> np.ndarray:
    """Return a view of `field` across all the records in `data`."""
    shape = (len(data) // record_size, *map(get_axis_length, field.axes))
    return np.ndarray(shape, field.type, data, field.offset, (record_size, *field.strides))


def _iterate_fields(dtype: np.dtype, path: str, parent: FieldLayout) -> Iterator[tuple[str, FieldLayout]]:
    """Yield the path and layout of each leaf field of `dtype`, which is nested in `parent`."""
    metadata: Any = dtype.metadata or {}
    for name, (field_dtype, offset, *_) in (dtype.fields or {}).items():
        field = FieldLayout(
            field_dtype.base.str,
            parent.offset + offset,
            parent.axes + metadata.get("axes", {}).get(name, field_dtype.shape),
            parent.strides + np.empty(field_dtype.shape, field_dtype.base).strides,
            parent.schema_change_count + metadata.get("schema_version", 1) - 1,
        )
        if field_dtype.base.names:
            yield from _iterate_fields(field_dtype.base, f"{path}{name}.", field)
        else:
            yield path + name, field
