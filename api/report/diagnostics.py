"""Charts of predictions against labels: ROC and calibration, coverage, or residuals."""

from collections.abc import Sequence

import numpy as np

from ..core.cpu.jit import Array, Floats
from ..core.steps import Scored
from ..objectives import find_objective
from ..tables.schema.schema import Target
from .charts import COLOURS, Chart

_CALIBRATION_BINS = 12
_MAX_OUTPUTS = 4


def draw_diagnostics(target: Target, samples: Sequence[Scored]) -> list[Chart]:
    """Return the charts that suit the objective, from each rank's sample of scored rows."""
    scores = np.concatenate([sample.scores for sample in samples], axis=1)
    labels = np.concatenate([sample.labels for sample in samples], axis=1)
    if not scores.size:
        return []
    weight_parts = [sample.weights for sample in samples if sample.weights is not None]
    weights = np.concatenate(weight_parts) if weight_parts else np.ones(scores.shape[1])
    objective = find_objective(target.objective)
    predictions = objective.link_function.inverse(np.ascontiguousarray(scores))
    if target.classes:
        return _draw_classes(target, predictions, labels[0], weights)
    if target.quantiles:
        chart = Chart("Coverage", "quantile", "share of labels below")
        coverage = [np.average(labels[0] <= quantile, weights=weights) for quantile in predictions]
        chart.plot_reference()
        chart.plot(target.quantiles, coverage, marker="o")
        return [chart]
    if not objective.predicts_labels:
        chart = Chart("Labels by score", "score", "mean label")
        chart.plot(*_bin_means(predictions[0], labels[0], weights), marker="o")
        return [chart]
    charts = []
    for output, name in enumerate(target.output_names[:_MAX_OUTPUTS]):
        charts += _draw_residuals(name, predictions[output], labels[output], weights)
    return charts


def roc_curve(probabilities: Floats, is_positive: Array, weights: Floats) -> tuple[Floats, Floats]:
    """Return the false and the true positive rate at each distinct threshold."""
    order = np.argsort(-probabilities)
    is_last = np.append(np.diff(probabilities[order]) != 0, True)
    sums = (np.cumsum((weights * side)[order])[is_last] for side in (~is_positive, is_positive))
    false_rate, true_rate = (np.append(0.0, running / running[-1]) for running in sums)
    return false_rate, true_rate


def _bin_means(x: Floats, y: Array, weights: Floats) -> tuple[Floats, Floats]:
    """Return the means of both in bins of `x` of about equal size. Equal values share a bin."""
    edges = np.quantile(x, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    totals = np.bincount(bins, weights)
    return np.bincount(bins, x * weights) / totals, np.bincount(bins, y * weights) / totals


def _draw_classes(
    target: Target, probabilities: Array, labels: Floats, weights: Floats
) -> list[Chart]:
    """Draw ROC and calibration for each of the most frequent classes, against the rest."""
    roc = Chart("ROC", "false positive rate", "true positive rate")
    calibration = Chart("Calibration", "predicted probability", "observed share")
    roc.plot_reference()
    calibration.plot_reference()
    counts = np.bincount(labels.astype(int), minlength=len(probabilities))
    for k in [1] if len(counts) == 2 else sorted(np.argsort(-counts)[: len(COLOURS)]):
        name, is_positive = str(target.classes[k]), labels == k
        calibration.plot(*_bin_means(probabilities[k], is_positive, weights), name, marker="o")
        if 0 < counts[k] < len(labels):
            roc.plot(*roc_curve(probabilities[k], is_positive, weights), name)
        else:  # The class has no curve, and keeps its colour.
            roc.plot([], [], name)
    return [roc, calibration]


def _draw_residuals(name: str, predictions: Floats, labels: Floats, weights: Floats) -> list[Chart]:
    """Draw one output's residuals against its predictions, and their histogram."""
    residuals = labels - predictions
    scatter = Chart(f"Residuals of {name}", "prediction", "label minus prediction")
    scatter.plot_reference([predictions.min(), predictions.max()], [0, 0])
    scatter.plot(predictions, residuals, "rows", marker=".", linestyle="", alpha=0.4)
    scatter.plot(*_bin_means(predictions, residuals, weights), "mean", marker="o")
    low, high = np.quantile(residuals, [0.005, 0.995])
    margin = max(high - low, abs(high) * 1e-6, 1e-100) / 100
    sums, edges = np.histogram(residuals, 40, (low - margin, high + margin), weights=weights)
    histogram = Chart("The middle 99% of them", "label minus prediction", "share of rows")
    histogram.axes.stairs(sums / weights.sum(), edges, fill=True, color=COLOURS[0])
    return [scatter, histogram]
