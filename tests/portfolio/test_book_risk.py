"""The numbers, against the members' own records, plain NumPy and a market whose truth is known."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from support.book_runs import (
    BARS_PER_DAY,
    compute_forecasts,
    copy_with_fields,
    flatten_records,
    get_price_series,
    replay_books,
    replay_books_to_frame,
    simulate_three_stocks,
    to_correlation,
)

from volstream import Engine, replay
from volstream.portfolio import Books
from volstream.producers.simulator import simulate_market, simulate_markets
from volstream.stream.schema.book import Position
from volstream.stream.schema.forecast_batch import DETAIL_CODES, REASON_CODES
from volstream.stream.times import DAY

HEDGED = [Position("x", "A", 2e6), Position("x", "B", -1e6), Position("x", "C", 5e5)]
PLAIN = {"implied": False, "announcements": False, "jumps": False}


def compute_covariance(forecasts, horizon="1d"):
    books = Books()
    books.add(forecasts.values())
    return books.covariance(list(forecasts), horizon)


@pytest.mark.parametrize(("value", "side"), [(3e6, ""), (-3e6, "_short")])
def test_a_book_of_one_symbol_has_its_numbers(value, side):
    own = simulate_three_stocks()["B"].to_forecasts()
    records = replay_books([Position("x", "B", value)], simulate_three_stocks())
    assert len(records) == len(own)
    for book, record in zip(records, own, strict=True):
        for name in ("time", "valid_until", "status", "at_close", "exception_days"):
            assert getattr(book, name) == getattr(record, name)
        assert book.exceptions_99_1d == getattr(record, f"exceptions_99_1d{side}")
    for name in ("variance_1d", "variance_10d", "variance_to_close"):
        expected = [value**2 * getattr(record, name) for record in own]
        np.testing.assert_allclose([getattr(book, name) for book in records], expected, rtol=1e-9)
    losses = [
        f"{name}_{span}"
        for name in ("value_at_risk_99", "value_at_risk_975", "shortfall_975")
        for span in ("1d", "10d")
    ]
    for name in losses:
        expected = [abs(value) * getattr(record, name + side) for record in own]
        np.testing.assert_allclose([getattr(book, name) for book in records], expected, rtol=1e-9)
    expected = [abs(value) * getattr(record, f"value_at_risk_99_to_close{side}") for record in own]
    np.testing.assert_allclose([book.value_at_risk_99_to_close for book in records], expected, rtol=1e-9)
    expected = [value**2 * record.rv_today_total for record in own[BARS_PER_DAY:]]
    np.testing.assert_allclose([book.rv_today_total for book in records[BARS_PER_DAY:]], expected, rtol=1e-6)


def test_variance_and_contributions_are_those_of_the_covariance():
    last, values = replay_books(HEDGED, simulate_three_stocks())[-1], np.array([2e6, -1e6, 5e5])
    parts = values * (compute_covariance(simulate_three_stocks()) @ values)
    assert last.variance_1d == pytest.approx(parts.sum(), rel=1e-12)
    assert last.variance_10d == pytest.approx(values @ compute_covariance(simulate_three_stocks(), "10d") @ values)
    np.testing.assert_allclose(list(last.contributions.values()), parts / parts.sum() * last.value_at_risk_99_1d)
    assert (last.gross, last.net, last.values) == (3.5e6, 1.5e6, {"A": 2e6, "B": -1e6, "C": 5e5})
    assert last.value_at_risk_975_1d < last.value_at_risk_99_1d < last.shortfall_99_1d < last.shortfall_99_10d


def test_a_changing_correlation_is_tracked():
    def truth(times):
        return np.where(times // (40 * DAY) % 2, 0.85, 0.15)

    markets = simulate_markets(160, 2, {"A": PLAIN, "B": PLAIN}, correlation=truth)
    records = replay_books_to_frame(
        [Position(n, s, 1.0) for n in ("A", "B", "AB") for s in n], compute_forecasts(markets)
    )
    variances = records.pivot(index="time", columns="book", values="variance_to_close").iloc[
        20 * BARS_PER_DAY :: BARS_PER_DAY
    ]
    actual = (variances.AB - variances.A - variances.B) / (2 * np.sqrt(variances.A * variances.B))
    times = variances.index.as_unit("us").asi8
    settled = times % (40 * DAY) > 14 * DAY
    assert np.abs(actual - truth(times))[settled].mean() < 0.08


def test_a_close_hedge_stays_close():
    twins = {
        "A": simulate_three_stocks()["A"],
        "Z": copy_with_fields(simulate_three_stocks()["A"], symbol="Z"),
    }
    assert 0.995 < to_correlation(compute_covariance(twins))[0, 1] < 1


def test_large_covariance_is_well_conditioned_and_matches_dense_books():
    random, base = np.random.default_rng(0), simulate_three_stocks()["A"][: 8 * BARS_PER_DAY]
    common, gaps = base.rows["log_return"], base.rows["overnight_return"]
    forecasts = {
        f"S{number}": copy_with_fields(
            base,
            symbol=f"S{number}",
            log_return=0.6 * common + 0.8 * np.sqrt(base.rows["variance_5m"]) * random.normal(size=len(base)),
            overnight_return=gaps * random.normal(0.6, 0.8),
        )
        for number in range(1000)
    }
    books = Books()
    books.add(forecasts.values())
    assert not list(books.publish())
    covariance = books.covariance(list(forecasts), shrink=False)
    eigenvalues = np.linalg.eigvalsh(covariance)
    assert eigenvalues[0] > 0
    assert eigenvalues[-1] / eigenvalues[0] < 1e5
    values = random.normal(size=1000)
    books.define([Position("wide", symbol, value) for symbol, value in zip(forecasts, values, strict=True)])
    last = flatten_records(books.publish())[-1]
    assert last.variance_1d == pytest.approx(values @ covariance @ values, rel=1e-5)
    assert sum(last.contributions.values()) == pytest.approx(last.value_at_risk_99_1d)


def test_earnings_move_one_share_and_an_announcement_all():
    def with_last(**shares):
        doubled = {symbol: copy_with_fields(batch, -1, variance_1d=2e-4, **shares) for symbol, batch in quiet.items()}
        return compute_covariance(doubled)

    steady = {"variance_1d": 1e-4, "variance_overnight": 3e-5, "announcement_share_1d": 0}
    quiet = {
        symbol: copy_with_fields(batch, slice(-2, None), **steady) for symbol, batch in simulate_three_stocks().items()
    }
    usual = compute_covariance(quiet)
    earnings = with_last(announcement_share_1d=0.5, earnings_share_1d=0.5)
    np.testing.assert_allclose(earnings, usual + np.diag(np.diag(usual)), rtol=1e-6)
    assert with_last(announcement_share_1d=0.5, earnings_share_1d=0.0)[0, 1] > 1.4 * usual[0, 1]


def test_markets_whose_hours_do_not_overlap_take_their_daily_correlation():
    calendars = {"US": "XNYS", "US2": "XNYS", "JP": "XTKS"}
    markets = {symbol: PLAIN | {"calendar": calendar} for symbol, calendar in calendars.items()}
    forecasts = compute_forecasts(simulate_markets(200, 3, markets, correlation=0.5))
    # Tokyo's whole day comes to lie in New York's gap.
    tokyo = get_price_series(forecasts["JP"]).groupby(lambda time: time.date()).last()
    moves = np.log(tokyo).diff().reindex(get_price_series(forecasts["US"]).index.date).fillna(0).to_numpy()
    closes = forecasts["US"].rows["at_close"] > 0
    for symbol in ("US", "US2"):
        traded = np.nancumsum(forecasts[symbol].rows["log_return"]) + np.cumsum(moves * np.roll(closes, 1))
        forecasts[symbol] = copy_with_fields(forecasts[symbol], overnight_return=moves, price=np.exp(traded))
    days = np.diff(np.log(forecasts["US"].rows["price"][closes]), prepend=0)
    actual = to_correlation(compute_covariance(forecasts))
    assert actual[0, 2] == pytest.approx(np.corrcoef(days, moves[closes])[0, 1], abs=0.15)
    assert actual[0, 2] > 0.4
    assert np.linalg.eigvalsh(actual)[0] > 0
    records = replay_books_to_frame([Position("x", symbol, 1.0) for symbol in calendars], forecasts).set_index("time")
    assert set(get_price_series(forecasts["US"]).index[closes][1:]) <= set(records.index[records.at_close])
    assert records.index[records.at_close].floor("D").is_unique
    # In New York's hours, Tokyo has closed for the day.
    time = get_price_series(forecasts["US"]).index[-5 * BARS_PER_DAY - 10]
    alone = replay_books_to_frame([Position("x", "US", 1.0), Position("x", "US2", 1.0)], forecasts).set_index("time")
    assert records.variance_to_close[time] == pytest.approx(alone.variance_to_close[time], rel=0.1)


def test_profit_and_exceptions_are_those_of_the_closes():
    forecasts = simulate_three_stocks()
    crash = slice(20 * BARS_PER_DAY + 5, None)
    crashed = copy_with_fields(forecasts["A"], crash, price=forecasts["A"].rows["price"][crash] * 0.9)
    crashed.rows["previous_close"][21 * BARS_PER_DAY :] *= 0.9
    forecasts = forecasts | {"A": crashed}
    positions = [Position("x", "A", 1e6), Position("x", "B", quantity=-3, multiplier=50)]
    closes = [book for book in replay_books(positions, forecasts) if book.at_close]
    a, b = (get_price_series(forecasts[symbol]).iloc[BARS_PER_DAY - 1 :: BARS_PER_DAY] for symbol in "AB")
    profit = (1e6 * a.pct_change() - 150 * b.diff()).iloc[1:]
    np.testing.assert_allclose([book.profit_today for book in closes[1:]], profit)
    np.testing.assert_allclose([book.static_profit_today for book in closes[1:]], profit)
    np.testing.assert_allclose([book.values["B"] for book in closes], -150 * b)
    exception_times = profit.index[-profit > [book.value_at_risk_99_1d for book in closes[:-1]]]
    assert closes[20].time in exception_times
    assert closes[-1].exception_dates == tuple(exception_times.date)
    assert (closes[-1].exceptions_99_1d, closes[-1].exception_days) == (len(exception_times), 29)
    assert closes[0].static_profit_today is None
    assert any(later.tail_scale < book.tail_scale for book, later in pairwise(closes))
    assert closes[20].tail_scale > 1.03 * closes[19].tail_scale


def test_a_trade_counts_in_the_profit_from_its_time_and_not_in_the_static_profit():
    price = get_price_series(simulate_three_stocks()["A"])
    traded, close = 10 * BARS_PER_DAY + 20, 11 * BARS_PER_DAY - 1
    positions = [Position("x", "A", quantity=10), Position("x", "A", quantity=30, time=price.index[traded])]
    records, price = replay_books(positions, simulate_three_stocks()), price.to_numpy()
    assert records[traded - 1].net == pytest.approx(10 * price[traded - 1])
    assert records[traded].net == pytest.approx(30 * price[traded])
    static = 10 * (price[close] - price[close - BARS_PER_DAY])
    assert records[close].static_profit_today == pytest.approx(static)
    assert records[close].profit_today == pytest.approx(static + 20 * (price[close] - price[traded]))


def test_a_split_changes_nothing_for_those_who_held_before_it():
    batch, after = simulate_three_stocks()["A"], slice(10 * BARS_PER_DAY, None)
    prices = {name: batch.rows[name][after] / 4 for name in ("price", "previous_close")}
    split_time = batch.rows["time"][after.start - 1]
    split = {"A": copy_with_fields(batch, after, **prices, price_factor=0.25, split_factor=0.25, split_time=split_time)}
    held = [Position("shares", "A", quantity=100), Position("value", "A", 1e5)]
    actual, expected = (replay_books_to_frame(held, forecasts) for forecasts in (split, {"A": batch}))
    for name in ("gross", "profit_today", "value_at_risk_99_1d", "rv_today_total"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-6)
    books = Books()
    books.define(held[:1], now=int(batch.rows["time"][-BARS_PER_DAY]))
    books.add(split.values())
    assert flatten_records(books.finish())[-1].gross == pytest.approx(100 * split["A"].rows["price"][-1])


def test_unconfirmed_price_is_shown_but_not_learned():
    batch, index = simulate_three_stocks()["A"], 20 * BARS_PER_DAY + 30
    price = batch.rows["price"][index]
    unconfirmed_fields = {"reason": REASON_CODES.index("level_shift"), "detail": DETAIL_CODES.index("move_in_doubt")}
    corrected = copy_with_fields(batch, index + 1, price_revised=True)
    halved, doubled = (
        replay_books(
            HEDGED,
            simulate_three_stocks()
            | {
                "A": copy_with_fields(
                    corrected, index, price=price * scale, log_return=np.log(scale), **unconfirmed_fields
                )
            },
        )
        for scale in (0.5, 2)
    )
    assert (halved[index].status, halved[index].faults) == ("degraded", {"A": "move_in_doubt"})
    assert halved[index].profit_today < -9e5
    assert halved[index + 1 :] == doubled[index + 1 :]
    assert halved[index + 1].rv_today_total < halved[index].rv_today_total / 100


@pytest.mark.parametrize(("bar_count", "expected_day_count"), [(5, 1), (40, 2)])
def test_days_with_a_negative_price_are_skipped_with_their_cause(bar_count, expected_day_count):
    events, start = simulate_market(20, implied=False, announcements=False).batch, 15 * BARS_PER_DAY + 38
    for name in ("price", "open", "high", "low"):
        events.rows[name][start : start + bar_count] = -5.0
    forecasts = Engine().run(events)
    last = replay_books([Position("x", events.symbol, quantity=10)], {events.symbol: forecasts})[-1]
    assert list(last.skipped_dates.values()) == ["non_positive_price"] * expected_day_count
    assert last.exception_days == forecasts.rows["exception_days"][-1] == 19 - expected_day_count


def test_position_past_its_expiry_degrades_its_book():
    forecasts = simulate_three_stocks()
    expiry = get_price_series(forecasts["A"]).index[20 * BARS_PER_DAY].date()
    records = replay_books([Position("x", "A", quantity=10, delta=-0.4, expiry=expiry)], forecasts)
    assert records[21 * BARS_PER_DAY - 1].status == "ok"
    assert records[21 * BARS_PER_DAY].faults == {"A": "expired"}


@pytest.mark.parametrize("first_day", [0, 10, 12])
def test_quantity_is_in_the_shares_of_its_date_wherever_the_tape_starts(first_day, tmp_path):
    tape = simulate_market(20).tape()
    dates, prices = tape["time"].dt.date.unique(), ["open", "high", "low", "close"]
    tape.loc[10 * BARS_PER_DAY :, prices] /= 4
    symbol, path = tape["symbol"][0], tmp_path / "export.csv"
    path.write_text(f'"Positions as of 04:10 PM ET, {dates[15]:%Y/%m/%d}",\nSymbol,Quantity\n{symbol},400\n')
    dated = pd.DataFrame({"book": ["x"], "symbol": symbol, "quantity": 100, "time": str(dates[2])})
    splits = pd.DataFrame({"symbol": [symbol], "date": str(dates[10]), "factor": 0.25, "kind": "split"})
    tape = tape[first_day * BARS_PER_DAY :]
    exported, held = (replay(tape, books=books, adjustments=splits) for books in (path, dated))
    assert exported["net"].iloc[0] == pytest.approx((400 if first_day else 100) * tape["close"].iloc[0])
    assert [exported["net"].iloc[-1], held["net"].iloc[-1]] == pytest.approx([400 * tape["close"].iloc[-1]] * 2)
