"""User options for the properties of a tape that cannot be inferred from the file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo

from ...stream.schema.events import validate_symbol
from ...stream.times import to_micros
from .errors import TapeError
from .formats.timestamps import find_zone

type ProgressCallback = Callable[[float, float | None], None]

MIN_TIMESTAMP, MAX_TIMESTAMP = -(2**62), 2**62
_CHOICES = {"label": ("start", "end"), "date_order": ("dmy", "mdy", "ymd"), "decimal": (".", ",")}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class TapeOptions:
    """Options for reading tapes. An omitted option is inferred from the file.

    Parameters
    ----------
    symbol
        The symbol to select from a multi-symbol tape, or the name to give a single-symbol tape.
    timezone
        The time zone of timestamps that specify none. The default is the exchange's.
    label
        Whether a bar's timestamp is its `start` or its `end`.
    start, end
        Bars before `start` only warm up the models, and bars after `end` are not read.
        A date includes that whole day.
    date_order
        `dmy`, `mdy` or `ymd`, for dates such as 01/02/2024.
    decimal
        The decimal mark, for prices such as 1,234.
    time_column, price_column
        A column name, or a 1-based column number.
    extended_hours
        Accept a tape that lies mostly outside regular hours. Those rows are still skipped.
    local_epochs
        Interpret epochs as wall-clock time in `timezone` instead of UTC, as some broker servers write them.
    """

    symbol: str | None = None
    timezone: str | None = None
    label: str | None = None
    start: str | date | None = None
    end: str | date | None = None
    date_order: str | None = None
    decimal: str | None = None
    time_column: str | None = None
    price_column: str | None = None
    extended_hours: bool = False
    local_epochs: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                allowed = " or ".join(map(repr, choices))
                raise TapeError(f"--{name.replace('_', '-')} is {allowed}, not {getattr(self, name)!r}")
        if self.symbol is not None:
            validate_symbol(self.symbol)
        if self.timezone and not find_zone(self.timezone):
            raise TapeError(
                f"no time zone is named {self.timezone!r}; use a name such as America/New_York, UTC or +05:30"
            )
        first, last = self.compute_time_range("UTC")
        if first > last:
            raise TapeError(f"--from {self.start} is after --to {self.end}")

    def resolve_zone(self, exchange_zone: str) -> tzinfo | None:
        """Return the zone of the `timezone` option, or else `exchange_zone`."""
        return find_zone(self.timezone or exchange_zone)

    def compute_time_range(self, exchange_zone: str) -> tuple[int, int]:
        """Return the earliest and latest bar end that `start` and `end` include, in microseconds."""
        zone = self.resolve_zone(exchange_zone)
        # The bar that ends at midnight belongs to the day before.
        first = self.start and _parse_time_bound(self.start, zone, "--from") + _is_date_only(self.start)
        last = self.end and _parse_time_bound(self.end, zone, "--to", day_offset=_is_date_only(self.end))
        return first or MIN_TIMESTAMP, last or MAX_TIMESTAMP


def _is_date_only(value: str | date) -> bool:
    return bool(_ISO_DATE.fullmatch(str(value)))


def _parse_time_bound(value: str | date, zone: tzinfo | None, flag: str, day_offset: int = 0) -> int:
    """Return the ISO date or time `value` plus `day_offset` days, in UTC microseconds. `flag` is named in the error."""
    try:
        if not _ISO_DATE.match(str(value)):
            raise ValueError
        time = datetime.fromisoformat(str(value)) + timedelta(days=day_offset)
        return to_micros(time if time.tzinfo else time.replace(tzinfo=zone))
    except ValueError, OverflowError:
        raise TapeError(f"{flag} takes a date or time such as 2024-01-31 or 2024-01-31T14:30, not {value!r}") from None
