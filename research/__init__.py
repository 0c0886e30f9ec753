"""Backtests, evaluation of published forecasts, batch models, the leak audit and reports."""

from .backtesting.result import BacktestResult
from .backtesting.runner import backtest
from .errors import MissingExtraError, ResearchError
from .evaluation.forecast_plot import plot_forecasts
from .evaluation.result import EvaluationResult
from .evaluation.runner import evaluate
from .leak_audit.detector import AuditResult
from .leak_audit.runner import audit

__all__ = [
    "AuditResult",
    "BacktestResult",
    "EvaluationResult",
    "MissingExtraError",
    "ResearchError",
    "audit",
    "backtest",
    "evaluate",
    "plot_forecasts",
]
