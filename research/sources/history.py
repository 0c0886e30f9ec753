"""The daily table that backtest models read, and the as-of join of options snapshots to it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...stream.calendar.calendars import Calendar
from ...stream.schema.implied_features import compute_daily_features
from ..errors import ResearchError

TRADING_DAYS_PER_YEAR = 252
ENGINE_HORIZON_DAYS = (1, 5, 10, 22, 63)
ORATS_COLUMN_PREFIX = "orats_"

_VOLATILITY_FIELDS = ("iv_10d", "iv_30d", "forecast_20d")
_MAX_SNAPSHOT_AGE = pd.Timedelta(days=10)
_MAX_FORWARD_FILL_ROWS = 5


@dataclass(frozen=True)
class DailyHistory:
    """One symbol's daily data. Each row contains only what was known at that day's close.

    Attributes
    ----------
    days
        Indexed by date, in decimals. It always has `variance`; `realized`, which is false if `variance` is only the
        squared return; and `after_missing_days`, which is true if days are missing before the row. If the source
        provides them, it also has `return`, `close`, the realized measures, the options snapshot with its features,
        and the engine's forecasts under their record field names.
    notes
        Messages that describe how the source was read.
    intraday_seasonality
        Each 5-minute bar's share of a day's variance, as estimated by the engine.
    engine_seconds
        The engine's run time on the tape.
    """

    symbol: str
    days: pd.DataFrame
    notes: tuple[str, ...] = ()
    intraday_seasonality: pd.Series | None = None
    engine_seconds: float = 0.0


def has_realized_variance(days: pd.DataFrame) -> bool:
    """Return whether `variance` is an intraday realized measure, rather than the squared daily return."""
    return bool(days["realized"].iloc[0])


def drop_incomplete_days(days: pd.DataFrame) -> pd.DataFrame:
    """Drop the days whose variance or return is unknown, and set `after_missing_days` on the rows after them."""
    is_complete = np.isfinite(days.filter(["variance", "return"]).to_numpy(float).sum(axis=1))
    return days.assign(after_missing_days=days["after_missing_days"] | np.append(False, ~is_complete)[:-1]).loc[
        is_complete
    ]


def get_session_dates(calendar: Calendar, times: np.ndarray, use_last_opened: bool = False) -> pd.DatetimeIndex:
    """Return the date of the first session that closes at or after each of `times` (microseconds).

    With `use_last_opened`, return the date of the last session that opened before each time instead.
    """
    sessions = calendar.sessions
    session_indices = (
        np.searchsorted(sessions["open"], times) - 1 if use_last_opened else np.searchsorted(sessions["close"], times)
    )
    return pd.DatetimeIndex(sessions["date"][session_indices].astype("M8[D]"), name="date").as_unit("us")


def join_snapshots(days: pd.DataFrame, snapshots: np.ndarray, available_dates: pd.DatetimeIndex) -> pd.DataFrame:
    """Join each day to the newest snapshot available by then. A field that ORATS never sent gets no column."""
    volatilities = {name: np.where(snapshots[name] > 0, snapshots[name], np.nan) for name in _VOLATILITY_FIELDS}
    features = {ORATS_COLUMN_PREFIX + name: values for name, values in compute_daily_features(snapshots).items()}
    table = pd.DataFrame(volatilities | features, available_dates).ffill(limit=_MAX_FORWARD_FILL_ROWS)
    table = table.loc[~available_dates.duplicated(keep="last")]
    aligned = table.reindex(days.index, method="ffill", tolerance=_MAX_SNAPSHOT_AGE).dropna(axis=1, how="all")
    if aligned.empty:
        raise ResearchError("the ORATS history has no row within the dates of the prices")
    return days.join(aligned)


def join_lagged_snapshots(days: pd.DataFrame, snapshots: np.ndarray, calendar: Calendar) -> pd.DataFrame:
    """Join each snapshot to the next session's close, since ORATS publishes a day's row overnight."""
    return join_snapshots(days, snapshots, get_session_dates(calendar, snapshots["time"] + 1))
