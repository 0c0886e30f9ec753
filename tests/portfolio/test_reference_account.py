"""`Books`, fed by an `Engine`, against an independent account of random true histories."""

from collections import defaultdict
from math import inf
from random import Random

import pytest
from support.book_runs import flatten_records
from support.random_histories import (
    ALL_FEATURES,
    DESKS,
    assert_matches_reference,
    generate_scenario,
    group_into_messages,
)

from volstream import Engine
from volstream.portfolio import Books


def run_scenario(scenario, seed):
    """Return each book's records. Symbols arrive in batches of random sizes, between restores from saved state."""
    rng, engine, saved_states, records = Random(seed), Engine(), {}, []
    options = {"base_currency": scenario.base_currency, "position_mode": scenario.position_mode}
    file_positions = scenario.positions if seed % 2 else []
    messages = [] if file_positions else group_into_messages(scenario.positions)
    books, remaining_events = Books(file_positions, **options), dict(scenario.events)
    while remaining_events:
        symbol, event_count = rng.choice(list(remaining_events)), rng.choice([1, 5, 60, 300])
        events = remaining_events.pop(symbol)
        if len(events) > event_count:
            remaining_events[symbol] = events[event_count:]
        send_until = events[:event_count].rows["time"].max() if remaining_events else inf
        while messages and messages[0][0] <= send_until:
            time, positions = messages.pop(0)
            books.change(positions, time)
        books.add([engine.run(events[:event_count])])
        records += flatten_records(books.publish())
        if rng.random() < 0.1:
            saved_states |= {name: books.save(name) for name in books.take_changed()}
            books = Books(**options)
            for state in rng.sample(list(saved_states.values()), len(saved_states)):
                books.restore(state)
            books.define(file_positions)
    records_by_book = defaultdict(list)
    for record in records + flatten_records(books.finish()):
        records_by_book[record.book].append(record)
    return records_by_book


def assert_parent_matches_flat_book(records_by_book):
    for parent, flat in zip(records_by_book["firm"], records_by_book["flat"], strict=True):
        assert (parent.time, parent.exception_dates) == (flat.time, flat.exception_dates)
        assert parent.value_at_risk_99_1d == pytest.approx(flat.value_at_risk_99_1d)
        assert sum(parent.child_contributions.values()) == pytest.approx(parent.value_at_risk_99_1d, abs=0.01)
        assert sum(parent.child_values.values()) == pytest.approx(parent.net, abs=0.01)


@pytest.mark.parametrize("features", [*((feature,) for feature in ALL_FEATURES), ALL_FEATURES], ids="+".join)
def test_books_match_reference_account(features):
    exception_count = 0
    for seed, position_mode in enumerate(["changes", "changes", "snapshot", "snapshot"]):
        scenario = generate_scenario(seed, features, position_mode)
        records_by_book = run_scenario(scenario, seed)
        for book in (*DESKS, "firm"):
            exception_count += assert_matches_reference(scenario, book, records_by_book[book])
        assert_parent_matches_flat_book(records_by_book)
    assert exception_count
