"""Loopback servers that implement the documented Yahoo, Massive and Tradier APIs, with fault injection."""

import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from curl_cffi import requests

from volstream.producers.simulator import simulate_market
from volstream.producers.vendors.poller import Timer
from volstream.stream.schema.event_batch import TICK
from volstream.stream.times import BAR, DAY, SECOND, from_micros, to_micros

TOKEN = "s3cret-t0ken/+="
NEW_YORK = ZoneInfo("America/New_York")
MINUTE = 60 * SECOND
PRICE_FIELDS = ("open", "high", "low", "close")


def parse_ny_time(text):
    """Parse an ISO 8601 New York time to epoch microseconds."""
    return to_micros(datetime.fromisoformat(text).replace(tzinfo=NEW_YORK))


class FakeTimerExpired(BaseException):
    """Raised to end a test's polling loop. It is a `BaseException`, so that no error handler catches it."""


class FakeTimer(Timer):
    """A simulated clock that only sleeping advances. Sleeping past `end` raises `FakeTimerExpired`."""

    def __init__(self, start, end=None):
        self.time, self.end = start, end or start + DAY

    def get_time(self):
        return self.time

    def sleep_until(self, deadline):
        if deadline > self.end:
            raise FakeTimerExpired
        self.time = max(self.time, deadline)

    def wait_for_item(self, queue, deadline):
        return queue.get(timeout=120)


class FakeMarket:
    """Simulated bars. A vendor serves those started by its feed time, with provisional prices in the last one."""

    def __init__(self, start="2024-11-04", days=22, seed=1, calendar="XNYS"):
        rows = simulate_market(days, seed, calendar=calendar, start=start).batch.rows
        self.ticks = rows[rows["kind"] == TICK]
        self.splits, self.dividends, self.capital_gains, self.earnings = {}, {}, {}, []

    def scale_prices(self, factor, after=0):
        for name in ("open", "high", "low", "price"):
            self.ticks[name][self.ticks["time"] > after] *= factor
        return self

    def get_daily_rows(self, first_time, last_time, feed_time):
        """Return daily rows in the format of `iter_rows`, each timestamped at New York midnight."""
        bars = pd.DataFrame(self.iter_rows(first_time, last_time + DAY, feed_time), columns=["start", *"ohlc"])
        midnights = [parse_ny_time(f"{from_micros(start).astimezone(NEW_YORK):%F}") for start in bars["start"]]
        days = bars.groupby(np.array(midnights, int)).agg({"o": "first", "h": "max", "l": "min", "c": "last"})
        return [row for row in days.itertuples(name=None) if row[0] <= last_time]

    def remove_bars(self, first_time, last_time):
        self.ticks = self.ticks[(self.ticks["time"] < first_time) | (self.ticks["time"] > last_time)]

    def get_bars_between(self, first_time, last_time):
        """Return the bars that end from `first_time` to `last_time`, inclusive."""
        return self.ticks[(self.ticks["time"] >= first_time) & (self.ticks["time"] <= last_time)]

    def iter_rows(self, first_time, last_time, feed_time):
        for tick in self.get_bars_between(first_time + BAR, min(last_time, feed_time) + BAR):
            start, open_price, close = int(tick["time"]) - BAR, float(tick["open"]), float(tick["price"])
            if feed_time < tick["time"]:
                close = open_price * (1 + (feed_time - start) / BAR / 997)
            yield start, open_price, float(tick["high"]), float(tick["low"]), close


class FakeRequest(NamedTuple):
    """A request that a fake server received at the simulated `time`."""

    time: int
    path: str
    query: dict
    headers: dict


class FakeResponse(NamedTuple):
    """A response to send. A `body` that is not a string is encoded as JSON."""

    status: int
    body: object = ""
    headers: tuple = ()


DROP_CONNECTION = FakeResponse(0)


