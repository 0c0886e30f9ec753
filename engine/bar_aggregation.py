"""Aggregates ticks into the open bar, and detects duplicate, conflicting and late ticks."""

from math import isnan

import numpy as np

from ..stream.jit.compiled import kernel
from ..stream.jit.record import Record, array
from ..stream.schema.dispositions import EventDisposition
from ..stream.schema.event_batch import EventRow
from ..stream.schema.events import MAX_PRICE

RECENT_TICK_CAPACITY = 32
# The high-low range of fewer price-only ticks than this is too noisy to use.
_MIN_TICKS_FOR_RANGE = 4


class BarState(Record):
    """An OHLC bar. `end_time` is 0 while no bar is open.

    `has_open` is 0 if the bar starts with a price-only tick at its end time. `has_range` is 1 if `high` and `low`
    were supplied, or were sampled from at least `_MIN_TICKS_FOR_RANGE` ticks. `close` can be zero or negative,
    but `open`, `high` and `low` are of the positive prices only, if there are any.
    """

    end_time: int
    open: float
    high: float
    low: float
    close: float
    tick_count: int
    has_open: int
    has_range: int
    has_non_positive_price: int


class TickAggregator(Record):
    """The open bar, and ring buffers of recent ticks for deduplication. Ticks up to `watermark` are late."""

    bar: BarState
    watermark: int
    last_tick_time: int
    tick_count: int
    recent_times: np.ndarray = array(int, RECENT_TICK_CAPACITY)
    recent_prices: np.ndarray = array(float, RECENT_TICK_CAPACITY)


@kernel
def is_valid_price(value: float) -> bool:
    return 0 < value <= MAX_PRICE


@kernel
def is_complete_bar(tick: EventRow) -> bool:
    """Return whether `tick` is final for its timestamp: it is marked `finished` or has an open price."""
    return tick.finished != 0 or not isnan(tick.open)


@kernel
def classify_tick_order(aggregator: TickAggregator, tick: EventRow) -> EventDisposition:
    """Classify `tick` as `USED`, `DUPLICATE`, `CONFLICT` or `LATE`, given the watermark and recent ticks."""
    is_bar_closed = tick.time <= aggregator.watermark
    if tick.time > aggregator.last_tick_time and not is_bar_closed:
        return EventDisposition.USED
    has_same_time = False
    for index in range(min(aggregator.tick_count, RECENT_TICK_CAPACITY)):
        if aggregator.recent_times[index] == tick.time:
            if aggregator.recent_prices[index] == tick.price:
                return EventDisposition.DUPLICATE
            has_same_time = True
    if has_same_time and (is_bar_closed or is_complete_bar(tick)):
        return EventDisposition.CONFLICT
    return EventDisposition.LATE if is_bar_closed or tick.time < aggregator.last_tick_time else EventDisposition.USED


@kernel
def aggregate_tick(aggregator: TickAggregator, tick: EventRow, bar_end: int) -> None:
    """Add `tick` to the open bar. If none is open, open one that ends at `bar_end`."""
    bar = aggregator.bar
    has_range = tick.price > 0 and is_valid_price(tick.high) and is_valid_price(tick.low) and tick.low <= tick.high
    high, low = (tick.high, tick.low) if has_range else (tick.price, tick.price)
    # An open or low of exactly 0 is a vendor's missing value.
    is_non_positive = tick.price <= 0 or tick.open < 0 or tick.low < 0
    bar.has_non_positive_price = is_non_positive or (bar.end_time != 0 and bar.has_non_positive_price != 0)
    if bar.end_time == 0 or bar.high <= 0:
        bar.end_time, bar.tick_count, bar.has_range = bar_end, 0, 0
        bar.has_open = is_valid_price(tick.open) or tick.time < bar_end
        bar.open = tick.open if is_valid_price(tick.open) else tick.price
        bar.high, bar.low = high, low
    bar.close = tick.price
    if tick.price > 0:
        bar.tick_count += 1
        bar.high, bar.low = max(bar.high, high), min(bar.low, low)
        bar.has_range |= has_range or bar.tick_count >= _MIN_TICKS_FOR_RANGE
    aggregator.last_tick_time = tick.time
    aggregator.recent_times[aggregator.tick_count % RECENT_TICK_CAPACITY] = tick.time
    aggregator.recent_prices[aggregator.tick_count % RECENT_TICK_CAPACITY] = tick.price
    aggregator.tick_count += 1


@kernel
def close_bar(aggregator: TickAggregator, time: int) -> None:
    """Close the open bar, if any, and advance the watermark to `time`."""
    aggregator.bar.end_time = 0
    aggregator.watermark = time
