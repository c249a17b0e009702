"""`PairwiseSum`, against a recursive reference."""

import itertools

import numpy as np
import pytest

import stampflow as sf
from stampflow.accumulators.pairwise import PairwiseSum, list_subtrees


def sum_plainly(terms):
    if len(terms) == 1:
        return terms[0].copy()
    half = 1 << (len(terms) - 1).bit_length() - 1
    return sum_plainly(terms[:half]) + sum_plainly(terms[half:])


@pytest.mark.parametrize("n_terms", [1, 2, 3, 5, 8, 11, 16, 23])
def test_any_runs_in_any_order_give_the_same_bits(n_terms):
    rng = np.random.default_rng(n_terms)
    terms = (rng.normal(size=(n_terms, 50)) * 10.0 ** rng.integers(-3, 4, (n_terms, 50))).astype(
        "f"
    )
    for _ in range(10):
        cuts = sorted({0, n_terms, *rng.integers(0, n_terms, 3).tolist()})
        subtrees = [
            tree for run in itertools.pairwise(cuts) for tree in list_subtrees(range(*run), n_terms)
        ]
        accumulator = PairwiseSum(n_terms)
        for i in rng.permutation(len(subtrees)):
            values = sum_plainly(terms[subtrees[i]])
            values.flags.writeable = rng.random() < 0.5
            assert accumulator.add(subtrees[i], values)
            assert not accumulator.add(subtrees[i], terms[0])
        assert np.array_equal(accumulator.flush(), sum_plainly(terms))


def test_a_flush_waits_for_every_term_and_a_run_must_be_a_subtree():
    accumulator = PairwiseSum(4)
    accumulator.add(range(2), np.ones(1))
    with pytest.raises(sf.StampError, match=r"senders \[2, 3\] have not added"):
        accumulator.flush()
    with pytest.raises(sf.DataError, match="not a subtree"):
        accumulator.add(range(1, 3), np.ones(1))
