"""Exact metrics over the rows of all ranks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ..core.cpu.intrinsics import use_widest_vectors
from ..core.cpu.jit import Floats, Floats2, Ints, Out, kernel
from ..core.cpu.portable import exp, log, softplus, to_probabilities
from ..core.cpu.threads import ThreadPool
from .auc import global_auc
from .exact import round_limbs, sum_to_limbs
from .exchange import Exchange

_BLOCK_ROWS = 1 << 15


class WeightedRows:
    """Means over the rows of all ranks, which do not depend on how the rows are spread."""

    def __init__(
        self, n_rows: int, weights: Floats | None, exchange: Exchange, pool: ThreadPool
    ) -> None:
        self._n_rows, self._weights, self._exchange, self._pool = n_rows, weights, exchange, pool
        counts = np.array([float(n_rows)])
        self.total = float(exchange.sum_floats([counts if weights is None else weights])[0])

    def list_weights(self) -> Floats:
        return np.ones(self._n_rows) if self._weights is None else self._weights

    @functools.cached_property
    def integer_weights(self) -> Ints:
        """The weights, on the finest scale on which their total fits an int64."""
        if self._weights is None:
            return np.ones(self._n_rows, np.int64)
        exponent = 61 - math.frexp(self.total)[1]
        return np.rint(np.ldexp(self._weights, exponent)).astype(np.int64)

    def mean(self, find_values: Callable[[slice], Floats]) -> float:
        """Return the weighted mean of a value per row, which is found a block of rows at a time."""

        def sum_block(start: int) -> Ints:
            rows = slice(start, min(start + _BLOCK_ROWS, self._n_rows))
            values = np.ascontiguousarray(find_values(rows))
            return sum_to_limbs(values if self._weights is None else values * self._weights[rows])

        blocks = self._pool.map(sum_block, range(0, max(self._n_rows, 1), _BLOCK_ROWS))
        (total,) = round_limbs(self._exchange.sum(np.sum(blocks, axis=0))[None])
        return float(total / self.total)

    def mean_by_group(self, values: Floats, groups: Ints, n_groups: int) -> Floats:
        """Leave out group -1. The terms are rounded to 2**-61 of the most that they sum to."""
        peak = self._exchange.max(np.abs(values).max(initial=0.0, keepdims=True))[0]
        weights, sums = self.list_weights(), np.zeros((2, n_groups + 1), np.int64)
        exponents = 61 - np.frexp([peak * self.total, self.total])[1]
        for own, terms, exponent in zip(sums, (values * weights, weights), exponents, strict=True):
            np.add.at(own, groups, np.rint(np.ldexp(terms, exponent)).astype(np.int64))
        totals = np.ldexp(self._exchange.sum(sums[:, :-1]), -exponents[:, None])
        return np.asarray(totals[0] / np.where(totals[1] > 0, totals[1], np.inf))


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
        self._classifies, self._labels, self._exchange = classifies, labels, exchange
        # A rank with no rows may not know.
        self._is_weighted = bool(exchange.max(np.array([weights is not None]))[0])
        self._rows = WeightedRows(len(labels), weights, exchange, pool)

    def loss(self, scores: Floats2) -> float:
        def find_losses(rows: slice) -> Floats:
            losses = np.empty(rows.stop - rows.start)
            _fill_losses(self._classifies, scores, self._labels, rows.start, losses)
            return losses

        mean = self._rows.mean(find_losses)
        return mean if self._classifies else math.sqrt(mean)

    def measure(self, scores: Floats2) -> dict[str, float]:
        """Return every metric. With more than two classes, AUC is the mean of one-against-rest."""
        labels = self._labels
        if not self._classifies:
            mae = self._rows.mean(lambda rows: np.abs(scores[0, rows] - labels[rows]))
            return {"rmse": self.loss(scores), "mae": mae}
        probabilities = to_probabilities(scores)
        weights = self._rows.integer_weights if self._is_weighted else None
        classes = [1] if len(probabilities) == 2 else range(len(probabilities))
        aucs = [global_auc(self._exchange, probabilities[k], labels == k, weights) for k in classes]
        defined = [auc for auc in aucs if not math.isnan(auc)]
        accuracy = self._rows.mean(
            lambda r: 1.0 * (probabilities[:, r].argmax(axis=0) == labels[r])
        )
        return {
            "auc": math.fsum(defined) / len(defined) if defined else math.nan,
            "log_loss": self.loss(scores),
            "accuracy": accuracy,
        }


@kernel
def _fill_losses(
    classifies: bool, scores: Floats2, labels: Floats, start: int, losses: Out[Floats]
) -> None:
    """Write the log loss or the squared error of the rows from `start` on."""
    use_widest_vectors()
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
