"""Every supported format gives the same bars, and an invalid file gives an error that names the cause."""

import gzip
import zipfile

import pandas as pd
import pytest
from support.sample_tapes import (
    NEW_YORK,
    PRICE_COLUMNS,
    assert_parsed_bars_equal,
    label_by_start,
    make_bar_frame,
    read_bar_frame,
    read_tape_events,
    to_local_times,
    write_csv,
)

from volstream.producers.files.errors import TapeError
from volstream.producers.files.formats import text
from volstream.producers.files.formats.table import parse_utc_times, read_frame

BARS = make_bar_frame()
CSV_TEXT = BARS.to_csv(index=False)
HEADER_LINE, *DATA_LINES = CSV_TEXT.splitlines()
LOCAL_BARS = to_local_times(BARS)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda path: BARS.to_parquet(path)),
        ("a.parquet", lambda path: BARS.astype({"symbol": "category"}).set_index("time").to_parquet(path)),
        ("a.tsv", lambda path: write_csv(BARS, path, sep="\t")),
        ("a.txt", lambda path: write_csv(BARS, path, sep="|")),
        ("a.txt", lambda path: write_csv(BARS, path, sep="\t", encoding="utf-16")),
        ("a.CSV", lambda path: write_csv(BARS, path, sep=";", decimal=",", encoding="utf-8-sig")),
        ("a.csv", lambda path: write_csv(BARS, path, decimal=",")),
        ("a.csv", lambda path: write_csv(BARS, path, float_format="{:,.2f}".format)),
        ("a.csv", lambda path: write_csv(BARS, path, float_format="${:.2f}".format, lineterminator="\r")),
        ("a.csv", lambda path: BARS.to_csv(path)),
        ("a.csv", lambda path: write_csv(BARS, path, header=False)),
        ("a.csv", lambda path: write_csv(BARS.iloc[::-1, ::-1], path)),
        *((f"a.csv.{suffix}", lambda path: write_csv(BARS, path)) for suffix in ("gz", "bz2", "xz", "zst", "zip")),
        ("a.jsonl", lambda path: BARS.to_json(path, orient="records", lines=True, date_format="iso")),
        ("a.json", lambda path: BARS.to_json(path, orient="records", date_format="iso", indent=1)),
        ("a.xlsx", lambda path: LOCAL_BARS.to_excel(path, index=False, startrow=2, startcol=1)),
    ],
)
def test_each_file_format_gives_same_bars(tmp_path, name, write):
    write(tmp_path / name)
    assert_parsed_bars_equal(tmp_path / name, BARS)


@pytest.mark.parametrize(
    "lines",
    [
        ["Prices for March", "", "Exported,2024-03-14,,,,", HEADER_LINE, *DATA_LINES],
        [HEADER_LINE.upper(), ",,USD,USD,USD,USD", *DATA_LINES, "", ",,,,,"],
        [HEADER_LINE, *DATA_LINES[:9], "", "   ", HEADER_LINE, *DATA_LINES[9:], "Total,,1,2,3,4", "Downloaded at noon"],
        [line.replace(",", ", ") + "," for line in (HEADER_LINE, *DATA_LINES)],
        ["<TICKER>,Date/Time,1. open,High (USD),low_price,Close/Last", *DATA_LINES],
        ["Symbol,Aika,Avaus,Ylin,Alin,Päätös", *DATA_LINES],
        [HEADER_LINE, *DATA_LINES, DATA_LINES[-1][:-12]],
        [HEADER_LINE, *DATA_LINES[:50], '"' + DATA_LINES[50], *DATA_LINES[51:]],
        [HEADER_LINE, *(line + "," * (index % 3) for index, line in enumerate(DATA_LINES))],
        [*["# a note"] * 150, HEADER_LINE, *DATA_LINES],
    ],
)
def test_titles_footers_and_header_variants_give_same_bars(tmp_path, lines):
    (tmp_path / "a.csv").write_text("\n".join(lines))
    assert_parsed_bars_equal(tmp_path / "a.csv", BARS)


