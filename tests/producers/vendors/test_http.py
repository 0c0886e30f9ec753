"""Token handling and error mapping in `VendorHttpClient`."""

import logging
import traceback
from contextlib import closing
from urllib.parse import quote

import pytest
from support.fake_vendors import DROP_CONNECTION, TOKEN, FakeResponse, FakeVendor

from volstream.producers.vendors.errors import NotFoundError, RateLimitedError, RefusedError, VendorError
from volstream.producers.vendors.http import VendorHttpClient, find_token, require_token
from volstream.stream.errors import SettingsError

SECRET_PART = "s3cret"
URL_ENCODED_TOKEN = quote(TOKEN, safe="")


@pytest.fixture
def server():
    with FakeVendor() as server:
        yield server


@pytest.fixture(params=["token", None], ids=["in the query", "in a header"])
def http(request, server, caplog):
    caplog.set_level(logging.DEBUG)
    with closing(VendorHttpClient("Vendor", server.url, TOKEN, request.param)) as http:
        yield http
    log_messages = [record.getMessage() for record in caplog.get_records("call")]
    assert log_messages and SECRET_PART not in str(log_messages)


def has_token(request):
    return request.query.get("token") == TOKEN or request.headers.get("Authorization") == f"Bearer {TOKEN}"


@pytest.mark.parametrize(
    ("response", "error_type"),
    [
        (FakeResponse(401, {"message": f"bad token {TOKEN}"}), RefusedError),
        (FakeResponse(403, f"{'x' * 190}{TOKEN}"), RefusedError),
        (FakeResponse(404, f"no /cores?token={URL_ENCODED_TOKEN}"), NotFoundError),
        (FakeResponse(429), RateLimitedError),
        (FakeResponse(400, "Quota Violation: Expires 1"), RateLimitedError),
        (FakeResponse(502, "\x1b[2J<html>\n"), VendorError),
        (FakeResponse(200, f'"{TOKEN}"'), VendorError),
        (FakeResponse(302, "", [("Location", f"/again?token={URL_ENCODED_TOKEN}")]), VendorError),
        (DROP_CONNECTION, VendorError),
    ],
)
def test_failure_has_expected_type_and_printable_message_without_token(http, server, response, error_type):
    server.fault_injector = lambda _: response
    with pytest.raises(VendorError) as failure:
        http.get_json(dict, "cores")
    assert failure.type is error_type and str(failure.value).isprintable()
    assert failure.value.__context__ is None
    assert SECRET_PART not in "".join(traceback.format_exception(failure.value))
    assert all(map(has_token, server.requests))


def test_cross_origin_redirect_is_followed_without_token(http, server):
    with FakeVendor() as other_server:
        other_server.fault_injector = lambda _: FakeResponse(200, "rows")
        location = f"{other_server.url}/file?signature=a%2Fb&token={URL_ENCODED_TOKEN}"
        server.fault_injector = lambda _: FakeResponse(302, "", [("Location", location)])
        assert http.get_bytes("cores") == b"rows"
        assert http.get_bytes(f"{other_server.url}/next-page") == b"rows"
        location = f"{other_server.url}/{URL_ENCODED_TOKEN}/file"
        with pytest.raises(VendorError, match="another host"):
            http.get_bytes("cores")
    assert [request.query for request in other_server.requests] == [{"signature": "a/b"}, {}]
    assert SECRET_PART not in str(other_server.requests)


def test_plain_http_url_is_rejected():
    with pytest.raises(SettingsError, match="https://"):
        VendorHttpClient("Vendor", "http://vendor.invalid", TOKEN)


def test_environment_token_is_stripped_and_validated(monkeypatch):
    with pytest.raises(SettingsError, match="SOME_TOKEN"):
        require_token("SOME_TOKEN")
    monkeypatch.setenv("SOME_TOKEN", f" {TOKEN}\r\n")
    assert find_token("SOME_TOKEN") == TOKEN
    monkeypatch.setenv("VOLSTREAM_SOME_TOKEN", f"“{TOKEN}”")
    with pytest.raises(SettingsError) as failure:
        find_token("SOME_TOKEN")
    assert SECRET_PART not in str(failure.value)
