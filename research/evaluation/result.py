"""The result of an evaluation, and the tables and charts of its report."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ..backtesting.config import BacktestConfig, to_display_units
from ..errors import MAX_NAMES_IN_MESSAGE
from ..reports.base_result import ReportPage, ReportSection, ResearchResult
from ..reports.charts import (
    GREY,
    RED,
    SERIES_COLOURS,
    ReportChart,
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
    format_values,
)
from .baselines import BASELINE_NAMES

AT_CLOSE_HORIZON = "1d at close"
BASEL_WINDOW_DAYS = 250
PRIMARY_VAR_FIELDS = {"long": "value_at_risk_99_1d", "short": "value_at_risk_99_1d_short"}
ACTUAL_VAR_FIELD = "value_at_risk_99_1d_actual"
NO_ANNOUNCEMENT, ANY_ANNOUNCEMENT = "no announcement", "any announcement"
# Each name's detail section has five charts, and a browser takes about 0.1 s to draw one.
_MAX_DETAILED_NAMES = 8
_MAX_DATE_RANGES = 6

_SCORE_COLUMNS = "forecasts qlike bias garch_qlike har_qlike over_best_peer"
_COLUMNS_BY_TABLE = {
    "accuracy": f"horizon first last {_SCORE_COLUMNS} dm_p",
    "months": f"horizon month {_SCORE_COLUMNS}",
    "intervals": "forecasts below inside above",
    "risk": "field periods exceptions expected breached zone kupiec_p christoffersen_p "
    "recent_days recent_exceptions recent_zone shortfall_z shortfall_p",
    "risk_by_time": "field time_of_day periods exceptions expected breached zone kupiec_p christoffersen_p",
    "exceptions": "field date time end limit loss status announcements",
    "announcements": f"kind {_SCORE_COLUMNS} periods exceptions_long exceptions_short",
    "closes": "date forecast outcome low high garch har qlike garch_qlike har_qlike "
    "limit_long loss_long limit_short loss_short",
    "skipped_days": "date cause",
    "unmatched_pnl": "date amount cause",
}
TABLE_COLUMNS = {table: ["name", *columns.split()] for table, columns in _COLUMNS_BY_TABLE.items()}


def _has_values(rows: pd.DataFrame, column: str) -> bool:
    """Return whether `column` exists in `rows` and has a non-null value."""
    return column in rows and bool(rows[column].count())


@dataclass(frozen=True, repr=False)
class EvaluationResult(ResearchResult):
    """The tables of an evaluation, in decimals, or in currency for books. The `name` column is the symbol or book.

    Attributes
    ----------
    accuracy
        By horizon: QLIKE, `bias` (the mean ratio of outcome to forecast), the baselines' QLIKE on the same bars,
        and the Diebold-Mariano test against the better baseline.
    months
        The same scores by horizon and month, without the test.
    intervals
        The fractions of one-day outcomes below, inside and above the 80% prediction interval.
    risk
        By VaR field: the exception count, the Basel zone and the test results.
    risk_by_time
        The same for the VaR to the close, by field and by the local time of day at which it was published.
    exceptions
        Every loss that exceeded its VaR.
    announcements
        Accuracy at the close and 99% VaR exceptions, by the kind of announcement on the next day.
    closes
        By closing date: the one-day forecasts and VaR, and their outcomes.
    skipped_days
        Each day of a book that could not be tested, with its cause.
    unmatched_pnl
        Each row of actual P&L that has no VaR, and each VaR that has no such row, with the cause.
    """

    command = "evaluate"
    table_names = tuple(TABLE_COLUMNS)

    is_portfolio: bool
    notes: tuple[str, ...]
    accuracy: pd.DataFrame
    months: pd.DataFrame
    intervals: pd.DataFrame
    risk: pd.DataFrame
    risk_by_time: pd.DataFrame
    exceptions: pd.DataFrame
    announcements: pd.DataFrame
    closes: pd.DataFrame
    skipped_days: pd.DataFrame
    unmatched_pnl: pd.DataFrame

    @property
    def names(self) -> list[str]:
        return sorted({*self.accuracy["name"], *self.risk["name"], *self.skipped_days["name"]})

    def filter_by_name(self, name: str) -> Self:
        """Return a copy with only the rows of the symbol or book `name`."""
        tables: dict[str, pd.DataFrame] = {table: getattr(self, table) for table in TABLE_COLUMNS}
        return replace(self, **{table: rows.loc[rows["name"] == name] for table, rows in tables.items()})

    def __repr__(self) -> str:
        return f"{format_headline(self)}. {format_summary(self)}"

    def get_file_metadata(self) -> dict[str, Any]:
        return {"of": "books" if self.is_portfolio else "symbols"}

    def build_report(self) -> ReportPage:
        notes = list(self.notes)
        sections: list[ReportSection] = [table for build in OMISSION_TABLE_BUILDERS if (table := build(self))]
        if len(self.names) == 1:
            details = self._build_sections()
            sections = [*details[:1], *sections, *details[1:]]
        else:
            overview = build_overview_table(self)
            sections.insert(0, overview)
            for name in overview.cells.iloc[:_MAX_DETAILED_NAMES, 0]:
                sections += [name, *self.filter_by_name(name)._build_sections()]
        if len(self.names) > _MAX_DETAILED_NAMES:
            notes.append(
                f"Details follow for the first {_MAX_DETAILED_NAMES} rows of the overview. The Parquet files contain "
                "all rows; use --symbol or --book to report on another."
            )
        return ReportPage(format_headline(self), format_summary(self), notes, sections)

    def _build_sections(self) -> list[ReportSection]:
        return [section for build in _SECTION_BUILDERS if (section := build(self))]


_TEST_LABELS = {"kupiec_p": "Kupiec", "christoffersen_p": "Christoffersen", "shortfall_p": "shortfall"}
_BASEL_ZONES = ("red", "amber", "green")


def format_headline(result: EvaluationResult) -> str:
    names = result.names
    dates = pd.concat([result.closes["date"].dropna(), result.accuracy["first"], result.accuracy["last"]])
    if dates.empty:
        dates = pd.concat([result.skipped_days["date"], result.unmatched_pnl["date"]]).dropna()
    subject = names[0] if len(names) == 1 else f"{len(names):,} {'books' if result.is_portfolio else 'symbols'}"
    return f"{subject}: forecasts published from {dates.min():%Y-%m-%d} to {dates.max():%Y-%m-%d}"


def format_summary(result: EvaluationResult) -> str:
    sentences = [*_summarise_var_tests(result.risk), *_summarise_omissions(result)]
    ratios = result.accuracy.loc[result.accuracy["horizon"] == AT_CLOSE_HORIZON, "over_best_peer"].dropna()
    if len(ratios):
        ratio_text = f"{ratios.median():.2f} times the better baseline's{', in the median' * (len(ratios) > 1)}"
        sentences.append(f"At the close, the one-day QLIKE is {ratio_text}.")
    return " ".join(sentences)


def _summarise_omissions(result: EvaluationResult) -> list[str]:
    sentences = []
    for label, rows in (("Days not tested", result.skipped_days), ("Actual P&L not matched", result.unmatched_pnl)):
        if len(rows):
            causes = ", ".join(f"{cause} {count:,}" for cause, count in rows["cause"].value_counts().items())
            sentences.append(f"{label}: {len(rows):,} ({causes}).")
    tested_names = result.risk.loc[result.risk["field"] == PRIMARY_VAR_FIELDS["long"], "name"]
    if names := sorted(set(result.skipped_days["name"]) - set(tested_names)):
        suffix = " and more" * (len(names) > MAX_NAMES_IN_MESSAGE)
        sentences.append(f"Books with no tested day: {', '.join(names[:MAX_NAMES_IN_MESSAGE])}{suffix}.")
    return sentences


def _summarise_exceptions(rows: pd.DataFrame) -> tuple[str, str]:
    """Return one phrase for the exception count of the risk table's `rows`, and one for their Basel zones."""
    exception_count, day_count = rows["exceptions"].sum(), rows["periods"].sum()
    zone_counts = rows["recent_zone"].value_counts()
    zone_text = ", ".join(
        zone + f" for {zone_counts[zone]:,}" * (len(rows) > 1) for zone in _BASEL_ZONES if zone in zone_counts
    )
    return (
        f"{exception_count:,} of {day_count:,} days ({exception_count / day_count:.2%})",
        f"Basel zone for the last {rows['recent_days'].max():.0f} days is {zone_text}",
    )