@pytest.mark.parametrize(
    "time_format",
    [
        "%m/%d/%Y %H:%M",
        "%d/%m/%Y %H:%M:%S",
        "%d.%m.%Y %H:%M:%S.%f",
        "%m/%d/%y %I:%M %p",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H.%M",
        "%d%b%Y:%H:%M:%S",
        "%Y%m%d%H%M%S000",
        "%Y%m%d %H%M%S",
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
        "%d-%b-%y %H:%M",
        "%a, %d %B %Y %H:%M:%S %z",
        "%b %d, %Y %I:%M:%S\u202f%p",
        "%Y-%m-%dT%H:%M:%S%z",
        "%Y-%m-%d %H:%M:%S %Z",
        "%d.%m.%Y %H:%M GMT%z",
        "%Y%m%d  %H:%M:%S US/Eastern",
    ],
)
def test_each_timestamp_format_gives_same_bars(tmp_path, time_format):
    times = BARS["time"].dt.tz_convert(NEW_YORK).dt.strftime(time_format)
    assert_parsed_bars_equal(write_csv(BARS.assign(time=times), tmp_path / "a.csv"), BARS)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("3/14/24 12:05 a.m.", "2024-03-14 00:05"),
        ("3/14/24 12:05:01.25PM ET", "2024-03-14 16:05:01.25"),
        ("Sept. 5, 2024 9:30 GMT-0500", "2024-09-05 14:30"),
        ("2024年3月8日 24:00", "2024-03-09"),
        ("31-DEC-99", "1999-12-31"),
        ("30.02.2024 09:30", None),
        ("14.03.2024 09:61 PM", None),
    ],
)
def test_parse_utc_times_handles_boundary_values(cell, expected):
    [actual] = parse_utc_times(pd.Series([cell]))
    assert actual == pd.Timestamp(expected, tz="UTC") if expected else pd.isna(actual)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    ("date_format", "time_format"),
    [("%Y%m%d", "%H%M%S"), ("%Y.%m.%d", "%H:%M"), ("%m/%d/%Y", "%I:%M %p"), ("%F", "%H%M")],
)
def test_separate_date_and_time_columns_are_combined(tmp_path, date_format, time_format, header):
    split_frame = LOCAL_BARS.assign(
        date=LOCAL_BARS["time"].dt.strftime(date_format), time=LOCAL_BARS["time"].dt.strftime(time_format)
    )
    assert_parsed_bars_equal(
        write_csv(split_frame[["symbol", "date", "time", *PRICE_COLUMNS]], tmp_path / "a.csv", header=header), BARS
    )


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_epochs_are_utc(tmp_path, unit):
    epochs = BARS.assign(time=BARS["time"].dt.as_unit(unit).astype("int64"), volume=1_700_000_000)
    assert_parsed_bars_equal(epochs, BARS)
    assert_parsed_bars_equal(write_csv(epochs, tmp_path / "a.csv"), BARS, timezone="Asia/Tokyo")


def test_spreadsheet_serials_are_parsed_as_local_times(tmp_path):
    serials = ((LOCAL_BARS["time"] - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)).round(6)
    assert_parsed_bars_equal(write_csv(BARS.assign(time=serials), tmp_path / "a.csv"), BARS)


def test_date_order_is_required_only_if_whole_file_is_ambiguous(tmp_path, monkeypatch):
    def write_day_first_csv(days):
        expected = make_bar_frame(days, minutes=1)
        return expected, write_csv(to_local_times(expected), tmp_path / "a.csv", date_format="%d/%m/%Y %H:%M")

    expected, path = write_day_first_csv(["2024-02-01", "2024-05-02"])
    with pytest.raises(TapeError, match=r"01/02/2024 .* --date-order mdy or --date-order dmy"):
        read_tape_events(path)
    assert_parsed_bars_equal(path, expected, date_order="dmy")
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 5000)
    monkeypatch.setattr("volstream.producers.files.formats.table._SAMPLE_ROWS", 100)
    for days in (["2024-02-02", "2024-05-02", "2024-05-13"], ["2024-02-01", "2024-02-02", "2024-02-05"]):
        expected, path = write_day_first_csv(days)
        assert_parsed_bars_equal(path, expected)


