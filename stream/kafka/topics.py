"""Topic administration: names, settings, offsets, key partitioning and the ACLs that each command needs."""

# pyright's bundled stubs describe kafka-python 2.
# pyright: reportAttributeAccessIssue=false, reportArgumentType=false, reportCallIssue=false

import logging
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple, Self

from kafka import TopicPartition
from kafka import errors as kafka_errors
from kafka.admin import ConfigResource, OffsetSpec
from kafka.partitioner.default import murmur2

from ..errors import SettingsError
from ..namespace import validate_namespace
from .connection import CONNECT_TIMEOUT_SECONDS, open_admin, translate_kafka_errors
from .environment import KAFKA_ENVIRONMENT, ServerEnvironment
from .errors import KafkaPermanentError, KafkaUnavailableError


class TopicIdentity(NamedTuple):
    """Identifies a topic. A new `topic_id` invalidates saved offsets, and a new `partition_count` moves keys."""

    topic_id: str
    partition_count: int


class OffsetRange(NamedTuple):
    """A partition's retained offsets. `end` is exclusive: the next offset to be written."""

    start: int
    end: int


class KafkaAdmin:
    """Reads topic metadata, offsets and permissions from a Kafka cluster."""

    def __init__(self, servers: str, environment: ServerEnvironment = KAFKA_ENVIRONMENT) -> None:
        self.servers = servers
        self.environment = environment
        self._admin = open_admin(servers, environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._admin.close()

    def get_topic_identity(self, topic: str) -> TopicIdentity | None:
        """Return the identity of `topic`, or None if it does not exist."""
        with translate_kafka_errors(f"describing {topic}"):
            description = self._describe_topic(topic)
        return TopicIdentity(str(description.get("topic_id")), len(description["partitions"])) if description else None

    def get_offset_ranges(self, topic: str, partition_count: int) -> list[OffsetRange]:
        topic_partitions = [TopicPartition(topic, partition_id) for partition_id in range(partition_count)]
        with translate_kafka_errors(f"listing the offsets of {topic}"):
            starts, ends = (
                self._admin.list_partition_offsets(
                    dict.fromkeys(topic_partitions, spec), timeout_ms=CONNECT_TIMEOUT_SECONDS * 1000
                )
                for spec in (OffsetSpec.EARLIEST, OffsetSpec.LATEST)
            )
        return [
            OffsetRange(starts[topic_partition].offset, ends[topic_partition].offset)
            for topic_partition in topic_partitions
        ]

    def find_missing_topic_acls(self, topic: str, operations: Collection[str]) -> list[str]:
        """Describe the ACL `operations` that are denied on `topic`. Some managed services report no permissions."""
        with translate_kafka_errors(f"describing {topic}"):
            try:
                allowed = (self._describe_topic(topic) or {}).get("authorized_operations")
            except kafka_errors.TopicAuthorizationFailedError:
                allowed = []
        return _list_missing_acls(operations, allowed, f"the topic {topic}")

    def find_missing_group_acls(self, group: str) -> list[str]:
        try:
            allowed = self._admin.describe_groups([group])[group]["authorized_operations"] or None
        except kafka_errors.GroupAuthorizationFailedError:
            allowed = []
        except kafka_errors.KafkaError:
            allowed = None  # the group has no coordinator yet; joining it will report any denial
        return _list_missing_acls(["Read"], allowed, f"the group {group}")

    def raise_for_missing_acls(self, missing_acls: list[str]) -> None:
        if missing_acls:
            raise KafkaPermanentError(
                f"this account at {self.servers} lacks {'; '.join(missing_acls)}. "
                "An administrator can create volstream's topics and list its ACLs with `volstream topics`"
            )

    def _describe_topic(self, topic: str) -> dict[str, Any] | None:
        (description,) = self._admin.describe_topics([topic])
        error = kafka_errors.for_code(description["error_code"])
        if error not in (kafka_errors.NoError, kafka_errors.UnknownTopicOrPartitionError):
            raise error()
        return description if error is kafka_errors.NoError else None


def _list_missing_acls(operations: Collection[str], allowed: list[str] | None, resource: str) -> list[str]:
    """Describe the `operations` that are not in `allowed`, which is None if the permissions are unknown."""
    if allowed is None:
        return []
    granted = {name.replace("_", "") for name in allowed}
    denied = [operation for operation in operations if operation.upper() not in granted]
    return [f"{' and '.join(denied)} on {resource}"] if denied else []


DEFAULT_PARTITION_COUNT = 12
BROKER_DEFAULT_REPLICAS = -1
_DAY_MS = 86_400_000

logger = logging.getLogger("volstream.kafka")


class TopicSpec(NamedTuple):
    """A topic's creation settings. `validate_settings` is set for topics that volstream reads back.

    A topic with `must_not_expire` is refused if its retention is limited and cannot be corrected.
    """

    partition_count: int
    retention_ms: int
    validate_settings: bool
    must_not_expire: bool = False

    @property
    def settings(self) -> dict[str, str]:
        return {
            "cleanup.policy": "delete",
            "retention.ms": str(self.retention_ms),
            "retention.bytes": "-1",
            "message.timestamp.type": "LogAppendTime",
        }


@lru_cache(maxsize=1 << 18)
def compute_partition(key: bytes, partition_count: int) -> int:
    """Return the partition that the default partitioner of Java and kafka-python assigns to `key`."""
    return (murmur2(key) & 0x7FFFFFFF) % partition_count


class NamespaceTopics(KafkaAdmin):
    """A namespace's topics. `partition_count` and `replica_count` apply only to topics that must be created."""

    def __init__(
        self,
        servers: str,
        namespace: str,
        partition_count: int = DEFAULT_PARTITION_COUNT,
        replica_count: int = BROKER_DEFAULT_REPLICAS,
    ) -> None:
        self.events = f"{validate_namespace(namespace)}.events"
        self.forecasts = f"{namespace}.forecasts"
        self.positions = f"{namespace}.positions"
        self.books = f"{namespace}.books"
        self.dead_letters = f"{namespace}.dead-letters"
        self.specs = {
            self.events: TopicSpec(partition_count, -1, validate_settings=True),
            self.forecasts: TopicSpec(partition_count, 30 * _DAY_MS, validate_settings=True),
            self.positions: TopicSpec(4, -1, validate_settings=True, must_not_expire=True),
            self.books: TopicSpec(4, 30 * _DAY_MS, validate_settings=True),
            self.dead_letters: TopicSpec(1, 30 * _DAY_MS, validate_settings=False),
        }
        self._replica_count = replica_count
        super().__init__(servers)

    def ensure_topics(
        self, read_topics: Collection[str] = (), write_topics: Collection[str] = (), group: str | None = None
    ) -> dict[str, TopicIdentity]:
        """Create the missing topics, and validate the settings of existing ones and all required permissions."""
        operations_by_topic = {
            topic: ["Read"] * (topic in read_topics) + ["Write"] * (topic in write_topics)
            for topic in (*read_topics, *write_topics)
        }
        return self._prepare_topics(operations_by_topic, self.find_missing_group_acls(group) if group else [])

    def ensure_topic(self, topic: str) -> TopicIdentity:
        """Create the topic if it is missing, and check its settings."""
        return self._prepare_topics({topic: []}, [])[topic]

    def _prepare_topics(
        self, operations_by_topic: dict[str, list[str]], missing_acls: list[str]
    ) -> dict[str, TopicIdentity]:
        created = set()
        for topic, operations in operations_by_topic.items():
            operations = [*operations, "DescribeConfigs" if self.specs[topic].validate_settings else "Describe"]
            # Checking for existence first lets an account without Create permission use existing topics.
            denied = self.find_missing_topic_acls(topic, operations)
            if not denied and not self.get_topic_identity(topic):
                created.add(topic)
                denied = self._create_topic(topic) or self.find_missing_topic_acls(topic, operations)
            missing_acls += denied
        self.raise_for_missing_acls(missing_acls)
        identities = {}
        for topic in operations_by_topic:
            if self.specs[topic].validate_settings and topic not in created:
                self._reconcile_settings(topic)
            if not (identity := self.get_topic_identity(topic)):
                raise KafkaUnavailableError(f"not every broker knows the topic {topic}; try again")
            identities[topic] = identity
        return identities

    def _create_topic(self, topic: str) -> list[str]:
        """Create `topic`, and return the missing ACL if permission is denied."""
        spec = self.specs[topic]
        sizing = {"num_partitions": spec.partition_count, "replication_factor": self._replica_count}
        with translate_kafka_errors(f"creating {topic}"):
            request = {topic: {**sizing, "configs": spec.settings}}
            (response,) = self._admin.create_topics(request, raise_errors=False)["topics"]
            error = kafka_errors.for_code(response["error_code"])
            if issubclass(error, kafka_errors.AuthorizationError):
                return [f"Create on the topic {topic}, which does not exist"]
            if error is kafka_errors.InvalidReplicationFactorError:  # as when a broker is down
                raise KafkaUnavailableError(f"cannot create {topic} now: {response['error_message']}")
            if error is kafka_errors.NoError:
                logger.info("created the topic %s", topic)
            elif error is not kafka_errors.TopicAlreadyExistsError:
                raise error(response["error_message"])
            self._admin.wait_for_topics([topic], timeout_ms=6 * CONNECT_TIMEOUT_SECONDS * 1000)
        return []

    def _reconcile_settings(self, topic: str) -> None:
        """Correct an existing topic's settings where possible. An auto-created topic deletes records after a week."""
        with translate_kafka_errors(f"reading the settings of {topic}"):
            response = self._admin.describe_configs([ConfigResource("topic", topic)], config_filter="all")
        # kafka-python returns empty settings on any error.
        if not (settings := response["topic"][topic]):
            raise KafkaUnavailableError(
                f"Kafka did not show the settings of {topic}; does this account have DescribeConfigs on it?"
            )
        for name, expected in self.specs[topic].settings.items():
            actual = settings.get(name)
            if not actual or _is_setting_sufficient(actual["value"], expected):
                continue
            if name == "cleanup.policy":
                raise SettingsError(
                    f"{topic} is compacted, which would keep one record per symbol; set cleanup.policy=delete"
                )
            if actual["config_source"] != "DYNAMIC_TOPIC_CONFIG" and self._set_topic_config(topic, name, expected):
                logger.info("set %s=%s on %s", name, expected, topic)
            elif self.specs[topic].must_not_expire and name.startswith("retention."):
                raise SettingsError(
                    f"{topic} has {name}={actual['value']}, so it would lose positions that are still held; "
                    f"set {name}={expected}"
                )
            else:
                logger.warning("%s should have %s=%s, not %s", topic, name, expected, actual["value"])

    def _set_topic_config(self, topic: str, name: str, value: str) -> bool:
        """Set one topic setting. Return False if the account lacks permission or the service does not allow it."""
        resource = ConfigResource("topic", topic, {name: value})
        with translate_kafka_errors(f"configuring {topic}"):
            response = self._admin.alter_configs([resource], raise_on_unknown=False, incremental=True)
        return response["topic"][topic] == "OK"


def _is_setting_sufficient(actual: str, expected: str) -> bool:
    """Return whether `actual` equals `expected`, or is a longer or unlimited (-1) retention."""
    is_longer = expected.isdigit() and (actual == "-1" or (actual.isdigit() and int(actual) > int(expected)))
    return actual == expected or is_longer


_READ_OPERATIONS = ("Read", "DescribeConfigs")
_WRITE_OPERATIONS = ("Write", "DescribeConfigs")
_READ_WRITE_OPERATIONS = ("Read", "Write", "DescribeConfigs")


class AclGrant(NamedTuple):
    """The ACL operations that a command needs on one topic or group."""

    resource: str
    name: str
    operations: tuple[str, ...]


def build_grants_by_command(namespace: str, source_topic: str = "SOURCE") -> dict[str, list[AclGrant]]:
    """Return each command's ACLs. `produce kafka` reads `source_topic`. Read and Write each imply Describe."""

    def grant_topic(suffix: str, *operations: str) -> AclGrant:
        return AclGrant("topic", f"{namespace}.{suffix}", operations)

    def grant_group(suffix: str = "") -> AclGrant:
        return AclGrant("group", namespace + suffix, ("Read",))

    worker = [grant_topic("events", *_READ_OPERATIONS), grant_topic("dead-letters", "Write"), grant_group()]
    books = [
        grant_topic("forecasts", *_READ_OPERATIONS),
        grant_topic("positions", *_READ_WRITE_OPERATIONS),
        grant_topic("dead-letters", "Write"),
    ]
    bridge = [AclGrant("topic", source_topic, ("Read",)), grant_group(f".bridge.{source_topic}")]
    return {
        "consume": worker,
        "consume --to-kafka": [*worker, grant_topic("forecasts", *_WRITE_OPERATIONS)],
        "books": [*books, grant_group(".books")],
        "books --to-kafka": [*books, grant_group(".books"), grant_topic("books", *_WRITE_OPERATIONS)],
        "produce tape, live, orats; reload": [grant_topic("events", *_READ_WRITE_OPERATIONS)],
        "produce kafka": [
            *bridge,
            grant_topic("events", *_READ_WRITE_OPERATIONS),
            grant_topic("dead-letters", "Read", "Write"),
        ],
    }
