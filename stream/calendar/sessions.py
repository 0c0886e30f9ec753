"""The record type in which kernels read a calendar's sessions."""

from ..jit.record import Record


class SessionRow(Record):
    """One trading session. Times are in microseconds. Without a lunch break, both break times equal `close`.

    `date` is in days since the Unix epoch. `assumed` flags sessions after the calendar's last known holiday. `bars` is
    the session's bar count and `usual_bars` its rolling median; `days_a_year` is the annualisation factor.
    """

    open: int
    break_start: int
    break_end: int
    close: int
    morning_bars: int
    bars: int
    date: int
    assumed: int
    usual_bars: int
    days_a_year: int


MAX_BARS_PER_DAY = 300
NO_BAR = -1
