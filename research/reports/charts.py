"""Plotly traces and layout shared by all report charts."""

from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

SERIES_COLOURS = qualitative.D3 + qualitative.Dark24
GREY, RED = "#9aa3ad", "#c62828"


class ReportChart(NamedTuple):
    """A figure with its title and caption."""

    title: str
    caption: str
    figure: go.Figure


def build_line_trace(times: Any, values: Any, name: str, colour: str, **trace_options: Any) -> go.Scatter:
    x = np.datetime_as_string(pd.DatetimeIndex(times).tz_localize(None).to_numpy(), "auto")
    style = {"color": colour, "width": 1.3}
    return go.Scatter(x=x.tolist(), y=np.asarray(values, np.float32), name=escape(name), line=style, **trace_options)


def build_marker_trace(times: Any, values: Any, name: str, colour: str = GREY, size: int = 3) -> go.Scatter:
    return build_line_trace(times, values, name, colour, mode="markers", marker_size=size)


def apply_layout(figure: go.Figure, y_axis_title: str = "", height: int = 400) -> go.Figure:
    """Apply the shared layout. The legend is below the plot, so the plot can use the full width of a phone."""
    figure.update_xaxes(automargin=True).update_yaxes(automargin=True, title_standoff=6)
    return figure.update_layout(
        template="plotly_white",
        height=height,
        margin={"l": 10, "r": 10, "t": 30, "b": 10},
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        yaxis_title=y_axis_title or None,
    )


def apply_time_series_layout(
    figure: go.Figure, y_axis_title: str = "", height: int = 400, hover_time_format: str = "%a %-d %b %Y"
) -> go.Figure:
    """Apply the layout with a date axis. Without `hover_time_format`, the hover label has only the axis's precision."""
    figure.update_xaxes(type="date", hoverformat=hover_time_format).update_layout(hovermode="x unified")
    return apply_layout(figure, y_axis_title, height)


def apply_log_y_axis(figure: go.Figure) -> go.Figure:
    """Make the y axis logarithmic. Plotly chooses the ticks, so that some are visible at any zoom level."""
    return figure.update_yaxes(type="log", minorloglabels="complete", tickformat="~g", nticks=5)
