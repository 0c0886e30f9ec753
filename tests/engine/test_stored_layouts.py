"""Every field that a release stored is restored, or its rename map says why it is not.

The files in `saved/` record what was released. When a test here fails, edit a rename map, never those files.
"""

import gzip
import json
import zlib
from pathlib import Path

import lz4.block
import msgspec
import numpy as np
import pytest

from volstream import Books, Engine, EngineSettings
from volstream.engine import serialization
from volstream.portfolio import serialization as book_serialization
from volstream.portfolio.constituent import Constituent
from volstream.portfolio.pnl import Holding
from volstream.portfolio.valuation import BookState
from volstream.stream.jit.layout import FieldLayout, encode_description, get_fields, get_record_size, get_revision
from volstream.stream.jit.renames import DROPPED_LABEL, RenameMap
from volstream.stream.schema import forecast_batch

SAMPLE_DIRECTORY = Path(__file__).with_name("saved")
RELEASES = ("0.1.0", "0.2.0")
POPULATED_RELEASES = RELEASES[1:]
BOOK_DTYPES = {
    "member": Constituent.dtype,
    "progress": book_serialization.FeedCursor.dtype,
    "report": book_serialization.MarketUpdate.dtype,
    "ledger": BookState.dtype,
    "holding": Holding.dtype,
}
CURRENT_LAYOUTS = {
    "symbol_state": serialization.STATE_LAYOUT,
    "forecast": forecast_batch.ROW_LAYOUT,
    **{name: book_serialization._LAYOUTS[id(dtype)] for name, dtype in BOOK_DTYPES.items()},
}
RENAME_MAPS = {
    "symbol_state": serialization.STATE_RENAMES,
    "forecast": forecast_batch.ROW_RENAMES,
    **{name: book_serialization._RENAMES[id(dtype)] for name, dtype in BOOK_DTYPES.items()},
}
# Vector width and libm differ between processors, and parts of the state are single precision.
RELATIVE_TOLERANCE = 1e-6
# Release 0.2.0 counted a bar at the size that a position took at its end, and reinvested a dividend in the shares.
CORRECTED_BOOK_FIELDS = {"2023-05-10": ["rv_today_total"], "2023-05-11": ["profit_today", "static_profit_today"]}


def load_listing(release):
    """Return {layout name: (revision, fields)}."""
    listing = json.loads((SAMPLE_DIRECTORY / "layouts" / f"{release}.json").read_text())
    return {
        name: (
            layout["revision"],
            {
                path: msgspec.convert([dtype, 0, axes, [], changes], FieldLayout)
                for path, (dtype, axes, changes) in layout["fields"].items()
            },
        )
        for name, layout in listing.items()
    }


LISTINGS = {release: load_listing(release) for release in RELEASES}
RELEASED_LAYOUTS = [(release, name) for release in RELEASES for name in LISTINGS[release]]


def read_gzip(name):
    return gzip.decompress((SAMPLE_DIRECTORY / name).read_bytes())


def load_sample(release):
    return msgspec.msgpack.decode(read_gzip(f"{release}.populated.gz"))


def translate_field(path, field, revisions):
    """Return the current (path, field), or None if the field is dropped."""
    fields = {path: field}
    for revision in revisions:
        fields = revision.translate_fields(fields)
    return next(iter(fields.items()), None)


def find_losses(stored_fields, current_fields, revisions):
    """Return (stored path, cause) for each part of `stored_fields` that a restore would silently lose."""
    losses = set()
    for path, field in stored_fields.items():
        if (translated := translate_field(path, field, revisions)) is None:
            continue
        current, axes = current_fields.get(translated[0]), translated[1].axes
        if current is None:
            losses.add((path, "no current field"))
            continue
        if current.schema_change_count != field.schema_change_count:
            losses.add((path, "schema version"))
        if not np.can_cast(field.type, current.type):
            losses.add((path, "narrower type"))
        if len(current.axes) != len(axes):
            losses.add((path, "shape"))
            continue
        for stored_axis, axis, current_axis in zip(field.axes, axes, current.axes, strict=True):
            if isinstance(axis, tuple) and isinstance(current_axis, tuple):
                labels = zip(stored_axis, axis, strict=True)
                known = (*current_axis, DROPPED_LABEL)
                losses |= {(path, f"label {stored}") for stored, label in labels if label not in known}
            elif get_length(axis) != get_length(current_axis):
                losses.add((path, "shape"))
    return losses


