"""Whole fits on a GPU, against the same fits on the CPU."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import stampflow as sf
from stampflow.trees.backends.cuda import device, histograms
from stampflow.trees.growing import grower
from support import fit, make_table, mix_devices

pytestmark = pytest.mark.usefixtures("gpu")

SMALL = sf.BoostedTrees(rounds=3, max_depth=4, learning_rate=0.5, seed=3)


def make_rows(label, n_rows=2500, seed=0):
    table = make_table(n_rows, seed)
    value = table["value"].to_numpy()
    more = {
        "size": np.exp(value / 3),
        "outlier": np.where(np.arange(n_rows) == 7, 1e9, value),
        "tied": np.maximum(value, 0.5),
        "share": 1 / (1 + np.exp(-value)),
        "heavy": np.exp(4 * table["c"].to_numpy()),
        "group": np.arange(n_rows) // 10,
        "rank": np.digitize(value, [0, 1]),
    }
    for name, column in more.items():
        table = table.append_column(name, pa.array(column))
    return table.select(["a", "b", "count", "flag", "city", *label])


def squared(labels, scores):
    return scores - labels, np.ones_like(scores)


#: The label, the settings, and the columns that play other roles.
ON_DEVICE = {
    "binary": ("high", {}, {}),
    "regression": ("value", {"l1": 2, "l2": 5, "min_child_weight": 20, "min_split_gain": 1}, {}),
    "multiclass": ("grade", {"rounds": 2, "max_depth": 3}, {"weight": "w", "offset": "c"}),
    "sampled": ("high", {"subsample": 0.6, "colsample": 0.7, "colsample_node": 0.7}, {}),
    "best first": ("value", {"max_leaves": 11, "max_depth": None, "min_leaf_rows": 30}, {}),
    "monotone": ("value", {"monotone": {"count": 1, "a": -1}, "l1": 1}, {"weight": "w"}),
    "interactions": ("high", {"interactions": [["a", "b"]], "class_weight": "balanced"}, {}),
    "precise sums": ("high", {"min_leaf_rows": 5}, {"weight": "heavy"}),
    "an outlier": ("outlier", {"rounds": 2}, {}),
    "by layers": ("high", {"layer_by_layer": True, "subsample": 0.7, "rounds": 2}, {}),
    "poisson": ("size", {"objective": "poisson", "max_depth": 2}, {"offset": "c"}),
    "tweedie": ("size", {"objective": "tweedie", "max_depth": 2, "max_bins": 5}, {}),
    "many bins": ("value", {"max_bins": 600, "max_depth": 2, "monotone": {"a": 1}}, {}),
    "soft labels": ("share", {"objective": "binary", "max_depth": 1}, {}),
    "two labels": (["value", "size"], {"max_depth": 2}, {}),
    "no split": ("value", {"min_child_weight": 1e6}, {}),
}
#: The same, with what the notice names.
PARTLY_ON_CPU = {
    "absolute_error, leaves": ("tied", {"objective": "absolute_error", "subsample": 0.7}, {}),
    "huber, leaves": ("value", {"objective": "huber"}, {"weight": "w"}),
    "quantile, leaves": ("value", {"objective": "quantile", "quantiles": [0.2, 0.9]}, {}),
    'gradient", gradients': ("high", {"sampling": "gradient", "subsample": 0.4}, {}),
    "lambdarank, gradients": ("rank", {"objective": "lambdarank"}, {"query": "group"}),
    "objective gradients, gradients": ("value", {"objective": squared}, {}),
    "random_cuts, splits": ("high", {"random_cuts": 3}, {}),
    "vector leaves, splits": ("grade", {"multiclass": "diagonal_hessian", "min_leaf_rows": 9}, {}),
    'full_hessian", gradients': ("grade", {"multiclass": "full_hessian"}, {}),
}


def prepare(label, changes, roles):
    labels = [label] if isinstance(label, str) else label
    return make_rows([*labels, *roles.values()]), label, replace(SMALL, **changes)


def describe(model):
    return model.fingerprint, model.metrics, model.history, model._learned.rerouted.tolist()


@pytest.mark.parametrize("case", [*ON_DEVICE, *PARTLY_ON_CPU])
def test_a_gpu_gives_the_model_of_the_cpu(case, capsys):
    label, changes, roles = (ON_DEVICE | PARTLY_ON_CPU)[case]
    job = prepare(label, changes, roles)
    model, expected = sf.train(*job, device="cuda", **roles), fit(*job, **roles)
    assert describe(model) == describe(expected)
    assert (model.inspect()["depth"] == 0) == (case == "no split")
    notices = capsys.readouterr().err
    assert "Worker 0 uses cuda (" in notices
    assert f"{case} are " in notices if case in PARTLY_ON_CPU else "on the CPU" not in notices
    raw = model.predict_raw(job[0], device="cuda")
    assert raw.tobytes() == expected.predict_raw(job[0]).tobytes()


@pytest.mark.parametrize(
    "case", ["sampled", "best first", "precise sums", "an outlier", "absolute_error, leaves"]
)
def test_gpus_and_cpus_share_a_job(case):
    label, changes, roles = (ON_DEVICE | PARTLY_ON_CPU)[case]
    job = prepare(label, changes, roles)
    model = sf.train(*job, cluster=mix_devices("cuda", "cpu", "cuda"), quiet=True, **roles)
    assert describe(model) == describe(fit(*job, **roles))


def test_workers_may_have_no_rows_and_no_features():
    job = np.array([[0.0], [1.0]]), np.array([0.0, 3.0]), SMALL
    model = sf.train(*job, cluster=mix_devices("cuda", "cuda", "cuda"), quiet=True)
    assert describe(model) == describe(fit(*job))


@pytest.mark.parametrize("devices", [["cuda"], ["cpu", "cuda"]])
def test_thousands_of_categories(devices, capsys):
    rng = np.random.default_rng(0)
    shop, x = rng.integers(0, 400, 5000), rng.normal(size=5000)
    names = pa.array([f"shop {k}" for k in shop], mask=x > 2)
    job = pa.table({"x": x, "shop": names, "y": np.sin(shop * 2.0) + x / 4}), "y", SMALL
    model = sf.train(*job, cluster=mix_devices(*devices))
    assert "over 255 categories, splits are searched on the CPU" in capsys.readouterr().err
    assert describe(model) == describe(fit(*job))
    assert model.importance()["shop"] > 0
    np.testing.assert_array_equal(model.predict(job[0], device="cuda"), model.predict(job[0]))


def test_nodes_too_large_to_stay_packed(monkeypatch):
    monkeypatch.setattr(device, "FULL_GRID", 7)  # Each thread then loops over rows.
    monkeypatch.setattr(histograms, "FULL_GRID", 1)  # And tiles are as large as they get.
    x = np.random.default_rng(1).random((150_000, 1))
    y = np.digitize(x[:, 0], [0.05, 0.5, 0.7]) % 2 == (x[:, 0] * 1e6 % 1 < 0.9)
    job = x, y, sf.BoostedTrees(rounds=1, max_depth=3, min_leaf_rows=2)
    assert describe(fit(*job, device="cuda")) == describe(fit(*job))


def test_many_features_with_ties_extremes_and_evicted_histograms(monkeypatch):
    monkeypatch.setattr(grower, "_EXCHANGE_BYTES", 1)
    monkeypatch.setattr(grower, "_CACHE_BYTES", 1)
    rng = np.random.default_rng(2)
    x = rng.normal(size=(600, 19))
    y = x[:, 17] * x[:, 1] + x[:, 2] + x[:, 4] + x[:, 5]
    x[:, 18], x[:, 2], x[:, 4], x[:, 5] = (
        x[:, 1],
        x[:, 2] * 1e-44,
        x[:, 4] * 1e300,
        1 + x[:, 5] / 1e7,
    )
    x[::9, 1:4], x[::11, 17] = [np.nan, np.inf, -0.0], -np.inf
    job = x, y, replace(SMALL, rounds=2)
    model = fit(*job, device="cuda")
    assert describe(model) == describe(fit(*job))
    assert np.count_nonzero(model._learned.rerouted) >= 3
    np.testing.assert_array_equal(model.predict(x, device="cuda"), model.predict(x))


def test_more_features_than_threads_and_more_leaves_than_shared_memory():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(100, 300))
    x[:, 3] = x[:, 259] = x[:, 258]
    job = x, (x[:, 3] > 0) * 3 + x[:, 299], replace(SMALL, rounds=1, max_depth=2)
    assert describe(fit(*job, device="cuda")) == describe(fit(*job))
    grid = np.indices((46, 46)).reshape(2, -1).T * 1.0
    job = grid, grid @ [1, 1.3], sf.BoostedTrees(rounds=1, max_depth=None, l2=0)
    model = fit(*job, device="cuda")
    assert describe(model) == describe(fit(*job))
    assert model.inspect()["leaves"] > 2048


def test_a_job_moves_between_devices_with_its_bins_validation_and_checkpoints(tmp_path):
    valid = {"may": make_rows(["high"], 300, 1), "june": make_rows(["high"], 500, 2)}
    settings = replace(SMALL, rounds=30, max_depth=3, learning_rate=1.5, early_stopping=2)
    with sf.Dataset(make_rows(["high"]), "high") as data:
        options = {"valid": valid, "checkpoint_dir": tmp_path}
        fit(data, None, replace(settings, rounds=1), device="cuda", **options)
        fit(data, None, replace(settings, rounds=2), **options)
        model = fit(data, None, settings, device="cuda", **options)
    assert 2 < len(model.history["june"]["log_loss"]) < 30
    assert describe(model) == describe(fit(make_rows(["high"]), "high", settings, valid=valid))


def test_a_sparse_table_stays_on_the_cpu(capsys):
    x = scipy.sparse.random(300, 4, 0.5, "csr", rng=0)
    job = x, x.toarray()[:, 0], SMALL
    assert describe(sf.train(*job, device="cuda")) == describe(fit(*job))
    assert "A sparse table is trained on the CPU" in capsys.readouterr().err


def test_divergence_is_noticed():
    table, settings = (
        make_rows(["size"], 300),
        replace(SMALL, objective="poisson", learning_rate=1e4),
    )
    for name in ("cpu", "cuda"):
        with pytest.raises(sf.TrainingError, match="diverged in round 2"):
            fit(table, "size", settings, device=name)
