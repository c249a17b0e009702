"""A table's rows as `Auto` uses them: sampled for the search, split, and given derived features."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.jit import Array, Floats2, Ints
from ....core.cpu.threads import ThreadPool
from ....core.hashing import derive_key, uniforms_at
from ....core.settings import ModelSettings
from ....objectives import make_objective
from ....objectives.base import Objective
from ....tables.schema.schema import Schema
from ....tables.shards.shard import Shard
from ...group import LinkedGroup
from .formulas import Formula
from .shards import DerivedShard, MemoryShard, read_values
from .statistics import N_FOLDS, Statistic, Statistics, fit_statistics, list_statistics


@dataclass(frozen=True, eq=False)
class Rows:
    """This rank's rows of a table, with all that it takes to fit a model to them."""

    shard: Shard
    schema: Schema
    settings: ModelSettings
    exchange: Exchange
    pool: ThreadPool
    #: What a row's sample and folds are drawn by: its query's hash, or else its position.
    ids: Ints

    @classmethod
    def of(
        cls,
        shard: Shard,
        schema: Schema,
        settings: ModelSettings,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> Self:
        sizes = np.concatenate(exchange.all_gather(np.array([shard.n_rows])))
        ids = shard.read_targets(schema.target).queries
        if ids is None:
            ids = sizes[: exchange.rank].sum() + np.arange(shard.n_rows)
        return cls(shard, schema, settings, exchange, pool, ids)

    def draw(self, purpose: str, *counters: int) -> Array:
        """Return a number in [0, 1) for each row, which is the same throughout a query."""
        return uniforms_at(derive_key(self.settings.seed, purpose, *counters), self.ids)

    def count_all(self) -> int:
        return int(self.exchange.sum(np.array([len(self.ids)]))[0])

    def choose_sample(self, most_rows: int) -> Array:
        """Return a mask of about that many rows of all ranks, or of all if they are no more."""
        draws, n_rows = self.draw("sample"), self.count_all()
        least = -self.exchange.max(-draws.min(initial=1.0, keepdims=True))[0]
        is_sampled: Array = draws <= max(most_rows / n_rows, least)
        return is_sampled

    def gather(self, mask: Array) -> tuple[Self, Counter[str]]:
        """Return some rows of all ranks, for each to work on alone, and the unseen categories."""
        features, target = self.schema.features, self.schema.target
        shard, unseen = MemoryShard.gather(self.select(mask), features, target, self.exchange)
        ids = np.concatenate(self.exchange.all_gather(self.ids[mask]))
        return replace(self, shard=shard, ids=ids).alone(self.pool), unseen

    def alone(self, pool: ThreadPool) -> Self:
        """Return a copy that exchanges nothing with other ranks, for one task on these threads."""
        return replace(self, exchange=Exchange(LinkedGroup(), 0), pool=pool)

    def select(
        self,
        mask: Array | None,
        formulas: Sequence[Formula] | None = None,
        statistics: Statistics | None = None,
    ) -> DerivedShard:
        """Return some rows, or all, with these features or with the table's own."""
        columns = self.schema.features
        return DerivedShard(
            self.shard,
            columns,
            formulas or list(map(Formula.column, range(len(columns)))),
            statistics or Statistics({}),
            np.ones(len(self.ids), bool) if mask is None else mask,
        )

    def make_objective(self, mask: Array | None) -> Objective:
        target = self.schema.target
        targets = self.select(mask).read_targets(target)
        return make_objective(target, self.settings, targets, self.exchange, self.pool)

    def read(self, formulas: Sequence[Formula], mask: Array | None) -> Floats2:
        """Return (formulas, rows) values, of formulas that need no statistics."""
        shard = self.select(mask, formulas)
        return read_values(shard, shard.features)[0]

    def select_for_training(
        self, mask: Array | None, formulas: Sequence[Formula], member: int
    ) -> DerivedShard:
        """Return rows with statistics of their own, and weights whose mean is 1.

        Each `member` has other folds, so that the noise of the folds averages out in a blend.
        """
        shard = self.select(mask, formulas)
        if (weights := shard.read_targets(self.schema.target).weights) is not None:
            total, n_rows = self.exchange.sum_floats([weights, np.ones(len(weights))])
            shard.weight_factor = n_rows / total
        if wanted := list_statistics(formulas):
            objective, tables = self.make_objective(mask), dict[Formula, Statistic]()
            slopes = objective.differentiate_constant(objective.base_score())
            shard.folds = (self.draw("folds", member)[shard.mask] * N_FOLDS).astype(np.uint8)
            wanted.sort(key=lambda formula: formula.inputs)
            for key, group in itertools.groupby(wanted, lambda formula: formula.inputs):
                keys = self.read(key, shard.mask)[0]
                tables |= dict(fit_statistics([*group], keys, shard.folds, slopes, self.exchange))
            shard.statistics = Statistics(tables)
        return shard
