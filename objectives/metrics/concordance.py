"""Harrell's concordance index: the share of the pairs of rows whose times are ordered rightly."""

import math

import numpy as np

from ...core.cpu.jit import Floats, Floats2, Ints, Out, inline, kernel
from .base import Predicted


def compute_concordance(predicted: Predicted, direction: float) -> float:
    """Return the concordance index of all ranks' rows.

    The labels are two bounds of a time, and `direction` is 1 if predictions rise with it. A pair
    counts, by the product of its weights, if one row's event is known to come first. Equal
    predictions count as one half.
    """

    def compute(bounds: Floats2, predictions: Floats2, weights: Floats) -> float:
        distinct, ranks = np.unique(direction * predictions[0], return_inverse=True)
        # At one time: a row that is censored there outlives an event there, and another event not.
        (lower, upper), n_rows = bounds, len(weights)
        ties = np.append(np.where(lower == upper, 0, 2), np.ones(n_rows, int))
        order = np.lexsort([ties, bounds.reshape(-1)])[::-1].copy()
        right, total = _count_pairs(order, ranks, weights, np.zeros(len(distinct) + 1))
        return right / total if total else math.nan

    return predicted.on_first_rank(compute)


@inline
def _sum_below(tree: Floats, rank: int) -> float:
    total = 0.0
    while rank:
        total, rank = total + tree[rank], rank & (rank - 1)
    return total


@kernel
def _count_pairs(
    order: Ints, ranks: Ints, weights: Floats, tree: Out[Floats]
) -> tuple[float, float]:
    """Return the weight of the pairs that are right, and of all.

    `order` lists the lower bounds and, counted on from those, the upper ones, latest first. A lower
    bound puts its row into a Fenwick tree over the predictions, and an upper one looks there.
    """
    right, total, later = 0.0, 0.0, 0.0
    for entry in order:
        row = entry % len(ranks)
        if entry < len(ranks):
            later, at = later + weights[row], ranks[row] + 1
            while at < len(tree):
                tree[at] += weights[row]
                at += at & -at
        else:
            wrong = 0.5 * (_sum_below(tree, ranks[row]) + _sum_below(tree, ranks[row] + 1))
            right, total = right + weights[row] * (later - wrong), total + weights[row] * later
    return right, total
