"""`Auto`, as its users see it."""

import dataclasses
import json
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse

import stampflow as sf
from simulation import lose_a_worker
from stampflow.actors.auto.portfolio import PORTFOLIOS
from support import fit, run_python


@pytest.fixture(autouse=True)
def small_budgets(monkeypatch):
    less = {"held_out_rows": 100, "rounds": 40, "member_rounds": 40, "large_rounds": 60}
    monkeypatch.setitem(PORTFOLIOS, "default", dataclasses.replace(PORTFOLIOS["default"], **less))


def sample_only(monkeypatch, n_rows):
    sampled = dataclasses.replace(PORTFOLIOS["default"], sample_rows=n_rows)
    monkeypatch.setitem(PORTFOLIOS, "default", sampled)


def make_sales(n_rows=3000, seed=0):
    """Return a table whose label needs a calendar, a cross of two categories, and a ratio."""
    rng = np.random.default_rng(seed)
    when = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 20_000, n_rows), "h")
    shop, item = rng.integers(0, 20, (2, n_rows))
    a, b = rng.uniform(1, 9, (2, n_rows))
    y = 2 * np.sin(shop * 7.0 * item + shop + item) + np.sin(6 * a / b)
    y += 3 * (when.day_of_week > 4)
    columns = {"when": when, "shop": shop.astype(str), "item": np.char.add("i", item.astype(str))}
    table = pd.DataFrame(columns | {"a": a, "b": b, "y": y + 0.1 * rng.normal(size=n_rows)})
    table.loc[::50, ["when", "item", "a"]] = None
    return table.astype({"shop": "category"})


SALES, LATER = make_sales(), make_sales(1000, seed=1)
GRADES = SALES.assign(y=np.digitize(SALES["y"], [0, 2]).astype(str))


def list_kept(model):
    return [trial["name"] for trial in model.inspect()["trials"] if trial["kept"]]


def test_it_finds_the_features_that_plain_trees_lack_and_reports_honestly():
    model = fit(SALES, "y", sf.Auto())
    about, rmse = model.inspect(), model.evaluate(LATER)["rmse"]
    assert rmse < 0.5 * fit(SALES, "y", sf.BoostedTrees()).evaluate(LATER)["rmse"]
    assert {"calendar parts", "crosses"} <= set(list_kept(model))
    assert {"weekday(when)", "mean(shop, item)"} <= set(about["derived_features"])
    assert about["measured_on"] == "valid"
    assert 0.95 * rmse < model.metrics["rmse"] < 1.3 * rmse
    assert model.features == ["when", "shop", "item", "a", "b"]


def test_it_finds_a_ratio():
    x = np.random.default_rng(0).uniform(1, 9, (3000, 4))
    derived = fit(x, np.sin(6 * x[:, 0] / x[:, 2]), sf.Auto()).inspect()["derived_features"]
    assert {"f0 / f2", "f2 / f0"} & set(derived)


def test_categories_that_are_noise_give_way_to_their_means():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.integers(0, 60, (1500, 3)).astype(str)).add_prefix("noise")
    x["a"] = rng.normal(size=len(x))
    y = np.sin(3 * x["a"].to_numpy()) + rng.normal(size=len(x))
    trials = fit(x, y, sf.Auto()).inspect()["trials"]
    losses = {trial["name"]: trial["rmse"] for trial in trials}
    assert losses["target means alone"] < 0.99 * losses["target means and counts"]


@pytest.mark.filterwarnings("ignore:the model is worse than a constant")
def test_a_random_label_and_ids_teach_nothing():
    def draw(seed):
        rng = np.random.default_rng(seed)
        ids = {f"id{n}": np.char.add("u", rng.integers(0, n, 4000).astype(str)) for n in (30, 900)}
        ids["row"] = [f"r{i}" for i in range(4000)]
        return pd.DataFrame(ids | {"y": rng.random(4000) < 0.5})

    model = fit(draw(0), "y", sf.Auto())
    assert np.abs(model.predict_proba(draw(0))[:, 0] - 0.5).mean() < 0.05
    assert model.metrics["log_loss"] > 0.68
    assert abs(model.metrics["auc"] - 0.5) < 0.07


