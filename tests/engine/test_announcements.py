"""Scheduled announcements raise the forecast, are estimated per symbol, and do not inflate later forecasts."""

from datetime import timedelta

import msgspec
import numpy as np
import pandas as pd
import pytest
from support.engine_runs import BARS_PER_DAY, make_bars, make_timestamp, merge_events, run_to_frame

from volstream import Announcement, Engine, EngineSettings
from volstream.models.losses import compute_qlike
from volstream.models.seasonality.multipliers import KIND_NAMES
from volstream.producers.simulator import simulate_market
from volstream.stream.calendar.announcements import load_built_in_schedule
from volstream.stream.schema.event_batch import TICK
from volstream.stream.times import from_micros

ROWS = make_bars(40, seed=1, start="2023-12-15", announcements=False)
FIRST_OPEN, FOMC = make_timestamp("09:30", "2023-12-15"), make_timestamp("14:00", "2024-01-31")


def run_with_events(*events, rows=ROWS, built_in=True):
    engine = Engine(EngineSettings(announcements=built_in))
    return run_to_frame(merge_events(rows, *events), engine=engine).set_index("time"), engine.counts


WITH_SCHEDULE, WITHOUT_SCHEDULE = run_with_events()[0], run_with_events(built_in=False)[0]


def test_every_built_in_kind_has_a_prior():
    assert {kind.decode() for kind in load_built_in_schedule()["kind"]} <= set(KIND_NAMES)


def test_fomc_statement_raises_the_forecast_of_its_bar():
    ratios = WITH_SCHEDULE.filter(like="variance_") / WITHOUT_SCHEDULE.filter(like="variance_")
    assert ratios["variance_5m"][FOMC] > 8
    assert ratios["variance_5m"][FOMC - timedelta(minutes=5)] < 1.2
    assert ratios["variance_1h"][FOMC] > 3
    assert ratios["variance_1d"][make_timestamp("16:00", "2024-01-30")] > 1.3
    record = WITH_SCHEDULE.loc[FOMC]
    assert (record["next_announcement"], record["next_announcement_time"]) == ("fomc", FOMC)
    assert WITH_SCHEDULE["next_announcement_time"][FOMC + timedelta(minutes=5)] > FOMC
    assert WITHOUT_SCHEDULE["next_announcement"].isna().all() and (WITHOUT_SCHEDULE["announcement_share_1d"] == 0).all()


def test_announcement_events_equal_the_built_in_schedule_and_duplicates_are_counted():
    schedule = [(from_micros(time), kind.decode()) for time, kind in load_built_in_schedule().tolist()]
    events = [
        Announcement("SIM", FIRST_OPEN, *row)
        for row in schedule
        if FIRST_OPEN < row[0] < FIRST_OPEN + timedelta(days=170)
    ]
    (from_events, _), (repeated, counts) = run_with_events(*events, built_in=False), run_with_events(*events)
    for records in (from_events, repeated):
        pd.testing.assert_frame_equal(records.drop(columns="settings"), WITH_SCHEDULE.drop(columns="settings"))
    assert counts["duplicate"] == len(events) > 20


def test_built_in_announcement_can_be_cancelled_or_moved_without_look_ahead():
    known_time, moved_time = make_timestamp("10:00", "2024-01-30"), FOMC + timedelta(hours=1)
    cancelled, _ = run_with_events(Announcement("SIM", known_time, FOMC, "fomc", cancelled=True))
    moved, _ = run_with_events(Announcement("SIM", known_time, moved_time, "fomc", moved_from=FOMC))
    before = WITH_SCHEDULE.index < known_time
    pd.testing.assert_frame_equal(moved[before], WITH_SCHEDULE[before])
    assert max(cancelled["variance_5m"][FOMC], moved["variance_5m"][FOMC]) < WITH_SCHEDULE["variance_5m"][FOMC] / 8
    assert moved["variance_5m"][moved_time] > 8 * cancelled["variance_5m"][moved_time]


def test_earnings_raise_overnight_variance_and_a_new_date_replaces_the_old():
    estimate, close = make_timestamp("16:05", "2024-01-22"), make_timestamp("16:00", "2024-01-24")
    dates = [estimate, close + timedelta(minutes=5), close + timedelta(minutes=30)]
    records, _ = run_with_events(*(Announcement("SIM", FIRST_OPEN, scheduled, "earnings") for scheduled in dates))
    assert records["earnings_share_1d"][: close - timedelta(days=1)].max() == 0
    assert 0.7 < records["earnings_share_1d"][close] <= records["announcement_share_1d"][close] < 0.9
    assert records["variance_overnight"][close] > 8 * WITH_SCHEDULE["variance_overnight"][close]


