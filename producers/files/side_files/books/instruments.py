"""The instrument of each row of a books file: its type, and an option's terms and delta.

An option row without a delta would be read as a position in its underlying, so it is rejected.
"""

import re
from collections.abc import Container, Iterator
from enum import Enum, auto
from math import isnan
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from .....stream.currencies import parse_currency_pair
from .....stream.schema.book import InstrumentType
from ...aliases import ALIASES
from ...formats.cells import is_number, parse_numbers
from .table import PositionTable


class _ColumnRole(Enum):
    """The kind of evidence that a column gives about whether a row is an option."""

    STRIKE = auto()
    RIGHT = auto()
    EXPIRY = auto()
    ASSET_CLASS = auto()
    OPTION_ATTRIBUTE = auto()
    OTHER = auto()


class _Cell(NamedTuple):
    """A non-empty cell, with the role and header of its column."""

    role: _ColumnRole
    header: str
    text: str

    def __str__(self) -> str:
        return f"{self.text[:60]!r} in column {self.header!r}"


# Each pattern must match a whole normalized header. The first match wins.
_HEADER_PATTERNS = {
    _ColumnRole.STRIKE: r".*(strike|strk|exercise(price|px)).*",
    _ColumnRole.RIGHT: r"(opt(ion)?)?(right|(pc|cp)(flag|ind|indicator)?)|.*(put(or)?call|call(or)?put).*"
    r"|opt(ion|n)?s?(type?|tp|kind)|is(put|call)",
    _ColumnRole.EXPIRY: r".*(expir|maturity|lasttrad(e|ing)da).*|exp(date|dt)?|dte",
    _ColumnRole.ASSET_CLASS: r"(asset|sec|security|inst|instrument|product|contract|position|investment|holding)?"
    r"(sub)?(class|type?|category|kind|group)(code|name|desc|description|\d)?|instrument",
    _ColumnRole.OPTION_ATTRIBUTE: r"(exercise|option)style|exercisetype|gamma|vega|iv|impliedvol(atility)?",
}
_DELTA_HEADER = re.compile("delta|δ|∆", re.IGNORECASE)
_DELTA_KEYS = {header.replace(" ", "") for header in ("delta", *ALIASES["positions"]["delta"])}
_PLACEHOLDER = re.compile(r"[\W0]*|[0.,]+e[+-]?\d+|#?n[./]?a\.?|na[nt]|<na>|null|none", re.IGNORECASE)
_LINEAR_CLASS = re.compile(
    r"(common )?(stocks?|shares?)|stk|eq|equity|equities|etfs?|fut(ures?|idx|stk)?|xx", re.IGNORECASE
)
_OPTION_NAME = (
    r"(equity|index|stock|futures?|fx|put|call)?[ _]?(options?|warrants?)"
    r"|(long |short )?(puts?|calls?)|opt(idx|stk|fut|cur|com)?|fop"
)
_OPTION_CELL = re.compile(_OPTION_NAME, re.IGNORECASE)
_OPTION_CLASS = re.compile(
    rf"(?<![a-z])({_OPTION_NAME}|war|wnt|wrt|optn|iopt|fsopt|fsfop|oof|swaptions?)(?![a-z])(?!.*(etf|fund))",
    re.IGNORECASE,
)
_RIGHT_CODE = re.compile("[PC]E?", re.IGNORECASE)
_RIGHTS: dict[str, Literal["C", "P"]] = {"c": "C", "ce": "C", "call": "C", "p": "P", "pe": "P", "put": "P"}
_FUTURE_CLASS = re.compile(
    r"((equity|index|stock|bond|fx|currency|commodity)[ _]?)*fut(ures?|idx|stk|cur|com)?", re.IGNORECASE
)
_STRIKE = r"\d+(?:\.\d+)?"
_EXPIRY = r"\d\d?/\d\d?/\d{2,4}|\d{4}-?\d\d-?\d\d|\d\d? ?[a-z]{3} ?\d{2,4}|[a-z]{3} ?\d\d?,? ?'?\d{2,4}"
# Padded or not, also with a vendor's prefix or an unpadded strike: O:AAA260417P00100000
_OCC_SYMBOL = re.compile(rf"(?:O:|[-.])?([a-z][a-z0-9./]*)[ _]*(\d\d[01]\d[0-3]\d)([PC])\$?({_STRIKE})", re.IGNORECASE)
# AAA 17APR26 100 P, or AAA US 04/17/26 P100 Equity
_CONTRACT_DESCRIPTION = re.compile(
    rf"(?P<root>\S+)( [a-z]{{2}})? +(?P<expiry>{_EXPIRY}) +(\$?(?P<strike>{_STRIKE}) ?(?P<right>P|C|put|call)"
    rf"|(?P<leading_right>P|C|put|call) ?\$?(?P<trailing_strike>{_STRIKE}))( .*)?",
    re.IGNORECASE,
)
_INDEX_ROOTS = {"SPXW": "SPX", "NDXP": "NDX", "RUTW": "RUT", "VIXW": "VIX"}
_REMEDY = "give a quantity, and the option's delta (-1 to 1) in a column named delta, or remove the row"


