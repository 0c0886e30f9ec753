"""Parsing of splits, dividends and rolls, and merging of those that are listed more than once."""

import re
from fractions import Fraction
from itertools import groupby
from math import isclose, isnan, log, nan, prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....stream.schema.events import MAX_FACTOR, Adjustment
from ..errors import TapeError
from ..formats.named_table import NamedTable

_KIND_PATTERNS = {"split": "split|stock.?div|bonus|consolidat", "dividend": "div|cash|distrib|gain", "roll": "roll"}
# Spreadsheets convert 4:1 to the time of day 04:01:00.
_RATIO = re.compile(r"(\d+(?:\.\d+)?)(?:(?P<slash> ?/ ?)| ?: ?|[ -]?for[ -]?)(\d+(?:\.\d+)?)(?::00)?", re.IGNORECASE)
# Two log factors this close are roundings of one ratio, such as 1:15 and 0.07.
_ROUNDING_TOLERANCE = 0.02


def parse_actions(table: NamedTable) -> list[list[dict[str, Any]]]:
    """Return the `Adjustment` fields of each row's actions. Vendors list a split and a dividend in one row."""
    if not any(name in table for name in ("factor", "split", "new_shares", "dividend")):
        raise TapeError(f"{table.source_name}: it needs a column factor, split or dividend")
    factors, splits = _parse_factors(table, "factor"), _parse_factors(table, "split")
    with np.errstate(all="ignore"):
        share_ratios = table.parse_numbers("old_shares") / table.parse_numbers("new_shares")
    splits = np.where(np.isnan(share_ratios), splits, share_ratios)
    amounts = np.nansum([table.parse_numbers("dividend"), table.parse_numbers("capital_gain")], axis=0)
    table.validate_rows(amounts >= 0, "dividend", "is negative")
    actions = []
    cells = zip(table.get_texts("kind"), factors.tolist(), splits.tolist(), amounts.tolist(), strict=True)
    for row, (text, factor, split, amount) in enumerate(cells):
        kind = next((kind for kind, pattern in _KIND_PATTERNS.items() if re.search(pattern, text.lower())), None)
        if kind == "split" and amount and isnan(factor) and isnan(split) and "split" in text.lower():
            split, amount = 1 / amount, 0  # One column holds both ratios and amounts.
        if text and not kind and (table.get_header("kind") == "kind" or (amount and isnan(factor))):
            table.reject_row(row, f"kind {text[:60]!r} is not split, dividend or roll")
        if isnan(factor):
            # Vendors list every day, with a split of 0 or 1 on days without one.
            row_actions = [{"factor": split, "kind": "split"}] * (split not in (0, 1) and not isnan(split))
            row_actions += [{"amount": amount, "kind": "dividend"}] * (amount > 0 and kind in (None, "dividend"))
            factor = nan if not row_actions and isnan(split) and (kind or "dividend" not in table) else 1
        else:
            row_actions = [{"factor": factor, "kind": kind}]
        if isnan(factor) or not all(1 / MAX_FACTOR <= action.get("factor", 1) <= MAX_FACTOR for action in row_actions):
            column = "factor" if "factor" in table else "split"
            table.reject_row(row, f"{column} {table.get_texts(column)[row][:60]!r} is not a factor such as 0.25 or 4:1")
        actions.append(row_actions)
    return actions


def _parse_factors(table: NamedTable, name: str) -> np.ndarray:
    """Return column `name` as factors for earlier prices. In `split`, `4` and `4/1` are 4 for 1, and `5%` 21 for 20."""
    texts = table.get_texts(name)
    ratios = {row: match for row, text in enumerate(texts) if (match := _RATIO.fullmatch(text))}
    numbers = table.parse_numbers(name, skipped_rows=ratios)
    with np.errstate(all="ignore"):
        if name == "split":
            numbers = np.where(numbers == 0, 0, 1 / (numbers + [text.endswith("%") for text in texts]))
        for row, match in ratios.items():
            terms = np.array([match[1], match[3]], float)[:: 1 if name == "factor" and match["slash"] else -1]
            numbers[row] = terms[0] / terms[1] or np.inf
    return numbers


def merge_duplicate_actions(events: list[Adjustment]) -> list[Adjustment]:
    """Return one event for each effective time, kind and known time. Raise `TapeError` if two splits conflict."""
    merged = []
    for _, group in groupby(sorted(events, key=lambda event: (event.at, event.time)), lambda e: (e.at, e.time)):
        distinct: list[Adjustment] = []
        # Prefer a factor with a kind, and then the one with the most exact ratio.
        for event in sorted(group, key=lambda event: (not event.kind, _measure_rounding(event.factor or 1))):
            if not any(_is_same_action(event, other) for other in distinct):
                distinct.append(event)
        for kind in dict.fromkeys(event.kind for event in distinct):
            first, *others = same_kind = [event for event in distinct if event.kind == kind]
            factors = [event.factor for event in same_kind if event.factor]
            if kind == "split" and others:
                raise TapeError(f"{first.symbol} has splits with the factors {factors} at {first.at}; keep one")
            amount = None if factors else sum(event.amount or 0 for event in same_kind)
            merged.append(replace(first, factor=prod(factors) if factors else None, amount=amount))
    return merged


def _measure_rounding(factor: float) -> float:
    return abs(factor - Fraction(factor).limit_denominator(20)) / factor


def _is_same_action(event: Adjustment, other: Adjustment) -> bool:
    if event.factor and other.factor:
        return isclose(log(event.factor), log(other.factor), rel_tol=_ROUNDING_TOLERANCE)
    return event.amount == other.amount
