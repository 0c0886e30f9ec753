"""Opens Kafka clients, and classifies their errors as transient or permanent."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka import errors as kafka_errors

from ..errors import SettingsError, VolstreamError
from .environment import KAFKA_ENVIRONMENT, ServerEnvironment
from .errors import KafkaPermanentError, KafkaUnavailableError
from .internals import KafkaNetworkClient, limit_fetch_memory
from .security import build_security_settings

CONNECT_TIMEOUT_SECONDS = 10
LOG_INTERVAL_SECONDS = 30

_AUTH_ERRORS = (
    kafka_errors.AuthorizationError,
    kafka_errors.SaslAuthenticationFailedError,
    kafka_errors.UnsupportedSaslMechanismError,
    kafka_errors.IllegalSaslStateError,
)
_DECODE_ERRORS = (kafka_errors.UnsupportedCodecError, kafka_errors.CorruptRecordError)
_VERBOSE_LOGGERS = (
    *("net.manager", "net.connection", "net.selector", "net.transport", "cluster"),
    *("coordinator", "coordinator.heartbeat", "consumer.fetcher", "producer.sender"),
)


def open_admin(servers: str, environment: ServerEnvironment = KAFKA_ENVIRONMENT) -> KafkaAdminClient:
    return _open_client(
        KafkaAdminClient,
        servers,
        environment,
        request_timeout_ms=CONNECT_TIMEOUT_SECONDS * 1000,
        # The client discovers a restarted broker only on a metadata refresh, by default every five minutes.
        metadata_max_age_ms=2000,
    )


def open_producer(servers: str, **settings: Any) -> KafkaProducer:
    """Open an idempotent, LZ4-compressing producer. `settings` are passed to `KafkaProducer`."""
    return _open_client(
        KafkaProducer,
        servers,
        KAFKA_ENVIRONMENT,
        enable_idempotence=True,
        compression_type="lz4",
        batch_size=256 << 10,
        allow_auto_create_topics=False,
        metrics_enabled=False,
        **settings,
    )


def open_consumer(servers: str, environment: ServerEnvironment = KAFKA_ENVIRONMENT, **settings: Any) -> Any:
    """Open a `KafkaConsumer` that never commits or resets offsets automatically, and returns `ConsumerRecord`s."""
    consumer = _open_client(
        KafkaConsumer,
        servers,
        environment,
        enable_auto_commit=False,
        auto_offset_reset="none",
        isolation_level="read_committed",
        allow_auto_create_topics=False,
        metrics_enabled=False,
        **settings,
    )
    return limit_fetch_memory(consumer)


@contextmanager
def translate_kafka_errors(operation: str) -> Iterator[None]:
    """Re-raise kafka-python errors as `KafkaPermanentError` or `KafkaUnavailableError`, naming the `operation`."""
    try:
        yield
    except kafka_errors.KafkaError as error:
        is_permanent = isinstance(error, kafka_errors.BrokerResponseError) and not error.retriable
        error_type = KafkaPermanentError if is_permanent or isinstance(error, _DECODE_ERRORS) else KafkaUnavailableError
        raise error_type(f"Kafka failed while {operation}: {error}") from None


def _open_client[KafkaClient](
    client_type: Callable[..., KafkaClient], servers: str, environment: ServerEnvironment, **settings: Any
) -> KafkaClient:
    network_clients: list[KafkaNetworkClient] = []

    def create_network_client(**config: Any) -> KafkaNetworkClient:
        network_clients.append(KafkaNetworkClient(**config))
        return network_clients[-1]

    _network_log_filter.begin_connecting()
    try:
        return client_type(
            bootstrap_servers=_parse_addresses(servers, environment),
            client_id="volstream",
            bootstrap_timeout_ms=CONNECT_TIMEOUT_SECONDS * 1000,
            reconnect_backoff_max_ms=2000,
            kafka_client=create_network_client,
            **build_security_settings(environment),
            **settings,
        )
    except kafka_errors.KafkaError as error:
        # A constructor that fails leaves its network thread running.
        for network_client in network_clients:
            network_client.close()
        raise _build_connection_error(servers, environment, _network_log_filter.failure or error) from None
    finally:
        _network_log_filter.is_connecting = False


class _NetworkLogFilter(logging.Filter):
    """Rate-limits kafka-python's connection logs, and records the cause of a connection failure in `failure`.

    kafka-python logs each failed connection attempt several times, but raises only a timeout with no cause.
    """

    failure: Exception | None = None
    is_connecting = False
    _next_log_time = 0.0

    def begin_connecting(self) -> None:
        self.failure, self.is_connecting = None, True
        for name in _VERBOSE_LOGGERS:
            logging.getLogger(f"kafka.{name}").addFilter(self)
        # The selector warns of a slow task whenever another thread has held the GIL.
        logging.getLogger("kafka.net.selector").setLevel(logging.ERROR)

    def filter(self, record: logging.LogRecord) -> bool:
        for argument in record.args or ():
            is_cause = isinstance(argument, Exception) and not isinstance(argument, kafka_errors.KafkaTimeoutError)
            if is_cause and not isinstance(self.failure, _AUTH_ERRORS):
                self.failure = cast(Exception, argument)
        if self.is_connecting or record.created < self._next_log_time:
            return False
        self._next_log_time, record.exc_info = record.created + LOG_INTERVAL_SECONDS, None
        return True


_network_log_filter = _NetworkLogFilter()


def _build_connection_error(servers: str, environment: ServerEnvironment, cause: Exception) -> VolstreamError:
    if isinstance(cause, _AUTH_ERRORS) or "CERTIFICATE_VERIFY_FAILED" in str(cause):
        return KafkaPermanentError(
            f"cannot connect to Kafka at {servers}: {cause}. Check the {environment.prefix}_* variables"
        )
    return KafkaUnavailableError(
        f"cannot reach Kafka at {servers}: {cause}. Check that it runs, {environment.address_flag}, "
        f"and whether it needs TLS or SASL ({environment.prefix}_*)"
    )


def _parse_addresses(servers: str, environment: ServerEnvironment) -> list[str]:
    addresses = [address.strip() for address in servers.split(",")]
    matches = [re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", address) for address in addresses]
    if not all(match and int(match[1] or 0) < 65_536 for match in matches):
        # The message omits `servers`, which may be a URL that contains a password.
        raise SettingsError(
            f"{environment.address_flag} takes HOST:PORT, or several with commas, with no scheme or user name"
        )
    return addresses
