"""Times whole commands, from start to exit, against `python -c "import pandas"`."""

import subprocess
import sys
from collections.abc import Callable

from .support.measurement import VOLSTREAM_EXECUTABLE, measure_medians, measure_seconds, print_measurement, print_ratio
from .support.redis_environment import publish_bars, start_redis_server

ROUND_COUNT = 9
SYMBOL_COUNT = 5000


def make_command_trial(*command: str) -> Callable[[], float]:
    return lambda: measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def main() -> None:
    with start_redis_server() as url:
        publish_bars(url, SYMBOL_COUNT, slice(-1, None))
        get_command = VOLSTREAM_EXECUTABLE, "get", "--redis", url, "--allow-stale"
        fast_trials = {
            "volstream --help": make_command_trial(VOLSTREAM_EXECUTABLE, "--help"),
            "volstream get": make_command_trial(*get_command, "S0001"),
            "volstream get --json": make_command_trial(*get_command, "S0001", "--json"),
        }
        seconds = measure_medians(
            fast_trials | {"pandas": make_command_trial(sys.executable, "-c", "import pandas")}, ROUND_COUNT
        )
        for label in fast_trials:
            print_ratio(f"{label}, against import pandas", seconds[label], seconds["pandas"], "s")
        slow_trials = {
            f"volstream get, {SYMBOL_COUNT:,} symbols": make_command_trial(*get_command),
            f"volstream get --json, {SYMBOL_COUNT:,} symbols": make_command_trial(*get_command, "--json"),
            "volstream demo": make_command_trial(VOLSTREAM_EXECUTABLE, "demo"),
        }
        for label, value in measure_medians(slow_trials).items():
            print_measurement(label, value, "s")


if __name__ == "__main__":
    main()
