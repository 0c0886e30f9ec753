"""The scale and currency that a header's note or a title states, as in `Value (USD mn)` or `in thousands of EUR`."""

import re
from math import prod
from typing import NamedTuple

from .....stream.symbols import CURRENCY_PATTERN
from ...aliases import ALIASES
from ...errors import TapeError

# `$` and `¥` are kept as they are, because each denotes several currencies.
CURRENCY_BY_SIGN = {"$": "$", "¥": "¥", "€": "EUR", "£": "GBP", "₹": "INR"}
_CURRENCY_BY_WORD = CURRENCY_BY_SIGN | {
    "us$": "USD", "c$": "CAD", "a$": "AUD", "hk$": "HKD", "dollar": "$", "euro": "EUR", "pound": "GBP", "yen": "JPY",
    "rs": "INR", "rupee": "INR", "rmb": "CNY", "gbx": "GBX", "pence": "GBX", "local": "local", "base": "base",
}  # fmt: skip
_SCALE_BY_WORD = {
    word: scale
    for scale, words in {
        1e3: "k 000 1000 thousand thou ths tsd",
        1e5: "lakh lac",
        1e6: "m mm mn mil mill mio mln million 000000 1000000",
        1e7: "cr crore",
        1e9: "b bn bil bln mrd billion",
        1e12: "tn trn trillion",
    }.items()
    for word in words.split()
}
_NEUTRAL_WORDS = {
    *("in", "at", "x", "mtm", "eod", "signed", "equivalent", "1d", "day", "no", "only", "unless", "except", "for"),
    *re.findall("[a-z]+", " ".join(" ".join([name, *aliases]) for name, aliases in ALIASES["positions"].items())),
}
_CURRENCY = f"(?:{CURRENCY_PATTERN[1:-1]}|{'|'.join(map(re.escape, _CURRENCY_BY_WORD))})"
_SCALE = f"(?:{'|'.join(_SCALE_BY_WORD)})"
# `T` for thousand exists only as a prefix, as in `TEUR`.
_UNIT_WORD = re.compile(rf"(?:({_SCALE}|t)?({_CURRENCY}))?x?({_SCALE})?s?", re.IGNORECASE)
_WORD = r"[\w$€£¥₹%]+"
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")


class Unit(NamedTuple):
    """A scale, and a currency: a code, an ambiguous sign, `local`, `base`, or empty if none is stated."""

    scale: float = 1.0
    currency: str = ""

    def __str__(self) -> str:
        return f"{f'x{self.scale:,.0f}' if self.scale != 1 else ''} {self.currency}".strip()


def parse_unit(note: str) -> Unit:
    """Return the unit in a header's `note`. Raise `TapeError` for a word that is not understood.

    >>> parse_unit("(TEUR)"), parse_unit("(in $'000s)")
    (Unit(scale=1000.0, currency='EUR'), Unit(scale=1000.0, currency='$'))
    """
    if "%" in note:
        raise TapeError("it is in percent, and must be an amount")
    units = []
    for word in re.findall(_WORD, _remove_grouping(_DATE.sub("", note))):
        if unit := _parse_word(word):
            units.append(unit)
        elif word.casefold() not in _NEUTRAL_WORDS:
            raise TapeError(f"{word!r} is not a known unit; write one such as (USD millions), or remove the note")
    return _combine_units(units)


def find_title_unit(title: str) -> Unit:
    """Return the unit that a title or footnote states. A share class (`B USD`) or an amount (`5 million`) is none."""
    units = []
    title = re.sub(rf"\bof\b|(?<![\d.,'’])[1-9][\d.,]*(?<!1,000)(?<!1000) ?{_SCALE}\b", " ", title, flags=re.IGNORECASE)
    phrase_pattern = rf"(\bin +|[(\[:] *)?((?:(?<![\w$])(?=[\w$€£¥₹]){_UNIT_WORD.pattern}(?![\w$€£¥₹])[ .]*)+)"
    for match in re.finditer(phrase_pattern, title := _remove_grouping(title), re.IGNORECASE):
        prefix, words = (match[1] or "").strip().casefold(), re.findall(_WORD, match[2])
        unit = _combine_units([unit for word in words if (unit := _parse_word(word))])
        if unit.currency in ("local", "base") or words == ["1000"]:
            continue
        # Half of a unit, as in `in USD zillions` or `in millions of zloty`, must not be followed by an unknown word.
        is_partial = prefix == "in" and bool(unit.currency) == (unit.scale == 1)
        if is_partial and (rest := re.match(r"[a-z]+" if unit.scale != 1 else r"[a-z]+$", title[match.end() :])):
            parse_unit(rest[0])
        is_explicit = any(len(word) > 2 and word.casefold().endswith("s") for word in words)
        is_scaled_currency = unit.currency and unit.scale != 1 and (prefix or min(map(len, words)) > 1)
        if prefix == "in" or is_scaled_currency or (unit.scale != 1 and (is_explicit or (prefix and words == ["000"]))):
            units.append(unit)
    return _combine_units(list(dict.fromkeys(units)))


def _remove_grouping(text: str) -> str:
    return re.sub(r"['’]|(?<=\d)[,. ](?=000)", "", text).replace("GBp", "GBX")


def _parse_word(word: str) -> Unit | None:
    if not (match := _UNIT_WORD.fullmatch(word.casefold())) or not any(match.groups()):
        return None
    prefix, currency, suffix = match.groups("")
    scale = prod(1e3 if text == "t" else _SCALE_BY_WORD[text] for text in (prefix, suffix) if text)
    return Unit(scale, _CURRENCY_BY_WORD.get(currency, currency.upper()))


def _combine_units(units: list[Unit]) -> Unit:
    """Multiply the scales, and take the most specific currency."""
    currencies = [unit.currency for unit in units]
    currency = max(currencies, key=lambda text: (text.isupper(), len(text)), default="")
    return Unit(prod(unit.scale for unit in units), currency)
