"""A shard in bins, with its scores now and at the steps that a recovery may go back to."""

import numpy as np

from ..core.jit import Floats2
from ..core.threads import ThreadPool
from ..tables.schema import Schema
from ..tables.shard import Shard
from .binning import Bins, bin_shard
from .ensemble import Ensemble
from .partition import RowPartition


class BinnedRows:
    def __init__(self, shard: Shard, schema: Schema, bins: Bins, pool: ThreadPool) -> None:
        self._shard, self._features = shard, schema.features
        self.labels, self.weights = shard.read_targets(schema.target)
        self.columns, self.unseen = bin_shard(schema.features, shard, bins)
        self.partition = RowPartition(self.columns, pool)
        self.scores = np.zeros((schema.target.n_outputs, len(self.labels)))
        self._remembered: dict[int, Floats2] = {}

    def remember(self, committed: int, step: int) -> None:
        """Keep the scores of this step, which the driver may or may not commit."""
        before = {at: scores for at, scores in self._remembered.items() if at == committed}
        self._remembered = before | {step: self.scores.copy()}

    def go_to(self, step: int, ensemble: Ensemble) -> None:
        self.scores[:] = self.find_scores(step, ensemble)
        if step:
            self.remember(step, step)

    def find_scores(self, step: int, ensemble: Ensemble) -> Floats2:
        """Return new scores after that many rounds. Predicting adds leaves in the same order."""
        if step in self._remembered:
            return self._remembered[step].copy()
        scores, model = np.empty_like(self.scores), ensemble.keep_rounds(step)
        scores[:] = model.base_scores[:, None]

        def score_block(start: int, values: Floats2) -> None:
            scores[:, start : start + values.shape[1]] = model.score(values)

        if step:
            self._shard.stream(self._features, score_block)
        return scores
