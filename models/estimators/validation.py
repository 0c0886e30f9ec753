"""Validation of the estimators' parameters and inputs."""

from math import isfinite

from ...stream.errors import SettingsError


def validate_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise SettingsError(f"{name} must be above 0, not {value}")


def validate_finite(name: str, value: float) -> float:
    """Return `value` as a float. Raise `ValueError` unless it is finite: one NaN would corrupt the model state."""
    if not isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value}")
    return float(value)
