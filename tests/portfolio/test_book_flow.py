"""Order of arrival, late constituents, changes of position and saved state."""

import msgspec
import numpy as np
import pytest
from support.book_runs import (
    BARS_PER_DAY,
    compute_forecasts,
    copy_with_fields,
    flatten_records,
    replay_books,
    simulate_three_stocks,
    sort_by_book,
)

from volstream.portfolio import Books
from volstream.portfolio.constituent_store import OVERDUE_TIMEOUT
from volstream.producers.simulator import simulate_markets
from volstream.stream.errors import EventError, StateError
from volstream.stream.schema.book import Position, decode_book, decode_positions, encode_book
from volstream.stream.schema.tables import build_book_table, build_position_table
from volstream.stream.times import BAR, SECOND, from_micros

PAIR = [Position("x", "A", 1e6), Position("x", "B", -5e5)]
WARM = 15 * BARS_PER_DAY + 10


def get_bar_time(bar):
    return int(simulate_three_stocks()["A"].rows["time"][bar])


def publish_bars(books, bars, symbols="ABC", now=None):
    bars = bars if isinstance(bars, slice) else slice(bars, bars + 1)
    books.add([simulate_three_stocks()[symbol][bars] for symbol in symbols])
    return flatten_records(books.publish(now))


def create_warm_books(positions=PAIR):
    books = Books(positions)
    publish_bars(books, slice(WARM), now=get_bar_time(WARM - 1) + SECOND)
    return books


def restore_books(saved):
    books = Books()
    for data in saved.values():
        books.restore(data)
    return books


@pytest.fixture(scope="module")
def multi_region_run():
    calendars = {"A": "XNYS", "B": "XNYS", "L": "XLON", "T": "XTKS"}
    forecasts = compute_forecasts(simulate_markets(8, 4, {s: {"calendar": name} for s, name in calendars.items()}))
    forecasts["B"] = forecasts["B"][np.random.default_rng(0).random(len(forecasts["B"])) > 0.05]
    times = [from_micros(int(time)) for time in forecasts["A"].rows["time"][[100, 250, 400]]]
    positions = [
        *PAIR,
        *(Position("world", symbol, quantity=10) for symbol in calendars),
        Position("trades", "A", 1e5),
        Position("trades", "L", 2e5, time=times[0]),
        Position("trades", "A", 0, time=times[1]),
        Position("trades", "T", -1e5, time=times[2]),
        Position("later", "B", 1e5, time=times[1]),
    ]
    return positions, forecasts, sort_by_book(replay_books(positions, forecasts))


@pytest.mark.parametrize("seed", range(3))
def test_any_interleaving_with_repeats_and_restarts_equals_the_replay(multi_region_run, seed):
    positions, forecasts, expected = multi_region_run
    random, books, records, saved = np.random.default_rng(seed), Books(positions), [], {}
    sent = dict.fromkeys(forecasts, 0)
    while waiting := [symbol for symbol in sent if sent[symbol] < len(forecasts[symbol])]:
        symbol, count = random.choice(waiting), int(random.choice([1, 2, 30, 5 ** (seed + 1)]))
        batch = forecasts[symbol][max(sent[symbol] - random.integers(3), 0) : sent[symbol] + count]
        sent[symbol] += count
        books.add([batch]) if random.random() < 0.5 else books.add_records(batch.to_forecasts())
        records += flatten_records(books.publish())
        if random.random() < 0.1:
            saved |= {name: books.save(name) for name in books.take_changed()}
            books = restore_books(saved)
            books.define(positions)
    assert sort_by_book(records + flatten_records(books.finish())) == expected


def test_a_book_does_not_depend_on_the_others_or_on_the_future(multi_region_run):
    positions, forecasts, expected = multi_region_run
    books = Books(positions, owns="trades".__eq__)
    books.add(reversed(forecasts.values()))
    assert flatten_records(books.finish()) == [record for record in expected if record.book == "trades"]
    end = int(forecasts["A"].rows["time"][300])
    past = {symbol: batch[batch.rows["time"] <= end] for symbol, batch in forecasts.items()}
    assert sort_by_book(replay_books(positions, past)) == [
        record for record in expected if record.time <= from_micros(end)
    ]


