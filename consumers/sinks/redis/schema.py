"""The Redis key schema and heartbeat format. A symbol or book name ends its key, so it can be any text."""

from datetime import datetime
from typing import NamedTuple

import msgspec

from ....stream.namespace import DEFAULT_NAMESPACE, validate_namespace

HISTORY_FIELD = b"json"


class KeySchema(NamedTuple):
    """The Redis keys of one record type. All but `changes`, `high_water_marks` and `workers` are key prefixes."""

    latest: str
    history: str
    """Streams whose entry IDs are bar end times in Unix milliseconds."""
    auxiliary: str
    """By symbol: data that readers need with the records, but that is too large to repeat in each."""
    changes: str
    """Sorted set: every name, scored by when its latest record last changed."""
    high_water_marks: str
    """Hash by name: the run ID, generation and time that keep its latest record and history from moving backwards."""
    partition: str
    """One hash per partition with its fencing token, offsets and states, so that eviction removes all or none."""
    heartbeat: str
    workers: str
    """Set of the names of workers that may have a heartbeat."""


_FORECAST_KEYS = KeySchema(
    "forecast:", "history:", "outlook:", "changes", "heads", "partition:", "heartbeat:", "workers"
)
_BOOK_KEYS = KeySchema(
    "book:", "book-history:", "member:", "books", "book-heads", "book-partition:", "book-heartbeat:", "book-workers"
)


class NamespaceKeys:
    """The key schemas of one namespace's forecasts and books."""

    def __init__(self, namespace: str = DEFAULT_NAMESPACE) -> None:
        self.namespace = validate_namespace(namespace)
        self.forecasts = KeySchema(*(f"{namespace}:{name}" for name in _FORECAST_KEYS))
        self.books = KeySchema(*(f"{namespace}:{name}" for name in _BOOK_KEYS))
        self.book_sessions = f"{namespace}:book-sessions"
        """The custom sessions of the process that computes the books, as `EngineSettings.sessions` in JSON."""
        self.to_kafka = f"{namespace}:to-kafka"
        self.books_to_kafka = f"{namespace}:books-to-kafka"


HEARTBEAT_INTERVAL_SECONDS = 2
HEARTBEAT_TTL_SECONDS = 15


class Heartbeat(msgspec.Struct, frozen=True):
    """A worker's periodic status. `lag` is the number of unprocessed records in its `partitions`."""

    name: str
    time: datetime
    ready: bool = True
    partitions: tuple[int, ...] = ()
    symbols: int = 0
    lag: int = 0
    schema: int = 1
