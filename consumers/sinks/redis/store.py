"""Writes records, state and heartbeats to Redis. Published records never move backwards in time.

Lua hashes every byte passed to it, which costs more than storing it. So only each batch's last record goes
through `write.lua`. Earlier ones are appended directly, in one transaction between two calls of the script.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Self

import msgspec
from hiredis import pack_command

from ....stream.errors import SettingsError
from ....stream.namespace import DEFAULT_NAMESPACE, DEFAULT_REDIS_URL
from ....stream.schema.book import Book
from ....stream.schema.forecast_batch import ForecastBatch
from ....stream.schema.outlook import Outlook
from .connection import RedisConnection
from .encoding import (
    MAX_RECORDS_PER_WRITE,
    EncodedBatch,
    encode_book_batches,
    encode_forecast_batches,
    encode_optional_outlook,
)
from .schema import HEARTBEAT_TTL_SECONDS, HISTORY_FIELD, Heartbeat, KeySchema, NamespaceKeys

# Sent in full with EVAL. With EVALSHA, a server that lost the script would run the transaction without fencing.
_SCRIPT = Path(__file__).with_name("write.lua").read_bytes()
_MULTI, _EXEC = pack_command(("MULTI",)), pack_command(("EXEC",))
_XADD_TEMPLATE = b"*5\r\n$4\r\nXADD\r\n$%d\r\n%b\r\n$15\r\n%%015d\r\n$%d\r\n%b\r\n$%%d\r\n"


class WriteStatus(IntEnum):
    """The return value of `write.lua`. `AUXILIARY_SKIPPED` means a retried write, or that Redis has a later record."""

    FENCED = 0
    DONE = 1
    AUXILIARY_SKIPPED = 2


@dataclass(slots=True)
class RedisWrite:
    """An atomic write. A `run_id` that differs from the stored one restarts a name's history.

    After `batches` are written, each of `key_values` is set, or deleted if its value is empty. Then `fields` are set in
    the partition's hash, and `deleted_fields` are removed from it.
    """

    partition: int = 0
    fencing_token: str = ""
    sequence_number: int = 0
    fields: dict[str, bytes | str] = field(default_factory=dict)
    deleted_fields: list[str] = field(default_factory=list)
    key_values: dict[str, bytes] = field(default_factory=dict)
    batches: Sequence[EncodedBatch] = ()
    run_id: str = ""

    @property
    def record_count(self) -> int:
        return sum(len(batch.times_ms) for batch in self.batches)


def pack_write(write: RedisWrite, key_schema: KeySchema, history_length: int | None) -> tuple[bytes, int]:
    """Return the packed commands of `write`, and the number of replies that they produce."""
    finish_command = _pack_finish_call(write, key_schema, history_length)
    if not (multi_record_batches := [batch for batch in write.batches if len(batch.times_ms) > 1]):
        return finish_command, 1
    append_commands = chain.from_iterable(
        _pack_appends(key_schema.history + batch.name, batch) for batch in multi_record_batches
    )
    leading_commands, trailing_commands = (
        (_MULTI, _pack_script_call("admit", write, multi_record_batches, key_schema)),
        (finish_command, _EXEC),
    )
    reply_count = len(leading_commands) + write.record_count - len(write.batches) + len(trailing_commands)
    return b"".join((*leading_commands, *append_commands, *trailing_commands)), reply_count


def parse_write_status(reply: Any) -> WriteStatus:
    """Return the status from the `reply` to a write's last command, or raise the script's error.

    Errors of direct appends are ignored: one fails only if it is a duplicate, or if the script fails too.
    """
    if not isinstance(reply, list):
        return WriteStatus(reply)
    admit_reply, *_, finish_reply = reply
    for script_reply in (admit_reply, finish_reply):
        if isinstance(script_reply, Exception):
            raise script_reply
    return WriteStatus(finish_reply)


def _pack_finish_call(write: RedisWrite, key_schema: KeySchema, history_length: int | None) -> bytes:
    batches, values = write.batches, {}
    for batch in batches:
        values[key_schema.latest + batch.name] = batch.records[-1]
        if batch.auxiliary_value is not None:
            values[key_schema.auxiliary + batch.name] = batch.auxiliary_value
    stage_parameters = (
        [str(batch.times_ms[-1]) for batch in batches],  # as strings, since Lua rounds large numbers
        [len(batch.times_ms) > 1 for batch in batches],
        [batch.auxiliary_value is not None for batch in batches],
        str(history_length or 0),
        write.deleted_fields,
    )
    keys, fields = [*values, *write.key_values], chain.from_iterable(write.fields.items())
    arguments = *values.values(), *write.key_values.values(), *fields
    return _pack_script_call("finish", write, batches, key_schema, stage_parameters, keys, arguments)


def _pack_script_call(
    stage: str,
    write: RedisWrite,
    batches: Sequence[EncodedBatch],
    key_schema: KeySchema,
    stage_parameters: Sequence[Any] = (),
    keys: Sequence[str] = (),
    arguments: Sequence[Any] = (),
) -> bytes:
    names, generations = [batch.name for batch in batches], [str(batch.generation) for batch in batches]
    history_keys = [key_schema.history + name for name in names]
    # These cannot collide with a history, since no name contains a control character.
    temporary_keys = [f"{key_schema.history}{batch.name}\n" for batch in batches if len(batch.times_ms) > 1]
    keys = (
        f"{key_schema.partition}{write.partition}",
        key_schema.high_water_marks,
        key_schema.changes,
        *history_keys,
        *temporary_keys,
        *keys,
    )
    packed = msgspec.msgpack.encode(
        (stage, write.fencing_token, write.sequence_number, write.run_id, names, generations, *stage_parameters)
    )
    command: Any = "EVAL", _SCRIPT, len(keys), *keys, packed, *arguments
    return pack_command(command)


def _pack_appends(history_key: str, batch: EncodedBatch) -> Iterator[bytes | memoryview]:
    """Pack `XADD history_key time json record` for all records but the last, twice as fast as `pack_command`."""
    key, records = history_key.encode(), batch.records[:-1]
    prefix_template = _XADD_TEMPLATE % (len(key), key.replace(b"%", b"%%"), len(HISTORY_FIELD), HISTORY_FIELD)
    prefixes = map(prefix_template.__mod__, zip(batch.times_ms, map(len, records), strict=False))
    return chain.from_iterable(zip(prefixes, records, repeat(b"\r\n")))


DEFAULT_HISTORY_LENGTH = 100


def parse_history_length(text: str) -> int | None:
    """Parse the value of `--history`. Return None for "all"."""
    if text.strip().lower() == "all":
        return None
    if not text.strip().isdecimal() or not 0 < int(text) < 2**63:
        raise SettingsError(f"--history takes a number from 1 up, or 'all', not {text!r}")
    return int(text)


class RedisStore:
    """Stores the latest record of each symbol or book, and its last `history_length` records (all if None)."""

    def __init__(
        self,
        url: str = DEFAULT_REDIS_URL,
        namespace: str = DEFAULT_NAMESPACE,
        history_length: int | None = DEFAULT_HISTORY_LENGTH,
    ) -> None:
        self.keys = NamespaceKeys(namespace)
        self.connection = RedisConnection(url)
        # A longer history spans several writes, and a reader could see skipped records as a gap between them.
        self.max_records_per_name = (
            history_length if history_length and history_length <= MAX_RECORDS_PER_WRITE else None
        )
        """The number of each name's last records to write, since trimming would drop the rest immediately."""
        self._history_length = history_length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def ping(self) -> None:
        with self.connection.borrow_client() as redis:
            redis.ping()

    def publish_forecasts(
        self,
        batches: Iterable[ForecastBatch],
        run_id: str = "direct",
        get_outlook: Callable[[str], Outlook | None] = lambda _: None,
    ) -> None:
        """Write forecasts without Kafka or fencing. Records that Redis already has are skipped, so it is idempotent.

        `get_outlook` returns the outlook of a symbol's last record in `batches`, like `Engine.outlook`.
        """
        for encoded_batches in encode_forecast_batches(batches, self.max_records_per_name):
            for batch in encoded_batches:
                batch.auxiliary_value = (
                    None if batch.revision is None else encode_optional_outlook(get_outlook(batch.name))
                )
            self.apply_writes(self.keys.forecasts, [RedisWrite(batches=encoded_batches, run_id=run_id)])

    def publish_books(
        self,
        records: Iterable[Book],
        run_id: str = "direct",
        instrument_states: Mapping[str, bytes] = {},
        removed_books: Iterable[str] = (),
        sessions: Mapping[str, Mapping[str, str]] = {},
    ) -> None:
        """Write book records like `publish_forecasts`, and delete the latest records of `removed_books`.

        `instrument_states` are the saved constituent states, by symbol, from which clients compute covariances
        with the custom `sessions`.
        """
        for encoded_batches in encode_book_batches(records):
            self.apply_writes(self.keys.books, [RedisWrite(batches=encoded_batches, run_id=run_id)])
        key_values = {self.keys.books.auxiliary + symbol: state for symbol, state in instrument_states.items()}
        key_values |= {self.keys.books.latest + name: b"" for name in removed_books}
        key_values[self.keys.book_sessions] = msgspec.json.encode(sessions)
        self.apply_writes(self.keys.books, [RedisWrite(key_values=key_values)])

    def send_heartbeat(self, heartbeat: Heartbeat, key_schema: KeySchema | None = None) -> None:
        key_schema = key_schema or self.keys.forecasts
        with self.connection.borrow_client() as redis, redis.pipeline(transaction=False) as pipeline:
            pipeline.set(
                key_schema.heartbeat + heartbeat.name, msgspec.json.encode(heartbeat), ex=HEARTBEAT_TTL_SECONDS
            )
            pipeline.sadd(key_schema.workers, heartbeat.name)
            pipeline.srandmember(key_schema.workers)
            # Each heartbeat checks one random worker, which eventually removes the names of all dead workers.
            sampled_worker = pipeline.execute()[-1]
            if sampled_worker and not redis.exists(key_schema.heartbeat + sampled_worker.decode()):
                redis.srem(key_schema.workers, sampled_worker)

    def deregister_worker(self, name: str, key_schema: KeySchema | None = None) -> None:
        key_schema = key_schema or self.keys.forecasts
        with self.connection.borrow_client() as redis:
            redis.delete(key_schema.heartbeat + name)
            redis.srem(key_schema.workers, name)

    def apply_writes(self, key_schema: KeySchema, writes: Sequence[RedisWrite]) -> list[WriteStatus]:
        with self.connection.borrow_client():
            replies = self.connection.execute_packed(
                lambda: (pack_write(write, key_schema, self._history_length) for write in writes)
            )
            return list(map(parse_write_status, replies))
