"""Keeps a second state while an inferred split is unconfirmed, so that a denial is exact.

The fork receives the same events as the primary state, but treats the move as real. Its records are
discarded. A denial replaces the primary state with the fork; a confirmation or the expiry deletes the fork.
"""

import numpy as np

from ..models.seasonality.schedule import BuiltInAnnouncement
from ..stream.jit.record import Array
from ..stream.schema.event_batch import EventRow
from ..stream.schema.forecast_batch import allocate_rows
from .corporate_actions import SplitPhase
from .event_loop import MAX_EXTRA_RECORDS, StopReason, run_events
from .state import EngineState, SymbolState, create_state_array


def create_fork(state: SymbolState) -> None:
    """Fork the state before the step that infers a split. An earlier unconfirmed split becomes final."""
    state.array = create_state_array(_get_state_bytes(state, 0) * 2)
    adjustments = EngineState(state.array[1]).adjustments
    adjustments.real_move_end = adjustments.forked_gap_end
    adjustments.inferred_split.phase = SplitPhase.NONE


def advance_fork(
    state: SymbolState,
    scratch_states: Array[EngineState],
    announcements: Array[BuiltInAnnouncement],
    events: Array[EventRow],
) -> None:
    """Apply the `events` that the primary state has processed, or delete a fork that is obsolete."""
    if state.primary.adjustments.inferred_split.phase != SplitPhase.UNCONFIRMED:
        state.array = create_state_array(_get_state_bytes(state, 0))
        return
    records, counts = allocate_rows(len(events) + MAX_EXTRA_RECORDS), np.zeros_like(state.disposition_counts)
    while len(events):
        processed_count, _, stop_reason = run_events(
            state.array[1:], scratch_states, state.calendar.sessions, announcements, events, records, counts
        )
        # The fork has no fork of its own, so it skips the denial of a split that only it has inferred.
        events = events[processed_count + (stop_reason == StopReason.SPLIT_DENIED) :]


def switch_to_fork(state: SymbolState) -> None:
    """Replace the primary state with the fork. The caller then passes the denial to the event loop again."""
    replaced_state = state.primary
    state.array = create_state_array(_get_state_bytes(state, -1))
    split, denied_split = state.primary.adjustments.inferred_split, replaced_state.adjustments.inferred_split
    split.gap_start, split.gap_end = denied_split.gap_start, denied_split.gap_end
    split.phase = SplitPhase.DENIED
    schedule = state.primary.forecaster.context.forward_schedule
    schedule.revision = max(schedule.revision, replaced_state.forecaster.context.forward_schedule.revision) + 1


def _get_state_bytes(state: SymbolState, index: int) -> bytes:
    return state.array.view(np.uint8).reshape(len(state.array), -1)[index].tobytes()
