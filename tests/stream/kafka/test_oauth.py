"""Token renewal against an identity provider that fails."""

from unittest.mock import Mock

import pytest
from support.scripted_server import serve_responses

from volstream.stream.errors import SettingsError
from volstream.stream.kafka import oauth
from volstream.stream.kafka.environment import KAFKA_ENVIRONMENT
from volstream.stream.kafka.errors import KafkaUnavailableError


@pytest.fixture
def fetch_token(monkeypatch):
    """A function that returns the token that a new client gets from `server` at the Unix time `now`."""
    oauth._get_grant.cache_clear()

    def fetch_token(server, now=0):
        monkeypatch.setattr(oauth, "time", Mock(time=lambda: now))
        for name, value in {"TOKEN_URL": server.url, "USERNAME": "me", "PASSWORD": "pw"}.items():
            monkeypatch.setenv(f"VOLSTREAM_KAFKA_{name}", value)
        return oauth.OAuthTokenProvider(KAFKA_ENVIRONMENT).token()

    return fetch_token


@pytest.mark.parametrize(
    ("response", "error_type"),
    [
        *(((status, "<html>"), KafkaUnavailableError) for status in (503, 429, 200)),
        ((200, '{"a":' + "[" * 500_000), KafkaUnavailableError),
        *(((status, {}), SettingsError) for status in (400, 401, 404)),
    ],
)
def test_outage_is_retriable_and_rejection_is_not(fetch_token, response, error_type):
    with serve_responses(response) as server, pytest.raises(error_type, match="VOLSTREAM_KAFKA_TOKEN_URL"):
        fetch_token(server)


def test_token_is_used_until_expiry_while_renewal_fails(fetch_token):
    first, second = ((200, {"access_token": token, "expires_in": "100"}) for token in ("first", "second"))
    with serve_responses(first, (503, ""), (503, ""), (503, ""), second) as server:
        assert [fetch_token(server, now) for now in (0, 49, 50, 51, 99)] == ["first"] * 5
        with pytest.raises(KafkaUnavailableError):
            fetch_token(server, 100)
        assert fetch_token(server, 101) == "second"


def test_invalid_token_is_rejected_without_being_shown(monkeypatch):
    monkeypatch.setenv("VOLSTREAM_KAFKA_TOKEN", "hunter2\nx")
    with pytest.raises(SettingsError) as caught:
        oauth.OAuthTokenProvider(KAFKA_ENVIRONMENT)
    assert "hunter2" not in str(caught.value)
