"""Tests of walk-forward targets, training windows and `BacktestConfig` validation."""

import numpy as np
import pytest
from support.daily_data import make_daily_history

from volstream.research import ResearchError
from volstream.research.backtesting.config import BacktestConfig
from volstream.research.backtesting.walk_forward import WalkForward


def test_outcomes_sum_variance_of_following_days():
    days = make_daily_history(200).days
    expected = days["variance"].rolling(5).sum().shift(-5)
    np.testing.assert_allclose(WalkForward(days, BacktestConfig(horizon=5)).outcomes, expected)


def test_outcomes_spanning_missing_days_are_nan():
    days = make_daily_history(200).days
    days.loc[days.index[150], "after_missing_days"] = True
    nan_rows = np.flatnonzero(np.isnan(WalkForward(days, BacktestConfig(horizon=3)).outcomes))
    assert nan_rows.tolist() == [147, 148, 149, 197, 198, 199]


@pytest.mark.parametrize("horizon", [1, 5])
def test_run_batch_trains_on_newest_completed_targets(horizon):
    config = BacktestConfig(horizon=horizon, train_days=120, warm_up_days=150)
    walk_forward = WalkForward(make_daily_history(400).days, config)
    folds = []

    def fit_predict(train, test):
        folds.append((train, test))
        return test

    forecasts = walk_forward.run_batch(np.ones(400), fit_predict)
    for train, test in folds:
        assert train.tolist() == list(range(test[0] - horizon - 119, test[0] - horizon + 1))
    assert np.isnan(forecasts[:149]).all()
    assert forecasts[149:].tolist() == list(range(149, 400))


def test_run_online_learns_each_target_on_its_end_day():
    learned_rows = []
    forecasts = WalkForward(make_daily_history(300).days, BacktestConfig(horizon=4)).run_online(
        np.ones(300), learned_rows.append, lambda row: row - learned_rows[-1]
    )
    assert set(forecasts[99:]) == {4}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"horizon": 0}, "horizon must be from 1 to 66 days, not 0"),
        ({"target": "price"}, "target must be one of"),
        ({"refit_days": 0}, "refit_days must be at least 1"),
        ({"train_days": 10}, "train_days must be at least 100"),
        ({"train_days": 10**6}, "train_days must be at most 10000"),
        ({"horizon": 22}, "has 300 usable trading days, and this backtest needs 760"),
    ],
)
def test_invalid_config_raises_research_error(settings, message):
    with pytest.raises(ResearchError, match=message):
        BacktestConfig(**settings).get_first_forecast_index(300)
