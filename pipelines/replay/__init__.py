"""`replay`: tapes straight through the engine, in one process."""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from ...engine import Engine
from ...producers.files.formats.table import TableSource
from ...producers.files.options import TapeOptions
from ...producers.files.reader import TapeRequest, read_tapes
from ...producers.files.side_files.inputs import SideInputs
from ...stream.errors import SettingsError
from ...stream.runtime.progress import ProgressBarFactory
from ...stream.schema.book import PositionMode
from ...stream.schema.tables import COVARIANCE_TABLE_SCHEMA
from ...stream.settings import EngineSettings
from ..book_options import BookOptions
from .portfolio import PortfolioReplay, open_portfolio_writer
from .runner import ReplayRunner, build_file_schema, build_file_table, build_forecast_frame
from .table_writer import TableWriter, open_table_writer, validate_output_path

log = logging.getLogger("volstream.replay")


def replay(
    tape: TableSource | Iterable[TableSource],
    *,
    symbol: str | None = None,
    calendar: str | None = None,
    timezone: str | None = None,
    label: str | None = None,
    orats: TableSource | None = None,
    announcements: TableSource | Sequence[TableSource] | None = None,
    implied: Mapping[str, TableSource] | None = None,
    adjustments: TableSource | None = None,
    signals: TableSource | None = None,
    start: str | date | None = None,
    end: str | date | None = None,
    settings: EngineSettings | None = None,
    engine: Engine | None = None,
    outcomes: bool = False,
    inputs: bool = False,
    books: TableSource | None = None,
    by_position: bool = False,
    base_currency: str | None = None,
    position_mode: PositionMode | None = None,
    covariance: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """Return the forecast record of every bar of a tape, sorted by symbol and then by time.

    Parameters
    ----------
    tape
        A file, directory, glob or DataFrame, or a list of them.
    calendar
        A calendar's name. By default the symbol's own if that is known, or XNYS.
    orats
        ORATS history, as a file or a DataFrame with ORATS's column names.
    announcements, implied, adjustments, signals
        Files or DataFrames, as the command's options of those names take. `implied` maps a tenor, such as
        `30d`, to a volatility index.
    engine
        The engine to run, with its settings. It continues from its current state, and is left at the tape's end,
        ready for `update`, `save` or another replay.
    outcomes
        Add `outcome_5m` ... `outcome_63d`: the realized value of each `variance_` column, or NaN if unknown.
    inputs
        Add the models' input features at each bar, in columns that begin with `input_`.
    books
        Positions, as a file or a DataFrame. The result is then the record of every book and bar, or with
        `by_position` each position's value and contribution.
    base_currency
        The currency of the books' amounts, such as `USD`. Exchange rates are symbols of the tape, such as `EURUSD`.
    position_mode
        `snapshot` if the rows of one time are the whole book, or `changes`, the default.
    covariance
        With `books`, return the held symbols' covariance at the last bar instead, with a row for each pair.
    symbol, timezone, label, start, end, **reading
        As in `TapeOptions`. They are needed only where a `TapeError` asks for them.

    Returns
    -------
    pandas.DataFrame
        Its `attrs` hold `reading`, a summary of how the tape was parsed; `left_out`, the number of skipped rows
        by cause; and `counts`, the engine's event counts for this run.
    """
    if engine and (settings or calendar):
        raise SettingsError("an engine has its own settings and calendar; give them to `Engine` instead")
    if (by_position and books is None) or (books is not None and (outcomes or inputs)):
        raise SettingsError("by_position requires books, and outcomes and inputs cannot be combined with books")
    if books is None and (base_currency or position_mode):
        raise SettingsError("base_currency and position_mode require books")
    if covariance and (books is None or by_position):
        raise SettingsError("covariance requires books, and cannot be combined with by_position")
    active_engine = engine or Engine(settings, calendar=calendar)
    options = TapeOptions(symbol, timezone, label, start, end, **reading)
    files = SideInputs(announcements, implied or {}, adjustments, signals)
    book_options = BookOptions(base_currency, position_mode, timezone, options.date_order)
    positions = [] if books is None else book_options.read_positions(books)
    events = read_tapes(tape, options, active_engine.settings, orats=orats, inputs=files)
    if positions:
        with PortfolioReplay(positions, events.symbols, book_options) as portfolios:
            runner = ReplayRunner(
                events, active_engine, evict_finished=not engine, on_forecasts=portfolios.add_forecasts
            )
            deque(runner.run(len), maxlen=0)
            if covariance:
                deque(portfolios.run(active_engine.settings, events.start_time), maxlen=0)
                frame = portfolios.build_covariance_table().to_pandas()
            else:
                frame = portfolios.run_to_frame(active_engine.settings, events.start_time, by_position)
    else:
        runner = ReplayRunner(events, active_engine, evict_finished=not engine, outcomes=outcomes, inputs=inputs)
        frame = build_forecast_frame(chain.from_iterable(runner.run(list)), events.row_count)
    skipped_row_counts, summary = dict(+events.skipped_row_counts), events.format_summary()
    frame.attrs = {"reading": summary, "left_out": skipped_row_counts, "counts": runner.counts}
    has_unused_events = any(count for cause, count in runner.counts.items() if cause != "used")
    log.log(
        logging.WARNING if skipped_row_counts or has_unused_events else logging.INFO,
        "%s %s",
        summary,
        runner.describe_counts(),
    )
    return frame


def replay_to_files(
    request: TapeRequest,
    out: Path | None,
    show_progress: ProgressBarFactory,
    *,
    outcomes: bool,
    books: Path | None,
    book_options: BookOptions,
    books_out: Path | None,
    positions_out: Path | None,
    covariance_out: Path | None,
) -> tuple[ReplayRunner, PortfolioReplay | None]:
    """Replay tapes into the files that `volstream replay` names, and return the finished runs."""
    if outcomes and not out:
        raise SettingsError("--outcomes adds columns to the file of --out; name one")
    output_paths = {
        "--out": out,
        "--books-out": books_out,
        "--positions-out": positions_out,
        "--covariance-out": covariance_out,
    }
    for flag, path in output_paths.items():
        validate_output_path(path, [*request.sources, request.orats, books, *request.inputs.list_sources()], flag)
    resolved_paths = [path.resolve() for path in output_paths.values() if path]
    if len(set(resolved_paths)) < len(resolved_paths):
        raise SettingsError(f"{', '.join(output_paths)} each need a file of their own")
    schema = build_file_schema(outcomes)
    positions = book_options.read_positions(books) if books else []
    with ExitStack() as stack:
        writer = stack.enter_context(open_table_writer(out, schema)) if out else TableWriter(len, bool)
        write_books = stack.enter_context(open_portfolio_writer(books_out, positions_out))
        covariance_writer = covariance_out and stack.enter_context(
            open_table_writer(covariance_out, COVARIANCE_TABLE_SCHEMA, "--covariance-out")
        )
        tape = request.read(show_progress)
        portfolios = stack.enter_context(PortfolioReplay(positions, tape.symbols, book_options)) if positions else None
        on_forecasts = portfolios.add_forecasts if portfolios else None
        runner = ReplayRunner(tape, Engine(request.settings), outcomes=outcomes, on_forecasts=on_forecasts)
        with show_progress("Forecasting") as progress:
            for encoded in runner.run(
                lambda chunks: writer.encode(build_file_table(chunks, schema) if out else chunks)
            ):
                writer.write(encoded)
                progress(runner.event_count, tape.row_count)
        if portfolios:
            with show_progress("Books") as progress:
                for batch in portfolios.run(request.settings, tape.start_time):
                    write_books(batch)
                    progress(portfolios.processed_count, portfolios.total_count)
            if covariance_writer:
                covariance_writer.write(covariance_writer.encode(portfolios.build_covariance_table()))
    return runner, portfolios
