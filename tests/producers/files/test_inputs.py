"""Reading of announcement, volatility index, adjustment and signal files."""

import numpy as np
import pandas as pd
import pytest
from support.sample_tapes import (
    SAMPLE_DATES,
    label_by_start,
    make_bar_frame,
    read_tape_events,
    to_local_times,
    write_csv,
)

from volstream import Adjustment, Announcement, EngineSettings, Implied, Signal, Tick
from volstream.producers.files.errors import TapeError
from volstream.producers.files.formats.named_table import NamedTable
from volstream.producers.files.options import TapeOptions
from volstream.producers.files.reader import read_tapes
from volstream.producers.files.side_files.inputs import SideInputs, read_side_inputs
from volstream.producers.kafka.replay_throttle import throttle_replay
from volstream.stream.schema.event_batch import ANNOUNCEMENT, TICK, EventBatch
from volstream.stream.schema.events import encode_events, validate_event

BARS = make_bar_frame()
TWO_SYMBOL_BARS = pd.concat([make_bar_frame(symbol="A"), make_bar_frame(symbol="B")])
DAILY_CLOSES = pd.DataFrame({"date": SAMPLE_DATES, "close": [14.5, 15.25, 13.75]})


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def make_timestamp(text):
    return pd.Timestamp(text, tz="UTC")


def read_events(kind, tape=BARS, options=None, **inputs):
    """Return each event of type `kind`, paired with the time of the next tick."""
    batches = read_tapes(tape, options, inputs=SideInputs(**inputs))
    all_events = [event for batch in batches for event in batch.to_events()]
    return [
        (event, next(later_event.time for later_event in all_events[index:] if isinstance(later_event, Tick)))
        for index, event in enumerate(all_events)
        if isinstance(event, kind)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "time,kind\n2024-03-11T18:00:00Z,fomc_minutes\n",
        "My list\n\nEvent;Date;Time (ET);Note\nFOMC Minutes;11 Mar 2024;2:00 PM;a;\n;;;\nThe end\n",
        "date\ttime\ttimezone\tkind\n2024-03-11\t19:00\tEurope/Paris\t FOMC-minutes \n",
        "time,at,kind\n2024-01-02T00:00Z,2024-03-11T18:00Z,fomc_minutes\n",
        "time_utc,kind,symbol\n2024-3-11 18:0,fomc minutes,^GSPC\n2024-03-11 18:00,fomc_minutes,\n",
    ],
)
def test_announcement_layouts_give_same_event(write_file, text):
    [(event, next_tick_time)] = read_events(Announcement, announcements=write_file(text))
    assert (event.at, event.kind, next_tick_time) == (
        make_timestamp("2024-03-11 18:00"),
        "fomc_minutes",
        BARS["time"][0],
    )


@pytest.mark.parametrize("method", ["to_parquet", "to_excel", "to_json"])
def test_announcements_are_read_from_every_format(tmp_path, method):
    frame = pd.DataFrame({"time": [pd.Timestamp("2024-03-11 14:00")], "kind": "Vote", "cancelled": False})
    path = tmp_path / f"a.{method[3:].replace('excel', 'xlsx')}"
    getattr(frame, method)(path, **{"orient": "records", "date_format": "iso"} if "json" in method else {})
    for source in (frame, frame.set_index("time"), path):
        [(event, _)] = read_events(Announcement, options=TapeOptions(timezone="ET"), announcements=source)
        assert (event.at, event.kind, event.cancelled) == (make_timestamp("2024-03-11 18:00"), "vote", False)


def test_announcements_are_filtered_by_symbol_and_time(write_file):
    lines = ["2024-03-12 12:00Z,vote,", "2024-04-30 20:05Z,earnings,b", "2024-04-30 20:05Z,earnings,C"]
    out_of_range_lines = ["2020-01-02 12:00Z,vote,", "2025-01-02 12:00Z,vote,"]
    actual = read_events(
        Announcement,
        TWO_SYMBOL_BARS,
        announcements=write_file("\n".join(["time,kind,symbol", *lines, *out_of_range_lines])),
    )
    assert sorted((event.symbol, event.kind) for event, _ in actual) == [
        ("A", "vote"),
        ("B", "earnings"),
        ("B", "vote"),
    ]


