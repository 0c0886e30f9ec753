"""Reading of a books file: one row for each position, in any supported table format."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from datetime import date, datetime
from itertools import pairwise
from math import isnan

import pandas as pd
from msgspec.structs import replace

from ....stream.errors import EventError
from ....stream.schema.book import Position, PositionMode, validate_positions
from ....stream.symbols import canonicalize_symbol
from ....stream.times import from_micros
from ..errors import TapeError
from ..formats.table import TableSource, parse_utc_times
from ..formats.timestamps import NO_TIME, find_zone
from .books.amounts import AmountReader
from .books.instruments import read_instruments
from .books.rows import Row, read_rows
from .books.table import PositionTable

_MAX_TITLE_LENGTH = 300
_AS_OF_DATE = re.compile(
    r"\bas (?:of|at|on)\b.*?(\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}"
    r"|[a-z]{3,9} \d{1,2},? \d{4}|\d{1,2}[- ][a-z]{3,9}[- ]\d{4})",
    re.IGNORECASE,
)
_MAX_LISTED_LINES = 10
_MAX_DAILY_GAP_DAYS = 4


def read_books(
    source: TableSource,
    timezone: str | None = None,
    *,
    date_order: str | None = None,
    position_mode: PositionMode | None = None,
    base_currency: str | None = None,
    on_summary: Callable[[str], object] = lambda _: None,
) -> list[Position]:
    """Return the positions in a file or DataFrame. `timezone` applies to times that specify no zone.

    If `position_mode` is None, a file that looks like daily snapshots is rejected. `base_currency` resolves `$`
    and `¥`. `on_summary` receives one line that says how the columns were understood and which rows were left out.
    """
    table = PositionTable(source, date_order)
    rows, left_out, has_value_total = read_rows(table, source)
    skipped_rows = set(range(len(table))) - {row.index for row in rows}
    limits = table.parse_amounts("limit", skipped_rows)
    table.validate_rows(~(limits <= 0), "limit", "must be above zero")
    limit_by_book = _collect_book_values(
        table, rows, "limit", [not isnan(limit) and limit for limit in limits.tolist()]
    )
    parent_by_book = _collect_book_values(table, rows, "parent", table.get_texts("parent"))
    for row in rows:
        if not row.book:
            table.reject_row(row.index, "the book is empty; each row needs its own")
        if row.is_empty and (row.symbol or not (limits[row.index] > 0 or table.get_texts("parent")[row.index])):
            table.reject_row(row.index, "give a value or a quantity")
    held_rows = [row for row in rows if not row.is_empty]
    if not held_rows:
        raise TapeError(f"{table.source_name} has no position")
    base_currency = base_currency and base_currency.upper()
    positions = _build_positions(table, held_rows, timezone, date_order, base_currency, has_value_total)
    held_books = {row.book for row in held_rows}
    for row in {row.book: row for row in rows if row.book not in held_books}.values():
        if row.book not in (*parent_by_book, *parent_by_book.values()):
            table.reject_row(row.index, f"it gives a limit to the book {row.book!r}, which has no position or child")
        held_rows.append(row)
        positions.append(Position(row.book, limit=limit_by_book.get(row.book), parent=parent_by_book.get(row.book)))
    positions = [
        replace(position, limit=limit_by_book.get(position.book), parent=parent_by_book.get(position.book))
        for position in positions
    ]
    _validate_position_rows(table, held_rows, positions)
    if position_mode is None:
        _reject_snapshots(table, positions)
    on_summary(_format_summary(table, held_rows, positions, left_out))
    return positions


def _build_positions(
    table: PositionTable,
    rows: list[Row],
    timezone: str | None,
    date_order: str | None,
    base_currency: str | None,
    has_value_total: bool,
) -> list[Position]:
    skipped_rows = set(range(len(table))) - {row.index for row in rows}
    table.clear_cells("time", skipped_rows)
    times, _ = table.parse_times("time", find_zone(timezone) if timezone else None)
    instruments = read_instruments(table, skipped_rows)
    amounts = AmountReader(table, rows, instruments, base_currency, has_value_total)
    expiries = {text: _parse_date(text, date_order) for text in {item.expiry_text for item in instruments.values()}}
    positions, title_date = [], _find_title_date(table, date_order)
    for row in rows:
        table.validate_unused_columns(row.index)
        instrument, amount = instruments[row.index], amounts.read_amount(row)
        # A holding with no ticker keeps its value under its name, so that the book reports it as unknown.
        symbol = (
            instrument.symbol if row.symbol else table.get_texts("description")[row.index].replace(",", "")[:64].strip()
        )
        if not (symbol or amount.is_cash):
            table.reject_row(row.index, "the symbol is empty; each row needs its own")
        expiry, position_id = expiries[instrument.expiry_text], table.get_texts("position_id")[row.index]
        if instrument.expiry_text and not (expiry or position_id):
            terms = (symbol, instrument.expiry_text, instrument.right, instrument.strike)
            position_id = " ".join(map(str, filter(None, terms)))[-64:].strip()
        positions.append(
            Position(
                row.book,
                canonicalize_symbol(symbol or "Cash"),
                amount.value,
                amount.quantity,
                amount.multiplier,
                None if times[row.index] == NO_TIME else from_micros(int(times[row.index])),
                position_id=position_id or None,
                instrument="cash" if amount.is_cash else instrument.type,
                currency=amount.currency,
                side=row.side,
                delta=instrument.delta,
                strike=instrument.strike,
                expiry=expiry,
                right=instrument.right,
                as_of=title_date if times[row.index] == NO_TIME and amount.quantity else None,
            )
        )
    return positions


def _find_title_date(table: PositionTable, date_order: str | None) -> date | None:
    """Return the date after "as of" in a title or footnote. An ambiguous one is None."""
    matches = (_AS_OF_DATE.search(" ".join(row)[:_MAX_TITLE_LENGTH]) for row in table.other_rows.values())
    return next((_parse_date(match[1], date_order) for match in matches if match), None)


def _parse_date(text: str, date_order: str | None) -> date | None:
    """Return the date in `text`, or None if it is a contract month or ambiguous."""
    if not text or re.fullmatch(r"\d{4}|\d{6}", text):
        return None
    try:
        time = parse_utc_times(pd.Series([text]), date_order)[0]
    except TapeError:
        return None
    return time.date() if isinstance(time, pd.Timestamp) else None


def _collect_book_values[Value](
    table: PositionTable, rows: list[Row], name: str, cells: list[Value]
) -> dict[str, Value]:
    """Return each book's value among `cells`. Reject a row that conflicts with an earlier row of the same book."""
    value_by_book: dict[str, Value] = {}
    for row in rows:
        if (cell := cells[row.index]) and (first_value := value_by_book.setdefault(row.book, cell)) != cell:
            table.reject_row(row.index, f"a book has one {name}, and {row.book} has both {first_value} and {cell}")
    return value_by_book