def test_small_books_over_many_symbols_are_run_in_groups_with_the_same_numbers():
    first = simulate_three_stocks()["A"][:3]
    forecasts = {f"S{number}": copy_with_fields(first, symbol=f"S{number}") for number in range(2400)}
    records = replay_books(
        [Position(f"b{index // 2}", symbol, 1.0) for index, symbol in enumerate(forecasts)], forecasts
    )
    assert len(records) == 3 * 1200
    assert len({(record.time, record.variance_1d) for record in records}) == 3


def test_book_waits_only_for_its_constituents_and_names_the_late_one():
    books, time = create_warm_books([*PAIR, Position("y", "A", 1.0)]), get_bar_time(WARM)
    assert [record.book for record in publish_bars(books, WARM, "A", now=time + SECOND)] == ["y"]
    assert not flatten_records(books.publish(time + 119 * SECOND))
    [late] = flatten_records(books.publish(time + 121 * SECOND))
    assert (late.time, late.status, late.reason) == (from_micros(time), "degraded", "stale_member")
    assert (late.faults, late.gross) == ({"B": "stale"}, 1.5e6)
    assert late.valid_until > from_micros(time + BAR)
    assert publish_bars(books, WARM + 1, "A", now=time + BAR + SECOND)[0].faults == {"B": "stale"}
    assert not publish_bars(books, slice(WARM, WARM + 3), "B")
    [back, _], expected = publish_bars(books, WARM + 2, "A"), replay_books(PAIR, simulate_three_stocks())[WARM + 2]
    assert back == msgspec.structs.replace(expected, rv_today_total=back.rv_today_total)


def test_book_publishes_one_stale_record_when_all_constituents_are_overdue():
    books = create_warm_books()
    [late] = flatten_records(books.publish(get_bar_time(WARM) + 121 * SECOND))
    assert (late.time, late.faults) == (from_micros(get_bar_time(WARM)), {"A": "stale", "B": "stale"})
    assert not flatten_records(books.publish(get_bar_time(WARM + 50)))


def test_an_old_tape_that_pauses_is_not_late():
    books, today = Books(PAIR), get_bar_time(-1) * 2
    records = publish_bars(books, slice(WARM), now=today) + flatten_records(books.publish(today + 10 * OVERDUE_TIMEOUT))
    records += publish_bars(books, slice(WARM, None), "A", now=today + 11 * OVERDUE_TIMEOUT)
    records += publish_bars(books, slice(WARM, None), "B", now=today + 11 * OVERDUE_TIMEOUT + SECOND)
    assert records == replay_books(PAIR, simulate_three_stocks())


def test_an_unknown_symbol_is_named_and_takes_its_whole_history_when_it_comes():
    books, now = Books([*PAIR, Position("lost", "TYPO", 7.0)]), get_bar_time(WARM)
    assert not publish_bars(books, slice(WARM), "A", now=now)
    *_, last = records = sort_by_book(flatten_records(books.publish(now + OVERDUE_TIMEOUT)))
    assert (records[0].book, records[0].faults, records[0].gross) == ("lost", {"TYPO": "unknown"}, 7.0)
    assert (last.reason, last.faults, last.values["B"]) == ("unknown_member", {"B": "unknown"}, -5e5)
    publish_bars(books, slice(WARM), "B")
    [joined], expected = publish_bars(books, WARM), replay_books(PAIR, simulate_three_stocks())[WARM]
    assert (joined.status, joined.variance_1d) == ("ok", expected.variance_1d)


def test_warm_forecasts_with_no_history_of_their_own_are_warming():
    [record] = publish_bars(Books(PAIR), WARM)
    assert (record.status, record.faults) == ("warming", {"A": "short_history", "B": "short_history"})
    assert 0.2 < record.variance_1d / replay_books(PAIR, simulate_three_stocks())[WARM].variance_1d < 5


def test_an_event_shows_in_the_next_record_with_no_warm_up():
    books, three = create_warm_books(), [*PAIR, Position("x", "C", 3e5)]
    books.change(Position("x", "C", 3e5, limit=1e4))
    books.change(Position("new", "C", 1.0))
    *_, new, record = sort_by_book(publish_bars(books, WARM))
    assert (record.status, record.variance_1d) == (
        "ok",
        replay_books(three, simulate_three_stocks())[WARM].variance_1d,
    )
    assert (record.limit, record.limit_used) == (1e4, record.value_at_risk_99_1d / 1e4)
    assert (new.book, new.time, new.status) == ("new", record.time, "ok")


