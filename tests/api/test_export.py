"""Exported models are run by onnxruntime and by XGBoost, and must predict as ours do."""

import json
import pickle
import sys

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost

import stampflow as sf
import stampflow.graph as sg
from graph_cases import CASES, run
from made_trees import draw_rows, draw_tree, leaf, make_chain, make_model, split
from stampflow.core.onnx_graph import OnnxGraph
from stampflow.graph.interop.to_onnx import RULES, add_symbol
from stampflow.graph.ir.types import TensorType
from stampflow.trees.interop import to_xgboost
from support import REPOSITORY, fit, for_label, make_table, run_python

TABLE = make_table(600)


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run_onnx(path, data):
    session, feed = open_session(path), {}
    for given in session.get_inputs():
        if isinstance(data, np.ndarray):
            feed[given.name] = data if given.name == "features" else data[:, int(given.name[1:])]
        elif given.type == "tensor(string)":
            feed[given.name] = data[given.name].cast(pa.string()).fill_null("").to_numpy()
        else:
            values = np.array(data[given.name].to_pylist(), np.float64)
            feed[given.name] = values.reshape(len(data), *given.shape[1:])
    return dict(zip([o.name for o in session.get_outputs()], session.run(None, feed), strict=True))


@pytest.fixture
def check_onnx(tmp_path):
    def check(model, data, tolerance=1e-12):
        model.export(tmp_path / "model.onnx")
        found = run_onnx(tmp_path / "model.onnx", data)
        assert found.keys() == {"predict", "predict_raw", *["predict_proba"] * bool(model.classes)}
        for method, values in found.items():
            wanted = getattr(model, method)(data)
            assert (values.shape, values.dtype) == (wanted.shape, wanted.dtype)
            if method == "predict" and model.classes:
                assert values.tolist() == wanted.tolist()
            else:
                np.testing.assert_allclose(values, wanted, rtol=tolerance, atol=tolerance)

    return check


@pytest.fixture
def to_booster(tmp_path):
    def load(model, **keywords):
        model.export(tmp_path / "model.json", format="xgboost", **keywords)
        return xgboost.Booster({"nthread": 1}, model_file=tmp_path / "model.json")

    return load


@pytest.fixture
def check_xgboost(to_booster):
    def check(model, data, categorical=()):
        """XGBoost adds in float32. Its categories come in another order than the model's."""
        booster, given = to_booster(model), data
        if isinstance(data, pa.Table):
            given = data.select(model.features).to_pandas()
            names = [*given.select_dtypes(exclude=["number", "bool"]), *categorical]
            given = given.astype(dict.fromkeys(names, "category"))
        matrix = xgboost.DMatrix(given, enable_categorical=True, nthread=1)
        wanted = model.predict_proba(data) if model.classes else model.predict(data)
        pairs = [
            (booster.predict(matrix), wanted[:, 1] if model.objective == "binary" else wanted),
            (booster.predict(matrix, output_margin=True), model.predict_raw(data)),
            (booster.predict(matrix, pred_contribs=True), model.explain(data)),
        ]
        for theirs, ours in pairs:
            np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-5)
        return booster

    return check


def train(label, table=TABLE, roles=None, **settings):
    """Return a model of 3 rounds. "amount" is a positive label, and "rank" a grade."""
    amount = np.exp(table["value"].to_numpy() / 2)
    labels = {
        "amount": amount,
        "rank": np.minimum(amount.round(), 4),
        "both": np.c_[amount, -amount],
    }
    data = for_label(table, label, weighted=True)
    trees = sf.BoostedTrees(**{"rounds": 3, "max_depth": 4, "learning_rate": 0.5} | settings)
    return fit(data, labels.get(label, label), trees, **roles or {})


