"""Real Kafka and Redis on loopback, without Docker.

`python deploy/services.py start` leaves both running on their usual ports, with their data in
.services/, until `stop`. Tests and benchmarks run their own on free ports:

    with Kafka(directory) as kafka:
        kafka.kill()
        kafka.start()  # the same port and data
"""

import argparse
import base64
import fcntl
import os
import random
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from prerequisites import SERVICES_DIRECTORY, ServiceError, fetch_kafka_jars, find_program, install_missing_programs

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 180

# Below the ephemeral port range, so that no outgoing connection takes a stopped server's port.
_PORTS = range(10_000, 32_768)


def is_port_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def find_free_port() -> int:
    return next(filter(is_port_free, random.SystemRandom().sample(_PORTS, 100)))


def wait_until(condition: Callable[[], object], description: str, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
    """Poll `condition` until it is true, or raise `TimeoutError` with `description` after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_seconds:g} s for {description}")
        time.sleep(0.05)


class Server:
    """A server process that keeps its port and `directory` across restarts, and is killed when its parent exits."""

    ready_message: str

    def __init__(self, directory: Path, port: int | None = None) -> None:
        self.directory = directory
        self.port = port or find_free_port()
        self.address = f"{HOST}:{self.port}"
        self.log_path = directory / "server.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def prepare_command(self) -> list[str]:
        """Write the server's configuration into `directory`, and return its command line."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Start the server, and return once it accepts requests."""
        if not is_port_free(self.port):
            raise ServiceError(f"cannot start {type(self).__name__}: {self.address} is already in use")
        self.directory.mkdir(parents=True, exist_ok=True)
        process = self._launch_process(self.prepare_command())
        try:
            wait_until(lambda: self._is_ready() or process.poll() is not None, type(self).__name__)
            if process.poll() is not None:
                raise ServiceError(f"{type(self).__name__} did not start:\n{self.log_path.read_text()[-3000:]}")
        except BaseException:
            self.kill()
            raise

    def _launch_process(self, command: list[str]) -> subprocess.Popen[bytes]:
        with self.log_path.open("w") as log, (self.directory / "pid").open("w") as pid_file:
            # The server inherits this lock, which distinguishes it from a later process with the same id.
            fcntl.flock(pid_file, fcntl.LOCK_EX)
            process = self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,
            )
            pid_file.write(str(process.pid))
        # The watchdog kills the server when its stdin closes, which happens even if this process gets SIGKILL.
        watchdog_command = ["sh", "-c", f"read _; kill -s KILL -- -{process.pid}"]
        self._watchdog = subprocess.Popen(watchdog_command, stdin=subprocess.PIPE, start_new_session=True)
        return process

    def _is_ready(self) -> bool:
        return self.ready_message in self.log_path.read_text()

    def detach(self) -> None:
        """Let the server outlive this process."""
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
            self._watchdog = None

    def pause(self) -> None:
        """Suspend the server with SIGSTOP: connections stay open, and requests get no response."""
        self._send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._send_signal(signal.SIGCONT)

    def stop(self) -> None:
        """Shut down cleanly."""
        self.resume()
        self._terminate_process(signal.SIGTERM)

    def kill(self) -> None:
        self._terminate_process(signal.SIGKILL)

    def _terminate_process(self, signal_number: signal.Signals) -> None:
        self._send_signal(signal_number)
        if self._process:
            self._process.wait(TIMEOUT_SECONDS)
        self.detach()

    def _send_signal(self, signal_number: signal.Signals) -> None:
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal_number)

    def find_process_id(self) -> int | None:
        """Return the id of the server process that runs in `directory`, whichever process started it, or None."""
        try:
            with (self.directory / "pid").open() as pid_file:
                fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int((self.directory / "pid").read_text())
        except FileNotFoundError:
            pass
        return None


