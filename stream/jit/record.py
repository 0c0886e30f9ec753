"""State records: one class declaration gives both the NumPy dtype and the static type.

>>> class Quote(Record):
...     time: int
...     prices: np.ndarray = array(float, ("bid", "ask"))
>>> quotes = np.zeros(1, Quote.dtype)
>>> Quote(quotes[0]).time = 5
>>> quotes["time"].tolist(), quotes["prices"].shape
([5], (1, 2))

A kernel receives the NumPy record itself, whose fields numba exposes as attributes. Python code wraps the
NumPy record in the class to get the same attributes. Either way, a misspelt field fails the type check.
"""

from collections.abc import Iterator, Mapping
from enum import EnumType
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, overload

import numpy as np

REGISTER_BYTES = 32

Int8 = Annotated[int, np.int8]
Int16 = Annotated[int, np.int16]
Int32 = Annotated[int, np.int32]
Float32 = Annotated[float, np.float32]

# An axis of an array field: its length, or a label for each index.
Axis = int | tuple[str, ...]


class Array[T](Protocol):
    """The static type of a one-dimensional structured array whose elements are records of type `T`."""

    @overload
    def __getitem__(self, index: int, /) -> T: ...
    @overload
    def __getitem__(self, index: slice, /) -> Array[T]: ...
    def __iter__(self) -> Iterator[T]: ...
    def __len__(self) -> int: ...


class _Declaration(NamedTuple):
    """A field's element type, its array axes, and the parameters that it passes to a nested record."""

    element: Any
    axes: tuple[Any, ...] = ()
    parameters: Mapping[str, Any] = {}


@overload
def array[T: Record](element: type[T], axis: Axis | EnumType | str, /) -> Array[T]: ...
@overload
def array(element: type[float | int | np.generic] | str, *axes: Axis | EnumType | str) -> np.ndarray: ...
def array(element: Any, *axes: Any) -> Any:
    """Declare an array field.

    An axis is a length, an enum or a tuple of labels. A labelled axis is restored by label, so it may be
    extended or reordered. A string, as `element` or as an axis, names a parameter of `Record.build_dtype`.
    """
    return _Declaration(element, axes)


def bind[T: Record](record_type: type[T], /, **parameters: Any) -> T:
    """Declare a nested record field, with values for the parameters that its arrays name."""
    declaration: Any = _Declaration(record_type, (), parameters)
    return declaration


class Record:
    """Base class of state records. Annotated attributes are the fields, in order, after those of its base.

    Class keywords: `schema_version` is incremented when stored values of the record must be discarded, and
    `extra_fields` maps the names of generated fields to their types. Any other keyword fixes a parameter.
    """

    _declarations: ClassVar[dict[str, _Declaration]] = {}
    _parameters: ClassVar[dict[str, Any]] = {}
    _schema_version: ClassVar[int]

    class _DefaultDtype:
        """Descriptor that builds and caches each subclass's dtype on first access."""

        def __get__(self, _: object, owner: type[Record]) -> np.dtype:
            if "_dtype" not in vars(owner):
                owner._dtype = owner.build_dtype()
            return owner._dtype

    _dtype: ClassVar[np.dtype]
    dtype = _DefaultDtype()

    def __init_subclass__(
        cls, schema_version: int = 1, extra_fields: Mapping[str, Any] = {}, **parameters: Any
    ) -> None:
        cls._parameters = cls._parameters | parameters
        declared_fields = {name: vars(cls).get(name, hint) for name, hint in get_annotations(cls).items()}
        cls._schema_version, cls._declarations = schema_version, dict(cls._declarations)
        for name, value in (declared_fields | dict(extra_fields)).items():
            if not isinstance(value, _Declaration):
                value = _Declaration(getattr(value, "__metadata__", (value,))[0])
            cls._declarations[name] = value
            setattr(cls, name, _create_accessor(name, value))

    def __init__(self, record: np.void) -> None:
        """Wrap one element of a structured array, without copying it."""
        self._record = record

    @classmethod
    def allocate(cls, **parameters: Any) -> tuple[np.ndarray, Self]:
        """Return a zeroed array of one record, to pass to an entry point, and a typed view of that record."""
        records = np.zeros(1, cls.build_dtype(**parameters))
        return records, cls(records[0])

    @classmethod
    def build_dtype(cls, **parameters: Any) -> np.dtype:
        """Build the structured dtype. Nested records inherit `parameters`.

        Float arrays are aligned to `REGISTER_BYTES`, provided that the record itself is.
        """

        def resolve_parameter(value: Any) -> Any:
            return (parameters | cls._parameters)[value] if isinstance(value, str) else value

        formats, offsets, axes, size = [], [], {}, 0
        for name, field in cls._declarations.items():
            element = resolve_parameter(field.element)
            if _is_record_type(element):
                element = element.build_dtype(**parameters | cls._parameters | dict(field.parameters))
            axes[name] = tuple(_normalize_axis(resolve_parameter(axis)) for axis in field.axes)
            formats.append(np.dtype((element, tuple(map(get_axis_length, axes[name])))))
            offsets.append(size + -size % _get_alignment(formats[-1]))
            size = offsets[-1] + formats[-1].itemsize
        size += -size % max(map(_get_alignment, formats))
        layout: Any = {"names": list(axes), "formats": formats, "offsets": offsets, "itemsize": size}
        return np.dtype(layout, align=True, metadata={"axes": axes, "schema_version": cls._schema_version})


def get_axis_length(axis: Axis) -> int:
    return axis if isinstance(axis, int) else len(axis)


def _create_accessor(name: str, field: _Declaration) -> property:
    def get_field(self: Record) -> Any:
        value = self._record[name]
        if not _is_record_type(field.element):
            return value
        return [*map(field.element, value)] if field.axes else field.element(value)

    def set_field(self: Record, value: Any) -> None:
        self._record[name] = value

    return property(get_field, set_field)


def _is_record_type(element: Any) -> bool:
    return isinstance(element, type) and issubclass(element, Record)


def _normalize_axis(axis: Any) -> Axis:
    return tuple(name.lower() for name in axis.__members__) if isinstance(axis, EnumType) else axis


def _get_alignment(dtype: np.dtype) -> int:
    if dtype.base.names:
        return max(_get_alignment(dtype.base[name]) for name in dtype.base.names)
    is_vector = dtype.base == np.float64 and dtype.itemsize >= REGISTER_BYTES
    return REGISTER_BYTES if is_vector else dtype.alignment
