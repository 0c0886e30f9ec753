"""The result of a backtest, and the tables and charts of its report."""

from dataclasses import asdict, dataclass
from html import escape
from itertools import cycle, takewhile
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..forecasters.catalog import OUTCOME_COLUMN
from ..forecasters.features import VarianceScaler
from ..forecasters.wavelet_components import COMPONENT_NAMES, compute_causal_components
from ..reports.base_result import ReportPage, ResearchResult
from ..reports.charts import (
    SERIES_COLOURS,
    ReportChart,
    apply_layout,
    apply_log_y_axis,
    apply_time_series_layout,
    build_line_trace,
    build_marker_trace,
)
from ..reports.tables import (
    FAILURE_LABEL,
    QLIKE_DESCRIPTION,
    SIGNIFICANCE_LEVEL,
    TextTable,
    format_exception_counts,
    format_p_values,
    format_significant_digits,
    format_values,
)
from ..sources.history import DailyHistory, has_realized_variance
from ..statistics.model_comparison import MCS_SIGNIFICANCE_LEVEL
from .config import BacktestConfig, to_display_units
from .walk_forward import WalkForward


@dataclass(frozen=True, repr=False)
class BacktestResult(ResearchResult):
    """The tables of a backtest. Values are decimals, and models are ordered from best to worst.

    Attributes
    ----------
    scores
        One row per model: losses, test results, residual diagnostics and run time in seconds.
    forecasts
        One row per scored day: the `outcome`, and each model's forecast made at that day's close.
    coming
        One row per model: the `date` of the last close, and the `forecast` for the horizon that starts there.
    losses
        Each model's loss on each scored day: QLIKE for variance, otherwise squared error.
    comparisons
        Diebold-Mariano tests of every pair of models.
    risk
        VaR coverage tests; empty if the data has no returns.
    details
        Fitted parameters and network sizes, by date and model.
    skipped
        The skip reason of each model that could not run, by name.
    """

    command = "backtest"
    table_names = ("scores", "forecasts", "coming", "comparisons", "risk", "details")

    history: DailyHistory
    config: BacktestConfig
    scores: pd.DataFrame
    forecasts: pd.DataFrame
    coming: pd.DataFrame
    losses: pd.DataFrame
    comparisons: pd.DataFrame
    risk: pd.DataFrame
    details: pd.DataFrame
    skipped: dict[str, str]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"BacktestResult({self.history.symbol!r}, {len(self.forecasts)} days, {list(self.scores.index)})"

    def get_file_metadata(self) -> dict[str, Any]:
        return {"symbol": self.history.symbol, **asdict(self.config)}

    def build_report(self) -> ReportPage:
        sections = [section for build in _SECTION_BUILDERS if (section := build(self))]
        notes = [_describe_method(self), *format_notes(self)]
        return ReportPage(format_headline(self), format_summary(self), notes, sections)


# By target: the factor from decimals to display units, the RMSE unit and the MSE unit.
_DISPLAY_UNITS = {
    "variance": (1e4, "squared percent", "percent to the fourth power"),
    "return": (100, "percent", "squared percent"),
    "close": (1, "price units", "squared price units"),
}


def format_headline(result: BacktestResult) -> str:
    config, dates = result.config, result.forecasts.index
    date_range = f"{len(dates):,} days, {dates.min():%Y-%m-%d} to {dates.max():%Y-%m-%d}"
    return f"{result.history.symbol}: {config.horizon}-day {config.target}, {date_range}"


def format_summary(result: BacktestResult) -> str:
    """Name the best model and the other members of the model confidence set (MCS)."""
    best_model, *other_models = result.scores.index
    if not other_models:
        return f"Only {best_model} ran, so nothing is compared."
    loss_name = "QLIKE" if result.config.target == "variance" else "MSE"
    mcs_label = f"the {1 - MCS_SIGNIFICANCE_LEVEL:.0%} model confidence set"
    mcs_models = [name for name in other_models if result.scores.loc[name, "in_mcs"]]
    if not mcs_models:
        return f"{best_model} has the lowest {loss_name}, and {mcs_label} excludes every other model."
    # A few extreme losses widen a model's confidence interval so far that no test can reject it.
    runners_up = list(takewhile(mcs_models.__contains__, other_models))
    sentences = [f"{best_model} has the lowest {loss_name}."]
    if runners_up:
        sentences.append(f"The test of {mcs_label} cannot distinguish it from {', '.join(runners_up)}.")
    if high_variance_models := mcs_models[len(runners_up) :]:
        sentences.append(
            f"Higher loss, but too variable for {mcs_label} to exclude: {', '.join(high_variance_models)}."
        )
    return " ".join(sentences)


