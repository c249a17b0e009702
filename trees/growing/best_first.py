"""Best-first growth, for `max_leaves`: always split the leaf whose split gains most.

One node per exchange would be slow. So that order is simulated on the nodes that are known,
and those that it is likely to reach are expanded together. Any that it does not reach in the end
are left out of the tree, which is therefore the one that single steps would give.
"""

import numpy as np

from ...core.cpu.jit import Ints, Ints2, Out, inline, kernel
from ..structure import GAIN, TreeStructure


def plan_best_first(structure: TreeStructure, max_leaves: int) -> tuple[Ints, Ints]:
    """Return the nodes that are split, in order, and those of them to expand next.

    Of equal gains, the older leaf goes first. The order is final once there is nothing to expand.
    """
    splits, lefts = structure.splits, structure.lefts
    order, unexpanded, heap, ages = np.empty((4, len(lefts)), np.int64)
    max_splits = min(max_leaves - 1, 2 * len(order))
    n_split, n_unexpanded = _simulate(splits, lefts, max_splits, heap, ages, order, unexpanded)
    return order[:n_split], unexpanded[:n_unexpanded]


@inline
def _goes_before(a: int, b: int, splits: Ints2, ages: Ints) -> bool:
    gain, other = splits[a, GAIN], splits[b, GAIN]
    return bool(gain > other or (gain == other and ages[a] < ages[b]))


@inline
def _sift_up(node: int, at: int, heap: Ints, splits: Ints2, ages: Ints) -> None:
    """Put a node into the heap, from the empty position `at` upwards."""
    while at and _goes_before(node, heap[(at - 1) >> 1], splits, ages):
        heap[at], at = heap[(at - 1) >> 1], (at - 1) >> 1
    heap[at] = node


@kernel
def _simulate(
    splits: Ints2,
    lefts: Ints,
    max_splits: int,
    heap: Out[Ints],
    ages: Out[Ints],
    order: Out[Ints],
    unexpanded: Out[Ints],
) -> tuple[int, int]:
    """Take nodes from a heap by gain, into `order` and `unexpanded`. Return their lengths."""
    heap[0], size, n_split, n_unexpanded = 0, int(splits[0, GAIN] > 0), 0, 0
    # Each expansion is taken to bring up one child that goes ahead of the nodes after it.
    while size and n_split + n_unexpanded < max_splits:
        node, size, at = heap[0], size - 1, 0
        while 2 * at + 1 < size:  # The gap sinks to the bottom, where the last node fills it.
            child = 2 * at + 1
            child += child + 1 < size and _goes_before(heap[child + 1], heap[child], splits, ages)
            heap[at], at = heap[child], child
        _sift_up(heap[size], at, heap, splits, ages)
        order[n_split], n_split = node, n_split + 1
        if not lefts[node]:
            unexpanded[n_unexpanded], n_unexpanded = node, n_unexpanded + 1
            continue
        for child in range(lefts[node], lefts[node] + 2):
            if splits[child, GAIN] > 0:
                ages[child] = 2 * n_split + child - lefts[node]
                _sift_up(child, size, heap, splits, ages)
                size += 1
    return n_split, n_unexpanded
