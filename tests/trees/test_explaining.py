"""SHAP values against their definition, and importances, leaves and dumps against known trees."""

import itertools
import math
import re

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import stampflow as sf
from made_trees import draw_rows, draw_tree, leaf, make_chain, make_model, split
from support import fit, for_label, make_table

COLUMNS = {"a": None, "b": None, "c": None, "city": [f"town {i}" for i in range(11)], "d": None}


def expect(node, row, known):
    """The mean of a tree's leaves, when only the `known` features choose a side."""
    if "children" not in node:
        return np.array(node["value"])
    if node["feature"] not in known:
        return sum(
            expect(child, row, known) * (child["cover"] / node["cover"] if node["cover"] else 0.5)
            for child in node["children"]
        )
    x, test = row[node["feature"]], node["test"]
    if x is None:
        is_left = node["missing_left"]
    else:
        is_left = COLUMNS["city"].index(x) in test if isinstance(test, set) else x <= test
    return expect(node["children"][not is_left], row, known)


def enumerate_shapley(trees, row):
    n = len(row)
    subsets = [frozenset(s) for k in range(n + 1) for s in itertools.combinations(range(n), k)]
    worth = {known: sum(expect(tree, row, known) for tree in trees) for known in subsets}
    values = [
        sum(
            (worth[s | {i}] - worth[s]) / (n * math.comb(n - 1, len(s)))
            for s in subsets
            if i not in s
        )
        for i in range(n)
    ]
    return np.stack([*values, worth[frozenset()]], axis=1)


@pytest.mark.parametrize(("width", "covers"), [(1, (1, 2, 7)), (3, (1, 1e-9, 5)), (2, (0, 0, 3))])
def test_shap_values_are_the_shapley_values(width, covers):
    rng = np.random.default_rng(width)
    trees = [draw_tree(rng, COLUMNS, depth, width, covers) for depth in (0, 1, 3, 6, 6)]
    model, rows = make_model(trees, COLUMNS, [0.0] * width), draw_rows(rng, COLUMNS, 8)
    wanted = np.array([enumerate_shapley(trees, list(row.values())) for row in rows.to_pylist()])
    assert np.abs(wanted[:, :, :-1]).max(axis=(0, 1)).min() > 0
    np.testing.assert_allclose(model.explain(rows), wanted.squeeze(), rtol=0, atol=1e-13)


@pytest.mark.parametrize("n_features", [3, 300])
def test_the_deepest_tree_loses_no_precision(n_features):
    model, rows = make_chain(np.random.default_rng(0), 1024, n_features)
    np.testing.assert_allclose(model.explain(rows).sum(1), model.predict(rows), rtol=0, atol=1e-11)
    assert model.leaf_indices(rows)[0, 0] == 2047
    assert len(model.dump().splitlines()) == 2049


def test_features_that_play_one_part_get_one_value():
    """A leaf behind 200 even splits: the first tested has no more claim to it than the last."""
    tree = leaf(1.0, cover=2.0**-200)
    for feature in range(200):
        tree = split(feature, 0.0, tree, leaf(0.0, cover=tree["cover"]))
    model = make_model([tree], dict.fromkeys(f"f{i}" for i in range(200)))
    np.testing.assert_allclose(model.explain(np.zeros((1, 200)))[0, :-1], 1 / 200, rtol=1e-11)


def test_a_row_has_the_same_bits_on_any_threads_and_in_any_company():
    rng = np.random.default_rng(0)
    model = make_model([draw_tree(rng, COLUMNS, 6) for _ in range(5)], COLUMNS)
    rows = draw_rows(rng, COLUMNS, 1500)
    whole = model.explain(rows, threads=1)
    np.testing.assert_allclose(whole.sum(1), model.predict(rows), rtol=0, atol=1e-13)
    assert model.explain(rows, threads=3).tobytes() == whole.tobytes()
    assert model.explain(rows[701:704]).tobytes() == whole[701:704].tobytes()
    assert (model.leaf_indices(rows, threads=3)[701:] == model.leaf_indices(rows[701:])).all()


