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
from .finder import Families, Finder
from .histograms import HistogramBuilder, Layout
from .limits import Limits
from .partition import RowPartition, make_room
from .plan import TreePlan
from .quantize import Words
from .records import GAIN, RECORD_WORDS, best_of
from .shape import Shape
from .sparse_bins import SparseBins
from .splits import ScalarFinder
from .vector_splits import VectorFinder

#: The histograms built for one exchange. Larger sets of nodes are expanded in parts, deepest
#: first, which also bounds the histograms that wait. It does not change the tree.
_EXCHANGE_BYTES = 8 << 20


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
        self._builder = HistogramBuilder(columns, pool, plan.settings.min_leaf_rows > 1)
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
        parts = np.split(self._newest, range(self._at_once, len(self._newest), self._at_once))
        nodes, first = np.concatenate([self._search_alone(part) for part in parts]), self._n_nodes
        if len(nodes):
            self._split(nodes)
        self._newest = np.arange(first, self._n_nodes)
        return nodes

    def _use(self, words: Words) -> None:
        self._words = words
        self._finder.use(self._layout, words)
        node_bytes = 8 * self._finder.count_planes(np.ones(1, int))[0] * self._layout.offsets[-1]
        self._at_once = max(1, _EXCHANGE_BYTES // int(node_bytes))

    def _split(self, nodes: Ints) -> None:
        first, stop = self._n_nodes, self._n_nodes + 2 * len(nodes)
        self._n_nodes = stop
        self._lefts, self._depths = make_room(self._lefts, stop), make_room(self._depths, stop)
        self._records = make_room(self._records, stop)
        self._lefts[nodes] = np.arange(first, stop, 2)
        self._depths[first:stop] = np.repeat(self._depths[nodes] + 1, 2)
        self._limits.inherit(nodes, self._lefts[nodes], self._records[nodes])
        self.shape.route(self._rows, nodes)

    def _expand(self, nodes: Ints) -> Ints:
        """Split any set of nodes by their best splits. Return the children that have one too."""
        self._split(nodes)
        parents = nodes[self._depths[nodes] + 1 < self._max_depth]
        if not len(parents):
            return parents
        children = self._lefts[parents, None] + np.arange(2)
        counts = self._exchange.sum(self._rows.count(children))
        children = self._lefts[parents, None] + np.argsort(counts, axis=1, kind="stable")
        is_kept = self._depths[parents] + 2 < self._max_depth
        return self._search(Families(children, np.sort(counts, axis=1), parents, is_kept))

    def _search_alone(self, nodes: Ints) -> Ints:
        """Search nodes whose parents' histograms are of no use."""
        pairs = np.stack([nodes, np.full(len(nodes), -1)], axis=1)
        counts = self._exchange.sum(self._rows.count(nodes))[:, None] * np.array([1, 0])
        is_kept = self._max_depth > 1 and not self._plan.settings.layer_by_layer
        return self._search(Families(pairs, counts, None, np.full(len(nodes), is_kept)))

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
        self._finder.forget(nodes[(nodes >= 0) & ~(can_split & np.repeat(families.is_kept, 2))])
        self._records[nodes[can_split]] = records[can_split]
        return np.asarray(nodes[can_split])
