"""Counting the training rows that would take another path through the trees in XGBoost.

It rounds its input to float32, and cannot tell a sparse matrix's absent entries from NaN. An export
must know what that would change. Only a value whose bin changes can pass a threshold. Binning marks
those rows, which are mostly few or none, and after the last round they alone are read again.
"""

from collections.abc import Sequence

import numpy as np

from ..core.cpu.jit import Array, Bytes2, Floats, Floats2, Ints, Ints2, Out, kernel
from ..core.cpu.threads import check_cancelled
from ..tables.schema.schema import Feature
from ..tables.shards.shard import Shard
from .model.ensemble import Ensemble
from .model.forest import FEATURE, LEFT, Forest, goes_left, list_levels

_ROWS_PER_CALL = 256


def count_rerouted(
    ensemble: Ensemble, features: Sequence[Feature], shard: Shard, marked: Array
) -> Ints:
    """Count the marked rows that are rerouted, by the feature of the first such split."""
    counts = np.zeros(len(features), np.int64)
    if not marked.any() or len(ensemble.nodes) == ensemble.n_trees:
        return counts
    forest = Forest.of(ensemble)
    used = np.unique(forest.features[forest.lefts > 0])
    bounds, splits, thresholds, masks = forest.routing
    splits[:, FEATURE] = np.searchsorted(used, forest.features)
    levels = {
        row: list_levels(ensemble, i, len(features[i].vocabulary or ()))
        for row, i in enumerate(used)
        if ensemble.groups.sizes[i]
    }
    by_block: list[Ints] = []

    def count_block(_start: int, values: Floats2) -> None:
        for row, by_code in levels.items():
            is_known = ~np.isnan(values[row])
            values[row, is_known] = by_code[values[row, is_known].astype(int)]
        found = np.zeros(len(used), np.int64)
        for start in range(0, values.shape[1], _ROWS_PER_CALL):
            check_cancelled()
            rows = np.ascontiguousarray(values.T[start : start + _ROWS_PER_CALL])
            _count_rerouted(bounds, splits, thresholds, masks, ensemble.is_sparse, rows, found)
        by_block.append(found)

    shard.stream([features[i] for i in used], count_block, marked)
    counts[used] = sum(by_block)
    return counts


@kernel
def _count_rerouted(
    bounds: Ints,
    splits: Ints2,
    thresholds: Floats,
    masks: Bytes2,
    is_sparse: bool,
    rows: Floats2,
    counts: Out[Ints],
) -> None:
    for row in range(len(rows)):
        is_rerouted = False
        for root in bounds[:-1]:
            node = root
            while splits[node, LEFT] and not is_rerouted:
                x = rows[row, splits[node, FEATURE]]
                is_left = goes_left(x, node, splits, thresholds, masks)
                rounded = 0.0 if is_sparse and np.isnan(x) else np.float64(np.float32(x))
                is_rerouted = is_left != goes_left(rounded, node, splits, thresholds, masks)
                counts[splits[node, FEATURE]] += is_rerouted
                node = root + splits[node, LEFT] + (0 if is_left else 1)
