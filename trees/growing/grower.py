"""Growing the structure of one tree, in step with the other ranks.

To expand a set of nodes takes three rounds of the exchange:

1. Each rank moves its rows to the children. Their sizes are summed, so all agree on the smaller.
2. Each builds histograms of the smaller children, and sends them to the features' owners.
3. Each owner subtracts them from their parents' and searches both. The best splits are gathered.
"""

import itertools

import numpy as np

from ...accumulators.exchange import Exchange
from ...core.cpu.jit import Ints, Ints2, Out, kernel
from ...core.cpu.spill import current_limit
from ..backends.base import Backend, HistogramLayout
from ..binning.dataset import BinnedDataset, SparseBins
from ..plan import TreePlan
from ..structure import GAIN, TreeStructure, best_splits, count_split_fields, make_room
from .best_first import plan_best_first
from .constraints import Constraints, is_constrained
from .histogram_pool import IS_CACHED, NODE, PARENT_NODE, SIBLING_NODE, HistogramPool

#: The histograms built for one exchange. Larger sets of nodes are expanded in batches, deepest
#: first, which also bounds the histograms that wait. It does not change the tree.
_EXCHANGE_BYTES = 8 << 20
#: The histograms that wait on one rank. A node whose histogram is evicted has both children built.
_CACHE_BYTES = 256 << 20
_BATCHES_IN_LIMIT = 12
_OVERLAPPED_PARTS = 4
_INITIAL_NODES = 512


