"""Builds the JSON responses for sparklines and for the symbol, book and announcement pages."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise
from math import sqrt
from statistics import median
from typing import Any, NamedTuple

from ..consumers.client import RecordFormatError
from ..consumers.diagnostics import (
    attribute_volatility_change,
    compute_expected_gap,
    compute_realized_to_expected,
    describe_constituent_faults,
    describe_status,
)
from ..stream.errors import SettingsError
from ..stream.schema.book import Book
from ..stream.schema.forecast import Forecast
from ..stream.schema.outcomes import RealizedOutcomes
from ..stream.schema.outlook import Outlook
from ..stream.schema.projection import HorizonError, get_upcoming_announcements, project
from ..stream.times import from_micros
from .sources import MAX_HISTORY_BARS, RecordSource

_SPARKLINE_BARS = 78
_MAX_TERM_CLOSES = 63
# Shorter horizons are omitted: annualised by calendar time, they would dominate the chart's scale.
_MIN_TERM_HORIZON = timedelta(hours=20)
# An announcement is minor if it raises every symbol's daily volatility by less than this fraction.
_MINOR_INCREASE_THRESHOLD = 0.03
_MAX_ANNOUNCEMENTS = 100
_CHARTED_FIELDS = (
    *("time", "price", "jump", "rv_today", "rv_today_expected", "rv_today_total", "rv_today_total_expected"),
    *("vol_1h", "vol_1d", "variance_1d", "variance_1d_low", "variance_1d_high"),
)


class _AnnouncementSize(NamedTuple):
    """An announcement's effect on one symbol. Instances sort by `variance`."""

    variance: float
    day_increase: float
    symbol: str


def build_sparkline(source: RecordSource, symbol: str) -> list[float]:
    return [record.vol_1d for record in _try_read(lambda: source.get_history(symbol, _SPARKLINE_BARS), []) or ()]


def build_symbol_details(source: RecordSource, latest: Forecast) -> dict[str, Any]:
    notes = [description] if (description := describe_status(latest)) else []
    records = _try_read(lambda: source.get_history(latest.symbol, MAX_HISTORY_BARS), notes) or [latest]
    outlook = (_try_read(lambda: source.get_outlooks([latest.symbol]), notes) or {}).get(latest.symbol)
    bars = [{field: getattr(record, field) for field in _CHARTED_FIELDS} for record in records]
    outcomes = _try_read(lambda: RealizedOutcomes.from_records(records, source.settings), notes)
    for horizon in ("1h", "1d"):
        for bar, record, outcome in zip(
            bars, records, outcomes.compute_variance(horizon).tolist() if outcomes else (), strict=False
        ):
            ratio = outcome / getattr(record, f"variance_{horizon}")
            bar[f"outcome_{horizon}"] = getattr(record, f"vol_{horizon}") * sqrt(ratio)
    return {
        "latest": latest,
        "notes": notes,
        "vs_expected": compute_realized_to_expected(latest),
        "expected_gap": compute_expected_gap(latest),
        "changes": attribute_volatility_change(latest),
        "bars": bars,
        "today": max((index for index, pair in enumerate(pairwise(records), 1) if _is_new_session(*pair)), default=0),
        "cone": outlook.cone if outlook else {},
        "closes": (outlook and _try_read(lambda: _build_term_structure(latest, outlook), notes)) or [],
        "announcements": _aggregate_announcements([(latest, outlook)] if outlook else []),
    }


def build_book_details(source: RecordSource, latest: Book) -> dict[str, Any]:
    notes = [description] if (description := describe_constituent_faults(latest)) else []
    records = _try_read(lambda: source.get_book_history(latest.book), notes) or [latest]
    bars = [{"time": record.time, "risk": record.value_at_risk_99_1d, "limit": record.limit} for record in records]
    return {"latest": latest, "notes": notes, "bars": bars}


def list_upcoming_announcements(source: RecordSource, forecasts: list[Forecast]) -> list[dict[str, Any]]:
    outlooks = source.get_outlooks([forecast.symbol for forecast in forecasts])
    return _aggregate_announcements(
        (forecast, outlooks[forecast.symbol]) for forecast in forecasts if forecast.symbol in outlooks
    )


def _try_read[Result](read: Callable[[], Result], notes: list[str]) -> Result | None:
    """Return `read()`. If the data is unusable, append the reason to `notes` and return None."""
    try:
        return read()
    except (RecordFormatError, SettingsError, HorizonError) as error:
        notes.append(f"Part of this page is left out: {error}.")
        return None


def _is_new_session(earlier: Forecast, later: Forecast) -> bool:
    """Return whether `later` is in a later session than `earlier`.

    The variance fields detect this if the closing bar is missing, or was stored by release 0.1.0.
    """
    closed = earlier.at_close or earlier.variance_to_close == 0
    return closed or later.rv_today < earlier.rv_today or (later.time - earlier.time).days > 0


def _build_term_structure(latest: Forecast, outlook: Outlook) -> list[dict[str, Any]]:
    """Return the forecast and implied volatility to each upcoming close, with that session's announcements."""
    times = [time for session in outlook.sessions if (time := from_micros(session.close)) > latest.time]
    closes = []
    for start, end in pairwise([latest.time, *times[:_MAX_TERM_CLOSES]]):
        projection = project(latest, outlook, end)
        kinds = [announcement.kind for announcement in projection.announcements if announcement.time >= start]
        closes.append(
            {
                "until": end,
                "vol": projection.calendar_vol,
                "implied_vol": projection.implied_vol,
                "implied_age": projection.implied_age,
                "announcements": kinds,
            }
        )
    return [close for close in closes if close["until"] - latest.time > _MIN_TERM_HORIZON]


def _aggregate_announcements(symbols: Iterable[tuple[Forecast, Outlook]]) -> list[dict[str, Any]]:
    """Aggregate upcoming announcements, with median sizes over the symbols that each affects.

    `day_increase` is the relative increase in volatility over a day with no announcement.
    """
    sizes: dict[tuple[datetime, str], list[_AnnouncementSize]] = defaultdict(list)
    for forecast, outlook in symbols:
        ex_event_variance = forecast.variance_1d * (1 - (forecast.announcement_share_1d or 0))
        for announcement in _try_read(partial(get_upcoming_announcements, forecast, outlook), []) or ():
            if announcement.variance > 0:
                sizes[announcement.time, announcement.kind].append(
                    _AnnouncementSize(
                        announcement.variance, sqrt(1 + announcement.variance / ex_event_variance) - 1, forecast.symbol
                    )
                )
    return [
        {
            "time": time,
            "kind": kind,
            "symbols": len(symbol_sizes),
            "variance": median(size.variance for size in symbol_sizes),
            "day_increase": median(size.day_increase for size in symbol_sizes),
            "is_minor": max(size.day_increase for size in symbol_sizes) < _MINOR_INCREASE_THRESHOLD,
            "largest": max(symbol_sizes).symbol,
            "largest_variance": max(symbol_sizes).variance,
        }
        for (time, kind), symbol_sizes in sorted(sizes.items())[:_MAX_ANNOUNCEMENTS]
    ]
