"""Each feature of the trees gives one model on any workers, through a resume and a continuation."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import stampflow as sf
import stampflow.graph as sg
from simulation import Schedule, SimulatedCluster
from support import BUSY_MLP, SAMPLED, fit, for_label, make_table

BASE = replace(SAMPLED, rounds=5, max_depth=3)
FEATURES = ["a", "b", "c", "count", "flag", "city"]


def make(n_rows, seed):
    table, rows = make_table(n_rows, seed), np.arange(n_rows)
    more = {
        "size": np.exp(table["value"].to_numpy() / 3),
        "rank": np.digitize(table["value"], [0, 1, 2]),
        "query": rows % 23,
        "id": (rows * 7 % 40).astype(str),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | more)


TABLE, VALID = make(700, 0), make(200, 1)
CASES = {
    "absolute": ("value", {"objective": "absolute_error"}, {}),
    "huber": ("value", {"objective": "huber", "layer_by_layer": True}, {}),
    "quantiles": ("value", {"objective": "quantile", "quantiles": (0.1, 0.9)}, {"offset": "size"}),
    "poisson": ("size", {"objective": "poisson"}, {"offset": "value"}),
    "gamma": ("size", {"objective": "gamma", "monotone": {"count": 1}}, {}),
    "tweedie": ("size", {"objective": "tweedie", "interactions": [["a", "b"]]}, {}),
    "ranking": ("rank", {"objective": "lambdarank"}, {"query": "query"}),
    "labels": (["value", "size"], {"multiclass": "diagonal_hessian"}, {}),
    "custom": ("high", {"objective": lambda y, s: sg.softplus(s) - y * s}, {}),
    "concave": ("value", {"objective": lambda y, s: sg.log1p((y - s) ** 2)}, {}),
    "full": ("grade", {"multiclass": "full_hessian", "sampling": "gradient"}, {}),
    "layers": ("grade", {"layer_by_layer": True, "class_weight": "balanced"}, {"offset": "value"}),
    "leaves": ("high", {"max_leaves": 6, "min_leaf_rows": 9, "colsample_node": 0.7}, {}),
    "fine": ("grade", {"max_bins": 600, "multiclass": "diagonal_hessian"}, {"categorical": "id"}),
    "groups": ("grade", {"max_bins": 16, "colsample_level": 0.7}, {"categorical": "id"}),
}


def prepare(name):
    label, changes, keywords = CASES[name]
    roles = [*np.ravel(label), *keywords.values(), "w"]
    return (
        TABLE.select(FEATURES + roles),
        label,
        replace(BASE, **changes),
        keywords | {"weight": "w"},
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_workers_resumes_continuations_and_files(name, tmp_path):
    table, label, settings, keywords = prepare(name)
    keywords["valid"] = VALID
    wanted = fit(table, label, settings, threads=2, **keywords)
    first = fit(
        table, label, replace(settings, rounds=2), workers=3, checkpoint_dir=tmp_path, **keywords
    )
    log = tmp_path / "log"
    resumed = fit(table, label, settings, workers=2, checkpoint_dir=tmp_path, log=log, **keywords)
    assert '"resumed"' in log.read_text()
    continued = fit(
        table, label, replace(settings, rounds=3), init_model=first, workers=2, **keywords
    )
    for model in (resumed, continued, pickle.loads(pickle.dumps(wanted))):
        assert (model.fingerprint, model.metrics) == (wanted.fingerprint, wanted.metrics)
        assert model.evaluate(VALID) == wanted.metrics
    assert model.settings == settings


@pytest.mark.parametrize("name", ["ranking", "groups", "quantiles", "fine"])
def test_a_lost_worker_changes_nothing(name):
    table, label, settings, keywords = prepare(name)
    schedule = Schedule(0, {}, 0)
    schedule._faults[("call", 1), 10] = "crash after"
    steps, cluster = [], SimulatedCluster(3, schedule, waits=(0,))
    watch = lambda step, _: steps.append(step)  # noqa: E731
    model = sf.train(
        table, label, settings, cluster=cluster, quiet=True, callbacks=watch, **keywords
    )
    assert (model.recoveries, steps) == (1, [1, 2, 3, 4, 5])
    assert model.fingerprint == fit(table, label, settings, **keywords).fingerprint


@pytest.mark.parametrize("name", CASES)
def test_rows_of_weight_0_with_extreme_values_change_nothing(name):
    table, label, settings, keywords = prepare(name)
    extreme = {"w": 0.0, "a": np.inf, "b": -1e308, "value": -1e300, "size": -np.inf, "rank": 99}
    rows = [row | extreme | {"city": "nowhere", "grade": "other"} for row in table[:9].to_pylist()]
    spoiled = pa.concat_tables([table[:50], pa.Table.from_pylist(rows, table.schema), table[50:]])
    wanted = fit(table, label, settings, **keywords).fingerprint
    assert fit(spoiled, label, settings, **keywords).fingerprint == wanted


@pytest.mark.parametrize("name", CASES)
def test_more_workers_than_rows(name):
    table, label, settings, keywords = prepare(name)
    table, settings = table[:3], replace(settings, min_child_weight=0, min_leaf_rows=1, rounds=2)
    wanted = fit(table, label, settings, **keywords).fingerprint
    assert fit(table, label, settings, workers=4, **keywords).fingerprint == wanted


def test_continuing_on_other_rows_adds_to_the_first_model(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 3000, 1))
    y, settings = np.sin(9 * x[..., 0]), sf.BoostedTrees(rounds=30, max_depth=9, learning_rate=0.02)
    fit(x[0], y[0], settings).save(tmp_path / "m")
    model = sf.train(x[1], y[1], init_model=tmp_path / "m", quiet=True)
    assert len(set(model._learned.nodes["threshold"].to_pylist())) > 300
    assert model.inspect()["rounds"] == 60
    offsets = sf.load(tmp_path / "m").predict(x[1])
    assert model.metrics["rmse"] < 0.7 * np.std(offsets - y[1])
    assert model.evaluate(x[1], y[1]) == model.metrics
    with pytest.raises(sf.SettingError, match="init_model has the objective 'squared_error'"):
        fit(x[1], y[1], sf.BoostedTrees(objective="huber"), init_model=model)


@pytest.mark.slow
def test_a_callback_ends_training_where_it_says():
    table = for_label(make_table(400), "high")
    model = fit(table, "high", workers=2, callbacks=[lambda step, _: step == 3])
    assert model.fingerprint == fit(table, "high", replace(SAMPLED, rounds=3)).fingerprint
    steps = []
    fit(table, "high", replace(BUSY_MLP, epochs=3), callbacks=lambda step, _: steps.append(step))
    assert steps == [4, 8, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"max_leaves": 9, "min_leaf_rows": 5}, {"multiclass": "diagonal_hessian"}]
)
def test_a_sparse_matrix_gives_the_model_of_its_dense_twin(changes, tmp_path):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(70_000, 20)) * (rng.random((70_000, 20)) < rng.random(20) ** 3)
    y = np.digitize(dense @ rng.normal(size=20), [-0.3, 0.3])
    dense[::97, 3], dense[:, 5] = np.nan, 0
    weights, settings = (
        np.arange(len(y)) % 9,
        replace(BASE, objective="multiclass", rounds=2, **changes),
    )
    fit(dense, y, replace(settings, rounds=1), weight=weights, checkpoint_dir=tmp_path)
    wanted, sparse = fit(dense, y, settings, weight=weights), scipy.sparse.coo_array(dense)
    assert fit(sparse.tocsc(), y, settings, weight=weights).fingerprint == wanted.fingerprint
    resumed = fit(sparse, y, settings, weight=weights, workers=3, checkpoint_dir=tmp_path)
    assert resumed.fingerprint == wanted.fingerprint
    np.testing.assert_array_equal(wanted.predict_raw(sparse), wanted.predict_raw(dense))


@pytest.mark.parametrize("changes", [{}, {"subsample": 0.7, "min_leaf_rows": 3, "colsample": 0.9}])
def test_a_tall_and_very_sparse_matrix_gives_the_model_of_its_dense_twin(changes):
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(70_000, 30)) * (rng.random((70_000, 30)) < np.geomspace(1e-4, 0.1, 30))
    y = dense @ np.geomspace(30, 0.3, 30) + rng.logistic(size=len(dense)) > 0
    settings = sf.BoostedTrees(rounds=2, max_leaves=60, min_child_weight=0.1, **changes)
    sparse = scipy.sparse.csr_array(dense)
    assert fit(sparse, y, settings, threads=3).fingerprint == fit(dense, y, settings).fingerprint


def test_a_sparse_matrix_is_never_made_dense(monkeypatch, tmp_path):
    monkeypatch.delattr("stampflow.tables.shards.sparse.SparseRows.to_block")
    monkeypatch.delattr("stampflow.tables.shards.sparse.SparseRows.take_column")
    x = scipy.sparse.random_array((5000, 300), density=0.01, rng=0, format="csr")
    y = x[:, :5].sum(axis=1)
    model = fit(x, y, valid=(x[:99], y[:99]), checkpoint_dir=tmp_path, log=tmp_path / "log")
    assert model.evaluate(x[:99], y[:99]) == model.metrics
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["event"] == "finished"


def test_a_sparse_matrix_with_wild_positions_is_refused():
    x = scipy.sparse.csr_array(np.eye(3))
    x.indices[1] = 7
    with pytest.raises(sf.DataError, match="not a sound sparse matrix"):
        fit(x, [1, 2, 3])