class FakeVendor:
    """A loopback HTTP server. `fault_injector(request)`, if set, may return a `FakeResponse` to send instead."""

    def __init__(self, timer=None):
        self.timer = timer or Timer()
        self.requests = []
        self.fault_injector = None
        vendor = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                url = urlsplit(self.path)
                request = FakeRequest(
                    vendor.timer.get_time(), unquote(url.path), dict(parse_qsl(url.query)), dict(self.headers)
                )
                vendor.requests.append(request)
                fault = vendor.fault_injector and vendor.fault_injector(request)
                response = fault or vendor.build_response(request)
                if response is DROP_CONNECTION:
                    self.close_connection = True
                    return
                body = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
                self.send_response(response.status)
                for header in (("Content-Length", len(body)), *response.headers):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()

    def build_response(self, request):
        return FakeResponse(404)


class FakeBarVendor(FakeVendor):
    """Serves `markets`, keyed by vendor ticker, with a feed `delay` in microseconds."""

    def __init__(self, timer, markets, delay=0):
        super().__init__(timer)
        self.markets, self.delay = markets, delay

    def get_feed_time(self):
        return self.timer.get_time() - self.delay

    def get_rows(self, symbol, first_time, last_time, daily=False):
        if not (market := self.markets.get(symbol)):
            return []
        return list((market.get_daily_rows if daily else market.iter_rows)(first_time, last_time, self.get_feed_time()))

    def is_unauthorized(self, request):
        return request.headers.get("Authorization") != f"Bearer {TOKEN}"


