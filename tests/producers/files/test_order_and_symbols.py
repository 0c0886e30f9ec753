"""Row ordering, deduplication, symbol assignment and replay throttling."""

import numpy as np
import pandas as pd
import pytest
from support.sample_tapes import (
    assert_parsed_bars_equal,
    label_by_start,
    make_bar_frame,
    read_bar_frame,
    read_tape_events,
    write_csv,
)

from volstream.producers.files import reader, spool
from volstream.producers.files.errors import TapeError
from volstream.producers.files.formats import text
from volstream.producers.files.reader import read_tapes
from volstream.producers.kafka.replay_throttle import throttle_replay
from volstream.stream.schema.event_batch import CLOCK
from volstream.stream.times import BAR, SECOND

BARS = make_bar_frame()
BARS_WITHOUT_SYMBOL = BARS.drop(columns="symbol")
MULTI_SYMBOL_BARS = pd.concat(
    [
        make_bar_frame(symbol=symbol, initial_price=100 * seed, seed=seed)
        for seed, symbol in enumerate(["A", "NA", "Z"], 1)
    ]
)


@pytest.fixture
def small_buffers(monkeypatch):
    """Shrink the buffers, so that a small tape exercises the code path of one larger than memory."""
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(spool, "_RUN_ROWS", 100)
    monkeypatch.setattr(spool, "_ROWS_PER_CHUNK", 7)
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 20)


def make_ticks():
    """Return three trades in each of 200 random seconds."""
    seconds = np.sort(np.random.default_rng(0).choice(3000, 200, replace=False)).repeat(3)
    times = pd.Timestamp("2024-03-08 15:00Z").as_unit("us") + pd.to_timedelta(seconds, "s")
    return pd.DataFrame({"time": times, "price": 100 + np.tile([0.25, 0.5, 0], 200)})


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_overlapping_and_conflicting_rows_give_same_bars(tmp_path, small_buffers, seed):
    incomplete_bars = MULTI_SYMBOL_BARS[::9].assign(
        high=lambda rows: rows["open"], low=lambda rows: rows["open"], close=lambda rows: rows["open"]
    )
    rows = label_by_start(pd.concat([MULTI_SYMBOL_BARS, MULTI_SYMBOL_BARS[100:300], incomplete_bars])).sample(
        frac=1, random_state=seed
    )
    write_csv(rows[:400], tmp_path / "a.csv")
    rows[400:].to_parquet(tmp_path / "b.parquet")
    assert_parsed_bars_equal(tmp_path, MULTI_SYMBOL_BARS)
    assert +read_tape_events(tmp_path)[0].skipped_row_counts == {
        "repeated": 200,
        "at odds with another bar of the same time": len(incomplete_bars),
    }


def test_duplicates_with_equal_range_resolve_independently_of_order():
    duplicate = BARS[5:6].assign(close=BARS["open"])
    pd.testing.assert_frame_equal(
        read_bar_frame(pd.concat([BARS, duplicate])), read_bar_frame(pd.concat([duplicate, BARS]))
    )


def test_simultaneous_ticks_keep_order_in_ascending_and_descending_files(tmp_path, small_buffers):
    expected = make_ticks().rename(columns={"price": "close"})
    for rows in (make_ticks(), make_ticks()[::-1]):
        assert_parsed_bars_equal(write_csv(rows, tmp_path / "a.csv"), expected)
    assert not read_tape_events(make_ticks())[1]["finished"].any()


def test_shuffled_ticks_give_deterministic_order():
    first, second = (read_bar_frame(make_ticks().sample(frac=1, random_state=seed)) for seed in (1, 2))
    pd.testing.assert_frame_equal(first, second)


def test_final_clock_event_closes_last_bar():
    last_event = read_tape_events(make_bar_frame(minutes=1)[:7])[1].iloc[-1]
    assert (last_event["kind"], last_event["time"]) == (CLOCK, pd.Timestamp("2024-03-08 14:40Z"))


def test_future_rows_are_skipped(monkeypatch):
    now = pd.Timestamp("2024-03-08 14:37:30Z").value // 1000
    monkeypatch.setattr("volstream.producers.files.price_tape.get_current_micros", lambda: now)
    tape, events = read_tape_events(label_by_start(make_bar_frame(minutes=1)[:30], 1))
    assert events["time"].max() == pd.Timestamp("2024-03-08 14:37Z")
    assert CLOCK not in set(events["kind"])
    assert +tape.skipped_row_counts == {"in the future": 23}


@pytest.mark.parametrize(("end", "count"), [("2024-03-11", 156), ("2024-03-08 10:02", 6), ("2024-03-08T15:00Z", 6)])
def test_end_option_is_inclusive_and_in_exchange_zone(end, count):
    assert_parsed_bars_equal(label_by_start(BARS), BARS[:count], end=end)


def test_tape_without_usable_rows_reports_skip_causes():
    with pytest.raises(TapeError, match="234 after --to"):
        read_tape_events(BARS, end="2020-01-01")


