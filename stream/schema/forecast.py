"""The forecast record: the same flat fields in Redis, in files and in Python."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

FORECAST_SCHEMA_VERSION = 1
# The ensemble's base models. Each is a module in models/forecasters, and adds three record fields.
MODELS = ("har", "garch", "rbf", "wavelet")
HORIZONS = ("5m", "1h", "1d", "5d", "22d", "63d")
EXCEPTION_DAYS = 250

Status = Literal["ok", "warming", "degraded"]
Reason = Literal[
    "short_history",
    "no_trades",
    "price_refused",
    "level_shift",
    "stuck_price",
    "missing_bars",
    "missing_days",
    "model_reset",
    "calendar_assumed",
]
STATUSES: tuple[Status, ...] = get_args(Status)
REASONS: tuple[Reason, ...] = get_args(Reason)
# Readers validate `reason` against a closed list, so a more specific cause is a `detail` of the nearest reason.
REASON_BY_DETAIL: dict[str, Reason] = {
    "move_in_doubt": "level_shift",
    "split_in_doubt": "level_shift",
    "unsteady_prices": "level_shift",
    "wrong_calendar": "calendar_assumed",
    "split_inferred": "level_shift",
    "split_denied": "level_shift",
    "split_corrected": "level_shift",
    "non_positive_price": "price_refused",
}
# The one record with such a detail has a `price_factor` that revises an inferred split.
SPLIT_REVISION_DETAILS = ("split_denied", "split_corrected")
# With these details, a later record may revert the price, the returns and today's sums.
# A revision is among them because its detail takes precedence over the other two.
PROVISIONAL_DETAILS = ("move_in_doubt", "split_in_doubt", *SPLIT_REVISION_DETAILS)

Variance = Annotated[
    float, Meta(description="Expected sum of squared log returns over the horizon; overnight too from 1d up")
]
Vol = Annotated[float, Meta(description="The horizon's variance as an annualised volatility, a decimal")]
Bound = Annotated[float, Meta(description="One bound of an 80% interval for the realized 1d variance")]
Loss = Annotated[float, Meta(description="Loss as a positive fraction of the position's value")]
Exceptions = Annotated[int, Meta(description="Close-to-close losses beyond the 99% VaR in `exception_days`")]
ModelVariance = Annotated[float | None, Meta(description="This model's own `variance_1d`")]
Weight = Annotated[float | None, Meta(description="This model's share of `variance_1d`; the shares sum to 1")]
Qlike = Annotated[float | None, Meta(description="Running QLIKE loss of the 1d forecast")]
ImpliedVol = Annotated[float | None, Meta(description="Implied volatility in use, an annualised decimal")]
Semivariance = Annotated[float, Meta(description="The part of `rv_today` from returns of this sign")]
IndexVol = Annotated[float | None, Meta(description="Volatility index in use, an annualised decimal")]
QuoteAge = Annotated[float | None, Meta(description="Seconds from the measurement of this volatility to `time`")]
CloseLoss = Annotated[
    float | None, Meta(description="Fractional loss up to today's close, or at a close up to the next")
]
Percentile = Annotated[float | None, Meta(description="Share of the last 250 closes at which this forecast was lower")]
EarningsShare = Annotated[float | None, Meta(description="The part of this variance from earnings")]
Change = Annotated[
    float | None, Meta(description="A component of the log change in `variance_1d` since the last close")
]


# Writable for the type checker only, because `ForecastRow` takes its static field names from this class.
class ForecastFields(msgspec.Struct, frozen=not TYPE_CHECKING, gc=False):
    """The realized measures, forecasts and risk of one symbol at the end of one bar. Unknown values are null."""

    symbol: Annotated[str, Meta(description="The symbol, exactly as the producer sent it")]
    time: Annotated[datetime, Meta(description="The bar's end, UTC")]
    valid_until: Annotated[datetime, Meta(description="When the next record is overdue")]
    status: Annotated[Status, Meta(description="The forecast's quality, regardless of its freshness")]
    reason: Annotated[Reason | None, Meta(description="Why `status` is not ok")]
    settings: Annotated[str, Meta(description="Fingerprint of the models, their settings and the calendar")]
    jump: Annotated[bool, Meta(description="This bar's return is a jump, allowing for the time of day")]
    schema: Annotated[int, Meta(description="Version of this format")]
    generation: Annotated[int, Meta(description="Number of times that the symbol has been reset")]
    delay: Annotated[float, Meta(description="The delay that the feed declares, in seconds")]
    price: Annotated[float, Meta(description="The last accepted price")]

    rv_today: Annotated[float, Meta(description="Sum of today's squared 5-minute log returns")]
    rv_today_total: Annotated[float, Meta(description="`rv_today` plus the squared overnight return")]
    bipower_today: Annotated[float, Meta(description="Today's bipower variation: variance without jumps")]
    semivariance_up_today: Semivariance
    semivariance_down_today: Semivariance
    quarticity_today: Annotated[float, Meta(description="n/3 times the sum of today's n returns to the 4th")]
    jumps_today: Annotated[int, Meta(description="Bars flagged as jumps today")]
    missing_bars_today: Annotated[int, Meta(description="Bars so far today with no accepted price")]

    variance_5m: Variance
    variance_1h: Variance
    variance_1d: Variance
    variance_5d: Variance
    variance_22d: Variance
    variance_1d_low: Bound
    variance_1d_high: Bound
    variance_to_close: Annotated[float, Meta(description="Expected variance of the rest of today")]
    vol_5m: Vol
    vol_1h: Vol
    vol_1d: Vol
    vol_5d: Vol
    vol_22d: Vol

    value_at_risk_99_1d: Loss
    value_at_risk_975_1d: Loss
    shortfall_975_1d: Loss
    value_at_risk_99_1d_short: Loss
    value_at_risk_975_1d_short: Loss
    shortfall_975_1d_short: Loss
    value_at_risk_99_10d: Loss
    value_at_risk_975_10d: Loss
    shortfall_975_10d: Loss
    value_at_risk_99_10d_short: Loss
    value_at_risk_975_10d_short: Loss
    shortfall_975_10d_short: Loss
    exceptions_99_1d: Exceptions
    exceptions_99_1d_short: Exceptions
    exception_days: Annotated[int, Meta(description="Days that the exception counts cover, at most 250")]

    # Fields added after the first format have defaults, so that older records still decode.
    MODEL_variance_1d: ModelVariance = None
    MODEL_weight_1d: Weight = None
    rbf_units: Annotated[int, Meta(description="Hidden units in the RBF network")] = 0
    model_resets: Annotated[int, Meta(description="Number of model resets after divergence")] = 0

    log_return: Annotated[float | None, Meta(description="This bar's log return, excluding overnight")] = None
    overnight_return: Annotated[float | None, Meta(description="Log of today's open over the last close")] = None
    rv_today_expected: Annotated[
        float | None, Meta(description="The pre-open forecast of `rv_today` up to this time")
    ] = None
    qlike_1d: Qlike = None
    MODEL_qlike_1d: Qlike = None
    iv_10d: ImpliedVol = None
    iv_30d: ImpliedVol = None
    iv_60d: ImpliedVol = None
    iv_90d: ImpliedVol = None
    iv_age: Annotated[float | None, Meta(description="Seconds from the options snapshot to `time`")] = None
    variance_risk_premium: Annotated[
        float | None, Meta(description="`iv_30d` squared, minus the forecast for its 30 days when it was measured")
    ] = None

    calendar: Annotated[str | None, Meta(description="The symbol's trading calendar")] = None
    at_close: Annotated[bool | None, Meta(description="This is the session's last bar")] = None
    last_trade: Annotated[datetime | None, Meta(description="The end of the bar that `price` is from")] = None
    detail: Annotated[str | None, Meta(description="More specific than `reason`; values may be added")] = None
    price_factor: Annotated[
        float | None, Meta(description="Cumulative adjustment factor: `price` divided by it is continuous")
    ] = None
    rv_today_total_expected: Annotated[
        float | None, Meta(description="`rv_today_expected` plus the expected squared overnight return")
    ] = None
    variance_overnight: Annotated[float | None, Meta(description="Expected square of the next overnight return")] = None
    variance_10d: Annotated[float | None, Meta(description="The variance used for the ten-day losses")] = None
    variance_63d: Annotated[float | None, Meta(description="As `variance_22d`, over 63 trading days")] = None
    vol_63d: Annotated[float | None, Meta(description="`variance_63d` as an annualised volatility")] = None
    value_at_risk_99_to_close: CloseLoss = None
    value_at_risk_99_to_close_short: CloseLoss = None
    vol_1d_percentile: Percentile = None
    vol_22d_percentile: Percentile = None
    outcome_ratio_1d: Annotated[
        float | None,
        Meta(description="Realized variance / `variance_1d` over about a month; above 1 is underprediction"),
    ] = None
    next_announcement: Annotated[str | None, Meta(description="The kind of the next announcement")] = None
    next_announcement_time: Annotated[datetime | None, Meta(description="The time of the next announcement")] = None
    announcement_share_1d: Annotated[
        float | None, Meta(description="The part of `variance_1d` from all announcements, earnings included")
    ] = None
    earnings_share_1d: EarningsShare = None
    earnings_share_10d: EarningsShare = None
    index_1d: IndexVol = None
    index_9d: IndexVol = None
    index_30d: IndexVol = None
    index_3m: IndexVol = None
    change_gap: Change = None
    change_trading: Change = None
    change_implied: Change = None
    change_announcements: Change = None
    change_calendar: Change = None
    outlook_revision: Annotated[int, Meta(description="Changes whenever the symbol's outlook does")] = 0
    iv_1d: ImpliedVol = None
    iv_1d_age: QuoteAge = None
    index_1d_age: QuoteAge = None
    index_9d_age: QuoteAge = None
    index_30d_age: QuoteAge = None
    index_3m_age: QuoteAge = None

    previous_close: Annotated[
        float | None, Meta(description="The last price before the session of `last_trade`, adjusted and as now known")
    ] = None
    confirmed_price: Annotated[float | None, Meta(description="The last price that cannot be revised")] = None
    price_revised: Annotated[bool | None, Meta(description="An earlier bar's price has just been corrected")] = None
    split_factor: Annotated[
        float | None, Meta(description="The part of `price_factor` that changed the number of shares")
    ] = None
    assumed_split_factor: Annotated[
        float | None, Meta(description="The part of `split_factor` that is inferred, or declared with no clear kind")
    ] = None
    split_time: Annotated[datetime | None, Meta(description="The end of the last bar before the latest split")] = None


def _build_forecast_struct() -> Any:
    """Build the `Forecast` struct from `ForecastFields`, repeating each `MODEL_` field for every model."""
    fields = [
        (field.name.replace("MODEL", model), field.type, field.default)
        for field in msgspec.structs.fields(ForecastFields)
        for model in (MODELS if field.name.startswith("MODEL") else ("",))
    ]
    namespace = {"__doc__": ForecastFields.__doc__}
    return msgspec.defstruct("Forecast", fields, module=__name__, namespace=namespace, frozen=True, gc=False)


if TYPE_CHECKING:

    class Forecast(ForecastFields, frozen=True):  # pyright: ignore[reportGeneralTypeIssues]
        def __getattr__(self, name: str) -> Any: ...

else:
    Forecast = _build_forecast_struct()

encode_forecast = msgspec.json.Encoder().encode
decode_forecast = msgspec.json.Decoder(Forecast).decode
