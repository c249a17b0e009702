"""Shards that stand in for a table's own: rows in memory, and the values of formulas."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....accumulators.exchange import Exchange
from ....core.cpu.jit import Array, Bytes, Floats2
from ....tables.schema.schema import Feature, Target
from ....tables.shards.shard import Shard
from ....tables.shards.sparse import SparseRows
from ....tables.shards.targets import Targets
from .formulas import Evaluator, Formula, list_features
from .statistics import Statistics

_BLOCK_ROWS = 1 << 14
Visit = Callable[[int, Floats2], None]


class MemoryShard(Shard):
    """Rows whose values are in memory: as (features, rows), or sparse."""

    def __init__(
        self, features: Sequence[Feature], values: Floats2 | SparseRows, targets: Targets
    ) -> None:
        self.values, self.targets, self.prepared = values, targets, {}
        self._positions = {feature.name: i for i, feature in enumerate(features)}

    @classmethod
    def gather(
        cls, shard: Shard, features: Sequence[Feature], target: Target, exchange: Exchange
    ) -> "tuple[MemoryShard, Counter[str]]":
        """Return all ranks' rows on every rank, and this rank's unseen categories."""

        def join(array: Array) -> Array:
            return np.concatenate(exchange.all_gather(array), axis=-1)

        targets = _map_targets(join, shard.read_targets(target))
        if exchange.max(np.array([shard.is_sparse(features)]))[0]:
            parts = shard.stream_sparse(features, lambda _, rows: rows)
            entries = [(np.diff(rows.starts), rows.columns, rows.values) for rows in parts]
            none = np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0)
            sizes, *rest = (join(np.concatenate(a)) for a in zip(none, *entries, strict=True))
            sparse = SparseRows(np.concatenate([[0], np.cumsum(sizes)]), *rest)
            return cls(features, sparse, targets), Counter()
        values, unseen = read_values(shard, features)
        return cls(features, join(values), targets), unseen

    @property
    def n_rows(self) -> int:
        return self.targets.n_rows

    def read_targets(self, target: Target) -> Targets:
        return self.targets

    def is_sparse(self, features: Sequence[Feature]) -> bool:
        return isinstance(self.values, SparseRows)

    def stream(
        self,
        features: Sequence[Feature],
        visit: Visit,
        wanted: Array | None = None,
        *,
        finite: bool = False,
    ) -> Counter[str]:
        positions = [self._positions[feature.name] for feature in features]
        rows = np.arange(self.n_rows) if wanted is None else np.flatnonzero(wanted)
        step = max(1, min(_BLOCK_ROWS, (_BLOCK_ROWS << 6) // len(positions)))
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            if isinstance(self.values, SparseRows):
                kept = self.values.select(block).keep_columns(positions, len(self._positions))
                visit(start, kept.to_block(len(positions)))
            else:
                visit(start, np.stack([self.values[i].take(block) for i in positions]))
        return Counter()

    def stream_sparse(
        self,
        features: Sequence[Feature],
        visit: Callable[[int, SparseRows], Any],
        wanted: Array | None = None,
    ) -> list[Any]:
        assert isinstance(self.values, SparseRows)
        rows = self.values if wanted is None else self.values.select(np.flatnonzero(wanted))
        positions = [self._positions[feature.name] for feature in features]
        return [visit(0, rows.keep_columns(positions, len(self._positions)))]


@dataclass(eq=False)
class DerivedShard(Shard):
    """Some rows of another shard, with formulas for features. They are computed as it streams."""

    source: Shard
    #: The features of `source`.
    columns: Sequence[Feature]
    formulas: Sequence[Formula]
    statistics: Statistics
    #: Which rows of `source` it has.
    mask: Array
    #: Each one's fold, if these rows made the statistics.
    folds: Bytes | None = None
    #: What the weights are multiplied by.
    weight_factor: float = 1.0

    def __post_init__(self) -> None:
        self.features, self.prepared = list_features(self.formulas, self.columns), {}
        names = (feature.name for feature in self.features)
        self._by_name = dict(zip(names, self.formulas, strict=True))

    @property
    def n_rows(self) -> int:
        return int(np.count_nonzero(self.mask))

    def read_targets(self, target: Target) -> Targets:
        keep = functools.partial(np.compress, self.mask, axis=-1)
        targets = _map_targets(keep, self.source.read_targets(target))
        weights = None if targets.weights is None else targets.weights * self.weight_factor
        return replace(targets, weights=weights)

    def is_sparse(self, features: Sequence[Feature]) -> bool:
        are_columns = all(self._by_name[feature.name].op == "column" for feature in features)
        return are_columns and self.source.is_sparse(features)

    def stream(
        self,
        features: Sequence[Feature],
        visit: Visit,
        wanted: Array | None = None,
        *,
        finite: bool = False,
    ) -> Counter[str]:
        formulas = [self._by_name[feature.name] for feature in features]
        positions = sorted({i for formula in formulas for i in formula.list_columns()})
        folds = self.folds if wanted is None or self.folds is None else self.folds[wanted]

        def derive(start: int, values: Floats2) -> None:
            own_folds = None if folds is None else folds[start : start + values.shape[1]]
            look_up = functools.partial(self.statistics.look_up, folds=own_folds)
            evaluator = Evaluator.on_arrays(dict(zip(positions, values, strict=True)), look_up)
            visit(start, np.stack([evaluator.compute(formula) for formula in formulas]))

        return self.source.stream([self.columns[i] for i in positions], derive, self._pick(wanted))

    def stream_sparse(
        self,
        features: Sequence[Feature],
        visit: Callable[[int, SparseRows], Any],
        wanted: Array | None = None,
    ) -> list[Any]:
        return self.source.stream_sparse(features, visit, self._pick(wanted))

    def _pick(self, wanted: Array | None) -> Array:
        """Return a mask over the source's rows."""
        picked = self.mask.copy()
        picked[self.mask] = True if wanted is None else wanted
        return picked


def read_values(shard: Shard, features: Sequence[Feature]) -> tuple[Floats2, Counter[str]]:
    """Return a shard's values as (features, rows), and its unseen categories."""
    values = np.empty((len(features), shard.n_rows))

    def store(start: int, block: Floats2) -> None:
        values[:, start : start + block.shape[1]] = block

    return values, shard.stream(features, store)


def _map_targets(change: Callable[[Array], Array], targets: Targets) -> Targets:
    arrays = vars(targets).items()
    return replace(targets, **{name: change(a) for name, a in arrays if a is not None})


def join_targets(parts: Sequence[Targets]) -> Targets:
    names = [name for name, array in vars(parts[0]).items() if array is not None]
    return Targets(**{n: np.concatenate([vars(p)[n] for p in parts], axis=-1) for n in names})
