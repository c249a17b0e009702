"""The exact area under the ROC curve, over rows that stay spread across the ranks.

Each rank takes one range of scores, so equal scores meet on one rank. Weights are integers, so the
weight below a score does not depend on where the ranges were cut.
"""

import math

import numpy as np

from ..core.jit import Array, Floats, Ints, Ints2
from .exchange import Exchange

_SAMPLES_PER_RANK = 256


def global_auc(exchange: Exchange, scores: Floats, positive: Array, weights: Ints) -> float:
    """Return the AUC, or NaN if a class is absent.

    `scores` are 0 or more. A tie between a positive and a negative row counts as one half.
    """
    # Floats of 0 or more sort as their bits do, so a table of three columns needs one dtype.
    table = _merge_ties(np.stack([scores.view(np.int64), weights * positive, weights * ~positive]))
    if exchange.size > 1:
        stride = max(1, table.shape[1] // _SAMPLES_PER_RANK)
        samples = np.sort(np.concatenate(exchange.gather(table[0, ::stride])))
        splitters = samples[np.arange(1, exchange.size) * len(samples) // exchange.size]
        parts = np.split(table, np.searchsorted(table[0], splitters), axis=1)
        table = _merge_ties(np.concatenate(exchange.deal(parts), axis=1))
    _, positives, negatives = table
    totals = np.stack(exchange.gather(np.array([positives.sum(), negatives.sum()])))
    below = totals[: exchange.rank, 1].sum() + np.cumsum(negatives) - negatives
    (area,) = exchange.sum_floats([positives * (below + 0.5 * negatives)])
    pairs = float(totals[:, 0].sum()) * float(totals[:, 1].sum())
    return min(1.0, float(area) / pairs) if pairs else math.nan


def _merge_ties(table: Ints2) -> Ints2:
    """Sort the columns of (score, positive weight, negative weight), and sum equal scores."""
    if table.shape[1] == 0:
        return table
    table = table.take(np.argsort(table[0]), axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], table[0, 1:] != table[0, :-1]]))
    if len(firsts) == table.shape[1]:
        return table
    return np.vstack([table[0, firsts], np.add.reduceat(table[1:], firsts, axis=1)])
