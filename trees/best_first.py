"""Which nodes a tree of limited leaves expands: always the leaf whose split gains most.

One node per exchange would be slow. So that order is played through on the nodes that are known,
and those that it is likely to reach are expanded together. Any that it does not reach in the end
are left out of the tree, which is therefore the one that single steps would give.
"""

import heapq

import numpy as np

from ..core.jit import Ints


def play_order(gains: Ints, lefts: Ints, max_leaves: int) -> tuple[Ints, Ints]:
    """Return the nodes that are split, in order, and those of them to expand next.

    `gains` are 0 for a node with no split. Of equal gains, the older leaf goes first. The order is
    final once there is nothing to expand.
    """
    gain_of, left_of = gains.tolist(), lefts.tolist()
    heap = [(-gain_of[0], 0, 0)] if gain_of[0] else []
    order: list[int] = []
    wanted: list[int] = []
    # Each expansion is taken to bring up one child that goes ahead of the nodes after it.
    while heap and len(order) + len(wanted) < max_leaves - 1:
        node = heapq.heappop(heap)[2]
        order.append(node)
        if not left_of[node]:
            wanted.append(node)
            continue
        for side in range(2):
            if gain := gain_of[left_of[node] + side]:
                heapq.heappush(heap, (-gain, 2 * len(order) + side, left_of[node] + side))
    return np.array(order, np.int64), np.array(wanted, np.int64)
