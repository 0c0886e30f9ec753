"""Tests how versions of the books file are published to the positions topic and read back."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from volstream.consumers.jobs.file_log import MAX_ROWS_PER_PART, FilePublisher, LoggedFile, decode_file_part
from volstream.stream.errors import EventError
from volstream.stream.schema.book import Position


def create_publisher(positions):
    file = SimpleNamespace(positions=positions)
    file.get_contents = lambda: file.positions
    return FilePublisher(file), file


def build_parts(publisher, logged, owns=lambda _: True, restored_books=()):
    return [decode_file_part(value) for _, value in publisher.build_records(logged, restored_books, owns)]


def test_large_book_is_applied_whole_and_once():
    time = datetime(2024, 1, 2, tzinfo=UTC)
    positions = [Position("x", f"S{index}", 1.0, time=time) for index in range(2 * MAX_ROWS_PER_PART + 1)]
    logged = LoggedFile()
    first, second, third = build_parts(create_publisher(positions)[0], logged)
    results = list(map(logged.add_part, [first, second, first, second, third, first, second, third]))
    assert results == [None] * 4 + [positions] + [None] * 3
    assert logged.incomplete == {}
    assert build_parts(create_publisher(positions)[0], logged) == []


def test_edit_publishes_only_changed_and_removed_books():
    publisher, file = create_publisher([Position(name, "A", 1.0) for name in "xyz"])
    logged = LoggedFile()
    for part in build_parts(publisher, logged):
        assert part.is_baseline
        logged.add_part(part)
    file.positions = [Position("x", "A", 1.0), Position("y", "A", 2.0)]
    parts = build_parts(publisher, logged)
    assert {part.book: part.positions for part in parts} == {"y": file.positions[1:], "z": []}
    assert not any(part.is_baseline for part in parts)


def test_process_with_outdated_file_does_not_undo_edit_after_takeover():
    old_positions, logged = [Position("x", "A", 1.0)], LoggedFile()
    (owner, owner_file), (successor, _) = create_publisher(old_positions), create_publisher(old_positions)
    logged.add_part(*build_parts(owner, logged))
    assert build_parts(successor, logged, owns=lambda _: False) == []
    owner_file.positions = [Position("x", "A", 2.0)]
    assert logged.add_part(*build_parts(owner, logged)) == owner_file.positions
    assert build_parts(successor, logged) == []


def test_restored_book_that_left_the_file_is_removed_in_any_shard():
    publisher, _ = create_publisher([Position("x", "A", 1.0)])
    build_parts(publisher, LoggedFile(), owns="x".__eq__, restored_books=["x"])
    [part] = build_parts(publisher, LoggedFile(), owns="y".__eq__, restored_books=["y"])
    assert (part.book, part.positions) == ("y", [])


def test_truncated_part_is_invalid():
    [(_, value)] = create_publisher([Position("x", "A", 1.0)])[0].build_records(LoggedFile(), (), bool)
    with pytest.raises(EventError, match="not a part of a books file"):
        decode_file_part(value[:-5])
