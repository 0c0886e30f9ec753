"""Tests of the metrics and statistical tests against reference libraries, published values and simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn import metrics as reference

from volstream.research.statistics import metrics
from volstream.research.statistics.model_comparison import (
    compute_hac_lag_count,
    compute_mcs_p_values,
    run_diebold_mariano_test,
)
from volstream.research.statistics.risk_tests import (
    classify_basel_zone,
    compute_residual_diagnostics,
    compute_value_at_risk,
    run_coverage_tests,
    run_shortfall_test,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_metrics_match_scikit_learn(rng):
    outcomes, forecasts = rng.lognormal(size=(2, 300))
    pair = outcomes, forecasts
    assert metrics.compute_qlike_losses(*pair).mean() == pytest.approx(reference.mean_gamma_deviance(*pair) / 2)
    assert metrics.compute_rmse(*pair) == pytest.approx(reference.root_mean_squared_error(*pair))
    assert metrics.compute_mape(*pair) == pytest.approx(reference.mean_absolute_percentage_error(*pair))
    assert metrics.compute_r_squared(*pair) == pytest.approx(reference.r2_score(*pair))


def test_zero_outcome_has_finite_loss_and_favours_lower_forecast():
    outcomes = np.array([0.0, 1.0])
    low, high = (metrics.compute_qlike_losses(outcomes, np.full(2, level))[0] for level in (1.0, 2.0))
    assert high - low == pytest.approx(np.log(2))
    assert metrics.compute_mape(outcomes, np.array([5.0, 1.5])) == 0.5


def test_chance_rate_equals_hit_rate_of_uninformative_forecast(rng):
    returns = rng.standard_normal(5001)
    always_zero = metrics.compute_directional_accuracy(returns[1:], np.zeros(5000), returns[:-1])
    assert always_zero.hit_rate == pytest.approx(0.75, abs=0.02)
    assert always_zero.chance_rate == pytest.approx(always_zero.hit_rate)
    assert metrics.compute_directional_accuracy(returns, returns, np.zeros(5001)) == pytest.approx((1, 0.5), abs=0.01)
    assert np.isnan(metrics.compute_directional_accuracy(returns, np.zeros(5001), np.zeros(5001)).hit_rate)


def test_diebold_mariano_matches_hac_regression(rng):
    first_losses, second_losses = rng.lognormal(size=(2, 500))
    fit = sm.OLS(first_losses - second_losses, np.ones(500)).fit(
        cov_type="HAC", cov_kwds={"maxlags": compute_hac_lag_count(500, 1)}
    )
    assert run_diebold_mariano_test(first_losses, second_losses).statistic == pytest.approx(
        fit.tvalues[0] * np.sqrt(499 / 500)
    )


def test_diebold_mariano_has_nominal_size_on_overlapping_targets(rng):
    def simulate_overlapping_losses():
        return np.convolve(rng.standard_normal(1009), np.ones(10), "valid")

    p_values = np.array(
        [
            run_diebold_mariano_test(simulate_overlapping_losses(), simulate_overlapping_losses(), 10).p_value
            for _ in range(300)
        ]
    )
    assert 0.02 < np.mean(p_values < 0.05) < 0.11


def test_mcs_excludes_worse_model_and_keeps_identical_models(rng):
    good_losses = rng.lognormal(size=400)
    losses = pd.DataFrame({"bad": good_losses + rng.uniform(size=400), "good": good_losses, "duplicate": good_losses})
    assert compute_mcs_p_values(losses, 1, 0).to_dict() == {"bad": 0, "good": 1, "duplicate": 1}


def test_kupiec_accepts_published_range_of_breaches():
    # Kupiec (1995): at 99% over 1,000 days, 5 to 16 breaches are not rejected at the 5% level.
    accepted = [count for count in range(30) if run_coverage_tests(np.arange(1000) < count, 0.01).kupiec_p > 0.05]
    assert accepted == list(range(5, 17))


def test_christoffersen_rejects_clustered_breaches_at_correct_rate():
    days = np.arange(1000)
    assert run_coverage_tests(days % 100 == 50, 0.01).christoffersen_p > 0.5
    assert run_coverage_tests((days >= 500) & (days < 510), 0.01).christoffersen_p < 1e-6


def test_classify_basel_zone_matches_published_thresholds():
    actual = [classify_basel_zone(count, 250, 0.01) for count in range(12)]
    assert actual == ["green"] * 5 + ["amber"] * 5 + ["red"] * 2
    assert classify_basel_zone(0, 3, 0.01) == "green"


@pytest.mark.parametrize("days", [250, 2000])
def test_shortfall_test_has_nominal_size_and_detects_underestimate(rng, days):
    var_thresholds = np.full(days, stats.t.ppf(0.975, 5))
    shortfall = np.full(days, stats.t.expect(args=(5,), lb=var_thresholds[0], conditional=True))
    samples = rng.standard_t(5, (1500, days))
    z_scores, p_values = np.array(
        [run_shortfall_test(losses, var_thresholds, shortfall, 0.025) for losses in samples]
    ).T
    assert z_scores.mean() == pytest.approx(0, abs=0.03)
    assert 0.03 < np.mean(p_values < 0.05) < 0.07
    # Acerbi and Szekely (2014) give -0.7 as the 5% point for 250 days.
    assert days != 250 or np.quantile(z_scores, 0.05) == pytest.approx(-0.7, abs=0.1)
    assert run_shortfall_test(1.6 * samples[0], var_thresholds, shortfall, 0.025).shortfall_p < 0.01


def test_value_at_risk_is_breached_at_nominal_rate(rng):
    returns = 0.02 * rng.standard_t(5, 200_000) / stats.t.std(5)
    assert np.mean(-np.expm1(returns) > compute_value_at_risk(np.array(0.02**2), 0.01)) == pytest.approx(0.01, rel=0.1)


def test_residual_diagnostics_detect_only_unmodelled_clustering(rng):
    variances = np.repeat(rng.lognormal(size=40), 50)
    returns = rng.standard_normal(2000) * np.sqrt(variances)
    correct_model = compute_residual_diagnostics(returns, variances)
    constant_model = compute_residual_diagnostics(returns, np.ones(2000))
    assert correct_model["kurtosis"] == pytest.approx(3, abs=0.3)
    assert correct_model["ljung_box_squares_p"] > 0.05
    assert constant_model["kurtosis"] > 4
    assert constant_model["ljung_box_squares_p"] < 1e-6