def test_announcement_change_follows_original_and_respects_known_time(write_file):
    changes = write_file(
        "time,kind,cancelled,moved_from,known\n2024-03-13 15:00Z,vote,,2024-03-12 15:00Z,2024-03-11 15:00Z\n"
        "2024-03-12 12:30Z,cpi,yes,,\n",
        "changes.csv",
    )
    originals = write_file("time,kind\n2024-03-12 15:00Z,vote\n2024-03-12 12:30Z,cpi\n")
    actual = read_events(Announcement, announcements=[changes, originals])
    assert [(event.kind, event.cancelled, event.moved_from) for event, _ in actual] == [
        ("cpi", False, None),
        ("cpi", True, None),
        ("vote", False, None),
        ("vote", False, make_timestamp("2024-03-12 15:00")),
    ]
    assert actual[-1][1] == make_timestamp("2024-03-11 15:00")


def test_pending_announcements_never_exceed_engine_capacity():
    dense_schedule = pd.DataFrame(
        {"time": pd.date_range(make_timestamp("2024-01-01"), periods=2000, freq="2h"), "kind": "auction"}
    )
    rows = read_side_inputs(SideInputs(dense_schedule), ["SPX"], EngineSettings())["SPX"].rows
    assert len(rows) == 2000 and (rows["kind"] == ANNOUNCEMENT).all() and (rows["time"] < rows["at"]).all()
    assert (np.arange(2000) - np.searchsorted(rows["at"], rows["time"])).max() <= 100


@pytest.mark.parametrize("tenor", [("1d", "1d"), ("9D", "9d"), ("1m", "30d"), ("3m", "3m"), ("93d", "3m")])
def test_daily_index_close_is_known_at_session_close(tenor):
    actual = read_events(Implied, implied={tenor[0]: DAILY_CLOSES})
    assert [(event.tenor, event.index) for event, _ in actual] == [
        (tenor[1], index) for index in (0.145, 0.1525, 0.1375)
    ]
    assert (
        [event.time for event, _ in actual]
        == [next_tick_time for _, next_tick_time in actual]
        == list(BARS["time"][77::78])
    )


@pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "Asia/Kolkata"])
def test_daily_index_dates_are_independent_of_zone(zone):
    zoned_closes = DAILY_CLOSES.assign(date=pd.to_datetime(DAILY_CLOSES["date"]).dt.tz_localize(zone), open=20.0)
    assert read_events(Implied, implied={"30d": zoned_closes[::-1]}) == read_events(
        Implied, implied={"30d": DAILY_CLOSES}
    )


def test_vix_close_reaches_asian_market_next_day(tmp_path):
    nifty = make_bar_frame(("2024-03-11", "2024-03-12"), hours=("09:15", "15:30"), zone="Asia/Kolkata", symbol="NIFTY")
    for name, expected_time in (("vix.csv", "2024-03-12 03:50"), ("india_vix.csv", "2024-03-11 10:00")):
        [(_, next_tick_time)] = read_events(
            Implied, nifty, implied={"30d": write_csv(DAILY_CLOSES[1:2], tmp_path / name)}
        )
        assert next_tick_time == make_timestamp(expected_time)


def test_intraday_index_is_known_at_each_bar_end():
    index = make_bar_frame(minutes=1, symbol="VIX1D", initial_price=15, seed=3)
    actual = read_events(
        Implied, options=TapeOptions(label="end"), implied={"1d": to_local_times(label_by_start(index, 1))}
    )
    assert [event.time for event, _ in actual] == [next_tick_time for _, next_tick_time in actual] == list(BARS["time"])
    assert [event.index for event, _ in actual] == list(index["close"][4::5] / 100)


