"""Inference of each symbol's price columns from their headers or, failing that, their values.

`ColumnSamples` maps a column index to a sample of that column in time order.
"""

import re
from collections import defaultdict
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from ....stream.symbols import find_market_index
from ..errors import TapeError
from .headers import (
    ColumnHeaders,
    format_columns,
    is_symbol_header,
    is_ticker,
    normalize_column_name,
    parse_price_header,
)

type ColumnSamples = dict[int, np.ndarray]

OHLC_FIELDS = ("open", "high", "low", "close")
_MIN_MATCH_FRACTION = 0.9
_MAX_MEDIAN_LOG_STEP, _MAX_LOG_LEVEL_DIFFERENCE = 0.02, 0.1
_MAX_JUMP_RATIO, _MIN_OVERRIDE_ROWS = 0.7, 10
_MIN_SWAPPED_ROWS, _MIN_SWAPPED_RATIO = 30, 4

# (quote sides, is_adjusted) in order of preference: trades before quotes, and unadjusted before adjusted prices.
_QUOTE_PRIORITY = [["mid"], ["bid", "ask"], ["bid"], ["ask"]]
_PRICE_SOURCE_PRIORITY = [([""], False), ([""], True), *((sides, False) for sides in _QUOTE_PRIORITY)]
_MAX_CLOSE_CHANGES_PER_OPEN = 10


class PriceColumns(NamedTuple):
    """The column indices of each OHLC field. A field with two indices, bid and ask, uses their mean."""

    close: tuple[int, ...]
    open: tuple[int, ...] = ()
    high: tuple[int, ...] = ()
    low: tuple[int, ...] = ()
    symbol: str = ""

    @property
    def column_indices(self) -> list[int]:
        return [*self.close, *self.open, *self.high, *self.low]


def _build_ambiguous_price_error(names: list[str], candidates: list[int]) -> TapeError:
    return TapeError(f"the price may be any of {format_columns(names, candidates)}; choose one with --price-column")


def _is_price_like(column: np.ndarray) -> bool:
    """Return whether `column` is mostly positive, changes in small steps, and is not a row counter."""
    prices = column[column > 0]
    if len(prices) < _MIN_MATCH_FRACTION * len(column):
        return False
    steps = np.abs(np.diff(np.log(prices)))
    is_row_number = len(steps) > 1 and np.all(np.abs(np.diff(prices)) == 1)
    return not is_row_number and (not steps.any() or np.median(steps[steps > 0]) < _MAX_MEDIAN_LOG_STEP)


def _infer_prices_from_values(names: list[str], values: ColumnSamples) -> PriceColumns:
    """Identify OHLC columns regardless of their headers or, without headers, a quote or a single price."""
    volume_indices = [index for index in values if re.search("vol|size|qty", normalize_column_name(names[index]))]
    price_indices = [index for index in values if index not in volume_indices and _is_price_like(values[index])]
    if bar := _find_ohlc_columns(values, price_indices):
        # A second bar is another instrument's if the columns are named, and the ask side's if they are not.
        other_indices = [index for index in price_indices if index not in bar.column_indices]
        if any(names) and (second_bar := _find_ohlc_columns(values, other_indices)):
            raise _build_ambiguous_price_error(names, [*bar.close, *second_bar.close])
        return bar
    match [index for index in price_indices if np.nanmin(values[index]) < np.nanmax(values[index])] or price_indices:
        case [price] if not any(names):
            return PriceColumns((price,))
        case [price] if len(values) == 1 and (is_ticker(names[price]) or not normalize_column_name(names[price])):
            return PriceColumns((price,))
        case [bid, ask] if not any(names) and _is_quote(values[bid], values[ask]):
            return PriceColumns((bid, ask))
        # Kibot and NinjaTrader write the trade price followed by the prevailing quote.
        case [trade, bid, ask] if not any(names) and _is_quote(values[bid], values[ask]):
            if np.mean((values[bid] <= values[trade]) & (values[trade] <= values[ask])) > 0.5:
                return PriceColumns((trade,))
    columns = format_columns(names, list(values) or None)
    if len(values) == 1:
        raise TapeError(f"{columns} does not look like a price; if it is one, pass --price-column")
    raise TapeError(f"cannot tell which of {columns} is the price; pass --price-column")


