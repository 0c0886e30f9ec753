"""Engine settings: everything besides the events that determines the engine's output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from .calendar.session_changes import SessionChange, parse_session_changes
from .errors import SettingsError
from .schema.forecast import MODELS
from .symbols import DEFAULT_CALENDAR, canonicalize_symbol, infer_calendar_name

if TYPE_CHECKING:
    from .calendar.calendars import Calendar


@dataclass(frozen=True)
class EngineSettings:
    """Settings of an `Engine`. An invalid value raises `SettingsError`.

    Parameters
    ----------
    calendar
        Calendar name for every symbol that `calendars` does not list. If None, it is inferred for a well-known index, a
        currency pair or a symbol with an exchange suffix such as `.L`, and is XNYS for any other symbol.
    calendars
        Calendar names by symbol.
    grace_seconds
        Seconds from the time that the next record is due until `valid_until`.
    max_symbols
        Maximum number of symbols. Events of additional symbols are rejected.
    models
        The base models that the ensemble may use. Every model still runs and publishes its own forecast.
    announcements
        Whether to use the built-in announcement schedule. `announcement` events apply in either case.
    sessions
        Custom sessions, closures and hours in local time, by calendar and then by date or date range:
        `{"XBOM": {"2026-02-01": "09:15-15:30", "2026-03-02..2026-03-04": "closed"}}`.

    Examples
    --------
    >>> settings = EngineSettings(calendars={"ISF": "XLON"})
    >>> [settings.get_calendar_name(symbol) for symbol in ("ISF", "EURUSD", "AAPL")]
    ['XLON', 'FX', 'XNYS']
    """

    calendar: str | None = None
    calendars: Mapping[str, str] = field(default_factory=dict)
    grace_seconds: float = 120.0
    max_symbols: int = 200_000
    models: tuple[str, ...] = MODELS
    announcements: bool = True
    sessions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.grace_seconds <= 86_400:
            raise SettingsError(f"grace_seconds must be from 0 to 86400, not {self.grace_seconds}")
        if self.max_symbols < 1:
            raise SettingsError(f"max_symbols must be at least 1, not {self.max_symbols}")
        if not self.models or not set(self.models) <= set(MODELS):
            raise SettingsError(f"models must be some of {', '.join(MODELS)}, not {self.models}")
        for symbol, name in self.calendars.items():
            if not (isinstance(name, str) and name):
                raise SettingsError(f"the calendar of {symbol} must be a name such as XLON, not {name!r}")
        for name, entries in self.sessions.items():
            parse_session_changes(name, entries)

    def get_symbol_calendar(self, symbol: str, saved_calendar_name: str | None = None) -> Calendar:
        """Return the calendar of `symbol`, including custom sessions.

        `saved_calendar_name` is the calendar of the symbol's saved state. If that is the default calendar, or the same
        exchange with different hours, the symbol keeps it until the user configures a calendar.
        """
        name = self.get_calendar_name(symbol)
        if saved_calendar_name and saved_calendar_name in (DEFAULT_CALENDAR, name.partition("_")[0]):
            name = self._get_configured_calendar_name(symbol) or saved_calendar_name
        return self.get_calendar_by_name(name)

    def get_calendar_by_name(self, name: str) -> Calendar:
        """Return the calendar `name`, including custom sessions."""
        from .calendar.calendars import get_calendar

        calendar = get_calendar(name)
        changes = self.get_session_changes(calendar.name)
        return get_calendar(name, changes) if changes else calendar

    def get_session_changes(self, calendar_name: str) -> tuple[SessionChange, ...]:
        """Return the custom sessions of the calendar with the canonical name `calendar_name`."""
        return self._session_changes.get(calendar_name, ())

    def get_calendar_name(self, symbol: str) -> str:
        return self.find_calendar_name(symbol) or DEFAULT_CALENDAR

    def find_calendar_name(self, symbol: str) -> str | None:
        """Return the configured or inferred calendar name, or None if only the default would apply."""
        return self._get_configured_calendar_name(symbol) or infer_calendar_name(symbol)

    def _get_configured_calendar_name(self, symbol: str) -> str | None:
        return (
            self.calendars.get(symbol)
            or self._calendars_by_canonical_symbol.get(canonicalize_symbol(symbol).upper())
            or self.calendar
        )

    @cached_property
    def _calendars_by_canonical_symbol(self) -> dict[str, str]:
        return {canonicalize_symbol(symbol).upper(): name for symbol, name in self.calendars.items()}

    @cached_property
    def _session_changes(self) -> dict[str, tuple[SessionChange, ...]]:
        """Session changes by canonical calendar name, since `sessions` may use an alias."""
        from .calendar.calendars import get_calendar

        entries_by_calendar: dict[str, dict[str, str]] = {}
        for name, entries in self.sessions.items():
            entries_by_calendar.setdefault(get_calendar(name).name, {}).update(entries)
        return {name: parse_session_changes(name, entries) for name, entries in entries_by_calendar.items()}