def test_ambiguous_decimal_mark_requires_flag(tmp_path):
    rounded_bars = BARS.round(dict.fromkeys(PRICE_COLUMNS, 0))
    path = write_csv(rounded_bars, tmp_path / "a.csv", sep=";", float_format="{:,.0f}".format)
    with pytest.raises(TapeError, match="--decimal"):
        read_tape_events(path)
    assert_parsed_bars_equal(path, rounded_bars, decimal=".")
    path.write_text(path.read_text().replace(",", "."))
    with pytest.raises(TapeError, match="--decimal"):
        read_tape_events(path)
    assert_parsed_bars_equal(path, rounded_bars, decimal=",")


def test_frame_indexes_and_unusual_dtypes_give_same_bars():
    indexed = label_by_start(BARS).set_index("time")[PRICE_COLUMNS].tz_convert(NEW_YORK).rename(columns=str.title)
    assert_parsed_bars_equal(indexed, BARS, symbol="^GSPC")
    assert_parsed_bars_equal(indexed["Close"], BARS[["time", "close"]])
    assert_parsed_bars_equal(BARS.astype(object), BARS)
    assert_parsed_bars_equal(BARS.assign(wait=pd.Timedelta(1), notes=[["a"]] * len(BARS), odd=1j), BARS)
    assert_parsed_bars_equal(LOCAL_BARS.assign(date=LOCAL_BARS["time"].dt.date, time=LOCAL_BARS["time"].dt.time), BARS)
    assert_parsed_bars_equal(BARS.set_index(["symbol", "time"]), BARS)


@pytest.mark.parametrize("tickers_first", [True, False])
def test_yfinance_multi_ticker_layout_is_read(tmp_path, tickers_first):
    long_frame = pd.concat(
        [make_bar_frame(symbol="QQQ", initial_price=440, seed=1)[40:], make_bar_frame(symbol="SPY", initial_price=510)]
    )
    wide_frame = (
        label_by_start(long_frame).pivot(index="time", columns="symbol").rename_axis(columns=["Price", "Ticker"])
    )
    wide_frame = wide_frame.swaplevel(axis=1) if tickers_first else wide_frame
    wide_frame.to_csv(tmp_path / "a.csv")
    assert_parsed_bars_equal(wide_frame, long_frame)
    assert_parsed_bars_equal(tmp_path / "a.csv", long_frame)


def test_unnamed_ohlc_columns_are_inferred_from_values(tmp_path):
    reordered = LOCAL_BARS.assign(minutes=5)[["minutes", "time", "close", "low", "high", "open"]]
    path = write_csv(reordered, tmp_path / "SPX.csv", header=False)
    assert_parsed_bars_equal(path, BARS)


def test_empty_overnight_rows_are_skipped(tmp_path):
    time_index = pd.date_range("2024-03-07", "2024-03-14", freq="5min", name="time")
    LOCAL_BARS.set_index("time")[PRICE_COLUMNS].reindex(time_index).to_csv(tmp_path / "SPX.csv")
    assert_parsed_bars_equal(tmp_path / "SPX.csv", BARS)


def test_price_column_is_selected_by_priority_or_flag():
    assert_parsed_bars_equal(BARS.assign(**{"Adj Close": BARS["close"] / 2, "Prev Close": 4600}), BARS)
    quotes = BARS[["symbol", "time"]].assign(bid=100.0, ask=101.0, bid_size=5)
    assert set(read_bar_frame(quotes)["close"]) == {100.5}
    assert set(read_bar_frame(quotes, price_column="ASK")["close"]) == {101}
    assert set(read_bar_frame(quotes.assign(price=100.25))["close"]) == {100.25}
    assert set(read_bar_frame(quotes.assign(last=0))["close"]) == {100.5}
    turnover = BARS.set_axis(["symbol", "time", "w", "x", "y", "z"], axis=1).assign(value=[1e6, 3e6] * 117)
    assert_parsed_bars_equal(turnover, BARS)
    for candidates in ({"A": 500.0, "B": 400.0}, {"close": 500.0, "last": 501.0}):
        with pytest.raises(TapeError, match="--price-column"):
            read_tape_events(BARS[["time"]].assign(**candidates))