class Instrument(NamedTuple):
    """What a row holds. `classes` are its asset class cells by normalized header.

    `is_contract_symbol` says that the symbol cell names an option contract, so `symbol` is its underlying.
    """

    symbol: str
    classes: dict[str, str]
    type: InstrumentType | None = None
    delta: float | None = None
    right: Literal["C", "P"] | None = None
    strike: float | None = None
    expiry_text: str = ""
    is_contract_symbol: bool = False

    @property
    def is_derivative(self) -> bool:
        return self.type in ("future", "option")


def read_instruments(table: PositionTable, skipped_rows: Container[int]) -> dict[int, Instrument]:
    """Return the instrument of each row that is not in `skipped_rows`. Raise `TapeError` if an option has no delta."""
    deltas = table.parse_numbers("delta", skipped_rows)
    table.validate_rows(~(np.abs(deltas) > 1), "delta", "must be from -1 to 1")
    multipliers = table.parse_numbers("multiplier", skipped_rows)
    columns = [
        (_ColumnRole.OTHER if header == table.get_header("symbol") else _classify_header(header), header, texts)
        for header, texts in table.columns
        if header not in map(table.get_header, ("book", "parent", "underlying"))
    ]
    roles = {
        header: role.name.lower().replace("_", " ") for role, header, _ in columns if role is not _ColumnRole.OTHER
    }
    table.used_headers = roles | table.used_headers
    rows = [row for row in range(len(table)) if row not in skipped_rows]
    cells = {
        row: [
            _Cell(role, header, texts[row]) for role, header, texts in columns if not _PLACEHOLDER.fullmatch(texts[row])
        ]
        for row in rows
    }
    symbols = table.get_texts("symbol")
    evidence = {row: list(_find_option_cells(cells[row], symbols[row], multipliers[row])) for row in rows}
    identifies_options = any(evidence.values()) or any(
        role in (_ColumnRole.STRIKE, _ColumnRole.RIGHT) for role, _, _ in columns
    )
    for row in rows:
        is_linear = not evidence[row] and (identifies_options or any(map(_is_linear_class, cells[row])))
        if deltas[row] == 0 and is_linear:
            deltas[row] = np.nan  # Brokers write 0 for the greeks of shares and futures.
        elif deltas[row] == 0 and not evidence[row] and not multipliers[row] > 1:
            table.reject_row(
                row,
                f"0 in column {table.get_header('delta')!r} is ambiguous; "
                "leave it empty for a share, or add a strike column for an option",
            )
        _validate_extra_deltas(table, row, cells[row], deltas[row], is_linear)
        _validate_option_delta(table, row, evidence[row], deltas[row])
    underlyings = table.get_texts("underlying")
    return {
        row: _build_instrument(symbols[row], underlyings[row], cells[row], evidence[row], float(deltas[row]))
        for row in rows
    }


def _build_instrument(
    symbol: str, underlying: str, cells: list[_Cell], evidence: list[_Cell], delta: float
) -> Instrument:
    classes = {
        PositionTable.normalize_header(cell.header): cell.text for cell in cells if cell.role is _ColumnRole.ASSET_CLASS
    }
    expiries = [cell.text for cell in cells if cell.role is _ColumnRole.EXPIRY]
    # A count of days changes daily, so it does not identify a contract.
    expiry = next((text for text in expiries if not re.fullmatch(r"\d{1,3}(\.\d*)?", text)), "")
    if not evidence and (isnan(delta) or delta == 1):
        # A fund lists a currency forward under the currency that it buys, with the pair as its name.
        pairs = [pair for cell in cells if "/" in cell.text and (pair := parse_currency_pair(cell.text))]
        if pairs and pairs[0][0] == symbol:
            return Instrument("".join(pairs[0]), classes, "currency")
        stated_type = classes.get("instrument", "").casefold()
        if stated_type in ("share", "index", "currency"):
            return Instrument(symbol, classes, stated_type)
        is_future = expiries or symbol.endswith("=F") or any(map(_FUTURE_CLASS.fullmatch, classes.values()))
        return Instrument(symbol, classes, "future" if is_future else None, expiry_text=expiry)
    right: Any = next((_RIGHTS[text] for cell in evidence if (text := cell.text.casefold()) in _RIGHTS), None)
    strike_texts = [cell.text.lstrip("$") for cell in evidence if cell.role is _ColumnRole.STRIKE]
    strike = next((float(number) for number in parse_numbers(pa.array(strike_texts, pa.string())) if number > 0), None)
    if contract := next(filter(None, map(_parse_contract_name, [symbol, *(cell.text for cell in evidence)])), None):
        expiry, right, strike = contract.expiry_text, contract.right, contract.strike
    symbol_contract = _parse_contract_name(symbol)
    if symbol_contract:
        symbol = underlying or symbol_contract.symbol
    return Instrument(symbol, classes, "option", delta, right, strike, expiry, bool(symbol_contract))


