"""Checks against published results, on the data sets from which they were computed."""

import numpy as np
import pandas as pd
import pytest

from volstream.research import backtest
from volstream.research.forecasters.garch import fit_garch

pytestmark = pytest.mark.data


def test_har_and_harq_match_bollerslev_patton_and_quaedvlieg(data_directory):
    result = backtest(data_directory / "reference/SP500RM.csv", models=["har", "harq"])
    har, harq = result.scores.loc["har"], result.scores.loc["harq"]
    assert len(result.forecasts) == 3096
    assert round(har["mse"] * 1e8, 2) == 3.22
    assert round(har["qlike"], 3) == 0.140
    assert round(harq["mse"] / har["mse"], 2) == 0.83


@pytest.mark.parametrize("unit", [1, 0.01])
def test_fit_garch_matches_fiorentini_calzolari_and_panattoni(data_directory, unit):
    returns = pd.read_csv(data_directory / "reference/dem2gbp.csv")["rate"].to_numpy()
    fit = fit_garch(returns * unit)
    actual = (fit.mu / unit, fit.omega / unit**2, fit.alpha, fit.beta)
    assert actual == pytest.approx((-0.00619041, 0.0107613, 0.153134, 0.805974), rel=5e-5)
    assert fit.log_likelihood + len(returns) * np.log(unit) == pytest.approx(-1106.60788, abs=1e-5)


def test_backtest_outcomes_match_realized_variance_of_real_tape(data_directory):
    path = data_directory / "tapes/sp500.parquet"
    result = backtest(path, orats=data_directory / "orats/spx_hist_cores.csv", models="engine,implied,har")
    bars = pd.read_parquet(path)
    dates = bars["time"].dt.tz_localize(None).dt.normalize()
    opens = bars["open"].where(dates != dates.shift(), bars["close"].shift())
    squared_returns = np.log(bars["close"] / opens) ** 2 + np.log(opens / bars["close"].shift()) ** 2
    expected = squared_returns.groupby(dates).sum().shift(-1)[result.forecasts.index]
    np.testing.assert_allclose(result.forecasts["outcome"], expected, rtol=1e-9)
    assert len(result.forecasts) > 1300
