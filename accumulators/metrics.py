"""Exact metrics over the rows of all ranks."""

import math
from collections.abc import Callable

import numpy as np

from ..core.jit import Floats, Floats2, Ints, Out, kernel
from ..core.portable import exp, log, softplus, to_probabilities
from ..core.threads import ThreadPool
from .auc import global_auc
from .exact import round_limbs, sum_to_limbs
from .exchange import Exchange

_BLOCK_ROWS = 1 << 15


class Metrics:
    """Measures scores of shape (outputs, rows) against this rank's labels and weights.

    For a classifier, labels are class numbers. All ranks make the same calls and get the same
    values, which do not depend on how the rows are spread.
    """

    def __init__(
        self,
        classifies: bool,
        labels: Floats,
        weights: Floats | None,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        self.loss_name = "log_loss" if classifies else "rmse"
        self._classifies, self._labels, self._weights = classifies, labels, weights
        self._exchange, self._pool = exchange, pool
        counts = np.array([float(len(labels))])
        self._total_weight = exchange.sum_floats([counts if weights is None else weights])[0]

    def loss(self, scores: Floats2) -> float:
        def find_losses(rows: slice) -> Floats:
            losses = np.empty(rows.stop - rows.start)
            _fill_losses(self._classifies, scores, self._labels, rows.start, losses)
            return losses

        mean = self._mean(find_losses)
        return mean if self._classifies else math.sqrt(mean)

    def measure(self, scores: Floats2) -> dict[str, float]:
        """Return every metric. With more than two classes, AUC is the mean of one-against-rest."""
        labels = self._labels
        if not self._classifies:
            mae = self._mean(lambda rows: np.abs(scores[0, rows] - labels[rows]))
            return {"rmse": self.loss(scores), "mae": mae}
        probabilities, weights = to_probabilities(scores), self._integer_weights()
        classes = [1] if len(probabilities) == 2 else range(len(probabilities))
        aucs = [global_auc(self._exchange, probabilities[k], labels == k, weights) for k in classes]
        defined = [auc for auc in aucs if not math.isnan(auc)]
        accuracy = self._mean(lambda r: 1.0 * (probabilities[:, r].argmax(axis=0) == labels[r]))
        return {
            "auc": math.fsum(defined) / len(defined) if defined else math.nan,
            "log_loss": self.loss(scores),
            "accuracy": accuracy,
        }

    def _mean(self, find_values: Callable[[slice], Floats]) -> float:
        """Return the weighted mean of a value per row, which is found a block of rows at a time."""

        def sum_block(start: int) -> Ints:
            rows = slice(start, min(start + _BLOCK_ROWS, len(self._labels)))
            values = find_values(rows)
            return sum_to_limbs(values if self._weights is None else values * self._weights[rows])

        blocks = self._pool.map(sum_block, range(0, max(len(self._labels), 1), _BLOCK_ROWS))
        (total,) = round_limbs(self._exchange.sum(np.sum(blocks, axis=0))[None])
        return float(total / self._total_weight)

    def _integer_weights(self) -> Ints:
        """Return the weights on the finest scale on which their total fits an int64."""
        if self._weights is None:
            return np.ones(len(self._labels), np.int64)
        exponent = 61 - math.frexp(self._total_weight)[1]
        return np.rint(np.ldexp(self._weights, exponent)).astype(np.int64)


@kernel
def _fill_losses(
    classifies: bool, scores: Floats2, labels: Floats, start: int, losses: Out[Floats]
) -> None:
    """Write the log loss or the squared error of the rows from `start` on."""
    s, y = scores[0, start:], labels[start:]
    if not classifies:
        for i in range(len(losses)):
            losses[i] = (s[i] - y[i]) * (s[i] - y[i])
    elif len(scores) == 1:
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
