"""The records of `volstream live`, shown in the terminal and passed to the monitor."""

from datetime import UTC, datetime

import typer

from ...monitor import MemoryRecordSource
from ...pipelines.live.portfolio import PortfolioUpdate
from ...pipelines.live.session import LiveSession
from ...stream.schema.book import Book
from ...stream.schema.forecast import Forecast
from ...stream.schema.forecast_batch import ForecastBatch
from .records import format_books, format_forecasts


class LiveDisplay:
    """Publishes records to the monitor's `source`, and buffers the latest so that a bar prints one table."""

    def __init__(self, session: LiveSession) -> None:
        self._feed = feed = session.feed
        self.source = MemoryRecordSource(
            f"Live from {feed.source_name}", settings=feed.settings, get_outlook=session.engine.outlook
        )
        self._forecasts: dict[str, Forecast] = {}
        self._books: dict[str, Book] = {}

    def show_books(self, update: PortfolioUpdate) -> None:
        self.source.publish_books(update.records, update.removed_books)
        self._books |= {record.book: record for record in update.records}

    def show_forecasts(self, batch: ForecastBatch | None) -> None:
        """Print once every symbol has a record, or when the feed is idle (`batch` is None)."""
        if batch:
            self.source.publish(batch)
            (self._forecasts[batch.symbol],) = batch[-1:].to_forecasts()
        if not self._feed.once and (not batch or len(self._forecasts) == len(self._feed.symbols)):
            self.flush()

    def flush(self) -> None:
        now = datetime.now(UTC)
        if self._forecasts:
            typer.echo("\n".join(format_forecasts(self._forecasts.values(), now)))
        if self._books:
            typer.echo("\n".join(format_books(self._books.values(), now)))
        self._forecasts, self._books = {}, {}
