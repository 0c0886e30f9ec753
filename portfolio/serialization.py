"""A constituent or a book as bytes, with the layouts that let any later release read it by name."""

import zlib
from pathlib import Path

import lz4.block
import msgspec
import numpy as np

from ..stream.errors import StateError
from ..stream.jit.layout import copy_fields_by_name, describe_dtype, get_record_size
from ..stream.jit.renames import load_rename_map
from ..stream.schema.market_update import MarketUpdate
from .backtest import Backtest, BacktestDay, BacktestEntry
from .book_store import BookStore
from .constituent import Constituent
from .constituent_store import ConstituentStore, FeedCursor
from .instruments import HoldingKey
from .migration import FormatOneMigration
from .pnl import Holding
from .positions import PositionSchedule
from .valuation import BookState

# Format 1, of release 0.2.0, is uncompressed and has another model of the account: see `migration`.
STATE_FORMAT = 2
_RENAME_FILES = (
    (Constituent.dtype, "member_renames.toml"),
    (FeedCursor.dtype, "progress_renames.toml"),
    (MarketUpdate.dtype, "report_renames.toml"),
    (BookState.dtype, "ledger_renames.toml"),
    (Holding.dtype, "holding_renames.toml"),
    (BacktestEntry.dtype, "backtest_entry_renames.toml"),
)
_RENAMES = {id(dtype): load_rename_map(Path(__file__).with_name(name)) for dtype, name in _RENAME_FILES}
_LAYOUTS = {id(dtype): describe_dtype(dtype, _RENAMES[id(dtype)].revision) for dtype, _ in _RENAME_FILES}


class _SavedArray(msgspec.Struct, array_like=True):
    layout: bytes
    data: bytes


class _SavedConstituent(msgspec.Struct, tag="member"):
    symbol: str
    calendar: str
    state: _SavedArray
    progress: _SavedArray
    queue: _SavedArray


class _SavedBook(msgspec.Struct, tag="book"):
    """`symbols` names the constituent ids in `backtest_entries`, and `keys` the `holdings`."""

    name: str
    schedule: PositionSchedule = msgspec.field(name="terms")
    symbols: list[str]
    state: _SavedArray
    holdings: _SavedArray
    keys: list[HoldingKey] = []
    backtest_days: list[BacktestDay] = []
    backtest_entries: _SavedArray | None = None


class _Envelope(msgspec.Struct):
    format: int
    checksum: int
    content: bytes