@pytest.mark.parametrize("sample_rows", [None, 1500])
@pytest.mark.parametrize("has_valid", [False, True])
def test_one_model_on_any_workers_through_failures_and_resumes(
    sample_rows, has_valid, tmp_path, monkeypatch
):
    if sample_rows:
        sample_only(monkeypatch, sample_rows)
    more = {"valid": LATER if has_valid else None, "weight": "b"}
    model = fit(SALES, "y", sf.Auto(), threads=2, **more)
    assert model.inspect()["steps"] > 4 if sample_rows else model.inspect()["steps"] == 4
    assert not has_valid or model.metrics == model.evaluate(LATER)
    shared = fit(SALES, "y", sf.Auto(), workers=3, **more)
    assert (shared.fingerprint, shared.metrics) == (model.fingerprint, model.metrics)
    step = 6 if sample_rows else 2
    recovered = lose_a_worker(SALES, "y", step, settings=sf.Auto(), **more)
    assert (recovered.recoveries, recovered.fingerprint) == (1, model.fingerprint)

    def interrupt(at, _losses):
        if at == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(SALES, "y", sf.Auto(), checkpoint_dir=tmp_path, callbacks=interrupt, **more)
    steps = []
    more |= {"checkpoint_dir": tmp_path, "callbacks": lambda at, _: steps.append(at)}
    assert fit(SALES, "y", sf.Auto(), workers=2, **more).inspect() == model.inspect()
    assert steps[0] == step + 1
    with pytest.raises(sf.SettingError, match="effort was 'default'"):
        fit(SALES, "y", sf.Auto(effort="best"), **more)


def test_a_callback_can_end_the_search():
    model = fit(SALES, "y", sf.Auto(), callbacks=lambda step, _: True)
    assert "crosses" not in list_kept(model)
    assert model.evaluate(LATER)["rmse"] < 0.8 * LATER["y"].std()


@pytest.mark.parametrize("table", [SALES, GRADES], ids=["values", "classes"])
def test_it_is_saved_explained_and_exported_by_the_users_columns(table, tmp_path):
    model, rows = fit(table, "y", sf.Auto()), LATER[:200].drop(columns="y")
    scores = model.predict_raw(rows)
    model.save(tmp_path / "model")
    for copy in sf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.inspect() == model.inspect()
        assert np.array_equal(copy.predict_raw(rows), scores)
    values = model.explain(rows)
    assert values.shape[-1] == 6
    np.testing.assert_allclose(values.sum(axis=-1), scores, atol=1e-9)
    assert list(model.importance()) == model.features
    n_trees = model.leaf_indices(rows).shape[1]
    assert model.dump(n_trees - 1).startswith(f"member {len(model.inspect()['members']) - 1}")
    np.testing.assert_allclose(run_onnx(model, rows, tmp_path), scores, atol=1e-9)
    with pytest.raises(sf.SettingError, match="the format 'onnx' can"):
        model.export(tmp_path / "model.json", "xgboost")


