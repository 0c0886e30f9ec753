"""The engine, which converts each symbol's events into forecast records."""

from .engine import Engine

__all__ = ["Engine"]