class StateSerializer:
    """Saves and restores the constituents and books of one `Books`, in any order."""

    def __init__(self, constituents: ConstituentStore, books: BookStore) -> None:
        self._constituents, self._books = constituents, books
        self._migration = FormatOneMigration(constituents, books)

    def serialize_constituent(self, constituent_id: int) -> bytes:
        store = self._constituents
        saved = _SavedConstituent(
            store.symbols[constituent_id],
            store.calendars[constituent_id],
            _pack_array(store.states[constituent_id], Constituent.dtype),
            _pack_array(store.feeds["progress"][constituent_id], FeedCursor.dtype),
            _pack_array(store.get_queue(constituent_id), MarketUpdate.dtype),
        )
        return _encode_envelope(saved)

    def serialize_book(self, book_id: int) -> bytes:
        store, entries = self._books, self._books.backtests[book_id].entries.copy()
        constituent_ids, entries["constituent_id"] = np.unique(entries["constituent_id"], return_inverse=True)
        saved = _SavedBook(
            store.names[book_id],
            store.schedules[book_id],
            [self._constituents.symbols[constituent_id] for constituent_id in constituent_ids.tolist()],
            _pack_array(store.states[book_id], BookState.dtype),
            _pack_array(store.get_holdings(book_id), Holding.dtype),
            list(store.holding_indices[book_id]),
            store.backtests[book_id].days,
            _pack_array(entries, BacktestEntry.dtype),
        )
        return _encode_envelope(saved)

    def restore_state(self, data: bytes) -> None:
        """Raise `StateError` if `data` is damaged or of a newer format."""
        state_format, saved = _decode_envelope(data)
        if isinstance(saved, _SavedConstituent):
            constituent_id = self._restore_constituent(saved)
            if state_format == 1:
                self._migration.convert_constituent(constituent_id, saved.state.layout, saved.state.data)
            return
        book_id = self._restore_book(saved)
        if state_format == 1:
            arrays = [(array.layout, array.data) for array in (saved.state, saved.holdings)]
            self._migration.convert_book(book_id, saved.symbols, *arrays)

    def _restore_constituent(self, saved: _SavedConstituent) -> int:
        store = self._constituents
        constituent_id = store.register_symbol(saved.symbol, saved.calendar)
        store.states[constituent_id] = _unpack_array(saved.state, Constituent.dtype)[0]
        store.states[constituent_id]["row"] = 0
        store.feeds["progress"][constituent_id] = progress = _unpack_array(saved.progress, FeedCursor.dtype)[0]
        store.set_queue(constituent_id, _unpack_array(saved.queue, MarketUpdate.dtype))
        store.extend_time_range(int(progress["newest"]), int(progress["newest"]))
        return constituent_id

    def _restore_book(self, saved: _SavedBook) -> int:
        store = self._books
        book_id = store.get_or_create_id(saved.name)
        store.set_holdings(book_id, saved.keys, _unpack_array(saved.holdings, Holding.dtype)[: len(saved.keys)])
        store.states[book_id] = _unpack_array(saved.state, BookState.dtype)[0]
        store.schedules[book_id] = saved.schedule
        if saved.backtest_entries:
            entries = _unpack_array(saved.backtest_entries, BacktestEntry.dtype)
            constituent_ids = np.array(list(map(self._constituents.get_or_create_id, saved.symbols)), np.int32)
            entries["constituent_id"] = constituent_ids[entries["constituent_id"]]
            store.backtests[book_id] = Backtest(saved.backtest_days, entries)
        # Ids belong to one process, so the holdings take theirs anew before the next record.
        store.outdated_ids.add(book_id)
        store.update_change_time(book_id)
        store.plans["is_changed"][book_id] = False
        return book_id


def _pack_array(records: np.ndarray, dtype: np.dtype) -> _SavedArray:
    return _SavedArray(_LAYOUTS[id(dtype)], records.tobytes())


def _unpack_array(array: _SavedArray, dtype: np.dtype) -> np.ndarray:
    if array.layout == _LAYOUTS[id(dtype)]:
        return np.frombuffer(bytearray(array.data), dtype)
    records = np.zeros(len(array.data) // get_record_size(array.layout), dtype)
    if len(records):
        layout = _RENAMES[id(dtype)].translate_description(array.layout)
        copy_fields_by_name(array.data, layout, records, _LAYOUTS[id(dtype)])
    return records


def _encode_envelope(saved: _SavedConstituent | _SavedBook) -> bytes:
    content = lz4.block.compress(msgspec.msgpack.encode(saved))
    return msgspec.msgpack.encode(_Envelope(STATE_FORMAT, zlib.crc32(content), content))


def _decode_envelope(data: bytes) -> tuple[int, _SavedConstituent | _SavedBook]:
    try:
        envelope = msgspec.msgpack.decode(data, type=_Envelope)
        if envelope.format > STATE_FORMAT:
            raise StateError(f"the books' saved state has format {envelope.format}: upgrade volstream")
        if envelope.checksum != zlib.crc32(envelope.content):
            raise msgspec.DecodeError("its checksum is wrong")
        content = lz4.block.decompress(envelope.content) if envelope.format > 1 else envelope.content
        return envelope.format, msgspec.msgpack.decode(content, type=_SavedConstituent | _SavedBook)
    except (msgspec.DecodeError, UnicodeDecodeError, lz4.block.LZ4BlockError) as error:
        raise StateError(f"the books' saved state is damaged ({error})") from None
