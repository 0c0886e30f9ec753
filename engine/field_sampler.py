"""Samples named fields of a symbol's state, such as the model inputs, into a structured array."""

import numpy as np

from ..stream.jit.layout import get_scalar_fields
from ..stream.schema.forecast import HORIZONS, MODELS
from .serialization import STATE_LAYOUT


def _build_input_field_paths() -> dict[str, str]:
    """Return the state field path of each input column, including the `inputs` of every base model."""
    scalar_fields = get_scalar_fields(STATE_LAYOUT)
    paths_by_column = {"baseline_rate": "forecaster.context.baseline_rate"}
    for horizon in HORIZONS:
        paths_by_column[f"variance_time_{horizon}"] = (
            f"forecaster.context.forward_schedule.horizons.ex_event[{horizon}]"
        )
        paths_by_column[f"announcements_{horizon}"] = f"forecaster.context.forward_schedule.horizons.event[{horizon}]"
    component_paths = {name: f"members.{name}" for name in MODELS} | {"options": "options", "signal": "signals"}
    for component, path in component_paths.items():
        prefixes = (f"forecaster.{path}.inputs[", f"forecaster.{path}.learner.inputs[")
        paths_by_column |= {
            f"{component}_{field_path.partition('[')[2][:-1]}": field_path
            for field_path in scalar_fields
            if field_path.startswith(prefixes)
        }
    return paths_by_column


INPUT_FIELD_PATHS = _build_input_field_paths()


def build_field_dtype(field_paths: dict[str, str]) -> np.dtype:
    """Return a dtype that selects fields of an `EngineState`.

    `field_paths` maps each column name to a field path, such as `forecaster.forecasts.rate[1d]`.
    """
    formats, offsets = zip(*map(get_scalar_fields(STATE_LAYOUT).__getitem__, field_paths.values()), strict=True)
    return np.dtype({"names": list(field_paths), "formats": formats, "offsets": offsets})


class FieldSampler:
    """Appends the fields that `field_dtype` selects to a table, one row per call of `sample_state`."""

    def __init__(self, field_dtype: np.dtype) -> None:
        fields = [(name, dtype, offset) for name, (dtype, offset, *_) in (field_dtype.fields or {}).items()]
        self._row_dtype = np.dtype([(name, dtype) for name, dtype, _ in fields])
        self._word_indices = np.concatenate(
            [np.arange(start, start + dtype.itemsize, 4) // 4 for _, dtype, start in fields]
        )
        self._sample_bytes = bytearray()

    def sample_state(self, states: np.ndarray) -> None:
        self._sample_bytes += states.view(np.uint32).take(self._word_indices).data

    def get_samples(self) -> np.ndarray:
        return np.frombuffer(self._sample_bytes, self._row_dtype)
