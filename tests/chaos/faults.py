"""Fault injectors, one class per target. Each fault reverts itself, and faults on different targets overlap."""

import signal
import time
from contextlib import closing, suppress
from itertools import count

import redis
from kafka.errors import KafkaError
from services import wait_until

from volstream import VolstreamError
from volstream.stream.kafka.connection import open_admin

SESSION_SECONDS = 2
FLUSH_MARKER_KEY = "wipes"


class ProcessPool:
    """Processes that share one job. `start_process(log_path)` starts one more."""

    def __init__(self, name, directory, rng, start_process, size):
        self.name, self._rng = name, rng
        log_paths = (directory / f"{name}-{index:03}.log" for index in count())
        self.start_process = lambda: start_process(next(log_paths))
        self.processes = [self.start_process() for _ in range(size)]
        self.faults = [self.kill_process, self.kill_process, self.freeze_process, self.stop_process, self.add_process]

    def kill_process(self):
        self._pop_random_process().kill()
        self.processes.append(self.start_process())

    def stop_process(self):
        self._pop_random_process().stop()
        self.processes.append(self.start_process())

    def add_process(self):
        self.processes.append(self.start_process())
        time.sleep(self._rng.uniform(0, 2))
        self._pop_random_process().stop()

    def freeze_process(self):
        """Suspend a process, usually past its session timeout, so that it resumes without its partitions."""
        process = self._rng.choice(self.processes)
        process.send_signal(signal.SIGSTOP)
        time.sleep(self._rng.uniform(0.5, 2) * SESSION_SECONDS)
        process.send_signal(signal.SIGCONT)

    def assert_alive(self):
        for process in list(self.processes):
            if process.exit_code is not None:
                assert process not in self.processes, process.log_path.read_text()[-3000:]

    def stop_all(self):
        for process in self.processes:
            process.request_stop()
        while self.processes:
            self.processes.pop().wait_for_exit()

    def _pop_random_process(self):
        self.assert_alive()
        return self.processes.pop(self._rng.randrange(len(self.processes)))


class KafkaFaults:
    """Kills, stops and suspends the brokers that lead partitions of `topics`."""

    name = "kafka"

    def __init__(self, cluster, topics, rng):
        self._cluster, self._topics, self._rng = cluster, topics, rng
        self.faults = [self.kill_leader, self.freeze_leader, self.freeze_leader, self.stop_leader]

    def kill_leader(self):
        broker = self._choose_leader()
        broker.kill()
        broker.start()

    def stop_leader(self):
        broker = self._choose_leader()
        broker.stop()
        broker.start()

    def freeze_leader(self):
        broker = self._choose_leader()
        broker.pause()
        time.sleep(self._rng.uniform(1, 7))
        broker.resume()

    def _choose_leader(self):
        """Wait until all replicas are in sync, and return the leader of a random partition."""
        leader_ids = []
        wait_until(lambda: leader_ids.extend(self._list_leader_ids()) or leader_ids or time.sleep(0.5), "the replicas")
        return self._cluster.brokers[self._rng.choice(leader_ids) - 1]

    def _list_leader_ids(self):
        with suppress(KafkaError, VolstreamError), closing(open_admin(self._cluster.address)) as admin:
            partitions = [
                partition for topic in admin.describe_topics(self._topics) for partition in topic["partitions"]
            ]
            if all(len(partition["isr_nodes"]) == 3 for partition in partitions):
                return [partition["leader_id"] for partition in partitions]
        return []


class RedisFaults:
    """Fails over, kills, suspends, fills and, if `allow_flush`, flushes a replicated Redis."""

    name = "redis"

    def __init__(self, replicated, rng, allow_flush):
        self._redis, self._rng = replicated, rng
        self.faults = [self.fail_over, self.kill_primary, self.lose_writes, self.freeze_primary, self.exhaust_memory]
        self.faults += [self.flush_keys] * allow_flush

    def fail_over(self):
        self._redis.fail_over()

    def kill_primary(self):
        self._replace_primary(self._wait_for_primary())

    def lose_writes(self):
        """Fail over to a replica that has missed the last 0.5 to 2 seconds of writes."""
        primary = self._wait_for_primary()
        with _connect(primary) as client, _connect(self._redis.get_replica()) as replica:
            replica.config_set("masterauth", "wrong")
            client.client_kill_filter(_type="replica")
            time.sleep(self._rng.uniform(0.5, 2))
            primary.kill()
            replica.config_set("masterauth", "")
        self._replace_primary(primary)

    def freeze_primary(self):
        """Suspend the primary. It resumes still acting as the primary, even if a failover occurred."""
        primary = self._wait_for_primary()
        primary.pause()
        time.sleep(self._rng.uniform(0.5, 6))
        primary.resume()

    def exhaust_memory(self):
        with _connect(self._wait_for_primary()) as client:
            client.config_set("maxmemory", 1)
            time.sleep(self._rng.uniform(0, 2))
            client.config_set("maxmemory", 0)

    def flush_keys(self):
        with _connect(self._wait_for_primary()) as client, suppress(redis.ReadOnlyError):
            client.pipeline().flushall().set(FLUSH_MARKER_KEY, self._rng.random()).execute()

    def _wait_for_primary(self):
        wait_until(self._redis.can_fail_over, "the Sentinels")
        return self._redis.get_primary()

    def _replace_primary(self, primary):
        primary.kill()
        wait_until(lambda: self._redis.get_primary() is not primary, "a failover")
        self._redis.start_as_replica(primary)


def _connect(server):
    return redis.Redis.from_url(server.url)
