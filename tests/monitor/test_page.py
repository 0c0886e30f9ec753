"""Browser tests of the monitor. They share one Chromium process, with a separate context per test."""

import gzip
import re
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import numpy as np
import pytest
import redis
import services
from chromium import launch_chromium
from playwright.sync_api import expect
from support.pipeline import create_pipeline  # noqa: F401
from support.recent_records import HALT_FIELDS, make_recent_book, make_recent_records, make_records_per_feed_state

from volstream import Client, Engine, EngineSettings
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.monitor import MemoryRecordSource, RedisRecordSource, serve_in_background
from volstream.producers.simulator import simulate_market
from volstream.stream.schema.forecast_batch import REASON_CODES, ForecastBatch
from volstream.stream.schema.projection import get_upcoming_announcements, project
from volstream.stream.times import MINUTE, to_micros

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

SECONDS_PER_YEAR = 365 * 86_400
RELEASE_SAMPLE = Path(__file__).parents[1] / "consumers/release_0_1_0/redis.msgpack.gz"
MISSING_VALUE_PATTERN = "NaN|undefined|null"
DESKTOP = {"viewport": {"width": 1440, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
PHONE_LANDSCAPE = PHONE | {"viewport": {"width": 740, "height": 340}}
# Finds text that overflows its cell or card. Links are exempt, because a long name may be truncated.
FIND_OVERFLOWING_TEXT = """() =>
    [...document.querySelectorAll("main :is(td, th, .figure, .pill, .quality-issue, .chart text)")]
    .filter(element => element.checkVisibility() && !element.querySelector("a") && element.textContent)
    .filter(element => {
        const range = document.createRange();
        range.selectNodeContents(element);
        const text = range.getBoundingClientRect();
        const box = (element.closest("td, th, .figure, svg") ?? element).getBoundingClientRect();
        return text.left < box.left - 1 || text.right > box.right + 1;
    }).map(element => element.textContent)"""
HAS_NO_HORIZONTAL_SCROLL = (
    '() => [...document.querySelectorAll("html, main")].every(node => node.scrollWidth <= node.clientWidth)'
)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page_factory(browser):
    """Yield a page factory. Fail on any script error, CSP violation or request to another server."""
    errors = []
    with ExitStack() as contexts:

        def open_page(device):
            page = contexts.enter_context(browser.new_context(**device)).new_page()
            page.on("pageerror", errors.append)
            page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
            page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
            return page

        yield open_page
    assert errors == []


@pytest.fixture
def page(page_factory):
    return page_factory(DESKTOP)


@contextmanager
def open_monitor(page, batches, books=(), fragment=""):
    source = MemoryRecordSource()
    for batch in batches:
        source.publish(batch)
    source.publish_books(books)
    with serve_in_background(source) as base_url:
        page.goto(base_url + fragment)
        yield source


@contextmanager
def open_redis_monitor(page, url, namespace="volstream"):
    with Client(url, namespace) as client, serve_in_background(RedisRecordSource(client, "Redis")) as base_url:
        page.goto(base_url)
        yield client


def get_symbol_links(page):
    return page.locator("#board .rows a")


def get_row(page, name):
    return page.locator(".rows tr", has=page.get_by_role("link", name=name, exact=True))


def navigate_to(page, fragment):
    page.evaluate("fragment => location.hash = fragment", fragment)


def make_records_with_move_ratio(symbol, move_ratio, bars=100, **fields):
    sums = {"rv_today_total": move_ratio**2 * 1e-4, "rv_today_total_expected": 1e-4, "rv_today_expected": 5e-5}
    return make_recent_records(
        symbol, bars, **sums | {"jumps_today": 0, "vol_1d_percentile": 0.5, "overnight_return": 0} | fields
    )


def test_symbol_list_shows_units_and_updates(page):
    with open_monitor(page, []) as source:
        expect(page.locator("#board .empty")).to_contain_text("No forecasts yet")
        fields = {"price": 4742.8, "vol_1d": 0.123, "iv_30d": float("nan"), "value_at_risk_99_1d": 0.0216}
        source.publish(
            make_records_with_move_ratio("SPX", 2, age_seconds=600, valid_for_seconds=1500, delay=900, **fields)
        )
        cells = {"price": "4,742.80", "vol_1d": "12.3%", "iv_30d": "–", "value_at_risk_99_1d": "2.16%"}
        for name, text in (cells | {"vs_expected": "2.00×", "condition": "Delayed 15m"}).items():
            expect(page.locator(f"#board td.{name}")).to_have_text(text)
        expect(page.locator("#board td.age")).to_have_text(re.compile("1[0-9]m"))
        expect(page.locator(".rows polyline")).to_have_attribute("points", re.compile(r"^(\S+ ){77}\S+$"))
        for heading in page.locator("#board th:is([class^=vol_]:not(.vol_1d_percentile), .iv_30d)").all():
            expect(heading.locator("small")).to_have_text("annualised")
        source.publish(make_recent_records("SPX", 1, price=4800, vol_1d=0.206, variance_1d=1.69e-4))
        expect(page.locator("#board td.price")).to_have_text("4,800.00")
        get_row(page, "SPX").click()
        figure = page.locator(".figure", has_text="Volatility, next day")
        expect(figure).to_contain_text(re.compile(r"20.6% annualised.*±1.30%.*80% interval: [\d.]+% to"))


def test_large_gap_sorts_first_and_raises_alert(page):
    gap = make_records_with_move_ratio("SPX", 10, overnight_return=np.log(0.895))
    with open_monitor(page, [make_records_with_move_ratio("BUSY", 1.4), gap]):
        expect(get_symbol_links(page)).to_have_text(["SPX", "BUSY"])
        expect(get_row(page, "SPX").locator(".gap_vs_expected .high")).to_have_text("−10.50%15.7×")
        expect(page.locator("#brief-alerts")).to_contain_text("SPXMoving far more than expected")
        page.locator("#tabs").get_by_text("Alerts").click()
        expect(page.locator("#alerts")).to_contain_text("vs_expected is 10.00×, above 2.50×")


def test_halted_row_shows_last_trade_age(page):
    traded = to_micros(datetime.now(UTC)) - 90 * MINUTE
    with open_monitor(page, [make_recent_records("HALT", last_trade=traded, **HALT_FIELDS)]):
        expect(page.locator("#board td.age")).to_have_text(re.compile(r"9\dm"))


def test_sort_filter_and_search_persist_across_navigation_and_reload(page):
    ratios = {"BB": 0.8, "CC": 2, "AB": 1.1}
    with open_monitor(
        page,
        [
            *map(make_records_with_move_ratio, ratios, ratios.values(), strict=True),
            make_records_with_move_ratio("OLD", 3, age_seconds=900),
        ],
    ):
        expect(get_symbol_links(page)).to_have_text(["CC", "AB", "BB", "OLD"])
        for order in (["AB", "BB", "CC", "OLD"], ["OLD", "CC", "BB", "AB"]):
            page.locator("#board th.name button").click()
            expect(get_symbol_links(page)).to_have_text(order)
        for chip, expected in (("unusual", ["CC"]), ("closed", []), ("live", ["CC", "BB", "AB"])):
            page.locator(f"#board .chip.{chip}").click()
            expect(get_symbol_links(page)).to_have_text(expected)
        page.keyboard.type("/b, old")
        get_row(page, "AB").click()
        page.reload()
        page.get_by_role("link", name="All symbols").click()
        expect(get_symbol_links(page)).to_have_text(["BB", "AB"])
        expect(page.get_by_label("Search symbols")).to_have_value("b, old")
        expect(page.locator("#board .notes")).to_contain_text("“Live” hides 1 matching symbol.")
        page.get_by_role("button", name="Show all").click()
        expect(get_symbol_links(page)).to_have_text(["OLD", "BB", "AB"])


def test_search_matches_aliases_and_ignores_case(page):
    ratios = {"SPXEW": 2, "SPX": 1.2, "NDX": 1, "MY FUND": 0.5}
    with open_monitor(page, map(make_records_with_move_ratio, ratios, ratios.values(), strict=True)):
        searches = {"SPX NDX": ["SPX", "NDX"], "^gspc": ["SPX"], "my fund; zz": ["MY FUND"], "spx": ["SPXEW", "SPX"]}
        for text, expected in searches.items():
            page.get_by_label("Search symbols").fill(text)
            expect(get_symbol_links(page)).to_have_text(expected)
            expect(page.locator("#board .notes")).to_have_text("No symbol matches zz." * ("zz" in text))
        page.keyboard.press("Enter")
        expect(page.locator("#symbol h1")).to_have_text("SPX")
        navigate_to(page, "symbol=ndx")
        expect(page.locator("#symbol h1")).to_have_text("NDX")
        navigate_to(page, "symbol=NONE")
        expect(page.locator("#symbol .message")).to_contain_text("no record")
        expect(page.locator("#symbol .details")).to_be_hidden()
        page.go_back()
        expect(page.locator("#symbol .details")).to_be_visible()
        expect(page.locator("#symbol .message")).to_have_count(0)


def test_feed_states_have_distinct_label_colour_and_shape(page):
    with open_monitor(
        page, [*make_records_per_feed_state(), make_recent_records("TAPE", age_seconds=SECONDS_PER_YEAR)]
    ) as source:
        expect(get_symbol_links(page)).to_have_count(6)
        source.publish(make_recent_records("TAPE", 1, age_seconds=SECONDS_PER_YEAR - 3000))
        collect_styles = """() => {
            const styles = {};
            for (const scheme of ["light", "dark"]) {
                document.documentElement.style.colorScheme = scheme;
                styles[scheme] = ["LIVE", "HALT", "SHUT", "DEAD", "TAPE"].map(name => {
                    const pill = document.querySelector(`.rows [data-key=${name}] .pill`);
                    const [style, marker] = [getComputedStyle(pill), getComputedStyle(pill, "::before")];
                    return [pill.textContent, style.backgroundColor, marker.clipPath];
                });
            }
            return styles.dark[4][0] === "Replay" && styles;
        }"""
        for styles in page.wait_for_function(collect_styles).json_value().values():
            labels, colours, shapes = zip(*styles, strict=True)
            assert labels == ("Live", "Halted", "Closed", "Stale", "Replay")
            assert len(set(colours)) == len(set(shapes)) == 5


def test_disconnect_freezes_page_until_reconnect(page):
    with open_monitor(page, [make_recent_records("FIRST")]):
        expect(get_row(page, "FIRST").locator(".pill")).to_be_visible()
        port = int(re.search(r":(\d+)/", page.url)[1])
    expect(page.locator(".banner.lost")).to_contain_text("frozen")
    expect(get_row(page, "FIRST").locator(".pill")).to_be_hidden()
    source = MemoryRecordSource()
    source.publish(make_recent_records("SECOND"))
    with serve_in_background(source, port=port):
        expect(get_symbol_links(page)).to_have_text(["SECOND"])
        expect(page.locator(".banner")).to_have_count(0)


def test_timed_out_request_is_reported_and_retried(page):
    with open_monitor(page, [make_recent_records("SPX", price=1111)], fragment="#symbol=SPX") as source:
        expect(page.locator(".headline")).to_have_text("1,111.00")
        stalled_requests = []
        page.route("**/api/symbol?*", lambda route: stalled_requests.append(route), times=1)
        source.publish(make_recent_records("SPX", 1, age_seconds=0, price=2222))
        expect(page.locator("#symbol .pill")).to_have_text("Not updating")
        expect(page.locator(".headline")).to_have_text("2,222.00")
        expect(page.locator("#symbol .pill")).to_have_text("Live")


@pytest.mark.services
def test_page_handles_empty_corrupt_reloaded_and_paused_redis(page, tmp_path):
    with (
        services.Redis(tmp_path) as server,
        RedisStore(server.url, "desk") as other_store,
        RedisStore(server.url) as store,
        redis.Redis.from_url(server.url) as redis_client,
    ):
        other_store.publish_forecasts([make_recent_records("SPX")])
        with open_redis_monitor(page, server.url):
            expect(page.locator("#board .empty")).to_contain_text("volstream monitor --namespace desk")
            spiked_records = make_recent_records("SPX")
            spiked_records.rows["vol_1d"][-20] = 9
            store.publish_forecasts([spiked_records, make_recent_records("GONE"), make_recent_records("BAD")])
            sparkline = get_row(page, "SPX").locator("polyline")
            expect(sparkline).to_have_attribute("points", re.compile(",0.0 "))
            redis_client.delete("volstream:forecast:GONE")
            redis_client.set("volstream:forecast:BAD", "{")
            redis_client.zincrby("volstream:changes", 1, "BAD")
            expect(page.locator("#banners")).to_contain_text("Cannot read BAD")
            expect(get_symbol_links(page)).to_have_text(["SPX", "BAD"])

            spiked_records.rows["vol_1d"], spiked_records.rows["generation"] = 0.2, 1
            store.publish_forecasts([spiked_records])
            expect(sparkline).to_have_attribute("points", re.compile(r"^([\d.]+,11.0 ?)+$"))
            server.pause()
            expect(page.locator(".banner.lost")).to_contain_text("Redis")
            server.resume()
            expect(page.locator(".banner.lost")).to_have_count(0)


def test_page_shows_records_published_by_workers(page, pipeline, tmp_path):
    now = datetime.now(UTC)
    start = (now - timedelta(days=29)).date()
    events = simulate_market(30, 1, "COIN", "24/7", start=start, ranges=False).batch
    tape = simulate_market(3, 1, "TAPE", start="2020-03-16", implied=False).batch
    settings = EngineSettings(calendars={"COIN": "24/7"}, grace_seconds=1200)
    with open_redis_monitor(page, pipeline.redis_url, pipeline.namespace) as client:
        pipeline.send_batches(events[: np.searchsorted(events.rows["time"], to_micros(now))], tape[:100])
        with pipeline.run_worker_thread(settings, history=600, to_kafka=True):
            expect(get_row(page, "COIN").locator(".pill")).to_have_text("Live")
            expect(get_row(page, "TAPE").locator(".pill")).to_have_text("Stale")
            pipeline.send_batches(tape[100:])
            expect(page.locator(".banner.replay")).to_be_visible()
        expect(get_row(page, "TAPE").locator("td.price")).to_have_css("text-decoration-line", "line-through")
        expect(page.locator("#brief-alerts")).not_to_contain_text("TAPE")

        latest, outlook = client.get("COIN"), client.get_outlooks(["COIN"])["COIN"]
        get_row(page, "COIN").click()
        garch = page.locator("#models tr", has_text="GARCH").locator("td")
        vol = (latest.garch_variance_1d * 365) ** 0.5
        expect(garch).to_have_text(
            ["GARCH", f"{vol:.1%}", f"{latest.garch_weight_1d:.0%}", f"{latest.garch_qlike_1d:.3f}"]
        )
        for chart, points in (("hour", 600 - 12), ("day", 600 - 288)):
            assert len(page.locator(f"#{chart} polyline.outcome").get_attribute("points").split()) == points
        expect(page.locator("#cone .legend")).to_contain_text(
            f"Now {latest.vol_1d:.1%}Median {outlook.cone['1d'][3]:.1%}"
        )
        last_close = now.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=63)
        expect(page.locator("#term .legend")).to_contain_text(
            f"Forecast {project(latest, outlook, last_close).calendar_vol:.1%}"
        )
        expect(page.locator("#why tr")).to_have_count(7)
        expect(page.locator("#why tr").last).to_contain_text(f"{latest.vol_1d:.1%}")
        expect(page.locator("#bias")).to_contain_text("Over about the last month")

        (tmp_path / "books.csv").write_text("book,symbol,value,limit\nCoins,COIN,1000000,1000\n")
        pipeline.start_worker(tmp_path / "log", tmp_path / "books.csv", "--exit-at-end", command="books").wait_for_exit(
            0
        )
        navigate_to(page, "book=Coins")
        risk = client.book("Coins", allow_stale=True).value_at_risk_99_1d
        expect(page.locator("#book-risk .legend")).to_contain_text(f"VaR {risk:,.0f}Limit 1,000")


def test_page_shows_records_stored_by_release_0_1_0(page, redis_url, namespace):
    stored = msgspec.msgpack.decode(gzip.decompress(RELEASE_SAMPLE.read_bytes()))
    with redis.Redis.from_url(redis_url) as redis_client:
        for time, fields in stored["history:SIM"][1]:
            redis_client.xadd(f"{namespace}:history:SIM", fields, time)
            redis_client.set(f"{namespace}:forecast:SIM", fields[b"json"])
        redis_client.zadd(f"{namespace}:changes", {"SIM": 1})
    with open_redis_monitor(page, redis_url, namespace) as client:
        latest = client.get("SIM", allow_stale=True)
        assert latest.calendar is None
        expect(get_row(page, latest.symbol).locator("td.vol_1d")).to_have_text(f"{latest.vol_1d:.1%}")
        get_row(page, latest.symbol).click()
        expect(page.locator("#hour polyline.outcome").first).to_be_attached()
        expect(page.locator("#term-note")).to_contain_text("No outlook")
        assert not re.search(MISSING_VALUE_PATTERN, page.locator("main").inner_html())


def test_announcement_rows_show_expected_move(page):
    engine = Engine()
    records = engine.run(simulate_market(19, 2, "SPX", start="2024-01-02").batch)
    (latest,) = records[-1:].to_forecasts()
    source = MemoryRecordSource(get_outlook=engine.outlook, simulated_clock=lambda: latest.time)
    source.publish(records)
    fomc = next(
        announcement
        for announcement in get_upcoming_announcements(latest, engine.outlook("SPX"))
        if announcement.kind == "fomc"
    )
    with serve_in_background(source) as base_url:
        for fragment, card in (("#announcements", "#announcements"), ("#symbol=SPX", "#coming")):
            page.goto(base_url + fragment)
            line = page.locator(f"{card} tr", has_text="FOMC decision").first
            expect(line).to_contain_text(re.compile(f"Jan 31.*±{fomc.variance**0.5:.2%}"))


def test_book_pages_show_limit_usage_and_contributors(page):
    degraded_fields = {"status": "degraded", "reason": "stale_member", "faults": {"NDX": "stale"}}
    books = [
        make_recent_book("Free", limit=None),
        make_recent_book("Calm"),
        make_recent_book("Macro", 100_200, **degraded_fields),
    ]
    with open_monitor(page, [make_recent_records("SPX")], books):
        expect(page.locator("#brief-alerts")).to_contain_text("MacroValue at risk over its limit")
        page.locator("#tabs").get_by_text("Books").click()
        expect(page.locator("#books td.limit_used")).to_have_text(["101%", "80%", "no limit"])
        get_row(page, "Macro").click()
        expect(page.locator("#book .message")).to_contain_text("NDX (stale)")
        expect(page.locator("#contributors tbody tr")).to_have_text(
            ["SPX3,000,000125,250125%", "NDX−1,000,000−25,050−25%"]
        )
        expect(page.locator("#exceptions")).to_contain_text("Mar 16, 2020")


def test_move_without_jumps_is_capped_at_total(page):
    with open_monitor(page, [make_recent_records("SPX", rv_today=1e-4, bipower_today=2e-4)], fragment="#symbol=SPX"):
        expect(page.locator("#measures tr", has_text="without jumps")).to_contain_text("1.00%")


def test_special_characters_in_names_render_as_text(page):
    names = ["<b>A</b>", "S&P/500 #1?=%41+", "__proto__", "日経'\"", "W" * 64]
    with open_monitor(page, [make_recent_records(name, 1) for name in names], map(make_recent_book, names)):
        for fragment, record_kind in (("", "symbol"), ("books", "book")):
            navigate_to(page, fragment)
            for name in names:
                get_row(page, name).click()
                expect(page.locator(f"#{record_kind} h1")).to_have_text(name)
                expect(page.locator(f"#{record_kind} .details")).to_be_visible()
                assert not re.search(MISSING_VALUE_PATTERN, page.locator(f"#{record_kind}").inner_html())
                page.go_back()


def test_large_list_is_virtualized_and_keeps_focus_on_reorder(page):
    records = make_records_with_move_ratio("", 1, 1)
    batches = [ForecastBatch(f"S{n:04}", records.settings, records.rows) for n in range(2000)]
    with open_monitor(page, batches) as source:
        link = page.get_by_role("link", name="S0003")
        link.focus()
        for move_ratio, row_index in ((2, 2), (0.5, 2001)):
            source.publish(make_records_with_move_ratio("S0003", move_ratio, 1))
            expect(get_row(page, "S0003")).to_have_attribute("aria-rowindex", str(row_index))
            expect(link).to_be_focused()
            expect(link).to_be_in_viewport()
        assert get_symbol_links(page).count() < 50


@pytest.mark.parametrize(("device", "text_size"), [(DESKTOP, 100), (PHONE, 100), (PHONE, 200)])
def test_text_does_not_overflow(page_factory, device, text_size):
    page, degraded_fields = page_factory(device), {"status": 2, "reason": REASON_CODES.index("calendar_assumed")}
    large = make_recent_records("LARGE", price=2_912_345.67, vol_1d=1.431, **degraded_fields)
    with open_monitor(page, [large, *make_records_per_feed_state()], [make_recent_book("Macro", 123_456_789_012)]):
        page.evaluate(f"document.documentElement.style.fontSize = '{text_size}%'")
        selectors_by_fragment = {
            "": "#board td.vol_1d",
            "symbol=LARGE": "#hour svg",
            "books": "#books td",
            "book=Macro": "#book svg",
            "alerts": "#alerts li",
        }
        for fragment, selector in selectors_by_fragment.items():
            navigate_to(page, fragment)
            expect(page.locator(selector).first).to_be_visible()
            # A card with a figure wider than the viewport has to scroll.
            if text_size == 100 or fragment != "book=Macro":
                page.wait_for_function(HAS_NO_HORIZONTAL_SCROLL)
            assert page.evaluate(FIND_OVERFLOWING_TEXT) == []


def test_phone_has_large_touch_targets_and_keeps_chart_cursor(page_factory):
    page = page_factory(PHONE_LANDSCAPE)
    find_small_targets = """() => [...document.querySelectorAll("a, button, input")]
        .filter(element => element.checkVisibility() && Math.min(element.offsetWidth, element.offsetHeight) < 44)
        .map(element => element.outerHTML)"""
    records = make_recent_records("SPX", age_seconds=-290)
    with open_monitor(
        page, [records[:-1], *(make_recent_records(f"S{n}", 1, age_seconds=900) for n in range(9))]
    ) as source:
        expect(get_symbol_links(page).nth(3)).to_be_in_viewport(ratio=1)
        assert page.evaluate(find_small_targets) == []
        get_row(page, "SPX").tap()
        page.locator("#path svg").tap(position={"x": 1, "y": 50})
        opening = f"Price {records.rows['price'][-48]:,.2f}"
        expect(page.locator("#path .legend")).to_contain_text(opening)
        source.publish(records[-1:])
        expect(page.locator(".headline")).to_have_text(f"{records.rows['price'][-1]:,.2f}")
        expect(page.locator("#path .legend")).to_contain_text(opening)
        assert page.evaluate(find_small_targets) == []


def test_theme_follows_system_until_toggled_and_works_without_storage(page):
    dark, light = "rgb(13, 17, 23)", "rgb(244, 245, 247)"
    page.emulate_media(color_scheme="dark")
    with open_monitor(page, []):
        expect(page.locator("body")).to_have_css("background-color", dark)
        page.locator("#theme").click()
        page.reload()
        expect(page.locator("body")).to_have_css("background-color", light)
        page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw new Error('blocked') }})")
        page.reload()
        expect(page.locator("#connection")).to_have_text("Connected")
        page.locator("#theme").click()
        expect(page.locator("body")).to_have_css("background-color", light)
