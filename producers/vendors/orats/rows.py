"""Converts ORATS rows, from a file or from the API, to `Implied` events."""

import logging
import re
from os import PathLike

import numpy as np
import pandas as pd

from ....stream.calendar.calendars import Calendar, get_calendar
from ....stream.schema.event_batch import IMPLIED, EventBatch, EventRow
from ....stream.schema.events import MAX_PRICE, MAX_VOLATILITY
from ....stream.times import DAY, SECOND
from ...files.errors import TapeError, prefix_errors
from ...files.formats.table import TableSource, flatten_frame, get_source_name, open_table, parse_utc_times, read_frame

VOLATILITY_COLUMNS = {
    "iv10d": "iv_10d",
    "iv30d": "iv_30d",
    "iv60d": "iv_60d",
    "iv90d": "iv_90d",
    "orHv10d": "hv_10d",
    "orHv30d": "hv_30d",
    "orHv60d": "hv_60d",
    "orHv90d": "hv_90d",
    "orFcst20d": "forecast_20d",
}
EXPIRY_COLUMNS = ("expirDate", "atmiv", "expiryTod")
_MAX_SHORT_EXPIRY_SESSIONS = 2
_PRICE_COLUMNS = ("pxAtmIv", "stockPrice")
_CANONICAL_COLUMN_NAMES = {
    name.lower(): name
    for name in ("ticker", "tradeDate", "updatedAt", *_PRICE_COLUMNS, *VOLATILITY_COLUMNS, *EXPIRY_COLUMNS)
}
_PLAUSIBLE_MEDIAN_RANGE = (0.01, 5)
_DEFAULT_AS_OF_BEFORE_CLOSE = 14 * 60 * SECOND
_MAX_AS_OF_AFTER_CLOSE = 3600 * SECOND

log = logging.getLogger("volstream.orats")


def is_orats_table(source: TableSource) -> bool:
    with prefix_errors(get_source_name(source)):
        names = set(map(_normalize_column_name, open_table(source).column_names))
    return "tradeDate" in names and not names.isdisjoint([*VOLATILITY_COLUMNS, "atmiv"])


def read_orats_history(source: TableSource, date_order: str | None = None, decimal: str | None = None) -> pd.DataFrame:
    """Read ORATS history from `source`, with ORATS's column names and units, and with dates and numbers parsed."""
    source_name = get_source_name(source)
    table = read_frame(source, decimal) if isinstance(source, str | PathLike) else flatten_frame(source)
    with prefix_errors(source_name):
        frame = table.rename(columns=_normalize_column_name)
        _validate_columns(frame)
        dates = parse_utc_times(frame["tradeDate"], date_order=date_order).dt.tz_localize(None).dt.normalize()
        for name in {"updatedAt", "expirDate"} & set(frame.columns):
            frame[name] = parse_utc_times(frame[name], date_order=date_order)
        unreadable_rows = [*table.attrs.get("malformed_rows", ()), *map(str, frame["tradeDate"][dates.isna()])]
        if len(unreadable_rows) > dates.count():
            raise TapeError(f"most rows have no tradeDate that can be read, such as {unreadable_rows[0][:80]!r}")
        if unreadable_rows:
            log.warning(
                "%s: left out %d unreadable rows, such as %r",
                source_name,
                len(unreadable_rows),
                unreadable_rows[0][:80],
            )
        frame = frame.assign(tradeDate=dates).dropna(subset="tradeDate").reset_index(drop=True)
        _validate_volatilities(frame, source_name)
    return frame


def _normalize_column_name(column: object) -> str:
    """Return the ORATS name that matches `column`, ignoring case, spaces and punctuation, or else `column` itself."""
    return _CANONICAL_COLUMN_NAMES.get(re.sub(r"[\W_]", "", str(column)).lower(), str(column))


def _validate_columns(frame: pd.DataFrame) -> None:
    has_expiries = "expirDate" in frame and "atmiv" in frame
    if "tradeDate" not in frame or not (has_expiries or any(name in frame for name in VOLATILITY_COLUMNS)):
        column_list = ", ".join(map(repr, frame.columns[:12]))
        raise TapeError(f"ORATS history needs tradeDate and a volatility such as iv30d, not only {column_list}")
    if duplicate_columns := sorted(
        set(frame.columns[frame.columns.duplicated()]) & set(_CANONICAL_COLUMN_NAMES.values())
    ):
        raise TapeError(f"there is more than one column {duplicate_columns[0]}")


def _validate_volatilities(frame: pd.DataFrame, source_name: object) -> None:
    """Raise `TapeError` if the median volatility contradicts the units that the columns imply."""
    columns = [column for column in VOLATILITY_COLUMNS if column in frame]
    values = np.concatenate([_parse_numeric_column(frame, column) for column in columns or ["atmiv"]])
    if not (values > 0).any():
        raise TapeError("no row has a volatility")
    median, scale = np.median(values[values > 0]), 1 if _is_summaries_table(frame) or not columns else 100
    if not _PLAUSIBLE_MEDIAN_RANGE[0] <= median / scale <= _PLAUSIBLE_MEDIAN_RANGE[1]:
        raise TapeError(
            f"the median volatility is {median:.3g}, but ORATS gives decimals in summaries (which have "
            "stockPrice) and percent elsewhere; save the history with ORATS's own columns and units"
        )
    if missing_count := np.count_nonzero(~((values >= 0) & (values / scale <= MAX_VOLATILITY))):
        log.warning(
            "%s: %d of %d volatilities are empty or impossible, and count as missing",
            source_name,
            missing_count,
            len(values),
        )


