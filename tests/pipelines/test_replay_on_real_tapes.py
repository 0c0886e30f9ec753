"""Realized variance from `replay` on real tapes, against pandas and the Oxford-Man library."""

import numpy as np
import pandas as pd
import pytest

from volstream import replay

TAPES = {
    "sp500": ("America/New_York", "sp500"),
    "nifty": ("Asia/Kolkata", "nifty50"),
    "shanghai": ("Asia/Shanghai", "ssec"),
}


@pytest.fixture(scope="module", params=TAPES)
def tape_name(request):
    return request.param


@pytest.fixture(scope="module")
def forecasts(data_directory, tape_name):
    return replay(data_directory / "tapes" / f"{tape_name}.parquet").set_index("time")


def test_rv_today_equals_plain_pandas(data_directory, tape_name, forecasts):
    tape = pd.read_parquet(data_directory / "tapes" / f"{tape_name}.parquet").set_index("time")
    day = tape.index.tz_convert(TAPES[tape_name][0]).date
    previous_close = tape["close"].groupby(day).shift().fillna(tape["open"])
    expected = (np.log(tape["close"] / previous_close) ** 2).groupby(day).cumsum()
    assert len(forecasts) + sum(forecasts.attrs["left_out"].values()) == len(tape)
    assert len(forecasts) > 0.998 * len(tape)
    np.testing.assert_allclose(forecasts["rv_today"], expected[forecasts.index], rtol=1e-12, atol=1e-17)


def test_daily_variance_correlates_with_oxford_man(data_directory, tape_name, forecasts):
    zone, index = TAPES[tape_name]
    expected = pd.read_csv(data_directory / "reference" / "oxford_man.csv", index_col=["index", "date"]).loc[index]
    actual = forecasts["rv_today"].groupby(forecasts.index.tz_convert(zone).strftime("%F")).last()
    log_variances = np.log(pd.concat([actual, expected["rv"]], axis=1, join="inner"))
    assert len(log_variances) > 0.95 * len(actual)
    assert log_variances["rv_today"].corr(log_variances["rv"]) > 0.9
