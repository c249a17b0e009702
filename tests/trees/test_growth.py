"""Ways of growing and of constraining trees, beside a twin that tries every split in turn."""

import itertools
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import special

import stampflow as sf
from stampflow.trees.growing import grower
from support import fit, for_label, make_table

RNG = np.random.default_rng(4)
X = RNG.integers(0, 6, (500, 4)).astype(float)
X[:, :2][RNG.random((500, 2)) < 0.15] = np.nan
Y = np.nan_to_num(X[:, 0], nan=4) - np.nan_to_num(X[:, 1]) * (X[:, 2] > 2) + np.sin(2 * X[:, 3])
Y += 1.5 * RNG.normal(size=500)
CLASSES, W = np.digitize(Y, [0, 3]), RNG.uniform(0.5, 2, 500)
TWO = sf.BoostedTrees(rounds=2, max_depth=3, learning_rate=0.4)


def differentiate(settings, scores):
    """Return (rows, outputs) gradients and (rows, outputs, outputs) hessians."""
    if scores.shape[1] == 1:
        return W[:, None] * (scores - Y[:, None]), W[:, None, None]
    p = special.softmax(scores, axis=1)
    hessians = p[:, :, None] * (np.eye(3) - p[:, None, :])
    hessians *= np.eye(3) if settings.multiclass == "diagonal_hessian" else 1
    return W[:, None] * (p - np.eye(3)[CLASSES]), W[:, None, None] * hessians


def solve(settings, g, h, rows):
    """Return a leaf's step and its score."""
    total, matrix = g[rows].sum(0), h[rows].sum(0) + settings.l2 * np.eye(g.shape[1])
    step = -np.linalg.lstsq(matrix, total, rcond=1e-10)[0]
    return step, -total @ step


def find_split(settings, g, h, rows):
    best = 1e-9, None
    for column, missing_left, threshold in itertools.product(X.T, (False, True), range(6)):
        left = np.where(np.isnan(column), missing_left, column <= threshold)
        sides = rows & left, rows & ~left
        if all(
            side.sum() >= settings.min_leaf_rows
            and np.linalg.norm(h[side].sum(0)) >= settings.min_child_weight
            for side in sides
        ):
            scores = [solve(settings, g, h, node)[1] for node in (*sides, rows)]
            best = max(best, (scores[0] + scores[1] - scores[2], sides), key=lambda pair: pair[0])
    return best


def add_tree(settings, scores):
    """Split one leaf at a time, the best first."""
    g, h = differentiate(settings, scores)
    leaves = [(*find_split(settings, g, h, np.ones(500, bool)), np.ones(500, bool), 0)]
    while len(leaves) < (settings.max_leaves or 500):
        index = max(range(len(leaves)), key=lambda i: leaves[i][0])
        _, sides, _, depth = leaves[index]
        if sides is None:
            break
        del leaves[index]
        for side in sides:
            is_open = depth + 1 < settings.max_depth
            split = find_split(settings, g, h, side) if is_open else (0, None)
            leaves.append((*split, side, depth + 1))
    for *_, rows, _ in leaves:
        scores[rows] += settings.learning_rate * solve(settings, g, h, rows)[0]


def add_layers(settings, scores):
    leaves = [np.ones(500, bool)]
    for _ in range(settings.max_depth):
        g, h = differentiate(settings, scores)
        leaves = [side for rows in leaves for side in find_split(settings, g, h, rows)[1] or ()]
        for rows in leaves:
            scores[rows] += settings.learning_rate * solve(settings, g, h, rows)[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"max_leaves": 11, "max_depth": 20},
        {"max_leaves": 6},
        {"min_leaf_rows": 45},
        {"layer_by_layer": True},
        {"multiclass": "diagonal_hessian", "min_child_weight": 12},
        {"multiclass": "diagonal_hessian", "max_leaves": 5, "min_leaf_rows": 40},
        {"multiclass": "full_hessian", "min_child_weight": 12},
        {"multiclass": "full_hessian", "layer_by_layer": True},
        {"multiclass": "full_hessian", "l2": 0, "max_depth": 2},
    ],
    ids=str,
)
def test_the_trees_of_the_twin(changes):
    classifies = "multiclass" in changes
    settings = replace(TWO, objective="multiclass" if classifies else "auto", **changes)
    model = fit(X, CLASSES if classifies else Y, settings, weight=W)
    scores = np.tile(model.inspect()["base_scores"], (500, 1))
    for _ in range(settings.rounds):
        (add_layers if settings.layer_by_layer else add_tree)(settings, scores)
    if classifies:
        np.testing.assert_allclose(model.predict_proba(X), special.softmax(scores, 1), atol=1e-8)
    else:
        np.testing.assert_allclose(model.predict(X), scores[:, 0], atol=1e-9)


