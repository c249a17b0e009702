"""What the booster asks of a loss."""

import abc
from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..accumulators.metrics import WeightedRows
from ..core.cpu.intrinsics import float_to_bits, shared_range
from ..core.cpu.jit import Floats, Floats2, Ints, Ints3, Out, inline, kernel
from ..core.cpu.threads import ThreadPool
from ..core.steps import Scored
from ..tables.schema.schema import Target
from ..tables.shards.targets import Targets
from ..trees.settings import BoostedTrees

#: Keeps a leaf's step finite once all its rows are predicted with certainty.
LEAST_HESSIAN = 1e-16
TASK_ROWS = 2048
_START_ITERATIONS = 30


@dataclass(frozen=True, eq=False)
class Derivatives:
    """This rank's weighted derivatives of the loss. The last axis is the rows."""

    gradients: Floats2
    #: One per output. A full hessian goes on with its entries (1, 0), (2, 0), (2, 1) and so on.
    hessians: Floats2
    #: (outputs, 2): the largest |gradient| and hessian of any rank.
    peaks: Floats2


class Objective(abc.ABC):
    """A loss on one rank's rows. Scores are (outputs, rows), without the offsets.

    All ranks make the same calls. No result depends on how the rows are spread over them.
    """

    #: The metric that progress shows and early stopping watches.
    loss_name: str
    #: -1 if more of it is better.
    loss_sign = 1.0
    #: Whether a few gradients may dwarf all the others.
    has_outliers = False
    #: Whether leaves take their values from `refit`.
    refits = False
    #: A leaf's step, before the learning rate, is cut to this size.
    largest_step = np.inf

    def __init__(
        self,
        target: Target,
        settings: BoostedTrees,
        rows: Targets,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        self._target, self._settings, self._rows = target, settings, rows
        self._exchange, self._pool = exchange, pool
        self._weighted = WeightedRows(rows.n_rows, rows.weights, exchange, pool)
        #: Empty if the rows have none, which is how kernels take that.
        self._weights = np.empty(0) if rows.weights is None else rows.weights
        self._n_hessians = target.n_outputs
        self._buffers: tuple[Floats2, Floats2] | None = None
        self._prepare()

    @abc.abstractmethod
    def _prepare(self) -> None: ...

    @abc.abstractmethod
    def base_score(self) -> Floats:
        """Return the constant scores with the least loss."""

    @abc.abstractmethod
    def _fill(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        """Write the weighted derivatives, and the bits of each thread's peaks."""

    @abc.abstractmethod
    def _find_loss(self, scores: Floats2) -> float: ...

    def _measure(self, scores: Floats2) -> dict[str, float]:
        return {self.loss_name: self._find_loss(scores)}

    def refit(
        self, scores: Floats2, output: int, leaves: Ints, n_leaves: int, factors: Floats | None
    ) -> Floats:
        """Return the step with the least loss for each leaf.

        `leaves` has each row's, or -1. `factors` multiply the weights.
        """
        raise NotImplementedError

    def differentiate(self, scores: Floats2) -> Derivatives:
        """The next call reuses the arrays."""
        if self._buffers is None:
            self._buffers = np.empty_like(scores), np.empty((self._n_hessians, scores.shape[1]))
        peaks = np.zeros((self._pool.threads, len(scores), 2), np.int64)
        self._fill(self._shift(scores), *self._buffers, peaks)
        return Derivatives(*self._buffers, self._exchange.max(peaks.max(axis=0).view(np.float64)))

    def free_buffers(self) -> None:
        self._buffers = None

    def loss(self, scores: Floats2) -> float:
        return self._find_loss(self._shift(scores))

    def measure(self, scores: Floats2) -> dict[str, float]:
        return self._measure(self._shift(scores))

    def list_scored(self, scores: Floats2) -> Scored:
        return Scored(self._shift(scores), self._rows.labels, self._rows.weights)

    def _shift(self, scores: Floats2) -> Floats2:
        return scores if self._rows.offsets is None else scores + self._rows.offsets

    def _descend(self, start: Floats) -> Floats:
        """`base_score` where there is no formula: Newton's steps, each stretched or cut to fit."""

        def spread(constants: Floats) -> Floats2:
            return np.repeat(constants[:, None], self._rows.n_rows, axis=1)

        least, n_outputs = self.loss(spread(start)), len(start)
        for _ in range(_START_ITERATIONS):
            found = self.differentiate(spread(start))
            sums = self._exchange.sum_floats([*found.gradients, *found.hessians[:n_outputs]])
            step = -sums[:n_outputs] / np.maximum(sums[n_outputs:], 1e-300)
            loss = self.loss(spread(start + step))
            factor = 2.0 if loss < least else 0.5
            for _ in range(60):
                other = self.loss(spread(start + step * factor))
                if loss <= least and not other < loss:
                    break
                step, loss = step * factor, other
            if not loss < least:
                break
            start, least = start + step, loss
        return start


@inline
def _find_peak(values: Floats) -> int:
    """Return the bits of the largest magnitude. Unlike a maximum of floats, this vectorises."""
    peak = 0
    for i in range(len(values)):
        peak = max(peak, float_to_bits(abs(values[i])))
    return peak


@inline
def weigh(gradients: Floats, hessians: Floats, weights: Floats, peaks: Ints) -> None:
    for i in range(len(weights)):
        gradients[i] *= weights[i]
        hessians[i] *= weights[i]
    peaks[0], peaks[1] = max(peaks[0], _find_peak(gradients)), max(peaks[1], _find_peak(hessians))


@kernel
def copy_weighed(
    thread: int,
    tickets: Out[Ints],
    raw_gradients: Floats2,
    raw_hessians: Floats2,
    weights: Floats,
    gradients: Out[Floats2],
    hessians: Out[Floats2],
    peaks: Out[Ints3],
) -> None:
    """The outputs may be the inputs."""
    n_outputs, n_rows = gradients.shape
    for start in shared_range(tickets, n_rows, TASK_ROWS):
        stop = min(start + TASK_ROWS, n_rows)
        for k in range(n_outputs):
            g, h = gradients[k, start:stop], hessians[k, start:stop]
            raw_g, raw_h = raw_gradients[k, start:], raw_hessians[k, start:]
            for i in range(len(g)):
                g[i] = raw_g[i]
            for i in range(len(g)):
                h[i] = raw_h[i]
            weigh(g, h, weights[start:stop], peaks[thread, k])
