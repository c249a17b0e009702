import math

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from stampflow.accumulators.exchange import Exchange
from stampflow.core.cpu.threads import ThreadPool
from stampflow.core.settings import ObjectiveSettings
from stampflow.objectives import make_objective
from stampflow.tables.schema.kinds import Kind
from stampflow.tables.schema.schema import Column, Target
from stampflow.tables.shards.targets import Targets
from support import run_ranks


def measure(classifies, scores, labels, weights, cuts=()):
    """Measure with the rows cut over ranks, and check that all the ranks agree."""
    shards = np.split(np.arange(len(labels)), cuts)
    name = "multiclass" if len(scores) > 1 else "binary" if classifies else "squared_error"
    target = Target(Column("y", Kind.NUMBER), name, tuple(range(max(len(scores), 2) * classifies)))

    def on_rank(group):
        rows = shards[group.rank]
        shard = Targets(
            labels[None, rows].astype(float), None if weights is None else weights[rows]
        )
        with ThreadPool(1 + group.rank % 2) as pool:
            meter = make_objective(target, ObjectiveSettings(), shard, Exchange(group, 0), pool)
            return meter.measure(np.ascontiguousarray(scores[:, rows]))

    results = run_ranks(len(shards), on_rank)
    assert all(repr(result) == repr(results[0]) for result in results)
    return results[0]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("decimals", [-2, 0, 1, 12], ids=["all tied", "few", "many", "no ties"])
def test_binary_metrics_equal_scikit_learns_on_any_sharding(weighted, decimals):
    rng = np.random.default_rng(0)
    labels = rng.random(40_000) < 0.3
    scores = np.round(labels + rng.normal(size=(1, len(labels))), decimals)
    weights = 10 ** rng.uniform(-3, 3, len(labels)) if weighted else None
    found = measure(True, scores, labels, weights)
    assert measure(True, scores, labels, weights, [0, 7, 7, 35_000]) == found
    p = special.expit(scores[0])
    wanted = {
        "auc": metrics.roc_auc_score(labels, p, sample_weight=weights),
        "log_loss": metrics.log_loss(labels, p, sample_weight=weights),
        "accuracy": metrics.accuracy_score(labels, p > 0.5, sample_weight=weights),
    }
    assert found == pytest.approx(wanted, rel=1e-12)


def test_multiclass_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(0, 4, 3000), rng.random(3000)
    scores = rng.normal(size=(4, 3000)) + (labels == np.arange(4)[:, None])
    p = special.softmax(scores, axis=0).T
    wanted = {
        "auc": metrics.roc_auc_score(labels, p, sample_weight=weights, multi_class="ovr"),
        "log_loss": metrics.log_loss(labels, p, sample_weight=weights),
        "accuracy": metrics.accuracy_score(labels, p.argmax(axis=1), sample_weight=weights),
    }
    assert measure(True, scores, labels, weights, [1, 900]) == pytest.approx(wanted, rel=1e-12)


def test_regression_metrics_equal_scikit_learns():
    labels, scores, weights = np.random.default_rng(0).lognormal(0, 3, (3, 3000))
    wanted = {
        "rmse": metrics.root_mean_squared_error(labels, scores, sample_weight=weights),
        "mae": metrics.mean_absolute_error(labels, scores, sample_weight=weights),
    }
    found = measure(False, scores[None], labels, weights)
    assert found == pytest.approx(wanted, rel=1e-12)
    assert measure(False, scores[None], labels, weights, [1000, 1001]) == found


def test_the_auc_of_one_class_is_undefined():
    assert math.isnan(measure(True, np.zeros((1, 5)), np.ones(5), None, [2])["auc"])