def _summarise_var_tests(risk: pd.DataFrame) -> list[str]:
    templates = {
        PRIMARY_VAR_FIELDS["long"]: "The one-day 99% VaR was breached on {}. The {}.",
        ACTUAL_VAR_FIELD: "The actual P&L breached the one-day 99% VaR on {}, and its {}.",
    }
    sentences = [
        template.format(*_summarise_exceptions(rows))
        for field, template in templates.items()
        if len(rows := risk.loc[risk["field"] == field])
    ]
    if not sentences:
        return ["No day could be tested, so the VaR is untested."]
    p_values = risk.loc[:, list(_TEST_LABELS)]
    failure_counts = (p_values < SIGNIFICANCE_LEVEL).sum()
    test_count = p_values.count().sum()
    failure_text = ", ".join(f"{_TEST_LABELS[str(test)]} {count:,}" for test, count in failure_counts.items() if count)
    return [
        *sentences,
        f"Of {test_count:,} VaR tests at {SIGNIFICANCE_LEVEL:.0%}, {failure_counts.sum():,} "
        f"failed{f' ({failure_text})' * bool(failure_text)}; "
        f"by chance, about {test_count * SIGNIFICANCE_LEVEL:,.0f} would.",
    ]


def build_overview_table(result: EvaluationResult) -> TextTable:
    """Build one row per symbol or book, ordered by the standardised excess of exceptions, largest first."""
    risk = result.risk.loc[result.risk["field"] == PRIMARY_VAR_FIELDS["long"]].set_index("name")
    accuracy = result.accuracy.loc[result.accuracy["horizon"] == AT_CLOSE_HORIZON].set_index("name")
    rows = pd.DataFrame(index=result.names).join(risk).join(accuracy)
    rows = rows.assign(exception_margin=(rows["expected"] - rows["exceptions"]) / rows["expected"] ** 0.5)
    rows = rows.sort_values("exception_margin", kind="stable", na_position="first" if result.is_portfolio else "last")
    book_cells = {}
    if len(result.skipped_days):
        skipped_counts = result.skipped_days["name"].value_counts().reindex(rows.index, fill_value=0)
        book_cells["Not tested"] = format_values(skipped_counts, "{:,}")
    if len(actual := result.risk.loc[result.risk["field"] == ACTUAL_VAR_FIELD]):
        actual = actual.set_index("name").reindex(rows.index)
        book_cells["Actual"] = format_exception_counts(actual)
        book_cells[f"Actual, last {BASEL_WINDOW_DAYS}"] = _format_recent_zones(actual)
    cells = {
        "Book" if result.is_portfolio else "Symbol": list(rows.index),
        "Exceptions": format_exception_counts(rows),
        "Zone": format_values(rows["zone"], "{}"),
        f"Last {BASEL_WINDOW_DAYS}": _format_recent_zones(rows),
        "Kupiec p": format_p_values(rows["kupiec_p"]),
        "CC p": format_p_values(rows["christoffersen_p"]),
        **book_cells,
        **_format_score_columns(rows),
    }
    caption = "The one-day 99% VaR and forecast at each close. Largest excess of exceptions first."
    return TextTable("Overview", caption, pd.DataFrame(cells))


