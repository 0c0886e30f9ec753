"""`volstream produce live`, `produce orats`, `produce kafka` and `save-orats`: external feeds."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from ..options.bridge import FormatFlags
from ..options.common import DEFAULT_KAFKA, DEFAULT_NAMESPACE, CalendarName, Kafka, Namespace
from ..options.files import TapeFormatFlags
from ..options.groups import expand_option_groups
from ..options.services import ServiceFlags
from ..options.settings import load_engine_settings
from ..options.vendors import FeedFlags, Once, OratsFlags, OratsUrl, Symbols
from ..output.progress import show_progress
from ..signals import install_stop_handlers, run_until_interrupted


@expand_option_groups
def produce_live_bars(
    symbols: Symbols,
    kafka: Kafka = DEFAULT_KAFKA,
    namespace: Namespace = DEFAULT_NAMESPACE,
    *,
    service: ServiceFlags,
    vendor: FeedFlags,
) -> None:
    """Send a vendor's history and then its live bars. With ORATS_TOKEN set, options data goes too."""
    with run_until_interrupted():
        from ...producers.live.kafka_producer import run_live_producer

        service.start_logging()
        run_live_producer(symbols, vendor.to_settings(), kafka, namespace, service.serve_metrics)


Tapes = Annotated[
    list[str] | None,
    typer.Option("--tape", metavar="[SYMBOL=]TAPE", description="Prices to send with the history, in time order."),
]


@expand_option_groups
def produce_orats_snapshots(
    symbols: Symbols,
    kafka: Kafka = DEFAULT_KAFKA,
    namespace: Namespace = DEFAULT_NAMESPACE,
    tapes: Tapes = None,
    once: Once = False,
    *,
    service: ServiceFlags,
    orats: OratsFlags,
    tape_flags: TapeFormatFlags,
) -> None:
    """Send ORATS history and then poll its snapshots. The token comes from ORATS_TOKEN."""
    with run_until_interrupted():
        from ...producers.live.kafka_producer import run_orats_producer

        service.start_logging()
        run_orats_producer(
            symbols,
            orats.to_settings(),
            kafka,
            namespace,
            service.serve_metrics,
            engine=load_engine_settings(None),
            tapes=tapes,
            tape_options=tape_flags.to_tape_options(),
            once=once,
        )


OutputFile = Annotated[Path, typer.Option("--out", metavar="FILE", description="A .csv or .parquet file.")]
Day = Annotated[
    datetime | None,
    typer.Option("--day", formats=["%Y-%m-%d"], metavar="DATE", description="Only this day, at ten symbols a request."),
]


def save_orats_history(symbols: Symbols, out: OutputFile, day: Day = None, orats_url: OratsUrl = None) -> None:
    """Save ORATS history, with eight daily features. The token comes from ORATS_TOKEN."""
    from ...producers.vendors.orats.export import download_history
    from ...stream.runtime.logs import configure_logging

    configure_logging()
    table = download_history(symbols, out, day.date() if day else None, orats_url, show_progress)
    if table is None:
        typer.echo(f"Nothing saved: the market was shut on {day:%Y-%m-%d}, or ORATS has yet to publish it.")
        return
    typer.echo(f"Saved {len(table):,} rows, {table['tradeDate'].min()} to {table['tradeDate'].max()}, in {out}")


FromTopic = Annotated[str, typer.Option("--from-topic", description="Your topic of trades, quotes or bars.")]
FromKafka = Annotated[
    str | None,
    typer.Option("--from-kafka", metavar="HOST:PORT", description="The brokers of your topic. Default: --kafka."),
]
Group = Annotated[
    str | None, typer.Option("--group", description="The consumer group. Default: NAMESPACE.bridge.TOPIC.")
]
WaitSeconds = Annotated[
    float,
    typer.Option(
        "--wait",
        metavar="SECONDS",
        ge=0,
        le=3600,
        description="How long after its end a bar accepts out-of-order records.",
    ),
]
DelaySeconds = Annotated[
    float, typer.Option("--delay", metavar="SECONDS", ge=0, le=7 * 86_400, description="The delay of the feed.")
]
ExitAtEnd = Annotated[
    bool, typer.Option("--exit-at-end", description="Exit after processing the records that the topic held at startup.")
]
SessionSeconds = Annotated[
    float,
    typer.Option("--session-seconds", ge=1, le=120, description="Session timeout after which Kafka replaces a bridge."),
]


@expand_option_groups
def produce_from_topic(
    from_topic: FromTopic,
    *,
    feed_format: FormatFlags,
    kafka: Kafka = DEFAULT_KAFKA,
    from_kafka: FromKafka = None,
    namespace: Namespace = DEFAULT_NAMESPACE,
    group: Group = None,
    calendar: CalendarName = None,
    wait: WaitSeconds = 2,
    delay: DelaySeconds = 0,
    exit_at_end: ExitAtEnd = False,
    session_seconds: SessionSeconds = 10,
    service: ServiceFlags,
) -> None:
    """Aggregate your own topic into 5-minute bars. Run more instances to share the load or as standbys."""
    stop = install_stop_handlers()
    from ...producers.bridge.assignment import BridgeSettings
    from ...producers.bridge.service import run_bridge

    service.start_logging()
    settings = BridgeSettings(
        topic=from_topic,
        group=group or f"{namespace}.bridge.{from_topic}",
        kafka=kafka,
        namespace=namespace,
        from_kafka=from_kafka,
        wait_seconds=wait,
        delay_seconds=delay,
        exit_at_end=exit_at_end,
        session_seconds=session_seconds,
        engine=load_engine_settings(calendar),
    )
    metrics = run_bridge(settings, feed_format.to_feed_format(), service.serve_metrics, stop)
    typer.echo(f"Read from {from_topic}: {metrics.format_summary()}.")
