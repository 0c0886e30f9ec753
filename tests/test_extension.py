"""Adding a base model takes one module and one line, adding an input one file, and neither needs a state migration."""

import shutil
import sys

from support.command_process import CommandProcess
from support.engine_runs import make_bars
from test_layers import ALLOWED, ROOT

from volstream import Engine
from volstream.stream.schema.event_batch import EventBatch

TOY_MODEL_SOURCE = """
from ...stream.jit.compiled import kernel, update_ewma
from ...stream.jit.record import Record
from ..numerics.simd import pack_vector
from . import Member


class Toy(Record):
    bar_count: int
    mean: float


@kernel
def observe_bar(state, context):
    state.bar_count += 1
    state.mean = update_ewma(state.mean, context.squared_return, state.bar_count, 200)


@kernel
def forecast_relative(state, context):
    return pack_vector(1, 1, 1, 1, 1, 1) * (state.mean / context.baseline_rate if state.mean else 1.0)


MEMBER = Member(Toy, lambda state: None, (0.05,) * 6, forecast_relative, observe_bar)
"""
RESTORE_SCRIPT = """
import pathlib, numpy, pytest, volstream
from volstream.stream.schema.event_batch import EventRow, EventBatch

engine = volstream.Engine()
engine.restore(pathlib.Path("state").read_bytes())
assert engine.latest("SIM").toy_variance_1d is None
records, inputs = engine.run_with_inputs(EventBatch("SIM", numpy.fromfile("events", EventRow.dtype)))
assert {record.status for record in records.to_forecasts()} == {"ok"}
assert records.rows["toy_weight_1d"].min() > 0.03 and inputs["har_time_of_day"].max() > 0.9
numpy.testing.assert_allclose(records.rows["variance_1d"][10:], numpy.fromfile("expected")[10:], rtol=0.05)
raise SystemExit(pytest.main(["-q", "-k", "toy", "-p", "no:cacheprovider", "test_members.py"]))
"""


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_new_model_and_input_restore_old_state_and_pass_the_contract_tests(tmp_path):
    package = tmp_path / "volstream"
    for directory in ALLOWED:
        shutil.copytree(ROOT / directory, package / directory, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "__init__.py", package)
    shutil.copytree(ROOT / "tests/support", tmp_path / "support")
    shutil.copy(ROOT / "tests" / "models/forecasters/test_members.py", tmp_path)

    (package / "models/forecasters/toy.py").write_text(TOY_MODEL_SOURCE)
    replace_in_file(package / "stream/schema/forecast.py", '"wavelet")', '"wavelet", "toy")')
    har_path, constant_line = package / "models/forecasters/har.py", "    inputs[HarInput.CONSTANT] = 1.0\n"
    replace_in_file(har_path, "\n\n\nclass HarModel(", "\n    TIME_OF_DAY = 28\n\n\nclass HarModel(")
    replace_in_file(har_path, constant_line, f"{constant_line}    inputs[HarInput.TIME_OF_DAY] = context.time_of_day\n")

    rows, engine = make_bars(40), Engine()
    engine.run(EventBatch("SIM", rows[:-200]))
    (tmp_path / "state").write_bytes(engine.save("SIM"))
    (tmp_path / "events").write_bytes(rows[-200:].tobytes())
    engine.run(EventBatch("SIM", rows[-200:])).rows["variance_1d"].tofile(tmp_path / "expected")
    env = {"PYTHONPATH": str(tmp_path), "VOLSTREAM_CACHE": str(tmp_path / "cache")}
    assert "7 passed" in CommandProcess(tmp_path, sys.executable, "-c", RESTORE_SCRIPT, **env).wait_for_exit()