def get_length(axis):
    return axis if isinstance(axis, int) else len(axis)


def find_new_losses(release, name, current_fields):
    """Release 0.2.0 had no rename map, and deliberately reset some of the state of 0.1.0."""
    revision, fields = LISTINGS[release][name]
    accepted = find_losses(fields, LISTINGS["0.2.0"][name][1], []) if release == "0.1.0" else set()
    return find_losses(fields, current_fields, RENAME_MAPS[name].get_revisions_after(revision)) - accepted


@pytest.mark.parametrize(("release", "name"), RELEASED_LAYOUTS)
def test_every_released_field_has_a_current_counterpart(release, name):
    losses = find_new_losses(release, name, get_fields(CURRENT_LAYOUTS[name]))
    assert not losses, f"add these to {name}_renames.toml: {sorted(losses)}"
    revision, fields = LISTINGS[release][name]
    RENAME_MAPS[name].translate_description(encode_description(0, fields, revision))  # Raises on a collision.


@pytest.mark.parametrize("name", CURRENT_LAYOUTS)
def test_losing_any_one_field_or_label_is_detected(name):
    revision, fields = LISTINGS[RELEASES[-1]][name]
    revisions, current_fields = (RENAME_MAPS[name].get_revisions_after(revision), get_fields(CURRENT_LAYOUTS[name]))
    for path, field in fields.items():
        if (translated := translate_field(path, field, revisions)) is None:
            continue
        current_path, current = translated[0], current_fields[translated[0]]
        changes = [
            {"schema_change_count": current.schema_change_count + 1},
            {"axes": (*current.axes, 2)},
            {"type": "|b1"},
        ]
        for index, axis in enumerate(translated[1].axes):
            if isinstance(axis, int):
                altered_axes = [axis + 1]
            else:
                labels = set(axis) - {DROPPED_LABEL}
                altered_axes = [tuple("other" if item == label else item for item in axis) for label in labels]
            changes += [{"axes": (*current.axes[:index], item, *current.axes[index + 1 :])} for item in altered_axes]
        assert find_losses({path: field}, {}, revisions)
        for change in changes:
            altered = {current_path: msgspec.structs.replace(current, **change)}
            assert find_losses({path: field}, altered, revisions), (path, change)


def test_release_0_2_0_rejects_state_with_renamed_fields():
    """It ignores a description's revision, so only a higher format stops it from resetting those fields."""
    if serialization.STATE_RENAMES.revision:
        assert serialization.STATE_FORMAT > 2
    if any(RENAME_MAPS[name].revision for name in BOOK_DTYPES):
        assert book_serialization.STATE_FORMAT > 1


def unpack_symbol(data):
    """Return {(owner, layout name): (description, bytes)}, using only stored names."""
    envelope = msgspec.msgpack.decode(data)
    return {
        ("symbol", "symbol_state"): (envelope["layout"], lz4.block.decompress(envelope["array"])),
        ("symbol", "forecast"): (envelope["row_layout"], envelope["latest"]),
    }


BOOK_ARRAYS = {
    "member": {"state": "member", "progress": "progress", "queue": "report"},
    "book": {"state": "ledger", "holdings": "holding"},
}


def decode_book_state(data):
    envelope = msgspec.msgpack.decode(data)
    content = envelope["content"]
    return msgspec.msgpack.decode(lz4.block.decompress(content) if envelope["format"] > 1 else content)


