"""Compare the vector operations with NumPy, at sizes that do and do not fill whole registers."""

import numba
import numpy as np
import pytest
from support.record_dtypes import build_dtype

from volstream.models.numerics.kalman import apply_kalman_step
from volstream.models.numerics.simd import (
    get_padded_length,
    insert_element,
    load_vector,
    reduce_sum,
    store_vector,
    vector_exp,
    vector_log,
)
from volstream.stream.jit.record import REGISTER_BYTES


@numba.njit
def apply_functions(rows):
    for row in rows:
        store_vector(vector_exp(load_vector(row.values)), row.exps)
        store_vector(vector_log(load_vector(row.exps)), row.logs)
        store_vector(max(2.0 / load_vector(row.values), 0.5) - 1, row.singles)
        row.sum = reduce_sum(load_vector(row.values))


def compute_function_rows(values):
    size = values.shape[1]
    fields = dict.fromkeys(("values", "exps", "logs"), (float, size))
    rows = np.zeros(len(values), build_dtype(**fields, singles=(np.float32, size), guard=np.int32, sum=float))
    rows["values"] = values
    apply_functions(rows)
    return rows


@pytest.mark.parametrize("size", [1, 7, 20, 32])
def test_functions_agree_with_numpy(size):
    rng = np.random.default_rng(size)
    values = rng.uniform(-700, 700, (3000, size)) * 10.0 ** rng.integers(-6, 1, (3000, size))
    rows = compute_function_rows(values)
    np.testing.assert_allclose(rows["exps"], np.exp(values), rtol=1e-13)
    np.testing.assert_allclose(rows["logs"], np.log(rows["exps"]), rtol=1e-13)
    np.testing.assert_allclose(rows["sum"], values.sum(axis=1), rtol=0, atol=1e-11)
    np.testing.assert_array_equal(rows["singles"], np.float32(np.maximum(2 / values, 0.5) - 1))
    assert not rows["guard"].any()


@numba.njit
def replace_element(rows, index, value):
    store_vector(insert_element(load_vector(rows[0].values), index, value), rows[0].values)


@pytest.mark.parametrize("index", [0, 5])
def test_insert_element_replaces_only_its_index(index):
    rows = np.ones(1, build_dtype(values=(float, 6), guard=float))
    replace_element(rows, index, 7)
    assert rows["values"][0].tolist() == [7 if element_index == index else 1 for element_index in range(6)]
    assert rows["guard"] == 1


def test_nan_propagates_and_extreme_exponents_saturate():
    [row] = compute_function_rows(np.array([[np.nan, 0.0, 1e9, np.inf, -1e9, -np.inf, 1.0]]))
    assert np.isnan([row["exps"][0], row["logs"][0], row["singles"][0]]).all()
    assert (row["exps"][1], row["logs"][1]) == (1, 0)
    np.testing.assert_allclose(row["exps"][2:], np.exp([708, 708, -708, -708, 1]), rtol=1e-13)


@numba.njit
def run_kalman_step(models, size, error, noise):
    apply_kalman_step(models[0], models[0], size, error, noise)


@pytest.mark.parametrize(("capacity", "size"), [(3, 3), (19, 1), (19, 14), (70, 33), (70, 70)])
def test_kalman_step_matches_the_matrix_formula(capacity, size):
    rng, row = np.random.default_rng(size), (float, get_padded_length(capacity))
    models = np.zeros(
        1, build_dtype(weights=row, gradient=row, gain=row, covariance=(float, capacity, get_padded_length(capacity)))
    )
    root, gradient = rng.normal(size=(size, size)), rng.normal(size=get_padded_length(capacity))
    covariance = root @ root.T
    models["covariance"][0, :size, :size], models["gradient"] = covariance, gradient
    run_kalman_step(models, size, 0.7, 2.0)

    product = covariance @ gradient[:size]
    gain = product / (2.0 + product @ gradient[:size])
    updated_covariance = models["covariance"][0]
    np.testing.assert_allclose(models["weights"][0, :size], gain * 0.7, atol=1e-13)
    np.testing.assert_allclose(updated_covariance[:size, :size], covariance - np.outer(gain, product), atol=1e-11)
    assert (updated_covariance[:size, :size] == updated_covariance[:size, :size].T).all()
    assert not (
        updated_covariance[size:].any() or updated_covariance[:, size:].any() or models["weights"][0, size:].any()
    )


def test_float_arrays_are_register_aligned_in_nested_records():
    inner = build_dtype(count=int, values=(float, 5))
    outer = build_dtype(flag=int, inners=(inner, 2), last=float)
    offsets = inner.fields["values"][1], inner.itemsize, outer.fields["inners"][1], outer.itemsize
    assert [offset % REGISTER_BYTES for offset in offsets] == [0] * 4
