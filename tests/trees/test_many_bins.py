"""Numbers with more bins than a byte can number, which are binned as several copies."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from sklearn.tree import DecisionTreeRegressor

import stampflow as sf
from support import fit

FINE = sf.BoostedTrees(rounds=12, max_bins=1023, max_depth=4, learning_rate=0.5)
_RNG = np.random.default_rng(0)
X = np.column_stack([_RNG.integers(0, 3, 3000), _RNG.normal(size=(3000, 3))])
Y = X[:, 0] + np.sin(9 * X[:, 1]) + X[:, 2] * X[:, 3] + X[:, 2]


def list_splits(model):
    nodes = model._learned.nodes.select(["tree", "feature", "threshold"]).to_pylist()
    return [tuple(node.values()) for node in nodes if node["feature"] >= 0]


@pytest.mark.parametrize("n_values", [255, 256, 509, 510, 1023, 4095])
def test_every_cut_is_found_as_by_an_exact_tree(n_values):
    x = np.column_stack([np.arange(n_values) % 2, np.arange(n_values)]) * 1.0
    stump = sf.BoostedTrees(rounds=1, max_depth=1, learning_rate=1, l2=0, max_bins=n_values)
    for cut in (1, 2, *range(n_values // 3, n_values // 3 + 17), n_values - 1):
        y = 5.0 + 2 * (x[:, 1] >= cut)
        model = fit(x, y, replace(stump, objective="squared_error"))
        exact = DecisionTreeRegressor(max_depth=1).fit(x, y).tree_
        assert list_splits(model) == [(0, exact.feature[0], exact.threshold[0])]
        np.testing.assert_allclose(model.predict(x), y)


@pytest.mark.parametrize("n_rows", [400, 3000])
def test_predictions_are_the_scores_of_training_on_any_workers_and_from_sparse_rows(n_rows):
    x = np.where(np.abs(X) < 0.1, 0, X)[:n_rows]
    x[::11, 1] = np.nan
    y, settings = Y[:n_rows], replace(FINE, rounds=150 if n_rows > 400 else 9, max_depth=6)
    model, matrix = fit(x, y, settings), scipy.sparse.csr_matrix(x)
    assert n_rows == 400 or len({cut for _, f, cut in list_splits(model) if f == 1}) > 254
    assert model.evaluate(x, y) == model.metrics
    np.testing.assert_array_equal(model.predict(matrix), model.predict(x))
    assert fit(x, y, settings, workers=3).fingerprint == model.fingerprint
    assert list_splits(fit(matrix, y, settings, workers=2)) == list_splits(model)


def test_columns_are_sampled_whole():
    def list_used(max_bins):
        model = fit(X, Y, replace(FINE, colsample=0.25, max_bins=max_bins))
        return {(tree, feature) for tree, feature, _ in list_splits(model)}

    assert list_used(1023) == list_used(255)


def test_constraints_hold_for_every_copy():
    settings = replace(FINE, monotone={1: 1, 2: -1}, interactions=[[1], [2], [0, 3]])
    model, grid = fit(X, Y, replace(settings, colsample_node=0.7)), np.linspace(-4, 4, 5000)
    for column, direction in settings.monotone.items():
        rows = np.zeros((len(grid), 4))
        rows[:, column] = grid
        assert (direction * np.diff(model.predict(rows)) >= 0).all()
    for tree in range(FINE.rounds):
        used = {feature for number, feature, _ in list_splits(model) if number == tree}
        assert used <= {1} or used <= {2} or used <= {0, 3}


def test_categories_are_treated_as_with_the_default():
    table = {"id": [f"id{i % 600}" for i in range(3000)], "y": np.arange(3000) % 600 % 7 + Y}
    models = [fit(table, "y", replace(FINE, max_bins=bins)) for bins in (255, 1023)]
    np.testing.assert_array_equal(*(model.predict(table) for model in models))
