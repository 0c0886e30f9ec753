"""Validates option snapshots, index levels and signals, and buffers each until a bar ends at or after it.

A value replaces a pending one of the same bar, so a buffer's capacity is in bars, at any rate of events.
"""

from math import isnan, nan
from typing import NamedTuple, Protocol

from ..models.observations import ImpliedSnapshot, Observation
from ..stream.jit.compiled import copy_record, kernel
from ..stream.jit.record import Array, Record, array
from ..stream.schema.dispositions import AS_OF_BUFFER_CAPACITY, MAX_SIGNALS, EventDisposition
from ..stream.schema.event_batch import INDEX, EventRow
from ..stream.schema.events import TENORS
from ..stream.schema.implied_features import FeatureWindow, get_measurement_time, mask_missing, update_daily_features
from ..stream.schema.labels import hash_label
from ..stream.times import DAY

INDEX_CHANNEL_COUNT = len(TENORS)
CHANNEL_COUNT = INDEX_CHANNEL_COUNT + MAX_SIGNALS
_CHANNEL_LABELS = (*TENORS, *(f"signal {index + 1}" for index in range(MAX_SIGNALS)))
# A pending entry that is further ahead of a new event than this has a wrong timestamp.
_MAX_LEAD = 3 * DAY
# The length of `entries` is fixed by the saved states of earlier releases.
_HEAD_CAPACITY = 8
_OVERFLOW_CAPACITY = AS_OF_BUFFER_CAPACITY - _HEAD_CAPACITY

# Bounds on implied volatility, as multiples of the one-month forecast; tighter after a sudden change.
_MIN_RATIO, _MAX_RATIO = 0.25, 7.0
_MIN_RATIO_AFTER_FALL, _MAX_RATIO_AFTER_RISE = 0.6, 4.0
# A change is sudden beyond these multiples of a previous value that is younger than _MAX_PREVIOUS_AGE.
_SUDDEN_FALL, _SUDDEN_RISE = 0.55, 3.0
_MAX_PREVIOUS_AGE = 10 * DAY
# One-day implied volatility varies far more than one-month, so its bounds are wider by this factor.
_ONE_DAY_TOLERANCE = 1.7
# Absolute bounds, used until there is a forecast.
_MIN_VOLATILITY, _MAX_VOLATILITY = 0.01, 5.0


class AsOfBuffer[Entry: Observation | ImpliedSnapshot](Protocol):
    """A queue in time order. Entries from `released_count` up to `received_count` are pending.

    The oldest pending entries are in the ring buffer `entries`, and the others in the ring buffer `overflow`.
    """

    received_count: int
    released_count: int
    entries: Array[Entry]
    overflow: Array[Entry]


class BufferBounds(NamedTuple):
    """The end times of the last finalized bar, and of the bar before the one that will use a new event."""

    watermark: int
    previous_bar_end: int


class Channel(Record):
    """The `AsOfBuffer` of one index tenor or signal. `key` is 0 until a name is assigned to the channel."""

    key: int
    received_count: int
    released_count: int
    entries: Array[Observation] = array(Observation, _HEAD_CAPACITY)
    overflow: Array[Observation] = array(Observation, _OVERFLOW_CAPACITY)


class SnapshotBuffer(Record):
    """The `AsOfBuffer` of option snapshots."""

    feature_window: FeatureWindow
    received_count: int
    released_count: int
    entries: Array[ImpliedSnapshot] = array(ImpliedSnapshot, _HEAD_CAPACITY)
    overflow: Array[ImpliedSnapshot] = array(ImpliedSnapshot, _OVERFLOW_CAPACITY)


class InputBuffers(Record):
    """All as-of buffers of a symbol. `has_observations` is 0 until one of `channels` receives an entry."""

    snapshots: SnapshotBuffer
    has_observations: int
    channels: Array[Channel] = array(Channel, _CHANNEL_LABELS)


def initialize_input_buffers(buffers: InputBuffers) -> None:
    for channel, tenor in zip(buffers.channels, TENORS, strict=False):
        channel.key = hash_label(tenor.encode())


@kernel
def has_due_entry[Entry: Observation | ImpliedSnapshot](buffer: AsOfBuffer[Entry], time: int) -> bool:
    """Return whether the oldest pending entry was known at `time`."""
    return buffer.released_count < buffer.received_count and get_oldest_entry(buffer).time <= time


@kernel
def get_oldest_entry[Entry: Observation | ImpliedSnapshot](buffer: AsOfBuffer[Entry]) -> Entry:
    return buffer.entries[buffer.released_count % _HEAD_CAPACITY]


