"""A minimal resource allocation network: Gaussian units are added, updated and pruned one sample at a time."""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from ...stream.jit.compiled import clamp, kernel, noinline_kernel, update_ewma
from ...stream.jit.record import Record, array
from .kalman import apply_kalman_step
from .simd import CHUNK_WIDTH, get_padded_length, insert_element, load_vector, reduce_sum, store_vector, vector_exp

# `weights` holds the bias, then each unit's output weight, width and centre.
_BIAS, _FIRST_UNIT = 0, 1
_OUTPUT_WEIGHT, _WIDTH, _CENTRE = 0, 1, 2
_MIN_WIDTH, _EPSILON = 0.01, 1e-300
_SCALING_WINDOW, _MAX_Z_SCORE = 20_000.0, 6.0


class RbfSettings(NamedTuple):
    """The hyperparameters, which `RbfNetwork` documents."""

    max_distance: float
    min_distance: float
    distance_decay: float
    min_error: float
    min_rms_error: float
    overlap: float
    birth_share: float
    prior_variance: float
    noise: float
    drift: float
    idle_share: float
    idle_steps: int
    normalise: bool


class RbfState(Record):
    """The network's state. `compute_rbf_sizes` gives the parameters of its arrays."""

    unit_count: int
    sample_count: int
    novelty_distance: float
    means: np.ndarray = array(float, "inputs")
    variances: np.ndarray = array(float, "inputs")
    scales: np.ndarray = array(float, "inputs")
    scaled_inputs: np.ndarray = array(float, "inputs")
    squared_errors: np.ndarray = array(float, "error_window")
    squared_distances: np.ndarray = array(float, "padded_units")
    inverse_squared_widths: np.ndarray = array(float, "padded_units")
    output_weights: np.ndarray = array(float, "padded_units")
    activations: np.ndarray = array(float, "padded_units")
    inactive_steps: np.ndarray = array(int, "max_units")
    weights: np.ndarray = array(float, "padded_weights")
    gain: np.ndarray = array(float, "padded_weights")
    gradient: np.ndarray = array(float, "padded_weights")
    covariance: np.ndarray = array("precision", "weights", "padded_weights")


def compute_rbf_sizes(inputs: int, max_units: int, error_window: int, precision: type = float) -> dict[str, Any]:
    """Return the array sizes of `RbfState`. More than `CHUNK_WIDTH` inputs are zero-padded, with no effect."""
    inputs = get_padded_length(inputs) if inputs > CHUNK_WIDTH else inputs
    weight_count = _FIRST_UNIT + max_units * (_CENTRE + inputs)
    return {
        "inputs": inputs,
        "error_window": error_window,
        "max_units": max_units,
        "padded_units": get_padded_length(max_units),
        "weights": weight_count,
        "padded_weights": get_padded_length(weight_count),
        "precision": precision,
    }


def initialize_network(network: RbfState, settings: RbfSettings) -> None:
    network.novelty_distance = settings.max_distance
    network.covariance[_BIAS, _BIAS] = settings.prior_variance


@kernel
def _clear_weights(network: RbfState, start: int, stop: int) -> None:
    for index in range(start, stop):
        network.weights[index] = network.gradient[index] = 0.0
    for row in range(min(stop, len(network.covariance))):
        for column in range(start if row < start else 0, stop):
            network.covariance[row, column] = 0.0


@kernel
def evaluate_network(network: RbfState, settings: RbfSettings, inputs: np.ndarray) -> float:
    """Return the output for `inputs`, and store the squared distances and activations for training."""
    _scale_inputs(network, settings, inputs)
    output = network.weights[_BIAS]
    for chunk_start in range(0, len(network.activations), CHUNK_WIDTH):
        distances = load_vector(network.squared_distances, chunk_start)
        for unit in range(chunk_start, min(chunk_start + CHUNK_WIDTH, len(network.inactive_steps))):
            distances = insert_element(distances, unit - chunk_start, _compute_squared_distance(network, unit))
        activations = vector_exp(distances * (0.0 - load_vector(network.inverse_squared_widths, chunk_start)))
        store_vector(distances, network.squared_distances, chunk_start)
        store_vector(activations, network.activations, chunk_start)
        output += reduce_sum(activations * load_vector(network.output_weights, chunk_start))
    return output


@kernel
def _compute_squared_distance(network: RbfState, unit: int) -> float:
    centre, distance = _get_unit_offset(network, unit) + _CENTRE, 0.0
    for axis in range(len(network.scaled_inputs) if unit < network.unit_count else 0):
        distance += (network.scaled_inputs[axis] - network.weights[centre + axis]) ** 2
    return distance


@kernel
def _cache_unit_parameters(network: RbfState) -> None:
    """Copy the widths and output weights to the contiguous arrays that `evaluate_network` loads as vectors."""
    for unit in range(network.unit_count):
        start = _get_unit_offset(network, unit)
        network.inverse_squared_widths[unit] = 1.0 / network.weights[start + _WIDTH] ** 2
        network.output_weights[unit] = network.weights[start + _OUTPUT_WEIGHT]


@noinline_kernel
def train_network(network: RbfState, settings: RbfSettings, inputs: np.ndarray, target: float) -> None:
    """Learn from one sample: add a unit if the growth criteria hold, otherwise update the weights and prune."""
    network.sample_count += 1
    _update_input_moments(network, inputs)
    error = target - evaluate_network(network, settings, inputs)
    network.squared_errors[(network.sample_count - 1) % len(network.squared_errors)] = error**2
    min_squared_distance = np.inf
    for unit in range(network.unit_count):
        min_squared_distance = min(min_squared_distance, network.squared_distances[unit])
    is_novel = min_squared_distance > network.novelty_distance**2 and network.unit_count < len(network.inactive_steps)
    if is_novel and abs(error) > settings.min_error and _compute_rms_error(network) > settings.min_rms_error:
        _add_unit(
            network, settings, error, sqrt(min_squared_distance) if network.unit_count else network.novelty_distance
        )
    else:
        _update_weights(network, settings, error)
        _prune_units(network, settings)
    _cache_unit_parameters(network)
    network.novelty_distance = max(network.novelty_distance * settings.distance_decay, settings.min_distance)


