"""Interpretation of column headers and file names: price roles, time columns and tickers."""

import re
import unicodedata
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ....stream.symbols import find_market_index
from ..aliases import ALIASES
from ..errors import TapeError
from ..formats.table import TableSource
from ..sources import get_file_stem

_ROLE_BY_HEADER = {name: role for role, names in ALIASES["price_roles"].items() for name in (role, *names)}
_SIDE_BY_HEADER = {name: side for side, names in ALIASES["quote_sides"].items() for name in (side, *names)}
_SIDE = "|".join(sorted(_SIDE_BY_HEADER, key=len, reverse=True))
_PRICE_HEADER = re.compile(rf"(adj(?:usted)?)?({_SIDE})?(.*?)({_SIDE})?")
_TIME_HEADER = re.compile("|".join([".*(time|date|stamp|epoch|unix|yymmdd).*", *ALIASES["tape"]["time"]]))
_BAR_LABEL_HEADERS = {
    "start": re.compile(r"(bar|window|period|time|interval)*(start|open|begin)(time|stamp|date|ts|at)*|bob"),
    "end": re.compile(r"(bar|window|period|time|interval)*(end|close)(time|stamp|date|ts|at)*|eob"),
}
_TICKER = re.compile(
    r"\^?[A-Z][A-Z0-9]*(?:[.=-][A-Z]+)?|\d{4,6}\.[A-Z]{1,2}|\d[A-Z](?:[FGHJKMNQUVXZ]\d\d?(?:\.[A-Z]+)?|=F)"
)
_WORDS, _FILE_WORDS = ("|".join(ALIASES["not_tickers"][key]) for key in ("words", "file_words"))
_NOT_TICKERS = re.compile(rf"[MHDQV]\d+|{_WORDS}|({_FILE_WORDS})\d*")


class PriceHeader(NamedTuple):
    """A price column's role (such as `close`), quote side (empty for trades) and adjustment flag."""

    role: str
    side: str
    is_adjusted: bool


@lru_cache(maxsize=1024)
def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without accents, digits, punctuation or a bracketed unit."""
    letters = unicodedata.normalize("NFKD", re.sub(r"[(\[].*", "", name)).casefold()
    return "".join(filter(str.isalpha, letters))


def parse_price_header(name: str) -> PriceHeader | None:
    """Parse a header such as `Adj Close` or `bid_px`. Return None if `name` is not a price header."""
    stem = re.sub("price|prc|px", "", normalize_column_name(name))
    parts = _PRICE_HEADER.fullmatch(stem)
    if not normalize_column_name(name) or not parts:
        return None
    adjusted, side_prefix, word, side_suffix = parts.groups("")
    role = _ROLE_BY_HEADER.get(word) if word else "price"
    return PriceHeader(role, _SIDE_BY_HEADER.get(side_prefix or side_suffix, ""), bool(adjusted)) if role else None


def is_symbol_header(name: str, ambiguous: bool = False) -> bool:
    """Return whether `name` denotes a symbol column. With `ambiguous`, match generic headers such as `name` instead."""
    key, aliases = normalize_column_name(name), ALIASES["tape"]
    return key in aliases["ambiguous_symbol"] if ambiguous else key.removesuffix("s") in aliases["symbol"]


def is_time_header(name: str) -> bool:
    is_bar_time = parse_bar_label(name) and not parse_price_header(name)
    return bool(is_bar_time or _TIME_HEADER.fullmatch(normalize_column_name(name)))


def parse_bar_label(name: str) -> str | None:
    """Return `start` or `end` for a header such as `open_time` or `bar_end`, and otherwise None."""
    key = normalize_column_name(name)
    return next((label for label, pattern in _BAR_LABEL_HEADERS.items() if pattern.fullmatch(key)), None)


def find_column_index(names: list[str], requested: str, flag: str) -> int:
    """Return the index of the column `requested` by name or 1-based number. `flag` is named in the error."""
    folded_names = [name.strip("<> ").casefold() for name in names]
    if (name := requested.strip("<> ").casefold()) in folded_names:
        return folded_names.index(name)
    if requested.isdecimal() and 1 <= int(requested) <= len(names):
        return int(requested) - 1
    raise TapeError(f"{flag} {requested!r} is none of the columns: {format_columns(names)}")


def format_columns(names: list[str], column_indices: list[int] | None = None) -> str:
    """List up to 12 columns for a message, by name or else by number."""
    shown_indices = (range(len(names)) if column_indices is None else column_indices)[:12]
    return ", ".join(repr(names[index][:40]) if names[index] else f"column {index + 1}" for index in shown_indices)


def is_ticker(word: str) -> bool:
    return bool(find_market_index(word) or (_TICKER.fullmatch(word) and not _NOT_TICKERS.fullmatch(word)))


def find_ticker(text: str) -> str | None:
    """Return the only well-known index or upper-case ticker in a file or sheet name, or None."""
    if find_market_index(text):
        return text
    # Do not split at a dot or dash before an upper-case suffix, as in BRK.B or 6EH4.XCME.
    words = re.split(r"[_ ,()]+|[-.](?![A-Z]+(?![A-Za-z\d]))", text)
    tickers = {word.upper() for word in words if is_ticker(word)}
    return tickers.pop() if len(tickers) == 1 else None


def find_symbol_in_path(path: TableSource) -> str | None:
    """Return the ticker in a `symbol=` ancestor directory, the file name or the parent directory's name, or None."""
    if not isinstance(path, Path):
        return None
    for directory in path.parts[:-1]:
        column, _, value = directory.partition("=")
        if value and is_symbol_header(column):
            return unquote(value)
    directory = path.parent.name
    return find_ticker(get_file_stem(path)) or (directory if find_ticker(directory) == directory else None)


