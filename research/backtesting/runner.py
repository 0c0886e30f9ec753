"""Runs models over a daily history and scores them on the same days."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...producers.files.formats.table import TableSource
from ...producers.files.options import ProgressCallback, TapeOptions
from ...producers.files.side_files.inputs import SideInputs
from ...stream.settings import EngineSettings
from ..errors import ResearchError
from ..forecasters.catalog import (
    ENGINE_FAMILY,
    OUTCOME_COLUMN,
    USER_FAMILY,
    BacktestModel,
    ModelRequest,
    ModelSpecs,
    resolve_model_requests,
    select_runnable_models,
)
from ..sources.daily import parse_date
from ..sources.history import DailyHistory
from ..sources.loader import load_history
from ..statistics import metrics
from ..statistics.model_comparison import MCS_SIGNIFICANCE_LEVEL, compute_mcs_p_values, run_pairwise_tests
from ..statistics.risk_tests import (
    VAR_TAIL_PROBABILITIES,
    CoverageTestResult,
    compute_residual_diagnostics,
    compute_value_at_risk,
    run_coverage_tests,
)
from .config import MIN_SCORED_DAYS, MIN_TRAIN_DAYS, BacktestConfig, ForecastTarget
from .result import BacktestResult
from .walk_forward import WalkForward

_ENGINE_VAR_LABEL = "engine, own VaR"
_RISK_COLUMNS = ["model", "level", *CoverageTestResult._fields]
# Run time of a slow model relative to the others, which weights the progress bar.
_SLOW_MODEL_WORK = 50


def backtest(
    data: TableSource | Sequence[TableSource],
    *,
    orats: TableSource | None = None,
    announcements: TableSource | Sequence[TableSource] | None = None,
    implied: Mapping[str, TableSource] | None = None,
    adjustments: TableSource | None = None,
    signals: TableSource | None = None,
    models: ModelSpecs = "default",
    target: ForecastTarget = BacktestConfig.target,
    horizon: int = BacktestConfig.horizon,
    train_days: int = BacktestConfig.train_days,
    refit_days: int = BacktestConfig.refit_days,
    warm_up_days: int | None = None,
    seed: int = BacktestConfig.seed,
    units: str | None = None,
    calendar: str | None = None,
    settings: EngineSettings | None = None,
    progress: ProgressCallback | None = None,
    **tape_options: Any,
) -> BacktestResult:
    """Run a walk-forward backtest of `models` on one symbol's history, scoring all of them on the same days.

    Parameters
    ----------
    data
        Intraday tapes, or daily closes, returns, realized measures or ORATS history: a file, directory, glob
        or DataFrame, or a list of them.
    orats
        ORATS history to join to the prices. A day's row is used from the next day's close.
    announcements, implied, adjustments, signals
        As in `replay`, for a tape. Only the engine's models use them.
    models
        "default", "full", names of built-in models, and river or scikit-learn regressors: one, a list, or
        a dict keyed by display name.
    target, horizon, train_days, refit_days, warm_up_days, seed
        As in `BacktestConfig`.
    units
        "percent" or "decimal", for a daily file whose units cannot be inferred from the size of its values.
    progress
        Called with the completed and the total amount of work.
    **tape_options
        As in `TapeOptions`: `symbol`, `timezone`, `label` and so on. Scoring begins at `start`.

    Returns
    -------
    BacktestResult
        The scores, forecasts and test results. Its `save` method writes them with an HTML report.

    Examples
    --------
    >>> from volstream.producers.simulator import simulate_market
    >>> result = backtest(simulate_market(400).tape(), models=["har", "garch"])
    >>> sorted(result.scores.index)
    ['garch', 'har']
    """
    config = BacktestConfig(target, horizon, train_days, refit_days, warm_up_days, seed)
    options, requests = TapeOptions(**tape_options), resolve_model_requests(models)
    if options.start and warm_up_days:
        raise ResearchError("--from and --warm-up-days both set the first scored day; pass only one")
    settings = settings or EngineSettings()
    settings = replace(settings, calendar=calendar or settings.calendar)
    side_inputs = SideInputs(announcements, implied or {}, adjustments, signals)
    history = load_history(data, options, settings, orats, units, side_inputs)
    if options.start:
        config = replace(config, warm_up_days=_count_warm_up_days(history, options.start))
    return compare_models(history, requests, config, progress)


def _count_warm_up_days(history: DailyHistory, start: object) -> int:
    """Return the `warm_up_days` value that puts the first forecast on or after the date `start`."""
    earlier_day_count = int(np.count_nonzero(history.days.index < parse_date(start)))
    if earlier_day_count < MIN_TRAIN_DAYS:
        raise ResearchError(
            f"--from {start} leaves {earlier_day_count} days to train on, and {MIN_TRAIN_DAYS} are needed"
        )
    return earlier_day_count + 1


class _ModelRun(NamedTuple):
    """One model's forecasts, recorded details, run time in seconds and number of fits that did not converge."""

    model: BacktestModel
    forecasts: np.ndarray
    details: dict[str, np.ndarray]
    seconds: float
    failed_fit_count: int


