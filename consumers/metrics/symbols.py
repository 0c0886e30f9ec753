"""Prometheus metrics of each symbol's latest record, computed at scrape time to stay off the hot path."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...stream.errors import SettingsError
from ...stream.schema.forecast import HORIZONS, MODELS, STATUSES, Forecast
from ...stream.schema.forecast_batch import DETAIL_CODES, ForecastBatch
from ...stream.settings import EngineSettings
from ...stream.symbols import canonicalize_symbol
from ...stream.times import BAR, DAY, SECOND, to_micros

DEFAULT_GAUGE_SYMBOLS = 20
MAX_GAUGE_SYMBOLS = 100

# A delisted symbol or replayed history must not keep an alert firing indefinitely.
DORMANT_AFTER_MICROS = 14 * DAY
FRESHNESS_LABELS = ("fresh", "stale", "stale_market_closed", "dormant")

# By gauge name: the help text, the label besides `symbol`, and the forecast field for each value of that label.
_GAUGES = {
    "volatility": ("Annualised forecast", "horizon", {name: f"vol_{name}" for name in HORIZONS}),
    "implied_volatility": ("Annualised implied volatility", "horizon", {"10d": "iv_10d", "30d": "iv_30d"}),
    "variance_today": (
        "Today's variance so far",
        "kind",
        {
            "realized": "rv_today",
            "expected": "rv_today_expected",
            "realized_total": "rv_today_total",
            "expected_total": "rv_today_total_expected",
        },
    ),
    "volatility_percentile": (
        "Share of the last 250 closes at which the forecast was lower",
        "horizon",
        {"1d": "vol_1d_percentile", "22d": "vol_22d_percentile"},
    ),
    "value_at_risk_ratio": (
        "99% one-day value at risk",
        "side",
        {"long": "value_at_risk_99_1d", "short": "value_at_risk_99_1d_short"},
    ),
    "model_weight": ("Share of the 1d forecast", "model", {name: f"{name}_weight_1d" for name in MODELS}),
    "model_loss": (
        "Running QLIKE of the 1d forecast",
        "model",
        {"combined": "qlike_1d"} | {name: f"{name}_qlike_1d" for name in MODELS},
    ),
}


class SymbolMetrics(Collector):
    """Symbol counts by status and freshness, and per-symbol gauges.

    Gauges cover the comma-separated `gauge_symbols` or, if it is None, the first `DEFAULT_GAUGE_SYMBOLS` symbols seen.
    """

    def __init__(
        self, settings: EngineSettings, gauge_symbols: str | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._selected_symbols = None if gauge_symbols is None else _parse_symbols(gauge_symbols)
        self._latest: dict[str, tuple[int, int, int]] = {}  # the row's `valid_until`, `status` and `detail`
        self._gauge_records: dict[str, Forecast | ForecastBatch] = {}

    def record_published(self, batch: ForecastBatch, valid_until: int, status: int, detail: int) -> None:
        if self._has_gauges(batch.symbol):
            self._gauge_records[batch.symbol] = ForecastBatch(
                batch.symbol, batch.settings, batch.rows[-1:].copy(), batch.calendar
            )
        self._latest[batch.symbol] = valid_until, status, detail

    def record_restored(self, forecast: Forecast) -> None:
        if self._has_gauges(forecast.symbol):
            self._gauge_records[forecast.symbol] = forecast
        self._latest[forecast.symbol] = (
            to_micros(forecast.valid_until),
            STATUSES.index(forecast.status),
            DETAIL_CODES.index(forecast.detail),
        )

    def remove_symbol(self, symbol: str) -> None:
        self._latest.pop(symbol, None)
        self._gauge_records.pop(symbol, None)

    def _has_gauges(self, symbol: str) -> bool:
        if symbol in self._latest:
            return symbol in self._gauge_records
        if self._selected_symbols is None:
            return len(self._gauge_records) < DEFAULT_GAUGE_SYMBOLS
        return canonicalize_symbol(symbol) in self._selected_symbols and len(self._gauge_records) < MAX_GAUGE_SYMBOLS

    def collect(self) -> Iterator[Metric]:
        yield self._build_symbol_count_gauge()
        yield GaugeMetricFamily(
            "volstream_symbols_wrong_calendar",
            "Symbols whose ticks do not fit their calendar",
            sum(DETAIL_CODES[detail] == "wrong_calendar" for *_, detail in self._latest.copy().values()),
        )
        forecasts = [
            latest if isinstance(latest, Forecast) else latest.to_forecasts()[0]
            for latest in self._gauge_records.copy().values()
        ]
        for name, (help_text, label, fields) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"volstream_{name}", help_text, labels=["symbol", label])
            for forecast in forecasts:
                for label_value, field in fields.items():
                    if (value := getattr(forecast, field)) is not None:
                        gauge.add_metric([forecast.symbol, label_value], value)
            yield gauge
        yield _build_valid_until_gauge(forecasts)

    def _build_symbol_count_gauge(self) -> Metric:
        now = int(self._clock() * SECOND)
        is_open = cache(
            lambda calendar: self._settings.get_calendar_by_name(calendar).get_next_bar_end(now) - now <= BAR
        )

        def classify_freshness(symbol: str, valid_until: int) -> str:
            if now <= valid_until:
                return "fresh"
            if now - valid_until > DORMANT_AFTER_MICROS:
                return "dormant"
            return "stale" if is_open(self._settings.get_calendar_name(symbol)) else "stale_market_closed"

        counts = Counter(
            (STATUSES[status], classify_freshness(symbol, valid_until))
            for symbol, (valid_until, status, _) in self._latest.copy().items()
        )
        gauge = GaugeMetricFamily("volstream_symbols", "Symbols by their latest record", labels=["status", "freshness"])
        for status in STATUSES:
            for freshness in FRESHNESS_LABELS:
                gauge.add_metric([status, freshness], counts[status, freshness])
        return gauge


def _build_valid_until_gauge(forecasts: list[Forecast]) -> Metric:
    gauge = GaugeMetricFamily(
        "volstream_valid_until_timestamp_seconds", "When the next record is overdue", labels=["symbol"]
    )
    for forecast in forecasts:
        gauge.add_metric([forecast.symbol], forecast.valid_until.timestamp())
    return gauge


def _parse_symbols(text: str) -> set[str]:
    symbols = {canonicalize_symbol(symbol.strip()) for symbol in text.split(",")} - {""}
    if len(symbols) > MAX_GAUGE_SYMBOLS:
        raise SettingsError(f"--gauge-symbols takes at most {MAX_GAUGE_SYMBOLS} symbols, not {len(symbols)}")
    return symbols
