"""Fits the prior weights of the engine's regressions, and writes `models/forecasters/fitted_priors.py`.

Each fit is a ridge gamma regression over several tapes. The tape of 2019 to 2024 is excluded, so that its years from
2021 are a holdout.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from volstream import Engine
from volstream.engine.field_sampler import INPUT_FIELD_PATHS, build_field_dtype
from volstream.models.corrections.implied import UNFITTED_WEIGHTS, OptionsInput
from volstream.models.forecasters.har import HarInput
from volstream.models.forecasters.wavelet import WaveletInput
from volstream.models.horizons import Horizon
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.forecast import HORIZONS

from .support.datasets import get_data_path, load_tape_events

FITTED_INPUTS = {
    "har": list(HarInput),
    "wavelet": list(WaveletInput),
    "options": [term for term in OptionsInput if term.name not in UNFITTED_WEIGHTS],
}
# The weight of each tape in the fit.
TAPE_WEIGHTS = {"sp500": 1.0, "nifty": 1.0, "shanghai": 1.0, "stocks": 0.7, "gbpusd": 0.3, "gold": 0.3}
# By horizon. Long horizons have few independent targets, so one crash could dominate the fit.
_RIDGE_PENALTIES = (0.003, 0.003, 0.015, 0.05, 0.12, 0.3)
_MAX_TARGET_RATIOS = (20, 20, 9, 9, 6, 4)
_SAMPLES_PER_TAPE, _WARM_UP_DAYS = 25_000, 30
_OPTIONS_RIDGE_SCALE = 0.8

_FIELD_PATHS = {
    **INPUT_FIELD_PATHS,
    "days": "forecaster.seasonality.day_count",
    **{
        f"{accumulator}_{total}": f"forecaster.{accumulator}_variance.{total}"
        for accumulator in ("intraday", "total")
        for total in ("realized", "ex_event", "unobserved_time")
    },
    **{
        f"end_time_{horizon}": f"forecaster.context.forward_schedule.horizons.end_time[{horizon}]"
        for horizon in HORIZONS
    },
    **{
        f"{rate}_{horizon}": f"forecaster.forecasts.{rate}[{horizon}]"
        for horizon in HORIZONS
        for rate in ("rate", "event_rate")
    },
}

# By model, the weights of its `FITTED_INPUTS` for each horizon.
type Priors = dict[str, np.ndarray]


class TapeDataset(NamedTuple):
    """The training samples of one tape, and their total weight in the fit."""

    tape: str
    weight: float
    table: pd.DataFrame


def set_priors(engine: Engine, symbols: Iterable[str], priors: Priors) -> Engine:
    """Write `priors` into the model state of each of `symbols`, and return `engine`."""
    for state in map(engine.model_state, symbols):
        base_models = state["members"]
        learners = {
            "har": base_models["har"],
            "wavelet": base_models["wavelet"]["learner"],
            "options": state["options"]["learner"],
        }
        for model, weights in priors.items():
            learners[model]["horizons"]["weights"][:, FITTED_INPUTS[model]] = weights
    return engine


def _build_training_table(batch: EventBatch, priors: Priors, sample_count: int) -> pd.DataFrame:
    """Return the inputs and targets of up to `sample_count` random bars of `batch`.

    `ex_event_target_*` is the realized ex-event rate divided by the baseline rate. `total_target_*` is the total
    realized rate divided by the forecast before its options correction.
    """
    records, fields = set_priors(Engine(), [batch.symbol], priors).run_with_inputs(
        batch, build_field_dtype(_FIELD_PATHS)
    )
    is_usable = (records.rows["detail"] == 0) & (fields["days"] >= _WARM_UP_DAYS)
    fields, times = fields[is_usable], records.rows["time"][is_usable]
    sample_indices = np.random.default_rng(0).permutation(len(times))[:sample_count]
    table = pd.DataFrame(fields[sample_indices])
    for horizon_index, horizon in enumerate(HORIZONS):
        accumulator = "intraday" if horizon_index < Horizon.DAY else "total"
        variance_time = table[f"variance_time_{horizon}"]
        end = times.searchsorted(table[f"end_time_{horizon}"]).clip(max=len(times) - 1)
        realized, ex_event, unobserved = (
            fields[f"{accumulator}_{total}"][end] - table[f"{accumulator}_{total}"]
            for total in ("realized", "ex_event", "unobserved_time")
        )
        observed = (variance_time - unobserved).where(
            (times[end] == table[f"end_time_{horizon}"]) & (unobserved < variance_time / 2)
        )
        rate = (
            table[f"rate_{horizon}"]
            + table[f"event_rate_{horizon}"] * table[f"announcements_{horizon}"] / variance_time
        )
        table[f"ex_event_target_{horizon}"] = ex_event / observed / table["baseline_rate"]
        table[f"total_target_{horizon}"] = realized / observed / rate
    return table


def _build_dataset(tape: str, weight: float, batches: list[EventBatch], priors: Priors) -> TapeDataset:
    tables = [_build_training_table(batch, priors, _SAMPLES_PER_TAPE // len(batches)) for batch in batches]
    return TapeDataset(tape, weight, pd.concat(tables))


@cache
def _load_price_datasets() -> list[TapeDataset]:
    earnings = [get_data_path("earnings.csv")]
    return [
        _build_dataset(tape, weight, load_tape_events(tape, announcements=earnings if tape == "stocks" else []), {})
        for tape, weight in TAPE_WEIGHTS.items()
    ]


@cache
def _load_events_with_options() -> list[tuple[str, float, list[EventBatch]]]:
    vix = {
        tenor: get_data_path(f"implied/{name}_daily.csv")
        for tenor, name in (("9d", "vix9d"), ("30d", "vix"), ("3m", "vix3m"))
    }
    return [
        ("sp500", 1.0, load_tape_events("sp500", get_data_path("orats/spx_hist_cores.csv"))),
        ("sp500", 0.5, load_tape_events("sp500", implied=vix)),
        ("sp500", 0.5, load_tape_events("sp500", implied={"30d": vix["30d"]})),
        ("nifty", 1.0, load_tape_events("nifty", implied={"30d": get_data_path("implied/india_vix_daily.csv")})),
    ]


def _fit_horizon(datasets: Sequence[TapeDataset], model: str, horizon_index: int) -> np.ndarray:
    """Return the weights of `model` at one horizon, after 20 damped Fisher scoring steps."""
    target_column = f"{'total' if model == 'options' else 'ex_event'}_target_{HORIZONS[horizon_index]}"
    tables = [dataset.table.dropna(subset=target_column) for dataset in datasets]
    names = [f"{model}_{term.name.lower()}" for term in FITTED_INPUTS[model]]
    inputs, targets = (
        np.concatenate([table[columns].to_numpy(float) for table in tables]) for columns in (names, target_column)
    )
    sample_weights = np.concatenate(
        [np.full(len(table), dataset.weight / len(table)) for table, dataset in zip(tables, datasets, strict=True)]
    )
    sample_weights /= sample_weights.sum()
    ridge = np.full(len(names), _RIDGE_PENALTIES[horizon_index] * (_OPTIONS_RIDGE_SCALE if model == "options" else 1))
    # A base model's intercept is not penalized. The options intercept is, because the forecast already has one.
    ridge[names.index(f"{model}_constant")] = 10.0 if model == "options" else 0.0
    inverse_hessian = np.linalg.inv((inputs.T * sample_weights) @ inputs + np.diag(ridge))
    weights = np.zeros(len(names))
    for _ in range(20):
        errors = np.minimum(targets * np.exp(-inputs @ weights), _MAX_TARGET_RATIOS[horizon_index]) - 1
        weights += 0.8 * inverse_hessian @ (inputs.T @ (sample_weights * errors) - ridge * weights)
    return weights.round(3) + 0.0


def fit_priors(excluded_tapes: Collection[str] = ()) -> Priors:
    """Fit priors on all tapes but `excluded_tapes`. The options weights correct models that use the new priors."""

    def fit_model(datasets: Sequence[TapeDataset], model: str) -> np.ndarray:
        return np.array([_fit_horizon(datasets, model, horizon_index) for horizon_index in range(len(HORIZONS))])

    datasets = [dataset for dataset in _load_price_datasets() if dataset.tape not in excluded_tapes]
    priors = {model: fit_model(datasets, model) for model in ("har", "wavelet")}
    datasets = [
        _build_dataset(tape, weight, batches, priors)
        for tape, weight, batches in _load_events_with_options()
        if tape not in excluded_tapes
    ]
    return priors | {"options": fit_model(datasets, "options")}


def main() -> None:
    lines = ['"""Starting weights from 5m to 63d, as `python -m benchmarks.fit_priors` wrote them."""']
    for model, weights in fit_priors().items():
        rows = [
            f'    "{term.name}": {tuple(row)},'
            for term, row in zip(FITTED_INPUTS[model], weights.T.tolist(), strict=True)
        ]
        lines += ["", f"{model.upper()}_WEIGHTS = {{", *rows, "}"]
    (Path(__file__).parent.parent / "models/forecasters/fitted_priors.py").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
