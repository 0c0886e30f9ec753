import numpy as np

from volstream.models import RbfNetwork

HERMITE_SETTINGS = {
    "max_units": 40,
    "max_distance": 2.0,
    "min_distance": 0.2,
    "distance_decay": 0.977,
    "min_error": 0.02,
    "min_rms_error": 0.02,
    "birth_share": 1.0,
    "prior_variance": 1.0,
    "noise": 1.0,
    "drift": 0.02,
    "idle_steps": 25,
    "normalise": False,
}


def evaluate_hermite(x):
    return 1.1 * (1 - x + 2 * x**2) * np.exp(-(x**2) / 2)


def train_on_hermite(seed, sample_count=200, noise_scale=0.0, **overrides):
    """Return the unit count after each sample, and the final RMS error on a grid."""
    rng, network, unit_counts = np.random.default_rng(seed), RbfNetwork(**HERMITE_SETTINGS | overrides), []
    for x in rng.uniform(-4, 4, sample_count):
        network.learn_one({"x": x}, evaluate_hermite(x) + noise_scale * rng.normal())
        unit_counts.append(network.units)
    errors = [network.predict_one({"x": x}) - evaluate_hermite(x) for x in np.linspace(-4, 4, 200)]
    return unit_counts, np.sqrt(np.mean(np.square(errors)))


def test_network_learns_the_hermite_function_with_few_units():
    runs = [train_on_hermite(seed) for seed in range(30)]
    assert 13 <= np.median([unit_counts[-1] for unit_counts, _ in runs]) <= 19
    assert np.median([error for _, error in runs]) < 0.027


def test_network_starts_empty_then_adds_and_prunes_units():
    assert RbfNetwork().units == 0
    count_changes = np.concatenate([np.diff(train_on_hermite(seed)[0]) for seed in range(5)])
    assert count_changes.max() == 1
    assert count_changes.min() < 0


def test_min_rms_error_limits_units_added_by_noise():
    noisy_settings = {"sample_count": 2000, "noise_scale": 0.1, "noise": 0.01, "drift": 2e-4}
    without_threshold = [train_on_hermite(seed, min_rms_error=0.0, **noisy_settings)[0][-1] for seed in range(5)]
    with_threshold = [train_on_hermite(seed, min_rms_error=0.15, **noisy_settings)[0][-1] for seed in range(5)]
    assert np.median(with_threshold) < 0.7 * np.median(without_threshold)


def test_normalised_network_is_invariant_to_input_scale_and_shift():
    def train_and_predict(scale, shift):
        network = RbfNetwork(**HERMITE_SETTINGS | {"normalise": True, "noise": 50.0})
        for x in np.random.default_rng(0).uniform(-4, 4, 150):
            network.learn_one({"x": x * scale + shift}, evaluate_hermite(x))
        return network.predict_one({"x": scale + shift})

    assert abs(train_and_predict(1, 0) - train_and_predict(1e4, 500)) < 1e-6


def test_constant_inputs_do_not_change_predictions():
    def train_and_predict(constant_count):
        network, constant_inputs = RbfNetwork(**HERMITE_SETTINGS), dict.fromkeys(range(constant_count), 0.0)
        for x in np.random.default_rng(0).uniform(-4, 4, 150):
            network.learn_one({"x": x, **constant_inputs}, evaluate_hermite(x))
        return [network.predict_one({"x": x, **constant_inputs}) for x in range(-3, 4)]

    np.testing.assert_allclose(train_and_predict(35), train_and_predict(0), atol=1e-6)
