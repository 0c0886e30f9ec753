"""Exports ORATS history and its eight daily features to a file."""

from contextlib import closing
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from ....stream.calendar.calendars import get_calendar
from ....stream.errors import SettingsError
from ....stream.runtime.files import write_atomically
from ....stream.runtime.progress import ProgressBarFactory
from ....stream.schema.implied_features import compute_daily_features
from ....stream.times import DAY
from ...files.formats.table import parse_utc_times
from ...symbols import parse_symbols
from ..http import require_token
from .client import TOKEN_VARIABLE, OratsClient, require_orats_ticker
from .feed import ORATS_CALENDAR
from .rows import build_implied_events


def add_daily_features(history: pd.DataFrame) -> pd.DataFrame:
    """Add the daily features, as decimals, to one ticker's `history` (oldest first, in ORATS's units)."""
    days = pd.Series(parse_utc_times(history["tradeDate"]).to_numpy("M8[us]").view(np.int64) // DAY, history.index)
    is_trading_day = days.isin(get_calendar(ORATS_CALENDAR).sessions["date"])
    rows = build_implied_events(history.loc[is_trading_day], "", ORATS_CALENDAR, percent=True).rows
    features = pd.DataFrame(compute_daily_features(rows), rows["as_of"] // DAY)
    return history.join(features.reindex(days).set_axis(history.index))


def validate_output_path(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise SettingsError(f"--out takes a file that ends in .csv or .parquet, not {path}")


def write_history(history: pd.DataFrame, path: Path) -> None:
    """Write `history` atomically to `path`, as CSV or Parquet according to its suffix."""
    try:
        with write_atomically(path) as temporary_path:
            (history.to_csv if path.suffix.lower() == ".csv" else history.to_parquet)(temporary_path, index=False)
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}") from None


def download_history(
    symbols: list[str], path: Path, day: date | None, url: str | None, show_progress: ProgressBarFactory
) -> pd.DataFrame | None:
    """Write the history of `symbols`, or one `day` of it, to `path`. Return the table, or None if empty."""
    validate_output_path(path)
    tickers = [require_orats_ticker(symbol) for symbol in parse_symbols(symbols)]
    with closing(OratsClient(require_token(TOKEN_VARIABLE), url)) as client:
        if day:
            histories = [rows for _, rows in client.fetch_day(tickers, day).groupby("ticker")]
        else:
            histories = []
            with show_progress("Downloading") as progress:
                for ticker in tickers:
                    histories.append(client.fetch_history(ticker))
                    progress(len(histories), len(tickers))
    if not histories:
        return None
    table = pd.concat(map(add_daily_features, histories), ignore_index=True)
    write_history(table, path)
    return table
