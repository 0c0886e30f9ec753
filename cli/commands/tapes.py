"""`volstream replay`, `produce tape` and `reload`: the commands that take tapes."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..options.common import DEFAULT_KAFKA, DEFAULT_NAMESPACE, CalendarName, Kafka, Namespace
from ..options.files import BookFlags, InputFlags, OratsFile, PortfolioFlags, Start, TapeFlags, Tapes
from ..options.groups import expand_option_groups
from ..options.services import ServiceFlags
from ..options.settings import EngineFlags, load_engine_settings
from ..output.progress import show_progress

OutputFile = Annotated[
    Path | None, typer.Option("--out", metavar="FILE", description="Write every forecast: .parquet, .csv or .csv.gz.")
]
WithOutcomes = Annotated[
    bool,
    typer.Option("--outcomes", description="Add outcome_5m ... outcome_63d: the realized variance of each horizon."),
]


@expand_option_groups
def run_replay(
    tapes: Tapes,
    orats: OratsFile = None,
    start: Start = None,
    out: OutputFile = None,
    outcomes: WithOutcomes = False,
    *,
    engine: EngineFlags,
    tape_flags: TapeFlags,
    files: InputFlags,
    portfolio: PortfolioFlags,
    book_flags: BookFlags,
) -> None:
    """Run tapes through the engine, and write a forecast for every bar."""
    from ...pipelines.replay import replay_to_files
    from ..output.replay import print_portfolio_summary, print_replay_summary

    request = tape_flags.to_request(tapes, orats, files, engine.to_settings(), start)
    book_options = book_flags.to_options(portfolio.books, tape_flags.timezone, tape_flags.date_order)
    book_options = replace(book_options, on_summary=typer.echo)
    runner, books = replay_to_files(
        request, out, show_progress, outcomes=outcomes, book_options=book_options, **vars(portfolio)
    )
    print_replay_summary(runner, out)
    if books:
        print_portfolio_summary(books, portfolio.books_out)


Speed = Annotated[
    float | None, typer.Option("--speed", ge=0, description="Times faster than real time. Default: unthrottled.")
]


@expand_option_groups
def produce_tapes(
    tapes: Tapes,
    kafka: Kafka = DEFAULT_KAFKA,
    namespace: Namespace = DEFAULT_NAMESPACE,
    speed: Speed = None,
    calendar: CalendarName = None,
    orats: OratsFile = None,
    start: Start = None,
    *,
    service: ServiceFlags,
    tape_flags: TapeFlags,
    files: InputFlags,
) -> None:
    """Publish tapes to Kafka. Bars before --from are not throttled by --speed."""
    from ...pipelines.reload import publish_tape

    service.start_logging()
    tape = tape_flags.to_request(tapes, orats, files, load_engine_settings(calendar), start).read(show_progress)
    publisher = publish_tape(tape, kafka, namespace, speed, service.serve_metrics, show_progress)
    typer.echo(f"{tape.format_summary()}\nSent {publisher.delivered_count:,} events to {publisher.topic}.")
    if calendar:
        typer.echo(f"Events do not name their calendar, so workers need --calendar {calendar} too.")


TapeOnly = Annotated[bool, typer.Option("--tape-only", description="Discard the symbol's other events on Kafka.")]
ForgetEarlier = Annotated[bool, typer.Option("--forget-earlier", description="Discard the prices before the tape.")]


@expand_option_groups
def run_reload(
    tapes: Tapes,
    kafka: Kafka = DEFAULT_KAFKA,
    namespace: Namespace = DEFAULT_NAMESPACE,
    tape_only: TapeOnly = False,
    forget_earlier: ForgetEarlier = False,
    calendar: CalendarName = None,
    orats: OratsFile = None,
    *,
    tape_flags: TapeFlags,
    files: InputFlags,
) -> None:
    """Replace the tape's days in a symbol's history on Kafka. Producers and consumers can keep running."""
    from ...pipelines.reload import reload_symbol
    from ...stream.runtime.logs import configure_logging

    configure_logging()
    tape = tape_flags.to_request(tapes, orats, files, load_engine_settings(calendar)).read(show_progress)
    with show_progress("Reloading") as progress:
        result = reload_symbol(
            tape, kafka, namespace, tape_only=tape_only, forget_earlier=forget_earlier, progress=progress
        )
    typer.echo(
        f"{tape.format_summary()}\nSent a reload of {result.symbol}: {result.tape_event_count:,} events "
        f"from the tape, and {result.log_event_count:,} kept from Kafka."
    )
