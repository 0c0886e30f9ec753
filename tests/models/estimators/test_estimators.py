"""The contract tests that every estimator must pass."""

import copy

import numpy as np
import pytest
from river import checks

from volstream.models import HarRegressor, RbfNetwork, RecursiveGarch, WaveletRegressor
from volstream.stream.errors import SettingsError

RNG = np.random.default_rng(0)
STANDARD_DEVIATIONS = np.repeat(np.exp(RNG.normal(0, 0.7, 30)), 150)
RETURNS = STANDARD_DEVIATIONS * RNG.normal(size=len(STANDARD_DEVIATIONS))
FORECASTERS = [
    RecursiveGarch(),
    HarRegressor(),
    HarRegressor(steps=12),
    WaveletRegressor(),
    WaveletRegressor(steps=5, wavelet="la8", levels=3, kind="modwt"),
]
parametrize_forecasters = pytest.mark.parametrize("model", FORECASTERS, ids=lambda model: type(model).__name__)


def run_forecaster(model, returns):
    forecasts = []
    for value in returns:
        model.learn_one(value)
        forecasts += model.forecast(1)
    return np.array(forecasts)


@parametrize_forecasters
def test_forecaster_has_lower_qlike_than_a_constant(model):
    forecasts, true_variances = run_forecaster(model.clone(), RETURNS)[500:-1], STANDARD_DEVIATIONS[501:] ** 2
    loss, constant_loss = (
        np.mean(true_variances / forecast - np.log(true_variances / forecast) - 1)
        for forecast in (forecasts, true_variances.mean())
    )
    assert loss < constant_loss / 2


@parametrize_forecasters
@pytest.mark.parametrize("factor", [1e-4, 100])
def test_rescaling_returns_rescales_forecasts(model, factor):
    unscaled, scaled = (
        run_forecaster(model.clone(), RETURNS[:600]),
        run_forecaster(model.clone(), RETURNS[:600] * factor),
    )
    np.testing.assert_allclose(scaled, unscaled * factor**2, rtol=1e-6)


@parametrize_forecasters
def test_deep_copy_matches_the_original_and_forecast_has_no_side_effects(model):
    model = model.clone()
    assert model.forecast(2) == [0, 0]
    run_forecaster(model, RETURNS[:300])
    model_copy = copy.deepcopy(model)
    assert model.forecast(5) == model.forecast(5)
    np.testing.assert_array_equal(run_forecaster(model, RETURNS[300:400]), run_forecaster(model_copy, RETURNS[300:400]))


@parametrize_forecasters
def test_forecaster_stays_finite_and_recovers_after_zero_returns_and_a_spike(model):
    returns = np.r_[np.zeros(100), RETURNS[:200], np.zeros(3000), 100, RNG.normal(size=3000)]
    forecasts = run_forecaster(model.clone(), returns)[100:]
    assert (np.isfinite(forecasts) & (forecasts > 0)).all()
    assert 0.5 < np.median(forecasts[-500:]) < 2


@parametrize_forecasters
def test_learn_one_rejects_nan(model):
    with pytest.raises(ValueError, match="finite"):
        model.clone().learn_one(float("nan"))


def test_har_rejects_fewer_than_12_steps_a_day():
    assert HarRegressor(steps_a_day=12).steps_a_day == 12
    with pytest.raises(SettingsError, match="steps_a_day must be at least 12, not 11"):
        HarRegressor(steps_a_day=11)


@pytest.mark.parametrize("model", [*FORECASTERS, RbfNetwork(max_units=3)], ids=lambda model: type(model).__name__)
def test_estimator_passes_river_checks(model):
    for check in ("check_repr", "check_doc", "check_clone_same_class", "check_clone_is_idempotent"):
        getattr(checks.common, check)(model)