def test_over_limit_and_late_announcements_are_counted():
    kinds = [Announcement("SIM", FIRST_OPEN, FOMC, f"kind_{index}") for index in range(7)]
    excess_events = [Announcement("SIM", FIRST_OPEN, FOMC + timedelta(days=day), "kind_0") for day in range(1, 130)]
    past = Announcement("SIM", FOMC, FIRST_OPEN, "cpi")
    _, counts = run_with_events(*kinds, *excess_events, past)
    assert (counts["over_limit"], counts["late"]) == (1 + 6 + 129 - 128, 1)


@pytest.mark.parametrize("multiplier", [1.0, 30.0])
def test_event_multiplier_is_learned_and_does_not_inflate_the_next_day(multiplier):
    baseline_rows = make_bars(400, seed=2, ranges=False, jumps=False, announcements=False)
    rows, scheduled = baseline_rows.copy(), np.arange(40, len(baseline_rows), 10 * BARS_PER_DAY)
    extra_returns = np.zeros(len(rows))
    extra_returns[scheduled] = (multiplier**0.5 - 1) * np.log(
        baseline_rows["price"][scheduled] / baseline_rows["open"][scheduled]
    )
    rows["price"] *= np.exp(extra_returns.cumsum())
    rows["open"] *= np.exp(extra_returns.cumsum() - extra_returns)
    times = [from_micros(time) for time in rows["time"][scheduled - 1].tolist()]
    events = [Announcement("SIM", time - timedelta(days=9), time, "auction") for time in times]
    (records, _), (baseline, _) = (
        run_with_events(*events, rows=rows, built_in=False),
        run_with_events(rows=baseline_rows, built_in=False),
    )
    ratios = records.filter(like="variance_") / baseline.filter(like="variance_")
    assert 0.5 < ratios["variance_5m"].iloc[scheduled[-10:] - 1].mean() / multiplier < 2
    assert ratios["variance_1d"].iloc[scheduled[-10:] + 38].mean() == pytest.approx(1, abs=0.1)


def test_announcement_schedule_reduces_qlike():
    market = simulate_market(800, seed=4, implied=False, earnings=True)
    rows = market.batch.rows
    with_schedule, without_schedule = (
        run_with_events(rows=rows)[0],
        run_with_events(rows=rows[rows["kind"] == TICK], built_in=False)[0],
    )
    for horizon in ("1h", "1d", "5d"):
        true_variance, name = market.expected_variance(horizon)[200 * BARS_PER_DAY :], f"variance_{horizon}"
        loss, baseline_loss = (
            compute_qlike(true_variance, records[name][200 * BARS_PER_DAY :]).mean()
            for records in (with_schedule, without_schedule)
        )
        assert loss < 0.85 * baseline_loss


def test_change_attribution_sums_to_the_log_change_since_the_last_close():
    records = run_to_frame(simulate_market(60, seed=6, indexes=True).batch.rows)
    last_close = records["variance_1d"].where(records["at_close"]).ffill().shift()
    parts = records.filter(like="change_")[BARS_PER_DAY:]
    np.testing.assert_allclose(parts.sum(axis=1), np.log(records["variance_1d"] / last_close)[BARS_PER_DAY:], atol=1e-9)
    assert (parts.abs().max() > 0.01).all()


def test_large_gap_is_attributed_to_change_gap():
    rows = ROWS.copy()
    for name in ("price", "open", "high", "low"):
        rows[name][30 * BARS_PER_DAY :] *= 0.95
    record = run_to_frame(rows).iloc[30 * BARS_PER_DAY]
    assert record["change_gap"] > 0.9 * record.filter(like="change_").sum() > 1
    assert record["rv_today_total"] > 20 * record["rv_today_total_expected"]


def test_invalid_announcement_kind_is_rejected():
    event = msgspec.to_builtins(Announcement("SIM", FIRST_OPEN, FOMC, "Not a kind"))
    with pytest.raises(ValueError, match="kind"):
        Engine().update(event)