def test_vendor_aliases_map_to_one_symbol():
    assert_parsed_bars_equal([BARS[:100].assign(symbol="^GSPC"), BARS[100:].assign(symbol=" I:SPX")], BARS)


def test_symbol_option_selects_or_renames():
    assert_parsed_bars_equal(MULTI_SYMBOL_BARS, MULTI_SYMBOL_BARS[MULTI_SYMBOL_BARS["symbol"] == "NA"], symbol="NA")
    assert_parsed_bars_equal(BARS.assign(symbol="VOO"), BARS, symbol="^GSPC")
    with pytest.raises(TapeError, match="not among the tape's symbols: A, NA, Z"):
        read_tape_events(MULTI_SYMBOL_BARS, symbol="B")


@pytest.mark.parametrize(
    ("name", "symbol"),
    [
        ("vendor_IBM_5m.csv", "IBM"),
        ("spx-2024.csv.gz", "SPX"),
        ("BRK.B.csv", "BRK.B"),
        ("DAT_ASCII_SPY_M5_2024.csv", "SPY"),
        ("MSFT/2024.csv", "MSFT"),
        ("symbol=aapl/part-0.csv", "aapl"),
        ("prices [v2].csv", "prices [v2]"),
    ],
)
def test_symbol_is_inferred_from_path(tmp_path, name, symbol):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    assert read_tape_events(write_csv(BARS_WITHOUT_SYMBOL, tmp_path / name))[0].symbols == [symbol]


def test_directories_globs_and_sheets_give_same_bars(tmp_path):
    with pd.ExcelWriter(tmp_path / "~$book.xlsx") as workbook:
        pd.DataFrame({"rows": [234, 234], "columns": [5, 5]}).to_excel(workbook, sheet_name="About")
        for symbol, rows in MULTI_SYMBOL_BARS.groupby("symbol"):
            write_csv(rows.drop(columns="symbol"), tmp_path / f"{symbol}.csv")
            rows.drop(columns="symbol").astype({"time": str}).to_excel(workbook, sheet_name=symbol, index=False)
    (tmp_path / "README.txt").write_text("Notes")
    for sources in (tmp_path, str(tmp_path / "*.csv"), [tmp_path, tmp_path / "A.csv"], tmp_path / "~$book.xlsx"):
        assert_parsed_bars_equal(sources, MULTI_SYMBOL_BARS)
    assert read_tape_events(tmp_path, symbol="Z")[0].symbols == ["Z"]
    with pytest.raises(TapeError, match="there is no file"):
        read_tape_events(tmp_path / "*.parquet")


def test_files_without_symbols_are_merged_only_if_names_match(tmp_path):
    paths = [
        write_csv(BARS_WITHOUT_SYMBOL[:100], tmp_path / "bars-1.csv"),
        write_csv(BARS_WITHOUT_SYMBOL[100:], tmp_path / "bars-2.csv"),
    ]
    assert_parsed_bars_equal(paths, BARS.assign(symbol="bars"))
    paths[1] = paths[1].rename(tmp_path / "other.csv")
    with pytest.raises(TapeError, match="--symbol"):
        read_tape_events(paths)
    assert_parsed_bars_equal(paths, BARS, symbol="SPX")


def test_several_instruments_are_never_merged_into_one(tmp_path):
    for security_code, (_, rows) in enumerate(MULTI_SYMBOL_BARS.groupby("symbol"), 7201):
        write_csv(rows.drop(columns="symbol"), tmp_path / f"{security_code}.csv")
    for sources in (tmp_path, MULTI_SYMBOL_BARS.rename(columns={"symbol": "what"})):
        with pytest.raises(TapeError, match="two prices for one time"):
            read_tape_events(sources)


def test_throttle_interleaves_symbols_and_skips_overnight_and_warm_up(small_buffers):
    now, sent = [0.0], []
    start = int(BARS["time"][70].timestamp()) * SECOND
    throttled = throttle_replay(
        read_tapes(MULTI_SYMBOL_BARS),
        60,
        start,
        sleep=lambda seconds: now.append(now[-1] + seconds),
        clock=lambda: now[-1],
    )
    for batch in throttled:
        sent += [(now[-1], time, batch.symbol) for time in batch.rows["time"].tolist()]
    sent = pd.DataFrame(sent, columns=["sent_at", "time", "symbol"])
    throttled_rows = sent[sent["time"] >= start]
    assert throttled_rows["time"].is_monotonic_increasing
    assert (sent["sent_at"][sent["time"] < start] == 0).all()
    assert (throttled_rows["sent_at"] == (throttled_rows["time"].rank(method="dense") - 1) * BAR / SECOND / 60).all()
    for _, symbol_rows in sent.groupby("symbol"):
        assert list(symbol_rows["time"][:-1]) == list(BARS["time"].astype("int64"))


def test_throttle_without_speed_passes_batches_through():
    batches = list(read_tapes(MULTI_SYMBOL_BARS))
    assert [id(batch) for batch in throttle_replay(batches, None)] == [id(batch) for batch in batches]
