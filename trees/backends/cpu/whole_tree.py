"""Growing a whole tree in one kernel, where the calls between kernels would cost more than they do.

It serves a rank that has all the rows of a small table. It takes the steps of `TreeGrower` with the
same kernels, a depth at a time on one thread, and so gives the same tree.
"""

from typing import Any

import numpy as np

from ....core.cpu.jit import (
    Bytes,
    Bytes2,
    Floats,
    Floats2,
    Ints,
    Ints2,
    Ints3,
    Out,
    Shorts2,
    is_compiled,
    kernel,
)
from ...binning.bins import BinMapper
from ...growing.constraints import is_constrained
from ...growing.grower import add_children, put_smaller_first, store_splits
from ...growing.histogram_pool import IS_CACHED, NODE, assign_slots, list_channels
from ...plan import TreePlan
from ...structure import SPLIT_SIZE, TreeStructure, make_room
from ..base import MAX_PACKED_ROWS, HistogramLayout
from .histograms import HistogramBuilder, add_dense_rows, plan_tasks
from .partition import Ranges, RowPartition, count_pairs, split_rows
from .splitter import Splitter, search_pairs

#: With more cells than these, several threads gain more than their calls cost, and one thread would
#: be slow to notice Ctrl-C.
_MOST_CELLS_FOR_THREADS, _MOST_CELLS = 1 << 19, 1 << 25
_MOST_HISTOGRAM_BYTES = 64 << 20
_MOST_DEPTH = 12
#: Compiling the kernel takes seconds, so a process does that only once it has met this many rounds.
_ROUNDS_BEFORE_COMPILING = 500
_n_rounds = 0


def fits_one_kernel(plan: TreePlan, bins: BinMapper, n_rows: int, threads: int) -> bool:
    """Whether `WholeTreeGrower` can grow these trees, and is the quicker way."""
    settings, depth = plan.settings, plan.settings.depth_limit
    is_depthwise = not settings.max_leaves and not settings.layer_by_layer and depth <= _MOST_DEPTH
    if not is_depthwise or plan.tree_width > 1 or len(bins.wide) or is_constrained(plan):
        return False
    most_cells = _MOST_CELLS if threads == 1 else _MOST_CELLS_FOR_THREADS
    n_bytes = 8 * int(bins.n_bins.sum()) * 3 << depth
    is_small = n_rows * len(bins.n_bins) <= most_cells and n_bytes <= _MOST_HISTOGRAM_BYTES
    return is_small and _is_worth_compiling(settings.rounds)


def _is_worth_compiling(rounds: int) -> bool:
    global _n_rounds
    _n_rounds += rounds
    return _n_rounds >= _ROUNDS_BEFORE_COMPILING or is_compiled(_grow)


class WholeTreeGrower:
    """Holds the buffers of that kernel, beside those of the parts whose kernels it calls."""

    def __init__(
        self, depth: int, rows: RowPartition, builder: HistogramBuilder, splitter: Splitter
    ) -> None:
        self._depth, self._rows, self._builder, self._splitter = depth, rows, builder, splitter
        n_nodes, n_pairs = 2 << depth, 1 << max(depth - 1, 1)
        rows.ranges = make_room(rows.ranges, n_nodes)
        self._n_slots = 3 * n_pairs
        self._tree = np.zeros(n_nodes, np.int64), np.zeros((n_nodes, SPLIT_SIZE), np.int64)
        shapes = (
            (4, 4 * n_nodes), (n_nodes, 3), (n_pairs, 4), (n_pairs, 2), (2, n_nodes),
            (n_pairs, 4, 3), (n_pairs * (len(rows.order) + 1), 4), (1, 2 * n_pairs, SPLIT_SIZE),
        )  # fmt: skip
        self._scratch = [np.zeros(shape, np.int64) for shape in shapes]
        self._histograms = np.empty(0, np.int64)

    def grow(self, gradients: Ints2, layout: HistogramLayout) -> TreeStructure:
        """Grow a tree from the rows in the root, which end in its leaves."""
        rows, splitter, n_bins = self._rows, self._splitter, int(layout.offsets[-1])
        self._histograms = make_room(self._histograms, 2 * self._n_slots * n_bins)
        flat = self._histograms[: 2 * self._n_slots * n_bins]
        built, cache = flat.reshape(2, self._n_slots, n_bins)
        locks = np.empty((self._n_slots, self._builder.n_strips), np.int64)
        arguments: tuple[Any, ...] = (
            self._depth, MAX_PACKED_ROWS, list_channels(len(gradients), layout.counts_rows),
            gradients, rows.columns, rows.high_rows, rows.order, rows.ranges, *rows.scratch,
            *self._builder.list_buffers(), locks, flat, built,
            splitter.features, splitter.params, cache, *splitter.scratch,
            *self._scratch, *self._tree,
        )  # fmt: skip
        n_nodes = _grow(*arguments)
        return TreeStructure(self._tree[0][:n_nodes].copy(), self._tree[1][:n_nodes].copy())


