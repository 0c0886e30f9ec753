"""The output depends on a symbol's events in order, and on nothing else."""

import numpy as np
import pytest
from support.engine_runs import BARS_PER_DAY, PRICE_FIELDS, make_bars, make_noisy_events, run_engine, scale_prices

from volstream import Engine
from volstream.stream.schema.event_batch import IMPLIED, TICK, EventBatch
from volstream.stream.schema.forecast import HORIZONS, MODELS

parametrize_seeds = pytest.mark.parametrize("seed", range(6))


def split_into_batches(rows, seed):
    split_indices = np.sort(np.random.default_rng(seed).integers(len(rows), size=40))
    return [EventBatch("SIM", chunk) for chunk in np.split(rows, split_indices)]


@parametrize_seeds
def test_output_is_independent_of_batch_boundaries(seed):
    rows, engine = make_noisy_events(seed), Engine()
    chunked_output = b"".join(engine.run(chunk).rows.tobytes() for chunk in split_into_batches(rows, seed))
    assert chunked_output == run_engine(rows).tobytes()


@parametrize_seeds
def test_single_event_updates_equal_one_batch(seed):
    rows = make_noisy_events(seed, days=12)
    batch = EventBatch("SIM", rows[~np.isnan(rows["price"])])
    engine = Engine()
    single_event_records = [record for event in batch.to_events() for record in engine.update(event)]
    assert single_event_records == Engine().run(batch).to_forecasts() == Engine().update_many(batch.to_events())
    assert engine.latest("SIM") == single_event_records[-1]


@parametrize_seeds
def test_output_is_unchanged_by_save_and_restore(seed):
    rows, engine, output = make_noisy_events(seed), Engine(), b""
    for chunk in split_into_batches(rows, seed):
        output += engine.run(chunk).rows.tobytes()
        saved, latest, engine = engine.save("SIM"), engine.latest("SIM"), Engine()
        assert engine.restore(saved) == "SIM"
        assert engine.latest("SIM") == latest
    assert output == run_engine(rows).tobytes()


@parametrize_seeds
def test_output_is_independent_of_other_symbols(seed):
    rows, engine, output = make_noisy_events(seed), Engine(), b""
    for chunk, other in zip(
        split_into_batches(rows, seed), split_into_batches(make_noisy_events(seed + 50), seed), strict=True
    ):
        engine.run(EventBatch("OTHER", other.rows))
        output += engine.run(chunk).rows.tobytes()
    assert output == run_engine(rows).tobytes()


@parametrize_seeds
def test_future_events_do_not_affect_past_records(seed):
    rows = make_noisy_events(seed)
    original = run_engine(rows)
    cutoff_time = original["time"][np.random.default_rng(seed).integers(BARS_PER_DAY, len(original) - BARS_PER_DAY)]
    changed = scale_prices(rows, rows["time"] > cutoff_time, 1.02)
    changed["iv_10d"][rows["time"] > cutoff_time] *= 3
    other, is_past = run_engine(changed), original["time"] <= cutoff_time
    assert other[is_past].tobytes() == original[is_past].tobytes()
    assert other["variance_1d"][-1] != original["variance_1d"][-1]


def test_early_snapshot_is_buffered_until_its_timestamp():
    rows = make_noisy_events(1)
    snapshot_index = np.flatnonzero(rows["kind"] == IMPLIED)[5]
    order = np.arange(len(rows), dtype=float)
    order[snapshot_index] -= 30.5
    assert run_engine(rows[order.argsort()]).tobytes() == run_engine(rows).tobytes()


@parametrize_seeds
def test_every_event_is_counted_once(seed):
    rows, engine = make_noisy_events(seed), Engine()
    engine.run(EventBatch("SIM", rows))
    engine.forget("SIM")
    assert sum(engine.counts.values()) - engine.counts["price_refused"] == len(rows)
    assert min(engine.counts[cause] for cause in ("duplicate", "price_refused", "invalid")) > 0


@parametrize_seeds
def test_output_is_unchanged_by_duplicate_events(seed):
    rows = make_noisy_events(seed)
    assert run_engine(np.repeat(rows, 2)).tobytes() == run_engine(rows).tobytes()


@parametrize_seeds
def test_record_invariants_hold_for_noisy_events(seed):
    records = run_engine(make_noisy_events(seed))
    assert (np.diff(records["time"]) > 0).all()
    assert (records["valid_until"] > records["time"]).all()
    term_structure = np.array([records[f"variance_{horizon}"] for horizon in HORIZONS])
    assert (term_structure > 0).all() and (np.diff(term_structure, axis=0) >= 0).all()
    assert (records["vol_1d"][records["detail"] == 0] < 2).all()
    assert (records["variance_to_close"] <= records["variance_1d"]).all()
    assert (records["variance_1d_low"] < records["variance_1d_high"]).all()
    for suffix in ("1d", "10d", "1d_short", "10d_short"):
        var_975 = records[f"value_at_risk_975_{suffix}"]
        assert (
            (var_975 > 0)
            & (var_975 <= records[f"value_at_risk_99_{suffix}"])
            & (var_975 <= records[f"shortfall_975_{suffix}"])
        ).all()
    weighted_variance = sum(records[f"{model}_weight_1d"] * records[f"{model}_variance_1d"] for model in MODELS)
    np.testing.assert_allclose(weighted_variance, records["variance_1d"], rtol=1e-12)


@pytest.mark.parametrize("factor", [0.01, 10])
def test_forecasts_scale_with_returns(factor):
    rows = make_bars(30, volatility=0.05, jumps=False, price=1.0)
    scaled_rows = rows.copy()
    for name in PRICE_FIELDS:
        scaled_rows[name] = rows[name] ** factor
    assert (rows["kind"] == TICK).all()
    for horizon in HORIZONS:
        name = f"variance_{horizon}"
        np.testing.assert_allclose(run_engine(scaled_rows)[name], run_engine(rows)[name] * factor**2, rtol=1e-4)
