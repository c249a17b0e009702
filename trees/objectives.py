"""The losses: their starting scores, and their gradients and hessians."""

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.intrinsics import float_to_bits, shared_range
from ..core.jit import Floats, Floats2, Ints, Ints3, Out, inline, kernel
from ..core.portable import exp, logs, softmax
from ..core.threads import ThreadPool
from ..tables.schema import Target

_SQUARED_ERROR, _BINARY, _MULTICLASS = range(3)
_CODES = {"squared_error": _SQUARED_ERROR, "binary": _BINARY, "multiclass": _MULTICLASS}
#: Keeps a leaf's step finite once all its rows are classified with certainty.
_LEAST_HESSIAN = 1e-16
_TASK_ROWS = 2048


def starting_scores(
    target: Target, labels: Floats, weights: Floats | None, exchange: Exchange
) -> Floats:
    """Return the constant scores with the least loss over the rows of all ranks."""
    weights = np.ones(len(labels)) if weights is None else weights
    if not target.classes:
        total, weight = exchange.sum_floats([labels * weights, weights])
        return np.array([total / weight])
    totals = exchange.sum_floats([weights[labels == k] for k in range(len(target.classes))])
    scores = logs(totals)
    is_binary = target.objective == "binary"
    return np.asarray(scores[1:] - scores[0] if is_binary else scores - scores.max())


class Gradients:
    """The weighted gradients and hessians of one round, each of shape (outputs, rows)."""

    def __init__(
        self, target: Target, labels: Floats, weights: Floats | None, pool: ThreadPool
    ) -> None:
        self._code = _CODES[target.objective]
        self._labels = labels
        self._weights = np.empty(0) if weights is None else weights
        self._pool = pool
        self.gradients = np.empty((target.n_outputs, len(labels)))
        self.hessians = np.empty_like(self.gradients)

    def update(self, scores: Floats2) -> Floats2:
        """Recompute them, and return this rank's largest |gradient| and hessian per output."""
        peaks = np.zeros((self._pool.threads, len(scores), 2), np.int64)
        inputs = self._code, scores, self._labels, self._weights
        self._pool.run(_fill_gradients, *inputs, self.gradients, self.hessians, peaks)
        largest: Floats2 = peaks.max(axis=0).view(np.float64)
        return largest


@inline
def _peak(values: Floats) -> int:
    """Return the bits of the largest magnitude. Unlike a maximum of floats, this vectorises."""
    peak = 0
    for i in range(len(values)):
        peak = max(peak, float_to_bits(abs(values[i])))
    return peak


@kernel
def _fill_gradients(
    thread: int,
    tickets: Out[Ints],
    code: int,
    scores: Floats2,
    labels: Floats,
    weights: Floats,
    gradients: Out[Floats2],
    hessians: Out[Floats2],
    peaks: Out[Ints3],
) -> None:
    n_outputs, n_rows = scores.shape
    for start in shared_range(tickets, n_rows, _TASK_ROWS):
        stop = min(start + _TASK_ROWS, n_rows)
        if code == _MULTICLASS:
            softmax(scores, start, stop, gradients)
        y, w = labels[start:stop], weights[start:stop]
        for k in range(n_outputs):
            s, g, h = scores[k, start:stop], gradients[k, start:stop], hessians[k, start:stop]
            if code == _SQUARED_ERROR:
                for i in range(len(y)):
                    g[i], h[i] = s[i] - y[i], 1.0
            elif code == _BINARY:
                for i in range(len(y)):
                    tail = exp(-abs(s[i]))
                    likelier = 1.0 / (1.0 + tail)
                    g[i] = (likelier if s[i] >= 0.0 else tail * likelier) - y[i]
                    h[i] = max(tail * likelier * likelier, _LEAST_HESSIAN)
            else:
                # K scores have K - 1 degrees of freedom, so a plain Newton step would overshoot.
                factor = n_outputs / (n_outputs - 1)
                for i in range(len(y)):
                    p = g[i]
                    g[i] = p - (1.0 if y[i] == k else 0.0)
                    h[i] = max(factor * p * (1.0 - p), _LEAST_HESSIAN)
            for i in range(len(w)):  # Empty if the rows have no weights.
                g[i] *= w[i]
                h[i] *= w[i]
            peaks[thread, k, 0] = max(peaks[thread, k, 0], _peak(g))
            peaks[thread, k, 1] = max(peaks[thread, k, 1], _peak(h))
