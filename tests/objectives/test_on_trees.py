"""The objectives beside scikit-learn's metrics, finite differences and plain NumPy."""

import itertools
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy import optimize, special
from sklearn import metrics

import stampflow as sf
import stampflow.graph as sg
from stampflow.accumulators.exchange import Exchange
from stampflow.core.cpu.threads import ThreadPool
from stampflow.objectives.weighted_rows import WeightedRows
from support import fit, run_ranks, write

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(1500, 4)), RNG.uniform(0.5, 2, 1500)
SIGNAL = 0.6 * X[:, 0] + 0.5 * np.sin(2 * X[:, 1]) * X[:, 2]
Y, COUNTS = SIGNAL + RNG.standard_t(3, 1500), RNG.poisson(np.exp(SIGNAL))
AMOUNTS, HIGH = RNG.gamma(2, np.exp(SIGNAL)), Y > 0
#: A stump on a column of two values has known leaves.
HALVES, STUMP = 1.0 * (X[:, :1] > 0), sf.BoostedTrees(rounds=1, max_depth=1, learning_rate=1, l2=0)


def weighted_quantile(values, share, weights):
    return np.quantile(values, share, weights=weights, method="inverted_cdf")


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_global_quantiles_are_numpys(share):
    values = np.concatenate([Y * 10.0 ** RNG.integers(-9, 9, 1500), COUNTS - 1.0, [-0.0, 1e308]])
    weights, groups = RNG.integers(1, 9, len(values)), RNG.integers(-1, 5, len(values))

    def find(group):
        own = np.array_split(np.arange(len(values)), [0, 900])[group.rank]
        rows = WeightedRows(len(own), 1.0 * weights[own], Exchange(group, 0), ThreadPool(1))
        return rows.quantile_by_group(values[own], groups[own], 6, share)

    wanted = [weighted_quantile(values[groups == g], share, weights[groups == g]) for g in range(5)]
    np.testing.assert_array_equal(run_ranks(3, find), [[*wanted, 0]] * 3)


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({"objective": "absolute_error"}, [0.5]),
        ({"objective": "quantile", "quantiles": (0.2, 0.7)}, [0.2, 0.7]),
        (
            {"objective": "quantile", "quantiles": (0.2, 0.7), "multiclass": "diagonal_hessian"},
            [0.2, 0.7],
        ),
    ],
)
def test_leaves_are_global_quantiles(changes, shares):
    found = fit(HALVES, Y, replace(STUMP, **changes), weight=W, workers=3).predict(
        np.array([[0], [1]])
    )
    halves = [HALVES[:, 0] == half for half in (0, 1)]
    wanted = [weighted_quantile(Y[rows], shares, W[rows]) for rows in halves]
    np.testing.assert_allclose(found.reshape(2, -1), wanted, rtol=1e-12)


def test_quantiles_never_cross_and_cover_their_share():
    shares = (0.1, 0.45, 0.5, 0.9)
    model = fit(X, Y, sf.BoostedTrees(objective="quantile", quantiles=shares, max_depth=3))
    assert (np.diff(model.predict_raw(X)) < 0).any()
    found = model.predict(X)
    assert (np.diff(found) >= 0).all()
    np.testing.assert_allclose((Y[:, None] <= found).mean(axis=0), shares, atol=0.03)
    losses = [
        metrics.mean_pinball_loss(Y, p, alpha=a) for p, a in zip(found.T, shares, strict=True)
    ]
    assert model.metrics == {"pinball": pytest.approx(np.mean(losses))}


def mean_tweedie(power):
    return lambda y, s, w: metrics.mean_tweedie_deviance(y, np.exp(s), sample_weight=w, power=power)


