"""Models of XGBoost and LightGBM, against what those libraries predict with them."""

import json
import re

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
import xgboost

import stampflow as sf
from support import fit, run_python

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 4))
X[:, 3] = RNG.integers(-2, 3, len(X))
VALUE = X[:, 0] * X[:, 1] + np.sin(X[:, 2]) + 0.3 * X[:, 3]
X[RNG.random(len(X)) < 0.1, 0] = np.nan
LABELS = {
    "value": VALUE,
    "size": np.exp(VALUE / 3),
    "high": (VALUE > 0.4) * 1,
    "grade": np.digitize(VALUE, [0, 1]),
    "two": np.column_stack([VALUE, X[:, 1]]),
}
CLOSE = {"rtol": 1e-6, "atol": 1e-6}


def make_frame():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(X, columns=["a", "b c", "d", "e"])
    frame["city"] = pd.Categorical.from_codes(rng.integers(-1, 9, len(X)), list("zyxabcdef"))
    frame["shop"] = pd.Categorical(rng.integers(0, 300, len(X)) * 7)
    frame["flag"] = X[:, 1] > 1
    return frame, VALUE + np.sin(frame["city"].cat.codes * 2.0) + frame["shop"].cat.codes % 3


def train_xgboost(x, y, rounds=5, matrix=None, **parameters):
    data = xgboost.DMatrix(x, y, enable_categorical=True, **(matrix or {}))
    return xgboost.train({"nthread": 1, "max_depth": 4, **parameters}, data, rounds)


def train_lightgbm(x, y, rounds=5, dataset=None, **parameters):
    parameters = {
        "num_threads": 1,
        "verbose": -1,
        "min_data_per_group": 3,
        "cat_smooth": 1,
        **parameters,
    }
    return lightgbm.train(parameters, lightgbm.Dataset(x, y, **(dataset or {})), rounds)


def around_thresholds(model):
    """Return rows with gaps in all columns, and rows on and next to each split, in both widths."""
    nodes = model._learned.nodes
    features, cuts = nodes["feature"].to_numpy(), nodes["threshold"].to_numpy()
    is_cut = (features >= 0) & (np.abs(cuts) < 1e30)
    features, cuts = features[is_cut], cuts[is_cut]
    blocks = [np.where(np.random.default_rng(2).random(X.shape) < 0.2, np.nan, X)]
    for middle in (cuts, cuts.astype(np.float32), cuts * 0):
        for values in (middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)):
            for shift in range(4):
                blocks.append(X[(np.arange(len(cuts)) + 300 * shift) % len(X)])
                blocks[-1][np.arange(len(cuts)), features] = values
    return np.concatenate(blocks)


def predict(model, rows):
    if model.classes is None:
        return model.predict(rows)
    return model.predict_proba(rows)[:, 1 if model.objective == "binary" else slice(None)]


@pytest.mark.parametrize(
    ("label", "parameters"),
    [
        ("value", {}),
        ("value", {"objective": "reg:absoluteerror"}),
        ("value", {"objective": "reg:pseudohubererror", "huber_slope": 2}),
        ("value", {"objective": "reg:quantileerror", "quantile_alpha": 0.9}),
        ("value", {"booster": "dart", "rate_drop": 0.5}),
        ("value", {"tree_method": "exact", "gamma": 2}),
        ("size", {"objective": "count:poisson"}),
        ("size", {"objective": "reg:gamma"}),
        ("size", {"objective": "reg:tweedie", "tweedie_variance_power": 1.2}),
        ("high", {"objective": "binary:logistic"}),
        ("grade", {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2}),
        ("grade", {"objective": "rank:ndcg"}),
        ("two", {}),
        ("two", {"multi_strategy": "multi_output_tree"}),
    ],
)
def test_xgboost_predicts_the_same_on_and_around_thresholds(label, parameters, tmp_path):
    booster = train_xgboost(X, LABELS[label], **parameters)
    model = sf.import_model(booster)
    rows = around_thresholds(model)
    np.testing.assert_allclose(predict(model, rows), booster.inplace_predict(rows), **CLOSE)
    for name in ("model.json", "model.ubj"):
        booster.save_model(tmp_path / name)
        assert sf.import_model(tmp_path / name).fingerprint == model.fingerprint
    model.save(tmp_path / "ours")
    assert sf.load(tmp_path / "ours").settings == model.settings


