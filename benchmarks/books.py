"""Times one bar of 500 symbols and 1,000 books, against a plain NumPy covariance update and quadratic forms."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from volstream import Engine
from volstream.portfolio import Books
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.book import Position
from volstream.stream.schema.book_batch import BOOK_HORIZONS
from volstream.stream.schema.forecast_batch import ForecastBatch

from .support.measurement import measure_medians, measure_seconds, print_measurement, print_ratio

SYMBOL_COUNT, BOOK_COUNT, ROUND_COUNT = 500, 1000, 25
_DECAY = 0.999


def simulate_forecast_batches(symbol_count: int, day_count: int) -> list[ForecastBatch]:
    """Return `symbol_count` copies of one simulated symbol's records, each with randomly scaled returns."""
    random, template = np.random.default_rng(0), Engine().run(simulate_market(day_count).batch)
    batches = [replace(template, symbol=f"S{index:03}", rows=template.rows.copy()) for index in range(symbol_count)]
    for batch in batches:
        batch.rows["log_return"] *= random.normal(0.6, 0.8, len(template))
    return batches


def build_numpy_baseline(weights: np.ndarray, form_count: int) -> Callable[[], object]:
    """Return a function that updates an EWMA covariance and evaluates `form_count` quadratic forms per book."""
    covariance, returns = np.eye(SYMBOL_COUNT), np.random.default_rng(1).normal(size=SYMBOL_COUNT)

    def process_bar() -> object:
        covariance[:] = _DECAY * covariance + (1 - _DECAY) * np.outer(returns, returns)
        return [np.einsum("bi,bi->b", weights @ covariance, weights) for _ in range(form_count)]

    return process_bar


def warm_up_books(batches: list[ForecastBatch], weights: np.ndarray) -> tuple[Books, Iterator[list[ForecastBatch]]]:
    """Return warmed-up books with one row of `weights` each, and an iterator over the remaining bars."""
    books, warm_up_bar_count = Books(), len(batches[0]) - 2 * ROUND_COUNT
    books.add(batch[:warm_up_bar_count] for batch in batches)
    list(books.publish())
    nonzero_indices = zip(*(axis.tolist() for axis in np.nonzero(weights)), strict=True)
    books.define(
        Position(f"B{row}", batches[index].symbol, float(weights[row, index])) for row, index in nonzero_indices
    )
    list(books.publish())
    return books, iter(
        [
            [batch[index : index + 1] for batch in batches]
            for index in range(warm_up_bar_count, warm_up_bar_count + 2 * ROUND_COUNT)
        ]
    )


def process_next_bar(books: Books, bars: Iterator[list[ForecastBatch]], as_records: bool = False) -> None:
    books.add(next(bars))
    outputs = [batch.records() if as_records else batch for batch in books.publish()]
    assert sum(map(len, outputs)) == len(books.names)


def measure_record_seconds(books: Books, bars: Iterator[list[ForecastBatch]], round_count: int) -> float:
    """Return the median seconds per bar, including the conversion of each record to a Python object."""
    return median(measure_seconds(lambda: process_next_bar(books, bars, as_records=True)) for _ in range(round_count))


def main() -> None:
    random, batches = np.random.default_rng(2), simulate_forecast_batches(SYMBOL_COUNT, 6)
    for position_count in (SYMBOL_COUNT, 50):
        weights = random.normal(size=(BOOK_COUNT, SYMBOL_COUNT)) * (
            random.random((BOOK_COUNT, SYMBOL_COUNT)).argsort() < position_count
        )
        books, bars = warm_up_books(batches, weights)
        trials = {
            "volstream": partial(process_next_bar, books, bars),
            "one": build_numpy_baseline(weights, 1),
            "all": build_numpy_baseline(weights, len(BOOK_HORIZONS)),
        }
        seconds = measure_medians(
            {name: partial(measure_seconds, trial) for name, trial in trials.items()}, ROUND_COUNT
        )
        label = f"A bar of {SYMBOL_COUNT} symbols and {BOOK_COUNT:,} books of {position_count} positions"
        for baseline, description in (("one", "the one-day form alone"), ("all", "the forms of all three horizons")):
            print_ratio(f"{label}, against {description}", seconds["volstream"] * 1e3, seconds[baseline] * 1e3, "ms")
        print_measurement("  with each record as a Python object", measure_record_seconds(books, bars, 5) * 1e3, "ms")
    books, bars = warm_up_books(batches[:13], np.ones((1, 13)))
    print_measurement("A bar of one book of 13 positions", measure_record_seconds(books, bars, ROUND_COUNT) * 1e6, "µs")


if __name__ == "__main__":
    main()
