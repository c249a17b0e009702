import dataclasses
import importlib
import os
import pickle
import sys

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import estimator_checks

import stampflow as sf
from stampflow.sklearn import (
    BoostedTreesClassifier,
    BoostedTreesRegressor,
    MLPClassifier,
    MLPRegressor,
    TabularNetClassifier,
    TabularNetRegressor,
)
from support import InProcessCluster, fit, make_table

TABLE = make_table(300)
FEATURES = TABLE.select(["a", "b", "flag", "city"])
FRAME = FEATURES.to_pandas().assign(shop=lambda f: (f.index % 3).astype("category"))
NUMBERS = FRAME[["a", "b"]].to_numpy()
GRADES, VALUES, WEIGHTS = (TABLE[name].to_numpy() for name in ("grade", "value", "w"))
TREES = {"rounds": 3, "max_depth": 4, "learning_rate": 0.8, "threads": 1}
NETS = {"hidden": (8,), "epochs": 5, "learning_rate": 0.05, "threads": 1}


@pytest.mark.parametrize(
    "estimator",
    [
        BoostedTreesClassifier(**TREES),
        BoostedTreesRegressor(**TREES),
        MLPClassifier(**NETS),
        MLPRegressor(**NETS),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learns_own_checks(estimator, monkeypatch):
    """Networks share the trees' input code, so they get all only with STAMPFLOW_ALL_CHECKS=1."""
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Or the check of the array API skips itself.
    is_whole = hasattr(estimator, "rounds") or os.environ.get("STAMPFLOW_ALL_CHECKS") == "1"
    expected = estimator.expected_failed_checks if is_whole else {}
    results = estimator_checks.check_estimator(
        estimator, legacy=is_whole, expected_failed_checks=expected, on_skip=None
    )
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "skipped"]
    assert len(results) > (50 if is_whole else 10)
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == expected.keys()
    if not is_whole:
        kind = f"{sklearn.utils.get_tags(estimator).estimator_type}s"
        getattr(estimator_checks, f"check_{kind}_train")("it", estimator)
    estimator_checks.check_dataframe_column_names_consistency("it", estimator)


OF_REGRESSION, OF_SURVIVAL = "quantiles huber_delta tweedie_power", "aft_distribution aft_scale"


@pytest.mark.parametrize(
    ("kind", "settings", "absent"),
    [
        (BoostedTreesClassifier, sf.BoostedTrees, f"{OF_REGRESSION} {OF_SURVIVAL}"),
        (BoostedTreesRegressor, sf.BoostedTrees, "class_weight positive"),
        (MLPClassifier, sf.MLP, f"{OF_REGRESSION} {OF_SURVIVAL}"),
        (MLPRegressor, sf.MLP, f"positive {OF_SURVIVAL}"),
        (TabularNetClassifier, sf.TabularNet, f"{OF_REGRESSION} {OF_SURVIVAL}"),
        (TabularNetRegressor, sf.TabularNet, f"positive {OF_SURVIVAL}"),
    ],
)
def test_the_parameters_and_their_defaults_are_the_settings_own(kind, settings, absent):
    parameters, names = kind().get_params(), {f.name for f in dataclasses.fields(settings)}
    assert names - parameters.keys() == {"ndcg_at", *absent.split()}
    others = {"valid_fraction", "categorical", "threads", "quiet", "learning_rate"}
    assert parameters.keys() - names <= others | {"split", "random_state", "callbacks", "device"}
    assert kind()._make_settings("auto") == settings()


def test_parameters_that_stand_for_others():
    assert BoostedTreesRegressor(max_leaves=9)._make_settings("auto").depth_limit > 9
    for before, after in ((0.1, 0.5), (sf.nets.Cosine(0.1, 4), sf.nets.Cosine(0.5, 4))):
        estimator = MLPRegressor(optimizer=sf.nets.SGD(before, 0.9), learning_rate=0.5)
        assert estimator._make_settings("auto").optimizer == sf.nets.SGD(after, 0.9)


@pytest.mark.parametrize(
    "estimator", [BoostedTreesClassifier(**TREES), MLPClassifier(**NETS, micro_batches=2)]
)
def test_a_frame_with_text_and_gaps_gives_the_model_of_train(estimator):
    estimator.fit(FRAME, GRADES, WEIGHTS, cluster=InProcessCluster(2))
    wanted = fit(FRAME, GRADES, estimator.model_.settings, weight=WEIGHTS)
    copy = pickle.loads(pickle.dumps(estimator))
    assert copy.model_.fingerprint == wanted.fingerprint
    assert [f["kind"] for f in copy.model_.inspect()["features"]][-2:] == ["text", "code"]
    assert copy.feature_names_in_.tolist() == FRAME.columns.tolist()
    np.testing.assert_array_equal(copy.predict(FRAME), wanted.predict(FRAME))


def test_every_form_of_a_table_gives_one_model_and_columns_count_by_position():
    frame = FEATURES.to_pandas()
    forms = [frame, FEATURES, pl.from_arrow(FEATURES), frame.to_numpy(), frame.to_numpy().tolist()]
    fitted = [BoostedTreesRegressor(**TREES).fit(form, VALUES) for form in forms]
    wanted = fitted[0].predict(frame)
    for estimator, form in zip(fitted, forms, strict=True):
        np.testing.assert_array_equal(estimator.predict(form), wanted)
    for estimator, form in ((fitted[0], forms[3]), (fitted[3], frame), (fitted[3], forms[2])):
        with pytest.warns(UserWarning, match="feature names"):
            np.testing.assert_array_equal(estimator.predict(form), wanted)


def test_sparse_rows_several_outputs_and_importances():
    x = np.column_stack([np.maximum(FRAME["b"], 0), np.zeros(300), TABLE["count"]])
    y = np.column_stack([x[:, 0], 0.1 * x[:, 2] - x[:, 0]])
    estimator = BoostedTreesRegressor(**TREES).fit(scipy.sparse.csr_array(x), y)
    assert estimator.predict(x).shape == (300, 2)
    assert estimator.score(scipy.sparse.csc_matrix(x), y) > 0.95
    strong, unused, weak = estimator.feature_importances_
    assert strong > weak > unused == 0
    assert strong + weak == pytest.approx(1)


@pytest.mark.parametrize("kind", [BoostedTreesRegressor, MLPRegressor])
def test_a_regressor_has_every_objective_and_its_tags(kind):
    def make(**parameters):
        return kind(**(NETS if kind is MLPRegressor else TREES), **parameters)

    def get_tags(objective):
        tags = sklearn.utils.get_tags(make(objective=objective)).target_tags
        return tags.multi_output, tags.positive_only

    low, high = (
        make(objective="quantile", quantiles=(0.1, 0.9)).fit(NUMBERS, VALUES).predict(NUMBERS).T
    )
    assert ((low < VALUES) & (high > VALUES)).mean() > 0.6
    counts = np.column_stack([np.abs(VALUES), np.exp(NUMBERS[:, 1] > 0)])
    rates = make(objective="tweedie", tweedie_power=1.2).fit(NUMBERS, counts).predict(NUMBERS)
    assert (rates > 0).sum(axis=0).tolist() == [300, 300]
    objectives = "auto", "quantile", "gamma", lambda label, score: (score - label) ** 2
    wanted = [(True, False), (False, False), (True, True), (True, False)]
    assert list(map(get_tags, objectives)) == wanted


def test_a_class_of_no_weight_keeps_its_column():
    estimator = BoostedTreesClassifier(**TREES).fit(NUMBERS, GRADES, GRADES != "mid")
    assert estimator.classes_.tolist() == ["low", "mid", "top"]
    assert estimator.predict_proba(NUMBERS).any(axis=0).tolist() == [True, False, True]
    best = estimator.classes_[estimator.decision_function(NUMBERS).argmax(axis=1)]
    np.testing.assert_array_equal(best, estimator.predict(NUMBERS))


def test_a_regressor_does_not_classify_two_values():
    estimator = BoostedTreesRegressor(**TREES).fit(NUMBERS, VALUES > 0)
    assert estimator.model_.objective == "squared_error"


def test_a_grid_search_over_a_pipeline_on_a_cluster():
    encode = make_column_transformer((OneHotEncoder(), ["shop"]), ("passthrough", ["a", "b"]))
    pipeline = make_pipeline(encode, BoostedTreesClassifier(**TREES))
    search = GridSearchCV(pipeline, {"boostedtreesclassifier__rounds": [0, 4]}, cv=2)
    search.fit(FRAME, GRADES, boostedtreesclassifier__cluster=InProcessCluster(2))
    assert search.best_params_ == {"boostedtreesclassifier__rounds": 4}
    assert pickle.loads(pickle.dumps(search)).score(FRAME, GRADES) > 0.5


def test_validation_rows_stop_training_and_pass_through_a_pipeline():
    estimator = BoostedTreesRegressor(**TREES | {"rounds": 50}, early_stopping=2)
    with sklearn.config_context(enable_metadata_routing=True):
        asking = estimator.set_fit_request(X_val=True, y_val=True)
        pipeline = make_pipeline(StandardScaler(), asking, transform_input=["X_val"])
        pipeline.fit(NUMBERS[:200], VALUES[:200], X_val=NUMBERS[200:], y_val=VALUES[200:])
    rmse = np.sqrt(np.mean((pipeline.predict(NUMBERS[200:]) - VALUES[200:]) ** 2))
    assert estimator.model_.metrics["rmse"] == pytest.approx(rmse)
    assert estimator.model_.inspect()["rounds"] < 50
    about = estimator.set_params(valid_fraction=0.3).fit(NUMBERS, VALUES).model_.inspect()
    assert (about["measured_on"], about["rows"] < 250, about["rounds"] < 50) == (
        "valid",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("estimator", "given", "message"),
    [
        (BoostedTreesClassifier(objective="poisson"), {}, "a classifier's objective is"),
        (BoostedTreesRegressor(objective="binary"), {}, "needs a classifier"),
        (BoostedTreesRegressor(early_stopping=3), {}, "needs valid_fraction, or X_val"),
        (BoostedTreesRegressor(), {"X_val": NUMBERS}, "X_val and y_val go together"),
        (BoostedTreesRegressor(), {"X": "table.csv"}, "stampflow.train reads files"),
        (MLPRegressor(optimizer="adam"), {}, "optimizer must be one such as"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_model(estimator, given, message):
    with pytest.raises(sf.StampflowError, match=message):
        estimator.fit(**{"X": NUMBERS, "y": VALUES > 0} | given)
    with pytest.raises(NotFittedError):
        estimator.predict(NUMBERS)


def test_without_scikit_learn_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "stampflow.sklearn")
    with pytest.raises(ImportError, match="needs scikit-learn.*pip install"):
        importlib.import_module("stampflow.sklearn")


def test_the_keywords_of_other_libraries_estimators():
    x = np.random.default_rng(0).normal(size=(600, 3))
    y, steps = np.where(x[:, 0] + x[:, 1] ** 2 > 1, "a", "b"), []
    keywords = {"rounds": 4, "subsample": 0.5, "metric": "pr_auc", "positive": "a"}
    sets = [(x[:400], y[:400]), (x[400:], y[400:])]
    model = BoostedTreesClassifier(random_state=7, **keywords)
    model.fit(*sets[0], eval_set=sets, callbacks=[lambda step, _: steps.append(step)])
    assert (steps, list(model.evals_result_)) == ([1, 2, 3, 4], ["valid_0", "valid_1"])
    seeded = BoostedTreesClassifier(seed=7, **keywords).fit(*sets[0])
    assert seeded.model_.fingerprint == model.model_.fingerprint
    assert np.array_equal(model.predict_proba(x)[:, 0], model.model_.predict_proba(x)[:, 1])
    assert np.array_equal(model.decision_function(x) > 0, model.predict(x) == "b")
    with pytest.raises(sf.SettingError, match="'num_leaves'; ours is max_leaves"):
        BoostedTreesClassifier(num_leaves=3)
    with pytest.raises(sf.SettingError, match="'reg_lambda'; ours is l2"):
        model.set_params(reg_lambda=3)
