"""Forecasts, books and projections as terminal text. A table library would be slow to import and to run."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import typer

from ...consumers.diagnostics import (
    FeedState,
    attribute_volatility_change,
    compute_realized_to_expected,
    describe_constituent_faults,
    describe_status,
    get_feed_state,
    get_last_trade_time,
)
from ...stream.schema.book import Book
from ...stream.schema.forecast import Forecast
from ...stream.schema.projection import Projection

# A header that starts with "<" is left-aligned.
_FORECAST_HEADERS = (
    *("<Symbol", "<Status", "<Bar (UTC)", "Traded", "Price", "vs exp.", "Vol 1h", "Vol 1d", "Vol 22d"),
    *("IV 30d", "VaR 99% 1d", "Jumps", "<"),
)
_BOOK_HEADERS = (
    *("<Book", "<Status", "<Bar (UTC)", "VaR 99% 1d", "Limit", "Used", "Profit today", "Gross", "Net"),
    *("Exceptions", "<"),
)
FORECAST_UNITS_NOTE = (
    "Vol and IV are annualised. VaR is a share of a long position. vs exp. is today's move, with the gap."
)
_COLOURS = {"closed": "bright_black", "replay": "magenta", "halted": "yellow", "stale": "red"}
_SECONDS_PER_UNIT = {"y": 365 * 86_400, "d": 86_400, "h": 3600, "m": 60}


def format_forecasts(forecasts: Iterable[Forecast], now: datetime) -> list[str]:
    return format_forecast_rows(((forecast, get_feed_state(forecast, now)) for forecast in forecasts), now)


def format_books(books: Iterable[Book], now: datetime) -> list[str]:
    rows: list[tuple[Book, FeedState]] = [(book, get_feed_state(book, now)) for book in books]
    return format_table(_BOOK_HEADERS, [(_format_book_cells(*row), row[1]) for row in rows])


def format_forecast_rows(rows: Iterable[tuple[Forecast, FeedState]], now: datetime) -> list[str]:
    return format_table(_FORECAST_HEADERS, [(_format_forecast_cells(*row, now), row[1]) for row in rows])


def format_table(headers: Sequence[str], rows: Sequence[tuple[Sequence[str], FeedState]]) -> list[str]:
    """Align `rows` under `headers`. Each row is its cells and the feed state that selects its colour."""
    cells = [[header.lstrip("<") for header in headers], *(row for row, _ in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    alignments = ["<" if header.startswith("<") else ">" for header in headers]
    layout = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
    header, *lines = (layout.format(*line).rstrip() for line in cells)
    coloured = (
        line if feed_state == "live" else typer.style(line, _COLOURS[feed_state])
        for line, (_, feed_state) in zip(lines, rows, strict=True)
    )
    return [typer.style(header, bold=True), *coloured]


def format_percent(fraction: float | None, digits: int = 1) -> str:
    return "-" if fraction is None else f"{fraction:.{digits}%}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a count of at least 2, such as `90m` or `3h`."""
    unit, size = next(((unit, size) for unit, size in _SECONDS_PER_UNIT.items() if seconds >= 2 * size), ("s", 1))
    return f"{max(seconds, 0) // size:.0f}{unit}"


def format_feed_state(feed_state: FeedState, delay: float = 0) -> str:
    return "delayed" if feed_state == "live" and delay else feed_state.replace("stale", "STALE")


def format_status(forecast: Forecast) -> str:
    detail = f" ({forecast.detail})" if forecast.detail else ""
    return "" if forecast.status == "ok" else f"{forecast.status}: {forecast.reason}{detail}"


def _format_forecast_cells(forecast: Forecast, feed_state: FeedState, now: datetime) -> tuple[str, ...]:
    ratio, last_trade_time = compute_realized_to_expected(forecast), get_last_trade_time(forecast)
    return (
        forecast.symbol,
        format_feed_state(feed_state, forecast.delay),
        f"{forecast.time:%Y-%m-%d %H:%M}",
        f"{format_duration((now - last_trade_time).total_seconds())} ago" if last_trade_time else "-",
        f"{forecast.price:,.2f}" if forecast.price >= 20 else f"{forecast.price:.5g}",
        "-" if ratio is None else f"{ratio:.2f}x",
        *map(format_percent, (forecast.vol_1h, forecast.vol_1d, forecast.vol_22d, forecast.iv_30d)),
        format_percent(forecast.value_at_risk_99_1d, 2),
        str(forecast.jumps_today),
        format_status(forecast),
    )


