"""Calls that look right, and would train another model than was meant if nothing caught them."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import stampflow as sf
from stampflow import graph, nets
from support import fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 4))
Y = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * RNG.normal(size=2000)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
SHORT = sf.BoostedTrees(rounds=3)


@pytest.fixture(scope="module")
def first():
    return fit(FRAME, "y", SHORT)


def test_a_continued_model_is_measured_by_its_new_label_and_weight(first):
    table = FRAME.assign(z=2 * Y, w=np.where(Y > 0, 100.0, 1.0))
    model = fit(table, "z", SHORT, init_model=first, weight="w", valid=table)
    wanted = np.sqrt(np.average((model.predict(table) - table.z) ** 2, weights=table.w))
    assert model.inspect()["label"] == "z"
    assert model.metrics["rmse"] == model.evaluate(table)["rmse"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ignore": "a"}, "'a', which is a feature of init_model"),
        ({"ignore": "nope"}, "'nope', which is not a column"),
        ({"categorical": [1]}, "'b', which init_model reads as a number"),
        ({"weight": "c"}, "'c' is a feature of init_model"),
    ],
)
def test_a_continued_model_keeps_its_features(first, keywords, message):
    with pytest.raises(sf.SettingError, match=message):
        fit(FRAME, "y", SHORT, init_model=first, **keywords)


def test_a_continued_model_drops_no_training_rows_of_a_new_class():
    classes = np.digitize(Y, [-0.5, 0.5])
    two = fit(X[classes < 2], classes[classes < 2], SHORT)
    with pytest.raises(sf.DataError, match="the class 2 was not seen"):
        fit(X, classes, SHORT, init_model=two, valid_fraction=0.2)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"monotone": {"a": -1}}, "monotone lists 'a', but tree . of init_model"),
        ({"monotone": {0: -1}}, "monotone lists 'a', but tree . of init_model"),
        ({"interactions": [["a"], ["b"]]}, "tree 0 of init_model splits on .* keeps apart"),
    ],
)
def test_a_constraint_that_init_model_breaks_is_refused(first, constraint, message):
    with pytest.raises(sf.SettingError, match=message):
        fit(FRAME, "y", dataclasses.replace(SHORT, **constraint), init_model=first)


@pytest.mark.parametrize("direction", [-1, 1])
def test_a_constraint_that_init_model_keeps_goes_on(direction):
    rows, labels = np.where(X > 1.5, np.nan, X), np.sin(2 * X[:, 0]) * X[:, 1] + direction * X[:, 0]
    settings = sf.BoostedTrees(rounds=5, monotone={0: direction}, interactions=[[0, 1], [1, 2]])
    by_name = dataclasses.replace(settings, monotone={"f0": direction})
    model = fit(rows, labels, by_name, init_model=fit(rows, labels, settings))
    line = np.tile(X[0], (200, 1))
    line[:, 0] = np.linspace(-3, 3, 200)
    assert (direction * np.diff(model.predict(line)) >= 0).all()


def test_weights_too_small_for_any_split_are_refused():
    weights = np.full(len(Y), 1 / len(Y))
    with pytest.raises(sf.SettingError, match="the weights sum to 1, so no split"):
        fit(X, Y, SHORT, weight=weights, workers=2)
    scaled = dataclasses.replace(SHORT, min_child_weight=weights[0], l2=weights[0])
    found = fit(X, Y, scaled, weight=weights).metrics["rmse"]
    assert found == pytest.approx(fit(X, Y, SHORT).metrics["rmse"], rel=0.01)


def test_a_penalty_that_would_be_ignored_is_refused():
    with pytest.raises(sf.SettingError, match="'diagonal_hessian' has no l1"):
        fit(X, X[:, :2] ** 2, sf.BoostedTrees(l1=1, multiclass="diagonal_hessian"))


def test_a_loaded_model_still_lets_max_leaves_lift_its_depth(first):
    settings = pickle.loads(pickle.dumps(first)).settings
    assert dataclasses.replace(settings, max_leaves=255).max_depth == 1024


def test_a_position_means_one_column_in_every_keyword():
    falling = sf.BoostedTrees(rounds=10, monotone={1: -1})
    model = fit(X[:, [3, 0, 1, 2]], Y, falling, ignore=[0])
    low, high = model.predict(np.array([[0, -2.0, 0, 0], [0, 2, 0, 0]]))
    assert low >= high
    with pytest.raises(sf.SettingError, match="position of feature '2' and the name of another"):
        fit(pd.DataFrame(X, columns=list("1234")), Y, falling)


def test_only_true_from_a_callback_ends_training():
    assert fit(X, Y, SHORT, callbacks=lambda step, losses: 17).inspect()["rounds"] == 3
    assert fit(X, Y, SHORT, callbacks=lambda step, losses: np.True_).inspect()["rounds"] == 1


def test_leaves_are_refitted_with_the_weights_that_sampling_gave():
    settings = sf.BoostedTrees(
        objective="quantile", quantiles=0.9, max_depth=2, subsample=0.3, sampling="gradient"
    )
    assert np.mean(fit(X, Y, settings).predict(X) >= Y) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_flat_loss_learns_labels_of_any_unit(unit):
    settings = sf.BoostedTrees(objective=lambda label, score: graph.abs(label - score), rounds=50)
    found = fit(X, unit * Y, settings).predict(X) / unit
    assert np.abs(found - Y).mean() < np.abs(np.median(Y) - Y).mean() / 3


def test_gamma_descends_on_labels_of_many_sizes():
    start, end = (
        fit(X, np.exp(3 * Y), sf.BoostedTrees(objective="gamma", rounds=n)).metrics for n in (0, 60)
    )
    assert end["gamma_deviance"] < start["gamma_deviance"] / 4


def test_a_loss_that_rises_is_warned_of():
    with pytest.warns(sf.StampflowWarning, match="rmse rose from .* lower learning_rate"):
        fit(X, Y, sf.BoostedTrees(rounds=10, learning_rate=2.5))


@pytest.mark.filterwarnings("error::stampflow.StampflowWarning")
@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("settings", [SHORT, sf.MLP(hidden=(8,), epochs=2, micro_batches=2)])
def test_a_model_that_is_worse_than_a_constant_says_so(settings, workers):
    constant = np.sqrt(np.mean((-Y - Y.mean()) ** 2))
    with pytest.warns(sf.StampflowWarning, match=f"worse than a constant.* is {constant:.5g}"):
        fit(X, Y, settings, valid=(X, -Y), workers=workers)
    fit(X, Y, settings, valid=(X, Y), workers=workers)


def test_batch_norm_gets_enough_rows():
    net = sf.MLP(hidden=(8,), batch_norm=True, micro_batches=32, epochs=1)
    assert fit(X, Y, net).inspect()["steps"] == 4
    with pytest.warns(sf.StampflowWarning, match="batch norm sees only the 4 row"):
        fit(X[:128], Y[:128], dataclasses.replace(net, batch_size=128, epochs=0))
    with pytest.raises(sf.SettingError, match="batch norm sees only the 1 row"):
        fit(X[:64], Y[:64], dataclasses.replace(net, batch_size=32))


@pytest.mark.parametrize("column", ["number", "category"])
@pytest.mark.parametrize("init", [None, nets.Constant(0)])
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - graph.mean(x, axis=0),
        lambda x: x * graph.max(x, axis=0),
        lambda x: graph.softmax(x, axis=0),
        lambda x: x @ graph.transpose(x) @ x,
        lambda x: graph.slice(x, None, None, -1, 0),
        lambda x: x / graph.sum(x * 0 + 1),
    ],
    ids=["mean", "max", "softmax", "attention", "reversal", "count"],
)
def test_a_network_whose_rows_meet_is_refused(mix, init, column):
    table = pd.DataFrame({"x": X[:, 0] if column == "number" else np.where(X[:, 0] > 0, "a", "b")})
    network = sf.Network(lambda inputs: nets.dense(mix(inputs.joined()), 1, init=init), epochs=0)
    line = mix.__code__.co_firstlineno
    with pytest.raises(graph.GraphError, match=f"pitfalls.py:{line}.* depend on the other rows"):
        fit(table, Y, network)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X, Y, valid=[(X, Y)]), "one .data, label., not a list"),
        (lambda: fit(X, scipy.sparse.csr_array(Y[:, None])), "label cannot be a sparse matrix"),
        (lambda: fit(X, Y, callbacks=lambda environment: None), "must take .step, losses."),
        (lambda: sf.BoostedTrees(max_depth=-1), "for no limit, give None"),
    ],
)
def test_habits_from_other_libraries(call, message):
    with pytest.raises(sf.SettingError, match=message):
        call()