def _describe_method(result: BacktestResult) -> str:
    config = result.config
    return (
        "Every forecast was made at a close, from targets that had ended by then. Batch models were "
        f"refitted every {config.refit_days} days on at most {config.train_days} days."
    )


def _describe_outcome(result: BacktestResult) -> str:
    days, horizon = result.history.days, result.config.horizon
    period = "the next trading day" if horizon == 1 else f"the next {horizon} trading days"
    if result.config.target == "return":
        return f"The outcome is the log return over {period}."
    if result.config.target == "close":
        return f"The outcome is the close at the end of {period}."
    if not has_realized_variance(days):
        return f"With no realized measure, the outcome is the squared daily return, which is noisy, over {period}."
    overnight_note = ", overnight returns included" * ("variance_1d" in days)
    return f"The outcome is the realized variance of {period}{overnight_note}."


def format_notes(result: BacktestResult) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        names_by_reason.setdefault(reason, []).append(name)
    skip_notes = (f"Skipped {', '.join(names)}: {reason}" for reason, names in names_by_reason.items())
    return [_describe_outcome(result), *result.notes, *skip_notes]


def build_accuracy_table(result: BacktestResult) -> TextTable:
    scores, (factor, unit, squared_unit) = result.scores, _DISPLAY_UNITS[result.config.target]
    cells = {
        "Model": list(scores.index),
        "Family": list(scores["family"]),
        "QLIKE": format_values(scores["qlike"], "{:.3f}"),
        "MSE": format_values(scores["mse"] * factor**2, format_significant_digits),
        "RMSE": format_values(scores["rmse"] * factor, format_significant_digits),
        "MAPE": format_values(scores["mape"] * 100, lambda percent: f"{format_significant_digits(percent)}%"),
        "R²": format_values(scores["r2"], "{:.3f}"),
        "Direction": format_values(scores["direction"], "{:.1%}"),
        "Chance": format_values(scores["direction_chance"], "{:.1%}"),
        "DM p": format_values(scores["dm_p"], "{:.3f}"),
        "MCS p": format_values(scores["mcs_p"], "{:.3f}"),
        "Seconds": format_values(scores["seconds"], "{:.1f}"),
    }
    ranking = f"Lowest QLIKE first. {QLIKE_DESCRIPTION}"
    if result.config.target != "variance":
        del cells["QLIKE"]
        ranking = "Lowest MSE first."
    caption = (
        f"{ranking} RMSE is in {unit}, and MSE in {squared_unit}. Chance is the direction score of the same "
        "forecasts on shuffled days. DM p: Diebold-Mariano test against the best. MCS p: a model above "
        f"{MCS_SIGNIFICANCE_LEVEL:g} is in the model confidence set, which contains the best model with "
        f"{1 - MCS_SIGNIFICANCE_LEVEL:.0%} confidence; those rows are shaded, or bold in a terminal."
    )
    return TextTable("Accuracy", caption, pd.DataFrame(cells), ["Family"], set(scores.query("in_mcs").index))


def build_latest_forecast_table(result: BacktestResult) -> TextTable:
    config, latest_forecasts = result.config, result.coming
    values, unit = to_display_units(latest_forecasts["forecast"], config)
    cells = {"Model": list(latest_forecasts.index), unit: format_values(values, "{:,.2f}")}
    if config.target == "variance":
        cells["Variance, squared percent"] = format_values(
            latest_forecasts["forecast"] * _DISPLAY_UNITS["variance"][0], format_significant_digits
        )
    caption = (
        f"Each model's {config.horizon}-day forecast from the last close, {latest_forecasts['date'].iloc[0]:%Y-%m-%d}."
    )
    return TextTable("Latest forecasts", caption, pd.DataFrame(cells))


def _build_residual_table(result: BacktestResult) -> TextTable | None:
    scores = result.scores
    if "kurtosis" not in scores:
        return None
    cells = {
        "Model": list(scores.index),
        "Variance": format_values(scores["residual_variance"], "{:.2f}"),
        "Kurtosis": format_values(scores["kurtosis"], "{:.1f}"),
        "Ljung-Box p": format_p_values(scores["ljung_box_p"]),
        "Squares p": format_p_values(scores["ljung_box_squares_p"]),
    }
    caption = (
        "Returns divided by their forecast standard deviation. The variance should be 1; a normal kurtosis is 3. "
        f"A small p for the squares indicates volatility clustering that the model missed. "
        f"{_describe_test_periods(result)}"
    )
    return TextTable("Standardised residuals", caption, pd.DataFrame(cells))


