"""Lists a symbol's upcoming announcements by running the engine's scheduling kernels, without any prices."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import numpy as np

from ..models.horizons import MAX_HORIZON_DAYS
from ..models.seasonality.announcements import AnnouncementState, initialize_announcements, place_announcements
from ..models.seasonality.schedule import BuiltInAnnouncement, apply_announcement, encode_built_in_schedule
from ..producers.files.options import TapeOptions
from ..producers.files.side_files.inputs import SideInputs, read_side_inputs
from ..stream.calendar.announcements import load_built_in_schedule
from ..stream.calendar.sessions import SessionRow
from ..stream.jit.compiled import entry_point
from ..stream.jit.record import Array
from ..stream.schema.event_batch import EventBatch, EventRow
from ..stream.schema.events import Announcement
from ..stream.settings import EngineSettings
from ..stream.times import from_micros, to_micros


def list_scheduled_announcements(
    symbol: str,
    settings: EngineSettings,
    inputs: SideInputs,
    options: TapeOptions,
    published: Sequence[tuple[datetime, str]],
    start: datetime,
    end: datetime,
) -> Iterator[tuple[datetime, str]]:
    """Yield the (time, kind) pairs from `start` to `end` that an engine would schedule after receiving `inputs`.

    `published` is a running engine's schedule, in time order. Up to its last time, it replaces the built-in one.
    """
    built_in = load_built_in_schedule()[: None if settings.announcements else 0]
    built_in = encode_built_in_schedule(built_in[built_in["time"] > (to_micros(published[-1][0]) if published else 0)])
    batches = [EventBatch.from_events(symbol, [Announcement(symbol, from_micros(0), *pair) for pair in published])]
    batches += read_side_inputs(inputs, [symbol], settings, options).values()
    events = np.concatenate([batch.rows for batch in batches], dtype=EventRow.dtype)
    sessions = settings.get_symbol_calendar(symbol).sessions
    closes = sessions["close"][:-MAX_HORIZON_DAYS]
    first_index, last_index = closes.searchsorted([to_micros(start), to_micros(end)], "right").tolist()
    states, state = AnnouncementState.allocate()
    initialize_announcements(state)
    for session_index in range(first_index, min(last_index + 1, len(closes))):
        due_events, events = np.split(events, [events["time"].searchsorted(closes[session_index])])
        _plan_session(states, built_in, due_events, sessions, session_index)
        for placed in state.placed[: state.day_offsets[1]]:
            if start <= (time := from_micros(int(placed.time))) <= end:
                yield time, state.schedule.kinds[placed.kind].label.decode()


@entry_point
def _plan_session(
    states: Array[AnnouncementState],
    built_in: Array[BuiltInAnnouncement],
    events: Array[EventRow],
    sessions: Array[SessionRow],
    session_index: int,
) -> None:
    """Apply `events` as of the previous close, and place the announcements from `sessions[session_index]` on."""
    for index in range(len(events)):
        apply_announcement(states[0].schedule, built_in, events[index], sessions[session_index - 1].close)
    place_announcements(states[0], built_in, sessions, session_index)
