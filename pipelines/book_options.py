"""The portfolio options that `replay`, `live` and `books` share."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from ..portfolio import Books
from ..producers.files.formats.table import TableSource
from ..producers.files.side_files.positions import read_books
from ..stream.currencies import parse_currency_pair
from ..stream.errors import SettingsError
from ..stream.schema.book import Position, PositionMode, validate_currency
from ..stream.schema.market_update import MarketUpdate
from ..stream.settings import EngineSettings


@dataclass(frozen=True)
class BookOptions:
    """How positions are read and valued. With no `position_mode`, a file that looks like snapshots is refused."""

    base_currency: str | None = None
    position_mode: PositionMode | None = None
    timezone: str | None = None
    date_order: str | None = None
    on_summary: Callable[[str], object] = logging.getLogger("volstream.books").info

    def __post_init__(self) -> None:
        if self.base_currency is not None:
            validate_currency(self.base_currency)
        if self.position_mode not in (None, *get_args(PositionMode)):
            raise SettingsError(f"position_mode must be changes or snapshot, not {self.position_mode!r}")

    def read_positions(self, source: TableSource) -> list[Position]:
        """Read a books file. Raise `VolstreamError` if it is invalid, or if `Books` would reject its rows."""
        positions = read_books(
            source,
            self.timezone,
            date_order=self.date_order,
            position_mode=self.position_mode,
            base_currency=self.base_currency,
            on_summary=self.on_summary,
        )
        self.create_books(EngineSettings()).define(positions)
        return positions

    def create_books(self, settings: EngineSettings, owns: Callable[[str], bool] = lambda _: True) -> Books:
        return Books(
            base_currency=self.base_currency,
            position_mode=self.position_mode or "changes",
            owns=owns,
            calendars=settings.get_calendar_by_name,
        )

    def list_required_symbols(
        self, positions: Sequence[Position], settings: EngineSettings, available_symbols: Iterable[str]
    ) -> list[str]:
        """Return the symbols whose prices `positions` need. A rate in `available_symbols` keeps that spelling."""
        books, no_updates = self.create_books(settings), np.zeros(0, MarketUpdate.dtype)
        for symbol in [*list_priced_symbols(positions), *filter(parse_currency_pair, available_symbols)]:
            books.add_market_updates(symbol, settings.get_calendar_name(symbol), no_updates)
        books.define(positions)
        return books.symbols


def list_priced_symbols(positions: Iterable[Position]) -> list[str]:
    """Return the distinct symbols of `positions`, except those of cash."""
    return list({position.symbol: None for position in positions if position.symbol and position.instrument != "cash"})
