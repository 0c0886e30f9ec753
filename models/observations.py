"""The records that the engine passes to the models: bar returns and as-of observations."""

from math import log

from ..stream.jit.record import Record
from ..stream.schema.implied_features import DailyFeatures

MIN_STALE_PRICE_BARS = 4
# The mean squared range of Brownian motion is 4 ln 2 times its variance.
PARKINSON_FACTOR = 4 * log(2)


class BarReturn(Record):
    """The log returns of the bar that ends at `time`.

    `log_return` covers `first_bar_index` to `bar_index`, and no bar if a session starts with a single price.
    `interbar_return` is the simple return to the open. The models learn from the filtered returns, which differ only
    if the price oscillates or its tick is coarse. `overnight_return` is NaN unless the bar `is_first_of_session` after
    a session with prices. `log_range` is NaN if unknown. The bar `is_contiguous` if `overnight_return` and `log_return`
    cover all trading since the last accepted price. With a coarse tick, `variance_adjustment` is added to the square
    of `filtered_return`.
    """

    time: int
    bar_index: int
    first_bar_index: int
    is_first_of_session: int
    is_contiguous: int
    missing_session_count: int
    log_return: float
    filtered_return: float
    variance_adjustment: float
    interbar_return: float
    overnight_return: float
    filtered_overnight_return: float
    log_range: float


class Observation(Record):
    """A scalar `value`, such as a volatility index, measured at `as_of` and available from `time`."""

    time: int
    as_of: int
    value: float


class ImpliedSnapshot(Record):
    """Annualised implied volatilities and vendor features, measured at `as_of`. A missing value is NaN."""

    time: int
    as_of: int
    iv_1d: float
    iv_10d: float
    iv_30d: float
    iv_60d: float
    iv_90d: float
    forecast_20d: float
    features: DailyFeatures
