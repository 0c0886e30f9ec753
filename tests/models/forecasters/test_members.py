"""The contract tests that every base model must pass, each run as the only model with weight."""

import numpy as np
import pytest
from support.engine_runs import BARS_PER_DAY, PRICE_FIELDS, make_bars, make_noisy_events, scale_prices

from volstream import Engine, EngineSettings
from volstream.models.forecasters.registry import MEMBERS
from volstream.models.losses import compute_qlike
from volstream.stream.schema.event_batch import EventBatch
from volstream.stream.schema.forecast import HORIZONS

pytestmark = pytest.mark.parametrize("name", MEMBERS)
ROWS, SPLIT_INDEX = make_bars(150, seed=3, jumps=False, announcements=False), 40 * BARS_PER_DAY + 30


def make_single_model_engine(name):
    return Engine(EngineSettings(models=(name,), announcements=False))


def run_variances(engine, rows):
    records = engine.run(EventBatch("SIM", rows)).rows
    return np.column_stack([records[f"variance_{horizon}"] for horizon in HORIZONS])


def test_model_has_a_weight_per_horizon_and_record_columns(name):
    assert len(MEMBERS[name].prior_weights) == len(HORIZONS)
    last = make_single_model_engine(name).run(EventBatch("SIM", ROWS)).to_forecasts()[-1]
    model_columns = [getattr(last, f"{name}_{column}_1d") for column in ("variance", "weight", "qlike")]
    assert model_columns == pytest.approx([last.variance_1d, 1, last.qlike_1d])


def test_forecasts_are_finite_and_positive_on_noisy_events(name):
    engine = make_single_model_engine(name)
    variances = run_variances(engine, make_noisy_events(0))
    assert np.isfinite(variances).all() and (variances > 0).all()
    assert engine.latest("SIM").model_resets == 0


def test_forecasts_have_no_look_ahead(name):
    before, after = (
        run_variances(make_single_model_engine(name), rows)
        for rows in (ROWS, scale_prices(ROWS, slice(SPLIT_INDEX, None), 1.002))
    )
    assert (before[:SPLIT_INDEX] == after[:SPLIT_INDEX]).all() and (before[SPLIT_INDEX] != after[SPLIT_INDEX]).any()


def test_restored_model_matches_an_uninterrupted_run(name):
    engine, restored = make_single_model_engine(name), make_single_model_engine(name)
    run_variances(engine, ROWS[:SPLIT_INDEX])
    restored.restore(engine.save("SIM"))
    assert (
        run_variances(restored, ROWS[SPLIT_INDEX:]) == run_variances(make_single_model_engine(name), ROWS)[SPLIT_INDEX:]
    ).all()


def test_rescaling_returns_rescales_forecasts(name):
    scaled_rows = ROWS.copy()
    for field in PRICE_FIELDS:
        scaled_rows[field] = ROWS[field] ** 0.1
    np.testing.assert_allclose(
        run_variances(make_single_model_engine(name), scaled_rows),
        run_variances(make_single_model_engine(name), ROWS) / 100,
        rtol=1e-3,
    )


def test_model_has_lower_qlike_than_the_expanding_mean(name):
    squares = np.log(ROWS["price"] / np.roll(ROWS["price"], 1))[1:] ** 2
    daily_variances = squares[BARS_PER_DAY - 1 :].reshape(-1, BARS_PER_DAY).sum(axis=1)
    actual = run_variances(make_single_model_engine(name), ROWS)[
        BARS_PER_DAY - 1 : -1 : BARS_PER_DAY, HORIZONS.index("1d")
    ]
    expanding_mean = np.cumsum(daily_variances) / np.arange(1, len(daily_variances) + 1)
    assert (
        compute_qlike(daily_variances[30:], actual[30:]).mean()
        < compute_qlike(daily_variances[30:], expanding_mean[29:-1]).mean()
    )


def fill_with_nan(state):
    for field in state.dtype.names:
        if state[field].dtype.names:
            fill_with_nan(state[field])
        elif state[field].dtype.kind == "f":
            state[field] = np.nan


def test_diverged_model_is_reset_counted_and_excluded(name):
    engine, batch = Engine(), EventBatch("SIM", ROWS)
    engine.run(batch[:SPLIT_INDEX])
    fill_with_nan(engine.model_state("SIM")["members"][name])
    first, *_, last = engine.run(batch[SPLIT_INDEX:]).to_forecasts()
    assert (first.reason, first.model_resets, getattr(first, f"{name}_weight_1d")) == ("model_reset", 1, 0)
    assert first.variance_1d == pytest.approx(Engine().run(batch).rows["variance_1d"][SPLIT_INDEX], rel=0.25)
    assert (last.status, last.model_resets) == ("ok", 1)
    assert getattr(last, f"{name}_weight_1d") > 0
