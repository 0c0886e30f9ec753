"""Replicated Kafka and Redis on loopback, for tests of failover."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

import redis
from services import HOST, Kafka, Redis, Sentinel, Server, find_free_port, wait_until


class _ServerGroup:
    """A context manager that starts a group of servers, and kills `all_servers` on exit or if the start fails."""

    all_servers: list[Server]

    def start(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for server in self.all_servers:
            server.kill()


class KafkaCluster(_ServerGroup):
    """Three brokers. Every topic is replicated to all of them, and a write needs two in-sync replicas."""

    def __init__(self, directory: Path) -> None:
        controllers = {node_id: find_free_port() for node_id in (1, 2, 3)}
        shared_settings = {
            "controller.quorum.voters": ",".join(f"{node_id}@{HOST}:{port}" for node_id, port in controllers.items()),
            "default.replication.factor": 3,
            "offsets.topic.replication.factor": 3,
            "min.insync.replicas": 2,
            "replica.lag.time.max.ms": 4000,
        }
        self.brokers = [
            Kafka(directory / str(node_id), None, shared_settings | {"node.id": node_id}, {"CONTROLLER": port})
            for node_id, port in controllers.items()
        ]
        for broker in self.brokers:
            broker.cluster_id = self.brokers[0].cluster_id
        self.all_servers = [*self.brokers]
        self.address = ",".join(broker.address for broker in self.brokers)

    def start(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Kafka.start, self.brokers))


class ReplicatedRedis(_ServerGroup):
    """A primary, a replica, and three Sentinels that monitor them under `name`."""

    name = "volstream"

    def __init__(self, directory: Path) -> None:
        no_sync_delay = {"repl-diskless-sync-delay": 0}
        self.servers = [Redis(directory / f"redis-{index}", settings=no_sync_delay) for index in range(2)]
        self.sentinels = [
            Sentinel(directory / f"sentinel-{index}", self.name, self.servers[0], quorum=2) for index in range(3)
        ]
        self.all_servers = [*self.servers, *self.sentinels]
        self.url = f"redis+sentinel://{','.join(sentinel.address for sentinel in self.sentinels)}/{self.name}"
        self._primary = self.servers[0]

    def start(self) -> None:
        self.servers[0].start()
        self.start_as_replica(self.servers[1])
        wait_until(self._is_replica_connected, "the replica")
        for sentinel in self.sentinels:
            sentinel.start()
        wait_until(self.can_fail_over, "the Sentinels")

    def get_primary(self) -> Redis:
        """Return the primary according to the first Sentinel, or the last known one if that is unreachable."""
        with suppress(redis.RedisError), _create_client(self.sentinels[0]) as sentinel:
            _, port = sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.name)
            self._primary = next(server for server in self.servers if server.port == int(port))
        return self._primary

    def get_replica(self) -> Redis:
        primary = self.get_primary()
        return next(server for server in self.servers if server is not primary)

    def start_as_replica(self, server: Redis) -> None:
        """Start the stopped `server` as a replica of the other server."""
        (other,) = set(self.servers) - {server}
        server.settings["replicaof"] = f"{HOST} {other.port}"
        server.start()

    def fail_over(self) -> None:
        """Promote the replica and demote the primary, which leaves its clients connected."""
        wait_until(self.can_fail_over, "the Sentinels")
        old_primary = self.get_primary()
        with _create_client(self.sentinels[0]) as sentinel:
            wait_until(
                lambda: self.get_primary() is not old_primary or _request_failover(sentinel, self.name), "a failover"
            )
        with _create_client(old_primary) as client:
            client.replicaof(HOST, self.get_primary().port)

    def can_fail_over(self) -> bool:
        with suppress(redis.RedisError):
            return self._is_replica_connected() and all(map(self._has_discovered_all, self.sentinels))
        return False

    def _is_replica_connected(self) -> bool:
        with _create_client(self.get_replica()) as replica:
            return replica.info("replication").get("master_link_status") == "up"

    def _has_discovered_all(self, sentinel: Sentinel) -> bool:
        """Return whether `sentinel` has discovered the current primary, the replica and the other Sentinels."""
        with _create_client(sentinel) as client:
            actual = client.info("sentinel")["master0"]
        expected = {"status": "ok", "address": self.get_primary().address, "slaves": 1, "sentinels": 3}
        return expected.items() <= actual.items()


def _create_client(server: Server) -> redis.Redis:
    return redis.Redis.from_url(f"redis://{server.address}", socket_timeout=5)


def _request_failover(sentinel: redis.Redis, name: str) -> None:
    with suppress(redis.ResponseError):  # a failover is in progress, or the replica is not yet eligible
        sentinel.execute_command("SENTINEL", "FAILOVER", name)
