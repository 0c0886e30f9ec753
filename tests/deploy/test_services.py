"""The lifecycle of the local Kafka and Redis servers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import redis
import services
from prerequisites import ServiceError

pytestmark = pytest.mark.services
TESTS = Path(__file__).parents[1]
DEPLOY = TESTS.parent / "deploy"


def test_killed_redis_restarts_with_its_port_and_data(tmp_path):
    with services.Redis(tmp_path, settings={"appendfsync": "always"}) as server:
        redis.from_url(server.url).set("kept", "yes")
        with pytest.raises(ServiceError, match="already in use"):
            services.Redis(tmp_path / "second", server.port).start()
        server.kill()
        assert services.is_port_free(server.port)
        server.start()
        assert redis.from_url(server.url).get("kept") == b"yes"


def test_server_exits_when_its_parent_is_killed(tmp_path, require_program):
    require_program("redis-server")
    program = "import services, sys; services.Redis(services.Path(sys.argv[1])).start(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = services.Redis(tmp_path)
    with subprocess.Popen([sys.executable, "-uc", program, tmp_path], cwd=DEPLOY, **pipes) as parent:
        parent.stdout.readline()
        assert server.find_process_id()
        parent.kill()
    services.wait_until(lambda: not server.find_process_id(), "Redis to die")


def test_start_leaves_kafka_and_redis_running_until_stop(tmp_path, require_program):
    for program in ("java", "mvn", "redis-server"):
        require_program(program)
    ports = services.find_free_port(), services.find_free_port()
    options = [f"--folder={tmp_path}", f"--kafka-port={ports[0]}", f"--redis-port={ports[1]}"]

    def run_action(action):
        subprocess.run([sys.executable, DEPLOY / "services.py", action, *options], check=True)

    try:
        run_action("start")
        run_action("start")
        assert not any(map(services.is_port_free, ports))
    finally:
        run_action("stop")
    assert all(map(services.is_port_free, ports))


@pytest.mark.parametrize(("ci", "expected_summary"), [("", "2 skipped"), ("true", "1 failed, 1 error")])
def test_missing_prerequisite_skips_with_a_hint_and_fails_under_ci(tmp_path, ci, expected_summary):
    (tmp_path / "conftest.py").write_text((TESTS / "conftest.py").read_text())
    (tmp_path / "test_needs.py").write_text(
        "def test_program(require_program): require_program('promtool')\ndef test_data(data_directory): pass\n"
    )
    environment = os.environ | {"CI": ci, "PATH": "", "VOLSTREAM_DATA": "", "PYTHONPATH": str(DEPLOY)}
    command = [sys.executable, "-m", "pytest", "-rs", "--override-ini=markers=data"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert expected_summary in output.splitlines()[-1]
    assert "apt-get install prometheus" in output
    assert "set VOLSTREAM_DATA" in output
