"""The shape of one tree, as it is while it is trained."""

import functools
from dataclasses import dataclass

import numpy as np

from ..core.jit import Array, Ints, Ints2
from .partition import RowPartition
from .records import FEATURE, unpack_masks


@dataclass(frozen=True, eq=False)
class Shape:
    """Nodes, each after its parent. Some may not be reached from the root, and do not count."""

    #: Each node's left child, or 0 for a leaf. The right child follows it.
    lefts: Ints
    #: Each node's split, as `records` lays it out.
    records: Ints2

    @functools.cached_property
    def levels(self) -> list[Ints]:
        """The nodes of each depth, from left to right."""
        levels, lefts = [np.zeros(1, np.int64)], self.lefts
        while len(firsts := lefts[levels[-1]][lefts[levels[-1]] > 0]):
            levels.append(np.stack([firsts, firsts + 1], axis=1).reshape(-1))
        return levels

    @functools.cached_property
    def nodes(self) -> Ints:
        """In breadth-first order."""
        return np.concatenate(self.levels)

    @functools.cached_property
    def leaves(self) -> Ints:
        return np.asarray(self.nodes[self.lefts[self.nodes] == 0])

    def sum_upwards(self, of_leaves: Array) -> Array:
        """Return for each node the sum of a figure of its leaves."""
        sums = np.zeros((len(self.lefts), *of_leaves.shape[1:]), of_leaves.dtype)
        sums[self.leaves] = of_leaves
        for level in reversed(self.levels):
            parents = level[self.lefts[level] > 0]
            sums[parents] = sums[self.lefts[parents]] + sums[self.lefts[parents] + 1]
        return sums

    def route(self, rows: RowPartition, nodes: Ints | None = None) -> None:
        """Move rows through the splits of `nodes`; by default, from the root to the leaves."""
        nodes = self.nodes[self.lefts[self.nodes] > 0] if nodes is None else nodes
        chosen = self.records[nodes]
        rows.split(nodes, chosen[:, FEATURE].copy(), unpack_masks(chosen), self.lefts[nodes])
