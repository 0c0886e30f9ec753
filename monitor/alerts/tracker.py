"""Evaluates alert rules, deduplicates the alerts, and suppresses those from replayed history."""

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Literal, get_args

import msgspec

from ...consumers.diagnostics import REPLAY_EXPIRY_THRESHOLD, PublishedRecord, get_due_time
from ..record_kinds import RecordKind
from .rules import AlertRule, Severity

# An alert on an older bar is not sent, even if the record stays valid overnight.
_MAX_RECENT_BAR_AGE = timedelta(minutes=15)
# Longer than any lunch break, and shorter than any night.
_MIN_OVERNIGHT_GAP = timedelta(hours=4)
# Fields that are reset at each session.
_SESSION_FIELD_PATTERN = re.compile("today|vs_expected|percentile|overnight_return|^change_")
_ENDED_ALERT_RETENTION = timedelta(days=1)
_MAX_DISPLAYED_ALERTS = 100
_SEVERITY_ORDER = get_args(Severity)


class Alert(msgspec.Struct):
    """One period in which a rule matches a symbol or book. `id` is equal across monitors for the same first bar.

    `stage` is "pending" until the rule's `for_minutes` have passed. It is then "due" (awaiting delivery) and "sent", or
    "shown" (displayed only) while the bar is not recent.
    """

    id: str
    rule: str
    title: str
    severity: Severity
    subject: str
    name: str
    field: str
    since: datetime
    value: Any = None
    message: str = msgspec.field(default="", name="reading")
    bar: datetime | None = None
    ended: datetime | None = None
    is_recent: bool = msgspec.field(default=False, name="is_news")
    stage: Literal["pending", "shown", "due", "sent"] = "pending"