def _get_identity(position: Position) -> Hashable:
    """Positions of one book with the same identity are lots if their times are equal, and otherwise replacements."""
    kind = position.instrument if position.instrument in ("option", "cash") else None
    return position.position_id or (position.symbol, kind, position.expiry, position.right, position.strike)


def _validate_position_rows(table: PositionTable, rows: list[Row], positions: list[Position]) -> None:
    """Reject invalid fields, near-duplicate book names, and a position held both by value and by quantity."""
    try:
        validate_positions(positions)
    except EventError as error:
        position_index, field = re.findall(r"\$\[(\d+)\]\.(\w+)", str(error))[-1]
        is_name = field in ("book", "symbol", "parent", "position_id")
        reason = "must be a three-letter code" if field == "currency" else "is out of range"
        table.reject_row(
            rows[int(position_index)].index,
            f"the {field} {'must be 1 to 64 printable characters' if is_name else reason}",
        )
    by_value_flags, book_names = {}, {}
    for row, position in zip(rows, positions, strict=True):
        for name in filter(None, (position.book, position.parent)):
            if (first_name := book_names.setdefault(" ".join(name.casefold().rstrip(".").split()), name)) != name:
                table.reject_row(row.index, f"the book {name!r} looks like {first_name!r}; spell it one way")
        is_by_value = position.value is not None
        if (
            by_value_flags.setdefault((position.book, _get_identity(position), position.time), is_by_value)
            != is_by_value
        ):
            table.reject_row(row.index, f"{position.book} holds {position.symbol} both by value and by quantity")


def _reject_snapshots(table: PositionTable, positions: list[Position]) -> None:
    """Reject a book whose later dates restate its positions but omit one, which as changes would stay open."""
    books: dict[str, dict[datetime, dict[Hashable, Position]]] = defaultdict(lambda: defaultdict(dict))
    for position in positions:
        if position.time:
            books[position.book][position.time][_get_identity(position)] = replace(position, time=None)
    for book, positions_by_time in books.items():
        times = sorted(positions_by_time)
        omissions, repeats_position, restates_most = [], False, True
        for earlier, later in pairwise(times):
            old, new = positions_by_time[earlier], positions_by_time[later]
            held_keys = {key for key, position in old.items() if position.value or position.quantity}
            omissions += [f"{old[key].symbol} on {later:%Y-%m-%d}" for key in held_keys - new.keys()]
            repeats_position |= any(old[key] == new.get(key) for key in held_keys)
            is_periodic = earlier.date() < later.date() and (
                len(times) > 2 or (later - earlier).days <= _MAX_DAILY_GAP_DAYS
            )
            has_closing_row = not all(position.value or position.quantity for position in new.values())
            restates_most &= is_periodic and not has_closing_row and 2 * len(held_keys & new.keys()) > len(held_keys)
        is_valuation = "price" in table and "quantity" in table and "value" in table
        if omissions and (repeats_position or restates_most or is_valuation):
            raise TapeError(
                f"{table.source_name} looks like daily snapshots, and the book {book!r} omits {min(omissions)}; "
                "pass --position-mode snapshot to close what a date omits, or --position-mode changes to keep it"
            )


def _format_summary(table: PositionTable, rows: list[Row], positions: list[Position], left_out: dict[int, str]) -> str:
    lines_by_label = defaultdict(list)
    for row, position in zip(rows, positions, strict=True):
        line = table.line_numbers[row.index]
        if position.instrument == "cash":
            lines_by_label["cash"].append(line)
        elif position.multiplier != 1 and not table.get_texts("multiplier")[row.index]:
            lines_by_label[f"multiplier {position.multiplier:g} inferred"].append(line)
    for line, cause in sorted(left_out.items()):
        lines_by_label[f"left out ({cause})"].append(line)
    clauses = [f"columns: {table.describe_columns()}"]
    clauses += {f"quantities as of {position.as_of}" for position in positions if position.as_of}
    for label, lines in lines_by_label.items():
        rest = f" and {len(lines) - _MAX_LISTED_LINES:,} more" if len(lines) > _MAX_LISTED_LINES else ""
        clauses.append(f"{label}: line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:_MAX_LISTED_LINES]))}{rest}")
    books, count = {position.book for position in positions}, sum(bool(position.symbol) for position in positions)
    book_text = f"the book {min(books)!r}" if len(books) == 1 else f"{len(books):,} books"
    return f"Read {count:,} position{'s' * (count > 1)} of {book_text} from {table.source_name}; {'; '.join(clauses)}."
