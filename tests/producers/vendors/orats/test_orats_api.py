"""The ORATS client and its polls, over HTTP."""

from contextlib import closing, suppress
from datetime import date

import numpy as np
import pytest
from support.fake_orats import FakeOrats
from support.fake_vendors import (
    DROP_CONNECTION,
    MINUTE,
    TOKEN,
    FakeResponse,
    FakeTimer,
    FakeTimerExpired,
    parse_ny_time,
)

from volstream.producers.vendors.earnings import EarningsSchedule
from volstream.producers.vendors.errors import NotFoundError, RefusedError, VendorError
from volstream.producers.vendors.orats.client import OratsClient, find_orats_ticker
from volstream.producers.vendors.orats.feed import OratsFeed
from volstream.producers.vendors.poller import Poller
from volstream.stream.times import SECOND

MANY_TICKERS = [f"T{index}" for index in range(25)]


@pytest.fixture
def timer():
    return FakeTimer(parse_ny_time("2024-12-03 09:00"), parse_ny_time("2024-12-03 23:00"))


@pytest.fixture
def server(timer):
    with FakeOrats(timer, ("SPX", "NA", *MANY_TICKERS)) as server:
        yield server


@pytest.fixture
def client(server, timer):
    with closing(OratsClient(TOKEN, server.url, timer)) as client:
        yield client


def poll_snapshots(feed, symbols):
    rows = {}
    with suppress(FakeTimerExpired):
        for result in filter(None, Poller(feed.timer).run_polls(feed.create_snapshot_polls(symbols))):
            for batch in result.batches:
                rows.setdefault(batch.symbol, []).append(batch.rows)
    return {symbol: np.concatenate(parts) for symbol, parts in rows.items()}


def test_history_takes_two_requests_and_is_known_from_next_open(client, server):
    rows = OratsFeed(client, "cores", 20_000).fetch_history_events("SPX").rows
    assert [request.path for request in server.requests] == ["/datav2/hist/cores.csv", "/datav2/hist/hvs.csv"]
    (wednesday,) = rows[rows["as_of"] == parse_ny_time("2024-11-27 15:46")]
    assert wednesday["time"] == parse_ny_time("2024-11-29 09:30")
    assert wednesday["iv_30d"] == pytest.approx(server.compute_iv(wednesday["as_of"]) / 100)
    assert wednesday["hv_30d"] == pytest.approx(wednesday["iv_30d"] - 0.04)


@pytest.mark.parametrize("response", [FakeResponse(403), FakeResponse(404), FakeResponse(200, ""), FakeResponse(500)])
def test_failed_hv_30d_request_keeps_all_rows(client, server, response):
    complete_rows = client.fetch_history("NA")
    server.fault_injector = lambda request: "hvs" in request.path and response
    rows = client.fetch_history("NA")
    assert len(rows) == len(complete_rows) == 44 and rows["orHv30d"].isna().all() and set(rows["ticker"]) == {"NA"}


def test_history_retries_with_backoff_and_honours_retry_after(client, server):
    faults = [FakeResponse(200, "<html>busy</html>"), DROP_CONNECTION, FakeResponse(429, "", [("Retry-After", 600)])]
    server.fault_injector = lambda _: faults and faults.pop(0)
    assert len(client.fetch_history("SPX")) == 44
    assert (np.diff([request.time for request in server.requests[:4]]) / SECOND).tolist() == [15, 30, 600]


def test_retries_are_bounded_and_invalid_token_is_not_retried(client, server, timer):
    with (
        closing(OratsClient("wrong", server.url, timer)) as unauthorized_client,
        pytest.raises(RefusedError, match="token"),
    ):
        unauthorized_client.fetch_history("SPX")
    assert len(server.requests) == 1
    server.fault_injector = lambda _: FakeResponse(503)
    with pytest.raises(VendorError, match="503"):
        client.fetch_history("SPX")


def test_holiday_is_distinguished_from_unknown_ticker(client):
    assert client.fetch_day(["SPX"], date(2024, 11, 28)).empty
    for day in (27, 28):
        with pytest.raises(NotFoundError, match="does not know SPXX"):
            client.fetch_day(["SPX", "SPXX"], date(2024, 11, day))
    with pytest.raises(NotFoundError, match="SPXX"):
        client.fetch_history("SPXX")