def test_best_first_in_batches_is_the_tree_of_single_steps(monkeypatch):
    table, settings = for_label(make_table(3000), "high"), sf.BoostedTrees(rounds=3, max_leaves=90)
    settings = replace(settings, min_child_weight=0.1, colsample_node=0.6, monotone={"count": 1})
    model = fit(table, "high", settings)
    assert (model.inspect()["leaves"], model.inspect()["depth"] > 10) == (270, True)
    assert model.evaluate(table) == model.metrics  # The predictor follows deep trees too.
    monkeypatch.setattr(grower, "_EXCHANGE_BYTES", 1)
    assert fit(table, "high", settings).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    "changes", [{"max_leaves": 60}, {"max_depth": 9}, {"multiclass": "diagonal_hessian"}]
)
def test_a_budget_for_histograms_is_kept_and_changes_no_tree(changes, monkeypatch):
    table, settings = for_label(make_table(3000), "grade"), sf.BoostedTrees(rounds=2, **changes)
    wanted, sizes, search = fit(table, "grade", settings), [], grower.TreeGrower._search

    def watch(self, pairs):
        pool = self._histograms
        sizes.append((pool.n_slots - pool.n_free) * self._backend._splitter.cache[:1].nbytes)
        return search(self, pairs)

    monkeypatch.setattr("stampflow.trees.backends.cpu.whole_tree._MOST_DEPTH", 0)
    monkeypatch.setattr(grower.TreeGrower, "_search", watch)
    fit(table, "grade", settings)
    assert max(sizes) > 60_000
    sizes.clear()
    monkeypatch.setattr(grower, "_CACHE_BYTES", 50_000)
    assert fit(table, "grade", settings).fingerprint == wanted.fingerprint
    assert 0 < max(sizes) <= 50_000
    assert fit(table, "grade", settings, workers=2).fingerprint == wanted.fingerprint


def test_max_leaves_lifts_only_the_default_depth():
    assert sf.BoostedTrees().max_depth == 6
    assert replace(sf.BoostedTrees(), max_leaves=9).max_depth > 64
    assert replace(sf.BoostedTrees(max_depth=6), max_leaves=9).max_depth == 6


@pytest.mark.parametrize("multiclass", ["tree_per_class", "diagonal_hessian"])
def test_no_leaf_has_too_few_rows_packed_precise_or_by_category(multiclass, monkeypatch):
    monkeypatch.setattr("stampflow.trees.growing.histogram_pool.MAX_PACKED_ROWS", 1000)
    table = for_label(make_table(4000), "value")
    settings = sf.BoostedTrees(rounds=4, max_depth=9, min_leaf_rows=37, multiclass=multiclass)
    model = fit(table, ["value", "c"], settings)
    assert min(model._learned.nodes["cover"].to_pylist()) == 37 * model._learned.tree_width