@kernel
def remove_oldest_entry[Entry: Observation | ImpliedSnapshot](buffer: AsOfBuffer[Entry]) -> None:
    """Remove the oldest pending entry, and move the oldest of `overflow`, if any, into its slot."""
    overflow_index = buffer.released_count + _HEAD_CAPACITY
    if overflow_index < buffer.received_count:
        copy_record(get_oldest_entry(buffer), _get_entry(buffer, overflow_index))
    buffer.released_count += 1


@kernel
def _get_entry[Entry: Observation | ImpliedSnapshot](buffer: AsOfBuffer[Entry], index: int) -> Entry:
    if index < buffer.released_count + _HEAD_CAPACITY:
        return buffer.entries[index % _HEAD_CAPACITY]
    return buffer.overflow[index % _OVERFLOW_CAPACITY]


@kernel
def _get_newest_entry[Entry: Observation | ImpliedSnapshot](buffer: AsOfBuffer[Entry]) -> Entry:
    return _get_entry(buffer, buffer.received_count - 1)


@kernel
def _allocate_entry[Entry: Observation | ImpliedSnapshot](
    buffer: AsOfBuffer[Entry], event: EventRow, bounds: BufferBounds, can_replace: bool
) -> bool:
    """Give the newest entry the timestamps of `event`. Return whether a value that a bar could use was evicted.

    A full buffer drops its oldest entry if that is obsolete. Otherwise it overwrites its newest, because the next bars
    need the oldest. `can_replace` is false if the newest entry has a value that `event` lacks.
    """
    pending_count = buffer.received_count - buffer.released_count
    is_same_bar = pending_count > 0 and _get_newest_entry(buffer).time > bounds.previous_bar_end
    is_evicted = False
    if not (is_same_bar and can_replace):
        if pending_count == AS_OF_BUFFER_CAPACITY:
            is_evicted = _get_entry(buffer, buffer.released_count + 1).time > bounds.watermark
            if not is_evicted or get_oldest_entry(buffer).time < event.time - _MAX_LEAD:
                remove_oldest_entry(buffer)
        buffer.received_count = min(buffer.received_count + 1, buffer.released_count + AS_OF_BUFFER_CAPACITY)
    entry = _get_newest_entry(buffer)
    entry.time, entry.as_of = event.time, get_measurement_time(event)
    return is_evicted


@kernel
def _evict_far_ahead_entries[Entry: Observation | ImpliedSnapshot](buffer: AsOfBuffer[Entry], time: int) -> bool:
    """Evict the pending entries over `_MAX_LEAD` after `time`, which make valid events late. Return whether any was."""
    previous_count = buffer.received_count
    while buffer.received_count > buffer.released_count and _get_newest_entry(buffer).time > time + _MAX_LEAD:
        newest = _get_newest_entry(buffer)
        newest.time = newest.as_of = 0
        buffer.received_count -= 1
    return buffer.received_count < previous_count


@kernel
def enqueue_observation(
    buffers: InputBuffers, event: EventRow, bounds: BufferBounds, forecast: float
) -> EventDisposition:
    """Buffer an index or signal `event`. `forecast` is the one-month volatility forecast, or NaN.

    `EVICTED` means that `event` is buffered in place of one that was counted as `USED`.
    """
    start, stop = (0, INDEX_CHANNEL_COUNT) if event.kind == INDEX else (INDEX_CHANNEL_COUNT, CHANNEL_COUNT)
    for index in range(start, stop):
        channel = buffers.channels[index]
        if channel.key in (event.key, 0):
            has_evicted = _evict_far_ahead_entries(channel, event.time)
            disposition = _classify_observation(event, _get_newest_entry(channel), forecast, index == 0)
            if disposition != EventDisposition.USED:
                return disposition
            has_evicted |= _allocate_entry(channel, event, bounds, True)
            _get_newest_entry(channel).value = event.value
            channel.key, buffers.has_observations = event.key, 1
            return EventDisposition.EVICTED if has_evicted else EventDisposition.USED
    return EventDisposition.OVER_LIMIT


@kernel
def _classify_observation(event: EventRow, newest: Observation, forecast: float, is_one_day: bool) -> EventDisposition:
    if event.time == newest.time:
        return EventDisposition.DUPLICATE if event.value == newest.value else EventDisposition.CONFLICT
    if event.time < newest.time:
        return EventDisposition.LATE
    if event.kind != INDEX:
        return EventDisposition.INVALID if isnan(event.value) else EventDisposition.USED
    if not event.value > 0:
        return EventDisposition.INVALID
    previous = newest.value if event.time < newest.time + _MAX_PREVIOUS_AGE else nan
    is_plausible = _is_plausible_volatility(event.value, previous, forecast, is_one_day)
    return EventDisposition.USED if is_plausible else EventDisposition.IMPLAUSIBLE