def compare_models(
    history: DailyHistory,
    requests: Iterable[ModelRequest],
    config: BacktestConfig,
    progress: ProgressCallback | None = None,
) -> BacktestResult:
    """Run the requested models over `history`, and score them on the days for which all have a forecast."""
    if config.target not in history.days:
        raise ResearchError(f"the data has no {config.target} to forecast")
    first_index = config.get_first_forecast_index(len(history.days))
    models, skipped = select_runnable_models(requests, history.days, config)
    runs = _run_models(models, history, config, progress or (lambda completed, total: None))

    walk_forward = WalkForward(history.days, config)
    is_scorable = np.isfinite(walk_forward.outcomes) & (np.arange(len(history.days)) >= first_index)
    fit_notes = [
        f"Fits of {run.model.name} that did not converge: {run.failed_fit_count}. The last converged fit was kept."
        for run in runs
        if run.failed_fit_count
    ]
    sparse_models = _find_sparse_models(runs, is_scorable)
    if not (runs := [run for run in runs if run.model.name not in sparse_models]):
        raise ResearchError("; ".join([*(f"{name}: {reason}" for name, reason in sparse_models.items()), *fit_notes]))
    is_scored, notes = _select_common_days(runs, is_scorable)
    return _score_runs(history, walk_forward, runs, is_scored, skipped | sparse_models, notes + fit_notes)


def run_model(model: BacktestModel, walk_forward: WalkForward) -> np.ndarray:
    """Return the forecasts of `model` in the target's units, with NaN where a forecast is missing or invalid."""
    try:
        with np.errstate(all="ignore"):
            forecasts = _to_target_units(walk_forward, model.forecaster(walk_forward))
    except Exception as error:
        if model.family != USER_FAMILY:
            raise
        raise ResearchError(f"{model.name} failed: {type(error).__name__}: {error}") from error
    if model.is_close_to_close:
        forecasts = forecasts * _get_realized_variance_ratio(walk_forward)
    is_valid = np.isfinite(forecasts) & ((forecasts > 0) | (walk_forward.config.target == "return"))
    return np.where(is_valid, forecasts, np.nan)


def _get_realized_variance_ratio(walk_forward: WalkForward) -> np.ndarray:
    """Return each day's ratio of realized variance to return variance, or 1 if the history has no such column."""
    return (
        walk_forward.get_column("realized_variance_ratio")
        if "realized_variance_ratio" in walk_forward.days
        else np.ones(len(walk_forward.days))
    )


def _to_target_units(walk_forward: WalkForward, values: np.ndarray) -> np.ndarray:
    """Convert log returns to prices if the target is the close. Other targets are unchanged."""
    return walk_forward.get_column("close") * np.exp(values) if walk_forward.config.target == "close" else values


def _run_models(
    models: list[BacktestModel], history: DailyHistory, config: BacktestConfig, progress: ProgressCallback
) -> list[_ModelRun]:
    work_weights = [_SLOW_MODEL_WORK if model.is_slow else 1 for model in models]

    def run_timed(index: int, model: BacktestModel) -> _ModelRun:
        completed_work = sum(work_weights[:index])
        walk_forward = WalkForward(
            history.days,
            config,
            lambda fraction: progress(completed_work + fraction * work_weights[index], sum(work_weights)),
        )
        start_time = time.perf_counter()
        forecasts = run_model(model, walk_forward)
        seconds = history.engine_seconds if model.family == ENGINE_FAMILY else time.perf_counter() - start_time
        walk_forward.on_progress(1)
        return _ModelRun(model, forecasts, walk_forward.details, seconds, walk_forward.failed_fit_count)

    return [run_timed(index, model) for index, model in enumerate(models)]