def build_accuracy_table(result: EvaluationResult) -> TextTable | None:
    rows = result.accuracy
    if rows.empty:
        return None
    cells = {
        "Horizon": list(rows["horizon"]),
        "Forecasts": format_values(rows["forecasts"], "{:,}"),
        **_format_score_columns(rows),
    }
    caption = (
        f"From {rows['first'].min():%Y-%m-%d}. {QLIKE_DESCRIPTION} "
        "Bias is the mean ratio of outcome to forecast: above 1, forecasts were too low."
    )
    if "GARCH" in cells:
        cells["DM p"] = format_values(rows["dm_p"], "{:.3f}")
        caption += (
            " GARCH and HAR are the baselines' QLIKE on the same bars; earlier days only train them. DM p: "
            "Diebold-Mariano test against the better baseline."
        )
    return TextTable("Accuracy by horizon", caption, pd.DataFrame(cells))


def build_interval_table(result: EvaluationResult) -> TextTable | None:
    rows = result.intervals
    if rows.empty:
        return None
    cells = {"Interval": ["80%, one day"], "Forecasts": format_values(rows["forecasts"], "{:,}")}
    cells |= {side.capitalize(): format_values(rows[side], "{:.1%}") for side in ("below", "inside", "above")}
    return TextTable(
        "Interval coverage",
        "Outcomes relative to the interval. The expected fractions are 10%, 80% and 10%.",
        pd.DataFrame(cells),
    )


