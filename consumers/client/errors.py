"""Errors that `Client` raises."""

from ...stream.errors import VolstreamError
from ...stream.schema.book import Book
from ...stream.schema.forecast import Forecast


class UnknownBookError(VolstreamError, LookupError):
    """Redis has no record of the book."""


class StaleForecastError(VolstreamError):
    """The symbol's next record is overdue. `forecast` is its latest record."""

    def __init__(self, forecast: Forecast) -> None:
        super().__init__(_format_stale_message(f"the forecast for {forecast.symbol}", forecast))
        self.forecast = forecast


class StaleBookError(VolstreamError):
    """The book's next record is overdue. `book` is its latest record."""

    def __init__(self, book: Book) -> None:
        faults = ", ".join(f"{symbol}: {cause}" for symbol, cause in list(book.faults.items())[:10])
        super().__init__(_format_stale_message(f"the book {book.book}" + (f" ({faults})" if faults else ""), book))
        self.book = book


class RecordFormatError(VolstreamError):
    """A value in Redis is not a record that this version can decode."""


class HistoryGapError(VolstreamError):
    """The history was trimmed past the last record that `Client.follow` returned, so records may be missing."""


def _format_stale_message(subject: str, record: Forecast | Book) -> str:
    return (
        f"{subject} is stale: its bar ended {record.time:%Y-%m-%d %H:%M} UTC "
        f"and it was valid until {record.valid_until:%Y-%m-%d %H:%M} UTC; allow_stale=True reads it"
    )
