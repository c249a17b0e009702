"""Metrics against scikit-learn's, and what validation records."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as theirs

import stampflow as sf
from simulation import lose_a_worker
from support import BUSY_MLP, SAMPLED, fit, for_label, make_table

TABLE, MAY, JUNE = make_table(1500), make_table(500, 1), make_table(400, 2)
OF_CLASSES = ["pr_auc", "f1", "brier", "balanced_accuracy", "auc", "accuracy"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("label", ["high", "grade"])
def test_the_metrics_of_classes_are_those_of_scikit_learn(label, weighted):
    table, valid = (for_label(t, label, weighted=weighted) for t in (TABLE, MAY))
    keywords = {"valid": valid, "metric": OF_CLASSES, "weight": "w" if weighted else None}
    model = fit(table, label, replace(SAMPLED, max_depth=2), workers=3, **keywords)
    y, p, guesses = valid[label].to_numpy(False), model.predict_proba(valid), model.predict(valid)
    mean, p = ("binary", p[:, 1]) if label == "high" else ("macro", p)
    hot = y if label == "high" else y[:, None] == model.classes
    w = {"sample_weight": valid["w"].to_numpy() if weighted else None}
    wanted = {
        "pr_auc": theirs.average_precision_score(hot, p, **w),
        "auc": theirs.roc_auc_score(hot, p, **w),
        "f1": theirs.f1_score(y, guesses, average=mean, **w),
        "brier": theirs.brier_score_loss(y, p, **w),
        "balanced_accuracy": theirs.balanced_accuracy_score(y, guesses, **w),
        "accuracy": theirs.accuracy_score(y, guesses, **w),
    }
    assert {name: model.metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-10)
    assert model.evaluate(valid) == model.metrics


@pytest.mark.parametrize("n_labels", [1, 2])
def test_the_metrics_of_values_are_those_of_scikit_learn(n_labels):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(800, 3)), rng.uniform(1, 2, 800)
    y = np.exp(x[:, :n_labels]).squeeze()
    model = fit(x, y, metric=["r2", "mape", "rmsle"], weight=w, workers=2)
    functions = {
        "r2": theirs.r2_score,
        "mape": theirs.mean_absolute_percentage_error,
        "rmsle": theirs.root_mean_squared_log_error,
    }
    for name, function in functions.items():
        assert model.metrics[name] == pytest.approx(function(y, model.predict(x), sample_weight=w))
    with pytest.raises(sf.DataError, match="rmsle needs labels above -1"):
        fit(x, -y, metric="rmsle")


def roc(labels, predictions, weights):
    return theirs.roc_auc_score(labels, predictions, sample_weight=weights)


def misses(labels, predictions, weights):
    return 1 - roc(labels, predictions, weights)


def test_the_first_metric_stops_training_whichever_way_is_better():
    table, valid = for_label(TABLE, "high"), for_label(MAY, "high")
    settings = replace(SAMPLED, rounds=200, learning_rate=0.6, early_stopping=5)
    named = fit(table, "high", settings, valid=valid, metric=["auc", "f1"])
    aucs = named.history["valid"]["auc"]
    assert named.best_round == named.inspect()["rounds"] == 1 + np.argmax(aucs) == len(aucs) - 5
    by_f1 = fit(table, "high", settings, valid=valid, metric=["f1", "auc"])
    assert by_f1.best_round == 1 + np.argmax(by_f1.history["valid"]["f1"]) != named.best_round
    for function in roc, misses:
        model = fit(table, "high", settings, valid=valid, metric=function, workers=2)
        assert model.fingerprint == named.fingerprint
    assert model.history["valid"]["misses"] == pytest.approx(1 - np.array(aucs))
    loaded = pickle.loads(pickle.dumps(model))
    assert (loaded.history, loaded.metrics) == (model.history, model.metrics)
    assert "misses" not in loaded.evaluate(valid)


@pytest.mark.parametrize("settings", [SAMPLED, replace(BUSY_MLP, epochs=4)], ids=["trees", "mlp"])
def test_named_tables_are_reported_apart_through_failures_and_resumes(settings, tmp_path):
    table, may, june = (for_label(t, "high") for t in (TABLE, MAY, JUNE))
    more, seen = {"valid": {"may": may, "june": june}, "metric": ["pr_auc", roc]}, []
    model = fit(table, "high", settings, callbacks=lambda *call: seen.append(call), **more)
    assert list(model.history) == ["may", "june"]
    assert list(model.history["may"]) == ["pr_auc", "roc", "log_loss"]
    by_table = {"may": model.evaluate(may), "june": model.evaluate(june)}
    assert (model.inspect()["metrics_by_table"], model.metrics) == (by_table, by_table["june"])
    assert model.history["may"]["pr_auc"][-1] == by_table["may"]["pr_auc"]
    assert [losses["may/roc"] for _, losses in seen] == model.history["may"]["roc"]
    assert model.best_round == 1 + np.argmax(model.history["june"]["pr_auc"])
    step = seen[1][0]
    recovered = lose_a_worker(table, "high", step, settings=settings, **more)
    assert (recovered.recoveries, recovered.history) == (1, model.history)

    def interrupt(at, _losses):
        if at > step:
            raise KeyboardInterrupt

    more |= {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        fit(table, "high", settings, callbacks=interrupt, **more)
    assert fit(table, "high", settings, workers=3, **more).history == model.history


def test_a_dict_of_columns_is_one_table():
    valid = for_label(MAY, "value")
    model = fit(for_label(TABLE, "value"), "value", valid=valid.to_pydict())
    assert model.history["valid"]["rmse"][-1] == model.evaluate(valid)["rmse"]


def test_fewer_rounds_predict_as_a_shorter_model():
    table = for_label(TABLE, "grade")
    model, short = fit(table, "grade"), fit(table, "grade", replace(SAMPLED, rounds=3))
    assert (model.history, model.best_round) == ({}, None)
    assert np.array_equal(model.predict_proba(table, rounds=3), short.predict_proba(table))
    with pytest.raises(sf.SettingError, match="rounds must be .* 0 to 8"):
        model.predict(table, rounds=9)


def test_the_positive_class_is_chosen_or_announced(capsys):
    y = np.where(TABLE["value"].to_numpy() > 2, "fraud", "ok")
    table = for_label(TABLE, "value").drop_columns("value")
    assert sf.train(table, y, SAMPLED).classes == ["fraud", "ok"]
    assert "The positive class is 'ok'" in capsys.readouterr().err
    model = fit(table, y, metric="f1", positive="fraud")
    twin = fit(table, y == "fraud", metric="f1")
    assert (model.classes, model.metrics) == (["ok", "fraud"], twin.metrics)
    assert np.array_equal(model.predict_raw(table), twin.predict_raw(table))
    assert np.array_equal(model.predict(table) == "fraud", twin.predict(table))
    with pytest.raises(sf.SettingError, match="the classes of '<label>' are 'fraud' and 'ok'"):
        fit(table, y, positive="Fraud")


def test_with_class_weights_the_weighted_loss_is_watched():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(9000, 6))
    y = x.sum(axis=1) / 2 + rng.logistic(size=9000) > 3.5
    settings = sf.BoostedTrees(class_weight="balanced", max_depth=2, early_stopping=5)
    model = fit(x[:6000], y[:6000], settings, valid=(x[6000:], y[6000:]))
    weights = np.where(y[6000:], 1 / y[:6000].mean(), 1 / (~y[:6000]).mean())
    wanted = theirs.log_loss(y[6000:], model.predict_proba(x[6000:]), sample_weight=weights)
    losses = model.history["valid"]["weighted_log_loss"]
    assert losses[model.best_round - 1] == min(losses) == pytest.approx(wanted)
    assert model.best_round > 10


@pytest.mark.parametrize(
    "settings", [sf.BoostedTrees(rounds=60), sf.MLP(epochs=30, micro_batches=2)]
)
def test_labels_between_0_and_1_are_chances(settings):
    x = np.random.default_rng(0).normal(size=(1500, 2))
    y, settings = 1 / (1 + np.exp(-2 * x[:, 0])), replace(settings, objective="binary")
    model = pickle.loads(pickle.dumps(fit(x, y, settings, metric="brier")))
    p = model.predict_proba(x)[:, 1]
    assert np.abs(p - y).mean() < 0.02
    doubled = np.repeat([0, 1], 1500), np.tile(p, 2), np.append(1 - y, y)
    assert model.metrics["auc"] == pytest.approx(roc(*doubled))
    loss = -np.mean(y * np.log(p) + (1 - y) * np.log1p(-p))
    assert model.evaluate(x, y)["log_loss"] == pytest.approx(loss)
    assert fit(x, y, settings, workers=2).fingerprint == model.fingerprint
    with pytest.raises(sf.DataError, match="row 3: the label is 1.5; it must be from 0 to 1"):
        model.evaluate(x[:3], [0, 1, 1.5])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"metric": "prauc"}, "there is no metric 'prauc'.*pr_auc"),
        ({"metric": "r2"}, "'binary' has no metric 'r2'"),
        ({"metric": 3}, "metric must be a name, a function"),
        ({"metric": lambda y, p: 0}, r"lambda must take \(labels, predictions, weights\)"),
        ({"valid": {1: MAY}}, "the names of the tables in valid must be text"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(sf.SettingError, match=message):
        fit(for_label(TABLE, "high"), "high", **keywords)


def logistic(labels, scores):
    p = 1 / (1 + np.exp(-scores))
    return p - labels, p * (1 - p)


def test_an_objective_can_give_gradients_and_hessians():
    table = for_label(TABLE, "high", weighted=True)
    settings = replace(SAMPLED, objective=logistic)
    model, twin = fit(table, "high", settings, weight="w"), fit(table, "high", weight="w")
    np.testing.assert_allclose(model.predict(table), twin.predict_raw(table), atol=1e-6)
    copy = pickle.loads(pickle.dumps(settings))
    recovered = lose_a_worker(table, "high", 3, settings=copy, weight="w")
    assert (recovered.recoveries, recovered.fingerprint) == (1, model.fingerprint)
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.evaluate(table) == model.metrics
    with pytest.raises(sf.SettingError, match="pass the function logistic again"):
        fit(table, "high", loaded.settings)
    with pytest.raises(sf.SettingError, match="validation needs a metric"):
        fit(table, "high", settings, valid_fraction=0.2, early_stopping=3)
    with pytest.raises(sf.SettingError, match="that depend on that row alone"):
        fit(table, "high", sf.BoostedTrees(objective=lambda y, s: ((s - y) / len(y), 1.0)))


def test_evaluate_keeps_the_depth_of_ndcg():
    x, query = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) // 20
    y = np.digitize(x[:, 0] + np.sin(40 * x[:, 1]), [0, 1])
    model = fit(x, y, sf.BoostedTrees(rounds=2, objective="lambdarank", ndcg_at=15), query=query)
    wanted = theirs.ndcg_score(2 ** y.reshape(20, 20) - 1, model.predict(x).reshape(20, 20), k=15)
    assert model.evaluate(x, y, query=query)["ndcg"] == pytest.approx(wanted)
