"""A tree while it is grown: its nodes, their splits and their statistics, as small host arrays.

A split is a row of int64: the bits of its gain (0 for no split), its feature, its last bin on the
left, the bits of the mean of its children's Newton steps, and a mask of the bins that go left,
of 256 bits or more. Ties go to the lowest feature, then to missing values on the right, then to the
lowest cut.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ..core.cpu.jit import Array, Bytes2, Floats, Floats2, Ints, Ints2, Ints3, Out, inline, kernel
from .binning.bins import N_BINS

GAIN, FEATURE, LAST_BIN, MID_STEP, MASK = range(5)
#: The fields of a split, unless some feature has two bytes.
SPLIT_SIZE = MASK + N_BINS // 64


def count_split_fields(n_bins: Ints) -> int:
    return max(SPLIT_SIZE, MASK + -(-int(n_bins.max()) // 64))


@dataclass(frozen=True, eq=False)
class TreeStructure:
    """A tree's nodes, each after its parent. Any that the root does not lead to do not count."""

    #: Each node's left child, or 0 for a leaf. The right child follows it.
    lefts: Ints
    #: (nodes, fields): each node's best split.
    splits: Ints2

    @functools.cached_property
    def layers(self) -> list[Ints]:
        """The nodes of each depth, from left to right."""
        layers, lefts = [np.zeros(1, np.int64)], self.lefts
        while len(firsts := lefts[layers[-1]][lefts[layers[-1]] > 0]):
            layers.append(np.stack([firsts, firsts + 1], axis=1).reshape(-1))
        return layers

    @functools.cached_property
    def _lists(self) -> tuple[Ints, Ints, Ints]:
        lists = np.empty((3, len(self.lefts)), np.int64)
        n_splits = list_nodes(self.lefts, lists)
        return lists[0, : 2 * n_splits + 1], lists[1, :n_splits], lists[2, : n_splits + 1]

    @property
    def nodes(self) -> Ints:
        """The nodes that the root leads to, in breadth-first order."""
        return self._lists[0]

    @property
    def parents(self) -> Ints:
        return self._lists[1]

    @property
    def leaves(self) -> Ints:
        return self._lists[2]

    def sum_upwards(self, leaf_values: Array) -> Array:
        """Return for each node the sum of the (leaves, k) values of the leaves below it."""
        sums = np.zeros((len(self.lefts), *leaf_values.shape[1:]), leaf_values.dtype)
        add = sum_ints if sums.dtype == np.int64 else _sum_floats
        add(self.nodes, self.lefts, leaf_values, sums)
        return sums


@dataclass(frozen=True, eq=False)
class Tree:
    """A finished tree, and its number in the ensemble."""

    number: int
    #: The first score that it adds to.
    output: int
    structure: TreeStructure
    #: For each node: its gain, its cover (the sum of its hessians), and its values.
    gains: Floats
    covers: Floats
    values: Floats2


def make_room(array: Array, n_rows: int, fill: int = 0) -> Array:
    """Return `array`, or a longer copy of it, with at least `n_rows` rows."""
    if n_rows <= len(array):
        return array
    grown = np.zeros((max(n_rows, 2 * len(array)), *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    if fill:
        grown[len(array) :] = fill
    return grown


def unpack_masks(splits: Ints2, nodes: Ints) -> Bytes2:
    """Return 1 or 0 for each of the nodes and each bin: whether the bin goes left."""
    masks = np.asarray(splits[nodes, MASK:], "<i8", order="C").view(np.uint8)
    return np.unpackbits(masks, axis=1, bitorder="little")


def best_splits(candidates: Ints3) -> Ints2:
    """Return each node's best of (candidates, nodes, fields). The first wins a tie."""
    if len(candidates) == 1:
        return np.asarray(candidates[0])
    best = np.empty(candidates.shape[1:], np.int64)
    _pick_best(candidates, best)
    return best


@kernel
def _pick_best(candidates: Ints3, best: Out[Ints2]) -> None:
    for node in range(len(best)):
        winner = 0
        for candidate in range(len(candidates)):
            if candidates[candidate, node, GAIN] > candidates[winner, node, GAIN]:
                winner = candidate
        for field in range(best.shape[1]):
            best[node, field] = candidates[winner, node, field]


@kernel
def list_nodes(lefts: Ints, lists: Out[Ints2]) -> int:
    """List all nodes, the parents and the leaves, breadth first. Return the number of parents."""
    lists[0, 0], done, n_parents = 0, 0, 0
    while done <= 2 * n_parents:
        node = lists[0, done]
        if lefts[node]:
            lists[0, 2 * n_parents + 1], lists[0, 2 * n_parents + 2] = lefts[node], lefts[node] + 1
            lists[1, n_parents], n_parents = node, n_parents + 1
        else:
            lists[2, done - n_parents] = node
        done += 1
    return n_parents


@inline
def _sum_children(nodes: Ints, lefts: Ints, leaf_values: Array, sums: Array) -> None:
    """Fill `sums` from the bottom up: a split's row is the sum of its children's."""
    leaf = len(leaf_values)
    for i in range(len(nodes) - 1, -1, -1):
        node, left = nodes[i], lefts[nodes[i]]
        leaf -= not left
        for k in range(sums.shape[1]):
            sums[node, k] = sums[left, k] + sums[left + 1, k] if left else leaf_values[leaf, k]


@kernel
def sum_ints(nodes: Ints, lefts: Ints, leaf_values: Ints2, sums: Out[Ints2]) -> None:
    _sum_children(nodes, lefts, leaf_values, sums)


@kernel
def _sum_floats(nodes: Ints, lefts: Ints, leaf_values: Floats2, sums: Out[Floats2]) -> None:
    _sum_children(nodes, lefts, leaf_values, sums)
