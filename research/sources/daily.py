"""Loads daily files of closes, returns, realized measures or ORATS history as a `DailyHistory`."""

from collections.abc import Sequence
from datetime import datetime

import numpy as np
import pandas as pd

from ...producers.files.aliases import ALIASES
from ...producers.files.formats.table import TableSource
from ...producers.files.inference.headers import find_symbol_in_path
from ...producers.files.options import TapeOptions
from ...producers.files.side_files.daily_bars import read_daily_bars
from ...producers.files.side_files.inputs import read_orats_events
from ...producers.files.sources import get_file_stem
from ...producers.vendors.orats.rows import build_implied_events, is_orats_table, read_orats_history
from ...stream.calendar.calendars import Calendar
from ...stream.schema.events import validate_symbol
from ...stream.settings import EngineSettings
from ...stream.symbols import canonicalize_symbol
from ..errors import ResearchError, build_multiple_symbols_error
from .history import DailyHistory, drop_incomplete_days, get_session_dates, join_lagged_snapshots, join_snapshots

_MAX_GAP_DAYS = 10
_MAX_MEDIAN_STEP_DAYS = 3
_MAX_GAP_FRACTION = 0.1
_SPLIT_FACTOR = 1.8
_PERCENT = 100
_VARIANCE_COLUMNS = ("variance", "bipower", "semivariance_down", "semivariance_up")
# A median daily move is 0.001 to 0.05 in decimals, and from 0.1 in percent. Between these bounds it is ambiguous.
_MAX_DECIMAL_MOVE, _MIN_PERCENT_MOVE = 0.06, 0.12
_MAX_VARIANCE_RATIO = 8


def load_daily_history(
    sources: Sequence[TableSource],
    options: TapeOptions,
    settings: EngineSettings,
    orats: TableSource | None,
    units: str | None,
) -> DailyHistory:
    """Load one symbol from the daily `sources`, and join any `orats` history with a lag of one day."""
    if all(map(is_orats_table, sources)):
        if orats is not None:
            raise ResearchError("the data is already ORATS history; omit --orats")
        return _load_orats_history(sources, options, settings)

    symbol, rows, notes = _read_rows(sources, options)
    calendar = settings.get_symbol_calendar(symbol)
    if "close" in rows:
        rows = rows.drop(columns="return", errors="ignore")
    rows, unit_notes = _convert_to_decimals(rows, units)
    days, day_notes = _build_daily_table(
        _truncate_at_end_date(rows, options), calendar if settings.find_calendar_name(symbol) else None
    )
    if orats is not None:
        days = join_lagged_snapshots(days, read_orats_events(orats, {symbol: calendar}, options)[symbol], calendar)
    return DailyHistory(symbol, days, (*notes, *unit_notes, *day_notes))


def _load_orats_history(sources: Sequence[TableSource], options: TapeOptions, settings: EngineSettings) -> DailyHistory:
    """Load ORATS history alone. A row's price and volatilities are one snapshot, so they are joined with no lag."""
    frame = pd.concat(
        [read_orats_history(source, options.date_order, options.decimal) for source in sources], ignore_index=True
    )
    symbol, frame = _select_symbol(frame.rename(columns={"ticker": "symbol"}), sources, options)
    calendar = settings.get_symbol_calendar(symbol)
    snapshots = build_implied_events(frame, symbol, calendar).rows
    dates = get_session_dates(calendar, snapshots["as_of"], use_last_opened=True)
    closes = pd.DataFrame({"close": snapshots["stock_price"]}, dates).query("close > 0")
    if closes.empty:
        raise ResearchError("ORATS history alone needs its price column, pxAtmIv or stockPrice")
    days, notes = _build_daily_table(_truncate_at_end_date(closes.loc[~closes.index.duplicated()], options), calendar)
    return DailyHistory(symbol, join_snapshots(days, snapshots, dates), ("Prices are ORATS's snapshots.", *notes))


