"""`volstream books` on real servers, against the reference account of a random history."""

import signal

from support.pipeline import create_pipeline  # noqa: F401
from support.random_histories import DESKS, assert_matches_reference, generate_scenario, group_into_messages

from volstream.stream.schema.book import encode_position


def test_account_matches_reference_after_kill_and_redis_flush(pipeline, tmp_path):
    scenario, books_path = generate_scenario(1), tmp_path / "books.csv"
    books_path.write_text("book,symbol,value\nother,A,1\n")
    messages = [positions for _, positions in group_into_messages(scenario.positions) if positions[0].book in DESKS]
    records = ({"key": positions[0].book.encode(), "value": encode_position(positions)} for positions in messages)
    pipeline.send_raw_records(*records, topic="positions")
    pipeline.send_batches(*scenario.events.values())
    pipeline.consume_to_end(to_kafka=True)

    def start_books(**options):
        flags = ["--base-currency", scenario.base_currency, "--history=all", "--save-seconds=0", "--exit-at-end"]
        return pipeline.start_worker(tmp_path / "books.log", books_path, *flags, command="books", **options)

    def assert_books_match_reference():
        start_books().wait_for_exit()
        assert sum(
            assert_matches_reference(scenario, book, pipeline.client.book_history(book)) for book in (*DESKS, "firm")
        )

    crash_point = ("consumers.metrics.portfolio.PortfolioMetrics.record_published", "before", 3)
    start_books(crash_at=crash_point).wait_for_exit(-signal.SIGKILL)
    assert_books_match_reference()
    pipeline.delete_redis_keys()
    assert_books_match_reference()