def _parse_contract_name(text: str) -> Instrument | None:
    """Return the root and terms of an OCC symbol or a broker's description of an option, or None for other text."""
    if match := _OCC_SYMBOL.fullmatch(text):
        root, expiry, right, digits = match.groups()
        expiry, strike = f"20{expiry}", float(digits) / (1000 if len(digits) == 8 and digits.isdigit() else 1)
    elif match := _CONTRACT_DESCRIPTION.fullmatch(text):
        root, expiry, right = match["root"], match["expiry"], match["right"] or match["leading_right"]
        strike = float((match["strike"] or match["trailing_strike"]).lstrip("$"))
    else:
        return None
    return Instrument(_INDEX_ROOTS.get(root, root), {}, "option", None, _RIGHTS[right.casefold()], strike, expiry)


def _classify_header(header: str) -> _ColumnRole:
    key = PositionTable.normalize_header(header)
    return next((role for role, pattern in _HEADER_PATTERNS.items() if re.fullmatch(pattern, key)), _ColumnRole.OTHER)


def _is_linear_class(cell: _Cell) -> bool:
    return cell.role is _ColumnRole.ASSET_CLASS and bool(_LINEAR_CLASS.fullmatch(cell.text))


def _find_option_cells(cells: list[_Cell], symbol: str, multiplier: float) -> Iterator[_Cell]:
    """Yield the cells that identify a row as an option. An expiry alone does not: futures have one."""
    has_expiry = any(cell.role is _ColumnRole.EXPIRY for cell in cells)
    for cell in cells:
        match cell.role:
            case _ColumnRole.STRIKE:
                is_option = True
            case _ColumnRole.RIGHT:
                is_option = not _LINEAR_CLASS.fullmatch(cell.text)
            case _ColumnRole.OPTION_ATTRIBUTE:
                is_option = has_expiry
            case _ColumnRole.ASSET_CLASS:
                # On a share, C and P can mean common and preferred.
                is_right = (has_expiry or multiplier > 1) and _RIGHT_CODE.fullmatch(cell.text)
                is_option = is_right or _OPTION_CLASS.search(cell.text)
            case _:
                # OPT and CALL are also tickers.
                is_name = cell.text != symbol and _OPTION_CELL.fullmatch(cell.text)
                is_option = is_name or _parse_contract_name(cell.text)
        if is_option:
            yield cell


def _validate_extra_deltas(table: PositionTable, row: int, cells: list[_Cell], delta: float, is_linear: bool) -> None:
    """Reject a delta outside the delta column, unless the row's exposure is determined without it."""
    for cell in cells:
        if cell.header == table.get_header("delta") or not _DELTA_HEADER.search(cell.header):
            continue
        if PositionTable.normalize_header(cell.header) in _DELTA_KEYS:
            if cell.text != table.get_texts("delta")[row]:
                table.reject_row(row, f"{cell} differs from column {table.get_header('delta')!r}; remove one")
        elif isnan(delta) and not (is_linear and "delta" in table):
            table.reject_row(
                row,
                f"{cell} cannot be applied as a delta; "
                "give the delta per unit (-1 to 1) in a column named delta, or remove the column",
            )


def _validate_option_delta(table: PositionTable, row: int, evidence: list[_Cell], delta: float) -> None:
    """Reject an option row that has no delta, a delta of the wrong sign, or a zero delta with an invalid strike."""
    if evidence and isnan(delta):
        table.reject_row(row, f"{evidence[0]} identifies an option, but the row has no delta; {_REMEDY}")
    for cell in evidence:
        # Otherwise an error value in a share's strike, with a delta of 0, would remove the share.
        if cell.role is _ColumnRole.STRIKE and delta == 0 and not is_number(cell.text):
            table.reject_row(row, f"{cell} is not a number; give the option's strike, or leave it empty")
        contract = _parse_contract_name(cell.text)
        right = contract.right if contract else _RIGHTS.get(cell.text.casefold())
        if (right == "P" and delta > 0) or (right == "C" and delta < 0):
            table.reject_row(
                row,
                f"delta {delta:g} has the wrong sign for {cell}; "
                "give a negative delta for a put and a positive one for a call, and sign the quantity",
            )