@kernel
def _grow(
    max_depth: int, max_packed: int, has_channel: Bytes2, gradients: Ints2,
    # Those of the partition.
    columns: Bytes2, high_rows: Ints, order: Out[Shorts2], ranges: Out[Ranges],
    rights: Out[Shorts2], sides: Out[Bytes2], spread: Out[Bytes2],
    # Those of the histograms. `built` is a view of `flat`.
    strips: Bytes, spans: Ints2, gathered: Out[Ints2], row_lists: Out[Ints2], sums: Out[Ints2],
    locks: Out[Ints2], flat: Out[Ints], built: Ints2,
    # Those of the search.
    features: Ints2, params: Floats, cache: Out[Ints2], floats: Out[Floats2], ints: Out[Ints2],
    # Those of the grower, and its result.
    lists: Out[Ints2], node_slots: Out[Ints2], all_pairs: Out[Ints2], n_rows: Out[Ints2],
    sorted_nodes: Out[Ints2], slots: Out[Ints3], tasks: Out[Ints2], best: Out[Ints3],
    lefts: Out[Ints], splits: Out[Ints2],
) -> int:  # fmt: skip
    """Fill `lefts` and `splits`, and return the number of nodes."""
    tickets, first_slots, depths, free = lists[0, :1], lists[0, 1:], lists[1], lists[2]
    smaller, counts_rows, n_free = lists[3], has_channel[0, 2] > 0, len(cache)
    free_slots = free[:n_free]
    for slot in range(n_free):
        free_slots[slot] = n_free - 1 - slot
    lefts[:], node_slots[:], splits[:], all_pairs[0], depths[0] = 0, -1, 0, -1, 0
    all_pairs[0, NODE], all_pairs[0, IS_CACHED] = 0, max_depth > 1
    pairs, n_nodes = all_pairs[:1], 1
    while len(pairs):
        count_pairs(ranges, pairs, n_rows)
        put_smaller_first(pairs, n_rows, smaller)
        n_free = assign_slots(
            pairs, n_rows, has_channel, max_packed, 0, node_slots, free, n_free, first_slots, slots
        )
        nodes, starts = smaller[: len(pairs)], first_slots[: len(pairs) + 1]
        planned = tasks[: plan_tasks(ranges, nodes, 0, len(order), 1, 0, tasks)]
        tickets[0], locks[: starts[-1]] = 0, 0
        add_dense_rows(
            0, tickets, strips, gathered, gradients, counts_rows, order, ranges, nodes, starts,
            planned, spans, row_lists, sums, locks, flat,
        )  # fmt: skip
        tickets[0], best[0, : 2 * len(pairs)] = 0, 0
        search_pairs(
            0, tickets, built, slots[: len(pairs)], n_rows, spread[:0], floats[:0], features,
            params, cache, floats, ints, best,
        )  # fmt: skip
        n_splits, _ = store_splits(pairs, best[0, : 2 * len(pairs)], splits, sorted_nodes)
        nodes, tickets[0] = sorted_nodes[0, :n_splits], 0
        n_pairs = add_children(nodes, n_nodes, max_depth, node_slots, lefts, depths, all_pairs)
        split_rows(
            0, tickets, columns, high_rows, nodes, lefts, splits, order, ranges, rights, sides,
            spread,
        )  # fmt: skip
        pairs, n_nodes = all_pairs[:n_pairs], n_nodes + 2 * n_splits
    return n_nodes