def _build_risk_table(result: BacktestResult) -> TextTable | None:
    if result.risk.empty:
        return None
    cells = {"Model": list(result.risk["model"].unique())}
    for level in result.risk["level"].unique():
        rows, level_label = result.risk.loc[result.risk["level"] == level], f"{level * 100:g}%"
        cells[f"{level_label} exceptions"] = format_exception_counts(rows)
        cells[f"{level_label} breached"] = format_values(rows["breached"], "{:.2%}")
        cells[f"{level_label} Kupiec p"] = format_p_values(rows["kupiec_p"])
        cells[f"{level_label} CC p"] = format_p_values(rows["christoffersen_p"])
    caption = (
        "A long position, with each variance forecast as a Student's t of five degrees of freedom. "
        "Kupiec tests the breach rate; Christoffersen's conditional coverage (CC) tests clustering too. "
        f"{_describe_test_periods(result)}"
    )
    return TextTable("Value at risk", caption, pd.DataFrame(cells))


def _describe_test_periods(result: BacktestResult) -> str:
    period_count, horizon = result.risk["periods"].iloc[0], result.config.horizon
    period_label = "days" if horizon == 1 else f"periods of {horizon} days that do not overlap"
    return f"Tested on {period_count:,} {period_label}; a test {FAILURE_LABEL} below {SIGNIFICANCE_LEVEL:g}."


def _build_parameter_table(result: BacktestResult) -> TextTable | None:
    latest_values = result.details.groupby(["model", "name"], sort=False)["value"].last()
    if latest_values.empty:
        return None
    parameters_by_model: dict[str, list[str]] = {}
    for model, name, value in latest_values.reset_index().itertuples(index=False):
        parameters_by_model.setdefault(model, []).append(f"{name} {value:.3g}")
    cells = {
        "Model": list(parameters_by_model),
        "Values": [", ".join(parameters) for parameters in parameters_by_model.values()],
    }
    return TextTable("Last fit", "Omega is a daily variance in decimals.", pd.DataFrame(cells), ["Values"])


_MAX_AXIS_LABELS = 12
_VISIBLE_FORECAST_COUNT, _VISIBLE_LOSS_COUNT = 3, 7


def _build_model_traces(result: BacktestResult, values: pd.DataFrame, visible_count: int) -> list[go.Scatter]:
    """Build one line per model. The best of each family comes first, so it is visible and has a distinct colour."""
    names = dict.fromkeys([*result.scores.drop_duplicates("family").index, *result.scores.index])
    names_and_colours = [(name, colour) for name, colour in zip(names, cycle(SERIES_COLOURS)) if name in values]
    return [
        build_line_trace(
            values.index, values[name], name, colour, showlegend=True, visible=index < visible_count or "legendonly"
        )
        for index, (name, colour) in enumerate(names_and_colours)
    ]


def _build_forecast_chart(result: BacktestResult) -> ReportChart:
    values, axis_title = to_display_units(result.forecasts, result.config)
    outcome_trace = build_marker_trace(values.index, values[OUTCOME_COLUMN], OUTCOME_COLUMN)
    figure = go.Figure([outcome_trace, *_build_model_traces(result, values, _VISIBLE_FORECAST_COUNT)]).update_yaxes(
        hoverformat=".2f"
    )
    if result.config.target == "variance" and has_realized_variance(result.history.days):
        apply_log_y_axis(figure)
    caption = "Each forecast and its outcome are plotted at the forecast date. Click a name to show it."
    return ReportChart("Forecasts and outcomes", caption, apply_time_series_layout(figure, axis_title))


def _build_cumulative_loss_chart(result: BacktestResult) -> ReportChart | None:
    best_model, *other_models = result.scores.index
    if not other_models:
        return None
    excess_losses = result.losses.loc[:, other_models].sub(result.losses[best_model], axis=0).cumsum()
    figure = go.Figure(_build_model_traces(result, excess_losses, _VISIBLE_LOSS_COUNT)).update_yaxes(hoverformat=".3g")
    loss_name = "QLIKE" if result.config.target == "variance" else "squared error"
    caption = (
        f"Each model's loss minus that of {best_model}, which is the line at zero. A constant slope is a persistent "
        "difference; a step is a single event."
    )
    return ReportChart("Cumulative loss", caption, apply_time_series_layout(figure, f"Excess {loss_name}"))


