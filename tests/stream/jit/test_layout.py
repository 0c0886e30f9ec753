"""Stored records are read by name."""

import numpy as np
from support.record_dtypes import build_dtype

from volstream.stream.jit.layout import copy_fields_by_name, describe_dtype


def restore_records(old, new):
    copy_fields_by_name(old.tobytes(), describe_dtype(old.dtype), new, describe_dtype(new.dtype))


def test_fields_and_labelled_axes_are_restored_by_name():
    def build_state_dtype(labels, **extra_fields):
        part = build_dtype(**extra_fields, covariance=(float, labels, labels))
        return build_dtype(count=int, parts=(part, ("near", "far")))

    old, new = (
        np.zeros(2, build_state_dtype(("a", "b", "c"), removed=float)),
        np.zeros(2, build_state_dtype(("c", "new", "a"), added=float)),
    )
    old["count"], old["parts"]["covariance"] = (7, 8), np.arange(36).reshape(2, 2, 3, 3)
    new["parts"]["covariance"], new["parts"]["added"] = np.eye(3), 0.5
    restore_records(old, new)
    assert new["count"].tolist() == [7, 8] and (new["parts"]["added"] == 0.5).all()
    assert new["parts"]["covariance"][1, 0].tolist() == [[26, 0, 24], [0, 1, 0], [20, 0, 18]]


def test_only_fields_with_a_new_schema_version_or_length_are_reset():
    old = np.ones(1, build_dtype(unchanged=build_dtype(x=float), model=build_dtype(x=float), ring=(float, 3)))
    new = np.zeros(1, build_dtype(unchanged=build_dtype(x=np.float32), model=build_dtype(2, x=float), ring=(float, 4)))
    restore_records(old, new)
    assert (new["unchanged"]["x"][0], new["model"]["x"][0], new["ring"].sum()) == (1, 0, 0)