TRAINED = {
    "squared_error": ("value", {}),
    "binary": ("high", {}),
    "multiclass": ("grade", {}),
    "vector leaves": ("grade", {"multiclass": "diagonal_hessian"}),
    "best first": ("value", {"max_leaves": 40, "max_depth": None}),
    "several labels": ("both", {}),
    "poisson": ("amount", {"objective": "poisson"}),
    **{name: ("value", {"objective": name}) for name in ("absolute_error", "huber", "quantile")},
    **{name: ("amount", {"objective": name}) for name in ("gamma", "tweedie")},
    "lambdarank": ("rank", {"objective": "lambdarank", "roles": {"query": np.arange(600) // 10}}),
    "custom": ("value", {"objective": lambda label, score: (label - score) ** 2}),
    "no rounds": ("grade", {"rounds": 0}),
}


@pytest.mark.parametrize("case", TRAINED)
def test_trained_trees_predict_alike_in_both(case, check_onnx, check_xgboost):
    label, settings = TRAINED[case]
    model = train(label, **settings)
    check_onnx(model, TABLE)
    notes = check_xgboost(model, TABLE).attributes()
    assert notes["stampflow_fingerprint"] == model.fingerprint
    assert json.loads(notes.get("stampflow_classes", "null")) == model.classes


@pytest.mark.parametrize("n_categories", [3, 70, 255])
def test_random_trees_predict_alike_in_both(n_categories, check_onnx, check_xgboost):
    rng = np.random.default_rng(n_categories)
    columns = {"größe": None, "city": [f"t{i}" for i in range(n_categories)], "shop": ["x", "y"]}
    trees = [draw_tree(rng, columns, depth, 2, (0, 1, 5)) for depth in [0, 1, 2, 2, 3, 5] * 5]
    model, rows = make_model(trees, columns, (0.5, -3.0)), draw_rows(rng, columns, 1000)
    check_onnx(model, rows)
    check_xgboost(model, rows)


def test_the_deepest_tree_loads_in_both(check_onnx, to_booster):
    model, rows = make_chain(np.random.default_rng(0), 1024, 300)
    check_onnx(model, rows)
    matrix = xgboost.DMatrix(rows, feature_names=model.features)
    leaves = to_booster(model).predict(matrix, pred_leaf=True)
    assert leaves.reshape(-1, 1).tolist() == model.leaf_indices(rows).tolist()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("missing_left", [False, True])
def test_each_threshold_parts_its_neighbours_alike(missing_left, check_onnx, to_booster):
    rng = np.random.default_rng(0)
    drawn = rng.choice([-1, 1], 300) * 10 ** rng.uniform(-46, 38, 300)
    special = [0.0, 0.1, 0.5, 2.0**24, 2.0**24 + 1, 1e-45, -1e-45, 1e-300, -1e-300, np.inf, -np.inf]
    thresholds = np.concatenate([drawn, drawn.astype(np.float32), special])
    trees = [split(0, t, leaf(0), leaf(1), missing_left) for t in thresholds]
    model = make_model(trees, {"f0": None})

    def surround(values):
        sides = [np.nextafter(values, side) for side in (-np.inf, np.inf)]
        return np.concatenate([values, *sides, [np.nan, -0.0]], dtype=values.dtype)[:, None]

    # A score counts the splits that went right, so it is exact in float32.
    check_onnx(model, surround(thresholds), tolerance=0)
    singles = surround(thresholds.astype(np.float32))
    found = to_booster(model, tolerance=1).inplace_predict(singles, validate_features=False)
    assert found.tolist() == model.predict(singles).tolist()


def test_a_continued_model_with_many_thresholds(check_onnx, check_xgboost):
    rng, model = np.random.default_rng(0), None
    for _ in range(2):
        x = rng.normal(size=(1000, 1)).astype(np.float32).astype(np.float64)
        trees = sf.BoostedTrees(rounds=3, max_depth=12, l2=0)
        model = fit(x, np.sin(9 * x[:, 0]), trees, init_model=model)
    cuts = {
        line.split()[3] for i in range(6) for line in model.dump(i).splitlines() if "<=" in line
    }
    assert len({cut.rstrip(":") for cut in cuts}) > 254
    check_onnx(model, x)
    check_xgboost(model, x)


def test_grouped_categories(check_onnx, check_xgboost, to_booster, monkeypatch):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 3000, 12000)
    shops = rng.integers(-5, 700, 12000)
    table = pa.table({"user": [f"u{i}" for i in ids], "shop": shops, "y": np.sin(ids) + shops % 2})
    model = fit(table, "y", sf.BoostedTrees(rounds=3, max_depth=3), categorical="shop")
    assert all(model.importance().values())
    check_onnx(model, table)
    check_xgboost(model, table[:2000], categorical=["shop"])
    monkeypatch.setattr(to_xgboost, "_MOST_LISTED", 1000)
    with pytest.raises(sf.SettingError, match="the column 'user': its splits would list"):
        to_booster(model)


@pytest.mark.filterwarnings("ignore:categories not seen")
@pytest.mark.parametrize("settings", [sf.BoostedTrees(rounds=3), sf.MLP(hidden=(4,), epochs=1)])
def test_onnx_reads_categories_as_the_model_does(settings, check_onnx):
    picks = np.arange(400) % 5
    columns = {
        "word": ["é", " pad ", "3.0", None, "z"],
        "code": [-1.0, 0.0, 2.5, 7.0, None],
        "id": [2**60, 2**60 + 1, None, 5, 6],
    }
    rng = np.random.default_rng(0)
    drawn = {name: rng.permutation(picks) for name in columns}
    table = pa.table({name: pa.array(values).take(drawn[name]) for name, values in columns.items()})
    label = sum(np.sin(own * 2.0) for own in drawn.values())
    model = fit(table, label, settings, categorical=["code", "id"])
    new = {"word": ["new", "", "pad", "3"], "code": [3, -0.0, 2.4, 7], "id": [2**60 + 2, 5, 0, 1]}
    check_onnx(model, pa.concat_tables([table, pa.table(new, table.schema)]), 1e-5)


@pytest.mark.parametrize("word", ["é", "東京", "a\0b"])
def test_categories_that_xgboost_garbles_are_refused(word, check_onnx, to_booster):
    model = make_model([split(0, {1}, leaf(1), leaf(0))], {"city": ["a", word]})
    with pytest.raises(sf.SettingError, match="the category .* of the column 'city'"):
        to_booster(model)
    check_onnx(model, pa.table({"city": ["a", word]}))


STEPS = np.random.default_rng(0).permutation(2000)
FINE_COLUMNS = {
    "seconds": 1.7e9 + STEPS,
    "two ids among small ones": np.where(STEPS < 1900, STEPS % 2, 2.0**24 + STEPS % 2),
    "a latitude": 59.91 + 1e-8 * STEPS,
    "tiny": 1e-60 * STEPS,
}


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("column", FINE_COLUMNS)
def test_rows_that_float32_reroutes_are_counted_and_refused(column, form, to_booster, tmp_path):
    rows = np.column_stack([STEPS % 7, FINE_COLUMNS[column]])
    labels = STEPS % 7 + np.sin(np.unique(rows[:, 1], return_inverse=True)[1] * 2.0)
    fit(form(rows), labels, sf.BoostedTrees(rounds=5), workers=2).save(tmp_path / "saved")
    model = sf.load(tmp_path / "saved")
    theirs = to_booster(model, tolerance=1).predict(xgboost.DMatrix(rows))
    share = np.mean(np.abs(theirs - model.predict(rows)) > 1e-5)
    with pytest.raises(sf.SettingError, match=f"splits on 'f1': {100 * share:.3g}% of the train"):
        to_booster(model, tolerance=0.99 * share)
    continued = fit(form(rows * 0 + 1), labels, sf.BoostedTrees(rounds=0), init_model=model)
    with pytest.raises(sf.SettingError, match="splits on 'f1'"):
        to_booster(continued)


def test_large_values_that_float32_keeps_apart_are_exported(check_xgboost):
    days = 1.7e9 + 86400.0 * (STEPS[:, None] % 300) + 1
    check_xgboost(fit(days, np.sin(STEPS % 300), sf.BoostedTrees(rounds=5)), days)


def test_a_sparse_matrix_is_predicted_as_it_is(to_booster):
    rng = np.random.default_rng(0)
    rows = scipy.sparse.random_array((400, 5), density=0.6, rng=rng, format="csr", dtype="float32")
    rows.data -= 0.5
    labels = np.sin(9 * rows.toarray()).sum(axis=1)
    model = pickle.loads(pickle.dumps(fit(rows, labels, sf.BoostedTrees(rounds=5))))
    for given in (scipy.sparse.csr_matrix(rows), rows.toarray()):
        found = to_booster(model).inplace_predict(given)
        np.testing.assert_allclose(found, model.predict(rows), atol=1e-5)
    rows.data[rows.data > 0.3] = np.nan
    with pytest.raises(sf.SettingError, match="reads a sparse matrix's NaN as it does 0"):
        to_booster(fit(rows, labels, sf.BoostedTrees(rounds=5)))


def test_each_spelling_that_training_saw_is_read_alike(check_onnx, check_xgboost):
    picks = STEPS[:300] % 6
    words = pa.table({"word": np.array(["", " ", "a", " a", "b ", "c"])[picks]})
    model = fit(words, np.sin(picks * 2.0), sf.BoostedTrees(rounds=3))
    check_onnx(model, words)
    check_xgboost(model, words)
    accents = pa.table({"word": np.array(["é", "e\u0301", "e", "u\u0308", "u", "z"])[picks]})
    check_onnx(fit(accents, np.sin(picks * 2.0), sf.BoostedTrees(rounds=3)), accents)


def test_a_name_that_xgboost_takes_for_ubjson_is_refused(tmp_path):
    with pytest.raises(sf.SettingError, match="end the name in .json"):
        make_model([], {"a": None}).export(tmp_path / "model.ubj", "xgboost")


PREDICT_IN_XGBOOST_3_0 = """
import json, pathlib, sys
import numpy as np, pandas as pd, xgboost

assert xgboost.__version__.startswith("3.0.")
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.json"):
    booster = xgboost.Booster({"nthread": 1}, model_file=path)
    frame = pd.read_parquet(folder / "rows.parquet")[booster.feature_names]
    categories = json.loads(booster.attr("stampflow_categories"))
    frame = frame.astype({name: pd.CategoricalDtype(c) for name, c in categories.items()})
    found = booster.predict(xgboost.DMatrix(frame, enable_categorical=True))
    np.save(path.with_suffix(".npy"), found)
"""


@pytest.mark.slow
def test_the_oldest_xgboost_predicts_alike(tmp_path):
    models = {case: train(label, **settings) for case, (label, settings) in TRAINED.items()}
    for case, model in models.items():
        model.export(tmp_path / f"{case}.json", "xgboost")
    TABLE.to_pandas().to_parquet(tmp_path / "rows.parquet")
    env = {"PYTHONPATH": str(REPOSITORY / ".venv" / "oldest-xgboost")}
    run_python("-c", PREDICT_IN_XGBOOST_3_0, tmp_path, env=env)
    for case, model in models.items():
        wanted = model.predict_proba(TABLE) if model.classes else model.predict(TABLE)
        wanted = wanted[:, 1] if model.objective == "binary" else wanted
        found = np.load(tmp_path / f"{case}.npy")
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, err_msg=case)


@pytest.mark.filterwarnings("ignore:categories not seen")
def test_an_array_stays_one_input(check_onnx, check_xgboost, to_booster):
    rng = np.random.default_rng(0)
    sparse = scipy.sparse.random_array((400, 30), density=0.3, rng=rng, format="csr")
    rows = sparse.toarray().round(2)
    model = fit(scipy.sparse.csr_array(rows), rows[:, 3] - rows[:, 7], sf.BoostedTrees(rounds=3))
    check_onnx(model, rows)
    check_xgboost(model, rows)
    rows[:, 5] = rng.choice([10, 11, 12, 14, np.nan], 400)
    label = np.nan_to_num(rows[:, 5] % 3, nan=1.5) + rows[:, 3]
    model = fit(rows, label, ignore=[0], categorical=[5])
    rows[:4, 5] = 0, 13, 900, -1
    check_onnx(model, rows)
    np.testing.assert_allclose(to_booster(model).inplace_predict(rows), model.predict(rows), 1e-5)
    with pytest.raises(sf.SettingError, match="the column 'f5': .* unlike '-1'"):
        to_booster(fit(rows, label, categorical=[5]))


def test_only_onnx_holds_offsets_and_sorts_quantiles(check_onnx, to_booster):
    shifted = train("amount", objective="poisson", roles={"offset": "w"})
    check_onnx(shifted, TABLE)
    with pytest.raises(sf.SettingError, match="cannot hold the offset 'w'"):
        to_booster(shifted)
    several = train("value", objective="quantile", quantiles=(0.45, 0.5, 0.55))
    assert (several.predict(TABLE) != several.predict_raw(TABLE)).any()
    check_onnx(several, TABLE)
    with pytest.raises(sf.SettingError, match="'quantile' with several quantiles"):
        to_booster(several)


@pytest.mark.parametrize("cuts", [[1.7e9], [59.9101, 59.9102], [0, 1, 1 + 1e-9, 2], [1e-60]])
def test_cuts_finer_than_float32_are_refused_if_no_rows_were_counted(cuts, to_booster):
    trees = [split(1, cut, split(0, 0.1, leaf(0), leaf(1)), leaf(2)) for cut in cuts]
    with pytest.raises(sf.SettingError, match="splits on 'fine': rows could"):
        to_booster(make_model(trees, {"coarse": None, "fine": None}))


@pytest.mark.parametrize(
    ("format", "column", "cut", "value", "message"),
    [
        ("xgboost", "mass", -1e39, 1, "the column 'mass': it is cut at -1e\\+39"),
        ("xgboost", "mass", 1, 1e39, "the scores for 'y0'"),
        ("xgboost", "m[kg]", 1, 1, "the column 'm\\[kg\\]': a name cannot"),
        ("onnx", "predict", 1, 1, "the column 'predict'"),
        ("ONNX", "mass", 1, 1, "did you mean 'onnx'"),
    ],
)
def test_a_refusal_leaves_the_old_file(format, column, cut, value, message, tmp_path):
    model = make_model([split(0, cut, leaf(0), leaf(value))], {column: None})
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(sf.SettingError, match=message):
        model.export(path, format)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "stampflow.core.onnx_graph")
    with pytest.raises(sf.SettingError, match=r"stampflow\[onnx\]"):
        make_model([], {"a": None}).export(tmp_path / "model.onnx")