@pytest.mark.parametrize(
    ("column", "cell", "factor"),
    [
        *(("factor", text, 0.25) for text in ("0.25", "4:1", "4-for-1", "1/4", "04:01:00", "25%")),
        *(("Stock Splits", text, 0.25) for text in ("4", "4:1", "4/1")),
        ("split", "1:10", 10),
        ("factor", "4", 4),
    ],
)
def test_split_notations_give_expected_factor(write_file, column, cell, factor):
    [(event, next_tick_time)] = read_events(
        Adjustment, adjustments=write_file(f"date,{column}\n2024-03-11,{cell}\n2019-01-02,2\n")
    )
    assert (event.factor, next_tick_time) == (factor, BARS["time"][78])
    assert BARS["time"][77] <= event.at < make_timestamp("2024-03-11 13:30")


def test_simultaneous_split_and_dividend_are_combined():
    rows = pd.DataFrame({"date": pd.Timestamp("2024-03-11"), "time": "09:30 ET", "factor": [0.25, 0.99, 0.25]})
    [(event, next_tick_time)] = read_events(Adjustment, adjustments=rows)
    assert (event.factor, next_tick_time) == (0.25 * 0.99, BARS["time"][78])


def test_signal_is_known_at_its_time_or_next_open_if_date_only(write_file):
    long_format = write_file("time,name,value\n2024-03-08 15:01Z,Order Flow,-2.5\n2024-03-08,mood,7\n")
    wide_format = write_file("time,Order Flow,mood\n2024-03-08,,7\n2024-03-08 15:01Z,(2.5),n/a\n", "b.csv")
    for source in (long_format, wide_format):
        assert [
            (event.name, event.value, next_tick_time) for event, next_tick_time in read_events(Signal, signals=source)
        ] == [("order_flow", -2.5, make_timestamp("2024-03-08 15:05")), ("mood", 7, make_timestamp("2024-03-11 13:35"))]


def test_long_and_non_ascii_signal_names_remain_distinct():
    names = ["order flow imbalance of the first hour", "order flow imbalance of the last hour", "情绪", "Настрой"]
    signals = pd.DataFrame({"time": BARS["time"][0], "name": names, "value": 1})
    assert len({validate_event(event).name for event, _ in read_events(Signal, signals=signals)}) == 4


def test_naive_signal_times_use_exchange_zone_if_tape_is_naive(write_file):
    [(event, _)] = read_events(Signal, to_local_times(BARS), signals=write_file("time,x\n2024-03-08 10:00,1\n"))
    assert event.time == make_timestamp("2024-03-08 15:00")


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("announcements", "time,kind\n2024-03-11 14:00Z,a\n2024-03-12,b\n", "line 3: .* time of day"),
        ("announcements", "time,kind\n2024-03-11 14:00,a\n", "line 2: .* needs a zone"),
        ("announcements", "time,kind\nsoon,a\n", "'soon' is not a time"),
        ("announcements", "time,kind\n2024-03-11 14:00Z,\n", "kind '' needs"),
        ("announcements", "time,kind\n01/02/2024 14:00Z,a\n", "--date-order"),
        ("adjustments", "date,factor\n03/01/2024,0.99\n06/01/2024,0.99\n09/01/2024,0.99\n", "--date-order"),
        ("announcements", "time,kind,cancelled\n2024-03-11 14:00Z,a,maybe\n", "neither true nor false"),
        ("announcements", "time,what\n2024-03-11 14:00Z,a\n", "header row with time and kind"),
        ("adjustments", "time,factor\n2024-03-11,-1\n", "not a factor"),
        ("adjustments", "time,factor\n2024-03-11,4:0\n", "not a factor"),
        ("adjustments", "time,factor,kind\n2024-03-11,0.5,splat\n", "is not split, dividend or roll"),
        ("signals", "time,x\n2024-03-11 14:00,1\n", "needs a zone"),
        ("signals", "time,x\n2024-03-11 14:00Z,high\n", "'high' is not a number"),
        ("signals", "time,x\n2024-03-11 14:00Z,1,000\n", "more cells"),
        ("signals", "time,a,b,c,d,e\n2024-03-11 14:00Z,1,2,3,4,5\n", "takes 4 signals"),
    ],
)
def test_invalid_row_error_names_file_and_cause(write_file, kind, text, message):
    with pytest.raises(TapeError, match=f"a.csv.*{message}"):
        read_tape_events(BARS, inputs=SideInputs(**{kind: write_file(text)}))


