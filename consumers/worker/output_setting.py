"""Whether a namespace's workers send their records to the output topic. One that did not would leave a gap in it."""

from typing import cast

from ...stream.kafka.topics import NamespaceTopics
from ..sinks.redis.store import RedisStore


class OutputTopicSetting:
    """A worker's copy of the namespace's setting for `topic`. `requested_value`, unless None, changes the setting.

    Redis holds a sorted set of `on` and `off`, scored by version, and the higher one applies. Every worker writes back
    the newest version that it has read, so the setting survives a flush or a failover.
    """

    def __init__(self, store: RedisStore, topics: NamespaceTopics, topic: str, requested_value: bool | None) -> None:
        self.topic = topic
        self._store = store
        self._key = store.keys.books_to_kafka if topic == topics.books else store.keys.to_kafka
        self._is_enabled, self._version = False, 0.0
        self.synchronize()
        if requested_value is not None:
            self._is_enabled, self._version = requested_value, self._version + 1
        elif not self._version and _has_received_records(topics, topic):
            # Redis was flushed while no worker ran, or a release before 0.3.0 wrote the topic.
            self._is_enabled, self._version = True, 1
        self.synchronize()

    def synchronize(self) -> bool:
        """Exchange versions with Redis, and return whether records must be sent to the topic."""
        key = self._key
        with self._store.connection.borrow_client() as redis:
            if self._version:
                redis.zadd(key, {"on" if self._is_enabled else "off": self._version}, gt=True)
            for value, version in cast(list[tuple[bytes, float]], redis.zrange(key, -1, -1, withscores=True)):
                if version >= self._version:
                    self._is_enabled, self._version = value == b"on", version
        return self._is_enabled


def _has_received_records(topics: NamespaceTopics, topic: str) -> bool:
    if topics.find_missing_topic_acls(topic, ["Describe"]) or not (identity := topics.get_topic_identity(topic)):
        return False
    return any(end for _, end in topics.get_offset_ranges(topic, identity.partition_count))