@pytest.mark.parametrize(
    ("label", "parameters"),
    [
        ("value", {}),
        ("value", {"objective": "quantile", "alpha": 0.2}),
        ("value", {"objective": "huber", "use_missing": False}),
        ("value", {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}),
        ("value", {"boosting": "dart"}),
        ("value", {"min_data_in_leaf": 10_000}),
        ("size", {"objective": "tweedie"}),
        ("high", {"objective": "binary", "sigmoid": 2}),
        ("high", {"objective": "cross_entropy"}),
        ("grade", {"objective": "multiclass", "num_class": 3}),
    ],
)
def test_lightgbm_predicts_the_same_on_and_around_thresholds(label, parameters, tmp_path):
    booster = train_lightgbm(X, LABELS[label], **parameters)
    booster.save_model(tmp_path / "model.txt")
    model = sf.import_model(tmp_path / "model.txt")
    rows = around_thresholds(model)
    np.testing.assert_allclose(predict(model, rows), booster.predict(rows), rtol=0, atol=1e-12)
    assert sf.import_model(booster).fingerprint == model.fingerprint


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_frames_model_is_explained_exported_and_trained_further(library, tmp_path):
    frame, y = make_frame()
    if library == "xgboost":
        booster = train_xgboost(frame, y)
        matrix = xgboost.DMatrix(frame, enable_categorical=True)
        expected, shares = booster.predict(matrix), booster.predict(matrix, pred_contribs=True)
    else:
        booster = train_lightgbm(frame, y)
        expected, shares = booster.predict(frame), booster.predict(frame, pred_contrib=True)
    model = sf.import_model(booster)
    assert min(model.importance()[name] for name in ("city", "shop")) > 0
    np.testing.assert_allclose(model.predict(frame), expected, **CLOSE)
    np.testing.assert_allclose(model.explain(frame), shares, atol=1e-5)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    if library == "lightgbm":  # Its file does not say that a column had booleans.
        frame.astype({"flag": int}).to_csv(tmp_path / "rows.csv", index=False)
    np.testing.assert_array_equal(model.predict(tmp_path / "rows.csv"), model.predict(frame))

    table = frame.assign(y=y)
    more = [fit(table, "y", sf.BoostedTrees(rounds=5), init_model=model, workers=n) for n in (1, 3)]
    assert more[0].fingerprint == more[1].fingerprint
    assert more[0].metrics["rmse"] < 0.95 * model.evaluate(table, "y")["rmse"]
    np.testing.assert_array_equal(more[0].predict(frame, rounds=5), model.predict(frame))


@pytest.mark.parametrize("train", [train_xgboost, train_lightgbm])
def test_an_imported_model_is_exported(train, tmp_path):
    model, rows = sf.import_model(train(X, VALUE)), X.astype(np.float32)
    model.export(tmp_path / "again.json", "xgboost")
    again = xgboost.Booster(model_file=tmp_path / "again.json")
    np.testing.assert_allclose(again.inplace_predict(rows), model.predict(rows), **CLOSE)
    np.testing.assert_allclose(sf.import_model(again).predict(rows), model.predict(rows), **CLOSE)
    for own in (model, sf.import_model(again, missing=2)):
        own.export(tmp_path / "model.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        (name,) = (x.name for x in session.get_inputs())
        np.testing.assert_allclose(session.run(None, {name: X})[0], own.predict(X), **CLOSE)
    assert (own.predict(X) != model.predict(X)).any()


def test_codes_in_an_array_are_categories():
    codes = np.random.default_rng(3).integers(0, 20, len(X)) * 30.0
    x, y = np.column_stack([X, np.where(X[:, 1] > 1, np.nan, codes)]), VALUE + np.sin(codes)
    booster = train_xgboost(x, y, matrix={"feature_types": [*"qqqq", "c"]})
    np.testing.assert_allclose(
        sf.import_model(booster).predict(x), booster.inplace_predict(x), **CLOSE
    )
    x[:, 4] *= 40  # More codes than a column has levels.
    booster = train_lightgbm(x, y, dataset={"categorical_feature": [4]})
    np.testing.assert_allclose(sf.import_model(booster).predict(x), booster.predict(x), **CLOSE)


def test_a_tree_may_have_more_thresholds_than_bins():
    x = np.column_stack([X[:, 1], np.arange(len(X)) % 5])
    options = {"num_leaves": 900, "min_data_in_leaf": 1, "min_data_in_bin": 1, "max_bin": 2000}
    booster = train_lightgbm(x, VALUE + x[:, 1] % 2 * 9, 2, {"categorical_feature": [1]}, **options)
    model = sf.import_model(booster)
    assert len(np.unique(model._learned.keep_rounds(1).nodes["threshold"])) > 255
    x[::7, 0], x[::5, 1] = np.nan, np.nan
    np.testing.assert_allclose(model.predict(x), booster.predict(x), **CLOSE)
    booster = train_lightgbm(X[:, 1:2], VALUE, 2, **options)
    sparse = scipy.sparse.csr_matrix(X[:, 1:2])
    np.testing.assert_allclose(sf.import_model(booster).predict(sparse), booster.predict(sparse))


def test_estimators_bring_their_classes_best_round_and_missing_value():
    words = np.array(["low", "mid", "top"])[LABELS["grade"]]
    theirs = lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbose=-1).fit(X, words)
    np.testing.assert_array_equal(sf.import_model(theirs).predict(X), theirs.predict(X))
    x, noise = np.nan_to_num(X, nan=-999), np.random.default_rng(4).normal(size=len(X))
    theirs = xgboost.XGBRegressor(early_stopping_rounds=3, missing=-999, n_jobs=1)
    theirs.fit(x, VALUE + 3 * noise, eval_set=[(x, VALUE)], verbose=False)
    assert theirs.best_iteration + 1 < theirs.get_booster().num_boosted_rounds()
    np.testing.assert_allclose(sf.import_model(theirs).predict(x), theirs.predict(x), **CLOSE)