class AlertTracker:
    """Tracks one alert per rule and record name. `version` increases whenever an alert changes.

    An ended alert is reopened if its rule matches again within `calm_minutes`.
    """

    def __init__(self, rules: dict[str, AlertRule]) -> None:
        self.rules = rules
        self.version = 1
        self._alerts: dict[tuple[str, str], Alert] = {}
        # Applicable rules by (key field, name), for records that have been current or only recently expired. Replayed
        # history is never added.
        self._tracked_rules: dict[tuple[str, str], list[tuple[str, AlertRule]]] = {}

    @property
    def alerts(self) -> list[Alert]:
        return [alert for alert in self._alerts.values() if alert.stage != "pending"]

    def restore(self, alerts: Iterable[Alert], now: datetime) -> None:
        """Restore the `alerts` of a previous run as ended. Each reopens if its rule matches within `calm_minutes`."""
        for alert in alerts:
            if alert.rule in self.rules:
                self._alerts[alert.rule, alert.name] = msgspec.structs.replace(alert, ended=alert.ended or now)
                self._track_record(alert.subject, alert.name)

    def evaluate_rules(
        self, record_kind: RecordKind, name: str, record: PublishedRecord | None, condition: str, now: datetime
    ) -> None:
        """Evaluate the rules for `name` in feed state `condition`. `record` is None if it is unreadable."""
        is_expired = record and now - record.valid_until > REPLAY_EXPIRY_THRESHOLD
        if condition == "replay" or (is_expired and (record_kind.key_field, name) not in self._tracked_rules):
            return
        for rule_name, rule in self._track_record(record_kind.key_field, name):
            if rule.field == "condition":
                self._evaluate_rule(rule_name, name, condition, record, now)
            elif record and condition != "stale":
                self._evaluate_rule(rule_name, name, record_kind.get_value(record, rule.field), record, now)

    def remove_record(self, record_kind: RecordKind, name: str, now: datetime) -> None:
        for rule_name, _ in self._tracked_rules.pop((record_kind.key_field, name), ()):
            self._end_alert(rule_name, name, now)

    def advance_time(self, now: datetime) -> None:
        """Raise the alerts that have matched for `for_minutes`, and evict those that ended over a day before `now`."""
        for alert_key, alert in list(self._alerts.items()):
            if alert.ended and now - alert.ended > _ENDED_ALERT_RETENTION:
                del self._alerts[alert_key]
                self.version += 1
            min_duration = timedelta(minutes=self.rules[alert.rule].for_minutes)
            if not alert.ended and alert.stage in ("pending", "shown") and now - alert.since >= min_duration:
                self.set_stage([alert], "due" if alert.is_recent else "shown")

    def set_stage(self, alerts: Iterable[Alert], stage: Literal["shown", "due", "sent"]) -> None:
        for alert in alerts:
            self.version += alert.stage != stage
            alert.stage = stage

    def build_summary(self) -> dict[str, Any]:
        """Build the page's payload: active alerts by severity and recency, ended alerts, and the rules."""
        alerts = self.alerts
        active = sorted(
            (alert for alert in alerts if not alert.ended),
            key=lambda alert: (_SEVERITY_ORDER.index(alert.severity), -alert.since.timestamp(), alert.name),
        )
        ended = sorted((alert for alert in alerts if alert.ended), key=lambda alert: alert.since, reverse=True)
        rules = [
            msgspec.structs.asdict(rule)
            | {
                "name": name,
                "subject": rule.record_kind.key_field,
                "names": rule.names,
                "test": rule.describe_condition(),
            }
            for name, rule in self.rules.items()
        ]
        return {
            "count": len(active),
            "active": active[:_MAX_DISPLAYED_ALERTS],
            "ended": ended[:_MAX_DISPLAYED_ALERTS],
            "rules": rules,
        }

    def _track_record(self, key_field: str, name: str) -> list[tuple[str, AlertRule]]:
        """Start tracking `name`, and return the rules that apply to it."""
        if (key_field, name) not in self._tracked_rules:
            self._tracked_rules[key_field, name] = [
                (rule_name, rule)
                for rule_name, rule in self.rules.items()
                if rule.record_kind.key_field == key_field and rule.matches_name(name)
            ]
        return self._tracked_rules[key_field, name]

    def _evaluate_rule(
        self, rule_name: str, name: str, value: Any, record: PublishedRecord | None, now: datetime
    ) -> None:
        rule = self.rules[rule_name]
        if not rule.matches_value(value):
            return self._end_alert(rule_name, name, now)
        bar_time = record.time if record else None
        alert = self._alerts.get((rule_name, name))
        if not alert or _is_new_alert(alert, rule, bar_time, now):
            alert_id = hashlib.sha256(repr((rule_name, name, (bar_time or now).isoformat())).encode()).hexdigest()[:16]
            alert = Alert(
                alert_id, rule_name, rule.title, rule.severity, rule.record_kind.key_field, name, rule.field, now
            )
            self._alerts[rule_name, name] = alert
        alert.value, alert.bar, alert.ended = value, bar_time, None
        alert.message = _format_message(rule, value, record)
        alert.is_recent = not record or rule.field == "condition" or now - get_due_time(record) < _MAX_RECENT_BAR_AGE
        self.version += 1

    def _end_alert(self, rule_name: str, name: str, now: datetime) -> None:
        alert = self._alerts.get((rule_name, name))
        if alert and not alert.ended:
            alert.ended = now
            self.version += 1
            if alert.stage == "pending":
                del self._alerts[rule_name, name]


def _is_new_alert(alert: Alert, rule: AlertRule, bar_time: datetime | None, now: datetime) -> bool:
    """Return whether a match at `bar_time` starts a new alert instead of continuing `alert`."""
    if alert.ended and now - alert.ended >= timedelta(minutes=rule.calm_minutes):
        return True
    # A per-session field raises a new alert in each session, even if it matched throughout the night.
    return bool(
        _SESSION_FIELD_PATTERN.search(rule.field)
        and bar_time
        and alert.bar
        and bar_time - alert.bar > _MIN_OVERNIGHT_GAP
    )


def _format_message(rule: AlertRule, value: Any, record: PublishedRecord | None) -> str:
    message = f"{rule.field} is {rule.record_kind.format_value(rule.field, value)}"
    if rule.equals is not None:
        return message
    status_suffix = f" ({record.status})" if record and record.status != "ok" else ""
    return f"{message}, {rule.describe_condition()}{status_suffix}"
