"""How predictions compare with labels: ROC and calibration, or residuals."""

from collections.abc import Sequence

import numpy as np

from ..core.cpu.jit import Array, Floats
from ..core.steps import Scored
from ..objectives import find_objective
from ..tables.schema.schema import Target
from .charts import N_COLOURS, Series, plot

_CALIBRATION_BINS = 12
_DIAGONAL = 0, 0, 1, 1


def draw_diagnostics(target: Target, parts: Sequence[Scored]) -> tuple[int, list[str]]:
    """Return the number of rows that they show, and the charts."""
    scores = np.concatenate([part.scores for part in parts], axis=1)
    labels = np.concatenate([part.labels for part in parts], axis=1)
    given = [part.weights for part in parts if part.weights is not None]
    weights = np.concatenate(given) if given else np.ones(scores.shape[1])
    if not len(weights):
        return 0, []
    objective = find_objective(target.objective)
    found, names = (
        objective.link_function.inverse(np.ascontiguousarray(scores)),
        target.output_names,
    )
    if target.classes:
        return len(weights), _draw_classes(target, found, labels[0], weights)
    if target.quantiles:
        covered = [np.average(labels[0] <= own, weights=weights) for own in found]
        axes = ("quantile", "share of labels below")
        series = Series("", target.quantiles, covered, "marked")
        return len(weights), [plot("Coverage", axes, [series], _DIAGONAL)]
    if not objective.predicts_labels:
        series = Series("", *_bin_means(found[0], labels[0], weights), "marked")
        return len(weights), [plot("Labels by score", ("score", "mean label"), [series])]
    charts = [_draw_residuals(*own, weights) for own in zip(names[:4], found, labels, strict=False)]
    return len(weights), [chart for pair in charts for chart in pair]


def trace_roc(probabilities: Floats, is_positive: Array, weights: Floats) -> tuple[Floats, Floats]:
    """Return the false and the true positive rate at each distinct threshold."""
    order = np.argsort(-probabilities)
    is_last = np.append(np.diff(probabilities[order]) != 0, True)
    sums = (np.cumsum((weights * side)[order])[is_last] for side in (~is_positive, is_positive))
    false, true = (np.append(0.0, own / own[-1]) for own in sums)
    return false, true


def _bin_means(x: Floats, y: Array, weights: Floats) -> tuple[list[float], list[float]]:
    """Return the means of both in bins of `x` of about equal size. Equal values share a bin."""
    edges = np.quantile(x, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    xs, ys = (np.bincount(bins, own * weights) / np.bincount(bins, weights) for own in (x, y))
    return xs.tolist(), ys.tolist()


def _draw_classes(
    target: Target, probabilities: Array, labels: Floats, weights: Floats
) -> list[str]:
    """Each of the most frequent classes is shown against the rest."""
    counts = np.bincount(labels.astype(int), minlength=len(probabilities))
    shown = [1] if len(counts) == 2 else sorted(np.argsort(-counts)[:N_COLOURS])
    curves, means = [], []
    for k in shown:
        name, is_own = str(target.classes[k]), labels == k
        means.append(Series(name, *_bin_means(probabilities[k], is_own, weights), "marked"))
        has_both = 0 < counts[k] < len(labels)
        rates = trace_roc(probabilities[k], is_own, weights) if has_both else (np.empty(0),) * 2
        curves.append(Series(name, *rates))
    return [
        plot("ROC", ("false positive rate", "true positive rate"), curves, _DIAGONAL),
        plot("Calibration", ("predicted probability", "observed share"), means, _DIAGONAL),
    ]


def _draw_residuals(name: str, predicted: Floats, labels: Floats, weights: Floats) -> list[str]:
    residuals = labels - predicted
    series = [
        Series("rows", predicted, residuals, "dots"),
        Series("mean", *_bin_means(predicted, residuals, weights), "marked"),
    ]
    level = predicted.min(), 0, predicted.max(), 0
    low, high = np.quantile(residuals, [0.005, 0.995])
    margin = max(high - low, abs(high) * 1e-6, 1e-100) / 100
    sums, edges = np.histogram(residuals, 40, (low - margin, high + margin), weights=weights)
    steps = Series("", np.repeat(edges, 2), [0, *np.repeat(sums / weights.sum(), 2), 0])
    return [
        plot(f"Residuals of {name}", ("prediction", "label minus prediction"), series, level),
        plot("The middle 99% of them", ("label minus prediction", "share of rows"), [steps]),
    ]
