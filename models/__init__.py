"""Online forecasters, features and risk measures. Nothing here does I/O."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .estimators import HarRegressor, RbfNetwork, RecursiveGarch, WaveletRegressor

__all__ = ["HarRegressor", "RbfNetwork", "RecursiveGarch", "WaveletRegressor"]


def __getattr__(name: str) -> Any:
    """Import the estimators lazily: river is slow to import, and the engine does not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".estimators", __name__), name)
