"""Versions of the books file as records of the positions topic, so that edits and events have one order."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import batched, chain

import msgspec

from ...stream.errors import EventError
from ...stream.schema.book import Position
from ...stream.schema.events import DECODE_ERRORS
from ..books_file import WatchedBooksFile

MAX_ROWS_PER_PART = 500
_FILE_PART_PREFIX = b'{"type":"books_file"'


class FilePart(msgspec.Struct, tag_field="type", tag="books_file", frozen=True):
    """Part `index` of the `count` that hold all rows of `book`. A book that has left the file has no rows.

    `digest` identifies the rows. A baseline is the first file of a log, and ranks below the events logged before it.
    """

    book: str
    digest: str
    index: int
    count: int
    is_baseline: bool
    positions: list[Position]


def compute_digest(positions: list[Position]) -> str:
    return hashlib.blake2b(msgspec.json.encode(positions), digest_size=16).hexdigest()


_EMPTY_DIGEST = compute_digest([])


def decode_file_part(payload: bytes | None) -> FilePart | None:
    """Return the part in `payload`, or None for any other record. Raise `EventError` if the part is invalid."""
    if not (payload and payload.startswith(_FILE_PART_PREFIX)):
        return None
    try:
        part = msgspec.json.decode(payload, type=FilePart)
    except DECODE_ERRORS as error:
        raise EventError("invalid", f"not a part of a books file: {error}") from None
    if not 0 <= part.index < part.count or any(position.book != part.book for position in part.positions):
        raise EventError("invalid", f"part {part.index} of {part.count} does not belong to the book {part.book}")
    return part


class LoggedFile(msgspec.Struct, tag="logged_file"):
    """What one reader of the positions topic has seen of the books file. It is saved with the books.

    `digests` holds each book's last complete version. `rejected` holds those that the books could not apply.
    """

    digests: dict[str, str] = {}
    incomplete: dict[str, dict[int, FilePart]] = {}
    rejected: dict[str, list[Position]] = {}

    def add_part(self, part: FilePart) -> list[Position] | None:
        """Return the book's rows if `part` completes a new version of them."""
        if part.digest == self.digests.get(part.book):
            return None
        parts = {
            index: other for index, other in self.incomplete.pop(part.book, {}).items() if other.digest == part.digest
        }
        parts[part.index] = part
        if len(parts) < part.count:
            self.incomplete[part.book] = parts
            return None
        self.digests[part.book] = part.digest
        return list(chain.from_iterable(parts[index].positions for index in sorted(parts)))


class FilePublisher:
    """Compares one process's books file with the log.

    Once the log has agreed with a book's rows, they are not published again until the file changes. A process whose
    copy of the file is outdated therefore does not undo an edit when it takes over a partition.
    """

    def __init__(self, file: WatchedBooksFile) -> None:
        self._file = file
        self._initial_positions = file.get_contents()
        self._positions: list[Position] | None = None
        self._rows_by_book: dict[str, list[Position]] = {}
        self._unlogged_digests: dict[str, str] = {}

    def build_records(
        self, logged: LoggedFile, restored_books: Iterable[str], owns: Callable[[str], bool]
    ) -> list[tuple[bytes, bytes]]:
        """Return the keys and values that bring the log up to date for the books that `owns` accepts.

        `logged` must reflect all records returned earlier. `restored_books` are the books that a restored state took
        from a file, which release 0.2.0 did without the log.
        """
        if (positions := self._file.get_contents()) is not self._positions:
            self._positions, self._rows_by_book = positions, defaultdict(list)
            for position in positions:
                self._rows_by_book[position.book].append(position)
            self._unlogged_digests = dict.fromkeys(logged.digests, _EMPTY_DIGEST) | {
                name: compute_digest(rows) for name, rows in self._rows_by_book.items()
            }
        self._unlogged_digests |= {
            name: _EMPTY_DIGEST for name in restored_books if not (name in logged.digests or name in self._rows_by_book)
        }
        self._unlogged_digests = {
            name: digest for name, digest in self._unlogged_digests.items() if digest != logged.digests.get(name)
        }
        if not (names := list(filter(owns, self._unlogged_digests))):
            return []
        is_baseline = positions is self._initial_positions and not any(map(owns, logged.digests))
        return [
            (name.encode(), msgspec.json.encode(part)) for name in names for part in self._split_rows(name, is_baseline)
        ]

    def _split_rows(self, name: str, is_baseline: bool) -> list[FilePart]:
        chunks = list(batched(self._rows_by_book[name], MAX_ROWS_PER_PART, strict=False)) or [()]
        return [
            FilePart(name, self._unlogged_digests[name], index, len(chunks), is_baseline, list(chunk))
            for index, chunk in enumerate(chunks)
        ]
