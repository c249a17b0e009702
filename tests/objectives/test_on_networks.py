"""Networks have every objective that gives each row a loss."""

import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from sklearn import metrics

import stampflow as sf
import stampflow.graph as sg
from stampflow.core.settings import ObjectiveSettings
from stampflow.objectives.base import OBJECTIVES, LossInputs
from stampflow.objectives.regression import Regression
from support import fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4000, 3))
MEAN = 50 * np.exp(0.5 * X[:, 0] - 0.3 * X[:, 1])
POSITIVE = RNG.gamma(4, MEAN / 4)
SMALL = sf.MLP(
    hidden=(16,),
    epochs=12,
    batch_size=100,
    micro_batches=4,
    optimizer=sf.nets.Adam(sf.nets.Cosine(0.01)),
)

TABULAR = sf.TabularNet(members=4, hidden=(16,), epochs=8, batch_size=100, micro_batches=2)


def log_cosh(label, score):
    return sg.softplus(2 * (score - label / 50)) - (score - label / 50)


def pinball(y, predicted):
    return np.mean(
        [
            metrics.mean_pinball_loss(y, p, alpha=q)
            for q, p in zip((0.1, 0.9), predicted.T, strict=True)
        ]
    )


def huber(y, predicted):
    error = np.abs(y - predicted)
    return np.mean(np.where(error < 5, error**2 / 2, 5 * (error - 2.5)))


CASES = {
    "poisson": ({}, RNG.poisson(MEAN), "poisson_deviance", metrics.mean_poisson_deviance),
    "gamma": ({}, POSITIVE, "gamma_deviance", metrics.mean_gamma_deviance),
    "tweedie": (
        {"tweedie_power": 1.3},
        POSITIVE * (RNG.random(len(X)) < 0.7),
        "tweedie_deviance",
        lambda y, p: metrics.mean_tweedie_deviance(y, p, power=1.3),
    ),
    "absolute_error": ({}, POSITIVE, "mae", metrics.mean_absolute_error),
    "huber": ({"huber_delta": 5}, POSITIVE, "huber", huber),
    "quantile": ({"quantiles": (0.1, 0.9)}, POSITIVE, "pinball", pinball),
    "squared_error": (
        {},
        np.c_[POSITIVE, 1e3 + 40 * X[:, 2]],
        "rmse",
        lambda y, p: np.sqrt(np.mean((y - p) ** 2)),
    ),
    log_cosh: (
        {},
        POSITIVE,
        "loss",
        lambda y, p: np.mean(np.logaddexp(p - y / 50, y / 50 - p)),
    ),
}


def test_every_regression_has_a_case():
    assert {name for name, kind in OBJECTIVES.items() if issubclass(kind, Regression)} <= set(CASES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "objective"),
    [
        *((SMALL, objective) for objective in CASES),
        *((TABULAR, objective) for objective in ("tweedie", "quantile", "squared_error", log_cosh)),
    ],
)
def test_it_learns_as_well_as_trees_on_any_workers_and_after_saving(tmp_path, network, objective):
    options, y, metric, twin = CASES[objective]
    settings, rows = replace(network, objective=objective, **options), slice(3000)
    valid = X[3000:], y[3000:]
    model = fit(X[rows], y[rows], settings, valid=valid)
    predicted = model.predict(valid[0])
    assert model.metrics[metric] == pytest.approx(twin(valid[1], predicted), rel=1e-9)
    assert model.evaluate(*valid) == model.metrics
    trees = sf.BoostedTrees(objective=objective, max_depth=3, **options)
    assert model.metrics[metric] < 1.02 * fit(X[rows], y[rows], trees, valid=valid).metrics[metric]

    again = fit(X[rows], y[rows], replace(settings, stages=2), valid=valid, workers=4)
    assert (again.fingerprint, again.metrics) == (model.fingerprint, model.metrics)
    model.save(tmp_path / "model")
    for restored in sf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert restored.settings == settings
        assert restored.evaluate(*valid) == model.metrics
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(["predict"], {"features": valid[0]})
    assert exported == pytest.approx(predicted, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("name", [name for name in CASES if isinstance(name, str)])
def test_the_graph_of_a_loss_has_the_gradient_of_its_metric(name):
    options, _, _, twin = CASES[name]
    settings, link = ObjectiveSettings(objective=name, **options), OBJECTIVES[name].link_function
    y = POSITIVE[:6, None] / 10
    scores = np.sort(RNG.uniform(0.5, 3, (6, len(options.get("quantiles", [0])))))
    symbols = sg.variable("scores", scores.shape), sg.constant(y, dtype="float32")
    loss = sg.sum(OBJECTIVES[name].build_loss(LossInputs(*symbols, settings, np.ones(1))))
    (gradient,) = sg.grad(loss, "scores").simple_bind("null", scores=scores.astype("f4")).forward()

    def measure(at):
        value = twin(y[:, 0], link.inverse(np.ascontiguousarray(at.T)).T.squeeze())
        return value**2 if name == "squared_error" else value

    steps = 1e-6 * np.eye(scores.size).reshape(-1, *scores.shape)
    wanted = np.array([measure(scores + step) - measure(scores - step) for step in steps])
    unit = [vector / np.linalg.norm(vector) for vector in (gradient.ravel(), wanted)]
    assert unit[0] == pytest.approx(unit[1], abs=1e-4)


@pytest.mark.parametrize(
    "network", [replace(SMALL, epochs=4), pytest.param(TABULAR, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("objective", ["squared_error", "poisson", "multiclass"])
def test_offsets_are_added_to_the_scores(network, objective):
    rng, effect = np.random.default_rng(0), 0.5 * X[:, 0]
    if objective == "squared_error":  # Float32 could not tell these labels from their offsets.
        offset = rng.normal(1e12, 1e9, len(X))
        y = offset + effect + rng.normal(0, 0.1, len(X))
    elif objective == "poisson":
        offset = rng.normal(8, 1, len(X))
        effect -= 5
        y = rng.poisson(np.exp(offset + effect))
    else:
        offset = rng.normal(size=(len(X), 3))
        y = np.argmax(offset + np.outer(effect, [0, 0, 1]) + rng.gumbel(size=offset.shape), 1)
    settings = replace(network, objective=objective)
    model = fit(X, y, settings, offset=offset)
    learned = model.predict_raw(X, offset=offset) - offset
    learned = learned[:, 2] - learned[:, 0] if objective == "multiclass" else learned
    assert np.abs(learned - effect).mean() < 0.15
    assert model.evaluate(X, y, offset=offset) == model.metrics
    again = fit(X, y, replace(settings, stages=2), offset=offset, workers=4)
    assert (again.fingerprint, again.metrics) == (model.fingerprint, model.metrics)


def test_what_a_network_cannot_do_is_refused():
    with pytest.raises(sf.SettingError, match="only trees have the objective 'lambdarank'"):
        sf.MLP(objective="lambdarank")
    with pytest.raises(sf.SettingError, match="huber_delta is for objective='huber'"):
        sf.MLP(huber_delta=2)
    with pytest.raises(sf.DataError, match="row 2: the label is -1.0; it must be 0 or more"):
        fit(pa.table({"x": [1, 2, 3], "y": [1, -1, 2]}), "y", sf.MLP(objective="poisson"))
