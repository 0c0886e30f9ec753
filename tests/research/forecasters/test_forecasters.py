"""Tests of the built-in forecasters: accuracy, scale equivariance and agreement with reference libraries."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
from arch import arch_model
from arch.univariate import ConstantMean
from sklearn.svm import SVR
from support.daily_data import make_daily_history

from volstream.research.backtesting.config import BacktestConfig
from volstream.research.backtesting.runner import compare_models, run_model
from volstream.research.backtesting.walk_forward import WalkForward
from volstream.research.forecasters.catalog import MODEL_CATALOG, resolve_model_requests
from volstream.research.forecasters.garch import fit_garch
from volstream.research.forecasters.svr_garch import IrwlsSvr, SvrGarch, cross_validate
from volstream.research.statistics.metrics import compute_qlike_losses, compute_r_squared

DAYS = make_daily_history(500).days
CONFIG = BacktestConfig(warm_up_days=300, refit_days=200)
DAILY_MODELS = [name for name, model in MODEL_CATALOG.items() if not model.get_skip_reason(DAYS, CONFIG)]
SCORED_ROWS = slice(299, -1)


def run_forecaster(name, days=DAYS, config=CONFIG):
    return run_model(MODEL_CATALOG[name], WalkForward(days, config))


@pytest.mark.parametrize("name", DAILY_MODELS)
def test_model_beats_constant_forecast_with_bounded_bias(name):
    forecasts = run_forecaster(name)[SCORED_ROWS]
    outcomes = WalkForward(DAYS, CONFIG).outcomes[SCORED_ROWS]
    constant = np.full(len(outcomes), outcomes.mean())
    assert compute_qlike_losses(outcomes, forecasts).mean() < 0.85 * compute_qlike_losses(outcomes, constant).mean()
    assert 0.7 < np.mean(outcomes / forecasts) < 1.4


@pytest.mark.parametrize("name", [name for name in DAILY_MODELS if not MODEL_CATALOG[name].is_slow])
def test_forecasts_are_scale_equivariant(name):
    # A power of two scales exactly, so rounding cannot change a tree's split or a network's growth.
    factor = 2.0**-7
    scaled_days = DAYS.assign(
        variance=DAYS["variance"] * factor**2,
        quarticity=DAYS["quarticity"] * factor**4,
        **{"return": DAYS["return"] * factor},
    )
    np.testing.assert_allclose(run_forecaster(name, scaled_days) / factor**2, run_forecaster(name), rtol=1e-6)


@pytest.mark.parametrize("name", ["mlp", "rbf", "lstm", "modwt-mars"])
def test_return_model_learns_sinusoidal_pattern(name):
    returns = 0.01 * np.sin(np.arange(500) / 2) + np.random.default_rng(0).normal(0, 0.002, 500)
    days = DAYS.assign(variance=1e-4, **{"return": returns})
    config = replace(CONFIG, target="return")
    assert compute_r_squared(returns[300:], run_forecaster(name, days, config)[SCORED_ROWS]) > 0.5


@pytest.mark.parametrize("name", [name for name in DAILY_MODELS if not MODEL_CATALOG[name].is_slow])
def test_forecasts_stay_finite_after_zero_variance_and_outlier(name):
    days = DAYS.copy()
    days.loc[days.index[200:240], ["variance", "quarticity", "return"]] = 0.0
    days.loc[days.index[350], ["variance", "quarticity", "return"]] = [1.0, 1.0, -1.0]
    assert np.isfinite(run_forecaster(name, days)[299:]).all()


def test_har_matches_ordinary_least_squares():
    variance = DAYS["variance"]
    inputs = sm.add_constant(np.column_stack([variance.rolling(days).mean() for days in (1, 5, 22)]))
    fit = sm.OLS(variance.to_numpy()[22:401], inputs[21:400]).fit()
    assert run_forecaster("har")[400] == pytest.approx(fit.predict(inputs[400]).item())


@pytest.mark.parametrize("asymmetric", [False, True])
def test_garch_forecasts_match_arch(asymmetric):
    returns = 100 * DAYS["return"].to_numpy()
    fit = fit_garch(returns, asymmetric)
    parameters = [fit.mu, fit.omega, fit.alpha, *[fit.gamma] * asymmetric, fit.beta]
    expected = arch_model(returns, o=int(asymmetric)).fix(parameters).forecast(horizon=5, start=400).variance
    np.testing.assert_allclose(fit.forecast_variances(returns, 5)[400:], expected.sum(axis=1), rtol=1e-6)


@pytest.mark.parametrize("width", [None, 1.5])
def test_irwls_svr_matches_scikit_learn(width):
    rng = np.random.default_rng(1)
    inputs = rng.lognormal(0, 0.6, (300, 2))
    targets = np.sqrt(inputs[:, 0]) + 0.5 * inputs[:, 1] + 0.2 * rng.standard_t(4, 300)
    kernel = {"kernel": "rbf", "gamma": 1 / (2 * width**2)} if width else {"kernel": "linear"}
    expected = SVR(C=1, epsilon=0.1, tol=1e-7, **kernel).fit(inputs, targets).predict(inputs)
    actual = IrwlsSvr(kernel_width=width).fit(inputs, targets).predict(inputs)
    assert np.abs(actual - expected).mean() < 0.003


def test_linear_svr_garch_recovers_omega_alpha_and_beta():
    inputs = np.random.default_rng(2).lognormal(-9, 1, (500, 2))
    fit = SvrGarch.fit(IrwlsSvr(epsilon=0.001), inputs, 2e-5 + inputs @ [0.1, 0.8])
    assert fit.get_parameters() == pytest.approx({"omega": 2e-5, "alpha": 0.1, "beta": 0.8, "epsilon": 0.001}, rel=0.02)


def test_cross_validate_selects_best_kernel_width():
    inputs = np.random.default_rng(3).uniform(0, 4, (300, 2))
    candidates = [IrwlsSvr(kernel_width=width) for width in (0.02, 0.3, 30)]
    assert cross_validate(candidates, inputs, 2 + np.sin(3 * inputs[:, 0])).kernel_width == 0.3


@pytest.mark.parametrize("exit_code", [9, 0], ids=["iteration limit", "false success"])
def test_garch_keeps_last_converged_fit_and_reports_failures(monkeypatch, exit_code):
    def fit_short_windows_only(model, fit=ConstantMean.fit, **options):
        result = fit(model, **options)
        if len(model.y) <= 300:
            return result
        log_likelihood = result.loglikelihood if exit_code else -1e6
        return SimpleNamespace(params=result.params * 9, loglikelihood=log_likelihood, convergence_flag=exit_code)

    expected = run_forecaster("garch")[SCORED_ROWS]  # one fit, on the first 300 days
    monkeypatch.setattr(ConstantMean, "fit", fit_short_windows_only)
    result = compare_models(make_daily_history(500), resolve_model_requests("garch"), replace(CONFIG, refit_days=70))
    np.testing.assert_allclose(result.forecasts["garch"], expected)
    assert "Fits of garch that did not converge: 2." in result.notes[-1]


def test_garch_has_no_forecast_until_a_fit_converges():
    days = DAYS.assign(**{"return": np.where(np.arange(500) < 300, 0, DAYS["return"])})
    walk_forward = WalkForward(days, replace(CONFIG, refit_days=70))
    assert np.isnan(run_model(MODEL_CATALOG["garch"], walk_forward)[:369]).all()
    assert walk_forward.failed_fit_count
