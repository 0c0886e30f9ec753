"""Scores published forecasts and backtests published VaR, one symbol or book at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from ...models.losses import compute_qlike
from ...producers.files.options import ProgressCallback, TapeOptions
from ...stream.schema.outcomes import HORIZON_DAYS
from ...stream.settings import EngineSettings
from ..backtesting.config import MIN_SCORED_DAYS
from ..errors import ResearchError
from ..statistics.model_comparison import run_diebold_mariano_test
from ..statistics.risk_tests import classify_basel_zone, run_coverage_tests, run_shortfall_test
from .baselines import BASELINE_CONFIG, BASELINE_NAMES, MIN_BASELINE_DAYS, MIN_VARIANCE
from .reader import PublishedRecordReader, PublishedRecordSource
from .result import (
    ANY_ANNOUNCEMENT,
    AT_CLOSE_HORIZON,
    BASEL_WINDOW_DAYS,
    NO_ANNOUNCEMENT,
    PRIMARY_VAR_FIELDS,
    TABLE_COLUMNS,
    EvaluationResult,
)
from .series import ForecastSeries, VarSeries, build_book_series, build_symbol_series


def evaluate(
    forecasts: PublishedRecordSource | Sequence[PublishedRecordSource],
    *,
    names: str | Sequence[str] = (),
    start: str | date | None = None,
    end: str | date | None = None,
    peers: bool = True,
    calendar: str | None = None,
    settings: EngineSettings | None = None,
    progress: ProgressCallback | None = None,
) -> EvaluationResult:
    """Score published forecasts and backtest published VaR against the outcomes in later records.

    Parameters
    ----------
    forecasts
        Records of either symbols or books: the DataFrame or files from `replay`, or the archive directory.
    names
        The symbols or books to evaluate. By default, all.
    start, end
        The first and last date or time of the forecasts to evaluate. Earlier records still train the baselines.
    peers
        Whether to run the GARCH and HAR baselines on the same bars. They take most of the run time.
    calendar, settings
        The calendar of records that specify none, and the settings that define any custom sessions.
    progress
        Called with the completed and the total number of symbols or books.

    Returns
    -------
    EvaluationResult
        The accuracy and VaR tables. Its `save` method writes them with an HTML report.

    Examples
    --------
    >>> from volstream import replay
    >>> from volstream.producers.simulator import simulate_market
    >>> result = evaluate(replay(simulate_market(60).tape()))
    >>> result.risk.set_index("field").loc["value_at_risk_99_1d", "periods"].item()
    59
    """
    settings = settings or EngineSettings()
    settings = replace(settings, calendar=calendar or settings.calendar)
    options = TapeOptions(start=start, end=end)
    reader = PublishedRecordReader(forecasts, [names] if isinstance(names, str) else names)
    is_portfolio = reader.key_column == "book"
    tables: dict[str, list[pd.DataFrame]] = {table: [] for table in TABLE_COLUMNS}
    note_counts: Counter[str] = Counter()
    for completed_count, (name, records) in enumerate(reader, 1):
        series = (
            build_book_series(records, peers) if is_portfolio else build_symbol_series(name, records, settings, peers)
        )
        start_time, end_time = options.compute_time_range(series.timezone)
        rows_by_table = _evaluate_series(series, start_time if start else None, end_time)
        for table, rows in rows_by_table.items():
            if rows:
                tables[table].append(pd.DataFrame([{"name": name, **row} for row in rows]))
        note_counts.update(_count_records(records))
        note_counts["days not tested, because a price is missing or a move was excluded"] += series.untested_day_count
        note_counts["GARCH fits that did not converge, where the last converged fit was kept"] += (
            series.failed_fit_count
        )
        has_no_baselines = peers and not any(row["over_best_peer"] > 0 for row in rows_by_table["accuracy"])
        note_counts[f"{reader.key_column}s with no baselines, which need {MIN_BASELINE_DAYS} days of records"] += (
            has_no_baselines
        )
        note_counts[f"{reader.key_column}s with no outcome to evaluate"] += not any(rows_by_table.values())
        if progress:
            progress(completed_count, len(reader))
    if not any(tables.values()):
        subject = "forecast within --from and --to" if start or end else "forecast"
        raise ResearchError(f"no {subject} has a known outcome yet")
    notes = tuple(f"{label[0].upper()}{label[1:]}: {count:,}." for label, count in note_counts.items() if count)
    return EvaluationResult(
        is_portfolio, notes, **{table: _concatenate_table(table, frames) for table, frames in tables.items()}
    )


def _concatenate_table(table: str, frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames` with the columns of `table`, converting microsecond timestamps to UTC datetimes."""
    rows = pd.concat(frames or [pd.DataFrame()], ignore_index=True).reindex(columns=TABLE_COLUMNS[table])
    return rows.assign(
        **{name: pd.to_datetime(rows[name], unit="us", utc=True) for name in ("time", "end") if name in rows}
    )


