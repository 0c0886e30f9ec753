"""A streaming real-time volatility engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .consumers.client import Client as Client
    from .consumers.client.errors import HistoryGapError as HistoryGapError
    from .consumers.client.errors import StaleBookError as StaleBookError
    from .consumers.client.errors import StaleForecastError as StaleForecastError
    from .consumers.client.errors import UnknownBookError as UnknownBookError
    from .engine import Engine as Engine
    from .pipelines.replay import replay as replay
    from .portfolio import Books as Books
    from .research import audit as audit
    from .research import backtest as backtest
    from .research import evaluate as evaluate
    from .research import plot_forecasts as plot_forecasts
    from .stream.errors import UnknownSymbolError as UnknownSymbolError
    from .stream.errors import VolstreamError as VolstreamError
    from .stream.schema.book import Book as Book
    from .stream.schema.book import Position as Position
    from .stream.schema.events import Adjustment as Adjustment
    from .stream.schema.events import Announcement as Announcement
    from .stream.schema.events import Clock as Clock
    from .stream.schema.events import Implied as Implied
    from .stream.schema.events import Reset as Reset
    from .stream.schema.events import Signal as Signal
    from .stream.schema.events import Tick as Tick
    from .stream.schema.forecast import Forecast as Forecast
    from .stream.schema.projection import project as project
    from .stream.settings import EngineSettings as EngineSettings

# Imported lazily, so that a Redis reader does not import numba or pandas.
_NAMES_BY_MODULE = {
    ".portfolio": ("Books",),
    ".engine": ("Engine",),
    ".consumers.client": ("Client",),
    ".consumers.client.errors": (
        "HistoryGapError",
        "StaleBookError",
        "StaleForecastError",
        "UnknownBookError",
    ),
    ".pipelines.replay": ("replay",),
    ".research": ("audit", "backtest", "evaluate", "plot_forecasts"),
    ".stream.errors": ("UnknownSymbolError", "VolstreamError"),
    ".stream.schema.book": ("Book", "Position"),
    ".stream.schema.events": ("Adjustment", "Announcement", "Clock", "Implied", "Reset", "Signal", "Tick"),
    ".stream.schema.forecast": ("Forecast",),
    ".stream.schema.projection": ("project",),
    ".stream.settings": ("EngineSettings",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)
