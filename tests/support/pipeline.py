"""Test harness for one namespace on real servers, with workers in a thread or in quickly forked processes."""

import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib import import_module
from itertools import chain
from multiprocessing import forkserver
from pathlib import Path
from threading import Event, Lock
from unittest.mock import patch

import pytest
import redis
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from services import TIMEOUT_SECONDS, wait_until

from volstream import Client, Engine
from volstream.consumers.jobs.forecast_job import ForecastJob
from volstream.consumers.sinks.redis.store import RedisStore
from volstream.consumers.worker.checkpoints import RecoveryOptions
from volstream.consumers.worker.poll_loop import WorkerSettings, run_worker
from volstream.producers.kafka.publisher import Publisher
from volstream.producers.simulator import simulate_market
from volstream.stream.kafka.connection import open_consumer
from volstream.stream.kafka.topics import DEFAULT_PARTITION_COUNT, NamespaceTopics, compute_partition


def simulate_events(symbol, days=3, seed=0):
    return simulate_market(days, seed, symbol, implied=False).batch


def compute_expected_forecasts(batch, settings=None):
    """Return the forecasts of an in-process run, without Kafka, Redis or faults."""
    return Engine(settings).run(batch).to_forecasts()


def get_partition(symbol):
    return compute_partition(symbol.encode(), DEFAULT_PARTITION_COUNT)


@pytest.fixture(name="pipeline")
def create_pipeline(kafka_address, redis_url, namespace):
    with PipelineHarness(kafka_address, redis_url, namespace) as pipeline:
        yield pipeline


class PipelineHarness:
    """Sends events, runs workers and reads results in one namespace. Kills the processes it started on exit."""

    def __init__(self, kafka, redis_url, namespace):
        self.kafka, self.redis_url, self.namespace = kafka, redis_url, namespace
        self.topic = f"{namespace}.events"
        self.client = Client(redis_url, namespace)
        self.redis = redis.Redis.from_url(redis_url)
        self.flags = ["--kafka", kafka, "--namespace", namespace]
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        self.client.close()
        self.redis.close()

    def send_batches(self, *batches, events_per_record=2000):
        with Publisher(self.kafka, self.namespace) as publisher:
            for batch in batches:
                for start in range(0, len(batch), events_per_record):
                    publisher.send_batch(batch[start : start + events_per_record])

    def send_raw_records(self, *records, codec="lz4", topic="events"):
        """Send `records`, each a dict of keyword arguments for kafka-python's `send`."""
        topic = f"{self.namespace}.{topic}"
        with NamespaceTopics(self.kafka, self.namespace) as topics:
            topics.ensure_topic(topic)
        with closing(
            KafkaProducer(bootstrap_servers=self.kafka, compression_type=codec, max_request_size=1 << 23)
        ) as producer:
            for future in [producer.send(topic, **record) for record in records]:
                future.get(TIMEOUT_SECONDS)

    def open_admin(self):
        return closing(KafkaAdminClient(bootstrap_servers=self.kafka))

    def consume_to_end(self, **options):
        """Run a worker to the end of the log, and return it."""
        with self.run_worker_thread(exit_at_end=True, **options) as worker:
            worker.wait()
        return worker

    @contextmanager
    def run_worker_thread(
        self,
        engine=None,
        history=None,
        rebuild=False,
        accept_gap=False,
        to_kafka=None,
        job=None,
        archive=None,
        **options,
    ):
        settings = WorkerSettings(self.kafka, recovery=RecoveryOptions(rebuild, accept_gap), **options)
        with RedisStore(self.redis_url, self.namespace, history) as store, ThreadPoolExecutor(1) as pool:
            worker = WorkerThread(pool, settings, job or ForecastJob(Engine(engine), to_kafka=to_kafka), store, archive)
            try:
                yield worker
            finally:
                worker.stop.set()
            worker.wait()

    def start_command(self, log_path, *args, crash_at=None, env=None):
        """Start a volstream command in a separate process."""
        self._processes.append(ForkedProcess(log_path, [*args, *self.flags], crash_at, env))
        return self._processes[-1]

    def start_worker(self, log_path, *args, command="consume", crash_at=None):
        flags = ["--redis", self.redis_url, "--metrics-port", "0", "--session-seconds", "2"]
        return self.start_command(log_path, command, *flags, *args, crash_at=crash_at)

    def get_history(self, symbol):
        return self.client.history(symbol) if symbol in self.client.symbols() else []

    def get_latest(self, symbol):
        return self.client.get_many([symbol], allow_stale=True, skip_unknown=True).get(symbol)

    def get_partition_key(self, symbol):
        return f"{self.namespace}:partition:{get_partition(symbol)}"

    def delete_redis_keys(self):
        self.redis.delete(*self.redis.keys(f"{self.namespace}:*"))

    def read_topic(self, topic):
        """Read all records of one of the namespace's topics, in order within each partition."""
        topic, records = f"{self.namespace}.{topic}", []
        with closing(open_consumer(self.kafka)) as consumer:
            topic_partitions = [
                TopicPartition(topic, partition_id) for partition_id in consumer.partitions_for_topic(topic)
            ]
            consumer.assign(topic_partitions)
            for topic_partition in topic_partitions:
                consumer.seek(topic_partition, 0)
            record_count = sum(consumer.end_offsets(topic_partitions).values())
            while len(records) < record_count:
                records += chain.from_iterable(consumer.poll(1000).values())
        return records

    def read_dead_letters(self):
        """Return the decoded headers and the value of each dead letter."""
        records = self.read_topic("dead-letters")
        return [({name: text.decode() for name, text in record.headers}, record.value) for record in records]


