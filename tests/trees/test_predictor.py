import numpy as np
import pytest

import stampflow as sf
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
