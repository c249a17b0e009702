"""Continuing trees on a table that has categories which they did not see."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import stampflow as sf
from simulation import lose_a_worker
from support import fit

TREES = sf.BoostedTrees(rounds=20, learning_rate=0.3, max_depth=4)


def make_shops(shops, n_rows, seed):
    rng = np.random.default_rng(seed)
    shop, x, is_missing = (
        rng.choice(shops, n_rows),
        rng.normal(size=n_rows),
        rng.random(n_rows) < 0.05,
    )
    names = pa.array([f"shop {k}" for k in shop], mask=is_missing)
    return pa.table(
        {"shop": names, "x": x, "y": np.where(is_missing, 0, 3 * np.sin(shop * 2.0)) + x}
    )


@pytest.mark.parametrize(
    ("n_old", "n_rows", "max_bins"),
    [(8, 2000, 255), (250, 8000, 255), (3000, 6000, 255), (90, 3000, 16)],
)
def test_new_categories_are_learned_and_old_trees_predict_as_before(
    n_old, n_rows, max_bins, tmp_path
):
    settings = sf.BoostedTrees(rounds=20, learning_rate=0.3, max_depth=4, max_bins=max_bins)
    first = fit(earlier := make_shops(np.arange(n_old), n_rows, 0), "y", settings)
    later = pa.concat_tables([earlier[:500], make_shops(n_old + np.arange(20), 2000, 1)])
    models = [fit(later, "y", settings, init_model=first, workers=n) for n in (None, 3)]
    assert models[0].fingerprint == models[1].fingerprint
    models[0].save(tmp_path / "model")
    model, new = sf.load(tmp_path / "model"), make_shops(n_old + np.arange(20), 1000, 2)
    assert model.evaluate(new)["rmse"] < 0.5
    with pytest.warns(sf.StampflowWarning, match="not seen in training"):
        before = first.predict(later)
    np.testing.assert_array_equal(model.predict(later, rounds=20), before)


def test_new_categories_outlive_a_lost_worker_and_a_checkpoint(tmp_path):
    first = fit(make_shops(np.arange(8), 500, 0), "y", TREES)
    later = make_shops(np.arange(4, 16), 800, 1)
    whole = fit(later, "y", TREES, init_model=first)
    recovered = lose_a_worker(later, "y", 5, settings=TREES, init_model=first)
    assert (recovered.recoveries, recovered.fingerprint) == (1, whole.fingerprint)
    for rounds in (7, 20):
        settings = replace(TREES, rounds=rounds)
        resumed = fit(later, "y", settings, init_model=first, checkpoint_dir=tmp_path)
    assert resumed.fingerprint == whole.fingerprint


def test_rare_categories_of_a_large_column_stay_missing():
    first = fit(make_shops(np.arange(8), 500, 0), "y", TREES)
    with pytest.warns(sf.StampflowWarning, match="for init_model, categories not seen"):
        model = fit(make_shops(np.arange(5000), 1000, 1), "y", TREES, init_model=first)
    assert model.inspect()["features"][0]["categories"] == 8


@pytest.mark.filterwarnings("ignore::stampflow.StampflowWarning")
def test_a_long_dictionary_is_read_as_its_text_would_be():
    rng = np.random.default_rng(0)
    words = [*(f"id{i}" for i in range(1200)), " id7", "", "NA", None, "caf\u00e9", "cafe\u0301"]

    def draw(words):
        indices = pa.array(rng.integers(0, len(words), 9000), mask=rng.random(9000) < 0.01)
        column = pa.DictionaryArray.from_arrays(indices, pa.array(words))
        y = np.sin(indices.fill_null(0).to_numpy())
        return [pa.table({"id": ids, "y": y}) for ids in (column, column.cast(pa.string()))]

    model, twin = (fit(table, "y", categorical=["id"]) for table in draw(words))
    assert model.fingerprint == twin.fingerprint
    for later in words[::-1], [*words[100:], "new", "id8 "]:
        np.testing.assert_array_equal(*map(model.predict, draw(later)))
