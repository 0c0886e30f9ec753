"""Rename maps translate stored descriptions."""

from pathlib import Path

import msgspec
import pytest
from support.record_dtypes import build_dtype

from volstream.stream.errors import StateError
from volstream.stream.jit.layout import describe_dtype, get_fields, get_revision
from volstream.stream.jit.renames import DROPPED_LABEL, RenameMap, load_rename_map

MODEL = build_dtype(count=int, weights=(float, ("a", "b")))
STATE = build_dtype(model=MODEL, model_two=MODEL, position=float)


def translate_fields(text, dtype=STATE, revision=0):
    return get_fields(RenameMap(text).translate_description(describe_dtype(dtype, revision)))


def test_the_longest_prefix_of_whole_components_wins():
    fields = translate_fields('[renamed]\nmodel = "x.y"\n"model.count" = "total"')
    assert list(fields) == ["total", "x.y.weights", "model_two.count", "model_two.weights", "position"]
    assert list(fields.values()) == list(get_fields(describe_dtype(STATE)).values())


def test_entries_apply_once_so_names_can_be_swapped():
    fields = translate_fields('[renamed]\nmodel = "model_two"\nmodel_two = "model"')
    assert fields["model_two.count"] == get_fields(describe_dtype(STATE))["model.count"]


def test_a_description_receives_only_later_revisions():
    text = '[renamed]\nposition = "level"\n[revision.2.renamed]\nlevel = "total"\nposition = "quantity"'
    dtype = build_dtype(position=float)
    paths = [list(translate_fields(text, dtype, revision)) for revision in range(3)]
    assert paths == [["total"], ["quantity"], ["position"]]
    assert get_revision(RenameMap(text).translate_description(describe_dtype(dtype))) == 2


def test_labels_are_selected_by_the_new_path():
    fields = translate_fields('[renamed]\nmodel = "x"\n[renamed_labels.x]\na = "b"\nb = "c"')
    assert (fields["x.weights"].axes, fields["model_two.weights"].axes) == ((("b", "c"),), (("a", "b"),))


def test_dropped_names_cannot_match_a_new_field_of_the_same_name():
    fields = translate_fields('[dropped]\nposition = "unused"\nmodel_two = "unused"\n"model[a]" = "unused"')
    assert list(fields) == ["model.count", "model.weights"]
    assert fields["model.weights"].axes == ((DROPPED_LABEL, "b"),)


def test_newer_revision_is_rejected():
    with pytest.raises(StateError, match="upgrade volstream"):
        translate_fields("", revision=1)


@pytest.mark.parametrize(
    "text",
    [
        '[renamed]\nmodel = "model_two"',
        '[renamed_labels.model]\na = "b"',
        '[rename]\nmodel = "x"',
        '[renamed]\nmodel.count = "unquoted"',
        '[revision.1.renamed]\nmodel = "x"',
    ],
)
def test_collisions_and_malformed_maps_are_rejected(text):
    with pytest.raises((ValueError, msgspec.ValidationError)):
        translate_fields(text)


def test_empty_and_absent_maps_have_revision_zero(tmp_path):
    assert RenameMap("[renamed]\n[dropped]").revision == load_rename_map(tmp_path / "a.toml").revision == 0


def test_each_rename_map_is_named_by_a_module_in_its_directory():
    """A missing map loads as empty, so one that is separated from its module would be silently ignored."""
    map_paths = list(Path(__file__).parents[3].glob("[!.]*/**/*_renames.toml"))
    assert map_paths
    for map_path in map_paths:
        assert any(f'"{map_path.name}"' in path.read_text() for path in map_path.parent.glob("*.py")), map_path
