"""Study 3: the sequential RBF network against the sigmoid network, and which settings prevent overfitting."""

from functools import partial

from volstream import EngineSettings
from volstream.producers.files.options import TapeOptions
from volstream.research.backtesting.config import BacktestConfig
from volstream.research.backtesting.runner import compare_models
from volstream.research.forecasters.catalog import (
    MODEL_CATALOG,
    NEURAL_FAMILY,
    OUTCOME_COLUMN,
    BacktestModel,
    ModelRequest,
)
from volstream.research.forecasters.online import forecast_rbf
from volstream.research.sources.loader import load_history
from volstream.research.statistics.metrics import compute_mape

from ..support.datasets import get_data_path
from ..support.measurement import print_table

# The published settings for approximating noise-free functions. `SETTING_CHANGES` apply cumulatively.
TEXTBOOK_SETTINGS = {
    "max_units": 40,
    "max_distance": 2.0,
    "min_distance": 0.2,
    "distance_decay": 0.977,
    "min_error": 0.02,
    "min_rms_error": 0.0,
    "birth_share": 1.0,
    "prior_variance": 1.0,
    "noise": 1.0,
    "drift": 0.02,
    "idle_steps": 25,
}
SETTING_CHANGES = {
    "RBF, textbook settings": {},
    "+ grows only on errors above the noise": {"min_error": 1.0, "min_rms_error": 0.55},
    "+ new units with zero output weight": {"birth_share": 0.0},
    "+ weights that do not drift": {"noise": 0.25, "drift": 1e-6},
    "+ wide units": {"overlap": 2.0},
}
BASELINE_LABELS = {
    "rbf": "+ at most 12 units, further apart, pruned late (`rbf`)",
    "mlp": "Sigmoid network (`mlp`)",
    "log-har": "`log-har`",
}


def build_variants() -> list[BacktestModel]:
    models, settings = [], TEXTBOOK_SETTINGS
    for name, change in SETTING_CHANGES.items():
        settings = settings | change
        models.append(BacktestModel(name, NEURAL_FAMILY, partial(forecast_rbf, settings=settings)))
    return models


def main() -> None:
    history = load_history(get_data_path("reference/SP500RM.csv"), TapeOptions(), EngineSettings())
    models = [*build_variants(), *(MODEL_CATALOG[name] for name in BASELINE_LABELS)]
    result = compare_models(history, [ModelRequest(model, is_required=True) for model in models], BacktestConfig())
    volatilities = result.forecasts**0.5
    mean_unit_counts = result.details.query("name == 'units'").groupby("model")["value"].mean()
    rows = [
        [
            BASELINE_LABELS.get(model.name, model.name),
            format(compute_mape(volatilities[OUTCOME_COLUMN].to_numpy(), volatilities[model.name].to_numpy()), ".1%"),
            f"{result.scores.loc[model.name, 'qlike']:.3f}",
            f"{mean_unit_counts[model.name]:.0f}" if model.name in mean_unit_counts else "-",
        ]
        for model in models
    ]
    print(f"{len(volatilities):,} days:\n")
    print_table(["Model", "MAPE of volatility", "QLIKE", "Mean units"], rows)


if __name__ == "__main__":
    main()