@pytest.mark.parametrize(
    ("changes", "labels", "name", "measure"),
    [
        ({"objective": "poisson"}, COUNTS, "poisson_deviance", mean_tweedie(1)),
        ({"objective": "gamma"}, AMOUNTS, "gamma_deviance", mean_tweedie(2)),
        (
            {"objective": "tweedie", "tweedie_power": 1.3},
            AMOUNTS * COUNTS,
            "tweedie_deviance",
            mean_tweedie(1.3),
        ),
        (
            {"objective": "huber", "huber_delta": 0.7},
            Y,
            "huber",
            lambda y, s, w: np.average(special.huber(0.7, y - s), weights=w),
        ),
        ({}, Y, "rmse", lambda y, s, w: metrics.root_mean_squared_error(y, s, sample_weight=w)),
        (
            {},
            HIGH,
            "log_loss",
            lambda y, s, w: metrics.log_loss(y, special.expit(s), sample_weight=w),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_stumps_reach_the_least_loss_with_weights_and_offsets(changes, labels, name, measure):
    offsets = 0.3 * X[:, 3]
    model = fit(HALVES, labels, replace(STUMP, rounds=40, **changes), weight=W, offset=offsets)
    scores = model.predict_raw(HALVES, offset=offsets)
    assert model.metrics[name] == pytest.approx(measure(labels, scores, W))

    def loss_of(pair):
        return measure(labels, pair[0] + pair[1] * HALVES[:, 0] + offsets, W)

    assert model.metrics[name] == pytest.approx(optimize.minimize(loss_of, [0, 0]).fun, rel=1e-5)
    start = optimize.minimize_scalar(lambda constant: loss_of([constant, 0])).x
    assert model.inspect()["base_scores"] == [
        pytest.approx(start, abs=0.02 if name == "huber" else 1e-5)
    ]


@pytest.mark.parametrize(
    ("objective", "value", "rule"),
    [("poisson", -1, "0 or more"), ("gamma", 0, "above 0"), ("lambdarank", 32, "a grade")],
)
def test_a_label_outside_the_objectives_range_is_refused_with_its_row(objective, value, rule):
    table = pa.table({"x": [1, 2, 3], "y": [1, 2, value]})
    query = [0, 0, 0] if objective == "lambdarank" else None
    with pytest.raises(sf.DataError, match=f"column 'y', row 3: .*{rule}"):
        fit(table, "y", sf.BoostedTrees(objective=objective), query=query)


def test_an_offset_column_is_needed_at_prediction_and_is_no_feature():
    table = pa.table({"x": X[:, 0], "exposure": X[:, 1], "y": COUNTS})
    model = fit(table, "y", sf.BoostedTrees(objective="poisson", rounds=3), offset="exposure")
    assert model.features == ["x"]
    plain = model.predict(table.select(["x"]), offset=np.zeros(1500))
    np.testing.assert_allclose(model.predict(table), plain * np.exp(X[:, 1]))
    with pytest.raises(sf.DataError, match="has no column 'exposure'"):
        model.predict(table.select(["x"]))


def test_several_labels_are_the_models_of_each():
    table, settings = pa.table({"a": X[:, 0], "y": Y, "n": COUNTS}), sf.BoostedTrees(rounds=5)
    model = fit(table, ["y", "n"], settings)
    singles = [fit(X[:, :1], labels, settings).predict(X[:, :1]) for labels in (Y, COUNTS)]
    np.testing.assert_allclose(model.predict(table).T, singles, atol=1e-9)
    assert fit(X[:, :1], np.column_stack([Y, COUNTS]), settings).fingerprint == model.fingerprint
    errors = model.predict(table) - np.column_stack([Y, COUNTS])
    assert model.evaluate(table)["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))


@pytest.mark.parametrize("given", [{True: 3}, {"true": 3}, "balanced"])
def test_class_weights_are_row_weights_that_the_metrics_ignore(given):
    labels, settings = Y > 1, sf.BoostedTrees(rounds=5)
    factors = len(Y) / (2 * np.bincount(labels)) if given == "balanced" else np.array([1.0, 3.0])
    model = fit(X, labels, replace(settings, class_weight=given))
    assert model.fingerprint == fit(X, labels, settings, weight=factors[1 * labels]).fingerprint
    assert model.metrics == model.evaluate(X, labels)


GRADES, QUERIES = np.digitize(SIGNAL + 0.3 * Y, [0, 0.7, 1.4]), RNG.integers(0, 60, 1500)
RANKER = sf.BoostedTrees(objective="lambdarank", rounds=15, max_depth=3, ndcg_at=5)


def test_ndcg_is_scikit_learns_with_ties_and_rises():
    found = []
    for rounds in (0, 1, 15):
        model = fit(X, GRADES, replace(RANKER, rounds=rounds), query=QUERIES)
        gains, scores = 2.0**GRADES - 1, model.predict(X)
        each = [
            metrics.ndcg_score([gains[q == QUERIES]], [scores[q == QUERIES]], k=5)
            for q in range(60)
        ]
        assert model.metrics == {"ndcg": pytest.approx(np.mean(each))}
        found.append(model.metrics["ndcg"])
    assert found[0] < found[1] < found[2] > 0.8


def test_a_query_spread_over_files_and_workers_stays_whole(tmp_path):
    """Each file has half of each query, all of one grade: only a whole query has a pair."""
    x = np.random.default_rng(1).normal(size=(2, 200))
    for grade, kind in enumerate(["csv", "parquet"]):
        queries = np.random.default_rng(grade).permutation(200) % 50
        table = pa.table({"x": x[grade] + 2 * grade, "q": queries * 1.0, "y": [grade] * 200})
        write(table, tmp_path / f"{grade}.{kind}")
    model = fit(tmp_path, "y", replace(RANKER, min_child_weight=0.1), query="q", workers=2)
    assert model.features == ["x"]
    assert model.metrics["ndcg"] > 0.9
    assert fit(tmp_path, "y", model.settings, query="q").fingerprint == model.fingerprint


def test_early_stopping_keeps_the_highest_ndcg():
    seen, valid = [], (X[1000:], GRADES[1000:], None, None, QUERIES[1000:])
    settings = replace(RANKER, rounds=300, early_stopping=5)
    watch = lambda _, losses: seen.append(losses["ndcg"])  # noqa: E731
    model = fit(
        X[:1000], GRADES[:1000], settings, query=QUERIES[:1000], valid=valid, callbacks=watch
    )
    assert (model.metrics["ndcg"], model.inspect()["rounds"]) == (max(seen), len(seen) - 5)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (lambda y, s: sg.softplus(s) - y * s, HIGH),
        (lambda y, s: sg.sum((y - s) ** 2, axis=1) / 2, np.column_stack([Y, COUNTS])),
    ],
)
def test_a_loss_written_in_ops_gives_the_built_in_model(loss, labels, tmp_path):
    settings = sf.BoostedTrees(rounds=4, max_depth=3)
    fit(X, labels, replace(settings, objective=loss), weight=W).save(tmp_path / "m")
    model, wanted = sf.load(tmp_path / "m"), fit(X, labels, settings, weight=W)
    np.testing.assert_allclose(model.predict(X), wanted.predict_raw(X), atol=1e-7)
    assert model.evaluate(X, labels, weight=W) == model.metrics


@pytest.mark.parametrize(
    "loss",
    [lambda y, s: sg.abs(y - s), lambda y, s: sg.log1p((y - s) ** 2)],
    ids=["flat", "concave"],
)
def test_a_hessian_that_is_not_positive_still_descends(loss):
    seen, outliers = [], Y + 1e4 * (X[:, 3] > 2)
    settings = sf.BoostedTrees(objective=loss, rounds=40, max_depth=3, min_leaf_rows=100)
    model = fit(
        X[:, :3], outliers, settings, callbacks=lambda _, losses: seen.append(losses["loss"])
    )
    assert all(after < before for before, after in itertools.pairwise(seen))
    assert np.std(model.predict(X[:, :3]) - SIGNAL) < 0.6 * np.std(SIGNAL)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda y, s: sg.mean((y - s) ** 2), sf.SettingError, "depends on that row alone"),
        (lambda y, s: (y - s + sg.mean(s)) ** 2, sf.SettingError, "depends on that row alone"),
        (lambda y, s: (sg.relu(s - y), s), sf.SettingError, "must return one symbol"),
        (lambda y, s: np.exp(s) - y * s, sf.SettingError, "stampflow.graph ops"),
        (lambda y, s: (y - s * sg.variable("k")) ** 2, sf.SettingError, "label and score alone"),
        (lambda y, s: sg.sqrt(y - s), sf.TrainingError, "has the gradient nan .* at label"),
    ],
)
def test_a_loss_that_cannot_work_says_why(loss, error, message):
    with pytest.raises(error, match=message):
        fit(X, Y, sf.BoostedTrees(objective=loss))