def _count_records(records: pd.DataFrame) -> dict[str, int]:
    """Return the record counts for the report's notes, keyed by description."""
    first_records = records.drop_duplicates("time")
    repeated_count = len(records) - len(first_records)
    late_count = int(np.count_nonzero(first_records["published"] > first_records["valid_until"]))
    not_ok_count = int(np.count_nonzero(first_records["status"].isin(["warming", "degraded"])))
    return {
        "records read": len(records),
        "later records of a bar, as after a reload, used only for their prices": repeated_count,
        "records first published after their valid_until, as when history is loaded": late_count,
        "records that were warming or degraded, which are evaluated like all others": not_ok_count,
    }


type _Row = dict[str, Any]

# A baseline that covers at most this fraction of a horizon's rows is dropped, so that the other rows are scored.
_MIN_BASELINE_COVERAGE = 0.2


class _HorizonScores:
    """One horizon's QLIKE losses, on the rows where the published forecast and every retained baseline exist."""

    def __init__(self, rows: np.ndarray) -> None:
        rows = rows[rows["forecast"] > 0]
        baselines = [
            name for name in BASELINE_NAMES if np.count_nonzero(rows[name] > 0) > _MIN_BASELINE_COVERAGE * len(rows)
        ]
        self.rows = rows[np.all([rows[name] > 0 for name in ("forecast", *baselines)], axis=0)]
        outcomes = np.maximum(self.rows["outcome"], MIN_VARIANCE)
        self.baseline_losses = {f"{name}_qlike": compute_qlike(outcomes, self.rows[name]) for name in baselines}
        self.losses = {"qlike": compute_qlike(outcomes, self.rows["forecast"]), **self.baseline_losses}
        self._ratios = outcomes / self.rows["forecast"]

    def compute_means(self, selection: np.ndarray | slice = slice(None)) -> _Row:
        """Return the mean losses and bias of the rows in `selection`, or an empty dict if there are none."""
        if not len(ratios := self._ratios[selection]):
            return {}
        means = {name: losses[selection].mean() for name, losses in self.losses.items()}
        best_baseline_loss = min((means[name] for name in self.baseline_losses), default=np.nan)
        return {
            "forecasts": len(ratios),
            "bias": ratios.mean(),
            **means,
            "over_best_peer": means["qlike"] / best_baseline_loss,
        }


