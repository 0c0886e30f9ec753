"""Prometheus metrics of each book's latest record."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from math import isnan

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...stream.runtime.metrics import ServiceMetrics
from ...stream.schema.book_batch import STATUS_BY_REASON_CODE, BookBatch, BookRiskSummary, get_numeric_columns
from ...stream.schema.forecast import STATUSES
from ...stream.times import SECOND


class PortfolioMetrics(Collector):
    """Book gauges and counters, registered in the registry of `service`."""

    def __init__(self, service: ServiceMetrics) -> None:
        self._summaries: dict[str, BookRiskSummary] = {}
        self._record_counter = service.create_counter("book_records_total", "Book records published")
        self.is_file_refused = False
        service.registry.register(self)

    def record_published(self, batches: Iterable[BookBatch]) -> None:
        for batch in batches:
            self._record_counter.inc(len(batch))
            rows = batch.take_last(1).rows
            value_at_risk = get_numeric_columns(rows)["value_at_risk_99_1d"]
            columns = rows["book"], rows["reason"], rows["valid_until"], value_at_risk, rows["limit"]
            for book, *fields in zip(*(column.tolist() for column in columns), strict=True):
                self._summaries[batch.books[int(book)]] = BookRiskSummary(*fields)

    def record_restored(self, summaries: Mapping[str, BookRiskSummary]) -> None:
        """Track restored books, so that one with no new records is reported as stale. Newer records are kept."""
        self._summaries = {**summaries, **self._summaries}

    def remove_books(self, books: Iterable[str]) -> None:
        for book in books:
            self._summaries.pop(book, None)

    def collect(self) -> Iterator[Metric]:
        books = self._summaries.copy()
        counts = Counter(STATUS_BY_REASON_CODE[summary.reason] for summary in books.values())
        status_gauge = GaugeMetricFamily("volstream_books", "Books by their latest record", labels=["status"])
        for status in STATUSES:
            status_gauge.add_metric([status], counts[status])
        risk_gauge, limit_gauge, valid_until_gauge = (
            GaugeMetricFamily(f"volstream_book_{name}", help_text, labels=["book"])
            for name, help_text in [
                ("value_at_risk", "99% one-day value at risk, in the book's currency"),
                ("limit", "The limit on that value at risk"),
                ("valid_until_timestamp_seconds", "When the next record is overdue"),
            ]
        )
        for book, summary in books.items():
            risk_gauge.add_metric([book], summary.value_at_risk)
            valid_until_gauge.add_metric([book], summary.valid_until / SECOND)
            if not isnan(summary.limit):
                limit_gauge.add_metric([book], summary.limit)
        yield GaugeMetricFamily(
            "volstream_books_file_refused", "1 while the books file's latest version is refused", self.is_file_refused
        )
        yield from (status_gauge, risk_gauge, limit_gauge, valid_until_gauge)
