"""Converts a vendor's intraday bars, closing auctions and daily bars to event rows."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from ...stream.calendar.calendars import Calendar
from ...stream.calendar.sessions import NO_BAR
from ...stream.schema.event_batch import DAILY, TICK, EventRow
from ...stream.schema.events import MAX_PRICE
from ...stream.symbols import find_market_index
from ...stream.times import BAR, DAY, MINUTE, to_micros
from ..vendors.errors import RefusedError
from ..vendors.source import Bar

PRICE_FIELDS = ("open", "high", "low", "price")
_VENDOR_ROW = np.dtype([("start", "i8"), *((name, "f8") for name in PRICE_FIELDS)])


DAILY_HISTORY_DURATION = 730 * DAY
# An official close differs from the last bar's close by less than this ratio. Two adjustment bases usually differ by
# more.
_ADJUSTMENT_BASIS_TOLERANCE = 0.02


class ClosingAuction(NamedTuple):
    """A closing auction, reported in rows that start from `start_offset` to `end_offset` microseconds after the close.

    `uses_last_price` selects the last row's close. It is false where trading continues after the auction, so that the
    first row's open is the auction price. Sessions that close before `first_time` have no auction.
    """

    start_offset: int
    end_offset: int
    uses_last_price: bool = True
    first_time: int = 0

    def compute_delays(self, bar_ends: np.ndarray, calendar: Calendar) -> np.ndarray:
        """Return the microseconds after each of `bar_ends` during which the auction may still change its price."""
        has_auction = is_session_close(bar_ends, calendar) & (bar_ends >= self.first_time)
        return has_auction * self.uses_last_price * self.end_offset

    def merge_into_closing_bars(self, rows: np.ndarray, bar_ends: np.ndarray, calendar: Calendar) -> None:
        """Assign the auction rows in `rows` to their session's last bar in `bar_ends`, at the auction price."""
        closes = calendar.sessions["close"]
        closes = closes[closes.searchsorted(rows["start"], side="right") - 1]
        offsets = rows["start"] - closes
        is_auction_row = (offsets >= self.start_offset) & (offsets < self.end_offset) & (closes >= self.first_time)
        # Without a last bar, the first trade after the close may be an after-hours trade.
        is_auction_row &= (bar_ends == NO_BAR) & (self.uses_last_price | np.isin(closes, bar_ends))
        closes, auction_rows = closes[is_auction_row], rows[is_auction_row]
        if self.uses_last_price:
            prices = auction_rows["price"][closes.searchsorted(closes, side="right") - 1]
        else:
            opens = np.where(auction_rows["open"] > 0, auction_rows["open"], auction_rows["price"])
            prices = opens[closes.searchsorted(closes)]
        bar_ends[is_auction_row] = closes
        for name in PRICE_FIELDS:
            rows[name][is_auction_row] = prices


_AUCTION_BY_CALENDAR = {
    "XASX": ClosingAuction(10 * MINUTE, 15 * MINUTE),
    # Orders were matched by 15:35 until 2026-12-04, and have been matched by 15:45 since.
    "XBOM": ClosingAuction(0, 15 * MINUTE, first_time=to_micros(datetime(2026, 8, 3, tzinfo=UTC))),
}


def is_session_close(times: np.ndarray, calendar: Calendar) -> np.ndarray:
    closes = calendar.sessions["close"]
    return closes[closes.searchsorted(times)] == times


def find_closing_auction(symbol: str, calendar: Calendar, has_closing_bar: bool) -> ClosingAuction | None:
    if has_closing_bar and calendar.name == "XNYS":
        return ClosingAuction(0, BAR, uses_last_price=bool(find_market_index(symbol)))
    return _AUCTION_BY_CALENDAR.get(calendar.name)


class BarResponse(NamedTuple):
    """A normalized vendor response.

    `ticks` has one row per bar, labelled by its end time. The next four fields describe the vendor's rows.
    `auction_end_time` is when the last tick's closing auction ends, or 0 if it has none.
    """

    ticks: np.ndarray
    latest_start_time: int
    in_session_count: int
    out_of_session_starts: np.ndarray
    unpriced_starts: np.ndarray
    auction_end_time: int