def _format_book_cells(book: Book, feed_state: FeedState) -> tuple[str, ...]:
    breaches = ["OVER LIMIT"] if (book.limit_used or 0) > 1 else []
    faults = [] if book.status == "ok" else [f"{book.status}: {book.reason}"]
    return (
        book.book,
        format_feed_state(feed_state),
        f"{book.time:%Y-%m-%d %H:%M}",
        f"{book.value_at_risk_99_1d:,.0f}",
        "-" if book.limit is None else f"{book.limit:,.0f}",
        format_percent(book.limit_used, 0),
        f"{book.profit_today:+,.0f}",
        f"{book.gross:,.0f}",
        f"{book.net:,.0f}",
        f"{book.exceptions_99_1d} in {book.exception_days}",
        ", ".join(breaches + faults),
    )


_MAX_LISTED_ITEMS = 3
_MAX_EXPLAINED_RECORDS = 5
_BOOK_UNITS_NOTE = "Amounts are in each book's currency. Exceptions are days that lost more than the VaR."
_PROJECTION_HEADERS = (
    *("<Symbol", "<Status", "<From (UTC)", "<Until (UTC)", "Variance", "Move", "Vol", "Implied", "Age"),
    *("VaR 99% long", "short", "<"),
)
_PROJECTION_UNITS_NOTE = (
    "Move is one standard deviation. Vol and Implied are annualised by calendar days. Age is of the oldest quote used."
)


def format_report(records: Sequence[Any], now: datetime) -> list[str]:
    """Format forecasts or books as a table, followed by notes on each if there are only a few."""
    explained = records if len(records) <= _MAX_EXPLAINED_RECORDS else ()
    if isinstance(records[0], Book):
        lines = [*format_books(records, now), _BOOK_UNITS_NOTE]
        notes = {book.book: list(_iter_book_notes(book)) for book in explained}
    else:
        lines = [*format_forecasts(records, now), FORECAST_UNITS_NOTE]
        notes = {forecast.symbol: list(_iter_forecast_notes(forecast, now)) for forecast in explained}
    return lines + ["\n  ".join([f"\n{name}", *note_lines]) for name, note_lines in notes.items() if note_lines]


def _iter_forecast_notes(forecast: Forecast, now: datetime) -> Iterator[str]:
    if description := describe_status(forecast):
        yield description
    if changes := attribute_volatility_change(forecast):
        parts = ", ".join(f"{label.lower()} {100 * part:+.1f}" for label, part in changes.items() if abs(part) >= 5e-4)
        previous_vol = forecast.vol_1d - sum(changes.values())
        yield f"Vol 1d was {previous_vol:.1%} at the last close" + (f". In points since: {parts}." if parts else ".")
    if forecast.vol_1d_percentile is not None:
        yield f"Vol 1d is above {forecast.vol_1d_percentile:.0%} of its closes in the last year."
    if due_time := forecast.next_announcement_time:
        countdown = f", in {format_duration((due_time - now).total_seconds())}" if due_time > now else ""
        share = forecast.announcement_share_1d
        part = f" Announcements are {share:.0%} of the next day's variance." if share else ""
        yield f"Next announcement: {forecast.next_announcement} at {due_time:%Y-%m-%d %H:%M} UTC{countdown}.{part}"


def _iter_book_notes(book: Book) -> Iterator[str]:
    if description := describe_constituent_faults(book):
        yield description
    if largest := sorted(book.contributions.items(), key=lambda item: -item[1])[:_MAX_LISTED_ITEMS]:
        yield ("Largest parts of the VaR: " + ", ".join(f"{name} {amount:,.0f}" for name, amount in largest) + ".")
    if book.exception_dates:
        yield "Latest exceptions: " + ", ".join(map(str, book.exception_dates[-_MAX_LISTED_ITEMS:])) + "."


def format_projections(projections: Sequence[tuple[Forecast, Projection]], now: datetime) -> list[str]:
    rows = []
    for forecast, projection in projections:
        feed_state = get_feed_state(forecast, now)
        cells = (
            forecast.symbol,
            format_feed_state(feed_state, forecast.delay),
            f"{forecast.time:%Y-%m-%d %H:%M}",
            f"{projection.until.astimezone(UTC):%Y-%m-%d %H:%M}",
            f"{projection.variance:.4g}",
            format_percent(projection.variance**0.5, 2),
            *map(format_percent, (projection.calendar_vol, projection.implied_vol)),
            "-" if projection.implied_age is None else format_duration(projection.implied_age),
            format_percent(projection.value_at_risk_99, 2),
            format_percent(projection.value_at_risk_99_short, 2),
            format_status(forecast),
        )
        rows.append((cells, feed_state))
    return [*format_table(_PROJECTION_HEADERS, rows), _PROJECTION_UNITS_NOTE]
