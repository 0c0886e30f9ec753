"""Options that several commands share. A flag overrides `VOLSTREAM_*`, which overrides `volstream.toml`."""

from pathlib import Path
from typing import Annotated

import typer

from ...stream.namespace import DEFAULT_NAMESPACE as DEFAULT_NAMESPACE
from ...stream.namespace import DEFAULT_REDIS_URL as DEFAULT_REDIS_URL

DEFAULT_KAFKA = "127.0.0.1:9092"

Kafka = Annotated[str, typer.Option("--kafka", metavar="HOST:PORT", description="Kafka brokers, comma-separated.")]
Redis = Annotated[str, typer.Option("--redis", metavar="URL", show_default=False, description="Redis to use.")]
Namespace = Annotated[
    str, typer.Option("--namespace", description="Replaces 'volstream' in keys, topics and the consumer group.")
]
ReportDirectory = Annotated[
    Path, typer.Option("--out", metavar="DIR", description="Directory for the report and the Parquet files.")
]
CalendarName = Annotated[
    str | None,
    typer.Option("--calendar", description="Exchange calendar, such as XLON. Default: a known index's own, or XNYS."),
]
