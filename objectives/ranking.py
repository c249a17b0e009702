"""LambdaRank, and NDCG.

A query's rows may lie anywhere in the table. They stay where they are: each query has an owner,
which is sent their scores, and sends back their gradients.
"""

import math
from typing import Any

import numpy as np

from ..core.cpu.intrinsics import shared_range
from ..core.cpu.jit import Array, Floats, Floats2, Ints, Ints3, Out, inline, kernel
from ..core.cpu.portable import exp, exps, log, logs
from ..core.hashing import derive_key, uniforms
from ..tables.schema.label_stats import LabelRange
from .base import Objective, XGBoostObjective, copy_weighted

#: A pair counts if one of its rows is ranked within this many, or within `ndcg_at`.
_TOP_ROWS = 30
_LN2 = 0.6931471805599453
_TASK_QUERIES = 16


class LambdaRank(Objective):
    """Ranks the rows of each query. An instance also holds the queries that this rank owns."""

    name = "lambdarank"
    xgboost = XGBoostObjective("rank:ndcg", "lambdarank_param", "ndcg_exp_gain")
    loss_name = "ndcg"
    loss_sign = -1.0
    # A grade's gain is `2**grade - 1`.
    label_range = LabelRange(0, 31, "a grade from 0 to 31")
    ranks_queries = True
    suits_networks = predicts_labels = False
    setting_names = ("ndcg_at",)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        rows, exchange = self._rows, self._exchange
        assert rows.queries is not None
        owners = rows.queries % exchange.size
        self._send_order = np.argsort(owners, kind="stable")
        self._cuts = np.searchsorted(owners[self._send_order], np.arange(1, exchange.size))
        parts = exchange.all_to_all(np.split(rows.queries[self._send_order], self._cuts))
        self._return_cuts = np.cumsum([len(part) for part in parts[:-1]], dtype=int)
        # Equal scores are ranked by a hash, since the table may be sorted by grade.
        first_id = sum(n[0] for n in exchange.all_gather(np.array([rows.n_rows]))[: exchange.rank])
        draws = uniforms(derive_key(0, "ties"), int(first_id), rows.n_rows)
        queries = np.concatenate(parts)
        self._order = np.lexsort((self._send(draws), queries))
        firsts = np.flatnonzero(np.diff(queries[self._order], prepend=-1))
        self._bounds = np.append(firsts, len(queries))

        self._gains = exps(self._gather(rows.labels[0]) * _LN2) - 1
        self._query_weights = np.ones(len(firsts))
        if rows.weights is not None:
            _average(self._gather(rows.weights), self._bounds, self._query_weights)
        longest = int(np.diff(self._bounds).max(initial=0))
        self._discounts = _LN2 / logs(np.arange(2.0, longest + 2))
        self._ranking = np.arange(len(queries))
        self._top = max(_TOP_ROWS, self._settings.ndcg_at)
        self._ideal = self._find_dcgs(self._gains, self._settings.ndcg_at)
        self._ideal_of_top = self._find_dcgs(self._gains, self._top)

    def base_score(self) -> Floats:
        return np.zeros(1)

    def _derive(self, scores: Floats2, gradients: Floats2, hessians: Floats2, peaks: Ints3) -> None:
        ranked, lambdas = self._gather(scores[0]), np.empty((2, len(self._order)))
        self._pool.run(_rank, ranked, self._bounds, self._ranking)
        work = np.empty((self._pool.threads, 5 * len(self._discounts)))
        queries = self._gains, self._bounds, self._ranking, self._ideal_of_top
        self._pool.run(_find_lambdas, ranked, *queries, self._discounts, self._top, work, lambdas)
        arrived = np.empty_like(lambdas)
        arrived[:, self._order] = lambdas
        parts = self._exchange.all_to_all(np.split(arrived, self._return_cuts, axis=1))
        gradients[0, self._send_order], hessians[0, self._send_order] = np.hstack(parts)
        unweighted = gradients, hessians
        self._pool.run(copy_weighted, *unweighted, self._weights, gradients, hessians, peaks)

    def _compute_loss(self, scores: Floats2) -> float:
        """Return the mean NDCG. A query with no relevant row counts as 1."""
        dcgs = self._find_dcgs(self._gather(scores[0]), self._settings.ndcg_at)
        ndcgs = np.divide(dcgs, self._ideal, out=np.ones(len(dcgs)), where=self._ideal > 0)
        weights = self._query_weights
        total, weight = self._exchange.sum_floats([ndcgs * weights, weights])
        return float(total / weight) if weight else math.nan

    def _find_dcgs(self, scores: Floats, depth: int) -> Floats:
        dcgs = np.empty(len(self._bounds) - 1)
        self._pool.run(_rank, scores, self._bounds, self._ranking)
        _sum_gains(scores, self._gains, self._bounds, self._ranking, self._discounts[:depth], dcgs)
        return dcgs

    def _send(self, values: Array) -> Array:
        """Send a value per row to its query's owner, and return those that arrive here."""
        parts = np.split(values[self._send_order], self._cuts)
        return np.concatenate(self._exchange.all_to_all(parts))

    def _gather(self, values: Array) -> Array:
        """Return the values of the rows of this rank's queries, query by query."""
        return np.asarray(self._send(values)[self._order])