@pytest.mark.parametrize("seed", range(24))
def test_predictions_are_monotone(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(600, 4)).round(1)
    y = np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 0] - x[:, 1] + rng.normal(size=600)
    x[rng.random(x.shape) < 0.05] = np.nan
    objective, labels = [
        ({"objective": "squared_error"}, y),
        ({"objective": "binary"}, y > 0),
        ({"objective": "poisson"}, np.abs(y).round()),
        ({"objective": "quantile", "quantiles": (0.2, 0.9)}, y),
    ][seed % 4]
    growth = [{}, {"max_leaves": 20, "l1": 1}, {"layer_by_layer": True, "subsample": 0.6}][seed % 3]
    settings = sf.BoostedTrees(rounds=6, monotone={"f0": 1, 1: -1}, **objective, **growth)
    model, sweep = fit(x, labels, settings), np.linspace(-4, 4, 81)
    for column, direction in [(0, 1), (1, -1)]:
        rows = np.repeat(x[:40], len(sweep), axis=0)
        rows[:, column] = np.tile(sweep, 40)
        steps = direction * np.diff(model.predict_raw(rows).reshape(40, len(sweep), -1), axis=1)
        assert steps.min() >= 0 < steps.max()


def test_a_constraint_that_the_data_obeys_helps():
    x = np.random.default_rng(0).normal(size=(6000, 3))
    y = (
        x[:, 0] ** 3 / 3
        - x[:, 1]
        + np.sin(2 * x[:, 2])
        + np.random.default_rng(1).normal(size=6000)
    )
    free, bound = (
        fit(
            x[:3000],
            y[:3000],
            sf.BoostedTrees(rounds=50, monotone=signs),
            valid=(x[3000:], y[3000:]),
        )
        for signs in (None, {0: 1, 1: -1})
    )
    assert bound.metrics["rmse"] < free.metrics["rmse"]


def list_paths(model):
    """Return the features above each leaf of each tree, from the root down."""
    trees = []
    for _, group in itertools.groupby(model._learned.nodes.to_pylist(), lambda node: node["tree"]):
        nodes, paths = list(group), {0: ()}
        for index, node in enumerate(nodes):
            if node["left"]:
                path = (*paths.pop(index), node["feature"])
                paths |= {node["left"]: path, node["left"] + 1: path}
        trees.append(list(paths.values()))
    return trees


def test_features_meet_only_within_their_groups():
    table = for_label(make_table(2000), "value")
    model = fit(table, "value", sf.BoostedTrees(rounds=40, interactions=[["a", "b"], ["b", 2]]))
    paths = {frozenset(path) for tree in list_paths(model) for path in tree}
    assert all(path <= {0, 1} or path <= {1, 2} or path <= {3, 4, 5} for path in paths)
    assert paths >= {frozenset({0, 1}), frozenset({3, 5})}


def test_columns_are_sampled_by_level_and_by_node():
    x = np.random.default_rng(0).normal(size=(2000, 10))

    def count(**shares):
        """Return the most features that one depth of one tree has, and how many all roots have."""
        trees = list_paths(fit(x, x[:, 0] + x.sum(axis=1), sf.BoostedTrees(rounds=30, **shares)))
        levels = [{p[d] for p in tree if len(p) > d} for tree in trees for d in range(6)]
        return max(map(len, levels)), len({tree[0][0] for tree in trees})

    assert count(colsample_level=0.2)[0] == 2
    assert count(colsample=0.5, colsample_level=0.6, colsample_node=0.5)[0] == 3
    assert count(colsample_node=0.1) >= (10, 8)


def test_sampling_by_gradient_has_no_bias_and_beats_uniform():
    table, valid = (for_label(make_table(20_000, seed), "high") for seed in (0, 1))
    settings = sf.BoostedTrees(rounds=40, learning_rate=0.3, subsample=0.1)
    whole, uniform, by_gradient = (
        fit(table, "high", replace(settings, **changes), valid=valid)
        for changes in ({"subsample": 1}, {}, {"sampling": "gradient"})
    )
    losses = [model.metrics["log_loss"] for model in (whole, by_gradient, uniform)]
    assert losses == sorted(losses)
    roots = [model._learned.nodes["cover"][0].as_py() for model in (whole, by_gradient)]
    assert roots[1] == pytest.approx(roots[0], rel=0.06)


