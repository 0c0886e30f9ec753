"""Reads the latest records, histories and worker heartbeats of either forecasts or books from Redis."""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any, cast

import msgspec

from ...stream.errors import SettingsError
from ...stream.schema.book import Book
from ...stream.schema.forecast import Forecast
from ..sinks.redis.connection import RedisConnection
from ..sinks.redis.schema import HISTORY_FIELD, Heartbeat, KeySchema
from .errors import HistoryGapError, RecordFormatError

type UnreadableHandler = Callable[[str, str], object] | None
"""Called with a record's name and error message instead of raising `RecordFormatError`. The record is skipped."""

_MAX_KEYS_PER_COMMAND = 2000
_BLOCK_MILLISECONDS = 1000


class RedisRecordReader[RecordT: (Forecast, Book)]:
    """Reads and decodes the records stored under one `key_schema`."""

    def __init__(
        self,
        connection: RedisConnection,
        key_schema: KeySchema,
        decode: Callable[[bytes], RecordT],
        schema_version: int,
    ) -> None:
        self._connection, self._key_schema, self._schema_version = connection, key_schema, schema_version
        self._decode: Callable[[bytes], RecordT] = decode

    def list_names(self) -> list[str]:
        with self._connection.borrow_client() as redis:
            names = cast(list[bytes], redis.zrange(self._key_schema.changes, 0, -1))
        return sorted(self._filter_existing([name.decode() for name in names]))

    def read_latest(self, names: list[str], on_unreadable: UnreadableHandler = None) -> dict[str, RecordT]:
        values = self._read_values(self._key_schema.latest, names)
        # MGET returns nil both for a missing key and for a key of another type. A key that exists now may also have
        # been written since the MGET, so it is read again.
        existing_names = self._filter_existing([name for name in names if name not in values])
        values |= dict.fromkeys(existing_names, b"") | self._read_values(self._key_schema.latest, existing_names)
        records = {}
        for name, value in values.items():
            try:
                records[name] = self._decode_record(name, value)
            except RecordFormatError as error:
                if on_unreadable is None:
                    raise
                on_unreadable(name, str(error))
        return records

    def read_changes(self, cursor: int, on_unreadable: UnreadableHandler) -> tuple[list[RecordT], int]:
        """Return the latest records that changed after `cursor`, and the next cursor."""
        with self._connection.borrow_client() as redis:
            scored_names = redis.zrangebyscore(self._key_schema.changes, f"({cursor}", "+inf", withscores=True)
        scores = {name.decode(): int(score) for name, score in cast(list[tuple[bytes, float]], scored_names)}
        return list(self.read_latest(list(scores), on_unreadable).values()), max(scores.values(), default=cursor)

    def read_history(self, name: str, count: int | None) -> list[RecordT]:
        if count is not None and count < 1:
            raise SettingsError(f"count must be at least 1, not {count}")
        with self._connection.borrow_client() as redis:
            entries = cast(list[Any], redis.xrevrange(self._key_schema.history + name, count=count))
        return [self._decode_record(name, fields[HISTORY_FIELD]) for _, fields in reversed(entries)]

    def read_histories_since(self, start_times_ms: dict[str, int]) -> list[RecordT]:
        """Return each name's history from its start time (Unix milliseconds, inclusive)."""
        with self._connection.borrow_client() as redis:
            pipeline = redis.pipeline(transaction=False)
            for name, start_time_ms in start_times_ms.items():
                pipeline.xrange(self._key_schema.history + name, min=start_time_ms)
            streams = zip(start_times_ms, pipeline.execute(), strict=True)
        return [self._decode_record(name, fields[HISTORY_FIELD]) for name, entries in streams for _, fields in entries]

    def follow_histories(self, after_times_ms: dict[str, int]) -> Iterator[RecordT]:
        """Yield each name's records after its time in `after_times_ms`, blocking for new ones.

        Raises `HistoryGapError` if a history no longer holds an entry at or before the last one seen.
        """
        names_by_key = {(self._key_schema.history + name).encode(): name for name in after_times_ms}
        last_ids: dict[Any, Any] = {key: after_times_ms[name] for key, name in names_by_key.items()}
        while last_ids:
            with self._connection.borrow_client() as redis:
                streams = cast(list[Any], redis.xread(last_ids, count=500, block=_BLOCK_MILLISECONDS))
                pipeline = redis.pipeline(transaction=False)
                for key, _ in streams:
                    pipeline.xrevrange(key, max=last_ids[key], count=1)
                preceding_entries = pipeline.execute()
            for (key, entries), preceding_entry in zip(streams, preceding_entries, strict=True):
                if last_ids[key] and not preceding_entry:
                    oldest = self._decode_record(names_by_key[key], entries[0][1][HISTORY_FIELD])
                    raise HistoryGapError(
                        f"the history of {names_by_key[key]} now starts at {oldest.time:%Y-%m-%d %H:%M} UTC, "
                        "after the last record seen; read `history`, follow from its end, and raise --history"
                    )
                for last_ids[key], fields in entries:
                    yield self._decode_record(names_by_key[key], fields[HISTORY_FIELD])

    def read_auxiliary_values(self, symbols: list[str]) -> dict[str, bytes]:
        return self._read_values(self._key_schema.auxiliary, symbols)

    def read_heartbeats(self) -> Iterator[Heartbeat]:
        with self._connection.borrow_client() as redis:
            names = sorted(name.decode() for name in cast(set[bytes], redis.smembers(self._key_schema.workers)))
        for heartbeat in self._read_values(self._key_schema.heartbeat, names).values():
            try:
                yield msgspec.json.decode(heartbeat, type=Heartbeat)
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                continue

    def _filter_existing(self, names: list[str]) -> list[str]:
        """Return the `names` whose latest-record key exists, by bisection. Usually all or none do: one EXISTS call."""
        if not names:
            return []
        if len(names) <= _MAX_KEYS_PER_COMMAND:
            with self._connection.borrow_client() as redis:
                existing_count = redis.exists(*(self._key_schema.latest + name for name in names))
            if existing_count in (0, len(names)):
                return names if existing_count else []
        return self._filter_existing(names[: len(names) // 2]) + self._filter_existing(names[len(names) // 2 :])

    def _read_values(self, prefix: str, names: list[str]) -> dict[str, bytes]:
        keys = [prefix + name for name in names]
        with self._connection.borrow_client() as redis:
            values = [
                value
                for key_batch in batched(keys, _MAX_KEYS_PER_COMMAND, strict=False)
                for value in cast(list[bytes | None], redis.mget(key_batch))
            ]
        return {name: value for name, value in zip(names, values, strict=True) if value}

    def _decode_record(self, name: str, value: bytes) -> RecordT:
        try:
            record = self._decode(value)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = error if value else "its key holds no text"
            raise RecordFormatError(
                f"the record of {name} in Redis is not in format {self._schema_version}: {cause}"
            ) from None
        if record.schema > self._schema_version:
            raise RecordFormatError(f"the record of {name} has format {record.schema}; upgrade volstream")
        return record