def build_risk_table(result: EvaluationResult) -> TextTable | None:
    rows = result.risk
    if rows.empty:
        return None
    cells = {
        "Measure": format_values(rows["field"], _format_var_field),
        "Exceptions": format_exception_counts(rows),
        "Expected": format_values(rows["expected"], "{:.1f}"),
        "Zone": list(rows["zone"]),
        f"Last {BASEL_WINDOW_DAYS}": _format_recent_zones(rows),
        "Kupiec p": format_p_values(rows["kupiec_p"]),
        "CC p": format_p_values(rows["christoffersen_p"]),
        "Shortfall Z": format_values(rows["shortfall_z"], "{:.2f}"),
        "Z p": format_p_values(rows["shortfall_p"]),
    }
    caption = (
        "The VaR published at each close, over non-overlapping periods. Zone is the Basel traffic light for all "
        f"periods, and then for the last {BASEL_WINDOW_DAYS} days. Kupiec is a two-sided test of the exception rate; "
        "Christoffersen's conditional coverage (CC) also tests clustering; Acerbi and Szekely's Z is below 0 "
        "if the expected shortfall was too small. "
        f"A test {FAILURE_LABEL} below {SIGNIFICANCE_LEVEL:g}."
    )
    if result.is_portfolio:
        caption += (
            " The P&L is hypothetical unless marked as actual. Over ten days it is the sum of the daily P&L, "
            "scaled to the first day's risk where positions changed."
        )
    return TextTable("Value at risk", caption, pd.DataFrame(cells))


def build_skipped_day_table(result: EvaluationResult) -> TextTable | None:
    caption = "These days are in no test of the hypothetical P&L, and may hide exceptions."
    return _build_omission_table(result.skipped_days, "Days not tested", caption)


def build_unmatched_pnl_table(result: EvaluationResult) -> TextTable | None:
    caption = "Rows of actual P&L with no VaR to test, and days with a VaR but no actual P&L."
    return _build_omission_table(result.unmatched_pnl, "Actual P&L not matched", caption)


def _build_omission_table(rows: pd.DataFrame, title: str, caption: str) -> TextTable | None:
    """Build one row for each book and cause in `rows`, with the count and the dates."""
    if rows.empty:
        return None
    groups: Any = rows.groupby(["name", "cause"])["date"]
    cells = [
        {"Book": name, "Cause": cause, "Days": f"{len(dates):,}", "Dates": _format_date_ranges(dates)}
        for (name, cause), dates in groups
    ]
    return TextTable(title, caption, pd.DataFrame(cells), ["Cause", "Dates"])


def _format_date_ranges(dates: pd.Series) -> str:
    """Join consecutive weekdays into ranges, and list the last `_MAX_DATE_RANGES` of those."""
    days = np.sort(dates.dropna().to_numpy("M8[D]"))
    runs = np.split(days, np.flatnonzero(np.busday_count(days[:-1] + np.timedelta64(1, "D"), days[1:])) + 1)
    ranges = [str(run[0]) + f" to {run[-1]}" * (len(run) > 1) for run in runs if len(run)]
    return ", ".join(["..."] * (len(ranges) > _MAX_DATE_RANGES) + ranges[-_MAX_DATE_RANGES:]) or "-"


OMISSION_TABLE_BUILDERS = (build_skipped_day_table, build_unmatched_pnl_table)


def build_risk_by_time_table(result: EvaluationResult) -> TextTable | None:
    if result.risk_by_time.empty:
        return None
    labels = sorted(set(result.risk_by_time["time_of_day"]))
    cells = {"Published at": labels}
    for field, field_rows in result.risk_by_time.groupby("field"):
        rows, name = field_rows.set_index("time_of_day").reindex(labels), _format_var_field(str(field))
        name = name.replace(" to close", "")
        cells |= {name: format_exception_counts(rows), f"Kupiec p, {name}": format_p_values(rows["kupiec_p"])}
    caption = (
        f"Exceptions of the VaR to the close, by {'UTC' if result.is_portfolio else 'local'} time. "
        "The rows cover the same days, so they are not independent tests, and the summary does not count them."
    )
    return TextTable("Value at risk to the close", caption, pd.DataFrame(cells))