def _find_sparse_models(runs: list[_ModelRun], is_scorable: np.ndarray) -> dict[str, str]:
    """Return a skip reason for each model that has no forecast on more than half of the scorable days.

    All models are scored on the same days, so keeping such a model would discard most days for the others.
    """
    missing_counts = {run.model.name: np.isnan(run.forecasts[is_scorable]).sum() for run in runs}
    return {
        name: f"too little data for a forecast on {missing_count} of {is_scorable.sum()} days; try a later --from"
        for name, missing_count in missing_counts.items()
        if missing_count > is_scorable.sum() / 2
    }


def _select_common_days(runs: list[_ModelRun], is_scorable: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the days on which every model has a forecast, and a note about any excluded days."""
    missing_masks = {run.model.name: is_scorable & np.isnan(run.forecasts) for run in runs}
    is_scored = is_scorable & ~np.any(list(missing_masks.values()), axis=0)
    causes = ", ".join(
        f"{name} on {is_missing.sum()}" for name, is_missing in missing_masks.items() if is_missing.any()
    )
    excluded_count = is_scorable.sum() - is_scored.sum()
    notes = [f"{excluded_count} days are excluded for all models: no forecast from {causes}."] if causes else []
    if is_scored.sum() < MIN_SCORED_DAYS:
        raise ResearchError(
            f"only {is_scored.sum()} days can be scored, and {MIN_SCORED_DAYS} are needed. "
            + (" ".join(notes) or "The other targets span missing days.")
        )
    return is_scored, notes


def _compute_direction_references(walk_forward: WalkForward) -> np.ndarray:
    """Return the reference for directional accuracy: the trailing horizon's variance, a zero return, or the close."""
    if walk_forward.is_variance_target:
        return np.asarray(pd.Series(walk_forward.get_column("variance")).rolling(walk_forward.horizon).sum())
    return _to_target_units(walk_forward, np.zeros(len(walk_forward.days)))


def _score_runs(
    history: DailyHistory,
    walk_forward: WalkForward,
    runs: list[_ModelRun],
    is_scored: np.ndarray,
    skipped: dict[str, str],
    notes: list[str],
) -> BacktestResult:
    config, dates = walk_forward.config, history.days.index[is_scored]
    outcomes = _to_target_units(walk_forward, walk_forward.outcomes)[is_scored]
    references = _compute_direction_references(walk_forward)[is_scored]
    forecasts = pd.DataFrame({run.model.name: run.forecasts[is_scored] for run in runs}, dates)
    losses = _compute_daily_losses(outcomes, forecasts, config)
    forecasts = forecasts.reindex(columns=losses.columns)
    comparisons = run_pairwise_tests(losses, config.horizon)
    scores_by_model = {
        run.model.name: {
            "family": run.model.family,
            **_compute_accuracy(outcomes, run.forecasts[is_scored], references, config),
            "seconds": run.seconds,
        }
        for run in runs
    }
    scores = pd.DataFrame.from_dict(scores_by_model, orient="index").reindex(losses.columns)
    residuals, risk = _run_return_tests(walk_forward, forecasts, is_scored)
    scores = scores.join(_test_against_best_model(losses, comparisons, config)).join(residuals).rename_axis("model")
    forecasts.insert(0, OUTCOME_COLUMN, outcomes)
    latest_forecasts = pd.Series({run.model.name: run.forecasts[-1] for run in runs})
    return BacktestResult(
        history=history,
        config=config,
        scores=scores,
        forecasts=forecasts,
        coming=pd.DataFrame({"date": history.days.index[-1], "forecast": latest_forecasts}).reindex(scores.index),
        losses=losses,
        comparisons=comparisons,
        risk=risk,
        details=_build_details_table(runs, history.days.index),
        skipped=skipped,
        notes=(*history.notes, *notes),
    )


def _run_return_tests(
    walk_forward: WalkForward, forecasts: pd.DataFrame, is_scored: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the residual diagnostics and VaR tests. Both assume independence, so one row per horizon is used."""
    if not walk_forward.is_variance_target or "return" not in walk_forward.days:
        return pd.DataFrame(), pd.DataFrame(columns=_RISK_COLUMNS)
    horizon = walk_forward.horizon
    row_indices = np.flatnonzero(is_scored)[::horizon]
    variances = forecasts.iloc[::horizon].div(_get_realized_variance_ratio(walk_forward)[row_indices], axis=0)
    returns = walk_forward.sum_over_horizon(walk_forward.get_column("return"))[row_indices]
    levels_by_field = {f"value_at_risk_{level}_{horizon}d": level for level in VAR_TAIL_PROBABILITIES}
    engine_var = walk_forward.days.iloc[row_indices].filter(list(levels_by_field)).rename(columns=levels_by_field)
    residuals = {name: compute_residual_diagnostics(returns, variances[name].to_numpy()) for name in variances}
    return pd.DataFrame.from_dict(residuals, orient="index"), _test_var_coverage(returns, variances, engine_var)


def _build_details_table(runs: list[_ModelRun], dates: pd.Index) -> pd.DataFrame:
    rows = [
        (date, run.model.name, name, value)
        for run in runs
        for name, values in run.details.items()
        for date, value in zip(dates, values.tolist(), strict=True)
        if not np.isnan(value)
    ]
    return pd.DataFrame(rows, columns=["date", "model", "name", "value"])


def _compute_daily_losses(outcomes: np.ndarray, forecasts: pd.DataFrame, config: BacktestConfig) -> pd.DataFrame:
    """Compute the daily losses used to rank and test the models, with the columns ordered by mean loss."""
    compute_losses = metrics.compute_qlike_losses if config.target == "variance" else metrics.compute_squared_errors
    losses = pd.DataFrame(
        {name: compute_losses(outcomes, forecasts[name].to_numpy()) for name in forecasts}, forecasts.index
    )
    return losses.iloc[:, np.argsort(losses.to_numpy().mean(axis=0), kind="stable")]


def _compute_accuracy(
    outcomes: np.ndarray, forecasts: np.ndarray, references: np.ndarray, config: BacktestConfig
) -> dict[str, float]:
    direction = metrics.compute_directional_accuracy(outcomes, forecasts, references)
    qlike = metrics.compute_qlike_losses(outcomes, forecasts).mean() if config.target == "variance" else np.nan
    return {
        "qlike": qlike,
        "mse": metrics.compute_squared_errors(outcomes, forecasts).mean(),
        "rmse": metrics.compute_rmse(outcomes, forecasts),
        "mape": metrics.compute_mape(outcomes, forecasts),
        "r2": metrics.compute_r_squared(outcomes, forecasts),
        "direction": direction.hit_rate,
        "direction_chance": direction.chance_rate,
    }


def _test_against_best_model(losses: pd.DataFrame, comparisons: pd.DataFrame, config: BacktestConfig) -> pd.DataFrame:
    """Return each model's Diebold-Mariano p-value against the best model, and its model confidence set membership."""
    against_best = comparisons.loc[comparisons["against"] == losses.columns[0]].set_index("model")
    p_values = compute_mcs_p_values(losses, config.horizon, config.seed)
    return pd.DataFrame(
        {
            "dm_p": against_best["p_value"].reindex(losses.columns).astype(float),
            "mcs_p": p_values,
            "in_mcs": p_values > MCS_SIGNIFICANCE_LEVEL,
        }
    )


def _test_var_coverage(returns: np.ndarray, forecasts: pd.DataFrame, engine_var: pd.DataFrame) -> pd.DataFrame:
    """Test the coverage of each model's VaR, and of the VaR that the engine published (`engine_var`)."""
    losses, rows = -np.expm1(returns), []
    for level, tail_probability in VAR_TAIL_PROBABILITIES.items():
        var_by_model = {name: compute_value_at_risk(forecasts[name].to_numpy(), tail_probability) for name in forecasts}
        if level in engine_var:
            var_by_model = {_ENGINE_VAR_LABEL: engine_var[level].to_numpy()} | var_by_model
        rows += [
            (name, 1 - tail_probability, *run_coverage_tests(losses > var_thresholds, tail_probability))
            for name, var_thresholds in var_by_model.items()
        ]
    return pd.DataFrame(rows, columns=_RISK_COLUMNS)
