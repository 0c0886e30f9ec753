"""`volstream consume`, `books` and `topics`: the Kafka workers and their topics."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...stream.errors import SettingsError
from ..options.common import DEFAULT_KAFKA, DEFAULT_NAMESPACE, Kafka, Namespace
from ..options.files import BookFlags, DateOrder
from ..options.groups import expand_option_groups
from ..options.services import GaugeSymbols, WorkerFlags
from ..options.settings import EngineFlags, load_engine_settings

if TYPE_CHECKING:
    from ...consumers.jobs.protocol import WorkerJob


@dataclass(frozen=True)
class OutputTopicFlags:
    """The switch of a job's output topic, which holds for the whole namespace."""

    to_kafka: Annotated[
        bool,
        typer.Option(
            "--to-kafka", description="Make all workers of this job also publish to NAMESPACE.forecasts or .books."
        ),
    ] = False
    no_to_kafka: Annotated[
        bool, typer.Option("--no-to-kafka", description="Make all workers of this job stop publishing to that topic.")
    ] = False

    def __post_init__(self) -> None:
        if self.to_kafka and self.no_to_kafka:
            raise SettingsError(
                "--to-kafka and --no-to-kafka are both set; check volstream.toml and VOLSTREAM_TO_KAFKA"
            )

    @property
    def is_enabled(self) -> bool | None:
        """None keeps the namespace's setting."""
        return False if self.no_to_kafka else self.to_kafka or None


@expand_option_groups
def run_forecast_worker(
    *,
    worker: WorkerFlags,
    output: OutputTopicFlags,
    engine: EngineFlags,
    gauge_symbols: GaugeSymbols = None,
) -> None:
    """Run a worker: events from Kafka, forecasts to Redis. Start more to share the symbols."""

    def create_job() -> WorkerJob[Any]:
        from ...consumers.jobs.forecast_job import ForecastJob
        from ...engine import Engine

        return ForecastJob(Engine(engine.to_settings()), gauge_symbols, output.is_enabled)

    worker.run(create_job)


PositionsFile = Annotated[
    Path, typer.Argument(description="Positions: book, symbol, and value or quantity. Read again when it changes.")
]
Timezone = Annotated[
    str | None, typer.Option("--timezone", metavar="ZONE", description="Zone of times that have none.")
]


@expand_option_groups
def run_portfolio_worker(
    file: PositionsFile,
    *,
    worker: WorkerFlags,
    book_flags: BookFlags,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    output: OutputTopicFlags,
) -> None:
    """Run a portfolio risk worker: forecasts from Kafka, books to Redis. Start more to share the books."""

    def create_job() -> WorkerJob[Any]:
        from ...consumers.jobs.portfolio_job import PortfolioJob

        options, settings = book_flags.to_options(file, timezone, date_order), load_engine_settings(None)
        return PortfolioJob(
            file, options.read_positions, partial(options.create_books, settings), settings.sessions, output.is_enabled
        )

    worker.run(create_job)


Partitions = Annotated[
    int,
    typer.Option(
        "--partitions",
        ge=1,
        le=10_000,
        description="Partitions of the events and forecasts topics. It cannot change later.",
    ),
]
Replicas = Annotated[
    int | None, typer.Option("--replicas", ge=1, le=100, description="Replication factor. Default: the broker's.")
]


def prepare_topics(
    kafka: Kafka = DEFAULT_KAFKA,
    namespace: Namespace = DEFAULT_NAMESPACE,
    partitions: Partitions = 12,
    replicas: Replicas = None,
) -> None:
    """Create the missing topics and check the others, as an administrator. Lists the ACLs to grant."""
    from ...stream.kafka.topics import BROKER_DEFAULT_REPLICAS, NamespaceTopics, build_grants_by_command
    from ...stream.runtime.logs import configure_logging

    configure_logging()
    with NamespaceTopics(kafka, namespace, partitions, replicas or BROKER_DEFAULT_REPLICAS) as topics:
        for topic in topics.specs:
            typer.echo(f"{topic} is ready, with {topics.ensure_topic(topic).partition_count} partition(s).")
    for command, grants in build_grants_by_command(namespace).items():
        typer.echo(f"\nACLs for {command}:")
        for resource, name, operations in grants:
            typer.echo(f"  --{resource} {name}" + "".join(f" --operation {operation}" for operation in operations))
