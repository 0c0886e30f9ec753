"""Study 4: GARCH against machine learning against neural networks, on the S&P 500 tape with ORATS.

With the argument `engine`, it prints only the table that depends on the engine's models, which is faster.
"""

import sys
from collections.abc import Sequence

from volstream import EngineSettings
from volstream.producers.files.options import TapeOptions
from volstream.research.backtesting.config import BacktestConfig
from volstream.research.backtesting.result import BacktestResult
from volstream.research.backtesting.runner import compare_models
from volstream.research.forecasters.catalog import ENGINE_FAMILY, MODEL_CATALOG, ModelRequest
from volstream.research.sources.history import DailyHistory
from volstream.research.sources.loader import load_history

from ..support.datasets import get_data_path
from ..support.measurement import print_table

HORIZONS = (1, 5, 22)
CRASH_YEAR = 2020
BASELINE_MODELS = ("xgboost", "log-har", "gjr", "implied", "orats")


def run_backtest(history: DailyHistory, names: Sequence[str], horizon: int) -> BacktestResult:
    """Backtest the models `names` at `horizon` days. Slow models run only at one day."""
    models = [MODEL_CATALOG[name] for name in names if horizon == 1 or not MODEL_CATALOG[name].is_slow]
    return compare_models(
        history, [ModelRequest(model, is_required=False) for model in models], BacktestConfig(horizon=horizon)
    )


def format_qlike_cell(result: BacktestResult, name: str) -> str:
    """Format the QLIKE of the model `name`, in bold if it is in the model confidence set."""
    if name not in result.scores.index:
        return "-"
    score = result.scores.loc[name]
    return f"**{score['qlike']:.3f}**" if score["in_mcs"] else f"{score['qlike']:.3f}"


def print_comparison(history: DailyHistory, names: Sequence[str]) -> None:
    next_day_result, *longer_results = (run_backtest(history, names, horizon) for horizon in HORIZONS)
    pre_crash_losses = next_day_result.losses.loc[: str(CRASH_YEAR - 1)].mean()
    rows = [
        [
            f"`{name}`",
            score["family"],
            format_qlike_cell(next_day_result, str(name)),
            f"{pre_crash_losses[name]:.3f}",
            f"{score['r2']:.2f}",
            *(format_qlike_cell(result, str(name)) for result in longer_results),
        ]
        for name, score in next_day_result.scores.iterrows()
    ]
    print_table(["Model", "Family", "1 day", f"Before {CRASH_YEAR}", "R²", "5 days", "22 days"], rows)


def main(arguments: Sequence[str] = ()) -> None:
    tape, orats = get_data_path("tapes/sp500.parquet"), get_data_path("orats/spx_hist_cores.csv")
    history = load_history(tape, TapeOptions(), EngineSettings(), orats)
    engine_models = [name for name, model in MODEL_CATALOG.items() if model.family == ENGINE_FAMILY]
    print_comparison(history, [*engine_models, *BASELINE_MODELS])
    if "engine" not in arguments:
        print_comparison(history, [name for name in MODEL_CATALOG if name not in engine_models])


if __name__ == "__main__":
    main(sys.argv[1:])
