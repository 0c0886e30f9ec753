"""The disposition of an event, and the engine limits that producers also apply."""

from enum import IntEnum


class EventDisposition(IntEnum):
    """Whether the engine used an event, or why it dropped it."""

    USED = 0
    DUPLICATE = 1
    CONFLICT = 2
    LATE = 3
    OUTSIDE_HOURS = 4
    INVALID = 5
    PRICE_REFUSED = 6
    FAR_AHEAD = 7
    IMPLAUSIBLE = 8
    OVER_LIMIT = 9
    WRONG_CALENDAR = 10
    EVICTED = 11


MAX_SIGNALS = 4
# The number of bars for which a snapshot, index or signal can be buffered ahead of the prices.
AS_OF_BUFFER_CAPACITY = 32
