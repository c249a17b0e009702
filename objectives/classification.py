"""The log loss, for two classes or many."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import pointer, shared_range, stack_array, use_widest_vectors
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, kernel
from ..core.cpu.portable import SOFTMAX_ROWS, exp, find_tops, log, logs, softmax, softplus
from ..core.steps import Scored
from ..tables.shards.targets import Targets
from .base import (
    LEAST_HESSIAN,
    LOG_LOSS,
    TASK_ROWS,
    GradientFormula,
    LossInputs,
    Objective,
    XGBoostObjective,
    apply_weights,
    count_threads,
)
from .link_functions import Logit
from .metrics.of_classes import CLASS_METRICS

if TYPE_CHECKING:
    from ..graph import Symbol


def sum_classes(rows: Targets, n_classes: int, exchange: Exchange) -> Floats:
    """Return the total weight of each class, over all ranks."""
    labels, weights = rows.labels[0], rows.weights
    if weights is None:
        return exchange.sum(np.bincount(labels.astype(np.int64), minlength=n_classes)) * 1.0
    return exchange.sum_floats([weights[labels == k] for k in range(n_classes)])


class Classification(Objective):
    """What the two classifiers share. Labels are class numbers."""

    loss_name = "log_loss"
    link_function = Logit()
    classifies = True
    metrics = CLASS_METRICS
    default_metrics = "auc", "log_loss", "accuracy"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        n_outputs, strategy = self._target.n_outputs, self._settings.multiclass
        # Trees that know nothing of each other would overshoot: K scores have K - 1 degrees of
        # freedom.
        self._factor = n_outputs / max(n_outputs - 1, 1) if strategy == "tree_per_class" else 1.0
        if strategy == "full_hessian":
            self._n_hessians = n_outputs * (n_outputs + 1) // 2

    def base_score(self) -> Floats:
        totals = sum_classes(self._rows, len(self._target.classes), self._exchange)
        logits = logs(np.maximum(totals, totals.max() * 1e-16))  # A later table may lack a class.
        is_binary = self._target.n_outputs == 1
        start = np.asarray(logits[1:] - logits[0] if is_binary else logits - logits.max())
        return start if self._rows.offsets is None else self._optimize_constant(start)

    @property
    def has_formula(self) -> bool:
        is_diagonal = self._n_hessians == self._target.n_outputs
        return is_diagonal and type(self)._derive is Classification._derive

    def find_formula(self) -> GradientFormula:
        return GradientFormula(LOG_LOSS, np.full(self._target.n_outputs, self._factor), np.zeros(1))

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        inputs = scores, self._rows.labels[0], self._weights, self._factor
        self._pool.run(
            differentiate_log_loss, *inputs, gradients, hessians, peaks, limit=count_threads(scores)
        )

    def _compute_loss(self, scores: Floats2) -> float:
        def compute_losses(rows: slice) -> Floats:
            losses = np.empty(rows.stop - rows.start)
            _fill_log_losses(scores, self._rows.labels[0], rows.start, losses)
            return losses

        return self._weighted.mean(compute_losses)


class Binary(Classification):
    name = "binary"
    xgboost = XGBoostObjective("binary:logistic")

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        from ..graph import sigmoid_cross_entropy

        return sigmoid_cross_entropy(inputs.scores, inputs.labels)


class SoftBinary(Binary):
    """`Binary` for labels between 0 and 1. A row is measured as two, one of each class."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        shares = np.hstack([1 - self._rows.labels[0], self._rows.labels[0]])
        labels = np.repeat([[0.0, 1.0]], self._rows.n_rows, axis=1)
        rows = Targets(labels, shares * np.tile(self._weighted.list_weights(), 2))
        target = replace(self._target, is_soft=False)
        self._twin = Binary(target, self._settings, rows, self._exchange, self._pool)

    def base_score(self) -> Floats:
        start = self._twin.base_score()
        return start if self._rows.offsets is None else self._optimize_constant(start)

    def list_scored(self, scores: Floats2) -> Scored:
        return self._twin.list_scored(np.tile(self._add_offsets(scores), 2))

    def _compute_loss(self, scores: Floats2) -> float:
        return self._twin._compute_loss(np.tile(scores, 2))

    def _compute_named(self, name: str, scores: Floats2) -> float:
        return self._twin._compute_named(name, np.tile(scores, 2))


class Multiclass(Classification):
    name = "multiclass"
    xgboost = XGBoostObjective(
        "multi:softprob", "softmax_multiclass_param", "num_class", "{target.n_outputs}"
    )

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        from ..graph import softmax_cross_entropy

        return softmax_cross_entropy(inputs.scores, inputs.labels)


@kernel
def _fill_log_losses(scores: Floats2, labels: Floats, start: int, losses: Out[Floats]) -> None:
    use_widest_vectors()
    s, y = scores[0, start:], labels[start:]
    if len(scores) == 1:
        for i in range(len(losses)):
            losses[i] = softplus(s[i] * (1.0 - 2.0 * y[i]))
        return
    tops = stack_array(SOFTMAX_ROWS, np.float64)
    for first in range(0, len(losses), SOFTMAX_ROWS):
        totals = losses[first : first + SOFTMAX_ROWS]
        find_tops(scores, start + first, len(totals), tops)
        totals[:] = 0.0
        for k in range(len(scores)):
            row = pointer(scores[k], start + first)
            for i in range(len(totals)):
                totals[i] += exp(row[i] - tops[i])
        for i in range(len(totals)):
            totals[i] = log(totals[i]) + (tops[i] - scores[int(y[first + i]), start + first + i])


@kernel
def differentiate_log_loss(
    thread: int,
    tickets: Out[Ints],
    scores: Floats2,
    labels: Floats,
    weights: Floats,
    factor: float,
    gradients: Out[Floats2],
    hessians: Out[Floats2],
    peaks: Out[Ints3],
) -> None:
    """Write the derivatives of the log loss. Hessians beyond the outputs are the full one's."""
    use_widest_vectors()
    n_outputs, n_rows = scores.shape
    for start in shared_range(tickets, n_rows, TASK_ROWS):
        stop = min(start + TASK_ROWS, n_rows)
        y, w = labels[start:stop], weights[start:stop]
        if n_outputs > 1:
            softmax(scores, start, stop, gradients)
        entry = n_outputs
        for k in range(n_outputs if len(hessians) > n_outputs else 0):
            for j in range(k):
                for i in range(start, stop):
                    weight = weights[i] if len(weights) else 1.0
                    hessians[entry, i] = -gradients[k, i] * gradients[j, i] * weight
                entry += 1
        for k in range(n_outputs):
            s, g, h = scores[k, start:stop], gradients[k, start:stop], hessians[k, start:stop]
            if n_outputs == 1:
                for i in range(len(y)):
                    tail = exp(-abs(s[i]))
                    likelier = 1.0 / (1.0 + tail)
                    g[i] = (likelier if s[i] >= 0.0 else tail * likelier) - y[i]
                    h[i] = max(tail * likelier * likelier, LEAST_HESSIAN)
            else:
                for i in range(len(y)):
                    p = g[i]
                    g[i] = p - (1.0 if y[i] == k else 0.0)
                    h[i] = max(factor * p * (1.0 - p), LEAST_HESSIAN)
            apply_weights(g, h, w, peaks[thread, k])
