"""An ensemble's nodes as plain arrays, for the code that explains or exports it."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from ...core.cpu.jit import (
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
from ..binning.bins import N_BINS
from .ensemble import Ensemble

#: The columns of `Forest.splits`.
LEFT, FEATURE, ON_CATEGORY, MISSING_LEFT = range(4)


@dataclass(frozen=True, eq=False)
class Forest:
    """A row per node of some whole trees, with the meanings of `NODE_SCHEMA`."""

    trees: Ints
    outputs: Ints
    lefts: Ints
    features: Ints
    thresholds: Floats
    missing_left: Array
    on_category: Array
    #: The bits of the levels that go left, padded to one length.
    masks: Bytes2
    gains: Floats
    covers: Floats
    values: Floats2

    @classmethod
    def of(cls, ensemble: Ensemble) -> Self:
        nodes = ensemble.nodes
        lefts, features = (nodes[name].to_numpy().astype(np.int64) for name in ("left", "feature"))
        on_category = (lefts > 0) & (ensemble.levels[features] > 0)
        masks = np.zeros((len(nodes), N_BINS // 8), np.uint8)
        listed = nodes["categories"].filter(on_category).to_pylist()
        padded = b"".join(mask.ljust(N_BINS // 8, b"\0") for mask in listed)
        masks[on_category] = np.frombuffer(padded, np.uint8).reshape(-1, N_BINS // 8)
        values = nodes["value"].combine_chunks().flatten().to_numpy()
        return cls(
            trees=nodes["tree"].to_numpy().astype(np.int64),
            outputs=nodes["output"].to_numpy().astype(np.int64),
            lefts=lefts,
            features=features,
            thresholds=nodes["threshold"].to_numpy(),
            missing_left=nodes["missing_left"].to_numpy(),
            on_category=on_category,
            masks=masks,
            gains=nodes["gain"].to_numpy(),
            covers=nodes["cover"].to_numpy(),
            values=values.reshape(-1, ensemble.tree_width),
        )

    def __len__(self) -> int:
        return len(self.trees)

    @functools.cached_property
    def bounds(self) -> Ints:
        """Each tree's root, and then the number of nodes."""
        return np.append(np.flatnonzero(np.diff(self.trees, prepend=-1)), len(self))

    @functools.cached_property
    def on_number(self) -> Array:
        is_numeric: Array = (self.lefts > 0) & ~self.on_category
        return is_numeric

    @functools.cached_property
    def splits(self) -> Ints2:
        """The integer fields that `goes_left` reads, with a row per node."""
        return np.stack([self.lefts, self.features, self.on_category, self.missing_left], axis=1)

    def find_leaves(self, values: Floats2, out: Array) -> None:
        """Fill int32 (rows, trees) with each row's leaf, for (features, rows) levels."""
        _find_leaves(
            self.bounds, self.splits, self.thresholds, self.masks, values, out.view(np.uint32)
        )

    def list_trees(self) -> Iterator["Forest"]:
        for start, stop in itertools.pairwise(self.bounds.tolist()):
            yield Forest(**{f.name: getattr(self, f.name)[start:stop] for f in fields(self)})

    def list_scalar_trees(self) -> Iterator["Forest"]:
        """Yield a tree with vector leaves once for each of its outputs."""
        for tree in self.list_trees():
            for k in range(tree.values.shape[1]):
                yield replace(tree, outputs=tree.outputs + k, values=tree.values[:, k : k + 1])

    def find_left_levels(self, node: int) -> Array:
        """Return whether each of the `N_BINS` possible levels goes left at a categorical split."""
        return np.unpackbits(self.masks[node], bitorder="little").view(bool)


def list_levels(ensemble: Ensemble, feature: int, n_codes: int) -> Ints:
    """Return the level of each of a categorical feature's codes."""
    if ensemble.groups.sizes[feature]:
        return np.asarray(ensemble.groups.find_levels(feature)[0], np.int64)
    return np.arange(n_codes)


@inline
def goes_left(x: float, node: int, splits: Ints2, thresholds: Floats, masks: Bytes2) -> bool:
    """Whether the value or level `x` goes left at a node. The arrays are a `Forest`'s."""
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
