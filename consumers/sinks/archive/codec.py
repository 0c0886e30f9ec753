"""The archive's codec interface, and the codec for forecasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from ....stream.jit.layout import get_record_size
from ....stream.schema.forecast_batch import ROW_LAYOUT, ForecastBatch, decode_stored_rows
from ....stream.schema.tables import build_forecast_table
from .journal import JournalEntry, JournalHeader, read_journal


@dataclass(frozen=True)
class ArchiveCodec[Output]:
    """Converts one record type to journal payloads, and those payloads to Arrow tables.

    `key_columns` identify a record, starting with the column that readers filter on. `pack_batches` builds a journal
    payload. `unpack_batches` takes the `layout` of the release that wrote the journal and a list of payloads, and
    returns a table in the current schema and the record count of each payload.
    """

    directory_suffix: str
    key_columns: list[str]
    layout: bytes
    pack_batches: Callable[[Sequence[Output]], object]
    unpack_batches: Callable[[bytes, list[msgspec.Raw]], tuple[pa.Table, list[int]]]

    def read_journal_table(self, path: Path) -> pa.Table:
        """Read a journal into a table of the records' fields plus `published`, `version` and `repeat`."""
        return self._build_table(*read_journal(path))

    def build_schema(self) -> pa.Schema:
        return self._build_table(JournalHeader("", self.layout), []).drop_columns("repeat").schema

    def _build_table(self, header: JournalHeader, entries: list[JournalEntry]) -> pa.Table:
        table, counts = self.unpack_batches(header.layout, [entry.records for entry in entries])
        entry_indices = np.repeat(np.arange(len(entries)), np.array(counts, int))
        publish_times = pa.array([entry.publish_time for entry in entries], pa.timestamp("us", "UTC"))
        is_duplicate = pa.array([entry.is_duplicate for entry in entries], pa.bool_())
        table = table.append_column("published", publish_times.take(entry_indices))
        table = table.append_column("version", pa.repeat(header.version, len(table)))
        return table.append_column("repeat", is_duplicate.take(entry_indices))


class _PackedBatch(msgspec.Struct, array_like=True, gc=False):
    """The journal form of a `ForecastBatch`, with its rows as raw bytes."""

    symbol: str
    settings: str
    rows: bytes
    calendar: str | None = None


def _pack_forecasts(batches: Sequence[ForecastBatch]) -> object:
    return [_PackedBatch(batch.symbol, batch.settings, batch.rows.tobytes(), batch.calendar) for batch in batches]


def _unpack_forecasts(layout: bytes, payloads: list[msgspec.Raw]) -> tuple[pa.Table, list[int]]:
    groups = list(map(msgspec.msgpack.Decoder(list[_PackedBatch]).decode, payloads))
    packed_batches, row_bytes = [batch for group in groups for batch in group], get_record_size(layout)
    rows = decode_stored_rows(b"".join(batch.rows for batch in packed_batches), layout)
    starts = list(accumulate((len(batch.rows) // row_bytes for batch in packed_batches), initial=0))
    batches = [
        ForecastBatch(batch.symbol, batch.settings, rows[start:end], batch.calendar)
        for batch, start, end in zip(packed_batches, starts, starts[1:], strict=False)
    ]
    return build_forecast_table(batches), [sum(len(batch.rows) for batch in group) // row_bytes for group in groups]


FORECAST_CODEC = ArchiveCodec(
    "", ["symbol", "settings", "generation", "time"], ROW_LAYOUT, _pack_forecasts, _unpack_forecasts
)
