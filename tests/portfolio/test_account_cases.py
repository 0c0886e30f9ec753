"""P&L, backtests and position changes in single, hand-made cases."""

from datetime import timedelta

import msgspec
import numpy as np
import pytest
from support.book_runs import BARS_PER_DAY, flatten_records
from support.engine_runs import make_bars, merge_events, scale_prices

from volstream import Engine
from volstream.portfolio import Books
from volstream.stream.schema.book import Position
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import Adjustment, Reset
from volstream.stream.times import BAR, HOUR, SECOND, from_micros

BARS = make_bars(16, seed=3, announcements=False)
OTHER_BARS = make_bars(16, seed=4, announcements=False)
# The indices of the first and last bars of the day on which the cases happen.
OPEN = 12 * BARS_PER_DAY
CLOSE = OPEN + BARS_PER_DAY - 1
SHARES = Position("desk", "A", quantity=1000)


def get_time(index, offset=0):
    return from_micros(int(BARS["time"][index]) + offset)


def run_engine(rows, symbol="A"):
    return Engine().run(EventBatch(symbol, rows))


def run_books(positions, *batches, **options):
    books = Books(positions, **options)
    books.add(batches)
    return flatten_records(books.finish())


def start_books(positions, bar_count, **options):
    """Return `Books` that has published `bar_count` bars of A and B, and its last record."""
    books = Books(positions, **options)
    books.add([run_engine(BARS[:bar_count]), run_engine(OTHER_BARS[:bar_count], "B")])
    return books, flatten_records(books.publish())[-1]


def publish_interim_record(books, last_record):
    [record] = flatten_records(books.publish(int(last_record.time.timestamp() + 10) * SECOND))
    return record


def add_overnight_adjustment(rows, factor, kind=None):
    time = get_time(OPEN - 1, HOUR)
    return merge_events(scale_prices(rows, slice(OPEN, None), factor), Adjustment("A", time, time, factor, kind))


def test_real_fall_in_closing_bar_is_an_exception():
    rows = scale_prices(BARS, slice(CLOSE + 1, None), 0.75)
    rows["price"][CLOSE] = rows["low"][CLOSE] = 0.75 * BARS["price"][CLOSE]
    records = run_books([SHARES], run_engine(rows))
    expected = 1000 * (rows["price"][CLOSE] - rows["price"][OPEN - 1])
    assert records[CLOSE].faults == {"A": "move_in_doubt"}
    assert records[CLOSE].static_profit_today == pytest.approx(expected)
    assert records[CLOSE + 20].static_profit_previous_day == pytest.approx(expected)
    assert get_time(CLOSE).date() in records[-1].exception_dates


def test_bad_closing_print_withdraws_its_exception():
    rows = BARS.copy()
    rows["price"][CLOSE] = rows["low"][CLOSE] = 0.75 * BARS["price"][CLOSE]
    records = run_books([SHARES], run_engine(rows))
    assert get_time(CLOSE).date() in records[CLOSE].exception_dates
    assert get_time(CLOSE).date() not in records[-1].exception_dates
    expected = 1000 * (BARS["price"][CLOSE - 1] - BARS["price"][OPEN - 1])
    assert records[CLOSE + 20].static_profit_previous_day == pytest.approx(expected, abs=0.5)


def test_session_cut_short_is_backtested():
    rows = scale_prices(BARS, slice(OPEN + 5, None), 0.93)
    records = run_books([SHARES], run_engine(np.delete(rows, np.s_[OPEN + 20 : CLOSE + 1])))
    [close] = [record for record in records if record.time == get_time(CLOSE)]
    assert close.at_close
    assert close.static_profit_today == pytest.approx(1000 * (rows["price"][OPEN + 19] - rows["price"][OPEN - 1]))
    assert (close.time.date() in records[-1].exception_dates, records[-1].skipped_days) == (True, 0)


def test_days_close_and_are_counted_as_skipped_with_a_dead_feed():
    positions = [SHARES, Position("desk", "B", value=1e5)]
    records = run_books(positions, run_engine(BARS), run_engine(OTHER_BARS[:OPEN], "B"))
    closes = [record for record in records if record.at_close]
    assert len(closes) == 16
    assert records[-1].skipped_dates == {close.time.date(): "stale" for close in closes[12:]}
    assert (records[-1].skipped_days, records[-1].exception_days) == (4, 11)


