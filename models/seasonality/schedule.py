"""One symbol's schedule: the built-in announcements, and those that its events add, move or cancel."""

import numpy as np

from ...stream.jit.compiled import copy_record, kernel
from ...stream.jit.record import Array, Int32, Record, array
from ...stream.schema.dispositions import EventDisposition
from ...stream.schema.event_batch import EventRow
from ...stream.schema.labels import Label, hash_label
from ...stream.times import DAY
from .multipliers import EARNINGS_KIND, FIRST_CUSTOM_KIND, KIND_NAMES

MAX_SCHEDULE_CHANGES = 128
_NO_KIND = -1
_SAME_QUARTER_DURATION = 45 * DAY


class BuiltInAnnouncement(Record):
    """A row of the built-in schedule. `kind` is an index into `KIND_NAMES`."""

    time: int
    kind: int


class ScheduleChange(Record):
    """Changes are in time order. One that is `is_cancelled` hides a built-in announcement."""

    time: int
    kind: Int32
    is_cancelled: Int32


class AnnouncementKind(Record):
    """The `label` of a kind, and its hash `key`."""

    key: int
    label: Label


class AnnouncementSchedule(Record):
    """One symbol's changes to the built-in schedule. An unused custom entry of `kinds` has key 0."""

    is_planned: int
    change_count: int
    kinds: Array[AnnouncementKind] = array(AnnouncementKind, KIND_NAMES)
    changes: Array[ScheduleChange] = array(ScheduleChange, MAX_SCHEDULE_CHANGES)


def initialize_schedule(schedule: AnnouncementSchedule) -> None:
    labels = [name.encode() for name in KIND_NAMES[:FIRST_CUSTOM_KIND]]
    for kind, label in zip(schedule.kinds, labels, strict=False):
        kind.label, kind.key = label, hash_label(label)


def encode_built_in_schedule(schedule: np.ndarray) -> np.ndarray:
    """Convert rows of times and kind names to rows of `BuiltInAnnouncement`."""
    rows = np.zeros(len(schedule), BuiltInAnnouncement.dtype)
    rows["time"] = schedule["time"]
    rows["kind"] = [KIND_NAMES.index(kind.decode()) for kind in schedule["kind"]]
    return rows


@kernel
def apply_announcement(
    schedule: AnnouncementSchedule, built_in: Array[BuiltInAnnouncement], event: EventRow, now: int
) -> EventDisposition:
    """Add, move or cancel the announcement in `event`. `now` is the end of the last bar."""
    is_scheduled = event.value == 0
    if max(event.at, event.moved_from) < now:
        return EventDisposition.LATE
    kind = _find_or_register_kind(schedule, event)
    if kind == _NO_KIND or schedule.change_count + (event.moved_from != 0) + is_scheduled > MAX_SCHEDULE_CHANGES:
        return EventDisposition.OVER_LIMIT
    has_moved = event.moved_from not in (0, event.at) and _set_scheduled(
        schedule, built_in, event.moved_from, kind, False
    )
    if kind == EARNINGS_KIND and is_scheduled:
        has_moved |= _cancel_earnings_near(schedule, event.at, now)
    if not (_set_scheduled(schedule, built_in, event.at, kind, is_scheduled) or has_moved):
        return EventDisposition.DUPLICATE
    schedule.is_planned = 0
    return EventDisposition.USED


@kernel
def _cancel_earnings_near(schedule: AnnouncementSchedule, time: int, now: int) -> bool:
    """Cancel other future earnings within 45 days of `time`: vendors revise a date without giving the old one."""
    has_cancelled = False
    for index in range(schedule.change_count):
        change = schedule.changes[index]
        is_near = change.time >= now and 0 < abs(change.time - time) < _SAME_QUARTER_DURATION
        if change.kind == EARNINGS_KIND and is_near and not change.is_cancelled:
            change.is_cancelled, has_cancelled = 1, True
    return has_cancelled


@kernel
def has_earnings_between(schedule: AnnouncementSchedule, start_time: int, end_time: int) -> bool:
    """Return whether earnings are declared at or after `start_time` and before `end_time`."""
    for index in range(schedule.change_count):
        change = schedule.changes[index]
        if change.kind == EARNINGS_KIND and not change.is_cancelled and start_time <= change.time < end_time:
            return True
    return False


@kernel
def _find_or_register_kind(schedule: AnnouncementSchedule, event: EventRow) -> int:
    for kind in range(len(schedule.kinds)):
        if schedule.kinds[kind].key == event.key:
            return kind
    for kind in range(FIRST_CUSTOM_KIND, len(schedule.kinds)):
        if schedule.kinds[kind].key == 0:
            schedule.kinds[kind].key, schedule.kinds[kind].label = event.key, event.label
            return kind
    return _NO_KIND


@kernel
def _set_scheduled(
    schedule: AnnouncementSchedule, built_in: Array[BuiltInAnnouncement], time: int, kind: int, is_scheduled: bool
) -> bool:
    """Schedule or cancel the announcement of `kind` at `time`, and return whether the schedule changed."""
    index = _find_change(schedule, time, kind)
    if index < schedule.change_count:
        was_scheduled = not schedule.changes[index].is_cancelled
        schedule.changes[index].is_cancelled = not is_scheduled
        return was_scheduled != is_scheduled
    if is_scheduled == _is_built_in(built_in, time, kind) or schedule.change_count == MAX_SCHEDULE_CHANGES:
        return False
    while index > 0 and schedule.changes[index - 1].time > time:
        copy_record(schedule.changes[index], schedule.changes[index - 1])
        index -= 1
    change = schedule.changes[index]
    change.time, change.kind, change.is_cancelled = time, kind, not is_scheduled
    schedule.change_count += 1
    return True


@kernel
def _find_change(schedule: AnnouncementSchedule, time: int, kind: int) -> int:
    """Return the index of the change with `time` and `kind`, or `change_count` if there is none."""
    for index in range(schedule.change_count):
        if schedule.changes[index].time == time and schedule.changes[index].kind == kind:
            return index
    return schedule.change_count


@kernel
def _is_built_in(built_in: Array[BuiltInAnnouncement], time: int, kind: int) -> bool:
    index = find_first_announcement(built_in, time)
    while index < len(built_in) and built_in[index].time == time and built_in[index].kind != kind:
        index += 1
    return index < len(built_in) and built_in[index].time == time


@kernel
def is_overridden(schedule: AnnouncementSchedule, announcement: BuiltInAnnouncement) -> bool:
    return _find_change(schedule, announcement.time, announcement.kind) < schedule.change_count


@kernel
def find_first_announcement(built_in: Array[BuiltInAnnouncement], time: int) -> int:
    """Return the index of the first row of `built_in` at or after `time`."""
    low, high = 0, len(built_in)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if built_in[middle].time < time else (low, middle)
    return low


@kernel
def remove_changes_before(schedule: AnnouncementSchedule, time: int) -> None:
    expired_count = 0
    while expired_count < schedule.change_count and schedule.changes[expired_count].time < time:
        expired_count += 1
    schedule.change_count -= expired_count
    for index in range(schedule.change_count if expired_count else 0):
        copy_record(schedule.changes[index], schedule.changes[index + expired_count])
