"""Classifies a record's feed state, and derives the ratios and messages that the monitor and `get` display."""

from datetime import datetime, timedelta
from math import expm1, sqrt
from typing import Literal, NamedTuple

from ..stream.errors import VolstreamError
from ..stream.schema.book import Book
from ..stream.schema.forecast import Forecast
from ..stream.times import BAR, to_micros

FeedState = Literal["live", "halted", "closed", "replay", "stale"]
PublishedRecord = Forecast | Book

_MIN_CLOSURE_DURATION = timedelta(minutes=30)
_NEXT_BAR_TIMEOUT = timedelta(minutes=7)
# A record that expired longer ago than this is replayed history, not a late feed.
REPLAY_EXPIRY_THRESHOLD = timedelta(hours=1)
# A replay times out after twice the interval between its records, clamped to these bounds.
_MIN_REPLAY_TIMEOUT_SECONDS, _MAX_REPLAY_TIMEOUT_SECONDS = 5, 330


def get_feed_state(record: PublishedRecord, now: datetime) -> FeedState:
    """Classify `record` at the time `now`. Never returns "replay", which takes two records to detect."""
    if now > record.valid_until:
        return "stale"
    due_time = get_due_time(record)
    # `valid_until` follows the calendar, so a distant value may indicate an overnight, holiday or lunch closure.
    if record.valid_until - due_time > _MIN_CLOSURE_DURATION and (
        _is_close(record) or (now - due_time > _NEXT_BAR_TIMEOUT and _is_before_break(record))
    ):
        return "closed"
    return "halted" if record.reason == "no_trades" else "live"


def get_due_time(record: PublishedRecord) -> datetime:
    """Return when `record` was due: the end of its bar plus the feed's declared delay."""
    return record.time + timedelta(seconds=record.delay) if isinstance(record, Forecast) else record.time


def get_last_trade_time(forecast: Forecast) -> datetime | None:
    """Return the time of the last trade, or None for a release 0.1.0 record whose own bar had no valid price."""
    return forecast.last_trade or (None if forecast.reason in ("no_trades", "price_refused") else forecast.time)


def _is_close(record: PublishedRecord) -> bool:
    return record.variance_to_close == 0 if record.at_close is None else record.at_close


def _is_before_break(record: PublishedRecord) -> bool:
    """Return whether trading pauses after this bar, as opposed to a large `grace_seconds` extending its validity."""
    if not isinstance(record, Forecast) or not record.calendar:
        return True
    from ..stream.calendar.calendars import get_calendar

    time = to_micros(record.time)
    try:
        return get_calendar(record.calendar).get_next_bar_end(time) - time > BAR
    except VolstreamError:  # a calendar that only the workers' settings define
        return True


class LastSeenRecord(NamedTuple):
    """A latest record, when it was first seen, and when its replay state times out, in monotonic seconds."""

    record: PublishedRecord
    first_seen_seconds: float
    replaying_until: float

    def get_feed_state(self, now: datetime, monotonic_seconds: float, has_writer: bool = True) -> FeedState:
        """Classify the record. It is a "replay" only while a writer is running, since no more bars arrive otherwise."""
        return "replay" if has_writer and monotonic_seconds < self.replaying_until else get_feed_state(self.record, now)


def update_last_seen(
    record: PublishedRecord, previous: LastSeenRecord | None, now: datetime, monotonic_seconds: float
) -> LastSeenRecord:
    """Track `record`, and classify it as a replay if it replaces `previous` although it expired long ago."""
    if previous and previous.record == record:
        return previous
    if not previous or now - record.valid_until < REPLAY_EXPIRY_THRESHOLD:
        return LastSeenRecord(record, monotonic_seconds, monotonic_seconds)
    # The interval measures the replay rate only between consecutive bars, not before a burst of bars.
    interval_seconds = monotonic_seconds - previous.first_seen_seconds
    is_bar_by_bar = (
        previous.record.time < record.time <= previous.record.valid_until
        and interval_seconds < _MAX_REPLAY_TIMEOUT_SECONDS
    )
    timeout_seconds = min(
        max(2 * interval_seconds * is_bar_by_bar, _MIN_REPLAY_TIMEOUT_SECONDS), _MAX_REPLAY_TIMEOUT_SECONDS
    )
    return LastSeenRecord(record, monotonic_seconds, monotonic_seconds + timeout_seconds)


