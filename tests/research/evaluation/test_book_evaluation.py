"""Tests of `evaluate` on synthetic book records, against values computed with pandas."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from volstream import VolstreamError
from volstream.cli.app import build_app
from volstream.research import evaluate

VAR = "value_at_risk_99_1d"
DATES = pd.bdate_range("2024-01-02", periods=121, unit="us")
BARS_PER_DAY = 7
NEWER_FIELDS = ["interim", "positions_changed", "static_profit_previous_day", "skip_cause", "currency"]
# The returns of one symbol, in hourly bars that end from 15:00 to 21:00 UTC.
RETURNS = pd.DataFrame(np.random.default_rng(4).normal(0, 0.004, (len(DATES), BARS_PER_DAY)), DATES)
DAILY_PNL = 1e6 * RETURNS.sum(axis=1)


def make_records(book="desk", sizes=1e6, volatility=1.0):
    """Return the records of a book that holds `sizes` from the end of each bar. Its VaR is too low, to be breached."""
    dates = DATES.repeat(BARS_PER_DAY)
    times = pd.Series(dates + pd.to_timedelta(np.tile(np.arange(15, 22), len(DATES)), unit="h")).dt.tz_localize("UTC")
    sizes, returns = pd.Series(sizes, times.index), pd.Series(RETURNS.to_numpy().ravel())
    held_sizes, at_close = sizes.shift().bfill(), times.dt.hour == 21
    static_pnl = (held_sizes.groupby(dates).transform("first") * returns).groupby(dates).cumsum()
    deviations = 0.01 * sizes * volatility
    return pd.DataFrame(
        {
            "book": book,
            "time": times,
            "valid_until": times.shift(-1).ffill() + pd.Timedelta("1min"),
            "status": "ok",
            "at_close": at_close,
            "variance_1d": deviations**2,
            "variance_to_close": deviations**2,
            "variance_10d": 10 * deviations**2,
            VAR: deviations,
            "value_at_risk_99_10d": deviations,
            "value_at_risk_99_to_close": 0.5 * deviations,
            "profit_today": (held_sizes * returns).groupby(dates).cumsum(),
            "static_profit_today": static_pnl,
            "rv_today_total": ((held_sizes * returns) ** 2).groupby(dates).cumsum(),
            "static_profit_previous_day": static_pnl.where(at_close).ffill().shift(),
            "positions_changed": sizes != held_sizes,
            "interim": False,
            "skip_cause": None,
            "currency": "USD",
        }
    )


def get_indices(day):
    return list(range(day * BARS_PER_DAY, (day + 1) * BARS_PER_DAY))


def skip_days(records, days, cause):
    for day in days:
        records.loc[get_indices(day), ["static_profit_today", "skip_cause"]] = np.nan, cause
        records.loc[records.index.intersection(get_indices(day + 1)), "static_profit_previous_day"] = np.nan
    return records


def get_losses(result, field=VAR):
    return result.exceptions.query("field == @field").set_index("date")["loss"].to_dict()


def get_counts(result, field=VAR):
    return list(result.risk.set_index("field").loc[field, ["periods", "exceptions"]])


def list_causes(rows):
    return list(zip(rows["name"], rows["date"], rows["cause"], strict=True))


def run_evaluation(records, directory, *options):
    """Return the terminal output, with whitespace collapsed, and the HTML report."""
    records.to_csv(directory / "books.csv", index=False)
    arguments = ["evaluate", directory / "books.csv", "--out", directory / "out", "--no-peers", *options]
    output = CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout
    return " ".join(output.split()), (directory / "out/report.html").read_text()


def test_last_revision_replaces_closing_pnl():
    records, expected_pnl = skip_days(make_records(), [30], "stale"), DAILY_PNL[1:].copy()
    records.loc[get_indices(10)[-1], "static_profit_today"] = -9e6
    records.loc[get_indices(11)[0], "static_profit_previous_day"] = -9e6
    for day, first_bar in ((20, -1), (30, 2), (119, 0)):
        records.loc[get_indices(day + 1)[first_bar:], "static_profit_previous_day"] = -5e5
        expected_pnl[DATES[day]] = -5e5
    result = evaluate(records, peers=False)
    assert get_losses(result) == pytest.approx((-expected_pnl[expected_pnl < -1e4]).to_dict())
    assert get_counts(result)[0] == 120
    assert result.skipped_days.empty


def test_revision_after_missing_records_is_not_applied_to_earlier_day():
    records = make_records().drop(index=get_indices(11))
    records.loc[get_indices(12), "static_profit_previous_day"] = -9e6
    result = evaluate(records, peers=False)
    assert result.closes.set_index("date")["loss_long"][DATES[9]] == pytest.approx(-DAILY_PNL.iloc[10])
    assert list_causes(result.skipped_days) == [("desk", DATES[12], "no_previous_close")]


def test_interim_records_are_ignored():
    records = make_records()
    interim_records = records.assign(
        time=records["time"] + pd.Timedelta("1ms"), interim=True, **{VAR: 1.0}, static_profit_previous_day=-9e6
    )
    result, expected = evaluate([records, interim_records], peers=False), evaluate(records, peers=False)
    pd.testing.assert_frame_equal(result.risk, expected.risk)
    assert result.notes == expected.notes


def test_day_after_stale_friday_close_is_tested():
    records = make_records()
    friday_close = get_indices(3)[-1]
    records.loc[friday_close, "valid_until"] = records["time"][friday_close]
    assert get_counts(evaluate(records, peers=False))[0] == 120


def test_skipped_days_are_dated_with_their_cause(tmp_path):
    records = pd.concat(
        [skip_days(make_records(), range(5, 15), "stale"), skip_days(make_records("typo"), range(1, 121), "unknown")]
    )
    output, report = run_evaluation(records, tmp_path)
    assert list_causes(pd.read_parquet(tmp_path / "out/skipped_days.parquet")) == [
        *(("desk", date, "stale") for date in DATES[5:15]),
        *(("typo", date, "unknown") for date in DATES[1:]),
    ]
    assert "desk stale 10 2024-01-09 to 2024-01-22 typo unknown 120" in output
    assert "2024-01-09 to 2024-01-22" in report
    assert all("Days not tested: 130 (unknown 120, stale 10)." in text for text in (output, report))
    # The range selects by the time of the VaR, which is the close before the day.
    assert list(evaluate(records, names="desk", end="2024-01-09").skipped_days["date"]) == list(DATES[5:7])


def test_book_without_tested_day_is_reported_as_untested(tmp_path):
    for text in run_evaluation(skip_days(make_records(), range(1, 121), "unknown"), tmp_path):
        assert "the VaR is untested. Days not tested: 120 (unknown 120)." in text
        assert "0 failed" not in text


def test_book_of_only_unknown_symbols_is_named_beside_tested_books():
    only_record = make_records("typo")[:1].assign(status="degraded", reason="unknown_member")
    result = evaluate([make_records(), only_record], peers=False)
    assert list_causes(result.skipped_days) == [("typo", DATES[0], "unknown")]
    assert "Books with no tested day: typo." in repr(result)


def test_records_of_release_0_2_0_list_days_without_close():
    records = make_records().drop(columns=NEWER_FIELDS)
    records.loc[get_indices(40)[0] : get_indices(99)[-1], "at_close"] = False
    result = evaluate(records, peers=False)
    tested_pnl = DAILY_PNL[1:].drop(DATES[40:101])
    assert get_counts(result) == [len(tested_pnl), (tested_pnl < -1e4).sum()]
    assert list_causes(result.skipped_days) == [
        *(("desk", date, "no_close") for date in DATES[40:100]),
        ("desk", DATES[100], "no_previous_close"),
    ]


def test_records_of_release_0_2_0_skip_days_with_unpriced_position():
    records = make_records().drop(columns=NEWER_FIELDS)
    records.loc[get_indices(4)[-1] : get_indices(6)[-1], "reason"] = "stale_member"
    records.loc[get_indices(9), "reason"] = "unknown_member"
    expected = [("desk", DATES[5], "stale"), ("desk", DATES[6], "stale"), ("desk", DATES[9], "unknown")]
    assert list_causes(evaluate(records, peers=False).skipped_days) == expected


@pytest.mark.parametrize("change_index", [get_indices(54)[2], get_indices(54)[-1]])
def test_ten_day_pnl_is_that_of_first_positions(change_index):
    indices = np.arange(RETURNS.size)
    sizes, volatility = np.where(indices < change_index, 1e6, 5e7), np.where(indices < get_indices(95)[0], 1, 1.3)
    result = evaluate(make_records(sizes=sizes, volatility=volatility), peers=False)
    start_sizes, start_volatility = (values[BARS_PER_DAY - 1 :: 10 * BARS_PER_DAY] for values in (sizes, volatility))
    losses = -RETURNS.sum(axis=1).rolling(10).sum()[10::10] * start_sizes[:-1]
    expected = losses[losses > 0.01 * (start_sizes * start_volatility)[:-1]]
    assert get_counts(result, "value_at_risk_99_10d") == [12, len(expected)]
    assert get_losses(result, "value_at_risk_99_10d") == pytest.approx(expected.to_dict())
    assert {DATES[60], DATES[100]} <= set(expected.index)


def test_realized_variance_is_that_of_previous_close_positions():
    sizes = np.where(np.arange(RETURNS.size) < get_indices(5)[2], 1e6, 5e7)
    outcomes = evaluate(make_records(sizes=sizes), peers=False).closes["outcome"]
    # The bar with the change counts at the smaller of its two possible sizes.
    scaled_returns = RETURNS.iloc[5] * [1, 1, 1 / 50, 1, 1, 1, 1]
    assert list(outcomes[4:6]) == pytest.approx(
        [((1e6 * scaled_returns) ** 2).sum(), ((5e7 * RETURNS.iloc[6]) ** 2).sum()]
    )


def test_ten_day_periods_neither_overlap_nor_span_skipped_day():
    records = skip_days(make_records(), [15], "stale").assign(value_at_risk_99_10d=-1e9)
    end_dates = get_losses(evaluate(records, peers=False), "value_at_risk_99_10d")
    assert set(np.diff(DATES.get_indexer(list(end_dates)))) == {10, 20}
    assert not set(end_dates) & set(DATES[15:25])


def test_var_to_close_is_tested_on_positions_at_its_time():
    sizes = np.where(np.arange(RETURNS.size) % BARS_PER_DAY == 5, 5e7, 1e6)
    records = skip_days(make_records(sizes=sizes), [30], "stale")
    records.loc[get_indices(41), "static_profit_previous_day"] -= 1e5
    records.loc[get_indices(50)[1], "faults"] = "SIM: move_in_doubt"
    rows = evaluate(records, peers=False).risk_by_time.set_index("time_of_day")
    assert list(rows.index) == [f"{hour}:00" for hour in range(15, 21)]
    # The position grows fifty times at 20:00, and that bar's return counts at the smaller of its two possible sizes.
    returns = RETURNS.mul([1, 1, 1, 1, 1, 1 / 50, 1]).drop(DATES[[0, 30]])
    returns.loc[DATES[40], 6] -= 0.1
    for bar, omitted_dates in ((0, []), (1, [DATES[50]]), (5, [])):
        is_breached = returns.drop(omitted_dates).loc[:, bar + 1 :].sum(axis=1) < -0.005
        assert list(rows.loc[f"{15 + bar}:00", ["periods", "exceptions"]]) == [len(is_breached), is_breached.sum()]


def test_actual_pnl_is_tested_against_previous_close_and_mismatches_are_reported(tmp_path):
    actual_pnl = (DAILY_PNL - 3000).round(-1).drop(DATES[7])
    lines = ["Daily P&L report", "", "COB Date;Desk;Actual P&L (USD k)", "06.01.2024;desk;1,00", "03.01.2024;dsek;2,00"]
    lines += [
        f"{date:%d.%m.%Y};desk;{amount / 1000:.2f}".replace(".", ",").replace(",", ".", 2)
        for date, amount in actual_pnl.items()
    ]
    (tmp_path / "pnl.csv").write_text("\n".join(lines))
    records = skip_days(make_records(sizes=np.linspace(5e5, 2e6, RETURNS.size)), [50], "stale")
    output, report = run_evaluation(records, tmp_path, "--pnl", tmp_path / "pnl.csv")
    result = evaluate(records, pnl=tmp_path / "pnl.csv", peers=False)
    thresholds = records.query("at_close")[VAR].set_axis(DATES).shift()
    expected = -actual_pnl[-actual_pnl > thresholds[actual_pnl.index]]
    assert get_losses(result, f"{VAR}_actual") == pytest.approx(expected.to_dict())
    assert get_counts(result) == get_counts(evaluate(records, peers=False))
    assert list_causes(result.unmatched_pnl) == [
        ("desk", DATES[0], "no_var"),
        ("desk", pd.Timestamp("2024-01-06"), "no_var"),
        ("desk", DATES[7], "no_actual_pnl"),
        ("dsek", DATES[1], "unknown_book"),
    ]
    for text in (output, report):
        assert f"breached the one-day 99% VaR on {len(expected)} of 119 days" in text
        assert "not matched: 4 (no_var 2, " in text
    assert "dsek unknown_book 1 2024-01-03" in output


def test_actual_pnl_keeps_local_date_and_counts_unselected_rows():
    rows = pd.DataFrame({"book": "desk", "date": DATES.tz_localize("Asia/Tokyo"), "amount": DAILY_PNL.to_numpy()})
    rows = pd.concat([rows.assign(currency=np.where(rows.index == 100, "EUR", "USD")), rows.assign(book="other")])
    result = evaluate(make_records(), names="desk", start=DATES[20].date(), pnl=rows, peers=False)
    expected_losses = get_losses(result)
    expected_losses.pop(DATES[100], None)
    assert get_losses(result, f"{VAR}_actual") == pytest.approx(expected_losses)
    assert list_causes(result.unmatched_pnl) == [("desk", DATES[100], "other_currency")]
    assert f"Rows of actual P&L outside --book, --from and --to: {121 + 21}." in result.notes


def test_unit_in_title_scales_actual_pnl(tmp_path):
    (tmp_path / "pnl.csv").write_text('All amounts in USD thousands\nbook,date,pnl\ndesk,2024-01-03,"(1,250)"')
    result = evaluate(make_records(), pnl=tmp_path / "pnl.csv", peers=False)
    assert get_losses(result, f"{VAR}_actual") == {DATES[1]: 1.25e6}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("book,date,amount\ndesk,2024-01-03,1\ndesk,2024-01-03,2", "line 3: date '2024-01-03' is repeated"),
        ("book,date,amount\ndesk,2024-01-03,high", "line 2: amount 'high' is not a number"),
        ("book,date,pnl (%)\ndesk,2024-01-03,1", "in percent"),
        ("book,date\ndesk,2024-01-03", "needs a header row"),
    ],
)
def test_invalid_pnl_file_is_rejected(tmp_path, text, message):
    (tmp_path / "pnl.csv").write_text(text)
    with pytest.raises(VolstreamError, match=message):
        evaluate(make_records(), pnl=tmp_path / "pnl.csv")
