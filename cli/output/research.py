"""Backtest and evaluation results as terminal tables."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ...research import BacktestResult, EvaluationResult
from ...research.backtesting import result as backtest_tables
from ...research.evaluation import result as evaluation_tables
from ...research.reports.tables import TextTable

_UNLIMITED_WIDTH = 10_000


def create_table_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def print_table(console: Console, table: TextTable, optional_columns: Iterable[str] = ()) -> None:
    """Print `table`. On a terminal, drop `optional_columns` in order until it fits; a pipe gets every column."""

    def measure_width() -> int:
        return console.measure(_build_rich_table(table), options=console.options.update_width(_UNLIMITED_WIDTH)).maximum

    for name in optional_columns:
        if console.is_terminal and measure_width() > console.width:
            table = table._replace(cells=table.cells.drop(columns=name, errors="ignore"))
    if not console.is_terminal:
        console.width = max(console.width, measure_width())
    console.print(_build_rich_table(table))


def print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(note, style="dim", soft_wrap=not console.is_terminal)


def _build_rich_table(table: TextTable) -> Table:
    columns = [
        Column(name, justify="left" if table.is_text_column(name) else "right", overflow="fold")
        for name in table.cells.columns
    ]
    rich_table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in table.cells.itertuples(index=False):
        rich_table.add_row(*row, style="bold" if row[0] in table.highlighted_rows else None)
    return rich_table


def print_backtest(result: BacktestResult) -> None:
    console = create_table_console()
    accuracy = backtest_tables.build_accuracy_table(result)
    latest_forecasts = backtest_tables.build_latest_forecast_table(result)
    console.print(backtest_tables.format_headline(result), style="bold")
    print_table(console, accuracy, optional_columns=("Family", "RMSE", "DM p", "MAPE"))
    print_notes(console, [accuracy.caption, *backtest_tables.format_notes(result)])
    console.print(f"\n{backtest_tables.format_summary(result)}\n\n{latest_forecasts.caption}")
    print_table(console, latest_forecasts)


_MAX_TABLE_ROWS = 20
_DETAIL_TABLE_BUILDERS = (
    evaluation_tables.build_accuracy_table,
    evaluation_tables.build_interval_table,
    evaluation_tables.build_risk_table,
    evaluation_tables.build_risk_by_time_table,
    evaluation_tables.build_announcement_table,
    evaluation_tables.build_exception_table,
)
_OPTIONAL_COLUMNS = ("Expected", "Shortfall Z", "GARCH", "HAR", "Forecasts", "Bias", "Zone")


def print_evaluation(result: EvaluationResult) -> None:
    console = create_table_console()
    console.print(evaluation_tables.format_headline(result), style="bold")
    print_notes(console, result.notes)
    for build_table in _DETAIL_TABLE_BUILDERS if len(result.names) == 1 else [evaluation_tables.build_overview_table]:
        if table := build_table(result):
            console.print(f"\n{table.title}", style="bold")
            print_table(console, table._replace(cells=table.cells.head(_MAX_TABLE_ROWS)), _OPTIONAL_COLUMNS)
            omitted_count = len(table.cells) - _MAX_TABLE_ROWS
            print_notes(console, [table.caption + f" The report has {omitted_count:,} more." * (omitted_count > 0)])
    console.print(f"\n{evaluation_tables.format_summary(result)}")
