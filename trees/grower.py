"""Growing the shape of one tree, in step with the other ranks.

To expand a set of nodes takes three rounds of the exchange:

1. Each rank moves its rows to the children. Their sizes are summed, so all agree on the smaller.
2. Each builds histograms of the smaller children, and sends them to the features' owners.
3. Each owner subtracts them from their parents' and searches both. The best splits are gathered.
"""

import numpy as np

from ..accumulators.exchange import Exchange
from ..core.cpu.jit import Bytes2, Ints, Ints2, Out, kernel
from ..core.cpu.threads import ThreadPool
from .best_first import play_order
from .binning import Bins
from .dense_adder import DenseAdder
from .finder import Finder
from .histograms import BinLayout, HistogramBuilder
from .limits import Limits
from .partition import RowPartition, make_room
from .plan import TreePlan
from .quantize import Words
from .records import GAIN, RECORD_WORDS, best_of
from .shape import Shape
from .sparse_adder import SparseAdder
from .sparse_bins import SparseBins
from .splits import ScalarFinder
from .store import IS_KEPT, NODE, PARENT_NODE, SIBLING_NODE, HistogramStore
from .vector_splits import VectorFinder

#: The histograms built for one exchange. Larger sets of nodes are expanded in parts, deepest
#: first, which also bounds the histograms that wait. It does not change the tree.
_EXCHANGE_BYTES = 8 << 20
#: The histograms that wait on one rank. A node that loses its own has both its children built.
_HELD_BYTES = 256 << 20
_FIRST_NODES = 512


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
        counts_rows = plan.settings.min_leaf_rows > 1
        self._builder = HistogramBuilder(adder, exchange.group, pool, counts_rows)
        self._store = HistogramStore(counts_rows)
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
            self._layout = BinLayout.make(self._features, self._bins.widths, self._exchange.size)
            self._builder.use(self._layout)
        self._n_nodes, self._newest = 1, np.zeros(1, np.int64)
        self._lefts, self._depths = np.zeros((2, _FIRST_NODES), np.int64)
        self._records = np.zeros((_FIRST_NODES, RECORD_WORDS), np.int64)

    def grow(self, words: Words) -> None:
        """Grow the whole tree. The rows end up in its leaves."""
        self._use(words)
        pending, max_leaves = self._search_alone(self._newest), self._plan.settings.max_leaves
        while max_leaves is None and len(pending):
            waiting, pending = pending[: -self._at_once], pending[-self._at_once :]
            found = self._expand(pending)
            pending = np.concatenate([waiting, found]) if len(waiting) else found
        while max_leaves is not None:
            order, wanted = play_order(self.shape, max_leaves)
            if not len(wanted):
                kept, self._lefts[:] = self._lefts[order], 0
                self._lefts[order] = kept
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
        self._store.use(self._finder.n_bins, words)
        self._store.make_room(len(self._lefts))
        plane_bytes = 8 * int(self._layout.offsets[-1])
        self._at_once = max(1, _EXCHANGE_BYTES // (self._store.least_planes * plane_bytes))
        self._most_planes = _HELD_BYTES * self._exchange.size // plane_bytes

    def _split(self, nodes: Ints) -> Ints2:
        """Give the nodes children, and return the families of those that can be split again."""
        first, stop = self._n_nodes, self._n_nodes + 2 * len(nodes)
        if stop > len(self._lefts):
            self._lefts, self._depths = make_room(self._lefts, stop), make_room(self._depths, stop)
            self._records = make_room(self._records, stop)
            self._store.make_room(len(self._lefts))
        self._n_nodes, families = stop, np.empty((2 * len(nodes), 4), np.int64)
        tree = self._lefts, self._depths
        count = _branch(nodes, first, self._max_depth, self._store.held, *tree, families)
        self._limits.inherit(nodes, self._lefts, self._records)
        self._rows.split(nodes, self._lefts, self._records)
        return families[:count]

    def _expand(self, nodes: Ints) -> Ints:
        """Split any set of nodes by their best splits. Return the children that have one too."""
        families = self._split(nodes)
        return self._search(families) if len(families) else nodes[:0]

    def _search_alone(self, nodes: Ints) -> Ints:
        """Search nodes without their parents' histograms."""
        families, by_layers = np.full((len(nodes), 4), -1), self._plan.settings.layer_by_layer
        families[:, NODE] = nodes
        families[:, IS_KEPT] = not by_layers and self._depths[nodes[0]] + 1 < self._max_depth
        starts = range(0, len(nodes), self._at_once)
        return np.concatenate([self._search(families[at : at + self._at_once]) for at in starts])

    def _search(self, families: Ints2) -> Ints:
        exchange, store = self._exchange, self._store
        n_rows = exchange.sum(self._rows.count(families))
        smaller = np.empty(len(families), np.int64)
        _put_smaller_first(families, n_rows, smaller)
        planes, places = store.place(families, n_rows)
        # A peer has read its part by the time its splits arrive, and so before the next build.
        parts = self._builder.build(self._rows, self._words.values, smaller, planes)
        built = exchange.sum_to_owners(parts, lend=True)

        limits = self._limits.describe(families, self._depths)
        own = self._finder.search(built, store.planes, places, n_rows, limits)
        found = best_of(np.array(exchange.gather(own)))
        sorted_nodes = np.empty((2, len(found)), np.int64)
        n_splits, n_leaves = _note_splits(families, found, self._records, sorted_nodes)
        if n_leaves:
            store.forget(sorted_nodes[1, :n_leaves])
        if store.n_used > self._most_planes:
            self._keep_budget()
        return np.asarray(sorted_nodes[0, :n_splits])

    def _keep_budget(self) -> None:
        """Those histograms go that would wait longest: the oldest, or the worst."""
        held = np.flatnonzero(self._store.held[:, 0] >= 0)
        if self._plan.settings.max_leaves:
            held = held[np.argsort(self._records[held, GAIN], kind="stable")]
        freed = np.cumsum(np.count_nonzero(self._store.held[held] >= 0, axis=1))
        self._store.forget(held[: 1 + freed.searchsorted(self._store.n_used - self._most_planes)])


@kernel
def _branch(
    nodes: Ints,
    first: int,
    max_depth: int,
    held: Ints2,
    lefts: Out[Ints],
    depths: Out[Ints],
    families: Out[Ints2],
) -> int:
    """Number the children from `first` on. Write their families, and return how many there are."""
    count = 0
    for i, node in enumerate(nodes):
        left, depth, is_held = first + 2 * i, depths[node] + 1, held[node, 0] >= 0
        lefts[node], depths[left], depths[left + 1] = left, depth, depth
        for side in range(0 if depth >= max_depth else 1 if is_held else 2):
            family = families[count]
            family[NODE], family[IS_KEPT] = left + side, depth + 1 < max_depth
            family[SIBLING_NODE], family[PARENT_NODE] = (left + 1, node) if is_held else (-1, -1)
            count += 1
    return count


@kernel
def _put_smaller_first(families: Out[Ints2], n_rows: Out[Ints2], smaller: Out[Ints]) -> None:
    for i in range(len(families)):
        family = families[i]
        if family[SIBLING_NODE] >= 0 and n_rows[i, 1] < n_rows[i, 0]:
            family[NODE], family[SIBLING_NODE] = family[SIBLING_NODE], family[NODE]
            n_rows[i, 0], n_rows[i, 1] = n_rows[i, 1], n_rows[i, 0]
        smaller[i] = family[NODE]


@kernel
def _note_splits(
    families: Ints2, found: Ints2, records: Out[Ints2], sorted_nodes: Out[Ints2]
) -> tuple[int, int]:
    """List the nodes that have a split and those that have none. Return how many of each."""
    n_splits, n_leaves = 0, 0
    for i in range(len(found)):
        node = families[i >> 1, i & 1]
        if found[i, GAIN] > 0:
            for word in range(RECORD_WORDS):
                records[node, word] = found[i, word]
            sorted_nodes[0, n_splits], n_splits = node, n_splits + 1
        elif node >= 0:
            sorted_nodes[1, n_leaves], n_leaves = node, n_leaves + 1
    return n_splits, n_leaves
