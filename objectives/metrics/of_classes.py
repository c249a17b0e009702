"""The metrics of a classifier. Beyond two classes, most are the mean of one against the rest."""

from collections.abc import Iterator

import numpy as np

from ...core.cpu.jit import Floats, Ints
from .base import Metric, Predicted, average
from .curves import SortedScores


def _sort_by_class(p: Predicted) -> Iterator[SortedScores]:
    # A rank with no rows may not know whether the others have weights.
    is_weighted = p.exchange.max(np.array([p.rows.is_weighted]))[0]
    weights = p.rows.integer_weights if is_weighted else None
    for k in [1] if len(p.predictions) == 2 else range(len(p.predictions)):
        yield SortedScores(p.exchange, p.predictions[k], p.labels[0] == k, weights)


def _weigh_outcomes(p: Predicted) -> Ints:
    """Return for each class the weight that has it, that is predicted as it, and both."""
    labels, guesses = p.labels[0].astype(np.int64), p.predictions.argmax(axis=0)
    weights, sums = p.rows.integer_weights, np.zeros((3, len(p.predictions)), np.int64)
    np.add.at(sums[0], labels, weights)
    np.add.at(sums[1], guesses, weights)
    np.add.at(sums[2], labels, weights * (labels == guesses))
    return p.exchange.sum(sums)


def _accuracy(p: Predicted) -> float:
    return p.rows.mean(lambda at: 1.0 * (p.predictions[:, at].argmax(axis=0) == p.labels[0, at]))


def _f1(p: Predicted) -> float:
    outcomes = _weigh_outcomes(p).T.tolist()
    if len(outcomes) == 2:
        actual, predicted, both = outcomes[1]
        return float(2 * both / (actual + predicted or 1))
    return average([2 * both / (a + b) for a, b, both in outcomes if a + b])


def _balanced_accuracy(p: Predicted) -> float:
    return average([both / actual for actual, _, both in _weigh_outcomes(p).T.tolist() if actual])


def _brier(p: Predicted) -> float:
    classes = [1] if len(p.predictions) == 2 else range(len(p.predictions))

    def sum_classes(rows: slice) -> Floats:
        errors = (p.predictions[k, rows] - (p.labels[0, rows] == k) for k in classes)
        return np.asarray(sum(map(np.square, errors)))

    return p.rows.mean(sum_classes)


CLASS_METRICS = {
    "auc": Metric(lambda p: average([*map(SortedScores.compute_auc, _sort_by_class(p))]), -1),
    "pr_auc": Metric(lambda p: average([*map(SortedScores.compute_pr_auc, _sort_by_class(p))]), -1),
    "accuracy": Metric(_accuracy, -1),
    "balanced_accuracy": Metric(_balanced_accuracy, -1),
    "f1": Metric(_f1, -1),
    "brier": Metric(_brier),
}
