"""The shape of one tree, as it is while it is trained."""

import functools
from dataclasses import dataclass

import numpy as np

from ..core.cpu.jit import Array, Floats2, Ints, Ints2, Out, inline, kernel
from .partition import RowPartition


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
        order = np.empty(len(self.lefts), np.int64)
        return order[: _list_nodes(self.lefts, order)]

    @functools.cached_property
    def leaves(self) -> Ints:
        return np.asarray(self.nodes[self.lefts[self.nodes] == 0])

    def sum_upwards(self, of_leaves: Array) -> Array:
        """Return for each node the sums of its leaves' rows of figures."""
        sums = np.zeros((len(self.lefts), *of_leaves.shape[1:]), of_leaves.dtype)
        sums[self.leaves] = of_leaves
        (_sum_ints if sums.dtype == np.int64 else _sum_floats)(self.nodes, self.lefts, sums)
        return sums

    def route(self, rows: RowPartition) -> None:
        """Move rows from the root to the leaves."""
        rows.split(self.nodes[self.lefts[self.nodes] > 0], self.lefts, self.records)


@kernel
def _list_nodes(lefts: Ints, order: Out[Ints]) -> int:
    order[0], done, count = 0, 0, 1
    while done < count:
        if lefts[order[done]]:
            order[count], order[count + 1] = lefts[order[done]], lefts[order[done]] + 1
            count += 2
        done += 1
    return count


@inline
def _sum_children(nodes: Ints, lefts: Ints, sums: Array) -> None:
    for i in range(len(nodes) - 1, -1, -1):
        left = lefts[nodes[i]]
        for k in range(sums.shape[1] if left else 0):
            sums[nodes[i], k] = sums[left, k] + sums[left + 1, k]


@kernel
def _sum_ints(nodes: Ints, lefts: Ints, sums: Out[Ints2]) -> None:
    _sum_children(nodes, lefts, sums)


@kernel
def _sum_floats(nodes: Ints, lefts: Ints, sums: Out[Floats2]) -> None:
    _sum_children(nodes, lefts, sums)
