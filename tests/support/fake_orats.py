"""A loopback server that implements the documented ORATS API."""

import csv
import io
from datetime import UTC

import numpy as np
import pandas as pd
from support.fake_vendors import NEW_YORK, TOKEN, FakeResponse, FakeVendor, parse_ny_time

from volstream.stream.times import DAY, MINUTE, SECOND, from_micros


class FakeOrats(FakeVendor):
    """Serves a row for each weekday except `HOLIDAYS`, published at midnight. Snapshots are delayed 15 minutes."""

    HOLIDAYS = ("2024-11-28",)
    SESSION_VOLATILITY = 0.11
    _TENORS = (10, 20, 30, 60, 90)

    def __init__(self, timer, tickers=("SPX", "NDX"), first_day="2024-10-01"):
        super().__init__(timer)
        self.tickers, self.first_day = tickers, first_day
        self.url += "/datav2"
        self.has_earnings_dates = False
        self.earnings = {"2024-08-27": 1630, "2024-11-26": 900}

    @staticmethod
    def compute_iv(as_of, tenor=30):
        """Return the implied volatility at time `as_of`, in percent."""
        return round(15 + tenor / 30 + 3 * float(np.sin(as_of / DAY)), 2)

    def build_response(self, request):
        query, path = request.query, request.path.removeprefix("/datav2/")
        if query.get("token") != TOKEN:
            return FakeResponse(401, {"message": f"Invalid token {query.get('token')}"})
        requested_tickers = query["ticker"].split(",")
        if len(requested_tickers) > (1 if path.startswith("live/") else 10):
            return FakeResponse(400, {"message": "Maximum of 10 tickers"})
        endpoint = path.removesuffix(".csv")
        rows = [
            row for ticker in requested_tickers if ticker in self.tickers for row in self._build_rows(endpoint, ticker)
        ]
        if "tradeDate" in query:
            rows = [row for row in rows if row["tradeDate"] == query["tradeDate"]]
        if not rows:
            return FakeResponse(404, {"message": "Not Found."})
        if "fields" in query:
            fields = query["fields"].split(",")
            assert set(fields) <= rows[0].keys(), f"{endpoint} lacks {set(fields) - rows[0].keys()}"
            rows = [{name: row[name] for name in fields} for row in rows]
        if not path.endswith(".csv"):
            return FakeResponse(200, {"data": rows})
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0])
        writer.writeheader()
        writer.writerows(rows)
        return FakeResponse(200, text.getvalue(), [("Content-Type", "text/csv")])

    def _build_rows(self, endpoint, ticker):
        now = self.timer.get_time()
        if endpoint == "tickers":
            return [{"ticker": ticker, "min": self.first_day}]
        today = from_micros(now).astimezone(NEW_YORK).date()
        if endpoint == "hist/earnings":
            days = [day for day in self.earnings if day < str(today)]
            return [{"ticker": ticker, "earnDate": day, "anncTod": str(self.earnings[day])} for day in days]
        if endpoint.endswith("monies/implied"):
            return [
                {"ticker": ticker, "tradeDate": str(today), "expirDate": f"{day:%F}", "expiryTod": "pm"}
                | {"atmiv": self._compute_expiry_iv(f"{day:%F}", index)}
                for index, day in enumerate(pd.bdate_range(today, periods=4))
            ]
        if not endpoint.startswith("hist/"):
            lag = 5 * SECOND if endpoint.startswith("live/") else 15 * MINUTE
            has_opened = today.weekday() < 5 and now - lag >= parse_ny_time(f"{today} 09:30")
            as_of = min(now - lag, parse_ny_time(f"{today} 16:00")) if has_opened else self._list_history_times(now)[-1]
            return [self._build_row(endpoint, ticker, as_of // MINUTE * MINUTE)]
        return [self._build_row(endpoint, ticker, as_of) for as_of in self._list_history_times(now)]

    def _compute_expiry_iv(self, expiry_date, session_count):
        """Return `SESSION_VOLATILITY` annualised by the calendar days to the expiry, as ORATS quotes it."""
        now = self.timer.get_time()
        today_close = parse_ny_time(f"{from_micros(now).astimezone(NEW_YORK):%F} 16:00")
        sessions = session_count + max(today_close - now, 0) / (390 * MINUTE)
        calendar_days = max(parse_ny_time(f"{expiry_date} 16:00") - now, 1) / DAY
        return self.SESSION_VOLATILITY * (sessions / 252 / (calendar_days / 365)) ** 0.5

    def _list_history_times(self, now):
        yesterday = from_micros(now - DAY).astimezone(NEW_YORK).date()
        days = pd.bdate_range(self.first_day, yesterday).strftime("%Y-%m-%d")
        return [parse_ny_time(f"{day} 15:46") for day in days if day not in self.HOLIDAYS]

    def _build_row(self, endpoint, ticker, as_of):
        timestamp = from_micros(as_of)
        row = {"ticker": ticker, "tradeDate": f"{timestamp.astimezone(NEW_YORK):%Y-%m-%d}"}
        hv = {f"orHv{tenor}d": round(self.compute_iv(as_of, tenor) - 4, 2) for tenor in self._TENORS}
        if endpoint.endswith("hvs"):
            return row | hv
        row["updatedAt"] = f"{timestamp.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
        price = round(5000 + 100 * float(np.cos(as_of / DAY)), 2)
        if endpoint.endswith("summaries"):
            iv = {f"iv{tenor}d": self.compute_iv(as_of, tenor) / 100 for tenor in self._TENORS}
            return row | iv | {"stockPrice": price}
        del hv["orHv30d"]
        iv = {f"iv{tenor}d": self.compute_iv(as_of, tenor) for tenor in self._TENORS}
        next_date = min((day for day in self.earnings if day >= row["tradeDate"]), default=None)
        row |= {
            # The usual plan omits the date.
            "nextErn": next_date if next_date and self.has_earnings_dates else "0000-00-00",
            "nextErnTod": self.earnings.get(next_date, 1630),
            "wksNextErn": (pd.Timestamp(next_date) - pd.Timestamp(row["tradeDate"])).days // 7 if next_date else 0,
        }
        return row | iv | hv | {"pxAtmIv": price, "orFcst20d": 14.5}
