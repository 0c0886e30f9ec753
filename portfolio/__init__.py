"""Portfolio risk: forecast records and positions in, book records with P&L and value at risk out."""

from .books import Books, parse_state_book, parse_state_symbol

__all__ = ["Books", "parse_state_book", "parse_state_symbol"]
