"""Held-out loss beside the peers, and when 16 bits are too few. The benchmarks have more tables."""

import numpy as np
import pytest
import xgboost
from sklearn import datasets, metrics

import stampflow as sf
from stampflow.demo import split_flights
from stampflow.trees.backends import precision
from stampflow.trees.backends.cpu import quantize
from support import fit

pytestmark = pytest.mark.slow

SHARED = {"n_estimators": 100, "learning_rate": 0.1, "max_depth": 6, "reg_lambda": 1, "n_jobs": 1}
LIGHTGBM = {
    **SHARED,
    "num_leaves": 64,
    "min_child_samples": 1,
    "min_child_weight": 1,
    "verbose": -1,
}


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", ["breast_cancer", "diabetes", "iris", "wine"])
def test_level_with_the_worse_peer_on_small_tables(name):
    """On a few hundred rows, moving a bin's edge moves the loss by several percent."""
    try:
        import lightgbm
    except OSError as error:
        pytest.skip(f"LightGBM needs the system's OpenMP library: {error}")
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    kind, losses = "Regressor" if name == "diabetes" else "Classifier", []
    objective = {"diabetes": "squared_error", "breast_cancer": "binary"}.get(name, "multiclass")
    for split in range(5):
        is_held_out = np.arange(len(y)) % 5 == split
        models = (
            fit(x[~is_held_out], y[~is_held_out], sf.BoostedTrees(objective=objective)),
            getattr(xgboost, f"XGB{kind}")(**SHARED).fit(x[~is_held_out], y[~is_held_out]),
            getattr(lightgbm, f"LGBM{kind}")(**LIGHTGBM).fit(x[~is_held_out], y[~is_held_out]),
        )
        losses.append(
            [
                metrics.root_mean_squared_error(y[is_held_out], model.predict(x[is_held_out]))
                if name == "diabetes"
                else metrics.log_loss(y[is_held_out], model.predict_proba(x[is_held_out]))
                for model in models
            ]
        )
    ours, *peers = np.mean(losses, axis=0)
    assert ours <= 1.03 * max(peers)


@pytest.mark.filterwarnings("ignore:categories not seen")
def test_the_flights_reach_the_peers_auc():
    training, held_out = split_flights()
    assert len(training) + len(held_out) == 327_346
    model = fit(training, "late", sf.BoostedTrees(rounds=200, max_depth=8))
    auc = metrics.roc_auc_score(held_out["late"], model.predict_proba(held_out)[:, 1])
    assert auc > 0.788
    assert model.evaluate(held_out)["auc"] == pytest.approx(auc, rel=1e-12)


def spoil(case, n_rows):
    """Return a table with an outlier or skewed weights, and a clean table to measure on."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows + 5000, 5))
    y = np.sin(2 * x[:, 0]) + x[:, 1] + 0.1 * rng.normal(size=len(x))
    y = 1.0 * (y > 0) if case == "binary weights" else y
    weights = None
    if case == "outlier":
        y[0], x[0, 4] = 1e6, 10
    else:
        weights = np.where(np.arange(n_rows) < 3, 1e6, 1.0)
        x[:3, 4] = 10
    return (x[:n_rows], y[:n_rows], weights), (x[n_rows:], y[n_rows:])


@pytest.mark.parametrize(
    ("case", "n_rows"),
    [("outlier", 20_000), ("weights", 2000), ("binary weights", 2000)],
)
def test_outliers_and_skewed_weights_cost_nothing_beside_precise_sums(case, n_rows, monkeypatch):
    (x, y, weights), (clean_x, clean_y) = spoil(case, n_rows)

    def clean_error(*, force=None):
        if force is not None:
            monkeypatch.setattr(precision, "_WIDEST_PACKED_WEIGHTS", np.inf)
            monkeypatch.setattr(quantize.Quantizer, "_is_too_coarse", lambda *_: force == "precise")
        settings = sf.BoostedTrees(rounds=60, learning_rate=0.3, l2=0.1)
        model = fit(x, y, settings, weight=weights, workers=2)
        predicted = model.predict_proba(clean_x)[:, 1] if model.classes else model.predict(clean_x)
        return np.quantile(np.abs(predicted - clean_y), 0.9)

    chosen, precise, packed = (
        clean_error(),
        clean_error(force="precise"),
        clean_error(force="packed"),
    )
    assert chosen <= 1.02 * precise
    assert packed > 1.05 * precise  # Or this table would prove nothing.


def test_ordinary_regression_stays_packed(monkeypatch):
    monkeypatch.setattr(
        quantize, "_round_precisely", lambda *_: pytest.fail("precise sums were used")
    )
    x = np.random.default_rng(0).normal(size=(5000, 3))
    assert fit(x[:, :2], x.sum(axis=1), sf.BoostedTrees(rounds=30)).metrics["rmse"] < 1


@pytest.mark.parametrize("factor", [2.0**-200, 2.0**200])
def test_the_labels_scale_does_not_matter(factor):
    x = np.random.default_rng(0).normal(size=(500, 3))
    y = x[:, 0] * x[:, 1]
    np.testing.assert_array_equal(fit(x, y * factor).predict(x), fit(x, y).predict(x) * factor)


def test_sampling_takes_the_stated_shares():
    x = np.random.default_rng(0).normal(size=(20_000, 10))
    settings = sf.BoostedTrees(rounds=6, subsample=0.25, colsample=0.3)
    nodes = fit(x, x.sum(axis=1), settings)._learned.nodes.to_pandas().groupby("tree")
    assert nodes["cover"].first().between(4700, 5300).all()
    assert nodes["cover"].first().nunique() > 1
    used = [frozenset(features) - {-1} for _, features in nodes["feature"]]
    assert {len(features) for features in used} == {3}
    assert len(set(used)) > 3


def test_rows_left_out_of_a_sample_are_scored_too():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    model = fit(x, x[:, 0] > x[:, 1])
    assert model.metrics == model.evaluate(x, x[:, 0] > x[:, 1])


def test_a_diverging_job_stops_and_names_the_round():
    x = np.arange(20.0)[:, None]
    with pytest.raises(sf.TrainingError, match=r"diverged in round \d+"):
        fit(x, x[:, 0], sf.BoostedTrees(learning_rate=1e6), workers=2)
