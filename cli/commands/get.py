"""`volstream get`."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from ...consumers.queries import QueryResult, project_forecasts, query_archive, query_books, query_forecasts
from ...stream.errors import SettingsError
from ..options.common import DEFAULT_NAMESPACE, DEFAULT_REDIS_URL, Namespace, Redis
from ..options.services import ArchiveDirectory
from ..output.progress import print_warning
from ..signals import run_until_interrupted

if TYPE_CHECKING:
    from ...consumers.client import Client

_EXIT_ERROR, _EXIT_STALE, _EXIT_MISSING = 1, 3, 4
_MAX_NAMES_PER_MESSAGE = 10


def print_latest_records(
    symbols: Annotated[list[str] | None, typer.Argument(metavar="SYMBOL", description="Default: all.")] = None,
    book: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", description="A book to print instead of symbols. '*' selects all."),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", description="Print the variance and VaR up to a date, a time, close or tomorrow."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", description="Keep running, and show each change.")] = False,
    as_json: Annotated[bool, typer.Option("--json", description="Print each whole record as a line of JSON.")] = False,
    allow_stale: Annotated[bool, typer.Option("--allow-stale", description="Exit with 0 for a stale record.")] = False,
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", description="Read from --archive the record as of this time. Include a time zone."
        ),
    ] = None,
    archive: ArchiveDirectory = None,
    redis: Redis = DEFAULT_REDIS_URL,
    namespace: Namespace = DEFAULT_NAMESPACE,
) -> None:
    """Print the latest forecasts, or books.

    The exit code is 3 if one is stale, and 4 if one is missing.
    """
    modes = {"--book": book, "--until": until is not None, "--watch": watch, "--at": at is not None}
    if len(selected_flags := [flag for flag, is_set in modes.items() if is_set]) > 1 or (book and symbols):
        raise SettingsError(
            f"{selected_flags[0]} cannot be combined with {selected_flags[1] if len(selected_flags) > 1 else 'symbols'}"
        )
    symbols = list(dict.fromkeys(symbols or ()))
    if at is not None:
        if not archive or not symbols:
            raise SettingsError("--at needs symbols and --archive DIRECTORY")
        as_of = _parse_at_option(at)
        result, publish_times = query_archive(archive, namespace, symbols, as_of)
        for symbol, time in publish_times.items():
            note = ", after the requested time: it was not yet available" if time > as_of else ""
            print_warning(f"{symbol} was published at {time:%Y-%m-%d %H:%M:%S} UTC{note}")
        _print_records(result, as_of, as_json)
        return _exit_if_incomplete(result, None if allow_stale else as_of, namespace)

    from ...consumers.client import Client

    with Client(redis, namespace) as client:
        if watch:
            from ..output.watch import watch_forecasts

            with run_until_interrupted():
                watch_forecasts(client, symbols, as_json)
            return
        result = query_books(client, book) if book else query_forecasts(client, symbols)
        now = datetime.now(UTC)
        if until is not None:
            _print_projections(client, result, until, now, as_json)
        else:
            _print_records(result, now, as_json)
        if not (symbols or book or as_json or until):
            _print_records(query_books(client, ["*"]), now, as_json)
        if not result.records and (other_namespaces := sorted(set(client.list_namespaces()) - {namespace})):
            print_warning(f"this Redis also has forecasts under --namespace {_format_names(other_namespaces)}")
    _exit_if_incomplete(result, None if allow_stale else now, namespace)


def _exit_if_incomplete(result: QueryResult, now: datetime | None, namespace: str) -> None:
    """Exit with an error if a record is unreadable, missing or stale. `now=None` accepts stale records."""
    stale = result.list_stale(now) if now else []
    missing = result.list_missing()
    if stale:
        print_warning(f"stale, past valid_until: {_format_names(stale)}; --allow-stale accepts that")
    if missing or not result.names:
        names = _format_names(missing) or "any name"
        print_warning(f"no {result.record_kind} for {names} in the namespace {namespace}")
    if errors := result.errors:
        print_warning(f"cannot read {_format_names(list(errors))}: {next(iter(errors.values()))}")
        raise typer.Exit(_EXIT_ERROR)
    if missing or stale or not result.names:
        raise typer.Exit(_EXIT_STALE if stale and not missing else _EXIT_MISSING)


def _parse_at_option(text: str) -> datetime:
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        if time.tzinfo and time.year in range(1970, 2200):
            return time
    raise SettingsError(f"--at takes a time and zone, as in 2024-01-02T15:00Z or 2024-01-02T10:00-05:00, not {text!r}")


def _print_records(result: QueryResult, now: datetime, as_json: bool) -> None:
    from ..output.records import format_report

    records = list(result.records.values())
    if records and as_json:
        typer.echo(b"\n".join(map(msgspec.json.encode, records)))
    elif records:
        typer.echo("\n".join(format_report(records, now)))


def _print_projections(client: Client, result: QueryResult, until: str, now: datetime, as_json: bool) -> None:
    from ..options.until import parse_until_option
    from ..output.records import format_projections

    forecasts = list(result.records.values())
    projections = project_forecasts(client, forecasts, partial(parse_until_option, until), now)
    if as_json:
        for forecast, projection in projections:
            status = {name: getattr(forecast, name) for name in ("valid_until", "status", "reason")}
            typer.echo(msgspec.json.encode(msgspec.to_builtins(projection) | status))
    elif projections:
        typer.echo("\n".join(format_projections(projections, now)))


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES_PER_MESSAGE
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_NAMES_PER_MESSAGE]) + suffix
