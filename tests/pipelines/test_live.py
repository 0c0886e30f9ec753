"""`live` through simulated days: its state, its tape, its warm-up, ORATS and Redis."""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import services
from prometheus_client import generate_latest
from support.fake_vendors import MINUTE, NEW_YORK, TOKEN, FakeResponse, parse_ny_time
from support.live_harness import SATURDAY, assert_same_forecasts, parse_new_york_time
from support.live_harness import harness as harness

import volstream
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.pipelines.live.session import LiveSession
from volstream.pipelines.live.state_store import LiveStateStore
from volstream.producers.live.recorder import TapeRecorder
from volstream.producers.vendors.errors import RefusedError, VendorError
from volstream.stream.errors import SettingsError, StateError
from volstream.stream.settings import EngineSettings
from volstream.stream.times import from_micros


def test_weekend_run_shows_last_close_even_with_vendor_down(harness):
    first = harness.run_live(SATURDAY)
    assert first["time"].iloc[-1] == parse_new_york_time("2024-11-22 16:00")
    assert first["valid_until"].iloc[-1] > parse_new_york_time("2024-11-25 09:35")
    harness.vendor.fault_injector = lambda _: FakeResponse(503)
    assert_same_forecasts(harness.run_live("2024-11-24 11:00"), first)


def test_restarts_and_outage_match_uninterrupted_run(harness):
    expected = harness.run_live("2024-11-21 14:02", "2024-11-22 11:01", state="other")
    runs = [
        harness.run_live("2024-11-21 14:02", "2024-11-21 14:33"),
        harness.run_live("2024-11-21 14:33:30", "2024-11-21 15:00"),
    ]
    harness.vendor.fault_injector = lambda request: (
        request.time < parse_ny_time("2024-11-22 10:40") and FakeResponse(429)
    )
    assert_same_forecasts(pd.concat([*runs, harness.run_live("2024-11-22 10:12", "2024-11-22 11:01")]), expected)
    assert sum(harness.session.engine.counts.values()) == harness.session.engine.counts["used"]


def test_recording_replays_to_identical_forecasts(harness):
    """The scenario has a delay, a halt, a missing last bar, ORATS, a warm-up, two symbols and a restart."""
    harness.vendor.delay = 15 * MINUTE
    options = {"symbols": ("SPX", "NDX"), "record": "tape.jsonl", "orats": TOKEN}
    warm_up = [f"spx={harness.write_fund_tape('2024-11-15 16:00')}"]
    harness.market.remove_bars(parse_ny_time("2024-11-22 14:05"), parse_ny_time("2024-11-22 14:20"))
    harness.market.remove_bars(parse_ny_time("2024-11-22 16:00"), parse_ny_time("2024-11-22 16:00"))
    runs = [
        harness.run_live("2024-11-22 13:32", "2024-11-22 17:00", warm_up=warm_up, **options),
        harness.run_live("2024-11-25 10:07", "2024-11-25 10:40", **options),
    ]
    forecasts, replayed = pd.concat(runs), volstream.replay(harness.directory / "tape.jsonl")
    first_live_time = replayed["symbol"].map(forecasts.groupby("symbol")["time"].min())
    assert_same_forecasts(replayed[replayed["time"] >= first_live_time], forecasts)
    assert (forecasts["reason"] == "no_trades").any() and forecasts["delay"].iloc[-1] == 900
    friday = replayed[(replayed["symbol"] == "SPX") & (replayed["time"] == parse_new_york_time("2024-11-22 16:00"))]
    assert friday["variance_to_close"].tolist() == [0]


