"""Log loss, for two classes or many."""

import numpy as np

from ..accumulators.exchange import Exchange
from ..accumulators.metrics import Metrics
from ..core.cpu.intrinsics import shared_range, use_widest_vectors
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, kernel
from ..core.cpu.portable import exp, logs, softmax
from ..tables.shards.targets import Targets
from .base import LEAST_HESSIAN, TASK_ROWS, Objective, weigh


def sum_classes(rows: Targets, n_classes: int, exchange: Exchange) -> Floats:
    """Return the weight of each class."""
    labels, weights = rows.labels[0], rows.weights
    if weights is None:
        return exchange.sum(np.bincount(labels.astype(np.int64), minlength=n_classes)) * 1.0
    return exchange.sum_floats([weights[labels == k] for k in range(n_classes)])


class Classification(Objective):
    loss_name = "log_loss"

    def _prepare(self) -> None:
        rows, n_outputs, strategy = self._rows, self._target.n_outputs, self._settings.multiclass
        self._metrics = Metrics(True, rows.labels[0], rows.weights, self._exchange, self._pool)
        # Trees that know nothing of each other would overshoot: K scores have K - 1 degrees of
        # freedom.
        self._factor = n_outputs / max(n_outputs - 1, 1) if strategy == "tree_per_class" else 1.0
        if strategy == "full_hessian":
            self._n_hessians = n_outputs * (n_outputs + 1) // 2

    def base_score(self) -> Floats:
        totals = sum_classes(self._rows, len(self._target.classes), self._exchange)
        scores = logs(np.maximum(totals, totals.max() * 1e-16))  # A later table may lack a class.
        is_binary = self._target.objective == "binary"
        start = np.asarray(scores[1:] - scores[0] if is_binary else scores - scores.max())
        return start if self._rows.offsets is None else self._descend(start)

    def _fill(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        inputs = scores, self._rows.labels[0], self._weights, self._factor
        self._pool.run(_differentiate, *inputs, gradients, hessians, peaks)

    def _find_loss(self, scores: Floats2) -> float:
        return self._metrics.loss(scores)

    def _measure(self, scores: Floats2) -> dict[str, float]:
        return self._metrics.measure(scores)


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
            weigh(g, h, w, peaks[thread, k])
