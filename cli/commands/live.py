"""`volstream live`, `demo` and `monitor`: the commands that serve the monitor."""

from collections import deque
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from signal import SIGINT, getsignal, signal
from typing import Annotated

import typer

from ...stream.errors import SettingsError
from ..options.common import DEFAULT_NAMESPACE, DEFAULT_REDIS_URL, Namespace, Redis
from ..options.files import BookFlags, BooksFile
from ..options.groups import expand_option_groups
from ..options.services import GaugeSymbols, HistoryLength, JsonLogs, MonitorFlags, load_alert_settings
from ..options.settings import load_engine_settings
from ..options.vendors import FeedFlags
from ..signals import install_stop_handlers, run_until_interrupted

Symbols = Annotated[
    list[str] | None, typer.Argument(metavar="SYMBOL...", description="Such as SPX or SPY, besides those of --books.")
]
StateDirectory = Annotated[
    Path | None,
    typer.Option(
        "--state", file_okay=False, description="Directory for saved state. Default: the user's state directory."
    ),
]
OptionalRedis = Annotated[
    str | None, typer.Option("--redis", metavar="URL", show_default=False, description="Write to this Redis too.")
]


@expand_option_groups
def run_live(
    symbols: Symbols = None,
    books: BooksFile = None,
    state: StateDirectory = None,
    redis: OptionalRedis = None,
    namespace: Namespace = DEFAULT_NAMESPACE,
    history: HistoryLength = "100",
    *,
    book_flags: BookFlags,
    monitor: MonitorFlags,
    gauge_symbols: GaugeSymbols = None,
    json_logs: JsonLogs = False,
    vendor: FeedFlags,
) -> None:
    """Follow the market in one process, with the monitor. It needs no Kafka, Redis or key.

    With ORATS_TOKEN set, it uses options data too.
    """
    with run_until_interrupted() as stack:
        from ...pipelines.live.session import open_live_session
        from ...stream.runtime.logs import configure_logging
        from ..output.live import LiveDisplay

        configure_logging(json_logs)
        alerts, settings = load_alert_settings(), vendor.to_settings()
        session = open_live_session(
            stack,
            symbols or (),
            settings,
            state_directory=state,
            namespace=namespace,
            positions_path=books,
            book_options=book_flags.to_options(books, settings.tape_options.timezone, settings.tape_options.date_order),
            on_portfolio_update=lambda update: display.show_books(update),
            redis_url=redis,
            history_length=history,
            gauge_symbols=gauge_symbols,
        )
        display = LiveDisplay(session)
        if not vendor.once:
            address = stack.enter_context(monitor.serve(display.source, alerts, session.metrics.registry))
            typer.echo(f"Monitor at {address} (metrics at {address}metrics). Ctrl-C stops it.", err=True)
        stack.callback(display.flush)
        # Stop between updates: a KeyboardInterrupt raised inside the poller's thread pool can leave a lock held.
        stack.callback(signal, SIGINT, getsignal(SIGINT))
        stop_event = install_stop_handlers()
        for forecasts in stack.enter_context(closing(session.run())):
            display.show_forecasts(forecasts)
            if stop_event.is_set():
                break


@expand_option_groups
def run_demo(
    watch: Annotated[bool, typer.Option("--watch", description="Keep running, and serve the monitor.")] = False,
    *,
    monitor: MonitorFlags,
    speed: Annotated[float, typer.Option(ge=1, description="With --watch: times faster than real time.")] = 150,
    seed: Annotated[int, typer.Option(ge=0, description="Random seed of the simulated market.")] = 0,
    send_alerts: Annotated[
        bool, typer.Option("--send-alerts", description="With --watch: post the simulated alerts to the webhook.")
    ] = False,
) -> None:
    """Try the engine on a simulated market, with no server."""
    if watch:
        with run_until_interrupted():
            _watch_demo(seed, speed, monitor, send_alerts)
        return

    from rich.console import Console

    from ...pipelines.demo.accuracy import run_forecast_demo, run_portfolio_demo
    from ..output.demo import format_forecast_demo, format_portfolio_demo

    console = Console(highlight=False)
    console.print(format_forecast_demo(run_forecast_demo(seed), include_chart=not console.options.ascii_only))
    console.print(format_portfolio_demo(run_portfolio_demo(seed)))


def _watch_demo(seed: int, speed: float, monitor: MonitorFlags, send_alerts: bool) -> None:
    from ...monitor import MemoryRecordSource
    from ...pipelines.demo.session import DemoSession

    alerts = load_alert_settings()
    if send_alerts and not alerts.webhook:
        raise SettingsError("--send-alerts needs VOLSTREAM_WEBHOOK, or a webhook under [alerts] in volstream.toml")
    alerts = replace(alerts, webhook=alerts.webhook if send_alerts else None, state_directory=None)
    session = DemoSession(seed)
    source = MemoryRecordSource("Simulated demo", get_outlook=session.engine.outlook, simulated_clock=session.get_time)
    with monitor.serve(source, alerts, session.metrics.registry) as address:
        bars = session.run(source.publish_batches, speed)
        next(bars)
        typer.echo(f"Simulated market at {address} (metrics at {address}metrics). Ctrl-C stops it.")
        deque(bars, maxlen=0)
        typer.echo("The simulation has reached its end.")


@expand_option_groups
def run_monitor(
    redis: Redis = DEFAULT_REDIS_URL,
    namespace: Namespace = DEFAULT_NAMESPACE,
    *,
    monitor: MonitorFlags,
    json_logs: JsonLogs = False,
) -> None:
    """Show the forecasts and books in Redis in your browser, and raise alerts on them."""
    from threading import Event

    from ...consumers.client import Client
    from ...monitor import RedisRecordSource
    from ...stream.runtime.logs import configure_logging

    configure_logging(json_logs)
    with run_until_interrupted(), Client(redis, namespace) as client:
        source = RedisRecordSource(client, f"Redis, namespace {namespace}", load_engine_settings(None))
        with monitor.serve(source, load_alert_settings()) as address:
            typer.echo(f"The monitor is at {address}. Ctrl-C stops it.")
            Event().wait()
