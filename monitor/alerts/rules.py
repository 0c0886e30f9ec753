"""Alert rules, parsed from the `[alerts]` table of `volstream.toml`."""

from dataclasses import dataclass, field
from difflib import get_close_matches
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx
import msgspec

from ...stream.errors import SettingsError
from ...stream.symbols import canonicalize_symbol
from ..record_kinds import BOOK_RECORDS, SYMBOL_RECORDS, RecordKind

Severity = Literal["critical", "warning", "info"]
Minutes = Annotated[float, msgspec.Meta(ge=0, le=24 * 60)]
Names = str | Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]

_WILDCARD = "*"
_OVERDUE_RULE = {"field": "condition", "equals": ["stale", "unreadable"], "for_minutes": 2, "severity": "critical"}
DEFAULT_RULES: dict[str, dict[str, Any]] = {
    "large_move": {"title": "Moving far more than expected", "field": "vs_expected", "above": 2.5},
    "extreme_volatility": {
        "title": "Volatility forecast at the top of its year",
        "field": "vol_1d_percentile",
        "above": 0.99,
    },
    "wrong_calendar": {"title": "Ticks do not fit the calendar", "field": "detail", "equals": "wrong_calendar"},
    "no_forecast": {"title": "No current forecast", **_OVERDUE_RULE},
    "over_limit": {
        "title": "Value at risk over its limit",
        "books": _WILDCARD,
        "field": "limit_used",
        "above": 1,
        "severity": "critical",
    },
    "positions_refused": {
        "title": "Books file refused, so positions are outdated",
        "books": _WILDCARD,
        "field": "detail",
        "equals": "positions_refused",
        "severity": "critical",
    },
    "no_book": {"title": "No current risk figures", "books": _WILDCARD, **_OVERDUE_RULE},
}
# A larger threshold on a decimal field is assumed to be a percentage entered by mistake.
_MAX_DECIMAL_THRESHOLD = 5


class AlertRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A condition on `field` of a symbol's record, or of a book's if `books` is set.

    The condition must be true for `for_minutes` to raise an alert, and false for `calm_minutes` to raise another.
    """

    field: str
    title: str
    above: float | None = None
    below: float | None = None
    equals: bool | str | tuple[str, ...] | None = None
    symbols: Names | None = None
    books: Names | None = None
    severity: Severity = "warning"
    for_minutes: Minutes = 0
    calm_minutes: Minutes = 60
    enabled: bool = True

    @property
    def record_kind(self) -> RecordKind:
        return BOOK_RECORDS if self.books else SYMBOL_RECORDS

    @property
    def names(self) -> tuple[str, ...]:
        return _to_tuple(self.books or self.symbols or _WILDCARD)

    def matches_name(self, name: str) -> bool:
        return any(
            pattern in (_WILDCARD, name) or canonicalize_symbol(pattern) == canonicalize_symbol(name)
            for pattern in self.names
        )

    def matches_value(self, value: Any) -> bool:
        if value is None:
            return False
        if self.equals is not None:
            return value in _to_tuple(self.equals)
        return (self.above is not None and value > self.above) or (self.below is not None and value < self.below)

    def describe_condition(self) -> str:
        """Format the condition for display, such as "above 40.0%"."""
        if self.equals is not None:
            return " or ".join(self.record_kind.format_value(self.field, value) for value in _to_tuple(self.equals))
        bounds = {"above": self.above, "below": self.below}.items()
        return " or ".join(
            f"{side} {self.record_kind.format_value(self.field, bound)}" for side, bound in bounds if bound is not None
        )


@dataclass(frozen=True)
class AlertSettings:
    """Alert rules by name, and the webhook URL. Delivery state persists in `state_directory`, if it is set."""

    rules: dict[str, AlertRule]
    webhook: str | None = field(default=None, repr=False)
    state_directory: Path | None = None


class _AlertsTable(msgspec.Struct, forbid_unknown_fields=True):
    """Schema of the `[alerts]` table."""

    webhook: str = ""
    defaults: bool = True
    rules: dict[str, dict[str, Any]] = {}


def parse_alert_settings(table: dict[str, Any], state_directory: Path | None = None) -> AlertSettings:
    """Parse the `[alerts]` TOML `table`, and raise `SettingsError` if a rule or the webhook URL is invalid.

    A rule with the name of a default rule overrides only the keys that it sets. Webhook delivery state persists in
    `state_directory`, if it is set.
    """
    config = _convert_table(table, _AlertsTable, "[alerts]")
    names = {**(DEFAULT_RULES if config.defaults else {}), **config.rules}
    rules = {name: _parse_rule(name, config.rules.get(name, {})) for name in names}
    enabled = {name: rule for name, rule in rules.items() if rule.enabled}
    return AlertSettings(enabled, _validate_url(config.webhook.strip()) if config.webhook else None, state_directory)


def _parse_rule(name: str, overrides: dict[str, Any]) -> AlertRule:
    table_name = f"[alerts.rules.{name}]"
    rule = _convert_table(
        {"title": name.replace("_", " ")} | DEFAULT_RULES.get(name, {}) | overrides, AlertRule, table_name
    )
    if reason := _find_rule_error(rule):
        raise SettingsError(f"{table_name} in volstream.toml: {reason}")
    return rule


def _find_rule_error(rule: AlertRule) -> str | None:
    """Return the reason why `rule` is invalid, or None if it is valid."""
    record_kind, name = rule.record_kind, rule.field
    bounds = [bound for bound in (rule.above, rule.below) if bound is not None]
    if rule.symbols and rule.books:
        return "give `symbols` or `books`, not both"
    if name not in record_kind.field_types:
        spelling_hint = "".join(
            f"; did you mean {match}?" for match in get_close_matches(name, record_kind.field_types, 1)
        )
        book_hint = '; for a book, add books = "*"' if name in BOOK_RECORDS.field_types else ""
        hint = book_hint or spelling_hint
        return f"a {record_kind.key_field} has no numeric, string or boolean field named {name!r}{hint}"
    field_type = record_kind.field_types[name]
    if field_type is float:
        if not bounds or rule.equals is not None or not all(map(isfinite, bounds)):
            return f"{name} is a number, so give `above`, `below` or both"
        if len(bounds) == 2 and bounds[0] < bounds[1]:
            return f"`above` must be the greater bound, but it is {rule.above} and `below` is {rule.below}"
        if record_kind.is_percent_field(name) and (largest := max(map(abs, bounds))) > _MAX_DECIMAL_THRESHOLD:
            return f"{name} is a decimal: write {largest / 100:g} for {largest:g}%"
    elif bounds or rule.equals is None:
        return f"{name} is not a number, so give `equals`"
    elif field_type is str:
        return f"{name} is a string, so quote its value" if isinstance(rule.equals, bool) else None
    elif not set(_to_tuple(rule.equals)) <= set(field_type):
        return f"{name} can equal only {msgspec.json.encode(field_type).decode()}"
    return None


def _convert_table(table: dict[str, Any], struct_type: Any, table_name: str) -> Any:
    try:
        return msgspec.convert({key.replace("-", "_"): value for key, value in table.items()}, struct_type)
    except msgspec.ValidationError as error:
        raise SettingsError(f"{table_name} in volstream.toml: {error}") from None


def _validate_url(text: str) -> str:
    """Return `text` if it is an HTTP(S) URL. The error omits the URL, because it is a secret."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SettingsError("the alerts' webhook must be a URL that starts with https:// or http://")
    return text


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