def test_change_dated_at_bar_end_leaves_that_bar_at_the_old_size():
    small, forecasts = Position("desk", "A", value=1000), run_engine(BARS)
    unchanged = run_books([small], forecasts)[OPEN + 9]
    changed = run_books([small, Position("desk", "A", value=1e9, time=get_time(OPEN + 9))], forecasts)[OPEN + 9]
    assert changed.net == 1e9
    assert changed.rv_today_total == pytest.approx(unchanged.rv_today_total)
    assert changed.profit_today == pytest.approx(unchanged.profit_today)


def test_book_added_before_the_open_has_no_earlier_profit():
    books, _ = start_books([Position("other", "B", value=1)], OPEN)
    now = int(BARS["time"][OPEN]) - HOUR
    books.change(SHARES, now)
    before_open = [record for record in flatten_records(books.publish(now)) if record.book == "desk"]
    assert {record.profit_today for record in before_open} == {0}
    books.add([run_engine(BARS[: OPEN + 1])])
    [record] = flatten_records(books.publish())
    assert record.profit_today == pytest.approx(1000 * (BARS["price"][OPEN] - BARS["price"][OPEN - 1]))


@pytest.mark.parametrize(
    ("factor", "kind", "quantity", "fault"),
    [
        (10 / 11, "split", 1100, None),
        (5 / 6, "split", 1200, None),
        (0.75, "dividend", 1000, None),
        (1.25, "roll", 1000, None),
        (0.5, None, 2000, None),
        (0.99, None, 1000, None),
        (0.8, None, 1250, "split_assumed"),
    ],
)
def test_quantity_follows_the_kind_of_adjustment(factor, kind, quantity, fault):
    record = run_books([SHARES], run_engine(add_overnight_adjustment(BARS, factor, kind)))[CLOSE]
    assert record.net == pytest.approx(quantity * factor * BARS["price"][CLOSE])
    assert record.profit_today == pytest.approx(quantity * factor * (BARS["price"][CLOSE] - BARS["price"][OPEN - 1]))
    assert record.faults.get("A") == fault


def test_book_is_degraded_while_its_quantity_depends_on_an_inferred_split():
    records = run_books([SHARES], run_engine(scale_prices(BARS, slice(OPEN, None), 0.5)))
    assert records[OPEN - 1].status == "ok"
    assert {record.status for record in records[OPEN:]} == {"degraded"}


def test_denied_split_restores_the_loss_and_the_quantity():
    rows = scale_prices(BARS, slice(OPEN, None), 0.5)
    denial = Adjustment("A", get_time(OPEN + 30, SECOND), get_time(OPEN - 1), 1)
    records = run_books([SHARES], run_engine(merge_events(rows, denial)))
    assert records[CLOSE].net == pytest.approx(1000 * rows["price"][CLOSE])
    assert records[CLOSE].profit_today == pytest.approx(1000 * (rows["price"][CLOSE] - rows["price"][OPEN - 1]))
    assert get_time(CLOSE).date() in records[-1].exception_dates


@pytest.mark.parametrize("bar_count", [OPEN + 40, CLOSE + 1], ids=["in_session", "after_close"])
@pytest.mark.parametrize("error", ["last_day_too_high", "false_split", "pence"])
def test_reload_gives_the_account_of_the_right_history(error, bar_count):
    false_rows = {
        "last_day_too_high": scale_prices(BARS[:bar_count], slice(OPEN, None), 1.06),
        "false_split": add_overnight_adjustment(BARS[:bar_count], 0.5, "split"),
        "pence": scale_prices(BARS[:bar_count], slice(None), 100),
    }[error]
    positions = [Position("desk", "A", quantity=-1000)]
    engine, books = Engine(), Books(positions)
    books.add([engine.run(EventBatch("A", false_rows))])
    assert len(flatten_records(books.publish())) == bar_count
    engine.update(Reset("A", get_time(bar_count - 1)))
    books.add([engine.run(EventBatch("A", BARS))])
    records = flatten_records(books.finish())
    expected = run_books(positions, run_engine(BARS))[bar_count:]
    for field in ("net", "profit_today", "static_profit_today"):
        assert [getattr(record, field) for record in records] == pytest.approx(
            [getattr(record, field) for record in expected]
        )
    assert records[-1].exception_dates == expected[-1].exception_dates