def build_announcement_table(result: EvaluationResult) -> TextTable | None:
    rows = result.announcements
    if rows.empty:
        return None
    cells = {
        "Next day's announcement": list(rows["kind"]),
        "Forecasts": format_values(rows["forecasts"], "{:,.0f}"),
        **_format_score_columns(rows),
    }
    for side in PRIMARY_VAR_FIELDS:
        if _has_values(rows, f"exceptions_{side}"):
            cells[f"Exceptions, {side}"] = format_exception_counts(rows.assign(exceptions=rows[f"exceptions_{side}"]))
    caption = "The one-day forecast and the 99% VaR at the previous close, by scheduled announcement."
    return TextTable("Announcement days", caption, pd.DataFrame(cells))


def build_exception_table(result: EvaluationResult) -> TextTable | None:
    rows = result.exceptions.loc[result.exceptions["field"].isin([*PRIMARY_VAR_FIELDS.values(), ACTUAL_VAR_FIELD])]
    if rows.empty:
        return None
    rows = rows.sort_values("date", ascending=False)
    amount_format = "{:,.0f}" if result.is_portfolio else "{:.2%}"
    cells = {
        "Day": format_values(rows["date"], "{:%Y-%m-%d}"),
        "Measure": format_values(rows["field"], _format_var_field),
        "VaR": format_values(rows["limit"], amount_format),
        "Loss": format_values(rows["loss"], amount_format),
        "Status": format_values(rows["status"], "{}"),
        "Announcements": list(rows["announcements"]),
    }
    caption = "Losses beyond the one-day 99% VaR of the previous close, newest first, with that record's status."
    return TextTable("Exceptions", caption, pd.DataFrame(cells), ["Measure", "Status", "Announcements"])


def _format_score_columns(rows: pd.DataFrame) -> dict[str, list[str]]:
    columns = {"QLIKE": "qlike", "Bias": "bias"}
    if _has_values(rows, "over_best_peer"):
        columns |= {"GARCH": "garch_qlike", "HAR": "har_qlike", "Over best": "over_best_peer"}
    return {header: format_values(rows[name], "{:.3f}") for header, name in columns.items()}


def _format_recent_zones(rows: pd.DataFrame) -> list[str]:
    pairs = zip(rows["recent_exceptions"], rows["recent_zone"], strict=True)
    return ["-" if pd.isna(count) else f"{count:.0f}, {zone}" for count, zone in pairs]


def _format_var_field(field: str) -> str:
    """Convert a field name such as `value_at_risk_975_10d` to a label such as "97.5% 10d"."""
    return field.removeprefix("value_at_risk_").replace("975", "97.5").replace("_", "% ", 1).replace("_", " ")


_PUBLISHED_LABEL = "published"
_VISIBLE_HORIZONS = ("1h", "1d", "5d")


def _build_var_chart(result: EvaluationResult) -> ReportChart | None:
    closes = result.closes.dropna(subset="limit_long").set_index("date")
    if closes.empty:
        return None
    closes = closes.filter(regex="_(long|short)$") * (1 if result.is_portfolio else 100)
    gains = -closes["loss_long"]
    is_exception = (closes["loss_long"] > closes["limit_long"]) | (closes["loss_short"] > closes["limit_short"])
    exception_gains = gains.loc[is_exception]
    traces = [
        build_marker_trace(gains.index, gains, "next day"),
        build_line_trace(closes.index, -closes["limit_long"], "99% VaR", SERIES_COLOURS[0]),
    ]
    if _has_values(closes, "limit_short"):
        traces.append(build_line_trace(closes.index, closes["limit_short"], "99% VaR, short", SERIES_COLOURS[9]))
    traces.append(build_marker_trace(exception_gains.index, exception_gains, "exception", RED, 7))
    figure = go.Figure(traces).update_yaxes(hoverformat=",.2f")
    caption = "Each VaR and the next day's result are plotted at the close at which the VaR was published."
    return ReportChart(
        "VaR and losses", caption, apply_time_series_layout(figure, "P&L" if result.is_portfolio else "Return, %")
    )