@pytest.mark.parametrize("label", ["value", "high", "grade"])
def test_an_mlp_takes_raw_columns(label, check_onnx, to_booster):
    settings = sf.MLP(
        hidden=(8,), epochs=1, batch_norm=label == "value", dropout=0.1 * (label == "value")
    )
    model = fit(for_label(TABLE, label), label, settings)
    # Training had no gap in b, and no value so far out that scaling holds it back.
    later = TABLE.set_column(1, "b", pa.array([None, 1e30, *TABLE["b"].to_pylist()[2:]]))
    check_onnx(model, later, 1e-4)
    with pytest.raises(sf.SettingError, match="cannot hold a network"):
        to_booster(model)


def test_a_network_with_a_tensor_column(check_onnx):
    def build(inputs):
        image = sg.flatten(sg.max_pool(sg.reshape(inputs["pixels"], (-1, 1, 4, 4)), 2))
        joined = sg.concat([image * sg.expand_dims(inputs["a"], 1), inputs.embed("city")], 1)
        return sg.dense(joined, 1)

    pixels = np.random.default_rng(0).normal(5, 2, 600 * 16)
    column = pa.FixedSizeListArray.from_arrays(pa.array(pixels, mask=pixels > 8), 16)
    table = for_label(TABLE, "value").append_column("pixels", column)
    model = fit(table, "value", sf.Network(build, epochs=1))
    check_onnx(model, table, 1e-5)
    check_onnx(model, table[:1], 1e-5)