_STATUS_DESCRIPTIONS = {
    "short_history": "The models have seen too little of this symbol.",
    "no_trades": "The last bar had no trade, as in a halt. The forecast is the last one, renewed.",
    "price_refused": "The last price was implausibly far from the one before, and was not used.",
    "level_shift": "The price has moved to a new level, as after a split.",
    "stuck_price": "The feed keeps repeating one price.",
    "missing_bars": "Some of today's bars never arrived.",
    "missing_days": "Whole sessions before this one never arrived.",
    "model_reset": "A model diverged and was started again.",
    "calendar_assumed": "The date is past the calendar's last known holiday.",
    "move_in_doubt": "An extraordinary move may be a bad price. Risk counts it until the next bars tell.",
    "split_in_doubt": "A move may be a split. Risk is the cautious figure until the next bars tell.",
    "split_inferred": (
        "A move was treated as a split, from prices alone. Send an adjustment with the split's factor to "
        "confirm it, or with factor 1 if the move was real."
    ),
    "split_denied": "An adjustment denied the inferred split. The move now counts as a return.",
    "split_corrected": "An adjustment replaced the factor of the inferred split.",
    "unsteady_prices": "Prices keep leaping between levels, as when two feeds are mixed.",
    "non_positive_price": "The price has been zero or negative. The forecast is from positive prices only.",
    "wrong_calendar": "The ticks do not fit the calendar, so many are dropped. Set the symbol's calendar.",
}
_MAX_LISTED_CONSTITUENTS = 10
_ATTRIBUTION_LABELS = {
    "change_gap": "The opening gap",
    "change_trading": "Today's trading",
    "change_implied": "Implied volatility",
    "change_announcements": "Announcements",
    "change_calendar": "The calendar",
}


def describe_status(forecast: Forecast) -> str | None:
    """Return a sentence that explains why the status is not `ok`, or None."""
    return _STATUS_DESCRIPTIONS.get(forecast.detail or "") or _STATUS_DESCRIPTIONS.get(forecast.reason or "")


def describe_constituent_faults(book: Book) -> str | None:
    faults = [f"{symbol} ({cause.replace('_', ' ')})" for symbol, cause in book.faults.items()]
    suffix = f" and {len(faults) - _MAX_LISTED_CONSTITUENTS} more" if len(faults) > _MAX_LISTED_CONSTITUENTS else ""
    return f"Members that are not ok: {', '.join(faults[:_MAX_LISTED_CONSTITUENTS])}{suffix}." if faults else None


def compute_realized_to_expected(forecast: Forecast) -> float | None:
    """Return today's realized over expected volatility up to the last trade, including the overnight return."""
    if forecast.rv_today_total_expected:
        return sqrt(forecast.rv_today_total / forecast.rv_today_total_expected)
    # A release 0.1.0 record has no expected overnight variance, and its expected variance accrues during a halt.
    if forecast.rv_today_expected and forecast.reason != "no_trades":
        return sqrt(forecast.rv_today / forecast.rv_today_expected)
    return None


def compute_expected_gap(forecast: Forecast) -> float | None:
    """Return the forecast standard deviation of today's overnight return, or None if it is unavailable."""
    total, trading = forecast.rv_today_total_expected, forecast.rv_today_expected
    return sqrt(total - trading) if total and trading is not None and total > trading else None


def compute_gap_to_expected(forecast: Forecast) -> float | None:
    """Return the absolute overnight return in forecast standard deviations, or None if it is unavailable."""
    gap, expected = forecast.overnight_return, compute_expected_gap(forecast)
    return abs(gap) / expected if gap is not None and expected else None


def attribute_volatility_change(forecast: Forecast) -> dict[str, float]:
    """Attribute the change in `vol_1d` since the last close to its causes. The values sum to that change."""
    contributions = {
        label: contribution / 2
        for name, label in _ATTRIBUTION_LABELS.items()
        if (contribution := getattr(forecast, name)) is not None
    }
    total = sum(contributions.values())
    # The logarithmic mean of the two volatilities converts log contributions into additive contributions.
    logarithmic_mean = forecast.vol_1d * (-expm1(-total) / total if total else 1)
    return {label: logarithmic_mean * contribution for label, contribution in contributions.items()}
