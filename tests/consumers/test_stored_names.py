"""Guards the stored names that have no rename map. `stored_names.json` lists the released ones, and is append-only."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from volstream.consumers.sinks.redis import schema as redis_schema
from volstream.consumers.sinks.redis.schema import Heartbeat
from volstream.consumers.worker import checkpoints
from volstream.engine import serialization as engine_state
from volstream.monitor.alerts.tracker import Alert
from volstream.pipelines.live.state_store import LiveStateStore
from volstream.portfolio import serialization as book_state
from volstream.producers.bridge.consumer_group import OffsetCheckpoint
from volstream.producers.bridge.recovery import BRIDGE_HEADER
from volstream.stream.errors import EventError
from volstream.stream.jit import layout
from volstream.stream.kafka.dead_letters import DeadLetter, DeadLetterProducer
from volstream.stream.kafka.validation import RELOAD_END_HEADER, RELOAD_HEADER
from volstream.stream.schema.forecast import REASON_BY_DETAIL, REASONS, STATUSES
from volstream.stream.schema.outlook import Outlook

RELEASED_NAMES = json.loads(Path(__file__).with_name("stored_names.json").read_text())
STRUCTS = {
    "symbol envelope": engine_state._Envelope,
    "layout description": layout._Description,
    "book envelope": book_state._Envelope,
    "book member": book_state._SavedConstituent,
    "book": book_state._SavedBook,
    "book terms": book_state.PositionSchedule,
    "outlook": Outlook,
    "heartbeat": Heartbeat,
    "checkpoint": checkpoints.PartitionCheckpoint,
    "bridge commit metadata": OffsetCheckpoint,
    "alert": Alert,
}


def get_dead_letter_headers():
    producer, record = Mock(), Mock(key=b"SIM", value=b"{}", serialized_value_size=2)
    DeadLetterProducer(Mock())._send_record(
        producer, DeadLetter(record, record.value, EventError("invalid", "detail"), 1)
    )
    return [name for name, _ in producer.send.call_args.args[3]]


def get_sqlite_columns(directory):
    LiveStateStore(directory).close()
    with closing(sqlite3.connect(directory / "live.sqlite")) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {
            f"SQLite {table}": [row[1] for row in database.execute(f"PRAGMA table_info({table})")] for table in tables
        }


def collect_stored_names(directory):
    namespace, script = redis_schema.NamespaceKeys("ns"), Path(redis_schema.__file__).with_name("write.lua").read_text()
    return {
        **{name: list(struct.__struct_encode_fields__) for name, struct in STRUCTS.items()},
        **get_sqlite_columns(directory),
        "book tags": [struct.__struct_config__.tag for struct in (book_state._SavedConstituent, book_state._SavedBook)],
        "alert stages": list(Alert.__annotations__["stage"].__args__),
        "Redis checkpoint hash fields": list(checkpoints.PartitionCheckpoint.__struct_encode_fields__),
        "Redis offset hash fields": list(checkpoints.OFFSET_FIELDS),
        "Redis state hash field prefix": [checkpoints.STATE_FIELD_PREFIX],
        "Redis script hash fields": [
            name
            for arguments in re.findall(r"'H(?:MGET|SET)', \w+((?:, '\w+')+)", script)
            for name in re.findall(r"\w+", arguments)
        ],
        "Redis history field": [redis_schema.HISTORY_FIELD.decode()],
        "Redis forecast keys": list(namespace.forecasts),
        "Redis book keys": list(namespace.books),
        "Kafka headers": [RELOAD_HEADER, RELOAD_END_HEADER, BRIDGE_HEADER],
        "Kafka dead-letter headers": get_dead_letter_headers(),
        "status codes": list(STATUSES),
        "reason codes": list(REASONS),
        "detail codes": list(REASON_BY_DETAIL),
    }


@pytest.fixture(scope="module")
def stored_names(tmp_path_factory):
    return collect_stored_names(tmp_path_factory.mktemp("state"))


@pytest.mark.parametrize("store", RELEASED_NAMES)
def test_released_names_are_unchanged(stored_names, store):
    """Columns and codes are stored by position, so new ones must follow the released ones."""
    expected, actual = RELEASED_NAMES[store], stored_names[store]
    if store in STRUCTS:
        assert set(expected) <= set(actual)
    else:
        assert actual[: len(expected)] == expected
