"""Growing the shape of one tree, in step with the other ranks.

To expand a set of nodes takes three rounds of the exchange:

1. Each rank moves its rows to the children. Their sizes are summed, so all agree on the smaller.
2. Each builds histograms of the smaller children, and sends them to the features' owners.
3. Each owner subtracts them from their parents' and searches both. The best splits are gathered.
"""

from dataclasses import dataclass

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.jit import Bytes2, Ints, Ints2
from ..core.threads import ThreadPool
from .binning import Bins
from .histograms import HistogramBuilder, Layout
from .partition import RowPartition, make_room
from .quantize import PACKED_ROWS, Scale
from .settings import BoostedTrees
from .splits import (
    BUILT,
    FAMILY_WORDS,
    FEATURE,
    GAIN,
    KEPT,
    MASK,
    PARENT,
    RECORD_WORDS,
    SIBLING,
    SplitFinder,
    best_of,
)

#: The histograms built for one exchange. Larger sets of nodes are expanded in parts, deepest
#: first, which also bounds the histograms that wait. It does not change the tree.
_EXCHANGE_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class Shape:
    """A tree's nodes, each after its parent. A right child follows its left sibling."""

    #: Each node's left child, or 0 for a leaf.
    lefts: Ints
    #: Each node's split, as `splits` lays it out.
    records: Ints2

    def route(self, rows: RowPartition) -> None:
        """Move other rows than those it was grown on from the root to the leaves."""
        _split_rows(rows, np.flatnonzero(self.lefts), self.records, self.lefts)


def unpack_masks(records: Ints2) -> Bytes2:
    """Return 1 or 0 for each record and bin: whether the bin goes left."""
    masks = np.ascontiguousarray(records[:, MASK:], "<i8").view(np.uint8)
    return np.unpackbits(masks, axis=1, bitorder="little")


def _split_rows(rows: RowPartition, nodes: Ints, records: Ints2, lefts: Ints) -> None:
    chosen = records[nodes]
    rows.split(nodes, chosen[:, FEATURE].copy(), unpack_masks(chosen), lefts[nodes])


class Grower:
    def __init__(
        self,
        columns: Bytes2,
        bins: Bins,
        settings: BoostedTrees,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        self._bins, self._max_depth, self._exchange = bins, settings.max_depth, exchange
        self._builder = HistogramBuilder(columns, pool)
        self._finder = SplitFinder(bins, settings, exchange.rank, pool)
        self._features = np.empty(0, np.int64)

    def grow(self, rows: RowPartition, words: Ints2, scale: Scale, features: Ints) -> Shape:
        """Grow a tree on the rows in the root of `rows`, which end up in its leaves."""
        if not np.array_equal(features, self._features):
            self._features = features
            self._layout = Layout.make(features, self._bins.widths, self._exchange.size)
            self._builder.use(self._layout)
        self._finder.use(self._layout, scale)
        self._rows, self._words = rows, words
        self._n_nodes = 1
        self._lefts = np.zeros(64, np.int64)
        self._depths = np.zeros(64, np.int64)
        self._records = np.zeros((64, RECORD_WORDS), np.int64)
        self._planes = np.zeros((64, 2), np.int64)

        n_rows = self._exchange.sum(rows.count(0, 1))
        pending = self._search(np.array([[0, -1]]), np.array([[n_rows[0], 0]]), None)
        at_once = max(1, _EXCHANGE_BYTES // (8 * len(words) * int(self._layout.offsets[-1])))
        while len(pending):
            pending = np.concatenate([pending[:-at_once], self._expand(pending[-at_once:])])
        return Shape(self._lefts[: self._n_nodes], self._records[: self._n_nodes])

    def _expand(self, nodes: Ints) -> Ints:
        """Split any set of nodes by their best splits. Return the children that have one too."""
        first, stop = self._n_nodes, self._n_nodes + 2 * len(nodes)
        self._n_nodes = stop
        self._lefts, self._depths = make_room(self._lefts, stop), make_room(self._depths, stop)
        self._records, self._planes = make_room(self._records, stop), make_room(self._planes, stop)
        self._lefts[nodes] = np.arange(first, stop, 2)
        self._depths[first:stop] = np.repeat(self._depths[nodes] + 1, 2)
        _split_rows(self._rows, nodes, self._records, self._lefts)

        is_open = self._depths[nodes] + 1 < self._max_depth
        if not is_open.any():
            return nodes[:0]
        counts = self._exchange.sum(self._rows.count(first, stop)).reshape(-1, 2)[is_open]
        parents = nodes[is_open]
        sides = np.argsort(counts, axis=1, kind="stable")
        children = self._lefts[parents, None] + sides
        return self._search(children, np.sort(counts, axis=1), self._planes[parents])

    def _search(self, pairs: Ints2, n_rows: Ints2, parent_planes: Ints2 | None) -> Ints:
        """Find splits for (smaller, larger) siblings, or for the root, which has no sibling."""
        is_wide = (n_rows > PACKED_ROWS) | (len(self._words) == 2)
        planes = np.concatenate([[0], np.cumsum(1 + is_wide[:, 0])])
        parts = self._builder.build(self._rows, self._words, pairs[:, 0].copy(), planes)
        built = self._exchange.sum_to_owners(parts)

        families = np.full((len(pairs), FAMILY_WORDS), -1)
        families[:, BUILT] = planes[:-1]
        families[:, BUILT + 1] = np.where(is_wide[:, 0], planes[:-1] + 1, -1)
        # A histogram is kept only if the node's children will need one.
        is_kept = self._depths[pairs[:, 0]] + 1 < self._max_depth
        needed = (families[:, BUILT : BUILT + 2] >= 0) & is_kept[:, None]
        families[:, KEPT : KEPT + 2][needed] = self._finder.allocate(int(needed.sum()))
        if parent_planes is not None:
            families[:, PARENT : PARENT + 2] = families[:, SIBLING:] = parent_planes
            families[~is_wide[:, 1], SIBLING + 1] = -1
        own = self._finder.search(built, families, n_rows)
        records = best_of(np.stack(self._exchange.gather(own)))

        held = families[:, [KEPT, KEPT + 1, SIBLING, SIBLING + 1]].reshape(-1, 2)
        can_split = records[:, GAIN] > 0
        self._finder.release(held[~(can_split & np.repeat(is_kept, 2))])
        self._finder.release(families[~is_wide[:, 1], PARENT + 1])
        nodes = pairs.reshape(-1)[can_split]
        self._records[nodes], self._planes[nodes] = records[can_split], held[can_split]
        return nodes