def get_saved_name(content):
    return f"{content['type']}:{content.get('symbol') or content['name']}"


def unpack_books(states):
    return {
        (get_saved_name(content), name): content[key]
        for content in map(decode_book_state, states)
        for key, name in BOOK_ARRAYS[content["type"]].items()
    }


def restore_books(states):
    books = Books()
    for state in states:
        books.restore(state)
    return books


def read_values(description, data, field):
    size = get_record_size(description)
    shape = (len(data) // size, *map(get_length, field.axes))
    return np.ndarray(shape, field.type, data, field.offset, (size, *field.strides)) if data else np.zeros(shape)


def assert_values_survive(stored_arrays, restored_arrays, ignored=()):
    for (owner, name), (description, data) in stored_arrays.items():
        revisions = RENAME_MAPS[name].get_revisions_after(get_revision(description))
        current_fields = get_fields(restored_arrays[owner, name][0])
        for path, field in get_fields(description).items():
            if (name, path) in ignored or (translated := translate_field(path, field, revisions)) is None:
                continue
            current = current_fields[translated[0]]
            expected, actual = (
                read_values(description, data, field),
                read_values(*restored_arrays[owner, name], current),
            )
            for dimension, (axis, current_axis) in enumerate(zip(translated[1].axes, current.axes, strict=True), 1):
                if isinstance(axis, tuple) and isinstance(current_axis, tuple):
                    indices = [index for index, label in enumerate(axis) if label != DROPPED_LABEL]
                    expected = expected.take(indices, dimension)
                    actual = actual.take([current_axis.index(axis[index]) for index in indices], dimension)
            np.testing.assert_array_equal(actual, expected, f"{owner}: {name} {path}")


@pytest.mark.parametrize("release", POPULATED_RELEASES)
def test_the_listing_matches_the_descriptions_that_the_release_stored(release):
    sample = load_sample(release)
    arrays = unpack_symbol(sample["symbol_state"]) | unpack_books(sample["book_states"])
    for (_, name), (description, _) in arrays.items():
        fields = {
            path: msgspec.structs.replace(field, offset=0, strides=())
            for path, field in get_fields(description).items()
        }
        assert LISTINGS[release][name] == (get_revision(description), fields)


@pytest.mark.parametrize("release", POPULATED_RELEASES)
def test_every_value_of_a_symbol_survives_the_restore(release):
    samples = [
        (load_sample(release)["symbol_state"], EngineSettings()),
        (read_gzip(f"{release}.state.gz"), EngineSettings(announcements=False)),
    ]
    for state, settings in samples:
        engine = Engine(settings)
        assert_values_survive(unpack_symbol(state), unpack_symbol(engine.save(engine.restore(state))))


@pytest.mark.parametrize("release", POPULATED_RELEASES)
def test_every_value_of_a_book_survives_the_restore(release):
    for states in (load_sample(release)["book_states"], msgspec.msgpack.decode(read_gzip(f"{release}.books.gz"))):
        books, contents = restore_books(states), list(map(decode_book_state, states))
        saved_again = [books.save(get_saved_name(content)) for content in contents]
        # These two are indices into the process's own arrays, and a restore assigns them again.
        ignored = {("member", "row"), ("holding", "member")}
        assert_values_survive(unpack_books(states), unpack_books(saved_again), ignored)
        for content, restored in zip(contents, map(decode_book_state, saved_again), strict=True):
            for key in content.keys() & {"symbol", "calendar", "name"}:
                assert restored[key] == content[key]
            if terms := content.get("terms"):
                assert [key[0] for key in restored["keys"]] == content["symbols"]
                assert [change[:6] for change in restored["terms"]["pending"]] == terms["pending"]
                assert restored["terms"]["filed_limit"] == terms["filed_limit"]
                for symbol, changes in terms["filed"].items():
                    assert [change[:6] for change in restored["terms"]["filed"][symbol]] == changes
                for symbol, time in terms["dated"].items():
                    assert restored["terms"]["current"][symbol][0] == time


def assert_contains(actual, expected, path, tolerance=RELATIVE_TOLERANCE):
    """Dictionaries in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}.{key}", tolerance)
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance * 1e-6), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("release", POPULATED_RELEASES)
def test_the_populated_sample_continues_as_it_did_in_its_release(release):
    sample, engine = load_sample(release), Engine()
    engine.restore(sample["symbol_state"])
    records, books = engine.update_many(sample["events"]), restore_books(sample["book_states"])
    books.add_records(records)
    book_records = [record for batch in books.finish() for record in batch.records()]
    for key, actual in (("records", records), ("book_records", book_records)):
        assert len(actual) == sample[key][-1][0] + 1
        for index, expected in sample[key]:
            expected.pop("settings", None)  # A hash that includes MODEL_VERSION.
            # Since 0.3.0, losses to the close have their own tails.
            for name in [name for name in expected if "_to_close" in name and name != "variance_to_close"]:
                del expected[name]
            record = json.loads(msgspec.json.encode(actual[index]))
            for name in CORRECTED_BOOK_FIELDS.get(expected["time"][:10], ()) if key == "book_records" else ():
                assert record[name] == pytest.approx(expected.pop(name), rel=2e-3)
            assert_contains(record, expected, f"{key}[{index}]")


def create_legacy_layout(description):
    """Return `description` with every path and label changed, and the rename map that restores them."""
    fields, lines, labels = {}, set(), set()
    for path, field in get_fields(description).items():
        prefix = path.partition(".")[0]
        lines.add(f'renamed."old_{prefix}" = "{prefix}"')
        labels.update(label for axis in field.axes if isinstance(axis, tuple) for label in axis)
        axes = tuple(axis if isinstance(axis, int) else tuple(f"old_{item}" for item in axis) for axis in field.axes)
        fields[f"old_{path}"] = msgspec.structs.replace(field, axes=axes)
    lines |= {f'renamed_labels.""."old_{label}" = "{label}"' for label in labels}
    return encode_description(get_record_size(description), fields, 0), RenameMap("\n".join(lines))


def test_restoring_a_symbol_applies_the_rename_maps(monkeypatch):
    engine = Engine()
    expected = engine.save(engine.restore(load_sample(RELEASES[-1])["symbol_state"]))
    envelope = msgspec.msgpack.decode(expected)
    envelope["layout"], state_renames = create_legacy_layout(envelope["layout"])
    envelope["row_layout"], row_renames = create_legacy_layout(envelope["row_layout"])
    envelope["checksum"] = serialization._compute_checksum(serialization._Envelope(**envelope))
    monkeypatch.setattr(serialization, "STATE_RENAMES", state_renames)
    monkeypatch.setattr(forecast_batch, "ROW_RENAMES", row_renames)
    engine = Engine()
    actual = engine.save(engine.restore(msgspec.msgpack.encode(envelope)))
    assert_values_survive(unpack_symbol(expected), unpack_symbol(actual))


def test_restoring_a_book_applies_the_rename_maps(monkeypatch):
    states = load_sample(RELEASES[-1])["book_states"]
    books, names = restore_books(states), [get_saved_name(decode_book_state(state)) for state in states]
    expected, legacy_states = list(map(books.save, names)), []
    for state in expected:
        envelope, content = msgspec.msgpack.decode(state), decode_book_state(state)
        for key, name in BOOK_ARRAYS[content["type"]].items():
            content[key][0], renames = create_legacy_layout(content[key][0])
            monkeypatch.setitem(book_serialization._RENAMES, id(BOOK_DTYPES[name]), renames)
        data = lz4.block.compress(msgspec.msgpack.encode(content))
        legacy_states.append(msgspec.msgpack.encode(envelope | {"content": data, "checksum": zlib.crc32(data)}))
    assert_values_survive(unpack_books(expected), unpack_books(map(restore_books(legacy_states).save, names)))
