"""Tests of `evaluate` and `plot_forecasts` against values computed directly from the tape."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from arch import arch_model
from sklearn.metrics import mean_gamma_deviance
from test_docs import FENCE, ROOT

from volstream import Engine, replay
from volstream.consumers.sinks.archive.writer import ArchiveWriter
from volstream.producers.simulator import simulate_market
from volstream.research import ResearchError, evaluate, plot_forecasts
from volstream.research.evaluation import reader

MARKET = simulate_market(300, 3, start="2024-01-02", implied=False)
TAPE = MARKET.tape()
DATES = TAPE["time"].dt.tz_localize(None).dt.normalize()
SQUARED_RETURNS = np.log(TAPE["close"] / TAPE["open"]) ** 2 + np.log(TAPE["open"] / TAPE["close"].shift()) ** 2
DAYS = pd.DataFrame({"close": TAPE["close"].groupby(DATES).last(), "variance": SQUARED_RETURNS.groupby(DATES).sum()})
VAR = "value_at_risk_99_1d"


@pytest.fixture(scope="module")
def records():
    return replay(TAPE)


@pytest.fixture(scope="module")
def closes(records):
    return records[records["at_close"]].set_axis(DAYS.index)


@pytest.fixture(scope="module")
def result(records):
    return evaluate(records, start="2024-07-01")


def assert_tables_equal(actual, expected, tables=("accuracy", "risk", "intervals")):
    for name in tables:
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))


def test_qlike_and_bias_match_values_computed_from_tape(records, closes, result):
    accuracy = result.accuracy.set_index("horizon")
    is_scored = DATES >= "2024-07-01"
    hourly_outcomes = (
        SQUARED_RETURNS.rolling(12).sum().shift(-12).where(is_scored & (DATES.shift(-12) == DATES)).dropna()
    )
    daily_outcomes = DAYS["variance"].shift(-1)["2024-07-01":].dropna()
    for horizon, outcomes, forecasts in (
        ("1h", hourly_outcomes, records["variance_1h"][hourly_outcomes.index]),
        ("1d at close", daily_outcomes, closes["variance_1d"][daily_outcomes.index]),
    ):
        expected = len(outcomes), mean_gamma_deviance(outcomes, forecasts) / 2, (outcomes / forecasts).mean()
        assert list(accuracy.loc[horizon, ["forecasts", "qlike", "bias"]]) == pytest.approx(expected)
    months = result.months.query("horizon == '1h'")
    assert np.average(months["qlike"], weights=months["forecasts"]) == pytest.approx(accuracy["qlike"]["1h"])


def test_exceptions_are_losses_beyond_var_of_previous_close(records, closes):
    halved_var_records = records.assign(**{name: records[name] / 2 for name in records.filter(like="value_at_risk")})
    result = evaluate(halved_var_records, peers=False)
    risk = result.risk.set_index("field")
    gains = DAYS["close"].pct_change()
    for field, losses in ((VAR, -gains), (f"{VAR}_short", gains)):
        breached = losses > closes[field].shift() / 2
        exceptions = result.exceptions.query("field == @field")
        assert list(exceptions["date"]) == list(breached.index[breached])
        np.testing.assert_allclose(exceptions["loss"], losses[breached])
        assert list(risk.loc[field, ["periods", "zone", "recent_exceptions"]]) == [299, "red", breached[-250:].sum()]
    ten_day_breaches = -DAYS["close"].pct_change(10).shift(-10)[:-10:10] > closes["value_at_risk_975_10d"][:-10:10] / 2
    assert list(risk.loc["value_at_risk_975_10d", ["periods", "exceptions"]]) == [29, ten_day_breaches.sum()]


def test_var_to_close_is_tested_by_time_of_day(records):
    field, local_times = (
        "value_at_risk_99_to_close",
        TAPE["time"].dt.tz_convert("America/New_York").dt.strftime("%H:%M"),
    )
    limits = records[field] * np.where(local_times == "10:00", 0.3, 1)
    rows = evaluate(records.assign(**{field: limits}), peers=False).risk_by_time.set_index(["field", "time_of_day"])
    gains = DAYS["close"][DATES].to_numpy() / TAPE["close"] - 1
    for name, is_breached in ((field, -gains > limits), (f"{field}_short", gains > records[f"{field}_short"])):
        for label in ("10:00", "12:00"):
            expected = [len(DAYS), is_breached[local_times == label].sum()]
            assert list(rows.loc[(name, label), ["periods", "exceptions"]]) == expected
    assert rows["kupiec_p"][field, "10:00"] < 1e-6 < rows["kupiec_p"][field, "close - 15m"]


def test_notes_count_untested_days(records):
    result = evaluate(records[:1000][DATES[:1000] != "2024-01-10"], peers=False)
    assert result.risk["periods"][0] == 9
    assert "Days not tested, because a price is missing or a move was excluded: 2." in result.notes


def test_interval_coverage_counts_every_bar(records):
    outcomes = replay(TAPE, outcomes=True)["outcome_1d"]
    is_below_interval = records.index % 4 == 0
    modified_records = records.assign(
        variance_1d_low=outcomes * np.where(is_below_interval, 1.1, 0.9), variance_1d_high=1.0
    )
    [row] = evaluate(modified_records, peers=False).intervals.itertuples()
    assert (row.below, row.inside, row.above) == pytest.approx((0.25, 0.75, 0), abs=0.001)


def test_garch_baseline_matches_arch_and_true_variance_beats_baselines(records, result):
    returns = np.log(DAYS["close"]).diff().dropna()[: 100 + 4 * 21]
    fit = arch_model(100 * returns, mean="Zero").fit(disp="off")
    expected = fit.forecast().variance.iloc[-1, 0] / 1e4
    assert result.closes.set_index("date")["garch"][returns.index[-1]] == pytest.approx(expected, rel=0.05)

    true_variances = {f"variance_{horizon}": MARKET.expected_variance(horizon) for horizon in ("5m", "1h", "1d")}
    ratios = evaluate(records.assign(**true_variances)).accuracy.set_index("horizon")["over_best_peer"]
    assert ratios[["5m", "1h", "1d"]].between(0.4, 1).all()


def test_baselines_have_no_look_ahead(records, result):
    cutoff_date = "2024-11-15"
    perturbed_tape = TAPE.copy()
    perturbed_tape.loc[cutoff_date < DATES, ["open", "high", "low", "close"]] **= 1.5
    perturbed_tape.loc[cutoff_date < DATES, ["open", "high", "low", "close"]] /= DAYS["close"][cutoff_date] ** 0.5
    perturbed_result = evaluate(replay(perturbed_tape), start="2024-07-01")
    original, perturbed = (
        evaluation.closes.set_index("date")[["garch", "har"]] for evaluation in (result, perturbed_result)
    )
    pd.testing.assert_frame_equal(original[:cutoff_date], perturbed[:cutoff_date])
    assert original.ne(perturbed).iloc[len(original[:cutoff_date])].all()
    completed_months_query = "month < '2024-11' and horizon in ('5m', '1h', '1d', '5d')"
    pd.testing.assert_frame_equal(
        *(evaluation.months.query(completed_months_query) for evaluation in (result, perturbed_result))
    )


def test_announcement_days_are_grouped_by_kind(records):
    announcement_times = pd.to_datetime(["2024-03-20 18:00Z", "2024-04-10 12:30Z", "2024-06-12 18:00Z"])
    next_indices = announcement_times.as_unit("us").searchsorted(records["time"]).clip(max=2)
    # The last announcement is scheduled and then cancelled before its time.
    modified_records = records.assign(
        next_announcement=np.array(["earnings", "split", "earnings"])[next_indices],
        next_announcement_time=announcement_times[next_indices],
    )
    modified_records.loc[
        modified_records["time"] > "2024-06-11 15:00Z", ["next_announcement", "next_announcement_time"]
    ] = None
    modified_records.loc[DATES == "2024-03-19", [VAR, f"{VAR}_short"]] = 1e-9
    result = evaluate(modified_records, peers=False)
    table = result.announcements.set_index("kind")
    # The Fed met nine times from January 2024 to February 2025.
    assert table["periods"][["earnings", "split", "fomc"]].tolist() == [1, 1, 9]
    assert table["periods"][["no announcement", "any announcement"]].sum() == 299
    assert table.loc["earnings", ["exceptions_long", "exceptions_short"]].sum() == 1
    kinds_by_date = result.exceptions.set_index("date")["announcements"]
    assert set(kinds_by_date.loc[["2024-03-20"]]) == {"earnings, fomc"}


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "first.parquet"])
def test_shuffled_files_without_newer_fields_match_dataframe(records, tmp_path, name):
    subset = records[: 30 * 78].drop(columns=["variance_63d", "next_announcement"])
    shuffled = subset.sample(frac=1, random_state=0)
    if name == "first.parquet":
        shuffled = shuffled.drop(columns=shuffled.loc[:, "calendar":].columns)
    (shuffled.to_csv if name.endswith("csv") else shuffled.to_parquet)(tmp_path / name, index=False)
    assert_tables_equal(evaluate(tmp_path / name), evaluate(subset))


def test_archive_evaluation_uses_first_var_and_corrected_prices(tmp_path):
    original = Engine().run(MARKET.batch[: 12 * 78])
    reloaded = Engine().run(MARKET.batch[: 12 * 78])
    original.rows[VAR], reloaded.rows[VAR], reloaded.rows["generation"] = 1e-9, 0.5, 1
    original.rows["price"][5 * 78 :] *= 1.5
    with ArchiveWriter(tmp_path, "risk") as archive:
        archive.append([original])
        archive.append([reloaded])
    result = evaluate(tmp_path)
    losses = -DAYS["close"][:12].pct_change()
    np.testing.assert_allclose(result.exceptions.query("field == @VAR")["loss"], losses[losses > 0])
    assert "as after a reload, used only for their prices: 936." in " ".join(result.notes)


def test_multi_pass_read_matches_single_symbol_evaluation(monkeypatch):
    frames = {name: replay(simulate_market(20, seed, name).tape()) for seed, name in enumerate("ABC")}
    monkeypatch.setattr(reader, "_ROWS_PER_PASS", 2000)
    combined = evaluate(list(frames.values()))
    assert combined.names == ["A", "B", "C"]
    pd.testing.assert_frame_equal(combined.filter_by_name("B").risk.reset_index(drop=True), evaluate(frames["B"]).risk)
    assert_tables_equal(evaluate(pd.concat(frames.values()), names="C"), evaluate(frames["C"]))


def make_book_records(day_count):
    rng = np.random.default_rng(1)
    times = pd.date_range("2024-01-01 21:00Z", periods=2 * day_count, freq="12h")
    pnl = rng.normal(0, 1000, 2 * day_count)
    columns = {"variance_1d": 1e6, VAR: 1500.0, "static_profit_today": pnl, "at_close": times.hour == 21}
    columns["valid_until"] = times + pd.Timedelta("12h")
    realized_variance = 1e6 * rng.gamma(8, 1 / 8, 2 * day_count)
    return pd.DataFrame({"book": "desk", "time": times, "status": "ok", "rv_today_total": realized_variance, **columns})


def test_book_is_evaluated_close_to_close_in_currency():
    records = make_book_records(200)
    records.loc[20, "static_profit_today"] = np.nan
    result = evaluate(records.drop(index=40))
    tested_closes = records[records["at_close"]].drop(index=[0, 20, 40, 42])
    losses = -tested_closes["static_profit_today"]
    assert result.risk[["periods", "exceptions"]].to_numpy().tolist() == [[196, (losses > 1500).sum()]]
    np.testing.assert_allclose(result.exceptions["loss"], losses[losses > 1500])
    assert "Days not tested, because a price is missing or a move was excluded: 2." in result.notes
    assert result.announcements.set_index("kind")["periods"]["fomc"] == 4
    [row] = result.accuracy.itertuples()
    outcomes = tested_closes["rv_today_total"][-row.forecasts :]
    assert row.qlike == pytest.approx(mean_gamma_deviance(outcomes, np.full(len(outcomes), 1e6)) / 2)
    assert 0.8 < row.over_best_peer < 1.02


def test_invalid_evaluation_input_raises_research_error(records, tmp_path):
    (tmp_path / "cut.parquet").write_bytes(records[:9].to_parquet()[:-20])
    for source, options, message in (
        (TAPE, {}, "lacks variance_1d"),
        (tmp_path / "absent", {}, "there is no file"),
        (tmp_path / "cut.parquet", {}, "cannot read"),
        (records[:0], {}, "contains no records"),
        (records[:1], {}, "no forecast has a known outcome"),
        (records[:200], {"start": "2030-01-01"}, "within --from and --to"),
        (records[:200], {"names": "SPX"}, "has no symbol 'SPX'; it has SIM"),
        (records[:200].drop(columns="calendar"), {"calendar": "XLON"}, "do not match the calendar XLON"),
        ([records[:200], make_book_records(3)], {}, "both symbols and books"),
    ):
        with pytest.raises(ResearchError, match=message):
            evaluate(source, **options)


def test_plot_forecasts_draws_outcomes_and_forecasts(records):
    outcome, forecast = plot_forecasts(records[:400], "1d").data
    np.testing.assert_allclose(forecast.y, 100 * records["vol_1d"][:400], rtol=1e-6)
    assert outcome.x[77] == "2024-01-02T16:00"
    assert outcome.y[77] == pytest.approx(100 * (252 * DAYS["variance"].iloc[1]) ** 0.5, rel=0.01)


def test_documented_notebook_example_runs(capsys):
    page = (ROOT / "docs/evaluation.md").read_text()
    exec(FENCE.search(page, page.index("## In a notebook"))[2], {})
    assert capsys.readouterr().out.startswith("ok 0.")


def test_garch_baseline_that_never_converges_is_counted_and_not_scored(records, monkeypatch):
    fit_garch = Mock(return_value=Mock(has_converged=False))
    monkeypatch.setattr("volstream.research.forecasters.garch.fit_garch", fit_garch)
    result = evaluate(records)
    [note] = [note for note in result.notes if note.startswith("GARCH fits that did not converge")]
    assert note.endswith(f": {fit_garch.call_count}.")
    assert result.accuracy["garch_qlike"].isna().all()
    assert result.accuracy["har_qlike"].notna().any()