@kernel
def enqueue_snapshot(
    buffer: SnapshotBuffer, event: EventRow, bounds: BufferBounds, forecast: float
) -> EventDisposition:
    """Buffer an option snapshot, as `enqueue_observation` does an index."""
    has_evicted = _evict_far_ahead_entries(buffer, event.time)
    newest, as_of = _get_newest_entry(buffer), get_measurement_time(event)
    if buffer.received_count > 0:
        if event.time == newest.time and as_of == newest.as_of:
            is_same = _is_same_value(event.iv_10d, newest.iv_10d) and _is_same_value(event.iv_30d, newest.iv_30d)
            return EventDisposition.DUPLICATE if is_same else EventDisposition.CONFLICT
        if event.time < newest.time or as_of < newest.as_of:
            return EventDisposition.LATE
    if not _is_plausible_snapshot(event, newest, forecast):
        return EventDisposition.IMPLAUSIBLE
    has_evicted |= _allocate_entry(buffer, event, bounds, _has_all_tenors(event, newest))
    snapshot = _get_newest_entry(buffer)
    snapshot.iv_10d, snapshot.iv_30d = mask_missing(event.iv_10d), mask_missing(event.iv_30d)
    snapshot.iv_60d, snapshot.iv_90d = mask_missing(event.iv_60d), mask_missing(event.iv_90d)
    snapshot.iv_1d, snapshot.forecast_20d = mask_missing(event.iv_1d), mask_missing(event.forecast_20d)
    update_daily_features(buffer.feature_window, event, snapshot.features)
    return EventDisposition.EVICTED if has_evicted else EventDisposition.USED


@kernel
def _has_all_tenors(event: EventRow, snapshot: ImpliedSnapshot) -> bool:
    """Return whether `event` has an implied volatility for every tenor that `snapshot` has."""
    return (
        (event.iv_1d > 0 or isnan(snapshot.iv_1d))
        and (event.iv_10d > 0 or isnan(snapshot.iv_10d))
        and (event.iv_30d > 0 or isnan(snapshot.iv_30d))
        and (event.iv_60d > 0 or isnan(snapshot.iv_60d))
        and (event.iv_90d > 0 or isnan(snapshot.iv_90d))
    )


@kernel
def _is_same_value(received: float, stored: float) -> bool:
    """Return whether the values are equal or both missing."""
    value = mask_missing(received)
    return value == stored or (isnan(value) and isnan(stored))


@kernel
def _is_plausible_snapshot(event: EventRow, previous: ImpliedSnapshot, forecast: float) -> bool:
    """Return whether every implied volatility in `event` is plausible after the `previous` snapshot."""
    mask = 1.0 if event.time < previous.time + _MAX_PREVIOUS_AGE else nan
    return (
        _is_plausible_volatility(mask_missing(event.iv_1d), mask_missing(previous.iv_1d) * mask, forecast, True)
        and _is_plausible_volatility(mask_missing(event.iv_10d), previous.iv_10d * mask, forecast, False)
        and _is_plausible_volatility(mask_missing(event.iv_30d), previous.iv_30d * mask, forecast, False)
        and _is_plausible_volatility(mask_missing(event.iv_60d), previous.iv_60d * mask, forecast, False)
        and _is_plausible_volatility(mask_missing(event.iv_90d), previous.iv_90d * mask, forecast, False)
    )


@kernel
def _is_plausible_volatility(implied: float, previous: float, forecast: float, is_one_day: bool) -> bool:
    """Check `implied` against its `previous` value and the `forecast`. Each is NaN if it is missing."""
    tolerance, change = _ONE_DAY_TOLERANCE if is_one_day else 1.0, implied / previous
    has_fallen, has_risen = change < _SUDDEN_FALL / tolerance**2, change > _SUDDEN_RISE * tolerance
    if isnan(forecast):
        is_out_of_bounds = implied < _MIN_VOLATILITY or implied > _MAX_VOLATILITY
        return not (is_out_of_bounds or change < _SUDDEN_FALL / 2 or has_risen)
    min_ratio = _MIN_RATIO_AFTER_FALL if has_fallen else _MIN_RATIO
    max_ratio = _MAX_RATIO_AFTER_RISE if has_risen else _MAX_RATIO
    return not (implied < forecast * min_ratio / tolerance or implied > forecast * max_ratio * tolerance)
