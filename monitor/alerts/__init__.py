"""Alerting without Prometheus: rules, alert tracking and webhook delivery."""

from .rules import AlertSettings, parse_alert_settings

__all__ = ["AlertSettings", "parse_alert_settings"]
