"""The forecast and portfolio summaries that `volstream replay` prints."""

from pathlib import Path

from rich.console import Console
from rich.table import Table

from ...pipelines.replay.portfolio import PortfolioReplay
from ...pipelines.replay.runner import ReplayRunner
from ...stream.schema.forecast import HORIZONS

_MAX_SYMBOL_ROWS = 20
# Wide enough that no cell is truncated; a narrow terminal wraps the lines itself.
_CONSOLE_WIDTH = 250


def create_plain_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, width=_CONSOLE_WIDTH)


def print_replay_summary(runner: ReplayRunner, output_path: Path | None) -> None:
    console = create_plain_console()
    console.print(runner.tape.format_summary())
    console.print(runner.describe_counts())
    forecasts = f"{runner.forecast_count:,} forecast{'s' * (runner.forecast_count != 1)}"
    console.print(
        f"Wrote {forecasts} to {output_path}." if output_path else f"Made {forecasts}; --out FILE saves them."
    )
    table = Table("Symbol", "Last bar (UTC)", "Price", *HORIZONS, "Status", box=None, pad_edge=False)
    for symbol in sorted(runner.latest_forecasts)[:_MAX_SYMBOL_ROWS]:
        record = runner.latest_forecasts[symbol]
        vols = (f"{getattr(record, f'vol_{horizon}'):.1%}" for horizon in HORIZONS)
        status = f"{record.status}: {record.detail or record.reason}" if record.reason else record.status
        table.add_row(symbol, f"{record.time:%Y-%m-%d %H:%M}", f"{record.price:.7g}", *vols, status)
    console.print("\nLatest forecasts, as annualised volatility:")
    console.print(table)
    if len(runner.latest_forecasts) > _MAX_SYMBOL_ROWS:
        console.print(f"and {len(runner.latest_forecasts) - _MAX_SYMBOL_ROWS:,} more symbols")


_MAX_BOOK_ROWS, _MAX_LISTED_FAULTS = 20, 3


def print_portfolio_summary(portfolios: PortfolioReplay, output_path: Path | None) -> None:
    console = create_plain_console()
    records = f"{portfolios.record_count:,} book record{'s' * (portfolios.record_count != 1)}"
    console.print(
        f"\nWrote {records} to {output_path}." if output_path else f"\nMade {records}; --books-out FILE saves them."
    )
    headers = "Book", "Last bar (UTC)", "Gross", "Net", "1-day 99% VaR", "Of limit", "Exceptions", "Status"
    table = Table(*headers, box=None, pad_edge=False)
    for name in sorted(portfolios.latest_records)[:_MAX_BOOK_ROWS]:
        book = portfolios.latest_records[name]
        faults = [f"{symbol} {cause}" for symbol, cause in book.faults.items()]
        fault_list = ", ".join(faults[:_MAX_LISTED_FAULTS]) + ", ..." * (len(faults) > _MAX_LISTED_FAULTS)
        table.add_row(
            name,
            f"{book.time:%Y-%m-%d %H:%M}",
            *(f"{amount:,.0f}" for amount in (book.gross, book.net, book.value_at_risk_99_1d)),
            "" if book.limit_used is None else f"{book.limit_used:.0%}",
            f"{book.exceptions_99_1d} in {book.exception_days} days",
            f"{book.status}: {fault_list}" if faults else book.status,
        )
    console.print(table)
    if len(portfolios.latest_records) > _MAX_BOOK_ROWS:
        console.print(f"and {len(portfolios.latest_records) - _MAX_BOOK_ROWS:,} more books")
