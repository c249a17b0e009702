"""Columns with more categories than a byte can number."""

import dataclasses
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import stampflow as sf
from simulation import lose_a_worker
from stampflow.trees.binning import categories
from stampflow.trees.settings import MAX_LEVELS
from support import SAMPLED, fit


def make_stores(n_stores, rows_each, seed=0):
    """Return sales that are a store's level, plus its own lift from a promotion, plus noise."""
    levels, lifts = np.random.default_rng(0).normal(size=(2, n_stores))
    rng = np.random.default_rng(seed + 1)
    store = rng.permutation(n_stores * rows_each) % n_stores
    promo, noise = rng.integers(0, 2, len(store)), rng.normal(size=len(store))
    names = pd.Categorical.from_codes(store, [f"s{i}" for i in range(n_stores)])
    sales = levels[store] + lifts[store] * promo + 0.3 * noise
    return pd.DataFrame({"store": names, "promo": promo, "sales": sales})


STORES = make_stores(600, 12)
STORES.loc[::17, "store"] = None
STORES["size"] = np.digitize(STORES["sales"], [-0.5, 0.5]).astype(str)


@pytest.mark.parametrize(("n_stores", "rows_each"), [(300, 40), (2000, 16)])
def test_each_stores_own_lift_is_learned_as_well_as_by_the_peers(n_stores, rows_each):
    table, later = make_stores(n_stores, rows_each), make_stores(n_stores, 5, seed=1)
    x, y = table[["store", "promo"]], table["sales"]
    models = [
        fit(x, y, sf.BoostedTrees()),
        xgboost.XGBRegressor(learning_rate=0.1, enable_categorical=True, n_jobs=1).fit(x, y),
        lightgbm.LGBMRegressor(n_jobs=1, verbose=-1).fit(x, y),
    ]
    ours, *peers = [np.std(m.predict(later[["store", "promo"]]) - later["sales"]) for m in models]
    assert ours < 1.05 * min(peers)


def test_categories_that_say_nothing_are_not_overfitted():
    table, later = make_stores(2000, 20), make_stores(2000, 5, seed=1)
    for seed, frame in enumerate([table, later]):
        frame["sales"] = frame["promo"] + np.random.default_rng(seed).normal(size=len(frame))
    assert fit(table, "sales", sf.BoostedTrees()).evaluate(later)["rmse"] < 1.04


def test_the_levels_are_bounded():
    table = make_stores(20_000, 4)
    table["sales"] = table["store"].cat.codes % 7
    model = fit(table, "sales", sf.BoostedTrees(rounds=2))
    assert MAX_LEVELS - 32 < model._learned.levels[0] <= MAX_LEVELS


@pytest.mark.parametrize(
    ("label", "changes"),
    [
        ("sales", {}),
        ("sales", {"max_leaves": 12, "min_leaf_rows": 9, "monotone": {"promo": 1}}),
        ("sales", {"layer_by_layer": True, "objective": "absolute_error"}),
        ("size", {"multiclass": "full_hessian"}),
    ],
)
def test_any_workers_give_one_model_that_scores_as_it_trained(label, changes):
    table = STORES[["store", "promo", label]]
    settings = dataclasses.replace(SAMPLED, colsample=1.0, **changes)
    model = fit(table, label, settings, valid=table[:2000], threads=2)
    assert model._learned.levels[0] > 255
    assert model.importance()["store"] > 0
    assert model.evaluate(table[:2000]) == model.metrics
    assert fit(table, label, settings, workers=3).fingerprint == model.fingerprint
    recovered = lose_a_worker(table, label, 4, settings=settings)
    assert (recovered.recoveries, recovered.fingerprint) == (1, model.fingerprint)
    scores = pickle.loads(pickle.dumps(model)).predict_raw(table)
    assert np.array_equal(scores, model.predict_raw(table))
    np.testing.assert_allclose(model.explain(table[:300]).sum(axis=-1), scores[:300], atol=1e-9)


def test_nodes_too_large_to_be_packed_give_the_same_model(monkeypatch):
    model = fit(STORES, "sales", ignore="size")
    monkeypatch.setattr("stampflow.trees.growing.histogram_pool.MAX_PACKED_ROWS", 500)
    assert fit(STORES, "sales", ignore="size").fingerprint == model.fingerprint


@pytest.mark.parametrize("has_two_bytes", [True, False])
def test_training_goes_on_with_the_levels_that_it_began_with(has_two_bytes, tmp_path, monkeypatch):
    """The first release gave no feature two bytes."""
    table, half = STORES.drop(columns="size"), dataclasses.replace(SAMPLED, rounds=4)
    with monkeypatch.context() as patch:
        if not has_two_bytes:
            patch.setattr(categories, "_ROWS_FOR_LEVEL", (np.inf, np.inf))
        whole, begun = fit(table, "sales"), fit(table, "sales", half, checkpoint_dir=tmp_path)
    assert (whole._learned.levels[0] > 255) == has_two_bytes
    assert fit(table, "sales", checkpoint_dir=tmp_path).fingerprint == whole.fingerprint
    assert fit(table, "sales", half, init_model=begun).fingerprint == whole.fingerprint
