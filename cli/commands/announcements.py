"""`volstream announcements`."""

from datetime import UTC, datetime, timedelta
from math import sqrt
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from ...stream.errors import VolstreamError
from ...stream.times import to_micros
from ..options.common import DEFAULT_NAMESPACE, DEFAULT_REDIS_URL, Namespace, Redis
from ..options.files import AnnouncementFiles, DateOrder, Timezone
from ..options.groups import expand_option_groups
from ..options.settings import EngineFlags
from ..output.progress import print_warning

Symbol = Annotated[
    str | None, typer.Argument(description="Add this symbol's announcements and expected moves from Redis.")
]
Days = Annotated[int, typer.Option("--days", ge=1, le=36_500, description="How many calendar days to list.")]


@expand_option_groups
def list_announcements(
    symbol: Symbol = None,
    days: Days = 30,
    files: AnnouncementFiles = None,
    timezone: Timezone = None,
    date_order: DateOrder = None,
    redis: Redis = DEFAULT_REDIS_URL,
    namespace: Namespace = DEFAULT_NAMESPACE,
    *,
    engine: EngineFlags,
) -> None:
    """List upcoming announcements."""
    from ...pipelines.announcements import list_scheduled_announcements
    from ...producers.files.options import TapeOptions
    from ...producers.files.side_files.inputs import SideInputs
    from ...stream.calendar.announcements import build_schedule_warning
    from ..output.records import format_percent, format_table

    settings, now = engine.to_settings(), datetime.now(UTC)
    until = now + timedelta(days)
    name = symbol or "*"
    moves = _fetch_expected_moves(symbol, redis, namespace) if symbol else {}
    options = TapeOptions(timezone=timezone, date_order=date_order)
    scheduled = list_scheduled_announcements(name, settings, SideInputs(files), options, sorted(moves), now, until)
    zone = ZoneInfo(settings.get_symbol_calendar(name).timezone)
    rows = [
        (
            f"{time.astimezone(zone):%a %Y-%m-%d %H:%M}",
            f"{time:%Y-%m-%d %H:%M}",
            kind,
            format_percent(moves.get((time, kind)), 2),
        )
        for time, kind in sorted(scheduled)
    ]
    column_count = 4 if moves else 3
    headers = (f"<{zone.key}", "<UTC", "<Kind", "Expected move")[:column_count]
    lines = format_table(headers, [(row[:column_count], "live") for row in rows])
    typer.echo("\n".join(lines) if rows else f"Nothing is scheduled in the next {days} days.")
    if settings.announcements and (warning := build_schedule_warning(to_micros(now), to_micros(until))):
        print_warning(warning)


def _fetch_expected_moves(symbol: str, redis: str, namespace: str) -> dict[tuple[datetime, str], float]:
    """Return the standard deviation of each announcement's return by (time, kind), or warn and return {}."""
    from ...consumers.client import Client

    try:
        with Client(redis, namespace) as client:
            return {(event.time, event.kind): sqrt(max(event.variance, 0)) for event in client.announcements(symbol)}
    except VolstreamError as error:
        print_warning(f"no expected moves: {error}")
        return {}