class TreeGrower:
    """Decides which nodes to split, and reduces their histograms. The backend has the rows."""

    def __init__(
        self, plan: TreePlan, dataset: BinnedDataset, backend: Backend, exchange: Exchange
    ) -> None:
        n_bins, columns = dataset.bins.n_bins, dataset.shards["train"].columns
        #: A sparse table's small nodes cost by their bins, not their rows. So best-first growth on
        #: one rank does not cache them, since few are split, and expands fewer nodes on a guess.
        self._is_thrifty, least_rows = False, 0
        if plan.settings.max_leaves and exchange.size == 1 and isinstance(columns, SparseBins):
            self._is_thrifty, least_rows = True, columns.rows_per_histogram
        self._are_trees_alike = plan.settings.colsample == 1 and not is_constrained(plan)
        self._plan, self._n_bins, self._backend, self._exchange = plan, n_bins, backend, exchange
        self._sources = dataset.bins.sources
        self._max_depth, self._n_fields = plan.settings.depth_limit, count_split_fields(n_bins)
        self._histograms, self._features = HistogramPool(backend, least_rows), np.empty(0, np.int64)
        #: Whether histograms cross a network, so that some can be sent while others are built.
        self._overlaps = False

    @property
    def structure(self) -> TreeStructure:
        return TreeStructure(self._lefts[: self._n_nodes], self._splits[: self._n_nodes])

    def start_tree(self, outputs: slice, key: int) -> None:
        """Begin a tree for these outputs. `key` decides its samples of features."""
        if not self._are_trees_alike or not len(self._features):
            self._constraints = Constraints(self._plan, self._sources, key)
        if (features := self._constraints.features).tobytes() != self._features.tobytes():
            self._features, counts_rows = features, self._plan.settings.min_leaf_rows > 1
            n_ranks = self._exchange.size
            self._layout = HistogramLayout.make(features, self._n_bins, n_ranks, counts_rows)
        self._backend.start_tree(outputs, self._layout)

    def plant_root(self) -> None:
        self._n_nodes, self._newest = 1, np.zeros(1, np.int64)
        self._lefts, self._depths = np.zeros((2, _INITIAL_NODES), np.int64)
        self._splits = np.zeros((_INITIAL_NODES, self._n_fields), np.int64)

    def grow(self, n_channels: int) -> TreeStructure:
        """Grow the whole tree, on gradients with that many channels. The rows end in its leaves."""
        if whole := self._backend.grow_whole():
            return whole
        self.plant_root()
        self._reset_histograms(n_channels)
        pending, max_leaves = self._search_unpaired(self._newest), self._plan.settings.max_leaves
        while max_leaves is None and len(pending):
            waiting, batch = pending[: -self._batch_size], pending[-self._batch_size :]
            children = self._expand(batch)
            pending = np.concatenate([waiting, children]) if len(waiting) else children
        while max_leaves is not None:
            order, unexpanded = plan_best_first(self.structure, max_leaves)
            if not len(unexpanded):  # Undo the splits that the order did not reach.
                lefts, self._lefts[:] = self._lefts[order], 0
                self._lefts[order] = lefts
                break
            self._expand(unexpanded[: self._batch_size])
        return self.structure

    def add_layer(self, n_channels: int) -> Ints:
        """Split the root or the newest leaves, on new gradients. Return those that had a split."""
        self._reset_histograms(n_channels)
        nodes, first = self._search_unpaired(self._newest), self._n_nodes
        if len(nodes):
            self._split(nodes)
        self._newest = np.arange(first, self._n_nodes)
        return nodes

    def _reset_histograms(self, n_channels: int) -> None:
        self._histograms.reset(n_channels, self._layout.counts_rows, len(self._lefts))
        slot_bytes = 8 * int(self._layout.offsets[-1])
        batch_bytes, cache_bytes = _EXCHANGE_BYTES // (16 if self._is_thrifty else 1), _CACHE_BYTES
        if limit := current_limit():  # Each batch may cost a pass over the disk.
            batch_bytes = cache_bytes = min(cache_bytes, limit.n_bytes // _BATCHES_IN_LIMIT)
        self._batch_size = max(1, batch_bytes // (self._histograms.min_channels * slot_bytes))
        self._max_slots = cache_bytes * self._exchange.size // slot_bytes

    def _split(self, nodes: Ints) -> Ints2:
        """Give the nodes children, and return the pairs of those that may be split again."""
        first, stop, pool = self._n_nodes, self._n_nodes + 2 * len(nodes), self._histograms
        if stop > len(self._lefts):
            self._lefts, self._depths = make_room(self._lefts, stop), make_room(self._depths, stop)
            self._splits = make_room(self._splits, stop)
            pool.node_slots = make_room(pool.node_slots, stop, fill=-1)
        self._n_nodes, pairs = stop, np.empty((2 * len(nodes), 4), np.int64)
        tree = self._lefts, self._depths
        n_pairs = add_children(nodes, first, self._max_depth, pool.node_slots, *tree, pairs)
        self._constraints.inherit(nodes, self._lefts, self._splits)
        self._backend.partition_rows(nodes, self._lefts, self._splits)
        return pairs[:n_pairs]

    def _expand(self, nodes: Ints) -> Ints:
        """Split any set of nodes by their best splits. Return the children that have one too."""
        pairs = self._split(nodes)
        return self._search(pairs) if len(pairs) else nodes[:0]

    def _search_unpaired(self, nodes: Ints) -> Ints:
        """`_search` for nodes of one depth, without their parents' histograms."""
        pairs, by_layers = np.full((len(nodes), 4), -1), self._plan.settings.layer_by_layer
        pairs[:, NODE] = nodes
        pairs[:, IS_CACHED] = not by_layers and self._depths[nodes[0]] + 1 < self._max_depth
        starts = range(0, len(nodes), self._batch_size)
        return np.concatenate([self._search(pairs[at : at + self._batch_size]) for at in starts])

    def _search(self, pairs: Ints2) -> Ints:
        """Find the best split of each node of the pairs. Return the nodes that have one."""
        backend, exchange, pool = self._backend, self._exchange, self._histograms
        n_rows = exchange.sum(backend.count_rows(pairs))
        smaller = np.empty(len(pairs), np.int64)
        put_smaller_first(pairs, n_rows, smaller)
        first_slots, slots = pool.assign(pairs, n_rows)
        built = self._build_histograms(smaller, first_slots)

        constraints = self._constraints.for_pairs(pairs, self._depths)
        local_best = backend.find_splits(built, slots, n_rows, constraints)
        best = best_splits(np.array(exchange.all_gather(local_best)))
        sorted_nodes = np.empty((2, len(best)), np.int64)
        n_splits, n_leaves = store_splits(pairs, best, self._splits, sorted_nodes)
        if n_leaves:
            pool.release(sorted_nodes[1, :n_leaves])
        if (excess := pool.n_slots - pool.n_free - self._max_slots) > 0:
            self._evict(excess)
        return sorted_nodes[0, :n_splits]

    def _build_histograms(self, nodes: Ints, first_slots: Ints) -> Ints2:
        """Return this rank's share of the nodes' histograms, summed over all ranks."""
        build, exchange = self._backend.build_histograms, self._exchange
        if self._overlaps and len(nodes) >= _OVERLAPPED_PARTS:
            cuts = np.arange(_OVERLAPPED_PARTS + 1) * len(nodes) // _OVERLAPPED_PARTS
            return exchange.reduce_scatter_stream(
                build(nodes[a:b], first_slots[a : b + 1] - first_slots[a])
                for a, b in itertools.pairwise(cuts)
            )
        shares = build(nodes, first_slots)
        self._overlaps = len(shares) > 1 and exchange.group.is_networked and not current_limit()
        # A peer has read its share by the time its splits arrive, and so before the next build.
        return exchange.reduce_scatter(shares, lend=True) if len(shares) > 1 else shares[0]

    def _evict(self, n_slots: int) -> None:
        """Free that many slots, of the nodes that would wait longest: the oldest, or the worst."""
        node_slots = self._histograms.node_slots
        nodes = np.flatnonzero(node_slots[:, 0] >= 0)
        if self._plan.settings.max_leaves:
            nodes = nodes[np.argsort(self._splits[nodes, GAIN], kind="stable")]
        freed = np.cumsum(np.count_nonzero(node_slots[nodes] >= 0, axis=1))
        self._histograms.release(nodes[: 1 + freed.searchsorted(n_slots)])


@kernel
def add_children(
    nodes: Ints,
    first: int,
    max_depth: int,
    node_slots: Ints2,
    lefts: Out[Ints],
    depths: Out[Ints],
    pairs: Out[Ints2],
) -> int:
    """Number the children from `first` on. Write their pairs, and return how many there are."""
    count = 0
    for i, node in enumerate(nodes):
        left, depth, is_cached = first + 2 * i, depths[node] + 1, node_slots[node, 0] >= 0
        lefts[node], depths[left], depths[left + 1] = left, depth, depth
        for side in range(0 if depth >= max_depth else 1 if is_cached else 2):
            pair = pairs[count]
            pair[NODE], pair[IS_CACHED] = left + side, depth + 1 < max_depth
            pair[SIBLING_NODE], pair[PARENT_NODE] = (left + 1, node) if is_cached else (-1, -1)
            count += 1
    return count


@kernel
def put_smaller_first(pairs: Out[Ints2], n_rows: Out[Ints2], smaller: Out[Ints]) -> None:
    """Make the node with fewer rows the first of each pair, and list those nodes."""
    for i in range(len(pairs)):
        pair = pairs[i]
        if pair[SIBLING_NODE] >= 0 and n_rows[i, 1] < n_rows[i, 0]:
            pair[NODE], pair[SIBLING_NODE] = pair[SIBLING_NODE], pair[NODE]
            n_rows[i, 0], n_rows[i, 1] = n_rows[i, 1], n_rows[i, 0]
        smaller[i] = pair[NODE]


@kernel
def store_splits(
    pairs: Ints2, best: Ints2, splits: Out[Ints2], sorted_nodes: Out[Ints2]
) -> tuple[int, int]:
    """Copy `best` to `splits`. List the nodes with a split and those without, and count both."""
    n_splits, n_leaves = 0, 0
    for i in range(len(best)):
        node = pairs[i >> 1, i & 1]
        if best[i, GAIN] > 0:
            for field in range(best.shape[1]):
                splits[node, field] = best[i, field]
            sorted_nodes[0, n_splits], n_splits = node, n_splits + 1
        elif node >= 0:
            sorted_nodes[1, n_leaves], n_leaves = node, n_leaves + 1
    return n_splits, n_leaves
