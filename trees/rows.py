"""A shard in bins, with its scores now and at the steps that a recovery may go back to."""

from collections import Counter

import numpy as np

from ..core.cpu.intrinsics import pointer, shared_range
from ..core.cpu.jit import Bytes, Bytes2, Floats2, Indices, Ints, Out, kernel
from ..core.cpu.threads import ThreadPool
from ..tables.schema.schema import Schema
from ..tables.shards.shard import Shard
from ..tables.shards.sparse import SparseRows
from .binning import Bins
from .categories import Groups
from .model.ensemble import Ensemble
from .partition import RowPartition
from .sparse_bins import SparseBins, bin_sparse_shard

_TASK_ROWS = 8192


class BinnedRows:
    def __init__(
        self,
        shard: Shard,
        schema: Schema,
        bins: Bins,
        groups: Groups,
        folds: Bytes | None,
        pool: ThreadPool,
    ) -> None:
        """Training rows have `folds`, if any feature is grouped."""
        self._shard, self._features = shard, schema.features
        self._groups, self._folds = groups, folds
        self._is_sparse = shard.is_sparse(schema.features)
        self.columns: Bytes2 | SparseBins
        self.unseen: Counter[str] = Counter()
        if self._is_sparse:
            self.columns = bin_sparse_shard(schema.features, shard, bins)
        else:
            self.columns = columns = np.empty((len(schema.features), shard.n_rows), np.uint8)
            self.unseen = shard.stream(
                schema.features, lambda at, block: bins.assign(self._level(at, block), at, columns)
            )
        self.partition = RowPartition(self.columns, pool)
        #: For each row, the position of its leaf among those of the newest tree.
        self.places, self._pool = np.zeros(shard.n_rows, np.uint32), pool
        self.scores = np.zeros((schema.target.n_outputs, shard.n_rows))
        self._remembered: dict[int, Floats2] = {}

    def add_leaves(self, values: Floats2, outputs: slice) -> None:
        """Add to each row's scores the row of `values` at its place."""
        columns = np.ascontiguousarray(values.T)
        self._pool.run(_add_leaves, self.places, columns, self.scores[outputs])

    def remember(self, committed: int, rounds: int) -> None:
        """Keep the scores after this many rounds, which the driver may or may not commit."""
        before = {at: scores for at, scores in self._remembered.items() if at == committed}
        self._remembered = before | {rounds: self.scores.copy()}

    def go_to(self, rounds: int, ensemble: Ensemble) -> None:
        self.scores[:] = self.find_scores(rounds, ensemble)
        if rounds:
            self.remember(rounds, rounds)

    def find_scores(self, rounds: int, ensemble: Ensemble) -> Floats2:
        """Return new scores after that many rounds. Predicting adds leaves in the same order."""
        if rounds in self._remembered:
            return self._remembered[rounds].copy()
        scores, model = np.empty_like(self.scores), ensemble.keep_rounds(rounds)
        scores[:] = model.base_scores[:, None]

        def score_block(start: int, values: Floats2) -> None:
            found = model.score_levels(self._level(start, values))
            scores[:, start : start + values.shape[1]] = found

        def score_entries(start: int, rows: SparseRows) -> None:
            scores[:, start : start + len(rows)] = model.score_sparse(rows)

        if rounds and self._is_sparse:
            self._shard.stream_sparse(self._features, score_entries)
        elif rounds:
            self._shard.stream(self._features, score_block)
        return scores

    def _level(self, start: int, values: Floats2) -> Floats2:
        folds = None if self._folds is None else self._folds[start : start + values.shape[1]]
        self._groups.apply(values, folds)
        return values


@kernel
def _add_leaves(
    thread: int, tickets: Out[Ints], places: Indices, values: Floats2, scores: Out[Floats2]
) -> None:
    for start in shared_range(tickets, len(places), _TASK_ROWS):
        own = places[start : start + _TASK_ROWS]
        for k in range(len(values)):
            of_leaves, out = pointer(values[k], 0), pointer(scores[k], start)
            for i in range(len(own)):
                out[i] += of_leaves[own[i]]
