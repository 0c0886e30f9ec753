"""The errors of Kafka, its schema registry and its identity provider."""

from ..errors import VolstreamError


class KafkaUnavailableError(VolstreamError):
    """Kafka, its schema registry or its identity provider did not respond. A retry may succeed."""


class KafkaPermanentError(VolstreamError):
    """Kafka returned an error that a retry would not fix."""