class ColumnHeaders(NamedTuple):
    """The name and ticker of each column. The ticker is empty for a column that is not specific to one symbol."""

    names: list[str]
    tickers: list[str]


def infer_headers(header_rows: list[list[str]], default_names: list[str]) -> ColumnHeaders:
    """Find the names and tickers in `header_rows`. Use `default_names` if no row names a time or a price."""
    names = max(filter(_count_recognized_headers, header_rows), key=_count_recognized_headers, default=default_names)
    for row in (row for row in header_rows if row is not names):
        filled_headers = ColumnHeaders(_fill_merged_cells(names), _fill_merged_cells(row))
        tickers = set(_list_close_tickers(filled_headers))
        if len(tickers) > 1 and tickers == set(row[1:]) - {""} and _is_ticker_row(filled_headers):
            return filled_headers
        if _is_ticker_row(ColumnHeaders(names, row)):
            return ColumnHeaders(names, row)
    split_headers = ColumnHeaders(*map(list, zip(*map(_split_ticker_header, names), strict=True)))
    return split_headers if _is_ticker_row(split_headers) else ColumnHeaders(names, [""] * len(names))


def _count_recognized_headers(row: list[str]) -> int:
    return len({name for name in row if parse_price_header(name) or is_time_header(name)})


def _fill_merged_cells(row: list[str]) -> list[str]:
    """Forward-fill `row`, since a spreadsheet stores a merged header only in its first column."""
    return [row[0], *accumulate(row[1:], lambda previous, cell: cell or previous)]


def _list_close_tickers(headers: ColumnHeaders) -> list[str]:
    pairs = zip(map(parse_price_header, headers.names), headers.tickers, strict=True)
    return [ticker for name, ticker in pairs if name and name.role == "close"]


def _is_ticker_row(headers: ColumnHeaders) -> bool:
    tickers = _list_close_tickers(headers)
    has_several_tickers = len(set(tickers)) > 1 and all(map(str.isupper, tickers))
    return bool(tickers) and all(tickers) and (has_several_tickers or is_symbol_header(headers.tickers[0]))


def _split_ticker_header(name: str) -> tuple[str, str]:
    """Return the name and ticker in a header such as `AAPL.Close` or `Close_AAPL`."""
    for separator in () if parse_price_header(name) else re.finditer(r"[_. ]", name):
        left, right = name[: separator.start()], name[separator.end() :]
        for word, ticker in ((left, right), (right, left)):
            if parse_price_header(word) and is_ticker(ticker):
                return word, ticker
    return name, ""
