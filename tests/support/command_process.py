"""Runs a command as a background process, and observes its output, exit code and ports."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
from services import TIMEOUT_SECONDS, wait_until


class CommandProcess:
    """A subprocess that inherits no volstream settings or API tokens, and is killed when its `with` block exits."""

    def __init__(self, directory, *args, **env):
        directory.mkdir(parents=True, exist_ok=True)
        excluded_pattern = re.compile("TOKEN|API_KEY|^VOLSTREAM_(?!CACHE)")
        environment = {name: value for name, value in os.environ.items() if not excluded_pattern.search(name)}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._log = directory / f"output-{len(list(directory.glob('output-*')))}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(args, cwd=directory, env=environment | env, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def read_output(self):
        return self._log.read_text()

    def wait_for_exit(self, code=0):
        with self:
            assert self.process.wait(2 * TIMEOUT_SECONDS) == code, self.read_output()
        return self.read_output()

    def wait_until(self, condition, description):
        def check_condition():
            assert self.process.poll() is None, self.read_output()
            return condition()

        wait_until(check_condition, description)

    def list_listeners(self):
        return list_listeners(self.process.pid)

    def http_get(self, path):
        """Wait until the command listens on a port, and GET `path` from it."""
        self.wait_until(self.list_listeners, "a port")
        [(_, port)] = self.list_listeners()
        return httpx.get(f"http://127.0.0.1:{port}{path}", timeout=TIMEOUT_SECONDS)


def list_listeners(process_id):
    """Return the (address, port) pairs that a process listens on."""
    sockets = psutil.Process(process_id).net_connections()
    return [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]
