"""Exact metrics over the rows of all ranks."""

import math

import numpy as np

from ..core.jit import Floats, Floats2, Ints, Out, kernel
from ..core.portable import exp, log, softplus, to_probabilities
from .auc import global_auc
from .exchange import Exchange


class Metrics:
    """Measures scores of shape (outputs, rows) against this rank's labels and weights.

    For a classifier, labels are class numbers. All ranks make the same calls and get the same
    values, which do not depend on how the rows are spread.
    """

    def __init__(
        self, exchange: Exchange, classifies: bool, labels: Floats, weights: Floats | None
    ) -> None:
        self.loss_name = "log_loss" if classifies else "rmse"
        self._exchange = exchange
        self._classifies = classifies
        self._labels = labels
        self._weights = weights
        counts = np.array([float(len(labels))])
        self._total_weight = exchange.sum_floats([counts if weights is None else weights])[0]

    def mean(self, values: Floats) -> float:
        """Return the weighted mean of a value per row."""
        weighted = values if self._weights is None else values * self._weights
        return float(self._exchange.sum_floats([weighted])[0] / self._total_weight)

    def loss(self, scores: Floats2) -> float:
        if not self._classifies:
            with np.errstate(over="ignore"):
                return math.sqrt(self.mean(np.square(scores[0] - self._labels)))
        losses = np.empty(len(self._labels))
        _fill_log_losses(scores, self._labels, losses)
        return self.mean(losses)

    def measure(self, scores: Floats2) -> dict[str, float]:
        """Return every metric. With more than two classes, AUC is the mean of one-against-rest."""
        if not self._classifies:
            return {"rmse": self.loss(scores), "mae": self.mean(np.abs(scores[0] - self._labels))}
        probabilities = to_probabilities(scores)
        weights = self._integer_weights()
        classes = [1] if len(probabilities) == 2 else range(len(probabilities))
        aucs = [
            global_auc(self._exchange, probabilities[k], self._labels == k, weights)
            for k in classes
        ]
        defined = [auc for auc in aucs if not math.isnan(auc)]
        correct = probabilities.argmax(axis=0) == self._labels
        return {
            "auc": math.fsum(defined) / len(defined) if defined else math.nan,
            "log_loss": self.loss(scores),
            "accuracy": self.mean(correct.astype(np.float64)),
        }

    def _integer_weights(self) -> Ints:
        """Return the weights on the finest scale on which their total fits an int64."""
        if self._weights is None:
            return np.ones(len(self._labels), np.int64)
        exponent = 61 - math.frexp(self._total_weight)[1]
        return np.rint(np.ldexp(self._weights, exponent)).astype(np.int64)


@kernel
def _fill_log_losses(scores: Floats2, labels: Floats, losses: Out[Floats]) -> None:
    if len(scores) == 1:
        for i in range(len(labels)):
            losses[i] = softplus(scores[0, i] * (1.0 - 2.0 * labels[i]))
        return
    for i in range(len(labels)):
        top = scores[0, i]
        for k in range(1, len(scores)):
            top = max(top, scores[k, i])
        total = 0.0
        for k in range(len(scores)):
            total += exp(scores[k, i] - top)
        losses[i] = log(total) + (top - scores[int(labels[i]), i])