class WorkerThread:
    """A worker that runs in `pool`. Waiting on it re-raises its exception."""

    def __init__(self, pool, settings, job, store, archive):
        self.engine, self.metrics, self.stop = getattr(job, "engine", None), job.metrics, Event()
        self._future = pool.submit(run_worker, settings, job, store, self.stop, archive)

    def wait(self):
        self._future.result(TIMEOUT_SECONDS)

    def wait_until(self, condition, description):
        wait_until(lambda: condition() or (self._future.done() and self._future.result()), description)

    def get_metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"volstream_{name}", labels)


class ForkedProcess:
    """A volstream command in a child process.

    `crash_at` is (a method's dotted name under `volstream`, "before" or "after", the 1-based call number), and makes
    the process SIGKILL itself at that point.
    """

    # Starting a child polls all children, and if two threads read the same exit code, the second gets 255.
    _poll_lock = Lock()

    def __init__(self, log_path, args, crash_at, env=None):
        self.log_path = log_path
        log_path.touch()
        self._process = _get_forkserver_context().Process(
            target=_run_command, args=(log_path, list(map(str, args)), crash_at, env or {}), daemon=True
        )
        with self._poll_lock:
            self._process.start()

    @property
    def exit_code(self):
        with self._poll_lock:
            return self._process.exitcode

    def send_signal(self, signal_number):
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self._wait_for_termination()

    def wait_for_exit(self, code=0):
        self._wait_for_termination()
        assert self.exit_code == code, f"exit code {self.exit_code}\n{self.log_path.read_text()}"
        return self.log_path.read_text()

    def _wait_for_termination(self):
        with suppress(TimeoutError):
            wait_until(lambda: self.exit_code is not None, "the process to end")

    def request_stop(self):
        wait_until(lambda: "metrics at" in self.log_path.read_text(), "the worker to start")
        self.send_signal(signal.SIGTERM)

    def stop(self):
        self.request_stop()
        return self.wait_for_exit()


@cache
def _get_forkserver_context():
    """Start a fork server that has preloaded the engine, and return its multiprocessing context."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.pipeline_preload"])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VOLSTREAM_")}
    environment |= {name: os.environ[name] for name in ["VOLSTREAM_CACHE"] if name in os.environ}
    root = Path(__file__).parents[2]
    python_path = os.pathsep.join(map(str, [root / "tests", root / "deploy", root.parent]))
    with patch.dict(os.environ, environment | {"PYTHONPATH": python_path}, clear=True):
        forkserver.ensure_running()
    return context


def _run_command(log_path, args, crash_at, env):
    from volstream.cli.app import main

    os.chdir(log_path.parent)
    os.environ.update(env)
    with log_path.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if crash_at:
        _install_crash_point(*crash_at)
    sys.argv = ["volstream", *args]
    main()


def _install_crash_point(method_path, timing, call_number):
    module, target_class, method = method_path.rsplit(".", 2)
    target_class = getattr(import_module(f"volstream.{module}"), target_class)
    original, calls = getattr(target_class, method), []

    def call_and_crash(*args, **kwargs):
        calls.append(None)
        if len(calls) == call_number and timing == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        result = original(*args, **kwargs)
        if len(calls) == call_number:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(target_class, method, call_and_crash)
