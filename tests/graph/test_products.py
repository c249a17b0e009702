"""Compiled matrix products sum in one stated order, whatever the shapes and the threads."""

import itertools

import numpy as np
import pytest

import stampflow.graph as sg
from stampflow.graph.native.vectors import HAS_FMA

SIZES = [(1, 1, 1), (7, 33, 5), (1030, 600, 9), (61, 300, 530), (2, 3, 3000), (97, 16, 64)]


def multiply_plainly(a, b):
    """A product of two float32 is exact in float64, so this rounds as a fused multiply-add does."""
    out = np.zeros((len(a), b.shape[1]), "float32")
    for start in range(0, len(b), 256):
        run = np.zeros_like(out)
        for p in range(start, min(start + 256, len(b))):
            terms = np.outer(a[:, p].astype("float64" if HAS_FMA else "float32"), b[p])
            run = (run + terms).astype("float32")
        out += run
    return out


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_awkward_sizes(sizes, dtype):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b = rng.standard_normal((m, k), dtype), rng.standard_normal((k, n), dtype)
    expected = multiply_plainly(a, b) if dtype == "float32" else None
    for flip_a, flip_b, threads in itertools.product([False, True], [False, True], [1, 3]):
        inputs = (sg.variable(name, dtype=dtype) for name in "ab")
        symbol = sg.create("matmul", *inputs, transpose_a=flip_a, transpose_b=flip_b)
        operands = {"a": a.T if flip_a else a, "b": b.T if flip_b else b}
        (actual,) = symbol.simple_bind("null", threads=threads, **operands).forward()
        expected = actual if expected is None else expected
        assert np.array_equal(actual, expected)
    np.testing.assert_allclose(expected, a @ b, atol=20 * k * np.finfo(dtype).eps)


def test_a_nan_stays_in_its_row_and_subnormal_numbers_work_again_afterwards():
    a = np.ones((13, 5), "float32")
    a[12, 0] = np.nan
    symbol = sg.variable("a") @ np.ones((5, 3), "float32")
    assert np.isnan(symbol.simple_bind("null", a=a).forward()[0]).sum() == 3
    assert not np.isnan(symbol.simple_bind("null", a=a[:5]).forward()[0]).any()
    assert np.float32(2e-38) / 8 > 0