@pytest.mark.parametrize(
    ("target_class", "method_name"),
    [(TapeRecorder, "append_batch"), (LiveSession, "_run_engine"), (LiveStateStore, "save_symbol")],
)
@pytest.mark.parametrize("failing_call", [1, 3])
def test_crash_after_any_step_loses_and_duplicates_nothing(
    harness, monkeypatch, target_class, method_name, failing_call
):
    time_range = "2024-11-22 15:42", "2024-11-22 17:00"
    expected = harness.run_live(*time_range, state="other", record="expected.jsonl")
    original, calls = getattr(target_class, method_name), []

    def call_then_crash(*arguments):
        calls.append(original(*arguments))
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(target_class, method_name, call_then_crash)
    with pytest.raises(KeyboardInterrupt):
        harness.run_live(*time_range, record="tape.jsonl")
    with (harness.directory / "tape.jsonl").open("ab") as tape:
        tape.write(b'{"type":"tick","sym')
    restart = from_micros(harness.timer.get_time()).astimezone(NEW_YORK)
    assert_same_forecasts(harness.run_live(f"{restart:%F %T}", time_range[1], record="tape.jsonl"), expected)
    assert (harness.directory / "tape.jsonl").read_bytes() == (harness.directory / "expected.jsonl").read_bytes()


def test_state_store_and_recorder_are_locked_exclusively(tmp_path):
    with closing(LiveStateStore(tmp_path)), pytest.raises(StateError, match="another `volstream live`"):
        LiveStateStore(tmp_path)
    with closing(TapeRecorder(tmp_path / "a.jsonl")), pytest.raises(SettingsError, match="another process"):
        TapeRecorder(tmp_path / "a.jsonl")


def test_unrecognized_files_are_rejected_and_unmodified(tmp_path):
    for name in ("live.sqlite", "notes.jsonl"):
        (tmp_path / name).write_text("my notes, which are not a database or a tape")
    with pytest.raises(StateError, match="--state"):
        LiveStateStore(tmp_path)
    with pytest.raises(SettingsError, match="not a recorded tape"):
        TapeRecorder(tmp_path / "notes.jsonl")
    assert (tmp_path / "notes.jsonl").read_text() == (tmp_path / "live.sqlite").read_text() != ""


def test_changed_settings_are_rejected_without_start_over(harness):
    before, changed_settings = harness.run_live(SATURDAY), EngineSettings(models=("har",))
    with pytest.raises(StateError, match="--start-over"):
        harness.run_live(SATURDAY, settings=changed_settings)
    harness.vendor.fault_injector = lambda _: FakeResponse(503)
    with pytest.raises(VendorError):
        harness.run_live(SATURDAY, settings=changed_settings, start_over=True, once=True)
    assert_same_forecasts(harness.run_live(SATURDAY), before)
    harness.vendor.fault_injector = None
    after = harness.run_live(SATURDAY, settings=changed_settings, start_over=True, history_days=3)
    assert_same_forecasts(harness.run_live(SATURDAY, settings=changed_settings), after)


def test_overlapping_fund_warm_up_matches_index_history(harness):
    expected = harness.run_live(SATURDAY, state="other", history_days=60)
    actual = harness.run_live(SATURDAY, warm_up=[harness.write_fund_tape("2024-11-19 12:00")])
    columns = ["price", "overnight_return", "rv_today_total", "variance_1d", "variance_22d"]
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-6)


@pytest.mark.parametrize(
    ("until", "history_days", "first_day"),
    [("2024-11-01 16:00", 6, 18), ("2024-11-15 16:00", 6, 18), ("2024-11-14 16:00", 8, 15)],
)
def test_non_overlapping_fund_warm_up_adds_no_overnight_return(harness, until, history_days, first_day):
    actual = harness.run_live(SATURDAY, warm_up=[harness.write_fund_tape(until)], history_days=history_days)
    first_vendor_day = actual[actual["time"].dt.day == first_day]
    assert set(first_vendor_day["reason"]) == {"missing_days"}
    assert not (first_vendor_day["overnight_return"].abs() > 1e-12).any()
    assert not actual["reason"].isin(["level_shift", "price_refused"]).any()
    assert actual["time"].iloc[0] < parse_new_york_time("2024-11-14 00:00")


