"""The options of `produce kafka` that say how to read a record."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal
from zoneinfo import ZoneInfo

import typer

if TYPE_CHECKING:
    from ...producers.bridge.mapping import FeedFormat


def _parse_pairs(raw_pairs: str | dict[str, Any]) -> dict[str, str]:
    """Parse `a=b,c=d` or a volstream.toml table. Split each pair at its last `=`, since `EUR=` is a symbol."""
    if isinstance(raw_pairs, dict):
        if not all(type(value) is str for value in raw_pairs.values()):
            raise typer.BadParameter('in volstream.toml, quote both sides of a pair: "BRK.B" = "BRK-B"')
        return raw_pairs
    pairs = [pair.rpartition("=") for pair in str(raw_pairs).split(",")]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise typer.BadParameter("give pairs such as a=b,c=d")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _parse_timezone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise typer.BadParameter("give a zone such as UTC or America/New_York") from None


def _build_pairs_option(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, parser=_parse_pairs, description=help_text)


@dataclass(frozen=True)
class FormatFlags:
    """Options that map a source record to an event."""

    fields: Annotated[
        dict | None,
        _build_pairs_option(
            "--fields",
            "OURS=YOURS,...",
            "Where symbol and time are, and price, or bid and ask, or open, high, low and close. "
            "Nested: price=trade.px. Kafka metadata: @key, @timestamp.",
        ),
    ] = None
    symbol_map: Annotated[
        dict | None, _build_pairs_option("--symbol-map", "YOURS=OURS,...", "Renames symbols, as in US78378X1072=SPX.")
    ] = None
    only_mapped: Annotated[
        bool, typer.Option("--only-mapped", description="Skip the symbols that --symbol-map lacks.")
    ] = False
    where: Annotated[
        dict | None,
        _build_pairs_option("--where", "FIELD=VALUE,...", "Use only matching records, as in type=trade|cross."),
    ] = None
    each: Annotated[
        str | None, typer.Option("--each", metavar="FIELD", description="A list in each record that holds its trades.")
    ] = None
    timezone: Annotated[
        ZoneInfo | None,
        typer.Option(
            "--timezone", metavar="ZONE", parser=_parse_timezone, description="Time zone of naive timestamps."
        ),
    ] = None
    label: Annotated[
        Literal["start", "end"] | None,
        typer.Option("--label", description="Whether a bar's timestamp is its start or end."),
    ] = None
    bar_seconds: Annotated[
        float | None, typer.Option("--bar-seconds", ge=0.001, le=300, description="A bar's length, for --label start.")
    ] = None
    price_scale: Annotated[
        float, typer.Option("--price-scale", ge=1e-18, description="Multiplies prices, such as 0.0001 for fixed point.")
    ] = 1
    schema_registry: Annotated[
        str | None,
        typer.Option(
            "--schema-registry", metavar="URL", show_default=False, description="The registry of Avro schemas."
        ),
    ] = None

    def to_feed_format(self) -> FeedFormat:
        from ...producers.bridge.mapping import FeedFormat

        return FeedFormat(**{name: value for name, value in vars(self).items() if value is not None})