def translate(symbol, values):
    """Run a symbol through ONNX, with its inputs as weights."""
    graph = OnnxGraph()
    flat = add_symbol(graph, sg.reshape(symbol, -1), {}, {}, values)
    graph.add_output("y", flat, "float32")
    return open_session(graph.encode({})).run(None, {})[0]


def test_each_op_is_translated_exactly_or_refused_by_name():
    translated, refusals = set(), []
    for case in CASES:
        if case.op.stateful or not case.arrays:
            continue
        symbol, values = case.build("float32")
        try:
            found = [translate(symbol[i], values) for i in range(len(symbol))]
        except sf.SettingError as error:
            refusals.append((case.op.name, str(error)))
            continue
        for theirs, ours in zip(found, run(symbol, values, is_train=False), strict=True):
            np.testing.assert_allclose(theirs, ours.ravel(), 1e-5, 1e-6, err_msg=str(case.op))
        translated.add(case.op.name)
    assert translated >= {*RULES, "bilinear", "reshape", "mxnet.reshape"}
    assert "adam_update" in dict(refusals)
    assert [message for name, message in refusals if name not in message] == []


def test_a_shape_that_needs_the_rows_twice_is_refused():
    x, graph = sg.variable("x", (None, 3)), OnnxGraph()
    pairs = sg.expand_dims(sg.matmul(x, sg.transpose(x)), 0, name="pairs")
    inputs = {"x": graph.add_input("x", "float32", [3])}
    with pytest.raises(sf.SettingError, match="'pairs' .*several depend on the number of rows"):
        add_symbol(graph, pairs, inputs, {"x": TensorType((3,), "float32")}, {})