def _build_comparison_chart(result: BacktestResult) -> ReportChart | None:
    if result.comparisons.empty:
        return None
    models = result.scores.index
    statistics = result.comparisons.pivot(index="model", columns="against", values="statistic").loc[models, models]
    names = [escape(name) for name in models]
    heatmap = go.Heatmap(
        z=statistics.to_numpy(),
        x=names,
        y=names,
        zmin=-4,
        zmax=4,
        colorscale="RdBu_r",
        colorbar={"orientation": "h", "thickness": 10, "len": 0.6, "x": 0, "xanchor": "left"},
        hoverongaps=False,
        hovertemplate="%{y} against %{x}: %{z:.2f}<extra></extra>",
    )
    figure = apply_layout(go.Figure(heatmap), height=200 + 20 * len(names))
    figure.update_yaxes(autorange="reversed", type="category", dtick=1)
    figure.update_xaxes(type="category", dtick=1, tickangle=-90)
    caption = "Blue: the row's model beats the column's. Beyond about 2 either way, a difference is significant."
    return ReportChart("Diebold-Mariano statistics", caption, figure)


def _build_seasonality_chart(result: BacktestResult) -> ReportChart | None:
    seasonality = result.history.intraday_seasonality
    if seasonality is None:
        return None
    figure = go.Figure(
        go.Bar(x=list(seasonality.index), y=seasonality.to_numpy() * 100, marker_color=SERIES_COLOURS[0])
    )
    figure.update_xaxes(type="category", nticks=_MAX_AXIS_LABELS, title="End of the bar, exchange time")
    caption = "Each bar's share of intraday variance, as estimated by the engine at the end of the tape."
    return ReportChart("Intraday profile", caption, apply_layout(figure, "Share of the day, %", 320))


def _build_wavelet_chart(result: BacktestResult) -> ReportChart:
    walk_forward, is_variance = WalkForward(result.history.days, result.config), result.config.target == "variance"
    components = compute_causal_components(
        VarianceScaler(walk_forward).compute_log_variance() if is_variance else walk_forward.get_column("return")
    )
    figure = make_subplots(len(COMPONENT_NAMES), shared_xaxes=True, subplot_titles=COMPONENT_NAMES)
    for row, (name, values) in enumerate(zip(COMPONENT_NAMES, components.T, strict=True), 1):
        figure.add_trace(
            build_line_trace(walk_forward.days.index, values, name, SERIES_COLOURS[0], showlegend=False), row, 1
        )
    series_label = "the log of daily variance" if is_variance else "the daily return"
    caption = (
        f"The causal la8 decomposition of {series_label}. The four components sum to it, and none uses a later day."
    )
    return ReportChart(
        "Wavelet components", caption, apply_time_series_layout(figure.update_annotations(font_size=13), height=560)
    )


def _build_rbf_size_chart(result: BacktestResult) -> ReportChart | None:
    days, details = result.history.days, result.details
    unit_counts = {"engine-rbf": days["rbf_units"]} if "rbf_units" in days else {}
    for name, rows in details.loc[details["name"] == "units"].groupby("model"):
        unit_counts[str(name)] = rows.set_index("date")["value"]
    if not unit_counts:
        return None
    traces = [
        build_line_trace(units.index, units, name, colour, showlegend=True).update(line_shape="hv")
        for (name, units), colour in zip(unit_counts.items(), SERIES_COLOURS, strict=False)
    ]
    caption = "A network starts empty, adds a unit when a novel input has a large error, and prunes inactive units."
    figure = go.Figure(traces).update_yaxes(rangemode="tozero")
    return ReportChart("Size of the RBF network", caption, apply_time_series_layout(figure, "Hidden units", 300))


_SECTION_BUILDERS = (
    build_accuracy_table,
    _build_forecast_chart,
    _build_cumulative_loss_chart,
    _build_comparison_chart,
    _build_seasonality_chart,
    _build_wavelet_chart,
    _build_rbf_size_chart,
    build_latest_forecast_table,
    _build_residual_table,
    _build_risk_table,
    _build_parameter_table,
)