def test_a_sparse_xgboost_model_takes_zero_as_missing():
    sparse = scipy.sparse.csr_matrix(np.nan_to_num(X))
    booster = train_xgboost(sparse, VALUE)
    ours = sf.import_model(booster, missing=0).predict(sparse)
    np.testing.assert_allclose(ours, booster.inplace_predict(sparse), **CLOSE)


def test_categories_that_a_file_lacks_are_asked_for():
    frame, y = make_frame()
    frame = frame[["a", "city"]].assign(city=frame["city"].cat.rename_categories({"z": "Zürich"}))
    booster, cities = train_xgboost(frame, y), {"city": frame["city"].cat.categories}
    with pytest.raises(sf.SettingError, match="'city'.*not plain ASCII.*categories="):
        sf.import_model(booster)
    codes = np.column_stack([frame["a"], frame["city"].cat.codes.replace(-1, np.nan)])
    expected = booster.inplace_predict(codes, validate_features=False)
    np.testing.assert_allclose(
        sf.import_model(booster, categories=cities).predict(frame), expected, **CLOSE
    )

    frame["size"] = pd.cut(y, 4, labels=["s", "m", "l", "xl"])  # It is ordered.
    booster = train_lightgbm(frame, y)
    np.testing.assert_allclose(sf.import_model(booster).predict(frame), booster.predict(frame))
    frame["count"] = np.arange(len(frame)) % 4
    booster = train_lightgbm(frame, y)
    with pytest.raises(sf.SettingError, match="does not say which"):
        sf.import_model(booster)
    given = cities | {"size": frame["size"].cat.categories, "count": None}
    np.testing.assert_allclose(
        sf.import_model(booster, categories=given).predict(frame), booster.predict(frame)
    )


@pytest.mark.parametrize(
    ("train", "label", "parameters", "named"),
    [
        (train_xgboost, "value", {"booster": "gblinear", "max_depth": None}, "gblinear"),
        (train_xgboost, "high", {"objective": "binary:hinge"}, "binary:hinge"),
        (train_lightgbm, "value", {"linear_tree": True}, "linear_tree"),
        (train_lightgbm, "value", {"zero_as_missing": True}, "zero_as_missing"),
        (train_lightgbm, "size", {"reg_sqrt": True}, "reg_sqrt"),
        (train_lightgbm, "grade", {"objective": "ova", "num_class": 3}, "multiclassova"),
    ],
)
def test_what_has_no_equal_is_refused_by_name(train, label, parameters, named):
    with pytest.raises(sf.SettingError, match=f"cannot import .*{named}"):
        sf.import_model(train(X, LABELS[label], **parameters))


def test_a_loss_that_we_lack_is_imported_with_a_warning():
    booster = train_lightgbm(X, VALUE, objective="fair")
    with pytest.warns(sf.StampflowWarning, match="no objective like 'fair'"):
        np.testing.assert_allclose(sf.import_model(booster).predict(X), booster.predict(X))


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused_or_is_a_sound_model(tmp_path):
    frame, y = make_frame()
    booster, rng, n_refused = train_xgboost(frame, y, 2), np.random.default_rng(5), 0
    text = train_lightgbm(frame, y, 2).model_to_string().encode()
    for data in (booster.save_raw("json"), booster.save_raw("ubj"), text):
        for trial in range(40):
            damaged, at = bytearray(data), rng.integers(len(data))
            damaged[at : None if trial < 5 else at + 1] = rng.choice([b"9", b"-", b"\xff", b"["])
            (tmp_path / "model").write_bytes(damaged)
            try:
                assert np.isfinite(sf.import_model(tmp_path / "model").predict(np.zeros((1, 7))))
            except sf.StampflowError:
                n_refused += 1
    assert n_refused > 30
    document = json.loads(booster.save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 1
    (tmp_path / "model").write_text(json.dumps(document))
    with pytest.raises(sf.ArchiveError, match="do not form a tree"):
        sf.import_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"classes": ["a", "b", "c"]}, "classes must be 2 distinct"),
        ({"categories": {"f9": ["a"]}}, "categories lists 'f9'"),
        ({"categories": ["a"]}, "categories must be"),
        ({"missing": "?"}, "missing must be"),
    ],
)
def test_wrong_keywords_are_named(keywords, message):
    with pytest.raises(sf.SettingError, match=re.escape(message)):
        sf.import_model(train_lightgbm(X, LABELS["high"], objective="binary"), **keywords)


def test_the_command_imports_and_the_result_is_inspected(tmp_path):
    train_lightgbm(X, LABELS["high"], objective="binary").save_model(tmp_path / "model.txt")
    line = "-m stampflow import model.txt --out ours --class no --class yes"
    assert "5 trees" in run_python(*line.split(), cwd=tmp_path).stdout
    assert sf.load(tmp_path / "ours").classes == ["no", "yes"]
    assert "LightGBM" in run_python("-m", "stampflow", "inspect", "ours", cwd=tmp_path).stdout
