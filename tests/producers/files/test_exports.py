"""Real vendor exports, compared with an independent pandas parse of each file."""

from typing import NamedTuple

import pandas as pd
import pytest
from support.sample_tapes import NEW_YORK, PRICE_COLUMNS, read_bar_frame, read_tape_events

from volstream.producers.files.errors import TapeError


class ExportFormat(NamedTuple):
    """The layout of an export. `columns` indexes the time columns, then the open, high, low and close."""

    bar_count: int
    end_offset_minutes: int
    zone: str | None = None
    header_rows: int = 1
    columns: tuple = (0, 1, 2, 3, 4)
    time_format: str | None = None


EXPORTS = [
    ("yfinance_3row_header_SPY_1m.csv", {}, ExportFormat(182, 1, header_rows=3, columns=(0, 4, 2, 3, 1))),
    ("tradingview_NIFTY_5m.csv", {}, ExportFormat(1676, 5)),
    ("alphavantage_IBM_5m.csv", {}, ExportFormat(56, 5, NEW_YORK)),
    ("firstrate_SPX_5m.txt", {}, ExportFormat(12 * 78, 5, NEW_YORK, 0)),
    ("barchart_SPX_5m.csv", {"label": "start"}, ExportFormat(12, 5, NEW_YORK)),
    ("stooq_4IG_5m.txt", {"calendar": "XBUD"}, ExportFormat(12, 5, "CET", 1, range(2, 8), "%Y%m%d %H%M%S")),
    (
        "mt4_EURUSD_5m.csv",
        {"calendar": "24/5", "label": "start", "timezone": "EET"},
        ExportFormat(5, 5, "EET", 0, range(6)),
    ),
    (
        "histdata_SPXUSD_1m.csv",
        {"calendar": "CMES", "timezone": "EST"},
        ExportFormat(1502, 1, "EST", 0, time_format="%Y%m%d %H%M%S"),
    ),
    ("nse_vendor_NIFTY_1m.txt", {}, ExportFormat(1595, 0, "Asia/Kolkata", 0, range(1, 7), "%Y%m%d %H:%M")),
    (
        "aebroadcast_PETR4_5m.csv",
        {"calendar": "BVMF"},
        ExportFormat(2470, 5, "America/Sao_Paulo", 1, (0, 1, 5, 4, 3, 2), "%d/%m/%Y %H:%M"),
    ),
]


@pytest.mark.parametrize(("name", "flags", "export"), EXPORTS)
def test_vendor_bars_match_pandas_reference(data_directory, name, flags, export):
    path = data_directory / "exports" / name
    cells = pd.read_csv(path, sep="[,;]", engine="python", header=None, dtype=str, skiprows=export.header_rows)
    cells = cells[list(export.columns)].dropna()
    text = cells.iloc[:, :-4].agg(" ".join, axis=1).str.strip('"')
    times = pd.to_datetime(text, format=export.time_format, utc=not export.zone)
    times = times.dt.tz_localize(export.zone).dt.tz_convert("UTC") if export.zone else times
    bar_ends = (times + pd.Timedelta(minutes=export.end_offset_minutes)).rename("time")
    expected = cells.iloc[:, -4:].map(float).set_axis(PRICE_COLUMNS, axis=1).set_index(bar_ends)
    actual = read_bar_frame(path, **flags).set_index("time")[PRICE_COLUMNS]
    assert len(actual) == export.bar_count
    pd.testing.assert_frame_equal(actual, expected.loc[actual.index], check_exact=True)


def test_mixed_expiries_are_rejected_and_sparse_trades_are_accepted(data_directory):
    with pytest.raises(TapeError, match="oscillates between two levels"):
        read_tape_events(data_directory / "exports" / "yfinance_single_header_MES_1m.csv", calendar="CMES")
    assert len(read_bar_frame(data_directory / "exports" / "bitstampUSD.csv", calendar="24/7")) > 2000


def test_quotes_are_read_as_mid_prices(data_directory):
    path = data_directory / "exports" / "dukascopy_USA500_ticks.csv"
    quotes = pd.read_csv(path)
    times = pd.to_datetime(quotes["Local time"], format="%d.%m.%Y %H:%M:%S.%f GMT%z", utc=True)
    actual = read_bar_frame(path, calendar="24/7")
    assert list(actual["time"]) == list(times)
    assert list(actual["close"]) == pytest.approx(list((quotes["Ask"] + quotes["Bid"]) / 2), rel=1e-14)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("finam_SBER_30m.csv", "30-minute bars are too coarse"),
        ("barchart_SPX_5m.csv", "--label"),
        ("mt4_EURUSD_5m.csv", "--label"),
        ("stooq_4IG_5m.txt", "--calendar"),
        ("600519_5min.csv", "--calendar .*fit XSHG"),
        ("aebroadcast_PETR4_5m.csv", "not aligned.*--calendar"),
        ("histdata_SPXUSD_1m.csv", "outside trading hours.*--timezone"),
        ("yfinance_single_header_MES_1m.csv", "outside trading hours.*--calendar"),
        ("dukascopy_USA500_ticks.csv", "outside trading hours.*--calendar"),
    ],
)
def test_export_without_required_flags_reports_cause(data_directory, name, message):
    with pytest.raises(TapeError, match=message):
        read_tape_events(data_directory / "exports" / name)