class FakeMassive(FakeBarVendor):
    """Massive's paginated aggregates, splits and dividends endpoints."""

    max_page_size = 50_000

    def build_response(self, request):
        if self.is_unauthorized(request):
            return FakeResponse(401, {"status": "ERROR", "error": "Unknown API Key"})
        if request.path.startswith("/stocks/v1/"):
            return FakeResponse(200, {"results": self._build_corporate_actions(request)})
        _, _, _, _, ticker, _, multiplier, timespan, first_time, last_time = request.path.split("/")
        assert (multiplier, timespan) in (("5", "minute"), ("1", "day"))
        page_size = min(int(request.query.get("limit", 5000)), self.max_page_size) // 5
        rows = self.get_rows(ticker, int(first_time) * 1000, int(last_time) * 1000, timespan == "day")
        body = {"ticker": ticker, "adjusted": True, "status": "DELAYED" if self.delay else "OK"}
        if rows:
            body["results"] = [
                dict(zip("tohlc", (start // 1000, *prices), strict=True)) for start, *prices in rows[:page_size]
            ]
        if len(rows) > page_size:
            path = f"/v2/aggs/ticker/{ticker}/range/5/minute/{rows[page_size][0] // 1000}/{last_time}"
            body["next_url"] = f"{self.url}{path}?cursor=abc&limit={page_size * 5}"
        return FakeResponse(200, body)

    def _build_corporate_actions(self, request):
        market = self.markets[request.query["ticker"]]
        if request.path.endswith("splits"):
            field, rows = (
                "execution_date",
                {day: {"split_from": 1, "split_to": value} for day, value in market.splits.items()},
            )
        else:
            field, rows = "ex_dividend_date", {day: {"cash_amount": value} for day, value in market.dividends.items()}
        return [{field: day, **row} for day, row in rows.items() if day >= request.query[f"{field}.gte"]]


class FakeTradier(FakeBarVendor):
    """Tradier's time and sales and daily history endpoints."""

    def build_response(self, request):
        if self.is_unauthorized(request):
            return FakeResponse(401, "Invalid Access Token")
        if request.headers.get("Accept") != "application/json":
            return FakeResponse(200, "<series></series>")
        query = request.query
        if request.path == "/v1/markets/history":
            days = [
                {"date": f"{from_micros(start):%F}", **dict(zip(PRICE_FIELDS, prices, strict=True))}
                for start, *prices in self.get_rows(
                    query["symbol"], parse_ny_time(query["start"]), parse_ny_time(query["end"]), True
                )
            ]
            return FakeResponse(200, {"history": {"day": days[0] if len(days) == 1 else days} if days else None})
        assert (request.path, query["interval"], query["session_filter"]) == ("/v1/markets/timesales", "5min", "open")
        if parse_ny_time(query["start"]) < self.timer.get_time() - 40 * DAY:
            return FakeResponse(400, "Invalid parameter, start: must be within 40 days")
        data = [
            {
                "time": f"{from_micros(start).astimezone(NEW_YORK):%Y-%m-%dT%H:%M:%S}",
                "timestamp": start // SECOND,
                **dict(zip(PRICE_FIELDS, prices, strict=True)),
            }
            for start, *prices in self.get_rows(
                query["symbol"], parse_ny_time(query["start"]), parse_ny_time(query["end"])
            )
        ]
        return FakeResponse(200, {"series": {"data": data[0] if len(data) == 1 else data} if data else None})


class FakeYahoo(FakeBarVendor):
    """Yahoo's chart, earnings, cookie and crumb endpoints. A live quote with its own timestamp follows the bars."""

    def create_session(self):
        return create_loopback_session(self.url)

    def build_response(self, request):
        if request.path.endswith("/getcrumb"):
            return FakeResponse(200, "crumb1")
        if request.path == "/calendar/earnings":
            return self._build_earnings_response(self.markets.get(request.query["symbol"]))
        if "/chart/" not in request.path:
            return FakeResponse(404, {}, [("Set-Cookie", "A3=cookie; Path=/")])
        ticker = request.path.rpartition("/")[2]
        if ticker not in self.markets:
            return self._build_error_response(404, "No data found, symbol may be delisted")
        meta = {"exchangeTimezoneName": "America/New_York", "instrumentType": "INDEX", "currency": "USD"}
        if self.markets[ticker].capital_gains:
            meta["instrumentType"] = "ETF"
        if "range" in request.query:
            return self._build_chart_response({"meta": meta})
        first_time, last_time = (int(request.query[name]) * SECOND for name in ("period1", "period2"))
        daily = request.query["interval"] == "1d"
        if first_time < self.timer.get_time() - 60 * DAY and not daily:
            return self._build_error_response(422, "The requested range must be within the last 60 days.")
        rows = self.get_rows(ticker, first_time, last_time, daily)
        rows = [(start + daily * 570 * MINUTE, *prices) for start, *prices in rows]
        if not rows:
            return self._build_chart_response({"meta": meta, "indicators": {"quote": [{}]}})
        if not daily and rows[-1][0] < self.get_feed_time() < rows[-1][0] + BAR:
            rows.append((self.get_feed_time(), *[rows[-1][-1]] * 4))
        starts, *prices = zip(*rows, strict=True)
        quote = dict(zip(PRICE_FIELDS, prices, strict=True), volume=[0] * len(rows))
        timestamps = [start // SECOND for start in starts]
        result = {"meta": meta, "timestamp": timestamps, "indicators": {"quote": [quote]}}
        return self._build_chart_response(
            result | {"events": self._build_corporate_actions(self.markets[ticker], timestamps)} if daily else result
        )

    def _build_corporate_actions(self, market, timestamps):
        splits = {
            day: {"numerator": value, "denominator": 1, "splitRatio": f"{value}:1"}
            for day, value in market.splits.items()
        }
        dividends = {day: {"amount": amount} for day, amount in market.dividends.items()}
        gains = {day: {"amount": amount} for day, amount in market.capital_gains.items()}
        events = {}
        for kind, rows in (("splits", splits), ("dividends", dividends), ("capitalGains", gains)):
            for day, row in rows.items():
                if (timestamp := parse_ny_time(f"{day} 09:30") // SECOND) in timestamps:
                    events.setdefault(kind, {})[timestamp] = {"date": timestamp, **row}
        return events

    def _build_earnings_response(self, market):
        rows = [
            {"Symbol": "X", "Company": "X", "Earnings Date": f"{time.astimezone(NEW_YORK):%B %d, %Y at %I %p %Z}"}
            for time in map(from_micros, map(parse_ny_time, market.earnings if market else ()))
        ]
        return FakeResponse(200, pd.DataFrame(rows).to_html(index=False) if rows else "<html></html>")

    def _build_chart_response(self, result):
        return FakeResponse(200, {"chart": {"result": [result], "error": None}})

    def _build_error_response(self, status, description):
        return FakeResponse(status, {"chart": {"result": None, "error": {"description": description}}})


def create_loopback_session(server_url):
    """Create a session for yfinance that sends every request to `server_url`, whatever the host in its URL."""

    class Session(requests.Session):
        def request(self, method, url, **options):
            parts = urlsplit(url)
            return super().request(method, f"{server_url}{parts.path}?{parts.query}", **options)

    return Session(impersonate="chrome", trust_env=False)
