"""Plots forecasts against their realized outcomes, for use in a notebook."""

import pandas as pd
import plotly.graph_objects as go

from ...stream.schema.outcomes import OUTCOME_HORIZONS
from ...stream.settings import EngineSettings
from ..errors import ResearchError
from ..reports.charts import (
    SERIES_COLOURS,
    apply_log_y_axis,
    apply_time_series_layout,
    build_line_trace,
    build_marker_trace,
)
from .reader import PublishedRecordReader, PublishedRecordSource
from .series import compute_published_outcomes

_MAX_PLOTTED_POINTS = 10_000


def plot_forecasts(
    forecasts: PublishedRecordSource,
    horizon: str = "1d",
    *,
    symbol: str | None = None,
    settings: EngineSettings | None = None,
) -> go.Figure:
    """Plot one symbol's forecasts and realized outcomes as annualised volatility.

    Parameters
    ----------
    forecasts
        The DataFrame or file from `replay`, or the archive directory. A long history is downsampled evenly.
    horizon
        "5m", "1h", "1d", "5d", "22d" or "63d".
    symbol
        The symbol to plot. Required if `forecasts` has several.
    settings
        As in `evaluate`.

    Returns
    -------
    plotly.graph_objects.Figure
        One trace of outcomes and one of forecasts.

    Examples
    --------

    >>> from volstream import replay
    >>> from volstream.producers.simulator import simulate_market
    >>> [trace.name for trace in plot_forecasts(replay(simulate_market(9).tape()), "1h").data]
    ['outcome', 'vol_1h']
    """
    if horizon not in OUTCOME_HORIZONS:
        raise ResearchError(f"horizon must be one of {', '.join(OUTCOME_HORIZONS)}, not {horizon!r}")
    reader = PublishedRecordReader(forecasts, [symbol] if symbol else [])
    if reader.key_column != "symbol" or len(reader) > 1:
        raise ResearchError("plot_forecasts requires the records of one symbol; pass symbol=, or use evaluate")
    [(name, records)] = reader
    published, outcomes, calendar = compute_published_outcomes(name, records, settings or EngineSettings())
    forecast = published[f"vol_{horizon}"] * 100
    outcome = forecast * (outcomes.compute_variance(horizon) / published[f"variance_{horizon}"]) ** 0.5
    plotted_rows = slice(None, None, len(published) // _MAX_PLOTTED_POINTS + 1)
    times = pd.DatetimeIndex(published["time"]).tz_convert(calendar.timezone)[plotted_rows]
    figure = go.Figure(
        [
            build_marker_trace(times, outcome.iloc[plotted_rows], "outcome"),
            build_line_trace(times, forecast.iloc[plotted_rows], f"vol_{horizon}", SERIES_COLOURS[0]),
        ]
    )
    apply_log_y_axis(figure).update_yaxes(hoverformat=".2f").update_xaxes(title=f"Forecast time, {calendar.timezone}")
    return apply_time_series_layout(figure, "Annualised volatility, %", hover_time_format="%a %-d %b %Y, %H:%M")