def _read_rows(sources: Sequence[TableSource], options: TapeOptions) -> tuple[str, pd.DataFrame, list[str]]:
    """Return the symbol, its rows indexed by ascending date, and notes on how they were read."""
    tables = []
    for source in sources:
        table = read_daily_bars(source, options, ALIASES["measures"]).drop(columns="timestamp")
        path_symbol = find_symbol_in_path(source) if len(sources) > 1 else None
        tables.append(table.assign(symbol=path_symbol) if path_symbol and "symbol" not in table else table)
    column_text = ", ".join(f"{measure} from {name!r}" for measure, name in tables[0].attrs["columns"].items())
    symbol, rows = _select_symbol(pd.concat(tables, ignore_index=True), sources, options)

    values = rows.set_index("date").replace([np.inf, -np.inf], np.nan)
    values = values.where((values >= 0) | (values.columns == "return"))
    if "close" in values:
        values["close"] = values["close"].replace(0, np.nan)
    valid_rows = values.loc[values.index.notna()].dropna(how="all").reset_index().drop_duplicates().set_index("date")
    if valid_rows.index.has_duplicates:
        duplicate_date = valid_rows.index[valid_rows.index.duplicated()].min()
        raise ResearchError(
            f"there are different rows for {duplicate_date:%Y-%m-%d}; a daily file must have one row per day"
        )
    notes = [f"Read as daily rows: {column_text}."]
    if skipped_count := len(values) - len(valid_rows) + sum(table.attrs["malformed_rows"] for table in tables):
        notes.append(f"{skipped_count} rows were skipped: duplicated, or with no date or value.")
    return symbol, valid_rows.sort_index(), notes


def _select_symbol(
    rows: pd.DataFrame, sources: Sequence[TableSource], options: TapeOptions
) -> tuple[str, pd.DataFrame]:
    """Return one symbol and its rows. `options.symbol` selects one of several symbols, or names the only one."""
    row_symbols = rows.pop("symbol").map(canonicalize_symbol, na_action="ignore") if "symbol" in rows else pd.Series()
    symbols = set(row_symbols.dropna())
    requested_symbol = options.symbol and canonicalize_symbol(options.symbol)
    if len(symbols) > 1:
        if requested_symbol not in symbols:
            raise build_multiple_symbols_error(symbols)
        return str(requested_symbol), rows.loc[row_symbols == requested_symbol]
    path_symbol = find_symbol_in_path(sources[0]) or get_file_stem(sources[0]) or "data"
    return requested_symbol or next(map(validate_symbol, symbols), canonicalize_symbol(path_symbol)), rows


def _truncate_at_end_date(rows: pd.DataFrame, options: TapeOptions) -> pd.DataFrame:
    return rows.loc[rows.index <= parse_date(options.end)] if options.end else rows


def parse_date(timestamp: object) -> np.datetime64:
    return np.datetime64(datetime.fromisoformat(str(timestamp)).date())


def _build_daily_table(rows: pd.DataFrame, calendar: Calendar | None) -> tuple[pd.DataFrame, list[str]]:
    """Return the table for `DailyHistory.days`, and notes on the rows that were excluded or rescaled."""
    if len(rows) < 2:
        raise ResearchError(f"the data has {len(rows)} usable days")
    rows, notes = _drop_filler_rows(rows, calendar)
    days = rows.assign(after_missing_days=_flag_rows_after_gaps(rows.index.to_numpy("M8[D]").astype(int), calendar))
    if "close" in days:
        days["return"], split_notes = _compute_log_returns(days)
        notes += split_notes
    days["realized"] = is_realized = "variance" in days
    if not is_realized:
        days["variance"] = days["return"] ** 2
    days = drop_incomplete_days(days)
    if not days["variance"].to_numpy().any():
        raise ResearchError("the data has zero variance on every day")

    if is_realized and "return" in days:
        days["realized_variance_ratio"] = ratios = _compute_realized_variance_ratio(days)
        notes.append(
            f"Realized variance is {ratios[-1]:.0%} of the squared returns. Forecasts from returns "
            "and options are scaled by that ratio, as known on each day."
        )
    if gap_count := int(days["after_missing_days"].to_numpy()[1:].sum()):
        notes.append(f"Gaps of missing days: {gap_count}. No target spans one.")
    return days, notes