def _evaluate_series(series: ForecastSeries, start: int | None, end: int) -> dict[str, list[_Row]]:
    """Return each table's rows for the forecasts made from `start` to `end` inclusive, in microseconds."""

    def select_range(rows: np.ndarray, start_time: int = start or 0) -> np.ndarray:
        return rows[(start_time <= rows["time"]) & (rows["time"] <= end)]

    start_time = start or _find_warm_up_end(series.horizons[AT_CLOSE_HORIZON])
    scores = {name: _HorizonScores(select_range(rows, start_time)) for name, rows in series.horizons.items()}
    # The VaR tests assume non-overlapping periods.
    var_by_field = {
        field: var_series._replace(periods=periods)
        for field, var_series in series.var_series.items()
        if len(periods := select_range(var_series.periods)[:: var_series.horizon_days])
    }
    primary_periods = {
        side: var_by_field[field].periods for side, field in PRIMARY_VAR_FIELDS.items() if field in var_by_field
    }
    return {
        "accuracy": [
            _build_accuracy_row(name, horizon_scores)
            for name, horizon_scores in scores.items()
            if len(horizon_scores.rows)
        ],
        "months": [row for name, horizon_scores in scores.items() for row in _build_month_rows(name, horizon_scores)],
        "intervals": _build_interval_rows(select_range(series.horizons.get("1d", series.horizons[AT_CLOSE_HORIZON]))),
        "risk": [{"field": field, **_run_var_tests(var_series)} for field, var_series in var_by_field.items()],
        "risk_by_time": [
            {"field": field, "time_of_day": label, **_run_var_tests(var_series._replace(periods=periods))}
            for (field, label), var_series in series.var_series_by_time.items()
            if len(periods := select_range(var_series.periods))
        ],
        "exceptions": [
            row
            for field, var_series in var_by_field.items()
            for row in _build_exception_rows(field, var_series, series)
        ],
        "announcements": list(_build_announcement_rows(series, scores[AT_CLOSE_HORIZON], primary_periods)),
        "closes": _build_close_rows(
            select_range(series.horizons[AT_CLOSE_HORIZON]), scores[AT_CLOSE_HORIZON], primary_periods
        ),
    }


