"""The sequentially learning RBF network as a river regressor."""

from typing import Any, Protocol

import numpy as np
from river.base import Regressor

from ...stream.errors import SettingsError
from ...stream.jit.compiled import entry_point
from ...stream.jit.record import Array
from ..numerics.rbf_network import (
    RbfSettings,
    RbfState,
    compute_rbf_sizes,
    evaluate_network,
    initialize_network,
    train_network,
)
from .validation import validate_finite, validate_positive

_MAX_WEIGHT_COUNT = 2000


class _RbfInputs(Protocol):
    """A record that holds one input vector."""

    inputs: np.ndarray


@entry_point
def _predict_or_train(
    networks: Array[RbfState], settings: RbfSettings, samples: Array[_RbfInputs], target: float
) -> float:
    """Predict if `target` is NaN, otherwise train. One entry point, because each network size is compiled anew."""
    if np.isnan(target):
        return evaluate_network(networks[0], settings, samples[0].inputs)
    train_network(networks[0], settings, samples[0].inputs, target)
    return target


class RbfNetwork(Regressor):
    """A minimal resource allocation network: f(x) = b + Σ a·exp(-‖x - μ‖²/σ²), starting with no units.

    It adds a unit when an input is novel and both the current and the recent errors are large. Otherwise an
    extended Kalman filter updates every weight. A unit that stays inactive is pruned. Errors are in the
    target's units; the defaults suit a noisy target of about unit size. The first sample fixes the
    input names: other names are ignored, and a missing input is replaced by its mean.

    Parameters
    ----------
    max_units
        The maximum number of hidden units.
    max_distance, min_distance, distance_decay
        An input is novel beyond a distance from every centre. The distance starts at `max_distance`, and each
        sample multiplies it by `distance_decay`, down to `min_distance`.
    min_error, min_rms_error, error_window
        To add a unit, the absolute error must exceed `min_error`, and the root mean square of the last
        `error_window` errors must exceed `min_rms_error`.
    overlap
        A new unit's width over its distance to the nearest centre.
    birth_share
        A new unit's output weight over the error. 1 fits noiseless functions fastest, but memorises noise.
    prior_variance, noise, drift
        The filter's variances: of a new weight, of an observation, and of a weight's change per step.
    idle_share, idle_steps
        A unit is pruned after `idle_steps` consecutive samples below `idle_share` of the largest unit output.
    normalise
        Standardise inputs by their running mean and variance.

    Examples
    --------
    >>> network = RbfNetwork(max_distance=1.0, min_error=0.1, min_rms_error=0.1, birth_share=1.0)
    >>> for step in range(600):
    ...     network.learn_one({"x": step % 3}, float(step % 3 == 1))
    >>> round(network.predict_one({"x": 1})), round(network.predict_one({"x": 2}))
    (1, 0)

    References
    ----------
    Lu, Sundararajan and Saratchandran (1997), Neural Computation 9(2), 461.
    """

    def __init__(
        self,
        *,
        max_units: int = 12,
        max_distance: float = 3.0,
        min_distance: float = 1.0,
        distance_decay: float = 0.999,
        min_error: float = 1.0,
        min_rms_error: float = 0.55,
        error_window: int = 25,
        overlap: float = 0.87,
        birth_share: float = 0.0,
        prior_variance: float = 0.01,
        noise: float = 0.25,
        drift: float = 1e-6,
        idle_share: float = 0.01,
        idle_steps: int = 250,
        normalise: bool = True,
    ) -> None:
        validate_positive(max_units=max_units, error_window=error_window, overlap=overlap, noise=noise)
        validate_positive(min_distance=min_distance, prior_variance=prior_variance, idle_steps=idle_steps)
        self.max_units, self.normalise = max_units, normalise
        self.max_distance, self.min_distance, self.distance_decay = max_distance, min_distance, distance_decay
        self.min_error, self.min_rms_error, self.error_window = min_error, min_rms_error, error_window
        self.overlap, self.birth_share = overlap, birth_share
        self.prior_variance, self.noise, self.drift = prior_variance, noise, drift
        self.idle_share, self.idle_steps = idle_share, idle_steps
        self._input_names: list[Any] = []
        self._networks: np.ndarray | None = None

    def learn_one(self, x: dict, y: float) -> None:
        if self._networks is None:
            self._networks = self._build_network(x)
        _predict_or_train(
            self._networks, self._settings, self._encode_inputs(self._networks, x), validate_finite("y", y)
        )

    def predict_one(self, x: dict) -> float:
        if self._networks is None:
            return 0.0
        return _predict_or_train(self._networks, self._settings, self._encode_inputs(self._networks, x), np.nan)

    @property
    def units(self) -> int:
        """The current number of hidden units."""
        return 0 if self._networks is None else int(RbfState(self._networks[0]).unit_count)

    def _build_network(self, x: dict) -> np.ndarray:
        if not 0 < len(x) * self.max_units <= _MAX_WEIGHT_COUNT:
            raise SettingsError(
                f"len(x) * max_units must be from 1 to {_MAX_WEIGHT_COUNT}, not {len(x) * self.max_units}"
            )
        self._input_names = sorted(x, key=str)
        networks, network = RbfState.allocate(**compute_rbf_sizes(len(x), self.max_units, self.error_window))
        field_types = RbfSettings.__annotations__
        self._settings = RbfSettings(
            **{name: field_type(getattr(self, name)) for name, field_type in field_types.items()}
        )
        initialize_network(network, self._settings)
        self._sample_dtype = np.dtype([("inputs", networks.dtype["scaled_inputs"])])
        return networks

    def _encode_inputs(self, networks: np.ndarray, x: dict) -> np.ndarray:
        inputs = networks["means"][0].copy()
        for axis, name in enumerate(self._input_names):
            if name in x:
                inputs[axis] = validate_finite(name, x[name])
        return inputs.view(self._sample_dtype)
