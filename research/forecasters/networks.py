"""A multilayer perceptron with sigmoid units and an LSTM, implemented in JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..backtesting.walk_forward import WalkForward
from .features import (
    DAYS_PER_MONTH,
    NETWORK_LAG_COUNT,
    VarianceScaler,
    build_features,
    build_lag_matrix,
    standardise_split,
)

type NetworkWeights = dict[str, Any]

_HIDDEN_UNITS = 16
_VALIDATION_FRACTION = 0.2
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.01
# JAX compiles once for each shape, so rows are padded to a multiple of this.
_ROW_PADDING_MULTIPLE = 512


class NetworkArchitecture(NamedTuple):
    """A network definition. `get_weight_shapes` takes the input count, and `apply` returns one forecast per row."""

    get_weight_shapes: Callable[[int], dict[str, tuple[int, ...]]]
    apply: Callable[[NetworkWeights, jax.Array], jax.Array]
    epoch_count: int


def _get_layer_shapes(input_count: int, gate_count: int = 1) -> dict[str, tuple[int, ...]]:
    width = gate_count * _HIDDEN_UNITS
    return {"input": (input_count, width), "bias": (width,), "output": (_HIDDEN_UNITS, 1), "offset": (1,)}


def _get_lstm_shapes(input_count: int) -> dict[str, tuple[int, ...]]:
    return _get_layer_shapes(input_count, gate_count=4) | {"recurrent": (_HIDDEN_UNITS, 4 * _HIDDEN_UNITS)}


def _apply_output_layer(weights: NetworkWeights, hidden: jax.Array) -> jax.Array:
    return (hidden @ weights["output"] + weights["offset"]).ravel()


def _apply_mlp(weights: NetworkWeights, inputs: jax.Array) -> jax.Array:
    return _apply_output_layer(weights, jax.nn.sigmoid(inputs @ weights["input"] + weights["bias"]))


def _apply_lstm(weights: NetworkWeights, sequences: jax.Array) -> jax.Array:
    def apply_cell(
        state: tuple[jax.Array, jax.Array], step_inputs: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        hidden, cell = state
        gates = step_inputs @ weights["input"] + hidden @ weights["recurrent"] + weights["bias"]
        input_gate, forget_gate, output_gate, candidate = jnp.split(gates, 4, axis=-1)
        # A bias of 1 initialises the forget gate to retain the cell state.
        cell = jax.nn.sigmoid(forget_gate + 1) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        return (jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell), None

    zero_state = jnp.zeros((len(sequences), _HIDDEN_UNITS))
    (hidden, _), _ = jax.lax.scan(apply_cell, (zero_state, zero_state), sequences.swapaxes(0, 1))
    return _apply_output_layer(weights, hidden)


MLP_ARCHITECTURE = NetworkArchitecture(_get_layer_shapes, _apply_mlp, epoch_count=400)
LSTM_ARCHITECTURE = NetworkArchitecture(_get_lstm_shapes, _apply_lstm, epoch_count=80)


@partial(jax.jit, static_argnames="network")
def _train_network(
    network: NetworkArchitecture,
    weights: NetworkWeights,
    inputs: Any,
    targets: Any,
    is_training: Any,
    is_validation: Any,
) -> NetworkWeights:
    """Run full-batch AdamW on the `is_training` rows, and return the weights with the lowest validation loss."""
    optimiser = optax.adamw(_LEARNING_RATE, weight_decay=_WEIGHT_DECAY)

    def compute_losses(weights: NetworkWeights) -> tuple[jax.Array, jax.Array]:
        squared_errors = (network.apply(weights, inputs) - targets) ** 2
        return squared_errors.mean(where=is_training), squared_errors.mean(where=is_validation)

    def run_epoch(_: int, state: Any) -> Any:
        weights, optimiser_state, best_weights, best_loss = state
        gradient, validation_loss = jax.grad(compute_losses, has_aux=True)(weights)
        best_weights = jax.tree.map(partial(jnp.where, validation_loss < best_loss), weights, best_weights)
        updates, optimiser_state = optimiser.update(gradient, optimiser_state, weights)
        return (
            optax.apply_updates(weights, updates),
            optimiser_state,
            best_weights,
            jnp.minimum(validation_loss, best_loss),
        )

    _, _, best_weights, _ = jax.lax.fori_loop(
        0, network.epoch_count, run_epoch, (weights, optimiser.init(weights), weights, jnp.inf)
    )
    return best_weights


@partial(jax.jit, static_argnames="network")
def _predict(network: NetworkArchitecture, weights: NetworkWeights, inputs: Any) -> jax.Array:
    return network.apply(weights, inputs)


def _initialise_weights(network: NetworkArchitecture, input_count: int, seed: int) -> NetworkWeights:
    """Draw the initial weights. The output layer is zero, so early stopping can always select the target mean."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(0, shape[0] ** -0.5, shape) if name in ("input", "recurrent") else np.zeros(shape)
        for name, shape in network.get_weight_shapes(input_count).items()
    }


def _pad_rows(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, np.zeros((-len(rows) % _ROW_PADDING_MULTIPLE, *rows.shape[1:]), rows.dtype)])


def _forecast_with_network(scaler: VarianceScaler, network: NetworkArchitecture, inputs: np.ndarray) -> np.ndarray:
    config = scaler.walk_forward.config

    def fit_predict(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        train_inputs, test_inputs = standardise_split(inputs, train, test)
        target_mean = scaler.targets[train].mean()
        is_validation = train >= np.quantile(train, 1 - _VALIDATION_FRACTION)
        is_training = train <= max(train[is_validation].min() - config.horizon, train.min())
        padded_arrays = map(_pad_rows, (train_inputs, scaler.targets[train] - target_mean, is_training, is_validation))
        weights = _train_network(network, _initialise_weights(network, inputs.shape[-1], config.seed), *padded_arrays)
        return target_mean + np.asarray(_predict(network, weights, _pad_rows(test_inputs)))[: len(test_inputs)]

    return scaler.inverse_transform(scaler.walk_forward.run_batch(inputs, fit_predict))


def forecast_mlp(walk_forward: WalkForward) -> np.ndarray:
    scaler = VarianceScaler(walk_forward)
    return _forecast_with_network(scaler, MLP_ARCHITECTURE, scaler.build_target_lags(NETWORK_LAG_COUNT))


def forecast_lstm(walk_forward: WalkForward) -> np.ndarray:
    scaler = VarianceScaler(walk_forward)
    sequences = [build_lag_matrix(column, DAYS_PER_MONTH)[:, ::-1] for column in build_features(scaler).to_numpy().T]
    return _forecast_with_network(scaler, LSTM_ARCHITECTURE, np.stack(sequences, axis=-1))