def run_onnx(model, rows, folder):
    model.export(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = {name: rows[name].to_numpy(float) for name in ("a", "b")}
    inputs["when"] = (rows["when"] - pd.Timestamp(0)).dt.total_seconds().to_numpy()
    inputs |= {name: rows[name].astype(object).fillna("").to_numpy() for name in ("shop", "item")}
    return session.run(["predict_raw"], inputs)[0]


@pytest.mark.parametrize(
    ("keywords", "roles"),
    [
        ({"objective": "quantile", "quantiles": (0.2, 0.8)}, {}),
        ({"objective": "absolute_error"}, {"weight": np.full(len(SALES), 1e-6)}),
        ({"objective": "poisson"}, {"offset": np.full(len(SALES), 3.0)}),
        ({"objective": lambda y, score: (y - score) * (y - score)}, {}),
        ({"objective": "lambdarank"}, {"query": np.arange(len(SALES)) // 20}),
    ],
    ids=["quantile", "tiny weights", "offset", "custom", "ranking"],
)
def test_it_beats_plain_trees_on_other_objectives(keywords, roles):
    def grade(table):
        return table.assign(y=np.clip(np.round(table["y"] + 2), 0, 7))

    own = {name: values[: len(LATER)] for name, values in roles.items() if name != "weight"}
    model = fit(grade(SALES), "y", sf.Auto(**keywords), **roles)
    roles = {name: values for name, values in roles.items() if name != "weight"}
    plain = fit(grade(SALES), "y", sf.BoostedTrees(**keywords, rounds=30), **roles)
    name = model.inspect()["trials"][0].keys() - {"name", "features", "kept"}
    ours, theirs = (m.evaluate(grade(LATER), **own)[min(name)] for m in (model, plain))
    assert ours > theirs if "query" in roles else ours < theirs


def test_a_sparse_matrix_stays_sparse(monkeypatch):
    x = scipy.sparse.random_array((2000, 300), density=0.05, rng=0, format="csr")
    y = x[:, :3].sum(axis=1)
    for sample_rows in (5000, 1000):
        sample_only(monkeypatch, sample_rows)
        model = fit(x, y, sf.Auto())
        assert model.metrics["rmse"] < 0.3 * y.std()
        assert np.array_equal(model.predict(x), model.predict(x.toarray()))
        assert fit(x, y, sf.Auto(), workers=2).fingerprint == model.fingerprint


@pytest.mark.filterwarnings("ignore:the model is worse than a constant")
@pytest.mark.parametrize("n_rows", [2, 3, 11])
def test_a_few_rows_are_enough(n_rows):
    table = SALES[1 : n_rows + 1].assign(y=["a", "b", "c"][:n_rows] + ["a"] * (n_rows - 3))
    table["a"] *= np.inf
    assert set(fit(table, "y", sf.Auto(), workers=3).predict(table)) <= {"a", "b", "c"}


def test_refusals():
    with pytest.raises(sf.SettingError, match="effort"):
        sf.Auto(effort="high")
    with pytest.raises(sf.DataError, match="one query; pass valid"):
        fit(np.eye(9), np.arange(9) % 3, sf.Auto(objective="lambdarank"), query=np.zeros(9, int))
    with pytest.raises(sf.SettingError, match="init_model"):
        fit(SALES, "y", None, init_model=fit(SALES, "y", sf.Auto()))


def test_the_command_line_and_the_report_say_what_was_tried(tmp_path):
    data, out, page = tmp_path / "sales.csv", tmp_path / "model", tmp_path / "page.html"
    SALES[:900].rename(columns={"when": "<b>"}).to_csv(data, index=False)
    flags = "--label", "y", "--model", "auto", "--out", out, "--report", page, "--json"
    result = json.loads(run_python("-m", "stampflow", "train", data, *flags).stdout)
    assert result["measured_on"] == "valid"
    assert "calendar parts" in run_python("-m", "stampflow", "inspect", out).stdout
    assert "weekday(&lt;b&gt;)" in page.read_text()


def test_the_best_effort_blends_a_network_where_that_is_better(tmp_path, monkeypatch):
    shapes = dict(list(PORTFOLIOS["best"].shapes.items())[:2])
    less = {"held_out_rows": 100, "rounds": 40, "member_rounds": 40, "members": 2}
    networks = {"network": {"epochs": 12, "members": 3}}
    best = dataclasses.replace(PORTFOLIOS["best"], shapes=shapes, networks=networks, **less)
    monkeypatch.setitem(PORTFOLIOS, "best", best)
    table = SALES.assign(y=np.sin(SALES["a"].fillna(0) + SALES["b"]) + SALES["b"])
    model, rows = fit(table, "y", sf.Auto(effort="best")), LATER[:200]
    assert "network" in list_kept(model)
    assert model.metrics["rmse"] < min(trial["rmse"] for trial in model.inspect()["trials"])
    recovered = lose_a_worker(table, "y", 3, settings=sf.Auto(effort="best"))
    assert (recovered.recoveries, recovered.fingerprint) == (1, model.fingerprint)
    scores = pickle.loads(pickle.dumps(model)).predict_raw(rows)
    np.testing.assert_allclose(run_onnx(model, rows, tmp_path), scores, atol=1e-3)
    with pytest.raises(sf.SettingError, match="this blend has a network"):
        model.explain(rows)
