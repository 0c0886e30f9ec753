"""Portfolio risk in `live`."""

import pytest
import services
from support.fake_vendors import FakeResponse, parse_ny_time
from support.live_harness import SATURDAY, parse_new_york_time
from support.live_harness import harness as harness

import volstream
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.pipelines.book_options import BookOptions
from volstream.pipelines.live.state_store import LiveStateStore
from volstream.portfolio import Books
from volstream.producers.files.side_files.positions import read_books

SYMBOLS = ("SPX", "NDX")


@pytest.fixture
def positions_path(tmp_path):
    (tmp_path / "books.csv").write_text("book,symbol,value\nlong,spx,1000\nspread,SPX,1000\nspread,NDX,-500\n")
    return tmp_path / "books.csv"


def get_latest_books(harness):
    return {record.book: record for update in harness.portfolio_updates for record in update.records}


def test_live_books_match_recording_after_crash_and_with_vendor_down(harness, positions_path, monkeypatch):
    options = {"books": positions_path, "record": "tape.jsonl"}
    harness.run_live("2024-11-22 15:02", "2024-11-22 15:21", SYMBOLS, **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LiveStateStore, "save_books", lambda *_: 1 / 0)
        harness.run_live("2024-11-22 15:42", symbols=SYMBOLS, **options)
    harness.run_live(SATURDAY, symbols=SYMBOLS, once=True, **options)
    books = Books(read_books(positions_path))
    books.add_records(volstream.Engine().update_many(harness.read_recorded_events()))
    expected = {record.book: record for batch in books.finish() for record in batch.take_last(1).records()}
    assert get_latest_books(harness) == expected and expected["spread"].time == parse_new_york_time("2024-11-22 16:00")
    harness.vendor.fault_injector = lambda _: FakeResponse(503)
    harness.run_live(SATURDAY, symbols=SYMBOLS, **options)
    assert get_latest_books(harness) == expected


def test_positions_file_is_reloaded_with_new_symbols_unless_invalid(harness, positions_path, caplog):
    positions_path.write_text("book,symbol,value\nold,SPX,1000\n")
    edits = [("10:06", "book,symbol\nnew,NDX\n"), ("10:11", "book,symbol,value\nnew,NDX,700\n")]

    def apply_due_edit():
        if edits and harness.timer.get_time() > parse_ny_time(f"2024-11-22 {edits[0][0]}"):
            positions_path.write_text(edits.pop(0)[1])

    harness.run_live("2024-11-22 10:02", "2024-11-22 10:21", books=positions_path, on_batch=apply_due_edit)
    assert "keeping the last valid version" in caplog.text
    assert [name for update in harness.portfolio_updates for name in update.removed_books] == ["old"]
    assert get_latest_books(harness)["old"].time == parse_new_york_time("2024-11-22 10:10")
    new_book = get_latest_books(harness)["new"]
    assert (new_book.time, new_book.gross) == (
        parse_new_york_time("2024-11-22 10:20"),
        700,
    ) and new_book.value_at_risk_99_1d > 0


def test_stale_constituent_degrades_only_its_book(harness, positions_path):
    harness.vendor.fault_injector = lambda request: (
        "NDX" in request.path and request.time > parse_ny_time("2024-11-22 10:06") and FakeResponse(500)
    )
    harness.run_live("2024-11-22 10:02", "2024-11-22 10:19", SYMBOLS, books=positions_path)
    books = get_latest_books(harness)
    assert books["spread"].time == books["long"].time == parse_new_york_time("2024-11-22 10:15")
    assert books["spread"].faults["NDX"] == "stale" and "stale" not in books["long"].faults.values()


@pytest.mark.services
def test_redis_receives_books_saved_by_earlier_run(harness, positions_path, redis_url, namespace):
    harness.run_live("2024-11-22 10:02", symbols=SYMBOLS, books=positions_path)
    with RedisStore(redis_url, namespace) as store, volstream.Client(redis_url, namespace) as client:
        harness.run_live("2024-11-22 10:02", "2024-11-22 10:11", SYMBOLS, books=positions_path, store=store)
        assert client.book("spread", allow_stale=True) == get_latest_books(harness)["spread"]
        assert client.announcements("SPX")[0].kind == "fomc_minutes"
        assert len(client.book_history("spread")) >= 100


@pytest.mark.services
def test_book_removed_during_redis_outage_is_deleted_from_redis(harness, positions_path, tmp_path):
    with services.Redis(tmp_path / "redis") as server:
        steps = [
            ("10:07", server.stop),
            ("10:12", lambda: positions_path.write_text("book,symbol,value\nlong,SPX,1000\n")),
            ("10:22", server.start),
        ]

        def run_due_step():
            if steps and harness.timer.get_time() >= parse_ny_time(f"2024-11-22 {steps[0][0]}"):
                steps.pop(0)[1]()

        with RedisStore(server.url) as store, volstream.Client(server.url) as client:
            harness.run_live(
                "2024-11-22 10:02",
                "2024-11-22 10:31",
                SYMBOLS,
                books=positions_path,
                store=store,
                on_batch=run_due_step,
            )
            assert client.books() == ["long"]


def test_edit_and_refusal_show_within_seconds_while_market_is_closed(harness, positions_path):
    edits = [("11:01", "book,symbol,value\nlong,SPX,much\n"), ("11:02", "book,symbol,value\nlong,SPX,3000\n")]
    first_seen_times = {}

    def apply_due_edit():
        if book := get_latest_books(harness).get("long"):
            first_seen_times.setdefault((book.gross, book.detail, book.interim), harness.timer.get_time())
        if edits and harness.timer.get_time() >= parse_ny_time(f"2024-11-23 {edits[0][0]}"):
            positions_path.write_text(edits.pop(0)[1])

    harness.run_live(SATURDAY, "2024-11-23 11:03", SYMBOLS, books=positions_path, on_batch=apply_due_edit)
    assert first_seen_times[1000, "positions_refused", True] < parse_ny_time("2024-11-23 11:01:15")
    assert first_seen_times[3000, None, True] < parse_ny_time("2024-11-23 11:02:15")


def test_base_currency_polls_rate_in_vendor_spelling_and_no_cash(harness, positions_path):
    positions_path.write_text("book,symbol,value,currency,instrument\nx,SPX,1000,,\nx,EUR,500,EUR,cash\n")
    harness.book_options = BookOptions("USD")
    harness.run_live("2024-11-22 10:02", "2024-11-22 10:06", books=positions_path)
    assert harness.session.feed.symbols == ["SPX", "EURUSD"]
    assert any("C:EURUSD" in request.path for request in harness.vendor.requests)