class Redis(Server):
    """Redis with an append-only file and no eviction. `settings` are additional redis.conf directives."""

    ready_message = "Ready to accept connections"

    def __init__(self, directory: Path, port: int | None = None, settings: Mapping[str, object] = {}) -> None:
        super().__init__(directory, port)
        self.url = f"redis://{self.address}"
        self.settings = {"bind": HOST, "port": self.port, "appendonly": "yes", "save": "", **settings}

    def prepare_command(self) -> list[str]:
        options = [argument for name, value in self.settings.items() for argument in (f"--{name}", str(value))]
        return [find_program("redis-server"), *options]


class Sentinel(Server):
    """A Sentinel that monitors `primary` under `name`, and fails over once it has been unreachable for a second."""

    ready_message = "+monitor"

    def __init__(self, directory: Path, name: str, primary: Redis, quorum: int) -> None:
        super().__init__(directory)
        self._config_lines = [
            f"bind {HOST}",
            f"port {self.port}",
            f"sentinel monitor {name} {HOST} {primary.port} {quorum}",
            f"sentinel down-after-milliseconds {name} 1000",
            f"sentinel failover-timeout {name} 3000",
        ]

    def prepare_command(self) -> list[str]:
        config_path = self.directory / "sentinel.conf"
        if not config_path.exists():  # Sentinel persists its state in this file
            config_path.write_text("\n".join(self._config_lines) + "\n")
        return [find_program("redis-server"), config_path.name, "--sentinel"]


class Kafka(Server):
    """One KRaft node. `settings` are additional broker properties.

    `listeners` maps security protocols such as "SASL_SSL" to ports, in addition to the plaintext listener at `address`.
    """

    ready_message = "Kafka Server started"

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        settings: Mapping[str, object] = {},
        listeners: Mapping[str, int] = {},
    ) -> None:
        super().__init__(directory, port)
        ports = {"PLAINTEXT": self.port, "CONTROLLER": find_free_port(), **listeners}
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        protocols = {name: name for name in ports} | {"CONTROLLER": "PLAINTEXT"}
        self.settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{HOST}:{ports['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://{HOST}:{listener_port}" for name, listener_port in ports.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 4_000_000,
            # A killed broker may register again only when its old session has expired.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            **settings,
        }

    def prepare_command(self) -> list[str]:
        properties = self.directory / "server.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        if not (self.directory / "data" / "meta.properties").exists():
            self._format_storage(properties)
        return [*self._build_java_command(), "kafka.Kafka", properties.name]

    def _format_storage(self, properties: Path) -> None:
        tool_arguments = ["kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster_id}", "-c", properties.name]
        result = subprocess.run(
            [*self._build_java_command(), *tool_arguments], cwd=self.directory, capture_output=True, text=True
        )
        if result.returncode:
            raise ServiceError(f"Kafka, which needs Java 17 or later, failed:\n{result.stderr[-3000:]}")

    @staticmethod
    def _build_java_command() -> list[str]:
        fast_start_flags = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"]
        return [find_program("java"), *fast_start_flags, "-cp", str(fetch_kafka_jars() / "*")]


def start_server(server: Server) -> None:
    if not server.find_process_id():
        server.start()
        server.detach()
    print(f"{type(server).__name__} is running on {server.address}; its log is {server.log_path}")


def stop_server(server: Server) -> None:
    if process_id := server.find_process_id():
        os.kill(process_id, signal.SIGTERM)
        wait_until(lambda: not server.find_process_id(), f"{type(server).__name__} to stop")
    print(f"{type(server).__name__} is stopped")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run Kafka and Redis on loopback.")
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--kafka-port", type=int, default=9092)
    parser.add_argument("--redis-port", type=int, default=6379)
    parser.add_argument(
        "--folder",
        dest="directory",
        type=Path,
        default=SERVICES_DIRECTORY,
        help="directory for the servers' data and logs",
    )
    options = parser.parse_args()
    action = start_server if options.action == "start" else stop_server
    if action is start_server:
        install_missing_programs(["java", "mvn", "redis-server"])
    action(Kafka(options.directory / "kafka", options.kafka_port))
    action(Redis(options.directory / "redis", options.redis_port))


if __name__ == "__main__":
    try:
        main()
    except (ServiceError, TimeoutError) as error:
        sys.exit(str(error))