def make_ids(n_rows, seed, strength):
    rng, effects = np.random.default_rng(seed), np.random.default_rng(99).normal(size=100_000)
    ids = np.where(
        rng.random(n_rows) < 0.3, rng.integers(0, 50, n_rows), rng.integers(0, 10**5, n_rows)
    )
    x = rng.normal(size=n_rows)
    y = x + strength * effects[ids] + rng.normal(size=n_rows)
    return pa.table({"id": pa.array(ids).cast(pa.string()), "x": x, "y": y})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:in the validation table")
@pytest.mark.parametrize(("strength", "least_rmse"), [(0, 1.0), (1, 1.178)])
def test_100_000_categories_are_learned_and_not_overfitted(strength, least_rmse):
    """`least_rmse` is that of Bayes's estimate from the labels of Poisson(2.1) rows per rare id."""
    table, valid = make_ids(300_000, 0, strength), make_ids(20_000, 1, strength)
    model = fit(table, "y", sf.BoostedTrees(rounds=20, learning_rate=0.3), valid=valid)
    assert model.inspect()["features"][0]["categories"] > 85_000
    assert model.metrics["rmse"] < 1.01 * least_rmse


@pytest.mark.parametrize(
    ("settings", "label", "message"),
    [
        ({"monotone": {"cuont": 1}}, "value", "'cuont', which is not a feature.*'count'"),
        ({"monotone": {"city": 1}}, "value", "categories have no order"),
        ({"monotone": {"a": 2}}, "value", r"monotone\['a'\] must be a whole number from -1 to 1"),
        ({"monotone": {"a": 1}}, "grade", "cannot be had with the multiclass"),
        ({"interactions": ["a", "b"]}, "value", "must be such as"),
        ({"max_leaves": 4, "layer_by_layer": True}, "value", "cannot have max_leaves"),
        ({"sampling": "gradient"}, "value", "needs a subsample"),
        ({"multiclass": "ful_hessian"}, "grade", "full_hessian"),
        ({"class_weight": {"hi": 2}}, "grade", "'hi', which is not a class"),
        ({"class_weight": "balanced"}, "value", "is for the binary and multiclass"),
        ({"quantiles": 0.9}, "value", "is for objective='quantile'"),
        ({"objective": "quantile", "quantiles": (0.9, 0.1)}, "value", "must ascend"),
        ({"objective": "lambdarank"}, "value", "go together"),
    ],
)
def test_settings_that_cannot_be_had_are_named(settings, label, message):
    with pytest.raises(sf.SettingError, match=message):
        fit(for_label(make_table(100), label), label, sf.BoostedTrees(**settings))


def test_random_cuts_vary_with_the_seed_and_not_with_the_workers():
    x = np.arange(250.0).repeat(8)[:, None]
    y = 1.0 * (x[:, 0] >= 100)

    def find_cut(seed, n_cuts, workers=None):
        settings = sf.BoostedTrees(rounds=1, max_depth=1, random_cuts=n_cuts, seed=seed)
        return np.flatnonzero(np.diff(fit(x, y, settings, workers=workers).predict_raw(x)))[0] // 8

    cuts = [find_cut(seed, 1) for seed in range(12)]
    assert min(cuts) < 80 < 170 < max(cuts)
    assert find_cut(0, 1, workers=3) == cuts[0]
    assert all(abs(find_cut(seed, 25) - 99) <= 10 for seed in range(4))


@pytest.mark.parametrize(
    "changes", [{}, {"l2": 0.0, "min_child_weight": 0.0}, {"min_leaf_rows": 9, "random_cuts": 3}]
)
def test_screening_features_changes_no_tree(changes, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(70_000, 4))  # The root's sums are not packed.
    y = x[:, 0] * x[:, 1] + rng.logistic(size=len(x)) > 0
    x[rng.random(x.shape) < [0, 0.1, 0, 0.5]] = np.nan
    x = np.hstack([x.round(), -x, x])  # Many gains are equal, or differ only by rounding.
    settings = sf.BoostedTrees(rounds=2, max_depth=11, **changes)
    wanted = fit(x, y, settings).fingerprint
    monkeypatch.setattr("stampflow.trees.backends.cpu.splitter.LARGEST_L2", -1.0)
    assert fit(x, y, settings).fingerprint == wanted
