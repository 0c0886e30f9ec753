"""The rows of a books file: their numbers and sides, and which of them repeat others as totals or lots."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from math import isnan
from os import PathLike
from pathlib import Path
from typing import Literal

from ...errors import TapeError
from ...formats.table import TableSource
from .table import PLACEHOLDER, PositionTable

_SIDES: dict[str, Literal["long", "short"]] = {
    **dict.fromkeys(("long", "l", "buy", "b", "bought", "1", "+1", "+"), "long"),
    **dict.fromkeys(("short", "s", "sell", "sold", "sell short", "short sell", "short sale", "ss", "-1"), "short"),
}
_SIDE_HEADER = re.compile(r"(pos|position|holding|account)?(type|direction)?|.*(longshort|buysell).*")
# Their `Short` or `Sell` is not a side.
_OTHER_HEADER = re.compile(r"term|period|rating|recommend|analyst|consensus|duration|signal|size")
# SUM and NAV in capitals are tickers.
_TOTAL = re.compile(r"\b((?i:(sub|grand)?totals?|totale|totaal|summe|gesamt|net assets)|Sum)\b|合计|合計")
_SUM_TOLERANCE = 0.005
_MIN_NOTE_WORDS = 4


@dataclass
class Row:
    """The cells of one row. An empty amount is NaN."""

    index: int
    book: str
    symbol: str
    value: float
    notional: float
    quantity: float
    side: Literal["long", "short"] | None = None

    @property
    def amounts(self) -> tuple[float, float, float]:
        return self.value, self.notional, self.quantity

    @property
    def is_empty(self) -> bool:
        return all(map(isnan, self.amounts))


def read_rows(table: PositionTable, source: TableSource) -> tuple[list[Row], dict[int, str], bool]:
    """Return the rows to use, why each other line is left out, and whether a total matches the sum of the values."""
    headers = [header for header, _ in table.columns]
    data_rows = zip(table.line_numbers, zip(*(cells for _, cells in table.columns), strict=True), strict=True)
    all_rows = [*table.other_rows.items(), *data_rows]
    labels = {line: texts[0] for line, cells in all_rows if len(texts := list(filter(None, cells))) == 1}
    header_lines = [line for line, cells in table.other_rows.items() if list(filter(None, cells)) == headers]
    # An export of several accounts repeats the header, under each account's name.
    sections = {line - 1: labels[line - 1] for line in header_lines if line - 1 in labels and len(header_lines) > 1}
    left_out = {line: "note" for line in table.other_rows if line > header_lines[0] and line not in header_lines}
    left_out |= {line: "note" for line in table.line_numbers if len(labels.get(line, "").split()) >= _MIN_NOTE_WORDS}
    for line in left_out:
        if headers[0] == table.get_header("symbol") and re.fullmatch(r"[A-Z0-9.^=]+", labels.get(line, "")):
            raise TapeError(f"{table.source_name}, line {line}: give a value or a quantity")
    left_out |= dict.fromkeys(sections, "heading")
    skipped_rows = {index for index, line in enumerate(table.line_numbers) if line in left_out}
    file_name = Path(source).name.removesuffix(".gz") if isinstance(source, str | PathLike) else "book"
    books = table.get_texts("book") if "book" in table else [
        next((sections[start] for start in reversed(sections) if start < line), Path(file_name).stem)[:64].strip()
        for line in table.line_numbers
    ]  # fmt: skip
    symbols = ["" if re.fullmatch("-+", symbol) else symbol for symbol in table.get_texts("symbol")]
    amounts = (table.parse_amounts(name, skipped_rows).tolist() for name in ("value", "notional", "quantity"))
    rows = [Row(*cells) for cells in zip(range(len(table)), books, symbols, *amounts, strict=True)]
    rows = [row for row in rows if row.index not in skipped_rows]
    _assign_sides(table, rows)
    causes = _find_summarized_lots(table, rows)
    causes |= _find_totals(table, [row for row in rows if row.index not in causes])
    left_out |= {table.line_numbers[index]: cause for index, cause in causes.items()}
    has_value_total = any(causes.get(row.index) == "total" and not isnan(row.value) for row in rows)
    return [row for row in rows if row.index not in causes], left_out, has_value_total


def _assign_sides(table: PositionTable, rows: list[Row]) -> None:
    """Take sides from the side column and from columns such as `Position Type`. Reject a short in any other column."""
    for row in rows:
        text = table.get_texts("side")[row.index].casefold()
        row.side = _SIDES.get(text)
        if not (row.side or PLACEHOLDER.fullmatch(text)):
            table.reject_row(row.index, f"side {text!r} is neither long nor short")
    for header, cells in table.list_unused_columns():
        key, texts = table.normalize_header(header), [cell.casefold() for cell in cells]
        is_coded = set(texts) <= {"", "l", "b", "s", "ss"}
        for row in rows if not _OTHER_HEADER.search(key) else ():
            text = texts[row.index]
            if not (side := _SIDES.get(text)) or not (len(text) > 2 or is_coded) or cells[row.index] == row.symbol:
                continue
            if _SIDE_HEADER.fullmatch(key) and row.side in (None, side):
                row.side, table.used_headers[header] = side, "side"
            elif _SIDE_HEADER.fullmatch(key) or (
                side == "short" and not row.side and not any(amount < 0 for amount in row.amounts)
            ):
                table.reject_row(
                    row.index,
                    f"{cells[row.index]!r} in column {header!r} may be a side; "
                    "keep one column named side, or remove this one",
                )


def _find_summarized_lots(table: PositionTable, rows: list[Row]) -> dict[int, str]:
    """Return the lots of each position that also has a summary row. Reject summaries that differ from their lots."""
    for header, cells in table.list_unused_columns():
        levels = [cell.casefold().removeprefix("tax").strip() for cell in cells]
        if "lot" not in levels or not (summary_levels := {"summary", "position", "total"}.intersection(levels)):
            continue
        table.used_headers[header] = "level of detail"
        summaries, lots, symbol = defaultdict(list), defaultdict(list), ""
        for row in rows:
            symbol = row.symbol or symbol
            if levels[row.index] in (*summary_levels, "lot"):
                key = row.book, symbol, table.get_texts("time")[row.index]
                (lots if levels[row.index] == "lot" else summaries)[key].append(row)
        for key in summaries.keys() & lots.keys():
            column = 0 if isnan(summaries[key][0].quantity) else 2
            if not _is_sum(sum(_get_signed_amount(row, column) for row in summaries[key]), lots[key], column):
                table.reject_row(summaries[key][0].index, f"the summary of {key[1]} is not the sum of its lots")
        return {row.index: "lot of a summary row" for key in summaries for row in lots[key]}
    return {}


def _find_totals(table: PositionTable, rows: list[Row]) -> dict[int, str]:
    """Return the rows that are labelled as totals, or not at all, and equal the sum of their book, block or file."""
    descriptions = table.get_texts("description")
    labels = {row.index: row.symbol or f"{row.book} {descriptions[row.index]}" for row in rows}
    candidates = {
        row.index: offset
        for offset, row in enumerate(rows)
        if _TOTAL.search(labels[row.index]) or not (row.symbol or descriptions[row.index] or row.is_empty)
    }
    addends, causes = [row for row in rows if row.index not in candidates], {}
    times, positions = table.get_texts("time"), []
    for offset in candidates.values():
        row = rows[offset]
        blocks = [
            list(takewhile(lambda other: other.index not in candidates or other in positions, part))
            for part in (rows[:offset][::-1], rows[offset + 1 :])
        ]
        groups = [*blocks, addends + positions]
        groups += [[other for other in group if other.book == row.book] for group in groups]
        groups += [[other for other in group if times[other.index] == times[row.index]] for group in groups]
        # `TOTAL` beside one position of the same size is more probably a ticker.
        is_ticker = bool(row.book and row.symbol) and " " not in row.symbol
        min_row_count = 2 if is_ticker and row.symbol.isupper() else 1
        column = next((column for column, amount in enumerate(row.amounts) if not isnan(amount)), 0)
        is_total = any(len(group) >= min_row_count and _is_sum(row.amounts[column], group, column) for group in groups)
        has_ticker_suffix = bool(re.search(r"\w\.\w", row.symbol))
        if is_total and not has_ticker_suffix and not (is_ticker and table.get_texts("price")[row.index].strip("-")):
            causes[row.index] = "total"
        elif row.is_empty and (
            row.symbol or not (table.get_texts("limit")[row.index] or table.get_texts("parent")[row.index])
        ):
            causes[row.index] = "empty total"
        elif not row.symbol and not row.is_empty and _TOTAL.search(row.book or labels[row.index]):
            causes[row.index] = "total that is NOT the sum of the rows"
        elif " " in row.symbol and not row.symbol.isupper():
            table.reject_row(row.index, f"{row.symbol!r} is not the sum of the other rows; correct or remove it")
        else:
            positions.append(row)
    return causes


def _get_signed_amount(row: Row, column: int) -> float:
    return -abs(row.amounts[column]) if row.side == "short" else row.amounts[column]


def _is_sum(total: float, rows: list[Row], column: int) -> bool:
    """Return whether `total` is the net or gross sum of `rows` in `column` of their amounts, up to rounding."""
    amounts = [amount for row in rows if not isnan(amount := _get_signed_amount(row, column))]
    gross = sum(map(abs, amounts))
    return any(abs(total - expected) <= _SUM_TOLERANCE * gross for expected in (sum(amounts), gross))
