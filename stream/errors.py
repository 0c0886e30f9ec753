"""Errors that the user can fix. The command line prints them without a traceback."""


class VolstreamError(Exception):
    """Base class of every error that volstream raises deliberately."""


class SettingsError(VolstreamError, ValueError):
    """A setting is invalid."""


class EventError(VolstreamError, ValueError):
    """An event is invalid. `cause` is one of a few fixed strings, so it can be used as a metric label."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class StateError(VolstreamError):
    """Saved state is incompatible with this engine, or corrupt."""


class UnknownSymbolError(VolstreamError, KeyError):
    """Redis has no forecast for the symbol, or an `Engine` has no state for it."""

    __str__ = Exception.__str__  # `KeyError` would quote the message.
