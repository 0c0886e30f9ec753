"""The state of `live`, in one SQLite file. Each save is a transaction, so a crash never leaves a partial bar."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...producers.live.progress import FeedProgress
from ...stream.errors import StateError
from ...stream.schema.book import Book, decode_book, encode_book
from ...stream.schema.forecast_batch import ROW_LAYOUT, decode_stored_rows, load_legacy_row_layout
from ...stream.schema.rows import concatenate_records
from ...stream.times import to_micros

_SCHEMA_VERSION = 3
MAX_SAVED_FORECASTS = 600
MAX_SAVED_BOOK_RECORDS = 100

# `layouts` describes the rows of `forecasts`, for each symbol. Format 1 had no such table.
_SCHEMA_SQL = f"""
CREATE TABLE IF NOT EXISTS symbols (symbol PRIMARY KEY, lineage, engine, tick, clock, snapshot, delay);
CREATE TABLE IF NOT EXISTS forecasts (symbol, time, row, PRIMARY KEY (symbol, time));
CREATE TABLE IF NOT EXISTS layouts (symbol PRIMARY KEY, layout);
CREATE TABLE IF NOT EXISTS book_states (name PRIMARY KEY, lineage, state);
CREATE TABLE IF NOT EXISTS books (book, time, lineage, record, PRIMARY KEY (book, time));
CREATE TABLE IF NOT EXISTS unsaved_recording (path PRIMARY KEY, size);
PRAGMA user_version = {_SCHEMA_VERSION};
"""


class SymbolCheckpoint(NamedTuple):
    """A symbol's saved state. `run_id` (the `lineage` column) changes when the symbol is started over."""

    run_id: str
    engine_state: bytes
    feed_progress: FeedProgress


class LiveStateStore:
    """Holds an exclusive lock on the database until `close` is called or the process exits."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "live.sqlite"
        with self._translate_errors():
            directory.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self.path, timeout=0)
            self._database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > _SCHEMA_VERSION:
                raise StateError(f"{self.path} has format {version}; upgrade volstream")
            self._database.executescript(_SCHEMA_SQL)

    def close(self) -> None:
        self._database.close()

    def load_symbol(self, symbol: str) -> SymbolCheckpoint | None:
        for _, run_id, engine_state, *progress_fields in self._fetch_rows(
            "SELECT * FROM symbols WHERE symbol = ?", symbol
        ):
            return SymbolCheckpoint(run_id, engine_state, FeedProgress(*progress_fields))
        return None

    def load_forecasts(self, symbol: str) -> np.ndarray:
        """Return the saved forecast rows of `symbol`, oldest first."""
        rows = self._fetch_rows("SELECT row FROM forecasts WHERE symbol = ? ORDER BY time", symbol)
        return decode_stored_rows(b"".join(row for (row,) in rows), self._load_row_layout(symbol))

    def save_symbol(self, symbol: str, checkpoint: SymbolCheckpoint, forecasts: np.ndarray) -> None:
        with self._translate_errors(), self._database as database:
            database.execute(
                "DELETE FROM forecasts WHERE symbol = ?1 AND ?2 != (SELECT lineage FROM symbols WHERE symbol = ?1)",
                [symbol, checkpoint.run_id],
            )
            database.execute(
                "REPLACE INTO symbols VALUES (?, ?, ?, ?, ?, ?, ?)",
                [symbol, checkpoint.run_id, checkpoint.engine_state, *checkpoint.feed_progress[:4]],
            )
            if self._load_row_layout(symbol) != ROW_LAYOUT:
                forecasts = concatenate_records([self.load_forecasts(symbol), forecasts])
                database.execute("REPLACE INTO layouts VALUES (?, ?)", [symbol, ROW_LAYOUT])
            rows = [(symbol, int(row["time"]), row.tobytes()) for row in forecasts[-MAX_SAVED_FORECASTS:]]
            database.executemany("REPLACE INTO forecasts VALUES (?, ?, ?)", rows)
            self._trim_to_latest("forecasts", "symbol", symbol, MAX_SAVED_FORECASTS)
            database.execute("DELETE FROM unsaved_recording")

    def load_portfolio_run_id(self) -> str | None:
        return self._fetch_rows("SELECT max(lineage) FROM book_states")[0][0]

    def load_book_states(self, run_id: str) -> dict[str, bytes]:
        return dict(self._fetch_rows("SELECT name, state FROM book_states WHERE lineage = ? ORDER BY name", run_id))

    def load_book_records(self, run_id: str) -> list[Book]:
        rows = self._fetch_rows("SELECT record FROM books WHERE lineage = ? ORDER BY book, time", run_id)
        return [decode_book(record) for (record,) in rows]

    def save_books(
        self, run_id: str, states: Mapping[str, bytes | None], records: Sequence[Book], removed: Sequence[str]
    ) -> None:
        """Save `states` and `records`. Delete states that are None, `removed` books, and rows of any other `run_id`."""
        with self._translate_errors(), self._database as database:
            rows = [(name, run_id, state) for name, state in states.items()]
            database.executemany("REPLACE INTO book_states VALUES (?, ?, ?)", rows)
            database.execute("DELETE FROM book_states WHERE lineage != ? OR state IS NULL", [run_id])
            database.execute("DELETE FROM books WHERE lineage != ?", [run_id])
            database.executemany("DELETE FROM books WHERE book = ?", [(name,) for name in removed])
            rows = [(record.book, to_micros(record.time), run_id, encode_book(record)) for record in records]
            database.executemany("REPLACE INTO books VALUES (?, ?, ?, ?)", rows)
            for book in {record.book for record in records}:
                self._trim_to_latest("books", "book", book, MAX_SAVED_BOOK_RECORDS)

    def begin_recording(self, tape: Path, size: int) -> None:
        """Mark the bytes of `tape` past `size` as uncommitted until the next `save_symbol`."""
        with self._translate_errors(), self._database as database:
            database.execute("REPLACE INTO unsaved_recording VALUES (?, ?)", [str(tape), size])

    def load_committed_tape_size(self, tape: Path) -> int | None:
        """Return the size in bytes to truncate `tape` to, or None if it has no uncommitted bytes."""
        return self._fetch_rows("SELECT max(size) FROM unsaved_recording WHERE path = ?", str(tape))[0][0]

    def _load_row_layout(self, symbol: str) -> bytes:
        rows = self._fetch_rows("SELECT layout FROM layouts WHERE symbol = ?", symbol)
        return rows[0][0] if rows else load_legacy_row_layout()

    def _trim_to_latest(self, table: str, key: str, name: str, count: int) -> None:
        self._database.execute(
            f"DELETE FROM {table} WHERE {key} = ?1 AND time <= "
            f"(SELECT time FROM {table} WHERE {key} = ?1 ORDER BY time DESC LIMIT 1 OFFSET ?2)",
            [name, count],
        )

    def _fetch_rows(self, query: str, *values: str) -> list[Any]:
        with self._translate_errors():
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise StateError(
                    f"another `volstream live` is using {self.path.parent}; "
                    "give one process all the symbols, or this one its own --state"
                ) from None
            raise StateError(f"cannot keep state in {self.path}: {error}; --state names another directory") from None
