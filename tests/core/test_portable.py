"""The portable `exp` and `log`, and seeded hashing."""

import math

import numpy as np
from scipy import special

from stampflow.core.cpu.jit import kernel
from stampflow.core.cpu.portable import exps, logs, softplus, to_probabilities
from stampflow.core.hashing import derive_key, uniforms


def ulps(actual, expected):
    return np.max(np.abs(np.asarray(actual) - expected) / np.spacing(np.abs(expected)))


def test_exp_is_within_4_ulp_over_its_whole_range():
    rng = np.random.default_rng(0)
    xs = np.concatenate([rng.uniform(-745, 709, 5000), rng.normal(size=5000), [0.0]])
    assert ulps(exps(xs), np.exp(xs)) <= 4
    assert exps(np.array([0, -1e300, -math.inf, 710])).tolist() == [1, 0, 0, math.inf]


def test_log_is_within_4_ulp_from_subnormals_to_the_largest_float():
    rng = np.random.default_rng(0)
    xs = np.concatenate([10 ** rng.uniform(-323, 308, 5000), 1 + rng.normal(size=5000) * 1e-3])
    assert ulps(logs(xs), np.log(xs)) <= 4
    assert logs(np.ones(1))[0] == 0


@kernel
def call_softplus(x: float) -> float:
    return softplus(x)


def test_softplus_keeps_its_precision_in_both_tails():
    xs = np.linspace(-700, 700, 2801)
    np.testing.assert_allclose([call_softplus(x) for x in xs], np.logaddexp(0, xs), rtol=2e-15)


def test_probabilities_match_scipy_on_extreme_scores():
    scores = np.random.default_rng(0).normal(size=(4, 1300)) * [[1], [10], [100], [300]]
    close = {"rtol": 1e-13, "atol": 1e-300}
    np.testing.assert_allclose(to_probabilities(scores), special.softmax(scores, axis=0), **close)
    both = special.expit([-scores[2], scores[2]])
    np.testing.assert_allclose(to_probabilities(scores[2:3]), both, **close)


def test_draws_depend_on_key_and_index_alone_and_are_uniform():
    key = derive_key(0, "test", 1)
    draws = uniforms(key, 0, 100_000)
    np.testing.assert_array_equal(uniforms(key, 70_000, 10), draws[70_000:70_010])
    assert np.abs(np.histogram(draws, 10, (0, 1))[0] - 10_000).max() < 400
    assert abs(np.corrcoef(draws, uniforms(derive_key(0, "test", 2), 0, 100_000))[0, 1]) < 0.02
