"""Rename maps: they translate the field paths and axis labels of a stored layout to the current ones."""

import tomllib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import msgspec

from ..errors import StateError
from .layout import FieldLayout, encode_description, get_fields, get_record_size, get_revision

DROPPED_LABEL = "<dropped>"


class RenameRevision(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The changes from one set of names to the next. All entries apply at once, so names may be swapped.

    `renamed` maps an old path prefix to a new one. `renamed_labels` maps a new path prefix to old and new
    axis labels. `dropped` maps an old path prefix, or `prefix[label]`, to the reason for discarding it.
    """

    renamed: dict[str, str] = {}
    renamed_labels: dict[str, dict[str, str]] = {}
    dropped: dict[str, str] = {}

    def translate_path(self, path: str) -> str | None:
        """Return the new path, or None if the field is dropped."""
        for prefix in _iterate_prefixes(path):
            if prefix in self.dropped:
                return None
            if prefix in self.renamed:
                return self.renamed[prefix] + path.removeprefix(prefix)
        return path

    def translate_label(self, old_path: str, new_path: str, label: str) -> str:
        """Return the new axis label. A dropped label keeps its index, under a name that matches nothing."""
        if any(f"{prefix}[{label}]" in self.dropped for prefix in _iterate_prefixes(old_path)):
            return DROPPED_LABEL
        for prefix in _iterate_prefixes(new_path):
            if label in self.renamed_labels.get(prefix, ()):
                return self.renamed_labels[prefix][label]
        return label

    def translate_fields(self, fields: dict[str, FieldLayout]) -> dict[str, FieldLayout]:
        """Return `fields` with new names. Raise `ValueError` if two paths, or two labels of one axis, would collide."""
        translated = {}
        for old_path, field in fields.items():
            if (new_path := self.translate_path(old_path)) is None:
                continue
            if new_path in translated:
                raise ValueError(f"the rename map gives two stored fields the path {new_path!r}")
            axes = tuple(
                axis if isinstance(axis, int) else self._translate_axis(old_path, new_path, axis) for axis in field.axes
            )
            translated[new_path] = msgspec.structs.replace(field, axes=axes)
        return translated

    def _translate_axis(self, old_path: str, new_path: str, axis: tuple[str, ...]) -> tuple[str, ...]:
        labels = tuple(self.translate_label(old_path, new_path, label) for label in axis)
        if any(labels.count(label) > 1 for label in labels if label != DROPPED_LABEL):
            raise ValueError(f"the rename map gives an axis of {new_path!r} duplicate labels: {labels}")
        return labels


class RenameMap:
    """The numbered revisions of one stored layout's names.

    A description stores the `revision` of the map that it was written with (0 if the map was empty), and
    only later revisions are applied to it. An old name can therefore be reused for another field.
    """

    def __init__(self, text: str = "") -> None:
        """Parse the TOML `text`. Its top-level tables are revision 1, and `[revision.N.*]` are revision N."""
        tables = tomllib.loads(text)
        revisions = msgspec.convert(tables.pop("revision", {}), dict[int, RenameRevision], str_keys=True)
        if min(revisions, default=2) < 2:
            raise ValueError(f"[revision.N] of a rename map needs N >= 2, not {min(revisions)}")
        revisions[1] = msgspec.convert(tables, RenameRevision)
        self._revisions = {key: revisions[key] for key in sorted(revisions) if revisions[key] != RenameRevision()}
        self.revision = max(self._revisions, default=0)
        self.translate_description = lru_cache(maxsize=16)(self._translate_description)

    def get_revisions_after(self, revision: int) -> list[RenameRevision]:
        return [entries for number, entries in self._revisions.items() if number > revision]

    def _translate_description(self, description: bytes) -> bytes:
        """Return the stored description with current names. Offsets and types are unchanged."""
        stored_revision = get_revision(description)
        if stored_revision == self.revision:
            return description
        if stored_revision > self.revision:
            raise StateError(
                f"the stored field names have revision {stored_revision}, and this volstream reads up to "
                f"{self.revision}: upgrade volstream"
            )
        fields = get_fields(description)
        for revision in self.get_revisions_after(stored_revision):
            fields = revision.translate_fields(fields)
        return encode_description(get_record_size(description), fields, self.revision)


def load_rename_map(path: Path) -> RenameMap:
    """Load the rename map at `path`. A missing file gives an empty map."""
    return RenameMap(path.read_text(encoding="utf-8") if path.exists() else "")


def _iterate_prefixes(path: str) -> Iterator[str]:
    """Yield the prefixes of whole components, longest first, and finally the empty prefix."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""