def test_time_column_is_inferred_or_requires_flag():
    assert_parsed_bars_equal(
        BARS.assign(downloaded=pd.Timestamp("2024-04-01 08:15"), local_time=LOCAL_BARS["time"]), BARS
    )
    two_time_columns = BARS.assign(stored=BARS["time"] + pd.Timedelta(minutes=20))
    with pytest.raises(TapeError, match="--time-column"):
        read_tape_events(two_time_columns)
    assert_parsed_bars_equal(two_time_columns, BARS, time_column="2")


def test_invalid_cells_skip_only_their_row_and_are_counted(tmp_path):
    corrupted = BARS.astype(object)
    corrupted.loc[[3, 4, 5, 6, 7], "close"] = [None, "n/a", 0, "about 4700", -1]
    corrupted.loc[8, "time"], corrupted.loc[9, "symbol"], corrupted.loc[10, "open"] = "soon", None, "#REF!"
    tape, _ = read_tape_events(write_csv(corrupted, tmp_path / "a.csv"))
    assert +tape.skipped_row_counts == {"with no price": 4, "unreadable": 2, "with no symbol": 1}
    assert "about 4700" in tape.format_summary()
    assert tape.format_summary().endswith("Kept without an open, high or low: 1.")
    expected = BARS.drop(range(3, 10)).assign(open=BARS["open"].drop(10))
    assert_parsed_bars_equal(tmp_path / "a.csv", expected)


def test_truncated_json_line_is_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text(BARS.to_json(orient="records", lines=True, date_format="iso")[:-9])
    assert_parsed_bars_equal(tmp_path / "a.jsonl", BARS[:-1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "no rows"),
        ("a.csv", HEADER_LINE.encode(), "no rows"),
        ("a.csv", bytes(range(256)) * 9, "no rows"),
        ("a.csv", b"x" * 9_000_000, "line is longer"),
        ("a.csv", b"a,b\n1,2\n3,4\n", "--time-column"),
        (
            "a.csv",
            "\n".join([HEADER_LINE, *DATA_LINES[:150], *["SPX,noon,1,2,3,4"] * 20]).encode(),
            "20 rows .* 'noon 4'",
        ),
        ("a.csv", CSV_TEXT.replace("+00:00", " IST").encode(), "'IST' .* --timezone"),
        ("a.csv", CSV_TEXT.replace("SPX", "S\x1bX").encode(), "printable"),
        ("a.csv.gz", gzip.compress(CSV_TEXT.encode())[:-99], "cannot be read"),
        ("a.csv.gz", CSV_TEXT.encode(), "cannot be read"),
        ("a.parquet", CSV_TEXT.encode(), "cannot be read"),
        ("a.xlsx", CSV_TEXT.encode(), "cannot be read"),
        ("a.zip", b"", "cannot be read"),
        ("a.json", b'[{"time": 1', "JSON array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TapeError, match=f"{name}: .*{message}"):
        read_tape_events(tmp_path / name)


def test_archive_with_several_tapes_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CSV_TEXT)
        archive.writestr("b.csv", CSV_TEXT)
    with pytest.raises(TapeError, match="holds 2 tapes"):
        read_tape_events(tmp_path / "a.zip")


def test_period_before_exponent_is_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text("day;close;rv\n2024-01-02;4503,77;5.071e-05\n2024-01-03;4.499,81;7,703E-05\n")
    table = read_frame(tmp_path / "a.csv")
    assert (list(table["close"]), list(table["rv"])) == ([4503.77, 4499.81], [5.071e-05, 7.703e-05])


def test_read_frame_skips_titles_and_reports_malformed_rows(tmp_path):
    (tmp_path / "a.csv").write_text("Title\n\nticker;day;x\nNA;2024-01-02;1,5\n;;\nNA;2024-01-03;\nthe end\n")
    table = read_frame(tmp_path / "a.csv")
    expected = pd.DataFrame({"ticker": "NA", "day": ["2024-01-02", "2024-01-03"], "x": [1.5, None]})
    pd.testing.assert_frame_equal(table, expected)
    assert table.attrs["malformed_rows"] == ["the end"]
