"""Times the default and the full backtest of the S&P 500 tape with ORATS, as whole processes.

The full model set takes minutes. Pass `default` as the argument to skip it.
"""

import subprocess
import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory

from .support.datasets import get_data_path
from .support.measurement import VOLSTREAM_EXECUTABLE, measure_seconds, print_measurement

MODEL_SETS = ("default", "full")


def measure_backtest_seconds(models: str) -> float:
    tape, orats = get_data_path("tapes/sp500.parquet"), get_data_path("orats/spx_hist_cores.csv")
    with TemporaryDirectory() as output_directory:
        command = [VOLSTREAM_EXECUTABLE, "backtest", tape, "--orats", orats]
        command += ["--model", models, "--out", output_directory]
        return measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def main(model_sets: Sequence[str] = ()) -> None:
    # Warm the kernel cache first, because compilation happens once per installation.
    measure_backtest_seconds("engine,rbf,recursive-garch")
    for models in model_sets or MODEL_SETS:
        print_measurement(f"backtest, {models} set", measure_backtest_seconds(models), "s")


if __name__ == "__main__":
    main(sys.argv[1:])