def _is_quote(first: np.ndarray, second: np.ndarray) -> bool:
    spread = second / first - 1
    has_consistent_sign = max(np.mean(spread >= 0), np.mean(spread <= 0)) > _MIN_MATCH_FRACTION
    return bool(has_consistent_sign and np.nanmedian(np.abs(spread)) < _MAX_MEDIAN_LOG_STEP)


def _find_ohlc_columns(values: ColumnSamples, column_indices: list[int]) -> PriceColumns | None:
    """Return the first four of `column_indices` that have a similar price level and form valid bars."""
    log_levels = {index: np.log(np.nanmedian(values[index])) for index in column_indices}
    for level in log_levels.values():
        similar_indices = [index for index in log_levels if abs(log_levels[index] - level) < _MAX_LOG_LEVEL_DIFFERENCE]
        del similar_indices[len(OHLC_FIELDS) :]
        if len(similar_indices) == len(OHLC_FIELDS) and (order := _infer_ohlc_order(values, tuple(similar_indices))):
            return PriceColumns(order[3:], order[:1], order[1:2], order[2:3])
    return None


def _infer_ohlc_order(values: ColumnSamples, file_order: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the indices in `file_order` as (open, high, low, close), or None if no order is convincing.

    The high and low must bound the other prices. The best order minimizes the jumps from a close to the next open.
    """
    block = np.array([values[index] for index in file_order])
    row_maxima, row_minima = block.max(axis=0), block.min(axis=0)
    jumps = {
        (open_index, high_index, low_index, close_index): np.nansum(
            np.minimum(np.abs(values[open_index][1:] - values[close_index][:-1]), np.nanmedian(row_maxima - row_minima))
        )
        for open_index, high_index, low_index, close_index in permutations(file_order)
        if min(np.mean(values[high_index] == row_maxima), np.mean(values[low_index] == row_minima))
        >= _MIN_MATCH_FRACTION
    }
    if not jumps:
        return None
    best, runner_up, *_ = sorted(jumps, key=jumps.__getitem__)
    is_decisive = jumps[best] < _MAX_JUMP_RATIO * jumps[runner_up]
    if file_order in jumps:
        return best if is_decisive and len(row_maxima) > _MIN_OVERRIDE_ROWS else file_order
    return best if is_decisive else None


def validate_price_headers(names: list[str], prices: PriceColumns, values: ColumnSamples) -> None:
    """Raise `TapeError` if the sampled `values` contradict the OHLC headers."""
    if prices.high and prices.low:
        indices = [prices.high[0], prices.low[0], prices.close[0]]
        high, low, close = (values[index] for index in indices)
        is_outside_range = (high > 0) & (low > 0) & (close > 0) & ((close > high) | (close < low))
        if is_outside_range.sum() > max(np.count_nonzero(high != low) / 2, _MIN_OVERRIDE_ROWS):
            example = ", ".join(f"{values[index][is_outside_range.argmax()]:g}" for index in indices)
            raise TapeError(
                f"{format_columns(names, indices)} cannot be the high, low and close, as in {example}; "
                "correct the headers"
            )
    if prices.open:
        indices = [prices.open[0], prices.close[0]]
        opens, closes = (values[index] for index in indices)
        close_to_open, open_to_close = np.abs(opens[1:] - closes[:-1]), np.abs(closes[1:] - opens[:-1])
        swapped_count = np.count_nonzero(open_to_close < close_to_open)
        consistent_count = np.count_nonzero(open_to_close > close_to_open)
        if swapped_count > max(_MIN_SWAPPED_RATIO * consistent_count, _MIN_SWAPPED_ROWS):
            raise TapeError(
                f"{format_columns(names, indices)} seem to be swapped: each bar's close continues from the open "
                "before it; correct the headers"
            )


def infer_price_columns(
    headers: ColumnHeaders, values: ColumnSamples, selected_index: int | None
) -> list[PriceColumns]:
    """Return the price columns of each symbol in the header, or one set. `selected_index` is `--price-column`."""
    price_columns = [
        select_price_columns(headers.names, symbol_samples, selected_index)._replace(symbol=symbol)
        for symbol, symbol_samples in group_samples_by_symbol(headers, values).items()
        if selected_index is None or selected_index in symbol_samples
    ]
    if not price_columns:
        raise TapeError(f"found no column of prices among {format_columns(headers.names)}")
    return price_columns


def group_samples_by_symbol(headers: ColumnHeaders, values: ColumnSamples) -> dict[str, ColumnSamples]:
    """Group `values` by the ticker in the header. Without tickers, return one group with an empty name."""
    names, tickers = headers
    if groups := {tickers[index]: {} for index in values if tickers[index] and parse_price_header(names[index])}:
        for index, column in values.items():
            groups.get(tickers[index], {})[index] = column
        return groups
    if _has_one_column_per_ticker(names, values):
        return {names[index]: {index: column} for index, column in values.items()}
    return {"": values} if values else {}


def _has_one_column_per_ticker(names: list[str], values: ColumnSamples) -> bool:
    """Detect a layout such as `Date,AAPL,MSFT`.

    A single upper-case header may be any word, so it must be a known index. `C` may be a ticker as well as a close.
    """
    numeric_headers = [names[index] for index in values]
    price_headers = [header for header in numeric_headers if parse_price_header(header)]
    return (
        all(map(is_ticker if len(numeric_headers) > 1 else find_market_index, numeric_headers))
        and any(len(header) > 2 for header in numeric_headers)
        and not any(map(is_symbol_header, names))
        and 2 * len(price_headers) < len(numeric_headers) == len(set(numeric_headers))
        and all(len(header) == 1 for header in price_headers)
        and all(_is_price_like(column[~np.isnan(column)]) for column in values.values())
    )


def select_price_columns(names: list[str], values: ColumnSamples, selected_index: int | None = None) -> PriceColumns:
    """Select one symbol's columns. A close at `selected_index` takes the OHLC of the same side and adjustment."""
    roles_by_source: dict[tuple[str, bool], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, column in values.items():
        if (name := parse_price_header(names[index])) and np.nan_to_num(column).any():
            roles_by_source[name.side, name.is_adjusted][name.role].append(index)
    if selected_index is not None:
        name = parse_price_header(names[selected_index])
        roles = roles_by_source[name.side, name.is_adjusted] if name and name.role == "close" else {}
        return _combine_sides([_assign_ohlc_roles(selected_index, roles, values)])
    for sides, is_adjusted in _PRICE_SOURCE_PRIORITY:
        side_roles = [roles_by_source[side, is_adjusted] for side in sides]
        close_indices = [_find_close_column(names, roles, values) for roles in side_roles]
        pairs = [(index, roles) for index, roles in zip(close_indices, side_roles, strict=True) if index is not None]
        if len(pairs) == len(sides):
            return _combine_sides([_assign_ohlc_roles(index, roles, values) for index, roles in pairs])
    return _infer_prices_from_values(names, values)


def _find_close_column(names: list[str], roles: dict[str, list[int]], values: ColumnSamples) -> int | None:
    """Return the close column if there is also an open, or else the only price column. Identical columns count once."""
    candidates = roles["close"]
    if not (candidates and roles["open"]):
        # A column named `value` may hold turnover instead, so its values must look like prices.
        candidates = candidates + roles["price"] + [index for index in roles["value"] if _is_price_like(values[index])]
    if any(not np.array_equal(values[candidates[0]], values[index], equal_nan=True) for index in candidates):
        raise _build_ambiguous_price_error(names, candidates)
    return candidates[0] if candidates else None


def _assign_ohlc_roles(close_index: int, roles: dict[str, list[int]], values: ColumnSamples) -> dict[str, int]:
    bar = {"close": close_index} | {role: roles[role][0] for role in ("open", "high", "low") if roles.get(role)}
    change_counts = {role: np.count_nonzero(np.diff(values[index])) for role, index in bar.items()}
    # Quote snapshots repeat the session's open with each last price, and are ticks rather than bars.
    is_snapshot = "open" in bar and change_counts["close"] > _MAX_CLOSE_CHANGES_PER_OPEN * (change_counts["open"] + 1)
    return {"close": close_index} if is_snapshot else bar


def _combine_sides(sides: list[dict[str, int]]) -> PriceColumns:
    """Combine the column indices of `sides`, keeping only the roles that every side has."""
    roles = [role for role in OHLC_FIELDS if all(role in side for side in sides)]
    columns_by_role: dict[str, Any] = {role: tuple(side[role] for side in sides) for role in roles}
    return PriceColumns(**columns_by_role)
