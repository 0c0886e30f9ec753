"""Runs workers, bridges and books on replicated servers, with a continuous feed and concurrent fault injection."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Event

import redis
from chaos.faults import FLUSH_MARKER_KEY, SESSION_SECONDS, KafkaFaults, ProcessPool, RedisFaults
from chaos.feed import DELAY_SECONDS, SOURCE_PARTITION_COUNT, SOURCE_TOPIC
from clusters import KafkaCluster, ReplicatedRedis
from services import wait_until
from support.pipeline import PipelineHarness
from support.source_topic import FIELD_ARGUMENTS, SourceTopic

from volstream import Client
from volstream.consumers.sinks.redis.schema import NamespaceKeys
from volstream.stream.schema.forecast import decode_forecast

NAMESPACE = "chaos"
FEED_CHUNKS_PER_FAULT = 3


class ChaosRun(ExitStack):
    """One seeded run. `fault_counts` paces the feed, so that it ends with the last of `total_faults`."""

    def __init__(self, directory, feed, seed, total_faults):
        super().__init__()
        self.directory, self.feed, self.seed, self.total_faults = directory, feed, seed, total_faults
        self.fault_counts, self.pools, self._stopped = Counter(), [], Event()

    def start_servers(self, allow_flush):
        self.kafka = self.enter_context(KafkaCluster(self.directory / "kafka"))
        self.redis = self.enter_context(ReplicatedRedis(self.directory / "redis"))
        self.pipeline = self.enter_context(PipelineHarness(self.kafka.address, self.redis.get_primary().url, NAMESPACE))
        self.pipeline.redis_url = self.redis.url
        self.pipeline.client = Client(self.redis.url, NAMESPACE)
        self.enter_context(closing(SourceTopic(self.kafka.address, SOURCE_TOPIC, SOURCE_PARTITION_COUNT)))
        self.enter_context(self.feed.connect(self.kafka.address, NAMESPACE))
        self.kafka_faults = KafkaFaults(self.kafka, [self.pipeline.topic, SOURCE_TOPIC], self._create_rng("kafka"))
        self.redis_faults = RedisFaults(self.redis, self._create_rng("redis"), allow_flush)
        self._executor = self.enter_context(ThreadPoolExecutor(8))
        self.callback(self._stopped.set)
        self._feeders = [
            self._executor.submit(self._run_feed, send) for send in (self.feed.send_events, self.feed.send_trades)
        ]

    def spawn_processes(self, name, start_process, size):
        self.pools.append(ProcessPool(name, self.directory, self._create_rng(name), start_process, size))
        return self.pools[-1]

    def build_worker_flags(self):
        save_seconds = random.choice([0.1, 1, 30])
        return ["--save-seconds", save_seconds, "--archive", self.directory / "archive", "--metrics-port", 0]

    def start_worker(self, log_path, *args):
        return self.pipeline.start_worker(log_path, *self.build_worker_flags(), "--to-kafka", *args)

    def start_bridge(self, log_path, *args):
        flags = ["--from-topic", SOURCE_TOPIC, *FIELD_ARGUMENTS, "--delay", DELAY_SECONDS, "--metrics-port", 0]
        return self.pipeline.start_command(
            log_path, "produce", "kafka", *flags, "--session-seconds", SESSION_SECONDS, *args
        )

    def start_books(self, log_path, *args):
        flags = self.directory / "books.csv", *self.build_worker_flags(), *args
        return self.pipeline.start_worker(log_path, *flags, command="books")

    def inject_faults(self, targets, until_count):
        """Inject each target's faults in shuffled rounds, until the run's total reaches `until_count`."""
        for future in [self._executor.submit(self._inject_target_faults, target, until_count) for target in targets]:
            future.result()

    def finish_feed(self):
        self.total_faults = 0
        for feeder in self._feeders:
            feeder.result()

    def wait_until(self, condition, description):
        def check_condition():
            for pool in self.pools:
                pool.assert_alive()
            return condition() or time.sleep(0.5)

        wait_until(check_condition, description, timeout_seconds=600)

    @contextmanager
    def check_monotonic_reads(self):
        """Poll Redis like a risk system, asserting that times only regress after a flush or a change of primary."""
        done = Event()
        future = self._executor.submit(self._poll_latest_records, done)
        try:
            yield
        finally:
            done.set()
        assert future.result() > 0

    def _create_rng(self, name):
        return random.Random(f"{self.seed} {name}")

    def _inject_target_faults(self, target, until_count):
        rng = self._create_rng(f"{target.name} {until_count}")
        try:
            while True:
                for fault in rng.sample(target.faults, len(target.faults)):
                    if (
                        self._stopped.wait(rng.uniform(0, 2 * SESSION_SECONDS))
                        or self.fault_counts.total() >= until_count
                    ):
                        return
                    self.fault_counts[name := f"{target.name}: {fault.__name__}"] += 1
                    print(f"{time.strftime('%X')} fault {self.fault_counts.total()}, {name}", flush=True)
                    fault()
        except BaseException:
            self._stopped.set()
            raise

    def _run_feed(self, send):
        chunk_count = FEED_CHUNKS_PER_FAULT * self.total_faults
        for chunk_index in range(chunk_count):
            while self.total_faults and chunk_index >= FEED_CHUNKS_PER_FAULT * (self.fault_counts.total() + 1):
                if self._stopped.wait(0.05):
                    return
            send(chunk_index, chunk_count)
            time.sleep(0.2 if self.total_faults else 0)

    def _poll_latest_records(self, done):
        keys = [NamespaceKeys(NAMESPACE).forecasts.latest + symbol for symbol in self.feed.batches]
        clients = [redis.Redis.from_url(server.url, socket_timeout=1) for server in self.redis.servers]
        values_by_epoch, comparison_count = {}, 0
        while not done.wait(0.1):
            for client in clients:
                with suppress(redis.RedisError):
                    replication, flush_marker, values = (
                        client.pipeline().info("replication").get(FLUSH_MARKER_KEY).mget(keys).execute()
                    )
                    if replication["role"] == "master":
                        epoch = replication["master_replid"], flush_marker
                        for old, new in zip(values_by_epoch.get(epoch, values), values, strict=True):
                            assert old in (None, new) or decode_forecast(new).time > decode_forecast(old).time
                            comparison_count += old is not None
                        values_by_epoch[epoch] = values
        return comparison_count
