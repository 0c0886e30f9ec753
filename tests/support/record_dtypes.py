"""Builds record dtypes in one expression, for tests that need many variants of a layout."""

from volstream.stream.jit.record import Record, array


def build_dtype(schema_version=1, /, **fields):
    """Each field is a type, or a tuple of a type and its axes."""
    declarations = {name: array(*field) if isinstance(field, tuple) else field for name, field in fields.items()}
    return type("TestRecord", (Record,), {}, schema_version=schema_version, extra_fields=declarations).dtype
