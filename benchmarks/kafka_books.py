"""Measures a worker and `volstream books` together: a book's latency after its last tick, and resource usage.

python -m benchmarks.kafka_books [SYMBOLS]
"""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import psutil
from services import wait_until

from volstream import Client, Engine
from volstream.producers.simulator import simulate_market

from .support.kafka_environment import (
    BenchmarkFeed,
    KafkaEnvironment,
    capture_stream_appends,
    generate_bar_messages,
    make_symbol_names,
    run_consumers,
    start_kafka_environment,
)
from .support.measurement import print_measurement, print_ratio

POSITIONS_PER_BOOK = 20
LATENCY_BAR_COUNT, WARM_UP_BAR_COUNT = 100, 20
BOOK_COUNT, HELD_SYMBOL_COUNT, SIZING_BAR_COUNT = 1000, 500, 6


@contextmanager
def run_book_consumers(
    environment: KafkaEnvironment, namespace: str, books: list[list[str]]
) -> Iterator[BenchmarkFeed]:
    """Run a worker and a `books` process. Each element of `books` lists one book's symbols."""
    books_path = environment.directory / "books.csv"
    rows = (f"B{index},{symbol},1000\n" for index, constituents in enumerate(books) for symbol in constituents)
    books_path.write_text("book,symbol,value\n" + "".join(rows))
    command = environment.build_cli_command(namespace, "books", str(books_path), "--redis", environment.redis_url)
    with (
        run_consumers(
            environment, namespace, environment.build_worker_command(namespace, "--to-kafka"), command
        ) as feed,
        Client(environment.redis_url, namespace) as client,
    ):
        wait_until(
            lambda: [len(worker.partitions) for worker in client.list_book_workers()] == [4], "the books process"
        )
        yield feed


def measure_latency(environment: KafkaEnvironment) -> None:
    namespace, send_times = "latency", []
    with (
        run_book_consumers(environment, namespace, [make_symbol_names(POSITIONS_PER_BOOK)]) as feed,
        capture_stream_appends(environment, LATENCY_BAR_COUNT * (POSITIONS_PER_BOOK + 1)) as appends,
    ):
        for count, (*other_messages, last_message) in enumerate(
            generate_bar_messages(POSITIONS_PER_BOOK, LATENCY_BAR_COUNT), 1
        ):
            feed.measure_burst(other_messages, count)
            time.sleep(0.03)
            send_times.append(time.perf_counter())
            feed.send(*last_message)
            time.sleep(0.03)
        feed.flush()

    def compute_median_latency_ms(key: str) -> float:
        times = [append_time for name, append_time in appends if name.decode() == f"{namespace}:{key}"]
        return 1000 * median([end - start for start, end in zip(send_times, times, strict=True)][WARM_UP_BAR_COUNT:])

    book_ms = compute_median_latency_ms("book-history:B0")
    symbol_ms = compute_median_latency_ms(f"history:{make_symbol_names(POSITIONS_PER_BOOK)[-1]}")
    print_ratio("The last constituent's tick to its book, against its own record", book_ms, symbol_ms, "ms")


def measure_resource_usage(environment: KafkaEnvironment, symbol_count: int) -> None:
    namespace, names, rng = "sizing", make_symbol_names(symbol_count), random.Random(0)
    held_symbols = rng.sample(names, HELD_SYMBOL_COUNT)
    record_latencies, book_latencies = [], []

    def get_book_history_lengths() -> set[int]:
        pipeline = environment.redis.pipeline(transaction=False)
        for index in range(BOOK_COUNT):
            pipeline.xlen(f"{namespace}:book-history:B{index}")
        return set(pipeline.execute())

    def get_key_size_kb(key: str) -> float:
        return environment.redis.memory_usage(f"{namespace}:{key}", samples=0) / 1000

    with run_book_consumers(
        environment, namespace, [rng.sample(held_symbols, POSITIONS_PER_BOOK) for _ in range(BOOK_COUNT)]
    ) as feed:
        for count, records in enumerate(generate_bar_messages(symbol_count, SIZING_BAR_COUNT), 1):
            start = time.perf_counter()
            record_latencies.append(feed.measure_burst(records, count))
            wait_until(lambda count=count: get_book_history_lengths() == {count}, "the book records")
            book_latencies.append(time.perf_counter() - start)
            time.sleep(1)
        assert environment.get_history_lengths(namespace, symbol_count) == {SIZING_BAR_COUNT}
        memory_mb = [psutil.Process(process.pid).memory_info().rss / 1e6 for process in feed.consumer_processes]
        start = time.perf_counter()
        for process in feed.consumer_processes:
            process.terminate()
            assert process.wait() == 0
        shutdown_seconds = time.perf_counter() - start

        label = f"{symbol_count:,} symbols and {BOOK_COUNT:,} books of {POSITIONS_PER_BOOK}"
        print_measurement(f"{label}: a bar, until the last record is readable", median(record_latencies[1:]), "s")
        print_measurement(f"{label}: a bar, until the last book is readable", median(book_latencies[1:]), "s")
        print_measurement("Memory of the worker", memory_mb[0], "MB")
        print_measurement("Memory of the books", memory_mb[1], "MB")
        print_measurement("Saving everything and stopping", shutdown_seconds, "s")
        print_measurement("Redis, total", environment.redis.info("memory")["used_memory"] / 1e6, "MB")
        print_measurement(
            "Redis, a new symbol's state",
            sum(get_key_size_kb(f"partition:{partition}") for partition in range(12)) / symbol_count,
            "KB",
        )
        # A trained state compresses less than a new one.
        engine, events = Engine(), simulate_market(1000).batch
        engine.run(events)
        environment.redis.hset(f"{namespace}:warm", events.symbol, engine.save(events.symbol))
        print_measurement("Redis, a state after 1,000 days", get_key_size_kb("warm"), "KB")
        print_measurement(
            "Redis, a record of the history", get_key_size_kb(f"history:{names[0]}") / SIZING_BAR_COUNT, "KB"
        )
        print_measurement(
            "Redis, the states of the books",
            sum(get_key_size_kb(f"book-partition:{partition}") for partition in range(4)) / 1000,
            "MB",
        )
        print_measurement(
            "Redis, a record of a book's history", get_key_size_kb("book-history:B0") / SIZING_BAR_COUNT, "KB"
        )


def main(symbol_count: int = 20_000) -> None:
    with start_kafka_environment() as environment:
        measure_latency(environment)
        measure_resource_usage(environment, symbol_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
