"""Which nodes a tree of limited leaves expands: always the leaf whose split gains most.

One node per exchange would be slow. So that order is played through on the nodes that are known,
and those that it is likely to reach are expanded together. Any that it does not reach in the end
are left out of the tree, which is therefore the one that single steps would give.
"""

import numpy as np

from ..core.cpu.jit import Ints, Ints2, Out, inline, kernel
from .records import GAIN
from .shape import Shape


def play_order(shape: Shape, max_leaves: int) -> tuple[Ints, Ints]:
    """Return the nodes that are split, in order, and those of them to expand next.

    Of equal gains, the older leaf goes first. The order is final once there is nothing to expand.
    """
    order, wanted, heap, ages = np.empty((4, len(shape.lefts)), np.int64)
    most = min(max_leaves - 1, 2 * len(order))
    n_split, n_wanted = _play(shape.records, shape.lefts, most, heap, ages, order, wanted)
    return order[:n_split], wanted[:n_wanted]


@inline
def _goes_before(a: int, b: int, records: Ints2, ages: Ints) -> bool:
    gain, other = records[a, GAIN], records[b, GAIN]
    return bool(gain > other or (gain == other and ages[a] < ages[b]))


@inline
def _rise(node: int, at: int, heap: Ints, records: Ints2, ages: Ints) -> None:
    """Put a node into the heap, from the empty place `at` upwards."""
    while at and _goes_before(node, heap[(at - 1) >> 1], records, ages):
        heap[at], at = heap[(at - 1) >> 1], (at - 1) >> 1
    heap[at] = node


@kernel
def _play(
    records: Ints2,
    lefts: Ints,
    most: int,
    heap: Out[Ints],
    ages: Out[Ints],
    order: Out[Ints],
    wanted: Out[Ints],
) -> tuple[int, int]:
    heap[0], size, n_split, n_wanted = 0, int(records[0, GAIN] > 0), 0, 0
    # Each expansion is taken to bring up one child that goes ahead of the nodes after it.
    while size and n_split + n_wanted < most:
        node, size, at = heap[0], size - 1, 0
        while 2 * at + 1 < size:  # The gap sinks to the bottom, where the last node fills it.
            child = 2 * at + 1
            child += child + 1 < size and _goes_before(heap[child + 1], heap[child], records, ages)
            heap[at], at = heap[child], child
        _rise(heap[size], at, heap, records, ages)
        order[n_split], n_split = node, n_split + 1
        if not lefts[node]:
            wanted[n_wanted], n_wanted = node, n_wanted + 1
            continue
        for child in range(lefts[node], lefts[node] + 2):
            if records[child, GAIN] > 0:
                ages[child] = 2 * n_split + child - lefts[node]
                _rise(child, size, heap, records, ages)
                size += 1
    return n_split, n_wanted
