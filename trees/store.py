"""This rank's share of the histograms of the nodes that may yet be split.

Nodes are searched in *families*. Of two children, the smaller has its histogram built, and its
sibling takes over the parent's planes, less that. A node with no parent's histogram is alone.
"""

import numpy as np

from ..core.cpu.jit import Bytes2, Ints, Ints2, Ints3, Out, kernel
from .partition import make_room
from .quantize import PACKED_ROWS, Words

#: The columns of a family. The last says whether the nodes' own children will be searched.
NODE, SIBLING_NODE, PARENT_NODE, IS_KEPT = range(4)
#: The rows of a family's places, which have a plane for each part of a histogram, or -1.
#:   BUILT: in the flushed sums.  KEPT: where to store a copy of it.
#:   PARENT: in the store.        SIBLING: in the store, overwriting the parent.
BUILT, KEPT, PARENT, SIBLING = range(4)


class HistogramStore:
    """A histogram's parts are the sums of each word, then row counts. Packed ones lack part 1.

    All ranks use the same planes for the same nodes.
    """

    def __init__(self, counts_rows: bool) -> None:
        self._counts_rows = counts_rows
        self.planes = np.empty((0, 0), np.int64)

    def use(self, n_bins: int, words: Words) -> None:
        """Prepare for a tree. All planes become free."""
        if n_bins > self.planes.shape[1]:
            self.planes = np.empty((len(self.planes), n_bins), np.int64)
        self._free, self._n_free = np.arange(len(self.planes))[::-1].copy(), len(self.planes)
        #: Which parts a node has, if its rows are few and if they are many.
        self._parts = np.ones((2, max(2, len(words.values)) + 1), np.uint8)
        self._parts[:, -1], self._parts[0, 1] = self._counts_rows, not words.is_packed
        self.least_planes = int(self._parts[0].sum())
        #: For each node, its planes.
        self.held = np.full((64, self._parts.shape[1]), -1)

    @property
    def n_used(self) -> int:
        return len(self.planes) - self._n_free

    def make_room(self, n_nodes: int) -> None:
        self.held = make_room(self.held, n_nodes, -1)

    def place(self, families: Ints2, n_rows: Ints2) -> tuple[Ints, Ints3]:
        """Return the first built plane of each family and then their number, and their places."""
        n_parts = self._parts.shape[1]
        if (lacking := len(families) * n_parts - self._n_free) > 0:
            before = len(self.planes)
            self.planes = make_room(self.planes, before + lacking)
            # New planes lie at the bottom of the stack, and take no memory until they are used.
            self._free = np.concatenate([np.arange(before, len(self.planes))[::-1], self._free])
            self._n_free += len(self.planes) - before
        firsts = np.empty(len(families) + 1, np.int64)
        places = np.empty((len(families), 4, n_parts), np.int64)
        state = self.held, self._free, self._n_free
        self._n_free = _place(families, n_rows, self._parts, PACKED_ROWS, *state, firsts, places)
        return firsts, places

    def forget(self, nodes: Ints) -> None:
        planes, self.held[nodes] = self.held[nodes], -1
        planes = planes[planes >= 0]
        self._free[self._n_free : self._n_free + len(planes)] = planes
        self._n_free += len(planes)


@kernel
def _place(
    families: Ints2,
    n_rows: Ints2,
    parts: Bytes2,
    packed_rows: int,
    held: Out[Ints2],
    free: Out[Ints],
    n_free: int,
    firsts: Out[Ints],
    places: Out[Ints3],
) -> int:
    """Return the number of free planes. Those that it frees are still read by the next search."""
    n_built = 0
    for i in range(len(families)):
        firsts[i] = n_built
        for part in range(parts.shape[1]):
            built, kept = -1, -1
            if parts[int(n_rows[i, 0] > packed_rows), part]:
                built, n_built = n_built, n_built + 1
                if families[i, IS_KEPT]:
                    kept, n_free = free[n_free - 1], n_free - 1
            places[i, BUILT, part], places[i, KEPT, part] = built, kept
            held[families[i, NODE], part] = kept
    firsts[len(families)] = n_built
    for i in range(len(families)):
        parent = families[i, PARENT_NODE]
        for part in range(parts.shape[1]):
            plane = held[parent, part] if parent >= 0 else -1
            own = plane if parts[int(n_rows[i, 1] > packed_rows), part] else -1
            places[i, PARENT, part], places[i, SIBLING, part] = plane, own
            if plane >= 0:
                held[parent, part] = -1
                if own >= 0 and families[i, IS_KEPT]:
                    held[families[i, SIBLING_NODE], part] = own
                else:
                    free[n_free], n_free = plane, n_free + 1
    return n_free
