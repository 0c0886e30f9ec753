"""`get --watch`: redraws a table on a terminal, or prints each new record to a pipe."""

from collections.abc import Iterator, Sequence

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ...consumers.client import Client
from ...consumers.client.polling import ForecastPoll, poll_forecasts
from ...consumers.diagnostics import FeedState
from ...stream.schema.forecast import Forecast, encode_forecast
from .progress import print_warning
from .records import FORECAST_UNITS_NOTE, format_forecast_rows


def watch_forecasts(client: Client, symbols: Sequence[str], as_json: bool) -> None:
    console, polls = Console(), poll_forecasts(client, symbols)
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for poll in polls:
                live.update(_render_screen(poll, console.height), refresh=True)
    else:
        _print_changes(polls, as_json)


def _render_screen(poll: ForecastPoll, height: int) -> Text:
    rows = poll.rows[: max(height - 5, 1)]
    lines = [typer.style(poll.problem, "white", "red", bold=True)] if poll.problem else []
    lines += [*format_forecast_rows(rows, poll.now), FORECAST_UNITS_NOTE]
    lines.append(f"{poll.now:%H:%M:%S} UTC, {len(rows)} of {len(poll.rows)} symbols. Ctrl-C stops.")
    return Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis")


def _print_changes(polls: Iterator[ForecastPoll], as_json: bool) -> None:
    last_printed: dict[str, tuple[Forecast, FeedState]] = {}
    last_error = None
    for poll in polls:
        if poll.problem and poll.problem != last_error:
            print_warning(poll.problem)
        last_error = poll.problem
        changed = []
        for forecast, feed_state in poll.rows:
            previous, previous_state = last_printed.get(forecast.symbol, (None, None))
            last_printed[forecast.symbol] = forecast, feed_state
            if as_json and feed_state == "stale" != previous_state:
                print_warning(f"stale: {forecast.symbol}")
            if forecast != previous or (feed_state != previous_state and not as_json):
                changed.append((forecast, feed_state))
        if changed and as_json:
            typer.echo(b"\n".join(encode_forecast(forecast) for forecast, _ in changed))
        elif changed:
            typer.echo("\n".join(format_forecast_rows(changed, poll.now)))