def _is_summaries_table(frame: pd.DataFrame) -> bool:
    return "stockPrice" in frame and not any(str(name).startswith(("pxAtmIv", "orHv")) for name in frame.columns)


def _parse_numeric_column(frame: pd.DataFrame, name: str) -> pd.Series:
    return pd.Series(pd.to_numeric(frame.get(name, np.nan), errors="coerce"), frame.index, float)


def build_implied_events(
    frame: pd.DataFrame,
    symbol: str,
    calendar: Calendar | str,
    *,
    percent: bool | None = None,
    received_time: int | None = None,
) -> EventBatch:
    """Convert one ticker's rows to events in time order, one for each `tradeDate` that had a session.

    A historical row is known from the next open, and a polled row from `received_time`, in microseconds. `percent`
    gives the unit of the volatilities. If it is None, they are percent unless the columns are those of summaries.
    """
    calendar = get_calendar(calendar) if isinstance(calendar, str) else calendar
    if frame.empty:
        return EventBatch(symbol, np.zeros(0, EventRow.dtype))
    rows = np.zeros(len(frame), EventRow.dtype)
    rows["kind"] = IMPLIED
    scale = 100 if (not _is_summaries_table(frame) if percent is None else percent) else 1
    for name, field in VOLATILITY_COLUMNS.items():
        rows[field] = _zero_out_of_range(_parse_numeric_column(frame, name) / scale, MAX_VOLATILITY)
    for name in _PRICE_COLUMNS:
        rows["stock_price"] = np.maximum(
            rows["stock_price"], _zero_out_of_range(_parse_numeric_column(frame, name), MAX_PRICE)
        )
    days = _parse_time_column(frame, "tradeDate") // DAY
    dates = calendar.sessions["date"]
    # A historical row dated on a holiday duplicates the previous session's.
    has_valid_date = np.isin(days, dates[:-1]) if received_time is None else (days >= dates[0]) & (days < dates[-1])
    frame, rows, days = frame.loc[has_valid_date], rows[has_valid_date], days[has_valid_date]
    update_times = _parse_time_column(frame, "updatedAt")
    sessions = calendar.sessions[np.searchsorted(dates, days, side="right") - 1]
    # ORATS updates `updatedAt` when it recomputes a row, but the row's prices are still those of `tradeDate`.
    is_update_time_valid = (update_times >= sessions["open"]) & (
        update_times <= sessions["close"] + _MAX_AS_OF_AFTER_CLOSE
    )
    is_update_time_valid |= (update_times > 0) & (received_time is not None)
    rows["as_of"] = np.where(is_update_time_valid, update_times, sessions["close"] - _DEFAULT_AS_OF_BEFORE_CLOSE)
    rows["time"] = calendar.get_next_open(days) if received_time is None else received_time
    rows["as_of"] = np.minimum(rows["as_of"], rows["time"])
    rows["iv_1d"], expiry_days = _compute_one_day_volatility(frame, rows["as_of"], calendar)
    # Among rows for one day, keep the latest update, then the first expiry, then the highest values, regardless of
    # their order in the file.
    values = [rows[field] for field in ("iv_1d", "stock_price", *VOLATILITY_COLUMNS.values())]
    order = np.lexsort([*values, -expiry_days, update_times, days])
    order = order[sum(rows[field][order] for field in ("iv_1d", *VOLATILITY_COLUMNS.values())) > 0]
    return EventBatch(symbol, rows[order][np.diff(days[order], append=-1) != 0])


def _compute_one_day_volatility(
    frame: pd.DataFrame, as_of: np.ndarray, calendar: Calendar
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `atmiv` annualised by trading days, and its expiry in days since the Unix epoch.

    ORATS annualises by calendar days, so the same total variance gives

        iv_1d = atmiv * sqrt((calendar days to expiry / 365) / (sessions to expiry / sessions per year))

    The volatility is 0, and the expiry infinite, unless the option expires at the close of one of the next
    `_MAX_SHORT_EXPIRY_SESSIONS` sessions. Today's expiry covers too little of the coming day.
    """
    sessions, expiry_days = calendar.sessions, _parse_time_column(frame, "expirDate") // DAY
    current_indices = (sessions["open"].searchsorted(as_of, side="right") - 1).clip(0)
    expiry_indices = (sessions["date"].searchsorted(expiry_days, side="right") - 1).clip(0)
    current, session_counts = sessions[current_indices], expiry_indices - current_indices
    volatilities = _zero_out_of_range(_parse_numeric_column(frame, "atmiv"), MAX_VOLATILITY)
    is_short = (session_counts > 0) & (session_counts <= _MAX_SHORT_EXPIRY_SESSIONS) & (volatilities > 0)
    if "expiryTod" in frame:
        is_short &= (frame["expiryTod"].astype(str).str.lower() != "am").to_numpy(bool)
    remaining_fraction = ((current["close"] - as_of) / (current["close"] - current["open"])).clip(0)
    trading_years = (remaining_fraction + session_counts.clip(1)) / current["days_a_year"]
    calendar_years = is_short * (sessions["close"][expiry_indices] - as_of) / (365 * DAY)
    converted = np.minimum(volatilities * np.sqrt(calendar_years / trading_years), MAX_VOLATILITY)
    return converted, np.where(is_short, expiry_days, np.inf)


def _zero_out_of_range(values: pd.Series, limit: float) -> np.ndarray:
    return values.where(values.between(0, limit), 0).to_numpy()


def _parse_time_column(frame: pd.DataFrame, name: str) -> np.ndarray:
    if name not in frame:
        return np.zeros(len(frame), np.int64)
    return parse_utc_times(frame[name]).to_numpy("M8[us]").view(np.int64)
