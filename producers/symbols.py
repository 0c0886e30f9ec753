"""Parsing of the symbols given on the command line."""

from collections.abc import Sequence

from ..stream.errors import SettingsError
from ..stream.schema.events import validate_symbol
from ..stream.symbols import canonicalize_symbol


def parse_symbols(arguments: Sequence[str]) -> list[str]:
    """Return the distinct canonical symbols in `arguments`, each of which may be a comma-separated list.

    Aliases are merged (`spx` and `^GSPC` become `SPX`), so that one instrument never has two engine states.
    """
    names = [name.strip() for argument in arguments for name in argument.split(",") if name.strip()]
    if not names:
        raise SettingsError("name at least one symbol")
    return list(dict.fromkeys(validate_symbol(normalize_user_symbol(name)) for name in names))


def normalize_user_symbol(text: str) -> str:
    return canonicalize_symbol(text.upper())
