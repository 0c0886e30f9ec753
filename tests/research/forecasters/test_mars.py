"""Tests of `MarsRegressor` against brute-force least squares and on degenerate data."""

import numpy as np
import pytest
from sklearn.datasets import make_friedman1
from sklearn.ensemble import AdaBoostRegressor
from sklearn.utils.estimator_checks import check_estimator

from volstream.research.forecasters.mars import (
    Hinge,
    MarsRegressor,
    compute_spans,
    evaluate_terms,
    run_backward_pass,
    run_forward_pass,
)
from volstream.research.statistics.metrics import compute_rmse


def make_dataset(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.random((row_count, 3))
    targets = np.sin(5 * inputs[:, 0]) + 6 * np.abs(inputs[:, 1] - 0.5) * inputs[:, 2]
    return inputs, targets + rng.normal(0, 0.1, row_count)


def compute_rss(design, targets):
    return np.sum((targets - design @ np.linalg.lstsq(design, targets, rcond=1e-10)[0]) ** 2)


def get_features(term):
    return {hinge.feature for hinge in term}


def generate_candidate_pairs(terms, inputs, max_degree):
    for parent in (term for term in terms if len(term) < max_degree):
        support = inputs[evaluate_terms([parent], inputs)[:, 0] > 0]
        min_span, end_span = compute_spans(*support.shape)
        for feature in set(range(inputs.shape[1])) - get_features(parent):
            values = np.sort(support[:, feature])[::-1]
            knots = [knot for knot in values[end_span:-end_span:min_span] if sum(values > knot) >= end_span]
            for knot in [*knots, values[-1]]:
                yield [(*parent, Hinge(feature, knot, sign)) for sign in (1, -1)]


@pytest.mark.parametrize(("max_degree", "max_rmse"), [(1, 1.42), (2, 0.36)])
def test_friedman_1_is_fitted_with_only_the_true_features(max_degree, max_rmse):
    inputs, targets = make_friedman1(3000, 16, noise=1, random_state=0)
    test_inputs, expected = make_friedman1(3000, 16, noise=0, random_state=100)
    model = MarsRegressor(max_degree=max_degree).fit(inputs, targets)
    assert compute_rmse(expected, model.predict(test_inputs)) < max_rmse
    assert set().union(*map(get_features, model.terms_)) == set(range(5))
    assert len(model.terms_) <= 21
    assert max(map(len, model.terms_)) == max_degree


@pytest.mark.parametrize("max_degree", [1, 2])
@pytest.mark.parametrize("variant", ["continuous", "ties", "bootstrap"])
def test_each_forward_step_matches_brute_force_least_squares(max_degree, variant):
    inputs, targets = make_dataset(120)
    if variant == "ties":
        inputs = inputs.round(1)
    if variant == "bootstrap":
        indices = np.random.default_rng(1).integers(120, size=120)
        inputs, targets = inputs[indices], targets[indices]
    terms = run_forward_pass(inputs, targets, 21, max_degree, 0)
    term_count = 1
    for _ in range(6):
        previous_terms = terms[:term_count]
        expected = min(
            compute_rss(evaluate_terms(previous_terms + pair, inputs), targets)
            for pair in generate_candidate_pairs(previous_terms, inputs, max_degree)
        )
        *parent, hinge = terms[term_count]
        term_count += 2 if terms[term_count + 1] == (*parent, hinge._replace(sign=-1)) else 1
        assert compute_rss(evaluate_terms(terms[:term_count], inputs), targets) == pytest.approx(expected)


def test_backward_pass_matches_brute_force_elimination():
    inputs, targets = make_dataset()
    design = evaluate_terms(run_forward_pass(inputs, targets, 21, 2, 0), inputs)
    subsets = [list(range(21))]
    while len(indices := subsets[-1]) > 1:
        candidates = [[index for index in indices if index != removed] for removed in indices[1:]]
        subsets.append(min(candidates, key=lambda subset: compute_rss(design[:, subset], targets)))

    def compute_gcv(subset):
        parameter_count = len(subset) + 3 * (len(subset) - 1) / 2
        return compute_rss(design[:, subset], targets) / (1 - parameter_count / len(targets)) ** 2

    indices, coefficients = run_backward_pass(design, targets, penalty=3)
    assert indices == min(subsets, key=compute_gcv)
    assert len(indices) < 21
    np.testing.assert_allclose(coefficients, np.linalg.lstsq(design[:, indices], targets)[0])


@pytest.mark.parametrize("max_terms", range(1, 7))
def test_term_count_does_not_exceed_max_terms(max_terms):
    assert len(run_forward_pass(*make_dataset(), max_terms, 2, 0)) == max_terms


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e-8, 0), (1e150, 0), (1, 1e6)])
def test_predictions_are_equivariant_to_scale_and_offset(scale, offset):
    inputs, targets = make_dataset()
    expected = MarsRegressor(max_degree=2).fit(inputs, targets).predict(inputs)
    inputs, targets = scale * inputs + offset, scale * targets + offset
    actual = MarsRegressor(max_degree=2).fit(inputs, targets).predict(inputs)
    np.testing.assert_allclose((actual - offset) / scale, expected, atol=1e-6)


def test_constant_duplicate_and_binary_columns_fit_exactly():
    values = np.linspace(0, 1, 100)
    inputs = np.column_stack([np.full(100, 0.1), values, values, np.arange(100) % 2])
    targets = 2 * values + inputs[:, 3]
    model = MarsRegressor(max_degree=2).fit(inputs, targets)
    np.testing.assert_allclose(model.predict(inputs), targets, atol=1e-9)
    assert 0 not in set().union(*map(get_features, model.terms_))


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [(np.ones((50, 2)), np.arange(50.0)), (make_dataset(50)[0], np.full(50, 0.1)), make_dataset(1), make_dataset(2)],
    ids=["constant inputs", "constant targets", "one row", "two rows"],
)
def test_uninformative_data_gives_the_mean(inputs, targets):
    model = MarsRegressor(max_degree=2).fit(inputs, targets)
    assert model.terms_ == [()]
    np.testing.assert_allclose(model.predict(inputs + 1), targets.mean())


def test_inputs_are_clamped_to_the_training_range():
    inputs, targets = make_dataset()
    model = MarsRegressor(max_degree=2).fit(inputs, targets)
    expected = model.predict([inputs.min(axis=0), inputs.max(axis=0)])
    np.testing.assert_array_equal(model.predict([[-1e300] * 3, [1e300] * 3]), expected)


@pytest.mark.parametrize("name", ["max_terms", "max_degree", "penalty", "min_r2_gain"])
def test_fit_rejects_negative_parameter(name):
    with pytest.raises(ValueError, match=rf"{name} must be at least \d, got -1"):
        MarsRegressor().set_params(**{name: -1}).fit(*make_dataset())


def test_adaboost_accepts_the_regressor():
    model = AdaBoostRegressor(MarsRegressor(max_degree=2), n_estimators=5, random_state=0)
    assert model.fit(*make_dataset()).score(*make_dataset(seed=1)) > 0.95


def test_scikit_learn_estimator_checks_pass():
    check_estimator(MarsRegressor(), on_skip=None)