def _build_forecast_chart(result: EvaluationResult) -> ReportChart | None:
    closes = result.closes.set_index("date").filter(["outcome", "forecast", *BASELINE_NAMES]).dropna(axis=1, how="all")
    if closes.empty:
        return None
    values, unit = (
        (closes**0.5, "Daily standard deviation of P&L")
        if result.is_portfolio
        else to_display_units(closes, BacktestConfig())
    )
    traces = [
        build_marker_trace(values.index, values["outcome"], "outcome"),
        build_line_trace(values.index, values["forecast"], _PUBLISHED_LABEL, SERIES_COLOURS[0]),
    ]
    traces += [
        build_line_trace(values.index, values[name], name, colour, visible="legendonly")
        for name, colour in zip(BASELINE_NAMES, SERIES_COLOURS[1:], strict=False)
        if name in values
    ]
    caption = "The one-day forecast at each close, and the next day's realized outcome. Click a name to show it."
    return ReportChart(
        "Forecasts and outcomes",
        caption,
        apply_time_series_layout(apply_log_y_axis(go.Figure(traces)).update_yaxes(hoverformat=",.2f"), unit),
    )


def _build_cumulative_loss_chart(result: EvaluationResult) -> ReportChart | None:
    closes = result.closes.dropna(subset="qlike").set_index("date")
    traces = [
        build_line_trace(
            closes.index, (closes[f"{name}_qlike"] - closes["qlike"]).cumsum(), name, colour, showlegend=True
        )
        for name, colour in zip(BASELINE_NAMES, SERIES_COLOURS[1:], strict=False)
        if _has_values(closes, f"{name}_qlike")
    ]
    caption = "Each baseline's one-day QLIKE at the close, minus the published forecast's. A rise favours the latter."
    figure = apply_time_series_layout(go.Figure(traces).update_yaxes(hoverformat=".3g"), "Excess QLIKE", 320)
    return ReportChart("Cumulative loss", caption, figure) if traces else None


def _build_monthly_loss_chart(result: EvaluationResult) -> ReportChart | None:
    if not _has_values(result.months, "over_best_peer"):
        return _build_monthly_chart(result, "qlike", "Loss over time", "QLIKE by month and horizon.", "QLIKE")
    caption = "QLIKE relative to the month's better baseline, by horizon. Below 1, the published forecast is better."
    return _build_monthly_chart(result, "over_best_peer", "Loss over time", caption, "Ratio to the better baseline")


def _build_monthly_bias_chart(result: EvaluationResult) -> ReportChart | None:
    caption = "The mean ratio of outcome to forecast, by month and horizon. Above 1, forecasts were too low."
    return _build_monthly_chart(result, "bias", "Bias over time", caption, "Outcome / forecast")


def _build_monthly_chart(
    result: EvaluationResult, column: str, title: str, caption: str, axis_title: str
) -> ReportChart | None:
    """Plot `column` of `result.months` with one line per horizon. Return None for fewer than two months."""
    if len(set(result.months["month"])) < 2:
        return None
    horizons = list(result.months.groupby("horizon", sort=False))
    visible_horizons = (AT_CLOSE_HORIZON,) if len(horizons) == 1 else _VISIBLE_HORIZONS
    traces = [
        build_line_trace(
            rows["month"],
            rows[column],
            str(name),
            colour,
            showlegend=True,
            visible=name in visible_horizons or "legendonly",
        )
        for (name, rows), colour in zip(horizons, SERIES_COLOURS, strict=False)
    ]
    figure = go.Figure(traces).update_yaxes(hoverformat=".3f")
    if column != "qlike":
        figure.add_hline(1, line_color=GREY, line_width=1)
    return ReportChart(title, caption, apply_time_series_layout(figure, axis_title, 320, hover_time_format="%B %Y"))


_SECTION_BUILDERS = (
    build_risk_table,
    _build_var_chart,
    build_exception_table,
    build_risk_by_time_table,
    build_accuracy_table,
    build_interval_table,
    build_announcement_table,
    _build_forecast_chart,
    _build_cumulative_loss_chart,
    _build_monthly_loss_chart,
    _build_monthly_bias_chart,
)