def _drop_filler_rows(rows: pd.DataFrame, calendar: Calendar | None) -> tuple[pd.DataFrame, list[str]]:
    """Drop rows forward-filled over weekends or holidays, which would otherwise count as zero returns.

    They are dropped only if they are more than half of the rows dated on non-trading days.
    """
    dates = rows.index.to_numpy("M8[D]")
    is_closed = ~(np.isin(dates.astype(int), calendar.sessions["date"]) if calendar else np.is_busday(dates))
    is_unchanged = np.asarray(rows.eq(rows.shift()) | rows.fillna(0).eq(0)).all(axis=1)
    is_filler = is_closed & is_unchanged
    if 2 * is_filler.sum() <= is_closed.sum():
        return rows, []
    return rows.loc[~is_filler], [f"Rows skipped because they only fill weekends or holidays: {is_filler.sum()}."]


def _compute_log_returns(days: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Compute close-to-close log returns, with NaN after missing days and for moves beyond `_SPLIT_FACTOR`."""
    returns = np.where(days["after_missing_days"], np.nan, np.diff(np.log(days["close"]), prepend=np.nan))
    is_split = np.abs(returns) > np.log(_SPLIT_FACTOR)
    if not is_split.any():
        return returns, []
    note = (
        f"Moves excluded as splits or bad prices for exceeding a factor of {_SPLIT_FACTOR}: {is_split.sum()}, "
        f"the first on {days.index[is_split.argmax()]:%Y-%m-%d}."
    )
    return np.where(is_split, np.nan, returns), [note]


def _flag_rows_after_gaps(dates: np.ndarray, calendar: Calendar | None) -> np.ndarray:
    """Flag each row that follows missing days.

    Without a `calendar`, short gaps cannot be distinguished from holidays, so only gaps over `_MAX_GAP_DAYS` count.
    """
    step_days = np.diff(dates)
    if np.median(step_days) > _MAX_MEDIAN_STEP_DAYS:
        raise ResearchError(
            f"the rows are a median of {np.median(step_days):.0f} days apart; a backtest needs daily data"
        )
    is_gap = step_days > _MAX_GAP_DAYS
    if calendar:
        session_dates = calendar.sessions["date"]
        is_gap |= np.searchsorted(session_dates, dates[1:]) > np.searchsorted(session_dates, dates[:-1], side="right")
        if is_gap.mean() > _MAX_GAP_FRACTION:
            raise ResearchError(
                f"{is_gap.mean():.0%} of the rows follow a missing day of the {calendar.name} calendar; "
                "check the dates, or pass the right --calendar"
            )
    return np.append(False, is_gap)


def _convert_to_decimals(days: pd.DataFrame, units: str | None) -> tuple[pd.DataFrame, list[str]]:
    """Convert returns and realized measures to decimals, and return a note for each that was in percent."""
    if units not in (None, "percent", "decimal"):
        raise ResearchError(f"units must be percent or decimal, not {units!r}")
    days, notes = days.copy(), []
    if "return" in days and _is_percent("return", np.abs(days["return"].to_numpy()), units):
        days["return"] /= _PERCENT
        notes.append("Returns are read as percent.")
    if "variance" in days and _is_percent("realized volatility", np.sqrt(days["variance"].to_numpy()), units):
        days[days.columns.intersection(list(_VARIANCE_COLUMNS))] /= _PERCENT**2
        days[days.columns.intersection(["quarticity"])] /= _PERCENT**4
        notes.append("Realized variance is read as squared percent.")
    return days, notes


def _is_percent(quantity_name: str, moves: np.ndarray, units: str | None) -> bool:
    """Return whether `moves` are in percent, from `units` or else their median. Raise if that is ambiguous."""
    median_move = np.median(moves[moves > 0]) if (moves > 0).any() else 0
    if not units and _MAX_DECIMAL_MOVE < median_move < _MIN_PERCENT_MOVE:
        raise ResearchError(
            f"the median daily {quantity_name} is {median_move:.3g}; pass --units percent or --units decimal"
        )
    return units == "percent" if units else bool(median_move >= _MIN_PERCENT_MOVE)


def _compute_realized_variance_ratio(days: pd.DataFrame) -> np.ndarray:
    """Divide cumulative realized variance by cumulative squared returns. It is below 1 without overnight returns."""
    ratios = np.asarray(days["variance"].cumsum() / (days["return"] ** 2).cumsum())
    overall_ratio = ratios[-1]
    if not 1 / _MAX_VARIANCE_RATIO < overall_ratio < _MAX_VARIANCE_RATIO:
        raise ResearchError(
            f"realized variance is {overall_ratio:.3g} times the squared returns; it must be one day's variance, "
            "neither annualised nor a volatility"
        )
    return ratios