def _find_warm_up_end(closes: np.ndarray) -> int:
    """Return the first time to score. Undertrained baselines are too easy to beat, so they get a backtest's warm-up."""
    has_baselines = any((closes[name] > 0).any() for name in BASELINE_NAMES)
    return closes["time"][min(len(closes) // 3, BASELINE_CONFIG.train_days)] if has_baselines else 0


def _build_accuracy_row(horizon: str, scores: _HorizonScores) -> _Row:
    dates, day_indices, bar_counts = np.unique(scores.rows["date"], return_inverse=True, return_counts=True)
    row = {"horizon": horizon, "first": dates[0], "last": dates[-1], **scores.compute_means()}
    horizon_days = HORIZON_DAYS.get(horizon, 1)
    if scores.baseline_losses and len(dates) >= max(MIN_SCORED_DAYS, 4 * horizon_days):
        best_baseline = min(scores.baseline_losses, key=row.__getitem__)
        published_losses, baseline_losses = (
            np.bincount(day_indices, scores.losses[name]) / bar_counts for name in ("qlike", best_baseline)
        )
        row["dm_p"] = run_diebold_mariano_test(published_losses, baseline_losses, horizon_days).p_value
    return row


def _build_month_rows(horizon: str, scores: _HorizonScores) -> Iterator[_Row]:
    months = np.unique(scores.rows["date"].astype("M8[M]"), return_index=True, return_counts=True)
    for month, start, row_count in zip(*months, strict=True):
        yield {"horizon": horizon, "month": month, **scores.compute_means(slice(start, start + row_count))}


def _build_interval_rows(rows: np.ndarray) -> list[_Row]:
    if not len(rows := rows[rows["low"] <= rows["high"]]):
        return []
    below, above = np.mean(rows["outcome"] < rows["low"]), np.mean(rows["outcome"] > rows["high"])
    return [{"forecasts": len(rows), "below": below, "inside": 1 - below - above, "above": above}]


def _is_breached(periods: np.ndarray) -> np.ndarray:
    return periods["loss"] > periods["limit"]


def _run_var_tests(var_series: VarSeries) -> _Row:
    tail_probability, horizon_days, periods = var_series
    breaches = _is_breached(periods)
    row: _Row = {
        "expected": len(breaches) * tail_probability,
        **run_coverage_tests(breaches, tail_probability)._asdict(),
    }
    row["zone"] = classify_basel_zone(int(breaches.sum()), len(breaches), tail_probability)
    if horizon_days == 1:
        recent_breaches = breaches[-BASEL_WINDOW_DAYS:]
        row["recent_days"], row["recent_exceptions"] = len(recent_breaches), int(recent_breaches.sum())
        row["recent_zone"] = classify_basel_zone(int(recent_breaches.sum()), len(recent_breaches), tail_probability)
    if np.isfinite(periods["shortfall"]).all():
        row |= run_shortfall_test(periods["loss"], periods["limit"], periods["shortfall"], tail_probability)._asdict()
    return row


def _list_announcement_kinds(periods: np.ndarray, series: ForecastSeries) -> list[list[str]]:
    """Return the sorted, distinct announcement kinds within each of `periods`."""
    starts, stops = (np.searchsorted(series.announcements["time"], periods[name]) for name in ("time", "end"))
    kinds = series.announcements["kind"].tolist()
    return [sorted(set(kinds[start:stop])) for start, stop in zip(starts, stops, strict=True)]


def _build_exception_rows(field: str, var_series: VarSeries, series: ForecastSeries) -> Iterator[_Row]:
    breached_periods = var_series.periods[_is_breached(var_series.periods)]
    for period, kinds in zip(breached_periods, _list_announcement_kinds(breached_periods, series), strict=True):
        values = {name: period[name] for name in ("time", "end", "limit", "loss", "status")}
        yield {"field": field, "date": period["end_date"], **values, "announcements": ", ".join(kinds)}


def _build_announcement_rows(
    series: ForecastSeries, scores: _HorizonScores, primary_periods: dict[str, np.ndarray]
) -> Iterator[_Row]:
    """Yield the accuracy and exception counts for no announcement, any announcement, and each kind."""
    labels_by_series = {
        name: [
            [ANY_ANNOUNCEMENT, *kinds] if kinds else [NO_ANNOUNCEMENT]
            for kinds in _list_announcement_kinds(periods, series)
        ]
        for name, periods in {AT_CLOSE_HORIZON: scores.rows, **primary_periods}.items()
    }
    for group in (NO_ANNOUNCEMENT, ANY_ANNOUNCEMENT, *sorted(set(series.announcements["kind"].tolist()))):
        masks = {
            name: np.array([group in labels for labels in period_labels], bool)
            for name, period_labels in labels_by_series.items()
        }
        row = scores.compute_means(masks[AT_CLOSE_HORIZON])
        for side, periods in primary_periods.items():
            if masks[side].any():
                row |= {"periods": masks[side].sum(), f"exceptions_{side}": _is_breached(periods)[masks[side]].sum()}
        if row:
            yield {"kind": group, **row}


def _build_close_rows(closes: np.ndarray, scores: _HorizonScores, primary_periods: dict[str, np.ndarray]) -> list[_Row]:
    """Join the forecasts, losses and VaR at each close by date."""
    column_groups = [(closes, {name: closes[name] for name in ("forecast", "outcome", "low", "high", *BASELINE_NAMES)})]
    column_groups += [(scores.rows, scores.losses)]
    column_groups += [
        (rows, {f"{name}_{side}": rows[name] for name in ("limit", "loss")}) for side, rows in primary_periods.items()
    ]
    rows_by_date: dict[np.datetime64, _Row] = {}
    for rows, columns in column_groups:
        for close_date, *values in zip(rows["date"], *(values.tolist() for values in columns.values()), strict=True):
            rows_by_date.setdefault(close_date, {"date": close_date}).update(zip(columns, values, strict=True))
    return [rows_by_date[close_date] for close_date in sorted(rows_by_date)]