def test_offsets_go_in_the_bias():
    table = for_label(make_table(400), "value", weighted=True)
    model = fit(table, "value", offset="w")
    values, moved = model.explain(table), model.explain(table, offset=np.zeros(400))
    np.testing.assert_allclose(values.sum(1), model.predict_raw(table), rtol=0, atol=1e-12)
    np.testing.assert_allclose(values[:, -1] - moved[:, -1], table["w"])
    assert (values[:, :-1] == moved[:, :-1]).all()
    assert model.leaf_indices(table.drop_columns("w")).shape == (400, 8)


def test_sparse_rows_are_explained_as_dense_ones():
    rng, columns = np.random.default_rng(0), dict.fromkeys(f"f{i}" for i in range(2000))
    model = make_model([draw_tree(rng, columns, 5) for _ in range(3)], columns)
    rows = scipy.sparse.random_array((300, 2000), density=0.2, rng=rng, format="csr")
    assert (model.explain(rows) == model.explain(rows.toarray())).all()
    assert (model.leaf_indices(rows) == model.leaf_indices(rows.toarray())).all()


def test_a_known_tree_is_dumped_counted_and_walked():
    by_city = split(3, {0, 2}, leaf(1, cover=2), leaf(-0.5), missing_left=True)
    tree = split(0, 0.1, by_city, split(0, np.inf, leaf(2), leaf(3)))
    model = make_model([leaf(4), tree], COLUMNS | {"city": ["Oslo", "Rome", "Bern"]})
    assert model.dump(1) == (
        "[0] tree 1: gain 1.5, cover 5\n"
        "  [1] a <= 0.1: gain 1.5, cover 3\n"
        "    [3] city in {'Oslo', 'Bern'} or missing: leaf +1, cover 2\n"
        "    [4] city in {'Rome'}: leaf -0.5, cover 1\n"
        "  [2] a > 0.1 or missing: gain 1.5, cover 2\n"
        "    [5] a is present: leaf +2, cover 1\n"
        "    [6] a is missing: leaf +3, cover 1"
    )
    assert model.importance() == {"a": 3.0, "b": 0.0, "c": 0.0, "city": 1.5, "d": 0.0}
    assert model.importance("split") == {"a": 2, "b": 0, "c": 0, "city": 1, "d": 0}
    a = [0.1, 0.0, np.nextafter(0.1, 1), None]
    rows = pa.table(dict.fromkeys("abcd", a) | {"city": ["Kyiv", "Rome", "Oslo", "Oslo"]})
    with pytest.warns(sf.StampflowWarning, match="1 in 'city'"):
        assert model.leaf_indices(rows).tolist() == [[0, 3], [0, 4], [0, 5], [0, 6]]
    with pytest.raises(sf.SettingError, match="tree must be a whole number from 0 to 1, not 2"):
        model.dump(2)
    with pytest.raises(sf.SettingError, match="did you mean 'split'"):
        model.importance("splits")


def test_a_dump_names_the_categories_of_a_group():
    ids = np.arange(4000) % 400
    table = pa.table({"id": [f"u{i}" for i in ids], "y": (ids < 30) * 5.0})
    model = fit(table, "y", sf.BoostedTrees(objective="squared_error", rounds=1, max_depth=1))
    (line,) = (line for line in model.dump().splitlines() if "leaf +" in line)
    shown = list(map(int, re.findall(r"'u(\d+)'", line)))
    assert (len(shown), max(shown) < 30, "and 10 more}" in line) == (20, True, True)


def test_a_model_without_trees_is_all_bias():
    model, rows = make_model([], COLUMNS), draw_rows(np.random.default_rng(0), COLUMNS, 2)
    assert model.explain(rows).tolist() == [[0, 0, 0, 0, 0, 0.25]] * 2
    assert model.leaf_indices(rows).shape == (2, 0)
    assert not any(model.importance().values())
    with pytest.raises(sf.SettingError, match="no trees"):
        model.dump()


def test_a_network_refuses_each():
    table = for_label(make_table(200), "value")
    model = fit(table, "value", sf.MLP(hidden=(4,), epochs=1))
    for name, *args in [("importance",), ("dump",), ("explain", table), ("leaf_indices", table)]:
        with pytest.raises(sf.SettingError, match=f"{name} is for trees"):
            getattr(model, name)(*args)
