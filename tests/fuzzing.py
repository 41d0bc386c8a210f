"""What the fuzzers share. FUZZ_EXAMPLES sets how many inputs each test tries."""

import os

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

EXTREMES = [-1, 0, 1, 2, 3, 5, 7, 20, 21, 2**31 - 1, -(2**31), 2**31, 2**62, -(2**63)]


def fuzz(times=1):
    examples = times * int(os.environ.get("FUZZ_EXAMPLES", "40"))
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def damage(data, a):
    kind = data.draw(st.sampled_from(["value"] * 4 + ["shorten", "lengthen", "empty", "rank up", "rank down", "dtype"]))
    axis = data.draw(st.integers(0, a.ndim - 1)) if a.ndim else None
    if kind == "value" and a.size and a.dtype.kind == "i":
        a = a.copy()
        a.flat[data.draw(st.integers(0, a.size - 1))] = np.array(data.draw(st.sampled_from(EXTREMES))).astype(a.dtype)
        return a
    if kind == "dtype":
        return a.astype(data.draw(st.sampled_from(["float32", "float64", "int32", "int64", "uint8", "bool"])))
    if kind == "rank up" or axis is None:
        return a[None]
    if kind == "rank down":
        return np.array(a.sum(axis), a.dtype)
    size = {"empty": 0, "lengthen": a.shape[axis] + 1}.get(kind, max(0, a.shape[axis] - 1))
    return np.resize(a, (*a.shape[:axis], size, *a.shape[axis + 1 :]))
