"""The default Redis URL, and the namespace that prefixes a pipeline's keys, topics and consumer group."""

import re

from .errors import SettingsError

DEFAULT_NAMESPACE = "volstream"
DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"


def validate_namespace(namespace: str) -> str:
    """Return `namespace`, or raise `SettingsError` if it cannot prefix a Kafka topic name."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", namespace):
        raise SettingsError(
            "a namespace is 1 to 100 letters, digits, dots, dashes and underscores, "
            f"and starts with a letter or digit, not {namespace[:120]!r}"
        )
    return namespace
