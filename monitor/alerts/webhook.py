"""Posts alerts to a webhook, with retries. The URL is a secret and never appears in logs or errors."""

import asyncio
import html
import logging
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import httpx
import msgspec

from ...stream.runtime.files import write_atomically
from .tracker import Alert, AlertTracker

_SEND_INTERVAL_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
_MAX_RETRY_AFTER_SECONDS = 3600.0
_TIMEOUT_SECONDS = 10.0
_PAYLOAD_INDEPENDENT_STATUSES = (401, 404, 405, 408, 410, 429)
_MAX_ALERTS_PER_POST, _MAX_TEXT_LINES = 500, 10
_POSTED_FIELDS = ("id", "rule", "title", "severity", "subject", "name", "field", "value", "since", "bar", "ended")

logger = logging.getLogger("volstream.monitor")


class _PostFailure(NamedTuple):
    """A failed request. If `is_payload_rejected`, the webhook may still accept other alerts."""

    description: str
    is_payload_rejected: bool = False
    retry_after_seconds: float = 0


class _Deferral(NamedTuple):
    """The monotonic time at which to retry a rejected alert, and the maximum size of its next batch."""

    retry_time: float
    delay_seconds: float
    batch_size: int


class WebhookSender:
    """Delivers due alerts to `url`, and saves them in `state_path` so that a restart neither repeats nor loses one."""

    def __init__(self, url: str, source: str, alert_tracker: AlertTracker, state_path: Path | None) -> None:
        self.failure: str | None = None
        self._url, self._source, self._alert_tracker, self._state_path = url, source, alert_tracker, state_path
        self._saved_version = alert_tracker.version
        self._deferrals: dict[str, _Deferral] = {}

    def restore_alerts(self, now: datetime) -> None:
        try:
            if self._state_path and self._state_path.exists():
                self._alert_tracker.restore(msgspec.json.decode(self._state_path.read_bytes(), type=list[Alert]), now)
        except (OSError, ValueError, RecursionError) as error:
            logger.warning("cannot read %s, so active alerts may be sent again: %s", self._state_path, error)

    async def send_forever(self) -> None:
        """Post due alerts until cancelled, with exponential backoff while the webhook is unavailable."""
        delay_seconds = _SEND_INTERVAL_SECONDS
        try:
            while True:
                self._save_state()
                batch = self._select_batch()
                failure = await self._post_alerts(batch) if batch else None
                if not failure:
                    self._alert_tracker.set_stage(batch, "sent")
                elif failure.is_payload_rejected:
                    self._defer_alerts(batch)
                if failure and failure.description != self.failure:
                    logger.warning("the webhook %s; trying again", failure.description)
                if failure or not self._deferrals:
                    self.failure = failure and failure.description
                self._save_state()
                is_unavailable = failure and not failure.is_payload_rejected
                delay_seconds = _double_delay(delay_seconds) if is_unavailable else _SEND_INTERVAL_SECONDS
                await asyncio.sleep(max(delay_seconds, failure.retry_after_seconds if failure else 0))
        finally:
            self._save_state()

    def _select_batch(self) -> list[Alert]:
        """Return the due alerts to post next. Those that were never rejected go first, in a batch of their own."""
        due_alerts = [alert for alert in self._alert_tracker.alerts if alert.stage == "due"]
        deferrals = self._deferrals = {
            alert.id: self._deferrals[alert.id] for alert in due_alerts if alert.id in self._deferrals
        }
        if new_alerts := [alert for alert in due_alerts if alert.id not in deferrals]:
            return new_alerts[:_MAX_ALERTS_PER_POST]
        if not deferrals or (first := min(deferrals.values())).retry_time > monotonic():
            return []
        return [alert for alert in due_alerts if deferrals[alert.id] == first][: first.batch_size]

    def _defer_alerts(self, batch: list[Alert]) -> None:
        """Retry a rejected `batch` in halves, which isolates an unacceptable alert. A single alert backs off."""
        previous = self._deferrals.get(batch[0].id)
        delay_seconds = (
            _double_delay(previous.delay_seconds) if previous and len(batch) == 1 else _SEND_INTERVAL_SECONDS
        )
        deferral = _Deferral(monotonic() + delay_seconds, delay_seconds, (len(batch) + 1) // 2)
        self._deferrals |= {alert.id: deferral for alert in batch}

    async def _post_alerts(self, alerts: list[Alert]) -> _PostFailure | None:
        """Post `alerts`, and return the failure, or None on success."""
        body, headers = msgspec.json.encode(self._build_payload(alerts)), {"Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                httpx.AsyncClient(timeout=None) as client,
                client.stream("POST", self._url, content=body, headers=headers) as response,
            ):
                if response.is_success:
                    return None
        except Exception as error:
            # Delivery must survive any error. Only its type is reported, since its message may contain the URL.
            return _PostFailure(f"cannot be reached ({type(error).__name__})")
        return _PostFailure(
            f"answered {response.status_code}",
            response.is_client_error and response.status_code not in _PAYLOAD_INDEPENDENT_STATUSES,
            _parse_retry_after(response.headers.get("Retry-After", "")),
        )

    def _build_payload(self, alerts: list[Alert]) -> dict[str, object]:
        lines = [
            f"{alert.severity.upper()} {alert.name}: {alert.title}. {alert.message}, "
            f"from {alert.since:%Y-%m-%d %H:%M} UTC"
            for alert in alerts[:_MAX_TEXT_LINES]
        ]
        overflow_lines = [f"and {len(alerts) - len(lines)} more"] if len(alerts) > len(lines) else []
        return {
            # Chat services display `text`, and parse &, < and > in it as markup.
            "text": html.escape("\n".join([f"volstream, {self._source}", *lines, *overflow_lines]), quote=False),
            "source": self._source,
            "alerts": [{name: getattr(alert, name) for name in _POSTED_FIELDS} for alert in alerts],
        }

    def _save_state(self) -> None:
        if not self._state_path or self._saved_version == self._alert_tracker.version:
            return
        self._saved_version = self._alert_tracker.version
        try:
            with write_atomically(self._state_path) as temporary_path:
                temporary_path.write_bytes(msgspec.json.encode(self._alert_tracker.alerts))
        except OSError as error:
            logger.warning("cannot write %s, so a restart may repeat alerts: %s", self._state_path, error)


def _double_delay(delay_seconds: float) -> float:
    return min(2 * delay_seconds, _MAX_BACKOFF_SECONDS)


def _parse_retry_after(header: str) -> float:
    """Return the seconds to wait for a Retry-After `header`, which is a number or an HTTP date, or 0 if invalid."""
    try:
        is_number = header.replace(".", "", 1).isdecimal()
        seconds = float(header) if is_number else (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except ValueError, TypeError, OverflowError:
        return 0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS)
