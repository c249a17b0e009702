"""The exact area under the ROC curve, over rows that stay spread across the ranks.

Each rank takes one range of scores, so equal scores meet on one rank. Weights are integers, so the
weight below a score does not depend on where the ranges were cut.
"""

import math

import numpy as np

from ..accumulators.exact import round_limbs, sum_to_limbs
from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Array, Floats, Ints

_SAMPLES_PER_RANK = 256
_BLOCK_ROWS = 1 << 16

#: One class's scores, ascending, and their weights unless all are 1.
_Side = tuple[Floats, Ints | None]


def global_auc(exchange: Exchange, scores: Floats, positive: Array, weights: Ints | None) -> float:
    """Return the AUC, or NaN if a class is absent. A tie counts as one half."""
    sides = [
        _sort(scores[rows], None if weights is None else weights[rows])
        for rows in (positive, ~positive)
    ]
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
