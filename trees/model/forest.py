"""An ensemble's nodes as plain arrays, for the code that explains or exports it."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from ...core.cpu.jit import Array, Bytes2, Floats, Floats2, Ints
from ..binning import N_BINS
from .ensemble import Ensemble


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
        trees, outputs, lefts, features = (
            nodes[name].to_numpy().astype(np.int64)
            for name in ("tree", "output", "left", "feature")
        )
        thresholds, missing_left, gains, covers = (
            nodes[name].to_numpy() for name in ("threshold", "missing_left", "gain", "cover")
        )
        on_category = (lefts > 0) & (ensemble.levels[features] > 0)
        masks = np.zeros((len(nodes), N_BINS // 8), np.uint8)
        listed = nodes["categories"].filter(on_category).to_pylist()
        padded = b"".join(mask.ljust(N_BINS // 8, b"\0") for mask in listed)
        masks[on_category] = np.frombuffer(padded, np.uint8).reshape(-1, N_BINS // 8)
        flat = nodes["value"].combine_chunks().flatten().to_numpy()
        tests = features, thresholds, missing_left, on_category, masks
        return cls(
            trees, outputs, lefts, *tests, gains, covers, flat.reshape(-1, ensemble.tree_width)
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

    def list_trees(self) -> Iterator["Forest"]:
        for start, stop in itertools.pairwise(self.bounds.tolist()):
            yield Forest(*(getattr(self, field.name)[start:stop] for field in fields(self)))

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
