"""Errors in research input or setup that the user must correct."""

from collections.abc import Iterable

from ..stream.errors import VolstreamError

MAX_NAMES_IN_MESSAGE = 8


class ResearchError(VolstreamError, ValueError):
    """The data, a model or a setting is invalid for a backtest, evaluation or audit."""


class MissingExtraError(VolstreamError, ImportError):
    """A model requires an optional dependency that is not installed."""


def build_multiple_symbols_error(symbols: Iterable[object]) -> ResearchError:
    names = ", ".join(sorted(map(repr, symbols))[:MAX_NAMES_IN_MESSAGE])
    return ResearchError(f"the data holds several symbols, such as {names}; choose one with --symbol")
