import threading

import numpy as np
import pytest
import scipy.sparse

import stampflow as sf
from stampflow.trees.model.ensemble import Ensemble
from support import fit, for_label, make_table


@pytest.mark.parametrize("ignore", [(), "city"])
@pytest.mark.parametrize(
    "shape", [{"max_depth": 1}, {"max_depth": 8}, {"max_leaves": 256}, {"max_leaves": 900}]
)
def test_scores_are_the_sums_of_the_leaves_that_a_plain_walk_ends_in(shape, ignore):
    """The predictor's tops are whole trees here, or end at a category or their 255th split."""
    table, later = (for_label(make_table(4000, seed), "value") for seed in (0, 1))
    model = fit(table, "value", sf.BoostedTrees(rounds=3, **shape), ignore=ignore)
    nodes, wanted = model._learned.nodes, np.full(4000, model._learned.base_scores[0])
    roots = np.searchsorted(nodes["tree"].to_numpy(), range(3))
    for leaves in (model.leaf_indices(later) + roots).T:
        wanted += nodes["value"].combine_chunks().flatten().to_numpy()[leaves]
    for n_rows in (1, 257, 4000):
        np.testing.assert_array_equal(model.predict(later[:n_rows]), wanted[:n_rows])


def test_a_second_thread_takes_its_part_of_a_small_batch(monkeypatch):
    x = np.random.default_rng(0).normal(size=(1100, 3))
    model = fit(x, x[:, 0], sf.BoostedTrees(rounds=50, max_depth=2))
    wanted, both, score = model.predict(x, threads=1), threading.Barrier(2), Ensemble.score

    def meet_and_score(*arguments):
        both.wait(20)
        return score(*arguments)

    monkeypatch.setattr(Ensemble, "score", meet_and_score)
    np.testing.assert_array_equal(model.predict(x, threads=2), wanted)


def test_a_sparse_matrix_may_hold_a_strided_view_of_its_values():
    plain = scipy.sparse.random(500, 4, 0.5, format="csr", random_state=0)
    parts = np.repeat(plain.data, 2)[::2], plain.indices, plain.indptr
    strided, y = scipy.sparse.csr_matrix(parts, plain.shape), plain @ np.ones(4)
    assert not strided.data.flags.c_contiguous
    model = fit(plain, y, sf.BoostedTrees(rounds=3))
    assert fit(strided, y, sf.BoostedTrees(rounds=3)).fingerprint == model.fingerprint
    np.testing.assert_array_equal(model.predict(strided), model.predict(plain))
