"""Extracts release 0.1.0 from git, and runs its engine and commands."""

import pickle
import subprocess
import sys
from pathlib import Path

from support.command_process import CommandProcess

RELEASE_COMMIT = "8ef3a65"
_ENGINE_SCRIPT = """
import pickle, sys
from volstream import Engine
from volstream.stream.event_batch import EventBatch
from volstream.stream.events import decode_events
from volstream.stream.forecast import encode_forecast

engine, records, states = Engine(), [], []
for event in decode_events(sys.stdin.buffer.read()):
    records += map(encode_forecast, engine.run(EventBatch.from_events(sys.argv[1], [event])).to_forecasts())
    states.append(engine.save(sys.argv[1]))
pickle.dump((records, states), sys.stdout.buffer)
"""


class OldRelease:
    """A copy of release 0.1.0 in `directory`."""

    def __init__(self, directory):
        self._directory = directory
        (directory / "volstream").mkdir(parents=True)
        tar_archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x", "-C", directory / "volstream"], input=tar_archive, check=True)

    def run_engine(self, symbol, events):
        """Run the JSON `events`, and return the JSON records and the saved state after each event."""
        command = [sys.executable, "-c", _ENGINE_SCRIPT, symbol]
        return pickle.loads(subprocess.check_output(command, input=events, cwd=self._directory))

    def start_command(self, log_path, *args):
        return OldReleaseProcess(log_path, args, self._directory)


class OldReleaseProcess(CommandProcess):
    """A release 0.1.0 command, with the part of the `ForkedProcess` interface that chaos runs use."""

    def __init__(self, log_path, args, directory):
        program = "from volstream.cli.app import main; main()"
        super().__init__(
            log_path.with_suffix(""), sys.executable, "-c", program, *map(str, args), PYTHONPATH=str(directory)
        )
        self.log_path, self.send_signal, self.kill = self._log, self.process.send_signal, self.__exit__

    @property
    def exit_code(self):
        return self.process.poll()

    def stop(self):
        self.wait_until(lambda: "metrics at" in self.read_output(), "the worker to start")
        self.process.terminate()
        return self.wait_for_exit()
