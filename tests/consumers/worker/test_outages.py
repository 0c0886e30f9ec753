"""Tests workers against a Redis that is full, down, rolled back, failing over or losing replies."""

import random
import socket
from contextlib import contextmanager, suppress
from threading import Thread

import pytest
import services
from clusters import ReplicatedRedis
from support.pipeline import PipelineHarness, compute_expected_forecasts, simulate_events

from volstream import Client
from volstream.consumers.sinks.redis.connection import RedisUnavailableError
from volstream.stream.errors import SettingsError

DONE_REPLY, MAX_LOSSES_PER_KIND = b":1\r\n", 12


@pytest.fixture
def redis_server(tmp_path):
    with services.Redis(tmp_path / "redis", settings={"appendonly": "no"}) as server:
        yield server


@pytest.fixture
def pipeline(kafka_address, redis_server, namespace):
    with PipelineHarness(kafka_address, redis_server.url, namespace) as pipeline:
        yield pipeline


@contextmanager
def run_lossy_proxy(ports, is_lossy):
    """Proxy to the Redis at the last of `ports`. If `is_lossy`, randomly disconnect instead of forwarding a reply."""
    listener, rng, lost_replies = socket.create_server((services.HOST, 0)), random.Random(1), []

    def should_drop(reply):
        """Drop replies both inside transactions and after completed writes, where a retry could do harm."""
        same_kind_count = sum((DONE_REPLY in other) == (DONE_REPLY in reply) for other in lost_replies)
        return (
            is_lossy and same_kind_count < MAX_LOSSES_PER_KIND and rng.random() < (0.5 if DONE_REPLY in reply else 0.1)
        )

    def forward_data(source, sink, drop_predicate):
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                if drop_predicate(data):
                    lost_replies.append(data)
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with suppress(OSError):
            while True:
                client_socket, server_socket = (
                    listener.accept()[0],
                    socket.create_connection((services.HOST, ports[-1])),
                )
                Thread(target=forward_data, args=(client_socket, server_socket, lambda _: False), daemon=True).start()
                Thread(target=forward_data, args=(server_socket, client_socket, should_drop), daemon=True).start()

    Thread(target=accept_connections, daemon=True).start()
    with listener:
        yield f"redis://{services.HOST}:{listener.getsockname()[1]}", lost_replies
        listener.shutdown(socket.SHUT_RDWR)


def test_lost_replies_cause_no_gap_or_duplicate(pipeline, redis_server):
    batches = [simulate_events(f"S{seed}", days=30, seed=seed) for seed in range(12)]
    pipeline.send_batches(*batches, events_per_record=100)
    with run_lossy_proxy([redis_server.port], is_lossy=True) as (pipeline.redis_url, lost_replies):
        pipeline.consume_to_end(save_seconds=0)
    assert sum(DONE_REPLY in reply for reply in lost_replies) >= 3
    assert all(pipeline.get_history(batch.symbol) == compute_expected_forecasts(batch) for batch in batches)
    pipeline.redis_url = redis_server.url
    assert pipeline.consume_to_end().engine.counts["used"] == 0


def test_worker_waits_while_redis_is_out_of_memory(pipeline):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:100])
    with pipeline.run_worker_thread() as worker:
        worker.wait_until(lambda: pipeline.get_latest("A") and worker.get_metric("ready"), "readiness")
        pipeline.redis.config_set("maxmemory", 1)
        pipeline.send_batches(batch[100:], events_per_record=1)
        worker.wait_until(lambda: worker.metrics.get_unready_dependencies() == ["redis"], "not ready")
        assert pipeline.get_history("A") == compute_expected_forecasts(batch[:100])
        pipeline.redis.config_set("maxmemory", 0)
        worker.wait_until(lambda: pipeline.get_history("A") == compute_expected_forecasts(batch), "catching up")
        worker.wait_until(lambda: worker.get_metric("ready"), "readiness again")


def test_worker_repairs_redis_restored_from_old_snapshot(pipeline, redis_server):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:78])
    with pipeline.run_worker_thread(save_seconds=0) as worker:
        worker.wait_until(lambda: worker.get_metric("saves_total") == 1, "a save")
        pipeline.redis.save()
        pipeline.send_batches(batch[78:156])
        worker.wait_until(lambda: worker.get_metric("saves_total") == 2, "another save")
        redis_server.kill()
        pipeline.send_batches(batch[156:])
        worker.wait_until(lambda: not worker.get_metric("ready"), "not ready")
        redis_server.start()
        worker.wait_until(lambda: pipeline.get_history("A") == compute_expected_forecasts(batch), "catching up")


def test_worker_waits_for_redis_at_startup_and_can_be_stopped(pipeline, redis_server, caplog):
    redis_server.kill()
    with pipeline.run_worker_thread() as worker:
        worker.wait_until(lambda: "; waiting" in caplog.text, "the warning")
        assert not worker.get_metric("ready")
    assert "stopped without saving" in caplog.text


def test_worker_reconnects_after_failover_that_leaves_connections_open(pipeline, redis_server, tmp_path, monkeypatch):
    """As with a managed Redis, one address points to the primary, and is updated some time after the failover."""
    monkeypatch.setattr("volstream.consumers.worker.retry.READ_ONLY_TIMEOUT_SECONDS", 0.5)
    batch, ports = simulate_events("A"), [redis_server.port]
    pipeline.send_batches(batch[:100])
    with (
        services.Redis(tmp_path / "new-primary") as new_primary,
        Client(new_primary.url, pipeline.namespace) as reader,
        run_lossy_proxy(ports, is_lossy=False) as (pipeline.redis_url, _),
        pipeline.run_worker_thread() as worker,
    ):
        worker.wait_until(lambda: pipeline.get_latest("A"), "a forecast")
        pipeline.redis.replicaof(services.HOST, new_primary.port)
        pipeline.send_batches(batch[100:])
        worker.wait_until(lambda: "read only" in (worker.metrics.liveness_error or ""), "the liveness error")
        assert worker.metrics.get_unready_dependencies() == ["redis"]
        ports.append(new_primary.port)
        worker.wait_until(
            lambda: reader.symbols() and reader.history("A") == compute_expected_forecasts(batch), "the new primary"
        )
        assert not worker.metrics.liveness_error


def test_workers_and_clients_follow_sentinel_to_new_primary(pipeline, tmp_path):
    batch = simulate_events("A")
    pipeline.send_batches(batch[:100])

    def read_history():
        with suppress(RedisUnavailableError):
            return reader.symbols() and reader.history("A")

    with ReplicatedRedis(tmp_path) as servers:
        hosts = [f"{services.HOST}:{services.find_free_port()}", *(sentinel.address for sentinel in servers.sentinels)]
        pipeline.redis_url = f"redis+sentinel://{','.join(hosts)}/{servers.name}/1"
        with Client(pipeline.redis_url, pipeline.namespace) as reader, pipeline.run_worker_thread() as worker:
            worker.wait_until(lambda: read_history() == compute_expected_forecasts(batch[:100]), "the first records")
            old_primary = servers.get_primary()
            servers.fail_over()
            pipeline.send_batches(batch[100:])
            worker.wait_until(lambda: read_history() == compute_expected_forecasts(batch), "the rest")
            old_primary.kill()
            assert read_history() == compute_expected_forecasts(batch)
        with pytest.raises(RedisUnavailableError, match="no sentinel") as caught:
            Client(f"redis+sentinel://:hunter2@{hosts[1]}/other").symbols()
        assert "hunter2" not in str(caught.value)
    with pytest.raises(SettingsError, match="SERVICE"):
        Client(f"redis+sentinel://{hosts[1]}")
