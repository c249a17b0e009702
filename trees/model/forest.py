"""An ensemble's nodes as plain arrays, for the code that explains or exports it."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from ...core.cpu.jit import Array, Bytes2, Floats, Floats2, Ints, Ints2, inline
from .ensemble import Ensemble

#: The columns of the `splits` in `Forest.routing`.
LEFT, FEATURE, MASK_ROW, MISSING_LEFT = range(4)


@dataclass(frozen=True, eq=False)
class Forest:
    """A row per node of some whole trees, with the meanings of `NODE_SCHEMA`."""

    trees: Ints
    outputs: Ints
    lefts: Ints
    features: Ints
    thresholds: Floats
    missing_left: Array
    #: A categorical split's row of `masks`, and else 0.
    mask_rows: Ints
    gains: Floats
    covers: Floats
    values: Floats2
    #: The bits of the levels that go left, padded to one length. All the trees share them.
    masks: Bytes2

    @classmethod
    def of(cls, ensemble: Ensemble) -> Self:
        nodes = ensemble.nodes
        integers = nodes.select(["tree", "output", "left", "feature"]).columns
        trees, outputs, lefts, features = (np.array(column, np.int64) for column in integers)
        on_category = (lefts > 0) & (ensemble.levels[features] > 0)
        listed = [b"", *nodes["categories"].filter(on_category).to_pylist()]
        size = int(ensemble.levels.max(initial=0)) // 8 + 1
        padded = b"".join(mask.ljust(size, b"\0") for mask in listed)
        masks = np.frombuffer(padded, np.uint8).reshape(-1, size)
        mask_rows = np.where(on_category, np.cumsum(on_category), 0)
        values = nodes["value"].combine_chunks().flatten().to_numpy()
        tests = nodes["threshold"].to_numpy(), nodes["missing_left"].to_numpy(), mask_rows
        gains, covers = nodes["gain"].to_numpy(), nodes["cover"].to_numpy()
        values = values.reshape(-1, ensemble.tree_width)
        return cls(trees, outputs, lefts, features, *tests, gains, covers, values, masks)

    def __len__(self) -> int:
        return len(self.trees)

    @functools.cached_property
    def bounds(self) -> Ints:
        """Each tree's root, and then the number of nodes."""
        return np.append(np.flatnonzero(np.diff(self.trees, prepend=-1)), len(self))

    @functools.cached_property
    def on_category(self) -> Array:
        return self.mask_rows > 0

    @functools.cached_property
    def on_number(self) -> Array:
        is_numeric: Array = (self.lefts > 0) & ~self.on_category
        return is_numeric

    @functools.cached_property
    def routing(self) -> tuple[Ints, Ints2, Floats, Bytes2]:
        """What a kernel needs to route rows: `bounds`, and the arrays that `goes_left` reads."""
        splits = np.stack([self.lefts, self.features, self.mask_rows, self.missing_left], axis=1)
        return self.bounds, splits, self.thresholds, self.masks

    def list_layers(self) -> list[tuple[Ints, Ints]]:
        """Return, for each depth from the roots down, all trees' splits and their left children."""
        roots = np.repeat(self.bounds[:-1], np.diff(self.bounds))
        layers, nodes = [], self.bounds[:-1]
        while len(splits := nodes[self.lefts[nodes] > 0]):
            lefts = roots[splits] + self.lefts[splits]
            layers.append((splits, lefts))
            nodes = np.concatenate([lefts, lefts + 1])
        return layers

    def list_trees(self) -> Iterator["Forest"]:
        by_node = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "masks"}
        for start, stop in itertools.pairwise(self.bounds.tolist()):
            yield replace(self, **{name: array[start:stop] for name, array in by_node.items()})

    def list_scalar_trees(self) -> Iterator["Forest"]:
        """Yield a tree with vector leaves once for each of its outputs."""
        for tree in self.list_trees():
            for k in range(tree.values.shape[1]):
                yield replace(tree, outputs=tree.outputs + k, values=tree.values[:, k : k + 1])

    def find_left_levels(self, node: int) -> Array:
        """Return whether each level, and any padding, goes left at a categorical split."""
        return np.unpackbits(self.masks[self.mask_rows[node]], bitorder="little").view(bool)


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
    if splits[node, MASK_ROW]:
        return bool((masks[splits[node, MASK_ROW], int(x) >> 3] >> (int(x) & 7)) & 1)
    return bool(x <= thresholds[node])
