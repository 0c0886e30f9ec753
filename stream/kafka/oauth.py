"""Bearer tokens for Kafka and the schema registry, and the HTTP error handling that their services share."""

import logging
import math
import re
import ssl
import time
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import msgspec

from ..errors import SettingsError
from .environment import ServerEnvironment
from .errors import KafkaUnavailableError
from .internals import AbstractTokenProvider

REQUEST_TIMEOUT_SECONDS = 10
RENEWAL_RETRY_SECONDS = 5

logger = logging.getLogger("volstream.kafka")


def send_request(method: str, url: str, setting: str, **options: Any) -> httpx.Response:
    """Send a request to `url`, which the user gave as `setting`. `options` are passed to `httpx.request`.

    Raises `KafkaUnavailableError` for a network error or a 408, 429 or 5xx status, and `SettingsError` for an invalid
    URL or an untrusted certificate.
    """
    try:
        response = httpx.request(method, url, timeout=REQUEST_TIMEOUT_SECONDS, **options)
    except httpx.InvalidURL, httpx.UnsupportedProtocol:
        raise SettingsError(f"{setting} takes a URL such as https://HOST:PORT") from None
    except httpx.HTTPError as error:
        error_type = SettingsError if "CERTIFICATE_VERIFY_FAILED" in str(error) else KafkaUnavailableError
        raise error_type(f"cannot reach {setting}: {error!r}") from None
    if response.is_server_error or response.status_code in (408, 429):
        raise KafkaUnavailableError(f"{setting} answered {response.status_code}")
    return response


class OAuthTokenProvider(AbstractTokenProvider):
    """Provides a fixed token, one from an externally refreshed file, or one from the client-credentials grant."""

    def __init__(self, environment: ServerEnvironment) -> None:
        self._environment = environment
        self.token()  # a wrong setting must fail at startup, not in the network thread

    def token(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        environment, prefix = self._environment, self._environment.prefix
        if path := environment["TOKEN_FILE"]:
            try:
                token = Path(path).read_text()
            except (OSError, ValueError) as error:
                raise SettingsError(f"cannot read {prefix}_TOKEN_FILE: {error}") from None
        elif url := environment["TOKEN_URL"]:
            credentials = environment.get_credentials("TOKEN_URL")
            token = _get_grant(prefix, url, credentials, environment["TOKEN_SCOPE"], environment["CA_FILE"]).get_token()
        elif not (token := environment["TOKEN"]):
            raise SettingsError(f"OAUTHBEARER needs {prefix}_TOKEN_FILE or {prefix}_TOKEN_URL")
        # An HTTP library would quote an invalid header value, and so the token, in its error.
        if not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise SettingsError(f"the token from {prefix}_TOKEN* must be one word of printable ASCII")
        return token

    def extensions(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in (self._environment["TOKEN_EXTENSIONS"] or "").split(","))
        return {name.strip(): value.strip() for name, _, value in pairs if name}


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


class _ClientCredentialsGrant:
    """Renews a token at half its lifetime. If renewal fails, the old token is used until it expires."""

    def __init__(
        self, prefix: str, url: str, credentials: tuple[str, str], scope: str | None, ca_file: str | None
    ) -> None:
        self._setting, self._url, self._credentials = f"{prefix}_TOKEN_URL", url, credentials
        self._form = {"grant_type": "client_credentials"} | ({"scope": scope} if scope else {})
        self._token, self._renewal_time, self._expiry_time = "", 0.0, 0.0
        # The provider often has a public certificate while the brokers have a private one, so both are trusted.
        self._tls_context = ssl.create_default_context()
        self._tls_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            if ca_file:
                self._tls_context.load_verify_locations(ca_file)
        except OSError as error:
            raise SettingsError(f"cannot load {prefix}_CA_FILE: {error}") from None

    def get_token(self) -> str:
        if time.time() >= self._renewal_time:
            try:
                self._renew_token()
            except (KafkaUnavailableError, SettingsError) as error:
                if time.time() >= self._expiry_time:
                    raise
                logger.warning("%s; using the previous token", error)
                self._renewal_time = min(time.time() + RENEWAL_RETRY_SECONDS, self._expiry_time)
        return self._token

    def _renew_token(self) -> None:
        request_time = time.time()
        response = send_request(
            "POST", self._url, self._setting, data=self._form, auth=self._credentials, verify=self._tls_context
        )
        if not response.is_success:
            raise SettingsError(f"{self._setting} gave no token: {response.status_code}")
        try:
            grant = msgspec.json.decode(response.content, type=_TokenResponse, strict=False)
        except (ValueError, RecursionError) as error:  # such as a proxy's maintenance page
            raise KafkaUnavailableError(f"{self._setting} gave no token: {error}") from None
        self._token = grant.access_token
        # A token of unknown lifetime is renewed for every login, and only the server can tell that it has expired.
        self._renewal_time = request_time + (grant.expires_in or 0) / 2
        self._expiry_time = request_time + (grant.expires_in or math.inf)


# All clients of a process share a token, so that a new client can log in while the provider is down.
_get_grant = cache(_ClientCredentialsGrant)
