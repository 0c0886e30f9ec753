"""Polls a record source into versioned rows, evaluates alerts, and streams the changes to browsers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from ..consumers.diagnostics import LastSeenRecord, update_last_seen
from ..stream.errors import VolstreamError
from .alerts.tracker import AlertTracker
from .alerts.webhook import WebhookSender
from .record_kinds import BOOK_RECORDS, SYMBOL_RECORDS, RecordKind
from .sources import RecordSource, RecordUpdates

# Raised by a record that decodes but has invalid values, such as a negative variance or a naive timestamp.
_INVALID_VALUE_ERRORS = (ArithmeticError, TypeError, ValueError)


class PollContext(NamedTuple):
    """The source's time, a monotonic clock reading, and whether any process is publishing records."""

    now: datetime
    monotonic_seconds: float
    has_writer: bool


@dataclass(slots=True)
class _Row:
    """A row's encoded JSON and the table version at its last change. `last_seen` is None if it is unreadable."""

    last_seen: LastSeenRecord | None
    condition: str
    version: int
    json: msgspec.Raw


class VersionedRowTable:
    """Rows ordered by their last change. A slow client receives only the latest version of each row."""

    def __init__(self, record_kind: RecordKind, alert_tracker: AlertTracker) -> None:
        # A new client is at version 0, so it receives a full snapshot, as after a removal.
        self.version = self._last_removal_version = 1
        self._record_kind, self._alert_tracker = record_kind, alert_tracker
        self._rows: dict[str, _Row] = {}

    def apply_updates(self, updates: RecordUpdates, context: PollContext) -> None:
        for record in updates.records:
            name = getattr(record, self._record_kind.key_field)
            previous = row.last_seen if (row := self._rows.get(name)) else None
            try:
                if (
                    last_seen := update_last_seen(record, previous, context.now, context.monotonic_seconds)
                ) is not previous:
                    self._store_record(name, last_seen, context)
            except _INVALID_VALUE_ERRORS as error:
                self._store_unreadable(name, f"its values are invalid ({error})", context)
        for name, cause in updates.unreadable.items():
            self._store_unreadable(name, cause, context)
        for name in () if updates.names is None else self._rows.keys() - updates.names:
            del self._rows[name]
            self._alert_tracker.remove_record(self._record_kind, name, context.now)
            self._last_removal_version = self.version = self.version + 1

    def refresh_feed_states(self, context: PollContext) -> None:
        """Update the rows whose feed state has changed without a new record, for example by expiring."""
        for name, row in list(self._rows.items()):
            if row.last_seen and row.last_seen.get_feed_state(*context) != row.condition:
                self._store_record(name, row.last_seen, context)

    def get_changes_since(self, version: int) -> dict[str, Any]:
        """Return the rows changed after `version`. `complete` is true if they are a full snapshot."""
        complete = version < self._last_removal_version
        changed = takewhile(lambda row: complete or row.version > version, reversed(self._rows.values()))
        return {"rows": [row.json for row in changed], "complete": complete}

    def get_latest_record(self, name: str) -> Any:
        row = self._rows.get(name)
        return row.last_seen.record if row and row.last_seen else None

    def _store_record(self, name: str, last_seen: LastSeenRecord, context: PollContext) -> None:
        self._store_row(
            name, last_seen, last_seen.get_feed_state(*context), self._record_kind.build_row(last_seen.record), context
        )

    def _store_unreadable(self, name: str, cause: str, context: PollContext) -> None:
        self._store_row(name, None, "unreadable", {"cause": cause}, context)

    def _store_row(
        self, name: str, last_seen: LastSeenRecord | None, condition: str, fields: dict[str, Any], context: PollContext
    ) -> None:
        json = msgspec.Raw(msgspec.json.encode(fields | {"name": name, "condition": condition}))
        self.version += 1
        self._rows.pop(name, None)
        self._rows[name] = _Row(last_seen, condition, self.version, json)
        self._alert_tracker.evaluate_rules(
            self._record_kind, name, last_seen.record if last_seen else None, condition, context.now
        )


_POLL_INTERVAL_SECONDS = 0.1
_HEARTBEAT_INTERVAL_SECONDS = 1.0
_SOURCE_TIMEOUT_SECONDS = 4.0

