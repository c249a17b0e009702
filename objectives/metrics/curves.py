"""Areas under the curves that a threshold traces: ROC, and precision against recall.

Each rank takes one range of scores, so equal scores meet on one rank. Weights are integers, so the
weight below a score does not depend on where the ranges were cut.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ...accumulators.exact import round_limbs, sum_to_limbs
from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Array, Floats, Ints

_SAMPLES_PER_RANK = 256
_BLOCK_ROWS = 1 << 16
_POSITIVES, _NEGATIVES = range(2)

#: One class's scores, ascending, and their weights unless all are 1.
_Side = tuple[Floats, Ints | None]


class SortedScores:
    """The positive and the negative rows of all ranks, in the order of their scores."""

    def __init__(
        self, exchange: Exchange, scores: Floats, positive: Array, weights: Ints | None
    ) -> None:
        masks = positive, ~positive
        sides = [_sort(scores[rows], None if weights is None else weights[rows]) for rows in masks]
        if exchange.size > 1:
            sampled = scores[:: max(1, len(scores) // _SAMPLES_PER_RANK)]
            samples = np.sort(np.concatenate(exchange.all_gather(np.ascontiguousarray(sampled))))
            splitters = samples[np.arange(1, exchange.size) * len(samples) // exchange.size]
            sides = [_send_to_owners(exchange, side, splitters) for side in sides]
        own_totals = [len(values) if masses is None else masses.sum() for values, masses in sides]
        totals = np.stack(exchange.all_gather(np.array(own_totals)))
        self._exchange, self._sides = exchange, sides
        self._earlier, self._totals = totals[: exchange.rank].sum(axis=0), totals.sum(axis=0)
        self._running = [None if w is None else np.append(0, w.cumsum()) for _, w in sides]

    def compute_auc(self) -> float:
        """Return the area under ROC, or NaN if a class is absent. A tie counts as one half."""

        def weigh_beaten(scores: Floats) -> Floats:
            below, up_to = (self._weigh_below(_NEGATIVES, scores, end) for end in ("left", "right"))
            return np.asarray(below + 0.5 * (up_to - below))

        area, pairs = self._sum_positives(weigh_beaten), math.prod(map(float, self._totals))
        return min(1.0, area / pairs) if pairs else math.nan

    def compute_pr_auc(self) -> float:
        """Return the positive rows' mean precision at their own scores, or NaN if none exist."""

        def find_precisions(scores: Floats) -> Floats:
            true, false = (self._totals[k] - self._weigh_below(k, scores, "left") for k in range(2))
            return np.asarray(true / np.maximum(true + false, 1))

        area, total = self._sum_positives(find_precisions), float(self._totals[_POSITIVES])
        return min(1.0, area / total) if total else math.nan

    def _weigh_below(self, side: int, scores: Floats, end: Literal["left", "right"]) -> Array:
        ranks, running = self._sides[side][0].searchsorted(scores, end), self._running[side]
        return np.asarray(self._earlier[side] + (ranks if running is None else running[ranks]))

    def _sum_positives(self, find_terms: Callable[[Floats], Floats]) -> float:
        (scores, weights), limbs = self._sides[_POSITIVES], sum_to_limbs(np.empty(0))
        for start in range(0, len(scores), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            terms = find_terms(scores[rows])
            limbs += sum_to_limbs(terms if weights is None else terms * weights[rows])
        return float(round_limbs(self._exchange.sum(limbs)[None])[0])


def _sort(scores: Floats, weights: Ints | None) -> _Side:
    """Return scores in ascending order, with their weights. It may sort `scores` in place."""
    if weights is None:
        scores.sort()
        return scores, None
    order = np.argsort(scores)
    return scores[order], weights[order]


def _send_to_owners(exchange: Exchange, side: _Side, splitters: Floats) -> _Side:
    scores, weights = side
    cuts = np.searchsorted(scores, splitters)
    scores = np.concatenate(exchange.all_to_all(np.split(scores, cuts)))
    if weights is not None:
        weights = np.concatenate(exchange.all_to_all(np.split(weights, cuts)))
    return _sort(scores, weights)