@kernel
def _average(values: Floats, bounds: Ints, means: Out[Floats]) -> None:
    for query in range(len(means)):
        total = 0.0
        for i in range(bounds[query], bounds[query + 1]):
            total += values[i]
        means[query] = total / (bounds[query + 1] - bounds[query])


@inline
def _precedes(scores: Floats, a: int, b: int) -> bool:
    return bool(scores[a] > scores[b] or (scores[a] == scores[b] and a < b))


@kernel
def _rank(
    thread: int, tickets: Out[Ints], scores: Floats, bounds: Ints, ranking: Out[Ints]
) -> None:
    """Sort each query's rows by score. Shell's sort is quick on the last round's order."""
    for first in shared_range(tickets, len(bounds) - 1, _TASK_QUERIES):
        for query in range(first, min(first + _TASK_QUERIES, len(bounds) - 1)):
            rows, gap = ranking[bounds[query] : bounds[query + 1]], 1
            while 9 * gap < len(rows):
                gap = 3 * gap + 1
            while gap:
                for i in range(gap, len(rows)):
                    row, at = rows[i], i
                    while at >= gap and _precedes(scores, row, rows[at - gap]):
                        rows[at] = rows[at - gap]
                        at -= gap
                    rows[at] = row
                gap //= 3


@kernel
def _sum_gains(
    scores: Floats, gains: Floats, bounds: Ints, ranking: Ints, discounts: Floats, out: Out[Floats]
) -> None:
    """Write each query's DCG. Rows of equal score share their positions' discounts."""
    for query in range(len(out)):
        rows, total, first = ranking[bounds[query] : bounds[query + 1]], 0.0, 0
        while first < min(len(rows), len(discounts)):
            stop, gain, discount = first, 0.0, 0.0
            while stop == first or (stop < len(rows) and scores[rows[stop]] == scores[rows[first]]):
                gain += gains[rows[stop]]
                discount += discounts[stop] if stop < len(discounts) else 0.0
                stop += 1
            total, first = total + gain * discount / (stop - first), stop
        out[query] = total


@kernel
def _find_lambdas(
    thread: int,
    tickets: Out[Ints],
    scores: Floats,
    gains: Floats,
    bounds: Ints,
    ranking: Ints,
    ideals: Floats,
    discounts: Floats,
    top: int,
    scratch: Out[Floats2],
    out: Out[Floats2],
) -> None:
    """Write each row's gradient and hessian.

    Each pair has a logistic loss, weighted by the change in NDCG if its rows were swapped.
    """
    size, work = len(discounts), scratch[thread]
    s, odds, gain = work[:size], work[size : 2 * size], work[2 * size : 3 * size]
    g, h = work[3 * size : 4 * size], work[4 * size :]
    for first in shared_range(tickets, len(ideals), _TASK_QUERIES):
        for query in range(first, min(first + _TASK_QUERIES, len(ideals))):
            rows, total = ranking[bounds[query] : bounds[query + 1]], 0.0
            for i in range(len(rows)):
                s[i], gain[i], g[i], h[i] = scores[rows[i]], gains[rows[i]], 0.0, 0.0
                odds[i] = exp(max(s[i] - s[0], -600.0))
            is_flat = s[0] == s[len(rows) - 1]
            for i in range(min(top, len(rows)) if ideals[query] > 0.0 else 0):
                for j in range(i + 1, len(rows)):
                    if gain[i] == gain[j]:
                        continue
                    better, worse = (i, j) if gain[i] > gain[j] else (j, i)
                    change = (gain[better] - gain[worse]) * (discounts[i] - discounts[j])
                    # Pairs that are close in score count for more: they are easier to swap.
                    change /= ideals[query] * (1.0 if is_flat else 0.01 + (s[i] - s[j]))
                    wrong = odds[worse] / (odds[i] + odds[j])
                    pull = change * wrong
                    g[better], g[worse] = g[better] - pull, g[worse] + pull
                    h[i], h[j] = h[i] + pull * (1.0 - wrong), h[j] + pull * (1.0 - wrong)
                    total += 2.0 * pull
            # So that a query with many pairs does not outweigh the rest.
            factor = log(1.0 + total) / (_LN2 * total) if total > 0.0 else 0.0
            for i in range(len(rows)):
                out[0, rows[i]], out[1, rows[i]] = g[i] * factor, h[i] * factor
