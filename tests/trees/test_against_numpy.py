"""The trainer and the predictor beside a plain NumPy twin, which tries every split."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from scipy import special

import stampflow as sf
from stampflow.trees.backends import precision
from support import fit, for_label, make_table


def node_score(g, h, settings):
    return max(abs(g.sum()) - settings.l1, 0) ** 2 / (h.sum() + settings.l2)


def grow(x, g, h, settings, depth=0):
    """Return the leaf value of each row."""
    best_gain, best = settings.min_split_gain, None
    for column in x.T if depth < settings.max_depth else ():
        missing = np.isnan(column)
        for threshold, missing_left in itertools.product(
            np.unique(column[~missing]), (False, True)
        ):
            left = np.where(missing, missing_left, column <= threshold)
            if min(h[left].sum(), h[~left].sum()) >= max(settings.min_child_weight, 1e-12):
                gain = sum(node_score(g[side], h[side], settings) for side in (left, ~left))
                if (gain := gain - node_score(g, h, settings)) > best_gain:
                    best_gain, best = gain, left
    if best is None:
        shrunk = np.sign(g.sum()) * max(abs(g.sum()) - settings.l1, 0)
        return np.full(len(g), -settings.learning_rate * shrunk / (h.sum() + settings.l2))
    values = np.empty(len(g))
    for side in (best, ~best):
        values[side] = grow(x[side], g[side], h[side], settings, depth + 1)
    return values


def boost(x, y, w, settings):
    """Return the predicted values or probabilities of the training rows."""
    if settings.objective == "multiclass":
        targets = y == np.arange(3)[:, None]
        start, link = np.log(targets @ w), lambda s: special.softmax(s, axis=0)
    elif settings.objective == "binary":
        targets, start, link = y[None], [special.logit(np.average(y, weights=w))], special.expit
    else:
        targets, start, link = y[None], [np.average(y, weights=w)], np.copy
    scores = np.repeat(np.array(start)[:, None], len(y), axis=1)
    for _ in range(settings.rounds):
        p = link(scores)
        factor = 1.5 if settings.objective == "multiclass" else 1
        hessians = np.ones_like(p) if link is np.copy else factor * p * (1 - p)
        for k in range(len(scores)):
            scores[k] += grow(x, w * (p[k] - targets[k]), w * hessians[k], settings)
    return link(scores)


@pytest.mark.parametrize("objective", ["squared_error", "binary", "multiclass"])
@pytest.mark.parametrize("sums", ["packed", "precise"])
@pytest.mark.parametrize(
    "changes", [{}, {"l1": 2.0, "l2": 5.0}, {"min_child_weight": 25.0}, {"min_split_gain": 6.0}]
)
def test_the_same_trees_as_an_exhaustive_search(objective, sums, changes, monkeypatch):
    """Leaf values come from precise sums, so equal splits give nearly equal predictions."""
    if sums == "precise":
        monkeypatch.setattr(precision, "_WIDEST_PACKED_WEIGHTS", 0)
    rng = np.random.default_rng(4)
    x = rng.integers(0, 9, (900, 5)).astype(float)
    x[:, :2][rng.random((900, 2)) < 0.15] = np.nan
    y = np.nan_to_num(x[:, 0], nan=7) - np.nan_to_num(x[:, 1], nan=0) * (x[:, 2] > 3)
    y += 2 * rng.normal(size=900)
    y = {"squared_error": y, "binary": 1.0 * (y > 2), "multiclass": np.digitize(y, [0, 4])}[
        objective
    ]
    w = rng.uniform(0.5, 2, 900)
    settings = sf.BoostedTrees(
        objective=objective, rounds=3, max_depth=3, learning_rate=0.4, **changes
    )
    model, wanted = fit(x, y, settings, weight=w), boost(x, y, w, settings)
    predicted = model.predict(x)[None] if model.classes is None else model.predict_proba(x).T
    np.testing.assert_allclose(predicted[-len(wanted) :], wanted, rtol=1e-9, atol=1e-9)


def test_a_categorical_split_is_the_best_of_all_subsets():
    rng = np.random.default_rng(0)
    codes = np.arange(4000) % 8
    y = rng.normal(size=8)[codes] + rng.normal(size=4000)
    table = pa.table({"k": pa.array(codes.astype(str), mask=codes == 7), "y": y})
    model = fit(table, "y", sf.BoostedTrees(rounds=1, max_depth=1, learning_rate=1, l2=0))
    subsets = [(mask >> codes) & 1 == 1 for mask in range(1, 128)]
    best = min(s.sum() * y[s].var() + (~s).sum() * y[~s].var() for s in subsets)
    assert np.sum((model.predict(table) - y) ** 2) == pytest.approx(best)


def walk(model, row):
    """Follow the stored nodes one by one, as the file format describes them."""
    ensemble = model._learned
    scores, nodes = ensemble.base_scores.copy(), ensemble.nodes.to_pylist()
    for _, group in itertools.groupby(nodes, lambda node: node["tree"]):
        tree = list(group)
        node = tree[0]
        while node["left"]:
            feature = model._schema.features[node["feature"]]
            if (value := row[feature.name]) is None:
                left = node["missing_left"]
            elif feature.vocabulary is None:
                left = value <= node["threshold"]
            else:
                code = feature.vocabulary.to_pylist().index(value)
                level = min(code, ensemble.levels[node["feature"]] - 1)
                left = node["categories"][level // 8] >> level % 8 & 1
            node = tree[node["left"] + (not left)]
        scores[node["output"]] += node["value"][0]
    return scores


def test_the_predictor_follows_the_stored_trees_on_and_beside_each_threshold():
    table = for_label(make_table(1000), "value")
    model = fit(table, "value", sf.BoostedTrees(rounds=3, max_depth=4))
    rows = table.drop_columns("value").to_pylist()[:60]
    for index, node in enumerate(model._learned.nodes.to_pylist()):
        if node["feature"] in (0, 1, 2):
            edge = node["threshold"]
            for value in (np.nextafter(edge, -np.inf), edge, np.nextafter(edge, np.inf)):
                rows.append(rows[index % 60] | {model.features[node["feature"]]: value})
    rows += [rows[0] | {"a": np.inf, "b": -np.inf}, dict.fromkeys(rows[0])]
    wanted = [walk(model, row)[0] for row in rows]
    np.testing.assert_array_equal(model.predict(pa.Table.from_pylist(rows)), wanted)


def test_covers_and_gains_are_in_the_losss_own_units():
    x, y = np.arange(6.0)[:, None], np.array([0, 0, 0, 0, 6, 6.0]) * 1e3
    model = fit(x, y, sf.BoostedTrees(objective="squared_error", rounds=1, max_depth=1, l2=0))
    nodes = model._learned.nodes.to_pydict()
    assert (nodes["cover"], nodes["threshold"][0]) == ([6, 4, 2], 3.5)
    assert nodes["gain"][0] == pytest.approx(48e6, rel=1e-3)