def test_warm_up_is_applied_once_and_requires_unambiguous_symbol(harness, caplog):
    warm_up = [harness.write_fund_tape("2024-11-19 12:00")]
    first = harness.run_live(SATURDAY, warm_up=warm_up)
    assert_same_forecasts(harness.run_live(SATURDAY, warm_up=warm_up), first)
    assert "--start-over would use it" in caplog.text
    with pytest.raises(SettingsError, match="SPX="):
        harness.run_live(SATURDAY, symbols=("SPX", "NDX"), warm_up=warm_up)


def test_bar_uses_latest_snapshot_as_of_its_end_after_outage(harness):
    harness.vendor.fault_injector = lambda request: (
        parse_ny_time("2024-11-22 10:30") < request.time < parse_ny_time("2024-11-22 12:30") and FakeResponse(500)
    )
    forecasts = harness.run_live("2024-11-22 10:02", "2024-11-22 13:01", orats=TOKEN).set_index("time")
    for bar, snapshot_time in [
        ("2024-11-20 09:35", "2024-11-19 15:46"),
        ("2024-11-20 16:00", "2024-11-19 15:46"),
        ("2024-11-22 10:00", "2024-11-21 15:46"),
        ("2024-11-22 10:40", "2024-11-22 10:24"),
        ("2024-11-22 13:00", "2024-11-22 12:44"),
    ]:
        record = forecasts.loc[parse_new_york_time(bar)]
        assert record["iv_30d"] == pytest.approx(harness.orats.compute_iv(parse_ny_time(snapshot_time)) / 100)
        assert record["iv_age"] == (parse_ny_time(bar) - parse_ny_time(snapshot_time)) / 1e6
    exposition = generate_latest(harness.session.metrics.registry).decode()
    assert 'producer_polls_total{outcome="failed",source="massive"} 0' not in exposition
    assert 'orats_polls_total{outcome="ok"}' in exposition and "s3cret" not in exposition


def test_invalid_orats_token_fails_startup_but_outage_or_unknown_ticker_does_not(harness):
    with pytest.raises(RefusedError, match="--without-orats"):
        harness.run_live(SATURDAY, orats="wrong")
    harness.orats.tickers = ("NDX",)
    forecasts = harness.run_live(SATURDAY, symbols=("SPX", "NDX"), orats=TOKEN)
    assert forecasts.groupby("symbol")["iv_30d"].count().astype(bool).to_dict() == {"NDX": True, "SPX": False}
    harness.orats.fault_injector = lambda _: FakeResponse(503)
    assert len(harness.run_live(SATURDAY, "2024-11-23 12:00", orats=TOKEN, state="other"))


def test_live_fails_only_if_every_symbol_fails(harness):
    assert set(harness.run_live(SATURDAY, symbols=("NOPE", "SPX"))["symbol"]) == {"SPX"}
    with pytest.raises(VendorError, match="NOPE: the source has no bars"):
        harness.run_live(SATURDAY, symbols=("NOPE",))


@pytest.mark.services
def test_redis_is_resynchronized_after_data_loss_and_start_over(harness, tmp_path):
    with services.Redis(tmp_path / "redis", settings={"appendonly": "no", "save": ""}) as server:
        steps = [(parse_ny_time("2024-11-22 10:12"), server.kill), (parse_ny_time("2024-11-22 10:27"), server.start)]

        def run_due_step():
            if steps and harness.timer.get_time() >= steps[0][0]:
                steps.pop(0)[1]()

        with RedisStore(server.url, history_length=None) as store, volstream.Client(server.url) as client:
            forecasts = harness.run_live("2024-11-22 10:02", "2024-11-22 10:41", store=store, on_batch=run_due_step)
            assert not steps
            stored = client.history("SPX")
            assert [record.variance_1d for record in stored] == forecasts["variance_1d"].tolist()
            restarted = harness.run_live("2024-11-22 10:42", store=store, start_over=True, history_days=3)
            assert [record.variance_1d for record in client.history("SPX")] == restarted["variance_1d"].tolist()
            assert client.get("SPX", allow_stale=True).variance_1d == restarted["variance_1d"].iloc[-1]