def test_fetch_day_batches_ten_tickers_per_request(client, server):
    assert sorted(client.fetch_day(MANY_TICKERS, date(2024, 11, 27))["ticker"]) == sorted(MANY_TICKERS)
    assert len(server.requests) == 2 * 3


@pytest.mark.parametrize(("endpoint", "age"), [("cores", 15.5), ("summaries", 15.5), ("live/summaries", 0.5)])
def test_snapshot_has_receive_time_and_measurement_time(client, server, endpoint, age):
    rows = poll_snapshots(OratsFeed(client, endpoint, 20_000), ["SPX"])["SPX"]
    assert (np.diff(rows["as_of"]) > 0).all(), "an unchanged snapshot is sent once"
    today = rows[rows["as_of"] >= parse_ny_time("2024-12-03 09:30")]
    assert len(today) >= 75 and set(today["time"] - today["as_of"]) == {age * MINUTE}
    np.testing.assert_allclose(rows["iv_30d"], [server.compute_iv(time) / 100 for time in rows["as_of"]])
    assert server.requests[-1].time == parse_ny_time("2024-12-03 15:59:30")


@pytest.mark.parametrize("fault", [None, FakeResponse(500)])
def test_polls_stay_within_monthly_quota_even_on_failure(client, server, fault):
    server.fault_injector = lambda _: fault
    rows = poll_snapshots(OratsFeed(client, "cores", 500), MANY_TICKERS[:11])
    assert len(rows) == (0 if fault else 11)
    earnings_request_count = 11
    assert 250 < (len(server.requests) + earnings_request_count) * 23 <= 500


def test_unknown_ticker_that_fails_its_request_is_dropped(client, server, caplog):
    server.fault_injector = lambda request: "NOPE" in request.query["ticker"] and FakeResponse(404)
    assert list(poll_snapshots(OratsFeed(client, "cores", 20_000), ["NOPE", "SPX"])) == ["SPX"]
    assert "does not know NOPE" in caplog.text


def test_empty_response_for_valid_ticker_logs_no_warning(client, server, caplog):
    empty_responses = [FakeResponse(404, {"message": "Not Found."}), FakeResponse(200, {"data": []})]
    server.fault_injector = lambda request: (
        request.path.endswith("cores") and empty_responses and empty_responses.pop(0)
    )
    assert len(poll_snapshots(OratsFeed(client, "cores", 20_000), ["SPX"])["SPX"]) > 70
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_foreign_index_is_not_mapped_to_us_ticker_of_same_name():
    assert [find_orats_ticker(symbol) for symbol in ("^GSPC", "spy", "DJI", "CAC")] == ["SPX", "SPY", "DJX", None]


@pytest.mark.parametrize("refused", [False, True])
def test_live_summaries_use_one_ticker_per_request_and_tolerate_expiry_rejection(client, server, timer, refused):
    timer.time, timer.end = parse_ny_time("2024-12-03 10:02"), parse_ny_time("2024-12-03 10:11")
    server.fault_injector = lambda request: refused and "monies" in request.path and FakeResponse(403)
    rows = poll_snapshots(OratsFeed(client, "live/summaries", 20_000), ["SPX", "NA"])
    assert [*rows["SPX"]["iv_1d"], *rows["NA"]["iv_1d"]] == pytest.approx([0 if refused else 0.11] * 6, 1e-3)
    assert sum("monies" in request.path for request in server.requests) == (2 if refused else 6)


def test_past_earnings_are_backdated_and_upcoming_date_survives_empty_response(client, server, timer):
    server.earnings, server.has_earnings_dates = {"2024-10-31": 1630, "2025-01-30": 900}, True
    feed = OratsFeed(client, "cores", 20_000)
    poll = feed.create_earnings_poll(EarningsSchedule("NA", feed.calendar))
    (batch,) = poll.fetch_events(timer.get_time())
    assert batch.rows["at"].tolist() == [parse_ny_time("2024-10-31 16:30"), parse_ny_time("2025-01-30 09:00")]
    assert (batch.rows["time"] < parse_ny_time("2024-11-02 00:00")).all()
    server.fault_injector = lambda _: FakeResponse(404)
    assert poll.fetch_events(timer.get_time()) == []