@kernel
def _get_unit_offset(network: RbfState, unit: int) -> int:
    return _FIRST_UNIT + unit * (_CENTRE + len(network.scaled_inputs))


@kernel
def _scale_inputs(network: RbfState, settings: RbfSettings, inputs: np.ndarray) -> None:
    for chunk_start in range(0, len(network.scaled_inputs), CHUNK_WIDTH):
        point = load_vector(inputs, chunk_start)
        if settings.normalise:
            scores = (point - load_vector(network.means, chunk_start)) * load_vector(network.scales, chunk_start)
            point = clamp(scores, -_MAX_Z_SCORE, _MAX_Z_SCORE)
        store_vector(point, network.scaled_inputs, chunk_start)


@kernel
def _update_input_moments(network: RbfState, inputs: np.ndarray) -> None:
    for chunk_start in range(0, len(network.scaled_inputs), CHUNK_WIDTH):
        values, previous_means = load_vector(inputs, chunk_start), load_vector(network.means, chunk_start)
        means = update_ewma(previous_means, values, network.sample_count, _SCALING_WINDOW)
        squares = (values - previous_means) * (values - means)
        variances = update_ewma(
            load_vector(network.variances, chunk_start), squares, network.sample_count, _SCALING_WINDOW
        )
        store_vector(means, network.means, chunk_start)
        store_vector(variances, network.variances, chunk_start)
        # An input that has never varied gets a scale of 0.
        store_vector(sqrt(variances) / (variances + _EPSILON), network.scales, chunk_start)


@kernel
def _compute_rms_error(network: RbfState) -> float:
    count, total = min(network.sample_count, len(network.squared_errors)), 0.0
    for index in range(count):
        total += network.squared_errors[index]
    return sqrt(total / count)


@noinline_kernel
def _add_unit(network: RbfState, settings: RbfSettings, error: float, distance: float) -> None:
    start, stop = _get_unit_offset(network, network.unit_count), _get_unit_offset(network, network.unit_count + 1)
    network.weights[start + _OUTPUT_WEIGHT] = settings.birth_share * error
    network.weights[start + _WIDTH] = max(settings.overlap * distance, _MIN_WIDTH)
    for axis in range(len(network.scaled_inputs)):
        network.weights[start + _CENTRE + axis] = network.scaled_inputs[axis]
    for index in range(start, stop):
        network.covariance[index, index] = settings.prior_variance
    network.inactive_steps[network.unit_count] = 0
    network.unit_count += 1


@kernel
def _update_weights(network: RbfState, settings: RbfSettings, error: float) -> None:
    """Take one step of the extended Kalman filter on every weight."""
    weights, gradient = network.weights, network.gradient
    gradient[_BIAS] = 1.0
    for unit in range(network.unit_count):
        start = _get_unit_offset(network, unit)
        width = weights[start + _WIDTH]
        slope = 2 * weights[start + _OUTPUT_WEIGHT] * network.activations[unit] * network.inverse_squared_widths[unit]
        gradient[start + _OUTPUT_WEIGHT] = network.activations[unit]
        gradient[start + _WIDTH] = slope * network.squared_distances[unit] / width
        for axis in range(len(network.scaled_inputs)):
            gradient[start + _CENTRE + axis] = slope * (network.scaled_inputs[axis] - weights[start + _CENTRE + axis])
    size = _get_unit_offset(network, network.unit_count)
    apply_kalman_step(network, network, size, error, settings.noise)
    for index in range(size):
        network.covariance[index, index] += settings.drift
    for unit in range(network.unit_count):
        width_index = _get_unit_offset(network, unit) + _WIDTH
        weights[width_index] = max(abs(weights[width_index]), _MIN_WIDTH)


@kernel
def _compute_contribution(network: RbfState, unit: int) -> float:
    return abs(network.weights[_get_unit_offset(network, unit) + _OUTPUT_WEIGHT] * network.activations[unit])


@kernel
def _prune_units(network: RbfState, settings: RbfSettings) -> None:
    max_contribution = 0.0
    for unit in range(network.unit_count):
        max_contribution = max(max_contribution, _compute_contribution(network, unit))
    for unit in range(network.unit_count - 1, -1, -1):
        is_inactive = _compute_contribution(network, unit) < settings.idle_share * max_contribution
        network.inactive_steps[unit] = network.inactive_steps[unit] + 1 if is_inactive else 0
        if network.inactive_steps[unit] >= settings.idle_steps:
            _remove_unit(network, unit)


@noinline_kernel
def _remove_unit(network: RbfState, unit: int) -> None:
    """Remove `unit` by moving the last unit to its index."""
    network.unit_count -= 1
    start = _get_unit_offset(network, unit)
    last_start = _get_unit_offset(network, network.unit_count)
    size = _get_unit_offset(network, network.unit_count + 1)
    network.inactive_steps[unit] = network.inactive_steps[network.unit_count]
    for offset in range(size - last_start):
        network.weights[start + offset] = network.weights[last_start + offset]
        for index in range(size):
            network.covariance[start + offset, index] = network.covariance[last_start + offset, index]
    for offset in range(size - last_start):
        for index in range(size):
            network.covariance[index, start + offset] = network.covariance[index, last_start + offset]
    _clear_weights(network, last_start, size)
    network.output_weights[network.unit_count] = 0.0
