"""Fetches schemas from a Confluent-compatible schema registry, and builds decoders with fastavro."""

import io
import json
import math
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import quote
from uuid import UUID

import fastavro
import msgspec
from fastavro.read import LOGICAL_READERS
from fastavro.schema import SchemaParseException

from ...stream.errors import EventError, SettingsError
from ...stream.kafka.environment import ServerEnvironment
from ...stream.kafka.errors import KafkaUnavailableError
from ...stream.kafka.oauth import OAuthTokenProvider, send_request

# Limits the requests that a stream of records with an unusable schema causes.
FAILURE_CACHE_SECONDS = 1
MAX_CACHED_SCHEMAS = 4096

_ENVIRONMENT = ServerEnvironment("VOLSTREAM_SCHEMA_REGISTRY")
_HEADER_BY_TOKEN_EXTENSION = {"logicalCluster": "target-sr-cluster", "identityPoolId": "Confluent-Identity-Pool-Id"}

type _Decoder = Callable[[bytes], Any]


def _read_local_nanoseconds(nanoseconds: int, *_schemas: Any) -> datetime:
    return datetime(1970, 1, 1) + timedelta(microseconds=nanoseconds // 1000)


# fastavro returns this type as an integer, which is indistinguishable from an epoch time in UTC.
LOGICAL_READERS.setdefault("long-local-timestamp-nanos", _read_local_nanoseconds)


class SchemaRegistryClient:
    """An HTTP client of the registry at `url`. Credentials come from `VOLSTREAM_SCHEMA_REGISTRY_*`."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._tls_context = _ENVIRONMENT.create_tls_context()
        # By schema ID: the decoder or an error message, and the monotonic time at which the entry expires.
        self._cache: dict[bytes, tuple[_Decoder | str, float]] = {}

    def decode_payload(self, schema_id: bytes, payload: bytes) -> Any:
        """Decode `payload`, or raise `EventError`. `schema_id` is a 4-byte number or a 16-byte GUID."""
        decoder, expiry_time = self._cache.get(schema_id, ("", -math.inf))
        if isinstance(decoder, str) and time.monotonic() >= expiry_time:
            decoder = self._fetch_decoder(_format_schema_path(schema_id))
            if len(self._cache) >= MAX_CACHED_SCHEMAS:
                self._cache.clear()
            self._cache[schema_id] = decoder, time.monotonic() + FAILURE_CACHE_SECONDS
        if isinstance(decoder, str):
            raise EventError("unknown_schema", decoder)
        try:
            return decoder(payload)
        except Exception as error:  # fastavro raises arbitrary exception types on corrupt input.
            detail = f"the record does not match {_format_schema_path(schema_id)}: {error!r}"
            raise EventError("malformed", detail) from None

    def _fetch_decoder(self, path: str) -> _Decoder | str:
        """Return a function that decodes payloads of the schema at `path`, or an error message if it is unusable."""
        try:
            entry = self._fetch_entry(path)
            if (schema_type := entry.get("schemaType") or "AVRO") != "AVRO":
                return msgspec.json.decode if schema_type == "JSON" else f"{path} is {schema_type}, not Avro or JSON"
            schema = self._parse_avro_schema(entry, {})
        except SettingsError:
            raise
        except (LookupError, TypeError, ValueError, RecursionError, SchemaParseException) as error:
            return f"{path} cannot be used: {error}"
        return lambda payload: fastavro.schemaless_reader(io.BytesIO(payload), schema, None)

    def _parse_avro_schema(self, entry: dict[str, Any], named_schemas: dict[str, Any]) -> Any:
        """Parse the schema of `entry`, after adding the schemas that it references to `named_schemas`."""
        for reference in entry.get("references") or ():
            if reference["name"] not in named_schemas:
                path = f"subjects/{quote(reference['subject'], safe='')}/versions/{reference['version']}"
                self._parse_avro_schema(self._fetch_entry(path), named_schemas)
        return fastavro.parse_schema(json.loads(entry["schema"]), named_schemas)

    def _fetch_entry(self, path: str) -> dict[str, Any]:
        """Fetch the schema entry at `path`. Raise `LookupError` if the registry itself rejects the request."""
        response = send_request(
            "GET",
            f"{self._url}/{path}",
            "--schema-registry",
            verify=self._tls_context,
            follow_redirects=True,
            **_build_login_options(),
        )
        status = response.status_code
        if status in (401, 403):
            raise SettingsError(f"the schema registry answered {status}; check {_ENVIRONMENT.prefix}_*")
        try:
            entry = msgspec.json.decode(response.content, type=dict[str, Any])
        except ValueError, RecursionError:
            entry = None
        if status == 422 or (response.is_client_error and entry is not None):
            raise LookupError(f"the registry answered {status} for {path}")
        # A page from a proxy says nothing about the schema, so the record must not be dead-lettered.
        if not (response.is_success and entry and "schema" in entry):
            raise KafkaUnavailableError(f"--schema-registry answered {status}, but not in a schema registry's format")
        return entry


def _format_schema_path(schema_id: bytes) -> str:
    is_guid = len(schema_id) == 16
    return f"schemas/guids/{UUID(bytes=schema_id)}" if is_guid else f"schemas/ids/{int.from_bytes(schema_id)}"


def _build_login_options() -> dict[str, Any]:
    """Return the httpx options for a bearer token, for basic authentication, or for neither."""
    if not _ENVIRONMENT.has_token:
        return {"auth": _ENVIRONMENT.get_credentials("the schema registry")} if _ENVIRONMENT["USERNAME"] else {}
    provider = OAuthTokenProvider(_ENVIRONMENT)
    headers = {_HEADER_BY_TOKEN_EXTENSION.get(name, name): value for name, value in provider.extensions().items()}
    return {"headers": headers | {"Authorization": f"Bearer {provider.token()}"}}
