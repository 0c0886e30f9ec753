"""An HTTP client that sends a vendor's token only to that vendor, and redacts it from logs and errors."""

import logging
import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import httpx
import msgspec

from ...stream.errors import SettingsError
from .errors import NotFoundError, RateLimitedError, RefusedError, VendorError
from .rate_limiter import count_request

REQUEST_TIMEOUT = httpx.Timeout(30, connect=10)
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_URL_LOGGER_NAMES = ("httpx", "httpcore.http11")
_MAX_QUOTED_LENGTH = 200
_ERROR_TYPE_BY_STATUS = {400: RefusedError, 401: RefusedError, 403: RefusedError, 404: NotFoundError}


def find_token(variable: str) -> str | None:
    """Return the token in the environment variable `VOLSTREAM_<variable>` or `<variable>`, or None if unset."""
    token = (os.environ.get(f"VOLSTREAM_{variable}") or os.environ.get(variable, "")).strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise SettingsError(f"{variable} contains a space or another character that is not valid in a token")
    return token or None


def require_token(variable: str) -> str:
    if token := find_token(variable):
        return token
    raise SettingsError(f"set the environment variable {variable} to your token")


class VendorHttpClient:
    """Sends GET requests with `token` as a bearer header or, if given, in the query parameter `token_parameter`."""

    def __init__(self, vendor: str, url: str, token: str, token_parameter: str | None = None) -> None:
        self._vendor, self._token, self._token_parameter = vendor, token, token_parameter
        self._base_url = _validate_base_url(vendor, url)
        self._client = httpx.Client(
            base_url=self._base_url,
            headers={"Accept": "application/json, text/csv" if token_parameter else "application/json"},
            timeout=REQUEST_TIMEOUT,
            follow_redirects=True,
            event_hooks={"request": [self._authorize_request, lambda _: count_request()]},
        )
        for name in _URL_LOGGER_NAMES:
            logging.getLogger(name).addFilter(self._redact_record)

    def close(self) -> None:
        self._client.close()
        for name in _URL_LOGGER_NAMES:
            logging.getLogger(name).removeFilter(self._redact_record)

    def get_bytes(self, path: str, params: dict[str, Any] | None = None) -> bytes:
        """Return the response body, or raise an unchained `VendorError`, since httpx errors contain the URL."""
        try:
            response = self._client.get(path, params=params)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            failure = VendorError(f"cannot reach {self._vendor}: {self.sanitize_text(repr(error))}")
        else:
            if response.is_success:
                return response.content
            failure = self._build_status_error(response)
        raise failure

    def get_json[Response](
        self, response_type: type[Response], path: str, params: dict[str, Any] | None = None
    ) -> Response:
        body = self.get_bytes(path, params)
        try:
            return msgspec.json.decode(body, type=response_type, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            detail = str(error)
        raise self.make_decode_error(detail)

    def make_decode_error(self, detail: str) -> VendorError:
        return VendorError(f"cannot read the reply of {self._vendor}: {self.sanitize_text(detail)}")

    def sanitize_text(self, text: str) -> str:
        """Return `text` as one short printable line, with the token redacted."""
        line = "".join(filter(str.isprintable, " ".join(self._redact_token(text).split())))
        return line[:_MAX_QUOTED_LENGTH]

    def _build_status_error(self, response: httpx.Response) -> VendorError:
        status = response.status_code
        message = f"{self._vendor} answered {status}: {self.sanitize_text(response.text or response.reason_phrase)}"
        # Tradier reports an exceeded rate limit with status 400.
        if status == httpx.codes.TOO_MANY_REQUESTS or "Quota Violation" in response.text:
            retry_after = response.headers.get("Retry-After", "")
            return RateLimitedError(message, float(retry_after) if retry_after.isdecimal() else 0)
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            message += " (check the token, and that your plan covers this data)"
        return _ERROR_TYPE_BY_STATUS.get(status, VendorError)(message)

    def _authorize_request(self, request: httpx.Request) -> None:
        """Add the token to a request for the vendor's origin, and strip it from any other, including redirects."""
        url, base_url = request.url, self._base_url
        if (url.scheme, url.netloc) != (base_url.scheme, base_url.netloc):
            request.headers.pop("Authorization", None)
            request.url = self._strip_token(url)
        elif self._token_parameter:
            request.url = url.copy_set_param(self._token_parameter, self._token)
        else:
            request.headers["Authorization"] = f"Bearer {self._token}"

    def _strip_token(self, url: httpx.URL) -> httpx.URL:
        # Preserve the other parameters byte for byte, since they may be signed.
        query_pairs = [pair for pair in url.query.decode().split("&") if self._token not in unquote(pair)]
        url = url.copy_with(query="&".join(query_pairs).encode() or None)
        if self._token in unquote(str(url)):
            raise VendorError(f"{self._vendor} redirected to another host with the token in the address")
        return url

    def _redact_token(self, text: str) -> str:
        token_encodings = (self._token, quote(self._token, safe=""), self._token.replace("/", r"\/"))
        return re.sub("|".join(map(re.escape, token_encodings)), "***", text)

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._redact_token(record.getMessage()), None
        return True


def _validate_base_url(vendor: str, text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text)
        if (url.scheme == "https" and url.host) or (url.scheme == "http" and url.host in _LOOPBACK_HOSTS):
            return url
    raise SettingsError(f"the address of {vendor} must begin with https://, as requests carry your token")
