"""Options data is validated before use. The weights of indexes and signals are learned, and old values decay."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from support.engine_runs import BARS_PER_DAY, make_bars, merge_events, run_to_frame

import volstream
from volstream import Engine, Implied, Signal, project
from volstream.models.losses import compute_qlike
from volstream.producers.simulator import simulate_market
from volstream.stream.errors import EventError
from volstream.stream.schema.event_batch import IMPLIED, INDEX, TICK, EventBatch
from volstream.stream.schema.events import decode_events
from volstream.stream.schema.rows import concatenate_records
from volstream.stream.times import from_micros

MARKET = simulate_market(700, seed=8, indexes=True)
ALL_EVENTS = MARKET.batch.rows
PRICES_ONLY, WITH_INDEXES, WITH_SNAPSHOTS = (
    ALL_EVENTS[np.isin(ALL_EVENTS["kind"], (TICK, kind))] for kind in (TICK, INDEX, IMPLIED)
)
BASELINE = run_to_frame(PRICES_ONLY)
WARM_UP_BARS = 100 * BARS_PER_DAY


def compute_loss(forecasts, horizon):
    return compute_qlike(MARKET.expected_variance(horizon), forecasts[f"variance_{horizon}"])[WARM_UP_BARS:].mean()


def get_bar_time(bar_index):
    return from_micros(int(MARKET.time[bar_index]))


@pytest.mark.parametrize("rows", [WITH_INDEXES, WITH_SNAPSHOTS], ids=["indexes", "snapshots"])
def test_valid_options_data_is_all_used_and_reduces_qlike(rows):
    engine = Engine()
    forecasts = run_to_frame(rows, engine=engine)
    assert engine.counts["used"] == len(rows)
    assert all(compute_loss(forecasts, horizon) < compute_loss(BASELINE, horizon) for horizon in ("1d", "5d", "22d"))


@pytest.mark.parametrize(("kind", "field"), [(IMPLIED, "iv_30d"), (IMPLIED, "iv_90d"), (INDEX, "value")])
@pytest.mark.parametrize("factor", [10, 100, 0.2, 0.01])
def test_implausible_value_is_counted_and_ignored(kind, field, factor):
    rows, engine = ALL_EVENTS[:30_000].copy(), Engine()
    bad_index = np.flatnonzero(rows["kind"] == kind)[-2]
    rows[field][bad_index] *= factor
    pd.testing.assert_frame_equal(run_to_frame(rows, engine=engine), run_to_frame(np.delete(rows, bad_index)))
    assert engine.counts["implausible"] == 1


def test_percentage_volatility_is_implausible_before_the_first_bar():
    engine = Engine()
    engine.update(Implied("SIM", get_bar_time(0), iv_30d=12))
    assert engine.counts["implausible"] == 1


def test_unknown_field_is_named_in_the_error():
    with pytest.raises(EventError, match="iv30d") as error_info:
        decode_events(b'{"type": "implied", "symbol": "SPX", "time": "2024-01-02T14:35:00Z", "iv30d": 0.12}')
    assert error_info.value.cause == "invalid"
    with pytest.raises(EventError, match="iv30d"):
        Engine().update({"type": "implied", "symbol": "SPX", "time": "2024-01-02T14:35:00Z", "iv30d": 0.12})


def test_real_options_data_rejects_bad_rows_and_keeps_real_spikes(data_directory):
    forecasts = volstream.replay(
        data_directory / "tapes/sp500.parquet", orats=data_directory / "orats/spx_hist_cores.csv"
    )
    assert forecasts.attrs["counts"]["implausible"] == 5
    implied = forecasts.set_index("time")["iv_30d"]
    assert implied["2014-10-01":"2014-10-31"].min() > 0.1
    assert implied["2018-02-06"].min() > 0.25
    assert implied["2020-03-17"].min() > 0.6


def test_index_applies_from_its_bar_and_expires():
    level = 2 * BASELINE["vol_22d"][WARM_UP_BARS]
    index = Implied("SIM", get_bar_time(WARM_UP_BARS) + timedelta(seconds=1), tenor="30d", index=level)
    forecasts = run_to_frame(merge_events(PRICES_ONLY, index))
    ratios = forecasts["variance_1d"] / BASELINE["variance_1d"]
    assert forecasts["index_30d"][WARM_UP_BARS : WARM_UP_BARS + 2].fillna(0).tolist() == [0, level]
    assert forecasts["iv_30d"].isna().all()
    assert ratios[WARM_UP_BARS] == 1 and ratios[WARM_UP_BARS + 1] > 1.3
    assert (ratios[WARM_UP_BARS + 14 * BARS_PER_DAY :] == 1).all() and forecasts["index_30d"][
        WARM_UP_BARS + 14 * BARS_PER_DAY :
    ].isna().all()


def test_index_that_arrives_after_its_bar_applies_at_the_next():
    late = Implied("SIM", get_bar_time(WARM_UP_BARS - 2), tenor="9d", index=0.2)
    forecasts = run_to_frame(
        concatenate_records(
            [PRICES_ONLY[:WARM_UP_BARS], EventBatch.from_events("SIM", [late]).rows, PRICES_ONLY[WARM_UP_BARS:]]
        )
    )
    assert forecasts["index_9d"].first_valid_index() == WARM_UP_BARS


@pytest.mark.parametrize("values", [{"iv_30d": 0.2}, {"tenor": "30d", "index": 0.2}])
def test_far_ahead_timestamp_does_not_block_later_observations(values):
    far_ahead, valid = (Implied("SIM", get_bar_time(WARM_UP_BARS) + timedelta(days=days), **values) for days in (30, 0))
    engine = Engine()
    engine.run(EventBatch("SIM", PRICES_ONLY[:WARM_UP_BARS]))
    engine.update_many([far_ahead, valid])
    [record] = engine.run(EventBatch("SIM", PRICES_ONLY[WARM_UP_BARS : WARM_UP_BARS + 1])).to_forecasts()
    assert (record.iv_30d or record.index_30d, engine.counts["late"]) == (0.2, 0)


def test_variance_risk_premium_uses_the_30_day_forecast_at_as_of():
    engine, close_index = Engine(), WARM_UP_BARS - 1
    engine.run(EventBatch("SIM", PRICES_ONLY[:WARM_UP_BARS]))
    projection = project(engine.latest("SIM"), engine.outlook("SIM"), get_bar_time(close_index) + timedelta(days=30))
    engine.update(Implied("SIM", get_bar_time(WARM_UP_BARS), iv_30d=0.2, as_of=get_bar_time(close_index)))
    premiums = engine.run(EventBatch("SIM", PRICES_ONLY[WARM_UP_BARS : WARM_UP_BARS + BARS_PER_DAY])).rows[
        "variance_risk_premium"
    ]
    assert np.ptp(premiums) == 0
    assert 0.2**2 - premiums[0] == pytest.approx(projection.calendar_vol**2, rel=0.02)


def run_with_signal(values, interval_bars):
    events = [
        Signal("SIM", get_bar_time(bar_index), "mine", values[bar_index])
        for bar_index in range(0, len(values), interval_bars)
    ]
    return run_to_frame(merge_events(PRICES_ONLY, *events))


def test_informative_signal_is_learned_in_any_unit():
    log_error = np.log(MARKET.expected_variance("1d") / BASELINE["variance_1d"]).to_numpy()
    forecasts = run_with_signal(5000 - 300 * log_error, 6)
    assert compute_loss(forecasts, "1d") < 0.6 * compute_loss(BASELINE, "1d")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_random_walk", [False, True])
def test_noise_signal_raises_qlike_by_under_half_a_percent(seed, is_random_walk):
    noise = np.random.default_rng(seed).normal(size=len(BASELINE))
    forecasts = run_with_signal(noise.cumsum() if is_random_walk else noise, BARS_PER_DAY)
    squared_returns = (
        BASELINE["log_return"] ** 2
        + BASELINE["overnight_return"].where(BASELINE["at_close"].shift(fill_value=False), 0) ** 2
    )
    for horizon, bar_count in (("1d", BARS_PER_DAY), ("5d", 5 * BARS_PER_DAY), ("22d", 22 * BARS_PER_DAY)):
        realized = squared_returns.rolling(bar_count).sum().shift(-bar_count)[WARM_UP_BARS:]
        signal_loss, baseline_loss = (
            compute_qlike(realized, frame[f"variance_{horizon}"][WARM_UP_BARS:]).mean()
            for frame in (forecasts, BASELINE)
        )
        assert signal_loss < 1.005 * baseline_loss


def test_fifth_signal_is_over_limit():
    engine = Engine()
    engine.update_many(Signal("SIM", get_bar_time(0), name, 1.0) for name in "abcde")
    assert (engine.counts["used"], engine.counts["over_limit"]) == (4, 1)


def test_run_with_inputs_returns_the_same_records_as_run():
    batch = MARKET.batch[:2000]
    records, inputs = Engine().run_with_inputs(batch)
    assert records.rows.tobytes() == Engine().run(batch).rows.tobytes()
    assert len(inputs) == len(records)
    assert (inputs["har_constant"] == 1).all() and np.ptp(inputs["options_short_tenor"]) > 0


def test_daily_history_reduces_cold_start_error():
    rows = make_bars(400, seed=9, jumps=False)
    days = run_to_frame(rows).assign(open=rows["open"], high=rows["high"], low=rows["low"])[: 380 * BARS_PER_DAY]
    daily = days.groupby(days.index // BARS_PER_DAY).agg(
        {"time": "last", "price": "last", "open": "first", "high": "max", "low": "min"}
    )
    history = [volstream.Tick("SIM", *day, daily=True) for day in daily.itertuples(index=False)]
    volatile_rows = rows.copy()
    for name in ("price", "open", "high", "low"):
        volatile_rows[name][380 * BARS_PER_DAY :] = (
            rows["price"][380 * BARS_PER_DAY]
            * (rows[name][380 * BARS_PER_DAY :] / rows["price"][380 * BARS_PER_DAY]) ** 3
        )
    engine = Engine()
    assert engine.update_many(history) == []
    full_history, daily_history, no_history = (
        run_to_frame(volatile_rows),
        run_to_frame(volatile_rows[380 * BARS_PER_DAY :], engine=engine),
        run_to_frame(volatile_rows[380 * BARS_PER_DAY :]),
    )
    errors = [
        abs(np.log(forecasts["variance_22d"].iloc[-1] / full_history["variance_22d"].iloc[-1]))
        for forecasts in (daily_history, no_history)
    ]
    assert errors[0] < min(0.15, errors[1] / 2)
    engine.update(history[0])
    assert engine.counts["late"] == 1