def normalize_bars(
    bars: Iterable[Bar], calendar: Calendar, now: int, auction: ClosingAuction | None = None
) -> BarResponse:
    """Aggregate the vendor's `bars` that started by `now` into 5-minute ticks within the sessions of `calendar`."""
    rows = to_sorted_rows(bars)
    rows = rows[rows["start"] <= now]
    has_price = ~np.isnan(rows["price"])
    unpriced_starts, rows = rows["start"][~has_price], rows[has_price]
    # A row that starts exactly at a bar's end belongs to the next bar.
    bar_ends = calendar.get_bar_ends(rows["start"] + 1)
    if auction:
        auction.merge_into_closing_bars(rows, bar_ends, calendar)
    is_in_session = bar_ends != NO_BAR
    latest_start, auction_end_time = int(rows["start"].max(initial=0)), 0
    ticks = _aggregate_bars(rows[is_in_session], bar_ends[is_in_session])
    if auction and len(ticks):
        last_bar_end, delay = int(ticks["time"][-1]), int(auction.compute_delays(ticks["time"][-1:], calendar)[0])
        # An auction in the first bar after the close is awaited only once that bar has started.
        if delay > BAR or (delay and latest_start >= last_bar_end):
            auction_end_time = last_bar_end + delay
    return BarResponse(
        ticks, latest_start, int(is_in_session.sum()), rows["start"][~is_in_session], unpriced_starts, auction_end_time
    )


def to_sorted_rows(bars: Iterable[Bar]) -> np.ndarray:
    """Validate `bars` and convert them to rows sorted by start time. Invalid prices become NaN."""
    bars = list(bars)
    if not all(isinstance(bar, Bar) for bar in bars):
        raise RefusedError("the source must give each row as a volstream.producers.live.Bar")
    if any(bar.start.tzinfo is None for bar in bars):
        raise RefusedError("the source gave a bar whose start has no time zone")
    rows = np.array([(to_micros(start), *prices) for start, *prices in bars], _VENDOR_ROW)
    for name in PRICE_FIELDS:
        rows[name][~((rows[name] > 0) & (rows[name] <= MAX_PRICE))] = np.nan
    return rows[np.argsort(rows["start"], kind="stable")]


def _aggregate_bars(rows: np.ndarray, bar_ends: np.ndarray) -> np.ndarray:
    """Aggregate `rows` into one tick per bar end, merging shorter bars, duplicates and a trailing live quote."""
    times, first_indices = np.unique(bar_ends, return_index=True)
    ticks = np.zeros(len(times), EventRow.dtype)
    ticks["kind"], ticks["finished"], ticks["time"] = TICK, True, times
    ticks["open"] = rows["open"][first_indices]
    ticks["high"] = np.fmax.reduceat(rows["high"], first_indices)
    ticks["low"] = np.fmin.reduceat(rows["low"], first_indices)
    ticks["price"] = rows["price"][np.searchsorted(bar_ends, times, side="right") - 1]
    return ticks


def build_daily_ticks(daily_bars: Iterable[Bar], bars: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Return a daily row at the close of each session before `bars`, rescaled to the price level of `bars`."""
    rows = to_sorted_rows(day._replace(start=day.start.replace(tzinfo=UTC)) for day in daily_bars)
    rows = rows[~np.isnan(rows["price"])]
    sessions = calendar.sessions
    _, row_indices, session_indices = np.intersect1d(rows["start"] // DAY, sessions["date"], return_indices=True)
    rows, closes = rows[row_indices], sessions["close"][session_indices]
    _, row_indices, bar_indices = np.intersect1d(closes, bars["time"], return_indices=True)
    scale = bars["price"][bar_indices[0]] / rows["price"][row_indices[0]] if len(row_indices) else 1.0
    ticks = np.zeros(len(rows), EventRow.dtype)
    ticks["kind"], ticks["time"], ticks["finished"] = DAILY, closes, True
    for name in PRICE_FIELDS:
        ticks[name] = rows[name] * (scale if abs(scale - 1) > _ADJUSTMENT_BASIS_TOLERANCE else 1)
    return ticks[closes < bars["time"][0]]