def test_an_older_event_that_comes_again_changes_nothing():
    books = create_warm_books()
    first, second = (Position("x", "A", bar, time=from_micros(get_bar_time(bar))) for bar in (WARM - 5, WARM - 2))
    for position in (first, second, first):
        books.change(position)
    assert publish_bars(books, WARM)[0].values["A"] == WARM - 2


def test_a_file_that_is_read_again_applies_only_what_differs():
    books = create_warm_books([*PAIR, Position("x", "C", 1.0), Position("old", "A", 1.0)])
    books.change(Position("x", "A", 2e6))
    books.take_changed()
    assert books.define([PAIR[0], Position("x", "B", 1.0, limit=9.0), Position("x", "B", 2.0)]) == ["old"]
    [record] = publish_bars(books, WARM)
    assert (record.values, record.limit) == ({"A": 2e6, "B": 3.0}, 9.0)
    assert books.take_changed()[:2] == ["book:old", "book:x"]
    assert books.save("book:old") is None


def test_flat_book_continues_to_publish_zero_risk():
    books = create_warm_books()
    for position in PAIR:
        books.change(Position("x", position.symbol, 0))
    records = publish_bars(books, slice(WARM, None))
    assert len(records) == 30 * BARS_PER_DAY - WARM
    assert (records[-1].gross, records[-1].value_at_risk_99_1d, records[-1].status) == (0, 0, "ok")


def test_a_history_that_is_loaded_again_replaces_what_was_learned():
    books, shares = Books(PAIR), simulate_three_stocks()
    books.add(
        [
            copy_with_fields(shares["A"][:WARM], log_return=-shares["A"].rows["log_return"][:WARM]),
            shares["B"][:WARM],
        ]
    )
    wrong, expected = flatten_records(books.publish())[-1], replay_books(PAIR, shares)[WARM]
    books.add([copy_with_fields(shares["A"][: WARM + 1], generation=1), shares["A"][:WARM]])
    [record] = publish_bars(books, WARM, "B")
    assert wrong.variance_1d > 2 * expected.variance_1d
    assert (record.variance_1d, record.profit_today) == (expected.variance_1d, expected.profit_today)


def test_index_is_found_under_any_alias():
    [*_, last] = replay_books(
        [Position("x", "I:SPX", 1.0)], {"": copy_with_fields(simulate_three_stocks()["A"], symbol="^GSPC")}
    )
    assert (last.status, last.values) == ("ok", {"SPX": 1.0})


def test_tables_and_json_hold_the_records():
    books = Books([*PAIR, Position("y", "C", 1.0, limit=5.0), Position("y", "TYPO", 1.0)])
    books.add(simulate_three_stocks().values())
    batch = [*books.finish()][-1].take_last(2)
    records = batch.records()
    assert [decode_book(encode_book(record)) for record in records] == records
    for record, row in zip(records, build_book_table(batch).to_pylist(), strict=True):
        assert row.pop("faults") == ("TYPO: unknown" if record.book == "y" else None)
        assert row.items() <= msgspec.structs.asdict(record).items()
    assert [tuple(row.values()) for row in build_position_table(batch).to_pylist()] == [
        (record.book, record.time, symbol, value, record.contributions[symbol], value)
        for record in records
        for symbol, value in record.values.items()
    ]


def test_damaged_state_is_refused():
    data = bytearray(create_warm_books().save("member:A"))
    data[len(data) // 2] ^= 1
    for damaged in (bytes(data), b"", b"\xc1"):
        with pytest.raises(StateError, match="damaged"):
            Books().restore(damaged)


@pytest.mark.parametrize(
    "fields",
    ['"value": 1, "quantity": 1', '"limit": 1', '"value": "1"', '"value": 1, "time": "2024-01-02T10:00:00"'],
)
def test_a_bad_event_is_refused(fields):
    with pytest.raises(EventError):
        decode_positions(f'{{"book": "x", "symbol": "A", {fields}}}'.encode())


def test_nan_position_is_rejected():
    with pytest.raises(EventError):
        Books([Position("x", "A", float("nan"))])
