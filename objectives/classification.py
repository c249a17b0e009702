"""The log loss, for two classes or many, and the metrics of a classifier."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..accumulators.exact import round_limbs, sum_to_limbs
from ..accumulators.exchange import Exchange
from ..core.cpu.intrinsics import shared_range, use_widest_vectors
from ..core.cpu.jit import Array, Floats, Floats2, Ints, Ints3, Out, kernel
from ..core.cpu.portable import exp, log, logs, softmax, softplus
from ..tables.shards.targets import Targets
from .base import LEAST_HESSIAN, TASK_ROWS, LossInputs, Objective, XGBoostObjective, apply_weights
from .link_functions import Logit

if TYPE_CHECKING:
    from ..graph import Symbol

_SAMPLES_PER_RANK = 256
_BLOCK_ROWS = 1 << 16

#: One class's scores, ascending, and their weights unless all are 1.
_Side = tuple[Floats, Ints | None]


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

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        inputs = scores, self._rows.labels[0], self._weights, self._factor
        self._pool.run(_differentiate, *inputs, gradients, hessians, peaks)

    def _compute_loss(self, scores: Floats2) -> float:
        def compute_losses(rows: slice) -> Floats:
            losses = np.empty(rows.stop - rows.start)
            _fill_log_losses(scores, self._rows.labels[0], rows.start, losses)
            return losses

        return self._weighted.mean(compute_losses)

    def _compute_metrics(self, scores: Floats2) -> dict[str, float]:
        """Return AUC, log loss and accuracy. Beyond two classes, AUC is the one-vs-rest mean."""
        labels, probabilities = self._rows.labels[0], self.link_function.inverse(scores)
        # A rank with no rows may not know whether the others have weights.
        is_weighted = self._exchange.max(np.array([self._rows.weights is not None]))[0]
        weights = self._weighted.integer_weights if is_weighted else None
        classes = [1] if len(probabilities) == 2 else range(len(probabilities))
        aucs = [global_auc(self._exchange, probabilities[k], labels == k, weights) for k in classes]
        defined = [auc for auc in aucs if not math.isnan(auc)]
        accuracy = self._weighted.mean(
            lambda rows: 1.0 * (probabilities[:, rows].argmax(axis=0) == labels[rows])
        )
        return {
            "auc": math.fsum(defined) / len(defined) if defined else math.nan,
            "log_loss": self._compute_loss(scores),
            "accuracy": accuracy,
        }


class Binary(Classification):
    name = "binary"
    xgboost = XGBoostObjective("binary:logistic")

    @classmethod
    def build_loss(cls, inputs: LossInputs) -> "Symbol":
        from ..graph import sigmoid_cross_entropy

        return sigmoid_cross_entropy(inputs.scores, inputs.labels)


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
    else:
        for i in range(len(losses)):
            top, total = s[i], 0.0
            for k in range(1, len(scores)):
                top = max(top, scores[k, start + i])
            for k in range(len(scores)):
                total += exp(scores[k, start + i] - top)
            losses[i] = log(total) + (top - scores[int(y[i]), start + i])


@kernel
def _differentiate(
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


def global_auc(exchange: Exchange, scores: Floats, positive: Array, weights: Ints | None) -> float:
    """Return the exact AUC, or NaN if a class is absent. A tie counts as one half.

    Each rank takes one range of scores, so equal scores meet on one rank. Weights are integers, so
    the weight below a score does not depend on where the ranges were cut.
    """
    masks = positive, ~positive
    sides = [_sort(scores[rows], None if weights is None else weights[rows]) for rows in masks]
    if exchange.size > 1:
        sampled = scores[:: max(1, len(scores) // _SAMPLES_PER_RANK)]
        samples = np.sort(np.concatenate(exchange.all_gather(np.ascontiguousarray(sampled))))
        splitters = samples[np.arange(1, exchange.size) * len(samples) // exchange.size]
        sides = [_deal(exchange, side, splitters) for side in sides]
    own_totals = [len(values) if masses is None else masses.sum() for values, masses in sides]
    totals = np.stack(exchange.all_gather(np.array(own_totals)))
    (positives, masses), (negatives, negative_masses) = sides
    running = None if negative_masses is None else np.concatenate([[0], negative_masses.cumsum()])
    limbs, earlier = sum_to_limbs(np.empty(0)), totals[: exchange.rank, 1].sum()
    for start in range(0, len(positives), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        ranks = [negatives.searchsorted(positives[rows], side) for side in ("left", "right")]
        below, up_to = ranks if running is None else running[np.array(ranks)]
        beaten = (earlier + below) + 0.5 * (up_to - below)
        limbs += sum_to_limbs(beaten if masses is None else beaten * masses[rows])
    (area,) = round_limbs(exchange.sum(limbs)[None])
    pairs = float(totals[:, 0].sum()) * float(totals[:, 1].sum())
    return min(1.0, float(area) / pairs) if pairs else math.nan


def _sort(scores: Floats, weights: Ints | None) -> _Side:
    """Return scores in ascending order, with their weights. It may sort `scores` in place."""
    if weights is None:
        scores.sort()
        return scores, None
    order = np.argsort(scores)
    return scores[order], weights[order]


def _deal(exchange: Exchange, side: _Side, splitters: Floats) -> _Side:
    scores, weights = side
    cuts = np.searchsorted(scores, splitters)
    scores = np.concatenate(exchange.all_to_all(np.split(scores, cuts)))
    if weights is not None:
        weights = np.concatenate(exchange.all_to_all(np.split(weights, cuts)))
    return _sort(scores, weights)
