"""The `volstream` command."""

import atexit
import gc
import sys
import threading
from io import TextIOWrapper
from typing import cast

import typer

from ..stream.errors import VolstreamError
from .commands import announcements, feeds, get, live, research, tapes, workers
from .options.settings import apply_option_defaults
from .signals import exit_on_thread_error

_COMMANDS = {
    "announcements": announcements.list_announcements,
    "audit": research.run_audit,
    "backtest": research.run_backtest,
    "books": workers.run_portfolio_worker,
    "consume": workers.run_forecast_worker,
    "demo": live.run_demo,
    "evaluate": research.run_evaluation,
    "get": get.print_latest_records,
    "live": live.run_live,
    "monitor": live.run_monitor,
    "reload": tapes.run_reload,
    "replay": tapes.run_replay,
    "save-orats": feeds.save_orats_history,
    "topics": workers.prepare_topics,
}
_PRODUCE_COMMANDS = {
    "kafka": feeds.produce_from_topic,
    "live": feeds.produce_live_bars,
    "orats": feeds.produce_orats_snapshots,
    "tape": tapes.produce_tapes,
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        description="Streaming volatility forecasts from 5-minute bars.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    produce = typer.Typer(description="Publish events to Kafka.", no_args_is_help=True)
    app.add_typer(produce, name="produce")
    for group, commands in ((app, _COMMANDS), (produce, _PRODUCE_COMMANDS)):
        for name, function in commands.items():
            group.command(name)(function)
    return app


def main() -> None:
    threading.excepthook = exit_on_thread_error
    # Otherwise Python spends a quarter of a second at exit looking for cycles among numba's objects.
    atexit.register(gc.freeze)
    # In an ASCII locale, printing a non-ASCII symbol must not raise UnicodeEncodeError.
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        command = typer.main.get_command(build_app())
        apply_option_defaults(command)
        command(prog_name="volstream")
    except VolstreamError as error:
        sys.exit(f"volstream: {error}")
