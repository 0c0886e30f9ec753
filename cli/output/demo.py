"""Formats the report of `volstream demo`."""

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from ...pipelines.demo.accuracy import TRAILING_DAYS, ForecastDemo, HorizonVolatilities, PortfolioDemo

_HORIZON_NAMES = {"5m": "5 minutes", "1h": "1 hour", "1d": "1 day", "5d": "5 days", "22d": "22 days", "63d": "63 days"}
_CHART_DAYS = 66
_BLOCKS = np.array(list("▁▂▃▄▅▆▇█"))
_NEXT_STEPS = {
    "volstream demo --watch": "watch simulated symbols and books in your browser",
    "volstream live SPX": "follow the real market",
    "volstream replay FILE": "run your own 5-minute bars or ticks",
}


def format_forecast_demo(demo: ForecastDemo, include_chart: bool) -> Group:
    latest, scored_days = demo.latest_forecast, demo.is_close.sum()
    return Group(
        Text.assemble(("SIMULATED MARKET", "bold reverse"), " These are not real prices."),
        f"The engine started cold and learned from {demo.bar_count:,} five-minute bars, one at a time.",
        "A simulation knows its true volatility, so the forecasts can be checked.\n",
        Text("Annualised volatility", "bold"),
        _build_horizon_table(demo),
        Text(
            f"Typical miss: the median distance from the truth over the last {scored_days} days.\n"
            f"Trailing: the usual simple estimate, the realized volatility of {TRAILING_DAYS} days.\n",
            "dim",
        ),
        *(_format_chart(demo.by_horizon["1d"], demo.is_close) if include_chart else []),
        Text.assemble(
            ("Risk for the next day", "bold"),
            f"  99% VaR {latest.value_at_risk_99_1d:.2%}, 97.5% shortfall {latest.shortfall_975_1d:.2%}\n",
            f"Losses exceeded the VaR on {latest.exceptions_99_1d} of {latest.exception_days} days.\n",
        ),
        _format_announcements(demo),
    )


def format_portfolio_demo(demo: PortfolioDemo) -> Group:
    book = demo.record
    table = Table("Position", box=box.SIMPLE_HEAD, show_edge=False, header_style="")
    table.add_column("Value", justify="right")
    table.add_column("Part of the VaR", justify="right", style="cyan")
    for symbol, value in book.values.items():
        table.add_row(symbol, f"{value:,.0f}", f"{book.contributions[symbol]:,.0f}")
    return Group(
        Text.assemble(("A book of three correlated indexes", "bold"), f"  99% VaR {book.value_at_risk_99_1d:,.0f}"),
        table,
        f"Adding up each position's own VaR would give {demo.undiversified_value_at_risk:,.0f}.",
        f"Losses exceeded the book's VaR on {book.exceptions_99_1d} of {book.exception_days} days.\n",
        Text("Next", "bold"),
        *(Text.assemble((f"  {command:25}", "cyan"), description) for command, description in _NEXT_STEPS.items()),
    )


def _build_horizon_table(demo: ForecastDemo) -> Table:
    table = Table("\nOver the next", box=box.SIMPLE_HEAD, show_edge=False, header_style="")
    table.add_column("Last\nforecast", justify="right", style="bold cyan")
    table.add_column("True\nvolatility", justify="right", style="bold")
    table.add_column("Typical miss,\nforecast", justify="right", style="cyan")
    table.add_column("Typical miss,\ntrailing", justify="right")
    for horizon, volatilities in demo.by_horizon.items():
        values = (
            volatilities.forecast[-1],
            volatilities.truth[-1],
            *map(volatilities.compute_median_relative_error, (volatilities.forecast, volatilities.trailing)),
        )
        table.add_row(_HORIZON_NAMES[horizon], *(f"{value:.1%}" for value in values))
    return table


def _format_announcements(demo: ForecastDemo) -> Text:
    hour = demo.by_horizon["1h"]
    forecast, truth, trailing = (
        series[demo.is_before_fomc].mean() for series in (hour.forecast, hour.truth, hour.trailing)
    )
    return Text.assemble(
        ("Announcements ahead", "bold"),
        ", and the typical move from each\n",
        *(
            f"  {event.time:%Y-%m-%d %H:%M} UTC  {event.kind:13}{event.variance**0.5:.2%}\n"
            for event in demo.announcements[:3]
        ),
        f"In FOMC hours: forecast {forecast:.0%}, true {truth:.0%}, trailing {trailing:.0%}.\n",
    )


def _format_chart(comparison: HorizonVolatilities, is_close: np.ndarray) -> list[Text]:
    """Draw sparklines of the forecast and true volatility at the last `_CHART_DAYS` closes."""
    series = np.stack([comparison.forecast, comparison.truth])[:, is_close][:, -_CHART_DAYS:]
    low, high = series.min(), series.max()
    heights = np.rint((series - low) / (high - low) * (len(_BLOCKS) - 1)).astype(int)
    forecast, truth = ("".join(line) for line in _BLOCKS[heights])
    return [
        Text.assemble(("Next-day volatility", "bold"), f" at the last {_CHART_DAYS} closes, {low:.0%} to {high:.0%}"),
        Text.assemble("  forecast  ", (forecast, "cyan")),
        Text(f"  true      {truth}\n"),
    ]
