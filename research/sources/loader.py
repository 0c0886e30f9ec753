"""Detects whether the data is daily or intraday, and loads it as a `DailyHistory`."""

from collections.abc import Sequence
from dataclasses import replace

from ...producers.files.formats.table import TableSource
from ...producers.files.options import TapeOptions
from ...producers.files.reader import read_tapes
from ...producers.files.side_files.daily_bars import is_daily_source
from ...producers.files.side_files.inputs import SideInputs
from ...producers.files.sources import resolve_sources
from ...stream.settings import EngineSettings
from ..errors import ResearchError, build_multiple_symbols_error
from .daily import load_daily_history
from .history import DailyHistory
from .intraday import build_intraday_history


def load_history(
    data: TableSource | Sequence[TableSource],
    options: TapeOptions,
    settings: EngineSettings,
    orats: TableSource | None = None,
    units: str | None = None,
    inputs: SideInputs | None = None,
) -> DailyHistory:
    """Load one symbol's `data` as a `DailyHistory`. The first source determines whether it is daily or intraday."""
    sources = resolve_sources(data)
    if is_daily_source(sources[0], options):
        if inputs and inputs.list_sources():
            raise ResearchError("announcements, indexes, adjustments and signals need an intraday tape")
        return load_daily_history(sources, options, settings, orats, units)
    tape = read_tapes(sources, options, settings, orats=orats, inputs=inputs)
    if len(tape.symbols) > 1:
        raise build_multiple_symbols_error(tape.symbols)
    history = build_intraday_history(tape, settings)
    return replace(history, notes=(tape.format_summary(), *history.notes))
