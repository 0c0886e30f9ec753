"""Connects to Redis, directly or through Sentinel, and translates its errors without exposing passwords."""

import os
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis import exceptions as redis_errors
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from ....stream.errors import SettingsError, VolstreamError

TIMEOUT_SECONDS = 5
SENTINEL_TIMEOUT_SECONDS = 2
SENTINEL_PORT = 26379

_TRANSIENT_ERRORS = (
    redis_errors.ConnectionError,
    redis_errors.TimeoutError,
    redis_errors.OutOfMemoryError,
    redis_errors.MasterDownError,
)
_TRANSIENT_REPLY_PREFIXES = ("OOM ", "BUSY ", "MISCONF ", "NOREPLICAS ", "UNBLOCKED ")


class RedisUnavailableError(VolstreamError):
    """Redis is down, busy, out of memory or read-only. A retry may succeed."""


class RedisReadOnlyError(RedisUnavailableError):
    """The server at the address is a read-only replica."""


class RedisPermanentError(VolstreamError):
    """Redis returned an error that a retry would not fix."""


class RedisConnection:
    """A thread-safe connection pool for the Redis at `url`. `address` identifies the server without credentials."""

    def __init__(self, url: str) -> None:
        options: dict[str, Any] = {
            "password": os.environ.get("VOLSTREAM_REDIS_PASSWORD") or None,
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            # All writes are idempotent. One retry replaces a connection that was closed while idle.
            "retry": Retry(NoBackoff(), 1, (redis_errors.ConnectionError,)),
        }
        try:
            parts = urlsplit(url)
            # An unescaped "/", "?" or "#" in a password would cause its first part to be parsed as the host or port.
            if url.count("@") > parts.netloc.count("@"):
                raise ValueError
            if parts.scheme.startswith("rediss"):
                # Strict verification, the default since Python 3.13, rejects a CA created by `openssl req -x509`.
                options["ssl_exclude_verify_flags"] = [ssl.VERIFY_X509_STRICT]
            connect = _connect_through_sentinel if parts.scheme.endswith("+sentinel") else _connect_directly
            self._redis, self.address = connect(url, options)
            self._redis.connection_pool.make_connection()  # raises on an unknown option in the URL
        except ValueError, TypeError, redis_errors.RedisError:
            raise SettingsError(
                "a Redis URL looks like redis://[USER:PASSWORD@]HOST:PORT[/DB], or "
                "redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/SERVICE[/DB], with rediss for TLS; "
                "percent-encode the password, or put it in VOLSTREAM_REDIS_PASSWORD"
            ) from None

    @contextmanager
    def borrow_client(self) -> Iterator[redis.Redis]:
        """Yield the redis-py client, and translate its errors into this module's error types."""
        try:
            yield self._redis
        except redis_errors.RedisError as error:
            translated = self._translate_error(error)
            if isinstance(translated, RedisUnavailableError):
                # After a failover, idle connections may point to the old primary. New ones resolve the address again.
                self._redis.connection_pool.disconnect(inuse_connections=False)
            raise translated from None

    def execute_packed(self, requests: Callable[[], Iterable[tuple[bytes, int]]]) -> list[Any]:
        """Send each (packed commands, reply count) pair that `requests` returns, and return the last reply of each.

        Call this inside `borrow_client`. Redis executes one request while the next is being packed.
        """
        pool = self._redis.connection_pool
        connection = pool.get_connection()

        def send_and_read() -> list[Any]:
            reply_counts, read_response = [], connection.read_response
            for packed, reply_count in requests():
                connection.send_packed_command([packed])
                reply_counts.append(reply_count)
            return [[read_response() for _ in range(reply_count)][-1] for reply_count in reply_counts]

        try:
            return connection.retry.call_with_retry(send_and_read, lambda _: connection.disconnect())
        except BaseException:
            connection.disconnect()  # replies may be left unread
            raise
        finally:
            pool.release(connection)

    def close(self) -> None:
        self._redis.close()

    def _translate_error(self, error: redis_errors.RedisError) -> VolstreamError:
        if isinstance(error, redis_errors.AuthenticationError):
            return RedisPermanentError(
                f"Redis at {self.address} did not accept the user name and password; "
                "give them in the URL or in VOLSTREAM_REDIS_PASSWORD"
            )
        if isinstance(error, MasterNotFoundError):
            if redis_errors.AuthenticationError.__name__ in str(error):
                return RedisPermanentError(
                    f"a sentinel at {self.address} did not accept the user name and password; "
                    "give them in VOLSTREAM_SENTINEL_USERNAME and VOLSTREAM_SENTINEL_PASSWORD"
                )
            return RedisUnavailableError(f"no sentinel at {self.address} names a primary of that service")
        # Strip the quoted command that precedes a pipeline error, and the arguments after an unknown-command error.
        cause = str(error).rpartition("of pipeline caused error: ")[2].partition(", with args")[0]
        message = f"cannot use Redis at {self.address}: {cause}"
        if isinstance(error, redis_errors.ReadOnlyError) or "READONLY " in cause:
            return RedisReadOnlyError(message)
        is_transient = isinstance(error, _TRANSIENT_ERRORS) or any(
            reply in cause for reply in _TRANSIENT_REPLY_PREFIXES
        )
        if is_transient and "CERTIFICATE_VERIFY_FAILED" not in cause:
            return RedisUnavailableError(message)
        return RedisPermanentError(message)


def _connect_directly(url: str, options: dict[str, Any]) -> tuple[redis.Redis, str]:
    client = redis.Redis.from_url(url, **options)
    settings = client.get_connection_kwargs()
    return client, settings.get("path") or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"


def _connect_through_sentinel(url: str, options: dict[str, Any]) -> tuple[redis.Redis, str]:
    """Connect to the primary that the sentinels in `url` name.

    The URL's credentials and database apply only to the primary. Its TLS options also apply to the sentinels.
    """
    parts = urlsplit(url)
    credentials, _, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.removeprefix("/").partition("/")
    endpoints = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not service or not all(endpoint.hostname for endpoint in endpoints):
        raise ValueError
    primary_options = options | parse_url(
        f"{parts.scheme.removesuffix('+sentinel')}://{credentials}@/{database}?{parts.query}"
    )
    primary_options["ssl"] = primary_options.pop("connection_class", None) is not None
    sentinels = Sentinel(
        [(endpoint.hostname or "", endpoint.port or SENTINEL_PORT) for endpoint in endpoints],
        sentinel_kwargs={
            "username": os.environ.get("VOLSTREAM_SENTINEL_USERNAME") or None,
            "password": os.environ.get("VOLSTREAM_SENTINEL_PASSWORD") or None,
            "socket_timeout": SENTINEL_TIMEOUT_SECONDS,
            "socket_connect_timeout": SENTINEL_TIMEOUT_SECONDS,
            **{name: value for name, value in primary_options.items() if name.startswith("ssl")},
        },
    )
    return sentinels.master_for(unquote(service), **primary_options), f"{hosts}/{service}"
