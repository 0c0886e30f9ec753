"""Seeded true histories of prices and trades, the faulty feed that reports them, and a check of a book's records."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from math import inf, sqrt
from random import Random

import numpy as np
import pytest
from support.reference_account import (
    DAY,
    Bar,
    CorporateAction,
    Instrument,
    PriceHistory,
    ReferenceAccount,
    Trade,
    ValuationTime,
)

from volstream import EngineSettings
from volstream.stream.schema.book import Position
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.events import Adjustment, Clock, Reset, Tick
from volstream.stream.times import BAR, from_micros, to_micros

# 2024-01-09 to 2024-01-19. New York is closed on the 15th.
FIRST_DATE, LAST_DATE = 19731, 19741
# The books start after every exchange has had one session.
START_TIME = (FIRST_DATE + 1) * DAY - 2
DOMESTIC_SYMBOLS = {"A": "USD", "B": "USD", "C": "USD", "FUT": "USD"}
FOREIGN_SYMBOLS = {"SAP.DE": "EUR", "FUT.DE": "EUR", "VOD.L": "GBX", "7203.T": "JPY"}
RATES = {"EUR": ("EURUSD", 1.1), "GBX": ("GBPUSD", 1.3), "JPY": ("USDJPY", 145.0)}
DESKS = ("desk 1", "desk 2")
ALL_FEATURES = ("actions", "bad_prints", "halts", "late_start", "reloads", "currencies")


@dataclass
class Scenario:
    """`DESKS` have the parent `firm`, and the book `flat` holds the same positions as `firm`.

    `fault_intervals` are the times, by symbol, during which the feed's latest price is false.
    """

    base_currency: str
    position_mode: str
    histories: dict = field(default_factory=dict)
    events: dict = field(default_factory=dict)
    fault_intervals: dict = field(default_factory=lambda: defaultdict(list))
    trades: list = field(default_factory=list)
    positions: list = field(default_factory=list)


def generate_scenario(seed, features=ALL_FEATURES, position_mode="changes"):
    rng = Random(seed)
    scenario = Scenario(rng.choice(["USD", "EUR"]) if "currencies" in features else "USD", position_mode)
    currencies = DOMESTIC_SYMBOLS
    if "currencies" in features:
        currencies = dict(rng.sample([*DOMESTIC_SYMBOLS.items()], 2) + rng.sample([*FOREIGN_SYMBOLS.items()], 2))
        for code in sorted({*currencies.values(), scenario.base_currency} - {"USD"}):
            symbol, price = RATES[code]
            scenario.histories[symbol] = _generate_prices(rng, symbol, code, price, 0.005, FIRST_DATE - 1)
            scenario.events[symbol] = EventBatch.from_events(symbol, _build_events(symbol, scenario.histories[symbol]))
    for index, (symbol, currency) in enumerate(currencies.items()):
        _add_symbol(scenario, rng, symbol, currency, features, is_late="late_start" in features and index == 1)
    _add_trades(scenario, rng, currencies, has_cash="currencies" in features)
    return scenario


def _generate_prices(rng, symbol, currency, price, daily_volatility, first_date=FIRST_DATE):
    """A third of the days have a trend of three standard deviations, which causes exceptions but no outliers."""
    calendar = EngineSettings().get_symbol_calendar(symbol)
    dates, bars = calendar.sessions["date"], []
    indices = np.flatnonzero((dates >= first_date) & (dates <= LAST_DATE))
    for index in indices:
        times = calendar.build_bar_grid(slice(index, index + 1)).tolist()
        trend = rng.choice([-3, 0, 0, 0, 0, 3]) * daily_volatility / len(times)
        price *= 1 + rng.uniform(-0.3, 0.3) * daily_volatility * (calendar.name != "FX")
        for time in times:
            close = price * (1 + trend + rng.uniform(-1.7, 1.7) * daily_volatility / sqrt(len(times)))
            bars.append(Bar(time, int(dates[index]), price, close))
            price = close
    return PriceHistory(currency, dates[indices[0] - 1 : indices[-1] + 1].tolist(), bars)


def _scale_bars(bars, factor, first_date):
    return [
        bar._replace(open=bar.open * factor, close=bar.close * factor) if bar.date >= first_date else bar
        for bar in bars
    ]


def _add_symbol(scenario, rng, symbol, currency, features, is_late):
    """Each special event of a symbol has its own date, with an ordinary session before it."""
    history = scenario.histories[symbol] = _generate_prices(rng, symbol, currency, rng.uniform(20, 500), 0.012)
    if is_late:
        history.bars = [bar for bar in history.bars if bar.date >= FIRST_DATE + 3]
    dates = sorted({bar.date for bar in history.bars})[2:-1]
    dates, clock_times, bad_prints = rng.sample(dates, len(dates)), [], {}
    fault = rng.choice([None, *sorted({"bad_prints", "halts", "reloads"}.intersection(features))])
    fault_date = dates.pop()
    for date in dates[:3] if "actions" in features else ():
        kind = "roll" if symbol.startswith("FUT") else rng.choice(["split", "dividend"])
        factors = {"split": [1 / 2, 10 / 11, 5 / 6, 10], "dividend": [0.99, 0.75], "roll": [0.8, 1.02]}[kind]
        if date != _get_next_date(history, fault_date):
            history.actions.append(CorporateAction(date, kind, rng.choice(factors)))
            history.bars = _scale_bars(history.bars, history.actions[-1].factor, date)
    times = [bar.time for bar in history.bars if bar.date == fault_date]
    if fault == "halts":
        first, last = rng.choice([(10, 30), (0, 20), (40, len(times)), (0, len(times))])
        history.bars = [bar for bar in history.bars if bar.time not in times[first:last]]
        clock_times = times[first:last] * rng.randrange(2)
    if fault == "bad_prints":
        bad_prints = {time: rng.choice([0.7, 1.3]) for time in (rng.choice(times[5:-15]), times[-1])}
        history.bad_print_times = set(bad_prints)
        for index, (bar, next_bar) in enumerate(pairwise(history.bars)):
            if bar.time in bad_prints:
                if bar.date != next_bar.date:
                    # No later price reveals a session's true close, so it equals the last confirmed price.
                    history.bars[index] = bar._replace(close=bar.open)
                scenario.fault_intervals[symbol].append((bar.time, next_bar.time - 1))
    events = _build_events(symbol, history, bad_prints, clock_times)
    if fault == "reloads":
        events = _build_reloaded_feed(rng, symbol, history, fault_date, times[-1]) + events
        next_time = next(bar.time for bar in history.bars if bar.time > times[-1])
        scenario.fault_intervals[symbol].append((times[0], next_time - 1))
    scenario.events[symbol] = EventBatch.from_events(symbol, events)


def _get_next_date(history, date):
    return history.session_dates[history.session_dates.index(date) + 1]


def _build_reloaded_feed(rng, symbol, history, date, reset_time):
    """Return a feed that ends in a reset, and whose last day is 6% too high or follows a false split."""
    factor = 1.06 if "FUT" in symbol else rng.choice([1.06, 0.5])
    actions = history.actions + [CorporateAction(date, "split", factor)] * (factor == 0.5)
    bars = _scale_bars([bar for bar in history.bars if bar.time <= reset_time], factor, date)
    false_history = PriceHistory(history.currency, history.session_dates, bars, actions)
    return [*_build_events(symbol, false_history), Reset(symbol, from_micros(reset_time))]


def _build_events(symbol, history, bad_prints=None, clock_times=()):
    events = [Clock(symbol, from_micros(time)) for time in clock_times]
    for bar in history.bars:
        close = bar.close * (bad_prints or {}).get(bar.time, 1)
        events.append(Tick(symbol, from_micros(bar.time), close, bar.open))
    for action in history.actions:
        if action.ex_date <= history.bars[-1].date:
            time = from_micros(history.find_bar(inf, action.ex_date - 1).time + BAR)
            events.append(Adjustment(symbol, time, time, action.factor, action.kind))
    return sorted(events, key=lambda event: event.time)


def _add_trades(scenario, rng, currencies, has_cash):
    instruments = {}
    for desk in DESKS:
        instruments[desk] = [
            Instrument(symbol, *(("future", unit, currency, 50) if "FUT" in symbol else ("share", unit, currency)))
            for symbol, currency in rng.sample([*currencies.items()], 3)
            for unit in [rng.choice(["quantity", "quantity", "value", "local_value"])]
        ]
        if has_cash:
            currency = rng.choice(sorted(set(currencies.values()) - {"GBX"}))
            instruments[desk].append(Instrument(f"cash {currency}", "cash", "quantity", currency))
    bar_times = [bar.time for symbol in currencies for bar in scenario.histories[symbol].bars]
    close_times = [
        bar.time
        for symbol in currencies
        for bar, next_bar in pairwise(scenario.histories[symbol].bars)
        if bar.date != next_bar.date or bar.time in scenario.histories[symbol].bad_print_times
    ]
    times = {
        *rng.sample(bar_times, 8),
        *rng.sample(close_times, 4),
        *(time + rng.randrange(1, BAR) for time in rng.sample(bar_times, 8) + rng.sample(close_times, 4)),
        *(rng.randrange(FIRST_DATE + 1, LAST_DATE) * DAY + offset for offset in (-1, 0, rng.randrange(DAY))),
    }
    sizes = {}
    for time in [START_TIME, *sorted(time for time in times if time > START_TIME)]:
        for desk in DESKS:
            for index, instrument in enumerate(instruments[desk]):
                is_changed = (desk, instrument) not in sizes or rng.random() < 0.25
                if is_changed:
                    sizes[desk, instrument] = _draw_size(rng, instrument) * (index == 0 or rng.random() < 0.7)
                if is_changed or scenario.position_mode == "snapshot":
                    scenario.trades.append(Trade(time, desk, instrument, sizes[desk, instrument]))
    for trade in scenario.trades:
        if trade.size or scenario.position_mode == "changes":
            scenario.positions.append(_build_position(trade, book=trade.book, parent="firm"))
            position_id = f"{trade.book} {trade.instrument.symbol}"
            scenario.positions.append(_build_position(trade, book="flat", position_id=position_id))


def _draw_size(rng, instrument):
    amount = rng.choice([-1, 1, 1]) * rng.uniform(1e5, 1e6)
    if instrument.unit == "value":
        return amount
    amount *= 100 if instrument.currency in ("JPY", "GBX") else 1
    return (
        amount / 200 / instrument.multiplier if instrument.unit == "quantity" and instrument.kind != "cash" else amount
    )


def _build_position(trade, **fields):
    instrument = trade.instrument
    if instrument.unit == "quantity":
        fields |= {"quantity": trade.size, "multiplier": instrument.multiplier}
    else:
        fields |= {"value": trade.size}
    if instrument.unit == "local_value" or instrument.kind == "cash":
        fields |= {"currency": instrument.currency}
    return Position(symbol=instrument.symbol, time=from_micros(trade.time), instrument=instrument.kind, **fields)


def group_into_messages(positions):
    """Return the time and the positions of each message: all that one book changes at one time."""
    ordered = sorted(positions, key=lambda position: (position.time, position.book))
    groups = groupby(ordered, lambda position: (position.time, position.book))
    return [(to_micros(time), list(group)) for (time, _), group in groups]


def _is_unknowable(scenario, trades, time):
    """Return whether the feed's price at `time` is false, or a quantity is in the shares of a split still to come."""
    for symbol in {trade.instrument.symbol for trade in trades} & scenario.histories.keys():
        history = scenario.histories[symbol]
        if any(start <= time <= end for start, end in scenario.fault_intervals[symbol]):
            return True
        last_bar = history.find_bar(time, inf)
        if last_bar and history.compute_factor(last_bar.date, time // DAY, ["split"]) != 1:
            return True
    return False


def assert_matches_reference(scenario, book, records, stride=7):
    """Compare each close of `book`, and every `stride`th other record. Return the number of exceptions."""
    trades = [trade for trade in scenario.trades if book in (trade.book, "firm", "flat")]
    account = ReferenceAccount(scenario.histories, trades, scenario.base_currency)
    close_indices = [index for index, record in enumerate(records) if record.at_close]
    closes = [ValuationTime(time, time // DAY) for time in (to_micros(records[i].time) for i in close_indices)]
    assert {close.date for close in closes} >= set(range(FIRST_DATE + 7, LAST_DATE))
    exception_dates, tested_day_count, previous_pnl, is_revisable = [], 0, None, True
    for (first, last), (previous_close, close) in zip(pairwise(close_indices), pairwise(closes), strict=True):
        value_at_risk = records[first].value_at_risk_99_1d
        is_testable = value_at_risk > 0 and account.is_testable(previous_close, close)
        for record in records[last:first:-stride]:
            now, label = ValuationTime(to_micros(record.time), close.date), f"{book} at {record.time}"
            if _is_unknowable(scenario, trades, now.time):
                continue
            assert record.values == pytest.approx(account.compute_values(now.time), abs=0.01), label
            assert record.profit_today == pytest.approx(account.compute_pnl(previous_close, now), abs=0.01), label
            if is_testable and account.is_priced(now.time):
                expected = account.compute_hypothetical_pnl(previous_close, now)
                assert record.static_profit_today == pytest.approx(expected, abs=0.01), label
            if is_revisable:
                # Revisions are computed in single precision.
                assert record.static_profit_previous_day == pytest.approx(previous_pnl, abs=0.5), label
        # A revision does not reach the currency P&L of a holiday on which a false close was carried forward.
        is_revisable = not all(_is_unknowable(scenario, trades, time) for time in (previous_close.time, close.time))
        previous_pnl = None
        if is_testable:
            previous_pnl, tested_day_count = (
                account.compute_hypothetical_pnl(previous_close, close),
                tested_day_count + 1,
            )
            if -previous_pnl > value_at_risk:
                exception_dates.append(from_micros(close.time).date())
    assert (list(records[-1].exception_dates), records[-1].exception_days) == (exception_dates, tested_day_count), book
    return len(exception_dates)