def test_split_applies_when_its_records_are_lost():
    forecasts = run_engine(add_overnight_adjustment(BARS, 0.5, "split")).to_forecasts()
    books = Books([SHARES])
    books.add_records(forecasts[: OPEN - 5] + forecasts[CLOSE + 9 :])
    assert flatten_records(books.finish())[-1].net == pytest.approx(1000 * BARS["price"][-1])


def test_log_read_again_gives_the_same_positions():
    """An undated event, then an edit of the file, then shares that are sent after a split."""
    books = Books([Position("desk", "B", value=1e6), SHARES])
    books.set_caught_up(False)
    books.change(Position("desk", "B", value=2e5), int(BARS["time"][100]))
    books.define([Position("desk", "B", value=5e6), SHARES], int(BARS["time"][200]))
    books.change(Position("desk", "A", quantity=3000), int(BARS["time"][CLOSE]))
    books.add([run_engine(add_overnight_adjustment(BARS, 0.5, "split")), run_engine(OTHER_BARS, "B")])
    records = flatten_records(books.finish())
    assert [records[index].values["B"] for index in (50, 150, 250)] == [1e6, 2e5, 5e6]
    assert records[-1].values == pytest.approx({"A": 3000 * 0.5 * BARS["price"][-1], "B": 5e6})


def test_change_while_market_is_closed_gives_an_interim_record():
    books, close = start_books([Position("desk", "A", value=1e6, limit=5e4)], OPEN)
    books.change(Position("desk", "A", value=3e6), int(BARS["time"][OPEN - 1]) + SECOND)
    record = publish_interim_record(books, close)
    assert (record.interim, record.at_close, record.net, record.profit_today) == (True, False, 3e6, 0)
    assert record.limit_used == pytest.approx(3 * close.limit_used, rel=1e-3)
    assert close.time < record.time < close.time + timedelta(seconds=1)
    assert not flatten_records(books.publish(int(BARS["time"][OPEN - 1]) + BAR))


def test_refused_file_degrades_its_books_until_it_is_read():
    books, record = start_books([SHARES], OPEN)
    for is_refused, expected in [(True, ("degraded", "positions_refused")), (False, ("ok", None))]:
        books.set_file_refused(is_refused)
        record = publish_interim_record(books, record)
        assert (record.status, record.detail) == expected


def test_position_id_separates_positions_in_one_symbol():
    positions = [Position("desk", "A", value=value, position_id=name) for name, value in [("x", 100), ("y", 20)]]
    books, record = start_books(positions, OPEN + 5)
    assert record.values == {"A": 120}
    books.change(Position("desk", "A", value=3, position_id="x"))
    record = publish_interim_record(books, record)
    assert record.values == {"A": 23}
    books.change(Position("desk", "B", value=7, position_id="y"))
    assert publish_interim_record(books, record).values == {"A": 3, "B": 7}


@pytest.mark.parametrize(("position_mode", "expected"), [("changes", {"A": 1, "B": 5}), ("snapshot", {"B": 5})])
def test_only_a_snapshot_closes_omitted_positions(position_mode, expected):
    positions = [Position("desk", "A", value=1), Position("desk", "B", value=2)]
    books, record = start_books(positions, OPEN + 5, position_mode=position_mode)
    books.change([Position("desk", "B", value=5)])
    assert publish_interim_record(books, record).values == expected


def test_unknown_calendar_degrades_only_its_constituent():
    books = Books([SHARES, Position("desk", "B", value=1e5)])
    books.add_records(msgspec.structs.replace(record, calendar="NOWHERE") for record in run_engine(BARS).to_forecasts())
    books.add([run_engine(OTHER_BARS, "B")])
    record = flatten_records(books.finish())[-1]
    assert (record.status, record.faults) == ("degraded", {"A": "calendar_assumed"})
