"""Times the monitor on Redis in headless Chromium, with 50 and with 5,000 symbols."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from statistics import median, quantiles

from chromium import launch_chromium
from playwright.sync_api import Page

from volstream import Client

from .support.measurement import VOLSTREAM_EXECUTABLE, measure_seconds, print_measurement
from .support.redis_environment import publish_bars, start_redis_server

ROUND_COUNT = 5
HISTORY_BAR_COUNT, LIVE_BAR_COUNT = 100, 50
NEXT_FRAME_SCRIPT = "new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))"
START_SCROLLING_SCRIPT = """() => {
    const table = document.getElementById("scroller");
    window.frameTimes = [];
    const scroll = (time) => {
        frameTimes.push(time);
        table.scrollTop = (table.scrollTop + 60) % (table.scrollHeight - table.clientHeight);
        requestAnimationFrame(scroll);
    };
    requestAnimationFrame(scroll);
}"""


@contextmanager
def start_monitor(redis_url: str) -> Iterator[str]:
    command = [VOLSTREAM_EXECUTABLE, "monitor", "--redis", redis_url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+/", process.stdout.readline())[0]
        finally:
            process.terminate()


def measure_page_timings(page: Page, redis_url: str, monitor_url: str, symbol_count: int) -> dict[str, float]:
    """Return the seconds that each page operation takes, including Playwright's round trips."""
    bar_indices, last_symbol = count(-LIVE_BAR_COUNT), f"S{symbol_count - 1:04}"

    def wait_for_text(selector: str, text: str = "") -> None:
        predicate = "([selector, text]) => document.querySelector(selector)?.textContent.includes(text)"
        page.wait_for_function(predicate, arg=[selector, text])

    def load_page() -> None:
        page.goto(monitor_url)
        wait_for_text(".rows tr")

    def sort_table() -> None:
        page.evaluate(f"document.querySelector('th.vol_1d button').click(), {NEXT_FRAME_SCRIPT}")

    def publish_next_bar() -> None:
        bar_index = next(bar_indices)
        publish_bars(redis_url, symbol_count, slice(bar_index, bar_index + 1))

    def measure_next_bar() -> float:
        publish_next_bar()
        with Client(redis_url) as client:
            price = client.get(last_symbol, allow_stale=True).price
        return measure_seconds(lambda: wait_for_text(".rows .price", f"{price:,.2f}"))

    def open_symbol(index: int) -> None:
        page.evaluate(f"location.hash = 'symbol=S{index:04}'")
        wait_for_text("#symbol h1", f"S{index:04}")
        wait_for_text(".headline", ".")

    seconds = {"open the symbol table": median(measure_seconds(load_page) for _ in range(ROUND_COUNT))}
    seconds["sort"] = median(measure_seconds(sort_table) for _ in range(ROUND_COUNT))
    page.fill("#board input", last_symbol)
    seconds["a bar of every symbol, from Redis to the screen"] = median(measure_next_bar() for _ in range(ROUND_COUNT))
    seconds["open a symbol"] = median(measure_seconds(lambda n=n: open_symbol(n)) for n in range(ROUND_COUNT))

    load_page()
    page.evaluate(START_SCROLLING_SCRIPT)
    for _ in range(ROUND_COUNT):
        publish_next_bar()
        page.wait_for_timeout(1000)
    frame_durations = page.evaluate("frameTimes.slice(1).map((time, index) => (time - frameTimes[index]) / 1000)")
    seconds["a frame while scrolling and updating, median"] = median(frame_durations)
    seconds["a frame while scrolling and updating, p99"] = quantiles(frame_durations, n=100)[-1]
    return seconds


def main() -> None:
    with launch_chromium() as browser:
        for symbol_count in (50, 5000):
            with start_redis_server() as redis_url:
                publish_bars(redis_url, symbol_count, slice(-HISTORY_BAR_COUNT - LIVE_BAR_COUNT, -LIVE_BAR_COUNT))
                with (
                    start_monitor(redis_url) as monitor_url,
                    browser.new_page(viewport={"width": 1440, "height": 900}) as page,
                ):
                    for label, seconds in measure_page_timings(page, redis_url, monitor_url, symbol_count).items():
                        print_measurement(f"monitor, {symbol_count:,} symbols, {label}", seconds * 1000, "ms")


if __name__ == "__main__":
    main()
