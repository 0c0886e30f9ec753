"""Browser tests of the HTML reports of backtests and evaluations."""

import re

import pytest
from chromium import launch_chromium
from playwright.sync_api import expect
from support.daily_data import make_daily_table

from volstream import replay
from volstream.producers.simulator import simulate_market
from volstream.research import backtest, evaluate

pytestmark = pytest.mark.browser

MARKUP = "</script><b>A&B</b>"
PHONE_OPTIONS = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
ALL_CHARTS_RESIZED = "() => [...document.querySelectorAll('.chart')].every(chart => chart.dataset.fitted)"
FORECAST_CHART_TITLE = "Forecasts and outcomes"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that opens a result's report offline. Any page error or other request fails the test."""
    pages, errors = [], []

    def open_page(result, **device):
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.endswith("report.html") or errors.append(request.url))
        page.goto(result.save(tmp_path).as_uri(), timeout=120_000)
        page.wait_for_function(ALL_CHARTS_RESIZED, timeout=120_000)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors


@pytest.fixture(scope="module")
def tape_backtest():
    models = {"engine": "engine", MARKUP: "garch", "rbf": "rbf"}
    return backtest(simulate_market(200).tape(), symbol=MARKUP, models=models)


def find_section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def read_table_rows(page, title):
    header = find_section(page, title).locator("th").all_text_contents()
    cells = [row.locator("td").all_text_contents() for row in find_section(page, title).locator("tbody tr").all()]
    return [dict(zip(header, row, strict=True)) for row in cells]


def get_plot_area(page, title):
    area = find_section(page, title).locator(".nsewdrag").first
    area.scroll_into_view_if_needed()
    return area.bounding_box()


def test_tape_report_draws_every_chart_and_escapes_markup(open_report, tape_backtest):
    page = open_report(tape_backtest)
    expect(page.locator("h1")).to_contain_text(MARKUP)
    for title in ("Forecasts and outcomes", "Cumulative loss", "Wavelet components", "Size of the RBF network"):
        expect(page.locator("section", has_text=title).locator(".scatterlayer path.js-line").first).to_be_attached()
    expect(page.locator("section", has_text="Intraday profile").locator(".point")).to_have_count(78)
    assert MARKUP in page.locator(".legendtext").all_text_contents()

    best_row_cells = page.locator("section", has_text="Accuracy").locator("tbody tr").first.locator("td")
    name, _, qlike, *_ = best_row_cells.all_text_contents()
    assert (name, float(qlike)) == (tape_backtest.scores.index[0], round(tape_backtest.scores["qlike"].iloc[0], 3))
    expect(page.locator("section", has_text="Value at risk")).to_contain_text("engine, own VaR")


def test_log_axis_has_ticks_at_any_zoom_and_hover_shows_date(open_report, tape_backtest):
    page = open_report(tape_backtest)
    chart = find_section(page, FORECAST_CHART_TITLE).locator(".chart")
    for low, high in ((10, 19), (12.1, 12.4), (3, 80)):
        zoom_script = "(chart, ends) => Plotly.relayout(chart, {'yaxis.range': ends.map(Math.log10)}).then(() => 0)"
        chart.evaluate(zoom_script, [low, high])
        ticks = [float(text) for text in chart.locator(".ytick text").all_text_contents()]
        assert len(ticks) >= 3
        assert low <= min(ticks) < max(ticks) <= high
    area = get_plot_area(page, FORECAST_CHART_TITLE)
    page.mouse.move(area["x"] + area["width"] / 2, area["y"] + area["height"] / 2)
    expect(chart.locator(".hoverlayer")).to_contain_text(re.compile(r"\w{3} \d+ \w{3} 2010"))