@pytest.mark.parametrize(
    ("tape", "inputs", "message"),
    [
        (BARS, SideInputs(implied={"6m": DAILY_CLOSES}), "tenors 1d, 9d, 30d, 3m"),
        (BARS, SideInputs(implied={"1m": DAILY_CLOSES, "30d": DAILY_CLOSES}), "include a duplicate"),
        (BARS, SideInputs(implied={"30d": DAILY_CLOSES.assign(close=0.15)}), "in points"),
        (BARS, SideInputs(implied={"30d": BARS}), "in points"),
        (TWO_SYMBOL_BARS, SideInputs(implied={"30d": DAILY_CLOSES}), "for one symbol"),
        (
            TWO_SYMBOL_BARS,
            SideInputs(adjustments=pd.DataFrame({"date": SAMPLE_DATES, "factor": 0.5})),
            "has several symbols",
        ),
    ],
)
def test_incompatible_side_inputs_are_rejected(tape, inputs, message):
    with pytest.raises(TapeError, match=message):
        read_tape_events(tape, inputs=inputs)


def test_summary_reports_side_input_counts():
    earnings = pd.DataFrame({"time": [make_timestamp("2024-03-11 20:05")], "kind": "earnings", "symbol": "IBM"})
    assert (
        "; no matching rows in the side inputs."
        in read_tape_events(BARS, inputs=SideInputs(earnings))[0].format_summary()
    )
    assert (
        "; 3 index values."
        in read_tape_events(BARS, inputs=SideInputs(implied={"30d": DAILY_CLOSES}))[0].format_summary()
    )


def test_index_history_before_first_bar_is_not_throttled():
    history = pd.DataFrame({"date": pd.bdate_range("2020-01-01", SAMPLE_DATES[-1]), "close": 15.0})
    sleep_durations = []
    tape = read_tapes(BARS, inputs=SideInputs(implied={"30d": history}))
    sent_rows = np.concatenate(
        [batch.rows for batch in throttle_replay(tape, 300, sleep=sleep_durations.append, clock=lambda: 0)]
    )
    assert (sent_rows["kind"] == TICK).sum() == len(BARS) < len(sent_rows) - 1000
    assert max(sleep_durations) == len(BARS) - 1


def test_every_event_kind_round_trips_through_recording(write_file):
    base_frame = pd.DataFrame({"time": [make_timestamp("2024-03-11 15:00")]})
    inputs = SideInputs(
        base_frame.assign(kind="a"), {"9d": DAILY_CLOSES}, base_frame.assign(factor=0.99), base_frame.assign(x=1.5)
    )
    [*sent_events] = (event for batch in read_tapes(BARS, inputs=inputs) for event in batch.to_events())
    recording = write_file("".join(f"{encode_events(event).decode()}\n" for event in sent_events), "a.jsonl")
    rows = np.concatenate([batch.rows for batch in read_tapes(BARS, inputs=inputs)])
    assert EventBatch.from_events("SPX", sent_events).rows.tobytes() == rows.tobytes()
    assert [event for batch in read_tapes(recording) for event in batch.to_events()] == sent_events


def test_single_comma_groups_thousands_only_in_comma_delimited_amounts(write_file):
    def parse_values(text, **options):
        return list(NamedTable(write_file(text), {"value": []}, ["value"], **options).parse_numbers("value"))

    assert parse_values('book,value\na,"50,000"\n', has_amounts=True) == [50_000]
    for text, has_amounts in (('book,value\na,"50,000"\n', False), ("book;value\na;50,000\n", True)):
        with pytest.raises(TapeError, match="decimals or thousands"):
            parse_values(text, has_amounts=has_amounts)


def test_named_table_parses_accounting_notation(write_file):
    text = 'Book,Value (USD)\na,"1,250,000"\nb,(500)\nc,-$5.50\nd,\u22127\ne,\nf,"$(1,000)"\n'
    table = NamedTable(write_file(text), {"book": [], "value": []}, ["book"])
    assert table.get_texts("book") == list("abcdef")
    np.testing.assert_array_equal(table.parse_numbers("value"), [1_250_000, -500, -5.5, -7, np.nan, -1000])