logger = logging.getLogger("volstream.monitor")


class UpdateBroadcaster:
    """Polls `source` and streams its changes. Only the poll itself runs outside the server's event loop."""

    def __init__(self, source: RecordSource, alert_tracker: AlertTracker, webhook: WebhookSender | None) -> None:
        self.symbols, self.books = (
            VersionedRowTable(SYMBOL_RECORDS, alert_tracker),
            VersionedRowTable(BOOK_RECORDS, alert_tracker),
        )
        self.is_closing = False
        self._source, self._alert_tracker, self._webhook = source, alert_tracker, webhook
        self._warning: str | None = None
        self._failure: str | None = None
        self._setup_hints: Sequence[str] = ()
        self._last_poll_time = self._last_refresh_time = monotonic()
        self._is_loaded = self._has_writer = False
        self._change_event = asyncio.Event()

    @property
    def failure(self) -> str | None:
        """The reason why the rows may be out of date, or None."""
        if not self._failure and monotonic() - self._last_poll_time > _SOURCE_TIMEOUT_SECONDS:
            return f"{self._source.description} is not answering"
        return self._failure

    async def run(self) -> None:
        await asyncio.gather(self._poll_forever(), *([self._webhook.send_forever()] if self._webhook else []))

    async def stream_messages(self) -> AsyncIterator[bytes]:
        """Yield server-sent events: a snapshot, then changes, with at least one message per second."""
        yield b"retry: 1000\n\n"
        sent_versions = (0, 0, 0)
        while not self.is_closing:
            message = self._build_message(*sent_versions)
            sent_versions = self._get_versions()
            yield b"data: " + msgspec.json.encode(message) + b"\n\n"
            if sent_versions == self._get_versions():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._change_event.wait(), _HEARTBEAT_INTERVAL_SECONDS)

    def _get_versions(self) -> tuple[int, int, int]:
        return self.symbols.version, self.books.version, self._alert_tracker.version

    def _build_message(self, symbol_version: int, book_version: int, alert_version: int) -> dict[str, Any]:
        webhook_failure = self._webhook and self._webhook.failure
        webhook_warning = webhook_failure and f"Alerts are waiting: the webhook {webhook_failure}."
        message = {
            "now": self._source.get_time(),
            "source": self._source.description,
            "simulated": self._source.is_simulated,
            "loaded": self._is_loaded,
            "failure": self.failure,
            "warnings": [warning for warning in (self._warning, webhook_warning) if warning],
            "next_steps": self._setup_hints,
            "symbols": self.symbols.get_changes_since(symbol_version),
            "books": self.books.get_changes_since(book_version),
        }
        if alert_version != self._alert_tracker.version:
            message["alerts"] = self._alert_tracker.build_summary() | {"has_webhook": bool(self._webhook)}
        return message

    async def _poll_forever(self) -> None:
        while True:
            versions = self._get_versions()
            await self._poll_source()
            if monotonic() - self._last_refresh_time > _HEARTBEAT_INTERVAL_SECONDS:
                context = self._build_poll_context()
                self._last_refresh_time = context.monotonic_seconds
                self.symbols.refresh_feed_states(context)
                self.books.refresh_feed_states(context)
                self._alert_tracker.advance_time(context.now)
            if self._get_versions() != versions:
                self._change_event.set()
                self._change_event.clear()
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS if self._failure else _POLL_INTERVAL_SECONDS)

    async def _poll_source(self) -> None:
        try:
            changes = await asyncio.to_thread(self._source.poll_changes)
        except Exception as error:
            # Any error is reported on the page, and polling continues.
            is_expected = isinstance(error, VolstreamError)
            failure = str(error) if is_expected else "reading failed; see the monitor's log"
            if failure != self._failure:
                logger.warning("%s", failure, exc_info=not is_expected)
            self._failure = failure
            return
        self._last_poll_time, self._failure, self._is_loaded = monotonic(), None, True
        self._warning, self._setup_hints = changes.warning, changes.setup_hints
        self._has_writer = changes.has_writer
        self.symbols.apply_updates(changes.symbols, self._build_poll_context())
        self.books.apply_updates(changes.books, self._build_poll_context())

    def _build_poll_context(self) -> PollContext:
        return PollContext(self._source.get_time(), monotonic(), self._has_writer)