def test_phone_layout_has_wide_plots_swipe_scrolling_and_visible_labels(open_report):
    long_named_models = {f"a model with a long name {index}": "ewma" for index in range(14)}
    page = open_report(
        backtest(make_daily_table(200), models={"har": "har", "harq": "harq", **long_named_models}), **PHONE_OPTIONS
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for title in (FORECAST_CHART_TITLE, "Cumulative loss", "Wavelet components"):
        area = get_plot_area(page, title)
        assert area["width"] > 290
        assert area["height"] > (70 if title.startswith("Wavelet") else 280)
    heatmap = find_section(page, "Diebold-Mariano statistics")
    expect(heatmap.locator(".xtick")).to_have_count(16)
    expect(heatmap.locator(".ytick")).to_have_count(16)

    area = get_plot_area(page, FORECAST_CHART_TITLE)
    initial_scroll_y = page.evaluate("scrollY")
    cdp_session = page.context.new_cdp_session(page)
    for kind, step in (("touchStart", 0), *(("touchMove", step) for step in range(1, 9))):
        point = {"x": area["x"] + 100 + 3 * step, "y": area["y"] + 220 - 20 * step}
        cdp_session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("before => scrollY > before + 50", arg=initial_scroll_y)
    assert find_section(page, FORECAST_CHART_TITLE).locator(".chart").evaluate("chart => chart.layout.yaxis.autorange")

    table = find_section(page, "Accuracy").locator(".scroll")
    assert table.evaluate("table => (table.scrollLeft = 9999, table.scrollLeft)") > 300
    assert 0 <= table.locator("td").first.bounding_box()["x"] < 20


def test_var_table_shows_period_count_and_marks_failed_tests(open_report):
    result = backtest(make_daily_table(1000), models="har", horizon=22)
    result.risk.loc[0, "kupiec_p"], result.risk.loc[1, "kupiec_p"] = 0.004, 0.4
    page = open_report(result)
    period_count = len(result.forecasts[::22])
    [row] = read_table_rows(page, "Value at risk")
    assert row["99% exceptions"] == f"{result.risk['exceptions'][0]} of {period_count}"
    expect(find_section(page, "Value at risk")).to_contain_text(f"Tested on {period_count} periods of 22 days")
    expect(find_section(page, "Value at risk").locator(".failed").first).to_have_text("0.004 fails")
    assert row["97.5% Kupiec p"] == "0.400"


@pytest.mark.parametrize(
    ("target", "outcome", "units"),
    [
        ("return", "the log return over", "RMSE is in percent, and MSE in squared percent"),
        ("close", "the close at the end of", "RMSE is in price units, and MSE in squared price units"),
    ],
)
def test_report_describes_outcome_and_units_of_target(open_report, target, outcome, units):
    page = open_report(backtest(simulate_market(140).tape(), models="rbf", target=target))
    expect(page.locator("ul")).to_contain_text(f"The outcome is {outcome} the next trading day")
    expect(page.locator("ul")).not_to_contain_text("variance")
    expect(find_section(page, "Accuracy")).to_contain_text(units)
    assert all(
        float(row["MSE"]) == pytest.approx(float(row["RMSE"]) ** 2, rel=0.02)
        for row in read_table_rows(page, "Accuracy")
    )


def test_report_draws_both_models_of_one_family_and_explains_terms(open_report):
    page = open_report(backtest(make_daily_table(200), models="har,harq"))
    expect(find_section(page, FORECAST_CHART_TITLE).locator(".scatterlayer path.js-line")).to_have_count(2)
    [excess_loss_line] = find_section(page, "Cumulative loss").locator(".scatterlayer path.js-line").all()
    assert excess_loss_line.bounding_box()["height"] > 100
    expect(page.locator(".summary")).to_contain_text("model confidence set")
    for phrase in ("QLIKE is the mean of", "those rows are shaded", "MSE in percent to the fourth power"):
        expect(find_section(page, "Accuracy")).to_contain_text(phrase)


def test_evaluation_report_lists_exceptions_and_fits_phone_width(open_report):
    records = replay([simulate_market(140, seed, name).tape() for seed, name in enumerate(["A", MARKUP])])
    records.loc[records["symbol"] == MARKUP, "value_at_risk_99_1d"] /= 4
    result = evaluate(records)
    page = open_report(result, **PHONE_OPTIONS)
    breached_result = result.filter_by_name(MARKUP)
    assert [row["Symbol"] for row in read_table_rows(page, "Overview")] == [MARKUP, "A"]
    expect(page.locator("h2.part").first).to_have_text(MARKUP)
    expect(find_section(page, "Value at risk").first.locator(".failed").first).to_have_text("red")
    for day in breached_result.exceptions.query("field == 'value_at_risk_99_1d'")["date"]:
        expect(find_section(page, "Exceptions").first).to_contain_text(f"{day:%Y-%m-%d}")
    for title in ("VaR and losses", FORECAST_CHART_TITLE, "Cumulative loss", "Loss over time", "Bias over time"):
        expect(find_section(page, title).first.locator(".scatterlayer path.js-line").first).to_be_attached()
        assert get_plot_area(page, title)["width"] > 290
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
