"""Growing the shape of one tree, in step with the other ranks.

To expand a set of nodes takes three rounds of the exchange:

1. Each rank moves its rows to the children. Their sizes are summed, so all agree on the smaller.
2. Each builds histograms of the smaller children, and sends them to the features' owners.
3. Each owner subtracts them from their parents' and searches both. The best splits are gathered.
"""

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.jit import Bytes2, Ints
from ..core.threads import ThreadPool
from .best_first import play_order
from .binning import Bins
from .dense_adder import DenseAdder
from .finder import Families, Finder
from .histograms import HistogramBuilder, Layout
from .limits import Limits
from .partition import RowPartition, make_room
from .plan import TreePlan
from .quantize import Words
from .records import GAIN, RECORD_WORDS, best_of
from .shape import Shape
from .sparse_adder import SparseAdder
from .sparse_bins import SparseBins
from .splits import ScalarFinder
from .vector_splits import VectorFinder

#: The histograms built for one exchange. Larger sets of nodes are expanded in parts, deepest
#: first, which also bounds the histograms that wait. It does not change the tree.
_EXCHANGE_BYTES = 8 << 20
#: The histograms that wait on one rank. A node that loses its own has both its children built.
_HELD_BYTES = 256 << 20


class Grower:
    def __init__(
        self,
        columns: Bytes2 | SparseBins,
        bins: Bins,
        plan: TreePlan,
        exchange: Exchange,
        pool: ThreadPool,
    ) -> None:
        self._bins, self._plan, self._exchange = bins, plan, exchange
        self._max_depth = plan.settings.depth_limit
        adder = (
            SparseAdder(columns, pool)
            if isinstance(columns, SparseBins)
            else DenseAdder(columns, pool)
        )
        self._builder = HistogramBuilder(adder, pool, plan.settings.min_leaf_rows > 1)
        finder = ScalarFinder if plan.tree_width == 1 else VectorFinder
        self._finder: Finder = finder(bins, plan, exchange.rank, pool)
        self._features = np.empty(0, np.int64)

    @property
    def shape(self) -> Shape:
        return Shape(self._lefts[: self._n_nodes], self._records[: self._n_nodes])

    def plant(self, rows: RowPartition, key: int) -> None:
        """Begin a tree on the rows in the root of `rows`. `key` decides its samples of features."""
        self._rows, self._limits = rows, Limits(self._plan, key)
        if not np.array_equal(self._limits.features, self._features):
            self._features = self._limits.features
            self._layout = Layout.make(self._features, self._bins.widths, self._exchange.size)
            self._builder.use(self._layout)
        self._n_nodes, self._newest = 1, np.zeros(1, np.int64)
        self._lefts, self._depths = np.zeros((2, 64), np.int64)
        #: Whether the finders hold a node's histogram.
        self._is_held = np.zeros(64, bool)
        self._records = np.zeros((64, RECORD_WORDS), np.int64)

    def grow(self, words: Words) -> None:
        """Grow the whole tree. The rows end up in its leaves."""
        self._use(words)
        pending, max_leaves = self._search_alone(self._newest), self._plan.settings.max_leaves
        while max_leaves is None and len(pending):
            waiting, pending = pending[: -self._at_once], pending[-self._at_once :]
            pending = np.concatenate([waiting, self._expand(pending)])
        while max_leaves is not None:
            shape = self.shape
            order, wanted = play_order(shape.records[:, GAIN], shape.lefts, max_leaves)
            if not len(wanted):
                self._lefts[np.setdiff1d(np.arange(self._n_nodes), order)] = 0
                return
            self._expand(wanted[: self._at_once])

    def add_layer(self, words: Words) -> Ints:
        """Split the newest leaves once, by these gradients. Return those that had a split."""
        self._use(words)
        nodes, first = self._search_alone(self._newest), self._n_nodes
        if len(nodes):
            self._split(nodes)
        self._newest = np.arange(first, self._n_nodes)
        return nodes

    def _use(self, words: Words) -> None:
        self._words = words
        self._finder.use(self._layout, words)
        plane_bytes = 8 * int(self._layout.offsets[-1])
        least, most = self._finder.count_planes(np.array([1, 2**62])).tolist()
        self._at_once = max(1, _EXCHANGE_BYTES // (least * plane_bytes))
        self._most_held = _HELD_BYTES * self._exchange.size // (most * plane_bytes)

    def _split(self, nodes: Ints) -> None:
        first, stop = self._n_nodes, self._n_nodes + 2 * len(nodes)
        self._n_nodes = stop
        self._lefts, self._depths = make_room(self._lefts, stop), make_room(self._depths, stop)
        self._records, self._is_held = (
            make_room(self._records, stop),
            make_room(self._is_held, stop),
        )
        self._lefts[nodes] = np.arange(first, stop, 2)
        self._depths[first:stop] = np.repeat(self._depths[nodes] + 1, 2)
        self._limits.inherit(nodes, self._lefts[nodes], self._records[nodes])
        self.shape.route(self._rows, nodes)

    def _expand(self, nodes: Ints) -> Ints:
        """Split any set of nodes by their best splits. Return the children that have one too."""
        self._split(nodes)
        nodes = nodes[self._depths[nodes] + 1 < self._max_depth]
        if not len(nodes):
            return nodes
        is_held = self._is_held[nodes]
        parents, found = nodes[is_held], []
        self._is_held[parents] = False
        if len(parents):
            counts = self._exchange.sum(self._rows.count(self._lefts[parents, None] + np.arange(2)))
            children = self._lefts[parents, None] + np.argsort(counts, axis=1, kind="stable")
            is_kept = self._depths[parents] + 2 < self._max_depth
            found.append(
                self._search(Families(children, np.sort(counts, axis=1), parents, is_kept))
            )
        if len(parents) < len(nodes):
            found.append(self._search_alone(np.ravel(self._lefts[nodes[~is_held], None] + [0, 1])))
        return np.concatenate(found)

    def _search_alone(self, nodes: Ints) -> Ints:
        """Search nodes without their parents' histograms."""
        found, by_layers = [], self._plan.settings.layer_by_layer
        for part in np.split(nodes, range(self._at_once, len(nodes), self._at_once)):
            pairs = np.stack([part, np.full(len(part), -1)], axis=1)
            counts = self._exchange.sum(self._rows.count(part))[:, None] * np.array([1, 0])
            is_kept = (self._depths[part] + 1 < self._max_depth) & (not by_layers)
            found.append(self._search(Families(pairs, counts, None, is_kept)))
        return np.concatenate(found)

    def _search(self, families: Families) -> Ints:
        planes = np.concatenate([[0], np.cumsum(self._finder.count_planes(families.n_rows[:, 0]))])
        smaller = families.nodes[:, 0].copy()
        parts = self._builder.build(self._rows, self._words.values, smaller, planes)
        built = self._exchange.sum_to_owners(parts)

        nodes = families.nodes.reshape(-1)
        stand_ins = np.maximum(nodes, 0)  # For siblings that there are not.
        limits = self._limits.describe(stand_ins, self._depths[stand_ins])
        own = self._finder.search(built, planes, families, limits)
        records = best_of(np.stack(self._exchange.gather(own)))

        can_split = records[:, GAIN] > 0
        is_held = can_split & np.repeat(families.is_kept, 2)
        self._records[nodes[can_split]] = records[can_split]
        self._finder.forget(nodes[(nodes >= 0) & ~is_held])
        self._hold(nodes[is_held])
        return np.asarray(nodes[can_split])

    def _hold(self, nodes: Ints) -> None:
        """Keep within the budget. Those go that would wait longest: the oldest, or the worst."""
        self._is_held[nodes] = True
        if (excess := np.count_nonzero(self._is_held) - self._most_held) > 0:
            held = np.flatnonzero(self._is_held)
            if self._plan.settings.max_leaves:
                held = held[np.argsort(self._records[held, GAIN], kind="stable")]
            self._finder.forget(held[:excess])
            self._is_held[held[:excess]] = False
