"""`volstream.replay` on synthetic tapes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from support.sample_tapes import NEW_YORK, label_by_start, make_bar_frame, to_local_times, write_csv

from volstream import Clock, Engine, Forecast, Reset, Tick, VolstreamError, replay
from volstream.pipelines.replay import runner
from volstream.producers.files import reader
from volstream.producers.files.errors import TapeError
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.events import encode_events
from volstream.stream.schema.outcomes import OUTCOME_HORIZONS, RealizedOutcomes

BARS = make_bar_frame()


def assert_frames_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected.reset_index(drop=True), check_exact=True)


def assert_frame_matches_records(frame, records):
    assert list(frame.columns) == list(Forecast.__struct_fields__)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    assert [Forecast(*row) for row in rows] == records


def test_replay_equals_the_engine_fed_one_tick_at_a_time():
    engine = Engine()
    ticks = [Tick("SPX", bar.time, bar.close, bar.open, bar.high, bar.low) for bar in BARS.itertuples()]
    assert_frame_matches_records(replay(BARS), [record for tick in ticks for record in engine.update(tick)])


@pytest.mark.parametrize("thread_count", [1, 4])
def test_multi_symbol_replay_equals_single_symbol_replays_for_any_thread_count(monkeypatch, thread_count):
    tapes = [make_bar_frame(symbol=f"S{index:02}", seed=index)[: 30 + 10 * index] for index in range(20)]
    expected = pd.concat(map(replay, tapes))
    monkeypatch.setattr(runner, "get_thread_count", lambda: thread_count)
    monkeypatch.setattr(runner, "_EVENTS_PER_JOB", 25)
    monkeypatch.setattr(runner, "_MAX_CONCURRENT_SYMBOLS", 3)
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 10)
    assert_frames_equal(replay(pd.concat(tapes).sort_values("time")), expected)


def test_one_minute_bars_equal_their_five_minute_aggregates():
    one_minute_bars = make_bar_frame(minutes=1)
    aggregations = {"symbol": "first", "open": "first", "high": "max", "low": "min", "close": "last"}
    five_minute_bars = one_minute_bars.groupby(one_minute_bars["time"].dt.ceil("5min")).agg(aggregations)
    assert_frames_equal(replay(label_by_start(one_minute_bars, 1)), replay(five_minute_bars))


def test_start_and_end_labels_give_identical_forecasts():
    day = BARS[:78]
    forecasts = replay(to_local_times(label_by_start(day)))
    assert_frames_equal(forecasts, replay(day))
    prices = forecasts.set_index("time")["price"].tz_convert(NEW_YORK)
    assert [prices["2024-03-08 15:55"], prices["2024-03-08 16:00"]] == list(day["close"][-2:])


def test_two_bars_missing_at_noon_give_one_longer_return():
    forecasts = replay(label_by_start(BARS[:78].drop([30, 31])))
    assert list(forecasts["time"]) == list(BARS["time"][:78].drop([30, 31]))
    assert forecasts["log_return"][30] == pytest.approx(np.log(BARS["close"][32] / BARS["close"][29]))
    assert forecasts["missing_bars_today"].iloc[-1] == 2


def test_a_half_day_with_an_extra_row_has_42_bars_and_one_close():
    forecasts = replay(label_by_start(make_bar_frame(["2024-11-29"], hours=("09:30", "13:05"))))
    assert list(forecasts["variance_to_close"] == 0) == [False] * 41 + [True]
    assert forecasts.attrs["left_out"] == {"outside trading hours": 1}


def test_missing_closing_bar_matches_live_feed_closed_by_clock_event():
    ticks = [Tick("SPX", bar.time, bar.close, bar.open, bar.high, bar.low) for bar in BARS.itertuples()]
    ticks[77] = Clock("SPX", ticks[77].time)
    live = [record for record in Engine().update_many(ticks) if record.log_return is not None]
    assert_frame_matches_records(replay(BARS.drop(77)), live)


@pytest.mark.parametrize("first_day", ["2005-03-01", "1987-10-01"])
def test_thirteen_month_historical_tape_replays_every_bar(first_day):
    tape = simulate_market(275, 1, start=first_day).tape()
    forecasts = replay(to_local_times(label_by_start(tape)))
    assert list(forecasts["time"]) == list(tape["time"])
    assert forecasts["status"].iloc[-1] == "ok"


def test_bars_before_start_only_warm_up_models():
    assert_frames_equal(replay(BARS, start="2024-03-11", end="2024-03-11"), replay(BARS)[78:156])
    with pytest.raises(TapeError, match="ends before --from"):
        replay(BARS, start="2025-01-01")


def test_forecasts_do_not_depend_on_future_bars_or_same_day_orats_row():
    orats = pd.DataFrame({"tradeDate": ["2024-03-07", "2024-03-08", "2024-03-11"], "iv30d": [11.0, 12.0, 13.0]})
    forecasts = replay(BARS, orats=orats)
    assert list(forecasts["iv_30d"]) == [0.11] * 78 + [0.12] * 78 + [0.13] * 78
    changed = replay(pd.concat([BARS[:100], make_bar_frame(seed=5)[100:]]), orats=orats.replace(13.0, 50.0))
    assert_frames_equal(changed[:100], forecasts[:100])


def test_recorded_events_replay_in_recorded_order(tmp_path):
    events = simulate_market(4, 2, "^GSPC", fresh_implied=True).batch.to_events()
    ticks = [event for event in events if isinstance(event, Tick)]
    late_tick, other_symbol_tick = (
        Tick("^GSPC", ticks[3].time, 1.0),
        Tick("NDX", ticks[0].time, 9.5, finished=True, delay=900),
    )
    events = [
        *events[:50],
        late_tick,
        other_symbol_tick,
        Clock("^GSPC", ticks[60].time),
        Reset("^GSPC", ticks[60].time),
        *events,
    ]
    path = tmp_path / "live.jsonl"
    path.write_bytes(b"\n".join(map(encode_events, events)) + b'\n{"type":"tick","sym')
    forecasts = replay(path)
    assert_frame_matches_records(forecasts, sorted(Engine().update_many(events), key=lambda record: record.symbol))
    assert forecasts.attrs["left_out"] == {"unreadable": 1}
    assert list(replay(path, symbol="NDX")["price"]) == [9.5]


def test_a_tape_warms_up_a_recording(tmp_path):
    ticks = [
        Tick("SPX", bar.time.to_pydatetime(), bar.close, bar.open, bar.high, bar.low) for bar in BARS[100:].itertuples()
    ]
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(map(encode_events, ticks)))
    write_csv(BARS[:100], tmp_path / "b.csv")
    assert_frames_equal(replay(tmp_path), replay(BARS))


def test_engine_continues_across_replays_and_live_updates():
    engine, expected = Engine(), replay(BARS)
    first, second = replay(BARS[:100], engine=engine), replay(BARS[90:200], engine=engine)
    assert_frames_equal(pd.concat([first, second]), expected[:200])
    assert second.attrs["counts"]["used"] < len(first) + 10
    ticks = [Tick("SPX", bar.time, bar.close, bar.open, bar.high, bar.low) for bar in BARS[200:].itertuples()]
    assert_frame_matches_records(expected[200:], engine.update_many(ticks))
    with pytest.raises(TapeError, match="the last bar that the engine had seen"):
        replay(BARS, engine=engine)
    with pytest.raises(VolstreamError, match="its own settings"):
        replay(BARS, engine=engine, calendar="XLON")


def test_outcomes_do_not_depend_on_job_size(monkeypatch):
    tapes = [simulate_market(days, days, f"S{days}", implied=False).tape() for days in (150, 3, 220)]
    monkeypatch.setattr(runner, "_EVENTS_PER_JOB", 700)
    monkeypatch.setattr(runner, "_MAX_CONCURRENT_SYMBOLS", 2)
    monkeypatch.setattr(reader, "_MAX_CHUNK_ROWS", 500)
    actual = replay(pd.concat(tapes), outcomes=True)
    assert_frames_equal(actual.drop(columns=actual.filter(regex=r"^outcome_\d").columns), replay(pd.concat(tapes)))
    for tape in tapes:
        ticks = [Tick(bar.symbol, bar.time, bar.close, bar.open, bar.high, bar.low) for bar in tape.itertuples()]
        expected, is_symbol = (
            RealizedOutcomes.from_records(Engine().update_many(ticks)),
            actual["symbol"] == tape["symbol"][0],
        )
        for horizon in OUTCOME_HORIZONS:
            np.testing.assert_allclose(
                actual.loc[is_symbol, f"outcome_{horizon}"], expected.compute_variance(horizon), 1e-9
            )
    assert actual["outcome_63d"].count() == pytest.approx((150 + 220 - 2 * 63) * 78, abs=100)


def test_result_frame_is_writable():
    frame = replay(BARS)
    frame.iloc[0] = frame.iloc[1]
    assert_frames_equal(frame[:1], frame[1:2])


def test_a_model_can_learn_the_outcomes_from_the_named_inputs():
    tape = simulate_market(120, 4).tape()
    frame = replay(tape, outcomes=True, inputs=True, start="2010-02-01")
    inputs = frame.filter(like="input_")
    assert_frames_equal(inputs[:500], replay(tape[:2500], inputs=True, start="2010-02-01").filter(like="input_")[:500])
    assert np.isfinite(inputs).all(axis=None)
    has_outcome = frame["outcome_1h"].notna()
    targets = np.log(frame["outcome_1h"][has_outcome])
    assert (
        Ridge().fit(inputs[has_outcome][:5000], targets[:5000]).score(inputs[has_outcome][5000:], targets[5000:]) > 0.1
    )
