"""Which way a row goes at a split, and the leaf in which it ends."""

import numpy as np

from ..core.cpu.jit import (
    Array,
    Bytes2,
    Floats,
    Floats2,
    Indices2,
    Ints,
    Ints2,
    Out,
    inline,
    kernel,
)
from .model.forest import Forest

LEFT, FEATURE, ON_CATEGORY, MISSING_LEFT = range(4)


class Routes:
    def __init__(self, forest: Forest) -> None:
        columns = forest.lefts, forest.features, forest.on_category, forest.missing_left
        #: The leading arguments of a kernel that calls `goes_left`.
        self.arrays = forest.bounds, np.stack(columns, axis=1), forest.thresholds, forest.masks
        self.n_trees = len(forest.bounds) - 1

    def find_leaves(self, values: Floats2, out: Array) -> None:
        """Fill int32 (rows, trees) with positions in the trees, for (features, rows) levels."""
        _find_leaves(*self.arrays, values, out.view(np.uint32))


@inline
def goes_left(x: float, node: int, splits: Ints2, thresholds: Floats, masks: Bytes2) -> bool:
    if np.isnan(x):
        return bool(splits[node, MISSING_LEFT])
    if splits[node, ON_CATEGORY]:
        return bool((masks[node, int(x) >> 3] >> (int(x) & 7)) & 1)
    return bool(x <= thresholds[node])


@kernel
def _find_leaves(
    bounds: Ints,
    splits: Ints2,
    thresholds: Floats,
    masks: Bytes2,
    values: Floats2,
    out: Out[Indices2],
) -> None:
    for tree in range(len(bounds) - 1):
        root = bounds[tree]
        for row in range(values.shape[1]):
            node = root
            while splits[node, LEFT]:
                is_left = goes_left(
                    values[splits[node, FEATURE], row], node, splits, thresholds, masks
                )
                node = root + splits[node, LEFT] + (0 if is_left else 1)
            out[row, tree] = node - root
