import numpy as np
import pytest
from arch import arch_model
from arch.data import sp500

from volstream.models import RecursiveGarch


def simulate_garch_returns(seed, count=10_000, omega=0.02, alpha=0.1, beta=0.88):
    variance, returns = 1.0, []
    for shock in np.random.default_rng(seed).standard_normal(count).tolist():
        returns.append(variance**0.5 * shock)
        variance = omega + alpha * returns[-1] ** 2 + beta * variance
    return returns


def test_garch_recovers_simulated_parameters():
    estimates = []
    for seed in range(15):
        model = RecursiveGarch()
        for value in simulate_garch_returns(seed):
            model.learn_one(value)
        estimates.append(model.parameters)
    assert np.median(estimates, axis=0) == pytest.approx([0.02, 0.1, 0.88], abs=0.012)


def test_garch_tracks_maximum_likelihood_refits():
    returns = 100 * np.log(sp500.load()["Adj Close"]).diff().dropna().to_numpy()
    model, actual, expected = RecursiveGarch(), [], []
    for value in returns:
        actual += model.forecast(1)
        model.learn_one(value)
    for start in range(1000, len(returns), 126):
        fit = arch_model(returns[:start], mean="Zero").fit(disp="off")
        expected += list(arch_model(returns, mean="Zero").fix(fit.params).conditional_volatility[start:][:126] ** 2)
    actual, expected, squares = np.array(actual[1000:]), np.array(expected), returns[1000:] ** 2
    assert np.corrcoef(np.log(actual), np.log(expected))[0, 1] > 0.97
    assert np.mean(np.log(actual) + squares / actual) < np.mean(np.log(expected) + squares / expected) + 0.005
